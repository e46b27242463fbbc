"""`declare`: a geometry into a set's manifest, after its fields have been found in the data."""

import dataclasses

from ..errors import ConflictError, MissingError, UsageError, abbreviate, warn
from ..geometry.declaration import Geometry, checked
from ..read.reader import tables_of
from ..read.views import read_views
from ..rows import bindings
from ..rows.row_table import RowTable
from ..storage.local import PathLike, local_folder
from . import edits
from .split_folder import SplitFolder
from .transaction import Transaction


def declare(folder: PathLike, geometry: Geometry) -> None:
    """Store the geometry of the set in `folder`, for all its splits, in the place of an earlier one.

    No tar is rewritten. A field that no row has, or whose shape does not fit its role, is an error.
    """
    check_fields(list(tables_of(local_folder(folder)).values()), geometry)
    if SplitFolder(folder).root_manifest() is None:
        edits.index(folder)
    with Transaction(folder) as change:
        change.declare(geometry=geometry.as_dict())
        change.commit()


def check_fields(tables: list[RowTable], geometry: Geometry, shapes: bool = True) -> None:
    """Reads up to the first row that has each field. `check` reads the rest."""
    if not tables:
        raise MissingError("The set has no poses, so it has no fields to declare.")
    unseen = checked(geometry).fields()
    for table in tables:
        found = bindings.bindings(table, geometry)
        bound = found.parts[0][0]
        for view in read_views(table, range(len(table)), found, epoch=0, names=bound.columns(most=1)):
            if shapes:
                view.arrays()
            for role, value in bound.values(view.row).items():
                if value is not None:
                    unseen.pop(role, None)
            if not unseen:
                return
    raise UsageError(f"No row has the field {abbreviate(list(unseen.values()))}. `pose-shards info` lists the fields.")


def merged(folder: SplitFolder, geometry: Geometry) -> Geometry:
    """The set's geometry after poses with this one are added, which must not change how its other poses are read."""
    manifest = folder.root_manifest()
    if not manifest or not manifest.geometry:
        return geometry
    there = Geometry.from_dict(manifest.geometry)
    if differing := geometry.differences(there):
        raise ConflictError(
            f"{folder.root} declares another geometry: they differ in {abbreviate(differing)}. Write to a new folder "
            "and mix the sets with ps.concat, or change the set's geometry first with ps.declare."
        )
    added = [name for name, _ in geometry.described()] + ["flip_pairs"] * (there.flip_pairs is None)
    return dataclasses.replace(there, **{name: getattr(geometry, name) for name in added})


def warn_of_undeclared_poses(folder: SplitFolder) -> None:
    """For a geometry that comes with new poses, and so was not made for those that are there."""
    manifests = folder.manifests()
    if (count := sum(each.poses for each in manifests.values())) and not manifests[""].geometry:
        warn(
            f"{folder.root} has no geometry, so that of the new poses will also hold for the {count:,} that are there. "
            "Run `pose-shards check` on it afterwards."
        )
