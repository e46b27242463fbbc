"""manifest.json, the authority on what one split holds. See docs/format.md."""

import hashlib
import json
import posixpath
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from ..errors import DamagedError, VersionError
from . import schema as schemas
from . import tar
from .schema import Schema

NAME = "manifest.json"
PENDING = "pending.json"
FORMAT = "pose-shards"
VERSION = 2
_KEYS = (
    "format", "format_version", "layout", "poses_per_shard", "pose_prefix", "splits", "rows", "poses", "labels",
    "image_size", "geometry", "metadata", "schema", "shard_schemas", "shards",
)  # fmt: skip
_OPTIONAL = ("compressed", "stored_at", "split")


def stem(name: str) -> str:
    """A tar's name without its folder and its extension."""
    base = posixpath.basename(name)
    return next((base[: -len(suffix)] for suffix in tar.SUFFIXES if base.lower().endswith(suffix)), base)


@dataclass(frozen=True)
class Entry:
    """One shard, as the manifest records it."""

    name: str
    bytes: int
    sha256: str
    index_sha256: str
    rows: int
    poses: int
    files: int
    pose_start: int | None  # None for flat tars.
    pose_end: int | None
    schema: Schema
    compressed: bool = False
    stored_at: str | None = None  # Where the tar is stored for the moment, while a large change reaches the Hub.
    split: str | None = None  # For an adopted tar whose folder does not tell its split.
    unknown: dict[str, Any] = field(default_factory=dict)  # Keys that another writer added.

    @property
    def index_name(self) -> str:
        return f"index/{stem(self.name)}.{self.index_sha256[:16]}.idx"


@dataclass(frozen=True)
class Manifest:
    layout: str | None = None
    poses_per_shard: int | None = None
    pose_prefix: str | None = None  # Folders with this prefix and a number keep that number as their id.
    shards: tuple[Entry, ...] = ()
    splits: tuple[str, ...] = ()  # In the root's manifest: the folders of the other splits.
    schema: Schema = field(default_factory=dict)
    geometry: dict[str, Any] | None = None  # The root's holds for every split.
    metadata: Any = None
    unknown: dict[str, Any] = field(default_factory=dict)

    @property
    def version(self) -> int:
        """The oldest format that holds this manifest. Writers of format 1 would drop the newer keys."""
        plain = self.geometry is None and self.metadata is None and not any(entry.split for entry in self.shards)
        return 1 if plain else 2

    @property
    def rows(self) -> int:
        return sum(entry.rows for entry in self.shards)

    @property
    def poses(self) -> int:
        return sum(entry.poses for entry in self.shards)

    @property
    def bytes(self) -> int:
        return sum(entry.bytes for entry in self.shards)

    def only(self, entries: Iterable[Entry]) -> "Manifest":
        return replace(self, shards=()).with_shards(entries)

    def with_shards(self, entries: Iterable[Entry]) -> "Manifest":
        """With these entries added, or put in the place of those of the same name."""
        by_name = {entry.name: entry for entry in self.shards}
        for entry in entries:
            old = by_name.get(entry.name)
            by_name[entry.name] = replace(entry, unknown=old.unknown) if old and old.unknown else entry
        shards = tuple(sorted(by_name.values(), key=lambda entry: entry.pose_start or 0))
        return replace(self, shards=shards, schema=schemas.merge(entry.schema for entry in shards))


def dumps(manifest: Manifest) -> bytes:
    numbers: dict[str, int] = {}
    texts: dict[int, str] = {}
    shards = []
    for entry in manifest.shards:
        # Most shards of a set have the same schema, so each is written once.
        text = texts.get(id(entry.schema)) or texts.setdefault(id(entry.schema), _compact(entry.schema))
        record = {**vars(entry), "schema": numbers.setdefault(text, len(numbers))}
        record |= record.pop("unknown")
        shards.append({key: value for key, value in record.items() if value or key not in _OPTIONAL})
    declared = {"geometry": manifest.geometry, "metadata": manifest.metadata}
    document = {
        "format": FORMAT,
        "format_version": manifest.version,
        "layout": manifest.layout,
        "poses_per_shard": manifest.poses_per_shard,
        "pose_prefix": manifest.pose_prefix,
        "splits": manifest.splits,
        "rows": manifest.rows,
        "poses": manifest.poses,
        "labels": schemas.label_range(manifest.schema),
        "image_size": schemas.image_size(manifest.schema),
        **{key: value for key, value in declared.items() if value is not None},
        **manifest.unknown,
        "schema": manifest.schema,
        "shard_schemas": [json.loads(text) for text in numbers],
        "shards": shards,
    }
    document["checksum"] = _checksum(document)
    lines = [
        f" {_compact(key)}: [\n  " + ",\n  ".join(map(_compact, value)) + "\n ]"
        if isinstance(value, list) and key.startswith("shard") and value
        else f" {_compact(key)}: {_compact(value)}"
        for key, value in document.items()
    ]
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def loads(data: bytes, label: str) -> Manifest | None:
    """The manifest, or None for a JSON file of the same name that another program wrote."""
    try:
        document = json.loads(data)
        if not isinstance(document, dict) or (document.get("format") != FORMAT and "shard_schemas" not in document):
            return None
        if document["format_version"] > VERSION:
            raise VersionError(
                f"{label} has format version {document['format_version']}, and this release of pose-shards reads up "
                f"to version {VERSION}. Upgrade pose-shards."
            )
        if document.pop("checksum") != _checksum(document):
            raise ValueError("it does not match its own checksum")
        known = document["shard_schemas"]
        shards = tuple(_entry(record | {"schema": known[record["schema"]]}) for record in document["shards"])
        for path in (*document["splits"], *(path for entry in shards for path in (entry.name, entry.stored_at or "-"))):
            if not path or path.startswith("/") or ".." in path.split("/"):
                raise ValueError(f"{path!r} is outside its folder")
        return Manifest(
            **{key: document[key] for key in ("layout", "poses_per_shard", "pose_prefix", "schema")},
            geometry=document.get("geometry"),
            metadata=document.get("metadata"),
            shards=shards,
            splits=tuple(document["splits"]),
            unknown={key: value for key, value in document.items() if key not in _KEYS},
        )
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedError(
            f"{label} is damaged ({error}). Download it again, or rebuild it from the tars with `pose-shards index`."
        ) from None


def _entry(record: dict[str, Any]) -> Entry:
    unknown = {key: record.pop(key) for key in list(record) if key not in Entry.__annotations__ or key == "unknown"}
    return Entry(**record, unknown=unknown)


def _compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _checksum(document: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
