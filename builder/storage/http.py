"""Files behind HTTP: checked ranges, and a cut transfer resumed at its offset."""

import contextlib
import functools
import os
import re
import threading
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass, field
from urllib.parse import quote, unquote, urlsplit

import urllib3

from ..errors import DecodeError, MissingError, TransferError, UsageError
from ..format import shards_csv
from . import retry
from .address import without_passwords
from .file import CHUNK, File
from .store import Store, is_optional

CONNECTIONS = 32
_MOST_SKIPPED = 16 << 20  # From a server that ignores Range, each read costs all the bytes before it.
_REDIRECTS_ONLY = urllib3.Retry(total=None, connect=0, read=0, other=0, redirect=10, respect_retry_after_header=False)


@functools.cache
def _pool(process: int, scheme: str, host: str) -> urllib3.PoolManager:
    """One for each process: a forked child must not use its parent's connections."""
    proxies = {} if urllib.request.proxy_bypass(host) else urllib.request.getproxies()
    if not (proxy := proxies.get(scheme) or proxies.get("all")):
        return urllib3.PoolManager(maxsize=CONNECTIONS)
    try:
        url = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
        login = urllib3.make_headers(proxy_basic_auth=url.auth and unquote(url.auth))
        return urllib3.ProxyManager(url._replace(auth=None).url, proxy_headers=login, maxsize=CONNECTIONS)
    except ValueError:  # The error's own text can hold the password.
        raise UsageError(
            f"The proxy for {scheme} is no http:// or https:// address. Set {scheme.upper()}_PROXY to one that is."
        ) from None


def _get(url: str, headers: dict[str, str]) -> urllib3.BaseHTTPResponse:
    """urllib3 takes the Authorization header off a redirect to another host or port."""
    parts = urlsplit(url)
    return _pool(os.getpid(), parts.scheme, parts.hostname or "").request(
        "GET",
        url,
        headers={**headers, "Accept-Encoding": "identity"},
        timeout=retry.TIMEOUT,
        retries=_REDIRECTS_ONLY,
        preload_content=False,
        decode_content=False,
    )


@dataclass
class _Transfer:
    """How far the reading of a range has come."""

    at: int
    end: int | None
    possible_end: int | None = None  # Where a body with no length ended.
    chunks: Iterator[bytes] | None = None  # Those of the request that is under way.


