"""Roles for a set that declares none. Names and shapes suggest them, and only the numbers settle conventions."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...codecs.fields import is_list_of_records
from ...errors import UsageError, abbreviate
from .. import arrays as views
from .. import bodies, cameras, depth, roles, shapes
from ..arguments import ORIGIN, Item, Key
from ..arrays import Arrays
from ..declaration import Geometry
from ..roles import ROLES, Role
from . import body_evidence, conventions, evidence
from .conventions import Poses

Fields = Mapping[str, Any]  # The values of one view, by their dotted names.
Sample = Sequence[Sequence[Fields]]  # Some views of some poses.
Candidates = Mapping[str, list[str]]  # For each role, the fields whose names and shapes suggest it.
Rig = dict[Key, str]  # The fields of a camera and of the keypoints that test it.

_RIG_ROLES = (*cameras.LENS_ROLES, *cameras.POSE_ROLES, "keypoints2d", "keypoints3d")
_MOST_RIGS = 48
_PLAINLY_2D = r"2d|\.(part|gtkps)$"
# The skeletons that tables of bodies have under these names.
_USUAL_SKELETONS = {"part": ("spin24", "smpl"), "keypoints_2d": ("4dhumans44",), "gtkps": ("smplx127",)}
_PART_NAMES = {
    "left_hand": "left_hand_pose|lhand_pose",
    "right_hand": "right_hand_pose|rhand_pose",
    "jaw": "jaw_pose",
    "left_eye": "leye_pose|left_eye_pose",
    "right_eye": "reye_pose|right_eye_pose",
}


def flattened(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and value and is_list_of_records(value):
        value = {key: [record.get(key) for record in value] for key in value[0]}
    if isinstance(value, dict):
        for key, item in value.items():
            yield from flattened(item, f"{name}.{key}" if name else str(key))
    elif value is not None:
        yield name, value


def propose(sample: Sample, tolerance: float) -> tuple[Geometry, list[str]]:
    """A geometry, and a line for each field that it leaves out for want of evidence."""
    candidates = {name: _candidates(role, sample) for name, role in ROLES.items() if role.names is not None}
    if candidates["box_scale"]:  # The centre is then that of a box, and no principal point.
        candidates["center"] = [field for field in candidates["center"] if field not in candidates["box_center"]]
    single = {role: fields[0] for role, fields in candidates.items() if len(fields) == 1}
    basics: Rig = {role: single[role] for role in ("image", "depth", "visible") if role in single}
    masks = [field for field in candidates["masks"] if field not in basics.values()]
    basics |= {Item("masks", number): field for number, field in enumerate(masks)}

    fitting, closest = _try_rigs(basics, candidates, sample, tolerance)
    # A name such as `joints` suggests both kinds of keypoints, so a set with only such names may have no 2D ones.
    if not fitting and set(candidates["keypoints2d"]) <= set(candidates["keypoints3d"]):
        fitting = _rigs_that_see(basics, candidates, sample, tolerance)
    if closest and not fitting:
        return closest, []  # The check will fail, and say by how much.
    rig, is_tied = _choose_rig(fitting) if fitting else (_unconfirmed_rig(single), False)
    geometry = _usable(basics | rig, sample) or _usable(basics, sample) or Geometry()
    geometry = _with_third_column(geometry, sample)
    geometry = _in_fitting_convention(geometry, sample, tolerance)
    geometry = _with_third_column(geometry, sample)  # Small depths show only once the 3D keypoints can be placed.
    steps = (_with_loose_keypoints, _with_box, _with_images, _with_body, _with_skeleton, _with_points)
    for add_roles in steps:
        geometry = add_roles(geometry, candidates, sample)
    return geometry, list(_left_out(geometry, candidates, fitting, is_tied))


def _candidates(role: Role, sample: Sample) -> list[str]:
    """The first value of a field that is not empty decides."""
    fits: dict[str, bool] = {}
    for view in itertools.chain.from_iterable(sample):
        for field, value in view.items():
            if field not in fits and role.is_suggested_by(field.lower().partition(".")[2] or field.lower()):
                array = shapes.as_array(role, value)
                is_too_small = role.is_image and "." in field and min(array.shape[:2], default=0) < 8
                if array.size:
                    fits[field] = shapes.fits(role, array) and not is_too_small
    return [field for field, does_fit in fits.items() if does_fit]


def arrays_of(geometry: Geometry, sample: Sample) -> Poses:
    fields, passed = geometry.fields().items(), set[Any]()
    return [
        [shapes.shaped(geometry, {key: view.get(field) for key, field in fields}, passed) for view in pose]
        for pose in sample
    ]


def _views_of(geometry: Geometry, sample: Sample) -> list[Arrays]:
    return list(itertools.chain.from_iterable(arrays_of(geometry, sample)))


def _usable(fields: Rig, sample: Sample) -> Geometry | None:
    """A geometry with these roles, if their shapes go together. `visible` is left out if it is for other joints."""
    for tried in (fields, _without(fields, "visible")):
        try:
            geometry = Geometry().with_fields(tried)
            all_intrinsics = [cameras.intrinsics(arrays) for arrays in _views_of(geometry, sample)]
        except UsageError:
            continue
        has_camera = not geometry.has_intrinsics or any(map(cameras.is_intrinsic, all_intrinsics))
        if has_camera and (geometry.has_keypoints2d or not geometry.visible):
            return geometry
    return None


def _without(fields: Rig, *role_names: str) -> Rig:
    return {key: field for key, field in fields.items() if key not in role_names}


def _rigs(candidates: Candidates, with_keypoints2d: bool) -> Iterator[Rig]:
    """Each way to fill the roles that projection needs, the fullest first."""

    def choices(*role_names: str) -> list[Rig]:
        combinations = itertools.product(*(candidates[role] for role in role_names))
        return [dict(zip(role_names, fields, strict=True)) for fields in combinations]

    for parts in itertools.product(
        [*choices("R", "t"), *choices("extrinsics"), {}],
        [*choices("distortion"), {}],
        [*choices("K"), *choices("focal", "center")],
        choices("keypoints2d") if with_keypoints2d else [{}],
        choices("keypoints3d"),
    ):
        rig = {role: field for part in parts for role, field in part.items()}
        if len(set(rig.values())) == len(rig):
            yield rig


def _try_rigs(
    basics: Rig, candidates: Candidates, sample: Sample, tolerance: float
) -> tuple[list[Geometry], Geometry | None]:
    """The rigs whose keypoints reproject in some convention, and the geometry that comes closest."""
    fitting, closest = [], []
    for rig in itertools.islice(_rigs(candidates, with_keypoints2d=True), _MOST_RIGS):
        if not (geometry := _usable(basics | rig, sample)):
            continue
        geometry = _with_third_column(geometry, sample)
        trial = conventions.trial(geometry, arrays_of(geometry, sample), tolerance, with_depth=False)
        if trial.closest:
            closest.append(trial.closest)
            if trial.fitting and trial.fitting[0].distortion == geometry.distortion:
                fitting.append(geometry)
    return fitting, min(closest, key=lambda each: each.error).geometry if closest else None


def _rigs_that_see(basics: Rig, candidates: Candidates, sample: Sample, tolerance: float) -> list[Geometry]:
    """With no 2D keypoints, the rigs that put the 3D ones in the frame and on the masks in some convention."""
    seeing = []
    for rig in itertools.islice(_rigs(candidates, with_keypoints2d=False), _MOST_RIGS):
        if not (geometry := _usable(basics | rig, sample)):
            continue
        best = conventions.trial(geometry, arrays_of(geometry, sample), tolerance, with_depth=False).fitting[0]
        with contextlib.suppress(UsageError):  # The matrix has no such layout.
            shares = evidence.sight(best, _views_of(best, sample))
            if shares and shares.in_frame >= 0.8 and (shares.on_mask is None or shares.on_mask >= 0.8):
                seeing.append(geometry)
    return seeing


def _choose_rig(fitting: list[Geometry]) -> tuple[Rig, bool]:
    """The fullest rig, and of copies the one in the fewest files. Where that leaves several, what they agree on."""
    rigs: list[Rig] = [{key: field for key, field in each.fields().items() if key in _RIG_ROLES} for each in fitting]

    def rank(rig: Rig) -> tuple[int, int]:
        return -len(rig), len({field.partition(".")[0] for field in rig.values()})

    best, *rivals = [rig for rig in rigs if rank(rig) == min(map(rank, rigs))]
    if not rivals:
        return best, False
    agreed = [
        role for role in ("K", "keypoints2d") if role in best and all(best[role] == each.get(role) for each in rivals)
    ]
    return {role: best[role] for role in agreed}, True


def _unconfirmed_rig(single: Mapping[str, str]) -> Rig:
    """With no 2D and 3D keypoints to compare, only roles that have one candidate are taken."""
    rig: Rig = {role: single[role] for role in _RIG_ROLES if role in single}
    if "K" in rig or not ("focal" in rig and "center" in rig):
        rig = _without(rig, "focal", "center")
    if ("R" in rig) != ("t" in rig) or "extrinsics" in rig:
        rig = _without(rig, "R", "t")
    return _without(rig, "keypoints3d")


def _in_fitting_convention(geometry: Geometry, sample: Sample, tolerance: float) -> Geometry:
    """Roles whose convention stays open are dropped, since a crop might move them wrongly."""
    trial = conventions.trial(geometry, arrays_of(geometry, sample), tolerance)
    undecided = set(trial.undecided())
    best = replace(next(iter(trial.fitting), geometry), **{name: getattr(geometry, name) for name in undecided})
    dropped: list[str] = []
    if undecided & {"axes", "direction", "row_vectors", "points"}:
        dropped += cameras.POSE_ROLES
    if undecided & {"axes", "points"} or (dropped and best.points == "world"):
        dropped += ["keypoints3d"] if best.keypoints2d else ["keypoints3d", "visible"]
    if best.keypoints3d and not (best.R or best.extrinsics):
        best = replace(best, points="camera")
    return best.with_fields(_without(best.fields(), *dropped))


def _spare(geometry: Geometry, candidates: Candidates, role: str) -> list[str]:
    return [field for field in candidates[role] if field not in geometry.fields().values()]


def _tried_with(geometry: Geometry, sample: Sample, **changes: Any) -> tuple[Geometry, list[Arrays]]:
    """The changed geometry and its views. There are no views if the shapes do not go together."""
    changed = replace(geometry, **changes)
    try:
        return changed, _views_of(changed, sample)
    except UsageError:
        return changed, []


def _with_third_column(geometry: Geometry, sample: Sample) -> Geometry:
    is_depth = evidence.third_columns(geometry, _views_of(geometry, sample)).get("visibility")
    return replace(geometry, third_column="depth") if is_depth and geometry.keypoints3d else geometry


def _with_loose_keypoints(geometry: Geometry, candidates: Candidates, sample: Sample) -> Geometry:
    """Tables of bodies have no camera. Their 3D keypoints are in camera space if they look like the 2D ones."""
    if geometry.keypoints3d or geometry.R or geometry.extrinsics or not geometry.image:
        return geometry
    flat = [field for field in _spare(geometry, candidates, "keypoints2d") if re.search(_PLAINLY_2D, field.lower())]
    if not geometry.keypoints2d and flat:
        tried, viewed = _tried_with(geometry, sample, keypoints2d=min(flat, key=len))
        geometry = tried if viewed else geometry
    fitting = []
    for field in _spare(geometry, candidates, "keypoints3d") if geometry.keypoints2d else ():
        tried, viewed = _tried_with(geometry, sample, keypoints3d=field, points="camera")
        misfit = evidence.weak_perspective_misfit(tried, viewed)
        # Another copy of the 2D keypoints would fit too, so the name must say 3D.
        if misfit is not None and misfit < 0.25 and re.search(r"3d|\.s$|cam", field.lower()):
            fitting.append(tried)
    # With intrinsics, only a reprojection counts, and that has failed.
    return fitting[0] if fitting and not geometry.has_intrinsics else geometry


def _with_box(geometry: Geometry, candidates: Candidates, sample: Sample) -> Geometry:
    centers, scales = candidates["box_center"], candidates["box_scale"]
    if len(centers) == len(scales) == 1 and centers[0] not in geometry.fields().values():
        tried, viewed = _tried_with(geometry, sample, box_center=centers[0], box_scale=scales[0])
        if viewed and not any(evidence.centred_boxes(tried, viewed).values()):
            return tried
    fields = _spare(geometry, candidates, "bbox")
    fields = [field for field in fields if not re.search("face|hand|head", field.lower())] or fields
    if len(fields) != 1:
        return geometry
    boxed, viewed = _tried_with(geometry, sample, bbox=fields[0])
    if not viewed:
        return geometry
    named = next((name for name in ("xyxy", "xywh") if name in fields[0].lower()), None)
    bbox_format = evidence.box_format(boxed, viewed) or named
    if bbox_format is None and evidence.box_fit(boxed, viewed, "xyxy").holding > 0.95:
        bbox_format = "xyxy"  # A width and a height that are read as a corner would cut off keypoints.
    return replace(boxed, bbox_format=bbox_format) if bbox_format else geometry


def _with_images(geometry: Geometry, candidates: Candidates, sample: Sample) -> Geometry:
    for role in ("normals", "images"):
        for field in _spare(geometry, candidates, role):
            key = Item(role, len(getattr(geometry, role)))
            tried, viewed = _tried_with(geometry, sample, **{role: [*getattr(geometry, role), field]})
            viewed = [arrays for arrays in viewed if key in arrays]
            if not viewed or any(len(set(shapes.image_sizes(arrays).values())) > 1 for arrays in viewed):
                continue
            if role == "images":
                geometry = tried
            elif axes := _normal_axes(tried, viewed, key):
                normal_axes = None if axes == geometry.axes else axes
                if not geometry.normals or normal_axes == geometry.normal_axes:
                    geometry = replace(tried, normal_axes=normal_axes)
    return geometry


def _normal_axes(geometry: Geometry, viewed: Sequence[Arrays], key: Key) -> str | None:
    """The axes in which a normal map fits the depth map, or else faces the camera as those of the camera do."""
    if fits := [fit for arrays in viewed if (fit := depth.fit_by_axes(geometry, arrays, arrays[key]))]:
        means = {axes: np.mean([fit[axes] for fit in fits]) for axes in cameras.AXES}
        best = max(means, key=lambda axes: means[axes] + 0.02 * (axes == geometry.axes))
        return best if means[best] > 0.8 else None
    z = []
    for arrays in viewed:
        vectors = depth.decode(arrays[key])
        z += vectors[depth.spread_over(depth.is_foreground(vectors), 200)][:, 2].tolist()
    facing = np.array(z) * cameras.AXES[geometry.axes][2] < 0.1
    return geometry.axes if z and facing.mean() > 0.95 else None


def _with_body(geometry: Geometry, candidates: Candidates, sample: Sample) -> Geometry:
    """The orientation must hold some part of the 3D keypoints still, and the translation must follow one of them."""
    with_orient = _with_orient(geometry, candidates, sample)
    if with_orient is None:
        return geometry
    geometry = with_orient
    for field in _spare(geometry, candidates, "body_translation"):
        tried, viewed = _tried_with(geometry, sample, body_translation=field)
        fit = body_evidence.root_fit(viewed)
        if fit is None:
            continue
        root = int(fit.spreads.argmin())
        stands_out = (fit.spreads <= 2 * fit.spreads[root] + 1e-4).sum() == 1
        if body_evidence.turns_about_origin(tried, viewed):
            geometry = replace(tried, body_root=ORIGIN)
            break
        if stands_out and fit.spreads[root] < 0.1 and fit.lengths[root] < 2:
            geometry = replace(tried, body_root=root)
            break
    return _with_joint_rotations(geometry, candidates, sample) if geometry.body_orient else geometry


def _with_orient(geometry: Geometry, candidates: Candidates, sample: Sample) -> Geometry | None:
    """Return the geometry with a field for the global rotation, or with a whole vector that begins with it."""
    choices: list[dict[str, Any]] = [{"body_orient": field} for field in _spare(geometry, candidates, "body_orient")]
    for field in _spare(geometry, candidates, "body_pose"):
        choices += [{"body_pose": field, "body_model": model} for model in _models_for(field)]
    for changes in choices:
        if not geometry.keypoints3d:
            # With no 3D keypoints to test it on, only the convention of SPIN's and BEDLAM's tables speaks for a vector.
            if not geometry.box_center or not re.search(r"\.(pose|pose_cam|body_pose)$", changes.get("body_pose", "")):
                continue
            changes["points"] = "camera"
        tried, viewed = _tried_with(geometry, sample, **changes)
        if not any(bodies.global_rotations(tried, arrays) is not None for arrays in viewed):
            continue
        spreads = body_evidence.orient_fit(tried, viewed)
        if not geometry.keypoints3d or (spreads and spreads["declared"] < min(0.1, spreads["ignored"] / 4)):
            return tried
    return None if not geometry.keypoints3d else geometry


def _models_for(field: str) -> list[str]:
    """A field's name may say its model. Else only lengths that no other model has can tell."""
    named = [model for model in bodies.MODELS if re.search(rf"(^|[._]){model}([._]|$)", field.lower())]
    return named or ["smpl", "smplh", "smplx"]


