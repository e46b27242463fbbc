"""The options that `ShardReader` and `load_dataset` share."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np

from ...codecs.registry import Decoders
from ...errors import UsageError, abbreviate, one_of
from ...format.index import Index
from ...shards.shard import Shard
from . import shuffling
from .columns import Columns

Rows = Literal["view", "pose"]
OnBadFiles = Literal["error", "warn", "skip"]


@dataclasses.dataclass(frozen=True)
class Views:
    """Some views of each pose: those with these names, or `count` of them, drawn by seed, epoch and pose."""

    names: tuple[str, ...]
    count: int
    seed: int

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
