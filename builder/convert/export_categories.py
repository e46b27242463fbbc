"""The categories of an export: those that were imported, and one for each skeleton of the other sets."""

import contextlib
from typing import Any

from ..errors import ConflictError
from ..geometry.declaration import Geometry
from ..read.rows.row_table import RowTable
from . import coco_records
from .coco_records import Ids, Record
from .values import BadValue


def imported_header(table: RowTable) -> Record | None:
    """What the imports of a table's sets kept besides images and annotations, or None if none was imported."""
    metadata = [stored.manifest.metadata for stored in table.sets]
    headers = [value["coco"] for value in metadata if isinstance(value, dict) and isinstance(value.get("coco"), dict)]
    merged: Record = {}
    categories: dict[Any, Record] = {}
    for header in headers:
        merged = header | merged
        for category in header.get("categories") or ():
            if categories.setdefault(category["id"], category) != category:
                raise ConflictError(f"The sets differ in the category {category['id']}. Export them one by one.")
    return merged | {"categories": list(categories.values())} if headers else None


class Categories:
    """`name` is for those that no file has named."""

    def __init__(self, imported: list[Record], name: str) -> None:
        self.by_id = {category["id"]: coco_records.standard_category(category) for category in imported}
        self._imported_ids = Ids(self.by_id)
        self._imported_joints = {category["id"]: _joint_names(category) for category in imported}
        self._name = name
        self._of_skeleton: dict[tuple[Any, ...], int] = {}
        self._joints_in_use: dict[Any, tuple[str, ...] | None] = {}

    def of_instance(self, given_id: Any, geometry: Geometry, joints: int) -> tuple[Any, bool]:
        """The id of an instance's category, and whether the instance still has the joints that it was imported with."""
        if given_id is None:
            key = geometry.joints, geometry.bones, joints
            if key not in self._of_skeleton:
                self._of_skeleton[key] = max([0, *(known for known in self.by_id if type(known) is int)]) + 1
                self._add(self._of_skeleton[key], geometry, joints)
            return self._of_skeleton[key], False
        category_id = self._imported_ids.get(given_id)
        if category_id is None:  # The file used this category and did not list it.
            if given_id not in self.by_id:
                self._add(given_id, geometry, joints)
            return given_id, True

        names = self._imported_joints[category_id]
        is_unchanged = not names or not geometry.joints or list(geometry.joints[: len(names)]) == names
        in_use = None if is_unchanged else tuple(geometry.joints)
        if self._joints_in_use.setdefault(category_id, in_use) != in_use:
            raise ConflictError(f"The sets differ in the joints of the category {category_id}. Export them one by one.")
        if not is_unchanged:  # The reader has chosen other joints with `skeleton`.
            self.by_id[category_id] |= _skeleton_fields(geometry, joints)
        return category_id, is_unchanged

    def _add(self, category_id: Any, geometry: Geometry, joints: int) -> None:
        is_taken = any(category.get("name") == self._name for category in self.by_id.values())
        category = {"id": category_id, "name": f"{self._name}_{category_id}" if is_taken else self._name}
        self.by_id[category_id] = category | _skeleton_fields(geometry, joints) if joints else category

    def joint_count(self, category_id: Any) -> int:
        return len(_joint_names(self.by_id[category_id]))


def _joint_names(category: Record) -> list[str]:
    with contextlib.suppress(BadValue):
        return coco_records.joint_names(category)
    return []


def _skeleton_fields(geometry: Geometry, joints: int) -> Record:
    return {
        "keypoints": list(geometry.joints or (f"joint_{joint}" for joint in range(joints))),
        "skeleton": [[int(one) + 1, int(other) + 1] for one, other in geometry.bones],
    }
