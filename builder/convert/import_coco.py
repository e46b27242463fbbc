"""`import-coco`: images and a COCO annotation file into shards, with every record kept."""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from typing_extensions import Unpack

from ..codecs import npz
from ..errors import ConflictError, DecodeError, UsageError, abbreviate, warn
from ..format.layouts import Place
from ..geometry.declaration import Geometry
from ..geometry.joint_names import guess_flip_pairs
from ..storage.local import PathLike
from ..write.options import PackOptions, takes_pack_options
from ..write.photos import Exif
from ..write.poses import Content
from ..write.reports import PackReport
from . import coco_records, importing, orientation, values, wholebody
from .coco_records import Ids, Record
from .earlier_imports import EarlierImports, StoredView
from .file_list import FileList
from .importing import VIEW
from .orientation import LabelledPhoto, Turn
from .values import BadValue

_SINGULAR = {"images": "image", "annotations": "annotation", "categories": "category"}


@dataclass(slots=True)
class _Photo:
    record: Record
    annotations: list[Record] = field(default_factory=list)
    path: str = ""
    turn: Turn | None = None
    labelled_upright: bool = False

    @property
    def listed_size(self) -> orientation.Size | None:
        return values.size(self.record.get("width"), self.record.get("height"))

    @property
    def extent(self) -> orientation.Size:
        """The rightmost and the lowest centre of a box or labelled joint. It is needed only for turned photos."""
        points = [(0.0, 0.0)]
        for record in self.annotations if self.turn and self.turn.swaps_sides else ():
            left, top, width, height = record.get("bbox") or (0, 0, 0, 0)
            joints = np.reshape(record.get("keypoints") or (), (-1, 3))
            points += [(left + width / 2, top + height / 2), *joints[joints[:, 2] == 2, :2].tolist()]
        right, bottom = np.nanmax(points, 0).tolist()
        return right, bottom


class _ArrayLayout(NamedTuple):
    """What the npz of every image has."""

    joints: int
    with_parts: bool  # The last joints are those that WholeBody adds.
    integer_keys: list[str]


@takes_pack_options
def import_coco(
    annotations: PathLike,
    images: PathLike,
    dest: PathLike,
    *,
    exif: Exif = None,
    rescale: bool | None = None,
    skip_missing: bool = False,
    split: str = "train",
    **options: Unpack[PackOptions],
) -> PackReport:
    """Turn a COCO file and its images into shards.

    Each image becomes a pose with its id: `rgb`, `npz` with the arrays of its instances, and `coco` with its records.

    Args:
        annotations: The JSON file.
        images: The folder that each `file_name` starts from.
        dest: A folder, hf://datasets/user/repo or s3://bucket/prefix.
        exif: "upright" or "stored": which image the labels of a photo with an EXIF orientation were made on. By
            default, the sizes in the file tell.
        rescale: For images of another size than their record gives. True scales their labels. False says that only the
            record is wrong. By default they are refused.
        skip_missing: Leave out the images that are not there, with a warning.
        **options: Those of `pack`: `poses_per_shard`, `layout`, `replace`, `update`, `renumber`, `private`,
            `allow_gps`, `workers`, `executor`, `dry_run`, `progress`, `token` and `storage_options`.

    Returns:
        The report of the pack.

    Raises:
        MissingError: Listed files are missing. The message lists these and all other problems.
        NamingError: Records are malformed, or paths lead out of `images`.
        UsageError: Only `exif` can tell which way some labels go.
        ConflictError: The destination has other categories, or other poses with these ids.
    """
    listing = FileList(annotations, images, skip_missing)
    document = importing.read_json(annotations)
    if not isinstance(document, dict) or not document.get("images"):
        raise DecodeError(f'{annotations} lists no "images", so it is no COCO annotation file. Results files are not.')
    categories = _categories(listing, document)
    photos = _photos(listing, document, categories)
    listing.finish("if that is wrong, give another folder of images.")

    seen = [
        LabelledPhoto(
            f"image {photo.record['id']}", photo.turn, photo.listed_size, bool(photo.annotations), photo.extent
        )
        for photo in photos
    ]
    info = document.get("info")
    # Label Studio gives the size of the stored pixels, and labels on the upright photo.
    exif = exif or ("upright" if isinstance(info, dict) and info.get("contributor") == "Label Studio" else None)
    for photo, is_upright in zip(photos, orientation.labelled_upright(annotations, seen, exif), strict=True):
        photo.labelled_upright = is_upright
    _fit_sizes(listing, photos, rescale)

    earlier = EarlierImports(dest, options)
    categories = _in_terms_of_set(annotations, document, categories, photos, earlier)
    records = [record for photo in photos for record in photo.annotations]
    skeletons = [category for category in categories.values() if category.get("keypoints")]
    arrays = _array_layout(records, skeletons)
    identities = importing.identities([photo.record["id"] for photo in photos], options)
    new = list(zip(identities, photos, strict=True))
    if not options.get("renumber"):
        new = _without_known(new, list(earlier.views(split, ["coco"])), earlier.passes_over_equal_poses)
    poses = [importing.pose(identity, _files(photo, arrays)) for identity, photo in new]
    geometry = Geometry(
        image="rgb",
        keypoints2d="npz.keypoints" if arrays.joints else None,
        bbox="npz.bbox",
        crowd="npz.iscrowd",
        per_instance=[*(f"npz.{key}" for key in arrays.integer_keys), "coco.annotations"],
        **_skeleton(annotations, skeletons, arrays),
    )
    header = {key: value for key, value in document.items() if key not in ("images", "annotations")}
    metadata = functools.partial(with_header, annotations, header, replace=options.get("replace", False))
    report = importing.write(dest, {split: poses}, geometry, options, metadata)
    report.unchanged += len(photos) - len(new)
    return report


