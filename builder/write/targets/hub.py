"""A branch of a dataset repo on the Hugging Face Hub as a target."""

import functools
import posixpath
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import huggingface_hub

from ...errors import ConflictError, MissingError
from ...format import manifest as manifests
from ...format import shards_csv, versions
from ...format.manifest import Entry, Manifest, folder_of
from ...format.versions import ListedFile, Manifests
from ...shards.indexed_shard import IndexedShard
from ...shards.scanned_shard import ScannedShard
from ...shards.shard import Shard, TarRecord
from ...shards.snapshot import Snapshot, read_manifest, read_splits
from ...storage import hub_store
from ...storage.address import Address
from ...storage.hub_branch import Branch, Commit
from ...storage.hub_store import HubStore, Token
from ...storage.source import Source
from ...storage.store import NewFile, Store, tar_names
from ...storage.workers import progress_bar
from ..card import documents
from ..card.document import Card
from ..card.documents import Contribution
from . import hub_steps
from .hub_steps import INCOMING, HubSnapshot
from .target import (
    Change,
    RemoteTarget,
    Uploader,
    check_tag_exists,
    check_tag_is_free,
    foreign_manifest_error,
    unlisted_tars_error,
)

_BYTES_A_CALL = 1 << 30  # The progress bar moves after each call of the client, which sends several files at once.


