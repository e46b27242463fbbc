"""Copying the packets of some frames into a playable file of their own."""

import bisect
import contextlib
import io
import itertools
import threading
from collections.abc import Generator, Sequence
from concurrent.futures import CancelledError
from fractions import Fraction
from typing import Any, NamedTuple

import xxhash

from ...errors import ConflictError, DecodeError
from . import files, pixels, scanning
from .packets import NO_FRAME, Group, PacketTable, Setup
from .scanning import ENCODE_AGAIN, MOST_GROUP_BYTES, NO_TIME, Scan

_FIRST_SOUND_X264 = 151
_H264_SEI = 6
_CONTAINERS = {"mp4": "mp4", "matroska": "mkv", "avi": "avi", "mov": "mov"}
# Without this, x264 gives other bytes from run to run on a CPU with AVX-512, and a rerun would be a conflict.
REPEATABLE = "cpu-independent=1"


class Clip(NamedTuple):
    extension: str
    data: bytes
    table: PacketTable


def _container_for(codec: str, path: str) -> str:
    av, _ = pixels.libraries()
    if codec == "rawvideo":
        return "avi"
    for name in _CONTAINERS:
        with av.open(io.BytesIO(), "w", format=name) as container:
            if codec in container.supported_codecs and (codec, name) != ("vp8", "mp4"):
                return name
    raise DecodeError(f"{path} has the codec {codec}, which no container of ours takes. {ENCODE_AGAIN}")


def _version_note(scan: Scan) -> bytes:
    """Return the unit in which an old x264 names itself. Without it, players decode later groups to garbage."""
    packet, start = scan.first_packet, 0
    if scan.setup.x264_build is None or scan.setup.x264_build >= _FIRST_SOUND_X264:
        return b""
    while start + 4 < len(packet):
        end = start + 4 + int.from_bytes(packet[start : start + 4], "big")
        if end <= len(packet) and packet[start + 4] & 31 == _H264_SEI and b"x264" in packet[start:end]:
            return packet[start:end]
        start = end
    return b""


def clips(scan: Scan, spans: Sequence[range]) -> Generator[Clip, None, None]:
    """Yield a clip for each of these rising spans of frames. The source is read once more, and not decoded."""
    starts = list(scan.starts)
    held: dict[int, bytes] = {}
    with files.opened(scan.path, scan.path) as stream:
        source = enumerate(bytes(packet) for packet in stream.container.demux(stream) if packet.size)
        container = _container_for(stream.codec_context.name, scan.path)
        for span in spans:
            firsts = starts[bisect.bisect_right(starts, span.start) - 1 : bisect.bisect_left(starts, span.stop)]
            wanted = range(scan.starts[firsts[0]], max(scan.packet_of[firsts[0] : span.stop]) + 1)
            held = {number: data for number, data in held.items() if number >= wanted.start}
            while wanted[-1] not in held:
                number, data = next(source, (0, b""))
                if number >= len(scan.sizes) or len(data) != scan.sizes[number]:
                    raise ConflictError(f"{scan.path} changed while it was packed. Pack it once it is complete.")
                if number >= wanted.start:
                    held[number] = data
            yield _Cut(scan, span, firsts, wanted).clip(stream, container, [held[number] for number in wanted])


