"""A pose with other files: its name added, columns taken out, or single files replaced."""

import posixpath
import re
from collections.abc import Collection

from ..errors import NamingError, UsageError, abbreviate
from ..format import layouts, matching
from ..format.layouts import Place
from .poses import NAME, Content, FileOf, ListedFiles, Pose, StoredFiles


def _files_of(pose: Pose) -> dict[Place, tuple[str, Content]]:
    match = pose.match
    return {
        place: (match.names[at] if match.is_tree else layouts.tree_name(place), FileOf(pose.files, at))
        for place, at in match.places().items()
    }


def _with_files(pose: Pose, files: dict[Place, tuple[str, Content]]) -> Pose:
    if all(place.view is None for place in files):
        raise UsageError(f"Pose {pose.id} would have no file of any view. Keep one, or remove the whole pose.")
    return Pose.of_files(pose.id, files, pose.name if NAME in files else None)


def with_name_file(pose: Pose) -> Pose:
    """The pose as it is stored, with its name among its files."""
    if pose.name is None or NAME.column in (match := pose.match).cells:
        return pose
    file = "name.txt" if match.is_tree else f"{match.names[0].partition('.')[0]}.shared.name.txt"
    contents = ListedFiles([*(FileOf(pose.files, at) for at in range(len(pose.names))), pose.name.encode()])
    return Pose(pose.id, (*pose.names, file), contents, pose.name, pose.places and (*pose.places, NAME))


def check_name_is_free(pose: Pose) -> None:
    """A named pose stores its name in the column `name`, so a file of its own cannot go there."""
    if pose.name is not None and not isinstance(pose.files, StoredFiles):
        own = [at for at, name in enumerate(pose.names) if name.startswith(("name.", "name/")) or ".name." in name]
        if own and NAME.column in pose.match.cells and pose.files.read(own[0]) != pose.name.encode():
            raise NamingError(
                f"{pose.name} has its own {pose.names[own[0]]}, and the column `name` holds the pose's name. "
                "Rename that file, give it another modality with a --pattern, or call the folders pose_N."
            )


def without(pose: Pose, columns: Collection[str]) -> Pose:
    files = _files_of(pose)
    kept = {place: file for place, file in files.items() if place.column not in columns}
    return pose if len(kept) == len(files) else _with_files(pose, kept)


def updated(stored: Pose, pose: Pose) -> Pose:
    """A stored pose with the files of `pose`, whose names are those of the tree layout, added or replaced."""
    files, match = _files_of(stored), stored.match
    known = {view: view for view in match.views}
    known |= {_stem(name): place.view for place, (name, _) in files.items() if place.view and _stem(name) not in known}
    stems: dict[str, list[str]] = {}
    for name in pose.names:
        if "/" in name:
            stems.setdefault(layouts.column_of(name), []).append(_stem(name))
    try:
        views = matching.match_to_views(
            {column: sorted(each, key=matching.natural) for column, each in stems.items()}, known
        )
    except NamingError as error:
        raise NamingError(f"In pose {pose.id}, {error}. Name the files after the stored views.") from None
    per_view, new = match.cells.keys() - match.shared, dict[tuple[str, str | None], Place]()
    for at, name in enumerate(pose.names):
        column = layouts.column_of(name, per_view | stems.keys())
        view = views[column][_stem(name)] if "/" in name else None
        if "/" in name and view is None and (column in per_view or re.search(r"\d(?![dD])", _stem(name))):
            raise NamingError(f"In pose {pose.id}, {name} fits none of the views {abbreviate(match.views)}. Rename it.")
        if view is not None and column in match.shared:
            raise NamingError(f"Pose {pose.id} has one {column} for all views, and {name} is for one. Remove it first.")
        if (column, view) in new:
            other = files[new[column, view]][0]
            raise NamingError(f"In pose {pose.id}, {name} and {other} are the same file. Remove one.")
        new[column, view] = place = Place(column, view, layouts.extension(name))
        files[place] = name, FileOf(pose.files, at)
    for view in {view for _, view in new if view is not None} - set(match.views):
        if lacking := sorted(column for column in per_view if (column, view) not in new):
            raise NamingError(
                f"Pose {pose.id} has no view {view}: it has {abbreviate(match.views)}. Rename the file, or to add that "
                f"view, give its {abbreviate(lacking)} too."
            )
    return _with_files(stored, {place: file for place, file in files.items() if new.get(place[:2], place) == place})


def _stem(name: str) -> str:
    return posixpath.splitext(name)[0].partition("/")[2]
