"""Shards that are written and uploaded, on their way into a version of the set."""

import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ..errors import counted
from . import planning, reports, settings
from .card.documents import Contribution
from .jobs import Job, JobKey
from .pose_ids import PoseIds
from .poses import stored_poses
from .reports import PackReport
from .request import Amendment, Put
from .settings import Settings
from .staging import Staged
from .targets.target import Change, Head, NewFile, RemoteTarget, Target
from .write_warnings import WriteWarnings

if TYPE_CHECKING:
    from .table_upkeep import WaitingRows

LONGEST_DEFERRAL = 15 * 60  # In seconds. The Hub does not promise to keep an upload that no commit names.


@dataclass
class Ready:
    job: Job
    staged: Staged
    has_table_rows: bool
    # Set if the shard outlives its commit, and so the files of its poses: what was put, by the id that it got.
    deferred: dict[int, Put] | None = None

    @property
    def sha256(self) -> str | None:
        return self.staged.entry.sha256 if self.staged.entry else None


class Landing:
    """Collects finished shards, and lands many in one change, since each change writes the whole manifest."""

    def __init__(self, target: Target, ids: PoseIds, report: PackReport, makes_table: bool | None) -> None:
        self._target = target
        self._ids = ids
        self._report = report
        self._warnings = WriteWarnings(target.label)
        self.makes_table = makes_table  # None leaves it to the kind of target.
        self.waiting: dict[JobKey, Ready] = {}
        self.amendments: list[Amendment] = []
        self.brought = Contribution()
        self.settings: dict[str, Settings] = {}  # Of the splits that get poses.
        self.prefix: str | None = None  # The prefix of the ids, for a split that has none yet.
        self.reclaimed: list[Put] = []  # Poses of deferred shards that have to be planned again.
        self._rows: WaitingRows | None = None
        self._waiting_since = 0.0
        self._next_landing = time.monotonic() + 1

    @property
    def deferred(self) -> dict[JobKey, Ready]:
        return {key: ready for key, ready in self.waiting.items() if ready.deferred is not None}

    def refresh_ids(self, head: Head) -> None:
        entries = [(split, ready.staged.entry) for (split, _), ready in self.deferred.items() if ready.staged.entry]
        self._ids.refresh(head, entries)

    def has_table(self, head: Head) -> bool:
        """Whether the set is to have a table. A new remote set gets one by default."""
        if any(manifest.table is not None for manifest in head.manifests.values()):
            return True
        if self.makes_table is None:
            return not self._target.local and not any(manifest.shards for manifest in head.manifests.values())
        return self.makes_table

    def add(self, job: Job, staged: Staged) -> None:
        if not self.waiting:
            self._waiting_since = time.monotonic()
        if staged.entry and staged.table_rows:
            self.waiting_rows().add(staged.entry, staged.table_rows)
        if staged.sheet:
            self.brought |= Contribution(drawn_sheet=staged.sheet)
        has_table_rows = staged.entry is None or staged.table_rows is not None
        self.waiting[job.key] = Ready(job, replace(staged, table_rows=None), has_table_rows)

    def waiting_rows(self) -> "WaitingRows":
        from .table_upkeep import WaitingRows  # pyarrow takes long to import.

        self._rows = self._rows or WaitingRows()
        return self._rows

    def is_due(self) -> bool:
        """Where commits are rationed, it goes by count. Elsewhere, at most a tenth of the time goes to landing."""
        if isinstance(self._target, RemoteTarget) and self._target.shards_a_commit:
            has_waited = bool(self.deferred) and time.monotonic() - self._waiting_since > LONGEST_DEFERRAL
            return has_waited or len(self.waiting) >= self._target.shards_a_commit
        return time.monotonic() > self._next_landing

    def land(self, atomic: bool) -> list[JobKey]:
        """Land the waiting shards and the amendments, and return the shards that landed, but for deferred ones.

        Shards that another writer has made stale are dropped. If `atomic`, one of those keeps all others waiting.
        """
        start = time.monotonic()
        stale: set[JobKey] = set()
        amended_splits: set[str] = set()

        def plan(head: Head) -> Change | None:
            nonlocal stale, amended_splits
            lacking, stale = self._lacking_and_stale(head)
            amended_splits = set()
            if stale and (atomic or stale == self.waiting.keys()):
                return None
            change = self._change(head, [ready for ready in lacking if ready.job.key not in stale])
            amended_splits = set((change or head).manifests)
            return change

        self._target.land(plan)
        self._next_landing = time.monotonic() + max(1, 10 * (time.monotonic() - start))
        self.amendments = [amendment for amendment in self.amendments if amendment.split not in amended_splits]
        for key in stale:
            self._reclaim(self.waiting[key])
            del self.waiting[key]
        if stale and atomic:
            return []
        landed = list(self.waiting.values())
        self.waiting, self._rows = {}, None
        shards = [(ready.job, ready.staged) for ready in landed]
        reports.count_landed(self._report, shards)
        self._warnings.landed(shards)
        return [ready.job.key for ready in landed if ready.deferred is None]

    def _lacking_and_stale(self, head: Head) -> tuple[list[Ready], set[JobKey]]:
        """The waiting shards that `head` lacks, and those of them that no longer fit it."""
        stored = {(split, each.name): each.sha256 for split in head.manifests for each in head.manifest(split).shards}
        # A shard may be there already, if the answer to a swap got lost. One that equals its base mends damage.
        lacking = [
            ready
            for key, ready in self.waiting.items()
            if stored.get(key) != ready.sha256 or ready.sha256 == ready.job.base_sha256
        ]
        stale = {ready.job.key for ready in lacking if stored.get(ready.job.key) != ready.job.base_sha256}
        if self.has_table(head):
            stale |= {ready.job.key for ready in lacking if not ready.has_table_rows}
        if self._ids.are_in_use and not self._target.local:
            # With no lock on names, another writer may have handed out the same id or name, in any shard.
            self._ids.refresh(head)
            for job in (ready.job for ready in lacking):
                if not all(self._ids.still_fits(pose) for pose in job.poses if pose.id not in job.ignored):
                    stale.add(job.key)
        return lacking, stale

    def _change(self, head: Head, ready_shards: list[Ready]) -> Change | None:
        shards = [(ready.job, ready.staged) for ready in ready_shards]
        if not shards and not head.manifests:
            return None
        gaining = {job.split: self.settings[job.split] for job, _ in shards if job.split in self.settings}
        for split, chosen in gaining.items():
            settings.settings_of(head, split, chosen.layout, chosen.poses_per_shard)  # Another writer may have chosen.
        self._target.check_paths(head, [job.path for job, _ in shards])
        version = planning.amended(planning.next_version(head, shards, gaining, self.prefix), self.amendments)
        files: list[NewFile] = [file for _, staged in shards for file in staged.files]
        if self.has_table(head) and (shards or self.makes_table):
            from .table_upkeep import with_tables

            version, parts = with_tables(version, head, self.waiting_rows(), self._target.uploader())
            files += parts
        if version == head.manifests and not files:
            return None
        return Change(version, _message(shards), files, brought=self.brought)

    def _reclaim(self, ready: Ready) -> None:
        """Only the server still has the poses of a deferred shard, so they are read back from there."""
        if ready.deferred is None:
            return
        assert isinstance(self._target, RemoteTarget) and ready.staged.entry
        shard = self._target.uploaded_shard(ready.job.split, ready.staged.entry, ready.staged.files[-1])
        stored = stored_poses(shard.with_index(ready.staged.index))
        for pose_id, put in ready.deferred.items():
            self.reclaimed.append(put._replace(pose=stored[pose_id]._replace(id=put.pose.id, name=put.pose.name)))


def _message(shards: list[tuple[Job, Staged]]) -> str:
    if not shards:
        return "Change the settings or the table"
    poses = sum(len(staged.ids) + len(job.deletions) for job, staged in shards)
    verb = "Write" if any(staged.ids for _, staged in shards) else "Remove all or part of"
    return f"{verb} {counted(poses, 'pose')} in {counted(len(shards), 'shard')}"
