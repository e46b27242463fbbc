"""What comes along with the poses in a pack from shards to shards: settings, the card, the licence and the sheet."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..errors import ConflictError, DecodeError, abbreviate, warn
from ..format import id_ranges
from ..format.manifest import Manifest
from ..format.versions import Manifests
from ..geometry import roles
from ..geometry.declaration import Geometry
from ..read.rows.row_table import RowTable, StoredSplit
from ..shards.manifests import find_root
from . import declaring
from .card import documents
from .targets.target import Head
from .transaction import Transaction


def bring_geometry(change: Transaction, head: Head, sets: Sequence[StoredSplit], columns: dict[str, str]) -> None:
    """A set that has a geometry keeps it."""
    declared = [stored.manifest.geometry for stored in sets if stored.manifest.geometry]
    if not declared:
        return
    for other in declared[1:]:
        _check_same_geometry(declared[0], other)
    geometry, lacking = roles.in_columns(declared[0], columns)

    def with_geometry(version: Manifests) -> Manifest:
        root = version["train"]
        if not root.geometry:
            return replace(root, geometry=geometry)
        _check_same_geometry(geometry, root.geometry)
        return root

    change.amend("train", with_geometry)
    declaring.warn_of_undeclared_poses(head, change.target.label)
    if lacking and not head.root.geometry:
        warn(f"The geometry of the new set does not name {abbreviate(lacking, 20)}, which were left out.")


def _check_same_geometry(one: dict[str, Any], other: dict[str, Any]) -> None:
    differing = Geometry.from_dict(one).differences(Geometry.from_dict(other))
    if differing:
        raise ConflictError(
            f"The sets declare different geometries: they disagree on {abbreviate(differing)}. One set has one "
            "convention, so keep them apart and mix them with ps.concat."
        )


def bring_metadata(change: Transaction, head: Head, split: str, table: RowTable) -> None:
    """A split that has metadata keeps it. Any other gets that of the first set that has some."""
    offered = [stored.manifest.metadata for stored in table.sets if stored.manifest.metadata is not None]
    if not offered:
        return

    def with_metadata(version: Manifests) -> Manifest:
        manifest = version[split]
        return replace(manifest, metadata=offered[0]) if manifest.metadata is None else manifest

    change.amend(split, with_metadata)
    kept = with_metadata({split: head.manifest(split)}).metadata
    if any(metadata != kept for metadata in offered):
        warn(f"Left out the metadata of {table.label} that differs from that of {change.target.split_label(split)}.")


def bring_removed_ids(change: Transaction, split: str, table: RowTable) -> None:
    """A copy of a set must not hand out the ids that the original has retired, since it may be published there."""
    if len(table.sets) == 1 and table.sets[0].manifest.removed_ids:
        removed = table.sets[0].manifest.removed_ids
        change.amend(
            split,
            lambda version: replace(version[split], removed_ids=id_ranges.union(version[split].removed_ids, removed)),
        )


def bring_documents(change: Transaction, sets: Sequence[StoredSplit]) -> None:
    """Where the destination has a licence file or a sheet of its own, that stays."""
    own = change.target.head()
    kept = documents.contribution_of(own.store, "").files if own.manifests else {}
    for source in {stored.source.label: stored.source for stored in sets if not stored.source.only}.values():
        try:
            brought = documents.contribution_of(source.store, find_root(source.store)[0])
        except DecodeError as error:
            warn(f"{error} The card and the licence of {source.label} were left out.")
            continue
        differing = [name for name, data in brought.files.items() if kept.get(name, data) != data]
        if differing:
            warn(f"Left out {abbreviate(differing)} of {source.label}, since {change.target.label} has its own.")
        files = {name: data for name, data in brought.files.items() if name not in kept}
        kept = {**kept, **files}
        change.bring(replace(brought, files=files))
