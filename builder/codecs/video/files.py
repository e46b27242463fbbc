"""Opening a video file, and decoding it from its start, which is what defines its frames' numbers."""

import contextlib
from collections.abc import Generator, Iterator
from typing import IO, Any

from ...errors import DecodeError, MissingError, raise_if_about_setup
from .pixels import libraries

EXTENSIONS = ("mp4", "mov", "m4v", "avi", "mkv", "webm", "ts", "mts", "m2ts", "mpg", "mpeg", "h264", "wmv", "flv")
KEEP_WHAT_READS = "Copy it again, or keep what can be read of it: ffmpeg -i IN -crf 16 OUT.mp4"
# FFmpeg goes by content, and its playlist formats would open other files and URLs.
_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpegts,mpeg,h264,hevc,m4v,ivf,asf,flv,ogg,nut,mxf,yuv4mpegpipe,mjpeg"}


@contextlib.contextmanager
def opened(file: str | IO[bytes], name: str, **options: str) -> Iterator[Any]:
    """Give a file's video stream. Its decoder has one thread, since any more would hang after a fork."""
    av, _ = libraries()
    with contextlib.ExitStack() as stack:
        try:
            source = stack.enter_context(open(file, "rb")) if isinstance(file, str) else file
        except OSError as error:
            raise_if_about_setup(error)
            raise MissingError(f"{name} cannot be read: {error.strerror}.") from None
        try:
            container = stack.enter_context(av.open(source, options=_OPTIONS | options, metadata_errors="replace"))
            stream = container.streams.best("video")
            if stream is None or stream.codec_context is None:
                raise DecodeError(f"{name} has no video that FFmpeg can decode.")
            stream.thread_count = 1
            yield stream
        except av.FFmpegError as error:
            raise_if_about_setup(error)
            raise DecodeError(f"{name} is damaged, or is no video ({error.strerror}). {KEEP_WHAT_READS}") from None


def frames(path: str) -> Generator[Any, None, None]:
    with opened(path, path) as stream:
        yield from stream.container.decode(stream)


def check_frame(path: str, frame: Any, number: int, first: Any) -> None:
    """Refuse a frame that the decoder had to patch up, or that is of another kind than the first."""
    if frame.is_corrupt:
        raise DecodeError(f"{path} is damaged at frame {number}. {KEEP_WHAT_READS}")
    if _kind(frame) != _kind(first):
        raise DecodeError(
            f"{path} changes its size or its pixel format at frame {number}, from {_kind(first)} to {_kind(frame)}. "
            "Cut it there, and add each part as a take of its own."
        )


def _kind(frame: Any) -> str:
    return f"{frame.width} x {frame.height} {frame.format.name}"
