"""OpenCV's two models of lens distortion, on points in the plane z = 1."""

import functools
import math
from typing import NamedTuple

import numpy as np

_NEWTON_STEPS = 30
_WIDEST_ANGLE = math.radians(89)


class Lens(NamedTuple):
    """The coefficients in OpenCV's order: radial (k), tangential (p), thin prism (s), and the sensor's tilt."""

    k1: float = 0
    k2: float = 0
    p1: float = 0
    p2: float = 0
    k3: float = 0
    k4: float = 0
    k5: float = 0
    k6: float = 0
    s1: float = 0
    s2: float = 0
    s3: float = 0
    s4: float = 0
    tilt_x: float = 0
    tilt_y: float = 0

    @property
    def distorts(self) -> bool:
        return any(self)

    @property
    def is_tilted(self) -> bool:
        return bool(self.tilt_x or self.tilt_y)

    def tilt_matrix(self) -> np.ndarray:
        """The homography onto the tilted sensor. Its last row is the sensor's normal."""
        cos_x, sin_x = math.cos(self.tilt_x), math.sin(self.tilt_x)
        cos_y, sin_y = math.cos(self.tilt_y), math.sin(self.tilt_y)
        return np.array([[cos_x, 0, 0], [-sin_x * sin_y, cos_y, 0], [sin_y, -cos_y * sin_x, cos_y * cos_x]])

    def radial_factor(self, r2: np.ndarray) -> np.ndarray:
        numerator = 1 + r2 * (self.k1 + r2 * (self.k2 + r2 * self.k3))
        return np.asarray(numerator / (1 + r2 * (self.k4 + r2 * (self.k5 + r2 * self.k6))))

    def distort(self, points: np.ndarray) -> np.ndarray:
        if not self.distorts:
            return points
        r2 = (points**2).sum(-1, keepdims=True)
        tangential = np.array([self.p2, self.p1])
        distorted = points * (self.radial_factor(r2) + 2 * (points @ tangential)[..., None])
        distorted += r2 * (tangential + (self.s1, self.s3) + r2 * (self.s2, self.s4))
        return through(self.tilt_matrix(), distorted) if self.is_tilted else distorted

    def undistort(self, points: np.ndarray) -> np.ndarray:
        """The inverse of `distort`, or NaN for a point that no ray within `reach` leads to.

        A table of the radial part gives the start, and Newton's method the rest. The usual fixed-point iteration
        diverges for strong lenses.
        """
        if not self.distorts:
            return points
        radii, distorted_radii = _radial_table(self)
        with np.errstate(all="ignore"):
            lengths = np.maximum(np.linalg.norm(points, axis=-1, keepdims=True), 1e-12)
            guess = points * np.interp(lengths, distorted_radii, radii) / lengths
            for _ in range(_NEWTON_STEPS):
                distorted = self.distort(guess)
                error = points - distorted
                if not (np.abs(error) > 1e-13).any():
                    break
                guess = guess + self._newton_step(guess, distorted, error)
            converged = (np.abs(points - self.distort(guess)) < 1e-9).all(-1)
            return np.where((converged & self.covers(guess))[..., None], guess, np.nan)

    def _newton_step(self, guess: np.ndarray, distorted: np.ndarray, error: np.ndarray) -> np.ndarray:
        step = 1e-7
        by_x = (self.distort(guess + np.array([step, 0])) - distorted) / step
        by_y = (self.distort(guess + np.array([0, step])) - distorted) / step
        determinant = _cross(by_x, by_y)
        return np.stack([_cross(error, by_y) / determinant, _cross(by_x, error) / determinant], -1)

    def covers(self, points: np.ndarray) -> np.ndarray:
        """False past the radius at which the polynomial turns back, and so would fold points into the image."""
        reach = _radial_table(self)[0][-1] if self.distorts else math.inf
        return np.asarray((points**2).sum(-1) <= reach**2)

    def turned(self, turn: np.ndarray) -> "Lens":
        """The same lens for a camera that `turn` rotates about z, and perhaps mirrors."""
        (a, b, _), (c, d, _), _ = turn.tolist()
        tilt_x = tilt_y = 0.0
        if self.is_tilted:
            x, y, z = (turn @ self.tilt_matrix()[2]).tolist()
            tilt_x, tilt_y = math.atan2(-y, z), math.asin(x)
        return self._replace(
            p2=a * self.p2 + b * self.p1,
            p1=c * self.p2 + d * self.p1,
            s1=a * self.s1 + b * self.s3,
            s3=c * self.s1 + d * self.s3,
            s2=a * self.s2 + b * self.s4,
            s4=c * self.s2 + d * self.s4,
            tilt_x=tilt_x,
            tilt_y=tilt_y,
        )


