"""COCO files, tables and NeRF scenes as tools really write them, and exports as their consumers read them."""

import copy
import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import yaml
from PIL import Image, ImageOps
from pycocotools import mask as masks
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import pose_shards as ps
from pose_shards_builder.convert import wholebody

import renders
import rigs
from checks import command, quietly
from wrong_values import mutations

JOINT, BOX = (12, 72), [2, 60, 24, 20]


def save_turned(path, upright, orientation):
    """A photo that viewers show as `upright`."""
    exif = Image.Exif()
    exif[274] = {6: 8, 8: 6}.get(orientation, orientation)  # This one undoes the turn.
    image = Image.fromarray(upright)
    image.info["exif"] = exif.tobytes()
    stored = Image.fromarray(np.asarray(ImageOps.exif_transpose(image)))
    exif[274] = orientation
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    stored.save(path, exif=exif, quality=95)


def marked():
    upright = np.zeros((96, 48, 3), np.uint8)
    upright[68:77, 8:17] = 255
    return upright


def document(name="a.jpg", size=(48, 96), **changes):
    annotation = {"id": 1, "image_id": 7, "category_id": 1, "bbox": BOX, "area": 300, "iscrowd": 0}
    annotation |= {"keypoints": [*JOINT, 2, 0, 0, 0], "num_keypoints": 1}
    return {
        "info": {},
        "images": [{"id": 7, "file_name": name, "width": size[0], "height": size[1]}],
        "annotations": [{key: value for key, value in (annotation | changes).items() if value is not None}],
        "categories": [{"id": 1, "name": "fish", "keypoints": ["head", "tail"], "skeleton": [[1, 2]]}],
    }


def imported(coco, dest="set", **options):
    if not Path("photos").exists():
        save_turned("photos/a.jpg", marked(), 1)
    Path("a.json").write_text(json.dumps(coco))
    ps.import_coco("a.json", "photos", dest, workers=1, **options)
    return ps.ShardReader(dest)


def exported(source, dest="coco"):
    ps.export_coco(source, dest)
    return json.loads(Path(dest, "annotations.json").read_text())


def precision(folder, joints, kind="keypoints"):
    """Of the annotations, scored against themselves."""
    truth = COCO(f"{folder}/annotations.json")
    scoring = COCOeval(truth, truth.loadRes([dict(found, score=1) for found in truth.anns.values()]), kind)
    scoring.params.kpt_oks_sigmas = np.full(joints, 0.05)
    scoring.evaluate()
    scoring.accumulate()
    scoring.summarize()
    return scoring.stats[0]


def as_ultralytics_reads(folder):
    """Each image and its labels, after the checks of Ultralytics' loader."""
    data = yaml.safe_load(Path(folder, "data.yaml").read_text())
    assert "path" not in data and list(data["names"]) == list(range(len(data["names"])))
    joints, columns = data["kpt_shape"]
    assert sorted(data.get("flip_idx", range(joints))) == list(range(joints))
    pairs = []
    for path in sorted(Path(folder, data["train"]).iterdir()):
        with Image.open(path) as image:
            assert {image.format.lower(), path.suffix[1:]} <= {
                "bmp",
                "jpeg",
                "jpg",
                "mpo",
                "png",
                "tif",
                "tiff",
                "webp",
            }
            assert min(image.size) > 9
        text = Path("/labels/".join(str(path).rsplit("/images/", 1))).with_suffix(".txt").read_text()
        labels = np.array([line.split() for line in text.splitlines()], float).reshape(-1, 5 + joints * columns)
        points = labels[:, 5:].reshape(-1, columns)[:, :2]
        assert (labels >= 0).all() and (labels[:, 1:5] <= 1).all() and (points <= 1).all()
        assert (labels[:, 0] < len(data["names"])).all()
        pairs.append((cv2.imread(str(path)), labels))
    return data, pairs


def is_marked(pixels, x, y):
    return pixels[round(y), round(x)].min() > 200


