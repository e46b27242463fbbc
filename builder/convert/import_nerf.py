"""`import-nerf`: scenes with transforms.json, as Blender scripts, instant-ngp and nerfstudio write them."""

import functools
import os
import re
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..codecs import npy
from ..codecs.registry import codec_for
from ..errors import ConflictError, DecodeError, LimitError, MissingError, UsageError, abbreviate, warn
from ..format import layouts, matching
from ..format.layouts import Place
from ..geometry.declaration import Geometry
from ..storage.local import PathLike, read_file
from ..write.encoding import encode
from ..write.pack import Layout
from ..write.poses import Content
from ..write.reports import PackReport
from . import importing, nerf_cameras, values
from .file_list import FileList
from .orientation import Turn
from .values import BadValue

_TRANSFORMS = re.compile(r"transforms(?:[_-](\w+))?\.json", re.IGNORECASE | re.ASCII)
_MAPS = {"depth_file_path": "depth", "depth_path": "depth", "mask_path": "mask"}
_EXTENSIONS = (".png", ".jpg", ".jpeg", ".exr")
_DOWNSCALES = (2, 4, 8, 16)
_DEPTH_SCALES = ("integer_depth_scale", "depth_unit_scale_factor")
_MILLIMETRES = 0.001
_ORIGINAL = "_original"


@dataclass
class _Frame:
    name: str
    record: dict[str, Any]
    photo: str
    size: tuple[int, int]
    camera: nerf_cameras.Camera
    maps: dict[str, tuple[str, tuple[int, int]]]  # For `depth` and `mask`, the file and its size.
    depth_scale: float | None


