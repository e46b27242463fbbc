"""`collate`: batches of rows with uneven views or missing files."""

import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import PIL.Image

from ..errors import UsageError
from ..format.layouts import RESERVED

Allocate = Callable[[tuple[int, ...], np.dtype], np.ndarray]  # Gives the uninitialised array of a batch.
_NUMBERS = (np.ndarray, np.generic, int, float)
_dtype_and_shape = operator.attrgetter("dtype", "shape")
_SHARED_BYTES = 1 << 16  # A tensor in shared memory costs a file, so smaller ones leave a worker through its pipe.


def collate(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Stack view rows, pose rows or clips, padding missing views and files with zeros. No dtype changes.

    Returns:
        The batch. Arrays and PIL images are tensors if torch has been imported. Text, and arrays whose shapes or dtypes
        differ, stay lists. `batch["present"][name]` tells what is real: it has the shape (rows,), or (rows, views) for
        a pose's lists, and there is one for each column and each key, as "npz" and "npz.K".

    Raises:
        UsageError: A row is no dict, or has a column called "present".
    """
    torch = sys.modules.get("torch")
    if torch is None:
        return stack(rows, np.empty)
    if torch.utils.data.get_worker_info() is None:
        return dict(as_tensors(stack(rows, np.empty)))

    shared: dict[int, Any] = {}  # The tensor behind each array, by the array's id.

    def allocate(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        array = np.empty(shape, dtype)
        if array.nbytes < _SHARED_BYTES or not _fits_torch(dtype):
            return array
        # In a worker, torch's own collate puts its result straight into shared memory, which saves a copy.
        zero = torch.from_numpy(np.zeros((), dtype))
        tensor = torch.utils.data.default_collate([zero.expand(shape)])[0]
        array = tensor.numpy()
        shared[id(array)] = tensor
        return array

    return _WorkerBatch(as_tensors(stack(rows, allocate), shared))


class _WorkerBatch(dict[str, Any]):
    """It leaves a worker as a plain dict, with its small tensors as bytes and not each in a shared file."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (_with_small_tensors_inline(self),)


def _with_small_tensors_inline(value: Any) -> Any:
    torch = sys.modules["torch"]
    if isinstance(value, dict):
        return {key: _with_small_tensors_inline(item) for key, item in value.items()}
    if not isinstance(value, torch.Tensor) or not value.is_cpu or value.requires_grad or value.is_shared():
        return value
    if value.nbytes >= _SHARED_BYTES or value.dtype == torch.bfloat16:
        return value
    return _SmallTensor(value.numpy())


class _SmallTensor:
    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    def __reduce__(self) -> tuple[Any, ...]:
        return as_tensors, (self._array,)


class Slots:
    """The arrays of a batch, handed out row by row to those who fill them in place."""

    def __init__(self, rows: int, allocate: Allocate) -> None:
        self._rows = rows
        self._allocate = allocate
        self._arrays: dict[tuple[Any, ...], tuple[np.ndarray, list[np.ndarray | None]]] = {}

    def next(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray | None:
        """The next row of the array for such values, or None once that is full."""
        if (name, shape, dtype) not in self._arrays:
            self._arrays[name, shape, dtype] = self._allocate((self._rows, *shape), dtype), []
        array, handed_out = self._arrays[name, shape, dtype]
        slot = array[len(handed_out)] if len(handed_out) < len(array) else None
        handed_out.append(slot)
        return slot

    def filled_by(self, values: list[Any]) -> np.ndarray | None:
        """The array whose rows these values are, if there is one."""
        for array, handed_out in self._arrays.values():
            if len(values) == len(handed_out) == len(array) and all(map(operator.is_, values, handed_out)):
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
    counts = list(map(_item_count, rows))
    widest = max(counts, default=0)
    are_clips_of_poses = all(type(row.get("views")) is type(row.get("frames")) is list for row in rows)
    view_counts = [len(row["views"]) for row in rows] if are_clips_of_poses else []
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row.get(name) for row in rows]
        shape: tuple[int, ...] = (len(rows),)
        if name == "views" and view_counts:
            values, shape = _padded_and_flat(values, max(view_counts)), (len(rows), max(view_counts))
        elif widest and _has_item_lists(values, counts):
            has_view_lists = view_counts and name != "frames" and _has_view_lists(values, view_counts)
            values = _padded_and_flat(values, widest)
            shape = (len(rows), widest)
            if has_view_lists:
                values = _padded_and_flat([of_frame or [] for of_frame in values], max(view_counts))
                shape = (*shape, max(view_counts))
        filled = slots.filled_by(values) if slots else None
        if filled is None:
            batch[name] = _stack_field(name, values, shape, present, allocate)
        else:
            batch[name] = filled
            present[name] = np.ones(shape, bool)
    batch["present"] = {name: mask for name, mask in present.items() if name == "views" or name not in RESERVED}
    return batch


def _item_count(row: dict[str, Any]) -> int:
    """The views of a pose row, or the frames of a clip. Rows come without their table, and may be a transform's."""
    items = row["frames"] if type(row.get("frames")) is list else row.get("views")
    return len(items) if type(items) is list else 0


def _has_item_lists(values: list[Any], counts: list[int]) -> bool:
    """A list that all views share is a `SharedList`, and so is not taken for one of these, whatever its length."""
    return all(type(value) is list and len(value) == count for value, count in zip(values, counts, strict=True))


def _has_view_lists(values: list[Any], view_counts: list[int]) -> bool:
    return all(
        _has_item_lists(frames, [count] * len(frames)) for frames, count in zip(values, view_counts, strict=True)
    )


def _padded_and_flat(lists: list[Any], width: int) -> list[Any]:
    flat = []
    for items in lists:
        flat += items + [None] * (width - len(items))
    return flat


def _stack_field(
    name: str, values: list[Any], shape: tuple[int, ...], present: dict[str, Any], allocate: Allocate
) -> Any:
    """The values of one column or key as one array of `shape` items if they can be. Its mask goes into `present`."""
    if set(map(type, values)) == {np.ndarray} and _are_alike(values):  # This is the usual case.
        present[name] = np.ones(shape, bool)
        return _stack_arrays(values, shape, values[0], allocate)
    present[name] = np.array([value is not None for value in values]).reshape(shape)
    real = [value for value in values if value is not None]
    torch = sys.modules.get("torch")
    are_images = all(isinstance(value, PIL.Image.Image) for value in real)
    if are_images and len({(image.size, image.mode) for image in real}) == 1:
        values = [None if value is None else np.asarray(value) for value in values]
        real = [value for value in values if value is not None]
    if real and all(isinstance(value, dict) for value in real):
        stacked = {}
        for key in dict.fromkeys(key for value in real for key in value):
            inner = [value.get(key) if value else None for value in values]
            stacked[key] = _stack_field(f"{name}.{key}", inner, shape, present, allocate)
        return stacked
    if real and all(isinstance(value, _NUMBERS) for value in real):
        arrays = list(map(np.asarray, real))
        if _are_alike(arrays):
            return _stack_arrays(values, shape, arrays[0], allocate)
    elif real and torch and all(isinstance(value, torch.Tensor) for value in real) and _are_alike(real):
        tensors = [torch.zeros_like(real[0]) if value is None else value for value in values]
        return torch.stack(tensors).reshape(*shape, *real[0].shape)
    for length in reversed(shape[1:]):
        values = [values[start : start + length] for start in range(0, len(values), length)]
    return values


def _are_alike(arrays: list[Any]) -> bool:
    return len(set(map(_dtype_and_shape, arrays))) == 1


def _stack_arrays(values: list[Any], shape: tuple[int, ...], like: np.ndarray, allocate: Allocate) -> np.ndarray:
    stacked = allocate((*shape, *like.shape), like.dtype)
    flat = stacked.reshape(len(values), *like.shape)
    for position, value in enumerate(values):
        flat[position] = np.zeros((), like.dtype) if value is None else value
    return stacked


def as_tensors(batch: Any, known: Mapping[int, Any] | None = None) -> Any:
    """A batch with its stacked arrays as tensors, which share their memory. `known` has some by their array's id."""
    import torch

    if isinstance(batch, dict):
        return {key: as_tensors(value, known) for key, value in batch.items()}
    if not isinstance(batch, np.ndarray) or not _fits_torch(batch.dtype):
        return batch
    if known and id(batch) in known:
        return known[id(batch)]
    return torch.from_numpy(batch)


def _fits_torch(dtype: np.dtype) -> bool:
    is_long_double = dtype.char in "gG"
    return dtype.kind in "biufc" and dtype.isnative and not is_long_double
