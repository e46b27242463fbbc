import csv
import hashlib
import json
import os
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import webdataset

import pose_shards as ps

import renders
from checks import assert_same, command, every_route, keys, python, quietly, read


@pytest.mark.slow
@every_route
@pytest.mark.parametrize("layout", ["tree", "webdataset"])
def test_renders_go_in_and_exact_rows_come_out(expected, layout, route):
    ps.pack("renders", "shards", 4, layout)
    assert_same(read("shards", route), expected)


def test_the_folder_has_the_files_of_the_format(shards):
    assert sorted(os.listdir(shards)) == [
        "README.md",
        "index",
        "manifest.json",
        *(f"shard_0000{n}.tar" for n in range(3)),
        "shards_index.csv",
    ]
    rows = list(csv.reader((shards / "shards_index.csv").read_text().splitlines()))
    data = (shards / "shard_00001.tar").read_bytes()
    assert rows[0] == ["shard", "pose_start", "pose_end", "num_poses", "num_files", "bytes", "sha256"]
    assert rows[2] == ["shard_00001.tar", "2", "3", "2", "24", str(len(data)), hashlib.sha256(data).hexdigest()]


def test_a_shard_is_a_plain_tar_without_traces_of_the_machine(shards):
    with tarfile.open(shards / "shard_00000.tar") as archive:
        assert {info.name: archive.extractfile(info).read() for info in archive} == renders.files(range(2))
        assert {(info.mtime, info.uid, info.gid, info.uname, info.mode) for info in archive} == {(0, 0, 0, "", 0o644)}


def test_webdataset_reads_its_layout_as_one_sample_a_view(expected):
    ps.pack("renders", "shards", layout="webdataset")
    samples = list(webdataset.WebDataset("shards/shard_00000.tar", shardshuffle=False))
    assert [sample["__key__"] for sample in samples] == keys(expected)
    assert samples[4]["rgb.png"] == Path("renders/pose_000001/rgb/view_01.png").read_bytes()


@pytest.mark.parametrize("layout", ["tree", "webdataset"])
def test_the_same_content_gives_the_same_bytes_however_it_arrives(expected, layout):
    ps.pack("renders", "at_once", 4, layout, workers=2)
    for poses in ([5, 1], [0, 2, 3, 4]):
        renders.make(f"part{poses[0]}", poses)
        with ThreadPoolExecutor(2) as executor:
            ps.pack(f"part{poses[0]}", "in_parts", 4, layout, executor=executor)
    assert renders.contents("in_parts") == renders.contents("at_once")


@pytest.mark.slow
def test_each_file_is_opened_once(expected):
    code = """
import sys
from pose_shards_builder.write.pack import pack
sys.addaudithook(lambda event, arguments: event == "open" and "/pose_0" in str(arguments[0]) and print(arguments[0]))
pack("renders", "shards", layout="webdataset", workers=1)
"""
    renders.write("renders", {f"pose_{n:06d}/label.cls": b"1" for n in range(6)})
    assert sorted(python(code).split()) == sorted(
        os.path.abspath(f"renders/{name}") for name in renders.contents("renders")
    )


def test_appending_into_a_shard_keeps_its_poses():
    for name, poses in (("first", range(5)), ("second", range(5, 10))):
        renders.make(name, poses)
        ps.pack(name, "shards", poses_per_shard=10)
    assert_same(read("shards"), renders.rows(range(10)))


def test_a_rerun_does_only_the_missing_work(shards):
    before = {path.name: path.stat().st_ino for path in shards.iterdir()}
    assert ps.pack("renders", shards).shards == []
    assert {path.name: path.stat().st_ino for path in shards.iterdir()} == before
    renders.make("renders", [6])
    report = ps.pack("renders", shards)
    assert (report.added, report.unchanged, [row["shard"] for row in report.shards]) == (1, 6, ["shard_00003.tar"])
    assert all(path.stat().st_ino == before[path.name] for path in shards.glob("shard_0000[012].tar"))


def test_a_changed_pose_is_refused_before_anything_is_written_unless_replace(shards, expected):
    before = renders.contents(shards)
    changed = renders.make("other", [3, 9], views=2, seed=1)
    with pytest.raises(ps.ConflictError, match=r"pose 3 with other content.*replace"):
        ps.pack("other", shards)
    assert renders.contents(shards) == before
    with pytest.warns(ps.ShardWarning, match="drops their view view_02"):
        assert ps.pack("other", shards, replace=True).replaced == 1
    assert_same(read(shards), expected[:9] + changed[:2] + expected[12:] + changed[2:])
    assert len(os.listdir(shards / "index")) == 4


def test_damage_is_not_copied_into_a_new_version_and_replace_mends_it(shards, expected):
    renders.flip(shards / "shard_00000.tar", 600)
    renders.make("other", [1], seed=1)
    with pytest.raises(ps.DamagedError, match="pose_000000/depth/view_00"):
        ps.pack("other", shards, replace=True)
    (shards / "shard_00001.tar").unlink()
    ps.pack("renders", shards, replace=True)
    assert_same(read(shards), expected)


