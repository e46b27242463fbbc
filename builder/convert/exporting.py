"""The rows of a table as both exports need them: photos, each with its instances in the stored pixels."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..codecs import fields as inside
from ..codecs.registry import codec_for
from ..errors import ConflictError, UsageError
from ..geometry import arrays as views
from ..geometry import cameras, roles
from ..geometry.arrays import Arrays
from ..geometry.declaration import Geometry
from ..read import scanning
from ..read.rows import bindings
from ..read.rows.options import Skipper
from ..read.rows.row_table import RowKind, RowTable, StoredSplit
from ..read.views import View, read_views
from . import coco_records
from .coco_records import Ids, Record
from .orientation import Turn
from .values import BadValue

_LABEL_ROLES = (*roles.BOX_ROLES, "crowd", *roles.KEYPOINT_ROLES)
_HIDDEN, _VISIBLE = 1, 2  # COCO's flags. 0 is for a joint with no position.
_LONGEST_STEM = 150


def imported_header(table: RowTable) -> Record | None:
    """What the imports of a table's sets kept besides images and annotations, or None if none was imported."""
    metadata = [stored.manifest.metadata for stored in table.sets]
    headers = [value["coco"] for value in metadata if isinstance(value, dict) and isinstance(value.get("coco"), dict)]
    merged: Record = {}
    categories: dict[Any, Record] = {}
    for header in headers:
        merged = header | merged
        for category in header.get("categories") or ():
            if categories.setdefault(category["id"], category) != category:
                raise ConflictError(f"The sets differ in the category {category['id']}. Export them one by one.")
    return merged | {"categories": list(categories.values())} if headers else None


class Categories:
    """`name` is for those that no file has named."""

    def __init__(self, imported: list[Record], name: str) -> None:
        self.by_id = {category["id"]: coco_records.standard_category(category) for category in imported}
        self._imported_ids = Ids(self.by_id)
        self._imported_joints = {category["id"]: _joint_names(category) for category in imported}
        self._name = name
        self._of_skeleton: dict[tuple[Any, ...], int] = {}
        self._joints_in_use: dict[Any, tuple[str, ...] | None] = {}

    def of_instance(self, given_id: Any, geometry: Geometry, joints: int) -> tuple[Any, bool]:
        """The id of an instance's category, and whether the instance still has the joints that it was imported with."""
        if given_id is None:
            key = geometry.joints, geometry.bones, joints
            if key not in self._of_skeleton:
                self._of_skeleton[key] = max([0, *(known for known in self.by_id if type(known) is int)]) + 1
                self._add(self._of_skeleton[key], geometry, joints)
            return self._of_skeleton[key], False
        category_id = self._imported_ids.get(given_id)
        if category_id is None:  # The file used this category and did not list it.
            if given_id not in self.by_id:
                self._add(given_id, geometry, joints)
            return given_id, True

        names = self._imported_joints[category_id]
        is_only_numbered = geometry.joints[:1] == ("joint_0",)  # Each class then has names of its own.
        is_unchanged = (
            not names or not geometry.joints or is_only_numbered or list(geometry.joints[: len(names)]) == names
        )
        in_use = None if is_unchanged else tuple(geometry.joints)
        if self._joints_in_use.setdefault(category_id, in_use) != in_use:
            raise ConflictError(f"The sets differ in the joints of the category {category_id}. Export them one by one.")
        if not is_unchanged:  # The reader has chosen other joints with `skeleton`.
            self.by_id[category_id] |= _skeleton_fields(geometry, joints)
        return category_id, is_unchanged

    def _add(self, category_id: Any, geometry: Geometry, joints: int) -> None:
        is_taken = any(category.get("name") == self._name for category in self.by_id.values())
        category = {"id": category_id, "name": f"{self._name}_{category_id}" if is_taken else self._name}
        self.by_id[category_id] = category | _skeleton_fields(geometry, joints) if joints else category

    def joint_count(self, category_id: Any) -> int:
        return len(_joint_names(self.by_id[category_id]))


