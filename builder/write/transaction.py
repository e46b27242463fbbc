"""`Transaction`: every change to a split goes through `put`, `delete` and `commit`."""

import contextlib
import json
import os
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any, TypeVar

from ..card import plain_features
from ..errors import ConflictError, DamagedError, MissingError, UsageError, abbreviate, warn
from ..format.manifest import Manifest
from ..shards.shard import Shard
from ..storage import local
from ..storage.local import PathLike
from ..storage.workers import Runner
from . import adopting, conflicts, encoding, pose_files, pose_ids, reports, settings, staging
from .pose_ids import PoseIds
from .poses import NO_ID, Pose, stored_poses
from .reports import PackReport
from .split_folder import SplitFolder
from .staging import Job, Mode, Staged

T = TypeVar("T")


class Transaction:
    """A context manager that owns the ids, the lock, the conflicts and the staging of changes to one split.

    Conflicts are raised before anything is written. Shards are then staged side by side and land as they finish, and
    one that another writer changes meanwhile is done again. With `dry_run`, only the report is filled.
    `like` is the manifest of the set that the poses come from.
    """

    def __init__(
        self,
        dest: PathLike,
        split: str = "train",
        poses_per_shard: int | None = None,
        layout: str | None = None,
        replace: bool = False,
        *,
        update: bool = False,
        renumber: bool = False,
        like: Manifest | None = None,
        workers: int | None = None,
        executor: Executor | None = None,
        progress: bool | None = None,
        dry_run: bool = False,
        report: PackReport | None = None,
    ) -> None:
        settings.check_options(layout, poses_per_shard)
        if replace + update + renumber > 1:
            raise UsageError("Choose one of replace, update and renumber.")
        self.mode: Mode = "update" if update else "replace" if replace else "add"
        self.folder, self.report = SplitFolder(dest, split, dry_run), report or PackReport()
        self.ids, self.runner = PoseIds(self.folder), Runner(workers, executor, progress)
        self._asked, self._like, self._renumber, self._dry_run = (layout, poses_per_shard), like, renumber, dry_run
        self._declared: dict[str, Any] = {}
        self._put: list[Pose] = []
        self._batches: dict[str, Iterable[Pose]] = {}
        self._deleted: tuple[frozenset[int] | None, frozenset[str]] | None = None
        self._stale: list[str] = []  # Shards that another writer changed in this round, which are written again.
        self._warned_of_rotation = False
        self.prefix: str | None = None  # The prefix of the ids in the source, for a set that has none yet.
        self.first_id = NO_ID  # The id that the first pose of the last commit got.
        self._settings: settings.Settings | None = None

    def __enter__(self) -> "Transaction":
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.folder)
            stack.enter_context(self.runner)
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._exit.__exit__(*error)

    @property
    def settings(self) -> settings.Settings:
        """Tars that an older script left in the folder get their manifest first, so that their poses stay."""
        if self._settings is None:
            with self.folder.lock():
                if not self._dry_run and adopting.is_needed(self.folder):
                    adopting.adopt(self.folder, self.runner, force=False)
            self._settings = settings.settings_of(self.folder, *self._asked, self._like)
        return self._settings

    def put(self, poses: Iterable[Pose]) -> None:
        for pose in poses:
            pose_files.check_name_is_free(pose)
            self._put.append(pose)

    def put_shard(self, number: int, poses: Iterable[Pose]) -> None:
        """Poses with ids of one shard, which are made only in the worker that writes it. They are iterated twice."""
        self._batches[settings.shard_name(number)] = poses

    def delete(self, ids: Collection[int] | None, columns: Collection[str] = ()) -> None:
        """Poses, or just these columns of them. None stands for every pose."""
        self._deleted = (None if ids is None else frozenset(ids)), frozenset(columns)

    def declare(self, *, geometry: dict[str, Any] | None = None, metadata: Any = None) -> None:
        """Values for the manifest. The geometry is the whole set's, and the metadata this split's."""
        try:
            json.dumps(metadata, allow_nan=False)
            encoding.encode("metadata.json", [metadata])
        except (TypeError, ValueError) as error:
            raise UsageError(f"metadata must be a JSON value, with text as its keys ({error}).") from None
        given = {"geometry": geometry, "metadata": metadata}
        self._declared |= json.loads(json.dumps({key: value for key, value in given.items() if value is not None}))

    def commit(self, *, partial: bool = False, find_prefix: bool = False) -> dict[int, ConflictError]:
        """Write what was put or deleted. With `partial`, poses in conflict are left out, and returned by position."""
        put, batches, self._put, self._batches = self._put, self._batches, [], {}
        with contextlib.ExitStack() as stack:
            if (put or batches) and self.settings and (self._renumber or any(pose.name for pose in put)):
                if not self._dry_run:  # Two writers must not hand out the same free id.
                    stack.enter_context(local.locked(os.path.join(self.folder.root, ".names.lock")))
                put = self._numbered(put, find_prefix)
            else:
                pose_ids.check_distinct(put, [None] * len(put))
            self.first_id = put[0].id if put else NO_ID
            by_shard: dict[str, list[Pose]] = {}
            for pose in put:
                by_shard.setdefault(self.settings.shard_of(pose.id), []).append(pose)
            before = self.folder.manifest() or Manifest()
            try:
                refused = self._write({**batches, **by_shard}, partial)
            finally:
                self._deleted = None
                if not self._dry_run:
                    self.folder.finish(self._declared)
        self._warn_of_plain_loaders(before)
        return {at: refused[pose.id] for at, pose in enumerate(put) if pose.id in refused}

    def _numbered(self, put: list[Pose], find_prefix: bool) -> list[Pose]:
        with self.folder.lock():
            self.folder.settled()
            self.ids.refresh()
            numbered = self.ids.assign(put, self._renumber, find_prefix)
        pairs = zip(put, numbered, strict=True)
        self.report.renumbered |= {old.id: new.id for old, new in pairs if old.id not in (NO_ID, new.id)}
        return numbered

    def _write(self, batches: dict[str, Iterable[Pose]], partial: bool) -> dict[int, ConflictError]:
        refused: dict[int, ConflictError] = {}
        self._stale = []
        while True:
            again, self._stale = self._stale, []
            with self.folder.lock():
                manifest = self.folder.settled() or Manifest()
                self.folder.check_ours(manifest, batches)
            jobs = [job for job in self._jobs(manifest, batches) if not again or job.name in again]
            compared = self._run(staging.compare, [job for job in jobs if job.base], "Comparing")
            found = {job.name: each for job, each in compared}
            jobs = [replace(job, found=found.get(job.name)) for job in jobs if job.name not in self._stale]
            refused |= self._conflicts(manifest, jobs, partial)
            busy = []
            for job in jobs:
                if job.found and not (job.found.new or job.deleted or (job.found.different and self.mode != "add")):
                    self.report.unchanged += len(job.found.same)
                else:
                    busy.append(replace(job, ignored=frozenset([*job.found.same, *refused])) if job.found else job)
            if self._dry_run:
                reports.preview(self.report, busy, self.folder.prefix)
            else:
                self._stage(busy)
            if not self._stale:
                return refused

    def _jobs(self, manifest: Manifest, batches: dict[str, Iterable[Pose]]) -> list[Job]:
        stored, aside = {entry.name: self.folder.shard(entry) for entry in manifest.shards}, self.folder.staging
        layout = self.settings.layout if batches else manifest.layout or "tree"
        jobs = [Job(name, stored.get(name), layout, aside, self.mode, batches[name]) for name in sorted(batches)]
        if self._deleted:
            ids, columns = self._deleted
            for name, shard in stored.items():
                if hit := _having(shard, ids, columns):
                    jobs.append(Job(name, shard, layout, aside, deleted=hit, deleted_columns=columns))
        return jobs

    def _run(self, work: Callable[[Job], T], jobs: Sequence[Job], title: str) -> Iterable[tuple[Job, T]]:
        """The result of each job. One whose shard another writer has replaced meanwhile is noted as stale instead."""
        for job, result in self.runner.run(work, jobs, title):
            try:
                yield job, result()
            except (DamagedError, MissingError):
                with self.folder.lock():
                    now = self.folder.settled() or Manifest()
                if job.base is None or job.base.entry in now.shards:
                    raise
                self._stale.append(job.name)

    def _conflicts(self, manifest: Manifest, jobs: list[Job], partial: bool) -> dict[int, ConflictError]:
        found = conflicts.among(jobs, self.folder.path)
        if found and self._dry_run:
            self.report.preview.append(f"The real run would stop: {next(iter(found.values()))}")
        elif found and not partial:
            raise next(iter(found.values()))
        if self.mode == "update":
            conflicts.refuse_half_poses(jobs, manifest.schema, self.folder.path)
        if self.mode == "replace" and (note := conflicts.losses(jobs)):
            self.report.preview.append(note) if self._dry_run else warn(note)
        return found

    def _stage(self, jobs: list[Job]) -> None:
        """Each commit writes the whole manifest, so shards land together: at most a tenth of the time goes to that."""
        ready, due = list[tuple[Job, Staged]](), time.monotonic() + 1
        try:
            for finished in self._run(staging.stage, jobs, "Packing"):
                ready.append(finished)
                if (start := time.monotonic()) > due and not self._deleted:
                    landing, ready = ready, []
                    self._land(landing)
                    due = time.monotonic() + max(1, 10 * (time.monotonic() - start))
        except BaseException:
            # Finished shards are not lost to a fault in another, or to Ctrl-C. Half a removal could not be run again.
            self._land([] if self._deleted else ready)
            raise
        self._land(ready)

    def _land(self, ready: list[tuple[Job, Staged]]) -> None:
        if not ready:
            return
        with self.folder.lock():
            now = self.folder.settled() or Manifest()
            current = {entry.name: entry.sha256 for entry in now.shards}
            late = {job.name for job, _ in ready if current.get(job.name) != (job.base and job.base.version)}
            self._stale += late
            ready = [(job, staged) for job, staged in ready if job.name not in late]
            if not self._deleted:
                settings.settings_of(self.folder, self.settings.layout, self.settings.poses_per_shard)
                prefixes = [each for each in (now.pose_prefix, self.ids.prefix, self.prefix) if each is not None]
                now = replace(now, **vars(self.settings), pose_prefix=next(iter(prefixes), None))
            self.folder.check_ours(now, [job.name for job, _ in ready])
            entries = [staged.entry for _, staged in ready if staged.entry]
            changed = now.with_shards(entries)
            if emptied := {job.name for job, staged in ready if not staged.entry}:
                changed = changed.only(each for each in changed.shards if each.name not in emptied)
            if ready:
                self.folder.commit(self.folder.declaring(changed, self._declared), entries, entries)
        reports.landed(self.report, ready)
        self._warn_of_files([staged for _, staged in ready])

    def _warn_of_files(self, shards: list[Staged]) -> None:
        if unreadable := [name for staged in shards for name in staged.unreadable]:
            warn(
                f"{len(unreadable)} files cannot be decoded, and are stored as they are: {abbreviate(unreadable)}. "
                "Reading them will raise."
            )
        if (rotated := [name for staged in shards for name in staged.rotated]) and not self._warned_of_rotation:
            self._warned_of_rotation = True
            warn(
                f"Photos such as {rotated[0]} have an EXIF orientation. Rows give the pixels as stored, not rotated "
                "as a viewer shows them, so check that masks and keypoints were made for those."
            )

    def _warn_of_plain_loaders(self, before: Manifest) -> None:
        if self._settings and self._settings.layout == "webdataset" and (after := self.folder.manifest()):
            known = plain_features.troubles(before.schema)
            if troubles := [each for each in plain_features.troubles(after.schema) if each not in known]:
                warn(
                    f"Plain datasets.load_dataset and the Hub's viewer cannot give these exactly: "
                    f"{abbreviate(troubles)}. pose_shards reads them."
                )


def _having(shard: Shard, ids: frozenset[int] | None, columns: frozenset[str]) -> frozenset[int]:
    """Those of the ids, or of all, that the shard holds with any of these columns. Most shards need no index for it."""
    low, high = shard.pose_range or (0, -1)
    if (columns and columns.isdisjoint(shard.schema)) or (ids is not None and not any(low <= n <= high for n in ids)):
        return frozenset()
    poses = stored_poses(shard, ids).values()
    return frozenset(pose.id for pose in poses if not columns or columns & pose.match.cells.keys())
