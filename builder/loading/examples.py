"""A stream as `datasets` iterates it: its units, its epoch and its state.

`datasets` wraps one of these in an `IterableDataset`. Before each pass, it asks for a copy with the units of this node
and this worker (`shard_data_sources`), has that make a fresh state (`_init_state_dict`), writes any saved state over
it, and iterates.
"""

import copy
import multiprocessing
import uuid
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np
from datasets.iterable_dataset import ExamplesIterable

from ..errors import UsageError
from ..read import frameworks
from ..read.epochs import Epoch
from ..read.rows.columns import Row
from ..storage.workers import SharedIntegers
from . import datasets_internals
from .schedule import Schedule
from .streams import TableStream

Self = TypeVar("Self", bound="Examples")
Progress = Mapping[str, int]  # The entries of a stream's state that move with each row.

_BUFFERED = (
    "A resume from this state would lose the rows in the buffer of the stream's shuffle() method. Leave that call "
    "out, and load with ps.load_dataset(..., streaming=True, shuffle=0), which resumes exactly."
)
_READ_AHEAD = (
    "Workers or accelerate read this stream, so its own state does not tell which rows your loop has had. Save the "
    "state of torchdata's StatefulDataLoader, which accelerate uses with "
    "DataLoaderConfiguration(use_stateful_dataloader=True, dispatch_batches=False)."
)


class Load:
    """What all copies of one stream share. `datasets` copies a stream for each of its steps and passes."""

    def __init__(self, reader_epoch: Epoch) -> None:
        self.name = uuid.uuid4().hex
        self.reader_epoch = reader_epoch
        self.first_epoch = reader_epoch.number
        self.schedules: dict[Any, Schedule] = {}  # Each share of the rows, such as that of a node, counts its passes.
        self.indirect_passes = SharedIntegers(0)  # It grows with each pass in a worker or under accelerate.

    def __deepcopy__(self, memo: dict[int, Any]) -> "Load":
        return self


class _ExactnessCheck:
    """An entry of a stream's state. `state_dict` copies each entry, and this one then refuses an inexact state."""

    def __init__(self, load: Load, this_pass: datasets_internals.Pass | None) -> None:
        self._load = load
        self._is_buffered = this_pass is not None and this_pass.has_shuffle_buffer
        self._is_read_ahead = this_pass is not None and this_pass.is_under_accelerate
        self._is_dispatched = this_pass is not None and this_pass.is_dispatched
        self._indirect_passes = load.indirect_passes.cells[0]

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if not datasets_internals.is_saving_state():
            return self
        if self._is_buffered:
            raise UsageError(_BUFFERED)
        is_read_elsewhere = self._load.indirect_passes.cells[0] != self._indirect_passes
        is_matched_with_batch = frameworks.is_stateful_loader_calling() and not self._is_dispatched
        if (self._is_read_ahead or is_read_elsewhere) and not is_matched_with_batch:
            raise UsageError(_READ_AHEAD)
        return True


class _PassEpoch:
    """The epoch in a state of a pass that has not begun. datasets 3 copies that state, and saves the copy later."""

    number: int | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.number if datasets_internals.is_saving_state() else self


