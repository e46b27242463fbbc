"""manifest.json, the authority on what one split holds. See docs/format.md."""

import hashlib
import json
import posixpath
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..errors import DamagedError, VersionError
from . import id_ranges, takes, tar
from . import schema as schemas
from .id_ranges import Ranges
from .schema import Schema

NAME = "manifest.json"
PENDING = "pending.json"
FORMAT = "pose-shards"
VERSION = 4
_KEYS = (
    "format", "format_version", "layout", "poses_per_shard", "pose_prefix", "splits", "rows", "poses", "labels",
    "image_size", "geometry", "metadata", "removed_ids", "table", "split_manifests", "schema", "shard_schemas",
    "shards", "removals", "unrecorded_removals", "former_splits",
)  # fmt: skip
_OPTIONAL = ("compressed", "stored_at", "split", "frames")


def folder_of(split: str) -> str:
    """Where a split is stored in a set, as a prefix for the names of its files."""
    return "" if split == "train" else split + "/"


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
    stored_at: str | None = None  # Where the tar is, if that is not under its name.
    split: str | None = None  # For an adopted tar whose folder does not tell its split.
    frames: dict[str, int] | None = None  # For a shard of takes: the `rows`, `poses` and `pose_end` that readers get.
    unknown: dict[str, Any] = field(default_factory=dict)  # Keys that another writer added.

    @property
    def index_name(self) -> str:
        return f"index/{stem(self.name)}.{self.index_sha256[:16]}.idx"

    @property
    def path(self) -> str:
        """Where the tar is stored, from the folder of its split."""
        return self.stored_at or self.name

    def as_read(self) -> "Entry":
        """Return the entry of a shard whose poses are the frames of this one's segments."""
        if self.frames is None:
            return self
        rows, poses, pose_end = (self.frames[key] for key in ("rows", "poses", "pose_end"))
        schema = takes.frame_schema(self.schema)
        return replace(self, rows=rows, poses=poses, pose_end=pose_end, schema=schema, frames=None)


class CoveredShard(NamedTuple):
    """A tar as it was when a part of the table was made from it."""

    name: str
    sha256: str
    rows: int

    @classmethod
    def of(cls, entry: Entry) -> "CoveredShard":
        return cls(entry.name, entry.sha256, entry.as_read().rows)


@dataclass(frozen=True)
class TablePart:
    """One Parquet file of the table of small fields. The checksums let a reader fetch single columns safely."""

    name: str
    bytes: int
    sha256: str
    footer_bytes: int
    footer_checksum: str
    columns: dict[str, str]  # The checksum of each field that the part holds exactly.
    shards: tuple[CoveredShard, ...]  # In the order of their rows.


class RemovalsFile(NamedTuple):
    """The file that records the poses which were removed from a set."""

    sha256: str

    @property
    def name(self) -> str:
        return f"index/poses.{self.sha256[:16]}.removed"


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
    removed_ids: Ranges = ()  # These are not handed out again.
    unrecorded_removals: Ranges = ()  # Those that were removed in format 3 or earlier, which kept no record of content.
    removals: RemovalsFile | None = None  # The root's holds for every split.
    former_splits: tuple[str, ...] = ()  # In the root's manifest: the folders of the splits that it has dropped.
    table: tuple[TablePart, ...] | None = None
    # In a root's manifest: manifests of other splits, which count in the place of those in their folders.
    split_manifests: dict[str, "Manifest"] = field(default_factory=dict)
    unknown: dict[str, Any] = field(default_factory=dict)
    version: int = field(default=VERSION, compare=False)  # The format that it was read in. It is written in the latest.

    @property
    def rows(self) -> int:
        return sum(entry.rows for entry in self.shards)

    @property
    def poses(self) -> int:
        return sum(entry.poses for entry in self.shards)

    @property
    def bytes(self) -> int:
        return sum(entry.bytes for entry in self.shards)

    def lacks_record_of(self, pose_id: int) -> bool:
        """Return True if a pose with this id was removed, and nothing tells what it held."""
        return id_ranges.contains(self.unrecorded_removals, pose_id) and id_ranges.contains(self.removed_ids, pose_id)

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
    """JSON with a line for each key, and one for each item of the long lists."""
    lines = []
    for key, value in _document(manifest).items():
        if key in ("shard_schemas", "shards", "table") and value:
            items = ",\n  ".join(map(_compact, value))
            lines.append(f" {_compact(key)}: [\n  {items}\n ]")
        else:
            lines.append(f" {_compact(key)}: {_compact(value)}")
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def _document(manifest: Manifest) -> dict[str, Any]:
    # Most shards of a set have the same schema, so each distinct one is written once.
    numbers: dict[str, int] = {}
    texts: dict[int, str] = {}
    shards = []
    for entry in manifest.shards:
        if id(entry.schema) not in texts:
            texts[id(entry.schema)] = _compact(entry.schema)
        record = {**vars(entry), "schema": numbers.setdefault(texts[id(entry.schema)], len(numbers))}
        record |= record.pop("unknown")
        shards.append({key: value for key, value in record.items() if value or key not in _OPTIONAL})
    optional = {
        "geometry": manifest.geometry,
        "metadata": manifest.metadata,
        "removed_ids": manifest.removed_ids or None,
        "unrecorded_removals": manifest.unrecorded_removals or None,
        "removals": manifest.removals and manifest.removals.sha256,
        "former_splits": manifest.former_splits or None,
        "table": None if manifest.table is None else [vars(part) for part in manifest.table],
        "split_manifests": {name: _document(each) for name, each in manifest.split_manifests.items()} or None,
    }
    document = {
        "format": FORMAT,
        "format_version": VERSION,
        "layout": manifest.layout,
        "poses_per_shard": manifest.poses_per_shard,
        "pose_prefix": manifest.pose_prefix,
        "splits": manifest.splits,
        "rows": manifest.rows,
        "poses": manifest.poses,
        "labels": schemas.label_range(manifest.schema),
        "image_size": schemas.image_size(takes.frame_schema(manifest.schema)),
        **{key: value for key, value in optional.items() if value is not None},
        **manifest.unknown,
        "schema": manifest.schema,
        "shard_schemas": [json.loads(text) for text in numbers],
        "shards": shards,
    }
    document["checksum"] = _checksum(document)
    return document


