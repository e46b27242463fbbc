"""EXR files through OpenEXR, which is an extra."""

import io
from typing import Any

import numpy as np

from .. import limits
from ..errors import DecodeError, MissingError


def _openexr() -> Any:
    try:
        import OpenEXR
    except ImportError:
        raise MissingError("it needs OpenEXR: install pose-shards with the extra `exr`") from None
    return OpenEXR


def decode(data: bytes) -> Any:
    """One channel, or R, G and B together, give an array. Several layers give a dict of arrays."""
    exr = _openexr()
    try:
        headers = [part.header for part in exr.File(io.BytesIO(data), header_only=True).parts]
        limits.check_inflated(sum(map(_size, headers)))
        try:
            parts = exr.File(io.BytesIO(data)).parts
        except ValueError:  # R, G, B and A differ in dtype, so they make no one array.
            parts = exr.File(io.BytesIO(data), separate_channels=True).parts
        layers = {}
        for part in parts:
            prefix = f"{part.name()}." if len(parts) > 1 else ""
            for name, channel in part.channels.items():
                layers[prefix + name] = np.array(channel.pixels)
    except (RuntimeError, ValueError, KeyError) as error:
        raise DecodeError(f"it is not a whole EXR image ({error})") from None
    # OpenEXR leaves out a part that it cannot read.
    if not layers or len(parts) < len(headers):
        raise DecodeError("it is not a whole EXR image")
    return next(iter(layers.values())) if len(layers) == 1 else layers


def _size(header: dict[str, Any]) -> int:
    low, high = header["dataWindow"]
    return 4 * len(header["channels"]) * (int(high[0]) - int(low[0]) + 1) * (int(high[1]) - int(low[1]) + 1)


def encode(pixels: np.ndarray) -> bytes:
    exr = _openexr()
    channel = {(): "Z", (3,): "RGB", (4,): "RGBA"}.get(pixels.shape[2:])
    if pixels.ndim < 2 or channel is None or pixels.dtype not in (np.float16, np.float32, np.uint32):
        raise ValueError("EXR takes float16, float32 or uint32, with 1, 3 or 4 channels. Store it as npy")
    header = {"compression": exr.ZIP_COMPRESSION, "type": exr.scanlineimage}
    file = io.BytesIO()
    exr.File(header, {channel: np.ascontiguousarray(pixels)}).write(file)
    return file.getvalue()
