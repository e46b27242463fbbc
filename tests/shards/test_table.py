"""The table of small fields gives what the tars give, or is not used."""

import json
import pickle
import shutil
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import pose_shards as ps
from pose_shards_builder.format import manifest as manifests
from pose_shards_builder.shards.table import values
from pose_shards_builder.write import table_upkeep

import places
import renders
from checks import assert_same, command, exact, keys, read
from places import remote_places

pytestmark = pytest.mark.builder
SPECIES = ("dog", "cat", "emu")


def write(dest, poses=range(12), **options):
    with ps.ShardWriter(dest, 2, **options) as writer:
        for pose in poses:
            files = {"scene.json": {"lamps": pose % 4, "fog": None if pose % 2 else 0.5, "tags": ["a"] * (pose % 3)}}
            for view in range(2):
                camera = {"K": np.eye(3) * pose, "species": SPECIES[pose % 3], "scale": np.float32(view / 10)}
                files |= {f"npz/v{view}.npz": camera | {"mesh": np.zeros(600)}, f"rgb/v{view}.png": renders.dot(pose)}
            writer.add(f"walk{pose // 6}/{pose % 6}", files, label=pose % 2)


def answers(source, **options):
    """Every kind of query, on every kind of row."""
    views, poses = ps.ShardReader(source, **options), ps.ShardReader(source, rows="pose", **options)
    fields = ["npz.K", "npz.species", "npz.scale", "scene.lamps", "scene.fog", "scene.tags", "label", "name"]
    mixed = ps.concat([views.select([5, 0, 3]), views])
    clips = views.clips(2)
    chosen = [
        views.where({"npz.species": "dog"}),
        views.where({"npz.scale": 0.1, "scene.lamps": [1, 2], "view": "v1"}),
        views.where({"scene.fog": None, "sequence": "walk1"}),
        views.where(lambda row: row["k"].trace() > 9 and row["view"] == "v0", columns={"k": "npz.K"}),
        views.with_label(1),
        *views.partition([0.5, 0.5], by="npz.species"),
        *views.partition([0.5, 0.5], "pose"),
        poses.where({"npz.species": "cat"}),
        mixed.where({"label": 0}),
        clips.where({"sequence": "walk0"}),
    ]
    return exact(
        [
            [reader.table(fields).to_pydict() for reader in (views, poses, mixed)],
            [str(reader.table(fields).schema) for reader in (views, poses, mixed)],
            [reader.table().to_pydict() for reader in chosen],
            list(ps.Sampler(views, balance="npz.species")),
            views.labels(),
        ]
    )


@pytest.fixture
def wanted():
    write("plain")
    return answers("plain")


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(table_upkeep, "MOST_SHARDS", 2)


def parts_of(folder):
    return sorted(Path(folder, "table").iterdir())


@remote_places
def test_queries_on_a_remote_set_read_no_tar_and_no_index(place, wanted):
    write(place.url)
    place.requests()
    assert answers(place.url) == wanted
    assert [path for path in place.files_read() if path.endswith((".tar", ".idx"))] == []
    assert ps.ShardReader(place.url).pose("walk1/2")["pose_id"] == 8
    assert {path.partition("shard_")[2][:5] for path in place.files_read() if path.endswith((".tar", ".idx"))} == {
        "00004"
    }


def test_a_query_fetches_only_its_own_column(hub):
    noise = np.random.default_rng(0)
    with ps.ShardWriter("hf://datasets/user/repo") as writer:
        for pose in range(200):
            writer.add(pose, {"npz/v.npz": {"a": noise.random(500), "kind": pose % 2, "z": noise.random(500)}})
    reader = ps.ShardReader("user/repo")
    hub.seen.clear()
    assert len(reader.where({"npz.kind": 1})) == 100
    assert (len(hub.seen), sum(each.sent for each in hub.seen) < 10_000) == (3, True)


def test_plain_parquet_readers_get_every_row_with_exact_types(small_parts):
    write("shards", table=True)
    table = pq.read_table("shards/table")
    assert table.column_names[:5] == ["key", "pose_id", "view", "name", "shard"]
    assert table["key"].to_pylist() == keys(read("shards"))
    assert (str(table["npz.scale"].type), table["npz.K"][2].as_py()) == ("float", np.eye(3).tolist())
    assert "npz.mesh" not in table.column_names and "rgb" not in table.column_names


