"""Reading with no option gives the right rows, or a refusal with its remedy."""

import dataclasses
import io
import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

import pose_shards as ps

import renders
from checks import assert_same

BLACK = np.zeros((32, 32, 3), np.uint8)


def written(folder, geometry, *poses):
    with ps.ShardWriter(folder, geometry=geometry) as writer:
        for number, files in enumerate(poses):
            writer.add(number, {name.replace(".", "/v."): value for name, value in files.items()})
    return ps.ShardReader(folder)


def encoded(mode, kind):
    photo, file = Image.new("RGB", (32, 32), (90, 90, 90) if mode in ("L", "LA") else (200, 40, 90)), io.BytesIO()
    (photo.quantize() if mode == "P" else photo.convert(mode)).save(file, kind)
    return file.getvalue()


@pytest.mark.parametrize("cache", [False, True])
def test_grey_palette_cmyk_and_rgba_photos_among_colour_ones_stack_as_rgb(cache):
    kinds = [
        ("RGB", "jpeg"),
        ("CMYK", "jpeg"),
        ("P", "png"),
        ("P", "gif"),
        ("RGBA", "png"),
        ("L", "jpeg"),
        ("LA", "png"),
    ]
    written("shards", ps.Geometry(image="rgb"), *({f"rgb.{kind}": encoded(mode, kind)} for mode, kind in kinds))
    loader = ps.Loader(ps.ShardReader("shards", cache=cache and ps.Cache("kept")).crop(8), 7, range(7), workers=0)
    for [batch] in (loader, loader):
        assert np.allclose(batch["rgb"][:, 4, 4], [(200, 40, 90)] * 5 + [(90, 90, 90)] * 2, atol=3)


def test_a_set_of_grey_photos_stays_grey_and_one_of_palettes_gets_its_colours():
    grey = written("grey", ps.Geometry(image="rgb"), {"rgb.png": encoded("L", "png")})
    palette = written("palette", ps.Geometry(image="rgb"), {"rgb.png": encoded("P", "png")})
    assert (grey.crop(8)[0]["rgb"].shape, palette.crop(8)[0]["rgb"][4, 4].tolist()) == ((8, 8), [200, 40, 90])


