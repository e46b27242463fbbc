"""`export-yolo`: images and their keypoints as Ultralytics' pose format, without recompressing."""

import functools
import os
from typing import Any

import numpy as np
import yaml

from ..errors import ConflictError, abbreviate, warn
from ..geometry.declaration import Geometry
from ..geometry.moves import flip_order
from ..read.reader import ShardReader, tables_of
from ..storage.local import PathLike, local_folder, write_inside
from ..storage.source import Source
from . import exporting
from .exporting import Photo, Record

_NO_VALIDATION = "# The set has no split called val or validation, so `val` is the training set. Change that.\n"


def export_yolo(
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
    """Write data.yaml, images/<split>/ and labels/<split>/ into `dest`, and return the number of images.

    The format has no crowds, so those are left out. The other arguments are those of `export_coco`.
    """
    root, epoch = local_folder(dest), source.epoch if isinstance(source, ShardReader) else 0
    tables = tables_of(source, split, revision=revision, token=token, storage_options=storage_options)

    def save(name: str, photo: Photo) -> str:
        write_inside(os.path.join(root, "images", name, photo.name), photo.data, root, replace)
        return photo.name

    splits = {
        name: exporting.annotated(table, geometry, epoch, category, functools.partial(save, name))
        for name, table in tables.items()
    }
    categories: dict[Any, Record] = {}
    for each in (each for found in splits.values() for each in found.header["categories"]):
        if categories.setdefault(each["id"], each).get("name") != each.get("name"):
            raise ConflictError(f"The splits differ in the category {each['id']}. Export them one by one.")
    annotations = [each for found in splits.values() for _, _, own, _ in found.images for each in own]
    categories |= {each.get("category_id"): {} for each in annotations if each.get("category_id") not in categories}
    classes = {each: at for at, each in enumerate(categories)}
    joints = max((len(each.get("keypoints") or ()) for each in categories.values()), default=0)
    joints = max([joints, *(len(each.get("keypoints") or ()) // 3 for each in annotations)])
    for name, found in splits.items():
        for path, _, own, size in found.images:
            lines = (_line(each, classes[each.get("category_id")], joints, size) for each in own)
            label = os.path.join(root, "labels", name, os.path.splitext(path)[0] + ".txt")
            write_inside(label, "".join(lines).encode(), root, replace)
        folder = os.path.join(root, "images", name)
        if found.images and (others := sorted(set(os.listdir(folder)) - {path for path, *_ in found.images})):
            warn(f"{folder} also holds {abbreviate(others)}, which YOLO would train on. Remove what is left over.")
    train = "train" if "train" in splits else next(iter(splits))
    val = next((name for name in ("val", "validation", "valid") if name in splits), train)
    data: Record = {"path": root, "train": f"images/{train}", "val": f"images/{val}"}
    data |= {"test": "images/test"} if "test" in splits else {}
    data["names"] = {at: str(categories[each].get("name", each)) for each, at in classes.items()}
    if joints:
        data["kpt_shape"] = [joints, 3]
        pairs = {each.flip_pairs for found in splits.values() for each in found.geometries}
        if len(pairs) == 1 and None not in pairs:  # Without flip_idx, Ultralytics does not flip.
            data["flip_idx"] = flip_order(pairs.pop(), joints).tolist()
    text = _NO_VALIDATION * (val == train) + yaml.safe_dump(data, sort_keys=False, default_flow_style=None)
    write_inside(os.path.join(root, "data.yaml"), text.encode(), root, replace)
    return sum(len(found.images) for found in splits.values())


def _line(annotation: Record, number: int, joints: int, size: tuple[int, int]) -> str:
    """One coordinate outside 0 to 1 would make the loader skip the whole image."""
    x, y, width, height = box = exporting.box_of(annotation)
    half = np.maximum((width, height), 1) / 2
    low, high = (np.clip((np.array((x + width / 2, y + height / 2)) + side * half) / size, 0, 1) for side in (-1, 1))
    if annotation.get("iscrowd") or not any(box) or not (high > low).all():
        return ""
    points, given = np.zeros((joints, 3)), annotation.get("keypoints") or ()
    points.ravel()[: len(given)] = given
    points[:, :2] /= size
    points[~((points[:, :2] >= 0) & (points[:, :2] <= 1)).all(1) | ~(points[:, 2] > 0)] = 0
    numbers = [*(low + high) / 2, *(high - low), *points.ravel()]
    return " ".join([str(number), *(f"{each:.8f}".rstrip("0").rstrip(".") for each in numbers)]) + "\n"
