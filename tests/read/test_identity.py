"""Rows keep their identity and their epoch, through any nesting of queries and into every consumer."""

import itertools
import json
import pickle
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import pose_shards as ps
from pose_shards_builder.read.rows.row_table import RowId, RowKind

from checks import assert_same, keys, quietly

VIEWS = ("left", "right")
IDS = {"a": (0, 1, 2), "b": (0, 1, 2), "c": (1, 7)}  # The sets share keys, and differ in everything else.
GEOMETRY = ps.Geometry(image="rgb", keypoints2d="npz.points", joints=["nose"])


def write(folder, poses, name=lambda pose: pose):
    with ps.ShardWriter(folder, 2, geometry=GEOMETRY) as writer:
        for pose in poses:
            files = {}
            for view in VIEWS:
                files[f"tag/{view}.txt"] = f"{Path(folder).name} {pose} {view}"
                files[f"rgb/{view}.png"] = np.full((8, 8, 3), 9, np.uint8)
                files[f"npz/{view}.npz"] = {"points": np.array([[4.0, 1.0]])}
            writer.add(name(pose), files)
    return ps.ShardReader(folder)


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sets")
    return {name: write(folder / name, poses) for name, poses in IDS.items()}


class Model(NamedTuple):
    """A row of the plain list that stands for a reader."""

    sources: tuple
    pose: int
    view: str
    tag: str


def compose(draw, sets, depth):
    """A reader, and the list of the rows that it must have."""
    step = draw(st.sampled_from(["concat", "concat", "where", "select", "partition"])) if depth else "open"
    if step == "open":
        name = draw(st.sampled_from(sorted(sets)))
        return sets[name], [Model((), pose, view, f"{name} {pose} {view}") for pose in IDS[name] for view in VIEWS]
    if step == "concat":
        parts = [compose(draw, sets, draw(st.integers(0, depth - 1))) for _ in range(draw(st.integers(1, 3)))]
        rows = [row._replace(sources=(n, *row.sources)) for n, (_, rows) in enumerate(parts) for row in rows]
        return ps.concat([reader for reader, _ in parts]), rows
    reader, rows = compose(draw, sets, depth - 1)
    if step == "where":
        view = draw(st.sampled_from(rows)).view
        return reader.where({"view": view}), [row for row in rows if row.view == view]
    if step == "select":
        chosen = draw(st.lists(st.integers(0, len(rows) - 1), min_size=1, max_size=8, unique=True))
        return reader.select(chosen), [rows[number] for number in chosen]
    try:
        part = max(reader.partition([0.5, 0.5], "pose", draw(st.integers(0, 9))), key=len)
    except ps.UsageError as error:
        assert "is empty" in str(error)
        return reader, rows
    poses = set(part.table()["pose_id"].to_pylist())
    return part, [row for row in rows if row.pose in poses]


