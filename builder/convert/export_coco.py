"""`export-coco`: images and their keypoints as a COCO annotation file, without recompressing."""

import itertools
import json
import os
import posixpath
from typing import Any

import numpy as np
import xxhash

from ..codecs import jpeg
from ..errors import warn
from ..geometry.declaration import Geometry
from ..read.reader import ShardReader, epoch_of, tables_of
from ..storage.local import PathLike, local_folder, write_inside
from ..storage.source import Source
from . import coco_records, exporting, orientation, wholebody
from .coco_records import Record
from .exporting import Annotated, Categories, Image, Instance, Photo
from .values import BadValue

_NAME = "annotations.json"
# Keypoint scores are scaled by the area of the mask. With none, it is this share of the box, as in mmpose.
_MASK_SHARE = 0.53


def export_coco(
    source: PathLike | Source | ShardReader,
    dest: PathLike,
    *,
    split: str | None = None,
    geometry: Geometry | None = None,
    category: str = "object",
    replace: bool = False,
    revision: str | None = None,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
) -> int:
    """Write annotations.json and images/ into a folder.

    Args:
        source: A set, or a reader, whose rows are exported as they are in its epoch.
        dest: The folder. Of several splits, each but `train` goes to a folder of its name in it.
        split: Export only this split.
        geometry: Takes the place of the declared one.
        category: The name for instances that no imported file has named.
        replace: Overwrite files that are there and differ.
        revision: The version to export.
        token: The token for the Hub.
        storage_options: The options for an fsspec URL.

    Returns:
        The number of images.

    Raises:
        UsageError: The geometry lacks the image, or both keypoints and boxes.
        ConflictError: A file that differs is there already, or the sets of a reader differ in a category.
    """
    root = local_folder(dest)
    tables = tables_of(source, split, revision=revision, token=token, storage_options=storage_options)
    count = 0
    for name, table in tables.items():
        folder = os.path.join(root, name) if len(tables) > 1 and name != "train" else root
        annotated = exporting.annotated(
            table, geometry, epoch_of(source), category, _ImageWriter(root, folder, replace)
        )
        write_inside(os.path.join(folder, _NAME), json.dumps(_document(annotated)).encode(), root, replace)
        count += len(annotated.images)
    return count


class _ImageWriter:
    """An imported image gets its `file_name` again, unless that leads out of the folder or is taken."""

    def __init__(self, root: str, folder: str, replace: bool) -> None:
        self._root = root
        self._folder = os.path.join(folder, "images")
        self._replace = replace
        self._checksums: dict[str, int] = {}

    def __call__(self, photo: Photo) -> str:
        given = str((photo.record or {}).get("file_name") or "")
        data, extension = photo.data, photo.extension
        # Some readers turn a photo by its orientation and some do not. Without one, all see what the labels fit.
        if photo.turn.orientation != 1 and not photo.labelled_upright:
            if data.startswith(jpeg.START):
                data = jpeg.marked_upright(data)
            else:
                data, extension, given = orientation.as_png(photo.stem, data), "png", ""
        name = posixpath.normpath(given.replace("\\", "/"))
        is_safe = name.isprintable() and ":" not in name and name.split("/")[0] not in ("", ".", "..")
        checksum = xxhash.xxh3_128_intdigest(data)
        if not is_safe or self._checksums.setdefault(name.casefold(), checksum) != checksum:
            given = name = f"{photo.stem}.{extension}"
        write_inside(os.path.join(self._folder, name), data, self._root, self._replace)
        return name if "\\" in given else given


def _document(annotated: Annotated) -> Record:
    images = _numbered(list(map(_image_record, annotated.images)), "images")
    annotations = []
    for image, record in zip(annotated.images, images, strict=True):
        for instance in image.instances:
            annotations.append(_annotation(instance, image, annotated.categories) | {"image_id": record["id"]})
    return (
        {"info": {}}
        | annotated.header
        | {"categories": list(annotated.categories.by_id.values())}
        | {"images": images, "annotations": _numbered(annotations, "annotations")}
    )


def _image_record(image: Image) -> Record:
    photo = image.photo
    width, height = photo.turn.upright_size if photo.labelled_upright else photo.turn.size
    return (photo.record or {"key": image.key}) | {"width": width, "height": height, "file_name": image.path}


def _numbered(records: list[Record], what: str) -> list[Record]:
    """Imported ids stay. pycocotools takes the id 0 for no match, so the others count from 1."""
    ids = [record["id"] for record in records if record.get("id") is not None]
    if len(set(ids)) < len(ids):
        warn(f"The {what} come from several files that share ids, so all are numbered anew.")
        return [record | {"id": number} for number, record in enumerate(records, 1)]
    free = itertools.count(max([0, *(known for known in ids if type(known) is int)]) + 1)
    numbered = [record | {"id": next(free)} if record.get("id") is None else record for record in records]
    if what == "annotations" and 0 in ids:
        numbered[[record["id"] for record in numbered].index(0)] |= {"id": next(free)}
    return numbered


