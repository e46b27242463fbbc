"""Real processes that die, run out of room, or meet each other."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import pose_shards as ps

import renders
from checks import COMMAND, assert_same, command, exact, keys, python, read

# Stops at the nth call that changes the disk. One import serves all steps: each is a forked process.
STEPPER = """
import errno, os, signal, sys
import numpy.ma, tqdm, yaml
from pose_shards_builder.tools.cli.main import main
from pose_shards_builder.write import edits, pack, versioning

how, *command = sys.argv[1:]
signal.signal(signal.SIGINT, signal.default_int_handler)  # Also when the tests run as a background job.

def is_step(name, path):
    if name == "fsync":
        return how != "kill"  # It can fail or be interrupted, but changes nothing that a later process sees.
    if name == "mkdir":
        return not os.path.lexists(path)
    return name != "unlink" or os.path.lexists(path)

for line in sys.stdin:
    if not (child := os.fork()):
        left = int(line)

        def counted(call):
            def stepping(*arguments, **options):
                global left
                if "dir_fd" not in options and not is_step(call.__name__, arguments[0]):
                    return call(*arguments, **options)
                left -= 1
                if left == 0 and how == "full disk":
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                if left == 0:
                    os.kill(os.getpid(), signal.SIGKILL if how == "kill" else signal.SIGINT)
                return call(*arguments, **options)
            return stepping

        for name in ("replace", "fsync", "unlink", "mkdir", "link"):
            setattr(os, name, counted(getattr(os, name)))
        os.dup2(2, 1)
        status = main(command)
        os._exit(status if left <= 0 else 99)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


CHANGES = {
    "replace": "pack more shards --replace",
    "new split": "pack more shards --split test",
    "update": "pack seg shards --update",
    "renumber": "pack more shards --renumber",
    "remove": "remove shards --poses 1 2",
    "geometry": "pack declared shards --split test",
    "tag": "tag shards second",
    "restore": "restore shards first",
}


@pytest.mark.parametrize(
    ("how", "change"), [*(("kill", change) for change in CHANGES), ("ctrl-c", "replace"), ("full disk", "replace")]
)
def test_a_change_that_stops_at_any_step_leaves_whole_poses_and_a_rerun_no_litter(how, change):
    arguments, old = CHANGES[change].split(), renders.make("renders", [0, 1, 2], views=1)
    renders.make("more", [1, 3], views=1, seed=1)
    renders.write("seg", {f"pose_{pose}/seg/view_00.png": renders.dot(1) for pose in (1, 2)})
    ps.pack("more", "declared", 2)
    ps.declare("declared", ps.Geometry(image="rgb", K="npz.K"))
    if change in ("tag", "restore"):
        ps.pack("more", "shards", 2)
        renders.make("held", [1, 3], views=1, seed=2)
        ps.pack("held", "shards", split="test")
        ps.tag("shards", "first")
        ps.remove("shards", [3], split="train")
        ps.remove("shards", [3], split="test")
    else:
        arguments += ["--workers", "1"]
    ps.pack("renders", "shards", 2, replace=True)
    shutil.copytree("shards", "before")
    assert command(*arguments).status == 0
    new, after = read("shards"), renders.contents("shards")
    statuses = set()
    with open("said", "w") as said:
        stepper = subprocess.Popen(
            [sys.executable, "-c", STEPPER, how, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=said,
            text=True,
        )
    with stepper:
        for step in itertools.count(1):
            shutil.rmtree("shards", ignore_errors=True)
            shutil.copytree("before", "shards")
            print(step, file=stepper.stdin, flush=True)
            if (status := int(stepper.stdout.readline())) == 99:
                break
            statuses.add(status)
            found = read("shards")
            assert set(keys(old)) & set(keys(new)) <= set(keys(found))
            assert all(exact(row) in exact(old + new) for row in found)
            assert arguments[0] == "pack" or exact(found) in (exact(old), exact(new))
            rerun = command(*arguments)
            assert rerun.status == 0 or "it was done" in rerun.err, rerun.err
            assert renders.contents("shards") == after, step
    assert step > 10
    assert statuses - {0} == {{"kill": -signal.SIGKILL, "ctrl-c": 130, "full disk": 1}[how]}
    assert "Traceback" not in Path("said").read_text()


def test_a_write_that_the_system_cuts_short_changes_nothing(shards):
    before = renders.contents(shards)
    renders.make("more", [6, 8], views=40)
    limited = ["bash", "-c", 'ulimit -f 64; exec "$@"', "-", *COMMAND, "pack", "more", "shards"]
    done = subprocess.run(limited, capture_output=True, text=True)
    assert (done.returncode, "File too large" in done.stderr, "Traceback" in done.stderr) == (1, True, False)
    assert renders.contents(shards) == before


@pytest.mark.parametrize(
    ("inherited", "status"), [(signal.SIG_DFL, 130), (signal.SIG_IGN, 0)], ids=["foreground", "background"]
)
def test_ctrl_c_stops_all_workers_without_a_traceback_and_spares_a_background_job(inherited, status):
    renders.make("renders", range(300), views=1)
    with subprocess.Popen(
        [*COMMAND, "pack", "renders", "shards", "--poses-per-shard", "1", "--workers", "2"],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, inherited),
    ) as packer:
        while not list(Path().glob("shards/.staging/*/*.tar")) and packer.poll() is None:
            pass
        os.killpg(packer.pid, signal.SIGINT)
        assert "Traceback" not in packer.stderr.read()
    assert packer.returncode == status
    ps.pack("renders", "shards", 1)
    assert len(ps.ShardReader("shards")) == 300
    assert not [name for name in os.listdir("shards") if name.startswith(".")]


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_ctrl_c_that_reaches_a_worker_as_it_starts_gives_no_traceback():
    renders.make("renders", range(4), views=1)
    program = (
        "import os, signal, sys; from pose_shards_builder.tools.cli.main import main;"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        "os.register_at_fork(after_in_child=lambda: signal.raise_signal(signal.SIGINT));"
        "sys.exit(main(['pack', 'renders', 'shards', '--poses-per-shard', '1', '--workers', '2']))"
    )
    packer = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "Traceback" not in packer.stderr
    assert "A worker process died" in packer.stderr  # The signal went to the workers alone.


@pytest.mark.parametrize("named", [False, True])
def test_packers_at_once_on_one_shard_all_land(named):
    for pose in range(12):
        renders.make(f"part{pose % 4}", [pose])
        if named:
            os.rename(f"part{pose % 4}/pose_{pose:06d}", f"part{pose % 4}/{'abcdefghijkl'[pose]}")
    python("""
import multiprocessing
from pose_shards_builder.write.pack import pack
barrier = multiprocessing.Barrier(4)
def run(n):
    barrier.wait()
    pack(f"part{n}", "shards")
packers = [multiprocessing.get_context("fork").Process(target=run, args=(n,)) for n in range(4)]
[each.start() for each in packers], [each.join() for each in packers]
assert not any(each.exitcode for each in packers)
""")
    rows = sorted(read("shards"), key=lambda row: row.get("name", ""))
    assert_same([row["npz"] for row in rows], [row["npz"] for row in renders.rows(range(12))])
    assert ps.verify("shards").problems == []
