"""What must be added to a branch, changed there and deleted, to take it to a new version."""

import collections
import posixpath
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from ...errors import MissingError, UsageError
from ...format import manifest as manifests
from ...format import shards_csv, versions
from ...format.manifest import Manifest, folder_of
from ...format.versions import ListedFile, Manifests
from ...shards.snapshot import Snapshot
from ...storage.address import Address
from ...storage.hub_branch import Commit, Copy, HubFile, small_file
from ...storage.store import NewFile, tar_names
from ..card import documents
from ..card.documents import Contribution
from .target import Change

MOST_FILES = 100  # In one commit, as the Hub advises.
MOST_IN_A_FOLDER = 9_950  # The Hub allows 10,000 entries, and subfolders count too.

INCOMING = "__incoming__/"  # `datasets` passes over such a folder unless a card names it.


@dataclass(frozen=True)
class Steps:
    """The operations of a change, by when they may happen."""

    early: Commit  # Files at paths that no reader follows yet.
    switch: Commit  # The manifests, the card, and the files that change in place.
    late: Commit  # Files that no reader follows any more.

    def __len__(self) -> int:
        return len(self.early) + len(self.switch) + len(self.late)


def commits_of(steps: Steps) -> list[Commit]:
    """As few commits as there can be. The switch shares its commit with the last early and the first late files."""
    commits = _batches(steps.early)
    if steps.switch and commits and len(commits[-1]) + len(steps.switch) <= MOST_FILES:
        commits[-1] = {**commits[-1], **steps.switch}
    elif steps.switch:
        commits.append(steps.switch)
    late = list(steps.late.items())
    if commits:
        room = max(MOST_FILES - len(commits[-1]), 0)
        commits[-1] = {**commits[-1], **dict(late[:room])}
        late = late[room:]
    return commits + _batches(dict(late))


def _batches(changes: Commit) -> list[Commit]:
    items = list(changes.items())
    return [dict(items[start : start + MOST_FILES]) for start in range(0, len(items), MOST_FILES)]


def check_folder_sizes(files: Iterable[str], commits: Iterable[Commit]) -> None:
    """The Hub's limit holds after each commit, also while old and new indexes are both there."""
    present = set(files)
    for commit in commits:
        for path, content in commit.items():
            if content is not None:
                present.add(path)
            elif path.endswith("/"):
                present = {each for each in present if not each.startswith(path)}
            else:
                present.discard(path)
        for folder, count in collections.Counter(map(posixpath.dirname, present)).most_common(1):
            if count > MOST_IN_A_FOLDER:
                raise UsageError(
                    f"The folder {folder or '.'}/ would hold more than {MOST_IN_A_FOLDER:,} files during this "
                    "upload, which is the Hub's limit, so it was stopped. Pack into larger shards and publish to a "
                    "new repo, or replace fewer shards at a time."
                )


@dataclass(eq=False)
class HubSnapshot(Snapshot):
    files: Mapping[str, HubFile] = field(default_factory=dict)
    # Where the root has no manifest: the files of the set that readers find all the same, as bare tars or in data/.
    other_set: Collection[str] = ()


def steps_to(head: HubSnapshot, change: Change, address: Address, obsolete: Collection[str]) -> Steps:
    """`obsolete` are files to delete besides those that the head's manifests tell."""
    sources = _sources(head, change)
    steps = _steps(head, change.manifests, change.brought, sources, address, obsolete, in_one_commit=True)
    if len(steps) <= MOST_FILES:
        return steps
    steps = _steps(head, change.manifests, change.brought, sources, address, obsolete)
    in_place = {path for path in steps.switch if path in sources and not versions.is_derived_file(path)}
    if len(steps.switch) > MOST_FILES and in_place:
        # Too many tars change in place for one commit. Readers move to copies of them, and `tidy` moves them back.
        version, sources = _moved_aside(change.manifests, sources, in_place)
        steps = _steps(head, version, change.brought, sources, address, obsolete)
    if head.other_set or not tar_names(steps.early):
        return steps
    # Readers must not take the tars that have arrived for a part of the set. So a new repo first gets an empty
    # manifest, and in any other, the card first names its tars one by one.
    old_version = head.manifests or {"train": Manifest()}
    brought = Contribution() if head.manifests else change.brought
    return replace(steps, early={**_pointers(head, old_version, brought, address, None), **steps.early})


