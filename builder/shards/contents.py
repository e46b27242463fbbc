"""What each pose holds, as one number, from an index alone. It is the same in every layout and shard size."""

import itertools
from collections.abc import Sequence

import numpy as np
import xxhash

from ..format.index import Index

NAME_COLUMN = "name"
PoseKey = int | str  # A pose's id, or the key of a flat sample.
FileMark = tuple[int, int]  # The size and the checksum of a file.


def digest(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"))


def mark_of(data: bytes) -> FileMark:
    return len(data), xxhash.xxh3_64_intdigest(data)


def pose_keys(index: Index) -> list[PoseKey]:
    if index.flat:
        return [index.views[view] for view in index.view_of]
    return list(index.pose_ids.tolist())


def pose_digests(index: Index, split: str) -> dict[PoseKey, int]:
    """For each pose, a hash of its split and id, and of the column, view, extension and bytes of each of its files."""
    cells = np.asarray(index.cells).reshape(len(index.pose_of), len(index.columns))
    extensions = _digests(index.extensions)[np.asarray(index.extension_of)]
    members = _mixed(_mixed(np.asarray(index.checksums) + extensions) + np.asarray(index.sizes))
    views = _digests(index.views)[np.asarray(index.view_of)]
    files = _mixed(_mixed(members[cells] + _digests(index.columns)) + views[:, None])
    rows = np.where(cells >= 0, files, np.uint64(0)).sum(axis=1, dtype=np.uint64)
    # A sum does not depend on the order of the views or of the columns.
    poses = np.add.reduceat(rows, np.asarray(index.pose_starts)[:-1])
    keys = pose_keys(index)
    return dict(zip(keys, _mixed(poses + _digests([f"{split}/{key}" for key in keys])).tolist(), strict=True))


def _digests(texts: Sequence[str]) -> np.ndarray:
    return np.array([digest(text) for text in texts], np.uint64)


def _mixed(numbers: np.ndarray) -> np.ndarray:
    """The last step of SplitMix64, after which each bit depends on all the bits before."""
    numbers = (numbers ^ (numbers >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    numbers = (numbers ^ (numbers >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return numbers ^ (numbers >> np.uint64(31))


def name_members(index: Index) -> dict[int, int]:
    """For each pose that has a name, the member that holds it. A name.txt that the user packed is data."""
    if index.flat or NAME_COLUMN not in index.columns:
        return {}
    column, names = index.column(NAME_COLUMN), index.names()
    members = {}
    for row in index.pose_starts[:-1]:
        pose_id, member = index.pose_of[row], column[row]
        if member >= 0 and pose_id not in index.unnamed and names[member].endswith(("/name.txt", ".shared.name.txt")):
            members[pose_id] = member
    return members


def name_marks(index: Index) -> dict[int, FileMark]:
    """The names of the poses, as far as an index knows them. `mark_of(name.encode())` compares with these."""
    return {pose_id: (index.sizes[member], index.checksums[member]) for pose_id, member in name_members(index).items()}


def columns_and_views(index: Index) -> dict[PoseKey, set[str]]:
    """For each pose, its columns, and its views as `view NAME`."""
    cells = np.asarray(index.cells).reshape(len(index.pose_of), len(index.columns))
    found = {}
    for key, (first, end) in zip(pose_keys(index), itertools.pairwise(index.pose_starts), strict=True):
        found[key] = {index.columns[column] for column in np.flatnonzero((cells[first:end] >= 0).any(axis=0))}
        if not index.flat:
            found[key].update(f"view {index.views[view]}" for view in index.view_of[first:end])
    return found
