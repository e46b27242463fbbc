"""Rows whose keypoints are mapped onto another skeleton by name."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ...errors import UsageError, abbreviate
from ...geometry import joint_names
from ...geometry.arrays import Arrays
from ...geometry.declaration import Geometry
from ...lazy import lazy
from .bindings import ChangingViews, Part, ResolvedRoles
from .columns import Row
from .row_table import UNNAMED, RowTable

JOINT_ROLES = ("keypoints2d", "keypoints3d", "visible")
_ABSENT = -1
Pair = tuple[int, int]


class Skeleton(ChangingViews):
    """The same rows with these joints, in this order. A joint that a set lacks is unlabelled."""

    given = None
    changed_roles = JOINT_ROLES
    verb = "skeleton"

    def __init__(self, parent: RowTable, joints: Sequence[str], rename: Mapping[str, str] | None) -> None:
        super().__init__(parent, np.arange(len(parent)), UNNAMED)
        self._named = Geometry(joints=joints)
        self.joints = self._named.joints
        if not self.joints or len(set(self.joints)) < len(self.joints):
            raise UsageError(f"skeleton takes the names of joints, each once, and got {joints!r}.")
        if not isinstance(rename, (Mapping, type(None))):
            raise UsageError(f"rename maps a set's names to the new ones, as in {{'LFPaw': 'left_paw'}}: {rename!r}.")
        self.rename = dict(rename or {})
        for part in self._bindings.parts:
            if not any(map(_has_joints, part.roles)):
                raise UsageError("skeleton needs keypoints, and the geometry has none.")
        for geometry in self._geometries:
            self._check_names(geometry)
        self._check_rename()

    @lazy
    def _geometries(self) -> list[Geometry]:
        return [roles.geometry for roles in self._bindings.all_roles() if _has_joints(roles)]

    def _check_names(self, geometry: Geometry) -> None:
        if not geometry.joints:
            raise UsageError("skeleton maps joints by name, and the geometry names none. Declare joints=[...].")
        names = self._renamed(geometry)
        if twice := [name for name in self.joints if names.count(name) > 1]:
            raise UsageError(f"The set has several joints that would be called {twice[0]}. Rename only one to that.")
        if set(names).isdisjoint(self.joints):
            raise UsageError(
                f"The set has none of these joints. It has {abbreviate(geometry.joints, 40)}. Map them with rename=."
            )

    def _check_rename(self) -> None:
        """A mistyped name must not leave a joint unlabelled."""
        old_names = {name for geometry in self._geometries for name in geometry.joints}
        new_names = {name for geometry in self._geometries for name in self._renamed(geometry)}
        for old, new in self.rename.items():
            if old not in old_names and new in self.joints and new not in new_names:
                raise UsageError(f"rename names {old!r}, but the joints are {abbreviate(sorted(old_names), 40)}.")

    def _renamed(self, geometry: Geometry) -> list[str]:
        return [self.rename.get(name, name) for name in geometry.joints]

    def _new_numbers(self, geometry: Geometry) -> dict[int, int]:
        """From the number of each joint that is kept to its new one."""
        numbers = {name: number for number, name in enumerate(self.joints)}
        return {old: numbers[name] for old, name in enumerate(self._renamed(geometry)) if name in numbers}

    def _kept_pairs(self, geometry: Geometry, pairs: Iterable[Any]) -> list[Pair]:
        numbers = self._new_numbers(geometry)
        return [(numbers[one], numbers[other]) for one, other in pairs if one in numbers and other in numbers]

    @lazy
    def _bones(self) -> list[Pair]:
        """Those of all sets, so that a `concat` has one skeleton."""
        bones = [bone for geometry in self._geometries for bone in self._kept_pairs(geometry, geometry.bones)]
        return _each_once([(int(one), int(other)) for one, other in self._named.bones] or bones)

    @lazy
    def _flip_pairs(self) -> list[Pair] | None:
        """Those of all sets, and twins by name where a set lacks one of them. None unless they are whole."""
        if self._named.flip_pairs is not None:
            return [(int(one), int(other)) for one, other in self._named.flip_pairs]
        if any(geometry.flip_pairs is None for geometry in self._geometries):
            return None
        pairs = [pair for each in self._geometries for pair in self._kept_pairs(each, each.flip_pairs or ())]
        paired = set(itertools.chain.from_iterable(pairs))
        pairs = _each_once([*pairs, *filter(paired.isdisjoint, joint_names.pairs_by_name(self.joints))])
        ends = [end for pair in pairs for end in set(pair)]
        if len(set(ends)) < len(ends):
            return None  # The sets give a joint different twins.
        for geometry in self._geometries:
            numbers = self._new_numbers(geometry)
            had_twins = itertools.chain.from_iterable(geometry.flip_pairs or ())
            if any(numbers[joint] not in ends for joint in had_twins if joint in numbers):
                return None  # A joint's twin was left out.
        return pairs

    def changed_parts(self, parts: list[Part]) -> list[Part]:
        return [part._replace(roles=list(map(self._with_new_joints, part.roles))) for part in parts]

    def _with_new_joints(self, roles: ResolvedRoles) -> ResolvedRoles:
        if not _has_joints(roles):
            return roles
        root = roles.geometry.body_root
        geometry = dataclasses.replace(
            roles.geometry,
            joints=self.joints,
            bones=self._bones,
            flip_pairs=self._flip_pairs,
            body_root=self._new_numbers(roles.geometry).get(root) if isinstance(root, int) else root,
        )
        return ResolvedRoles(geometry, roles.field_paths, roles.visible_columns)

    def view_change(self, part: Part) -> Callable[[Row], None]:
        orders = [(roles.only(JOINT_ROLES), self._order(roles.geometry)) for roles in filter(_has_joints, part.roles)]
        return functools.partial(_map_joints, orders)

    def _order(self, geometry: Geometry) -> np.ndarray:
        """For each new joint, its old number."""
        order = np.full(len(self.joints), _ABSENT)
        for old, new in self._new_numbers(geometry).items():
            order[new] = old
        return order

    def content(self) -> tuple[Any, ...]:
        return self.parent.content(), "skeleton", self.joints, sorted(self.rename.items())


def _has_joints(roles: ResolvedRoles) -> bool:
    return bool(roles.only(JOINT_ROLES).field_paths)


def _each_once(pairs: Iterable[Pair]) -> list[Pair]:
    first: dict[frozenset[int], Pair] = {}
    for pair in pairs:
        first.setdefault(frozenset(pair), pair)
    return list(first.values())


def _map_joints(orders: list[tuple[ResolvedRoles, np.ndarray]], view: Row) -> None:
    for roles, order in orders:
        mapped: Arrays = {}
        for key, stored in roles.arrays(view).items():
            if key == "visible":
                is_column = stored.shape[-1] == 1 and len(roles.geometry.joints) > 1
                mapped[key] = _taken(stored, order, -2 if is_column else -1, 0)
            else:
                mapped[key] = _taken(stored, order, -2, _unlabelled_mark(roles.geometry, key, stored))
        roles.write(view, mapped)


def _unlabelled_mark(geometry: Geometry, role: object, stored: np.ndarray) -> float:
    """Zeros mean "no position" only where the joint is marked as not visible too."""
    if role == "keypoints2d":
        has_flag = stored.shape[-1] == 3 and geometry.third_column != "depth"
    else:
        has_flag = stored.shape[-1] == 4
    return 0 if has_flag or geometry.visible else np.nan


def _taken(stored: np.ndarray, order: np.ndarray, axis: int, mark: float) -> np.ndarray:
    if not stored.size:
        shape = list(stored.shape)
        shape[axis] = len(order) if stored.ndim > -axis else 0
        return np.zeros(shape, stored.dtype)
    new = stored.take(order, axis)
    absent = order == _ABSENT
    if absent.any():
        if np.isnan(mark) and new.dtype.kind != "f":
            new = new.astype(float)
        np.moveaxis(new, axis, 0)[absent] = mark
    return new