def _with_joint_rotations(geometry: Geometry, candidates: Candidates, sample: Sample) -> Geometry:
    """The other fields of a body lie beside its orientation."""
    folder = str(geometry.body_orient).rpartition(".")[0]
    poses = _spare(geometry, candidates, "body_pose")
    poses = [field for field in poses if field.rpartition(".")[0] == folder] or poses
    parts = {
        part: field
        for part, names in _PART_NAMES.items()
        for field in poses
        if re.fullmatch(names, field.lower().rpartition(".")[2])
    }
    poses = [field for field in poses if field not in parts.values()]
    poses = [field for field in poses if "body" in field.lower().rpartition(".")[2]] or poses
    if len(poses) != 1:
        return geometry
    models = ["smplx"] if "jaw" in parts else _models_for(poses[0])
    for model in (*models, None):
        tried, viewed = _tried_with(geometry, sample, body_pose=poses[0], body_model=model, body_parts=parts)
        if viewed:
            return tried
    return geometry


def _with_skeleton(geometry: Geometry, candidates: Candidates, sample: Sample) -> Geometry:
    """Name the joints of a table of bodies. Where there are 3D keypoints, its left and right bones must be as long."""
    names = _USUAL_SKELETONS.get(str(geometry.keypoints2d).rpartition(".")[2], ()) if geometry.box_center else ()
    for name in names:
        tried, viewed = _tried_with(geometry, sample, joints=name)
        if viewed and (body_evidence.skeleton_misfit(tried, viewed) or 0) < 0.15:
            return tried
    return geometry


