"""`import-nerf`: scenes with transforms.json, as Blender scripts, instant-ngp and nerfstudio write them."""

import functools
import math
import os
import re
from typing import Any

import numpy as np
from typing_extensions import Unpack

from ..codecs import images
from ..codecs.registry import codec_for
from ..errors import ConflictError, DecodeError, MissingError, UsageError, abbreviate
from ..geometry.declaration import Geometry
from ..naming import layouts, matching
from ..naming.layouts import Place
from ..storage.local import PathLike, read_file
from ..write.encoding import encode
from ..write.poses import Content
from ..write.reports import PackReport
from . import importing
from .importing import FileList, PackOptions

_TRANSFORMS = re.compile(r"transforms(?:[_-](\w+))?\.json", re.IGNORECASE | re.ASCII)
_FILES = {"file_path": "rgb", "depth_file_path": "depth", "depth_path": "depth", "mask_path": "mask"}
_EXTENSIONS = (".png", ".jpg", ".jpeg", ".exr")
_PINHOLES = ("OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "RADIAL", "SIMPLE_RADIAL")


def import_nerf(src: PathLike, dest: PathLike, **options: Unpack[PackOptions]) -> PackReport:
    """Each scene becomes a pose, named after its folder, and each frame a view with its camera in `npz`.

    `src` is a scene, a folder of scenes, or one transforms file. transforms_val.json goes to the split `val`, and so
    on; `split` imports only that one, or names the split of a plain transforms.json. The options are those of `pack`.
    """
    path = os.path.abspath(os.path.expanduser(src))
    if not os.path.exists(path):
        raise MissingError(f"{src} does not exist.")
    listing = FileList(src, os.path.dirname(path) if os.path.isfile(path) else path)
    splits: dict[str, dict[str, dict[Place, Content]]] = {}
    columns, scales = set[str](), set[float]()
    for (split, scene), file in _scenes(src, path, options.get("split")).items():
        document = importing.read_json(file)
        frames = document.get("frames") if isinstance(document, dict) else None
        if not frames or not isinstance(frames, list) or not all(isinstance(frame, dict) for frame in frames):
            raise DecodeError(f'{file} has no list of "frames".')
        files = _files(listing, file, document)
        splits.setdefault(split, {})[scene] = files
        columns |= (own := {place.column for place in files})
        scales |= {document.get("integer_depth_scale", 0.001)} if "depth" in own else set()
    listing.refuse("give a folder further up if they lead out of it.")
    if len(scales) > 1:
        raise ConflictError(f"The scenes of {src} differ in integer_depth_scale. Import them into separate folders.")
    geometry = Geometry(
        image="rgb",
        masks=["mask"] * ("mask" in columns),
        depth="depth" if scales else None,
        K="npz.K",
        extrinsics="npz.transform_matrix",
        distortion="npz.distortion",
        axes="opengl",
        direction="camera_to_world",
        pixel_center=0.5,
        depth_scale=min(scales, default=1.0),
    )
    poses = {split: [importing.pose(*each) for each in scenes.items()] for split, scenes in splits.items()}
    return importing.write(dest, poses, geometry, options)


def _scenes(src: PathLike, path: str, wanted: str | None) -> dict[tuple[str, str], str]:
    """The file of each split and scene."""
    files = [path] if os.path.isfile(path) else []
    for folder, inner, names in os.walk(path, followlinks=True):
        own = [os.path.join(folder, name) for name in names if _TRANSFORMS.fullmatch(name)]
        inner[:] = [] if own else [name for name in inner if not name.startswith(".") and not layouts.is_junk(name)]
        files += own
    scenes: dict[tuple[str, str], str] = {}
    for file in sorted(files, key=matching.natural):
        folder, name = os.path.split(file)
        own_split = (found := _TRANSFORMS.fullmatch(name)) and found[1] and found[1].lower()
        split = (wanted if file == path else None) or own_split or wanted or "train"
        scene = (
            os.path.basename(folder) if path in (folder, file) else os.path.relpath(folder, path).replace(os.sep, "/")
        )
        if (other := scenes.setdefault((split, scene), file)) != file:
            raise UsageError(f"{other} and {file} are both the split {split}. Give one of the files, or move one away.")
    if not scenes:
        raise MissingError(f"{src} has no transforms.json or transforms_train.json, there or in a folder below.")
    present = sorted({split for split, _ in scenes})
    if wanted and wanted not in present:
        raise UsageError(f"{src} has no split {wanted}. It has {abbreviate(present)}.")
    return {key: scenes[key] for key in sorted(scenes, key=lambda key: key[0] != "train") if wanted in (None, key[0])}


def _files(listing: FileList, file: str, document: dict[str, Any]) -> dict[Place, Content]:
    scene, frames = {key: value for key, value in document.items() if key != "frames"}, document["frames"]
    files: dict[Place, Content] = {Place("scene", None, "json"): functools.partial(encode, "scene.json", scene)}
    folder, label = os.path.dirname(file), os.path.relpath(file, listing.root)
    wheres = [f"{label}, frame {at}" for at in range(len(frames))]
    photos = [
        listing.path(where, frame.get("file_path"), folder, _EXTENSIONS)
        for where, frame in zip(wheres, frames, strict=True)
    ]
    stems = [os.path.splitext(os.path.basename(photo))[0] for photo in photos]
    if len(set(stems)) < len(stems):  # As with one folder for each camera.
        stems = [photo and os.path.splitext(os.path.relpath(photo, folder))[0].replace(os.sep, "_") for photo in photos]
    for where, frame, photo, view in zip(wheres, frames, photos, stems, strict=True):
        others = {
            key: listing.path(where, frame[key], folder, _EXTENSIONS) for key in list(_FILES)[1:] if frame.get(key)
        }
        if not photo:
            continue
        if Place("meta", view, "json") in files or not importing.is_name(view):
            listing.problem(where, f"{frame['file_path']} is there twice, or cannot name a view")
        files |= {
            importing.place_of(_FILES[key], view, path): path for key, path in ({"file_path": photo} | others).items()
        }
        files[Place("meta", view, "json")] = functools.partial(encode, "meta.json", frame)
        try:
            camera = _camera(scene | frame, photo)
        except (TypeError, ValueError, ArithmeticError, DecodeError) as error:
            listing.problem(where, str(error))
        else:
            files[Place("npz", view, "npz")] = functools.partial(encode, "camera.npz", camera)
    return files


def _camera(values: dict[str, Any], photo: str) -> dict[str, np.ndarray]:
    codec, data = codec_for(importing.place_of("rgb", "", photo).extension), read_file(photo)
    shape = images.describe(data)[1] if codec.name == "image" else np.shape(codec.decode(data))
    if len(shape) < 2:
        raise ValueError(f"{values['file_path']} is no image")
    height, width = shape[:2]
    if (listed := (round(values.get("w", width)), round(values.get("h", height)))) != (width, height):
        raise ValueError(f"its camera is for {listed[0]}x{listed[1]} pixels, and the image has {width}x{height}")
    model = "fisheye" if values.get("is_fisheye") else values.get("camera_model", "OPENCV")
    if model not in _PINHOLES or values.get("k4"):
        raise ValueError(
            f"only pinhole cameras with k1 k2 p1 p2 k3 are known, and this is {model} or has k4. Undistort the images"
        )
    focal = {
        axis: values.get(f"fl_{axis}")
        or ((angle := values.get(f"camera_angle_{axis}")) and side / 2 / math.tan(angle / 2))
        for axis, side in (("x", width), ("y", height))
    }
    if not any(focal.values()):
        raise ValueError("it has no fl_x and no camera_angle_x")
    matrix = np.array(values.get("transform_matrix", ()), float)
    if matrix.shape not in ((3, 4), (4, 4)):
        raise ValueError("its transform_matrix is not 4x4")
    fx, fy = focal["x"] or focal["y"], focal["y"] or focal["x"]
    K = [[fx, 0, values.get("cx", width / 2)], [0, fy, values.get("cy", height / 2)], [0, 0, 1]]
    return {
        "K": np.array(K, float),
        "transform_matrix": np.vstack([matrix, (0, 0, 0, 1)])[:4],
        "distortion": np.array([values.get(name, 0) for name in ("k1", "k2", "p1", "p2", "k3")], float),
    }
