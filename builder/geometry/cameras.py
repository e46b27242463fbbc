"""A camera in any convention, turned into OpenCV's."""

from typing import NamedTuple

import numpy as np

from ..errors import UsageError
from .arrays import Arrays, keypoints
from .declaration import AXES, Geometry

_IDENTITY, _ZEROS = np.eye(3), np.zeros(8)


def parts(geometry: Geometry, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rotation and the translation in an `extrinsics` matrix, as views of it."""
    in_last_row = matrix.shape[0] == 4 and bool(matrix[3, :3].any() or matrix.shape[1] == 3)
    if in_last_row and not geometry.on_row_vectors:
        raise UsageError(f"{geometry.extrinsics} has its translation in the last row. Declare row_vectors=True.")
    return matrix[:3, :3], matrix[3, :3] if in_last_row else matrix[:3, 3]


class Camera(NamedTuple):
    """x right, y down, z forward, and `R X + t` from the world to the camera."""

    K: np.ndarray | None
    R: np.ndarray
    t: np.ndarray
    distortion: np.ndarray  # k1 k2 p1 p2 k3 k4 k5 k6

    @classmethod
    def of(cls, geometry: Geometry, arrays: Arrays) -> "Camera":
        signs = np.array(AXES[geometry.axes], float)
        R, t = arrays.get("R", _IDENTITY).reshape(3, 3), arrays.get("t", _ZEROS[:3]).reshape(3)
        R, t = parts(geometry, arrays["extrinsics"]) if "extrinsics" in arrays else (R, t)
        R = R.T.astype(float) if geometry.on_row_vectors else R.astype(float)
        R, t = (R.T, -R.T @ t) if geometry.direction == "camera_to_world" else (R, t)
        distortion = np.append(arrays["distortion"], _ZEROS)[:8] if "distortion" in arrays else _ZEROS
        K = arrays["K"].reshape(3, 3).astype(float) if "K" in arrays else None
        return cls(K, signs[:, None] * R, signs * t, distortion)

    def from_world(self, points: np.ndarray) -> np.ndarray:
        return np.asarray(points @ self.R.T + self.t)

    def to_world(self, points: np.ndarray) -> np.ndarray:
        return np.asarray((points - self.t) @ self.R)

    def _distorted(self, xy: np.ndarray) -> np.ndarray:
        k1, k2, p1, p2, k3, k4, k5, k6 = self.distortion.tolist()
        r2, p = (xy**2).sum(-1, keepdims=True), np.array([p2, p1])
        radial = (1 + r2 * (k1 + r2 * (k2 + r2 * k3))) / (1 + r2 * (k4 + r2 * (k5 + r2 * k6)))
        return np.asarray(xy * (radial + 2 * (xy @ p)[..., None]) + r2 * p)

    def pixels(self, points: np.ndarray) -> np.ndarray:
        """Of points in camera space. Those behind the camera are at infinity."""
        assert self.K is not None
        with np.errstate(all="ignore"):
            xy = points[..., :2] / points[..., 2:]
            xy = self._distorted(xy) if self.distortion.any() else xy
            return np.where(points[..., 2:] <= 0, np.inf, xy @ self.K[:2, :2].T + self.K[:2, 2])

    def rays(self, pixels: np.ndarray) -> np.ndarray:
        """The points in camera space at z = 1."""
        assert self.K is not None
        xy = wanted = (pixels - self.K[:2, 2]) @ np.linalg.inv(self.K[:2, :2]).T
        with np.errstate(all="ignore"):
            for _ in range(20 * self.distortion.any()):
                xy = xy + wanted - self._distorted(xy)
        return np.concatenate([xy, np.ones_like(xy[..., :1])], -1)


def has_pose(geometry: Geometry, arrays: Arrays) -> bool:
    """Whether a view has all of the extrinsics that are declared."""
    return all(role in arrays for role in ("R", "t", "extrinsics") if getattr(geometry, role))


def in_camera(geometry: Geometry, arrays: Arrays, camera: Camera) -> np.ndarray:
    """The 3D keypoints in OpenCV's camera space, as (instances, joints, 3)."""
    points = keypoints(arrays, "keypoints3d")[0]
    return points * AXES[geometry.axes] if geometry.points == "camera" else camera.from_world(points)


def reprojected(geometry: Geometry, arrays: Arrays) -> np.ndarray | None:
    """The 3D keypoints in pixels, if the view has what that takes."""
    if (
        "K" not in arrays
        or "keypoints3d" not in arrays
        or not (geometry.points == "camera" or has_pose(geometry, arrays))
    ):
        return None
    camera = Camera.of(geometry, arrays)
    return camera.pixels(in_camera(geometry, arrays, camera))


def has_surface(depth: np.ndarray) -> np.ndarray:
    """Renderers mark "nothing here" with 0, infinity, NaN, or a huge number."""
    return (depth > 0) & (depth < (65504 if depth.itemsize == 2 else 1e9))


class Surface(NamedTuple):
    """Some pixels of a view's depth map, evenly spread. They hold for any axes, kind and scale."""

    arrays: Arrays
    y: np.ndarray
    x: np.ndarray
    points: np.ndarray  # In camera space, if the map holds z in the cameras' unit.
    slant: np.ndarray  # The length of each ray, for z = 1.

    @classmethod
    def of(cls, geometry: Geometry, arrays: Arrays, most: int = 400) -> "Surface":
        depth = arrays["depth"].reshape(arrays["depth"].shape[:2])
        found = np.flatnonzero(has_surface(depth))
        y, x = np.unravel_index(found[np.linspace(0, len(found) - 1, min(most, len(found))).astype(int)], depth.shape)
        lens: Arrays = {role: arrays[role] for role in ("K", "distortion") if role in arrays}
        rays = Camera.of(geometry, lens).rays(np.stack([x, y], -1) + geometry.pixel_center)
        return cls(arrays, y, x, rays * depth[y, x, None], np.linalg.norm(rays, axis=1, keepdims=True))

    def in_world(self, geometry: Geometry) -> np.ndarray:
        points = self.points / self.slant if geometry.depth_kind == "distance" else self.points
        return Camera.of(geometry, self.arrays).to_world(points * geometry.depth_scale)
