"""`declare`: a geometry into a set's manifest, after its fields have been found in the data."""

from dataclasses import replace
from typing import Any

from ..errors import ConflictError, abbreviate, warn
from ..format.manifest import Manifest
from ..format.versions import Manifests
from ..geometry.declaration import Geometry
from ..read.reader import tables_of
from ..read.views import check_fields
from ..storage.local import PathLike
from . import adopting
from .targets.destinations import refuse_bare_hub_id
from .targets.folder import FolderTarget
from .targets.target import Head, Target
from .transaction import Transaction


def declare(
    folder: PathLike,
    geometry: Geometry,
    *,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
) -> None:
    """Store the geometry of a set, for all its splits, in the place of an earlier one. No tar is rewritten.

    Args:
        folder: The set: a local path, hf://datasets/user/repo[@branch] or s3://bucket/prefix.
        geometry: The roles, the conventions and the skeleton.
        token: The token for the Hub.
        storage_options: The options of s3fs.

    Raises:
        UsageError: No row has a field that the geometry names, or its shape does not fit its role.
        MissingError: There is no set.
    """
    refuse_bare_hub_id(folder)
    change = Transaction(folder, token=token, storage_options=storage_options)
    check_fields_in(change.target, geometry)
    with change:
        if isinstance(change.target, FolderTarget):
            adopting.adopt_if_needed(change.target, "train", change.runner)
        change.target.existing_head()
        change.declare(geometry=geometry.as_stored())
        change.commit()


def check_fields_in(target: Target, geometry: Geometry) -> None:
    check_fields(list(tables_of(target.source()).values()), geometry, epoch=0)


def merged(stored: dict[str, Any] | None, geometry: Geometry, label: str) -> Geometry:
    """A set's geometry after poses with this one are added, which must not change how its other poses are read."""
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


def add_geometry(change: Transaction, geometry: Geometry) -> None:
    """Merge a geometry into the one that the set has when the change lands."""
    label = change.target.label

    def with_geometry(version: Manifests) -> Manifest:
        root = version["train"]
        new = merged(root.geometry, geometry, label)
        if not new.fields() or (root.geometry and Geometry.from_dict(root.geometry) == new):
            return root
        return replace(root, geometry=new.as_stored())

    change.amend("train", with_geometry)


def warn_of_undeclared_poses(head: Head, label: str) -> None:
    """For a geometry that comes with new poses, and so was not made for those that are there."""
    count = sum(manifest.poses for manifest in head.manifests.values())
    if count and not head.root.geometry:
        warn(
            f"{label} has no geometry, so that of the new poses will also hold for the {count:,} that are there. "
            "Run `pose-shards check` on it afterwards."
        )
