"""What `datasets` users do with the rows."""

import os
import shutil
from pathlib import Path

import datasets
import numpy as np
import PIL.Image
import pytest
from datasets.distributed import split_dataset_by_node

import pose_shards as ps

import renders
from checks import ROOT, assert_same, exact, keys, python, read

pytestmark = pytest.mark.builder
both_ways = pytest.mark.parametrize("streaming", [True, False])
runs_scripts = pytest.mark.skipif(int(datasets.__version__[0]) > 3, reason="datasets 4 and later run no scripts")


def test_the_objects_are_those_of_datasets(shards):
    assert issubclass(ps.PoseShards, datasets.GeneratorBasedBuilder)
    kinds = [
        type(ps.load_dataset(shards, split=split, streaming=streaming))
        for split in ("train", None)
        for streaming in (False, True)
    ]
    assert issubclass(kinds[0], datasets.Dataset)
    assert kinds[1:] == [datasets.IterableDataset, datasets.DatasetDict, datasets.IterableDatasetDict]
    assert isinstance(read(shards, "streamed")[0]["rgb"], PIL.Image.Image)
    assert ps.PoseShards(data_dir="shards").info.features["rgb"] == datasets.Image()


@both_ways
def test_the_script_call_reads_data_dir_or_else_beside_the_script(shards, expected, streaming):
    assert_same(
        list(
            ps.load_dataset("pose_shards.py", data_dir="shards", trust_remote_code=True, streaming=streaming)["train"]
        ),
        expected,
    )
    shutil.copytree(shards, "project/data")
    assert keys(ps.load_dataset("project/pose_shards.py", split="train", streaming=streaming)) == keys(expected)


@runs_scripts
@both_ways
def test_datasets_3_runs_the_script_itself(shards, expected, streaming):
    shutil.copy(ROOT / "pose_shards.py", ".")
    options = {"trust_remote_code": True, "streaming": streaming}
    assert_same(list(datasets.load_dataset("pose_shards.py", data_dir="shards", **options)["train"]), expected)
    renders.make("more", [6])
    ps.pack("more", shards)
    poses = datasets.load_dataset(
        "pose_shards.py", "per_shard", data_dir="shards", split="shard_00003", rows="pose", **options
    )
    assert keys(poses) == ["pose_000006"]
    shutil.copy("pose_shards.py", shards)
    assert_same(list(datasets.load_dataset("shards/pose_shards.py", split="train", **options)), renders.rows(range(7)))


@both_ways
def test_per_shard_has_a_split_for_each_tar_and_reads_only_the_one_asked_for(shards, expected, streaming):
    renders.make("held", range(6), seed=1)
    ps.pack("held", shards, 6, split="validation")
    assert list(ps.load_dataset(shards, "per_shard", streaming=streaming)) == [
        "shard_00000",
        "shard_00001",
        "shard_00002",
        "validation.shard_00000",
    ]
    os.unlink(shards / "shard_00000.tar")
    assert_same(list(ps.load_dataset(shards, "per_shard", split="shard_00001", streaming=streaming)), expected[6:12])
    renders.tar("old/my-set 1.tar", {"a.txt": b""})
    assert list(ps.load_dataset("old", "per_shard", streaming=streaming)) == ["my_set_1"]


@pytest.mark.parametrize(
    "option",
    [
        {"split": "test"},
        {"name": "mixed"},
        {"rows": "views"},
        {"images": "torch"},
        {"colums": []},
        {"on_bad_files": "go"},
    ],
)
def test_a_wrong_call_is_named(shards, option):
    with pytest.raises(ps.UsageError):
        ps.load_dataset(shards, **option)


