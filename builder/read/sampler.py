"""`Sampler`: an order of rows that is a pure function of seed, epoch and position."""

import operator
import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np

from ..errors import UsageError, one_of
from . import shuffling
from .reader import ShardReader

_CHUNK = 4096
_LANES = 64


class Sampler:
    """Yields this rank's row numbers for one epoch. It needs no torch, and works as a DataLoader's `sampler`.

    All ranks share one order, and rank r takes every `world_size`-th position of it. `even` is "pad" (repeat the
    first rows), "drop" (leave out the last) or None (each row once; ranks may differ by one row). With `window`,
    shards are shuffled, and then rows within each run of that many. `data` is a `ShardReader`, or has a length.
    """

    def __init__(
        self,
        data: Sized,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        even: str | None = "pad",
        *,
        shuffle: bool = True,
        window: int | None = None,
    ) -> None:
        one_of("even", even, ("pad", "drop", None))
        distributed = sys.modules.get("torch.distributed")
        if distributed is not None and distributed.is_available() and distributed.is_initialized():
            rank = distributed.get_rank() if rank is None else rank
            world_size = distributed.get_world_size() if world_size is None else world_size
        if rank is None and world_size not in (None, 1):
            raise UsageError(f"With world_size={world_size}, give the rank too, or start torch.distributed first.")
        self.rank, self.world_size = operator.index(rank or 0), operator.index(1 if world_size is None else world_size)
        if not 0 <= self.rank < self.world_size:
            raise UsageError(f"rank is {rank}, but must be from 0 to below world_size, which is {self.world_size}.")
        if window is not None and operator.index(window) < 1:
            raise UsageError(f"window is {window}, but must be at least 1 row.")
        self._data, self._rows, self._even = data, len(data), even
        self._window = int(window) if window and shuffle else None
        self._settings = {
            "data": data.fingerprint() if isinstance(data, ShardReader) else None,
            "rows": self._rows,
            "seed": operator.index(seed),
            "shuffle": bool(shuffle),
            "window": self._window,
        }
        self.epoch = 0
        self._start = self._handed = 0  # The position where this pass began, and this rank's rows since.
        self._resuming = False
        # A StatefulDataLoader loads its state only when the loop starts, so after the caller's `set_epoch`. If that
        # state is of a finished loop, it then begins another pass, which must be of the epoch that was asked for.
        self._asked: int | None = None
        self._later: tuple[int, int] | None = None  # The epoch and the start of such a pass.

    def __len__(self) -> int:
        """This rank's rows in a whole epoch."""
        return self._count(0)

    def _count(self, start: int) -> int:
        left = self._rows - start
        extra = {"pad": self.world_size - 1, "drop": 0, None: self.world_size - 1 - self.rank}[self._even]
        return (left + extra) // self.world_size

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch. A state that was loaded for this epoch stays in force."""
        self._asked, self._later = operator.index(epoch), None
        if self._asked != self.epoch or not self._resuming:
            self._go_to(self._asked, 0, resuming=False)

    def _go_to(self, epoch: int, position: int, resuming: bool) -> None:
        self.epoch, self._start, self._handed, self._resuming = epoch, position, 0, resuming
        if isinstance(self._data, ShardReader):
            self._data.set_epoch(epoch)

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """The position in the epoch over all ranks, as of the indices that were handed out.

        A plain DataLoader takes indices ahead of the loop. Pass as `consumed` the rows that this rank has really used
        since the loop over the loader began.
        """
        if consumed is not None and not 0 <= consumed <= self._handed:
            raise UsageError(f"consumed is {consumed}, but this pass has handed out {self._handed} rows on this rank.")
        used = self._handed if consumed is None else operator.index(consumed)
        position = min(self._start + used * self.world_size, self._rows)
        return {"epoch": self.epoch, "position": position, **self._settings}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state, on any number of ranks. One from other data or another order is refused."""
        for name, value in self._settings.items():
            if state.get(name, "nothing") != value:
                raise UsageError(
                    f"The state is from other data or another order: its {name} is {state.get(name, 'missing')!r}, and "
                    f"this sampler's is {value!r}. Resume with the same shards and options, or begin a new epoch."
                )
        epoch, position = state.get("epoch"), state.get("position")
        if type(epoch) is not int or type(position) is not int or not 0 <= position <= self._rows:
            raise UsageError(f"The state's epoch {epoch!r} and position {position!r} do not fit {self._rows} rows.")
        asked, ended = self._asked, position == self._rows
        self._later = None
        if asked is not None and (asked > epoch or (asked == epoch and ended)):
            self._later = asked, 0 if asked > epoch else position
        self._go_to(*(self._later if self._later and ended else (epoch, position)), resuming=True)

    def __iter__(self) -> Iterator[int]:
        if not self._resuming:
            self._go_to(*(self._later or (self.epoch, 0)), resuming=False)
        return self._indices()

    def _indices(self) -> Iterator[int]:
        # A loader may make iterators that it never uses, so a loaded state is spent only here.
        self._resuming, self._asked = False, None
        first = self._start + self.rank
        positions = range(first, first + self._count(self._start) * self.world_size, self.world_size)
        key = shuffling.key(self._settings["seed"], self.epoch)
        chunks = self._windows(positions, self._window, key) if self._window else self._chunks(positions, key)
        if self._window and isinstance(self._data, ShardReader):
            chunks = self._data.read_ahead(chunks)
        for chunk in chunks:
            for number in chunk.tolist():
                self._handed += 1
                yield number

    def _chunks(self, positions: range, key: int) -> Iterable[np.ndarray]:
        for at in range(0, len(positions), _CHUNK):
            part = positions[at : at + _CHUNK]
            wrapped = np.arange(part.start, part.stop, part.step) % self._rows
            yield shuffling.permuted(wrapped, self._rows, key) if self._settings["shuffle"] else wrapped

    def _windows(self, positions: range, window: int, key: int) -> Iterable[np.ndarray]:
        if isinstance(self._data, ShardReader):
            starts = self._data.shard_starts()
        else:
            starts = np.append(np.arange(0, self._rows, window), self._rows)
        order = shuffling.permutation(len(starts) - 1, shuffling.key(key, "shards"))
        ends = np.cumsum(np.diff(starts)[order])
        while positions:
            number, offset = divmod(positions[0] % self._rows, window)
            length = min(window, self._rows - number * window)
            inside = np.arange(offset, length, positions.step)[: len(positions)]
            places = number * window + _within_window(length, shuffling.key(key, "window", number))[inside]
            shard = np.searchsorted(ends, places, side="right")
            yield starts[order[shard] + 1] - (ends[shard] - places)
            positions = positions[len(inside) :]


def _within_window(length: int, key: int) -> np.ndarray:
    """A permutation in which the positions that are equal modulo `_LANES` draw from one run of rows.

    Where the number of ranks divides `_LANES`, each rank then reads runs of its own, and no rank reads all the window.
    """
    lanes = shuffling.permutation(_LANES, shuffling.key(key, "lanes"))[np.arange(length) % _LANES]
    order = np.empty(length, np.int64)
    order[np.lexsort((shuffling.mix(np.arange(length), key), lanes))] = np.arange(length)
    return order
