"""The config of the `datasets` builder. All of its fields go into the key of the Arrow cache."""

import bisect
import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import datasets

from ..errors import UsageError, one_of
from ..read.rows.options import ReadOptions
from ..read.rows.row_table import RowTable
from .encoded_rows import RowEncoder
from .ranks import Even

RowRanges = tuple[tuple[str, int, int], ...]  # A split, a first row and an end, for each run of rows to prepare.


class Slices:
    """`split` is what `load_dataset` takes: one expression, or a list or dict of them."""

    def __init__(self, split: Any, lengths: Mapping[str, int]) -> None:
        self._lengths = lengths
        pieces = sorted(piece for expression in _expressions(split) for piece in self._pieces(expression))
        self._runs: dict[str, list[range]] = {}
        for name, start, end in pieces:
            runs = self._runs.setdefault(name, [])
            if runs and start <= runs[-1].stop:
                runs[-1] = range(runs[-1].start, max(runs[-1].stop, end))
            else:
                runs.append(range(start, end))
        self.saves_rows = any(sum(map(len, runs)) < lengths[name] for name, runs in self._runs.items())
        self.has_empty_piece = any(start >= end for _, start, end in pieces)

    def _pieces(self, expression: Any) -> list[tuple[str, int, int]]:
        is_instruction = isinstance(expression, datasets.ReadInstruction)
        instruction = expression if is_instruction else datasets.ReadInstruction.from_spec(str(expression))
        return [
            (piece.splitname, piece.from_ or 0, self._lengths[piece.splitname] if piece.to is None else piece.to)
            for piece in instruction.to_absolute(self._lengths)
        ]

    @property
    def row_ranges(self) -> RowRanges:
        return tuple((name, run.start, run.stop) for name, runs in self._runs.items() for run in runs)

    def in_cache(self, expression: Any) -> str:
        """The same rows, counted among the prepared ones."""
        pieces = []
        for name, start, end in self._pieces(expression):
            runs = self._runs[name]
            position = bisect.bisect_right(runs, start, key=lambda run: run.start) - 1
            first = sum(map(len, itertools.islice(runs, position))) + start - runs[position].start
            pieces.append(f"{name}[{first}:{first + end - start}]")
        return "+".join(pieces)


def _expressions(split: Any) -> list[Any]:
    if isinstance(split, dict):
        return list(split.values())
    return list(split) if isinstance(split, (list, tuple)) else [split]


def has_slice(split: Any) -> bool:
    return any("[" in str(expression) for expression in _expressions(split))


def map_expressions(function: Any, split: Any) -> Any:
    """What `function` gives for each expression, in the container that `datasets` would return."""
    if isinstance(split, dict):
        return datasets.DatasetDict({name: function(expression) for name, expression in split.items()})
    if isinstance(split, (list, tuple)):
        return type(split)(map(function, split))
    return function(split)


@dataclasses.dataclass(eq=False)
class PoseShardsConfig(datasets.BuilderConfig, ReadOptions):
    """The `ReadOptions`, and the further options of `load_dataset`, which describes them."""

    images: str = "pil"
    arrays: str = "numpy"
    indexed: bool = True
    shuffle: int | None = None
    even: Even = None
    splits: tuple[str, ...] | None = None  # Only these are prepared.
    row_ranges: RowRanges | None = None  # Only these rows of them are prepared.
    identity: str = ""  # It changes with the data, the decoders and the package, and so renews the cache.

    def check(self) -> None:
        one_of("images", self.images, ("pil", "numpy"))
        one_of("arrays", self.arrays, ("numpy", "arrow"))
        one_of("even", self.even, ("pad", "drop", None))
        if self.shuffle is not None and type(self.shuffle) is not int:
            raise UsageError(f"shuffle is {self.shuffle!r}, but must be a seed, as in shuffle=0.")

    @property
    def is_ordered(self) -> bool:
        """Whether a stream has the order and the ranks of `Sampler`."""
        return self.shuffle is not None or self.even is not None

    def encoder(self, table: RowTable) -> RowEncoder:
        return RowEncoder(table, self.images, self.arrays, skipping=self.on_bad_files != "error")
