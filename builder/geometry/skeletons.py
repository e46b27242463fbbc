"""The named skeletons of skeletons.yaml."""

import functools
import importlib.resources
import itertools
import re
from typing import Any, NamedTuple

from ..errors import UsageError
from . import joint_names

Pairs = tuple[tuple[int, int], ...]
_OTHER_NAMES = {
    "coco17": "coco",
    "wholebody": "coco_wholebody",
    "human36m": "h36m",
    "openpose": "openpose25",
    "body25": "openpose25",
    "panoptic": "panoptic19",
    "spin": "spin24",
    "4dhumans": "4dhumans44",
    "humans4d": "4dhumans44",
}


class NamedSkeleton(NamedTuple):
    joints: tuple[str, ...]
    bones: Pairs
    flip_pairs: Pairs


def _plain(name: str) -> str:
    """Return the same for SMPL-X and smplx."""
    return re.sub(r"[\W_]", "", name.lower())


@functools.cache
def _definitions() -> dict[str, Any]:
    import yaml

    return dict(yaml.safe_load((importlib.resources.files(__package__) / "skeletons.yaml").read_text("utf-8")))


def _names(text: str | list[str]) -> list[str]:
    names = []
    for word in (text if isinstance(text, str) else " ".join(text)).split():
        run = re.fullmatch(r"(.+)\{(\d+)-(\d+)\}", word)
        if run is None:
            names.append(word)
            continue
        first, last = int(run[2]), int(run[3])
        step = 1 if first < last else -1
        names += [f"{run[1]}{number}" for number in range(first, last + step, step)]
    return names


@functools.cache
def named(name: str) -> NamedSkeleton:
    known = {_plain(each): each for each in _definitions()} | _OTHER_NAMES
    if _plain(name) not in known:
        raise UsageError(
            f"No skeleton is called {name!r}. Give a list of joints, or one of {', '.join(_definitions())}."
        )
    definition = _definitions()[known[_plain(name)]]
    start = named(definition["after"]) if "after" in definition else NamedSkeleton((), (), ())
    joints = (*start.joints, *_names(definition["joints"]))
    pairs = [tuple(sorted(pair)) for pair in joint_names.pairs_by_name(joints)]
    for ones, others in definition.get("twins", {}).items():
        pairs += zip(map(joints.index, _names(ones)), map(joints.index, _names(others)), strict=True)
    twins = {one: other for pair in pairs for one, other in (pair, pair[::-1])}
    bones = {frozenset(bone): bone for bone in start.bones}
    for chain in definition.get("bones", ()):
        for one, other in itertools.pairwise(map(joints.index, _names(chain))):
            for bone in ((one, other), (twins.get(one, one), twins.get(other, other))):
                bones.setdefault(frozenset(bone), bone)
    return NamedSkeleton(joints, tuple(bones.values()), tuple((one, other) for one, other in sorted(pairs)))
