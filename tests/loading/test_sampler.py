import itertools
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import pose_shards as ps

import renders
from checks import assert_same, keys

any_window = pytest.mark.parametrize("window", [None, 8])


def order(length, epoch=0, **options):
    sampler = ps.Sampler(range(length), **options)
    sampler.set_epoch(epoch)
    return list(sampler)


def test_these_orders_never_change():
    assert order(10) == [9, 0, 2, 8, 4, 3, 6, 7, 5, 1]
    assert order(10, epoch=1, seed=7, window=4) == [5, 6, 4, 7, 9, 0, 8, 1, 2, 3]
    assert list(itertools.islice(ps.Sampler(range(10**9)), 4)) == [645672496, 303574053, 158097236, 88028752]


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, 1000])
@pytest.mark.parametrize("length", [0, 1, 2, 3, *(2**k + step for k in (4, 7, 16, 17) for step in (-1, 0, 1))])
def test_every_row_comes_once_an_epoch(length, window):
    assert sorted(order(length, window=window)) == list(range(length))


@pytest.mark.parametrize("length", [4000, 70_000])
def test_neighbouring_seeds_and_epochs_give_unrelated_orders(length):
    orders = [range(length), *(order(length, epoch, seed=seed) for seed in (0, 1) for epoch in (0, 1))]
    assert np.abs(np.corrcoef(orders) - np.eye(5)).max() < 0.06


@given(st.integers(0, 60), st.integers(1, 7), st.sampled_from(["pad", "drop", None]), st.sampled_from([None, 5]))
def test_ranks_share_one_order(length, world, even, window):
    samplers = [ps.Sampler(range(length), 0, rank, world, even, window=window) for rank in range(world)]
    shares = list(map(list, samplers))
    together = [row for step in itertools.zip_longest(*shares) for row in step if row is not None]
    total = {"pad": -(-length // world) * world, "drop": length // world * world, None: length}[even]
    assert list(map(len, shares)) == list(map(len, samplers))
    assert together == (order(length, window=window) * world)[:total]


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 9)), min_size=1, max_size=3), st.sampled_from([None, 7]))
def test_resumes_are_exact_again_and_again_on_other_numbers_of_ranks(runs, window):
    seen, state = [], None
    for world, steps in [*runs, (1, 200)]:
        samplers = [ps.Sampler(range(120), 3, rank, world, window=window) for rank in range(world)]
        for sampler in samplers:
            if state:
                sampler.load_state_dict(state)
            sampler.set_epoch(2)
        seen += [
            row
            for step in zip(*(itertools.islice(sampler, steps) for sampler in samplers), strict=True)
            for row in step
        ]
        state = json.loads(json.dumps(samplers[-1].state_dict()))
    assert seen == order(120, 2, seed=3, window=window)


@any_window
def test_a_resume_goes_straight_to_its_position(window):
    sampler = ps.Sampler(range(10**12 if window is None else 10**6), window=window)
    sampler.load_state_dict(sampler.state_dict() | {"position": len(sampler) - 2})
    assert sum(1 for _ in sampler) == 2


def test_a_state_from_other_data_or_another_order_is_refused(shards):
    renders.make("other", range(6), seed=1)
    ps.pack("other", "other_shards", 2)
    reader = ps.ShardReader(shards)
    state = ps.Sampler(reader).state_dict()
    for sampler in (
        ps.Sampler(ps.ShardReader("other_shards")),
        ps.Sampler(reader, seed=1),
        ps.Sampler(reader, window=4),
        ps.Sampler(range(18)),
    ):
        with pytest.raises(ps.UsageError, match="other data or another order"):
            sampler.load_state_dict(state)
    ps.Sampler(ps.ShardReader(shards.rename("moved"), columns=["rgb"])).load_state_dict(state)


