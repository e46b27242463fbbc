"""`publish`: making a set on the Hub, or in a bucket, equal to a folder."""

import contextlib
import os
import shlex
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ..errors import MissingError, UsageError, counted, warn
from ..format import versions
from ..format.field_table import size_text
from ..format.manifest import folder_of
from ..format.versions import ListedFile
from ..shards import shard_set as shard_sets
from ..shards.indexed_shard import IndexedShard
from ..shards.shard_set import ShardSet
from ..storage.hub_store import Token
from ..storage.local import PathLike
from ..storage.source import Source, hub_address
from ..storage.workers import Runner
from . import loading_script, overwriting, sheets, table_upkeep
from .card import documents, examples
from .card.documents import Contribution
from .targets import former_contents
from .targets.destinations import target_at
from .targets.folder import FolderTarget
from .targets.hub import HubTarget
from .targets.target import Change, Head, NewFile, RemoteTarget, Uploader

_MOST_LISTED = 40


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
    """

    repo_id: str
    files: dict[str, int]
    deleted: list[str]
    commits: int
    head: str | None
    dry_run: bool
    loading: str

    @property
    def revision(self) -> str | None:
        """The version to cite, which is a valid `revision=`."""
        return self.head

    def __str__(self) -> str:
        loading = f"The revision to cite is {self.head}. Load it with:\n\n{self.loading}"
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
    private: bool = False,
    script_branch: bool = False,
    *,
    revision: str | None = None,
    license: str | None = None,
    dry_run: bool = False,
    replace: bool = False,
    delete_missing: bool = False,
    table: bool = True,
    token: Token = None,
    storage_options: dict[str, Any] | None = None,
    progress: bool | None = None,
) -> PublishReport:
    """Make a remote set equal to a folder, by sending what it lacks. Readers get the old version or the new one.

    The folder replaces only what it holds or once held. A geometry, metadata, a licence and card text that only the
    remote set has, stay. A rerun after an interruption goes on where that stopped.

    Args:
        folder: A local set.
        repo_id: user/repo, hf://datasets/user/repo[@branch] or s3://bucket/prefix.
        private: Make a new repo private.
        script_branch: Also put the loading script for datasets 3.x on the branch "script".
        revision: The branch, which is made if need be.
        license: The Hub's id of the licence, such as "cc-by-4.0".
        dry_run: Fill the report, and send nothing.
        replace: Also replace poses and settings whose remote content the folder never had.
        delete_missing: Drop the poses that only the remote set has.
        table: Whether to make the table of small fields. One that exists is kept current in any case.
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
    target = remote_target(repo_id, revision, private, script_branch, token, storage_options, progress)
    source = FolderTarget(folder)
    with contextlib.ExitStack() as stack:
        local, files = stack.enter_context(_pinned(source, dry_run))
        brought = documents.contribution_of(source.store, "") | Contribution(license=license)
        documents.warn_of_replaced_configs(brought.replaced_configs, os.fspath(folder))
        if isinstance(target, HubTarget):
            target.check_card(brought)
            brought |= Contribution(drawn_sheet=sheets.draw(_source_of(local), next(iter(local.filled))))
        rules = overwriting.Rules(
            os.fspath(folder), target.label, target.url, former_contents.read(source.store), replace, delete_missing
        )
        runner = stack.enter_context(Runner(None, None, progress))
        publication = _Publication(local, files, target, brought, rules, table, runner, dry_run)
        if dry_run:
            head = target.head()
            target.preview(head, publication.plan(head))
        else:
            with target:
                target.land(publication.plan)
                target.tidy(brought)
    if target.sent.commits:
        note_tree_layout(publication.version, os.fspath(folder))
    return report_of(target, publication.version, script_branch, dry_run)


def remote_target(
    repo_id: str,
    revision: str | None,
    private: bool,
    script_branch: bool,
    token: Token,
    storage_options: dict[str, Any] | None,
    progress: bool | None,
) -> RemoteTarget:
    """Here, a bare user/repo is on the Hub."""
    address = hub_address(repo_id)
    if "://" not in repo_id or (address and not address.path):
        repo, branch = (address.repo_id, revision or address.revision) if address else (repo_id, revision)
        if script_branch and branch == loading_script.BRANCH:
            raise UsageError(f"The branch {branch} is for the loading script. Publish the shards to another.")
        return HubTarget(repo, branch, token, private, progress)
    target = target_at(repo_id, token, storage_options, progress)
    if not isinstance(target, RemoteTarget):
        raise UsageError(f"{repo_id} is a local folder. To copy a set there, use `pose-shards pack`.")
    if revision or private or script_branch:
        raise UsageError(f"revision, private and script_branch are for the Hub, and {repo_id} is a bucket.")
    return target


def report_of(target: RemoteTarget, version: versions.Manifests, script_branch: bool, dry_run: bool) -> PublishReport:
    subject = documents.subject_of(version, target.address)
    loading = [examples.with_pose_shards(subject)]
    if subject.is_plain:
        loading.append("# Or with nothing of ours installed:\n" + examples.with_datasets(subject))
    script = {}
    if script_branch and isinstance(target, HubTarget):
        script = loading_script.publish_script(target.branch, dry_run)
        loading.append(loading_script.loading_lines(target.label))
    head, sent = target.head(), target.sent
    revision = target.revision_of(head) if head.token else None
    commits = sent.commits + len(script)
    return PublishReport(
        target.label, sent.files | script, sent.deleted, commits, revision, dry_run, "\n\n".join(loading)
    )


