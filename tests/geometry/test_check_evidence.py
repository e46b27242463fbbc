"""check passes only on evidence, and never fails exact data."""

import dataclasses
import itertools
from pathlib import Path

import cv2
import numpy as np
import pytest

import pose_shards as ps

import bodies
import rigs
from bodies import Rig
from checks import command


def labelled_views(arrays, folder="shards", size=(240, 320)):
    with ps.ShardWriter(folder) as writer:
        for pose, npz in enumerate(arrays):
            writer.add(pose, {"rgb/v.png": np.zeros(size, "u1"), "npz/v.npz": npz})
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("with_masks", [False, True])
def test_wrong_cameras_fail_from_3d_joints_alone(with_masks):
    Rig(has_2d=False).write("shards", poses=5, declared=False)
    roles = {
        "image": "rgb",
        "K": "npz.K",
        "distortion": "npz.dist",
        "R": "npz.R",
        "t": "npz.t",
        "keypoints3d": "npz.kp3d",
    }
    passing = []
    for convention in itertools.product(rigs.FLIPS, ("world_to_camera", "camera_to_world"), (False, True)):
        arguments = dict(zip(("axes", "direction", "row_vectors"), convention, strict=True))
        report = ps.check("shards", ps.Geometry(**roles, **arguments, masks=["seg"] if with_masks else []))
        if report.ok:
            passing.append((convention[0], "axes" in " ".join(report.undecided)))
    # Half a turn about the optical axis keeps every joint in the frame, so without masks that stays undecided.
    assert passing == ([("opencv", False)] if with_masks else [("opencv", True), ("pytorch3d", True)])


def test_a_camera_that_sees_nobody_is_no_fault_among_others():
    K, joints = (
        np.array([[400.0, 0, 160], [0, 400, 120], [0, 0, 1]]),
        np.random.default_rng(0).uniform(-0.4, 0.4, (8, 3)),
    )
    views = [{"K": K, "kp3d": joints + np.array([x, 0, 4])} for x in (0, 0.3, 5, -0.2)]
    views = [npz | {"kp2d": bodies.project(npz["kp3d"], K, np.zeros(4))} for npz in views]
    geometry = ps.Geometry(image="rgb", K="npz.K", keypoints3d="npz.kp3d", points="camera")
    labelled_views(views)
    labelled_views(views, "small", (60, 80))
    for tried in (geometry, dataclasses.replace(geometry, keypoints2d="npz.kp2d")):
        assert ps.check("shards", tried).ok
        assert list(ps.check("small", tried).problems) == ["points in sight"]


def people(count=12):
    random = np.random.default_rng(0)
    for _ in range(count):
        low, size = random.uniform(30, 120, 2), random.uniform(50, 100, 2)
        yield low + size * random.uniform(0.05, 0.95, (9, 2)), low, size


BOXES = {
    "xywh": lambda low, size: (low, size),
    "xyxy": lambda low, size: (low, low + size),
    "centre": lambda low, size: (low + size / 2, size),
    "normalised": lambda low, size: (low / (320, 240), size / (320, 240)),
}


@pytest.mark.parametrize("stored", BOXES)
def test_boxes_pass_only_in_their_own_format(stored):
    labelled_views({"joints": joints, "box": np.ravel(BOXES[stored](low, size))} for joints, low, size in people())
    for declared in ("xywh", "xyxy"):
        report = ps.check(
            "shards", ps.Geometry(image="rgb", keypoints2d="npz.joints", bbox="npz.box", bbox_format=declared)
        )
        assert report.ok == (stored == declared), report
        if stored in ("xywh", "xyxy") and stored != declared:
            assert f"bbox_format={stored!r}" in str(report)
    proposed = ps.check("shards").suggestion
    assert (proposed.bbox and proposed.bbox_format) == (stored if stored in ("xywh", "xyxy") else None)


