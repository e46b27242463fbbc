"""`diff`: which poses two versions of a set differ in, from their manifests and indexes alone."""

from dataclasses import dataclass, field
from typing import Any

from ..errors import UsageError, abbreviate, counted
from ..shards import contents
from ..shards import snapshot as snapshots
from ..shards.shard import Shard
from ..storage.address import Address
from ..storage.local import PathLike
from ..storage.source import Source, locate


@dataclass(frozen=True)
class Diff:
    """Pose ids, or for tars without poses, keys. `changed` has the columns that differ.

    `splits` has the same for each split that differs, since two splits may use one id.
    """

    added: list[Any] = field(default_factory=list)
    removed: list[Any] = field(default_factory=list)
    changed: dict[Any, list[str]] = field(default_factory=dict)
    splits: dict[str, "Diff"] = field(default_factory=dict, compare=False)

    def __bool__(self) -> bool:
        return bool(self.added or self.removed or self.changed)

    def __str__(self) -> str:
        if self.splits.keys() - {"train"}:
            return "\n".join(f"{name}: {line}" for name, each in self.splits.items() for line in str(each).splitlines())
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
    """List the poses that `new` has added, removed and changed. No tar is read.

    Layouts and shard sizes may differ. A pose that moved to another split counts as removed and as added.

    Args:
        old: A folder of shards, a Hub id or a URL. "PLACE@v1" names a tag or a revision of it.
        new: The same.
        split: By default, all splits are compared.
        revisions: The tag or the revision of each, where the source does not name one.
        token: The token for the Hub.
        storage_options: The options for an fsspec URL.

    Returns:
        The differences. It is false if there are none.

    Raises:
        UsageError: A set has no indexes, or only one of the two holds poses.
        MissingError: A source holds no shards, or has no such revision.
    """
    sets = []
    for source, revision in zip((old, new), revisions, strict=True):
        place = source if isinstance(source, Source) else Address.parse_with_revision(source, revision)
        sets.append(snapshots.open_snapshot(locate(place, None, token, storage_options)))
    names = dict.fromkeys(name for each in sets for name in each.filled)
    if split and split not in names:
        raise UsageError(f"Neither set has the split {split!r}. They have {abbreviate(list(names))}.")
    found = {
        name: _of_split(*(each.splits[name].shards if name in each.splits else [] for each in sets))
        for name in ([split] if split else names)
    }
    changed: dict[Any, list[str]] = {}
    for pose, columns in (item for each in found.values() for item in each.changed.items()):
        changed[pose] = sorted({*changed.get(pose, ()), *columns})
    added = {pose for each in found.values() for pose in each.added}
    removed = {pose for each in found.values() for pose in each.removed}
    if len({type(pose) for pose in (*added, *removed)}) > 1:
        raise UsageError("One set holds poses and the other flat samples, so they cannot be compared.")
    differing = {name: each for name, each in found.items() if each}
    return Diff(sorted(added), sorted(removed), dict(sorted(changed.items())), differing)


def _of_split(old: list[Shard], new: list[Shard]) -> Diff:
    bare = [shard for shard in (*old, *new) if not shard.entry]
    if bare:
        raise UsageError(f"{bare[0].label} has no index to compare by. Run `pose-shards index` on its folder.")
    difference = contents.difference(old, new)
    return Diff(difference.added, difference.removed, difference.changed)
