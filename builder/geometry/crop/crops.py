"""`Cropper`: the arguments of a crop, what they draw for a view, and what they refuse."""

import functools
import itertools
import math
import numbers
import re
import struct
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from ...errors import UsageError, abbreviate, one_of
from ...lazy import lazy
from .. import arrays as views
from .. import cameras, joint_names, roles
from ..arguments import Key
from ..arrays import Arrays
from ..cameras import Camera
from ..declaration import Geometry
from ..roles import ROLES
from .regions import Box
from .warps import AffineWarp, Framing, PerspectiveWarp, Warp

BoxFunction = Callable[[dict[str, Any]], Any]

_unpack_draws = struct.Struct("<3I2H").unpack
# With `antialias`, a pyramid level is enlarged again by no more than the inverse of this.
_LEAST_SHRINK = 0.59

Record = Mapping[str, Any]  # A field as the schema lists it.

_NUMERIC = re.compile(r"bool|[<>]?(u?int|float|[uif])\d*")
_RECORD_ENTRIES = re.compile(r"box|keypoints|kpts|landmarks|segmentation|polygon|^area$|^dp_|^center$|^scale$")
_OTHER_NAMES = re.compile(r"flow|disparity|heatmap|polygon|segmentation|quat|homograph|iuv|densepose")
# The schema has no lengths for JSON lists, so a role is suggested if it fits some usual shape with so many axes.
_USUAL_SHAPES: dict[int, list[tuple[int, ...]]] = {
    0: [()],
    1: [(2,), (3,), (4,), (5,), (9,)],
    2: [(3, 3), (17, 2), (17, 3)],
    3: [(1, 17, 2), (1, 17, 3)],
}


