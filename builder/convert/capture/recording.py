"""The folder of a recording: which of its files are what, and which camera each belongs to."""

import contextlib
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from ...codecs.registry import codec_for
from ...codecs.video import files
from ...errors import DecodeError, MissingError, NamingError, abbreviate
from ...format import layouts, matching
from .. import importing
from ..labels import deeplabcut
from . import calibrations, tracks

# What the tools keep beside the recording: shots of the board, videos with drawn labels, and copies of the tracks.
_CALIBRATION_FOLDERS = re.compile(r"calib|intrinsics|extrinsics", re.IGNORECASE)
_OTHER_FOLDERS = re.compile(r"\..*|__MACOSX|pose-(sync|associated)|(vga|kinect).*|videos-(labeled|3d|combined).*", re.I)
_DRAWN = re.compile(r"(.*[_-])?(labeled|pose)(\.\w+)?|(output|vis|mask|depth|seg|smpl)([_-].*|s)?", re.IGNORECASE)
_NOT_READ = (".slp", ".trc", ".c3d", ".nwb")
_PREFERRED_TRACKS = ("proofread", "filtered", "annots")
_CAMERA_NUMBER = re.compile(r"(?:^|cam(?:era)?[ _-]?)([0-9]{1,9})(?![0-9a-z])")


@dataclass
class Contents:
    """The paths that may be parts of the recording."""

    videos: list[str] = field(default_factory=list)
    frame_folders: list[str] = field(default_factory=list)
    calibrations: list[str] = field(default_factory=list)
    tracks2d: list[str] = field(default_factory=list)
    tracks3d: list[str] = field(default_factory=list)
    not_read: list[str] = field(default_factory=list)  # They hold labels in a format that has no reader here.

    @property
    def footage(self) -> list[str]:
        return self.videos or self.frame_folders


def image_names(names: Collection[str]) -> list[str]:
    return [name for name in names if codec_for(layouts.extension(name)).is_image and not layouts.is_junk(name)]


def look_into(root: str) -> Contents:
    contents = Contents()
    for folder, subfolders, all_names in os.walk(root, followlinks=True):
        parts = _parts(folder, root)
        subfolders[:] = sorted(
            (name for name in subfolders if not _OTHER_FOLDERS.fullmatch(name)), key=matching.natural
        )
        if len(parts) >= 4:  # No tool nests deeper, and a link may lead in a circle.
            subfolders.clear()
        names = sorted((name for name in all_names if not layouts.is_junk(name)), key=matching.natural)
        paths = [os.path.join(folder, name) for name in names]
        contents.calibrations += filter(_is_calibration, paths)
        if any(map(_CALIBRATION_FOLDERS.search, parts)):
            continue
        if not any(map(_DRAWN.fullmatch, parts)):
            videos = [name for name in names if layouts.extension(name) in files.EXTENSIONS]
            contents.videos += [os.path.join(folder, name) for name in videos if not _is_by_product(name)]
            if sum(1 for name in image_names(names) if tracks.frame_number(name) is not None) > 1:
                contents.frame_folders.append(folder)
        _note_tracks(contents, folder, paths)
    return contents


def _is_by_product(video: str) -> bool:
    return bool(_DRAWN.fullmatch(video) or _CALIBRATION_FOLDERS.search(video))


def _is_calibration(path: str) -> bool:
    name = os.path.basename(path).lower()
    if name.endswith(".toml"):
        return name.startswith("calib") or bool(re.search(r"(?m)^\s*matrix\s*=", importing.read_text(path)))
    return name == calibrations.EXTRINSICS or (name.startswith("calib") and name.endswith(".json"))


def _note_tracks(contents: Contents, folder: str, paths: list[str]) -> None:
    by_dimensions = {2: contents.tracks2d, 3: contents.tracks3d}
    for path in paths:
        name, extension = os.path.splitext(os.path.basename(path).lower())
        if extension in (".h5", ".hdf5") and not _CALIBRATION_FOLDERS.search(name):
            if "points3d" in name:
                contents.tracks3d.append(path)
            elif _is_sleap_analysis(path):
                contents.tracks2d.append(path)
            else:
                contents.not_read.append(path)
        elif extension == ".csv":
            (contents.tracks2d if _is_deeplabcut_table(path) else contents.not_read).append(path)
        elif extension in _NOT_READ:
            contents.not_read.append(path)
    numbered = [path for path in paths if re.search(r"[0-9]{4}(_keypoints)?\.json$", path, re.IGNORECASE)]
    documents = (importing.read_json(path) for path in numbered if not _is_calibration(path))
    # The first files of EasyMocap are empty lists until somebody comes into view.
    kind = tracks.json_kind(next(filter(None, documents), None))
    if kind:
        by_dimensions[kind[1]].append(folder)


