"""What releases wrote and saved, in tests/data, still means the same."""

import json
import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest

import pose_shards as ps
from pose_shards_builder.format import manifest as manifest_format

import renders
from checks import ROOT, assert_same, every_route, keys, quietly, read

OLD = ROOT / "tests/data/release_1"
NAMES = ("Bear", "Cat", "Deer", "Emu", "Fox", "Gnu", "Hare")
STATES = json.loads((OLD / "sampler_states.json").read_text())
SUBSETS = {
    "all": lambda folder: ps.ShardReader(folder),
    "poses": lambda folder: ps.ShardReader(folder, rows="pose", views=1, seed=3),
    "views": lambda folder: ps.ShardReader(folder, views=["view_01"]),
    "part": lambda folder: ps.ShardReader(folder).partition([0.7, 0.3], seed=1)[0],
    "part of a part by label": lambda folder: (
        ps.ShardReader(folder).partition([0.9, 0.1])[0].partition([0.7, 0.3], by="label", seed=2)[0]
    ),
    "label": lambda folder: ps.ShardReader(folder).with_label(1),
}


def rows(poses):
    return [
        {name: row[name] for name in ("key", "pose_id", "view", "npz", "rgb")}
        | {"name": NAMES[row["pose_id"]], "label": row["pose_id"] % 3}
        for row in renders.rows(poses, 2)
    ]


@every_route
def test_its_shards_keep_their_names_labels_and_splits(route):
    assert_same(read(OLD / "named", route), rows(range(6)))
    assert_same(read(OLD / "named", route, "validation"), rows([6]))


def test_its_shards_take_appends_by_name():
    shutil.copytree(OLD / "named", "shards")
    with ps.ShardWriter("shards") as writer:
        for name, pose in (("Cat", 1), ("Ibis", 7)):
            files = {path[12:]: data for path, data in renders.files([pose], 2).items() if path[12:15] in "rgb npz"}
            writer.add(name, files, label=pose % 3)
    assert (writer.report.added, ps.ShardReader("shards").pose("Ibis")["pose_id"]) == (1, 7)
    assert_same(read("shards")[:12], rows(range(6)))
    assert (ps.info(OLD / "named")["format_version"], ps.info("shards")["format_version"]) == (
        1,
        manifest_format.VERSION,
    )


def test_files_that_it_paired_stay_paired_when_their_shard_is_rewritten():
    shutil.copytree(OLD / "loosely_paired", "shards")
    before = read("shards")
    with quietly(), ps.ShardWriter("shards") as writer:
        writer.add(9, {"rgb/view_0.png": renders.dot(1)})
    assert_same(read("shards")[:-1], before)


@pytest.mark.parametrize("name", STATES)
def test_its_sampler_states_resume(name):
    saved, reader = STATES[name], SUBSETS[name.partition(", window")[0]](OLD / "named")
    sampler = ps.Sampler(reader, seed=5, window=saved["state"]["window"])
    sampler.load_state_dict(saved["state"])
    assert [[reader[number]["key"], reader[number].get("views")] for number in sampler] == saved["rest"]


def test_its_stream_state_resumes():
    stream = ps.load_dataset(OLD / "named", split="train", streaming=True)
    stream.load_state_dict(json.loads((OLD / "stream_state.json").read_text()))
    assert keys(stream) == keys(rows(range(6)))[5:]


def test_its_saved_datasets_load():
    assert_same(list(datasets.load_from_disk(str(OLD / "saved_views"))), rows(range(6)))
    assert_same(list(datasets.load_from_disk(str(OLD / "saved_poses"))), read(OLD / "named", rows="pose"))


def test_format_2_keeps_its_metadata_and_geometry():
    reader = ps.ShardReader(ROOT / "tests/data/format_2/tree")
    assert reader.metadata == {"source": "run 4"}
    assert reader.geometry == ps.Geometry(image="rgb", masks=["seg"], depth="depth", K="npz.K")


def test_format_3_keeps_its_geometry_splits_tag_removed_ids_and_table():
    shutil.copytree(ROOT / "tests/data/format_3/tree", "shards")
    reader = ps.ShardReader("shards")
    assert reader.geometry == ps.Geometry(image="rgb", K="npz.K", unchanged=["npz.ids"], tolerance=2.0)
    assert keys(read("shards", split="validation")) == keys(renders.rows([4], 2))
    assert_same(read("shards", revision="v1"), [row | {"label": row["pose_id"]} for row in renders.rows([0, 1, 3], 2)])
    manifest = json.loads(Path("shards/manifest.json").read_text())
    assert (manifest["format_version"], manifest["removed_ids"]) == (3, [[1, 1]])
    for tar in Path("shards").glob("*.tar"):  # Then only the table can answer.
        tar.write_bytes(bytes(tar.stat().st_size))
    scales = ps.ShardReader("shards").table("npz.scale")["npz.scale"].to_numpy()
    assert list(scales) == [row["npz"]["scale"] for row in renders.rows([0, 3], 2)]


def test_format_4_keeps_the_frames_and_the_tracks_of_a_take():
    import av  # noqa: F401  Without it, the test is skipped.

    folder, wanted = ROOT / "tests/data/release_4/take", np.load(ROOT / "tests/data/release_4/rows.npz")
    reader = ps.ShardReader(folder)
    assert [row["name"] for row in reader] == [f"walk/{frame}" for frame in range(8)]
    for number in (5, 0, 7, 2, 1, 6, 3, 4):
        assert np.array_equal(reader[number]["rgb"], wanted["rgb"][number])
        assert np.array_equal(reader[number]["npz"]["keypoints2d"], wanted["keypoints2d"][number])
    assert reader.geometry.tracks and reader.geometry.lens == "fisheye" and ps.verify(folder, decode=True).ok
