"""A store with a cache beside it, which also lets a remote set open when its server cannot be reached."""

import json
from collections.abc import Callable
from typing import Any

from ..errors import TransferError, warn
from .cache import Entries, Scratch, SetCache
from .file import File
from .store import Store


class Memory:
    """The last answers of a server: the commit of a branch, manifests and listings."""

    def __init__(self, entries: Entries | None) -> None:
        self._entries, self._offline = entries, False

    def ask(self, question: str, ask: Callable[[], Any], fixed: bool = False) -> Any:
        """A JSON value from the server, or the last one if that fails. A `fixed` answer is asked for only once."""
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
            self._offline = True
            warn(f"{error} Going on with the cached version of the set, which may be out of date.")
            return json.loads(bytes(known))
        data = json.dumps(answer).encode()
        if data != known:
            self._entries.put(question, data)
        return answer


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

    def stamp(self, name: str) -> str:
        return str(self._ask(f"stamp {name}", lambda: self._store.stamp(name)))
