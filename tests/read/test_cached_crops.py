"""The cache keeps what crops can reach, reads what one crop needs, and never changes a bit of a row."""

import io
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

import pose_shards as ps
from pose_shards_builder.codecs import jpeg, registry
from pose_shards_builder.geometry.crop import images
from pose_shards_builder.storage import entry_log

import renders
from checks import assert_same


def encoded(pixels, kind):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


def scene(height, width, people, random):
    """A view with an image of each kind. Noise is stored plain, and blocks are stored compressed."""
    noise = random.integers(0, 256, (height, width, 4), "u1")
    blocks = cv2.resize(noise[:9, :9], (width, height), interpolation=cv2.INTER_NEAREST)
    sizes = random.uniform(0.1, 0.7, (people, 2)) * (width, height)
    corners = random.uniform(-0.1, 0.9, (people, 2)) * (width, height)
    K = np.array([[width, 0, width / 2], [0, 1.1 * width, height / 2], [0, 0, 1]])
    return {
        "rgb/v.jpg": encoded(noise[..., :3], "JPEG"),
        "rgba/v.png": np.dstack([noise[..., :3], blocks[..., 3] // 128 * 255]),
        "grey/v.png": blocks[..., 0],
        "hdr/v.tif": encoded(noise[..., 0] / np.float32(7), "TIFF"),
        "seg/v.png": blocks[..., 1] % 5,
        "binary/v.png": encoded(blocks[..., 2] > 99, "PNG"),
        "depth/v.png": noise[..., 0].astype("u2") * 99,
        "normal/v.png": blocks[..., :3],
        "npz/v.npz": {"box": np.c_[corners, sizes], "K": K, "lens": np.array([-0.2, 0.05, 0.01, 0])},
    }


GEOMETRY = {
    "image": "rgb",
    "images": ["rgba", "grey", "hdr"],
    "masks": ["seg", "binary"],
    "depth": "depth",
    "normals": ["normal"],
    "K": "npz.K",
    "distortion": "npz.lens",
    "bbox": "npz.box",
    "pairs": {"seg": [(1, 2)]},
}


def around_mask(row):
    y, x = np.nonzero(row["seg"] == row["seg"][0, 0]) if row["rng"].random() < 0.5 else ([3, 30], [3, 20])
    return min(x), min(y), max(x) + 1, max(y) + 1


CROPS = st.fixed_dictionaries(
    {
        "size": st.sampled_from([(32, 24), (9, 20), 130]),
        "box": st.sampled_from(["bbox", "bbox", "image", around_mask]),
        "rotate": st.sampled_from([30, 180, 0]),
        "scale": st.sampled_from([(0.75, 1.25), (0.2, 3), 1]),
        "flip": st.just(0.5),
        "shift": st.sampled_from([0, 0.5]),
        "antialias": st.booleans(),
        "perspective": st.booleans(),
    }
)


@pytest.mark.slow
@settings(max_examples=16, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    size=st.sampled_from([(203, 1110), (520, 131), (64, 128), (37, 45)]),
    crops=st.lists(CROPS, min_size=2, max_size=2),
    center=st.sampled_from([0.0, 0.5]),
    rows=st.sampled_from(["view", "pose"]),
    seed=st.integers(0, 999),
)
def test_a_row_from_the_cache_equals_the_row_without_it(size, crops, center, rows, seed):
    """Two readers share the cache, so each also meets the other's entries."""
    for folder in ("shards", "kept"):
        shutil.rmtree(folder, ignore_errors=True)
    with ps.ShardWriter("shards", geometry=ps.Geometry(**GEOMETRY, pixel_center=center)) as writer:
        writer.add(0, scene(*size, 3, np.random.default_rng(seed)))
    plain, cached = (ps.ShardReader("shards", rows=rows, cache=cache) for cache in (None, ps.Cache("kept")))
    with pytest.MonkeyPatch.context() as patch:
        # Whatever a crop reads outside what was filled in for it then differs from call to call.
        noise = np.random.default_rng(0)
        patch.setattr(images, "scratch", lambda shape, dtype: np.full(shape, noise.integers(1, 99), dtype))
        for options in crops:
            expected, actual = (reader.instances().crop(**options, seed=seed) for reader in (plain, cached))
            for epoch in range(3):
                expected.set_epoch(epoch)
                actual.set_epoch(epoch)
                assert_same(list(actual), list(expected))
    for _ in range(2):
        assert_same(list(cached), list(plain))


def photos(count=6, people=1, side=1024, folder="shards"):
    """Noise, with people whose boxes are a quarter of the height."""
    random = np.random.default_rng(0)
    with ps.ShardWriter(folder, geometry=ps.Geometry(image="rgb", bbox="box")) as writer:
        for pose in range(count):
            boxes = np.c_[random.uniform(0.2, 0.6, (people, 2)), np.full((people, 2), (0.15, 0.25))] * side
            pixels = random.integers(0, 256, (side, side, 3), "u1")
            writer.add(pose, {"rgb/v.jpg": encoded(pixels, "JPEG"), "box/v.npy": boxes})


def top_down(cache=None, antialias=False, **options):
    people = ps.ShardReader("shards", cache=cache).instances()
    return people.crop((64, 48), "bbox", 30, (0.75, 1.25), antialias=antialias, **options)


def test_a_plain_crop_has_the_pixels_of_opencv_on_the_whole_photo():
    photos(2)
    cached = top_down(ps.Cache("kept"))
    for row, source in zip([*cached, *cached], [*ps.ShardReader("shards")] * 2, strict=True):
        assert_same(row["rgb"], cv2.warpAffine(source["rgb"], row["crop"][:2], (48, 64)))


@pytest.mark.parametrize(("antialias", "most_kept", "most_read"), [(False, 800e3, 650e3), (True, 60e3, 50e3)])
def test_only_the_reach_is_kept_and_only_the_footprint_is_read(monkeypatch, antialias, most_kept, most_read):
    photos()
    cache, read, pread = ps.Cache("kept"), [], entry_log.pread
    crops = top_down(cache, antialias=antialias, shift=0.02)
    list(crops)
    assert cache.sets()[0].bytes < 6 * most_kept < 6 * 1024 * 1024 * 3 / 3
    assert len([path for path in Path("kept").glob("set*/**/*") if path.is_file()]) == 4
    monkeypatch.setattr(jpeg, "decode", None)
    monkeypatch.setattr(entry_log, "pread", lambda file, size, offset: read.append(size) or pread(file, size, offset))
    for epoch in range(1, 21):
        crops.set_epoch(epoch)
        list(crops)
    assert 0 < sum(read) / 120 < most_read


def test_the_people_of_a_crowd_take_no_more_than_about_two_photos_and_a_whole_one_serves_every_crop(monkeypatch):
    photos(1, people=40, side=512)
    cache = ps.Cache("kept")
    expected = list(top_down())
    assert_same(list(top_down(cache)), expected)
    assert cache.sets()[0].bytes < 2.4 * 512 * 512 * 3
    cache.clear()
    list(ps.ShardReader("shards", cache=cache))
    monkeypatch.setattr(jpeg, "decode", None)
    assert_same(list(top_down(cache)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("rotate", [0, 10, 45, 90, 180])
def test_a_large_turned_crop_reads_only_the_tiles_under_it(monkeypatch, rotate):
    photos(1, side=1500)
    plain, cached = (
        ps.ShardReader("shards", cache=cache).crop((96, 32), "bbox", rotate, (1.6, 2), 0.5, antialias=False)
        for cache in (None, ps.Cache("kept"))
    )
    list(ps.ShardReader("shards", cache=ps.Cache("kept")))
    read, pread = [], entry_log.pread
    monkeypatch.setattr(entry_log, "pread", lambda file, size, offset: read.append(size) or pread(file, size, offset))
    monkeypatch.setattr(images, "scratch", lambda shape, dtype: np.zeros(shape, dtype))
    for epoch in range(6):
        plain.set_epoch(epoch)
        cached.set_epoch(epoch)
        read.clear()
        assert_same(row := cached[0], plain[0])
        shown_bytes = 96 * 32 * 3 / abs(np.linalg.det(row["crop"]))
        assert 0 < sum(read) < 1.4 * shown_bytes


def test_rows_that_are_cropped_together_equal_those_cropped_alone_and_a_fault_names_its_row():
    photos(40, side=64)
    with ps.ShardWriter("shards") as writer, pytest.warns(ps.ShardWarning):
        writer.add(40, {"rgb/v.jpg": b"\xff\xd8\xff no photo", "box/v.npy": np.ones((1, 4))})
        writer.add(41, {"box/v.npy": np.zeros((1, 4))})
        writer.close()
    crops = top_down()
    assert_same(crops.batch(range(40), 0), crops[:40])
    with pytest.raises(ps.DecodeError, match="pose_000040"):
        crops.batch([0, 40], 0)
    with pytest.raises(ps.UsageError, match="In pose_000041/v, there is no image"):
        crops.batch([0, 41], 0)
    skipping = ps.ShardReader("shards", on_bad_files="skip").instances().crop((64, 48), "bbox", 30, (0.75, 1.25))
    with pytest.warns(ps.ShardWarning, match="Left out 1"):
        (batch,) = ps.Loader(skipping, 3, [1, 40, 2], workers=0)
    assert_same(batch["rgb"], np.stack([crops[1]["rgb"], crops[2]["rgb"]]))


def test_damaged_tiles_are_decoded_again_and_then_kept_anew(monkeypatch):
    photos(3, side=512)
    crops, expected = top_down(ps.Cache("kept")), list(top_down())
    list(crops)
    (data,) = Path("kept").glob("set*/data")
    for offset in range(5000, data.stat().st_size, 9000):
        renders.flip(data, offset)
    with open(data.with_name("index"), "ab") as index:
        index.write(b"torn")
    assert_same(list(crops), expected)
    monkeypatch.setattr(jpeg, "decode", None)
    assert_same(list(top_down(ps.Cache("kept"))), expected)


def test_changed_pixels_and_changed_decoders_are_never_served_from_the_cache(monkeypatch):
    photos(1, side=128)
    cache, decode = ps.Cache("kept"), jpeg.decode
    before = list(top_down(cache))
    renders.write("new", {"pose_0/rgb/v.jpg": encoded(np.full((128, 128, 3), 99, "u1"), "JPEG")})
    ps.pack("new", "shards", update=True)
    assert_same(list(top_down(cache)), after := list(top_down()))
    assert (before[0]["rgb"] != after[0]["rgb"]).any()
    monkeypatch.setattr(jpeg, "decode", lambda data: decode(data) + 1)
    monkeypatch.setattr(registry, "decoder_version", lambda: "the next one")
    assert top_down(cache)[0]["rgb"].max() == 100
    own = ps.ShardReader("shards", cache=cache, decoders={"jpg": lambda data: decode(data) + 2})
    assert own.crop(8)[0]["rgb"].max() == 101


def test_a_log_of_many_entries_finds_the_newest_of_each():
    os.mkdir("log")
    writer, reader = entry_log.EntryLog("log"), entry_log.EntryLog("log")
    for number in range(10_000):
        writer.append(entry_log.Key.of(str(number % 7000)), bytearray(8) + b"%5d" % number, 5)
        if number % 3000 == 0:
            reader.find(entry_log.Key.of("0"))
    for number in (0, 2999, 3000, 6999):
        key = entry_log.Key.of(str(number))
        heads = [int(bytes(reader.head(key, entry))) for entry in reader.find(key)]
        assert heads == [number + 7000, number][number >= 3000 :]
    assert reader.find(entry_log.Key.of("7000")) == []


def noisy(folder):
    random = np.random.default_rng(len(folder))
    with ps.ShardWriter(folder) as writer:
        for pose in range(30):
            writer.add(pose, {"rgb/v.png": random.integers(0, 256, (100, 100), "u1")})


def held(cache):
    return {Path(each.source).name: each.bytes for each in cache.sets()}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*will not fit")
@pytest.mark.parametrize("ending", ["closed", "killed"])
def test_a_set_is_evicted_only_once_no_reader_has_it_open(ending):
    noisy("train")
    noisy("validation")
    cache = ps.Cache("kept", limit="450kB")
    code = """
import pose_shards as ps
reader = ps.ShardReader("train", cache=ps.Cache("kept"))
print(len(list(reader)), flush=True), input()
reader.close(), print(flush=True), input()
"""
    with subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1) as job:
        job.stdout.readline()
        whole = held(cache)["train"]
        list(ps.ShardReader("validation", cache=cache))
        assert held(cache)["train"] == whole > 300_000 > held(cache)["validation"]
        if ending == "closed":
            os.write(job.stdin.fileno(), b"\n")
            job.stdout.readline()
        else:
            job.kill()
            job.wait()
        list(ps.ShardReader("validation", cache=cache))
        job.kill()
    assert held(cache) == {"validation": whole}


def test_the_workers_of_a_loader_say_once_that_the_set_will_not_fit():
    photos(12, side=512)
    list(top_down(roomy := ps.Cache("roomy")))
    with (
        warnings.catch_warnings(record=True) as said,
        ps.Loader(top_down(ps.Cache("kept", "700kB")), 3, workers=2) as loader,
    ):
        warnings.simplefilter("always")
        list(loader)
        list(loader)
    (message,) = [str(each.message) for each in said if each.category is ps.ShardWarning]
    needed = float(message.partition("need about ")[2].partition(" MB")[0]) * 1e6
    assert needed == pytest.approx(roomy.sets()[0].bytes, rel=0.15)
