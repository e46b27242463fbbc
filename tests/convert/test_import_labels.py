"""`import-labels`: DeepLabCut, SLEAP, Label Studio and YOLO."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import sleap_io as sio
import yaml
from PIL import Image

import pose_shards as ps

import renders
from checks import command, quietly
from places import remote_places
from wrong_values import mutations

JOINTS = ["snout", "leftear", "rightear"]
TWO_MICE = """scorer,,,me,me,me,me,me,me,me,me,me,me,me,me,me,me
individuals,,,ada,ada,ada,ada,ada,ada,bo,bo,bo,bo,bo,bo,single,single
bodyparts,,,snout,snout,leftear,leftear,rightear,rightear,snout,snout,leftear,leftear,rightear,rightear,food,food
coords,,,x,y,x,y,x,y,x,y,x,y,x,y,x,y
labeled-data,walk,img010.png,10.123456789012345,20,11,21,,,30,31,32,33,34,35,5,6
labeled-data,walk,img011.png,,,,,,,40,41,,,,,,
labeled-data,walk,img020.png,,,,,,,,,,,,,,
"""
ONE_MOUSE = """scorer,me,me,me,me,me,me
bodyparts,snout,snout,leftear,leftear,rightear,rightear
coords,x,y,x,y,x,y
labeled-data/walk/img010.png,10.5,20,11,21,,
labeled-data/walk/img011.png,12.5,22,,,13,23
"""


def image(shade):
    return renders.png(np.full((48, 64, 3), shade, np.uint8))


def imported(src, dest="set", split="train", **options):
    ps.import_labels(src, dest, workers=1, **options)
    return {row["name"]: row for row in ps.ShardReader(dest, split)}


@pytest.fixture
def project():
    config = {"scorer": "me", "Task": "mice", "skeleton": [["snout", "leftear"], ["bodypart1", "bodypart2"]]}
    files = {f"labeled-data/walk/img{number:03d}.png": image(number) for number in (10, 11, 20)}
    files |= {
        "config.yaml": yaml.safe_dump(config).encode(),
        "labeled-data/walk/CollectedData_me.csv": TWO_MICE.encode(),
    }
    renders.write("dlc", files)
    return Path("dlc/labeled-data/walk/CollectedData_me.csv")


@pytest.mark.parametrize("src", ["dlc", "dlc/config.yaml", "dlc/labeled-data/walk", None])
def test_deeplabcut_keeps_names_bones_individuals_gaps_and_frames(project, src):
    assert command("import-labels", src or project, "set", "--workers", 1).status == 0
    reader = ps.ShardReader("set")
    geometry, first, second = reader.geometry, *reader
    assert (geometry.joints, geometry.bones, geometry.flip_pairs) == ((*JOINTS, "food"), ((0, 1),), ((1, 2),))
    assert reader.table(["sequence", "frame"]).to_pydict()["frame"] == [10, 11]
    assert first["npz"]["individual"].tolist() == ["ada", "bo", "single"]
    assert first["npz"]["keypoints"][0].tolist() == [[10.123456789012345, 20, 2], [11, 21, 2], [0, 0, 0], [0, 0, 0]]
    assert second["npz"]["individual"].tolist() == ["bo"]
    assert ps.ShardReader("set", decode=False)[1]["rgb"] == image(11)
    assert [clip["frames"] for clip in reader.clips(2)] == [[10, 11]] and ps.check(reader).ok
    of_bo = reader.instances().where({"npz.individual": "bo"}).crop(16, box="keypoints", flip=0.5)
    assert ps.collate(list(of_bo))["npz"]["keypoints"].shape == (2, 4, 3)


def test_our_reading_of_a_project_agrees_with_that_of_sleap_io(project):
    rows = list(imported("dlc").values())
    labels = sio.load_dlc(str(project), config=False)
    order = [labels.skeleton.node_names.index(name) for name in (*JOINTS, "food")]
    for row, frame in zip(rows[:2], labels.labeled_frames, strict=False):
        assert np.allclose(row["npz"]["keypoints"][..., :2], np.nan_to_num(frame.numpy()[:, order]))


@pytest.mark.parametrize(
    "text",
    [
        ONE_MOUSE.replace("/", "\\").replace("\n", "\r"),
        "\ufeffMy mice\r\n\r\n" + ONE_MOUSE.replace(",", ";").replace(".5", ",5").replace("\n", "\r\n;;\r\n"),
        ONE_MOUSE.replace("labeled-data", "C:/me/project/labeled-data").replace("coords,x", "Coords,X"),
        ONE_MOUSE.replace(",,\n", ",NaN,nan\n").replace(",,,", ",NaN,nan,"),
    ],
)
def test_a_table_gives_the_same_however_it_was_saved_and_wherever_it_lies(text):
    renders.write("copy", {"img010.png": image(10), "img011.png": image(11), "labels.csv": text.encode()})
    rows = imported("copy/labels.csv")
    assert {name: row["npz"]["keypoints"].tolist() for name, row in rows.items()} == {
        "walk/10": [[[10.5, 20, 2], [11, 21, 2], [0, 0, 0]]],
        "walk/11": [[[12.5, 22, 2], [0, 0, 0], [13, 23, 2]]],
    }


@remote_places
def test_labels_go_straight_to_a_repo_or_a_bucket(project, place):
    assert list(imported("dlc", place.url, storage_options={})) == ["walk/10", "walk/11"]
    assert ps.ShardReader(place.url).geometry.joints == (*JOINTS, "food")


def test_a_missing_image_shifts_no_label(project):
    Path("dlc/labeled-data/walk/img010.png").unlink()
    with pytest.raises(ps.MissingError, match=r"(?s)--skip-missing.*line 5: .*img010.png is missing"):
        imported("dlc")
    with pytest.warns(ps.ShardWarning, match="img010.png"):
        row = imported("dlc", skip_missing=True)["walk/11"]
    assert (row["rgb"].max(), row["npz"]["keypoints"][0, 0].tolist()) == (11, [40, 41, 2])


def one_table(header, *rows):
    files = {f"labeled-data/walk/img{number}.png": image(number) for number in range(len(rows))}
    lines = [*header, *(f"labeled-data/walk/img{number}.png,{row}" for number, row in enumerate(rows))]
    renders.write("dlc", files | {"labeled-data/walk/CollectedData_me.csv": "\n".join(lines).encode()})
    return [row["npz"]["keypoints"][0].tolist() for row in imported("dlc").values()]


def test_joints_that_deeplabcut_does_not_train_on_have_no_position():
    header = ["bodyparts,tail,tail,old,old,nose,nose", "coords" + ",x,y" * 3]
    renders.write("dlc", {"config.yaml": b"bodyparts: [nose, tail]"})
    with pytest.warns(ps.ShardWarning, match="Left out old"):
        found = one_table(header, "-1,-1,1,1,5,6", "7,8,1,1,64,6", "-1,-1,1,1,,")
    assert found == [[[5, 6, 2], [0, 0, 0]], [[0, 0, 0], [7, 8, 2]]]


@pytest.mark.parametrize(("third", "value", "flag"), [("likelihood", 0.4, 2), ("visible", 1, 1)])
def test_collected_rows_with_a_third_column_are_labels(third, value, flag):
    assert one_table(["bodyparts,nose,nose,nose", f"coords,x,y,{third}"], f"5,6,{value}") == [[[5, 6, flag]]]


@pytest.fixture
def labels():
    """SLEAP's labels on two videos of one name, with a prediction."""
    skeleton = sio.Skeleton(["head", "port", "starboard"], edges=[("head", "port")], symmetries=[("port", "starboard")])
    tracks, frames = [sio.Track("ada"), sio.Track("bo")], []
    for folder in ("day1", "day2"):
        Path("sleap", folder).mkdir(parents=True)
        pixels = np.zeros((12, 48, 64, 3), np.uint8)
        for number in range(12):
            pixels[number, :, 4 * number : 4 * number + 4] = (250, 250, 250) if number == 0 else (250, 40, 40)
        sio.save_video(pixels, f"sleap/{folder}/cage.mp4")
        video = sio.Video.from_filename(str(Path(f"sleap/{folder}/cage.mp4").resolve()))
        for number in (9, 2):
            points = np.array([[4 * number + 2, 5.25], [np.nan, np.nan], [7, 8]])
            instances = [sio.Instance.from_numpy(points + at, skeleton, track=it) for at, it in enumerate(tracks)]
            frames.append(sio.LabeledFrame(video, number, instances))
    frames.append(sio.LabeledFrame(video, 5, [sio.PredictedInstance.from_numpy(points, skeleton, score=0.5)]))
    return sio.Labels(frames)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["in place", "moved", "package", "workers"])
