"""Streams: of other people's remote tars, and with the order and the resume of `Sampler`."""

import hashlib
import itertools
import os
import random
from pathlib import Path

import datasets
import pytest
from datasets.distributed import split_dataset_by_node

import pose_shards as ps
from pose_shards_builder.shards import sequential

import renders
from checks import assert_same, keys, read

pytestmark = pytest.mark.builder
REPO, SAMPLES = "user/repo", 120
KINDS = {
    "poses": lambda n: [f"pose_{n:06d}/bin/view_0.bin", f"pose_{n:06d}/txt/view_0.txt"],
    "webdataset": lambda n: [f"{n:06d}.bin", f"{n:06d}.txt"],
    "clips": lambda n: [f"clips/clip_{n}.mp4", f"clips/clip_{n}.txt"],
}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that tars of a few megabytes are long."""
    monkeypatch.setattr(sequential, "_PIECE_BYTES", 50_000)
    monkeypatch.setattr(sequential, "_CHUNKS_AHEAD", 1)
    monkeypatch.setenv("POSE_SHARDS_CACHE", os.path.abspath("copies"))


def members(kind):
    noise = random.Random(0)
    return [
        (name, str(n).encode() if name.endswith("txt") else noise.randbytes(20_000))
        for n in range(SAMPLES)
        for name in KINDS[kind](n)
    ]


def stream(source=REPO, **options):
    return ps.load_dataset(source, split="train", streaming=True, **options)


@pytest.mark.parametrize("mode", ["w", "w:gz"])
@pytest.mark.parametrize("kind", KINDS)
def test_rows_come_while_the_tar_arrives_and_no_copy_is_made(hub, kind, mode, monkeypatch):
    renders.tar("bare/data/0.tar" + ".gz" * (mode != "w"), members(kind), mode)
    wanted = read("bare")
    hub.put(REPO, "bare")
    taken, chunks = [], sequential.chunks_of
    monkeypatch.setattr(sequential, "chunks_of", lambda *given: (taken.append(len(c)) or c for c in chunks(*given)))
    monkeypatch.setattr("tempfile.TemporaryFile", None)
    rows = iter(stream())
    first = next(rows)
    assert sum(taken) < 1_400_000
    assert_same(sorted([first, *rows], key=lambda row: row["key"]), sorted(wanted, key=lambda row: row["key"]))
    assert not list(Path().glob("copies/**/*"))


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_cut_transfer_resumes_and_a_cut_tar_is_an_error(hub, mode):
    renders.tar("bare/0.tar", members("webdataset"), mode)
    hub.put(REPO, "bare")
    hub.fail("GET /blobs/", ("cut", 512 * 701), times=5)
    assert_same(list(stream()), read("bare"))
    os.truncate("bare/0.tar", 1_500_000)
    hub.put(REPO, "bare")
    with pytest.raises(ps.DamagedError, match=r"0\.tar"):
        list(stream())


@pytest.mark.parametrize("mode", ["w", "w:gz"])
@pytest.mark.parametrize("order", ["by extension", "one late file", "shuffled"])
def test_members_out_of_sample_order_never_give_half_a_row(hub, order, mode):
    files = members("webdataset")
    files = {
        "by extension": files[::2] + files[1::2],
        "one late file": files[:101] + files[102:] + [files[101]],
        "shuffled": random.Random(1).sample(files, len(files)),
    }[order]
    renders.tar("bare/0.tar", files, mode)
    hub.put(REPO, "bare")
    wanted, found = {row["key"]: row for row in read("bare")}, []
    try:
        found.extend(stream())
        assert len(found) == SAMPLES
    except ps.NamingError as error:  # The end of a gzipped tar cannot be seen before its rows are due.
        assert (order, mode, "cache=True" in str(error) or "index" in str(error)) == ("by extension", "w:gz", True)
        assert len(list(stream(cache=True))) == SAMPLES
        return
    assert_same(found, [wanted[row["key"]] for row in found])


def test_a_recorded_sha256_is_checked_by_the_end_of_its_tar(hub):
    renders.tar("bare/shard_00000.tar", members("poses"))
    digest = hashlib.sha256(Path("bare/shard_00000.tar").read_bytes()).hexdigest()
    Path("bare/shards_index.csv").write_text(f"shard,sha256\nshard_00000.tar,{digest}\n")
    renders.flip("bare/shard_00000.tar", 1000)
    hub.put(REPO, "bare")
    with pytest.raises(ps.DamagedError, match="sha256"):
        list(stream())


def test_a_stream_of_bare_tars_resumes(hub):
    for number in range(2):
        renders.tar(f"bare/{number}.tar", members("webdataset")[number * SAMPLES :][:SAMPLES])
    hub.put(REPO, "bare")
    first, second = stream(), stream()
    seen = list(itertools.islice(first, 75))
    second.load_state_dict(first.state_dict())
    assert_same(seen + list(second), read("bare"))


@pytest.mark.parametrize("options", [{}, {"shuffle": 0}, {"indexed": False}])
def test_a_state_from_before_an_append_is_refused(shards, options):
    first = stream(shards, **options)
    list(itertools.islice(first, 7))
    renders.make("more", [6])
    ps.pack("more", shards)
    second = stream(shards, **options)
    second.load_state_dict(first.state_dict())
    with pytest.raises(ps.UsageError, match="other data"):
        next(iter(second))


def sampled(reader, epoch, **options):
    sampler = ps.Sampler(reader, seed=3, **options)
    sampler.set_epoch(epoch)
    return keys(reader[number] for number in sampler)


@pytest.mark.slow
@pytest.mark.parametrize("world", [1, 4, 11])
@pytest.mark.parametrize("even", ["pad", "drop", None])
def test_a_shuffled_stream_has_the_samplers_order_on_each_rank_and_epoch(shards, world, even):
    reader = ps.ShardReader(shards, columns=[])
    whole = ps.load_dataset(reader, streaming=True, shuffle=3, even=even)
    for rank, epoch in itertools.product(range(world), (0, 2)):
        part = split_dataset_by_node(whole, rank, world)
        part.set_epoch(epoch)
        assert keys(part) == sampled(reader, epoch, rank=rank, world_size=world, even=even)


@pytest.mark.parametrize("worlds", [(2, 2, 2), (2, 3, 1)])
def test_a_shuffled_stream_resumes_exactly_also_on_other_numbers_of_ranks(shards, worlds):
    if datasets.__version__.startswith("3.") and len(set(worlds)) > 1:
        with pytest.raises(ps.UsageError, match="only on as many ranks"):
            resumed(shards, worlds)
    else:
        assert resumed(shards, worlds) == sampled(ps.ShardReader(shards), 1)


def resumed(shards, worlds):
    reader, seen, state = ps.ShardReader(shards, columns=[]), [], None
    for world, steps in zip(worlds, (2, 1, None), strict=True):
        parts = [
            split_dataset_by_node(ps.load_dataset(reader, streaming=True, shuffle=3), n, world) for n in range(world)
        ]
        for part in parts:
            part.set_epoch(1)
            if state:
                part.load_state_dict(state)
        seen += [
            key for step in zip(*(keys(itertools.islice(part, steps)) for part in parts), strict=True) for key in step
        ]
        state = parts[0].state_dict()
    return seen


def test_workers_share_a_shuffled_stream_and_follow_its_epoch(shards):
    from torch.utils.data import DataLoader

    reader = ps.ShardReader(shards, columns=[])
    rows = ps.load_dataset(reader, streaming=True, shuffle=3)
    loader = DataLoader(rows, None, num_workers=2, persistent_workers=True)
    for epoch in range(2):
        rows.set_epoch(epoch)
        assert keys(loader) == sampled(reader, epoch)
