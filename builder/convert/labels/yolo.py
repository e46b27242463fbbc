"""Ultralytics' pose folders, by Ultralytics' own rules.

sleap-io's reader loses classes, boxes and hidden joints, and does not find the labels of the layout images/<split>/.
"""

import os
import re
from collections.abc import Iterator
from typing import Any

from ...codecs.registry import codec_for
from ...errors import DecodeError, MissingError, abbreviate, counted, warn
from ...format import layouts, matching
from .. import importing, values
from ..file_list import FileList
from ..values import BadValue
from . import model
from .model import VISIBLE, Animal, Frame, LabelledSet

_SPLITS = ("train", "val", "test")
_MOST_JOINTS = 10_000
_SLACK = 0.5  # How far outside 0 to 1 a number may be before it is taken for pixels.


def read(path: str, listing: FileList) -> LabelledSet:
    """`path` is the YAML file."""
    config = importing.read_yaml(path)
    try:
        joints, columns = _keypoint_shape(config)
        names, classes = _joint_names(config, joints), _classes(config)
        skeleton = model.skeleton(names, _bones(config, names))
        flip_pairs = _flip_pairs(config, joints)
    except BadValue as error:
        raise DecodeError(f"{path}: {error}.") from None

    frames: dict[str, Frame] = {}
    for split in _SPLITS:
        for folder, image in _images(path, config, split, listing):
            if image in frames:
                continue  # An export with no validation set names the training set twice.
            name = os.path.splitext(os.path.relpath(image, folder))[0].replace(os.sep, "/")
            animals = _animals(_label_file(image), names, columns, classes, listing)
            frames[image] = Frame(
                os.path.relpath(image, listing.root), name, image, animals, split=split, is_negative=not animals
            )
    _warn_of_labels_without_images(path, frames)
    return LabelledSet(
        skeleton,
        list(frames.values()),
        classes,
        flip_pairs,
        pixel_center=0.5,
        in_fractions=True,
        usual_exif="upright",
        joints_of_class=_joints_of_classes(config, joints),
    )


def _keypoint_shape(config: dict[str, Any]) -> tuple[int, int]:
    shape = config.get("kpt_shape")
    is_pair = isinstance(shape, list) and len(shape) == 2 and all(type(number) is int for number in shape)
    if not isinstance(shape, list) or not is_pair or not 0 < shape[0] <= _MOST_JOINTS or shape[1] not in (2, 3):
        raise BadValue(f"its kpt_shape is {values.shown(shape)}, and a pose set has one such as [17, 3]")
    return shape[0], shape[1]


def _joint_names(config: dict[str, Any], joints: int) -> list[str]:
    """Ultralytics has `kpt_names` for each class, and sleap-io writes `node_names`."""
    given = config.get("kpt_names") or config.get("node_names")
    lists = list(given.values()) if isinstance(given, dict) else [given]
    if not given or lists.count(lists[0]) < len(lists):
        return [f"joint_{joint}" for joint in range(joints)]
    names = list(map(str, lists[0])) if isinstance(lists[0], list) else []
    if len(set(filter(None, names))) != joints or len(names) != joints:
        raise BadValue(f"the names of its keypoints are not {joints} different ones")
    return names


def _joints_of_classes(config: dict[str, Any], joints: int) -> dict[int, list[str]]:
    given = config.get("kpt_names")
    lists = given.items() if isinstance(given, dict) else ()
    return {
        int(number): list(map(str, names))
        for number, names in lists
        if str(number).isdecimal() and isinstance(names, list) and len(names) == joints
    }


def _classes(config: dict[str, Any]) -> dict[int, str]:
    names = config.get("names")
    if names is None and type(config.get("nc")) is int and 0 < config["nc"] <= _MOST_JOINTS:
        names = [f"class_{number}" for number in range(config["nc"])]
    if isinstance(names, list):
        names = dict(enumerate(names))
    if not isinstance(names, dict) or not all(str(number).isdecimal() and len(str(number)) < 10 for number in names):
        raise BadValue("its names are no list of classes")
    return {int(number): str(name) for number, name in names.items()}


def _are_joints(value: Any, joints: int) -> bool:
    return isinstance(value, list) and all(type(joint) is int and 0 <= joint < joints for joint in value)


def _bones(config: dict[str, Any], names: list[str]) -> list[tuple[str, str]]:
    bones = config.get("skeleton") or []
    if not isinstance(bones, list) or not all(_are_joints(bone, len(names)) and len(bone) == 2 for bone in bones):
        raise BadValue("its skeleton is no list of pairs of joints, counted from 0")
    return [(names[one], names[other]) for one, other in bones]


def _flip_pairs(config: dict[str, Any], joints: int) -> list[tuple[int, int]] | None:
    """Tools that know no twins write each joint as its own, so that tells nothing."""
    order = config.get("flip_idx") or list(range(joints))
    if not _are_joints(order, joints) or [order[twin] for twin in order if twin < len(order)] != list(range(joints)):
        raise BadValue(f"its flip_idx does not give each of the {joints} joints its twin")
    return [(joint, twin) for joint, twin in enumerate(order) if joint < twin] or None


