"""`publish`: making a set on the Hub, or in a bucket, equal to a folder."""

import contextlib
import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ..errors import ConflictError, MissingError, UsageError, counted, logger, one_of
from ..format import id_ranges, versions
from ..format.layouts import LAYOUTS
from ..format.manifest import Entry, Manifest, folder_of
from ..format.schema import size_text
from ..format.versions import ListedFile
from ..shards import contents
from ..shards import snapshot as snapshots
from ..shards.indexed_shard import IndexedShard
from ..shards.snapshot import Snapshot
from ..storage.address import Address
from ..storage.hub_branch import Branch, small_file
from ..storage.hub_store import Token
from ..storage.local import PathLike
from ..storage.local import link as link_file
from ..storage.source import Source
from ..storage.store import NewFile
from . import overwriting, removed_poses
from .card import document, documents, examples, sheets
from .card.documents import Contribution
from .jobs import Job
from .options import Layout, PackOptions
from .planning import Replacement
from .poses import StoredPoses
from .reports import visibility_text
from .targets import folder_history
from .targets.destinations import target_at
from .targets.folder import FolderTarget
from .targets.folder_history import Sync
from .targets.hub import HubTarget
from .targets.target import Change, RemoteTarget
from .transaction import Transaction

_MOST_LISTED = 40

BRANCH = "script"
_SCRIPT = '''"""The loading script for datasets 3.x. It needs the package pose-shards."""

from pose_shards_builder.loading import builder


class PoseShards(builder.ShardBuilder):
    REVISION = {revision!r}
'''


@dataclass(frozen=True)
class PublishReport:
    """What `publish` sent, or with `dry_run` would send. Printing it gives the summary that the command shows.

    Attributes:
        repo_id: The repo, or the URL of the bucket.
        files: The size of each file that the remote set lacked.
        deleted: The files that were deleted there.
        commits: The number of commits.
        head: The commit that the branch is at. `revision` is the same.
        dry_run: Whether nothing was sent.
        loading: The lines that load the set.
        private: Whether the repo is private. None for a bucket.
    """

    repo_id: str
    files: dict[str, int]
    deleted: list[str]
    commits: int
    head: str | None
    dry_run: bool
    loading: str
    private: bool | None = None

    @property
    def revision(self) -> str | None:
        """The version to cite, which is a valid `revision=`."""
        return self.head

    def __str__(self) -> str:
        loading = f"The revision to cite is {self.head}. Load it with:\n\n{self.loading}"
        if self.private is not None:
            loading = f"{visibility_text(self.private)} {loading}"
        if not self.commits:
            return f"{self.repo_id} is up to date. {loading}"
        size = size_text(sum(self.files.values()))
        sent = f"{counted(len(self.files), 'file')}, {size}, to {self.repo_id} in {counted(self.commits, 'commit')}"
        if self.deleted:
            sent += f", and {'delete' if self.dry_run else 'deleted'} {counted(len(self.deleted), 'old file')}"
        if not self.dry_run:
            return f"Sent {sent}. {loading}"
        lines = [f"  {path}  {size_text(size)}" for path, size in self.files.items()]
        if len(lines) > _MOST_LISTED:
            lines[_MOST_LISTED:] = [f"  and {len(lines) - _MOST_LISTED:,} more"]
        return "\n".join([f"Would send {sent}:", *lines])


