import io
import json
import multiprocessing
import os
import pickle
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest

import pose_shards as ps

import renders
from checks import assert_same, every_route, keys, python, read


def test_rows_come_by_number_key_slice_and_pose(shards, expected):
    reader = ps.ShardReader(shards)
    assert_same([reader[-1], reader["pose_000002/view_01"], *reader[3:5]], [expected[n] for n in (17, 7, 3, 4)])
    assert_same(reader.pose(2), ps.ShardReader(shards, rows="pose")["pose_000002"])
    for item, error in (
        (18, IndexError),
        (-19, IndexError),
        ("pose_000002/view_09", KeyError),
        ("pose_000009/view_00", KeyError),
    ):
        with pytest.raises(error):
            reader[item]


@pytest.mark.slow
@every_route
@pytest.mark.parametrize("layout", ["tree", "webdataset"])
def test_a_pose_row_has_lists_with_gaps_and_shared_files_once(expected, layout, route):
    os.unlink("renders/pose_000001/seg/view_00.png")
    renders.write(
        "renders",
        {
            f"pose_{n:06d}/{name}": data
            for n in range(6)
            for name, data in (("label.cls", b"%d" % n), ("meta/all.json", b"[1, 2]"))
        },
    )
    with pytest.warns(ps.ShardWarning, match="1 of 18 views have no seg"):
        ps.pack("renders", "shards", 4, layout)
    views = [row | {"label": 1, "meta": [1, 2]} for row in expected[3:6]]
    views[0]["seg"] = None
    lists = {name: [row[name] for row in views] for name in ("depth", "npz", "rgb", "seg")}
    pose = {
        "key": "pose_000001",
        "pose_id": 1,
        "views": ["view_00", "view_01", "view_02"],
        "label": 1,
        "meta": [1, 2],
        **lists,
    }
    assert_same(read("shards", route, rows="pose")[1], pose)
    assert_same(read("shards", route)[3:6], views)


@every_route
def test_columns_choose_rename_and_reach_inside(shards, expected, route):
    always = [{name: row[name] for name in ("key", "pose_id", "view")} for row in expected]
    wanted = [
        fixed | {"image": row["rgb"], "K": row["npz"]["K"], "s": row["npz"]["scale"]}
        for fixed, row in zip(always, expected, strict=True)
    ]
    assert_same(read(shards, route, columns={"image": "rgb", "K": "npz.K", "s": "npz.scale"}), wanted)
    assert_same(read(shards, route, columns=[]), always)
    assert (
        read(shards, route, columns=["npz"], decode=False)[0]["npz"]
        == Path("renders/pose_000000/npz/view_00.npz").read_bytes()
    )
    for columns in (["rbg"], {"k": "npz.k"}, {"key": "rgb"}):
        with pytest.raises(ps.UsageError):
            read(shards, route, columns=columns)


@pytest.mark.parametrize("route", ["reader", "stream", "table"])
def test_columns_inside_one_file_decode_it_once_a_row(route):
    with ps.ShardWriter("shards") as writer:
        for pose in range(3):
            writer.add(pose, {"meta/front.json": {"a": pose, "b": [pose]}})
    calls = []
    options = {"decoders": {"json": lambda data: calls.append(data) or json.loads(data)}}
    options["columns"] = None if route == "table" else {"a": "meta.a", "b": "meta.b"}
    if route == "stream":
        rows = ps.load_dataset("shards", split="train", streaming=True, **options)
    else:
        rows = ps.ShardReader("shards", **options)
    calls.clear()
    found = rows.table(["meta.a", "meta.b"]).to_pylist() if route == "table" else list(rows)
    assert [list(row.values())[3:] for row in found] == [[0, [0]], [1, [1]], [2, [2]]]
    assert len(calls) == 3


@pytest.mark.parametrize("file", ["meta/front.json", "meta/front.npy", "meta/front.npz"])
def test_columns_that_overlap_share_no_value(file):
    with ps.ShardWriter("shards") as writer:
        writer.add(0, {file: {"camera": {"size": [4, 3]}}})
    row = ps.ShardReader("shards", columns={"a": "meta.camera.size", "b": "meta.camera.size", "c": "meta.camera"})[0]
    row["a"][0], row["b"][1] = 0, 0
    assert (row["a"], row["b"], row["c"]) == ([0, 3], [4, 0], {"size": [4, 3]})


def test_other_columns_are_not_read(shards):
    renders.flip(
        shards / "shard_00000.tar",
        renders.member(shards / "shard_00000.tar", "pose_000000/rgb/view_00.png").offset_data,
    )
    assert len(read(shards, columns=["npz"])) == 18


def test_the_longest_column_name_wins():
    renders.tar("flat.tar", {"0.a": b"", "0.a.json": b'{"b": {"c": 1}, "b.c": 2}'})
    assert read("flat.tar", columns={"x": "a.json.b.c"}) == [{"key": "0", "x": 2}]


def test_one_tar_of_a_set_is_a_source(shards, expected):
    assert_same(read(shards / "shard_00001.tar"), expected[6:12])


