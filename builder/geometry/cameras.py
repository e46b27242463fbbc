"""A camera in any convention and stored form, turned into OpenCV's."""

from typing import NamedTuple

import numpy as np

from ..errors import UsageError
from . import rotations
from .arguments import Arguments
from .arrays import Arrays, keypoints
from .lenses import PINHOLE, AnyLens, Fisheye, Lens

# For each convention, the signs that take its camera space to OpenCV's.
AXES = {"opencv": (1, 1, 1), "opengl": (1, -1, -1), "pytorch3d": (-1, -1, 1)}
LENS_ROLES = ("K", "focal", "center", "distortion")
POSE_ROLES = ("R", "t", "extrinsics")
_IDENTITY, _ORIGIN = np.eye(3), np.zeros(3)


def intrinsics(arrays: Arrays) -> np.ndarray | None:
    """K, as it is stored or from the focal length and the principal point."""
    if "K" in arrays:
        return arrays["K"].reshape(3, 3).astype(float, copy=False)
    if "focal" not in arrays or "center" not in arrays:
        return None
    focal, center = arrays["focal"].ravel(), arrays["center"].ravel()
    return np.array([[focal[0], 0, center[0]], [0, focal[-1], center[1]], [0, 0, 1]], float)


def is_intrinsic(K: np.ndarray | None) -> bool:
    if K is None:
        return False
    return bool(K[0, 0] > 0 and K[1, 1] > 0 and np.allclose([K[1, 0], *K[2]], [0, 0, 0, 1], atol=1e-6))


def lens_of(geometry: Arguments, arrays: Arrays) -> AnyLens:
    coefficients = arrays["distortion"].ravel().tolist() if "distortion" in arrays else []
    if geometry.lens == "fisheye":
        return Fisheye(*coefficients)
    return Lens(*coefficients) if coefficients else PINHOLE


class Intrinsics(NamedTuple):
    """The arrays that hold a view's intrinsics, if it has any, and their geometry."""

    geometry: Arguments
    arrays: Arrays


