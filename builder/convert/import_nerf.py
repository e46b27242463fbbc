"""`import-nerf`: scenes with transforms.json, as Blender scripts, instant-ngp and nerfstudio write them."""

import functools
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from typing_extensions import Unpack

from ..codecs import npy
from ..codecs.registry import codec_for
from ..errors import ConflictError, DecodeError, LimitError, MissingError, UsageError, abbreviate, warn
from ..format import layouts, matching
from ..format.layouts import Place
from ..geometry.declaration import Geometry
from ..storage.local import PathLike, read_file
from ..write.options import PackOptions, takes_pack_options
from ..write.pose_files import encode
from ..write.poses import Content
from ..write.reports import PackReport
from . import importing, values
from .file_list import FileList
from .orientation import Turn
from .values import BadValue, finite, numbers, positive, shown

Keys = Mapping[str, Any]

_PINHOLES = ("OPENCV", "FULL_OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "RADIAL", "SIMPLE_RADIAL", "PERSPECTIVE")
_OTHER_LENSES = ("latlong", "equirectangular", "orthographic", "ftheta_p0", "ftheta_p1")
_MOVING_OR_SKEWED = ("rolling_shutter", "transform_matrix_end", "sk_x", "sk_y")
_LISTED_COEFFICIENTS = ("k1", "k2", "k3", "k4", "p1", "p2")  # The order of nerfstudio's distortion_params.
_OPENCV_COEFFICIENTS = ("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6")
_OPENGL = np.diag([1.0, -1, -1])

_TRANSFORMS = re.compile(r"transforms(?:[_-](\w+))?\.json", re.IGNORECASE | re.ASCII)
_MAPS = {"depth_file_path": "depth", "depth_path": "depth", "mask_path": "mask"}
_EXTENSIONS = (".png", ".jpg", ".jpeg", ".exr")
_DOWNSCALES = (2, 4, 8, 16)
_DEPTH_SCALES = ("integer_depth_scale", "depth_unit_scale_factor")
_MILLIMETRES = 0.001
_ORIGINAL = "_original"


class FrameCamera(NamedTuple):
    K: np.ndarray
    transform_matrix: np.ndarray
    distortion: np.ndarray  # A fisheye has four numbers, and a pinhole more.


def camera_of(scene: Keys, frame: Keys, image: Turn, shrunk_by: int) -> FrameCamera:
    """The camera that fits an image's stored pixels. A frame's keys win over its scene's.

    `shrunk_by` is 4 for an image from images_4/, which matters only if the file gives no size.
    """
    keys = {**scene, **frame}
    _refuse_other_lenses(keys)
    width = positive("w", keys["w"]) if keys.get("w") is not None else image.width * shrunk_by
    height = positive("h", keys["h"]) if keys.get("h") is not None else image.height * shrunk_by
    fx, fy = _focal_lengths(scene, frame, width, height)
    cx = finite("cx", keys["cx"]) if keys.get("cx") is not None else width / 2
    cy = finite("cy", keys["cy"]) if keys.get("cy") is not None else height / 2
    K = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])
    camera = FrameCamera(K, _transform_matrix(keys), _distortion(scene, frame))
    # NeRF tools ignore an EXIF orientation, so a camera is that of the upright photo only if its size says so.
    if have_one_shape((width, height), image.size):
        return camera._replace(K=_resized_intrinsics(K, (width, height), image.size))
    if have_one_shape((width, height), image.upright_size) and not image.mirrors:
        return _turned(camera._replace(K=_resized_intrinsics(K, (width, height), image.upright_size)), image)
    raise BadValue(
        f"its camera is for {width:g}x{height:g} pixels, and the image has {image.width}x{image.height}, which is "
        "another shape"
    )


def have_one_shape(one: tuple[float, float], other: tuple[float, float]) -> bool:
    """Whether one size is the other scaled, if each side of the smaller may have been rounded by a pixel."""
    (small_width, small_height), (width, height) = sorted((one, other))
    return abs(small_width * height - small_height * width) <= width + height


def _resized_intrinsics(K: np.ndarray, size: tuple[float, float], new_size: tuple[float, float]) -> np.ndarray:
    """With pixel centres at 0.5, a resize only scales K."""
    return np.asarray(np.array([[new_size[0] / size[0]], [new_size[1] / size[1]], [1]]) * K)


def _is_set(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_is_set, value))
    return bool(value) and str(value).strip().lower() not in ("0", "0.0", "false")


