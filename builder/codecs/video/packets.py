"""The packet table of a stored video, and decoding from a keyframe with nothing but that table."""

import itertools
import json
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ... import limits
from ...errors import DecodeError
from .pixels import libraries

NO_FRAME = -1  # The number of a packet that is decoded only for the sake of others.


class Setup(NamedTuple):
    """All that a decoder needs besides the packets."""

    codec: str
    extradata: str  # In hexadecimal.
    width: int
    height: int
    pixel_format: str
    tag: str  # Decoders mimic the bugs of the encoder that this names, such as XVID.
    bits_per_sample: int
    x264_build: int | None  # They also mimic those of an old x264, which names itself only in a file's first packet.

    @classmethod
    def of(cls, stream: Any, x264_build: int | None) -> "Setup":
        source = stream.codec_context
        tag = source.codec_tag if source.codec_tag.isascii() and source.codec_tag.strip("\0") else ""
        extradata = (source.extradata or b"").hex()
        bits = source.bits_per_coded_sample
        return cls(source.name, extradata, source.width, source.height, source.pix_fmt or "", tag, bits, x264_build)

    def decoder(self) -> Any:
        av, _ = libraries()
        try:
            decoder = av.CodecContext.create(self.codec, "r")
        except ValueError:
            raise DecodeError(f"this PyAV has no decoder {self.codec!r}") from None
        decoder.thread_count = 1  # A decoder with threads hangs after a fork.
        decoder.extradata = bytes.fromhex(self.extradata) or None
        decoder.width, decoder.height = self.width, self.height
        decoder.bits_per_coded_sample = self.bits_per_sample
        if self.pixel_format:
            decoder.pix_fmt = self.pixel_format
        if self.tag:
            decoder.codec_tag = self.tag
        if self.x264_build is not None:
            decoder.options = {"x264_build": str(self.x264_build)}
        return decoder


class Decoding:
    """One pass of a decoder over the packets of a group. Each packet comes with the number of its frame.

    The number goes through the decoder as the packet's time, so the decoder itself tells which frame is which.
    """

    def __init__(self, decoder: Any, packets: Iterable[tuple[int, bytes | memoryview]]) -> None:
        self.decoder = decoder
        self.is_done = False
        self._packets = iter(packets)
        self._can_skip = decoder.name != "libdav1d"  # That one looks at `skip_frame` only when it opens.

    def advance(self, first_wanted: int = NO_FRAME) -> list[Any]:
        """Decode one more packet, and return the frames that come out. Before `first_wanted`, only references do."""
        av, _ = libraries()
        number, data = next(self._packets, (NO_FRAME, None))
        packet = None
        if data is None:
            self.is_done = True
        else:
            packet = av.Packet(len(data))  # Decoders read past the end, and this has the padding for that.
            packet.update(data)
            packet.pts = number
            self.decoder.skip_frame = "NONREF" if self._can_skip and number < first_wanted else "DEFAULT"
        try:
            return [frame for frame in self.decoder.decode(packet) if frame.pts not in (None, NO_FRAME)]
        except av.FFmpegError as error:
            if isinstance(error, MemoryError):
                raise
            if number == NO_FRAME and packet:
                return []  # In an open group, the first packets refer to frames that came before it.
            raise DecodeError(f"FFmpeg says: {error.strerror}") from None


class Group(NamedTuple):
    """Frames that a new decoder gives from one range of packets."""

    first_frame: int
    first_packet: int
    end_packet: int
    checksum: int  # Of that range of the file.


@dataclass(frozen=True)
class PacketTable:
    """docs/format.md describes its file. Packets are in the order of decoding, and frames count from 0."""

    video_checksum: int
    setup: Setup
    colour_space: int
    colour_range: int
    quarter_turns: int
    dtype: str
    shape: Sequence[int]
    sizes: Sequence[int]  # Of each packet.
    gaps: Sequence[int]  # For each packet, the bytes between it and the one before.
    frames: Sequence[int]  # For each packet, its frame or `NO_FRAME`.
    frame_checksums: Sequence[int]
    groups: Sequence[Group]

    def offsets(self) -> list[int]:
        ends = itertools.accumulate(gap + size for gap, size in zip(self.gaps, self.sizes, strict=True))
        return [end - size for end, size in zip(ends, self.sizes, strict=True)]

    def dumps(self) -> bytes:
        return zlib.compress(json.dumps(vars(self), separators=(",", ":")).encode())

    @classmethod
    def loads(cls, data: bytes) -> "PacketTable":
        try:
            values = json.loads(zlib.decompressobj().decompress(data, limits.INFLATED_BYTES))
            values |= {"setup": Setup(*values["setup"]), "groups": [Group(*group) for group in values["groups"]]}
            table = cls(**values)
            if not len(table.offsets()) == len(table.frames) >= max(group.end_packet for group in table.groups):
                raise ValueError("its lists differ in length")
            return table
        except (zlib.error, ValueError, TypeError, KeyError, RecursionError) as error:
            raise DecodeError(f"it is no packet table ({error})") from None
