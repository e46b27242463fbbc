"""Sets that stand in one column of a `concat` must mean the same. They are converted to the first's, or refused."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ...errors import UsageError
from ...geometry.arguments import Key, role_name
from ...geometry.declaration import Geometry
from . import bindings
from .bindings import ChangingViews, Part, ResolvedRoles
from .columns import Row
from .combined_rows import Concat
from .row_table import UNNAMED, RowTable
from .skeleton_rows import JOINT_ROLES, Skeleton

_POSE = ("axes", "direction", "on_row_vectors")
_IN_SPACE = ("points", "axes_of_points")
# For each role, the conventions that give its numbers their meaning.
_CONVENTIONS = {
    **dict.fromkeys(("R", "extrinsics"), _POSE),
    **dict.fromkeys(("keypoints3d", "points3d", "body_orient", "body_translation"), _IN_SPACE),
    **dict.fromkeys(("K", "center", "box_center"), ("pixel_center",)),
    **dict.fromkeys(("keypoints2d", "points2d"), ("pixel_center", "has_depth_column")),
    "distortion": ("lens",),
    "body_pose": ("body_model",),
    "t": ("axes", "direction"),
    "bbox": ("pixel_center", "bbox_format"),
    "depth": ("depth_kind", "depth_scale"),
    "normals": ("axes_of_normals",),
}


def concat(tables: Sequence[RowTable]) -> Concat:
    """Return the rows of all tables, each converted to the conventions of the first that has the same field."""
    converted: list[RowTable] = []
    for table in tables:
        earlier = [field for each in converted for field in _fields(each)]
        converted.append(_converted(table, earlier))
    whole = Concat(converted).check()
    _refuse_other_meanings(whole)
    return whole


@dataclasses.dataclass(frozen=True)
class _Field:
    """A field with a role, by the name that it has in the rows."""

    name: str
    role: str
    geometry: Geometry
    dtypes: frozenset[str]


def _fields(table: RowTable) -> Iterator[_Field]:
    try:
        parts = bindings.bindings(table).parts
    except UsageError:
        return  # Reading needs no geometry, so one that is not clear must not stop it.
    for part in parts:
        for roles in part.roles:
            for key, (path, *_) in roles.within(roles.visible_columns).field_paths.items():
                column = part.stored_columns[path.column]
                if column.decode:
                    dtypes = frozenset(field["dtype"] for field in column.at(path.inside).fields)
                    yield _Field(path.dotted, role_name(key), roles.geometry, dtypes)


def _converted(table: RowTable, earlier: Sequence[_Field]) -> RowTable:
    firsts = {(field.name, field.role): field for field in reversed(earlier)}
    pairs = [(field, firsts[field.name, field.role]) for field in _fields(table) if (field.name, field.role) in firsts]
    changes: dict[str, Any] = {}
    depth_dtype = joints = None
    for own, first in pairs:
        if own.role == "bbox" and own.geometry.bbox_format != first.geometry.bbox_format:
            changes["bbox_format"] = first.geometry.bbox_format
        if own.role == "depth" and own.geometry.depth_scale != first.geometry.depth_scale:
            changes["depth_scale"] = first.geometry.depth_scale
            depth_dtype = next(iter(first.dtypes & {"uint16", "int32", "uint32", "float32", "float64"}), None)
        is_reordered = own.geometry.joints != first.geometry.joints
        if own.role in JOINT_ROLES and is_reordered and sorted(own.geometry.joints) == sorted(first.geometry.joints):
            joints = first.geometry.joints
    if changes:
        table = Converted(table, changes, depth_dtype)
    return Skeleton(table, joints, None) if joints else table


class Converted(ChangingViews):
    """The same rows with another `depth_scale` or `bbox_format`."""

    given = None
    verb = "concat"

    def __init__(self, parent: RowTable, changes: dict[str, Any], depth_dtype: str | None) -> None:
        super().__init__(parent, np.arange(len(parent)), UNNAMED)
        self._changes = changes
        self._depth_dtype = depth_dtype
        self.changed_roles = tuple(name.partition("_")[0] for name in changes)

    def changed_parts(self, parts: list[Part]) -> list[Part]:
        return bindings.with_changed_geometry(parts, **self._changes)

    def view_change(self, part: Part) -> Callable[[Row], None]:
        return functools.partial(self._convert, [roles.only(self.changed_roles) for roles in part.roles])

    def _convert(self, all_roles: list[ResolvedRoles], view: Row) -> None:
        for roles in all_roles:
            new: dict[Key, np.ndarray] = {}
            for key, stored in roles.arrays(view).items():
                if key == "depth":
                    new[key] = self._depth(view, stored, roles.geometry.depth_scale / self._changes["depth_scale"])
                elif roles.geometry.bbox_format != self._changes["bbox_format"]:
                    new[key] = _other_box_format(stored, self._changes["bbox_format"])
            roles.write(view, new)

    def _depth(self, view: Row, stored: np.ndarray, factor: float) -> np.ndarray:
        dtype = np.dtype(self._depth_dtype or "float32")
        depth = stored.astype(float) * factor
        if dtype.kind != "f":
            depth = np.nan_to_num(depth, posinf=0, neginf=0).round().clip(0)
            if depth.max(initial=0) > np.iinfo(dtype).max:
                raise UsageError(
                    f"In the first set's unit, the depth of {view['key']} reaches {depth.max():.0f}, which its "
                    f"{dtype} cannot hold. Put the set whose depth is in floats first."
                )
        return np.asarray(depth.astype(dtype))

    def content(self) -> tuple[Any, ...]:
        return self.parent.content(), self._changes, self._depth_dtype


def _other_box_format(stored: np.ndarray, wanted: str) -> np.ndarray:
    boxes = stored.copy()
    if wanted == "xyxy":
        boxes[..., 2:4] += stored[..., :2]
    else:
        boxes[..., 2:4] -= stored[..., :2]
    return np.where((stored[..., :4] == -1).all(-1, keepdims=True), stored, boxes)  # All -1 stands for no box.


def _meaning(geometry: Geometry, convention: str) -> Any:
    derived = {
        "axes_of_points": geometry.axes if geometry.points == "camera" else None,
        "axes_of_normals": geometry.normal_axes or geometry.axes,
        "has_depth_column": geometry.third_column == "depth",
    }
    return derived[convention] if convention in derived else getattr(geometry, convention)


def _rivals(table: RowTable) -> Iterator[tuple[_Field, _Field]]:
    """Yield the pairs of fields that come from different sets, and have one name and one role in the rows."""
    by_name: dict[tuple[str, str], dict[Geometry, _Field]] = {}
    for field in _fields(table) if table.is_mixed else ():
        by_name.setdefault((field.name, field.role), {})[field.geometry] = field
    for fields in by_name.values():
        yield from itertools.combinations(fields.values(), 2)


def _refuse_other_meanings(table: RowTable) -> None:
    for one, other in _rivals(table):
        for convention in _CONVENTIONS.get(one.role, ()):
            ours, theirs = _meaning(one.geometry, convention), _meaning(other.geometry, convention)
            if ours != theirs:
                raise UsageError(
                    f"{one.name} would mix two conventions: {convention} is {ours!r} in one set and {theirs!r} in "
                    "another. Store the sets in one convention, or give the fields different names with columns={...}."
                )


def refuse_mixed_joints(table: RowTable) -> None:
    for one, other in _rivals(table):
        if one.role in JOINT_ROLES and _differ(one.geometry, other.geometry):
            raise UsageError(_describe_difference(one.geometry, other.geometry))


def refuse_mixed_conventions(table: RowTable) -> None:
    """For the readers of a torch `ConcatDataset`, which converts nothing."""
    try:
        _refuse_other_meanings(table)
        refuse_mixed_joints(table)
    except UsageError as error:
        raise UsageError(f"{error} ps.concat converts depth units, box formats and the order of joints.") from None


def _differ(one: Geometry, other: Geometry) -> bool:
    """Without names, only the pairs can show that the joints differ."""
    if one.joints and other.joints:
        return one.joints != other.joints
    if not one.flip_pairs or not other.flip_pairs:
        return False
    return set(map(frozenset, one.flip_pairs)) != set(map(frozenset, other.flip_pairs))


def _describe_difference(one: Geometry, other: Geometry) -> str:
    remedy = "Map them onto the same joints with skeleton([...]), or give the fields different names with columns=."
    if not (one.joints and other.joints):
        return f"The sets have different flip_pairs, so their joints differ. Declare their names. {remedy}"
    names = itertools.zip_longest(one.joints, other.joints, fillvalue="missing")
    number, (ours, theirs) = next((number, pair) for number, pair in enumerate(names) if pair[0] != pair[1])
    return f"The sets have different joints: number {number} is {ours} in one and {theirs} in another. {remedy}"
