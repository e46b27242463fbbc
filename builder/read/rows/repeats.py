"""A row that a sampler gives again within an epoch gets another crop. Its number then carries the count of repeats."""

import collections
import operator
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from .columns import Location
from .crop_steps import CropStep

T = TypeVar("T")


class RepeatedRow(int):
    """A row's number, with how often it came before. It is an int, so it passes through other libraries' loaders."""

    repeat: int

    def __new__(cls, number: int, repeat: int) -> "RepeatedRow":
        self = super().__new__(cls, number)
        self.repeat = repeat
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return RepeatedRow, (int(self), self.repeat)

    def __sub__(self, other: int) -> "RepeatedRow":
        """torch's `ConcatDataset` subtracts the rows of the earlier datasets."""
        return RepeatedRow(int(self) - other, self.repeat)


def marked(number: int, repeat: int) -> int:
    return RepeatedRow(number, repeat) if repeat else number


def earlier_counts(order: np.ndarray) -> np.ndarray:
    """For each position in an order of rows, how often its row came before."""
    by_row = np.argsort(order, kind="stable")
    rows = order[by_row]
    counts = np.empty(len(order), np.int64)
    counts[by_row] = np.arange(len(order)) - np.searchsorted(rows, rows)
    return counts


def counted(items: Iterable[Any]) -> Iterator[Any]:
    """Mark the repeats of any sampler that yields row numbers. Keys pass as they are."""
    counts: collections.Counter[int] = collections.Counter()
    for item in items:
        if isinstance(item, (str, RepeatedRow)):
            yield item
        else:
            number = operator.index(item)
            yield marked(number, counts[number])
            counts[number] += 1


def redrawn(location: T, item: object) -> T:
    """The location of a row, with the crop of the repeat that `item` asks for."""
    if type(item) is not RepeatedRow or not isinstance(location, Location):
        return location
    steps = tuple(replace(step, repeat=item.repeat) if isinstance(step, CropStep) else step for step in location.steps)
    return location._replace(steps=steps)
