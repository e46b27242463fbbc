"""A recording goes in as its tools left it, and every label stays with its camera, frame and individual."""

import itertools
import json
import re
import shutil
from pathlib import Path

import captures
import h5py
import numpy as np
import pytest
import videos
from captures import CAMERAS, FRAMES, JOINTS
from hypothesis import given, settings
from hypothesis import strategies as st

import pose_shards as ps
from pose_shards_builder.convert.capture import alignment, recording
from pose_shards_builder.convert.capture.tracks import Tracks
from pose_shards_builder.geometry.cameras import Camera

import places
import renders
from checks import command


def stacked(field, view, source="shards"):
    column, key = field.split(".")
    return np.stack([row[column][key] for row in ps.ShardReader(source).where({"view": view})])


@places.every_place
def test_a_sleap_session_keeps_its_frames_cameras_and_tracks(place):
    report = ps.import_capture(captures.sleap("session"), place.url)
    assert report.added == FRAMES
    assert "Calibration: calibration.toml" in report.found
    assert "3D tracks: points3d.h5, 8 frames of 2 individuals with 5 joints (SLEAP, predicted)" in report.found
    reader = ps.ShardReader(place.url)
    assert (reader.geometry.joints, reader.geometry.bones) == (tuple(JOINTS), ((0, 4),))
    assert reader.geometry.flip_pairs == ((1, 2),)
    for number, name in enumerate(CAMERAS):
        rows = list(reader.where({"view": name}))
        assert [row["name"] for row in rows] == [f"session/{frame}" for frame in range(FRAMES)]
        images = videos.images_of(f"session/{name}/session-{name}-0000.mp4")
        np.testing.assert_array_equal([row["rgb"] for row in rows], images)
        np.testing.assert_array_equal([row["npz"]["keypoints2d"][..., :2] for row in rows], captures.seen(number))
        np.testing.assert_allclose([reader.geometry.project(row) for row in rows], captures.seen(number), atol=1e-6)
        assert all(row["npz"]["predicted"].all() and row["world"]["predicted"].all() for row in rows)
    assert ps.check(place.url).ok
    assert ps.import_capture("session", place.url).unchanged == FRAMES


def test_a_capture_goes_on_to_mirrored_crops_of_each_individual():
    ps.import_capture(captures.sleap("session"), "shards")
    crops = ps.ShardReader("shards").instances().crop(32, flip=0.5, rotate=30)
    assert len(crops) == 2 * 4 * FRAMES
    for row in crops:
        np.testing.assert_allclose(crops.geometry.project(row), row["npz"]["keypoints2d"][:, :2], atol=1e-5)
        assert row["npz"]["individual"] == row["world"]["individual"] == f"track_{row['instance']}"


@pytest.mark.slow
def test_the_command_names_the_camera_that_is_a_copy():
    captures.sleap("session", noise=0.7, numbers=(0, 1, 3, 3))
    ran = command("import-capture", "session", "shards")
    assert ran.status == 0 and "Camera side: side/session-side-0000.mp4, 128 x 96" in ran.out
    sentence = r"The camera side is \d+ pixels off, the others 0\.\d to [01]\.?\d?, and it equals top\."
    assert re.search(sentence, ran.out)
    report = ps.check("shards")
    assert re.match(sentence, str(report)) and not report.ok and "distortion" not in str(report)
    assert [camera for camera, _ in report.problems["calibration"]] == ["side"]
    assert report.cameras["side"] > 10 > 1.2 > report.cameras["top"]

    captures.toml("session/calibration.toml")
    assert command("import-capture", "session", "shards", "--update").status == 0
    assert ps.check("shards").ok


def test_two_equal_cameras_fail_even_with_no_tracks():
    captures.sleap("session", numbers=(0, 1, 3, 3))
    assert command("import-capture", "session", "shards", "--without", "tracks2d", "tracks3d").status == 0
    assert str(ps.check("shards")).startswith("The camera top equals side")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("numbers", "wrong"), [((0, 1, 2, 3), []), ((0, 1, 5, 3), ["C"]), ((5, 1, 2, 3), ["A"]), ((0, 1, 3, 3), ["C"])]
)
def test_with_no_3d_tracks_the_wrong_camera_is_found_by_triangulation(numbers, wrong):
    captures.anipose("session")
    captures.toml("session/calibration/calibration.toml", "ABCD", numbers)
    ps.import_capture("session", "shards")
    for source in ("shards", ps.ShardReader("shards").instances(), ps.ShardReader("shards", rows="pose")):
        report = ps.check(source)
        assert [camera for camera, _ in report.problems.get("calibration", [])] == wrong and report.ok == (not wrong)
        assert max(error for camera, error in report.cameras.items() if camera not in wrong) < 1e-3


