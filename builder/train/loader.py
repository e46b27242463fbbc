"""`Loader`: batches that worker processes decode, crop and stack, in memory that they share with the caller."""

import collections
import contextlib
import io
import itertools
import math
import multiprocessing
import os
import pickle
import signal
import sys
import traceback
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping
from multiprocessing.connection import Connection, wait
from typing import Any

import numpy as np

from ..errors import ShardError, ShardWarning, UsageError, at_least
from ..geometry import crops
from ..read.reader import ShardReader
from ..storage import local
from ..storage import workers as processes
from . import collate
from .sampler import Sampler

_AHEAD = 2  # Batches that each worker has in hand.
_SPARE = 3  # Buffers for batches that the caller holds. One that keeps more gets copies.
_SMALL = 4096  # Arrays below this size are quicker through the pipe.


class Loader:
    """Batches of a reader's rows as `collate` stacks them, in the order of `sampler`. It needs no torch.

    The default sampler is `Sampler(reader)`, which shuffles. `workers` processes do the work: by default one for each
    core, and with 0 the caller itself. Arrays are numpy's, or torch's with `tensors`. A batch is the caller's to keep.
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
    ) -> None:
        if not isinstance(reader, ShardReader):
            raise UsageError(f"Loader takes a ShardReader, and this is a {type(reader).__name__}.")
        at_least("batch_size", batch_size, 1)
        at_least("workers", workers or 0, 0)
        self.reader, self.batch_size, self.sampler = reader, batch_size, Sampler(reader) if sampler is None else sampler
        self._workers = processes.cores() if workers is None else workers
        self._tensors, self._drop_last = tensors, drop_last
        self._pool: _Pool | None = None
        self._used: int | None = None  # The rows that this pass has handed out.

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pool": None}

    def close(self) -> None:
        """Stop the workers. Another pass starts them again."""
        if pool := self._pool:
            self._pool = None
            pool.stop()

    def __len__(self) -> int:
        rows = len(self.sampler)  # type: ignore[arg-type]
        return rows // self.batch_size if self._drop_last else -(-rows // self.batch_size)

    def set_epoch(self, epoch: int) -> None:
        """Choose the order and the crops of the next pass."""
        self._used = None
        getattr(self.sampler, "set_epoch", lambda _: None)(epoch)
        self.reader.set_epoch(epoch)

    def _stateful(self) -> Sampler:
        if not isinstance(self.sampler, Sampler):
            raise UsageError("A Loader has a state only with a ps.Sampler as its sampler.")
        return self.sampler

    def state_dict(self) -> dict[str, Any]:
        """The position as of the batches handed out. It resumes on any number of workers and ranks."""
        return self._stateful().state_dict(self._used)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._stateful().load_state_dict(state)
        self._used = None

    def __iter__(self) -> Iterator[dict[str, Any]]:
        numbers, self._used = iter(self.sampler), 0
        return self._pass(numbers, self.reader.epoch)

    def _pass(self, numbers: Iterator[int], epoch: int) -> Iterator[dict[str, Any]]:
        tasks: Iterator[list[int]] = iter(lambda: list(itertools.islice(numbers, self.batch_size)), [])
        if self._drop_last:
            tasks = (task for task in tasks if len(task) == self.batch_size)
        try:
            for task, batch in self._batches(tasks, epoch):
                self._used = (self._used or 0) + len(task)
                yield collate.as_tensors(batch) if self._tensors else batch
                del batch  # Its buffer is free once the caller lets go too.
        except (Exception, KeyboardInterrupt):
            self.close()
            raise

    def _batches(self, tasks: Iterator[list[int]], epoch: int) -> Iterator[tuple[list[int], dict[str, Any]]]:
        if not self._workers or multiprocessing.current_process().daemon:
            return ((task, _batch(self.reader, task, epoch, np.empty)) for task in tasks)
        if self._pool is None or self._pool.owner != os.getpid():
            if (first := next(tasks, None)) is None:
                return iter(())
            self._pool = _Pool(self.reader, self._workers, self._batch_bytes(first[0], epoch))
            tasks = itertools.chain([first], tasks)
        return self._pool.run(tasks, epoch)

    def _batch_bytes(self, number: int, epoch: int) -> int:
        """An estimate from one row. What does not fit in a buffer comes through the pipe."""
        sizes = [0]

        def allocate(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
            sizes.append((array := np.empty(shape, dtype)).nbytes + 64)
            return array

        with contextlib.suppress(Exception):  # The worker that gets this row reports it.
            collate.stack([self.reader[number]], allocate)
        return sum(sizes) * self.batch_size + _SMALL


def _batch(reader: ShardReader, task: list[int], epoch: int, allocate: collate.Allocate) -> dict[str, Any]:
    slots = collate.Slots(len(task), allocate)
    # A transform would make new arrays anyway, and pose rows and clips have more pictures than the batch has rows.
    in_place = reader.transform is None and not {"views", "frames"} & set(reader.row_table.fixed)
    before = crops.CANVAS.set(slots.next if in_place else None)
    try:
        return collate.stack(reader.batch(task, epoch), allocate, slots)
    finally:
        crops.CANVAS.reset(before)


class _Pool:
    def __init__(self, reader: ShardReader, workers: int, size: int) -> None:
        # Only Linux forks safely. Shared arrays have no name, so nothing is left behind, however the processes end.
        context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        self.owner, self._reader = os.getpid(), reader
        self._buffers = [context.RawArray("B", size) for _ in range(workers * _AHEAD + _SPARE + 1)]
        self._free = collections.deque(range(len(self._buffers)))
        self._sent: collections.deque[tuple[list[int], int, int]] = collections.deque()  # Task, worker and buffer.
        self._pass: object = None
        self._pipes: list[Connection] = []
        self._processes: list[Any] = []
        self.stop = weakref.finalize(self, _stop, self._processes, self._pipes, self.owner)
        for _ in range(workers):
            ours, theirs = context.Pipe()
            self._pipes.append(ours)
            self._processes.append(context.Process(target=_work, args=(reader, theirs, self._buffers), daemon=True))
            with local.holding_ctrl_c():
                self._processes[-1].start()
            theirs.close()

    def run(self, tasks: Iterator[list[int]], epoch: int) -> Iterator[tuple[list[int], dict[str, Any]]]:
        self._pass = token = object()
        while self._sent:  # An earlier pass was left before its end.
            _, worker, buffer = self._sent.popleft()
            self._answer(worker)
            self._free.append(buffer)
        turns = itertools.cycle(range(len(self._pipes)))
        while True:
            if self._pass is not token:
                raise UsageError("A newer loop over this Loader has begun. Use two Loaders for two loops at once.")
            while len(self._sent) < _AHEAD * len(self._pipes) and (task := next(tasks, None)) is not None:
                self._sent.append((task, worker := next(turns), buffer := self._free.pop()))
                with contextlib.suppress(OSError):  # Waiting for the answer shows that it died.
                    self._pipes[worker].send((task, epoch, buffer))
            if not self._sent:
                return
            yield self._receive()

    def _answer(self, worker: int) -> bytes:
        pipe, process = self._pipes[worker], self._processes[worker]
        with contextlib.suppress(EOFError, OSError):
            if pipe in wait([pipe, process.sentinel]):
                return pipe.recv_bytes()
        process.join(5)
        raise ShardError(
            f"A worker of the Loader died with status {process.exitcode}, perhaps for lack of memory. "
            "Try fewer workers or smaller batches, or workers=0 to see the cause."
        )

    def _receive(self) -> tuple[list[int], dict[str, Any]]:
        task, worker, buffer = self._sent[0]
        answer = self._answer(worker)
        self._sent.popleft()
        memory = np.frombuffer(self._buffers[buffer], np.uint8)
        if len(self._free) + len(self._sent) < _AHEAD * len(self._pipes):
            memory = memory.copy()
            self._free.append(buffer)
        else:
            weakref.finalize(memory, self._free.append, buffer).atexit = False
        batch, error, said, skipped = _Unpickler(answer, memory).load()
        self._reader._skipper.add(skipped)
        for message in said:
            warnings.warn(message, stacklevel=4)
        if error:
            raise error[0] from ShardError(f"In a worker of the Loader:\n{error[1]}")
        return task, batch


class _Pickler(pickle.Pickler):
    """Arrays in the shared buffer travel as their places."""

    def __init__(self, memory: np.ndarray) -> None:
        self.file, self._memory, self._end = io.BytesIO(), memory, 0
        self._places: dict[int, tuple[Any, ...]] = {}
        super().__init__(self.file, pickle.HIGHEST_PROTOCOL)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALL or dtype.hasobject or self._end + size > len(self._memory):
            return np.empty(shape, dtype)
        array: np.ndarray = np.ndarray(shape, dtype, self._memory, self._end)
        self._places[id(array)], self._end = (shape, dtype, self._end), self._end + size + -size % 64
        return array

    def persistent_id(self, value: Any) -> Any:
        return self._places.get(id(value)) if type(value) is np.ndarray else None


class _Unpickler(pickle.Unpickler):
    """For what our own workers send, never for stored data."""

    def __init__(self, data: bytes, memory: np.ndarray) -> None:
        super().__init__(io.BytesIO(data))
        self._memory = memory

    def persistent_load(self, place: Any) -> np.ndarray:
        shape, dtype, start = place
        return self._memory[start : start + math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)


def _work(reader: ShardReader, pipe: Connection, buffers: list[Any]) -> None:
    processes.die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the caller, which then stops the workers.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    with contextlib.suppress(EOFError, OSError):
        while True:
            task, epoch, buffer = pipe.recv()
            pipe.send_bytes(_answer(reader, task, epoch, np.frombuffer(buffers[buffer], np.uint8)))


def _answer(reader: ShardReader, task: list[int], epoch: int, memory: np.ndarray) -> bytes:
    pickler, before = _Pickler(memory), reader.skipped
    try:
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always", ShardWarning)
            batch = _batch(reader, task, epoch, pickler.allocate)
        pickler.dump((batch, None, [each.message for each in said], reader.skipped - before))
        return pickler.file.getvalue()
    except Exception as error:
        try:
            pickle.loads(pickle.dumps(sent := error))
        except Exception:
            sent = ShardError(f"{type(error).__name__}: {error}")
        return pickle.dumps((None, (sent, traceback.format_exc()), [], 0))


def _stop(running: list[Any], pipes: list[Connection], owner: int) -> None:
    if os.getpid() == owner:
        for process in running:
            if process.pid:
                process.kill()
                process.join()
        for pipe in pipes:
            pipe.close()
