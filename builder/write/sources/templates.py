"""Finding the poses in a folder by a pattern."""

import os
from collections.abc import Collection, Mapping

from ...errors import MissingError, abbreviate
from ...format import layouts, matching
from .discovery import Candidate, Findings
from .patterns import Pattern


def find_by_pattern(
    source: str, pattern: Mapping[str, str], modalities: Collection[str] | None, findings: Findings
) -> None:
    sorter = Pattern(pattern, modalities, findings.updating)
    unmatched = [path for path in findings.walk(source) if not sorter.add(path)]
    findings.left_out += sorted(unmatched, key=matching.natural)
    findings.excluded += sorter.excluded
    unused = [f"{modality}={template}" for modality, template in pattern.items() if modality not in sorter.used]
    if unused:
        raise MissingError(
            f"No file in {source} fits {abbreviate(unused)}. "
            f"Files that fit no template: {abbreviate(findings.left_out) or 'none'}. A template is the whole path from "
            "there, and a placeholder that it has twice stands for the same text."
        )
    findings.poses += [Candidate(files.names, source, files.paths, title) for title, files in sorter.poses()]
    _refuse_empty_folders(source, pattern, sorter.titles, findings)


def _refuse_empty_folders(source: str, pattern: Mapping[str, str], titles: set[str], findings: Findings) -> None:
    if all(text.startswith("{pose}/") for text in pattern.values() if "{pose}" in text):
        for entry in os.scandir(source):
            is_candidate = entry.is_dir() and entry.name not in titles and entry.path != findings.skipped_folder
            if is_candidate and not layouts.is_junk(entry.name) and next(Findings().walk(entry.path), None) is None:
                findings.add_folder(entry.path, (), None)
