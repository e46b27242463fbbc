"""Frame n is the n-th that a decode from the start gives, or the video is refused."""

import io
import pickle
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import videos

import pose_shards as ps
from pose_shards_builder.codecs.video import packets

import renders
from checks import assert_same, command, quietly


def packed(path, dest="set", **options):
    with ps.ShardWriter(dest, poses_per_shard=8) as writer:
        writer.add_take("walk", {"rgb/cam0": path}, **options)
    return ps.ShardReader(dest)


def in_random_order(reader):
    order = np.random.default_rng(0).permutation(len(reader)).tolist()
    images = {number: reader[number]["rgb"] for number in order}
    return [images[number] for number in range(len(reader))]


@pytest.mark.slow
@pytest.mark.parametrize("name", videos.AWKWARD)
def test_each_frame_of_an_awkward_file_is_that_of_a_decode_from_the_start(name):
    wanted = videos.images_of(videos.write(name, **videos.AWKWARD[name]))
    reader = packed(name)
    assert len(wanted) > 20
    assert_same(in_random_order(reader), wanted)
    assert_same([row["rgb"] for row in ps.ShardReader("set")], wanted)


@pytest.mark.slow
@pytest.mark.parametrize("name", videos.AWKWARD)
def test_a_segment_plays_from_the_right_frame_also_where_another_camera_sets_the_cuts(name):
    wanted = videos.images_of(videos.write(name, **videos.AWKWARD[name]))[3:]
    reader = packed(name, offsets={"rgb/cam0": 3})
    assert_same(in_random_order(reader), wanted)
    ps.unpack("set", "files")
    for folder in sorted(Path("files").iterdir()):
        [clip] = (folder / "rgb").iterdir()
        first, last = map(int, (folder / "name.txt").read_text().removeprefix("walk/").split("-"))
        shown = videos.images_of(str(clip))
        assert len(shown) > last - first
        if clip.suffix == ".mp4" and name != "xvid.avi":  # An mp4 has no place for the tag XVID.
            assert_same(shown[: last - first + 1], wanted[first : last + 1])


def test_our_rgb_is_within_three_of_ffmpegs():
    frames = videos.decoded(videos.write("a.mp4"))
    differences = [
        row["rgb"].astype(int) - frame.to_ndarray(format="rgb24")
        for row, frame in zip(packed("a.mp4"), frames, strict=True)
    ]
    assert np.abs(differences).max() <= 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["turned_90.mp4", "turned_180.mov", "vp9_odd.webm", "ten_bits.mp4", "raw_grey.avi"])
@pytest.mark.parametrize("size", [40, 6])
def test_a_crop_of_part_of_a_frame_equals_that_of_the_whole_image(name, size):
    images = videos.images_of(videos.write(name, **videos.AWKWARD[name]))
    with ps.ShardWriter("images") as writer:
        for number, image in enumerate(images):
            writer.add(f"walk/{number}", {"rgb/cam0.png": image})
    options = {"box": lambda row: (13, 9, 38, 40), "rotate": 40, "shift": 0.4, "geometry": ps.Geometry(image="rgb")}
    of_video, of_images = (reader.crop(size, **options) for reader in (packed(name), ps.ShardReader("images")))
    assert_same(of_video.batch(range(len(images)), 0), of_images.batch(range(len(images)), 0))


def test_what_cannot_be_proved_is_refused_by_name_and_nothing_is_written():
    Path("grows.h264").write_bytes(
        Path(videos.write("a.h264")).read_bytes() + Path(videos.write("b.h264", size=(64, 96))).read_bytes()
    )
    data = Path(videos.write("a.avi")).read_bytes()
    Path("cut.avi").write_bytes(data[: data.index(b"idx1") - 1500])
    Path("damaged.avi").write_bytes(data[:7000] + bytes(300) + data[7300:])
    Path("text.mp4").write_text("no video")
    Path("list.mp4").write_text("ffconcat version 1.0\nfile a.avi")
    causes = {"grows.h264": "changes its size", "cut.avi": "damaged", "damaged.avi": "damaged", "text.mp4": "no video"}
    for name, cause in (causes | {"list.mp4": "no video", "gone.mp4": "cannot be read"}).items():
        with pytest.raises(ps.ShardError, match=f"{name}.*{cause}"):
            packed(name)
    assert not list(Path("set").glob("*.tar"))


