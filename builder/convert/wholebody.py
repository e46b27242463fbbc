"""COCO-WholeBody keeps 116 of its 133 joints under keys of their own. Here they follow the body's, in its order."""

from typing import NamedTuple


class JointGroup(NamedTuple):
    key: str
    valid_key: str
    names: list[str]


def _hand(side: str) -> list[str]:
    fingers = ("thumb", "forefinger", "middle_finger", "ring_finger", "pinky_finger")
    return [f"{side}_hand_root", *(f"{side}_{finger}{joint}" for finger in fingers for joint in range(1, 5))]


_FEET = [f"{side}_{point}" for side in ("left", "right") for point in ("big_toe", "small_toe", "heel")]
PARTS = (
    JointGroup("foot_kpts", "foot_valid", _FEET),
    JointGroup("face_kpts", "face_valid", [f"face-{number}" for number in range(68)]),
    JointGroup("lefthand_kpts", "lefthand_valid", _hand("left")),
    JointGroup("righthand_kpts", "righthand_valid", _hand("right")),
)
NAMES = [name for part in PARTS for name in part.names]
JOINTS = len(NAMES)

_FACE, _LEFT_HAND, _RIGHT_HAND = 6, 74, 95  # Where each starts among `NAMES`.
# The face has the usual 68 landmarks. In each run from the first to the last, the points mirror each other.
_MIRRORED_RUNS = ((0, 16), (17, 26), (31, 35), (48, 54), (55, 59), (60, 64), (65, 67))
_EYE_PAIRS = ((36, 45), (37, 44), (38, 43), (39, 42), (40, 47), (41, 46))


def flip_pairs(first: int) -> list[tuple[int, int]]:
    """The twins among the parts, if those start at the joint `first`."""
    face = list(_EYE_PAIRS)
    for start, end in _MIRRORED_RUNS:
        face += [(start + step, end - step) for step in range((end - start + 1) // 2)]
    pairs = [(point, point + 3) for point in range(3)]
    pairs += [(_FACE + one, _FACE + other) for one, other in face]
    pairs += [(_LEFT_HAND + point, _RIGHT_HAND + point) for point in range(21)]
    return [(first + one, first + other) for one, other in pairs]


def bones(body: list[str], first: int) -> list[tuple[int, int]]:
    """Those of the fingers, and those from each ankle that `body` has to its foot."""
    bones = []
    for root in (first + _LEFT_HAND, first + _RIGHT_HAND):
        for base in range(root + 1, root + 21, 4):
            bones += [(root, base), (base, base + 1), (base + 1, base + 2), (base + 2, base + 3)]
    for ankle, foot in (("left_ankle", first), ("right_ankle", first + 3)):
        if ankle in body:
            bones += [(body.index(ankle), foot + point) for point in range(3)]
    return bones