def loads(data: bytes, label: str) -> Manifest | None:
    """The manifest, or None for a JSON file of the same name that another program wrote."""
    try:
        document = json.loads(data)
        if not isinstance(document, dict) or (document.get("format") != FORMAT and "shard_schemas" not in document):
            return None
        return _manifest(document, label)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedError(
            f"{label} is damaged ({error}). Download it again, or rebuild it from the tars with `pose-shards index`."
        ) from None


def _manifest(document: dict[str, Any], label: str) -> Manifest:
    if document["format_version"] > VERSION:
        raise VersionError(
            f"{label} has format version {document['format_version']}, and this release of pose-shards reads up "
            f"to version {VERSION}. Upgrade pose-shards."
        )
    if document.pop("checksum") != _checksum(document):
        raise ValueError("it does not match its own checksum")
    shard_schemas = document["shard_schemas"]
    manifest = Manifest(
        layout=document["layout"],
        poses_per_shard=document["poses_per_shard"],
        pose_prefix=document["pose_prefix"],
        shards=tuple(_entry(record | {"schema": shard_schemas[record["schema"]]}) for record in document["shards"]),
        splits=tuple(document["splits"]),
        schema=document["schema"],
        geometry=document.get("geometry"),
        metadata=document.get("metadata"),
        removed_ids=_ranges(document, "removed_ids"),
        unrecorded_removals=_ranges(
            document, "removed_ids" if document["format_version"] < 4 else "unrecorded_removals"
        ),
        removals=RemovalsFile(document["removals"]) if "removals" in document else None,
        former_splits=tuple(document.get("former_splits", ())),
        table=tuple(map(_table_part, document["table"])) if "table" in document else None,
        split_manifests={name: _manifest(each, label) for name, each in document.get("split_manifests", {}).items()},
        unknown={key: value for key, value in document.items() if key not in _KEYS},
        version=document["format_version"],
    )
    _check_paths(manifest)
    return manifest


def _ranges(document: dict[str, Any], key: str) -> Ranges:
    return tuple((int(first), int(last)) for first, last in document.get(key, ()))


def _entry(record: dict[str, Any]) -> Entry:
    unknown = {key: record.pop(key) for key in list(record) if key not in Entry.__annotations__ or key == "unknown"}
    return Entry(**record, unknown=unknown)


def _table_part(record: dict[str, Any]) -> TablePart:
    values = {key: record[key] for key in TablePart.__annotations__}
    values["shards"] = tuple(CoveredShard(*shard) for shard in record["shards"])
    return TablePart(**values)


def _check_paths(manifest: Manifest) -> None:
    """Writers make and delete files by these names and hashes, so none may lead out of the folder."""
    paths = [*manifest.splits, *manifest.split_manifests, *manifest.former_splits, *(manifest.removals or ())]
    for entry in manifest.shards:
        paths += (entry.name, entry.path, entry.sha256, entry.index_sha256)
    for part in manifest.table or ():
        paths += (part.name, part.sha256)
    for path in paths:
        if not path or path.startswith("/") or ".." in path.split("/"):
            raise ValueError(f"{path!r} is outside its folder")


def _compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _checksum(document: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
