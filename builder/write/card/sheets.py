"""The contact sheet that a card on the Hub shows. It never shows what was taken out of the set."""

import warnings
from collections.abc import Collection

from ...errors import UsageError
from ...read.reader import ShardReader
from ...shards.shard import DATA_FAULTS
from ...shards.snapshot import Snapshot
from ...storage.source import Source
from . import documents
from .documents import NO_SHEET, SHEET


def draw(source: Source, split: str, pose_id: int | None = None) -> bytes:
    """Return a PNG of a pose, by default the first, or `NO_SHEET`. Damage is left for the upload to name."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return documents.sheet_bytes(ShardReader(source, split).show(None if pose_id is None else [pose_id]))
    except (UsageError, *DATA_FAULTS):
        return NO_SHEET


def has_our_sheet(snapshot: Snapshot) -> bool:
    return bool(snapshot.manifests) and documents.is_our_sheet(snapshot.store.read(SHEET) or b"")


def of_other_shards(head: Snapshot, touched: Collection[tuple[str, str]]) -> bytes:
    """Return a sheet of a pose that is in none of the `touched` shards, which are given by split and name."""
    for split, manifest in head.manifests.items():
        for entry in manifest.shards:
            if (split, entry.name) not in touched:
                return draw(head.source, split, entry.pose_start)
    return NO_SHEET
