"""Sharding the positions of an epoch across ranks, for the sampler and for streams alike.

An epoch is one order of its rows that all ranks share. Rank r takes every `world`-th position from r on. Positions
past the last row are padding, and wrap around to the start of the order.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np

Even = Literal["pad", "drop"] | None


def end_of_epoch(start: int, rows: int, world: int, even: Even) -> int:
    """The first position that no rank takes, when sharding begins at `start`."""
    left = max(rows - start, 0)
    if even == "pad":
        left += -left % world
    elif even == "drop":
        left -= left % world
    return start + left


def positions_of_rank(start: int, rows: int, rank: int, world: int, even: Even) -> range:
    return range(start + rank, end_of_epoch(start, rows, world, even), world)


def shares_in_runs(rows: int, run: int, earlier: Sequence[Sequence[int]], world: int, even: Even) -> list[np.ndarray]:
    """Each rank's positions, when `run` positions in a row must stay on one rank.

    Ranks can stop in the middle of different runs, so no single position tells what is left of an epoch. `earlier` has
    for each earlier pass over this epoch the number of its ranks, and the rows that each of them used.
    """
    left = np.arange(rows)
    for earlier_world, used in earlier:
        left = np.sort(np.concatenate([share[used:] for share in _shard_runs(left, run, earlier_world)]))
    shares = _shard_runs(left, run, world)
    if even == "pad":
        longest = max(map(len, shares))
        return [_padded(share, longest, rows, run) for share in shares]
    if even == "drop":
        shortest = min(map(len, shares))
        return [share[:shortest] for share in shares]
    return shares


def _shard_runs(positions: np.ndarray, run: int, world: int) -> list[np.ndarray]:
    starts_a_run = np.diff(positions // run, prepend=-1) > 0
    rank_of_position = (np.cumsum(starts_a_run) - 1) % world
    return [positions[rank_of_position == rank] for rank in range(world)]


def _padded(share: np.ndarray, length: int, rows: int, run: int) -> np.ndarray:
    """A short last run is filled from itself, and whole runs from the start of the epoch follow."""
    last_run = share[share // run == share[-1:] // run]
    filling = np.resize(last_run, -len(share) % run)
    from_start = np.resize(np.arange(rows), length)
    return np.concatenate([share, filling, from_start])[:length]