class Examples(ExamplesIterable):
    """Unlike the usual one, this resumes by position without reading what it skips, and prefetches across units."""

    _PROGRESS_KEYS: ClassVar[tuple[str, ...]] = ("shard_idx", "shard_example_idx")
    _state_dict: Any

    def __init__(self, stream: TableStream, units: Sequence[Any], load: Load) -> None:
        super().__init__(stream.rows, {"units": list(units)})
        self._stream = stream
        self._units = units
        self._load = load
        self._schedule = Schedule()  # A dataset's own takes its place when that begins a pass.
        self._pass: datasets_internals.Pass | None = None
        self._nodes: int | None = None  # Among how many `datasets` splits this pass.
        self._ignores_nodes = False
        self._torch_ranks_of_parent = frameworks.torch_ranks()
        self._is_in_worker_of_accelerate = False

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker is told what only its parent can see."""
        state = vars(self) | {"_pass": None, "_torch_ranks_of_parent": self._torch_ranks()}
        if multiprocessing.context.get_spawning_popen() is not None:
            state["_is_in_worker_of_accelerate"] = self._is_under_accelerate()
        return state

    def _torch_ranks(self) -> tuple[int, int] | None:
        return frameworks.torch_ranks() or self._torch_ranks_of_parent

    def _is_under_accelerate(self) -> bool:
        return self._is_in_worker_of_accelerate or frameworks.is_accelerate_iterating()

    def _ranks_of_accelerate(self) -> int:
        """Return the number of ranks among which accelerate shards all that the stream gives."""
        ranks = self._torch_ranks()
        return ranks[1] if ranks and self._is_under_accelerate() else 1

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
        if num_shards == self._ranks_of_accelerate() > 1 and datasets_internals.is_splitting_by_node():
            twin = self._with_units(self._units)  # accelerate is about to split the rows among these very ranks.
            twin._ignores_nodes = True
            return twin
        chosen = self.split_shard_indices_by_worker(num_shards, index, contiguous=contiguous)
        return self._with_units([self._units[position] for position in chosen if position < len(self._units)])

    def reshard_data_sources(self) -> "Examples":
        return self._with_units(self._units)

    def _init_state_dict(self) -> dict[str, Any]:
        dataset = datasets_internals.calling_dataset()
        if dataset is not None:
            self._begin_pass(datasets_internals.Pass(dataset))
        ours = {
            "data": self._stream.fingerprint,
            "draws_epoch": _PassEpoch() if datasets_internals.IS_VERSION_3 else None,
            "is_exact": _ExactnessCheck(self._load, self._pass),
        }
        self._state_dict = super()._init_state_dict() | ours
        return self._state_dict

    def _begin_pass(self, this_pass: datasets_internals.Pass) -> None:
        """`datasets` also calls this when it makes a dataset, which is before any worker gets a copy."""
        this_pass.keep_rows_decoded()
        self._pass = this_pass
        self._nodes = None if self._ignores_nodes else this_pass.nodes
        schedule = self._load.schedules.setdefault(self._share(this_pass), Schedule())
        self._schedule = this_pass.remembered(self._load.name, schedule)
        self._schedule.torch_ranks_of_parent = self._torch_ranks()

    def _share(self, this_pass: datasets_internals.Pass) -> Hashable:
        """Return what tells apart the datasets that have different rows of this stream."""
        return this_pass.node, this_pass.is_sliced

    def _epoch(self, this_pass: datasets_internals.Pass, resumed_epoch: int | None) -> int:
        """Return the epoch of a pass that is about to give its first row."""
        given = this_pass.given_epoch
        if given is not None:
            return given if resumed_epoch is None else resumed_epoch
        this_pass.spend_loaded_state()
        first, name = self._load.first_epoch, this_pass.name()
        if resumed_epoch is not None:
            self._schedule.count_pass(name, at=resumed_epoch - first)
            return resumed_epoch
        if this_pass.lightning_epoch is not None:
            # A persistent worker keeps the call stack of its first pass.
            return this_pass.lightning_epoch + (this_pass.of_worker.lap if this_pass.of_worker else 0)
        if self._load.reader_epoch.is_given:
            return self._load.reader_epoch.number
        return first + self._schedule.count_pass(name)

    def __iter__(self) -> Iterator[tuple[str, Row]]:
        state = self._state_dict or self._init_state_dict()
        this_pass = self._checked_pass(state)
        # A state from the middle of an epoch goes on with the order and the crops of that epoch.
        # datasets 3 may count the first rows itself, and leave our progress at the start.
        is_resumed = any(state[key] for key in self._PROGRESS_KEYS) or datasets_internals.IS_VERSION_3
        stored = state["draws_epoch"]
        if isinstance(stored, _PassEpoch):
            state["draws_epoch"] = stored.number = self._epoch(this_pass, stored.number)
        else:
            state["draws_epoch"] = self._epoch(this_pass, stored if is_resumed else None)
        if this_pass.of_worker or this_pass.is_under_accelerate:
            self._load.indirect_passes.cells[0] += 1
        state["is_exact"] = _ExactnessCheck(self._load, this_pass)  # A loaded state has replaced it.
        for progress, row in self._rows(state, state["draws_epoch"]):
            state.update(progress)
            yield row["key"], row
        self._finish(state)

    def _checked_pass(self, state: dict[str, Any]) -> datasets_internals.Pass:
        if self._pass is None:
            raise datasets_internals.changed("how a pass over a stream begins")
        if not self._stream.accepts(state["data"]):
            raise UsageError(
                f"The stream's state is from other data: its fingerprint is {state['data']}, and this stream's is "
                f"{self._stream.fingerprint}. Resume with the same shards and options, or begin a new epoch."
            )
        if self._ranks_of_accelerate() > 1 and self._nodes not in (None, 1):
            raise UsageError(
                f"accelerate shards the stream's rows across {self._ranks_of_accelerate()} ranks, and the stream "
                f"gives only the share of one of {self._nodes} nodes. Leave out split_dataset_by_node."
            )
        return self._pass

    def _rows(self, state: dict[str, Any], epoch: int) -> Iterator[tuple[Progress, Row]]:
        """The rows from where the state says, each with the progress after it."""
        rows = self._stream.rows(self._units, (state["shard_idx"], state["shard_example_idx"]), epoch)
        return (({"shard_idx": unit, "shard_example_idx": position + 1}, row) for (unit, position), row in rows)

    def _finish(self, state: dict[str, Any]) -> None:
        state.update(shard_idx=len(self._units), shard_example_idx=0)