@dataclass(frozen=True)
class Cropper:
    """The arguments of `ShardReader.crop`."""

    height: int
    width: int
    box: str | BoxFunction
    padding: float
    rotate: float
    scale: tuple[float, float]
    flip: float
    seed: int
    shift: float
    antialias: bool
    perspective: bool

    @classmethod
    def of(
        cls,
        size: Any,
        box: str | BoxFunction,
        padding: Any,
        rotate: Any,
        scale: Any,
        flip: Any,
        seed: Any,
        *,
        shift: Any = 0,
        antialias: bool = True,
        perspective: bool = False,
    ) -> "Cropper":
        if not callable(box):
            one_of("box", box, ("image", "keypoints", "bbox"))
        one_of("antialias", antialias, (False, True))
        one_of("perspective", perspective, (False, True))
        if padding is None:
            padding = 1.0 if box == "image" else 1.25
        sides = _two_numbers("size", size, numbers.Integral, 1, 32766, "a number of pixels, or (height, width)")
        scales = _two_numbers("scale", scale, numbers.Real, 1e-6, 1e6, "above 0, or a range such as (0.8, 1.2)")
        return cls(
            height=int(sides[0]),
            width=int(sides[1]),
            box=box,
            padding=float(_number("padding", padding, numbers.Real, 1e-6, 1e6, "a factor above 0, such as 1.25")),
            rotate=float(_number("rotate", rotate, numbers.Real, 0, 360, "the largest angle in degrees, such as 30")),
            scale=(float(min(scales)), float(max(scales))),
            flip=float(_number("flip", flip, numbers.Real, 0, 1, "a probability from 0 to 1")),
            seed=int(_number("seed", seed, numbers.Integral, -math.inf, math.inf, "a whole number")),
            shift=float(_number("shift", shift, numbers.Real, 0, 1, "a part of the box from 0 to 1, such as 0.1")),
            antialias=bool(antialias),
            perspective=bool(perspective),
        )

    @property
    def is_random(self) -> bool:
        """Whether the crops change with the epoch. A box function may draw too."""
        return bool(self.rotate or self.shift or 0 < self.flip < 1 or len(set(self.scale)) > 1 or callable(self.box))

    def box_roles(self, geometry: Geometry) -> tuple[str, ...]:
        """The roles that `box_of` reads."""
        if self.box == "keypoints":
            return ("keypoints2d", "visible") if geometry.keypoints2d else roles.KEYPOINT_ROLES
        return roles.BOX_ROLES if self.box == "bbox" else ()

    def check(self, geometry: Geometry, keys: Iterable[Key]) -> None:
        """Refuse what could not be done exactly to the fields with these keys."""
        fields = {key: geometry.fields()[key] for key in keys}
        if self.flip:
            _check_mirror(geometry, fields)
        if self.rotate or self.perspective:
            _check_turn(geometry, fields)
        root_moves = self.flip or (geometry.points == "camera" and (self.rotate or self.perspective))
        has_root = isinstance(geometry.body_root, str) or (geometry.body_root is not None and geometry.keypoints3d)
        if "body_translation" in fields and root_moves and not has_root:
            raise UsageError(
                f"A body turns about its root, so {geometry.body_translation} cannot move without it. Declare "
                "body_root: the root's number in keypoints3d, a field with its rest position, or 'origin'. Call "
                "skeleton() "
                "after crop() if it leaves out the root."
            )

    def draws(self, epoch: int, key: str) -> tuple[int, ...]:
        """32 bits each for the angle, the scale and the mirror, and 16 each for the shifts in x and y."""
        return _unpack_draws(xxhash.xxh3_128_digest(f"{self.seed} {epoch} {key}".encode(errors="replace")))

    def framing(self, box: Box, pixel_center: float, epoch: int, key: str, mirror_key: str) -> Framing:
        """Rows with one `mirror_key` mirror together."""
        angle_draw, scale_draw, mirror_draw, x_draw, y_draw = self.draws(epoch, key)
        if self.flip and mirror_key != key:
            mirror_draw = self.draws(epoch, mirror_key)[2]
        low, high = self.scale
        scale = low + (high - low) * scale_draw / 2**32
        reach = self._reach(box)
        if self.shift:
            left, top, right, bottom = box
            x = self.shift * (right - left) * (x_draw / 2**15 - 1)
            y = self.shift * (bottom - top) * (y_draw / 2**15 - 1)
            box = left + x, top + y, right + x, bottom + y
        enlargement = self.padding, scale
        angle = math.radians(self.rotate) * (angle_draw / 2**31 - 1)
        mirrored = mirror_draw < self.flip * 2**32
        level = self.level(box, scale) if self.antialias else 0
        return Framing(self.width, self.height, pixel_center, box, enlargement, angle, mirrored, level, reach)

    @lazy
    def _widest_turn(self) -> tuple[float, float]:
        """Half the width and the height of the upright box around the crop, at the angles that make them largest."""

        def extent(along: int, across: int) -> float:
            angle = min(math.radians(self.rotate), math.atan2(across, along))
            return (along * math.cos(angle) + across * math.sin(angle)) / 2

        return extent(self.width, self.height), extent(self.height, self.width)

    def _reach(self, box: Box) -> Box | None:
        """A box around all crops of this one. A function may give any other box in the next epoch."""
        if callable(self.box):
            return None
        left, top, right, bottom = box
        shrink, (half_width, half_height) = self.shrink(box, self.scale[1]), self._widest_turn
        # Half a pixel more keeps rounding from ever taking a crop past it.
        half_width = half_width * shrink + self.shift * (right - left) + 0.5
        half_height = half_height * shrink + self.shift * (bottom - top) + 0.5
        x, y = (left + right) / 2, (top + bottom) / 2
        return x - half_width, y - half_height, x + half_width, y + half_height

    def shrink(self, box: Box, scale: float) -> float:
        """The source pixels that one pixel of the crop spans."""
        left, top, right, bottom = box
        return max((right - left) / self.width, (bottom - top) / self.height) * self.padding * scale

    def level(self, box: Box, scale: float) -> int:
        """Enough that bilinear sampling shrinks by less than 2, where it does not alias.

        The count is that of the largest scale, unless that would blur this crop. With a usual range of scales it is
        then the same in every epoch, so a cache keeps one level.
        """
        shrink = min(self.shrink(box, self.scale[1]), self.shrink(box, scale) / _LEAST_SHRINK)
        return min(max(math.floor(math.log2(shrink) + 1e-9), 0), 15)

    def warp(self, framing: Framing, intrinsics: cameras.Intrinsics) -> Warp:
        lens_arrays = intrinsics.arrays
        if self.perspective:
            camera = Camera.at_origin(*intrinsics)
            if not cameras.is_intrinsic(camera.K):
                raise UsageError("a perspective crop needs the camera's intrinsics. Leave the row out with where().")
            return PerspectiveWarp(framing, camera)
        fx = fy = 1.0
        if "K" in lens_arrays:
            fx, fy = lens_arrays["K"].item(0), lens_arrays["K"].item(4)
        elif "focal" in lens_arrays:
            fx, fy = lens_arrays["focal"].item(0), lens_arrays["focal"].item(-1)
        return AffineWarp(framing, aspect=fx / fy if fx > 0 and fy > 0 else 1.0)

    def box_of(self, geometry: Geometry, arrays: Arrays) -> Box | None:
        """The box around the keypoints or the boxes of all instances. None if they mark no area."""
        if self.box == "bbox" and "bbox" in arrays:
            x, y = _corner_coordinates(geometry, arrays["bbox"])
        elif self.box == "bbox" and "box_center" in arrays:
            x, y = views.corners(geometry, arrays).reshape(-1, 2).T.tolist()
        elif self.box == "keypoints" and ("keypoints2d" in arrays or not geometry.keypoints2d):
            x, y = _visible_coordinates(cameras.with_keypoints2d(geometry, arrays))
        else:
            return None
        if -1 in x or not math.isfinite(sum(x) + sum(y)):
            points = [point for point in zip(x, y, strict=True) if point != (-1, -1) and math.isfinite(sum(point))]
            x, y = [point[0] for point in points], [point[1] for point in points]
        if not x:
            return None
        left, top, right, bottom = min(x), min(y), max(x), max(y)
        return (left, top, right, bottom) if right > left or bottom > top else None


