"""Comparing new poses with what a set holds or once held, and the conflicts that stop a write."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from ..errors import ConflictError, DamagedError, MissingError, UsageError, abbreviate
from ..format import layouts, takes
from ..format.removals import Removal
from ..format.schema import Schema
from ..shards.indexed_shard import IndexedShard
from ..shards.snapshot import Snapshot
from ..storage.workers import Runner
from . import pose_files, removed_poses
from .jobs import Comparison, Job, Mode
from .pose_ids import name_checksum
from .poses import NAME, Pose, file_checksum, prefetched, stored_poses
from .targets.target import Target

_NAME_OF_ITS_OWN = "If this is another recording, give it a name of its own (--name, for import-capture)."


def with_comparisons(jobs: Sequence[Job], target: Target, head: Snapshot, runner: Runner) -> list[Job]:
    """Compare each job's poses with its stored shard. A remote shard is compared by its index, without its tar.

    Only a write that replaces looks for damage in a remote shard, since it alone can mend it.
    """
    prepared = []
    for job in jobs:
        if job.base and job.mode == "replace":
            base = IndexedShard(job.base.store, job.base.folder, job.base.entry, rebuilds_index=True)
            job = replace(job, base=base, compares_bytes=not target.vouches_for(head, base))
        prepared.append(replace(job, compares_bytes=job.compares_bytes or target.local))
    results = runner.run(compare, [job for job in prepared if job.base], "Comparing")
    comparisons = {job.key: result() for job, result in results}
    return [replace(job, comparison=comparisons.get(job.key)) for job in prepared]


def compare(job: Job) -> Comparison:
    assert job.base is not None
    stored = stored_poses(job.base)
    comparison = Comparison(stored=list(stored), has_damage=job.base.has_rebuilt_index)
    for pose_id, columns in job.deletions.items():
        if columns:
            stored[pose_id] = pose_files.without(stored[pose_id], columns)  # It raises if nothing would be left.
        else:
            del stored[pose_id]
    comparison.new = [pose.id for pose in job.poses if pose.id not in stored]
    new_poses: Iterable[Pose] = (pose for pose in job.poses if pose.id in stored)
    old_poses: Iterable[Pose] = (stored[pose.id] for pose in job.poses if pose.id in stored)
    if job.compares_bytes:
        new_poses, old_poses = prefetched(new_poses), prefetched(old_poses)
    comparer = Comparer(job.layout, job.mode, job.compares_bytes)
    for pose, old in zip(new_poses, old_poses, strict=True):
        comparer.note(comparison, pose, old, pose.id not in job.base.index.unnamed)
    return comparison


def removed_among(head: Snapshot, poses: Mapping[int, tuple[str, Pose]], mode: Mode, label: str) -> list[int]:
    """Return the keys of the poses that were removed from the set with this content. Each comes with its split."""
    removals = removed_poses.removals_of(head)
    by_column: dict[tuple[str, int], list[Removal]] = {}
    for record in removals if mode == "renumber" else ():
        for column in record.columns:
            by_column.setdefault(column, []).append(record)
    removed, unknown = [], []
    for key, (split, pose) in poses.items():
        records = removals.of_pose(pose.id, name_checksum(pose.name)[1] if pose.name else None)
        if by_column:  # A merge knows poses by their content, since it may have given them other ids.
            for column_name in pose.match.cells.keys() - pose.match.shared:
                records += by_column.get((column_name, removed_poses.column_digest(pose, column_name)), [])
        shards = head.shards(split).values()
        if records and mode == "update" and removed_poses.stored_pose(shards, pose.id):
            continue
        if records and removed_poses.was_removed(pose, records) and not removed_poses.is_stored(pose, shards):
            removed.append(key)
        elif mode == "add" and not pose.name and head.manifest(split).lacks_record_of(pose.id):
            unknown.append(pose.id)
    if unknown:
        raise ConflictError(
            f"Pose {abbreviate(unknown)} was removed from {label} by a release that did not record its content. To "
            "keep it out, take it out of the source. To write it all the same, pass replace=True (--replace)."
        )
    return removed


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
            comparison.has_damage = True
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
        return all(file_checksum(new.files, one) == file_checksum(stored.files, other) for one, other in pairs)


def _other_name(new: Pose, stored: Pose) -> str | None:
    """The name of the stored pose, if it has one that the new pose does not have."""
    stored_number = stored.match.places().get(NAME)
    new_number = new.match.places().get(NAME)
    if stored_number is None:
        return None
    if new_number is not None and file_checksum(new.files, new_number) == file_checksum(stored.files, stored_number):
        return None
    return stored.files.read(stored_number).decode(errors="replace")


def conflicts_among(jobs: Sequence[Job], label: str) -> dict[int, ConflictError]:
    """The error of each pose that is in conflict, by id. The jobs are of one split."""
    different: list[int] = []
    other_poses: dict[int, str] = {}
    for job in jobs:
        if job.comparison:
            other_poses |= job.comparison.other_poses
            if job.mode in ("add", "renumber"):
                different += job.comparison.different
    errors = {}
    if different:
        by_id = {pose.id: pose for job in jobs for pose in job.poses}
        errors = dict.fromkeys(different, other_content(label, [by_id[pose_id] for pose_id in different]))
    return errors | {pose: other_pose(pose, name) for pose, name in other_poses.items()}


def other_pose(pose: int | str, name: str) -> ConflictError:
    return ConflictError(
        f"The id {pose} was given to the pose named {name!r}, and this is another pose. "
        "Give it another number, or a free one with renumber=True (--renumber)."
    )


def other_take(label: str, take: str) -> ConflictError:
    return ConflictError(
        f"{label} already has a take {take} of another length or with other keyframes. {_NAME_OF_ITS_OWN} To "
        "replace the stored one, pass replace=True (--replace)."
    )


def other_content(label: str, poses: Sequence[Pose]) -> ConflictError:
    if take_names := {takes.take_in(pose.name) for pose in poses if pose.name and pose.frames}:
        return ConflictError(
            f"{label} already has a take {abbreviate(sorted(take_names))} with other content. {_NAME_OF_ITS_OWN} For a "
            "correction, pass update=True (--update), or replace=True (--replace) to drop all that the stored take has."
        )
    names = sorted(pose.name for pose in poses if pose.name)
    listed = abbreviate([*sorted(pose.id for pose in poses if not pose.name), *names])
    remedy = "give them other names" if names else "renumber=True (--renumber) gives them free ids"
    return ConflictError(
        f"{label} already has pose {listed} with other content. "
        "To add or replace single files, pack with update=True (--update). To replace those poses whole, pass "
        f"replace=True (--replace). If they are other poses, {remedy}."
    )


def refuse_half_poses(jobs: Sequence[Job], schema: Schema, label: str) -> None:
    """An update for a pose that is not there must not make a pose of, say, normals alone."""
    most_rows = max((column["rows"] for column in schema.values()), default=0)
    usual = {name for name, column in schema.items() if not column["shared"] and column["rows"] == most_rows}
    for job in jobs:
        new_ids = set(job.comparison.new) if job.comparison else None
        for pose in job.poses:
            if new_ids is not None and pose.id not in new_ids:
                continue
            has_views = any("/" in name for name in pose.names)
            lacking = usual - pose.match.cells.keys() if has_views else {"views"}
            if lacking:
                raise UsageError(
                    f"{label} has no pose {pose.name or pose.id} to update, and as a new pose it would have no "
                    f"{abbreviate(sorted(lacking))}. Leave it out, or add it without update."
                )
