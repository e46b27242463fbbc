"""Damaged sets give the right rows or an error that names the cause, by every route."""

import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import pose_shards as ps

import renders
from checks import assert_same, command, every_route, keys, quietly, read

TAR, MEMBER = "shards/shard_00001.tar", "pose_000003/npz/view_01.npz"


def index_file(number):
    return f"shards/index/{sorted(os.listdir('shards/index'))[number]}"


def swap():
    shutil.move(TAR, "spare")
    shutil.move("shards/shard_00002.tar", TAR)
    shutil.move("spare", "shards/shard_00002.tar")


FAULTS = {
    "cut in a member": lambda: os.truncate(TAR, renders.member(TAR, MEMBER).offset_data + 9),
    "cut between two": lambda: os.truncate(TAR, renders.member(TAR, "pose_000003/depth/view_00.png").offset),
    "a bit in data": lambda: renders.flip(TAR, renders.member(TAR, MEMBER).offset_data + 200),
    "missing": lambda: os.unlink(TAR),
    "empty": lambda: os.truncate(TAR, 0),
    "swapped": swap,
}
INDEX_FAULTS = {
    "a bit in the index": lambda: renders.flip(index_file(1), 100),
    "no index": lambda: os.unlink(index_file(1)),
    "a stale index": lambda: shutil.copy(index_file(0), index_file(1)),
}


@pytest.mark.slow
@every_route
@pytest.mark.parametrize("fault", FAULTS)
def test_a_damaged_shard_is_an_error_that_names_it_and_the_remedy(shards, fault, route):
    FAULTS[fault]()
    with pytest.raises(ps.ShardError, match=r"shard_00001\.tar.*again"):
        read(shards, route)


@pytest.mark.slow
@every_route
@pytest.mark.parametrize("fault", [*INDEX_FAULTS, "a bit in a header"])
def test_a_fault_in_what_a_route_does_not_read_leaves_its_rows_right(shards, expected, fault, route):
    INDEX_FAULTS.get(fault, lambda: renders.flip(TAR, renders.member(TAR, MEMBER).offset + 3))()
    if (route == "unindexed") == (fault in INDEX_FAULTS):
        assert_same(read(shards, route), expected)
    else:
        with pytest.raises(ps.DamagedError, match=r"shard_00001\.tar"):
            read(shards, route)
    assert not ps.verify(shards).ok


def test_a_changed_bit_names_its_member(shards):
    FAULTS["a bit in data"]()
    with pytest.raises(ps.DamagedError, match=rf"shard_00001\.tar: {MEMBER} is damaged.*pose-shards verify"):
        ps.ShardReader(shards)["pose_000003/view_01"]


@pytest.mark.slow
@every_route
@pytest.mark.parametrize("mode", ["warn", "skip"])
@pytest.mark.parametrize("fault", ["a bit in data", "cut between two", "missing"])
def test_on_bad_files_goes_on_and_says_how_many_rows_it_left_out(shards, expected, fault, mode, route):
    FAULTS[fault]()
    lost = [10] if fault == "a bit in data" and route != "unindexed" else range(6, 12)
    with pytest.warns(ps.ShardWarning) as said:
        rows = read(shards, route, on_bad_files=mode)
    assert_same(rows, [row for number, row in enumerate(expected) if number not in lost])
    assert any(f"Left out {len(lost)} rows" in str(each.message) for each in said)
    assert any("shard_00001.tar" in str(each.message) for each in said) == (mode == "warn")


@pytest.mark.builder
def test_a_cache_with_rows_left_out_says_so_again_and_ends_with_the_damage(shards, expected):
    FAULTS["a bit in data"]()
    for _ in range(2):
        with pytest.warns(ps.ShardWarning, match="Left out 1 rows"):
            assert len(read(shards, "cached", on_bad_files="skip")) == 17
    FAULTS["a bit in data"]()
    assert_same(read(shards, "cached", on_bad_files="skip"), expected)


@pytest.mark.slow
@every_route
@pytest.mark.parametrize("name", [MEMBER, "pose_000003/rgb/view_01.png"])
def test_a_file_that_was_broken_before_packing_is_named_or_left_out(expected, name, route):
    os.truncate(f"renders/{name}", 90)
    with quietly():
        ps.pack("renders", "shards", 2, workers=1)
        assert keys(read("shards", route, on_bad_files="skip")) == keys(expected[:10] + expected[11:])
    with pytest.raises(ps.DecodeError, match=rf"shard_00001\.tar: {name} cannot be decoded"):
        read("shards", route)
    assert [problem.member for problem in ps.verify("shards").problems] == [name]


