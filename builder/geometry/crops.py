"""Cropping a view: one matrix moves its pictures, its keypoints and its camera."""

import functools
import math
import numbers
import struct
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ..errors import MissingError, UsageError, one_of
from . import arrays as views
from . import cameras
from .arrays import PICTURES, Arrays
from .declaration import AXES, Geometry

Box = tuple[float, float, float, float]  # Left, top, right, bottom.
_WARPED_AS_THEY_ARE = frozenset(map(np.dtype, ("u1", "u2", "i2", "f4", "f8")))
_MIRROR = np.diag([-1.0, 1, 1])
# A loader sets this, so that pictures are warped straight into its batch. It gets a role, a shape and a dtype.
CANVAS: ContextVar[Callable[..., np.ndarray | None] | None] = ContextVar("canvas", default=None)


@functools.cache
def opencv() -> Any:
    try:
        import cv2
    except ImportError:
        raise MissingError("crop needs OpenCV: install pose-shards with the extra `crop`.") from None
    # Workers are the parallelism here. A pool of threads that has run also hangs the children of a fork.
    cv2.setNumThreads(0)
    return cv2


@dataclass(frozen=True)
class Cropper:
    """The arguments of `ShardReader.crop`."""

    height: int
    width: int
    box: str
    padding: float
    rotate: float
    scale: tuple[float, float]
    flip: float
    seed: int

    @classmethod
    def of(cls, size: Any, box: str, padding: Any, rotate: Any, scale: Any, flip: Any, seed: Any) -> "Cropper":
        one_of("box", box, ("image", "keypoints", "bbox"))
        padding = (1.0 if box == "image" else 1.25) if padding is None else padding
        sides, scales = (tuple(each) if np.ndim(each) else (each, each) for each in (size, scale))

        def need(name: str, value: Any, items: Sequence[Any], kind: type, low: float, high: float, what: str) -> None:
            if not all(isinstance(item, kind) and low <= item <= high for item in items):  # type: ignore[operator]
                raise UsageError(f"{name} is {value!r}, but must be {what}.")

        paired = [sides if len(sides) == 2 else [None], scales if len(scales) == 2 else [None]]
        need("size", size, paired[0], numbers.Integral, 1, 32766, "a number of pixels, or (height, width)")
        need("scale", scale, paired[1], numbers.Real, 1e-6, 1e6, "above 0, or a range such as (0.8, 1.2)")
        need("padding", padding, [padding], numbers.Real, 1e-6, 1e6, "a factor above 0, such as 1.25")
        need("rotate", rotate, [rotate], numbers.Real, 0, 360, "the largest angle in degrees, such as 30")
        need("flip", flip, [flip], numbers.Real, 0, 1, "a probability from 0 to 1")
        need("seed", seed, [seed], numbers.Integral, -math.inf, math.inf, "a whole number")
        low, high = sorted(map(float, scales))
        return cls(
            int(sides[0]), int(sides[1]), box, float(padding), float(rotate), (low, high), float(flip), int(seed)
        )

    def check(self, geometry: Geometry) -> None:
        """Refuse what could not be done exactly."""
        if self.flip and geometry.flip_pairs is None and (geometry.keypoints2d or geometry.keypoints3d):
            raise UsageError(
                "A flip must swap left and right joints, and the geometry has no flip_pairs. Declare them, or "
                "flip_pairs=[] if no joint has a twin."
            )
        in_world = geometry.t or (geometry.K and geometry.keypoints3d and geometry.points == "world")
        if self.rotate and in_world and not (geometry.R or geometry.extrinsics):
            raise UsageError("A rotation turns the camera, and the geometry has no R. Declare it, or points='camera'.")

    def _draws(self, epoch: int, key: str) -> tuple[int, ...]:
        return struct.unpack("<4I", xxhash.xxh3_128_digest(f"{self.seed} {epoch} {key}".encode(errors="replace")))

    def warp(self, box: Box, center: float, epoch: int, key: str, mirror_key: str) -> "Warp":
        """Rows with one `mirror_key` mirror together."""
        turn, zoom, *_ = self._draws(epoch, key)
        mirrored = self.flip > 0 and self._draws(epoch, mirror_key)[2] < self.flip * 2**32
        angle = math.radians(self.rotate) * (turn / 2**31 - 1)
        (left, top, right, bottom), (low, high) = box, self.scale
        span = max((right - left) / self.width, (bottom - top) / self.height)
        factor = 1 / (span * self.padding * (low + (high - low) * zoom / 2**32))
        cos, sin, sign = factor * math.cos(angle), factor * math.sin(angle), -1 if mirrored else 1
        a, b, c, d, x, y = sign * cos, -sin, sign * sin, cos, (left + right) / 2, (top + bottom) / 2
        e, f = (self.width - 1) / 2 + center - a * x - b * y, (self.height - 1) / 2 + center - c * x - d * y
        return Warp((a, b, e, c, d, f), mirrored, center, self.width, self.height)

    def box_of(self, geometry: Geometry, arrays: Arrays) -> Box | None:
        """Around the keypoints or boxes of all instances. None if they mark no area."""
        if self.box == "bbox":
            boxes = views.corners(geometry, arrays)
            points = boxes[(boxes[:, 2:] > boxes[:, :2]).all(1)].reshape(-1, 2)
        elif self.box == "keypoints" and "keypoints2d" in arrays:
            points = arrays["keypoints2d"]
            if points.ndim > 2 or points.shape[-1] > 2 or "visible" in arrays:
                points = points[views.flagged(points, 2, arrays.get("visible"))]
        else:
            return None
        x, y, *_ = points.T.tolist()
        if -1 in x or not math.isfinite(sum(x) + sum(y)):
            x, y, *_ = points[np.isfinite(points[:, :2]).all(1) & (points[:, :2] != -1).any(1)].T.tolist()
        if not x:
            return None
        left, top, right, bottom = min(x), min(y), max(x), max(y)
        return (left, top, right, bottom) if 0 < right - left + bottom - top < math.inf else None


