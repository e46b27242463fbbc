"""Running one job for each shard: here, in forked processes, or on the caller's executor."""

import concurrent.futures as futures
import functools
import itertools
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from tqdm import tqdm

from ..errors import UsageError, WriteError
from .local import holding_ctrl_c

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
        self._executor = executor
        self._owns_executor = False
        self.on_cluster = executor is not None  # The caller's executor may run jobs on other machines.
        self.progress = progress
        self._running: dict[futures.Future[Any], Any] = {}

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *_: object) -> None:
        self._abandon_running()
        if self._owns_executor and self._executor:
            self._executor.shutdown()

    def _start(self, jobs: int) -> None:
        workers = min(jobs, self._workers)
        if self._executor or workers < 2:
            return
        self._owns_executor = True
        # Spawned processes would run the caller's script again, and only Linux forks safely.
        if sys.platform == "linux" and not multiprocessing.current_process().daemon:
            self._executor = futures.ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker)
            with holding_ctrl_c():
                self._executor.submit(int)  # The pool forks its workers at its first job.
        else:
            self._executor = futures.ThreadPoolExecutor(workers)

    def run(
        self, function: Callable[[J], R], jobs: Sequence[J], title: str | None, prefetch: bool = True
    ) -> Iterator[tuple[J, Callable[[], R]]]:
        """Each job as it ends, with a function that gives its result or raises its error.

        A `title` shows a progress bar. Without `prefetch`, our own workers each hold one result at most.
        """
        self._start(len(jobs))
        most_running = _MOST_SUBMITTED
        if self._owns_executor:
            most_running = 2 * self._workers if prefetch else self._workers
        shown = self.progress if title else False
        with progress_bar(title or "", "shard", len(jobs), shown) as bar:
            for ended in self._ended(function, iter(jobs), most_running):
                yield ended
                bar.update()

    def _ended(
        self, function: Callable[[J], R], jobs: Iterator[J], most_running: int
    ) -> Iterator[tuple[J, Callable[[], R]]]:
        if self._executor is None:
            for job in jobs:
                yield job, functools.partial(function, job)
            return
        self._abandon_running()
        running = self._running
        done: list[futures.Future[R]] = []
        try:
            while True:
                for job in itertools.islice(jobs, most_running - len(running)):
                    running[self._executor.submit(function, job)] = job
                if not running:
                    return
                if not done:
                    finished = futures.wait(running, return_when="FIRST_COMPLETED").done
                    done = [future for future in running if future in finished]
                future = done.pop(0)
                error = future.exception()
                if isinstance(error, futures.BrokenExecutor):
                    raise error
                yield running.pop(future), future.result
        except futures.BrokenExecutor:
            raise WriteError(
                "A worker process died, perhaps for lack of memory. Run again, with fewer workers."
            ) from None

    def _abandon_running(self) -> None:
        """End the jobs of a run that an error stopped: none may still write when the staging folder is cleared."""
        running, self._running = self._running, {}
        if self._owns_executor and self._executor and running:
            # Cancelling from here would race with the pool's own thread when Ctrl-C has killed the workers.
            self._executor.shutdown(cancel_futures=True)
            self._executor, self._owns_executor = None, False
        else:
            futures.wait([future for future in running if not future.cancel()])


def _start_worker() -> None:
    """Ctrl-C was held back since the fork, where it would have printed a traceback. From here on it ends the worker."""
    die_with_parent()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})


def die_with_parent() -> None:
    """A worker of a killed parent would wait for work for ever, and keep that parent's locks."""
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # A script's background job ignores Ctrl-C.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


class SharedIntegers:
    """Numbers that a DataLoader's workers see change, also persistent ones. Any other copy is independent."""

    def __init__(self, *values: int) -> None:
        self.cells: Any = multiprocessing.RawArray("q", values)  # What is written here reaches the parent too.
        self._owner = os.getpid()

    def set(self, *values: int) -> None:
        """Change the numbers for this process and its workers. A forked rank does not change its parent's."""
        if os.getpid() != self._owner:
            self.cells, self._owner = multiprocessing.RawArray("q", values), os.getpid()
        self.cells[:] = values

    def __reduce_ex__(self, protocol: Any) -> Any:
        starting_worker = multiprocessing.context.get_spawning_popen() is not None
        return super().__reduce_ex__(protocol) if starting_worker else (SharedIntegers, tuple(self.cells))


def progress_bar(title: str, unit: str, total: int | None, shown: bool | None = None, delay: float = 0) -> "tqdm[Any]":
    """A bar on stderr, to use as a context manager and to advance with `update`.

    With `shown=None`, it shows only on a terminal. It appears after `delay` seconds. The unit "B" counts bytes.
    """
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    if shown is None:
        shown = on_terminal
    return tqdm(
        total=total,
        desc=title,
        unit=unit,
        unit_scale=unit == "B",
        delay=delay,
        disable=not shown or total == 0,
        mininterval=0.1 if on_terminal else 10,  # A log file gets few lines.
    )