def _refuse_other_lenses(keys: Keys) -> None:
    model = keys.get("camera_model") or "OPENCV"
    lens = next((key for key in _OTHER_LENSES if _is_set(keys.get(key))), None)
    if lens or str(model).upper() not in (*_PINHOLES, "OPENCV_FISHEYE"):
        cause = lens or f"the camera_model {shown(model)}"
        raise BadValue(f"only pinholes and OpenCV's fisheyes are known, and it has {cause}. Undistort the images")
    for key in _MOVING_OR_SKEWED:
        stands_still = key == "transform_matrix_end" and keys.get(key) == keys.get("transform_matrix")
        if _is_set(keys.get(key)) and not stands_still:
            raise BadValue(f"it has {key}, which one pinhole camera cannot stand for. Remove that key to ignore it")


def _focal_length(keys: Keys, axis: str, side: float) -> float | None:
    if keys.get(f"fl_{axis}"):
        return positive(f"fl_{axis}", keys[f"fl_{axis}"])
    for key, half_turn in ((f"{axis}_fov", 180), (f"camera_angle_{axis}", math.pi)):
        if keys.get(key):
            angle = positive(key, keys[key])
            if angle >= half_turn:
                raise BadValue(f"its {key} is {angle:g}, but must be below {half_turn:g}")
            return side / 2 / math.tan(angle / half_turn * math.pi / 2)
    return None


def _focal_lengths(scene: Keys, frame: Keys, width: float, height: float) -> tuple[float, float]:
    """An axis that nothing gives is like the other. A frame that gives one angle zooms both axes."""
    scene_x, scene_y = _focal_length(scene, "x", width), _focal_length(scene, "y", height)
    fx, fy = _focal_length(frame, "x", width), _focal_length(frame, "y", height)
    if scene_x and scene_y and not (frame.get("fl_x") or frame.get("fl_y")):
        fx, fy = fx or (fy and fy * scene_x / scene_y), fy or (fx and fx * scene_y / scene_x)
    fx, fy = fx or scene_x, fy or scene_y
    either = fx or fy
    if either is None:
        raise BadValue("it has no fl_x and no camera_angle_x")
    return fx or either, fy or either


def _distortion(scene: Keys, frame: Keys) -> np.ndarray:
    coefficients = dict.fromkeys(_OPENCV_COEFFICIENTS, 0.0)
    for keys in (scene, frame):
        coefficients |= {key: finite(key, keys[key]) for key in coefficients if keys.get(key) is not None}
        if keys.get("distortion_params") is not None:
            listed = [
                finite("distortion_params", value) for value in numbers("distortion_params", keys["distortion_params"])
            ]
            if len(listed) != len(_LISTED_COEFFICIENTS):
                raise BadValue("its distortion_params are not the six numbers k1 k2 k3 k4 p1 p2")
            coefficients |= dict(zip(_LISTED_COEFFICIENTS, listed, strict=True))
    distortion = np.array(list(coefficients.values()))
    model = str({**scene, **frame}.get("camera_model")).upper()
    if model == "OPENCV_FISHEYE" or _is_set({**scene, **frame}.get("is_fisheye")):
        if distortion[[2, 3, 6, 7]].any():
            raise BadValue("a fisheye has only k1 to k4, and it has other coefficients too. Undistort the images")
        return distortion[[0, 1, 4, 5]]
    if model == "FULL_OPENCV":
        return distortion
    if distortion[5:].any():  # nerfstudio's k4 is a term in the eighth power of the radius, which OpenCV's is not.
        raise BadValue(
            "only k1 k2 p1 p2 k3 are known for its camera_model, and it has k4, k5 or k6. Undistort the images"
        )
    return distortion[:5]


def _transform_matrix(keys: Keys) -> np.ndarray:
    rows = keys.get("transform_matrix", keys.get("transform_matrix_start"))
    if isinstance(rows, list) and len(rows) in (12, 16):
        rows = [rows[start : start + 4] for start in range(0, len(rows), 4)]
    is_matrix = isinstance(rows, list) and len(rows) in (3, 4)
    if not is_matrix or not all(isinstance(row, list) and len(row) == 4 for row in rows):
        raise BadValue("its transform_matrix is not 4x4")
    matrix = np.array([numbers("transform_matrix", row) for row in rows], float)
    return np.vstack([matrix, (0, 0, 0, 1)])[:4]


