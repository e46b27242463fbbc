"""Passes over random crops in every way to read, where nobody sets an epoch."""

import itertools
import json
import random

import numpy as np
import pytest
import torch
from datasets.distributed import split_dataset_by_node
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import pose_shards as ps

from checks import assert_same, keys

ROWS = 12
GEOMETRY = ps.Geometry(image="rgb", keypoints2d="npz.spot", flip_pairs=[])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Each image is black but for a spot, which its keypoint marks."""
    path = tmp_path_factory.mktemp("spots") / "shards"
    with ps.ShardWriter(path, 5, geometry=GEOMETRY) as writer:
        for pose in range(ROWS):
            image, (x, y) = np.zeros((32, 32, 3), np.uint8), (11 + pose % 4 * 3, 12 + pose // 4 * 3)
            image[y - 1 : y + 2, x - 1 : x + 2] = 255
            writer.add(pose, {"rgb/v.png": image, "npz/v.npz": {"spot": np.array([[x, y]], float)}})
    return path


@pytest.fixture
def crops(folder):
    return ps.ShardReader(folder).crop(32, rotate=90, scale=(0.9, 1.1), flip=0.5)


class Wrapper:
    """A user's own Dataset. It reads each row twice, as one does that takes the image and the labels apart."""

    def __init__(self, reader):
        self.reader = reader

    def __len__(self):
        return len(self.reader)

    def __getitem__(self, number):
        return self.reader[number] | {"npz": self.reader[number]["npz"]}


def torch_loader(data, workers, **options):
    persistent = options.pop("persistent_workers", False) and workers > 0
    return DataLoader(data, 4, num_workers=workers, persistent_workers=persistent, collate_fn=ps.collate, **options)


def stream(crops, **options):
    return ps.load_dataset(crops, streaming=True, **options)


# Each way gives one loader for each rank.
WAYS = {
    "Loader": lambda crops, workers, _: [ps.Loader(crops, 4, workers=workers)],
    "Loader in order": lambda crops, workers, _: [ps.Loader(crops, 4, range(ROWS), workers)],
    "Loader on two ranks": lambda crops, workers, _: [
        ps.Loader(crops, 4, ps.Sampler(crops, 0, rank, 2), workers) for rank in (0, 1)
    ],
    "Loader with torch's sampler": lambda crops, workers, _: [
        ps.Loader(crops, 4, DistributedSampler(crops, 2, rank), workers) for rank in (0, 1)
    ],
    "DataLoader": lambda crops, workers, kept: [torch_loader(crops, workers, shuffle=True, **kept)],
    "DataLoader with Sampler": lambda crops, workers, kept: [
        torch_loader(crops, workers, sampler=ps.Sampler(crops), **kept)
    ],
    "ConcatDataset": lambda crops, workers, kept: [torch_loader(ConcatDataset([crops]), workers, **kept)],
    "own Dataset": lambda crops, workers, kept: [torch_loader(Wrapper(crops), workers, shuffle=True, **kept)],
    "stream": lambda crops, workers, kept: [torch_loader(stream(crops), workers, **kept)],
    "stream with a buffer": lambda crops, workers, kept: [torch_loader(stream(crops).shuffle(0), workers, **kept)],
    "shuffled stream on two ranks": lambda crops, workers, kept: [
        torch_loader(split_dataset_by_node(whole, rank, 2), workers, **kept)
        for whole in [stream(crops, shuffle=0)]
        for rank in (0, 1)
    ],
}


