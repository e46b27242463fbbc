"""`unpack`: the files of a set back on disk, byte for byte, and never outside the destination."""

import os
import posixpath
from collections.abc import Collection, Iterator
from typing import Any

from ..errors import NamingError, UsageError
from ..format import layouts, takes
from ..format.manifest import folder_of
from ..read import fetching, scanning
from ..read.reader import ShardReader, epoch_of, tables_of
from ..read.rows.keys import Keys, listed
from ..read.rows.options import Skipper
from ..read.rows.row_table import RowTable, Subset
from ..shards.contents import NAME_COLUMN
from ..shards.frame_shard import FrameShard
from ..shards.indexing import grouping_of
from ..shards.shard import Shard
from ..storage import local
from ..storage.local import PathLike, local_folder
from ..storage.source import Source


def unpack(
    source: PathLike | Source | ShardReader,
    dest: PathLike,
    poses: Collection[int | str] | None = None,
    split: str | None = None,
    replace: bool = False,
    *,
    revision: str | None = None,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
) -> int:
    """Write the files of all or some poses back, byte for byte, as pose_N/{modality}/{file}.

    Args:
        source: A folder of shards, one tar, a Hub id or a URL. Or a reader, for the files of its rows and columns.
        dest: A local folder. Nothing is written outside it.
        poses: Ids or names, also of takes. By default, all. A frame gives the playable files of its segment.
        split: By default, all splits are written, each but `train` to a folder of its name.
        replace: Overwrite files that differ.
        revision: The tag or the revision to read.
        token: The token for the Hub.
        storage_options: The options for an fsspec URL.

    Returns:
        The number of files.

    Raises:
        ConflictError: A file is there with other content.
        UsageError: There is no such pose, or the reader changes or mixes its files.
    """
    root, is_reader = local_folder(dest), isinstance(source, ShardReader)
    tables = tables_of(source, split, revision=revision, token=token, storage_options=storage_options)
    if poses is not None:
        tables = _of_poses(tables, poses)
    count = 0
    for name, table in tables.items():
        folder = "" if split or is_reader else folder_of(name)
        parts = (
            _members_by_shard(table, epoch_of(source))
            if is_reader or poses is not None
            else dict.fromkeys(each.stored if isinstance(each, FrameShard) else each for each in table.sets[0].shards)
        )
        for shard, members in parts.items():
            paths = {member: _inside(root, folder, path, shard) for member, path in sorted(_files(shard, members))}
            for member, fetch in fetching.members(shard, paths):
                local.write_inside(paths[member], fetch(shard, member), root, replace)
            count += len(paths)
            shard.release()
    return count


def _of_poses(tables: dict[str, RowTable], poses: Collection[int | str]) -> dict[str, RowTable]:
    numbers: dict[str, set[int]] = {name: set() for name in tables}
    for pose in listed(poses):
        errors = []
        for name, table in tables.items():
            try:
                numbers[name].update(Keys(table).of_pose(pose))
            except KeyError as error:
                of_take = _rows_of_take(table, pose)
                numbers[name].update(of_take)
                if not of_take:
                    errors.append(error.args[0])
        if len(errors) == len(tables):
            raise UsageError(errors[0])
    return {name: Subset(table, sorted(numbers[name])) for name, table in tables.items()}


def _rows_of_take(table: RowTable, name: int | str) -> list[int]:
    if not table.has_takes or not isinstance(name, str):
        return []
    numbers, columns = scanning.values(table, ["sequence"], 0, Skipper("error"))
    return [number for number, take in zip(numbers.tolist(), columns["sequence"], strict=True) if take == name]


def _files(shard: Shard, members: Collection[int] | None) -> Iterator[tuple[int, str]]:
    """The path of each of these members, or of all. A file that the layout repeats in each view has one."""
    stored, grouping = shard.index.names(), grouping_of(shard.index)
    for group in grouping.groups:
        if grouping.flat:
            yield from ((member, stored[member]) for member in group.members if members is None or member in members)
            continue
        try:
            tree, numbers = layouts.in_layout(group.match, "tree")
        except NamingError:
            tree, numbers = group.match, tuple(range(len(group.members)))
        for name, at in zip(tree.names, numbers, strict=True):
            copies = next(cells for cells in group.match.cells.values() if at in cells) if group.match.shared else ()
            shared = any(copies == group.match.cells[column] for column in group.match.shared)
            if members is None or any(group.members[each] in members for each in (copies if shared else (at,))):
                yield group.members[at], f"{layouts.pose_key(group.id)}/{name}"
    yield from ((member, stored[member]) for member in grouping.strays if members is None)


def _members_by_shard(table: RowTable, epoch: int) -> dict[Shard, Any]:
    if any(column.computed or column.inside for column in table.columns.values()) or table.is_mixed:
        raise UsageError(
            "unpack writes stored files, and this reader crops, reaches inside or mixes sets. Pack it first."
        )
    found: dict[Shard, set[int]] = {}
    for number in range(len(table)):
        location = table.locate(number, epoch)
        for shard, member, column in location.members():
            if not isinstance(shard, FrameShard):
                found.setdefault(shard, set()).add(member)
                continue
            # A frame is in the files of its segment, which need their companions to be packed again.
            for view in location.row.get("views") or [location.row["view"]]:
                for name in (column.stored, NAME_COLUMN, *takes.companions([column.stored])):
                    found.setdefault(shard.stored, set()).add(shard.stored_member(location.row["pose_id"], view, name))
    return found


def _inside(root: str, folder: str, name: str, shard: Shard) -> str:
    if ".." in name.split("/") or name.startswith("/") or "\0" in name:
        raise NamingError(f"{shard.label} has the member {name!r}, which would be outside {root}. It was not unpacked.")
    return os.path.join(root, folder, posixpath.normpath(name))