def test_sleap_gives_lossless_frames_and_its_skeleton(labels, form):
    sio.save_slp(labels, "sleap/labels.slp", embed="all" if form == "package" else False, verbose=False)
    wanted = sio.Video.from_filename("sleap/day2/cage.mp4", grayscale=False)[9]
    if form == "package":
        wanted = sio.load_slp("sleap/labels.slp").videos[1][9]
        shutil.rmtree("sleap/day1")
        shutil.rmtree("sleap/day2")
    folder = "sleap" if form in ("in place", "workers") else shutil.move("sleap", "elsewhere")
    with pytest.warns(ps.ShardWarning, match="1 instance .* predicted.*--predictions"):
        ps.import_labels(f"{folder}/labels.slp", "set", workers=2 if form == "workers" else 1, poses_per_shard=2)
    reader = ps.ShardReader("set")
    assert [row["name"] for row in reader] == ["day1/cage/2", "day1/cage/9", "day2/cage/2", "day2/cage/9"]
    # Two conversions from YUV differ a little. The next frame would differ by 200.
    assert (
        np.abs(np.atleast_3d(reader[3]["rgb"]).astype(int) - wanted).max() < 6 and reader[3]["rgb"][5, 38].max() > 100
    )
    assert reader[3]["npz"]["keypoints"][0].tolist() == [[38, 5.25, 2], [0, 0, 0], [7, 8, 2]]
    assert reader[3]["npz"]["individual"].tolist() == ["ada", "bo"]
    assert (reader.geometry.bones, reader.geometry.flip_pairs) == (((0, 1),), ((1, 2),))


