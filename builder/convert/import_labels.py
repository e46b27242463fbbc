"""`import-labels`: the keypoints of DeepLabCut, SLEAP, Label Studio and YOLO into shards."""

import dataclasses
import functools
import glob
import os
from typing import Any, NamedTuple

import numpy as np
from typing_extensions import Unpack

from ..codecs import npz
from ..errors import MissingError, UsageError, abbreviate, counted, warn
from ..format.layouts import Place
from ..geometry import joint_names
from ..geometry.declaration import Geometry
from ..storage.local import PathLike
from ..write.options import PackOptions, takes_pack_options
from ..write.photos import Exif
from ..write.pose_files import encode
from ..write.poses import Content
from ..write.reports import PackReport
from . import coco_records, importing, orientation
from .earlier_imports import EarlierImports
from .file_list import FileList
from .import_coco import with_header
from .importing import VIEW
from .labels import deeplabcut, known_frames, label_studio, model, sleap, videos, yolo
from .labels.model import Frame, LabelledSet
from .orientation import LabelledPhoto, Turn

_NO_CLASS = "object"
_MAY_GROW = {"joints", "bones", "flip_pairs", "per_instance"}  # An import may add to these parts of a geometry.
_KINDS = "a DeepLabCut CSV or project, a SLEAP .slp file, a Label Studio JSON export, or a YOLO pose folder"


class _ArrayLayout(NamedTuple):
    """What the npz of every frame has, and what the labels of all frames have in common."""

    joints: list[str]
    name_length: int  # That of the longest individual, so that all frames have one dtype. 0 if there are none.
    class_numbers: dict[int | None, int]  # From the tool's to the set's. Empty if no animal has a class.
    has_predictions: bool
    pixel_center: float
    in_fractions: bool


@takes_pack_options
def import_labels(
    src: PathLike,
    dest: PathLike,
    root: PathLike | None = None,
    *,
    predictions: bool = False,
    exif: Exif = None,
    skip_missing: bool = False,
    split: str | None = None,
    **options: Unpack[PackOptions],
) -> PackReport:
    """Turn the labels of DeepLabCut, SLEAP, Label Studio or YOLO into shards. It needs the extra `labels`.

    Each labelled frame becomes a pose, named like walk/7 where the tool knows its video. It has `rgb`, `npz` with the
    `keypoints` and `bbox` of its animals, and `meta`. The skeleton is declared as the set's geometry. Joints and
    classes are matched by name with those that the set has.

    Args:
        src: A DeepLabCut CSV or project, a .slp file, a Label Studio JSON export, or a YOLO pose folder or its YAML.
        dest: A folder, hf://datasets/user/repo or s3://bucket/prefix.
        root: The folder in which the images and videos are. By default the project's, or that of `src`.
        predictions: Also import the instances that a model predicted. `npz.predicted` marks them.
        exif: "upright" or "stored": which image the labels of a photo with an EXIF orientation were made on. By
            default, the tool or a recorded size tells.
        skip_missing: Leave out the frames whose images or videos are not there, with a warning.
        split: The split to write. Of a YOLO folder, which has its own, import only this one.
        **options: Those of `pack`: `poses_per_shard`, `layout`, `replace`, `update`, `renumber`, `private`,
            `allow_gps`, `workers`, `executor`, `dry_run`, `progress`, `token` and `storage_options`.

    Returns:
        The report of the pack.

    Raises:
        MissingError: The extra is not installed, or listed files are missing. The message lists all problems.
        DecodeError: `src` is not what its extension says.
        NamingError: Records are malformed or unclear, or paths lead out of `root`.
        UsageError: `src` is of no known kind, or needs `predictions` or `exif`.
        ConflictError: The destination has other poses of these names, or another recording of this name.
    """
    model.sleap_io()
    labelled, listing = _read(src, root, skip_missing)
    frames = _of_split(src, labelled.frames, split)
    frames = _chosen_labels(src, [frame for frame in frames if frame.file], predictions)
    _check_names(frames, listing)
    listing.finish("if that is wrong, give another root (--root).")
    if not frames or not labelled.skeleton.node_names:
        raise MissingError(f"{src} has no labelled keypoints.")

    turns = _turns(src, labelled, frames, exif, listing)
    if labelled.ignores_joints_off_image:
        frames, turns = _on_their_images(frames, turns)
    earlier = EarlierImports(dest, options)
    arrays = _array_layout(labelled, frames, earlier)
    geometry = _geometry(labelled, frames, arrays, earlier.geometry)
    files = [_files(frame, turn, arrays, listing.root) for frame, turn in zip(frames, turns, strict=True)]
    try:
        new = known_frames.without_known(frames, files, split or "train", earlier, listing.root)
        videos.close_videos()
        by_pose: dict[str, dict[str, dict[Place, Content]]] = {frame.split or split or "train": {} for frame in frames}
        for frame, own in new:
            by_pose[frame.split or split or "train"].setdefault(frame.name, {}).update(own)
        poses = {name: [importing.pose(*item) for item in of_split.items()] for name, of_split in by_pose.items()}
        if earlier.geometry and _adds_to(earlier.geometry, geometry):
            if options.get("dry_run"):
                geometry = earlier.geometry
            else:
                earlier.widen(geometry)
        metadata = functools.partial(_metadata, src, _categories(labelled, arrays, geometry))
        report = importing.write(dest, poses, geometry, options, metadata)
    finally:
        videos.close_videos()
    report.unchanged += len(frames) - len(new)
    return report


