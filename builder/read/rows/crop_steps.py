"""Cropping decoded rows, by the plan that `Crops` made for them.

Rows are cropped together, one stage at a time: first all boxes, then all cameras, and so on. Small numpy calls run
about twice as fast when the same one is made again and again, since its code then stays in the CPU's cache.
"""

import collections
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...errors import UsageError, abbreviate
from ...geometry import roles
from ...geometry.arrays import Arrays
from ...geometry.crop import crops
from ...geometry.crop.crops import Cropper
from ...geometry.crop.images import LazyPicture
from ...geometry.crop.moves import Move
from ...geometry.crop.regions import Box
from ...geometry.crop.warps import PerspectiveWarp, Warp
from ...geometry.keys import Key
from . import bindings
from .bindings import ResolvedRoles
from .locations import Row


class Work(NamedTuple):
    """What a crop does with the fields of one geometry."""

    roles: ResolvedRoles
    picture_keys: list[Key]  # Those that are located, and so give the view's size.
    moved_keys: list[Key]
    shared_3d: bool


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How to crop the rows of one part of a table, when they are asked for with some columns."""

    cropper: Cropper
    work: list[Work]
    pixel_center: float
    items: str | None  # The field that lists a row's views or frames.
    has_instances: bool
    has_poses: bool
    visible: tuple[str, ...]  # What a box function gets of a row.
    located: tuple[str, ...] | None  # The columns to locate in the parent, or None for its visible ones.
    hidden: list[str]  # The located columns that only the crop needs.
    header_only: str | None  # A hidden picture that is read just for its size.
    lazy: list[str]  # The pictures that are decoded, or read from a cache, only once the crop is known.
    is_light: bool  # No decoded picture waits for the crop, so many rows can wait at once.
    per_item: list[str]  # The located columns with a value for each view or frame.
    unshared: list[str]  # Those of them that a pose shares, until each view gets its own version.
    changed: list[str]  # The wanted columns whose values the crop changes or adds.
    added: list[str]  # The wanted ones of `crop` and `crop_lens`.


@dataclass(slots=True)
class CropStep:
    """The step that crops a decoded row. `repeat` counts how often a sampler gave the row before in this epoch."""

    plan: Plan
    epoch: int
    repeat: int = 0

    def __call__(self, row: Row) -> Row:
        crop_rows([(self, row)])
        return row


@dataclass(slots=True)
class _View:
    """One picture's worth of a row, on its way through the stages."""

    step: CropStep
    row: Row
    draw_key: str  # What its angle, scale and shift follow from.
    mirror_key: str  # What its mirror follows from.
    arrays: list[Arrays]  # For each geometry.
    box: Box | None = None


class _RowForFunction(collections.UserDict[str, Any]):
    """It reads a whole picture only if the function looks at it."""

    def __getitem__(self, name: str) -> Any:
        value = self.data[name]
        if isinstance(value, LazyPicture):
            value = self.data[name] = value.whole()
        return value


def crop_rows(steps_and_rows: Sequence[tuple[CropStep, Row]]) -> None:
    """Change these rows in place."""
    views_by_row = [_views_of(step, row) for step, row in steps_and_rows]
    views = [view for of_row in views_by_row for view in of_row]
    try:
        for of_row in views_by_row:
            _choose_boxes(of_row)
        warps = list(map(_warp_of, views))
        _move_fields(views, warps)
    except UsageError as error:
        if len(steps_and_rows) > 1:
            raise  # Nothing here tells which row it was, so the caller crops them again one by one.
        raise UsageError(f"In {steps_and_rows[0][1]['key']}, {error}") from None

    for view, warp in zip(views, warps, strict=True):
        added = view.step.plan.added
        if "crop" in added:
            view.row["crop"] = warp.matrix()
        if "crop_lens" in added and isinstance(warp, PerspectiveWarp):
            view.row["crop_lens"] = warp.lens_values()
    for (step, row), of_row in zip(steps_and_rows, views_by_row, strict=True):
        plan = step.plan
        if plan.items:
            bindings.join_items(row, [view.row for view in of_row], plan.changed, [*plan.per_item, *plan.added])
        for name in plan.hidden:
            del row[name]


