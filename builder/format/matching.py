"""Which files of one pose show the same view, judged by their stems alone and never by their position."""

import itertools
import posixpath
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ..errors import NamingError, abbreviate

WORDS = re.compile(r"\d+|[A-Z]?[^\W\dA-Z_]+|[A-Z]+(?![a-z])|.", re.DOTALL)
# The digits of "keypoints3d" and of "640x480" count nothing.
_NO_COUNT = re.compile(r"(?<!\d)[23][dD](?![a-z])|\d{3,}x\d{3,}")

Key = tuple[int | str, ...]

_NAMES_THE_VIEWS = ("rgb", "image", "images", "color")

Views = dict[str, str | None]  # For each stem of a modality, its view; None if all views share the file.


def words(text: str) -> Key:
    """The words of a name, with numbers by value. Decimals keep their zeros, since 0.05 is not 0.5."""
    result: list[int | str] = []
    for match in WORDS.finditer(text):
        word = match[0].lower()
        if word.isdecimal() and re.fullmatch(r"\d\.", text[max(match.start() - 2, 0) : match.start()]):
            result.append("." + word)
        else:
            result.append(int(word) if word.isdecimal() and len(word) <= 100 else word)
    return tuple(result)


def is_number(word: int | str) -> bool:
    return isinstance(word, int) or (word != "." and word[0] == ".")


def counting(text: str) -> str:
    """A name without the digits that count nothing."""
    return _NO_COUNT.sub("_", text)


def _by_label(text: str) -> dict[str, list[str]]:
    """The numbers that follow each word: cam1_f7 has 1 for "cam" and 7 for "f"."""
    numbers: dict[str, list[str]] = {}
    label = ""
    parts = ("_", "_", *words(counting(text)))
    for position, word in enumerate(parts):
        if is_number(word):
            is_negative = parts[position - 2 : position] == ("_", "-")
            numbers.setdefault(label, []).append(f"-{word}" if is_negative else str(word))
        elif str(word).isalpha():
            label = str(word)
    return numbers


def _one_has_the_other(first: Sequence[str], second: Sequence[str]) -> bool:
    shorter, longer = sorted((first, second), key=len)
    rest = iter(longer)
    return all(number in rest for number in shorter)


def differ_after_one_word(first: str, second: str) -> bool:
    """As cam0 and cam1 do."""
    ours, theirs = _by_label(first), _by_label(second)
    return not all(_one_has_the_other(ours[label], theirs[label]) for label in ours.keys() & theirs.keys())


def contradict(first: str, second: str) -> bool:
    """Whether each name has a number that the other lacks. One may have more numbers, as r_3_depth_0001 has."""
    ours, theirs = _by_label(first), _by_label(second)
    return differ_after_one_word(first, second) or not _one_has_the_other(_rest(ours, theirs), _rest(theirs, ours))


def _rest(ours: dict[str, list[str]], theirs: dict[str, list[str]]) -> list[str]:
    """Our numbers after the words that they lack."""
    rest = []
    for label, numbers in ours.items():
        if label not in theirs:
            rest += numbers
    return rest


def counts_from_one(ours: Collection[str], theirs: Collection[str]) -> bool:
    """Whether `ours` run from 1 and `theirs` from 0, and each has an end that the other lacks."""
    if min(len(ours), len(theirs)) < 2 or not all(text.isdecimal() and len(text) < 19 for text in (*ours, *theirs)):
        return False
    first, second = sorted(map(int, ours)), sorted(map(int, theirs))
    return (first[0], second[0]) == (1, 0) and first[-1] > second[-1]


class UnmatchedError(NamingError):
    """The names do not say which files go together, and a pattern might."""


class _Unclear(Exception):
    """A stem fits several views, or contradicts the only one."""


def natural(name: str) -> tuple[list[int | str], str]:
    """The sort key that puts view_2 before view_10."""
    parts: list[Any] = re.split(r"(\d{1,100})", name)  # Text and numbers take turns.
    parts[1::2] = map(int, parts[1::2])
    return parts, name


def _numbers(text: str) -> Key:
    return tuple(filter(is_number, words(text)))


def _contains(whole: Key, part: Key) -> bool:
    return any(whole[start : start + len(part)] == part for start in range(len(whole) - len(part) + 1))


