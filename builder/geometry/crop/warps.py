"""How one crop moves pixels, and the camera that sees the result."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...errors import UsageError
from .. import rotations
from ..cameras import Camera
from ..lenses import PINHOLE, AnyLens, Fisheye, Lens, through
from . import regions
from .regions import Box, Footprint, Region, Strip, opencv

# A homography can be scaled freely. The length of its last row tells `uncrop` whether a lens belongs to it.
WITHOUT_LENS, WITH_LENS = 1.0, 2.0
Canvas = Callable[..., np.ndarray | None]  # From a key, a shape and a dtype to the array that a crop should fill.
NO_RAY = (
    "the lens's model has no ray for the centre of the box, so no perspective crop can look there. Crop without "
    "perspective=True, leave such rows out with where(), or calibrate with more coefficients"
)
_PERSPECTIVE_SLACK = 0.3  # About how much further than an affine crop a perspective one reaches.


class Framing(NamedTuple):
    """What was drawn for one crop."""

    width: int
    height: int
    pixel_center: float
    box: Box
    enlargement: tuple[float, float]  # The padding, and the drawn scale.
    angle: float  # In radians.
    mirrored: bool
    level: int  # The pyramid level from which images are sampled. Each level halves their sides.
    reach: Box | None  # Around what the row's affine crops show in any epoch, or None if that may be anything.


class Warp(ABC):
    """From source pixels to those of a crop, both with their centres at `framing.pixel_center`."""

    framing: Framing
    canvas: Canvas | None = None  # A loader gives one, so that images are warped straight into its batch.
    _last_footprint: tuple[tuple[int, int, int], Footprint] | None = None

    def footprint(self, level: int, height: int, width: int) -> Footprint:
        """Return what `sample` reads of a pyramid level of this size."""
        # The image, the masks and the depth of a view mostly ask for the same.
        if self._last_footprint is None or self._last_footprint[0] != (level, height, width):
            self._last_footprint = (level, height, width), self._new_footprint(level, height, width)
        return self._last_footprint[1]

    @abstractmethod
    def matrix(self) -> np.ndarray:
        """What a row gets as `crop`."""

    @abstractmethod
    def pixels(self, points: np.ndarray) -> np.ndarray:
        """Where points of the source are in the crop."""

    @abstractmethod
    def source_pixels(self, points: np.ndarray) -> np.ndarray:
        """Where points of the crop are in the source."""

    @abstractmethod
    def box(self, box: Box) -> Box:
        """The upright box in the crop around a box of the source."""

    @abstractmethod
    def camera(self, source: Camera) -> tuple[np.ndarray, np.ndarray, AnyLens]:
        """The new K, the matrix that turns and perhaps mirrors OpenCV's camera space, and the new lens."""

    @abstractmethod
    def _new_footprint(self, level: int, height: int, width: int) -> Footprint: ...

    def _with_reach(self, box: Box, strips: list[Strip], slack: float, level: int, size: tuple[int, int]) -> Footprint:
        """`box` is around what this crop shows. `slack` enlarges the reach, for crops that are not plain turns."""
        center, reach = self.framing.pixel_center, self.framing.reach
        region = Region.around(box, center, level, *size)
        if reach is None:
            return Footprint(level, region, strips, Region(0, 0, size[1], size[0]))
        left, top, right, bottom = reach
        x, y = slack * (right - left) / 2, slack * (bottom - top) / 2
        reach = min(left - x, box[0]), min(top - y, box[1]), max(right + x, box[2]), max(bottom + y, box[3])
        return Footprint(level, region, strips, Region.around(reach, center, level, *size))

    @abstractmethod
    def sample(self, image: np.ndarray, level: int, smooth: bool, out: np.ndarray | None = None) -> np.ndarray:
        """Return the crop of an image at this pyramid level. OpenCV must support its dtype and channels."""


def _interpolation(smooth: bool) -> int:
    return int(opencv().INTER_LINEAR if smooth else opencv().INTER_NEAREST)


