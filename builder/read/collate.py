"""`collate`: batches of rows with uneven views or missing files."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import UsageError
from ..naming.layouts import RESERVED


def collate(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Stack view rows or pose rows, padding missing views and files with zeros. No dtype changes.

    `batch["present"][name]` tells what is real: it has the shape (rows,), or (rows, views) for a pose's lists, and
    there is one for each column and each key, as "npz" and "npz.K". Text, and arrays whose shapes or dtypes differ,
    stay lists. Arrays are tensors if torch has been imported.
    """
    if any("present" in row for row in rows):
        raise UsageError("collate needs the name 'present' for its masks. Rename that column with columns={...}.")
    batch: dict[str, Any] = {}
    present: dict[str, Any] = {}
    widest = max((len(row.get("views", ())) for row in rows), default=0)
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row.get(name) for row in rows]
        shape: tuple[int, ...] = (len(rows),)
        per_view = [isinstance(row.get(name), list) and len(row[name]) == len(row.get("views", ())) for row in rows]
        if widest and all(per_view):
            values = [item for value in values for item in [*(value or ()), *[None] * widest][:widest]]
            shape = (len(rows), widest)
        batch[name] = _stack(name, values, shape, present)
    batch["present"] = {name: mask for name, mask in present.items() if name == "views" or name not in RESERVED}
    return batch


def _stack(name: str, values: list[Any], shape: tuple[int, ...], present: dict[str, Any]) -> Any:
    present[name] = _tensor(np.array([value is not None for value in values]).reshape(shape))
    real = [value for value in values if value is not None]
    if real and all(isinstance(value, dict) for value in real):
        keys = dict.fromkeys(key for value in real for key in value)
        return {
            key: _stack(f"{name}.{key}", [(value or {}).get(key) for value in values], shape, present) for key in keys
        }
    torch = sys.modules.get("torch")
    if torch and real and all(isinstance(value, torch.Tensor) for value in real):
        if len({(value.dtype, value.shape) for value in real}) == 1:
            stacked = torch.stack([torch.zeros_like(real[0]) if value is None else value for value in values])
            return stacked.reshape(*shape, *real[0].shape)
    elif real and all(isinstance(value, (np.ndarray, np.generic, int, float)) for value in real):
        arrays = [np.asarray(value) for value in real]
        if len({(array.dtype, array.shape) for array in arrays}) == 1:
            stacked = np.zeros((len(values), *arrays[0].shape), arrays[0].dtype)
            for at, value in enumerate(values):
                if value is not None:
                    stacked[at] = value
            return _tensor(stacked.reshape(*shape, *arrays[0].shape))
    return values if len(shape) == 1 else [values[at : at + shape[1]] for at in range(0, len(values), shape[1])]


def _tensor(array: np.ndarray) -> Any:
    torch = sys.modules.get("torch")
    known = array.dtype.kind in "biufc" and array.dtype.isnative and array.dtype.char not in "gG"
    return torch.from_numpy(array) if torch and known else array
