"""`import-labels`: the keypoints of DeepLabCut, SLEAP, Label Studio and YOLO into shards."""

import functools
import glob
import os
from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np

from ..codecs import npz
from ..errors import MissingError, UsageError, abbreviate, counted, warn
from ..format.layouts import Place
from ..geometry import joint_names
from ..geometry.declaration import Geometry
from ..storage.local import PathLike
from ..write.encoding import encode
from ..write.pack import Layout
from ..write.poses import Content, Pose
from ..write.reports import PackReport
from . import coco_records, importing, orientation
from .file_list import FileList
from .import_coco import with_header
from .importing import VIEW
from .labels import deeplabcut, label_studio, model, sleap, videos, yolo
from .labels.model import Animal, Frame, LabelledSet
from .orientation import Exif, LabelledPhoto, Turn

_KINDS = "a DeepLabCut CSV or project, a SLEAP .slp file, a Label Studio JSON export, or a YOLO pose folder"


class _ArrayLayout(NamedTuple):
    """What the npz of every frame has, and what the labels of all frames have in common."""

    joints: list[str]
    name_length: int  # That of the longest individual, so that all frames have one dtype. 0 if there are none.
    other_class: int | None  # The number for an animal with no class. None if none has a class.
    has_predictions: bool
    pixel_center: float
    in_fractions: bool


def import_labels(
    src: PathLike,
    dest: PathLike,
    root: PathLike | None = None,
    *,
    predictions: bool = False,
    exif: Exif = None,
    skip_missing: bool = False,
    poses_per_shard: int | None = None,
    layout: Layout | None = None,
    split: str | None = None,
    replace: bool = False,
    update: bool = False,
    renumber: bool = False,
    workers: int | None = None,
    executor: Executor | None = None,
    dry_run: bool = False,
    progress: bool | None = None,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
) -> PackReport:
    """Turn the labels of DeepLabCut, SLEAP, Label Studio or YOLO into shards. It needs the extra `labels`.

    Each labelled frame becomes a pose, named like walk/7 where the tool knows its video. It has `rgb`, `npz` with the
    `keypoints` and `bbox` of its animals, and `meta`. The skeleton is declared as the set's geometry.

    Args:
        src: A DeepLabCut CSV or project, a .slp file, a Label Studio JSON export, or a YOLO pose folder or its YAML.
        dest: A folder, hf://datasets/user/repo or s3://bucket/prefix.
        root: The folder in which the images and videos are. By default the project's, or that of `src`.
        predictions: Also import the instances that a model predicted. `npz.predicted` marks them.
        exif: "upright" or "stored": which picture the labels of a photo with an EXIF orientation were made on. By
            default, the tool or a recorded size tells.
        skip_missing: Leave out the frames whose images or videos are not there, with a warning.
        split: The split to write. Of a YOLO folder, which has its own, import only this one.
        poses_per_shard: As for `pack`, like `layout`, `replace`, `update`, `renumber`, `workers`,
            `executor`, `dry_run`, `progress`, `token` and `storage_options`.

    Returns:
        The report of the pack.

    Raises:
        MissingError: The extra is not installed, or listed files are missing. The message lists all problems.
        DecodeError: `src` is not what its extension says.
        NamingError: Records are malformed or unclear, or paths lead out of `root`.
        UsageError: `src` is of no known kind, or needs `predictions` or `exif`.
        ConflictError: The destination has another skeleton, or other poses of these names.
    """
    options = importing.pack_options(locals())
    model.sleap_io()
    labelled, listing = _read(src, root, skip_missing)
    frames = _of_split(src, labelled.frames, split)
    frames = _chosen_labels(src, [frame for frame in frames if frame.file], predictions)
    _check_names(frames, listing)
    listing.finish("if that is wrong, give another root (--root).")
    if not frames or not labelled.skeleton.node_names:
        raise MissingError(f"{src} has no labelled keypoints.")

    turns = _turns(src, labelled, frames, exif, listing)
    arrays = _array_layout(labelled, frames)
    poses: dict[str, list[Pose]] = {}
    for frame, turn in zip(frames, turns, strict=True):
        pose = importing.pose(frame.name, _files(frame, turn, arrays, listing.root))
        poses.setdefault(frame.split or split or "train", []).append(pose)
    geometry = _geometry(labelled, arrays)
    metadata = functools.partial(_metadata, src, _categories(labelled, frames, arrays, geometry), replace)
    try:
        return importing.write(dest, poses, geometry, options, metadata)
    finally:
        videos.close_videos()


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
        if by_people or not frame.animals:
            frame.animals = by_people
            kept.append(frame)
    if not any(frame.animals for frame in kept):
        raise UsageError(f"{src} has only instances that a model predicted. {remedy}")
    warn(f"Left out {counted(predicted, 'instance')} of {src} that a model predicted. {remedy}")
    return kept


