"""No cache answers for a decoder that has changed, and no fault of the machine passes for bad data."""

import errno
import inspect
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

import pose_shards as ps
from pose_shards_builder import text_files
from pose_shards_builder.loading import datasets_internals
from pose_shards_builder.loading.load import LoadOptions
from pose_shards_builder.read.rows.options import READ_OPTIONS

import places
import renders
from checks import every_route, python, quietly, read


@pytest.fixture
def heights():
    with ps.ShardWriter("data") as writer:
        for pose in range(2):
            writer.add(pose, {"height/front.raw": b"1750"})


@pytest.mark.builder
def test_rows_that_a_function_made_are_reused_only_under_a_key(heights):
    def height(scale, **options):
        decoders = {"raw": lambda data: np.float64(1750 / scale)}
        return ps.load_dataset(ps.ShardReader("data", decoders=decoders), **options)[0]["height"]

    assert [height(1), height(1000)] == [1750, 1.75]
    assert [height(1, cache_key="a"), height(1000, cache_key="a"), height(1000, cache_key="b")] == [1750, 1750, 1.75]


@pytest.mark.slow
def test_an_arrow_cache_that_cannot_be_reused_is_deleted_at_exit(heights):
    code = """
import pose_shards as ps
print(ps.load_dataset("data", split="train", decoders={"raw": len}).cache_files[0]["filename"])
"""
    path = Path(python(code).strip())
    assert path.suffix == ".arrow" and not path.exists()


def test_the_arrow_cache_of_a_reader_gets_the_rows_of_a_repaired_file(heights):
    whole = Path("data/shard_00000.tar").read_bytes()
    renders.flip(
        "data/shard_00000.tar", renders.member("data/shard_00000.tar", "pose_000001/height/front.raw").offset_data
    )
    with quietly():
        assert len(ps.load_dataset(ps.ShardReader("data", on_bad_files="skip"))) == 1
    Path("data/shard_00000.tar").write_bytes(whole)
    assert len(ps.load_dataset(ps.ShardReader("data", on_bad_files="skip"))) == 2


@every_route
def test_a_missing_extra_is_not_skipped(route, monkeypatch):
    with ps.ShardWriter("data") as writer:
        writer.add(0, {"depth/front.exr": np.ones((4, 4), np.float32)})
    monkeypatch.setitem(sys.modules, "OpenEXR", None)
    with pytest.raises(ps.MissingError, match="needs OpenEXR"):
        read("data", route, on_bad_files="skip")


@pytest.mark.parametrize("error", [ImportError("no module"), MemoryError(), OSError(errno.EMFILE, "Too many files")])
def test_what_a_users_decoder_lacks_is_not_skipped(heights, error):
    def decode(data):
        raise error

    with pytest.raises(ps.MissingError, match=type(error).__name__):
        list(ps.ShardReader("data", decoders={"raw": decode}, on_bad_files="skip"))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="sets a limit of POSIX")
def test_running_out_of_descriptors_is_not_skipped_nor_remembered(heights):
    code = """
import contextlib, os, resource, pose_shards as ps
readers = [ps.ShardReader("data", on_bad_files=mode) for mode in ("skip", "error")]
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
held = []
with contextlib.suppress(OSError):
    while True:
        held.append(os.open(os.devnull, os.O_RDONLY))
for reader in readers:
    try:
        print(len(list(reader)))
    except ps.MissingError as error:
        print("ulimit" in str(error))
list(map(os.close, held))
print([len(list(reader)) for reader in readers])
"""
    assert python(code).splitlines() == ["True", "True", "[2, 2]"]


def test_a_change_inside_datasets_is_an_error_and_no_wrong_epoch(heights, monkeypatch):
    stream = ps.load_dataset("data", split="train", streaming=True)
    del stream._distributed
    with pytest.raises(ps.UsageError, match="has changed the attribute _distributed"):
        datasets_internals.Pass(stream)
    monkeypatch.setattr(datasets_internals, "calling_dataset", lambda: None)
    with pytest.raises(ps.UsageError, match="has changed how a pass"):
        list(ps.load_dataset("data", split="train", streaming=True))


def test_the_signatures_have_every_read_option_with_its_default():
    of_reader, of_load = (inspect.signature(it).parameters for it in (ps.ShardReader, ps.load_dataset))
    assert [of_reader[name].default for name in READ_OPTIONS] == [of_load[name].default for name in READ_OPTIONS]
    assert set(of_load) - set(LoadOptions.__annotations__) == {
        "path",
        "name",
        "data_dir",
        "split",
        "streaming",
        "options",
    }


def test_yaml_may_use_aliases_up_to_a_limit():
    def nested(depth):
        levels = [f"&n{level} [{', '.join([f'*n{level - 1}' if level else 'x'] * 9)}]" for level in range(depth)]
        return f"[{', '.join(levels)}]"

    assert text_files.load_yaml(nested(4)) == yaml.safe_load(nested(4))
    with pytest.raises(yaml.YAMLError, match="limit of 100,000"):
        text_files.load_yaml(nested(30))
    with pytest.raises(yaml.YAMLError, match="holds itself"):
        text_files.load_yaml("&a [*a]")


def test_a_version_that_a_bucket_no_longer_keeps_is_not_called_damage(s3_endpoint):
    bucket = places.Bucket(s3_endpoint)

    def write(poses, text):
        with ps.ShardWriter(f"{bucket.url}/data", poses_per_shard=2, replace=True) as writer:
            for pose in poses:
                writer.add(pose, {"note/front.txt": text})

    write(range(4), "old")
    reader = ps.ShardReader(f"{bucket.url}/data", on_bad_files="skip")
    write(range(4), "new")
    bucket.let_a_week_pass()
    write([4], "new")
    with pytest.raises(ps.ConflictError, match="no longer kept"):
        list(reader)
