"""What `check` tests of each role in one view. `roles.py` has the table that names these functions."""

import math
from typing import NamedTuple

import numpy as np

from .. import arrays as views
from .. import bodies, cameras, depth, rotations
from ..arguments import Arguments, Key
from ..arrays import Arrays, Size
from ..cameras import Camera

Faults = dict[str, str | None]  # For each check that could be made, what is wrong, or None.


class Inspection(NamedTuple):
    """One view under `check`."""

    geometry: Arguments
    arrays: Arrays
    size: Size | None  # That of its images, if it has some and they agree.
    tolerance: float
    reprojects: bool  # The 3D keypoints land on the 2D ones.
    is_crop: bool

    def field(self, key: Key) -> str:
        return self.geometry.field_of(key)


def rotation(view: Inspection, key: Key) -> Faults:
    fault = rotations.fault(Camera.of(view.geometry, view.arrays).R)
    return {"rotations": fault and f"{view.field(key)} {fault}"}


def intrinsic_matrix(view: Inspection, key: Key) -> Faults:
    if cameras.is_intrinsic(cameras.intrinsics(view.arrays)):
        return {"intrinsics": None}
    return {"intrinsics": f"{view.field(key)} is not [fx s cx] [0 fy cy] [0 0 1]"}


def focal_length(view: Inspection, key: Key) -> Faults:
    return {"intrinsics": None if (view.arrays[key] > 0).all() else f"{view.field(key)} is not above 0"}


def body_orient(view: Inspection, key: Key) -> Faults:
    return _body_rotations(view, key, bodies.orient_matrices(view.arrays[key], view.arrays))


def body_pose(view: Inspection, key: Key) -> Faults:
    if not view.arrays[key].size:
        return {}
    by_joint = bodies.pose_by_joint(view.arrays[key], view.arrays)
    if bodies.pose_layout(view.geometry, view.arrays).has_pca_hands:
        by_joint = by_joint[:, :22]
    if by_joint.ndim == 4:
        return _body_rotations(view, key, by_joint.reshape(-1, 3, 3).astype(float))
    largest = np.nan_to_num(np.linalg.norm(by_joint, axis=-1)).max()
    if largest > 4 * math.pi:
        return {"rotations": f"{view.field(key)} turns a joint by {largest:.0f}, so it is not in radians"}
    return {"rotations": None}


def _body_rotations(view: Inspection, key: Key, matrices: np.ndarray) -> Faults:
    # Zeros or NaN stand for a body that was not fitted.
    fitted = [matrix for matrix in matrices if matrix.any() and np.isfinite(matrix).all()]
    fault = next(filter(None, map(rotations.fault, fitted)), None)
    return {"rotations": fault and f"{view.field(key)} {fault}"}


def normal_map(view: Inspection, key: Key) -> Faults:
    stored, field = view.arrays[key], view.field(key)
    # The background is told by its three equal channels here, since its length is what is being tested.
    differs = (stored[..., 0] != stored[..., 1]) | (stored[..., 1] != stored[..., 2])
    y, x = depth.spread_over(differs & np.isfinite(stored[..., 0]), 400)
    if len(y) < 20:
        return {}
    length = float(np.median(np.linalg.norm(depth.decode(stored[y, x]), axis=1)))
    if abs(length - 1) > 0.05:
        return {
            "normal lengths": f"the vectors of {field} have the length {length:.2f}. "
            "Floats must hold n, and integers (n + 1) / 2"
        }
    faults: Faults = {"normal lengths": None}
    fits = depth.fit_by_axes(view.geometry, view.arrays, stored) if view.size else {}
    if fits:
        declared, best = fits[view.geometry.normal_axes or view.geometry.axes], max(fits, key=fits.__getitem__)
        faults["normals against depth"] = None
        if fits[best] < 0.6:
            faults["normals against depth"] = f"{field} does not fit the depth map. It may be in world space"
        elif fits[best] > declared + 0.1:
            faults["normals against depth"] = f"{field} fits the depth map only with normal_axes={best!r}"
    return faults


