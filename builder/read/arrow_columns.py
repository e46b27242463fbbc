"""Decoded values as Arrow columns. It is a module of its own, since pyarrow takes long to import."""

from typing import Any

import numpy as np
import pyarrow as pa

from ..errors import UsageError


def arrow_column(field: str, values: list[Any]) -> pa.Array:
    """Arrays become nested lists, and dicts structs. What Arrow would have to cast is refused."""
    try:
        return _array(values)
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise UsageError(
            f"One Arrow column cannot hold {field} exactly ({error}). Choose fewer rows or a field inside it, "
            "or read it from the rows."
        ) from None


def _array(values: list[Any]) -> pa.Array:
    present = [value for value in values if value is not None]
    if not present:
        return pa.nulls(len(values))
    if len(present) < len(values):
        is_present = np.array([value is not None for value in values])
        return _array(present).take(pa.array(np.cumsum(is_present) - 1, mask=~is_present))
    if all(isinstance(value, (np.ndarray, np.generic)) for value in values):
        return _of_arrays(values)
    if all(isinstance(value, dict) for value in values) and any(values):
        keys = list(dict.fromkeys(key for value in values for key in value))
        return pa.StructArray.from_arrays([_array([value.get(key) for value in values]) for key in keys], keys)
    if all(isinstance(value, list) for value in values):
        return _lists(list(map(len, values)), _array([item for value in values for item in value]))
    types = set(map(type, values))
    if len(types) > 1 and types != {int, float}:
        raise TypeError("its types differ: " + ", ".join(sorted(kind.__name__ for kind in types)))
    return pa.array(values)


def _of_arrays(values: list[Any]) -> pa.Array:
    # Texts of different lengths have different dtypes, and are still of one kind.
    kinds = {(value.dtype.kind if value.dtype.kind in "US" else value.dtype.name, value.ndim) for value in values}
    if len(kinds) > 1:
        raise TypeError("its dtypes or ranks differ: " + ", ".join(sorted(f"{rank}-d {name}" for name, rank in kinds)))
    flat = np.concatenate(values, axis=None)
    array = pa.array(flat.astype(flat.dtype.newbyteorder("="), copy=False))
    shapes = np.array([value.shape for value in values], np.int64)
    for axis in reversed(range(shapes.shape[1])):
        array = _lists(np.repeat(shapes[:, axis], shapes[:, :axis].prod(1)), array)
    return array


def _lists(lengths: Any, items: pa.Array) -> pa.Array:
    kind = pa.ListArray if len(items) < 1 << 31 else pa.LargeListArray
    return kind.from_arrays(np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64), items)
