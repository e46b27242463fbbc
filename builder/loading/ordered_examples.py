"""A stream with the order of `Sampler`, its padding and its resume, which `shuffle=` and `even=` ask for.

`datasets` can only deal out units. So the units of this stream are lanes: lane 5 has the positions 5, 5 + `LANES`,
5 + 2 `LANES` and so on of the epoch. Dealing lanes round-robin then gives rank r every `world`-th position from r on.
"""

import multiprocessing
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..errors import UsageError
from ..read.rows.locations import Row
from . import datasets_internals, orders
from . import ranks as dealing
from .examples import Examples, ReaderEpoch, Surroundings
from .ranks import Even
from .streams import TableStream
from .under_accelerate import Progress

LANES = 6720  # Most counts of ranks and of workers divide this.


class _FinishedPasses(set[tuple[int, int]]):
    """The process and the epoch of each pass that ran to its end, over all the copies that `datasets` makes."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "_FinishedPasses":
        return self


class OrderedExamples(Examples):
    """In its state, `start` is the position from which the ranks were dealt, and `position` the first that is left."""

    _PROGRESS_KEYS = ("position",)

    def __init__(self, stream: TableStream, seed: int | None, even: Even, reader_epoch: ReaderEpoch) -> None:
        super().__init__(stream, range(LANES), reader_epoch)
        self._seed = seed
        self._even = even
        self._world = 1
        self._own_rank: int | None = None  # None if `datasets` or a framework picks this rank's rows.
        self._finished = _FinishedPasses()

    def shard_data_sources(self, num_shards: int, index: int, contiguous: bool = True) -> Examples:
        # Deal lanes round-robin, or one worker would get all of a short epoch.
        return super().shard_data_sources(num_shards, index, contiguous=False)

    def shuffle_data_sources(self, generator: np.random.Generator) -> "OrderedExamples":
        return self._with_units(self._units)

    def _begin_pass(self, dataset: Any, surroundings: Surroundings) -> None:
        super()._begin_pass(dataset, surroundings)
        rank, world = surroundings.ranks or (0, 1)
        self._world = self._nodes or world
        self._own_rank = None if self._nodes or surroundings.sharding_framework else rank

    def _init_state_dict(self) -> dict[str, Any]:
        state = super()._init_state_dict()
        state.update(start=0, position=0, ranks=self._world, lanes=len(self._units), seed=str(self._seed))
        return state

    def _rows(self, state: dict[str, Any], epoch: int) -> Iterator[tuple[Progress, Row]]:
        if state["seed"] != str(self._seed):
            raise UsageError(f"The stream's state has shuffle={state['seed']}, and this stream shuffle={self._seed}.")
        if (state["ranks"], state["lanes"]) != (self._world, len(self._units)):
            self._deal_anew(state)
        return self._rows_from(state["start"], state["position"], epoch)

    def _deal_anew(self, state: dict[str, Any]) -> None:
        """Go on from the state of another number of ranks or workers."""
        is_of_a_whole_rank = state["lanes"] in (LANES, LANES / state["ranks"])
        if not is_of_a_whole_rank:
            raise UsageError("The state of a DataLoader's worker resumes only with as many workers and ranks.")
        if datasets_internals.IS_VERSION_3:
            # It reads some rows again and skips them, by a count that holds only for the same ranks.
            raise UsageError("On datasets 3, a stream resumes only on as many ranks. Upgrade, or use ps.Sampler.")
        state.update(start=state["position"], ranks=self._world, lanes=len(self._units))

    def _rows_from(self, start: int, resume: int, epoch: int) -> Iterator[tuple[Progress, Row]]:
        this_pass = os.getpid(), epoch
        if this_pass in self._finished and self._misses_new_epochs():
            raise UsageError(
                "Under Lightning, persistent workers would repeat the stream's order. Pass persistent_workers=False, "
                "or call the stream's set_epoch in on_train_epoch_end."
            )
        rows, world = len(self._stream.table), self._world
        for offset, row in self._stream.tagged(self._offsets_and_rows(start, resume, epoch), epoch):
            # All ranks are taken to be in step, so the round of one row for each is over.
            end_of_round = start + (offset // world + 1) * world
            yield {"position": min(end_of_round, rows + world)}, row
        self._finished.add(this_pass)

    def _misses_new_epochs(self) -> bool:
        """A worker that outlives its epoch never hears of Lightning's next one."""
        in_worker = multiprocessing.current_process().daemon
        return in_worker and self._seed is not None and self._surroundings.now().lightning_epoch is not None

    def _finish(self, state: dict[str, Any]) -> None:
        """`position` says already that nothing is left."""

    def _offsets_and_rows(self, start: int, resume: int, epoch: int) -> Iterator[tuple[int, int]]:
        """Our positions from `resume` on, as offsets from `start`, each with the number of its row."""
        rows = len(self._stream.table)
        first, end = resume - start, dealing.end_of_epoch(start, rows, self._world, self._even) - start
        pattern, period = self._pattern()
        for base in range(first // period * period, end, period):
            offsets = base + pattern
            offsets = offsets[(first <= offsets) & (offsets < end)]
            numbers = orders.rows_at(start + offsets, rows, self._seed, epoch)
            yield from zip(offsets.tolist(), numbers.tolist(), strict=True)

    def _pattern(self) -> tuple[np.ndarray, int]:
        """The offsets that are ours among the first few, and after how many offsets that repeats."""
        lanes, world = np.sort(np.asarray(self._units, np.int64)), self._world
        if self._own_rank is not None:  # Nobody deals to the ranks, so the lanes are those of this rank's share.
            return lanes * world + self._own_rank, LANES * world
        if LANES % world:  # `datasets` then takes one of every `world` rows that come, so lanes hold whole rounds.
            return (lanes[:, None] * world + np.arange(world)).ravel(), LANES * world
        return lanes, LANES
