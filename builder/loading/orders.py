"""The rows at some positions of a shuffled epoch. Only for videos is the whole order made at once."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..codecs.video import decoders
from ..read.rows import shuffling
from ..read.rows.row_table import RowTable
from ..shards.frame_shard import Groups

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


def groups_of_videos(table: RowTable | None) -> Groups | None:
    """Return None unless some rows are frames that cannot be decoded alone."""
    groups = table.groups() if table is not None and table.has_takes else None
    return groups if groups is not None and groups.place.any() else None


def by_groups(groups: Groups, seed: int, epoch: int, readers: Sequence[int]) -> np.ndarray:
    """Return an order of all rows in which each group of frames is decoded once.

    The groups are shuffled, and a process reads many of them side by side. `readers` has the number of ranks, and
    perhaps that of each one's workers. Each of those takes every n-th position, and finds its own groups there.
    """
    key = shuffling.key(seed, epoch, "groups")
    rows = np.arange(len(groups.group))
    within_blocks = shuffling.mix(rows, shuffling.key(key, "rows"))
    laid_out = np.lexsort((within_blocks, groups.place // groups.block, shuffling.mix(groups.group, key)))
    lanes = decoders.lane_count(int(groups.pixels.max()))
    return _interleaved(laid_out, groups, lanes, [count for count in readers if count > 1], key)


def _interleaved(rows: np.ndarray, groups: Groups, lanes: int, readers: Sequence[int], key: int) -> np.ndarray:
    """`rows` has one group after the other."""
    if not len(rows):
        return rows
    if not readers:
        return _side_by_side(rows, groups.group[rows], lanes, key)
    order, start = np.empty_like(rows), 0
    for reader in range(readers[0]):
        own = order[reader :: readers[0]]
        own[:] = _interleaved(rows[start : start + len(own)], groups, lanes, readers[1:], shuffling.key(key, reader))
        start += len(own)
    return order


def _side_by_side(rows: np.ndarray, group_of_row: np.ndarray, lanes: int, key: int) -> np.ndarray:
    """Each lane is a run of whole groups. All lanes begin and end together, and take turns at random."""
    positions = np.arange(len(rows))
    starts = np.flatnonzero(np.diff(group_of_row, prepend=-1))
    lanes = min(lanes, len(starts))
    lane_starts = starts[np.arange(lanes) * len(starts) // lanes]
    lane = np.searchsorted(lane_starts, positions, "right") - 1
    lengths = np.diff(lane_starts, append=len(rows))
    turns = (positions - lane_starts[lane] + shuffling.uniform(positions, key)) / lengths[lane]
    return np.asarray(rows[np.argsort(turns, kind="stable")])
