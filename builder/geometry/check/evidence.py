"""Faults that only many views together can show, since exact data may look that way in any one of them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...errors import UsageError
from .. import arrays as views
from .. import cameras, shapes
from ..arguments import Key, role_name
from ..arrays import Arrays
from ..cameras import Camera
from ..declaration import Geometry
from . import body_evidence
from .role_checks import Faults, on_masks

Views = Sequence[Arrays]
_FEWEST_IN_SIGHT = 1 / 3


def of_views(geometry: Geometry, sample: Views, is_crop: bool) -> Faults:
    """A crop may leave out most of what its source shows, so nothing needs to be in sight there."""
    faults = third_columns(geometry, sample) | boxes(geometry, sample) | body_evidence.of_views(geometry, sample)
    faults |= facing(geometry, sample) | centred_boxes(geometry, sample)
    if not is_crop:
        faults |= units(geometry, sample) | in_sight(geometry, sample)
    return faults


def _fields_of(geometry: Geometry, *role_names: str) -> dict[Key, str]:
    return {key: field for key, field in geometry.fields().items() if role_name(key) in role_names}


def third_columns(geometry: Geometry, sample: Views) -> Faults:
    """Whether what is taken for a visibility is depth."""
    faults: Faults = {}
    for key, field in _fields_of(geometry, "keypoints2d", "points2d").items():
        having = [arrays for arrays in sample if key in arrays and arrays[key].shape[-1] == 3]
        if having and geometry.third_column is None:
            faults.setdefault("visibility", None)
            column = np.concatenate([arrays[key][..., 2].ravel() for arrays in having])
            if views.looks_like_depth(column) or (key == "keypoints2d" and _follows_depth(geometry, having)):
                faults["visibility"] = (
                    f"the third column of {field} runs from {np.nanmin(column):.4g} to {np.nanmax(column):.4g}, and "
                    "looks like depth. Declare third_column='depth', or third_column='visibility' if it is one"
                )
    return faults


def _follows_depth(geometry: Geometry, sample: Views) -> bool:
    """Depths of up to two metres look like confidences, but they rise and fall with the 3D keypoints' z."""
    correlations = []
    for arrays in sample:
        if "keypoints3d" in arrays and (geometry.points == "camera" or cameras.has_pose(geometry, arrays)):
            z = cameras.in_camera(geometry, arrays, Camera.of(geometry, arrays))[..., 2].ravel()
            column = arrays["keypoints2d"][..., 2].ravel()
            known = np.isfinite(z) & np.isfinite(column)
            if len(np.unique(column[known])) > 3 and np.ptp(z[known]) > 0:
                correlations.append(abs(np.corrcoef(z[known], column[known])[0, 1]))
    return bool(correlations) and float(np.median(correlations)) > 0.999


def _coordinates(geometry: Geometry, arrays: Arrays, key: Key) -> np.ndarray:
    """The points of a 2D role that have a position, as (n, 2)."""
    if key == "bbox":
        points = views.corners(geometry, arrays).reshape(-1, 2)
        return np.asarray(points[points.any(1) & np.isfinite(points).all(1)])
    stored = arrays[key][..., :2] if geometry.third_column == "depth" else arrays[key]
    points, visible = views.positions_of(stored, 2, arrays.get("visible") if key == "keypoints2d" else None)
    return np.asarray(points[visible])


def units(geometry: Geometry, sample: Views) -> Faults:
    """Whether 2D points or boxes are normalised, and so lie within the first pixels of a much larger image."""
    faults: Faults = {}
    large = [arrays for arrays in sample if min(shapes.size_of(arrays) or (0,)) >= 16]
    for key, field in _fields_of(geometry, "keypoints2d", "points2d", "bbox").items():
        points = np.concatenate(
            [np.empty((0, 2)), *(_coordinates(geometry, each, key) for each in large if key in each)]
        )
        if len(points) > 1:
            faults.setdefault("units", None)
            if np.quantile(np.abs(points), 0.9) <= 1.5 and (points % 1).any():
                faults["units"] = f"{field} looks normalised to the size of the image. Store it in pixels"
    return faults


class Sight(NamedTuple):
    """Shares of some points, over many views."""

    in_frame: float
    behind: float
    on_mask: float | None  # Of those in the frame.


