"""Standard body models and skeletons by name, against kinematic trees that use no code of the package."""

import dataclasses
import io
import pickle
import tarfile
from pathlib import Path

import numpy as np
import pytest

import pose_shards as ps

import renders
from bodies import matrix, project
from checks import command, quietly

K = np.array([[100.0, 0, 48], [0, 100, 40], [0, 0, 1]])
PHOTO = np.zeros((80, 96, 3), np.uint8)
BODY_PARENTS = [None, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 9, 9, 12, 13, 14, 16, 17, 18, 19]
BODY_TWINS = [0, 2, 1, 3, 5, 4, 6, 8, 7, 9, 11, 10, 12, 14, 13, 15, 17, 16, 19, 18, 21, 20]


def fingers(wrist, first):
    return [parent for finger in range(first, first + 15, 3) for parent in (wrist, finger, finger + 1)]


# For each model: each joint's parent, and its twin.
TREES = {
    "smpl": ([*BODY_PARENTS, 20, 21], [*BODY_TWINS, 23, 22]),
    "smplh": ([*BODY_PARENTS, *fingers(20, 22), *fingers(21, 37)], [*BODY_TWINS, *range(37, 52), *range(22, 37)]),
    "smplx": (
        [*BODY_PARENTS, 15, 15, 15, *fingers(20, 25), *fingers(21, 40)],
        [*BODY_TWINS, 22, 24, 23, *range(40, 55), *range(25, 40)],
    ),
}


def rest_joints(model):
    """Return a shape that is its own mirror image. Its root is not at the origin."""
    twins = TREES[model][1]
    joints = np.random.default_rng(1).uniform(-0.15, 0.15, (len(twins), 3))
    return (joints + joints[twins] * (-1, 1, 1)) / 2 + (0, -0.3, 0.1)


def posed(model, rotations):
    """Return the joints of a whole pose vector, with the root where it rests."""
    rest, local = rest_joints(model), [matrix(each) for each in np.reshape(rotations, (-1, 3))]
    turns, joints = [local[0]], [rest[0]]
    for joint, parent in list(enumerate(TREES[model][0]))[1:]:
        joints.append(joints[parent] + turns[parent] @ (rest[joint] - rest[parent]))
        turns.append(turns[parent] @ local[joint])
    return np.array(joints)


def write(make_npz, geometry=None, poses=4):
    random = np.random.default_rng(0)
    with ps.ShardWriter("set", geometry=geometry) as writer:
        for pose in range(poses):
            npz = make_npz(random)
            pixels = project(npz["joints3d"], K, np.zeros(4))
            writer.add(pose, {"rgb/0.png": PHOTO, "npz/0.npz": npz | {"K": K, "keypoints2d": pixels}})


def geometry_of(model, **roles):
    seen = {"image": "rgb", "K": "npz.K", "keypoints2d": "npz.keypoints2d", "keypoints3d": "npz.joints3d"}
    return ps.Geometry(**seen, points="camera", joints=model, body_model=model, **roles)


def all_crops(source="set", **options):
    """Return mirrored and unmirrored crops, turned by up to 90 degrees."""
    reader = ps.ShardReader(source)
    return [row for flip in (0, 1) for row in reader.crop(32, rotate=90, flip=flip, **{"box": "keypoints"} | options)]


def whole_vector(model):
    def make_npz(random):
        pose, translation = random.normal(0, 0.5, 3 * len(TREES[model][0])), random.normal((0, 0.3, 3), 0.1)
        return {"pose": pose, "transl": translation, "joints3d": posed(model, pose) + translation}

    return make_npz


@pytest.mark.parametrize("perspective", [False, True])
@pytest.mark.parametrize("model", TREES)
def test_the_joints_of_a_moved_whole_vector_are_the_moved_joints(model, perspective):
    write(whole_vector(model), geometry_of(model, body_pose="npz.pose", body_translation="npz.transl", body_root=0))
    assert ps.check("set").ok
    for row in all_crops(perspective=perspective):
        npz = row["npz"]
        assert np.allclose(posed(model, npz["pose"]) + npz["transl"], npz["joints3d"])
        assert np.allclose(project(npz["joints3d"], npz["K"], np.zeros(4)), npz["keypoints2d"])


PARTS = {
    "global_orient": slice(0, 1),
    "body_pose": slice(1, 22),
    "jaw_pose": slice(22, 23),
    "leye_pose": slice(23, 24),
    "reye_pose": slice(24, 25),
    "left_hand_pose": slice(25, 40),
    "right_hand_pose": slice(40, 55),
}


def in_parts(random):
    npz = whole_vector("smplx")(random)
    pose = npz.pop("pose").reshape(-1, 3)
    return npz | {name: pose[part].ravel() for name, part in PARTS.items()}


