"""`Loader`: the random draws of a transform, the epoch of a resume, and what batches cost."""

import os
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import pose_shards as ps

from checks import assert_same, python


def jitter(row):
    return {"key": row["key"], "draws": np.array([random.random(), np.random.random(), torch.rand(1).item()])}


@pytest.fixture
def reader():
    with ps.ShardWriter("data", geometry=ps.Geometry(image="rgb")) as writer:
        for pose in range(12):
            writer.add(pose, {"rgb/front.png": np.full((64, 64, 3), pose, np.uint8)})
    return ps.ShardReader("data", transform=jitter)


def draws(batches):
    return {key: row.tolist() for batch in batches for key, row in zip(batch["key"], batch["draws"], strict=True)}


def test_draws_differ_by_row_library_epoch_seed_and_pass_but_not_by_workers(reader):
    def run(seed, epoch, workers, batch_size=4):
        with ps.Loader(reader, batch_size, ps.Sampler(reader, seed), workers) as loader:
            loader.set_epoch(epoch)
            return draws(loader), draws(loader)

    runs = [*run(0, 0, 2), *run(0, 2, 2), *run(1, 0, 0)]
    assert len({draw for run in runs for row in run.values() for draw in row}) == 6 * 12 * 3
    assert run(0, 0, 0, batch_size=5) == run(0, 0, 1) == tuple(runs[:2])


@pytest.mark.parametrize("reruns", [0, 1])
def test_a_resume_draws_what_the_whole_run_drew(reader, reruns):
    with ps.Loader(reader, 3, workers=2) as first:
        first.set_epoch(2)
        for _ in range(reruns):
            list(first)
        batches = iter(first)
        next(batches)
        state, rest = first.state_dict(), draws(batches)
    second = ps.Loader(reader, 2, workers=0)
    second.load_state_dict(state)
    second.set_epoch(2 + reruns)
    assert draws(second) == rest


def test_the_callers_own_draws_are_left_alone(reader):
    def after(workers):
        random.seed(1)
        np.random.seed(1)
        torch.manual_seed(1)
        if workers is not None:
            with ps.Loader(reader, 4, workers=workers) as loader:
                list(loader)
        return jitter({"key": ""})["draws"].tolist()

    assert after(0) == after(1) == after(None)


def test_a_resume_has_the_crops_of_its_epoch_when_another_reader_is_sampled(reader):
    def new_loader():
        plain = ps.ShardReader("data")
        return ps.Loader(plain.crop(16, rotate=30), 4, ps.Sampler(plain), workers=0)

    first, second = new_loader(), new_loader()
    first.set_epoch(2)
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    assert_same(list(second), list(batches))


def test_a_sampler_takes_over_an_epoch_that_the_caller_gave_its_reader(reader):
    told, following = ps.Sampler(reader), ps.Sampler(reader)
    told.set_epoch(3)
    wanted = list(told)
    assert list(following) != wanted
    reader.set_epoch(3)
    assert (list(following), following.state_dict()["epoch"], reader.epoch) == (wanted, 3, 3)


@pytest.mark.slow
def test_tasks_and_answers_that_both_overflow_the_pipe_do_not_hang(reader):
    many = ps.ShardReader("data", columns=[]).select(np.arange(120_000) % 12)
    # Row numbers above 65,535 take five bytes each, so one task is larger than a socket's buffer.
    with ps.Loader(many, 50_000, [119_999] * 100_000, workers=1) as loader:
        assert [len(batch["key"]) for batch in loader] == [50_000] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="looks at /proc")
def test_kept_batches_cost_no_descriptors_and_a_large_batch_size_no_memory(reader):
    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    def one_epoch():
        with ps.Loader(plain, 100_000, workers=1) as loader:
            return list(loader)

    plain = ps.ShardReader("data")
    one_epoch()
    descriptors, memory = len(os.listdir("/proc/self/fd")), resident_bytes()
    kept = [one_epoch() for _ in range(8)]
    assert len(os.listdir("/proc/self/fd")) <= descriptors and resident_bytes() - memory < 50e6
    assert all(sorted(batch["rgb"][:, 0, 0, 0].tolist()) == list(range(12)) for [batch] in kept)


@pytest.mark.slow
def test_a_transform_that_imports_torch_itself_is_seeded_too(reader):
    code = """
import pose_shards as ps
def noise(row):
    import torch
    return {"noise": torch.rand(1).numpy()}
loader = ps.Loader(ps.ShardReader("data", transform=noise), 12, workers=0)
first = next(iter(loader))["noise"]
loader.set_epoch(0)
print((first == next(iter(loader))["noise"]).all())
"""
    assert python(code) == "True\n"