@pytest.mark.slow
@every_route
def test_a_png_with_a_bit_changed_before_packing_is_named_or_left_out(expected, route):
    renders.flip("renders/pose_000003/rgb/view_01.png", 100)
    ps.pack("renders", "shards", 2)
    with pytest.raises(ps.DecodeError, match=r"pose_000003/rgb/view_01\.png cannot be decoded"):
        read("shards", route)
    with quietly():
        assert keys(read("shards", route, on_bad_files="skip")) == keys(expected[:10] + expected[11:])
    assert (ps.verify("shards").ok, ps.verify("shards", decode=True).ok) == (True, False)


@every_route
def test_a_changed_or_newer_manifest_is_refused_by_name(shards, route):
    text = (shards / "manifest.json").read_text()
    (shards / "manifest.json").write_text(text.replace('"rows":6', '"rows":5', 1))
    with pytest.raises(ps.DamagedError, match=r"manifest\.json is damaged.*pose-shards index"):
        read(shards, route)
    (shards / "manifest.json").write_text(re.sub(r'"format_version": \d+', '"format_version": 99', text))
    with pytest.raises(ps.VersionError, match="format version 99"):
        read(shards, route)


@pytest.mark.builder
def test_a_cache_from_before_an_append_is_not_served(shards):
    assert len(read(shards, "cached")) == 18
    renders.make("more", [6])
    ps.pack("more", shards)
    assert_same(read(shards, "cached"), renders.rows(range(7)))


def test_verify_lists_every_problem(shards):
    assert command("verify", shards)[:2] == (0, "Checked 3 shards: no damage.\n")
    for name in (MEMBER, "pose_000002/rgb/view_00.png"):
        renders.flip(TAR, renders.member(TAR, name).offset_data + 50)
    os.unlink("shards/shard_00002.tar")
    renders.flip(index_file(0), 50)
    renders.tar("shards/extra.tar", renders.files([77]))
    ran = command("verify", shards, "--json")
    problems = {(problem["shard"], problem["member"]) for problem in json.loads(ran.out)["problems"]}
    assert ran.status == 1
    assert problems == {
        ("shard_00001.tar", MEMBER),
        ("shard_00001.tar", "pose_000002/rgb/view_00.png"),
        ("extra.tar", None),
    } | {(f"shard_0000{n}.tar", None) for n in range(3)}


@pytest.mark.slow
@pytest.mark.parametrize("fault", [*INDEX_FAULTS, "no manifest", "a damaged manifest", "nothing but tars"])
def test_index_rebuilds_everything_from_the_tars(shards, expected, fault):
    held = renders.make("held", range(6), seed=1)
    ps.pack("held", shards, split="test")
    tars = {path: path.stat().st_mtime_ns for path in shards.rglob("*.tar")}
    if fault in INDEX_FAULTS:
        INDEX_FAULTS[fault]()
    elif fault == "a damaged manifest":
        os.truncate(shards / "manifest.json", 100)
    else:
        for path in [
            *shards.rglob("manifest.json"),
            *(shards.rglob("*.[ci][sd][vx]") if fault == "nothing but tars" else ()),
        ]:
            path.unlink()
    assert command("index", shards).status == 0
    assert ps.verify(shards).problems == []
    assert_same(read(shards) + read(shards, split="test"), expected + held)
    assert {path: path.stat().st_mtime_ns for path in shards.rglob("*.tar")} == tars


@pytest.mark.slow
@pytest.mark.parametrize("record", ["manifest.json", "shards_index.csv"])
@pytest.mark.parametrize("fault", ["a bit in data", "missing", "cut between two"])
def test_index_blesses_no_shard_against_its_record_unless_forced(shards, fault, record):
    FAULTS[fault]()
    (shards / ({"manifest.json", "shards_index.csv"} - {record}).pop()).unlink()
    before = renders.contents(shards)
    ran = command("index", shards)
    assert (ran.status, "shard_00001.tar" in ran.err, "--force" in ran.err) == (1, True, True)
    assert renders.contents(shards) == before
    assert command("index", shards, "--force").status == 0
    assert len(ps.ShardReader(shards)) == {"a bit in data": 18, "missing": 12, "cut between two": 15}[fault]


@pytest.mark.slow
@pytest.mark.builder
def test_300_shards_work_with_64_open_files():
    renders.write("renders", {f"pose_{n}/npy/v.npy": renders.npy(np.array([n])) for n in range(300)})
    code = """
import os, pose_shards as ps
ps.pack("renders", "shards", 1)
reader = ps.ShardReader("shards")
assert sorted(reader[n]["npy"][0] for n in ps.Sampler(reader)) == list(range(300)) and ps.verify("shards").ok
for options in ({"streaming": True}, {}, {"streaming": True, "indexed": False}):
    assert len(list(ps.load_dataset("shards", split="train", cache_dir="cache", **options))) == 300
os.unlink("shards/manifest.json")
assert len(list(ps.ShardReader("shards"))) == len(list(ps.load_dataset("shards", split="train", streaming=True))) == 300
"""
    done = subprocess.run(
        ["bash", "-c", 'ulimit -n 64; exec "$@"', "-", sys.executable, "-c", code], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
