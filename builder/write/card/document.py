"""A card as a document that people edit too: its metadata, our blocks in it, and everybody's prose around them."""

import functools
import hashlib
import importlib.resources
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import yaml

from ... import text_files
from ...errors import DecodeError
from ...shards.contents import digest

CONFIG_KEYS = ("configs", "dataset_info")  # Each is a list with an item for each config.
_FRONT = re.compile(r"\s*---[ \t]*\n(.*?\n)??---[ \t]*(?:\n|$)", re.DOTALL)
_BLOCK = re.compile(
    r"<!-- pose-shards (\w+)(?: (\w+))? -->\n?((?:(?!<!-- pose-shards ).)*?)<!-- /pose-shards \1 -->", re.DOTALL
)
_FENCED_OR_LINE = re.compile(r"^```.*?^```[^\n]*|[^\n]*\S[^\n]*", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Card:
    metadata: dict[str, Any]
    body: str

    def dumps(self) -> bytes:
        front = yaml.dump(self.metadata, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)
        return f"---\n{front}---\n\n{self.body.strip(chr(10))}\n".encode(errors="surrogateescape")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


@functools.lru_cache(maxsize=2)  # One write looks at the same card several times, and YAML is slow to parse.
def loads(data: bytes, label: str) -> Card:
    text = data.decode("utf-8-sig", "surrogateescape").replace("\r\n", "\n")
    front = _FRONT.match(text)
    try:
        metadata = (text_files.load_yaml(front[1] or "") if front else None) or {}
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


def merged(stored: Card, incoming: Card, blocks: Mapping[str, str], sent_before: Collection[int] = ()) -> Card:
    """Return the stored card with the paragraphs and the metadata that only the incoming one has.

    A paragraph whose digest is in `sent_before`, and that the stored card lacks, was deleted there and stays away.
    """
    kept = _paragraphs(filled(stored.body, blocks))
    added = _paragraphs(filled(incoming.body, blocks))
    # A part of the template that either side has removed or reworded stays away.
    standard = _paragraphs(filled(template().body, blocks))
    unwanted = {part for part in standard if part not in kept or part not in added}
    position = 0
    for part in added:
        if part in kept:
            position = kept.index(part) + 1
        elif part not in unwanted and digest(part) not in sent_before:
            kept.insert(position, part)
            position += 1
    metadata = incoming.metadata | stored.metadata
    for key, old in stored.metadata.items():
        if isinstance(old, list) and isinstance(incoming.metadata.get(key), list):
            metadata[key] = merged_list(key, old, incoming.metadata[key])
    return Card(metadata, "\n\n".join(part for part in kept if part not in unwanted))


def paragraph_digests(card: Card) -> list[int]:
    return [digest(part) for part in _paragraphs(card.body) if not _BLOCK.match(part)]


def merged_list(key: str, old: list[Any], new: list[Any]) -> list[Any]:
    """Return the items of both lists. Of two configs with one name, the old one stays."""
    if key in CONFIG_KEYS:
        return old + [config for config in new if config_name(config) not in map(config_name, old)]
    return old + [item for item in new if item not in old]


def config_name(config: Any) -> str:
    return str(config.get("config_name", "default")) if isinstance(config, dict) else "default"


def _paragraphs(body: str) -> list[str]:
    """A block of ours and a fenced piece of code each count as one paragraph."""
    whole = r"<!-- pose-shards (\w+) \w+ -->.*?<!-- /pose-shards \1 -->|^```.*?^```[^\n]*"
    lines = r"[^\n]*\S[^\n]*?(?:\n(?!```|<!-- pose-shards )[^\n]*\S[^\n]*?)*(?=\n|\Z)"
    return [found[0] for found in re.finditer(f"{whole}|{lines}", body, re.DOTALL | re.MULTILINE)]