def _read(src: PathLike, root: PathLike | None, skip_missing: bool) -> tuple[LabelledSet, FileList]:
    path = os.path.abspath(os.path.expanduser(src))
    if not os.path.exists(path):
        raise MissingError(f"{src} does not exist. Give {_KINDS}.")
    folder = path if os.path.isdir(path) else os.path.dirname(path)
    extension = os.path.splitext(path)[1].lower() if os.path.isfile(path) else ""
    project = deeplabcut.project_of(path)
    of_project = (
        [os.path.join(project, name) for name in (deeplabcut.CONFIG, deeplabcut.LABELLED_DATA)] if project else []
    )
    is_project = path in (project, *of_project)
    has_table = os.path.isdir(path) and glob.glob(os.path.join(glob.escape(path), "CollectedData*"))
    if extension == ".csv" or is_project or has_table:
        listing = FileList(src, root or project or folder, skip_missing)
        return deeplabcut.read(path, listing), listing
    listing = FileList(src, root or folder, skip_missing)
    if extension == ".slp":
        return sleap.read(path, listing, may_leave_root=root is None), listing
    if extension == ".json":
        return label_studio.read(path, listing), listing
    configs = [path] if extension in (".yaml", ".yml") else []
    if os.path.isdir(path):
        configs = [
            file for ending in ("yaml", "yml") for file in glob.glob(os.path.join(glob.escape(path), f"*.{ending}"))
        ]
        configs = [file for file in configs if os.path.basename(file) == "data.yaml"] or configs
    if len(configs) == 1:
        return yolo.read(configs[0], listing), listing
    remedy = " DeepLabCut keeps a CSV beside each .h5 file." if extension == ".h5" else ""
    raise UsageError(f"{src} is not {_KINDS} with one YAML file.{remedy}")


def _of_split(src: PathLike, frames: list[Frame], split: str | None) -> list[Frame]:
    present = list(dict.fromkeys(frame.split for frame in frames if frame.split))
    if split and present and split not in present:
        raise UsageError(f"{src} has no split {split}. It has {abbreviate(present)}.")
    return [frame for frame in frames if not split or frame.split in (None, split)]


def _chosen_labels(src: PathLike, frames: list[Frame], predictions: bool) -> list[Frame]:
    """Without `predictions`, only what people have labelled."""
    predicted = sum(1 for frame in frames for animal in frame.animals if animal.is_predicted)
    if predictions or not predicted:
        return frames
    remedy = "To import those too, pass predictions=True (--predictions)."
    kept = []
    for frame in frames:
        by_people = [animal for animal in frame.animals if not animal.is_predicted]
        if by_people or frame.is_negative:
            frame.animals = by_people
            kept.append(frame)
    if not any(frame.animals for frame in kept):
        raise UsageError(f"{src} has only instances that a model predicted. {remedy}")
    warn(f"Left out {counted(predicted, 'instance')} of {src} that a model predicted. {remedy}")
    return kept


def _check_names(frames: list[Frame], listing: FileList) -> None:
    firsts: dict[tuple[str | None, str, str | None], Frame] = {}
    for frame in frames:
        first = firsts.setdefault((frame.split, frame.name, frame.view), frame)
        if first is not frame:
            listing.problem(frame.where, f"the frame {frame.name} is there twice: also in {first.where}")


