"""A stream with the order of `Sampler`, its padding and its resume, which `shuffle=` and `even=` ask for.

`datasets` can only shard units. So the units of this stream are lanes: lane 5 has the positions 5, 5 + `LANES`,
5 + 2 `LANES` and so on of the epoch. Sharding lanes round-robin then gives rank r every `world`-th position from r on.
"""

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from ..errors import UsageError
from ..read.rows.columns import Row
from . import datasets_internals, orders, ranks
from .examples import Examples, Load, Progress
from .ranks import Even
from .streams import TableStream

LANES = 6720  # Most counts of ranks and of workers divide this.


class OrderedExamples(Examples):
    """In its state, rows were sharded across the ranks from `start` on, and `position` is the first that is left."""

    _PROGRESS_KEYS = ("position",)

    def __init__(self, stream: TableStream, seed: int | None, even: Even, load: Load) -> None:
        super().__init__(stream, range(LANES), load)
        self._seed = seed
        self._even = even
        self._world = 1
        self._own_rank: int | None = None  # None if `datasets` or a framework picks this rank's rows.

    def shard_data_sources(self, num_shards: int, index: int, contiguous: bool = True) -> Examples:
        # Shard lanes round-robin, or one worker would get all of a short epoch.
        return super().shard_data_sources(num_shards, index, contiguous=False)

    def shuffle_data_sources(self, generator: np.random.Generator) -> "OrderedExamples":
        return self._with_units(self._units)

    def _begin_pass(self, this_pass: datasets_internals.Pass) -> None:
        super()._begin_pass(this_pass)
        rank, world = self._schedule.torch_ranks
        self._world = self._nodes or world
        self._own_rank = None if self._nodes or self._is_under_accelerate() else rank

    def _share(self, this_pass: datasets_internals.Pass) -> Hashable:
        return super()._share(this_pass), *self._units[:1]

    def _init_state_dict(self) -> dict[str, Any]:
        state = super()._init_state_dict()
        state.update(start=0, position=0, ranks=self._world, lanes=len(self._units), seed=str(self._seed))
        if self._stream.table.has_takes:
            state["order_ranks"] = 0  # The order of videos is made for a number of ranks, and a resumed epoch keeps it.
        return state

    def _rows(self, state: dict[str, Any], epoch: int) -> Iterator[tuple[Progress, Row]]:
        if state["seed"] != str(self._seed):
            raise UsageError(f"The stream's state has shuffle={state['seed']}, and this stream shuffle={self._seed}.")
        if (state["ranks"], state["lanes"]) != (self._world, len(self._units)):
            self._shard_anew(state)
        if "order_ranks" in state and not state["position"]:
            state["order_ranks"] = self._world
        return self._rows_from(state["start"], state["position"], epoch, state.get("order_ranks", 1))

    def _shard_anew(self, state: dict[str, Any]) -> None:
        """Go on from the state of another number of ranks or workers."""
        is_of_a_whole_rank = state["lanes"] in (LANES, LANES / state["ranks"])
        if not is_of_a_whole_rank:
            raise UsageError("The state of a DataLoader's worker resumes only with as many workers and ranks.")
        if datasets_internals.IS_VERSION_3:
            # It reads some rows again and skips them, by a count that holds only for the same ranks.
            raise UsageError("On datasets 3, a stream resumes only on as many ranks. Upgrade, or use ps.Sampler.")
        state.update(start=state["position"], ranks=self._world, lanes=len(self._units))

    def _rows_from(self, start: int, resume: int, epoch: int, order_ranks: int) -> Iterator[tuple[Progress, Row]]:
        assert self._pass is not None
        # `take` and `skip` must give the same rows in every pass, or rows would move between their two parts.
        keeps_order = self._pass.is_sliced and self._pass.given_epoch is None
        order_epoch = self._load.first_epoch if keeps_order else epoch
        offsets_and_rows = self._offsets_and_rows(start, resume, order_epoch, order_ranks)
        rows, world = len(self._stream.table), self._world
        for offset, row in self._stream.tagged(offsets_and_rows, epoch):
            # All ranks are taken to be in step, so the round of one row for each is over.
            end_of_round = start + (offset // world + 1) * world
            yield {"position": min(end_of_round, rows + world)}, row

    def _finish(self, state: dict[str, Any]) -> None:
        """`position` says already that nothing is left."""

    def _offsets_and_rows(self, start: int, resume: int, epoch: int, order_ranks: int) -> Iterator[tuple[int, int]]:
        """Our positions from `resume` on, as offsets from `start`, each with the number of its row."""
        rows = len(self._stream.table)
        first, end = resume - start, ranks.end_of_epoch(start, rows, self._world, self._even) - start
        pattern, period = self._pattern()
        groups = None if self._seed is None else orders.groups_of_videos(self._stream.table)
        order = None
        if groups is not None and self._seed is not None:
            workers = max(round(period / len(pattern) / self._world), 1)
            order = orders.by_groups(groups, self._seed, epoch, [order_ranks, workers])
        for base in range(first // period * period, end, period):
            offsets = base + pattern
            offsets = offsets[(first <= offsets) & (offsets < end)]
            if order is None:
                numbers = orders.rows_at(start + offsets, rows, self._seed, epoch)
            else:
                numbers = order[(start + offsets) % rows]
            yield from zip(offsets.tolist(), numbers.tolist(), strict=True)

    def _pattern(self) -> tuple[np.ndarray, int]:
        """The offsets that are ours among the first few, and after how many offsets that repeats."""
        lanes, world = np.sort(np.asarray(self._units, np.int64)), self._world
        if self._own_rank is not None:  # No framework shards the stream, so select this rank's rows here.
            return lanes * world + self._own_rank, LANES * world
        if LANES % world:  # `datasets` then takes one of every `world` rows that come, so lanes hold whole rounds.
            return (lanes[:, None] * world + np.arange(world)).ravel(), LANES * world
        return lanes, LANES
