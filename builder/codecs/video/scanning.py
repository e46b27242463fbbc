"""Decoding a source video once: which packet is which frame, and from which keyframes a new decoder gets them right."""

import array
import itertools
import re
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import CancelledError
from typing import Any

from ...errors import DecodeError
from . import files, pixels
from .packets import NO_FRAME, Decoding, Setup

MOST_GROUP_BYTES = 256 << 20
NO_TIME = -(1 << 63)
ENCODE_AGAIN = "Pass reencode=8 (--reencode 8), which is lossy."
_X264 = re.compile(rb"x264 - core (\d+)")


def gives_frames(setup: Setup, packets: Iterable[tuple[int, bytes | memoryview]], checksums: dict[int, int]) -> bool:
    """Return True if a new decoder makes the frames with these numbers and checksums of the packets."""
    decoding = Decoding(setup.decoder(), packets)
    found: dict[int, int] = {}
    try:
        while not decoding.is_done:
            found |= {frame.pts: pixels.checksum(frame) for frame in decoding.advance()}
    except DecodeError:
        return False
    return found == checksums


def numbered(packets_of_frames: Sequence[int], first_frame: int, first_packet: int) -> list[int]:
    """Return the frame of each packet, from `first_packet` to the last one that these frames need."""
    numbers = [NO_FRAME] * (max(packets_of_frames) + 1 - first_packet)
    for frame, packet in enumerate(packets_of_frames, first_frame):
        if packet >= first_packet:
            numbers[packet - first_packet] = frame
    return numbers


class Scan:
    """It holds a few numbers for each frame, and while it runs the packets of one group."""

    def __init__(self, path: str, stop: threading.Event) -> None:
        """`stop` ends it early, in a thread whose result nobody wants any more."""
        self.path = path
        self.sizes = array.array("q")  # Of each packet.
        self.times = array.array("q")
        self.packet_of = array.array("q")  # For each frame.
        self.checksums = array.array("Q")
        self.starts: dict[int, int] = {}  # From the first frame of each proved group to its first packet.
        self.proved_ends: dict[int, int] = {}  # From the same frame to the end of what was proved from there.
        self.first_packet = b""  # Only if x264 has named itself there.
        self.first_frame: Any = None
        self._keyframes: set[int] = set()
        self._held: dict[int, bytes] = {}
        self._held_bytes = 0
        self._candidate = 0, 0  # The first frame and the first packet of the group that is being decoded.
        with files.opened(path, path) as stream:
            self._read(stream, stop)
        if not self.packet_of:
            raise DecodeError(f"{path} has no frame that can be decoded. Copy it again.")
        self._prove(len(self))
        if len(set(self.packet_of)) < len(self):
            raise self._refusal("does not have one packet for each frame", ENCODE_AGAIN)
        if 0 not in self.starts:
            raise self._refusal("gives other frames once its packets are copied", ENCODE_AGAIN)

    def __len__(self) -> int:
        return len(self.packet_of)

    def _refusal(self, what: str, remedy: str) -> DecodeError:
        return DecodeError(f"{self.path} {what}. {remedy}")

    def _read(self, stream: Any, stop: threading.Event) -> None:
        for packet in stream.container.demux(stream):
            if stop.is_set():
                raise CancelledError
            if packet.size:
                self._note_packet(stream, packet)
            elif packet.pts is not None or packet.dts is not None:
                continue  # AVI marks a dropped frame so. Only the last empty packet may drain the decoder.
            for frame in packet.decode():
                self._note_frame(frame)

    def _note_packet(self, stream: Any, packet: Any) -> None:
        number, data = len(self.sizes), bytes(packet)
        if packet.is_corrupt:
            raise self._refusal(f"is cut or damaged near frame {len(self)}", files.KEEP_WHAT_READS)
        if not number:
            version = _X264.search(data) if stream.codec_context.name == "h264" else None
            self.setup = Setup.of(stream, int(version[1]) if version else None)
            self.first_packet = data if version else b""
        self.sizes.append(len(data))
        self.times.append(NO_TIME if packet.pts is None else packet.pts)
        if packet.is_keyframe:
            self._keyframes.add(number)
        self._held[number] = data
        self._held_bytes += len(data)
        if self._held_bytes > MOST_GROUP_BYTES:
            raise self._refusal(f"has no keyframe for {MOST_GROUP_BYTES >> 20} MB", ENCODE_AGAIN)
        packet.pts = number

    def _note_frame(self, frame: Any) -> None:
        number = len(self)
        files.check_frame(self.path, frame, number, self.first_frame if number else frame)
        if frame.pts is None or not 0 <= frame.pts < len(self.sizes):
            raise self._refusal("does not have one packet for each frame", ENCODE_AGAIN)
        if not number:
            if frame.format.has_palette:
                raise self._refusal("has a palette, which its packets do not hold", ENCODE_AGAIN)
            self.first_frame = frame
            self._candidate = 0, max((packet for packet in self._keyframes if packet <= frame.pts), default=0)
        elif frame.pts in self._keyframes and frame.pts > self._candidate[1]:
            self._prove(number)
            self._candidate = number, frame.pts
            for packet in list(itertools.takewhile(lambda held: held < frame.pts, self._held)):
                self._held_bytes -= len(self._held.pop(packet))
                self._keyframes.discard(packet)
        self.packet_of.append(frame.pts)
        self.checksums.append(pixels.checksum(frame))

    def _prove(self, end: int) -> None:
        """A keyframe's flag is not to be trusted. One that fails here becomes part of the group before it."""
        first, first_packet = self._candidate
        numbers = numbered(self.packet_of[first:end], first, first_packet)
        packets = [(number, self._held[packet]) for packet, number in enumerate(numbers, first_packet)]
        if gives_frames(self.setup, packets, dict(enumerate(self.checksums[first:end], first))):
            self.starts[first], self.proved_ends[first] = first_packet, end
