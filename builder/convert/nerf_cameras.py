"""The camera of one frame of a transforms.json. Each key that bears on it is used or refused."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .orientation import Turn
from .values import BadValue, finite, numbers, positive, shown

Keys = Mapping[str, Any]

_PINHOLES = ("OPENCV", "FULL_OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "RADIAL", "SIMPLE_RADIAL", "PERSPECTIVE")
_OTHER_LENSES = ("is_fisheye", "latlong", "equirectangular", "orthographic", "ftheta_p0", "ftheta_p1")
_MOVING_OR_SKEWED = ("rolling_shutter", "transform_matrix_end", "sk_x", "sk_y")
_LISTED_COEFFICIENTS = ("k1", "k2", "k3", "k4", "p1", "p2")  # The order of nerfstudio's distortion_params.
_OPENCV_COEFFICIENTS = ("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6")
_OPENGL = np.diag([1.0, -1, -1])


class Camera(NamedTuple):
    K: np.ndarray
    transform_matrix: np.ndarray
    distortion: np.ndarray


def camera_of(scene: Keys, frame: Keys, image: Turn, shrunk_by: int) -> Camera:
    """The camera that fits an image's stored pixels. A frame's keys win over its scene's.

    `shrunk_by` is 4 for an image from images_4/, which matters only if the file gives no size.
    """
    keys = {**scene, **frame}
    _refuse_other_lenses(keys)
    width = positive("w", keys["w"]) if keys.get("w") is not None else image.width * shrunk_by
    height = positive("h", keys["h"]) if keys.get("h") is not None else image.height * shrunk_by
    fx, fy = _focal_lengths(scene, frame, width, height)
    cx = finite("cx", keys["cx"]) if keys.get("cx") is not None else width / 2
    cy = finite("cy", keys["cy"]) if keys.get("cy") is not None else height / 2
    K = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])
    camera = Camera(K, _transform_matrix(keys), _distortion(scene, frame))
    # NeRF tools ignore an EXIF orientation, so a camera is that of the upright photo only if its size says so.
    if have_one_shape((width, height), image.size):
        return camera._replace(K=resized(K, (width, height), image.size))
    if have_one_shape((width, height), image.upright_size) and not image.mirrors:
        return _turned(camera._replace(K=resized(K, (width, height), image.upright_size)), image)
    raise BadValue(
        f"its camera is for {width:g}x{height:g} pixels, and the image has {image.width}x{image.height}, which is "
        "another shape"
    )


def have_one_shape(one: tuple[float, float], other: tuple[float, float]) -> bool:
    """Whether one size is the other scaled, if each side of the smaller may have been rounded by a pixel."""
    (small_width, small_height), (width, height) = sorted((one, other))
    return abs(small_width * height - small_height * width) <= width + height


def resized(K: np.ndarray, size: tuple[float, float], new_size: tuple[float, float]) -> np.ndarray:
    """With pixel centres at 0.5, a resize only scales K."""
    return np.asarray(np.array([[new_size[0] / size[0]], [new_size[1] / size[1]], [1]]) * K)


def _is_set(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_is_set, value))
    return bool(value) and str(value).strip().lower() not in ("0", "0.0", "false")


def _refuse_other_lenses(keys: Keys) -> None:
    model = keys.get("camera_model") or "OPENCV"
    lens = next((key for key in _OTHER_LENSES if _is_set(keys.get(key))), None)
    if lens or str(model).upper() not in _PINHOLES:
        cause = lens or f"the camera_model {shown(model)}"
        raise BadValue(f"only pinhole cameras are known, and it has {cause}. Undistort the images")
    for key in _MOVING_OR_SKEWED:
        stands_still = key == "transform_matrix_end" and keys.get(key) == keys.get("transform_matrix")
        if _is_set(keys.get(key)) and not stands_still:
            raise BadValue(f"it has {key}, which one pinhole camera cannot stand for. Remove that key to ignore it")


def _focal_length(keys: Keys, axis: str, side: float) -> float | None:
    if keys.get(f"fl_{axis}"):
        return positive(f"fl_{axis}", keys[f"fl_{axis}"])
    for key, half_turn in ((f"{axis}_fov", 180), (f"camera_angle_{axis}", math.pi)):
        if keys.get(key):
            angle = positive(key, keys[key])
            if angle >= half_turn:
                raise BadValue(f"its {key} is {angle:g}, but must be below {half_turn:g}")
            return side / 2 / math.tan(angle / half_turn * math.pi / 2)
    return None


def _focal_lengths(scene: Keys, frame: Keys, width: float, height: float) -> tuple[float, float]:
    """An axis that nothing gives is like the other. A frame that gives one angle zooms both axes."""
    scene_x, scene_y = _focal_length(scene, "x", width), _focal_length(scene, "y", height)
    fx, fy = _focal_length(frame, "x", width), _focal_length(frame, "y", height)
    if scene_x and scene_y and not (frame.get("fl_x") or frame.get("fl_y")):
        fx, fy = fx or (fy and fy * scene_x / scene_y), fy or (fx and fx * scene_y / scene_x)
    fx, fy = fx or scene_x, fy or scene_y
    either = fx or fy
    if either is None:
        raise BadValue("it has no fl_x and no camera_angle_x")
    return fx or either, fy or either


def _distortion(scene: Keys, frame: Keys) -> np.ndarray:
    coefficients = dict.fromkeys(_OPENCV_COEFFICIENTS, 0.0)
    for keys in (scene, frame):
        coefficients |= {key: finite(key, keys[key]) for key in coefficients if keys.get(key) is not None}
        if keys.get("distortion_params") is not None:
            listed = [
                finite("distortion_params", value) for value in numbers("distortion_params", keys["distortion_params"])
            ]
            if len(listed) != len(_LISTED_COEFFICIENTS):
                raise BadValue("its distortion_params are not the six numbers k1 k2 k3 k4 p1 p2")
            coefficients |= dict(zip(_LISTED_COEFFICIENTS, listed, strict=True))
    distortion = np.array(list(coefficients.values()))
    if str({**scene, **frame}.get("camera_model")).upper() == "FULL_OPENCV":
        return distortion
    if distortion[5:].any():  # nerfstudio's k4 is a term in the eighth power of the radius, which OpenCV's is not.
        raise BadValue(
            "only k1 k2 p1 p2 k3 are known for its camera_model, and it has k4, k5 or k6. Undistort the images"
        )
    return distortion[:5]


def _transform_matrix(keys: Keys) -> np.ndarray:
    rows = keys.get("transform_matrix", keys.get("transform_matrix_start"))
    if isinstance(rows, list) and len(rows) in (12, 16):
        rows = [rows[start : start + 4] for start in range(0, len(rows), 4)]
    is_matrix = isinstance(rows, list) and len(rows) in (3, 4)
    if not is_matrix or not all(isinstance(row, list) and len(row) == 4 for row in rows):
        raise BadValue("its transform_matrix is not 4x4")
    matrix = np.array([numbers("transform_matrix", row) for row in rows], float)
    return np.vstack([matrix, (0, 0, 0, 1)])[:4]


def _turned(camera: Camera, turn: Turn) -> Camera:
    """From the camera of the upright photo to that of its stored pixels, which is rolled about its axis."""
    origin = turn.to_stored(np.zeros(2), pixel_center=0.5)
    roll = (turn.to_stored(np.eye(2), pixel_center=0.5) - origin).T
    K = np.eye(3)
    K[:2, :2] = roll @ camera.K[:2, :2] @ roll.T
    K[:2, 2] = turn.to_stored(camera.K[:2, 2], pixel_center=0.5)
    in_camera = np.eye(3)
    in_camera[:2, :2] = roll
    matrix = camera.transform_matrix.copy()
    matrix[:3, :3] = matrix[:3, :3] @ _OPENGL @ in_camera.T @ _OPENGL
    distortion = camera.distortion.copy()
    distortion[[3, 2]] = roll @ distortion[[3, 2]]  # (p2, p1) is a vector in the image plane.
    return Camera(K, matrix, distortion)
