"""Which arrays of a view are images, and the colours in which sheets and the viewer show them."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from PIL import Image, ImageColor

from ...format import matching
from ...geometry import roles
from ..views import View

Span = tuple[float, float]  # The lowest and the highest value that a colour scale covers.

_RAMP = np.array([(255, 236, 130), (245, 140, 60), (190, 55, 115), (90, 40, 140), (25, 30, 90)])  # From near to far.
_MASKS = re.compile(r"seg|mask|label|class|instance|part", re.IGNORECASE)
_MOST_CLASSES = 32
_BACKDROP = 0.85  # The grey behind transparent pixels.


def images_of(view: View, columns: Iterable[str]) -> dict[str, np.ndarray]:
    """With the photograph first. Arrays with another role, such as the keypoints of ten people, are no images."""
    role_of = {path.dotted: role for role, paths in view.roles.field_paths.items() for path in paths}
    arrays = dict(_image_arrays({column: view.row[column] for column in columns}))
    names = [name for name in arrays if roles.of(role_of.get(name, "image")).is_image]

    def rank(name: str) -> tuple[bool, bool, bool, str]:
        is_coloured = arrays[name].ndim > 2 and arrays[name].dtype == np.uint8
        return role_of.get(name) != "image", matching.rank(name)[0], not is_coloured, name

    return {name: arrays[name] for name in sorted(names, key=rank)}


def _image_arrays(value: Any, name: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """The arrays of a row that can be seen. Inside an npz, small arrays are cameras and keypoints, not images."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _image_arrays(item, f"{name}.{key}" if name else str(key))
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.size:
        array = value[..., 0] if value.ndim > 2 and value.shape[-1] == 1 else value
        has_channels = array.ndim in (3, 4) and array.shape[-1] <= 4
        sides = array.shape[-3:-1] if has_channels else array.shape[-2:]
        shortest_side = 1 if array.dtype.kind in "bu" and "." not in name else 8
        if (has_channels or array.ndim in (2, 3)) and min(sides) >= shortest_side:
            yield name, array


def is_clip(array: np.ndarray) -> bool:
    """Whether an image's first axis counts frames."""
    return array.ndim == 4 or (array.ndim == 3 and array.shape[-1] > 4)


def distinct(value: int) -> tuple[int, ...]:
    """The colour of an id. Steps of the golden angle keep neighbouring values far apart in hue."""
    if not value:
        return 0, 0, 0
    return ImageColor.getrgb(f"hsv({value * 137.508 % 360:.1f},{85 - value % 3 * 20}%,100%)")


def _has_value(array: np.ndarray) -> np.ndarray:
    """Renderers mark "nothing here" with 0, infinity, or a huge number."""
    huge = 65504 if array.itemsize == 2 else 1e9
    return np.isfinite(array) & (array != 0) & (array.astype(np.float64) < huge)


def span_of(arrays: Iterable[np.ndarray]) -> Span:
    """One scale for all views of a modality, so that equal colours mean equal depths."""
    values = [array[_has_value(array)] for array in arrays]
    values = [of_array for of_array in values if of_array.size]
    if not values:
        return 0, 1
    return min(float(of_array.min()) for of_array in values), max(float(of_array.max()) for of_array in values)


def colours(name: str, array: np.ndarray, span: Span | None = None) -> np.ndarray:
    """An image as 8-bit RGB: a photograph as it is, a mask in distinct colours, and anything else on a ramp."""
    if array.dtype == np.uint8 and array.shape[2:] == (3,):
        return array
    low, high = span or span_of([array])
    if array.ndim == 3:
        return _of_channels(array, (0, 255) if array.dtype == np.uint8 else (min(low, 0), max(high, 1)))
    if array.dtype.kind != "f" and "depth" not in name.lower():
        ids, id_of_pixel = np.unique(array, return_inverse=True)
        if _MASKS.search(name) or (len(ids) <= _MOST_CLASSES and array.dtype.itemsize == 1):
            palette = np.array([distinct(int(value)) for value in ids], np.uint8)
            return palette[id_of_pixel.reshape(array.shape)]
        if array.dtype == np.uint8:
            return array[..., None].repeat(3, -1)
    has_value = _has_value(array)
    fractions = (np.where(has_value, array, low).astype(np.float64) - low) / ((high - low) or 1)
    stops = np.linspace(0, 1, len(_RAMP))
    ramp = np.stack([np.interp(fractions, stops, band) for band in _RAMP.T], -1)
    return np.where(has_value[..., None], ramp, 0).astype(np.uint8)


def _of_channels(array: np.ndarray, span: Span) -> np.ndarray:
    low, high = span
    values = np.clip((np.nan_to_num(array.astype(np.float64)) - low) / (high - low), 0, 1)
    colour = values[..., :3] if array.shape[-1] > 2 else values[..., :1].repeat(3, -1)
    alpha = values[..., -1:] if array.shape[-1] in (2, 4) else 1
    return (255 * (colour * alpha + _BACKDROP * (1 - alpha))).round().astype(np.uint8)


def resized(name: str, array: np.ndarray, scale: float, span: Span | None = None) -> Image.Image:
    """Only a photograph that shrinks is smoothed, so ids and single pixels stay what they are."""
    size = max(1, round(array.shape[1] * scale)), max(1, round(array.shape[0] * scale))
    resampling = Image.Resampling.BOX if array.ndim == 3 and scale < 1 else Image.Resampling.NEAREST
    return Image.fromarray(colours(name, array, span)).resize(size, resampling)
