"""What differs between systems: locks, and the calls that Windows lacks."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import pose_shards as ps
from pose_shards_builder.storage import locks

from checks import python

pytestmark = pytest.mark.builder
forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def is_free(path):
    try:
        with locks.Lock(path, wait=False):
            return True
    except BlockingIOError:
        return False


def test_a_lock_excludes_threads_and_processes_and_leaves_no_file():
    code = """
from pathlib import Path
from pose_shards_builder.storage import locks
for _ in range(100):
    with locks.Lock("lock"):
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
from pose_shards_builder.storage import locks
with locks.Lock("lock"):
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


WITHOUT_POSIX = """
import builtins, multiprocessing, os, signal, sys
import filelock, datasets, numpy, tqdm  # They may use what their own system has.

def without_posix(name, globals=None, *more, real=builtins.__import__, **options):
    if name in ("fcntl", "resource") and (globals or {}).get("__name__", "").startswith("pose_shards"):
        raise ModuleNotFoundError(name)
    return real(name, globals, *more, **options)

builtins.__import__ = without_posix
for module, names in ((os, "pread preadv sched_getaffinity fork O_DIRECTORY"), (signal, "pthread_sigmask")):
    [delattr(module, name) for name in names.split() if hasattr(module, name)]
import pose_shards as ps
from pose_shards_builder.loading import worker_pool
from pose_shards_builder.storage import workers
worker_pool.sys = workers.sys = type("sys", (), vars(sys) | {"platform": "win32"})

if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    ps.pack("renders", "shards", 2, "webdataset", workers=2), ps.remove("shards", [5])
    ps.publish("shards", "user/repo")
    batches = ps.Loader(ps.ShardReader("user/repo", cache=ps.Cache("kept")), 4, workers=1)
    rows = sum(len(batch["key"]) for batch in batches)
    print(rows, ps.verify("shards").ok, len(ps.load_dataset("shards", split="train")))
"""


def test_packing_publishing_and_reading_need_no_posix_call_and_no_fork(expected, hub):
    Path("script.py").write_text(WITHOUT_POSIX)
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert done.stdout == "15 True 15\n", done.stderr


@pytest.mark.parametrize("host", ["this", "another"])
def test_where_locks_are_not_shared_a_live_staging_folder_stays(host, monkeypatch):
    code = """
import pose_shards as ps, socket, sys
if sys.argv[1] == "another":
    socket.gethostname = lambda: "another"
with ps.ShardWriter("shards") as writer:
    writer.add(0, {"txt/a.txt": "waiting"})
    print(flush=True), input()
"""
    with subprocess.Popen([sys.executable, "-c", code, host], stdin=-1, stdout=-1) as other:
        other.stdout.readline()
        monkeypatch.setattr(locks.fcntl, "lockf", lambda *_: None)
        with ps.ShardWriter("shards") as writer:
            writer.add(1, {"txt/a.txt": "quick"})
        other.communicate(b"\n")
    assert [row["txt"] for row in ps.ShardReader("shards")] == ["waiting", "quick"]


def test_writers_on_nodes_that_do_not_share_locks_lose_nothing():
    code = """
import fcntl, socket, sys
fcntl.flock = fcntl.lockf = lambda *_: None
socket.gethostname = lambda: "node" + sys.argv[1]
from pose_shards_builder.write.writer import ShardWriter
for pose in range(int(sys.argv[1]), 30, 2):
    with ShardWriter("shards") as writer:
        writer.add(pose, {"note/view.txt": "text"})
"""
    jobs = [subprocess.Popen([sys.executable, "-W", "ignore", "-c", code, node]) for node in "01"]
    assert [job.wait() for job in jobs] == [0, 0]
    assert [row["pose_id"] for row in ps.ShardReader("shards")] == list(range(30))


def test_the_lock_of_a_silent_node_is_taken_over_and_its_owner_is_told(monkeypatch):
    monkeypatch.setattr(locks, "SILENT_SECONDS", 0.1)
    with monkeypatch.context() as patch:
        patch.setattr("socket.gethostname", lambda: "another")
        stopped = locks.Lock("lock").__enter__()
        locks._ours.clear()
    with locks.Lock("lock") as lock:
        lock.check_held()
        with pytest.raises(ps.ConflictError, match="took lock over"):
            stopped.check_held()
