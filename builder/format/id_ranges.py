"""Sets of pose ids as sorted runs, which is how a manifest stores the ids that were removed."""

import bisect
from collections.abc import Iterable

Ranges = tuple[tuple[int, int], ...]  # The first and the last id of each run.


def of_ids(ids: Iterable[int]) -> Ranges:
    return union((pose_id, pose_id) for pose_id in ids)


def union(*parts: Iterable[tuple[int, int]]) -> Ranges:
    runs: list[tuple[int, int]] = []
    for first, last in sorted(run for part in parts for run in part):
        if runs and first <= runs[-1][1] + 1:
            runs[-1] = runs[-1][0], max(runs[-1][1], last)
        else:
            runs.append((first, last))
    return tuple(runs)


def without(ranges: Ranges, ids: Iterable[int]) -> Ranges:
    taken_out = sorted(set(ids)) if ranges else []
    runs = []
    for first, last in ranges:
        for pose_id in taken_out[bisect.bisect_left(taken_out, first) : bisect.bisect_right(taken_out, last)]:
            if pose_id > first:
                runs.append((first, pose_id - 1))
            first = pose_id + 1
        if first <= last:
            runs.append((first, last))
    return tuple(runs)


def overlap(ranges: Ranges, first: int, last: int) -> bool:
    """Whether any run holds an id from `first` to `last`."""
    position = bisect.bisect_right(ranges, last, key=lambda run: run[0])
    return position > 0 and ranges[position - 1][1] >= first


def contains(ranges: Ranges, pose_id: int) -> bool:
    return overlap(ranges, pose_id, pose_id)


def first_outside(ranges: Ranges, pose_id: int) -> int:
    """The lowest id from `pose_id` on that no run holds."""
    position = bisect.bisect_right(ranges, pose_id, key=lambda run: run[0])
    if position and pose_id <= ranges[position - 1][1]:
        return ranges[position - 1][1] + 1
    return pose_id
