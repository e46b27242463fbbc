"""Left and right in the names of joints."""

import collections
import re
from collections.abc import Iterable, Iterator, Sequence

Words = tuple[str, ...]

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}
# A side alone, or with front, hind or back, as in LF_paw and paw_hl.
_SIDE_WORD = re.compile(r"[lr][fhb]?|[fhb][lr]|left.*|right.*|.*left")
# A side that is written in one word with its part of the body, as in lwrist and LSHO.
_SIDED_PART = re.compile(
    r"[lr](sho(ulder)?|elb(ow)?|wri(st)?|hip|kne(e)?|ank(le)?|eye|hand|foot|heel|toe|thigh|arm|leg|paw|wing|collar)"
)
# Points on the face that are only numbered have twins which their names do not show.
_NUMBERED = re.compile(r"face|kpt|kp|keypoint|point|joint|landmark|lip|mouth|jaw|contour")


def _words(name: str) -> Words:
    return tuple(word.lower() for word in _WORD.findall(name)) or (name,)


def _mirrored_words(word: str) -> Iterator[str]:
    """What a word might be on the other side."""
    if re.search("left|right", word):
        yield re.sub("left|right", lambda side: _OTHER_SIDE[side[0]], word)
    if word[0] in "lr":
        yield _OTHER_SIDE[word[0]] + word[1:]
    if len(word) == 2 and word[1] in "lr":
        yield word[0] + _OTHER_SIDE[word[1]]


def twins(joints: Sequence[str]) -> dict[int, int]:
    """For each joint whose name differs from exactly one other only in its side, the number of that one."""
    numbers: dict[Words, list[int]] = collections.defaultdict(list)
    for number, name in enumerate(joints):
        numbers[_words(name)].append(number)
    candidates: dict[int, set[int]] = collections.defaultdict(set)
    for number, name in enumerate(joints):
        words = _words(name)
        for position, word in enumerate(words):
            for mirrored in _mirrored_words(word) if word else ():
                candidates[number].update(numbers.get((*words[:position], mirrored, *words[position + 1 :]), ()))
    single = {number: min(others) for number, others in candidates.items() if len(others) == 1}
    return {number: twin for number, twin in single.items() if single.get(twin) == number}


def has_side(name: str) -> bool:
    return any(_SIDE_WORD.fullmatch(word) or _SIDED_PART.fullmatch(word) for word in _words(name))


def unpaired(joints: Sequence[str], pairs: Iterable[Sequence[int | str]]) -> list[str]:
    """The joints that are in no pair, although their names have a side."""
    paired, by_name = {joint for pair in pairs for joint in pair}, twins(joints)
    return [
        name for number, name in enumerate(joints) if number not in paired and (number in by_name or has_side(name))
    ]


def _is_only_numbered(name: str) -> bool:
    *stem, number = _words(name)
    return number.isdigit() and all(_NUMBERED.fullmatch(word) for word in stem)


def pairs_by_name(joints: Sequence[str]) -> list[tuple[int, int]]:
    """The twins as pairs, each with its left joint first."""
    by_name = twins(joints)
    return [(number, twin) for number, twin in by_name.items() if _words(joints[number]) < _words(joints[twin])]


def guess_flip_pairs(joints: Sequence[str]) -> list[tuple[int, int]] | None:
    """All pairs of left and right joints, or None if the names do not show all of them."""
    pairs = pairs_by_name(joints)
    if not pairs or unpaired(joints, pairs) or any(map(_is_only_numbered, joints)):
        return None
    return pairs
