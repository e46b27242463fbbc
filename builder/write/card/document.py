"""A card as a document that people edit too: its metadata, our blocks in it, and everybody's prose around them."""

import hashlib
import importlib.resources
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import yaml

from ... import yaml_text
from ...errors import DecodeError, warn

CONFIG_KEYS = ("configs", "dataset_info")  # Each is a list with an item for each config.
_FRONT = re.compile(r"\s*---[ \t]*\n(.*?\n)??---[ \t]*(?:\n|$)", re.DOTALL)
_BLOCK = re.compile(
    r"<!-- pose-shards (\w+)(?: (\w+))? -->\n?((?:(?!<!-- pose-shards ).)*?)<!-- /pose-shards \1 -->", re.DOTALL
)
_FENCED_OR_LINE = re.compile(r"^```.*?^```[^\n]*|[^\n]*\S[^\n]*", re.DOTALL | re.MULTILINE)


@dataclass
class Card:
    metadata: dict[str, Any]
    body: str

    def dumps(self) -> bytes:
        front = yaml.dump(self.metadata, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)
        return f"---\n{front}---\n\n{self.body.strip(chr(10))}\n".encode(errors="surrogateescape")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def loads(data: bytes, label: str) -> Card:
    text = data.decode("utf-8-sig", "surrogateescape").replace("\r\n", "\n")
    front = _FRONT.match(text)
    try:
        metadata = (yaml_text.load(front[1] or "") if front else None) or {}
        if not isinstance(metadata, dict) or "\0" in text:
            raise yaml.YAMLError("it is no mapping in UTF-8 text")
    except (yaml.YAMLError, ValueError) as error:
        raise DecodeError(
            f"The metadata at the top of {label} cannot be read: {' '.join(str(error).split())}. Fix it."
        ) from None
    return Card(metadata, text[front.end() if front else 0 :])


def template() -> Card:
    package = importlib.resources.files(__name__.partition(".")[0])
    return loads(package.joinpath("dataset_card.md").read_bytes(), "the template")


def filled(body: str, blocks: Mapping[str, str]) -> str:
    """Put these texts in their blocks. What somebody typed into a block moves to just below it."""
    if not _BLOCK.search(body):
        body += "\n\n" + re.sub(r"\A\s*# .*\n+", "", template().body)

    def fill(found: re.Match[str]) -> str:
        name, mark, old = found.groups()
        if name not in blocks:
            return found[0]
        new = blocks[name].strip() + "\n"
        return f"<!-- pose-shards {name} {_mark(new)} -->\n{new}<!-- /pose-shards {name} -->" + _typed(mark, old, new)

    return _BLOCK.sub(fill, body)


def _mark(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


def _typed(mark: str | None, old: str, new: str) -> str:
    if mark == _mark(old):
        return ""
    known = {re.sub(r"[\d.,]+", "", part) for part in _FENCED_OR_LINE.findall(new)}
    typed = [part for part in _FENCED_OR_LINE.findall(old) if re.sub(r"[\d.,]+", "", part) not in known]
    return "".join("\n\n" + part for part in typed)


def merged(stored: Card, incoming: Card, blocks: Mapping[str, str], place: str) -> Card:
    """The card that `place` has, with the paragraphs and the metadata that only the incoming one has."""
    kept = _paragraphs(filled(stored.body, blocks))
    added = _paragraphs(filled(incoming.body, blocks))
    # A part of the template that either side has removed or reworded stays away.
    standard = _paragraphs(filled(template().body, blocks))
    unwanted = {part for part in standard if part not in kept or part not in added}
    position = 0
    for part in added:
        if part in kept:
            position = kept.index(part) + 1
        elif part not in unwanted:
            kept.insert(position, part)
            position += 1
    body = "\n\n".join(part for part in kept if part not in unwanted)
    return Card(_merged_metadata(stored.metadata, incoming.metadata, place), body)


def _merged_metadata(stored: dict[str, Any], incoming: dict[str, Any], place: str) -> dict[str, Any]:
    metadata = incoming | stored
    for key in stored.keys() & incoming.keys():
        old, new = stored[key], incoming[key]
        if key in CONFIG_KEYS:
            old_configs = {config_name(config): config for config in old}
            new_configs = {config_name(config): config for config in new}
            metadata[key] = list(_merged_metadata(old_configs, new_configs, place).values())
        elif isinstance(old, list) and isinstance(new, list):
            metadata[key] = old + [item for item in new if item not in old]
        elif old != new:
            warn(f"The card of {place} has {old!r} as its {key}, and the incoming one has {new!r}. The first stays.")
    return metadata


def config_name(config: Any) -> str:
    return str(config.get("config_name", "default")) if isinstance(config, dict) else "default"


def _paragraphs(body: str) -> list[str]:
    """A block of ours and a fenced piece of code each count as one paragraph."""
    whole = r"<!-- pose-shards (\w+) \w+ -->.*?<!-- /pose-shards \1 -->|^```.*?^```[^\n]*"
    lines = r"[^\n]*\S[^\n]*?(?:\n(?!```|<!-- pose-shards )[^\n]*\S[^\n]*?)*(?=\n|\Z)"
    return [found[0] for found in re.finditer(f"{whole}|{lines}", body, re.DOTALL | re.MULTILINE)]
