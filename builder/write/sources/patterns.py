"""`pattern=`: templates that say where the pose and the view stand in each modality's paths. No file is touched."""

import functools
import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from ...errors import NamingError, UsageError, abbreviate
from ...format import layouts, matching
from ...format.layouts import Place

POSE_MARK = "\0"  # Stands for the pose in a path, so that poses of the same shape can share their paths.
ONLY_VIEW = "view_00"

_PARTS = re.compile(r"(\{[^{}]*\}|\*)")
_PLACEHOLDER = re.compile(r"\{(?:pose|(?P<group>view|frame)(?P<offset>[+-][0-9]{1,9})?)\}")
_Key = tuple[str | None, str | None]  # What stands for {pose} and for {frame} in a path.


class _Template(NamedTuple):
    modality: str
    regex: re.Pattern[str]
    weight: int  # The template with more fixed characters is the more specific.
    offsets: dict[str, int]  # By placeholder: how far the number in a path is ahead.


class _File(NamedTuple):
    modality: str
    view: str | None
    path: str


class Members(NamedTuple):
    """A pose's files under standard names. For each, its path and its place."""

    names: tuple[str, ...]
    paths: tuple[str, ...]
    places: tuple[Place, ...]


def _compile(modality: str, text: str) -> _Template:
    if modality in (*layouts.RESERVED, "", ".", "..") or re.search(r"[/\\\0]", modality) or layouts.is_junk(modality):
        raise UsageError(f"A modality cannot be called {modality!r}.")
    regex = ""
    weight = 0
    spellings: dict[str, str] = {}  # A placeholder that comes twice must be spelled the same.
    offsets: dict[str, int] = {}
    for part in _PARTS.split(text.replace("\\", "/").removeprefix("./")):
        placeholder = _PLACEHOLDER.fullmatch(part)
        group = placeholder and (placeholder["group"] or "pose")
        if group and spellings.get(group) == part:
            regex += f"(?P={group})"
        elif placeholder and group and group not in spellings:
            spellings[group] = part
            if placeholder["offset"]:
                offsets[group] = int(placeholder["offset"])
                regex += f"(?P<{group}>[0-9]{{1,18}})"
            else:
                regex += f"(?P<{group}>[^/]+?)"
        elif part == "*":
            regex += "[^/]*"
        elif "{" in part or "}" in part:
            raise UsageError(
                f"The template {text!r} has {part!r}. It may have {{pose}}, {{view}}, {{frame}} and *, "
                "and one offset for the view or the frame, as in {view+1}."
            )
        else:
            regex += re.escape(part)
            weight += len(part)
    return _Template(modality, re.compile(regex, re.IGNORECASE), weight, offsets)


