"""Timing whole epochs of training batches, for the suites `renders` and `photos`."""

import collections
import ctypes
import platform
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import torch
import xxhash
from torch.utils.data import DataLoader, IterableDataset

import pose_shards as ps

from .timing import drop_from_page_cache, warm

BATCH, CORES = 32, 2


def set_up():
    """One thread for each worker, and a malloc that keeps freed memory. The workers of every side inherit both.

    By default, glibc hands each large image back to the system, and `cv2.imread` then spends up to half of its time on
    page faults. Our decoder does not, so that would flatter us.
    """
    cv2.setNumThreads(0)
    torch.set_num_threads(1)
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 1 << 30)
        mallopt(mmap_threshold, 32 << 20)


def _nothing():
    pass


@dataclass
class Side:
    epoch: Callable  # From the number of an epoch to its batches.
    pixels: object = None  # Sides with the same value here, other than None, must give the same pixels.
    epochs: int = 1  # A fast side runs several in a turn, each with other crops.
    before: Callable = _nothing
    after: Callable = _nothing
    reads: Sequence[Path] = ()  # Folders of its own, to bring into the page cache before its turn.


def in_dataloader(dataset, collate=None):
    sampler = None if isinstance(dataset, IterableDataset) else ps.Sampler(dataset)
    loader = DataLoader(dataset, BATCH, sampler=sampler, num_workers=CORES, persistent_workers=True, collate_fn=collate)

    def epoch(number):
        if sampler is not None:
            sampler.set_epoch(number)
        return loader

    return epoch


def in_loader(reader):
    loader = ps.Loader(reader, BATCH, workers=CORES)

    def epoch(number):
        loader.set_epoch(number)
        return loader

    return epoch


def _check(title, sides, rows):
    """Every side must give each row once, in the same dtypes and shapes. This also starts workers and fills caches."""
    forms, digests = set(), collections.defaultdict(set)
    for name, side in sides.items():
        side.before()
        ids, digest = [], xxhash.xxh3_64()
        for batch in side.epoch(0):
            images = [np.asarray(batch[key]) for key in ("depth", "rgb", "seg") if key in batch]
            forms.add(tuple((image.dtype, image.shape[1:]) for image in images))
            ids += map(str, batch["npz"]["ids"].tolist())
            digest.update(b"".join(image.tobytes() for image in images))
        side.after()
        if not len(ids) == len(set(ids)) == rows:
            raise SystemExit(f"{title}: {name} does not give every row once.")
        if side.pixels is not None:
            digests[side.pixels].add(digest.digest())
    if len(forms) > 1 or any(len(same) > 1 for same in digests.values()):
        raise SystemExit(f"{title}: the sides give different batches: {forms}")


def compare(title, sides, baseline, rows, rounds, folders, cold=False):
    """Print each side's rows a second, and its ratio to the baseline of the same run. Returns the median rates."""
    _check(title, sides, rows)
    rates, epoch = {name: [] for name in sides}, 0
    for _ in range(rounds):
        for name, side in sides.items():
            side.before()
            warm(*folders, *side.reads)
            seconds = 0
            for _ in range(side.epochs):
                epoch += 1
                if cold:
                    drop_from_page_cache(*folders, *side.reads)
                start = time.perf_counter()
                collections.deque(side.epoch(epoch), maxlen=0)
                seconds += time.perf_counter() - start
            rates[name].append(rows * side.epochs / seconds)
            side.after()

    print(f"\n{title}: the median, and the range over {rounds} runs")
    for name, own in rates.items():
        ratios = np.array(own) / rates[baseline]
        spread = f"{np.median(ratios):6.2f}x  ({ratios.min():.2f} to {ratios.max():.2f})"
        print(f"  {name:<46}{np.median(own):>8,.0f} rows/s{spread}", flush=True)
    return {name: float(np.median(own)) for name, own in rates.items()}


def bytes_read(reader):
    """What this process reads for a row, on average over an epoch."""

    def total():
        return int(Path("/proc/self/io").read_text().split()[1])

    reader[0]
    start = total()
    collections.deque(reader, maxlen=0)
    return (total() - start) / len(reader)