def _in_terms_of_set(
    source: PathLike, document: Record, categories: dict[Any, Record], photos: list[_Photo], earlier: EarlierImports
) -> dict[Any, Record]:
    """Give the file the set's ids of its categories and the set's order of their joints, both found by name."""
    stored = {category["id"]: category for category in earlier.categories}
    if not stored:
        return categories
    numbers = earlier.class_numbers(
        {own: each.get("name", str(own)) for own, each in categories.items() if own is not None}
    )
    orders, listed = {}, {}
    for own, category in categories.items():
        known = stored.get(numbers[own])
        joints = coco_records.joint_names(known) if known else category["keypoints"]
        if sorted(joints) != sorted(category["keypoints"]):
            raise ConflictError(
                f"The category {category.get('name')} has other joints in {source} than in the set. Import it into "
                "another folder, and mix the sets with ps.concat and skeleton()."
            )
        if joints != category["keypoints"]:
            orders[own] = list(map(category["keypoints"].index, joints))
        listed[numbers[own]] = known or category | {"id": numbers[own]}
    for record in (record for photo in photos for record in photo.annotations):
        own = record.get("category_id")
        if own in orders and record.get("keypoints"):
            flat = record["keypoints"]
            record["keypoints"] = [value for joint in orders[own] for value in flat[3 * joint : 3 * joint + 3]]
        if own in numbers:
            record["category_id"] = numbers[own]
    document["categories"] = list((stored | listed).values())
    return {key: each | {"keypoints": coco_records.joint_names(each)} for key, each in (stored | listed).items()}


def _without_known(
    photos: list[tuple[int | str, _Photo]], stored: list[StoredView], passes_over_equal: bool
) -> list[tuple[int | str, _Photo]]:
    """Tools number a project anew in each export. So a photo is known by its file, and keeps the id that it has."""
    stored = [view for view in stored if isinstance(view.row["coco"], dict) and "image" in view.row["coco"]]
    by_file = {view.row["coco"]["image"].get("file_name"): view for view in stored}
    taken = {view.identity for view in stored} | {view.row["pose_id"] for view in stored}
    new = []
    for identity, photo in photos:
        name = photo.record.get("file_name")
        view = by_file.get(name) if name else None
        if view is None:
            new.append((str(name) if name and identity in taken else identity, photo))
        elif not (
            passes_over_equal
            and _labels(view.row["coco"]["annotations"]) == _labels(photo.annotations)
            and view.has_image(photo.path)
        ):
            new.append((view.identity, photo))
    return new


def _labels(records: list[Record]) -> list[Record]:
    return [{key: value for key, value in record.items() if key not in ("id", "image_id")} for record in records]


def _listed(listing: FileList, document: Record, key: str) -> list[tuple[str, Record]]:
    """The records of one list, each after its place. An annotation needs no id."""
    records = document.get(key) or []
    if not isinstance(records, list):
        listing.problem(key, "it is no list")
        return []
    listed, ids = [], set()
    for position, record in enumerate(records):
        where = f"{key}[{position}]"
        if not isinstance(record, dict):
            listing.problem(where, "it is no object")
        elif key == "annotations" and record.get("id") is None:
            listed.append((where, record))
        elif type(record.get("id")) not in (int, float, str):
            listing.problem(where, 'it has no "id"')
        elif record["id"] in ids:
            listing.problem(where, f"the id {record['id']} is there twice")
        else:
            ids.add(record["id"])
            listed.append((f"{_SINGULAR[key]} {record['id']}", record))
    return listed


