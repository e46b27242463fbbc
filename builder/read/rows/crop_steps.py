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
from ...geometry.arguments import Key
from ...geometry.arrays import Arrays
from ...geometry.cameras import Intrinsics
from ...geometry.crop import crops, images, moves
from ...geometry.crop.crops import Cropper
from ...geometry.crop.images import LazyImage
from ...geometry.crop.moves import Move
from ...geometry.crop.regions import Box
from ...geometry.crop.warps import Canvas, PerspectiveWarp, Warp
from .bindings import ResolvedRoles
from .columns import Row, join_items, names_of_items, split_items

_MOST_OF_AN_IMAGE = 0.75


class Work(NamedTuple):
    """What a crop does with the fields of one geometry."""

    roles: ResolvedRoles
    image_keys: list[Key]  # Those that are located, and so give the view's size.
    moved_keys: list[Key]
    record_keys: list[Key]  # The fields of records, whose entries in pixels leave the row.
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
    header_only: str | None  # A hidden image that is read just for its size.
    # For each column of images: whether it is decoded only once the crop is known, and for photos whether as RGB.
    images: list[tuple[str, bool, bool | None]]
    is_light: bool  # No decoded image waits for the crop, so many rows can wait at once.
    per_item: list[str]  # The located columns with a value for each view or frame.
    unshared: list[str]  # Those of them that a pose shares, until each view gets its own version.
    changed: list[str]  # The wanted columns whose values the crop changes or adds.
    added: list[str]  # The wanted ones of `crop` and `crop_lens`.


@dataclass(slots=True)
class CropStep:
    """The step that crops a decoded row. `repeat` counts how often a sampler gave the row before in this epoch."""

    plan: Plan
    epoch: int
    rows_of_image: int
    repeat: int = 0
    keeps_records: bool = False  # An export reads the records in the pixels of the source.

    def __call__(self, row: Row) -> Row:
        crop_rows([(self, row)])
        return row


@dataclass(slots=True)
class _View:
    """One image's worth of a row, on its way through the stages."""

    step: CropStep
    row: Row
    draw_key: str  # What its angle, scale and shift follow from.
    mirror_key: str  # What its mirror follows from.
    arrays: list[Arrays]  # For each geometry.
    box: Box | None = None


class _RowForFunction(collections.UserDict[str, Any]):
    """It reads a whole image only if the function looks at it."""

    def __getitem__(self, name: str) -> Any:
        value = self.data[name]
        if isinstance(value, LazyImage):
            value = self.data[name] = value.whole()
        return value


def crop_rows(steps_and_rows: Sequence[tuple[CropStep, Row]], canvas: Canvas | None = None) -> None:
    """Change these rows in place."""
    views_by_row = [_views_of(step, row) for step, row in steps_and_rows]
    views = [view for of_row in views_by_row for view in of_row]
    try:
        for of_row in views_by_row:
            _choose_boxes(of_row)
        warps = list(map(_warp_of, views))
        for warp in warps:
            warp.canvas = canvas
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
            join_items(row, plan.items, [view.row for view in of_row], plan.changed, [*plan.per_item, *plan.added])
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
        count = len(row["views"])
        row[name] = [[value] * count for value in row[name]] if plan.items == "frames" else [row[name]] * count
    views = []
    names = names_of_items(row, plan.items) if plan.items else ()
    for position, item in enumerate(split_items(row, plan.items, plan.per_item)):
        if names and names[position][1] is not None:
            item["view"] = names[position][1]
            item["key"] = f"{key}/{item['view']}"
        arrays = [work.roles.arrays(item) for work in plan.work]
        views.append(_View(step, item, item["key"] + suffix, pose_key + suffix, arrays))
    return views


def _choose_boxes(views: list[_View]) -> None:
    """One camera sees a whole clip, so its frames get one box. A view with nothing to crop borrows another's."""
    boxes: dict[str, Box] = {}
    for view in views:
        box = _box_of(view)
        if box:
            other = boxes.setdefault(view.draw_key, box)
            if other is not box:
                boxes[view.draw_key] = (
                    min(box[0], other[0]),
                    min(box[1], other[1]),
                    max(box[2], other[2]),
                    max(box[3], other[3]),
                )
    if not boxes:
        raise UsageError("there is no image or box to crop. Leave the row out with where().")
    for view in views:
        view.box = boxes.get(view.draw_key) or next(iter(boxes.values()))


def _box_of(view: _View) -> Box | None:
    """A view with no keypoints or box is taken whole."""
    plan = view.step.plan
    sizes, box = set(), None
    for work, arrays in zip(plan.work, view.arrays, strict=True):
        for key in work.image_keys:
            if key in arrays:
                sizes.add(arrays[key].shape[:2])
        box = box or plan.cropper.box_of(work.roles.geometry, arrays)
    if len(sizes) > 1:
        raise UsageError(
            f"the images have the sizes {abbreviate(sorted(sizes))}, and one matrix cannot crop them all. Give a "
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
    if framing.reach and view.step.rows_of_image > 1 and _fill_image(view, framing.reach):
        framing = framing._replace(reach=None)
    return plan.cropper.warp(framing, _intrinsics(view, 0))


def _fill_image(view: _View, reach: Box) -> bool:
    """Whether the crops of all instances would reach most of the image. A cache then decodes and keeps it once."""
    keys, arrays = view.step.plan.work[0].image_keys, view.arrays[0]
    if not keys or keys[0] not in arrays:
        return False
    (height, width), (left, top, right, bottom) = arrays[keys[0]].shape[:2], reach
    area = (min(right, width) - max(left, 0)) * (min(bottom, height) - max(top, 0))
    return bool(view.step.rows_of_image * area >= _MOST_OF_AN_IMAGE * width * height)


def _intrinsics(view: _View, own: int) -> Intrinsics:
    """Return those of this geometry's arrays. After a join, they may be in the view's other set."""
    work = view.step.plan.work
    for position in (own, *range(len(work))):
        if "K" in view.arrays[position] or "focal" in view.arrays[position]:
            return Intrinsics(work[position].roles.geometry, view.arrays[position])
    return Intrinsics(work[own].roles.geometry, view.arrays[own])


def _move_fields(views: list[_View], warps: list[Warp]) -> None:
    all_moves = []
    by_key: dict[Key, list[Move]] = collections.defaultdict(list)
    for view, warp in zip(views, warps, strict=True):
        for position, (work, arrays) in enumerate(zip(view.step.plan.work, view.arrays, strict=True)):
            move = Move(work.roles.geometry, arrays, warp, _intrinsics(view, position), work.shared_3d)
            all_moves.append((work.roles, view.row, move))
            if work.record_keys and not view.step.keeps_records:
                values = work.roles.values(view.row)
                move.results |= {
                    key: _without_pixels(values[key]) for key in work.record_keys if values.get(key) is not None
                }
            for key in work.moved_keys:
                if key in arrays:
                    by_key[key].append(move)
    for key, of_key in by_key.items():
        if roles.of(key).is_image:
            for move in of_key:
                images.prefetch(move.warp, move.arrays[key], smooth=roles.of(key).move is moves.image)
    for key, of_key in by_key.items():
        roles.move_all(key, of_key)
    for resolved, row, move in all_moves:
        resolved.write(row, move.results)


def _without_pixels(records: Any) -> Any:
    if isinstance(records, dict):
        return {name: value for name, value in records.items() if not crops.is_in_pixels(name)}
    return list(map(_without_pixels, records)) if isinstance(records, list) else records
