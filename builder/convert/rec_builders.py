"""`SeqRecBuilder` and `RecBuilder`: the two RecordIO layouts of face and re-identification sets."""

import contextlib
import io
import math
import os
from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np
import PIL.Image

from ..codecs.encoders import JPEG_QUALITY
from ..errors import ConflictError, UsageError
from ..format import recordio
from ..format.recordio import Record
from ..storage import local
from ..storage.local import PathLike, local_folder
from ..storage.locks import Lock

LARGEST_EXACT = 1 << 24
_NAMES = ("train.rec", "train.idx", "property")
Self = TypeVar("Self", bound="RecFiles")


class RecFiles:
    """The three files of a set. They get their names in `close`, so an earlier set stays whole until then."""

    def __init__(self, path: PathLike, image_size: tuple[int, int] = (112, 112)) -> None:
        if len(image_size) != 2 or not all(isinstance(side, (int, np.integer)) and side > 0 for side in image_size):
            raise UsageError(f"image_size is {image_size!r}, but must be a height and a width.")
        self.path, self.image_size = local_folder(path), image_size
        self._offset, self._classes, self._closed = 0, 0, False
        with local.writing(self.path), contextlib.ExitStack() as stack:
            os.makedirs(self.path, exist_ok=True)
            try:
                stack.enter_context(Lock(os.path.join(self.path, ".rec.writer"), wait=False))
            except BlockingIOError:
                raise ConflictError(
                    f"Another builder is writing to {self.path}. Close it first. "
                    "If its machine has died, delete .rec.writer there."
                ) from None
            stack.callback(_remove, [self._part(name) for name in _NAMES])
            self._files = [stack.enter_context(open(self._part(name), "wb")) for name in _NAMES]
            self._stack = stack.pop_all()

    def _part(self, name: str) -> str:
        return os.path.join(self.path, f".{name}.part")

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self._discard()

    def _discard(self) -> None:
        self._closed = True
        with contextlib.suppress(OSError):
            self._stack.close()

    def write(self, keyed: Iterable[tuple[int, Record]]) -> None:
        """Write all of these records, or if one is refused, none."""
        if self._closed:
            raise UsageError(f"The builder of {self.path} is closed.")
        encoded = [(key, record, recordio.dumps(record)) for key, record in keyed]
        with local.writing(self.path):
            try:
                for key, record, data in encoded:
                    self._files[0].write(data)
                    self._files[1].write(b"%d\t%d\n" % (key, self._offset))
                    self._offset += len(data)
                    if record.payload and not isinstance(record.label, tuple) and math.isfinite(record.label):
                        self._classes = max(self._classes, int(record.label) + 1)
            except BaseException:
                self._discard()  # Half a record must never reach a finished set.
                raise

    def _finish(self) -> None:
        """Write the records that follow the images."""

    def close(self) -> None:
        """Complete the files, and put them in the place of an earlier set."""
        if self._closed:
            return
        try:
            self._finish()
            with local.writing(self.path):
                self._files[2].write(b"%d,%d,%d\n" % (self._classes, *self.image_size))
                for file in self._files:
                    file.flush()
                    os.fsync(file.fileno())
                # Records can be read without their offsets, but not with those of another set.
                _remove(os.path.join(self.path, name) for name in _NAMES[1:])
                for name in _NAMES:
                    os.replace(self._part(name), os.path.join(self.path, name))
                local.sync_folder(self.path)
        finally:
            self._discard()


def _remove(paths: Iterable[str]) -> None:
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)


def stored_label(label: Any) -> float | tuple[float, ...]:
    """A label as RecordIO holds it: one float32, or several."""
    try:
        given = np.asarray(label)
    except ValueError:
        given = np.asarray(None)
    if given.dtype.kind not in "iuf" or given.ndim > 1 or not given.size:
        raise UsageError(f"A label is a number or a flat list of numbers, and this is {label!r}.")
    with np.errstate(over="ignore"):
        kept = given.astype(np.float32)
    pairs = zip(given.ravel().tolist(), kept.ravel().tolist(), strict=True)
    if any(before != after and not math.isnan(before) for before, after in pairs):
        remedy = (
            "Cast it to float32 first" if given.dtype.kind == "f" else f"Number the classes up to {LARGEST_EXACT:,}"
        )
        raise UsageError(f"RecordIO keeps labels as float32, which would round {label!r}. {remedy}.")
    return tuple(kept.tolist()) if kept.ndim else float(kept)


