"""A look at poses before they are packed: do their names make rows, and which files are missing or alone."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..errors import NamingError, abbreviate
from ..format.field_table import aligned
from . import layouts, matching
from .discover_poses import Candidate

_MODALITY_WORDS = {"albedo", "color", "depth", "label", "labels", "mask", "normal", "normals", "rgb", "seg"}


@dataclass
class Survey:
    gaps: Counter[str] = field(default_factory=Counter)  # For each column, the views that lack it,
    first_gaps: dict[str, str] = field(default_factory=dict)  # and the first of them.
    orphans: list[str] = field(default_factory=list)  # Files of views that have no other file.
    views: int = 0
    doubt: str | None = None  # That some views look like modalities.

    def gaps_text(self) -> list[str]:
        return [
            f"{count:,} of {self.views:,} views have no {column}, first {self.first_gaps[column]}"
            for column, count in sorted(self.gaps.items())
        ]


def survey(poses: Sequence[Candidate], layout: str) -> Survey:
    """Raises NamingError for the first pose whose files cannot be matched."""
    alike: dict[int, list[Candidate]] = {}
    for pose in poses:
        alike.setdefault(id(pose.names), []).append(pose)
    matches = [(_match(group[0], layout), group) for group in alike.values()]
    per_view = {column for match, _ in matches for column in match.cells.keys() - match.shared}
    columns, found = sorted({column for match, _ in matches for column in match.cells}), Survey()
    for match, group in matches:
        first = group[0]
        found.views += len(match.views) * len(group)
        found.doubt = found.doubt or _doubt(first.title, match.views)
        for column in match.shared & per_view:
            path = first.path(match.cells[column][0])
            if re.search(r"\d", os.path.splitext(os.path.basename(path))[0]) and len(match.views) > 1:
                raise NamingError(
                    f"{path} fits none of its pose's views ({abbreviate(match.views)}), and other poses have a "
                    f"{column} for "
                    "each view, so it is not taken for a shared file. Rename it, or give a --pattern."
                )
        for column in columns:
            numbers = match.cells.get(column, [-1] * len(match.views))
            if lacking := [view for view, number in zip(match.views, numbers, strict=True) if number < 0]:
                found.gaps[column] += len(lacking) * len(group)
                found.first_gaps.setdefault(column, f"{first.title}/{lacking[0]}")
        own = [numbers for column, numbers in match.cells.items() if column not in match.shared]
        for row in zip(*own, strict=True) if len(own) > 1 else ():
            if sum(number >= 0 for number in row) == 1:
                found.orphans += [pose.path(max(row)) for pose in group]
    return found


def _doubt(title: str, views: Sequence[str]) -> str | None:
    kinds = {frozenset(_MODALITY_WORDS.intersection(matching.words(view))): view for view in reversed(views)}
    if len(kinds) < 2:
        return None
    return (
        f"{title} gets the views {abbreviate(sorted(kinds.values()))}, which look like different modalities. If they "
        f"are, "
        "give each a --pattern of its own, as in rgb='{pose}/{view}.png' depth='{pose}/{view}_depth.png'."
    )


def _match(pose: Candidate, layout: str) -> layouts.Match:
    try:
        layouts.in_layout(layouts.match_pose(pose.names), layout)
        return layouts.match_pose(pose.names)
    except NamingError as error:
        where = pose.folder if os.path.basename(pose.folder) == pose.title else f"the pose {pose.title}"
        raise NamingError(f"In {where}, {error}.") from None


def matches_text(pose: Candidate, pose_id: int) -> str:
    match = layouts.match_pose(pose.names)

    def cell(column: str, number: int) -> str:
        if number < 0 or pose.paths[number] is None:
            return "-" if number < 0 else pose.title
        return os.path.relpath(pose.path(number), pose.folder) + " (shared)" * (column in match.shared)

    lines = [
        [view, *(cell(column, numbers[at]) for column, numbers in match.cells.items())]
        for at, view in enumerate(match.views)
    ]
    return f"Matches for {pose.title}, which becomes pose {pose_id}:\n" + aligned([["view", *match.cells], *lines])
