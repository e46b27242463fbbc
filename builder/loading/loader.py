"""`Loader`: batches that worker processes decode, crop and stack, in memory that they share with the caller."""

import contextlib
import itertools
import math
import multiprocessing
import operator
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np

from ..errors import UsageError, at_least
from ..read.reader import ShardReader
from ..read.rows import repeats, shuffling
from ..shards.frame_shard import Groups
from ..storage.workers import cores
from . import collate, video_batches, worker_pool
from .sampler import Sampler
from .schedule import Schedule
from .worker_pool import Batch, Task, WorkerPool


class Loader:
    """Batches of a reader's rows as `collate` stacks them. It needs no torch, and a batch is the caller's to keep.

    Each pass is of the next epoch. Before the function of a `map` gets a row, the random states of Python, numpy and
    torch are seeded from the seed, the epoch and the row. So its draws are the same on any number of workers, and after
    a resume.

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
        self._schedule = self.sampler._schedule if isinstance(self.sampler, Sampler) else Schedule()
        self._schedule.lead(reader._epoch)  # The sampler may be of the reader that this one was cropped from.
        self._epoch_of_sampler = 0
        self._settings: Hashable = batch_size, workers, self._seed, type(self.sampler), self._schedule.ranks()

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

    def set_epoch(self, epoch: int) -> None:
        """Choose the order, the crops and the random draws of the next pass. Without it, that is of the next epoch."""
        self._schedule.request(operator.index(epoch))
        self._tell_other_sampler()

    def _tell_other_sampler(self) -> None:
        if hasattr(self.sampler, "set_epoch") and not isinstance(self.sampler, Sampler):
            self.sampler.set_epoch(self._schedule.start.epoch)
            self._epoch_of_sampler = self._schedule.start.epoch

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
        return self._own_sampler().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state, with its epoch's order, crops and draws.

        Raises:
            UsageError: The state is from other data or another order, or the sampler is no `Sampler`.
        """
        self._own_sampler().load_state_dict(state)

    def __iter__(self) -> Iterator[Batch]:
        schedule = self._schedule
        numbers = iter(self.sampler) if isinstance(self.sampler, Sampler) else self._numbers_of_other_sampler()
        schedule.release_readers()  # Each task carries its epoch.
        schedule.used = 0
        epoch = schedule.start.epoch
        is_first_pass = not (schedule.is_chosen or epoch) and self.reader.row_table.is_random
        if is_first_pass:
            self.reader._replays.check_new_loader(self._settings)
        # The last number keeps the draws of stored checkpoints.
        return self._pass(self._tasks(numbers, epoch, shuffling.key(self._seed, epoch, 0)), is_first_pass)

    def _numbers_of_other_sampler(self) -> Iterator[int]:
        """A sampler such as torch's `DistributedSampler` has an epoch of its own, which the caller may have set."""
        own_epoch = getattr(self.sampler, "epoch", None)
        if isinstance(own_epoch, int) and own_epoch != self._epoch_of_sampler:
            self._schedule.request(own_epoch)
        self._schedule.make_iterator()
        if isinstance(own_epoch, int):
            self._tell_other_sampler()
        numbers = self._schedule.handing_out(self.sampler)
        return repeats.counted(numbers) if self.reader.row_table.is_cropped else numbers

    def _tasks(self, numbers: Iterator[int], epoch: int, seed: int) -> Iterator[Task]:
        while chunk := list(itertools.islice(numbers, self.batch_size)):
            if len(chunk) == self.batch_size or not self._drop_last:
                yield Task(chunk, epoch, seed)

    def _pass(self, tasks: Iterator[Task], is_first_pass: bool) -> Iterator[Batch]:
        can_have_children = not multiprocessing.current_process().daemon
        try:
            made = self._in_workers(tasks) if self._workers and can_have_children else map(self._here, tasks)
            for task, batch in made:
                self._schedule.used = (self._schedule.used or 0) + len(task.numbers)
                yield collate.as_tensors(batch) if self._tensors else batch
                del batch  # Its buffer is free once the caller lets go too.
            if is_first_pass:
                self.reader._replays.note_first_pass(self._settings)
        except (Exception, KeyboardInterrupt):
            self.close()
            raise

    def _here(self, task: Task) -> tuple[Task, Batch]:
        with worker_pool.preserved() if worker_pool.runs_user_code(self.reader) else contextlib.nullcontext():
            return task, worker_pool.make_batch(self.reader, task, np.empty)

    def _in_workers(self, tasks: Iterator[Task]) -> Iterator[tuple[Task, Batch]]:
        first = next(tasks, None)
        if first is None:
            return iter(())
        groups = self._groups() if self._workers > 1 else None
        if self._pool is None or not self._pool.serves(self.reader):
            self.close()
            # The first batch may be the short end of a resumed epoch, and the buffers serve later epochs too.
            rows = min(self.batch_size, len(self.sampler)) if isinstance(self.sampler, Sized) else len(first.numbers)
            batch_bytes = rows * worker_pool.bytes_a_row(self.reader, first)
            self._pool = WorkerPool(self.reader, self._workers, batch_bytes, gets_parts=groups is not None)
        tasks = itertools.chain([first], tasks)
        if groups is None:
            return self._pool.run(tasks)
        return itertools.starmap(
            self._stacked, video_batches.rows_of_batches(self._pool, self._workers, groups.group, tasks)
        )

    def _groups(self) -> Groups | None:
        """Return those of the reader's videos, if the order is one that stays in a group for a while."""
        if (
            not isinstance(self.sampler, Sampler)
            or self.sampler._groups is None
            or type(self.reader) is not ShardReader
        ):
            return None
        return self.sampler._groups if len(self.sampler._groups.group) == len(self.reader) else None

    def _stacked(self, task: Task, rows: list[Any]) -> tuple[Task, Batch]:
        if not rows:
            self.reader._decoded(task.numbers[:1], task.epoch)  # No batch can be empty, so this raises the fault.
        return task, collate.stack(rows, np.empty)
