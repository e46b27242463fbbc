"""The rows at some positions of a shuffled epoch, a chunk at a time, without making the whole order."""

from collections.abc import Iterator

import numpy as np

from ..read.rows import shuffling

_CHUNK = 4096
_LANES = 64


def rows_at(positions: np.ndarray, rows: int, seed: int | None, epoch: int) -> np.ndarray:
    """With no seed, rows keep their own order. Positions past the last row wrap around."""
    wrapped = positions % rows
    return wrapped if seed is None else shuffling.permuted(wrapped, rows, shuffling.key(seed, epoch))


def in_chunks(positions: range, rows: int, seed: int | None, epoch: int) -> Iterator[np.ndarray]:
    for first in range(0, len(positions), _CHUNK):
        chunk = positions[first : first + _CHUNK]
        yield rows_at(np.arange(chunk.start, chunk.stop, chunk.step), rows, seed, epoch)


def in_windows(positions: range, shard_starts: np.ndarray, window: int, seed: int, epoch: int) -> Iterator[np.ndarray]:
    """Shards are shuffled and laid end to end, and then the rows within each run of `window` are shuffled."""
    key = shuffling.key(seed, epoch)
    rows = int(shard_starts[-1])
    shard_order = shuffling.permutation(len(shard_starts) - 1, shuffling.key(key, "shards"))
    laid_out_ends = np.cumsum(np.diff(shard_starts)[shard_order])
    while positions:
        number, offset = divmod(positions[0] % rows, window)
        length = min(window, rows - number * window)
        offsets = np.arange(offset, length, positions.step)[: len(positions)]
        laid_out = number * window + _within_window(length, shuffling.key(key, "window", number))[offsets]
        turn = np.searchsorted(laid_out_ends, laid_out, side="right")
        yield shard_starts[shard_order[turn] + 1] - (laid_out_ends[turn] - laid_out)
        positions = positions[len(offsets) :]


def _within_window(length: int, key: int) -> np.ndarray:
    """A permutation in which the positions that are equal modulo `_LANES` draw from one run of rows.

    Where the number of ranks divides `_LANES`, each rank then reads runs of its own, and no rank reads all the window.
    """
    lanes = shuffling.permutation(_LANES, shuffling.key(key, "lanes"))[np.arange(length) % _LANES]
    order = np.empty(length, np.int64)
    order[np.lexsort((shuffling.mix(np.arange(length), key), lanes))] = np.arange(length)
    return order
