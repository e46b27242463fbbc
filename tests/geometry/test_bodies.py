"""Crops of sets with bodies, normals and more points, and the crops that people train with."""

import dataclasses
import json
import pickle
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import pose_shards as ps
from pose_shards_builder.geometry import rotations
from pose_shards_builder.geometry.lenses import Lens

import bodies
import rigs
from bodies import Rig
from checks import assert_same

RIGS = st.builds(
    Rig,
    axes=st.sampled_from(list(rigs.FLIPS)),
    direction=st.sampled_from(["world_to_camera", "camera_to_world"]),
    points=st.sampled_from(["world", "camera"]),
    pixel_center=st.sampled_from([0.0, 0.5]),
    depth_kind=st.sampled_from(["z", "distance"]),
    camera_form=st.sampled_from(["matrices", "extrinsics", "vectors"]),
    lens=st.sampled_from(list(bodies.LENSES)),
    body_form=st.sampled_from(["vectors", "flat", "matrices"]),
    body_mirror=st.sampled_from("xy"),
    root_form=st.sampled_from(["joint", "field"]),
    normal_dtype=st.sampled_from(["f4", "u1", "u2"]),
    has_2d=st.booleans(),
)
CROPS = st.fixed_dictionaries(
    {
        "size": st.sampled_from([(96, 80), (72, 100)]),
        "box": st.sampled_from(["keypoints", lambda row: (25, 10, 95, 85)]),
        "rotate": st.sampled_from([180, 0, 30]),
        "scale": st.sampled_from([(0.9, 1.2), 1]),
        "flip": st.sampled_from([1, 0.5, 0]),
        "shift": st.sampled_from([0.1, 0]),
        "antialias": st.booleans(),
        "perspective": st.booleans(),
        "seed": st.integers(0, 99),
    }
)


def is_mirrored(row):
    return np.linalg.det(row["crop"]) < 0


def assert_labels_agree(rig, row, old):
    npz, order = row["npz"], bodies.ORDER if is_mirrored(row) else list(range(7))
    K, dist, R, _ = rig.camera_of(npz)
    pixels = bodies.project(rig.in_camera(npz, npz["kp3d"]), K, dist)
    assert np.allclose(R @ R.T, np.eye(3)) and np.linalg.det(R) > 0
    assert np.abs(npz.get("kp2d", pixels) - pixels).max() < 1e-6
    assert np.abs(rig.geometry().project(row) - pixels).max() < 1e-6
    assert np.allclose(npz["face"], pixels[4:]) and np.allclose(npz["vertices"], npz["kp3d"][4:])
    joints = bodies.posed(npz["global_orient"], npz["body_pose"], npz["transl"], rig.body_mirror)
    assert np.abs(joints - npz["kp3d"]).max() < 1e-6
    source_pixels = ps.uncrop(pixels, row["crop"], row.get("crop_lens"))[order]
    assert np.abs(source_pixels - rig.geometry().project(old)).max() < 1e-6
    assert [(value.shape, value.dtype) for value in npz.values()] == [(v.shape, v.dtype) for v in old["npz"].values()]
    return pixels[order]


def assert_images_agree(rig, row, pixels):
    npz = row["npz"]
    y, x = np.mgrid[: row["seg"].shape[0], : row["seg"].shape[1]] + rig.pixel_center
    for image in (row["rgb"], row["albedo"]):
        for joint in range(3):
            spot = image[..., joint] / image[..., joint].sum()
            assert np.hypot(*(pixels[joint] - ((spot * x).sum(), (spot * y).sum()))) < 0.3

    # The ball is centred on the root, so the depth map must lie on it, and its normals must point away from the root.
    on_ball = row["depth"] > 0
    rays = bodies.unproject(np.stack([x, y], -1)[on_ball][::7], *rig.camera_of(npz)[:2])
    if rig.depth_kind == "distance":
        rays /= np.linalg.norm(rays, axis=1, keepdims=True)
    outwards = rays * row["depth"][on_ball][::7, None] - rig.in_camera(npz, npz["kp3d"])[0]
    assert np.median(np.abs(np.linalg.norm(outwards, axis=1) - bodies.RADIUS)) < 0.008
    normals = row["normal"][on_ball][::7].astype(float)
    if rig.normal_dtype != "f4":
        normals = normals / np.iinfo(rig.normal_dtype).max * 2 - 1
    assert np.quantile(np.abs(normals @ rigs.FLIPS[rig.axes] - outwards / bodies.RADIUS), 0.95) < 0.03
    assert (row["normal"].any(-1) != on_ball).mean() < 0.001 and ((row["seg"] > 0) != on_ball).mean() < 0.001


