"""When to try a transfer again, and how long to wait."""

import collections
import contextlib
import json
import re
import ssl
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ..errors import TransferError

TIMEOUT = 60.0
TRIES = 7
FIRST_WAIT = 0.2
_LONGEST_WAIT = 300.0  # The Hub counts requests in windows of five minutes.
# By name, since each major version of huggingface_hub brings another HTTP library.
_TRANSPORT_ERRORS = {
    *((library, "TransportError") for library in ("httpx", "httpx2")),
    *(("requests", name) for name in ("ConnectionError", "Timeout", "ChunkedEncodingError")),
}

T = TypeVar("T")


def is_transient(status: int) -> bool:
    return status in (408, 429) or status >= 500


class Tries:
    """Counts failures in a row, and waits longer after each."""

    def __init__(self, what: str) -> None:
        self._what = what
        self.failures = 0

    def failed(self, cause: object, headers: Any = None) -> None:
        """`headers` are those of an answer that may ask us to wait."""
        self.failures += 1
        if self.failures >= TRIES:
            raise TransferError(f"{self._what} failed {TRIES} times in a row ({cause}). Try again later.") from None
        wait = FIRST_WAIT * 2 ** (self.failures - 1)
        if headers is not None:
            wait = max(wait, _asked_wait(headers))
            if wait > _LONGEST_WAIT:
                raise TransferError(
                    f"{self._what} hit a rate limit ({cause}). Try again in {wait / 60:.0f} minutes."
                ) from None
            print(f"{self._what} hit a rate limit. Waiting {wait:.3g} s.", file=sys.stderr)
        time.sleep(wait)


def _asked_wait(headers: Any) -> int:
    """The Hub sends `RateLimit: "api";r=0;t=55` with every answer. Its time counts only if no request remains."""
    asked = headers.get("Retry-After", "")
    waits = [asked] if asked.isdecimal() else re.findall(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))
    return max(map(int, waits), default=0)


def is_transient_error(error: BaseException) -> bool:
    """Whether an error of `huggingface_hub` may be gone on another try. A failed upload comes wrapped."""
    if (response := getattr(error, "response", None)) is not None:
        return is_transient(response.status_code)
    # The client parses some answers before it looks at their status, so a gateway's error page arrives as bad JSON.
    if isinstance(error, json.JSONDecodeError):
        return True
    kinds = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(error).__mro__}
    return bool(kinds & _TRANSPORT_ERRORS) or (error.__cause__ is not None and is_transient_error(error.__cause__))


def refuse_bad_certificate(what: str, error: BaseException) -> None:
    """Raise at once if a certificate is the cause of `error`, since no retry can help with that."""
    for cause in _causes(error):
        if isinstance(cause, ssl.SSLCertVerificationError):
            raise TransferError(
                f"{what} failed: the server's certificate is not trusted ({cause.verify_message}). If the server is "
                "yours, or a proxy signs for it, name its authority's file in SSL_CERT_FILE."
            ) from None


def _causes(error: BaseException) -> list[BaseException]:
    """The error and all that it wraps. HTTP libraries wrap an error as a cause, or as an argument."""
    causes = [error]
    for cause in causes:
        for inner in (cause.__cause__, cause.__context__, *cause.args):
            if isinstance(inner, BaseException) and inner not in causes:
                causes.append(inner)
    return causes


def headers_of(error: BaseException) -> Any:
    response = getattr(error, "response", None)
    return response.headers if response is not None and response.status_code == 429 else None


def hub_call(what: str, call: Callable[[], T]) -> T:
    """Call `huggingface_hub`, which retries few of its requests and gives none a time-out."""
    tries = Tries(what)
    while True:
        try:
            with _timeouts():
                return call()
        except Exception as error:
            refuse_bad_certificate(what, error)
            if not is_transient_error(error):
                raise
            tries.failed(first_line(error), headers_of(error))


_calls_running: collections.Counter[int] = collections.Counter()  # By the id of the session that they use.
_counting = threading.Lock()


@contextlib.contextmanager
def _timeouts() -> Iterator[None]:
    """Give each request of the client's session a time-out, for as long as any call of ours runs.

    The client has no setting for this, but the session of each of its HTTP libraries has the method `request`.
    """
    import huggingface_hub

    session: Any = huggingface_hub.get_session()

    def with_timeout(*arguments: Any, timeout: Any = None, **options: Any) -> Any:
        if not isinstance(timeout, (int, float)):
            timeout = TIMEOUT
        return type(session).request(session, *arguments, timeout=timeout, **options)

    with _counting:
        _calls_running[id(session)] += 1
        session.request = with_timeout
    try:
        yield
    finally:
        with _counting:
            _calls_running[id(session)] -= 1
            if not _calls_running[id(session)]:
                del _calls_running[id(session)]
                del session.request


def first_line(error: BaseException) -> str:
    said = getattr(error, "server_message", None)
    line = (str(error).strip().splitlines() or [type(error).__name__])[0]
    return f"{line.rstrip('.')}: {said}" if said and said not in line else line
