"""The rows that a reader has, and where each lies: by number, by key or by pose."""

import bisect
import copy
import functools
import hashlib
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import NamingError, UsageError, abbreviate
from ..shards import shard_set as shard_sets
from ..shards.shard import Shard
from ..storage.source import Source
from . import fetching, subsets
from .columns import Columns, outputs_of
from .fetching import Request
from .rows import Numbering, RowMaker, Skipper, readable, schema_of


@dataclass(frozen=True)
class Options:
    split: str
    rows: str
    columns: Columns
    decode: bool
    on_bad_files: str
    views: subsets.Views | None
    filters: tuple[subsets.Filter, ...] = ()


class Selection:
    """The rows of a split that the filters keep. Each process makes its own, from the source and the options."""

    def __init__(self, source: Source, options: Options) -> None:
        self.options, self.by_pose = options, options.rows == "pose"
        self.skipper = Skipper(options.on_bad_files)
        shard_set = shard_sets.open_set(source)
        self.identity = shard_set.identity
        self.shards = readable(shard_set.split(options.split).shards, self.skipper, self.by_pose)
        self.skipper.report()
        self.flat = bool(self.shards) and self.shards[0].pose_range is None
        if options.views and self.flat:
            raise UsageError(f"views= needs poses, and {source.label} holds flat samples.")
        self.schema = schema_of(shard_set, self.shards)
        self.maker = RowMaker(outputs_of(self.schema, options.columns, self.shards), self.by_pose, options.decode)
        self._numbering = Numbering(self.shards, self.by_pose)
        self._kept = self._filter()

    def refiltered(self, options: Options) -> "Selection":
        """The same open shards under other filters."""
        twin = copy.copy(self)
        twin.options = options
        twin._kept = twin._filter()
        return twin

    def _filter(self) -> np.ndarray | None:
        """The numbers of the rows that the filters keep, or None if there are no filters."""
        views, filters = self.options.views, list(self.options.filters)
        if views and (views.names or not self.by_pose):
            filters.append(views)
        if not filters:
            return None
        fetching.load_indexes(self.shards)
        if views and (unknown := set(views.names).difference(*(shard.index.views for shard in self.shards))):
            known = abbreviate(self.shards[0].index.views) if self.shards else "none"
            raise UsageError(f"No pose has the view {abbreviate(sorted(unknown))}. The first shard has {known}.")
        kept = [np.empty(0, np.int64)]
        for shard, start in zip(self.shards, self._numbering.starts, strict=False):
            mask = np.logical_and.reduce([each.mask(shard) for each in filters])
            if self.by_pose:
                mask = np.logical_or.reduceat(mask, np.asarray(shard.index.pose_starts)[:-1])
            kept.append(start + np.flatnonzero(mask))
        return np.concatenate(kept)

    def __len__(self) -> int:
        return len(self._numbering if self._kept is None else self._kept)

    def locate(self, item: int | str) -> Request:
        if isinstance(item, str):
            return self._find(item)
        numbering, kept = self._numbering, self._kept
        length, at = numbering.starts[-1] if kept is None else len(kept), operator.index(item)
        if not -length <= at < length:
            raise IndexError(f"Row {at} is out of range: there are {length}.")
        return numbering.locate(at % length if kept is None else int(kept[at]))

    def _find(self, key: str) -> Request:
        found = []
        if self.flat:
            found = self._flat_keys.get(key, [])
        elif parts := re.fullmatch(r"pose_([0-9]{1,18})(?:/(.+))?", key, re.DOTALL):
            shard_number, shard, pose = self._holding(int(parts[1]))
            index = shard.index
            if self.by_pose:
                found = [] if parts[2] else [(shard_number, pose)]
            else:
                lines = range(index.pose_starts[pose], index.pose_starts[pose + 1])
                found = [(shard_number, line) for line in lines if index.views[index.view_of[line]] == parts[2]]
        requests = [(self.shards[at], number) for at, number in found if self._keeps(at, number)]
        if len(requests) > 1:
            raise NamingError(
                f"The key {key} is in {abbreviate([shard.label for shard, _ in requests])}. Ask by row number."
            )
        if not requests:
            raise KeyError(f"There is no row {key!r} with rows={self.options.rows!r}.")
        return requests[0]

    @functools.cached_property
    def _flat_keys(self) -> dict[str, list[tuple[int, int]]]:
        keys: dict[str, list[tuple[int, int]]] = {}
        for shard_number, shard in enumerate(self.shards):
            for line, view in enumerate(shard.index.view_of):
                keys.setdefault(shard.index.views[view], []).append((shard_number, line))
        return keys

    def _holding(self, pose_id: int) -> tuple[int, Shard, int]:
        """The number of the shard with this pose, the shard, and the pose's number in it."""
        for shard_number, shard in enumerate(self.shards):
            if (span := shard.pose_range) and span[0] <= pose_id <= span[1]:
                index = shard.index
                line = bisect.bisect_left(index.pose_of, pose_id)
                if index.pose_of[line] == pose_id:
                    return shard_number, shard, bisect.bisect_left(index.pose_starts, line)
        raise KeyError(f"There is no pose {pose_id}.")

    def _keeps(self, shard_number: int, number: int) -> bool:
        kept, overall = self._kept, self._numbering.starts[shard_number] + number
        return kept is None or overall in kept[(at := np.searchsorted(kept, overall)) : at + 1]

    def lines(self, shard: Shard, number: int, epoch: int) -> Sequence[int]:
        """The rows of the shard's index that make one row here."""
        if not self.by_pose:
            return (number,)
        lines, views = self.maker.lines(shard.index, number), self.options.views
        return views.among(shard.index, lines, epoch) if views else lines

    def pose_id(self, pose: int | str) -> int:
        return subsets.pose_named(self.shards, pose) if isinstance(pose, str) else operator.index(pose)

    def pose_lines(self, pose_id: int, epoch: int) -> tuple[Shard, Sequence[int]]:
        """The shard with a pose, and the rows of its index that are the selected views of that pose."""
        shard_number, shard, pose = self._holding(pose_id)
        if self.by_pose:
            lines = self.lines(shard, pose, epoch) if self._keeps(shard_number, pose) else ()
        else:
            first, end = shard.index.pose_starts[pose : pose + 2]
            lines = [line for line in range(first, end) if self._keeps(shard_number, line)]
        if not lines:
            raise KeyError(f"Pose {pose_id} is not in this part of the set.")
        return shard, lines

    def labels(self) -> list[Any]:
        fetching.load_indexes(self.shards)
        labels = []
        for shard in self.shards:
            each = subsets.labels_of(shard)
            labels += [each[line] for line in shard.index.pose_starts[:-1]] if self.by_pose else each
        return labels if self._kept is None else [labels[number] for number in self._kept.tolist()]

    def fingerprint(self) -> str:
        options = self.options
        marks = [shard.entry.sha256 if shard.entry else (shard.name, shard.index.names()) for shard in self.shards]
        return hashlib.sha256(repr((marks, options.rows, options.views, options.filters)).encode()).hexdigest()[:16]

    def shard_starts(self) -> np.ndarray:
        starts = np.array(self._numbering.starts)
        return starts if self._kept is None else np.searchsorted(self._kept, starts)
