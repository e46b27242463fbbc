"""`pose-shards info`: what a set holds, from its manifests alone."""

import contextlib
import textwrap
from typing import Any

from ..errors import UsageError, warn
from ..format import schema as schemas
from ..format.field_table import aligned, field_table, size_text
from ..geometry.declaration import Geometry
from ..shards import shard_set as shard_sets
from ..shards.scanned_shard import ScannedShard
from ..shards.tags import described_tags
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
    shard_set = shard_sets.open_set(source)
    root = shard_set.splits["train"].manifest
    if root is None:
        warn(f"{source.label} has no manifest, so all of it is read. `pose-shards index` makes one.")
    splits, parts = {}, []
    for name, split in shard_set.filled.items():
        for shard in split.shards:
            if isinstance(shard, ScannedShard):
                shard.scan(deep=True)
                shard.release()
        parts.append(split.manifest.schema if split.manifest else schemas.merge(shard.schema for shard in split.shards))
        splits[name] = {
            "shards": len(split.shards),
            "poses": sum(shard.count(True) for shard in split.shards if shard.pose_range),
            "rows": sum(shard.count(False) for shard in split.shards),
            "bytes": sum(shard.entry.bytes if shard.entry else shard.raw().size for shard in split.shards),
        }
    schema = schemas.merge(parts)
    return {
        "source": source.label,
        "revision": shard_set.revision,
        "format_version": shard_set.version.format_version if shard_set.version else root and root.version,
        "layout": root.layout if root else None,
        "poses_per_shard": root.poses_per_shard if root else None,
        "splits": splits,
        "labels": schemas.label_range(schema),
        "image_size": schemas.image_size(schema),
        "geometry": _geometry(root.geometry) if root else None,
        "metadata": root and root.metadata,
        "fields": field_table(schema, sum(split["rows"] for split in splits.values())),
        "table": any(split.manifest and split.manifest.table for split in shard_set.splits.values()),
        "tags": described_tags(source, shard_set.version) if shard_set.version else {},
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