def test_two_cameras_that_have_each_others_calibration_fail():
    captures.anipose("session")
    captures.toml("session/calibration/calibration.toml", "ABCD", (1, 0, 2, 3))
    assert "The tracks do not fit the cameras" in command("import-capture", "session", "shards").out
    assert not ps.check("shards").ok


def test_detections_test_the_cameras_only_in_frames_that_show_one_person():
    captures.pose2sim("session")
    assert "Not tested: the calibration" in command("import-capture", "session", "shards").out
    for number in range(4):
        person = np.c_[captures.seen(number, 26)[0, 0], np.ones(26)].ravel().tolist()
        name = f"cam{number + 1:02}"
        captures.write(f"session/pose/{name}_json/{name}_000000.json", {"people": [{"pose_keypoints_2d": person}]})
    ps.import_capture("session", "other")
    assert list(ps.check("other").cameras.values()) == pytest.approx([0] * 4, abs=1e-3)


def test_a_joint_with_a_low_score_keeps_its_place_and_is_not_visible():
    captures.sleap("session")
    pixels = captures.seen(1)
    pixels[:, :, 3] = 120, 2
    captures.analysis("session/mid/mid_proofread.analysis.h5", pixels, scores=np.array([0.9, 0.9, 0.9, 0.001, 0.9]))
    ps.import_capture("session", "shards")
    mid = ps.ShardReader("shards").where({"view": "mid"})
    assert mid[0]["npz"]["keypoints2d"][0, 3].tolist() == [120, 2, 0.001]
    assert mid.instances().crop(32, box="keypoints")[0]["crop"][0, 0] > 1
    ps.export_coco(mid, "coco")
    assert json.loads(Path("coco/annotations.json").read_text())["annotations"][0]["keypoints"][2::3] == [2, 2, 2, 1, 2]


@pytest.mark.slow
def test_3d_tracks_can_come_later_and_takes_with_and_without_them_share_a_set():
    captures.sleap("session")
    ps.import_capture("session", "shards", tracks3d=False)
    ps.import_capture("session", "shards", update=True)
    ps.import_capture("session", "shards", name="flat", tracks3d=False)
    reader = ps.ShardReader("shards")
    np.testing.assert_array_equal(reader[0]["world"]["keypoints3d"], captures.world()[0])
    assert reader[-1]["world"] is None and ps.check("shards").ok
    assert len(list(reader.instances().crop(16, box="keypoints", flip=0.5))) == 2 * len(reader)


def test_another_recording_in_a_folder_of_the_same_name_is_told_to_take_a_name():
    ps.import_capture(captures.sleap("day1/session"), "shards")
    with pytest.raises(ps.ConflictError, match=r"a take session with other content.*--name"):
        ps.import_capture(captures.sleap("day2/session", noise=1), "shards")


@pytest.mark.parametrize("start", [0, 1])
def test_tables_of_predictions_stay_with_their_frames_across_a_gap_and_an_offset(start):
    captures.anipose("session")
    shutil.rmtree("session/videos-raw")
    for name, frame in itertools.product("ABCD", range(FRAMES)):
        image = renders.png(np.full((captures.HEIGHT, captures.WIDTH, 3), frame, np.uint8))
        if (name, frame) != ("B", 4):
            renders.write(f"session/cam{name}", {f"frame{frame + start}.png": image})
    ps.import_capture("session", "shards", offsets={"C": 1}, workers=1)
    for number, name in enumerate("ABCD"):
        rows = list(ps.ShardReader("shards").where({"view": name}))
        frames = [int(row["rgb"][0, 0, 0]) for row in rows]
        assert frames == [frame + (name == "C") for frame in (0, 1, 2, 3, 5, 6)]
        np.testing.assert_allclose([row["npz"]["keypoints2d"][..., :2] for row in rows], captures.seen(number)[frames])


