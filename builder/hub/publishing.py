"""`publish`: a folder of shards to a dataset repo on the Hugging Face Hub."""

import io
import os
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from tqdm import tqdm

from ..card import card, document
from ..errors import MissingError, UsageError, counted
from ..format.field_table import size_text
from ..format.manifest import Manifest
from ..read.reader import ShardReader
from ..shards import shard_set as shard_sets
from ..shards.shard import DATA_FAULTS
from ..storage.hub_store import Token
from ..storage.local import PathLike, local_folder
from ..storage.source import locate
from . import commits
from .branch import Branch, Commit, Upload
from .remote_set import RemoteSet

SCRIPT_BRANCH = "script"
_SCRIPT = '''"""The loading script for datasets 3.x. It needs the package pose-shards."""

from pose_shards_builder.loading import builder


class PoseShards(builder.ShardBuilder):
    REVISION = {revision!r}
'''


@dataclass(frozen=True)
class PublishReport:
    """What `publish` sent, or with `dry_run` would send. `loading` has the lines that load the dataset."""

    repo_id: str
    files: dict[str, int]  # The size of each file that the Hub lacked.
    deleted: list[str]
    commits: int
    head: str | None
    dry_run: bool
    loading: str

    def __str__(self) -> str:
        if not self.commits:
            return f"{self.repo_id} is up to date.\n\n{self.loading}"
        size = size_text(sum(self.files.values()))
        sent = f"{counted(len(self.files), 'file')}, {size}, to {self.repo_id} in {counted(self.commits, 'commit')}"
        sent += f", and {'delete' if self.dry_run else 'deleted'} {len(self.deleted):,} old files" * bool(self.deleted)
        if not self.dry_run:
            return f"Sent {sent}. Load it with:\n\n{self.loading}"
        lines = [f"  {path}  {size_text(size)}" for path, size in self.files.items()]
        return "\n".join([f"Would send {sent}:", *lines[:40], *[f"  and {len(lines) - 40:,} more"] * (len(lines) > 40)])


def publish(
    folder: PathLike,
    repo_id: str,
    private: bool = False,
    script_branch: bool = False,
    *,
    revision: str | None = None,
    license: str | None = None,
    dry_run: bool = False,
    delete_missing: bool = False,
    token: Token = None,
    progress: bool | None = None,
) -> PublishReport:
    """Send the Hub what it lacks of `folder`. Readers see the old version or the new one, and a rerun resumes.

    `private` is for a new repo. `revision` is a branch, made if need be. `script_branch` also puts the loading script
    for datasets 3.x on the branch "script". Poses that only the Hub has are an error, unless `delete_missing`.
    """
    branch = Branch(repo_id, revision, token)
    if script_branch and branch.name == SCRIPT_BRANCH:
        raise UsageError(f"The branch {SCRIPT_BRANCH} is for the loading script. Publish the shards to another.")
    local = shard_sets.open_set(locate(local_folder(folder)))
    splits = {name: split.manifest for name, split in local.filled.items() if split.manifest}
    if not splits:
        raise MissingError(f"{folder} has tars but no manifest. Run `pose-shards index {folder}` first.")
    root = local.splits["train"].folder
    ours = card.read(local.source.store.read(root + card.NAME), local.source.store.label(root + card.NAME))
    check_ahead(branch, ours, license, private, dry_run)
    remote = RemoteSet(branch.store(), branch.files())
    if not delete_missing:
        remote.check_nothing_dropped(local, commits.shard_files(local)[0])
    theirs = (
        card.read(remote.store.read(card.NAME), remote.store.label(card.NAME)) if card.NAME in remote.files else None
    )
    sheet = local.source.store.read(root + card.SHEET) or _sheet(local)
    for each in (ours, theirs):
        if each and license:
            each.metadata["license"] = license.lower()
    blocks = card.blocks(
        splits, ours.metadata | (theirs.metadata if theirs else {}), repo_id, revision, sheet is not None
    )
    text = document.merged(theirs or ours, ours, blocks)

    def card_of(version: Mapping[str, Manifest]) -> bytes:
        return (card.with_metadata(text, version) if version else card.unfinished(text)).dumps()

    planned = commits.plan(local, remote, card_of, {card.SHEET: Upload.of(sheet)} if sheet else {})
    commits.check_folders(remote.files, planned)
    if any(card.NAME in commit for commit in planned):
        branch.validate(card_of(splits))
    if planned and any(manifest.layout == "tree" for manifest in splits.values()):
        print(
            "Note: plain `datasets` and the Hub's viewer cannot read the tree layout, only pose_shards can. For them, "
            f"run `pose-shards pack {shlex.quote(os.fspath(folder))} NEW_FOLDER --layout webdataset` and publish that.",
            file=sys.stderr,
        )
    files = {path: upload.size for commit in planned for path, upload in commit.items() if upload}
    deleted = [path for commit in planned for path, upload in commit.items() if not upload]
    count, loading = len(planned), card.loading_lines(splits, repo_id, revision)
    if not dry_run:
        _send(branch, planned, f"Publish {sum(each.rows for each in splits.values()):,} rows", progress)
    if script_branch:
        script = _publish_script(branch, dry_run)
        files, count = files | script, count + len(script)
        loading += (
            f'\n\n# datasets 3.x, with pose-shards installed:\nds = datasets.load_dataset("{repo_id}", '
            f'revision="{SCRIPT_BRANCH}", trust_remote_code=True)'
        )
    return PublishReport(repo_id, files, deleted, count, branch.head, dry_run, loading)


def check_ahead(branch: Branch, ours: document.Card, license: str | None, private: bool, dry_run: bool) -> None:
    """All that can be refused before there are shards: the card and the licence, then the token and the repo."""
    branch.validate(document.Card(ours.metadata | ({"license": license.lower()} if license else {}), "").dumps())
    if dry_run:
        branch.look()
    else:
        branch.prepare(private)


def _send(branch: Branch, planned: list[Commit], message: str, progress: bool | None) -> None:
    sizes = [sum(upload.size for upload in commit.values() if upload) for commit in planned]
    shown = bool(planned) and (sys.stderr.isatty() if progress is None else progress)
    with tqdm(total=sum(sizes), desc="Publishing", unit="B", unit_scale=True, disable=not shown) as bar:
        for number, (commit, size) in enumerate(zip(planned, sizes, strict=True), 1):
            branch.commit(commit, message + f" (step {number} of {len(planned)})" * (len(planned) > 1))
            bar.update(size)


def _sheet(local: shard_sets.ShardSet) -> bytes | None:
    file = io.BytesIO()
    try:
        ShardReader(local.source, next(iter(local.filled))).show().save(file, "PNG")
    except (UsageError, *DATA_FAULTS):
        return None  # There is nothing to see, or the upload names the damage.
    return file.getvalue()


def _publish_script(data: Branch, dry_run: bool) -> dict[str, int]:
    """On the branch with the shards, a script would make datasets 4 and later refuse the whole repo."""
    branch = Branch(data.repo_id, SCRIPT_BRANCH, data.token)
    path, script = data.repo_id.partition("/")[2] + ".py", Upload.of(_SCRIPT.format(revision=data.name).encode())
    if dry_run:
        branch.look()
    else:
        branch.prepare(private=False)
    if script.equals(branch.files().get(path)):
        return {}
    if not dry_run:
        branch.commit({path: script}, "Add the loading script for datasets 3.x")
    return {f"{path} (on the branch {SCRIPT_BRANCH})": script.size}
