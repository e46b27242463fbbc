"""A working folder that belongs to one process, and that others remove only once that process is surely dead."""

import contextlib
import glob
import hashlib
import os
import shutil
import socket
import uuid

from . import local

_in_use: set[str] = set()  # The folders that this process has made and not given up.


def _host() -> str:
    return hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]


class OwnedFolder:
    """Its name holds the host and the process. Locks alone are not enough: on some clusters each node has its own."""

    def __init__(self, parent: str) -> None:
        self._name = f"{_host()}-{os.getpid()}-{uuid.uuid4().hex}"
        self.path = os.path.join(parent, self._name)
        self._alive = contextlib.ExitStack()

    def make(self) -> None:
        _in_use.add(self._name)
        # Another process may remove the parent, which is empty, just after this one has made it.
        with contextlib.suppress(FileNotFoundError):
            os.makedirs(self.path)
        os.makedirs(self.path, exist_ok=True)
        self._alive.enter_context(local.locked(os.path.join(self.path, "alive")))

    def give_up(self) -> None:
        """The next `sweep` removes it."""
        _in_use.discard(self._name)
        self._alive.close()


def sweep(parent: str) -> bool:
    """Remove the folders of this host whose owners have died or given them up, and `parent` if it is then empty.

    Returns whether there were any.
    """
    found = False
    for path in glob.glob(os.path.join(glob.escape(parent), f"{_host()}-[0-9]*-*")):
        name = os.path.basename(path)
        owner = int(name.split("-")[1])
        is_alive = name in _in_use if owner == os.getpid() else local.is_running(owner)
        if is_alive:
            continue
        with contextlib.suppress(OSError):
            with local.locked(os.path.join(path, "alive"), wait=False):
                pass
            shutil.rmtree(path)
            found = True
    with contextlib.suppress(OSError):
        os.rmdir(parent)
    return found
