"""The `Dataset` that a load returns. It differs from the usual one only in `train_test_split`."""

import functools
from typing import Any

import datasets
import numpy as np

from ..errors import UsageError
from ..read.scanning import part_of_name

_GROUP = "pose_shards_group"
# These methods make a new plain `Dataset`. The others copy theirs, which keeps its class.
_DERIVING = ("select", "shuffle", "sort", "filter", "map", "flatten_indices", "add_column", "add_item", "cast")


class PoseDataset(datasets.Dataset):
    def train_test_split(
        self, test_size: float | None = None, train_size: float | None = None, *arguments: Any, **options: Any
    ) -> datasets.DatasetDict:
        """As in `datasets`, but each sequence and each pose stays on one side. The sizes then hold only roughly."""
        groups = self._groups()
        _, first_rows, group_of_row = np.unique(groups, return_index=True, return_inverse=True)
        if len(first_rows) == len(self):
            return as_ours(super().train_test_split(test_size, train_size, *arguments, **options))
        sizes = [test_size, train_size]
        for position, size in enumerate(sizes):
            if type(size) is int:  # It counts rows.
                sizes[position] = max(round(size * len(first_rows) / len(self)), 1)
        stratum = options.get("stratify_by_column") or next(iter(arguments[1:2]), None)
        one_of_each = datasets.Dataset.from_dict({_GROUP: range(len(first_rows))})
        if stratum in self.column_names:
            values = self.select_columns(stratum).with_format(None)[first_rows.tolist()][stratum]
            one_of_each = one_of_each.add_column(stratum, values).cast_column(stratum, self.features[stratum])
        if len(first_rows) < 2:
            raise UsageError(
                "All rows are of one sequence or pose, so a random split would test on neighbours of training rows. "
                "Choose the two parts with select() or filter()."
            )
        sides = datasets.DatasetDict()
        for name, side in one_of_each.train_test_split(*sizes, *arguments, **options).items():
            rank = np.full(len(first_rows), -1)
            rank[side[:][_GROUP]] = np.arange(len(side))
            rows = np.flatnonzero(rank[group_of_row] >= 0)
            if options.get("shuffle", next(iter(arguments), True)):
                rows = np.random.default_rng(rank + 1).permutation(rows)
            sides[name] = self.select(rows)
        return sides

    def _groups(self) -> np.ndarray:
        """Return a number for each row, which the rows of one sequence share, or else those of one pose or sample."""
        names = [name for name in ("name", "sequence", "pose_id", "key", "source") if name in self.column_names]
        if not names:
            return np.arange(len(self))
        numbers: dict[Any, int] = {}
        groups = []
        for position, row in enumerate(self.select_columns(names).with_format(None)):
            sequence = row.get("sequence") or part_of_name(row.get("name"), "sequence")
            pose = row["pose_id"] if row.get("pose_id") is not None else row.get("key", position)
            groups.append(numbers.setdefault(str(sequence) if sequence else (row.get("source"), pose), len(numbers)))
        return np.array(groups, np.int64)


def as_ours(loaded: Any) -> Any:
    """Turn a `Dataset`, or each one in a dict or a list, into a `PoseDataset`."""
    if type(loaded) is datasets.Dataset:
        loaded.__class__ = PoseDataset
    elif isinstance(loaded, (dict, list, tuple)):
        for inner in loaded.values() if isinstance(loaded, dict) else loaded:
            as_ours(inner)
    return loaded


def _keeping_class(method: Any) -> Any:
    @functools.wraps(method)
    def derive(*arguments: Any, **options: Any) -> Any:
        return as_ours(method(*arguments, **options))

    return derive


for _name in _DERIVING:
    setattr(PoseDataset, _name, _keeping_class(getattr(datasets.Dataset, _name)))