def _identity(label: Any) -> float:
    value = stored_label(label)
    if isinstance(value, tuple) or not value.is_integer() or value < 0:
        raise UsageError(f"An identity's label is a whole number from 0, and this is {label!r}.")
    return value


def _payload(image: Any) -> bytes:
    if isinstance(image, (bytes, bytearray, memoryview)) and len(image):
        return bytes(image)
    shape = image.shape if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.size else ()
    if len(shape) < 2 or shape[2:] not in ((), (1,), (3,)):
        what = f"a {image.dtype} array of shape {image.shape}" if isinstance(image, np.ndarray) else repr(image)[:60]
        raise UsageError(f"An image is encoded bytes, or a uint8 array in BGR or grey, and this is {what}.")
    file = io.BytesIO()
    pixels = image[..., ::-1] if shape[2:] == (3,) else image.reshape(shape[:2])
    PIL.Image.fromarray(pixels).save(file, "JPEG", quality=JPEG_QUALITY)
    return file.getvalue()


class SeqRecBuilder(RecFiles):
    """Writes train.rec, train.idx and property into the folder `path`: one record an image, labels in any order.

    Args:
        path: The folder. An earlier set there stays whole until `close`.
        image_size: The height and width for the file `property`.

    Raises:
        ConflictError: Another builder is writing to the folder.
    """

    _count = 0

    def add(self, label: Any, img: Any, is_image: bool = True) -> None:
        """Add one record.

        Args:
            label: A whole number from 0, or a flat list of numbers.
            img: A BGR array, which is stored as JPEG, or encoded bytes.
            is_image: False insists that `img` is bytes.

        Raises:
            UsageError: float32 would round the label, or `img` is no image.
        """
        if not is_image and not isinstance(img, (bytes, bytearray, memoryview)):
            raise UsageError(f"With is_image=False, img must be encoded bytes, and this is a {type(img).__name__}.")
        value = stored_label(label)
        record = Record(value if isinstance(value, tuple) else _identity(label), self._count, 0, _payload(img))
        self.write([(self._count, record)])
        self._count += 1


class RecBuilder(RecFiles):
    """Writes train.rec, train.idx and property into the folder `path`, with the images grouped by identity.

    Args:
        path: The folder. An earlier set there stays whole until `close`.
        image_size: The height and width for the file `property`.

    Raises:
        ConflictError: Another builder is writing to the folder.
    """

    def __init__(self, path: PathLike, image_size: tuple[int, int] = (112, 112)) -> None:
        super().__init__(path, image_size)
        self._edges = [1]  # The first key of each identity, and then the next key.
        self._last = -1.0

    def add(self, label: int, imgs: Iterable[Any]) -> None:
        """Add all images of one identity.

        Args:
            label: A whole number above that of the identity before.
            imgs: BGR arrays, which are stored as JPEG, or encoded bytes.

        Raises:
            UsageError: The label does not rise, there are no images, or the layout has no room for them.
        """
        value, payloads, first = _identity(label), list(map(_payload, imgs)), self._edges[-1]
        if value <= self._last:
            raise UsageError(
                f"Labels must rise, and {label} follows {int(self._last)}. Add all of an identity at once."
            )
        if not payloads:
            raise UsageError(f"The identity {label} has no images.")
        if first + len(payloads) + len(self._edges) > LARGEST_EXACT:
            raise UsageError(
                f"The grouped layout would round keys above {LARGEST_EXACT:,}. Write the sequential layout."
            )
        self.write((key, Record(value, key, 0, payload)) for key, payload in enumerate(payloads, first))
        self._edges.append(first + len(payloads))
        self._last = value

    def _finish(self) -> None:
        edges, first = self._edges, self._edges[-1]
        for number in range(len(edges) - 1):
            self.write([(first + number, Record((edges[number], edges[number + 1]), first + number, 0, b""))])
        self.write([(0, Record((first, first + len(edges) - 1), 0, 1, b""))])
