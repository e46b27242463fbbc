"""`declare`: a geometry into a set's manifest, after its fields have been found in the data."""

from ..errors import ConflictError, abbreviate, warn
from ..geometry.declaration import Geometry
from ..read.reader import tables_of
from ..read.views import check_fields
from ..storage.local import PathLike, local_folder
from . import edits
from .split_folder import SplitFolder
from .transaction import Transaction


def declare(folder: PathLike, geometry: Geometry) -> None:
    """Store the geometry of the set in `folder`, for all its splits, in the place of an earlier one.

    No tar is rewritten. A field that no row has, or whose shape does not fit its role, is an error.
    """
    check_fields(list(tables_of(local_folder(folder)).values()), geometry, epoch=0)
    if SplitFolder(folder).root_manifest() is None:
        edits.index(folder)
    with Transaction(folder) as change:
        change.declare(geometry=geometry.as_stored())
        change.commit()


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
    return geometry.merged_into(there)


def warn_of_undeclared_poses(folder: SplitFolder) -> None:
    """For a geometry that comes with new poses, and so was not made for those that are there."""
    manifests = folder.manifests()
    if (count := sum(each.poses for each in manifests.values())) and not manifests[""].geometry:
        warn(
            f"{folder.root} has no geometry, so that of the new poses will also hold for the {count:,} that are there. "
            "Run `pose-shards check` on it afterwards."
        )
