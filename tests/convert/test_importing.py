"""COCO, tables and NeRF scenes in; COCO and YOLO out."""

import contextlib
import datetime
import io
import json
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import yaml
from PIL import Image

import pose_shards as ps
from pose_shards_builder.geometry.joint_names import guess_flip_pairs

import renders
import rigs
from checks import assert_same, command


def jpeg(shade, size=(64, 48)):
    Image.new("RGB", size, (shade, 0, 0)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def annotation(number, image, points=None, category=1, **more):
    record = {"id": number, "image_id": image, "category_id": category, "bbox": [4, 6.25, 40, 30], "area": 700.5}
    record |= {"keypoints": points, "num_keypoints": sum(map(bool, points[2::3]))} if points else {}
    return record | {"iscrowd": 0} | more


@pytest.fixture
def coco():
    joints = {"keypoints": ["nose", "left_eye", "right_eye"], "skeleton": [[1, 2], [1, 3]]}
    document = {
        "info": {"year": 2017},
        "rig": ["a key of the set's own"],
        "images": [
            {"id": n, "file_name": name, "width": 64, "height": 48, "crowdIndex": 0.1}
            for n, name in ((9, "a.jpg"), (25, "deep/b.JPG"), (581929, "empty.jpg"))
        ],
        "annotations": [
            annotation(7, 9, [10, 12, 2, 20.5, 14, 1, 0, 0, 0], segmentation=[[1, 2, 3.5, 4, 5, 6]]),
            annotation(900100000009, 9, [0] * 9, iscrowd=1, segmentation={"counts": [5, 3], "size": [48, 64]}),
            annotation(3, 9, [30, 20, 2, 33, 18, 2, 70, 18, 1], track="007"),
            annotation(12, 25, [8, 9, 2, 10, 30, 2, 40, 31, 2]),
        ],
        "categories": [{"id": 1, "name": "person"} | joints, {"id": 18, "name": "ball: red"}],
    }
    renders.write("images", {each["file_name"]: jpeg(each["id"] % 256) for each in document["images"]})
    Path("coco.json").write_text(json.dumps(document))
    return document


def import_coco(document, dest="shards", **options):
    Path("coco.json").write_text(json.dumps(document))
    return ps.import_coco("coco.json", "images", dest, **{"workers": 1} | options)


def exported(source, dest="out", **options):
    ps.export_coco(source, dest, **options)
    return json.loads(Path(dest, "annotations.json").read_text())


def own_precision(path, joints):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    truth = COCO(path)
    found = [each | {"score": 1} for each in truth.anns.values() if each.get("num_keypoints") and not each["iscrowd"]]
    scoring = COCOeval(truth, truth.loadRes(found), "keypoints")
    scoring.params.kpt_oks_sigmas = np.full(joints, 0.05)
    scoring.evaluate()
    scoring.accumulate()
    scoring.summarize()
    return scoring.stats[0]


@pytest.mark.parametrize("layout", ["tree", "webdataset"])
@pytest.mark.filterwarnings("ignore:Plain datasets")
def test_coco_comes_back_as_it_was(coco, layout):
    assert command("import-coco", "coco.json", "images", "shards", "--layout", layout, "--workers", 2).status == 0
    assert command("export-coco", "shards", "out").status == 0
    assert_same(json.loads(Path("out/annotations.json").read_text()), coco)
    assert renders.contents("out/images") == renders.contents("images")
    assert import_coco(coco).unchanged == 3


def test_coco_gives_arrays_a_skeleton_and_top_down_rows(coco):
    import_coco(coco)
    shards = ps.ShardReader("shards")
    assert [(row["pose_id"], row["npz"]["keypoints"].shape) for row in shards] == [
        (9, (3, 3, 3)), (25, (1, 3, 3)), (581929, (0, 3, 3)),
    ]  # fmt: skip
    assert (shards.geometry.bones, shards.geometry.flip_pairs) == (((0, 1), (0, 2)), ((1, 2),))
    batch = ps.collate(list(shards.instances().crop((32, 24), box="bbox", rotate=20, flip=0.5)))
    assert (batch["rgb"].shape, batch["npz"]["keypoints"].shape) == ((3, 32, 24, 3), (3, 3, 3))
    assert batch["npz"]["id"].tolist() == batch["coco"]["annotations"]["id"].tolist() == [7, 3, 12]
    assert ps.check(shards).ok and shards.show([9, 581929]).height > 300


def test_several_skeletons_and_odd_records_come_back_too(coco):
    coco["categories"].append({"id": 5, "name": "bird", "keypoints": ["l_wing", "r_wing"], "skeleton": []})
    coco["annotations"] += [annotation(40, 25, [1, 2, 2, 3, 4, 1], 5), annotation(41, 25, category=18)]
    del coco["annotations"][-2]["area"]
    for record in (*coco["images"], *coco["annotations"]):
        key = "image_id" if "image_id" in record else "id"
        record[key] = f"photo-{record[key]}"
    import_coco(coco)
    coco["annotations"][-2]["area"] = 1200 * 0.53
    assert exported("shards") == coco
    shards = ps.ShardReader("shards")
    assert shards.pose("photo-25")["npz"][0]["keypoints"][1].tolist() == [[1, 2, 2], [3, 4, 1], [0, 0, 0]]
    with pytest.raises(ps.UsageError, match="flip_pairs"):
        shards.instances().crop(8, flip=0.5)


def test_ids_that_lie_far_apart_do_not_get_a_shard_each(coco):
    coco |= {"images": [{"id": n * 10**9, "file_name": "a.jpg"} for n in range(120)], "annotations": []}
    assert len(import_coco(coco).shards) == 1
    assert [each["id"] for each in exported("shards")["images"]] == [n * 10**9 for n in range(120)]


def test_a_subset_keeps_its_ids_and_an_edit_reaches_the_export(coco):
    import_coco(coco)
    found = exported(ps.ShardReader("shards").instances().where({"npz.id": [3, 12]}), "some")
    assert (found["images"], found["annotations"]) == (coco["images"][:2], coco["annotations"][2:])
    npz = ps.ShardReader("shards")[1]["npz"]
    npz["keypoints"][0, 0, 0] = 8.5
    renders.write("fix", {"pose_000025/npz/view_00.npz": renders.npz(**npz)})
    ps.pack("fix", "shards", update=True)
    assert exported("shards")["annotations"][3]["keypoints"][:3] == [8.5, 9, 2]


@pytest.mark.parametrize(
    ("joints", "pairs"),
    [
        (["LShoulder", "Neck", "RShoulder", "LeftHip", "RightHip"], [(0, 2), (3, 4)]),
        (["R_F_Paw", "L_F_Paw", "eye.l", "eye.r", "tail"], [(1, 0), (2, 3)]),
        (["left_eye", "nose"], None),
        (["0", "1", "lip"], None),
    ],
)
def test_flip_pairs_follow_from_the_names_or_stay_unknown(joints, pairs):
    assert guess_flip_pairs(joints) == pairs


def test_all_that_is_wrong_with_a_coco_file_is_listed_and_nothing_is_written(coco):
    Path("secret.jpg").write_bytes(jpeg(0))
    names = [*(f"gone_{n}.jpg" for n in range(30)), "../secret.jpg", os.path.abspath("secret.jpg")]
    coco["images"] += [{"id": 100 + n, "file_name": name} for n, name in enumerate(names)] + coco["images"][:1]
    coco["annotations"] += [annotation(7, 9), annotation(50, 77), annotation(51, 9, [1, 2, 2])]
    with pytest.raises(ps.MissingError) as raised:
        import_coco(coco)
    wanted = [*names, "the id 9 is there twice", "the id 7 is there twice", "image_id, 77", "it has 1 keypoints"]
    assert all(text in str(raised.value) for text in wanted) and not os.path.exists("shards")


def test_a_second_coco_file_gets_the_numbers_that_the_set_has_for_its_categories(coco):
    import_coco(coco)
    coco["categories"] = [coco["categories"][0] | {"id": 5}, {"id": 18, "name": "kite"}]
    coco["images"] = [coco["images"][0] | {"id": 10, "file_name": "new.jpg"}]
    renders.write("images", {"new.jpg": jpeg(10)})
    coco["annotations"] = [annotation(1, 10, [1, 2, 2] * 3, category=5), annotation(2, 10, category=18)]
    assert import_coco(coco).added == 1
    back = exported("shards")
    names = {category["id"]: category["name"] for category in back["categories"]}
    assert names == {1: "person", 18: "ball: red", 19: "kite"}
    assert [names[each["category_id"]] for each in back["annotations"] if each["image_id"] == 10] == ["person", "kite"]


def test_exports_score_a_precision_of_one_against_themselves(coco):
    import_coco(coco)
    command("demo", "--poses", 2)
    demo = ps.ShardReader("data")
    sources = {"shards": ("shards", 3), "data": ("data", 16), "poses": (ps.ShardReader("data", rows="pose"), 16)}
    sources["crops"] = ps.ShardReader("shards").instances().crop(32, box="bbox", rotate=30), 3
    for name, (source, joints) in sources.items():
        exported(source, f"out/{name}")
        assert own_precision(f"out/{name}/annotations.json", joints) == pytest.approx(1)
    found = exported(demo.where({"view": "view_01"}), "some", category="dog")
    assert found["annotations"][1]["keypoints"] == np.c_[demo[5]["npz"]["keypoints2d"], [2] * 16].ravel().tolist()
    assert (
        Path("some/images", found["images"][1]["file_name"]).read_bytes()
        == ps.ShardReader("data", decode=False)[5]["rgb"]
    )
    ps.import_coco("some/annotations.json", "some/images", "again", workers=1)
    again = ps.ShardReader("again").geometry
    assert (again.joints, again.bones, again.flip_pairs) == (
        demo.geometry.joints,
        demo.geometry.bones,
        demo.geometry.flip_pairs,
    )
    both = exported(ps.concat([ps.ShardReader("shards"), demo]), "both")
    assert len({each["id"] for each in both["images"]}) == 11 and [each["id"] for each in both["categories"]] == [
        1,
        18,
        19,
    ]


def test_yolo_files_follow_the_rules(coco):
    coco["annotations"].append(annotation(60, 25, category=18, bbox=[50, -8, 30, 20]))
    import_coco(coco)
    import_coco(coco | {"images": [coco["images"][2] | {"id": 3}], "annotations": []}, split="validation")
    assert command("export-yolo", "shards", "out").out == "out: 4 images.\n"
    assert yaml.safe_load(Path("out/data.yaml").read_text()) == {
        "train": "images/train", "val": "images/validation",
        "names": {0: "person", 1: "ball: red"}, "kpt_shape": [3, 3], "flip_idx": [0, 2, 1],
        "kpt_names": {0: ["nose", "left_eye", "right_eye"], 1: ["nose", "left_eye", "right_eye"]},
    }  # fmt: skip
    photos = sorted(Path("out/images/train").iterdir())
    labels = [Path("out/labels/train", photo.stem + ".txt").read_text() for photo in photos]
    first, second, empty = (np.array(text.split(), float).reshape(-1, 14) for text in labels)
    box = [24 / 64, 21.25 / 48, 40 / 64, 30 / 48]
    assert np.allclose(first[1], [0, *box, 30 / 64, 20 / 48, 2, 33 / 64, 18 / 48, 2, 0, 0, 0])
    assert np.allclose(second[1], [1, 57 / 64, 6 / 48, 14 / 64, 12 / 48, *[0] * 9])
    assert (len(first), len(empty), photos[0].read_bytes()) == (2, 0, jpeg(9))


@pytest.mark.parametrize("export", [ps.export_coco, ps.export_yolo])
def test_exports_stay_in_their_folder_and_overwrite_only_when_told(export):
    geometry = ps.Geometry(image="rgb", keypoints2d="points")
    with ps.ShardWriter("shards", geometry=geometry) as writer:
        for pose, name in enumerate(["../../escaped.jpg", os.path.abspath("escaped.jpg"), "same.jpg", "SAME.jpg"]):
            record = {"image": {"id": pose, "file_name": name}, "annotations": [{"id": pose + 1, "category_id": 1}]}
            writer.add(pose, {"rgb/v.jpg": jpeg(50 * pose), "points/v.npy": np.eye(2), "coco/v.json": record})
    assert export("shards", "out") == export("shards", "out") == 4
    assert sorted(os.listdir()) == ["out", "shards"]
    photos = list(Path("out/images").rglob("*.jpg"))
    assert len(photos) == 4
    photos[0].write_bytes(b"mine")
    with pytest.raises(ps.ConflictError, match="--replace"):
        export("shards", "out")
    assert export("shards", "out", replace=True) == 4
    os.mkdir("linked")
    os.symlink("..", "linked/images")
    with pytest.raises(ps.ConflictError, match="link"):
        export("shards", "linked")
    with pytest.raises(ps.UsageError, match="needs the roles"):
        export("shards", "none", geometry=ps.Geometry(image="rgb"))


CSV = """file_name,mask_file_name,subject,age,weight,ok,note
img/a.jpg,m/a.png,007,3,1.5,true,"x, y"
img/b.jpg,,12,40,2,false,
"""
CELLS = [("img/a.jpg", "m/a.png", "007", 3, 1.5, True, "x, y"), ("img/b.jpg", None, "12", 40, 2.0, False, None)]
META = [dict(zip(CSV.split()[0].split(","), row, strict=True)) for row in CELLS]


@pytest.fixture
def photos():
    mask = renders.png(np.ones((48, 64), "u1"))
    renders.write("set", {f"img/{name}.jpg": jpeg(40 * at) for at, name in enumerate("abcd")} | {"m/a.png": mask})


def table(text, name="metadata.csv", **options):
    Path("set", name).write_bytes(text if isinstance(text, bytes) else text.encode())
    ps.import_table(f"set/{name}", "shards", workers=1, **options)
    return ps.ShardReader("shards")


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("metadata.csv", CSV, {}),
        ("METADATA.CSV", "\ufeffMy photos,,\n\n" + CSV.replace("\n", ",\r\n,,,,,,,\r\n").replace("true", "TRUE"), {}),
        ("metadata.csv", "sep=;\n" + CSV.replace(",", ";").replace("x;", "x,").replace("1.5", "1,5"), {"decimal": ","}),
        ("metadata.tsv", CSV.replace(",", "\t").replace("x\t", "x,"), {}),
        ("metadata.csv", CSV.replace(",", ", ").replace("x,  ", "x, "), {}),
        ("metadata.jsonl", "\n\n".join(map(json.dumps, META)), {}),
    ],
)
def test_a_table_gives_the_same_rows_however_it_was_saved(photos, name, text, options):
    shards = table(text, name, **options)
    assert_same([row["meta"] for row in shards], META)
    assert (shards.columns, shards[1]["mask"], shards.geometry) == (
        ["mask", "meta", "name", "rgb"], None, ps.Geometry(image="rgb", masks=["mask"]),
    )  # fmt: skip
    assert ps.ShardReader("shards", decode=False)[1]["rgb"] == jpeg(40)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1.10", "1.2"], None),
        (["12e3", "1e5"], None),
        (["+49", "-0"], None),
        (["nan", "1_000"], None),
        (["12345678901234567890", "1"], None),
        (["0.12345678901234567890", "1"], None),
        (["0.250", "-3.000"], [0.25, -3.0]),
        (["1.20E-05", "0.00007"], [0.000012, 0.00007]),
        (["-inf", "7"], [-np.inf, 7.0]),
    ],
)
def test_a_column_becomes_numbers_only_if_nothing_is_lost(photos, cells, values):
    text = "file_name,x\n" + "".join(f"img/{name}.jpg,{cell}\n" for name, cell in zip("ab", cells, strict=True))
    looks_like_floats = values is None and "." in cells[0]
    with pytest.warns(ps.ShardWarning, match="stays text") if looks_like_floats else contextlib.nullcontext():
        shards = table(text)
    assert_same([row["meta"]["x"] for row in shards], values or cells)


