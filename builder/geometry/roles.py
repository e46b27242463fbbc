"""The table of roles: all that the package knows about a kind of field is in its row.

A new role is an argument of `Geometry`, a row here, and a function in `moves.py`.
"""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from . import bodies
from .arguments import BODY_PARTS, ORIGIN, Key, role_name
from .arrays import Arrays
from .cameras import LENS_ROLES, POSE_ROLES
from .check import role_checks
from .check.role_checks import Faults, Inspection
from .crop import moves
from .crop.moves import Move


@dataclass(frozen=True)
class Role:
    name: str
    shapes: str | None = None  # A regular expression for the lengths of the axes, joined by commas. None is any value.
    shapes_text: str = ""  # The same for a message.
    takes_list: bool = False
    is_image: bool = False
    # Whether the first axis of a stored array counts instances. None if it never does.
    has_instances: Callable[[np.ndarray, Arrays], bool] | None = None
    empty_shape: tuple[int, ...] = (0,)  # What [] stands for in JSON.
    move: Callable[[Move, Key, np.ndarray], np.ndarray] | None = None  # None if a crop leaves it alone.
    move_reads: tuple[str, ...] = ()  # The other roles that `move` reads, besides the intrinsics.
    # What a mirror swaps: the joints of `flip_pairs`, or the items or ids that `pairs` lists for the field.
    swaps: Literal["joints", "items", "ids"] | None = None
    check: Callable[[Inspection, Key], Faults] | None = None
    names: str | None = None  # A regular expression for the names of fields that suggest this role.
    other_names: str | None = None  # Names that rule it out.

    def fits(self, shape: tuple[int, ...]) -> bool:
        return self.shapes is None or bool(re.fullmatch(self.shapes, ",".join(map(str, shape))))

    def is_suggested_by(self, name: str) -> bool:
        if self.names is None or not re.search(self.names, name):
            return False
        return not (self.other_names and re.search(self.other_names, name))


def _with_axes(count: int) -> Callable[[np.ndarray, Arrays], bool]:
    """For a role that has so many axes if the first counts instances."""
    return lambda stored, _: stored.ndim >= count or not stored.size


def _visible_has_instances(stored: np.ndarray, arrays: Arrays) -> bool:
    """(joints, 1) is a column, so there the keypoints decide."""
    keypoints = arrays.get("keypoints2d", arrays.get("keypoints3d"))
    if stored.shape[-1:] == (1,) and keypoints is not None:
        return keypoints.ndim == 3
    return stored.ndim >= 2 or not stored.size


def _scale_has_instances(stored: np.ndarray, arrays: Arrays) -> bool:
    return stored.ndim > 0 and arrays.get("box_center", stored).ndim == 2


# All that 2D keypoints are made of, where they are projected.
KEYPOINT_ROLES = ("keypoints2d", "visible", "keypoints3d", *LENS_ROLES, *POSE_ROLES)
BOX_ROLES = ("bbox", "box_center", "box_scale")
_COUNTING_ROLES = ("keypoints2d", "keypoints3d", *BOX_ROLES, "crowd", "body_translation")

_IMAGE = r"\d+,\d+(,\d+)?", "(height, width) or (height, width, channels)"
_POINTS_2D = r"(\d+,)?\d+,[23]", "(joints, 2), or (joints, 3) with a visibility"
_POINTS_3D = r"(\d+,)?\d+,[34]", "(joints, 3), or (joints, 4) with a visibility"
_MATRIX, _VECTOR = r"(1,)?3,3|9", r"3|3,1|1,3"
_POINT_NAMES = r"key_?p|kp|joint|landmark|point|pts|^j_?[23]d|^[suxp]$|uv|xy"
_BODY_NAMES = r"smpl|mano|smal|body|global|root"

