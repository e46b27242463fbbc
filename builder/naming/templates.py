"""Finding the poses in a folder by a pattern."""

import os
from collections.abc import Collection, Mapping

from ..errors import MissingError, abbreviate
from . import layouts, matching
from .discover_poses import Candidate, Findings
from .patterns import Pattern


def find_by_pattern(
    source: str, pattern: Mapping[str, str], modalities: Collection[str] | None, findings: Findings
) -> None:
    sorter = Pattern(pattern, modalities, findings.updating)
    findings.left_out += sorted((path for path in findings.walk(source) if not sorter.add(path)), key=matching.natural)
    findings.excluded += sorter.excluded
    if unused := [modality for modality in pattern if modality not in sorter.used]:
        raise MissingError(
            f"No file in {source} fits {abbreviate([f'{name}={pattern[name]}' for name in unused])}. "
            f"Files that fit no template: {abbreviate(findings.left_out) or 'none'}. A template is the whole path from "
            "there, and a placeholder that it has twice stands for the same text."
        )
    findings.poses += [Candidate(each.names, source, each.paths, title) for title, each in sorter.poses()]
    _refuse_empty_folders(source, pattern, sorter.titles, findings)


def _refuse_empty_folders(source: str, pattern: Mapping[str, str], titles: set[str], findings: Findings) -> None:
    if all(text.startswith("{pose}/") for text in pattern.values() if "{pose}" in text):
        for entry in os.scandir(source):
            is_candidate = entry.is_dir() and entry.name not in titles and entry.path != findings.skipped_folder
            if is_candidate and not layouts.is_junk(entry.name) and next(Findings().walk(entry.path), None) is None:
                findings.add_folder(entry.path, (), None)
