"""What a folder once held and holds no more. `publish` may replace those poses and settings, and no others."""

import contextlib
import json
from typing import Any

import numpy as np

from ...errors import DamagedError
from ...format import versions
from ...format.manifest import Entry, folder_of
from ...format.versions import Manifests
from ...shards import contents
from ...shards.indexed_shard import IndexedShard
from ...shards.shard import DATA_FAULTS
from ...storage.store import Store

NAME = versions.KEPT + "former_contents"
SETTINGS = ("geometry", "metadata")


def setting_digest(split: str, key: str, value: Any) -> int:
    return contents.digest(json.dumps([split, key, value], sort_keys=True))


def removal_digest(split: str, pose_id: int | str) -> int:
    return contents.digest(json.dumps([split, "removed", pose_id]))


def read(store: Store, folder: str = "") -> np.ndarray:
    data = store.read(folder + NAME) or b""
    if len(data) % 8:
        raise DamagedError(f"{store.label(folder + NAME)} is cut. Delete it, and publish once with --replace.")
    return np.frombuffer(data, "<u8")


def after_change(store: Store, old: Manifests, new: Manifests) -> bytes | None:
    """The new content of the file, or None if the change takes nothing away."""
    gone: set[int] = set()
    for split, before in old.items():
        after = new.get(split)
        for key in SETTINGS:
            value = getattr(before, key)
            if value is not None and value != getattr(after, key, None):
                gone.add(setting_digest(split, key, value))
        successors = {entry.name: entry for entry in after.shards} if after else {}
        for entry in before.shards:
            successor = successors.get(entry.name)
            if successor is None or successor.sha256 != entry.sha256:
                had, has = _digests(store, split, entry), _digests(store, split, successor)
                gone |= set(had.values()) - set(has.values())
                gone |= {removal_digest(split, pose_id) for pose_id in had.keys() - has.keys()}
    if not gone:
        return None
    return np.union1d(read(store), np.fromiter(gone, np.uint64)).astype("<u8").tobytes()


def _digests(store: Store, split: str, entry: Entry | None) -> dict[contents.PoseKey, int]:
    if entry is not None:
        with contextlib.suppress(*DATA_FAULTS):  # A damaged index is being repaired, and tells nothing.
            index = IndexedShard(store, folder_of(split), entry).index
            return contents.pose_digests(index, entry.split or split)
    return {}
