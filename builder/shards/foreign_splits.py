"""The splits of other people's tars, found as `datasets` finds them: from the card, folder names or file names."""

import posixpath
import re
from collections.abc import Collection
from typing import Any

from ..errors import DecodeError, NamingError, abbreviate
from ..storage.store import Store

_KEYWORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
_GAP = "[-._ 0-9]"
_RULES = (
    {split: rf"(.*/)?([^/]*{_GAP})?({words})({_GAP}[^/]*)?/.*" for split, words in _KEYWORDS.items()},
    {split: rf"(.*/)?([^/]*{_GAP})?({words}){_GAP}[^/]*" for split, words in _KEYWORDS.items()},
)
_SHARDED = re.compile(r"data/(\w+)-\d{5}-of-\d{5}[^/]*")
_GLOB = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


def find(store: Store, paths: Collection[str], beside: Collection[str]) -> dict[str, list[str]]:
    """The tars of each split, or nothing if no rule names a split.

    `paths` are all tars below the root. Those `beside` it are `train` unless a rule finds other ones for that.
    """
    declared = _declared(store, paths)
    splits = dict(declared)
    if not declared:
        for path in paths:
            if found := _SHARDED.fullmatch(path):
                splits.setdefault(found[1], []).append(path)
        for rule in _RULES:
            splits = splits or _matching(rule, paths)
        if splits and "train" not in splits:
            taken = {path for each in splits.values() for path in each}
            splits["train"] = [path for path in beside if path not in taken]
    homes: dict[str, str] = {}
    for split, each in splits.items():
        for path in each:
            if homes.setdefault(path, split) != split:
                raise NamingError(
                    f"{store.label(path)} is in both {homes[path]} and {split}, so its rows would come in both. "
                    "Rename it, give the splits under `configs` in README.md, or name one folder or tar as the source."
                )
    if splits and not declared and (rest := [path for path in beside if path not in homes]):
        raise NamingError(
            f"{store.label()} has the splits {abbreviate(list(splits))}, and none of them has {abbreviate(rest)}. "
            "Move that into a split's folder or elsewhere, or name one folder or tar as the source."
        )
    return {split: each for split, each in splits.items() if each}


def _matching(patterns: dict[str, str], paths: Collection[str]) -> dict[str, list[str]]:
    found = {split: [path for path in paths if re.fullmatch(regex, path)] for split, regex in patterns.items()}
    return {split: each for split, each in found.items() if each}


def _declared(store: Store, paths: Collection[str]) -> dict[str, list[str]]:
    import yaml

    from .. import text_files

    text = (store.read("README.md") or b"").decode("utf-8-sig", "replace")
    if not (front := re.match(r"\s*---[ \t]*\r?\n(.*?)\n---", text, re.DOTALL)) or "configs" not in front[1]:
        return {}
    try:
        configs = text_files.load_yaml(front[1]).get("configs") or [{}]
        chosen = max(configs, key=lambda each: (bool(each.get("default")), each.get("config_name") == "default"))
        if str(chosen.get("description")).startswith("Shards "):
            return {}  # Our own card, whose manifest is lost. It may be out of date.
        splits = _matching(_patterns(chosen), paths)
    except (yaml.YAMLError, AttributeError, TypeError, LookupError, ValueError, re.error) as error:
        cause = " ".join(str(error).split())
        raise DecodeError(f"The configs in {store.label('README.md')} cannot be read ({cause}). Fix them.") from None
    if splits and len(configs) > 1 and not chosen.get("default") and chosen.get("config_name") != "default":
        names = abbreviate([str(each.get("config_name")) for each in configs])
        raise NamingError(f"{store.label()} has the configs {names}, and no default. Name one's folder as the source.")
    return splits


def _patterns(config: dict[str, Any]) -> dict[str, str]:
    files = config.get("data_files") or []
    files = [files] if isinstance(files, str) else files
    if isinstance(files, list):
        files = (
            {each["split"]: each["path"] for each in files}
            if files and isinstance(files[0], dict)
            else {"train": files}
        )
    folder = config.get("data_dir") or ""
    return {
        str(split): "|".join(
            _regex(posixpath.join(folder, each)) for each in ([globs] if isinstance(globs, str) else globs)
        )
        for split, globs in files.items()
    }


def _regex(glob: str) -> str:
    parts = re.findall(r"\*\*/?|\[[^\]]+\]|.", posixpath.normpath(glob))
    return "".join(
        _GLOB.get(part) or (part.replace("[!", "[^") if len(part) > 1 else re.escape(part)) for part in parts
    )
