"""Updating, removing, merging and comparing, and what survives them."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import pose_shards as ps
from pose_shards_builder.format import manifest

import renders
from checks import assert_same, command, quietly, read


def normals(poses, name="view_{:02d}", views=range(3)):
    files = {f"pose_{p}/normal/{name.format(v)}.png": renders.dot(10 * p + v) for p in poses for v in views}
    renders.write("normals", files)


def rewritten(report):
    return [row["shard"] for row in report.shards]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["tree", "webdataset"])
@pytest.mark.parametrize("name", ["view_{:02d}", "normal_{}"])
def test_update_adds_files_to_the_stored_views_and_rewrites_only_their_shards(expected, layout, name):
    ps.pack("renders", "shards", 2, layout)
    normals([2, 3], name)
    report = ps.pack("normals", "shards", update=True)
    assert (report.updated, rewritten(report)) == (2, ["shard_00001.tar"])
    added = [np.full((2, 2), 10 * (n // 3) + n % 3, np.uint8) if 6 <= n < 12 else None for n in range(18)]
    assert_same(read("shards"), [row | {"normal": each} for row, each in zip(expected, added, strict=True)])
    assert ps.pack("normals", "shards", update=True).shards == []


def test_update_replaces_a_single_file(shards, expected):
    renders.write("fixed", {"pose_4/seg/view_01.png": renders.dot(7)})
    with pytest.raises(ps.ConflictError, match=r"--update.*--replace"), quietly():
        ps.pack("fixed", shards)
    ps.pack("fixed", shards, update=True)
    expected[13]["seg"] = np.full((2, 2), 7, np.uint8)
    assert_same(read(shards), expected)


@pytest.mark.parametrize(("poses", "views"), [([9], range(3)), ([1], range(1, 4))])
def test_an_update_that_fits_no_pose_or_view_writes_nothing(shards, poses, views):
    before = renders.contents(shards)
    normals(poses, views=views)
    with pytest.raises(ps.ShardError, match=r"no pose 9|view_03"):
        ps.pack("normals", shards, update=True)
    assert renders.contents(shards) == before


def test_replace_names_the_modalities_that_it_drops_also_in_a_dry_run(shards):
    renders.write("few", {"pose_1/rgb/view_00.png": renders.dot(1)})
    assert (
        "drops their depth, npz, seg, view view_01, view view_02"
        in command("pack", "few", shards, "--replace", "--dry-run").out
    )
    with pytest.warns(ps.ShardWarning) as said:
        ps.pack("few", shards, replace=True)
    assert any("drops their depth, npz, seg" in str(each.message) for each in said)


@pytest.mark.slow
def test_remove_takes_poses_columns_or_both(shards, expected):
    assert rewritten(ps.remove(shards, [2, 3, 5])) == ["shard_00002.tar"]
    ps.remove(shards, [0], ["seg"])
    assert command("remove", shards, "--columns", "depth").status == 0
    kept = [row | {"seg": None} if row["pose_id"] == 0 else row for row in expected if row["pose_id"] in (0, 1, 4)]
    assert_same(read(shards), [{name: row[name] for name in row if name != "depth"} for row in kept])
    assert (sorted(path.name for path in shards.glob("*.tar")), ps.verify(shards).problems) == (
        ["shard_00000.tar", "shard_00002.tar"], [],
    )  # fmt: skip


@pytest.mark.parametrize(
    "arguments", [([1, 9],), (["Emu"],), (None, ["rgb", "flow"]), ([1], ["rgb", "seg", "npz", "depth"]), ()]
)
def test_remove_refuses_what_is_not_there_before_it_writes(shards, arguments):
    before = renders.contents(shards)
    with pytest.raises(ps.UsageError):
        ps.remove(shards, *arguments)
    assert renders.contents(shards) == before


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["remove", "shards", "--poses", "2-4"], "3 poses removed"),
        (["pack", "normals", "shards", "--update"], "1 pose updated"),
        (["pack", "other", "shards", "--renumber"], "New ids: 0 -> 6"),
    ],
)
def test_a_dry_run_says_what_would_happen_and_writes_nothing(shards, arguments, said):
    normals([1])
    renders.make("other", [0], seed=1)
    before = renders.contents(shards)
    assert said in command(*arguments, "--dry-run").out
    assert renders.contents(shards) == before
    assert said in command(*arguments).out


def test_renumber_merges_reports_the_new_ids_and_adds_nothing_on_a_rerun(shards, expected):
    other = renders.make("other", [4, 5, 7], seed=1)
    ps.pack("other", "other_shards")
    assert ps.pack("other_shards", shards, renumber=True).renumbered == {4: 6, 5: 8}
    again = ps.pack("other_shards", shards, renumber=True)
    assert (again.added, again.shards, again.renumbered) == (0, [], {4: 6, 5: 8})
    assert_same(
        [row["npz"] for row in read(shards)], [row["npz"] for row in expected + other[:3] + other[6:] + other[3:6]]
    )


def test_named_poses_merge_by_name():
    for folder, names in (("one", ["walk/0", "walk/1"]), ("two", ["run/0", "walk/1"])):
        with ps.ShardWriter(folder) as writer:
            for name in names:
                writer.add(name, {"txt/a.txt": name})
    assert ps.pack("two", "one").added == 1
    renders.write("other", {"walk/1.txt": b"other"})
    with pytest.raises(ps.ConflictError, match=r"pose walk/1 .*other names"):
        ps.pack("other", "one", pattern={"txt": "{pose}/{frame}.txt"}, renumber=True)
    assert [(row["name"], row["txt"]) for row in read("one")] == [
        (name, name) for name in ("walk/0", "walk/1", "run/0")
    ]


def test_diff_reads_no_tar_also_between_two_hub_revisions(shards, hub):
    shutil.copytree(shards, "old")
    ps.publish(shards, "user/repo")
    first = hub.repos["user/repo"].branches["main"]
    renders.make("more", [7])
    renders.write("fixed", {"pose_4/seg/view_01.png": renders.dot(7)})
    ps.pack("more", shards)
    ps.pack("fixed", shards, update=True)
    ps.remove(shards, [0])
    ps.publish(shards, "user/repo", delete_missing=True)
    hub.seen.clear()
    for tar in Path().glob("*/*.tar"):
        tar.unlink()
    wanted = ps.Diff([7], [0], {4: ["seg"]})
    assert (ps.diff("old", shards), ps.diff(f"user/repo@{first}", "user/repo")) == (wanted, wanted)
    assert hub.requests(r"\.tar") == []
    assert json.loads(command("diff", "old", shards, "--json").out)["changed"] == {"4": ["seg"]}


def test_diff_names_the_split(shards):
    shutil.copytree(shards, "old")
    renders.make("held", [0, 30], seed=1)
    ps.pack("held", shards, split="validation")
    ps.remove(shards, [1])
    assert ps.diff("old", shards).splits == {"train": ps.Diff(removed=[1]), "validation": ps.Diff(added=[0, 30])}
    assert command("diff", "old", shards).out == "train: 1 pose removed: 1\nvalidation: 2 poses added: 0, 30\n"
    assert json.loads(command("diff", "old", shards, "--json").out)["splits"]["validation"]["added"] == [0, 30]


def test_remove_says_when_it_took_a_number_for_a_name(shards):
    with pytest.raises(ps.UsageError, match="no pose named '1'"):
        ps.remove(shards, ["1"])


def test_metadata_survives_append_repack_reindex_and_publish(hub):
    metadata = {"source": "run 4", "seeds": [2**70, 0.1, None]}
    with ps.ShardWriter("shards", metadata=metadata) as writer:
        writer.add(0, {name[12:]: data for name, data in renders.files([0]).items()})
    renders.make("more", [1])
    ps.pack("more", "shards")
    ps.index("shards")
    ps.pack("shards", "flat", layout="webdataset")
    ps.publish("flat", "user/repo")
    assert [ps.ShardReader(each).metadata for each in ("shards", "flat", "user/repo")] == [metadata] * 3
    with pytest.raises(ps.UsageError, match="JSON"):
        ps.ShardWriter("shards", metadata={1: np.ones(2)})


def test_writers_keep_manifest_keys_that_they_do_not_know(shards):
    path = shards / "manifest.json"
    document = json.loads(path.read_text()) | {"later": [1]}
    del document["checksum"]
    path.write_text(json.dumps(document | {"checksum": manifest._checksum(document)}))
    renders.make("more", [6])
    ps.pack("more", shards)
    ps.remove(shards, [0])
    ps.index(shards)
    assert json.loads(path.read_text())["later"] == [1]


def test_a_repack_keeps_names_labels_and_id_prefixes():
    with ps.ShardWriter("named") as writer:
        writer.add("Emu", {"rgb/a.png": renders.dot(1), "seg/a.png": renders.dot(2)}, label=3)
    ps.pack("named", "named_rgb", modalities=["rgb"])
    assert [(row["name"], row["label"], "seg" in row) for row in read("named_rgb")] == [("Emu", 3, False)]
    renders.write("dogs", {f"dog{n}/rgb/a.png": renders.dot(n) for n in (5, 7)})
    ps.pack("dogs", "first")
    ps.pack("first", "second")
    renders.write("cats", {"cat5/rgb/a.png": renders.dot(9)})
    ps.pack("cats", "second")
    assert [row["rgb"][0, 0] for row in read("second")] == [9, 5, 7]


def test_a_users_own_name_txt_is_data():
    renders.write("renders", {f"pose_{n}/{name}": b"wolf" for n in (0, 1) for name in ("name.txt", "txt/a.txt")})
    renders.write("more", {"wolf/txt/a.txt": b"other"})
    ps.pack("renders", "shards")
    ps.pack("shards", "copy")
    ps.pack("more", "copy")
    assert [(row["pose_id"], row["txt"]) for row in read("copy")] == [(0, "wolf"), (1, "wolf"), (2, "other")]


def test_a_tar_among_renders_does_not_hide_them():
    renders.write("renders", {f"{name}/rgb/a.png": renders.dot(1) for name in ("Emu", "Fox")})
    renders.tar("renders/backup.tar", renders.files([0]))
    with pytest.warns(ps.ShardWarning, match=r"backup\.tar"):
        ps.pack("renders", "shards")
    assert [row["name"] for row in read("shards")] == ["Emu", "Fox"]


def test_a_writer_keeps_its_waiting_poses_until_the_cause_is_fixed():
    writer = ps.ShardWriter("shards")
    writer.add(0, {"txt/a.txt": "kept"})
    renders.tar("shards/shard_00000.tar", {"other.txt": b""})
    with pytest.raises(ps.ConflictError, match="move it away"):
        writer.close()
    os.unlink("shards/shard_00000.tar")
    writer.close()
    assert read("shards")[0]["txt"] == "kept"


def test_a_writer_checks_its_folder_when_it_opens(shards):
    renders.tar(shards / "shard_00009.tar", renders.files([18]))
    with pytest.raises(ps.ConflictError, match=r"shard_00009\.tar"):
        ps.ShardWriter(shards)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_writer_refuses_a_forked_child():
    with ps.ShardWriter("shards") as writer:
        writer.add(0, {"txt/a.txt": "parent"})
        if not (child := os.fork()):
            try:
                writer.add(1, {"txt/a.txt": "child"})
            except ps.UsageError:
                os._exit(7)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert [row["txt"] for row in read("shards")] == ["parent"]