def _annotation(instance: Instance, image: Image, categories: Categories) -> Record:
    """With all that pycocotools needs to score it."""
    joints = len(instance.keypoints)
    is_wholebody = image.geometry.joints[-1:] == tuple(wholebody.NAMES[-1:]) or coco_records.has_parts(instance.record)
    with_parts = is_wholebody and instance.has_imported_joints and joints > wholebody.JOINTS
    named_joints = categories.joint_count(instance.category_id)
    body_joints = joints - wholebody.JOINTS if with_parts else joints
    body_joints = min(named_joints, body_joints) or body_joints
    if instance.fits_record:
        annotation = _with_edits(instance, image, body_joints, with_parts)
    else:
        annotation = _from_arrays(instance, image, body_joints, with_parts)
    annotation["category_id"] = instance.category_id
    if named_joints and not annotation.get("keypoints"):
        annotation["keypoints"] = [0] * (3 * body_joints)
    if annotation.get("keypoints"):
        labelled = sum(1 for flag in annotation["keypoints"][2::3] if flag > 0)
        # pycocotools ignores an instance whose count is 0. Other counts stay, since sets differ in what they count.
        if type(annotation.get("num_keypoints")) is not int or bool(annotation["num_keypoints"]) != bool(labelled):
            annotation["num_keypoints"] = labelled
    if not _has_area(annotation):
        annotation["area"] = _area(annotation, instance)
    return annotation


def _in_exported_image(image: Image, keypoints: np.ndarray, box: np.ndarray) -> tuple[np.ndarray, list[float]]:
    photo = image.photo
    if photo.labelled_upright:
        keypoints = photo.turn.keypoints(keypoints, image.geometry.pixel_center, upright=True)
        box = photo.turn.box(box, upright=True)
    return keypoints, box.tolist()


def _from_arrays(instance: Instance, image: Image, body_joints: int, with_parts: bool) -> Record:
    keypoints, box = _in_exported_image(image, instance.keypoints, instance.box_or_extent())
    fields = coco_records.keypoint_fields(keypoints, body_joints, with_parts) if body_joints else {}
    return {"iscrowd": int(instance.is_crowd), **fields, "bbox": box}


def _with_edits(instance: Instance, image: Image, body_joints: int, with_parts: bool) -> Record:
    """The imported annotation as it was, but for what has been edited in the arrays since."""
    try:
        annotation = coco_records.standard_annotation(dict(instance.record), body_joints)
    except BadValue:  # No import wrote this record.
        return _from_arrays(instance, image, body_joints, with_parts)
    photo = image.photo
    stored = instance.keypoints if instance.stored_keypoints is None else instance.stored_keypoints.astype(float)
    imported_keypoints = coco_records.keypoints_of(annotation, len(stored), with_parts)
    imported_box = coco_records.box_of(annotation, imported_keypoints)
    own_box = imported_box.tolist()
    if photo.labelled_upright:
        imported_keypoints = photo.turn.keypoints(imported_keypoints, image.geometry.pixel_center, upright=False)
        imported_box = photo.turn.box(imported_box, upright=False)

    keypoints, box = _in_exported_image(image, stored, instance.box_or_extent())
    if not np.array_equal(stored, imported_keypoints, equal_nan=True):
        annotation |= coco_records.keypoint_fields(keypoints, body_joints, with_parts)
        annotation.pop("num_keypoints", None)
    if instance.box.any() and not np.array_equal(instance.box, imported_box):
        annotation["bbox"] = box
    elif not any(annotation.get("bbox") or ()):
        annotation["bbox"] = own_box if any(own_box) else box
    is_crowd = instance.is_crowd if image.geometry.crowd else bool(annotation.get("iscrowd"))
    if annotation.get("iscrowd") != is_crowd:
        annotation["iscrowd"] = int(is_crowd)
    return annotation


def _has_area(record: Record) -> bool:
    """Tools write 0 for an area that they have not measured."""
    return type(record.get("area")) in (int, float) and record["area"] > 0


def _area(annotation: Record, instance: Instance) -> float:
    record = instance.record
    imported = record["area"] if _has_area(record) else coco_records.outline_area(record)
    if imported:
        return float(imported * instance.area_scale)
    *_, width, height = annotation["bbox"]
    return float(width * height * _MASK_SHARE if annotation.get("keypoints") else width * height)