def import_nerf(
    src: PathLike,
    dest: PathLike,
    *,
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
    """Turn scenes with transforms.json into shards.

    Each scene becomes a pose, named after its folder, and each frame a view with its camera in `npz`.
    transforms_val.json goes to the split `val`, and so on.

    Args:
        src: A scene, a folder of scenes, or one transforms file.
        dest: A folder, hf://datasets/user/repo or s3://bucket/prefix.
        skip_missing: Leave out the frames whose images are not there, with a warning.
        split: Import only this split. It also names the split of a plain transforms.json.
        poses_per_shard: As for `pack`, like `layout`, `replace`, `update`, `renumber`, `workers`,
            `executor`, `dry_run`, `progress`, `token` and `storage_options`.

    Returns:
        The report of the pack.

    Raises:
        MissingError: Listed files are missing. The message lists these and all other problems.
        NamingError: A frame is malformed, or its camera is no pinhole.
        ConflictError: The scenes differ in the unit of their depth, or the destination has other poses of their names.
    """
    options = importing.pack_options(locals())
    path = os.path.abspath(os.path.expanduser(src))
    if not os.path.exists(path):
        raise MissingError(f"{src} does not exist.")
    listing = FileList(src, os.path.dirname(path) if os.path.isfile(path) else path, skip_missing)
    files = _scene_files(src, path, split)
    documents = {key: _document(file) for key, file in files.items()}
    unrendered = [key for key in files if not _has_an_image(listing, files[key], documents[key])]
    if len(unrendered) == len(files):
        unrendered = []  # The list of missing files then says more.
    scenes = {key: _frames(listing, files[key], documents[key]) for key in files if key not in unrendered}
    listing.finish("give a folder further up if they lead out of it.")
    if unrendered:
        warn(f"Left out {abbreviate([files[key] for key in unrendered])}: every image listed there is missing.")

    frames = [frame for scene in scenes.values() for frame in scene]
    resized = {column for frame in frames for column, (_, size) in frame.maps.items() if size != frame.size}
    for column in sorted(resized):
        warn(
            f"The {column} files of {src} have another size than their images. `{column}` is a copy in the image's "
            f"size. The files are in `{column}{_ORIGINAL}`, and their camera is `npz.{column}{_ORIGINAL}_K`."
        )
    poses: dict[str, list[Any]] = {}
    for (split_name, name), scene in scenes.items():
        if scene:
            pose = importing.pose(name, _files(documents[split_name, name], scene, resized))
            poses.setdefault(split_name, []).append(pose)
    return importing.write(dest, poses, _geometry(src, frames, resized), options)


def _scene_files(src: PathLike, path: str, wanted: str | None) -> dict[tuple[str, str], str]:
    """The file of each split and scene, with the split `train` first."""
    files = [path] if os.path.isfile(path) else []
    for folder, inner, names in os.walk(path, followlinks=True):
        own = [os.path.join(folder, name) for name in names if _TRANSFORMS.fullmatch(name)]
        inner[:] = [] if own else [name for name in inner if not name.startswith(".") and not layouts.is_junk(name)]
        files += own
    scenes: dict[tuple[str, str], str] = {}
    for file in sorted(files, key=matching.natural):
        folder, name = os.path.split(file)
        match = _TRANSFORMS.fullmatch(name)
        split = match[1].lower() if match and match[1] else wanted or "train"
        if file == path and wanted:
            split = wanted
        scene = os.path.basename(folder) if path in (folder, file) else os.path.relpath(folder, path)
        other = scenes.setdefault((split, scene.replace(os.sep, "/")), file)
        if other != file:
            raise UsageError(f"{other} and {file} are both the split {split}. Give one of the files, or move one away.")
    if not scenes:
        raise MissingError(f"{src} has no transforms.json or transforms_train.json, there or in a folder below.")
    present = sorted({split for split, _ in scenes})
    if wanted and wanted not in present:
        raise UsageError(f"{src} has no split {wanted}. It has {abbreviate(present)}.")
    return {key: scenes[key] for key in sorted(scenes, key=lambda key: key[0] != "train") if wanted in (None, key[0])}


def _document(file: str) -> dict[str, Any]:
    document = importing.read_json(file)
    frames = document.get("frames") if isinstance(document, dict) else None
    if not frames or not isinstance(frames, list) or not all(isinstance(frame, dict) for frame in frames):
        raise DecodeError(f'{file} has no list of "frames".')
    return dict(document)


def _has_an_image(listing: FileList, file: str, document: dict[str, Any]) -> bool:
    """Scenes often list test cameras that were never rendered. A name that is no text is a problem to be reported."""
    folder = os.path.dirname(file)
    for frame in document["frames"]:
        name = frame.get("file_path")
        if not isinstance(name, str) or "\0" in name:
            return True
        name, _ = _shipped_name(listing, name, folder, _DOWNSCALES)
        if listing.candidates(name, folder, _EXTENSIONS):
            return True
    return False


def _shipped_name(listing: FileList, name: Any, folder: str, factors: tuple[int, ...]) -> tuple[Any, int]:
    """Sets often ship only images_4/ for images/. This gives the name of the file that is there, and its factor."""
    if isinstance(name, str) and "\0" not in name and not listing.candidates(name, folder, _EXTENSIONS):
        parent, slash, base = name.replace("\\", "/").rpartition("/")
        for factor in factors if slash else ():
            if listing.candidates(f"{parent}_{factor}/{base}", folder, _EXTENSIONS):
                return f"{parent}_{factor}/{base}", factor
    return name, 1


def _frames(listing: FileList, file: str, document: dict[str, Any]) -> list[_Frame]:
    folder, label = os.path.dirname(file), os.path.relpath(file, listing.root)
    scene = {key: value for key, value in document.items() if key != "frames"}
    listed = []
    for number, record in enumerate(document["frames"]):
        where = f"{label}, frame {number}"
        name, factor = _shipped_name(listing, record.get("file_path"), folder, _DOWNSCALES)
        photo = listing.path(where, name, folder, _EXTENSIONS)
        if photo:
            listed.append((where, record, photo, factor))
    names = [os.path.splitext(os.path.basename(photo))[0] for _, _, photo, _ in listed]
    if len(set(names)) < len(names):  # Each camera may have a folder of its own.
        names = [os.path.splitext(os.path.relpath(photo, folder))[0].replace(os.sep, "_") for _, _, photo, _ in listed]

    frames, taken = [], set()
    for name, (where, record, photo, factor) in zip(names, listed, strict=True):
        if name in taken or not importing.is_name(name):
            listing.problem(where, f"{record['file_path']} is there twice, or cannot name a view")
        taken.add(name)
        maps = {}
        for key, column in _MAPS.items():
            if record.get(key):
                shipped, _ = _shipped_name(listing, record[key], folder, (factor, *_DOWNSCALES))
                maps[column] = listing.path(where, shipped, folder, _EXTENSIONS)
        try:
            frames.append(_frame(name, scene, record, photo, factor, maps))
        except (BadValue, DecodeError, LimitError) as error:
            listing.problem(where, str(error))
    return frames


def _frame(
    name: str, scene: dict[str, Any], record: dict[str, Any], photo: str, factor: int, maps: dict[str, str]
) -> _Frame:
    image = _picture(photo)
    camera = nerf_cameras.camera_of(scene, record, image, factor)
    sized = {column: (path, _picture(path).size) for column, path in maps.items() if path}
    for column, (_, size) in sized.items():
        if not nerf_cameras.have_one_shape(size, image.size):
            raise BadValue(
                f"its {column} has {size[0]}x{size[1]} pixels, "
                f"and its image {image.width}x{image.height}, which is another shape"
            )
    keys = scene | record
    key = next((key for key in _DEPTH_SCALES if keys.get(key) is not None), None)
    scale = values.positive(key, keys[key]) if key and "depth" in sized else _MILLIMETRES
    return _Frame(name, record, photo, image.size, camera, sized, scale if "depth" in sized else None)


def _picture(path: str) -> Turn:
    """The size of an image, or of an array in an EXR or npy file."""
    codec, data = codec_for(importing.place_of("rgb", "", path).extension), read_file(path)
    try:
        if codec.name == "image":
            return Turn.of(data)
        shape = np.shape(codec.decode(data))
    except DecodeError as error:
        raise BadValue(f"{path} cannot be read: {error}") from None
    if len(shape) < 2:
        raise BadValue(f"{path} is no image")
    return Turn(1, shape[1], shape[0])


def _files(document: dict[str, Any], frames: list[_Frame], resized: set[str]) -> dict[Place, Content]:
    scene = {key: value for key, value in document.items() if key != "frames"}
    files: dict[Place, Content] = {Place("scene", None, "json"): functools.partial(encode, "scene.json", scene)}
    for frame in frames:
        arrays = frame.camera._asdict()
        files[importing.place_of("rgb", frame.name, frame.photo)] = frame.photo
        for column, (path, size) in frame.maps.items():
            place = importing.place_of(column, frame.name, path)
            if column not in resized:
                files[place] = path
                continue
            extension = "png" if place.extension in ("png", "jpg", "jpeg") else "npy"
            files[Place(column, frame.name, extension)] = functools.partial(_resized, path, frame.size, extension)
            files[Place(column + _ORIGINAL, frame.name, place.extension)] = path
            arrays[f"{column}{_ORIGINAL}_K"] = nerf_cameras.resized(frame.camera.K, frame.size, size)
        files[Place("meta", frame.name, "json")] = functools.partial(encode, "meta.json", frame.record)
        files[Place("npz", frame.name, "npz")] = functools.partial(encode, "camera.npz", arrays)
    return files


def _resized(path: str, size: tuple[int, int], extension: str) -> bytes:
    """Each new pixel has the value of the one under its centre, since depths and ids must not be mixed."""
    array = codec_for(importing.place_of("rgb", "", path).extension).decode(read_file(path))
    rows = ((np.arange(size[1]) + 0.5) * array.shape[0] / size[1]).astype(int)
    columns = ((np.arange(size[0]) + 0.5) * array.shape[1] / size[0]).astype(int)
    array = array[rows[:, None], columns]
    return npy.dumps(array) if extension == "npy" else codec_for("png").encode(path, array)


def _geometry(src: PathLike, frames: list[_Frame], resized: set[str]) -> Geometry:
    scales = {frame.depth_scale for frame in frames if frame.depth_scale is not None}
    if len(scales) > 1:
        raise ConflictError(f"The scenes of {src} differ in integer_depth_scale. Import them into separate folders.")
    present = {column for frame in frames for column in frame.maps}
    originals = [column + _ORIGINAL for column in sorted(resized)]
    return Geometry(
        image="rgb",
        masks=["mask"] if "mask" in present else [],
        depth="depth" if "depth" in present else None,
        unchanged=[*originals, *(f"npz.{column}_K" for column in originals)],
        K="npz.K",
        extrinsics="npz.transform_matrix",
        distortion="npz.distortion",
        axes="opengl",
        direction="camera_to_world",
        pixel_center=0.5,
        depth_scale=min(scales, default=1.0),
    )