def _turns(src: PathLike, labelled: LabelledSet, frames: list[Frame], exif: Exif, listing: FileList) -> list[Turn]:
    """For each frame, the turn from its stored pixels to the image that was labelled."""
    photos = []
    for frame in frames:
        if frame.video:
            turn: Turn | None = Turn(1, *frame.video.size)
        else:
            turn = Turn.of_file(frame.file)
        if turn is None:
            listing.problem(frame.where, f"{frame.file} is no image")
        elif not labelled.in_fractions and frame.listed_size not in (None, turn.size, turn.upright_size):
            listing.problem(frame.where, f"it was labelled in another size than the {turn.size} of {frame.file}")
        photos.append(LabelledPhoto(frame.where, turn, frame.listed_size, bool(frame.animals)))
    listing.refuse_problems()
    upright = orientation.labelled_upright(src, photos, exif, labelled.usual_exif)
    turns = [photo.turn for photo in photos if photo.turn]
    return [
        turn if is_upright else turn._replace(orientation=1) for turn, is_upright in zip(turns, upright, strict=True)
    ]


def _on_their_images(frames: list[Frame], turns: list[Turn]) -> tuple[list[Frame], list[Turn]]:
    """Leave out the joints that are off their image, and the animals and frames that then have none."""
    for frame, turn in zip(frames, turns, strict=True):
        width, height = turn.upright_size
        animals = []
        for animal in frame.animals:
            points = {name: point for name, point in animal.points.items() if point[0] < width and point[1] < height}
            if points:
                animals.append(animal._replace(points=points))
        frame.animals = animals
    kept = [position for position, frame in enumerate(frames) if frame.animals]
    return [frames[position] for position in kept], [turns[position] for position in kept]


def _array_layout(labelled: LabelledSet, frames: list[Frame], earlier: EarlierImports) -> _ArrayLayout:
    animals = [animal for frame in frames for animal in frame.animals]
    joints, has = list(labelled.skeleton.node_names), earlier.geometry.per_instance if earlier.geometry else ()
    # A skeleton with no joint in common is another animal's, which the geometries' conflict then says.
    if earlier.geometry and earlier.geometry.keypoints2d == "npz.keypoints":
        joints = list(dict.fromkeys([*earlier.geometry.joints, *joints])) if _may_join(labelled, earlier) else joints
    classes: dict[Any, str] = dict(labelled.classes)
    if (classes or "npz.category_id" in has) and any(animal.class_number is None for animal in animals):
        classes[max(classes, default=-1) + 1] = _NO_CLASS
    numbers = earlier.class_numbers(classes)
    return _ArrayLayout(
        joints=joints,
        name_length=max([int("npz.individual" in has), *(len(animal.individual) for animal in animals)]),
        class_numbers={own if own in labelled.classes else None: number for own, number in numbers.items()},
        has_predictions="npz.predicted" in has or any(animal.is_predicted for animal in animals),
        pixel_center=labelled.pixel_center,
        in_fractions=labelled.in_fractions,
    )


def _may_join(labelled: LabelledSet, earlier: EarlierImports) -> bool:
    """A tool that lists no skeleton shows only the joints that were used, so two parts may have none in common."""
    assert earlier.geometry is not None
    is_of_an_import = all("meta" in table.columns for table in earlier.tables.values())
    has_common = not set(labelled.skeleton.node_names).isdisjoint(earlier.geometry.joints)
    is_subset = set(labelled.skeleton.node_names) <= set(earlier.geometry.joints)
    return is_subset or (
        is_of_an_import and bool(earlier.geometry.joints) and (has_common or not labelled.lists_joints)
    )


def _files(frame: Frame, turn: Turn, layout: _ArrayLayout, root: str) -> dict[Place, Content]:
    meta: dict[str, Any] = {"file_name": known_frames.file_name(frame, root)}
    if frame.number is not None:
        meta["frame"] = frame.number
    view = frame.view or VIEW
    image = Place("rgb", view, "png") if frame.video else importing.place_of("rgb", view, frame.file)
    return {
        image: functools.partial(frame.video.png, int(frame.number or 0)) if frame.video else frame.file,
        Place("npz", view, "npz"): functools.partial(_arrays, frame, turn, layout),
        Place("meta", view, "json"): functools.partial(encode, "meta.json", meta),
    }


def _arrays(frame: Frame, turn: Turn, layout: _ArrayLayout) -> bytes:
    """In the stored pixels. A joint that is not labelled is 0, 0, 0, as in COCO."""
    animals = frame.animals
    width, height = turn.upright_size if layout.in_fractions else (1, 1)
    keypoints = np.zeros((len(animals), len(layout.joints), 3))
    boxes = np.zeros((len(animals), 4))
    for number, animal in enumerate(animals):
        points = np.array([animal.points.get(joint, (0, 0, 0)) for joint in layout.joints]) * (width, height, 1)
        keypoints[number] = turn.keypoints(points, layout.pixel_center, upright=False)
        if animal.box:
            boxes[number] = turn.box(np.array(animal.box) * (width, height, width, height), upright=False)
        else:
            boxes[number] = coco_records.box_around(keypoints[number])
    arrays: dict[str, np.ndarray] = {"keypoints": keypoints, "bbox": boxes}
    if layout.name_length:
        arrays["individual"] = np.array([animal.individual for animal in animals], f"<U{layout.name_length}")
    if layout.class_numbers:
        arrays["category_id"] = np.array([layout.class_numbers[animal.class_number] for animal in animals], np.int64)
    if layout.has_predictions:
        arrays["predicted"] = np.array([animal.is_predicted for animal in animals], bool)
    return npz.dumps(arrays | {name: np.asarray(value, float) for name, value in frame.camera.items()})


