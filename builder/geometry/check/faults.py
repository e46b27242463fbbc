"""What can be wrong with one view."""

import math

import numpy as np

from .. import arrays as views
from .. import cameras, roles, shapes
from ..arguments import Key, role_name
from ..arrays import Arrays
from ..declaration import Geometry
from .role_checks import Faults, Inspection


def offsets(geometry: Geometry, arrays: Arrays) -> np.ndarray:
    """From each visible 2D keypoint to its reprojected 3D one, as (n, 2). A camera with NaNs gives none."""
    pixels = cameras.reprojected(geometry, arrays) if "keypoints2d" in arrays else None
    if pixels is None or not pixels.size:
        return np.empty((0, 2))
    stored, visible = views.keypoints(cameras.with_keypoints2d(geometry, arrays))
    differences = (pixels - stored)[visible & views.keypoints(arrays, "keypoints3d")[1]]
    return np.asarray(differences[~np.isnan(differences).any(1)])


def largest(offsets: np.ndarray) -> float | None:
    return float(np.hypot(*offsets.T).max()) if len(offsets) else None


def error_of(geometry: Geometry, offsets: np.ndarray) -> float | None:
    """Return a view's error: that of its worst joint, or for tracks that of its median one."""
    if geometry.tracks and len(offsets):
        return float(np.median(np.hypot(*offsets.T)))
    return largest(offsets)


def of_view(geometry: Geometry, arrays: Arrays, error: float | None, tolerance: float, is_crop: bool) -> Faults:
    """`error` is the view's `error_of`."""
    fields, faults = geometry.fields(), Faults()
    if error is not None:
        faults["reprojection"] = reprojection_fault(geometry, error, tolerance)
    declared = [role for role in ("K", "focal", "center", *cameras.POSE_ROLES) if role in fields]
    if declared and arrays:
        lacking = [fields[role] for role in declared if role not in arrays]
        faults["cameras"] = f"its camera is missing: it has no {', '.join(lacking)}" if lacking else None

    if labels := [key for key in arrays if not roles.of(key).is_image]:
        broken = [fields[key] for key in labels if not _is_finite(geometry, arrays, key)]
        faults["NaNs"] = f"{', '.join(broken)} has NaN or infinity" if broken else None
        if broken:
            return faults

    sizes = shapes.image_sizes(arrays)
    sizes_agree = len(set(sizes.values())) <= 1
    if len(sizes) > 1:
        listed = ", ".join(f"{fields[key]} is {width}x{height}" for key, (height, width) in sizes.items())
        faults["sizes"] = None if sizes_agree else listed

    view = Inspection(
        geometry=geometry,
        arrays=arrays,
        size=shapes.size_of(arrays) if sizes_agree else None,
        tolerance=tolerance,
        reprojects=error is not None and error <= tolerance,
        is_crop=is_crop,
    )
    for key in arrays:
        if check := roles.of(key).check:
            for title, text in check(view, key).items():
                faults[title] = faults.get(title) or text
    return faults


def reprojection_fault(geometry: Geometry, error: float, tolerance: float) -> str | None:
    if error <= tolerance:
        return None
    joint = "the median joint" if geometry.tracks else "a joint"
    return f"{joint} is behind the camera" if error == math.inf else f"{joint} is {error:.2f} pixels off"


def _is_finite(geometry: Geometry, arrays: Arrays, key: Key) -> bool:
    """A point may be all NaN unless it is marked as visible, and anything if it is marked as not visible."""
    role, stored = role_name(key), arrays[key]
    if role.startswith("body_"):
        return not np.isinf(stored).any()  # NaN stands for a body that was not fitted.
    if role == "bbox":
        return bool((np.isfinite(stored).all(-1) | np.isnan(stored[..., :4]).all(-1)).all())
    if not role.endswith(("2d", "3d")) or not stored.size:
        return bool(np.isfinite(stored).all())

    dimensions = 2 if role.endswith("2d") else 3
    if dimensions == 2 and geometry.third_column == "depth":
        stored = stored[..., :2]
    # What marks a 2D joint as visible does not say that it has a position in 3D.
    is_what_is_seen = role == "keypoints2d" or (role == "keypoints3d" and "keypoints2d" not in arrays)
    visible = arrays.get("visible") if is_what_is_seen else None
    needed = views.flagged(stored, dimensions, visible)
    if stored.shape[-1] == dimensions and visible is None:
        needed = np.asarray(~np.isnan(stored).all(-1))
    if role == "keypoints3d" and "keypoints2d" in arrays:
        seen = cameras.with_keypoints2d(geometry, arrays)["keypoints2d"]
        needed = needed & views.flagged(seen, 2, arrays.get("visible")).reshape(needed.shape)
    return bool(np.isfinite(stored[needed]).all())
