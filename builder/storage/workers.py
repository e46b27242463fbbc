"""Running one job for each shard: here, in forked processes, or on the caller's executor."""

import collections
import concurrent.futures as futures
import contextlib
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from ..errors import UsageError, WriteError

J = TypeVar("J")
R = TypeVar("R")
_MOST_SUBMITTED = 256


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Runner:
    """A context manager. It starts processes only once there is more than one job."""

    def __init__(self, workers: int | None, executor: futures.Executor | None, progress: bool | None) -> None:
        if workers is not None and (type(workers) is not int or workers < 1):
            raise UsageError(f"workers is {workers!r}, but must be at least 1.")
        self._workers = workers or cores()
        self._executor, self._own = executor, False
        self._progress = sys.stderr is not None and sys.stderr.isatty() if progress is None else progress
        self._running: dict[futures.Future[Any], Any] = {}

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *_: object) -> None:
        # Nobody may still be writing when the caller clears the staging folder.
        if self._own and self._executor:
            # Cancelling from here would race with the pool's own thread when Ctrl-C has killed the workers.
            self._executor.shutdown(cancel_futures=True)
        else:
            futures.wait([future for future in self._running if not future.cancel()])

    def _start(self, jobs: int) -> None:
        if self._executor or min(jobs, self._workers) < 2:
            return
        workers, self._own = min(jobs, self._workers), True
        # Spawned processes would run the caller's script again, and only Linux forks safely.
        if sys.platform == "linux" and not multiprocessing.current_process().daemon:
            self._executor = futures.ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), die_with_parent)
        else:
            self._executor = futures.ThreadPoolExecutor(workers)

    def run(
        self, function: Callable[[J], R], jobs: Iterable[J], count: int, title: str | None
    ) -> Iterator[tuple[J, Callable[[], R]]]:
        """Each job as it ends, with a function that gives its result or raises its error."""
        self._start(count)
        with self._bar(title, count) as advance:
            for ended in self._ended(function, iter(jobs)):
                yield ended
                advance()

    def _ended(self, function: Callable[[J], R], jobs: Iterator[J]) -> Iterator[tuple[J, Callable[[], R]]]:
        if self._executor is None:
            for job in jobs:
                yield job, lambda job=job: function(job)  # type: ignore[misc]
            return
        done: collections.deque[futures.Future[R]] = collections.deque()
        most = 2 * self._workers if self._own else _MOST_SUBMITTED
        try:
            while True:
                while len(self._running) < most and (waiting := next(jobs, None)) is not None:
                    self._running[self._executor.submit(function, waiting)] = waiting
                if not self._running:
                    return
                done = done or collections.deque(futures.wait(self._running, return_when="FIRST_COMPLETED").done)
                future = done.popleft()
                if isinstance(error := future.exception(), futures.BrokenExecutor):
                    raise error
                yield self._running.pop(future), future.result
        except futures.BrokenExecutor:
            raise WriteError(
                "A worker process died, perhaps for lack of memory. Run again, with fewer workers."
            ) from None

    @contextlib.contextmanager
    def _bar(self, title: str | None, count: int) -> Iterator[Callable[[], object]]:
        if not self._progress or title is None or not count:
            yield lambda: None
            return
        from tqdm import tqdm

        with tqdm(total=count, desc=title, unit="shard", mininterval=0.1 if sys.stderr.isatty() else 10) as bar:
            yield bar.update


def die_with_parent() -> None:
    """A worker of a killed parent would wait for work for ever, and keep that parent's locks."""
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # A script's background job ignores Ctrl-C.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


class SharedInteger:
    """A number that a DataLoader's workers see change, also persistent ones. Any other copy is independent."""

    def __init__(self, value: int) -> None:
        self._cell, self._owner = multiprocessing.RawValue("q", value), os.getpid()

    def get(self) -> int:
        return int(self._cell.value)

    def set(self, value: int) -> None:
        if os.getpid() != self._owner:  # A forked rank has its own epochs, and its own workers.
            self._cell, self._owner = multiprocessing.RawValue("q", value), os.getpid()
        self._cell.value = value

    def __reduce_ex__(self, protocol: Any) -> Any:
        starting_worker = multiprocessing.context.get_spawning_popen() is not None
        return super().__reduce_ex__(protocol) if starting_worker else (SharedInteger, (self.get(),))
