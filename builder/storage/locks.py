"""Locks, and working folders that belong to one process. Both hold where the system's locks are local to a node.

Each has a file that is named after its owner's host and process. On that host, a record lock on the file shows whether
the owner lives. Such a lock ends with the process, and a forked child does not inherit it.
"""

import contextlib
import glob
import hashlib
import os
import shutil
import socket
import threading
import time
import uuid
from collections.abc import Iterator

from ..errors import ConflictError, logger

try:
    import fcntl
except ImportError:
    fcntl = None  # type: ignore[assignment]

HEARTBEAT_SECONDS = 5.0
SILENT_SECONDS = 120.0  # A lock whose owner shows no sign of life for this long is taken over.
_POLL_SECONDS = 0.02
_QUIET_WAIT_SECONDS = 10.0
_ours: dict[str, int] = {}  # The names that this process owns, each with the thread that took it.


def _host() -> str:
    return hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]


def _new_name() -> str:
    return f"{_host()}-{os.getpid()}-{uuid.uuid4().hex}"


@contextlib.contextmanager
def _alive(name: str, path: str) -> Iterator[None]:
    """Make the file by which others see that the owner `name` lives."""
    _ours[name] = threading.get_ident()
    try:
        with open(path, "xb") as file:
            if fcntl is not None:
                with contextlib.suppress(OSError):  # Some file systems have no locks. Others then go by the process id.
                    fcntl.lockf(file, fcntl.LOCK_EX)
            yield
    finally:
        _ours.pop(name, None)


def _remove_if_dead(name: str, path: str) -> bool:
    """Remove the file of an owner on this host who has ended. Returns False while the owner may live."""
    host, _, rest = name.partition("-")
    process = rest.partition("-")[0]
    if host != _host() or not process.isdecimal():
        return False
    if int(process) == os.getpid() and name in _ours:
        return False  # To open and close the file would end this process's lock on it.
    try:
        with open(path, "r+b") as file:
            if fcntl is not None:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.unlink(path)
                return True
    except BlockingIOError:
        return False
    except OSError:
        pass
    if int(process) != os.getpid() and _is_running(int(process)):
        return False
    try:
        os.unlink(path)  # Windows refuses this while the owner has the file open.
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True


def _is_running(process: int) -> bool:
    if os.name != "posix":
        return False
    try:
        os.kill(process, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


class Lock:
    """A folder that holds one file, named after its owner. `mkdir` is atomic on every shared file system.

    A dead owner's lock is taken over by removing that owner's file, so two who do that at once cannot harm each other.
    An owner on another host shows that it lives by touching its file.
    """

    def __init__(self, path: str, wait: bool = True) -> None:
        """Without `wait`, entering raises BlockingIOError if a live owner has the lock."""
        self._path = path
        self._waits = wait
        self._name = ""
        self._process = 0
        self._held = contextlib.ExitStack()

    @property
    def _file(self) -> str:
        return os.path.join(self._path, self._name)

    def __enter__(self) -> "Lock":
        start = time.monotonic()
        last_signs: dict[tuple[str, int], float] = {}
        has_logged = False
        while not self._try_to_take():
            self._remove_dead_owners(last_signs)
            if not self._waits and os.path.exists(self._path):
                raise BlockingIOError(f"{self._path} is locked")
            if not has_logged and time.monotonic() - start > _QUIET_WAIT_SECONDS:
                logger.warning("Waiting for the writer that holds %s.", self._path)
                has_logged = True
            time.sleep(_POLL_SECONDS)
        stop = threading.Event()
        self._held.callback(stop.set)
        with contextlib.suppress(RuntimeError):  # No thread can start while the interpreter shuts down.
            threading.Thread(target=_touch_until, args=(self._file, stop), daemon=True).start()
        return self

    def _try_to_take(self) -> bool:
        try:
            os.mkdir(self._path)
        except FileExistsError:
            return False
        self._name, self._process = _new_name(), os.getpid()
        is_ours = False
        try:
            # A waiter may remove the folder while it is still empty, and a third may make it again.
            with contextlib.suppress(FileNotFoundError):
                self._held.enter_context(_alive(self._name, self._file))
                is_ours = _owners(self._path) == [self._name]
        finally:
            if not is_ours:
                self._release()
        return is_ours

    def _remove_dead_owners(self, last_signs: dict[tuple[str, int], float]) -> None:
        """Silence is measured on our own clock, since the clocks of two hosts may differ."""
        with contextlib.suppress(FileNotFoundError):
            for name in _owners(self._path):
                if self._waits and _ours.get(name) == threading.get_ident() and f"-{os.getpid()}-" in name:
                    raise ConflictError(f"This thread holds {self._path} already.")
                path = os.path.join(self._path, name)
                if _remove_if_dead(name, path):
                    continue
                with open(path, "rb") if name not in _ours else contextlib.nullcontext():  # NFS then asks its server.
                    sign = name, os.stat(path).st_mtime_ns
                if time.monotonic() - last_signs.setdefault(sign, time.monotonic()) > SILENT_SECONDS:
                    os.unlink(path)
        with contextlib.suppress(OSError):
            os.rmdir(self._path)

    def check_held(self) -> None:
        """Call this just before the step that must not happen twice."""
        if not os.path.exists(self._file):
            raise ConflictError(
                f"This process was stopped for so long that another writer took {self._path} over. Run it again."
            )

    def __exit__(self, *_: object) -> None:
        if os.getpid() == self._process:
            self._release()

    def _release(self) -> None:
        self._held.close()
        with contextlib.suppress(OSError):  # What stays is removed by the next who wants the lock.
            os.unlink(self._file)
        with contextlib.suppress(OSError):
            os.rmdir(self._path)


def _owners(folder: str) -> list[str]:
    """NFS renames a file that is removed while it is open, to a name that starts with a dot."""
    return [name for name in os.listdir(folder) if not name.startswith(".")]


def _touch_until(path: str, stop: threading.Event) -> None:
    while not stop.wait(HEARTBEAT_SECONDS):
        with contextlib.suppress(OSError):
            os.utime(path)


class OwnedFolder:
    """A working folder that others remove only once its process is surely dead."""

    def __init__(self, parent: str, mode: int = 0o777) -> None:
        self._name = _new_name()
        self.path = os.path.join(parent, self._name)
        self._mode = mode
        self._alive = contextlib.ExitStack()

    def make(self) -> None:
        _ours[self._name] = threading.get_ident()
        # Another process may remove the parent, which is empty, just after this one has made it.
        with contextlib.suppress(FileNotFoundError):
            os.makedirs(self.path, self._mode, exist_ok=True)
        os.makedirs(self.path, self._mode, exist_ok=True)
        alive = os.path.join(self.path, "alive")
        with contextlib.suppress(FileNotFoundError):
            os.unlink(alive)
        self._alive.enter_context(_alive(self._name, alive))

    def give_up(self) -> None:
        """The next `sweep` removes the folder."""
        self._alive.close()
        _ours.pop(self._name, None)


def sweep(parent: str) -> bool:
    """Remove the folders of this host whose owners have died or given them up, and `parent` if it is then empty.

    Returns whether there were any.
    """
    found = False
    for path in glob.glob(os.path.join(glob.escape(parent), f"{_host()}-[0-9]*-*")):
        name = os.path.basename(path)
        process = int(name.split("-")[1])
        if process != os.getpid() and _is_running(process):
            continue
        if _remove_if_dead(name, os.path.join(path, "alive")):
            shutil.rmtree(path, ignore_errors=True)
            found = True
    with contextlib.suppress(OSError):
        os.rmdir(parent)
    return found
