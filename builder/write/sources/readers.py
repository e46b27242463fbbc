"""The poses of a row table for a pack from shards to shards, and the settings and documents that come along."""

import collections
import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...errors import MissingError, UsageError, abbreviate, warn
from ...format import id_ranges, layouts
from ...format import schema as schemas
from ...format.layouts import Place
from ...format.manifest import Manifest
from ...format.versions import Manifests
from ...geometry import roles
from ...geometry.declaration import Geometry
from ...read.reader import tables_of
from ...read.rows.columns import Member
from ...read.rows.row_table import RowKind, RowTable, StoredSplit
from ...shards import indexing
from ...shards.frame_shard import FrameShard
from ...shards.prefetch_pool import load_indexes
from ...shards.shard import Shard
from ...shards.snapshot import Snapshot
from .. import merging, planning, removed_poses
from ..card import documents
from ..card.documents import Contribution
from ..poses import NAME, Pose, StoredFiles, stored_names, stored_poses
from ..transaction import Transaction
from . import take_copies
from .discovery import has_digits, refuse_left_out
from .take_copies import Cells


class _File(NamedTuple):
    name: str  # In the new pose.
    member: Member


class _Copy(NamedTuple):
    pose: Pose
    origin: Shard  # The shard that holds its name, or else its first file.


def put_tables(
    change: Transaction,
    tables: Mapping[str, RowTable],
    modalities: Collection[str] | None,
    epoch: int,
    skip_unmatched: bool,
) -> None:
    """Put the rows of each table into its split, with what their sets declare and what their authors wrote."""
    sets = [stored for table in tables.values() for stored in table.sets]
    change.take_settings_from(sets[0].manifest)
    columns: dict[str, str] = {}
    ids = {}
    for split, table in tables.items():
        _check_packable(table)
        kept = {*modalities, schemas.label_column(table.columns)} if modalities else set(table.columns)
        of_table = {name: column.stored for name, column in table.columns.items() if name in kept}
        poses = _copies(change, table, of_table, epoch, skip_unmatched)
        planning.refuse_mix([poses[0].frames > 0, *planning.kinds_in(change.head.manifests)], change.target.label)
        change.put(poses, split)
        _bring_metadata(change, split, table)
        columns |= of_table
        ids[split] = [pose.id for pose in poses]
    if not change.head.manifests and len({stored.source.label for stored in sets}) == 1:
        _bring_removals(change, sets[0].snapshot, ids)
    _bring_geometry(change, tables.values(), columns)
    _bring_documents(change, sets)


def _copies(
    change: Transaction, table: RowTable, columns: Collection[str], epoch: int, skip_unmatched: bool
) -> list[Pose]:
    """Return poses with the files of a table's rows and these columns. Names always come along."""
    starts = [start for start in table.shard_starts().tolist() if start < len(table)]
    shards = list(dict.fromkeys(map(table.shard_of, starts)))
    load_indexes(shards)
    for shard in (each.stored if isinstance(each, FrameShard) else each for each in shards):
        strays = [shard.index.names()[member] for member in indexing.strays_of(shard.index)]
        change.report.left_out += strays
        if not skip_unmatched:
            refuse_left_out(
                shard.label, strays, {each for column in shard.schema.values() for each in column["endings"]}
            )
    cells = ((pose_id, _cells(table, numbers, columns, epoch)) for pose_id, numbers in _poses(table))
    if table.has_takes:
        segments = take_copies.whole_segments(cells)
        if segments is not None:
            return segments
        cells = ((pose_id, _cells(table, numbers, columns, epoch)) for pose_id, numbers in _poses(table))
        return [take_copies.single_frame(pose_id, of_pose) for pose_id, of_pose in cells]
    copier = _Copier(table.label, updating=change.mode == "update", packs_name_column=NAME.column in columns)
    copies = [copier.copy(pose_id, of_pose) for pose_id, of_pose in cells]
    prefixes = {shard: stored.manifest.pose_prefix for stored in table.sets for shard in stored.shards}
    prefix = change.choose_prefix(prefixes.get(copy.origin) for copy in copies)
    return _with_unique_names(copies, prefixes, prefix)


