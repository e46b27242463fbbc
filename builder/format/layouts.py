"""Which files of one pose make each of its rows, and what they are called in each layout."""

import contextlib
import functools
import posixpath
import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import unquote

from ..errors import NamingError, abbreviate
from . import matching

LAYOUTS = ("tree", "webdataset")
RESERVED = ("key", "pose_id", "view", "views")
POSE_FOLDER = re.compile(r"pose_([0-9]{1,18})", re.IGNORECASE)

_JUNK = re.compile(
    r"(?:^|/)(?:\._[^/]*|\.ds_store|(?:eh)?thumbs\.db|desktop\.ini|\.directory|\.git(?:keep|ignore|attributes)?"
    r"|__macosx|__pycache__|\.ipynb_checkpoints|\.spotlight-v100|\.fseventsd|\.trashes|@eadir)(?:/|$)",
    re.IGNORECASE,
)


def is_junk(path: str) -> bool:
    """Whether an operating system or a tool left this file, and no person would miss it."""
    return _JUNK.search(path) is not None


def pose_key(pose_id: int) -> str:
    return f"pose_{pose_id:06d}"


def extension(name: str) -> str:
    return posixpath.splitext(name)[1][1:].lower()


class Place(NamedTuple):
    """Where a file belongs in its pose."""

    column: str
    view: str | None  # None: all views share it.
    extension: str


class _Placed(NamedTuple):
    """What its name says of a file. In the webdataset layout, a shared file has a copy under each view."""

    column: str
    view: str | None
    is_shared: bool


@dataclass(frozen=True, eq=False)
class Match:
    """The files of one pose, and the rows that they make. Files are numbered as in `names`."""

    names: tuple[str, ...]  # From the pose's folder.
    views: tuple[str, ...]
    cells: dict[str, tuple[int, ...]]  # For each column and view, a file's number, or -1.
    shared: frozenset[str]
    extensions: tuple[str, ...]

    @property
    def is_tree(self) -> bool:
        return any("/" in name for name in self.names)

    def places(self) -> dict[Place, int]:
        """Each distinct file's number. Of the copies of a shared file, this is the first."""
        places: dict[Place, int] = {}
        for column, numbers in self.cells.items():
            for view, number in zip(self.views, numbers, strict=True):
                if number >= 0:
                    place = Place(column, None if column in self.shared else view, self.extensions[number])
                    places.setdefault(place, number)
        return places


@functools.lru_cache(maxsize=256)
def match_pose(names: tuple[str, ...]) -> Match:
    """Match the files of one pose, named from its folder. A pose without subfolders has the webdataset layout."""
    placed = _place_tree(names) if any("/" in name for name in names) else list(map(_place_webdataset, names))
    return _match(names, placed)


@functools.lru_cache(maxsize=256)
def match_placed(names: tuple[str, ...], places: tuple[Place, ...]) -> Match:
    """For files whose places are known, as from an index. The matching rules have no say in it."""
    return _match(names, [_Placed(column, view, is_shared=view is None) for column, view, _ in places])


def match_renamed(files: Mapping[Place, str]) -> tuple[Match, list[int]]:
    """For an edited pose: its match, and for each file of that a position in `files`.

    The files keep their names if those still read back as their places, and else are named after their views.
    """
    return _renamed(tuple(files), tuple(files.values()))


@functools.lru_cache(maxsize=256)
def _renamed(places: tuple[Place, ...], names: tuple[str, ...]) -> tuple[Match, list[int]]:
    with contextlib.suppress(NamingError):
        match = match_pose(names)
        if match.is_tree and match.places() == {place: position for position, place in enumerate(places)}:
            return match, list(range(len(names)))
    members = webdataset_names(places)
    return match_pose(tuple(name for name, _ in members)), [position for _, position in members]


def _match(names: tuple[str, ...], placed: Sequence[_Placed]) -> Match:
    views = sorted({view for _, view, _ in placed if view is not None}, key=matching.natural)
    position_of_view = {view: position for position, view in enumerate(views)}
    cells: dict[str, list[int]] = {}
    for number, (column, view, _) in enumerate(placed):
        if column in RESERVED or not column:
            raise NamingError(f"{names[number]} would make a column {column!r}, which rows cannot have. Rename it")
        numbers = cells.setdefault(column, [-1] * len(views))
        positions = range(len(views)) if view is None else [position_of_view[view]]
        for position in positions:
            if numbers[position] >= 0:
                raise duplicate_error(names[numbers[position]], names[number], column)
            numbers[position] = number
    shared = frozenset(file.column for file in placed if file.is_shared)
    mixed = [name for name, file in zip(names, placed, strict=True) if file.column in shared and not file.is_shared]
    if mixed:
        raise NamingError(f"{abbreviate(mixed)} would be in one column with a file that all views share. Rename one")
    for column in shared:  # A view that lacks its copy of a shared file gets another view's.
        cells[column] = [number if number >= 0 else max(cells[column]) for number in cells[column]]
    by_column = {column: tuple(cells[column]) for column in sorted(cells)}
    return Match(names, tuple(views), by_column, shared, tuple(map(extension, names)))


