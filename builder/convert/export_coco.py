"""`export-coco`: images and their keypoints as a COCO annotation file, without recompressing."""

import itertools
import json
import os
import posixpath
from typing import Any

from ..errors import warn
from ..geometry.declaration import Geometry
from ..read.reader import ShardReader, tables_of
from ..rows.row_table import RowTable
from ..storage.local import PathLike, local_folder, write_inside
from ..storage.source import Source
from . import exporting
from .exporting import Photo, Record

_NAME = "annotations.json"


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
    """Write annotations.json and images/ into `dest`, and return the number of images.

    Of several splits, each but `train` goes to a folder of its name. `category` names the instances of a set that was
    not imported from COCO. A file that is there already must be the same, unless `replace`.
    """
    root = local_folder(dest)
    tables = tables_of(source, split, revision=revision, token=token, storage_options=storage_options)
    epoch, count = source.epoch if isinstance(source, ShardReader) else 0, 0
    for name, table in tables.items():
        folder = os.path.join(root, name) if len(tables) > 1 and name != "train" else root
        document = _document(table, geometry, epoch, category, _Images(root, folder, replace))
        write_inside(os.path.join(folder, _NAME), json.dumps(document).encode(), root, replace)
        count += len(document["images"])
    return count


class _Images:
    """An imported image gets its `file_name` again, unless that leads out of the folder or is taken."""

    def __init__(self, root: str, folder: str, replace: bool) -> None:
        self._root, self._folder, self._replace = root, os.path.join(folder, "images"), replace
        self._taken: dict[str, int] = {}

    def __call__(self, photo: Photo) -> str:
        given = str((photo.record or {}).get("file_name") or "")
        name = posixpath.normpath(given.replace("\\", "/"))
        safe = name.isprintable() and ":" not in name and name.split("/")[0] not in ("", ".", "..")
        if not safe or self._taken.setdefault(name.casefold(), hash(photo.data)) != hash(photo.data):
            given = name = photo.name
        write_inside(os.path.join(self._folder, name), photo.data, self._root, self._replace)
        return name if "\\" in given else given


def _document(table: RowTable, geometry: Geometry | None, epoch: int, category: str, save: _Images) -> Record:
    found = exporting.annotated(table, geometry, epoch, category, save)
    photos = _numbered([record | {"file_name": path} for path, record, *_ in found.images], "images")
    annotations = [
        _completed(annotation) | {"image_id": photo["id"]}
        for photo, (_, _, own, _) in zip(photos, found.images, strict=True)
        for annotation in own
    ]
    return {"info": {}} | found.header | {"images": photos, "annotations": _numbered(annotations, "annotations")}


def _numbered(records: list[Record], what: str) -> list[Record]:
    """Imported ids stay. pycocotools takes the id 0 for no match, so the others count from 1."""
    ids = [record["id"] for record in records if "id" in record]
    if len(set(ids)) < len(ids):
        warn(f"The {what} come from several files that share ids, so all are numbered anew.")
        return [record | {"id": at} for at, record in enumerate(records, 1)]
    free = itertools.count(max([0, *(each for each in ids if type(each) is int)]) + 1)
    return [record if "id" in record else {"id": next(free)} | record for record in records]


def _completed(annotation: Record) -> Record:
    """With what pycocotools needs to score it."""
    *_, width, height = exporting.box_of(annotation)
    needed = {"area": width * height, "iscrowd": 0}
    if points := annotation.get("keypoints"):
        needed["num_keypoints"] = sum(flag > 0 for flag in points[2::3])
    return annotation | {key: value for key, value in needed.items() if key not in annotation}
