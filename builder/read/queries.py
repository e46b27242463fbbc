"""Choosing and grouping the rows of a table by their fields, as those are in one epoch."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..errors import UsageError, abbreviate, at_least, warn
from ..format import schema as schemas
from . import scanning
from .rows import shuffling
from .rows.columns import Column, Columns, Row, as_mapping
from .rows.combined_rows import Clips
from .rows.keys import as_python
from .rows.options import Skipper
from .rows.row_table import RowKind, RowTable, Subset, canonical_pose_ids

_RANGE = re.compile(r"\s*([0-9]{1,18})\s*-\s*([0-9]{1,18})\s*")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)


@dataclass(frozen=True)
class PartRule:
    """The rule of one part of a partition. Each value of the field `by` has a fixed place between 0 and 1."""

    by: str
    seed: int
    low: float
    high: float
    depth: int  # Partitioning a part again needs places that have nothing to do with the first ones.

    def __repr__(self) -> str:
        """Stored checkpoints hold a hash of this text."""
        return f"Part(by={self.by!r}, seed={self.seed!r}, low={self.low!r}, high={self.high!r}, depth={self.depth!r})"


@dataclass(frozen=True)
class LabelRule:
    """The rule of `with_label`."""

    text: str

    def __repr__(self) -> str:
        """Stored checkpoints hold a hash of this text."""
        return f"Label(text={self.text!r})"


class Typed(str):
    """A value from the command line. Where the field holds numbers, it stands for one, or for a range such as 0-9."""


def text_of(value: Any) -> str:
    """The same for equal values, whatever their dtype."""
    if type(value) is int:
        return str(value)
    array = np.asarray(value)
    if array.dtype.kind == "f" and np.all(np.abs(array) < 1 << 62) and np.all(array == np.round(array)):
        array = array.astype(np.int64)
    return repr(array.tolist())


def _column_of(table: RowTable, field: str) -> Column | None:
    names = [name for name in table.queryable if f"{field}.".startswith(f"{name}.")]
    return table.queryable[max(names, key=len)] if names else None


def _is_ambiguous(table: RowTable, field: str) -> bool:
    """Whether a table with the same rows could have other values under this field's name."""
    column = _column_of(table, field)
    if column is None and field in ("sequence", "frame"):
        column = table.queryable.get("name")
    if column is None:
        return field in ("views", "frames")
    is_drawn = column.many and table.depends_on_epoch
    return column.borrowed or column.computed or column.has_own_decoders or is_drawn


def row_values(table: RowTable, field: str, epoch: int, skipper: Skipper) -> tuple[np.ndarray, list[Any]]:
    """One value for each row that can be read. The views of a pose row, or the frames of a clip, must agree on it."""
    numbers, columns = scanning.values(table, [field], epoch, skipper)
    column = _column_of(table, field)
    if column is None or not column.many:
        return numbers, columns[field]
    values = []
    for number, items in zip(numbers.tolist(), columns[field], strict=True):
        if column.nested:
            items = [item for of_frame in items for item in of_frame]
        distinct = {text_of(item): item for item in items if item is not None}
        if len(distinct) > 1:
            raise UsageError(
                f"{table.identify(number).key} has several values of {field}: {abbreviate(list(distinct))}. "
                "Choose among view rows, or with a function."
            )
        values.append(next(iter(distinct.values()), None))
    return numbers, values


class _Coded(NamedTuple):
    """A field's values in a form that lets a query look at each distinct one once."""

    numbers: np.ndarray  # The rows that can be read.
    values: list[Any]
    positions: np.ndarray  # For each of those rows, the position of its value.


def _coded(table: RowTable, field: str, epoch: int, skipper: Skipper) -> _Coded:
    distinct = scanning.distinct_values(table, field)
    if distinct:
        return _Coded(np.arange(len(table)), *distinct)
    numbers, values = row_values(table, field, epoch, skipper)
    return _Coded(numbers, values, np.arange(len(numbers)))


def grouped(table: RowTable, field: str, epoch: int, skipper: Skipper) -> tuple[np.ndarray, list[str], np.ndarray]:
    """The rows that can be read, the distinct values of a field as text, and each row's position among those."""
    numbers, values, positions = _coded(table, field, epoch, skipper)
    used, first_rows = np.unique(positions, return_index=True)
    groups: dict[str, int] = {}
    group_of_value = np.zeros(len(values), np.int64)
    for first_row, position in sorted(zip(first_rows.tolist(), used.tolist(), strict=True)):
        value = values[position]
        if value is None or isinstance(value, dict):
            key = table.identify(int(numbers[first_row])).key
            raise UsageError(f"{key} has no single value of {field}, so it fits no group. Leave it out with where().")
        group_of_value[position] = groups.setdefault(_group_text(value), len(groups))
    return numbers, list(groups), group_of_value[positions]


