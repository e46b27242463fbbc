"""Depth maps as surfaces: whether two views see the same one, and whether a normal map fits it."""

from typing import NamedTuple

import numpy as np

from . import cameras
from .arguments import Arguments
from .arrays import Arrays
from .cameras import Camera


def has_surface(depth: np.ndarray) -> np.ndarray:
    """Renderers mark "nothing here" with 0, infinity, NaN, or a huge number."""
    huge = 65504 if depth.itemsize == 2 else 1e9
    return (depth > 0) & (depth < huge)


def depth_map(arrays: Arrays) -> np.ndarray:
    """As (height, width), also if it is stored with one channel."""
    return arrays["depth"].reshape(arrays["depth"].shape[:2])


def spread_over(mask: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows and columns of at most so many true pixels, evenly spread."""
    numbers = np.flatnonzero(mask)
    chosen = np.linspace(0, len(numbers) - 1, min(most, len(numbers))).astype(int)
    y, x = np.unravel_index(numbers[chosen], mask.shape)
    return y, x


def can_place(geometry: Arguments, arrays: Arrays) -> bool:
    """Whether a view's depth map can be placed in the world."""
    is_posed = bool(geometry.R or geometry.extrinsics) and cameras.has_pose(geometry, arrays)
    return is_posed and "depth" in arrays and cameras.is_intrinsic(cameras.intrinsics(arrays))


class Surface(NamedTuple):
    """Some pixels of a view's depth map. They hold for any axes, kind and scale."""

    arrays: Arrays
    y: np.ndarray
    x: np.ndarray
    points: np.ndarray  # In camera space, if the map holds z in the cameras' unit.
    ray_lengths: np.ndarray  # At z = 1.

    @classmethod
    def of(cls, geometry: Arguments, arrays: Arrays, most: int = 400) -> "Surface":
        return cls.at(geometry, arrays, *spread_over(has_surface(depth_map(arrays)), most))

    @classmethod
    def at(cls, geometry: Arguments, arrays: Arrays, y: np.ndarray, x: np.ndarray) -> "Surface":
        rays = Camera.at_origin(geometry, arrays).rays(np.stack([x, y], -1) + geometry.pixel_center)
        return cls(arrays, y, x, rays * depth_map(arrays)[y, x, None], np.linalg.norm(rays, axis=1, keepdims=True))

    def in_camera(self, geometry: Arguments) -> np.ndarray:
        points = self.points / self.ray_lengths if geometry.depth_kind == "distance" else self.points
        return points * geometry.depth_scale

    def in_world(self, geometry: Arguments) -> np.ndarray:
        return Camera.of(geometry, self.arrays).to_world(self.in_camera(geometry))


class Overlap(NamedTuple):
    """Counts of the points of depth maps, each seen from another camera."""

    points: int = 0
    in_frame: int = 0
    on_surface: int = 0
    agreeing: int = 0
    in_front: int = 0  # They are in front of the surface that the other camera sees, and would have hidden it.
    just_behind: int = 0  # They miss that surface by too little to be another one that it hides.

    def plus(self, other: "Overlap") -> "Overlap":
        return Overlap(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))

    def fault(self) -> str | None:
        if self.on_surface >= 20 and self.in_front > 0.1 * self.on_surface:
            return f"{self.in_front / self.on_surface:.0%} of the points float in front of the other's surface"
        if self.in_frame >= 20 and self.on_surface < 0.55 * self.in_frame:
            return f"{1 - self.on_surface / self.in_frame:.0%} of the points land where the other has no surface"
        return None

    @property
    def agrees_where_seen(self) -> bool:
        """Most points that the other camera sees are on its surface, however few those are."""
        return self.fault() is None and self.agreeing >= max(10, 0.5 * self.on_surface)

    @property
    def is_uncontradicted(self) -> bool:
        """The points are in the other camera's frame but hidden from it, as when two cameras face each other."""
        misses = self.in_front + self.just_behind
        return self.fault() is None and self.on_surface >= 20 and misses <= 0.25 * self.on_surface


def overlap(geometry: Arguments, first: Surface, second: Surface) -> Overlap:
    with np.errstate(all="ignore"):
        return _seen_from(geometry, first, second.arrays).plus(_seen_from(geometry, second, first.arrays))


