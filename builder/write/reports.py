"""What a write did, or with `dry_run` would do."""

from dataclasses import dataclass, field
from typing import Any

from ..errors import abbreviate, counted
from ..format import shards_csv
from .staging import Comparison, Job, Staged


@dataclass
class PackReport:
    """The counts are of poses. `shards` has the CSV rows of the shards that were written."""

    added: int = 0
    replaced: int = 0
    unchanged: int = 0
    shards: list[dict[str, Any]] = field(default_factory=list)
    junk: int = 0  # Files such as .DS_Store.
    excluded: int = 0  # Files of modalities that were not asked for.
    left_out: list[str] = field(default_factory=list)  # Files that belong to no pose.
    updated: int = 0
    removed: int = 0
    renumbered: dict[int, int] = field(default_factory=dict)  # From a pose's id in the source to its new one.
    preview: list[str] = field(default_factory=list)  # The paragraphs that a dry run prints.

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
        first = "added" if self.added else "removed" if self.removed else "updated" if self.updated else "added"
        text = f"{counted(counts.pop(first), 'pose')} {first}"
        text += "".join(f", {count:,} {what}" for what, count in counts.items() if count) + "."
        if self.renumbered:
            text += f" New ids: {abbreviate([f'{old} -> {new}' for old, new in self.renumbered.items()], 20)}."
        if self.preview:
            return "\n\n".join([*self.preview, f"A dry run, so nothing was written. It would end with {text}"])
        return f"{text} Wrote {counted(len(self.shards), 'shard')}."


def landed(report: PackReport, shards: list[tuple[Job, Staged]]) -> None:
    for job, staged in shards:
        _count(report, job, staged.entry.poses if staged.entry else 0)
    report.shards += (shards_csv.row_of(staged.entry) for _, staged in shards if staged.entry)
    report.shards.sort(key=lambda row: row["pose_start"])


def preview(report: PackReport, jobs: list[Job], folder: str) -> None:
    lines = []
    for job in jobs:
        ids = sorted(job.deleted or {pose.id for pose in job.poses} - job.ignored)
        _count(report, job, len(ids))
        state = "exists" if job.base else "new"
        lines.append(f"{folder}{job.name}  {counted(len(ids), 'pose')}, {ids[0]} to {ids[-1]}  ({state})")
    shown = lines if len(lines) <= 20 else [*lines[:18], f"and {len(lines) - 19:,} more, up to", lines[-1]]
    layout = f", in the layout {jobs[0].layout}:" if jobs else "."
    verb = "rewrite or delete" if any(job.deleted and not job.deleted_columns for job in jobs) else "write"
    report.preview.append("\n".join([f"{counted(len(lines), 'shard')} to {verb}{layout}", *shown]))


def _count(report: PackReport, job: Job, poses: int) -> None:
    """`poses` counts only for a new shard, which was compared with nothing."""
    found = job.found or Comparison(new=poses)
    report.added += found.new
    report.unchanged += len(found.same)
    report.replaced += len(found.different) * (job.mode == "replace")
    report.updated += len(found.different) * (job.mode == "update") + len(job.deleted) * bool(job.deleted_columns)
    report.removed += len(job.deleted) * (not job.deleted_columns)