@pytest.mark.parametrize(
    "option",
    [
        {"poses_per_shard": 3},
        {"layout": "webdataset"},
        {"split": "../x"},
        {"poses_per_shard": 0},
        {"modalities": ["rgb", "depht"]},
    ],
)
def test_options_that_contradict_the_set_or_the_renders_are_refused(shards, option):
    with pytest.raises(ps.UsageError):
        ps.pack("renders", shards, **option)


def test_the_schema_comes_from_every_sample(expected):
    renders.write("renders", {"pose_000005/npz/view_02.npz": renders.npz(K=np.zeros((4, 4), np.float32), late=1)})
    ps.pack("renders", "shards", 2)
    fields = {field["name"]: field for field in json.loads(command("info", "shards", "--json").out)["fields"]}
    assert fields["npz.K"]["dtype"] == "float64 or float32"
    assert fields["npz.late"]["notes"] == ["missing in 17 of 18 rows"]


def test_every_source_file_is_accounted_for(expected):
    junk = ["pose_000000/rgb/.DS_Store", "pose_000001/rgb/._view_00.png", "Thumbs.db", "__MACOSX/a/b"]
    renders.write("renders", dict.fromkeys([*junk, "notes.txt", "logs/run.log"], b"x"))
    shutil.move("renders/pose_000002/rgb", "elsewhere")
    os.symlink(os.path.abspath("elsewhere"), "renders/pose_000002/rgb")
    os.replace("renders/pose_000003/seg/view_01.png", "mask.png")
    os.symlink(os.path.abspath("mask.png"), "renders/pose_000003/seg/view_01.png")
    with pytest.warns(ps.ShardWarning, match="Left out 2 files"):
        report = ps.pack("renders", "shards")
    assert (report.junk, sorted(report.left_out)) == (4, ["logs/run.log", "notes.txt"])
    assert_same(read("shards"), expected)


@pytest.mark.slow
@every_route
@pytest.mark.parametrize("layout", ["tree", "webdataset"])
def test_long_nested_and_foreign_names_and_large_ids_work(layout, route):
    views = ["cam a/ü.1", "cam b/猫%2E" + "x" * 150]
    renders.write(
        "renders",
        {f"pose_{pose}/Größe.v2/{view}.PNG": renders.dot(7) for pose in (999_999, 12_345_678) for view in views},
    )
    ps.pack("renders", "shards", layout=layout)
    rows = read("shards", route)
    assert keys(rows) == [f"pose_{pose}/{view}" for pose in (999_999, 12_345_678) for view in views]
    assert np.asarray(rows[3]["Größe.v2"]).max() == 7


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: os.makedirs("renders/pose_9/rgb"), "pose_9 is empty"),
        (lambda: renders.write("renders", {"pose_9/.DS_Store": b""}), "pose_9 is empty"),
        (lambda: shutil.copytree("renders/pose_000003", "renders/pose_3"), "both pose 3"),
        (lambda: os.symlink("nowhere", "renders/pose_000005/rgb/view_07.png"), "leads nowhere"),
        (lambda: os.symlink("nowhere", "renders/pose_9"), "leads nowhere"),
        (lambda: os.symlink("..", "renders/pose_000005/rgb/up"), "folder that holds it"),
        (lambda: os.mkfifo("renders/pose_000005/rgb/pipe"), "no regular file"),
        (lambda: renders.write("renders", {"pose_000005/rgb/view_00.jpg": b""}), "both the rgb of one view"),
        (lambda: renders.write("renders", {"pose_000005/view/view_00.png": b""}), "column 'view'"),
        (lambda: open(b"renders/pose_000005/rgb/\xff.png", "w").close(), "not UTF-8"),
    ],
)
def test_bad_renders_are_refused_before_anything_is_written(expected, spoil, message):
    spoil()
    with pytest.raises(ps.ShardError, match=message):
        ps.pack("renders", "shards", 1)
    assert not os.path.exists("shards")


def test_a_file_that_cannot_be_decoded_is_kept_with_a_warning(expected):
    renders.write("renders", {"pose_000001/rgb/view_00.png": b"half a"})
    with pytest.warns(ps.ShardWarning, match="cannot be decoded.*pose_000001/rgb/view_00.png"):
        ps.pack("renders", "shards")
    assert ps.ShardReader("shards", decode=False)[3]["rgb"] == b"half a"


def test_modalities_choose_what_is_packed(expected):
    assert ps.pack("renders", "shards", modalities=["rgb", "npz"]).excluded == 36
    assert ps.ShardReader("shards").columns == ["npz", "rgb"]


def test_shards_may_lie_among_the_renders(expected):
    for _ in range(2):
        ps.pack("renders", "renders/shards")
    assert_same(read("renders/shards"), expected)


