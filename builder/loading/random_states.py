"""The global random states of Python, numpy and torch, from which users' transforms draw."""

import contextlib
import random
import sys
from collections.abc import Iterator

import numpy as np

from ..read.rows import shuffling


def seed_all(*parts: object) -> None:
    """Seed each library from these numbers and texts. All three use one algorithm, so each gets a seed of its own."""
    random.seed(shuffling.key("python", *parts))
    np.random.seed(divmod(shuffling.key("numpy", *parts), 1 << 32))
    torch = sys.modules.get("torch")
    if torch:
        torch.default_generator.manual_seed(shuffling.key("torch", *parts))


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Whatever is seeded or drawn inside leaves the caller's own draws as they would have been."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    torch = sys.modules.get("torch")
    torch_state = torch.get_rng_state() if torch else None
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if torch:
            torch.set_rng_state(torch_state)
