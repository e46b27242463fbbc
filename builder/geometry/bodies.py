"""The rotations of a body model such as SMPL, which are stored as rotation vectors or as matrices."""

import functools
from typing import NamedTuple

import numpy as np

from ..errors import UsageError
from . import rotations, skeletons
from .arguments import ORIGIN, Arguments
from .arrays import Arrays, instance_count

# For each axis, the signs of the model's own mirror between left and right.
MIRRORS = {"x": (-1.0, 1.0, 1.0), "y": (1.0, -1.0, 1.0), "z": (1.0, 1.0, -1.0)}
# For each model, the skeletons whose joints a pose vector may have, with or without their root.
MODELS = {
    "smpl": ("smpl", "smpl22"),
    "smplh": ("smplh", "smpl22"),
    "smplx": ("smplx", "smpl22"),
    "mano": ("mano",),
    "smal": ("smal", "smal33"),
}
# EasyMocap's vectors have the body's 22 rotations, and then 6 PCA numbers for each hand. SMPL-X adds the face.
_WITH_PCA_HANDS = {"smplh": 78, "smplx": 87}
_WHOLE_VECTORS = {24: "smpl", 52: "smplh", 55: "smplx", 16: "mano", 33: "smal", 35: "smal", 22: "smplx"}


class PoseLayout(NamedTuple):
    """What the rotations of `body_pose` are."""

    has_root: bool  # The first is the root's.
    pairs: skeletons.Pairs | None  # Counted from the first. None if they are not known.
    has_pca_hands: bool = False


@functools.cache
def _model_layout(model: str, rotations: int) -> PoseLayout | None:
    if _WITH_PCA_HANDS.get(model) == 3 * rotations:
        return PoseLayout(True, None, has_pca_hands=True)
    for skeleton in map(skeletons.named, MODELS[model]):
        if rotations == len(skeleton.joints):
            return PoseLayout(True, skeleton.flip_pairs)
        if rotations == len(skeleton.joints) - 1:
            return PoseLayout(False, tuple((one - 1, other - 1) for one, other in skeleton.flip_pairs))
    return None


def pose_layout(geometry: Arguments, arrays: Arrays) -> PoseLayout:
    """Refuse a vector that its model does not have, and one that looks whole where no model says so."""
    count = pose_by_joint(arrays["body_pose"], arrays).shape[1]
    if geometry.body_model is None:
        if count in _WHOLE_VECTORS and not geometry.body_orient:
            raise UsageError(
                f"{geometry.body_pose} has {count} rotations, as a whole vector with the global rotation first has. "
                f"Declare body_model={_WHOLE_VECTORS[count]!r}, or body_orient if another field has that rotation."
            )
        return PoseLayout(False, geometry.pairs_of("body_pose"))
    layout = _model_layout(geometry.body_model, count)
    if layout is None:
        counts = [len(skeletons.named(name).joints) for name in MODELS[geometry.body_model]]
        raise UsageError(
            f"{geometry.body_pose} has {count} rotations, and {geometry.body_model} has "
            f"{' or '.join(map(str, counts))}, or one less without the root. PCA numbers are no rotations."
        )
    return layout


def pose_has_global_rotation(geometry: Arguments, arrays: Arrays) -> bool:
    """Beside a `body_orient` that differs from it, the first rotation is the root's own, as in EasyMocap."""
    if not geometry.body_model or not arrays.get("body_pose", np.empty(0)).size:
        return False
    if not pose_layout(geometry, arrays).has_root:
        return False
    if not geometry.body_orient:
        return True
    first = first_rotations(arrays)
    if "body_orient" not in arrays or np.allclose(first, np.eye(3)):
        return False
    return bool(np.allclose(first, orient_matrices(arrays["body_orient"], arrays), atol=1e-4))


def first_rotations(arrays: Arrays) -> np.ndarray:
    """Return the first rotation of `body_pose` as (instances, 3, 3)."""
    first = pose_by_joint(arrays["body_pose"], arrays)[:, 0]
    return first.astype(float) if first.ndim == 3 else rotations.to_matrices(first)


def global_rotations(geometry: Arguments, arrays: Arrays) -> np.ndarray | None:
    """Return them as (instances, 3, 3), from whichever field has them."""
    if "body_orient" in arrays:
        return orient_matrices(arrays["body_orient"], arrays)
    return first_rotations(arrays) if pose_has_global_rotation(geometry, arrays) else None


def check_mirror(geometry: Arguments, arrays: Arrays) -> None:
    """Refuse to mirror hands that are PCA numbers, which only the model's own files could turn into rotations."""
    fields = []
    if arrays.get("body_pose", np.empty(0)).size and pose_layout(geometry, arrays).has_pca_hands:
        fields.append(geometry.field_of("body_pose"))
    for hand in ("left_hand", "right_hand"):
        if arrays.get(hand, np.empty(0)).size and np.prod(_shape_of_one(arrays[hand], arrays)) not in (45, 135):
            fields.append(geometry.field_of(hand))
    if fields:
        raise UsageError(
            f"the hands in {' and '.join(fields)} are PCA numbers, which cannot be mirrored. Store their 15 rotations "
            "instead, or crop with flip=0."
        )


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
    if body_root == ORIGIN:
        return np.asarray(arrays["body_translation"].reshape(-1, 3).astype(float))
    if isinstance(body_root, int):
        return keypoints[:, body_root] if keypoints.size else None
    if "body_root" not in arrays:
        return None
    return np.asarray(arrays["body_root"].reshape(-1, 3) + arrays["body_translation"].reshape(-1, 3).astype(float))
