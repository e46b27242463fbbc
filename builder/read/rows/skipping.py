"""`on_bad_files`: what to do with a row or a shard that cannot be read."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from ...errors import SetupError, ShardError, warn
from ...shards.scanned_shard import ScannedShard
from ...shards.shard import DATA_FAULTS, Shard
from .locations import Fetch, Location, Row

T = TypeVar("T")


class Skipper:
    """Raises the error of a bad file, or else counts the rows that are left out and says so."""

    def __init__(self, mode: str, rows: int = 0) -> None:
        self.mode = mode
        self.rows = rows
        self._reported_rows = rows
        self._uncounted_tars = 0
        self._last_message = ""

    def add(self, rows: int) -> None:
        """Count rows that a worker has left out and has reported itself."""
        self.rows += rows
        self._reported_rows += rows

    def skip(self, error: ShardError, rows: int | None = 1) -> None:
        """Leave out `rows` rows because of `error`. None stands for a tar whose rows cannot be counted."""
        if self.mode == "error" or isinstance(error, SetupError):
            raise error
        if rows is None:
            self._uncounted_tars += 1
        else:
            self.rows += rows
        if self.mode == "warn" and str(error) != self._last_message:
            warn(str(error))
        self._last_message = str(error)

    def skip_shard(self, error: ShardError, shard: Shard, by_pose: bool, given: int = 0) -> None:
        """Leave out the rest of a shard, of which `given` rows have already come."""
        if not isinstance(shard, ScannedShard) or shard.scanned:
            self.skip(error, shard.count(by_pose) - given)
        elif shard.record and shard.record.rows is not None and not by_pose:
            self.skip(error, shard.record.rows - given)
        else:
            self.skip(error, None)

    def good(
        self, fetched: Iterable[tuple[T, Location | ShardError, Fetch]], make: Callable[[Location, Fetch], Row]
    ) -> Iterator[tuple[T, Row]]:
        """The rows that `make` can make, each after its tag."""
        for tag, location, fetch in fetched:
            try:
                if isinstance(location, ShardError):
                    raise location
                row = make(location, fetch)
            except DATA_FAULTS as error:
                self.skip(error)
            else:
                yield tag, row

    def report(self) -> None:
        """Warn of what has been left out since the last report."""
        rows, tars = self.rows - self._reported_rows, self._uncounted_tars
        self._reported_rows, self._uncounted_tars = self.rows, 0
        if rows or tars:
            more = f", and all rows of {tars} tars that could not be read" if tars else ""
            warn(f"Left out {rows} rows{more}. `pose-shards verify` lists the causes.")
