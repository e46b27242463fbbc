"""Values as a column of the table, and back. A column is made only if the way back gives the same values."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

MOST_BYTES = 4096  # Of one value.
_DEEPEST_LIST = 16  # Arrow refuses types that are nested much deeper.
_ARRAYS = {b"pose_shards": b"ndarray"}  # Marks a column whose values are numpy arrays, and not Python's own values.
_SCALARS = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}


def holds_arrays(field: pa.Field) -> bool:
    return _ARRAYS.items() <= (field.metadata or {}).items()


def is_small(value: Any) -> bool:
    """Whether a value is within the limit. A number in a list counts as eight bytes."""
    return _size(value) <= MOST_BYTES


def _size(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return value.nbytes
    if isinstance(value, str):
        return len(value.encode(errors="replace"))
    if isinstance(value, list):
        return sum(map(_size, value)) if len(value) <= MOST_BYTES else len(value)
    return 1 if isinstance(value, bool) else 8


def to_column(name: str, values: Sequence[Any]) -> tuple[pa.Field, pa.Array] | None:
    """None if one column cannot hold these values exactly. A value that is None becomes a null."""
    present = [value for value in values if value is not None]
    if present and all(type(value) is np.ndarray for value in present):
        column = _array_column(present)
        if column is None:
            return None
        if len(present) < len(values):
            is_null = np.array([value is None for value in values])
            column = column.take(pa.array(np.cumsum(~is_null) - 1, mask=is_null))
        return pa.field(name, column.type, metadata=_ARRAYS), column
    kind = _plain_type(present)
    if kind is None:
        return None
    try:
        return pa.field(name, kind), pa.array(values, kind)
    except (OverflowError, UnicodeError, pa.ArrowInvalid):
        return None


def _plain_type(present: list[Any], depth: int = 0) -> pa.DataType | None:
    types = set(map(type, present))
    if not types:
        return pa.null()
    if types == {list} and depth < _DEEPEST_LIST:
        items = list(itertools.chain.from_iterable(present))
        inner = _plain_type([item for item in items if item is not None], depth + 1)
        if inner is None or (items and pa.types.is_null(inner)):
            return None  # Parquet cannot give back a list of nothing but nulls.
        return pa.list_(inner)
    return _SCALARS.get(types.pop()) if len(types) == 1 else None


def _array_column(arrays: list[np.ndarray]) -> pa.Array | None:
    """The first axis is a list, whose length may differ from row to row. The others are lists of a fixed size."""
    first = arrays[0]
    dtype, inner_shape = first.dtype, first.shape[1:]
    if (
        dtype.kind not in "biuf"
        or dtype.itemsize > 8
        or not dtype.isnative
        or 0 in inner_shape
        or first.ndim > _DEEPEST_LIST
    ):
        return None
    if any(array.dtype != dtype or array.ndim != first.ndim or array.shape[1:] != inner_shape for array in arrays):
        return None
    flat = np.concatenate(arrays, axis=None)
    if dtype.kind == "b" and flat.view(np.uint8).max(initial=0) > 1:
        return None
    column = pa.array(flat)
    for size in reversed(inner_shape):
        column = pa.FixedSizeListArray.from_arrays(column, size)
    if first.ndim == 0:
        return column
    offsets = np.cumsum([0, *map(len, arrays)], dtype=np.int32)
    return pa.ListArray.from_arrays(offsets, column)


def to_values(field: pa.Field, column: pa.Array) -> list[Any]:
    """The values that `to_column` was given."""
    if pa.types.is_dictionary(column.type):
        distinct, positions = distinct_values(field, column)
        return [distinct[position] for position in positions.tolist()]
    if not holds_arrays(field):
        return list(column.to_pylist())
    arrays = _arrays(column.drop_null())
    if not column.null_count:
        return arrays
    remaining = iter(arrays)
    return [next(remaining) if is_valid else None for is_valid in column.is_valid().to_pylist()]


def can_be_grouped(column: pa.Array) -> bool:
    return not pa.types.is_nested(column.type) and not pa.types.is_float16(column.type)


def distinct_values(field: pa.Field, column: pa.Array) -> tuple[list[Any], np.ndarray]:
    """The distinct values, and the position of each row's among them. Zeros of both signs may count as one."""
    if pa.types.is_null(column.type):
        return [None], np.zeros(len(column), np.int32)
    encoded = column if pa.types.is_dictionary(column.type) else column.dictionary_encode()
    distinct = to_values(field, encoded.dictionary)
    if not encoded.null_count:
        return distinct, encoded.indices.to_numpy()
    return [*distinct, None], encoded.indices.fill_null(len(distinct)).to_numpy()


def _arrays(column: pa.Array) -> list[np.ndarray]:
    if not pa.types.is_list(column.type):
        scalars = column.to_numpy(zero_copy_only=False, writable=True)
        return [scalars[row, ...] for row in range(len(scalars))]
    items = column.flatten()
    inner_shape = []
    while pa.types.is_fixed_size_list(items.type):
        inner_shape.append(items.type.list_size)
        items = items.flatten()
    flat = items.to_numpy(zero_copy_only=False, writable=True)
    stacked = flat.reshape(len(flat) // math.prod(inner_shape), *inner_shape)
    ends = itertools.accumulate(column.value_lengths().to_pylist(), initial=0)
    return [stacked[start:end] for start, end in itertools.pairwise(ends)]


def common_field(one: pa.Field, other: pa.Field) -> pa.Field | None:
    """The field that holds the values of both unchanged, if there is one."""
    if pa.types.is_null(one.type):
        return other
    if pa.types.is_null(other.type):
        return one
    kind = _common_type(one.type, other.type)
    if kind is None or holds_arrays(one) != holds_arrays(other):
        return None
    return one.with_type(kind)


def _common_type(one: pa.DataType, other: pa.DataType) -> pa.DataType | None:
    """Lists that are all empty have items of the type null, which fits any other."""
    if one == other or pa.types.is_null(other):
        return one
    if pa.types.is_null(one):
        return other
    if pa.types.is_list(one) and pa.types.is_list(other):
        inner = _common_type(one.value_type, other.value_type)
        return None if inner is None else pa.list_(inner)
    return None
