"""From the stored values of one view to arrays whose shapes fit their roles, each other and the skeleton."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import UsageError
from . import bodies, roles
from .arguments import Arguments, Key
from .arrays import Arrays, Size
from .crop.images import LazyImage
from .roles import Role

_MOST_REMEMBERED = 4096


def shaped(geometry: Arguments, values: Mapping[Key, Any], passed: set[Any]) -> Arrays:
    """The values as arrays, but for a `LazyImage`, which stays one.

    `passed` remembers the shapes that fit, so that each kind of view is tested once.
    """
    arrays: dict[Key, Any] = {}
    listed_forms = []
    for key, value in values.items():
        role = roles.of(key)
        if value is None or role.shapes is None:
            continue
        if type(value) is not np.ndarray and not isinstance(value, LazyImage):
            value = as_array(role, value)
        arrays[key] = value
        # Photos come in all sizes, and any size fits.
        shape = (len(value.shape), value.shape[2:]) if role.is_image else value.shape
        listed_forms.append((key, shape, value.dtype))
    forms = tuple(listed_forms)
    if forms not in passed:
        _check(geometry, arrays)
        if len(passed) < _MOST_REMEMBERED:
            passed.add(forms)
    return arrays


def as_array(role: Role, value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
        if array.dtype.hasobject and isinstance(value, list):
            array = array.astype(float)  # JSON's null becomes NaN.
    except (ValueError, TypeError):
        return np.empty((), object)
    return array.reshape(role.empty_shape) if array.shape == (0,) else array


def fits(role: Role, array: np.ndarray) -> bool:
    if role.name == "body_pose" and array.shape and array.shape[-1] % 3:
        return False
    return array.dtype.kind in "biuf" and role.fits(array.shape)


def image_sizes(arrays: Arrays) -> dict[Key, Size]:
    return {key: (array.shape[0], array.shape[1]) for key, array in arrays.items() if roles.of(key).is_image}


def size_of(arrays: Arrays) -> Size | None:
    """The height and width of the image, or else of the first other image."""
    return next(iter(image_sizes(arrays).values()), None)


def with_instances(arrays: Arrays) -> Arrays:
    """The arrays whose first axis counts instances."""
    stacked = {}
    for key, array in arrays.items():
        has_instances = roles.of(key).has_instances
        if has_instances and has_instances(array, arrays):
            stacked[key] = array
    return stacked


def _check(geometry: Arguments, arrays: Arrays) -> None:
    if geometry.lens == "fisheye" and "distortion" in arrays and arrays["distortion"].size != 4:
        raise UsageError(f"{geometry.distortion} has {arrays['distortion'].size} numbers, and a fisheye has k1 to k4.")
    for key, array in arrays.items():
        role = roles.of(key)
        if not fits(role, array):
            has = f"has the shape {array.shape}" if array.dtype.kind in "biuf" else "is no array of numbers"
            raise UsageError(f"{geometry.field_of(key)} {has}, and as {role.name} it needs {role.shapes_text}.")
    _check_joints(geometry, arrays)
    _check_instances(geometry, arrays)
    for key, array in arrays.items():
        if all(array.shape):
            _check_pairs(geometry, key, arrays)


def _check_joints(geometry: Arguments, arrays: Arrays) -> None:
    """The keypoints, their visibility and the boxes must agree with each other, and with the skeleton."""
    joints: dict[str, Any] = {
        role: arrays[role].shape[:-1] for role in ("keypoints2d", "keypoints3d") if role in arrays
    }
    if "visible" in arrays:
        shape = arrays["visible"].shape
        is_column = shape[-1] == 1 and shape[:-1] in joints.values()
        joints["visible"] = shape[:-1] if is_column else shape
    instances = {role: shape[:-1] for role, shape in joints.items()}
    if "bbox" in arrays:
        instances["bbox"] = arrays["bbox"].shape[:-1]
    if "box_center" in arrays:
        instances["box_center"] = arrays["box_center"].shape[:-1]
        if "box_scale" in arrays and 2 * arrays["box_scale"].size not in np.multiply(arrays["box_center"].size, (1, 2)):
            raise UsageError(f"{geometry.box_scale} must have one or two numbers for each of {geometry.box_center}.")
    if "crowd" in arrays:
        instances["crowd"] = arrays["crowd"].shape
    instance_counts = {shape[0] if shape else 1 for shape in instances.values()}
    joint_counts = {shape[-1] for shape in joints.values() if all(shape)}
    if len(instance_counts) > 1 or len(joint_counts) > 1:
        listed = " and ".join(f"{geometry.field_of(role)} {arrays[role].shape}" for role in instances)
        raise UsageError(f"{listed} must have the same instances and joints.")

    used = [int(joint) for pair in (*geometry.bones, *(geometry.flip_pairs or ())) for joint in pair]
    if isinstance(geometry.body_root, int):
        used.append(geometry.body_root)
    for count in joint_counts:
        if len(geometry.joints) not in (0, count) or max(used, default=0) >= count:
            expected = len(geometry.joints) or max(used) + 1
            field = geometry.field_of(next(iter(joints)))
            raise UsageError(f"{field} has {count} joints, and the skeleton has {expected}. Count from 0.")


def _check_instances(geometry: Arguments, arrays: Arrays) -> None:
    """More points and a body's parameters must be those of the instances that the keypoints have."""
    counts = {key: len(array) for key, array in with_instances(arrays).items()}
    if "body_translation" in arrays:
        counts["body_translation"] = arrays["body_translation"].size // 3
        if "keypoints3d" in arrays and arrays["keypoints3d"].ndim == 2:
            counts["keypoints3d"] = 1
    if "body_orient" in arrays:
        counts["body_orient"] = len(bodies.orient_matrices(arrays["body_orient"], arrays))
    if len(set(counts.values())) > 1:
        listed = " and ".join(f"{geometry.field_of(key)} {arrays[key].shape}" for key in counts)
        raise UsageError(f"{listed} must have the same instances.")


def _check_pairs(geometry: Arguments, key: Key, arrays: Arrays) -> None:
    role, array = roles.of(key), arrays[key]
    if key == "body_pose" and geometry.body_model:
        bodies.pose_layout(geometry, arrays)  # It raises if the model has no such vector.
    if role.swaps not in ("items", "ids"):
        return
    largest = max(map(max, geometry.pairs_of(key) or ()), default=-1)
    field = geometry.field_of(key)
    if role.swaps == "items":
        count = bodies.pose_by_joint(array, arrays).shape[1] if role.name == "body_pose" else array.shape[-2]
        if largest >= count:
            raise UsageError(f"{field} has {count} items, and its pairs name item {largest}. Count from 0.")
    elif array.dtype.kind != "f" and largest > (1 if array.dtype.kind == "b" else np.iinfo(array.dtype).max):
        raise UsageError(f"{field} is of {array.dtype}, which cannot hold the id {largest} of its pairs.")