def test_the_boxes_of_any_crop_pass():
    labelled_views({"joints": joints, "box": np.r_[low, size]} for joints, low, size in people())
    ps.declare("shards", ps.Geometry(image="rgb", keypoints2d="npz.joints", bbox="npz.box"))
    for scale, shift in itertools.product((0.5, 1, 1.5, 3), (0, 0.3)):
        report = ps.check(ps.ShardReader("shards").crop((64, 48), "bbox", 45, scale, shift=shift))
        assert report.ok, report


@pytest.mark.parametrize("normalise", [lambda joints: joints / (320, 240), lambda joints: joints / (160, 120) - 1])
def test_normalised_keypoints_fail(normalise):
    labelled_views({"joints": normalise(joints)} for joints, _, _ in people())
    assert "units" in ps.check("shards", ps.Geometry(image="rgb", keypoints2d="npz.joints")).problems


@pytest.mark.slow
@pytest.mark.parametrize("depth", [lambda z: z * 1000, lambda z: z - z[0], lambda z: z / 4])
def test_a_depth_column_fails_until_it_is_declared(depth):
    rig = Rig(points="camera")

    def add_column(files):
        npz = files["npz.npz"]
        npz["kp2d"] = np.c_[npz["kp2d"], depth(npz["kp3d"][:, 2])]

    rig.write("shards", change=add_column, poses=1)
    assert "third_column='depth'" in ps.check("shards").problems["visibility"][0][1]
    assert ps.check("shards", rig.geometry(third_column="depth")).ok
    assert ps.check("shards", propose=True).suggestion.third_column == "depth"


def test_a_joint_with_no_position_is_no_fault_unless_it_is_marked_visible():
    def forget(files):
        files["npz.npz"]["kp3d"][4] = files["npz.npz"]["kp2d"][5] = files["npz.npz"]["face"][0] = np.nan
        files["npz.npz"]["seen"] = np.ones(7)

    Rig().write("shards", change=forget, poses=1)
    assert ps.check("shards").ok
    assert "npz.kp2d has NaN" in str(ps.check("shards", Rig().geometry(visible="npz.seen")))


def depth_views(cameras, surface, dist=(0, 0, 0, 0), focal=80):
    """`surface` gives the z at which rays from an eye meet the scene."""
    K, dist = np.array([[focal, 0, 39.5], [0, focal, 29.5], [0, 0, 1]]), np.array(dist, float)
    y, x = np.mgrid[:60, :80].astype(float)
    radii = np.linspace(0, 3, 3000)
    distorted = bodies.project(np.c_[radii, 0 * radii, radii**0], np.eye(3), dist)[:, 0]
    flat = (np.dstack([x, y]) - K[:2, 2]) / focal
    lengths = np.linalg.norm(flat, axis=2, keepdims=True)
    rays, files = np.dstack([flat * np.interp(lengths, distorted, radii) / lengths, x**0]), {}
    for view, (angle, eye) in enumerate(cameras):
        R = cv2.Rodrigues(np.array([0, angle, 0.0]))[0]
        files[f"depth/{view}.npy"] = surface(np.array(eye), rays @ R)
        files[f"npz/{view}.npz"] = {"K": K, "R": R, "t": -R @ eye, "dist": dist}
    with ps.ShardWriter("shards") as writer:
        writer.add(0, files)
    return ps.Geometry(depth="depth", K="npz.K", R="npz.R", t="npz.t", distortion="npz.dist")


def wall(eye, rays):
    return (3 - eye[2]) / rays[..., 2]


def ball(eye, rays):
    along, length = rays @ -eye, (rays**2).sum(-1)
    gap = along**2 - length * (eye @ eye - 1)
    return np.where(gap > 0, (along - np.sqrt(gap.clip(0))) / length, 0)


