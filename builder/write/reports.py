"""What a write did, or with `dry_run` would do."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import abbreviate, counted, warn
from ..format import shards_csv
from ..format.schema import size_text
from ..format.versions import Manifests
from .card import plain_features
from .jobs import Comparison, Job, JobKey
from .staging import Staged

_SMALLEST_USUAL_SHARD = 10 * 1000**2
_LARGEST_USUAL_SHARD = 5 * 1000**3
_GOOD_SHARD = 500 * 1000**2
_MOST_LINES = 20

_MOST_SHARED_REWRITES = 3
_MOST_WASTE = 4  # Poses written for each new one. Filling the gaps of a set once stays below this.


@dataclass
class PackReport:
    """What a write did, or with `dry_run` would do. Printing it gives the summary that the command shows.

    Attributes:
        added: The number of new poses.
        replaced: The number of poses that were replaced whole.
        unchanged: The number of poses that were there already.
        shards: The rows of shards_index.csv for the shards that were written.
        junk: The number of files such as .DS_Store.
        excluded: The number of files of modalities that were not asked for.
        left_out: The files that belong to no pose.
        updated: The number of poses that gained, changed or lost single files.
        removed: The number of poses that were removed.
        renumbered: From a pose's id in the source to its new one.
        preview: The paragraphs that a dry run prints.
        passed_over: The number of poses that were left out since they had been removed from the set.
        still_held_by: After a removal, what still holds the removed data, in words.
        private: Whether the repo is private. None for a folder or a bucket.
        revision: The version that the write left, which is a valid `revision=`. None after a dry run.
        found: What `import_capture` found in its folder, in lines.
    """

    added: int = 0
    replaced: int = 0
    unchanged: int = 0
    shards: list[dict[str, Any]] = field(default_factory=list)
    junk: int = 0
    excluded: int = 0
    left_out: list[str] = field(default_factory=list)
    updated: int = 0
    removed: int = 0
    renumbered: dict[int, int] = field(default_factory=dict)
    preview: list[str] = field(default_factory=list)
    revision: str | None = field(default=None, compare=False)
    passed_over: int = 0
    still_held_by: list[str] = field(default_factory=list, compare=False)
    private: bool | None = field(default=None, compare=False)
    found: list[str] = field(default_factory=list, compare=False)

    def __str__(self) -> str:
        counts = {
            "added": self.added,
            "replaced": self.replaced,
            "updated": self.updated,
            "removed": self.removed,
            "already there": self.unchanged,
            "passed over since they were removed (--replace brings them back)": self.passed_over,
            "junk files skipped": self.junk,
            "files of other modalities left out": self.excluded,
            "files of no pose left out": len(self.left_out),
        }
        first = next((what for what in ("added", "removed", "updated") if counts[what]), "added")
        text = f"{counted(counts.pop(first), 'pose')} {first}"
        text += "".join(f", {count:,} {what}" for what, count in counts.items() if count) + "."
        if self.renumbered:
            text += f" New ids: {abbreviate([f'{old} -> {new}' for old, new in self.renumbered.items()], 20)}."
        if self.preview:
            return "\n\n".join([*self.preview, f"A dry run, so nothing was written. It would end with {text}"])
        text += f" Wrote {counted(len(self.shards), 'shard')}."
        if self.private is not None:
            text += f" {visibility_text(self.private)}"
        if self.still_held_by:
            text += f" What was removed is still held by {'; '.join(self.still_held_by)}."
        return text


def visibility_text(private: bool) -> str:
    return "The repo is private." if private else "The repo is public."


def size_advice(report: PackReport) -> str | None:
    """What to say if the new shards are much smaller or larger than is good for reading them."""
    if not report.added or not report.shards:
        return None
    largest = max(report.shards, key=lambda row: row["bytes"])
    # One small shard is only a small set, or a small append.
    if largest["bytes"] < _SMALLEST_USUAL_SHARD and len(report.shards) > 1:
        problem = f"The shards have {size_text(largest['bytes'])} at most, so a large set will have many files"
    elif largest["bytes"] > _LARGEST_USUAL_SHARD:
        problem = f"A shard has {size_text(largest['bytes'])}, and each change to it writes all of that again"
    else:
        return None
    poses = max(int(float(f"{_GOOD_SHARD * largest['num_poses'] / largest['bytes']:.0e}")), 1)
    return f"{problem}. In a new set, --poses-per-shard {poses} would give about {size_text(_GOOD_SHARD)} each."


def count_committed(report: PackReport, shards: Sequence[tuple[Job, Staged]]) -> None:
    for job, staged in shards:
        _count(report, job, staged.ids)
        if staged.entry:
            report.shards.append(shards_csv.row_of(staged.entry))
    report.shards.sort(key=lambda row: row["pose_start"])


def preview(report: PackReport, jobs: Sequence[Job]) -> None:
    lines = []
    for job in jobs:
        given = {pose.id for pose in job.poses} - job.ignored
        _count(report, job, list(given))
        ids = sorted(given | job.deletions.keys())
        state = "exists" if job.base else "new"
        lines.append(f"{job.path}  {counted(len(ids), 'pose')}, {ids[0]} to {ids[-1]}  ({state})")
    verb = "rewrite or delete" if any(job.removed_ids for job in jobs) else "write"
    title = f"{counted(len(lines), 'shard')} to {verb}" + (f", in the layout {jobs[0].layout}:" if jobs else ".")
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES - 2 : -1] = [f"and {len(lines) - _MOST_LINES + 1:,} more, up to"]
    report.preview.append("\n".join([title, *lines]))


def _count(report: PackReport, job: Job, given: list[int]) -> None:
    """`given` counts only for a new shard, which was compared with nothing."""
    comparison = job.comparison or Comparison(new=given)
    report.added += job.count(set(comparison.new) - job.ignored)
    report.unchanged += job.count(comparison.same)
    if job.mode == "replace":
        report.replaced += job.count(comparison.different)
    elif job.mode == "update":
        report.updated += job.count(comparison.different)
    report.removed += job.count(job.removed_ids)
    report.updated += job.count(job.deletions.keys() - job.removed_ids)


class WriteWarnings:
    """It lives as long as a transaction, so that some things are said only once."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._own_ids: dict[JobKey, set[int]] = {}
        self._shared_rewrites = 0
        self._rewritten_bytes = 0
        self._rewritten_poses = 0
        self._new_poses = 0  # In those shards.
        self._warned_of_interleaving = False

    def committed(self, shards: Sequence[tuple[Job, Staged]]) -> None:
        unreadable = [name for _, staged in shards for name in staged.unreadable]
        if unreadable:
            warn(
                f"{len(unreadable)} files cannot be decoded, and are stored as they are: {abbreviate(unreadable)}. "
                "Reading them will raise."
            )
        for job, staged in shards:
            if not self._warned_of_interleaving:
                self._watch_for_interleaving(job, staged)

    def _watch_for_interleaving(self, job: Job, staged: Staged) -> None:
        """Count the shards that were rewritten to put this writer's poses between those of another."""
        new_ids = job.comparison.new if job.comparison else staged.ids
        if not new_ids or not staged.entry:
            return
        own = self._own_ids.setdefault(job.key, set())
        own.update(new_ids)
        stored = job.comparison.stored if job.comparison else []
        others = set(stored) - own
        if others and min(others) < max(own) and min(own) < max(others):
            self._shared_rewrites += 1
            self._rewritten_bytes += staged.entry.bytes
            self._rewritten_poses += staged.entry.poses
            self._new_poses += len(new_ids)
        if self._shared_rewrites > _MOST_SHARED_REWRITES and self._rewritten_poses > _MOST_WASTE * self._new_poses:
            self._warned_of_interleaving = True
            self._own_ids.clear()
            warn(
                f"The ids of this write are interleaved with those of others in {self._label}, so the same shards are "
                f"rewritten again and again ({size_text(self._rewritten_bytes)} so far). Give each job its own block "
                "of ids, in multiples of poses_per_shard, and flush less often."
            )


