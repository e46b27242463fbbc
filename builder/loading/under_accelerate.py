"""A stream's state under accelerate, whose loaders take each batch from the stream one step before the loop gets it."""

import multiprocessing
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any, TypeVar

from ..errors import UsageError
from . import frameworks

T = TypeVar("T")
Progress = Mapping[str, int]  # The entries of a stream's state that move with each row.

_COUNTER = "batch_index"  # In the loop of each of accelerate's loaders, the number of batches that it has given out.


def is_preparing() -> bool:
    """Whether accelerate itself is calling `datasets`, as its `prepare` does to shard a stream among its ranks."""
    callers_of_datasets = {frame.f_back for frame in frameworks.callers_in("datasets")}
    return not callers_of_datasets.isdisjoint(frameworks.callers_in("accelerate")) and not _is_iterating()


def _is_iterating() -> bool:
    return frameworks.sharding_framework() == frameworks.ACCELERATE


def reads_ahead() -> bool:
    """Whether accelerate is iterating over the stream in this process. In a worker, no state reaches the user."""
    return _is_iterating() and not multiprocessing.current_process().daemon


class Lag:
    """Keeps in a stream's state the progress as of the batch that the training loop has, and not of the next one."""

    def __init__(self, state: dict[str, Any], keys: tuple[str, ...]) -> None:
        loops = (frame for frame in frameworks.callers_in("accelerate") if _COUNTER in frame.f_code.co_varnames)
        self._loop: FrameType | None = next(loops, None)
        self._progress: Progress = {key: state[key] for key in keys}
        self._before_batch: Progress = self._progress  # The progress when accelerate began to take its latest batch.
        self._batches = -1  # How many it had given out then.
        state.update({key: _LaggingNumber(self, key) for key in keys})

    def _batches_given(self) -> int:
        return self._batches if self._loop is None else int(self._loop.f_locals.get(_COUNTER, self._batches))

    def follow(self, rows: Iterator[tuple[Progress, T]]) -> Iterator[T]:
        """Pass on rows, each of which comes with the progress after it."""
        for progress, row in rows:
            self._note_request()
            self._progress = progress
            yield row
        self._note_request()

    def _note_request(self) -> None:
        batches = self._batches_given()
        if batches != self._batches:
            self._batches, self._before_batch = batches, self._progress

    def progress(self) -> Progress:
        if self._loop is None:
            raise UsageError(
                "This release of accelerate does not show how far it has read ahead, so the stream's state would skip "
                "rows. Upgrade pose-shards, or install an earlier accelerate."
            )
        has_moved_on = self._batches_given() != self._batches  # The latest batch is then the loop's own.
        return self._progress if has_moved_on else self._before_batch


class _LaggingNumber:
    """An entry of the state. `state_dict` makes a deep copy, which turns this into the plain number of that moment."""

    def __init__(self, lag: Lag, key: str) -> None:
        self._lag = lag
        self._key = key

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (self._lag.progress()[self._key],)
