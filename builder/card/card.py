"""What the card, README.md, says of a set: the metadata that `datasets` reads, and the blocks that people read."""

import contextlib
import glob
import hashlib
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import DecodeError, UsageError, warn
from ..format import schema as schemas
from ..format.field_table import field_table, size_text
from ..format.manifest import Entry, Manifest
from ..geometry.declaration import Geometry
from ..shards import shard_set as shard_sets
from ..storage import local
from ..storage.local_store import LocalStore
from . import document, plain_features
from .document import Card

NAME = "README.md"
SHEET = "sheet.png"
OWN_KEYS = ("configs", "dataset_info", "size_categories")
_MOST_LISTED = 100
_MOST_SPLITS = 30  # In one config, for the Hub's viewer.
# In place of a path, these make plain `datasets` fail with an error that says why.
_NOT_PLAIN, _UNFINISHED = "use pose_shards.load_dataset", "the first upload is not finished"
_MOST_TABLE_LINES = 200

Splits = Mapping[str, Manifest]


def write(root: str, splits: Splits, staging: str) -> None:
    path = os.path.join(root, NAME)
    try:
        card = read(data := LocalStore(root).read(NAME), path)
    except DecodeError as error:
        warn(f"{error} Until then, the card is left as it is, and does not list new shards.")
        return
    theirs = document.loads(data, path).metadata.get("configs") if data else None
    # Where other people's tars were only indexed, their card goes on saying which tar is in which split.
    adopted = not any(manifest.poses_per_shard for manifest in splits.values())
    if splits and not (adopted and theirs and "'description': 'Shards " not in str(theirs)):
        card.body = document.filled(card.body, blocks(splits, card.metadata))
        local.replace(path, with_metadata(card, splits).dumps(), staging)


def read(data: bytes | None, label: str) -> Card:
    """A card, or the template, without the metadata that is ours to write."""
    card = document.loads(data, label) if data and data.strip() else document.template()
    hidden_by_us = any(text in str(card.metadata.get("configs")) for text in (_NOT_PLAIN, _UNFINISHED))
    ours = (*OWN_KEYS, "viewer") if hidden_by_us else OWN_KEYS
    return Card({key: value for key, value in card.metadata.items() if key not in ours}, card.body)


def _schema(splits: Splits) -> schemas.Schema:
    return schemas.merge(manifest.schema for manifest in splits.values())


def _is_plain(splits: Splits) -> bool:
    return all(manifest.layout == "webdataset" for manifest in splits.values()) or (bool(splits) and _is_flat(splits))


def _is_flat(splits: Splits) -> bool:
    return next(iter(splits.values())).shards[0].pose_start is None


def with_metadata(card: Card, splits: Splits) -> Card:
    rows = sum(manifest.rows for manifest in splits.values())
    tars = [(split, entry) for split, manifest in splits.items() for entry in manifest.shards]
    groups = {"merged": {split: (split, manifest.shards) for split, manifest in splits.items()}}
    if _is_plain(splits) and len(tars) <= _MOST_SPLITS:
        split_names = shard_sets.shard_split_names([(split, entry.name) for split, entry in tars])
        groups["per_shard"] = {name: (split, (entry,)) for name, (split, entry) in zip(split_names, tars, strict=True)}
    # The cache of `datasets` knows a config by its description, and not by the contents of its tars.
    digest = hashlib.sha256(repr([(split, entry.name, entry.sha256) for split, entry in tars]).encode()).hexdigest()
    configs: list[dict[str, Any]] = []
    infos = []
    for config, parts in groups.items():
        files = [
            {"split": name, "path": _paths(*part) if _is_plain(splits) else _NOT_PLAIN} for name, part in parts.items()
        ]
        configs.append({"config_name": config, "description": f"Shards {digest[:32]}", "data_files": files})
        sizes = [
            {
                "name": name,
                "num_bytes": sum(each.bytes for each in entries),
                "num_examples": sum(each.rows for each in entries),
            }
            for name, (_, entries) in parts.items()
        ]
        infos.append(
            {
                "config_name": config,
                "features": plain_features.declared(_schema(splits), _is_plain(splits), _is_flat(splits)),
                "splits": sizes,
            }
        )
    configs[0]["default"] = True
    return Card(
        card.metadata
        | ({} if _is_plain(splits) else {"viewer": False})  # It would show an error page.
        | {"size_categories": [_size_category(rows)], "configs": configs, "dataset_info": infos},
        card.body,
    )


def unfinished(card: Card) -> Card:
    """For a first upload that takes several commits: readers get this text as an error, and not some of the shards."""
    config = {"config_name": "merged", "data_files": [{"split": "train", "path": _UNFINISHED}]}
    return Card(card.metadata | {"viewer": False, "configs": [config]}, card.body)


