"""`Sampler`: an order of rows that is a pure function of seed, epoch and position."""

import functools
import operator
import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, Literal

import numpy as np

from ..errors import UsageError, one_of
from ..read import fetching
from ..read.read_ahead import ahead_of_workers
from ..read.reader import ShardReader
from ..rows import shuffling
from ..rows.combined_rows import Concat
from ..rows.row_table import RowTable, Subset
from . import ranks
from .balancing import Balance

_CHUNK = 4096
_LANES = 64


class Sampler:
    """Yields this rank's row numbers for one epoch. It needs no torch, and works as a DataLoader's `sampler`.

    All ranks share one order, and rank r takes every `world_size`-th position of it. `even` is "pad" (repeat the
    first rows), "drop" (leave out the last) or None (each row once; ranks may differ by one row). With `window`,
    shards are shuffled, and then rows within each run of that many. `data` is a `ShardReader`, torch's `Subset` or
    `ConcatDataset` of readers, or anything with a length.

    With `balance`, each value of that field gets an equal part of the epoch, or the part that `shares` gives it.
    `per_group` makes runs of that many rows of one value, and a run stays on one rank.
    """

    def __new__(
        cls, data: Any = None, seed: int = 0, rank: Any = None, world_size: Any = None, *_: Any, **__: Any
    ) -> "Sampler":
        # Lightning deals out the rows of any sampler that is not a DistributedSampler, and so would halve them again.
        deals = cls is Sampler and world_size != 1 and "torch.utils.data.distributed" in sys.modules
        return object.__new__(_distributed_sampler() if deals else cls)

    def __reduce__(self) -> tuple[Any, ...]:
        kind = Sampler if type(self).__module__ == __name__ else type(self)
        return _empty, (kind, self._world), vars(self)

    def __init__(
        self,
        data: Sized,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        even: Literal["pad", "drop"] | None = "pad",
        *,
        shuffle: bool = True,
        window: int | None = None,
        balance: str | None = None,
        shares: Mapping[Any, float] | None = None,
        per_group: int = 1,
    ) -> None:
        one_of("even", even, ("pad", "drop", None))
        self._rank, self._world = (None if each is None else operator.index(each) for each in (rank, world_size))
        self._dealer: str | None = None
        if rank is None and world_size not in (None, 1) and not ranks.of_torch():
            raise UsageError(f"With world_size={world_size}, give the rank too, or start torch.distributed first.")
        if not 0 <= self.rank < self.world_size:
            raise UsageError(f"rank is {rank}, but must be from 0 to below world_size, which is {self.world_size}.")
        for name, value in (("window", window), ("per_group", per_group)):
            if value is not None and operator.index(value) < 1:
                raise UsageError(f"{name} is {value}, but must be at least 1 row.")
        self._data, self._rows, self._even = data, len(data), even
        self._table, self._readers = _rows_of(data)
        self._window = int(window) if window and shuffle else None
        self._settings: dict[str, Any] = {
            "data": None if self._table is None else self._table.fingerprint,
            "rows": self._rows,
            "seed": operator.index(seed),
            "shuffle": bool(shuffle),
            "window": self._window,
        }
        self._balance: Balance | None = None
        if balance is not None:
            if self._table is None or window or not shuffle:
                raise UsageError("balance needs a reader as its data and a full shuffle, with no window.")
            self._balance = Balance(self._table, balance, shares, int(per_group), operator.index(seed))
            self._settings |= self._balance.settings
        elif shares is not None or per_group != 1:
            raise UsageError("shares and per_group need balance=, the field whose values make the groups.")
        self.epoch = 0
        self._start = self._handed = 0  # The position where this pass began, and this rank's rows since.
        self._passes: list[list[int]] = []  # With runs: each earlier pass of this epoch, as its ranks and their rows.
        self._resuming = False
        # A StatefulDataLoader loads its state only when the loop starts, so after the caller's `set_epoch`. If that
        # state is of a finished loop, it then begins another pass, which must be of the epoch that was asked for.
        self._asked: int | None = None
        self._later: tuple[int, int] | None = None  # The epoch and the start of such a pass.

    def _ranks(self) -> tuple[int, int]:
        """Asked at each use: Lightning starts `torch.distributed` only after the loaders have been made."""
        rank, world = ranks.of_torch() or (0, 1)
        if self._dealer and self._world not in (None, 1):
            raise UsageError(
                f"{self._dealer} gives each rank a share of what this sampler yields, and the sampler yields one "
                f"rank's share already, so most rows would never come. {ranks.REMEDIES[self._dealer]}"
            )
        if self._dealer or self._world == 1:
            return (0 if self._dealer else self._rank or 0), 1
        return rank if self._rank is None else self._rank, world if self._world is None else self._world

    @property
    def rank(self) -> int:
        return self._ranks()[0]

    @property
    def world_size(self) -> int:
        return self._ranks()[1]

    num_replicas = world_size

    def __len__(self) -> int:
        """This rank's rows in a whole epoch."""
        self._dealer = self._dealer or ranks.dealer()
        return len(self._positions(0, []))

    def _positions(self, start: int, passes: list[list[int]]) -> Any:
        """This rank's positions in the order of the epoch."""
        rank, world = self._ranks()
        if self._balance and self._balance.run > 1:
            return self._balance.shares_of_ranks(passes, world, self._even)[rank] if start < self._rows else ()
        extra = {"pad": world - 1, "drop": 0, None: world - 1 - rank}[self._even]
        return range(start + rank, start + rank + (self._rows - start + extra) // world * world, world)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch. A state that was loaded for this epoch stays in force."""
        self._asked, self._later = operator.index(epoch), None
        if self._asked != self.epoch or not self._resuming:
            self._go_to(self._asked, 0, resuming=False)

    def _go_to(self, epoch: int, position: int, resuming: bool) -> None:
        self.epoch, self._start, self._handed, self._resuming = epoch, position, 0, resuming
        self._passes = self._passes if position else []
        for reader in self._readers:
            reader.set_epoch(epoch)

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """The position in the epoch over all ranks, as of the indices that were handed out.

        A plain DataLoader takes indices ahead of the loop. Pass as `consumed` the rows that this rank has really used
        since the loop over the loader began.
        """
        if consumed is not None and not 0 <= consumed <= self._handed:
            raise UsageError(f"consumed is {consumed}, but this pass has handed out {self._handed} rows on this rank.")
        dealt_to = (ranks.of_torch() or (0, 1))[1] if self._dealer else 1
        used = self._handed if consumed is None else operator.index(consumed) * dealt_to
        position = min(self._start + used * self.world_size, self._rows)
        state = {"epoch": self.epoch, "position": position, **self._settings}
        if self._balance and self._balance.run > 1:
            state["passes"] = [*self._passes, [self.world_size, used]]
            state["position"] = self._rows - sum(map(len, self._balance.shares_of_ranks(state["passes"], 1, None)))
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state, on any number of ranks. One from other data or another order is refused."""
        for name, value in ({"balance": None} | self._settings).items():
            # Earlier releases saved no fingerprint for torch's Subset and ConcatDataset.
            unknown = name == "data" and state.get(name, "") is None and not isinstance(self._data, ShardReader)
            if state.get(name, None if name == "balance" else "nothing") != value and not unknown:
                raise UsageError(
                    f"The state is from other data or another order: its {name} is {state.get(name, 'missing')!r}, and "
                    f"this sampler's is {value!r}. Resume with the same shards and options, or begin a new epoch."
                )
        epoch, position = state.get("epoch"), state.get("position")
        if type(epoch) is not int or type(position) is not int or not 0 <= position <= self._rows:
            raise UsageError(f"The state's epoch {epoch!r} and position {position!r} do not fit {self._rows} rows.")
        asked, ended = self._asked, position == self._rows
        self._later, self._passes = None, [list(each) for each in state.get("passes", ())]
        if asked is not None and (asked > epoch or (asked == epoch and ended)):
            self._later = asked, 0 if asked > epoch else position
        self._go_to(*(self._later if self._later and ended else (epoch, position)), resuming=True)

    def __iter__(self) -> Iterator[int]:
        self._dealer = self._dealer or ranks.dealer()
        if not self._resuming:
            self._go_to(*(self._later or (self.epoch, 0)), resuming=False)
        return self._indices()

    def _indices(self) -> Iterator[int]:
        # A loader may make iterators that it never uses, so a loaded state is spent only here.
        self._resuming, self._asked = False, None
        positions, key = self._positions(self._start, self._passes), shuffling.key(self._settings["seed"], self.epoch)
        chunks: Iterable[np.ndarray]
        if self._balance:
            chunks = [self._balance.order(self.epoch)[np.array(positions, np.int64) % max(self._rows, 1)]]
        else:
            chunks = self._windows(positions, self._window, key) if self._window else self._chunks(positions, key)
        if self._window and self._table is not None and fetching.is_remote(self._table):
            chunks = ahead_of_workers(self._table, chunks, self.epoch)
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


def _rows_of(data: Any) -> tuple[RowTable | None, list[ShardReader]]:
    """The table of a reader or of torch's wrappers around readers, and those readers."""
    torch_data = sys.modules.get("torch.utils.data")
    if isinstance(data, ShardReader):
        return data.row_table, [data]
    if torch_data and isinstance(data, torch_data.Subset):
        table, readers = _rows_of(data.dataset)
        if table is not None:
            table = Subset(table, np.asarray(data.indices, np.int64) % max(len(table), 1))
        return table, readers
    if torch_data and isinstance(data, torch_data.ConcatDataset):
        parts = list(map(_rows_of, data.datasets))
        tables = [table for table, _ in parts if table is not None]
        return Concat(tables) if len(tables) == len(parts) else None, [each for _, found in parts for each in found]
    return None, []


@functools.cache
def _distributed_sampler() -> Any:
    base = sys.modules["torch.utils.data.distributed"].DistributedSampler
    return type("Sampler", (Sampler, base), {"__module__": __name__})


def _empty(kind: type[Sampler], world_size: int | None) -> Sampler:
    return kind.__new__(kind, world_size=world_size)
