"""`collate`: batches of rows with uneven views or missing files."""

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..errors import UsageError
from ..naming.layouts import RESERVED

Allocate = Callable[[tuple[int, ...], np.dtype], np.ndarray]  # Gives the uninitialised array of a batch.
_NUMBERS = (np.ndarray, np.generic, int, float)


def collate(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Stack view rows, pose rows or clips, padding missing views and files with zeros. No dtype changes.

    `batch["present"][name]` tells what is real: it has the shape (rows,), or (rows, views) for a pose's lists, and
    there is one for each column and each key, as "npz" and "npz.K". Text, and arrays whose shapes or dtypes differ,
    stay lists. Arrays are tensors if torch has been imported.
    """
    torch = sys.modules.get("torch")
    if torch is None:
        return stack(rows, np.empty)
    if torch.utils.data.get_worker_info() is None:
        return dict(as_tensors(stack(rows, np.empty)))
    # In a worker, large arrays are stacked in shared memory, which saves a copy but costs a file each.
    shared: dict[int, Any] = {}

    def allocate(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        array = np.empty(shape, dtype)
        if array.nbytes < 1 << 16 or not _fits_torch(dtype):
            return array
        like = torch.from_numpy(array)
        tensor = like.new(like._typed_storage()._new_shared(like.numel())).resize_(shape)
        shared[id(view := tensor.numpy())] = tensor
        return np.asarray(view)

    return _Batch(as_tensors(stack(rows, allocate), lambda array: shared.get(id(array))))


class _Batch(dict[str, Any]):
    """It leaves a worker as a plain dict, with its small tensors as bytes and not each in a shared file."""

    def __reduce__(self) -> tuple[Any, ...]:
        torch = sys.modules["torch"]

        def small(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: small(item) for key, item in value.items()}
            plain = isinstance(value, torch.Tensor) and value.is_cpu and not (value.requires_grad or value.is_shared())
            is_small = plain and value.nbytes < 1 << 16 and value.dtype != torch.bfloat16
            return _SmallTensor(value.numpy()) if is_small else value

        return dict, (small(self),)


class _SmallTensor:
    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    def __reduce__(self) -> tuple[Any, ...]:
        return as_tensors, (self._array,)


class Slots:
    """The arrays of a batch, handed out row by row to those who fill them in place."""

    def __init__(self, rows: int, allocate: Allocate) -> None:
        self._rows, self._allocate = rows, allocate
        self._arrays: dict[tuple[Any, ...], tuple[np.ndarray, list[np.ndarray | None]]] = {}

    def next(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray | None:
        if (name, shape, dtype) not in self._arrays:
            self._arrays[name, shape, dtype] = self._allocate((self._rows, *shape), dtype), []
        array, given = self._arrays[name, shape, dtype]
        given.append(array[len(given)] if len(given) < len(array) else None)
        return given[-1]

    def filled_by(self, values: list[Any]) -> np.ndarray | None:
        """The array whose rows these values are, if there is one."""
        for array, given in self._arrays.values():
            if len(values) == len(given) == len(array) and all(map(operator.is_, values, given)):
                return array
        return None


def stack(rows: Sequence[dict[str, Any]], allocate: Allocate, slots: Slots | None = None) -> dict[str, Any]:
    """`collate`, with numpy arrays."""
    if not all(isinstance(row, dict) for row in rows):
        raise UsageError("Only rows that are dicts can be stacked. Let the transform return a dict.")
    if any("present" in row for row in rows):
        raise UsageError("collate needs the name 'present' for its masks. Rename that column with columns={...}.")
    batch: dict[str, Any] = {}
    present: dict[str, Any] = {}
    lengths = [len(items) if type(items := row.get("views", row.get("frames"))) is list else 0 for row in rows]
    widest = max(lengths, default=0)
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row.get(name) for row in rows]
        shape: tuple[int, ...] = (len(rows),)
        # A list that all views share is a SharedList, whatever its length.
        if widest and all(type(value) is list and len(value) == n for value, n in zip(values, lengths, strict=True)):
            values = [item for value in values for item in [*(value or ()), *[None] * widest][:widest]]
            shape = (len(rows), widest)
        if slots and (filled := slots.filled_by(values)) is not None:
            batch[name], present[name] = filled, np.ones(shape, bool)
        else:
            batch[name] = _stack(name, values, shape, present, allocate)
    batch["present"] = {name: mask for name, mask in present.items() if name == "views" or name not in RESERVED}
    return batch


def _stack(name: str, values: list[Any], shape: tuple[int, ...], present: dict[str, Any], allocate: Allocate) -> Any:
    present[name] = np.array([value is not None for value in values]).reshape(shape)
    real = [value for value in values if value is not None]
    if real and all(isinstance(value, dict) for value in real):
        keys = dict.fromkeys(key for value in real for key in value)
        return {
            key: _stack(
                f"{name}.{key}", [value.get(key) if value else None for value in values], shape, present, allocate
            )
            for key in keys
        }
    torch = sys.modules.get("torch")
    if real and all(isinstance(value, _NUMBERS) for value in real):
        arrays = list(map(np.asarray, real))
        if len({(array.dtype, array.shape) for array in arrays}) == 1:
            stacked = allocate((*shape, *arrays[0].shape), arrays[0].dtype)
            flat = stacked.reshape(len(values), *arrays[0].shape)
            for at, value in enumerate(values):
                flat[at] = np.zeros((), stacked.dtype) if value is None else value
            return stacked
    elif torch and real and all(isinstance(value, torch.Tensor) and _alike(value, real[0]) for value in real):
        tensors = torch.stack([torch.zeros_like(real[0]) if value is None else value for value in values])
        return tensors.reshape(*shape, *real[0].shape)
    return values if len(shape) == 1 else [values[at : at + shape[1]] for at in range(0, len(values), shape[1])]


def _alike(one: Any, other: Any) -> bool:
    return bool(one.dtype == other.dtype and one.shape == other.shape)


def as_tensors(batch: Any, known: Callable[[np.ndarray], Any] = lambda array: None) -> Any:
    """A batch with its stacked arrays as tensors, which share their memory."""
    import torch

    if isinstance(batch, dict):
        return {key: as_tensors(value, known) for key, value in batch.items()}
    if not isinstance(batch, np.ndarray) or not _fits_torch(batch.dtype):
        return batch
    return torch.from_numpy(batch) if (tensor := known(batch)) is None else tensor


def _fits_torch(dtype: np.dtype) -> bool:
    return dtype.kind in "biufc" and dtype.isnative and dtype.char not in "gG"
