"""Pose ids from what the source calls its poses: their numbers, or else free ids that stay with their names."""

import functools
import itertools
from collections.abc import Sequence

from ..errors import NamingError
from ..naming import layouts
from ..naming.discover_poses import Candidate, constant_prefix, has_digits, number_after
from ..shards import shard_set as shard_sets
from ..shards.shard import Shard
from .destination import Destination
from .poses import NAME_FILE, LoosePose


def needs_names(candidates: Sequence[Candidate]) -> bool:
    return not all(layouts.POSE_FOLDER.fullmatch(pose.title) for pose in candidates)


def number(candidates: Sequence[Candidate], destination: Destination) -> tuple[list[LoosePose], str | None]:
    """The poses with their ids, and the prefix whose numbers were kept."""
    if not needs_names(candidates):
        return with_ids([(int(pose.title[5:]), pose) for pose in candidates]), None
    shards, prefix = _stored(destination)
    given = {title: pose_id for shard in shards for title, pose_id in _titles(shard)}
    if prefix is None and not given:
        prefix = constant_prefix([pose.title for pose in candidates])
    numbered, named = [], []
    for pose in candidates:
        pose_id = int(pose.title[5:]) if layouts.POSE_FOLDER.fullmatch(pose.title) else number_after(prefix, pose.title)
        if pose_id is None or pose.title in given:
            named.append(pose)
        else:
            keeps_name = prefix and has_digits(prefix) and number_after(prefix, pose.title) is not None
            numbered.append((pose_id, _with_name(pose) if keeps_name else pose))
    taken = {pose_id for pose_id, _ in numbered}
    if any(pose.title not in given for pose in named):
        taken.update(pose_id for shard in shards for pose_id in shard.index.pose_ids.tolist())
    free = (pose_id for pose_id in itertools.count() if pose_id not in taken)
    numbered += [(given[pose.title] if pose.title in given else next(free), _with_name(pose)) for pose in named]
    return with_ids(numbered), prefix


def with_ids(numbered: Sequence[tuple[int, Candidate]]) -> list[LoosePose]:
    poses: dict[int, LoosePose] = {}
    for pose_id, pose in numbered:
        if pose_id in poses:
            raise NamingError(
                f"{poses[pose_id].title} and {pose.title} are both pose {pose_id}, so nothing was written. "
                "Give one another number."
            )
        poses[pose_id] = LoosePose(pose_id, *pose)
    return [poses[pose_id] for pose_id in sorted(poses)]


def _stored(destination: Destination) -> tuple[list[Shard], str | None]:
    """All splits count, so that a name has one id in the whole set."""
    root = destination.root_manifest()
    shards, prefix = [], None
    for folder in dict.fromkeys((destination.prefix, "", *(name + "/" for name in (root.splits if root else ())))):
        if manifest := shard_sets.read_manifest(destination.store, folder):
            shards += [Shard(destination.store, folder, entry.name, entry) for entry in manifest.shards]
            prefix = manifest.pose_prefix if prefix is None else prefix
    return shards, prefix


def _titles(shard: Shard) -> list[tuple[str, int]]:
    if "name" not in shard.schema:
        return []
    index, column = shard.index, shard.index.column("name")
    cells = [(column[line], index.pose_of[line]) for line in index.pose_starts[:-1]]
    return [(shard.read(member).decode(errors="replace"), pose_id) for member, pose_id in cells if member >= 0]


def _with_name(pose: Candidate) -> Candidate:
    members, paths = _with_name_file(pose.names, pose.paths)
    return pose._replace(names=members, paths=paths)


@functools.lru_cache(maxsize=256)
def _with_name_file(
    members: tuple[str, ...], paths: tuple[str | None, ...]
) -> tuple[tuple[str, ...], tuple[str | None, ...]]:
    in_tree = any("/" in name for name in members)
    name = NAME_FILE if in_tree else f"{members[0].partition('.')[0]}.shared.{NAME_FILE}"
    return (*members, name), (*paths, None)
