"""A stream as `datasets` iterates it: its units, its epoch and its state.

`datasets` wraps one of these in an `IterableDataset`. Before each pass, it asks for a copy with the units of this node
and this worker (`shard_data_sources`), has that make a fresh state (`_init_state_dict`), writes any saved state over
it, and iterates.
"""

import copy
import multiprocessing
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
from datasets.iterable_dataset import ExamplesIterable

from ..errors import UsageError
from ..read.reader import ShardReader
from ..read.rows.locations import Row
from . import datasets_internals, frameworks, under_accelerate
from .streams import TableStream
from .under_accelerate import Progress

Self = TypeVar("Self", bound="Examples")


class Surroundings(NamedTuple):
    """What a training framework does around a stream. A spawned worker cannot see it, and is told by its parent."""

    ranks: tuple[int, int] | None = None  # This process's rank, and the world size.
    sharding_framework: str | None = None
    lightning_epoch: int | None = None

    def now(self) -> "Surroundings":
        """What this process can see for itself, and else what it was told."""
        epoch = frameworks.lightning_epoch()
        return Surroundings(
            frameworks.torch_ranks() or self.ranks,
            frameworks.sharding_framework() or self.sharding_framework,
            self.lightning_epoch if epoch is None else epoch,
        )

    @property
    def dealt_to(self) -> int:
        """The number of ranks among which a framework deals out all that the stream gives."""
        return self.ranks[1] if self.ranks and self.sharding_framework else 1


class ReaderEpoch:
    """The epoch of a stream that has not been given one.

    It is that of the stream's reader, as of the load or of the caller's later `set_epoch` on it. What a sampler of
    the same reader does meanwhile is that sampler's own affair.
    """

    def __init__(self, reader: ShardReader | None) -> None:
        self._reader = reader
        self.at_load = 0 if reader is None else reader.epoch

    def __deepcopy__(self, memo: dict[int, Any]) -> "ReaderEpoch":
        return self

    def get(self) -> int:
        return self._reader.epoch if self._reader is not None and self._reader._has_own_epoch else self.at_load