def _corner_coordinates(geometry: Geometry, stored: np.ndarray) -> tuple[list[float], list[float]]:
    x: list[float] = []
    y: list[float] = []
    for left, top, right, bottom, *_ in stored.reshape(-1, stored.shape[-1]).tolist():
        if geometry.bbox_format == "xywh":
            right, bottom = left + right, top + bottom
        if right > left and bottom > top:
            x += left, right
            y += top, bottom
    return x, y


def _visible_coordinates(arrays: Arrays) -> tuple[list[float], list[float]]:
    points = arrays.get("keypoints2d")
    if points is None:
        return [], []
    if points.ndim > 2 or points.shape[-1] > 2 or "visible" in arrays:
        points = points[views.flagged(points, 2, arrays.get("visible"))]
    x, y, *_ = points.T.tolist()
    return x, y


def as_box(value: Any) -> Box | None:
    """What a box function returned."""
    if value is None:
        return None
    try:
        left, top, right, bottom = np.asarray(value, float).ravel().tolist()
    except (TypeError, ValueError):
        raise UsageError(f"the box function must give x0, y0, x1, y1 or None, and gave {value!r}.") from None
    if not (right >= left and bottom >= top and 0 < right - left + bottom - top < math.inf):
        raise UsageError(f"the box function gave {value!r}, which is no area from (x0, y0) to (x1, y1).")
    return left, top, right, bottom


def _check_mirror(geometry: Geometry, fields: dict[Key, str]) -> None:
    if geometry.keypoints2d or geometry.keypoints3d:
        _check_flip_pairs(geometry)
    if "body_pose" in fields and not geometry.body_model and geometry.pairs_of("body_pose") is None:
        raise UsageError(
            f"A flip must swap the left and right joints of {geometry.body_pose}. Declare its body_model, "
            "such as 'smpl'. For a model of your own, declare the pairs, counted from 0 without the root, as in "
            f"pairs={{{geometry.body_pose!r}: [(0, 1), (3, 4)]}}."
        )
    items = [key for key in fields if roles.of(key).swaps == "items" and key != "body_pose"]
    if without_pairs := [fields[key] for key in items if geometry.pairs_of(key) is None]:
        raise UsageError(
            f"A flip must swap the left and right points of {abbreviate(without_pairs)}. Declare which those are, as "
            f"in pairs={{{without_pairs[0]!r}: [(0, 1)]}}, or pairs={{{without_pairs[0]!r}: []}} if they have no sides."
        )


def _check_flip_pairs(geometry: Geometry) -> None:
    pairs = geometry.flip_pairs
    known = joint_names.pairs_by_name(geometry.joints) if pairs is None else pairs
    if lonely := joint_names.unpaired(geometry.joints, known):
        raise UsageError(
            f"A flip must swap left and right joints, and flip_pairs has no twin for {abbreviate(lonely)}. Declare "
            "all pairs. Pair a joint with itself if it has no twin."
        )
    if pairs is None:
        guess = joint_names.guess_flip_pairs(geometry.joints)
        remedy = (
            f"The names suggest flip_pairs={guess}." if guess else "Declare them, or flip_pairs=[] if there are none."
        )
        raise UsageError(f"A flip must swap left and right joints, and the geometry has no flip_pairs. {remedy}")


