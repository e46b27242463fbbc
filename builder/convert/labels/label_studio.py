"""Label Studio's JSON exports of keypoints and rectangles.

sleap-io's reader takes only the tasks that sleap-io itself has written, with a video in `meta`. This takes both kinds.
"""

import math
import os
import posixpath
import re
from typing import Any, NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

from ...codecs.registry import codec_for
from ...errors import DecodeError, UsageError, abbreviate, counted, warn
from ...format import layouts
from .. import importing, values
from ..file_list import FileList
from ..orientation import Size
from ..values import BadValue
from . import model
from .model import VISIBLE, Animal, Frame, LabelledSet
from .videos import VideoFile, sequence_name

Task = dict[str, Any]

_UPLOAD_PREFIX = re.compile(r"[0-9a-f]{8}-")  # Label Studio puts one before the name of each uploaded file.
_PLACEHOLDER_CLASS = "instance_class"  # sleap-io writes a rectangle of this class only to group each animal's joints.


class _Region(NamedTuple):
    """A keypoint or a rectangle, in fractions of the image."""

    id: Any
    parent: Any
    label: str
    corners: np.ndarray  # One for a keypoint, and four for a rectangle.

    def holds(self, point: "_Region") -> bool:
        return bool(((self.corners.min(0) <= point.corners) & (point.corners <= self.corners.max(0))).all())


def read(path: str, listing: FileList) -> LabelledSet:
    document = importing.read_json(path)
    if isinstance(document, dict) and "images" in document:
        raise UsageError(f"{path} is a COCO file. Use import-coco.")
    tasks = [document] if isinstance(document, dict) else document
    if not isinstance(tasks, list) or not tasks or not all(isinstance(task, dict) for task in tasks):
        raise DecodeError(f"{path} is no list of Label Studio tasks. Export the project as JSON.")
    reader = _Reader(listing)
    tasks = reader.without_earlier_annotations(tasks)
    frames, unlabelled = [], []
    for position, task in enumerate(tasks):
        where = f"task {values.shown(task['id'])}" if "id" in task else f"task [{position}]"
        try:
            frame = reader.frame(where, task)
        except BadValue as error:
            listing.problem(where, str(error))
            continue
        if frame:
            frames.append(frame)
        else:
            unlabelled.append(where)
    if unlabelled:
        warn(f"Left out {counted(len(unlabelled), 'task')} of {path} with no annotation: {abbreviate(unlabelled)}.")
    if reader.doubled:
        warn(
            f"{abbreviate(reader.doubled)} of {path}: "
            "of several annotations, the ground truth or else the last is taken."
        )
    if reader.other_types:
        warn(
            f"Left out the {abbreviate(sorted(reader.other_types))} of {path}. Only keypoints and rectangles are read."
        )
    joints = [joint for frame in frames for animal in frame.animals for joint in animal.points]
    classes = {number: name for name, number in reader.classes.items()}
    return LabelledSet(
        model.skeleton(joints),
        frames,
        classes,
        pixel_center=0.5,
        in_fractions=True,
        usual_exif="upright",
        lists_joints=False,
    )


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise BadValue(f"its {what} are no list of objects")
    return value


