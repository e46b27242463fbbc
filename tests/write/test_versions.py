"""Tags, revisions and restores, and what is deleted when."""

import json
import os
import pickle
import shutil
from pathlib import Path

import pytest

import pose_shards as ps
from pose_shards_builder.write import staging

import renders
from checks import COMMAND, assert_same, command, python, read
from places import every_place, tars_among

GEOMETRY = ps.Geometry(image="rgb", K="npz.K")


def change_everything(dest):
    renders.make("changed", [1, 9], seed=1)
    ps.pack("changed", dest, replace=True, workers=1)
    renders.make("held", [1, 9], seed=2)
    ps.pack("held", dest, split="test", workers=1)
    ps.remove(dest, [4, 5], workers=1)
    ps.declare(dest, GEOMETRY)
    ps.ShardWriter(dest, metadata={"run": 2}).close()


@every_place
def test_a_tag_keeps_its_version(place, expected):
    ps.pack("renders", place.url, 2, workers=1)
    revision = ps.tag(place.url, "v1")
    change_everything(place.url)
    old = ps.ShardReader(place.url, revision="v1")
    assert (ps.tags(place.url), old.revision, old.geometry, old.metadata) == ({"v1": revision}, revision, None, None)
    for route in ("reader", "streamed", "cached", "unindexed"):
        assert_same(read(place.url, route, revision=revision if route == "reader" else "v1"), expected)
    assert ps.verify(place.url, revision="v1", workers=1).problems == []
    assert ps.diff(place.url, place.url, split="train", revisions=("v1", None)).removed == [4, 5]
    ps.pack(place.url, "copy", revision="v1", workers=1)
    assert_same(read("copy"), expected)


@every_place
def test_a_restore_brings_a_version_back_without_a_download_and_can_be_undone(place, expected):
    ps.pack("renders", place.url, 2, workers=1)
    ps.tag(place.url, "v1")
    change_everything(place.url)
    changed = read(place.url)
    if place.kind != "folder":
        place.requests()
    assert "restored v1" in command("restore", place.url, "v1").out
    assert place.kind == "folder" or tars_among(place.files_read()) == []
    restored = ps.ShardReader(place.url)
    assert_same(list(restored), expected)
    assert (restored.geometry, restored.metadata, list(ps.info(place.url)["splits"])) == (None, None, ["train"])
    assert ps.verify(place.url, workers=1).problems == []
    (replaced,) = ps.tags(place.url).keys() - {"v1"}
    assert ps.restore(place.url, replaced) == ps.ShardReader(place.url).revision
    assert_same(read(place.url), changed)
    assert_same(read(place.url, split="test"), renders.rows([1, 9], seed=2))


@every_place
def test_info_lists_the_tags_and_the_space_that_they_hold(place, expected):
    ps.pack("renders", place.url, 2, workers=1, table=False)
    assert command("tag", place.url, "v1").status == 0
    assert ps.info(place.url)["tags"]["v1"]["bytes"] == 0
    size = json.loads(place.contents()["manifest.json"])["shards"][2]["bytes"]
    ps.remove(place.url, [4, 5])
    revision = ps.tags(place.url)["v1"]
    assert ps.info(place.url)["tags"] == {"v1": {"revision": revision, "poses": 6, "bytes": size}}
    assert f"v1   {revision}" in command("info", place.url).out
    assert command("tag", place.url).out == f"v1  {revision}\n"


@every_place
def test_a_tag_needs_a_set_and_is_never_moved(place, expected):
    with pytest.raises(ps.MissingError):
        ps.tag(place.url, "v1")
    ps.pack("renders", place.url, workers=1)
    first = ps.tag(place.url, "v1")
    assert ps.tag(place.url, "v1") == first
    ps.remove(place.url, [0])
    with pytest.raises(ps.ConflictError, match="already"):
        ps.tag(place.url, "v1")


@pytest.mark.parametrize("name", ["", "../x", "a b", "main", "a" * 40, "a" * 64])
def test_a_name_that_git_would_misread_is_no_tag(shards, name):
    with pytest.raises(ps.UsageError, match="cannot name a tag"):
        ps.tag(shards, name)