class HttpFile(File):
    def __init__(self, store: Store, name: str, url: str, headers: dict[str, str]) -> None:
        self._store, self._name = store, name
        self._url, self._headers = url, headers
        self._size: int | None = None
        self.etag: str | None = None
        self.forbidden = False
        self._lock = threading.Lock()

    def _address(self) -> tuple[str, dict[str, str]]:
        return self._url, self._headers

    def _renew(self, url: str) -> bool:
        """After a refusal: whether asking for the address again could help."""
        return False

    @property
    def size(self) -> int:
        with self._lock:
            if self._size is None:
                self.read(0, 1)
        if self._size is None:
            raise TransferError(f"The server does not tell the size of {self._store.label(self._name)}.")
        return self._size

    def chunks(self, start: int, end: int | None) -> Iterator[bytes]:
        """Yield the bytes from `start` on. A cut transfer resumes, and each chunk that arrives renews the tries."""
        label = self._store.label(self._name)
        transfer = _Transfer(start, end)

        def next_chunk() -> bytes:
            if transfer.chunks is None:
                transfer.chunks = self._requested(transfer, label)
            try:
                return next(transfer.chunks, b"")
            except urllib3.exceptions.HTTPError as error:
                transfer.chunks = None
                # The error's own text can hold a signed address.
                raise retry.Transient(type(getattr(error, "reason", None) or error).__name__) from error
            except retry.Transient:
                transfer.chunks = None
                raise

        while chunk := retry.call(f"Reading {label}", next_chunk):
            yield chunk

    def _requested(self, transfer: "_Transfer", label: str) -> Iterator[bytes]:
        """Yield the rest of a transfer from one request. Raises `Transient` if that ends early."""
        end = transfer.end
        if end is not None and transfer.at >= end:
            return
        url, headers = self._address()
        if transfer.at or end is not None:
            headers = {**headers, "Range": f"bytes={transfer.at}-{'' if end is None else end - 1}"}
        # A body that was read to its end has given its connection back before it is closed.
        with contextlib.closing(_get(url, headers)) as response:
            status = response.status
            if retry.is_transient(status) or (status in (401, 403, 410) and self._renew(url)):
                raise retry.Transient(f"status {status}", response.headers if status in (429, 503) else None)
            if status == 404:
                raise self._store.missing(self._name)
            if status == 416 and transfer.at in (0, transfer.possible_end):
                self._size = transfer.at
                return
            position = self._first_byte(response, transfer.at, label)
            for chunk in response.stream(CHUNK // 4, decode_content=False):
                wanted = chunk[max(transfer.at - position, 0) : None if end is None else max(end - position, 0)]
                position += len(chunk)
                if wanted:
                    transfer.at += len(wanted)
                    yield wanted
                if end is not None and position > end:
                    break
        if transfer.at == end or (self._size is not None and transfer.at >= self._size):
            return
        if end is None and self._size is None:
            # A body with no length ends when the connection does, as a cut one would. So ask for the rest.
            if position == transfer.possible_end or (status == 200 and getattr(response, "chunked", False)):
                return
            transfer.possible_end = transfer.at
        raise retry.Transient(f"the transfer ended at byte {transfer.at:,}")

    def _first_byte(self, response: urllib3.BaseHTTPResponse, at: int, label: str) -> int:
        """Where in the file the response starts."""
        if response.status not in (200, 206):
            self.forbidden = response.status == 403
            said = response.headers.get("X-Error-Message") or "Check the address and your access."
            raise TransferError(f"The server answers {response.status} for {label}. {said}")
        if response.headers.get("Content-Encoding", "identity") != "identity":
            raise TransferError(f"The server compresses {label} on the way, so its offsets mean nothing.")
        first, size = 0, response.headers.get("Content-Length", "")
        if response.status == 206:
            span = re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", response.headers.get("Content-Range", ""))
            if not span or int(span[1]) > at:
                raise TransferError(f"The server sent another range of {label} than the one asked for.")
            first, size = int(span[1]), span[2]
        if at - first > _MOST_SKIPPED:
            raise TransferError(
                f"The server of {label} ignores Range requests. Download the files and read them locally."
            )
        etag = response.headers.get("ETag")
        known = int(size) if size.isdecimal() else self._size
        if self._size not in (None, known) or (etag and self.etag not in (None, etag)):
            raise TransferError(f"{label} changed while it was being read. Open the source again.")
        self._size, self.etag = known, etag or self.etag
        return first


def read_whole(file: HttpFile) -> bytes | None:
    try:
        return b"".join(file.chunks(0, None))
    except MissingError:
        return None


@dataclass(frozen=True)
class HttpStore(Store):
    root: str = field(repr=False)
    query: str = field(default="", repr=False)

    def label(self, name: str = "") -> str:
        return without_passwords(f"{self.root}/{name}" if name else self.root)

    def open(self, name: str) -> HttpFile:
        login = urllib3.util.parse_url(self.root).auth
        headers = urllib3.make_headers(basic_auth=login and unquote(login))
        return HttpFile(self, name, f"{self.label()}/{quote(name)}{self.query and '?'}{self.query}", headers)

    def read(self, name: str) -> bytes | None:
        file = self.open(name)
        try:
            return read_whole(file)
        except TransferError:
            if file.forbidden and is_optional(name):
                return None
            raise

    def tars(self, folder: str, deep: bool = False) -> dict[str, str]:
        """HTTP cannot list a folder, so the CSV has to."""
        data = self.read(folder + shards_csv.NAME)
        try:
            return {name: self.etag(folder + name) for name in shards_csv.loads(data)} if data else {}
        except DecodeError as error:
            raise DecodeError(f"{self.label(folder)}: {error}") from None

    def etag(self, name: str) -> str:
        file = self.open(name)
        return f"{file.size}-{file.etag}"