def test_one_bad_joint_condemns_no_camera():
    captures.sleap("session")
    pixels = captures.seen(1)
    pixels[:, :, 3] += 60
    captures.analysis("session/mid/mid_proofread.analysis.h5", pixels)
    ps.import_capture("session", "shards")
    report = ps.check("shards")
    assert report.ok and report.cameras["mid"] < 1e-4


def test_joints_and_named_individuals_are_matched_by_name():
    captures.anipose("session")
    ps.import_capture("session", "shards")
    for number, name in enumerate("ABCD"):
        np.testing.assert_allclose(stacked("npz.keypoints2d", name)[..., :2], captures.seen(number))
        assert stacked("npz.individual", name)[0].tolist() == ["ann", "bo"]

    captures.sleap("other")
    for number, name in enumerate(CAMERAS):
        pixels = captures.seen(number)[:, :, ::-1]
        captures.analysis(f"other/{name}/{name}_proofread.analysis.h5", pixels, JOINTS[::-1], ("ann", "bo"))
    ps.import_capture("other", "shards", tracks3d=False)
    np.testing.assert_allclose(stacked("npz.keypoints2d", "mid")[..., :2], captures.seen(1))


def test_what_a_person_placed_is_not_marked_as_predicted():
    captures.sleap("session")
    scores = np.full((FRAMES, 2, 5), 0.5)
    scores[3, 1] = np.nan
    captures.analysis("session/mid/mid_proofread.analysis.h5", captures.seen(1), scores=scores)
    captures.analysis("session/mid/mid.analysis.h5", captures.seen(0))
    ps.import_capture("session", "shards")
    assert np.argwhere(~stacked("npz.predicted", "mid")).tolist() == [[3, 1]]
    assert (stacked("npz.keypoints2d", "mid")[3, :, :, 2] == [[0.5], [1]]).all()


def test_labelled_frames_of_deeplabcut_are_the_only_ones_with_instances():
    captures.video("session/videos/top.mp4", 0)
    table = "scorer,me,me\nbodyparts,nose,nose\ncoords,x,y\nlabeled-data/top/img003.png,20.5,30\n"
    captures.write("session/labeled-data/top/CollectedData_me.csv", table)
    with pytest.raises(ps.MissingError, match="--without calibration"):
        ps.import_capture("session", "shards")
    ps.import_capture("session", "shards", calibration=False)
    [row] = ps.ShardReader("shards").instances()
    assert (row["name"], row["view"], row["npz"]["predicted"]) == ("session/3", "top", False)
    assert row["npz"]["keypoints2d"].tolist() == [[20.5, 30, 1]]


@pytest.mark.parametrize("fisheye", [False, True])
def test_people_with_no_identity_are_never_taken_for_the_same_in_two_cameras(fisheye):
    ps.import_capture(captures.pose2sim("session", fisheye), "shards")
    reader = ps.ShardReader("shards")
    assert reader.geometry.lens == ("fisheye" if fisheye else "pinhole") and reader.geometry.joints[17] == "head"
    people = reader.instances()
    assert len(people) == 2 * 4 * FRAMES
    assert len({(row["view"], row["instance"]) for row in people}) == len({row["instance"] for row in people}) == 8
    first = people.where({"view": "int_cam03_img"})[0]
    np.testing.assert_allclose(first["npz"]["keypoints2d"][:, :2], captures.seen(2, 26, fisheye)[0, 0])
    np.testing.assert_allclose(first["camera"]["t"], captures.extrinsics(2)[1])


@pytest.mark.parametrize("as_frames", [False, True])
def test_detections_are_given_to_the_3d_track_that_projects_onto_them(as_frames):
    captures.easymocap("session", as_frames)
    bystander = {"people": [{"pose_keypoints_2d": [120, 5, 0.9] * 25}]}
    captures.write("session/openpose/10/000004_keypoints.json", bystander)
    ps.import_capture("session", "shards", workers=1)
    for number, name in enumerate(["1", "2", "10", "11"]):
        wanted = np.concatenate([captures.seen(number, 25), np.full((FRAMES, 1, 25, 2), np.nan)], 1)
        if name == "10":
            wanted[4, :2], wanted[4, 2] = np.nan, (120, 5)
        np.testing.assert_allclose(stacked("npz.keypoints2d", name)[..., :2], wanted)
    assert ps.check("shards").ok and ps.ShardReader("shards").geometry.joints[1] == "neck"


