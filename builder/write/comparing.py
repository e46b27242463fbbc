"""Comparing poses with those that a shard holds. A remote shard is compared by its index, without its tar."""

from ..errors import DamagedError, MissingError
from ..format import layouts
from . import pose_files
from .jobs import Comparison, Job, Mode
from .poses import NAME, Pose, file_mark, prefetched, stored_poses


def compare(job: Job) -> Comparison:
    assert job.base is not None
    stored = stored_poses(job.base)
    comparison = Comparison(stored=list(stored))
    for pose_id, columns in job.deletions.items():
        if columns:
            stored[pose_id] = pose_files.without(stored[pose_id], columns)  # It raises if nothing would be left.
        else:
            del stored[pose_id]
    comparer = Comparer(job.layout, job.mode, reads_bytes=job.base.store.local)
    for pose in prefetched(job.poses) if comparer.reads_bytes else job.poses:
        if pose.id in stored:
            comparer.note(comparison, pose, stored[pose.id], pose.id not in job.base.index.unnamed)
        else:
            comparison.new.append(pose.id)
    return comparison


class Comparer:
    """With `reads_bytes`, damage in a stored file shows. Without it, sizes and checksums decide."""

    def __init__(self, layout: str, mode: Mode, reads_bytes: bool) -> None:
        self._layout = layout
        self._mode = mode
        self.reads_bytes = reads_bytes

    def note(self, comparison: Comparison, pose: Pose, stored: Pose, is_named: bool) -> None:
        """Note whether two poses of one id make the same members. For "replace", damage is a difference."""
        new = pose_files.updated(stored, pose) if self._mode == "update" else pose_files.with_name_file(pose)
        try:
            if self._make_same_members(new, stored):
                comparison.same.append(pose.id)
                return
            other_name = _other_name(new, stored) if is_named else None
            if other_name is not None:
                comparison.other_poses[pose.id] = other_name
                return
        except (DamagedError, MissingError):
            if self._mode != "replace":
                raise
        comparison.different.append(pose.id)
        comparison.dropped |= stored.match.cells.keys() - new.match.cells.keys()
        comparison.dropped |= {f"view {view}" for view in stored.match.views if view not in new.match.views}

    def _make_same_members(self, new: Pose, stored: Pose) -> bool:
        new_match, new_numbers = layouts.in_layout(new.match, self._layout)
        stored_match, stored_numbers = layouts.in_layout(stored.match, self._layout)
        if new_match.names != stored_match.names:
            return False
        pairs = dict.fromkeys(zip(new_numbers, stored_numbers, strict=True))
        if self.reads_bytes:
            return all(new.files.read(one) == stored.files.read(other) for one, other in pairs)
        return all(file_mark(new.files, one) == file_mark(stored.files, other) for one, other in pairs)


def _other_name(new: Pose, stored: Pose) -> str | None:
    """The name of the stored pose, if it has one that the new pose does not have."""
    stored_number = stored.match.places().get(NAME)
    new_number = new.match.places().get(NAME)
    if stored_number is None:
        return None
    if new_number is not None and file_mark(new.files, new_number) == file_mark(stored.files, stored_number):
        return None
    return stored.files.read(stored_number).decode(errors="replace")
