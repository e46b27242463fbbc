"""The labelled frames of videos as PNG files. They are decoded in the worker that writes their shard."""

import contextlib
import copy
import itertools
import posixpath
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...codecs.registry import codec_for
from ...codecs.video import files, pixels
from ...errors import DecodeError, SetupError, ShardError, raise_if_about_setup
from ...format import layouts
from ..values import BadValue

_open = threading.local()  # Each thread keeps its place in the video that it last read, since frames come in order.
_USUAL_FOLDERS = ("videos", "video")


def sequence_name(path: str, root: str, is_folder: bool = False) -> str:
    """Name a recording by its own path alone: the one in the root, or else its name and that of its folder."""
    path, root = path.replace("\\", "/"), root.replace("\\", "/").rstrip("/") + "/"
    stem = path if is_folder else posixpath.splitext(path)[0]
    is_inside = f"{stem}/".startswith(root)
    parts = [part for part in f"{stem}/".removeprefix(root).split("/") if part not in ("", ".", "..")]
    *folders, name = (parts if is_inside else parts[-2:]) or ["images"]
    return "/".join([*(folder for folder in folders if folder.lower() not in _USUAL_FOLDERS), name])


class VideoFile:
    """A `sleap_io.Video` whose file is known to be here. This object holds nothing open, so it can go to a worker."""

    def __init__(self, video: Any, path: str) -> None:
        self.path = path
        self._video = video
        recorded = dict(video.backend_metadata)
        video.replace_filename(path, open=False)
        video.backend_metadata = recorded | {"filename": path}
        self._is_grey = bool(recorded.get("grayscale"))
        self._is_movie = layouts.extension(path) in files.EXTENSIONS  # The others are arrays, in HDF5 or TIFF.
        self._token = object()
        try:
            self._numbers, (height, width) = self._of_movie() if self._is_movie else self._of_arrays()
        except SetupError:
            raise
        except Exception as error:  # The backends of sleap-io raise many kinds.
            raise_if_about_setup(error)
            raise BadValue(f"{path} cannot be opened as a video ({error})") from None
        self.size = width, height

    def _of_movie(self) -> tuple[range, tuple[int, ...]]:
        if "crop" in self._video.backend_metadata:
            raise DecodeError("it is cropped only in SLEAP. Save the labels as a package, with the images")
        with contextlib.closing(files.frames(self.path)) as frames:
            first = next(frames)
        with files.opened(self.path, self.path) as stream:
            packets = sum(1 for packet in stream.container.demux(stream) if packet.size)
        return range(packets), pixels.describe(first, pixels.quarter_turns(first))[1][:2]

    def _of_arrays(self) -> tuple[range | set[int], tuple[int, ...]]:
        opened = self._opened()
        count, height, width, _ = opened.shape
        embedded = set(getattr(opened.backend, "frame_map", None) or ())
        opened.close()
        return embedded or range(count), (height, width)

    def _opened(self) -> Any:
        video = copy.copy(self._video)
        video.backend, video.backend_metadata = None, dict(video.backend_metadata)
        # sleap-io would keep only one channel of a video that it takes for grey.
        video.open(grayscale=False)
        return video

    def has(self, number: int) -> bool:
        return number in self._numbers

    @property
    def is_sparse(self) -> bool:
        return isinstance(self._numbers, set)

    def png(self, number: int) -> bytes:
        try:
            frame = np.atleast_3d(self._from_movie(number) if self._is_movie else self._from_arrays(number))
        except ShardError:
            raise
        except Exception as error:
            raise_if_about_setup(error)
            raise DecodeError(f"Frame {number} of {self.path} cannot be decoded ({error}).") from None
        if frame.shape[2] == 1 or (self._is_grey and (frame == frame[..., :1]).all()):
            frame = frame[..., 0]
        return codec_for("png").encode(f"Frame {number} of {self.path}", frame)

    def _from_arrays(self, number: int) -> Any:
        if getattr(_open, "token", None) is not self._token:
            _open.video, _open.token = self._opened(), self._token
        return _open.video[number]

    def _from_movie(self, number: int) -> np.ndarray:
        """A seek can give another frame than its number says, so this only ever decodes on from the start."""
        if getattr(_open, "token", None) is not self._token or number < _open.number:
            _open.frames, _open.number, _open.token = files.frames(self.path), -1, self._token
        frames: Iterator[Any] = _open.frames
        if number > _open.number:
            _open.frame, _open.number = next(itertools.islice(frames, number - _open.number - 1, None), None), number
        if _open.frame is None:
            raise DecodeError(f"{self.path} ends before its frame {number}, which is labelled. Is it the right video?")
        return pixels.convert(_open.frame, pixels.quarter_turns(_open.frame))


def close_videos() -> None:
    """A forked worker must not inherit an open video."""
    vars(_open).clear()
