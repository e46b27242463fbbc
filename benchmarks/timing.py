"""Sides that take turns, and the lines that report them."""

import collections
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path


def in_turns(sides, rounds, before=lambda: None, warmed=False):
    """The median seconds of each side. Unless they have run, a first round warms the caches and is not counted."""
    seconds = {name: [] for name in sides}
    for _ in range(rounds + (not warmed)):
        for name, side in sides.items():
            before()
            start = time.perf_counter()
            rows = side()
            collections.deque(() if rows is None else rows, maxlen=0)
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(each[-rounds:]) for name, each in seconds.items()}


def warm(*folders):
    """Read every file. A virtual machine may drop idle pages from its cache while another side has its turn."""
    for folder in folders:
        for path in filter(Path.is_file, folder.rglob("*")):
            with open(path, "rb") as file:
                while file.read(1 << 20):
                    pass


def drop_from_page_cache(*folders):
    """Make the next reads go to the disk, as they do for a set that is larger than memory."""
    for folder in folders:
        for path in filter(Path.is_file, folder.rglob("*")):
            with open(path, "rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def rates(title, seconds, count, unit):
    print(f"\n{title}")
    for name, each in seconds.items():
        print(f"  {name:<44}{count / each:>12,.0f} {unit}/s{each:>9.3f} s")


def verdict(what, value, unit="x", at_least=None, at_most=None):
    target = f"at least {at_least}{unit}" if at_least else f"at most {at_most}{unit}"
    met = value >= at_least if at_least else at_most is None or value <= at_most
    aim = f"  (target {target}: {'met' if met else 'MISSED'})" if at_least or at_most is not None else ""
    print(f"  => {what}: {value:.2f}{unit}{aim}", flush=True)


def against_fastest(seconds, ours, target=None, peers=None):
    peer = min(peers or (name for name in seconds if name != ours), key=seconds.get)
    verdict(f"against {peer}", seconds[peer] / seconds[ours], at_least=target)


_MEASURED = """
import json, time
import pose_shards as ps
{setup}
def megabytes(field):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(field)) / 1000
base, start = megabytes("VmRSS"), time.perf_counter()
{code}
print(json.dumps([time.perf_counter() - start, megabytes("VmHWM") - base]))
"""


def in_new_process(code, setup=""):
    """The seconds that code takes, and its peak memory in MB beyond the imports."""
    program = _MEASURED.format(setup=setup, code=code)
    return json.loads(subprocess.run([sys.executable, "-c", program], check=True, stdout=subprocess.PIPE).stdout)


def megabytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6