def publish(
    folder: PathLike,
    repo_id: str,
    private: bool | None = None,
    script_branch: bool = False,
    *,
    revision: str | None = None,
    license: str | None = None,
    dry_run: bool = False,
    replace: bool = False,
    delete_missing: bool = False,
    table: bool = True,
    layout: Layout | None = None,
    allow_gps: bool = False,
    token: Token = None,
    storage_options: dict[str, Any] | None = None,
    progress: bool | None = None,
) -> PublishReport:
    """Make a remote set equal to a folder, by sending what it lacks. Readers get the old version or the new one.

    What was changed on the remote set since this folder last published or fetched it stays, or else the publish is
    refused. A rerun after an interruption goes on where that stopped.

    Args:
        folder: A local set.
        repo_id: user/repo, hf://datasets/user/repo[@branch] or s3://bucket/prefix.
        private: A new repo is private, unless this is False. True also refuses an existing repo that is public.
        script_branch: Also put the loading script for datasets 3.x on the branch "script".
        revision: The branch, which is made if need be.
        license: The Hub's id of the licence, such as "cc-by-4.0".
        dry_run: Fill the report, and send nothing.
        replace: Also undo what was changed or removed on the remote set, where the folder differs.
        delete_missing: Drop the poses that only the remote set has.
        table: Whether to make the table of small fields. One that exists is kept current in any case.
        layout: A folder in the tree layout is sent to the Hub as "webdataset", unless the repo has the tree layout
            already or this is "tree".
        allow_gps: Send photos with a GPS position to a public repo.
        token: The token for the Hub.
        storage_options: The options of s3fs.
        progress: Whether to show a progress bar. By default, only on a terminal.

    Returns:
        What was sent, and the revision to cite.

    Raises:
        ConflictError: It would drop or overwrite somebody's poses or settings. Nothing is changed then.
        DamagedError: A file of the folder is not the one that its manifest lists.
        UsageError: The Hub refuses the licence or the card's metadata.
        TransferError: The server failed, or the token may not write there.
    """
    one_of("layout", layout, (*LAYOUTS, None))
    options: PackOptions = {
        "private": private,
        "token": token,
        "storage_options": storage_options,
        "progress": progress,
    }
    target = remote_target(repo_id, revision, script_branch, options)
    change = Transaction(target, exif="stored", table=table, allow_gps=allow_gps, dry_run=dry_run, progress=progress)
    source = FolderTarget(folder)
    with _pinned(source, dry_run) as (local, paths, can_write):
        rules = overwriting.Rules(
            os.fspath(folder),
            target.label,
            target.address.url,
            folder_history.last_sync(source.store, target.address),
            folder_history.former_digests(source.store),
            removed_poses.removals_of(local),
            replace,
            delete_missing,
        )
        own_documents = documents.contribution_of(source.store, "")
        brought = own_documents | Contribution.of_licence(license)
        target.check_card(brought)
        if target.shows_sheet:
            brought |= Contribution(drawn_sheet=sheets.draw(_source_of(local), next(iter(local.filled))))
        publication = _Publication(local, paths, change, brought, rules, layout)
        change.replace_all(publication.plan)
        with change:
            change.commit()
        if can_write:
            sync = sync_of(publication.tars(change.committed), local, own_documents)
            folder_history.write_sync(source.store, target.address, sync, source.staging)
    version = publication.version if dry_run else change.head.manifests
    if target.sent.commits:
        note_tree_layout(version, os.fspath(folder))
    return report_of(target, change.head, version, script_branch, dry_run)


def sync_of(tars: dict[str, str], agreed: Snapshot, agreed_documents: Contribution) -> Sync:
    """Return the record of what a folder and a remote set agree on."""
    values = overwriting.settings_of(agreed.manifests) | agreed_documents.values()
    return Sync(
        tars,
        {name: removed_poses.ids_of(split.shards) for name, split in agreed.splits.items()},
        {key: folder_history.digest_of(value) for key, value in values.items()},
        [digest for card in agreed_documents.cards for digest in document.paragraph_digests(card)],
    )


def note_fetch(folder: FolderTarget, address: Address, fetched: Snapshot) -> None:
    """Record that a folder has all that this version of a remote set has."""
    address = replace(address, revision=None) if address.revision == "main" else address
    tars = {entry.sha256: "" for manifest in fetched.manifests.values() for entry in manifest.shards}
    sync = sync_of(tars, fetched, documents.contribution_of(fetched.store, fetched.folder))
    # Poses that the remote set has lost since an earlier sync are still in the folder, and must not go back.
    earlier = folder_history.last_sync(folder.store, address) or Sync()
    ids = {
        split: id_ranges.union(sync.ids.get(split, ()), earlier.ids.get(split, ())) for split in sync.ids | earlier.ids
    }
    folder_history.write_sync(folder.store, address, replace(sync, ids=ids), folder.staging)


def remote_target(repo_id: str, revision: str | None, script_branch: bool, options: PackOptions) -> RemoteTarget:
    """Here, a bare user/repo is on the Hub."""
    address = Address.parse(repo_id, revision, bare_id="hub")
    if not address.on_hub and (revision or options.get("private") or script_branch):
        raise UsageError(f"revision, private and script_branch are for the Hub, and {address.name} is not on it.")
    if script_branch and address.revision == BRANCH:
        raise UsageError(f"The branch {BRANCH} is for the loading script. Publish the shards to another.")
    target = target_at(address, options)
    assert isinstance(target, RemoteTarget)
    return target


def report_of(
    target: RemoteTarget, head: Snapshot, version: versions.Manifests, script_branch: bool, dry_run: bool
) -> PublishReport:
    subject = documents.subject_of(version, target.address)
    loading = [examples.with_pose_shards(subject)]
    if subject.is_plain:
        loading.append("# Or with nothing of ours installed:\n" + examples.with_datasets(subject))
    script = {}
    if script_branch and isinstance(target, HubTarget):
        script = publish_script(target.branch, dry_run)
        loading.append(loading_lines(target.label))
    sent = target.sent
    revision = head.revision if head.token else None
    commits = sent.commits + len(script)
    return PublishReport(
        target.label,
        sent.files | script,
        sent.deleted,
        commits,
        revision,
        dry_run,
        "\n\n".join(loading),
        target.is_private(),
    )


