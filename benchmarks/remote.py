"""Reading from the Hub stand-in, behind 30 ms of delay and 200 Mbit/s."""

import collections
import re
import statistics
import time
from pathlib import Path

import datasets
from torch.utils.data import DataLoader

import pose_shards as ps

from . import peers, reference
from .link import BYTES_A_SECOND
from .reference import ROWS
from .timing import in_turns, rates, verdict

REPO, BARE, WINDOW = "user/reference", "user/bare", 256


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
    bare_tars(args)


def bare_tars(args):
    """Somebody's WebDataset tars, with no index. The rows stay encoded, so that the link is what limits both sides."""
    tars = Path(peers.tars(args.work)[0]).parent
    total = sum(path.stat().st_size for path in tars.iterdir())
    args.link.put(BARE, tars)

    def built_in():
        stream = datasets.load_dataset(
            "webdataset", data_files=f"hf://datasets/{BARE}/*.tar", split="train", streaming=True
        )
        return stream.decode(False)

    def ours():
        return ps.load_dataset(BARE, split="train", streaming=True, decode=False)

    sides = {"pose-shards": ours, "built-in webdataset loader": built_in}
    if counts := {sum(1 for _ in side()) for side in sides.values()} - {ROWS}:
        raise SystemExit(f"{counts} of {ROWS} rows arrived.")
    seconds = in_turns(sides, args.rounds, warmed=True)
    rates("Tars with no index, streamed", seconds, ROWS, "views")
    verdict("our use of the link", 100 * total / seconds["pose-shards"] / BYTES_A_SECOND, "%", at_least=90)
    verdict("the built-in loader's", 100 * total / seconds["built-in webdataset loader"] / BYTES_A_SECOND, "%")
    args.link.traffic()
    next(rows := iter(ours()))
    verdict("sent before the first row", sum(sent for _, sent in args.link.traffic()) / 1e6, " MB", at_most=32)
    rows.close()
