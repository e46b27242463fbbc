"""What differs between systems: locks, and the calls that Windows lacks."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from pose_shards_builder.storage import local

from checks import python

pytestmark = pytest.mark.builder
forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def is_free(path):
    try:
        with local.locked(path, wait=False):
            return True
    except BlockingIOError:
        return False


def test_a_lock_excludes_threads_and_processes_and_leaves_no_file():
    code = """
from pathlib import Path
from pose_shards_builder.storage import local
for _ in range(100):
    with local.locked("lock"):
        Path("count").write_text(str(int(Path("count").read_text()) + 1))
"""
    Path("count").write_text("0")
    threads = [threading.Thread(target=run, args=each) for run, each in [(python, (code,)), (exec, (code, {}))] * 2]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert (Path("count").read_text(), os.listdir()) == ("400", ["count"])


def test_a_lock_does_not_bring_back_a_folder_that_was_removed():
    with pytest.raises(FileNotFoundError):
        is_free("gone/lock")
    assert os.listdir() == []


@forks
def test_a_lock_ends_with_its_process_although_a_forked_child_lives_on():
    code = """
import os, sys
from pose_shards_builder.storage import local
with local.locked("lock"):
    if not os.fork():
        sys.exit()  # Through the `with` block, which must not unlock.
    os.wait()
    if not os.fork():
        print("forked", flush=True)
    sys.stdin.read()
"""
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert (holder.stdout.readline(), is_free("lock")) == (b"forked\n", False)
        holder.send_signal(signal.SIGKILL)
        holder.wait()
        assert (is_free("lock"), os.listdir()) == (True, [])
