"""The table of cropped rows."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ...codecs.registry import codec_for
from ...errors import UsageError, abbreviate, warn
from ...geometry import cameras, roles, unassigned
from ...geometry.crop.crops import Cropper
from ...geometry.declaration import Geometry
from ...geometry.keys import Key, role_name
from ...geometry.opencv import opencv
from ...lazy import lazy
from . import bindings
from .bindings import Bindings, Changing, FieldPath, Part, ResolvedRoles
from .columns import Column
from .crop_steps import CropStep, Plan, Work
from .locations import Member
from .row_table import UNNAMED, Location, Names, RowKind, RowTable

_ADDED_COLUMN = Column("crop", "", False, True, {"npy": codec_for("npy")}, (), computed=True)
# All views of a pose mirror together and nothing else moves the world, so these stay shared if they are in the world.
_IN_FRAME_OF_POINTS = ("keypoints3d", "points3d", "body_orient", "body_translation")


class LazyColumn(Column):
    """A column of pictures that a crop will replace, so that each may be decoded as a `LazyPicture`."""


@functools.lru_cache(maxsize=256)
def _lazy_column(column: Column) -> LazyColumn:
    return LazyColumn(**vars(column))


def _decodes_late(column: Column) -> bool:
    """JPEG and PNG files tell their size at no cost. Other pictures are decoded before the crop is known."""
    return all(end in ("jpg", "jpeg", "png") and codec.name == "image" for end, codec in column.codecs.items())


def _lazily(cell: Any) -> Any:
    if type(cell) is Member:
        return Member(cell.shard, cell.number, _lazy_column(cell.column))
    return list(map(_lazily, cell)) if type(cell) is list else cell


class Crops(Changing):
    """The same rows, cropped. The draws follow from the epoch and the key, so nothing is kept between rows."""

    def __init__(self, parent: RowTable, cropper: Cropper, given: Geometry | None) -> None:
        super().__init__(parent, np.arange(len(parent)), UNNAMED)
        self.cropper, self.given = cropper, given
        self._items = parent.kind.items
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
    def _plans(self) -> dict[tuple[int, Names], Plan | None]:
        return {}

    def _plan(self, part: Part, names: Names) -> Plan | None:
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
        lazy_columns = [name for name in self._lazy_columns(part) if name in located and name != header_only]
        waiting = [name for name in pictures if name in located and name != header_only]
        visible = [*self.parent.fixed, *self.parent.columns]
        return Plan(
            cropper=self.cropper,
            work=[self._work(resolved, stored, located) for resolved in part.roles],
            pixel_center=part.roles[0].geometry.pixel_center,
            items=self._items,
            has_instances="instance" in self.fixed,
            has_poses=self.has_poses,
            visible=tuple("view" if name == self._items == "views" else name for name in visible),
            located=None if is_whole_row else located,
            hidden=hidden,
            header_only=header_only,
            lazy=lazy_columns,
            is_light=all(name in lazy_columns and _decodes_late(before[name]) for name in waiting),
            per_item=[name for name in located if after[name].many],
            unshared=[name for name in located if after[name].many and not before[name].many],
            changed=changed,
            added=added,
        )

    def _lazy_columns(self, part: Part) -> list[str]:
        """Those that are a picture as a whole, and that no earlier step looks at."""
        if callable(self.cropper.box) and not any(stored.source.store.cache for stored in self.sets):
            return []  # A picture that the function looks at would be decoded twice.
        fields = [paths for resolved in part.roles for paths in resolved.only(roles.PICTURES).field_paths.values()]
        whole = [path.column for paths in fields for path in paths if not path.inside]
        return [name for name in whole if not self.parent.queryable[name].computed]

    def _needed_columns(self, resolved: ResolvedRoles, wanted: list[str]) -> list[str]:
        """The columns that decide the crop, and those that the wanted fields cannot move without."""
        needed = {*cameras.LENS_ROLES, *self.cropper.box_roles(resolved.geometry)}
        for key in resolved.within(wanted).field_paths:
            needed.update(roles.of(key).move_reads)
        return resolved.only(tuple(sorted(needed))).columns_to_read()

    def _work(self, resolved: ResolvedRoles, wanted: list[str], located: tuple[str, ...]) -> Work:
        wanted_paths = resolved.within(wanted).field_paths
        shared = [path for path in wanted_paths.get("keypoints3d", ()) if not self.queryable[path.column].many]
        return Work(
            roles=resolved,
            picture_keys=list(resolved.only(roles.PICTURES).within(located).field_paths),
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
        return Location(row, (*steps, CropStep(plan, epoch)))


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