def test_panoptic_has_bodies_only_in_the_frames_that_its_files_number():
    report = ps.import_capture(captures.panoptic("band1"), "shards")
    assert "Calibration: calibration_band1.json. Its cameras 00_04, 00_05 are left out" in report.found
    reader = ps.ShardReader("shards")
    people = reader.where({"view": "00_02"}).instances()
    found = [(row["name"][-1], row["world"]["individual"]) for row in people]
    assert found == [("2", "7"), ("3", "7"), ("4", "7"), ("4", "8"), ("5", "7"), ("5", "8")]
    np.testing.assert_allclose(reader.geometry.project(people[3]), captures.seen(2, 19)[4, 1], atol=1e-6)
    assert np.isnan(reader.geometry.project(people[0])[3]).all()
    assert len(reader) == 4 * FRAMES and ps.check("shards").ok


def test_an_export_has_no_absent_individual_and_no_frame_that_the_tracks_do_not_cover():
    ps.import_capture(captures.panoptic("band1"), "shards")
    assert ps.export_coco(ps.ShardReader("shards").where({"view": "00_02"}), "coco") == 4
    annotations = json.loads(Path("coco/annotations.json").read_text())["annotations"]
    assert [annotation["num_keypoints"] for annotation in annotations] == [18, 18, 18, 19, 18, 19]


def test_footage_of_another_size_is_refused_until_the_caller_says_why():
    captures.sleap("session")
    captures.toml("session/calibration.toml", size=(256, 192))
    text, doubled = Path("session/calibration.toml").read_text(), "[[220, 0, 127.5], [0, 224, 95.5], [0, 0, 1]]"
    captures.write("session/calibration.toml", text.replace(str(captures.K.tolist()), doubled))
    with pytest.raises(ps.UsageError, match=r"128 x 96 pixels, and its calibration is for 256 x 192.*--rescale"):
        ps.import_capture("session", "shards")
    assert not Path("shards").exists()
    ps.import_capture("session", "shards", rescale=True)
    np.testing.assert_allclose(ps.ShardReader("shards")[0]["camera"]["K"], captures.K)
    captures.toml("session/calibration.toml", size=(96, 128))
    with pytest.raises(ps.UsageError, match="turned"):
        ps.import_capture("session", "other", rescale=True)


def test_a_camera_that_started_early_is_lined_up_by_its_offset():
    captures.sleap("session")
    path = captures.video("session/mid/session-mid-0000.mp4", 1, FRAMES + 2)
    early = np.concatenate([np.zeros((2, 2, 5, 2)), captures.seen(1)])
    captures.analysis("session/mid/mid_proofread.analysis.h5", early)
    ran = command("import-capture", "session", "shards")
    assert ran.status == 2 and "rgb/mid has 10" in ran.err and "--offsets" in ran.err
    assert command("import-capture", "session", "shards", "--offsets", "mid=2").status == 0
    np.testing.assert_array_equal(stacked("npz.keypoints2d", "mid")[..., :2], captures.seen(1))
    np.testing.assert_array_equal(ps.ShardReader("shards")[1]["rgb"], videos.images_of(path)[2])


def test_folders_of_frames_that_differ_are_refused():
    captures.easymocap("session", as_frames=True)
    Path("session/images/2/000003.png").unlink()
    with pytest.raises(ps.UsageError, match=r"2 has 7.*--shortest"):
        ps.import_capture("session", "shards", workers=1)
    ps.import_capture("session", "shards", offsets={}, workers=1)
    np.testing.assert_allclose(stacked("npz.keypoints2d", "2")[..., :2], np.delete(captures.seen(1, 25), 3, 0))


def test_frames_that_ffmpeg_counted_from_one_get_the_tracks_that_count_from_zero():
    captures.easymocap("session", as_frames=True)
    for path in sorted(Path("session/images").rglob("*.png"), reverse=True):
        path.rename(path.with_stem(f"{int(path.stem) + 1:06}"))
    captures.write("session/openpose/2/000000_keypoints.json", {"people": []})
    ps.import_capture("session", "shards", workers=1)
    np.testing.assert_allclose(stacked("npz.keypoints2d", "2")[1:, ..., :2], captures.seen(1, 25)[1:])
    Path("session/openpose/2/000000_keypoints.json").unlink()
    with pytest.raises(ps.UsageError, match="counted from 1"):
        ps.import_capture("session", "other", workers=1)


