"""The 2D and 3D tracks of SLEAP, DeepLabCut, OpenPose, EasyMocap and CMU Panoptic, each as plain arrays."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...errors import DecodeError, MissingError, UsageError
from ...geometry import skeletons
from .. import importing
from ..labels import deeplabcut

_MOST_VALUES = 1 << 29  # Frame numbers size the arrays, so one wrong number could ask for any amount of memory.
_SLEAP_AXES = ("frame", "track", "node", "xy")
_SKELETON_BY_COUNT = {17: "coco", 25: "openpose25", 26: "halpe26", 133: "coco_wholebody"}


@dataclass
class Tracks:
    """Keypoints for each frame. A joint with no position is NaN."""

    tool: str
    points: np.ndarray  # As (frames, individuals, joints, 2 or 3).
    scores: np.ndarray | None  # As (frames, individuals, joints).
    predicted: np.ndarray  # As (frames, individuals).
    individuals: list[str] | None  # None if a position on that axis need not be the same individual in two frames.
    joints: list[str] = field(default_factory=list)
    bones: list[tuple[str, str]] = field(default_factory=list)
    first_listed: int | None = None  # The lowest frame number, if the source lists only some frames.

    @property
    def is_sparse(self) -> bool:
        """Such tracks do not say how long the recording is."""
        return self.first_listed is not None

    def name_joints(self, joints: str | Sequence[str]) -> None:
        """`joints` is a list of names, or the name of a skeleton."""
        if isinstance(joints, str):
            skeleton = skeletons.named(joints)
            self.joints = list(skeleton.joints)
            self.bones = [(self.joints[one], self.joints[other]) for one, other in skeleton.bones]
        else:
            self.joints, self.bones = list(joints), []


def read(path: str) -> Tracks:
    if not os.path.exists(path):
        raise MissingError(f"{path} does not exist.")
    extension = os.path.splitext(path)[1].lower()
    if os.path.isdir(path):
        tracks = _read_json_files(path)
    elif extension in (".h5", ".hdf5"):
        tracks = _read_sleap(path)
    elif extension == ".csv":
        tracks = _read_deeplabcut(path)
    else:
        raise UsageError(
            f"{path} holds no tracks that can be read. Give SLEAP's analysis h5 or points3d.h5, DeepLabCut's CSV, or a "
            "folder of the JSON files of OpenPose, EasyMocap or Panoptic."
        )
    if len(set(tracks.joints)) < len(tracks.joints):
        raise DecodeError(f"{path} has two joints of one name.")
    tracks.points[~np.isfinite(tracks.points).all(-1)] = np.nan
    return tracks


def frame_number(file_name: str) -> int | None:
    """Return the last number in a name such as cam01_000012_keypoints.json."""
    numbers = re.findall(r"[0-9]{1,18}", os.path.splitext(file_name)[0])
    return int(numbers[-1]) if numbers else None


def numbered_files(folder: str, names: Sequence[str]) -> dict[int, str]:
    """Return the paths of a folder's files by their frame numbers, in rising order."""
    files: dict[int, str] = {}
    for name in names:
        number = frame_number(name)
        if number is None or number in files:
            raise DecodeError(f"{folder} needs one file for each frame, with its number last in the name: {name}.")
        files[number] = os.path.join(folder, name)
    return dict(sorted(files.items()))


def _empty(path: str, *shape: int) -> np.ndarray:
    if np.prod(shape, dtype=float) > _MOST_VALUES:
        raise DecodeError(f"{path} has the frame number {shape[0] - 1:,}. Frames must be counted from 0.")
    return np.full(shape, np.nan)


def h5py_module() -> Any:
    try:
        import h5py
    except ImportError:
        raise MissingError("SLEAP's tracks need h5py: install pose-shards with the extra `video`.") from None
    return h5py