def sight(geometry: Geometry, sample: Views, key: Key = "keypoints3d") -> Sight | None:
    """Where the points of a role land. None if no view has such points and what it takes to place them."""
    in_frame, behind, on_mask = [], [], []
    for arrays in sample:
        placed = _pixels_of(geometry, arrays, key) if key in arrays and arrays[key].size else None
        if placed is None:
            continue
        pixels, is_behind = placed
        size = shapes.size_of(arrays)
        inside = views.inside(pixels, size, geometry.pixel_center, 1) if size else ~is_behind
        in_frame += inside.tolist()
        behind += is_behind.tolist()
        if masks := [mask for mask in views.of_role(arrays, "masks") if mask.shape[:2] == size]:
            on_mask += on_masks(pixels[inside][:200] - geometry.pixel_center, masks, 1).tolist()
    if not in_frame:
        return None
    return Sight(float(np.mean(in_frame)), float(np.mean(behind)), float(np.mean(on_mask)) if on_mask else None)


def _pixels_of(geometry: Geometry, arrays: Arrays, key: Key) -> tuple[np.ndarray, np.ndarray] | None:
    """The pixels of the points that are not marked as unseen, and which of them are behind the camera."""
    if role_name(key).endswith("2d"):
        pixels = _coordinates(geometry, arrays, key)
        return (pixels, np.zeros(len(pixels), bool)) if shapes.size_of(arrays) else None
    if not cameras.can_project(geometry, arrays):
        return None
    points, known = views.positions_of(arrays[key], 3)
    if key == "keypoints3d" and "visible" in arrays:
        known &= arrays["visible"].reshape(known.shape) > 0
    camera = Camera.of(geometry, arrays)
    points = cameras.to_camera_space(geometry, points[known], camera)
    return camera.seen_pixels(points), points[:, 2] <= 0


def in_sight(geometry: Geometry, sample: Views) -> Faults:
    """Whether the cameras see the points. This is all the evidence there is for cameras with no 2D keypoints."""
    faults: Faults = {}
    seen = "keypoints2d" if geometry.keypoints2d else "keypoints3d"
    for key, field in _fields_of(geometry, seen, "points2d", "points3d").items():
        try:
            shares = sight(geometry, sample, key)
        except UsageError:
            continue  # The view's own checks report such a camera.
        if shares is None:
            continue
        faults.setdefault("points in sight", None)
        # The points of a scene surround a camera, so fewer of those need to be in sight than of a skeleton.
        if shares.in_frame < (0.02 if role_name(key) == "points3d" else _FEWEST_IN_SIGHT):
            behind = f", and {shares.behind:.0%} are behind the camera" if shares.behind else ""
            faults["points in sight"] = f"only {shares.in_frame:.0%} of the points of {field} are in the frame{behind}"
    return faults


class BoxFit(NamedTuple):
    """How the boxes of many instances fit in one format. A value is NaN if there is nothing to compare with."""

    all_valid: bool
    on_image: float  # The mean share of a box's area.
    holding: float  # The share of the visible keypoints that are in their box.
    area: float  # The median.
    off_centre: float  # The median distance from the middle of a box to that of its keypoints, in its own size.


def box_fit(geometry: Geometry, sample: Views, bbox_format: str) -> BoxFit:
    all_valid = True
    on_image, holding, areas, off_centre = [], [], [], []
    for arrays in (each for each in sample if "bbox" in each):
        stored = arrays["bbox"].reshape(-1, arrays["bbox"].shape[-1])[:, :4]
        points, visible = views.keypoints(cameras.with_keypoints2d(geometry, arrays))
        size = shapes.size_of(arrays)
        for number, box in enumerate(views.corners(replace(geometry, bbox_format=bbox_format), arrays)):
            if not np.isfinite(box).all() or not stored[number].any() or (stored[number] == -1).all():
                continue
            low, high = box[:2], box[2:]
            if not (high > low).all():
                all_valid = all_valid and bool((high >= low).all())
                continue
            areas.append(np.prod(high - low))
            if size:
                on_image.append(np.prod(high.clip(0, size[::-1]) - low.clip(0, size[::-1])) / areas[-1])
            if number < len(points) and visible[number].any():
                joints, margin = points[number][visible[number]], 1 + 0.05 * (high - low)
                holding += ((joints >= low - margin) & (joints <= high + margin)).all(1).tolist()
                middle = (joints.min(0) + joints.max(0)) / 2
                off_centre.append(np.abs((middle - (low + high) / 2) / (high - low)).max())

    return BoxFit(
        all_valid=all_valid,
        on_image=float(np.mean(on_image or np.nan)),
        holding=float(np.mean(holding or np.nan)),
        area=float(np.median(areas or np.nan)),
        off_centre=float(np.median(off_centre or np.nan)),
    )


