"""The Hub stand-in of the tests behind a slow link, in a process of its own."""

import multiprocessing
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # Another package may have taken the name `tests`.

from hub_stand_in import TOKEN, Hub, environment

__all__ = ["BYTES_A_SECOND", "TOKEN", "Link", "environment"]

DELAY, BYTES_A_SECOND = 0.03, 200e6 / 8


class Link:
    def __init__(self):
        self._pipe, theirs = multiprocessing.Pipe()
        multiprocessing.get_context("fork").Process(target=_serve, args=(theirs,), daemon=True).start()
        self.url = self._pipe.recv()

    def put(self, repo_id, folder):
        self._pipe.send((repo_id, folder))
        self._pipe.recv()

    def slow_down_commits(self, seconds):
        self._pipe.send(float(seconds))
        self._pipe.recv()

    def forget(self):
        self._pipe.send("forget")
        self._pipe.recv()

    def traffic(self):
        """The requests since the last call, each with the bytes of its body and of its answer."""
        self._pipe.send(None)
        return self._pipe.recv()


def _serve(pipe):
    hub = Hub(DELAY, BYTES_A_SECOND)
    pipe.send(hub.url)
    while True:
        asked = pipe.recv()
        if asked == "forget":
            hub.reset()
        elif isinstance(asked, float):
            hub.seconds_a_commit = asked
        elif asked:
            for content, _ in hub.put(*asked).files().values():
                hub.oid(content)
        pipe.send([(each.line, each.sent + each.received) for each in hub.seen])
        hub.seen.clear()
