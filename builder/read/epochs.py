"""The epoch that a reader's crops and drawn views follow, and what takes its place where nobody sets it."""

import collections
import sys
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

from ..errors import UsageError
from ..storage.workers import SharedIntegers
from . import frameworks
from .rows import shuffling

# Who has chosen a reader's epoch.
_NOBODY, _SAMPLER, _CALLER = range(3)
_FEWEST_ROWS_OF_A_LOOP, _MOST_ROWS_OF_A_LOOP = 4, 64


class Epoch:
    """A reader's epoch. A DataLoader's workers see it change."""

    def __init__(self, number: int = 0, is_given: bool = False) -> None:
        self._shared = SharedIntegers(number, _CALLER if is_given else _NOBODY)
        self.requests = 0  # How often the caller has set it, so that each sampler notices each call once.
        self._borrowed: tuple[int, int, int] | None = None  # The id of a borrower, and the cells before the loan.

    def copy(self) -> "Epoch":
        """Return the epoch of a reader that a query makes from this one's."""
        return Epoch(self.own_number, self.was_given)

    @property
    def own_number(self) -> int:
        """The epoch apart from any pass of a sampler."""
        return self._borrowed[1] if self._borrowed else self.number

    @property
    def was_given(self) -> bool:
        """Like `is_given`, but apart from any pass of a sampler."""
        return self._borrowed[2] == _CALLER if self._borrowed else self.is_given

    @property
    def number(self) -> int:
        return int(self._shared.cells[0])

    @property
    def is_set(self) -> bool:
        return bool(self._shared.cells[1] != _NOBODY)

    @property
    def is_given(self) -> bool:
        """Whether the last word was that of the reader's own `set_epoch`, and not that of a sampler."""
        return bool(self._shared.cells[1] == _CALLER)

    def give(self, number: int) -> None:
        self._shared.set(number, _CALLER)
        self._borrowed = None
        self.requests += 1

    def follow(self, number: int) -> None:
        """Take the epoch that the caller gave a sampler. One that the reader was given itself stays its own."""
        self._shared.set(number, _CALLER if self.was_given and number == self.own_number else _SAMPLER)
        self._borrowed = None

    def lend(self, number: int, borrower: int) -> None:
        """Take the epoch of a sampler's pass, until `take_back`."""
        before = self._borrowed[1:] if self._borrowed else self._shared.cells
        self._borrowed = borrower, before[0], before[1]
        self._shared.set(number, _SAMPLER)

    def take_back(self, borrower: int) -> None:
        if self._borrowed and self._borrowed[0] == borrower:
            self._shared.set(*self._borrowed[1:])
            self._borrowed = None


class TorchPass(NamedTuple):
    """One pass of a torch DataLoader, as this process sees it."""

    name: int  # It comes from torch's own generator, and is the same in all workers.
    lap: int  # How many passes a persistent worker has served before.


_torch_passes: "weakref.WeakKeyDictionary[Any, TorchPass]" = weakref.WeakKeyDictionary()
_laps_of_worker: collections.Counter[int] = collections.Counter()


def torch_pass() -> TorchPass | None:
    """Return the pass of the DataLoader that is fetching rows, or None if none is.

    All readers get the same answer throughout a pass, so a Dataset that reads a row twice gets the same crop twice.
    """
    fetcher = frameworks.torch_fetcher()
    if fetcher is None:
        return None
    if fetcher not in _torch_passes:
        worker = frameworks.torch_worker()
        if worker:
            lap = _laps_of_worker[worker.seed]
            _laps_of_worker[worker.seed] += 1
            _torch_passes[fetcher] = TorchPass(shuffling.key(worker.seed - worker.id, lap) >> 1, lap)
        else:
            _torch_passes[fetcher] = TorchPass(int(sys.modules["torch"].randint(1 << 62, (), device="cpu")), 0)
    return _torch_passes[fetcher]


def pass_of_worker() -> TorchPass | None:
    return torch_pass() if frameworks.torch_worker() else None


class Replays:
    """Refuses the third loop over the same random draws. A look at a few rows is no loop, however often it is made."""

    def __init__(self, rows: int) -> None:
        self._reads = bytearray(rows)
        self._last_row = -1
        self._rows_read_thrice = 0
        self._rows_of_a_loop = max(_FEWEST_ROWS_OF_A_LOOP, min(rows // 2, _MOST_ROWS_OF_A_LOOP))
        self._first_passes: collections.Counter[Hashable] = collections.Counter()

    def note_row(self, number: int) -> None:
        is_repeat, self._last_row = number == self._last_row, number
        if is_repeat or self._reads[number] == 3:
            return
        self._reads[number] += 1
        if self._reads[number] < 3:
            return
        self._rows_read_thrice += 1
        if self._rows_read_thrice >= self._rows_of_a_loop:
            raise UsageError(
                "This loop reads the same random crops or views for the third time, so they augment nothing. Call "
                "reader.set_epoch(epoch) before each pass, or read through ps.Loader or a DataLoader, which draw "
                "anew by themselves. To repeat the draws on purpose, call reader.set_epoch(0) once."
            )

    def check_new_loader(self, settings: Hashable) -> None:
        if self._first_passes[settings] >= 2:
            raise UsageError(
                "This is the third new Loader that would give the same random crops or views, since each begins at "
                "epoch 0. Make one Loader before the loop over the epochs, or call loader.set_epoch(epoch)."
            )

    def note_first_pass(self, settings: Hashable) -> None:
        self._first_passes[settings] += 1
