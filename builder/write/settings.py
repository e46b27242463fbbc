"""The layout and the shard size of a split: what is stored decides, then what is asked for, then the defaults."""

import re
from dataclasses import dataclass

from ..errors import ConflictError, UsageError, abbreviate, at_least, one_of
from ..format.layouts import LAYOUTS
from ..format.manifest import Entry, Manifest, folder_of
from ..shards.snapshot import Snapshot

DEFAULT_POSES_PER_SHARD = 500


@dataclass(frozen=True)
class Settings:
    layout: str
    poses_per_shard: int

    def shard_of(self, pose_id: int) -> str:
        return shard_name(pose_id // self.poses_per_shard)


def shard_name(number: int) -> str:
    return f"shard_{number:05d}.tar"


def check_options(layout: str | None, poses_per_shard: int | None) -> None:
    if layout is not None:
        one_of("layout", layout, LAYOUTS)
    if poses_per_shard is not None:
        at_least("poses_per_shard", poses_per_shard, 1)


def check_split_name(split: str) -> None:
    if not is_split_name(split):
        raise UsageError(f"{split!r} cannot name a split. Use letters, digits and _, and not all, index or data.")


def is_split_name(name: str) -> bool:
    return re.fullmatch(r"\w+", name, re.ASCII) is not None and name.lower() not in ("all", "index", "data")


def settings_of(
    head: Snapshot, split: str, layout: str | None, poses_per_shard: int | None, like: Manifest | None = None
) -> Settings:
    """The root split, and then the set that the poses come from, `like`, stand in for what is not asked for."""
    stored, root, like = head.manifest(split), head.root, like or Manifest()
    place = head.store.label(folder_of(split)).rstrip("/")
    remedy = f"To change it, pack {head.store.label()} into a new folder."
    # Other readers take one layout for all the splits of a set.
    stored_layout = None
    if stored.shards:
        stored_layout = stored.layout
    elif root.shards or root.splits:
        stored_layout = root.layout
    if layout and stored_layout and layout != stored_layout:
        raise UsageError(f"{head.store.label()} has the layout {stored_layout}, not {layout}. {remedy}")
    size = stored.poses_per_shard if stored.shards else None
    if poses_per_shard and size and poses_per_shard != size:
        raise UsageError(f"{place} has {size} poses a shard, not {poses_per_shard}. {remedy}")
    size = (
        size
        or poses_per_shard
        or _size_that_fits(stored, place)
        or root.poses_per_shard
        or like.poses_per_shard
        or DEFAULT_POSES_PER_SHARD
    )
    misfits = [entry.name for entry in stored.shards if not _fits(entry, size)]
    if misfits:
        raise ConflictError(
            f"In {place}, {abbreviate(misfits)} do not hold the poses that their names would at "
            f"{size} poses a shard, so nothing can be added there. "
            f"Give the right poses_per_shard, or pack {head.store.label()} into a new folder."
        )
    return Settings(layout or stored_layout or like.layout or "tree", int(size))


def _fits(entry: Entry, size: int) -> bool:
    ends = entry.pose_start, entry.pose_end
    return all(end is not None and shard_name(end // size) == entry.name for end in ends)


def _size_that_fits(adopted: Manifest, place: str) -> int | None:
    """Tars of older scripts do not record their shard size."""
    if not adopted.shards:
        return None
    if all(_fits(entry, DEFAULT_POSES_PER_SHARD) for entry in adopted.shards):
        return DEFAULT_POSES_PER_SHARD
    last = adopted.shards[-1]
    number = int("0" + "".join(filter(str.isdecimal, last.name)))
    size = (last.pose_start or 0) // number if number else 0

    def fits(size: int) -> bool:
        return size > 0 and all(_fits(entry, size) for entry in adopted.shards)

    if fits(size) and fits(size - 1):
        raise UsageError(f"The tars in {place} fit several shard sizes. Say which with poses_per_shard.")
    return size if fits(size) else None