def _seen_from(geometry: Arguments, surface: Surface, other: Arrays) -> Overlap:
    camera, depth = Camera.of(geometry, other), depth_map(other)
    assert camera.K is not None
    height, width = depth.shape
    points = camera.from_world(surface.in_world(geometry))
    pixels = camera.seen_pixels(points) - geometry.pixel_center
    in_frame = ((pixels >= 0) & (pixels < (width - 1, height - 1))).all(1)
    if not in_frame.any():
        return Overlap(points=len(points))

    (x, y), (right, down) = np.divmod(pixels[in_frame].T, 1)
    neighbours = depth[y.astype(int)[:, None] + (0, 0, 1, 1), x.astype(int)[:, None] + (0, 1, 0, 1)]
    on_surface = has_surface(neighbours)
    neighbours = neighbours.astype(float) * geometry.depth_scale
    weights = np.stack([(1 - right) * (1 - down), right * (1 - down), (1 - right) * down, right * down], 1)
    stored = (neighbours * weights).sum(1)
    seen = points[in_frame]
    expected = np.linalg.norm(seen, axis=1) if geometry.depth_kind == "distance" else seen[:, 2]

    # Errors are measured in the width of a pixel at that depth, and in the step of an integer map.
    pixel = expected / camera.K[0, 0]
    step = 0 if depth.dtype.kind == "f" else geometry.depth_scale
    surrounded = on_surface.all(1)
    agreeing = surrounded & (np.abs(expected - stored) <= 0.25 * pixel + step)
    in_front = surrounded & (expected < neighbours.min(1) - np.maximum(pixel, 0.01 * expected) - step)
    just_behind = surrounded & ~agreeing & (expected > stored) & (expected < 1.02 * stored)
    return Overlap(
        points=len(points),
        in_frame=int(in_frame.sum()),
        on_surface=int(on_surface.any(1).sum()),
        agreeing=int(agreeing.sum()),
        in_front=int(in_front.sum()),
        just_behind=int(just_behind.sum()),
    )


def surface_normals(geometry: Arguments, arrays: Arrays) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rows, columns and unit normals in OpenCV's camera space, at some pixels inside the surface."""
    on_surface = has_surface(depth_map(arrays))
    # Neighbours are several pixels apart, since an integer or enlarged map is flat between direct ones.
    reach = max(2, round(float(np.sqrt(on_surface.sum())) / 12))
    inner = np.s_[reach:-reach]
    surrounded = on_surface[inner, inner] & on_surface[inner, : -2 * reach] & on_surface[inner, 2 * reach :]
    surrounded &= on_surface[: -2 * reach, inner] & on_surface[2 * reach :, inner]
    y, x = (each + reach for each in spread_over(surrounded, 200))

    def points(down: int, right: int) -> np.ndarray:
        return Surface.at(geometry, arrays, y + down, x + right).in_camera(geometry)

    normals = np.cross(points(reach, 0) - points(-reach, 0), points(0, reach) - points(0, -reach))
    with np.errstate(all="ignore"):
        return y, x, normals / np.linalg.norm(normals, axis=1, keepdims=True)


def decode(stored: np.ndarray) -> np.ndarray:
    """The vectors in the first three channels. Integer maps store (n + 1) / 2 over the range of their dtype."""
    channels = stored[..., :3].astype(float)
    if stored.dtype.kind not in "iu":
        return channels
    limits = np.iinfo(stored.dtype)
    return (channels - limits.min) * (2 / (limits.max - limits.min)) - 1


def encode(vectors: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind not in "iu":
        return vectors
    limits = np.iinfo(dtype)
    return np.rint((vectors.clip(-1, 1) + 1) * ((limits.max - limits.min) / 2) + limits.min)


def is_foreground(vectors: np.ndarray) -> np.ndarray:
    """A background of black, grey, white or NaN is far from unit length. Vectors at a soft edge are only shorter."""
    squares = np.einsum("...i,...i", vectors, vectors)
    return np.asarray((squares > 0.01) & (squares < 1.6))


def fit_by_axes(geometry: Arguments, arrays: Arrays, stored: np.ndarray) -> dict[str, float]:
    """For each convention of axes, the median cosine to the depth map's normals. Empty if nothing can be compared.

    The sign is dropped, since normals that point inwards move just like those that point outwards.
    """
    if "depth" not in arrays or not cameras.is_intrinsic(cameras.intrinsics(arrays)):
        return {}
    y, x, expected = surface_normals(geometry, arrays)
    vectors = decode(stored[y, x])
    usable = is_foreground(vectors) & np.isfinite(expected).all(1)
    if usable.sum() < 20:
        return {}
    products = vectors[usable] * expected[usable]
    return {axes: abs(float(np.median(products @ signs))) for axes, signs in cameras.AXES.items()}
