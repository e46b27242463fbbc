"""A real process that is killed just after each request by which it changes a server."""

import itertools
import subprocess
import sys
from pathlib import Path

import pytest

import pose_shards as ps

import renders
from checks import COMMAND, command, exact, read

# One import serves all steps: each is a forked process.
STEPPER = """
import os, signal, sys
import pandas, s3fs
from pose_shards_builder.tools.cli.main import main
from pose_shards_builder.write import publish
from pose_shards_builder.storage.fsspec_store import BucketStore
from pose_shards_builder.storage.hub_branch import Branch
from pose_shards_builder.write import edits, pack, versioning

for line in sys.stdin:
    if not (child := os.fork()):
        left, *command = line.split()
        left = int(left)

        def counted(call):
            def stepping(*arguments, **options):
                global left
                result = call(*arguments, **options)
                left -= "probe" not in str(arguments[1])
                if left == 0:
                    os.kill(os.getpid(), signal.SIGKILL)
                return result
            return stepping

        for owner, names in ((Branch, "upload commit create_tag"), (BucketStore, "write write_if copy")):
            for name in names.split():
                setattr(owner, name, counted(getattr(owner, name)))
        os.dup2(2, 1)
        os._exit(main(command))
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""
CHANGES = {
    "replace": "pack more {} --replace --workers 1",
    "new split with a geometry": "pack declared {} --split test --workers 1",
    "remove": "remove {} --poses 1 2 --workers 1",
    "restore": "restore {} first",
    "tag": "tag {} second",
    "publish": "publish declared {} --replace --delete-missing",
}


def state(url):
    described = ps.info(url)
    rows = {split: exact(read(url, split=split)) for split in described["splits"]}
    return rows, described["geometry"]


# In a bucket, a removal and a new split end in the same swap of one manifest as a replacement.
KILLED = [("hub", change) for change in CHANGES]
KILLED += [("bucket", change) for change in ("replace", "publish", "restore", "tag")]


@pytest.mark.parametrize(("place", "change"), KILLED, indirect=["place"])
@pytest.mark.filterwarnings("ignore::pose_shards_builder.errors.ShardWarning")
def test_a_kill_leaves_the_old_version_or_the_new_one_and_a_rerun_finishes(place, change, monkeypatch):
    monkeypatch.setenv("POSE_SHARDS_KEEP_HOURS", "0")
    first = renders.make("first", [0, 1], views=1)
    renders.make("second", [2], views=1)
    renders.make("more", [1], views=1, seed=1)
    ps.pack("more", "declared", 2)
    ps.declare("declared", ps.Geometry(image="rgb", K="npz.K"))
    ps.pack("first", place.url, 2, workers=1)
    ps.tag(place.url, "first")
    ps.pack("second", place.url, workers=1)
    ps.tag(place.url, "start")
    arguments, old = CHANGES[change].format(place.url), state(place.url)
    assert command(*arguments.split()).status == 0
    new = state(place.url)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with open("said", "w") as said, subprocess.Popen([sys.executable, "-c", STEPPER], stderr=said, **pipes) as stepper:
        for step in itertools.count(1):
            if change == "tag":
                ps.tag(place.url, "second", delete=True)
            else:
                ps.restore(place.url, "start")
            print(step, arguments, file=stepper.stdin, flush=True)
            status = int(stepper.stdout.readline())
            if status != -9:
                break
            assert state(place.url) in (old, new), step
            rerun = command(*arguments.split())
            assert rerun.status == 0 or "it was done" in rerun.err, rerun.err
            assert state(place.url) == new, step
    assert (status, step > 2) == (0, True), Path("said").read_text()
    assert exact(read(place.url, revision="first")) == exact(first)
    assert ps.verify(place.url, workers=1).problems == []


@pytest.mark.parametrize("place", ["hub"], indirect=True)
def test_a_rerun_after_a_kill_sends_only_what_has_not_landed(place):
    renders.write("renders", {f"pose_{pose}/note/view.txt": b"%d" % pose for pose in range(60)})
    arguments = ["pack", "renders", place.url, "--poses-per-shard", "1", "--no-table"]
    with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.DEVNULL) as packer:
        place.hub.fail("PUT", packer.kill, after=55)
    assert (packer.returncode, len(ps.ShardReader(place.url))) == (-9, 46)
    place.requests()
    assert "14 poses added, 46 already there" in command(*arguments).out
    assert 0 < sum(line.startswith("PUT") for line in place.requests()) <= 7
