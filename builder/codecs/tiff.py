"""TIFF files through tifffile: every page and every sample type, with the channels last."""

import contextlib
import io
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
import PIL.Image

from .. import limits
from ..errors import DecodeError, MissingError, ShardError, raise_if_about_setup
from . import pillow
from .pillow import ORIENTATION, Description

STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_WHITE_IS_ZERO, _PALETTE = 0, 3  # Photometric interpretations.
_STRAIGHT_ALPHA = 2


@contextlib.contextmanager
def _stacks(data: bytes) -> Iterator[list[Any]]:
    """The file's series of like pages, without thumbnails."""
    import tifffile

    try:
        # These kinds of metadata name other files, whose pages tifffile would fill with zeros.
        with tifffile.TiffFile(io.BytesIO(data), is_ome=False, is_mmstack=False, is_ndtiff=False) as file:
            _check_whole(file, data)
            stacks = [stack for stack in file.series if not stack.keyframe.is_reduced] or file.series
            limits.check_inflated(sum(stack.size * stack.dtype.itemsize for stack in stacks) - len(data))
            yield stacks
    except ShardError:
        raise
    except Exception as error:  # tifffile and its codecs raise many kinds.
        raise_if_about_setup(error)
        raise DecodeError(f"it is not a whole image ({str(error)[:200]})") from None


def _check_whole(file: Any, data: bytes) -> None:
    """tifffile only logs that a file is cut, and gives the pages before the cut."""
    pages = list(file.pages)
    if not pages or struct.unpack_from(file.tiff.offsetformat, data, file.pages.next_page_offset)[0]:
        raise ValueError("its list of pages is cut")
    for page in pages:
        if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))) > len(data):
            raise ValueError("its pixels are cut")


def _is_planar(stack: Any) -> bool:
    page = stack.keyframe
    return bool(page.axes == "SYX" and stack.shape[-3:] == page.shape)


def decode(data: bytes) -> np.ndarray | list[np.ndarray]:
    """One array, with the pages first if there are several. Pages that differ in size or dtype give a list."""
    with _stacks(data) as stacks:
        arrays = [_pixels(stack, data) for stack in stacks]
    if len(arrays) == 1:
        return arrays[0]
    return np.stack(arrays) if len(set(map(pillow.description_of, arrays))) == 1 else arrays


def _pixels(stack: Any, data: bytes) -> np.ndarray:
    try:
        pixels = stack.asarray(maxworkers=1)
    except (ValueError, NotImplementedError) as error:
        if "imagecodecs" not in str(error):
            raise
        return _with_pillow(stack, data)
    if _is_planar(stack):
        pixels = np.moveaxis(pixels, -3, -1)
    return np.asarray(pixels, pixels.dtype.newbyteorder("="), order="C")


def _with_pillow(stack: Any, data: bytes) -> np.ndarray:
    """Without imagecodecs, tifffile lacks LZW and JPEG. Pillow has them, for the pages that it does not convert."""
    page = stack.keyframe
    dtype, shape = _description(stack)
    if _pillow_keeps_values(page, dtype, is_little_endian=data[:2] == b"II"):
        with contextlib.suppress(DecodeError), pillow.opened(data) as image:
            pixels = np.stack([_frame(image, frame.index) for frame in stack.pages]).astype(dtype).reshape(shape)
            is_inverted = page.photometric == _WHITE_IS_ZERO and page.bitspersample <= 8
            return ~pixels if is_inverted else pixels
    raise MissingError("its compression needs imagecodecs: install pose-shards with the extra `tiff`")


def _pillow_keeps_values(page: Any, dtype: str, is_little_endian: bool) -> bool:
    if not set(page.extrasamples) <= {_STRAIGHT_ALPHA} or page.tags.valueof(ORIENTATION, 1) != 1:
        return False
    if page.photometric == _PALETTE:
        return True
    if page.bitspersample in (1, 8):
        return dtype != "int8"
    return page.bitspersample in (16, 32) and page.samplesperpixel == 1 and (is_little_endian or dtype == "uint16")


def _frame(image: PIL.Image.Image, number: int) -> np.ndarray:
    image.seek(number)
    return np.array(image)


def _description(stack: Any) -> Description:
    shape = tuple(map(int, stack.shape))
    if _is_planar(stack):
        shape = (*shape[:-3], *shape[-2:], shape[-3])
    return str(stack.dtype.newbyteorder("=")), shape


def describe(data: bytes) -> list[Description]:
    """One description for an array, and several for a list."""
    with _stacks(data) as stacks:
        descriptions = list(map(_description, stacks))
    if len(descriptions) > 1 and len(set(descriptions)) == 1:
        dtype, shape = descriptions[0]
        return [(dtype, (len(descriptions), *shape))]
    return descriptions


def encode(pixels: np.ndarray) -> bytes:
    import tifffile

    has_channels = pixels.ndim > 2 and 1 < pixels.shape[-1] <= 4
    file = io.BytesIO()
    tifffile.imwrite(
        file,
        pixels,
        photometric="rgb" if has_channels and pixels.shape[-1] > 2 else "minisblack",
        planarconfig="contig" if has_channels else None,
    )
    return file.getvalue()
