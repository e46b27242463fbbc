"""`import-capture`: one recording of several cameras, with its calibration and tracks, into shards."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from typing_extensions import Unpack

from ..codecs import npz
from ..errors import UsageError, abbreviate, at_least
from ..format.layouts import Place
from ..storage.local import PathLike
from ..write.options import PackOptions, takes_pack_options
from ..write.poses import Content
from ..write.reports import PackReport
from ..write.take_sources import OpenEnded
from ..write.writer import ShardWriter
from . import importing
from .capture import capture, recording
from .capture.capture import Capture, PerCamera
from .capture.tracks import Tracks
from .earlier_imports import EarlierImports

_WRITER_OPTIONS = ("poses_per_shard", "layout", "replace", "update", "private", "allow_gps", "token", "storage_options")


@takes_pack_options
def import_capture(
    src: PathLike,
    dest: PathLike,
    *,
    name: str | None = None,
    videos: PerCamera | None = None,
    calibration: PathLike | Literal[False] | None = None,
    tracks2d: PerCamera | Literal[False] | None = None,
    tracks3d: PathLike | Literal[False] | None = None,
    joints: str | Sequence[str] | None = None,
    min_score: float = 0.2,
    offsets: Mapping[str, int] | None = None,
    frames: int | None = None,
    reencode: int | None = None,
    rescale: bool | None = None,
    split: str = "train",
    **options: Unpack[PackOptions],
) -> PackReport:
    """Turn the folder of one recording into a take, and declare its geometry. It needs the extra `video`.

    Each frame is a pose named like walk/7, with `rgb`, `camera`, the 2D tracks in `npz` and the 3D ones in `world`.
    What no option names is looked for in `src`. False leaves the calibration or some tracks out.

    Args:
        src: The recording's folder.
        dest: A folder, hf://datasets/user/repo or s3://bucket/prefix.
        name: The take's name. By default, that of the folder.
        videos: The videos or folders of frames: by camera, as paths with the cameras' names in them, or their folder.
        calibration: The TOML of Anipose, SLEAP or Pose2Sim, EasyMocap's extri.yml, or Panoptic's JSON.
        tracks2d: Given like `videos`: SLEAP's analysis h5, DeepLabCut's CSV, or folders of OpenPose or EasyMocap.
        tracks3d: SLEAP's points3d.h5, or a folder of the JSON files of EasyMocap or Panoptic.
        joints: The names of the joints, or that of a skeleton, for tracks whose files have none.
        min_score: A 2D joint with a lower score keeps its position, and is marked as not visible.
        offsets: For cameras, their frame at which the take starts. With it, videos and tracks may differ in length,
            and the take ends with the shortest. `{}` says that all start together.
        frames: Keep only so many frames.
        reencode: Encode the videos again, with loss, with a keyframe after each so many frames.
        rescale: For footage of another size than its calibration: True scales the calibration, and False keeps it.
        split: The split to write.
        **options: Those of `pack`. `workers`, `executor`, `renumber` and `progress` apply to folders of frames.

    Returns:
        The report of the pack. Its `found` says which file was taken for what.

    Raises:
        MissingError: There is no footage or no calibration.
        NamingError: A file belongs to no camera, or there are several for one.
        DecodeError: A file is damaged, or is not what its name says.
        UsageError: Sizes or lengths differ, or joints have no names.
        ConflictError: The destination has another take of this name, or another geometry.
    """
    if frames is not None:
        at_least("frames", frames, 1)
    declared = EarlierImports(dest, options).geometry
    found = capture.read(src, declared, videos, calibration, tracks2d, tracks3d, joints, offsets or {}, rescale)
    name = take_name(src, name)
    are_folders = {os.path.isdir(path) for path in found.footage.values()}
    if are_folders == {True}:
        poses = _poses_of_frames(found, name, min_score, offsets, frames)
        report = importing.write(dest, {split: poses}, found.geometry, options, exif=None)
    elif True in are_folders:
        raise UsageError("Some cameras have a video, and others a folder of frames. Give --videos of one kind.")
    elif options.get("dry_run"):
        report = PackReport(preview=["The videos are counted and proved only when they are packed."])
    else:
        writer_options: dict[str, Any] = {key: value for key, value in options.items() if key in _WRITER_OPTIONS}
        with ShardWriter(dest, split=split, geometry=found.geometry, **writer_options) as writer:
            writer.add_take(
                name,
                videos={f"rgb/{camera}": path for camera, path in found.footage.items()},
                per_frame={_file_name(place): _arrays(each, min_score) for place, each in _tracks(found).items()},
                constant={f"camera/{camera}.npz": each.arrays() for camera, each in found.calibrations.items()},
                offsets=None if offsets is None else {f"rgb/{camera}": first for camera, first in offsets.items()},
                frames=frames,
                reencode=reencode,
            )
        report = writer.report
    report.found = found.found
    return report


def take_name(src: PathLike, name: str | None) -> str:
    return name or os.path.basename(os.path.abspath(os.path.expanduser(src)))


def _tracks(found: Capture) -> dict[Place, Tracks]:
    by_place = {Place(capture.COLUMNS[2], camera, "npz"): tracks for camera, tracks in found.tracks2d.items()}
    if found.tracks3d:
        by_place[Place(capture.COLUMNS[3], None, "npz")] = found.tracks3d
    return by_place


def _file_name(place: Place) -> str:
    return f"{place.column}/{place.view}.npz" if place.view else f"{place.column}.npz"


def _arrays(tracks: Tracks, min_score: float) -> dict[str, np.ndarray]:
    """Return the arrays that are stored. Sparse tracks end with a frame that shows nobody."""
    points, predicted = tracks.points, tracks.predicted
    scores = tracks.scores
    if tracks.is_sparse:
        points = np.concatenate([points, np.full((1, *points.shape[1:]), np.nan)])
        predicted = np.concatenate([predicted, np.zeros((1, predicted.shape[1]), bool)])
        scores = None if scores is None else np.concatenate([scores, np.zeros((1, *scores.shape[1:]))])
    has_position = np.isfinite(points).all(-1)
    key = f"keypoints{points.shape[-1]}d"
    if scores is not None:
        points = np.concatenate([points, np.where(has_position, scores, 0)[..., None]], -1)
    arrays = {
        key: points,
        "predicted": predicted & has_position.any(-1),
        "individual": np.broadcast_to(np.array(tracks.individuals, str), predicted.shape),
    }
    if key == "keypoints2d":
        arrays["visible"] = has_position & (points[..., 2] >= min_score)
    return OpenEnded(arrays) if tracks.is_sparse else arrays


def _poses_of_frames(
    found: Capture, name: str, min_score: float, offsets: Mapping[str, int] | None, most: int | None
) -> list[Any]:
    """A pose keeps the number that its files have, less the offset of their camera."""
    files_of = {camera: recording.frames_in(folder) for camera, folder in found.footage.items()}
    start = 1 if all(min(own) == 1 for own in files_of.values()) else 0  # ffmpeg counts the files from 1.
    images = {}
    for camera, own in files_of.items():
        offset = (offsets or {}).get(camera, 0)
        images[camera] = {number - offset: path for number, path in own.items() if number - offset >= start}
    numbers = sorted(set.intersection(*map(set, images.values())))
    if not numbers or (offsets is None and any(len(own) > len(numbers) for own in images.values())):
        counts = abbreviate([f"{camera} has {len(own):,}" for camera, own in images.items()], 12)
        raise UsageError(
            f"The cameras of {name} differ in their frames: {counts}, and {len(numbers):,} numbers are in all. To keep "
            "those, pass offsets={} (--shortest). If they count differently, pass offsets (--offsets CAMERA=FRAME)."
        )
    arrays, rows = {}, {}
    for place, tracks in _tracks(found).items():
        arrays[place] = _arrays(tracks, min_score)
        rows[place] = _rows_of_frames(place.view, tracks, numbers, start, may_differ=offsets is not None)
    constant = {Place("camera", view, "npz"): npz.dumps(each.arrays()) for view, each in found.calibrations.items()}

    poses = []
    for position, number in enumerate(numbers[: min([most or len(numbers), *map(len, rows.values())])]):
        files: dict[Place, Content] = {}
        for camera, own in images.items():
            files[importing.place_of("rgb", camera, own[number])] = own[number]
        for place, of_file in arrays.items():
            row = rows[place][position]
            files[place] = npz.dumps({key: each[row] for key, each in of_file.items()})
        poses.append(importing.pose(f"{name}/{number}", files | constant))
    return poses


def _rows_of_frames(camera: str | None, tracks: Tracks, numbers: list[int], start: int, may_differ: bool) -> list[int]:
    """Return the row of the tracks for each of these frames, whose files are counted from `start`."""
    count = len(tracks.points)
    whose = f"The tracks of {camera}" if camera else "The 3D tracks"
    if tracks.is_sparse:
        if not start or (tracks.first_listed, count - 1) == (1, numbers[-1]):
            return [min(number, count) for number in numbers]
        if tracks.first_listed == 0:
            return [min(number - 1, count) for number in numbers]
        raise UsageError(
            f"The images are counted from 1. {whose} do not show whether they are too. Import the videos, or extract "
            "their frames again from 0, as ffmpeg's -start_number 0 does."
        )
    rows = [number - start for number in numbers]
    is_selection = not start and len(numbers) <= numbers[-1] < count  # Only some frames were extracted.
    if count == rows[-1] + 1 or is_selection or may_differ:
        return [row for row in rows if row < count]
    raise UsageError(
        f"{whose} have {count:,} frames, and the images are {len(numbers):,} from {numbers[0]} to {numbers[-1]}. If "
        "both start together, pass offsets={} (--shortest)."
    )