@every_place
def test_a_version_outlives_one_of_its_two_tags(place, expected):
    ps.pack("renders", place.url, workers=1)
    first = ps.tag(place.url, "v1")
    ps.remove(place.url, [0])
    assert ps.tag(place.url, "v1.0", revision="v1") == first
    ps.tag(place.url, "v1", delete=True)
    assert ps.tags(place.url) == {"v1.0": first}
    assert_same(read(place.url, revision="v1.0"), expected)
    with pytest.raises(ps.MissingError, match="v1"):
        ps.restore(place.url, "v1")
    with pytest.raises(ps.UsageError, match="no tag 'v1'"):
        ps.tag(place.url, "v1", delete=True)


@every_place
def test_an_open_reader_and_its_copies_keep_their_version(place, expected):
    ps.pack("renders", place.url, 2, workers=1)
    reader = ps.ShardReader(place.url)
    change_everything(place.url)
    assert_same(list(pickle.loads(pickle.dumps(reader))), expected)
    assert_same(list(reader), expected)
    assert_same(read(place.url, revision=reader.revision), expected)


def space(folder):
    return sum({path.stat().st_ino: path.stat().st_size for path in Path(folder).rglob("*") if path.is_file()}.values())


def test_a_folder_keeps_old_files_only_for_tags_and_open_readers(shards, expected):
    before = space(shards)
    ps.tag(shards, "v1")
    assert space(shards) - before < 5000
    reader = ps.ShardReader(shards)
    revision = reader.revision
    ps.remove(shards, [0, 1])
    ps.tag(shards, "v1", delete=True)
    assert_same(reader[0], expected[0])
    del reader
    ps.remove(shards, [2])
    assert os.listdir(shards / ".versions") == ["former_shards"]
    with pytest.raises(ps.MissingError, match="pose-shards tag"):
        ps.ShardReader(shards, revision=revision)


@pytest.mark.slow
def test_a_reader_keeps_its_version_while_another_process_writes(shards):
    code = """
import pose_shards as ps, subprocess, sys
reader = ps.ShardReader("shards")
subprocess.run([*sys.argv[1:], "remove", "shards", "--poses", "0-2"], capture_output=True)
print(len(ps.ShardReader("shards")), len(list(reader)))
"""
    assert python(code, *COMMAND) == "9 18\n"


def test_a_copy_of_a_tagged_folder_keeps_its_tags_and_shows_its_own_damage(shards, expected, hub):
    ps.tag(shards, "v1")
    ps.remove(shards, [0])
    shutil.copytree(shards, "copy")
    renders.flip("copy/shard_00001.tar", 600)
    assert not ps.verify("copy").ok
    assert_same(read("copy", revision="v1"), expected)
    assert_same(read(hub.address(shards), revision="v1"), expected)


def test_a_file_system_without_hard_links_takes_writes_and_refuses_tags(shards, expected, monkeypatch):
    def refuse(*_):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    reader = ps.ShardReader(shards)
    ps.remove(shards, [0])
    with pytest.raises(ps.ConflictError, match="was replaced after the source was opened"):
        reader[0]
    with pytest.raises(ps.WriteError, match="hard links"):
        ps.tag(shards, "v1")
    assert (ps.tags(shards), len(read(shards))) == ({}, 15)


def test_a_writer_whose_shard_is_replaced_and_not_kept_plans_again(shards, monkeypatch):
    def refuse(*_):
        raise PermissionError(1, "Operation not permitted")

    def after_another_writer(stager, job):
        monkeypatch.setattr(staging.Stager, "__call__", stage)
        ps.remove(shards, [1], workers=1)
        return stage(stager, job)

    stage = staging.Stager.__call__
    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(staging.Stager, "__call__", after_another_writer)
    ps.remove(shards, columns=["seg"], workers=1)
    reader = ps.ShardReader(shards)
    assert "seg" not in reader.columns and {row["pose_id"] for row in reader} == {0, 2, 3, 4, 5}


