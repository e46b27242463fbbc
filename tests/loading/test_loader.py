"""`Loader`: batches from worker processes."""

import itertools
import multiprocessing
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import pose_shards as ps

import renders
from checks import assert_same, quietly


@pytest.fixture
def reader():
    """Its images are large enough for the shared buffers, and some rows lack a file."""
    with ps.ShardWriter("shards", 8) as writer:
        for pose in range(21):
            files = {f"rgb/{view}.png": np.full((40, 40, 3), pose + view, np.uint8) for view in range(1 + pose % 2)}
            writer.add(pose, files | ({"npz/0.npz": {"K": np.eye(3) * pose, "kind": "dog"}} if pose % 3 else {}))
    return ps.ShardReader("shards")


def in_numpy(batch):
    if isinstance(batch, dict):
        return {key: in_numpy(value) for key, value in batch.items()}
    return batch.numpy() if hasattr(batch, "numpy") else batch


def keys_of(batches):
    return [key for batch in batches for key in batch["key"]]


@pytest.mark.slow
@pytest.mark.parametrize("rows", ["view", "pose"])
@pytest.mark.parametrize(("workers", "tensors"), [(0, False), (2, False), (3, True)])
def test_batches_equal_those_of_a_dataloader_and_can_be_kept(reader, rows, workers, tensors):
    from torch.utils.data import DataLoader

    reader = ps.ShardReader("shards", rows=rows)
    wanted = list(DataLoader(reader, 2, sampler=ps.Sampler(reader), num_workers=1, collate_fn=ps.collate))
    with ps.Loader(reader, 2, workers=workers, tensors=tensors) as loader:
        found = list(loader)
        assert (len(loader), type(found[0]["rgb"]).__name__) == (len(wanted), "Tensor" if tensors else "ndarray")
        loader.set_epoch(1)
        assert keys_of(loader) != keys_of(found)
    assert_same(list(map(in_numpy, found)), list(map(in_numpy, wanted)))


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("rows", ["view", "pose"])
def test_crops_that_are_warped_straight_into_the_batch_equal_collated_ones(shards, rows, workers):
    renders.write("grey", {"pose_2/rgb/view_01.png": renders.png(np.ones((8, 6), np.uint8))})
    ps.pack("grey", shards, update=True)
    ps.remove(shards, [4], ["depth"])
    geometry = ps.Geometry(image="rgb", masks=["seg"], depth="depth", unchanged=["npz"])
    crops = ps.ShardReader(shards, rows=rows).crop((48, 40), rotate=40, geometry=geometry)
    with ps.Loader(crops, 4, range(len(crops)), workers) as loader:
        assert_same(list(loader), [in_numpy(ps.collate(crops[at : at + 4])) for at in range(0, len(crops), 4)])


def test_the_state_is_that_of_the_batches_handed_out_on_any_number_of_workers_and_ranks(reader):
    seen, state = [], None
    for world, workers, steps in ((1, 2, 2), (2, 1, 1), (3, 0, 1), (1, 3, None)):
        loaders = [ps.Loader(reader, 3, ps.Sampler(reader, 4, rank, world), workers) for rank in range(world)]
        for loader in loaders:
            if state:
                loader.load_state_dict(state)
            else:
                loader.set_epoch(5)
        shares = [keys_of(itertools.islice(loader, steps)) for loader in loaders]
        seen += [key for step in zip(*shares, strict=True) for key in step]
        state = loaders[0].state_dict()
    sampler = ps.Sampler(reader, 4)
    sampler.set_epoch(5)
    assert seen == [reader[number]["key"] for number in sampler]


def test_a_loop_that_was_left_early_does_not_leak_into_the_next(reader):
    with ps.Loader(reader, 4, range(31), workers=2, drop_last=True) as loader:
        next(iter(loader))
        assert keys_of(loader) == [row["key"] for row in reader[:28]]


def test_a_workers_error_and_its_skipped_rows_reach_the_caller(reader):
    renders.flip(
        "shards/shard_00001.tar", renders.member("shards/shard_00001.tar", "pose_000009/rgb/0.png").offset_data
    )
    with pytest.raises(ps.DamagedError, match=r"pose_000009/rgb/0\.png"):
        list(ps.Loader(reader, 4, workers=2))
    skipping = ps.ShardReader("shards", on_bad_files="skip")
    with quietly(), ps.Loader(skipping, 4, workers=2) as loader:
        assert (len(keys_of(loader)), skipping.skipped) == (30, 1)


def die(row):
    return os._exit(3) if row["pose_id"] == 7 and multiprocessing.parent_process() else row


def test_a_workers_death_reaches_the_caller(reader):
    reader.transform, before = die, set(multiprocessing.active_children())
    with pytest.raises(ps.ShardError, match="died with status 3"):
        list(ps.Loader(reader, 4, workers=2))
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="looks at /dev/shm")
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_without_torch_it_runs_and_an_interrupt_leaves_nothing_behind(reader, how):
    code = """
import signal, sys, time, pose_shards as ps
signal.signal(signal.SIGINT, signal.default_int_handler)
for batch in ps.Loader(ps.ShardReader("shards"), 4, workers=2):
    print("torch" in sys.modules, flush=True), time.sleep(60)
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=-1, stderr=-1, text=True, start_new_session=True) as job:
        assert job.stdout.readline() == "False\n"
        if how == signal.SIGINT:
            os.killpg(job.pid, how)
        else:
            job.kill()
        _, said = job.communicate(timeout=30)  # The pipes close only when every worker has ended.
    assert said.count("Traceback") == (how == signal.SIGINT)
    assert [name for name in os.listdir("/dev/shm") if str(job.pid) in name] == []
