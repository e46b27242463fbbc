"""The cache costs time when it fails, and never correctness."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import pose_shards as ps
from pose_shards_builder.codecs import png

import renders
from checks import assert_same, command, every_route, python, read

REPO = "user/repo"


def entries(folder="kept"):
    return sorted(path for path in Path(folder).glob("set*/*") if path.name in ("data", "index"))


def noisy(folder, poses, seed=0):
    """About 10 kB a row, which no compression shrinks."""
    with ps.ShardWriter(folder) as writer:
        for pose in range(poses):
            writer.add(pose, {"rgb/a.png": np.random.default_rng([seed, pose]).integers(0, 256, (100, 100), np.uint8)})
    return read(folder)


def test_pixels_are_decoded_once_and_come_back_exact_and_writable(shards, expected, monkeypatch):
    assert_same(read(shards, cache=ps.Cache("kept")), expected)
    monkeypatch.setattr(png, "decode", None)
    rows = read(shards, cache=ps.Cache("kept"))
    assert_same(rows, expected)
    assert rows[0]["rgb"].flags.writeable


@every_route
@pytest.mark.parametrize("pixels", [True, False])
@pytest.mark.parametrize("indexed", [True, False])
def test_a_second_epoch_fetches_no_tar_bytes_and_runs_offline(
    hub, shards, expected, indexed, pixels, route, monkeypatch
):
    if not indexed:
        os.unlink(shards / "manifest.json")
    hub.put(REPO, shards)
    cache = ps.Cache("kept", pixels=pixels)
    read(REPO, route, cache=cache)
    hub.seen.clear()
    assert_same(read(REPO, route, cache=cache), expected)
    assert hub.requests(r"/blobs/|\.tar") == []
    hub.fail("", 503, times=9999)
    with pytest.raises(ps.TransferError, match="HF_HUB_OFFLINE=1"):
        read(REPO, route, cache=cache)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_same(read(REPO, route, cache=cache), expected)


@pytest.mark.builder
def test_with_the_hub_switched_off_both_caches_serve(hub, shards):
    hub.put(REPO, shards)
    code = f"""
import pose_shards as ps
print(len(ps.load_dataset("{REPO}", split="train", cache_dir="arrow")), len(list(ps.ShardReader("{REPO}", cache=True))))
"""
    environment = os.environ | {"POSE_SHARDS_CACHE": "kept"}
    assert python(code, env=environment) == "18 18\n"
    hub.seen.clear()
    assert (python(code, env=environment | {"HF_HUB_OFFLINE": "1"}), hub.seen) == ("18 18\n", [])


@pytest.mark.builder
def test_a_hub_that_is_switched_off_is_named_and_not_waited_for(hub):
    code = f"""
import time, pose_shards as ps
time.sleep = None
for call in (ps.ShardReader, ps.ShardWriter):
    try:
        call("hf://datasets/{REPO}")
    except ps.TransferError as error:
        print(error)
