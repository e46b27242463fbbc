"""A look at poses before they are packed: do their names make rows, and which files are missing or alone."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from ..errors import NamingError, abbreviate
from ..format.field_table import aligned
from ..format.schema import Schema
from . import layouts, matching, numbers, suggestions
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


def survey(
    poses: Sequence[Candidate], layout: str, schema: Schema | None = None, stored: Iterable[layouts.Match] = ()
) -> Survey:
    """Raises NamingError for the first pose whose files cannot be matched.

    `schema` and `stored` describe the poses that the destination has, so that an append is refused where one pack of
    all poses would be. `stored` is only read when a column that was shared gets a file for each view.
    """
    alike: dict[int, list[Candidate]] = {}
    for pose in poses:
        alike.setdefault(id(pose.names), []).append(pose)
    firsts, schema = [group[0] for group in alike.values()], schema or {}
    matches = [(_match(group[0], layout, firsts), group) for group in alike.values()]
    per_view = {column for match, _ in matches if len(match.views) > 1 for column in match.cells.keys() - match.shared}
    if any(schema[column]["shared"] for column in per_view & schema.keys()):
        for match in stored:
            _refuse_lone_numbered(match, per_view, match.names.__getitem__)
    per_view |= {column for column in schema if schema[column]["per_view"]}
    columns, found = sorted({column for match, _ in matches for column in match.cells}), Survey()
    for match, group in matches:
        first = group[0]
        found.views += len(match.views) * len(group)
        found.doubt = found.doubt or _doubt(first.title, match.views)
        _refuse_lone_numbered(match, per_view, first.path)
        for column in columns:
            cells = match.cells.get(column, [-1] * len(match.views))
            if lacking := [view for view, number in zip(match.views, cells, strict=True) if number < 0]:
                found.gaps[column] += len(lacking) * len(group)
                found.first_gaps.setdefault(column, f"{first.title}/{lacking[0]}")
        own = [cells for column, cells in match.cells.items() if column not in match.shared]
        for row in zip(*own, strict=True) if len(own) > 1 else ():
            if sum(number >= 0 for number in row) == 1:
                found.orphans += [pose.path(max(row)) for pose in group]
    return found


def _refuse_lone_numbered(match: layouts.Match, per_view: set[str], path_of: Callable[[int], str]) -> None:
    for column in sorted(match.shared & per_view) if len(match.views) > 1 else ():
        number = match.cells[column][0]
        if re.search(r"\d", numbers.counting(os.path.splitext(match.names[number])[0].partition("/")[2])):
            raise NamingError(
                f"{path_of(number)} fits none of its pose's views ({abbreviate(match.views)}), and other poses have a "
                f"{column} for each view, so it is not taken for a shared file. Rename it, or give a --pattern."
            )


def _doubt(title: str, views: Sequence[str]) -> str | None:
    kinds = {frozenset(_MODALITY_WORDS.intersection(numbers.words(view))): view for view in reversed(views)}
    if len(kinds) < 2:
        return None
    return (
        f"{title} gets the views {abbreviate(sorted(kinds.values()))}, which look like different modalities. If they "
        "are, give each a --pattern of its own, as in rgb='{pose}/{view}.png' depth='{pose}/{view}_depth.png'."
    )


def _match(pose: Candidate, layout: str, others: Sequence[Candidate]) -> layouts.Match:
    try:
        layouts.in_layout(layouts.match_pose(pose.names), layout)
        return layouts.match_pose(pose.names)
    except NamingError as error:
        where = pose.folder if os.path.basename(pose.folder) == pose.title else f"the pose {pose.title}"
        remedy = _remedy([pose, *others]) if isinstance(error, matching.UnmatchedError) else ""
        raise NamingError(f"In {where}, {error}.{remedy}") from None


def _remedy(poses: Sequence[Candidate]) -> str:
    pattern = suggestions.suggest((pose.title, [path for path in pose.paths if path]) for pose in poses)
    if pattern is None:
        return " Rename the files, or say with a --pattern for each modality where the view stands in its names."
    return (
        f" Say where the view stands in each name, starting from {suggestions.as_options(pattern)}; "
        "a template without {view} is a file that all views share. --dry-run shows the pairs."
    )


def matches_text(pose: Candidate, pose_id: int) -> str:
    match = layouts.match_pose(pose.names)

    def cell(column: str, number: int) -> str:
        if number < 0 or pose.paths[number] is None:
            return "-" if number < 0 else pose.title
        return os.path.relpath(pose.path(number), pose.folder) + " (shared)" * (column in match.shared)

    lines = [
        [view, *(cell(column, cells[at]) for column, cells in match.cells.items())]
        for at, view in enumerate(match.views)
    ]
    return f"Matches for {pose.title}, which becomes pose {pose_id}:\n" + aligned([["view", *match.cells], *lines])
