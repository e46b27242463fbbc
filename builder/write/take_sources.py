"""A take as `ShardWriter.add_take` gets it, and the segments that it is cut into."""

import bisect
import contextlib
import itertools
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..codecs.video import cutting, files
from ..codecs.video.scanning import Scan
from ..errors import UsageError, abbreviate, at_least
from ..format import layouts, takes
from ..format.takes import Segment
from ..storage.local import PathLike
from ..storage.workers import cores
from . import pose_files
from .poses import NAME, NO_ID, ListedFiles, Pose

MOST_SEGMENT_FRAMES = 1000
_MOST_VIDEO_BYTES = 128 << 20  # Of a segment's videos together, which are in memory while it is written.
_MOST_ARRAY_BYTES = 8 << 20  # Of its arrays together. A reader keeps those of many segments.


@dataclass(frozen=True)
class Take:
    """The arguments of `add_take`. Making one checks all that needs no video."""

    name: str
    videos: Mapping[str, PathLike]
    per_frame: Mapping[str, Any]
    constant: Mapping[str, Any]
    offsets: Mapping[str, int] | None = None
    frames: int | None = None
    reencode: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip() or not self.name.isprintable():
            raise UsageError(f"{self.name!r} cannot name a take. Use a text such as 'walk'.")
        for argument in ("videos", "per_frame", "constant"):
            if not isinstance(getattr(self, argument), Mapping):
                raise UsageError(f"{argument} takes a dict from names such as rgb/cam0 to their content.")
        for name, path in self.videos.items():
            if not isinstance(name, str) or "/" not in name or not isinstance(path, (str, os.PathLike)):
                raise UsageError(f"videos maps a column and a view, as in 'rgb/cam0', to a path, and has {name!r}.")
        for name, offset in (self.offsets or {}).items():
            if name not in self.videos and name not in self.per_frame:
                raise UsageError(f"offsets names {name!r}. The take has {abbreviate([*self.videos, *self.per_frame])}.")
            at_least(f"The offset of {name}", offset, 0)
        for argument in ("frames", "reencode"):
            if getattr(self, argument) not in (None, True):
                at_least(argument, getattr(self, argument), 1)
        constant = {self.column_of(name) for name in self.constant}
        if both := constant & set(self.per_frame_columns):
            raise UsageError(f"The column {min(both)} is both constant and per frame. Give one another name.")
        if ours := {*constant, *self.per_frame_columns} & {NAME.column, *takes.companions(self.per_frame_columns)}:
            raise UsageError(f"A take needs the column {min(ours)} for itself. Give that file another name.")

    def column_of(self, name: str) -> str:
        folders = {
            str(each).partition("/")[0] for each in (*self.videos, *self.per_frame, *self.constant) if "/" in each
        }
        return layouts.column_of(name, folders)

    @property
    def per_frame_columns(self) -> list[str]:
        return [self.column_of(name) for name in (*self.videos, *self.per_frame)]

    @property
    def file_names(self) -> list[str]:
        """Those of a segment, though its videos may get other extensions."""
        return [*(f"{_stem(name)}.mp4" for name in self.videos), *self.per_frame, *self.constant]


class OpenEnded(dict[str, np.ndarray]):
    """Arrays whose source does not say how long the take is. Their last item stands for all frames after the others."""

    def extended(self, frames: int) -> dict[str, np.ndarray]:
        last = len(next(iter(self.values()))) - 1
        numbers = np.arange(max(frames, last)).clip(max=last)
        return {key: array[numbers] for key, array in self.items()}


def _stem(video: str) -> str:
    return os.path.splitext(video)[0] if layouts.extension(video) in files.EXTENSIONS else video


def _items(name: str, value: Any) -> Any:
    """Return a file's value in a form that can be sliced: an array, a dict of arrays, or a list."""
    extension = layouts.extension(name)
    try:
        if extension == "json" and isinstance(value, (list, tuple)):
            return list(value)
        if extension == "npy":
            return _array(value)
        if extension == "npz" and isinstance(value, Mapping) and value:
            return {key: _array(item) for key, item in value.items()}
    except ValueError:
        pass
    raise UsageError(
        f"{name} needs an item for each frame: as .npz a dict of arrays, as .npy an array, each with a leading axis of "
        "frames, or as .json a list. Pad arrays whose shapes differ between frames."
    )


def _array(value: Any) -> np.ndarray:
    array = np.asarray(value)
    if not array.ndim or array.dtype.hasobject:
        raise ValueError("it has no axis of frames")
    return array


def _lengths(name: str, items: Any) -> dict[str, int]:
    """Return the length of each array, by a name for messages."""
    if isinstance(items, dict):
        return {f"{key} in {name}": len(array) for key, array in items.items()}
    return {name: len(items)}


def _sliced(items: Any, span: range) -> Any:
    if isinstance(items, dict):
        return {key: array[span.start : span.stop] for key, array in items.items()}
    return items[span.start : span.stop]


