"""Which frames of a labelled project a set has already, and under which names."""

import itertools
import os
from collections.abc import Sequence

import numpy as np

from ...codecs import images, npz
from ...errors import ConflictError
from ...format.layouts import Place
from ...write.poses import Content, ListedFiles
from ..earlier_imports import EarlierImports, StoredView
from .model import Frame

Files = dict[Place, Content]
_MOST_DIFFERENCE = 6  # Two decoders give a frame grey values that differ by less than this.


def file_name(frame: Frame, root: str) -> str:
    is_inside = frame.file.startswith(os.path.join(root, ""))
    return os.path.relpath(frame.file, root).replace(os.sep, "/") if is_inside else os.path.basename(frame.file)


def without_known(
    frames: Sequence[Frame], files: Sequence[Files], split: str, earlier: EarlierImports, root: str
) -> list[tuple[Frame, Files]]:
    """Give frames the names that the set has for them, and leave out those that it has with the same labels."""
    new = []
    pairs = list(zip(frames, files, strict=True))
    for own_split, group in itertools.groupby(pairs, lambda pair: pair[0].split or split):
        of_split = list(group)
        stored = [view for view in earlier.views(own_split, ["meta", "npz"]) if _is_of_an_import(view)]
        _name_recordings([frame for frame, _ in of_split if frame.number is not None and not frame.view], stored)
        by_name = {view.identity: view for view in stored}
        by_file = {view.row["meta"]["file_name"]: view for view in stored if "frame" not in view.row["meta"]}
        for frame, own in of_split:
            same_file = None if frame.video or frame.view else by_file.get(file_name(frame, root))
            if same_file and same_file.has_image(frame.file):
                frame.name = str(same_file.identity)
            view = None if frame.view else by_name.get(frame.name)
            if not (view and earlier.passes_over_equal_poses and _is_unchanged(frame, own, view)):
                new.append((frame, own))
    return new


def _is_of_an_import(view: StoredView) -> bool:
    meta, arrays = view.row["meta"], view.row["npz"]
    is_labelled = isinstance(arrays, dict) and "keypoints" in arrays
    return is_labelled and isinstance(meta, dict) and "file_name" in meta and isinstance(view.identity, str)


def _name_recordings(frames: list[Frame], stored: list[StoredView]) -> None:
    """A video keeps the name that the set has for it. Two recordings never get one."""
    first_views: dict[str, StoredView] = {}
    for view in stored:
        if "frame" in view.row["meta"]:
            first_views.setdefault(str(view.identity).rpartition("/")[0], view)
    for (sequence, _), group in itertools.groupby(frames, lambda frame: (frame.name.rpartition("/")[0], frame.file)):
        of_video = list(group)
        base_name = os.path.basename(of_video[0].file)
        namesakes = [name for name, view in first_views.items() if view.row["meta"]["file_name"].endswith(base_name)]
        candidates = [sequence, *namesakes] if sequence in first_views else namesakes
        known = next((name for name in candidates if _shows(of_video, first_views[name], name == sequence)), None)
        if known is None and sequence in first_views:
            raise ConflictError(
                f"The set has another recording called {sequence} than {of_video[0].file}. Import with the folder that "
                "holds both as the root (--root), so that their own folders become part of their names."
            )
        for frame in of_video:
            frame.name = f"{known or sequence}/{frame.number}"


def _shows(of_video: list[Frame], view: StoredView, if_unknown: bool) -> bool:
    """Whether a stored frame is one of this video. A package of SLEAP has only the frames that are labelled in it."""
    assert of_video[0].video is not None
    stored = view.image_bytes()
    if stored is None or not of_video[0].video.has(view.row["meta"]["frame"]):
        return if_unknown and of_video[0].video.is_sparse
    own = of_video[0].video.png(view.row["meta"]["frame"])
    ours, theirs = (np.atleast_3d(images.decode(data)).mean(2) for data in (own, stored))
    return ours.shape == theirs.shape and bool(np.quantile(np.abs(ours - theirs), 0.999) < _MOST_DIFFERENCE)


def _is_unchanged(frame: Frame, files: Files, view: StoredView) -> bool:
    """Earlier imports may have had fewer joints or keys, so the labels are compared and not their bytes."""
    [content] = [content for place, content in files.items() if place.column == "npz"]
    ours, theirs = npz.loads(ListedFiles([content]).read(0)), dict(view.row["npz"])
    missing_joints = ours["keypoints"].shape[1] - theirs["keypoints"].shape[1]
    theirs["keypoints"] = np.pad(theirs["keypoints"], [(0, 0), (0, max(missing_joints, 0)), (0, 0)])
    has_same_labels = all(np.array_equal(ours[key], theirs[key]) for key in ours.keys() & theirs.keys())
    return has_same_labels and (frame.video is not None or view.has_image(frame.file))
