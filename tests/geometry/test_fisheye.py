"""`lens="fisheye"`, against OpenCV's."""

import dataclasses
import json

import cv2
import numpy as np
import pytest

import pose_shards as ps
from pose_shards_builder.storage.source import locate
from pose_shards_builder.tools.view.viewer import Viewer

import renders

K, LENS = np.array([[70.0, 0, 81], [0, 72, 59], [0, 0, 1]]), np.array([0.08, -0.03, 0.01, -0.002])
GEOMETRY = ps.Geometry(
    image="rgb",
    K="npz.K",
    R="npz.R",
    t="npz.t",
    distortion="npz.distortion",
    lens="fisheye",
    keypoints2d="npz.keypoints2d",
    keypoints3d="npz.keypoints3d",
    flip_pairs=[],
)


def projected(npz):
    in_camera = npz["keypoints3d"] @ npz["R"].T + npz["t"]
    return cv2.fisheye.projectPoints(in_camera[None], np.zeros(3), np.zeros(3), npz["K"], npz["distortion"])[0][0]


@pytest.fixture(autouse=True)
def wide_set():
    """Each joint is a spot in one channel, about 40 degrees off the axis."""
    random = np.random.default_rng(0)
    y, x = np.mgrid[:120, :160]
    with ps.ShardWriter("set", geometry=GEOMETRY) as writer:
        for pose in range(6):
            R, t = cv2.Rodrigues(random.normal(0, 1, 3))[0], random.normal(0, 1, 3)
            npz = {"K": K, "R": R, "t": t, "distortion": LENS}
            npz["keypoints3d"] = (random.uniform((1, 0, 2), (2, 1, 2.2), (3, 3)) - t) @ R
            npz["keypoints2d"] = projected(npz)
            spots = np.dstack([255 * np.exp(-((x - u) ** 2 + (y - v) ** 2) / 3) for u, v in npz["keypoints2d"]])
            writer.add(pose, {"rgb/0.png": spots.round().astype("u1"), "npz/0.npz": npz})


def test_check_passes_it_and_names_it_where_a_pinhole_is_declared():
    assert ps.check("set").median_error < 1e-6
    report = ps.check("set", geometry=dataclasses.replace(GEOMETRY, lens="pinhole"))
    assert not report.ok and report.suggestion.lens == "fisheye"


@pytest.mark.parametrize("perspective", [False, True])
def test_points_pixels_and_camera_agree_after_a_crop(perspective):
    stored = ps.ShardReader("set")
    crops = stored.crop(96, box="keypoints", padding=2.5, rotate=180, flip=0.5, perspective=perspective)
    y, x = np.mgrid[:96, :96]
    for row, old in zip(crops, stored, strict=True):
        npz, pixels = row["npz"], row["npz"]["keypoints2d"]
        assert np.allclose(crops.geometry.project(row), pixels)
        assert crops.geometry.lens == ("pinhole" if perspective else "fisheye")
        assert perspective or np.allclose(projected(npz), pixels)
        assert np.allclose(ps.uncrop(pixels, row["crop"], row.get("crop_lens")), old["npz"]["keypoints2d"])
        spots = row["rgb"] / row["rgb"].sum((0, 1))
        assert np.abs(np.c_[np.tensordot(x, spots, 2), np.tensordot(y, spots, 2)] - pixels).max() < 0.5


def test_a_nerf_scene_keeps_its_fisheye():
    frames = [{"file_path": "0.png", "transform_matrix": np.eye(4).tolist()}]
    scene = {"camera_model": "OPENCV_FISHEYE", "fl_x": 70, "k1": 0.08, "k2": -0.03, "k3": 0.01, "k4": -0.002}
    files = {"transforms.json": json.dumps(scene | {"frames": frames}).encode()}
    renders.write("scene", files | {"0.png": renders.png(np.zeros((12, 16, 3), "u1"))})
    ps.import_nerf("scene", "nerf", workers=1)
    reader = ps.ShardReader("nerf")
    assert (reader.geometry.lens, reader[0]["npz"]["distortion"].tolist()) == ("fisheye", LENS.tolist())


@pytest.mark.slow
def test_the_viewer_draws_its_reprojections_and_its_field_of_view():
    import viser  # noqa: F401  Without it, the test is skipped.

    viewer = Viewer(locate("set"), port=0)
    try:
        overlay = viewer._pose.shown[0].overlay()
        assert np.allclose(overlay.reprojected, projected(ps.ShardReader("set")[0]["npz"]) + 0.5)
        assert viewer.server.scene.get_handle_by_name("/camera_0").fov == pytest.approx(120 / 72)
    finally:
        viewer.server.stop()
