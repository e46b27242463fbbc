"""A set of videos gives the same rows as a set of its frames, by every route."""

import io
import shutil
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import takes
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import pose_shards as ps
from pose_shards_builder.read.reader import tables_of
from pose_shards_builder.tools.view.catalog import Catalog, Damage, Order

import renders
from checks import assert_same, every_route, read


@pytest.fixture(scope="module", params=[{}, {"layout": "webdataset", "table": True}], ids=["tree", "with a table"])
def sets(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("takes")
    takes.write_videos(folder / "videos", folder=folder, **request.param)
    takes.write_frames(folder / "frames", folder=folder, **request.param)
    return str(folder / "videos"), str(folder / "frames")


OPENINGS = [{}, {"rows": "pose"}, {"rows": "pose", "views": 1}, {"views": ["cam1"]}, {"cache": True}]
QUERIES = {
    "none": lambda reader, source: reader,
    "where": lambda reader, source: reader.where({"meta.speed": [0, 1, 2], "sequence": ["walk", "sit"]}),
    "gaps": lambda reader, source: reader.where(lambda row: row["frame"] != 11, columns=["frame"]),
    "label": lambda reader, source: reader.with_label(4),
    "partition": lambda reader, source: reader.partition([0.5, 0.5], seed=1)[0],
    "select": lambda reader, source: reader.select(range(len(reader) - 1, 5, -1)),
    "concat": lambda reader, source: ps.concat([reader, reader.where({"sequence": "sit"})]),
    "join": lambda reader, source: reader.join(
        ps.ShardReader(source, rows=reader.row_table.kind.value, columns={"score": "npz.score"})
    ),
    "skeleton": lambda reader, source: reader.skeleton(["right", "tail", "left"]),
}


@pytest.mark.slow
@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    opening=st.sampled_from(OPENINGS),
    query=st.sampled_from(list(QUERIES)),
    clips=st.sampled_from([None, (3, 1, 2), (2, 3, 1)]),
    instances=st.booleans(),
    crop=st.sampled_from([None, {"box": "keypoints", "flip": 0.5, "rotate": 30}, {"perspective": True, "shift": 0.2}]),
    loader=st.booleans(),
)
def test_any_chain_of_queries_gives_the_same_rows(sets, opening, query, clips, instances, crop, loader):
    def made(source):
        reader = QUERIES[query](ps.ShardReader(source, **opening), source)
        reader = reader.clips(*clips) if clips else reader
        reader = reader.instances() if instances else reader
        reader = reader.crop(20, **crop) if crop else reader
        reader.set_epoch(1)
        return reader

    of_videos, of_frames = map(made, sets)
    numbers = np.random.default_rng(0).permutation(len(of_frames))[:12].tolist()
    assert len(of_videos) == len(of_frames) > 0 and of_videos.geometry == of_frames.geometry
    assert_same([of_videos[number] for number in numbers], [of_frames[number] for number in numbers])
    fields = ["name", "frame", "npz.score", "world.mood"]
    assert of_videos.table(fields).equals(of_frames.table(fields))
    if loader:
        order = list(ps.Sampler(of_videos))
        with ps.Loader(of_videos, 16, workers=2) as ours, ps.Loader(of_frames, 16, order, workers=0) as theirs:
            assert_same(list(ours), list(theirs))


def test_both_have_one_schema_and_one_summary(sets):
    of_videos, of_frames = map(ps.ShardReader, sets)
    assert of_videos.schema == of_frames.schema and of_videos.labels() == of_frames.labels()
    assert_same(of_videos.pose("day/run/3"), of_frames.pose("day/run/3"))
    assert_same(of_videos["pose_000031/cam1"], of_frames["pose_000031/cam1"])
    summaries = [ps.info(source) for source in sets]
    for summary in summaries:
        summary["rows"] = summary["splits"]["train"]["rows"], summary["splits"]["train"]["poses"]
    assert all(summaries[0][key] == summaries[1][key] for key in ("rows", "fields", "image_size", "labels", "table"))
    assert ps.verify(sets[0], decode=True, workers=1).ok


@pytest.mark.slow
@every_route
@pytest.mark.parametrize("options", [{}, {"rows": "pose", "columns": {"image": "rgb", "score": "npz.score"}}])
def test_datasets_gives_the_same_rows(sets, route, options):
    assert_same(read(sets[0], route, **options), read(sets[1], **options))


