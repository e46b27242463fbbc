"""The poses of a row table, for a pack from shards to shards."""

import collections
import itertools
from collections.abc import Collection

from ..errors import ConflictError, MissingError, UsageError, abbreviate, warn
from ..format import schema as schemas
from ..geometry import roles
from ..geometry.declaration import Geometry
from ..naming import layouts
from ..naming.discover_poses import has_digits
from ..naming.layouts import Place
from ..read import fetching
from ..rows.row_table import Member, RowTable
from ..shards import indexing
from ..shards.shard import Shard
from . import declaring
from .poses import NAME, Pose, StoredFiles, stored_names, stored_poses
from .transaction import Transaction


def put_table(change: Transaction, table: RowTable, modalities: Collection[str] | None, epoch: int) -> None:
    """Put the files of a table's rows and columns, and what its sets declare. Names always come along."""
    if "pose_id" not in table.fixed or any(each.opened.flat for each in table.sets):
        raise UsageError(f"{table.label} holds flat samples, not poses. Unpack it, and pack the files with a pattern.")
    if "frames" in table.fixed or any(column.computed or column.inside for column in table.columns.values()):
        raise UsageError(
            "pack copies stored files, and this reader makes clips, crops or reaches inside files. "
            "Pack the reader that it was made from, or write its rows with a ShardWriter."
        )
    kept = {*(modalities or table.columns), *([schemas.label_column(table.columns)] if modalities else ())}
    columns = {name: column.stored for name, column in table.columns.items() if name in kept}
    names = sorted({*columns, *{NAME.column} & table.queryable.keys()})
    shards = list(dict.fromkeys(table.shard_of(start) for start in table.shard_starts().tolist() if start < len(table)))
    fetching.load_indexes(shards)
    poses, copier = [], _Copier(change, table)
    key_of = _pose_keys(table).__getitem__
    for (_, pose_id), numbers in itertools.groupby(sorted(range(len(table)), key=key_of), key_of):
        files: dict[tuple[str, str], Member] = {}
        for number in numbers:
            row = table.locate(number, epoch, (NAME.column,)).row | table.locate(number, epoch).row
            for name, (at, view) in itertools.product(names, enumerate(row.get("views") or [row["view"]])):
                if type(cell := row[name][at] if type(row[name]) is list else row[name]) is Member:
                    files[name, view] = cell
        poses.append(copier.pose(pose_id, files, NAME.column in columns))
    change.put(copier.named(poses))
    for shard in shards:
        if shard.entry and (strays := indexing.strays_of(shard.index)):
            warn(f"Left out {len(strays)} files of {shard.label} that belong to no pose.")
    _declare(change, table, columns)


def _pose_keys(table: RowTable) -> list[tuple[int, int]]:
    ids, sources = table.from_index("pose_id"), table.from_index("source")
    assert ids is not None
    return list(zip([0] * len(ids) if sources is None else sources.tolist(), ids.tolist(), strict=True))


class _Copier:
    def __init__(self, change: Transaction, table: RowTable) -> None:
        self._change, self._label = change, table.label
        self._prefixes = {shard: each.manifest.pose_prefix for each in table.sets for shard in each.opened.shards}
        self._names: dict[Shard, dict[int, str]] = {}
        self._origins: list[Shard] = []

    def pose(self, pose_id: int, files: dict[tuple[str, str], Member], wants_name: bool) -> Pose:
        """From the member of each column and view."""
        stored = {shard: stored_poses(shard, [pose_id])[pose_id] for shard in {each.shard for each in files.values()}}
        parts: dict[Place, tuple[str, Member]] = {}
        for (column, view), member in files.items():
            match, was = stored[member.shard].match, member.column.stored
            at = match.cells[was][match.views.index(view) if view in match.views else 0]
            place = Place(column, None if was in match.shared else view, match.extensions[at])
            if column != NAME.column or wants_name or pose_id in self._names_in(member.shard):
                keeps = match.is_tree and column == was and self._change.mode != "update"
                parts.setdefault(place, (match.names[at] if keeps else layouts.tree_name(place), member))
        if all(place.view is None for place in parts) and (not parts or self._change.mode != "update"):
            raise MissingError(f"Pose {pose_id} of {self._label} has no view in the columns that are packed.")
        first = (parts.get(NAME) or next(iter(parts.values())))[1].shard
        self._origins.append(first)
        name = self._names_in(first).get(pose_id) if NAME in parts else None
        if self._change.mode == "update":
            names, order = tuple(name for name, _ in parts.values()), list(range(len(parts)))
        elif (
            len(stored) == 1
            and parts.keys() == stored[first].match.places().keys()
            and all(place.column == member.column.stored for place, (_, member) in parts.items())
        ):
            return stored[first]._replace(name=name)
        else:
            match, order = layouts.match_renamed({place: name for place, (name, _) in parts.items()})
            names = match.names
        members = [list(parts.values())[at][1] for at in order]
        return Pose(
            pose_id, names, StoredFiles([each.shard for each in members], [each.number for each in members]), name
        )

    def _names_in(self, shard: Shard) -> dict[int, str]:
        if shard not in self._names:
            self._names[shard] = stored_names(shard)
        return self._names[shard]

    def named(self, poses: list[Pose]) -> list[Pose]:
        """A set has one prefix for its ids, so the poses of another become named: dog7 stays dog7 among the cats."""
        folder = self._change.folder
        prefixes = [self._prefixes.get(shard) for shard in self._origins]
        stored = [manifest.pose_prefix for manifest in folder.manifests().values()]
        own = self._change.prefix = next((each for each in (*stored, *prefixes) if each is not None), None)
        times = collections.Counter((self._origins[at].store.label(), pose.name) for at, pose in enumerate(poses))
        found = []
        for pose, prefix, shard in zip(poses, prefixes, self._origins, strict=True):
            if times[shard.store.label(), pose.name] > 1:
                pose = pose._replace(name=None)  # A text that several poses have is data.
            if (
                prefix not in (None, own)
                and not has_digits(prefix or "")
                and not any("name." in name for name in pose.names)
            ):
                pose = pose._replace(name=f"{prefix}{pose.id}")
            found.append(pose)
        return found


def _declare(change: Transaction, table: RowTable, columns: dict[str, str]) -> None:
    geometries = [each.manifest.geometry for each in table.sets if each.manifest.geometry]
    there = change.folder.root_manifest()
    geometry, lacking = roles.in_columns(geometries[0], columns) if geometries else (None, [])
    for other in [*geometries[1:], *([there.geometry] if there and there.geometry and geometry else [])]:
        ours = geometry if there and other is there.geometry else geometries[0]
        if ours and (differing := Geometry.from_dict(ours).differences(Geometry.from_dict(other))):
            raise ConflictError(
                f"The sets declare different geometries: they disagree on {abbreviate(differing)}. One set has one "
                "convention, so keep them apart and mix them with ps.concat."
            )
    if not (there and there.geometry):
        change.declare(geometry=geometry)
        if geometry:
            declaring.warn_of_undeclared_poses(change.folder)
        if lacking:
            warn(f"The geometry of the new set does not name {abbreviate(lacking, 20)}, which were left out.")
    kept = (change.folder.manifest() or change.folder.root_manifest() or table.sets[0].manifest).metadata
    found = [each.manifest.metadata for each in table.sets if each.manifest.metadata is not None]
    if kept is None or not change.folder.manifest():
        change.declare(metadata=(kept := next(iter(found), None)))
    if any(each != kept for each in found):
        warn(f"Left out the metadata of {table.label} that differs from that of {change.folder.path}.")