def _check_packable(table: RowTable) -> None:
    if any(stored.flat for stored in table.sets):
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


def _cells(table: RowTable, numbers: Iterable[int], columns: Collection[str], epoch: int) -> Cells:
    names = sorted({*columns, NAME.column} & table.queryable.keys())
    cells: Cells = {}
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

    def copy(self, pose_id: int, cells: Cells) -> _Copy:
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

    def _files(self, pose_id: int, cells: Cells, originals: Mapping[Shard, Pose]) -> dict[Place, _File]:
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


def _bring_geometry(change: Transaction, tables: Collection[RowTable], columns: dict[str, str]) -> None:
    """One geometry holds for a whole set, so the poses of a side that declares none must fit that of the other."""
    head, label = change.head, change.target.label
    geometry = None
    for stored in (stored for table in tables for stored in table.sets):
        if stored.manifest.geometry:
            own = Geometry.from_dict(stored.manifest.geometry)
            geometry = merging.merged_geometry(geometry.as_stored() if geometry else None, own, "One of the sets")
    if geometry:
        in_columns, lacking = roles.in_columns(geometry.as_stored(), columns)
        geometry = Geometry.from_dict(in_columns or {})
        if change.mode != "update":
            merging.check_older_poses(head, geometry, label, tables)
        merging.add_geometry(change, geometry)
        if lacking and not head.root.geometry:
            warn(f"The geometry of the new set does not name {abbreviate(lacking, 20)}, which were left out.")
    final = Geometry.from_dict(head.root.geometry) if head.root.geometry else geometry
    if final and change.mode != "update":
        undeclared = [table for table in tables if not all(stored.manifest.geometry for stored in table.sets)]
        if undeclared:
            declared_for = tables_of(head.source).values() if head.root.geometry and head.has_poses else ()
            merging.check_fit(undeclared, final, "The new poses", declared_for)


def _bring_metadata(change: Transaction, split: str, table: RowTable) -> None:
    offered = None
    for stored in table.sets:
        offered = merging.merged_metadata(offered, stored.manifest.metadata, "One of the sets")

    def with_metadata(version: Manifests) -> Manifest:
        label = change.target.split_label(split)
        return replace(version[split], metadata=merging.merged_metadata(version[split].metadata, offered, label))

    if offered is not None:
        change.amend(split, with_metadata)


def _bring_removals(change: Transaction, source: Snapshot, ids: Mapping[str, Collection[int]]) -> None:
    """A copy must not hand out the ids that its original has retired, nor take back the poses that it has removed."""

    def with_retired(split: str, version: Manifests) -> Manifest:
        of_splits = [each for name, each in source.manifests.items() if name == split or name not in ids]
        retired = id_ranges.union(version[split].removed_ids, *(each.removed_ids for each in of_splits))
        unrecorded = id_ranges.union(*(each.unrecorded_removals for each in of_splits))
        return replace(
            version[split], removed_ids=id_ranges.without(retired, ids[split]), unrecorded_removals=unrecorded
        )

    for split in ids:
        change.amend(split, functools.partial(with_retired, split))
    change.bring(Contribution(), removed_poses.removals_of(source))


def _bring_documents(change: Transaction, sets: Sequence[StoredSplit]) -> None:
    """Where the destination has a sheet of its own, that stays."""
    head = change.head
    own = documents.contribution_of(head.store, "") if head.manifests or head.token else Contribution()
    snapshots = {stored.source.label: stored.snapshot for stored in sets if not stored.source.only}
    brought = [(label, documents.contribution_of(each.store, each.folder)) for label, each in snapshots.items()]
    merging.check_same_licence([(change.target.label, own), *brought])
    for _, contribution in brought:
        files = {name: data for name, data in contribution.files.items() if name not in own.files}
        change.bring(replace(contribution, files=files))
