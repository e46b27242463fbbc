"""`Geometry`: which field is which, in what convention, and what the skeleton is."""

import dataclasses
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import UsageError, abbreviate, one_of
from .roles import LISTS, ROLES

AXES = {"opencv": (1, 1, 1), "opengl": (1, -1, -1), "pytorch3d": (-1, -1, 1)}  # The signs that lead to OpenCV's.
CHOICES: dict[str, tuple[Any, ...]] = {
    "axes": tuple(AXES),
    "direction": ("world_to_camera", "camera_to_world"),
    "row_vectors": (None, False, True),
    "points": ("world", "camera"),
    "pixel_center": (0.0, 0.5),
    "depth_kind": ("z", "distance"),
    "bbox_format": ("xywh", "xyxy"),
}
Pairs = Sequence[Sequence[int | str]]


@dataclass(frozen=True, kw_only=True)
class Geometry:
    """The roles of a set's fields, its conventions, and its skeleton. docs/geometry.md describes each argument.

    A role names a field, such as "rgb" or "npz.K". `bones` and `flip_pairs` take joints by number, from 0, or by name.
    """

    image: str | None = None
    masks: Sequence[str] = ()
    depth: str | None = None
    K: str | None = None
    R: str | None = None
    t: str | None = None
    extrinsics: str | None = None
    distortion: str | None = None
    keypoints2d: str | None = None
    keypoints3d: str | None = None
    visible: str | None = None
    bbox: str | None = None
    crowd: str | None = None
    per_instance: Sequence[str] = ()
    axes: str = "opencv"
    direction: str = "world_to_camera"
    row_vectors: bool | None = None  # None: as is usual for the axes, so only for PyTorch3D's.
    points: str = "world"
    pixel_center: float = 0.0
    depth_kind: str = "z"
    depth_scale: float = 1.0
    bbox_format: str = "xywh"
    joints: Sequence[str] = ()
    bones: Pairs = ()
    flip_pairs: Pairs | None = None  # None: not known. Empty: no joint has a twin.

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            one_of(name, getattr(self, name), choices)
        scale = self.depth_scale
        if isinstance(scale, bool) or not isinstance(scale, numbers.Real) or not 0 < float(scale) < math.inf:
            raise UsageError(f"depth_scale is {scale!r}, but must be a number above 0, such as 0.001 for millimetres.")
        plain: dict[str, Any] = {name: _texts(name, getattr(self, name)) for name in (*LISTS, "joints")}
        plain |= {"pixel_center": float(self.pixel_center), "depth_scale": float(scale)}
        for name in ("bones", "flip_pairs")[: 1 + (self.flip_pairs is not None)]:
            plain[name] = tuple(_pair(name, pair, plain["joints"]) for pair in _items(name, getattr(self, name)))
        for name, value in plain.items():
            object.__setattr__(self, name, value)
        fields = list(self.fields().values())
        if wrong := [field for field in fields if not isinstance(field, str) or not field]:
            raise UsageError(f"A role takes the name of a field, such as 'npz.K', and {wrong[0]!r} is none.")
        if twice := [field for field in fields if fields.count(field) > 1]:
            raise UsageError(f"The field {twice[0]} has two roles. Give it one.")
        if self.extrinsics and (self.R or self.t):
            raise UsageError("Give either extrinsics, or R and t.")
        flipped = [joint for pair in self.flip_pairs or () for joint in pair]
        if len(set(flipped)) < len(flipped):
            raise UsageError(f"flip_pairs has a joint twice: {self.flip_pairs}. List each pair once.")

    def fields(self) -> dict[str, str]:
        """Each role's field. The items of a list have roles such as "masks 0"."""
        found = {role: field for role in ROLES if role not in LISTS and (field := getattr(self, role)) is not None}
        return found | {f"{role} {at}": field for role in LISTS for at, field in enumerate(getattr(self, role))}

    def with_fields(self, fields: Mapping[str, str]) -> "Geometry":
        """The same conventions and skeleton, with just these roles."""
        roles: dict[str, Any] = {role: fields.get(role) for role in ROLES}
        roles |= {role: [field for key, field in fields.items() if key.startswith(role)] for role in LISTS}
        return dataclasses.replace(self, **roles)

    @property
    def on_row_vectors(self) -> bool:
        return self.axes == "pytorch3d" if self.row_vectors is None else self.row_vectors

    def as_dict(self) -> dict[str, Any]:
        """As JSON values, which is how a manifest stores it."""
        return {name: _listed(value) for name, value in vars(self).items()}

    @classmethod
    def from_dict(cls, values: Any) -> "Geometry":
        known = [field.name for field in dataclasses.fields(cls)]
        if not isinstance(values, Mapping):
            raise UsageError("A geometry is a mapping from roles to fields, with lines such as `K: npz.K`.")
        if unknown := [repr(key) for key in values if key not in known]:
            raise UsageError(
                f"A geometry has no {abbreviate(unknown)} in this release of pose-shards. It has {', '.join(known)}."
            )
        return cls(**{key: value for key, value in values.items() if value is not None})

    def described(self) -> list[tuple[str, str]]:
        """The roles, the conventions that bear on them, and the skeleton, as text."""
        posed = self.R or self.t or self.extrinsics
        bearing = {
            "axes": posed or self.points == "camera",
            "direction": posed,
            "row_vectors": posed and self.row_vectors is not None,
            "points": self.keypoints3d,
            "pixel_center": self.K or self.keypoints2d or self.bbox,
            "depth_kind": self.depth,
            "depth_scale": self.depth,
            "bbox_format": self.bbox,
        }
        lines = []
        for name, value in vars(self).items():
            if bearing.get(name, value):
                items = value if isinstance(value, tuple) else [value]
                lines.append((name, ", ".join("{}-{}".format(*n) if type(n) is tuple else str(n) for n in items)))
        return lines

    def differences(self, other: "Geometry") -> list[str]:
        """What both say, and not alike. Poses with these two cannot be in one set."""
        ours, theirs = (dict(dataclasses.replace(n, row_vectors=n.on_row_vectors).described()) for n in (self, other))
        return [name for name, text in ours.items() if theirs.get(name, text) != text]


