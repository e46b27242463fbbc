"""The calls that existing packing scripts make, in the shape that they make them."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Collection, Iterable
from typing import Any

from ..errors import MissingError, abbreviate, warn
from ..format import shards_csv
from ..format.matching import natural
from ..storage import local
from ..storage.local import PathLike
from ..storage.locks import Lock
from ..storage.store import LocalStore
from ..write.pack import loose_poses, survey
from ..write.poses import checked_id
from ..write.sources import discovery
from ..write.targets.folder import FolderTarget
from ..write.transaction import Transaction


def pack_to_shards(
    items: Iterable[tuple[int, PathLike]],
    shard_dir: PathLike,
    shard_size: int,
    modalities: Collection[str] = ("rgb", "seg", "npz"),
    index_csv: PathLike | None = None,
    log: Callable[[str], object] | None = print,
) -> list[dict[str, Any]]:
    """Pack `(pose_id, folder)` pairs, in any order, into a local folder. Poses that are there already stay.

    Args:
        items: Each pose's id, and its folder of {modality}/{file}.
        shard_dir: The folder of the shards.
        shard_size: The number of poses in a shard.
        modalities: Pack only these.
        index_csv: A CSV file to merge the shards' rows into, by their names.
        log: It is called with the summary.

    Returns:
        The CSV rows of the shards that were written.

    Raises:
        ConflictError: A pose is there with other content.
        MissingError: A folder does not exist.
    """
    target = FolderTarget(shard_dir)
    change = Transaction(target, exif="stored", poses_per_shard=shard_size, progress=False)
    findings, ids = discovery.Findings(), []
    for pose_id, folder in items:
        path = os.path.abspath(folder)
        if not os.path.isdir(path):
            raise MissingError(f"{folder}, the folder of pose {pose_id}, is missing, so nothing was written.")
        ids.append(checked_id(pose_id))
        findings.add_folder(path, list(findings.walk(path)), modalities)
    poses, report = loose_poses(findings.poses, ids), change.report
    if not poses:
        return []
    seen, report.junk, report.excluded = survey(findings.poses, change), findings.junk, findings.excluded
    if seen.gaps:
        warn(f"{abbreviate(seen.gaps_text())}. Those rows have None there.")
    if index_csv is not None:
        _rows_of(index_csv)  # A file that cannot be merged stops the call before it writes.
    with change:
        change.put(poses)
        change.commit()
        if index_csv is not None:
            # A shard that an interrupted call wrote is merged too.
            _merge(os.path.abspath(index_csv), target, {change.settings().shard_of(pose.id) for pose in poses})
    if log:
        log(f"{shard_dir}: {report}")
    return report.shards


def _rows_of(path: PathLike) -> dict[str, dict[str, Any]]:
    data = LocalStore(".").read(os.fspath(path))
    rows = shards_csv.loads(data) if data and data.strip() else {}
    return {os.path.basename(name): row for name, row in rows.items()}


def _merge(path: str, target: FolderTarget, names: set[str]) -> None:
    folder = os.path.dirname(path)
    with local.writing(path):
        os.makedirs(folder, exist_ok=True)
        with Lock(path + ".lock"), target.exclusive(), tempfile.TemporaryDirectory(dir=folder) as staging:
            rows = _rows_of(path)
            for entry in target.head().root.shards:
                if entry.name in names:
                    rows[entry.name] = rows.get(entry.name, {}) | shards_csv.row_of(entry)
            local.replace(path, shards_csv.dumps(rows[name] for name in sorted(rows, key=natural)), staging)


def modalities_from_flags(
    save_rgb: bool = True,
    save_mask: bool = True,
    save_npz: bool = True,
    save_keypoints: bool = False,
    save_depth: bool = False,
    save_canny: bool = False,
) -> tuple[str, ...]:
    """Translate the flags of a renderer.

    Returns:
        The names of the modality folders that it writes.
    """
    flags = (save_rgb, save_mask, save_npz, save_keypoints, save_depth, save_canny)
    folders = ("rgb", "seg", "npz", "rgb_with_keypoints2d", "depth", "canny")
    return tuple(folder for folder, wanted in zip(folders, flags, strict=True) if wanted)


def sha256_file(path: PathLike, buf: int = 1 << 20) -> str:
    """Hash a file, reading `buf` bytes at a time.

    Returns:
        The hex digest.

    Raises:
        OSError: The file cannot be read.
    """
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(buf or -1):
            digest.update(chunk)
    return digest.hexdigest()