def test_predictions_are_marked_and_a_video_that_is_too_short_is_named(labels):
    sio.save_slp(labels, "sleap/labels.slp", embed=False)
    rows = imported("sleap/labels.slp", predictions=True)
    assert [rows[f"day2/cage/{number}"]["npz"]["predicted"].tolist() for number in (2, 5)] == [[False] * 2, [True]]
    sio.save_video(np.zeros((4, 48, 64, 3), np.uint8), "sleap/day1/cage.mp4")
    with pytest.raises(ps.NamingError, match=r"frame 9 of day1/cage: .* has no frame 9"):
        imported("sleap/labels.slp", predictions=True)


def test_sleaps_image_files_stay_byte_for_byte():
    renders.write("frames", {f"{number}.png": image(number) for number in range(3)})
    video = sio.Video.from_filename([f"frames/{number}.png" for number in range(3)])
    instance = sio.Instance.from_numpy(np.array([[1.0, 2]]), sio.Skeleton(["head"]))
    sio.save_slp(sio.Labels([sio.LabeledFrame(video, 2, [instance])]), "labels.slp", embed=False)
    assert list(imported("labels.slp")) == ["frames/2"]
    assert ps.ShardReader("set", decode=False)[0]["rgb"] == image(2)


def test_sleaps_corrections_replace_predictions_and_only_negative_frames_are_background(labels):
    first, skeleton = labels.labeled_frames[0], labels.skeleton
    predicted = sio.PredictedInstance.from_numpy(np.ones((3, 2)), skeleton, score=0.5)
    first.instances[0].from_predicted = predicted
    frames = [sio.LabeledFrame(first.video, 1, [predicted, first.instances[0]]), sio.LabeledFrame(first.video, 2, [])]
    frames.append(sio.LabeledFrame(first.video, 3, [], is_negative=True))
    sio.save_slp(sio.Labels(frames, skeletons=[sio.Skeleton(["unused"]), skeleton]), "sleap/labels.slp", embed=False)
    rows = imported("sleap/labels.slp", predictions=True)
    shapes = {name: row["npz"]["keypoints"].shape for name, row in rows.items()}
    assert shapes == {"day1/cage/1": (1, 3, 3), "day1/cage/3": (0, 3, 3)}