def _categories(listing: FileList, document: Record) -> dict[Any, Record]:
    categories = {}
    for where, category in _listed(listing, document, "categories"):
        try:
            categories[category["id"]] = category | {"keypoints": coco_records.joint_names(category)}
        except BadValue as error:
            listing.problem(where, str(error))
    return categories


def _photos(listing: FileList, document: Record, categories: dict[Any, Record]) -> list[_Photo]:
    """The images that are there, each with its annotations in their standard form."""
    listed = _listed(listing, document, "images")
    photos = {record["id"]: _Photo(record) for _, record in listed}
    photo_ids, category_ids = Ids(photos), Ids(categories)
    for where, record in _listed(listing, document, "annotations"):
        try:
            photo_id = photo_ids.get(record.get("image_id"))
            if photo_id is None:
                raise BadValue(f"no image has its image_id, {values.shown(record.get('image_id'))}")
            record["image_id"] = photo_id
            photos[photo_id].annotations.append(_annotation(record, categories, category_ids))
        except BadValue as error:
            listing.problem(where, str(error))
    for where, record in listed:
        photo = photos[record["id"]]
        photo.path = listing.path(where, record.get("file_name", record.get("coco_url")))
        photo.turn = Turn.of_file(photo.path) if photo.path else None
        for side in ("width", "height"):
            if isinstance(record.get(side), str) and photo.listed_size:
                record[side] = values.number(side, record[side])
    return [photo for photo in photos.values() if photo.path]


def _annotation(record: Record, categories: dict[Any, Record], category_ids: Ids) -> Record:
    if isinstance(record.get("category_id"), (list, dict)):
        raise BadValue("its category_id must be one id")
    category_id = category_ids.get(record.get("category_id"))
    joints = 0
    if category_id is not None:
        record["category_id"] = category_id
        joints = len(categories[category_id]["keypoints"])
    record = coco_records.standard_annotation(record, joints)
    count = len(record.get("keypoints") or ()) // 3
    names_the_parts_too = count + wholebody.JOINTS == joints and coco_records.has_parts(record)
    if count and joints and count != joints and not names_the_parts_too:
        raise BadValue(f"it has {count} keypoints, and its category has {joints}")
    return record


def _fit_sizes(listing: FileList, photos: Sequence[_Photo], rescale: bool | None) -> None:
    """A size that differs may be that of an image that was resized since, or may simply be wrong."""
    differing = []
    for photo in photos:
        if photo.turn is None or photo.listed_size in (None, photo.turn.size, photo.turn.upright_size):
            continue
        differing.append(photo.path)
        if rescale:
            _rescale(listing, photo, photo.turn.upright_size if photo.labelled_upright else photo.turn.size)
    if rescale:
        listing.refuse_problems()
    elif differing and rescale is None:
        raise UsageError(
            f"{len(differing):,} images do not have the width and height that {listing.source} gives: "
            f"{abbreviate(differing)}. If they were resized after labelling, pass rescale=True (--rescale). If their "
            "labels fit them as they are, pass rescale=False (--no-rescale)."
        )


def _rescale(listing: FileList, photo: _Photo, size: tuple[int, int]) -> None:
    factors = np.divide(size, photo.listed_size or size)
    photo.record.update(width=size[0], height=size[1])
    for record in photo.annotations:
        if isinstance(record.get("segmentation"), dict):
            listing.problem(
                f"annotation {record.get('id')}", "its mask cannot be rescaled. Use the images that it fits"
            )
        for key, value in record.items():
            if value and (key == "keypoints" or key in (part.key for part in wholebody.PARTS)):
                points = np.reshape(value, (-1, 3)) * (*factors, 1)
                record[key] = coco_records.keypoint_fields(points, len(points), with_parts=False)["keypoints"]
            elif key.endswith("box") and _is_box(value):
                record[key] = (np.tile(factors, 2) * value).tolist()
        outline = coco_records.polygons(record)
        if outline:
            record["segmentation"] = [(ring * factors).ravel().tolist() for ring in outline]
        if type(record.get("area")) in (int, float):
            record["area"] *= float(factors.prod())


