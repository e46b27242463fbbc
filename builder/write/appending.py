"""Adding poses to a set: compare them with what is there, stage shards side by side, and commit."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..card import plain_features
from ..errors import ConflictError, DamagedError, MissingError, UsageError, abbreviate, counted, one_of, warn
from ..format import shards_csv
from ..format.manifest import Entry, Manifest
from ..naming.layouts import LAYOUTS
from ..storage.workers import Runner
from . import reindex, staging
from .destination import Destination
from .poses import Pose
from .staging import Job, Staged

DEFAULT_POSES_PER_SHARD = 500
_SECONDS_BETWEEN_COMMITS = 1.0  # Each commit writes the whole manifest, so small shards land together.

Batches = Mapping[int, Iterable[Pose]]  # By shard number.


def shard_name(number: int) -> str:
    return f"shard_{number:05d}.tar"


@dataclass(frozen=True)
class Settings:
    layout: str
    poses_per_shard: int
    pose_prefix: str | None = None


def by_shard(poses: Iterable[Pose], settings: Settings) -> Batches:
    batches: dict[int, list[Pose]] = {}
    for pose in poses:
        batches.setdefault(pose.id // settings.poses_per_shard, []).append(pose)
    return batches


def check_options(layout: str | None, poses_per_shard: int | None) -> None:
    if layout is not None:
        one_of("layout", layout, LAYOUTS)
    if poses_per_shard is not None and (
        isinstance(poses_per_shard, bool) or not hasattr(poses_per_shard, "__index__") or poses_per_shard < 1
    ):
        raise UsageError(f"poses_per_shard is {poses_per_shard!r}, but must be a whole number of at least 1.")


def settings_of(
    destination: Destination, layout: str | None, poses_per_shard: int | None, fallback: Settings | None = None
) -> Settings:
    """What is stored decides, then what is asked for, then the root split, then the defaults."""
    stored, root = destination.manifest() or Manifest(), destination.root_manifest() or Manifest()
    fallback = fallback or Settings("tree", DEFAULT_POSES_PER_SHARD)
    remedy = f"To change it, pack {destination.root} into a new folder."
    # Other readers take one layout for all the splits of a set.
    known = stored.layout if stored.shards else root.layout if root.shards or root.splits else None
    if layout and known and layout != known:
        raise UsageError(f"{destination.root} has the layout {known}, not {layout}. {remedy}")
    size = stored.poses_per_shard if stored.shards else None
    if poses_per_shard and size and poses_per_shard != size:
        raise UsageError(f"{destination.folder} has {size} poses a shard, not {poses_per_shard}. {remedy}")
    size = (
        size
        or poses_per_shard
        or _size_that_fits(destination, stored)
        or root.poses_per_shard
        or fallback.poses_per_shard
    )
    if misfits := [entry.name for entry in stored.shards if not _fits(entry, size)]:
        raise ConflictError(
            f"In {destination.folder}, {abbreviate(misfits)} do not hold the poses that their names would at {size} "
            f"poses a "
            "shard, so nothing can be added there. "
            f"Give the right poses_per_shard, or pack {destination.root} into a new folder."
        )
    return Settings(layout or known or fallback.layout, int(size), fallback.pose_prefix)


def _fits(entry: Entry, size: int) -> bool:
    ends = entry.pose_start, entry.pose_end
    return all(end is not None and shard_name(end // size) == entry.name for end in ends)


def _size_that_fits(destination: Destination, adopted: Manifest) -> int | None:
    """Tars of older scripts do not record their shard size."""
    if not adopted.shards or all(_fits(entry, DEFAULT_POSES_PER_SHARD) for entry in adopted.shards):
        return DEFAULT_POSES_PER_SHARD if adopted.shards else None
    last = adopted.shards[-1]
    number = int("0" + "".join(filter(str.isdecimal, last.name)))
    size = (last.pose_start or 0) // number if number else 0

    def fits(size: int) -> bool:
        return size > 0 and all(_fits(entry, size) for entry in adopted.shards)

    if fits(size) and fits(size - 1):
        raise UsageError(f"The tars in {destination.folder} fit several shard sizes. Say which with poses_per_shard.")
    return size if fits(size) else None


@dataclass
class PackReport:
    """What a pack did. `shards` has the CSV rows of the shards that it wrote."""

    added: int = 0
    replaced: int = 0
    unchanged: int = 0
    shards: list[dict[str, Any]] = field(default_factory=list)
    junk: int = 0  # Files such as .DS_Store.
    excluded: int = 0  # Files of modalities that were not asked for.
    left_out: list[str] = field(default_factory=list)  # Files that belong to no pose.

    def __str__(self) -> str:
        counts = {
            "replaced": self.replaced,
            "already there": self.unchanged,
            "junk files skipped": self.junk,
            "files of other modalities left out": self.excluded,
            "files of no pose left out": len(self.left_out),
        }
        rest = "".join(f", {count:,} {what}" for what, count in counts.items() if count)
        return f"{counted(self.added, 'pose')} added{rest}. Wrote {counted(len(self.shards), 'shard')}."


def adopt_older_tars(destination: Destination, runner: Runner) -> None:
    """Tars that an older script left in the folder get their manifest first, so that their poses stay."""
    with destination.lock():
        for each in (destination.root_split(), destination):
            if each.settled() is None and each.store.tars(each.prefix):
                reindex.adopt(each, runner, force=False)


def append(
    destination: Destination, settings: Settings, batches: Batches, replacing: bool, runner: Runner, report: PackReport
) -> None:
    """A conflict is raised before anything is written. A shard that another writer changes meanwhile is done again."""
    waiting = {shard_name(number): poses for number, poses in sorted(batches.items())}
    before = destination.manifest()
    while waiting:
        with destination.lock():
            manifest = destination.settled() or Manifest()
        attempt = _Attempt(destination, settings, manifest, runner, report)
        attempt.run(waiting, replacing)
        waiting = {name: waiting[name] for name in attempt.stale}
    with destination.lock():
        destination.refresh()
    after = destination.manifest()
    if settings.layout == "webdataset" and after:
        known = plain_features.troubles(before.schema) if before else []
        if troubles := [each for each in plain_features.troubles(after.schema) if each not in known]:
            warn(
                f"Plain datasets.load_dataset and the Hub's viewer cannot give these exactly: {abbreviate(troubles)}. "
                "pose_shards reads them."
            )


class _Attempt:
    def __init__(
        self, destination: Destination, settings: Settings, manifest: Manifest, runner: Runner, report: PackReport
    ) -> None:
        self._destination, self._settings, self._runner, self._report = destination, settings, runner, report
        self._bases = {entry.name: entry for entry in manifest.shards}
        self._found: dict[str, staging.Comparison] = {}
        self.stale: list[str] = []

    def run(self, batches: dict[str, Iterable[Pose]], replacing: bool) -> None:
        destination = self._destination
        jobs = {
            name: Job(
                name,
                destination.shard(self._bases[name]) if name in self._bases else None,
                poses,
                self._settings.layout,
                replacing,
                destination.staging,
            )
            for name, poses in batches.items()
        }
        existing = [job for job in jobs.values() if job.base]
        for job, compared in self._runner.run(staging.compare, existing, len(existing), "Comparing"):
            del jobs[job.name]
            if found := self._unless_overtaken(job, compared):
                self._found[job.name] = found
                if found.new or found.different:
                    jobs[job.name] = replace(job, unchanged=frozenset(found.same))
                else:
                    self._report.unchanged += len(found.same)
        different = [pose for found in self._found.values() for pose in found.different]
        if different and not replacing:
            raise staging.conflict(destination.folder, different)
        ready: list[Staged] = []
        due = time.monotonic() + _SECONDS_BETWEEN_COMMITS
        try:
            for job, result in self._runner.run(
                staging.stage, sorted(jobs.values(), key=lambda job: job.name), len(jobs), "Packing"
            ):
                if staged := self._unless_overtaken(job, result):
                    ready.append(staged)
                if time.monotonic() > due:
                    self._commit(ready)
                    due = time.monotonic() + _SECONDS_BETWEEN_COMMITS
        finally:
            self._commit(ready)  # Finished shards are not lost to a fault in another, or to Ctrl-C.

    def _unless_overtaken(self, job: Job, result: Any) -> Any:
        try:
            return result()
        except (DamagedError, MissingError):
            with self._destination.lock():
                now = self._destination.settled() or Manifest()
            if job.base is None or job.base.entry in now.shards:
                raise
            self.stale.append(job.name)
            return None

    def _commit(self, ready: list[Staged]) -> None:
        taken, ready[:] = ready[:], []
        if not taken:
            return
        destination, settings = self._destination, self._settings
        with destination.lock():
            now = destination.settled() or Manifest()
            settings_of(destination, settings.layout, settings.poses_per_shard)
            hashes = {entry.name: entry.sha256 for entry in now.shards}
            fresh = [each for each in taken if hashes.get(each.entry.name) == each.base_sha256]
            self.stale += [each.entry.name for each in taken if hashes.get(each.entry.name) != each.base_sha256]
            entries = [each.entry for each in fresh]
            if unlisted := [
                entry.name for entry in entries if entry.name not in hashes and destination.has(entry.name)
            ]:
                raise ConflictError(
                    f"{destination.folder} has {abbreviate(unlisted)}, which its manifest does not list and which "
                    f"would be "
                    "overwritten. Add it with `pose-shards index`, or move it away."
                )
            if entries:
                changed = replace(
                    now,
                    layout=settings.layout,
                    poses_per_shard=settings.poses_per_shard,
                    pose_prefix=settings.pose_prefix if now.pose_prefix is None else now.pose_prefix,
                )
                destination.commit(changed.with_shards(entries), entries, entries)
        for entry in entries:
            found = self._found.get(entry.name) or staging.Comparison(entry.poses)
            self._report.added += found.new
            self._report.replaced += len(found.different)
            self._report.unchanged += len(found.same)
            self._report.shards.append(shards_csv.row_of(entry))
        self._report.shards.sort(key=lambda row: row["pose_start"])
        if unreadable := [name for each in fresh for name in each.unreadable]:
            warn(
                f"{len(unreadable)} files cannot be decoded, and are stored as they are: {abbreviate(unreadable)}. "
                "Reading them will raise."
            )