class HubTarget(RemoteTarget):
    shards_a_commit = 46  # With their indexes, the table, the manifests and the card, that is about 100 files.

    new_layout = "webdataset"  # Plain `datasets` and the Hub's viewer can read no other.
    shows_sheet = True
    # Commits that are refused count towards the quota too, and the jobs of an array tend to end together.
    commits_to_back_off = 48.0

    def __init__(self, address: Address, token: Token, private: bool | None, progress: bool | None) -> None:
        self.branch = Branch(address.location, address.revision, token)
        super().__init__(address)
        self._private = private
        self._progress = progress
        self._head: HubSnapshot | None = None
        self._uploaded: dict[str, NewFile] = {}  # By sha256, so that a swap that is tried again sends nothing twice.
        self._obsolete: set[str] = set()

    def is_private(self) -> bool:
        if self.branch.is_private is None:
            self.branch.latest_commit()
        if self.branch.is_private is None:
            return self._private is not False
        return self.branch.is_private

    def check_access(self) -> None:
        self.branch.prepare(self._private)

    def check_card(self, brought: Contribution) -> None:
        head = self.head()
        stored = documents.contribution_of(head.store, "") if documents.CARD in head.files else Contribution()
        both = stored | brought
        self.branch.validate(Card(documents.with_licence_terms(both.card_metadata(), both.files), "").dumps())

    def head(self) -> HubSnapshot:
        commit = self.branch.latest_commit()
        if commit is None:
            return HubSnapshot(self._source(""), token="")
        if self._head is None or self._head.token != commit:
            self._head = self._read_head(commit)
        return self._head

    def _source(self, commit: str) -> Source:
        store = HubStore(self.branch.repo_id, commit, "", self.branch.token)
        return Source(store, hub=store)

    def _read_head(self, commit: str) -> HubSnapshot:
        source, files = self._source(commit), self.branch.files(commit)
        store = source.store
        if manifests.NAME in files:
            return HubSnapshot(source, read_splits(store, "", _root_manifest(store, "")), token=commit, files=files)
        other_set = tar_names(path for path in files if "/" not in path)
        if not other_set and "data/" + manifests.NAME in files:
            version = read_splits(store, "data/", _root_manifest(store, "data/"))
            pointers = [folder_of(split) + name for split in version for name in (manifests.NAME, shards_csv.NAME)]
            other_set = ["data/" + path for path in (*versions.files_of(version), *pointers)]
        elif not other_set:
            other_set = tar_names(path for path in files if posixpath.dirname(path) == "data")
        return HubSnapshot(source, token=commit, files=files, other_set=other_set)

    def source(self, revision: str | None = None) -> Source:
        commit = self._pin(revision) if revision else self.branch.latest_commit()
        return self._source(commit or self._pin("main"))

    def _pin(self, revision: str) -> str:
        return hub_store.pin(self.branch.repo_id, revision, self.branch.token)

    def version(self, revision: str) -> HubSnapshot:
        version = self._read_head(self._pin(revision))
        if not version.manifests:
            raise MissingError(f"The revision {revision} of {self.label} has no {manifests.NAME}.")
        return version

    def what_keeps_old_versions(self) -> list[str]:
        return ["the repo's history, until you squash it, which ends every revision that somebody has cited"]

    def restoration(self, origin: Snapshot, head: Snapshot) -> Change:
        assert isinstance(head, HubSnapshot) and isinstance(origin, HubSnapshot)
        for path, file in versions.files_of(origin.manifests).items():
            if not hub_steps.has_file(origin, file, file):
                raise MissingError(
                    f"{origin.store.label(path)} of that version is missing or damaged, so nothing was restored."
                )
        version = versions.with_tar_locations(origin.manifests, lambda entry: None)
        present = versions.files_of(head.manifests)
        restored = []
        for path, file in versions.files_of(version).items():
            has_other_bytes = path in origin.files and head.files.get(path) != origin.files[path]
            if has_other_bytes or not hub_steps.has_file(head, file, present.get(path)):
                restored.append(file)
        return Change(version, "", origin=origin, restored=restored)

    def vouches_for(self, head: Snapshot, shard: IndexedShard) -> bool:
        assert isinstance(head, HubSnapshot)
        return shard.path in head.files and head.files[shard.path].sha256 == shard.sha256

    def check_paths(self, head: Snapshot, paths: Collection[str]) -> None:
        assert isinstance(head, HubSnapshot)
        if head.other_set:
            remedy = f"Fetch them with `pose-shards pack {self.label} FOLDER`, and publish that folder first."
            raise unlisted_tars_error(self.label, tar_names(head.other_set), remedy)
        unlisted = _unlisted_tars(head, paths)
        if unlisted:
            raise unlisted_tars_error(self.label, unlisted, "Rename or delete it on the Hub first.")

    def replaced_by(self, head: Snapshot, tars: Sequence[ListedFile]) -> tuple[Manifests, dict[str, list[Shard]]]:
        """A set in data/, or of bare tars, counts too, and so does an unlisted tar at the path of a new one."""
        assert isinstance(head, HubSnapshot)
        root, version = "", head.manifests
        bare = set(_unlisted_tars(head, [tar.path for tar in tars]))
        if "data/" + manifests.NAME in head.other_set:
            root, version = "data/", read_splits(head.store, "data/", _root_manifest(head.store, "data/"))
        else:
            bare.update(head.other_set)
        shards: dict[str, list[Shard]] = {}
        for split, manifest in version.items():
            for entry in manifest.shards:
                shard = IndexedShard(head.store, root + folder_of(split), entry)
                shards.setdefault(entry.split or split, []).append(shard)
        for path in sorted(bare):
            is_in_root = path in head.other_set or "/" not in path
            split = "train" if is_in_root else path.partition("/")[0]
            record = TarRecord("the Hub", None, head.files[path].sha256)
            shards.setdefault(split, []).append(ScannedShard(head.store, "", path, record))
        return version, shards

    def uploader(self) -> Uploader:
        # A worker on another machine has no login of its own.
        token = self.branch.token if isinstance(self.branch.token, str) else huggingface_hub.get_token()
        return functools.partial(_upload, self.branch.repo_id, self.branch.name, token)

    def uploaded_shard(self, split: str, entry: Entry, tar: NewFile) -> IndexedShard | None:
        """Only what a commit names can be read. The next commit deletes the file, but this one stays readable."""
        entry = replace(entry, stored_at=f"{INCOMING}{entry.sha256[:16]}.tar")
        commit = self._commit(str(self.branch.latest_commit()), {entry.path: tar}, "Set a shard aside to merge it")
        return IndexedShard(self._source(commit).store, "", entry) if commit else None

    def swap(self, head: Snapshot, change: Change) -> bool:
        commits = self._commits(head, change)
        new_files = [content for commit in commits for content in commit.values() if isinstance(content, NewFile)]
        to_send = {file.listed.sha256: file.size for file in new_files if self._needs_upload(file)}
        has_tars = any(isinstance(file.source, str) for file in new_files)
        parent = head.token
        with progress_bar("Publishing", "B", sum(to_send.values()), self._progress if has_tars else False) as bar:
            for number, commit in enumerate(commits, 1):
                for size in self._upload_files_of(commit):
                    bar.update(size)
                step = f" (step {number} of {len(commits)})" if len(commits) > 1 else ""
                parent = self._commit(str(parent), commit, change.message + step)
                if parent is None:
                    return False
        self._uploaded.clear()
        return True

    def preview(self, head: Snapshot, change: Change) -> None:
        for commit in self._commits(head, change):
            self._note(commit)

    def _commits(self, head: Snapshot, change: Change) -> list[Commit]:
        assert isinstance(head, HubSnapshot)
        self._obsolete.update(head.other_set)
        steps = hub_steps.steps_to(head, change, self.address, self._obsolete)
        commits = hub_steps.commits_of(steps)
        hub_steps.check_folder_sizes(head.files, commits)
        card = steps.switch.get(documents.CARD)
        if isinstance(card, NewFile) and isinstance(card.source, bytes):
            self.branch.validate(card.source)
        return commits

    def _needs_upload(self, file: NewFile) -> bool:
        return file.receipt is None and file.listed.sha256 not in self._uploaded

    def _upload_files_of(self, commit: Commit) -> Iterator[int]:
        """Gives the number of bytes after each call of the client."""
        files = [file for file in commit.values() if isinstance(file, NewFile) and self._needs_upload(file)]
        for group in _groups(list({file.listed.sha256: file for file in files}.values())):
            self._uploaded |= {file.listed.sha256: file for file in self.branch.upload(group)}
            yield sum(file.size for file in group)

    def _commit(self, parent: str, commit: Commit, message: str) -> str | None:
        with_receipts = {
            path: self._uploaded.get(content.listed.sha256, content) if isinstance(content, NewFile) else content
            for path, content in commit.items()
        }
        new_commit = self.branch.commit(parent, with_receipts, message)
        self.commit_seconds = self.branch.commit_seconds
        if new_commit is not None or self._was_committed(commit):
            self._note(commit)
        return new_commit

    def _was_committed(self, commit: Commit) -> bool:
        """For the report: whether a commit that seemed to come too late was our own, and its answer got lost."""
        manifest = commit.get(manifests.NAME)
        stored = self.head().files.get(manifests.NAME)
        if isinstance(manifest, NewFile) and isinstance(manifest.source, bytes) and stored:
            return stored.has_content(manifest.source)
        return False

    def _note(self, commit: Commit) -> None:
        self.sent.commits += 1
        self.sent.files |= {path: content.size for path, content in commit.items() if isinstance(content, NewFile)}
        self.sent.deleted += [path for path, content in commit.items() if content is None]

    def tidy(self, brought: Contribution) -> Snapshot | None:
        """Most changes leave nothing to do. After a large one, tars go back to their own names."""
        head = self.head()
        for _ in range(2):  # Once the tars have moved, the card can name them with one pattern.
            if not head.manifests:
                break
            version = versions.with_tar_locations(head.manifests, _location_unless_aside)
            commits = self.sent.commits
            if not self.swap(head, Change(version, "Update the card and tidy up", brought=brought)):
                return None
            if self.sent.commits == commits:
                break
            head, brought = self.head(), Contribution()
        return head

    def tags(self) -> dict[str, str]:
        return hub_store.read_tags(self.branch.repo_id, self.branch.token)

    def create_tag(self, name: str, version: Snapshot, may_be_damaged: bool = False) -> None:
        if name in self.branch.branch_names():
            raise ConflictError(f"{self.label} has a branch named {name}. Choose another name for the tag.")
        self.branch.create_tag(name, version.revision)
        check_tag_is_free(self.label, name, self._pin(name), version.revision)

    def delete_tag(self, name: str) -> None:
        check_tag_exists(self.label, name, self.tags())
        self.branch.delete_tag(name)


def _unlisted_tars(head: HubSnapshot, paths: Collection[str]) -> list[str]:
    """Those of the paths that hold a tar which somebody put there by other means."""
    ours = hub_steps.own_tars(head)
    return [path for path in paths if path in head.files and path not in ours]


def _root_manifest(store: Store, folder: str) -> Manifest:
    root = read_manifest(store, folder)
    if root is None:
        raise foreign_manifest_error(store.label(folder + manifests.NAME))
    return root


def _location_unless_aside(entry: Entry) -> str | None:
    return None if entry.path.startswith(INCOMING) else entry.stored_at


def _upload(repo_id: str, branch: str, token: Token, files: Sequence[NewFile]) -> list[NewFile]:
    return Branch(repo_id, branch, token).upload(files)


def _groups(files: Sequence[NewFile]) -> Iterator[list[NewFile]]:
    group: list[NewFile] = []
    for file in files:
        group.append(file)
        if sum(each.size for each in group) >= _BYTES_A_CALL:
            yield group
            group = []
    if group:
        yield group
