"""What a set has from earlier imports. A project that is imported again adds only what is new, under the same names."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..codecs import npz
from ..geometry.declaration import Geometry
from ..read import fetching, scanning
from ..read.reader import tables_of
from ..read.rows.columns import Member, Row
from ..read.rows.options import Skipper
from ..read.rows.row_table import RowTable
from ..shards import contents
from ..storage.local import read_file
from ..write import merging
from ..write.options import PackOptions
from ..write.poses import ListedFiles, Pose
from ..write.targets.destinations import Destination, target_at
from ..write.transaction import Transaction


class StoredView(NamedTuple):
    """A row of the set, with the fields that were asked for."""

    row: Row
    table: RowTable
    number: int

    @property
    def identity(self) -> int | str:
        return str(self.row["name"]) if self.row.get("name") else int(self.row["pose_id"])

    def _image(self) -> Member | None:
        member: Member | None = self.table.locate(self.number, 0, ("rgb",)).row.get("rgb")
        return member

    def image_bytes(self) -> bytes | None:
        member = self._image()
        return member and fetching.directly(member.shard, member.number)

    def has_image(self, path: str) -> bool:
        """Compare by the index, so that no tar is read."""
        member = self._image()
        if member is None:
            return False
        index = member.shard.index
        return (index.sizes[member.number], index.checksums[member.number]) == contents.checksum_of(read_file(path))


class EarlierImports:
    def __init__(self, dest: Destination, options: PackOptions) -> None:
        self._dest = dest
        self._options = options
        self._head = target_at(dest, options).head()
        self.tables = tables_of(self._head.source) if self._head.has_poses else {}
        stored = self._head.root.geometry
        self.geometry = Geometry.from_dict(stored) if stored else None
        # With these options, the caller has said what is to happen to poses that are there.
        self.passes_over_equal_poses = not (options.get("replace") or options.get("update") or options.get("renumber"))

    @property
    def categories(self) -> list[dict[str, Any]]:
        """The classes of all splits, which share one numbering."""
        by_id: dict[Any, dict[str, Any]] = {}
        for manifest in self._head.manifests.values():
            header = manifest.metadata.get("coco") if isinstance(manifest.metadata, dict) else None
            for category in (header.get("categories") if isinstance(header, dict) else None) or ():
                by_id.setdefault(category["id"], category)
        return list(by_id.values())

    def class_numbers(self, classes: dict[Any, str]) -> dict[Any, Any]:
        """Map a file's numbers to the set's, by name. A new class keeps its number if that is free."""
        stored = self.categories
        taken = {category["id"] for category in stored}
        numbers = {}
        for number, name in classes.items():
            namesakes = [category["id"] for category in stored if category.get("name") == name]
            if namesakes:
                numbers[number] = number if number in namesakes else namesakes[0]
            elif number not in taken:
                numbers[number] = number
        highest = max([-1, *(each for each in (*taken, *numbers.values()) if type(each) is int)])
        others = [number for number in classes if number not in numbers]
        return numbers | {number: highest + 1 + position for position, number in enumerate(others)}

    def views(self, split: str, fields: Sequence[str]) -> Iterator[StoredView]:
        """Yield the rows of a split, if it has the columns of these fields."""
        table = self.tables.get(split)
        if (
            table is None
            or not table.has_poses
            or any(field.partition(".")[0] not in table.columns for field in fields)
        ):
            return
        wanted = {field: field for field in (*fields, *(["name"] if "name" in table.columns else []))}
        for number, row in scanning.rows(table, wanted, 0, Skipper("skip")):
            yield StoredView(row, table, number)

    def widen(self, geometry: Geometry) -> None:
        """Give the set a geometry that adds to its own. Stored poses get each new joint as unlabelled."""
        assert self.geometry is not None
        options: Any = self._options | {"replace": False, "renumber": False, "update": True}
        change = Transaction(self._dest, **options)
        added = len(geometry.joints) - len(self.geometry.joints)
        for split in self.tables if added else ():
            files: dict[int, dict[str, bytes]] = {}
            for view in self.views(split, ["npz"]):
                arrays = view.row["npz"]
                arrays["keypoints"] = np.pad(arrays["keypoints"], [(0, 0), (0, added), (0, 0)])
                files.setdefault(view.row["pose_id"], {})[f"npz/{view.row['view']}.npz"] = npz.dumps(arrays)
            change.put([Pose(pose, tuple(own), ListedFiles(list(own.values()))) for pose, own in files.items()], split)
        merging.set_geometry(change, geometry)
        with change:
            change.commit(atomic=True)
        self.geometry = geometry
