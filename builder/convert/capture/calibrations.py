"""The calibrations of Anipose, SLEAP, Pose2Sim, EasyMocap and CMU Panoptic, each as OpenCV's cameras by name."""

import os
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ...codecs.video import pixels
from ...errors import DecodeError, UsageError
from ...geometry import cameras, rotations
from .. import importing

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

INTRINSICS, EXTRINSICS = "intri.yml", "extri.yml"
KINDS = "a TOML file of Anipose, SLEAP or Pose2Sim, EasyMocap's extri.yml, or Panoptic's JSON"


class Calibration(NamedTuple):
    """One camera. `R X + t` leads from the world to it, and its first pixel's centre is at 0."""

    K: np.ndarray
    R: np.ndarray
    t: np.ndarray
    distortion: np.ndarray
    size: tuple[int, int] | None  # Width and height.
    is_fisheye: bool

    def arrays(self) -> dict[str, np.ndarray]:
        return {"K": self.K, "R": self.R, "t": self.t, "distortion": self.distortion}

    def resized(self, size: tuple[int, int]) -> "Calibration":
        assert self.size is not None
        x, y = np.divide(size, self.size)
        scaling = np.array([[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2], [0, 0, 1]])
        return self._replace(K=scaling @ self.K, size=size)


def read(path: str) -> dict[str, Calibration]:
    extension = os.path.splitext(path)[1].lower()
    readers = {".toml": _read_toml, ".yml": _read_easymocap, ".json": _read_panoptic}
    if extension not in readers:
        raise UsageError(f"{path} is no calibration that can be read. Give {KINDS}.")
    by_name: dict[str, Calibration] = {}
    for name, values in readers[extension](path):
        if name.casefold() in map(str.casefold, by_name):
            raise DecodeError(f"{path} has two cameras called {name}. Give each its own name.")
        try:
            by_name[name] = _calibration(**values)
        except (TypeError, ValueError) as error:
            raise DecodeError(f"In {path}, the camera {name} cannot be used: {error}.") from None
    if not by_name:
        raise DecodeError(f"{path} has no cameras. Give {KINDS}.")
    return by_name


def _numbers(what: str, value: Any, *counts: int) -> np.ndarray:
    if value is None:
        raise ValueError(f"it has no {what}")
    array = np.array(value, float).ravel()
    if array.size not in counts or not np.isfinite(array).all():
        raise ValueError(f"its {what} needs {' or '.join(map(str, counts))} finite numbers, and is {array.tolist()}")
    return array


def _calibration(K: Any, R: Any, t: Any, distortion: Any, size: Any, fisheye: Any = False) -> Calibration:
    if not isinstance(fisheye, bool):
        raise ValueError(f"fisheye must be true or false, and is {fisheye!r}")
    matrix = _numbers("matrix", K, 9).reshape(3, 3)
    if not cameras.is_intrinsic(matrix):
        raise ValueError("its matrix is not [fx s cx] [0 fy cy] [0 0 1]")
    rotation = rotations.as_matrix(_numbers("rotation", R, 3, 9))
    if fault := rotations.fault(rotation):
        raise ValueError(f"its rotation {fault}")
    coefficients = _numbers("distortion", distortion, *((4,) if fisheye else (4, 5, 8, 12, 14)))
    if not fisheye and coefficients.size == 4:
        coefficients = np.append(coefficients, 0)
    sides = None
    if size is not None:
        width, height = _numbers("size", size, 2)
        sides = round(width), round(height)
    return Calibration(matrix, rotation, _numbers("translation", t, 3), coefficients, sides, fisheye)


def _read_toml(path: str) -> Iterable[tuple[str, dict[str, Any]]]:
    try:
        document = tomllib.loads(importing.read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise DecodeError(f"{path} is not TOML: {error}.") from None
    keys = {"K": "matrix", "R": "rotation", "t": "translation", "distortion": "distortions", "size": "size"}
    for title, table in document.items():
        table = {key.lower(): value for key, value in table.items()} if isinstance(table, dict) else {}
        if table.keys() & {"matrix", "distortions"}:
            values = {role: table.get(key) for role, key in keys.items()}
            yield str(table.get("name", title)).strip(), values | {"fisheye": table.get("fisheye", False)}


def _read_panoptic(path: str) -> Iterable[tuple[str, dict[str, Any]]]:
    document = importing.read_json(path)
    listed = document.get("cameras") if isinstance(document, dict) else None
    keys = {"K": "K", "R": "R", "t": "t", "distortion": "distCoef", "size": "resolution"}
    for camera in listed if isinstance(listed, list) else ():
        if isinstance(camera, dict) and "name" in camera:
            yield str(camera["name"]), {role: camera.get(key) for role, key in keys.items()}


def _read_easymocap(path: str) -> Iterable[tuple[str, dict[str, Any]]]:
    """`path` is either of the two files. They may list other cameras, so only those in both count."""
    inner, outer = (_opencv_values(os.path.join(os.path.dirname(path), name)) for name in (INTRINSICS, EXTRINSICS))
    for name in [key.removeprefix("T_") for key in outer if key.startswith("T_")]:
        if f"K_{name}" in inner:
            size = inner.get(f"W_{name}") or 0, inner.get(f"H_{name}") or 0
            values = {
                "K": inner[f"K_{name}"],
                "R": outer.get(f"R_{name}", outer.get(f"Rot_{name}")),  # EasyMocap itself reads the vector.
                "t": outer[f"T_{name}"],
                "distortion": inner.get(f"dist_{name}", inner.get(f"D_{name}")),
                "size": size if min(size) > 0 else None,
            }
            yield name, values


def _opencv_values(path: str) -> dict[str, Any]:
    """Return the matrices and numbers of a file of OpenCV's FileStorage."""
    _, cv2 = pixels.libraries()
    text = importing.read_text(path)
    try:
        storage = cv2.FileStorage(text, cv2.FILE_STORAGE_READ | cv2.FILE_STORAGE_MEMORY)
        nodes = {key: storage.getNode(key) for key in storage.root().keys()}  # noqa: SIM118  It is no dict.
        matrices = {key: node.mat() for key, node in nodes.items() if node.isMap()}
        return matrices | {key: node.real() for key, node in nodes.items() if node.isInt() or node.isReal()}
    except (cv2.error, SystemError):
        raise DecodeError(f"{path} is not the YAML of OpenCV, which starts with %YAML:1.0, or is damaged.") from None
