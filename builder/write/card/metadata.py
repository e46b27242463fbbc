"""The YAML at the top of a card, which `datasets` and the Hub read. Part of it is ours, and the rest the author's."""

import fnmatch
import glob
import hashlib
import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...format import schema as schemas
from ...format.manifest import Entry, Manifest, folder_of
from ...storage.address import Address
from . import plain_features
from .document import CONFIG_KEYS, config_name

# A card does not name the author's own paths.
LOCAL_FOLDER = Address("folder", "path/to/this/folder")

CONFIG = "merged"
# Earlier releases also wrote the second. `datasets` would take a config of the third name in the place of ours.
_REPLACED_CONFIGS = (CONFIG, "per_shard", "default")
_OUR_DESCRIPTION = "Shards "
_MOST_LISTED = 100
# In place of a path, these make plain `datasets` fail with an error that says why.
_NOT_PLAIN = "use pose_shards.load_dataset"
_NO_SHARDS = "the set is empty, or its first upload is not finished"

Metadata = dict[str, Any]


@dataclass(frozen=True)
class Subject:
    splits: Mapping[str, Manifest]  # Those that have shards, each with the set's geometry.
    address: Address
    has_sheet: bool = False
    tars: Collection[str] | None = None  # On the Hub: the paths of all tars that the repo has, listed or not.

    @property
    def schema(self) -> schemas.Schema:
        return schemas.merge(manifest.schema for manifest in self.splits.values())

    @property
    def rows(self) -> int:
        return sum(manifest.rows for manifest in self.splits.values())

    def as_read(self) -> "Subject":
        """Return the set as our readers give it, with frames in the place of segments."""
        splits = {name: each.only(entry.as_read() for entry in each.shards) for name, each in self.splits.items()}
        return replace(self, splits=splits)

    @property
    def first_split(self) -> str:
        return next(iter(self.splits))

    @property
    def is_flat(self) -> bool:
        return self.splits[self.first_split].shards[0].pose_start is None

    @property
    def is_plain(self) -> bool:
        """Whether plain `datasets` and `webdataset` can read it."""
        return self.is_flat or all(manifest.layout == "webdataset" for manifest in self.splits.values())


def authors_part(metadata: Metadata, address: Address) -> Metadata:
    """Return the metadata without what we write anew each time. An author's config with a name of ours is renamed."""
    kept = {key: value for key, value in metadata.items() if key != "size_categories"}
    if any(text in str(metadata.get("configs")) for text in (_NOT_PLAIN, "upload is not finished")):
        kept.pop("viewer", None)
    if kept.get("pretty_name") in (_pretty_name(address), _pretty_name(LOCAL_FOLDER)):
        del kept["pretty_name"]
    if kept.get("task_categories") == ["other"]:
        del kept["task_categories"]
    displaced = _displaced_configs(metadata)
    for key in CONFIG_KEYS:
        configs = []
        for config in _listed(kept.pop(key, None)):
            if config_name(config) not in _REPLACED_CONFIGS:
                configs.append(config)
            elif config_name(config) in displaced and isinstance(config, dict):
                renamed = {"config_name": f"{config_name(config)}_original"}
                configs.append({name: value for name, value in config.items() if name != "default"} | renamed)
        if configs:
            kept[key] = configs
    return kept


def _displaced_configs(metadata: Metadata) -> list[str]:
    """Return the names of the author's configs that cannot stay beside ours."""
    return [
        config_name(config)
        for config in _listed(metadata.get("configs"))
        if config_name(config) in _REPLACED_CONFIGS and not _is_ours(config)
    ]


def has_only_authors_configs(metadata: Metadata) -> bool:
    configs = _listed(metadata.get("configs"))
    return bool(configs) and not any(map(_is_ours, configs))


