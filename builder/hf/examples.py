"""Streams as `datasets` iterates them. This file and builder.py hold every private hook of `datasets` that we use."""

import functools
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import Any

import datasets
import numpy as np
from datasets.iterable_dataset import ExamplesIterable

from ..errors import UsageError
from ..rows import shuffling
from ..rows.row_table import Row
from ..train import frameworks as ranks
from .streams import TableStream

_LANES = 6720  # Each is every 6,720th position of an epoch. Most counts of ranks and of workers divide this.
_DATASETS_3 = datasets.__version__.startswith("3.")


def _keep_decoded(step: Any) -> None:
    """Correct the features that datasets 3.6 gives the last step of a stream of ours, as that stream is made.

    They are wrong after `filter` and `rename_column`. It then sends decoded rows through Arrow, and after `filter` does
    not decode them again.
    """
    function = getattr(step, "function", None)
    if mask := getattr(step, "mask_column_name", None):
        before = step.features
        step._features = before and datasets.Features({name: each for name, each in before.items() if name != mask})
    elif isinstance(function, functools.partial) and getattr(function.func, "__name__", "") == "_rename_columns_fn":
        names, before = function.keywords["column_mapping"], step.ex_iterable.features
        step._features = before and datasets.Features({names.get(name, name): each for name, each in before.items()})


class Examples(ExamplesIterable):
    """Unlike the usual one, this resumes by position without reading what it skips, and prefetches across units."""

    _state_dict: Any

    def __init__(self, stream: TableStream, units: Sequence[Any]) -> None:
        super().__init__(stream.rows, {"units": list(units)})
        self._stream, self._units, self._epoch = stream, units, 0

    def _with(self, units: Sequence[Any]) -> "Examples":
        return Examples(self._stream, units)

    def _init_state_dict(self) -> dict[str, Any]:
        # `datasets` keeps the epoch and the ranks to itself, but its dataset calls this just before each pass.
        owners = (
            frame.f_locals.get("self")
            for frame in ranks.callers_in("datasets")
            if "datasets." in frame.f_globals.get("__name__", "")
        )
        self._prepare(dataset := next((owner for owner in owners if isinstance(owner, datasets.IterableDataset)), None))
        if _DATASETS_3 and dataset is not None:
            _keep_decoded(dataset._ex_iterable)
        self._state_dict = super()._init_state_dict() | {"data": self._stream.fingerprint}
        return self._state_dict

    def _prepare(self, dataset: Any) -> None:
        self._epoch = self._epoch if dataset is None else dataset.epoch

    def _state(self) -> dict[str, Any]:
        state: dict[str, Any] = self._state_dict or self._init_state_dict()
        if state["data"] != self._stream.fingerprint:
            raise UsageError(
                f"The stream's state is from other data: its fingerprint is {state['data']}, and this stream's is "
                f"{self._stream.fingerprint}. Resume with the same shards and options, or begin a new epoch."
            )
        return state

    def __iter__(self) -> Iterator[tuple[str, Row]]:
        state = self._state()
        for (unit, position), row in self._stream.rows(
            self._units, (state["shard_idx"], state["shard_example_idx"]), self._epoch
        ):
            state.update(shard_idx=unit, shard_example_idx=position + 1)
            yield row["key"], row
        state.update(shard_idx=len(self._units), shard_example_idx=0)

    def shuffle_data_sources(self, generator: np.random.Generator) -> "Examples":
        units = [self._units[at] for at in deepcopy(generator).permutation(len(self._units))]
        # With the longer units first, the shares of the nodes differ by one row at most.
        return self._with(sorted(units, key=lambda unit: -len(unit) if isinstance(unit, range) else 0))

    def shard_data_sources(self, num_shards: int, index: int, contiguous: bool = True) -> "Examples":
        chosen = self.split_shard_indices_by_worker(num_shards, index, contiguous=contiguous)
        return self._with([self._units[at] for at in chosen if at < len(self._units)])

    def reshard_data_sources(self) -> "Examples":
        return self._with(self._units)