def _with_points(geometry: Geometry, candidates: Candidates, sample: Sample) -> Geometry:
    for field in _spare(geometry, candidates, "points3d") if geometry.keypoints3d else ():
        key = Item("points3d", len(geometry.points3d))
        tried, viewed = _tried_with(geometry, sample, points3d=[*geometry.points3d, field])
        if _are_near_keypoints(viewed, key):
            geometry = tried
    for field in _spare(geometry, candidates, "points2d") if geometry.has_keypoints2d else ():
        key = Item("points2d", len(geometry.points2d))
        tried, viewed = _tried_with(geometry, sample, points2d=[*geometry.points2d, field])
        shares = evidence.sight(tried, viewed, key)
        faults = evidence.units(tried, viewed) | evidence.third_columns(tried, viewed)
        if shares and shares.in_frame > 0.8 and not any(faults.values()):
            geometry = tried
    return geometry


def _are_near_keypoints(viewed: Sequence[Arrays], key: Key) -> bool:
    """Whether more 3D points lie about the keypoints in every view, and so are in their frame and unit."""
    near = []
    for arrays in viewed:
        points, known = views.positions_of(arrays.get(key), 3)
        joints, known_joints = views.keypoints(arrays, "keypoints3d")
        if known.any() and known_joints.any():
            points, joints = points[known], joints[known_joints]
            size = np.linalg.norm(np.ptp(joints, 0))
            near.append(np.median(np.linalg.norm(points - joints.mean(0), axis=1)) < size)
    return bool(near) and all(near)


def _left_out(geometry: Geometry, candidates: Candidates, fitting: list[Geometry], is_tied: bool) -> Iterator[str]:
    named: set[str] = set()
    for role in candidates:
        spare = [field for field in _spare(geometry, candidates, role) if field not in named]
        confirmed = [
            field for field in spare if role in _RIG_ROLES and any(getattr(each, role) == field for each in fitting)
        ]
        taken = None if roles.of(role).takes_list else geometry.argument(role)
        if role == "extrinsics":
            taken = taken or geometry.R
        if role == "box_scale" and not candidates["box_center"]:
            continue
        if confirmed and taken:
            yield f"{role}: {abbreviate(confirmed)} fits too, and has no role since {taken} has it"
        elif confirmed and is_tied:
            yield f"{role}: {' or '.join(confirmed)} fits, but so do several choices of fields, and none is taken"
        elif spare and not taken:
            yield f"{role}: it may be {abbreviate(spare)}, but the data does not show that, or its convention"
        else:
            continue
        named.update(confirmed or spare)