"""
    said = python(code, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert said.count("HF_HUB_OFFLINE has switched off") == 2


HARMS = {
    "a bit": lambda path: renders.flip(path, path.stat().st_size // 2),
    "cut": lambda path: os.truncate(path, 5),
    "reversed": lambda path: path.write_bytes(path.read_bytes()[::-1]),
    "shifted": lambda path: path.write_bytes(path.read_bytes()[32:]),
    "one file deleted": lambda path: path.unlink() if path.name == "data" else None,
    "deleted": lambda path: shutil.rmtree("kept", ignore_errors=True),
}


@pytest.mark.parametrize("harm", HARMS)
def test_a_damaged_or_deleted_cache_gives_the_right_rows(hub, shards, expected, harm):
    reader = ps.ShardReader(hub.address(shards), cache=ps.Cache("kept"))
    scales = reader.table(["npz.scale"])
    assert_same(list(reader), expected)
    for path in entries():
        HARMS[harm](path)
    assert_same(list(reader), expected)
    assert reader.table(["npz.scale"]) == scales


def test_a_cache_that_cannot_be_written_gives_the_right_rows(hub, shards, expected):
    Path("file").touch()
    assert_same(read(hub.address(shards), cache=ps.Cache("file/kept")), expected)


def test_an_append_keeps_what_is_still_valid_and_a_change_is_never_served_stale(hub, shards, expected):
    def fetched(rows):
        hub.seen.clear()
        assert_same(read(hub.address(shards), cache=ps.Cache("kept")), rows)
        return sum(each.sent for each in hub.requests(r"\.tar"))

    everything = fetched(expected)
    new = renders.make("more", [1], seed=1)
    ps.pack("more", shards, replace=True)
    assert 0 < fetched(expected[:3] + new + expected[6:]) < everything / 5


def test_a_small_cache_keeps_to_its_limit_stays_useful_and_drops_other_sets_first(monkeypatch):
    cache, decoded, decode = ps.Cache("kept", limit="250kB"), [], png.decode
    noisy("other", 10, seed=1)
    read("other", cache=cache)
    rows, reader = noisy("shards", 40), ps.ShardReader("shards", cache=cache)
    monkeypatch.setattr(png, "decode", lambda data: decoded.append(1) or decode(data))
    with pytest.warns(ps.ShardWarning, match=r"will not fit.*need about 4\d\d(\.\d)? kB"):
        list(reader)
    for epoch in range(2):
        decoded.clear()
        assert_same([reader[n] for n in ps.Sampler(reader, epoch)], [rows[n] for n in ps.Sampler(reader, epoch)])
    assert len(decoded) <= 22
    assert [Path(each.source).name for each in cache.sets()] == ["shards"]
    assert sum(path.stat().st_size for path in Path("kept").rglob("*") if path.is_file()) <= 250_000


def read_for_ever(cache):
    warnings.simplefilter("ignore")
    while True:
        read("shards", cache=cache)
        cache.clear()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*will not fit")
def test_jobs_share_a_cache_also_when_one_clears_it_and_is_killed():
    rows, cache = noisy("shards", 30), ps.Cache("kept", limit="200kB")
    jobs = [multiprocessing.get_context("fork").Process(target=read_for_ever, args=(cache,)) for _ in range(3)]
    for job in jobs:
        job.start()
    for job in jobs:
        for _ in range(5):
            assert_same(read("shards", cache=cache), rows)
        job.kill()
        job.join()
    assert [job.exitcode for job in jobs] == [-signal.SIGKILL] * 3
    assert_same(read("shards", cache=cache), rows)


def test_nothing_lands_in_the_temporary_folder_or_outlives_a_killed_job(hub, shards):
    os.mkdir("temporary")
    code = f"""
import pose_shards as ps
reader = ps.ShardReader({hub.address(shards)!r})
rows = iter(ps.Sampler(reader, window=6))
print(next(rows), flush=True), input()
"""
    environment = os.environ | {"TMPDIR": os.path.abspath("temporary"), "POSE_SHARDS_CACHE": "kept"}
    with subprocess.Popen([sys.executable, "-c", code], env=environment, stdin=-1, stdout=-1) as job:
        job.stdout.readline()
        left = list(Path("kept/scratch").glob("*/??/*"))
        job.kill()
    python(code, env=environment, input="\n")
    assert (bool(left), os.listdir("temporary"), list(Path("kept").glob("scratch/*/??/*"))) == (True, [], [])


def test_the_command_fills_lists_and_clears(hub, shards, expected):
    hub.put(REPO, shards)
    commit = ps.ShardReader(REPO).revision
    assert command("cache", "fill", REPO, "--folder", "kept").status == 0
    assert REPO in command("cache", "--folder", "kept").out
    hub.fail("", 503, times=9999)
    assert_same(read(REPO, cache=ps.Cache("kept"), revision=commit), expected)
    hub.faults.clear()
    assert (command("cache", "clear", REPO, "--folder", "kept").status, entries()) == (0, [])
    assert command("cache", "fill", REPO, "--limit", "much").status == 2


def test_filling_a_cache_that_is_too_small_says_what_it_needs():
    noisy("shards", 40)
    ran = command("cache", "fill", "shards", "--folder", "kept", "--limit", "100kB")
    assert (ran.status, ran.err.count("will not fit")) == (0, 1)