def _is_sleap_analysis(path: str) -> bool:
    """A file that is named like one counts even if it is damaged, so that the reader says what is wrong with it."""
    with contextlib.suppress(DecodeError):
        return bool(tracks.h5_arrays(path, ["node_names"])[0])
    return "analysis" in os.path.basename(path).lower()


def _is_deeplabcut_table(path: str) -> bool:
    if re.search("DLC|CollectedData", os.path.basename(path)):
        return True
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        start = file.read(100_000)
    return deeplabcut.find_header(start) is not None


def _parts(path: str, root: str) -> list[str]:
    """Return the names on the way from `root` to a path, or the last two names of a path outside it."""
    relative = os.path.relpath(path, root).split(os.sep)
    if relative[0] == os.pardir:
        return path.split(os.sep)[-2:]
    return [] if relative == [os.curdir] else relative


def _labels(path: str, root: str) -> list[str]:
    parts = _parts(path, root) or [os.path.basename(path)]
    last = parts[-1] if os.path.isdir(path) else os.path.splitext(parts[-1])[0]
    # DeepLabCut appends the name of its network to that of the video, with nothing between them.
    return [*parts[:-1], last.partition("DLC_")[0] or last]


def _has_word(name: str, label: str, prefix: str = "") -> bool:
    return bool(re.search(rf"(?<![^\W_]){prefix}{re.escape(name)}(?![^\W_])", label))


def _has_number(name: str, label: str) -> bool:
    ours, theirs = _CAMERA_NUMBER.search(name), _CAMERA_NUMBER.search(label)
    return bool(ours and theirs and int(ours[1]) == int(theirs[1]))


# From the surest to the least sure. For the camera 1, they accept 1, vid2-cam1, walk_1_raw and cam01.
_RULES: tuple[Callable[[str, str], bool], ...] = (
    str.__eq__,
    lambda name, label: _has_word(name, label, prefix="cam(era)?[ _-]?"),
    _has_word,
    _has_number,
)


def camera_of(path: str, root: str, names: Collection[str], option: str) -> str | None:
    """Return the camera whose name is in a path."""
    labels = [label.casefold() for label in _labels(path, root)]
    for rule in _RULES:
        fitting = [name for name in names if any(rule(name.casefold(), label) for label in labels)]
        # In top_left.mp4, the cameras top and left are only a part of the camera top_left.
        fitting = [name for name in fitting if not any(name != other and _has_word(name, other) for other in fitting)]
        if len(fitting) > 1:
            raise NamingError(f"{path} may belong to {' or '.join(fitting)}. Say which: {option} CAMERA=PATH.")
        if fitting:
            return fitting[0]
    return None


def by_camera(paths: Sequence[str], root: str, names: Collection[str], option: str) -> dict[str, str]:
    """Return one of these paths for each camera that has any. The order of the paths never decides."""
    found: dict[str, list[str]] = {}
    for path in paths:
        camera = camera_of(path, root, names, option)
        if camera is None:
            raise NamingError(
                f"{path} has the name of no camera. They are {abbreviate(list(names), 12)}. Name the files that are "
                f"wanted: {option} CAMERA=PATH CAMERA=PATH."
            )
        found.setdefault(camera, []).append(path)
    chosen = {}
    for camera, of_camera in found.items():
        for word in _PREFERRED_TRACKS:
            of_camera = [path for path in of_camera if word in os.path.relpath(path, root).lower()] or of_camera
        if len(of_camera) > 1:
            raise NamingError(
                f"There are several files for the camera {camera}: {abbreviate(of_camera)}. Move the others away, or "
                f"name the file of every camera after {option}."
            )
        chosen[camera] = of_camera[0]
    return chosen


def only_one(paths: Sequence[str], what: str, option: str) -> str:
    if len(paths) > 1:
        raise NamingError(f"There are several {what}: {abbreviate(paths)}. Choose with {option}.")
    return paths[0]


def named_by_path(paths: Sequence[str], root: str) -> dict[str, str]:
    """Without a calibration, a camera is called after the folder or the file that tells it from the others."""
    for labels in zip(*(_labels(path, root) for path in paths), strict=False):
        if len(set(labels)) == len(paths) > 1:
            return dict(zip(labels, paths, strict=True))
    if len(paths) > 1:
        raise NamingError(f"No name tells the cameras of {abbreviate(paths)} apart. Use --videos CAMERA=PATH.")
    return {_labels(path, root)[-1]: path for path in paths}


def frames_in(folder: str) -> dict[int, str]:
    frames = tracks.numbered_files(folder, image_names(os.listdir(folder)))
    if not frames:
        raise MissingError(f"{folder} has no images.")
    return frames


def check_names(given: Mapping[str, str], names: Collection[str], option: str) -> None:
    for name in given:
        if name not in names:
            raise NamingError(f"{option} names the camera {name}, and there are {abbreviate(list(names), 12)}.")
        if not importing.is_name(name) or "/" in name:
            raise DecodeError(f"{name!r} cannot name a view. Rename that camera.")
