"""An epoch in which groups of rows have set shares: a pure function of seed and epoch, like every other order."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import UsageError, abbreviate
from ..read import queries
from ..rows import shuffling
from ..rows.row_table import RowTable
from ..rows.skipping import Skipper


class Balance:
    """Each group goes round its rows in a cycle, and the next epoch goes on where this one stopped."""

    def __init__(self, table: RowTable, field: str, shares: Mapping[Any, float] | None, run: int, seed: int) -> None:
        _, groups, self._group_of = queries.grouped(table, field, 0, Skipper("error"))
        weights = np.ones(len(groups)) if shares is None else _weights(field, groups, shares)
        self.rows, self.run, self._seed = len(table), run, seed
        self._wanted = weights / (weights.sum() or 1) * self.rows / run
        self._sizes = np.bincount(self._group_of, minlength=len(groups))
        self._firsts = np.cumsum(self._sizes) - self._sizes
        cycle = np.lexsort((shuffling.mix(np.arange(self.rows), shuffling.key(seed, "cycle")), self._group_of))
        self._place = np.argsort(cycle) - self._firsts[self._group_of]  # Each row's place in its group's cycle.
        self._drawn = 0, np.zeros(len(groups), np.int64)  # An epoch, and each group's rows in all epochs before it.
        self.settings = {"balance": field, "groups": shuffling.key(groups, weights.tolist()), "per_group": run}

    def _counts(self, epoch: int) -> np.ndarray:
        """Each group's rows in an epoch. Its share is rounded up or down to whole runs, and one run may be short."""
        runs = np.floor(self._wanted + 1e-9).astype(np.int64)
        luck = (shuffling.mix(np.arange(len(runs)), shuffling.key(self._seed, epoch, "shares")) >> np.uint64(11)) + 1.0
        favoured = np.argsort(-(self._wanted - runs) / luck, kind="stable")[: -(-self.rows // self.run) - runs.sum()]
        counts = runs * self.run
        counts[favoured] += self.run
        counts[favoured[-1:]] -= -self.rows % self.run
        return counts

    def order(self, epoch: int) -> np.ndarray:
        """The rows of an epoch, in runs of one group. A short run comes last."""
        since, drawn = self._drawn if self._drawn[0] <= epoch else (0, 0 * self._sizes)
        drawn = sum((self._counts(earlier) for earlier in range(since, epoch)), drawn)
        self._drawn = max(epoch, 0), drawn
        counts, group, key = self._counts(epoch), self._group_of, shuffling.key(self._seed, epoch)
        size, start = self._sizes[group], (drawn % self._sizes)[group]
        ahead = (self._place - start) % size
        # Rows are shuffled only within the stretches between the end of the cycle and the end of this epoch.
        stretch = (ahead >= size - start).astype(int) + (ahead >= counts[group] % size)
        queue = np.lexsort((shuffling.mix(np.arange(self.rows), key), stretch, group))
        turns = np.repeat(np.arange(len(counts)), counts // self.run)
        turns = turns[shuffling.permutation(len(turns), shuffling.key(key, "turns"))]
        takers = np.concatenate([np.repeat(turns, self.run), np.repeat(np.arange(len(counts)), counts % self.run)])
        nth = np.argsort(np.argsort(takers, kind="stable")) - (np.cumsum(counts) - counts)[takers]
        return np.asarray(queue[self._firsts[takers] + nth % self._sizes[takers]])

    def shares_of_ranks(self, passes: Sequence[Sequence[int]], world: int, even: str | None) -> list[np.ndarray]:
        """Each rank's positions, in whole runs, after earlier `passes` of (ranks, rows that each used)."""
        left = np.arange(self.rows)
        for ranks, used in passes:
            left = np.sort(np.concatenate([share[used:] for share in self._dealt(left, ranks)]))
        shares = self._dealt(left, world)
        if even == "drop":
            return [share[: min(map(len, shares))] for share in shares]
        if even is None:
            return shares
        longest = max(map(len, shares))
        # A short run is filled from itself, and whole runs from the start of the epoch follow.
        own = [
            np.resize(share[share // self.run == share[-1:] // self.run], -len(share) % self.run) for share in shares
        ]
        first = np.resize(np.arange(self.rows), longest)
        return [np.concatenate([share, filling, first])[:longest] for share, filling in zip(shares, own, strict=True)]

    def _dealt(self, positions: np.ndarray, world: int) -> list[np.ndarray]:
        turn = (np.cumsum(np.diff(positions // self.run, prepend=-1) > 0) - 1) % world
        return [positions[turn == rank] for rank in range(world)]


def _weights(field: str, groups: list[str], shares: Mapping[Any, float]) -> np.ndarray:
    given = {queries.text_of(value): share for value, share in shares.items()}
    if unknown := [value for value, share in given.items() if value not in groups and share]:
        raise UsageError(
            f"shares names {abbreviate(unknown)}, but no row has that {field}. Rows have {abbreviate(groups)}."
        )
    if lacking := [value for value in groups if value not in given]:
        raise UsageError(f"shares lacks the {field} {abbreviate(lacking)}. Give it a share, or 0 to leave it out.")
    weights = np.array([given[value] for value in groups], float)
    if not np.isfinite(weights).all() or (weights < 0).any() or not weights.any():
        raise UsageError(f"The shares {dict(shares)} must not be negative, and not all 0.")
    return weights
