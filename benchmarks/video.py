"""Frames from video, on the files that `--videos` names: a random frame, a shuffled epoch of crops, bytes and memory.

The first 250 frames of a source (forwards and backwards, if it is shorter) are encoded with x264 at CRF 20, and their
packets are repeated to make a long video. Peers keep their file open. Every side has one decoder thread a process.
"""

import collections
import contextlib
import itertools
import os
import random
from pathlib import Path

import av
import cv2
import numpy as np

import pose_shards as ps

from . import reference
from .batches import BATCH, CORES, Side, compare, in_dataloader, in_loader, set_up
from .photos import GEOMETRY, HEIGHT, PADDING, ROTATE, SCALE, WIDTH, HandWritten, random_people
from .timing import against_fastest, in_turns, megabytes, rates, verdict

# For each kind of encoding: the frames in a group, the B-frames, and the frames of the long video.
ENCODINGS = {
    "groups of 30": (30, 3, 2400),
    "groups of 250": (250, 3, 10_000),
    "groups of 30, no B-frames": (30, 0, 2400),
}
EPOCH_TARGETS = {30: 10, 250: 50}
JPEGS, IN_ORDER, OURS = "loose JPEG frames, OpenCV", "OpenCV in order, not shuffled", "pose-shards"


def _write_long(source, path, group, b_frames, frames):
    with av.open(source) as file:
        decoded = list(itertools.islice(file.decode(video=0), 250))
    short = path.with_name("short.mp4")
    with av.open(short, "w") as file:
        stream = file.add_stream(
            "libx264", 30, {"crf": "20", "g": str(group), "bf": str(b_frames), "sc_threshold": "0"}
        )
        stream.width, stream.height = decoded[0].width, decoded[0].height
        for number, frame in zip(range(250 // group * group), itertools.cycle(decoded + decoded[-2:0:-1])):
            copy = av.VideoFrame.from_ndarray(frame.to_ndarray(format="yuv420p"), "yuv420p")
            copy.pts = number
            file.mux(stream.encode(copy))
        file.mux(stream.encode())
    with av.open(short) as file, av.open(path, "w") as output:
        packets = [packet for packet in file.demux(video=0) if packet.size]
        stream, length = output.add_stream_from_template(file.streams.video[0]), sum(each.duration for each in packets)
        for lap, packet in itertools.product(range(frames // len(packets)), packets):
            # A filler unit makes each lap differ, or the caches would know the repeats by their content.
            filler = b"\x0c" + b"\xff" * lap + b"\x80"
            copy = av.Packet(bytes(packet) + (len(filler).to_bytes(4, "big") + filler if packet.is_keyframe else b""))
            copy.pts, copy.dts, copy.duration = packet.pts + lap * length, packet.dts + lap * length, packet.duration
            copy.stream, copy.time_base, copy.is_keyframe = stream, packet.time_base, packet.is_keyframe
            output.mux(copy)


def _make(source, encoding, folder):
    folder.mkdir(parents=True)
    _write_long(source, folder / "long.mp4", *ENCODINGS[encoding])
    with av.open(folder / "long.mp4") as file:
        stream = file.streams.video[0]
        people = random_people(stream.width, stream.height, 0, stream.frames, np.random.default_rng(0))
    np.savez(folder / "people.npz", **people)
    with ps.ShardWriter(folder / "shards", geometry=GEOMETRY, table=False) as writer:
        per_frame = {"npz/view.npz": {key: array[:, None] for key, array in people.items()}}
        writer.add_take("take", {"rgb/view": folder / "long.mp4"}, per_frame)
    (folder / "jpegs").mkdir()
    with av.open(folder / "short.mp4") as file:
        for number, frame in enumerate(file.decode(video=0)):
            cv2.imwrite(
                str(folder / f"jpegs/{number}.jpg"), frame.to_ndarray(format="bgr24"), [cv2.IMWRITE_JPEG_QUALITY, 90]
            )


class _KeptOpen:
    """A peer's reader, which each process opens for itself. Calling it gives a frame as BGR."""

    def __init__(self, path):
        self._path, self._process = str(path), None

    def __call__(self, number):
        if self._process != os.getpid():
            self._process, self._reader, self._next = os.getpid(), self.open(), 0
        return self.read(number)


class OpenCV(_KeptOpen):
    def open(self):
        return cv2.VideoCapture(self._path, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])

    def read(self, number):
        if number != self._next:
            self._reader.set(cv2.CAP_PROP_POS_FRAMES, number)
        self._next = number + 1
        return self._reader.read()[1]


class PyAV(_KeptOpen):
    def open(self):
        file = av.open(self._path)
        file.streams.video[0].thread_count = 1
        self._converter = av.video.reformatter.VideoReformatter()
        return file

    def read(self, number):
        stream = self._reader.streams.video[0]
        wanted = stream.start_time + round(number / stream.average_rate / stream.time_base)
        self._reader.seek(wanted, stream=stream)
        frame = next(frame for frame in self._reader.decode(stream) if frame.pts >= wanted)
        return self._converter.reformat(frame, format="bgr24", threads=1).to_ndarray()


class Torchcodec(_KeptOpen):
    def open(self):
        from torchcodec.decoders import VideoDecoder

        return VideoDecoder(self._path, dimension_order="NHWC", num_ffmpeg_threads=1, seek_mode="approximate")

    def read(self, number):
        return self._reader[number].numpy()


def _peers(path):
    peers = {"OpenCV": OpenCV(path), "PyAV": PyAV(path)}
    with contextlib.suppress(ImportError, RuntimeError, OSError):  # It needs FFmpeg's libraries on the machine.
        Torchcodec(path)(0)
        peers["torchcodec"] = Torchcodec(path)
    return peers


class Frames(HandWritten):
    def __init__(self, folder, load, numbers):
        people = dict(np.load(folder / "people.npz"))
        self._load, self._is_bgr = load, True
        self._people = [(number, *(people[key][number] for key in ("keypoints", "bbox", "ids"))) for number in numbers]


def crops(source, cache=None):
    return ps.ShardReader(source, cache=cache).instances().crop((HEIGHT, WIDTH), "bbox", ROTATE, SCALE, padding=PADDING)


def _random_frames(title, folder, encoding, rounds):
    """Return the fastest peer."""
    group, b_frames, frames = ENCODINGS[encoding]
    peers, reader = _peers(folder / "long.mp4"), ps.ShardReader(folder / "shards", columns=["rgb"])
    count = 60 if group == 30 else 12
    draw = random.Random(0)
    # Each frame is in a group of its own, and their places in the groups are spread evenly.
    numbers = [first + at * group // count for at, first in enumerate(draw.sample(range(0, frames, group), count))]
    draw.shuffle(numbers)

    def ours():
        reader.close()  # No decoder of the last round is left.
        return map(reader.__getitem__, numbers)

    sides = {name: (lambda peer=peer: map(peer, numbers)) for name, peer in peers.items()} | {OURS: ours}
    seconds = in_turns(sides, rounds)
    rates(f"{title}: a random frame as RGB, on one core", seconds, count, "frames")
    against_fastest(seconds, OURS, 1.2 if b_frames else 0.9)
    return min(peers.items(), key=lambda item: seconds[item[0]])


def _rate(side, rounds, rows):
    seconds = in_turns({"": lambda: side(0)}, rounds)
    return rows / seconds[""]


def _epochs(title, folder, encoding, peer, rounds):
    group, _, frames = ENCODINGS[encoding]
    jpegs = len(list((folder / "jpegs").iterdir()))
    shards = folder / "shards"
    sides = {
        JPEGS: Side(
            in_dataloader(Frames(folder, lambda n: cv2.imread(str(folder / f"jpegs/{n % jpegs}.jpg")), range(frames)))
        ),
        IN_ORDER: Side(_in_order(Frames(folder, OpenCV(folder / "long.mp4"), range(frames)))),
        OURS: Side(in_loader(crops(shards))),
    }
    if group == 30:
        cache = ps.Cache(folder / "cache")
        cached = crops(shards, cache)
        loader = ps.Loader(cached, BATCH, ps.Sampler(cached, shuffle="full"), CORES)
        collections.deque(ps.Loader(cached, BATCH, workers=CORES), maxlen=0)
        sides["pose-shards, a full shuffle from the cache"] = Side(lambda _: loader, reads=[folder / "cache"])
    found = compare(f"{title}: an epoch of crops", sides, JPEGS, frames, rounds, [folder])
    ps.Cache(folder / "cache").clear()
    # A whole epoch of seeks would take an hour, so that side reads a sample.
    sample = random.Random(0).sample(range(frames), 4 * BATCH)
    seeking = _rate(in_dataloader(Frames(folder, peer[1], sample)), 1, len(sample))
    print(f"  {peer[0] + ', shuffled, by seeks':<46}{seeking:>8,.1f} rows/s")
    verdict("against the peer's seeks", found[OURS] / seeking, at_least=EPOCH_TARGETS[group])
    verdict("against loose JPEG frames", found[OURS] / found[JPEGS], at_least=0.85)


def _in_order(dataset):
    """Each worker reads one half of the video from its start."""
    from torch.utils.data import DataLoader

    halves = np.array_split(np.arange(len(dataset)), CORES)
    batches = zip(
        *([half[start : start + BATCH].tolist() for start in range(0, len(half), BATCH)] for half in halves),
        strict=True,
    )
    loader = DataLoader(
        dataset, batch_sampler=list(itertools.chain(*batches)), num_workers=CORES, persistent_workers=True
    )
    return lambda _: loader


def _private_megabytes(process):
    lines = Path(f"/proc/{process}/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith(("Private_Dirty", "Pss_Shmem"))) / 1000


def _mixing(title, folder, group):
    reader = crops(folder / "shards")
    groups, megabytes_seen = [], []
    with ps.Loader(reader, 64, workers=CORES) as loader:
        for batch in loader:
            groups.append(len(set((batch["pose_id"] // group).tolist())))
            megabytes_seen.append(sum(_private_megabytes(process.pid) for process in loader._pool._processes))
    print(f"\n{title}: batches of 64")
    verdict("different groups in a batch", np.mean(groups[:-1]), "", at_least=30)
    verdict("the workers' memory at its peak", max(megabytes_seen), " MB", at_most=1000)
    quarters = [round(max(part)) for part in np.array_split(megabytes_seen, 4)]
    print(f"  In each quarter of the epoch: {quarters} MB")


def _remote(title, folder, link):
    repo = f"user/{folder.name}"
    link.put(repo, folder / "shards")
    link.traffic()
    with ps.Loader(crops(repo), BATCH, workers=CORES) as loader:
        collections.deque(loader, maxlen=0)
    print(f"\n{title}: an epoch from the Hub stand-in")
    verdict(
        "bytes fetched, against the set",
        sum(size for _, size in link.traffic()) / 1e6 / megabytes(folder / "shards"),
        at_most=1.1,
    )


def _size(source, work):
    def write(dest):
        with ps.ShardWriter(dest) as writer:
            writer.add_take("take", {"rgb/view": source})

    print(f"\n{source.name}, as it is")
    verdict(
        "size against the source",
        megabytes(reference.once(work / f"video-{source.stem}", write)) * 1e6 / source.stat().st_size,
        at_most=1.1,
    )


def run(args):
    if not args.videos:
        print("This suite needs --videos, with a real HD video and a small one.")
    set_up()
    for source in args.videos or ():
        _size(source, args.work)
        for encoding, (group, b_frames, _) in ENCODINGS.items():
            folder = args.work / f"video-{source.stem}-{group}-{b_frames}"
            reference.once(folder, lambda dest, source=source, encoding=encoding: _make(source, encoding, dest))
            title = f"{source.name}, {encoding}"
            peer = _random_frames(title, folder, encoding, args.rounds)
            if b_frames:
                _epochs(title, folder, encoding, peer, args.rounds)
                _mixing(title, folder, group)
            if b_frames and group == 30:
                _remote(title, folder, args.link)