def take(job):
    reader, number = job
    return reader[number] if isinstance(reader, ps.ShardReader) else reader.get_file(number)[1].read()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["threads", "fork", "spawn"])
def test_readers_are_safe_across_threads_and_processes(shards, expected, how):
    rows, files = ps.ShardReader(shards), ps.TarFileReader(shards / "shard_00000.tar")
    jobs = [(rows, n) for n in range(18)] * 5 + [(files, n) for n in range(24)] * 5
    wanted = expected * 5 + [renders.files(range(2))[name] for name in files.names()] * 5
    assert_same(list(map(take, jobs)), wanted)
    with (
        ThreadPoolExecutor(8) if how == "threads" else ProcessPoolExecutor(2, multiprocessing.get_context(how)) as pool
    ):
        assert_same(list(pool.map(take, jobs, chunksize=20)), wanted)


def test_a_reader_pickles_small_and_refuses_a_set_that_changed(shards):
    data = pickle.dumps(ps.ShardReader(shards).partition([0.5, 0.5])[0])
    assert len(data) < 1200 + len(str(shards))
    renders.make("more", [6])
    ps.pack("more", shards)
    with pytest.raises(ps.ConflictError, match="has changed since"):
        pickle.loads(data)[0]


def test_a_reader_keeps_its_folder_when_the_working_directory_changes(shards, expected, monkeypatch):
    reader = ps.ShardReader("shards")
    monkeypatch.chdir("renders")
    assert keys(pickle.loads(pickle.dumps(reader))) == keys(expected)


@pytest.mark.slow
def test_nothing_imports_torch_and_the_command_no_datasets(shards):
    loaded = "; import sys; print('torch' in sys.modules, 'datasets' in sys.modules)"
    assert (
        python(
            "import pose_shards as ps; r = ps.ShardReader('shards'); ps.collate([r[n] for n in ps.Sampler(r)])" + loaded
        )
        == "False True\n"
    )
    assert python(
        "from pose_shards_builder.tools.cli.main import main\n"
        "main(['verify', 'shards']); main(['pack', 'renders', 'b'])" + loaded
    ).endswith("False False\n")


def test_the_command_starts_without_numpy_and_packs_without_pyarrow(expected):
    code = """
import sys
from pose_shards_builder.tools.cli.main import main
assert "numpy" not in sys.modules
print(main(["pack", "renders", "shards", "--workers", "1"]), "pyarrow" in sys.modules)
"""
    assert python(code).endswith("0 False\n")


FILES = {"a.txt": b"one", "dir/" + "b" * 120: b"", "c.bin": bytes(range(256)) * 3}


@pytest.mark.parametrize("given", ["path", "file", "memory"])
def test_tar_file_reader_reads_any_plain_tar(given):
    renders.tar("any.tar", FILES)
    with open("any.tar", "rb") as file:
        reader = ps.TarFileReader(
            {"path": "any.tar", "file": file, "memory": io.BytesIO(file.read())}[given], verbose=False
        )
        assert (len(reader), reader.names()) == (3, list(FILES))
        assert {name: data.read() for name, data in map(reader.get_file, range(3))} == FILES
        reader.close()
        assert not file.closed


def test_tar_file_reader_keeps_its_index_and_leaves_older_pickles_alone(caplog):
    renders.tar("any.tar", FILES)
    trap = b"cos\nmkdir\n(S'sprung'\ntR."
    Path("any.tar.index").write_bytes(trap)
    for index_file in (None, "any.tar.index", lambda path: path + ".mine", ps.find_index_file, ps.find_index_file):
        assert ps.TarFileReader("any.tar", index_file).names() == list(FILES)
    assert caplog.text.count("Indexing") == 4
    assert sorted(os.listdir()) == ["any.tar", "any.tar.index", "any.tar.mine", "any.tar.psidx"]
    assert Path("any.tar.index").read_bytes() == trap


def test_tar_file_reader_trusts_no_stale_or_damaged_index():
    renders.tar("any.tar", FILES)
    ps.TarFileReader("any.tar")
    renders.tar("any.tar", {"other.txt": b"two"})
    assert ps.TarFileReader("any.tar").get_file(0)[1].read() == b"two"
    renders.flip("any.tar.psidx", 60)
    assert ps.TarFileReader("any.tar").names() == ["other.txt"]


def test_tar_file_reader_checks_the_checksums_of_a_shard_and_refuses_cut_or_compressed_tars(shards):
    renders.flip(shards / "shard_00000.tar", 600)
    with pytest.raises(ps.DamagedError, match="is damaged"):
        ps.TarFileReader(shards / "shard_00000.tar").get_file(0)
    renders.tar("a.tgz", FILES, "w:gz")
    renders.tar("cut.tar", FILES)
    os.truncate("cut.tar", 700)
    for name, message in (("a.tgz", "compressed"), ("cut.tar", "cut in a.txt")):
        with pytest.raises(ps.ShardError, match=message):
            ps.TarFileReader(name)