def test_two_recordings_never_share_a_name(labels):
    sio.save_video(np.full((12, 48, 64, 3), 90, np.uint8), "sleap/day2/cage.mp4")
    for day, frame in (("day1", labels.labeled_frames[0]), ("day2", labels.labeled_frames[3])):
        sio.save_slp(sio.Labels([frame]), f"sleap/{day}/labels.slp", embed=False)
    assert list(imported("sleap/day1/labels.slp")) == ["cage/9"]
    with pytest.raises(ps.ConflictError, match="another recording called cage"):
        imported("sleap/day2/labels.slp")
    assert list(imported("sleap/day2/labels.slp", root="sleap")) == ["cage/9", "day2/cage/2"]


def test_the_cameras_of_a_sleap_session_are_the_views_of_one_pose(labels):
    frames = labels.labeled_frames[:4]
    K = np.array([[50.0, 0, 32], [0, 50, 24], [0, 0, 1]])
    cameras = [sio.Camera(K, size=(64, 48), rvec=[0, at, 0], tvec=[0, 0, 3], name=f"cam{at}") for at in range(2)]
    session = sio.RecordingSession(sio.CameraGroup(cameras))
    for frame, camera in zip(frames[::2], cameras, strict=True):
        session.add_video(frame.video, camera)
    sio.save_slp(sio.Labels(frames, sessions=[session]), "sleap/labels.slp", embed=False)
    ps.import_labels("sleap/labels.slp", "set", workers=1)
    reader = ps.ShardReader("set", rows="pose")
    assert [(row["name"], row["views"]) for row in reader] == [(f"day1/cage/{at}", ["cam0", "cam1"]) for at in (2, 9)]
    assert (reader.geometry.R, reader[0]["npz"][1]["R"].tolist()) == ("npz.R", [0, 1, 0])


def test_the_label_studio_file_that_sleap_io_writes_comes_back(labels):
    labels.remove_predictions()
    sio.save_labelstudio(sio.Labels(labels.labeled_frames[:2]), "sleap/tasks.json")
    row = imported("sleap/tasks.json")["day1/cage/9"]
    assert np.allclose(row["npz"]["keypoints"], [[[38, 5.25, 2], [7, 8, 2]], [[39, 6.25, 2], [8, 9, 2]]])
    assert row["rgb"][5, 38].max() > 100


def region(kind, label, name, x, y, **more):
    value = {"x": x, "y": y, kind: [label]} | more
    return {"id": name, "type": kind, "original_width": 64, "original_height": 48, "value": value}


def task(results, url="/data/upload/3/8f2a1b3c-my%20cat.png"):
    renders.write("images", {"my cat.png": image(1)})
    return {"id": 5, "data": {"img": url}, "annotations": [{"result": results, "was_cancelled": False}]}


CATS = [
    region("rectanglelabels", "cat", "a", 0, 0, width=50, height=100),
    region("rectanglelabels", "dog", "b", 50, 0, width=50, height=100),
    region("keypointlabels", "nose", "p", 25, 50),
    region("keypointlabels", "nose", "q", 75, 25),
]


