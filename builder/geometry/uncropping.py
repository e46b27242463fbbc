"""`uncrop`: from the pixels of a crop back to those of its source."""

from typing import Any

import numpy as np

from ..errors import UsageError, warn
from .crop.warps import WITH_LENS
from .lenses import PINHOLE, Lens, through


def uncrop(points: Any, crop: Any, lens: Any = None) -> Any:
    """Move points, such as a model's predictions, from the pixels of a crop to those of its source.

    The joints of a mirrored crop keep their swapped order.

    Args:
        points: An array or a torch tensor of the shape (..., 2). More columns, such as a confidence, are kept.
        crop: The `crop` of a row, (3, 3), or of a batch, (..., 3, 3). Its first axes are the first axes of `points`.
        lens: The `crop_lens` of the same rows, which they have if a perspective crop undid a distortion.

    Returns:
        The points in the same shape. Floats keep their dtype, and a tensor stays on its device, without a gradient.

    Raises:
        UsageError: The shapes do not go together.
    """
    given, matrices = _as_array(points), _as_array(crop).astype(float)
    batch_shape = matrices.shape[:-2]
    if matrices.shape[-2:] != (3, 3):
        raise UsageError(f"crop has the shape {matrices.shape}, but must be the (3, 3) matrix of a row, or a batch's.")
    if given.ndim <= len(batch_shape) or given.shape[: len(batch_shape)] != batch_shape or given.shape[-1] < 2:
        wanted = ", ".join([*map(str, batch_shape), "...", "2"])
        raise UsageError(f"points has the shape {given.shape}, and with this crop it needs ({wanted}).")
    lenses = None if lens is None else _as_array(lens)
    if lenses is not None and lenses.shape != (*batch_shape, 9 + len(PINHOLE)):
        raise UsageError(f"lens has the shape {lenses.shape}, but must be the crop_lens of the same rows.")
    if lenses is None and np.isclose(np.linalg.norm(matrices[..., 2, :], axis=-1), WITH_LENS).any():
        warn(
            "This crop undid a lens distortion, so these are pixels of the undistorted source. For those of the "
            "stored image, call ps.uncrop(points, row['crop'], row['crop_lens'])."
        )

    result = given.astype(given.dtype if given.dtype.kind == "f" else float)
    for at in np.ndindex(batch_shape):
        if not matrices[at].any():
            continue  # A batch pads a missing view with zeros.
        pixels = through(np.linalg.inv(matrices[at]), given[at][..., :2].astype(float))
        if lenses is not None and lenses[at].any():
            K, coefficients = lenses[at][:9].reshape(3, 3), lenses[at][9:].tolist()
            pixels = through(K, Lens(*coefficients).distort(through(np.linalg.inv(K), pixels)))
        result[at][..., :2] = pixels
    if hasattr(points, "new_tensor"):
        like = points if points.is_floating_point() else points.float()
        return like.new_tensor(result)
    return result


def _as_array(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):
        return np.asarray(value.detach().cpu().double().numpy())
    return np.asarray(value)
