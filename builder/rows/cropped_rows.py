"""The table of cropped rows."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..codecs.registry import codec_for
from ..errors import UsageError, abbreviate
from ..geometry import crops
from ..geometry.arrays import PICTURES, Arrays
from ..geometry.crops import Box, Cropper
from ..geometry.declaration import Geometry
from ..lazy import lazy
from . import bindings
from .bindings import Bindings, Bound, Changing
from .columns import Column
from .locations import as_shared
from .row_table import UNNAMED, Location, Names, Row, RowKind, RowTable

_NOT_MOVED = ("crowd", "per_instance")
_MATRIX = Column("crop", "", False, True, {"npy": codec_for("npy")}, (), computed=True)
_NEEDED = {"image": (), "keypoints": ("keypoints2d", "visible"), "bbox": ("bbox",)}


def required_bindings(table: RowTable, given: Geometry | None, verb: str) -> Bindings:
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
        self.cropper, self.given, self._by = cropper, given, parent.kind.items
        self._has_instances, self._has_poses = parent.kind is RowKind.INSTANCE, parent.has_poses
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
        return required_bindings(self.parent, self.given, "crop")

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
                row[name] = as_shared(rows[0][name])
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
