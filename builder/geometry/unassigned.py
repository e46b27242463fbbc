"""Fields that look geometric by their names and shapes in the schema, so that a crop can say it leaves them alone."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from .roles import ROLES

Record = Mapping[str, Any]  # A field as the schema lists it.

_NUMERIC = re.compile(r"bool|[<>]?(u?int|float|[uif])\d*")
_OTHER_NAMES = re.compile(r"flow|disparity|heatmap|polygon|segmentation|quat|homograph|iuv|densepose")
# The schema has no lengths for JSON lists, so a role is suggested if it fits some usual shape with so many axes.
_USUAL_SHAPES: dict[int, list[tuple[int, ...]]] = {
    0: [()],
    1: [(2,), (3,), (4,), (5,), (9,)],
    2: [(3, 3), (17, 2), (17, 3)],
    3: [(1, 17, 2), (1, 17, 3)],
}


def looks_geometric(name: str, record: Record, pictures: Iterable[Record], keypoints: Iterable[Record]) -> bool:
    """`name` is the field's path in its file, or its column. The other records are those of fields with such roles."""
    if not _NUMERIC.fullmatch(record["dtype"]):
        return False
    name, shape = name.lower(), tuple(record["max_shape"])
    list_depth = record["path"].count(None)
    if list_depth and not shape:
        is_flat_points = ROLES["keypoints2d"].is_suggested_by(name) and len(name) > 2
        suggested = any(_suggests_role(name, each, in_json=True) for each in _USUAL_SHAPES.get(list_depth, ()))
        return suggested or is_flat_points or bool(_OTHER_NAMES.search(name))
    if len(shape) > 1 and min(shape[:2]) >= 8 and any(_same_start(record, picture) for picture in pictures):
        return True
    is_points = len(shape) > 1 and shape[-1] in (2, 3) and record["dtype"].startswith("float")
    if is_points and any(list(shape[:-1]) == joints["max_shape"][:-1] for joints in keypoints):
        return True
    return _suggests_role(name, shape, in_json=False) or bool(shape and _OTHER_NAMES.search(name))


def _same_start(record: Record, picture: Record) -> bool:
    return all(record[end][:2] == picture[end][:2] for end in ("min_shape", "max_shape"))


def _suggests_role(name: str, shape: tuple[int, ...], in_json: bool) -> bool:
    for role in ROLES.values():
        if role.is_picture and (in_json or min(shape[:2], default=0) < 8):
            continue
        if role.name == "body_pose" and shape[-1:] and shape[-1] % 3:
            continue
        # Single numbers have many meanings, so only the full word counts for them.
        if not shape and "focal" not in name:
            continue
        if role.is_suggested_by(name) and role.fits(shape):
            return True
    return False
