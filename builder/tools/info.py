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
from ..storage.local import PathLike
from ..storage.source import Source, locate


def info(
    source: PathLike | Source,
    *,
    revision: str | None = None,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """A set's splits, counts, sizes and fields, as `pose-shards info --json` prints them. It reads only manifests."""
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
        "format_version": max(each.manifest.version for each in shard_set.splits.values() if each.manifest)
        if root
        else None,
        "layout": root.layout if root else None,
        "poses_per_shard": root.poses_per_shard if root else None,
        "splits": splits,
        "labels": schemas.label_range(schema),
        "image_size": schemas.image_size(schema),
        "geometry": root and root.geometry,
        "metadata": root and root.metadata,
        "fields": field_table(schema, sum(split["rows"] for split in splits.values())),
    }


def summary_text(info: dict[str, Any]) -> str:
    facts = [f"layout {info['layout']}"] if info["layout"] else []
    facts += [f"{info['poses_per_shard']} poses a shard"] if info["poses_per_shard"] else []
    facts += ["labels {min} to {max}".format(**info["labels"])] if info["labels"] else []
    facts += ["images {} high and {} wide".format(*info["image_size"])] if info["image_size"] else []
    facts += ["metadata"] * (info["metadata"] is not None)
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
        if lines := Geometry.from_dict(info["geometry"] or {}).described():
            tables.append(aligned([("geometry", ""), *((name, textwrap.shorten(text, 100)) for name, text in lines)]))
    return "\n\n".join([f"{info['source']}\n{', '.join(facts)}".strip(), *tables])
