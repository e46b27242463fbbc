"""Keypoints, bones, boxes and reprojected points, drawn over an image."""

import contextlib

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from ..errors import UsageError
from ..geometry import arrays as views
from ..geometry import cameras
from ..geometry.arrays import Arrays
from ..geometry.declaration import Geometry

_BONE, _BOX, _REPROJECTED, _OUTLINE = (255, 255, 255), (0, 200, 90), (230, 0, 0), (0, 0, 0)


def distinct(value: int) -> tuple[int, ...]:
    """Steps of the golden angle keep neighbouring values far apart in hue."""
    return ImageColor.getrgb(f"hsv({value * 137.508 % 360:.1f},{85 - value % 3 * 20}%,100%)") if value else (0, 0, 0)


def draw(tile: Image.Image, scale: float, geometry: Geometry, arrays: Arrays) -> None:
    """`scale` leads from the view's pixels to the tile's. Reprojected points are crosses."""
    pen, radius = ImageDraw.Draw(tile), max(2.0, max(tile.size) / 120)

    def placed(points: np.ndarray) -> list[tuple[float, float] | None]:
        found = ((points + 0.5 - geometry.pixel_center) * scale - 0.5).tolist()
        return [(x, y) if abs(x) < 1e5 and abs(y) < 1e5 else None for x, y in found]

    for box in views.corners(geometry, arrays):
        first, last = placed(box.reshape(2, 2))
        if first and last and first[0] < last[0] and first[1] < last[1]:
            pen.rectangle((*first, *last), outline=_BOX)
    points, visible = views.keypoints({})
    with contextlib.suppress(UsageError):  # `check` says what is wrong with such a camera.
        points, visible = views.keypoints(cameras.with_keypoints2d(geometry, arrays))
    instances = [placed(each) for each in np.where(visible[..., None], points, np.nan)]
    for joints in instances:
        for one, other in geometry.bones:
            if (start := joints[int(one)]) and (end := joints[int(other)]):
                pen.line((start, end), _BONE, round(radius / 2))
    with contextlib.suppress(UsageError):  # `check` says what is wrong with such a camera.
        pixels = cameras.reprojected(geometry, arrays) if "keypoints2d" in arrays else None
        for x, y in () if pixels is None else filter(None, placed(pixels.reshape(-1, 2))):
            pen.line((x - radius - 1, y, x + radius + 1, y), _REPROJECTED)
            pen.line((x, y - radius - 1, x, y + radius + 1), _REPROJECTED)
    for number, joint in (each for joints in instances for each in enumerate(joints, 1)):
        if joint:
            pen.ellipse((*(n - radius for n in joint), *(n + radius for n in joint)), distinct(number), _OUTLINE)