def test_a_column_that_one_cell_keeps_from_being_numbers_is_named(photos):
    with pytest.warns(ps.ShardWarning, match="the column x stays text, since 'n/a'"):
        assert table("file_name,x\nimg/a.jpg,1\nimg/b.jpg,2\nimg/c.jpg,n/a")[0]["meta"]["x"] == "1"


def test_parquet_keeps_its_values(photos):
    columns = {"path": ["img\\a.jpg"], "big": [2**62 + 1], "points": [[[1.5, 2]]], "day": [datetime.date(2020, 1, 2)]}
    pyarrow.parquet.write_table(pa.table(columns), "table.parquet")
    assert command("import-table", "table.parquet", "shards", "--root", "set", "--files", "rgb=path").status == 0
    assert ps.ShardReader("shards")[0]["meta"] == {name: cells[0] for name, cells in columns.items()} | {
        "day": "2020-01-02"
    }


def test_an_npz_gives_each_row_its_own_slice_with_its_dtype(photos):
    arrays = {"imgname": np.array([b"img/a.jpg", b"img/b.jpg"]), "S": np.ones((2, 17, 4), "f2"), "id": np.uint8([4, 9])}
    np.savez("set/h36m.npz", **arrays, smpl={"betas": np.float32([[1], [2]])}, mask=np.ones(17, bool))
    ps.import_table("set/h36m.npz", "shards", pose="id", workers=1)
    row = ps.ShardReader("shards")["pose_000009/view_00"]
    assert_same(row["meta"], {name: array[1, ...] for name, array in arrays.items()} | {"smpl.betas": np.float32([2])})
    assert_same(row["constants"], {"mask": np.ones(17, bool)})


