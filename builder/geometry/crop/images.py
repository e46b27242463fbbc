"""Cropping images of any dtype and number of channels. What is outside the source is 0."""

import math
import threading

import numpy as np

from ..arguments import Key
from .regions import Footprint, Region, opencv, shape_at_level
from .warps import Warp

_OPENCV_DTYPES = frozenset(map(np.dtype, ("u1", "u2", "i2", "f4", "f8")))


_per_thread = threading.local()


class LazyImage:
    """An image whose pixels are read only once the crop is known. It is no `ABC`, whose `isinstance` is slow."""

    shape: tuple[int, ...]
    dtype: np.dtype

    def whole(self) -> np.ndarray:
        raise NotImplementedError


class TiledImage(LazyImage):
    """One of which a part costs less than the whole."""

    is_on_disk = False  # Reading it would wait for the disk.

    def prefetch(self, footprint: Footprint) -> None:
        """Ask the disk for this part, and return at once."""
        raise NotImplementedError

    def part(self, footprint: Footprint) -> np.ndarray:
        """Return the image at this pyramid level, perhaps in `scratch`. Pixels outside the footprint are undefined."""
        raise NotImplementedError


SourceImage = np.ndarray | LazyImage


def scratch(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An uninitialised array that lasts until this thread asks for the next.

    A crop is always sampled from an array of the image's full size, whatever part of it is filled in. OpenCV then
    gets the same matrix and rounds in the same way, so the crop has the same bits with and without a cache.
    """
    size = math.prod(shape) * dtype.itemsize
    if len(getattr(_per_thread, "memory", ())) < size:
        _per_thread.memory = np.empty(size, np.uint8)
    return np.ndarray(shape, dtype, _per_thread.memory)


def _suits_opencv(image: SourceImage) -> bool:
    return image.dtype in _OPENCV_DTYPES and image.shape[2:] in ((), (3,), (4,))


def _sampled_part(warp: Warp, image: SourceImage, level: int) -> np.ndarray:
    """Return the image at this pyramid level. Pixels that the warp does not sample may be undefined."""
    if not _suits_opencv(image):
        # All its values will be converted, so none may be uninitialised.
        return at_level(_whole(image), level)
    if not level and not isinstance(image, TiledImage):
        return _whole(image)
    shape = shape_at_level(image.shape, level)
    footprint = warp.footprint(level, *shape[:2])
    if not footprint.region.area:
        return scratch(shape, image.dtype)
    if isinstance(image, TiledImage):
        return image.part(footprint)
    return part_at_level(_whole(image), level, footprint.region)


def prefetch(warp: Warp, image: SourceImage, smooth: bool) -> None:
    """Start reading what a crop will sample, so that the disk serves a whole batch at once."""
    if isinstance(image, TiledImage) and image.is_on_disk:
        level = warp.framing.level if smooth else 0
        image.prefetch(warp.footprint(level, *shape_at_level(image.shape, level)[:2]))


def _whole(image: SourceImage) -> np.ndarray:
    return image.whole() if isinstance(image, LazyImage) else image


def part_at_level(image: np.ndarray, level: int, region: Region) -> np.ndarray:
    """Like `at_level`, but only a region of the result is sure to be right. It may be `scratch`."""
    if not level:
        return image
    left, top, right, bottom = region
    result = scratch(shape_at_level(image.shape, level), image.dtype)
    source = image[top << level : bottom << level, left << level : right << level]
    result[top:bottom, left:right] = at_level(source, level)
    return result


def _sample(warp: Warp, image: np.ndarray, level: int, smooth: bool, key: Key) -> np.ndarray:
    out = None
    if warp.canvas:
        out = warp.canvas(key, (warp.framing.height, warp.framing.width, *image.shape[2:]), image.dtype)
    return warp.sample(image, level, smooth, out)


def nearest(warp: Warp, source: SourceImage, key: Key) -> np.ndarray:
    """Each pixel of the crop has the value of one pixel of the source."""
    image = _sampled_part(warp, source, 0)
    if _suits_opencv(image):
        return _sample(warp, image, 0, False, key)
    # OpenCV lacks this dtype or this number of channels, so it warps the numbers of the pixels.
    height, width = image.shape[:2]
    numbered = np.arange(1, height * width + 1, dtype=np.uint32).view(np.uint8).reshape(height, width, 4)
    numbers = warp.sample(numbered, 0, False).view(np.uint32)[..., 0]
    crop: np.ndarray = image.reshape(height * width, *image.shape[2:])[numbers.astype(np.intp) - 1]
    crop[numbers == 0] = 0
    return crop


def interpolated(warp: Warp, source: SourceImage, key: Key) -> np.ndarray:
    """Interpolate linearly, from the pyramid level that the warp asks for."""
    if source.dtype.kind == "b":
        return nearest(warp, source, key)
    level = warp.framing.level
    image = _sampled_part(warp, source, level)
    if _suits_opencv(image):
        crop = _sample(warp, image, level, True, key)
    else:
        channels = np.moveaxis(np.atleast_3d(image), 2, 0)
        crop = np.stack([warp.sample(channel.astype(float), level, True) for channel in channels], 2)
        crop = _as_dtype(crop, image.dtype).reshape(crop.shape[:2] + image.shape[2:])
    if _has_alpha(image):
        _remove_fringe(warp, image, crop)
    return crop


def at_level(image: np.ndarray, times: int) -> np.ndarray:
    """Each step takes the means of blocks of 2 x 2 pixels. An odd last row or column is repeated."""
    for _ in range(times):
        height, width = image.shape[:2]
        if height % 2 or width % 2:
            image = np.pad(image, [(0, height % 2), (0, width % 2), (0, 0)][: image.ndim], "edge")
        image = _next_level(image)
    return image


def _next_level(image: np.ndarray) -> np.ndarray:
    height, width = image.shape[:2]
    if _suits_opencv(image) and image.dtype.kind == "u":
        cv2 = opencv()
        half: np.ndarray = cv2.resize(image, (width // 2, height // 2), interpolation=cv2.INTER_AREA)
    else:
        # OpenCV adds floats in an order that depends on the column, so a part would not equal the whole.
        total = image[::2, ::2].astype(float) + image[::2, 1::2] + image[1::2, ::2] + image[1::2, 1::2]
        half = _as_dtype(total / 4, image.dtype)
    if _has_alpha(image):
        y, x = _partly_transparent(half)
        blocks = image[2 * y[:, None] + (0, 0, 1, 1), 2 * x[:, None] + (0, 1, 0, 1)]
        _mix_by_alpha(half, y, x, blocks, np.ones(4))
    return half


def _has_alpha(image: np.ndarray) -> bool:
    return image.shape[2:] == (4,)


def _partly_transparent(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    alpha = np.ascontiguousarray(image[..., 3])
    opaque = 1 if image.dtype.kind == "f" else np.iinfo(image.dtype).max
    y, x = np.divmod(np.flatnonzero((alpha > 0) & (alpha < opaque)), alpha.shape[1])
    return y, x


def _mix_by_alpha(out: np.ndarray, y: np.ndarray, x: np.ndarray, neighbours: np.ndarray, weights: np.ndarray) -> None:
    """Give these pixels the colour of their four neighbours, each weighted by its alpha too."""
    weights = weights * neighbours[..., 3]
    totals = weights.sum(1, keepdims=True)
    mixed = totals[:, 0] > 0
    colours = (neighbours[..., :3] * weights[..., None]).sum(1)[mixed] / totals[mixed]
    out[y[mixed], x[mixed], :3] = _as_dtype(colours, out.dtype)


def _remove_fringe(warp: Warp, image: np.ndarray, crop: np.ndarray) -> None:
    """Interpolate the edge again with premultiplied alpha, or the colour under transparent pixels bleeds into it."""
    y, x = _partly_transparent(crop)
    if not len(y):
        return
    center, step = warp.framing.pixel_center, 1 << warp.framing.level
    places = (warp.source_pixels(np.stack([x, y], -1) + center) - center - (step - 1) / 2) / step
    (left, top), (right, down) = np.divmod(np.nan_to_num(places.T, nan=-2), 1)
    rows, columns = top.astype(int)[:, None] + (0, 0, 1, 1), left.astype(int)[:, None] + (0, 1, 0, 1)
    weights = np.stack([(1 - right) * (1 - down), right * (1 - down), (1 - right) * down, right * down], 1)
    height, width = image.shape[:2]
    weights[(rows < 0) | (rows >= height) | (columns < 0) | (columns >= width)] = 0
    _mix_by_alpha(crop, y, x, image[rows.clip(0, height - 1), columns.clip(0, width - 1)], weights)


def _as_dtype(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return (values if dtype.kind == "f" else values.round()).astype(dtype)