def note_tree_layout(version: versions.Manifests, source: str) -> None:
    if any(manifest.layout == "tree" and manifest.shards for manifest in version.values()):
        logger.info(
            "Plain `datasets` and the Hub's viewer cannot read the tree layout, only pose_shards can. For them, "
            f"run `pose-shards pack {shlex.quote(source)} NEW_FOLDER --layout webdataset` and publish that."
        )


@contextlib.contextmanager
def _pinned(source: FolderTarget, dry_run: bool) -> Iterator[tuple[Snapshot, dict[str, str], bool]]:
    """Yield the folder's latest version, a path for each of its files, and whether the folder can be written to.

    The paths stay the same while others write there.
    """
    if not os.path.isdir(source.given):
        raise MissingError(f"{source.given} does not exist.")
    with contextlib.ExitStack() as stack:
        can_write = not dry_run and os.access(source.root, os.W_OK) and not source.is_split_folder
        if can_write:
            stack.enter_context(source)
        with source.exclusive():
            local = snapshots.open_snapshot(source.source())
            if local.splits["train"].manifest is None:
                raise MissingError(f"{source.given} has tars but no manifest. Run `pose-shards index` on it first.")
            paths = {}
            for shard in _shards(local):
                for name in (shard.entry.index_name, shard.entry.path):
                    path = paths[shard.folder + name] = shard.store.label(shard.folder + name)
                    link = os.path.join(source.staging, str(len(paths)))
                    with contextlib.suppress(OSError):  # Then a file that changes during its upload stops the publish.
                        link_file(path, link)
                        paths[shard.folder + name] = link
        yield local, paths, can_write


def _source_of(local: Snapshot) -> Source:
    return replace(local.source, revision=local.revision)


def _shards(local: Snapshot, split: str | None = None) -> list[IndexedShard]:
    splits = [local.splits[split]] if split else local.splits.values()
    return [shard for each in splits for shard in each.shards if isinstance(shard, IndexedShard)]


class _Publication:
    """Plans the change from any remote version to the folder's."""

    def __init__(
        self,
        local: Snapshot,
        paths: dict[str, str],
        change: Transaction,
        brought: Contribution,
        rules: overwriting.Rules,
        layout: str | None,
    ) -> None:
        assert isinstance(change.target, RemoteTarget)
        self._target = change.target
        self._local = local
        self._change = change
        self._brought = brought
        self._rules = rules
        self._layout = layout
        manifests = {}
        for name, split in local.splits.items():
            if split.manifest:
                geometry = split.manifest.geometry if name == "train" else None
                manifests[name] = replace(split.manifest, table=None, geometry=geometry)
        self.version = versions.with_tar_locations(manifests, self._target.tar_location)
        self._files = {}  # The index and the tar of each shard.
        for name, manifest in self.version.items():
            for shard, entry in zip(_shards(local, name), manifest.shards, strict=True):
                self._files[name, entry.name] = _files_of(name, shard, entry, paths)

    def tars(self, published: versions.Manifests) -> dict[str, str]:
        """Return the sha256 of the folder's tar for each published one."""
        tars = {}
        for split, manifest in published.items():
            for entry in manifest.shards:
                tars[entry.sha256] = self._files[split, entry.name][1].listed.sha256
        return tars

    def plan(self, head: Snapshot) -> Replacement:
        listed = [tar.listed for _, tar in self._files.values()]
        remote = overwriting.Remote(*self._target.replaced_by(head, listed), removed_poses.removals_of(head))
        is_new = not any(remote.shards.values())
        rules = replace(self._rules, sync=None) if is_new and not remote.removals else self._rules
        local_shards = {name: split.shards for name, split in self._local.splits.items()}
        going = overwriting.check_poses(remote, local_shards, rules)
        for split in self.version:
            self._target.check_split_folder(head, split)

        version = overwriting.with_remote_settings(self.version, remote.manifests, rules)
        retired = {split: manifest.removed_ids for split, manifest in remote.manifests.items()}
        for split, records in going.items():
            retired[split] = id_ranges.union(retired.get(split, ()), id_ranges.of_ids(each.pose_id for each in records))
        version = removed_poses.with_retired_ids(version, retired, local_shards)
        version = {split: replace(manifest, table=head.manifest(split).table) for split, manifest in version.items()}

        files: list[NewFile] = []
        jobs: list[Job] = []
        converts = self._converts(head)
        for split in version:
            shards = _shards(self._local, split)
            if converts:
                version[split], shards = self._with_converted(version[split], split, head, rules)
            self._check_photos(head, split, shards)
            if converts and not self._change.dry_run:
                jobs += [
                    Job(split, each.name, None, "webdataset", poses=StoredPoses(each), copy_of=each.sha256)
                    for each in shards
                ]
            else:
                files += [file for shard in shards for file in self._files[split, shard.name]]

        theirs = documents.contribution_of(head.store, "") if head.token else Contribution()
        brought = overwriting.documents_to_send(self._brought, theirs, rules)
        documents.warn_of_missing_terms(theirs | brought, self._target.label)
        message = f"Publish {counted(sum(manifest.rows for manifest in version.values()), 'row')}"
        removals = [*rules.own_removals, *(record for records in going.values() for record in records)]
        return Replacement(Change(version, message, files, brought=brought), jobs, removals, _shards(self._local))

    def _converts(self, head: Snapshot) -> bool:
        """Return True if the folder's tree layout is to become the one that plain `datasets` reads."""
        wanted = self._layout or (head.root.layout if head.has_poses else self._target.new_layout)
        if self._layout is None and self._target.new_layout is None:
            return False
        filled = [manifest for manifest in self.version.values() if manifest.shards]
        if self._layout == "tree" and any(manifest.layout == "webdataset" for manifest in filled):
            raise UsageError(
                f"{self._rules.folder} has the layout webdataset. Pack it into a new folder to change that."
            )
        is_ours = all(manifest.layout == "tree" and manifest.poses_per_shard for manifest in filled)
        return wanted == "webdataset" and is_ours

    def _with_converted(
        self, manifest: Manifest, split: str, head: Snapshot, rules: overwriting.Rules
    ) -> tuple[Manifest, list[IndexedShard]]:
        """List each remote tar that has the poses of a local one in its place. Also returns the other local shards."""
        entries, lacking = [], []
        for shard in _shards(self._local, split):
            there = head.shards(split).get(shard.name) if head.manifest(split).layout == "webdataset" else None
            if there and self._target.vouches_for(head, there) and _has_same_poses(there, shard, rules.sync):
                entries.append(there.entry)
            else:
                lacking.append(shard)
        return replace(manifest.with_shards(entries), layout="webdataset"), lacking

    def _check_photos(self, head: Snapshot, split: str, shards: list[IndexedShard]) -> None:
        rules = self._change.photo_rules
        published = {entry.sha256 for entry in head.manifest(split).shards}
        for shard in shards:
            if rules.public_repo and shard.sha256 not in published:
                rules.check_shard(shard)