class Warp(NamedTuple):
    """From source pixels to those of a crop, both with their centres at `center`."""

    affine: tuple[float, ...]
    mirrored: bool
    center: float
    width: int
    height: int

    def matrix(self) -> np.ndarray:
        return np.array((*self.affine, 0.0, 0.0, 1.0)).reshape(3, 3)

    def camera(self, K: np.ndarray | None) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """K' and the upper left of G, where A K = K' G. G turns, and perhaps mirrors, OpenCV's camera space."""
        a, b, e, c, d, f = self.affine
        k, skew, x, low, m, y, *last = (1, 0, 0, 0, 1, 0, 0, 0, 1) if K is None else K.ravel().tolist()
        sign, w = -1 if self.mirrored else 1, last[2]
        p, q, r, s = sign * (a * k + b * low), a * skew + b * m, sign * (c * k + d * low), c * skew + d * m
        length = math.copysign(math.hypot(r, s), m) or math.nan
        cos, sin = s / length, r / length
        new = p * cos - q * sin, p * sin + q * cos, a * x + b * y + e * w, 0, length, c * x + d * y + f * w, *last
        return new, (sign * cos, -sin, sign * sin, cos)

    def apply(self, geometry: Geometry, arrays: Arrays, K: np.ndarray | None) -> Arrays:
        """The values that change, in their own shapes and conventions. Floats keep their dtypes."""
        moved = self._points(geometry, arrays)
        if K is not None or geometry.keypoints3d or geometry.R or geometry.t or geometry.extrinsics:
            moved |= self._scene(geometry, arrays, K)
        for role, new in moved.items():
            if new.shape != (old := arrays[role]).shape or new.dtype is not old.dtype:
                moved[role] = new.reshape(old.shape).astype(old.dtype if old.dtype.kind == "f" else new.dtype)
        (a, b, e, c, d, f), half = self.affine, self.center
        by_index = np.array((a, b, e + (a + b - 1) * half, c, d, f + (c + d - 1) * half)).reshape(2, 3)
        for role, array in arrays.items():
            if role not in moved and role.startswith(PICTURES):
                moved[role] = _picture(array, by_index, (self.width, self.height), role == "image", role)
        return moved

    def _points(self, geometry: Geometry, arrays: Arrays) -> Arrays:
        a, b, e, c, d, f = self.affine
        moved, visible = {}, arrays.get("visible")
        if (old := arrays.get("keypoints2d")) is not None:
            affine = np.array((a, c, b, d, e, f)).reshape(3, 2)
            place = old[..., :2].dot(affine[:2]) + affine[2]
            moved["keypoints2d"] = new = place if old.shape[-1] == 2 else np.concatenate((place, old[..., 2:]), -1)
            if new.shape[-1] > 2 or visible is not None:
                place = place + (0.5 - self.center)
                outside = ((place < 0) | (place > (self.width, self.height))).any(-1)
                new[outside, 2:] = 0
                if visible is not None:
                    moved["visible"] = visible.reshape(outside.shape) * ~outside
            _keep_unlabelled(new, old, 2, visible)
        elif visible is not None:
            joints = arrays.get("keypoints3d")
            moved["visible"] = visible if joints is None else visible.reshape(joints.shape[:-1])
        for role, new in moved.items() if self.mirrored and geometry.flip_pairs else ():
            moved[role] = _swapped(new, geometry, -1 if role == "visible" else -2)
        if "bbox" in arrays:
            boxes = arrays["bbox"].astype(float).reshape(-1, arrays["bbox"].shape[-1])
            for box, (left, top, right, bottom) in zip(boxes, views.corners(geometry, arrays).tolist(), strict=True):
                x, y, w, h = (left + right) / 2, (top + bottom) / 2, right - left, bottom - top
                w, h = abs(a) * w + abs(b) * h, abs(c) * w + abs(d) * h
                x, y = a * x + b * y + e - w / 2, c * x + d * y + f - h / 2
                if left or top or right or bottom:
                    box[:4] = (x, y, w, h) if geometry.bbox_format == "xywh" else (x, y, x + w, y + h)
            moved["bbox"] = boxes
        return moved

    def _scene(self, geometry: Geometry, arrays: Arrays, K: np.ndarray | None) -> Arrays:
        """A mirror also mirrors the world in x, or R would be no rotation."""
        new_K, (a, b, c, d) = self.camera(arrays.get("K", K))
        moved: Arrays = {"K": np.array(new_K, float).reshape(3, 3)} if "K" in arrays else {}
        if "distortion" in arrays:
            moved["distortion"] = new = arrays["distortion"].astype(float).ravel()
            new[3], new[2] = a * new[3] + b * new[2], c * new[3] + d * new[2]
        across = AXES[geometry.axes][0] * AXES[geometry.axes][1]
        turn = np.array((a, across * b, 0.0, across * c, d, 0.0, 0.0, 0.0, 1.0)).reshape(3, 3)
        inward = geometry.direction == "world_to_camera"

        def rotation(R: np.ndarray) -> np.ndarray:
            transposed = inward == geometry.on_row_vectors
            new = turn.dot(R.T if transposed else R)
            new = new.dot(_MIRROR) if self.mirrored else new
            return np.ascontiguousarray(new.T) if transposed else new

        def translation(t: np.ndarray) -> np.ndarray:
            return np.asarray(turn.dot(t) if inward else _MIRROR.dot(t) if self.mirrored else t * 1.0)

        if "R" in arrays:
            moved["R"] = rotation(arrays["R"].reshape(3, 3))
        if "t" in arrays:
            moved["t"] = translation(arrays["t"].ravel())
        if "extrinsics" in arrays:
            moved["extrinsics"] = arrays["extrinsics"].astype(float)
            R, t = cameras.parts(geometry, moved["extrinsics"])
            R[:], t[:] = rotation(R), translation(t)
        if (old := arrays.get("keypoints3d")) is not None:
            new = old if old.dtype.kind == "f" else old.astype(float)
            if geometry.points == "camera" or self.mirrored:
                new = old.astype(float)
                new[..., :3] = new[..., :3].dot(turn.T if geometry.points == "camera" else _MIRROR)
                _keep_unlabelled(new, old, 3, None)
            moved["keypoints3d"] = _swapped(new, geometry, -2) if self.mirrored else new
        return moved