def warn_of_plain_loaders(before: Manifests, after: Manifests) -> None:
    troubles = []
    for split, manifest in after.items():
        old_schema = before[split].schema if split in before else {}
        if manifest.layout == "webdataset" and manifest.schema != old_schema:
            known = plain_features.troubles(old_schema)
            troubles += [trouble for trouble in plain_features.troubles(manifest.schema) if trouble not in known]
    if troubles:
        warn(
            "Plain datasets.load_dataset and the Hub's viewer cannot give these exactly: "
            f"{abbreviate(list(dict.fromkeys(troubles)))}. pose_shards reads them."
        )


def note_dropped_columns(report: PackReport, jobs: Sequence[Job], dry_run: bool) -> None:
    """The caller asked to replace whole poses, and may not know that the stored ones have more files."""
    dropped = sorted({name for job in jobs if job.comparison for name in job.comparison.dropped})
    if not dropped:
        return
    text = (
        f"Replacing poses drops their {abbreviate(dropped, 20)}, which the new files lack. "
        "To keep those, use update=True (--update) in the place of replace."
    )
    if dry_run:
        report.preview.append(text)
    else:
        warn(text)


def commit_message(shards: Sequence[tuple[Job, Staged]]) -> str:
    if not shards:
        return "Change the settings or the table"
    poses = sum(job.count([*staged.ids, *job.deletions]) for job, staged in shards)
    verb = "Write" if any(staged.ids for _, staged in shards) else "Remove all or part of"
    return f"{verb} {counted(poses, 'pose')} in {counted(len(shards), 'shard')}"
