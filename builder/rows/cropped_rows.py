"""The table of cropped rows."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..codecs.registry import codec_for
from ..errors import UsageError, abbreviate, warn
from ..geometry import cameras, crops, roles, shapes, unassigned
from ..geometry.arrays import Arrays, Key, role_name
from ..geometry.crops import Cropper
from ..geometry.declaration import Geometry
from ..geometry.moves import Move
from ..geometry.opencv import opencv
from ..geometry.pictures import LazyPicture
from ..geometry.regions import Box
from ..geometry.warps import PerspectiveWarp
from ..lazy import lazy
from . import bindings
from .bindings import Bindings, Changing, FieldPath, Part, ResolvedRoles
from .columns import Column
from .locations import Member
from .row_table import UNNAMED, Location, Names, Row, RowKind, RowTable

_ADDED_COLUMN = Column("crop", "", False, True, {"npy": codec_for("npy")}, (), computed=True)
# All views of a pose mirror together and nothing else moves the world, so these stay shared if they are in the world.
_IN_FRAME_OF_POINTS = ("keypoints3d", "points3d", "body_orient", "body_translation")


class LazyColumn(Column):
    """A column of pictures that a crop will replace, so that a cache may give each as a `LazyPicture`."""


@functools.lru_cache(maxsize=256)
def _lazy_column(column: Column) -> LazyColumn:
    return LazyColumn(**vars(column))


def _lazily(cell: Any) -> Any:
    if type(cell) is Member:
        return Member(cell.shard, cell.number, _lazy_column(cell.column))
    return list(map(_lazily, cell)) if type(cell) is list else cell


class _RowForFunction(collections.UserDict[str, Any]):
    """It reads a whole picture only if the function looks at it."""

    def __getitem__(self, name: str) -> Any:
        value = self.data[name]
        if isinstance(value, LazyPicture):
            value = self.data[name] = value.whole()
        return value


class _Work(NamedTuple):
    """What a crop does with the fields of one geometry."""

    roles: ResolvedRoles
    moved_keys: list[Key]
    shared_3d: bool


@dataclass(frozen=True, kw_only=True)
class _Plan:
    """How to crop the rows of one part, when they are asked for with some columns."""

    located: Names  # The columns to locate in the parent.
    work: list[_Work]
    hidden: list[str]  # The located columns that only the crop needs.
    header_only: str | None  # A hidden picture that is read just for its size.
    lazy: list[str]  # The pictures that a cache need only give where the crop samples them.
    per_item: list[str]  # The located columns with a value for each view or frame.
    unshared: list[str]  # Those of them that a pose shares, until each view gets its own version.
    changed: list[str]  # The wanted columns whose values the crop changes or adds.
    added: list[str]  # The wanted ones of `crop` and `crop_lens`.


@dataclass(slots=True)
class CropStep:
    """The step that crops a decoded row. `repeat` counts how often a sampler gave the row before in this epoch."""

    table: "Crops"
    plan: _Plan
    epoch: int
    repeat: int = 0

    def __call__(self, row: Row) -> Row:
        return self.table.crop_row(row, self)


class Crops(Changing):
    """The same rows, cropped. The draws follow from the epoch and the key, so nothing is kept between rows."""

    def __init__(self, parent: RowTable, cropper: Cropper, given: Geometry | None) -> None:
        super().__init__(parent, np.arange(len(parent)), UNNAMED)
        self.cropper, self.given = cropper, given
        self._items = parent.kind.items
        self._has_instances, self._has_poses = "instance" in parent.fixed, parent.has_poses
        for name in ("crop", *self._added):
            if name in parent.columns:
                raise UsageError(
                    f"crop needs the name {name!r}. Crop only once, or rename that column with columns={{...}}."
                )
        for part in self._bindings.parts:
            self._check_part(part)
        opencv()
        self._warn_of_unassigned_fields()

    @lazy
    def _bindings(self) -> Bindings:
        return bindings.required_bindings(self.parent, self.given, "crop")

    def _check_part(self, part: Part) -> None:
        box = self.cropper.box
        if box == "keypoints":
            needed, has_it = "keypoints2d, or keypoints3d and a camera", any(map(_has_keypoints2d, part.roles))
        elif box == "bbox":
            needed, has_it = "bbox", any("bbox" in resolved.field_paths for resolved in part.roles)
        else:
            needed, has_it = "image", any(resolved.only(roles.PICTURES).field_paths for resolved in part.roles)
        if not has_it and not callable(box):
            raise UsageError(f"box={box!r} needs the role {needed}, which the geometry lacks.")
        if self.cropper.perspective and not any(resolved.geometry.has_intrinsics for resolved in part.roles):
            raise UsageError("perspective=True needs the role K, or focal and center, which the geometry lacks.")
        if len({resolved.geometry.pixel_center for resolved in part.roles}) > 1:
            raise UsageError("The joined sets differ in pixel_center. Say which holds with geometry=.")
        for resolved in part.roles:
            self.cropper.check(resolved.geometry, resolved.within(resolved.visible_columns).field_paths)

    def _warn_of_unassigned_fields(self) -> None:
        fields = dict.fromkeys(field for part in self._bindings.parts for field in _unassigned_fields(part))
        if fields:
            warn(
                f"A crop does not move {abbreviate(list(fields), 20)}, which look geometric but have no role. Give "
                "each a role in the geometry, list it there under unchanged=, or leave it out with columns=."
            )

    @lazy
    def _added(self) -> tuple[str, ...]:
        undoes_lens = self.cropper.perspective and any(each.geometry.distortion for each in self._bindings.all_roles())
        return ("crop", "crop_lens") if undoes_lens else ("crop",)

    @lazy
    def queryable(self) -> Mapping[str, Column]:
        columns = dict(self.parent.queryable)
        for resolved in self._bindings.all_roles():
            for key, paths in resolved.field_paths.items():
                if roles.of(key).move is None:
                    continue
                for name, _ in paths:
                    many = columns[name].many or self._differs_by_view(resolved.geometry, key)
                    columns[name] = bindings.as_computed(columns[name], many)
        for name in self._added:
            columns[name] = dataclasses.replace(_ADDED_COLUMN, stored=name, many=self._items is not None)
        return columns

    def _differs_by_view(self, geometry: Geometry, key: Key) -> bool:
        in_world = geometry.points == "world" and role_name(key) in _IN_FRAME_OF_POINTS
        return self.kind is RowKind.POSE and not in_world and key != "body_pose"

    @lazy
    def columns(self) -> Mapping[str, Column]:
        return {name: self.queryable[name] for name in (*self.parent.columns, *self._added)}

    def content(self) -> tuple[Any, ...]:
        settings = dataclasses.replace(self.cropper, box="")
        return self.parent.content(), self.cropper.box, repr((settings, self.given))

    @lazy
    def _plans(self) -> dict[tuple[int, Names], _Plan | None]:
        return {}

    def _plan(self, part: Part, names: Names) -> _Plan | None:
        """None if the crop changes none of these columns."""
        before, after = self.parent.queryable, self.queryable
        wanted = [name for name in (self.columns if names is None else names) if name in after]
        changed = [name for name in wanted if after[name] is not before.get(name)]
        if not changed:
            return None
        added = [name for name in wanted if name in self._added]
        stored = [name for name in wanted if name not in self._added]

        needed = [column for resolved in part.roles for column in self._needed_columns(resolved, stored)]
        if callable(self.cropper.box):
            needed += self.parent.columns
        pictures = [column for each in part.roles for column in each.only(roles.PICTURES).columns_to_read()]
        header_only = None
        if pictures and not set(pictures) & {*stored, *needed}:
            header_only = pictures[0]
            needed.append(header_only)
        hidden = [name for name in dict.fromkeys(needed) if name not in stored]

        located = (*stored, *hidden)
        is_whole_row = names is None and all(name in self.parent.columns for name in hidden)
        return _Plan(
            located=None if is_whole_row else located,
            work=[self._work(resolved, stored) for resolved in part.roles],
            hidden=hidden,
            header_only=header_only,
            lazy=[name for name in self._lazy_columns(part) if name in located and name != header_only],
            per_item=[name for name in located if after[name].many],
            unshared=[name for name in located if after[name].many and not before[name].many],
            changed=changed,
            added=added,
        )

    def _lazy_columns(self, part: Part) -> list[str]:
        """Those that are a picture as a whole, and that no earlier step looks at."""
        if not any(stored.source.store.cache for stored in self.sets):
            return []
        fields = [paths for resolved in part.roles for paths in resolved.only(roles.PICTURES).field_paths.values()]
        whole = [path.column for paths in fields for path in paths if not path.inside]
        return [name for name in whole if not self.parent.queryable[name].computed]

    def _needed_columns(self, resolved: ResolvedRoles, wanted: list[str]) -> list[str]:
        """The columns that decide the crop, and those that the wanted fields cannot move without."""
        needed = {*cameras.LENS_ROLES, *self.cropper.box_roles(resolved.geometry)}
        for key in resolved.within(wanted).field_paths:
            needed.update(roles.of(key).move_reads)
        return resolved.only(tuple(sorted(needed))).columns_to_read()

    def _work(self, resolved: ResolvedRoles, wanted: list[str]) -> _Work:
        wanted_paths = resolved.within(wanted).field_paths
        shared = [path for path in wanted_paths.get("keypoints3d", ()) if not self.queryable[path.column].many]
        return _Work(
            roles=resolved,
            moved_keys=[key for key in wanted_paths if roles.of(key).move],
            shared_3d=self.kind is RowKind.POSE and bool(shared),
        )

    def locate(self, number: int, epoch: int, names: Names = None) -> Location:
        part_number = self._bindings.part_number(number)
        if (part_number, names) not in self._plans:
            self._plans[part_number, names] = self._plan(self._bindings.parts[part_number], names)
        plan = self._plans[part_number, names]
        if plan is None:
            return self.parent.locate(number, epoch, names)

        row, steps = self.parent.locate(number, epoch, plan.located)
        if plan.header_only:
            row[plan.header_only] = bindings.read_by(row[plan.header_only], bindings.blank_image)
        for name in plan.lazy:
            row[name] = _lazily(row[name])
        for name in plan.added:
            row[name] = [None] * len(row[self._items]) if self._items else None
        return Location(row, (*steps, CropStep(self, plan, epoch)))

    def crop_row(self, row: Row, step: CropStep) -> Row:
        plan = step.plan
        for name in plan.unshared:
            row[name] = [row[name]] * len(row["views"])
        views = bindings.split(row, self._items, plan.per_item)
        if self._items == "views":
            for view, name in zip(views, row["views"], strict=True):
                view["view"] = name
        arrays = [[work.roles.arrays(view) for work in plan.work] for view in views]
        draw_keys, mirror_key = self._draw_keys(row, step.repeat)
        try:
            boxes = self._boxes(views, arrays, draw_keys, step)
            for view, view_arrays, box, draw_key in zip(views, arrays, boxes, draw_keys, strict=True):
                self._crop_view(view, view_arrays, box, draw_key, mirror_key, step)
        except UsageError as error:
            raise UsageError(f"In {row['key']}, {error}") from None
        if self._items:
            bindings.join_items(row, views, plan.changed, [*plan.per_item, *plan.added])
        for name in plan.hidden:
            del row[name]
        return row

    def _draw_keys(self, row: Row, repeat: int) -> tuple[list[str], str]:
        """What the draws of each view or frame follow from, and what their common mirror follows from."""
        key, suffix = row["key"], ""
        if self._has_instances and row["instance"] is not None:
            suffix = f" {row['instance']}"
        if repeat:
            suffix += f" repeat {repeat}"
        pose_key = key.partition("/")[0] if self._has_poses and row["pose_id"] is not None else key
        if self._items == "views":
            return [f"{key}/{view}{suffix}" for view in row["views"]], pose_key + suffix
        return [key + suffix] * (len(row["frames"]) if self._items else 1), pose_key + suffix

    def _boxes(self, views: list[Row], arrays: list[list[Arrays]], draw_keys: list[str], step: CropStep) -> list[Box]:
        """One camera sees a whole clip, so its frames get one box. A view with nothing to crop borrows another's."""
        boxes = [self._box(*view, step) for view in zip(views, arrays, draw_keys, strict=True)]
        known = [box for box in boxes if box]
        if not known:
            raise UsageError("there is no image or box to crop. Leave the row out with where().")
        if self._items == "frames":
            lefts, tops, rights, bottoms = zip(*known, strict=True)
            return [(min(lefts), min(tops), max(rights), max(bottoms))] * len(boxes)
        return [box or known[0] for box in boxes]

    def _box(self, view: Row, arrays: list[Arrays], draw_key: str, step: CropStep) -> Box | None:
        """A view with no keypoints or box is taken whole."""
        sizes = {size for own in arrays for size in shapes.picture_sizes(own).values()}
        if len(sizes) > 1:
            raise UsageError(
                f"the pictures have the sizes {abbreviate(sorted(sizes))}, and one matrix cannot crop them all. Give "
                "a role only to those of the image's size."
            )
        if callable(self.cropper.box):
            if box := self._box_by_function(self.cropper.box, view, draw_key, step):
                return box
        else:
            for work, own in zip(step.plan.work, arrays, strict=True):
                if box := self.cropper.box_of(work.roles.geometry, own):
                    return box
        if not sizes:
            return None
        (height, width), edge = sizes.pop(), step.plan.work[0].roles.geometry.pixel_center - 0.5
        return edge, edge, width + edge, height + edge

    def _box_by_function(self, function: Callable[[Any], Any], view: Row, draw_key: str, step: CropStep) -> Box | None:
        """The function gets the visible columns of one view, and `rng` for draws that a resume repeats."""
        given = {name: view[name] for name in (*self.parent.fixed, *self.parent.columns) if name in view}
        if self._items == "views":
            given["key"] = f"{view['key']}/{view['view']}"
            given["view"] = view["view"]
            del given["views"]
        given.setdefault("rng", np.random.default_rng(self.cropper.draws(step.epoch, f"{draw_key} box")))
        return crops.as_box(function(_RowForFunction(given)))

    def _crop_view(
        self, view: Row, arrays: list[Arrays], box: Box, draw_key: str, mirror_key: str, step: CropStep
    ) -> None:
        plan = step.plan
        pixel_center = plan.work[0].roles.geometry.pixel_center
        framing = self.cropper.framing(box, pixel_center, step.epoch, draw_key, mirror_key)
        shared_lens = next(filter(_has_intrinsics, arrays), {})
        warp = self.cropper.warp(framing, shared_lens)
        for work, own in zip(plan.work, arrays, strict=True):
            lens_arrays = shared_lens if shared_lens and not _has_intrinsics(own) else own
            move = Move(work.roles.geometry, own, warp, lens_arrays, work.shared_3d)
            work.roles.write(view, crops.moved(move, work.moved_keys))
        if "crop" in plan.added:
            view["crop"] = warp.matrix()
        if "crop_lens" in plan.added and isinstance(warp, PerspectiveWarp):
            view["crop_lens"] = warp.lens_values()