def test_named_columns_group_rows_into_poses_views_and_sequences(photos):
    cells = zip("abcd", ["S1,walk,007,left", "S1,walk,007,cam 2.1", "S1,walk,8,left", "S2,walk,8,left"], strict=True)
    text = "File Name,Subject,Action,Frame,Camera\n" + "".join(f"img/{name}.jpg,{rest}\n" for name, rest in cells)
    shards = table(text, sequence=["subject", "action"], frame="frame", view="camera")
    assert shards.pose("S1/walk/7")["views"] == ["cam 2.1", "left"]
    assert [(clip["view"], clip["frames"]) for clip in shards.clips(2)] == [("left", [7, 8])]
    assert ps.verify("shards").ok


@pytest.mark.parametrize(
    ("text", "flags", "status", "messages"),
    [
        ("file_name\nx.jpg\n../y.jpg\nimg/a.jpg\nz.jpg", [], 1, ["line 2: x.jpg is missing", "line 3", "line 5"]),
        ("file_name,p\nimg/a.jpg,1\nimg/b.jpg,1\nimg/c.jpg,", ["--pose", "p"], 1, ["also in line 2", "p is empty"]),
        ("file_name,v\nimg/a.jpg,../up", ["--view", "v"], 1, ["cannot name a view"]),
        ("file_name,s,f\nimg/a.jpg,a,1.5", ["--sequence", "s", "--frame", "f"], 1, ["no whole number"]),
        ("file_name,x\nimg/a.jpg,1,2", [], 1, ["line 2 has 3 cells"]),
        ("file_name,x,x\nimg/a.jpg,1,2", [], 1, ["x twice"]),
        ('file_name,x\nimg/a.jpg,"1\nimg/b.jpg,2', [], 1, ["stray quote"]),
        ("file_name,x\nimg/a.jpg,é".encode("cp1252"), [], 1, ["Save it as UTF-8"]),
        ("file_name;x\nimg/a.jpg;1,5", [], 2, ["--decimal"]),
        ("file_name;x\nimg/a.jpg;1.500", [], 2, ["1.500", "--decimal"]),
        ("photo,x\nimg/a.jpg,1", [], 2, ["--files rgb=COLUMN"]),
        ("file_name\nimg/a.jpg", ["--pose", "who"], 2, ["no single column 'who'"]),
        ("file_name\n", [], 1, ["no rows"]),
    ],
)
def test_a_bad_table_is_refused_with_its_cause_before_anything_is_written(photos, text, flags, status, messages):
    Path("set/t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    ran = command("import-table", "set/t.csv", "shards", *flags)
    assert (ran.status, [each for each in messages if each not in ran.err], os.path.exists("shards")) == (
        status,
        [],
        False,
    )


def test_a_dry_run_writes_nothing_and_a_second_table_adds_its_photos(photos):
    Path("set/t.csv").write_text("file_name\nimg/c.jpg")
    assert command("import-table", "set/t.csv", "shards", "--dry-run").status == 0 and not os.path.exists("shards")
    table(CSV)
    assert command("import-table", "set/t.csv", "shards").status == 0
    reader = ps.ShardReader("shards")
    assert (reader[-1]["name"], reader.geometry.masks) == ("img/c.jpg", ("mask",))


def test_a_flat_folder_of_images_packs_with_a_pattern(photos):
    assert command("pack", "set/img", "shards", "--pattern", "rgb={pose}.jpg").status == 0
    assert [(row["name"], row["rgb"].shape) for row in ps.ShardReader("shards")] == [(n, (48, 64, 3)) for n in "abcd"]


def nerfstudio_scene(folder, **changes):
    geometry = rigs.geometry(True, axes="opengl", direction="camera_to_world", pixel_center=0.5, depth_scale=0.001)
    frames = []
    for at, view in enumerate(next(rigs.poses(geometry))):
        names = {"file_path": f"cam{at}/0.png", "mask_path": f"masks/{at}.png", "depth_file_path": f"./depth/{at}.png"}
        images = view["rgb.png"], view["seg.png"], view["depth.npy"].round().astype("u2")
        renders.write(folder, dict(zip(names.values(), map(renders.png, images), strict=True)))
        frames.append(names | {"transform_matrix": view["npz.npz"]["E"].tolist(), "fl_x": 90, "time": at})
    lens = dict(zip(("k1", "k2", "p1", "p2", "k3"), view["npz.npz"]["dist"], strict=True))
    scene = {"camera_model": "OPENCV", "fl_x": 1, "cx": 41.2, "cy": 28.7, "w": 80, "h": 60, "frames": frames}
    Path(folder, "transforms.json").write_text(json.dumps(scene | lens | changes))


def test_nerfstudio_scenes_pass_the_check_by_their_depth():
    nerfstudio_scene("scenes/desk")
    nerfstudio_scene("scenes/out/tree")
    assert command("import-nerf", "scenes", "shards", "--workers", 1).status == 0
    pose = ps.ShardReader("shards").pose("out/tree")
    assert (pose["views"], pose["meta"][2]["time"], pose["scene"]["w"]) == (["cam0_0", "cam1_0", "cam2_0"], 2, 80)
    report = ps.check("shards")
    assert (report.ok, report.checked["depth between views"]) == (True, 6)
    assert "axes" not in " ".join(report.undecided)


def test_blender_scenes_keep_their_splits_apart():
    for split in ("train", "test"):
        frames = [{"file_path": f"./{split}/r_{n}", "transform_matrix": np.eye(4).tolist()} for n in (0, 10, 2)]
        renders.write("lego", {f"{split}/r_{n}.png": renders.png(np.full((6, 8, 4), n, "u1")) for n in (0, 10, 2)})
        Path(f"lego/transforms_{split}.json").write_text(json.dumps({"camera_angle_x": np.pi / 2, "frames": frames}))
    ps.import_nerf("lego", "shards", workers=1)
    rows = ps.ShardReader("shards", "test")
    assert [(row["name"], row["view"], row["rgb"].max()) for row in rows] == [("lego", f"r_{n}", n) for n in (0, 2, 10)]
    assert np.allclose(rows[0]["npz"]["K"], [[4, 0, 4], [0, 4, 3], [0, 0, 1]])
    assert (report := ps.check("shards")).ok and "axes" in report.undecided[0]
    assert ps.import_nerf("lego", "one", split="test").added == 1 and list(ps.info("one")["splits"]) == ["test"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"w": 160, "h": 90}, "for 160x90 pixels, and the image has 80x60"),
        ({"camera_model": "OPENCV_FISHEYE"}, "Undistort"),
        ({"frames": [{"file_path": "cam0/0"}]}, "transform_matrix is not 4x4"),
        ({"frames": [{"file_path": "../x.png"}, {"file_path": "gone"}]}, r"(?s)is outside.*gone is missing"),
        ({"frames": [{"file_path": "cam0/0.png"}] * 2}, "there twice"),
    ],
)
def test_a_scene_that_cannot_be_imported_exactly_is_refused(changes, message):
    nerfstudio_scene("scene", **changes)
    with pytest.raises(ps.ShardError, match=message):
        ps.import_nerf("scene", "shards")
    assert not os.path.exists("shards")