def box_format(geometry: Geometry, sample: Views) -> str | None:
    """The format that the boxes are in, if the data shows it.

    Corners that are misread as xywh give a larger box that still holds the keypoints, so holding them is no proof.
    """
    corners, sized = box_fit(geometry, sample, "xyxy"), box_fit(geometry, sample, "xywh")
    if not corners.all_valid or corners.holding < 0.6:
        return "xywh" if sized.all_valid and not sized.holding < 0.6 and sized.area > 0 else None
    if corners.holding >= 0.95:
        is_tighter = sized.area > 1.2 * corners.area and corners.off_centre < 0.5 * sized.off_centre
        return "xyxy" if is_tighter or sized.holding < 0.6 else None
    if sized.holding >= 0.95:
        return "xywh"
    return "xyxy" if corners.on_image > 0.95 and sized.on_image < 0.6 else None


def boxes(geometry: Geometry, sample: Views) -> Faults:
    if not geometry.bbox:
        return {}
    try:
        declared, shown = box_fit(geometry, sample, geometry.bbox_format), box_format(geometry, sample)
    except UsageError:
        return {}  # The view's own checks report such a camera.
    if shown == "xyxy" != geometry.bbox_format or (shown and (not declared.all_valid or declared.holding < 0.6)):
        return {"boxes": f"{geometry.bbox} fits only with bbox_format={shown!r}"}
    if declared.holding < 0.6:
        return {
            "boxes": f"only {declared.holding:.0%} of the visible keypoints are in their box. {geometry.bbox} must "
            "start with the left and the top edge, and not with the centre"
        }
    return {"boxes": None} if declared.holding >= 0 or shown else {}


def weak_perspective_misfit(geometry: Geometry, sample: Views) -> float | None:
    """Return how far the 2D keypoints are from a scaled copy of the 3D ones, in their own spread.

    It is small if the 3D ones are in camera space, and it needs no camera.
    """
    misfits = []
    for arrays in sample:
        if "keypoints2d" not in arrays or not arrays.get("keypoints3d", np.empty(0)).size:
            continue
        pixels, seen = views.keypoints(cameras.with_keypoints2d(geometry, arrays))
        points, known = views.keypoints(arrays, "keypoints3d")
        for flat, spatial, usable in zip(pixels, points * cameras.AXES[geometry.axes], seen & known, strict=True):
            if usable.sum() < 4:
                continue
            flat, spatial = flat[usable] - flat[usable].mean(0), spatial[usable, :2] - spatial[usable, :2].mean(0)
            if flat.any() and spatial.any():
                scale = max((flat * spatial).sum() / (spatial**2).sum(), 0)
                misfits.append(np.linalg.norm(flat - scale * spatial) / np.linalg.norm(flat))
    return float(np.median(misfits)) if misfits else None


def facing(geometry: Geometry, sample: Views) -> Faults:
    """With no camera, this is all that can show that the 3D keypoints are in camera space."""
    if geometry.points != "camera" or geometry.has_intrinsics:
        return {}
    misfit = weak_perspective_misfit(geometry, sample)
    if misfit is None:
        return {}
    text = f"{geometry.keypoints3d} does not look like {geometry.keypoints2d} from the camera. Look at points and axes"
    return {"3D against 2D": text if misfit > 0.5 else None}


def centred_boxes(geometry: Geometry, sample: Views) -> Faults:
    holding = []
    for arrays in sample if geometry.box_center else ():
        points, visible = views.keypoints(cameras.with_keypoints2d(geometry, arrays))
        for box, joints, seen in zip(views.corners(geometry, arrays), points, visible, strict=False):
            holding += ((joints[seen] >= box[:2] - 1) & (joints[seen] <= box[2:] + 1)).all(1).tolist()
    if not holding:
        return {}
    text = f"only {np.mean(holding):.0%} of the visible keypoints are in their box, whose side is 200 times the scale"
    return {"boxes": text if np.mean(holding) < 0.6 else None}
