"""The labels of one view in its pixels: keypoints, bones, boxes and reprojected points, and how to paint them."""

import contextlib
import re
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from ...errors import UsageError
from ...geometry import arrays as views
from ...geometry import cameras
from ...geometry.arrays import Arrays
from ...geometry.declaration import Geometry
from .colors import distinct

Colour = tuple[int, ...]

BONE, BOX, REPROJECTED = (255, 255, 255), (0, 200, 90), (230, 0, 0)
LEFT, RIGHT, MIDDLE = (255, 150, 0), (0, 150, 255), (170, 220, 60)
FURTHER = (255, 60, 255)  # For points2d and points3d, such as predictions.
_MOST_FURTHER_POINTS = 2000
_OUTLINE = (0, 0, 0)
_FARTHEST = 1e5  # Pillow cannot draw to points that are much further away.
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


class Overlay(NamedTuple):
    """Positions are measured from the image's top left corner, whatever the geometry's `pixel_center`."""

    geometry: Geometry
    joints: np.ndarray  # As (instances, joints, 2), with NaN for those that are not visible.
    boxes: np.ndarray  # As (instances, 4): left, top, right, bottom.
    reprojected: np.ndarray  # As (points, 2).
    further: np.ndarray  # The same for the roles points2d and points3d.

    @classmethod
    def of(cls, geometry: Geometry, arrays: Arrays) -> "Overlay":
        points, visible = views.keypoints({})
        reprojected, further = None, np.empty((0, 2))
        with contextlib.suppress(UsageError):  # `check` says what is wrong with such a camera.
            points, visible = views.keypoints(cameras.with_keypoints2d(geometry, arrays))
            reprojected = cameras.reprojected(geometry, arrays) if "keypoints2d" in arrays else None
            further = _further_pixels(geometry, arrays)
        crosses = np.empty((0, 2)) if reprojected is None else reprojected.reshape(-1, 2)
        boxes = views.corners(geometry, arrays)
        shift = 0.5 - geometry.pixel_center
        return cls(
            geometry,
            joints=np.where(visible[..., None] & _is_near(points)[..., None], points + shift, np.nan),
            boxes=boxes[_is_near(boxes) & (boxes[:, 2:] > boxes[:, :2]).all(1)] + shift,
            reprojected=crosses[_is_near(crosses)] + shift,
            further=further[_is_near(further)] + shift,
        )

    def regions(self) -> list[np.ndarray]:
        """Left, top, right and bottom around each instance: around its joints, or if none has any, its box."""
        labelled = [joints[np.isfinite(joints).all(1)] for joints in self.joints]
        return [np.r_[points.min(0), points.max(0)] for points in labelled if len(points)] or list(self.boxes)


def _is_near(points: np.ndarray) -> np.ndarray:
    return np.asarray((np.abs(points) < _FARTHEST).all(-1))


