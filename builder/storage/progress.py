"""The one progress bar of the package."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(title: str, unit: str, total: int | None, shown: bool | None = None, delay: float = 0) -> "tqdm[Any]":
    """A bar on stderr, to use as a context manager and to advance with `update`.

    With `shown=None`, it shows only on a terminal. It appears after `delay` seconds. The unit "B" counts bytes.
    """
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    if shown is None:
        shown = on_terminal
    return tqdm(
        total=total,
        desc=title,
        unit=unit,
        unit_scale=unit == "B",
        delay=delay,
        disable=not shown or total == 0,
        mininterval=0.1 if on_terminal else 10,  # A log file gets few lines.
    )
