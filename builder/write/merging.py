"""The one merge of settings: what happens when a geometry, metadata or a licence meets another."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import ConflictError, UsageError, abbreviate
from ..format.manifest import Manifest
from ..format.versions import Manifests
from ..geometry.check import evidence, faults
from ..geometry.declaration import Geometry
from ..read.reader import tables_of
from ..read.rows.row_table import RowTable
from ..read.views import measured_views
from ..shards.snapshot import Snapshot
from . import pose_files
from .card.documents import LICENCE_KEYS, Contribution
from .planning import Amendment
from .targets.folder_history import digest_of
from .transaction import Transaction

_SAMPLED_VIEWS = 32
_SIGNS_OF_ANOTHER_CONVENTION = ("reprojection", "rotations", "intrinsics")


def three_way(ours: Any, theirs: Any, base: int | None) -> Any:
    """Return the value that a publish leaves: that of the side which changed it. None stands for no value.

    `base` is the digest of what the folder had when both sides last agreed.

    Raises:
        ValueError: Both sides have changed it.
    """
    if ours is None or digest_of(ours) == base:
        return theirs
    if theirs is None or theirs == ours or digest_of(theirs) == base:
        return ours
    raise ValueError


def merged_geometry(stored: dict[str, Any] | None, geometry: Geometry, label: str) -> Geometry:
    """Return a set's geometry after poses with this one are added. It must not change how the others are read."""
    if not stored:
        return geometry
    old = Geometry.from_dict(stored)
    differing = geometry.differences(old)
    if differing:
        raise ConflictError(
            f"{label} declares another geometry: they differ in {abbreviate(differing)}. Write to a new folder "
            "and mix the sets with ps.concat, or change the set's geometry first with ps.declare."
        )
    return geometry.merged_into(old)


def set_geometry(change: Transaction, geometry: Geometry) -> None:
    """Store a geometry in the place of the set's own."""
    stored = as_json(geometry.as_stored())
    change.amend("train", lambda version: replace(version["train"], geometry=stored))


def add_geometry(change: Transaction, geometry: Geometry) -> Amendment:
    """Merge a geometry into the one that the set has when the change is committed."""

    def with_geometry(version: Manifests) -> Manifest:
        root = version["train"]
        new = merged_geometry(root.geometry, geometry, change.target.label)
        if not new.fields() or (root.geometry and Geometry.from_dict(root.geometry) == new):
            return root
        return replace(root, geometry=as_json(new.as_stored()))

    return change.amend("train", with_geometry)


def check_older_poses(head: Snapshot, geometry: Geometry, label: str, own: Iterable[RowTable] = ()) -> None:
    """A geometry that comes with new poses would also hold for those that are there, so they must fit it."""
    if head.has_poses and not head.root.geometry and geometry.fields():
        check_fit(tables_of(head.source).values(), geometry, f"The poses that {label} has already", own)


def check_fit(tables: Iterable[RowTable], geometry: Geometry, poses_in_words: str, own: Iterable[RowTable]) -> None:
    """Refuse a geometry that these rows contradict, other than as its `own` rows do, which it was declared for."""
    found = {name: text for table in tables for name, text in _contradictions(table, geometry).items()}
    for table in own if found else ():
        for name in _contradictions(table, geometry):
            found.pop(name, None)
    if found:
        raise ConflictError(
            f"{poses_in_words} do not fit the geometry that would hold for them: {next(iter(found.values()))}. One set "
            "has one convention, so write to a new folder, and mix the sets with ps.concat. If their labels are only "
            "noisy, give both sets the same geometry with ps.declare."
        )


def _contradictions(table: RowTable, geometry: Geometry) -> dict[str, str]:
    """Return the checks that most of a sample of views fail. Views without the geometry's fields fail none."""
    numbers = np.unique(np.linspace(0, len(table) - 1, min(len(table), _SAMPLED_VIEWS), dtype=int)).tolist()
    failures: dict[str, list[str]] = {}
    all_arrays = []
    for view in measured_views(table, numbers, geometry, epoch=0):
        try:
            arrays = view.arrays()
        except UsageError as error:
            return {"shapes": str(error).rstrip(".")}
        error_in_pixels = faults.error_of(geometry, faults.offsets(geometry, arrays))
        of_view = faults.of_view(geometry, arrays, error_in_pixels, geometry.pixel_tolerance, is_crop=False)
        for name in _SIGNS_OF_ANOTHER_CONVENTION:
            if of_view.get(name):
                failures.setdefault(name, []).append(f"in {view.row['key']}, {of_view[name]}")
        all_arrays.append(arrays)
    found = {name: texts[0] for name, texts in failures.items() if 2 * len(texts) > len(all_arrays)}
    return found | {name: text for name, text in evidence.of_views(geometry, all_arrays, False).items() if text}


def merged_metadata(stored: Any, new: Any, label: str, path: str = "metadata") -> Any:
    """Return metadata with the keys of both. Where both have a value, such as the categories, it must be the same."""
    if stored is None or new is None or stored == new:
        return new if stored is None else stored
    if isinstance(stored, dict) and isinstance(new, dict):
        return {key: merged_metadata(stored.get(key), new.get(key), label, f"{path}.{key}") for key in stored | new}
    raise ConflictError(
        f"{label} has other {path} than the poses that would join it. Keep the sets apart and mix them with "
        "ps.concat, or give one the other's with ps.ShardWriter(SET, metadata=...).close()."
    )


def set_metadata(change: Transaction, metadata: Any, split: str) -> None:
    stored = as_metadata(metadata)
    change.amend(split, lambda version: replace(version[split], metadata=stored))


def check_same_licence(contributions: Sequence[tuple[str, Contribution]]) -> None:
    """Refuse to merge sets that state different terms. Each comes with its name."""
    first_seen: dict[str, tuple[str, Any]] = {}
    for label, contribution in contributions:
        for key, value in contribution.values().items():
            if key in LICENCE_KEYS:
                other_label, other = first_seen.setdefault(key, (label, value))
                if other != value:
                    terms = f" ({other} and {value})" if isinstance(value, str) else ""
                    raise ConflictError(
                        f"{other_label} and {label} differ in their {key}{terms}, and one set has one licence. Keep "
                        "them apart and mix them with ps.concat, or give both the same terms if you may."
                    )


def as_json(value: Any) -> Any:
    """Return a copy of a value as the manifest will give it back."""
    return json.loads(json.dumps(value, allow_nan=False))


def as_metadata(value: Any) -> Any:
    try:
        pose_files.encode("metadata.json", [value])
        return as_json(value)
    except (TypeError, ValueError) as error:
        raise UsageError(f"metadata must be a JSON value, with text as its keys ({error}).") from None
