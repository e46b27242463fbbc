"""From a renderer's values to the bytes of a file, for each codec. What would read back changed is refused."""

import contextlib
import io
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import PIL.Image

from ..errors import warn
from . import exr, images, netpbm, npy, npz, png, tiff

JPEG_QUALITY = 95
_OPTIONS: dict[str, dict[str, Any]] = {"JPEG": {"quality": JPEG_QUALITY}, "WEBP": {"lossless": True, "exact": True}}


def described(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"a {value.dtype} array of shape {value.shape}"
    return f"an image of mode {value.mode}" if isinstance(value, PIL.Image.Image) else f"this {type(value).__name__}"


def to_image(value: Any, kind: str) -> bytes:
    if getattr(value, "n_frames", 1) > 1:
        raise ValueError("it has several frames. Pass its path or its bytes")
    pixels = np.asarray(value) if isinstance(value, PIL.Image.Image) else _array(value)
    pixels = pixels.astype(pixels.dtype.newbyteorder("="), copy=False)
    problem = f"{kind} has no such pixels"
    is_image = pixels.ndim > 1 and pixels.size > 0
    for data in _encodings(value, pixels, kind) if is_image else ():
        back = images.decode(data)
        has_same_form = (back.dtype, back.shape) == (pixels.dtype, pixels.shape)
        if has_same_form and kind == "JPEG":
            warn(
                f"JPEG is lossy: images are stored at quality {JPEG_QUALITY}. Name the files .png to keep every pixel."
            )
            return data
        if has_same_form and np.array_equal(back, pixels, equal_nan=True):
            return data
        problem = f"it would read back changed, as {described(back)}"
    raise ValueError(f"{problem}. Convert it yourself, or store it as npy")


def _encodings(value: Any, pixels: np.ndarray, kind: str) -> Iterator[bytes]:
    """Files that may hold these pixels. Pillow's comes first, so that a pose that is added again has the same bytes."""
    file = io.BytesIO()
    with contextlib.suppress(TypeError, OSError, ValueError):
        image = value if isinstance(value, PIL.Image.Image) else PIL.Image.fromarray(_array(value))
        if kind == "TIFF" or image.mode not in ("I", "F"):
            image.save(file, kind, **_OPTIONS.get(kind, {}))
            yield file.getvalue()
    if kind == "TIFF" and pixels.dtype.kind in "biufc":
        yield tiff.encode(pixels)
    elif pixels.dtype == np.uint16 and kind == "PNG" and pixels.shape[2:] in ((2,), (3,), (4,)):
        yield png.encode_16_bits(pixels)
    elif pixels.dtype == np.uint16 and kind == "PPM" and pixels.shape[2:] in ((), (3,)):
        yield netpbm.encode_16_bits(pixels)


def to_exr(value: Any) -> bytes:
    return exr.encode(_array(value))


def _array(value: Any) -> np.ndarray:
    if isinstance(value, np.ma.MaskedArray):
        raise ValueError("its mask would be lost. Store the mask as an array of its own")
    if isinstance(value, Mapping):
        return npy.as_array(dict(value))
    if isinstance(value, (str, bytes)) or value is None:
        return npy.as_array(value)
    array = np.asarray(value)
    if isinstance(value, (list, tuple)) and array.dtype.kind != "O":
        pairs = zip(np.array(value, object).ravel().tolist(), array.ravel().tolist(), strict=True)
        if any(given != kept and given == given for given, kept in pairs):  # NaN is unequal to itself.
            raise ValueError(f"as one {array.dtype} array, some of its items would change")
    return array


def to_npy(value: Any) -> bytes:
    return npy.dumps(_readable(_array(value)))


def _readable(array: np.ndarray) -> np.ndarray:
    if array.dtype.hasobject:
        try:
            npy.loads(npy.dumps(array))
        except Exception as error:  # Pickling runs the object's own code.
            raise ValueError(f"it could not be read back ({error})") from None
    return array


def to_npz(value: Any) -> bytes:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) and "\0" not in key for key in value):
        raise ValueError("an npz takes a dict whose keys are text")
    return npz.dumps({key: _readable(_array(item)) for key, item in value.items()})


def to_json(value: Any) -> bytes:
    text = json.dumps(value)
    _check_keys(value)
    return text.encode()


def _check_keys(value: Any) -> None:
    if isinstance(value, dict):
        if not all(isinstance(key, str) for key in value):
            raise ValueError("JSON would turn its keys into text")
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        for item in value:
            _check_keys(item)


def to_txt(value: Any) -> bytes:
    if not isinstance(value, str):
        raise ValueError("it is no str")
    return value.encode()


def to_cls(value: Any) -> bytes:
    if not is_whole(value) or not -(1 << 63) <= value < 1 << 63:
        raise ValueError("it is no whole number of 64 bits")
    return b"%d" % value


def is_whole(value: Any) -> bool:
    return isinstance(value, (int, np.integer)) and not isinstance(value, bool)
