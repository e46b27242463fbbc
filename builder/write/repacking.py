"""The poses of a row table, for a pack from shards to shards."""

import collections
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from ..errors import MissingError, UsageError, warn
from ..format import layouts
from ..format import schema as schemas
from ..format.layouts import Place
from ..read import fetching
from ..read.rows.locations import Member
from ..read.rows.row_table import RowKind, RowTable
from ..shards import indexing
from ..shards.shard import Shard
from . import inheriting
from .pose_ids import stored_prefix
from .poses import NAME, Pose, StoredFiles, stored_names, stored_poses
from .sources.discovery import has_digits
from .targets.target import Head
from .transaction import Transaction

_Cells = dict[tuple[str, str], Member]  # The members of one pose, by the column and the view that its rows give them.


class _File(NamedTuple):
    name: str  # In the new pose.
    member: Member


class _Copy(NamedTuple):
    pose: Pose
    origin: Shard  # The shard that holds its name, or else its first file.


def put_tables(
    change: Transaction, tables: Mapping[str, RowTable], modalities: Collection[str] | None, epoch: int
) -> None:
    """Put the rows of each table into its split, with what their sets declare and what their authors wrote."""
    head = change.target.head()
    change.like = next(iter(tables.values())).sets[0].manifest
    columns: dict[str, str] = {}
    for split, table in tables.items():
        columns |= _put_table(change, head, split, table, modalities, epoch)
        inheriting.bring_metadata(change, head, split, table)
        if not head.manifests:
            inheriting.bring_removed_ids(change, split, table)
    sets = [stored for table in tables.values() for stored in table.sets]
    inheriting.bring_geometry(change, head, sets, columns)
    inheriting.bring_documents(change, sets)


def _put_table(
    change: Transaction, head: Head, split: str, table: RowTable, modalities: Collection[str] | None, epoch: int
) -> dict[str, str]:
    """Put the files of a table's rows and columns. Names always come along. Returns each column's stored name."""
    _check_packable(table)
    kept = {*modalities, schemas.label_column(table.columns)} if modalities else set(table.columns)
    columns = {name: column.stored for name, column in table.columns.items() if name in kept}
    starts = [start for start in table.shard_starts().tolist() if start < len(table)]
    shards = list(dict.fromkeys(map(table.shard_of, starts)))
    fetching.load_indexes(shards)

    copier = _Copier(table.label, updating=change.mode == "update", packs_name_column=NAME.column in columns)
    copies = [copier.copy(pose_id, _cells(table, numbers, columns, epoch)) for pose_id, numbers in _poses(table)]
    prefixes = {shard: stored.manifest.pose_prefix for stored in table.sets for shard in stored.opened.shards}
    # A set has one prefix for its ids: the one that it has already, or else that of the first new pose.
    known = stored_prefix(head), change.landing.prefix, *(prefixes.get(copy.origin) for copy in copies)
    change.landing.prefix = next((prefix for prefix in known if prefix is not None), None)
    change.put(_with_unique_names(copies, prefixes, change.landing.prefix), split)

    for shard in shards:
        strays = indexing.strays_of(shard.index) if shard.entry else []
        if strays:
            warn(f"Left out {len(strays)} files of {shard.label} that belong to no pose.")
    return columns


def _check_packable(table: RowTable) -> None:
    if any(stored.opened.flat for stored in table.sets):
        raise UsageError(f"{table.label} holds flat samples, not poses. Unpack it, and pack the files with a pattern.")
    if table.kind is RowKind.CLIP or any(column.computed or column.inside for column in table.columns.values()):
        raise UsageError(
            "pack copies stored files, and this reader makes clips, crops or reaches inside files. "
            "Pack the reader that it was made from, or write its rows with a ShardWriter."
        )


def _poses(table: RowTable) -> list[tuple[int, list[int]]]:
    """The id and the rows of each pose. Poses of different parts of a `concat` stay apart, even with one id."""
    rows: dict[tuple[tuple[int, ...], Any], list[int]] = {}
    for number in range(len(table)):
        rows.setdefault(table.identify(number).pose, []).append(number)
    return [(pose_id, rows[sources, pose_id]) for sources, pose_id in sorted(rows)]


