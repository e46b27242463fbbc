"""A shuffled epoch of videos decodes each frame once, mixes many groups, and resumes exactly."""

import collections
import itertools
import json

import numpy as np
import pytest
import torch
import videos
from datasets.distributed import split_dataset_by_node

import pose_shards as ps
from pose_shards_builder.codecs.video import decoders, packets

from checks import assert_same, keys

FRAMES, GROUP = 2400, 20


@pytest.fixture(scope="module")
def long_set(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    path = videos.write(folder / "a.mp4", FRAMES, options=videos.X264 | {"g": str(GROUP)}, size=(16, 32))
    with ps.ShardWriter(folder / "set", poses_per_shard=200, geometry=ps.Geometry(image="rgb")) as writer:
        writer.add_take("walk", {"rgb/cam0": path})
    return str(folder / "set")


@pytest.fixture
def decoded(monkeypatch):
    """Count the packets that are decoded, with blocks as short as those of large frames."""
    monkeypatch.setattr(decoders, "_BLOCK_BYTES", 3 * 16 * 48)
    count, advance = [0], packets.Decoding.advance

    def counted(*arguments):
        count[0] += 1
        return advance(*arguments)

    monkeypatch.setattr(packets.Decoding, "advance", counted)
    return count


def groups_a_batch(order):
    return np.mean(
        [len({row // GROUP for row in order[start : start + 64]}) for start in range(0, len(order) - 64, 64)]
    )


@pytest.mark.slow
@pytest.mark.parametrize("world", [1, 3])
def test_each_rank_mixes_thirty_groups_and_decodes_its_frames_about_once(long_set, decoded, world):
    reader = ps.ShardReader(long_set)
    orders = [list(ps.Sampler(reader, rank=rank, world_size=world)) for rank in range(world)]
    assert sorted(itertools.chain(*orders)) == list(range(FRAMES))
    assert min(map(groups_a_batch, orders)) >= (30 if world == 1 else 26)
    reader.batch(orders[-1], 0)
    assert decoded[0] < 1.4 * len(orders[-1])


@pytest.mark.slow
def test_overlapping_clips_do_not_each_begin_at_their_keyframe(long_set, decoded):
    clips = ps.ShardReader(long_set).clips(4, step=2)
    clips.batch(list(ps.Sampler(clips)), 0)
    assert decoded[0] < 3.5 * FRAMES  # From their keyframes, they would take 17 each.


def test_reading_at_random_keeps_few_decoders(long_set, decoded):
    reader = ps.ShardReader(long_set)
    reader.batch(list(ps.Sampler(reader, shuffle="full"))[:600], 0)
    assert len(reader.row_table.snapshot.frame_memory.kept.decoders._cursors) < 12


def test_the_order_follows_from_seed_and_epoch_and_a_full_shuffle_is_that_of_images(long_set):
    reader = ps.ShardReader(long_set)
    sampler = ps.Sampler(reader, seed=4)
    first, second = list(sampler), list(sampler)
    assert first == list(ps.Sampler(ps.ShardReader(long_set), seed=4)) != second
    assert list(ps.Sampler(reader, seed=4, shuffle="full")) == list(ps.Sampler(range(FRAMES), seed=4))
    with pytest.raises(ps.UsageError, match="its shuffle is 'groups'"):
        ps.Sampler(reader, seed=4, shuffle="full").load_state_dict(sampler.state_dict())


def test_a_state_resumes_on_another_number_of_ranks(long_set):
    reader, seen = ps.ShardReader(long_set), []
    for rank in range(2):
        sampler = ps.Sampler(reader, rank=rank, world_size=2)
        seen += itertools.islice(sampler, 300)
    state = json.loads(json.dumps(sampler.state_dict()))
    for rank in range(3):
        sampler = ps.Sampler(reader, rank=rank, world_size=3)
        sampler.load_state_dict(state)
        seen += sampler
    assert sorted(seen) == list(range(FRAMES))
    never_stopped = ps.Sampler(reader, rank=2, world_size=3)
    never_stopped.set_epoch(1)
    assert list(sampler) == list(never_stopped)


def jitter(row):
    return row | {"noise": np.random.rand()}


@pytest.mark.slow
def test_a_loader_gives_the_same_batches_on_any_workers_and_after_a_resume(long_set):
    crops = ps.ShardReader(long_set).select(range(300)).crop(48, rotate=20).map(jitter)
    crops[5]  # The workers are forked beside an open decoder.
    with ps.Loader(crops, 32, workers=0, seed=1) as loader:
        wanted = list(loader)
    with ps.Loader(crops, 32, workers=3, seed=1) as loader:
        found = list(itertools.islice(loader, 4))
        state = loader.state_dict()
    with ps.Loader(crops, 32, workers=2, seed=1) as loader:
        loader.load_state_dict(state)
        assert_same([*found, *loader], wanted)


def test_torchs_workers_read_after_a_fork(long_set):
    reader = ps.ShardReader(long_set).select(range(200))
    wanted = {row["key"]: row["rgb"] for row in reader}
    loader = torch.utils.data.DataLoader(reader, 16, sampler=ps.Sampler(reader), num_workers=2, collate_fn=ps.collate)
    assert_same(
        {key: image.numpy() for batch in loader for key, image in zip(batch["key"], batch["rgb"], strict=True)}, wanted
    )


def test_a_shuffled_stream_has_the_samplers_order_and_resumes_on_other_ranks(long_set):
    def stream(rank=0, world=1):
        rows = ps.load_dataset(long_set, split="train", streaming=True, shuffle=2, columns=["name"])
        return split_dataset_by_node(rows, rank, world) if world > 1 else rows

    reader = ps.ShardReader(long_set, columns=["name"])
    assert keys(stream()) == keys(map(reader.__getitem__, ps.Sampler(reader, seed=2)))
    seen = collections.Counter()
    for rank in range(2):
        rows = stream(rank, 2)
        seen.update(keys(itertools.islice(rows, 100)))
    for rank in range(3):
        resumed = stream(rank, 3)
        resumed.load_state_dict(rows.state_dict())
        seen.update(keys(resumed))
    assert (len(seen), seen.total()) == (FRAMES, FRAMES)
