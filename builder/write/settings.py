"""The layout and the shard size of a split: what is stored decides, then what is asked for, then the defaults."""

from dataclasses import dataclass

from ..errors import ConflictError, UsageError, abbreviate, at_least, one_of
from ..format.manifest import Entry, Manifest
from ..naming.layouts import LAYOUTS
from .split_folder import SplitFolder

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


def settings_of(
    folder: SplitFolder, layout: str | None, poses_per_shard: int | None, like: Manifest | None = None
) -> Settings:
    """The root split, and then the set that the poses come from, `like`, stand in for what is not asked for."""
    stored, root = folder.manifest() or Manifest(), folder.root_manifest() or Manifest()
    remedy = f"To change it, pack {folder.root} into a new folder."
    # Other readers take one layout for all the splits of a set.
    known = stored.layout if stored.shards else root.layout if root.shards or root.splits else None
    if layout and known and layout != known:
        raise UsageError(f"{folder.root} has the layout {known}, not {layout}. {remedy}")
    size = stored.poses_per_shard if stored.shards else None
    if poses_per_shard and size and poses_per_shard != size:
        raise UsageError(f"{folder.path} has {size} poses a shard, not {poses_per_shard}. {remedy}")
    size = (
        size
        or poses_per_shard
        or _size_that_fits(folder, stored)
        or root.poses_per_shard
        or (like and like.poses_per_shard)
        or DEFAULT_POSES_PER_SHARD
    )
    if misfits := [entry.name for entry in stored.shards if not _fits(entry, size)]:
        raise ConflictError(
            f"In {folder.path}, {abbreviate(misfits)} do not hold the poses that their names would at "
            f"{size} poses a shard, so nothing can be added there. "
            f"Give the right poses_per_shard, or pack {folder.root} into a new folder."
        )
    return Settings(layout or known or (like and like.layout) or "tree", int(size))


def _fits(entry: Entry, size: int) -> bool:
    ends = entry.pose_start, entry.pose_end
    return all(end is not None and shard_name(end // size) == entry.name for end in ends)


def _size_that_fits(folder: SplitFolder, adopted: Manifest) -> int | None:
    """Tars of older scripts do not record their shard size."""
    if not adopted.shards or all(_fits(entry, DEFAULT_POSES_PER_SHARD) for entry in adopted.shards):
        return DEFAULT_POSES_PER_SHARD if adopted.shards else None
    last = adopted.shards[-1]
    number = int("0" + "".join(filter(str.isdecimal, last.name)))
    size = (last.pose_start or 0) // number if number else 0

    def fits(size: int) -> bool:
        return size > 0 and all(_fits(entry, size) for entry in adopted.shards)

    if fits(size) and fits(size - 1):
        raise UsageError(f"The tars in {folder.path} fit several shard sizes. Say which with poses_per_shard.")
    return size if fits(size) else None
