"""Roles for a set that declares none. Names and shapes suggest them, and only the numbers settle conventions."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..errors import UsageError, abbreviate
from . import arrays as views
from . import conventions, faults
from .conventions import Poses
from .declaration import Geometry

Fields = Mapping[str, Any]  # Of one view, by their dotted names.
_POINTS = r"key_?p|kp|joint|landmark|point|pts|^j_?[23]d|^[suxp]$|uv|xy"
_NAMES = {
    "image": r"^(rgba?|images?|img|colou?r|photo|frame|png|jpe?g)$",
    "masks": r"seg|mask|silhouette",
    "depth": r"depth",
    "K": r"(^|[._])k$|intrin|cam(era)?_?mat|calib",
    "R": r"(^|[._])r($|_)|rot",
    "t": r"(^|[._])t($|_)|tvec|trans|position|location|cent(er|re)",
    "extrinsics": r"",
    "distortion": r"dist(ortion|_?coef|$)|(^|[._])d$",
    "keypoints2d": rf"{_POINTS}|2d|^part$",
    "keypoints3d": rf"{_POINTS}|3d",
    "visible": r"vis(ib|$|_)|valid",
    "bbox": r"box",
}
_OTHER_DIMENSION = {"keypoints2d": "3d|xyz|world", "keypoints3d": "2d|uv|pixel"}
_CAMERA = ("K", "R", "t", "extrinsics", "distortion", "keypoints2d", "keypoints3d")
_MOST_TRIED = 48


def flattened(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from flattened(item, f"{name}.{key}" if name else str(key))
    elif value is not None:
        yield name, value


def _candidates(role: str, poses: Sequence[Sequence[Fields]]) -> list[str]:
    found: dict[str, bool] = {}
    for field, value in (item for pose in poses for view in pose for item in view.items()):
        words = field.lower().partition(".")[2] or field.lower()
        words = field.lower() if role in views.PICTURES and "." not in field else words
        if field not in found and re.search(_NAMES[role], words.rpartition(".")[2] if role == "image" else words):
            array = views.as_array(role, value)
            if array.size:
                found[field] = views.fits(role, array) and not re.search(_OTHER_DIMENSION.get(role, "$^"), words)
                found[field] &= role not in views.PICTURES or "." not in field or min(array.shape[:2], default=0) >= 8
    return [field for field, fits in found.items() if fits]


def arrays_of(geometry: Geometry, poses: Sequence[Sequence[Fields]]) -> Poses:
    fields = geometry.fields().items()
    return [
        [views.shaped(geometry, {role: view.get(field) for role, field in fields}, set()) for view in pose]
        for pose in poses
    ]


def _rigs(found: Mapping[str, list[str]]) -> Iterator[dict[str, str]]:
    """Each way to fill the roles that reprojection needs, the fullest first."""
    posed = [{"R": R, "t": t} for R in found["R"] for t in found["t"]]
    posed += [{"extrinsics": field} for field in found["extrinsics"]]
    lenses = [*({"distortion": field} for field in found["distortion"]), {}]
    for pose, lens, K, flat, deep in itertools.product(
        [*posed, {}], lenses, found["K"], found["keypoints2d"], found["keypoints3d"]
    ):
        yield {"K": K, "keypoints2d": flat, "keypoints3d": deep, **pose, **lens}


def propose(poses: Sequence[Sequence[Fields]], tolerance: float) -> tuple[Geometry, list[str]]:
    """A geometry, and a line for each field that it leaves out for want of evidence."""
    found = {role: _candidates(role, poses) for role in _NAMES}
    only = {role: fields[0] for role, fields in found.items() if len(fields) == 1 and role != "masks"}
    plain: dict[str, str] = {role: only[role] for role in ("image", "depth", "visible") if role in only}
    plain |= {f"masks {at}": field for at, field in enumerate(found["masks"]) if field not in plain.values()}
    fitting: list[Geometry] = []
    nearest = []
    for rig in itertools.islice(_rigs(found), _MOST_TRIED):
        if geometry := _usable(plain, rig, poses):
            tried = conventions.trial(geometry, arrays_of(geometry, poses), tolerance, with_depth=False)
            nearest += [tried.closest] if tried.closest else []
            if tried.closest and tried.fitting and tried.fitting[0].distortion == geometry.distortion:
                fitting.append(geometry)
    fullest = [each for each in fitting if len(each.fields()) == max(len(other.fields()) for other in fitting)]
    rivals: list[dict[str, str]] = []
    if fullest:  # Of copies, the one in the file with the other roles is taken. Where that leaves several, none is.
        rigs = [{role: field for role, field in each.fields().items() if role in _CAMERA} for each in fullest]
        fewest = min(map(_files, rigs))
        rig, *rivals = [each for each in rigs if _files(each) == fewest]
        if rivals:
            agreed = [role for role in ("K", "keypoints2d") if all(each[role] == rig[role] for each in rivals)]
            rig = {role: rig[role] for role in agreed}
    elif nearest:  # The check will fail, and say by how much.
        return min(nearest, key=lambda pair: pair[0])[1], []
    else:
        rig = {role: only[role] for role in _CAMERA if role in only}
        rig = {role: field for role, field in rig.items() if role in ("K", "keypoints2d") or "keypoints" not in role}
        rig = (
            rig if ("R" in rig) == ("t" in rig) != ("extrinsics" in rig) or "R" not in rig else _without(rig, "R", "t")
        )
    geometry = _usable(plain, rig, poses) or _usable(plain, {}, poses) or Geometry()
    geometry = _settled(geometry, poses, tolerance)
    if "bbox" in only and (boxed := _usable(geometry.fields(), {"bbox": only["bbox"]}, poses)):
        named = next((name for name in ("xyxy", "xywh") if name in only["bbox"].lower()), None)
        if name := conventions.box_format(boxed, arrays_of(boxed, poses)) or named:
            geometry = replace(geometry, bbox=only["bbox"], bbox_format=name)
    return geometry, list(_left_out(geometry, found, fitting, tied=bool(rivals)))


def _files(rig: Mapping[str, str]) -> int:
    return len({field.partition(".")[0] for field in rig.values()})


def _left_out(geometry: Geometry, found: Mapping[str, list[str]], fitting: list[Geometry], tied: bool) -> Iterator[str]:
    used = set(geometry.fields().values())
    for role, fields in found.items():
        spare = [field for field in fields if field not in used]
        good = [field for field in spare if any(getattr(each, role) == field for each in fitting if role in _CAMERA)]
        taken = getattr(geometry, role) or (role == "extrinsics" and geometry.R)
        if good and taken:
            yield f"{role}: {abbreviate(good)} fits too, and has no role since {taken} has it"
        elif good and tied:
            yield f"{role}: {' or '.join(good)} fits, but so do several choices of fields, and none is taken"
        elif spare and not taken:
            yield f"{role}: it may be {abbreviate(spare)}, but the data does not show that, or its convention"


def _without(fields: Mapping[str, str], *roles: str) -> dict[str, str]:
    return {role: field for role, field in fields.items() if role not in roles}


def _usable(plain: Mapping[str, str], rig: Mapping[str, str], poses: Sequence[Sequence[Fields]]) -> Geometry | None:
    """With these roles, if their shapes go together. `visible` may belong to other joints."""
    for fields in ({**plain, **rig}, _without({**plain, **rig}, "visible")):
        try:
            geometry = Geometry().with_fields(fields)
            arrays = arrays_of(geometry, poses)
        except UsageError:
            continue
        lenses = [each["K"].reshape(3, 3) for pose in arrays for each in pose if "K" in each]
        if (geometry.keypoints2d or not geometry.visible) and (not lenses or any(map(faults.is_intrinsic, lenses))):
            return geometry
    return None


def _settled(geometry: Geometry, poses: Sequence[Sequence[Fields]], tolerance: float) -> Geometry:
    """In the convention that fits. Roles whose convention stays open go, since a crop might move them wrongly."""
    tried = conventions.trial(geometry, arrays_of(geometry, poses), tolerance)
    open_, best = set(tried.undecided()), next(iter(tried.fitting), geometry)
    best = replace(best, **{name: getattr(geometry, name) for name in open_})
    unknown = ["R", "t", "extrinsics"] * bool(open_ & {"axes", "direction", "row_vectors", "points"})
    unknown += ["keypoints3d"] * bool(open_ & {"axes", "points"} or (unknown and best.points == "world"))
    if best.keypoints3d and not (best.R or best.extrinsics):
        best = replace(best, points="camera")
    return best.with_fields(_without(best.fields(), *unknown))