class Fisheye(NamedTuple):
    """The model of `cv2.fisheye`: the radius is a polynomial in the angle between a ray and the axis."""

    k1: float = 0
    k2: float = 0
    k3: float = 0
    k4: float = 0

    @property
    def distorts(self) -> bool:
        return True

    def radius(self, angles: np.ndarray) -> np.ndarray:
        squares = angles**2
        return np.asarray(angles * np.polyval([self.k4, self.k3, self.k2, self.k1, 1], squares))

    def distort(self, points: np.ndarray) -> np.ndarray:
        lengths = np.maximum(np.linalg.norm(points, axis=-1, keepdims=True), 1e-12)
        return np.asarray(points * self.radius(np.arctan(lengths)) / lengths)

    def undistort(self, points: np.ndarray) -> np.ndarray:
        """Return the inverse of `distort`, or NaN for a point that no ray in front of the camera leads to."""
        known_angles, radii = _angle_table(self)
        lengths = np.maximum(np.linalg.norm(points, axis=-1, keepdims=True), 1e-12)
        angles = np.interp(lengths, radii, known_angles, right=np.nan)
        for _ in range(4):  # Newton's method, from a start that is nearly right.
            slopes = np.polyval([9 * self.k4, 7 * self.k3, 5 * self.k2, 3 * self.k1, 1], angles**2)
            angles = angles - (self.radius(angles) - lengths) / slopes
        return np.asarray(points * np.tan(angles) / lengths)

    def covers(self, points: np.ndarray) -> np.ndarray:
        return np.asarray(np.arctan(np.linalg.norm(points, axis=-1)) <= _angle_table(self)[0][-1])


AnyLens = Lens | Fisheye
PINHOLE = Lens()


def through(homography: np.ndarray, points: np.ndarray) -> np.ndarray:
    """2D points moved by a 3x3 matrix."""
    moved = points @ homography[:, :2].T + homography[:, 2]
    return np.asarray(moved[..., :2] / moved[..., 2:])


def _cross(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.asarray(first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0])


@functools.lru_cache(maxsize=256)
def _radial_table(lens: Lens) -> tuple[np.ndarray, np.ndarray]:
    """Radii and their distorted radii, for as long as those grow."""
    radii = np.tan(np.linspace(0, _WIDEST_ANGLE, 2048))
    with np.errstate(all="ignore"):
        distorted = radii * lens.radial_factor(radii**2)
        turning_points = np.flatnonzero(~(np.diff(distorted) > 0))
    end = turning_points[0] + 1 if len(turning_points) else len(radii)
    return radii[:end], distorted[:end]


@functools.lru_cache(maxsize=256)
def _angle_table(lens: Fisheye) -> tuple[np.ndarray, np.ndarray]:
    """Angles and their radii, for as long as those grow."""
    angles = np.linspace(0, math.radians(89.99), 2048)
    radii = lens.radius(angles)
    turning_points = np.flatnonzero(~(np.diff(radii) > 0))
    end = max(turning_points[0], 1) if len(turning_points) else len(radii)
    return angles[:end], radii[:end]