def _images(path: str, config: dict[str, Any], split: str, listing: FileList) -> Iterator[tuple[str, str]]:
    """Each image of a split, after the folder that its name starts from. A split is folders, or text files of paths."""
    entries = config.get(split) or (config.get("validation") if split == "val" else None) or []
    for entry in entries if isinstance(entries, list) else [entries]:
        where = f"{split} in {os.path.basename(path)}"
        place = _place(str(entry), str(config.get("path") or ""), os.path.dirname(path), listing.root)
        if place is None and split == "train":
            listing.missing(where, str(entry))
        elif place is None:
            warn(f"Left out the split {split} of {path}: {entry} is missing.")
        elif os.path.isdir(place):
            for file in sorted(_files_in(place), key=matching.natural):
                if codec_for(layouts.extension(file)).is_image and not layouts.is_junk(os.path.relpath(file, place)):
                    yield place, file
        else:
            lines = filter(None, map(str.strip, importing.read_text(place).splitlines()))
            for file in filter(None, (listing.path(where, line, os.path.dirname(place)) for line in lines)):
                usual = re.match(r"([\\/](images|train|val|valid|test)[^\\/]*(?=[\\/]))*", file[len(listing.root) :])
                yield listing.root + (usual[0] if usual else ""), file


def _files_in(folder: str, entered: tuple[str, ...] = ()) -> Iterator[str]:
    """Links to folders are followed, as Ultralytics does, but not in a circle."""
    real = os.path.realpath(folder)
    for entry in () if real in entered else list(os.scandir(folder)):
        if entry.is_dir():
            yield from _files_in(entry.path, (*entered, real))
        else:
            yield entry.path


def _place(entry: str, base: str, folder: str, root: str) -> str | None:
    """A folder or a file in the root. `path` is often that of another machine, and Roboflow starts each with `../`."""
    entry = entry.replace("\\", "/")
    parts = [part for part in entry.split("/") if part not in ("", ".", "..")]
    places = [os.path.join(folder, base, entry), os.path.join(folder, entry), os.path.join(root, entry)]
    if os.path.isabs(entry) or ":" in entry or entry.startswith("../"):
        # At least two parts stay, since each split has a folder `images` of its own.
        places += [os.path.join(root, *parts[first:]) for first in range(max(len(parts) - 1, 1))]
    inside = (place for place in map(os.path.normpath, places) if f"{place}{os.sep}".startswith(os.path.join(root, "")))
    return next(filter(os.path.exists, inside), None)


def _label_file(image: str) -> str:
    """The last folder `images` of its path becomes `labels`. Without one, labels lie beside their images."""
    before, images, after = image.rpartition(f"{os.sep}images{os.sep}")
    return os.path.splitext(f"{before}{os.sep}labels{os.sep}{after}" if images else image)[0] + ".txt"


def _animals(file: str, names: list[str], columns: int, classes: dict[int, str], listing: FileList) -> list[Animal]:
    """An image with no file of labels shows no animal."""
    animals = []
    for line, text in enumerate(importing.read_text(file).splitlines() if os.path.isfile(file) else (), 1):
        try:
            if text.strip():
                animals.append(_animal(text.split(), names, columns, classes))
        except BadValue as error:
            listing.problem(f"{os.path.relpath(file, listing.root)}, line {line}", str(error))
    return animals


def _animal(words: list[str], names: list[str], columns: int, classes: dict[int, str]) -> Animal:
    expected = 5 + len(names) * columns
    if len(words) not in (5, expected):
        raise BadValue(f"it has {len(words)} numbers, and kpt_shape calls for {expected}")
    class_number, x, y, width, height, *rest = (values.finite("line", word) for word in words)
    if class_number not in classes:
        raise BadValue(f"its class {class_number:g} is not among the names")
    points = {}
    for name, start in zip(names, range(0, len(rest), columns), strict=False):
        point_x, point_y = rest[start : start + 2]
        if columns == 3:
            flag = rest[start + 2]
        else:  # Without flags, Ultralytics takes a negative position for none, and tools write 0 0 for that.
            flag = VISIBLE if min(point_x, point_y) >= 0 and (point_x or point_y) else 0
        if flag > 0:
            points[name] = point_x, point_y, 1.0 if flag == 1 else VISIBLE
    if max(x, y, width, height, *(max(point[:2]) for point in points.values())) > 1 + _SLACK:
        raise BadValue("its numbers are not fractions of the image's size, from 0 to 1")
    return Animal(points, class_number=int(class_number), box=(x - width / 2, y - height / 2, width, height))


def _warn_of_labels_without_images(path: str, frames: dict[str, Frame]) -> None:
    used = set(map(_label_file, frames))
    stems = {os.path.splitext(file)[0] for file in used}
    unused = []
    for folder in sorted(set(map(os.path.dirname, used))):
        names = os.listdir(folder) if os.path.isdir(folder) else []
        files = (
            os.path.join(folder, name) for name in sorted(names) if name.endswith(".txt") and name != "classes.txt"
        )
        unused += [file for file in files if os.path.splitext(file)[0] not in stems]
    if frames and not any(map(os.path.isfile, used)):
        raise MissingError(f"No image of {path} has its labels. Those of the first would be in {min(used)}.")
    if unused:
        warn(f"Left out {counted(len(unused), 'label file')} of {path} with no listed image: {abbreviate(unused)}.")
