"""The roles of a declared geometry, as a manifest stores it: each names a field, or several."""

from collections.abc import Mapping
from typing import Any

ROLES = (
    "image",
    "masks",
    "depth",
    "K",
    "R",
    "t",
    "extrinsics",
    "distortion",
    "keypoints2d",
    "keypoints3d",
    "visible",
    "bbox",
    "crowd",
    "per_instance",
)
LISTS = ("masks", "per_instance")


def in_columns(geometry: Mapping[str, Any], columns: Mapping[str, str]) -> tuple[dict[str, Any], list[str]]:
    """The geometry of rows with these columns, each given with its stored field, and the fields that they lack."""
    kept, lacking = dict(geometry), []
    for role in ROLES:
        found = []
        for field in geometry.get(role) or () if role in LISTS else filter(None, [geometry.get(role)]):
            fitting = [name for name, stored in columns.items() if f"{field}.".startswith(f"{stored}.")]
            if name := max(fitting, key=lambda name: len(columns[name]), default=None):
                found.append(name + field[len(columns[name]) :])
            else:
                lacking.append(field)
        if role in geometry:
            kept[role] = found if role in LISTS else next(iter(found), None)
    return kept, lacking
