"""`Geometry`: which field is which, in what convention, and what the skeleton is."""

import dataclasses
import math
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..codecs.fields import pick
from ..errors import UsageError, abbreviate, one_of
from . import bodies, cameras, roles, shapes, skeletons
from .arguments import BODY_PARTS, ORIGIN, Arguments, HashableDict, Item, Key, role_name
from .roles import ROLES

CHOICES: dict[str, tuple[Any, ...]] = {
    "axes": tuple(cameras.AXES),
    "direction": ("world_to_camera", "camera_to_world"),
    "row_vectors": (None, False, True),
    "points": ("world", "camera"),
    "pixel_center": (0.0, 0.5),
    "depth_kind": ("z", "distance"),
    "bbox_format": ("xywh", "xyxy"),
    "third_column": (None, "visibility", "depth"),
    "normal_axes": (None, *cameras.AXES),
    "body_mirror": tuple(bodies.MIRRORS),
    "body_model": (None, *bodies.MODELS),
    "lens": ("pinhole", "fisheye"),
    "tracks": (False, True),
}


@dataclass(frozen=True, kw_only=True)
class Geometry(Arguments):
    """The roles of a set's fields, its conventions, and its skeleton. docs/geometry.md has the shapes.

    A role names a field, such as "rgb" or "npz.K". Every argument is optional.

    Args:
        image: The image that is drawn on and exported.
        masks: Images of ids, in which 0 is the background.
        depth: A depth map.
        images: More images that are interpolated, such as albedo.
        normals: Normal maps, in camera space.
        K: The intrinsic matrix.
        focal: The focal length in pixels. With `center`, it takes the place of `K`.
        center: The principal point.
        R: The camera's rotation, as a matrix or a rotation vector.
        t: The camera's translation.
        extrinsics: One matrix in the place of `R` and `t`.
        distortion: OpenCV's 4, 5, 8, 12 or 14 coefficients.
        keypoints2d: The joints in pixels.
        keypoints3d: The joints in space.
        visible: 0 for each joint that is not visible.
        points2d: More points in pixels, such as face landmarks.
        points3d: More points in the frame of `keypoints3d`, such as vertices.
        bbox: The box of each instance.
        box_center: The centre of each instance's box. With `box_scale`, it takes the place of `bbox`.
        box_scale: The side of the box over 200, as in SPIN's tables.
        body_model: "smpl", "smplh", "smplx", "mano" or "smal". It brings the pairs and the mirror's axis.
        body_orient: The global rotation of a body model, in the frame of `keypoints3d`.
        body_pose: The rotations of its joints, without the root's. With `body_model`, it may be the whole vector.
        body_parts: The fields of the "left_hand", the "right_hand", the "jaw", the "left_eye" and the "right_eye".
        body_translation: Its translation.
        body_root: The root's number or name among the keypoints, or a field with its rest position. "origin" for a body
            that turns about the origin, as EasyMocap's does.
        crowd: True for each instance that is a crowd.
        per_instance: Other fields with an item for each instance.
        unchanged: Fields that look geometric, but that a crop rightly leaves alone.
        lens: "pinhole", or "fisheye", for which `distortion` is OpenCV's k1 to k4.
        axes: Those of camera space: "opencv", "opengl" or "pytorch3d".
        direction: Of the extrinsics: "world_to_camera" or "camera_to_world".
        row_vectors: Whether R acts as `X R`. By default it does only for PyTorch3D's axes.
        points: The frame of 3D points and of the body: "world" or "camera".
        pixel_center: Both coordinates of the first pixel's centre: 0 or 0.5.
        depth_kind: "z", or "distance" along the ray.
        depth_scale: What depth is multiplied by to be in the unit of `t`.
        bbox_format: "xywh" or "xyxy".
        third_column: What 2D points with three columns have there: "visibility" or "depth". By default it is a
            visibility, and `check` and `crop` object if it looks like none.
        normal_axes: The axes of the normal maps, if they are not `axes`.
        body_mirror: The axis of the body model that leads from right to left: "x" for SMPL, "y" for SMAL.
        joints: The names of the keypoints, or that of a skeleton such as "coco", which brings its bones and pairs.
        bones: Pairs of joints, by name or by number from 0.
        flip_pairs: The joints that a mirror swaps. None means not known, and [] that no joint has a twin.
        pairs: For other fields, what a mirror swaps: their items from 0, or the ids of a mask.
        tolerance: How many pixels a keypoint may be off, for `check` and the viewer. The default is 1.
        tracks: The keypoints follow individuals through a recording, with the outliers of a tracker. A view is then
            judged by its median joint, not its worst, and an individual with no position in a row is no instance there.

    Raises:
        UsageError: An argument is of the wrong kind, or contradicts another.
    """

    def __post_init__(self) -> None:
        if isinstance(self.body_model, str):
            self._set("body_model", re.sub(r"[\W_]", "", self.body_model.lower()))
        for name, choices in CHOICES.items():
            one_of(name, getattr(self, name), choices)
        self._settle_numbers()
        self._settle_skeleton()
        self._settle_body()
        self._settle_roles()
        self._settle_pairs()

    def _set(self, name: str, value: Any) -> None:
        """Arguments are stored in one hashable form, so that equal geometries compare equal."""
        object.__setattr__(self, name, value)

    def _settle_numbers(self) -> None:
        if not _is_number(self.depth_scale) or not 0 < self.depth_scale < math.inf:
            raise UsageError(
                f"depth_scale is {self.depth_scale!r}, but must be a number above 0, such as 0.001 for millimetres."
            )
        self._set("depth_scale", float(self.depth_scale))
        self._set("pixel_center", float(self.pixel_center))
        if self.tolerance is not None:
            if not _is_number(self.tolerance) or not 0 <= self.tolerance < math.inf:
                raise UsageError(f"tolerance is {self.tolerance!r}, but must be a number of pixels, 0 or more.")
            self._set("tolerance", float(self.tolerance))

    def _settle_skeleton(self) -> None:
        if isinstance(self.joints, str):
            skeleton = skeletons.named(self.joints)
            self._set("joints", skeleton.joints)
            self._set("bones", _items("bones", self.bones) or skeleton.bones)
            if self.flip_pairs is None:
                self._set("flip_pairs", skeleton.flip_pairs)
        joints = _texts("joints", self.joints)
        self._set("joints", joints)
        self._set("bones", _pairs("bones", self.bones, joints))
        if self.flip_pairs is not None:
            self._set("flip_pairs", _twins("flip_pairs", self.flip_pairs, joints))
        root: Any = self.body_root
        if isinstance(root, str) and root in joints:
            self._set("body_root", joints.index(root))
        elif root is not None and not isinstance(root, str):
            if isinstance(root, bool) or not _is_index(root, len(joints)):
                raise UsageError(f"body_root is {root!r}, but must be a joint's name or its number from 0, or a field.")
            self._set("body_root", int(root))

    def _settle_body(self) -> None:
        if not isinstance(self.body_parts, Mapping) or not set(self.body_parts) <= set(BODY_PARTS):
            raise UsageError(f"body_parts maps {', '.join(BODY_PARTS)} to their fields, and is {self.body_parts!r}.")
        self._set("body_parts", HashableDict(self.body_parts))
        if self.body_model == "smal":
            self._set("body_mirror", "y")
        elif self.body_model and self.body_mirror != "x":
            raise UsageError(f"{self.body_model} has its left and right along x. Leave out body_mirror.")

    def _settle_roles(self) -> None:
        for role in ROLES.values():
            if role.takes_list:
                value = getattr(self, role.name)
                self._set(role.name, _texts(role.name, [value] if isinstance(value, str) else value))
        seen = set()
        for key, field in self.fields().items():
            if not isinstance(field, str) or not field:
                raise UsageError(f"A role takes the name of a field, such as 'npz.K', and {field!r} is none.")
            # A field that has an item for each instance may also be one that a crop leaves alone.
            if role_name(key) == "unchanged" and field in self.per_instance:
                continue
            if field in seen:
                raise UsageError(f"The field {field} has two roles. Give it one.")
            seen.add(field)
        if self.extrinsics and (self.R or self.t):
            raise UsageError("Give either extrinsics, or R and t.")
        if self.K and (self.focal or self.center):
            raise UsageError("Give either K, or focal and center.")
        if bool(self.focal) != bool(self.center):
            raise UsageError("focal and center take the place of K together. Give both.")
        if bool(self.box_center) != bool(self.box_scale) or (self.bbox and self.box_center):
            raise UsageError("Give either bbox, or both box_center and box_scale.")

    def _settle_pairs(self) -> None:
        if not isinstance(self.pairs, Mapping):
            raise UsageError(f"pairs maps fields to lists of pairs, as in {{'seg': [(3, 4)]}}, not {self.pairs!r}.")
        swaps = {field: roles.of(key).swaps for key, field in self.fields().items()}
        settled = HashableDict()
        for field, given in self.pairs.items():
            if not swaps.get(field):
                raise UsageError(
                    f"pairs names {field!r}, which has no role that a mirror swaps. List it under masks, points2d or "
                    "points3d, or as body_pose."
                )
            pairs = _twins(f"pairs[{field!r}]", given, self.joints if swaps[field] == "joints" else ())
            if swaps[field] == "ids" and any(0 in pair for pair in pairs):
                raise UsageError(f"pairs[{field!r}] has the id 0, which is the background of a mask.")
            if swaps[field] != "joints":
                settled[field] = pairs
            elif self.flip_pairs in (None, pairs):
                self._set("flip_pairs", pairs)
            else:
                raise UsageError(f"The pairs of {field} are those of the joints. Give them once, as flip_pairs.")
        self._set("pairs", settled)

    def project(self, row: Mapping[str, Any]) -> np.ndarray:
        """Project a row's 3D keypoints with its camera and lens.

        Args:
            row: A view, pose or clip with the fields that this geometry names, as stored or cropped.

        Returns:
            The pixels as (J, 2), after axes for frames, views and instances if the row has those. A joint
            is NaN if it has no position, is behind the camera, or is outside what the lens covers.

        Raises:
            UsageError: The geometry or the row lacks the 3D keypoints or a part of the camera.
        """
        if not self.keypoints3d or not self.has_intrinsics:
            raise UsageError("project needs the roles keypoints3d, and K or focal and center.")
        needed: dict[Key, str] = {key: field for key, field in self.fields().items() if key in roles.KEYPOINT_ROLES}
        is_clip = type(row.get("frames")) is list and all(type(frame) is int for frame in row["frames"])
        axis = "frames" if is_clip else "views"
        if type(row.get(axis)) is not list:
            return self._project_view(row, needed)
        # A column is a plain list if it has an item for each frame or view. The views of a clip hold for all frames.
        lists = [name for name, value in row.items() if type(value) is list and name not in ("frames", "views")]
        items = [{**row, **{name: row[name][at] for name in lists}, axis: None} for at in range(len(row[axis]))]
        if axis == "frames" and "views" in row:
            return np.stack(list(map(self.project, items)))
        return np.stack([self._project_view(item, needed) for item in items])

    def _project_view(self, row: Mapping[str, Any], fields: Mapping[Key, str]) -> np.ndarray:
        arrays = shapes.shaped(self, {key: pick(dict(row), field) for key, field in fields.items()}, set())
        needed = ["keypoints3d", *cameras.LENS_ROLES, *(cameras.POSE_ROLES if self.points == "world" else ())]
        if lacking := [fields[role] for role in needed if role in fields and role not in arrays]:
            raise UsageError(f"The row has no {abbreviate(lacking)}, which project needs.")
        pixels = cameras.projected(self, arrays)
        assert pixels is not None
        return pixels

    def fields(self) -> dict[Key, str]:
        """The field of each role that is set. The fields of a role that takes a list are under (role, number)."""
        fields: dict[Key, str] = {}
        for role in ROLES.values():
            value = self.argument(role.name)
            if role.takes_list:
                fields |= {Item(role.name, number): field for number, field in enumerate(value)}
            elif value is not None and not (role.name == "body_root" and _is_no_field(value)):
                fields[role.name] = value
        return fields

    def with_fields(self, fields: Mapping[Key, str]) -> "Geometry":
        """The same conventions and skeleton with just these roles, given as `fields` gives them."""
        changes: dict[str, Any] = {}
        for role in ROLES.values():
            named = [field for key, field in fields.items() if role_name(key) == role.name]
            changes[role.name] = named if role.takes_list else next(iter(named), None)
        parts = {part: changes.pop(part) for part in BODY_PARTS}
        changes["body_parts"] = {part: field for part, field in parts.items() if field}
        if not (changes["box_center"] and changes["box_scale"]):
            changes["box_center"] = changes["box_scale"] = None
        if _is_no_field(self.body_root) and "body_root" not in fields:
            changes["body_root"] = self.body_root
        if not (changes["focal"] and changes["center"]):
            changes["focal"] = changes["center"] = None
        own = self.fields()
        changes["pairs"] = {field: self.pairs[own[key]] for key, field in fields.items() if own.get(key) in self.pairs}
        return dataclasses.replace(self, **changes)

    def as_dict(self) -> dict[str, Any]:
        """Every argument, as JSON values."""
        return {name: _as_json(value) for name, value in vars(self).items()}

    def as_stored(self) -> dict[str, Any]:
        """The arguments that differ from their defaults, as JSON values. This is what a manifest holds."""
        defaults = Geometry().as_dict()
        return {name: value for name, value in self.as_dict().items() if value != defaults[name]}

    @classmethod
    def from_dict(cls, values: Any) -> "Geometry":
        """The inverse of `as_dict` and `as_stored`.

        Raises:
            UsageError: A key is no argument, or a value is wrong.
        """
        known = [field.name for field in dataclasses.fields(cls)]
        if not isinstance(values, Mapping):
            raise UsageError("A geometry is a mapping from roles to fields, with lines such as `K: npz.K`.")
        if unknown := [repr(key) for key in values if key not in known]:
            raise UsageError(
                f"A geometry has no {abbreviate(unknown)} in this release of pose-shards. It has {', '.join(known)}."
            )
        return cls(**{key: value for key, value in values.items() if value is not None})

    def described(self) -> list[tuple[str, str]]:
        """The roles, the conventions that bear on them, and the skeleton, as names and texts."""
        is_posed = self.R or self.t or self.extrinsics
        has_body = self.body_orient or self.body_pose or self.body_translation
        bears = {
            "axes": is_posed or self.points == "camera" or self.normals,
            "direction": is_posed,
            "row_vectors": is_posed and self.row_vectors is not None,
            "lens": self.has_lens,
            "points": self.keypoints3d or self.points3d or has_body,
            "pixel_center": self.has_intrinsics or self.keypoints2d or self.points2d or self.has_boxes,
            "depth_kind": self.depth,
            "depth_scale": self.depth,
            "bbox_format": self.bbox,
            "body_root": self.body_root is not None,
            "body_mirror": self.body_orient or self.body_pose,
            "tolerance": self.tolerance is not None,
        }
        return [(name, _as_text(value)) for name, value in vars(self).items() if bears.get(name, value)]

    def differences(self, other: "Geometry") -> list[str]:
        """The arguments that both set, and not alike. Poses with two such geometries cannot be in one set."""
        ours = dict(dataclasses.replace(self, row_vectors=self.on_row_vectors).described())
        theirs = dict(dataclasses.replace(other, row_vectors=other.on_row_vectors).described())
        ours.pop("per_instance", None)  # These lists are joined, since a field in one says nothing about the others.
        return [name for name, text in ours.items() if theirs.get(name, text) != text]

    def merged_into(self, stored: "Geometry") -> "Geometry":
        """A stored geometry with what this one adds to it. The two must have no `differences`."""
        added = {name: getattr(self, name) for name, _ in self.described()}
        added["flip_pairs"] = self.flip_pairs if stored.flip_pairs is None else stored.flip_pairs
        added["per_instance"] = list(dict.fromkeys([*stored.per_instance, *self.per_instance]))
        return dataclasses.replace(stored, **added)


