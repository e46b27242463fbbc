"""`Sampler`: an order of rows that is a pure function of seed, epoch and position."""

import itertools
import operator
import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, Literal, cast

import numpy as np

from ..errors import UsageError, one_of
from ..read import fetching, frameworks
from ..read.fetching import ahead_of_workers
from ..read.reader import ShardReader
from ..read.rows import repeats
from ..read.rows.combined_rows import Concat
from ..read.rows.conversions import refuse_mixed_conventions
from ..read.rows.row_table import RowTable, Subset
from . import orders, ranks
from .balancing import Balance
from .ranks import Even
from .schedule import Schedule, Start


class Sampler:
    """Yields this rank's row numbers for one epoch. It needs no torch, and works as a DataLoader's `sampler`.

    All ranks share one order, and rank r takes every `world_size`-th position of it. Each pass is of the next epoch,
    unless `set_epoch` has been called on the sampler or on its reader. The reader follows the sampler's epoch.

    Args:
        data: A `ShardReader`, torch's `Subset` or `ConcatDataset` of readers, or anything with a length.
        seed: Chooses the order, together with the epoch.
        rank: By default, that of `torch.distributed`.
        world_size: By default, that of `torch.distributed`.
        even: "pad" repeats the first rows, and "drop" leaves out the last, so that all ranks get as many. With None,
            each row comes once, and ranks may differ by one row.
        shuffle: False keeps the rows in their own order. Frames of videos are shuffled by groups, so that each is
            decoded once, unless this is "full".
        window: Shuffle the shards, and then the rows within each run of this many.
        balance: A field. Each of its values gets an equal part of the epoch.
        shares: The part of the epoch for each value of `balance`, if they are not to be equal.
        per_group: Makes runs of this many rows with one value of `balance`. A run stays on one rank.

    Raises:
        UsageError: An option is out of range, or two do not go together.
    """

    def __init__(
        self,
        data: Sized,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        even: Even = "pad",
        *,
        shuffle: bool | Literal["full"] = True,
        window: int | None = None,
        balance: str | None = None,
        shares: Mapping[Any, float] | None = None,
        per_group: int = 1,
    ) -> None:
        one_of("even", even, ("pad", "drop", None))
        self._table, readers = _rows_of(data)
        self._schedule = Schedule([reader._epoch for reader in readers], rank, world_size)
        self._is_for_one_rank = world_size == 1
        if rank is None and world_size not in (None, 1) and not frameworks.torch_ranks():
            raise UsageError(f"With world_size={world_size}, give the rank too, or start torch.distributed first.")
        if not 0 <= self.rank < self.world_size:
            raise UsageError(f"rank is {rank}, but must be from 0 to below world_size, which is {self.world_size}.")
        for name, value in (("window", window), ("per_group", per_group)):
            if value is not None and operator.index(value) < 1:
                raise UsageError(f"{name} is {value}, but must be at least 1 row.")

        self._data = data
        self._rows = len(data)
        if self._table is not None and len(readers) > 1:
            refuse_mixed_conventions(self._table)  # Each reader of a ConcatDataset knows only its own.
        self._seed = operator.index(seed)
        self._even = even
        self._shuffle = bool(shuffle)
        self._window = int(window) if window and shuffle else None
        self._run = int(per_group)
        if isinstance(shuffle, str):
            one_of("shuffle", shuffle, (True, False, "full"))
        keeps_groups = shuffle != "full" and self._window is None and balance is None
        self._groups = orders.groups_of_videos(self._table) if keeps_groups else None
        self._balance: Balance | None = None
        if balance is not None:
            if self._table is None or window or not shuffle:
                raise UsageError("balance needs a reader as its data and a full shuffle, with no window.")
            self._balance = Balance(self._table, balance, shares, self._run, self._seed, readers[0].epoch)
        elif shares is not None or per_group != 1:
            raise UsageError("shares and per_group need balance=, the field whose values make the groups.")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Lightning splits the rows of any sampler again, and shuffles them, unless it is a `DistributedSampler`."""
        if frameworks.is_lightning_calling() and not self._is_for_one_rank:
            return cast(type, sys.modules["torch.utils.data.distributed"].DistributedSampler)
        return type(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (type(self),), vars(self)  # The default would go by `__class__`.

    @property
    def rank(self) -> int:
        """This process's rank. It is 0 under accelerate, which shards the rows itself."""
        return self._schedule.ranks()[0]

    @property
    def world_size(self) -> int:
        """The number of ranks. It is 1 under accelerate, which shards the rows itself."""
        return self._schedule.ranks()[1]

    num_replicas = world_size

    @property
    def epoch(self) -> int:
        """The epoch of the pass that is running, or else of the next one."""
        return self._schedule.start.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self.set_epoch(epoch)

    def __len__(self) -> int:
        """This rank's rows in a whole epoch."""
        self._schedule.notice_accelerate()
        return len(self._positions(Start(self.epoch)))

    def _positions(self, start: Start) -> range | np.ndarray:
        """This rank's positions in the order of the epoch."""
        rank, world = self._schedule.ranks()
        if self._run == 1:
            return ranks.positions_of_rank(start.position, self._rows, rank, world, self._even)
        if start.position >= self._rows:
            return range(0)
        return ranks.shares_in_runs(self._rows, self._run, start.earlier, world, self._even)[rank]

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, also of the reader. A state that was loaded for this epoch stays in force."""
        self._schedule.request(operator.index(epoch))

    def _settings(self) -> dict[str, Any]:
        """What a state must agree on."""
        settings = {
            "data": None if self._table is None else self._table.fingerprint,
            "rows": self._rows,
            "seed": self._seed,
            "shuffle": self._shuffle,
            "window": self._window,
        }
        if self._groups is not None and self._shuffle:
            settings["shuffle"] = "groups"
        return settings | self._balance.settings if self._balance else settings

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Save the position in the epoch over all ranks, as of the indices that were handed out.

        Args:
            consumed: The rows that this rank has really used since the loop began. A DataLoader with workers
                needs it, since that takes indices ahead of the loop.

        Returns:
            A small dict that JSON can hold.

        Raises:
            UsageError: `consumed` is more than was handed out, or is needed and not given.
        """
        used = self._used_rows(consumed)
        start = self._schedule.start
        position = min(start.position + used * self.world_size, self._rows)
        state = {"epoch": start.epoch, "position": position, **self._settings()}
        if state["shuffle"] == "groups":
            state["order_ranks"] = start.order_ranks or self.world_size
        if self._run > 1:
            state["passes"] = [*map(list, start.earlier), [self.world_size, used]]
            [left] = ranks.shares_in_runs(self._rows, self._run, state["passes"], world=1, even=None)
            state["position"] = self._rows - len(left)
        return state

    def _used_rows(self, consumed: int | None) -> int:
        schedule = self._schedule
        if consumed is None:
            if schedule.used is not None:
                return schedule.used
            if schedule.handed_out and schedule.is_prefetched and not frameworks.is_stateful_loader_calling():
                raise UsageError(
                    "The loader has taken rows ahead of your loop, so this state would skip them. Count the rows "
                    "that the loop has used in this pass, and call sampler.state_dict(consumed). Between two epochs, "
                    "call sampler.set_epoch(next_epoch) first."
                )
            return schedule.handed_out
        if not 0 <= consumed <= schedule.handed_out:
            raise UsageError(
                f"consumed is {consumed}, but this pass has handed out {schedule.handed_out} rows on this rank."
            )
        # Under accelerate, this sampler has handed out the rows of all ranks.
        return operator.index(consumed) * (schedule.torch_ranks[1] if schedule.is_under_accelerate else 1)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state, on any number of ranks.

        Raises:
            UsageError: The state is from other data or another order.
        """
        for name, ours in ({"balance": None} | self._settings()).items():
            saved = state.get(name, None if name == "balance" else "missing")
            if saved != ours and not (name == "data" and self._is_earlier_fingerprint(saved)):
                raise UsageError(
                    f"The state is from other data or another order: its {name} is {saved!r}, and this sampler's is "
                    f"{ours!r}. Resume with the same shards and options, or begin a new epoch."
                )
        epoch, position = state.get("epoch"), state.get("position")
        if type(epoch) is not int or type(position) is not int or not 0 <= position <= self._rows:
            raise UsageError(f"The state's epoch {epoch!r} and position {position!r} do not fit {self._rows} rows.")
        earlier = tuple(map(tuple, state.get("passes", ()))) if position else ()
        order_ranks = operator.index(state["order_ranks"]) if position and "order_ranks" in state else None
        self._schedule.resume(Start(epoch, position, earlier, order_ranks), is_finished=position == self._rows)

    def _is_earlier_fingerprint(self, saved: object) -> bool:
        """Earlier releases saved none for torch's wrappers, and one without the row numbers for every partition."""
        if saved is None:
            return not isinstance(self._data, ShardReader)
        return self._table is not None and saved == self._table.order_fingerprint

    def __iter__(self) -> Iterator[int]:
        self._schedule.make_iterator()
        return self._schedule.handing_out(self._numbers())

    def _numbers(self) -> Iterator[int]:
        yield from itertools.starmap(repeats.marked, self._numbers_and_repeats(self._schedule.start))

    def _numbers_and_repeats(self, start: Start) -> Iterable[tuple[int, int]]:
        """A repeat is counted in the order of all ranks. Positions past its end pad it, and so repeat its start."""
        positions, rows = self._positions(start), max(self._rows, 1)
        if self._balance:
            order = self._balance.order(start.epoch)
            laps, places = np.divmod(np.array(positions, np.int64), rows)
            counts = repeats.earlier_counts(order)[places] + laps * rows
            return zip(order[places].tolist(), counts.tolist(), strict=True)
        numbers = (number for chunk in self._chunks(start) for number in chunk.tolist())
        return zip(numbers, (position // rows for position in positions), strict=True)

    def _chunks(self, start: Start) -> Iterable[np.ndarray]:
        positions = self._positions(start)
        assert isinstance(positions, range)
        if self._groups is not None and self._shuffle:
            order = orders.by_groups(self._groups, self._seed, start.epoch, [start.order_ranks or self.world_size])
            return (order[chunk] for chunk in orders.in_chunks(positions, self._rows, None, start.epoch))
        if not self._window:
            return orders.in_chunks(positions, self._rows, self._seed if self._shuffle else None, start.epoch)
        if isinstance(self._data, ShardReader):
            shard_starts = self._data.shard_starts()
        else:
            shard_starts = np.append(np.arange(0, self._rows, self._window), self._rows)
        windows = orders.in_windows(positions, shard_starts, self._window, self._seed, start.epoch)
        if self._table is not None and fetching.is_remote(self._table):
            return ahead_of_workers(self._table, windows, start.epoch)
        return windows


def _rows_of(data: Any) -> tuple[RowTable | None, list[ShardReader]]:
    """The table of a reader or of torch's wrappers around readers, and those readers."""
    if isinstance(data, ShardReader):
        return data.row_table, [data]
    torch_data = sys.modules.get("torch.utils.data")
    if torch_data and isinstance(data, torch_data.Subset):
        table, readers = _rows_of(data.dataset)
        if table is not None:
            table = Subset(table, np.asarray(data.indices, np.int64) % max(len(table), 1))
        return table, readers
    if torch_data and isinstance(data, torch_data.ConcatDataset):
        tables, readers = [], []
        for part in data.datasets:
            table, readers_of_part = _rows_of(part)
            readers += readers_of_part
            if table is not None:
                tables.append(table)
        return Concat(tables) if len(tables) == len(data.datasets) else None, readers
    return None, []