def further_points(geometry: Geometry, arrays: Arrays, dimensions: int) -> np.ndarray:
    """Return the visible points of points2d or points3d, as (points, dimensions). A mesh is thinned out."""
    parts = [np.empty((0, dimensions))]
    for stored in views.of_role(arrays, f"points{dimensions}d"):
        has_depth = dimensions == 2 and geometry.third_column == "depth"
        positions, visible = views.positions_of(stored[..., :2] if has_depth else stored, dimensions)
        parts.append(positions[visible][:: 1 + int(visible.sum()) // _MOST_FURTHER_POINTS])
    return np.concatenate(parts)


def _further_pixels(geometry: Geometry, arrays: Arrays) -> np.ndarray:
    pixels = further_points(geometry, arrays, 2)
    if not cameras.can_project(geometry, arrays):
        return pixels
    camera = cameras.Camera.of(geometry, arrays)
    in_camera = cameras.to_camera_space(geometry, further_points(geometry, arrays, 3), camera)
    return np.concatenate([pixels, camera.seen_pixels(in_camera)])


def name_height(point: np.ndarray, all_points: np.ndarray, largest: float) -> float:
    """Return the font size for a joint's name. Those in a face or a hand are too small to cover each other."""
    distances = np.linalg.norm(all_points - point, axis=1)
    nearest = distances[distances > 0].min(initial=np.inf)
    return float(np.clip(nearest / 3, largest / 20, largest))


def bone_segments(joints: np.ndarray, geometry: Geometry) -> tuple[np.ndarray, np.ndarray]:
    """The bones whose ends have positions, as (bones, 2, dimensions), and the numbers of their joints."""
    bones = np.array(geometry.bones, int).reshape(-1, 2)
    if not joints.size:
        return np.empty((0, 2, joints.shape[-1])), bones[:0]
    segments = joints[:, bones].reshape(-1, 2, joints.shape[-1])
    is_whole = np.isfinite(segments).all((1, 2))
    return segments[is_whole], np.tile(bones, (len(joints), 1))[is_whole]


def joint_name(geometry: Geometry, number: int) -> str:
    return geometry.joints[number] if geometry.joints else str(number)


def side_colours(geometry: Geometry, count: int) -> np.ndarray:
    """For each joint, the colour of its side. Where the names do not tell, the first of a flip pair counts as left."""
    colours = [_colour_by_name(joint_name(geometry, number)) for number in range(count)]
    for one, other in geometry.flip_pairs or ():
        first, second = int(one), int(other)
        if first != second and max(first, second) < count and colours[first] == colours[second]:
            is_reversed = joint_name(geometry, first)[:1].lower() + joint_name(geometry, second)[:1].lower() == "rl"
            colours[first], colours[second] = (RIGHT, LEFT) if is_reversed else (LEFT, RIGHT)
    return np.array(colours, np.uint8).reshape(-1, 3)


def _colour_by_name(name: str) -> Colour:
    for word in map(str.lower, _WORD.findall(name)):
        if re.fullmatch(r"l[fhb]?|[fhb]l|left.*|.*left", word):
            return LEFT
        if re.fullmatch(r"r[fhb]?|[fhb]r|right.*|.*right", word):
            return RIGHT
    return MIDDLE


def paint(tile: Image.Image, scale: float, overlay: Overlay, by_side: bool = False) -> None:
    """`scale` leads from the view's pixels to the tile's. Reprojected points are crosses, and further ones squares."""
    pen = ImageDraw.Draw(tile)
    radius = max(2.0, max(tile.size) / 120)
    if overlay.joints.size and overlay.regions():  # The dots of a small subject must not cover it.
        smallest = min(float((region[2:] - region[:2]).max()) for region in overlay.regions())
        radius = max(2.0, min(radius, smallest * scale / 40))

    def on_tile(points: np.ndarray) -> list[float]:
        return list((points * scale - 0.5).ravel().tolist())

    for box in overlay.boxes:
        pen.rectangle(on_tile(box), outline=BOX)
    for segment in bone_segments(overlay.joints, overlay.geometry)[0]:
        pen.line(on_tile(segment), BONE, round(radius / 2))
    for x, y in map(on_tile, overlay.reprojected):
        pen.line((x - radius - 1, y, x + radius + 1, y), REPROJECTED)
        pen.line((x, y - radius - 1, x, y + radius + 1), REPROJECTED)
    side = radius if len(overlay.further) < 200 else 0.5
    for x, y in map(on_tile, overlay.further):
        pen.rectangle((x - side, y - side, x + side, y + side), outline=FURTHER)
    sides = side_colours(overlay.geometry, overlay.joints.shape[1]).tolist()
    for instance, number in np.argwhere(np.isfinite(overlay.joints).all(-1)).tolist():
        x, y = on_tile(overlay.joints[instance, number])
        colour = tuple(sides[number]) if by_side else distinct(number + 1)
        pen.ellipse((x - radius, y - radius, x + radius, y + radius), colour, _OUTLINE)
