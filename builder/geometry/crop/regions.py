"""The parts of an image that a crop samples, in whole pixels of a pyramid level. Each level halves the sides."""

import functools
from typing import Any, NamedTuple

from ...errors import SetupError

Box = tuple[float, float, float, float]  # Left, top, right, bottom.
_MARGIN = 2  # Bilinear sampling reads the next pixel, and OpenCV rounds its coordinates.


@functools.cache
def opencv() -> Any:
    try:
        import cv2
    except ImportError:
        raise SetupError("crop needs OpenCV: install pose-shards with the extra `crop`.") from None
    # Workers are the parallelism here. A pool of threads that has run also hangs the children of a fork.
    cv2.setNumThreads(0)
    return cv2


class Region(NamedTuple):
    """The right and the bottom edge are outside it."""

    left: int
    top: int
    right: int
    bottom: int

    @classmethod
    def around(cls, box: Box, pixel_center: float, level: int, height: int, width: int) -> "Region":
        """Return what sampling within a box of the source reads from a pyramid level of this size."""
        step = 1 << level
        origin = pixel_center + (step - 1) / 2
        left, top, right, bottom = box
        return cls(
            _clipped((left - origin) / step - _MARGIN + 1, width),
            _clipped((top - origin) / step - _MARGIN + 1, height),
            _clipped((right - origin) / step + _MARGIN + 1, width),
            _clipped((bottom - origin) / step + _MARGIN + 1, height),
        )

    @property
    def area(self) -> int:
        return (self.right - self.left) * (self.bottom - self.top)

    def covers(self, other: "Region") -> bool:
        left, top, right, bottom = other
        return self.left <= left and self.top <= top and self.right >= right and self.bottom >= bottom


def _clipped(coordinate: float, length: int) -> int:
    if coordinate >= length:
        return length
    return int(coordinate) if coordinate > 0 else 0


class Strip(NamedTuple):
    """The pixels between two parallel lines: x is within `half_width` of `x_at_zero + slope * y`."""

    x_at_zero: float
    slope: float
    half_width: float


class Footprint(NamedTuple):
    """What one crop samples: a region, less the corners that a turned crop leaves out."""

    level: int
    region: Region
    strips: list[Strip]
    reach: Region  # What this row's crops sample in any epoch. It covers `region`.

    def columns(self, top: int, bottom: int) -> tuple[int, int]:
        """The first column that is sampled in these rows, and the one after the last."""
        left: float = self.region.left
        right: float = self.region.right - 1
        for x_at_zero, slope, half_width in self.strips:
            low, high = x_at_zero + slope * top, x_at_zero + slope * (bottom - 1)
            if slope < 0:
                low, high = high, low
            if low - half_width > left:
                left = low - half_width
            if high + half_width < right:
                right = high + half_width
        return int(left), int(right) + 1


def strip(x: float, y: float, slope: float, half_width: float, pixel_center: float, level: int) -> Strip:
    """Return what sampling within a strip of the source reads from a pyramid level. The strip passes (x, y)."""
    step = 1 << level
    origin = pixel_center + (step - 1) / 2
    x, y = (x - origin) / step, (y - origin) / step
    return Strip(x - slope * y, slope, half_width / step + _MARGIN * (1 + abs(slope)))


def shape_at_level(shape: tuple[int, ...], level: int) -> tuple[int, ...]:
    """Return the shape of an image at a pyramid level. An odd side is rounded up at each step."""
    return -(-shape[0] >> level), -(-shape[1] >> level), *shape[2:]
