"""Declaring a geometry, and checking a set against it."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

import pose_shards as ps

import renders
import rigs
from checks import command


def test_a_geometry_is_a_frozen_value_and_takes_joints_by_name():
    geometry = ps.Geometry(masks="seg", joints=["a", "b", "c"], bones=np.array([[0, 1]]), flip_pairs=[("c", "a")])
    assert geometry == ps.Geometry(masks=("seg",), joints=("a", "b", "c"), bones=[(0, 1)], flip_pairs=[[2, 0]])
    assert ps.Geometry.from_dict(json.loads(json.dumps(geometry.as_dict()))) in {geometry}
    with pytest.raises(dataclasses.FrozenInstanceError):
        geometry.axes = "opengl"


@pytest.mark.parametrize(
    "wrong",
    [
        {"axes": "blender"},
        {"pixel_center": 1},
        {"depth_scale": 0},
        {"K": np.eye(3)},
        {"R": "npz.R", "extrinsics": "npz.E"},
        {"K": "npz.M", "R": "npz.M"},
        {"joints": ["a", "b"], "bones": [(1, 2)]},
        {"flip_pairs": [(0, 1), (1, 0)]},
        {"flip_pairs": [1, 0]},
    ],
    ids=str,
)
def test_a_geometry_that_contradicts_itself_is_refused(wrong):
    with pytest.raises(ps.UsageError):
        ps.Geometry(**wrong)


def test_declare_rewrites_no_tar_and_the_card_shows_users_text_as_text():
    rigs.write("shards", rigs.geometry(), declared=False)
    before = {path: path.stat().st_mtime_ns for path in Path("shards").glob("*.tar")}
    geometry = rigs.geometry(joints=["<b>nose</b>", "a|b", *"cdef"], bones=[(0, 1)])
    assert ps.ShardReader("shards").geometry is None
    ps.declare("shards", geometry)
    assert ps.ShardReader("shards").geometry == geometry
    assert before == {path: path.stat().st_mtime_ns for path in before}
    card = Path("shards/README.md").read_text()
    assert "| keypoints2d | npz.kp2d |" in card and "| axes | opencv |" in card and "<b>" not in card
    assert "flip_pairs 0-1, 3-5" in " ".join(command("info", "shards").out.split())


def test_the_geometry_survives_edits_repacks_and_publishing(hub):
    geometry = rigs.geometry(axes="opengl", pixel_center=0.5)
    rigs.write("shards", geometry, count=3)
    with ps.ShardWriter("shards", split="validation") as writer:
        writer.add(9, {"rgb/v0.png": np.zeros((4, 4), "u1")})
    ps.remove("shards", poses=[1])
    ps.index("shards")
    ps.pack("shards", "copy", layout="webdataset", poses_per_shard=1, workers=1)
    ps.publish("copy", "user/poses")
    assert ps.ShardReader("user/poses", "validation").geometry == geometry
    assert ps.check("user/poses", split="train").ok
    for other in (rigs.geometry(pixel_center=0.5), rigs.geometry(axes="opengl")):
        with pytest.raises(ps.ConflictError, match="another geometry"):
            ps.ShardWriter("shards", geometry=other)
        with pytest.raises(ps.ConflictError, match="another geometry"):
            ps.pack(rigs.write(other.axes, other), "shards", renumber=True)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"K": "npz.intrinsics"}, "no field 'npz.intrinsics'"),
        ({"K": "npz.t", "t": None}, r"npz.t has the shape \(3,\), and as K it needs \(3, 3\)"),
        ({"depth": "rgb", "image": None}, "as depth it needs"),
        ({"visible": "npz.dist", "distortion": None}, "same instances and joints"),
        ({"joints": list("abcdefg")}, "has 6 joints, and the skeleton has 7"),
        ({"bones": [(1, 6)]}, "Count from 0"),
    ],
)
def test_a_field_that_is_absent_or_of_another_shape_is_refused_and_no_pose_is_lost(wrong, message):
    with pytest.raises(ps.UsageError, match=f"{message}.*The poses are written"):
        rigs.write("shards", rigs.geometry(), rigs.geometry(**wrong), count=1)
    with pytest.raises(ps.UsageError, match=message):
        ps.declare("shards", rigs.geometry(**wrong))
    assert (len(reader := ps.ShardReader("shards")), reader.geometry) == (3, None)


def test_tars_with_no_manifest_can_be_declared():
    renders.tar("shards/a.tar", {"0.png": renders.png(np.zeros((4, 4), "u1")), "0.json": b'{"p": [[1, 1], [2, 3]]}'})
    ps.declare("shards", ps.Geometry(image="png", keypoints2d="json.p"))
    assert ps.check("shards").ok and ps.ShardReader("shards").crop(8)[0]["json"]["p"][0].tolist() == [2.5, 2.5]


@pytest.mark.slow
@pytest.mark.parametrize(("number", "convention"), list(enumerate(rigs.CONVENTIONS)), ids=str)
def test_check_names_the_convention_that_fits_and_proposes_it(number, convention):
    truth, wrong = (rigs.geometry(number % 3 == 1, **each) for each in (convention, rigs.CONVENTIONS[number - 5]))
    rigs.write("shards", truth, declared=False, count=1)
    passed, failed, proposed = ps.check("shards", truth), ps.check("shards", wrong), ps.check("shards")
    assert (passed.ok, passed.suggestion, passed.median_error < 1e-6) == (True, None, True)
    assert (failed.ok, failed.suggestion) == (False, truth)
    assert f"axes={truth.axes!r}" in str(failed)
    assert (proposed.ok, proposed.suggestion) == (True, dataclasses.replace(truth, flip_pairs=None))


def changed(key, change, only=(1, 1)):
    def in_files(pose, at, files):
        holder = files if key in files else files["npz.npz"]
        if only in (None, (pose, at)):
            holder[key] = change(holder[key])

    return in_files


def one_joint(points, by):
    return points + np.outer(np.arange(len(points)) == 2, by)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("reprojection", changed("kp2d", lambda points: one_joint(points, (3, 4)))),
        ("rotations", changed("R", lambda R: R * 1.01)),
        ("rotations", changed("R", lambda R: R * [1, 1, -1])),
        ("intrinsics", changed("K", np.transpose)),
        ("NaNs", changed("kp3d", lambda points: one_joint(points, (1, 1, 1)) * [1, np.nan, 1])),
        ("NaNs", changed("t", lambda t: t * np.nan)),
        ("shapes", changed("kp2d", lambda points: points[:5])),
        ("sizes", changed("seg.png", lambda mask: mask[:-1])),
        ("keypoints on the mask", changed("seg.png", lambda mask: np.roll(mask, 35, 1))),
        ("keypoints on the image", changed("kp2d", lambda points: np.c_[one_joint(points, (90, 0)), [2] * 6])),
        ("depth between views", changed("depth.npy", lambda depth: depth * 1.05)),
        ("depth between views", changed("depth.npy", lambda depth: depth * 0.7)),
    ],
)
def test_check_finds_the_one_view_that_is_wrong(name, change):
    report = ps.check(rigs.write("shards", rigs.geometry(), change=change))
    assert not report.ok and report.suggestion is None
    assert all("pose_000001/v1" in key + text for key, text in report.problems[name]) and "pose_000001/v1" in str(
        report
    )


def test_the_worst_views_come_first_and_the_tolerance_decides():
    rigs.write("shards", rigs.geometry(), change=changed("kp2d", lambda points: one_joint(points, (3, 4))))
    report = ps.check(ps.ShardReader("shards", rows="pose", columns=["rgb"], decode=False), tolerance=6)
    assert (report.ok, report.worst[0], report.rows) == (True, ("pose_000001/v1", pytest.approx(5)), 6)
    ran = command("check", "shards", "--json")
    assert (ran.status, json.loads(ran.out)["worst"][0][0]) == (1, "pose_000001/v1")
    assert "the fault is in the views that are listed" in command("check", "shards").out
    assert json.loads(command("check", "shards", "--json", "--sample", 2).out)["rows"] == 2


def test_hidden_and_unlabelled_joints_are_no_faults():
    def hide(pose, at, files):
        npz = files["npz.npz"]
        npz["kp2d"] = np.r_[[[0, 0, 0], [np.nan, np.nan, 0], [-1, -1, 2]], np.c_[npz["kp2d"][3:], [2, 2, 1]]]
        npz["kp3d"] = np.r_[np.full((2, 3), np.nan), -np.ones((1, 3)), npz["kp3d"][3:]]

    assert ps.check(rigs.write("shards", rigs.geometry(), change=hide, count=1)).ok


def test_check_says_what_else_it_can_tell():
    rigs.write("half", rigs.geometry(), change=changed("kp2d", lambda points: points + 0.5, None), count=1)
    assert "off by about (-0.50, -0.50) pixels" in str(ps.check("half"))
    report = ps.check("half", rigs.geometry(distortion=None), tolerance=0.01)
    assert (report.ok, report.suggestion, "No convention fits" in str(report)) == (False, None, True)
    rigs.write("turned", rigs.geometry(), change=changed("R", np.transpose, None), count=1)
    assert ps.check("turned").suggestion == rigs.geometry(row_vectors=True)


@pytest.mark.slow
@pytest.mark.parametrize("keypoints", [{}, {"keypoints2d": None, "keypoints3d": None}], ids=["keypoints", "none"])
def test_depth_alone_shows_its_kind_its_unit_and_the_cameras(keypoints):
    truth = rigs.geometry(axes="opengl", depth_kind="distance", depth_scale=0.001, **keypoints)
    rigs.write("shards", truth, count=1)
    assert ps.check("shards").ok
    for wrong in ({"depth_kind": "z"}, {"depth_scale": 1000}, {"axes": "opencv"}):
        report = ps.check("shards", dataclasses.replace(truth, **wrong))
        assert (report.ok, report.suggestion) == (False, truth), wrong


def test_what_the_data_cannot_decide_is_not_proposed():
    rigs.write("shards", rigs.geometry(points="camera"), declared=False, views=1)
    report = ps.check("shards")
    assert report.ok and (report.suggestion.points, report.suggestion.R, report.suggestion.t) == ("camera", None, None)
    assert all(word in " ".join(report.undecided) for word in ("npz.R", "pixel_center", "depth_kind"))


@pytest.mark.parametrize("apart", [True, False])
def test_of_two_copies_of_a_camera_the_one_with_the_other_roles_is_proposed(apart):
    def copy_K(pose, at, files):
        K = files["npz.npz"]["K"]
        (files if apart else files["npz.npz"]).update({"meta.json": {"K": K.tolist()}} if apart else {"intrinsics": K})

    truth = rigs.geometry(flip_pairs=None)
    rigs.write("shards", truth, declared=False, count=1, change=copy_K)
    report = ps.check("shards")
    if apart:
        assert (report.ok, report.suggestion) == (True, truth)
        assert "meta.K fits too" in str(report)
    else:
        assert (report.suggestion.K, report.suggestion.R) == (None, None)
        assert "npz.K or npz.intrinsics fits" in str(report)


def test_nothing_to_check_is_no_pass():
    with ps.ShardWriter("shards") as writer:
        writer.add(0, {"rgb/v.png": np.zeros((8, 8, 3), "u1"), "npz/v.npz": {"R": np.eye(3), "t": np.ones(3)}})
    ran = command("check", "shards", "--save")
    assert (ran.status, "Nothing could be checked" in ran.out, ps.ShardReader("shards").geometry) == (1, True, None)
    assert not ps.check("shards", ps.Geometry(image="rgb")).ok


def test_save_stores_what_passed_and_nothing_else():
    truth = rigs.geometry(axes="pytorch3d", flip_pairs=None)
    rigs.write("shards", truth, declared=False, count=1)
    text = command("check", "shards").out.partition("takes it:")[2].partition("Undecided")[0]
    Path("wrong.yaml").write_text(text.replace("pytorch3d", "opengl"))
    assert command("check", "shards", "--geometry", "wrong.yaml", "--save").status == 1
    assert ps.ShardReader("shards").geometry is None
    assert (command("check", "shards", "--save").status, ps.ShardReader("shards").geometry) == (0, truth)
    typed = text.replace("axes: pytorch3d", "Axes: PyTorch3D").replace("scale: 1.0", "scale: 1e0")
    Path("typed.yaml").write_bytes(f"\ufeff{typed}joints: [no, 1, c, d, e, f]\r\nflip-pairs: [[no, c]]".encode())
    assert command("check", "shards", "--geometry", "typed.yaml", "--save").status == 0
    assert ps.ShardReader("shards").geometry == dataclasses.replace(truth, joints=["no", *"1cdef"], flip_pairs=[(0, 2)])
    assert ps.check("shards", propose=True).suggestion == ps.ShardReader("shards").geometry


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("K: npz.K\nk: npz.R", "K is there twice"),
        ("camera: npz.K", "no 'camera'"),
        ("K: [npz.K", "not YAML"),
        ("- K", "a line for each role"),
        ("K: !!python/object/apply:os.getcwd []", "is none"),
    ],
)
def test_a_wrong_geometry_file_is_a_wrong_call(text, message):
    Path("geometry.yaml").write_text(text)
    ran = command("check", rigs.write("shards", rigs.geometry(), count=1, views=1), "--geometry", "geometry.yaml")
    assert (ran.status, message in ran.err) == (2, True)


def test_a_matrix_with_its_translation_in_the_last_row_needs_row_vectors():
    rigs.write("shards", rigs.geometry(True), change=changed("E", np.transpose, None), count=1)
    report = ps.check("shards")
    assert (report.suggestion, "row_vectors=True" in str(report)) == (rigs.geometry(True, row_vectors=True), True)