def _joint_names(category: Record) -> list[str]:
    with contextlib.suppress(BadValue):
        return coco_records.joint_names(category)
    return []


def _skeleton_fields(geometry: Geometry, joints: int) -> Record:
    return {
        "keypoints": list(geometry.joints or (f"joint_{joint}" for joint in range(joints))),
        "skeleton": [[int(one) + 1, int(other) + 1] for one, other in geometry.bones],
    }


class Photo(NamedTuple):
    """An image file on its way out."""

    stem: str  # From its key, and safe as a file's name.
    extension: str
    data: bytes
    turn: Turn
    record: Record | None  # As `import-coco` stored it.
    labelled_upright: bool  # Its imported records are those of the image as its EXIF orientation turns it.


@dataclasses.dataclass
class Instance:
    keypoints: np.ndarray  # As (joints, 3), with COCO's flags.
    box: np.ndarray  # x, y, width and height, or zeros.
    is_crowd: bool
    stored_keypoints: np.ndarray | None  # As they are stored, if they have a column of flags.
    stored_ones: np.ndarray  # The joints with the stored flag 1, which means hidden in some sets and visible in others.
    category_id: Any = None
    record: Record = dataclasses.field(default_factory=dict)  # The imported annotation, if there is one.
    has_imported_joints: bool = False  # They are still the joints that the record has.
    fits_record: bool = False  # The record is also of this image, and so can be handed on.
    area_scale: float = 1.0  # From an area in the record to one in this image.

    def box_or_extent(self) -> np.ndarray:
        return self.box if self.box.any() else coco_records.box_around(self.keypoints)


@dataclasses.dataclass
class Image:
    photo: Photo  # Without its data, which has been written.
    key: str
    path: str
    geometry: Geometry
    instances: list[Instance] = dataclasses.field(default_factory=list)


class Annotated(NamedTuple):
    header: Record  # What was imported besides images and annotations.
    categories: Categories
    images: list[Image]
    geometries: list[Geometry]


def annotated(
    table: RowTable, geometry: Geometry | None, epoch: int, category: str, save: Callable[[Photo], str]
) -> Annotated:
    """`save` writes an image, and gives its path. `category` names the instances that no file has named."""
    bound = bindings.bindings(table, geometry)
    label_roles = _check_roles(table, bound)
    header = imported_header(table)
    categories = Categories(header["categories"] if header else [], category)
    columns = {name for resolved in label_roles for name in resolved.columns_to_read()}
    columns |= ({"coco", "npz"} if header else {"coco"}) & table.queryable.keys()
    if table.is_cropped:
        columns.add("crop")

    split_of = {shard: stored for stored in table.sets for shard in stored.shards}
    images: dict[tuple[Any, ...], Image] = {}
    exported: set[tuple[Any, ...]] = set()  # A reader may have a row twice.
    with_own_flags: dict[StoredSplit, list[Instance]] = {}
    stems: set[str] = set()
    for view in read_views(table, range(len(table)), bound, epoch, sorted(columns), _as_stored):
        row_identity = *view.id.sources, view.row["key"], view.fixed.get("instance")
        if row_identity in exported:
            continue
        exported.add(row_identity)
        if view.geometry.tracks and not _has_keypoints(view):
            continue  # A frame that the tracks do not cover is not known to be background.
        is_crop = table.is_cropped and view.row.get("crop") is not None
        # The instances of a view share its image, unless each has its own crop.
        identity = row_identity if is_crop else row_identity[:-1]
        if identity not in images:
            photo = _photo(view, _unique_stem(identity, stems), is_crop)
            images[identity] = Image(photo._replace(data=b""), view.row["key"], save(photo), view.geometry)
        image = images[identity]
        for instance, is_imported in _instances(view, image.photo.turn.size, categories, header is not None, is_crop):
            image.instances.append(instance)
            if is_imported:
                instance.keypoints[instance.stored_ones, 2] = _HIDDEN
            else:
                with_own_flags.setdefault(split_of[table.shard_of(view.number)], []).append(instance)
    for split, instances in with_own_flags.items():
        _settle_ones(instances, split, geometry, epoch)
    geometries = list(dict.fromkeys(resolved.geometry for resolved in label_roles))
    return Annotated(header or {}, categories, list(images.values()), geometries)