def _shape_of_name(text: str) -> Key:
    """The same for names that differ only in their numbers."""
    return tuple(0 if is_number(word) else word for word in words(text))


def affixes(stems: Sequence[str]) -> tuple[str, dict[str, str], str]:
    """The words that all stems start with, what is left of each stem, and the words that all end with."""
    split = [WORDS.findall(stem) for stem in stems]
    head = _common_length(split)
    tail = _common_length([parts[head:][::-1] for parts in split])
    cores = {stem: "".join(parts[head : len(parts) - tail]) for stem, parts in zip(stems, split, strict=True)}
    first = split[0]
    return "".join(first[:head]), cores, "".join(first[len(first) - tail :])


def _common_length(lists: Sequence[Sequence[str]]) -> int:
    """How many words all the lists start with."""
    for position, column in enumerate(zip(*lists, strict=False)):
        if len(set(column)) > 1:
            return position
    return min(map(len, lists))


def _ambiguous(stems: Mapping[str, Sequence[str]], modality: str, reference: str) -> UnmatchedError:
    return UnmatchedError(
        f"cannot tell which views the files of {modality} ({abbreviate(stems[modality])}) belong to, when {reference} "
        f"has {abbreviate(stems[reference])}"
    )


def match(stems: Mapping[str, Sequence[str]]) -> dict[str, Views]:
    """Give each file of each modality its view. The views are named after the stems of one reference modality."""
    several = [name for name in stems if len(stems[name]) > 1]
    reference = min(several or stems, key=lambda name: _rank_as_reference(name, stems[name]))
    matcher = _Matcher(stems, reference)
    waiting = [name for name in sorted(stems) if name != reference]
    while waiting:
        # Equal stems are the surest evidence, and may make more stems known.
        modality = min(waiting, key=lambda name: (not matcher.by_stem.keys() & stems[name], len(stems[name]) == 1))
        waiting.remove(modality)
        matcher.add(modality)
    return matcher.views


def match_to_views(stems: Mapping[str, Sequence[str]], known: Mapping[str, str]) -> dict[str, Views]:
    """Give new files their views in a stored pose. `known` has the view of each stem that the pose has."""
    reference = "the stored pose"
    matcher = _Matcher({**stems, reference: sorted(set(known.values()), key=natural)}, reference)
    matcher.by_stem = {**known, **matcher.by_stem}
    for modality in sorted(stems):
        matcher.add(modality)
    return {modality: matcher.views[modality] for modality in stems}


def rank(modality: str) -> tuple[bool, str]:
    """The sort key that puts the photograph first."""
    return modality.lower() not in _NAMES_THE_VIEWS, modality


def _rank_as_reference(modality: str, stems: Sequence[str]) -> tuple[bool, bool, int, str]:
    """Numbered names come first, then photographs, and then short names."""
    numbered = any(map(_numbers, stems))
    return not numbered, rank(modality)[0], min(map(len, stems)), modality