def keypoints2d(view: Inspection, key: Key) -> Faults:
    return _placement(view, has_camera=view.reprojects)


def keypoints3d(view: Inspection, key: Key) -> Faults:
    """Without 2D keypoints, the projected ones must lie where those would."""
    if "keypoints2d" in view.arrays or not cameras.can_project(view.geometry, view.arrays):
        return {}
    faults = _placement(view, has_camera=True)
    if "visible" in view.arrays and view.arrays[key].size:
        points = cameras.in_camera(view.geometry, view.arrays, Camera.of(view.geometry, view.arrays))
        behind = (points[..., 2] <= 0) & (view.arrays["visible"].reshape(points.shape[:-1]) > 0)
        if behind.any():
            joints = _joints_text(view.geometry, np.nonzero(behind)[1])
            faults["keypoints on the image"] = f"{joints} behind the camera"
    return faults


def _placement(view: Inspection, has_camera: bool) -> Faults:
    """Whether the visible keypoints are on the image and on a mask.

    With no visibility stored, a joint whose place a camera confirms may be out of the frame, and half of them may be
    behind something. `evidence.in_sight` then judges the frame, over many views.
    """
    arrays = cameras.with_keypoints2d(view.geometry, view.arrays)
    stored, (points, visible) = arrays["keypoints2d"], views.keypoints(arrays)
    flags = stored[..., 2] if stored.shape[-1] > 2 else arrays.get("visible")
    if flags is not None and flags.size and flags.max() == 2:
        visible = visible & (flags.reshape(visible.shape) == 2)  # COCO's 1 is for a hidden joint.
    if view.size is None or not visible.any():
        return {}

    joints, points = np.nonzero(visible)[1], points[visible]
    inside = views.inside(points, view.size, view.geometry.pixel_center, view.tolerance)
    may_be_unseen = view.geometry.tracks or (flags is None and (has_camera or view.is_crop))
    # A table of bodies gives every projected joint a 1, also off the image.
    if view.geometry.box_center and flags is not None and flags.max() == 1:
        may_be_unseen = True
    faults: Faults = {}
    if inside.all():
        faults["keypoints on the image"] = None
    elif not may_be_unseen:
        faults["keypoints on the image"] = f"{_joints_text(view.geometry, joints[~inside])} off the image"
    if masks := views.of_role(arrays, "masks"):
        missing = inside & ~on_masks(points - view.geometry.pixel_center, masks, view.tolerance)
        allowed = len(points) // 2 if may_be_unseen else 0
        faults["keypoints on the mask"] = None
        if missing.sum() > allowed:
            faults["keypoints on the mask"] = f"{_joints_text(view.geometry, joints[missing])} off the mask"
    return faults


def on_masks(points: np.ndarray, masks: list[np.ndarray], tolerance: float) -> np.ndarray:
    """Which points, with pixel centres at whole numbers, have some foreground within the tolerance."""
    height, width = masks[0].shape[:2]
    reach = math.ceil(min(tolerance, width + height))
    hits = []
    for x, y in points.clip(0, (width - 1, height - 1)).round().astype(int).tolist():
        window = np.s_[max(y - reach, 0) : y + reach + 1, max(x - reach, 0) : x + reach + 1]
        hits.append(any(mask[window].any() for mask in masks))
    return np.array(hits, bool)


def _joints_text(geometry: Arguments, joints: np.ndarray) -> str:
    first = geometry.joints[joints[0]] if geometry.joints else f"joint {joints[0]}"
    return f"{first} and {len(joints) - 1} more are" if len(joints) > 1 else f"{first} is"


def boxes(view: Inspection, key: Key) -> Faults:
    corners = views.corners(view.geometry, view.arrays)
    is_absent = (view.arrays[key].reshape(-1, view.arrays[key].shape[-1])[:, :4] == -1).all(1)
    if (corners[~is_absent, 2:] < corners[~is_absent, :2]).any():
        return {"box sizes": f"as {view.geometry.bbox_format}, {view.field(key)} has a negative width or height"}
    return {"box sizes": None} if len(corners) else {}