def note_tree_layout(version: versions.Manifests, source: str) -> None:
    if any(manifest.layout == "tree" and manifest.shards for manifest in version.values()):
        print(
            "Note: plain `datasets` and the Hub's viewer cannot read the tree layout, only pose_shards can. For them, "
            f"run `pose-shards pack {shlex.quote(source)} NEW_FOLDER --layout webdataset` and publish that.",
            file=sys.stderr,
        )


@contextlib.contextmanager
def _pinned(source: FolderTarget, dry_run: bool) -> Iterator[tuple[ShardSet, dict[str, str]]]:
    """The folder's latest version, and a path for each of its files that stays the same while others write there."""
    if not os.path.isdir(source.given):
        raise MissingError(f"{source.given} does not exist.")
    with contextlib.ExitStack() as stack:
        can_link = not dry_run and os.access(source.root, os.W_OK)
        if can_link:
            stack.enter_context(source)
        with source.exclusive():
            local = shard_sets.open_set(source.source())
            if local.splits["train"].manifest is None:
                raise MissingError(f"{source.given} has tars but no manifest. Run `pose-shards index` on it first.")
            paths = {}
            for shard in _shards(local):
                for name in (shard.entry.index_name, shard.entry.path):
                    path = paths[shard.folder + name] = shard.store.label(shard.folder + name)
                    link = os.path.join(source.staging, str(len(paths)))
                    with contextlib.suppress(OSError):  # Then a file that changes during its upload stops the publish.
                        os.link(path, link)
                        paths[shard.folder + name] = link
        yield local, paths


def _source_of(local: ShardSet) -> Source:
    return replace(local.source, revision=local.revision)


def _shards(local: ShardSet, split: str | None = None) -> list[IndexedShard]:
    splits = [local.splits[split]] if split else local.splits.values()
    return [shard for each in splits for shard in each.shards if isinstance(shard, IndexedShard)]


class _Publication:
    """Plans the change from any remote version to the folder's. Its shards are staged already."""

    def __init__(
        self,
        local: ShardSet,
        paths: dict[str, str],
        target: RemoteTarget,
        brought: Contribution,
        rules: overwriting.Rules,
        makes_table: bool,
        runner: Runner,
        dry_run: bool,
    ) -> None:
        self._local = local
        self._target = target
        self._brought = brought
        self._rules = rules
        self._makes_table = makes_table
        self._runner = runner
        self._upload: Uploader = list if dry_run else target.uploader()
        self._table_rows = table_upkeep.WaitingRows()
        self._said: set[str] = set()
        manifests = {
            name: replace(split.manifest, table=None, geometry=split.manifest.geometry if name == "train" else None)
            for name, split in local.splits.items()
            if split.manifest
        }
        self.version = versions.with_tar_locations(manifests, target.tar_location)
        self._files = [file for split in self.version for file in self._files_of(split, paths)]

    def _files_of(self, split: str, paths: dict[str, str]) -> Iterator[NewFile]:
        for shard, entry in zip(_shards(self._local, split), self.version[split].shards, strict=True):
            index, tar = paths[shard.folder + entry.index_name], paths[shard.path]
            for path in (index, tar):
                if not os.path.isfile(path):
                    raise MissingError(f"{path} is missing, so nothing was published. Run `pose-shards verify`.")
            listed = ListedFile(folder_of(split), entry.index_name, entry.index_sha256, None)
            yield NewFile(listed, os.path.getsize(index), index)
            yield NewFile(ListedFile(folder_of(split), entry.path, entry.sha256, entry.bytes), entry.bytes, tar)

    def plan(self, head: Head) -> Change:
        tars = [file.listed for file in self._files if file.listed.size is not None]
        remote_version, remote_shards = self._target.replaced_by(head, tars)
        local_shards = {name: split.shards for name, split in self._local.splits.items()}
        losses = overwriting.check_poses(remote_shards, local_shards, self._rules)
        version = overwriting.with_remote_settings(self.version, remote_version, self._rules, losses)
        version = overwriting.without_revived_ids(version, remote_version, local_shards, self._rules, losses)
        for note in (*losses.notes, *self._licence_notes(head)):
            if note not in self._said:
                self._said.add(note)
                warn(note)
        files = self._files
        if self._makes_table or any(manifest.table is not None for manifest in head.manifests.values()):
            version = {
                split: replace(manifest, table=head.manifest(split).table) for split, manifest in version.items()
            }
            for split, manifest in version.items():
                names = {entry.name for entry in table_upkeep.uncovered(manifest)}
                lacking = [shard for shard in _shards(self._local, split) if shard.name in names]
                self._table_rows.add_from_tars(lacking, self._runner)
            version, parts = table_upkeep.with_tables(version, head, self._table_rows, self._upload)
            files = [*files, *parts]
        rows = sum(manifest.rows for manifest in version.values())
        return Change(version, f"Publish {counted(rows, 'row')}", files, brought=self._brought)

    def _licence_notes(self, head: Head) -> list[str]:
        stored = documents.contribution_of(head.store, "") if head.token else Contribution()
        return documents.licence_notes(stored, self._brought, self._target.label)
