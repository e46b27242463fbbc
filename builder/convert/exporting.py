"""The rows of a table as COCO has them: images, each with its annotations. YOLO's labels are made of those too."""

import dataclasses
import functools
import re
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..codecs import fields as inside
from ..codecs import images
from ..codecs.registry import codec_for
from ..errors import ConflictError, UsageError
from ..geometry import arrays as views
from ..geometry import cameras, roles
from ..geometry.arrays import Arrays
from ..geometry.declaration import Geometry
from ..read import scanning
from ..read.views import View, read_views
from ..rows import bindings
from ..rows.row_table import RowTable
from ..rows.skipping import Skipper
from ..rows.stored_rows import StoredRows

Record = dict[str, Any]
_LABEL_ROLES = ("bbox", "crowd", *roles.KEYPOINT_ROLES)
_HIDDEN, _VISIBLE = -1.0, -2.0  # Until it is known what the stored flags mean.


class Photo(NamedTuple):
    name: str  # From its key, and safe as a file's name.
    data: bytes
    width: int
    height: int
    record: Record | None  # As `import-coco` stored it.


@dataclasses.dataclass
class Annotated:
    """`images` has, for each image, its path, its record, its annotations, and its width and height."""

    header: Record
    images: list[tuple[str, Record, list[Record], tuple[int, int]]]
    geometries: list[Geometry]


def _stored(extension: str, data: bytes) -> tuple[str, bytes]:
    return extension, data


def _header(table: RowTable) -> Record:
    """What `import-coco` kept besides the images and annotations."""
    found = [each.manifest.metadata for each in table.sets]
    found = [each["coco"] for each in found if isinstance(each, dict) and isinstance(each.get("coco"), dict)]
    categories: dict[Any, Record] = {}
    for category in (category for each in found for category in each.get("categories") or ()):
        if categories.setdefault(category["id"], category) != category:
            raise ConflictError(f"The sets differ in the category {category['id']}. Export them one by one.")
    return {key: value for each in reversed(found) for key, value in each.items()} | {
        "categories": list(categories.values())
    }


def annotated(
    table: RowTable, geometry: Geometry | None, epoch: int, category: str, save: Callable[[Photo], str]
) -> Annotated:
    """`save` writes an image, and gives its path."""
    found = bindings.bindings(table, geometry)
    firsts = [part.roles[0].only(("image", *_LABEL_ROLES)) for part in found.parts if part.roles]
    if len(firsts) < len(found.parts) or not all(
        "image" in each.field_paths and (each.geometry.has_keypoints2d or each.geometry.bbox) for each in firsts
    ):
        raise UsageError(
            f"An export needs the roles image, and keypoints or bbox, which {table.label} does not declare. "
            "Run `pose-shards check --save` or ps.declare."
        )
    if "frames" in table.fixed:
        raise UsageError("Clips cannot be exported. Export the reader that they were made from.")
    header, is_crop = _header(table), "crop" in table.queryable and table.queryable["crop"].computed
    imported = {"coco", "npz"} if header["categories"] else {"coco"}
    names = list({*(name for each in firsts for name in each.columns_to_read()), *imported & table.queryable.keys()})
    result = Annotated(header, [], list(dict.fromkeys(each.geometry for each in firsts)))
    categories = _Categories(header["categories"], category)
    known: dict[Any, tuple[list[Record], tuple[int, int]]] = {}
    done, made, stems = set[Any](), dict[StoredRows, list[Record]](), set[str]()
    homes: Any = {shard: each for each in table.sets for shard in each.opened.shards}
    for view in read_views(table, range(len(table)), found, epoch, names, _stored):
        row, instance = view.row, view.fixed.get("instance")
        identity = *view.id.sources, row["key"], instance if is_crop else None
        if (mark := (identity, instance)) in done:
            continue
        done.add(mark)
        kept = row["coco"] if isinstance(row.get("coco"), dict) and "annotations" in row["coco"] else {}
        if identity not in known:
            photo = _photo(view, identity, None if is_crop else kept.get("image"), stems)
            known[identity] = [], (photo.width, photo.height)
            record = {"width": photo.width, "height": photo.height} | (photo.record or {"key": row["key"]})
            result.images.append((save(photo), record, *known[identity]))
        annotations, size = known[identity]
        arrays = cameras.with_keypoints2d(view.geometry, view.roles.only(_LABEL_ROLES).arrays(row))
        new = list(_annotations(view.geometry, arrays, size))
        records = kept.get("annotations", [{}] * len(new))
        records = [records] if isinstance(records, dict) else records
        if len(records) != len(new):
            raise ConflictError(f"{row['key']} has {len(new)} instances, and {len(records)} annotations in `coco`.")
        classes = np.ravel(inside.pick(row.get("npz"), "category_id")).tolist() if "npz" in imported else []
        for at, (own, record) in enumerate(zip(new, records, strict=True)):
            if len(classes) == len(new) and type(classes[at]) is int:
                record = record | {"category_id": classes[at]}
            if kept and not is_crop:
                annotations.append(_updated(record, own, arrays, at))
            else:
                annotations.append(categories.assigned(own, record.get("category_id"), view.geometry))
                made.setdefault(homes[table.shard_of(view.number)], []).append(annotations[-1])
    for home, annotations in made.items():
        _settle_flags(annotations, categories.imported, functools.partial(_stores_twos, home, geometry))
        for annotation in annotations:
            annotation["bbox"] = box_of(annotation)
    return result