def split_extrinsics(geometry: Arguments, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rotation and the translation in an `extrinsics` matrix, as views of it."""
    in_last_row = matrix.shape[0] == 4 and (matrix.shape[1] == 3 or matrix[3, :3].any())
    if not in_last_row:
        return matrix[:3, :3], matrix[:3, 3]
    if not geometry.on_row_vectors:
        raise UsageError(f"{geometry.extrinsics} has its translation in the last row. Declare row_vectors=True.")
    return matrix[:3, :3], matrix[3, :3]


class Camera(NamedTuple):
    """x right, y down, z forward, and `R X + t` from the world to the camera."""

    K: np.ndarray | None
    R: np.ndarray
    t: np.ndarray
    lens: AnyLens

    @classmethod
    def of(cls, geometry: Arguments, arrays: Arrays) -> "Camera":
        if "extrinsics" in arrays:
            R, t = split_extrinsics(geometry, arrays["extrinsics"])
        else:
            R = rotations.as_matrix(arrays["R"]) if "R" in arrays else _IDENTITY
            t = arrays["t"].reshape(3) if "t" in arrays else _ORIGIN
        R = R.astype(float)
        if geometry.on_row_vectors:
            R = R.T
        if geometry.direction == "camera_to_world":
            R, t = R.T, -R.T @ t
        signs = np.array(AXES[geometry.axes], float)
        return cls(intrinsics(arrays), signs[:, None] * R, signs * t, lens_of(geometry, arrays))

    @classmethod
    def at_origin(cls, geometry: Arguments, arrays: Arrays) -> "Camera":
        """The intrinsics and the lens alone."""
        return cls(intrinsics(arrays), _IDENTITY, _ORIGIN, lens_of(geometry, arrays))

    def from_world(self, points: np.ndarray) -> np.ndarray:
        return np.asarray(points @ self.R.T + self.t)

    def to_world(self, points: np.ndarray) -> np.ndarray:
        return np.asarray((points - self.t) @ self.R)

    def pixels(self, points: np.ndarray) -> np.ndarray:
        """The pixels of points in camera space, as OpenCV gives them. Those behind the camera are at infinity."""
        assert self.K is not None
        with np.errstate(all="ignore"):
            distorted = self.lens.distort(points[..., :2] / points[..., 2:])
            return np.where(points[..., 2:] <= 0, np.inf, distorted @ self.K[:2, :2].T + self.K[:2, 2])

    def seen_pixels(self, points: np.ndarray) -> np.ndarray:
        """Like `pixels`, but NaN for a point that is behind the camera or that the lens does not cover."""
        with np.errstate(all="ignore"):
            seen = (points[..., 2] > 0) & self.lens.covers(points[..., :2] / points[..., 2:])
        return np.where(seen[..., None], self.pixels(points), np.nan)

    def rays(self, pixels: np.ndarray) -> np.ndarray:
        """The points in camera space at z = 1 that these pixels show."""
        assert self.K is not None
        flat = self.lens.undistort((pixels - self.K[:2, 2]) @ np.linalg.inv(self.K[:2, :2]).T)
        return np.concatenate([flat, np.ones_like(flat[..., :1])], -1)


def has_pose(geometry: Arguments, arrays: Arrays) -> bool:
    """Whether a view has all of the extrinsics that are declared."""
    return all(role in arrays for role in POSE_ROLES if getattr(geometry, role))


def can_project(geometry: Arguments, arrays: Arrays) -> bool:
    """Whether a view has the camera that takes its 3D points to pixels."""
    return intrinsics(arrays) is not None and (geometry.points == "camera" or has_pose(geometry, arrays))


def to_camera_space(geometry: Arguments, points: np.ndarray, camera: Camera) -> np.ndarray:
    """From the frame of the 3D keypoints to OpenCV's camera space."""
    if geometry.points == "camera":
        return np.asarray(points * AXES[geometry.axes])
    return camera.from_world(points)


def in_camera(geometry: Arguments, arrays: Arrays, camera: Camera) -> np.ndarray:
    """The 3D keypoints in OpenCV's camera space, as (instances, joints, 3)."""
    return to_camera_space(geometry, keypoints(arrays, "keypoints3d")[0], camera)


def reprojected(geometry: Arguments, arrays: Arrays) -> np.ndarray | None:
    """The `Camera.pixels` of the 3D keypoints, as (instances, joints, 2), if the view has what that takes."""
    if "keypoints3d" not in arrays or not can_project(geometry, arrays):
        return None
    camera = Camera.of(geometry, arrays)
    return camera.pixels(in_camera(geometry, arrays, camera))


def projected(geometry: Arguments, arrays: Arrays) -> np.ndarray | None:
    """The `Camera.seen_pixels` of the 3D keypoints, with an axis for instances only if those have one."""
    if "keypoints3d" not in arrays or not can_project(geometry, arrays):
        return None
    camera = Camera.of(geometry, arrays)
    pixels = camera.seen_pixels(in_camera(geometry, arrays, camera))
    return pixels.reshape(*arrays["keypoints3d"].shape[:-1], 2)


def with_keypoints2d(geometry: Arguments, arrays: Arrays) -> Arrays:
    """A view's arrays for all that draws, measures or exports its 2D keypoints.

    Where it has none, they are the projected 3D ones. A third column that holds depth is left out, so any third
    column in the result is a visibility.
    """
    if "keypoints2d" in arrays:
        if geometry.third_column == "depth":
            return arrays | {"keypoints2d": arrays["keypoints2d"][..., :2]}
        return arrays
    pixels = projected(geometry, arrays)
    if pixels is None:
        return arrays
    if arrays["keypoints3d"].shape[-1] == 4:
        pixels[~(arrays["keypoints3d"][..., 3] > 0)] = np.nan
    return arrays | {"keypoints2d": pixels}
