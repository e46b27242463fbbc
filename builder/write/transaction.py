"""`Transaction`: every change to a set goes through `put`, `delete`, `declare` and `commit`."""

import contextlib
import functools
import itertools
import json
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

from ..errors import ConflictError, UsageError
from ..format.manifest import Manifest
from ..format.versions import Manifests
from ..storage.workers import Runner
from . import adopting, encoding, pose_files, settings
from .attempt import Attempt, Commit
from .card.documents import Contribution
from .jobs import Mode
from .landing import Landing
from .pose_ids import PoseIds
from .poses import Pose
from .reports import PackReport
from .request import Amendment, Batch, Deletion, Put, Request
from .settings import Settings
from .targets import destinations
from .targets.destinations import Destination
from .targets.folder import FolderTarget
from .targets.target import back_off
from .write_warnings import warn_of_plain_loaders


class Transaction:
    """A context manager that plans changes to a set, and gives them to its target to land.

    A commit first compares all poses with the stored ones, so a conflict is raised before anything is written. Shards
    are then written side by side and land as they finish. One that another writer has changed meanwhile is planned
    again. A commit that deletes anything lands whole or not at all. With `dry_run`, only the report is filled.
    """

    def __init__(
        self,
        dest: Destination,
        split: str = "train",
        poses_per_shard: int | None = None,
        layout: str | None = None,
        replace: bool = False,
        *,
        update: bool = False,
        renumber: bool = False,
        table: bool | None = None,
        workers: int | None = None,
        executor: Executor | None = None,
        progress: bool | None = None,
        dry_run: bool = False,
        token: str | bool | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        settings.check_options(layout, poses_per_shard)
        settings.check_split_name(split)
        if sum(map(bool, (replace, update, renumber))) > 1:
            raise UsageError("Choose one of replace, update and renumber.")
        self.mode: Mode = "add"
        if update or replace:
            self.mode = "update" if update else "replace"
        self.target = destinations.target_at(dest, token, storage_options, progress)
        self.split = split  # For the calls that name none.
        self.report = PackReport()
        self.runner = Runner(workers, executor, progress)
        self.ids = PoseIds()
        self.like: Manifest | None = None  # That of the set that the poses come from, for the settings of a new set.
        self.assigned_ids: dict[int, tuple[str, int]] = {}  # Where each pose of the last commit went, by its number.
        self._dest = dest
        self.asked_layout = layout
        self._asked_poses_per_shard = poses_per_shard
        self._renumber = renumber
        self.dry_run = dry_run
        self._request = Request()
        self._numbers = itertools.count()
        self.landing = Landing(self.target, self.ids, self.report, table)
        self._exit = contextlib.ExitStack()

    def __enter__(self) -> "Transaction":
        with contextlib.ExitStack() as stack:
            if not self.dry_run:
                destinations.warn_if_hub_was_meant(self._dest)
                stack.enter_context(self.target)
            stack.enter_context(self.runner)
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._exit.__exit__(*error)

    def settings(self, split: str | None = None) -> Settings:
        """The layout and the shard size for the poses that are put."""
        split = split or self.split
        chosen = self.landing.settings
        if split not in chosen:
            if isinstance(self.target, FolderTarget) and not self.dry_run:
                adopting.adopt_if_needed(self.target, split, self.runner)  # The poses of an older script's tars stay.
            layout = self.asked_layout or next((each.layout for each in chosen.values()), None)
            head = self.target.head()
            chosen[split] = settings.settings_of(head, split, layout, self._asked_poses_per_shard, self.like)
        return chosen[split]

    def put(self, poses: Iterable[Pose], split: str | None = None) -> list[int]:
        """Returns the number of each pose, by which `commit` names those that it refuses."""
        settings.check_split_name(split or self.split)
        puts = []
        for pose in poses:
            pose_files.check_name_is_free(pose)
            puts.append(Put(split or self.split, pose, next(self._numbers), len(self._request.deletions)))
        self._request.puts += puts
        return [put.number for put in puts]

    def put_shard(self, number: int, poses: Iterable[Pose]) -> None:
        """Poses with ids of one shard, which are made only in the worker that writes it. They are iterated twice."""
        batch = Batch(self.split, settings.shard_name(number), poses, len(self._request.deletions))
        self._request.batches.append(batch)

    def delete(self, ids: Collection[int] | None, columns: Collection[str] = (), split: str | None = None) -> None:
        """Poses, or just these columns of them, whether they are stored or were put before. None stands for all."""
        deletion = Deletion(split or self.split, None if ids is None else frozenset(ids), frozenset(columns))
        self._request.deletions.append(deletion)

    def declare(
        self, *, geometry: dict[str, Any] | None = None, metadata: Any = None, split: str | None = None
    ) -> None:
        """Values that replace those in the manifest. The geometry is the whole set's, and the metadata one split's."""
        split = split or self.split
        if geometry is not None:
            stored_geometry = json.loads(json.dumps(geometry))
            self.amend("train", lambda version: replace(version["train"], geometry=stored_geometry))
        if metadata is not None:
            stored_metadata = as_metadata(metadata)
            self.amend(split, lambda version: replace(version[split], metadata=stored_metadata))

    def amend(self, split: str, amended: Callable[[Manifests], Manifest]) -> None:
        """Change a split's manifest by a function of the version that is about to land. The function may refuse."""
        self.landing.amendments.append(Amendment(split, amended))

    def bring(self, contribution: Contribution) -> None:
        """Add to the card, the licence and the sheet."""
        self.landing.brought |= contribution

    def rebuild_table(self) -> None:
        """Make the table of every split anew from the tars."""
        head = self.target.existing_head()
        shards = [shard for split in head.manifests for shard in head.shards(split).values()]
        self.landing.waiting_rows().add_from_tars(shards, self.runner)
        self.landing.makes_table = True
        for split in head.manifests:
            self.amend(split, functools.partial(_without_table, split))

    @property
    def poses_not_landed(self) -> int:
        """The poses of earlier commits that were deferred, and that no version has yet."""
        deferred = sum(len(ready.deferred or ()) for ready in self.landing.waiting.values())
        return deferred + len(self.landing.reclaimed)

    def commit(
        self, *, partial: bool = False, find_prefix: bool = False, defer: bool = False
    ) -> dict[int, ConflictError]:
        """Write what was put, deleted or declared.

        With `partial`, poses in conflict are left out, and returned by their numbers. With `defer`, shards that a
        server has may wait to land with those of a later commit, and the caller may let go of their poses.
        """
        request, self._request = self._request, Request()
        for split in request.gaining_splits:
            self.settings(split)
        commit = Commit(
            self.target,
            self.runner,
            self.ids,
            self.landing,
            self.report,
            mode=self.mode,
            renumber=self._renumber,
            dry_run=self.dry_run,
            partial=partial,
            find_prefix=find_prefix,
            defer=defer and not self.target.local,
        )
        self.assigned_ids = commit.assigned_ids
        before = self.target.head().manifests
        needs_lock = commit.hands_out_ids(request) and not self.dry_run
        with self.target.naming() if needs_lock else contextlib.nullcontext():
            self._attempt_until_done(commit, request)
        if not self.dry_run and not self.landing.waiting:
            self.target.tidy(self.landing.brought)
            self.landing.brought = Contribution()
            head = self.target.head()
            self.report.revision = self.target.revision_of(head) if head.manifests else None
            warn_of_plain_loaders(before, head.manifests)
        return commit.refused

    def _attempt_until_done(self, commit: Commit, request: Request) -> None:
        landing = self.landing
        reclaimed: list[Put] = []
        try:
            for attempts in itertools.count():
                reclaimed += landing.reclaimed
                request.puts += landing.reclaimed
                landing.reclaimed = []
                Attempt(commit, request).run()
                if not request.splits and not landing.reclaimed:
                    return
                if not self.target.local:
                    back_off(attempts)
        finally:
            landing.waiting = landing.deferred
            # The caller no longer has the reclaimed poses, so those that are not written wait for the next commit.
            landing.reclaimed += [put for put in reclaimed if put.number not in commit.assigned_ids]


def _without_table(split: str, version: Manifests) -> Manifest:
    return replace(version[split], table=())


def as_metadata(value: Any) -> Any:
    """A copy of a value as the manifest will give it back."""
    try:
        text = json.dumps(value, allow_nan=False)
        encoding.encode("metadata.json", [value])
    except (TypeError, ValueError) as error:
        raise UsageError(f"metadata must be a JSON value, with text as its keys ({error}).") from None
    return json.loads(text)
