"""From what a user names as a source to its store."""

import os
import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote, urlsplit

from ..errors import MissingError, UsageError
from ..format import manifest as manifests
from ..format import shards_csv, tar
from .cache import Cache, Scratch, SetCache
from .cached_store import CachedStore, Memory
from .local import PathLike
from .local_store import LocalStore
from .store import Store

if TYPE_CHECKING:
    from .hub_store import HubStore

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_HUB_URL = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@(refs/pr/\d+|refs/convert/\w+|[^/]+))?/?(.*)")


@dataclass(frozen=True)
class Source:
    """A place to read from."""

    store: Store
    only: str | None = None  # The one tar that was asked for.
    revision: str | None = None  # The tag or the revision to read, in a folder or a bucket.
    hub: "HubStore | None" = None  # For a set on the Hub: its pinned commit, without a cache.

    def __reduce__(self) -> tuple[Any, ...]:
        return Source, (self.store, self.only, self.revision, self.hub)  # Each worker of a loader gets a copy.

    @property
    def label(self) -> str:
        return self.store.label(self.only or "")


class HubAddress(NamedTuple):
    repo_id: str
    revision: str | None
    path: str


def hub_address(text: str) -> HubAddress | None:
    """The parts of hf://datasets/user/repo@revision/path."""
    match = _HUB_URL.fullmatch(text)
    if match is None:
        return None
    return HubAddress(match[1], unquote(match[2] or "") or None, match[3])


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
    address = hub_address(text)
    if address:
        from .hub_store import HubStore, pin

        folder, only = _split_tar(address.path)
        revision = revision or address.revision
        memory = _memory(cache or remember_in, f"{address.repo_id}/{folder}".rstrip("/"))
        commit = memory.ask(f"commit of {revision or 'main'}", lambda: pin(address.repo_id, revision, token))
        hub = HubStore(address.repo_id, commit, folder and folder + "/", token)
        found = Source(hub, only, hub=hub)
    else:
        if text.startswith("hf://") and token is not None:  # A bucket on the Hub is reached through fsspec.
            storage_options = {"token": token, **(storage_options or {})}
        found = replace(_elsewhere(text, storage_options), revision=revision)
        commit = ""
        memory = _memory(cache or remember_in, found.store.label())
    if found.store.local and cache is None:
        return found
    entries = SetCache(cache, found.store.label()) if cache else None
    return replace(found, store=CachedStore(found.store, entries, Scratch(cache or Cache()), memory, commit))


def _memory(cache: Cache | None, label: str) -> Memory:
    return Memory(SetCache(cache, label) if cache else None)


def _elsewhere(text: str, storage_options: dict[str, Any] | None) -> Source:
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
