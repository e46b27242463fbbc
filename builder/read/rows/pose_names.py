"""Comparing the names of poses by their checksums, which the indexes have, so that few names need to be read."""

import numpy as np

from ...format import schema as schemas
from ...shards.indexing import checksum
from .row_table import RowTable


def name_checksum(table: RowTable, number: int) -> int | None:
    """The checksum of the name of a row's pose, or None if it has no name."""
    member = table.name_of(number)
    if member is None:
        return None
    index = member.shard.index
    return index.checksums[member.number] if index.checked else checksum(member.shard.read(member.number))


def canonical_pose_ids(table: RowTable, pose_ids: np.ndarray) -> np.ndarray:
    """For each row, the id of the first pose with its name. In another set of a `concat`, that name may have another.

    A name.txt that the user packed as data, such as a species, identifies nothing.
    """
    canonical = pose_ids.copy()
    first_ids: dict[int | None, int] = {}
    for number, pose_id in enumerate(pose_ids.tolist()):
        member = table.name_of(number)
        if member is None or member.column.stored != "name" or pose_id in member.shard.index.unnamed:
            continue
        if member.shard.entry and schemas.is_shared(member.shard.schema["name"]):
            canonical[number] = first_ids.setdefault(name_checksum(table, number), pose_id)
    return canonical
