"""The rows of a split, cut into the units that `datasets` deals to workers and nodes."""

import contextlib
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import NamingError, abbreviate
from ..read import fetching
from ..rows.row_table import Location, Row, RowTable
from ..rows.skipping import Skipper
from ..rows.stored_rows import StoredRows
from ..shards.scanned_shard import ScannedShard
from ..shards.shard import DATA_FAULTS, Shard
from . import remote_archive
from .archive import Archive, IterArchive
from .encoded_rows import RowEncoder
from .remote_archive import Scattered, Transfer

Position = tuple[int, int]  # A unit's place among the units of a pass, and a row's place in that unit.
# `datasets` splits a stream evenly only if the worker count divides the number of units. 192 suits most counts.
_UNITS = 192


@dataclass
class TableStream:
    """Rows that can be read by number. A unit is a range of them."""

    table: RowTable
    encoder: RowEncoder
    on_bad_files: str

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self

    @property
    def fingerprint(self) -> str:
        return self.table.fingerprint

    @property
    def shards(self) -> Sequence[Shard]:
        return [shard for each in self.table.sets for shard in each.opened.shards]

    def units(self) -> list[Any]:
        count = max(min(len(self.table), _UNITS * -(-len(self.shards) // _UNITS)), 1)
        length, longer = divmod(len(self.table), count)
        return [range(*pair) for pair in itertools.pairwise(n * length + min(n, longer) for n in range(count + 1))]

    def rows(self, units: Sequence[Any], start: Position = (0, 0), epoch: int = 0) -> Iterator[tuple[Position, Row]]:
        """Each row from `start` on, after its position."""
        first, skip = start
        places = ((at, n) for at in range(first, len(units)) for n in range(skip if at == first else 0, len(units[at])))
        return self.tagged((((at, n), units[at][n]) for at, n in places), epoch)

    def tagged(self, numbers: Iterator[tuple[Any, int]], epoch: int) -> Iterator[tuple[Any, Row]]:
        skipper, (tags, ahead) = Skipper(self.on_bad_files), itertools.tee(numbers)
        fetched = fetching.in_order(self.table, (number for _, number in ahead), epoch)
        pairs = zip(fetched, tags, strict=True)
        yield from skipper.good(((tag, *found[1:]) for found, (tag, _) in pairs), self.encoder.encode)
        skipper.report()


@dataclass
class TarStream(TableStream):
    """Tars that are read from start to end through `iter_archive`. A unit is a tar's number.

    `table` only says what the rows look like. With `fixed_columns`, it knows no more than the start of the first tar.
    """

    table: StoredRows
    tars: Sequence[Shard]
    iter_archive: IterArchive
    fixed_columns: bool = False
    heads: dict[int, list[bytes]] = field(default_factory=dict)  # The bytes of a tar that have already arrived.

    @property
    def fingerprint(self) -> str:
        options = self.table.options
        marks = [
            shard.index.names() if shard.store.local and shard.has_index and not shard.record else shard.version
            for shard in self.tars
        ]
        return hashlib.sha256(repr((marks, options.rows, options.chosen_views)).encode()).hexdigest()[:16]

    @property
    def shards(self) -> Sequence[Shard]:
        return self.tars

    def units(self) -> list[Any]:
        return list(range(len(self.tars)))

    def rows(self, units: Sequence[Any], start: Position = (0, 0), epoch: int = 0) -> Iterator[tuple[Position, Row]]:
        skipper, transfers = Skipper(self.on_bad_files), dict[int, Transfer]()
        for at in reversed(range(start[0], len(units))):
            shard = self.tars[units[at]]
            if isinstance(shard, ScannedShard) and not (shard.store.local or shard.copies or shard.scanned):
                transfers[at] = Transfer(shard, self.heads.get(units[at], []), transfers.get(at + 1))
        try:
            for at in range(start[0], len(units)):
                shard, given = self.tars[units[at]], 0
                skip = start[1] if at == start[0] else 0
                try:
                    for given, location, fetch in self._located(shard, transfers.get(at), skip, epoch):
                        yield from skipper.good([((at, given - 1), location, fetch)], self.encoder.encode)
                except DATA_FAULTS as error:
                    skipper.skip_shard(error, shard, self.table.by_pose, given)
                shard.release()
                if transfer := transfers.pop(at, None):
                    transfer.stop()
        finally:
            for transfer in transfers.values():
                transfer.stop()
        skipper.report()

    def _located(
        self, shard: Shard, transfer: Transfer | None, skip: int, epoch: int
    ) -> Iterator[tuple[int, Location, Any]]:
        """The rows of one tar after the first `skip`, each after the count of rows so far."""
        given: dict[str, int] = {}  # How many members each row had.
        if transfer and isinstance(shard, ScannedShard):
            with contextlib.suppress(Scattered):
                for piece in remote_archive.pieces(shard, transfer, self.iter_archive, self.table.opened.schema):
                    for location in self._locations(piece, epoch):
                        given[location.row["key"]] = len(list(location.members()))
                        if len(given) > skip:
                            yield len(given), location, type(piece).read
                return
            transfer.stop()
        rest = []
        for location in self._locations(shard, epoch):
            if (members := given.get(location.row["key"])) is None:
                rest.append(location)
            elif members != len(list(location.members())):
                raise NamingError(
                    f"{shard.label} is not in sample order: files of {location.row['key']} come long after its others. "
                    "Stream it with cache=True, which copies the tar first, or index it with `pose-shards index`."
                )
        rest = rest[(passed := max(skip - len(given), 0)) :]
        wanted = [member.number for location in rest for member in location.members()]
        fetch = Archive(shard, wanted, self.iter_archive).fetch
        yield from ((count, location, fetch) for count, location in enumerate(rest, len(given) + passed + 1))

    def _locations(self, shard: Shard, epoch: int) -> Iterator[Location]:
        like, index = self.table, shard.index
        if index.flat != like.opened.flat:
            raise NamingError(f"Some tars hold poses and some do not, such as {shard.label}. Keep them apart.")
        if self.fixed_columns and (new := sorted(set(index.columns) - set(like.opened.schema))):
            raise NamingError(
                f"{shard.label} has the column {abbreviate(new)}, which the start of the first tar lacks, and a "
                "stream's features are fixed by then. Load without streaming, choose columns=, or give the tars a "
                "manifest with `pose-shards index`."
            )
        table = StoredRows(like.source, like.split, like.options, like.opened._replace(shards=[shard])).with_views()
        return (table.locate(number, epoch) for number in range(len(table)))
