"""Choosing and grouping the rows of a table by their fields."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import UsageError, abbreviate, at_least, warn
from ..format import schema as schemas
from ..read.decoding import Skipper
from . import scanning, shuffling
from .columns import Columns, as_mapping
from .combined_rows import Clips
from .keys import as_python
from .row_table import Row, RowTable, Subset


@dataclass(frozen=True)
class Part:
    """Each value of the field `by` has a fixed place between 0 and 1, whatever other rows come or go."""

    by: str
    seed: int
    low: float
    high: float
    depth: int  # Partitioning a part again needs places that have nothing to do with the first ones.


@dataclass(frozen=True)
class Label:
    text: str


class Typed(str):
    """A value from the command line, which stands for the number that it spells where the field holds numbers."""


def text_of(value: Any) -> str:
    """The same for equal values, whatever their dtype."""
    if type(value) is int:
        return f"{value}"
    array = np.asarray(value)
    if array.dtype.kind == "f" and np.all(np.abs(array) < 1 << 62) and np.all(array == np.round(array)):
        array = array.astype(np.int64)
    return repr(array.tolist())


def row_values(table: RowTable, field: str, skipper: Skipper) -> tuple[np.ndarray, list[Any]]:
    """One value for each row that can be read. The views of a pose row, or the frames of a clip, must agree on it."""
    numbers, found = scanning.values(table, [field], skipper)
    values = found[field]
    name = max((name for name in table.queryable if f"{field}.".startswith(f"{name}.")), key=len, default=None)
    if name and table.queryable[name].many:
        for at, items in enumerate(values):
            distinct = {text_of(item): item for item in items if item is not None}
            if len(distinct) > 1:
                raise UsageError(
                    f"{table.locate(int(numbers[at]), 0, ()).row['key']} has several values of {field}: "
                    f"{abbreviate(list(distinct))}. Choose among view rows, or with a function."
                )
            values[at] = next(iter(distinct.values()), None)
    return numbers, values


def grouped(table: RowTable, field: str, skipper: Skipper) -> tuple[np.ndarray, list[str], np.ndarray]:
    """The rows that can be read, the distinct values of a field as text, and each row's position among those."""
    numbers, values = row_values(table, field, skipper)
    codes: dict[str, int] = {}
    for at, value in enumerate(values):
        if value is None or isinstance(value, dict):
            key = table.locate(int(numbers[at]), 0, ()).row["key"]
            raise UsageError(f"{key} has no single value of {field}, so it fits no group. Leave it out with where().")
        values[at] = codes.setdefault(repr(value) if type(value) is str else text_of(value), len(codes))
    return numbers, list(codes), np.array(values, np.int64)


def label_field(table: RowTable) -> str:
    if (name := schemas.label_column(table.queryable)) is None:
        raise UsageError(f"{table.label} has no labels. Its columns are {abbreviate(list(table.queryable))}.")
    return name


def partition(table: RowTable, fractions: Sequence[float], by: str, seed: int, skipper: Skipper) -> list[Subset]:
    if np.ndim(fractions) != 1:
        raise UsageError(f"partition takes a fraction for each part, such as [0.8, 0.2], not {fractions!r}.")
    if not len(fractions) or min(fractions) < 0 or not math.isclose(sum(fractions), 1, abs_tol=1e-6):
        raise UsageError(f"The fractions {list(fractions)} must not be negative, and must add up to 1.")
    if "frames" in table.fixed and by in ("pose", "pose_id", "key", "frame"):
        raise UsageError("Clips overlap, so their frames would be on both sides. Partition them with by='sequence'.")
    if by in ("pose", "pose_id") and (ids := table.from_index("pose_id")) is not None:
        numbers, keys = np.arange(len(table)), ids
    elif by == "pose":
        numbers, found = scanning.values(table, [name for name in ("key", "pose_id") if name in table.fixed], skipper)
        pairs = zip(found["key"], found.get("pose_id", itertools.repeat(None)), strict=False)
        keys = np.array([shuffling.key(key) if pose is None else pose for key, pose in pairs], np.uint64)
    else:
        numbers, texts, codes = grouped(table, label_field(table) if by == "label" else by, skipper)
        keys = np.array([shuffling.key(text) for text in texts], np.uint64)[codes]
    depth = sum(isinstance(rule, Part) for rule in table.order()[-1])
    places = (shuffling.mix(keys, shuffling.key("partition", seed, depth)) >> np.uint64(11)) / (1 << 53)
    edges = [0.0, *itertools.accumulate(map(float, fractions[:-1])), 1.0]
    counts = np.diff(np.searchsorted(distinct := np.unique(places), edges))
    for count, fraction in zip(counts.tolist(), fractions, strict=True):
        if count < (mean := len(distinct) * fraction) - 4 * math.sqrt(mean * abs(1 - fraction)) - 1:
            warn(
                f"The part for {fraction} has only {count} of {len(distinct)} values of {by}. If this set was packed "
                "from a part of a partition, partition it with another seed= than that had."
            )
    return [
        Subset(table, numbers[(low <= places) & (places < high)], Part(by, seed, low, high, depth))
        for low, high in itertools.pairwise(edges)
    ]


