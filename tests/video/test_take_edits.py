"""Takes in folders, repos and buckets: appends, updates, removals, copies, and what plain readers see."""

import io
import tarfile
from pathlib import Path

import datasets
import numpy as np
import pytest
import takes
import videos
import webdataset

import pose_shards as ps
from pose_shards_builder.codecs.video import packets

import renders
from checks import assert_same, command, quietly, read
from places import every_place, remote_places


@pytest.fixture(scope="module")
def wanted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frames")
    takes.write_frames(folder / "set", folder=folder)
    return read(folder / "set")


def by_name(rows):
    return {(row["name"], row["view"]): {key: row[key] for key in row.keys() - {"key", "pose_id"}} for row in rows}


def of_takes(rows, *names):
    return by_name(row for row in rows if row["name"].rpartition("/")[0] in names)


@pytest.mark.slow
@every_place
def test_appends_tags_updates_and_removals(place, wanted, monkeypatch):
    assert takes.write_videos(place.url, ["walk"]).added == 30
    ps.tag(place.url, "v1")
    report = takes.write_videos(place.url)
    assert (report.added, report.unchanged) == (26, 30)
    assert_same(read(place.url), wanted)
    assert_same(read(place.url, "streamed"), wanted)

    with monkeypatch.context() as patch, ps.ShardWriter(place.url, update=True) as writer:
        if place.kind != "hub":  # There, the card's image is drawn again.
            patch.delattr(packets.Setup, "decoder")
        writer.add_take("walk", constant={"camera/cam1.npz": {"K": 2 * takes.K}})
        for view in ("cam0", "cam1"):
            writer.add_take("sit", per_frame={f"guess/{view}.npz": {"error": np.arange(9.0)}})
        writer.add_take("sit", per_frame={"rank.npy": np.arange(9)})
    reader = ps.ShardReader(place.url)
    assert (writer.report.updated, reader[1]["camera"]["K"][0, 0], reader[0]["camera"]["K"][0, 0]) == (57, 120, 60)
    assert [(row["guess"]["error"], row["rank"]) for row in reader[-3:]] == [(7, 7), (8, 8), (8, 8)]
    assert len(reader.where({"guess.error": 3})) == 2
    assert_same([row["rgb"] for row in reader], [row["rgb"] for row in wanted])

    with pytest.raises(ps.UsageError, match=r"A frame cannot be taken out.*where\(\)"):
        ps.remove(place.url, "walk/7")
    assert ps.remove(place.url, "sit", workers=1).removed == 9
    assert takes.write_videos(place.url, ["sit"]).passed_over == 9
    takes.write_videos(place.url, ["sit"], replace=True)
    assert ps.ShardReader(place.url).pose("sit/0")["pose_id"] == 56
    assert_same(read(place.url, revision="v1"), wanted[:60])
    assert ps.verify(place.url, workers=1).ok


@pytest.mark.slow
def test_another_recording_of_one_name_is_refused_or_replaces_the_first_whole():
    takes.write_videos("set", ["walk", "sit"])
    before = renders.contents("set")
    for other in (takes.arguments("day/run"), takes.arguments("walk") | {"constant": {"label.cls": 0}}):
        with pytest.raises(ps.ConflictError, match="walk"), ps.ShardWriter("set") as writer:
            writer.add_take("walk", **other)
        assert renders.contents("set") == before
    with ps.ShardWriter("set", replace=True) as writer:
        writer.add_take("walk", **takes.arguments("day/run"))
    assert [row["name"] for row in ps.ShardReader("set", rows="pose")][8:] == [
        "sit/8",
        *(f"walk/{n}" for n in range(17)),
    ]

    with ps.ShardWriter("other") as writer:
        writer.add_take("sit", **takes.arguments("day/run"))
    with pytest.raises(ps.ConflictError, match="already has a take sit"):
        ps.pack("other", "set", workers=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda writer: writer.add("walk/3", {"guess/cam0.npy": np.ones(3)}), "holds takes.*per_frame"),
        (lambda writer: writer.add_take("walk", per_frame={"guess/cam0.npy": np.ones(29)}), "stored take has 30"),
        (lambda writer: writer.add_take("walk", constant={"npz/cam0.npz": {"a": 1}}), "npz is per_frame"),
        (lambda writer: writer.add_take("walk", per_frame={"a.npz": {"K": 1.0}}), "an item for each frame"),
        (lambda writer: writer.add_take("walk", per_frame={"a.npy": [[1], [1, 2]]}), "Pad arrays"),
        (lambda writer: writer.add_take("walk", {"rgb": "walk_cam0.mp4"}), "as in 'rgb/cam0'"),
        (lambda writer: writer.add_take("walk", constant={"take.json": 1}), "needs the column take"),
        (lambda writer: writer.add_take("walk", {"rgb/cam0": "a"}, offsets={"cam0": 1}), "offsets names 'cam0'"),
        (lambda writer: writer.add_take("hop", per_frame={"guess/cam0.npy": np.ones(3)}), "no pose hop/0-2 to update"),
    ],
)
def test_an_update_that_does_not_fit_is_refused(call, message):
    takes.write_videos("set", ["walk"])
    before = renders.contents("set")
    with pytest.raises(ps.UsageError, match=message), ps.ShardWriter("set", update=True) as writer:
        call(writer)
    assert renders.contents("set") == before


