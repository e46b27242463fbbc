"""A shard of segments, seen as the one that their frames would make: a pose for each frame, and PNGs for videos.

Everything that reads rows gets this in the place of the stored shard, and so needs no case for video.
"""

import bisect
import functools
import itertools
import json
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..codecs import npy, npz
from ..codecs.registry import codec_for
from ..codecs.video import decoders, pixels
from ..codecs.video.decoders import GroupSource
from ..codecs.video.packets import NO_FRAME, PacketTable
from ..errors import DecodeError
from ..format import layouts, takes
from ..format.index import Index, StoredVideo
from ..format.schema import Schema
from ..format.takes import Segment
from ..geometry.crop import images
from ..geometry.crop.images import TiledImage
from ..geometry.crop.regions import Footprint, shape_at_level
from ..lazy import lazy
from .contents import NAME_COLUMN
from .frame_memory import FrameMemory
from .indexing import checksum
from .prefetch_pool import pool
from .shard import Shard

_ROW_ARRAYS = ("pose_of", "view_of", "cells")
_ODD = np.uint64(0x9E3779B97F4A7C15)


class Groups(NamedTuple):
    """For each row: the group that it is decoded with, its frame in that group, and the pixels of its videos."""

    group: np.ndarray
    place: np.ndarray
    pixels: np.ndarray
    block: np.ndarray  # So many frames of its group can be read in any order.

    def take(self, rows: np.ndarray) -> "Groups":
        return Groups(*(array[rows] for array in self))

    @classmethod
    def of_images(cls, rows: int) -> "Groups":
        zeros = np.zeros(rows, np.int32)
        return cls(np.arange(rows), zeros, zeros, zeros + 1)

    @classmethod
    def joined(cls, parts: Sequence["Groups"]) -> "Groups":
        counts = (int(part.group.max(initial=-1)) + 1 for part in parts)
        firsts = itertools.accumulate(counts, initial=0)
        renumbered = [part._replace(group=part.group + first) for part, first in zip(parts, firsts, strict=False)]
        return cls(*map(np.concatenate, zip(*renumbered, strict=True)))


class Origin(NamedTuple):
    """The stored file that some consecutive members are made from."""

    member: int
    segment: Segment
    column: str
    view: str | None
    is_per_frame: bool
    video: StoredVideo | None
    packet_table: int  # The member that has it, or -1.