class _Finished(set[Any]):
    """The passes that ran to their end, over all the copies that `datasets` makes of a stream."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Finished":
        return self


class OrderedExamples(Examples):
    """The order of `Sampler`, with its padding and its resume. Rank r gets every `world`-th position from r on."""

    def __init__(
        self, stream: TableStream, seed: int | None, even: str | None, lanes: Sequence[int] = range(_LANES)
    ) -> None:
        super().__init__(stream, lanes)
        self._seed, self._even = seed, even
        self._torch = ranks.torch_ranks()  # Spawned workers have no process group.
        self._world = 1
        self._own_rank: int | None = None
        self._lightning: int | None = None  # Its epoch, as of the start of a spawned worker.
        self._finished = _Finished()

    def _with(self, units: Sequence[Any]) -> "OrderedExamples":
        twin = OrderedExamples(self._stream, self._seed, self._even, units)
        twin._torch, twin._lightning, twin._finished = twin._torch or self._torch, self._lightning, self._finished
        return twin

    def __getstate__(self) -> dict[str, Any]:
        torch = None if ranks.sharding_framework() else ranks.torch_ranks() or self._torch
        return vars(self) | {"_torch": torch, "_lightning": self._lightning_epoch()}

    def _lightning_epoch(self) -> int | None:
        return self._lightning if (epoch := ranks.lightning_epoch()) is None else epoch

    def shard_data_sources(self, num_shards: int, index: int, contiguous: bool = True) -> Examples:
        return super().shard_data_sources(num_shards, index, contiguous=False)  # Or a short epoch would be all one's.

    def shuffle_data_sources(self, generator: np.random.Generator) -> "OrderedExamples":
        return self._with(self._units)

    def _prepare(self, dataset: Any) -> None:
        if dataset is not None:
            self._epoch = dataset.epoch or self._lightning_epoch() or 0
        if nodes := getattr(dataset, "_distributed", None):
            self._world, self._own_rank = nodes.world_size, None
        else:  # A framework that deals out the rows itself needs all of them, padded for its ranks.
            rank, self._world = ranks.torch_ranks() or self._torch or (0, 1)
            self._own_rank = None if ranks.sharding_framework() else rank

    def _init_state_dict(self) -> dict[str, Any]:
        state = super()._init_state_dict()
        state.update(start=0, position=0, ranks=self._world, lanes=len(self._units), seed=str(self._seed))
        return state

    def __iter__(self) -> Iterator[tuple[str, Row]]:
        state, world = self._state(), self._world
        if state["seed"] != str(self._seed):
            raise UsageError(f"The stream's state has shuffle={state['seed']}, and this stream shuffle={self._seed}.")
        if (state["ranks"], state["lanes"]) != (world, len(self._units)):
            if state["lanes"] not in (_LANES, _LANES / state["ranks"]):
                raise UsageError("The state of a DataLoader's worker resumes only with as many workers and ranks.")
            if _DATASETS_3:  # It reads some rows again and skips them, by a count that holds only for the same ranks.
                raise UsageError("On datasets 3, a stream resumes only on as many ranks. Upgrade, or use ps.Sampler.")
            state.update(start=state["position"], ranks=world, lanes=len(self._units))
        # A worker that outlives its epoch never hears of Lightning's next one.
        this_pass = (
            multiprocessing.current_process().daemon
            and self._lightning_epoch() is not None
            and (os.getpid(), self._epoch)
        )
        if this_pass and self._seed is not None and this_pass in self._finished:
            raise UsageError(
                "Under Lightning, persistent workers would repeat the stream's order. Pass persistent_workers=False, "
                "or call the stream's set_epoch in on_train_epoch_end."
            )
        start, rows = state["start"], len(self._stream.table)
        for position, row in self._stream.tagged(self._numbers(start, state["position"]), self._epoch):
            state["position"] = min(start + (position // world + 1) * world, rows + world)
            yield row["key"], row
        self._finished.add(this_pass)

    def _numbers(self, start: int, resume: int) -> Iterator[tuple[int, int]]:
        """This pass's positions, counted from `start`, each with its row."""
        rows, world = len(self._stream.table), self._world
        left = max(rows - start, 0)
        length = {"pad": left + -left % world, "drop": left - left % world, None: left}[self._even]
        lanes = np.sort(self._units)
        if self._own_rank is not None:
            block, size = lanes * world + self._own_rank, _LANES * world
        elif _LANES % world:  # `datasets` then takes one of every `world` rows in a row, so lanes hold whole rounds.
            block, size = (lanes[:, None] * world + np.arange(world)).ravel(), _LANES * world
        else:
            block, size = lanes, _LANES
        for base in range((resume - start) // size * size, length, size):
            positions = base + block[(base + block >= resume - start) & (base + block < length)]
            numbers = (start + positions) % rows
            if self._seed is not None:
                numbers = shuffling.permuted(numbers, rows, shuffling.key(self._seed, self._epoch))
            yield from zip(positions.tolist(), numbers.tolist(), strict=True)
