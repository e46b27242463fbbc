"""SLEAP's .slp files, through sleap-io."""

import collections
import os
import posixpath
from typing import Any

import numpy as np

from ...codecs.registry import codec_for
from ...errors import DecodeError, counted, raise_if_about_setup, warn
from ...format import layouts
from .. import values
from ..file_list import FileList
from ..values import BadValue
from . import model
from .model import VISIBLE, Animal, Frame, LabelledSet
from .videos import VideoFile, sequence_name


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
    of_videos: dict[int, list[Frame]] = {}
    sequences = {}
    for video in labels.videos:
        source = _Source(video, path, listing, may_leave_root)
        frames = []
        for labelled in sorted(by_video[id(video)], key=lambda labelled: int(labelled.frame_idx)):
            number, animals = int(labelled.frame_idx), _animals(labelled)
            # Deleting a frame's predictions leaves it empty, and that does not say that it shows no animal.
            if not animals and not labelled.is_negative:
                continue
            where = f"frame {number} of {_sequence_name(video, source, listing.root)}"
            frames.append((number, Frame(where, "", "", animals, is_negative=bool(labelled.is_negative))))
            try:
                source.fill(frames[-1][1], number)
            except BadValue as error:
                listing.problem(where, str(error))
        sequences[id(video)] = _sequence_name(video, source, listing.root)
        for number, frame in frames:
            frame.name = f"{sequences[id(video)]}/{number}"
            of_videos.setdefault(id(video), []).append(frame)
    _join_cameras(labels, of_videos, sequences)
    others = sum(
        len(getattr(frame, kind, ())) for frame in labels.labeled_frames for kind in ("bboxes", "masks", "rois")
    )
    if others:
        warn(f"Left out {counted(others, 'box, mask or region')} of {path}. Only its keypoints are imported.")
    used = {id(instance.skeleton) for frame in labels.labeled_frames for instance in frame.instances}
    skeletons = [skeleton for skeleton in labels.skeletons if id(skeleton) in used] or labels.skeletons[:1]
    joints = [name for skeleton in skeletons for name in skeleton.node_names]
    bones = [bone for skeleton in skeletons for bone in skeleton.edge_names]
    twins = [pair for skeleton in skeletons for pair in skeleton.symmetry_names]
    return LabelledSet(model.skeleton(joints, bones, twins), [frame for each in of_videos.values() for frame in each])


def _animals(labelled: Any) -> list[Animal]:
    """A prediction counts unless a person has corrected it, or has labelled its track."""
    by_people = labelled.user_instances
    corrected = {id(instance.from_predicted) for instance in by_people}
    tracks = {id(instance.track) for instance in by_people if instance.track is not None}
    animals = [_animal(instance, is_predicted=False) for instance in by_people]
    for instance in () if labelled.is_negative else labelled.predicted_instances:
        if id(instance) not in corrected and id(instance.track) not in tracks:
            animals.append(_animal(instance, is_predicted=True))
    return [animal for animal in animals if animal.points]


def _animal(instance: Any, is_predicted: bool) -> Animal:
    """SLEAP keeps a position for a joint that is marked as not visible, but nobody has placed that."""
    named = zip(instance.skeleton.node_names, instance.numpy().tolist(), strict=True)
    points = {name: (x, y, VISIBLE) for name, (x, y) in named if np.isfinite((x, y)).all()}
    individual = instance.track or getattr(instance, "identity", None)
    return Animal(points, individual.name if individual else "", is_predicted=is_predicted)


def _sequence_name(video: Any, source: "_Source", root: str) -> str:
    """Return the name of a recording, which depends on no other video of the project."""
    is_copy = video.source_video is not None  # The frames are embedded, or cropped from another video.
    while video.source_video is not None:
        video = video.source_video
    is_images = isinstance(video.filename, list)
    path = str(video.filename[0] if is_images else video.filename).replace("\\", "/")
    if source.found and not is_copy:
        path = source.found.replace("\\", "/")
    return sequence_name(posixpath.dirname(path) if is_images else path, root, is_images)


def _join_cameras(labels: Any, frames: dict[int, list[Frame]], sequences: dict[int, str]) -> None:
    """Make the frames of a session's cameras the views of one pose. Both dicts go by the id of a video."""
    for session in labels.sessions:
        cameras = [camera for camera in session.cameras if id(session.get_video(camera)) in frames]
        moments = {
            (id(labelled.video), int(labelled.frame_idx)): int(group.frame_idx)
            for group in session.frame_groups.values()
            for labelled in group.labeled_frames
        }
        # The session is named after its first camera's video, whether that has labels or not.
        sequence = sequences[id(session.videos[0])] if cameras else ""
        for camera in cameras:
            video = id(session.get_video(camera))
            name = str(camera.name or f"camera_{session.camera_group.cameras.index(camera)}")
            for frame in frames[video]:
                number = int(frame.name.rpartition("/")[2])
                frame.name = f"{sequence}/{moments.get((video, number), number)}"
                frame.view = name
                frame.camera = {"K": camera.matrix, "R": camera.rvec, "t": camera.tvec, "distortion": camera.dist}


class _Source:
    """Where the images of one of SLEAP's videos are: in image files, in a video, or in the .slp file itself."""

    def __init__(self, video: Any, slp: str, listing: FileList, may_leave_root: bool) -> None:
        self._video = video
        self._slp = slp
        self._listing = listing
        self._may_leave_root = may_leave_root
        self._file: VideoFile | None = None
        self._was_looked_for = False
        self.found = ""  # The video, or one of the images, once a frame has been filled.
        names = video.filename if isinstance(video.filename, list) else [video.filename]
        is_images = all(codec_for(layouts.extension(str(name))).is_image for name in names)
        shape = list(video.backend_metadata.get("shape") or ())
        is_stack = len(names) == 1 and len(shape) == 4 and shape[0] > 1
        self._images = names if is_images and not is_stack else None
        self._listed_size = values.size(shape[2], shape[1]) if len(shape) == 4 else None

    def _find(self, where: str, name: Any) -> str:
        if name == self._slp or (self._may_leave_root and os.path.isabs(name) and os.path.isfile(name)):
            return str(name)
        return self._listing.path(where, name)

    def fill(self, frame: Frame, number: int) -> None:
        """Give a frame its image. Its `file` stays empty if that is missing."""
        frame.listed_size = self._listed_size
        if self._images is not None:
            if "crop" in self._video.backend_metadata:
                raise BadValue("its images are cropped only in SLEAP. Save the labels as a package, with the images")
            if not 0 <= number < len(self._images):
                raise BadValue(f"its video has only {counted(len(self._images), 'image')}")
            frame.file = self._find(frame.where, self._images[number])
            self.found = self.found or frame.file
            return
        if not self._was_looked_for:
            self._was_looked_for = True
            path = self._find(frame.where, self._video.filename)
            self._file = VideoFile(self._video, path) if path else None
            self.found = path
        if self._file:
            if self._listed_size not in (None, self._file.size):
                raise BadValue(f"it was labelled in another size than the {self._file.size} of {self._file.path}")
            frame.take_from(self._file, number)
