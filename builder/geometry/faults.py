"""What can be wrong with one view, and between two views of a pose."""

import math
from typing import NamedTuple

import numpy as np

from . import arrays as views
from . import cameras
from .arrays import PICTURES, Arrays
from .cameras import Camera, Surface
from .declaration import Geometry

Faults = dict[str, str | None]  # For each check that could be made, what it found.


def offsets(geometry: Geometry, arrays: Arrays) -> np.ndarray:
    """From each visible 2D keypoint to its reprojected 3D one, as (n, 2). A camera with NaNs gives none."""
    pixels = cameras.reprojected(geometry, arrays)
    given, visible = views.keypoints(arrays)
    if pixels is None or not given.size:
        return np.empty((0, 2))
    found = (pixels - given)[visible & views.keypoints(arrays, "keypoints3d")[1]]
    return np.asarray(found[~np.isnan(found).any(1)])


def largest(offsets: np.ndarray) -> float | None:
    return float(np.hypot(*offsets.T).max()) if len(offsets) else None


def of_view(geometry: Geometry, arrays: Arrays, error: float | None, tolerance: float) -> Faults:
    fields, found = geometry.fields(), Faults()
    if error is not None:
        off = "a joint is behind the camera" if error == math.inf else f"a joint is {error:.2f} pixels off"
        found["reprojection"] = off if error > tolerance else None
    if numbers := [role for role in arrays if not role.startswith(PICTURES)]:
        broken = [fields[role] for role in numbers if not _is_finite(arrays, role)]
        found["NaNs"] = f"{', '.join(broken)} has NaN or infinity" if broken else None
        if broken:
            return found
    camera = Camera.of(geometry, arrays)
    if role := next((role for role in ("R", "extrinsics") if role in arrays), None):
        found["rotations"] = (wrong := _not_a_rotation(camera.R)) and f"{fields[role]} {wrong}"
    if camera.K is not None:
        found["intrinsics"] = None if is_intrinsic(camera.K) else f"{fields['K']} is not [fx s cx] [0 fy cy] [0 0 1]"
    sizes = {fields[role]: array.shape[:2] for role, array in arrays.items() if role.startswith(PICTURES)}
    if len(sizes) > 1:
        listed = ", ".join(f"{field} is {width}x{height}" for field, (height, width) in sizes.items())
        found["sizes"] = listed if len(set(sizes.values())) > 1 else None
    if sizes and "keypoints2d" in arrays and not found.get("sizes"):
        found |= _placed(geometry, arrays, tolerance, error is not None and error <= tolerance)
    return found


def _is_finite(arrays: Arrays, role: str) -> bool:
    """A joint that is marked as not visible may be anything."""
    if not role.startswith("keypoints") or not arrays[role].size:
        return bool(np.isfinite(arrays[role]).all())
    points = arrays[role]
    needed = views.flagged(points, int(role[-2]), arrays.get("visible"))
    if "keypoints2d" in arrays:
        needed &= views.flagged(arrays["keypoints2d"], 2).reshape(needed.shape)
    return bool(np.isfinite(points[needed]).all())


def is_intrinsic(K: np.ndarray) -> bool:
    return bool(K[0, 0] > 0 and K[1, 1] > 0 and np.allclose([K[1, 0], *K[2]], [0, 0, 0, 1], atol=1e-6))


def _not_a_rotation(R: np.ndarray) -> str | None:
    if (off := np.abs(R @ R.T - np.eye(3)).max()) > 2e-3:
        return f"is no rotation: it scales or shears by {off:.3g}"
    return "is no rotation: it mirrors" if np.linalg.det(R) < 0 else None


