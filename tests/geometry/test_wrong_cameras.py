"""`check` names the camera that is wrong, and no other."""

import json

import numpy as np
import pytest

import pose_shards as ps
from pose_shards_builder.read.sheets import overlays

import rigs
from checks import command

DEPTH_ONLY = rigs.geometry(keypoints2d=None, keypoints3d=None)


def named(report):
    return {key for problems in report.problems.values() for key, _ in problems}


@pytest.mark.slow
@pytest.mark.parametrize("geometry", [DEPTH_ONLY, rigs.geometry()], ids=["depth", "keypoints too"])
@pytest.mark.parametrize(("views", "wrong"), [(3, 0), (3, 1), (3, 2), (4, 0), (4, 2), (18, 11), (18, 17)])
def test_a_moved_view_is_the_only_one_that_is_named(geometry, views, wrong):
    def move(pose, at, files):
        files["npz.npz"]["t"][0] += 0.5 * ((pose, at) == (1, wrong))

    report = ps.check(rigs.write("shards", geometry, change=move, views=views, count=3))
    assert named(report) == {f"pose_000001/v{wrong}"}


def test_two_views_alone_cannot_tell_which_is_wrong():
    def move(pose, at, files):
        files["npz.npz"]["t"][0] += 0.5 * ((pose, at) == (1, 0))

    report = ps.check(rigs.write("shards", DEPTH_ONLY, change=move, views=2, count=3))
    assert named(report) == {"pose_000001/v0", "pose_000001/v1"} and "which of the two is wrong" in str(report)


@pytest.mark.parametrize("lost", ["K", "t"])
def test_a_view_whose_camera_is_missing_fails(lost):
    def lose(pose, at, files):
        if (pose, at) == (1, 1):
            del files["npz.npz"][lost]

    report = ps.check(rigs.write("shards", rigs.geometry(), change=lose))
    assert report.problems == {"cameras": [("pose_000001/v1", f"its camera is missing: it has no npz.{lost}")]}


@pytest.mark.parametrize("options", [{}, {"rows": "pose"}])
def test_the_report_has_the_median_error_of_each_camera_and_leads_with_the_wrong_one(options):
    def shift(pose, at, files):
        files["npz.npz"]["kp2d"][:, 0] += (2, 3, 20, 2)[at]

    rigs.write("shards", rigs.geometry(masks=[], depth=None), change=shift, views=4)
    report = ps.check(ps.ShardReader("shards", **options))
    assert report.cameras == pytest.approx({"v0": 2, "v1": 3, "v2": 20, "v3": 2})
    assert str(report).startswith("The camera v2 is 20 pixels off, the others 2 to 3.\n")
    assert json.loads(command("check", "shards", "--json").out)["cameras"]["v2"] == pytest.approx(20)


@pytest.mark.parametrize(("views", "joints"), [(4, [0]), (2, range(rigs.JOINTS))], ids=["one joint", "one other view"])
def test_a_camera_is_not_blamed_on_little_evidence(views, joints):
    def shift(pose, at, files):
        files["npz.npz"]["kp2d"][list(joints)] += 15 * (at == 1)

    report = ps.check(rigs.write("shards", rigs.geometry(masks=[], depth=None), change=shift, views=views))
    assert "reprojection" in report.problems and "calibration" not in report.problems


def test_a_renderer_may_use_one_camera_for_two_views():
    first = {}

    def repeat(pose, at, files):
        if at < 2:
            files |= first.setdefault(pose, dict(files))

    report = ps.check(rigs.write("shards", rigs.geometry(), change=repeat))
    assert report.ok and "equal cameras: v0 and v1" in str(report)


@pytest.mark.parametrize("role", ["points2d", "points3d"])
def test_a_sheet_draws_further_points_in_their_own_colour(role):
    def predict(pose, at, files):
        files["npz.npz"]["guess"] = files["npz.npz"]["kp2d" if role == "points2d" else "kp3d"] * 0.9

    def pink_pixels(folder, geometry):
        sheet = np.asarray(ps.ShardReader(rigs.write(folder, geometry, change=predict)).show())
        return (sheet == overlays.FURTHER).all(-1).sum()

    assert pink_pixels("with", rigs.geometry(**{role: ["npz.guess"]})) > 50
    assert pink_pixels("without", rigs.geometry()) == 0
