"""The values of one view as arrays by role, and how to read keypoints and boxes from them."""

import numpy as np

from .arguments import Arguments, Key, role_name

Arrays = dict[Key, np.ndarray]  # A view has no entry for a field that it lacks.
SIDE_OF_SCALE_1 = 200  # In pixels, for `box_scale`.
Size = tuple[int, int]  # Height and width.


def of_role(arrays: Arrays, role: str) -> list[np.ndarray]:
    """The arrays of a role that takes a list."""
    return [array for key, array in arrays.items() if role_name(key) == role]


def flagged(points: np.ndarray, dimensions: int, visible: np.ndarray | None = None) -> np.ndarray:
    """True for each joint, unless its last column or the field `visible` is 0 or less."""
    has_column = points.shape[-1] > dimensions
    flags = points[..., dimensions] > 0 if has_column else np.ones(points.shape[:-1], bool)
    if visible is not None:
        flags = flags & (visible.reshape(flags.shape) > 0)
    return flags


def labelled(points: np.ndarray, dimensions: int, visible: np.ndarray | None = None) -> np.ndarray:
    """False for a joint that is marked as having no position: all -1, or all 0 and not visible."""
    positions = points[..., :dimensions]
    all_minus_one = (positions == -1).all(-1)
    hidden_at_zero = (positions == 0).all(-1) & ~flagged(points, dimensions, visible)
    return np.asarray(~(all_minus_one | hidden_at_zero))


def positions_of(
    points: np.ndarray | None, dimensions: int, visible: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Positions as (instances, joints, dimensions), with NaN for joints that have none, and which are visible."""
    if points is None or not points.size:
        return np.empty((0, 0, dimensions)), np.empty((0, 0), bool)
    points = points.reshape(-1, *points.shape[-2:])
    positions = points[..., :dimensions].astype(float)
    positions[~labelled(points, dimensions, visible)] = np.nan
    # A joint that one view does not see still has its place in 3D.
    flags = flagged(points, dimensions, visible if dimensions == 2 else None)
    return positions, flags & ~np.isnan(positions).any(-1)


def keypoints(arrays: Arrays, role: str = "keypoints2d") -> tuple[np.ndarray, np.ndarray]:
    """`positions_of` the 2D or the 3D keypoints."""
    dimensions = 2 if role == "keypoints2d" else 3
    return positions_of(arrays.get(role), dimensions, arrays.get("visible"))


def looks_like_depth(column: np.ndarray) -> bool:
    """Whether these values are no visibility flags or confidences, which are -1, from 0 to 3, 100 or 255."""
    values = column[np.isfinite(column)]
    is_confidence = (values >= 0) & (values <= 2)
    return not (is_confidence | np.isin(values, (-1, 3, 100, 255))).all()


def corners(geometry: Arguments, arrays: Arrays) -> np.ndarray:
    """The boxes as (instances, 4): left, top, right, bottom."""
    if "box_center" in arrays and "box_scale" in arrays and arrays["box_center"].size:
        centers = arrays["box_center"].reshape(-1, 2).astype(float)
        half_sides = arrays["box_scale"].reshape(len(centers), -1) * (SIDE_OF_SCALE_1 / 2)
        return np.concatenate([centers - half_sides, centers + half_sides], 1)
    if "bbox" not in arrays:
        return np.empty((0, 4))
    stored = arrays["bbox"]
    boxes = stored.reshape(-1, stored.shape[-1])[:, :4].astype(float)
    if geometry.bbox_format == "xywh":
        boxes[:, 2:] += boxes[:, :2]
    return boxes


def inside(pixels: np.ndarray, size: Size, pixel_center: float, margin: float = 0) -> np.ndarray:
    """Which pixels are on an image of this size, or within `margin` of it."""
    height, width = size
    from_corner = pixels + (0.5 - pixel_center)
    return np.asarray(((from_corner >= -margin) & (from_corner <= (width + margin, height + margin))).all(-1))


def instance_count(arrays: Arrays) -> int | None:
    """The length of the axis for instances, if the keypoints or boxes have one."""
    for role, ndim in (("keypoints2d", 3), ("keypoints3d", 3), ("bbox", 2), ("box_center", 2), ("crowd", 1)):
        if role in arrays and arrays[role].ndim == ndim:
            return len(arrays[role])
    return None
