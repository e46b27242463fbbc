"""The worker processes of a `Loader`, and the memory in which they hand batches over."""

import collections
import contextlib
import gc
import io
import itertools
import math
import mmap
import multiprocessing
import os
import pickle
import queue
import random
import signal
import sys
import threading
import traceback
import warnings
import weakref
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import numpy as np

from ..errors import ShardError, ShardWarning, UsageError
from ..read.reader import ShardReader
from ..read.rows import shuffling
from ..storage import local
from ..storage.workers import die_with_parent
from . import collate

Batch = dict[str, Any]
ALIGNMENT = 64

_PREFETCH = 2  # How many batches each worker has in hand.
_PREFETCH_OF_PARTS = 4  # A batch waits for all workers, so a longer lead evens out their keyframes.
_LENT_BUFFERS = 4  # How many batches the caller can hold in shared buffers. One that keeps more gets copies.
_SMALL_BYTES = 4096  # Arrays below this size are quicker through the pipe.
_LENGTH_BYTES = 8  # An answer ends with the number of bytes that its batch takes in the buffer.


def seed_all(*parts: object) -> None:
    """Seed each library from these numbers and texts. All three use one algorithm, so each gets a seed of its own."""
    random.seed(shuffling.key("python", *parts))
    np.random.seed(divmod(shuffling.key("numpy", *parts), 1 << 32))
    torch = sys.modules.get("torch")
    if torch:
        torch.default_generator.manual_seed(shuffling.key("torch", *parts))


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Whatever is seeded or drawn inside leaves the caller's own draws as they would have been."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    torch = sys.modules.get("torch")
    torch_state = torch.get_rng_state() if torch else None
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if torch:
            torch.set_rng_state(torch_state)


class Task(NamedTuple):
    """All that decides a batch."""

    numbers: list[int]
    epoch: int
    seed: int  # For the random draws of the user's functions in this pass.
    worker: int | None = None  # If this is a part of a batch: who is to read it. The answer is then a list of rows.


def runs_user_code(reader: ShardReader) -> bool:
    """Whether reading a row may call a function of the user: a transform, a decoder, or the box of a crop."""
    table = reader.row_table
    has_decoders = any(stored.options.decoders for stored in table.sets)
    return reader.transform is not None or has_decoders or table.is_cropped or type(reader) is not ShardReader


def make_batch(reader: ShardReader, task: Task, allocate: collate.Allocate) -> Batch:
    """Read and stack the rows of a task. This seeds the process's random states, if the reader `runs_user_code`."""
    if reader.transform is not None:
        return collate.stack([row for _, row in make_rows(reader, task, may_be_empty=False)], allocate)
    if runs_user_code(reader):
        seed_all(task.seed, "batch", *_draw_key(task.numbers[0]))
    if type(reader) is not ShardReader or reader.row_table.kind.items:
        return collate.stack(reader.batch(task.numbers, task.epoch), allocate)
    # Each row has one image in a column, so crops can go straight into the batch.
    slots = collate.Slots(len(task.numbers), allocate)
    return collate.stack([row for _, row in reader._unmapped(task.numbers, task.epoch, slots.next)], allocate, slots)


def make_rows(reader: ShardReader, task: Task, may_be_empty: bool) -> list[tuple[int, Any]]:
    """Return the rows of a task that can be read, each after its position there.

    The draws are seeded for each row, so they do not depend on the worker, the rank or the batch size.
    """
    seed_all(task.seed, "batch", *_draw_key(task.numbers[0]))
    had_torch = "torch" in sys.modules
    rows = []
    for position, row in reader._unmapped(task.numbers, task.epoch, may_be_empty=may_be_empty):
        if reader.transform is not None:
            seed_all(task.seed, *_draw_key(task.numbers[position]))
        rows.append((position, reader._mapped(row, task.numbers[position])))
    if not had_torch and "torch" in sys.modules:
        return make_rows(reader, task, may_be_empty)  # The function has imported torch, and drew from it unseeded.
    return rows


def _draw_key(number: int) -> tuple[object, int]:
    """A row that a sampler repeats within an epoch draws anew each time."""
    return number if isinstance(number, str) else int(number), getattr(number, "repeat", 0)


