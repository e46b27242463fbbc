"""`export-yolo`: images and their keypoints as Ultralytics' pose format, without recompressing."""

import contextlib
import functools
import os
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import yaml

from ..codecs import jpeg, pillow
from ..errors import ConflictError, DecodeError, UsageError, abbreviate, counted, warn
from ..format import layouts
from ..geometry.crop.moves import flip_order
from ..geometry.declaration import Geometry
from ..read import queries
from ..read.reader import ShardReader, epoch_of, tables_of
from ..read.rows.options import Skipper
from ..read.rows.row_table import RowTable
from ..storage.local import PathLike, local_folder, write_inside
from ..storage.source import Source
from . import coco_records, exporting, orientation
from .coco_records import Record
from .exporting import Annotated, Image, Instance, Photo

_NO_VALIDATION = "# The set has no split for validation, which training needs. Export it with --validation 0.1.\n"
# Ultralytics passes over a file unless both its extension and its content are of one of these formats.
_EXTENSIONS = {
    "JPEG": ("jpg", "jpeg"),
    "MPO": ("jpg", "jpeg"),
    "PNG": ("png",),
    "BMP": ("bmp",),
    "WEBP": ("webp",),
    "TIFF": ("tif", "tiff"),
}
_VALIDATION_NAMES = ("val", "validation", "valid")
_SHORTEST_SIDE = 10  # It takes a smaller image for corrupt.


def export_yolo(
    source: PathLike | Source | ShardReader,
    dest: PathLike,
    *,
    split: str | None = None,
    geometry: Geometry | None = None,
    category: str = "object",
    validation: float | None = None,
    replace: bool = False,
    revision: str | None = None,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
) -> int:
    """Write data.yaml, images/<split>/ and labels/<split>/ into a folder. The format has no crowds, so it gets none.

    Args:
        source: A set, or a reader, whose rows are exported as they are in its epoch.
        dest: The folder, which can be moved afterwards.
        split: Export only this split.
        geometry: Takes the place of the declared one.
        category: The name for instances that no imported file has named.
        validation: For a set with no validation split, the share to hold out, as `partition` would. With neither,
            data.yaml has no `val`.
        replace: Overwrite files that are there and differ, and delete images that an earlier export has left.
        revision: The version to export.
        token: The token for the Hub.
        storage_options: The options for an fsspec URL.

    Returns:
        The number of images.

    Raises:
        UsageError: The geometry lacks the image, or both keypoints and boxes.
        ConflictError: A file that differs is there already, or the splits differ in a category.
    """
    root = local_folder(dest)
    tables = tables_of(source, split, revision=revision, token=token, storage_options=storage_options)

    if validation is not None:
        if tables.keys() & set(_VALIDATION_NAMES) or not 0 < validation < 1:
            raise UsageError("validation takes a share between 0 and 1, and a set that has no validation split.")
        name = next(iter(tables))
        fractions = [1 - validation, validation]
        tables[name], tables["val"] = queries.partition(tables[name], fractions, None, 0, 0, Skipper("error"))
    _clear_left_overs(root, tables, replace)

    def save(split: str, photo: Photo) -> str:
        extension, data = _readable_file(photo)
        write_inside(os.path.join(root, "images", split, f"{photo.stem}.{extension}"), data, root, replace)
        return f"{photo.stem}.{extension}"

    splits = {
        name: exporting.annotated(table, geometry, epoch_of(source), category, functools.partial(save, name))
        for name, table in tables.items()
    }
    images = [image for annotated in splits.values() for image in annotated.images]
    instances = [instance for image in images for instance in image.instances]
    categories = _categories(splits.values(), {instance.category_id for instance in instances})
    classes = {category_id: number for number, category_id in enumerate(categories)}
    joints = _joint_count(splits.values(), instances)
    for name, annotated in splits.items():
        for image in annotated.images:
            lines = [_line(instance, image, classes[instance.category_id], joints) for instance in image.instances]
            write_inside(
                os.path.join(root, "labels", name, image.photo.stem + ".txt"), "".join(lines).encode(), root, replace
            )
    tiny = [image.key for image in images if min(image.photo.turn.size) < _SHORTEST_SIDE]
    if tiny:
        warn(
            f"YOLO passes over {counted(len(tiny), 'image')} under {_SHORTEST_SIDE} pixels a side: {abbreviate(tiny)}."
        )
    write_inside(os.path.join(root, "data.yaml"), _data_yaml(splits, categories, joints).encode(), root, replace)
    return len(images)


def _readable_file(photo: Photo) -> tuple[str, bytes]:
    """The stored file, unless Ultralytics would pass it over, or its releases differ in whether they turn it."""
    kind = None
    with contextlib.suppress(DecodeError), pillow.opened(photo.data) as image:
        kind = image.format
    if kind not in _EXTENSIONS or (photo.turn.orientation != 1 and not photo.data.startswith(jpeg.START)):
        return "png", orientation.as_png(photo.stem, photo.data)
    extensions = _EXTENSIONS[kind]
    return photo.extension if photo.extension in extensions else extensions[0], photo.data


