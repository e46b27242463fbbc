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
from ..errors import ConflictError, DamagedError, MissingError, UsageError, abbreviate, counted, warn
from ..format import shards_csv
from ..format.manifest import Manifest
from ..storage import local
from ..storage.local import PathLike
from ..storage.workers import Runner
from . import adopting, pose_ids, settings, staging
from . import poses as edits
from .pose_ids import PoseIds
from .poses import NO_ID, Pose
from .reports import PackReport
from .split_folder import SplitFolder
from .staging import Comparison, Job, Mode, Staged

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
        mode: Mode = "add",
        *,
        renumber: bool = False,
        like: Manifest | None = None,
        workers: int | None = None,
        executor: Executor | None = None,
        progress: bool | None = None,
        dry_run: bool = False,
        report: PackReport | None = None,
    ) -> None:
        settings.check_options(layout, poses_per_shard)
        self.folder, self.mode, self.report = SplitFolder(dest, split, dry_run), mode, report or PackReport()
        self.ids, self.runner = PoseIds(self.folder), Runner(workers, executor, progress)
        self._asked, self._like, self._renumber, self._dry_run = (layout, poses_per_shard), like, renumber, dry_run
        self._declared: dict[str, Any] = {}
        self._put: list[Pose] = []
        self._batches: dict[str, Iterable[Pose]] = {}
        self._deleted: tuple[frozenset[int] | None, frozenset[str]] | None = None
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
            edits.check_name_is_free(pose)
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
            edits.encode("metadata.json", [metadata])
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
                conflicts = self._write({**batches, **by_shard}, partial)
            finally:
                self._deleted = None
                if not self._dry_run:
                    self.folder.finish(self._declared)
        self._warn_of_plain_loaders(before)
        return {at: conflicts[pose.id] for at, pose in enumerate(put) if pose.id in conflicts}

    def _numbered(self, put: list[Pose], find_prefix: bool) -> list[Pose]:
        with self.folder.lock():
            self.folder.settled()
            self.ids.refresh()
            numbered = self.ids.assign(put, self._renumber, find_prefix)
        pairs = zip(put, numbered, strict=True)
        self.report.renumbered |= {old.id: new.id for old, new in pairs if old.id not in (NO_ID, new.id)}
        return numbered

    def _write(self, batches: dict[str, Iterable[Pose]], partial: bool) -> dict[int, ConflictError]:
        conflicts: dict[int, ConflictError] = {}
        names: Collection[str] | None = None  # After the first round: the shards that another writer changed.
        while names is None or names:
            with self.folder.lock():
                manifest = self.folder.settled() or Manifest()
                self.folder.check_ours(manifest, batches)
            jobs = [job for job in self._jobs(manifest, batches) if names is None or job.name in names]
            names = []
            found = dict(self._run(staging.compare, [job for job in jobs if job.base], "Comparing", names))
            jobs = [job for job in jobs if job.name not in names]
            conflicts |= self._conflicts(jobs, found, partial)
            busy = []
            for job in jobs:
                each = found.get(job.name)
                if each and self.mode == "add":
                    each.different = []
                if each is None or each.new or each.different or job.deleted:
                    busy.append(replace(job, ignored=frozenset([*each.same, *conflicts])) if each else job)
                else:
                    self.report.unchanged += len(each.same)
            if self._dry_run:
                self._preview(busy, found)
            else:
                self._stage(busy, found, names)
        return conflicts

    def _jobs(self, manifest: Manifest, batches: dict[str, Iterable[Pose]]) -> list[Job]:
        stored = {entry.name: self.folder.shard(entry) for entry in manifest.shards}
        layout = self.settings.layout if batches else manifest.layout or "tree"
        jobs = [
            Job(name, stored.get(name), layout, self.folder.staging, self.mode, batches[name])
            for name in sorted(batches)
        ]
        if self._deleted:
            ids, columns = self._deleted
            for name, shard in stored.items():
                span = shard.pose_range or (0, -1)
                if (not columns or columns & shard.schema.keys()) and (
                    ids is None or any(span[0] <= n <= span[1] for n in ids)
                ):
                    poses = edits.stored_poses(shard, ids).values()
                    if hit := frozenset(pose.id for pose in poses if not columns or columns & pose.match.cells.keys()):
                        jobs.append(Job(name, shard, layout, self.folder.staging, deleted=hit, deleted_columns=columns))
        return jobs

    def _run(
        self, work: Callable[[Job], T], jobs: Sequence[Job], title: str, stale: list[str]
    ) -> Iterable[tuple[str, T]]:
        """The result of each job. One whose shard another writer has replaced meanwhile joins `stale` instead."""
        for job, result in self.runner.run(work, jobs, len(jobs), title):
            try:
                yield job.name, result()
            except (DamagedError, MissingError):
                with self.folder.lock():
                    now = self.folder.settled() or Manifest()
                if job.base is None or job.base.entry in now.shards:
                    raise
                stale.append(job.name)

    def _conflicts(self, jobs: list[Job], found: dict[str, Comparison], partial: bool) -> dict[int, ConflictError]:
        conflicts: dict[int, ConflictError] = {}
        different = [pose for each in found.values() for pose in each.different]
        if different and self.mode == "add":
            names = {pose.id: pose.name for job in jobs for pose in job.poses if pose.name}
            conflicts = dict.fromkeys(different, self.conflict([names.get(pose, pose) for pose in different]))
        for pose, name in (item for each in found.values() for item in each.other_poses.items()):
            conflicts[pose] = self.conflict([pose], name)
        if conflicts and self._dry_run:
            self.report.preview.append(f"The real run would stop: {next(iter(conflicts.values()))}")
        elif conflicts and not partial:
            raise next(iter(conflicts.values()))
        if self.mode == "update":
            self._refuse_half_poses(jobs, found)
        if self.mode == "replace" and (dropped := sorted({name for each in found.values() for name in each.dropped})):
            note = (
                f"Replacing poses drops their {abbreviate(dropped, 20)}, which the new files lack. "
                "To keep those, use update=True (--update) in the place of replace."
            )
            self.report.preview.append(note) if self._dry_run else warn(note)
        return conflicts

    def conflict(self, ids: list[Any], name: str | None = None) -> ConflictError:
        if name is not None:
            return ConflictError(
                f"The id {ids[0]} was given to the pose named {name!r}, and this is another pose. "
                "Give it another number, or a free one with renumber=True (--renumber)."
            )
        named = any(isinstance(pose, str) for pose in ids)
        listed = abbreviate(sorted(ids, key=str) if named else sorted(ids))
        return ConflictError(
            f"{self.folder.path} already has pose {listed} with other content. "
            "To add or replace single files, pack with update=True (--update). To replace those poses whole, pass "
            "replace=True (--replace). If they are other poses, "
            + ("give them other names." if named else "renumber=True (--renumber) gives them free ids.")
        )

    def _refuse_half_poses(self, jobs: list[Job], found: dict[str, Comparison]) -> None:
        """An update for a pose that is not there must not make a pose of, say, normals alone."""
        schema = (self.folder.manifest() or Manifest()).schema
        usual = {
            name
            for name, column in schema.items()
            if not column["shared"] and column["rows"] == max(each["rows"] for each in schema.values())
        }
        for job in jobs:
            for pose in job.poses if job.name not in found or found[job.name].new else ():
                if job.base is None or job.base.pose_number(pose.id) is None:
                    lacking = usual - pose.match.cells.keys() if any("/" in name for name in pose.names) else {"views"}
                    if lacking:
                        raise UsageError(
                            f"{self.folder.path} has no pose {pose.name or pose.id} to update, and as a new pose it "
                            f"would have no {abbreviate(sorted(lacking))}. Leave it out, or add it without update."
                        )

    def _count(self, job: Job, found: Comparison) -> None:
        report = self.report
        report.added += found.new
        report.unchanged += len(found.same)
        report.replaced += len(found.different) * (self.mode == "replace")
        report.updated += len(found.different) * (self.mode == "update") + len(job.deleted) * bool(job.deleted_columns)
        report.removed += len(job.deleted) * (not job.deleted_columns)

    def _preview(self, jobs: list[Job], found: dict[str, Comparison]) -> None:
        lines = []
        for job in jobs:
            ids = sorted(job.deleted or {pose.id for pose in job.poses} - job.ignored)
            self._count(job, found.get(job.name) or Comparison(len(ids)))
            state = "exists" if job.base else "new"
            lines.append(
                f"{self.folder.prefix}{job.name}  {counted(len(ids), 'pose')}, {ids[0]} to {ids[-1]}  ({state})"
            )
        shown = lines if len(lines) <= 20 else [*lines[:18], f"and {len(lines) - 19:,} more, up to", lines[-1]]
        layout = f", in the layout {jobs[0].layout}:" if jobs else "."
        self.report.preview.append("\n".join([f"{counted(len(lines), 'shard')} to write{layout}", *shown]))

    def _stage(self, jobs: list[Job], found: dict[str, Comparison], stale: list[str]) -> None:
        """Each commit writes the whole manifest, so shards land together: at most a tenth of the time goes to that."""
        by_name, ready = {job.name: job for job in jobs}, dict[str, Staged]()
        due = time.monotonic() + 1
        try:
            for name, staged in self._run(staging.stage, jobs, "Packing", stale):
                ready[name] = staged
                if (start := time.monotonic()) > due and not self._deleted:
                    landing, ready = ready, {}
                    self._land(landing, by_name, found, stale)
                    due = time.monotonic() + max(1, 10 * (time.monotonic() - start))
        except BaseException:
            # Finished shards are not lost to a fault in another, or to Ctrl-C. Half a removal could not be run again.
            self._land({} if self._deleted else ready, by_name, found, stale)
            raise
        self._land(ready, by_name, found, stale)

    def _land(
        self, ready: dict[str, Staged], jobs: dict[str, Job], found: dict[str, Comparison], stale: list[str]
    ) -> None:
        if not ready:
            return
        with self.folder.lock():
            now = self.folder.settled() or Manifest()
            current = {entry.name: entry.sha256 for entry in now.shards}
            stale += (
                late := [name for name in ready if current.get(name) != ((base := jobs[name].base) and base.version)]
            )
            ready = {name: staged for name, staged in ready.items() if name not in late}
            if not self._deleted:
                settings.settings_of(self.folder, self.settings.layout, self.settings.poses_per_shard)
                prefix = next(
                    (each for each in (now.pose_prefix, self.ids.prefix, self.prefix) if each is not None), None
                )
                now = replace(now, **vars(self.settings), pose_prefix=prefix)
            self.folder.check_ours(now, ready)
            entries = [staged.entry for staged in ready.values() if staged.entry]
            changed = now.with_shards(entries)
            if len(entries) < len(ready):
                changed = changed.only(
                    each for each in changed.shards if each.name not in ready or ready[each.name].entry
                )
            if ready:
                self.folder.commit(self.folder.declaring(changed, self._declared), entries, entries)
        for name, staged in ready.items():
            self._count(jobs[name], found.get(name) or Comparison(staged.entry.poses if staged.entry else 0))
        self.report.shards += map(shards_csv.row_of, entries)
        self.report.shards.sort(key=lambda row: row["pose_start"])
        if unreadable := [name for staged in ready.values() for name in staged.unreadable]:
            warn(
                f"{len(unreadable)} files cannot be decoded, and are stored as they are: {abbreviate(unreadable)}. "
                "Reading them will raise."
            )
        if (rotated := [name for staged in ready.values() for name in staged.rotated]) and not self._warned_of_rotation:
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
