"""Decoders that stay where they are, so that reading on in a group does not begin at its keyframe again."""

import collections
import math
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...errors import DecodeError, warn
from . import pixels
from .packets import NO_FRAME, Decoding, PacketTable, Setup

_BLOCK_BYTES = 5 << 20
_FRAMES_IN_A_DECODER = 7  # About as many as H.264 holds for references and for reordering.
_LANE_BYTES = 768 << 20
_MOST_BYTES = 2 * _LANE_BYTES
_MOST_LANES = 32
_FEWEST_CURSORS = 2
_MOST_CURSORS = 1024
_SLOW_DECAY = 1 / 64  # For each cursor that is let go after it has been of use.
_IDLE_DECODERS = 2
_SECONDS_BEFORE_WARNING = 30


def _frame_bytes(pixel_count: int) -> int:
    return pixel_count * 3 // 2


def block_length(pixel_count: int) -> int:
    """Return how many frames of a group can be read in any order at no cost. Blocks count from the group's start."""
    return max(1, _BLOCK_BYTES // _frame_bytes(pixel_count))


def lane_count(pixel_count: int) -> int:
    """Return how many groups a process can read side by side, if a row has so many pixels."""
    return max(1, min(_MOST_LANES, _LANE_BYTES // (_FRAMES_IN_A_DECODER * _frame_bytes(pixel_count))))


class GroupSource(NamedTuple):
    table: PacketTable
    frames: range
    packets: list[tuple[int, memoryview]]


@dataclass
class _Cursor:
    table: PacketTable
    frames: range
    decoding: Decoding | None  # None once it has given all frames.
    floor: int = 0  # Frames before this one are let go.
    reached: int = NO_FRAME  # The last frame that the decoder has given.
    reads: int = 0
    kept: dict[int, Any] = field(default_factory=dict)

    @property
    def block(self) -> int:
        return block_length(math.prod(self.table.shape[:2]))

    @property
    def ahead(self) -> range:
        """The frames that somebody who reads on in this group would ask for next."""
        return range(self.floor, self.reached + self.block + len(self.frames) // 4 + 1)

    @property
    def weight(self) -> int:
        frames = len(self.kept) + (_FRAMES_IN_A_DECODER if self.decoding else 0)
        return frames * _frame_bytes(math.prod(self.table.shape[:2]))


class Decoders:
    """It keeps as many cursors as the order of reading makes use of: two for random frames, and more for lanes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._cursors: collections.OrderedDict[Hashable, _Cursor] = collections.OrderedDict()
        self._dropped: collections.OrderedDict[Hashable, range] = collections.OrderedDict()  # What each had `ahead`.
        self._weight = 0
        self._wanted: float = _FEWEST_CURSORS
        self._idle: collections.deque[tuple[Setup, Any]] = collections.deque(maxlen=_IDLE_DECODERS)
        self._seconds_of_seeks = 0.0

    def frame(self, key: Hashable, number: int, look_back: int, load: Callable[[], GroupSource]) -> tuple[Any, int]:
        """Return a checked frame of the group `key`, and its quarter turns. The `look_back` before it may come next."""
        with self._lock:
            wanted_before = self._wanted
            cursor = self._take(key, number)
            was_missed = self._wanted > wanted_before
        start = time.monotonic()
        is_seek = cursor is None
        if cursor is None:
            cursor = self._open(load())
            cursor.reads = 1 if was_missed else 0
        try:
            frame = self._read(cursor, number, look_back, skips=True)
        except DecodeError:
            frame = None
        if frame is None:  # A used decoder, or one that skips frames, was not proved when the video was packed.
            cursor = self._open(load(), reuse=False)
            frame = self._read(cursor, number, look_back, skips=False)
        if frame is None:
            raise DecodeError("its planes are not those that it had when it was packed, though its bytes are")
        with self._lock:
            self._put(key, cursor)
        if is_seek and number - cursor.frames.start > 2 * cursor.block:
            self._note_seek(time.monotonic() - start)
        frame.colorspace, frame.color_range = cursor.table.colour_space, cursor.table.colour_range
        return frame, cursor.table.quarter_turns

    def _take(self, key: Hashable, number: int) -> _Cursor | None:
        """Return the cursor that can give this frame, and learn from its absence how many to keep."""
        cursor = self._cursors.pop(key, None)
        ahead = self._dropped.pop(key, range(0))
        if cursor:
            self._weight -= cursor.weight
            if number in cursor.kept or (cursor.decoding and number > cursor.reached):
                return cursor
            ahead = cursor.ahead
            self._rest(cursor)
        if number in ahead:
            self._want(1)
        return None

    def _want(self, more: float) -> None:
        self._wanted = min(max(self._wanted + more, _FEWEST_CURSORS), _MOST_CURSORS)

    def _put(self, key: Hashable, cursor: _Cursor) -> None:
        other = self._cursors.pop(key, None)  # Another thread may have been in the same group.
        self._weight += cursor.weight - (other.weight if other else 0)
        self._cursors[key] = cursor
        fewer = 0.0
        while len(self._cursors) > 1 and (len(self._cursors) > self._wanted or self._weight > _MOST_BYTES):
            old_key, old = self._cursors.popitem(last=False)
            self._weight -= old.weight
            self._dropped[old_key] = old.ahead
            self._rest(old)
            fewer = 1 if old.reads == 1 else _SLOW_DECAY
        self._want(-fewer)
        while len(self._dropped) > _MOST_CURSORS // 2:
            self._dropped.popitem(last=False)

    def _rest(self, cursor: _Cursor) -> None:
        if cursor.decoding:
            self._idle.append((cursor.table.setup, cursor.decoding.decoder))
            cursor.decoding = None

    def _open(self, source: GroupSource, reuse: bool = True) -> _Cursor:
        setup = source.table.setup
        with self._lock:
            idle = next((each for each in self._idle if reuse and each[0] == setup), None)
            if idle:
                self._idle.remove(idle)
        decoder = idle[1] if idle else setup.decoder()
        decoder.flush_buffers()
        return _Cursor(source.table, source.frames, Decoding(decoder, source.packets))

    def _read(self, cursor: _Cursor, number: int, look_back: int, skips: bool) -> Any:
        """Return None if the frame does not come, or does not have its checksum."""
        cursor.floor = max(cursor.floor, number - (number - cursor.frames.start) % cursor.block - look_back)
        cursor.reads += 1
        # Where frames are read at random, those beside the wanted one are no use.
        first_wanted = cursor.floor if self._wanted > _FEWEST_CURSORS or cursor.reached != NO_FRAME else number
        cursor.kept = {kept: frame for kept, frame in cursor.kept.items() if kept >= cursor.floor}
        while cursor.decoding and cursor.reached < number:
            for frame in cursor.decoding.advance(first_wanted if skips else NO_FRAME):
                cursor.reached = max(cursor.reached, frame.pts)
                if frame.pts >= cursor.floor:
                    cursor.kept[frame.pts] = frame
            if cursor.decoding.is_done:
                with self._lock:
                    self._rest(cursor)
        frame = cursor.kept.get(number)
        return frame if frame and pixels.checksum(frame) == cursor.table.frame_checksums[number] else None

    def _note_seek(self, seconds: float) -> None:
        before, self._seconds_of_seeks = self._seconds_of_seeks, self._seconds_of_seeks + seconds
        if before < _SECONDS_BEFORE_WARNING <= self._seconds_of_seeks and self._wanted == _FEWEST_CURSORS:
            warn(
                "Frames of videos are read in a random order, so each is decoded from its keyframe, which is many "
                "times slower. ps.Loader and ps.Sampler shuffle in an order that decodes each frame once."
            )