@pytest.mark.parametrize("grouped_by", ["relations", "parents", "rectangles", "minimal"])
def test_label_studio_groups_joints_into_animals(grouped_by):
    results = json.loads(json.dumps(CATS))
    if grouped_by == "relations":
        results += [{"type": "relation", "from_id": one, "to_id": other} for one, other in ("pa", "bq")]
    if grouped_by == "parents":
        results[2]["parentID"], results[3]["parentID"] = "ab"
    tasks = [task(results), task([]) | {"id": 6, "annotations": []}]
    if grouped_by == "minimal":
        tasks = [{"img": "/data/local-files/?d=pets/my%20cat.png", "kp": [it["value"] for it in CATS]}, {"id": 6}]
    Path("tasks.json").write_text(json.dumps(tasks))
    with pytest.warns(ps.ShardWarning, match="no annotation: task 6"):
        arrays = imported("tasks.json", root="images")["my cat"]["npz"]
    assert arrays["keypoints"].tolist() == [[[16, 24, 2]], [[48, 12, 2]]]
    assert (arrays["bbox"].tolist(), arrays["category_id"].tolist()) == ([[0, 0, 32, 48], [32, 0, 32, 48]], [0, 1])


def test_joints_that_could_be_of_either_animal_are_refused():
    Path("tasks.json").write_text(json.dumps([task(CATS[2:])]))
    with pytest.raises(ps.NamingError, match="task 5: it has nose twice"):
        imported("tasks.json", root="images")


def test_label_studios_separate_labels_and_forgotten_parents():
    shapes = [
        {**it, "type": it["type"].removesuffix("labels"), "value": dict(list(it["value"].items()))} for it in CATS
    ]
    names = [{**it, "type": "labels", "value": {"labels": it["value"].pop(it["type"] + "labels")}} for it in shapes]
    shapes[2]["parentID"] = "a"
    Path("tasks.json").write_text(json.dumps([task(shapes + names)]))
    arrays = imported("tasks.json", root="images")["my cat"]["npz"]
    assert (arrays["keypoints"].tolist(), arrays["category_id"].tolist()) == ([[[16, 24, 2]], [[48, 12, 2]]], [0, 1])


def test_a_minimal_export_has_one_annotation_of_a_task_and_no_task_without():
    tasks = [{"id": 5, "img": "my cat.png", "kp": [CATS[2]["value"]], "annotation_id": number} for number in (1, 2)]
    task([])
    Path("tasks.json").write_text(json.dumps([*tasks, {"id": 6, "img": "other.png", "annotation_id": None}]))
    with quietly():
        assert list(imported("tasks.json", root="images")) == ["my cat"]


def yolo_folder(config, images="images/train", labels="labels/train", line="1 0.5 0.5 0.5 0.25 0.25 0.5 1 0 0 0"):
    files = {f"{images}/a.png": image(1), f"{images}/empty.png": image(2), f"{labels}/a.txt": line.encode()}
    config = {"kpt_shape": [2, 3], "flip_idx": [1, 0], "names": ["cat", "dog"]} | config
    renders.write("yolo", files | {"data.yaml": yaml.safe_dump(config).encode(), "train.txt": b"./images/train/a.png"})


@pytest.mark.parametrize(
    ("config", "folders"),
    [
        ({"path": "../datasets/pets", "train": "images/train", "val": "images/train"}, ()),
        ({"train": "../train/images"}, ("train/images", "train/labels")),
        ({"train": "D:\\pets\\train\\images"}, ("train/images", "train/labels")),
        ({"train": ["train.txt"]}, ()),
    ],
)
def test_yolo_keeps_classes_boxes_and_hidden_joints_and_comes_back(config, folders):
    yolo_folder(config, *folders)
    arrays = imported("yolo")["a"]["npz"]
    assert (arrays["keypoints"].tolist(), arrays["bbox"].tolist()) == ([[[16, 24, 1], [0, 0, 0]]], [[16, 18, 32, 12]])
    ps.export_yolo("set", "back")
    data = yaml.safe_load(Path("back/data.yaml").read_text())
    assert (data["names"], data["flip_idx"]) == ({0: "cat", 1: "dog"}, [1, 0])
    assert min(Path("back/labels/train").iterdir()).read_text() == "1 0.5 0.5 0.5 0.25 0.25 0.5 1 0 0 0\n"