def test_the_parts_of_smplx_are_proposed_and_change_sides_in_a_mirror():
    write(in_parts)
    proposed = ps.check("set").suggestion
    assert (proposed.body_model, len(proposed.body_parts)) == ("smplx", 5)
    ps.declare("set", dataclasses.replace(proposed, joints="smplx"))
    for row, old in zip(all_crops(), [*ps.ShardReader("set")] * 2, strict=True):
        npz = row["npz"]
        pose = np.concatenate([npz[name] for name in PARTS])
        assert np.allclose(posed("smplx", pose) + npz["transl"], npz["joints3d"])
        # An eye has no joint below it that would show its rotation.
        if np.linalg.det(row["crop"]) < 0:
            assert np.allclose(npz["leye_pose"], old["npz"]["reye_pose"] * (1, -1, -1))


def test_hands_that_are_pca_numbers_are_turned_but_never_mirrored():
    parts = {"left_hand": "npz.left", "right_hand": "npz.right"}
    geometry = geometry_of("smpl", body_pose="npz.pose", body_translation="npz.transl", body_root=0, body_parts=parts)
    write(lambda random: whole_vector("smpl")(random) | {"left": np.ones(6), "right": np.ones(6)}, geometry)
    assert ps.ShardReader("set").crop(32, rotate=30)[0]["npz"]["left"].tolist() == [1] * 6
    with pytest.raises(ps.UsageError, match="PCA numbers"):
        ps.ShardReader("set").crop(32, flip=1)[0]


def about_origin(random):
    """Return a body as EasyMocap stores it."""
    pose = np.r_[0, 0, 0, random.normal(0, 0.5, 69)]
    turn, shift = random.normal(0, 1, 3), random.normal((0, 0, 3), 0.1)
    return {"poses": pose, "Rh": turn, "Th": shift, "joints3d": posed("smpl", pose) @ matrix(turn).T + shift}


def test_check_tells_a_body_that_turns_about_the_origin_from_one_that_turns_about_its_root():
    roles = {"body_orient": "npz.Rh", "body_pose": "npz.poses", "body_translation": "npz.Th"}
    write(about_origin, geometry_of("smpl", **roles, body_root=0), poses=12)
    report = ps.check("set")
    assert not report.ok and "origin" in str(report)
    ps.declare("set", geometry_of("smpl", **roles, body_root="origin"))
    assert ps.check("set").ok
    for npz in (row["npz"] for row in all_crops()):
        assert np.allclose(posed("smpl", npz["poses"]) @ matrix(npz["Rh"]).T + npz["Th"], npz["joints3d"])


def test_a_whole_vector_with_no_model_is_refused():
    geometry = dataclasses.replace(geometry_of("smpl", body_pose="npz.pose", unchanged=["npz.transl"]), body_model=None)
    write(whole_vector("smpl"))
    with pytest.raises(ps.UsageError, match="body_model='smpl'"):
        ps.ShardReader("set", columns=["rgb", "npz"]).crop(32, rotate=30, geometry=geometry)[0]


def test_the_remedy_for_a_pose_with_no_role_does_not_leave_it_unturned():
    write(whole_vector("smpl"), dataclasses.replace(geometry_of("smpl"), body_model=None))
    with pytest.raises(ps.UsageError, match=r"body_pose='npz\.pose'"):
        ps.ShardReader("set").crop(32, rotate=30)


@pytest.mark.parametrize(
    ("name", "count", "order"),
    [
        ("coco", 17, [0, 2, 1, 4, 3, 6, 5, 8, 7, 10, 9, 12, 11, 14, 13, 16, 15]),
        ("mpii", 16, [5, 4, 3, 2, 1, 0, 6, 7, 8, 9, 15, 14, 13, 12, 11, 10]),
        ("h36m", 17, [0, 4, 5, 6, 1, 2, 3, 7, 8, 9, 10, 14, 15, 16, 11, 12, 13]),
        ("openpose25", 25, [0, 1, 5, 6, 7, 2, 3, 4, 8, 12, 13, 14, 9, 10, 11, 16, 15, 18, 17, 22, 23, 24, 19, 20, 21]),
        ("panoptic19", 19, [0, 1, 2, 9, 10, 11, 12, 13, 14, 3, 4, 5, 6, 7, 8, 17, 18, 15, 16]),
        ("spin24", 24, [5, 4, 3, 2, 1, 0, 11, 10, 9, 8, 7, 6, 12, 13, 14, 15, 16, 17, 18, 19, 21, 20, 23, 22]),
        ("4D-Humans", 44, [0, 1, 5, 6, 7]),
        ("coco_wholebody", 133, [0, 2, 1, 4, 3, 6, 5, 8, 7, 10, 9, 12, 11, 14, 13, 16, 15, 20, 21, 22, 17, 18, 19, 39]),
        *[(model, len(twins), twins) for model, (_, twins) in TREES.items()],
    ],
)
def test_a_named_skeleton_brings_its_joints_pairs_and_bones(name, count, order):
    geometry = ps.Geometry(keypoints2d="npz.keypoints", joints=name)
    twins = dict(geometry.flip_pairs) | {other: one for one, other in geometry.flip_pairs}
    assert len(set(geometry.joints)) == count
    assert [twins.get(joint, joint) for joint in range(len(order))] == order
    bones = set(map(frozenset, geometry.bones))
    assert bones and bones == {frozenset(twins.get(joint, joint) for joint in bone) for bone in bones}
    if name in TREES:
        assert bones == {frozenset(bone) for bone in list(enumerate(TREES[name][0]))[1:]}


