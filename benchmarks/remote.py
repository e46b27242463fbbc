"""Reading from the Hub stand-in, behind 30 ms of delay and 200 Mbit/s."""

import collections
import re
import statistics
import time

from torch.utils.data import DataLoader

import pose_shards as ps

from . import reference
from .link import BYTES_A_SECOND
from .reference import ROWS
from .timing import verdict

REPO, WINDOW = "user/reference", 256


def run(args):
    folder = reference.shards(args.work)
    total = sum(path.stat().st_size for path in folder.glob("*.tar"))
    args.link.put(REPO, folder)

    def measure(rows):
        args.link.traffic()
        start = time.perf_counter()
        if (count := sum(1 for _ in rows())) != ROWS:
            raise SystemExit(f"{count} of {ROWS} rows arrived.")
        seconds, traffic = time.perf_counter() - start, args.link.traffic()
        resolves = collections.Counter(
            found[1] for line, _ in traffic if (found := re.search(r"/resolve/.*(shard_\d+)", line))
        )
        return seconds, sum(sent for _, sent in traffic), max(resolves.values())

    def stream(**options):
        return ps.load_dataset(REPO, split="train", streaming=True, images="numpy", **options)

    def shuffled():
        reader = ps.ShardReader(REPO)
        return (
            key
            for batch in DataLoader(reader, 32, sampler=ps.Sampler(reader, window=WINDOW), num_workers=2)
            for key in batch["key"]
        )

    sides = {
        "stream": stream,
        "npz column": lambda: stream(columns=["npz"]),
        f"shuffled, window={WINDOW}, 2 workers": shuffled,
    }
    rounds = [[measure(rows) for rows in sides.values()] for _ in range(args.rounds)]
    whole, column, mixed = found = [
        list(map(statistics.median, zip(*side, strict=True))) for side in zip(*rounds, strict=True)
    ]
    for name, (seconds, sent, _) in zip(sides, found, strict=True):
        print(f"  {name:<44}{ROWS / seconds:>12,.0f} views/s{seconds:>9.3f} s{sent / 1e6:>9.1f} MB")
    verdict("a stream's use of the link", 100 * min(whole[1], total) / whole[0] / BYTES_A_SECOND, "%", at_least=85)
    verdict("bytes fetched for the npz column", 100 * column[1] / total, "%", at_most=15)
    verdict("/resolve calls for a shard", whole[2], "", at_most=2)
    verdict("a shuffled epoch's rate, of the sequential", 100 * whole[0] / mixed[0], "%", at_least=70)
    verdict("a shuffled epoch's bytes", mixed[1] / total, at_most=1.3)
    next(iter(stream()))
    verdict(
        "other shards' indexes before the first row",
        sum(".idx" in line for line, _ in args.link.traffic()) - 1,
        "",
        at_most=0,
    )
