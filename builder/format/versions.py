"""A version of a set: the manifests of all its splits, the revision that names them, and the files that they list.

In a folder or a bucket, .versions/ keeps the tags and what earlier versions still need. See docs/format.md.
"""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from ..errors import DamagedError, UsageError
from . import manifest as manifests
from .manifest import Entry, Manifest, folder_of

KEPT = ".versions/"
TAGS = KEPT + "tags.json"
_REVISION = re.compile(r"[0-9a-f]{40}")
_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")  # Git names its objects by SHA-1 or by SHA-256.
_TAG = re.compile(r"\w([\w.-]{0,98}\w)?", re.ASCII)

# By split. The first is the root, `train`. A place that holds no set yet has none.
Manifests = Mapping[str, Manifest]


class ListedFile(NamedTuple):
    """A tar, an index, the record of removals or a part of the table."""

    folder: str  # That of its split.
    name: str
    sha256: str
    size: int | None  # A manifest does not record the size of an index.

    @property
    def path(self) -> str:
        return self.folder + self.name

    @property
    def is_table_part(self) -> bool:
        return self.name.endswith(".parquet")

    @property
    def kept_path(self) -> str:
        return self.folder + kept_name(self.sha256)


def kept_name(sha256: str) -> str:
    """Where, from the folder of its split, a file stays when only earlier versions need it."""
    return KEPT + sha256


def is_kept_file(name: str) -> bool:
    """Whether a file in .versions/ is a kept file or a snapshot."""
    return re.fullmatch(r"[0-9a-f]{64}|[0-9a-f]{40}\.json", name) is not None


def is_derived_file(path: str) -> bool:
    """Return True for the path of an index, a record of removals or a part of the table. Their names hold hashes."""
    pattern = r"(\w+/)?(index/[^/]*\.[0-9a-f]{16}\.(idx|removed)|table/[^/]*\.[0-9a-f]{16}\.parquet)"
    return re.fullmatch(pattern, path) is not None


def split_folder_of(path: str) -> str:
    """Return the folder of the split for a file in one of its subfolders, such as index/."""
    return path.partition("/")[0] + "/" if path.count("/") > 1 else ""


def snapshot_name(revision: str) -> str:
    return f"{KEPT}{revision}.json"


def files_of(version: Manifests) -> dict[str, ListedFile]:
    """By path. Each index comes before its tar."""
    files = []
    for split, manifest in version.items():
        folder = folder_of(split)
        for entry in manifest.shards:
            files.append(ListedFile(folder, entry.index_name, entry.index_sha256, None))
            files.append(ListedFile(folder, entry.path, entry.sha256, entry.bytes))
        if manifest.removals:
            files.append(ListedFile(folder, manifest.removals.name, manifest.removals.sha256, None))
        for part in manifest.table or ():
            files.append(ListedFile(folder, part.name, part.sha256, part.bytes))
    return {file.path: file for file in files}


def with_tar_locations(version: Manifests, location: Callable[[Entry], str | None]) -> dict[str, Manifest]:
    """The same version, with another `stored_at` for each tar."""
    return {
        split: replace(manifest, shards=tuple(replace(entry, stored_at=location(entry)) for entry in manifest.shards))
        for split, manifest in version.items()
    }


def revision_of(version: Manifests) -> str:
    """A hash of all that a reader gets. Where the tars are stored, and whether there is a table, do not count."""
    content = {
        split: [[(entry.name, entry.sha256, entry.split) for entry in each.shards], each.geometry, each.metadata]
        for split, each in version.items()
    }
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:40]


def is_revision(text: str) -> bool:
    return _REVISION.fullmatch(text) is not None


def dumps(version: Manifests) -> bytes:
    """The whole version in one file: the root's manifest, with those of the other splits inside it."""
    others = {split: manifest for split, manifest in version.items() if split != "train"}
    return manifests.dumps(replace(version["train"], split_manifests=others))


def loads(data: bytes, label: str) -> dict[str, Manifest]:
    root = manifests.loads(data, label)
    if root is None:
        raise DamagedError(f"{label} is no manifest.")
    return {"train": replace(root, split_manifests={}), **root.split_manifests}


def check_tag_name(name: object) -> None:
    """One rule for all destinations, which is within what git allows on the Hub."""
    is_plain = isinstance(name, str) and _TAG.fullmatch(name) and ".." not in name and not name.endswith(".lock")
    if not is_plain or name in ("main", "HEAD") or _COMMIT.fullmatch(str(name)):
        raise UsageError(
            f"{name!r} cannot name a tag. Use letters, digits and _, with . or - between them, as in v1.0, "
            "and not main or a revision."
        )


def dump_tags(tags: Mapping[str, str]) -> bytes:
    return (json.dumps(tags, indent=1, sort_keys=True) + "\n").encode()


def load_tags(data: bytes | None, label: str) -> dict[str, str]:
    """The revision of each tag."""
    try:
        tags = {} if data is None else json.loads(data)
        if not all(map(is_revision, tags.values())):
            raise ValueError("a tag has no revision")
    except (ValueError, TypeError, AttributeError) as error:
        raise DamagedError(f"{label} is damaged ({error}). Copy it again, or delete it to forget all tags.") from None
    return dict(tags)