@pytest.mark.slow
@settings(max_examples=40, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(data=st.data(), epoch=st.integers(0, 3))
def test_every_consumer_gets_the_rows_of_the_list_model_in_the_readers_epoch(sets, data, epoch):
    reader, model = compose(data.draw, sets, 3)
    tags = [row.tag for row in model]
    identities = [RowId(f"pose_{row.pose:06d}/{row.view}", row.pose, row.sources) for row in model]
    assert [row["tag"] for row in reader] == tags
    assert list(map(reader.row_table.identify, range(len(reader)))) == identities

    crops = reader.crop(8, rotate=90)
    crops.set_epoch(epoch)
    rows = list(crops)
    wanted = [(row["tag"], row["crop"].tolist()) for row in rows]

    def seen(rows):
        return [(row["tag"], np.asarray(row["crop"]).tolist()) for row in rows]

    def is_left(row):
        return row["npz"]["points"][0, 0] < 4

    assert seen(crops.table(["tag", "crop"]).to_pylist()) == wanted
    assert seen(crops.where(is_left)) == seen(filter(is_left, rows))
    assert seen(pickle.loads(pickle.dumps(crops))) == wanted
    assert seen(ps.load_dataset(crops, streaming=True)) == wanted
    assert sorted(seen(ps.load_dataset(crops, streaming=True, shuffle=1))) == sorted(wanted)
    batches = ps.Loader(crops, 5, workers=0)
    loaded = [pair for batch in batches for pair in zip(batch["tag"], batch["crop"].tolist(), strict=True)]
    assert sorted(loaded) == sorted(wanted)

    folder = Path(tempfile.mkdtemp(dir="."))
    assert ps.export_coco(reader, folder / "coco") == len(model)
    # A pack keeps one copy of a pose that comes twice with the same files.
    by_pose = itertools.groupby(sorted(model), lambda row: (row.sources, row.pose))
    poses = {frozenset(row.tag for row in rows) for _, rows in by_pose}
    with quietly():
        ps.pack(reader, folder / "packed", renumber=True, workers=1)
    assert {frozenset(row["tag"]) for row in ps.ShardReader(folder / "packed", rows="pose")} == poses


def test_each_table_knows_its_kind(sets):
    videos = write("videos", range(3), name="walk/{}".format)
    readers = [sets["a"], ps.ShardReader("videos", rows="pose"), videos.clips(2).crop(8), videos.instances()]
    assert [reader.row_table.kind for reader in readers] == [RowKind.VIEW, RowKind.POSE, RowKind.CLIP, RowKind.INSTANCE]
    assert ps.concat([videos, videos.instances()]).row_table.kind is RowKind.INSTANCE
    assert videos.clips(2).row_table.identify(1).frame_keys == ("pose_000000/right", "pose_000001/right")
    assert videos.instances().row_table.identify(2) == RowId("pose_000001/left", 1, instance=0)


def test_a_table_finds_shards_and_poses_through_subsets_and_concats(sets):
    table = ps.concat([sets["a"].select([5, 0, 1]), sets["c"]]).row_table
    assert table.shard_starts().tolist() == [0, 1, 3, 5, 7]
    assert [table.shard_of(number).name for number in (0, 1)] == ["shard_00001.tar", "shard_00000.tar"]
    assert [list(table.rows_of_pose(pose)) for pose in (0, 1, 2, 5, 10**19)] == [[1, 2], [3, 4], [0], [], []]
    assert table.from_index("pose_id").tolist() == [2, 0, 0, 1, 1, 7, 7]
    assert (table.from_index("source").tolist(), table.from_index("tag")) == ([0, 0, 0, 1, 1, 1, 1], None)
    assert [member.column.stored for member in table.locate(3, 0, ("tag",)).members()] == ["tag"]


def test_a_key_or_a_pose_that_nested_sets_share_is_refused(sets):
    nested = ps.concat([ps.concat([sets["a"], sets["a"]]), sets["c"]])
    for ask in (lambda: nested["pose_000000/left"], lambda: nested.pose(0)):
        with pytest.raises(ps.NamingError):
            ask()
    assert nested["pose_000007/left"]["tag"] == "c 7 left"


def test_clips_of_nested_sets_stay_within_their_set():
    early, late = write("early", (0, 1), name="walk/{}".format), write("late", (2, 3), name="walk/{}".format)
    clips = ps.concat([ps.concat([early, late])]).where({"view": "left"}).clips(2)
    assert [row["tag"] for row in clips] == [["early 0 left", "early 1 left"], ["late 2 left", "late 3 left"]]


def test_a_join_pairs_only_rows_that_are_the_same_thing(sets):
    a, b, c = sets.values()
    echo_a, echo_b, echo_c = (ps.ShardReader(it.row_table.label, columns={"echo": "tag"}) for it in (a, b, c))
    nested = ps.concat([ps.concat([a, b]), c])
    assert all(row["echo"] == row["tag"] for row in nested.join(ps.concat([ps.concat([echo_a, echo_b]), echo_c])))
    with pytest.raises(ps.UsageError, match="Several sources"):
        nested.join(ps.concat([echo_a, echo_c]))
    with pytest.raises(ps.UsageError, match="nested differently"):
        ps.concat([a, b, c]).join(ps.concat([ps.concat([echo_a]), echo_c]))
    videos = write("videos", range(5), name="walk/{}".format)
    with pytest.raises(ps.UsageError, match="other frames"):
        videos.clips(2).join(ps.ShardReader("videos", columns={"echo": "tag"}).clips(2, step=2))


@pytest.mark.slow
def test_a_partition_keeps_a_name_on_one_side_whatever_its_ids():
    first, second = write("first", range(20), name="take/{}".format), write("second", range(20)[::-1], "take/{}".format)
    parts = [{row["name"] for row in part} for part in ps.concat([first, second]).partition([0.5, 0.5], "pose")]
    assert parts == [{row["name"] for row in part} for part in first.partition([0.5, 0.5], "pose")]


def test_parts_with_other_rows_have_other_fingerprints_and_earlier_states_still_load():
    with ps.ShardWriter("data") as writer:
        for pose in range(40):
            writer.add(pose, {"meta/front.json": {"subject": pose % 10, "scene": pose // 4}})
    subjects, scenes = (
        ps.ShardReader("data", columns={"group": field}).partition([0.5, 0.5], by="group")[0]
        for field in ("meta.subject", "meta.scene")
    )
    assert len(subjects) == len(scenes) and keys(subjects) != keys(scenes)
    state = ps.Sampler(subjects).state_dict()
    with pytest.raises(ps.UsageError, match="other data"):
        ps.Sampler(scenes).load_state_dict(state)
    ps.Sampler(subjects).load_state_dict(state | {"data": subjects.row_table.order_fingerprint})


def test_drawn_views_follow_the_epoch_into_queries_caches_and_unpack(sets):
    drawn = ps.ShardReader(sets["a"].row_table.label, rows="pose", views=1)
    by_epoch = []
    for epoch in range(4):
        drawn.set_epoch(epoch)
        by_epoch.append([row["views"] for row in drawn])
        assert drawn.table()["views"].to_pylist() == by_epoch[-1]
        assert [row["views"] for row in ps.load_dataset(drawn)] == by_epoch[-1]
        ps.unpack(drawn, f"files{epoch}")
        assert [[path.stem] for path in sorted(Path(f"files{epoch}").glob("*/tag/*"))] == by_epoch[-1]
    assert by_epoch[0] != by_epoch[1] or by_epoch[0] != by_epoch[2]


def test_a_concat_takes_the_epoch_of_the_readers_that_depend_on_theirs(sets):
    plain = ps.ShardReader(sets["b"].row_table.label)
    crops, others = sets["a"].crop(8, rotate=90), sets["c"].crop(8, rotate=90)
    crops.set_epoch(3)
    assert ps.concat([plain, crops]).epoch == 3
    with pytest.raises(ps.UsageError, match=r"epochs \[3, 0\]"):
        ps.concat([crops, others])


@pytest.mark.builder
@pytest.mark.parametrize("options", [{}, {"shuffle": 0}])
def test_a_stream_follows_its_readers_epoch_and_resumes_in_that_of_its_state(sets, options):
    def crops_in(epoch):
        crops = sets["a"].crop(8, rotate=90)
        stream = ps.load_dataset(crops, streaming=True, **options)
        crops.set_epoch(epoch)
        return crops, stream

    crops, stream = crops_in(3)
    rows = iter(stream)
    first = next(rows)
    assert_same(first["crop"], crops[first["key"]]["crop"])
    state, rest = json.loads(json.dumps(stream.state_dict())), [row["crop"] for row in rows]
    _, resumed = crops_in(0)
    resumed.load_state_dict(state)
    assert_same([row["crop"] for row in resumed], rest)


def test_a_streams_own_epoch_wins_over_its_readers(sets):
    crops = sets["a"].crop(8, rotate=90)
    wanted = [row["crop"] for row in crops]
    crops.set_epoch(3)
    stream = ps.load_dataset(crops, streaming=True)
    stream.set_epoch(0)
    assert_same([row["crop"] for row in stream], wanted)


def test_lookups_locate_each_row_a_bounded_number_of_times(monkeypatch):
    with ps.ShardWriter("data") as writer:
        writer.add("scene", {f"tag/v{view}.txt": "x" for view in range(200)})
        for pose in range(200):
            writer.add(f"animal_{pose}_x", {"tag/v0.txt": "x"})
    reader = ps.ShardReader("data", columns=[])
    every_key, table, calls = keys(reader), reader.row_table, []
    for method in ("locate", "identify", "name_of"):
        real = getattr(table, method)
        monkeypatch.setattr(table, method, lambda *arguments, real=real: calls.append(1) or real(*arguments))
    assert len(reader.select(every_key)) == 400
    assert len({reader.pose(f"animal_{pose}_x")["key"] for pose in range(200)}) == 200
    assert len(calls) < 10 * len(reader)