def test_files_that_are_not_ours_are_never_overwritten(shards):
    renders.make("more", [6])
    renders.tar(shards / "shard_00003.tar", renders.files([7]))
    with pytest.raises(ps.ConflictError, match="manifest does not list"):
        ps.pack("more", shards)
    renders.write("other", {"manifest.json": b'{"name": "an app"}'})
    with pytest.raises(ps.ConflictError, match="another program"):
        ps.pack("more", "other")
    assert renders.contents("other") == {"manifest.json": b'{"name": "an app"}'}


@pytest.mark.slow
@every_route
def test_a_named_split_is_seen_by_every_reader(shards, expected, route):
    held_out = renders.make("held_out", [1, 7], seed=1)
    assert command("pack", "held_out", shards, "--split", "validation").status == 0
    assert_same(read(shards, route, "validation"), held_out)
    assert_same(read(shards, route), expected)
    assert "| validation | 2 | 6 | 2 |" in (shards / "README.md").read_text()


def test_a_split_may_come_before_train(expected):
    renders.make("held", range(6), seed=1)
    ps.pack("held", "shards", 2, "webdataset", split="test")
    assert list(ps.load_dataset("shards", streaming=True)) == ["test"]
    ps.pack("renders", "shards")
    ps.pack("renders", "alone", 2, "webdataset")
    assert Path("shards/shard_00002.tar").read_bytes() == Path("alone/shard_00002.tar").read_bytes()


@pytest.mark.slow
def test_a_set_is_repacked_to_another_layout_and_size_with_its_splits(shards, expected):
    renders.make("held", range(6), seed=1)
    ps.pack("held", shards, split="test")
    ps.pack(shards, "wide", 4, "webdataset")
    ps.pack("wide", "back", 2, "tree")
    assert sorted(Path("wide").glob("*.tar")) == [Path("wide/shard_00000.tar"), Path("wide/shard_00001.tar")]
    assert renders.contents("back") == renders.contents(shards)
    ps.pack(shards, "narrow", modalities=["rgb"])
    assert_same(read("narrow"), read(shards, columns=["rgb"]))


@pytest.mark.parametrize("array", [np.array({"a": 1}), np.ones(2, complex), np.ones(2, ">f4")])
def test_the_webdataset_layout_warns_of_arrays_that_plain_loaders_fail_on(array):
    renders.write("renders", {"pose_0/npz/v.npz": renders.npz(odd=array)})
    with pytest.warns(ps.ShardWarning, match=r"Plain datasets.*npz\.odd"):
        ps.pack("renders", "shards", layout="webdataset")


def test_pack_to_shards_keeps_its_shape(expected):
    said, items = [], [(n, f"renders/pose_{n:06d}") for n in (4, 0, 2)]
    Path("all.csv").write_text("shard;bytes;sha256;note\nshard_00009.tar;5;" + "a" * 64 + ";mine\n")
    first = ps.pack_to_shards(items, "shards", 3, index_csv="all.csv", log=said.append)
    second = ps.pack_to_shards([(1, "renders/pose_000001")], "shards", 3, index_csv="all.csv", log=said.append)
    assert [(row["shard"], row["num_poses"]) for row in first + second] == [
        ("shard_00000.tar", 2),
        ("shard_00001.tar", 1),
        ("shard_00000.tar", 3),
    ]
    assert second[0]["sha256"] == ps.sha256_file("shards/shard_00000.tar", buf=1000)
    merged = [
        (row["shard"], row["num_poses"], row["note"])
        for row in csv.DictReader(Path("all.csv").read_text().splitlines())
    ]
    assert merged == [("shard_00000.tar", "3", ""), ("shard_00001.tar", "1", ""), ("shard_00009.tar", "", "mine")]
    assert ps.ShardReader("shards").columns == ["npz", "rgb", "seg"]
    assert "3 poses added" in said[0]


@pytest.mark.parametrize("extra", [(9, "renders/nowhere"), (0, "renders/pose_000001"), (-1, "renders/pose_000001")])
def test_pack_to_shards_refuses_bad_items_before_it_writes(expected, extra):
    with pytest.raises(ps.ShardError):
        ps.pack_to_shards([(0, "renders/pose_000000"), extra], "shards", 1)
    assert not os.path.exists("shards")


def test_tars_of_an_older_script_keep_their_poses_on_append():
    renders.tar("shards/shard_00000.tar", renders.files([0, 9]) | {"NOTES": b"keep me"})
    renders.tar("shards/shard_00001.tar", renders.files([10]))
    renders.make("renders", [3, 11])
    with quietly():
        ps.pack("renders", "shards")
    assert_same(read("shards"), renders.rows([0, 3, 9, 10, 11]))
    assert renders.member("shards/shard_00000.tar", "NOTES").size == 7


def test_modalities_from_flags():
    assert ps.modalities_from_flags() == ("rgb", "seg", "npz")
    assert ps.modalities_from_flags(True, False, True, True, True, True) == (
        "rgb",
        "npz",
        "rgb_with_keypoints2d",
        "depth",
        "canny",
    )