def test_options_name_files_that_the_folder_does_not_explain():
    captures.sleap("session")
    shutil.move("session/top/session-top-0000.mp4", "session/GOPR0001.mp4")
    with pytest.raises(ps.NamingError, match=r"GOPR0001\.mp4 has the name of no camera"):
        ps.import_capture("session", "shards")
    named = ["--videos", "top=session/GOPR0001.mp4", "mid=session/mid/session-mid-0000.mp4", "--name", "day 1"]
    assert "nothing was written" in command("import-capture", "session", "shards", *named, "--dry-run").out
    assert not Path("shards").exists()
    assert command("import-capture", "session", "shards", *named).status == 0
    assert [row["view"] for row in ps.ShardReader("shards").where({"name": "day 1/0"})] == ["mid", "top"]


@pytest.mark.parametrize(
    ("path", "content", "words"),
    [
        ("calibration.toml", "[cam_0\n", "is not TOML"),
        ("calibration.toml", '[a]\nname = "top"\nmatrix = [1, 2]\n', "top cannot be used: its matrix needs 9"),
        ("calibration_old.toml", "", "several calibrations"),
        ("mid/second.mp4", "", "several files for the camera mid"),
        ("mid/mid_proofread.analysis.h5", "cut", "is damaged"),
        ("points3d.h5", "cut", "is damaged"),
        ("mid/session-mid-0000.mp4", "cut", "is damaged"),
    ],
)
def test_a_file_that_does_not_fit_is_named_and_nothing_is_written(path, content, words):
    captures.write(f"{captures.sleap('session')}/{path}", content)
    ran = command("import-capture", "session", "shards")
    assert ran.status and words in ran.err and "bug" not in ran.err and not Path("shards").exists()


def test_tracks_cannot_pull_in_another_file():
    captures.sleap("session")
    shutil.move("session/points3d.h5", "private.h5")
    with h5py.File("session/points3d.h5", "w") as file:
        file["tracks"] = h5py.ExternalLink(str(Path("private.h5").resolve()), "tracks")
    with pytest.raises(ps.DecodeError, match="has no `tracks`"):
        ps.import_capture("session", "shards")


NAMES = [["1", "2", "10", "11"], ["left", "top", "top_left"], ["cam1", "cam2", "cam12"], ["00_01", "00_10", "01_00"]]
PATTERNS = ["{}.mp4", "videos/{}.MP4", "{}/video.avi", "walk-{}.mp4", "hd/run_{}_raw.mov", "{}DLC_resnet50_50000.csv"]


@settings(max_examples=60)
@given(st.sampled_from(NAMES).flatmap(st.permutations), st.sampled_from(PATTERNS), st.sampled_from([str, str.upper]))
def test_files_find_their_cameras_in_any_order_and_letter_case(names, pattern, cased):
    paths = {name: f"/session/{pattern.format(cased(name))}" for name in names}
    assert recording.by_camera(sorted(paths.values()), "/session", names, "--videos") == paths


@settings(max_examples=40)
@given(st.integers(0, 3), st.booleans(), st.integers(0, 2**32 - 1))
def test_whatever_their_order_and_gaps_detections_go_to_their_own_3d_track(number, has_identity, seed):
    random = np.random.default_rng(seed)
    wanted = captures.seen(number) + random.normal(0, 0.3, captures.seen(number).shape)
    wanted[random.random(wanted.shape[:2]) < 0.3] = np.nan
    orders = [random.permutation(2) for _ in range(FRAMES)]
    shuffled = np.array([people[orders[0 if has_identity else frame]] for frame, people in enumerate(wanted)])
    predicted, names = np.ones((FRAMES, 2), bool), ["track_0", "track_1"]
    flat = Tracks("", shuffled, None, predicted, names if has_identity else None)
    spatial = Tracks("", captures.world(), None, predicted, names)
    R, t = captures.extrinsics(number)
    camera = Camera.of(ps.Geometry(), {"K": captures.K, "R": R, "t": t, "distortion": captures.DISTORTION})
    aligned, _ = alignment.common_individuals({"cam": flat}, spatial, {"cam": camera})
    np.testing.assert_array_equal(aligned["cam"].points, wanted)
