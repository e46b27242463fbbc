"""A slice, a sample or one pose of a remote set fetches only what it needs."""

import datasets
import pytest

import pose_shards as ps

import renders
from checks import assert_same, command, keys, read
from places import Repo, tars_among

pytestmark = pytest.mark.builder


@pytest.fixture
def repo(hub):
    renders.make("renders", range(20), views=2)
    repo = Repo(hub)
    ps.pack("renders", repo.url, 2, workers=1)
    repo.requests()
    return repo


@pytest.mark.slow
@pytest.mark.parametrize(
    ("split", "numbers", "shards"),
    [
        ("train[:3]", range(3), [0]),
        ("train[-10%:]", range(36, 40), [0, 9]),
        ("train[9:11]+train[:1]+train[10:13]", [9, 10, 0, 10, 11, 12], [0, 2, 3]),
        (datasets.ReadInstruction("train", from_=4, to=6, unit="abs"), [4, 5], [0, 1]),
    ],
)
def test_a_slice_fetches_only_its_shards(repo, split, numbers, shards):
    """One row of the first shard is always read, to tell the features."""
    expected = renders.rows(range(20), views=2)
    sliced = ps.load_dataset(repo.id, split=split)
    assert_same(list(sliced), [expected[number] for number in numbers])
    assert (str(sliced.split), tars_among(repo.files_read())) == (str(split), [f"shard_{n:05d}.tar" for n in shards])
    assert_same(read(repo.id, "cached"), expected)
    repo.requests()
    assert keys(ps.load_dataset(repo.id, split="train[30:32]")) == keys(expected[30:32])
    assert tars_among(repo.files_read()) == []


def test_several_slices_and_slices_of_other_rows(repo):
    first, last = ps.load_dataset(repo.id, split=["train[:1]", "train[-1:]"], rows="pose")
    named = ps.load_dataset(ps.ShardReader(repo.id, views=["view_01"]), split={"few": "train[2:3]"})
    assert [keys(first), keys(last), keys(named["few"])] == [["pose_000000"], ["pose_000019"], ["pose_000002/view_01"]]
    assert len(tars_among(repo.files_read())) == 3


def test_verify_takes_a_sample_and_finds_damage_in_it(repo):
    assert "a sample of 3 rows" in command("verify", repo.id, "--sample", 3).out
    assert 1 <= len(tars_among(repo.files_read())) <= 3
    tar = bytearray(repo.contents()["shard_00004.tar"])
    tar[600] ^= 1
    repo.put("shard_00004.tar", bytes(tar))
    assert [problem.member for problem in ps.verify(repo.id, sample=99).problems] == ["pose_000008/view_00.depth.png"]


def test_where_takes_ranges_from_the_command(shards):
    assert "3 poses added" in command("pack", shards, "few", "--where", "pose_id=1-2", "pose_id=5").out
    assert sorted({row["pose_id"] for row in read("few")}) == [1, 2, 5]
