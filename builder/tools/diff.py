"""`diff`: which poses two versions of a set differ in, from their manifests and indexes alone."""

import os
from dataclasses import dataclass, field
from typing import Any

from ..errors import UsageError, abbreviate, counted
from ..read import fetching
from ..shards import shard_set as shard_sets
from ..shards.shard import Shard
from ..storage.local import PathLike
from ..storage.source import Source, is_hub_id, locate


@dataclass(frozen=True)
class Diff:
    """Pose ids, or for tars without poses, keys. `changed` has the columns that differ."""

    added: list[Any] = field(default_factory=list)
    removed: list[Any] = field(default_factory=list)
    changed: dict[Any, list[str]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.added or self.removed or self.changed)

    def __str__(self) -> str:
        lines = [
            f"{counted(len(ids), 'pose')} {what}: {abbreviate(ids, 20)}"
            for what, ids in (("added", self.added), ("removed", self.removed))
            if ids
        ]
        by_columns: dict[str, list[Any]] = {}
        for pose, columns in self.changed.items():
            by_columns.setdefault(", ".join(columns), []).append(pose)
        lines += [
            f"{counted(len(ids), 'pose')} changed in {names}: {abbreviate(ids, 20)}"
            for names, ids in by_columns.items()
        ]
        return "\n".join(lines) or "No pose differs."


def diff(
    old: PathLike | Source,
    new: PathLike | Source,
    *,
    split: str | None = None,
    revisions: tuple[str | None, str | None] = (None, None),
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Diff:
    """The poses that `new` has added, removed and changed, in one split or in all. No tar is read.

    For two versions on the Hub, give `revisions`, or write "user/repo@revision". Layouts and shard sizes may differ.
    A pose that moved to another split counts as removed and as added.
    """
    sets = []
    for source, revision in zip((old, new), revisions, strict=True):
        if (
            isinstance(source, str)
            and is_hub_id(source.partition("@")[0])
            and "@" in source
            and not os.path.lexists(source)
        ):
            source, _, revision = source.partition("@")
        sets.append(shard_sets.open_set(locate(source, revision, token, storage_options)))
    names = dict.fromkeys(name for each in sets for name in each.filled)
    if split and split not in names:
        raise UsageError(f"Neither set has the split {split!r}. They have {abbreviate(list(names))}.")
    added, removed, changed = set[Any](), set[Any](), dict[Any, set[str]]()
    for name in [split] if split else names:
        shards = [each.splits[name].shards if name in each.splits else [] for each in sets]
        if bare := [shard for each in shards for shard in each if not shard.entry]:
            raise UsageError(f"{bare[0].label} has no index to compare by. Run `pose-shards index` on its folder.")
        common = {shard.version for shard in shards[0]} & {shard.version for shard in shards[1]}
        before, after = (_poses([shard for shard in each if shard.version not in common]) for each in shards)
        added |= after.keys() - before.keys()
        removed |= before.keys() - after.keys()
        for pose in before.keys() & after.keys():
            if columns := {
                each for each in {*before[pose], *after[pose]} if before[pose].get(each) != after[pose].get(each)
            }:
                changed.setdefault(pose, set()).update(columns)
    if len({type(pose) for pose in (*added, *removed)}) > 1:
        raise UsageError("One set holds poses and the other flat samples, so they cannot be compared.")
    return Diff(sorted(added), sorted(removed), {pose: sorted(changed[pose]) for pose in sorted(changed)})


def _poses(shards: list[Shard]) -> dict[Any, dict[str, int]]:
    """For each pose and column, a hash of its files' views, extensions, sizes and checksums."""
    fetching.load_indexes(shards)
    poses: dict[Any, dict[str, int]] = {}
    for index in (shard.index for shard in shards):
        for column in index.columns:
            for line, member in enumerate(index.column(column)):
                if member >= 0:
                    view = index.views[index.view_of[line]]
                    file = (
                        view,
                        index.extensions[index.extension_of[member]],
                        index.sizes[member],
                        index.checksums[member],
                    )
                    columns = poses.setdefault(view if index.flat else index.pose_of[line], {})
                    columns[column] = hash((columns.get(column, 0), repr(file)))
    return poses