class Examples(ExamplesIterable):
    """Unlike the usual one, this resumes by position without reading what it skips, and prefetches across units."""

    _PROGRESS_KEYS: ClassVar[tuple[str, ...]] = ("shard_idx", "shard_example_idx")
    _state_dict: Any

    def __init__(self, stream: TableStream, units: Sequence[Any], reader_epoch: ReaderEpoch) -> None:
        super().__init__(stream.rows, {"units": list(units)})
        self._stream = stream
        self._units = units
        self._reader_epoch = reader_epoch
        self._surroundings = Surroundings(frameworks.torch_ranks())
        self._epoch: int | None = None  # None until a dataset has begun a pass.
        self._nodes: int | None = None  # Among how many `datasets` splits this pass.
        self._ignores_nodes = False
        # With dispatch_batches=False, accelerate iterates a dataset of its own, and the user holds only the original.
        self._original_dataset: Any = None
        self._dataset_of_accelerate: Any = None

    def __getstate__(self) -> dict[str, Any]:
        surroundings = self._surroundings.now()
        if multiprocessing.context.get_spawning_popen() is None:  # Only a worker stays under this framework.
            surroundings = surroundings._replace(sharding_framework=self._surroundings.sharding_framework)
        return vars(self) | {"_surroundings": surroundings, "_original_dataset": None, "_dataset_of_accelerate": None}

    def __copy__(self: Self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self))
        return twin

    def _with_units(self: Self, units: Sequence[Any]) -> Self:
        twin = copy.copy(self)
        twin._units, twin.kwargs, twin._state_dict = units, {"units": list(units)}, None
        return twin

    def shuffle_data_sources(self, generator: np.random.Generator) -> "Examples":
        units = [self._units[position] for position in copy.deepcopy(generator).permutation(len(self._units))]
        # With the longer units first, the shares of the nodes differ by one row at most.
        units.sort(key=lambda unit: -len(unit) if isinstance(unit, range) else 0)
        return self._with_units(units)

    def shard_data_sources(self, num_shards: int, index: int, contiguous: bool = True) -> "Examples":
        if num_shards == self._surroundings.now().dealt_to > 1 and datasets_internals.is_splitting_by_node():
            twin = self._with_units(self._units)  # The framework is about to split the rows among these very ranks.
            twin._ignores_nodes = True
            return twin
        chosen = self.split_shard_indices_by_worker(num_shards, index, contiguous=contiguous)
        twin = self._with_units([self._units[position] for position in chosen if position < len(self._units)])
        if under_accelerate.is_preparing():
            twin._original_dataset = datasets_internals.calling_dataset()
        return twin

    def reshard_data_sources(self) -> "Examples":
        return self._with_units(self._units)

    def _init_state_dict(self) -> dict[str, Any]:
        dataset = datasets_internals.calling_dataset()
        if dataset is not None:
            self._begin_pass(dataset, self._surroundings.now())
        self._state_dict = super()._init_state_dict() | {"data": self._stream.fingerprint, "draws_epoch": self._epoch}
        return self._state_dict

    def _begin_pass(self, dataset: Any, surroundings: Surroundings) -> None:
        """Learn the epoch and the nodes, which `datasets` keeps to itself."""
        datasets_internals.keep_rows_decoded(dataset)
        if dataset.epoch:
            self._epoch = dataset.epoch
        elif surroundings.lightning_epoch is not None:
            self._epoch = surroundings.lightning_epoch
        elif surroundings.sharding_framework or datasets_internals.was_given_an_epoch(dataset):
            self._epoch = 0
        else:
            self._epoch = self._reader_epoch.get()
        self._nodes = None if self._ignores_nodes else datasets_internals.node_count(dataset)
        if self._original_dataset is not None:
            self._dataset_of_accelerate = dataset
            datasets_internals.pass_on_loaded_state(self._original_dataset, dataset)

    def __iter__(self) -> Iterator[tuple[str, Row]]:
        state = self._state_dict or self._init_state_dict()
        self._check_pass(state)
        if self._dataset_of_accelerate is not None:
            datasets_internals.share_progress(self._original_dataset, self._dataset_of_accelerate)
        # A state from the middle of an epoch goes on with the order and the crops of that epoch.
        # datasets 3 may count the first rows itself, and leave our progress at the start.
        is_resumed = any(state[key] for key in self._PROGRESS_KEYS) or datasets_internals.IS_VERSION_3
        if not is_resumed:
            state["draws_epoch"] = self._epoch
        rows = self._rows(state, state["draws_epoch"])
        if under_accelerate.reads_ahead():
            for row in under_accelerate.Lag(state, self._PROGRESS_KEYS).follow(rows):
                yield row["key"], row
        else:
            for progress, row in rows:
                state.update(progress)
                yield row["key"], row
            self._finish(state)

    def _check_pass(self, state: dict[str, Any]) -> None:
        if self._epoch is None:
            raise datasets_internals.changed("how a pass over a stream begins")
        if not self._stream.accepts(state["data"]):
            raise UsageError(
                f"The stream's state is from other data: its fingerprint is {state['data']}, and this stream's is "
                f"{self._stream.fingerprint}. Resume with the same shards and options, or begin a new epoch."
            )
        surroundings = self._surroundings.now()
        if surroundings.dealt_to > 1 and self._nodes not in (None, 1):
            raise UsageError(
                f"{surroundings.sharding_framework} deals out the stream's rows to {surroundings.dealt_to} ranks, and "
                f"the stream gives only the share of one of {self._nodes} nodes. Leave out split_dataset_by_node."
            )

    def _rows(self, state: dict[str, Any], epoch: int) -> Iterator[tuple[Progress, Row]]:
        """The rows from where the state says, each with the progress after it."""
        rows = self._stream.rows(self._units, (state["shard_idx"], state["shard_example_idx"]), epoch)
        return (({"shard_idx": unit, "shard_example_idx": position + 1}, row) for (unit, position), row in rows)

    def _finish(self, state: dict[str, Any]) -> None:
        state.update(shard_idx=len(self._units), shard_example_idx=0)
