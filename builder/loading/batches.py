"""Making one batch of a `Loader`, in a worker or in the caller's process."""

import contextlib
import sys
from typing import Any, NamedTuple

import numpy as np

from ..geometry.crop.images import CANVAS
from ..read.reader import ShardReader
from . import collate, random_states

Batch = dict[str, Any]
ALIGNMENT = 64


class Task(NamedTuple):
    """All that decides a batch."""

    numbers: list[int]
    epoch: int
    seed: int  # For the random draws of the user's functions in this pass.


def runs_user_code(reader: ShardReader) -> bool:
    """Whether reading a row may call a function of the user: a transform, a decoder, or the box of a crop."""
    table = reader.row_table
    has_decoders = any(stored.options.decoders for stored in table.sets)
    return reader.transform is not None or has_decoders or table.is_cropped or type(reader) is not ShardReader


def make_batch(reader: ShardReader, task: Task, allocate: collate.Allocate) -> Batch:
    """This seeds the process's random states, if the reader `runs_user_code`."""
    slots = collate.Slots(len(task.numbers), allocate)
    # A transform would make new arrays anyway, and pose rows and clips have more pictures than the batch has rows.
    crops_in_place = reader.transform is None and not reader.row_table.kind.items
    previous_canvas = CANVAS.set(slots.next if crops_in_place else None)
    try:
        had_torch = "torch" in sys.modules
        rows = _rows(reader, task)
        if reader.transform and not had_torch and "torch" in sys.modules:
            rows = _rows(reader, task)  # The transform has imported torch itself, and drew from it unseeded.
        return collate.stack(rows, allocate, slots)
    finally:
        CANVAS.reset(previous_canvas)


def _rows(reader: ShardReader, task: Task) -> list[Any]:
    """A transform's draws are seeded for each row, so they do not depend on the worker, the rank or the batch size."""
    if runs_user_code(reader):
        random_states.seed_all(task.seed, "batch", *_draw_key(task.numbers[0]))
    if reader.transform is None:
        return reader.batch(task.numbers, task.epoch)
    rows = []
    for position, row in reader._untransformed(task.numbers, task.epoch):
        random_states.seed_all(task.seed, *_draw_key(task.numbers[position]))
        rows.append(reader.transform(row))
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
    with random_states.preserved(), contextlib.suppress(Exception):
        collate.stack([reader[task.numbers[0]]], allocate)
    return total