def test_a_mirror_needs_pairs_for_a_mask_of_several_ids():
    parts = np.tile(np.repeat(np.uint8([1, 2]), 16), (32, 1))
    geometry = ps.Geometry(image="rgb", masks=["seg"])
    assert written("one", geometry, {"rgb.png": BLACK, "seg.png": parts // 2}).crop(32, flip=1)[0]["seg"][0, 0] == 1
    reader = written("two", geometry, {"rgb.png": BLACK, "seg.png": parts})
    with pytest.raises(ps.UsageError, match=r"pairs=\{'seg': \[\]\}"):
        reader.crop(32, flip=0.5)
    paired = dataclasses.replace(geometry, pairs={"seg": [(1, 2)]})
    assert_same(reader.crop(32, flip=1, geometry=paired)[0]["seg"], parts)


def test_a_rotation_gives_k_no_skew():
    K, joints = np.array([[50.0, 0, 16], [0, 67, 16], [0, 0, 1]]), np.array([[0.1, 0.2, 3], [-0.3, 0.1, 2]])
    geometry = ps.Geometry(image="rgb", K="npz.K", keypoints3d="npz.X", keypoints2d="npz.x", points="camera")
    arrays = {"K": K, "X": joints, "x": (joints @ K.T)[:, :2] / joints[:, 2:]}
    moved = written("shards", geometry, {"rgb.png": BLACK, "npz.npz": arrays}).crop(32, rotate=90)[0]["npz"]
    assert np.allclose(cv2.projectPoints(moved["X"], np.zeros(3), np.zeros(3), moved["K"], None)[0][:, 0], moved["x"])


def test_a_perspective_crop_that_a_lens_cannot_make_is_refused_before_the_first_row():
    camera = {"K": np.array([[19.0, 0, 16], [0, 19, 16], [0, 0, 1]]), "distortion": np.array([-0.3, 0, 0, 0])}
    geometry = ps.Geometry(image="rgb", K="npz.K", distortion="npz.distortion", bbox="npz.box")
    poses = [{"rgb.png": BLACK, "npz.npz": camera | {"box": np.array([x, 15.0, 2, 2])}} for x in (15, 30)]
    reader = written("shards", geometry, *poses)
    with pytest.raises(ps.UsageError, match="In pose_000001/v, the lens's model has no ray"):
        reader.crop(8, "bbox", perspective=True)
    assert len(list(reader.select([0]).crop(8, "bbox", perspective=True))) == 1


def test_the_pixels_in_imported_records_leave_a_crop():
    Path("images").mkdir()
    Image.new("RGB", (64, 48)).save("images/a.png")
    Image.new("RGB", (64, 48)).save("images/b.png")
    person = {"id": 7, "image_id": 2, "category_id": 1, "bbox": [9, 9, 20, 20], "area": 400, "keypoints": [11, 12, 2]}
    images = [{"id": 1, "file_name": "a.png"}, {"id": 2, "file_name": "b.png"}]
    categories = [{"id": 1, "name": "cat", "keypoints": ["nose"]}]
    Path("a.json").write_text(json.dumps({"images": images, "annotations": [person], "categories": categories}))
    ps.import_coco("a.json", "images", "shards")
    record = ps.ShardReader("shards").instances().crop(8, box="bbox")[0]["coco"]["annotations"]
    assert record["id"] == 7 and record.keys().isdisjoint({"bbox", "area", "keypoints"})
    # The first photo has no instance, which Arrow must not take for another type.
    assert [len(row["npz"]["keypoints"]) for row in ps.load_dataset("shards", split="train", arrays="arrow")] == [0, 1]


def test_concat_converts_units_box_formats_and_joint_orders_to_the_first_sets():
    def one_set(folder, depth, box, points, **conventions):
        geometry = ps.Geometry(image="rgb", depth="depth", bbox="npz.box", keypoints2d="npz.points", **conventions)
        files = {
            "rgb/v.png": BLACK,
            "depth/v.npy": depth,
            "npz/v.npz": {"box": np.array(box), "points": np.array(points)},
        }
        with ps.ShardWriter(folder, geometry=geometry) as writer:
            writer.add("walk/0", files)
        return ps.ShardReader(folder)

    millimetres, metres = np.full((32, 32), 2000, "u2"), np.full((32, 32), 2, "f4")
    first = one_set("a", millimetres, [8, 8, 4, 4], [[1, 2], [3, 4]], depth_scale=0.001, joints=["head", "tail"])
    second = one_set("b", metres, [8, 8, 12, 12], [[3, 4], [1, 2]], bbox_format="xyxy", joints=["tail", "head"])
    for both in (ps.concat([first, second]), ps.concat([second, first])):
        for one, other in (both, both.crop(16), both.clips(1)):
            assert_same([other["depth"], other["npz"]], [one["depth"], one["npz"]])
        assert both.geometry is not None


def test_concat_refuses_conventions_that_it_cannot_convert():
    files = {"npz.npz": {"R": np.eye(3), "t": np.ones(3)}}
    sets = [written(axes, ps.Geometry(R="npz.R", t="npz.t", axes=axes), files) for axes in ("opencv", "opengl")]
    with pytest.raises(ps.UsageError, match="axes is 'opencv' in one set and 'opengl' in another"):
        ps.concat(sets)


@pytest.fixture
def videos():
    with ps.ShardWriter("videos") as writer:
        for video, frame in np.ndindex(10, 6):
            writer.add(f"video{video}/{frame}", {f"note/{view}.txt": str(video) for view in "ab"})
        for still in range(10):
            writer.add(f"still{still}", {f"note/{view}.txt": f"still{still}" for view in "ab"})
    return "videos"


def test_partition_keeps_each_sequence_and_each_other_pose_on_one_side(videos):
    train, held_out = ({row["note"] for row in part} for part in ps.ShardReader(videos).partition([0.7, 0.3]))
    assert train.isdisjoint(held_out) and len(train | held_out) == 20


@pytest.mark.slow
@pytest.mark.parametrize("derive", [lambda rows: rows, lambda rows: rows.shuffle(0).filter(bool).map(dict)])
@pytest.mark.parametrize("size", [0.3, 40])
def test_train_test_split_keeps_each_sequence_and_each_other_pose_on_one_side(videos, derive, size):
    sides = derive(ps.load_dataset(videos, split="train")).train_test_split(size, seed=0)
    train, held_out = (set(sides[name]["note"]) for name in ("train", "test"))
    assert train.isdisjoint(held_out) and len(held_out) == 6
    assert len(sides["train"]) + len(sides["test"]) == 140


def test_collate_stacks_pil_images(shards, expected):
    rows = list(ps.load_dataset(shards, split="train", streaming=True).take(3))
    assert_same(np.asarray(ps.collate(rows)["rgb"]), np.stack([row["rgb"] for row in expected[:3]]))


@pytest.mark.parametrize("read", [ps.ShardReader, ps.load_dataset])
def test_a_list_of_tars_is_told_what_a_source_is(read):
    with pytest.raises(ps.UsageError, match="Name the folder"):
        read(["0.tar", "1.tar"])


@pytest.mark.parametrize(
    ("tars", "message"),
    [(["train-val-0.tar"], "in both"), (["train-0.tar", "other-0.tar"], "none of them has other-0.tar")],
)
def test_foreign_tars_whose_splits_are_not_clear_are_refused(tars, message):
    for name in tars:
        renders.tar(f"bare/{name}", {"0.txt": b""})
    with pytest.raises(ps.NamingError, match=message):
        ps.ShardReader("bare")


def test_a_tar_whose_files_mostly_belong_to_no_sample_is_refused():
    renders.tar("bare/0.tar", {"0.txt": b"", "a": b"", "b": b"", "c": b""})
    with pytest.raises(ps.NamingError, match="belong to no sample"):
        ps.ShardReader("bare")