def _check_turn(geometry: Geometry, fields: dict[Key, str]) -> None:
    """Points in the world stay where they are, so something else must hold the turn."""
    if geometry.R or geometry.extrinsics:
        return
    spatial = ["keypoints3d", "points3d", "body_orient", "body_translation"]
    if geometry.body_model and not geometry.body_orient:
        spatial.append("body_pose")
    in_world = [field for key, field in fields.items() if geometry.points == "world" and roles.of(key).name in spatial]
    if geometry.t or (geometry.has_intrinsics and in_world):
        raise UsageError("A rotation turns the camera, and the geometry has no R. Declare it, or points='camera'.")
    if in_world:
        raise UsageError(
            f"The geometry has no camera and takes {abbreviate(in_world)} for world space, so a rotation would turn "
            "the image alone. Declare points='camera' if they are in camera space, or else the camera."
        )


def _number(name: str, value: Any, kind: type, low: float, high: float, wanted: str) -> Any:
    if not _is_within(value, kind, low, high):
        raise UsageError(f"{name} is {value!r}, but must be {wanted}.")
    return value


def _two_numbers(name: str, value: Any, kind: type, low: float, high: float, wanted: str) -> tuple[Any, ...]:
    """One number stands for both."""
    both = tuple(value) if np.ndim(value) else (value, value)
    if len(both) != 2 or not all(_is_within(item, kind, low, high) for item in both):
        raise UsageError(f"{name} is {value!r}, but must be {wanted}.")
    return both


def _is_within(value: Any, kind: type, low: float, high: float) -> bool:
    is_of_kind = isinstance(value, kind)
    return bool(is_of_kind and low <= value <= high)


def looks_geometric(name: str, record: Record, images: Iterable[Record], keypoints: Iterable[Record]) -> bool:
    """`name` is the field's path in its file, or its column. The other records are those of fields with such roles."""
    if not _NUMERIC.fullmatch(record["dtype"]):
        return False
    name, shape = name.lower(), tuple(record["max_shape"])
    list_depth = len(list(itertools.takewhile(lambda key: key is None, reversed(record["path"]))))
    if list_depth and not shape:
        is_flat_points = ROLES["keypoints2d"].is_suggested_by(name) and len(name) > 2
        suggested = any(_suggests_role(name, each, in_json=True) for each in _USUAL_SHAPES.get(list_depth, ()))
        return suggested or is_flat_points or bool(_OTHER_NAMES.search(name))
    if len(shape) > 1 and min(shape[:2]) >= 8 and any(_same_start(record, image) for image in images):
        return True
    is_points = len(shape) > 1 and shape[-1] in (2, 3) and record["dtype"].startswith("float")
    if is_points and any(list(shape[:-1]) == joints["max_shape"][:-1] for joints in keypoints):
        return True
    if len(shape) == 3 and min(shape[1:]) >= 8 and "mask" in name:
        return True
    return _suggests_role(name, shape, in_json=False) or bool(shape and _OTHER_NAMES.search(name))


@functools.lru_cache(maxsize=1024)
def is_in_pixels(name: object) -> bool:
    """Whether an entry of an instance's record, by its name, is measured in the pixels of the source."""
    return bool(_RECORD_ENTRIES.search(str(name).lower()))


def likely_role(name: str, record: Record) -> str:
    """Return the role to suggest for a field that `looks_geometric`."""
    shape = tuple(record["max_shape"])
    if len(shape) > 1 and min(shape[:2]) >= 8:
        order = ["depth", "normals", "masks", "images"]
    else:
        order = ["points2d", "points3d", "bbox", "visible", "body_orient", "body_pose", "body_translation"]
    fitting = (role for role in map(ROLES.__getitem__, order) if role.fits(shape))
    return next((role.name for role in fitting if role.is_suggested_by(name.lower())), "unchanged")


def _same_start(record: Record, image: Record) -> bool:
    return all(record[end][:2] == image[end][:2] for end in ("min_shape", "max_shape"))


def _suggests_role(name: str, shape: tuple[int, ...], in_json: bool) -> bool:
    for role in ROLES.values():
        if role.is_image and (in_json or min(shape[:2], default=0) < 8):
            continue
        if role.name == "box_scale" or (role.name == "body_pose" and shape[-1:] and shape[-1] % 3):
            continue
        # Single numbers have many meanings, so only the full word counts for them.
        if not shape and "focal" not in name:
            continue
        if role.is_suggested_by(name) and role.fits(shape):
            return True
    return False