def _is_box(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 4 and all(type(side) in (int, float) for side in value)


def _array_layout(records: Sequence[Record], skeletons: Sequence[Record]) -> _ArrayLayout:
    named = max((len(category["keypoints"]) for category in skeletons), default=0)
    given = max((len(record.get("keypoints") or ()) // 3 for record in records), default=0)
    joints = max(named, given)
    with_parts = any(map(coco_records.has_parts, records))
    if with_parts and named != given + wholebody.JOINTS:
        joints += wholebody.JOINTS
    integer_keys = [key for key in ("id", "category_id") if all(_is_int64(record.get(key)) for record in records)]
    return _ArrayLayout(joints, with_parts, integer_keys)


def _is_int64(value: Any) -> bool:
    return type(value) is int and abs(value) < 1 << 63


def _files(photo: _Photo, layout: _ArrayLayout) -> dict[Place, Content]:
    return {
        importing.place_of("rgb", VIEW, photo.path): photo.path,
        Place("npz", VIEW, "npz"): functools.partial(_arrays, photo, layout),
        Place("coco", VIEW, "json"): functools.partial(_records, photo),
    }


def _arrays(photo: _Photo, layout: _ArrayLayout) -> bytes:
    """They fit the stored pixels, whichever way the records go."""
    records = photo.annotations
    keypoints = np.zeros((len(records), layout.joints, 3))
    boxes = np.zeros((len(records), 4))
    for instance, record in enumerate(records):
        keypoints[instance] = coco_records.keypoints_of(record, layout.joints, layout.with_parts)
        boxes[instance] = coco_records.box_of(record, keypoints[instance])
        if photo.turn and photo.labelled_upright:
            keypoints[instance] = photo.turn.keypoints(keypoints[instance], pixel_center=0, upright=False)
            boxes[instance] = photo.turn.box(boxes[instance], upright=False)
    arrays: dict[str, np.ndarray] = {"keypoints": keypoints} if layout.joints else {}
    arrays["bbox"] = boxes
    arrays["iscrowd"] = np.array([bool(record.get("iscrowd")) for record in records], bool)
    for key in layout.integer_keys:
        arrays[key] = np.array([record[key] for record in records], np.int64)
    return npz.dumps(arrays)


def _records(photo: _Photo) -> bytes:
    records: Record = {"image": photo.record, "annotations": photo.annotations}
    if photo.labelled_upright:
        records["upright"] = True
    return json.dumps(records, separators=(",", ":")).encode()


def _skeleton(source: PathLike, categories: list[Record], layout: _ArrayLayout) -> dict[str, Any]:
    """A geometry has one skeleton, so it gets only what holds for every category."""
    body_joints = layout.joints - wholebody.JOINTS if layout.with_parts else layout.joints
    bodies = [category["keypoints"][:body_joints] for category in categories]
    if not bodies or max(map(len, bodies)) != body_joints:
        return {}
    skeleton: dict[str, Any] = {}
    pairs = [guess_flip_pairs(names) for names in bodies]
    if pairs[0] is not None and pairs.count(pairs[0]) == len(pairs):
        skeleton["flip_pairs"] = pairs[0] + (wholebody.flip_pairs(body_joints) if layout.with_parts else [])
    if bodies.count(bodies[0]) < len(bodies):
        return skeleton

    names = categories[0]["keypoints"]
    skeleton["joints"] = names if len(names) == layout.joints else [*names, *wholebody.NAMES]
    try:
        bones = [coco_records.bones(category) for category in categories]
    except BadValue as error:
        warn(f"No bones are declared, because of a category in {source}: {error}.")
        return skeleton
    if bones.count(bones[0]) == len(bones):
        added = wholebody.bones(names, body_joints) if len(names) < layout.joints else []
        skeleton["bones"] = bones[0] + added
    return skeleton


def with_header(source: PathLike, header: Record, stored: Any, replace: bool = False) -> Any:
    """Return a split's metadata with a COCO header. It keeps its first `info`, and gains the new categories."""
    if stored is not None and not isinstance(stored, dict):
        raise ConflictError(f"The split has metadata that {source} would overwrite. Import into another folder.")
    known = (stored or {}).get("coco") or {}
    if not replace and known.get("licenses") and header.get("licenses") not in (None, [], known["licenses"]):
        raise ConflictError(f"{source} has other licenses than the split. Import it into another folder.")
    merged = known | header if replace else header | known
    if known.get("categories") and header.get("categories"):
        merged["categories"] = list(
            {each["id"]: each for each in [*known["categories"], *header["categories"]]}.values()
        )
    return (stored or {}) | {"coco": merged}