class FrameIndex(Index):
    """Its members are in no tar. Their checksums tell them apart, and only those of names are those of their bytes."""

    def __init__(self, stored: Index) -> None:
        self.origins: list[Origin] = []
        self.first_members = [0]  # Those of each origin, and then the number of members.
        of_segments = (set(takes.visible_columns(stored.columns, each)) for each in stored.segments.values())
        columns = sorted(set(stored.columns).intersection(*of_segments))
        head = {"tar": stored.tar, "checked": True, "flat": False, "columns": columns, "views": stored.views}
        head["endings"] = [*stored.extensions, "png"]
        parts: dict[str, list[Any]] = {name: [] for name in ("checksums", "sizes", "extension_of", *_ROW_ARRAYS)}
        for number, (pose_id, segment) in enumerate(stored.segments.items()):
            lines = range(stored.pose_starts[number], stored.pose_starts[number + 1])
            frames = np.arange(segment.frames)
            cells = np.full((segment.frames, len(lines), len(columns)), -1)
            for position, column in enumerate(columns):
                for places, origin in _origins(stored, lines, segment, column):
                    first = self.first_members[-1]
                    cells[:, places, position] = first + frames[:, None] if origin.is_per_frame else first
                    self._add(stored, origin, parts)
            parts["pose_of"].append(np.repeat(pose_id + frames, len(lines)))
            parts["view_of"].append(np.tile(stored.view_of[lines.start : lines.stop], segment.frames))
            parts["cells"].append(cells.ravel())
        arrays = {name: np.concatenate(of_name) for name, of_name in parts.items()}
        super().__init__(head, arrays | {"offsets": np.zeros(self.first_members[-1])}, b"", b"")

    def _add(self, stored: Index, origin: Origin, parts: dict[str, list[Any]]) -> None:
        count = origin.segment.frames if origin.is_per_frame else 1
        checksums = np.uint64(stored.checksums[origin.member]) + np.arange(count, dtype=np.uint64) * _ODD
        sizes: Any = [stored.sizes[origin.member] // count] * count
        extension = stored.extension_of[origin.member]
        if origin.column == NAME_COLUMN:
            names = [_frame_name(origin.segment, frame) for frame in range(count)]
            checksums, sizes = np.array(list(map(checksum, names)), np.uint64), list(map(len, names))
        elif origin.video:
            sizes, extension = [int(np.prod(origin.video.shape))] * count, len(stored.extensions)
        parts["checksums"].append(checksums)
        parts["sizes"].append(sizes)
        parts["extension_of"].append(np.full(count, extension))
        self.origins.append(origin)
        self.first_members.append(self.first_members[-1] + count)

    def origin_of(self, member: int) -> tuple[Origin, int]:
        """Return where a member comes from, and its frame's number in the segment."""
        position = bisect.bisect_right(self.first_members, member) - 1
        return self.origins[position], member - self.first_members[position]

    def names(self) -> tuple[str, ...]:
        return self._member_names

    @lazy
    def _member_names(self) -> tuple[str, ...]:
        names: list[str] = []
        for origin, first in zip(self.origins, self.first_members, strict=False):
            file = layouts.tree_name(
                layouts.Place(origin.column, origin.view, self.extensions[self.extension_of[first]])
            )
            frames = origin.segment.span if origin.is_per_frame else origin.segment.span[:1]
            names += [f"{origin.segment.take}/{frame}/{file}" for frame in frames]
        return tuple(names)

    def labels(self) -> tuple[None, ...]:
        return self._no_labels

    @lazy
    def _no_labels(self) -> tuple[None, ...]:
        return (None,) * len(self.pose_of)


def _frame_name(segment: Segment, frame: int) -> bytes:
    return f"{segment.take}/{segment.first_frame + frame}".encode()


def _origins(stored: Index, lines: range, segment: Segment, column: str) -> Iterable[tuple[list[int], Origin]]:
    """Yield each distinct file that a segment has in a column, after the positions of the views that have it."""
    members = stored.column(column)[lines.start : lines.stop].tolist()
    is_per_frame = column in segment.per_frame or column == NAME_COLUMN
    # The webdataset layout repeats a shared file, and one copy is enough to read.
    by_content: dict[int, list[int]] = {}
    for place, member in enumerate(members):
        if member >= 0:
            by_content.setdefault(stored.checksums[member], []).append(place)
    for places in by_content.values():
        member, line = members[places[0]], lines[places[0]]
        video = stored.videos.get(member)
        view = stored.views[stored.view_of[line]] if len(places) == 1 else None
        table = stored.column(takes.table_column(column))[line] if video else -1
        yield places, Origin(member, segment, column, view, is_per_frame, video, table)


class FrameShard(Shard):
    holds_frames = True

    def __init__(self, stored: Shard, memory: FrameMemory) -> None:
        super().__init__(stored.store, stored.folder, stored.name, stored.record)
        self.stored = stored
        self.entry = stored.entry and stored.entry.as_read()
        self.by_range = stored.by_range
        self._memory = memory

    @lazy
    def schema(self) -> Schema:
        return takes.frame_schema(self.stored.schema)

    @property
    def version(self) -> str:
        return self.stored.version

    def _load_index(self) -> Index:
        try:
            return FrameIndex(self.stored.index)
        except (ValueError, LookupError, TypeError) as error:
            raise self.stored.damaged(f"its index has malformed segments ({error})") from None

    @property
    def frame_index(self) -> FrameIndex:
        index = self._index or self.index
        assert isinstance(index, FrameIndex)
        return index

    def release(self) -> None:
        self.stored.release()

    def groups(self, by_pose: bool) -> Groups:
        """A row with several videos goes by the groups of the first."""
        index, parts = self.stored.index, []
        width = len(index.columns)
        for number, segment in enumerate(index.segments.values()):
            lines = range(index.pose_starts[number], index.pose_starts[number + 1])
            of_rows = []
            for own in [lines] if by_pose else [range(line, line + 1) for line in lines]:
                members = index.cells[own.start * width : own.stop * width]
                of_rows.append(_groups_of([index.videos[each] for each in members if each in index.videos], segment))
            frame_by_frame = np.arange(len(of_rows) * segment.frames).reshape(len(of_rows), -1).T.ravel()
            parts.append(Groups.joined(of_rows).take(frame_by_frame))
        return Groups.joined(parts)

    def segment_of(self, pose_id: int) -> tuple[int, Segment]:
        """Return the id and the record of the segment that has this frame."""
        index = self.stored.index
        first = index.pose_of[bisect.bisect_right(index.pose_of, pose_id) - 1]
        return first, index.segments[first]

    def stored_member(self, pose_id: int, view: str, column: str) -> int:
        """Return the file that the segment with this frame has in a view and a column, or -1."""
        index = self.stored.index
        first, _ = self.segment_of(pose_id)
        lines = range(bisect.bisect_left(index.pose_of, first), bisect.bisect_right(index.pose_of, first))
        line = next((line for line in lines if index.views[index.view_of[line]] == view), lines[0])
        return int(index.column(column)[line]) if column in index.columns else -1

    def needs_request(self, member: int) -> bool:
        """No member is a range of the tar. `prefetch` fetches what they are made from."""
        return False

    def prefetch(self, member: int) -> None:
        origin, frame = self.frame_index.origin_of(member)
        kept, cache = self._memory.kept, self.store.cache
        if not self.by_range or origin.column == NAME_COLUMN:
            return
        if origin.video is None:
            if (self, origin.member) not in kept.files:
                pool().submit(self._file, origin)
            return
        group = _group_of(origin.video, frame)
        key = self._range_key(origin, group)
        if key not in kept.ranges and not (cache and cache.has(key)):
            pool().submit(self._group, origin, group)

    def _read_unopened(self, member: int) -> bytes:
        origin, frame = self.frame_index.origin_of(member)
        if origin.column == NAME_COLUMN:
            return _frame_name(origin.segment, frame)
        if origin.video:
            return pixels.as_png(VideoFrame(self, origin, frame).whole())
        whole = self._file(origin)
        if isinstance(whole, bytes):
            return whole
        if isinstance(whole, dict):
            return npz.dumps({key: array[frame, ...] for key, array in whole.items()})
        return json.dumps(whole[frame]).encode() if isinstance(whole, list) else npy.dumps(whole[frame, ...])

    def value(self, member: int) -> Any:
        """Return a `VideoFrame` or a dict of numeric arrays without making a file of it, or else None."""
        origin, frame = self.frame_index.origin_of(member)
        if origin.video:
            return VideoFrame(self, origin, frame)
        whole = self._file(origin) if origin.column in origin.segment.per_frame else None
        if isinstance(whole, dict) and all(map(_is_plain, whole.values())):
            return {key: array[frame, ...].copy() for key, array in whole.items()}
        return None

    def _file(self, origin: Origin) -> Any:
        """Return the bytes of a constant file, or the value of one that has an item for each frame."""
        size = self.stored.index.sizes[origin.member]
        return self._memory.kept.files.get((self, origin.member), size, functools.partial(self._load_file, origin))

    def _load_file(self, origin: Origin) -> Any:
        data = self._small_member(origin.member)
        if not origin.is_per_frame:
            return data
        index = self.stored.index
        try:
            whole = codec_for(index.extensions[index.extension_of[origin.member]]).decode(data)
            lengths = {len(item) for item in (whole.values() if isinstance(whole, dict) else [whole])}
            if lengths - {origin.segment.frames}:
                raise DecodeError(f"it does not have an item for each of its {origin.segment.frames} frames")
        except (DecodeError, TypeError) as error:
            raise self.stored.undecodable(origin.member, DecodeError(str(error))) from None
        return whole

    def _small_member(self, member: int) -> bytes:
        """All workers need the labels of a segment again and again, so they share one download on the disk."""
        stored, scratch = self.stored, self.store.scratch
        if scratch is None or not stored.needs_request(member):
            return stored.read(member)
        key = stored.content_key(member)
        data = scratch.get(key)
        if data is not None:
            return stored.checked(member, bytes(data))
        fetched = stored.read(member)
        if stored.needs_request(member) and self._memory.admits_to_disk(len(fetched)):
            scratch.put(key, fetched)
        return fetched

    def _table(self, origin: Origin) -> tuple[PacketTable, list[int]]:
        def load() -> tuple[PacketTable, list[int]]:
            table = PacketTable.loads(self._small_member(origin.packet_table))
            return table, table.offsets()

        return self._memory.kept.tables.get((self, origin.packet_table), 200 * origin.segment.frames, load)

    def _range_key(self, origin: Origin, group: int) -> str:
        return f"{self.stored.content_key(origin.member)} group {group}"

    def _group(self, origin: Origin, number: int) -> GroupSource:
        table, offsets = self._table(origin)
        group = table.groups[number]
        start, last = offsets[group.first_packet], group.end_packet - 1
        size = offsets[last] + table.sizes[last] - start
        key = self._range_key(origin, number)
        end = table.groups[number + 1].first_frame if number + 1 < len(table.groups) else origin.segment.frames
        frames = range(group.first_frame, end)
        load = functools.partial(self._range, origin, frames, start, size, group.checksum, key)
        data = memoryview(self._memory.kept.ranges.get(key, size, load) if self.by_range else load())
        packets = []
        for packet in range(group.first_packet, group.end_packet):
            frame, offset = table.frames[packet], offsets[packet] - start
            packets.append((frame if frame in frames else NO_FRAME, data[offset : offset + table.sizes[packet]]))
        return GroupSource(table, frames, packets)

    def _range(self, origin: Origin, frames: range, start: int, size: int, wanted: int, key: str) -> bytes:
        stored, cache = self.stored, self.store.cache if self.by_range else None
        cached = cache.get(key) if cache else None
        if cached is not None:
            return bytes(cached)
        offset = stored.index.offsets[origin.member] + start
        data = stored.read_range(offset, size) if self.by_range else stored.local().read(offset, size)
        if checksum(data) != wanted:
            first, last = origin.segment.span[frames[0]], origin.segment.span[frames[-1]]
            name = stored.index.names()[origin.member]
            raise stored.damaged(f"{name} is damaged in the frames {first} to {last} of {origin.segment.take}")
        if cache and not cache.is_full:
            cache.put(key, data)
        return data

    def decoded(self, origin: Origin, frame: int) -> tuple[Any, int]:
        """Return PyAV's frame, and its quarter turns."""
        assert origin.video is not None
        group = _group_of(origin.video, frame)
        load = functools.partial(self._group, origin, group)
        try:
            return self._memory.kept.decoders.frame((self, origin.member, group), frame, self.look_back, load)
        except DecodeError as error:
            where = f"{self.label}: frame {origin.segment.span[frame]} of {self.stored.index.names()[origin.member]}"
            raise DecodeError(f"{where} cannot be decoded: {error}. Try another release of PyAV.") from None


def _group_of(video: StoredVideo, frame: int) -> int:
    return bisect.bisect_right(video.group_starts, frame) - 1


def _groups_of(videos: list[StoredVideo], segment: Segment) -> Groups:
    if not videos:
        return Groups.of_images(segment.frames)
    starts, frames = np.array(videos[0].group_starts, np.int32), np.arange(segment.frames, dtype=np.int32)
    group = np.searchsorted(starts, frames, "right") - 1
    sizes = [math.prod(video.shape[:2]) for video in videos]
    block = decoders.block_length(max(sizes))
    # Blocks count from a group's start, so videos whose keyframes or blocks differ can only be read in order together.
    if len(set(sizes)) > 1 or any(video.group_starts != videos[0].group_starts for video in videos):
        block = 1
    return Groups(group, frames - starts[group], np.full_like(frames, sum(sizes)), np.full_like(frames, block))


class VideoFrame(TiledImage):
    """It is decoded when its pixels are asked for, and only the part that a crop samples is converted to RGB."""

    def __init__(self, shard: FrameShard, origin: Origin, frame: int) -> None:
        assert origin.video is not None
        self._shard, self._origin, self._frame = shard, origin, frame
        self.dtype, self.shape = np.dtype(origin.video.dtype), tuple(origin.video.shape)

    def whole(self) -> np.ndarray:
        return pixels.convert(*self._shard.decoded(self._origin, self._frame))

    def part(self, footprint: Footprint) -> np.ndarray:
        height, width = self.shape[:2]
        levels, region = footprint.level, footprint.region
        left, top, right, bottom = (edge << levels for edge in region)
        box = left, top, min(right, width), min(bottom, height)
        result = images.scratch(shape_at_level(self.shape, levels), self.dtype)
        out = result[region.top : region.bottom, region.left : region.right]
        frame, turns = self._shard.decoded(self._origin, self._frame)
        if levels:
            out[...] = images.at_level(pixels.convert(frame, turns, box), levels)
        else:
            pixels.convert(frame, turns, box, out)
        return result


def as_read(shard: Shard, memory: FrameMemory | None = None) -> Shard:
    """Return the shard whose rows readers get. A tar with no entry must have been scanned."""
    has_listed_takes = shard.entry and shard.entry.frames
    has_scanned_takes = not shard.entry and shard.has_index and shard.index.segments
    return FrameShard(shard, memory or FrameMemory()) if has_listed_takes or has_scanned_takes else shard


def _is_plain(array: np.ndarray) -> bool:
    """Return True if a frame's slice of this array is what its own file would decode to. A single text is not."""
    return array.dtype.kind in "biuf" or (array.dtype.kind == "U" and array.ndim > 1)