@pytest.mark.slow
@both_ways
@pytest.mark.parametrize("rows", ["view", "pose"])
@pytest.mark.parametrize("images", ["pil", "numpy"])
def test_map_filter_and_shuffle_keep_every_bit(shards, streaming, images, rows):
    def look(row):
        return {"seen": len(exact([row[name] for name in ("npz", "depth", "rgb")]))}

    dataset = ps.load_dataset(shards, split="train", streaming=streaming, images=images, rows=rows)
    changed = dataset.filter(lambda row: row["pose_id"] != 1).rename_column("seg", "mask").map(look).shuffle(seed=1)
    wanted = [{"mask": row.pop("seg"), **row, "seen": 3} for row in read(shards, rows=rows) if row["pose_id"] != 1]
    assert keys(changed) != keys(wanted)
    assert_same(sorted(changed, key=lambda row: row["key"]), wanted)


@both_ways
def test_a_batched_map_keeps_clips_and_json(streaming):
    clip = {"frames": np.ones((2, 3, 3), "u1"), "prompt": "walk", "fps": 8, "tags": ["a", "b"]}
    renders.tar(
        "clips.tar",
        {
            f"{n}.{name}": data
            for n in range(3)
            for name, data in (("npy", renders.npy(clip)), ("json", b'{"a": [[1], [2, 3]], "b": [{"c": 0.5}]}'))
        },
    )
    dataset = ps.load_dataset("clips.tar", split="train", streaming=streaming)
    assert_same([row["meta"] for row in dataset.rename_column("json", "meta")], [row["json"] for row in dataset])
    mapped = dataset.map(
        lambda batch: {"n": [len(a) + len(b) for a, b in zip(batch["npy"], batch["json"], strict=True)]}, batched=True
    )
    assert_same(list(mapped), [row | {"n": 6} for row in dataset])


def test_a_cached_map_refuses_to_write_back_what_arrow_would_change():
    renders.tar("odd.tar", {f"{n}.npz": renders.npz(empty=np.zeros((0, 3))) for n in range(2)})
    dataset = ps.load_dataset("odd.tar", split="train")
    with pytest.raises(ps.UsageError, match="input_columns"):
        dataset.map(lambda row: {"n": len(row["npz"])})
    assert dataset.map(lambda npz: {"n": len(npz)}, input_columns="npz")[0]["npz"]["empty"].shape == (0, 3)


@pytest.mark.slow
def test_slices_num_proc_and_saving_work(shards, expected):
    assert_same(list(ps.load_dataset(shards, split="train[2:5]+train[-1:]", num_proc=2)), expected[2:5] + expected[-1:])
    ps.load_dataset(shards, split="train[:50%]").save_to_disk("saved")
    assert_same(list(datasets.load_from_disk("saved")), expected[:9])
    os.unlink(shards / "manifest.json")
    assert_same(list(ps.load_dataset(shards, split="train", num_proc=2)), expected)


@both_ways
def test_with_format_works(shards, expected, streaming):
    dataset = ps.load_dataset(shards, split="train", streaming=streaming, images="numpy")
    assert np.array_equal(next(iter(dataset.with_format("numpy")))["depth"], expected[0]["depth"])
    if not streaming:
        assert_same(dataset.with_format("numpy", dtype=None)[0]["npz"], expected[0]["npz"])
    import torch

    assert next(iter(dataset.with_format("torch")))["npz"]["K"].shape == torch.Size((3, 3))


@both_ways
@pytest.mark.parametrize("rows", ["view", "pose"])
def test_arrow_arrays_have_standard_features_and_the_same_values(shards, expected, streaming, rows):
    dataset = ps.load_dataset(shards, split="train", streaming=streaming, arrays="arrow", rows=rows)
    assert "PoseMember" not in str(dataset.features.to_dict())
    assert "ids: list<item: int16>" in str(dataset.features.type)
    npz = next(iter(dataset))["npz"]
    for key, array in expected[0]["npz"].items():
        assert np.array_equal((npz[0] if rows == "pose" else npz)[key], array)


def test_arrow_arrays_refuse_what_they_would_cast():
    renders.tar("odd.tar", {"0.npy": renders.npy(np.ones(1, "f4")), "1.npy": renders.npy(np.ones(1, "f8"))})
    with pytest.raises(ps.UsageError, match=r"npy \(dtypes differ\)"):
        ps.load_dataset("odd.tar", arrays="arrow")


