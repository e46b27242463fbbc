"""`pose-shards info`: what a set holds, from its manifests alone."""

import contextlib
import textwrap
from typing import Any

from ..errors import UsageError, warn
from ..format import schema as schemas
from ..format import takes, versions
from ..format.schema import aligned, field_table, size_text
from ..geometry.declaration import Geometry
from ..shards import snapshot as snapshots
from ..shards.scanned_shard import ScannedShard
from ..storage.local import PathLike
from ..storage.source import Source, locate


def info(
    source: PathLike | Source,
    *,
    revision: str | None = None,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Describe a set from its manifests alone.

    Args:
        source: A folder of shards, one tar, a Hub id or a URL.
        revision: The tag or the revision to describe.
        token: The token for the Hub.
        storage_options: The options for an fsspec URL.

    Returns:
        What `pose-shards info --json` prints: the revision, the splits with their counts and sizes, the fields, the
        geometry, the metadata, and the tags with the bytes that each holds beyond this version.

    Raises:
        MissingError: The source holds no shards.
    """
    source = locate(source, revision, token, storage_options)
    snapshot = snapshots.open_snapshot(source)
    root = snapshot.splits["train"].manifest
    if root is None:
        warn(f"{source.label} has no manifest, so all of it is read. `pose-shards index` makes one.")
    splits, parts = {}, []
    for name, split in snapshot.filled.items():
        for shard in split.shards:
            if isinstance(shard, ScannedShard):
                shard.scan(deep=True)
                shard.release()
        shards = list(map(snapshot.as_read, split.shards))
        stored = split.manifest.schema if split.manifest else schemas.merge(shard.schema for shard in split.shards)
        parts.append(takes.frame_schema(stored))
        splits[name] = {
            "shards": len(split.shards),
            "poses": sum(shard.count(True) for shard in shards if shard.pose_range),
            "rows": sum(shard.count(False) for shard in shards),
            "bytes": sum(shard.entry.bytes if shard.entry else shard.raw().size for shard in split.shards),
        }
    schema = schemas.merge(parts)
    return {
        "source": source.label,
        "revision": snapshot.revision,
        "format_version": snapshot.format_version,
        "layout": root.layout if root else None,
        "poses_per_shard": root.poses_per_shard if root else None,
        "splits": splits,
        "labels": schemas.label_range(schema),
        "image_size": schemas.image_size(schema),
        "geometry": _geometry(root.geometry) if root else None,
        "metadata": root and root.metadata,
        "fields": field_table(schema, sum(split["rows"] for split in splits.values())),
        "table": any(split.manifest and split.manifest.table for split in snapshot.splits.values()),
        "tags": _described_tags(snapshot) if snapshot.manifests else {},
    }


def _geometry(stored: dict[str, Any] | None) -> dict[str, Any] | None:
    """With every key, also those that have their defaults."""
    with contextlib.suppress(UsageError):  # A later release may have declared it.
        return None if stored is None else Geometry.from_dict(stored).as_dict()
    return stored


def summary_text(info: dict[str, Any]) -> str:
    facts = []
    if info["layout"]:
        facts.append(f"layout {info['layout']}")
    if info["poses_per_shard"]:
        facts.append(f"{info['poses_per_shard']} poses a shard")
    if info["labels"]:
        facts.append("labels {min} to {max}".format(**info["labels"]))
    if info["image_size"]:
        facts.append("images {} high and {} wide".format(*info["image_size"]))
    if info["metadata"] is not None:
        facts.append("metadata")
    if info["table"]:
        facts.append("a table of small fields")
    splits = [
        (name, f"{each['shards']:,}", f"{each['poses']:,}", f"{each['rows']:,}", size_text(each["bytes"]))
        for name, each in info["splits"].items()
    ]
    fields = [(each["name"], each["dtype"], each["shape"], ", ".join(each["notes"])) for each in info["fields"]]
    tables = [
        aligned([("split", "shards", "poses", "rows", "size"), *splits]),
        aligned([("field", "dtype", "shape", "notes"), *fields]),
    ]
    with contextlib.suppress(UsageError):  # A later release may have declared it.
        lines = Geometry.from_dict(info["geometry"] or {}).described()
        if lines:
            tables.append(aligned([("geometry", ""), *((name, textwrap.shorten(text, 100)) for name, text in lines)]))
    tags = [(name, tag["revision"], f"{tag['poses']:,}", size_text(tag["bytes"])) for name, tag in info["tags"].items()]
    if tags:
        tables.append(aligned([("tag", "revision", "poses", "extra space"), *tags]))
    title = f"{info['source']}, revision {info['revision']}\n{', '.join(facts)}"
    return "\n\n".join([title.strip(), *tables])


def _described_tags(opened: snapshots.Snapshot) -> dict[str, dict[str, Any]]:
    """For each tag: its revision, its poses, and the bytes of its tars and table that the `opened` version lacks."""
    present = _sizes(opened)
    described = {}
    for name, tagged in snapshots.tagged_snapshots(opened.source, opened.folder).items():
        described[name] = {
            "revision": tagged.revision,
            "poses": sum(entry.as_read().poses for each in tagged.manifests.values() for entry in each.shards),
            "bytes": sum(size for path, size in _sizes(tagged).items() if path not in present),
        }
    return described


def _sizes(snapshot: snapshots.Snapshot) -> dict[str, int]:
    return {file.kept_path: file.size or 0 for file in versions.files_of(snapshot.manifests).values()}