@pytest.mark.slow
@pytest.mark.builder
@pytest.mark.parametrize("streaming", [True, False])
@pytest.mark.parametrize("crop", [False, True])
def test_clips_of_poses_go_through_datasets(sets, streaming, crop):
    clips = ps.ShardReader(sets[0], rows="pose").clips(3, stride=5)
    clips = clips.crop(16, box="keypoints") if crop else clips
    assert_same(list(ps.load_dataset(clips, split="train", streaming=streaming)), list(clips))


@pytest.mark.slow
@pytest.mark.parametrize("route", ["reader", "streamed"])
def test_tars_with_no_manifest_still_give_frames(sets, route):
    Path("bare").mkdir()
    for tar in Path(sets[0]).glob("*.tar"):
        shutil.copy(tar, "bare")
    assert_same(read("bare", route, columns=["rgb", "npz"]), read(sets[1], columns=["rgb", "npz"]))
    ps.index("bare", workers=1)
    assert_same(read("bare", route), read(sets[1]))


@pytest.mark.slow
def test_a_clip_of_poses_has_frames_and_then_views_and_mirrors_as_one(sets):
    clips = ps.ShardReader(sets[1], rows="pose").clips(4).crop(16, box="keypoints", rotate=30, flip=0.5)
    for row in clips[::7]:
        assert np.shape(row["rgb"]) == (4, 2, 16, 16, 3) and len(row["world"]) == 4
        matrices = np.array(row["crop"])
        assert (matrices == matrices[0]).all() and not np.allclose(*matrices[0])
        assert len(set(np.sign(np.linalg.det(matrices)).ravel())) == 1
        assert np.allclose(clips.geometry.project(row), [[view["keypoints2d"] for view in each] for each in row["npz"]])
    with ps.Loader(clips, 5, workers=0) as loader:
        batch = next(iter(loader))
    assert (batch["rgb"].shape, batch["present"]["rgb"].shape) == ((5, 4, 2, 16, 16, 3), (5, 4, 2))
    assert (batch["world"]["keypoints3d"].shape, batch["frames"].shape) == ((5, 4, 2, 3, 3), (5, 4))
    assert ps.check(clips).ok and ps.check(ps.ShardReader(sets[0], rows="pose").clips(4)).ok


@pytest.mark.slow
def test_the_views_that_are_drawn_for_a_clip_hold_for_all_its_frames(sets):
    clips, poses = ps.ShardReader(sets[0], rows="pose", views=1).clips(5), ps.ShardReader(sets[1])
    assert {row["views"][0] for row in clips} == {"cam0", "cam1"}
    for row in clips:
        wanted = [[poses[f"pose_{row['pose_id'] + step:06d}/{row['views'][0]}"]["rgb"]] for step in range(5)]
        assert_same(row["rgb"], wanted)


@pytest.mark.slow
def test_check_the_sheet_and_the_exports_see_no_difference(sets):
    reports = [ps.check(source) for source in sets]
    assert reports[0].ok and str(reports[0]) == str(reports[1])
    assert_same(*(ps.ShardReader(source).show(["walk/12", "sit/3"]) for source in sets))
    for export in (ps.export_coco, ps.export_yolo):
        exported = []
        for number, source in enumerate(sets):
            export(source, f"{export.__name__}{number}")
            files = renders.contents(f"{export.__name__}{number}")
            exported.append(
                {
                    name: PIL.Image.open(io.BytesIO(data)) if name.endswith(".png") else data
                    for name, data in files.items()
                }
            )
        assert len(exported[0]) > 100
        assert_same(*exported)


@pytest.mark.slow
def test_the_viewer_finds_ranks_and_shows_the_same(sets):
    def seen(source):
        poses = Catalog(tables_of(source)["train"], None, None, Damage())
        position = poses.search("day/run/5", after=0).position
        rows = [view.row for view, _ in poses.views(poses.rows(position))]
        rankings = [poses.ranking(order, lambda done: None) for order in (Order(), Order("meta.speed"))]
        return rows, (position, poses.frame_run(position, "day/run/5"), rankings)

    (rows, found), (wanted_rows, wanted) = map(seen, sets)
    assert_same(rows, wanted_rows)
    assert found == wanted and found[1].positions == range(30, 47)
