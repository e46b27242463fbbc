"""From a renderer's values to the bytes of a file, for each codec. What would read back changed is refused."""

import io
import json
import tempfile
from collections.abc import Mapping
from typing import Any

import numpy as np
import PIL.Image

from ..errors import warn
from . import images, npy, npz

JPEG_QUALITY = 95
_OPTIONS: dict[str, dict[str, Any]] = {"JPEG": {"quality": JPEG_QUALITY}, "WEBP": {"lossless": True, "exact": True}}


def described(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"a {value.dtype} array of shape {value.shape}"
    return f"an image of mode {value.mode}" if isinstance(value, PIL.Image.Image) else f"this {type(value).__name__}"


def to_image(value: Any, kind: str) -> bytes:
    remedy = "Convert it yourself, or store it as npy"
    pixels = np.asarray(value) if isinstance(value, PIL.Image.Image) else _array(value)
    if pixels.ndim not in (2, 3) or (pixels.dtype.kind == "f" and kind != "TIFF"):
        raise ValueError(f"{kind} has no such pixels. {remedy}")
    if getattr(value, "n_frames", 1) > 1:
        raise ValueError("it has several frames. Pass its path or its bytes")
    file = io.BytesIO()
    try:
        image = value if isinstance(value, PIL.Image.Image) else PIL.Image.fromarray(pixels)
        # Pillow would clip these to 16 bits.
        if image.mode == "I" and kind != "TIFF":
            raise TypeError
        image.save(file, kind, **_OPTIONS.get(kind, {}))
    except (TypeError, OSError):
        raise ValueError(f"{kind} has no such pixels. {remedy}") from None
    back = images.decode(file.getvalue())
    if (back.dtype, back.shape) != (pixels.dtype, pixels.shape) or (
        kind != "JPEG" and not np.array_equal(back, pixels, equal_nan=True)
    ):
        raise ValueError(f"it would read back changed, as {described(back)}. {remedy}")
    if kind == "JPEG":
        warn(f"JPEG is lossy: images are stored at quality {JPEG_QUALITY}. Name the files .png to keep every pixel.")
    return file.getvalue()


def to_exr(value: Any) -> bytes:
    exr, pixels = images.openexr(), np.ascontiguousarray(_array(value))
    channel = {(): "Z", (3,): "RGB", (4,): "RGBA"}.get(pixels.shape[2:])
    if pixels.ndim < 2 or channel is None or pixels.dtype not in (np.float16, np.float32, np.uint32):
        raise ValueError("EXR takes float16, float32 or uint32, with 1, 3 or 4 channels. Store it as npy")
    with tempfile.NamedTemporaryFile(suffix=".exr") as file:
        exr.File({"compression": exr.ZIP_COMPRESSION, "type": exr.scanlineimage}, {channel: pixels}).write(file.name)
        return file.read()


def _array(value: Any) -> np.ndarray:
    if isinstance(value, np.ma.MaskedArray):
        raise ValueError("its mask would be lost. Store the mask as an array of its own")
    if isinstance(value, (str, bytes, Mapping)) or value is None:
        return npy.as_array(dict(value) if isinstance(value, Mapping) else value)
    array = np.asarray(value)
    if isinstance(value, (list, tuple)) and array.dtype.kind != "O":
        pairs = zip(np.array(value, object).ravel().tolist(), array.ravel().tolist(), strict=True)
        if any(given != kept and given == given for given, kept in pairs):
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
    if isinstance(value, dict) and not all(isinstance(key, str) for key in value):
        raise ValueError("JSON would turn its keys into text")
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ():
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
