"""From an address to the store that reads it, with a cache beside it if one is given."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from ..errors import MissingError, TransferError
from ..format import manifest as manifests
from ..format import shards_csv
from .address import Address
from .cache import Cache, Entries, Scratch, SetCache
from .file import File
from .local import PathLike
from .store import LocalStore, Store

if TYPE_CHECKING:
    from .hub_store import HubStore


class Memory:
    """The last answers of a server: the commit of a branch, manifests and listings."""

    def __init__(self, entries: Entries | None, names_revision: bool) -> None:
        """With `names_revision`, an old answer can only lead to the version that the caller has asked for."""
        self._entries = entries
        self._names_revision = names_revision
        self._offline = False

    def ask(self, question: str, ask: Callable[[], Any], fixed: bool = False) -> Any:
        """Return a JSON value from the server, or offline the last one. A `fixed` answer is asked for only once."""
        if self._entries is None:
            return ask()
        known = self._entries.get(question)
        if known is not None and (fixed or self._offline):
            return json.loads(bytes(known))
        try:
            answer = ask()
        except TransferError as error:
            if known is None:
                raise
            if not (self._names_revision or _is_offline_on_purpose()):
                raise TransferError(
                    f"{error} The cache has the set as it was last seen, which may be out of date. To read that, set "
                    "HF_HUB_OFFLINE=1."
                ) from None
            self._offline = True
            return json.loads(bytes(known))
        self.keep(question, answer)
        return answer

    def keep(self, question: str, answer: Any) -> None:
        data = json.dumps(answer).encode()
        if self._entries is not None and self._entries.get(question) != data:
            self._entries.put(question, data)


class CachedStore(Store):
    """`commit` is set where the files cannot change."""

    def __init__(self, store: Store, cache: SetCache | None, scratch: Scratch, memory: Memory, commit: str) -> None:
        self._store, self._memory, self._commit = store, memory, commit
        self.local, self.cache, self.scratch = store.local, cache, scratch
        if cache:
            cache.claim()

    def _ask(self, question: str, ask: Callable[[], Any]) -> Any:
        return ask() if self.local else self._memory.ask(f"{self._commit} {question}", ask, bool(self._commit))

    def label(self, name: str = "") -> str:
        return self._store.label(name)

    def open(self, name: str) -> File:
        return self._store.open(name)

    def read(self, name: str) -> bytes | None:
        if self.local or name.endswith(".idx"):  # A shard caches its index once it has checked it.
            return self._store.read(name)

        def as_text() -> str | None:
            """Answers are kept as JSON, and Latin-1 takes any bytes there and back."""
            data = self._store.read(name)
            return None if data is None else data.decode("latin1")

        text = self._ask(f"read {name}", as_text)
        return None if text is None else text.encode("latin1")

    def tars(self, folder: str, deep: bool = False) -> dict[str, str]:
        return dict(self._ask(f"list {folder} {deep}", lambda: self._store.tars(folder, deep)))

    def etag(self, name: str) -> str:
        return str(self._ask(f"etag {name}", lambda: self._store.etag(name)))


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


def locate(
    source: PathLike | Address | Source,
    revision: str | None = None,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
    cache: Cache | None = None,
    remember_in: Cache | None = None,
) -> Source:
    """With `cache`, the set's data is cached. With that or `remember_in`, a remote set also opens offline."""
    if isinstance(source, Source):
        return source
    address = source if isinstance(source, Address) else Address.parse(source, revision)
    if address.kind == "hub":
        from .hub_store import HubStore, pin

        is_commit = bool(re.fullmatch(r"[0-9a-f]{40,64}", address.revision or ""))  # A branch or a tag may move.
        memory = _memory(cache or remember_in, f"{address.location}/{address.folder}".rstrip("/"), is_commit)
        question = f"commit of {address.revision or 'main'}"
        commit = memory.ask(question, lambda: pin(address.location, address.revision, token))
        memory.keep(f"commit of {commit}", commit)
        hub = HubStore(address.location, commit, address.folder and address.folder + "/", token)
        found = Source(hub, address.tar, hub=hub)
    else:
        if address.location.startswith("hf://") and token is not None:  # fsspec reaches a bucket on the Hub.
            storage_options = {"token": token, **(storage_options or {})}
        found = replace(_elsewhere(address, storage_options), revision=address.revision)
        commit = ""
        memory = _memory(cache or remember_in, found.store.label(), address.revision is not None)
    if found.store.local and cache is None:
        return found
    entries = SetCache(cache, found.store.label()) if cache else None
    return replace(found, store=CachedStore(found.store, entries, Scratch(cache or Cache()), memory, commit))


def _is_offline_on_purpose() -> bool:
    import huggingface_hub.constants

    return bool(huggingface_hub.constants.HF_HUB_OFFLINE) or os.environ.get("HF_DATASETS_OFFLINE") == "1"


def _memory(cache: Cache | None, label: str, names_revision: bool) -> Memory:
    return Memory(SetCache(cache, label) if cache else None, names_revision)


def _elsewhere(address: Address, storage_options: dict[str, Any] | None) -> Source:
    if address.kind == "http":
        from .http import HttpStore

        return Source(HttpStore(address.location, address.query), address.tar)
    if address.kind == "fsspec":
        from .fsspec_store import FsspecStore

        return Source(FsspecStore(address.location, dict(storage_options or {})), address.tar)
    path = os.path.abspath(os.path.expanduser(address.location))
    if not os.path.exists(path):
        raise MissingError(
            f"{address.name} does not exist. A source is a folder of shards, one tar, a Hub id or a URL."
        )
    if os.path.isdir(path):
        return Source(LocalStore(path))
    if os.path.basename(path) in (manifests.NAME, shards_csv.NAME):
        return Source(LocalStore(os.path.dirname(path)))
    return Source(LocalStore(os.path.dirname(path)), os.path.basename(path))