def label_field(table: RowTable) -> str:
    name = schemas.label_column(table.queryable)
    if name is None:
        raise UsageError(f"{table.label} has no labels. Its columns are {abbreviate(list(table.queryable))}.")
    return name


def partition(
    table: RowTable, fractions: Sequence[float], by: str | None, seed: int, epoch: int, skipper: Skipper
) -> list[Subset]:
    if np.ndim(fractions) != 1:
        raise UsageError(f"partition takes a fraction for each part, such as [0.8, 0.2], not {fractions!r}.")
    if not len(fractions) or min(fractions) < 0 or not math.isclose(sum(fractions), 1, abs_tol=1e-6):
        raise UsageError(f"The fractions {list(fractions)} must not be negative, and must add up to 1.")
    is_default = by is None
    sequences = None
    if by == "sequence" or (by is None and _may_have_sequences(table)):
        sequences = _coded(table, "sequence", epoch, skipper)
    if by is None:
        by = "sequence" if sequences and _has_any_value(sequences) else "pose"
    if table.kind is RowKind.CLIP and by in ("pose", "pose_id", "key", "frame"):
        raise UsageError("Clips overlap, so their frames would be on both sides. Partition them with by='sequence'.")
    if sequences and by == "sequence":
        numbers, keys, ambiguous = _sequence_keys(table, sequences, epoch, skipper)
    else:
        numbers, keys, ambiguous = _partition_keys(table, by, epoch, skipper)
    ambiguous = ambiguous or len(numbers) < len(table)
    depth = sum(isinstance(rule, PartRule) for rule in table.order()[-1])
    edges = [0.0, *itertools.accumulate(map(float, fractions[:-1])), 1.0]

    def places_of(keys: np.ndarray, seed: int) -> np.ndarray:
        return shuffling.uniform(keys, shuffling.key("partition", seed, depth))

    def has_empty_part(seed: int) -> bool:
        return not np.histogram(places_of(distinct, seed), edges)[0][np.array(fractions) > 0].all()

    distinct = np.unique(keys)
    if has_empty_part(seed):
        better = next(itertools.filterfalse(has_empty_part, range(1000)), None)
        remedy = "Ask for larger parts, or use more data." if better is None else f"With seed={better}, none is."
        if is_default and by == "sequence":
            remedy += " by='pose' splits a sequence too, but then validates on the neighbours of training frames."
        raise UsageError(
            f"A part of {list(fractions)} is empty, since the rows have {len(distinct)} values of {by}. {remedy}"
        )
    places = places_of(keys, seed)
    _warn_of_small_parts(np.unique(places), edges, fractions, by)
    return [
        Subset(table, numbers[(low <= places) & (places < high)], PartRule(by, seed, low, high, depth), ambiguous)
        for low, high in itertools.pairwise(edges)
    ]


def _may_have_sequences(table: RowTable) -> bool:
    return "sequence" in table.queryable or (table.has_poses and "name" in table.queryable)


def _has_any_value(coded: _Coded) -> bool:
    _, values, positions = coded
    return any(values[position] is not None for position in np.unique(positions).tolist())