def _placed(geometry: Geometry, arrays: Arrays, tolerance: float, reprojects: bool) -> Faults:
    """With no visibility stored, a few joints that reproject well may be out of the frame, or behind something."""
    stored, (points, visible) = arrays["keypoints2d"], views.keypoints(arrays)
    flags = stored[..., 2] if stored.shape[-1] > 2 else arrays.get("visible")
    if flags is not None and flags.size and flags.max() == 2:  # COCO's 1 is for a hidden joint.
        visible = visible & (flags.reshape(visible.shape) == 2)
    if not visible.any():
        return {}
    allowed = visible.sum() // 2 if flags is None and reprojects else 0
    height, width = views.size_of(arrays) or (0, 0)
    places = points[visible] - geometry.pixel_center
    inside = ((places >= -0.5 - tolerance) & (places <= np.array([width, height]) - 0.5 + tolerance)).all(1)
    missed = {"image": ~inside}
    if masks := [array for role, array in arrays.items() if role.startswith("masks")]:
        reach = math.ceil(min(tolerance, width + height))
        near = (
            np.s_[max(y - reach, 0) : y + reach + 1, max(x - reach, 0) : x + reach + 1]
            for x, y in places.clip(0, (width - 1, height - 1)).round().astype(int).tolist()
        )
        missed["mask"] = inside & [not any(mask[window].any() for mask in masks) for window in near]
    joints = np.nonzero(visible)[1]
    return {
        f"keypoints on the {where}": _joints_text(geometry, joints[off], where) if off.sum() > allowed else None
        for where, off in missed.items()
    }


def _joints_text(geometry: Geometry, joints: np.ndarray, where: str) -> str:
    first = geometry.joints[joints[0]] if geometry.joints else f"joint {joints[0]}"
    return (
        f"{first} and {len(joints) - 1} more are off the {where}" if len(joints) > 1 else f"{first} is off the {where}"
    )


class Overlap(NamedTuple):
    """Counts of the points of two depth maps, each seen from the other camera."""

    points: int
    in_frame: int
    on_surface: int
    agreeing: int
    in_front: int  # Of the surface that the other camera sees, which they would have hidden.

    def fault(self) -> str | None:
        if self.on_surface >= 20 and self.in_front > 0.1 * self.on_surface:
            return f"{self.in_front / self.on_surface:.0%} of the points float in front of the other's surface"
        if self.in_frame >= 20 and (empty := 1 - self.on_surface / self.in_frame) > 0.45:
            return f"{empty:.0%} of the points land where the other has no surface"
        return None


def has_depth(geometry: Geometry, arrays: Arrays) -> bool:
    """Whether a view's depth map can be placed in the world."""
    posed = bool(geometry.R or geometry.extrinsics) and cameras.has_pose(geometry, arrays)
    return posed and "depth" in arrays and "K" in arrays and is_intrinsic(arrays["K"].reshape(3, 3))


def overlap(geometry: Geometry, first: Surface, second: Surface) -> Overlap:
    with np.errstate(all="ignore"):
        return Overlap(*np.add(_seen(geometry, first, second.arrays), _seen(geometry, second, first.arrays)).tolist())


def _seen(geometry: Geometry, source: Surface, target: Arrays) -> Overlap:
    theirs, depth = Camera.of(geometry, target), target["depth"].reshape(target["depth"].shape[:2])
    points = theirs.from_world(source.in_world(geometry))
    pixels = theirs.pixels(points) - geometry.pixel_center
    framed = ((pixels >= 0) & (pixels < np.array(depth.shape[::-1]) - 1)).all(1)
    if not framed.any():
        return Overlap(len(points), 0, 0, 0, 0)
    (x, y), (u, v) = np.divmod(pixels[framed].T, 1)
    around = depth[y.astype(int)[:, None] + (0, 0, 1, 1), x.astype(int)[:, None] + (0, 1, 0, 1)]
    real, around = cameras.has_surface(around), around.astype(float) * geometry.depth_scale
    far = np.linalg.norm(points[framed], axis=1) if geometry.depth_kind == "distance" else points[framed, 2]
    between = (around * np.stack([(1 - u) * (1 - v), u * (1 - v), (1 - u) * v, u * v], 1)).sum(1)
    # Errors are measured in the width of a pixel at that depth, and in steps of an integer map.
    pixel, step = far / target["K"].flat[0], geometry.depth_scale * (depth.dtype.kind != "f")
    agreeing = real.all(1) & (np.abs(far - between) <= 0.25 * pixel + step)
    in_front = real.all(1) & (far < around.min(1) - np.maximum(pixel, 0.01 * far) - step)
    return Overlap(len(points), framed.sum(), real.any(1).sum(), agreeing.sum(), in_front.sum())
