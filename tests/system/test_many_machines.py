"""A Dask cluster and torchrun, with real processes on 127.0.0.1."""

import os
import signal
import threading
from pathlib import Path

import distributed
import pytest

import pose_shards as ps

import renders
from checks import ROOT, command, torchrun


@pytest.fixture
def cluster():
    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        worker_dashboard_address="127.0.0.1:0",
    ) as running:
        yield running


def test_a_cluster_packs_the_same_bytes_also_when_a_worker_is_killed(cluster):
    renders.make("renders", range(80), views=2)
    ps.pack("renders", "local", 1)
    with distributed.Client(cluster) as client:
        victim = next(iter(client.run(os.getpid).values()))
    killed = threading.Event()

    def kill():
        while not killed.is_set():
            if len(list(Path().glob("shards/.staging/*/*.tar"))) > 3:
                os.kill(victim, signal.SIGKILL)
                return killed.set()

    threading.Thread(target=kill, daemon=True).start()
    ran = command("pack", "renders", "shards", "--poses-per-shard", 1, "--scheduler", cluster.scheduler_address)
    was_killed = killed.is_set()
    killed.set()
    assert (ran.status, was_killed) == (0, True), ran.err
    assert renders.contents("shards") == renders.contents("local")
    renders.flip("shards/shard_00007.tar", 600)
    ran = command("verify", "shards", "--scheduler", cluster.scheduler_address)
    assert (ran.status, "pose_000007/depth/view_00.png is damaged" in ran.out) == (1, True)


def test_training_on_two_ranks_stops_mid_epoch_resumes_and_sees_each_row_once():
    assert command("demo", "--poses", 20).status == 0
    train = ps.ShardReader("data", columns=[]).partition([0.8, 0.2])[0]

    def run(*flags):
        torchrun(ROOT / "examples/train.py", "data", "--epochs=2", "--checkpoint=run.pt", "--keys=seen", *flags)
        return [Path(f"seen.{rank}").read_text().splitlines() for rank in (0, 1)]

    assert [len(lines) for lines in run("--steps=2")] == [16, 16]
    first, second = run()
    assert len(first) == len(second)
    assert sorted(first + second) == [f"{epoch} {row['key']}" for epoch in (0, 1) for row in train]
