"""The values of one view by their roles, as arrays of the shapes that the roles need."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import UsageError
from .declaration import Geometry

Arrays = dict[str, np.ndarray]  # By role, without the roles that the view lacks.
PICTURES = ("image", "masks", "depth")
_MATRIX, _PICTURE = r"(1,)?3,3|9", (r"\d+,\d+(,\d+)?", "(height, width) or (height, width, channels)")
_SHAPES = {
    "image": _PICTURE,
    "masks": _PICTURE,
    "depth": (r"\d+,\d+(,1)?", "(height, width)"),
    "K": (_MATRIX, "(3, 3)"),
    "R": (_MATRIX, "(3, 3)"),
    "t": (r"3|3,1|1,3", "(3,)"),
    "extrinsics": (r"3,4|4,4|4,3", "(3, 4) or (4, 4)"),
    "distortion": (r"(1,)?[458]|[458],1", "(4,), (5,) or (8,), as OpenCV's k1 k2 p1 p2 k3 k4 k5 k6"),
    "keypoints2d": (r"(\d+,)?\d+,[23]", "(joints, 2), or (joints, 3) with a visibility"),
    "keypoints3d": (r"(\d+,)?\d+,[34]", "(joints, 3), or (joints, 4) with a visibility"),
    "visible": (r"(\d+,)?\d+(,1)?", "(joints,)"),
    "bbox": (r"(\d+,)?[45]", "(4,), or (5,) with a score"),
    "crowd": (r"\d*", "(instances,)"),
}
_NO_INSTANCES = {"keypoints2d": (0, 0, 2), "keypoints3d": (0, 0, 3), "bbox": (0, 4)}  # What [] stands for in JSON.


def kind(role: str) -> str:
    return role.partition(" ")[0]


def shaped(geometry: Geometry, values: Mapping[str, Any], fitting: set[Any]) -> Arrays:
    """Refuses shapes that do not fit their roles, each other or the skeleton. `fitting` keeps those that passed."""
    arrays = {}
    for role, value in values.items():
        if value is not None and not role.startswith("per_instance"):
            arrays[role] = value if type(value) is np.ndarray else as_array(role, value)
    forms = tuple([(role, array.shape, array.dtype) for role, array in arrays.items()])
    if forms not in fitting:
        _check(geometry, arrays)
        if len(fitting) < 4096:
            fitting.add(forms)
    return arrays


def as_array(role: str, value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
        array = array.astype(float) if array.dtype.hasobject and isinstance(value, list) else array  # JSON's nulls.
    except (ValueError, TypeError):
        return np.empty((), object)
    return array.reshape(_NO_INSTANCES.get(role, 0)) if array.shape == (0,) else array


def fits(role: str, array: np.ndarray) -> bool:
    return array.dtype.kind in "biuf" and bool(re.fullmatch(_SHAPES[kind(role)][0], ",".join(map(str, array.shape))))


def _check(geometry: Geometry, arrays: Arrays) -> None:
    fields = geometry.fields()
    for role, array in arrays.items():
        if not fits(role, array):
            has = f"has the shape {array.shape}" if array.dtype.kind in "biuf" else "is no array of numbers"
            raise UsageError(f"{fields[role]} {has}, and as {kind(role)} it needs {_SHAPES[kind(role)][1]}.")
    joints = {fields[role]: arrays[role].shape[:-1] for role in ("keypoints2d", "keypoints3d") if role in arrays}
    if "visible" in arrays:
        shape = arrays["visible"].shape
        joints[fields["visible"]] = shape[:-1] if shape[:-1] in joints.values() and shape[-1] == 1 else shape
    counts = {field: shape[:-1] for field, shape in joints.items()}
    counts |= {fields["bbox"]: arrays["bbox"].shape[:-1]} if "bbox" in arrays else {}
    counts |= {fields["crowd"]: arrays["crowd"].shape} if "crowd" in arrays else {}
    sizes = {shape[-1] for shape in joints.values() if all(shape)}
    if len({shape[0] if shape else 1 for shape in counts.values()}) > 1 or len(sizes) > 1:
        shapes = [f"{fields[role]} {array.shape}" for role, array in arrays.items() if fields[role] in counts]
        raise UsageError(f"{' and '.join(shapes)} must have the same instances and joints.")
    paired = [int(joint) for pair in (*geometry.bones, *(geometry.flip_pairs or ())) for joint in pair]
    for size in sizes:
        if len(geometry.joints) not in (0, size) or max(paired, default=0) >= size:
            known = len(geometry.joints) or max(paired) + 1
            raise UsageError(f"{next(iter(joints))} has {size} joints, and the skeleton has {known}. Count from 0.")


def size_of(arrays: Arrays) -> tuple[int, int] | None:
    """The height and width of the image, or else of the first mask or depth map."""
    for role, array in arrays.items():
        if role.startswith(PICTURES):
            return array.shape[0], array.shape[1]
    return None


def labelled(points: np.ndarray, dimensions: int, visible: np.ndarray | None = None) -> np.ndarray:
    """False for a joint with no position: all -1, or all 0 and not visible. NaN needs no mark, as it stays NaN."""
    first = points[..., 0]
    if not ((first == 0) | (first == -1)).any():
        return np.ones(first.shape, bool)
    place = points[..., :dimensions]
    return np.asarray(~((place == -1).all(-1) | ((place == 0).all(-1) & ~flagged(points, dimensions, visible))))


def flagged(points: np.ndarray, dimensions: int, visible: np.ndarray | None = None) -> np.ndarray:
    """True where neither the last column nor the field `visible` is 0 or less."""
    flags = points[..., dimensions] > 0 if points.shape[-1] > dimensions else np.ones(points.shape[:-1], bool)
    return flags if visible is None else flags & (visible.reshape(flags.shape) > 0)


def keypoints(arrays: Arrays, role: str = "keypoints2d") -> tuple[np.ndarray, np.ndarray]:
    """Positions as (instances, joints, 2 or 3), with NaN for joints that have none, and which ones are visible."""
    points, dimensions = arrays.get(role), int(role[-2])
    if points is None or not points.size:
        return np.empty((0, 0, dimensions)), np.empty((0, 0), bool)
    points, visible = points.reshape(-1, *points.shape[-2:]), arrays.get("visible")
    known = labelled(points, dimensions, visible)
    places = np.where(known[..., None], points[..., :dimensions].astype(float), np.nan)
    return places, known & flagged(points, dimensions, visible if dimensions == 2 else None)


def corners(geometry: Geometry, arrays: Arrays) -> np.ndarray:
    """The boxes as (instances, 4): left, top, right, bottom."""
    boxes = arrays.get("bbox", np.empty((0, 4)))
    boxes = boxes.reshape(-1, boxes.shape[-1])[:, :4].astype(float)
    boxes[:, 2:] += boxes[:, :2] * (geometry.bbox_format == "xywh")
    return boxes