def _has_intrinsics(arrays: Arrays) -> bool:
    return "K" in arrays or "focal" in arrays


def _has_keypoints2d(resolved: ResolvedRoles) -> bool:
    return "keypoints2d" in resolved.field_paths or (
        "keypoints3d" in resolved.field_paths and resolved.geometry.has_intrinsics
    )


def _schema_records(part: Part) -> Iterator[tuple[FieldPath, Mapping[str, Any]]]:
    """Each field of the visible columns, with the schema's record of it."""
    for name, column in part.stored_columns.items():
        for record in column.fields:
            yield FieldPath(name, ".".join(key for key in record["path"] if key is not None)), record


def _unassigned_fields(part: Part) -> Iterator[str]:
    """The visible fields that look geometric, and that the geometry neither moves nor lists as unchanged."""
    role_names: dict[str, str] = {}
    for resolved in part.roles:
        for key, paths in resolved.field_paths.items():
            role_names |= {path.dotted: role_name(key) for path in paths}
    # Having an item for each instance says nothing about an array. The records of an import are kept as they came.
    settled = tuple(f"{field}." for field, role in role_names.items() if role != "per_instance")
    kept_records = tuple(f"{field}." for field, role in role_names.items() if role == "per_instance")

    records = list(_schema_records(part))
    pictures = [record for path, record in records if role_names.get(path.dotted) in roles.PICTURES]
    keypoints = [record for path, record in records if role_names.get(path.dotted) in ("keypoints2d", "keypoints3d")]
    for path, record in records:
        if f"{path.dotted}.".startswith(settled) or path.dotted.startswith(kept_records):
            continue
        column = part.stored_columns[path.column]
        name = ".".join(filter(None, (column.inside, path.inside))) or column.stored
        if unassigned.looks_geometric(name, record, pictures, keypoints):
            yield path.dotted
