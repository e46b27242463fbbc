"""The rows of a split, cut into the units that `datasets` shards across workers and nodes."""

import contextlib
import hashlib
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ..errors import NamingError, ShardError, abbreviate
from ..read import fetching
from ..read.cache_watch import watch_of
from ..read.rows.columns import Fetch, Location, Row
from ..read.rows.options import Skipper
from ..read.rows.row_table import RowTable
from ..read.rows.stored_rows import StoredRows
from ..shards import sequential
from ..shards.scanned_shard import ScannedShard
from ..shards.sequential import Archive, IterArchive, Scattered, Transfer
from ..shards.shard import DATA_FAULTS, Shard
from .encoded_rows import RowEncoder

T = TypeVar("T")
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

    def accepts(self, fingerprint: str) -> bool:
        """Whether a state with this fingerprint is of these rows. Earlier releases saved the one without choices."""
        return fingerprint in (self.table.fingerprint, self.table.order_fingerprint)

    @property
    def shards(self) -> Sequence[Shard]:
        return [shard for stored in self.table.sets for shard in stored.shards]

    def units(self) -> list[Any]:
        """At least as many as there are shards, and of one length to within a row."""
        wanted = _UNITS * math.ceil(len(self.shards) / _UNITS)
        count = max(min(len(self.table), wanted), 1)
        length, longer_units = divmod(len(self.table), count)
        starts = [unit * length + min(unit, longer_units) for unit in range(count + 1)]
        return [range(start, end) for start, end in itertools.pairwise(starts)]

    def rows(self, units: Sequence[Any], start: Position, epoch: int) -> Iterator[tuple[Position, Row]]:
        """Each row from `start` on, after its position."""
        first_unit, done = start

        def of_unit(unit: int) -> Iterator[tuple[Position, int]]:
            skipped = done if unit == first_unit else 0
            positions = zip(itertools.repeat(unit), itertools.count(skipped))
            return zip(positions, units[unit][skipped:], strict=False)

        return self.tagged(itertools.chain.from_iterable(map(of_unit, range(first_unit, len(units)))), epoch)

    def tagged(self, numbers: Iterable[tuple[T, int]], epoch: int) -> Iterator[tuple[T, Row]]:
        """The rows with these numbers, each after the tag that its number came with."""
        skipper = Skipper(self.on_bad_files)
        tags, ahead = itertools.tee(numbers)
        fetched = fetching.in_order(self.table, map(operator.itemgetter(1), ahead), epoch)
        cache_watch = watch_of(self.table) if any(each.source.store.cache for each in self.table.sets) else None
        # This is `Skipper.good`, unfolded: for a row of small files, each further generator costs a percent.
        for (_, location, fetch), (tag, _) in zip(fetched, tags, strict=True):
            try:
                if isinstance(location, ShardError):
                    raise location
                row = self.encoder.encode(location, fetch)
            except DATA_FAULTS as error:
                skipper.skip(error)
            else:
                if cache_watch:
                    cache_watch.note_rows(1)
                yield tag, row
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
        marks: list[object] = []
        for shard in self.tars:
            goes_by_names = shard.store.local and shard.has_index and not shard.record
            marks.append(shard.index.names() if goes_by_names else shard.version)
        return hashlib.sha256(repr((marks, self.table.options.rows, self.table.views)).encode()).hexdigest()[:16]

    def accepts(self, fingerprint: str) -> bool:
        return fingerprint == self.fingerprint

    @property
    def shards(self) -> Sequence[Shard]:
        return self.tars

    def units(self) -> list[Any]:
        return list(range(len(self.tars)))

    def rows(self, units: Sequence[Any], start: Position, epoch: int) -> Iterator[tuple[Position, Row]]:
        first_unit, done = start
        skipper = Skipper(self.on_bad_files)
        transfers = self._transfers(units, first_unit)
        try:
            for unit in range(first_unit, len(units)):
                shard = self.tars[units[unit]]
                given = 0
                try:
                    for position, location, fetch in self._located(shard, transfers.get(unit), epoch, done):
                        given = position + 1
                        yield from skipper.good([((unit, position), location, fetch)], self.encoder.encode)
                except DATA_FAULTS as error:
                    skipper.skip_shard(error, shard, self.table.by_pose, given)
                done = 0
                shard.release()
                if unit in transfers:
                    transfers.pop(unit).stop()
        finally:
            for transfer in transfers.values():
                transfer.stop()
        skipper.report()

    def _transfers(self, units: Sequence[int], first_unit: int) -> dict[int, Transfer]:
        """One for each remote tar that is not copied. Each starts the next when it ends."""
        transfers: dict[int, Transfer] = {}
        for unit in reversed(range(first_unit, len(units))):
            shard = self.tars[units[unit]]
            if isinstance(shard, ScannedShard) and not (shard.store.local or shard.copies or shard.scanned):
                transfers[unit] = Transfer(shard, self.heads.get(units[unit], []), transfers.get(unit + 1))
        return transfers

    def _located(
        self, shard: Shard, transfer: Transfer | None, epoch: int, done: int
    ) -> Iterator[tuple[int, Location, Fetch]]:
        """The rows of one tar but the first `done`, each after its position in the tar."""
        streamed: dict[str, int] = {}  # For each row that the transfer has brought, the number of its members.
        if transfer and isinstance(shard, ScannedShard):
            with contextlib.suppress(Scattered):
                for piece in sequential.pieces(shard, transfer, self.iter_archive, self.table.schema):
                    for location in self._locations(piece, epoch):
                        streamed[location.row["key"]] = len(list(location.members()))
                        if len(streamed) > done:
                            yield len(streamed) - 1, location, _from_piece
                return
            transfer.stop()

        # The tar is on this machine, or is copied here now.
        rest = []
        for location in self._locations(shard, epoch):
            key = location.row["key"]
            if key not in streamed:
                rest.append(location)
            elif streamed[key] != len(list(location.members())):
                raise NamingError(
                    f"{shard.label} is not in sample order: files of {key} come long after its others. "
                    "Stream it with cache=True, which copies the tar first, or index it with `pose-shards index`."
                )
        first = max(done, len(streamed))
        rest = rest[first - len(streamed) :]
        wanted = [member.number for location in rest for member in location.members()]
        archive = Archive(shard, wanted, self.iter_archive)
        for position, location in enumerate(rest, first):
            yield position, location, archive.fetch

    def _locations(self, shard: Shard, epoch: int) -> Iterator[Location]:
        index = shard.index
        if index.flat != self.table.flat:
            raise NamingError(f"Some tars hold poses and some do not, such as {shard.label}. Keep them apart.")
        new_columns = sorted(set(index.columns) - set(self.table.schema))
        if self.fixed_columns and new_columns:
            raise NamingError(
                f"{shard.label} has the column {abbreviate(new_columns)}, which the start of the first tar lacks, and "
                "a stream's features are fixed by then. Load without streaming, choose columns=, or give the tars a "
                "manifest with `pose-shards index`."
            )
        table = self.table.with_shards([shard]).with_views()
        return (table.locate(number, epoch) for number in range(len(table)))


def _from_piece(piece: Shard, member: int) -> bytes:
    """`fetching.directly` would pass over the `read` of a piece."""
    return piece.read(member)
