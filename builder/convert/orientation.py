"""EXIF orientations. We never turn a photo, but labelling tools and some trainers do, so labels are turned instead."""

import contextlib
import io
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import PIL.Image

from ..codecs import images, pillow
from ..codecs.registry import codec_for
from ..errors import DecodeError, LimitError, UsageError, abbreviate, counted, one_of, warn
from ..storage.local import read_file
from ..write.photos import Exif

Size = tuple[float, float]  # Width and height.


class Turn(NamedTuple):
    """From the pixels that a file stores to the upright image that viewers show, and back."""

    orientation: int
    width: int  # As stored.
    height: int

    @classmethod
    def of(cls, data: bytes) -> "Turn":
        height, width = images.describe(data)[1][:2]
        return cls(_orientation(data), width, height)

    @classmethod
    def of_file(cls, path: str) -> "Turn | None":
        """None for a file that is no image. Packing warns of that."""
        with contextlib.suppress(DecodeError, LimitError):
            return cls.of(read_file(path))
        return None

    @property
    def swaps_sides(self) -> bool:
        return self.orientation >= 5

    @property
    def mirrors(self) -> bool:
        return self.orientation in (2, 4, 5, 7)

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    @property
    def upright_size(self) -> tuple[int, int]:
        return (self.height, self.width) if self.swaps_sides else self.size

    def _flipped(self, points: np.ndarray, pixel_center: float) -> np.ndarray:
        flips = np.array([self.orientation in (2, 3, 7, 8), self.orientation in (3, 4, 6, 7)])
        return np.where(flips, np.array(self.size) - 1 + 2 * pixel_center - points, points)

    def to_upright(self, points: np.ndarray, pixel_center: float) -> np.ndarray:
        flipped = self._flipped(points, pixel_center)
        return flipped[..., ::-1] if self.swaps_sides else flipped

    def to_stored(self, points: np.ndarray, pixel_center: float) -> np.ndarray:
        return self._flipped(points[..., ::-1] if self.swaps_sides else points, pixel_center)

    def keypoints(self, keypoints: np.ndarray, pixel_center: float, upright: bool) -> np.ndarray:
        """Rows of x, y and a flag, taken to the `upright` image or from it. Unlabelled joints stay at 0."""
        if self.orientation == 1:
            return keypoints
        moved = (self.to_upright if upright else self.to_stored)(keypoints[..., :2], pixel_center)
        is_unlabelled = (keypoints == 0).all(-1, keepdims=True)
        return np.where(is_unlabelled, 0, np.concatenate([moved, keypoints[..., 2:]], -1))

    def box(self, box: np.ndarray, upright: bool) -> np.ndarray:
        """The same for x, y, width and height. The sides of a box run along the edges of pixels."""
        if self.orientation == 1 or not box.any():
            return box
        corners = (self.to_upright if upright else self.to_stored)(np.array([box[:2], box[:2] + box[2:]]), 0.5)
        return np.r_[corners.min(0), np.abs(box[[3, 2] if self.swaps_sides else [2, 3]])]


def _orientation(data: bytes) -> int:
    """Pillow would also go by XMP, which browsers and OpenCV ignore."""
    if not images.is_rotated(data):
        return 1
    with contextlib.suppress(DecodeError), pillow.opened(data) as image, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tags = image.getexif()
        if image.format in ("JPEG", "MPO"):
            tags = PIL.Image.Exif()
            tags.load(image.info.get("exif", b""))
        orientation = tags.get(pillow.ORIENTATION, 1)
        return int(orientation) if orientation in range(1, 9) else 1
    return 1


class LabelledPhoto(NamedTuple):
    where: str
    turn: Turn | None
    listed_size: Size | None  # As the annotation file gives it.
    has_labels: bool
    extent: Size = (0, 0)  # How far its labels reach, in pixels.


def labelled_upright(source: object, photos: Sequence[LabelledPhoto], exif: Exif, usual: Exif = None) -> list[bool]:
    """For each photo, whether it has an orientation and its labels are those of the upright image.

    The caller's `exif` decides, or else the listed size. Where that cannot tell, a photo goes with the others of its
    file if they all agree, or else with what is `usual` for the tool.
    """
    one_of("exif", exif, (None, "upright", "stored"))
    turned = {number: photo for number, photo in enumerate(photos) if photo.turn and photo.turn.orientation != 1}
    # If labels fit only the upright photo though the sizes are those of the stored pixels, the sizes say nothing.
    if exif is None and any(map(_fits_only_upright, turned.values())):
        exif = "upright"
    choices = {number: exif or _told_by_size(photo) for number, photo in turned.items()}
    told = set(choices.values()) - {None}
    fallback = told.pop() if len(told) == 1 else usual
    unclear = [photo.where for number, photo in turned.items() if choices[number] is None and photo.has_labels]
    if unclear and fallback is None:
        raise UsageError(
            f"In {source}, {abbreviate(unclear)}: the photo has an EXIF orientation, and nothing tells which way its "
            "labels go, so nothing was written. If they were made on the upright photo, as most tools show it, pass "
            "exif='upright' (--exif upright). If on its stored pixels, pass exif='stored' (--exif stored)."
        )
    upright = {number for number, choice in choices.items() if (choice or fallback) == "upright"}
    mirrored = [
        photo.where for number, photo in turned.items() if number in upright and photo.turn and photo.turn.mirrors
    ]
    if mirrored:
        warn(
            f"The EXIF orientation of {counted(len(mirrored), 'photo')} in {source} is a mirror: "
            f"{abbreviate(mirrored)}. Their labels fit the stored pixels, in which a left joint looks like a right one."
        )
    return [number in upright for number in range(len(photos))]


def _told_by_size(photo: LabelledPhoto) -> Exif:
    turn, listed = photo.turn, photo.listed_size
    if not turn or not listed or not turn.swaps_sides or turn.width == turn.height or listed[0] == listed[1]:
        return None
    return "stored" if (listed[0] > listed[1]) == (turn.width > turn.height) else "upright"


def _fits_only_upright(photo: LabelledPhoto) -> bool:
    if photo.turn is None or photo.listed_size not in (None, photo.turn.size):
        return False
    return bool(
        np.less_equal(photo.extent, photo.turn.upright_size).all() and np.greater(photo.extent, photo.turn.size).any()
    )


def as_png(name: str, data: bytes) -> bytes:
    """The stored pixels of any image, with its palette and with no orientation."""
    with contextlib.suppress(DecodeError), pillow.opened(data) as image:
        if pillow.frame_count(image) > 1:
            raise UsageError(f"{name} has several frames, so it cannot be exported. Leave it out with where().")
        if image.mode == "P":
            file = io.BytesIO()
            PIL.Image.fromarray(np.asarray(image.convert("RGB"))).save(file, "PNG")
            return file.getvalue()
    return codec_for("png").encode(name, images.decode(data))
