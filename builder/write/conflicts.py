"""What stops a write: other content under a pose's id, or an update for a pose that is not there."""

from collections.abc import Sequence
from typing import Any

from ..errors import ConflictError, UsageError, abbreviate
from ..format.schema import Schema
from .staging import Job


def among(jobs: Sequence[Job], folder: str) -> dict[int, ConflictError]:
    """The error of each pose that is in conflict, by id."""
    found: dict[int, ConflictError] = {}
    if different := [pose for job in jobs if job.found and job.mode == "add" for pose in job.found.different]:
        names = {pose.id: pose.name for job in jobs for pose in job.poses if pose.name}
        found = dict.fromkeys(different, other_content(folder, [names.get(pose, pose) for pose in different]))
    taken = (item for job in jobs if job.found for item in job.found.other_poses.items())
    return found | {pose: other_pose(pose, name) for pose, name in taken}


def other_pose(pose: int | str, name: str) -> ConflictError:
    return ConflictError(
        f"The id {pose} was given to the pose named {name!r}, and this is another pose. "
        "Give it another number, or a free one with renumber=True (--renumber)."
    )


def other_content(folder: str, poses: list[Any]) -> ConflictError:
    named = any(isinstance(pose, str) for pose in poses)
    listed = abbreviate(sorted(poses, key=str) if named else sorted(poses))
    return ConflictError(
        f"{folder} already has pose {listed} with other content. "
        "To add or replace single files, pack with update=True (--update). To replace those poses whole, pass "
        "replace=True (--replace). If they are other poses, "
        + ("give them other names." if named else "renumber=True (--renumber) gives them free ids.")
    )


def losses(jobs: Sequence[Job]) -> str | None:
    """What replacing would drop, if anything."""
    if not (dropped := sorted({name for job in jobs if job.found for name in job.found.dropped})):
        return None
    return (
        f"Replacing poses drops their {abbreviate(dropped, 20)}, which the new files lack. "
        "To keep those, use update=True (--update) in the place of replace."
    )


def refuse_half_poses(jobs: Sequence[Job], schema: Schema, folder: str) -> None:
    """An update for a pose that is not there must not make a pose of, say, normals alone."""
    most = max((column["rows"] for column in schema.values()), default=0)
    usual = {name for name, column in schema.items() if not column["shared"] and column["rows"] == most}
    for job in jobs:
        for pose in job.poses if job.found is None or job.found.new else ():
            if job.base is None or job.base.pose_number(pose.id) is None:
                lacking = usual - pose.match.cells.keys() if any("/" in name for name in pose.names) else {"views"}
                if lacking:
                    raise UsageError(
                        f"{folder} has no pose {pose.name or pose.id} to update, and as a new pose it would have no "
                        f"{abbreviate(sorted(lacking))}. Leave it out, or add it without update."
                    )