def _check_names(frames: list[Frame], listing: FileList) -> None:
    firsts: dict[tuple[str | None, str], Frame] = {}
    for frame in frames:
        first = firsts.setdefault((frame.split, frame.name), frame)
        if first is not frame:
            listing.problem(frame.where, f"the frame {frame.name} is there twice: also in {first.where}")


def _turns(src: PathLike, labelled: LabelledSet, frames: list[Frame], exif: Exif, listing: FileList) -> list[Turn]:
    """For each frame, the turn from its stored pixels to the picture that was labelled."""
    photos = []
    for frame in frames:
        if frame.read_png:
            width, height = map(int, frame.listed_size or (0, 0))
            turn: Turn | None = Turn(1, width, height)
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


def _array_layout(labelled: LabelledSet, frames: list[Frame]) -> _ArrayLayout:
    animals = [animal for frame in frames for animal in frame.animals]
    return _ArrayLayout(
        joints=list(labelled.skeleton.node_names),
        name_length=max((len(animal.individual) for animal in animals), default=0),
        other_class=max(labelled.classes) + 1 if labelled.classes else None,
        has_predictions=any(animal.is_predicted for animal in animals),
        pixel_center=labelled.pixel_center,
        in_fractions=labelled.in_fractions,
    )


def _files(frame: Frame, turn: Turn, layout: _ArrayLayout, root: str) -> dict[Place, Content]:
    is_inside = frame.file.startswith(os.path.join(root, ""))
    file_name = os.path.relpath(frame.file, root).replace(os.sep, "/") if is_inside else os.path.basename(frame.file)
    meta: dict[str, Any] = {"file_name": file_name}
    if frame.number is not None:
        meta["frame"] = frame.number
    picture = Place("rgb", VIEW, "png") if frame.read_png else importing.place_of("rgb", VIEW, frame.file)
    return {
        picture: frame.read_png or frame.file,
        Place("npz", VIEW, "npz"): functools.partial(_arrays, frame.animals, turn, layout),
        Place("meta", VIEW, "json"): functools.partial(encode, "meta.json", meta),
    }


def _arrays(animals: list[Animal], turn: Turn, layout: _ArrayLayout) -> bytes:
    """In the stored pixels. A joint that is not labelled is 0, 0, 0, as in COCO."""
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
    if layout.other_class is not None:
        classes = [layout.other_class if animal.class_number is None else animal.class_number for animal in animals]
        arrays["category_id"] = np.array(classes, np.int64)
    if layout.has_predictions:
        arrays["predicted"] = np.array([animal.is_predicted for animal in animals], bool)
    return npz.dumps(arrays)


def _geometry(labelled: LabelledSet, layout: _ArrayLayout) -> Geometry:
    present = {
        "npz.individual": layout.name_length > 0,
        "npz.category_id": layout.other_class is not None,
        "npz.predicted": layout.has_predictions,
    }
    return Geometry(
        image="rgb",
        keypoints2d="npz.keypoints",
        bbox="npz.bbox",
        per_instance=[field for field, is_present in present.items() if is_present],
        pixel_center=layout.pixel_center,
        joints=layout.joints,
        bones=list(labelled.skeleton.edge_inds),
        flip_pairs=labelled.flip_pairs or _flip_pairs(labelled.skeleton),
    )


def _flip_pairs(skeleton: Any) -> list[tuple[int, int]] | None:
    """The tool's symmetries, with the twins that the names show. None unless that leaves no sided joint alone."""
    names = list(skeleton.node_names)
    pairs = sorted((min(pair), max(pair)) for pair in skeleton.symmetry_inds)
    if not pairs:
        return joint_names.guess_flip_pairs(names)
    paired = [joint for pair in pairs for joint in pair]
    pairs += [pair for pair in joint_names.pairs_by_name(names) if set(pair).isdisjoint(paired)]
    return None if len(set(paired)) < len(paired) or joint_names.unpaired(names, pairs) else pairs


def _categories(labelled: LabelledSet, frames: list[Frame], layout: _ArrayLayout, geometry: Geometry) -> list[Any]:
    """The classes as COCO's categories, which both exports know."""
    classes = dict(sorted(labelled.classes.items()))
    numbers = {animal.class_number for frame in frames for animal in frame.animals}
    if layout.other_class is not None and None in numbers:
        classes[layout.other_class] = "object"
    skeleton = [[int(one) + 1, int(other) + 1] for one, other in geometry.bones]
    return [
        {"id": number, "name": name, "keypoints": layout.joints, "skeleton": skeleton}
        for number, name in classes.items()
    ]


def _metadata(src: PathLike, categories: list[Any], replace: bool, stored: Any) -> Any:
    return with_header(src, {"categories": categories}, replace, stored) if categories else None
