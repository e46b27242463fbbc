"""What must be added to a branch, changed there and deleted, to take it to a new version."""

import posixpath
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from ...errors import MissingError
from ...format import manifest as manifests
from ...format import shards_csv, versions
from ...format.manifest import Manifest, folder_of
from ...format.versions import ListedFile, Manifests
from ...storage.hub_branch import Copy, HubFile, small_file
from ..card import documents
from ..card.documents import Contribution
from ..card.subject import Address
from . import hub_commits
from .hub_commits import Steps
from .target import Change, Head, NewFile

INCOMING = "__incoming__/"  # `datasets` passes over such a folder unless a card names it.


@dataclass(frozen=True)
class HubHead(Head):
    files: Mapping[str, HubFile] = field(default_factory=dict)
    # Where the root has no manifest: the files of the set that readers find all the same, as bare tars or in data/.
    other_set: Collection[str] = ()


def steps_to(head: HubHead, change: Change, address: Address, obsolete: Collection[str]) -> Steps:
    """`obsolete` are files to delete besides those that the head's manifests tell."""
    sources = _sources(head, change)
    steps = _steps(head, change.manifests, change.brought, sources, address, obsolete)
    if len(steps) <= hub_commits.MOST_FILES:
        return steps
    in_place = {path for path in steps.switch if path in sources and not versions.is_derived_file(path)}
    if len(steps.switch) > hub_commits.MOST_FILES and in_place:
        # Too many tars change in place for one commit. Readers move to copies of them, and `tidy` moves them back.
        version, sources = _moved_aside(change.manifests, sources, in_place)
        steps = _steps(head, version, change.brought, sources, address, obsolete)
    if not head.manifests and not head.other_set:
        # Without a manifest, readers would take the tars that have arrived for the whole set.
        empty = _pointers(head, {"train": Manifest()}, change.brought, address)
        steps = replace(steps, early={**empty, **steps.early})
    return steps


def _sources(head: HubHead, change: Change) -> dict[str, NewFile | Copy]:
    """Where each file of the new version comes from, unless the branch has it at its path."""
    present = versions.files_of(head.manifests)
    new_files = {file.listed.path: file for file in change.files}
    copies = {}
    for version in filter(None, (change.origin, head)):
        for path, file in versions.files_of(version.manifests).items():
            if version is not head or path in head.files:
                copies[file.sha256] = Copy(path, str(version.token))
    sources: dict[str, NewFile | Copy] = {}
    for path, file in versions.files_of(change.manifests).items():
        if _has(head, file, present.get(path)):
            continue
        source = new_files.get(path) or copies.get(file.sha256)
        if source:
            sources[path] = source
        elif present.get(path) != file:  # Else it was missing before, and this change is not about it.
            raise MissingError(f"{head.store.label(path)} is missing, so nothing was changed.")
    return sources


def _has(head: HubHead, file: ListedFile, listed: ListedFile | None) -> bool:
    stored = head.files.get(file.path)
    if stored is None:
        return False
    if stored.sha256:
        return stored.sha256 == file.sha256
    return listed == file or versions.is_derived_file(file.path)


def _steps(
    head: HubHead,
    version: Manifests,
    brought: Contribution,
    sources: Mapping[str, NewFile | Copy],
    address: Address,
    obsolete: Collection[str],
) -> Steps:
    followed = versions.files_of(head.manifests)
    early: dict[str, NewFile | Copy | None] = {}
    switch: dict[str, NewFile | Copy | None] = {}
    for path, source in sources.items():
        # Where there is no manifest, readers take every tar that they see. The table is read by a pattern too.
        is_seen = head.other_set and INCOMING not in path and not versions.is_derived_file(path)
        if path in followed or is_seen or path.endswith(".parquet"):
            switch[path] = source
        else:
            early[path] = source
    late: dict[str, NewFile | Copy | None] = {}
    for path in _unneeded(head, version, obsolete):
        (switch if path.endswith(".parquet") else late)[path] = None
    for path, file in _pointers(head, version, brought, address).items():
        if path not in head.files or not head.files[path].has_content(_content(file)):
            switch[path] = file
    return Steps(early, switch, late)


def _content(file: NewFile) -> bytes:
    assert isinstance(file.source, bytes)
    return file.source


def _pointers(head: HubHead, version: Manifests, brought: Contribution, address: Address) -> dict[str, NewFile]:
    files = documents.documents_of(version, head.store, head.files, brought, address)
    files |= {folder_of(split) + manifests.NAME: manifests.dumps(manifest) for split, manifest in version.items()}
    return {path: small_file(path, data) for path, data in files.items()}


def _moved_aside(
    version: Manifests, sources: Mapping[str, NewFile | Copy], paths: Collection[str]
) -> tuple[Manifests, dict[str, NewFile | Copy]]:
    moved = {}
    new_sources = dict(sources)
    for split, manifest in version.items():
        entries = []
        for entry in manifest.shards:
            path = folder_of(split) + entry.path
            if path in paths:
                entry = replace(entry, stored_at=f"{INCOMING}{entry.sha256[:16]}.tar")
                new_sources[folder_of(split) + entry.path] = new_sources.pop(path)
            entries.append(entry)
        moved[split] = replace(manifest, shards=tuple(entries))
    return moved, new_sources


def _unneeded(head: HubHead, version: Manifests, obsolete: Collection[str]) -> list[str]:
    """Files of ours that `version` does not need, with tars before indexes, since an index marks its tar as ours."""
    needed = versions.files_of(version).keys() | _manifests_and_csvs(version)
    # A tar that is set aside will be copied back over the old one.
    needed |= {folder_of(split) + entry.name for split, each in version.items() for entry in each.shards}
    ours = {*versions.files_of(head.manifests), *_manifests_and_csvs(head.manifests), *head.other_set, *obsolete}
    ours |= {path for path in head.files if versions.is_derived_file(path)} | own_tars(head)
    paths = sorted(
        (path for path in (ours & head.files.keys()) - needed if INCOMING not in path), key=versions.is_derived_file
    )
    folders = {_incoming_folder(path) for path in head.files if INCOMING in path}
    return paths + sorted(folders - {_incoming_folder(path) for path in needed if INCOMING in path})


def _incoming_folder(path: str) -> str:
    return path.partition(INCOMING)[0] + INCOMING


def _manifests_and_csvs(version: Manifests) -> set[str]:
    return {folder_of(split) + name for split in version for name in (manifests.NAME, shards_csv.NAME)}


def own_tars(head: HubHead) -> set[str]:
    """The paths of tars that we wrote.

    Each index is committed before its tar, so a tar whose index no manifest lists is from a write that did not finish.
    """
    listed = versions.files_of(head.manifests)
    tars = {folder_of(split) + entry.name for split, each in head.manifests.items() for entry in each.shards}
    for path in head.files:
        if path not in listed and versions.is_derived_file(path) and path.endswith(".idx"):
            folder, name = posixpath.split(path)
            tars.add(posixpath.join(posixpath.dirname(folder), name.rsplit(".", 2)[0] + ".tar"))
    return tars
