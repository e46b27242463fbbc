"""Training on PNG renders: shuffled views to rotated 256-pixel crops in batches of 32, on two cores."""

import functools
import random

import cv2
import numpy as np
from torch.utils.data import default_collate

import pose_shards as ps

from . import peers, reference
from .batches import BATCH, CORES, Side, bytes_read, compare, in_dataloader, in_loader, set_up
from .timing import against_fastest, in_turns, megabytes, rates

POSES, CROP = 128, 256
ROWS = POSES * reference.VIEWS
BASELINE = "loose files, OpenCV"
# These hold random numbers, and the hand-written crop leaves them alone too.
UNCHANGED = [f"npz.{key}" for key in ("visible", "thetas", "translation", "bbox", "distortion")]
EVERYTHING = ("npz", "rgb", "seg", "depth")


def opencv(data):
    image = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    return cv2.cvtColor(image, cv2.COLOR_BGR2RGB) if image.ndim == 3 else image


def with_opencv(row):
    return peers.decoded(row, opencv)


def cropped(row, decode=with_opencv):
    """The usual hand-written crop. It does less than ours: K is only multiplied, and R and t stay."""
    row = decode(row)
    arrays = dict(row.pop("npz"))
    low, high = arrays["keypoints2d"].min(0), arrays["keypoints2d"].max(0)
    centre, factor = (low + high) / 2, CROP / (1.25 * random.uniform(0.8, 1.2) * (high - low).max())
    matrix = cv2.getRotationMatrix2D(centre.tolist(), random.uniform(-30, 30), float(factor))
    matrix[:, 2] += (CROP - 1) / 2 - centre
    arrays["keypoints2d"] = (arrays["keypoints2d"] @ matrix[:, :2].T + matrix[:, 2]).astype("f4")
    arrays["K"] = np.vstack([matrix, (0, 0, 1)]) @ arrays["K"]
    flags = {name: cv2.INTER_LINEAR if name == "rgb" else cv2.INTER_NEAREST for name in row}
    return {name: cv2.warpAffine(row[name], matrix, (CROP, CROP), flags=flags[name]) for name in row} | {"npz": arrays}


def in_spdl(dataset):
    from spdl.pipeline import PipelineBuilder

    def epoch(number):
        builder = PipelineBuilder().add_source(ps.Sampler(dataset, number)).pipe(dataset.__getitem__, concurrency=CORES)
        pipeline = builder.aggregate(BATCH).pipe(default_collate).add_sink(4).build(num_threads=CORES + 1)
        with pipeline.auto_stop():
            yield from pipeline

    return epoch


def peer_sides(work, crop, only_fastest):
    """Each peer on the files as they are, and the two that have arrays of their own with the npz stored as those."""
    makers = {
        BASELINE: peers.of_loose_files,
        "webdataset": peers.of_webdataset,
        "litdata": peers.of_litdata,
        "granular": peers.of_granular,
        "Lance": peers.of_lance,
        "litdata, native arrays": functools.partial(peers.of_litdata, native=True),
        "granular, native arrays": functools.partial(peers.of_granular, native=("npz",)),
    }
    if only_fastest:
        return {name: Side(in_dataloader(makers[name](work, crop))) for name in (BASELINE, "granular, native arrays")}
    sides = {name: Side(in_dataloader(make(work, crop))) for name, make in makers.items()}
    return sides | {"SPDL, loose files": Side(in_spdl(peers.of_loose_files(work, crop)))}


def ours(work, **options):
    shards = reference.shards(work)
    roles = {role: f"npz.{role}" for role in ("K", "R", "t", "keypoints2d", "keypoints3d")}
    geometry = ps.Geometry(image="rgb", masks=["seg"], depth="depth", unchanged=UNCHANGED, **roles)
    return ps.ShardReader(shards, **options).crop(CROP, "keypoints", 30, (0.8, 1.2), geometry=geometry)


def run(args):
    set_up()
    work = args.work / "large"
    reference.renders(work, POSES, 512)
    cache, filling = ps.Cache(work / "cache"), ps.Cache(work / "filling")
    cache.clear()
    with_our_decoders = functools.partial(cropped, decode=peers.with_our_decoders)
    sides = peer_sides(work, cropped, args.few_peers) | {
        "pose-shards, no cache": Side(in_loader(ours(work)), pixels="ours"),
        "pose-shards, filling the cache": Side(
            in_loader(ours(work, cache=filling)), pixels="ours", before=filling.clear, after=filling.clear
        ),
        "pose-shards, from the cache": Side(
            in_loader(ours(work, cache=cache)), pixels="ours", epochs=3, reads=[work / "cache"]
        ),
        "pose-shards, from the cache, in DataLoader": Side(
            in_dataloader(ours(work, cache=cache), ps.collate), pixels="ours", epochs=2, reads=[work / "cache"]
        ),
    }
    if not args.few_peers:
        sides |= {
            "granular, native arrays, our decoders": Side(
                in_dataloader(peers.of_granular(work, with_our_decoders, ("npz",)))
            ),
            "granular, raw pixels": Side(in_dataloader(peers.of_granular(work, cropped, EVERYTHING))),
        }
    folders = [path for path in work.iterdir() if path.is_dir() and path.name not in ("cache", "filling")]
    compare("Three 512-pixel PNGs and an npz", sides, BASELINE, ROWS, args.rounds, folders)

    disk = {
        "the shards": "tree",
        "the cache": "cache",
        "granular's raw pixels": "-".join(["peer-granular", *EVERYTHING]),
    }
    print(
        "  On disk: "
        + ", ".join(
            f"{name} {megabytes(work / folder):,.0f} MB" for name, folder in disk.items() if (work / folder).exists()
        )
    )
    print(f"  From the cache, a row reads {bytes_read(ours(work, cache=cache)) / 1000:,.0f} kB.")
    collating(args, work)


def collating(args, work):
    rows = ours(work)[:BATCH] * (ROWS // BATCH)
    sides = {"default_collate": Side(in_dataloader(rows)), "ps.collate": Side(in_dataloader(rows, ps.collate))}
    seconds = in_turns({name: functools.partial(side.epoch, 0) for name, side in sides.items()}, args.rounds)
    rates("DataLoader on rows that are ready", seconds, ROWS, "views")
    against_fastest(seconds, "ps.collate")
