"""The rotations of a body model such as SMPL, which are stored as rotation vectors or as matrices."""

import numpy as np

from . import rotations
from .arrays import Arrays, instance_count

# For each axis, the signs of the model's own mirror between left and right.
MIRRORS = {"x": (-1.0, 1.0, 1.0), "y": (1.0, -1.0, 1.0), "z": (1.0, 1.0, -1.0)}


def has_instances(stored: np.ndarray, arrays: Arrays) -> bool:
    """Whether the first axis counts instances. A shape such as (3, 3) cannot tell, so the other roles decide."""
    count = instance_count(arrays)
    if count is None and "body_translation" in arrays and arrays["body_translation"].size > 3:
        count = len(arrays["body_translation"])
    return not stored.size or (stored.ndim > 1 and len(stored) == count)


def _shape_of_one(stored: np.ndarray, arrays: Arrays) -> tuple[int, ...]:
    return stored.shape[1:] if has_instances(stored, arrays) else stored.shape


def orient_is_matrix(stored: np.ndarray, arrays: Arrays) -> bool:
    return _shape_of_one(stored, arrays)[-2:] == (3, 3)


def orient_matrices(stored: np.ndarray, arrays: Arrays) -> np.ndarray:
    """`body_orient` as (instances, 3, 3)."""
    if orient_is_matrix(stored, arrays):
        return stored.reshape(-1, 3, 3).astype(float)
    return rotations.to_matrices(stored.reshape(-1, 3))


def pose_by_joint(stored: np.ndarray, arrays: Arrays) -> np.ndarray:
    """`body_pose` as (instances, joints, 3) or (instances, joints, 3, 3)."""
    shape = _shape_of_one(stored, arrays)
    if len(shape) > 2 and shape[-2:] == (3, 3):
        return stored.reshape(-1, *shape[-3:])
    if len(shape) > 1 and shape[-1] == 3:
        return stored.reshape(-1, *shape[-2:])
    return stored.reshape(-1, shape[-1] // 3, 3)


def posed_roots(body_root: int | str | None, arrays: Arrays, keypoints: np.ndarray) -> np.ndarray | None:
    """Where the root is, as (instances, 3): at its keypoint, or at its rest position plus the translation."""
    if isinstance(body_root, int):
        return keypoints[:, body_root] if keypoints.size else None
    if "body_root" not in arrays:
        return None
    return np.asarray(arrays["body_root"].reshape(-1, 3) + arrays["body_translation"].reshape(-1, 3).astype(float))
