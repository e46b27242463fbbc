"""`Loader`: batches that worker processes decode, crop and stack, in memory that they share with the caller."""

import contextlib
import itertools
import math
import multiprocessing
import operator
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np

from ..errors import UsageError, at_least
from ..read.reader import ShardReader
from ..read.rows import repeats, shuffling
from ..read.rows.skeleton_rows import refuse_mixed_joints
from ..storage.workers import cores
from . import batches, collate, random_states
from .batches import Batch, Task
from .sampler import Sampler
from .worker_pool import WorkerPool


class Loader:
    """Batches of a reader's rows as `collate` stacks them. It needs no torch, and a batch is the caller's to keep.

    Before the reader's transform gets a row, the random states of Python, numpy and torch are seeded from the seed, the
    epoch and the row. So its draws are the same on any number of workers, and after a resume.

    Args:
        reader: The rows.
        batch_size: The rows in a batch.
        sampler: The order of the rows. By default `Sampler(reader)`, which shuffles.
        workers: The number of processes. By default one for each core, and with 0 the caller does the work.
        tensors: Give torch's tensors in the place of numpy's arrays.
        drop_last: Leave out a last batch that is short.
        seed: The seed for a transform's draws, and for the default sampler. By default that of a `Sampler`, or else 0.

    Raises:
        UsageError: `reader` is no `ShardReader`, a number is out of range, or a batch would stack different joints.
    """

    def __init__(
        self,
        reader: ShardReader,
        batch_size: int,
        sampler: Sampler | Iterable[int] | None = None,
        workers: int | None = None,
        *,
        tensors: bool = False,
        drop_last: bool = False,
        seed: int | None = None,
    ) -> None:
        if not isinstance(reader, ShardReader):
            raise UsageError(f"Loader takes a ShardReader, and this is a {type(reader).__name__}.")
        at_least("batch_size", batch_size, 1)
        at_least("workers", workers or 0, 0)
        if reader.transform is None:
            refuse_mixed_joints(reader.row_table)
        reader._check_joints()  # Once here, and not in each worker.
        self.reader = reader
        self.batch_size = batch_size
        self.sampler = Sampler(reader, seed or 0) if sampler is None else sampler
        if seed is None:
            seed = self.sampler._seed if isinstance(self.sampler, Sampler) else 0
        self._seed = operator.index(seed)
        self._workers = cores() if workers is None else workers
        self._tensors = tensors
        self._drop_last = drop_last
        self._pool: WorkerPool | None = None
        self._used_rows: int | None = None  # How many the running pass has handed out. None until a pass begins.
        # A loop that is run again with no new epoch has the same order and crops, but a transform draws anew.
        self._last_epoch: int | None = None
        self._rerun = 0
        self._share_epoch()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pool": None}

    def close(self) -> None:
        """Stop the workers. Another pass starts them again."""
        pool, self._pool = self._pool, None
        if pool:
            pool.stop()

    def __len__(self) -> int:
        rows = len(self.sampler)  # type: ignore[arg-type]
        return rows // self.batch_size if self._drop_last else math.ceil(rows / self.batch_size)

    def _share_epoch(self) -> None:
        if isinstance(self.sampler, Sampler):
            self.sampler._drive(self.reader)

    def set_epoch(self, epoch: int) -> None:
        """Choose the order, the crops and the random draws of the next pass."""
        is_loaded = self._used_rows is None and epoch == self._last_epoch
        if not is_loaded:
            self._last_epoch, self._rerun = None, 0
        self._used_rows = None
        self.reader.set_epoch(epoch)
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)

    def _own_sampler(self) -> Sampler:
        if not isinstance(self.sampler, Sampler):
            raise UsageError("A Loader has a state only with a ps.Sampler as its sampler.")
        return self.sampler

    def state_dict(self) -> dict[str, Any]:
        """Save the position as of the batches handed out.

        Returns:
            A small dict that JSON can hold. It resumes on any number of workers and ranks.

        Raises:
            UsageError: The sampler is no `Sampler`.
        """
        state = self._own_sampler().state_dict(self._used_rows)
        if self._rerun and state["epoch"] == self._last_epoch:
            state["rerun"] = self._rerun
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state, with its epoch's order, crops and draws.

        Raises:
            UsageError: The state is from other data or another order, or the sampler is no `Sampler`.
        """
        self._own_sampler().load_state_dict(state)
        self._used_rows = None
        self._last_epoch, self._rerun = state["epoch"], state.get("rerun", 0)

    def __iter__(self) -> Iterator[Batch]:
        self._share_epoch()
        numbers = iter(self.sampler)
        if not isinstance(self.sampler, Sampler) and self.reader.row_table.is_cropped:
            numbers = repeats.counted(numbers)
        epoch = self.reader.epoch
        if epoch != self._last_epoch:
            self._last_epoch, self._rerun = epoch, 0
        elif self._used_rows:
            self._rerun += 1
        self._used_rows = 0
        return self._pass(self._tasks(numbers, epoch, shuffling.key(self._seed, epoch, self._rerun)))

    def _tasks(self, numbers: Iterator[int], epoch: int, seed: int) -> Iterator[Task]:
        while chunk := list(itertools.islice(numbers, self.batch_size)):
            if len(chunk) == self.batch_size or not self._drop_last:
                yield Task(chunk, epoch, seed)

    def _pass(self, tasks: Iterator[Task]) -> Iterator[Batch]:
        can_have_children = not multiprocessing.current_process().daemon
        try:
            made = self._in_workers(tasks) if self._workers and can_have_children else map(self._here, tasks)
            for task, batch in made:
                self._used_rows = (self._used_rows or 0) + len(task.numbers)
                yield collate.as_tensors(batch) if self._tensors else batch
                del batch  # Its buffer is free once the caller lets go too.
        except (Exception, KeyboardInterrupt):
            self.close()
            raise

    def _here(self, task: Task) -> tuple[Task, Batch]:
        with random_states.preserved() if batches.runs_user_code(self.reader) else contextlib.nullcontext():
            return task, batches.make_batch(self.reader, task, np.empty)

    def _in_workers(self, tasks: Iterator[Task]) -> Iterator[tuple[Task, Batch]]:
        first = next(tasks, None)
        if first is None:
            return iter(())
        if self._pool is None or not self._pool.serves(self.reader):
            self.close()
            # The first batch may be the short end of a resumed epoch, and the buffers serve later epochs too.
            rows = min(self.batch_size, len(self.sampler)) if isinstance(self.sampler, Sized) else len(first.numbers)
            self._pool = WorkerPool(self.reader, self._workers, rows * batches.bytes_a_row(self.reader, first))
        return self._pool.run(itertools.chain([first], tasks))
