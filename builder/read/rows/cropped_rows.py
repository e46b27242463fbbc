"""The table of cropped rows."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...codecs.registry import codec_for, photo_codec
from ...errors import UsageError, abbreviate
from ...geometry import cameras, roles
from ...geometry.arguments import BODY_PARTS, Key, role_name
from ...geometry.crop import crops
from ...geometry.crop.crops import Cropper
from ...geometry.crop.regions import opencv
from ...geometry.declaration import Geometry
from ...lazy import lazy
from . import bindings
from .bindings import Bindings, Changing, FieldPath, Part, ResolvedRoles
from .columns import Column, Member, absent
from .crop_steps import CropStep, Plan, Work
from .row_table import UNNAMED, Location, Names, RowKind, RowTable

_ADDED_COLUMN = Column("crop", "", False, True, {"npy": codec_for("npy")}, (), computed=True)
# All views of a pose mirror together and nothing else moves the world, so these stay shared if they are in the world.
_IN_FRAME_OF_POINTS = ("keypoints3d", "points3d", "body_orient", "body_pose", "body_translation")


class LazyColumn(Column):
    """A column of images that a crop will replace, so that each may be decoded as a `LazyImage`."""


@functools.lru_cache(maxsize=256)
def _prepared_column(column: Column, is_lazy: bool, as_rgb: bool | None) -> Column:
    """Return the column with which a crop reads an image. `as_rgb` is None unless it is a photo."""
    if as_rgb is not None:
        codecs = {end: photo_codec(as_rgb) if codec.is_image else codec for end, codec in column.codecs.items()}
        column = dataclasses.replace(column, codecs=codecs)
    return LazyColumn(**vars(column)) if is_lazy else column


def _has_colour_photos(column: Column) -> bool:
    shapes = [(field["min_shape"], field["max_shape"]) for field in column.fields if len(field["min_shape"]) == 3]
    return any(least[2] <= 3 <= most[2] for least, most in shapes)


def _is_all_rgb(column: Column) -> bool:
    channels = {(*field["min_shape"][2:], *field["max_shape"][2:]) for field in column.fields}
    return channels == {(3, 3)}


def _decodes_late(column: Column) -> bool:
    """JPEG and PNG files tell their size at no cost. Other images are decoded before the crop is known."""
    return all(end in ("jpg", "jpeg", "png") and codec.is_image for end, codec in column.codecs.items())


def _prepared(cell: Any, is_lazy: bool, as_rgb: bool | None) -> Any:
    if type(cell) is Member:
        return Member(cell.shard, cell.number, _prepared_column(cell.column, is_lazy, as_rgb))
    return [_prepared(item, is_lazy, as_rgb) for item in cell] if type(cell) is list else cell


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
        self.refuse_unassigned_fields({})

    @lazy
    def _bindings(self) -> Bindings:
        return bindings.required_bindings(self.parent, self.given, "crop")

    def _check_part(self, part: Part) -> None:
        box = self.cropper.box
        if box == "keypoints":
            needed, has_it = "keypoints2d, or keypoints3d and a camera", any(map(_has_keypoints2d, part.roles))
        elif box == "bbox":
            needed, has_it = "bbox", any(resolved.only(roles.BOX_ROLES).field_paths for resolved in part.roles)
        else:
            needed, has_it = "image", any(resolved.only(roles.IMAGE_ROLES).field_paths for resolved in part.roles)
        if not has_it and not callable(box):
            raise UsageError(f"box={box!r} needs the role {needed}, which the geometry lacks.")
        if self.cropper.perspective and not any(resolved.geometry.has_intrinsics for resolved in part.roles):
            raise UsageError("perspective=True needs the role K, or focal and center, which the geometry lacks.")
        if len({resolved.geometry.pixel_center for resolved in part.roles}) > 1:
            raise UsageError("The joined sets differ in pixel_center. Say which holds with geometry=.")
        for resolved in part.roles:
            self.cropper.check(resolved.geometry, resolved.within(resolved.visible_columns).field_paths)

    def changed_parts(self, parts: list[Part]) -> list[Part]:
        """A perspective crop is seen through a pinhole."""
        return bindings.with_changed_geometry(parts, lens="pinhole") if self.cropper.perspective else parts

    def refuse_unassigned_fields(self, sampled: Mapping[str, Sequence[dict[str, Any]]]) -> None:
        """`sampled` describes the columns that have no schema."""
        for part in self._bindings.parts:
            described = {
                name: dataclasses.replace(column, fields=column.fields or sampled.get(name, ()))
                for name, column in part.stored_columns.items()
            }
            part = part._replace(stored_columns=described)
            unassigned = dict(_unassigned_fields(part))
            if not unassigned:
                continue
            names = abbreviate(list(unassigned), 20)
            geometry = part.roles[0].geometry
            if self.given is None:  # A declaration names stored fields, whatever `columns=` calls them.
                unassigned = {_stored_name(part, field): role for field, role in unassigned.items()}
            changes = ", ".join(f"{name}={value!r}" for name, value in _settling(geometry, unassigned).items())
            label = self.sets[0].source.label
            remedy = f"ps.declare({label!r}, dataclasses.replace(ps.ShardReader({label!r}).geometry, {changes}))"
            if self.given or len(self.sets) > 1:
                remedy = f"dataclasses.replace(geometry, {changes})"
            raise UsageError(
                f"A crop cannot move {names}, which look geometric but have no role, so they would no longer fit the "
                "image. Leave them out with columns=, or give each a role. A field under unchanged= stays as it is. "
                f"If these roles are right, this settles it:\n    {remedy}"
            )

    @lazy
    def _added(self) -> tuple[str, ...]:
        undoes_lens = self.cropper.perspective and any(each.geometry.has_lens for each in self._bindings.all_roles())
        return ("crop", "crop_lens") if undoes_lens else ("crop",)

    @lazy
    def queryable(self) -> Mapping[str, Column]:
        columns = dict(self.parent.queryable)
        for resolved in self._bindings.all_roles():
            for key, paths in resolved.field_paths.items():
                if roles.of(key).move is None and not self._holds_records(resolved, key):
                    continue
                for name, _ in paths:
                    columns[name] = bindings.as_computed(columns[name])
                    if self._differs_by_view(resolved.geometry, key):
                        columns[name] = self._for_each_view(columns[name])
        for name in self._added:
            columns[name] = self._for_each_view(dataclasses.replace(_ADDED_COLUMN, stored=name))
        return columns

    def _for_each_view(self, column: Column) -> Column:
        nested = self.kind is RowKind.CLIP and self.has_views
        return dataclasses.replace(column, many=self._items is not None, nested=nested)

    def _is_per_view(self, column: Column) -> bool:
        return column.nested if self.kind is RowKind.CLIP else column.many

    def _differs_by_view(self, geometry: Geometry, key: Key) -> bool:
        role = role_name(key)
        if role in (*BODY_PARTS, "per_instance") or (role == "body_pose" and not geometry.body_model):
            return False
        return self.has_views and not (geometry.points == "world" and role in _IN_FRAME_OF_POINTS)

    def _holds_records(self, resolved: ResolvedRoles, key: Key) -> bool:
        """Whether a field has a dict for each instance with something in the source's pixels, as COCO's records do."""
        if role_name(key) != "per_instance" or resolved.geometry.field_of(key) in resolved.geometry.unchanged:
            return False
        column, inside = resolved.field_paths[key][0]
        stored = [part.stored_columns[column] for part in self._bindings.parts if column in part.stored_columns]
        paths = [field["path"] for each in stored for field in each.at(inside).fields]
        return any(crops.is_in_pixels(name) for path in paths for name in path if name)

    @lazy
    def columns(self) -> Mapping[str, Column]:
        return {name: self.queryable[name] for name in (*self.parent.columns, *self._added)}

    @property
    def has_random_crops(self) -> bool:
        return self.cropper.is_random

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
        images = [column for each in part.roles for column in each.only(roles.IMAGE_ROLES).columns_to_read()]
        header_only = None
        if images and not set(images) & {*stored, *needed}:
            header_only = images[0]
            needed.append(header_only)
        hidden = [name for name in dict.fromkeys(needed) if name not in stored]

        located = (*stored, *hidden)
        is_whole_row = names is None and all(name in self.parent.columns for name in hidden)
        lazy_columns = [name for name in self._lazy_columns(part) if name in located and name != header_only]
        waiting = [name for name in images if name in located and name != header_only]
        photos = [name for each in part.roles for name in each.only(("image", "images")).columns() if name in waiting]
        as_rgb = {name: _has_colour_photos(before[name]) for name in photos if not _is_all_rgb(before[name])}
        visible = [*self.parent.fixed, *self.parent.columns]
        return Plan(
            cropper=self.cropper,
            work=[self._work(resolved, stored, located) for resolved in part.roles],
            pixel_center=part.roles[0].geometry.pixel_center,
            items=self._items,
            has_instances="instance" in self.fixed,
            has_poses=self.has_poses,
            visible=tuple("view" if name == "views" and self.has_views else name for name in visible),
            located=None if is_whole_row else located,
            hidden=hidden,
            header_only=header_only,
            images=[(name, name in lazy_columns, as_rgb.get(name)) for name in dict.fromkeys([*lazy_columns, *as_rgb])],
            is_light=all(name in lazy_columns and _decodes_late(before[name]) for name in waiting),
            per_item=[name for name in located if after[name].many],
            unshared=[
                name for name in located if self._is_per_view(after[name]) and not self._is_per_view(before[name])
            ],
            changed=changed,
            added=added,
        )

    def _lazy_columns(self, part: Part) -> list[str]:
        """Those that are an image as a whole, and that no earlier step looks at."""
        if callable(self.cropper.box) and not any(stored.source.store.cache for stored in self.sets):
            return []  # An image that the function looks at would be decoded twice.
        fields = [paths for resolved in part.roles for paths in resolved.only(roles.IMAGE_ROLES).field_paths.values()]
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
        shared = [
            path for path in wanted_paths.get("keypoints3d", ()) if not self._is_per_view(self.queryable[path.column])
        ]
        return Work(
            roles=resolved,
            image_keys=list(resolved.only(roles.IMAGE_ROLES).within(located).field_paths),
            moved_keys=[key for key in wanted_paths if roles.of(key).move],
            record_keys=[key for key in wanted_paths if self._holds_records(resolved, key)],
            shared_3d=self.has_views and bool(shared),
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
        for name, is_lazy, as_rgb in plan.images:
            row[name] = _prepared(row[name], is_lazy, as_rgb)
        for name in plan.added:
            row[name] = absent(self.queryable[name], row, self._items)
        return Location(row, (*steps, CropStep(plan, epoch, self.parent.rows_of_image(number))))


def _has_keypoints2d(resolved: ResolvedRoles) -> bool:
    return "keypoints2d" in resolved.field_paths or (
        "keypoints3d" in resolved.field_paths and resolved.geometry.has_intrinsics
    )


def _schema_records(part: Part) -> Iterator[tuple[FieldPath, Mapping[str, Any]]]:
    """Each field of the visible columns, with the schema's record of it."""
    for name, column in part.stored_columns.items():
        for record in column.fields:
            yield FieldPath(name, ".".join(key for key in record["path"] if key is not None)), record


