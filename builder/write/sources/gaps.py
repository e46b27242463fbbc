"""A look at poses before they are packed: do their names make rows, and which files are missing or alone."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from ...errors import NamingError, abbreviate
from ...format import layouts, matching
from ...format.schema import Schema, aligned
from . import suggestions
from .discovery import Candidate

_MODALITY_WORDS = {"albedo", "color", "depth", "label", "labels", "mask", "normal", "normals", "rgb", "seg"}


@dataclass
class Survey:
    gaps: Counter[str] = field(default_factory=Counter)  # For each column, how many views lack it.
    first_gaps: dict[str, str] = field(default_factory=dict)  # For each column, the first view that lacks it.
    orphans: list[str] = field(default_factory=list)  # Files of views that have no other file.
    views: int = 0
    doubt: str | None = None  # Says that some views look like modalities.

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
    by_names: dict[int, list[Candidate]] = {}  # Poses with the same file names share one tuple of them.
    for pose in poses:
        by_names.setdefault(id(pose.names), []).append(pose)
    firsts = [group[0] for group in by_names.values()]
    matches = [(_match(group[0], layout, firsts), group) for group in by_names.values()]
    per_view: set[str] = set()
    for match, _ in matches:
        if len(match.views) > 1:
            per_view |= match.cells.keys() - match.shared
    schema = schema or {}
    if any(schema[column]["shared"] for column in per_view & schema.keys()):
        for match in stored:
            _refuse_lone_numbered(match, per_view, match.names.__getitem__)
    per_view |= {column for column in schema if schema[column]["per_view"]}

    columns = sorted({column for match, _ in matches for column in match.cells})
    result = Survey()
    for match, group in matches:
        _refuse_lone_numbered(match, per_view, group[0].path)
        result.views += len(match.views) * len(group)
        result.doubt = result.doubt or _doubt(group[0].title, match.views)
        for column in columns:
            cells = match.cells.get(column, [-1] * len(match.views))
            lacking = [view for view, number in zip(match.views, cells, strict=True) if number < 0]
            if lacking:
                result.gaps[column] += len(lacking) * len(group)
                result.first_gaps.setdefault(column, f"{group[0].title}/{lacking[0]}")
        for number in _only_files(match):
            result.orphans += [pose.path(number) for pose in group]
    return result


def _only_files(match: layouts.Match) -> list[int]:
    """The files that are alone in their view, in a pose that has several columns with a file for each view."""
    per_view = [cells for column, cells in match.cells.items() if column not in match.shared]
    if len(per_view) < 2:
        return []
    of_views = ([number for number in view if number >= 0] for view in zip(*per_view, strict=True))
    return [files[0] for files in of_views if len(files) == 1]


def _refuse_lone_numbered(match: layouts.Match, per_view: set[str], path_of: Callable[[int], str]) -> None:
    if len(match.views) < 2:
        return
    for column in sorted(match.shared & per_view):
        number = match.cells[column][0]
        stem = os.path.splitext(match.names[number])[0].partition("/")[2]
        if re.search(r"\d", matching.counting(stem)):
            raise NamingError(
                f"{path_of(number)} fits none of its pose's views ({abbreviate(match.views)}), and other poses have a "
                f"{column} for each view, so it is not taken for a shared file. Rename it, or give a --pattern."
            )


def _doubt(title: str, views: Sequence[str]) -> str | None:
    kinds = {frozenset(_MODALITY_WORDS.intersection(matching.words(view))): view for view in reversed(views)}
    if len(kinds) < 2:
        return None
    return (
        f"{title} gets the views {abbreviate(sorted(kinds.values()))}, which look like different modalities. If they "
        "are, give each a --pattern of its own, as in rgb='{pose}/{view}.png' depth='{pose}/{view}_depth.png'. "
        "If they are views, rename them."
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
        if number < 0:
            return "-"
        if pose.paths[number] is None:
            return pose.title
        path = os.path.relpath(pose.path(number), pose.folder)
        return f"{path} (shared)" if column in match.shared else path

    lines = [
        [view, *(cell(column, cells[position]) for column, cells in match.cells.items())]
        for position, view in enumerate(match.views)
    ]
    return f"Matches for {pose.title}, which becomes pose {pose_id}:\n" + aligned([["view", *match.cells], *lines])