def test_categories_and_crowds_are_exported_as_the_npz_has_them(coco):
    import_coco(coco)
    arrays = ps.ShardReader("shards").pose(25)["npz"][0] | {"category_id": np.array([18]), "iscrowd": np.array([True])}
    renders.write("edit", {"pose_25/npz/view_00.npz": renders.npz(**arrays)})
    ps.pack("edit", "shards", update=True)
    with pytest.warns(ps.ShardWarning, match="coco"):
        ps.pack("shards", "bare", modalities=["rgb", "npz"])
    for source in ("shards", "bare"):
        found = [(each["category_id"], each["iscrowd"]) for each in exported(source, f"{source}_out")["annotations"]]
        assert found == [(1, 0), (1, 1), (1, 0), (18, 1)]


def test_a_hidden_joint_stays_hidden_in_a_subset_with_no_visible_one():
    with ps.ShardWriter("shards", geometry=ps.Geometry(image="rgb", keypoints2d="npy")) as writer:
        for pose, flags in enumerate(([2, 1], [1, 1])):
            writer.add(pose, {"rgb/a.jpg": jpeg(1), "npy/a.npy": np.c_[[4.0, 9], [5, 8], flags]})
    assert exported(ps.ShardReader("shards").select([1]))["annotations"][0]["keypoints"] == [4, 5, 1, 9, 8, 1]


def test_images_of_another_size_than_their_records_are_named(coco):
    renders.write("images", {"a.jpg": jpeg(1, (32, 24))})
    with pytest.raises(ps.UsageError, match=r"1 images do not have the width.*a\.jpg"):
        import_coco(coco)
