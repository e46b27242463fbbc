"""The real job: shuffled views to rotated 256-pixel crops in batches of 32, with two cores for every side."""

import functools
import random

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

import pose_shards as ps

from . import peers, reference
from .timing import against_fastest, in_turns, rates, verdict, warm

POSES, CROP, BATCH, CORES = 128, 256, 32, 2
ROWS = POSES * reference.VIEWS
BASELINE = "loose files, OpenCV"
OURS, FILLING, CACHED = "pose-shards", "pose-shards, filling the cache", "pose-shards, from the cache"
IN_TORCH = "pose-shards, from the cache, in DataLoader"
SAME_DECODERS, RAW = "control: fastest peer with our decoders", "control: granular with raw pixels"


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


def in_dataloader(dataset, collate=None):
    sampler = None if isinstance(dataset, IterableDataset) else ps.Sampler(dataset)
    loader = DataLoader(dataset, BATCH, sampler=sampler, num_workers=CORES, persistent_workers=True, collate_fn=collate)
    return lambda: loader


def in_spdl(dataset):
    from spdl.pipeline import PipelineBuilder

    def epoch():
        builder = PipelineBuilder().add_source(ps.Sampler(dataset)).pipe(dataset.__getitem__, concurrency=CORES)
        pipeline = builder.aggregate(BATCH).pipe(default_collate).add_sink(4).build(num_threads=CORES + 1)
        with pipeline.auto_stop():
            yield from pipeline

    return epoch


def peer_sides(work, crop):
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
    sides = {name: in_dataloader(make(work, crop)) for name, make in makers.items()}
    return sides | {"SPDL, loose files": in_spdl(peers.of_loose_files(work, crop))}


def ours(work, **options):
    shards = reference.shards(work)
    roles = {"masks": ["seg"], "depth": "depth"} if "seg" in ps.ShardReader(shards).columns else {}
    roles |= {role: f"npz.{role}" for role in ("K", "R", "t", "keypoints2d", "keypoints3d")}
    geometry = ps.Geometry(image="rgb", **roles)
    return ps.ShardReader(shards, **options).crop(CROP, "keypoints", 30, (0.8, 1.2), geometry=geometry)


def in_loader(reader):
    loader = ps.Loader(reader, BATCH, workers=CORES)
    return lambda: loader


def compare(title, work, sides, rounds):
    """First, every side must give each view once, with the right dtypes and shapes, and all of ours the same pixels."""
    forms, pixels = set(), set()
    for name, side in sides.items():
        batches = list(side())
        images = (np.asarray(batches[0][key]) for key in ("depth", "rgb", "seg") if key in batches[0])
        forms.add(tuple((each.dtype, each.shape) for each in images))
        if len({tuple(ids) for batch in batches for ids in batch["npz"]["ids"].tolist()}) != ROWS:
            raise SystemExit(f"{title}: {name} does not give every view.")
        if name.startswith(OURS):
            pixels.add(hash(b"".join(np.asarray(batch["rgb"]).tobytes() for batch in batches)))
    del batches
    if len(forms) > 1 or len(pixels) > 1:
        raise SystemExit(f"{title}: the sides give different batches: {forms}")

    def before():
        ps.Cache(work / "filling").clear()
        warm(work)

    seconds = in_turns(sides, rounds, before, warmed=True)
    rates(title, seconds, ROWS, "views")
    others = [name for name in sides if not name.startswith((OURS, "control"))]
    return seconds, others, [name for name in others if "native" not in name]


def megabytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def run(args):
    cv2.setNumThreads(0), torch.set_num_threads(1)
    renders(args, args.work / "large")
    photos(args, args.work / "photos")
    collating(args, args.work / "large")


def renders(args, work):
    reference.renders(work, POSES, 512)
    cache, native = ps.Cache(work / "cache"), ("npz", "rgb", "seg", "depth")
    with_ours = functools.partial(cropped, decode=peers.with_our_decoders)
    sides = peer_sides(work, cropped) | {
        OURS: in_loader(ours(work)),
        FILLING: in_loader(ours(work, cache=ps.Cache(work / "filling"))),
        CACHED: in_loader(ours(work, cache=cache)),
        IN_TORCH: in_dataloader(ours(work, cache=cache), ps.collate),
        SAME_DECODERS: in_dataloader(peers.of_granular(work, with_ours, ("npz",))),
        RAW: in_dataloader(peers.of_granular(work, cropped, native)),
    }
    seconds, others, same_files = compare("Three 512-pixel PNGs and an npz", work, sides, args.rounds)
    against_fastest(seconds, OURS, 2.2, others)
    against_fastest(seconds, OURS, None, same_files)
    for name, target in ((OURS, None), (FILLING, 1.8), (CACHED, 10), (IN_TORCH, 6), (SAME_DECODERS, None), (RAW, None)):
        verdict(f"{name}, against the baseline", seconds[BASELINE] / seconds[name], at_least=target)
    disk = {OURS: work / "tree", CACHED: work / "cache", RAW: work / "-".join(["peer-granular", *native])}
    print("  On disk: " + ", ".join(f"{name} {megabytes(folder):,.0f} MB" for name, folder in disk.items()))
    if args.chart:
        shown = [BASELINE, min(others, key=seconds.get), SAME_DECODERS, RAW, OURS, CACHED]
        labels = {RAW: f"{RAW} ({megabytes(disk[RAW]):,.0f} MB)", OURS: f"{OURS} ({megabytes(disk[OURS]):,.0f} MB)"}
        labels |= {CACHED: f"{CACHED} (+{megabytes(disk[CACHED]):,.0f} MB)", shown[1]: f"fastest peer: {shown[1]}"}
        draw({labels.get(name, name): ROWS / seconds[name] for name in shown}, args.chart)


def photos(args, work):
    reference.renders(work, POSES, 480, photos=True)
    sides = peer_sides(work, cropped) | {OURS: in_loader(ours(work))}
    seconds, others, same_files = compare("A 640 x 480 JPEG and an npz", work, sides, args.rounds)
    against_fastest(seconds, OURS, 1.3, others)
    against_fastest(seconds, OURS, None, same_files)


def collating(args, work):
    rows = ours(work)[:BATCH] * (ROWS // BATCH)
    sides = {"ps.collate": in_dataloader(rows, ps.collate), "default_collate": in_dataloader(rows)}
    seconds = in_turns(sides, 3 * args.rounds)
    rates("DataLoader on rows that are ready", seconds, ROWS, "views")
    against_fastest(seconds, "ps.collate", 1)


def draw(views_a_second, path):
    from matplotlib.figure import Figure

    names = sorted(views_a_second, key=views_a_second.get)
    figure = Figure((7.6, 2.6), layout="constrained")
    axes = figure.subplots()
    colours = ["#d9622b" if name.startswith(OURS) else "#9aa3ad" for name in names]
    axes.bar_label(axes.barh(names, [views_a_second[name] for name in names], color=colours), fmt="{:,.0f}", padding=3)
    axes.set(xlabel="cropped views a second, on two cores each", xticks=[], xmargin=0.12)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