def _has_keypoints(view: View) -> bool:
    arrays = cameras.with_keypoints2d(view.geometry, view.roles.only(_LABEL_ROLES).arrays(view.row))
    return bool(views.keypoints(arrays)[1].any())


def _check_roles(table: RowTable, bound: bindings.Bindings) -> list[bindings.ResolvedRoles]:
    """The roles that an export reads, for each part of the table."""
    label_roles = [part.roles[0].only(("image", *_LABEL_ROLES)) for part in bound.parts if part.roles]
    are_enough = [
        "image" in resolved.field_paths and (resolved.geometry.has_keypoints2d or resolved.geometry.has_boxes)
        for resolved in label_roles
    ]
    if len(label_roles) < len(bound.parts) or not all(are_enough):
        raise UsageError(
            f"An export needs the roles image, and keypoints or bbox, which {table.label} does not declare. "
            "Run `pose-shards check --save` or ps.declare."
        )
    if table.kind is RowKind.CLIP:
        raise UsageError("Clips cannot be exported. Export the reader that they were made from.")
    return label_roles


def _as_stored(extension: str, data: bytes) -> tuple[str, bytes]:
    """This takes the place of the image's decoder."""
    return extension, data


def _unique_stem(identity: tuple[Any, ...], taken: set[str]) -> str:
    stem = _stem(identity)
    while stem.casefold() in taken:
        stem += "_"
    taken.add(stem.casefold())
    return stem


def _stem(identity: tuple[Any, ...]) -> str:
    text = "_".join(str(part) for part in identity if part is not None)
    return re.sub(r"[^\w-]", "_", text)[-_LONGEST_STEM:]


def stems_of(table: RowTable) -> set[str]:
    """Return the names that the images of a table may get, without what is added to make them unique."""
    stems = set()
    for number in range(len(table)):
        row = table.identify(number)
        views = table.locate(number, 0, ()).row["views"] if table.kind is RowKind.POSE else [None]
        for view, instance in itertools.product(views, (None, row.instance)):
            stems.add(_stem((*row.sources, row.key, view, instance)).rstrip("_"))
    return stems


def _imported_records(view: View) -> Record:
    records = view.row.get("coco")
    return records if isinstance(records, dict) and "annotations" in records else {}


def _photo(view: View, stem: str, is_crop: bool) -> Photo:
    image = view.roles.values(view.row).get("image")
    if image is None:
        raise UsageError(f"{view.row['key']} has no {view.geometry.image}. Leave it out with where().")
    extension, data = image if isinstance(image, tuple) else ("png", codec_for("png").encode(view.row["key"], image))
    records = {} if is_crop else _imported_records(view)
    return Photo(stem, extension, data, Turn.of(data), records.get("image"), records.get("upright") is True)


def _instances(
    view: View, size: tuple[int, int], categories: Categories, set_is_imported: bool, is_crop: bool
) -> Iterator[tuple[Instance, bool]]:
    """Each instance of a view, and whether its flags are COCO's."""
    row, geometry = view.row, view.geometry
    arrays = cameras.with_keypoints2d(geometry, view.roles.only(_LABEL_ROLES).arrays(row))
    instances = list(_from_arrays(geometry, arrays, size))
    records = _imported_records(view).get("annotations", [{}] * len(instances))
    if isinstance(records, dict):  # The row is one instance.
        records = [records]
    if len(records) != len(instances):
        raise ConflictError(f"{row['key']} has {len(instances)} instances, and {len(records)} annotations in `coco`.")
    category_ids = np.ravel(inside.pick(row.get("npz"), "category_id")).tolist() if set_is_imported else []
    if len(category_ids) != len(records) or not all(type(category_id) is int for category_id in category_ids):
        category_ids = [record.get("category_id") for record in records]
    for instance, record, given_id in zip(instances, records, category_ids, strict=True):
        if geometry.tracks and not instance.keypoints[:, 2].any():
            continue  # This individual is absent.
        instance.category_id, has_same_joints = categories.of_instance(given_id, geometry, len(instance.keypoints))
        instance.record = record
        instance.has_imported_joints = bool(record) and (has_same_joints or given_id is None)
        instance.fits_record = instance.has_imported_joints and not is_crop
        if is_crop:
            instance.area_scale = _area_scale(row["crop"], size)
        yield instance, bool(record) or given_id is not None


