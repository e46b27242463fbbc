"""The table of small fields: remote and local queries, and what it adds to a pack."""

import functools
import os
import shutil
import time

import numpy as np
import pyarrow.parquet as pq

import pose_shards as ps
from pose_shards_builder.write.pose_files import encode

from . import reference
from .link import TOKEN
from .timing import in_new_process, in_turns, rates, verdict, warm

SPECIES = [f"species {number}" for number in range(20)]
CONDITION = {"npz.species": SPECIES[3]}


def write(folder, poses, views, poses_per_shard):
    """Named poses whose views each have a camera, 17 keypoints and a species."""
    noise = np.random.default_rng(0)
    with ps.ShardWriter(folder, poses_per_shard) as writer:
        for pose in range(poses):
            arrays = {"K": noise.random((3, 3)), "keypoints": noise.random((17, 3), np.float32)}
            data = encode("view.npz", arrays | {"species": SPECIES[pose % 20]})
            writer.add(f"walk{pose // 100}/{pose % 100}", {f"npz/view_{view}.npz": data for view in range(views)})


def with_table(source, folder):
    shutil.copytree(source, folder, copy_function=os.link, dirs_exist_ok=True)
    ps.index(folder, table=True)


def run(args):
    remote(args)
    local(args)
    packing(args)


def remote(args):
    folder = reference.once(args.work / "many_shards", lambda folder: write(folder, 2000, 4, 2))
    print("\n1,000 shards with 8,000 views, packed straight to the Hub's stand-in")
    ps.pack(folder, "hf://datasets/user/many", token=TOKEN)
    queries = {
        "where on one field": lambda reader: reader.where(CONDITION),
        "where on a name": lambda reader: reader.where({"name": "walk7/3"}),
        "pose by name, with its row": lambda reader: reader.pose("walk7/3"),
    }
    for name, query in queries.items():
        args.link.traffic()
        start = time.perf_counter()
        query(ps.ShardReader("user/many"))
        seconds, lines = time.perf_counter() - start, [line for line, _ in args.link.traffic()]
        of_shards = sum(line.endswith((".tar", ".idx")) for line in lines)
        verdict(f"{name}, in {seconds:.2f} s, with {of_shards} tars or indexes", len(lines), " requests", at_most=100)


def local(args):
    rows = 1_000_000
    plain = reference.once(args.work / "million", lambda folder: write(folder, rows // 8, 8, 500))
    tabled = reference.once(args.work / "million_table", functools.partial(with_table, plain))
    warm(tabled)

    def ours(folder):
        return len(ps.ShardReader(folder).where(CONDITION))

    def arrow():
        filters = [("npz.species", "=", SPECIES[3])]
        return len(
            pq.read_table(tabled / "table", columns=["npz.species"], filters=filters, read_dictionary=["npz.species"])
        )

    start = time.perf_counter()
    if not ours(plain) == ours(tabled) == arrow() == rows // 20:
        raise SystemExit("The sides disagree.")
    scan = time.perf_counter() - start
    unused_readers = []
    sides = {
        "pose-shards, from opening the set": lambda: [ours(tabled)],
        "pose-shards, the first query of a reader": lambda: [unused_readers.pop().where(CONDITION)],
        "pyarrow, filtered": lambda: [arrow()],
    }
    seconds = in_turns(sides, 5 * args.rounds, before=lambda: unused_readers.append(ps.ShardReader(tabled)))
    rates(f"where on one text field of {rows:,} local rows", seconds | {"without the table": scan}, rows, "rows")
    with_opening, query, peer = seconds.values()
    verdict("against the scan of the tars", scan / with_opening, at_least=20)
    verdict("the query's time, of pyarrow's", query / peer, at_most=2)
    verdict("the same with opening the set", with_opening / peer)


def packing(args):
    renders, out = reference.renders(args.work), args.work / "packed"

    def clear():
        shutil.rmtree(out, ignore_errors=True)
        os.sync()
        warm(renders)

    def pack(table):
        return ps.pack(renders, out, reference.POSES_PER_SHARD, table=table, workers=2, progress=False).shards

    seconds = in_turns({"with the table": lambda: pack(True), "without": lambda: pack(False)}, 2 * args.rounds, clear)
    rates("pack of the reference renders", seconds, reference.ROWS, "views")
    verdict("more time with the table", 100 * (seconds["with the table"] / seconds["without"] - 1), "%", at_most=25)
    source = args.work / "million"
    for poses in (30_000, 120_000):
        peaks = []
        for table in (False, True):
            shutil.rmtree(out, ignore_errors=True)
            setup = "import pyarrow.parquet, numpy as np"
            code = (
                f"with ps.ShardWriter({str(out)!r}, table={table}) as writer:\n"
                f"    for pose in range({poses}): writer.add(pose, {{'npz/view.npz': data}})"
            )
            setup += f"\ndata = ps.ShardReader({str(source)!r}, decode=False)[0]['npz']"
            peaks.append(in_new_process(code, setup)[1])
        verdict(f"memory that the table adds to writing {poses:,} poses", peaks[1] - peaks[0], " MB")
    shutil.rmtree(out)
