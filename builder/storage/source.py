"""From what a user names as a source to its store."""

import os
import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, urlsplit

from ..errors import MissingError, UsageError
from ..format import manifest as manifests
from ..format import shards_csv, tar
from .cache import Cache, Scratch, SetCache
from .cached_store import CachedStore, Memory
from .local import PathLike
from .local_store import LocalStore
from .store import Store

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_HUB_URL = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@(refs/pr/\d+|refs/convert/\w+|[^/]+))?/?(.*)")


@dataclass(frozen=True)
class Source:
    """A place, with the commit pinned if it is on the Hub. `only` names the one tar that was asked for."""

    store: Store
    only: str | None = None

    @property
    def label(self) -> str:
        return self.store.label(self.only or "")


def is_hub_id(source: PathLike) -> bool:
    named = isinstance(source, str) and HUB_ID.fullmatch(source) and not source.lower().endswith(tar.SUFFIXES)
    return bool(named) and not os.path.lexists(source)


def locate(
    source: PathLike | Source,
    revision: str | None = None,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
    cache: Cache | None = None,
    remember_in: Cache | None = None,
) -> Source:
    """With `cache`, the set's data is cached. With that or `remember_in`, a remote set also opens offline."""
    if isinstance(source, Source):
        return source
    text = f"hf://datasets/{source}" if is_hub_id(source) else os.fspath(source).removeprefix("file://")
    if hub := _HUB_URL.fullmatch(text):
        from .hub_store import HubStore, pin

        (folder, only), repo_id, revision = _split_tar(hub[3]), hub[1], revision or unquote(hub[2] or "")
        memory = _memory(cache or remember_in, f"{repo_id}/{folder}".rstrip("/"))
        commit = memory.ask(f"commit of {revision or 'main'}", lambda: pin(repo_id, revision, token))
        found = Source(HubStore(repo_id, commit, folder and folder + "/", token), only)
    else:
        found, commit = _elsewhere(text, revision, storage_options), ""
        memory = _memory(cache or remember_in, found.store.label())
    if found.store.local and cache is None:
        return found
    entries = SetCache(cache, found.store.label()) if cache else None
    return Source(CachedStore(found.store, entries, Scratch(cache or Cache()), memory, commit), found.only)


def _memory(cache: Cache | None, label: str) -> Memory:
    return Memory(SetCache(cache, label) if cache else None)


def _elsewhere(text: str, revision: str | None, storage_options: dict[str, Any] | None) -> Source:
    if revision is not None:
        raise UsageError(f"Only a Hub id has revisions, and {text} is none.")
    if text.startswith(("http://", "https://")):
        from .http import HttpStore

        _check_url(text)
        folder, only = _split_tar(text.partition("?")[0])
        return Source(HttpStore(folder, urlsplit(text).query), only and unquote(only))
    if "://" in text:
        from .fsspec_store import FsspecStore

        folder, only = _split_tar(text)
        return Source(FsspecStore(folder, dict(storage_options or {})), only)
    path = os.path.abspath(os.path.expanduser(text))
    if not os.path.exists(path):
        raise MissingError(f"{text} does not exist. A source is a folder of shards, one tar, a Hub id or a URL.")
    if os.path.isdir(path):
        return Source(LocalStore(path))
    if os.path.basename(path) in (manifests.NAME, shards_csv.NAME):
        return Source(LocalStore(os.path.dirname(path)))
    return Source(LocalStore(os.path.dirname(path)), os.path.basename(path))


def _check_url(text: str) -> None:
    from urllib3.util import parse_url

    try:
        urlsplit(text)
        if not parse_url(text).host:
            raise ValueError
    except ValueError:
        raise UsageError(f"{text.partition('?')[0]} is no valid URL. Check its host and port.") from None


def _split_tar(path: str) -> tuple[str, str | None]:
    folder, _, name = path.rstrip("/").rpartition("/")
    return (folder, name) if name.lower().endswith(tar.SUFFIXES) else (path.rstrip("/"), None)
