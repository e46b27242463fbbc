"""What stops a write: other content under a pose's id, or an update for a pose that is not there."""

from collections.abc import Sequence
from typing import Any

from ..errors import ConflictError, UsageError, abbreviate
from ..format.schema import Schema
from .jobs import Job


def among(jobs: Sequence[Job], label: str) -> dict[int, ConflictError]:
    """The error of each pose that is in conflict, by id. The jobs are of one split."""
    different: list[int] = []
    other_poses: dict[int, str] = {}
    for job in jobs:
        if job.comparison:
            other_poses |= job.comparison.other_poses
            if job.mode == "add":
                different += job.comparison.different
    errors = {}
    if different:
        names = {pose.id: pose.name for job in jobs for pose in job.poses if pose.name}
        errors = dict.fromkeys(different, other_content(label, [names.get(pose, pose) for pose in different]))
    return errors | {pose: other_pose(pose, name) for pose, name in other_poses.items()}


def other_pose(pose: int | str, name: str) -> ConflictError:
    return ConflictError(
        f"The id {pose} was given to the pose named {name!r}, and this is another pose. "
        "Give it another number, or a free one with renumber=True (--renumber)."
    )


def other_content(label: str, poses: list[Any]) -> ConflictError:
    has_names = any(isinstance(pose, str) for pose in poses)
    listed = abbreviate(sorted(poses, key=str) if has_names else sorted(poses))
    remedy = "give them other names" if has_names else "renumber=True (--renumber) gives them free ids"
    return ConflictError(
        f"{label} already has pose {listed} with other content. "
        "To add or replace single files, pack with update=True (--update). To replace those poses whole, pass "
        f"replace=True (--replace). If they are other poses, {remedy}."
    )


def losses(jobs: Sequence[Job]) -> str | None:
    """What replacing would drop, if anything."""
    dropped = sorted({name for job in jobs if job.comparison for name in job.comparison.dropped})
    if not dropped:
        return None
    return (
        f"Replacing poses drops their {abbreviate(dropped, 20)}, which the new files lack. "
        "To keep those, use update=True (--update) in the place of replace."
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
