"""Trying every convention on a few views, to see which ones the data leaves standing."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...errors import UsageError
from .. import cameras, depth
from ..arrays import Arrays
from ..cameras import Camera
from ..declaration import CHOICES, Geometry
from ..depth import Overlap, Surface
from . import evidence, faults

Poses = Sequence[Sequence[Arrays]]  # Some views of some poses.
Measure = Callable[..., float | None]  # Takes a geometry and one or two views.

_DEPTH_SCALES = (1.0, 1e-3, 1e-2, 1e-1, 1e-4, 1 / 5000, 1 / 256, 10.0, 100.0, 1000.0)  # With TUM's and KITTI's.
_OTHER_LENS = {"pinhole": "fisheye", "fisheye": "pinhole"}
_MOST_VIEWS, _MOST_PAIRS = 11, 5
_WORDS: dict[Any, str] = {
    "opencv": "the axes are OpenCV's (x right, y down, looking along +z)",
    "opengl": "the axes are OpenGL's, as in Blender and NeRF (x right, y up, looking along -z)",
    "pytorch3d": "the axes are PyTorch3D's (x left, y up, looking along +z)",
    "world_to_camera": "the extrinsics lead from the world to the camera",
    "camera_to_world": "the extrinsics lead from the camera to the world",
    "world": "the 3D keypoints are in world space",
    "camera": "the 3D keypoints are in camera space",
    "pinhole": "the lens is a pinhole",
    "fisheye": "the lens is a fisheye",
    "z": "depth is z",
    "distance": "depth is the distance along the ray",
}


class Closest(NamedTuple):
    error: float  # The median reprojection error.
    geometry: Geometry


class Trial(NamedTuple):
    fitting: list[Geometry]  # The least changed comes first. Empty if the keypoints reproject under none.
    closest: Closest | None  # None if there are no 2D and 3D keypoints to compare.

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


def trial(
    geometry: Geometry, poses: Poses, tolerance: float, with_depth: bool = True, whole_views: bool = True
) -> Trial:
    """Each kind of evidence in turn rules out what it can. One that fits no convention rules out none.

    Unless these are `whole_views`, it says nothing that joints are out of the frame.
    """
    views = [arrays for pose in poses for arrays in pose]
    singles = _some([[arrays] for arrays in views], _MOST_VIEWS)
    pairs = [pair for pose in poses for pair in itertools.pairwise(pose)]

    fitting, closest = _by_reprojection(_variants(geometry), singles, tolerance)
    if whole_views and closest is None and geometry.keypoints3d and geometry.has_intrinsics:
        fitting = _by_sight(fitting, views)
    if all(each.points == "camera" for each in fitting):
        fitting = _within(fitting, _error_in_other_view, _some(pairs, _MOST_PAIRS), 0, tolerance)
    if geometry.depth and with_depth:
        fitting = [variant for each in fitting for variant in _depth_variants(each)]
        if closest:
            fitting = _within(fitting, _depth_ratio, singles, 0.6, 1.4)
        fitting = _by_overlap(geometry, fitting, pairs)
    return Trial(sorted(fitting, key=lambda each: (len(changes(geometry, each)), each.depth_scale)), closest)


def _variants(geometry: Geometry) -> list[Geometry]:
    """The geometry in each convention for cameras that would make a difference to it."""
    is_posed = bool(geometry.R or geometry.t or geometry.extrinsics)
    options: dict[str, Sequence[Any]] = {}
    if is_posed or geometry.keypoints3d:
        options["axes"] = CHOICES["axes"]
    if is_posed:
        options["direction"] = CHOICES["direction"]
    if geometry.R or geometry.extrinsics:
        options["row_vectors"] = (False, True)
    if is_posed and geometry.keypoints3d:
        options["points"] = CHOICES["points"]

    variants = []
    for values in itertools.product(*options.values()):
        variant = replace(geometry, **dict(zip(options, values, strict=True)))
        # Where the declared `row_vectors` means the same, it stays, so that it is not reported as a change.
        as_declared = replace(variant, row_vectors=geometry.row_vectors)
        variants.append(as_declared if as_declared.on_row_vectors == variant.on_row_vectors else variant)
    return variants


def _depth_variants(geometry: Geometry) -> list[Geometry]:
    declared = geometry.depth_scale
    scales = [declared, *(scale for scale in _DEPTH_SCALES if not 0.8 < scale / declared < 1.25)]
    return [replace(geometry, depth_kind=kind, depth_scale=scale) for kind in CHOICES["depth_kind"] for scale in scales]


def _some(items: Poses, most: int) -> Poses:
    """Evenly spread."""
    return [items[at] for at in np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)]


def _median(measure: Measure, geometry: Geometry, cases: Iterable[Sequence[Arrays]]) -> float | None:
    try:
        values = [measure(geometry, *case) for case in cases]
    except UsageError:
        return math.inf  # The matrix has no such layout.
    known = sorted(value for value in values if value is not None)
    return known[(len(known) - 1) // 2] if known else None


def _within(fitting: list[Geometry], measure: Measure, cases: Poses, low: float, high: float) -> list[Geometry]:
    medians = [(_median(measure, each, cases), each) for each in fitting]
    return [each for median, each in medians if median is not None and low <= median <= high] or fitting


def _by_reprojection(
    variants: list[Geometry], singles: Poses, tolerance: float
) -> tuple[list[Geometry], Closest | None]:
    """If none fits, they are tried with the other lens, and then with none, as keypoints may be undistorted."""
    without_lens = [replace(each, distortion=None, lens="pinhole") for each in variants if each.distortion]
    measured: list[Closest] = []
    other_lens = []
    if all(arrays["distortion"].size == 4 for [arrays] in singles if "distortion" in arrays):
        other_lens = [replace(each, lens=_OTHER_LENS[each.lens]) for each in variants if each.distortion]
    for candidates in (variants, other_lens, without_lens):
        for each in candidates:
            if (error := _median(_reprojection, each, singles)) is not None:
                measured.append(Closest(error, each))
        if not measured:
            return variants, None
        if any(error <= tolerance for error, _ in measured):
            break
    return [each for error, each in measured if error <= tolerance], min(measured, key=lambda each: each.error)


def _reprojection(geometry: Geometry, arrays: Arrays) -> float | None:
    if not geometry.distortion:
        arrays = {key: array for key, array in arrays.items() if key != "distortion"}
    return faults.error_of(geometry, faults.offsets(geometry, arrays))


def _by_sight(fitting: list[Geometry], views: Sequence[Arrays]) -> list[Geometry]:
    """Keep those under which the 3D keypoints are in front of the cameras, in the frame, and on the masks."""
    sights = {}
    for each in fitting:
        try:
            if shares := evidence.sight(each, views):
                sights[each] = shares
        except UsageError:
            continue  # The matrix has no such layout.
    if not any(shares.in_frame >= 0.8 for shares in sights.values()):
        return fitting
    seeing = {each: shares for each, shares in sights.items() if shares.in_frame >= 0.5 and shares.behind <= 0.2}
    if _count_cameras(views) >= 3:
        # By chance, no other reading of the extrinsics has every joint in the frames of several cameras.
        perfect = [each for each, shares in seeing.items() if shares.in_frame >= 0.98]
        seeing = {
            each: shares
            for each, shares in seeing.items()
            if shares.in_frame > 0.85 or not any(_reads_extrinsics_otherwise(each, other) for other in perfect)
        }
    best_on_mask = max(shares.on_mask or 0 for shares in seeing.values())
    return [each for each, shares in seeing.items() if (shares.on_mask or 0) >= best_on_mask - 0.2]


def _count_cameras(views: Sequence[Arrays]) -> int:
    return len({arrays[role].tobytes() for arrays in views for role in ("R", "extrinsics") if role in arrays})


def _reads_extrinsics_otherwise(one: Geometry, other: Geometry) -> bool:
    differs = (one.direction, one.on_row_vectors) != (other.direction, other.on_row_vectors)
    return differs and one.points == other.points == "world"


def _error_in_other_view(geometry: Geometry, first: Arrays, second: Arrays) -> float | None:
    """How far one view's camera-space keypoints land from another view's own, once the extrinsics take them there."""
    for arrays in (first, second):
        if "keypoints3d" not in arrays or cameras.intrinsics(arrays) is None or not cameras.has_pose(geometry, arrays):
            return None
    ours, theirs = Camera.of(geometry, first), Camera.of(geometry, second)
    moved = theirs.pixels(theirs.from_world(ours.to_world(cameras.in_camera(geometry, first, ours))))
    own = theirs.pixels(cameras.in_camera(geometry, second, theirs))
    if moved.shape != own.shape:
        return None
    comparable = np.isfinite(own).all(-1) & ~np.isnan(moved).any(-1)
    return faults.largest(moved[comparable] - own[comparable])


def _depth_ratio(geometry: Geometry, arrays: Arrays) -> float | None:
    """The depth map at the keypoints, over their own depth. Joints are just under the skin, so it is near 1."""
    pixels = cameras.reprojected(geometry, arrays)
    if pixels is None or "depth" not in arrays:
        return None
    depth_map, pixels = depth.depth_map(arrays), pixels - geometry.pixel_center
    in_frame = ((pixels >= 0) & (pixels <= np.array(depth_map.shape[::-1]) - 1)).all(-1)
    x, y = pixels[in_frame].round().astype(int).T
    on_surface = depth.has_surface(depth_map[y, x])
    if not on_surface.any():
        return None
    z = cameras.in_camera(geometry, arrays, Camera.of(geometry, arrays))[in_frame, 2]
    return float(np.median(depth_map[y, x][on_surface] / z[on_surface])) * geometry.depth_scale


def _by_overlap(declared: Geometry, fitting: list[Geometry], pairs: Poses) -> list[Geometry]:
    """Keep those under which the depth maps of two views show the same surface."""
    placed = [pair for pair in pairs if all(depth.can_place(declared, arrays) for arrays in pair)]
    surfaces = [[Surface.of(declared, arrays, 200) for arrays in pair] for pair in _some(placed, _MOST_PAIRS)]
    overlaps = {each: _total_overlap(each, surfaces) for each in fitting}
    best = max((overlap.agreeing for overlap in overlaps.values()), default=0)
    if not best or best < 0.05 * max(overlap.points for overlap in overlaps.values()):
        return fitting
    agreeing = [each for each, overlap in overlaps.items() if overlap.agreeing >= 0.6 * best]
    if declared in agreeing or declared not in overlaps:
        return agreeing

    # Other cameras may make more of a plain scene overlap. That is no fault, unless the data speaks against these.
    only_depth_differs = any(changes(declared, each).keys() <= {"depth_kind", "depth_scale"} for each in agreeing)
    own = overlaps[declared]
    if own.agrees_where_seen or (own.is_uncontradicted and not only_depth_differs):
        return [declared, *agreeing]
    return agreeing


def _total_overlap(geometry: Geometry, pairs: Sequence[Sequence[Surface]]) -> Overlap:
    total = Overlap()
    try:
        for first, second in pairs:
            total = total.plus(depth.overlap(geometry, first, second))
    except UsageError:
        return Overlap()  # The matrix has no such layout.
    return total