def _turned(camera: FrameCamera, turn: Turn) -> FrameCamera:
    """From the camera of the upright photo to that of its stored pixels, which is rolled about its axis."""
    origin = turn.to_stored(np.zeros(2), pixel_center=0.5)
    roll = (turn.to_stored(np.eye(2), pixel_center=0.5) - origin).T
    K = np.eye(3)
    K[:2, :2] = roll @ camera.K[:2, :2] @ roll.T
    K[:2, 2] = turn.to_stored(camera.K[:2, 2], pixel_center=0.5)
    in_camera = np.eye(3)
    in_camera[:2, :2] = roll
    matrix = camera.transform_matrix.copy()
    matrix[:3, :3] = matrix[:3, :3] @ _OPENGL @ in_camera.T @ _OPENGL
    distortion = camera.distortion.copy()
    if len(distortion) > 4:
        distortion[[3, 2]] = roll @ distortion[[3, 2]]  # (p2, p1) is a vector in the image plane.
    return FrameCamera(K, matrix, distortion)


@dataclass
class _Frame:
    name: str
    record: dict[str, Any]
    photo: str
    size: tuple[int, int]
    camera: FrameCamera
    maps: dict[str, tuple[str, tuple[int, int]]]  # For `depth` and `mask`, the file and its size.
    depth_scale: float | None


@takes_pack_options
def import_nerf(
    src: PathLike,
    dest: PathLike,
    *,
    skip_missing: bool = False,
    split: str | None = None,
    **options: Unpack[PackOptions],
) -> PackReport:
    """Turn scenes with transforms.json into shards.

    Each scene becomes a pose, named after its folder, and each frame a view with its camera in `npz`.
    transforms_val.json goes to the split `val`, and so on.

    Args:
        src: A scene, a folder of scenes, or one transforms file.
        dest: A folder, hf://datasets/user/repo or s3://bucket/prefix.
        skip_missing: Leave out the frames whose images are not there, with a warning.
        split: Import only this split. It also names the split of a plain transforms.json.
        **options: Those of `pack`: `poses_per_shard`, `layout`, `replace`, `update`, `renumber`, `private`,
            `allow_gps`, `workers`, `executor`, `dry_run`, `progress`, `token` and `storage_options`.

    Returns:
        The report of the pack.

    Raises:
        MissingError: Listed files are missing. The message lists these and all other problems.
        NamingError: A frame is malformed, or its camera is no pinhole.
        ConflictError: The scenes differ in the unit of their depth, or the destination has other poses of their names.
    """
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
    image = _image(photo)
    camera = camera_of(scene, record, image, factor)
    sized = {column: (path, _image(path).size) for column, path in maps.items() if path}
    for column, (_, size) in sized.items():
        if not have_one_shape(size, image.size):
            raise BadValue(
                f"its {column} has {size[0]}x{size[1]} pixels, "
                f"and its image {image.width}x{image.height}, which is another shape"
            )
    keys = scene | record
    key = next((key for key in _DEPTH_SCALES if keys.get(key) is not None), None)
    scale = values.positive(key, keys[key]) if key and "depth" in sized else _MILLIMETRES
    return _Frame(name, record, photo, image.size, camera, sized, scale if "depth" in sized else None)


def _image(path: str) -> Turn:
    """The size of an image, or of an array in an EXR or npy file."""
    codec, data = codec_for(importing.place_of("rgb", "", path).extension), read_file(path)
    try:
        if codec.is_image:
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
            arrays[f"{column}{_ORIGINAL}_K"] = _resized_intrinsics(frame.camera.K, frame.size, size)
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
    lenses = {"fisheye" if len(frame.camera.distortion) == 4 else "pinhole" for frame in frames}
    if len(lenses) > 1:
        raise ConflictError(f"{src} has both fisheyes and pinholes. Import them into separate folders.")
    present = {column for frame in frames for column in frame.maps}
    originals = [column + _ORIGINAL for column in sorted(resized)]
    return Geometry(
        image="rgb",
        masks=["mask"] if "mask" in present else [],
        pairs={"mask": []} if "mask" in present else {},  # It says which pixels to use, and has no sides.
        depth="depth" if "depth" in present else None,
        unchanged=[*originals, *(f"npz.{column}_K" for column in originals)],
        K="npz.K",
        extrinsics="npz.transform_matrix",
        distortion="npz.distortion",
        lens=min(lenses, default="pinhole"),
        axes="opengl",
        direction="camera_to_world",
        pixel_center=0.5,
        depth_scale=min(scales, default=1.0),
    )
