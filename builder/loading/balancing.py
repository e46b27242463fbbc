"""An epoch in which groups of rows have set shares: a pure function of seed and epoch, like every other order."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import UsageError, abbreviate
from ..read import queries
from ..read.rows import shuffling
from ..read.rows.options import Skipper
from ..read.rows.row_table import RowTable


class Balance:
    """Each group goes round its rows in a cycle, and the next epoch goes on where this one stopped.

    An epoch is made of runs of `run` rows of one group. The groups are the values that `field` has in `epoch`.
    """

    def __init__(
        self, table: RowTable, field: str, shares: Mapping[Any, float] | None, run: int, seed: int, epoch: int
    ) -> None:
        _, groups, self._group_of_row = queries.grouped(table, field, epoch, Skipper("error"))
        weights = np.ones(len(groups)) if shares is None else _weights(field, groups, shares)
        self.rows = len(table)
        self.run = run
        self.settings = {"balance": field, "groups": shuffling.key(groups, weights.tolist()), "per_group": run}
        self._seed = seed
        self._wanted_runs = weights / (weights.sum() or 1) * self.rows / run
        self._sizes = np.bincount(self._group_of_row, minlength=len(groups))
        self._group_starts = np.cumsum(self._sizes) - self._sizes  # Where each begins, in rows sorted by group.
        draws = shuffling.mix(np.arange(self.rows), shuffling.key(seed, "cycle"))
        cycles = np.lexsort((draws, self._group_of_row))
        self._place_in_cycle = np.argsort(cycles) - self._group_starts[self._group_of_row]
        self._last_taken = 0, np.zeros(len(groups), np.int64)  # The last answer of `_taken_before`, after its epoch.

    def _counts(self, epoch: int) -> np.ndarray:
        """Each group's rows in an epoch. Its share is rounded up or down to whole runs, and one run may be short."""
        runs = np.floor(self._wanted_runs + 1e-9).astype(np.int64)
        spare_runs = math.ceil(self.rows / self.run) - runs.sum()
        draws = shuffling.mix(np.arange(len(runs)), shuffling.key(self._seed, epoch, "shares")) >> np.uint64(11)
        claims = (self._wanted_runs - runs) / (draws + 1.0)
        rounded_up = np.argsort(-claims, kind="stable")[:spare_runs]
        counts = runs * self.run
        counts[rounded_up] += self.run
        counts[rounded_up[-1:]] -= -self.rows % self.run
        return counts

    def _taken_before(self, epoch: int) -> np.ndarray:
        """Each group's rows in all earlier epochs."""
        since, taken = self._last_taken
        if since > epoch:
            since, taken = 0, np.zeros_like(taken)
        for earlier in range(since, epoch):
            taken = taken + self._counts(earlier)
        self._last_taken = max(epoch, 0), taken
        return taken

    def order(self, epoch: int) -> np.ndarray:
        """The rows of an epoch, in runs of one group. A short run comes last."""
        counts = self._counts(epoch)
        key = shuffling.key(self._seed, epoch)
        queues = self._queues(counts, self._taken_before(epoch), key)
        groups = np.arange(len(counts))
        group_of_run = np.repeat(groups, counts // self.run)
        group_of_run = group_of_run[shuffling.permutation(len(group_of_run), shuffling.key(key, "turns"))]
        group_at = np.concatenate([np.repeat(group_of_run, self.run), np.repeat(groups, counts % self.run)])
        # For each position, how many earlier ones belong to its group.
        turn = np.argsort(np.argsort(group_at, kind="stable")) - (np.cumsum(counts) - counts)[group_at]
        return np.asarray(queues[self._group_starts[group_at] + turn % self._sizes[group_at]])

    def _queues(self, counts: np.ndarray, taken: np.ndarray, key: int) -> np.ndarray:
        """All rows by group, and each group's rows in the order in which this epoch takes them.

        Rows are shuffled only within the stretches that the end of the cycle and the end of this epoch mark off, so
        that no row repeats before all of its group have come.
        """
        group = self._group_of_row
        size = self._sizes[group]
        start = (taken % self._sizes)[group]
        distance = (self._place_in_cycle - start) % size
        after_cycle = distance >= size - start
        after_epoch = distance >= counts[group] % size
        stretch = np.count_nonzero([after_cycle, after_epoch], axis=0)
        return np.asarray(np.lexsort((shuffling.mix(np.arange(self.rows), key), stretch, group)))


def _weights(field: str, groups: list[str], shares: Mapping[Any, float]) -> np.ndarray:
    given = {queries.text_of(value): share for value, share in shares.items()}
    known = set(groups)
    unknown = [value for value, share in given.items() if value not in known and share]
    if unknown:
        raise UsageError(
            f"shares names {abbreviate(unknown)}, but no row has that {field}. Rows have {abbreviate(groups)}."
        )
    lacking = [value for value in groups if value not in given]
    if lacking:
        raise UsageError(f"shares lacks the {field} {abbreviate(lacking)}. Give it a share, or 0 to leave it out.")
    weights = np.array([given[value] for value in groups], float)
    if not np.isfinite(weights).all() or (weights < 0).any() or not weights.any():
        raise UsageError(f"The shares {dict(shares)} must not be negative, and not all 0.")
    return weights
