"""Whether a body model's translation and orientation go with the 3D keypoints of many views. It needs no model."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...errors import UsageError
from .. import arrays as views
from .. import bodies, cameras
from ..arguments import ORIGIN
from ..arrays import Arrays
from ..cameras import Camera
from ..crop.moves import flip_order
from ..declaration import Geometry
from .role_checks import Faults

Views = Sequence[Arrays]


def _with_body(sample: Views, role: str) -> list[Arrays]:
    return [arrays for arrays in sample if role in arrays and arrays.get("keypoints3d", np.empty(0)).size]


def _with_orients(geometry: Geometry, sample: Views) -> Views:
    """Return the views with their global rotation as `body_orient`, also where it is the start of `body_pose`."""
    if geometry.body_orient or not geometry.body_model:
        return sample
    changed = []
    for arrays in sample:
        orients = bodies.global_rotations(geometry, arrays)
        if orients is not None:
            is_stacked = bodies.has_instances(arrays["body_pose"], arrays)
            changed.append(arrays | {"body_orient": orients if is_stacked else orients[0]})
    return changed


def _skeletons(sample: Views) -> np.ndarray | None:
    """The 3D keypoints of all instances, as (n, joints, 3)."""
    skeletons = [views.keypoints(arrays, "keypoints3d")[0] for arrays in sample]
    return np.concatenate(skeletons) if len({each.shape[1] for each in skeletons}) == 1 else None


def _spread(vectors: np.ndarray) -> np.ndarray:
    """Along the first axis, the mean distance of the vectors from their mean. Infinite where they are all NaN."""
    known = np.isfinite(vectors).all(-1, keepdims=True)
    counts = known.sum(0)
    mean = np.where(known, vectors, 0).sum(0) / np.maximum(counts, 1)
    distances = np.linalg.norm(np.where(known, vectors - mean, 0), axis=-1).sum(0)
    return np.where(counts[..., 0] > 0, distances / np.maximum(counts[..., 0], 1), np.inf)


class RootFit(NamedTuple):
    """For each joint, the joint minus the translation. For the root that is its rest position, so nearly constant."""

    spreads: np.ndarray  # In sizes of the skeleton, as are the lengths.
    lengths: np.ndarray


def root_fit(sample: Views, turned_back: bool = False) -> RootFit | None:
    """With `turned_back`, the fit is that of a body which turns about the origin, where R (joint - T) is constant."""
    having = _with_body(sample, "body_translation")
    having = _with_body(having, "body_orient") if turned_back else having
    skeletons = _skeletons(having)
    if skeletons is None:
        return None
    translations = np.concatenate([arrays["body_translation"].reshape(-1, 1, 3) for arrays in having])
    size = _size_of(skeletons)
    rests = skeletons - translations
    if turned_back:
        rests = rests @ np.concatenate([bodies.orient_matrices(arrays["body_orient"], arrays) for arrays in having])
    lengths = np.ma.median(np.ma.masked_invalid(np.linalg.norm(rests, axis=-1)), 0).filled(np.inf)
    return RootFit(_spread(rests) / size, lengths / size) if size > 0 else None


def _size_of(skeletons: np.ndarray) -> float:
    extents = np.linalg.norm(np.fmax.reduce(skeletons, 1) - np.fmin.reduce(skeletons, 1), axis=1)
    return float(np.median(extents[np.isfinite(extents)])) if np.isfinite(extents).any() else 0.0


def turns_about_origin(geometry: Geometry, sample: Views) -> bool | None:
    """Return whether the body turns about the origin or about its root. None if the views do not tell.

    Where the root rests at the origin, both fit, and both are right.
    """
    about_root, about_origin = root_fit(sample), root_fit(_with_orients(geometry, sample), turned_back=True)
    if about_root is None or about_origin is None:
        return None
    root, origin = about_root.spreads.min(), about_origin.spreads.min()
    if max(root, origin) < 0.01 or min(root, origin) > max(root, origin) / 3:
        return None
    return bool(origin < root)


def _root_fault(geometry: Geometry, sample: Views) -> Faults:
    about_origin = turns_about_origin(geometry, sample) if geometry.body_root is not None else None
    if about_origin and geometry.body_root != ORIGIN:
        return {"body translation": "the body turns about the origin, and not about its root: body_root='origin'"}
    if geometry.body_root == ORIGIN:
        fit = root_fit(sample)
        if about_origin is False and fit:
            return {"body translation": f"the body turns about its root: body_root={fit.spreads.argmin()}"}
        fit = root_fit(_with_orients(geometry, sample), turned_back=True)
        if fit is None:
            return {}
        is_away = fit.spreads.min() > 0.5
    elif isinstance(geometry.body_root, str):
        having = [arrays for arrays in _with_body(sample, "body_translation") if "body_root" in arrays]
        if (skeletons := _skeletons(having)) is None or not (size := _size_of(skeletons)):
            return {}
        roots = [bodies.posed_roots(geometry.body_root, arrays, skeletons) for arrays in having]
        distances = np.linalg.norm(skeletons - np.concatenate(roots)[:, None], axis=-1)  # type: ignore[arg-type]
        is_away = (np.fmin.reduce(distances, 1) > size).mean() > 0.5
    elif geometry.body_root is not None and (fit := root_fit(sample)):
        root, steadiest = geometry.body_root, int(fit.spreads.argmin())
        if not np.isfinite(fit.spreads[root]):
            return {}
        if fit.spreads[root] > 0.03 and fit.spreads[steadiest] < 0.2 * fit.spreads[root]:
            return {"body translation": f"{geometry.body_translation} follows another joint: body_root={steadiest}"}
        is_away = fit.spreads[root] > 0.5 or fit.lengths[root] > 2
    else:
        return {}
    text = f"{geometry.body_translation} does not lead to the root. It needs the frame and the unit of the 3D keypoints"
    return {"body translation": text if is_away else None}


def _directions(skeletons: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Unit vectors between pairs of joints, as (n, pairs, 3)."""
    vectors = skeletons[:, pairs[:, 0]] - skeletons[:, pairs[:, 1]]
    with np.errstate(all="ignore"):
        return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True))