_TABLE = (
    Role(
        "image",
        *_IMAGE,
        is_image=True,
        move=moves.image,
        names=r"(^|\.)(rgba?|images?|img|colou?r|photo|frame|png|jpe?g)$",
    ),
    Role(
        "masks",
        *_IMAGE,
        takes_list=True,
        is_image=True,
        move=moves.mask,
        swaps="ids",
        names=r"seg|mask|silhouette",
    ),
    Role("depth", r"\d+,\d+(,1)?", "(height, width)", is_image=True, move=moves.depth_map, names=r"depth"),
    Role(
        "images",
        *_IMAGE,
        takes_list=True,
        is_image=True,
        move=moves.image,
        names=r"albedo|diffuse|shading|infrared|thermal|background|(^|[._])(n?ir|rgba?)($|_)",
    ),
    Role(
        "normals",
        r"\d+,\d+,[34]",
        "(height, width, 3)",
        takes_list=True,
        is_image=True,
        move=moves.normal_map,
        check=role_checks.normal_map,
        names=r"normal(?!i[sz])|nrm",
    ),
    Role(
        "K",
        _MATRIX,
        "(3, 3)",
        move=moves.intrinsic_matrix,
        check=role_checks.intrinsic_matrix,
        names=r"(^|[._])k$|intrin|cam(era)?_?mat|calib|cam_?int|in_mat",
    ),
    Role(
        "focal",
        r"|1|2|1,2|2,1",
        "one number, or (2,) for fx and fy",
        move=moves.focal_length,
        check=role_checks.focal_length,
        names=r"(^|[._])f$|focal",
    ),
    Role("center", r"2|1,2|2,1", "(2,)", move=moves.principal_point, names=r"(^|[._])(c|pp)$|princ|cent(er|re)"),
    Role(
        "R",
        f"{_MATRIX}|{_VECTOR}",
        "(3, 3), or (3,) as a rotation vector",
        move=moves.rotation,
        check=role_checks.rotation,
        names=r"(^|[._])r($|_)|rot|rvec",
        other_names=_BODY_NAMES,
    ),
    Role(
        "t",
        _VECTOR,
        "(3,)",
        move=moves.translation,
        names=r"(^|[._])t($|_)|tvec|trans|position|location|cent(er|re)|cam_?pos",
        other_names=r"transl$|smpl|mano|body|root",
    ),
    Role(
        "extrinsics",
        r"3,4|4,4|4,3",
        "(3, 4) or (4, 4)",
        move=moves.extrinsics,
        check=role_checks.rotation,
        names=r"",
    ),
    Role(
        "distortion",
        r"(1,)?(4|5|8|12|14)|(4|5|8|12|14),1",
        "4, 5, 8, 12 or 14 numbers, as OpenCV's k1 k2 p1 p2 k3 k4 k5 k6 s1 s2 s3 s4 tx ty",
        move=moves.distortion,
        names=r"dist(ortion|_?coef|$)|(^|[._])d$",
    ),
    Role(
        "keypoints2d",
        *_POINTS_2D,
        has_instances=_with_axes(3),
        empty_shape=(0, 0, 2),
        move=moves.keypoints2d,
        move_reads=("visible",),
        swaps="joints",
        check=role_checks.keypoints2d,
        names=rf"{_POINT_NAMES}|2d|^part$",
        other_names=r"3d|xyz|world",
    ),
    Role(
        "keypoints3d",
        *_POINTS_3D,
        has_instances=_with_axes(3),
        empty_shape=(0, 0, 3),
        move=moves.keypoints3d,
        move_reads=POSE_ROLES,
        swaps="joints",
        check=role_checks.keypoints3d,
        names=rf"{_POINT_NAMES}|3d",
        other_names=r"2d|uv|pixel|^gtkps$",
    ),
    Role(
        "visible",
        r"(\d+,)?\d+(,1)?",
        "(joints,)",
        has_instances=_visible_has_instances,
        move=moves.visibility,
        move_reads=KEYPOINT_ROLES,
        swaps="joints",
        names=r"vis(ib|$|_)|valid",
    ),
    Role(
        "points2d",
        *_POINTS_2D,
        takes_list=True,
        has_instances=_with_axes(3),
        empty_shape=(0, 0, 2),
        move=moves.points2d,
        swaps="items",
        names=rf"{_POINT_NAMES}|2d|face|hand|foot|contour|outline|polygon|proj",
        other_names=r"3d|xyz|world|pose$|faces$",
    ),
    Role(
        "points3d",
        *_POINTS_3D,
        takes_list=True,
        has_instances=_with_axes(3),
        empty_shape=(0, 0, 3),
        move=moves.points3d,
        swaps="items",
        names=rf"{_POINT_NAMES}|3d|vert|mesh|cloud|marker",
        other_names=r"2d|uv|pixel|faces$|proj|^gtkps$",
    ),
    Role(
        "bbox",
        r"(\d+,)?[45]",
        "(4,), or (5,) with a score",
        has_instances=_with_axes(2),
        empty_shape=(0, 4),
        move=moves.boxes,
        check=role_checks.boxes,
        names=r"box",
    ),
    Role(
        "box_center",
        r"(\d+,)?2",
        "(2,)",
        has_instances=_with_axes(2),
        empty_shape=(0, 2),
        move=moves.box_center,
        names=r"(^|\.)(b?box_?)?cent(er|re)s?$",
    ),
    Role(
        "box_scale",
        r"|\d+|\d+,[12]",
        "one number, or (2,) for the width and the height",
        has_instances=_scale_has_instances,
        move=moves.box_scale,
        move_reads=("box_center",),
        names=r"(^|\.)(b?box_?)?scales?$",
    ),
    Role(
        "body_orient",
        r"(\d+,)?(1,)?(3|3,3)",
        "(3,) as a rotation vector, or (3, 3)",
        has_instances=bodies.has_instances,
        empty_shape=(0, 3),
        move=moves.body_orient,
        move_reads=_COUNTING_ROLES,
        check=role_checks.body_orient,
        names=rf"orient|root_?pose|({_BODY_NAMES})_?rot|(^|[._])rh$",
    ),
    Role(
        "body_pose",
        r"(\d+,)?(\d+,3(,3)?|\d+)",
        "(joints, 3) as rotation vectors, the same flat, or (joints, 3, 3)",
        has_instances=bodies.has_instances,
        move=moves.body_pose,
        move_reads=(*_COUNTING_ROLES, "body_orient"),
        swaps="items",
        check=role_checks.body_pose,
        names=r"(^|[._])poses?$|pose_(body|hand|jaw|eye|cam|world)|theta",
        other_names=r"root_?pose|cam(era)?_?pose|cam(era)?\.",
    ),
    *(
        Role(
            part,
            r"(\d+,)?(\d+,3(,3)?|\d+)",
            "rotation vectors or matrices, as body_pose has them",
            has_instances=bodies.has_instances,
            move=moves.body_part,
            move_reads=(*_COUNTING_ROLES, *BODY_PARTS),
        )
        for part in BODY_PARTS
    ),
    Role(
        "body_translation",
        r"(\d+,)?(1,)?3",
        "(3,)",
        has_instances=bodies.has_instances,
        empty_shape=(0, 3),
        move=moves.body_translation,
        move_reads=("keypoints3d", "visible", "body_root"),
        names=rf"transl$|(^|[._])(trans|th)$|({_BODY_NAMES})_?trans",
    ),
    # This one is a role only if it is given as a field. It may also be the number of a joint.
    Role("body_root", r"(\d+,)?(1,)?3", "(3,)", has_instances=bodies.has_instances, empty_shape=(0, 3)),
    Role("crowd", r"\d*", "(instances,)", has_instances=_with_axes(1)),
    Role("per_instance", takes_list=True),
    Role("unchanged", takes_list=True),
)
ROLES = {role.name: role for role in _TABLE}
IMAGE_ROLES = tuple(role.name for role in _TABLE if role.is_image)
WITH_INSTANCES = tuple(role.name for role in _TABLE if role.has_instances)


