"""Which rows of a shard a reader keeps: a part of a partition, one label, or some views.

Each filter gives a mask over the rows of an index. They are small values, so a reader pickles without its rows.
"""

import base64
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ..codecs import npy
from ..errors import UsageError
from ..format import schema as schemas
from ..format.index import Index
from ..shards.indexing import checksum
from ..shards.shard import Shard
from . import shuffling
from .rows import RowMaker


class Filter(Protocol):
    def mask(self, shard: Shard) -> np.ndarray: ...


def labels_of(shard: Shard) -> list[Any]:
    """The label of each row. Our indexes hold them; for other tars, the label members are read."""
    index = shard.index
    if (column := schemas.label_column(index.columns)) is None:
        return [None] * len(index.pose_of)
    cells = index.column(column)
    labels: list[Any] = []
    for stored, member in zip(index.labels(), cells, strict=True):
        if isinstance(stored, str):
            labels.append(npy.loads(base64.b64decode(stored)))
        else:
            labels.append(
                RowMaker.value(shard, member, shard.read(member)) if stored is None and member >= 0 else stored
            )
    return labels


def pose_named(shards: Iterable[Shard], name: str) -> int:
    """The id of the pose with this text in its column `name`. The checksums spare reading the other names."""
    wanted = name.encode(errors="replace")
    for shard in shards:
        if shard.pose_range and "name" in shard.schema:
            index = shard.index
            for pose_id, member in zip(index.pose_of, index.column("name"), strict=True):
                likely = member >= 0 and (not index.checked or index.checksums[member] == checksum(wanted))
                if likely and shard.read(member) == wanted:
                    return pose_id
    raise KeyError(
        f"No pose is named {name!r}. Give a name, an id such as 12, or to the command a range such as 12-15."
    )


def label_text(label: Any) -> str:
    """The same for labels of equal value, whatever their dtype."""
    if type(label) is int:
        return f"{label}"
    array = np.asarray(label)
    if array.dtype.kind == "f" and np.all(np.abs(array) < 1 << 62) and np.all(array == np.round(array)):
        array = array.astype(np.int64)
    return repr(array.tolist())


@dataclass(frozen=True)
class Part:
    """A pose or a label has its own fixed place between 0 and 1, so other poses coming or going do not move it."""

    by: str
    seed: int
    low: float
    high: float
    depth: int  # Partitioning a part again needs places that have nothing to do with the first ones.

    def mask(self, shard: Shard) -> np.ndarray:
        index = shard.index
        if self.by == "label":
            labels = labels_of(shard)
            if any(label is None for label in labels):
                raise UsageError(f"{shard.label} has rows without a label, so it cannot be partitioned by label.")
            values = _keys([label_text(label) for label in labels])
        else:
            values = _keys(index.views)[np.asarray(index.view_of)] if index.flat else np.asarray(index.pose_of)
        places = (shuffling.mix(values, shuffling.key("partition", self.seed, self.depth)) >> np.uint64(11)) / (1 << 53)
        return (self.low <= places) & (places < self.high)


def _keys(texts: Sequence[str]) -> np.ndarray:
    known = {text: shuffling.key(text) for text in set(texts)}
    return np.array([known[text] for text in texts], np.uint64)


@dataclass(frozen=True)
class Label:
    text: str

    def mask(self, shard: Shard) -> np.ndarray:
        return np.array([label is not None and label_text(label) == self.text for label in labels_of(shard)], bool)


@dataclass(frozen=True)
class Views:
    """Some views of each pose: those with these names, or `count` of them, drawn by seed, epoch and pose."""

    names: tuple[str, ...]
    count: int
    seed: int

    @classmethod
    def of(cls, views: int | str | Sequence[str], seed: int) -> "Views":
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

    def mask(self, shard: Shard) -> np.ndarray:
        index = shard.index
        kept, starts = np.zeros(len(index.pose_of), bool), index.pose_starts
        for pose in range(len(starts) - 1):
            kept[self.among(index, range(starts[pose], starts[pose + 1]), 0)] = True
        return kept