class Pattern:
    """Sorts paths into poses. With `updating`, a pose may have shared files alone."""

    def __init__(self, pattern: Mapping[str, str], modalities: Collection[str] | None, updating: bool) -> None:
        templates = (_compile(modality, text) for modality, text in pattern.items())
        self._templates = sorted(templates, key=lambda template: -template.weight)
        self._modalities = modalities
        self._updating = updating
        placeholders = [template.regex.groupindex.keys() for template in self._templates]
        has_views = any("view" in names for names in placeholders)
        needed = {"pose", "view"} if has_views else {"pose"}
        if not any(names >= needed for names in placeholders):
            raise UsageError(
                "At least one template needs both {pose} and {view}, as in '{pose}/{view}.png', "
                "or {pose} alone if each pose has one view, as in '{pose}.png'."
            )
        if any("frame" in names and "pose" not in names for names in placeholders):
            raise UsageError("A template with {frame} needs {pose} too, as in '{pose}/{view}/{frame}.png'.")
        self._has_frames = any("frame" in names for names in placeholders)
        self._one_view = not has_views and not updating
        self._with_offset = {group for template in self._templates for group in template.offsets}
        self._files: dict[_Key, list[_File]] = {}
        self._known: dict[_File, _File] = {}  # Most poses have equal files, and one copy of each is enough.
        self.used: set[str] = set()
        self.excluded = 0

    def add(self, path: str) -> bool:
        """False if the path fits no template."""
        fitting = [(template, match) for template in self._templates if (match := template.regex.fullmatch(path))]
        if not fitting:
            return False
        template, match = fitting[0]
        if len(fitting) > 1 and fitting[1][0].weight == template.weight:
            raise NamingError(
                f"{path} fits the templates of {template.modality} and {fitting[1][0].modality} equally. "
                "Make one more specific."
            )
        self.used.add(template.modality)
        if self._modalities is not None and template.modality not in self._modalities:
            self.excluded += 1
            return True
        texts = match.groupdict()
        for group, offset in template.offsets.items():
            texts[group] = str(int(texts[group]) - offset).zfill(len(texts[group]))
        pose, view, frame = map(texts.get, ("pose", "view", "frame"))
        if pose and not self._has_frames:
            path = path[: match.start("pose")] + POSE_MARK + path[match.end("pose") :]
        if frame and frame.isdecimal():
            frame = frame.lstrip("0") or "0"
        if self._one_view and (frame if self._has_frames else pose):
            view = ONLY_VIEW
        file = _File(template.modality, view, path)
        self._files.setdefault((pose, frame), []).append(self._known.setdefault(file, file))
        return True

    @property
    def titles(self) -> set[str]:
        """Every text that stood for {pose}."""
        return {pose for pose, _ in self._files if pose}

    def poses(self) -> Iterator[tuple[str, Members]]:
        """Each pose's title and files. A frame is a pose of its own, and gets the files of its whole sequence too."""
        frames: dict[str, dict[str, set[str]]] = {}  # For each sequence, the frames of each modality.
        for (pose, frame), files in self._files.items():
            if pose and frame:
                for file in files:
                    frames.setdefault(pose, {}).setdefault(file.modality, set()).add(frame)
        keys: dict[str, _Key] = {}
        for pose, frame in self._files:
            if pose and frame:
                keys[f"{pose}/{frame}"] = pose, frame
            elif pose and pose not in frames:
                keys[pose] = pose, frame
        title = ""
        try:
            if "frame" not in self._with_offset:
                for title in frames:
                    _refuse_shifted(frames[title], "frame")
            for title in sorted(keys, key=matching.natural):
                pose, frame = keys[title]
                own = frozenset(
                    file for key in ((pose, frame), (pose, None), (None, None)) for file in self._files.get(key, ())
                )
                yield title, _members(own, self._updating, "view" in self._with_offset)
        except NamingError as error:
            raise NamingError(f"In the pose {title}, {str(error).replace(POSE_MARK, title)}.") from None


def _refuse_shifted(texts: Mapping[str, Collection[str]], group: str) -> None:
    for first, second in itertools.permutations(texts, 2):
        if matching.counts_from_one(texts[first], texts[second]):
            raise NamingError(
                f"{first} counts from 1 and {second} from 0. Write {{{group}+1}} in the template of {first} if its 1 "
                f"goes with their 0, or {{{group}+0}} if equal numbers go together"
            )


@functools.lru_cache(maxsize=256)
def _members(files: frozenset[_File], updating: bool, offset_stated: bool) -> Members:
    """Views that differ only as 3 and 003 do are one."""
    spellings: dict[object, str] = {}
    paths: dict[tuple[str, str | None], str] = {}
    views: dict[str, list[str]] = {}
    for modality, view, path in sorted(files, key=lambda file: (matching.rank(file.modality), file.path)):
        name = view and spellings.setdefault(matching.words(view), view)
        if paths.setdefault((modality, name), path) != path:
            raise NamingError(
                f"{paths[modality, name]} and {path} are both the {modality} of one view. "
                "Where they differ, put {view}, or {frame} for moments that are poses of their own"
            )
        if name:
            views.setdefault(modality, []).append(name)
    if not spellings and not updating:
        raise NamingError(f"there is {abbreviate(list(paths.values()))}, but no file of any view")
    if not offset_stated:
        _refuse_shifted(views, "view")
    places = [Place(modality, view, layouts.extension(path)) for (modality, view), path in paths.items()]
    # The files of an update are named as those found in folders are, since they are yet to meet the stored views.
    if updating:
        members = [(layouts.tree_name(place), position) for position, place in enumerate(places)]
    else:
        members = layouts.webdataset_names(places)
    listed = list(paths.values())
    return Members(
        names=tuple(name for name, _ in members),
        paths=tuple(listed[position] for _, position in members),
        places=tuple(places[position] for _, position in members),
    )