def test_a_window_keeps_to_few_shards(shards):
    reader = ps.ShardReader(shards)
    rows = list(ps.Sampler(reader, seed=1, window=6))
    assert [len({row // 6 for row in rows[at : at + 6]}) for at in (0, 6, 12)] == [1, 1, 1]
    assert rows[:6] != sorted(rows[:6])


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("stop", "drop_last"), [(2, False), (5, False), (None, False), (None, True)])
def test_a_stateful_dataloader_resumes_exactly_and_then_begins_the_next_epoch(shards, workers, stop, drop_last):
    def loader(state=None):
        reader = ps.ShardReader(shards, columns=[])
        made = StatefulDataLoader(reader, 4, sampler=ps.Sampler(reader), num_workers=workers, drop_last=drop_last)
        return made.load_state_dict(state) or made if state else made

    def epoch(made, number, steps=None):
        made.sampler.set_epoch(number)
        return [key for batch in itertools.islice(made, steps) for key in batch["key"]]

    first = loader()
    seen = epoch(first, 1, stop)
    second = loader(first.state_dict())
    if stop:
        seen += epoch(second, 1, 1)
        second = loader(second.state_dict())
        seen += epoch(second, 1)
    assert seen + epoch(second, 2) == epoch(loader(), 1) + epoch(loader(), 2)


def test_a_plain_dataloader_resumes_from_the_rows_that_were_used(shards):
    reader = ps.ShardReader(shards, columns=[])
    seen, state = [], None
    for workers, steps in ((2, 1), (1, 2), (0, None)):
        sampler = ps.Sampler(reader)
        if state:
            sampler.load_state_dict(state)
        used = [
            key
            for batch in itertools.islice(DataLoader(reader, 4, sampler=sampler, num_workers=workers), steps)
            for key in batch["key"]
        ]
        seen, state = seen + used, sampler.state_dict(len(used))
    assert seen == keys(reader[row] for row in ps.Sampler(reader))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["fork", "spawn"])
def test_the_default_collate_keeps_dtypes(shards, expected, how):
    batch = next(iter(DataLoader(ps.ShardReader(shards), 5, num_workers=1, multiprocessing_context=how)))
    assert_same(batch["depth"].numpy(), np.stack([row["depth"] for row in expected[:5]]))
    assert [batch["npz"][key].dtype for key in ("K", "ids", "scale")] == [torch.float64, torch.int16, torch.float32]


def test_views_are_chosen_by_name_or_drawn_by_seed_and_epoch(shards, expected):
    assert_same(list(ps.ShardReader(shards, views=["view_01"])), expected[1::3])
    assert ps.ShardReader(shards, rows="pose", views=["view_02", "view_00"], transform=lambda row: row["views"])[0] == [
        "view_00",
        "view_02",
    ]

    def drawn(seed, epoch):
        reader = ps.ShardReader(shards, rows="pose", views=2, seed=seed)
        ps.Sampler(reader).set_epoch(epoch)
        assert_same(reader[0]["rgb"][1], expected[int(reader[0]["views"][1][-1])]["rgb"])
        return [row["views"] for row in reader]

    assert drawn(0, 0) == drawn(0, 0) != drawn(1, 0) != drawn(0, 1) != drawn(0, 0)
    assert len(ps.ShardReader(shards, views=2)) == 12
    with pytest.raises(ps.UsageError, match="No pose has the view front"):
        ps.ShardReader(shards, views=["front"])


def test_collate_pads_uneven_views_and_missing_files_and_says_where():
    depth = np.ones((2, 2), np.uint16)
    with ps.ShardWriter("shards") as writer:
        writer.add(0, {"depth/v0.png": depth, "depth/v1.png": depth, "npz/v1.npz": {"K": np.eye(3)}}, label=4)
        writer.add(1, {"depth/v0.png": depth}, label=5)
    batch = next(iter(DataLoader(ps.ShardReader("shards", rows="pose"), 2, collate_fn=ps.collate)))
    assert (batch["depth"].shape, batch["depth"].dtype, batch["npz"]["K"].dtype) == (
        (2, 2, 2, 2),
        torch.uint16,
        torch.float64,
    )
    assert (batch["label"].tolist(), batch["views"]) == ([4, 5], [["v0", "v1"], ["v0", None]])
    assert [batch["present"][name].tolist() for name in ("depth", "npz.K")] == [
        [[True, True], [True, False]],
        [[False, True], [False, False]],
    ]


@pytest.mark.slow
@pytest.mark.parametrize("by", ["pose", "label"])
def test_a_partition_does_not_leak_and_an_append_moves_nothing(by):
    def parts(poses):
        with ps.ShardWriter("shards", 64) as writer:
            for pose in poses:
                writer.add(pose, {"txt/a.txt": "", "txt/b.txt": ""}, label=pose // 2)
        return [list(part) for part in ps.ShardReader("shards").partition([0.75, 0.25], by=by, seed=1)]

    before, after = parts(range(0, 600, 2)), parts(range(1, 600, 2))
    groups = [{row["pose_id" if by == "pose" else "label"] for row in part} for part in after]
    assert (len(after[0]) + len(after[1]), groups[0] & groups[1]) == (1200, set())
    assert 0.18 < len(after[1]) / 1200 < 0.32
    assert [set(keys(old)) <= set(keys(new)) for old, new in zip(before, after, strict=True)] == [True, True]


@pytest.mark.parametrize("arguments", [([0.5, 0.4],), ([1.5, -0.5],), ([1], "nothing"), ([1], "label")])
def test_a_wrong_partition_is_refused(shards, arguments):
    with pytest.raises(ps.UsageError):
        ps.ShardReader(shards).partition(*arguments)
