"""Left and right in the names of joints, and mixing sets whose joints differ."""

import numpy as np
import pytest

import pose_shards as ps
from pose_shards_builder.geometry.joint_names import guess_flip_pairs

import bodies
from checks import assert_same


@pytest.mark.parametrize(
    "pair",
    [
        ("lf_paw", "rf_paw"), ("LHPaw", "RHPaw"), ("paw_fl", "paw_fr"), ("lwrist", "rwrist"), ("LSHO", "RSHO"),
        ("forelegL1", "forelegR1"), ("leftear", "rightear"), ("Left Hip", "right_hip"), ("hand.L", "hand.R"),
    ],
    ids=str,
)  # fmt: skip
def test_a_guess_at_flip_pairs_is_whole_or_absent(pair):
    others = ["root", "left_eye", "right_eye", "lower_lip", "rear", "spine1"]
    assert guess_flip_pairs([*others, *pair]) == [(1, 2), (6, 7)]
    assert [guess_flip_pairs([*others, alone]) for alone in pair] == [None, None]


def test_numbered_points_of_a_face_leave_the_pairs_unknown():
    assert guess_flip_pairs(["left_eye", "right_eye", "face-0", "face-1"]) is None


def animals(folder, joints, flags=True, **skeleton):
    """Each joint is known by its y, which is 10 plus its number."""
    points = np.array([[5, 10 + number, 2][: 2 + flags] for number in range(len(joints))])
    geometry = ps.Geometry(image="rgb", keypoints2d="npz.points", joints=joints, **skeleton)
    with ps.ShardWriter(folder, geometry=geometry) as writer:
        for pose in range(2):
            writer.add(pose, {"rgb/v.png": np.zeros((20, 20), "u1"), "npz/v.npz": {"points": points}})
    return ps.ShardReader(folder)


JOINTS, RENAME = ["nose", "left_paw", "right_paw", "tail"], {"LFPaw": "left_paw", "RFPaw": "right_paw"}


@pytest.fixture
def mice():
    return animals("mice", ["RFPaw", "nose", "LFPaw", "neck"], bones=[(1, 3), (1, 2)], flip_pairs=[(0, 2)])


@pytest.fixture
def dogs():
    return animals("dogs", ["tail", "nose", "left_paw", "right_paw"], bones=[(0, 1)], flip_pairs=[(2, 3)])


def test_a_mirror_is_refused_with_the_name_of_a_joint_that_has_no_twin():
    with pytest.raises(ps.UsageError, match="no twin for LANK"):
        animals("one", ["LSHO", "RSHO", "LANK"]).crop(8, flip=0.5)
    lopsided = animals("other", ["LSHO", "RSHO", "LANK"], flip_pairs=[(0, 1), (2, 2)])
    assert lopsided.crop(20, flip=1)[0]["npz"]["points"][:, 1].tolist() == [11, 10, 12]


def test_skeleton_maps_joints_bones_and_pairs_by_name(mice):
    mapped = mice.skeleton(JOINTS, rename=RENAME)
    assert_same(mapped[0]["npz"]["points"], np.array([[5, 11, 2], [5, 12, 2], [5, 10, 2], [0, 0, 0]]))
    geometry = mapped.geometry
    assert (geometry.joints, geometry.bones, geometry.flip_pairs) == (tuple(JOINTS), ((0, 1),), ((2, 1),))
    mirrored = mapped.crop(20, flip=1)[0]["npz"]["points"]
    assert mirrored.tolist() == [[14, 11, 2], [14, 10, 2], [14, 12, 2], [0, 0, 0]]
    assert_same(mice.crop(20, flip=1).skeleton(JOINTS, RENAME)[0]["npz"]["points"], mirrored)
    assert mapped.table(["npz.points"])["npz.points"][0].as_py()[0] == [5, 11, 2] and ps.check(mapped).ok
    assert ps.ShardReader("mice", rows="pose").skeleton(["neck"])[0]["npz"][0]["points"].tolist() == [[5, 13, 2]]


def test_with_no_visibility_an_absent_joint_is_nan():
    mapped = animals("plain", ["nose", "tail"], flags=False).skeleton(["tail", "ear", "nose"])
    assert_same(mapped[0]["npz"]["points"], np.array([[5, 11], [np.nan, np.nan], [5, 10]]))
    assert ps.check(mapped).ok and np.isfinite(mapped.crop(8, "keypoints")[0]["crop"]).all()


def test_the_root_of_a_body_follows_its_joint():
    source = ps.ShardReader(bodies.Rig(points="camera").write("shards", poses=1))
    reordered = source.skeleton(bodies.JOINTS[::-1])
    assert_same(*(each.crop(8, rotate=90, flip=1)[0]["npz"]["transl"] for each in (source, reordered)))
    with pytest.raises(ps.UsageError, match="body_root"):
        source.skeleton(["head"]).crop(8, rotate=90)


def test_sets_whose_joints_differ_are_not_stacked_silently(mice, dogs):
    with pytest.raises(ps.UsageError, match="number 0 is RFPaw in one and tail in another"):
        ps.Loader(ps.concat([mice, dogs]), 4)
    for read in (list, lambda both: both[0], lambda both: both.__getitems__([0, 3]), ps.load_dataset):
        with pytest.raises(ps.UsageError, match="skeleton"):
            read(ps.concat([mice, dogs]))
    list(ps.concat([ps.ShardReader(name, columns=["rgb"]) for name in ("mice", "dogs")]))

    before = ps.concat([mice.skeleton(JOINTS, RENAME), dogs.skeleton(JOINTS)])
    after = ps.concat([mice, dogs]).skeleton(JOINTS, RENAME)
    for both in (before, after):
        (batch,) = ps.Loader(both.crop(20, flip=1), 4, range(4), workers=0)
        assert batch["npz"]["points"][1:3, :, 1].tolist() == [[11, 10, 12, 0], [11, 13, 12, 10]]
    assert after.geometry.bones == ((0, 1), (3, 0))


def test_a_sampler_over_torchs_concatenation_refuses_them_too(mice, dogs):
    torch = pytest.importorskip("torch")
    with pytest.raises(ps.UsageError, match="different joints"):
        ps.Sampler(torch.utils.data.ConcatDataset([mice, dogs]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda mice: mice.skeleton(["nose", "nose"]), "each once"),
        (lambda mice: mice.skeleton("nose"), "Give a list of joints, or one of coco"),
        (lambda mice: mice.skeleton(["beak"]), "none of these joints"),
        (lambda mice: mice.skeleton(JOINTS, {"LFpaw": "left_paw"}), "rename names 'LFpaw'"),
        (lambda mice: mice.skeleton(JOINTS, {"neck": "nose"}), "several joints that would be called nose"),
        (lambda mice: mice.skeleton(["nose", "LFPaw"]).crop(8, flip=1), "no twin for LFPaw"),
    ],
)
def test_a_mapping_that_would_lose_or_mix_up_joints_is_refused(mice, call, message):
    with pytest.raises(ps.UsageError, match=message):
        call(mice)
