"""Packing and uploading side by side, with few shards on the disk at any time."""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from ..storage.workers import Runner, progress_bar
from . import staging
from .jobs import Job
from .staging import Staged, Stager
from .targets.target import Uploader

UPLOADS_AT_ONCE = 2  # So the disk holds a shard for each worker, and these.

Outcome = tuple[Job, Callable[[], Staged]]  # The function gives the result, or raises the error.


def staged_and_uploaded(runner: Runner, stager: Stager, upload: Uploader, jobs: Sequence[Job]) -> Iterator[Outcome]:
    """Each job, once a server has its files. The progress is in bytes, out of a total that is estimated as it goes."""
    outcomes = runner.run(stager, jobs, None, prefetch=False)
    if stager.upload is None:
        outcomes = _uploaded(outcomes, upload)
    with progress_bar("Uploading", "B", None, runner.progress if jobs else False) as bar:
        sent = 0

        def counted(result: Callable[[], Staged], done: int) -> Staged:
            nonlocal sent
            staged = result()
            size = sum(file.size for file in staged.files)
            sent += size
            bar.total = sent * len(jobs) // done
            bar.update(size)
            return staged

        for done, (job, result) in enumerate(outcomes, 1):
            yield job, functools.partial(counted, result, done)


def _uploaded(outcomes: Iterator[Outcome], upload: Uploader) -> Iterator[Outcome]:
    uploads: collections.deque[tuple[Job, Future[Staged]]] = collections.deque()
    with ThreadPoolExecutor(UPLOADS_AT_ONCE, "pose-shards upload") as threads:
        for job, result in outcomes:
            try:
                staged = result()
            except Exception as error:
                yield job, functools.partial(_raise, error)
                continue
            # While this waits, the runner starts no other job, so the shard at hand counts as its worker's.
            while uploads and (len(uploads) == UPLOADS_AT_ONCE or uploads[0][1].done()):
                done_job, future = uploads.popleft()
                yield done_job, future.result
            uploads.append((job, threads.submit(staging.uploaded, staged, upload)))
        for job, future in uploads:
            yield job, future.result


def _raise(error: Exception) -> Staged:
    raise error
