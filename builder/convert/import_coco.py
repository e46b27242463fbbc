"""`import-coco`: images and a COCO annotation file into shards, with every record kept as it is."""

import functools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from typing_extensions import Unpack

from ..codecs import npz
from ..codecs.images import describe
from ..errors import ConflictError, DecodeError, UsageError, abbreviate, warn
from ..geometry.declaration import Geometry
from ..geometry.joint_names import guess_flip_pairs
from ..naming.layouts import Place
from ..storage.local import PathLike, read_file
from ..write.reports import PackReport
from . import importing
from .importing import VIEW, FileList, PackOptions

Record = dict[str, Any]
_NUMBERS = {int, float}


def import_coco(annotations: PathLike, images: PathLike, dest: PathLike, **options: Unpack[PackOptions]) -> PackReport:
    """Each image becomes a pose with its id: `rgb`, `npz` with the arrays of its instances, and `coco`, its records.

    `images` is the folder that each `file_name` starts from. The options are those of `pack`.
    """
    listing, document = FileList(annotations, images), importing.read_json(annotations)
    if not isinstance(document, dict) or not document.get("images"):
        raise DecodeError(f'{annotations} lists no "images", so it is no COCO annotation file. Results files are not.')
    photos, records, categories = (_by_id(listing, document, key) for key in ("images", "annotations", "categories"))
    names = {each: category["keypoints"] for each, category in categories.items() if category.get("keypoints")}
    of_photo: dict[Any, list[Record]] = {photo: [] for photo in photos}
    lengths = {len(each) for each in names.values()}
    for record in records.values():
        if problem := _problem(record, of_photo, names):
            listing.problem(f"annotation {record['id']}", problem)
        else:
            of_photo[record["image_id"]].append(record)
            lengths.add(len(record.get("keypoints") or ()) // 3)
    paths = [listing.path(f"image {each}", photo.get("file_name")) for each, photo in photos.items()]
    listing.refuse("if that is wrong, give another folder of images.")
    if resized := [path for path, photo in zip(paths, photos.values(), strict=True) if _has_other_size(path, photo)]:
        warn(
            f"{len(resized):,} images do not have the width and height that {annotations} gives: "
            f"{abbreviate(resized)}. If they were resized or have an EXIF orientation, their keypoints do not fit them."
        )
    whole = [key for key in ("id", "category_id") if all(_is_int64(each.get(key)) for each in records.values())]
    joints = max(lengths, default=0)
    poses = [
        importing.pose(
            identity,
            {
                importing.place_of("rgb", VIEW, path): path,
                Place("npz", VIEW, "npz"): functools.partial(_arrays, joints, whole, of_photo[each]),
                Place("coco", VIEW, "json"): functools.partial(_records, photo, of_photo[each]),
            },
        )
        for (each, photo), path, identity in zip(
            photos.items(), paths, importing.identities(list(photos), options), strict=True
        )
    ]
    geometry = Geometry(
        image="rgb",
        keypoints2d="npz.keypoints" if joints else None,
        bbox="npz.bbox",
        crowd="npz.iscrowd",
        per_instance=[*(f"npz.{key}" for key in whole), "coco.annotations"],
        **_skeleton(annotations, [categories[each] for each in names], joints),
    )
    rest = {key: value for key, value in document.items() if key not in ("images", "annotations")}
    metadata = functools.partial(_metadata, annotations, rest, options.get("replace", False))
    return importing.write(dest, {options.get("split", "train"): poses}, geometry, options, metadata)


def _has_other_size(path: str, photo: Record) -> bool:
    """Sets write 0 or -1 for a size that they do not know."""
    size = photo.get("width"), photo.get("height")
    if not all(isinstance(side, (int, float)) and side > 0 for side in size):
        return False
    try:
        return describe(read_file(path))[1][1::-1] != size
    except DecodeError:
        return False  # Packing warns of it.


def _is_int64(value: Any) -> bool:
    return type(value) is int and abs(value) < 1 << 63


def _by_id(listing: FileList, document: Record, key: str) -> dict[Any, Record]:
    found: dict[Any, Record] = {}
    records = document.get(key) or []
    for at, record in enumerate(records if isinstance(records, list) else [None]):
        if not isinstance(record, dict) or type(record.get("id")) not in (int, float, str):
            listing.problem(f"{key}[{at}]", 'it has no "id"')
        elif found.setdefault(record["id"], record) is not record:
            listing.problem(f"{key}[{at}]", f"the id {record['id']} is there twice")
            if key == "images":
                listing.path(f"{key}[{at}]", record.get("file_name"))
    return found


def _problem(record: Record, photos: dict[Any, Any], names: dict[Any, Sequence[str]]) -> str | None:
    photo, category = record.get("image_id"), record.get("category_id")
    if type(photo) not in (int, float, str) or photo not in photos:
        return f"no image has its image_id, {photo!r}"
    if isinstance(category, (list, dict)) or record.get("iscrowd") not in (None, 0, 1):
        return "its category_id must be one id, and its iscrowd 0 or 1"
    points, box = record.get("keypoints") or [], record.get("bbox") or [0] * 4
    if not isinstance(box, list) or len(box) != 4 or not _NUMBERS.issuperset(map(type, box)):
        return "its bbox is not four numbers"
    if not isinstance(points, list) or len(points) % 3 or not _NUMBERS.issuperset(map(type, points)):
        return "its keypoints are not a flat list of x, y, v"
    if points and category in names and len(points) != 3 * len(names[category]):
        return f"it has {len(points) // 3} keypoints, and its category has {len(names[category])}"
    return None


def _arrays(joints: int, whole: Sequence[str], records: list[Record]) -> bytes:
    """Shorter skeletons are padded with unlabelled joints."""
    arrays: dict[str, Any] = {"keypoints": np.zeros((len(records), joints, 3))} if joints else {}
    for row, record in zip(arrays.get("keypoints", ()), records, strict=False):
        points = record.get("keypoints") or ()
        row.ravel()[: len(points)] = points
    arrays["bbox"] = np.array([record.get("bbox") or [0] * 4 for record in records], float).reshape(-1, 4)
    arrays["iscrowd"] = np.array([bool(record.get("iscrowd")) for record in records], bool)
    return npz.dumps(arrays | {key: np.array([record[key] for record in records], np.int64) for key in whole})


def _records(photo: Record, records: list[Record]) -> bytes:
    return json.dumps({"image": photo, "annotations": records}, separators=(",", ":")).encode()


def _skeleton(source: PathLike, categories: list[Record], length: int) -> dict[str, Any]:
    """A geometry has one skeleton, so it gets only what holds for every category."""
    joints = [list(map(str, category["keypoints"])) for category in categories]
    if not joints or max(map(len, joints)) != length:
        return {}
    pairs = [guess_flip_pairs(each) for each in joints]
    found: dict[str, Any] = {"flip_pairs": pairs[0]} if pairs.count(pairs[0]) == len(pairs) else {}
    if joints.count(joints[0]) < len(joints):
        return found
    bones = categories[0].get("skeleton") or []
    try:
        if all((category.get("skeleton") or []) == bones for category in categories):
            found["bones"] = Geometry(joints=joints[0], bones=[(one - 1, other - 1) for one, other in bones]).bones
    except (UsageError, TypeError, ValueError):
        warn(f"The skeleton in {source} does not count its joints from 1 to {length}, so no bones are declared.")
    return found | {"joints": joints[0]}


def _metadata(source: PathLike, rest: Record, replace: bool, stored: Any) -> Any:
    """A split has one `info` and one list of categories, also after a second file is imported into it."""
    if stored is not None and not isinstance(stored, dict):
        raise ConflictError(f"The split has metadata that {source} would overwrite. Import into another folder.")
    known = (stored or {}).get("coco") or {}
    differing = [key for key in rest if known.get(key, rest[key]) != rest[key]]
    if "categories" in differing and not replace:
        raise ConflictError(f"{source} has other categories than the split. Import it into another folder.")
    if differing and not replace:
        warn(f"The split keeps its own {abbreviate(differing)}, and not that of {source}.")
    return (stored or {}) | {"coco": known | rest if replace else rest | known}
