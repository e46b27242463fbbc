"""How a crop moves the value of each role. `roles.py` has the table that names these functions.

Each takes the `Move`, the key of a field and its stored array. It returns the new values in the set's own convention,
and the caller restores the stored shape and dtype. A mirror also mirrors the world in x, or R would be no rotation.
"""

import functools
import math
from typing import Any

import numpy as np

from ...errors import UsageError
from .. import arrays as views
from .. import bodies, cameras, depth, rotations
from ..arguments import Arguments, Key
from ..arrays import Arrays
from ..cameras import AXES, Camera, Intrinsics
from ..lenses import AnyLens
from . import images
from .warps import PerspectiveWarp, Warp

Pairs = tuple[tuple[int, int], ...]
_MIRROR = np.diag([-1.0, 1.0, 1.0])
_FEW_NUMBERS = 128


class Move:
    """One crop of one view's arrays, with what several roles need worked out once.

    After a join, `intrinsics` may be those of another set. With `shared_3d`, all
    views of a pose have the same 3D keypoints, so those cannot say what one view sees.
    """

    def __init__(
        self, geometry: Arguments, arrays: Arrays, warp: Warp, intrinsics: Intrinsics, shared_3d: bool
    ) -> None:
        self.geometry, self.arrays, self.warp = geometry, arrays, warp
        self.mirrored, self.shared_3d = warp.framing.mirrored, shared_3d
        self.results: Arrays = {}
        self._intrinsics = intrinsics
        self._camera: tuple[np.ndarray, np.ndarray, AnyLens] | None = None

    def camera(self) -> tuple[np.ndarray, np.ndarray, AnyLens]:
        """The new K, the turn of OpenCV's camera space, and the new lens."""
        if self._camera is None:
            self._camera = self.warp.camera(Camera.at_origin(*self._intrinsics))
        return self._camera

    def turn(self, axes: str) -> np.ndarray:
        """The matrix that moves camera space, in these axes."""
        turn = self.camera()[1]
        if axes == "opencv":
            return turn
        return np.asarray(turn * np.outer(AXES[axes], AXES[axes]))

    def points_matrix(self) -> np.ndarray | None:
        """The matrix that moves 3D points, or None if they stay."""
        if self.geometry.points == "camera":
            return self.turn(self.geometry.axes)
        return _MIRROR if self.mirrored else None

    def outside(self, pixels: np.ndarray) -> np.ndarray:
        """Which pixels of the crop are off it. NaN is off it too."""
        width, height, center = self.warp.framing[:3]
        middle, half_size = _frame(width, height, center)
        is_within = np.abs(pixels - middle) <= half_size
        return np.asarray(~(is_within[..., 0] & is_within[..., 1]))

    def all_inside(self, pixels: np.ndarray) -> bool:
        """A quick look that spares most crops `outside`. For a few numbers, lists are quicker than numpy."""
        if not 0 < pixels.size <= _FEW_NUMBERS:
            return False
        width, height, center = self.warp.framing[:3]
        numbers, edge = pixels.ravel().tolist(), center - 0.5
        has_no_nan = math.isfinite(sum(numbers))
        return (
            has_no_nan
            and min(numbers) > edge
            and max(numbers[::2]) < width + edge
            and max(numbers[1::2]) < height + edge
        )

    def keypoints_leaving(self) -> np.ndarray | None:
        """Which keypoints have a position that is off the crop, by the 2D ones or else the projected 3D ones."""
        if self.geometry.keypoints2d:
            stored = self.arrays.get("keypoints2d")
            if stored is None:
                return None
            return np.asarray(self.outside(self.warp.pixels(stored[..., :2])) & ~np.isnan(stored[..., 0]))
        pixels = cameras.projected(self.geometry, self.arrays)
        if pixels is None:
            return None
        has_position = ~np.isnan(views.keypoints(self.arrays, "keypoints3d")[0][..., 0]).reshape(pixels.shape[:-1])
        return np.asarray(self.outside(self.warp.pixels(pixels)) & has_position)

    def swapped(self, pairs: Any, values: np.ndarray, axis: int) -> np.ndarray:
        """Under a mirror, each item along this axis changes places with its twin."""
        if not (self.mirrored and pairs and values.size):
            return values
        return values.take(flip_order(pairs, values.shape[axis]), axis)