@pytest.mark.parametrize("place", ["bucket"], indirect=True)
def test_a_bucket_deletes_replaced_files_after_a_day_unless_a_tag_needs_them(place, expected, monkeypatch):
    def tars():
        return len(tars_among(place.contents()))

    ps.pack("renders", place.url, 2, workers=1)
    place.put("notes/mine.tar", b"not ours")
    ps.tag(place.url, "v1")
    ps.remove(place.url, [0])
    ps.remove(place.url, [2])
    ps.remove(place.url, [1])
    assert tars() == 6
    monkeypatch.setenv("POSE_SHARDS_KEEP_HOURS", "0")
    ps.index(place.url, table=True, workers=1)
    assert tars() == 5
    assert_same(read(place.url, revision="v1"), expected)
    ps.tag(place.url, "v1", delete=True)
    assert sorted(Path(path).suffix for path in place.contents()) == [
        "", ".csv", ".idx", ".idx", ".json", ".json", ".md", ".parquet", ".removed", ".tar", ".tar", ".tar",
    ]  # fmt: skip
    assert_same(read(place.url), expected[9:])


@pytest.mark.parametrize("place", ["bucket"], indirect=True)
def test_a_folder_that_was_copied_to_a_bucket_takes_writes_and_comes_back(place, shards, expected, monkeypatch):
    monkeypatch.setenv("POSE_SHARDS_KEEP_HOURS", "0")
    held = renders.make("held", range(6), seed=1)
    ps.pack("held", shards, split="test")
    place.filesystem.put(f"{shards}/", place.prefix, recursive=True)
    ps.remove(place.url, [0], split="test")
    renders.write("back", place.contents())
    assert_same(read("back", split="test"), held[3:])
    ps.remove("back", [1], split="test")
    assert_same(read("back", split="test"), held[6:])
    assert_same(read("back"), expected)


@pytest.mark.parametrize("place", ["folder", "hub"], indirect=True)
@pytest.mark.parametrize("damage", [None, b"another file"])
def test_a_restore_mends_a_tar_that_was_deleted_or_overwritten(place, expected, damage):
    ps.pack("renders", place.url, 2, workers=1)
    ps.tag(place.url, "v1")
    place.put("shard_00001.tar", None)
    if damage:
        place.put("shard_00001.tar", damage)
    ps.restore(place.url, "v1")
    assert_same(read(place.url), expected)
    assert list(ps.tags(place.url)) == ["v1"]


@pytest.mark.parametrize("place", ["bucket"], indirect=True)
def test_a_version_whose_files_have_gone_is_neither_restored_nor_tagged(place, expected):
    old = ps.pack("renders", place.url, workers=1).revision
    (tar,) = tars_among(place.contents())
    ps.remove(place.url, [0])
    place.put(tar, None)
    with pytest.raises(ps.MissingError, match="missing or damaged"):
        ps.restore(place.url, old)
    with pytest.raises(ps.MissingError, match="missing or damaged"):
        ps.tag(place.url, "paper", revision=old)
    assert ps.tags(place.url) == {}
    assert_same(read(place.url), expected[3:])


def test_a_restore_retires_the_ids_of_a_dropped_split_and_of_a_damaged_shard():
    def add(names, split="train"):
        with ps.ShardWriter("shards", 2, split=split) as writer:
            for name in names:
                writer.add(name, {"note/view.txt": f"{split} {name}"})

    add([0, 1])
    ps.tag("shards", "v1")
    add([0, 1, 2], "test")
    add(["eel"])
    next(Path("shards/index").glob("shard_00001.*")).write_bytes(b"damaged")
    ps.restore("shards", "v1")
    assert json.loads(Path("shards/manifest.json").read_text())["removed_ids"] == [[2, 3]]
    add(["gnu"])
    assert ps.ShardReader("shards").pose("gnu")["pose_id"] == 4


def test_tars_that_are_symbolic_links_are_tagged_published_and_kept_for_readers(shards, expected, hub):
    os.mkdir("large disk")
    for tar in shards.glob("*.tar"):
        tar.rename(f"large disk/{tar.name}")
        tar.symlink_to(f"../large disk/{tar.name}")
    ps.publish(shards, "user/repo", layout="tree")
    reader = ps.ShardReader(shards)
    ps.remove(shards, [0])
    ps.tag(shards, "v1")
    ps.remove(shards, [2])
    assert_same(read("user/repo"), expected)
    assert_same(list(reader), expected)
    assert_same(read(shards, revision="v1"), expected[3:])
