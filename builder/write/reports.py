"""What a write did, or with `dry_run` would do."""

from dataclasses import dataclass, field
from typing import Any

from ..errors import abbreviate, counted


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
