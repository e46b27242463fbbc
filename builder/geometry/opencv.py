"""OpenCV, which only crops need."""

import functools
from typing import Any

from ..errors import SetupError


@functools.cache
def opencv() -> Any:
    try:
        import cv2
    except ImportError:
        raise SetupError("crop needs OpenCV: install pose-shards with the extra `crop`.") from None
    # Workers are the parallelism here. A pool of threads that has run also hangs the children of a fork.
    cv2.setNumThreads(0)
    return cv2
