"""A `--pattern` for files whose names could not be matched. It is tried on those names before anybody sees it."""

import itertools
import posixpath
import re
import shlex
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from ...codecs.images import FORMATS
from ...errors import ShardError
from ...format import layouts, matching
from .patterns import POSE_MARK, Pattern

_MOST_POSES, _MOST_TEMPLATES = 200, 64
_NUMBER = re.compile(r"(?<!\d)(?![23][dD](?![a-z]))(\d{1,18}(?:\.\d+)?)")
_SAYS_NOTHING = {"cam", "camera", "frame", "image", "img", "render", "view"}

Poses = Mapping[str, Collection[str]]  # For each pose's folder, the paths inside it.
_Numbers = tuple[str, ...]


class _Kind(NamedTuple):
    """Files whose paths differ only in their numbers."""

    texts: tuple[str, ...]  # Around the numbers.
    poses: list[list[_Numbers]]

    def column(self, slot: int) -> set[str]:
        return {file[slot] for files in self.poses for file in files}

    def varying(self) -> list[int]:
        """The numbers that differ within some pose."""
        slots = range(len(self.texts) - 1)
        return [slot for slot in slots if any(len({file[slot] for file in files}) > 1 for files in self.poses)]

    def template(self, filled: Mapping[int, str]) -> str:
        """`filled` has the text for some numbers. Any other stays if it is the same in all files, and else is *."""
        template = self.texts[0]
        for slot, following in enumerate(self.texts[1:]):
            values = self.column(slot)
            template += filled.get(slot, values.pop() if len(values) == 1 else "*") + following
        return template


def suggest(poses: Iterable[tuple[str, Collection[str]]]) -> dict[str, str] | None:
    """Templates that cover every file and make rows, or None."""
    sample = dict(itertools.islice(poses, _MOST_POSES))
    pattern = _named(_templates(sample))
    return pattern if 0 < len(pattern) <= _MOST_TEMPLATES and _works(pattern, sample) else None


def as_options(pattern: Mapping[str, str]) -> str:
    return " ".join("--pattern " + shlex.quote(f"{name}={text}") for name, text in pattern.items())


def _is_image(path: str) -> bool:
    return layouts.extension(path) in FORMATS


def _photograph_first(path: str) -> tuple[bool, bool, int, str]:
    named = any(not matching.rank(str(word))[0] for word in matching.words(path))
    return not _is_image(path), not named, len(path), path


def _templates(poses: Poses) -> list[str]:
    by_texts: dict[tuple[str, ...], dict[str, list[_Numbers]]] = {}
    for title, paths in poses.items():
        is_distinctive = len(title) >= 4 and not title.isdecimal()  # Another title could be in a path by chance.
        for path in paths:
            stem, extension = posixpath.splitext(path.replace(title, POSE_MARK) if is_distinctive else path)
            *parts, last = _NUMBER.split(stem)
            texts, file_numbers = (*parts[::2], last + extension), tuple(parts[1::2])
            by_texts.setdefault(texts, {}).setdefault(title, []).append(file_numbers)
    kinds = [_Kind(texts, list(files.values())) for texts, files in by_texts.items()]
    kinds.sort(key=lambda kind: _photograph_first("0".join(kind.texts)))
    numbered = [kind for kind in kinds if kind.varying()]
    if numbered:
        reference = min(numbered, key=lambda kind: len(kind.varying()))
        templates = [text for kind in kinds for text in _numbered(kind, reference, numbered)]
    elif any(len(kind.texts) > 1 for kind in kinds):  # Each pose has one view.
        templates = [kind.template({0: "{view}"}) for kind in kinds]
    else:
        templates = _worded([kind.texts[0] for kind in kinds])
    return ["{pose}/" + text.replace(POSE_MARK, "{pose}") for text in templates]


