"""A pose with other files: its name added, columns taken out, or single files replaced."""

import os
import posixpath
import re
from collections.abc import Collection
from typing import Any

from .. import limits
from ..codecs import npy
from ..codecs.encoders import is_whole
from ..codecs.registry import codec_for
from ..errors import NamingError, UsageError, abbreviate
from ..format import layouts, matching, takes
from ..format.layouts import Place
from ..format.takes import Segment
from ..storage.local import read_file
from .poses import NAME, Content, FileOf, ListedFiles, Pose, StoredFiles

TAKE = Place(takes.COLUMN, None, "json")
_SHARED_TAKE = f".shared.{takes.FILE}"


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


def as_update(stored: Pose, columns: Collection[str]) -> Pose:
    """Return these columns of a stored pose with the names of the tree layout, as `updated` takes them."""
    files = {
        layouts.tree_name(place): content
        for place, (_, content) in _files_of(stored).items()
        if place.column in columns
    }
    return Pose(stored.id, tuple(files), ListedFiles(list(files.values())))


def joined(first: Pose, second: Pose) -> Pose:
    """Return one update with the files of two. Of two files with one name, the second's counts."""
    files: dict[str, Content] = {
        name: FileOf(pose.files, number) for pose in (first, second) for number, name in enumerate(pose.names)
    }
    earlier, later = _segment_of(first), _segment_of(second)
    if earlier and later:
        files[takes.FILE] = later.with_columns([*earlier.per_frame, *later.per_frame]).dumps()
    return second._replace(names=tuple(files), files=ListedFiles(list(files.values())))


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
    if segment := _segment_of(stored):
        files[TAKE] = takes.FILE, _updated_segment(segment, match.cells, pose, {column for column, _ in new}).dumps()
    return _with_files(stored, {place: file for place, file in files.items() if new.get(place[:2], place) == place})


def _segment_of(pose: Pose) -> Segment | None:
    numbers = [number for number, name in enumerate(pose.names) if name == takes.FILE or name.endswith(_SHARED_TAKE)]
    return takes.segment_in(pose.files.read(numbers[0])) if numbers else None


def _updated_segment(stored: Segment, stored_columns: Collection[str], update: Pose, columns: set[str]) -> Segment:
    """This runs against the shard that is rewritten, so the columns of another writer's update are not forgotten."""
    per_frame = {column for column in stored.per_frame if column in stored_columns}
    own = _segment_of(update)
    if own is None:
        return stored.with_columns(per_frame)
    for column in sorted(columns.intersection(stored_columns)):
        if (column in per_frame) != (column in own.per_frame):
            kind = "per_frame" if column in per_frame else "constant"
            raise UsageError(f"In {stored.take}, {column} is {kind}. Give it as that, or remove the column first.")
    return stored.with_columns([*per_frame, *columns.intersection(own.per_frame)])


def _stem(name: str) -> str:
    return posixpath.splitext(name)[0].partition("/")[2]


def encode(name: str, value: Any) -> bytes:
    """The bytes of a file. Bytes and paths are stored as they are, and other values go through the name's codec."""
    codec = codec_for(layouts.extension(name))
    if isinstance(value, (bytes, bytearray, memoryview)):
        data = bytes(value)
    elif isinstance(value, os.PathLike) or (isinstance(value, str) and not codec.holds_text):
        data = read_file(value)
    else:
        data = codec.encode(name, value)
    limits.check_member(name, len(data))
    return data


def label_file(label: Any) -> tuple[str, bytes]:
    if is_whole(label):
        return "label.cls", encode("label.cls", label)
    refusal = UsageError(f"A label is an integer or an array of numbers, and this is {label!r}.")
    if isinstance(label, (bool, bytes, os.PathLike)):
        raise refusal
    data = encode("label.npy", label)
    if npy.header(data).dtype.kind not in "biuf":
        raise refusal
    return "label.npy", data
