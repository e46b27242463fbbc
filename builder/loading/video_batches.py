"""Batches of frames.

A group's decoder lives in one worker, so each batch is read in parts, and stacked by the caller.
"""

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np

from .worker_pool import Task, WorkerPool

_REMEMBERED_GROUPS = 4096


def rows_of_batches(
    pool: WorkerPool, workers: int, group_of_row: np.ndarray, tasks: Iterator[Task]
) -> Iterator[tuple[Task, list[Any]]]:
    """Yield each task with those of its rows that can be read, in order."""
    waiting: collections.deque[tuple[Task, list[list[int]]]] = collections.deque()
    worker_of: collections.OrderedDict[int, int] = collections.OrderedDict()

    def parts() -> Iterator[Task]:
        for task in tasks:
            positions = _positions_by_worker(group_of_row[task.numbers].tolist(), worker_of, workers)
            waiting.append((task, [own for own in positions if own]))
            for worker, own in enumerate(positions):
                if own:
                    yield task._replace(numbers=[task.numbers[position] for position in own], worker=worker)

    rows: dict[int, Any] = {}
    for _, of_part in pool.run(parts()):
        task, positions = waiting[0]
        own = positions.pop(0)
        rows |= {own[position]: row for position, row in of_part}
        del of_part  # Its buffer is free once nothing refers to its rows.
        if not positions:
            waiting.popleft()
            yield task, [rows.pop(position) for position in sorted(rows)]


def _positions_by_worker(
    groups: list[int], worker_of: collections.OrderedDict[int, int], workers: int
) -> list[list[int]]:
    """A new group goes to the worker that has the fewest rows of this batch."""
    counts = collections.Counter(groups)
    loads = [0] * workers
    for group in sorted(counts, key=lambda group: group not in worker_of):
        loads[worker_of.setdefault(group, loads.index(min(loads)))] += counts[group]
        worker_of.move_to_end(group)
    positions: list[list[int]] = [[] for _ in range(workers)]
    for position, group in enumerate(groups):
        positions[worker_of[group]].append(position)
    while len(worker_of) > _REMEMBERED_GROUPS:
        worker_of.popitem(last=False)
    return positions
