"""The user's functions that a reader calls on each row, after all else."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .rows.row_table import RowTable

Function = Callable[[Any], Any]


@dataclass(frozen=True)
class Functions:
    """Each function comes after the start of the `RowId.sources` that it is for. An empty start fits every row."""

    steps: tuple[tuple[tuple[int, ...], Function], ...] = ()

    def __bool__(self) -> bool:
        return bool(self.steps)

    def then(self, function: Function) -> "Functions":
        return Functions((*self.steps, ((), function)))

    @classmethod
    def of_concat(cls, parts: Sequence["Functions"]) -> "Functions":
        if all(part == parts[0] for part in parts) and not parts[0].depends_on_source:
            return parts[0]
        steps = []
        for source, part in enumerate(parts):
            steps += [((source, *start), function) for start, function in part.steps]
        return cls(tuple(steps))

    @property
    def depends_on_source(self) -> bool:
        return any(start for start, _ in self.steps)

    def apply(self, row: Any, table: RowTable, number: int) -> Any:
        for start, function in self.steps:
            if not start or table.identify(number).sources[: len(start)] == start:
                row = function(row)
        return row

    def __call__(self, row: Any) -> Any:
        """Apply the functions to a row, which tells its outermost `source` alone."""
        source = row.get("source") if self.depends_on_source else None
        for start, function in self.steps:
            if not start or start[0] == source:
                row = function(row)
        return row