@pytest.mark.slow
@settings(max_examples=24, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(RIGS, CROPS)
def test_everything_geometric_still_agrees_after_any_crop(rig, options):
    shutil.rmtree("shards", ignore_errors=True)
    source = ps.ShardReader(rig.write("shards", poses=1, seed=options["seed"]))
    crops = source.crop(**options, padding=2.6 if options["box"] == "keypoints" else 1.25)
    for row, old in zip(crops, source, strict=True):
        assert_images_agree(rig, row, assert_labels_agree(rig, row, old))
    report = ps.check(crops)
    assert report.ok, report


@pytest.mark.parametrize("angle", [0, 1e-9, 1e-4, 1, np.pi - 1e-4, np.pi - 1e-9, np.pi])
def test_rotation_vectors_stay_exact_near_no_turn_and_half_a_turn(angle):
    axes = np.r_[np.eye(3), np.random.default_rng(0).normal(size=(20, 3))]
    vectors = axes / np.linalg.norm(axes, axis=1, keepdims=True) * angle
    matrices = rotations.to_matrices(vectors)
    assert np.abs(matrices - list(map(bodies.matrix, vectors))).max() < 1e-12
    assert np.abs(rotations.to_matrices(rotations.to_vectors(matrices)) - matrices).max() < 1e-12


@pytest.mark.parametrize("coefficients", [[-0.45, 0.25, 0, 0, -0.06], [0.9, 0.6, 0.01, 0.01], *bodies.LENSES.values()])
def test_a_strong_lens_is_undone_exactly(coefficients):
    points = np.random.default_rng(0).uniform(-0.8, 0.8, (500, 2))
    distorted = bodies.project(np.c_[points, np.ones(500)], np.eye(3), np.array(coefficients or [0.0] * 4))
    assert np.abs(Lens(*coefficients).distort(points) - distorted).max() < 1e-12
    assert np.abs(Lens(*coefficients).undistort(distorted) - points).max() < 1e-9


def one_view(geometry, folder="shards", **files):
    with ps.ShardWriter(folder, geometry=geometry) as writer:
        writer.add(0, {f"{name}/v.{'npz' if type(value) is dict else 'npy'}": value for name, value in files.items()})
    return ps.ShardReader(folder)


def test_a_mirror_swaps_the_ids_of_a_part_mask_and_keeps_the_background_of_normals():
    seg = np.array([[3, 4, 5, 0]], "i4")
    normal = np.array([[[255, 128, 128], [0, 0, 0], [128, 128, 128], [255, 255, 255]]], "u1")
    geometry = ps.Geometry(masks=["seg"], normals=["normal"], pairs={"seg": [(3, 4)]})
    row = one_view(geometry, seg=seg, normal=normal).crop((1, 4), flip=1)[0]
    assert row["seg"].tolist() == [[0, 5, 3, 4]]
    assert row["normal"].tolist() == [[[255, 255, 255], [128, 128, 128], [0, 0, 0], [0, 128, 128]]]


@pytest.mark.parametrize("options", [{"size": 50}, {"size": 5, "antialias": True}], ids=str)
@pytest.mark.parametrize(("dtype", "full"), [("u1", 255), ("u2", 65535), ("f4", 1)])
def test_the_colour_under_transparent_pixels_does_not_bleed(dtype, full, options):
    image = np.full((23, 23, 4), (0, full, 0, 0), dtype)
    image[5:, 7:18] = full, 0, 0, full
    crop = one_view(ps.Geometry(image="rgba"), rgba=image).crop(rotate=40, **options)[0]["rgba"]
    edge = (crop[..., 3] > 0) & (crop[..., 3] < full)
    assert edge.sum() > 4 and (crop[edge][:, :3] == (full, 0, 0)).all()


def test_antialias_smooths_images_and_never_masks():
    noise = np.random.default_rng(0).integers(0, 256, (256, 256), "u1")
    source = one_view(ps.Geometry(image="rgb", masks=["seg"]), rgb=noise, seg=noise)
    plain, smooth = source.crop(32, antialias=False)[0], source.crop(32)[0]
    assert np.abs(smooth["rgb"] - noise.reshape(32, 8, 32, 8).mean((1, 3))).max() < 1.5
    assert plain["rgb"].std() > 3 * smooth["rgb"].std()
    assert_same([smooth["seg"], smooth["crop"]], [plain["seg"], plain["crop"]])
    assert_same(source.crop(200, antialias=True)[0], source.crop(200)[0])


def test_shift_moves_the_box_and_leaves_the_other_draws_alone():
    source = one_view(ps.Geometry(bbox="box"), box=np.array([10.0, 20, 40, 80]))
    centres = []
    for seed in range(60):
        plain, shifted = (source.crop(33, "bbox", 30, (0.8, 1.2), 0.5, seed, shift=by)[0]["crop"] for by in (0, 0.1))
        assert np.allclose(plain[:2, :2], shifted[:2, :2])
        centres.append(ps.uncrop([16, 16], shifted) - (30, 60))
    assert (np.abs(centres) <= (4, 8)).all() and (np.ptp(centres, 0) > (7, 14)).all()


def upper_half(row):
    points = row["npz"]["kp2d"][[0, 3, 6] if row["rng"].random() < 0.5 else slice(None)]
    return (*points.min(0), *points.max(0))


def test_a_box_function_gets_each_view_and_draws_that_a_resume_repeats():
    source = ps.ShardReader(Rig().write("shards"))
    crops = source.crop(32, box=upper_half)
    assert_same(list(pickle.loads(pickle.dumps(crops))), rows := list(crops))
    assert_same(ps.ShardReader("shards", rows="pose").crop(32, box=upper_half)[1], crops.pose(1))
    assert crops.table(["crop"])["crop"].to_pylist() == [row["crop"].tolist() for row in rows]
    same = [
        np.allclose(row["crop"], whole["crop"]) for row, whole in zip(rows, source.crop(32, "keypoints"), strict=True)
    ]
    assert set(same) == {False, True}
    assert_same(source.crop(32, lambda row: None, padding=1)[0], source.crop(32)[0])
    for wrong in ((1, 2, 3), (9, 9, 3, 3), "all"):
        with pytest.raises(ps.UsageError, match="In pose_000000/v0, the box function"):
            source.crop(32, lambda row, wrong=wrong: wrong)[0]


def test_a_perspective_crop_looks_at_the_box_through_a_pinhole():
    source = ps.ShardReader(Rig(points="camera").write("shards", poses=1))
    row = source.crop((41, 31), lambda row: (70, 10, 110, 50), perspective=True)[0]
    K = row["npz"]["K"]
    assert (K[0, 2], K[1, 2], K[0, 1], K[0, 0] == K[1, 1], row["npz"]["dist"].any()) == (15, 20, 0, True, False)
    assert np.allclose(ps.uncrop([15, 20], row["crop"], row["crop_lens"]), (90, 30))
    with pytest.raises(ps.UsageError, match="crop_lens"):
        ps.uncrop([15, 20], row["crop"])


def test_a_wide_perspective_crop_shows_nothing_that_is_behind_the_camera_or_folded_in_by_the_lens():
    geometry = ps.Geometry(image="rgb", K="npz.K", distortion="npz.d")
    npz = {"K": np.array([[30.0, 0, 20], [0, 30, 20], [0, 0, 1]]), "d": np.array([-0.15, 0, 0, 0])}
    source = one_view(geometry, rgb=np.full((40, 40), 255, "u1"), npz=npz)
    crop = source.crop(64, lambda row: (30, 15, 39, 25), scale=40, perspective=True)[0]["rgb"]
    assert cv2.connectedComponents((crop > 0).astype("u1"))[0] == 2 and 0 < (crop > 0).mean() < 0.1


def test_uncrop_takes_batches_tensors_and_more_columns():
    torch = pytest.importorskip("torch")
    source = ps.ShardReader(Rig().write("shards"), rows="pose")
    batch, stored = ps.collate(list(source.crop(32, "keypoints", 40))), ps.collate(list(source))
    predictions = torch.cat([batch["npz"]["kp2d"], torch.full((3, 2, 7, 1), 0.5)], -1).float()
    back = ps.uncrop(predictions, batch["crop"])
    assert (back.dtype, back[..., 2].unique().tolist()) == (torch.float32, [0.5])
    assert (back[..., :2] - stored["npz"]["kp2d"]).abs().max() < 1e-3
    with pytest.raises(ps.UsageError, match=r"needs \(3, 2, \.\.\., 2\)"):
        ps.uncrop(predictions[0], batch["crop"])


@pytest.mark.parametrize("points", ["world", "camera"])
def test_a_column_that_is_read_alone_moves_as_it_does_in_the_whole_row(points):
    Rig(points=points, has_2d=False).write("shards", poses=1)
    options = {"size": 32, "box": "keypoints", "rotate": 90, "flip": 1, "perspective": True}
    whole = ps.ShardReader("shards").crop(**options)[1]
    for name in whole["npz"]:
        assert_same(ps.ShardReader("shards", columns={"x": f"npz.{name}"}).crop(**options)[1]["x"], whole["npz"][name])


@pytest.mark.slow
@pytest.mark.parametrize("form", ["vectors", "flat", "matrices"])
def test_three_bodies_in_a_view_move_as_each_does_alone(form):
    rig = Rig(points="camera", body_form=form)
    singles = [row["npz"] for row in ps.ShardReader(rig.write("singles", views=1))]
    stacked = ("kp2d", "kp3d", "face", "vertices", "transl", "global_orient", "body_pose")
    npz = singles[0] | {name: np.stack([each[name] for each in singles]) for name in stacked}
    npz["body_pose"] = npz["body_pose"].reshape(3, -1) if form == "flat" else npz["body_pose"]
    geometry = rig.geometry(masks=[], depth=None, images=[], normals=[], pairs={"npz.body_pose": bodies.POSE_PAIRS})
    geometry = dataclasses.replace(geometry, pairs=geometry.pairs | {"npz.face": [], "npz.vertices": []})
    source = one_view(geometry, rgb=np.zeros((96, 120), "u1"), npz=npz)
    options = {"size": 32, "rotate": 90, "flip": 1}
    rows = [*source.crop(**options).instances(), *source.instances().crop(**options)]
    assert len(rows) == 6
    for npz in (row["npz"] for row in rows):
        assert np.allclose(bodies.posed(npz["global_orient"], npz["body_pose"], npz["transl"]), npz["kp3d"])


def two_people(counts=(2, 2)):
    geometry = ps.Geometry(image="rgb", keypoints2d="npz.points", keypoints3d="joints", per_instance=["npz.id"])
    with ps.ShardWriter("shards", geometry=geometry) as writer:
        for frame in range(3):
            files = {"joints.npy": np.arange(18.0).reshape(2, 3, 3)}
            for view, count in enumerate(counts):
                points = np.array([[[2, 2], [6, 9], [4, 4]], [[20, 2], [28, 9], [24, 4]]]) + frame + view
                files[f"npz/v{view}.npz"] = {"points": points[:count], "id": np.array([7, 8])[:count]}
                files[f"rgb/v{view}.png"] = np.zeros((16, 40), "u1")
            writer.add(f"walk/{frame}", files)


def test_instances_of_poses_and_clips_are_one_person_in_every_view_or_frame():
    two_people()
    poses, views = ps.ShardReader("shards", rows="pose").instances(), ps.ShardReader("shards").instances()
    assert [[npz["id"] for npz in row["npz"]] for row in poses] == [[7, 7], [8, 8]] * 3
    assert_same(poses[1]["joints"], np.arange(9.0, 18).reshape(3, 3))
    cropped = poses.crop(16, "keypoints", scale=(0.9, 1.4))
    assert_same(cropped[1]["crop"], [views.crop(16, "keypoints", scale=(0.9, 1.4))[at]["crop"] for at in (1, 3)])
    assert ps.collate(cropped[:4])["npz"]["points"].shape == (4, 2, 3, 2)
    clips = ps.ShardReader("shards").clips(2).instances().crop(16, "keypoints")
    assert (len(clips), [npz["id"] for npz in clips[1]["npz"]], clips[1]["frames"]) == (8, [8, 8], [0, 1])
    assert all(0 < npz["points"].min() < npz["points"].max() < 15 for clip in clips for npz in clip["npz"])
    with pytest.raises(ps.UsageError, match="several instances"):
        poses.pose(0)


def test_views_that_differ_in_their_instances_are_not_paired():
    two_people()
    ps.declare("shards", ps.Geometry(keypoints2d="npz.points"))
    with ps.ShardWriter("shards") as writer:
        writer.add(9, {f"npz/v{count}.npz": {"points": np.ones((count, 3, 2))} for count in (1, 2)})
    with pytest.raises(ps.UsageError, match="pose_000009 have from 1 to 2 instances"):
        ps.ShardReader("shards", rows="pose").instances()


def test_a_repeated_row_gets_a_new_crop_on_any_ranks_workers_and_loader():
    torch = pytest.importorskip("torch")
    with ps.ShardWriter("shards", geometry=ps.Geometry(image="rgb")) as writer:
        for pose in range(13):
            writer.add(pose, {"rgb/v.png": np.zeros((8, 8), "u1")}, label=int(pose < 2))
    crops = ps.ShardReader("shards").crop(4, rotate=30)

    def drawn(batches):
        return [
            (key, crop.tolist()) for batch in batches for key, crop in zip(batch["key"], batch["crop"], strict=True)
        ]

    def sampler(**ranks):
        return ps.Sampler(crops, balance="label", **ranks)

    rows = drawn(ps.Loader(crops, 4, sampler(), workers=0))
    assert len({key for key, _ in rows}) < len(set(map(str, rows))) == 13
    assert dict(reversed(rows)) == {key: crops[key]["crop"].tolist() for key, _ in rows}
    assert drawn(torch.utils.data.DataLoader(crops, 4, sampler=sampler(), num_workers=1, collate_fn=ps.collate)) == rows
    by_rank = [drawn(ps.Loader(crops, 4, sampler(rank=rank, world_size=2), workers=0)) for rank in range(2)]
    assert (by_rank[0], by_rank[1][:-1]) == (rows[::2], rows[1::2]) and by_rank[1][-1] not in rows
    with ps.Loader(crops, 4, sampler(), workers=1) as loader, ps.Loader(crops, 4, sampler(), workers=0) as resumed:
        next(iter(loader))
        resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
        assert drawn(resumed) == rows[4:]
    assert len(set(map(str, drawn(ps.Loader(crops, 2, [5, 5, np.int64(5)], workers=0))))) == 3


def test_a_crop_refuses_and_names_what_looks_geometric_and_has_no_role():
    def add(files):
        files["flow.npy"] = np.zeros((bodies.HEIGHT, bodies.WIDTH, 2), "f4")
        files["npz.npz"] |= {"betas": np.zeros(10), "detected": files["npz.npz"]["kp2d"], "colours": np.ones((9, 3))}
        files["meta.json"] = {"bbox": [1, 2, 3, 4], "age": 3, "scores": [0.5, 1], "people": [{"joints": [[1, 2]]}]}

    rig = Rig()
    bare = {"normals": [], "body_orient": None, "body_pose": None, "body_translation": None, "pairs": {}}
    rig.write("shards", poses=1, change=add, declared=rig.geometry(**bare))
    with pytest.raises(ps.UsageError) as refusal:
        ps.ShardReader("shards").crop(8)
    named = str(refusal.value).partition("move ")[2].partition(", which")[0].split(", ")
    body = ["npz.body_pose", "npz.global_orient", "npz.transl"]
    assert sorted(named) == sorted(["flow", "normal", "meta.bbox", "meta.people.joints", "npz.detected", *body])
    ps.ShardReader("shards", columns=["rgb", "npz.K"]).crop(8)
    exec(str(refusal.value).splitlines()[-1].strip())
    assert ps.ShardReader("shards").crop(8)[0]["normal"].shape == (8, 8, 3)
    ps.declare("shards", rig.geometry(unchanged=["flow", "meta", "npz.detected"]))
    assert_same(ps.ShardReader("shards").crop(8)[0]["meta"], ps.ShardReader("shards")[0]["meta"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"pairs": {}}, {"flip": 1}, "left and right joints of npz.body_pose"),
        ({"body_root": None}, {"flip": 1}, "Declare body_root"),
        ({"flip_pairs": [(1, 2)]}, {"flip": 1}, "no twin for left_knee, right_knee"),
        ({"flip_pairs": None}, {"flip": 1}, r"names suggest flip_pairs=\[\(1, 2\), \(4, 5\)\]"),
        ({"K": None}, {"perspective": True}, "needs the role K"),
        ({"R": None}, {"perspective": True}, "has no R"),
        ({}, {"shift": 10}, "shift is 10"),
        ({"pairs": {"npz.face": [(0, 3)]}}, {}, "has 3 items, and its pairs name item 3"),
        ({"pairs": {"seg": [(3, 300)]}}, {}, "cannot hold the id 300"),
    ],
)
def test_what_cannot_be_moved_exactly_is_refused(changes, options, message):
    source = ps.ShardReader(Rig().write("shards", poses=1, views=1))
    with pytest.raises(ps.UsageError, match=message):
        source.crop(8, **options, geometry=Rig().geometry(**changes))[0]