def checked(geometry: Any) -> Geometry:
    if not isinstance(geometry, Geometry):
        raise UsageError(f"geometry must be a ps.Geometry, and this is a {type(geometry).__name__}.")
    return geometry


def _listed(value: Any) -> Any:
    return list(map(_listed, value)) if isinstance(value, tuple) else value


def _items(name: str, value: Any) -> list[Any]:
    if isinstance(value, (str, Mapping)) or not isinstance(value, (Iterable, type(None))):
        raise UsageError(f"{name} takes a list, and {value!r} is none.")
    return [] if value is None else list(value)


def _texts(name: str, value: Any) -> tuple[str, ...]:
    items = [value] if isinstance(value, str) and name in LISTS else _items(name, value)
    if wrong := [item for item in items if not isinstance(item, str)]:
        raise UsageError(f"{name} takes a list of names, and {wrong[0]!r} is no text. In YAML, put it in quotes.")
    return tuple(map(str, items))


def _pair(name: str, pair: Any, joints: tuple[str, ...]) -> tuple[int, int]:
    ends = list(pair) if isinstance(pair, Iterable) and not isinstance(pair, str) else []
    ends = [joints.index(end) if isinstance(end, str) and joints.count(end) == 1 else end for end in ends]
    most = len(joints) or math.inf
    if len(ends) != 2 or not all(isinstance(end, numbers.Integral) and 0 <= int(end) < most for end in ends):
        count = f" to {len(joints) - 1}" if joints else ""
        raise UsageError(f"{name} has {pair!r}, but takes pairs of joints: their names, or numbers from 0{count}.")
    return int(ends[0]), int(ends[1])