def with_label(table: RowTable, label: Any, skipper: Skipper) -> Subset:
    label, (numbers, labels) = as_python(label), row_values(table, label_field(table), skipper)
    ranks = {np.ndim(each) for each in labels if each is not None}
    if np.asarray(label).dtype.kind not in "biuf" or (ranks and np.ndim(label) not in ranks):
        raise UsageError(
            f"No label has the form of {label!r}. with_label takes one label; for any of several, "
            "use where({'label': [1, 5]})."
        )
    text = text_of(label)
    return Subset(table, numbers[[each is not None and text_of(each) == text for each in labels]], Label(text))


def where(
    table: RowTable, condition: Mapping[str, Any] | Callable[[Row], Any], columns: Columns, skipper: Skipper
) -> RowTable:
    if callable(condition):
        rows = scanning.rows(table, as_mapping(list(table.columns) if columns is None else columns), skipper)
        return Subset(table, [number for number, row in rows if condition(row)])
    if not isinstance(condition, Mapping) or columns is not None:
        raise UsageError("where takes a dict from fields to values, or a function of a row and its columns=.")
    # What the indexes can answer comes first, so that fewer files are read for the rest.
    for field in sorted(condition, key=lambda field: field not in (*table.fixed, "label")):
        numbers, values = row_values(table, field, skipper)
        table = Subset(table, numbers[_matching(field, values, condition[field])])
    return table


def _matching(field: str, values: list[Any], wanted: Any) -> np.ndarray:
    wanted = as_python(wanted)
    several = isinstance(wanted, Iterable) and not isinstance(wanted, (str, bytes, Mapping))
    choices = list(map(as_python, wanted)) if several else [wanted]
    if wrong := [each for each in choices if callable(each) or isinstance(each, (list, tuple, set, Mapping))]:
        raise UsageError(
            f"where compares {field} with single values, and {wrong[0]!r} is none. For other tests, give a function of "
            "the row: where(lambda row: ..., columns=[...])."
        )
    accepted: dict[Any, set[Any]] = {}
    mask = np.zeros(len(values), bool)
    for at, value in enumerate(values):
        is_array = isinstance(value, (np.ndarray, np.generic))
        if isinstance(value, (list, tuple, set, dict)) or (is_array and value.size != 1):
            raise UsageError(
                f"{field} holds several values in a row, so compare it in a function: where(lambda row: ...)."
            )
        kind, value = (value.dtype, value.item()) if is_array else (type(value), value)
        if kind not in accepted:
            accepted[kind] = {_like(choice, value, kind) for choice in choices}
        mask[at] = value in accepted[kind]
    if not mask.any():
        _refuse_other_kind(field, values, choices)
    return mask


def _refuse_other_kind(field: str, values: list[Any], choices: list[Any]) -> None:
    """Asking for text where there are only numbers, or the reverse, is a slip and no empty result."""
    held = {_is_text(value) for value in values if value is not None}
    for choice in choices if held else ():
        if choice is not None and not isinstance(choice, Typed) and _is_text(choice) not in held:
            raise UsageError(f"{field} holds {'text' if True in held else 'numbers'}, so it is never {choice!r}.")


def _is_text(value: Any) -> bool:
    return isinstance(value, (str, bytes)) or getattr(value, "dtype", np.dtype(int)).kind in "US"


def _like(choice: Any, value: Any, kind: Any) -> Any:
    """A wanted value as a field of this kind would hold it: 0.1 finds a float32 0.1."""
    if isinstance(choice, Typed) and isinstance(value, (int, float)):
        text = {"true": "1", "false": "0"}.get(choice.lower(), choice)
        if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", text, re.IGNORECASE):
            choice = int(text) if text.lstrip("+-").isdecimal() else float(text)
    if isinstance(choice, str) and isinstance(value, bytes):
        return choice.encode()
    is_float = isinstance(choice, float) and isinstance(kind, np.dtype) and kind.kind == "f"
    return kind.type(choice).item() if is_float else choice


def clips(table: RowTable, length: int, step: int, stride: int, skipper: Skipper) -> Clips:
    for name, value in (("length", length), ("step", step), ("stride", stride)):
        at_least(name, value, 1)
    if "view" not in table.fixed or "frames" in table.fixed or any(each.computed for each in table.columns.values()):
        raise UsageError("clips are made of view rows as they are stored. Use rows='view', and crop after clips.")
    if "frames" in table.columns:
        raise UsageError("clips need the name 'frames'. Rename that column with columns={...}.")
    unnamed = UsageError(
        f"clips need poses named like walk/7, as {{frame}} in a pattern gives, and {table.label} has none."
    )
    if "name" not in table.queryable and not {"sequence", "frame"} <= table.queryable.keys():
        raise unnamed
    by = ["sequence", "view", *["source"] * ("source" in table.fixed)]
    numbers, found = scanning.values(table, [*by, "frame"], skipper)
    tracks: list[Any] = [None] * len(table)
    frames = [0] * len(table)
    for number, frame, *track in zip(numbers.tolist(), found["frame"], *(found[name] for name in by), strict=True):
        if frame is not None:
            tracks[number], frames[number] = tuple(track), int(frame)
    if (loose := found["frame"].count(None)) == len(numbers) > 0:
        raise unnamed
    if loose:
        warn(f"{loose:,} rows are in no clip, since their poses are not named like walk/7.")
    return Clips(table, tracks, frames, int(length), int(step), int(stride))