def checked(geometry: Any) -> Geometry:
    if not isinstance(geometry, Geometry):
        raise UsageError(f"geometry must be a ps.Geometry, and this is a {type(geometry).__name__}.")
    return geometry


def _is_no_field(body_root: object) -> bool:
    return isinstance(body_root, int) or body_root == ORIGIN


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    return list(map(_as_json, value)) if isinstance(value, tuple) else value


def _as_text(value: Any) -> str:
    if isinstance(value, dict):
        return "; ".join(f"{field}: {_as_text(pairs) or 'none'}" for field, pairs in sorted(value.items()))
    if isinstance(value, tuple):
        return ", ".join(f"{item[0]}-{item[1]}" if isinstance(item, tuple) else item for item in value)
    return str(value)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _is_index(value: Any, count: int) -> bool:
    """A `count` of 0 means that it is not known."""
    return isinstance(value, numbers.Integral) and 0 <= int(value) < (count or math.inf)


def _items(name: str, value: Any) -> list[Any]:
    if value is None:
        return []
    if isinstance(value, (str, Mapping)) or not isinstance(value, Iterable):
        raise UsageError(f"{name} takes a list, and {value!r} is none.")
    return list(value)


def _texts(name: str, value: Any) -> tuple[str, ...]:
    items = _items(name, value)
    if wrong := [item for item in items if not isinstance(item, str)]:
        raise UsageError(f"{name} takes a list of names, and {wrong[0]!r} is no text. In YAML, put it in quotes.")
    return tuple(map(str, items))


def _pairs(name: str, value: Any, joints: Sequence[str]) -> tuple[tuple[int, int], ...]:
    pairs = []
    for pair in _items(name, value):
        ends = list(pair) if isinstance(pair, Iterable) and not isinstance(pair, str) else []
        ends = [joints.index(end) if isinstance(end, str) and joints.count(end) == 1 else end for end in ends]
        if len(ends) != 2 or not all(_is_index(end, len(joints)) for end in ends):
            allowed = f"joints: their names, or numbers from 0 to {len(joints) - 1}" if joints else "numbers from 0"
            raise UsageError(f"{name} has {pair!r}, but takes pairs of {allowed}.")
        pairs.append((int(ends[0]), int(ends[1])))
    return tuple(pairs)


def _twins(name: str, value: Any, joints: Sequence[str]) -> tuple[tuple[int, int], ...]:
    """Pairs in which nothing has two twins. A joint that is paired with itself has none."""
    pairs = _pairs(name, value, joints)
    ends = [end for pair in pairs for end in set(pair)]
    if len(set(ends)) < len(ends):
        raise UsageError(f"{name} has a joint twice: {pairs}. List each pair once.")
    return pairs
