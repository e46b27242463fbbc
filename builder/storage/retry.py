"""When to try a transfer again, and how long to wait."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

from ..errors import TransferError

TIMEOUT = 60.0
TRIES = 7
FIRST_WAIT = 0.2
_LONGEST_WAIT = 300.0  # The Hub counts requests in windows of five minutes.

T = TypeVar("T")


def is_passing(status: int) -> bool:
    return status in (408, 429) or status >= 500


class Tries:
    """Counts failures in a row, and waits longer after each."""

    def __init__(self, what: str) -> None:
        self._what = what
        self.failures = 0

    def failed(self, cause: object, headers: Any = None) -> None:
        self.failures += 1
        if self.failures >= TRIES:
            raise TransferError(f"{self._what} failed {TRIES} times in a row ({cause}). Try again later.") from None
        # The Hub tells the time to wait as `RateLimit: "api";r=0;t=55`.
        asked = (headers.get("Retry-After") or headers.get("RateLimit", "").partition("t=")[2]) if headers else ""
        wait = FIRST_WAIT * 2 ** (self.failures - 1)
        time.sleep(min(float(asked), _LONGEST_WAIT) if asked.isdecimal() else wait)


def passing_fault(error: BaseException) -> bool:
    """Whether an error of `huggingface_hub` may be gone on another try. A failed upload comes wrapped."""
    import httpx2

    if (response := getattr(error, "response", None)) is not None:
        return is_passing(response.status_code)
    return isinstance(error, httpx2.TransportError) or (error.__cause__ is not None and passing_fault(error.__cause__))


def headers_of(error: BaseException) -> Any:
    response = getattr(error, "response", None)
    return response.headers if response is not None and response.status_code == 429 else None


def hub_call(what: str, call: Callable[[], T]) -> T:
    """Call `huggingface_hub`, which retries few of its requests and gives none a time-out."""
    import huggingface_hub

    tries = Tries(what)
    while True:
        session = huggingface_hub.get_session()
        before = session.timeout
        if before.read is None:
            session.timeout = TIMEOUT
        try:
            return call()
        except Exception as error:
            if not passing_fault(error):
                raise
            tries.failed(first_line(error), headers_of(error))
        finally:
            if before.read is None:
                session.timeout = before


def first_line(error: BaseException) -> str:
    said = getattr(error, "server_message", None)
    line = (str(error).strip().splitlines() or [type(error).__name__])[0]
    return f"{line.rstrip('.')}: {said}" if said and said not in line else line