def h5_arrays(path: str, names: Sequence[str]) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Return those of these datasets that a file has, and their `dims`. A link into another file is not followed."""
    h5py = h5py_module()
    try:
        with h5py.File(path, "r") as file:
            own = {name: file[name] for name in names if isinstance(file.get(name, getlink=True), h5py.HardLink)}
            datasets = {name: item for name, item in own.items() if isinstance(item, h5py.Dataset)}
            datasets = {name: item for name, item in datasets.items() if not (item.external or item.is_virtual)}
            dims = {name: json.loads(item.attrs["dims"]) for name, item in datasets.items() if "dims" in item.attrs}
            return {name: np.asarray(item[()]) for name, item in datasets.items()}, dims
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise DecodeError(f"{path} is damaged, or is no HDF5 file ({error}). Export it again.") from None


def _texts(array: np.ndarray) -> list[str]:
    return [item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in array.ravel().tolist()]


def _read_sleap(path: str) -> Tracks:
    arrays, dims = h5_arrays(path, ("tracks", "point_scores", "node_names", "track_names", "edge_inds"))
    stored = arrays.get("tracks", np.empty(0))
    if stored.ndim != 4 or stored.dtype.kind not in "fiu":
        raise DecodeError(f"{path} has no `tracks` as SLEAP writes them. Of DeepLabCut, give the CSV.")
    if "node_names" not in arrays and stored.shape[-1] == 3:
        names = [f"track_{number}" for number in range(stored.shape[1])]
        return Tracks("SLEAP", stored.astype(float), None, np.ones(stored.shape[:2], bool), names)
    try:
        return _sleap_analysis(arrays, dims.get("tracks", ["track", "xy", "node", "frame"]))
    except (LookupError, ValueError):
        raise DecodeError(f"The arrays of {path} do not fit each other, as those of SLEAP's analysis do.") from None


def _sleap_analysis(arrays: dict[str, np.ndarray], axes: list[str]) -> Tracks:
    joints = _texts(arrays["node_names"])
    points = arrays["tracks"].transpose([axes.index(axis) for axis in _SLEAP_AXES]).astype(float)
    if points.shape[2:] != (len(joints), 2):
        raise ValueError
    scores, predicted = np.ones(points.shape[:3]), np.ones(points.shape[:2], bool)
    if "point_scores" in arrays:  # An instance that a person has placed has none.
        score_axes = [axis for axis in axes if axis != "xy"]
        scores[:] = arrays["point_scores"].transpose([score_axes.index(axis) for axis in _SLEAP_AXES[:3]])
        predicted[:] = np.isfinite(scores).any(-1)
    names = _texts(arrays.get("track_names", np.empty(0)))
    if len(set(names)) != points.shape[1]:
        names = [f"track_{number}" for number in range(points.shape[1])]
    edges = arrays.get("edge_inds", np.empty(0)).reshape(-1, 2).astype(int).tolist()
    bones = [(joints[one], joints[other]) for one, other in edges]
    return Tracks("SLEAP", points, np.nan_to_num(scores, nan=1), predicted, names, joints, bones)


def _read_deeplabcut(path: str) -> Tracks:
    """Predictions have a row for each frame. Labels have one for each image, which is named after its frame."""
    columns, rows = deeplabcut.parse_table(path)
    is_labelled = not all(name.isdecimal() for _, name, _ in rows)
    cells_of_frame: dict[int, list[float]] = {}
    for line, name, cells in rows:
        number = frame_number(name.replace("\\", "/").rpartition("/")[2])
        if number is None or number in cells_of_frame:
            raise DecodeError(f"{path}, line {line}: each row needs a frame number of its own, and this has {name!r}.")
        try:
            cells_of_frame[number] = [float(cell.replace(",", ".") or "nan") for cell in cells]
        except ValueError as error:
            raise DecodeError(f"{path}, line {line}: {error}.") from None
    table = _empty(path, max(cells_of_frame, default=-1) + 1, len(columns))
    table[list(cells_of_frame)] = np.reshape(list(cells_of_frame.values()), (-1, len(columns)))

    individuals = list(dict.fromkeys(column.individual for column in columns))
    joints = list(dict.fromkeys(column.joint for column in columns))
    values = np.full((len(table), len(individuals), len(joints), 3), (np.nan, np.nan, 1))
    for column, cells_of_column in zip(columns, table.T, strict=True):
        axis = {"x": 0, "y": 1}.get(column.coordinate, 2)
        values[:, individuals.index(column.individual), joints.index(column.joint), axis] = cells_of_column
    points, scores = values[..., :2], np.nan_to_num(values[..., 2], nan=1)
    points[(points == -1).all(-1) | (scores < 0)] = np.nan
    is_predicted = not is_labelled and any(column.coordinate == "likelihood" for column in columns)
    predicted = np.full(points.shape[:2], is_predicted)
    first = min(cells_of_frame) if is_labelled else None
    return Tracks("DeepLabCut", points, scores, predicted, individuals, joints, first_listed=first)


def json_kind(document: Any) -> tuple[str, int] | None:
    """Return the tool and the dimensions of one frame's JSON file, or None if it has no keypoints of bodies."""
    if isinstance(document, list):
        return ("EasyMocap", 3) if document and isinstance(document[0], dict) and "keypoints3d" in document[0] else None
    keys = document.keys() if isinstance(document, dict) else set()
    if "univTime" in keys or "bodies" in keys:  # Panoptic's faces and hands are under "people".
        return ("Panoptic", 3) if "bodies" in keys else None
    if "people" in keys:
        return "OpenPose", 2
    return ("EasyMocap", 2) if "annots" in keys else None