def bytes_a_row(reader: ShardReader, task: Task) -> int:
    """An estimate of what a row takes in a batch's arrays, from the task's first row."""
    total = 0

    def allocate(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        nonlocal total
        array = np.empty(shape, dtype)
        total += array.nbytes + ALIGNMENT
        return array

    # The worker that gets this row reports any error.
    with preserved(), contextlib.suppress(Exception):
        collate.stack(reader.batch(task.numbers[:1], task.epoch), allocate)
    return total


class _Sent(NamedTuple):
    task: Task
    worker: int
    buffer: int


class _Answer(NamedTuple):
    batch: Any  # For a part of a batch, its rows.
    warnings: list[Warning | str]
    skipped_rows: int
    error: Exception | None = None
    traceback: str = ""


class WorkerPool:
    """Workers stack each batch in a shared buffer. What does not fit there comes through their pipe."""

    def __init__(self, reader: ShardReader, workers: int, batch_bytes: int, gets_parts: bool = False) -> None:
        self._forks = sys.platform == "linux"  # Only Linux forks safely.
        context: Any = multiprocessing.get_context("fork" if self._forks else "spawn")
        self._owner = os.getpid()
        self._reader = reader
        self._functions = reader._functions
        self._most_sent = workers * (_PREFETCH_OF_PARTS if gets_parts else _PREFETCH)
        # Neither kind of buffer has a name, so nothing is left behind, however the processes end. An anonymous map
        # takes no file descriptor, and memory only where it has been written, but only a fork can share it.
        size = batch_bytes + _SMALL_BYTES
        if self._forks:
            self._buffers = [
                mmap.mmap(-1, size) for _ in range(self._most_sent + (workers if gets_parts else _LENT_BUFFERS))
            ]
        else:
            self._buffers = [context.RawArray("B", size) for _ in range(self._most_sent)]
        self._free = collections.deque(range(len(self._buffers)))
        self._sent: collections.deque[_Sent] = collections.deque()
        self._current_pass: object = None
        self._pipes: list[Connection] = []
        self._processes: list[Any] = []
        self.stop = weakref.finalize(self, _stop, self._processes, self._pipes, self._owner)
        for _ in range(workers):
            ours, theirs = context.Pipe()
            process = context.Process(target=_work, args=(reader, theirs, self._buffers), daemon=True)
            self._pipes.append(ours)
            self._processes.append(process)
            with local.holding_ctrl_c():
                process.start()
            theirs.close()

    def serves(self, reader: ShardReader) -> bool:
        """Whether these are this process's workers, and their copy of the reader is still right."""
        return self._owner == os.getpid() and reader is self._reader and reader._functions is self._functions

    def run(self, tasks: Iterator[Task]) -> Iterator[tuple[Task, Any]]:
        """Each task with its batch, in order."""
        self._current_pass = this_pass = object()
        while self._sent:  # An earlier pass was left before its end.
            abandoned = self._sent.popleft()
            self._wait_for(abandoned.worker)
            self._free.append(abandoned.buffer)
        workers = itertools.cycle(range(len(self._pipes)))
        while True:
            if self._current_pass is not this_pass:
                raise UsageError("A newer loop over this Loader has begun. Use two Loaders for two loops at once.")
            for task in itertools.islice(tasks, self._most_sent - len(self._sent)):
                self._send(_Sent(task, next(workers) if task.worker is None else task.worker, self._free.pop()))
            if not self._sent:
                return
            yield self._receive()

    def _send(self, sent: _Sent) -> None:
        self._sent.append(sent)
        with contextlib.suppress(OSError):  # Waiting for the answer shows that the worker has died.
            self._pipes[sent.worker].send((sent.task, sent.buffer))

    def _wait_for(self, worker: int) -> bytes:
        pipe, process = self._pipes[worker], self._processes[worker]
        with contextlib.suppress(EOFError, OSError):
            if pipe in wait([pipe, process.sentinel]):
                return pipe.recv_bytes()
        process.join(5)
        raise ShardError(
            f"A worker of the Loader died with status {process.exitcode}, perhaps for lack of memory. "
            "Try fewer workers or smaller batches, or workers=0 to see the cause."
        )

    def _receive(self) -> tuple[Task, Batch]:
        message = self._wait_for(self._sent[0].worker)
        sent = self._sent.popleft()
        used_bytes = int.from_bytes(message[-_LENGTH_BYTES:], "little")
        answer: _Answer = _Unpickler(message, self._lend(sent.buffer, used_bytes)).load()
        self._reader._skipper.add(answer.skipped_rows)
        for warning in answer.warnings:
            warnings.warn(warning, stacklevel=4)
        if answer.error:
            raise answer.error from ShardError(f"In a worker of the Loader:\n{answer.traceback}")
        return sent.task, answer.batch

    def _lend(self, buffer: int, used_bytes: int) -> np.ndarray:
        """The memory of a batch: the buffer itself until the caller drops it, or a copy if the workers need it."""
        memory = np.frombuffer(self._buffers[buffer], np.uint8, used_bytes)
        if len(self._free) + len(self._sent) < self._most_sent:
            memory = memory.copy()
            self._free.append(buffer)
        else:
            weakref.finalize(memory, self._free.append, buffer).atexit = False
        return memory


def _stop(processes: list[Any], pipes: list[Connection], owner: int) -> None:
    if os.getpid() != owner:
        return
    for process in processes:
        if process.pid:
            process.kill()
            process.join()
    for pipe in pipes:
        pipe.close()


class _Pickler(pickle.Pickler):
    """It allocates arrays in the shared buffer, and sends only where those are."""

    def __init__(self, memory: np.ndarray) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, pickle.HIGHEST_PROTOCOL)
        self._memory = memory
        self._used_bytes = 0
        self._shared: dict[int, tuple[np.ndarray, int]] = {}  # By its id, each array and its offset.

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        offset = self._used_bytes + -self._used_bytes % ALIGNMENT
        if size < _SMALL_BYTES or dtype.hasobject or offset + size > len(self._memory):
            return np.empty(shape, dtype)
        array: np.ndarray = np.ndarray(shape, dtype, self._memory, offset)
        self._shared[id(array)] = array, offset
        self._used_bytes = offset + size
        return array

    def shared(self, value: Any) -> Any:
        """Return a row with its large arrays copied to the buffer."""
        if type(value) is dict:
            return {key: self.shared(item) for key, item in value.items()}
        if type(value) is list and value and type(value[0]) in (list, dict, np.ndarray):
            return list(map(self.shared, value))
        if type(value) is not np.ndarray or value.nbytes < _SMALL_BYTES:
            return value
        copy = self.allocate(value.shape, value.dtype)
        copy[...] = value
        return copy

    def persistent_id(self, value: Any) -> Any:
        if type(value) is not np.ndarray or id(value) not in self._shared:
            return None
        return value.shape, value.dtype, self._shared[id(value)][1]

    def message(self, answer: _Answer) -> bytes:
        self.dump(answer)
        self._file.write(self._used_bytes.to_bytes(_LENGTH_BYTES, "little"))
        return self._file.getvalue()