def _sequence_keys(
    table: RowTable, sequences: _Coded, epoch: int, skipper: Skipper
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Like `_partition_keys`. A pose that is in no sequence is placed as with by="pose"."""
    numbers, values, positions = sequences
    keys = np.array([shuffling.key(_group_text(value)) for value in values], np.uint64)[positions]
    is_alone = np.array([value is None for value in values], bool)[positions]
    if is_alone.any():
        keys[is_alone] = _partition_keys(Subset(table, numbers[is_alone]), "pose", epoch, skipper)[1]
    return numbers, keys, _is_ambiguous(table, "sequence")


def _group_text(value: Any) -> str:
    return repr(value) if type(value) is str else text_of(value)


def _partition_keys(table: RowTable, by: str, epoch: int, skipper: Skipper) -> tuple[np.ndarray, np.ndarray, bool]:
    """The rows that can be read, the number that places each, and whether `by` alone fails to name those numbers."""
    pose_ids = table.from_index("pose_id") if by in ("pose", "pose_id") else None
    if pose_ids is not None:
        numbers, keys = np.arange(len(table)), pose_ids
    elif by == "pose":  # Samples have no pose id, and go by their keys.
        fields = ["key", "pose_id"] if table.has_poses else ["key"]
        numbers, columns = scanning.values(table, fields, epoch, skipper)
        pairs = zip(columns["key"], columns.get("pose_id", itertools.repeat(None)), strict=False)
        keys = np.array([shuffling.key(key) if pose_id is None else pose_id for key, pose_id in pairs], np.uint64)
    else:
        field = label_field(table) if by == "label" else by
        numbers, texts, group_of_row = grouped(table, field, epoch, skipper)
        keys = np.array([shuffling.key(text) for text in texts], np.uint64)[group_of_row]
        return numbers, keys, _is_ambiguous(table, field)
    if by == "pose" and table.is_mixed and "name" in table.queryable:
        canonical = canonical_pose_ids(Subset(table, numbers), keys)
        return numbers, canonical, not np.array_equal(canonical, keys)
    return numbers, keys, False


def _warn_of_small_parts(places: np.ndarray, edges: list[float], fractions: Sequence[float], by: str) -> None:
    """A part that is four standard deviations too small is no bad luck."""
    counts = np.diff(np.searchsorted(places, edges))
    for count, fraction in zip(counts.tolist(), fractions, strict=True):
        expected = len(places) * fraction
        deviation = math.sqrt(expected * abs(1 - fraction))
        if count < expected - 4 * deviation - 1:
            warn(
                f"The part for {fraction} has only {count} of {len(places)} values of {by}. If this set was packed "
                "from a part of a partition, partition it with another seed= than that had."
            )


def with_label(table: RowTable, label: Any, epoch: int, skipper: Skipper) -> Subset:
    label, field = as_python(label), label_field(table)
    numbers, labels, positions = _coded(table, field, epoch, skipper)
    dimensions = {np.ndim(stored) for stored in labels if stored is not None}
    if np.asarray(label).dtype.kind not in "biuf" or (dimensions and np.ndim(label) not in dimensions):
        raise UsageError(
            f"No label has the form of {label!r}. with_label takes one label; for any of several, "
            "use where({'label': [1, 5]})."
        )
    text = text_of(label)
    mask = np.array([stored is not None and text_of(stored) == text for stored in labels], bool)
    return Subset(
        table, numbers[mask[positions]], LabelRule(text), _is_ambiguous(table, field) or len(numbers) < len(table)
    )


def where(
    table: RowTable, condition: Mapping[str, Any] | Callable[[Row], Any], columns: Columns, epoch: int, skipper: Skipper
) -> RowTable:
    if callable(condition):
        fields = as_mapping(list(table.columns) if columns is None else columns)
        rows = scanning.rows(table, fields, epoch, skipper)
        return Subset(table, [number for number, row in rows if condition(row)])
    if not isinstance(condition, Mapping) or columns is not None:
        raise UsageError("where takes a dict from fields to values, or a function of a row and its columns=.")
    # What the indexes can answer comes first, so that fewer files are read for the rest.
    for field in sorted(condition, key=lambda field: field not in (*table.fixed, "label")):
        numbers, values, positions = _coded(table, field, epoch, skipper)
        is_match = _matching(field, values, _choices(field, condition[field]))
        table = Subset(table, numbers.take(np.flatnonzero(is_match.take(positions))))
    return table


def _choices(field: str, wanted: Any) -> list[Any]:
    """The single values that `where` accepts for a field."""
    wanted = as_python(wanted)
    is_several = isinstance(wanted, Iterable) and not isinstance(wanted, (str, bytes, Mapping))
    choices = list(map(as_python, wanted)) if is_several else [wanted]
    for choice in choices:
        if callable(choice) or isinstance(choice, (list, tuple, set, Mapping)):
            raise UsageError(
                f"where compares {field} with single values, and {choice!r} is none. For other tests, give a function "
                "of the row: where(lambda row: ..., columns=[...])."
            )
    return choices


def _matching(field: str, values: list[Any], choices: list[Any]) -> np.ndarray:
    accepted_by_type: dict[Any, set[Any]] = {}
    spans = [_RANGE.fullmatch(choice) for choice in choices if isinstance(choice, Typed)]
    ranges = [(int(span[1]), int(span[2])) for span in spans if span]
    mask = np.zeros(len(values), bool)
    for position, value in enumerate(values):
        is_array = isinstance(value, (np.ndarray, np.generic))
        if isinstance(value, (list, tuple, set, dict)) or (is_array and value.size != 1):
            raise UsageError(
                f"{field} holds several values in a row, so compare it in a function: where(lambda row: ...)."
            )
        stored_type = value.dtype if is_array else type(value)
        plain = value.item() if is_array else value
        if stored_type not in accepted_by_type:
            accepted_by_type[stored_type] = {_as_stored(choice, plain, stored_type) for choice in choices}
        mask[position] = plain in accepted_by_type[stored_type]
        if ranges and type(plain) in (int, float):
            mask[position] |= any(low <= plain <= high for low, high in ranges)
    if not mask.any():
        _refuse_other_type(field, values, choices)
    return mask


def _refuse_other_type(field: str, values: list[Any], choices: list[Any]) -> None:
    """Asking for text where there are only numbers, or the reverse, is a slip and no empty result."""
    are_text = {_is_text(value) for value in values if value is not None}
    if len(are_text) != 1:
        return
    holds_text = are_text.pop()
    for choice in choices:
        if choice is not None and not isinstance(choice, Typed) and _is_text(choice) != holds_text:
            raise UsageError(f"{field} holds {'text' if holds_text else 'numbers'}, so it is never {choice!r}.")


def _is_text(value: Any) -> bool:
    return isinstance(value, (str, bytes)) or getattr(value, "dtype", np.dtype(int)).kind in "US"


def _as_stored(choice: Any, example: Any, stored_type: Any) -> Any:
    """A wanted value as the field would hold it: 0.1 finds a float32 0.1."""
    if isinstance(choice, Typed) and isinstance(example, (int, float)):
        text = {"true": "1", "false": "0"}.get(choice.lower(), choice)
        if _NUMBER.fullmatch(text):
            choice = int(text) if text.lstrip("+-").isdecimal() else float(text)
    if isinstance(choice, str) and isinstance(example, bytes):
        return choice.encode()
    if isinstance(choice, float) and isinstance(stored_type, np.dtype) and stored_type.kind == "f":
        return stored_type.type(choice).item()
    return choice


def clips(table: RowTable, length: int, step: int, stride: int, epoch: int, skipper: Skipper) -> Clips:
    for name, value in (("length", length), ("step", step), ("stride", stride)):
        at_least(name, value, 1)
    if table.kind not in (RowKind.VIEW, RowKind.POSE) or table.is_cropped or "instance" in table.fixed:
        raise UsageError("clips are made of views or poses. Call clips once, and instances and crop after it.")
    if "frames" in table.columns:
        raise UsageError("clips need the name 'frames'. Rename that column with columns={...}.")
    return Clips(table, _tracks(table, epoch, skipper), int(length), int(step), int(stride))


def _tracks(table: RowTable, epoch: int, skipper: Skipper) -> Iterable[dict[int, int]]:
    """For each view of each sequence of each set, the row of each frame.

    Poses with other views are in another track.
    """
    unnamed = UsageError(
        f"clips need poses named like walk/7, as {{frame}} in a pattern gives, and {table.label} has none."
    )
    if "name" not in table.queryable and not {"sequence", "frame"} <= table.queryable.keys():
        raise unnamed
    fields = ["sequence", "views" if table.has_views else "view", "frame"]
    numbers, columns = scanning.values(
        table.without_drawn_views() if table.has_views else table, fields, epoch, skipper
    )
    tracks: dict[tuple[Any, ...], dict[int, int]] = {}
    is_mixed = table.is_mixed
    for number, sequence, view, frame in zip(numbers.tolist(), *columns.values(), strict=True):
        if frame is None:
            continue
        sources = table.identify(number).sources if is_mixed else ()
        track = tracks.setdefault((sources, sequence, repr(view)), {})
        if track.setdefault(int(frame), number) != number:
            raise UsageError(f"Frame {frame} of {(sequence, view)} is there twice, so its clips are not clear.")
    left_out = len(numbers) - sum(map(len, tracks.values()))
    if left_out and not tracks:
        raise unnamed
    if left_out:
        raise UsageError(
            f"{left_out:,} rows would be in no clip, since their poses are not named like walk/7. Leave them out "
            "first: where(lambda row: row['frame'] is not None, columns=['frame'])."
        )
    return tracks.values()