def person(random):
    """Return the row of a table in SPIN's manner, with SMPL's joints."""
    pose = random.normal(0, 0.5, 72)
    joints = posed("smpl", pose) + random.normal((0, 0.3, 3), 0.1)
    pixels, ones = project(joints, K, np.zeros(4)), np.ones((24, 1))
    box = {"center": (pixels.min(0) + pixels.max(0)) / 2, "scale": 1.2 * np.ptp(pixels, axis=0).max() / 200}
    return box | {"pose": pose, "shape": np.zeros(10), "part": np.c_[pixels, ones], "S": np.c_[joints, ones]}


def save_table(names, **more):
    random = np.random.default_rng(0)
    people = [person(random) for _ in names]
    renders.write("spin", dict.fromkeys(names, renders.png(PHOTO)))
    np.savez("spin/table.npz", imgname=names, **{key: [each[key] for each in people] for key in people[0]}, **more)
    return people


def assert_is_one_body(pose, joints, pixels):
    """With no camera or translation, the body fits its joints up to a shift, and those fit the pixels roughly."""
    wanted = posed("smpl", pose)
    assert np.allclose(wanted - wanted[0], joints[:, :3] - joints[0, :3], atol=1e-5)
    assert min(np.corrcoef(joints[:, axis], pixels[:, axis])[0, 1] for axis in (0, 1)) > 0.8
    assert (pixels[:, :2] > -8).all() and (pixels[:, :2] < 40).all()


def test_a_spin_table_goes_to_checked_crops_in_two_commands():
    save_table(["a.png", "b.png", "b.png", "c.png", "a.png", "b.png"])
    assert command("import-table", "spin/table.npz", "set", "--workers", 1).status == 0
    assert [row["name"] for row in ps.ShardReader("set")] == ["a.png", "b.png", "c.png"]
    assert command("check", "set", "--propose", "--save").status == 0
    people = ps.ShardReader("set").instances()
    assert len(people) == 6 and people.geometry.body_model == "smpl"
    for row in people.crop(32, box="bbox", rotate=90, flip=0.5):
        assert_is_one_body(row["meta"]["pose"], row["meta"]["S"], row["meta"]["part"])


def test_what_all_rows_of_a_table_share_is_stored_once():
    cameras = {f"camera {number}": {"K": K + number, "name": "x" * 100} for number in range(44)}
    save_table([f"{number}.png" for number in range(20)], cam_param=cameras)
    ps.import_table("spin/table.npz", "set", workers=1)
    reader = ps.ShardReader("set")
    assert reader.metadata["constants"]["cam_param.camera 3.K"] == (K + 3).tolist()
    assert sum(path.stat().st_size for path in Path("set").glob("*.tar")) < 20 * 8000


def test_a_list_of_people_in_foreign_tars_gives_instances_whose_labels_move():
    random = np.random.default_rng(0)
    names = {"part": "keypoints2d", "S": "keypoints_3d", "pose": "body_pose", "shape": "betas"}
    with tarfile.open("000000.tar", "w") as tar:
        for key, count in (("a", 2), ("b", 1), ("c", 3)):
            people = [{names.get(name, name): value for name, value in person(random).items()} for _ in range(count)]
            for name, data in ((f"{key}.jpg", renders.png(PHOTO)), (f"{key}.data.pyd", pickle.dumps(people))):
                header = tarfile.TarInfo(f"h36m/{name}")
                header.size = len(data)
                tar.addfile(header, io.BytesIO(data))
    with quietly():
        proposed = dataclasses.replace(ps.check("000000.tar").suggestion, joints="smpl")
    people = ps.ShardReader("000000.tar").instances(proposed)
    assert len(people) == 6
    for row in people.crop(32, box="bbox", rotate=90, flip=0.5):
        labels = row[proposed.body_pose.rpartition(".")[0]]
        assert_is_one_body(labels["body_pose"], labels["keypoints_3d"], labels["keypoints2d"])