@pytest.mark.slow
def test_a_cache_opens_in_a_new_process(shards):
    code = (
        "import pose_shards as ps; print(ps.load_dataset('shards', split='train', "
        "cache_dir='c')[0]['npz']['ids'].dtype)"
    )
    assert [python(code), python(code)] == ["int16\n"] * 2
    assert len(list(Path("c").rglob("*.arrow"))) == 1


def test_a_stream_of_one_shard_keeps_every_worker_busy(expected):
    from torch.utils.data import DataLoader, get_worker_info

    ps.pack("renders", "shards")
    stream = ps.load_dataset("shards", split="train", streaming=True, columns=[]).map(
        lambda row: {"worker": get_worker_info().id}
    )
    rows = list(DataLoader(stream, batch_size=None, num_workers=2))
    assert (sorted(keys(rows)), [row["worker"] for row in rows].count(1)) == (keys(expected), 9)


@pytest.mark.slow
@pytest.mark.parametrize("nodes", [2, 3, 5])
def test_nodes_get_equal_shares_of_a_stream(nodes):
    with ps.ShardWriter("shards", 100) as writer:
        for pose in range(130):
            writer.add(pose, {f"txt/{view}.txt": "" for view in range(3)})
    stream = ps.load_dataset("shards", split="train", streaming=True).shuffle(seed=0, buffer_size=10)
    shares = [keys(split_dataset_by_node(stream, rank, nodes)) for rank in range(nodes)]
    assert {len(share) for share in shares} == {390 // nodes}
    assert len({key for share in shares for key in share}) == 390


@pytest.mark.parametrize("indexed", [True, False])
def test_a_stream_resumes_without_reading_what_it_skips(shards, expected, indexed):
    def stream(state=None):
        dataset = ps.load_dataset(shards, split="train", streaming=True, indexed=indexed)
        return dataset.load_state_dict(state) or dataset if state else dataset

    first = stream()
    taken = [row for _, row in zip(range(10), first, strict=False)]
    renders.flip(shards / f"shard_0000{int(indexed)}.tar", 600)
    second = stream(first.state_dict())
    taken += [row for _, row in zip(range(5), second, strict=False)]
    assert_same(taken + list(stream(second.state_dict())), expected)


@pytest.mark.slow
@both_ways
def test_plain_datasets_reads_the_webdataset_layout_also_after_an_append(expected, streaming):
    for poses in (range(6), range(7)):
        renders.make("renders", poses)
        renders.write("renders", {f"pose_{n:06d}/label.cls": b"%d" % n for n in poses})
        ps.pack("renders", "shards", 2, "webdataset")
        rows = list(datasets.load_dataset("shards", split="train", streaming=streaming))
        assert [row["__key__"] for row in rows] == keys(renders.rows(poses))
    assert np.array_equal(rows[4]["depth.png"], expected[4]["depth"])  # Before 10.3, Pillow gives int32.
    assert (np.array_equal(rows[4]["npz"]["K"], expected[4]["npz"]["K"]), rows[4]["shared.label.cls"]) == (True, 1)


@both_ways
def test_plain_datasets_refuses_the_tree_layout_and_says_what_to_use(shards, streaming):
    with pytest.raises(FileNotFoundError, match=r"use pose_shards\.load_dataset"):
        datasets.load_dataset("shards", streaming=streaming)


def test_a_builder_works_where_no_file_can_be_made_beside_its_package(shards, expected):
    script = b"import pose_shards\n\n\nclass Builder(pose_shards.PoseShards):\n    pass\n"
    renders.write("installed", {"loading/installed_builder.py": script})
    os.mkdir("installed.lock")  # It stops root too, which permissions would not.
    code = """
import pickle, sys
sys.path.append("installed/loading")
from installed_builder import Builder
builder = pickle.loads(pickle.dumps(Builder(data_dir="shards", cache_dir="arrow")))
print(*(row["key"] for row in builder.as_streaming_dataset("train")))
"""
    assert python(code).split() == keys(expected)