def _cells(table: RowTable, numbers: Iterable[int], columns: Collection[str], epoch: int) -> _Cells:
    names = sorted({*columns, NAME.column} & table.queryable.keys())
    cells: _Cells = {}
    for number in numbers:
        # Naming all columns would give the labels' values in the place of their files.
        row = table.locate(number, epoch, (NAME.column,)).row | table.locate(number, epoch).row
        views = row["views"] if table.kind is RowKind.POSE else [row["view"]]
        for name in names:
            per_view = row[name] if type(row[name]) is list else [row[name]] * len(views)
            for view, cell in zip(views, per_view, strict=True):
                if type(cell) is Member:
                    cells[name, view] = cell
    return cells


class _Copier:
    """Makes a pose of the members that some rows have. After a `join`, those lie in several shards."""

    def __init__(self, label: str, updating: bool, packs_name_column: bool) -> None:
        self._label = label
        self._updating = updating
        self._packs_name_column = packs_name_column
        self._names: dict[Shard, dict[int, str]] = {}

    def copy(self, pose_id: int, cells: _Cells) -> _Copy:
        shards = {member.shard for member in cells.values()}
        originals = {shard: stored_poses(shard, [pose_id])[pose_id] for shard in shards}
        files = self._files(pose_id, cells, originals)
        has_view = any(place.view is not None for place in files)
        if not files or not (has_view or self._updating):
            raise MissingError(f"Pose {pose_id} of {self._label} has no view in the columns that are packed.")

        if NAME in files:
            origin = files[NAME].member.shard
            name = self._name(origin, pose_id)
        else:
            origin = next(iter(files.values())).member.shard
            name = None
        if not self._updating and len(originals) == 1 and _is_whole(originals[origin], files):
            return _Copy(originals[origin]._replace(name=name), origin)

        listed = list(files.values())
        file_names = tuple(file.name for file in listed)
        if not self._updating:  # An update matches its files to the stored views later.
            match, order = layouts.match_renamed({place: file.name for place, file in files.items()})
            file_names, listed = match.names, [listed[position] for position in order]
        stored = StoredFiles([file.member.shard for file in listed], [file.member.number for file in listed])
        return _Copy(Pose(pose_id, file_names, stored, name), origin)

    def _files(self, pose_id: int, cells: _Cells, originals: Mapping[Shard, Pose]) -> dict[Place, _File]:
        """Each file once, by its place in the new pose. It keeps its name where that still says the place."""
        matches = {shard: pose.match for shard, pose in originals.items()}
        files: dict[Place, _File] = {}
        for (column, view), member in cells.items():
            # A name that identifies the pose always comes along. One that is data comes only with its column.
            if column == NAME.column and not self._packs_name_column and self._name(member.shard, pose_id) is None:
                continue
            match, stored_column = matches[member.shard], member.column.stored
            is_shared = stored_column in match.shared
            position = match.cells[stored_column][match.views.index(view) if view in match.views else 0]
            place = Place(column, None if is_shared else view, match.extensions[position])
            keeps_name = match.is_tree and column == stored_column and not self._updating
            files.setdefault(place, _File(match.names[position] if keeps_name else layouts.tree_name(place), member))
        return files

    def _name(self, shard: Shard, pose_id: int) -> str | None:
        if shard not in self._names:
            self._names[shard] = stored_names(shard)
        return self._names[shard].get(pose_id)


def _is_whole(original: Pose, files: Mapping[Place, _File]) -> bool:
    """Whether these are all files of a stored pose, each in its own column."""
    is_renamed = any(place.column != file.member.column.stored for place, file in files.items())
    return not is_renamed and files.keys() == original.match.places().keys()


def _with_unique_names(copies: list[_Copy], prefixes: Mapping[Shard, str | None], own_prefix: str | None) -> list[Pose]:
    uses = collections.Counter((origin.store.label(), pose.name) for pose, origin in copies)
    poses = []
    for pose, origin in copies:
        if uses[origin.store.label(), pose.name] > 1:
            pose = pose._replace(name=None)  # A text that several poses of one set have is data.
        prefix = prefixes.get(origin)
        has_name_file = any("name." in name for name in pose.names)
        if prefix is not None and prefix != own_prefix and not has_digits(prefix) and not has_name_file:
            pose = pose._replace(name=f"{prefix}{pose.id}")  # So dog7 stays dog7 among the cats.
        poses.append(pose)
    return poses
