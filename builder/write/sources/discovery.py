"""Finding the poses among loose files, and accounting for every file that is in none."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ...codecs.registry import codec_for
from ...errors import MissingError, NamingError, ShardError, abbreviate, counted, unreadable
from ...format import layouts, matching, shards_csv
from ...format.matching import natural
from . import suggestions
from .patterns import POSE_MARK, Pattern

EXPECTED = "Expected pose_N/{modality}/{file}, such as pose_000012/rgb/view_03.png."
_NUMBERED = re.compile(r"([^/]*?)([0-9]{1,18})")


class Candidate(NamedTuple):
    """A pose in loose files, which has no id yet."""

    names: tuple[str, ...]  # As `layouts.match_pose` takes them.
    folder: str
    paths: tuple[str | None, ...]  # For each name, its path from the folder.
    title: str  # What the source calls this pose.

    def path(self, number: int) -> str:
        return f"{self.folder}/{self.paths[number]}".replace(POSE_MARK, self.title)


@dataclass
class Findings:
    poses: list[Candidate] = field(default_factory=list)
    junk: int = 0
    excluded: int = 0
    left_out: list[str] = field(default_factory=list)
    skipped_folder: str = ""  # The destination, if it is among the renders.
    updating: bool = False  # The files join stored poses, so a pose may have shared files alone.
    _shared: dict[tuple[str, ...], tuple[str, ...]] = field(default_factory=dict)

    def shared(self, texts: Iterable[str]) -> tuple[str, ...]:
        """Most poses have the same names, and one copy of them is enough."""
        ordered = tuple(sorted(texts))
        return self._shared.setdefault(ordered, ordered)

    def walk(self, folder: str, inside: str = "", above: tuple[str, ...] = ()) -> Iterator[str]:
        """The files under a folder, through links, without junk.

        `inside` goes before each name, and `above` has the targets of the links that led here.
        """
        try:
            with os.scandir(folder) as listing:
                entries = list(listing)
        except OSError as error:
            raise unreadable(f"{folder} cannot be listed: {error.strerror}.", error) from None
        for entry in entries:
            yield from self.files_at(entry, inside, above)

    def files_at(self, entry: os.DirEntry[str], inside: str, above: tuple[str, ...] = ()) -> Iterator[str]:
        name = entry.name
        if _is_hidden(name):
            self.junk += sum(len(files) for _, _, files in os.walk(entry)) if entry.is_dir() else 1
        elif not name.isascii() and name.encode(errors="replace").decode() != name:
            raise NamingError(f"The name {os.fsencode(entry)!r} is not UTF-8. Rename it.")
        elif entry.is_file():
            yield inside + name
        elif not entry.is_dir():
            is_dangling = entry.is_symlink() and not os.path.exists(entry)
            what = "a link that leads nowhere" if is_dangling else "no regular file"
            raise MissingError(f"{entry.path} is {what}. Fix or remove it.")
        elif entry.path != self.skipped_folder:
            if entry.is_symlink():
                target = os.path.realpath(entry)
                if target in above:
                    raise NamingError(f"{entry.path} is a link to a folder that holds it. Remove the link.")
                above += (target,)
            yield from self.walk(entry.path, f"{inside}{name}/", above)

    def add_folder(self, folder: str, files: Collection[str], modalities: Collection[str] | None) -> None:
        kept = list(files)
        if modalities is not None:
            folders = {layouts.column_of(name) for name in files if "/" in name}
            kept = [name for name in files if layouts.column_of(name, folders) in modalities]
        self.excluded += len(files) - len(kept)
        if not files:
            raise MissingError(f"{folder} is empty, so nothing was written. Render that pose again, or remove it.")
        if not kept:
            asked, there = abbreviate(list(modalities or ())), abbreviate(sorted(set(map(layouts.column_of, files))))
            raise MissingError(f"{folder} has {there}, and none of the modalities {asked}. Nothing was written.")
        if not self.updating and not any("/" in name for name in kept):
            raise no_modalities(folder, {os.path.basename(folder): kept})
        shared = self.shared(kept)
        self.poses.append(Candidate(shared, folder, shared, os.path.basename(folder)))


def find_in_folders(source: str, modalities: Collection[str] | None, findings: Findings) -> None:
    """Each folder in `source` is a pose. Beside folders pose_N, another is one if it has a modality of theirs."""
    folders = _list_folders(source, findings)
    subfolders = {files: {file.partition("/")[0] for file in files if "/" in file} for files in set(folders.values())}
    numbered = {name for name in folders if layouts.POSE_FOLDER.fullmatch(name)}
    if not numbered and not any(subfolders.values()) and not (findings.updating and folders):
        raise _no_poses(source, folders, findings.left_out)
    usual_modalities = set().union(*(subfolders[folders[name]] for name in numbered))
    prefix = constant_prefix(folders)

    def is_pose(name: str, files: tuple[str, ...]) -> bool:
        inner_poses = sorted(filter(layouts.POSE_FOLDER.fullmatch, subfolders[files]))
        if inner_poses and not numbered:
            raise NamingError(f"{source} holds no poses itself: {inner_poses[0]} is in {name}/. Pack {source}/{name}.")
        if inner_poses:
            return False
        if name in numbered:
            return True
        if any(file.endswith(shards_csv.NAME) for file in files):  # An earlier pack wrote shards here.
            return False
        if numbered:
            return bool(subfolders[files] & usual_modalities)
        # A folder that is empty, or is numbered like the others, is a pose with a fault, which `add_folder` names.
        return findings.updating or bool(subfolders[files]) or not files or number_after(prefix, name) is not None

    for name, files in folders.items():
        if is_pose(name, files):
            findings.add_folder(os.path.join(source, name), files, modalities)
        else:
            findings.left_out += [f"{name}/{file}" for file in files]


def _list_folders(source: str, findings: Findings) -> dict[str, tuple[str, ...]]:
    """The files in each folder of `source`. Those that lie directly in it are left out."""
    folders = {}
    with os.scandir(source) as listing:
        for entry in sorted(listing, key=lambda entry: natural(entry.name)):
            files = list(findings.files_at(entry, ""))
            if not entry.is_dir():
                findings.left_out += files
            elif not _is_hidden(entry.name) and entry.path != findings.skipped_folder:
                folders[entry.name] = findings.shared(file[len(entry.name) + 1 :] for file in files)
    return folders


def _no_poses(source: str, folders: Mapping[str, tuple[str, ...]], loose_files: list[str]) -> ShardError:
    filled = {name: files for name, files in folders.items() if files}
    if filled:
        return no_modalities(os.path.join(source, next(iter(filled))), filled)
    held = abbreviate(sorted([*loose_files, *(name + "/" for name in folders)])) or "nothing"
    return MissingError(f"{source} holds no poses. It holds {held}. {EXPECTED} {_flat_hint(loose_files)}")


def number_after(prefix: str | None, title: str) -> int | None:
    match = _NUMBERED.fullmatch(title)
    return int(match[2]) if match and match[1] == prefix else None


def constant_prefix(titles: Collection[str]) -> str | None:
    """The one prefix that most of these names have before a number, if no other is in use."""
    prefixes = Counter(match[1] for match in map(_NUMBERED.fullmatch, titles) if match)
    if len(prefixes) != 1 or 2 * prefixes.total() <= len(titles):
        return None
    prefix = next(iter(prefixes))
    return None if len(titles) == 1 and has_digits(prefix) else prefix


def has_digits(prefix: str) -> bool:
    """Such a prefix may be the start of a hash or a date, and the next folder may have another."""
    return any(map(str.isdigit, prefix))


def no_modalities(folder: str, poses: Mapping[str, Collection[str]]) -> NamingError:
    """`poses` has the files of this folder and of those beside it."""
    files, pattern = poses[os.path.basename(folder)], suggestions.suggest(poses.items())
    how = f", such as {suggestions.as_options(pattern)}" if pattern else " with a --pattern for each modality."
    return NamingError(
        f"{folder} has no folders for modalities: it holds {abbreviate(sorted(files, key=natural))}. {EXPECTED} "
        f"If this folder is one pose, say how its files are named{how}"
    )


def _flat_hint(files: Collection[str]) -> str:
    pattern = suggestions.suggest([("0", files)]) if files else None
    if not pattern or any("{view+" in text for text in pattern.values()):
        return "For other namings, give a --pattern."
    flat = {name: text.removeprefix("{pose}/").replace("{view}", "{pose}") for name, text in pattern.items()}
    return f"If each image is a pose of its own, give {suggestions.as_options(flat)}"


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
            if is_candidate and not _is_hidden(entry.name) and next(Findings().walk(entry.path), None) is None:
                findings.add_folder(entry.path, (), None)


def _is_hidden(name: str) -> bool:
    """A file whose name starts with a dot belongs to a tool, like the half-written copies of rsync."""
    return name.startswith(".") or layouts.is_junk(name)


def refuse_left_out(source: object, left_out: Collection[str], packed_extensions: Collection[str]) -> None:
    """Refuse to leave out files that look like poses, or that are of a kind which is packed."""
    suspects = []
    for path in left_out:
        in_pose_folder = any(map(layouts.POSE_FOLDER.fullmatch, path.split("/")[:-1]))
        extension = layouts.extension(path)
        is_packed_image = codec_for(extension).is_image and any(codec_for(each).is_image for each in packed_extensions)
        if in_pose_folder or extension in packed_extensions or is_packed_image:
            suspects.append(path)
    if suspects:
        raise NamingError(
            f"{counted(len(suspects), 'file')} of {source} would be left out, since no pose has them: "
            f"{abbreviate(suspects)}. Nothing was written. Move them into place, or cover them with a --pattern. "
            "To leave them out, pass skip_unmatched=True (--skip-unmatched)."
        )
