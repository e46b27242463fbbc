"""Time and memory at ten times the reference work, and with a million views in 2,000 shards."""

import os
import shutil
import statistics
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np

import pose_shards as ps
from pose_shards_builder.write.pose_files import encode

from . import reference
from .link import TOKEN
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
    many_fields(args)
    many_tags(args)
    jobs_that_end_together(args)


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


def seconds_to_append(folder, first_id, files, rounds):
    seconds = []
    for pose in range(first_id, first_id + rounds):
        start = time.perf_counter()
        with ps.ShardWriter(folder) as writer:
            writer.add(pose, files)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def small_set(folder, shards, files, table):
    shutil.rmtree(folder, ignore_errors=True)
    with ps.ShardWriter(folder, 1, table=table) as writer:
        for pose in range(shards):
            writer.add(pose, files)


def many_fields(args):
    seconds = []
    for joints in (17, 136):
        files = {"labels/view.json": {f"joint_{joint}": {"x": 1.5, "y": 2.5, "score": 0.5} for joint in range(joints)}}
        small_set(args.work / "fields", 16, files, table=True)
        seconds.append(seconds_to_append(args.work / "fields", 16, files, args.rounds))
    print(f"\nAn append to a set with a table: {seconds[0]:.3f} s with 51 fields, and {seconds[1]:.3f} s with 408")
    verdict("time for 8 times the fields", seconds[1] / seconds[0], at_most=8)


def many_tags(args):
    folder, files, seconds = args.work / "tags", {"note/view.txt": "text"}, {}
    small_set(folder, 150, files, table=False)
    for tags in range(1, 31):
        ps.tag(folder, f"v{tags}")
        seconds[tags] = seconds_to_append(
            folder, 150 + tags * args.rounds, files, args.rounds if tags in (1, 30) else 1
        )
    print(f"\nAn append to 150 shards: {seconds[1]:.3f} s with one tag, and {seconds[30]:.3f} s with 30")
    verdict("time with 30 tags", seconds[30] / seconds[1], at_most=1.5)


def jobs_that_end_together(args, jobs=40):
    """Each commit takes the Hub's stand-in two seconds."""
    url, rendered = f"hf://datasets/user/jobs-{time.time_ns()}", threading.Barrier(jobs)

    def job(number):
        with ps.ShardWriter(url, 1, table=False, token=TOKEN) as writer:
            writer.add(number, {"note/view.txt": "text"})
            rendered.wait()

    args.link.slow_down_commits(2)
    start = time.perf_counter()
    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(job, range(jobs)))
    print(f"\n{jobs} jobs that end together: all are in after {time.perf_counter() - start:.0f} s")
    verdict("commits sent", sum("/commit/" in line for line, _ in args.link.traffic()), "", at_most=128)
    assert len(ps.ShardReader(url, token=TOKEN)) == jobs
    args.link.forget()