@pytest.mark.parametrize(
    "scene",
    [
        ([(0.1, (-0.3, 0, 0)), (-0.1, (0.3, 0.1, 0))], wall),
        ([(0, (-1.2, 0, 0)), (0, (1.2, 0, 0))], wall),
        ([(0.1, (-0.3, 0, 0)), (-0.1, (0.3, 0.1, 0))], wall, (1.5, 0.8, 0, 0), 35),
        ([(0, (0, 0, -4)), (np.pi, (0, 0, 4))], ball),
    ],
    ids=["a wall", "little overlap", "a strong lens", "opposite cameras"],
)
def test_exact_depth_passes_also_where_other_conventions_fit(scene):
    geometry = depth_views(*scene)
    report = ps.check("shards", geometry)
    assert report.ok, report


def changed(name, change):
    def in_files(files):
        holder = files if name in files else files["npz.npz"]
        holder[name] = change(holder[name], files["npz.npz"])

    return in_files


def in_world(orient, npz):
    return cv2.Rodrigues(npz["R"].T @ bodies.matrix(orient))[0].ravel()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("declared", "change", "message"),
    [
        ({}, changed("normal.npy", lambda normals, npz: normals * np.float32([1, -1, -1])), "normal_axes='opengl'"),
        ({}, changed("normal.npy", lambda normals, npz: normals @ npz["R"]), "world space"),
        ({}, changed("normal.npy", lambda normals, npz: (normals + 1) / 2), "have the length"),
        ({}, changed("albedo.npy", lambda albedo, npz: albedo[::2]), "albedo is 120x48"),
        ({}, changed("face", lambda face, npz: face / 120), "npz.face looks normalised"),
        ({}, changed("vertices", lambda vertices, npz: -vertices), "npz.vertices are in the frame"),
        ({}, changed("global_orient", in_world), "only if it is in world space"),
        ({}, changed("global_orient", lambda orient, npz: -orient), "only if it is inverted"),
        ({}, changed("transl", lambda translation, npz: translation * 1000), "does not lead to the root"),
        ({}, changed("body_pose", lambda pose, npz: np.degrees(pose)), "not in radians"),
        ({"body_root": 6}, lambda files: None, "body_root=0"),
        ({"body_mirror": "y"}, lambda files: None, "body_mirror='x'"),
    ],
)
def test_the_new_roles_are_tested(declared, change, message):
    rig = Rig(points="camera", lens=0)
    report = ps.check(rig.write("shards", poses=5, views=1, declared=rig.geometry(**declared), change=change))
    assert not report.ok and message in str(report), report


@pytest.mark.slow
@pytest.mark.parametrize(
    "rig",
    [Rig(camera_form="vectors", lens=14, normal_dtype="u1"), Rig(has_2d=False, axes="opengl", body_form="matrices")],
    ids=["vectors", "no 2D joints"],
)
def test_the_new_roles_are_proposed(rig):
    report = ps.check(rig.write("shards", poses=4, declared=False))
    assert report.ok and report.suggestion == rig.geometry(joints=[], flip_pairs=None, pairs={}), report
    assert "body_mirror" in " ".join(report.undecided)


def test_a_set_stores_its_tolerance_and_its_geometry_survives_the_yaml_of_a_report():
    Rig().write("shards", poses=1, change=changed("kp2d", lambda points, npz: points + np.eye(7, 2) * 2))
    assert not ps.check("shards").ok
    assert command("check", "shards", "--tolerance", 3, "--save").status == 0
    geometry = ps.ShardReader("shards").geometry
    assert (geometry.tolerance, ps.check("shards").ok, ps.check("shards", tolerance=1).ok) == (3, True, False)
    report = ps.check("shards", dataclasses.replace(geometry, axes="opengl"))
    Path("geometry.yaml").write_text(str(report).partition("takes it:")[2].partition("Undecided")[0])
    assert command("check", "shards", "--geometry", "geometry.yaml", "--save").status == 0
    assert ps.ShardReader("shards").geometry == geometry


def test_the_poses_of_nested_concats_are_not_compared_with_each_other():
    sets = [ps.ShardReader(Rig().write(str(seed), poses=1, views=1, seed=seed)) for seed in range(3)]
    report = ps.check(ps.concat([ps.concat(sets[:2]), sets[2]]))
    assert report.ok and "depth between views" not in report.checked