def _has_same_poses(remote: IndexedShard, local: IndexedShard, sync: Sync | None) -> bool:
    if sync and remote.entry.sha256 in sync.tars and sync.tars[remote.entry.sha256] == local.sha256:
        return True
    return contents.poses_in(remote.index) == contents.poses_in(local.index)


def _files_of(split: str, shard: IndexedShard, entry: Entry, paths: dict[str, str]) -> tuple[NewFile, NewFile]:
    index, tar = paths[shard.folder + entry.index_name], paths[shard.path]
    for path in (index, tar):
        if not os.path.isfile(path):
            raise MissingError(f"{path} is missing, so nothing was published. Run `pose-shards verify`.")
    listed_index = ListedFile(folder_of(split), entry.index_name, entry.index_sha256, None)
    listed_tar = ListedFile(folder_of(split), entry.path, entry.sha256, entry.bytes)
    return NewFile(listed_index, os.path.getsize(index), index), NewFile(listed_tar, entry.bytes, tar)


def publish_script(data: Branch, dry_run: bool) -> dict[str, int]:
    """Put the script for the shards on `data` there. Returns the size of the file, if it had to be sent."""
    branch = Branch(data.repo_id, BRANCH, data.token)
    path = data.repo_id.partition("/")[2] + ".py"
    script = _SCRIPT.format(revision=data.name).encode()
    sent = {f"{path} (on the branch {BRANCH})": len(script)}
    if not dry_run:
        branch.prepare(private=None)
    for attempt in range(2):  # The second look also finds a commit whose answer got lost.
        parent = branch.latest_commit()
        stored = branch.files(parent).get(path) if parent else None
        if stored and stored.has_content(script):
            return sent if attempt else {}
        if dry_run:
            return sent
        [file] = branch.upload([small_file(path, script)])
        if branch.commit(str(parent), {path: file}, "Add the loading script for datasets 3.x"):
            return sent
    raise ConflictError(f"Somebody else keeps committing to the branch {BRANCH} of {data.repo_id}. Run again.")


def loading_lines(repo_id: str) -> str:
    return (
        "# datasets 3.x, with pose-shards installed:\n"
        f'ds = datasets.load_dataset("{repo_id}", revision="{BRANCH}", trust_remote_code=True)'
    )
