"""Local reading, against the peers."""

import functools
import hashlib
import io
import tarfile

import datasets
import numpy as np
from torch.utils.data import IterableDataset

import pose_shards as ps
from pose_shards_builder.codecs import registry

from . import peers, reference
from .reference import FILES, ROWS
from .timing import against_fastest, in_turns, rates, verdict, warm

OURS, CACHED, CLIPS, CLIP_SHAPE = "pose-shards", "pose-shards, from the cache", 48, (8, 256, 256, 3)
MAKERS = {
    "webdataset": peers.of_webdataset,
    "wids": peers.of_wids,
    "litdata": peers.of_litdata,
    "granular": peers.of_granular,
}


def shuffled(dataset):
    return dataset if isinstance(dataset, IterableDataset) else (dataset[row] for row in ps.Sampler(dataset))


def digests(rows, names, dtypes):
    """What a side gives, in any order. The built-in loader gives lists, which get the dtype that they came from."""
    found = []
    for row in rows:
        digest = hashlib.sha256()
        for name in names:
            for key, value in sorted(row[name].items()) if isinstance(row[name], dict) else [(name, row[name])]:
                array = np.asarray(value, dtypes[key] if isinstance(value, list) else None)
                digest.update(
                    f"{key} {array.shape} {'' if array.dtype.kind == 'S' else array.dtype}".encode() + array.tobytes()
                )
        found.append(digest.digest())
    return sorted(found)


def comparing(work, rounds):
    """A function that checks and times sides on this workload."""
    source, stored = reference.shards(work), [reference.files(work, row) for row in range(len(reference.paths(work)))]
    dtypes = {key: array.dtype for key, array in peers.decoded(stored[0])["npz"].items()}

    @functools.cache
    def wanted(names, decode):
        return digests((decode({name: row[name] for name in names}) for row in stored), names, dtypes)

    def compare(title, sides, names=tuple(FILES), decode=peers.decoded, rounds=rounds):
        for name, side in sides.items():
            if digests(side(), names, dtypes) != wanted(names, decode):
                raise SystemExit(f"{title}: {name} does not give the values that went in.")
        seconds = in_turns(sides, rounds, lambda: warm(source, *work.glob("peer-*")), warmed=True)
        rates(title, seconds, len(stored), "views")
        return seconds

    return source, stored, compare


def run(args):
    decoded(args, args.work / "small")
    undecoded(args, args.work)
    clips(args)


