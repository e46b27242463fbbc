"""python -m benchmarks [SUITE ...]"""

import argparse
import importlib
import os
import warnings
from pathlib import Path

from . import link

SUITES = (
    "photos",
    "video",
    "renders",
    "reading",
    "packing",
    "remote",
    "upload",
    "tables",
    "recordio",
    "coco",
    "growth",
)


def main():
    parser = argparse.ArgumentParser(description="Run pose-shards and its peers side by side.")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}; default: all")
    parser.add_argument("--work", type=Path, default=Path("build/bench"), help="keeps the data between runs (20 GB)")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--sizes", nargs="+", metavar="WxH", help="of the photos; default: all four")
    parser.add_argument("--videos", nargs="+", type=Path, metavar="FILE", help="the sources of the suite `video`")
    parser.add_argument(
        "--few-peers", action="store_true", help="for the renders, only the baseline and the fastest peer"
    )
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()}")
    args.work = args.work.resolve()
    args.work.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    args.link = link.Link()
    os.environ |= link.environment(args.link.url, args.work / "hf")
    for suite in args.suites or SUITES:
        print(f"\n# {suite}", flush=True)
        importlib.import_module(f"benchmarks.{suite}").run(args)


if __name__ == "__main__":
    main()
