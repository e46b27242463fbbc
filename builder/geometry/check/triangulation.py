"""Testing cameras against 2D tracks alone, by triangulating the points that a set does not store."""

import itertools
from collections.abc import Sequence

import numpy as np

from .. import arrays as views
from .. import cameras
from ..arrays import Arrays
from ..cameras import Camera
from ..declaration import Geometry

_FEWEST_JOINTS = 3


def can_take_part(geometry: Geometry, arrays: Arrays) -> bool:
    is_posed = bool(geometry.R or geometry.extrinsics) and cameras.has_pose(geometry, arrays)
    is_flat = "keypoints2d" in arrays and "keypoints3d" not in arrays
    return is_posed and is_flat and cameras.is_intrinsic(cameras.intrinsics(arrays))


def offsets(geometry: Geometry, moment: Sequence[Arrays]) -> list[np.ndarray]:
    """Return for each view the offsets from its keypoints to the projections of triangulated ones, as (n, 2).

    Those come from the two views that most others agree with, so that one wrong camera does not spoil them.
    """
    rig = [Camera.of(geometry, arrays) for arrays in moment]
    pixels = _matching_pixels(geometry, moment)
    best, least = [np.empty((0, 2))] * len(moment), np.inf
    if len({each.shape for each in pixels}) > 1:
        return best
    with np.errstate(all="ignore"):
        rays = [camera.rays(seen) @ camera.R for camera, seen in zip(rig, pixels, strict=True)]
        for one, other in itertools.combinations(range(len(rig)), 2):
            points = _midpoints(rig[one], rays[one], rig[other], rays[other])
            if np.isfinite(points).all(1).sum() < _FEWEST_JOINTS:
                continue
            found = [camera.pixels(camera.from_world(points)) - seen for camera, seen in zip(rig, pixels, strict=True)]
            found = [each[~np.isnan(each).any(1)] for each in found]
            errors = sorted(float(np.median(np.hypot(*each.T))) for each in found if len(each))
            typical = errors[len(errors) // 2]
            if typical <= least:
                best, least = found, typical
    return best


def _matching_pixels(geometry: Geometry, moment: Sequence[Arrays]) -> list[np.ndarray]:
    """Return the keypoints of each view as (n, 2), with NaN for those that it does not see.

    Detections with no identity have other positions in each view. Where no view has several, they are one individual.
    """
    instances = []
    for arrays in moment:
        points, visible = views.keypoints(cameras.with_keypoints2d(geometry, arrays))
        instances.append(np.where(visible[..., None], points, np.nan))
    present = np.array([np.isfinite(each).any((1, 2)).sum() for each in instances])
    are_shared = len({each.shape for each in instances}) == 1 and (np.isfinite(instances).sum(0) > 1).any()
    if not are_shared and present.max() == 1:
        return [np.fmax.reduce(each, axis=0, initial=np.nan) for each in instances]
    return [each.reshape(-1, 2) for each in instances]


def _midpoints(one: Camera, rays: np.ndarray, other: Camera, other_rays: np.ndarray) -> np.ndarray:
    """Return the points that are nearest to two rays each. Two cameras in one place give NaN."""
    eye, other_eye = one.to_world(np.zeros(3)), other.to_world(np.zeros(3))
    if np.array_equal(eye, other_eye):
        return np.full_like(rays, np.nan)
    normals = np.cross(rays, other_rays)
    scaled = normals / (normals**2).sum(1, keepdims=True)
    along = (np.cross(other_eye - eye, other_rays) * scaled).sum(1, keepdims=True)
    other_along = (np.cross(other_eye - eye, rays) * scaled).sum(1, keepdims=True)
    return np.asarray((eye + along * rays + other_eye + other_along * other_rays) / 2)