class ScannedTake:
    """A take whose videos have been decoded and proved. `folder` holds those that are encoded again."""

    def __init__(self, take: Take, folder: str) -> None:
        self._take = take
        self._offsets = dict(take.offsets or {})
        self._items = {name: _items(name, value) for name, value in take.per_frame.items()}
        self._constant = {
            name: pose_files.encode(f"{take.name}/{name}", value) for name, value in take.constant.items()
        }
        paths = [os.path.expanduser(path) for path in take.videos.values()]
        self._scans = dict(zip(take.videos, _scanned(paths, take.reencode, folder), strict=True))
        longest = max((len(scan) - self._offsets.get(name, 0) for name, scan in self._scans.items()), default=0)
        for name, value in take.per_frame.items():
            if isinstance(value, OpenEnded):
                self._items[name] = value.extended(longest)

    def length(self, stored: int | None) -> int:
        """Return the number of frames. `stored` is that of the take which this one updates."""
        take = self._take
        lengths = {} if stored is None else {"the stored take": stored}
        for name, scan in self._scans.items():
            lengths[name] = len(scan) - self._offsets.get(name, 0)
        for name, items in self._items.items():
            lengths |= {key: length - self._offsets.get(name, 0) for key, length in _lengths(name, items).items()}
        if not lengths:
            raise UsageError(f"The take {take.name} needs a video, or a file with an item for each frame.")
        listed = abbreviate([f"{name} has {length:,}" for name, length in lengths.items()], 12)
        if take.frames is None and take.offsets is None and len(set(lengths.values())) > 1:
            raise UsageError(
                f"The parts of {take.name} differ in their number of frames: {listed}. A dropped frame would put all "
                "later ones out of step, so say how they line up: offsets={name: its frame at which the take starts}. "
                "If all start together, pass offsets={}. The take then ends with the shortest. To import-capture, "
                "these are --offsets CAMERA=FRAME and --shortest."
            )
        frames = stored or int(take.frames or 0) or min(lengths.values())
        if min(lengths.values()) < max(frames, 1) or take.frames not in (None, frames):
            remedy = " An update keeps its length. To change that, pass replace=True (--replace)." if stored else ""
            wanted = take.frames or max(frames, 1)
            raise UsageError(f"The take {take.name} is to have {wanted:,} frames, and {listed}.{remedy}")
        return frames

    def spans(self, frames: int, longest: int) -> list[range]:
        """Cut the take at keyframes where that can be, since a segment repeats the frames since the last one."""
        video_bytes = sum(sum(scan.sizes) / len(scan) for scan in self._scans.values())
        arrays = [array for items in self._items.values() for array in _arrays_in(items)]
        array_bytes = sum(array.nbytes / len(array) for array in arrays)
        target = max(1, int(min(longest, _MOST_VIDEO_BYTES / (video_bytes + 1), _MOST_ARRAY_BYTES / (array_bytes + 1))))
        starts = [[frame - self._offsets.get(name, 0) for frame in scan.starts] for name, scan in self._scans.items()]
        candidates = sorted(set(itertools.chain(*starts))) if starts else range(frames)
        edges = [0]
        while (cut := _next_cut(edges[-1], target, frames, candidates, starts)) < frames:
            edges.append(cut)
        return [range(first, end) for first, end in itertools.pairwise([*edges, frames])]

    def segments(self, spans: Sequence[range]) -> Iterator[Pose]:
        take = self._take
        with contextlib.ExitStack() as stack:
            clips = {}
            for name, scan in self._scans.items():
                own_spans = [self._in_source(name, span) for span in spans]
                clips[name] = stack.enter_context(contextlib.closing(cutting.clips(scan, own_spans)))
            for span in spans:
                segment = Segment(take.name, span.start, len(span), ()).with_columns(take.per_frame_columns)
                contents = {takes.FILE: segment.dumps(), **self._constant}
                for name, items in self._items.items():
                    contents[name] = pose_files.encode(
                        f"{take.name}/{name}", _sliced(items, self._in_source(name, span))
                    )
                for name, of_video in clips.items():
                    clip, (column, _, view) = next(of_video), _stem(name).partition("/")
                    contents[f"{column}/{view}.{clip.extension}"] = pose_files.encode(name, clip.data)
                    contents[f"{takes.table_column(column)}/{view}.{takes.TABLE_EXTENSION}"] = clip.table.dumps()
                yield Pose(NO_ID, tuple(contents), ListedFiles(list(contents.values())), segment.name)

    def _in_source(self, name: str, span: range) -> range:
        offset = self._offsets.get(name, 0)
        return range(span.start + offset, span.stop + offset)


def _arrays_in(items: Any) -> list[np.ndarray]:
    values = items.values() if isinstance(items, dict) else [items]
    return [value for value in values if isinstance(value, np.ndarray)]


def _next_cut(first: int, target: int, frames: int, candidates: Sequence[int], starts: list[list[int]]) -> int:
    """Return where the segment that begins at `first` ends. `starts` has the keyframes of each video."""
    if frames - first <= 1.5 * target:
        return frames

    def repeated(cut: int) -> list[int]:
        return [cut - own[bisect.bisect_right(own, cut) - 1] for own in starts]

    best = None
    for position in range(bisect.bisect_left(candidates, first + max(1, 3 * target // 4)), len(candidates)):
        cut = candidates[position]
        if cut >= frames or (best and cut > first + 1.5 * target):
            break
        # Where keyframes are rare, a longer segment is better than one that repeats most of the last.
        if max(repeated(cut), default=0) <= (cut - first) / 2:
            ranked = sum(repeated(cut)), abs(cut - first - target), cut
            best = min(best or ranked, ranked)
    return best[-1] if best else frames


def _scanned(paths: list[str], reencode: int | None, folder: str) -> list[Scan]:
    """Decoders let go of the GIL, so threads serve the cameras side by side."""
    stop = threading.Event()

    def scan(number: int) -> Scan:
        if reencode is None:
            return Scan(paths[number], stop)
        copy = os.path.join(folder, f"{number}.mp4")
        cutting.encode_again(paths[number], copy, 8 if reencode is True else reencode, stop)
        return Scan(copy, stop)

    with ThreadPoolExecutor(cores()) as threads:
        try:
            return list(threads.map(scan, range(len(paths))))
        finally:
            stop.set()
