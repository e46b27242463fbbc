"""crop and instances: everything with a role moves together."""

import dataclasses
import pickle

import numpy as np
import pytest

import pose_shards as ps

import rigs
from checks import assert_same, python

WILD = {"box": "keypoints", "padding": 2.5, "rotate": 180, "scale": (0.8, 1.3), "flip": 0.5}


def is_mirrored(row):
    return np.linalg.det(row["crop"]) < 0


def moved(points, matrix):
    return points[..., :2] @ matrix[:2, :2].T + matrix[:2, 2]


@pytest.mark.slow
@pytest.mark.parametrize(("number", "convention"), list(enumerate(rigs.CONVENTIONS)), ids=str)
@pytest.mark.parametrize("matrix", [False, True])
def test_the_new_camera_projects_the_new_points_onto_their_spots(number, convention, matrix):
    geometry = rigs.geometry(matrix, **convention, pixel_center=(number // 2 + matrix) % 2 / 2)
    source = ps.ShardReader(rigs.write("shards", geometry, fy=90 if number % 3 else 97))
    crops, mirrored = source.crop((96, 112), **WILD), set()
    y, x = np.mgrid[:96, :112] + geometry.pixel_center
    for epoch in range(4):
        crops.set_epoch(epoch)
        for row, old in zip(crops, source, strict=True):
            npz, order = row["npz"], rigs.ORDER if is_mirrored(row) else list(range(rigs.JOINTS))
            points = rigs.in_opencv(npz, geometry)
            assert np.abs(rigs.pixels(points, npz["K"], npz["dist"]) - npz["kp2d"]).max() < 1e-6
            assert np.allclose(npz["kp2d"], moved(old["npz"]["kp2d"], row["crop"])[order])
            assert np.allclose(points[order, 2], rigs.in_opencv(old["npz"], geometry)[:, 2])
            assert npz["K"][0, 0] > 0 < npz["K"][1, 1] and npz["K"][1, 0] == 0
            for joint in range(3):
                spot = row["rgb"][..., joint] / row["rgb"][..., joint].sum()
                assert np.hypot(*(npz["kp2d"][order[joint]] - ((spot * x).sum(), (spot * y).sum()))) < 0.25
            assert set(np.unique(row["depth"])) <= set(np.unique(old["depth"]))
            assert ((row["depth"] > 0) != (row["seg"] == 7)).mean() < 0.001
            assert npz["mass"] == old["npz"]["mass"]
            mirrored.add(is_mirrored(row))
    assert mirrored == {False, True}


@pytest.fixture
def source():
    return ps.ShardReader(rigs.write("shards", rigs.geometry(), count=4, names=[f"walk/{n}" for n in range(4)]))


def test_the_defaults_fit_the_whole_image_in_and_draw_nothing(source):
    assert_same(source.crop((60, 80))[1]["rgb"], source[1]["rgb"])
    assert_same(source.crop((60, 80), flip=1)[1]["seg"], source[1]["seg"][:, ::-1])
    half = source.crop(40)[0]
    assert np.allclose(half["crop"], [[0.5, 0, -0.25], [0, 0.5, 4.75], [0, 0, 1]])
    assert half["npz"]["K"][0, 2] == pytest.approx(0.5 * 41.2 - 0.25)


@pytest.mark.slow
def test_the_draws_follow_from_seed_epoch_and_key_alone(source):
    crops = source.crop(32, **WILD)
    first = crops[7]
    assert_same(source.select([7, 2]).crop(32, **WILD)[0], first)
    assert_same(pickle.loads(pickle.dumps(crops))[first["key"]], first)
    assert not np.allclose(source.crop(32, **WILD, seed=1)[7]["crop"], first["crop"])
    crops.set_epoch(1)
    assert not np.allclose(crops[7]["crop"], first["crop"])


def test_workers_that_stay_alive_follow_the_epoch_and_a_resume_is_exact(source):
    def loader(workers):
        return ps.Loader(source.crop(32, **WILD), 4, workers=workers)

    with loader(2) as running, loader(0) as resumed:
        first = list(running)
        running.set_epoch(1)
        batches = iter(running)
        next(batches)
        resumed.load_state_dict(running.state_dict())
        assert_same(list(resumed), rest := list(batches))
    earlier = {key: matrix for batch in first for key, matrix in zip(batch["key"], batch["crop"], strict=True)}
    assert not np.allclose(earlier[rest[0]["key"][0]], rest[0]["crop"][0])


@pytest.mark.slow
def test_a_fork_after_opencv_has_used_its_threads_does_not_hang(source):
    code = """
import sys, numpy as np, pose_shards as ps
assert not {"cv2", "viser", "torch"} & set(sys.modules)
import cv2
cv2.setNumThreads(4)
cv2.warpAffine(np.zeros((2000, 2000, 3), "u1"), np.eye(3)[:2], (2000, 2000))
crops = ps.ShardReader("shards").crop(700, rotate=30)
crops[0]
print(sum(len(batch["key"]) for batch in ps.Loader(crops, 6, workers=1)))
"""
    assert python(code) == "12\n"


def test_the_views_of_a_pose_are_those_of_its_view_rows_and_mirror_together(source):
    poses, views = ps.ShardReader("shards", rows="pose").crop(32, **WILD), source.crop(32, **WILD)
    for pose in poses:
        assert_same(pose, views.pose(pose["pose_id"]))
        assert len({np.linalg.det(matrix) < 0 for matrix in pose["crop"]}) == 1
        assert all(np.array_equal(npz["kp3d"], pose["npz"][0]["kp3d"]) for npz in pose["npz"])
    assert ps.collate(poses[:2])["crop"].shape == (2, 3, 3, 3)


def test_the_frames_of_a_clip_share_one_matrix_that_holds_all_their_keypoints(source):
    for clip in source.clips(3).crop(48, **WILD):
        assert all(np.array_equal(matrix, clip["crop"][0]) for matrix in clip["crop"])
        for npz in clip["npz"]:
            assert np.allclose(rigs.pixels(rigs.in_opencv(npz, source.geometry), npz["K"], npz["dist"]), npz["kp2d"])
            assert npz["kp2d"].min() > 0 and npz["kp2d"].max() < 47


def test_fields_may_be_in_json_and_in_files_that_the_pose_shares():
    (views,) = rigs.poses(truth := rigs.geometry(), count=1)
    files = {"lens.json": {"K": views[0]["npz.npz"]["K"].ravel().tolist()}, "joints.npy": views[0]["npz.npz"]["kp3d"]}
    for at, view in enumerate(views):
        own = {key: view["npz.npz"][key].tolist() for key in ("R", "t", "dist", "kp2d")}
        files |= {f"rgb/v{at}.png": view["rgb.png"], f"npz/v{at}.json": own}
    geometry = dataclasses.replace(truth, K="lens.K", keypoints3d="joints", masks=[], depth=None)
    with ps.ShardWriter("shards", geometry=geometry) as writer:
        writer.add(0, files)
    pose = ps.ShardReader("shards", rows="pose").crop(32, rotate=90, flip=1)[0]
    assert pose["joints"].shape == (rigs.JOINTS, 3)
    for lens, npz in zip(pose["lens"], pose["npz"], strict=True):
        points = rigs.in_opencv(npz | {"kp3d": pose["joints"]}, truth)
        assert np.allclose(rigs.pixels(points, lens["K"].reshape(3, 3), npz["dist"]), npz["kp2d"])


def test_renamed_and_left_out_columns_get_the_same_crop(source):
    whole = source.crop(32, **WILD)[4]
    renamed = ps.ShardReader("shards", columns={"image": "rgb", "points": "npz.kp2d", "all": "npz"})
    row = renamed.crop(32, **WILD)[4]
    assert_same([row["image"], row["points"], row["all"]], [whole["rgb"], whole["npz"]["kp2d"], whole["npz"]])
    assert (renamed.geometry.keypoints2d, renamed.geometry.K, renamed.geometry.depth) == ("points", "all.K", None)
    for options in (WILD, {"rotate": 30}):
        full = source.crop(32, **options)[4]
        for name in ("rgb", "npz"):
            alone = ps.ShardReader("shards", columns=[name]).crop(32, **options)[4]
            assert_same(alone, {key: full[key] for key in ("key", "pose_id", "view", name, "crop")})


def test_queries_after_a_crop_see_its_values(source):
    crops = source.crop(32, **WILD)
    table = crops.table(["npz.kp2d", "crop"]).to_pylist()
    assert [each["npz.kp2d"] for each in table] == [row["npz"]["kp2d"].tolist() for row in crops]
    assert_same(list(crops.where(is_mirrored, ["crop"])), list(filter(is_mirrored, crops)))
    assert sum(map(len, crops.partition([0.5, 0.5], by="frame"))) == len(list(ps.Sampler(crops, balance="view"))) == 12


def test_each_part_of_a_concat_is_cropped_by_its_own_geometry(source):
    other = ps.ShardReader(rigs.write("other", rigs.geometry(True, axes="opengl", direction="camera_to_world")))
    both = ps.concat([source, other])
    wanted = [row["npz"] for part in (source, other) for row in part.crop(32, **WILD)]
    assert_same([row["npz"] for row in both.select(range(17, -1, -1)).crop(32, **WILD)], wanted[::-1])
    assert (both.geometry, ps.check(both.crop(32, **WILD)).ok) == (None, True)


def test_joined_columns_move_if_their_set_gives_them_a_role(source):
    with ps.ShardWriter("guesses", geometry=ps.Geometry(keypoints2d="guess", flip_pairs=rigs.PAIRS)) as writer:
        writer.add(0, {"guess/v1.npy": source[1]["npz"]["kp2d"]})
    crops = source.join(ps.ShardReader("guesses")).crop(32, **WILD)
    assert_same([crops[0]["guess"], crops[1]["guess"]], [None, crops[1]["npz"]["kp2d"]])
    with pytest.raises(ps.UsageError, match="Join first"):
        ps.ShardReader("guesses").join(source.crop(32))


@pytest.mark.builder
@pytest.mark.parametrize("streaming", [False, True])
def test_datasets_gives_the_same_crops_and_instances(source, streaming):
    people()
    for reader in (source.crop(16, **WILD), ps.ShardReader("people").instances().crop(16, box="bbox")):
        assert_same(list(ps.load_dataset(reader, streaming=streaming)), list(reader))
    poses = ps.ShardReader("shards", rows="pose").crop(16, **WILD)
    assert_same(list(ps.load_dataset(poses, streaming=streaming)), list(poses))


@pytest.mark.parametrize("dtype", ["?", "i1", "i4", "i8", "f2", ">u2"])
def test_masks_of_any_dtype_keep_their_values(dtype):
    mask = (np.arange(48).reshape(6, 8) % 5).astype(dtype)
    geometry = ps.Geometry(image="image", masks=["one", "five"], pairs={"one": [], "five": []})
    with ps.ShardWriter("shards", geometry=geometry) as writer:
        writer.add(0, {"image/v.npy": mask[..., None], "one/v.npy": mask, "five/v.npy": mask[..., None].repeat(5, 2)})
    row = ps.ShardReader("shards").crop((8, 8), flip=1)[0]
    wanted = np.pad(mask[:, ::-1], ((1, 1), (0, 0))).astype(dtype)
    assert_same([row["one"], row["image"]], [wanted, wanted[..., None]])
    assert_same(row["five"], wanted[..., None].repeat(5, 2))


def test_columns_may_be_called_frames_instance_or_source():
    image = np.ones((8, 8), "u1")
    with ps.ShardWriter("shards", geometry=ps.Geometry(image="frames", masks=["instance", "source"])) as writer:
        writer.add(0, {f"{name}/v.png": image for name in ("frames", "instance", "source")})
    shards = ps.ShardReader("shards")
    assert shards.crop(4)[0]["instance"].shape == (4, 4) and ps.check(shards).ok and shards.show().height > 480


def people():
    """Views with two people and a crowd, with nobody, and with one person."""
    points = np.array([[[10, 10, 2], [20, 30, 1], [0, 0, 0]], [[50, 20, 2], [70, 40, 2], [-1, -1, 0]], [[0] * 3] * 3])
    boxes = np.array([[8, 8, 14, 24], [48, 18, 24, 24], [0, 0, 80, 60]], "f4")
    arrays = {"points": points, "boxes": boxes, "crowd": np.array([0, 0, 1]), "age": np.array([30, 40, 0])}
    geometry = ps.Geometry(
        image="rgb", keypoints2d="npz.points", bbox="npz.boxes", crowd="npz.crowd", per_instance=["npz.age"],
        flip_pairs=[(0, 2)],
    )  # fmt: skip
    with ps.ShardWriter("people", geometry=geometry) as writer:
        for pose, part in enumerate([np.s_[:], np.s_[:0], np.s_[1:2]]):
            own = {name: array[part] for name, array in arrays.items()}
            writer.add(pose, {"rgb/v.png": np.full((60, 80), 9, "u1"), "npz/v.npz": own | {"three": np.arange(3)}})
    return ps.ShardReader("people")


def test_instances_are_rows_and_crowds_are_not():
    rows = people().instances()
    assert [(row["pose_id"], row["instance"], row["npz"]["age"]) for row in rows] == [
        (0, 0, 30),
        (0, 1, 40),
        (2, 0, 40),
    ]
    assert_same([rows[0]["npz"]["three"], rows[0]["npz"]["boxes"].shape], [np.arange(3), (4,)])
    assert rows.where({"npz.age": 40}).table()["instance"].to_pylist() == [1, 0]
    with pytest.raises(ps.NamingError, match="several instances"):
        rows.select(["pose_000000/v"])
    crops = rows.crop(32, box="bbox", rotate=30)
    assert not np.allclose(*(row["crop"][:2, :2] for row in crops[:2]))
    assert_same(ps.ShardReader("people", columns=["rgb"]).instances().crop(32, "bbox", 30)[1]["crop"], crops[1]["crop"])


def test_unlabelled_joints_stay_and_joints_that_leave_the_crop_are_not_visible():
    whole = people()
    first, second, _ = whole.instances().crop(24, box="bbox", padding=1, flip=1)
    assert first["npz"]["points"].tolist() == [[0, 0, 0], [6.5, 21.5, 1], [16.5, 1.5, 2]]
    assert second["npz"]["points"][0].tolist() == [-1, -1, 0]
    assert_same(first["npz"]["boxes"], np.array([4.5, -0.5, 14, 24], "f4"))
    assert whole.instances().crop(24, box="bbox", padding=0.6)[0]["npz"]["points"][:, 2].tolist() == [0, 0, 0]
    assert whole.crop(40, box="keypoints")[1]["crop"][0, 0] == pytest.approx(0.4)


def test_a_field_of_visibility_is_swapped_and_cleared_too():
    geometry = ps.Geometry(image="rgb", keypoints2d="npz.points", visible="npz.seen", flip_pairs=[(0, 1)])
    npz = {"points": np.array([[3, 3], [4, 4], [0, 0], [7, 7]], "f4"), "seen": np.array([True, False, False, True])}
    with ps.ShardWriter("shards", geometry=geometry) as writer:
        writer.add(0, {"rgb/v.png": np.zeros((8, 8), "u1"), "npz/v.npz": npz})
    row = ps.ShardReader("shards").crop(4, scale=0.5, flip=1)[0]["npz"]
    assert_same(row["seen"], np.array([False, True, False, False]))
    assert_same(row["points"], np.array([[1, 2], [2, 1], [0, 0], [-2, 5]], "f4"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 0}, "size is 0"),
        ({"size": (8, 8, 3)}, "height, width"),
        ({"scale": (0, 1)}, "scale"),
        ({"flip": 50}, "probability"),
        ({"box": "mask"}, "must be one of"),
        ({"box": "bbox"}, "needs the role bbox"),
        ({"flip": 0.5, "geometry": rigs.geometry(flip_pairs=None)}, "no flip_pairs"),
        ({"rotate": 10, "geometry": rigs.geometry(R=None)}, "no R"),
        ({"geometry": ps.Geometry(image="photo")}, "no field 'photo'"),
    ],
)
def test_a_crop_that_cannot_be_exact_is_refused_at_once(source, options, message):
    with pytest.raises(ps.UsageError, match=message):
        source.crop(**{"size": 8} | options)


def test_what_crops_cannot_do_is_refused_with_a_remedy(source):
    def smaller_depth(pose, at, files):
        files["depth.npy"] = files["depth.npy"][::2, ::2]

    rigs.write("sizes", rigs.geometry(), change=smaller_depth)
    rigs.write("bare", rigs.geometry(), declared=False)
    for call, message in [
        (lambda: ps.ShardReader("bare").crop(8), "check --save"),
        (lambda: ps.ShardReader("sizes").crop(8)[0], "one matrix cannot"),
        (lambda: ps.ShardReader("sizes", decode=False).crop(8), "decode=False"),
        (lambda: source.crop(8).crop(4), "only once"),
        (lambda: ps.pack(source.crop(8), "out"), "ShardWriter"),
    ]:
        with pytest.raises(ps.UsageError, match=message):
            call()


def test_a_cached_dataset_of_crops_follows_a_new_declaration():
    geometry = rigs.geometry(False)
    rigs.write("shards", geometry)
    for pairs in (geometry.flip_pairs, []):
        ps.declare("shards", dataclasses.replace(geometry, flip_pairs=pairs))
        crops = ps.ShardReader("shards").select([0]).crop(16, flip=1)
        assert_same(ps.load_dataset(crops)[0], crops[0])
