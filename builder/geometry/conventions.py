"""Trying every convention on a few views, to see which ones the data leaves standing."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..errors import UsageError
from . import arrays as views
from . import cameras, faults
from .arrays import Arrays
from .cameras import Camera, Surface
from .declaration import CHOICES, Geometry

Poses = Sequence[Sequence[Arrays]]  # Some views of some poses.
_SCALES = (1.0, 1e-3, 1e-2, 1e-1, 1e-4, 1 / 5000, 1 / 256, 10.0, 100.0, 1000.0)  # TUM's and KITTI's are among them.
_MOST_VIEWS, _MOST_PAIRS = 11, 5
_WORDS: dict[Any, str] = {
    "opencv": "the axes are OpenCV's (x right, y down, looking along +z)",
    "opengl": "the axes are OpenGL's, as in Blender and NeRF (x right, y up, looking along -z)",
    "pytorch3d": "the axes are PyTorch3D's (x left, y up, looking along +z)",
    "world_to_camera": "the extrinsics lead from the world to the camera",
    "camera_to_world": "the extrinsics lead from the camera to the world",
    "world": "the 3D keypoints are in world space",
    "camera": "the 3D keypoints are in camera space",
    "z": "depth is z",
    "distance": "depth is the distance along the ray",
}


class Trial(NamedTuple):
    fitting: list[Geometry]  # The least changed comes first. Empty if the keypoints reproject under none.
    closest: tuple[float, Geometry] | None  # By the median reprojection error.

    def undecided(self) -> list[str]:
        """The conventions in which those that fit differ."""
        names = ("axes", "direction", "on_row_vectors", "points", "distortion", "depth_kind", "depth_scale")
        differing = [name for name in names if len({getattr(each, name) for each in self.fitting}) > 1]
        return [name.removeprefix("on_") for name in differing]


def changes(old: Geometry, new: Geometry) -> dict[str, Any]:
    return {name: value for name, value in vars(new).items() if value != getattr(old, name)}


def in_words(old: Geometry, new: Geometry) -> str:
    def words(name: str, value: Any) -> str:
        if name == "row_vectors":
            return "R acts on row vectors, as X R" if new.on_row_vectors else "R acts on column vectors, as R X"
        if name == "depth_scale":
            return f"depth times {value:g} is in the cameras' unit"
        return "the keypoints have no distortion" if name == "distortion" else _WORDS[value]

    return ", and ".join(f"{words(name, value)}: {name}={value!r}" for name, value in changes(old, new).items())


def _variants(geometry: Geometry) -> list[Geometry]:
    posed = bool(geometry.R or geometry.t or geometry.extrinsics)
    options: dict[str, Sequence[Any]] = {
        "axes": CHOICES["axes"] if posed or geometry.keypoints3d else (),
        "direction": CHOICES["direction"] * posed,
        "row_vectors": (False, True) * bool(geometry.R or geometry.extrinsics),
        "points": CHOICES["points"] * bool(posed and geometry.keypoints3d),
    }
    options = {name: values for name, values in options.items() if values}
    found = [
        replace(geometry, **dict(zip(options, each, strict=True))) for each in itertools.product(*options.values())
    ]
    usual = [replace(each, row_vectors=geometry.row_vectors) for each in found]
    return [
        same if same.on_row_vectors == each.on_row_vectors else each for each, same in zip(found, usual, strict=True)
    ]


def _median(
    measure: Callable[..., float | None], geometry: Geometry, cases: Iterable[Sequence[Arrays]]
) -> float | None:
    try:
        values = [value for case in cases if (value := measure(geometry, *case)) is not None]
    except UsageError:  # The matrix has no such layout.
        return math.inf
    return sorted(values)[(len(values) - 1) // 2] if values else None


def _reprojection(geometry: Geometry, arrays: Arrays) -> float | None:
    kept = arrays if geometry.distortion else {role: each for role, each in arrays.items() if role != "distortion"}
    return faults.largest(faults.offsets(geometry, kept))


def _handed_over(geometry: Geometry, first: Arrays, second: Arrays) -> float | None:
    """The error of one view's camera-space keypoints in another view."""
    if not all("keypoints3d" in each and "K" in each and cameras.has_pose(geometry, each) for each in (first, second)):
        return None
    ours, theirs = Camera.of(geometry, first), Camera.of(geometry, second)
    moved = theirs.pixels(theirs.from_world(ours.to_world(cameras.in_camera(geometry, first, ours))))
    own = theirs.pixels(cameras.in_camera(geometry, second, theirs))
    found = (moved - own)[np.isfinite(own).all(-1) & ~np.isnan(moved).any(-1)] if moved.shape == own.shape else ()
    return faults.largest(np.reshape(found, (-1, 2)))


