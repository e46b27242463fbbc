"""Where there are no 2D joints, the projected 3D ones take their place."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

import pose_shards as ps

from bodies import Rig
from checks import assert_same


def both_sets(**options):
    """The same poses with 2D joints and without."""
    return [ps.ShardReader(Rig(has_2d=has).write(str(has), poses=1, **options)) for has in (True, False)]


def test_the_box_of_a_crop_is_that_of_the_projected_joints():
    stored, projected = (each.crop(32, "keypoints", 30, flip=0.5)[1]["crop"] for each in both_sets())
    assert np.allclose(stored, projected)


def test_project_gives_an_axis_for_views_and_names_what_is_missing():
    stored, projected = both_sets()
    pose = ps.ShardReader("False", rows="pose")[0]
    assert np.allclose(projected.geometry.project(pose), [row["npz"]["kp2d"] for row in stored])
    with pytest.raises(ps.UsageError, match=r"The row has no npz\.t"):
        projected.geometry.project({"npz": pose["npz"][0] | {"t": None}})


@pytest.mark.parametrize("flags", ["field", "column"])
def test_a_projected_joint_that_leaves_the_crop_is_not_visible(flags):
    joints = np.array([[0, 0, 4], [1, 0, 4], [0, 0, -4], [0.1, 0, 4]])
    npz = {"K": np.array([[40.0, 0, 20], [0, 40, 20], [0, 0, 1]])}
    npz |= {"joints": joints, "seen": np.ones(4)} if flags == "field" else {"joints": np.c_[joints, np.ones(4)]}
    geometry = ps.Geometry(image="rgb", K="npz.K", keypoints3d="npz.joints", points="camera", flip_pairs=[(0, 1)])
    with ps.ShardWriter(
        "shards", geometry=dataclasses.replace(geometry, visible="npz.seen" if "seen" in npz else None)
    ) as writer:
        writer.add(0, {"rgb/v.png": np.zeros((40, 40), "u1"), "npz/v.npz": npz})
    moved = ps.ShardReader("shards").crop(8, scale=0.25, flip=1)[0]["npz"]
    assert moved.get("seen", moved["joints"][:, -1]).tolist() == [0, 1, 0, 1]


def test_exports_have_the_projected_joints():
    for reader, name in zip(both_sets(), ("stored", "projected"), strict=True):
        ps.export_coco(reader, f"coco/{name}")
        ps.export_yolo(reader, f"yolo/{name}")
    stored, projected = (json.loads(path.read_text())["annotations"] for path in sorted(Path().glob("coco/*/*.json")))
    assert np.allclose(
        [each["keypoints"] + each["bbox"] for each in stored], [each["keypoints"] + each["bbox"] for each in projected]
    )
    labels = [
        [np.loadtxt(path) for path in sorted(Path("yolo", name).rglob("*v?.txt"))] for name in ("stored", "projected")
    ]
    assert len(labels[0]) == 2 and np.allclose(*labels)


def test_a_sheet_draws_the_projected_joints_and_their_bones():
    projected = both_sets()[1]
    plain = np.asarray(projected.show())
    ps.declare("False", dataclasses.replace(projected.geometry, bones=[(4, 6)]))
    assert (np.asarray(ps.ShardReader("False").show()) != plain).any()
    ps.declare("False", projected.geometry)
    assert_same(np.asarray(ps.ShardReader("False").show()), plain)