def _unassigned_fields(part: Part) -> Iterator[tuple[str, str]]:
    """The visible fields that look geometric, and that the geometry neither moves nor lists as unchanged.

    Each comes with the role that its name and shape suggest.
    """
    role_names: dict[str, str] = {}
    for resolved in part.roles:
        for key, paths in resolved.field_paths.items():
            role_names |= {path.dotted: role_name(key) for path in paths}
    # Having an item for each instance says nothing about an array. A crop takes the pixels out of records.
    settled = tuple(f"{field}." for field, role in role_names.items() if role != "per_instance")
    kept_records = tuple(f"{field}." for field, role in role_names.items() if role == "per_instance")

    records = list(_schema_records(part))
    images = [record for path, record in records if role_names.get(path.dotted) in roles.IMAGE_ROLES]
    keypoints = [record for path, record in records if role_names.get(path.dotted) in ("keypoints2d", "keypoints3d")]
    for path, record in records:
        if f"{path.dotted}.".startswith(settled) or path.dotted.startswith(kept_records):
            continue
        column = part.stored_columns[path.column]
        name = ".".join(filter(None, (column.inside, path.inside))) or column.stored
        if crops.looks_geometric(name, record, images, keypoints):
            yield path.dotted, crops.likely_role(name, record)


def _stored_name(part: Part, field: str) -> str:
    name = max((name for name in part.stored_columns if f"{field}.".startswith(f"{name}.")), key=len)
    column = part.stored_columns[name]
    return ".".join(filter(None, (column.stored, column.inside, field[len(name) + 1 :])))


def _settling(geometry: Geometry, role_of_field: Mapping[str, str]) -> dict[str, Any]:
    """Return the arguments that give these fields their roles, or list them as unchanged where a role is taken."""
    changes: dict[str, Any] = {}
    for field, role in role_of_field.items():
        if not roles.ROLES[role].takes_list and (geometry.argument(role) or role in changes):
            role = "masks" if role == "depth" else "unchanged"
        if roles.ROLES[role].takes_list:
            changes[role] = [*changes.get(role, getattr(geometry, role)), field]
        else:
            changes[role] = field
    return changes
