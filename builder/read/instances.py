"""A row for each person or animal. Making the table reads the keypoints and boxes, to count them."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..errors import UsageError
from ..geometry import roles, shapes
from ..geometry.arrays import Arrays
from ..geometry.declaration import Geometry
from ..lazy import lazy
from . import scanning
from .rows import bindings
from .rows.bindings import Bindings, Changing, ResolvedRoles
from .rows.columns import Column
from .rows.row_table import Location, Names, Numbers, Row, RowId, RowKind, RowTable
from .rows.skipping import Skipper

_COUNTED_ROLES = ("keypoints2d", "keypoints3d", "visible", "bbox", "crowd")
_PICKED_ROLES = (*roles.WITH_INSTANCES, "per_instance")


class Instances(Changing):
    """A row for each instance, with `instance`, its position in the arrays. Crowds get none.

    In a pose or a clip, an instance is the same position in every view or frame.
    """

    def __init__(self, parent: RowTable, given: Geometry | None, epoch: int, skipper: Skipper) -> None:
        self.parent, self.given = parent, given
        if "instance" in (*parent.fixed, *parent.columns):
            raise UsageError("instances needs the name 'instance'. Call it once, or rename that column with columns=.")
        for part in self._bindings.parts:
            if not any(resolved.only(_COUNTED_ROLES).field_paths for resolved in part.roles):
                raise UsageError("instances needs keypoints or boxes, and the geometry has none.")

        columns = self._bindings.columns_to_read(_COUNTED_ROLES)
        per_item = [name for name in columns if parent.queryable[name].many]
        numbers: list[int] = []
        positions: list[int] = []
        for number, row in scanning.rows(parent, {name: name for name in columns}, epoch, skipper):
            views = bindings.split(row, parent.kind.items, per_item)
            kept = _positions_of_instances(views, self._bindings.roles_of(number))
            numbers += [number] * len(kept)
            positions += kept
        self._positions = Numbers(positions)
        super().__init__(parent, numbers, ("instances", Numbers(numbers), self._positions))

    @lazy
    def _bindings(self) -> Bindings:
        return bindings.required_bindings(self.parent, self.given, "instances")

    @lazy
    def _changed(self) -> dict[str, Column]:
        names = [name for resolved in self._bindings.all_roles() for name in resolved.only(_PICKED_ROLES).columns()]
        return {name: bindings.as_computed(self.parent.queryable[name]) for name in names}

    @lazy
    def queryable(self) -> Mapping[str, Column]:
        return {**self.parent.queryable, **self._changed}

    @lazy
    def columns(self) -> Mapping[str, Column]:
        return {name: self.queryable[name] for name in self.parent.columns}

    @lazy
    def _items(self) -> str | None:
        return self.parent.kind.items

    @lazy
    def _steps(self) -> list[Callable[[Row], Row]]:
        """For each part, the step that picks a row's instance."""
        picks = [functools.partial(_pick_instance, list(map(_Picked.of, part.roles))) for part in self._bindings.parts]
        return [functools.partial(bindings.change_items, pick, self._items, self._changed) for pick in picks]

    @property
    def kind(self) -> RowKind:
        return self.parent.kind if self._items else RowKind.INSTANCE

    def identify(self, number: int) -> RowId:
        return super().identify(number)._replace(instance=self._positions.array.item(number))

    @property
    def fixed(self) -> tuple[str, ...]:
        return (*self.parent.fixed, "instance")

    def from_index(self, field: str) -> np.ndarray | None:
        return self._positions.array if field == "instance" else super().from_index(field)

    def locate(self, number: int, epoch: int, names: Names = None) -> Location:
        parent_number = self.numbers.item(number)
        row, steps = self.parent.locate(parent_number, epoch, names)
        row["instance"] = self._positions.array.item(number)
        if self._changed.keys().isdisjoint(row):
            return Location(row, steps)
        return Location(row, (*steps, self._steps[self._bindings.part_number(parent_number)]))

    def content(self) -> tuple[Any, ...]:
        return super().content(), repr(self.given)


def _crowd_flags(arrays: Arrays) -> list[bool]:
    """For each instance of a view, whether it is a crowd."""
    if "crowd" in arrays:
        return list((arrays["crowd"].ravel() != 0).tolist())
    return [False] * max(map(len, shapes.with_instances(arrays).values()), default=1)


def _positions_of_instances(views: list[Row], all_roles: list[ResolvedRoles]) -> list[int]:
    """The positions that are no crowd in any view. A view with no labels at all says nothing about the count."""
    flags = []
    for view in views:
        labels = [resolved.only(_COUNTED_ROLES).arrays(view) for resolved in all_roles]
        of_view = [_crowd_flags(arrays) for arrays in labels if arrays]
        if len(set(map(len, of_view))) > 1:
            raise UsageError(f"The joined sets differ in the instances of {view['key']}. Pass geometry=.")
        flags += of_view
    counts = sorted(set(map(len, flags)))
    if len(counts) > 1:
        raise UsageError(
            f"The views or frames of {views[0]['key']} have from {counts[0]} to {counts[-1]} instances, so nothing "
            "tells which is which. Give each instance one position in all of them, with unlabelled joints where it is "
            "absent, or use view rows."
        )
    return [position for position, is_crowd in enumerate(zip(*flags, strict=True)) if not any(is_crowd)]


class _Picked(NamedTuple):
    """The fields of one geometry that an instance has its own item of."""

    everything: ResolvedRoles
    arrays: ResolvedRoles
    per_instance: ResolvedRoles

    @classmethod
    def of(cls, resolved: ResolvedRoles) -> "_Picked":
        return cls(resolved, resolved.only(roles.WITH_INSTANCES), resolved.only(("per_instance",)))


def _pick_instance(geometries: list[_Picked], view: Row) -> None:
    position = view["instance"]
    for resolved, with_instances, per_instance in geometries:
        picked, count = {}, None
        for key, array in shapes.with_instances(with_instances.arrays(view)).items():
            count = len(array)
            if position >= count:
                raise UsageError(f"A view of {view['key']} has {count} instances, and another has more.")
            picked[key] = array[position, ...]
        for key, value in per_instance.values(view).items():
            if value is None:
                continue
            has_items = isinstance(value, (list, tuple)) or (isinstance(value, np.ndarray) and value.ndim > 0)
            length = len(value) if has_items else 0
            if length <= position or count not in (None, length):
                field = resolved.geometry.fields()[key]
                raise UsageError(f"In {view['key']}, {field} does not have an item for each instance.")
            picked[key] = value[position, ...] if isinstance(value, np.ndarray) else value[position]
        resolved.write(view, picked)