def _size_category(rows: int) -> str:
    marks = ["1K", "10K", "100K", "1M", "10M", "100M", "1B", "10B", "100B", "1T"]
    at = min(len(str(rows)) - 3, len(marks) - 1)
    return "n<1K" if at < 1 else f"{marks[at - 1]}<n<{marks[at]}"


def _paths(split: str, entries: Sequence[Entry]) -> list[str]:
    """Exactly these tars. An open glob would show readers a shard that is uploaded but not yet committed."""
    paths = [glob.escape(shard_sets.folder_of(split) + (entry.stored_at or entry.name)) for entry in entries]
    if len(paths) <= _MOST_LISTED:
        return paths
    # Each path costs a reader one listing, so runs are folded: ten names make one, and ten of those make one again.
    for depth in range(3):
        paths = _folded(paths, re.compile(rf"(.*)\d((?:\[0-9\]){{{depth}}}\.tar)"))
    return paths


def _folded(paths: list[str], around_digit: re.Pattern[str]) -> list[str]:
    folded = []
    for key, run in itertools.groupby(
        paths, lambda path: found.groups() if (found := around_digit.fullmatch(path)) else path
    ):
        listed = list(run)
        if len(listed) == 1:
            folded += listed
        else:
            digits = "".join(path[len(key[0])] for path in listed)
            folded.append(f"{key[0]}[{'0-9' if len(digits) == 10 else digits}]{key[1]}")
    return folded


def _text(value: object) -> str:
    """Users' text as a table cell or in a sentence, where neither Markdown nor HTML gives it a meaning."""
    return re.sub(
        r"[^\w .,()':+-]|(?<![^\W_])_|_(?![^\W_])|:(?=/)|(?<=www)\.", lambda found: f"&#{ord(found[0])};", str(value)
    )


def _table(head: Sequence[str], lines: Sequence[Sequence[object]]) -> str:
    cells = [head, ["---"] * len(head), *([_text(cell) for cell in line] for line in lines[:_MOST_TABLE_LINES])]
    more = f"\n\n{len(lines) - _MOST_TABLE_LINES} more are in manifest.json." if len(lines) > _MOST_TABLE_LINES else ""
    return "\n".join("| " + " | ".join(line) + " |" for line in cells) + more


def blocks(
    splits: Splits,
    metadata: Mapping[str, Any],
    repo_id: str | None = None,
    revision: str | None = None,
    sheet: bool = False,
) -> dict[str, str]:
    rows = sum(manifest.rows for manifest in splits.values())
    sizes = [
        (name, f"{each.poses:,}", f"{each.rows:,}", f"{len(each.shards):,}", size_text(each.bytes))
        for name, each in splits.items()
    ]
    fields = [
        (each["name"], each["dtype"], each["shape"], ", ".join(each["notes"]))
        for each in field_table(_schema(splits), rows)
    ]
    licence = metadata.get("license")
    return {
        "summary": _table(("split", "poses", "rows", "shards", "size"), sizes)
        + f"\n\n![A sample of the data]({SHEET})" * sheet,
        "fields": (
            "A row is one sample, with its `key`"
            if _is_flat(splits)
            else "A row is one view of one pose, with `key`, `pose_id`, `view`"
        )
        + " and these fields.\n\n"
        + _table(("field", "dtype", "shape", "notes"), fields)
        + _geometry(splits),
        "loading": f"```python\n{loading_lines(splits, repo_id or 'path/to/this/folder', revision)}\n```",
        "licence": f"The data is under the licence {_text(licence)}."
        if licence
        else "The authors have not stated a licence.",
        "citation": _citation(repo_id),
    }


def _geometry(splits: Splits) -> str:
    """Part of the block of fields, so that a card from before it was declared shows it too."""
    with contextlib.suppress(UsageError):  # A later release may have declared it.
        if lines := Geometry.from_dict(next(iter(splits.values())).geometry or {}).described():
            intro = "The geometry, which `pose-shards check` tests and `crop` follows. Joints count from 0."
            return f"\n\n{intro}\n\n{_table(('geometry', 'value'), lines)}"
    return ""


def loading_lines(splits: Splits, source: str, revision: str | None = None) -> str:
    arguments = f'"{source}", split="{next(iter(splits))}", streaming=True' + (
        f", revision={revision!r}" if revision else ""
    )
    ours = f"import pose_shards as ps  # Arrays with their dtypes, shapes and bits.\nds = ps.load_dataset({arguments})"
    plain = (
        "\n\nimport datasets  # With nothing else installed. "
        f"Arrays come as lists.\nds = datasets.load_dataset({arguments})"
    )
    return ours + plain * _is_plain(splits)


def _citation(repo_id: str | None) -> str:
    if repo_id is None:
        return "Cite this set by its name and the place where you got it."
    author, _, name = repo_id.partition("/")
    return (
        f"```bibtex\n@misc{{{name},\n  title = {{{name}}},\n  author = {{{author}}},\n"
        f"  howpublished = {{Hugging Face dataset {repo_id}}}\n}}\n```"
    )
