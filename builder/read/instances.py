"""A row for each person or animal of a view. Making the table reads the keypoints and boxes, to count them."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import UsageError
from ..geometry import arrays as views
from ..geometry.arrays import Arrays
from ..geometry.declaration import Geometry
from ..lazy import lazy
from ..rows import bindings
from ..rows.bindings import Bindings, Bound, Changing
from ..rows.columns import Column
from ..rows.cropped_rows import required_bindings
from ..rows.row_table import Location, Names, Numbers, Row, RowId, RowKind, RowTable
from ..rows.skipping import Skipper
from . import scanning

_OF_INSTANCES = {"keypoints2d": 3, "keypoints3d": 3, "visible": 2, "bbox": 2, "crowd": 1}  # The axes, with instances.


class Instances(Changing):
    """A row for each instance of a view, with `instance`, its position there. Crowds get none."""

    def __init__(self, parent: RowTable, given: Geometry | None, epoch: int, skipper: Skipper) -> None:
        self.parent, self.given = parent, given
        if "instance" in (*parent.fixed, *parent.columns):
            raise UsageError("instances needs the name 'instance'. Call it once, or rename that column with columns=.")
        if parent.kind.items:
            raise UsageError(
                "instances needs view rows, since nothing tells which instance of one view is which of another. "
                "Use rows='view', and no clips."
            )
        found = self._bindings
        if not all(any(bound.columns(tuple(_OF_INSTANCES)) for bound in part) for part in found.parts):
            raise UsageError("instances needs keypoints or boxes, and the geometry has none.")
        names = {name: name for bound in found.bounds() for name in bound.columns(tuple(_OF_INSTANCES), 1)}
        numbers, positions = list[int](), list[int]()
        for number, row in scanning.rows(parent, names, epoch, skipper):
            counted = [_instances(bound.arrays(row)) for bound in found.parts[found.at(number)]]
            if len({len(each) for each in counted if each is not None}) > 1:
                raise UsageError(f"The joined sets differ in the instances of {row['key']}. Pass geometry=.")
            kept = [at for at, alone in enumerate(next(filter(None, counted), ())) if alone]
            numbers += [number] * len(kept)
            positions += kept
        self._positions = Numbers(positions)
        super().__init__(parent, numbers, ("instances", Numbers(numbers), self._positions))

    @lazy
    def _bindings(self) -> Bindings:
        return required_bindings(self.parent, self.given, "instances")

    @lazy
    def _changed(self) -> dict[str, Column]:
        names = (name for bound in self._bindings.bounds() for name in bound.columns((*_OF_INSTANCES, "per_instance")))
        return {name: bindings.with_changes(self.parent, name) for name in names}

    @lazy
    def queryable(self) -> Mapping[str, Column]:
        return {**self.parent.queryable, **self._changed}

    @lazy
    def columns(self) -> Mapping[str, Column]:
        return {name: self.queryable[name] for name in self.parent.columns}

    @property
    def kind(self) -> RowKind:
        return RowKind.INSTANCE

    def identify(self, number: int) -> RowId:
        return super().identify(number)._replace(instance=self._positions.array.item(number))

    @property
    def fixed(self) -> tuple[str, ...]:
        return (*self.parent.fixed, "instance")

    def from_index(self, field: str) -> np.ndarray | None:
        return self._positions.array if field == "instance" else super().from_index(field)

    def locate(self, number: int, epoch: int, names: Names = None) -> Location:
        row, steps = super().locate(number, epoch, names)
        row["instance"] = self._positions.array.item(number)
        if self._changed.keys().isdisjoint(row):
            return Location(row, steps)
        bounds = self._bindings.parts[self._bindings.at(self.numbers.item(number))]
        return Location(row, (*steps, functools.partial(_one_instance, bounds)))

    def content(self) -> tuple[Any, ...]:
        return super().content(), repr(self.given)


def _stacked(role: str, array: np.ndarray, arrays: Arrays) -> bool:
    """Whether the first axis counts instances. `visible` may be a column, (joints, 1)."""
    if role == "visible" and array.shape[-1:] == (1,) and (points := arrays.keys() & {"keypoints2d", "keypoints3d"}):
        return arrays[min(points)].ndim == 3
    return array.ndim >= _OF_INSTANCES[role] or not array.size


def _counts(arrays: Arrays) -> list[int]:
    return [len(array) for role, array in arrays.items() if role in _OF_INSTANCES and _stacked(role, array, arrays)]


def _instances(arrays: Arrays) -> list[bool] | None:
    """For each instance, whether it is no crowd."""
    if "crowd" in arrays:
        return list((arrays["crowd"].ravel() == 0).tolist())
    return [True] * max(_counts(arrays), default=1) if arrays.keys() & _OF_INSTANCES.keys() else None


def _one_instance(bounds: list[Bound], row: Row) -> Row:
    at = row["instance"]
    for bound in bounds:
        arrays, fields = bound.only(tuple(_OF_INSTANCES)).arrays(row), bound.declared.fields()
        picked = {role: array[at, ...] for role, array in arrays.items() if _stacked(role, array, arrays)}
        counts = _counts(arrays)
        for role, value in bound.values(row).items():
            if views.kind(role) == "per_instance" and value is not None:
                length = len(value) if isinstance(value, list) or np.ndim(value) else 0
                if length <= at or (counts and length != counts[0]):
                    raise UsageError(f"In {row['key']}, {fields[role]} does not have an item for each instance.")
                picked[role] = value[at, ...] if isinstance(value, np.ndarray) else value[at]
        bound.write(row, picked)
    return row