@pytest.mark.slow
@pytest.mark.parametrize("extension", ["jpg", "png"])
@pytest.mark.parametrize("labelled", ["upright", "stored"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_labels_and_pixels_agree_for_every_exif_orientation(orientation, labelled, extension):
    name = f"a.{extension}"
    save_turned(f"photos/{name}", marked(), orientation)
    stored = np.asarray(Image.open(f"photos/{name}"))
    y, x = np.argwhere(stored[..., 0] > 128).mean(0).round().tolist()
    coco = document(name)
    if labelled == "stored":
        coco = document(name, stored.shape[1::-1], keypoints=[x, y, 2, 0, 0, 0], bbox=[x - 6, y - 6, 12, 14])
    with quietly():
        if orientation in (2, 3, 4):
            with pytest.raises(ps.UsageError, match=r"image 7.*orientation.*--exif upright"):
                imported(coco)
        reader = imported(coco, exif=labelled if orientation in (2, 3, 4) else None)
    assert ps.ShardReader("set", decode=False)[0]["rgb"] == Path("photos", name).read_bytes()
    assert reader[0]["npz"]["keypoints"].tolist() == [[[x, y, 2], [0, 0, 0]]]
    left, top, width, height = reader[0]["npz"]["bbox"][0]
    assert left < x < left + width and top < y < top + height
    crop = reader.instances().crop(64, box="bbox", rotate=30)[0]
    assert is_marked(crop["rgb"], *crop["npz"]["keypoints"][0, :2])

    back = exported("set")
    [record], [annotation] = back["images"], back["annotations"]
    seen = np.asarray(ImageOps.exif_transpose(Image.open(Path("coco/images", record["file_name"]))))
    assert annotation == coco["annotations"][0] and seen.shape[:2] == (record["height"], record["width"])
    assert is_marked(seen, *annotation["keypoints"][:2])
    ps.export_yolo("set", "yolo")
    [(seen, [label])] = as_ultralytics_reads(shutil.move("yolo", "moved"))[1]
    assert is_marked(seen, *label[5:7] * seen.shape[1::-1])
    assert (np.abs(label[5:7] - label[1:3]) < label[3:5] / 2).all()


def test_a_photo_whose_size_cannot_tell_goes_with_the_others_and_an_edit_is_turned_back():
    save_turned("photos/a.jpg", marked(), 6)
    save_turned("photos/b.jpg", marked(), 3)
    coco = document()
    coco["images"].append(coco["images"][0] | {"id": 8, "file_name": "b.jpg"})
    coco["annotations"].append(coco["annotations"][0] | {"id": 2, "image_id": 8})
    with quietly():
        rows = list(imported(coco))
        assert all(is_marked(row["rgb"], *row["npz"]["keypoints"][0, 0, :2]) for row in rows)
        rows[0]["npz"]["keypoints"][0, 1] = 0, 0, 2
        renders.write("edit", {"pose_7/npz/view_00.npz": renders.npz(**rows[0]["npz"])})
        ps.pack("edit", "set", update=True)
    annotation = exported("set")["annotations"][0]
    assert (annotation["keypoints"], annotation["num_keypoints"]) == ([*JOINT, 2, 47, 0, 2], 2)


@pytest.mark.parametrize(
    "changes",
    [
        {"image_id": "7", "category_id": "1", "iscrowd": "0", "area": "300"},
        {"bbox": list(map(str, BOX)), "keypoints": ["12", "72.0", "2", "0", "0", "0"]},
        {"keypoints": [[*JOINT, 2], [0, 0, 0]]},
        {"keypoints": [list(JOINT), [None, None]]},
        {"keypoints": [*JOINT, 2, None, None, None]},
        {"keypoints": [*JOINT, 0, 0]},
        {"id": None, "num_keypoints": None, "iscrowd": None},
        {"id": 0, "num_keypoints": 0},
        {"bbox": None, "area": 0, "segmentation": [[2, 60, 26, 60, 26, 65, 2, 80]]},
    ],
)
def test_other_spellings_of_an_annotation_give_the_same_export(changes):
    imported(document(**changes))
    back = exported("set")
    back["annotations"][0].pop("segmentation", None)
    assert back == document() and precision("coco", 2) == pytest.approx(1)


@pytest.mark.parametrize(
    "changes", [{"skeleton": [[0, 1]]}, {"skeleton": [["head", "tail"]]}, {"skeleton": [["1", "2"]]}, {"keypoints": 2}]
)
def test_other_spellings_of_a_skeleton_give_its_bones(changes):
    coco = document()
    coco["categories"][0] |= changes
    assert imported(coco).geometry.bones == ((0, 1),)
    [category] = exported("set")["categories"]
    assert (category["skeleton"], len(category["keypoints"])) == ([[1, 2]], 2)


def test_a_file_with_no_categories_and_no_boxes_can_be_scored():
    coco = document(bbox=None, area=None, keypoints=[10, 20, 2, 30, 60, 1])
    del coco["categories"]
    assert imported(coco)[0]["npz"]["bbox"].tolist() == [[10, 20, 20, 40]]
    [annotation] = exported("set")["annotations"]
    assert (annotation["bbox"], annotation["area"]) == ([10, 20, 20, 40], 0.53 * 800)
    assert precision("coco", 2) == pytest.approx(precision("coco", 2, "bbox")) == 1


@pytest.mark.parametrize("compressed", [False, True])
def test_the_area_is_that_of_the_mask_also_in_a_crop(compressed):
    mask = np.asfortranarray(np.random.default_rng(0).random((96, 48)) < 0.02 * np.arange(48), np.uint8)
    edges = np.flatnonzero(np.diff(mask.ravel("F"), prepend=0, append=2))
    counts = masks.encode(mask)["counts"].decode() if compressed else np.diff(edges, prepend=0).tolist()
    reader = imported(document(area=None, segmentation={"size": [96, 48], "counts": counts}))
    assert exported("set")["annotations"][0]["area"] == mask.sum()
    assert exported(reader.crop((48, 24)), "half")["annotations"][0]["area"] == pytest.approx(mask.sum() / 4)


def test_wholebody_keeps_all_its_joints_through_a_mirror_and_both_exports():
    points = np.c_[np.random.default_rng(0).integers(5, 40, (119, 2)), [2] * 119].astype(float)
    parts = dict(zip((part.key for part in wholebody.PARTS), np.split(points[3:], [6, 74, 95]), strict=True))
    coco = document(keypoints=points[:3].ravel().tolist(), num_keypoints=3)
    coco["annotations"][0] |= {key: part.ravel().tolist() for key, part in parts.items()}
    coco["categories"][0]["keypoints"] = ["nose", "left_ankle", "right_ankle"]
    reader = imported(coco)
    joints = reader.geometry.joints
    assert reader[0]["npz"]["keypoints"].tolist() == [points.tolist()] and exported("set") == coco
    mirrored = reader.crop((96, 48), flip=1)
    moved = dict(zip(joints, mirrored[0]["npz"]["keypoints"][0].tolist(), strict=True))
    twins = {"left_heel": "right_heel", "face-0": "face-16", "face-37": "face-44", "face-8": "face-8"}
    for one, other in (twins | {"face-55": "face-59", "left_thumb2": "right_thumb2"}).items():
        x, y, _ = points[joints.index(other)]
        assert moved[one] == pytest.approx([47 - x, y, 2])
    [annotation] = exported(mirrored, "mirrored")["annotations"]
    assert (len(annotation["keypoints"]), annotation["face_kpts"][:3]) == (9, moved["face-0"])
    ps.export_yolo("set", "yolo")
    assert as_ultralytics_reads("yolo")[0]["kpt_shape"] == [119, 3]


def test_an_export_of_other_joints_names_those():
    back = exported(imported(document()).skeleton(["fin", "tail", "head"]))
    assert back["categories"][0]["keypoints"] == ["fin", "tail", "head"]
    assert back["annotations"][0]["keypoints"] == [0, 0, 0, 0, 0, 0, *JOINT, 2]


def test_resized_images_can_get_labels_that_fit():
    coco = document(size=(96, 192), keypoints=[24, 144, 2, 0, 0, 0], bbox=[4, 120, 48, 40], area=1200)
    with pytest.raises(ps.UsageError, match="--rescale"):
        imported(coco)
    imported(coco, "as_given", rescale=False)
    assert ps.ShardReader("as_given")[0]["npz"]["keypoints"][0, 0].tolist() == [24, 144, 2]
    imported(coco, rescale=True)
    assert exported("set") == document()


@pytest.mark.parametrize(
    "name", [".\\a.jpg", "..\\..\\uploads\\3\\a.jpg", "/srv/uploads/a.jpg", "D:\\shoot\\A.JPG", "photos/a.jpg"]
)
def test_a_path_of_another_machine_is_found_by_its_end(name):
    assert len(imported(document(name))) == 1
    Path("t.csv").write_text(f"file_name\n{name}")
    assert ps.import_table("t.csv", "table", root="photos", workers=1).added == 1


def test_the_end_of_a_path_never_stands_in_for_another_file():
    coco = document("/cam1/a.jpg")
    coco["images"].append({"id": 8, "file_name": "/cam2/a.jpg"})
    with pytest.raises(ps.NamingError, match="would both be"):
        imported(coco)
    Path("photos/cam1").mkdir()
    shutil.copy("photos/a.jpg", "a.jpg")
    for name, message in (("cam1/a.jpg", "is missing"), ("/srv/cam1/a.jpg", "is outside"), ("../a.jpg", "is outside")):
        with pytest.raises(ps.ShardError, match=message):
            imported(document(name))


def test_the_option_that_a_refusal_names_leaves_missing_files_out():
    coco = document()
    imported(coco, "whole")
    coco["images"].append({"id": 8, "file_name": "gone.jpg"})
    Path("a.json").write_text(json.dumps(coco))
    Path("photos/t.csv").write_text("file_name\na.jpg\ngone.jpg")
    frames = [{"file_path": name, "transform_matrix": np.eye(4).tolist()} for name in ("a.jpg", "gone.jpg")]
    Path("photos/transforms.json").write_text(json.dumps({"fl_x": 50, "frames": frames}))
    for words in (["import-coco", "a.json", "photos"], ["import-table", "photos/t.csv"], ["import-nerf", "photos"]):
        assert "--skip-missing" in command(*words, words[0]).err
        assert "gone.jpg" in command(*words, words[0], "--skip-missing").err
        assert len(ps.ShardReader(words[0])) == 1


def test_yolo_gets_no_root_category_and_only_formats_that_it_reads():
    coco = document("a.gif")
    coco["categories"][0]["supercategory"] = "pets"
    coco["categories"] += [{"id": 2, "name": "cat", "supercategory": "cat"}]
    coco["categories"].insert(0, {"id": 0, "name": "pets", "supercategory": "none"})
    coco["images"].append({"id": 8, "file_name": "b.ppm"})
    Path("photos").mkdir()
    for name in ("a.gif", "b.ppm"):
        Image.new("RGB", (48, 96), (200, 0, 0)).save(f"photos/{name}")
    with quietly():
        ps.export_yolo(imported(coco), "yolo")
    data, pairs = as_ultralytics_reads("yolo")
    assert (data["names"], pairs[0][1][0, 0]) == ({0: "fish", 1: "cat"}, 0)
    assert [pixels[0, 0].tolist() for pixels, _ in pairs] == [[0, 0, 200]] * 2


@pytest.mark.slow
def test_no_wrong_value_in_a_coco_file_is_taken_for_our_bug():
    coco = document(segmentation=[[1, 2, 3, 4, 5, 9]], foot_kpts=[1, 2, 2] * 6)
    for number, wrong in enumerate(mutations(coco)):
        try:
            with quietly():
                imported(wrong, f"set{number}", rescale=True)
                ps.export_coco(f"set{number}", f"coco{number}")
                ps.export_yolo(f"set{number}", f"yolo{number}")
        except ps.ShardError:
            pass
    assert number > 100


@pytest.mark.parametrize(
    ("cells", "options", "values"),
    [
        (["1,234.5", "987.5"], {}, [1234.5, 987.5]),
        (["1,234,567", "1,000"], {}, [1234567, 1000]),
        (["1,234", "5"], {"decimal": "."}, [1234, 5]),
        (["1.234,5", "2,25"], {"decimal": ","}, [1234.5, 2.25]),
        (["1,234", "5"], {}, None),
        (["1,5", "2,25"], {}, None),
    ],
)
def test_thousands_marks_give_numbers_or_a_warning_that_names_the_option(cells, options, values):
    save_turned("a.jpg", marked(), 1)
    Path("t.csv").write_text("file_name,far\n" + "".join(f'a.jpg,"{cell}"\n' for cell in cells))
    if values is None:
        with pytest.warns(ps.ShardWarning, match="far stays text.*--decimal"):
            ps.import_table("t.csv", "set", workers=1)
    else:
        ps.import_table("t.csv", "set", workers=1, **options)
    assert ps.ShardReader("set")[0]["meta"]["far"] == (values or cells)


@pytest.mark.parametrize("name", ["t.jsonl", "t.csv"])
def test_a_list_of_files_gives_a_column_for_each(name):
    renders.write(".", {f"{number}.png": renders.png(np.full((4, 4), number, "u1")) for number in range(3)})
    Path("t.jsonl").write_text(json.dumps({"file_name": "0.png", "side_file_names": ["1.png", "2.png"]}))
    Path("t.csv").write_text('file_name,side_file_names\n0.png,"[""1.png"", ""2.png""]"')
    ps.import_table(name, "set", workers=1)
    assert [ps.ShardReader("set")[0][column].max() for column in ("rgb", "side_0", "side_1")] == [0, 1, 2]


@pytest.mark.parametrize("other", ["ZO\u00cb", "Zoe\u0308", "Zo\u00eb.", "\uff3ao\u00eb"])
def test_two_spellings_of_a_name_stay_two_poses_with_a_warning(other):
    save_turned("a.jpg", marked(), 1)
    Path("table.csv").write_text(f"file_name,animal,camera\na.jpg,Zo\u00eb,front\na.jpg,{other},side\n", "utf-8")
    with pytest.warns(ps.ShardWarning, match="has both .* as animal"):
        report = ps.import_table("table.csv", "set", pose="animal", view="camera", workers=1)
    assert len({row["pose_id"] for row in ps.ShardReader("set")}) == 2, report


FRAME = {"file_path": "images/a.png", "transform_matrix": np.eye(4).tolist()}


def scene(frame=(), folder="images", **keys):
    renders.write("scene", {f"{folder}/a.png": renders.png(np.zeros((48, 64, 3), "u1"))})
    Path("scene/transforms.json").write_text(json.dumps({"fl_x": 50, "frames": [FRAME | dict(frame)]} | keys))
    ps.import_nerf("scene", "set", workers=1, replace=True)
    return ps.ShardReader("set")


@pytest.mark.parametrize(
    ("frame", "folder", "keys", "K"),
    [
        ({"camera_angle_x": 2 * np.arctan(0.32)}, "images", {"fl_y": 60}, [100, 120, 32, 24]),
        ({"x_fov": 90}, "images", {}, [32, 32, 32, 24]),
        ({"fl_x": "70"}, "images", {"fl_y": 60, "cx": "30"}, [70, 60, 30, 24]),
        ({}, "images", {"w": 128, "h": 96, "cx": 60, "cy": 50}, [25, 25, 30, 25]),
        ({}, "images_4", {"w": 256, "h": 192, "cx": 120}, [12.5, 12.5, 30, 24]),
        ({}, "images_4", {"cx": 120}, [12.5, 12.5, 30, 24]),
    ],
)
def test_a_camera_fits_its_frame_and_the_image_that_is_shipped(frame, folder, keys, K):
    assert scene(frame, folder, **keys)[0]["npz"]["K"][[0, 1, 0, 1], [0, 1, 2, 2]].tolist() == pytest.approx(K)


def test_a_lens_is_read_in_every_form():
    assert scene(distortion_params=[1, 2, 3, 0, 5, 6])[0]["npz"]["distortion"].tolist() == [1, 2, 5, 6, 3]
    assert scene({"k1": 9}, distortion_params=[1, 2, 3, 0, 5, 6])[0]["npz"]["distortion"][0] == 9
    assert scene(camera_model="FULL_OPENCV", k4=4, k6=6)[0]["npz"]["distortion"].tolist() == [0] * 5 + [4, 0, 6]


@pytest.mark.parametrize(
    "keys",
    [
        {"latlong": True}, {"equirectangular": True}, {"ftheta_p0": 0.1}, {"camera_model": "EQUIRECTANGULAR"},
        {"rolling_shutter": [0, 0, 1]}, {"distortion_params": [0, 0]}, {"k4": 0.1}, {"cx": [1]}, {"sk_x": 0.5},
    ],
)  # fmt: skip
def test_a_key_that_no_pinhole_can_follow_is_refused_by_name(keys):
    with pytest.raises(ps.NamingError, match=f"frame 0: .*{next(iter(keys))}"):
        scene(**keys)


def test_a_small_depth_map_stays_as_it_is_and_gets_a_camera_and_a_copy_that_fits():
    depth = np.repeat([[1000, 3000]], 8, 1).repeat(12, 0).astype("u2")
    renders.write("scene", {"d.png": renders.png(depth)})
    with pytest.warns(ps.ShardWarning, match="depth_original"):
        reader = scene({"depth_file_path": "d.png"})
    assert ps.ShardReader("set", decode=False)[0]["depth_original"] == renders.png(depth)
    assert reader[0]["npz"]["depth_original_K"][0].tolist() == [12.5, 0, 8]
    crop = reader.crop((24, 32))[0]
    assert crop["depth"][12, [15, 16]].tolist() == [1000, 3000]
    with pytest.raises(ps.NamingError, match="integer_depth_scale"):
        scene({"depth_file_path": "d.png"}, integer_depth_scale=[1])


@pytest.mark.parametrize("orientation", [6, 8])
def test_the_camera_of_an_upright_photo_is_turned_to_its_stored_pixels(orientation):
    geometry = rigs.geometry(True, axes="opengl", direction="camera_to_world", pixel_center=0.5)
    view = next(rigs.poses(geometry, fy=80))[0]
    arrays = view["npz.npz"]
    save_turned("scene/a.png", view["rgb.png"], orientation)
    frame = {"file_path": "a.png", "transform_matrix": arrays["E"].tolist(), "w": 80, "h": 60}
    frame |= {"fl_x": 90, "fl_y": 80, "cx": 41.2, "cy": 28.7}
    frame |= dict(zip(("k1", "k2", "p1", "p2", "k3"), arrays["dist"], strict=True))
    Path("scene/transforms.json").write_text(json.dumps({"frames": [frame]}))
    with quietly():
        ps.import_nerf("scene", "set", workers=1)
    reader = ps.ShardReader("set")
    with_points = ps.Geometry.from_dict(reader.geometry.as_stored() | {"keypoints3d": "points"})
    x, y = arrays["kp2d"].T
    wanted = np.c_[y, 80 - x] if orientation == 6 else np.c_[60 - y, x]
    assert np.allclose(with_points.project(reader[0] | {"points": arrays["kp3d"]}), wanted)


def test_a_split_that_was_never_rendered_is_left_out():
    scene()
    test_frames = [FRAME | {"file_path": "test/a.png"}]
    Path("scene/transforms_test.json").write_text(json.dumps({"fl_x": 50, "frames": test_frames}))
    with pytest.warns(ps.ShardWarning, match="transforms_test.json"):
        ps.import_nerf("scene", "again", workers=1)
    assert list(ps.info("again")["splits"]) == ["train"]


def test_no_wrong_value_in_a_scene_is_taken_for_our_bug():
    scene()
    keys = dict.fromkeys(("fl_x", "cx", "k1", "integer_depth_scale"), 1) | {"w": 64, "h": 48, "camera_angle_y": 1}
    frame = copy.deepcopy(FRAME) | {"depth_file_path": "images/a.png", "distortion_params": [0] * 6}
    for number, wrong in enumerate(mutations(keys | {"camera_model": "OPENCV", "frames": [frame]})):  # noqa: B007
        Path("scene/transforms.json").write_text(json.dumps(wrong))
        try:
            with quietly():
                ps.import_nerf("scene", "set", dry_run=True, replace=True, workers=1)
        except ps.ShardError:
            pass
    assert number > 100
