"""The options that `ShardReader` and `load_dataset` share."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..codecs.registry import Decoders
from ..errors import UsageError, abbreviate, one_of
from ..format.index import Index
from ..shards.shard import Shard
from . import shuffling
from .columns import Columns


@dataclass(frozen=True)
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
        if self.names:
            return [line for line in lines if index.views[index.view_of[line]] in self.names]
        order = shuffling.permutation(len(lines), shuffling.key("views", self.seed, epoch, index.pose_of[lines[0]]))
        return [lines[at] for at in sorted(order[: self.count].tolist())]

    def check(self, shards: Sequence[Shard]) -> None:
        if shards and shards[0].pose_range is None:
            raise UsageError(f"views= needs poses, and {shards[0].label} holds flat samples.")
        unknown = set(self.names)
        if unknown and all(unknown := unknown - set(shard.index.views) for shard in shards):
            known = abbreviate(shards[0].index.views) if shards else "none"
            raise UsageError(f"No pose has the view {abbreviate(sorted(unknown))}. The first shard has {known}.")


@dataclass(frozen=True)
class ReadOptions:
    rows: str = "view"
    columns: Columns = None
    decode: bool = True
    decoders: Decoders | None = None
    views: Views | None = None
    on_bad_files: str = "error"

    def __post_init__(self) -> None:
        one_of("rows", self.rows, ("view", "pose"))
        one_of("on_bad_files", self.on_bad_files, ("error", "warn", "skip"))
