"""SLEAP's .slp files, through sleap-io."""

import collections
import os
import posixpath
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...codecs.images import FORMATS
from ...errors import DecodeError, counted, raise_if_about_setup, warn
from ...format import layouts
from .. import values
from ..file_list import FileList
from ..values import BadValue
from . import model
from .model import VISIBLE, Animal, Frame, LabelledSet
from .videos import VideoFile


def read(path: str, listing: FileList, may_leave_root: bool) -> LabelledSet:
    """SLEAP records where each video is on the machine. With `may_leave_root`, one that is still there is taken."""
    sleap_io = model.sleap_io()
    try:
        labels = sleap_io.load_slp(path, open_videos=False)  # It would also open URLs that the file names.
    except Exception as error:  # h5py and sleap-io raise many kinds.
        raise_if_about_setup(error)
        raise DecodeError(f"{path} cannot be read as a SLEAP file ({error}).") from None

    by_video = collections.defaultdict(list)
    for labelled in labels.labeled_frames:
        by_video[id(labelled.video)].append(labelled)
    videos = [video for video in labels.videos if id(video) in by_video]
    frames = []
    for video, sequence in zip(videos, _sequence_names(videos), strict=True):
        source = _Source(video, path, listing, may_leave_root)
        for labelled in sorted(by_video[id(video)], key=lambda labelled: int(labelled.frame_idx)):
            number = int(labelled.frame_idx)
            animals = [_animal(instance, is_predicted=False) for instance in labelled.user_instances]
            animals += [_animal(instance, is_predicted=True) for instance in labelled.unused_predictions]
            frame = Frame(f"frame {number} of {sequence}", f"{sequence}/{number}", "", animals)
            try:
                source.fill(frame, number)
            except BadValue as error:
                listing.problem(frame.where, str(error))
            frames.append(frame)

    others = sum(
        len(getattr(frame, kind, ())) for frame in labels.labeled_frames for kind in ("bboxes", "masks", "rois")
    )
    if others:
        warn(f"Left out {counted(others, 'box, mask or region')} of {path}. Only its keypoints are imported.")
    joints = [name for skeleton in labels.skeletons for name in skeleton.node_names]
    bones = [bone for skeleton in labels.skeletons for bone in skeleton.edge_names]
    twins = [pair for skeleton in labels.skeletons for pair in skeleton.symmetry_names]
    return LabelledSet(model.skeleton(joints, bones, twins), frames)


def _animal(instance: Any, is_predicted: bool) -> Animal:
    """SLEAP keeps a position for a joint that is marked as not visible, but nobody has placed that."""
    named = zip(instance.skeleton.node_names, instance.numpy().tolist(), strict=True)
    points = {name: (x, y, VISIBLE) for name, (x, y) in named if np.isfinite((x, y)).all()}
    individual = instance.track or getattr(instance, "identity", None)
    return Animal(points, individual.name if individual else "", is_predicted=is_predicted)


def _sequence_names(videos: Sequence[Any]) -> list[str]:
    """Each video's own name, with as many of its folders as it takes to tell it from the others."""
    paths = []
    for video in videos:
        while video.source_video is not None:  # The frames are embedded, or cropped from this one.
            video = video.source_video
        is_images = isinstance(video.filename, list)
        path = str(video.filename[0] if is_images else video.filename).replace("\\", "/")
        path = posixpath.dirname(path) if is_images else posixpath.splitext(path)[0]
        paths.append([part for part in path.split("/") if part not in ("", ".", "..")] or ["images"])
    for depth in range(1, max(map(len, paths), default=0) + 1):
        names = ["/".join(parts[-depth:]) for parts in paths]
        if len(set(names)) == len(names):
            return names
    return [f"{parts[-1]}_{number}" for number, parts in enumerate(paths)]


class _Source:
    """Where the pictures of one of SLEAP's videos are: in image files, in a video, or in the .slp file itself."""

    def __init__(self, video: Any, slp: str, listing: FileList, may_leave_root: bool) -> None:
        self._video = video
        self._slp = slp
        self._listing = listing
        self._may_leave_root = may_leave_root
        self._file: VideoFile | None = None
        self._was_looked_for = False
        names = video.filename if isinstance(video.filename, list) else [video.filename]
        is_images = all(layouts.extension(str(name)) in FORMATS for name in names)
        shape = list(video.backend_metadata.get("shape") or ())
        is_stack = len(names) == 1 and len(shape) == 4 and shape[0] > 1
        self._images = names if is_images and not is_stack else None
        self._listed_size = values.size(shape[2], shape[1]) if len(shape) == 4 else None

    def _find(self, where: str, name: Any) -> str:
        if name == self._slp or (self._may_leave_root and os.path.isabs(name) and os.path.isfile(name)):
            return str(name)
        return self._listing.path(where, name)

    def fill(self, frame: Frame, number: int) -> None:
        """Give a frame its picture. Its `file` stays empty if that is missing."""
        frame.listed_size = self._listed_size
        if self._images is not None:
            if "crop" in self._video.backend_metadata:
                raise BadValue("its images are cropped only in SLEAP. Save the labels as a package, with the images")
            if not 0 <= number < len(self._images):
                raise BadValue(f"its video has only {counted(len(self._images), 'image')}")
            frame.file = self._find(frame.where, self._images[number])
            return
        if not self._was_looked_for:
            self._was_looked_for = True
            path = self._find(frame.where, self._video.filename)
            self._file = VideoFile(self._video, path) if path else None
        if self._file:
            if self._listed_size not in (None, self._file.size):
                raise BadValue(f"it was labelled in another size than the {self._file.size} of {self._file.path}")
            frame.read_png = self._file.reader(number)
            frame.file, frame.number = self._file.path, number