def _depth_ratio(geometry: Geometry, arrays: Arrays) -> float | None:
    """The depth map at the keypoints, over their own depth. Joints are just under the skin, so it is near 1."""
    if "depth" not in arrays or (pixels := cameras.reprojected(geometry, arrays)) is None:
        return None
    depth, pixels = arrays["depth"], pixels - geometry.pixel_center
    framed = ((pixels >= 0) & (pixels <= np.array(depth.shape[1::-1]) - 1)).all(-1)
    x, y = pixels[framed].round().astype(int).T
    far, real = depth[y, x].ravel(), cameras.has_surface(depth[y, x].ravel())
    own = cameras.in_camera(geometry, arrays, Camera.of(geometry, arrays))[framed, 2]
    return float(np.median(far[real] / own[real])) * geometry.depth_scale if real.any() else None


def _agreement(geometry: Geometry, pairs: Sequence[Sequence[Surface]]) -> float:
    try:
        found = [faults.overlap(geometry, *pair) for pair in pairs]
    except UsageError:
        return 0
    return sum(each.agreeing for each in found) / max(sum(each.points for each in found), 1)


def _spread(items: Poses, most: int) -> Poses:
    return [items[at] for at in np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)]


def trial(geometry: Geometry, poses: Poses, tolerance: float, with_depth: bool = True) -> Trial:
    """Each kind of evidence in turn rules out what it can. One that fits no convention rules out none."""
    alone = _spread([[arrays] for pose in poses for arrays in pose], _MOST_VIEWS)
    pairs = [pair for pose in poses for pair in itertools.pairwise(pose)]
    fitting, closest = _variants(geometry), None
    if geometry.K and geometry.keypoints2d and geometry.keypoints3d:
        for tried in (fitting, [replace(each, distortion=None) for each in fitting if each.distortion]):
            errors = [(error, each) for each in tried if (error := _median(_reprojection, each, alone)) is not None]
            closest = min([*errors, *filter(None, [closest])], key=lambda pair: pair[0], default=None)
            if closest and (fitting := [each for error, each in errors if error <= tolerance]):
                break

    def narrowed(measure: Callable[..., float | None], cases: Poses, low: float, high: float) -> list[Geometry]:
        values = ((_median(measure, each, cases), each) for each in fitting)
        return [each for value, each in values if value is not None and low <= value <= high] or fitting

    if all(each.points == "camera" for each in fitting):
        fitting = narrowed(_handed_over, _spread(pairs, _MOST_PAIRS), 0, tolerance)
    if geometry.depth and with_depth:
        fitting = [
            replace(each, depth_kind=kind, depth_scale=scale)
            for each in fitting
            for kind in CHOICES["depth_kind"]
            for scale in {geometry.depth_scale, *(n for n in _SCALES if not 0.8 < n / geometry.depth_scale < 1.25)}
        ]
        fitting = narrowed(_depth_ratio, alone, 0.6, 1.4) if closest else fitting
        pairs = [pair for pair in pairs if all(faults.has_depth(geometry, each) for each in pair)]
        surfaces = [[Surface.of(geometry, each, 200) for each in pair] for pair in _spread(pairs, _MOST_PAIRS)]
        shares = [_agreement(each, surfaces) for each in fitting]
        if (best := max(shares, default=0)) >= 0.05:
            fitting = [each for each, share in zip(fitting, shares, strict=True) if share >= 0.6 * best]
    return Trial(sorted(fitting, key=lambda each: (len(changes(geometry, each)), each.depth_scale)), closest)


def box_format(geometry: Geometry, poses: Poses) -> str | None:
    """The format in which the boxes hold the keypoints. A box of corners also holds them if misread, so it is first."""

    def share_inside(geometry: Geometry, arrays: Arrays) -> float | None:
        (points, visible), boxes = views.keypoints(arrays), views.corners(geometry, arrays)[:, None]
        if not visible.any() or not boxes.size:
            return None
        return float(((points >= boxes[..., :2] - 1) & (points <= boxes[..., 2:] + 1)).all(-1)[visible].mean())

    for name in ("xyxy", "xywh"):
        shares = [share_inside(replace(geometry, bbox_format=name), arrays) for pose in poses for arrays in pose]
        if (known := [share for share in shares if share is not None]) and np.mean(known) > 0.95:
            return name
    return None
