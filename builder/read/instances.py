"""A row for each person or animal. Making the table reads the keypoints and boxes, to count them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..codecs import fields
from ..errors import UsageError
from ..geometry import roles, shapes
from ..geometry.arguments import Key
from ..geometry.arrays import Arrays, keypoints
from ..geometry.declaration import Geometry
from ..lazy import lazy
from . import scanning
from .rows.bindings import ChangingViews, Part, ResolvedRoles
from .rows.columns import Row, split_items
from .rows.options import Skipper
from .rows.row_table import Location, Names, Numbers, RowId, RowKind, RowTable

STACKED = "per_instance"  # In a table's row, it lists the keys that have an item for each person.
_COUNTED_ROLES = ("keypoints2d", "keypoints3d", "visible", *roles.BOX_ROLES, "crowd")


class Instances(ChangingViews):
    """A row for each instance, with `instance`, its position in the arrays. Crowds get none.

    In a pose or a clip, an instance is the same position in every view or frame.
    """

    changed_roles = (*roles.WITH_INSTANCES, "per_instance")
    verb = "instances"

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
            views = split_items(row, parent.kind.items, per_item)
            kept = _positions_of_instances(views, self._bindings.roles_of(number))
            numbers += [number] * len(kept)
            positions += kept
        self._positions = Numbers(positions)
        super().__init__(parent, numbers, ("instances", Numbers(numbers), self._positions))

    def view_change(self, part: Part) -> Callable[[Row], None]:
        return functools.partial(_pick_instance, list(map(_Picked.of, part.roles)))

    @property
    def kind(self) -> RowKind:
        return self.parent.kind if self.parent.kind.items else RowKind.INSTANCE

    def identify(self, number: int) -> RowId:
        return super().identify(number)._replace(instance=self._positions.array.item(number))

    @lazy
    def _counts(self) -> np.ndarray:
        return np.bincount(self.numbers)

    def rows_of_image(self, number: int) -> int:
        return int(self._counts.item(self.numbers.item(number)))

    @property
    def fixed(self) -> tuple[str, ...]:
        return (*self.parent.fixed, "instance")

    def from_index(self, field: str) -> np.ndarray | None:
        return self._positions.array if field == "instance" else super().from_index(field)

    def locate(self, number: int, epoch: int, names: Names = None) -> Location:
        location = super().locate(number, epoch, names)
        location.row["instance"] = self._positions.array.item(number)
        return location

    def content(self) -> tuple[Any, ...]:
        return super().content(), repr(self.given)


def _crowd_flags(arrays: Arrays) -> list[bool]:
    """For each instance of a view, whether it is a crowd."""
    if "crowd" in arrays:
        return list((arrays["crowd"].ravel() != 0).tolist())
    return [False] * max(map(len, shapes.with_instances(arrays).values()), default=1)


def _absent_flags(arrays: Arrays) -> list[bool]:
    """For each track, whether this view has no position for any of its joints. The 2D keypoints decide, if any."""
    points = keypoints(arrays, "keypoints2d" if "keypoints2d" in arrays else "keypoints3d")[0]
    return list(np.isnan(points).all((1, 2)).tolist())


def _positions_of_instances(views: list[Row], all_roles: list[ResolvedRoles]) -> list[int]:
    """The positions that are no crowd in any view. A view with no labels at all says nothing about the count.

    A track counts if any of the views has it.
    """
    flags, absent = [], []
    for view in views:
        of_view = []
        for resolved in all_roles:
            if arrays := resolved.only(_COUNTED_ROLES).arrays(view):
                of_view.append(_crowd_flags(arrays))
                if resolved.geometry.tracks:
                    absent.append(_absent_flags(arrays))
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
    unseen = {position for position, is_absent in enumerate(zip(*absent, strict=False)) if all(is_absent)}
    crowds = {position for position, is_crowd in enumerate(zip(*flags, strict=True)) if any(is_crowd)}
    return sorted(set(range(max(counts, default=0))) - unseen - crowds)


class _Picked(NamedTuple):
    """The fields of one geometry that an instance has its own item of."""

    both: ResolvedRoles
    arrays: ResolvedRoles
    per_instance: ResolvedRoles

    @classmethod
    def of(cls, resolved: ResolvedRoles) -> "_Picked":
        return cls(
            resolved.only(Instances.changed_roles),
            resolved.only(roles.WITH_INSTANCES),
            resolved.only(("per_instance",)),
        )


def _pick_instance(geometries: list[_Picked], view: Row) -> None:
    position = view["instance"]
    for resolved, with_instances, per_instance in geometries:
        picked, count = {}, None
        stacked = shapes.with_instances(with_instances.arrays(view))
        records = per_instance.values(view)
        for count in map(len, stacked.values()):
            if position >= count:
                raise UsageError(f"A view of {view['key']} has {count} instances, and another has more.")
        in_records = _pick_records(resolved, view, position)
        for key, array in stacked.items():
            if key not in in_records:
                picked[key] = array[position, ...]
        for key, value in records.items():
            if value is None or key in in_records:
                continue
            has_items = isinstance(value, (list, tuple)) or (isinstance(value, np.ndarray) and value.ndim > 0)
            length = len(value) if has_items else 0
            if length <= position or count not in (None, length):
                field = resolved.geometry.fields()[key]
                raise UsageError(f"In {view['key']}, {field} does not have an item for each instance.")
            picked[key] = value[position, ...] if isinstance(value, np.ndarray) else value[position]
        resolved.write(view, picked)


def _pick_records(resolved: ResolvedRoles, view: Row, position: int) -> set[Key]:
    """Reduce to one instance the records that hold fields with a role. Returns the keys of those fields."""
    keys = set()
    stored = {column: view[column] for column in resolved.columns() if view.get(column) is not None}
    for key, paths in resolved.field_paths.items():
        for column, path in paths:
            if path and column in stored and _one_record(stored[column], path, position) is not None:
                keys.add(key)
                view[column] = _one_record(view[column], path, position) or view[column]
    return keys


def _one_record(whole: Any, path: str, position: int) -> dict[str, Any] | None:
    """Return `whole` with one instance in the records that a path leads into, or None if it leads into none.

    Records are a list with a dict for each instance, or a dict that lists its stacked keys under `STACKED`.
    """
    if fields.is_list_of_records(whole):
        return dict(whole[position])
    key = fields.first_key(whole, path) if isinstance(whole, dict) else ""
    if not key:
        return None
    if STACKED in whole and key in whole[STACKED]:
        record = {name: value for name, value in whole.items() if name != STACKED}
        for name in record.keys() & set(whole[STACKED]):
            record[name] = whole[name][position, ...] if isinstance(whole[name], np.ndarray) else whole[name][position]
        return record
    inner = _one_record(whole[key], path[len(key) + 1 :], position) if key != path else None
    return None if inner is None else {**whole, key: inner}
