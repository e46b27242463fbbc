"""What all imports of listed files share: reading the list, and writing the poses."""

import functools
import json
import os
import posixpath
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import yaml

from .. import text_files
from ..codecs import images
from ..codecs.registry import codec_for
from ..errors import DecodeError, MissingError
from ..format import layouts
from ..format.layouts import Place
from ..format.manifest import Manifest
from ..format.versions import Manifests
from ..geometry.declaration import Geometry
from ..storage.local import PathLike, read_file
from ..write import merging
from ..write.options import PackOptions
from ..write.photos import Exif
from ..write.poses import NO_ID, Content, Pose
from ..write.reports import PackReport
from ..write.settings import DEFAULT_POSES_PER_SHARD
from ..write.transaction import Transaction

VIEW = "view_00"


def read_text(path: PathLike) -> str:
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig", newline="") as file:
            return file.read()
    except OSError as error:
        raise MissingError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise DecodeError(f"{path} is not UTF-8 text (at byte {error.start:,}). Save it as UTF-8.") from None


def read_json(path: PathLike) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise DecodeError(f"{path} is not JSON: {error}. If it is cut, download it again.") from None


def read_yaml(path: PathLike) -> dict[str, Any]:
    try:
        document = text_files.load_yaml(read_text(path))
    except (yaml.YAMLError, ValueError) as error:
        raise DecodeError(f"{path} is not YAML: {' '.join(str(error).split())}") from None
    if not isinstance(document, dict):
        raise DecodeError(f"{path} is not YAML with a key on each line.")
    return document


def place_of(column: str, view: str, path: str) -> Place:
    """A photo with an extension such as .jfif, or with none, gets the one that its content calls for."""
    extension = layouts.extension(path)
    if path and column == "rgb" and codec_for(extension).name == "bytes":
        extension = images.extension_of(read_file(path)) or extension
    return Place(column, view, extension or "bin")


def is_name(text: str) -> bool:
    """Whether a user's text can name a view or a column in a tar."""
    plain = text.isprintable() and not {"", ".", ".."} & set(text.split("/")) and "\\" not in text
    return plain and not layouts.is_junk(text) and text == posixpath.normpath(text)


def pose(identity: int | str, files: Mapping[Place, Content]) -> Pose:
    named = {place: (layouts.tree_name(place), content) for place, content in files.items()}
    if isinstance(identity, str):
        return Pose.of_files(NO_ID, named, identity)
    return Pose.of_files(identity, named)


def identities(values: Sequence[Any], options: PackOptions) -> Sequence[int | str]:
    """Whole numbers are pose ids, unless they are so far apart that most would get a shard each. Else, names."""
    if all(type(value) is int and 0 <= value < 10**18 for value in values):
        size = max(options.get("poses_per_shard") or DEFAULT_POSES_PER_SHARD, 1)
        shards = len({value // size for value in values})
        if shards <= 100 or shards * min(size, 4) <= 2 * len(set(values)):
            return values
    return list(map(str, values))


def write(
    dest: PathLike,
    splits: Mapping[str, Sequence[Pose]],
    geometry: Geometry,
    options: PackOptions,
    metadata: Callable[[Any], Any] = lambda stored: None,
    exif: Exif = "stored",
) -> PackReport:
    """Write all splits in one change. `metadata` gets what the split has stored, and gives what is to be stored."""
    change = Transaction(dest, exif=exif, **options)
    if change.mode != "update":
        merging.check_older_poses(change.head, geometry, change.target.label)
    merging.add_geometry(change, geometry)
    for split, poses in splits.items():
        change.put(poses, split)
        change.amend(split, functools.partial(_with_metadata, split, metadata))
    with change:
        change.commit()
    return change.report


def _with_metadata(split: str, metadata: Callable[[Any], Any], version: Manifests) -> Manifest:
    value = metadata(version[split].metadata)
    return version[split] if value is None else replace(version[split], metadata=merging.as_metadata(value))