def _is_ours(config: Any) -> bool:
    if not isinstance(config, dict):
        return False
    return str(config.get("description")).startswith(_OUR_DESCRIPTION) or "upload is not finished" in str(config)


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def completed(authors: Metadata, subject: Subject) -> Metadata:
    """The author's metadata with ours. There is one config of ours, since the Hub adds up the rows of all configs."""
    if not subject.splits:
        config: Metadata = {"config_name": CONFIG, "data_files": [{"split": "train", "path": _NO_SHARDS}]}
        return authors | {"viewer": False, "configs": [config, *authors.get("configs", ())]}
    metadata = {"pretty_name": _pretty_name(subject.address), "task_categories": [_task(subject)]} | authors
    if not subject.is_plain:
        metadata["viewer"] = False  # It would show an error page.
    config = _config(subject)
    if not any(each.get("default") for each in authors.get("configs", ())):
        config["default"] = True
    return metadata | {
        "size_categories": [_size_category(subject.rows)],
        "configs": [config, *authors.get("configs", ())],
        "dataset_info": [_dataset_info(subject), *authors.get("dataset_info", ())],
    }


def _pretty_name(address: Address) -> str:
    if not address.on_hub:
        return "Multi-view pose data"
    words = re.sub(r"[-_]+", " ", address.name.partition("/")[2])
    return words[:1].upper() + words[1:]


def _task(subject: Subject) -> str:
    geometry = subject.splits[subject.first_split].geometry or {}
    has_keypoints = geometry.get("keypoints2d") or geometry.get("keypoints3d")
    if has_keypoints or re.search("keypoint|joint", str(subject.schema), re.IGNORECASE):
        return "keypoint-detection"
    return "other"


def _config(subject: Subject) -> Metadata:
    # The cache of `datasets` knows a config by its description, and not by the contents of its tars.
    tars = [(split, entry.name, entry.sha256) for split, each in subject.splits.items() for entry in each.shards]
    digest = hashlib.sha256(repr(tars).encode()).hexdigest()
    files = [
        {"split": split, "path": _paths(split, manifest.shards, subject.tars) if subject.is_plain else _NOT_PLAIN}
        for split, manifest in subject.splits.items()
    ]
    return {"config_name": CONFIG, "description": _OUR_DESCRIPTION + digest[:32], "data_files": files}


def _dataset_info(subject: Subject) -> Metadata:
    return {
        "config_name": CONFIG,
        "features": plain_features.declared(
            (subject if subject.is_plain else subject.as_read()).schema, subject.is_plain, subject.is_flat
        ),
        "splits": [
            {"name": split, "num_bytes": manifest.bytes, "num_examples": manifest.rows}
            for split, manifest in subject.splits.items()
        ],
    }


def _size_category(rows: int) -> str:
    marks = ["1K", "10K", "100K", "1M", "10M", "100M", "1B", "10B", "100B", "1T"]
    at = min(len(str(rows)) - 3, len(marks) - 1)
    return "n<1K" if at < 1 else f"{marks[at - 1]}<n<{marks[at]}"


def _paths(split: str, entries: Sequence[Entry], present: Collection[str] | None) -> list[str]:
    """Return patterns that match exactly these tars, since readers must not get one that no manifest lists.

    One pattern is best: the Hub takes the first of several that matches a single file for the whole split.
    """
    paths = [glob.escape(folder_of(split) + entry.path) for entry in entries]
    if present is not None and len(paths) > 1:
        folder = folder_of(split)
        beside = [path.removeprefix(folder) for path in present if path.startswith(folder)]
        for pattern in ("shard_*.tar", "*.tar"):
            matching = {name for name in beside if "/" not in name and fnmatch.fnmatchcase(name, pattern)}
            if matching == {entry.path for entry in entries}:
                return [folder + pattern]
    if len(paths) <= _MOST_LISTED:
        return paths
    # Each path costs a reader one listing, so runs are folded: ten names make one, and ten of those make one again.
    for depth in range(3):
        paths = _folded(paths, re.compile(rf"(.*)\d((?:\[0-9\]){{{depth}}}\.tar)"))
    return paths


def _folded(paths: list[str], around_digit: re.Pattern[str]) -> list[str]:
    def without_digit(path: str) -> Sequence[str]:
        match = around_digit.fullmatch(path)
        return match.groups() if match else (path,)

    folded = []
    for key, run in itertools.groupby(paths, without_digit):
        listed = list(run)
        if len(listed) == 1:
            folded += listed
        else:
            digits = "".join(path[len(key[0])] for path in listed)
            folded.append(f"{key[0]}[{'0-9' if len(digits) == 10 else digits}]{key[1]}")
    return folded
