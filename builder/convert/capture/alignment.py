"""Bringing the tracks of all cameras and the 3D tracks to one order of joints and of individuals."""

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ...errors import UsageError
from ...geometry.cameras import Camera
from .tracks import Tracks

_NUMBERED_NAME = re.compile(r"(track|ind(ividual)?|animal|id)?[ _-]?[0-9]*", re.IGNORECASE)
_NO_SLOT = -1


def common_joints(sources: Mapping[str, Tracks], given: str | Sequence[str] | None) -> list[str]:
    """Name the joints of the sources that have no names, and return those of all. `sources` is by path."""
    named = {tuple(each.joints) for each in sources.values() if each.joints and each.tool in ("SLEAP", "DeepLabCut")}
    for path, tracks in sources.items():
        count = tracks.points.shape[2]
        if not count or tuple(tracks.joints) in named:
            continue
        if given is not None:
            tracks.name_joints(given)
        elif not tracks.joints and len(named) == 1:
            tracks.name_joints(next(iter(named)))
        if len(tracks.joints) != count:
            raise UsageError(
                f"{path} has {count} joints and no names for them, and the other tracks do not tell. Give the "
                f"{count} names in its order, or a skeleton such as coco, with joints= (--joints)."
            )
    return list(dict.fromkeys(joint for tracks in sources.values() for joint in tracks.joints))


def with_joints(tracks: Tracks, joints: Sequence[str]) -> Tracks:
    places = [joints.index(joint) for joint in tracks.joints]
    shape = (*tracks.points.shape[:2], len(joints))
    points, scores = np.full((*shape, tracks.points.shape[3]), np.nan), np.zeros(shape)
    points[:, :, places] = tracks.points
    scores[:, :, places] = 1 if tracks.scores is None else tracks.scores
    return replace(tracks, points=points, scores=None if tracks.scores is None else scores, joints=list(joints))


def common_individuals(
    by_camera: Mapping[str, Tracks], spatial: Tracks | None, cameras: Mapping[str, Camera]
) -> tuple[dict[str, Tracks], Tracks | None]:
    """Give each individual one position in all tracks.

    3D tracks show who is who by where they project. Without them, only a name that somebody chose does. Whoever is
    not known to be the same in two cameras gets a position in each, and is absent in the other.
    """
    everything = [*by_camera.values(), *([spatial] if spatial else [])]
    names = list(spatial.individuals or ()) if spatial else []
    slots = {}
    for camera, tracks in by_camera.items():
        own: np.ndarray = np.full(tracks.points.shape[:2], _NO_SLOT)
        if all(each.points.shape[1] <= 1 for each in everything):
            own[:], names = 0, names or [""]
        elif spatial and camera in cameras:
            own = _slots_by_projection(tracks, spatial, cameras[camera])
        for number in range(own.shape[1]):
            name = tracks.individuals[number] if tracks.individuals else ""
            is_chosen = not _NUMBERED_NAME.fullmatch(name)
            is_left = (own[:, number] == _NO_SLOT) & np.isfinite(tracks.points[:, number]).any((1, 2))
            if is_left.any():
                if is_chosen and name in names and names.index(name) not in own:
                    own[is_left, number] = names.index(name)
                else:
                    own[is_left, number] = len(names)
                    names.append(name)
            elif name and own[:, number].max(initial=_NO_SLOT) != _NO_SLOT:
                slot = own[:, number].max()
                names[slot] = name if is_chosen else names[slot] or name
        slots[camera] = own
    moved = {camera: _in_slots(tracks, slots[camera], names) for camera, tracks in by_camera.items()}
    if spatial:
        spatial = _in_slots(spatial, np.indices(spatial.points.shape[:2])[1], names)
    return moved, spatial


def _slots_by_projection(tracks: Tracks, spatial: Tracks, camera: Camera) -> np.ndarray:
    """Return the 3D track of each individual in each frame, as (frames, individuals)."""
    frames = min(len(tracks.points), len(spatial.points))
    seen = tracks.points[:frames]
    projected = camera.pixels(camera.from_world(spatial.points[:frames]))
    slots = np.full(tracks.points.shape[:2], _NO_SLOT)
    if not seen.size or not projected.size:
        return slots
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # Those who are absent give NaN.
        distances = np.empty((frames, seen.shape[1], projected.shape[1]))
        for one, other in np.ndindex(distances.shape[1:]):
            distances[:, one, other] = np.nanmedian(np.linalg.norm(seen[:, one] - projected[:, other], axis=-1), -1)
        size = np.nanmedian((np.nanmax(seen, 2) - np.nanmin(seen, 2)).max(-1))
        if tracks.individuals is not None:  # A whole track has one match.
            distances = np.nanmedian(distances, 0, keepdims=True)
    pairs = [(frame, *pair) for frame, of_frame in enumerate(distances) for pair in _nearest_pairs(of_frame)]
    # A bystander is far from everybody. If all are far, the camera is wrong, and `check` must be able to see that.
    limit = max(size / 2, 3 * np.quantile([distances[pair] for pair in pairs] or [0], 0.5, method="lower"))
    for frame, one, other in pairs:
        if distances[frame, one, other] <= limit:
            slots[frame if tracks.individuals is None else slice(None), one] = other
    return slots


def _nearest_pairs(distances: np.ndarray) -> list[tuple[int, int]]:
    """Pair rows with columns, the nearest first."""
    pairs: dict[int, int] = {}
    for flat in np.argsort(distances, axis=None).tolist():
        row, column = divmod(flat, distances.shape[1])
        if not np.isnan(distances[row, column]) and row not in pairs and column not in pairs.values():
            pairs[row] = column
    return list(pairs.items())


def _in_slots(tracks: Tracks, slots: np.ndarray, names: list[str]) -> Tracks:
    frames, individuals = np.nonzero(slots != _NO_SLOT)

    def moved(array: np.ndarray, absent: float) -> np.ndarray:
        result = np.full((len(array), len(names), *array.shape[2:]), absent, array.dtype)
        result[frames, slots[frames, individuals]] = array[frames, individuals]
        return result

    scores = None if tracks.scores is None else moved(tracks.scores, 0)
    points, predicted = moved(tracks.points, np.nan), moved(tracks.predicted, False)
    return replace(tracks, points=points, scores=scores, predicted=predicted, individuals=names)
