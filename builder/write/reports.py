"""What a write did, or with `dry_run` would do."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import abbreviate, counted
from ..format import shards_csv
from ..format.field_table import size_text
from .jobs import Comparison, Job
from .staging import Staged

_SMALLEST_USUAL_SHARD = 10 * 1000**2
_LARGEST_USUAL_SHARD = 5 * 1000**3
_GOOD_SHARD = 500 * 1000**2
_MOST_LINES = 20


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
        revision: The version that the write left, which is a valid `revision=`. None after a dry run.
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

    def __str__(self) -> str:
        counts = {
            "added": self.added,
            "replaced": self.replaced,
            "updated": self.updated,
            "removed": self.removed,
            "already there": self.unchanged,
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
        return f"{text} Wrote {counted(len(self.shards), 'shard')}."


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


def count_landed(report: PackReport, shards: Sequence[tuple[Job, Staged]]) -> None:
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
    report.added += len(comparison.new)
    report.unchanged += len(comparison.same)
    if job.mode == "replace":
        report.replaced += len(comparison.different)
    elif job.mode == "update":
        report.updated += len(comparison.different)
    report.removed += len(job.removed_ids)
    report.updated += len(job.deletions) - len(job.removed_ids)
