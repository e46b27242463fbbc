"""Packing the rows of takes: as their segments where those are chosen whole, and else as a PNG for each frame."""

import functools
from collections.abc import Iterable, Mapping

from ...format import layouts, takes
from ...format import schema as schemas
from ...format.layouts import Place
from ...read.rows.columns import Member
from ...shards.frame_shard import FrameShard
from ...shards.shard import Shard
from ..pose_files import TAKE
from ..poses import NAME, Content, FileOf, Pose, StoredFiles

# The members of one pose, by the column and the view that its rows give them.
Cells = dict[tuple[str, str], Member]


def _place(column: str, view: str, member: Member, index_of: Shard, number: int) -> Place:
    is_shared = schemas.is_shared(member.shard.schema[member.column.stored])
    return Place(column, None if is_shared else view, index_of.index.extensions[index_of.index.extension_of[number]])


def _pose(pose_id: int, files: Mapping[Place, Content], name: str | None) -> Pose:
    return Pose.of_files(pose_id, {place: (layouts.tree_name(place), each) for place, each in files.items()}, name)


def single_frame(pose_id: int, cells: Cells) -> Pose:
    files: dict[Place, Content] = {}
    name = None
    for (column, view), member in cells.items():
        if column == NAME.column:
            name = member.shard.read(member.number).decode()
        else:
            place = _place(column, view, member, member.shard, member.number)
            files[place] = functools.partial(member.shard.read, member.number)
    return _pose(pose_id, files, name)


def whole_segments(frames: Iterable[tuple[int, Cells]]) -> list[Pose] | None:
    """Return None unless the frames are all those of some segments, each with the same views. They come in order."""
    poses = []
    next_id = end_id = 0
    layout: object = None
    for pose_id, cells in frames:
        shards = {member.shard for member in cells.values()}
        segments = {shard.segment_of(pose_id) if isinstance(shard, FrameShard) else None for shard in shards}
        names = {segment and (segment[0], segment[1].name) for segment in segments}
        segment = segments.pop() if len(names) == 1 else None
        if segment is None:
            return None
        if next_id == end_id and pose_id == segment[0]:
            poses.append(_segment(pose_id, segment[1], cells))
            layout, end_id = (cells.keys(), shards), pose_id + segment[1].frames
        elif pose_id != next_id or next_id == end_id or layout != (cells.keys(), shards):
            return None
        next_id = pose_id + 1
    return poses if next_id == end_id else None


def _segment(pose_id: int, segment: takes.Segment, cells: Cells) -> Pose:
    files: dict[Place, Content] = {}
    per_frame = []
    for (column, view), member in cells.items():
        shard = member.shard
        assert isinstance(shard, FrameShard)
        origin, _ = shard.frame_index.origin_of(member.number)
        if origin.column == NAME.column:
            continue
        files[_place(column, view, member, shard.stored, origin.member)] = _file(shard, origin.member)
        if origin.video:
            files[Place(takes.table_column(column), view, takes.TABLE_EXTENSION)] = _file(shard, origin.packet_table)
        if origin.is_per_frame:
            per_frame.append(column)
    return _pose(pose_id, files | {TAKE: segment.with_columns(per_frame).dumps()}, segment.name)


def _file(shard: FrameShard, member: int) -> FileOf:
    return FileOf(StoredFiles([shard.stored], [member]), 0)