class _Reader:
    def __init__(self, listing: FileList) -> None:
        self._listing = listing
        self._videos: dict[str, VideoFile | None] = {}
        self.classes: dict[str, int] = {}
        self.doubled: list[str] = []
        self.other_types: set[str] = set()

    def without_earlier_annotations(self, tasks: list[Task]) -> list[Task]:
        """JSON-MIN lists a task once for each of its annotations. The last counts."""
        last: dict[Any, Task] = {}
        for position, task in enumerate(tasks):
            key = ("task", task["id"]) if "annotation_id" in task and type(task.get("id")) in (int, str) else position
            if key in last:
                self.doubled.append(f"task {values.shown(task['id'])}")
            last[key] = task
        return list(last.values())

    def frame(self, where: str, task: Task) -> Frame | None:
        """None for a task that nobody has annotated and no model has predicted."""
        results, is_predicted = self._results(where, task)
        if results is None:
            return None
        sizes = (values.size(result.get("original_width"), result.get("original_height")) for result in results)
        size = next(filter(None, sizes), None)
        animals = [animal._replace(is_predicted=is_predicted) for animal in self._animals(results, size)]
        if not animals and any(
            isinstance(result.get("value"), dict) and "original_width" in result for result in results
        ):
            return None  # It has regions of another kind, so it is no background.
        frame = Frame(where, "", "", animals, listed_size=size, is_negative=not animals and not is_predicted)
        video = task["meta"].get("video") if isinstance(task.get("meta"), dict) else None
        if isinstance(video, dict):
            self._fill_from_video(frame, video)
        else:
            self._fill_from_image(frame, task["data"] if isinstance(task.get("data"), dict) else task)
        return frame

    def _results(self, where: str, task: Task) -> tuple[list[dict[str, Any]] | None, bool]:
        """The regions of the task's annotation or else of its prediction, and whether they are predicted."""
        if "data" not in task and "annotations" not in task and "completions" not in task:
            return _of_minimal_task(task), False
        annotations = _objects(task.get("annotations") or task.get("completions") or [], "annotations")
        annotations = [annotation for annotation in annotations if not annotation.get("was_cancelled")]
        if len(annotations) > 1:
            self.doubled.append(where)
        if annotations:
            chosen = max(reversed(annotations), key=lambda annotation: bool(annotation.get("ground_truth")))
            return _objects(chosen.get("result") or [], "results"), False
        predictions = task.get("predictions")
        if isinstance(predictions, list) and predictions and isinstance(predictions[-1], dict):
            return _objects(predictions[-1].get("result") or [], "results"), True
        return None, False

    def _animals(self, results: list[dict[str, Any]], size: Size | None) -> list[Animal]:
        points, rectangles, links = [], [], set()
        for result in _with_their_labels(results):
            kind = result.get("type")
            if kind == "keypointlabels":
                points.append(_region(result, size))
            elif kind in ("rectanglelabels", "rectangle"):
                rectangles.append(_region(result, size))
            elif kind == "relation":
                links.add(frozenset((str(result.get("from_id")), str(result.get("to_id")))))
            else:
                self.other_types.add(str(kind))
        points = [point for point in points if np.isfinite(point.corners).all()]

        by_owner: dict[int | None, dict[str, model.Point]] = {number: {} for number in range(len(rectangles))}
        owners = [_linked_rectangle(point, rectangles, links) for point in points]
        for position, point in enumerate(points):
            if owners[position] is None:
                owners[position] = _surrounding_rectangle(point, rectangles)
        for point, owner in zip(points, owners, strict=True):
            joints = by_owner.setdefault(owner, {})
            if point.label in joints:
                raise BadValue(
                    f"it has {point.label} twice for one animal. Relate each joint to its animal's rectangle"
                )
            x, y = point.corners[0].tolist()
            joints[point.label] = (x, y, VISIBLE)
        return [
            self._animal(joints, None if owner is None else rectangles[owner]) for owner, joints in by_owner.items()
        ]

    def _animal(self, joints: dict[str, model.Point], rectangle: _Region | None) -> Animal:
        if rectangle is None or rectangle.label == _PLACEHOLDER_CLASS:
            return Animal(joints)
        (x, y), (width, height) = rectangle.corners.min(0).tolist(), np.ptp(rectangle.corners, axis=0).tolist()
        number = self.classes.setdefault(rectangle.label, len(self.classes)) if rectangle.label else None
        return Animal(joints, class_number=number, box=(x, y, width, height))

    def _fill_from_image(self, frame: Frame, data: Task) -> None:
        addresses = [value for value in data.values() if isinstance(value, str)]
        names = [name for name in map(_file_name, addresses) if codec_for(layouts.extension(name)).is_image]
        if len(names) != 1:
            raise BadValue(f"its data names {counted(len(names), 'image')}, and not one")
        folder, base = posixpath.split(names[0])
        name = names[0]
        if _UPLOAD_PREFIX.match(base) and "\0" not in name and not self._listing.candidates(name):
            name = posixpath.join(folder, base[9:])  # The user's own copy has no such prefix.
        frame.file = self._listing.path(frame.where, name)
        if frame.file:
            frame.name = os.path.splitext(os.path.relpath(frame.file, self._listing.root))[0].replace(os.sep, "/")

    def _fill_from_video(self, frame: Frame, video: Task) -> None:
        name, number = video.get("filename"), video.get("frame_idx")
        if type(number) is not int or number < 0 or (isinstance(name, list) and number >= len(name)):
            raise BadValue(f"its video has no frame {values.shown(number)}")
        listed = name[number] if isinstance(name, list) else name
        path = str(listed).replace("\\", "/")
        if not isinstance(listed, str) or codec_for(layouts.extension(path)).is_image:
            frame.file = self._listing.path(frame.where, listed)
            place = os.path.dirname(frame.file) if isinstance(name, list) else frame.file
            frame.name = f"{sequence_name(place, self._listing.root, isinstance(name, list))}/{number}"
            return
        if listed not in self._videos:
            self._videos[listed] = None
            file = self._listing.path(frame.where, listed)
            if file:
                self._videos[listed] = VideoFile(model.sleap_io().Video(file, open_backend=False), file)
        opened = self._videos[listed]
        if opened:
            frame.name = f"{sequence_name(opened.path, self._listing.root)}/{number}"
            frame.take_from(opened, number)
            frame.listed_size = opened.size