def duplicate_error(first: str, second: str, column: str) -> NamingError:
    if first == second:
        return NamingError(f"{first} is there twice, and only one can be meant. Remove the other")
    return NamingError(f"{first} and {second} are both the {column} of one view. Remove or rename one")


def _place_tree(names: Sequence[str]) -> list[_Placed]:
    parts = [posixpath.splitext(name)[0].partition("/") for name in names]
    stems: dict[str, dict[str, str]] = {}
    for name, (modality, slash, stem) in zip(names, parts, strict=True):
        if slash:
            if stem in stems.setdefault(modality, {}):
                raise duplicate_error(stems[modality][stem], name, modality)
            stems[modality][stem] = name
    views = matching.match({modality: sorted(files, key=matching.natural) for modality, files in stems.items()})
    placed = []
    for name, (modality, slash, stem) in zip(names, parts, strict=True):
        if slash:
            view = views[modality][stem]
            placed.append(_Placed(modality, view, is_shared=view is None))
        else:
            placed.append(_Placed(column_of(name, stems), None, is_shared=True))
    return placed


def column_of(name: str, folders: Container[str] = ()) -> str:
    """Of a file in the tree layout. A list such as rgb.txt, beside a folder of its name, is the column rgb_txt."""
    column, slash, _ = posixpath.splitext(name)[0].partition("/")
    return f"{column}_{extension(name)}" if not slash and column in folders else column


def _place_webdataset(name: str) -> _Placed:
    view, *rest = name.split(".")
    shared = len(rest) == 3 and rest[0] == "shared"
    column = rest[1] if shared else ".".join(rest[:-1]) or extension(name)
    return _Placed(unquote(column), unquote(view), shared)


def webdataset_field(column: str, extension: str, shared: bool) -> str:
    """What follows the view in a member's name. Capitals are escaped, since other readers lower the case here."""
    escaped = re.sub(r"[%./A-Z]", _percent, column)
    if shared:
        return f"shared.{escaped}.{extension}"
    return extension if escaped == extension else f"{escaped}.{extension}"


def _percent(match: re.Match[str]) -> str:
    return f"%{ord(match[0]):02x}"


def webdataset_names(places: Sequence[Place]) -> list[tuple[str, int]]:
    """The members for files in these places, in order, each with the position of its place."""
    views = sorted({place.view for place in places if place.view is not None}, key=matching.natural)
    by_view: dict[str | None, list[int]] = {None: []}
    for position, place in enumerate(places):
        by_view.setdefault(place.view, []).append(position)
    members = []
    for view in views:
        # Other readers skip a name that starts with two underscores.
        escaped = re.sub(r"[%./]|^_(?=_)", lambda match: _percent(match).upper(), view)
        for position in sorted(by_view[view] + by_view[None], key=lambda position: places[position].column):
            column, own_view, extension = places[position]
            members.append((f"{escaped}.{webdataset_field(column, extension, own_view is None)}", position))
    return members


@functools.lru_cache(maxsize=256)
def in_layout(match: Match, layout: str) -> tuple[Match, tuple[int, ...]]:
    """The members that a pose has in a layout, in their order, and for each the number of its file in `match`."""
    numbers = match.places()
    places = list(numbers)
    if layout == "tree" and match.is_tree:
        order = sorted(((match.names[position], place) for place, position in numbers.items()), key=_tree_order)
        names, places_in_order = zip(*order, strict=True)
        return match_placed(names, places_in_order), tuple(numbers[place] for place in places_in_order)
    if layout == "webdataset":
        members = [(name, numbers[places[position]]) for name, position in webdataset_names(places)]
    else:
        members = sorted(((tree_name(place), numbers[place]) for place in places), key=_tree_order)
    names = tuple(name for name, _ in members)
    junk = list(filter(is_junk, names))
    if junk:
        raise NamingError(f"readers would skip {abbreviate(junk)} as files of the operating system. Choose other names")
    with contextlib.suppress(matching.UnmatchedError):
        stored = match_pose(names)
        if {place: members[position][1] for place, position in stored.places().items()} == numbers:
            return stored, tuple(number for _, number in members)
    raise NamingError(
        f"in the {layout} layout, the names {abbreviate(names)} would read back as other views. "
        "Use the other layout, or rename the views"
    )


def tree_name(place: Place) -> str:
    stem = place.column if place.view is None else f"{place.column}/{place.view}"
    return f"{stem}.{place.extension}" if place.extension else stem


def _tree_order(member: tuple[str, object]) -> tuple[str, object]:
    """A modality's files are stored together, so that reading one column reads runs."""
    return member[0].partition("/")[0], matching.natural(member[0])