def orient_fit(geometry: Geometry, sample: Views) -> dict[str, float]:
    """How steady the steadiest line between two joints is in the body's own frame, for each reading of `body_orient`.

    The hips are fixed to the root, so under the right reading that is near 0.
    """
    having = _with_body(_with_orients(geometry, sample), "body_orient")
    skeletons = _skeletons(having)
    if skeletons is None or skeletons.shape[1] < 2:
        return {}
    by_view = [bodies.orient_matrices(arrays["body_orient"], arrays) for arrays in having]
    orients = np.concatenate(by_view)
    if len(orients) != len(skeletons):
        return {}
    readings = {"declared": orients, "inverted": orients.transpose(0, 2, 1), "ignored": np.eye(3)[None]}
    if (geometry.R or geometry.extrinsics) and all(cameras.has_pose(geometry, arrays) for arrays in having):
        signs = np.array(cameras.AXES[geometry.axes])[:, None]
        to_camera = [signs * Camera.of(geometry, arrays).R for arrays in having]
        changes = to_camera if geometry.points == "camera" else [matrix.T for matrix in to_camera]
        readings["other frame"] = np.concatenate([change @ own for change, own in zip(changes, by_view, strict=True)])
    pairs = np.stack(np.triu_indices(min(skeletons.shape[1], 40), 1), 1)
    directions = _directions(skeletons, pairs)
    return {name: float(_spread(directions @ matrices).min()) for name, matrices in readings.items()}


