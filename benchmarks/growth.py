"""Time and memory at ten times the reference work, and with a million views in 2,000 shards."""

import os
import shutil
import statistics
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import pose_shards as ps
from pose_shards_builder.write.encoding import encode

from . import reference
from .reference import POSES_PER_SHARD, ROWS
from .timing import in_new_process, verdict

SHARDS, POSES_A_SHARD, VIEWS = 2000, 125, 4


def tiny_pose():
    dot = encode("a.png", np.zeros((1, 1), np.uint8))
    files = {"rgb": dot, "seg": dot, "depth": dot, "npz": encode("a.npz", {"K": np.eye(3)})}
    return {
        f"{name}/view_{view:02d}.{reference.FILES[name]}": data for name, data in files.items() for view in range(VIEWS)
    }


def write_tiny(folder, poses):
    files = tiny_pose()
    with ps.ShardWriter(folder, POSES_A_SHARD) as writer:
        for pose in poses:
            writer.add(pose, files)


def medians(rounds, measure):
    return [statistics.median(each) for each in zip(*(measure() for _ in range(rounds)), strict=True)]


def run(args):
    ten_times(args)
    million(args)


def ten_times(args):
    small, out = reference.renders(args.work), args.work / "grown"

    def measure(renders):
        shutil.rmtree(out, ignore_errors=True)
        os.sync()
        stream = f"ps.load_dataset('{out}', split='train', streaming=True, images='numpy')"
        return [
            *in_new_process(f"ps.pack('{renders}', '{out}', {POSES_PER_SHARD}, workers=1, progress=False)"),
            *in_new_process(f"for row in {stream}: pass", "import torch"),
            *in_new_process(f"reader = ps.ShardReader('{out}')\nfor row in ps.Sampler(reader): reader[row]"),
        ]

    large = reference.repeated_renders(args.work, 10)
    measure(large)  # Warms the page cache.
    both = medians(args.rounds, lambda: measure(small) + measure(large))
    shutil.rmtree(out)
    for at, work in enumerate(("pack", "stream", "shuffled epoch")):
        (seconds, memory), (more_seconds, more_memory) = both[2 * at : 2 * at + 2], both[6 + 2 * at : 8 + 2 * at]
        print(
            f"\n{work}: {1e6 * seconds / ROWS:.0f} µs a row and {memory:.0f} MB; at ten times the work "
            f"{1e5 * more_seconds / ROWS:.0f} µs and {more_memory:.0f} MB"
        )
        verdict("time for each row", more_seconds / seconds / 10, at_most=1.2)
        verdict("more peak memory", more_memory - memory, " MB", at_most=100)


def million(args):
    poses = SHARDS * POSES_A_SHARD

    def make(folder):
        with ProcessPoolExecutor(2) as pool:
            list(pool.map(write_tiny, [folder] * 2, [range(poses // 2), range(poses // 2, poses)]))

    folder = reference.once(args.work / "million_tiny", make)
    sizes = [
        sum(path.stat().st_size for path in folder.glob(pattern)) / 1e6 for pattern in ("manifest.json", "index/*")
    ]
    print(
        f"\n{len(ps.ShardReader(folder)):,} views in {SHARDS:,} shards: "
        f"manifest {sizes[0]:.2f} MB, indexes {sizes[1]:.0f} MB"
    )
    seconds, memory = medians(args.rounds, lambda: in_new_process(f"ps.ShardReader('{folder}')[765_432]"))
    verdict("open and read one row", seconds, " s", at_most=0.2)
    verdict("its memory", memory, " MB", at_most=50)

    def append():
        copy = args.work / "million-copy"
        shutil.rmtree(copy, ignore_errors=True)
        shutil.copytree(folder, copy, copy_function=os.link)  # A writer replaces files, and never changes one.
        code = f"with ps.ShardWriter('{copy}') as writer: writer.add({poses}, files)"
        found = in_new_process(code, "from benchmarks.growth import tiny_pose; files = tiny_pose()")
        shutil.rmtree(copy)
        return found

    verdict("append one pose", medians(args.rounds, append)[0], " s", at_most=2)
    seconds, memory = in_new_process(
        f"reader = ps.ShardReader('{folder}', decode=False)\nfor row in ps.Sampler(reader): reader[row]"
    )
    verdict(f"memory of a shuffled epoch, which took {seconds:.0f} s", memory, " MB", at_most=300)