def _geometry(labelled: LabelledSet, frames: list[Frame], layout: _ArrayLayout, stored: Geometry | None) -> Geometry:
    """Return the geometry of the import. Where it fits that of the set, it is the set's with what the import adds."""
    present = {
        "npz.individual": layout.name_length > 0,
        "npz.category_id": bool(layout.class_numbers),
        "npz.predicted": layout.has_predictions,
    }
    names = list(labelled.skeleton.node_names)
    pairs = labelled.flip_pairs or _flip_pairs(labelled.skeleton)
    camera: Any = {role: f"npz.{role}" for frame in frames for role in frame.camera}
    own = Geometry(
        image="rgb",
        keypoints2d="npz.keypoints",
        bbox="npz.bbox",
        per_instance=[field for field, is_present in present.items() if is_present],
        pixel_center=layout.pixel_center,
        joints=layout.joints,
        bones=[(names[one], names[other]) for one, other in labelled.skeleton.edge_inds],
        flip_pairs=pairs and [(names[one], names[other]) for one, other in pairs],
        **camera,
    )
    if stored is None or stored.joints != own.joints[: len(stored.joints)]:
        return own
    if set(own.differences(stored)) - _MAY_GROW:
        return own
    known_bones = set(map(frozenset, stored.bones))
    flip_pairs = own.flip_pairs if stored.flip_pairs is None else stored.flip_pairs
    if len(own.joints) > len(stored.joints):
        flip_pairs = _widened_pairs(stored, own)
    return dataclasses.replace(
        stored,
        joints=own.joints,
        bones=[*stored.bones, *(bone for bone in own.bones if frozenset(bone) not in known_bones)],
        flip_pairs=flip_pairs,
        per_instance=list(dict.fromkeys([*stored.per_instance, *own.per_instance])),
        **camera,
    )


def _widened_pairs(stored: Geometry, own: Geometry) -> list[Any] | None:
    """Return the set's pairs and those of the new joints, or None if that leaves a joint with a side alone."""
    pairs = list(stored.flip_pairs or ())
    for pair in (*(own.flip_pairs or ()), *joint_names.pairs_by_name(own.joints)):
        if set(pair).isdisjoint(joint for known in pairs for joint in known):
            pairs.append(pair)
    is_known = pairs or stored.flip_pairs is not None
    return pairs if is_known and not joint_names.unpaired(own.joints, pairs) else None


def _adds_to(stored: Geometry, geometry: Geometry) -> bool:
    differing = set(geometry.differences(stored))
    return bool(differing) and differing <= _MAY_GROW and geometry.joints[: len(stored.joints)] == stored.joints


def _flip_pairs(skeleton: Any) -> list[tuple[int, int]] | None:
    """The tool's symmetries, with the twins that the names show. None unless that leaves no sided joint alone."""
    names = list(skeleton.node_names)
    pairs = sorted((min(pair), max(pair)) for pair in skeleton.symmetry_inds)
    if not pairs:
        return joint_names.guess_flip_pairs(names)
    paired = [joint for pair in pairs for joint in pair]
    pairs += [pair for pair in joint_names.pairs_by_name(names) if set(pair).isdisjoint(paired)]
    return None if len(set(paired)) < len(paired) or joint_names.unpaired(names, pairs) else pairs


def _categories(labelled: LabelledSet, layout: _ArrayLayout, geometry: Geometry) -> list[Any]:
    """The classes as COCO's categories, which both exports know."""
    skeleton = [[int(one) + 1, int(other) + 1] for one, other in geometry.bones]
    categories = []
    for own, number in sorted(layout.class_numbers.items(), key=lambda item: item[1]):
        name, joints = _NO_CLASS, layout.joints
        if own is not None:
            name = labelled.classes[own]
            if len(set(map(tuple, labelled.joints_of_class.values()))) > 1:
                joints = labelled.joints_of_class.get(own, joints)
        categories.append({"id": number, "name": name, "keypoints": joints, "skeleton": skeleton})
    return categories


def _metadata(src: PathLike, categories: list[Any], stored: Any) -> Any:
    return with_header(src, {"categories": categories}, stored) if categories else None