@pytest.mark.slow
def test_a_write_rewrites_only_the_parts_that_it_touches(small_parts):
    write("shards")
    ps.index("shards", table=True)
    before = parts_of("shards")
    ps.remove("shards", [5])
    after = parts_of("shards")
    assert (len(before), [old == new for old, new in zip(before, after, strict=True)]) == (3, [True, False, True])
    assert pq.read_table("shards/table")["key"].to_pylist() == keys(read("shards"))
    assert ps.verify("shards").problems == []


@pytest.mark.slow
def test_many_small_appends_leave_few_parts():
    for pose in range(12):
        write("shards", [pose], table=True)
    assert len(parts_of("shards")) == 1


@pytest.mark.slow
def test_shards_that_an_earlier_release_changed_are_read_from_their_tars(wanted):
    """Such a release keeps the manifest's key and the files of the table, and knows nothing of them."""
    write("stale", table=True)
    ps.remove("stale", [3], ["scene"])
    ps.remove("stale", [10, 11])
    shutil.copytree("stale/table", "plain/table")
    stale, plain = (manifests.loads(Path(name, "manifest.json").read_bytes(), name) for name in ("stale", "plain"))
    Path("plain/manifest.json").write_bytes(manifests.dumps(replace(plain, table=stale.table)))
    assert answers("plain") == wanted
    [problem] = ps.verify("plain").problems
    assert ("out of date for shard_00001.tar, shard_00005.tar" in problem.message, problem.damage) == (True, False)
    ps.remove("plain", [0])
    assert (ps.verify("plain").problems, len(pq.read_table("plain/table"))) == ([], 22)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["missing", "cut", "flipped bits"])
