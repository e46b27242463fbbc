"""Files behind HTTP: checked ranges, and a cut transfer resumed at its offset."""

import functools
import os
import re
import threading
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from urllib.parse import quote, unquote, urlsplit

import urllib3

from ..errors import DecodeError, MissingError, TransferError, UsageError
from ..format import manifest as manifests
from ..format import shards_csv, versions
from . import retry
from .file import CHUNK, File
from .store import Store

CONNECTIONS = 32
_MOST_SKIPPED = 16 << 20  # From a server that ignores Range, each read costs all the bytes before it.
_REDIRECTS_ONLY = urllib3.Retry(total=None, connect=0, read=0, other=0, redirect=10, respect_retry_after_header=False)
# Files that a set may lack. S3 and CloudFront answer 403 for a missing file unless the reader may list the bucket.
# The CSV in data/ is asked for last, so a server that refuses everything is reported as that.
_OPTIONAL = (manifests.NAME, shards_csv.NAME, "data/" + manifests.NAME, versions.TAGS)
_OPTIONAL_DOCUMENTS = ("README.md", "LICENSE", "LICENSE.md", "LICENSE.txt", "sheet.png")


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
        label = self._store.label(self._name)
        tries, at = retry.Tries(f"Reading {label}"), start
        unsure_end = None
        while end is None or at < end:
            url, headers = self._address()
            if at or end is not None:
                headers = {**headers, "Range": f"bytes={at}-{'' if end is None else end - 1}"}
            response = None
            try:
                response = _get(url, headers)
                status = response.status
                if retry.is_transient(status) or (status in (401, 403, 410) and self._renew(url)):
                    limited = status == 429 or (status == 503 and "Retry-After" in response.headers)
                    tries.failed(f"status {status}", response.headers if limited else None)
                    continue
                if status == 404:
                    raise self._store.missing(self._name)
                if status == 416 and at in (0, unsure_end):
                    self._size = at
                    return
                position = self._first_byte(response, at, label)
                for chunk in response.stream(CHUNK // 4, decode_content=False):
                    wanted = chunk[max(at - position, 0) : None if end is None else max(end - position, 0)]
                    position += len(chunk)
                    if wanted:
                        at, tries.failures = at + len(wanted), 0
                        yield wanted
                    if end is not None and position > end:
                        break
                if self._size is not None and at >= self._size:
                    return
                if end is None and self._size is None:
                    # A body with no length ends when the connection does, as a cut one would. So ask for the rest.
                    if position == unsure_end or (status == 200 and getattr(response, "chunked", False)):
                        return
                    unsure_end = at
                    if position == at:
                        continue
                if end is None or at < end:
                    tries.failed(f"the transfer ended at byte {at:,}")
            except urllib3.exceptions.HTTPError as error:
                retry.refuse_bad_certificate(f"Reading {label}", error)
                # The error's own text can hold a signed address.
                tries.failed(type(getattr(error, "reason", None) or error).__name__)
            finally:
                if response is not None:
                    response.close()  # A body that was read to its end has already given its connection back.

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
    root: str
    query: str = ""

    def label(self, name: str = "") -> str:
        return f"{self.root}/{name}" if name else self.root

    def open(self, name: str) -> HttpFile:
        return HttpFile(self, name, f"{self.root}/{quote(name)}{self.query and '?'}{self.query}", {})

    def read(self, name: str) -> bytes | None:
        file = self.open(name)
        try:
            return read_whole(file)
        except TransferError:
            if file.forbidden and name in (*_OPTIONAL, *_OPTIONAL_DOCUMENTS):
                return None
            raise

    def tars(self, folder: str, deep: bool = False) -> dict[str, str]:
        """HTTP cannot list a folder, so the CSV has to."""
        data = self.read(folder + shards_csv.NAME)
        try:
            return {name: self.stamp(folder + name) for name in shards_csv.loads(data)} if data else {}
        except DecodeError as error:
            raise DecodeError(f"{self.label(folder)}: {error}") from None

    def stamp(self, name: str) -> str:
        file = self.open(name)
        return f"{file.size}-{file.etag}"