@functools.lru_cache(maxsize=64)
def _frame(width: int, height: int, pixel_center: float) -> tuple[np.ndarray, np.ndarray]:
    half_size = np.array([width, height]) / 2
    return half_size + (pixel_center - 0.5), half_size


@functools.lru_cache(maxsize=64)
def flip_order(pairs: Pairs, count: int) -> np.ndarray:
    order = np.arange(count)
    for left, right in pairs:
        order[left], order[right] = right, left
    return order


def image(move: Move, key: Key, stored: np.ndarray) -> np.ndarray:
    return images.interpolated(move.warp, stored, key)


def mask(move: Move, key: Key, stored: np.ndarray) -> np.ndarray:
    crop = images.nearest(move.warp, stored, key)
    if move.mirrored:
        pairs = move.geometry.pairs_of(key)
        if pairs is None:
            refuse_parts(move.geometry.field_of(key), crop)
        for left, right in pairs or ():
            was_left, was_right = crop == left, crop == right
            crop[was_left], crop[was_right] = right, left
    return crop


def refuse_parts(field: str, ids: np.ndarray) -> None:
    """Refuse to mirror a mask that has no pairs, if it has several ids, since those may be left and right parts."""
    if np.count_nonzero(ids) not in (0, np.count_nonzero(ids == ids.max())):
        raise UsageError(
            f"a flip must swap the left and right parts of {field}, which has several ids. Declare which those are, "
            f"as in pairs={{{field!r}: [(1, 2)]}}, or pairs={{{field!r}: []}} if its ids have no sides."
        )


def depth_map(move: Move, key: Key, stored: np.ndarray) -> np.ndarray:
    """Only a perspective crop changes z. The distance along a ray never changes."""
    crop = images.nearest(move.warp, stored, key)
    if not isinstance(move.warp, PerspectiveWarp) or move.geometry.depth_kind == "distance":
        return crop
    on_surface = depth.has_surface(crop)
    z = crop[on_surface] / move.warp.source_z().reshape(crop.shape)[on_surface]
    if crop.dtype.kind in "iu":
        # A depth that no longer fits the dtype becomes "no surface", since the largest value would be a wrong one.
        z = np.where(z.round() > np.iinfo(crop.dtype).max, 0, z.round())
    crop[on_surface] = z
    return crop


def normal_map(move: Move, key: Key, stored: np.ndarray) -> np.ndarray:
    crop = images.nearest(move.warp, stored, key)
    vectors = depth.decode(crop)
    foreground = depth.is_foreground(vectors)
    turn = move.turn(move.geometry.normal_axes or move.geometry.axes)
    crop[foreground, :3] = depth.encode(vectors[foreground] @ turn.T, crop.dtype)
    return crop


def intrinsic_matrix(move: Move, key: Key, stored: np.ndarray) -> np.ndarray:
    return move.camera()[0]


def focal_length(move: Move, key: Key, stored: np.ndarray) -> np.ndarray:
    return move.camera()[0].diagonal()[: stored.size].copy()


def principal_point(move: Move, key: Key, stored: np.ndarray) -> np.ndarray:
    return move.camera()[0][:2, 2].copy()


def distortion(move: Move, key: Key, stored: np.ndarray) -> np.ndarray:
    return np.array(move.camera()[2][: stored.size], float)


def rotation(move: Move, key: Key, stored: np.ndarray) -> np.ndarray:
    geometry, matrix = move.geometry, rotations.as_matrix(stored)
    is_transposed = (geometry.direction == "world_to_camera") == geometry.on_row_vectors
    new = move.turn(geometry.axes).dot(matrix.T if is_transposed else matrix)
    if move.mirrored:
        new = new.dot(_MIRROR)
    if is_transposed:
        new = np.ascontiguousarray(new.T)
    return rotations.to_vectors(new[None]) if stored.size == 3 else new


def translation(move: Move, key: Key, stored: np.ndarray) -> np.ndarray:
    if move.geometry.direction == "world_to_camera":
        return np.asarray(move.turn(move.geometry.axes).dot(stored.ravel()))
    # This is the camera's place in the world.
    return np.asarray(_MIRROR.dot(stored.ravel())) if move.mirrored else stored.astype(float)


def extrinsics(move: Move, key: Key, stored: np.ndarray) -> np.ndarray:
    new = stored.astype(float)
    R, t = cameras.split_extrinsics(move.geometry, new)
    R[:], t[:] = rotation(move, key, R), translation(move, key, t)
    return new


