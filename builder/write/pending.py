"""Shards that are written and uploaded, and that no version of the set lists yet."""

import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from ..format import id_ranges
from ..format.manifest import Entry
from ..shards.snapshot import Snapshot
from .jobs import Job, JobKey
from .planning import Put
from .staging import Staged

if TYPE_CHECKING:
    from .table_upkeep import WaitingRows


class PendingShard(NamedTuple):
    job: Job
    staged: Staged
    puts: Mapping[int, Put]  # What the caller put, by the id that it got.
    retired_ids: id_ranges.Ranges  # Those that the set had when the job was planned.
    has_table_rows: bool
    is_deferred: bool = False  # It outlives its commit, so only the server still has its poses.

    @property
    def sha256(self) -> str | None:
        return self.staged.entry.sha256 if self.staged.entry else None


class PendingShards:
    """Many shards go into one change, since each change writes the whole manifest."""

    def __init__(self) -> None:
        self._shards: dict[JobKey, PendingShard] = {}
        self._table_rows: WaitingRows | None = None
        self._since = 0.0

    def __iter__(self) -> Iterator[PendingShard]:
        return iter(list(self._shards.values()))

    def __len__(self) -> int:
        return len(self._shards)

    def __contains__(self, key: JobKey) -> bool:
        return key in self._shards

    @property
    def deferred(self) -> list[PendingShard]:
        return [shard for shard in self if shard.is_deferred]

    @property
    def entries(self) -> list[tuple[str, Entry]]:
        """The split and the entry of each deferred shard."""
        return [(shard.job.split, shard.staged.entry) for shard in self.deferred if shard.staged.entry]

    @property
    def seconds_waited(self) -> float:
        return time.monotonic() - self._since

    @property
    def table_rows(self) -> "WaitingRows":
        from .table_upkeep import WaitingRows  # pyarrow takes long to import.

        self._table_rows = self._table_rows or WaitingRows()
        return self._table_rows

    def add(self, job: Job, staged: Staged, puts: Mapping[int, Put], retired_ids: id_ranges.Ranges) -> None:
        if not self._shards:
            self._since = time.monotonic()
        if staged.entry and staged.table_rows:
            self.table_rows.add(staged.entry, staged.table_rows)
        has_table_rows = staged.entry is None or staged.table_rows is not None
        self._shards[job.key] = PendingShard(job, replace(staged, table_rows=None), puts, retired_ids, has_table_rows)

    def defer(self) -> list[PendingShard]:
        """Mark all shards as deferred, and return those that were not yet."""
        new = [shard for shard in self if not shard.is_deferred]
        for shard in new:
            self._shards[shard.job.key] = shard._replace(is_deferred=True)
        return new

    def drop(self, key: JobKey) -> None:
        del self._shards[key]

    def keep_reusable(self, jobs: Iterable[Job]) -> None:
        """Drop each shard that is not deferred, unless one of the jobs would write the very same."""
        planned = {job.key: job for job in jobs}
        for shard in self:
            if not shard.is_deferred and not shard.job.is_same_work(planned.get(shard.job.key)):
                self.drop(shard.job.key)

    def clear(self) -> None:
        self._shards, self._table_rows = {}, None

    def lacking_in(self, head: Snapshot) -> list[PendingShard]:
        """Return the shards that `head` lacks. One may be there already if the answer to a swap got lost."""
        stored = _stored_hashes(head)
        lacking = []
        for shard in self:
            mends_damage = shard.sha256 == shard.job.base_sha256
            if stored.get(shard.job.key) != shard.sha256 or mends_damage:
                lacking.append(shard)
        return lacking

    def outdated_by(self, head: Snapshot, needs_table_rows: bool) -> list[PendingShard]:
        """Return the shards that another writer's change has made stale."""
        stored = _stored_hashes(head)
        outdated = []
        for shard in self.lacking_in(head):
            has_other_base = stored.get(shard.job.key) != shard.job.base_sha256
            if has_other_base or (needs_table_rows and not shard.has_table_rows) or _has_retired_id(shard, head):
                outdated.append(shard)
        return outdated


def _stored_hashes(head: Snapshot) -> dict[JobKey, str]:
    return {(split, entry.name): entry.sha256 for split in head.manifests for entry in head.manifest(split).shards}


def _has_retired_id(shard: PendingShard, head: Snapshot) -> bool:
    """Return True if another writer has added and removed a pose with one of the shard's new ids meanwhile."""
    if head.retired_ids == shard.retired_ids:
        return False
    retired = [pose_id for pose_id in shard.staged.ids if id_ranges.contains(head.retired_ids, pose_id)]
    return not all(id_ranges.contains(shard.retired_ids, pose_id) for pose_id in retired)
