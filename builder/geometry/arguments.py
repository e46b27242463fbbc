"""The arguments of a `Geometry`, apart from what checks them. The functions in the table of roles need only these."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

DEFAULT_TOLERANCE = 1.0
BODY_PARTS = ("left_hand", "right_hand", "jaw", "left_eye", "right_eye")  # Each is a role.
ORIGIN = "origin"  # The `body_root` of a body that turns about the origin of its model.
Pairs = Sequence[Sequence[int | str]]


class Item(NamedTuple):
    """One field of a role that takes a list, such as the second of `masks`."""

    role: str
    number: int


Key = str | Item  # The name of a role, or an item of one that takes a list.


def role_name(key: Key) -> str:
    return key.role if isinstance(key, Item) else key


class HashableDict(dict[str, Any]):
    """The value of `Geometry.pairs` and of `Geometry.body_parts`. It has a hash, as the geometry must."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


@dataclass(frozen=True, kw_only=True)
class Arguments:
    """`Geometry` describes each."""

    image: str | None = None
    masks: Sequence[str] = ()
    depth: str | None = None
    images: Sequence[str] = ()
    normals: Sequence[str] = ()
    K: str | None = None
    focal: str | None = None
    center: str | None = None
    R: str | None = None
    t: str | None = None
    extrinsics: str | None = None
    distortion: str | None = None
    keypoints2d: str | None = None
    keypoints3d: str | None = None
    visible: str | None = None
    points2d: Sequence[str] = ()
    points3d: Sequence[str] = ()
    bbox: str | None = None
    box_center: str | None = None
    box_scale: str | None = None
    body_model: str | None = None
    body_orient: str | None = None
    body_pose: str | None = None
    body_parts: Mapping[str, str] = dataclasses.field(default_factory=HashableDict)
    body_translation: str | None = None
    body_root: int | str | None = None
    crowd: str | None = None
    per_instance: Sequence[str] = ()
    unchanged: Sequence[str] = ()
    lens: str = "pinhole"
    axes: str = "opencv"
    direction: str = "world_to_camera"
    row_vectors: bool | None = None
    points: str = "world"
    pixel_center: float = 0.0
    depth_kind: str = "z"
    depth_scale: float = 1.0
    bbox_format: str = "xywh"
    third_column: str | None = None
    normal_axes: str | None = None
    body_mirror: str = "x"
    joints: Sequence[str] = ()  # Or the name of a skeleton.
    bones: Pairs = ()
    flip_pairs: Pairs | None = None
    pairs: Mapping[str, Pairs] = dataclasses.field(default_factory=HashableDict)
    tolerance: float | None = None
    tracks: bool = False

    def argument(self, role: str) -> Any:
        """Return the field of a role, its list of fields, or None."""
        return self.body_parts.get(role) if role in BODY_PARTS else getattr(self, role)

    def field_of(self, key: Key) -> str:
        """The field of a role, or of an item of one that takes a list."""
        field: str = getattr(self, key.role)[key.number] if isinstance(key, Item) else self.argument(key)
        return field

    def pairs_of(self, key: Key) -> Any:
        """What `pairs` lists for the field of this role, or None. The keypoints have `flip_pairs` instead."""
        return self.pairs.get(self.field_of(key))

    @property
    def on_row_vectors(self) -> bool:
        """`row_vectors`, with its default filled in."""
        return self.axes == "pytorch3d" if self.row_vectors is None else self.row_vectors

    @property
    def pixel_tolerance(self) -> float:
        """`tolerance`, with its default filled in."""
        return DEFAULT_TOLERANCE if self.tolerance is None else self.tolerance

    @property
    def has_intrinsics(self) -> bool:
        """Whether K is declared, in either form."""
        return bool(self.K or self.focal)

    @property
    def has_lens(self) -> bool:
        """Whether the camera is more than a pinhole."""
        return bool(self.distortion or self.lens == "fisheye")

    @property
    def has_boxes(self) -> bool:
        """Whether boxes are declared, in either form."""
        return bool(self.bbox or self.box_center)

    @property
    def has_keypoints2d(self) -> bool:
        """Whether 2D keypoints are stored, or can be projected."""
        return bool(self.keypoints2d or (self.keypoints3d and self.has_intrinsics))
