"""kornia-rs decodes PNG and JPEG faster than Pillow, to the same values. It has no wheel for some systems."""

import functools
from typing import Any

import numpy as np


@functools.cache
def _functions() -> Any:
    try:
        import kornia_rs
    except ImportError:
        return None
    return kornia_rs.io


def decode(function: str, *arguments: object) -> np.ndarray | None:
    """None where kornia-rs is missing or refuses the file. Pillow then has the last word."""
    functions = _functions()
    if functions is None:
        return None
    try:
        return getattr(functions, function)(*arguments)
    except Exception:  # It raises nothing narrower.
        return None