def _of_minimal_task(task: Task) -> list[dict[str, Any]] | None:
    """The format JSON-MIN has each region's values, with no ids, under the name of its control."""
    results = []
    for value in task.values():
        for region in value if isinstance(value, list) else ():
            kind = next((key for key in region if key.endswith("labels")), None) if isinstance(region, dict) else None
            if kind == "labels":  # Only a rectangle has a height.
                kind = "rectanglelabels" if "height" in region else "keypointlabels"
                region = region | {kind: region["labels"]}
            if kind:
                results.append(region | {"type": kind, "value": region})
    return results if results or task.get("annotation_id") not in (None, "") else None


def _with_their_labels(results: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """With a control `Labels` of its own, a region is two results with one id: its shape, and its label."""
    labels = {
        str(result.get("id")): result["value"].get("labels")
        for result in results
        if result.get("type") == "labels" and isinstance(result.get("value"), dict)
    }
    joined, used = [], set()
    for result in results:
        kind, region = result.get("type"), str(result.get("id"))
        if kind in ("keypoint", "rectangle") and region in labels and isinstance(result.get("value"), dict):
            used.add(region)
            result = result | {"type": f"{kind}labels", "value": result["value"] | {f"{kind}labels": labels[region]}}
        joined.append(result)
    return [result for result in joined if result.get("type") != "labels" or str(result.get("id")) not in used]


def _file_name(address: str) -> str:
    """The path in an address such as /data/upload/3/a%20b.png or /data/local-files/?d=set/a.png."""
    if not address.startswith("/data/") and "://" not in address:
        return address.replace("\\", "/")
    try:
        parts = urlsplit(address)
    except ValueError:
        return address
    return parse_qs(parts.query).get("d", [unquote(parts.path)])[0].replace("\\", "/")


def _region(result: dict[str, Any], size: Size | None) -> _Region:
    value, kind = result.get("value"), result["type"]
    if not isinstance(value, dict):
        raise BadValue(f"one of its {kind} has no value")
    labels = value.get(kind) or [""]
    if not isinstance(labels, list) or (kind == "keypointlabels" and not labels[0]):
        raise BadValue(f"one of its {kind} has no list of labels")
    corners = np.array([[values.number("x", value.get("x")), values.number("y", value.get("y"))]], float)
    if kind != "keypointlabels":
        width, height = values.finite("width", value.get("width")), values.finite("height", value.get("height"))
        angle = math.radians(values.finite("rotation", value.get("rotation") or 0))
        # A rectangle turns clockwise about its first corner, in pixels and not in percent.
        pixels = np.array(size or (1, 1))
        sides = np.array([(0, 0), (width, 0), (0, height), (width, height)]) * pixels
        corners = corners + sides @ [[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]] / pixels
    return _Region(result.get("id"), result.get("parentID"), str(labels[0]), corners / 100)


def _linked_rectangle(point: _Region, rectangles: list[_Region], links: set[frozenset[str]]) -> int | None:
    for number, rectangle in enumerate(rectangles):
        is_parent = point.parent is not None and point.parent == rectangle.id
        if is_parent or frozenset((str(point.id), str(rectangle.id))) in links:
            return number
    return None


def _surrounding_rectangle(point: _Region, rectangles: list[_Region]) -> int | None:
    if len(rectangles) < 2:
        return 0 if rectangles else None
    around = [number for number, rectangle in enumerate(rectangles) if rectangle.holds(point)]
    if len(around) != 1:
        raise BadValue(
            f"its {point.label} is in {counted(len(around), 'rectangle')}. Relate each joint to its animal's"
        )
    return around[0]
