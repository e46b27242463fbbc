import gc
import json
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import pose_shards as ps

import renders
from checks import assert_same, every_route, keys, read


def pose(pose_id, seed=0):
    return {
        f"{name}/view_{n:02d}.{'npz' if name == 'npz' else 'png'}": value
        for n in range(3)
        for name, value in renders.view(pose_id, n, seed).items()
    }


@pytest.mark.parametrize("layout", ["tree", "webdataset"])
def test_poses_may_come_in_any_order_and_over_several_runs(layout):
    for ids in ([5, 0, 3, 1], [2, 4, 0]):
        with ps.ShardWriter("shards", 2, layout) as writer:
            for pose_id in ids:
                writer.add(pose_id, pose(pose_id))
    assert (writer.report.added, writer.report.unchanged) == (2, 1)
    assert_same(read("shards"), renders.rows(range(6)))
    assert ps.verify("shards").problems == []
    assert not [name for name in os.listdir("shards") if name.startswith(".")]


def test_bytes_give_the_shards_that_pack_gives(shards):
    with ps.ShardWriter("written", 2) as writer:
        for pose_id in reversed(range(6)):
            writer.add(pose_id, {name.partition("/")[2]: data for name, data in renders.files([pose_id]).items()})
    assert renders.contents("written") == renders.contents(shards)


def test_every_kind_of_value_reads_back():
    Path("file.png").write_bytes(renders.dot(3))
    grey, floats = np.full((2, 2), 3, np.uint8), np.eye(2, dtype="f4")
    cases = {
        "a.png": (Path("file.png"), grey),
        "b.png": ("file.png", grey),
        "c.png": (Image.fromarray(grey).convert("P"), grey),
        "d.png": (grey > 1, grey > 1),
        "e.tiff": (floats, floats),
        "f.npy": (floats.T, floats.T),
        "g.npz": (
            {"file": 1.5, "s": "text", "d": {"x": floats}, "l": [1, 2]},
            {"file": np.array(1.5), "s": "text", "d": {"x": floats}, "l": np.array([1, 2])},
        ),
        "h.json": ({"a": [1, None, "é"]}, {"a": [1, None, "é"]}),
        "i.txt": ("é\r\n", "é\r\n"),
        "j.cls": (np.int16(4), 4),
        "k.obj": (b"v 0 0 0", b"v 0 0 0"),
    }
    with ps.ShardWriter("shards") as writer:
        writer.add(0, {name.replace(".", "/v."): given for name, (given, _) in cases.items()})
    row = read("shards")[0]
    assert_same({name: row[name[0]] for name in cases}, {name: back for name, (_, back) in cases.items()})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("a/v.png", np.zeros((2, 2))),
        ("a/v.png", np.zeros((2, 2), np.int32)),
        ("a/v.png", np.full((2, 2), -1, np.int8)),
        ("a/v.png", np.zeros((2, 2, 5), np.uint16)),
        ("a/v.png", np.zeros((2, 2, 1), np.uint8)),
        ("a/v.png", Image.new("F", (2, 2))),
        ("a/v.tiff", np.zeros(2)),
        ("a/v.jpg", np.zeros((2, 2, 4), np.uint8)),
        ("a/v.npz", np.zeros(2)),
        ("a/v.npz", {"a": object()}),
        ("a/v.npy", np.ma.array([1], mask=[True])),
        ("a/v.npy", [2**60 + 1, 0.5]),
        ("a/v.json", {1: 2}),
        ("a/v.json", np.zeros(2)),
        ("a/v.cls", 1.5),
        ("a/v.txt", 1),
        ("a/v.obj", {}),
        ("a/v.png", "missing.png"),
        ("../v.png", b""),
        ("/a/v.png", b""),
        ("a/._v.png", b""),
        ("v.png", b""),
        ("key/v.txt", ""),
    ],
)
def test_what_would_change_or_be_lost_is_refused_and_the_writer_goes_on(name, value):
    with ps.ShardWriter("shards") as writer:
        with pytest.raises(ps.ShardError):
            writer.add(0, {name: value})
        writer.add(1, pose(1))
    assert_same(read("shards"), renders.rows([1]))


def test_jpeg_is_not_lossy_in_silence():
    with ps.ShardWriter("shards") as writer, pytest.warns(ps.ShardWarning, match="JPEG is lossy"):
        writer.add(0, {"rgb/v.jpg": np.full((8, 8, 3), 128, np.uint8)})
    assert read("shards")[0]["rgb"].shape == (8, 8, 3)


def test_after_an_exception_the_whole_poses_are_kept():
    with pytest.raises(KeyboardInterrupt), ps.ShardWriter("shards", 2) as writer:
        for pose_id in range(3):
            writer.add(pose_id, pose(pose_id))
        assert len(ps.ShardReader("shards")) == 6  # A full shard does not wait.
        raise KeyboardInterrupt
    assert_same(read("shards"), renders.rows(range(3)))
    with pytest.raises(ps.UsageError, match="closed"):
        writer.add(3, pose(3))


def test_a_conflict_is_raised_when_the_pose_is_added_unless_replace():
    for _ in range(2):
        with ps.ShardWriter("shards") as writer:
            writer.add(0, pose(0))
            with pytest.raises(ps.ConflictError):
                writer.add(0, pose(0, seed=1))
    with ps.ShardWriter("shards", replace=True) as writer:
        writer.add(0, pose(0, seed=1))
    assert_same(read("shards"), renders.rows([0], seed=1))


@pytest.mark.slow
def test_a_pose_that_another_writer_took_meanwhile_costs_no_other():
    with pytest.raises(ps.ConflictError, match="pose 2"), ps.ShardWriter("shards") as slow:
        for pose_id in range(5):
            slow.add(pose_id, pose(pose_id))
        with ps.ShardWriter("shards") as fast:
            fast.add(2, pose(2, seed=1))
    assert_same(read("shards"), renders.rows([0, 1]) + renders.rows([2], seed=1) + renders.rows([3, 4]))
    with pytest.warns(ps.ShardWarning, match="1 poses were not written"):
        del slow
        gc.collect()


@pytest.mark.parametrize(("pose_id", "label"), [(-1, None), (1.0, None), (True, None), (0, "wolf"), (0, True), (0, {})])
def test_a_wrong_id_or_label_is_refused(pose_id, label):
    with ps.ShardWriter("shards") as writer, pytest.raises(ps.UsageError):
        writer.add(pose_id, pose(0), label)


@pytest.mark.slow
@every_route
@pytest.mark.parametrize("labels", [[3, 7, 3], [np.array([1, 2], "f4"), np.array([0.5]), 3]])
def test_labels_are_a_column(labels, route):
    with ps.ShardWriter("shards", 2) as writer:
        for pose_id, label in enumerate(labels):
            writer.add(pose_id, pose(pose_id), label)
    assert_same([row["label"] for row in read("shards", route, rows="pose")], labels)


def test_labels_and_their_rows_come_from_the_index_alone():
    with ps.ShardWriter("shards", 2) as writer:
        for pose_id, label in enumerate([3, 7, 3]):
            writer.add(pose_id, pose(pose_id), label)
    manifest = json.loads(Path("shards/manifest.json").read_text())
    assert (manifest["labels"], manifest["image_size"]) == ({"min": 3, "max": 7}, [8, 6])
    for path in Path("shards").glob("*.tar"):
        path.unlink()
    reader = ps.ShardReader("shards", rows="pose", columns=[])
    assert (reader.labels(), keys(reader.with_label(3)), len(reader.with_label(5))) == (
        [3, 7, 3],
        ["pose_000000", "pose_000002"],
        0,
    )
