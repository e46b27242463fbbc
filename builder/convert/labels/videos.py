"""The labelled frames of videos as PNG files. They are decoded by sleap-io, in the worker that writes their shard."""

import copy
import functools
import threading
from typing import Any

from ...codecs.registry import codec_for
from ...errors import DecodeError, raise_if_about_setup
from ..values import BadValue

_open = threading.local()  # Each thread keeps the video that it last read, since frames come video by video.


class VideoFile:
    """A `sleap_io.Video` whose file is known to be here. This object holds nothing open, so it can go to a worker."""

    def __init__(self, video: Any, path: str) -> None:
        self.path = path
        self._video = video
        recorded = dict(video.backend_metadata)
        video.replace_filename(path, open=False)
        video.backend_metadata = recorded | {"filename": path}
        self._is_grey = bool(recorded.get("grayscale"))
        self._token = object()
        try:
            opened = self._opened()
            self.frames, height, width, _ = opened.shape
            self._embedded = set(getattr(opened.backend, "frame_map", None) or ())
            opened.close()
        except Exception as error:  # Its backends raise many kinds.
            raise_if_about_setup(error)
            raise BadValue(f"{path} cannot be opened as a video ({error})") from None
        self.size = width, height

    def _opened(self) -> Any:
        video = copy.copy(self._video)
        video.backend, video.backend_metadata = None, dict(video.backend_metadata)
        # sleap-io would keep only one channel of a video that it takes for grey.
        video.open(grayscale=False)
        return video

    def reader(self, number: int) -> "functools.partial[bytes]":
        """A function that gives the PNG of a frame."""
        if not (number in self._embedded if self._embedded else 0 <= number < self.frames):
            raise BadValue(f"{self.path} has no frame {number}")
        return functools.partial(self._png, number)

    def _png(self, number: int) -> bytes:
        try:
            if getattr(_open, "token", None) is not self._token:
                _open.video, _open.token = self._opened(), self._token
            pixels = _open.video[number]
        except Exception as error:
            raise_if_about_setup(error)
            raise DecodeError(f"Frame {number} of {self.path} cannot be decoded ({error}).") from None
        if pixels.shape[2] == 1 or (self._is_grey and (pixels == pixels[..., :1]).all()):
            pixels = pixels[..., 0]
        return codec_for("png").encode(f"Frame {number} of {self.path}", pixels)


def close_videos() -> None:
    """A forked worker must not inherit an open video."""
    vars(_open).clear()