@pytest.mark.slow
def test_takes_and_single_poses_stay_apart_and_mix_in_a_reader():
    takes.write_videos("videos", ["sit"])
    takes.write_frames("frames", ["day/run"])
    for source, dest in (("videos", "frames"), ("frames", "videos")):
        with pytest.raises(ps.ShardError, match=r"ps\.concat"):
            ps.pack(source, dest, workers=1)
    with pytest.raises(ps.UsageError, match="holds single poses"):
        takes.write_videos("frames", ["sit"])
    both = ps.concat([ps.ShardReader("videos"), ps.ShardReader("frames")])
    with ps.Loader(both, 52, workers=2) as loader:
        assert np.bincount(next(iter(loader))["source"]).tolist() == [18, 34]


def has_videos(folder):
    with tarfile.open(min(Path(folder).glob("*.tar"))) as tar:
        return any(name.endswith(".mp4") for name in tar.getnames())


@pytest.mark.slow
def test_a_copy_of_whole_takes_stays_video_and_one_of_some_frames_has_pngs(wanted):
    takes.write_videos("set")
    ps.pack("set", "copy", layout="webdataset", poses_per_shard=100, workers=1)
    assert_same(read("copy"), wanted)
    ps.pack("set", "part", where={"sequence": "sit"}, workers=1)
    takes.write_videos("rest", ["walk", "day/run"])
    ps.pack("rest", "part", workers=1)
    assert_same(by_name(read("part")), by_name(wanted))
    with quietly():
        ps.pack(ps.ShardReader("set", columns={"image": "rgb"}, views=["cam1"]), "one", workers=1)
    assert_same([row["image"] for row in read("one")], [row["rgb"] for row in wanted[1::2]])
    ps.pack("set", "some", where={"frame": [0, 8]}, workers=1)
    assert_same(read("some"), [row for row in wanted if row["name"].endswith(("/0", "/8"))])
    assert list(map(has_videos, ["copy", "part", "one", "some"])) == [True, True, True, False]


@pytest.mark.slow
def test_unpacked_files_pack_again_and_a_column_goes_with_its_companions(wanted):
    takes.write_videos("set")
    assert command("unpack", "set", "files").status == command("pack", "files", "again", "--workers", 1).status == 0
    assert_same(read("again"), wanted)
    with ps.ShardWriter("again", poses_per_shard=None) as writer, pytest.raises(ps.ConflictError):
        writer.add_take("sit", **takes.arguments("walk"))
    ps.unpack("set", "one", poses=["sit"])
    assert len(videos.decoded(str(next(Path("one").glob("*/rgb/cam1.mp4"))))) == 9
    with quietly():
        ps.remove("set", columns=["rgb"], workers=1)
    assert not has_videos("set") and ps.ShardReader("set").columns == sorted(
        wanted[0].keys() - {"rgb", "key", "pose_id", "view"}
    )
    with pytest.raises(ps.UsageError, match="no column take"):
        ps.remove("set", columns=["take"])


@pytest.mark.builder
@pytest.mark.parametrize("place", ["hub"], indirect=True)
def test_plain_readers_get_clips_with_their_labels_as_the_card_says(place, wanted):
    takes.write_videos("set")
    ps.publish("set", place.id)
    assert_same(read(place.url), wanted)
    card = place.contents()["README.md"].decode()
    assert "a row is a clip of one camera" in card and "| train | 56 | 112 |" in card
    rows = list(datasets.load_dataset(place.id, split="train", streaming=True))
    row = rows[2]
    first, frames = row["shared.take.json"]["first_frame"], row["shared.take.json"]["frames"]
    own = wanted[2 * first : 2 * (first + frames) : 2]
    assert first > 0 and np.array_equal(row["npz"]["keypoints2d"], [each["npz"]["keypoints2d"] for each in own])
    assert_same(videos.images_of(io.BytesIO(row["rgb.mp4"]))[:frames], [each["rgb"] for each in own])
    renders.write("repo", place.contents())
    samples = list(webdataset.WebDataset(sorted(map(str, Path("repo").glob("*.tar"))), shardshuffle=False))
    assert [sample["rgb.mp4"] for sample in samples] == [each["rgb.mp4"] for each in rows]


@remote_places
def test_a_remote_epoch_fetches_each_range_once_and_a_cache_makes_it_the_last(place, monkeypatch):
    takes.write_videos(place.url)
    reader = ps.ShardReader(place.url, cache=ps.Cache("cache", pixels=False))
    file_type = type(reader.row_table.shards[0].stored.remote())
    ranges, read_range = [], file_type.read
    monkeypatch.setattr(file_type, "read", lambda file, *span: ranges.append(span) or read_range(file, *span))
    reader.batch(list(ps.Sampler(reader)), 0)
    assert 0 < sum(size for _, size in ranges) < ps.info(place.url)["splits"]["train"]["bytes"]
    ranges.clear()
    assert len(list(ps.ShardReader(place.url, cache=ps.Cache("cache", pixels=False)))) == 112
    assert not ranges