def mirror_axis(geometry: Geometry, sample: Views) -> str | None:
    """The axis of the body's own frame along which its steadiest pair of left and right joints lies."""
    having = _with_body(_with_orients(geometry, sample), "body_orient")
    skeletons = _skeletons(having)
    if skeletons is None or not geometry.flip_pairs:
        return None
    orients = np.concatenate([bodies.orient_matrices(arrays["body_orient"], arrays) for arrays in having])
    directions = _directions(skeletons, np.array(geometry.flip_pairs)) @ orients
    spreads = _spread(directions)
    if spreads.min() > 0.1 or len(np.unique(orients.round(3), axis=0)) < 3:
        return None
    steadiest = np.abs(np.nanmean(directions[:, spreads.argmin()], 0))
    return "xyz"[int(steadiest.argmax())] if steadiest.max() > 0.95 else None


def _orient_fault(geometry: Geometry, sample: Views) -> Faults:
    try:
        spreads = orient_fit(geometry, sample)
    except UsageError:
        return {}  # The view's own checks report such a camera.
    if not spreads:
        return {}
    other_frame = "world" if geometry.points == "camera" else "camera"
    causes = {"inverted": "if it is inverted", "other frame": f"if it is in {other_frame} space, and they are not"}
    for reading, cause in causes.items():
        if spreads["declared"] > 0.1 and spreads.get(reading, np.inf) < min(0.1, spreads["declared"] / 4):
            return {
                "body orientation": f"{geometry.body_orient or geometry.body_pose} fits the 3D keypoints only {cause}"
            }
    if (axis := mirror_axis(geometry, sample)) not in (None, geometry.body_mirror):
        return {"body orientation": f"the left and right joints lie along another axis: body_mirror={axis!r}"}
    return {"body orientation": None} if spreads["declared"] <= 0.1 else {}


def _pairs_fault(geometry: Geometry, sample: Views) -> Faults:
    """Test typed pairs against the model's, or against those of keypoints that are the model's own joints."""
    typed = geometry.pairs_of("body_pose") if geometry.body_pose else None
    arrays = next((arrays for arrays in sample if arrays.get("body_pose", np.empty(0)).size), None)
    if typed is None or arrays is None:
        return {}
    rotations = bodies.pose_by_joint(arrays["body_pose"], arrays).shape[1]
    joints = arrays.get("keypoints3d", arrays.get("keypoints2d", np.empty((0, 0)))).shape[-2]
    if geometry.body_model:
        right = list(bodies.pose_layout(geometry, arrays).pairs or ())
    elif joints == rotations + 1 and geometry.flip_pairs and not any(0 in pair for pair in geometry.flip_pairs):
        right = [(int(one) - 1, int(other) - 1) for one, other in geometry.flip_pairs]
    else:
        return {}
    if {frozenset(pair) for pair in typed if len(set(pair)) == 2} == set(map(frozenset, right)):
        return {"body pairs": None}
    return {"body pairs": f"the pairs of {geometry.body_pose} are not those of its joints, which are {right}"}


def skeleton_misfit(geometry: Geometry, sample: Views) -> float | None:
    """Return how much the lengths of left and right bones differ, as a share. Under the right names, it is small."""
    skeletons = _skeletons(_with_body(sample, "keypoints3d"))
    if skeletons is None or not geometry.bones:
        return None
    bones = np.array(geometry.bones)
    twins = flip_order(tuple(geometry.flip_pairs or ()), skeletons.shape[1])[bones]
    own, mirrored = (np.linalg.norm(np.diff(skeletons[:, each], axis=2), axis=-1)[..., 0] for each in (bones, twins))
    with np.errstate(all="ignore"):
        shares = np.abs(own - mirrored) / (own + mirrored) * 2
    is_sided = (np.sort(bones) != np.sort(twins)).any(1) & np.isfinite(shares).any(0)
    return float(np.nanmean(shares[:, is_sided], 0).mean()) if is_sided.any() else None


def of_views(geometry: Geometry, sample: Views) -> Faults:
    return _root_fault(geometry, sample) | _orient_fault(geometry, sample) | _pairs_fault(geometry, sample)
