"""Normal maps: their vectors, and how well those fit a depth map."""

import numpy as np

from . import cameras, depth
from .arguments import Arguments
from .arrays import Arrays


def decode(stored: np.ndarray) -> np.ndarray:
    """The vectors in the first three channels. Integer maps store (n + 1) / 2 over the range of their dtype."""
    channels = stored[..., :3].astype(float)
    if stored.dtype.kind not in "iu":
        return channels
    limits = np.iinfo(stored.dtype)
    return (channels - limits.min) * (2 / (limits.max - limits.min)) - 1


def encode(vectors: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind not in "iu":
        return vectors
    limits = np.iinfo(dtype)
    return np.rint((vectors.clip(-1, 1) + 1) * ((limits.max - limits.min) / 2) + limits.min)


def is_foreground(vectors: np.ndarray) -> np.ndarray:
    """A background of black, grey, white or NaN is far from unit length. Vectors at a soft edge are only shorter."""
    squares = np.einsum("...i,...i", vectors, vectors)
    return np.asarray((squares > 0.01) & (squares < 1.6))


def fit_by_axes(geometry: Arguments, arrays: Arrays, stored: np.ndarray) -> dict[str, float]:
    """For each convention of axes, the median cosine to the depth map's normals. Empty if nothing can be compared.

    The sign is dropped, since normals that point inwards move just like those that point outwards.
    """
    if "depth" not in arrays or not cameras.is_intrinsic(cameras.intrinsics(arrays)):
        return {}
    y, x, expected = depth.surface_normals(geometry, arrays)
    vectors = decode(stored[y, x])
    usable = is_foreground(vectors) & np.isfinite(expected).all(1)
    if usable.sum() < 20:
        return {}
    products = vectors[usable] * expected[usable]
    return {axes: abs(float(np.median(products @ signs))) for axes, signs in cameras.AXES.items()}