def _people(document: Any, kind: tuple[str, int]) -> list[tuple[Any, Any]]:
    """Return each person's id, or None, and numbers."""
    if kind == ("OpenPose", 2):
        return [(None, person.get("pose_keypoints_2d")) for person in document["people"]]
    if kind == ("EasyMocap", 2):  # Its personID only counts the detections of one image.
        return [(None, person.get("keypoints")) for person in document["annots"]]
    if kind == ("EasyMocap", 3):
        return [(person.get("id", person.get("personID")), person["keypoints3d"]) for person in document]
    return [(person["id"], person.get("joints19") or person["joints15"]) for person in document["bodies"]]


def _read_json_files(folder: str) -> Tracks:
    names = [name for name in os.listdir(folder) if name.lower().endswith(".json") and not name.startswith(".")]
    files = numbered_files(folder, names)
    kind = next(filter(None, (json_kind(importing.read_json(path)) for path in files.values())), None)
    if kind is None:
        raise DecodeError(f"{folder} has no JSON files with the keypoints of OpenPose, EasyMocap or Panoptic.")
    tool, dimensions = kind
    slots: dict[Any, int] = {}
    found: dict[tuple[int, int], np.ndarray] = {}
    joint_count = 0
    for frame, path in files.items():
        try:
            people = [person for person in _people(importing.read_json(path), kind) if person[1]]
            for position, (identity, numbers) in enumerate(people):
                person = np.array(numbers, float).reshape(joint_count or -1, dimensions + 1)
                joint_count = len(person)
                slot = slots.setdefault(position if identity is None else identity, len(slots))
                if found.setdefault((frame, slot), person) is not person:
                    raise ValueError(f"two people have the id {identity}")
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise DecodeError(f"{path} is not like {tool}'s other files in its folder ({error}).") from None

    values = _empty(folder, max(files) + 1, len(slots), joint_count, dimensions + 1)
    for place, person in found.items():
        values[place] = person
    points, scores = values[..., :-1], values[..., -1]
    points[~(scores > 0)] = np.nan
    individuals = list(map(str, slots)) if dimensions == 3 else None
    tracks = Tracks(tool, points, scores, np.ones(points.shape[:2], bool), individuals, first_listed=min(files))
    if skeleton := ({19: "panoptic19"} if tool == "Panoptic" else _SKELETON_BY_COUNT).get(joint_count):
        tracks.name_joints(skeleton)
    return tracks
