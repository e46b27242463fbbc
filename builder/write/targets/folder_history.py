"""What a folder remembers so that `publish` can tell its own edits from those that were made on a remote set."""

import json
import os
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...errors import DamagedError
from ...format import id_ranges, versions
from ...format.versions import Manifests
from ...shards import contents
from ...storage import local
from ...storage.address import Address
from ...storage.store import LocalStore

SETTINGS = ("geometry", "metadata")
_FORMER = versions.KEPT + "former_shards"


@dataclass(frozen=True)
class Sync:
    """A remote set as it was when this folder last published to it, or fetched it."""

    tars: dict[str, str] = field(default_factory=dict)  # The sha256 of each remote tar, and of the folder's for it.
    ids: dict[str, id_ranges.Ranges] = field(default_factory=dict)  # By split.
    values: dict[str, int] = field(default_factory=dict)  # The digest of each setting that the folder had.
    paragraphs: list[int] = field(default_factory=list)  # The digest of each paragraph of its card.


def _sync_name(address: Address) -> str:
    return f"{versions.KEPT}remote-{contents.digest(address.url):016x}.json"


def last_sync(store: LocalStore, address: Address) -> Sync | None:
    data = store.read(_sync_name(address))
    if data is None:
        return None
    try:
        return Sync(**json.loads(data))
    except (ValueError, TypeError) as error:
        label = store.label(_sync_name(address))
        raise DamagedError(f"{label} is damaged ({error}). Delete it, and publish again.") from None


def write_sync(store: LocalStore, address: Address, sync: Sync, staging: str) -> None:
    with local.writing(store.root):
        os.makedirs(store.label(versions.KEPT), exist_ok=True)
        local.replace(store.label(_sync_name(address)), json.dumps(vars(sync), sort_keys=True).encode(), staging)


def digest_of(value: Any) -> int:
    """Hash the sha256 of a tar, the value of a setting or the bytes of a document."""
    if isinstance(value, bytes):
        return contents.checksum_of(value)[1]
    return contents.digest(json.dumps(value, sort_keys=True, default=str))


def former_digests(store: LocalStore) -> set[int]:
    """Return the tars and settings that the folder's own edits replaced. They count where there is no `Sync` yet."""
    data = store.read(_FORMER) or b""
    if len(data) % 8:
        raise DamagedError(f"{store.label(_FORMER)} is cut. Delete it, and run the command again.")
    return set(np.frombuffer(data, "<u8").tolist())


def note_change(
    store: LocalStore, old: Manifests, new: Manifests, appended_to: Collection[str | None], staging: str
) -> None:
    gone = _digests(old) - _digests(new) - set(map(digest_of, appended_to))
    if gone:
        local.replace(store.label(_FORMER), np.array(sorted(gone | former_digests(store)), "<u8").tobytes(), staging)


def _digests(version: Manifests) -> set[int]:
    values = [getattr(manifest, key) for manifest in version.values() for key in SETTINGS]
    values += [entry.sha256 for manifest in version.values() for entry in manifest.shards]
    return {digest_of(value) for value in values if value is not None}