class AffineWarp(Warp):
    """The image is shifted, scaled, turned and mirrored.

    `aspect` is the camera's fx / fy. The turn is made in square pixels, so the new K gains no skew.
    """

    def __init__(self, framing: Framing, aspect: float = 1.0) -> None:
        self.framing = framing
        self._skew = max(aspect, 1 / aspect) - 1
        width, height, center, (left, top, right, bottom), enlargement, angle, mirrored = framing[:7]
        zoom = 1 / (max((right - left) / width, (bottom - top) / height) * enlargement[0] * enlargement[1])
        cos, sin = zoom * math.cos(angle), zoom * math.sin(angle)
        sign = -1 if mirrored else 1
        a, b, c, d = sign * cos, -sin * aspect, sign * sin / aspect, cos
        x, y = (left + right) / 2, (top + bottom) / 2
        e = (width - 1) / 2 + center - a * x - b * y
        f = (height - 1) / 2 + center - c * x - d * y
        # The point (x, y) goes to (a x + b y + e, c x + d y + f).
        self.affine = a, b, e, c, d, f

    def matrix(self) -> np.ndarray:
        return np.array((*self.affine, 0.0, 0.0, 1.0)).reshape(3, 3)

    def pixels(self, points: np.ndarray) -> np.ndarray:
        a, b, e, c, d, f = self.affine
        transposed = np.array((a, c, b, d, e, f)).reshape(3, 2)
        moved: np.ndarray = points.dot(transposed[:2])
        moved += transposed[2]
        return moved

    def source_pixels(self, points: np.ndarray) -> np.ndarray:
        return through(np.linalg.inv(self.matrix()), points)

    def box(self, box: Box) -> Box:
        a, b, e, c, d, f = self.affine
        left, top, right, bottom = box
        x, y, width, height = (left + right) / 2, (top + bottom) / 2, right - left, bottom - top
        width, height = abs(a) * width + abs(b) * height, abs(c) * width + abs(d) * height
        left, top = a * x + b * y + e - width / 2, c * x + d * y + f - height / 2
        return left, top, left + width, top + height

    def camera(self, source: Camera) -> tuple[np.ndarray, np.ndarray, AnyLens]:
        """With A the crop's matrix, this splits A K into a new K, which is upper triangular, and a turn."""
        a, b, e, c, d, f = self.affine
        K = (1, 0, 0, 0, 1, 0, 0, 0, 1) if source.K is None else source.K.ravel().tolist()
        fx, skew, cx, below, fy, cy, *last_row = K
        sign = -1 if self.framing.mirrored else 1
        p, q = sign * (a * fx + b * below), a * skew + b * fy
        r, s = sign * (c * fx + d * below), c * skew + d * fy
        new_fy = math.copysign(math.hypot(r, s), fy) or math.nan
        cos, sin = s / new_fy, r / new_fy
        first_row = p * cos - q * sin, p * sin + q * cos, a * cx + b * cy + e * last_row[2]
        second_row = 0.0, new_fy, c * cx + d * cy + f * last_row[2]
        turn_rows = sign * cos, -sin, 0.0, sign * sin, cos, 0.0, 0.0, 0.0, 1.0
        new_K, turn = np.array((*first_row, *second_row, *last_row, *turn_rows)).reshape(2, 3, 3)
        if source.lens is PINHOLE or isinstance(source.lens, Fisheye):  # These look the same at every angle.
            return new_K, turn, source.lens
        if source.lens.is_tilted and source.K is not None:
            new_K, turn = self._tilted_camera(source.K, source.lens, turn)
        return new_K, turn, source.lens.turned(turn)

    def _tilted_camera(self, K: np.ndarray, lens: Lens, turn: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A tilted sensor adds a small turn of its own, which depends on the whole turn, so this iterates."""
        to_crop = self.matrix() @ K @ lens.tilt_matrix()
        for _ in range(50):
            new_K = to_crop @ np.linalg.inv(lens.turned(turn).tilt_matrix() @ turn)
            angle = math.atan2(new_K[1, 0], new_K[1, 1])
            if not abs(angle) > 1e-15:
                break
            turn = rotations.as_matrix(np.array([0, 0, angle])) @ turn
        new_K[1, 0], new_K[2] = 0, (0, 0, 1)
        return new_K, turn

    def _new_footprint(self, level: int, height: int, width: int) -> Footprint:
        a, b, _, c, d, _ = self.affine
        crop_width, crop_height, center, (left, top, right, bottom) = self.framing[:4]
        x, y = (left + right) / 2, (top + bottom) / 2
        determinant = 2 * abs(a * d - b * c)
        half_width = (abs(d) * crop_width + abs(b) * crop_height) / determinant
        half_height = (abs(c) * crop_width + abs(a) * crop_height) / determinant
        # Each pair of the crop's opposite edges bounds a strip. One that is nearly level adds nothing to the box.
        strips = []
        for by_x, by_y, side in ((a, b, crop_width), (c, d, crop_height)):
            if abs(by_x) > 0.01 * abs(by_y):
                strips.append(regions.strip(x, y, -by_y / by_x, side / 2 / abs(by_x), center, level))
        box = x - half_width, y - half_height, x + half_width, y + half_height
        return self._with_reach(box, strips, self._skew, level, (height, width))

    def sample(self, image: np.ndarray, level: int, smooth: bool, out: np.ndarray | None = None) -> np.ndarray:
        a, b, e, c, d, f = self.affine
        width, height, center = self.framing[:3]
        # OpenCV has pixel centres at whole numbers.
        e, f = e + (a + b - 1) * center, f + (c + d - 1) * center
        if level:
            # Pixel x of this level has its centre at step * x + offset in the source.
            step = 1 << level
            offset = (step - 1) / 2
            e, f = e + (a + b) * offset, f + (c + d) * offset
            a, b, c, d = a * step, b * step, c * step, d * step
        matrix = np.array((a, b, e, c, d, f)).reshape(2, 3)
        crop: np.ndarray = opencv().warpAffine(image, matrix, (width, height), out, _interpolation(smooth))
        return crop


class PerspectiveWarp(Warp):
    """The view of a pinhole camera that stands where the source's does, and looks at the centre of the box."""

    def __init__(self, framing: Framing, source: Camera) -> None:
        self.framing, self.source = framing, source
        left, top, right, bottom = framing.box
        ray = source.rays(np.array([(left + right) / 2, (top + bottom) / 2]))
        if not np.isfinite(ray).all():
            raise UsageError(f"{NO_RAY}.")
        facing = rotations.onto_z(ray)
        outline = _in_front(source.rays(_outline(framing.box, 3)) @ facing.T)
        half_width, half_height = np.abs(outline[np.isfinite(outline).all(1)]).max(0, initial=1e-9)
        span = 2 * max(half_width / framing.width, half_height / framing.height)
        focal = 1 / (span * math.prod(framing.enlargement))
        x, y = np.array([framing.width - 1, framing.height - 1]) / 2 + framing.pixel_center
        self.K = np.array([[focal, 0, x], [0, focal, y], [0, 0, 1]])
        mirror = np.diag([-1.0 if framing.mirrored else 1.0, 1.0, 1.0])
        self.turn = rotations.as_matrix(np.array([0, 0, framing.angle])) @ mirror @ facing
        self._to_rays = self.turn.T @ np.linalg.inv(self.K)
        self._map: np.ndarray | None = None

    def matrix(self) -> np.ndarray:
        """The homography from the source's pixels, after the lens is undone."""
        assert self.source.K is not None
        homography = self.K @ self.turn @ np.linalg.inv(self.source.K)
        length = WITH_LENS if self.source.lens.distorts else WITHOUT_LENS
        return np.asarray(homography * (length / np.linalg.norm(homography[2])))

    def lens_values(self) -> np.ndarray:
        """What a row gets as `crop_lens`: the source's K, and then its 14 coefficients, or the 4 of a fisheye."""
        assert self.source.K is not None
        return np.array([*self.source.K.ravel().tolist(), *self.source.lens], float)

    def pixels(self, points: np.ndarray) -> np.ndarray:
        return _in_front(self.source.rays(points) @ (self.K @ self.turn).T)

    def source_rays(self, points: np.ndarray) -> np.ndarray:
        """In the source's camera space, the points that these pixels of the crop show at z = 1 in the crop's."""
        return np.asarray(points @ self._to_rays[:, :2].T + self._to_rays[:, 2])

    def source_pixels(self, points: np.ndarray) -> np.ndarray:
        return self.source.seen_pixels(self.source_rays(points))

    def source_z(self) -> np.ndarray:
        """For each pixel of the crop, the z of its point in the source's camera, over that in the crop's."""
        by_x, by_y, constant = self._to_rays[2]
        x = np.arange(self.framing.width) + self.framing.pixel_center
        y = np.arange(self.framing.height) + self.framing.pixel_center
        return np.asarray(by_x * x + (by_y * y + constant)[:, None])

    def box(self, box: Box) -> Box:
        outline = self.pixels(_outline(box, 9))
        outline = outline[np.isfinite(outline).all(1)]
        if not len(outline):
            return 0.0, 0.0, 0.0, 0.0
        (left, top), (right, bottom) = outline.min(0).tolist(), outline.max(0).tolist()
        return left, top, right, bottom

    def camera(self, source: Camera) -> tuple[np.ndarray, np.ndarray, AnyLens]:
        return self.K.copy(), self.turn, PINHOLE

    def _source_map(self) -> np.ndarray:
        """For each pixel of the crop, its place in the source, with pixel centres at whole numbers."""
        if self._map is not None:
            return self._map
        assert self.source.K is not None
        cv2 = opencv()
        width, height, center = self.framing[:3]
        corners = _outline((center, center, width - 1 + center, height - 1 + center), 2)
        if isinstance(self.source.lens, Lens) and np.isfinite(self.source_pixels(corners)).all():
            # The source sees all of the crop, so OpenCV's faster map is right. It ignores a skew, so K comes after.
            to_index = np.array([[0, 0, center], [0, 0, center], [0, 0, 0]])
            flat, _ = cv2.initUndistortRectifyMap(
                np.eye(3),
                np.array(self.source.lens, float),
                self.turn,
                self.K - to_index,
                (width, height),
                cv2.CV_32FC2,
            )
            places = cv2.transform(flat, (self.source.K - to_index)[:2])
        else:
            y, x = np.mgrid[:height, :width] + center
            places = self.source_pixels(np.stack([x, y], -1)) - center
            places = np.nan_to_num(places, nan=-1e6).clip(-1e6, 1e6).astype(np.float32)
        self._map = places
        return np.asarray(places)

    def _new_footprint(self, level: int, height: int, width: int) -> Footprint:
        places, center = self._source_map(), self.framing.pixel_center
        x, y = places[..., 0], places[..., 1]
        box = float(x.min()) + center, float(y.min()) + center, float(x.max()) + center, float(y.max()) + center
        return self._with_reach(box, [], _PERSPECTIVE_SLACK, level, (height, width))

    def sample(self, image: np.ndarray, level: int, smooth: bool, out: np.ndarray | None = None) -> np.ndarray:
        step = 1 << level
        places = (self._source_map() - (step - 1) / 2) / step if level else self._source_map()
        crop: np.ndarray = opencv().remap(image, places, None, _interpolation(smooth), out)
        return crop


def _in_front(points: np.ndarray) -> np.ndarray:
    """x / z and y / z, or NaN where z is not positive."""
    return np.asarray(points[..., :2] / np.where(points[..., 2:] > 0, points[..., 2:], np.nan))


def _outline(box: Box, points_a_side: int) -> np.ndarray:
    left, top, right, bottom = box
    x, y = np.meshgrid(np.linspace(left, right, points_a_side), np.linspace(top, bottom, points_a_side))
    on_edge = np.ones(x.shape, bool)
    on_edge[1:-1, 1:-1] = False
    return np.stack([x[on_edge], y[on_edge]], -1)


def uncrop(points: Any, crop: Any, lens: Any = None) -> Any:
    """Move points, such as a model's predictions, from the pixels of a crop to those of its source.

    The joints of a mirrored crop keep their swapped order.

    Args:
        points: An array or a torch tensor of the shape (..., 2). More columns, such as a confidence, are kept.
        crop: The `crop` of a row, (3, 3), or of a batch, (..., 3, 3). Its first axes are the first axes of `points`.
        lens: The `crop_lens` of the same rows, which they have if a perspective crop undid a distortion.

    Returns:
        The points in the same shape. Floats keep their dtype, and a tensor stays on its device, without a gradient.

    Raises:
        UsageError: The shapes do not go together, or `lens` is needed and not given.
    """
    given, matrices = _as_array(points), _as_array(crop).astype(float)
    batch_shape = matrices.shape[:-2]
    if matrices.shape[-2:] != (3, 3):
        raise UsageError(f"crop has the shape {matrices.shape}, but must be the (3, 3) matrix of a row, or a batch's.")
    if given.ndim <= len(batch_shape) or given.shape[: len(batch_shape)] != batch_shape or given.shape[-1] < 2:
        wanted = ", ".join([*map(str, batch_shape), "...", "2"])
        raise UsageError(f"points has the shape {given.shape}, and with this crop it needs ({wanted}).")
    lenses = None if lens is None else _as_array(lens)
    if lenses is not None and lenses.shape not in [(*batch_shape, 9 + len(each)) for each in (PINHOLE, Fisheye())]:
        raise UsageError(f"lens has the shape {lenses.shape}, but must be the crop_lens of the same rows.")
    if lenses is None and np.isclose(np.linalg.norm(matrices[..., 2, :], axis=-1), WITH_LENS).any():
        raise UsageError(
            "This crop undid a lens distortion, which the way back to the stored image needs. Call "
            "ps.uncrop(points, row['crop'], row['crop_lens'])."
        )

    result = given.astype(given.dtype if given.dtype.kind == "f" else float)
    for at in np.ndindex(batch_shape):
        if not matrices[at].any():
            continue  # A batch pads a missing view with zeros.
        pixels = through(np.linalg.inv(matrices[at]), given[at][..., :2].astype(float))
        if lenses is not None and lenses[at].any():
            K, coefficients = lenses[at][:9].reshape(3, 3), lenses[at][9:].tolist()
            model = Fisheye if len(coefficients) == len(Fisheye()) else Lens
            pixels = through(K, model(*coefficients).distort(through(np.linalg.inv(K), pixels)))
        result[at][..., :2] = pixels
    if hasattr(points, "new_tensor"):
        like = points if points.is_floating_point() else points.float()
        return like.new_tensor(result)
    return result


def _as_array(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):
        return np.asarray(value.detach().cpu().double().numpy())
    return np.asarray(value)