def _views_of(step: CropStep, row: Row) -> list[_View]:
    """The views of a pose each draw for themselves, but mirror together. The frames of a clip share all draws."""
    plan, key, suffix = step.plan, row["key"], ""
    if plan.has_instances and row["instance"] is not None:
        suffix = f" {row['instance']}"
    if step.repeat:
        suffix += f" repeat {step.repeat}"
    pose_key = key.partition("/")[0] if plan.has_poses and row["pose_id"] is not None else key

    for name in plan.unshared:
        row[name] = [row[name]] * len(row["views"])
    views = []
    for position, item in enumerate(bindings.split(row, plan.items, plan.per_item)):
        if plan.items == "views":
            item["view"] = row["views"][position]
            item["key"] = f"{key}/{item['view']}"
        arrays = [work.roles.arrays(item) for work in plan.work]
        views.append(_View(step, item, item["key"] + suffix, pose_key + suffix, arrays))
    return views


def _choose_boxes(views: list[_View]) -> None:
    """One camera sees a whole clip, so its frames get one box. A view with nothing to crop borrows another's."""
    known = []
    for view in views:
        view.box = _box_of(view)
        if view.box:
            known.append(view.box)
    if not known:
        raise UsageError("there is no image or box to crop. Leave the row out with where().")
    if len(views) > 1:
        lefts, tops, rights, bottoms = zip(*known, strict=True)
        around_all = min(lefts), min(tops), max(rights), max(bottoms)
        for view in views:
            view.box = around_all if view.step.plan.items == "frames" else view.box or known[0]


def _box_of(view: _View) -> Box | None:
    """A view with no keypoints or box is taken whole."""
    plan = view.step.plan
    sizes, box = set(), None
    for work, arrays in zip(plan.work, view.arrays, strict=True):
        for key in work.picture_keys:
            if key in arrays:
                sizes.add(arrays[key].shape[:2])
        box = box or plan.cropper.box_of(work.roles.geometry, arrays)
    if len(sizes) > 1:
        raise UsageError(
            f"the pictures have the sizes {abbreviate(sorted(sizes))}, and one matrix cannot crop them all. Give a "
            "role only to those of the image's size."
        )
    if callable(plan.cropper.box):
        box = _box_by_function(plan.cropper.box, view)
    if box or not sizes:
        return box
    (height, width), edge = sizes.pop(), plan.pixel_center - 0.5
    return edge, edge, width + edge, height + edge


def _box_by_function(function: Callable[[Any], Any], view: _View) -> Box | None:
    """The function gets the visible columns of one view, and `rng` for draws that a resume repeats."""
    plan = view.step.plan
    given = {name: view.row[name] for name in plan.visible if name in view.row}
    given.setdefault("rng", np.random.default_rng(plan.cropper.draws(view.step.epoch, f"{view.draw_key} box")))
    return crops.as_box(function(_RowForFunction(given)))


def _warp_of(view: _View) -> Warp:
    assert view.box is not None
    plan = view.step.plan
    framing = plan.cropper.framing(view.box, plan.pixel_center, view.step.epoch, view.draw_key, view.mirror_key)
    return plan.cropper.warp(framing, _with_intrinsics(view, view.arrays[0]))


def _with_intrinsics(view: _View, own: Arrays) -> Arrays:
    """These arrays if they have intrinsics. After a join, those may be in the view's other set."""
    if len(view.arrays) == 1:
        return own
    return next((arrays for arrays in (own, *view.arrays) if "K" in arrays or "focal" in arrays), own)


def _move_fields(views: list[_View], warps: list[Warp]) -> None:
    moves = []
    by_key: dict[Key, list[Move]] = collections.defaultdict(list)
    for view, warp in zip(views, warps, strict=True):
        for work, arrays in zip(view.step.plan.work, view.arrays, strict=True):
            move = Move(work.roles.geometry, arrays, warp, _with_intrinsics(view, arrays), work.shared_3d)
            moves.append((work.roles, view.row, move))
            for key in work.moved_keys:
                if key in arrays:
                    by_key[key].append(move)
    for key, of_key in by_key.items():
        roles.move_all(key, of_key)
    for resolved, row, move in moves:
        resolved.write(row, move.results)