def keypoints2d(move: Move, key: Key, stored: np.ndarray) -> np.ndarray:
    return move.swapped(move.geometry.flip_pairs, _points2d(move, key, stored, move.arrays.get("visible")), -2)


def points2d(move: Move, key: Key, stored: np.ndarray) -> np.ndarray:
    return move.swapped(move.geometry.pairs_of(key), _points2d(move, key, stored, None), -2)


def _points2d(move: Move, key: Key, stored: np.ndarray, visible: np.ndarray | None) -> np.ndarray:
    if stored.shape[-1] == 2:
        new = move.warp.pixels(stored)
        _keep_unlabelled(new, stored, 2, visible)
    elif move.geometry.third_column == "depth":
        new = np.concatenate((move.warp.pixels(stored[..., :2]), stored[..., 2:]), -1)
        _keep_unlabelled(new[..., :2], stored[..., :2], 2, visible)
        if isinstance(move.warp, PerspectiveWarp):
            raise UsageError(
                f"a perspective crop changes depth, and cannot tell what the depths in {move.geometry.field_of(key)} "
                "are measured from. Leave that field out with columns=, and use the 3D keypoints."
            )
    else:
        pixels = move.warp.pixels(stored[..., :2])
        new = np.concatenate((pixels, stored[..., 2:]), -1)
        _check_visibility(move.geometry, key, stored[..., 2])
        if not move.all_inside(pixels):
            new[move.outside(pixels) & ~np.isnan(stored[..., 0]), 2] = 0
        _keep_unlabelled(new, stored, 2, visible)
    return new


def _check_visibility(geometry: Arguments, key: Key, column: np.ndarray) -> None:
    values = column.ravel().tolist()
    if geometry.third_column or not values or (min(values) >= 0 and max(values) <= 2):
        return
    if views.looks_like_depth(column):
        raise UsageError(
            f"the third column of {geometry.field_of(key)} does not look like a visibility, which a crop would "
            "change. Declare third_column='depth', or third_column='visibility'."
        )


def keypoints3d(move: Move, key: Key, stored: np.ndarray) -> np.ndarray:
    new = _points3d(move, stored)
    is_only_visibility = stored.shape[-1] == 4 and not (move.geometry.keypoints2d or move.geometry.visible)
    if is_only_visibility and not move.shared_3d:
        leaving = move.keypoints_leaving()
        if leaving is not None:
            new = new.copy()
            new[leaving, 3] = 0
    return move.swapped(move.geometry.flip_pairs, new, -2)


def points3d(move: Move, key: Key, stored: np.ndarray) -> np.ndarray:
    return move.swapped(move.geometry.pairs_of(key), _points3d(move, stored), -2)


def _points3d(move: Move, stored: np.ndarray) -> np.ndarray:
    matrix = move.points_matrix()
    if matrix is None:
        return stored if stored.dtype.kind == "f" else stored.astype(float)
    new = stored.astype(float)
    new[..., :3] = new[..., :3].dot(matrix.T)
    _keep_unlabelled(new, stored, 3, None)
    return new


def _keep_unlabelled(new: np.ndarray, stored: np.ndarray, dimensions: int, visible: np.ndarray | None) -> None:
    # Most rows have no such joint, and for a few numbers a set is quicker than numpy.
    if not {0, -1}.isdisjoint(stored[..., 0].ravel().tolist()):
        unlabelled = ~views.labelled(stored, dimensions, visible)
        new[unlabelled] = stored[unlabelled]


def visibility(move: Move, key: Key, stored: np.ndarray) -> np.ndarray:
    leaving = move.keypoints_leaving()
    if leaving is not None:
        new = stored.reshape(leaving.shape) * ~leaving
    elif "keypoints3d" in move.arrays:
        new = stored.reshape(move.arrays["keypoints3d"].shape[:-1])
    else:
        new = stored
    return move.swapped(move.geometry.flip_pairs, new, -1)


