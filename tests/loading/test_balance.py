"""Weighted mixes, class balance, and runs of one identity."""

import collections
import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pose_shards as ps

SIZES = [30, 9, 5, 3, 1]
LABELS = [label for label, size in enumerate(SIZES) for _ in range(size)]


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    with ps.ShardWriter(folder := tmp_path_factory.mktemp("labels"), 16) as writer:
        for pose, label in enumerate(LABELS):
            writer.add(pose, {"txt/a.txt": ""}, label)
    return ps.ShardReader(folder)


def epoch_of(reader, epoch=0, **options):
    sampler = ps.Sampler(reader, balance="label", **options)
    sampler.set_epoch(epoch)
    return list(sampler)


@given(st.lists(st.integers(0, 9), min_size=5, max_size=5).filter(any), st.integers(1, 5), st.integers(0, 3))
def test_an_epoch_is_as_long_as_the_data_and_has_its_shares_in_runs(reader, weights, run, epoch):
    labels = [LABELS[row] for row in epoch_of(reader, epoch, shares=dict(enumerate(weights)), per_group=run)]
    assert len(labels) == len(LABELS)
    assert all(abs(labels.count(n) - weight / sum(weights) * 48) <= run for n, weight in enumerate(weights))
    assert all(len(set(labels[at : at + run])) == 1 for at in range(0, 48, run))


@given(st.integers(0, 99), st.integers(1, 4))
@settings(max_examples=30)
def test_no_row_repeats_before_all_of_its_group_have_come_also_across_epochs(reader, seed, run):
    rows = [row for epoch in range(7) for row in epoch_of(reader, epoch, seed=seed, per_group=run)]
    for label, size in enumerate(SIZES):
        own = [row for row in rows if LABELS[row] == label]
        assert all(len(set(turn := own[at : at + size])) == len(turn) for at in range(0, len(own), size))


@given(st.integers(2, 4), st.integers(2, 5), st.sampled_from(["pad", "drop"]))
def test_a_run_stays_on_one_rank_and_ranks_are_equal(reader, run, world, even):
    shares = [epoch_of(reader, per_group=run, rank=rank, world_size=world, even=even) for rank in range(world)]
    assert len(set(map(len, shares))) == 1
    assert all(
        len({LABELS[row] for row in share[at : at + run]}) == 1 for share in shares for at in range(0, len(share), run)
    )


@pytest.mark.slow
@given(st.lists(st.tuples(st.integers(1, 3), st.integers(0, 5)), max_size=3), st.sampled_from([1, 4]))
def test_a_resume_is_exact_on_any_number_of_ranks(reader, passes, run):
    seen, state = [], None
    for world, steps in [*passes, (1, 99)]:
        samplers = [ps.Sampler(reader, 0, rank, world, None, balance="label", per_group=run) for rank in range(world)]
        for sampler in samplers:
            if state:
                sampler.load_state_dict(state)
            else:
                sampler.set_epoch(2)
            seen += itertools.islice(sampler, steps)
        state = json.loads(json.dumps(samplers[0].state_dict()))
    assert collections.Counter(seen) == collections.Counter(epoch_of(reader, 2, per_group=run))


def test_sets_mix_by_source_and_a_state_of_other_shares_is_refused(reader):
    both = ps.concat([reader, reader.with_label(1).select(range(4))])
    sampler = ps.Sampler(both, balance="source", shares={0: 0.75, 1: 0.25})
    assert collections.Counter(both[row]["source"] for row in sampler) == {0: 39, 1: 13}
    for other in (ps.Sampler(both), ps.Sampler(both, balance="source")):
        with pytest.raises(ps.UsageError, match="another order"):
            other.load_state_dict(sampler.state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"balance": "label", "shares": {0: 1}}, "lacks the label 1"),
        ({"balance": "label", "shares": dict.fromkeys(range(6), 1)}, "no row has that"),
        ({"balance": "lable"}, "no field"),
        ({"per_group": 2}, "need balance="),
    ],
)
def test_wrong_options_are_explained(reader, options, message):
    with pytest.raises(ps.UsageError, match=message):
        ps.Sampler(reader, **options)
