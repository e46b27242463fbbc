"""The one retry loop: which failures of a transfer are transient, and how long to wait before the next try."""

import json
import re
import ssl
import time
from collections.abc import Callable
from typing import Any, TypeVar

from ..errors import ShardError, TransferError, logger

TIMEOUT = 60.0
TRIES = 7
FIRST_WAIT = 0.2
# The Hub counts commits by the hour. A job array that shares the quota may have to wait for several hours in turn.
_LONGEST_RATE_LIMIT = 2 * 3600
_MOST_RATE_LIMITS = 24
_GUESSED_RATE_LIMIT = 15  # For a client that hides how long the server asked it to wait.
# These are listed by name, since each major version of huggingface_hub brings another HTTP library.
_TRANSPORT_ERRORS = {
    ("httpx", "TransportError"),
    ("httpx2", "TransportError"),
    ("requests", "ConnectionError"),
    ("requests", "Timeout"),
    ("requests", "ChunkedEncodingError"),
    ("builtins", "ConnectionError"),  # Xet raises this and the next.
    ("builtins", "TimeoutError"),
}
T = TypeVar("T")


class Transient(Exception):
    """A failure that another try may not meet. `headers` are those of an answer that may ask for a wait."""

    def __init__(self, cause: object, headers: Any = None) -> None:
        super().__init__(str(cause))
        self.asked_wait = 0 if headers is None else _asked_wait(headers)


def call(what: str, action: Callable[[], T]) -> T:
    """Run `action` until it succeeds, with growing waits. A rate limit is waited out, and counts as no failure.

    Errors that are not transient are raised as they are.
    """
    failures = 0
    rate_limits = 0
    while True:
        try:
            return action()
        except ShardError:
            raise
        except Exception as error:
            refuse_bad_certificate(what, error)
            failure = _as_transient(error)
            if failure is None:
                raise
        if failure.asked_wait:
            rate_limits += 1
            if failure.asked_wait > _LONGEST_RATE_LIMIT or rate_limits > _MOST_RATE_LIMITS:
                minutes = max(round(failure.asked_wait / 60), 1)
                raise TransferError(f"{what} hit a rate limit ({failure}). Try again in {minutes} minutes.")
            logger.warning("%s hit a rate limit. Waiting %d s.", what, failure.asked_wait)
            time.sleep(failure.asked_wait)
            continue
        failures += 1
        if failures >= TRIES:
            raise TransferError(f"{what} failed {TRIES} times in a row ({failure}). Try again later.")
        time.sleep(FIRST_WAIT * 2 ** (failures - 1))


def is_transient(status: int) -> bool:
    return status in (408, 429) or status >= 500


def _asked_wait(headers: Any) -> int:
    """The Hub sends `RateLimit: "api";r=0;t=55` with every answer. Its time counts only if no request remains."""
    asked = headers.get("Retry-After", "")
    if asked.isdecimal():
        return int(asked)
    return max(map(int, re.findall(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))), default=0)


def _as_transient(error: BaseException) -> Transient | None:
    """Recognise the transient errors of `huggingface_hub` too. It wraps that of a failed upload in another."""
    if isinstance(error, Transient):
        return error
    response = getattr(error, "response", None)
    if hasattr(response, "status_code"):
        assert response is not None
        if not is_transient(response.status_code):
            return None
        return Transient(first_line(error), response.headers if response.status_code == 429 else None)
    if isinstance(error, ConnectionError) and "429 Too Many Requests" in str(error):
        return Transient(first_line(error), {"Retry-After": str(_GUESSED_RATE_LIMIT)})
    kinds = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(error).__mro__}
    # The client parses some answers before it looks at their status, so a gateway's error page arrives as bad JSON.
    if kinds & _TRANSPORT_ERRORS or isinstance(error, json.JSONDecodeError):
        return Transient(first_line(error))
    return _as_transient(error.__cause__) if error.__cause__ else None


def refuse_bad_certificate(what: str, error: BaseException) -> None:
    """Raise at once if a certificate is the cause of `error`, since no retry can help with that."""
    for cause in _causes(error):
        if isinstance(cause, ssl.SSLCertVerificationError):
            raise TransferError(
                f"{what} failed: the server's certificate is not trusted ({cause.verify_message}). If the server is "
                "yours, or a proxy signs for it, name its authority's file in SSL_CERT_FILE."
            ) from None


def _causes(error: BaseException) -> list[BaseException]:
    """Return the error and all that it wraps. HTTP libraries wrap an error as a cause, or as an argument."""
    causes = [error]
    for cause in causes:
        for inner in (cause.__cause__, cause.__context__, *cause.args):
            if isinstance(inner, BaseException) and inner not in causes:
                causes.append(inner)
    return causes


def first_line(error: BaseException) -> str:
    said = getattr(error, "server_message", None)
    line = (str(error).strip().splitlines() or [type(error).__name__])[0]
    return f"{line.rstrip('.')}: {said}" if said and said not in line else line