class _Unpickler(pickle.Unpickler):
    """For what our own workers send, never for stored data."""

    def __init__(self, message: bytes, memory: np.ndarray) -> None:
        super().__init__(io.BytesIO(message))
        self._memory = memory

    def persistent_load(self, place: Any) -> np.ndarray:
        shape, dtype, offset = place
        return self._memory[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)


def _work(reader: ShardReader, pipe: Connection, buffers: list[Any]) -> None:
    die_with_parent()
    gc.freeze()  # The collector need not walk what was inherited, which would also copy its pages.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the caller, which then stops the workers.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    torch = sys.modules.get("torch")
    if torch:
        torch.set_num_threads(1)
    # A thread takes the tasks in. Otherwise a large task and a large answer could fill the pipe in both directions,
    # and each side would wait for the other to read.
    inbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
    threading.Thread(target=_take_tasks, args=(pipe, inbox), daemon=True).start()
    with contextlib.suppress(OSError):
        for message in iter(inbox.get, None):
            task, buffer = pickle.loads(message)
            pipe.send_bytes(_answer(reader, task, np.frombuffer(buffers[buffer], np.uint8)))


def _take_tasks(pipe: Connection, inbox: "queue.SimpleQueue[bytes | None]") -> None:
    try:
        with contextlib.suppress(EOFError, OSError):
            while True:
                inbox.put(pipe.recv_bytes())
    finally:
        inbox.put(None)


def _answer(reader: ShardReader, task: Task, memory: np.ndarray) -> bytes:
    pickler = _Pickler(memory)
    skipped_before = reader.skipped
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ShardWarning)
            if task.worker is None:
                batch: Any = make_batch(reader, task, pickler.allocate)
            else:
                rows = make_rows(reader, task, may_be_empty=True)
                batch = [(position, pickler.shared(row)) for position, row in rows]
        messages = [warning.message for warning in caught]
        return pickler.message(_Answer(batch, messages, reader.skipped - skipped_before))
    except Exception as error:
        return _Pickler(memory).message(_Answer({}, [], 0, _picklable(error), traceback.format_exc()))


def _picklable(error: Exception) -> Exception:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return ShardError(f"{type(error).__name__}: {error}")
    return error