class _Categories:
    """Those that were imported, and one for each skeleton of the other sets."""

    def __init__(self, listed: list[Record], name: str) -> None:
        self.imported = {each["id"]: each for each in listed}
        self._listed, self._name, self._own = listed, name, dict[Any, Record]()

    def assigned(self, annotation: Record, imported: Any, geometry: Geometry) -> Record:
        count = len(annotation.get("keypoints", ())) // 3
        if imported in self.imported and "keypoints" in annotation:
            del annotation["keypoints"][3 * len(self.imported[imported].get("keypoints") or range(count)) :]
        if imported is not None:
            return annotation | {"category_id": imported}
        if (key := (geometry.joints, geometry.bones, count)) not in self._own:
            free = max([0, *(each["id"] for each in self._listed if type(each["id"]) is int)]) + 1
            taken = any(each.get("name") == self._name for each in self._listed)
            self._own[key] = {"id": free, "name": f"{self._name}_{free}" if taken else self._name}
            if count:
                self._own[key]["keypoints"] = list(geometry.joints or (f"joint_{at}" for at in range(count)))
                self._own[key]["skeleton"] = [[int(one) + 1, int(other) + 1] for one, other in geometry.bones]
            self._listed.append(self._own[key])
        return annotation | {"category_id": self._own[key]["id"]}


def _updated(record: Record, new: Record, arrays: Arrays, at: int) -> Record:
    """An imported annotation as it was, unless its arrays have been edited since."""
    edited = {"bbox": new["bbox"]} if record.get("bbox") and any(record["bbox"]) else {}
    if record.get("keypoints") and (points := arrays.get("keypoints2d")) is not None and points.shape[-1] == 3:
        edited["keypoints"] = points.reshape(-1, points.shape[-2] * 3)[at, : len(record["keypoints"])].tolist()
    if "crowd" in arrays and new["iscrowd"] != bool(record.get("iscrowd")):
        edited["iscrowd"] = new["iscrowd"]
    return record | {key: value for key, value in edited.items() if value != record.get(key)}


def _settle_flags(annotations: list[Record], imported: Container[Any], stores_twos: Callable[[], bool]) -> None:
    """A stored 1 means hidden only in a set that also has COCO's 2. In another, it means visible."""
    listed = [(each["keypoints"], each["category_id"] in imported) for each in annotations if "keypoints" in each]
    flags = {flag for points, is_coco in listed if not is_coco for flag in points[2::3]}
    has_twos = 2 in flags or (1 in flags and stores_twos())
    for points, is_coco in listed:
        hidden = (_HIDDEN, 1) if is_coco or has_twos else (_HIDDEN,)
        points[2::3] = [1 if flag in hidden else 2 if flag else 0 for flag in points[2::3]]


def _stores_twos(whole: StoredRows, geometry: Geometry | None) -> bool:
    """The rows that a subset leaves out count too."""
    try:
        field = (geometry or Geometry.from_dict(whole.manifest.geometry or {})).keypoints2d or ""
        found = (row["points"] for _, row in scanning.rows(whole, {"points": field}, 0, Skipper("error")))
        views_of = (each if whole.by_pose and type(each) is list else [each] for each in found)
        points = (np.asarray(each) for listed in views_of for each in listed if each is not None)
        return any(each.shape[-1:] == (3,) and (each[..., 2] == 2).any() for each in points)
    except UsageError:
        return False  # The keypoints are those of a joined set.


def _photo(view: View, identity: tuple[Any, ...], record: Record | None, stems: set[str]) -> Photo:
    if (image := view.roles.values(view.row).get("image")) is None:
        raise UsageError(f"{view.row['key']} has no {view.geometry.image}. Leave it out with where().")
    extension, data = image if isinstance(image, tuple) else ("png", codec_for("png").encode(view.row["key"], image))
    height, width = images.describe(data)[1][:2]
    stem = re.sub(r"[^\w-]", "_", "_".join(str(part) for part in identity if part is not None))[-150:]
    while stem.casefold() in stems:
        stem += "_"
    stems.add(stem.casefold())
    return Photo(f"{stem}.{extension}", data, width, height, record)


def _annotations(geometry: Geometry, arrays: Arrays, size: tuple[int, int]) -> Iterator[Record]:
    (points, visible), boxes = views.keypoints(arrays), views.corners(geometry, arrays)
    for at in range(max(len(points), len(boxes))):
        record: Record = {"iscrowd": int("crowd" in arrays and arrays["crowd"].ravel()[at] != 0)}
        if len(points):
            stored = arrays["keypoints2d"].reshape(len(points), -1, arrays["keypoints2d"].shape[-1])[at]
            flags = stored[:, 2].astype(float) if stored.shape[1] > 2 else np.full(len(stored), _VISIBLE)
            has_place = np.isfinite(points[at]).all(1) & ((flags > 0) | (stored.shape[1] == 2))
            inside = ((points[at] >= -0.5) & (points[at] <= size)).all(1)
            flags = np.where(visible[at] & (inside | (stored.shape[1] > 2)), flags, _HIDDEN)
            record["keypoints"] = np.where(has_place[:, None], np.c_[points[at], flags], 0).ravel().tolist()
        if len(boxes) and geometry.bbox_format == "xywh":
            box = np.nan_to_num(arrays["bbox"].reshape(len(boxes), -1)[at, :4])
        else:
            box = np.nan_to_num(np.r_[boxes[at, :2], boxes[at, 2:] - boxes[at, :2]]) if len(boxes) else np.zeros(4)
        yield record | {"bbox": box.tolist()}


def box_of(annotation: Record) -> list[float]:
    """Its bbox, or else the one around its keypoints."""
    points = np.reshape(annotation.get("keypoints") or (), (-1, 3))
    if any(box := annotation.get("bbox") or [0] * 4) or not len(points := points[points[:, 2] > 0, :2]):
        return list(box)
    return [*points.min(0).tolist(), *np.ptp(points, 0).tolist()]
