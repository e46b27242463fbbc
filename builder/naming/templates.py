"""`pattern=`: templates that say where the pose and the view stand in each modality's paths."""

import functools
import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from ..errors import MissingError, NamingError, UsageError, abbreviate
from . import layouts, matching
from .discover_poses import POSE_MARK, Candidate, Findings

_PARTS = re.compile(r"(\{[^{}]*\}|\*)")
_Key = tuple[str | None, str | None]  # What stands for {pose} and for {frame} in a path.


class _Template(NamedTuple):
    modality: str
    regex: re.Pattern[str]
    weight: int  # The template with more fixed characters is the more specific.


class _File(NamedTuple):
    modality: str
    view: str | None
    path: str


def _compile(modality: str, text: str) -> _Template:
    if modality in layouts.RESERVED or not modality or "/" in modality:
        raise UsageError(f"A modality cannot be called {modality!r}.")
    regex, weight = "", 0
    for part in _PARTS.split(text.replace("\\", "/").removeprefix("./")):
        if part in ("{pose}", "{view}", "{frame}"):
            group = part[1:-1]
            regex += f"(?P={group})" if f"(?P<{group}>" in regex else f"(?P<{group}>[^/]+?)"
        elif part == "*":
            regex += "[^/]*"
        elif "{" in part or "}" in part:
            raise UsageError(f"The template {text!r} has {part!r}. It may have {{pose}}, {{view}}, {{frame}} and *.")
        else:
            regex, weight = regex + re.escape(part), weight + len(part)
    return _Template(modality, re.compile(regex, re.IGNORECASE), weight)


def find_by_pattern(
    source: str, pattern: Mapping[str, str], modalities: Collection[str] | None, findings: Findings
) -> None:
    templates = sorted((_compile(*item) for item in pattern.items()), key=lambda template: -template.weight)
    if not any({"pose", "view"} <= template.regex.groupindex.keys() for template in templates):
        raise UsageError("At least one template needs both {pose} and {view}, as in '{pose}/{view}.png'.")
    if any("{frame}" in text and "{pose}" not in text for text in pattern.values()):
        raise UsageError("A template with {frame} needs {pose} too, as in '{pose}/{view}/{frame}.png'.")
    files: dict[_Key, list[_File]] = {}
    known: dict[_File, _File] = {}
    used, framed = set(), any("frame" in template.regex.groupindex for template in templates)
    for path in findings.walk(source):
        fitting = [(template, found) for template in templates if (found := template.regex.fullmatch(path))]
        if not fitting:
            findings.left_out.append(path)
            continue
        template, found = fitting[0]
        if len(fitting) > 1 and fitting[1][0].weight == template.weight:
            raise NamingError(
                f"{path} fits the templates of {template.modality} and {fitting[1][0].modality} equally. "
                "Make one more specific."
            )
        used.add(template.modality)
        if modalities is not None and template.modality not in modalities:
            findings.excluded += 1
            continue
        pose, view, frame = map(found.groupdict().get, ("pose", "view", "frame"))
        if pose and not framed:
            path = path[: found.start("pose")] + POSE_MARK + path[found.end("pose") :]
        if frame and frame.isdecimal():
            frame = frame.lstrip("0") or "0"
        file = _File(template.modality, view, path)
        files.setdefault((pose, frame), []).append(known.setdefault(file, file))
    findings.left_out.sort(key=matching.natural)
    if unused := [modality for modality in pattern if modality not in used]:
        raise MissingError(
            f"No file in {source} fits {abbreviate([f'{name}={pattern[name]}' for name in unused])}. "
            f"Files that fit no template: {abbreviate(findings.left_out) or 'none'}. A template is the whole path from "
            "there, and a placeholder that it has twice stands for the same text."
        )
    for title, own in _poses(files):
        try:
            members, paths = _members(own)
        except NamingError as error:
            raise NamingError(f"In the pose {title}, {str(error).replace(POSE_MARK, title)}.") from None
        findings.poses.append(Candidate(members, source, paths, title))
    _refuse_empty_folders(source, pattern, {pose for pose, _ in files if pose}, findings)


def _poses(files: dict[_Key, list[_File]]) -> Iterator[tuple[str, frozenset[_File]]]:
    """Each pose's title and files. A frame is a pose of its own, and gets the files of its whole sequence too."""
    sequences = {pose for pose, frame in files if frame}
    titles = {
        f"{pose}/{frame}" if frame else pose: (pose, frame)
        for pose, frame in files
        if pose and (frame or pose not in sequences)
    }
    for title in sorted(titles, key=matching.natural):
        keys = titles[title], (titles[title][0], None), (None, None)
        yield title, frozenset(file for key in keys for file in files.get(key, ()))


def _refuse_empty_folders(source: str, pattern: Mapping[str, str], titles: set[str], findings: Findings) -> None:
    if all(text.startswith("{pose}/") for text in pattern.values() if "{pose}" in text):
        for entry in os.scandir(source):
            is_candidate = entry.is_dir() and entry.name not in titles and entry.path != findings.skipped_folder
            if is_candidate and not layouts.is_junk(entry.name) and next(Findings().walk(entry.path), None) is None:
                findings.add_folder(entry.path, (), None)


@functools.lru_cache(maxsize=256)
def _members(files: frozenset[_File]) -> tuple[tuple[str, ...], tuple[str | None, ...]]:
    """Standard names for a pose's files, and the path of each. Views that differ only as 3 and 003 do are one."""
    ordered = sorted(files, key=lambda file: (matching.rank(file.modality), file.path))
    spellings: dict[object, str] = {}
    paths: dict[tuple[str, str | None], str] = {}
    for modality, view, path in ordered:
        name = view and spellings.setdefault(matching.words(view), view)
        if paths.setdefault((modality, name), path) != path:
            raise NamingError(
                f"{paths[modality, name]} and {path} are both the {modality} of one view. "
                "Where they differ, put {view}, or {frame} for moments that are poses of their own"
            )
    if not spellings:
        raise NamingError(f"there is {abbreviate(list(paths.values()))}, but no file of any view")
    places = [layouts.Place(modality, view, layouts.extension(path)) for (modality, view), path in paths.items()]
    members, listed = layouts.webdataset_names(places), list(paths.values())
    return tuple(name for name, _ in members), tuple(listed[at] for _, at in members)
