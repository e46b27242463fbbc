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
from ..storage import local
from ..storage.workers import die_with_parent
from .batches import ALIGNMENT, Batch, Task, make_batch

_PREFETCH = 2  # How many batches each worker has in hand.
_LENT_BUFFERS = 4  # How many batches the caller can hold in shared buffers. One that keeps more gets copies.
_SMALL_BYTES = 4096  # Arrays below this size are quicker through the pipe.
_LENGTH_BYTES = 8  # An answer ends with the number of bytes that its batch takes in the buffer.


class _Sent(NamedTuple):
    task: Task
    worker: int
    buffer: int


class _Answer(NamedTuple):
    batch: Batch
    warnings: list[Warning | str]
    skipped_rows: int
    error: Exception | None = None
    traceback: str = ""


class WorkerPool:
    """Workers stack each batch in a shared buffer. What does not fit there comes through their pipe."""

    def __init__(self, reader: ShardReader, workers: int, batch_bytes: int) -> None:
        self._forks = sys.platform == "linux"  # Only Linux forks safely.
        context: Any = multiprocessing.get_context("fork" if self._forks else "spawn")
        self._owner = os.getpid()
        self._reader = reader
        self._transform = reader.transform
        self._most_sent = workers * _PREFETCH
        # Neither kind of buffer has a name, so nothing is left behind, however the processes end. An anonymous map
        # takes no file descriptor, and memory only where it has been written, but only a fork can share it.
        size = batch_bytes + _SMALL_BYTES
        if self._forks:
            self._buffers = [mmap.mmap(-1, size) for _ in range(self._most_sent + _LENT_BUFFERS)]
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
        return self._owner == os.getpid() and reader is self._reader and reader.transform is self._transform

    def run(self, tasks: Iterator[Task]) -> Iterator[tuple[Task, Batch]]:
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
                self._send(_Sent(task, next(workers), self._free.pop()))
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
            batch = make_batch(reader, task, pickler.allocate)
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
