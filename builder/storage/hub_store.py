"""One commit of a dataset repo on the Hugging Face Hub, as a store."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import urlsplit

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import build_hf_headers

from ..errors import MissingError, TransferError
from . import retry
from .http import HttpFile, read_whole
from .store import Store, tar_names

Token = str | bool | None

T = TypeVar("T")


def hub_call(what: str, call: Callable[[], T]) -> T:
    """Call `huggingface_hub`, which retries few of its requests and gives none a timeout."""

    def with_timeouts() -> T:
        try:
            with _timeouts.installed(huggingface_hub.get_session()):
                return call()
        except hub_errors.OfflineModeIsEnabled:  # It is a ConnectionError, which would be tried again.
            raise TransferError(f"{what} needs the Hub, which HF_HUB_OFFLINE has switched off. Unset it.") from None

    return retry.call(what, with_timeouts)


class _Timeouts:
    """Gives each request of the client's session a timeout while any of our calls runs, through its public hooks."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running = 0

    @contextlib.contextmanager
    def installed(self, session: Any) -> Iterator[None]:
        with self._lock:
            self._running += 1
            if hasattr(session, "event_hooks"):
                if self._on_request not in session.event_hooks["request"]:
                    session.event_hooks["request"].append(self._on_request)
            else:  # huggingface_hub 0.x uses requests.
                for prefix, adapter in list(session.adapters.items()):
                    if not isinstance(adapter, _AdapterWithTimeout):
                        session.mount(prefix, _AdapterWithTimeout(adapter, self.for_request))
        try:
            yield
        finally:
            with self._lock:
                self._running -= 1

    def for_request(self, timeout: Any) -> Any:
        return retry.TIMEOUT if timeout is None and self._running else timeout

    def _on_request(self, request: Any) -> None:
        given = request.extensions.get("timeout", {})
        request.extensions["timeout"] = given | {
            kind: self.for_request(given.get(kind)) for kind in ("connect", "read", "write")
        }


@dataclass(frozen=True)
class _AdapterWithTimeout:
    adapter: Any
    timeout_for: Callable[[Any], Any]

    def send(self, request: Any, timeout: Any = None, **options: Any) -> Any:
        return self.adapter.send(request, timeout=self.timeout_for(timeout), **options)

    def close(self) -> None:
        self.adapter.close()


_timeouts = _Timeouts()


def pin(repo_id: str, revision: str | None, token: Token) -> str:
    """The commit that a branch or a tag stands for now."""
    api = huggingface_hub.HfApi(token=token)
    try:
        info = hub_call(
            f"Looking up {repo_id}", lambda: api.dataset_info(repo_id, revision=revision or "main", expand=["sha"])
        )
    except hub_errors.RevisionNotFoundError:
        raise MissingError(f"{repo_id} has no revision {revision}.") from None
    except hub_errors.GatedRepoError as error:
        raise MissingError(f"{repo_id} is gated: {retry.first_line(error)}") from None
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
        raise MissingError(
            f"{repo_id} is no local path, and no dataset on the Hub that you may read. "
            "If it is private or gated, pass a token or run `hf auth login`."
        ) from None
    except (hub_errors.HfHubHTTPError, hub_errors.LocalTokenNotFoundError) as error:
        raise TransferError(
            f"{repo_id} is no local path, and asking the Hub failed: {retry.first_line(error)}"
        ) from None
    return str(info.sha)


def read_tags(repo_id: str, token: Token) -> dict[str, str]:
    """The commit of each tag. The list of refs is not enough, since for a tag with a message it names the message."""
    api = huggingface_hub.HfApi(token=token)
    try:
        refs = hub_call(f"Listing the tags of {repo_id}", lambda: api.list_repo_refs(repo_id, repo_type="dataset"))
    except hub_errors.HfHubHTTPError as error:
        raise TransferError(f"The Hub refuses to list the tags of {repo_id}: {retry.first_line(error)}") from None
    return {name: pin(repo_id, name, token) for name in sorted(tag.name for tag in refs.tags)}


@dataclass(frozen=True)
class HubStore(Store):
    repo_id: str
    commit: str
    folder: str = ""
    token: Token = field(default=None, repr=False, compare=False)

    def label(self, name: str = "") -> str:
        return f"{self.repo_id}/{self.folder}{name}".rstrip("/")

    def url(self, name: str) -> str:
        return huggingface_hub.hf_hub_url(self.repo_id, self.folder + name, repo_type="dataset", revision=self.commit)

    def read(self, name: str) -> bytes | None:
        return read_whole(HttpFile(self, name, self.url(name), build_hf_headers(token=self.token)))

    def open(self, name: str) -> HttpFile:
        return _HubFile(self, name)

    def tars(self, folder: str, deep: bool = False) -> dict[str, str]:
        api, path = huggingface_hub.HfApi(token=self.token), (self.folder + folder).rstrip("/") or None
        try:
            entries = hub_call(
                f"Listing {self.label(folder)}",
                lambda: list(
                    api.list_repo_tree(self.repo_id, path, recursive=deep, revision=self.commit, repo_type="dataset")
                ),
            )
        except hub_errors.EntryNotFoundError:
            return {}
        except hub_errors.HfHubHTTPError as error:
            raise TransferError(f"The Hub refuses to list {self.label(folder)}: {retry.first_line(error)}") from None
        files = [entry.path[len(self.folder + folder) :] for entry in entries if hasattr(entry, "size")]
        return dict.fromkeys(tar_names(files), self.commit)


class _HubFile(HttpFile):
    """Asks the Hub for the file's address once, since the Hub rations those calls, and again when it expires."""

    def __init__(self, store: HubStore, name: str) -> None:
        super().__init__(store, name, store.url(name), build_hf_headers(token=store.token))
        self._token = store.token
        self._location: str | None = None
        self._resolving = threading.Lock()

    def _address(self) -> tuple[str, dict[str, str]]:
        with self._resolving:
            if self._location is None:
                self._location, self.etag = self._resolve(), None
            location = self._location
        return location, self._headers if self._is_hub(location) else {}

    def _is_hub(self, url: str) -> bool:
        return urlsplit(url)[:2] == urlsplit(self._url)[:2]

    def _resolve(self) -> str:
        label = self._store.label(self._name)
        try:
            found = hub_call(
                f"Looking up {label}",
                # With Xet, the client would accept a description of the file, and we would get no address.
                lambda: huggingface_hub.get_hf_file_metadata(
                    self._url, token=self._token, timeout=retry.TIMEOUT, headers={"Accept": "*/*"}
                ),
            )
        except hub_errors.EntryNotFoundError:
            raise self._store.missing(self._name) from None
        except hub_errors.HfHubHTTPError as error:
            raise TransferError(f"The Hub refuses {label}: {retry.first_line(error)}") from None
        self._size = found.size
        return found.location

    def _renew(self, url: str) -> bool:
        with self._resolving:
            if self._location == url:
                self._location = None
        return not self._is_hub(url)

    @property
    def size(self) -> int:
        self._address()
        return super().size
