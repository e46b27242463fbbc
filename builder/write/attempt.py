"""One try at a request, on one version of the set. What other writers get in the way of is left for the next try."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from ..errors import ConflictError, DamagedError, MissingError, warn
from ..format import index as index_format
from ..storage.workers import Runner
from . import comparing, conflicts, planning, reports, uploading
from .jobs import Job, JobKey, Mode
from .landing import Landing
from .pose_ids import PoseIds, stored_prefix
from .poses import NO_ID
from .reports import PackReport
from .request import Put, Request
from .staging import Staged, Stager
from .targets.target import Target


@dataclass
class Commit:
    """What all attempts of one commit share: their tools, their rules, and what they have achieved."""

    target: Target
    runner: Runner
    ids: PoseIds
    landing: Landing
    report: PackReport
    mode: Mode
    renumber: bool
    dry_run: bool
    partial: bool
    find_prefix: bool
    defer: bool
    refused: dict[int, ConflictError] = field(default_factory=dict)  # By the number of the put.
    assigned_ids: dict[int, tuple[str, int]] = field(default_factory=dict)  # The split and the id, by the same.

    def hands_out_ids(self, request: Request) -> bool:
        return bool(request.puts) and (self.renumber or any(put.pose.name for put in request.puts))


class _StaleHead(Exception):
    """Another writer has replaced a file that was being read."""


class Attempt:
    """Plan, compare, write and land. `run` takes what it has done out of the request."""

    def __init__(self, commit: Commit, request: Request) -> None:
        self._commit = commit
        self._request = request
        self._target = commit.target
        self._landing = commit.landing
        self._head = commit.target.head()
        self._is_atomic = bool(request.deletions)  # Half a removal could not be run again.
        self._hands_out_ids = commit.hands_out_ids(request)
        self._puts: list[Put] = []  # Those of the request, with their ids.
        self._jobs: list[Job] = []
        self._refused: dict[tuple[str, int], ConflictError] = {}  # By split and id.
        self._finished: set[JobKey] = set()

    def run(self) -> None:
        try:
            with self._watching_for_other_writers():
                self._plan()
                if self._landing.deferred.keys() & {job.key for job in self._jobs}:
                    self._landing.land(atomic=False)  # The next attempt builds on those shards.
                    return
                self._compare()
        except _StaleHead:
            return
        needed = [job for job in self._jobs if not job.changes_nothing]
        self._finished = {job.key for job in self._jobs if job.changes_nothing}
        try:
            if self._commit.dry_run:
                reports.preview(self._commit.report, needed)
                self._finished.update(job.key for job in needed)
            elif needed or self._landing.waiting or not self._refused:  # A refused write declares nothing either.
                self._write(needed)
        finally:
            self._take_out_finished()

    @contextlib.contextmanager
    def _watching_for_other_writers(self) -> Iterator[None]:
        """A file that is missing or changed is no fault if the set has moved on since its head was read."""
        try:
            yield
        except (DamagedError, MissingError):
            if self._target.head().manifests == self._head.manifests:
                raise
            raise _StaleHead from None

    def _plan(self) -> None:
        commit, request, head, landing = self._commit, self._request, self._head, self._landing
        if self._hands_out_ids:
            landing.refresh_ids(head)
        for split in request.splits:
            puts = [put for put in request.puts if put.split == split]
            if self._hands_out_ids:
                poses = commit.ids.assign([put.pose for put in puts], head, split, commit.renumber, commit.find_prefix)
                puts = [put._replace(pose=pose) for put, pose in zip(puts, poses, strict=True)]
            self._puts += puts
            self._jobs += planning.jobs_of(head, split, request, puts, landing.settings.get(split), commit.mode)
        prefixes = stored_prefix(head), commit.ids.prefix, landing.prefix
        landing.prefix = next((prefix for prefix in prefixes if prefix is not None), None)
        self._target.check_paths(head, [job.path for job in self._jobs])
        # An amendment that refuses does so now, before any shard is written.
        splits = ("train", *head.manifests, *request.splits)
        planning.amended({split: head.manifest(split) for split in splits}, landing.amendments)

    def _compare(self) -> None:
        """Give each job its comparison, and apply the rules for conflicts."""
        results = self._commit.runner.run(comparing.compare, [job for job in self._jobs if job.base], "Comparing")
        comparisons = {job.key: result() for job, result in results}
        compared = [replace(job, comparison=comparisons.get(job.key)) for job in self._jobs]
        self._jobs = []
        for split, group in itertools.groupby(compared, lambda job: job.split):
            jobs = list(group)
            errors = self._conflicts(split, jobs)
            self._refused |= {(split, pose_id): error for pose_id, error in errors.items()}
            for job in jobs:
                same = job.comparison.same if job.comparison else []
                self._jobs.append(replace(job, ignored=frozenset([*same, *errors])))

    def _conflicts(self, split: str, jobs: list[Job]) -> dict[int, ConflictError]:
        commit, label = self._commit, self._target.split_label(split)
        errors = conflicts.among(jobs, label)
        if errors and commit.dry_run:
            commit.report.preview.append(f"The real run would stop: {next(iter(errors.values()))}")
        elif errors and not commit.partial:
            raise next(iter(errors.values()))
        if commit.mode == "update":
            conflicts.refuse_half_poses(jobs, self._head.manifest(split).schema, label)
        losses = conflicts.losses(jobs) if commit.mode == "replace" else None
        if losses and commit.dry_run:
            commit.report.preview.append(losses)
        elif losses:
            warn(losses)
        return errors

    def _write(self, jobs: list[Job]) -> None:
        landing = self._landing
        try:
            for job, result in self._stage(self._not_yet_written(jobs)):
                with contextlib.suppress(_StaleHead):
                    with self._watching_for_other_writers():
                        staged = result()
                    self._add(job, staged)
                if not self._is_atomic and landing.is_due():
                    self._land()
        except BaseException:
            if landing.waiting and not self._is_atomic and not landing.deferred:
                with contextlib.suppress(Exception):  # The first error is the one to report.
                    self._land()  # Finished shards are not lost to a fault in another, or to Ctrl-C.
            raise
        if self._is_atomic:
            if all(job.key in landing.waiting for job in jobs):
                self._land()
        elif self._commit.defer:
            self._defer()
        else:
            self._land()

    def _not_yet_written(self, jobs: list[Job]) -> list[Job]:
        """When another writer gets in the way of a removal, the shards that it did not touch are used again."""
        waiting = self._landing.waiting
        planned = {job.key: job for job in jobs}
        for key, ready in list(waiting.items()):
            if ready.deferred is None and not _is_same_removal(ready.job, planned.get(key)):
                del waiting[key]
        return [job for job in jobs if job.key not in waiting]

    def _stage(self, jobs: Sequence[Job]) -> Iterator[uploading.Outcome]:
        target, runner = self._target, self._commit.runner
        draws_sheet = target.wants_sheet(self._head) and not self._landing.brought.drawn_sheet
        stager = Stager(
            folder=None if runner.on_cluster and not target.local else target.staging,
            tar_location=target.tar_location,
            upload=target.uploader() if runner.on_cluster or target.local else None,
            makes_table=self._landing.has_table(self._head),
            sheet_from=jobs[0].path if jobs and draws_sheet else None,
        )
        if target.local:
            return runner.run(stager, jobs, "Packing")
        return uploading.staged_and_uploaded(runner, stager, target.uploader(), jobs)

    def _add(self, job: Job, staged: Staged) -> None:
        if staged.entry and self._commit.ids.are_in_use:
            self._commit.ids.learn(job.split, staged.entry, index_format.loads(staged.index))
        self._landing.add(job, staged if self._commit.defer else replace(staged, index=b""))

    def _land(self) -> None:
        self._finished.update(self._landing.land(self._is_atomic))

    def _key_of(self, put: Put) -> JobKey:
        return put.split, self._landing.settings[put.split].shard_of(put.pose.id)

    def _defer(self) -> None:
        as_asked = {put.number: put for put in self._request.puts}
        by_shard: dict[JobKey, dict[int, Put]] = {}
        for put in self._puts:
            if (put.split, put.pose.id) not in self._refused:
                by_shard.setdefault(self._key_of(put), {})[put.pose.id] = as_asked[put.number]
        for key, ready in self._landing.waiting.items():
            if ready.deferred is None:
                ready.deferred = by_shard[key]
                self._finished.add(key)

    def _take_out_finished(self) -> None:
        commit, request = self._commit, self._request
        unfinished = {job.key for job in self._jobs} - self._finished
        if unfinished and self._is_atomic:
            return
        for job in self._jobs:
            if job.changes_nothing and job.comparison:
                commit.report.unchanged += len(job.comparison.same)
        planned = {put.number: put for put in self._puts}
        remaining = []
        for put in request.puts:
            pose_id = planned[put.number].pose.id
            if self._key_of(planned[put.number]) in unfinished:
                remaining.append(put)
            elif (put.split, pose_id) in self._refused and not commit.dry_run:
                commit.refused[put.number] = self._refused[put.split, pose_id]
            else:
                commit.assigned_ids[put.number] = put.split, pose_id
                if put.pose.id not in (NO_ID, pose_id):
                    commit.report.renumbered[put.pose.id] = pose_id
        request.puts = remaining
        request.batches = [batch for batch in request.batches if (batch.split, batch.shard) in unfinished]
        request.deletions = []


def _is_same_removal(written: Job, planned: Job | None) -> bool:
    if planned is None or any(written.poses) or any(planned.poses):
        return False
    return (written.base_sha256, written.deletions) == (planned.base_sha256, planned.deletions)