def _keep_unlabelled(new: np.ndarray, old: np.ndarray, dimensions: int, visible: np.ndarray | None) -> None:
    if not {0, -1}.isdisjoint(old[..., 0].ravel().tolist()):
        absent = ~views.labelled(old, dimensions, visible)
        new[absent] = old[absent]


def _swapped(values: np.ndarray, geometry: Geometry, axis: int) -> np.ndarray:
    return values.take(flip_order(geometry.flip_pairs or (), values.shape[axis]), axis) if values.size else values


@functools.lru_cache(maxsize=64)
def flip_order(pairs: tuple[tuple[int, int], ...], joints: int) -> np.ndarray:
    order = np.arange(joints)
    for left, right in pairs:
        order[left], order[right] = right, left
    return order


def _picture(array: np.ndarray, matrix: np.ndarray, size: tuple[int, int], smooth: bool, role: str = "") -> np.ndarray:
    """What is outside the source is 0."""
    cv2 = opencv()
    if array.dtype in _WARPED_AS_THEY_ARE and (array.ndim == 2 or array.shape[2] in (3, 4)):
        out = canvas(role, (*size[::-1], *array.shape[2:]), array.dtype) if role and (canvas := CANVAS.get()) else None
        return cv2.warpAffine(array, matrix, size, out, flags=cv2.INTER_LINEAR if smooth else cv2.INTER_NEAREST)
    if smooth and array.dtype.kind != "b":
        bands = np.moveaxis(np.atleast_3d(array), 2, 0)
        new = np.stack([_picture(band.astype(float), matrix, size, True) for band in bands], 2)
        return (
            (new if array.dtype.kind == "f" else new.round()).astype(array.dtype).reshape(size[::-1] + array.shape[2:])
        )
    # OpenCV lacks this dtype or this number of channels, so it warps the numbers of the pixels.
    count = array.shape[0] * array.shape[1]
    numbered = np.arange(1, count + 1, dtype=np.uint32).view(np.uint8).reshape(*array.shape[:2], 4)
    places = _picture(numbered, matrix, size, False).view(np.uint32)[..., 0]
    new = array.reshape(count, *array.shape[2:])[places.astype(np.intp) - 1]
    new[places == 0] = 0
    return np.asarray(new)