def _area_scale(matrix: np.ndarray, size: tuple[int, int]) -> float:
    """How much a crop's matrix enlarges areas at the middle of the crop."""
    weight = (np.linalg.inv(matrix) @ (size[0] / 2, size[1] / 2, 1))[2]
    return float(abs(np.linalg.det(matrix) * weight**3))


def _from_arrays(geometry: Geometry, arrays: Arrays, size: tuple[int, int]) -> Iterator[Instance]:
    points, visible = views.keypoints(arrays)
    boxes = _boxes(geometry, arrays)
    count = max(len(points), len(boxes))
    crowds = arrays["crowd"].ravel() != 0 if "crowd" in arrays else np.zeros(count, bool)
    for number in range(count):
        keypoints, stored, ones = np.zeros((0, 3)), None, np.zeros(0, bool)
        if len(points):
            stored = arrays["keypoints2d"].reshape(len(points), -1, arrays["keypoints2d"].shape[-1])[number]
            has_place, is_visible = np.isfinite(points[number]).all(1), visible[number]
            if stored.shape[1] > 2:
                has_place &= stored[:, 2] > 0
                ones = has_place & is_visible & (stored[:, 2] == 1)
            else:  # Without flags, a joint off the image is hidden.
                is_visible = is_visible & ((points[number] >= -0.5) & (points[number] <= size)).all(1)
                stored, ones = None, np.zeros(len(has_place), bool)
            flags = np.where(is_visible, _VISIBLE, _HIDDEN)
            keypoints = np.where(has_place[:, None], np.c_[points[number], flags], 0)
        box = boxes[number] if len(boxes) else np.zeros(4)
        yield Instance(keypoints, box, bool(crowds[number]), stored, ones)


def _boxes(geometry: Geometry, arrays: Arrays) -> np.ndarray:
    """As x, y, width and height. Boxes that are stored so are not recomputed, which would round them."""
    if arrays.get("bbox", np.empty(0)).size and geometry.bbox_format == "xywh":
        boxes = arrays["bbox"].reshape(-1, arrays["bbox"].shape[-1])[:, :4].astype(float)
    else:
        boxes = views.corners(geometry, arrays)
        boxes[:, 2:] -= boxes[:, :2]
    return np.nan_to_num(boxes)


def _settle_ones(instances: Sequence[Instance], split: StoredSplit, geometry: Geometry | None, epoch: int) -> None:
    """A stored 1 means hidden only in a set that also has COCO's 2. In another, it means visible."""
    if not any(instance.stored_ones.any() for instance in instances):
        return
    stored = (instance.stored_keypoints for instance in instances)
    if any(map(_has_twos, stored)) or _split_has_twos(split, geometry, epoch):
        for instance in instances:
            instance.keypoints[instance.stored_ones, 2] = _HIDDEN


def _has_twos(keypoints: Any) -> bool:
    return np.shape(keypoints)[-1:] == (3,) and bool((np.asarray(keypoints)[..., 2] == 2).any())


def _split_has_twos(split: StoredSplit, geometry: Geometry | None, epoch: int) -> bool:
    """The rows that a subset leaves out count too."""
    assert isinstance(split, RowTable)
    try:
        field = (geometry or Geometry.from_dict(split.manifest.geometry or {})).keypoints2d or ""
        for _, row in scanning.rows(split, {"points": field}, epoch, Skipper("error")):
            has_views = split.kind is RowKind.POSE and type(row["points"]) is list
            if any(map(_has_twos, row["points"] if has_views else [row["points"]])):
                return True
    except UsageError:
        pass  # The keypoints are those of a joined set.
    return False