def test_yolo_has_its_own_splits_and_labels_the_upright_photo():
    yolo_folder({"train": "images/train", "val": "images/val"})
    exif, stored = Image.Exif(), np.zeros((48, 64, 3), np.uint8)
    exif[274], stored[32:40, 12:20] = 6, 255
    renders.write("yolo", {"labels/val/b.txt": b"0 0.25 0.25 0.2 0.2 0.25 0.25 2 0 0 0"})
    Path("yolo/images/val").mkdir()
    Image.fromarray(stored).save("yolo/images/val/b.jpg", exif=exif)
    with quietly():
        assert imported("yolo", split="val")["b"]["npz"]["keypoints"][0, 0].tolist() == [16, 36, 2]
    assert len(ps.ShardReader("set")) == 2


def test_a_yolo_export_keeps_joint_names_and_never_validates_on_training_images():
    yolo_folder({"train": "images/train", "kpt_names": {0: ["left", "right"], 1: ["left", "right"]}})
    renders.write("yolo/images/train", {f"{number}.png": image(number) for number in range(3, 30)})
    imported("yolo")
    ps.export_yolo("set", "back")
    assert "val" not in yaml.safe_load(Path("back/data.yaml").read_text())
    assert "YOLO would train on them" in command("export-yolo", "set", "back", "--validation", 0.3).err
    assert command("export-yolo", "set", "back", "--validation", 0.3, "--replace").status == 0
    train, val = ({path.read_bytes() for path in Path("back/images", name).iterdir()} for name in ("train", "val"))
    assert val and len(train) + len(val) == len(train | val) == 29
    imported("back", "again")
    assert ps.ShardReader("again").geometry.joints == ("left", "right")


@pytest.mark.parametrize(
    ("line", "message"),
    [("0 0.5 0.5 0.5 0.5 1 1 2", "8 numbers"), ("7 0.5 0.5 0.5 0.5", "class 7"), ("0 30 20 9 9", "not fractions")],
)
def test_a_bad_line_of_labels_is_named(line, message):
    yolo_folder({"train": "images/train"}, line=line)
    with pytest.raises(ps.NamingError, match=f"a.txt, line 1: .*{message}"):
        imported("yolo")


def test_no_wrong_value_is_taken_for_our_bug():
    yolo_folder({"train": "images/train", "skeleton": [[0, 1]], "kpt_names": {0: ["a", "b"]}})
    config = yaml.safe_load(Path("yolo/data.yaml").read_text())
    video_task = task(CATS[2:3]) | {"meta": {"video": {"filename": ["my cat.png"], "frame_idx": 0}}}
    cases = [("yolo/data.yaml", wrong) for wrong in mutations(config)]
    cases += [("images/tasks.json", wrong) for tasks in ([task(CATS)], [video_task]) for wrong in mutations(tasks)]
    refused = 0
    for path, wrong in cases:
        Path(path).write_text(json.dumps(wrong))
        try:
            with quietly():
                ps.import_labels(path, "set", dry_run=True, workers=1)
        except ps.ShardError:
            refused += 1
    assert 100 < refused < len(cases)


def test_what_cannot_be_read_is_refused_with_a_remedy(project, monkeypatch):
    renders.write(".", {"cut.slp": b"\x89HDF", "a.h5": b"", "coco.json": b'{"images": []}', "t.csv": b"file_name\na"})
    wanted = {"cut.slp": "SLEAP file", "a.h5": "CSV beside", "coco.json": "import-coco", "t.csv": "import-table"}
    assert [name for name, text in wanted.items() if text not in command("import-labels", name, "set").err] == []
    monkeypatch.setitem(sys.modules, "sleap_io", None)
    with pytest.raises(ps.MissingError, match="extra `labels`"):
        imported("dlc")