def boxes(move: Move, key: Key, stored: np.ndarray) -> np.ndarray:
    is_xywh = move.geometry.bbox_format == "xywh"
    new = stored.reshape(-1, stored.shape[-1]).tolist()
    for box in new:
        left, top, right, bottom = box[:4]
        if not (left or top or right or bottom):
            continue  # Zeros stand for no box.
        if is_xywh:
            left, top, right, bottom = move.warp.box((left, top, left + right, top + bottom))
            box[:4] = left, top, right - left, bottom - top
        else:
            box[:4] = move.warp.box((left, top, right, bottom))
    return np.array(new, float)


def box_center(move: Move, key: Key, stored: np.ndarray) -> np.ndarray:
    return move.warp.pixels(stored)


def box_scale(move: Move, key: Key, stored: np.ndarray) -> np.ndarray:
    """The box stays upright and keeps its shape, so only the zoom at its centre counts."""
    if "box_center" not in move.arrays or not stored.size:
        return stored
    centers = move.arrays["box_center"].reshape(-1, 1, 2)
    moved = move.warp.pixels(centers + np.array([(0.0, 0), (1, 0), (0, 1)]))
    zooms = np.sqrt(np.abs(np.linalg.det(np.nan_to_num(moved[:, 1:] - moved[:, :1]))))
    return np.asarray(stored.reshape(len(zooms), -1) * zooms[:, None])


def _turned_orients(move: Move, matrix: np.ndarray, orients: np.ndarray) -> np.ndarray:
    new: np.ndarray = matrix @ orients
    if move.mirrored:
        new *= bodies.MIRRORS[move.geometry.body_mirror]
    return new


def body_orient(move: Move, key: Key, stored: np.ndarray) -> np.ndarray:
    matrix = move.points_matrix()
    if matrix is None or not stored.size:
        return stored
    new = _turned_orients(move, matrix, bodies.orient_matrices(stored, move.arrays))
    return new if bodies.orient_is_matrix(stored, move.arrays) else rotations.to_vectors(new)


def _mirrored_rotations(move: Move, by_joint: np.ndarray) -> np.ndarray:
    """With S the model's own mirror, a rotation R becomes S R S. As a rotation vector, that is -S v."""
    signs = np.array(bodies.MIRRORS[move.geometry.body_mirror])
    return np.asarray(by_joint * (np.outer(signs, signs) if by_joint.ndim == 4 else -signs))


def body_pose(move: Move, key: Key, stored: np.ndarray) -> np.ndarray:
    """A joint gets the mirrored rotation of its twin. A global rotation at the start turns as `body_orient` does."""
    matrix = move.points_matrix()
    if not stored.size or matrix is None or (not move.mirrored and np.array_equal(matrix, np.eye(3))):
        return stored
    layout = bodies.pose_layout(move.geometry, move.arrays)
    new = bodies.pose_by_joint(stored, move.arrays).astype(float)
    if move.mirrored:
        bodies.check_mirror(move.geometry, move.arrays)
        new = move.swapped(layout.pairs, _mirrored_rotations(move, new), 1)
    if bodies.pose_has_global_rotation(move.geometry, move.arrays):
        turned = _turned_orients(move, matrix, bodies.first_rotations(move.arrays))
        new[:, 0] = turned if new.ndim == 4 else rotations.to_vectors(turned)
    return new


def body_part(move: Move, key: Key, stored: np.ndarray) -> np.ndarray:
    if not move.mirrored or not stored.size:
        return stored
    bodies.check_mirror(move.geometry, move.arrays)
    side, _, rest = str(key).partition("_")
    twin = {"left": f"right_{rest}", "right": f"left_{rest}"}.get(side, key)
    if twin not in move.arrays or move.arrays[twin].shape != stored.shape:
        raise UsageError(f"a flip swaps {move.geometry.field_of(key)} with the {twin} of body_parts, which it lacks.")
    return _mirrored_rotations(move, bodies.pose_by_joint(move.arrays[twin], move.arrays))


def body_translation(move: Move, key: Key, stored: np.ndarray) -> np.ndarray:
    """The model turns about its root and not about the origin, so the translation changes as the root's place does."""
    matrix = move.points_matrix()
    if matrix is None or not stored.size or np.array_equal(matrix, np.eye(3)):
        return stored
    roots = bodies.posed_roots(move.geometry.body_root, move.arrays, views.keypoints(move.arrays, "keypoints3d")[0])
    if roots is None:
        raise UsageError(f"{move.geometry.body_translation} cannot move, since the view lacks the body's root.")
    return np.asarray(stored.reshape(-1, 3) + roots @ matrix.T - roots)
