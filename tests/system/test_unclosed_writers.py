"""A script that never closes its writer commits as it ends, or fails."""

import subprocess
import sys

import pytest

import pose_shards as ps

from places import every_place

START = """
import multiprocessing, sys
from pose_shards_builder.write.writer import ShardWriter
def render():
    global writer
    writer = ShardWriter(sys.argv[1], 2)
    for pose in range(5):
        writer.add(pose, {"note/view.txt": "mine"})
"""


def run(code, dest):
    return subprocess.run([sys.executable, "-c", START + code, dest], capture_output=True, text=True)


@every_place
def test_the_poses_are_committed_at_the_exit(place):
    done = run("render()", place.url)
    assert (done.returncode, done.stderr) == (0, "")
    assert len(ps.ShardReader(place.url)) == 5


@pytest.mark.parametrize(
    "code", ["multiprocessing.Process(target=render).start()", "render(); del writer; import os; os._exit(0)"]
)
def test_they_are_committed_in_a_child_process_and_when_the_writer_is_dropped(code):
    assert run(code, "shards").returncode == 0
    assert len(ps.ShardReader("shards")) == 5


def test_the_process_fails_if_that_commit_does():
    done = run('render()\nwith ShardWriter("shards") as other: other.add(4, {"note/view.txt": "theirs"})', "shards")
    assert done.returncode == 1
    assert "was not closed, and 1 poses are lost" in done.stderr
