"""`Transaction`: every change to a set is planned, written and committed here."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from typing_extensions import Unpack

from ..errors import ConflictError, DamagedError, MissingError, ReplacedError, UsageError, one_of
from ..format import index as index_format
from ..format import takes
from ..format.manifest import Manifest
from ..format.removals import Removal
from ..format.takes import Segment
from ..format.versions import Manifests
from ..shards.snapshot import Snapshot
from ..storage.workers import Runner
from . import adopting, comparing, photos, planning, pose_files, removed_poses, reports, settings, uploading
from .card import sheets
from .card.documents import Contribution
from .jobs import Job, Mode
from .options import PackOptions
from .pending import PendingShard, PendingShards
from .photos import Exif, PhotoRules
from .planning import Amendment, Batch, Deletion, Plan, Put, Replacement, Request
from .pose_ids import PoseIds, stored_prefix
from .poses import NO_ID, Pose, stored_poses
from .reports import PackReport, WriteWarnings
from .settings import Settings
from .staging import Stager
from .targets import destinations
from .targets.destinations import Destination
from .targets.folder import FolderTarget
from .targets.target import Backoff, Change, RemoteTarget

LONGEST_DEFERRAL = 15 * 60  # In seconds. The Hub does not promise to keep an upload that no commit names.


class _Rules(NamedTuple):
    """The arguments of one call of `commit`."""

    partial: bool
    find_prefix: bool
    defer: bool


class _StaleHead(Exception):
    """Another writer has replaced a file that was being read."""


class Transaction:
    """A context manager that collects changes to a set, and commits them to its target.

    A commit first compares all poses with the stored ones, so a conflict is raised before anything is written. Shards
    are then written side by side, and committed in batches as they finish. One that another writer has changed
    meanwhile is planned again. A deletion or a replacement is committed whole or not at all. With `dry_run`, only the
    report is filled.
    """

    def __init__(
        self,
        dest: Destination,
        split: str = "train",
        exif: Exif = None,
        table: bool | None = None,
        **options: Unpack[PackOptions],
    ) -> None:
        settings.check_options(options.get("layout"), options.get("poses_per_shard"))
        settings.check_split_name(split)
        one_of("exif", exif, ("upright", "stored", None))
        modes: list[Mode] = [mode for mode in ("replace", "update", "renumber") if options.get(mode)]
        if len(modes) > 1:
            raise UsageError("Choose one of replace, update and renumber.")
        self.mode: Mode = modes[0] if modes else "add"
        self.target = destinations.target_at(dest, options)
        self.split = split  # For the calls that name none.
        self.dry_run = options.get("dry_run", False)
        self.report = PackReport()
        self.runner = Runner(options.get("workers"), options.get("executor"), options.get("progress"))
        self.assigned_ids: dict[int, tuple[str, int]] = {}  # Where each pose of the last commit went, by its number.
        self.committed: Manifests = {}  # The version that the last commit made. Others may have changed it since.
        self._options = options
        self._exif = exif
        self._head: Snapshot | None = None
        self._like: Manifest | None = None
        self._settings: dict[str, Settings] = {}  # Of the splits that get poses.
        self._prefix: str | None = None  # The prefix of the ids, for a split that has none yet.
        self._makes_table = table  # None leaves it to the kind of target.
        self._ids = PoseIds()
        self._numbers = itertools.count()
        self._request = Request()
        self._amendments: list[Amendment] = []
        self._brought = Contribution()
        self._brought_removals: list[Removal] = []
        self._pending = PendingShards()
        self._replacement: tuple[Snapshot, Replacement] | None = None  # With the version that it was planned from.
        self._recovered: dict[int, Put] = {}  # Poses of stale deferred shards, which the caller no longer has.
        self._refused: dict[int, ConflictError] = {}
        self._next_commit = time.monotonic() + 1
        self._warnings = WriteWarnings(self.target.label)
        self._exit = contextlib.ExitStack()

    def __enter__(self) -> "Transaction":
        with contextlib.ExitStack() as stack:
            if not self.dry_run:
                stack.enter_context(self.target)
            stack.enter_context(self.runner)
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._exit.__exit__(*error)

    @property
    def head(self) -> Snapshot:
        """The version that was read last. A commit reads the latest, and never relies on this one."""
        return self._head or self.read_head()

    def read_head(self) -> Snapshot:
        self._head = self.target.head()
        return self._head

    @property
    def photo_rules(self) -> PhotoRules:
        refuses_gps = not self._options.get("allow_gps") and self.target.is_private() is False
        return PhotoRules(self._exif, self.target.label if refuses_gps else None)

    def layout(self, split: str | None = None) -> str:
        """Return the layout that new poses get, without changing the destination."""
        stored = self.head.manifest(split or self.split).layout or self.head.root.layout
        return self._options.get("layout") or stored or self.target.new_layout or "tree"

    def settings(self, split: str | None = None) -> Settings:
        """Return the layout and the shard size for the poses that are put."""
        split = split or self.split
        if split not in self._settings:
            self.target.check_split_folder(self.head, split)
            self.adopt_bare_tars(split)
            chosen = [each.layout for each in self._settings.values()]
            layout = chosen[0] if chosen else self._options.get("layout")
            like = self._like or Manifest()
            like = replace(like, layout=self.target.new_layout or like.layout)
            size = self._options.get("poses_per_shard")
            self._settings[split] = settings.settings_of(self.head, split, layout, size, like)
        return self._settings[split]

    def take_settings_from(self, source: Manifest) -> None:
        """A new set gets the layout and the shard size of the set that its poses come from."""
        self._like = source

    def choose_prefix(self, offered: Iterable[str | None]) -> str | None:
        """A set has one prefix for its ids: the one that it has already, or else the first that is offered."""
        known = stored_prefix(self.head), self._prefix, *offered
        self._prefix = next((prefix for prefix in known if prefix is not None), None)
        return self._prefix

    def identified(self, pose: Pose) -> Pose:
        """Return a named pose with its id, if `head` knows that name."""
        with self.target.exclusive():
            if not self._ids.is_counted(self.head):
                self._ids.refresh(self.read_head(), self._pending.entries)
        return self._ids.by_title(pose)

    def segments_of(self, take: str) -> dict[int, Segment]:
        """Return the segments that the latest version of the split has of a take, by their ids."""
        with self.target.exclusive():
            self._ids.refresh(self.read_head(), self._pending.entries)
        return self._ids.segments_of(take, self.split)

    @property
    def lowest_free_id(self) -> int:
        return self._ids.lowest_free

    def is_pending(self, shard: str) -> bool:
        return (self.split, shard) in self._pending

    @property
    def poses_not_committed(self) -> int:
        """The poses of earlier commits that were deferred, and that no version has yet."""
        return sum(len(shard.puts) for shard in self._pending) + len(self._recovered)

    def put(self, poses: Iterable[Pose], split: str | None = None) -> list[int]:
        """Add poses, and return the number of each, by which `commit` names those that it refuses."""
        settings.check_split_name(split or self.split)
        puts = []
        for pose in poses:
            pose_files.check_name_is_free(pose)
            pose = photos.upright(pose) if self._exif == "upright" else pose
            puts.append(Put(split or self.split, pose, next(self._numbers), len(self._request.deletions)))
        self._request.add_puts(puts)
        return [put.number for put in puts]

    def put_shard(self, number: int, poses: Iterable[Pose]) -> None:
        """Add poses with the ids of one shard, which are made only in the worker that writes it."""
        batch = Batch(self.split, settings.shard_name(number), poses, len(self._request.deletions))
        self._request.add_batch(batch)

    def delete(self, ids: Collection[int] | None, columns: Collection[str] = (), split: str | None = None) -> None:
        """Delete poses, or these columns of them, whether they are stored or were put before. None stands for all."""
        deletion = Deletion(split or self.split, None if ids is None else frozenset(ids), frozenset(columns))
        self._request.add_deletion(deletion)

    def replace_all(self, plan: Callable[[Snapshot], Replacement]) -> None:
        """Make the set what `plan` makes of its latest version, as a publish or a restore does. It may refuse."""
        self._request = Request(plan)

    def amend(self, split: str, amended: Callable[[Manifests], Manifest]) -> Amendment:
        """Change a split's manifest by a function of the version that is about to be committed. It may refuse."""
        self._amendments.append(Amendment(split, amended))
        return self._amendments[-1]

    def withdraw(self, amendment: Amendment) -> None:
        self._amendments = [other for other in self._amendments if other is not amendment]

    def bring(self, contribution: Contribution, removals: Iterable[Removal] = ()) -> None:
        """Add to the card, the licence and the sheet, and to the record of removed poses."""
        self._brought |= contribution
        self._brought_removals += removals

    def rebuild_table(self) -> None:
        """Make the table of every split anew from the tars."""
        head = self.head
        shards = [shard for split in head.manifests for shard in head.shards(split).values()]
        self._pending.table_rows.add_from_tars(shards, self.runner)
        self._makes_table = True
        for split in head.manifests:
            self.amend(split, functools.partial(_without_table, split))

    def has_table(self, head: Snapshot) -> bool:
        """Return True if the set is to have a table. A new remote set gets one by default."""
        if head.has_table:
            return True
        if self._makes_table is None:
            return not self.target.local and not head.has_poses
        return self._makes_table

    def adopt_bare_tars(self, split: str) -> None:
        """Index the tars of an older script in the root or in this split, so that their poses stay."""
        if not self.dry_run and adopting.is_needed(self.target, self.head, split):
            with self.target.exclusive():
                if adopting.is_needed(self.target, self.read_head(), split):
                    self.target.check_paths(self.head, ())
                    self.adopt(force=False, also=split)

    def adopt(self, force: bool, also: str = "train") -> None:
        """Index every tar of a folder. Its manifests may be damaged, so this begins with no `head`."""
        assert isinstance(self.target, FolderTarget)
        with self.target.exclusive():
            planned = adopting.plan(self.target, self.runner, force, also)
            if planned:
                self.target.swap(*planned)
        self._head = None

    def commit(
        self, *, partial: bool = False, find_prefix: bool = False, defer: bool = False, atomic: bool = False
    ) -> dict[int, ConflictError]:
        """Write all that was asked for.

        With `partial`, poses in conflict are left out, and returned by their numbers. With `defer`, shards that a
        server has may wait for a later commit, and the caller may let go of their poses. With `atomic`, all shards are
        committed at once.
        """
        request, self._request = self._request, Request()
        request.add_puts(self._recovered.values())
        request.is_indivisible = atomic
        self.assigned_ids, self._refused = {}, {}
        for split in request.gaining_splits:
            self.settings(split)
        before = self._head.manifests if self._head else {}
        needs_lock = self._hands_out_ids(request) and not self.dry_run
        with self.target.naming() if needs_lock else contextlib.nullcontext():
            try:
                self._until_done(request, _Rules(partial, find_prefix, defer and not self.target.local))
            finally:
                self._pending.keep_reusable(())
        if before is not self.head.manifests and self._settings:
            reports.warn_of_plain_loaders(before, self.head.manifests)
        return self._refused

    def _until_done(self, request: Request, rules: _Rules) -> None:
        """The one retry loop. `Backoff` raises if other writers get in the way for too long."""
        backoff = Backoff(self.target)
        needs_plan = True
        while True:
            try:
                may_defer = needs_plan and self._write(request, rules)
            except _StaleHead:
                backoff.wait()
                continue
            if self.dry_run:
                return
            if rules.defer and may_defer:
                self._finish(request, self._pending.defer())
            elif not self._try_commit(request):
                needs_plan = False
                backoff.wait_after_refusal(self.head.token)
                continue
            if request.is_done and (self._pending or self._try_tidy()):
                return
            needs_plan = True
            backoff.wait()

    def _hands_out_ids(self, request: Request) -> bool:
        return bool(request.puts) and (self.mode == "renumber" or any(put.pose.name for put in request.puts))

    @contextlib.contextmanager
    def _watching_for_other_writers(self, head: Snapshot) -> Iterator[None]:
        """A file that is missing or changed is no fault if the set has moved on since `head` was read."""
        try:
            yield
        except (DamagedError, MissingError, ReplacedError):
            if self.target.head().manifests == head.manifests:
                raise
            raise _StaleHead from None

    def _write(self, request: Request, rules: _Rules) -> bool:
        """Plan the request and write its shards. Returns False if deferred shards must be committed before that."""
        if request.is_done and not self.dry_run:
            return True
        head = self.read_head()
        with self._watching_for_other_writers(head):
            if request.replacement:
                self._replacement = head, request.replacement(head)
                plan = Plan(self._replacement[1].jobs, {})
            else:
                plan = self._plan(head, request, rules)
                if not plan.keys.isdisjoint(shard.job.key for shard in self._pending.deferred):
                    return False
                plan = self._compared(head, plan, request, rules)
        if self.dry_run:
            self._preview(head, plan)
        else:
            self._stage(head, plan, request)
        return True

    def _plan(self, head: Snapshot, request: Request, rules: _Rules) -> Plan:
        hands_out_ids = self._hands_out_ids(request)
        if hands_out_ids:
            self._ids.refresh(head, self._pending.entries)
        if self.mode != "replace":
            self._pass_over_removed_poses(head, request, hands_out_ids)
        with_ids: dict[int, Pose] = {}
        for split in request.splits:
            puts = [put for put in request.puts if put.split == split]
            poses = [put.pose for put in puts]
            if hands_out_ids:
                going = {pose_id for each in request.deletions if each.split == split for pose_id in each.ids or ()}
                self._refuse_other_recordings(poses, split, going)
                poses = self._ids.assign(poses, head, split, self.mode == "renumber", rules.find_prefix)
            with_ids |= {put.number: pose for put, pose in zip(puts, poses, strict=True)}
        self.choose_prefix([self._ids.prefix])
        plan = planning.plan(head, request, with_ids, self._settings, self.mode)
        self.target.check_paths(head, [job.path for job in plan.jobs])
        self.target.check_documents(head)
        # An amendment that refuses does so now, before any shard is written.
        splits = ("train", *head.manifests, *request.splits)
        planning.amended({split: head.manifest(split) for split in splits}, self._amendments)
        return plan

    def _refuse_other_recordings(self, poses: Sequence[Pose], split: str, going: Collection[int]) -> None:
        """Segments are matched by name, so those of a take that is cut in other places would stand beside these."""
        names_by_take: dict[str, set[str]] = {}
        for name in (pose.name for pose in poses if pose.name and pose.frames):
            names_by_take.setdefault(takes.take_in(name), set()).add(name)
        for take, names in names_by_take.items():
            stored = [each for pose_id, each in self._ids.segments_of(take, split).items() if pose_id not in going]
            spans = sorted({*map(takes.span_in, names), *(segment.span for segment in stored)}, key=min)
            if any(one.stop > other.start for one, other in itertools.pairwise(spans)):
                raise comparing.other_take(self.target.split_label(split), take)

    def _pass_over_removed_poses(self, head: Snapshot, request: Request, hands_out_ids: bool) -> None:
        if head.root.removals is None and not any(each.unrecorded_removals for each in head.manifests.values()):
            return
        request.unbatch(self._numbers)
        identified = {}
        for put in request.puts:
            has_title = hands_out_ids and put.pose.id == NO_ID
            identified[put.number] = put.split, self._ids.by_title(put.pose) if has_title else put.pose
        passed_over = comparing.removed_among(head, identified, self.mode, self.target.label)
        self.report.passed_over += sum(identified[number][1].frames or 1 for number in passed_over)
        self._forget(request, passed_over)

    def _compared(self, head: Snapshot, plan: Plan, request: Request, rules: _Rules) -> Plan:
        """Compare the poses with the stored ones, apply the rules for conflicts, and keep the jobs that have work."""
        jobs = comparing.with_comparisons(plan.jobs, self.target, head, self.runner)
        needed = []
        for split, group in itertools.groupby(jobs, lambda job: job.split):
            of_split = list(group)
            errors = self._conflicts(head, split, of_split, rules)
            for job in of_split:
                puts = plan.puts_of(job)
                refused = {puts[pose_id].number: errors[pose_id] for pose_id in puts.keys() & errors.keys()}
                self._refused |= refused
                request.finish(refused)
                job = job.ignoring(errors)
                if job.has_work:
                    needed.append(job)
                else:
                    self.report.unchanged += job.count(job.comparison.same) if job.comparison else 0
                    self._finish_job(request, job, puts)
        return Plan(needed, plan.puts)

    def _conflicts(self, head: Snapshot, split: str, jobs: list[Job], rules: _Rules) -> dict[int, ConflictError]:
        label = self.target.split_label(split)
        errors = comparing.conflicts_among(jobs, label)
        if split in self._settings and self.mode != "update":
            size = self._settings[split].poses_per_shard
            errors = removed_poses.in_other_splits(head, jobs, size, self.target.label) | errors
        if errors and self.dry_run:
            self.report.preview.append(f"The real run would stop: {next(iter(errors.values()))}")
        elif errors and not rules.partial:
            raise next(iter(errors.values()))
        if self.mode == "update":
            comparing.refuse_half_poses(jobs, head.manifest(split).schema, label)
        if self.mode == "replace":
            reports.note_dropped_columns(self.report, jobs, self.dry_run)
        return errors

    def _preview(self, head: Snapshot, plan: Plan) -> None:
        if self._replacement:
            assert isinstance(self.target, RemoteTarget)
            self.target.preview(head, self._change(head, []))
            return
        reports.preview(self.report, plan.jobs)
        for job in plan.jobs:
            self._note_ids(job, plan.puts_of(job))

    def _stage(self, head: Snapshot, plan: Plan, request: Request) -> None:
        self._pending.keep_reusable(plan.jobs)
        jobs = [job for job in plan.jobs if job.key not in self._pending]
        try:
            for job, result in self._staged(head, jobs):
                try:
                    with self._watching_for_other_writers(head):
                        staged = result()
                except _StaleHead:
                    if request.is_atomic:
                        raise
                    continue
                if staged.entry and self._ids.are_in_use:
                    self._ids.learn(job.split, staged.entry, index_format.loads(staged.index))
                if self.target.local:
                    staged = replace(staged, index=b"")  # Only a deferred shard needs it again.
                self._pending.add(job, staged, plan.puts_of(job), head.retired_ids)
                if not request.is_atomic and self._is_due():
                    self._try_commit(request)
        except BaseException:
            if self._pending and not request.is_atomic and not self._pending.deferred:
                with contextlib.suppress(Exception):  # The first error is the one to report.
                    self._try_commit(request)  # Finished shards are not lost to a fault in another, or to Ctrl-C.
            raise

    def _staged(self, head: Snapshot, jobs: Sequence[Job]) -> Iterator[uploading.Outcome]:
        if not jobs:
            return iter(())
        target, runner = self.target, self.runner
        is_first_write = target.shows_sheet and not head.has_poses
        draws_sheet = not self._replacement and (is_first_write or _outdates_sheet(head, jobs))
        stager = Stager(
            folder=None if runner.on_cluster and not target.local else target.staging,
            tar_location=target.tar_location,
            upload=target.uploader() if runner.on_cluster or target.local else None,
            makes_table=self.has_table(head),
            sheet_from=jobs[0].path if draws_sheet else None,
            photo_rules=self.photo_rules,
        )
        if target.local:
            return runner.run(stager, jobs, "Packing")
        return uploading.staged_and_uploaded(runner, stager, target.uploader(), jobs)

    def _is_due(self) -> bool:
        """Return True if it is time to commit. On the Hub, that is every 46 shards.

        Elsewhere, at most a tenth of the time goes to commits.
        """
        if self.target.shards_a_commit is None:
            return time.monotonic() > self._next_commit
        has_waited = bool(self._pending.deferred) and self._pending.seconds_waited > LONGEST_DEFERRAL
        return has_waited or len(self._pending) % self.target.shards_a_commit == 0

    def _try_commit(self, request: Request) -> bool:
        """Commit the pending shards and the amendments. Returns False if another writer came first.

        Stale shards are dropped, and their poses stay in the request.
        """
        if self._refused and not self._pending:
            return True  # A write whose poses were all refused declares nothing either.
        start = time.monotonic()
        with self.target.exclusive():
            head = self.read_head()
            if self._replacement:
                planned_from = self._replacement[0]
                if (head.token, head.manifests) != (planned_from.token, planned_from.manifests):
                    return True
            stale = [] if self._replacement else self._stale(head)
            if any(shard.is_deferred for shard in stale):
                return self._try_recover(request, stale) and self._try_commit(request)
            for shard in stale:
                self._pending.drop(shard.job.key)
            if stale and (request.is_atomic or not self._pending):
                return True
            change = self._change(head, list(self._pending) if self._replacement else self._pending.lacking_in(head))
            if not change.is_empty_for(head) and not self.target.swap(head, change):
                return False
        self._next_commit = time.monotonic() + max(1, 10 * (time.monotonic() - start))
        self._after_commit(request, change)
        return True

    def _stale(self, head: Snapshot) -> list[PendingShard]:
        stale = {shard.job.key: shard for shard in self._pending.outdated_by(head, self.has_table(head))}
        if self._ids.are_in_use and not self.target.local:
            # With no lock on names, another writer may have handed out the same id or name, in any shard.
            self._ids.refresh(head)
            for shard in self._pending.lacking_in(head):
                if not all(map(self._ids.still_fits, shard.job.new_poses)):
                    stale[shard.job.key] = shard
        return list(stale.values())

    def _try_recover(self, request: Request, stale: Iterable[PendingShard]) -> bool:
        """Only the server still has the poses of a deferred shard, so they are read back from there."""
        assert isinstance(self.target, RemoteTarget)
        for job, staged, puts, *_ in (shard for shard in stale if shard.is_deferred):
            assert staged.entry
            shard = self.target.uploaded_shard(job.split, staged.entry, staged.files[-1])
            if shard is None:
                return False
            recovered = planning.recovered(job, puts, stored_poses(shard.with_index(staged.index)))
            self._recovered |= {put.number: put for put in recovered}
            request.add_puts(recovered)
            self._pending.drop(job.key)
        return True

    def _change(self, head: Snapshot, pending: Sequence[PendingShard]) -> Change:
        """Return the next version, with the files that it adds."""
        shards = [(shard.job, shard.staged) for shard in pending]
        removals = [*self._brought_removals, *(record for _, staged in shards for record in staged.removals)]
        if self._replacement:
            replacement = self._replacement[1]
            change = planning.replaced(replacement, shards, self._brought)
            removals += replacement.removals
        elif shards or head.manifests:
            change = self._edit(head, shards)
        else:
            return Change({}, "")
        root, removals_file = removed_poses.with_removals(change.manifests["train"], head, removals)
        version = planning.with_former_splits({**change.manifests, "train": root}, head)
        files = [*change.files, *removals_file]
        if self.has_table(head) and not change.origin and (shards or self._makes_table or self._replacement):
            from .table_upkeep import with_tables

            if self._replacement:
                self._pending.table_rows.add_uncovered(version, self._replacement[1].local_shards, self.runner)
            upload = list if self.dry_run else self.target.uploader()
            version, parts = with_tables(version, head, self._pending.table_rows, upload)
            files += parts
        return replace(change, manifests=version, files=files)

    def _edit(self, head: Snapshot, shards: planning.StagedJobs) -> Change:
        gaining = {job.split: self._settings[job.split] for job, _ in shards if job.split in self._settings}
        for split, chosen in gaining.items():
            settings.settings_of(head, split, chosen.layout, chosen.poses_per_shard)  # Another writer may have chosen.
        self.target.check_paths(head, [job.path for job, _ in shards])
        version = planning.amended(planning.next_version(head, shards, gaining, self._prefix), self._amendments)
        planning.check_takes(version, self.target.label)
        files = [file for _, staged in shards for file in staged.files]
        drawn = next((staged.sheet for _, staged in shards if staged.sheet is not None), None)
        brought = self._brought | Contribution(drawn_sheet=drawn)
        if drawn is None and _outdates_sheet(head, [job for job, _ in shards]):
            brought |= Contribution(drawn_sheet=sheets.of_other_shards(head, {job.key for job, _ in shards}))
        appended_to = {job.base_sha256 for job, _ in shards if not job.takes_away}
        return Change(version, reports.commit_message(shards), files, brought=brought, appended_to=appended_to)

    def _after_commit(self, request: Request, change: Change) -> None:
        self.committed = change.manifests
        committed = list(self._pending)
        self._pending.clear()
        self._amendments = [each for each in self._amendments if each.split not in change.manifests]
        if change.manifests:
            self._brought, self._brought_removals = change.brought, []
        self._finish(request, [shard for shard in committed if not shard.is_deferred])
        if request.is_atomic:
            request.finish_all()
        shards = [(shard.job, shard.staged) for shard in committed]
        if not self._replacement:
            reports.count_committed(self.report, shards)
            self._warnings.committed(shards)
        self._replacement = None

    def _try_tidy(self) -> bool:
        head = self.target.tidy(self._brought)
        if head is None:
            return False
        self._head, self._brought = head, Contribution()
        self.report.revision = head.revision if head.manifests else None
        self.report.private = self.target.is_private()
        return True

    def _finish(self, request: Request, shards: Iterable[PendingShard]) -> None:
        for shard in shards:
            self._finish_job(request, shard.job, shard.puts)

    def _finish_job(self, request: Request, job: Job, puts: planning.PutsById) -> None:
        accepted = {pose_id: put for pose_id, put in puts.items() if put.number not in self._refused}
        self._note_ids(job, puts if self.dry_run else accepted)
        if not request.is_atomic:  # An atomic request may have to be planned again as a whole.
            self._forget(request, [put.number for put in accepted.values()])
            request.finish_batches(job.key)

    def _note_ids(self, job: Job, puts: planning.PutsById) -> None:
        for pose_id, put in puts.items():
            self.assigned_ids[put.number] = job.split, pose_id
            if put.pose.id not in (NO_ID, pose_id):
                self.report.renumbered[put.pose.id] = pose_id

    def _forget(self, request: Request, numbers: Collection[int]) -> None:
        request.finish(numbers)
        for number in numbers:
            self._recovered.pop(number, None)


def _without_table(split: str, version: Manifests) -> Manifest:
    return replace(version[split], table=())


def _outdates_sheet(head: Snapshot, jobs: Sequence[Job]) -> bool:
    return any(job.takes_away for job in jobs) and sheets.has_our_sheet(head)
