"""`pattern=`: templates that say where the pose and the view stand in each modality's paths."""

import functools
import os
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from ..errors import MissingError, NamingError, UsageError, some
from ..shardset import matching, names
from .finding import Candidate, Findings
from .poses import POSE_MARK

_PARTS = re.compile(r"(\{[^{}]*\}|\*)")


class _Template(NamedTuple):
    modality: str
    regex: re.Pattern[str]
    weight: int  # The template with more fixed characters is the more specific.


class _File(NamedTuple):
    modality: str
    view: str | None
    path: str


def _compile(modality: str, text: str) -> _Template:
    if modality in names.RESERVED or not modality or "/" in modality:
        raise UsageError(f"A modality cannot be called {modality!r}.")
    regex, weight = "", 0
    for part in _PARTS.split(text.replace("\\", "/").removeprefix("./")):
        if part in ("{pose}", "{view}"):
            group = part[1:-1]
            regex += f"(?P={group})" if f"(?P<{group}>" in regex else f"(?P<{group}>[^/]+?)"
        elif part == "*":
            regex += "[^/]*"
        elif "{" in part or "}" in part:
            raise UsageError(f"The template {text!r} has {part!r}. It may have {{pose}}, {{view}} and *.")
        else:
            regex, weight = regex + re.escape(part), weight + len(part)
    return _Template(modality, re.compile(regex, re.IGNORECASE), weight)


def find_by_pattern(
    source: str, pattern: Mapping[str, str], modalities: Collection[str] | None, findings: Findings
) -> None:
    templates = sorted((_compile(*item) for item in pattern.items()), key=lambda template: -template.weight)
    if not any({"pose", "view"} <= template.regex.groupindex.keys() for template in templates):
        raise UsageError("At least one template needs both {pose} and {view}, as in '{pose}/{view}.png'.")
    poses: dict[str | None, list[_File]] = {}
    known: dict[_File, _File] = {}
    used = set()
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
        pose = found.groupdict().get("pose")
        marked = path[: found.start("pose")] + POSE_MARK + path[found.end("pose") :] if pose else path
        file = _File(template.modality, found.groupdict().get("view"), marked)
        poses.setdefault(pose, []).append(known.setdefault(file, file))
    findings.left_out.sort(key=matching.natural)
    if unused := [modality for modality in pattern if modality not in used]:
        raise MissingError(
            f"No file in {source} fits {some([f'{name}={pattern[name]}' for name in unused])}. "
            f"Files that fit no template: {some(findings.left_out) or 'none'}. A template is the whole path from there."
        )
    for_all = poses.pop(None, [])
    for title in sorted(filter(None, poses), key=matching.natural):
        try:
            members, paths = _members(frozenset([*poses[title], *for_all]))
        except NamingError as error:
            raise NamingError(f"In the pose {title}, {str(error).replace(POSE_MARK, title)}.") from None
        findings.poses.append(Candidate(members, source, paths, title))
    _refuse_empty_folders(source, pattern, {pose.title for pose in findings.poses}, findings)


def _refuse_empty_folders(source: str, pattern: Mapping[str, str], titles: set[str], findings: Findings) -> None:
    if all(text.startswith("{pose}/") for text in pattern.values() if "{pose}" in text):
        for entry in os.scandir(source):
            is_candidate = entry.is_dir() and entry.name not in titles and entry.path != findings.skipped_folder
            if is_candidate and not names.is_junk(entry.name) and next(Findings().walk(entry.path), None) is None:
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
                f"Put {{view}} where they differ"
            )
    if not spellings:
        raise NamingError(f"there is {some(list(paths.values()))}, but no file of any view")
    places = [names.Place(modality, view, names.ending(path)) for (modality, view), path in paths.items()]
    members, listed = names.webdataset_names(places), list(paths.values())
    return tuple(name for name, _ in members), tuple(listed[at] for _, at in members)
