"""Cropping pictures of any dtype and number of channels. What is outside the source is 0."""

import math
import threading
from collections.abc import Callable
from contextvars import ContextVar

import numpy as np

from ..keys import Key
from ..opencv import opencv
from .regions import Footprint, Region, halved_length
from .warps import Warp

Canvas = Callable[..., np.ndarray | None]  # From a key, a shape and a dtype to the array that a crop should fill.
# A loader sets this, so that pictures are warped straight into its batch.
CANVAS: ContextVar[Canvas | None] = ContextVar("canvas", default=None)

_OPENCV_DTYPES = frozenset(map(np.dtype, ("u1", "u2", "i2", "f4", "f8")))


_per_thread = threading.local()


class LazyPicture:
    """A picture whose pixels are read only once the crop is known. It is no `ABC`, whose `isinstance` is slow."""

    shape: tuple[int, ...]
    dtype: np.dtype

    def whole(self) -> np.ndarray:
        raise NotImplementedError


class TiledPicture(LazyPicture):
    """One of which a part costs less than the whole."""

    def part(self, footprint: Footprint) -> np.ndarray:
        """The picture, halved so often, in which only the footprint is sure to be right. It may be `scratch`."""
        raise NotImplementedError


Picture = np.ndarray | LazyPicture


def scratch(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An uninitialised array that lasts until this thread asks for the next.

    A crop is always sampled from an array of the picture's full size, whatever part of it is filled in. OpenCV then
    gets the same matrix and rounds in the same way, so the crop has the same bits with and without a cache.
    """
    size = math.prod(shape) * dtype.itemsize
    if len(getattr(_per_thread, "memory", ())) < size:
        _per_thread.memory = np.empty(size, np.uint8)
    return np.ndarray(shape, dtype, _per_thread.memory)


def _suits_opencv(picture: Picture) -> bool:
    return picture.dtype in _OPENCV_DTYPES and picture.shape[2:] in ((), (3,), (4,))


def _sampled_part(warp: Warp, picture: Picture, halvings: int) -> np.ndarray:
    """The picture, halved so often, in which at least what the warp samples is right."""
    if not _suits_opencv(picture):
        # All its values will be converted, so none may be uninitialised.
        return halved(_whole(picture), halvings)
    if not halvings and not isinstance(picture, TiledPicture):
        return _whole(picture)
    height, width = halved_length(picture.shape[0], halvings), halved_length(picture.shape[1], halvings)
    footprint = warp.footprint(halvings, height, width)
    if not footprint.region.area:
        return scratch((height, width, *picture.shape[2:]), picture.dtype)
    if isinstance(picture, TiledPicture):
        return picture.part(footprint)
    return halved_part(_whole(picture), halvings, footprint.region)


def _whole(picture: Picture) -> np.ndarray:
    return picture.whole() if isinstance(picture, LazyPicture) else picture


def halved_part(picture: np.ndarray, halvings: int, region: Region) -> np.ndarray:
    """Like `halved`, but only a region of the result is sure to be right. It may be `scratch`."""
    if not halvings:
        return picture
    left, top, right, bottom = region
    height, width = halved_length(picture.shape[0], halvings), halved_length(picture.shape[1], halvings)
    result = scratch((height, width, *picture.shape[2:]), picture.dtype)
    source = picture[top << halvings : bottom << halvings, left << halvings : right << halvings]
    result[top:bottom, left:right] = halved(source, halvings)
    return result


def _sample(warp: Warp, picture: np.ndarray, halvings: int, smooth: bool, key: Key) -> np.ndarray:
    canvas, out = CANVAS.get(), None
    if canvas:
        out = canvas(key, (warp.framing.height, warp.framing.width, *picture.shape[2:]), picture.dtype)
    return warp.sample(picture, halvings, smooth, out)


def nearest(warp: Warp, source: Picture, key: Key) -> np.ndarray:
    """Each pixel of the crop has the value of one pixel of the source."""
    picture = _sampled_part(warp, source, 0)
    if _suits_opencv(picture):
        return _sample(warp, picture, 0, False, key)
    # OpenCV lacks this dtype or this number of channels, so it warps the numbers of the pixels.
    height, width = picture.shape[:2]
    numbered = np.arange(1, height * width + 1, dtype=np.uint32).view(np.uint8).reshape(height, width, 4)
    numbers = warp.sample(numbered, 0, False).view(np.uint32)[..., 0]
    crop: np.ndarray = picture.reshape(height * width, *picture.shape[2:])[numbers.astype(np.intp) - 1]
    crop[numbers == 0] = 0
    return crop


def interpolated(warp: Warp, source: Picture, key: Key) -> np.ndarray:
    """Bilinear, from the picture after it has been halved as often as the warp asks."""
    if source.dtype.kind == "b":
        return nearest(warp, source, key)
    halvings = warp.framing.halvings
    picture = _sampled_part(warp, source, halvings)
    if _suits_opencv(picture):
        crop = _sample(warp, picture, halvings, True, key)
    else:
        channels = np.moveaxis(np.atleast_3d(picture), 2, 0)
        crop = np.stack([warp.sample(channel.astype(float), halvings, True) for channel in channels], 2)
        crop = _as_dtype(crop, picture.dtype).reshape(crop.shape[:2] + picture.shape[2:])
    if _has_alpha(picture):
        _remove_fringe(warp, picture, crop)
    return crop


def halved(picture: np.ndarray, times: int) -> np.ndarray:
    """Each step takes the means of blocks of 2 x 2 pixels. An odd last row or column is repeated."""
    for _ in range(times):
        height, width = picture.shape[:2]
        if height % 2 or width % 2:
            picture = np.pad(picture, [(0, height % 2), (0, width % 2), (0, 0)][: picture.ndim], "edge")
        picture = _halved_once(picture)
    return picture


def _halved_once(picture: np.ndarray) -> np.ndarray:
    height, width = picture.shape[:2]
    if _suits_opencv(picture) and picture.dtype.kind == "u":
        cv2 = opencv()
        half: np.ndarray = cv2.resize(picture, (width // 2, height // 2), interpolation=cv2.INTER_AREA)
    else:
        # OpenCV adds floats in an order that depends on the column, so a part would not equal the whole.
        total = picture[::2, ::2].astype(float) + picture[::2, 1::2] + picture[1::2, ::2] + picture[1::2, 1::2]
        half = _as_dtype(total / 4, picture.dtype)
    if _has_alpha(picture):
        y, x = _partly_transparent(half)
        blocks = picture[2 * y[:, None] + (0, 0, 1, 1), 2 * x[:, None] + (0, 1, 0, 1)]
        _mix_by_alpha(half, y, x, blocks, np.ones(4))
    return half


def _has_alpha(picture: np.ndarray) -> bool:
    return picture.shape[2:] == (4,)


def _partly_transparent(picture: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    alpha = np.ascontiguousarray(picture[..., 3])
    opaque = 1 if picture.dtype.kind == "f" else np.iinfo(picture.dtype).max
    y, x = np.divmod(np.flatnonzero((alpha > 0) & (alpha < opaque)), alpha.shape[1])
    return y, x


def _mix_by_alpha(out: np.ndarray, y: np.ndarray, x: np.ndarray, neighbours: np.ndarray, weights: np.ndarray) -> None:
    """Give these pixels the colour of their four neighbours, each weighted by its alpha too."""
    weights = weights * neighbours[..., 3]
    totals = weights.sum(1, keepdims=True)
    mixed = totals[:, 0] > 0
    colours = (neighbours[..., :3] * weights[..., None]).sum(1)[mixed] / totals[mixed]
    out[y[mixed], x[mixed], :3] = _as_dtype(colours, out.dtype)


def _remove_fringe(warp: Warp, picture: np.ndarray, crop: np.ndarray) -> None:
    """Interpolate the edge again with premultiplied alpha, or the colour under transparent pixels bleeds into it."""
    y, x = _partly_transparent(crop)
    if not len(y):
        return
    center, step = warp.framing.pixel_center, 1 << warp.framing.halvings
    places = (warp.source_pixels(np.stack([x, y], -1) + center) - center - (step - 1) / 2) / step
    (left, top), (right, down) = np.divmod(np.nan_to_num(places.T, nan=-2), 1)
    rows, columns = top.astype(int)[:, None] + (0, 0, 1, 1), left.astype(int)[:, None] + (0, 1, 0, 1)
    weights = np.stack([(1 - right) * (1 - down), right * (1 - down), (1 - right) * down, right * down], 1)
    height, width = picture.shape[:2]
    weights[(rows < 0) | (rows >= height) | (columns < 0) | (columns >= width)] = 0
    _mix_by_alpha(crop, y, x, picture[rows.clip(0, height - 1), columns.clip(0, width - 1)], weights)


def _as_dtype(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return (values if dtype.kind == "f" else values.round()).astype(dtype)