def rows_of(loaders):
    for batch in itertools.chain.from_iterable(loaders):
        columns = (np.asarray(column) for column in (batch["crop"], batch["rgb"], batch["npz"]["spot"]))
        yield from zip(batch["key"], *columns, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
@settings(max_examples=2)
@example(workers=2, persistent=True, seed=0)
@given(workers=st.sampled_from([0, 2]), persistent=st.booleans(), seed=st.integers(0, 99))
def test_each_pass_has_each_row_once_with_new_draws_and_labels_that_fit(folder, way, workers, persistent, seed):
    torch.manual_seed(seed)
    crops = ps.ShardReader(folder).crop(32, rotate=90, scale=(0.9, 1.1), flip=0.5, seed=seed)
    loaders = WAYS[way](crops, workers, {"persistent_workers": persistent})
    draws = set()
    for _ in range(3):
        rows = list(rows_of(loaders))
        assert sorted(key for key, *_ in rows) == [f"pose_{pose:06d}/v" for pose in range(ROWS)]
        for key, matrix, image, spot in rows:
            draws.add((key, matrix.tobytes()))
            y, x = np.nonzero(image[..., 0] > 128)
            assert np.allclose([x.mean(), y.mean()], spot[0], atol=0.7)
    assert len(draws) == 3 * ROWS


def test_passes_with_no_epoch_are_those_of_the_epochs_0_1_and_2(crops):
    told, loader = ps.Loader(crops.map(dict), 4, workers=0), ps.Loader(crops, 4, workers=0)
    whole, by_hand = stream(crops, shuffle=0), crops[3]
    for epoch in range(3):
        told.set_epoch(epoch)
        wanted = list(told)
        assert_same(list(loader), wanted)
        assert keys(whole) == [key for batch in wanted for key in batch["key"]]
    assert_same(crops[3], by_hand)


def test_a_look_at_one_batch_does_not_spend_an_epoch_that_was_set(crops):
    loader = ps.Loader(crops, 4, workers=0)
    loader.set_epoch(5)
    assert_same(next(iter(loader)), next(iter(loader)))
    assert loader.sampler.epoch == 5


def test_an_epoch_that_was_set_repeats_exactly(crops):
    whole = stream(crops, shuffle=0, images="numpy")
    whole.set_epoch(0)
    crops.set_epoch(0)
    assert_same(list(whole), list(whole))
    loader = torch_loader(crops, 2)
    assert [matrix.tolist() for _, matrix, *_ in rows_of([loader])] == [row["crop"].tolist() for row in crops]


@pytest.mark.parametrize("loop", [list, lambda crops: [crops[number] for number in range(ROWS)]])
def test_the_third_loop_by_hand_is_refused_and_a_look_is_not(crops, loop):
    assert_same(loop(crops), loop(crops))
    assert len({crops[3]["crop"].tobytes() for _ in range(20)}) == 1
    with pytest.raises(ps.UsageError, match="set_epoch"):
        loop(crops)
    crops.set_epoch(0)
    assert len(loop(crops)) == ROWS


def test_a_new_loader_for_each_epoch_is_refused_the_third_time(crops):
    for _ in range(2):
        list(ps.Loader(crops, 4, workers=0))
    with pytest.raises(ps.UsageError, match="one Loader before the loop"):
        list(ps.Loader(crops, 4, workers=0))


def test_crops_that_draw_nothing_can_be_read_again_and_again(folder):
    fixed = ps.ShardReader(folder).crop(16)
    assert all(len(list(fixed)) == ROWS for _ in range(4))


def test_take_and_skip_keep_their_rows_from_pass_to_pass(crops):
    whole = stream(crops, shuffle=0)
    held_out, train = whole.take(4), whole.skip(4)
    assert {key for _ in range(3) for key in keys(held_out)}.isdisjoint(key for _ in range(3) for key in keys(train))


@pytest.mark.parametrize("steps", [1, None])
@pytest.mark.parametrize("way", ["Loader", "StatefulDataLoader", "stream"])
def test_a_resume_with_no_epoch_set_goes_on_as_the_whole_run_does(folder, way, steps):
    def make():
        crops = ps.ShardReader(folder).crop(32, rotate=90)
        if way == "Loader":
            return ps.Loader(crops, 4, workers=0)
        if way == "stream":
            return StatefulDataLoader(stream(crops, shuffle=0), 4, collate_fn=ps.collate)
        return StatefulDataLoader(crops, 4, sampler=ps.Sampler(crops), collate_fn=ps.collate)

    def draws(batches):
        return [(key, matrix.tolist()) for key, matrix, *_ in rows_of([batches])]

    whole, first, second = make(), make(), make()
    wanted = [row for _ in range(4) for row in draws(whole)]
    seen = draws(first) + draws(itertools.islice(first, steps))
    second.load_state_dict(first.state_dict())
    seen += [row for _ in range(3) for row in draws(second)]
    assert seen[: len(wanted)] == wanted


def test_a_sampler_whose_rows_were_taken_ahead_needs_to_be_told_how_many_were_used(crops):
    sampler = ps.Sampler(crops)
    next(iter(torch_loader(crops, 0, sampler=sampler)))
    assert sampler.state_dict()["position"] == 4
    next(iter(torch_loader(crops, 1, sampler=sampler)))
    with pytest.raises(ps.UsageError, match=r"state_dict\(consumed\)"):
        sampler.state_dict()
    assert sampler.state_dict(4)["position"] == 4


def test_a_streams_state_is_refused_where_it_cannot_be_exact(crops):
    plain, buffered = stream(crops), stream(crops).shuffle(seed=0)
    next(iter(buffered))
    with pytest.raises(ps.UsageError, match="shuffle=0"):
        buffered.state_dict()
    next(iter(plain))
    json.dumps(plain.state_dict())
    next(iter(torch_loader(plain, 1)))
    with pytest.raises(ps.UsageError, match="StatefulDataLoader"):
        plain.state_dict()


def test_map_is_for_its_own_reader_and_is_seeded_as_a_transform_is(folder):
    def jitter(row):
        return row | {"draw": random.random()}

    def draws(reader):
        return [batch["draw"].tolist() for batch in ps.Loader(reader, 4, workers=0)]

    plain = ps.ShardReader(folder)
    assert draws(plain.crop(8).map(jitter)) == draws(ps.ShardReader(folder, transform=jitter).crop(8))
    assert "draw" not in plain[0]
    both = ps.concat([plain.map(jitter), plain]).map(sorted)
    assert ["draw" in row for row in both] == [True] * ROWS + [False] * ROWS


def test_each_new_sampler_begins_in_the_epoch_that_its_reader_was_given():
    with ps.ShardWriter("set") as writer:
        for pose in range(20):
            writer.add(pose, {"npz/0.npz": {"a": np.zeros(1)}})
    reader = ps.ShardReader("set")
    reader.set_epoch(3)
    samplers = [ps.Sampler(reader)]
    wanted = list(samplers[0])
    samplers.append(ps.Sampler(reader))
    assert (list(samplers[1]), samplers[1].epoch, list(ps.Sampler(reader))) == (wanted, 3, wanted)