def _sources(head: HubSnapshot, change: Change) -> dict[str, NewFile | Copy]:
    """Where each file of the new version comes from, unless the branch has it at its path."""
    present = versions.files_of(head.manifests)
    new_files = {file.listed.path: file for file in change.files}
    restored = {file.path for file in change.restored}
    copies = {}
    for version in filter(None, (head, change.origin)):
        for path, file in versions.files_of(version.manifests).items():
            if version is not head or has_file(head, file, file):
                copies[file.sha256] = Copy(path, str(version.token))
    sources: dict[str, NewFile | Copy] = {}
    for path, file in versions.files_of(change.manifests).items():
        is_damaged = path in restored or (path in new_files and new_files[path].mends)
        if not is_damaged and has_file(head, file, present.get(path)):
            continue
        source = new_files.get(path) or copies.get(file.sha256)
        if source:
            sources[path] = source
        elif present.get(path) != file:  # Else it was missing before, and this change is not about it.
            raise MissingError(f"{head.store.label(path)} is missing, so nothing was changed.")
    return sources


def has_file(head: HubSnapshot, file: ListedFile, listed: ListedFile | None) -> bool:
    stored = head.files.get(file.path)
    if stored is None:
        return False
    if stored.sha256:
        return stored.sha256 == file.sha256
    return listed == file or versions.is_derived_file(file.path)


def _steps(
    head: HubSnapshot,
    version: Manifests,
    brought: Contribution,
    sources: Mapping[str, NewFile | Copy],
    address: Address,
    obsolete: Collection[str],
    in_one_commit: bool = False,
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
        if path.endswith(".parquet"):
            switch[path] = None
        else:
            late[path] = None
    tars = {*tar_names(head.files), *tar_names(sources)}
    switch |= _pointers(head, version, brought, address, tars - late.keys() if in_one_commit else tars)
    return Steps(early, switch, late)


def _pointers(
    head: HubSnapshot, version: Manifests, brought: Contribution, address: Address, tars: Collection[str] | None
) -> dict[str, NewFile | Copy | None]:
    """Return the manifests and the documents that differ from those of the head."""
    files = documents.documents_of(version, head.store, head.files, brought, address, tars)
    if version is not head.manifests:
        files |= {folder_of(split) + manifests.NAME: manifests.dumps(each) for split, each in version.items()}
    changed: dict[str, NewFile | Copy | None] = {}
    for path, data in files.items():
        if data is None:
            changed[path] = None
        elif path not in head.files or not head.files[path].has_content(data):
            changed[path] = small_file(path, data)
    return changed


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


def _unneeded(head: HubSnapshot, version: Manifests, obsolete: Collection[str]) -> list[str]:
    """Files of ours that `version` does not need, with tars before indexes, since an index marks its tar as ours."""
    needed = versions.files_of(version).keys() | _manifests_and_csvs(version)
    # A tar that is set aside will be copied back over the old one.
    needed |= {folder_of(split) + entry.name for split, each in version.items() for entry in each.shards}
    ours = {*versions.files_of(head.manifests), *_manifests_and_csvs(head.manifests), *head.other_set, *obsolete}
    ours |= {*_own_derived_files(head), *own_tars(head)}
    paths = sorted(
        (path for path in (ours & head.files.keys()) - needed if INCOMING not in path), key=versions.is_derived_file
    )
    folders = {_incoming_folder(path) for path in head.files if INCOMING in path and _is_own(head, path)}
    return paths + sorted(folders - {_incoming_folder(path) for path in needed if INCOMING in path})


def _incoming_folder(path: str) -> str:
    return path.partition(INCOMING)[0] + INCOMING


def _manifests_and_csvs(version: Manifests) -> set[str]:
    return {folder_of(split) + name for split in version for name in (manifests.NAME, shards_csv.NAME)}


def own_tars(head: HubSnapshot) -> set[str]:
    """The paths of tars that we wrote.

    Each index is committed before its tar, so a tar whose index no manifest lists is from a write that did not finish.
    """
    listed = versions.files_of(head.manifests)
    tars = {folder_of(split) + entry.name for split, each in head.manifests.items() for entry in each.shards}
    for path in _own_derived_files(head):
        if path not in listed and path.endswith(".idx"):
            folder, name = posixpath.split(path)
            tars.add(posixpath.join(posixpath.dirname(folder), name.rsplit(".", 2)[0] + ".tar"))
    return tars


def _own_derived_files(head: HubSnapshot) -> list[str]:
    return [path for path in head.files if versions.is_derived_file(path) and _is_own(head, path)]


def _is_own(head: HubSnapshot, path: str) -> bool:
    """A folder with a manifest that is no split of ours holds another set."""
    folder = versions.split_folder_of(path)
    return not folder or folder.rstrip("/") in head.manifests or folder + manifests.NAME not in head.files
