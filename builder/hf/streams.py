"""The rows of a split, cut into the units that `datasets` deals to workers and nodes."""

import itertools
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
from datasets.iterable_dataset import ExamplesIterable

from ..errors import NamingError, abbreviate
from ..read import fetching
from ..read.rows import Getter, Numbering, Row, Skipper
from ..shards.shard import DATA_FAULTS, Shard
from .archive import Archive, IterArchive
from .encoded_rows import EncodedRowMaker

# Rows of indexed shards, or the number of a tar that is read as a whole.
Unit = range | int
# Most counts of workers and of nodes divide this, and `datasets` deals whole units only then.
_UNITS = 192


@dataclass
class Stream:
    shards: Sequence[Shard]
    maker: EncodedRowMaker
    on_bad_files: str
    iter_archive: IterArchive
    known_columns: frozenset[str] | None  # If the features come from the first tar alone, and all columns are wanted.

    def __deepcopy__(self, memo: dict[int, Any]) -> "Stream":
        return self

    def units(self) -> list[Unit]:
        if not all(shard.entry and not shard.entry.compressed for shard in self.shards):
            return list(range(len(self.shards)))
        rows = len(Numbering(self.shards, self.maker.by_pose))
        count = max(min(rows, _UNITS * -(-len(self.shards) // _UNITS)), 1)
        length, longer = divmod(rows, count)
        return [range(*pair) for pair in itertools.pairwise(n * length + min(n, longer) for n in range(count + 1))]

    def rows(self, units: Sequence[Unit], first: int = 0, skip: int = 0) -> Iterator[tuple[int, int, Row]]:
        """From row `skip` of unit `first` on: each row, after its unit's position and its own in that unit."""
        maker, skipper = self.maker.for_one_pass(), Skipper(self.on_bad_files)
        fetch = self._by_offset if units and isinstance(units[0], range) else self._by_archive
        for (unit, position), (shard, number, get) in fetch(units, first, skip, skipper):
            try:
                row = maker.make(shard, maker.lines(shard.index, number), get)
            except DATA_FAULTS as error:
                skipper.skip(error)
            else:
                yield unit, position, row
        skipper.report()

    def _members(self, shard: Shard, number: int) -> list[int]:
        return self.maker.members(shard.index, self.maker.lines(shard.index, number))

    def _by_offset(
        self, units: Any, first: int, skip: int, _: Skipper
    ) -> Iterator[tuple[tuple[int, int], tuple[Shard, int, Getter]]]:
        def places() -> Iterator[tuple[int, int]]:
            return (
                (at, n) for at in range(first, len(units)) for n in range(skip if at == first else 0, len(units[at]))
            )

        locate = Numbering(self.shards, self.maker.by_pose).locate
        return zip(places(), fetching.ahead((locate(units[at][n]) for at, n in places()), self._members), strict=True)

    def _by_archive(
        self, units: Any, first: int, skip: int, skipper: Skipper
    ) -> Iterator[tuple[tuple[int, int], tuple[Shard, int, Getter]]]:
        for at in range(first, len(units)):
            shard, start = self.shards[units[at]], skip if at == first else 0
            try:
                self._check_columns(shard)
                numbers = range(start, shard.count(self.maker.by_pose))
                wanted = [member for number in numbers for member in self._members(shard, number)]
                get = Archive(shard, wanted, self.iter_archive).get
            except DATA_FAULTS as error:
                skipper.skip_shard(error, shard, self.maker.by_pose)
                continue
            yield from (((at, number), (shard, number, get)) for number in numbers)
            shard.release()

    def _check_columns(self, shard: Shard) -> None:
        index = shard.index
        if index.flat != ("pose_id" not in self.maker.features):
            raise NamingError(f"Some tars hold poses and some do not, such as {shard.label}. Keep them apart.")
        if self.known_columns is not None and (new := sorted(set(index.columns) - self.known_columns)):
            raise NamingError(
                f"{shard.label} has the column {abbreviate(new)}, which the first tar lacks, and a stream's features "
                "are fixed by then. Load without streaming, choose columns=, or give the tars a manifest with "
                "`pose-shards index`."
            )


class Examples(ExamplesIterable):
    """Unlike the usual one, this resumes by position without reading what it skips, and reads ahead across units."""

    def __init__(self, stream: Stream, units: list[Unit]) -> None:
        super().__init__(stream.rows, {"units": units})
        self._stream, self._units = stream, units

    def __iter__(self) -> Iterator[tuple[str, Row]]:
        state = self._state_dict or {"shard_idx": 0, "shard_example_idx": 0}
        for unit, position, row in self._stream.rows(self._units, state["shard_idx"], state["shard_example_idx"]):
            if self._state_dict:
                self._state_dict.update(shard_idx=unit, shard_example_idx=position + 1)
            yield row["key"], row
        if self._state_dict:
            self._state_dict.update(shard_idx=len(self._units), shard_example_idx=0)

    def shuffle_data_sources(self, generator: np.random.Generator) -> "Examples":
        units = [self._units[at] for at in deepcopy(generator).permutation(len(self._units))]
        # With the longer units first, the shares of the nodes differ by one row at most.
        return Examples(self._stream, sorted(units, key=lambda unit: -len(unit) if isinstance(unit, range) else 0))

    def shard_data_sources(self, num_shards: int, index: int, contiguous: bool = True) -> "Examples":
        chosen = self.split_shard_indices_by_worker(num_shards, index, contiguous=contiguous)
        return Examples(self._stream, [self._units[at] for at in chosen if at < len(self._units)])

    def reshard_data_sources(self) -> "Examples":
        return Examples(self._stream, self._units)
