"""Which view or camera is the wrong one. Two that disagree are equally suspect, so it takes others to tell."""

import array
import collections
import itertools
import math
from collections.abc import Collection, Mapping

import numpy as np

from ...errors import abbreviate
from .. import cameras, depth
from ..arrays import Arrays
from ..declaration import Geometry
from ..depth import Overlap, Surface
from .role_checks import Faults

_DEPTH = "depth between views"
_OUTLIER = 4  # A camera is wrong if its error is so many times the typical one.
_FEWEST_JOINTS = 3


def depth_faults(
    geometry: Geometry, surfaces: Mapping[str, Surface], suspects: Collection[str], are_crops: bool
) -> dict[str, Faults]:
    """Compare the depth maps of one moment, by key. `suspects` are views that are known to be wrong already."""

    def compare(one: str, other: str) -> Overlap:
        overlap = depth.overlap(geometry, surfaces[one], surfaces[other])
        # A crop has no surface where it reaches beyond its source, so points that land on none are no fault.
        return overlap._replace(in_frame=overlap.on_surface) if are_crops else overlap

    overlaps = {pair: compare(*pair) for pair in itertools.pairwise(surfaces)}
    if any(overlap.fault() for overlap in overlaps.values()):
        overlaps = {pair: compare(*pair) for pair in itertools.combinations(surfaces, 2)}

    conflicts: dict[str, dict[str, str]] = {key: {} for key in surfaces}
    confirmed = set()
    for (one, other), overlap in overlaps.items():
        if fault := overlap.fault():
            conflicts[one][other] = conflicts[other][one] = fault
        elif overlap.agreeing >= 0.02 * overlap.points > 0:
            confirmed |= {one, other}

    found: dict[str, Faults] = {key: {_DEPTH: None} for key in confirmed}
    while disputed := [key for key in surfaces if conflicts[key]]:
        worst = max(disputed, key=lambda key: (key in suspects, len(conflicts[key]), key not in confirmed))
        others = conflicts[worst]
        first, fault = next(iter(others.items()))
        if worst in suspects or len(others) > 1 or (first in confirmed and worst not in confirmed):
            found[worst] = {_DEPTH: f"with {abbreviate(list(others))}, {fault}"}
        else:
            for key, other in ((worst, first), (first, worst)):
                found[key] = {_DEPTH: f"with {other}, {fault}. No other view tells which of the two is wrong"}
        for other in others:
            del conflicts[other][worst]
        conflicts[worst] = {}
    return found


def placement(geometry: Geometry, arrays: Arrays) -> bytes:
    """Return bytes that are equal for two views with the same extrinsics, or none if those place nothing."""
    if geometry.points == "camera" or not cameras.has_pose(geometry, arrays):
        return b""
    return b"".join(arrays[role].tobytes() for role in cameras.POSE_ROLES if role in arrays)


class CameraEvidence:
    """What the views of a set say about its cameras, each of which goes by the name of its views."""

    def __init__(self) -> None:
        self._errors: dict[str, array.array[float]] = collections.defaultdict(lambda: array.array("f"))
        self._equal: dict[tuple[str, str], None] = {}
        self._moment: object = None
        self._placed: dict[bytes, str] = {}  # The cameras of that moment.

    def add(self, camera: str, moment: object, place: bytes, offsets: np.ndarray) -> None:
        if len(offsets):
            self._errors[camera].extend(np.hypot(*offsets.T).tolist())
        if moment != self._moment:
            self._moment, self._placed = moment, {}
        if place and self._placed.setdefault(place, camera) != camera:
            self._equal[self._placed[place], camera] = None

    def errors(self) -> dict[str, float]:
        """Return the median error of all joints that each camera has seen."""
        return {camera: float(np.median(errors)) for camera, errors in self._errors.items()}

    def wrong(self, allowed: float) -> dict[str, str]:
        """Return a sentence for each camera that is above `allowed` and far above two others or more, worst first."""
        errors = self.errors()
        judged = {name: error for name, error in errors.items() if len(self._errors[name]) >= _FEWEST_JOINTS}
        if len(judged) < 3:
            return {}
        typical = sorted(judged.values())[(len(judged) - 1) // 2]
        wrong = [camera for camera, error in judged.items() if error > max(allowed, _OUTLIER * typical)]
        wrong.sort(key=errors.__getitem__, reverse=True)
        others = [error for camera, error in errors.items() if camera not in wrong]
        return {camera: self._sentence(camera, errors[camera], others) for camera in wrong}

    def equal_pairs(self) -> list[tuple[str, str]]:
        """Return the cameras that have the very same extrinsics in some pose."""
        return list(self._equal)

    def _sentence(self, camera: str, error: float, others: Collection[float]) -> str:
        span = " to ".join(dict.fromkeys(map(_rounded, (min(others), max(others)))))
        own = "looks away from the joints" if error == math.inf else f"is {_rounded(error)} pixels off"
        twins = [name for pair in self._equal if camera in pair for name in pair if name != camera]
        ending = f", and it equals {abbreviate(twins)}" if twins else ""
        return f"The camera {camera} {own}, the others {span}{ending}."


def _rounded(pixels: float) -> str:
    return f"{pixels:,.0f}" if pixels >= 3 else f"{round(pixels, 1):g}"