@functools.cache
def of(key: Key) -> Role:
    return ROLES[role_name(key)]


def move_all(key: Key, moves: Iterable[Move]) -> None:
    """Add this field's new value to the `results` of each move, in its stored shape. Floats keep their dtypes."""
    role = of(key)
    assert role.move is not None
    for move in moves:
        stored = move.arrays[key]
        new = role.move(move, key, stored)
        if not role.is_image:
            if new.shape != stored.shape:
                new = new.reshape(stored.shape)
            if new.dtype is not stored.dtype and stored.dtype.kind == "f":
                new = new.astype(stored.dtype)
        move.results[key] = new


def in_columns(geometry: Mapping[str, Any], columns: Mapping[str, str]) -> tuple[dict[str, Any], list[str]]:
    """A manifest's geometry for rows with these columns, and the fields that those rows lack.

    `columns` has the stored field of each column. Keys that a later release wrote are kept as they are.
    """

    def renamed(field: str) -> str | None:
        holders = [name for name, stored in columns.items() if f"{field}.".startswith(f"{stored}.")]
        if not holders:
            return None
        name = max(holders, key=lambda name: len(columns[name]))
        return name + field[len(columns[name]) :]

    kept, lacking = dict(geometry), []
    for role in _TABLE:
        value = geometry.get(role.name)
        if not value or isinstance(value, int) or (role.name, value) == ("body_root", ORIGIN):
            continue
        new_names = {field: renamed(field) for field in (value if role.takes_list else [value])}
        lacking += [field for field, name in new_names.items() if name is None]
        names = [name for name in new_names.values() if name is not None]
        if names:
            kept[role.name] = names if role.takes_list else names[0]
        else:
            del kept[role.name]
    parts = kept.pop("body_parts", {})
    lacking += [field for field in parts.values() if renamed(field) is None]
    if any(map(renamed, parts.values())):
        kept["body_parts"] = {part: renamed(field) for part, field in parts.items() if renamed(field)}
    pairs = {name: pairs for field, pairs in kept.pop("pairs", {}).items() if (name := renamed(field))}
    if pairs:
        kept["pairs"] = pairs
    return kept, lacking