def test_unequal_lengths_are_refused_until_the_caller_lines_them_up():
    cameras = {"rgb/cam0": videos.write("a.mp4", 40), "rgb/cam1": videos.write("b.mp4", 43, seed=1)}
    numbers = {"world.npz": {"number": np.arange(41)}}
    with ps.ShardWriter("set") as writer:
        with pytest.raises(
            ps.UsageError, match=r"rgb/cam0 has 40, rgb/cam1 has 43, number in world.npz has 41.*offsets"
        ):
            writer.add_take("walk", cameras, numbers)
        with pytest.raises(ps.UsageError, match="is to have 41 frames"):
            writer.add_take("walk", cameras, numbers, frames=41)
        writer.add_take("walk", cameras, numbers, offsets={"rgb/cam1": 5, "world.npz": 1})
    reader = ps.ShardReader("set", rows="pose")
    assert (len(reader), reader[7]["world"]["number"], writer.report.added) == (38, 8, 38)
    assert_same(reader[7]["rgb"], [videos.images_of("a.mp4")[7], videos.images_of("b.mp4")[12]])


@pytest.mark.slow
def test_a_changed_byte_raises_for_its_group_alone_and_verify_finds_it():
    wanted = videos.images_of(videos.write("a.mp4"))
    packed("a.mp4")
    with tarfile.open("set/shard_00000.tar") as tar:
        clip = next(member for member in tar if member.name.endswith(".mp4"))
        start = clip.offset_data + tar.extractfile(clip).read().index(b"mdat") + 4
    for position in (start + 900, start + 1500):
        renders.flip("set/shard_00000.tar", position)
        with pytest.raises(ps.DamagedError, match=r"rgb/cam0.mp4 is damaged in the frames 0 to 9 of walk"):
            ps.ShardReader("set")[0]
        assert "rgb/cam0.mp4 is damaged" in command("verify", "set").out
        with pytest.warns(ps.ShardWarning, match="Left out 10 rows"):
            assert_same([row["rgb"] for row in ps.ShardReader("set", on_bad_files="skip")], wanted[10:])
        with quietly(), ps.Loader(ps.ShardReader("set", on_bad_files="skip"), 8, workers=2) as loader:
            assert sum(len(batch["key"]) for batch in loader) == 30
        renders.flip("set/shard_00000.tar", position)
    assert ps.verify("set", decode=True, workers=1).ok


def test_a_decoder_that_gives_other_planes_is_an_error_and_never_a_wrong_frame(monkeypatch):
    packed(videos.write("a.avi", **videos.AWKWARD["xvid.avi"]))
    make_decoder = packets.Setup.decoder
    monkeypatch.setattr(packets.Setup, "decoder", lambda setup: make_decoder(setup._replace(tag="")))
    with pytest.raises(ps.DecodeError, match=r"frame 5 of .*planes are not those"):
        ps.ShardReader("set")[5]
    assert not ps.verify("set", decode=True, workers=1).ok


@pytest.mark.parametrize("name", ["intra_refresh.mp4", "turned_90.mp4", "vp9_odd.webm", "raw_grey.avi"])
def test_encoding_again_gives_short_groups_of_nearly_the_same_frames(name):
    wanted = videos.images_of(videos.write(name, **videos.AWKWARD[name]))
    reader = packed(name, reencode=4)
    errors = [
        np.abs(np.atleast_3d(row["rgb"]) - np.atleast_3d(image).astype(int)).mean()
        for row, image in zip(reader, wanted, strict=True)
    ]
    assert 0 < max(errors) < 12 and reader.row_table.groups().place.max() == 3


def test_a_reader_is_safe_across_threads_and_pickles():
    wanted = videos.images_of(videos.write("a.mp4"))
    reader = packed("a.mp4")
    order = np.random.default_rng(0).integers(0, 40, 400).tolist()
    with ThreadPoolExecutor(4) as threads:
        assert_same(
            [row["rgb"] for row in threads.map(reader.__getitem__, order)], [wanted[number] for number in order]
        )
    assert_same(pickle.loads(pickle.dumps(reader))[17]["rgb"], wanted[17])


def test_a_video_that_was_packed_as_a_file_stays_its_bytes():
    data = Path(videos.write("a.mp4")).read_bytes()
    with ps.ShardWriter("set") as writer:
        writer.add("walk/0-39", {"rgb/cam0.mp4": data, "take.json": {"take": "walk"}})
    row = ps.ShardReader("set")[0]
    assert (len(videos.decoded(io.BytesIO(row["rgb"]))), row["take"]) == (40, {"take": "walk"})


def test_pack_of_a_folder_of_videos_says_what_to_use():
    renders.write("recordings", {"walk/rgb/cam0.mp4": Path(videos.write("a.mp4")).read_bytes()})
    ran = command("pack", "recordings", "set")
    assert ran.status and "import-capture" in ran.err and "add_take" in ran.err
