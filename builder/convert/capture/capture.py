"""One recording, read and checked: its footage, cameras and tracks, and the geometry that they have."""

import contextlib
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from ...codecs.video import files, pixels
from ...errors import DecodeError, MissingError, UsageError, abbreviate, at_least, counted
from ...format import matching
from ...geometry import joint_names, skeletons
from ...geometry.cameras import Camera
from ...geometry.declaration import Geometry
from ...storage.local import PathLike
from ..orientation import Turn
from . import alignment, calibrations, recording, tracks
from .calibrations import Calibration
from .tracks import Tracks

# By camera, or as paths that have the cameras' names in them, or as a folder that holds those.
PerCamera = Mapping[str, PathLike] | Sequence[PathLike] | PathLike
Size = tuple[int, int]  # Width and height.
COLUMNS = {2: "npz", 3: "world"}  # For 2D and 3D tracks.
_TOLERANCE = 0.02  # Of the image's diagonal, for the median joint of one view.


@dataclass
class Capture:
    footage: dict[str, str]  # For each camera, its video or its folder of frames.
    calibrations: dict[str, Calibration]
    tracks2d: dict[str, Tracks]
    tracks3d: Tracks | None
    geometry: Geometry
    found: list[str]


def _path(path: PathLike) -> str:
    absolute = os.path.abspath(os.path.expanduser(path))
    if not os.path.exists(absolute):
        raise MissingError(f"{path} does not exist.")
    return absolute


def _per_camera(
    given: PerCamera | None, root: str, contents: recording.Contents, kind: str, names: Sequence[str], option: str
) -> dict[str, str]:
    """Return the path of each camera. `kind` is an attribute of `Contents`, and no `names` mean no calibration."""
    if isinstance(given, Mapping):
        paths = {str(name): _path(path) for name, path in given.items()}
    else:
        candidates = getattr(contents, kind) if given is None else []
        for path in map(_path, [given] if isinstance(given, (str, os.PathLike)) else given or ()):
            candidates += (os.path.isdir(path) and getattr(recording.look_into(path), kind)) or [path]
        if names:
            paths = recording.by_camera(candidates, root, names, option)
        else:
            paths = recording.named_by_path(candidates, root)
    recording.check_names(paths, names or paths, option)
    return {name: paths[name] for name in sorted(paths, key=matching.natural)}


def read(
    src: PathLike,
    stored: Geometry | None,
    videos: PerCamera | None,
    calibration: PathLike | Literal[False] | None,
    tracks2d: PerCamera | Literal[False] | None,
    tracks3d: PathLike | Literal[False] | None,
    joints: str | Sequence[str] | None,
    offsets: Mapping[str, int],
    rescale: bool | None,
) -> Capture:
    """Take the arguments of `import_capture`. `stored` is the geometry of the set that the capture joins."""
    root = _path(src)
    if not os.path.isdir(root):
        raise UsageError(f"{src} is a file. Give the folder of one recording.")
    contents = recording.look_into(root)
    if videos is None and not contents.footage:
        raise MissingError(f"{src} has no videos and no folders of numbered frames. Name them with --videos.")

    def shown(*paths: str) -> str:
        return abbreviate([os.path.relpath(path, root) for path in paths])

    calibration_path = _calibration_path(calibration, contents, src)
    all_cameras = calibrations.read(calibration_path) if calibration_path else {}
    footage = _per_camera(videos, root, contents, "footage", list(all_cameras), "--videos")
    sizes = {camera: _size_of(path) for camera, path in footage.items()}
    cameras = {name: _fitted(name, all_cameras[name], sizes[name], rescale) for name in footage if all_cameras}
    found = [f"Camera {name}: {shown(path)}, {sizes[name][0]} x {sizes[name][1]}" for name, path in footage.items()]
    if calibration_path:
        unused = [name for name in all_cameras if name not in footage]
        found.append(f"Calibration: {shown(calibration_path)}")
        found[-1] += f". Its cameras {abbreviate(unused)} are left out" if unused else ""

    paths2d = {}
    if tracks2d is not False:
        paths2d = _per_camera(tracks2d, root, contents, "tracks2d", list(all_cameras or footage), "--tracks2d")
    not_read = [path for camera, path in paths2d.items() if camera not in footage] + contents.not_read
    paths2d = {camera: path for camera, path in paths2d.items() if camera in footage}
    path3d = _path(tracks3d) if tracks3d else None
    if tracks3d is None and contents.tracks3d:
        path3d = recording.only_one(contents.tracks3d, "3D tracks", "--tracks3d")
    by_path = {path: _read_tracks(path, 2) for path in paths2d.values()}
    by_path |= {path3d: _read_tracks(path3d, 3)} if path3d else {}
    found += [f"{each.points.shape[3]}D tracks: {shown(path)}, {_described(each)}" for path, each in by_path.items()]
    if paths2d and len(paths2d) < len(footage):
        found.append(f"No 2D tracks: {abbreviate([camera for camera in footage if camera not in paths2d], 12)}")
    if not_read:
        found.append(f"Not read: {shown(*not_read)}")

    geometry = _geometry(by_path, joints, cameras, sizes, stored)
    recording.check_names(dict.fromkeys(offsets, ""), footage, "--offsets")
    flat = {}
    for camera, path in paths2d.items():
        at_least(f"The offset of {camera}", offsets.get(camera, 0), 0)
        flat[camera] = _from_frame(alignment.with_joints(by_path[path], geometry.joints), offsets.get(camera, 0))
    spatial = alignment.with_joints(by_path[path3d], geometry.joints) if path3d else None
    lenses = {name: Camera.of(geometry, dict(camera.arrays().items())) for name, camera in cameras.items()}
    flat, spatial = alignment.common_individuals(flat, spatial, lenses)
    return Capture(footage, cameras, flat, spatial, geometry, found)


