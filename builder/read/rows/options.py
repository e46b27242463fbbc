"""The options that `ShardReader` and `load_dataset` share."""

import dataclasses
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, TypeVar, get_args

import numpy as np

from ...codecs.registry import Decoders
from ...errors import SetupError, ShardError, UsageError, abbreviate, one_of, warn
from ...format.index import Index
from ...shards.frame_shard import as_read
from ...shards.scanned_shard import ScannedShard
from ...shards.shard import DATA_FAULTS, Shard
from . import shuffling
from .columns import Columns, Fetch, Location, Row

Rows = Literal["view", "pose"]
OnBadFiles = Literal["error", "warn", "skip"]

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Views:
    """Some views of each pose: those with these names, or `count` of them, drawn by seed, epoch and pose."""

    names: tuple[str, ...]
    count: int
    seed: int

    def __repr__(self) -> str:
        """Stored checkpoints hold a hash of this text."""
        return f"Views(names={self.names!r}, count={self.count!r}, seed={self.seed!r})"

    @classmethod
    def of(cls, views: int | str | Sequence[str] | None, seed: int) -> "Views | None":
        if views is None:
            return None
        if isinstance(views, str):
            return cls((views,), 0, seed)
        if isinstance(views, (int, np.integer)):
            if views >= 1 and not isinstance(views, bool):
                return cls((), operator.index(views), seed)
        elif views and all(isinstance(name, str) for name in views):
            return cls(tuple(sorted(views)), 0, seed)
        raise UsageError(f"views is {views!r}, but must be a list of view names, or a number of at least 1.")

    def among(self, index: Index, lines: Sequence[int], epoch: int) -> Sequence[int]:
        """The chosen ones among the lines that one pose has in an index."""
        if self.names:
            return [line for line in lines if index.views[index.view_of[line]] in self.names]
        key = shuffling.key("views", self.seed, epoch, index.pose_of[lines[0]])
        drawn = shuffling.permutation(len(lines), key)[: self.count]
        return [lines[position] for position in sorted(drawn.tolist())]

    def check(self, shards: Sequence[Shard]) -> None:
        """Refuse names that no pose has. It loads indexes only until each name has been seen."""
        if not shards:
            return
        if shards[0].pose_range is None:
            raise UsageError(f"views= needs poses, and {shards[0].label} holds flat samples.")
        unknown = set(self.names)
        for shard in shards:
            if unknown:
                unknown -= set(shard.index.views)
        if unknown:
            known = abbreviate(shards[0].index.views)
            raise UsageError(f"No pose has the view {abbreviate(sorted(unknown))}. The first shard has {known}.")


@dataclasses.dataclass(kw_only=True, eq=False)
class ReadOptions:
    """The one list of the options that shape rows. `ShardReader` describes them, and the builder's config has them."""

    rows: Rows = "view"
    columns: Columns = None
    decode: bool = True
    decoders: Decoders | None = None
    views: int | Sequence[str] | None = None
    seed: int = 0
    on_bad_files: OnBadFiles = "error"

    def checked(self) -> "ReadOptions":
        """A copy with just these options, which the caller's later changes to a list or a dict do not reach."""
        one_of("rows", self.rows, get_args(Rows))
        one_of("on_bad_files", self.on_bad_files, get_args(OnBadFiles))
        Views.of(self.views, self.seed)
        return ReadOptions(**{name: _copied(getattr(self, name)) for name in READ_OPTIONS})

    @property
    def chosen_views(self) -> Views | None:
        return Views.of(self.views, self.seed)


READ_OPTIONS = tuple(option.name for option in dataclasses.fields(ReadOptions))


def _copied(value: Any) -> Any:
    return value.copy() if isinstance(value, (list, dict)) else value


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
            self.skip(error, as_read(shard).count(by_pose) - given)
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