def test_a_damaged_part_costs_a_warning_and_never_a_wrong_answer(wanted, fault):
    write("shards", table=True)
    [part] = parts_of("shards")
    whole = part.read_bytes()
    for offset in range(4, len(whole), len(whole) // 9) if fault == "flipped bits" else [0]:
        part.write_bytes(whole[:-1] if fault == "cut" else whole)
        if fault == "missing":
            part.unlink()
        else:
            renders.flip(part, offset)
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always", ps.ShardWarning)
            assert answers("shards") == wanted
        assert fault == "flipped bits" or "index --table" in str(said[0].message)
        assert not ps.verify("shards").ok
    assert command("index", "shards", "--table").status == 0
    assert (ps.verify("shards").problems, len(parts_of("shards"))) == ([], 1)


def test_a_write_goes_on_past_a_missing_part():
    write("shards", table=True)
    parts_of("shards")[0].unlink()
    ps.remove("shards", [0])
    assert ps.verify("shards").problems == []


@pytest.mark.slow
def test_verify_compares_the_table_with_the_tars():
    write("shards", table=True)
    write("other", table=True)
    ps.remove("other", [0], ["scene"])
    ours, other = (manifests.loads(Path(name, "manifest.json").read_bytes(), name) for name in ("shards", "other"))
    shutil.copytree("other/table", "shards/table", dirs_exist_ok=True)
    wrong = replace(other.table[0], shards=ours.table[0].shards)
    Path("shards/manifest.json").write_bytes(manifests.dumps(replace(ours, table=(wrong,))))
    assert "other values of scene.lamps" in str(ps.verify("shards"))


ODD = {
    "int and float": [1, 1.5],
    "bool and int": [True, 1],
    "huge": [1, 2**70],
    "dict and number": [{"a": 1}, 2],
    "long": ["a", "b" * 5000],
    "surrogate": ["a", "\ud800"],
    "ragged": [[1, 2.5], [3]],
}


@pytest.mark.parametrize("poses_per_shard", [1, 2])
def test_what_the_table_cannot_hold_exactly_is_left_out_and_still_answered(poses_per_shard):
    with ps.ShardWriter("shards", poses_per_shard, table=True) as writer:
        for pose in range(2):
            scene = {name: pair[pose] for name, pair in ODD.items()} | {"a.b": pose, "a": {"b": 7, "c": pose}}
            arrays = {"wide": np.ones(2, (">f4", "<f4")[pose]), "kind": np.ones(2, ("i2", "i4")[pose])}
            files = {"scene/v.json": json.dumps(scene).encode(), "npz/v.npz": arrays, "shard/v.txt": "mine"}
            writer.add(pose, files)
    assert pq.read_table("shards/table").column_names[5:] == ["scene.dict and number.a", "scene.a.b", "scene.a.c"]
    seen = []
    fields = [*(f"scene.{name}" for name in ODD), "scene.a.b", "npz.wide", "npz.kind", "shard"]
    ps.ShardReader("shards").where(lambda row: seen.append(row), columns=fields)
    assert_same(seen, read("shards", columns=fields))


def test_a_decoder_of_the_users_own_is_not_answered_from_the_table():
    write("shards", table=True)
    reader = ps.ShardReader("shards", decoders={"json": lambda data: {"lamps": 99}})
    assert len(reader.where({"scene.lamps": 99})) == 24


def test_a_cache_answers_queries_offline(hub, monkeypatch):
    write("hf://datasets/user/repo")
    assert len(ps.ShardReader("user/repo", cache=ps.Cache("kept")).where({"npz.species": "dog"})) == 8
    hub.fail(".", 503, times=999)
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    reader = ps.ShardReader("user/repo", cache=ps.Cache("kept"))
    assert len(pickle.loads(pickle.dumps(reader.where({"npz.species": "dog"})))) == 8


def test_the_table_is_made_by_default_only_for_a_new_remote_set(hub, shards):
    def has_table(repo):
        return ps.info(repo.url)["table"]

    published, packed, without = (places.Repo(hub) for _ in range(3))
    ps.publish(shards, published.id)
    ps.pack(shards, packed.url)
    ps.publish(shards, without.id, table=False)
    ps.remove(without.url, [0])
    ps.remove(packed.url, [0])
    assert [ps.info(shards)["table"], *map(has_table, (published, packed, without))] == [False, True, True, False]
    assert command("index", without.url, "--table").status == 0
    assert (has_table(without), ps.verify(without.url).problems, ps.verify(packed.url).problems) == (True, [], [])


@st.composite
def columns(draw):
    dtype = draw(st.sampled_from(["?", "i1", "u2", "i8", "u8", "f2", "f4", "f8"]))
    inner = draw(arrays.array_shapes(min_dims=0, max_dims=2, max_side=3))
    shapes = draw(st.sampled_from([st.just(()), st.integers(0, 3).map(lambda first: (first, *inner))]))
    scalars = draw(st.sampled_from([st.booleans(), st.integers(-(2**63), 2**63 - 1), st.floats(), st.text()]))
    kinds = [arrays.arrays(dtype, shapes), scalars, st.lists(st.none() | st.lists(scalars, max_size=2), max_size=2)]
    return draw(st.lists(st.none() | draw(st.sampled_from(kinds)), min_size=1, max_size=5))


@pytest.mark.slow
@settings(max_examples=200)
@given(columns())
def test_a_column_comes_back_from_parquet_bit_for_bit(column):
    import pyarrow as pa

    converted = values.to_column("x", column)
    if converted is None:
        assert "None" in repr(column)  # Only lists of nothing but nulls are left to the tars.
        return
    field, array = converted
    pq.write_table(pa.table([array], schema=pa.schema([field])), "x.parquet", use_dictionary=False)
    table = pq.read_table("x.parquet")
    assert repr(exact(values.to_values(table.schema.field("x"), table["x"].combine_chunks()))) == repr(exact(column))


def nested(depth):
    return [nested(depth - 1)] if depth else 1


@pytest.mark.parametrize("column", [[[None] * 4] * 2, [[None] * 4, [1.0] * 4], [[], [[]], [[1]]], [nested(70)]])
def test_lists_of_nulls_and_deep_lists_do_not_stop_the_table(column):
    with ps.ShardWriter("shards", 1, table=True) as writer:
        for pose, value in enumerate(column):
            writer.add(pose, {"labels/view.json": {"bbox": value}})
    seen = []
    ps.ShardReader("shards").where(lambda row: seen.append(row["bbox"]), columns={"bbox": "labels.bbox"})
    assert seen == column


def test_a_field_that_the_schema_had_no_room_for_is_not_taken_for_absent():
    with ps.ShardWriter("shards", 1, table=True) as writer:
        for pose, count in enumerate((3, 1000)):
            labels = {"contours": [np.zeros((length, 2), np.uint8) for length in range(count)], "species": "wolf"}
            writer.add(pose, {"labels/view.npy": renders.npy(labels)})
    assert len(ps.ShardReader("shards").where({"labels.species": "wolf"})) == 2