class _Cut(NamedTuple):
    """Frames and packets have the numbers of the source here."""

    scan: Scan
    span: range
    firsts: list[int]  # The first frame of each group. That of the first group may lie before the span.
    packets: range

    def clip(self, stream: Any, container: str, packets: list[bytes]) -> Clip:
        scan, span = self.scan, self.span
        if self.packets.start:
            packets[0] = _version_note(scan) + packets[0]
        try:
            data = self._muxed(stream, container, packets)
            offsets, sizes, setup = _packets_in(data, scan)
        except (pixels.libraries()[0].FFmpegError, ValueError) as error:
            raise DecodeError(f"The packets of {scan.path} cannot be copied ({error}). {ENCODE_AGAIN}") from None
        if len(sizes) != len(packets):
            raise DecodeError(f"The packets of {scan.path} cannot be copied one by one. {ENCODE_AGAIN}")
        stored = [memoryview(data)[offset : offset + size] for offset, size in zip(offsets, sizes, strict=True)]
        is_copy = stored == packets and setup.extradata == scan.setup.extradata
        setup = scan.setup if is_copy else scan.setup._replace(extradata=setup.extradata)

        groups = []
        for first, end in itertools.pairwise([*self.firsts, span.stop]):
            shown = range(max(first, span.start), end)
            numbers = scanning.numbered(scan.packet_of[shown.start : end], shown.start, scan.starts[first])
            start = scan.starts[first] - self.packets.start
            stop = start + len(numbers)
            group_bytes = memoryview(data)[offsets[start] : offsets[stop - 1] + sizes[stop - 1]]
            if len(group_bytes) > MOST_GROUP_BYTES:
                raise DecodeError(f"{scan.path} has no sound keyframe for {MOST_GROUP_BYTES >> 20} MB. {ENCODE_AGAIN}")
            # The scan's proof holds unless the muxer has rewritten the packets, or a false keyframe lengthens the
            # group.
            if not is_copy or end > scan.proved_ends[first]:
                checksums = {frame: scan.checksums[frame] for frame in shown}
                if not scanning.gives_frames(setup, zip(numbers, stored[start:stop], strict=True), checksums):
                    raise DecodeError(f"{scan.path} gives other frames from {first} on once copied. {ENCODE_AGAIN}")
            groups.append(Group(shown.start - span.start, start, stop, xxhash.xxh3_64_intdigest(group_bytes)))

        frames = scanning.numbered(scan.packet_of[span.start : span.stop], 0, self.packets.start)
        ends = [0, *(offset + size for offset, size in zip(offsets, sizes, strict=True))]
        turns = pixels.quarter_turns(scan.first_frame)
        dtype, shape = pixels.describe(scan.first_frame, turns)
        table = PacketTable(
            video_checksum=xxhash.xxh3_64_intdigest(data),
            setup=setup,
            colour_space=int(scan.first_frame.colorspace),
            colour_range=int(scan.first_frame.color_range),
            quarter_turns=turns,
            dtype=dtype,
            shape=shape,
            sizes=sizes,
            gaps=[offset - end for offset, end in zip(offsets, ends, strict=False)],
            frames=frames + [NO_FRAME] * (len(sizes) - len(frames)),
            frame_checksums=scan.checksums[span.start : span.stop].tolist(),
            groups=groups,
        )
        return Clip(_CONTAINERS[container], data, table)

    def _times(self) -> list[int]:
        """Return even times, in frames. Packets that come before the span get negative ones, which players hide."""
        scan, first = self.scan, self.span.start
        later = scan.packet_of[first : self.span.stop + len(self.packets)]
        times = {packet: time for time, packet in enumerate(later) if packet in self.packets}
        hidden = [packet for packet in self.packets if packet not in times]
        if all(scan.times[packet] != NO_TIME for packet in hidden):
            hidden.sort(key=scan.times.__getitem__)
        times |= {packet: time for time, packet in enumerate(hidden, -len(hidden))}
        return [times[packet] for packet in self.packets]

    def _muxed(self, stream: Any, container: str, packets: list[bytes]) -> bytes:
        av, _ = pixels.libraries()
        times = self._times()
        delay = max(position - time for position, time in enumerate(times))
        keyframes = {self.scan.starts[first] - self.packets.start for first in self.firsts}
        tick = 1 / (stream.guessed_rate or Fraction(30))
        file = io.BytesIO()
        options = {"fflags": "+bitexact"}
        if container == "mp4" and self.scan.setup.codec == "ffv1":
            options["movflags"] = "+write_colr"  # This codec has its colour space only in the container.
        with av.open(file, "w", format=container, container_options=options) as output:
            copy = output.add_stream_from_template(stream, opaque=True)
            if container == "avi":
                copy.time_base = tick
                with contextlib.suppress(ValueError):  # Raw RGB has no tag.
                    copy.codec_tag = self.scan.setup.tag
            for position, (data, time) in enumerate(zip(packets, times, strict=True)):
                packet = av.Packet(data)
                packet.stream, packet.time_base, packet.is_keyframe = copy, tick, position in keyframes
                packet.pts, packet.dts, packet.duration = time, position - delay, 1
                output.mux(packet)
        return file.getvalue()


def _packets_in(data: bytes, scan: Scan) -> tuple[list[int], list[int], Setup]:
    """Return the offset and the size of each packet in a file, and the setup that the file states."""
    offsets, sizes = [], []
    with files.opened(io.BytesIO(data), scan.path, ignore_editlist="1", fflags="+noparse+nofillin") as stream:
        for packet in stream.container.demux(stream):
            if packet.size:
                offsets.append(data.index(bytes(packet), packet.pos))
                sizes.append(packet.size)
        return offsets, sizes, Setup.of(stream, None)


def encode_again(path: str, target: str, group_length: int, stop: threading.Event) -> None:
    """Write a video's frames, as readers would give them, as H.264 with a keyframe after each `group_length`."""
    av, _ = pixels.libraries()
    with files.opened(path, path) as source, av.open(target, "w", container_options={"fflags": "+bitexact"}) as output:
        options = {"crf": "18", "g": str(group_length), "sc_threshold": "0", "x264-params": REPEATABLE}
        stream = output.add_stream("libx264", source.guessed_rate or 30, options)
        stream.thread_count = 1  # The bytes then do not depend on the machine's cores.
        for number, frame in enumerate(source.container.decode(source)):
            if stop.is_set():
                raise CancelledError
            if not number:
                first = frame
            files.check_frame(path, frame, number, first)
            image = pixels.convert(frame, pixels.quarter_turns(first))
            if image.dtype != "uint8":
                raise DecodeError(f"{path} has 16-bit values, which H.264 would cut to 8. Pack it without reencode.")
            if not number:
                stream.height, stream.width = image.shape[:2]
                stream.pix_fmt = "yuv444p" if stream.height % 2 or stream.width % 2 else "yuv420p"
            copy = av.VideoFrame.from_ndarray(image, "rgb24" if image.ndim == 3 else "gray")
            copy = copy.reformat(format=stream.pix_fmt, dst_colorspace="itu601", dst_color_range="MPEG", threads=1)
            copy.pts = number
            output.mux(stream.encode(copy))
        output.mux(stream.encode())