def decoded(args, work):
    """Decoding is slow enough for a quarter of the reference work to do."""
    reference.renders(work, reference.POSES // 4)
    source, stored, compare = comparing(work, args.rounds)
    size = sum(len(row[name]) for row in stored for name in ("rgb", "seg", "depth")) / len(stored)
    print(f"PNGs of a view: {size / 1000:.1f} kB")
    decoders = {name: registry.codec_for(ending).decode for name, ending in FILES.items()}
    sides = {OURS: lambda: shuffled(ps.ShardReader(source))}
    sides |= {name: lambda make=make: shuffled(make(work, peers.decoded)) for name, make in MAKERS.items()}
    sides["litdata, native arrays"] = lambda: peers.of_litdata(work, peers.decoded, native=True)
    sides["our decoders alone"] = lambda: map(peers.with_our_decoders, shuffled(stored))
    cache = ps.Cache(work / "peer-cache")
    sides[CACHED] = lambda: shuffled(ps.ShardReader(source, cache=cache))
    seconds = compare("Decoded views, ShardReader, shuffled, one process", sides)
    against_fastest(seconds, OURS, 4.5, MAKERS)
    for peer, target in (("webdataset", 3), ("litdata, native arrays", 2.5), ("our decoders alone", 0.9)):
        against_fastest(seconds, OURS, target, [peer])
    against_fastest(seconds, CACHED, 20, MAKERS)
    profile(stored[:256], decoders, args.rounds)

    for images, target in (("numpy", 4), ("pil", 1.5)):
        sides = {
            OURS: lambda images=images: ps.load_dataset(source, split="train", streaming=True, images=images),
            "built-in webdataset loader": lambda images=images: peers.of_datasets(work, images == "numpy"),
        }
        against_fastest(compare(f"Decoded views, load_dataset, streaming, images={images}", sides), OURS, target)

    sides = {
        OURS: lambda: ps.ShardReader(source, columns=["npz"]),
        "load_dataset": lambda: ps.load_dataset(source, split="train", streaming=True, columns=["npz"]),
        "webdataset": lambda: peers.of_webdataset(work, peers.decoded, ["npz"], shuffle=False),
    }
    seconds = compare("The npz column alone", sides, ("npz",))
    against_fastest(seconds, OURS, 30, ["webdataset"])
    against_fastest(seconds, "load_dataset", None, ["webdataset"])


def undecoded(args, work):
    source, _, compare = comparing(work, args.rounds)
    sides = {OURS: lambda: shuffled(ps.ShardReader(source, decode=False))}
    sides |= {name: lambda make=make: shuffled(make(work, peers.unchanged)) for name, make in MAKERS.items()}
    # A pass takes a tenth of a second, so it needs more rounds for a steady median.
    against_fastest(compare("Raw bytes, shuffled", sides, decode=peers.unchanged, rounds=5 * args.rounds), OURS, 1)

    sides = {
        OURS: lambda: ps.ShardReader(source).table(["npz.visible"])["key"].chunks,
        "np.load on loose files": lambda: (np.load(row["npz"])["visible"] for row in reference.paths(work)),
    }
    seconds = in_turns(sides, args.rounds, lambda: warm(source, work / "renders"))
    rates("A scan for one npz field", seconds, ROWS, "views")
    verdict("on one core", ROWS / seconds[OURS], " rows a second", at_least=20_000)


def profile(rows, decoders, rounds):
    print("\nDecoding one file, in µs: ours, and Pillow or np.load")
    for name, decode in decoders.items():
        sides = {
            "ours": lambda name=name, decode=decode: (decode(row[name]) for row in rows),
            "usual": lambda name=name: (peers.decoded({name: row[name]}) for row in rows),
        }
        ours, usual = (1e6 * each / len(rows) for each in in_turns(sides, rounds).values())
        print(f"  {name:<8}{ours:>8.0f}{usual:>8.0f}")


def clips(args):
    frames = np.random.default_rng(0).integers(0, 256, (CLIPS, *CLIP_SHAPE), np.uint8)

    def make(folder):
        (folder / "data").mkdir(parents=True)
        with tarfile.open(folder / "data/00000.tar", "w") as archive:
            for number, clip in enumerate(frames):
                np.save(file := io.BytesIO(), {"frames": clip, "prompt": np.arange(77)})
                info = tarfile.TarInfo(f"{number}.npy")
                info.size = file.tell()
                archive.addfile(info, io.BytesIO(file.getvalue()))
        features = datasets.Features(video=datasets.Array4D(CLIP_SHAPE, "uint8"))
        datasets.Dataset.from_dict({"video": frames}, features).save_to_disk(folder / "array4d")

    folder = reference.once(args.work / "clips", make)
    ours, theirs = (
        ps.load_dataset(folder, split="train", columns={"video": "npy.frames"}),
        datasets.load_from_disk(folder / "array4d"),
    )
    sides = {
        OURS: lambda: (row["video"] for row in ours),
        "Array4D": lambda: (row["video"] for row in theirs),
        'Array4D, with_format("numpy")': lambda: (row["video"] for row in theirs.with_format("numpy")),
    }
    for name, side in sides.items():
        if not all(np.array_equal(found, clip) for found, clip in zip(side(), frames, strict=True)):
            raise SystemExit(f"Clips: {name} does not give the values that went in.")
    seconds = in_turns(sides, args.rounds, lambda: warm(folder, args.work / "hf"))
    rates("Cached clips of 8 x 256 x 256 x 3", seconds, CLIPS, "clips")
    for name in list(sides)[1:]:
        verdict(f"against {name}", seconds[name] / seconds[OURS], at_least=50)