def _categories(splits: Collection[Annotated], used: Collection[Any]) -> dict[Any, Record]:
    """A class that has no instance keeps its number, but a category that only stands above the others is no class."""
    categories: dict[Any, Record] = {}
    for annotated in splits:
        for category_id, category in annotated.categories.by_id.items():
            if categories.setdefault(category_id, category).get("name") != category.get("name"):
                raise ConflictError(f"The splits differ in the category {category_id}. Export them one by one.")

    def is_root(category: Record) -> bool:
        others = (other for other in categories.values() if other is not category)
        is_a_parent = "name" in category and any(other.get("supercategory") == category["name"] for other in others)
        return is_a_parent and category.get("supercategory") in (None, "", "none") and category["id"] not in used

    return {category_id: category for category_id, category in categories.items() if not is_root(category)}


def _joint_count(splits: Collection[Annotated], instances: Collection[Instance]) -> int:
    counts = [len(instance.keypoints) for instance in instances]
    for annotated in splits:
        counts += [len(geometry.joints) for geometry in annotated.geometries if geometry.has_keypoints2d]
    return max(counts, default=0)


def _line(instance: Instance, image: Image, class_number: int, joints: int) -> str:
    """One coordinate outside 0 to 1 would make the loader skip the whole image."""
    keypoints, box, size = instance.keypoints, instance.box_or_extent(), image.photo.turn.size
    if instance.is_crowd or not box.any():
        return ""
    if not image.path.endswith(".png"):  # The loader turns a JPEG by its EXIF orientation.
        turn = image.photo.turn
        keypoints = turn.keypoints(keypoints, image.geometry.pixel_center, upright=True)
        box, size = turn.box(box, upright=True), turn.upright_size
    centre, half = box[:2] + box[2:] / 2, np.maximum(box[2:], 1) / 2
    low, high = np.clip((centre - half) / size, 0, 1), np.clip((centre + half) / size, 0, 1)
    if not (high > low).all():
        return ""
    points = np.zeros((joints, 3))
    points[: len(keypoints)] = keypoints / (*size, 1)
    points[((points[:, :2] < 0) | (points[:, :2] > 1)).any(1)] = 0
    numbers = [*(low + high) / 2, *(high - low), *points.ravel()]
    return " ".join([str(class_number), *(f"{number:.8f}".rstrip("0").rstrip(".") for number in numbers)]) + "\n"


def _clear_left_overs(root: str, tables: Mapping[str, RowTable], replace: bool) -> None:
    """YOLO reads whole folders, so an image that has since been removed or moved to `val` would still be trained on."""
    left_over = []
    for name, table in tables.items():
        folder = os.path.join(root, "images", name)
        stems = exporting.stems_of(table) if os.path.isdir(folder) else set()
        for file in sorted(os.listdir(folder)) if stems else ():
            if os.path.splitext(file)[0].rstrip("_") not in stems and not layouts.is_junk(file):
                left_over.append((name, file))
    others = [file for _, file in left_over if not replace or "pose_" not in file]
    if others:
        raise ConflictError(
            f"{root} has images that this export does not: {abbreviate(others)}. YOLO would train on them. Export "
            "into a new folder, or pass replace=True (--replace) to delete those of an earlier export."
        )
    for name, file in left_over:
        os.unlink(os.path.join(root, "images", name, file))
        with contextlib.suppress(FileNotFoundError):
            os.unlink(os.path.join(root, "labels", name, os.path.splitext(file)[0] + ".txt"))


def _data_yaml(splits: Mapping[str, Annotated], categories: Mapping[Any, Record], joints: int) -> str:
    """It has no `path`, so Ultralytics takes the file's own folder, wherever that is by then."""
    train = "train" if "train" in splits else next(iter(splits))
    val = next((name for name in _VALIDATION_NAMES if name in splits and name != train), None)
    data: Record = {"train": f"images/{train}"}
    if val:
        data["val"] = f"images/{val}"
    if "test" in splits and train != "test":
        data["test"] = "images/test"
    names = [str(category.get("name", category_id)) for category_id, category in categories.items()]
    data["names"] = dict(enumerate(names))
    if joints:
        data["kpt_shape"] = [joints, 3]
        named = {number: coco_records.joint_names(category) for number, category in enumerate(categories.values())}
        if any(named.values()):
            numbered = [f"joint_{joint}" for joint in range(joints)]
            declared = next((list(each.joints) for annotated in splits.values() for each in annotated.geometries), [])
            longest = declared if len(declared) == joints else numbered
            data["kpt_names"] = {number: [*own, *longest[len(own) :]] for number, own in named.items()}
        pairs = {geometry.flip_pairs for annotated in splits.values() for geometry in annotated.geometries}
        if len(pairs) == 1 and None not in pairs:  # Without flip_idx, Ultralytics does not flip.
            data["flip_idx"] = flip_order(pairs.pop(), joints).tolist()
    text = yaml.safe_dump(data, sort_keys=False, default_flow_style=None)
    return text if val else _NO_VALIDATION + text
