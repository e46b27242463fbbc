"""What a photo's EXIF data means for a write: an orientation that labels may or may not follow, and a GPS position."""

import functools
from dataclasses import dataclass
from typing import Literal

from ..codecs import images
from ..codecs.registry import codec_for
from ..errors import ConflictError, UsageError
from ..format import layouts
from ..format.layouts import Place
from ..read import fetching
from ..shards.shard import Shard
from .poses import Content, FileOf, Pose

Exif = Literal["upright", "stored"] | None
_NO_POSITIONS = ("txt", "cls")  # Files with these extensions hold no mask and no keypoints.
_UNDECODED_PHOTOS = ("heic", "heif", "dng", "avif")


@dataclass(frozen=True)
class PhotoRules:
    exif: Exif = None
    public_repo: str | None = None  # The repo, if it is public and the caller has not allowed GPS positions.

    def check(self, name: str, data: bytes, extension: str, has_labels: bool) -> None:
        """Refuse a new file. `has_labels` says that its pose has files that may refer to its pixels."""
        if self.public_repo and _may_have_position(extension) and images.has_gps_position(data):
            raise ConflictError(
                f"{name} holds the GPS position where it was taken, and {self.public_repo} is public. Take the "
                "positions out, as with `exiftool -gps:all= -r FOLDER`, or pass allow_gps=True (--allow-gps)."
            )
        if self.exif is None and has_labels and codec_for(extension).is_image and images.is_rotated(data):
            raise UsageError(
                f"{name} has an EXIF orientation, so viewers show it turned. If its masks and keypoints were made on "
                "the photo as viewers show it, pass exif='upright' (--exif upright), which stores it that way as PNG. "
                "If they were made on the pixels as stored, pass exif='stored' (--exif stored)."
            )

    def check_pose(self, pose: Pose) -> None:
        folder = pose.name or layouts.pose_key(pose.id)
        for number, extension in enumerate(pose.match.extensions):
            if _may_have_position(extension):
                self.check(f"{folder}/{pose.names[number]}", pose.files.read(number), extension, has_labels(pose))

    def check_shard(self, shard: Shard) -> None:
        """Refuse a stored tar with a GPS position."""
        index = shard.index
        extensions = [index.extensions[number] for number in index.extension_of]
        photos = [member for member, extension in enumerate(extensions) if _may_have_position(extension)]
        for member, fetch in fetching.members(shard, photos if self.public_repo else ()):
            self.check(index.names()[member], fetch(shard, member), extensions[member], has_labels=False)
        shard.release()


def _may_have_position(extension: str) -> bool:
    return codec_for(extension).is_image or extension in _UNDECODED_PHOTOS


def has_labels(pose: Pose) -> bool:
    """Return True if a pose has files of several columns that may refer to pixels."""
    return _has_labels(pose.match)


@functools.lru_cache(maxsize=256)
def _has_labels(match: layouts.Match) -> bool:
    columns = {place.column for place in match.places() if place.extension not in _NO_POSITIONS}
    return len(columns - {"label"}) > 1


def upright(pose: Pose) -> Pose:
    """Return the pose with each photo that has an EXIF orientation turned upright, as a PNG of the same pixels."""
    match = pose.match
    files: dict[Place, tuple[str, Content]] = {}
    has_turned = False
    for place, number in match.places().items():
        file = FileOf(pose.files, number)
        if codec_for(place.extension).is_image and images.is_rotated(file()):
            turned = place._replace(extension="png")
            files[turned] = layouts.tree_name(turned), functools.partial(_upright_png, match.names[number], file)
            has_turned = True
        else:
            files[place] = match.names[number] if match.is_tree else layouts.tree_name(place), file
    return Pose.of_files(pose.id, files, pose.name) if has_turned else pose


def _upright_png(name: str, file: FileOf) -> bytes:
    return codec_for("png").encode(name, images.upright(file()))
