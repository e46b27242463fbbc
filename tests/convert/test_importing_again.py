"""A project gives the same labels by name, however it is split into parts and in whatever order those are imported."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import sleap_io as sio
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import pose_shards as ps

import renders
from checks import ROOT, quietly

JOINTS, CLASSES = ["snout", "paw", "tail"], ["cat", "dog"]
FRAMES = [(video, number) for video in ("day1/cage", "day2/cage") for number in (1, 4, 7)]


def shade(frame):
    return 30 + 35 * FRAMES.index(frame)


def point(frame, joint):
    """Each is a fraction of 64 x 48 that a float holds exactly."""
    return [8.0 + 4 * FRAMES.index(frame), 6.0 + 12 * JOINTS.index(joint)]


def class_of(frame):
    return CLASSES[frame[1] % 2]


def photo(frame):
    return renders.png(np.full((48, 64, 3), shade(frame), np.uint8))


def stem(frame):
    return f"{frame[0].replace('/', '_')}_{frame[1]}"


def deeplabcut(root, frames, joints, classes):
    for video in {video for video, _ in frames}:
        folder = f"labeled-data/{video.replace('/', '_')}"
        lines = ["scorer" + ",me,me" * 3, "bodyparts" + "".join(f",{joint},{joint}" for joint in joints)]
        lines.append("coords" + ",x,y" * 3)
        for frame in (frame for frame in frames if frame[0] == video):
            renders.write(root, {f"{folder}/img{frame[1]}.png": photo(frame)})
            cells = [number for joint in joints for number in point(frame, joint)]
            lines.append(",".join([f"{folder}/img{frame[1]}.png", *map(str, cells)]))
        renders.write(root, {f"{folder}/CollectedData_me.csv": "\n".join(lines).encode()})
    return ps.import_labels, [root]


def sleap(root, frames, joints, classes):
    skeleton, labelled = sio.Skeleton(list(joints)), []
    for name in {video for video, _ in frames}:
        pixels = np.zeros((8, 48, 64, 3), np.uint8)
        for frame in (frame for frame in FRAMES if frame[0] == name):
            pixels[frame[1]] = shade(frame)
        Path(root, name).parent.mkdir(parents=True)
        sio.save_video(pixels, f"{root}/{name}.mp4")
        video = sio.Video.from_filename(f"{root}/{name}.mp4")
        for frame in (frame for frame in frames if frame[0] == name):
            instance = sio.Instance.from_numpy(np.array([point(frame, joint) for joint in joints]), skeleton)
            labelled.append(sio.LabeledFrame(video, frame[1], [instance]))
    sio.save_slp(sio.Labels(labelled), f"{root}/labels.slp", embed=False)
    return ps.import_labels, [f"{root}/labels.slp"]


def label_studio(root, frames, joints, classes):
    tasks = []
    for frame in frames:
        renders.write(root, {f"{stem(frame)}.png": photo(frame)})
        values = [{"x": 0, "y": 0, "width": 100, "height": 100, "rectanglelabels": [class_of(frame)]}]
        for joint in joints:
            x, y = point(frame, joint)
            values.append({"x": x / 64 * 100, "y": y / 48 * 100, "keypointlabels": [joint]})
        size = {"original_width": 64, "original_height": 48}
        results = [{"id": str(at), "type": list(value)[-1], "value": value} | size for at, value in enumerate(values)]
        tasks.append({"id": len(tasks), "data": {"img": f"{stem(frame)}.png"}, "annotations": [{"result": results}]})
    Path(root, "tasks.json").write_text(json.dumps(tasks))
    return ps.import_labels, [f"{root}/tasks.json"]


def yolo(root, frames, joints, classes):
    for frame in frames:
        numbers = [value for joint in joints for value in (*np.divide(point(frame, joint), (64, 48)), 2)]
        line = " ".join(map(str, [classes.index(class_of(frame)), 0.5, 0.5, 1, 1, *numbers])).encode()
        renders.write(root, {f"images/train/{stem(frame)}.png": photo(frame), f"labels/train/{stem(frame)}.txt": line})
    config = {"train": "images/train", "kpt_shape": [3, 3], "names": classes, "kpt_names": {0: joints, 1: joints[:]}}
    Path(root, "data.yaml").write_text(yaml.safe_dump(config))
    return ps.import_labels, [root]


def coco(root, frames, joints, classes):
    categories = [{"id": 1 + at, "name": name, "keypoints": joints} for at, name in enumerate(classes)]
    images, annotations = [], []
    for frame in frames:
        renders.write(root, {f"{stem(frame)}.png": photo(frame)})
        number, keypoints = FRAMES.index(frame), [value for joint in joints for value in (*point(frame, joint), 2)]
        images.append({"id": number, "file_name": f"{stem(frame)}.png", "width": 64, "height": 48})
        labels = {"keypoints": keypoints, "bbox": [0, 0, 64, 48], "category_id": 1 + classes.index(class_of(frame))}
        annotations.append({"id": number, "image_id": number} | labels)
    document = {"images": images, "annotations": annotations, "categories": categories}
    Path(root, "coco.json").write_text(json.dumps(document))
    return ps.import_coco, [f"{root}/coco.json", root]


def table(root, frames, joints, classes):
    lines = [",".join(["file_name", *joints])]
    for frame in frames:
        renders.write(root, {f"{stem(frame)}.png": photo(frame)})
        lines.append(",".join([f"{stem(frame)}.png", *(str(point(frame, joint)[1]) for joint in joints)]))
    Path(root, "metadata.csv").write_text("\n".join(lines))
    return ps.import_table, [f"{root}/metadata.csv"]


def nerf(root, frames, joints, classes):
    for frame in frames:
        scene = {"fl_x": 50, "frames": [{"file_path": "0.png", "transform_matrix": np.eye(4).tolist()}]}
        files = {"0.png": photo(frame), "transforms.json": json.dumps(scene).encode()}
        renders.write(f"{root}/{stem(frame)}", files)
    return ps.import_nerf, [root]


def run(tool, dest, frames, joints=JOINTS, classes=CLASSES):
    function, sources = tool(tempfile.mkdtemp(dir=Path.cwd()), frames, list(joints), list(classes))
    with quietly():
        return function(*sources, dest, workers=1)


def labels_by_name(source):
    reader = ps.ShardReader(source)
    names = {each["id"]: each["name"] for each in (reader.metadata or {}).get("coco", {}).get("categories", ())}
    found = {}
    for row in reader:
        labels = {"frame": round((row["rgb"].mean() - 30) / 35)}
        if reader.geometry.keypoints2d:
            labels |= dict(
                zip(reader.geometry.joints, row["npz"]["keypoints"][0, :, :2].round(6).tolist(), strict=True)
            )
            labels["classes"] = [names[number] for number in row["npz"].get("category_id", ())]
        else:
            labels |= {joint: (row.get("meta") or {}).get(joint) for joint in JOINTS}
        found[row.get("name") or row["pose_id"]] = labels
    return found


PARTS = st.tuples(
    st.lists(st.sampled_from(FRAMES), min_size=1, unique=True), st.permutations(JOINTS), st.permutations(CLASSES)
)


@pytest.mark.slow
@pytest.mark.parametrize("tool", [deeplabcut, sleap, label_studio, yolo, coco, table, nerf])
@settings(max_examples=5, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(parts=st.lists(PARTS, min_size=2, max_size=3))
def test_parts_in_any_order_give_the_labels_of_the_whole(tool, parts):
    whole, in_parts = (tempfile.mkdtemp(dir=".") for _ in range(2))
    seen = set()
    for frames, joints, classes in parts:
        assert run(tool, in_parts, frames, joints, classes).added == len(set(frames) - seen)
        seen |= set(frames)
    run(tool, whole, sorted(seen))
    found = labels_by_name(in_parts)
    assert found == labels_by_name(whole)
    assert sorted(labels["frame"] for labels in found.values()) == sorted(map(FRAMES.index, seen))
    if tool not in (table, nerf):
        assert all(
            labels[joint] == point(FRAMES[labels["frame"]], joint) for labels in found.values() for joint in JOINTS
        )


def test_a_new_joint_is_unlabelled_in_the_stored_frames():
    run(sleap, "set", FRAMES[:1], JOINTS[:2])
    run(sleap, "set", FRAMES[1:2], JOINTS[::-1])
    first, second = labels_by_name("set").values()
    assert (first["paw"], first["tail"], second["tail"]) == (point(FRAMES[0], "paw"), [0, 0], point(FRAMES[1], "tail"))


def test_the_skeleton_of_another_animal_is_refused():
    run(sleap, "set", FRAMES[:1], JOINTS[:2])
    with pytest.raises(ps.ConflictError, match="joints"):
        run(sleap, "set", FRAMES[1:2], JOINTS[2:])


@pytest.mark.parametrize(("tool", "old_names"), [(sleap, ["cage/1", "cage/4"]), (table, [0, 1])])
def test_a_set_that_the_last_release_imported_keeps_its_names_and_gains_only_new_frames(tool, old_names):
    shutil.copytree(ROOT / f"tests/data/release_3/imported_{tool.__name__}", "set")
    assert run(tool, "set", FRAMES[::-1]).added == 4
    found = labels_by_name("set")
    assert (len(found), [found[name]["frame"] for name in old_names]) == (6, [0, 1])