class _Matcher:
    """Gives one modality after another its views. A stem's core is what is left without its modality's affixes."""

    def __init__(self, stems: Mapping[str, Sequence[str]], reference: str) -> None:
        self._stems = stems
        self._reference = reference
        self._prefix, self._cores, self._suffix = affixes(stems[reference])
        self.by_stem: dict[str, str] = {stem: stem for stem in stems[reference]}
        self.views: dict[str, Views] = {reference: dict(self.by_stem)}
        self._paired: dict[str, set[str]] = {stem: {stem} for stem in stems[reference]}  # The stems of each view.

    def add(self, modality: str) -> None:
        stems = self._stems[modality]
        try:
            views = self._by_name(stems)
            if not views:
                views = self._lone(stems[0]) if len(stems) == 1 else self._by_core(stems)
        except _Unclear:
            views = {}
        if len(set(views.values())) < len(stems) or any(itertools.starmap(self._contradicts, views.items())):
            raise _ambiguous(self._stems, modality, self._reference)
        for other in self.views:
            self._refuse_shifted(modality, other)
        for stem, view in views.items():
            if view is not None:
                self._paired.setdefault(view, set()).add(stem)
        self.views[modality] = views
        self.by_stem |= {stem: view for stem, view in views.items() if view is not None}

    def _contradicts(self, stem: str, view: str | None) -> bool:
        if view not in self._paired or stem in self.by_stem:
            return False
        own = stem if "/" in view else posixpath.basename(stem)
        if contradict(own, view):
            return True
        return any(differ_after_one_word(own, other) for other in self._paired[view])

    def _refuse_shifted(self, *pair: str) -> None:
        cores = {modality: affixes(self._stems[modality])[1].values() for modality in pair}
        for first, second in itertools.permutations(pair):
            if counts_from_one(cores[first], cores[second]):
                raise UnmatchedError(
                    f"{first} ({abbreviate(self._stems[first])}) counts from 1 and {second} "
                    f"({abbreviate(self._stems[second])}) from 0, so equal numbers may be different views"
                )

    def _by_name(self, stems: Sequence[str]) -> Views | None:
        """For a modality that is named like one before it. A stem that none has is a view that they lack."""
        if all(stem in self.by_stem for stem in stems):
            return {stem: self.by_stem[stem] for stem in stems}
        by_key = _grouped({stem: words(stem) for stem in self.by_stem}, self.by_stem)
        views = {stem: self.by_stem.get(stem) or _only(by_key.get(words(stem))) for stem in stems}
        shapes = {_shape_of_name(stem) for stem in self.views[self._reference]}
        if any(views.values()):
            return {stem: view or stem for stem, view in views.items()}
        if all(_shape_of_name(stem) in shapes for stem in stems) and (len(stems) == 1 or self._same_affixes(stems)):
            return {stem: stem for stem in stems}
        return None

    def _same_affixes(self, stems: Sequence[str]) -> bool:
        prefix, _, suffix = affixes(stems)
        return (words(prefix), words(suffix)) == (words(self._prefix), words(self._suffix))

    def _known_cores(self) -> dict[Key, set[str]]:
        views = {view: view for view in self.by_stem.values()}
        cores = {view: words(view.removeprefix(self._prefix).removesuffix(self._suffix)) for view in views}
        return _grouped(cores, views)

    def _by_core(self, stems: Sequence[str]) -> Views:
        known, cores = self._known_cores(), affixes(stems)[1]
        views = {stem: _only(known.get(words(core))) for stem, core in cores.items()}
        if not any(views.values()) or len(set(map(words, cores.values()))) < len(stems):
            raise _Unclear
        return {stem: view or self._prefix + cores[stem] + self._suffix for stem, view in views.items()}

    def _lone(self, stem: str) -> Views:
        """A modality's only file has no constant part to take off, so look for a view's name inside its own."""
        views = set(self.by_stem.values())
        if len(self._cores) == 1 and len(views) == 1:
            view = views.pop()
            ours = _numbers(counting(stem if "/" in view else posixpath.basename(stem)))
            if not _contains(ours, _numbers(view)) and not _contains(_numbers(view), ours):
                raise _Unclear
            return {stem: view}
        # A folder's number, as in sparse/0/cameras, is no view's unless the views are folders too.
        names_a_view = any(not view.isdecimal() and _contains(words(stem), words(view)) for view in views)
        folders_count = names_a_view or "/" in self._prefix + self._suffix
        own_words = words(counting(stem if folders_count else posixpath.basename(stem)))
        by_name = {view for view in views if _contains(own_words, words(view))}
        by_core: set[str] = set()
        for core, views_with_core in self._known_cores().items():
            if core and _contains(own_words, core):
                by_core |= views_with_core
        # The digit of "cameras_v2" may or may not be a view's number.
        if by_core and not by_name and re.search(r"(?<![A-Za-z])[vV]\d", stem):
            raise _Unclear
        longest = {view for view in by_name if not any(view != other and view in other for other in by_name)}
        return {stem: _only(longest or by_core)}


def _grouped(keys: Mapping[str, Key], views: Mapping[str, str]) -> dict[Key, set[str]]:
    groups: dict[Key, set[str]] = {}
    for stem, key in keys.items():
        groups.setdefault(key, set()).add(views[stem])
    return groups


def _only(views: set[str] | None) -> str | None:
    if views and len(views) > 1:
        raise _Unclear
    return next(iter(views)) if views else None
