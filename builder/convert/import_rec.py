"""`import-rec`: a RecordIO set into shards, without recompressing."""

import array
import glob
import itertools
import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from ..codecs import images, npy
from ..errors import DamagedError, MissingError, UsageError, abbreviate, warn
from ..format import recordio
from ..format.recordio import Record
from ..storage.local import PathLike
from ..write.options import Layout
from ..write.poses import ListedFiles, Pose
from ..write.reports import PackReport
from ..write.transaction import Transaction
from .rec_builders import LARGEST_EXACT

_RECORD = np.dtype([("offset", "i8"), ("key", "u8"), ("pose", "i8")])


def import_rec(
    src: PathLike,
    dest: PathLike,
    poses_per_shard: int | None = None,
    layout: Layout | None = None,
    split: str = "train",
    replace: bool = False,
    workers: int | None = None,
    *,
    private: bool | None = None,
    allow_gps: bool = False,
    progress: bool | None = None,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
) -> PackReport:
    """Turn an MXNet RecordIO set into shards. Each identity of a grouped set becomes a pose, or else each record.

    Args:
        src: A .rec file, or its folder.
        dest: A folder, `hf://datasets/user/name` or a bucket's URL.
        poses_per_shard: As for `pack`, like all that follow.
        layout: How files are named in the tars.
        split: The split to write.
        replace: Whether to remove what the split holds.
        workers: The number of processes.
        progress: Whether to show a progress bar. By default, in a terminal.
        token: For the Hub.
        storage_options: For a bucket.

    Returns:
        What was written.

    Raises:
        DamagedError: If the .rec or the .idx file is cut or damaged. Nothing is written then.
    """
    change = Transaction(
        dest,
        split,
        "stored",
        poses_per_shard=poses_per_shard,
        layout=layout,
        replace=replace,
        private=private,
        allow_gps=allow_gps,
        workers=workers,
        progress=progress,
        token=token,
        storage_options=storage_options,
    )
    path = _rec_file(src)
    try:
        records, grouped = _table(path)
    except OSError as error:
        raise MissingError(f"{error.filename or path} cannot be read: {error.strerror}.") from None
    with change:
        numbers, starts = np.unique(records["pose"] // change.settings().poses_per_shard, return_index=True)
        for number, part in zip(numbers.tolist(), np.split(records, starts[1:]), strict=True):
            change.put_shard(number, _Records(path, part, grouped))
        change.commit()
    return change.report


def _rec_file(src: PathLike) -> str:
    path = os.path.abspath(src)
    if os.path.isfile(path):
        return path
    found = sorted(glob.glob(os.path.join(glob.escape(path), "*.[rR][eE][cC]")))
    if len(found) == 1:
        return found[0]
    if os.path.join(path, "train.rec") in found:
        return os.path.join(path, "train.rec")
    if found:
        raise UsageError(f"{src} has {abbreviate(list(map(os.path.basename, found)))}. Name one of them.")
    raise MissingError(f"{src} is no .rec file, and no folder that holds one.")


def _table(path: str) -> tuple[np.ndarray, bool]:
    """The records that hold data, in the order of their poses, and whether the set is grouped."""
    offsets, ids, labels = array.array("q"), array.array("Q"), array.array("f")
    ranges, ends = array.array("q"), array.array("f")  # Records with two labels and no payload, and their second label.
    for offset, record in recordio.records(path):
        label = record.label
        if isinstance(label, tuple) and len(label) == 2 and not record.payload:
            ranges.append(len(offsets))
            ends.append(label[1])
        offsets.append(offset)
        ids.append(record.id)
        labels.append(label[0] if isinstance(label, tuple) else label)
    if not offsets:
        raise DamagedError(f"{path} is empty. Download the file again.")
    table = np.zeros(len(offsets), _RECORD)
    table["offset"], table["key"], table["pose"] = offsets, ids, np.arange(len(offsets))
    has_keys = _read_keys(path, table)
    is_image = np.ones(len(table), bool)
    is_image[np.asarray(ranges)] = False
    if not _is_grouped(path, table, np.asarray(labels), np.asarray(ranges), np.asarray(ends)):
        if not has_keys:
            table["key"] = table["pose"]
        return table, False
    return _by_identity(path, table[is_image], np.asarray(labels)[is_image], has_keys), True


def _by_identity(path: str, table: np.ndarray, identities: np.ndarray, has_keys: bool) -> np.ndarray:
    is_identity = (identities >= 0) & (identities < 1e18) & (identities == np.floor(identities))
    if not is_identity.all():
        at = int(np.argmin(is_identity))
        raise DamagedError(f"{path}: record {table['key'][at]} has the label {identities[at]}, which is no identity.")
    if identities.max() > LARGEST_EXACT:
        warn(
            f"{path} has labels above {LARGEST_EXACT:,}, which were rounded when it was written. "
            "Identities may be merged."
        )
    table["pose"] = identities
    if has_keys:
        return table[np.lexsort((table["key"], table["pose"]))]
    return table[np.argsort(table["pose"], kind="stable")]


def _is_grouped(path: str, table: np.ndarray, labels: np.ndarray, ranges: np.ndarray, ends: np.ndarray) -> bool:
    """Array labels alone say nothing: detection sets have them too. Record 0 must point at the identity records."""
    images_count = len(table) - len(ranges)
    heads = np.flatnonzero(table["key"][ranges] == 0)
    if not len(heads):
        # Identity records cover the keys from 1 without a gap, and record 0 is written after them.
        if (
            images_count
            and len(ranges)
            and ranges[0] == images_count
            and labels[ranges[0]] == 1
            and np.array_equal(labels[ranges[1:]], ends[:-1])
        ):
            raise DamagedError(f"{path} has identity records but no record 0, so it is cut. Download the file again.")
        return False
    first, end = float(labels[ranges[heads[0]]]), float(ends[heads[0]])
    if not (first.is_integer() and end.is_integer() and 1 < first <= end):
        return False
    rounding = 2 * float(np.spacing(np.float32(end))) if end > LARGEST_EXACT else 0
    if images_count + 1 < first - rounding or len(ranges) - 1 < end - first - rounding:
        raise DamagedError(
            f"{path}: record 0 announces {first - 1:,.0f} images and {end - first:,.0f} identities, and the file has "
            f"{images_count:,} and {len(ranges) - 1:,}, so it is cut. Download the file again."
        )
    return True


def _read_keys(path: str, table: np.ndarray) -> bool:
    """Put the keys of the .idx file into the table, if there is one. Each must point at a record of its own."""
    idx = os.path.splitext(path)[0] + ".idx"
    if not os.path.exists(idx):
        return False
    lines = np.fromiter(recordio.index_lines(idx), np.dtype((np.int64, 2))).reshape(-1, 2)
    keys, offsets = lines[:, 0], lines[:, 1]
    at = np.searchsorted(table["offset"], offsets).clip(max=len(table) - 1)
    is_misplaced = table["offset"][at] != offsets
    if is_misplaced.any():
        key, offset = lines[np.argmax(is_misplaced)].tolist()
        cause = "where no record starts"
        if offset >= os.path.getsize(path):
            cause = f"past the end of {path}, so that file is cut"
        raise DamagedError(f"{idx}: record {key} should start at byte {offset:,}, {cause}. Download both files again.")
    for values, what in ((at, "the same offset"), (keys, "the same key")):
        order = np.argsort(values, kind="stable")
        twice = np.flatnonzero(np.diff(values[order]) == 0)
        if len(twice):
            one, other = keys[order[twice[0] : twice[0] + 2]].tolist()
            raise DamagedError(f"{idx}: record {one} and record {other} have {what}. Download it again, or delete it.")
    if len(lines) < len(table):
        warn(f"{idx} lists {len(lines):,} of the {len(table):,} records. All are imported, as if it were missing.")
        return False
    table["key"][at] = keys
    return True


@dataclass(frozen=True)
class _Records:
    """The poses of one shard, read in the worker that writes it."""

    path: str
    table: np.ndarray
    grouped: bool

    def __iter__(self) -> Iterator[Pose]:
        poses, starts = np.unique(self.table["pose"], return_index=True)
        rows = self.table.tolist()
        spans = itertools.pairwise([*starts.tolist(), len(rows)])
        with open(self.path, "rb", buffering=1 << 16) as file:
            for pose_id, (start, end) in zip(poses.tolist(), spans, strict=True):
                files: dict[str, bytes] = {}
                for view, (offset, key, _) in enumerate(rows[start:end]):
                    record = self._read(file, offset, key)
                    files[f"rgb/view_{view:02d}.{images.extension_of(record.payload) or 'bin'}"] = record.payload
                    if not self.grouped:
                        files |= _header_files(record, key, pose_id)
                    elif isinstance(record.label, tuple):
                        files[f"labels/view_{view:02d}.npy"] = npy.dumps(np.array(record.label, np.float32))
                if self.grouped:
                    files["label.cls"] = b"%d" % pose_id
                yield Pose(pose_id, tuple(files), ListedFiles(list(files.values())))

    def _read(self, file: IO[bytes], offset: int, key: int) -> Record:
        file.seek(offset)
        try:
            return recordio.read(file)
        except ValueError as error:
            raise DamagedError(f"{self.path} changed during the import: record {key} {error}.") from None


def _survives_as_integer(label: float) -> bool:
    is_negative_zero = label == 0 and math.copysign(1, label) < 0
    return label.is_integer() and abs(label) < 1e18 and not is_negative_zero


def _header_files(record: Record, key: int, position: int) -> dict[str, bytes]:
    label = record.label
    if isinstance(label, float) and _survives_as_integer(label):
        files = {"label.cls": b"%d" % label}
    else:
        files = {"label.npy": npy.dumps(np.array(label, np.float32))}
    if (key, record.id, record.id2) != (position, position, 0):
        files["record.json"] = json.dumps({"key": key, "id": record.id, "id2": record.id2}).encode()
    return files