def _calibration_path(given: PathLike | Literal[False] | None, contents: recording.Contents, src: PathLike) -> str:
    if given is False:
        return ""
    if given is not None and not os.path.isdir(_path(given)):
        return _path(given)
    paths = contents.calibrations if given is None else recording.look_into(_path(given)).calibrations
    if not paths:
        raise MissingError(
            f"{given or src} has no calibration: {calibrations.KINDS}. Name it with --calibration, or import without "
            "cameras: calibration=False (--without calibration)."
        )
    return recording.only_one(paths, "calibrations", "--calibration")


def _size_of(path: str) -> Size:
    if os.path.isdir(path):
        first = next(iter(recording.frames_in(path).values()))
        turn = Turn.of_file(first)
        if turn is None:
            raise DecodeError(f"{first} is damaged, or is no image.")
        return turn.size
    with contextlib.closing(files.frames(path)) as frames:
        for frame in frames:
            height, width = pixels.describe(frame, pixels.quarter_turns(frame))[1][:2]
            return width, height
    raise DecodeError(f"{path} has no frame that can be decoded. Copy it again.")


def _fitted(name: str, camera: Calibration, size: Size, rescale: bool | None) -> Calibration:
    """The numbers do not show whether footage of another size was scaled, cut or turned, so the caller must say."""
    if camera.size == size or rescale is False:
        return camera
    footage = f"The footage of {name} has {size[0]} x {size[1]} pixels"
    keep = "If the calibration holds as it is, pass rescale=False (--no-rescale)."
    if camera.size is None:
        centre = camera.K[:2, 2]
        if np.abs(centre / size - 0.5).max() < 0.2:
            return camera
        raise UsageError(
            f"{footage}, and its calibration has the centre at {centre[0]:.0f}, {centre[1]:.0f}, so it is for another "
            f"size. Add that size to the calibration, and pass rescale=True (--rescale). {keep}"
        )
    mismatch = f"{footage}, and its calibration is for {camera.size[0]} x {camera.size[1]}."
    if (size[0] > size[1]) != (camera.size[0] > camera.size[1]):
        raise UsageError(f"{mismatch} One of them is turned. Calibrate on footage that stands as this does. {keep}")
    if rescale is None:
        raise UsageError(f"{mismatch} If it was scaled, pass rescale=True (--rescale). {keep}")
    return camera.resized(size)


def _read_tracks(path: str, dimensions: int) -> Tracks:
    result = tracks.read(path)
    if result.points.shape[3] != dimensions:
        raise UsageError(f"{path} has {result.points.shape[3]}D tracks, and was given as {dimensions}D ones.")
    return result


def _described(each: Tracks) -> str:
    frames, individuals, joints = each.points.shape[:3]
    is_present = np.isfinite(each.points).any((2, 3))
    origin = "predicted" if each.predicted[is_present].any() else "labelled"
    counts = f"{counted(frames, 'frame')} of {counted(individuals, 'individual')} with {counted(joints, 'joint')}"
    return f"{counts} ({each.tool}, {origin})"


def _from_frame(each: Tracks, first: int) -> Tracks:
    scores = None if each.scores is None else each.scores[first:]
    return replace(each, points=each.points[first:], scores=scores, predicted=each.predicted[first:])


def _geometry(
    sources: Mapping[str, Tracks],
    given_joints: str | Sequence[str] | None,
    cameras: Mapping[str, Calibration],
    sizes: Mapping[str, Size],
    stored: Geometry | None,
) -> Geometry:
    geometry = Geometry(image="rgb")
    if cameras:
        fisheyes = [name for name, camera in cameras.items() if camera.is_fisheye]
        if 0 < len(fisheyes) < len(cameras):
            raise UsageError(
                f"Only {abbreviate(fisheyes)} have a fisheye lens, and a set has one kind. Import the two kinds into "
                "two sets, each with its --videos, and mix them with ps.concat."
            )
        roles = {role: f"camera.{role}" for role in ("K", "R", "t", "distortion")}
        geometry = Geometry.from_dict({"image": "rgb", "lens": "fisheye" if fisheyes else "pinhole", **roles})
    joints = alignment.common_joints(sources, given_joints)
    if not sources:
        return geometry
    bones = {frozenset(bone): bone for each in sources.values() for bone in each.bones}
    dimensions = {each.points.shape[3] for each in sources.values()}
    columns = [COLUMNS[count] for count in sorted(dimensions)]
    geometry = replace(
        geometry,
        keypoints2d="npz.keypoints2d" if 2 in dimensions else None,
        keypoints3d="world.keypoints3d" if 3 in dimensions else None,
        visible="npz.visible" if 2 in dimensions else None,
        third_column="visibility",
        per_instance=[f"{column}.{key}" for column in columns for key in ("predicted", "individual")],
        joints=joints,
        bones=list(bones.values()),
        flip_pairs=joint_names.guess_flip_pairs(joints) or _known_pairs(joints),
        tracks=True,
        tolerance=math.ceil(_TOLERANCE * max(math.hypot(*size) for size in sizes.values())),
    )
    if stored and stored.tracks and set(joints) <= set(stored.joints):
        names = ("joints", "bones", "flip_pairs", "tolerance")
        return replace(geometry, **{name: getattr(stored, name) for name in names})
    return geometry


def _known_pairs(joints: list[str]) -> skeletons.Pairs | None:
    """The twins in the face of COCO-WholeBody do not show in their names."""
    wholebody = skeletons.named("coco_wholebody")
    return wholebody.flip_pairs if tuple(joints) == wholebody.joints else None