def test_what_is_in_doubt_is_refused():
    npz = {"a": np.ones((4, 3)), "b": np.array([[1, 1, 2500.5], [90, 90, 2600]])}
    source = one_view(ps.Geometry(image="rgb"), rgb=np.zeros((8, 8), "u1"), npz=npz)
    with pytest.raises(ps.UsageError, match=r"takes npz\.a for world space"):
        source.crop(8, rotate=9, geometry=ps.Geometry(image="rgb", keypoints3d="npz.a"))
    with pytest.raises(ps.UsageError, match="must swap the left and right points"):
        source.crop(8, flip=1, geometry=ps.Geometry(image="rgb", points3d=["npz.a"]))
    geometry = ps.Geometry(image="rgb", keypoints2d="npz.b", unchanged=["npz.a"])
    with pytest.raises(ps.UsageError, match="third_column='depth'"):
        source.crop(8, geometry=geometry)[0]
    assert_same(source.crop(8, geometry=dataclasses.replace(geometry, third_column="depth"))[0]["npz"], npz)
    declared_visibility = dataclasses.replace(geometry, third_column="visibility")
    assert source.crop(8, geometry=declared_visibility)[0]["npz"]["b"][:, 2].tolist() == [2500.5, 0]


def test_a_manifest_has_only_the_keys_that_are_set_and_pairs_follow_their_fields():
    geometry = Rig().geometry(tolerance=3)
    Rig().write("shards", poses=1, views=1, declared=geometry)
    stored = json.loads(Path("shards/manifest.json").read_text())["geometry"]
    assert ps.Geometry.from_dict(stored) in {geometry}
    assert {"focal", "unchanged", "axes", "bones"}.isdisjoint(stored) and stored["body_root"] == 0
    renamed = ps.ShardReader("shards", columns={"parts": "seg", "rgb": "rgb"})
    assert renamed.geometry.pairs == {"parts": ((3, 4),)}
    with pytest.warns(ps.ShardWarning, match="left out"):
        ps.pack(renamed, "copy", workers=1)
    assert ps.ShardReader("copy").geometry == renamed.geometry
