"""Tables that change rows by their geometry: crops, and a row for each instance."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..codecs.registry import codec_for
from ..errors import UsageError, abbreviate
from ..geometry import arrays as views
from ..geometry import crops
from ..geometry.arrays import PICTURES, Arrays
from ..geometry.crops import Box, Cropper
from ..geometry.declaration import Geometry
from ..lazy import lazy
from ..read import decoding
from ..read.decoding import Skipper
from . import bindings, scanning
from .bindings import Bindings, Bound, Changing
from .columns import Column
from .row_table import UNNAMED, Location, Names, Numbers, Row, RowTable

_NOT_MOVED = ("crowd", "per_instance")
_OF_INSTANCES = {"keypoints2d": 3, "keypoints3d": 3, "visible": 2, "bbox": 2, "crowd": 1}  # The axes, with instances.
_MATRIX = Column("crop", "", False, True, {"npy": codec_for("npy")}, (), computed=True)
_NEEDED = {"image": (), "keypoints": ("keypoints2d", "visible"), "bbox": ("bbox",)}


def _bindings(table: RowTable, given: Geometry | None, verb: str) -> Bindings:
    found = bindings.bindings(table, given)
    if not all(found.parts):
        bare = [each.source.label for each in table.sets if not each.manifest.geometry]
        raise UsageError(
            f"{verb} needs to know which field is which, and {abbreviate(bare) or table.label} declares no geometry. "
            "Run `pose-shards check --save` or ps.declare, or pass geometry=."
        )
    if not all(table.queryable[name].decode for bound in found.bounds() for name in bound.columns()):
        raise UsageError(f"{verb} works on decoded values. Leave out decode=False.")
    return found


class _Plan(NamedTuple):
    names: Names  # What to locate.
    bounds: list[Bound]
    hidden: list[str]  # Columns that only the crop needs.
    sized: str | None  # One of those, which gives just the size.
    many: list[str]
    repeated: list[str]  # Files that a pose shares, of which each view gets its own version.
    shared: list[str]
    gives_matrix: bool


class Crops(Changing):
    """The same rows, cropped. The draws follow from the epoch and the key, so nothing is kept between rows."""

    def __init__(self, parent: RowTable, cropper: Cropper, given: Geometry | None) -> None:
        super().__init__(parent, np.arange(len(parent)), UNNAMED)
        self.cropper, self.given, self._by = cropper, given, bindings.grouped_by(parent)
        self._has_instances, self._has_poses = "instance" in parent.fixed, "pose_id" in parent.fixed
        if "crop" in parent.columns:
            raise UsageError("crop needs the name 'crop'. Crop only once, or rename that column with columns={...}.")
        for part in self._bindings.parts:
            needed = _NEEDED[cropper.box][:1] or PICTURES
            if not any(bound.columns(needed) for bound in part):
                raise UsageError(f"box={cropper.box!r} needs the role {needed[0]}, which the geometry lacks.")
            if len({bound.declared.pixel_center for bound in part}) > 1:
                raise UsageError("The joined sets differ in pixel_center. Say which holds with geometry=.")
            for bound in part:
                cropper.check(bound.declared)
        crops.opencv()

    @lazy
    def _bindings(self) -> Bindings:
        return _bindings(self.parent, self.given, "crop")

    @lazy
    def queryable(self) -> Mapping[str, Column]:
        parent, changed = self.parent, dict[str, Column]()
        for bound in self._bindings.bounds():
            for role, places in bound.places.items():
                in_world = role == "keypoints3d" and bound.declared.points == "world"
                for name, _ in () if role.startswith(_NOT_MOVED) else places:
                    many = changed.get(name, parent.queryable[name]).many or (self._by == "views" and not in_world)
                    changed[name] = bindings.with_changes(parent, name, many=many)
        return {**parent.queryable, **changed, "crop": dataclasses.replace(_MATRIX, many=bool(self._by))}

    @lazy
    def columns(self) -> Mapping[str, Column]:
        return {name: self.queryable[name] for name in (*self.parent.columns, "crop")}

    @lazy
    def _plans(self) -> dict[tuple[int, Names], _Plan | None]:
        return {}

    def _plan(self, part: int, names: Names) -> _Plan | None:
        bounds, before, after = self._bindings.parts[part], self.parent.queryable, self.queryable
        wanted = [name for name in (self.columns if names is None else names) if name in after]
        if all(after[name] is before.get(name) for name in wanted):
            return None
        roles = ("K", "keypoints2d", "visible", *_NEEDED[self.cropper.box])
        needed = [name for bound in bounds for name in bound.columns(roles, 1)]
        pictures = [name for bound in bounds for name in bound.columns(PICTURES, 1)]
        sized = pictures[0] if pictures and not set(pictures) & {*wanted, *needed} else None
        extra = list(dict.fromkeys([*needed, *([sized] if sized else [])]))
        loaded = tuple(dict.fromkeys(name for name in (*wanted, *extra) if name != "crop"))
        shown = {name for bound in bounds for name in bound.shown}
        return _Plan(
            None if names is None and shown.issuperset(extra) else loaded,
            bounds,
            [name for name in extra if name not in wanted],
            sized,
            [name for name in loaded if after[name].many],
            [name for name in loaded if after[name].many and not before[name].many],
            [name for name in loaded if not after[name].many and after[name] is not before[name]],
            "crop" in wanted,
        )

    def locate(self, number: int, epoch: int, names: Names = None) -> Location:
        key = self._bindings.at(number), names
        if key not in self._plans:
            self._plans[key] = self._plan(*key)
        if (plan := self._plans[key]) is None:
            return self.parent.locate(number, epoch, names)
        row, steps = self.parent.locate(number, epoch, plan.names)
        for name in plan.repeated:
            row[name] = [row[name]] * len(row["views"])
        if plan.sized:
            row[plan.sized] = bindings.read_by(row[plan.sized], bindings.blank)
        if plan.gives_matrix:
            row["crop"] = [None] * len(row[self._by]) if self._by else None
        return Location(row, (*steps, functools.partial(self._cropped, plan, epoch)))

    def _cropped(self, plan: _Plan, epoch: int, row: Row) -> Row:
        key, rows = row["key"], bindings.split(row, self._by, plan.many)
        instance = f" {row['instance']}" if self._has_instances and row["instance"] is not None else ""
        pose = key.partition("/")[0] if self._has_poses and row["pose_id"] is not None else key
        arrays = [[bound.arrays(each) for bound in plan.bounds] for each in rows]
        boxes = [self._box(plan, each, key) for each in arrays]
        if self._by == "frames" and (real := [box for box in boxes if box]):  # One camera sees the whole clip.
            boxes = [(*np.min(real, 0)[:2].tolist(), *np.max(real, 0)[2:].tolist())] * len(rows)
        if not any(boxes):
            raise UsageError(f"{key} has no image or box to crop. Leave it out with where().")
        for at, (each, found, box) in enumerate(zip(rows, arrays, boxes, strict=True)):
            own = f"{key}/{row['views'][at]}" if self._by == "views" else key
            box = box or next(filter(None, boxes))
            warp = self.cropper.warp(box, plan.bounds[0].declared.pixel_center, epoch, own + instance, pose + instance)
            K = next((values["K"] for values in found if "K" in values), None)
            for bound, values in zip(plan.bounds, found, strict=True):
                if plan.sized:
                    values = {role: value for role, value in values.items() if not role.startswith(PICTURES)}
                bound.write(each, warp.apply(bound.declared, values, K))
            each["crop"] = warp.matrix()
        if self._by:
            row |= {name: [each[name] for each in rows] for name in (*plan.many, "crop")}
            for name in plan.shared:
                row[name] = decoding.SharedList(value) if type(value := rows[0][name]) is list else value
        for name in plan.hidden if plan.gives_matrix else (*plan.hidden, "crop"):
            del row[name]
        return row

    def _box(self, plan: _Plan, arrays: list[Arrays], key: str) -> Box | None:
        """A view with no keypoints or box is taken whole."""
        sizes = {array.shape[:2] for found in arrays for role, array in found.items() if role.startswith(PICTURES)}
        if len(sizes) > 1:
            raise UsageError(
                f"The pictures of {key} have the sizes {abbreviate(sorted(sizes))}, and one matrix cannot crop them "
                "all. Give a role only to those of the image's size."
            )
        for bound, found in zip(plan.bounds, arrays, strict=True):
            if box := self.cropper.box_of(bound.declared, found):
                return box
        edge = plan.bounds[0].declared.pixel_center - 0.5
        return next(((edge, edge, width + edge, height + edge) for height, width in sizes), None)

    def content(self) -> tuple[Any, ...]:
        return self.parent.content(), repr((self.cropper, self.given))


class Instances(Changing):
    """A row for each instance of a view, with `instance`, its position there. Crowds get none."""

    def __init__(self, parent: RowTable, given: Geometry | None, skipper: Skipper) -> None:
        self.parent, self.given = parent, given
        if "instance" in (*parent.fixed, *parent.columns):
            raise UsageError("instances needs the name 'instance'. Call it once, or rename that column with columns=.")
        if bindings.grouped_by(parent):
            raise UsageError(
                "instances needs view rows, since nothing tells which instance of one view is which of another. "
                "Use rows='view', and no clips."
            )
        found = self._bindings
        if not all(any(bound.columns(tuple(_OF_INSTANCES)) for bound in part) for part in found.parts):
            raise UsageError("instances needs keypoints or boxes, and the geometry has none.")
        names = {name: name for bound in found.bounds() for name in bound.columns(tuple(_OF_INSTANCES), 1)}
        numbers, positions = list[int](), list[int]()
        for number, row in scanning.rows(parent, names, skipper):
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
        return _bindings(self.parent, self.given, "instances")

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
