"""The commits that take a branch to a new version, so that readers get a whole version after each of them.

Readers follow the manifests and the card. Files that those do not name can arrive early and leave late.
"""

import collections
import posixpath
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from ..card import card
from ..errors import UsageError
from ..format import manifest as manifests
from ..format import shards_csv
from ..format.manifest import Manifest
from ..shards import shard_set as shard_sets
from ..shards.shard_set import folder_of
from .branch import Commit, Upload, batches
from .remote_set import RemoteSet

MOST_FILES = 100
MOST_IN_A_FOLDER = 9_950  # The Hub allows 10,000 entries, and subfolders count too.
_INCOMING = "__incoming__/"  # `datasets` passes over such a folder unless a card names it.

CardOf = Callable[[Mapping[str, Manifest]], bytes]


def shard_files(local: shard_sets.ShardSet) -> tuple[dict[str, Upload], dict[str, Upload]]:
    """The tars and the indexes, by their paths on the Hub."""
    tars, indexes = {}, {}
    for name, split in local.splits.items():
        for shard in split.shards:
            if entry := shard.entry:
                tars[folder_of(name) + entry.name] = Upload(shard.label, entry.bytes, entry.sha256)
                path = shard.folder + entry.index_name
                indexes[folder_of(name) + entry.index_name] = Upload(
                    shard.store.label(path), shard.store.open(path).size, entry.index_sha256
                )
    return tars, indexes


def check_folders(files: Iterable[str], planned: Iterable[Commit]) -> None:
    """The Hub's limit holds after each commit, also while old and new indexes are both there."""
    present = set(files)
    counts = collections.Counter(map(posixpath.dirname, present))
    for commit in planned:
        for path, upload in commit.items():
            for each in [each for each in present if each.startswith(path)] if path.endswith("/") else [path]:
                counts[posixpath.dirname(each)] += bool(upload) - (each in present)
                (present.add if upload else present.discard)(each)
        folder, count = counts.most_common(1)[0]
        if count > MOST_IN_A_FOLDER:
            raise UsageError(
                f"The folder {folder or '.'}/ would hold more than {MOST_IN_A_FOLDER:,} files during this "
                "upload, which is the Hub's limit, so nothing was sent. Pack into larger shards and publish to a new "
                "repo, or replace fewer shards at a time."
            )


def _pointers(splits: Mapping[str, Manifest], card_of: CardOf) -> dict[str, Upload]:
    files = {card.NAME: card_of({name: manifest for name, manifest in splits.items() if manifest.shards})}
    for name, manifest in splits.items():
        files[folder_of(name) + manifests.NAME] = manifests.dumps(manifest)
        files[folder_of(name) + shards_csv.NAME] = shards_csv.dumps(map(shards_csv.row_of, manifest.shards))
    return {path: Upload.of(data) for path, data in files.items()}


def plan(local: shard_sets.ShardSet, remote: RemoteSet, card_of: CardOf, extras: Mapping[str, Upload]) -> list[Commit]:
    splits = {name: split.manifest for name, split in local.splits.items() if split.manifest}
    tars, indexes = shard_files(local)
    pointers = _pointers(splits, card_of) | dict(extras)
    wanted = tars | indexes | pointers

    def lacking(files: Mapping[str, Upload]) -> dict[str, Upload | None]:
        return {path: upload for path, upload in files.items() if not upload.equals(remote.files.get(path))}

    stale = {
        *remote.shards,
        *remote.own,
        *(
            path
            for path in remote.files
            if path.endswith(".idx") and posixpath.dirname(path) in {folder_of(name) + "index" for name in splits}
        ),
    }
    deletions: dict[str, Upload | None] = {
        path: None for path in sorted(stale & remote.files.keys() - wanted.keys()) if _INCOMING not in path
    }
    deletions |= {path.partition(_INCOMING)[0] + _INCOMING: None for path in remote.files if _INCOMING in path}
    if len(everything := lacking(wanted) | deletions) <= MOST_FILES:
        return [everything] if everything else []
    # Without a manifest, readers take every tar that they see.
    bare = bool(remote.shards) and not remote.listed
    live = {path: upload for path, upload in lacking(tars).items() if bare or path in remote.shards}
    early = {path: upload for path, upload in lacking(tars | indexes).items() if path not in live}
    if not remote.listed and not bare:
        early = {**_pointers({"train": Manifest()}, card_of), **early}
    if len(flip := live | lacking(pointers)) <= MOST_FILES:
        return [*batches(early, MOST_FILES), *_flip(flip, deletions)]
    # Too many tars change in place for one commit. Readers move to copies of them, and then back.
    aside = {path: f"{_INCOMING}{tars[path].sha256[:16]}.tar" for path in live}
    copies = {posixpath.join(posixpath.dirname(path), aside[path]): tars[path] for path in live}
    moved = {
        name: replace(
            manifest,
            shards=tuple(
                replace(entry, stored_at=aside.get(folder_of(name) + entry.name)) for entry in manifest.shards
            ),
        )
        for name, manifest in splits.items()
    }
    deletions |= {posixpath.dirname(path) + "/": None for path in copies}
    return [
        *batches(early | lacking(copies), MOST_FILES),
        _pointers(moved, card_of) | dict(extras),
        *batches(live, MOST_FILES),
        *_flip(dict(pointers), deletions),
    ]


def _flip(changes: Commit, deletions: Commit) -> list[Commit]:
    """Deletions fill the commit that makes the new version, and the rest follow it."""
    if len(changes) > MOST_FILES:
        return [changes, *batches(deletions, MOST_FILES)]
    return list(batches({**changes, **deletions}, MOST_FILES))