def _numbered(kind: _Kind, reference: _Kind, numbered: list[_Kind]) -> list[str]:
    """The templates of one kind of file, where views have numbers, as those of `reference` do."""
    slots, views = kind.varying(), reference.column(reference.varying()[0])
    if not slots:
        # A lone file that is named like a view's, and has a view's number, is one of a series with gaps.
        lone = [slot for slot in range(len(kind.texts) - 1) if "/" not in "".join(kind.texts[slot + 1 :])]
        has_a_view = bool(lone) and _values(kind.column(lone[0])) <= _values(views)
        return [kind.template({lone[0]: "{view}"} if has_a_view else {})]
    if len(reference.varying()) > 1:  # All the numbers together name the view.
        return [re.sub(r"\{view\}.*\{view\}", "{view}", kind.template(dict.fromkeys(slots, "{view}")))]
    view = min(slots, key=lambda slot: len(_values(kind.column(slot)) ^ _values(views)))
    ahead = any(matching.counts_from_one(kind.column(view), other.column(other.varying()[0])) for other in numbered)
    filled = {view: "{view+1}" if ahead else "{view}"}
    others = [slot for slot in slots if slot != view]
    if all(len({file[view] for file in files}) == len(files) for files in kind.poses):
        return [kind.template(filled)]
    # Several files for each view, such as one mask for each object, make a modality each.
    instances = sorted({tuple(file[slot] for slot in others) for files in kind.poses for file in files})
    return [kind.template(filled | dict(zip(others, instance, strict=True))) for instance in instances]


def _values(texts: Iterable[str]) -> set[matching.Key]:
    return set(map(matching.words, texts))


def _worded(paths: list[str]) -> list[str]:
    """Views such as left and right: the words in which the first folder's images differ."""
    first = posixpath.dirname(paths[0]), layouts.extension(paths[0])
    alike = [path for path in paths if (posixpath.dirname(path), layouts.extension(path)) == first]
    views = sorted(filter(None, matching.affixes(alike)[1].values()), key=len)
    anywhere = "|".join(map(re.escape, views or ["\n"]))
    return list(dict.fromkeys(re.sub(rf"(?<![a-z])(?:{anywhere})(?![a-z])", "{view}", path, count=1) for path in paths))


def _named(templates: list[str]) -> dict[str, str]:
    """After the folder, or else the words in the file's name, or else its extension."""
    pattern: dict[str, str] = {}
    for template in templates:
        choices = _name_choices(template)
        usual = next(filter(None, choices), "")
        if usual not in pattern or layouts.extension(pattern[usual]) != layouts.extension(template):
            extension = posixpath.splitext(template)[1][1:]
            choices.append(f"{usual}_{extension}".strip("_"))
        spare = (f"{usual or 'file'}_{number}" for number in itertools.count(1))
        taken = {"", *pattern, *layouts.RESERVED}
        pattern[next(name for name in itertools.chain(choices, spare) if name not in taken)] = template
    return pattern


def _name_choices(template: str) -> list[str]:
    """From the best on. Some may be empty."""
    stem = posixpath.splitext(template.removeprefix("{pose}/"))[0]
    folders, _, base = re.sub(r"\{[^}]*\}", " ", stem).rpartition("/")
    folder, words = "_".join(_words(folders.partition("/")[0])), _words(base)
    if "{view" not in template:
        return ["_".join(words), "_".join(filter(None, (folder, *words)))]
    choices = [folder, "_".join(word for word in words if len(word) > 2 and word.lower() not in _SAYS_NOTHING)]
    if _is_image(template) and not folder:
        choices.append("rgb")
    return choices


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W\d_][^\W_]*", text)


def _works(pattern: Mapping[str, str], poses: Poses) -> bool:
    try:
        sorter = Pattern(pattern, None, False)
        covered = all(sorter.add(f"{title}/{path}") for title, paths in poses.items() for path in paths)
        rows = [members for _, members in sorter.poses()]
        for members in rows:
            layouts.in_layout(layouts.match_pose(members.names), "tree")
    except ShardError:
        return False
    per_view = [name for name, text in pattern.items() if "{view" in text]
    named = [name for name, text in pattern.items() if not matching.rank(text.split("/")[1])[0]]
    photograph = next(iter([*named, *per_view]), "")
    if not covered or sorter.used != pattern.keys() or photograph not in per_view:
        return False
    paired = {photograph}  # The modalities that share a view with the photograph somewhere.
    shifted = any("{view+" in text for text in pattern.values())
    for members in rows:
        files = [(place, path) for place, path in zip(members.places, members.paths, strict=True) if place.view]
        photographs = {place.view: path for place, path in reversed(files) if place.column == photograph}
        for place, path in files:
            if place.view in photographs:
                paired.add(place.column)
                if not shifted and matching.differ_after_one_word(_base(path), _base(photographs[place.view])):
                    return False
    return paired.issuperset(per_view)


def _base(path: str) -> str:
    return posixpath.splitext(path.removeprefix(POSE_MARK).split("/", 2)[-1])[0]
