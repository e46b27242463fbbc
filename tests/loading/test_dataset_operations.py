"""Values through the operations of `datasets`: they stay as they are, or the operation raises our error."""

import functools
import io
import json
import os
import pickle

import datasets
import numpy as np
import PIL.Image
import pytest

import pose_shards as ps
from pose_shards_builder.format import tar

import renders
from checks import ROOT, assert_same, every_route, python, quietly, read
from image_files import noise, oriented, png_holding, saved, tiff_file

pytestmark = pytest.mark.builder
both_ways = pytest.mark.parametrize("streaming", [True, False])
INTERLEAVE = functools.partial(datasets.interleave_datasets, stopping_strategy="all_exhausted")
BEFORE_5 = datasets.__version__.startswith(("3.", "4."))


def load(source="shards", **options):
    return ps.load_dataset(source, split="train", **options)


def write(folder, *poses):
    with quietly(), ps.ShardWriter(folder, exif="stored") as writer:
        for number, files in enumerate(poses):
            writer.add(number, {name.replace(".", "/v."): value for name, value in files.items()})
    return read(folder)


def look(row):
    for name in row:
        row[name]
    return {"key": row["key"]}


def unbatched(dataset):
    return [
        dict(zip(batch, row, strict=True))
        for batch in dataset.with_format(None)
        for row in zip(*batch.values(), strict=True)
    ]


OPERATIONS = {
    "map": lambda dataset: dataset.map(look),
    "map twice": lambda dataset: dataset.map(look).map(look, batched=True, batch_size=2),
    "filter": lambda dataset: dataset.filter(look),
    "filter and map": lambda dataset: dataset.filter(look).map(look),
    "rename": lambda dataset: dataset.rename_column("a", "other").rename_column("other", "a"),
    "flatten": lambda dataset: getattr(dataset, "flatten", lambda: dataset)(),
    "batch": lambda dataset: unbatched(dataset.batch(2)),
}
VALUES = {
    "a.npz": [
        {"K": noise((2, 2), "f4"), "n": np.array(n, "u2"), "s": "wolf", "ok": np.array([True])} for n in range(3)
    ],
    "b.npy": [noise((n + 1, 2), "f2") for n in range(3)],
    "c.json": [
        {"kp": [2**53, 1, 0.5], "none": None},
        {"kp": [], "none": 1},
        {"kp": [2], "none": 2, "more": {"a": "b"}},
    ],
    "d.png": [noise((2, 3), "u2")] * 3,
    "e.jpg": [saved(noise((9, 8, 3)), "JPEG", **each) for each in ({}, {"exif": oriented(6)}, {"exif": oriented(1)})],
    "f.webp": [noise((4, 5, 3))] * 3,
    "g.png": [noise((2, 3, 3), "u2")] * 3,
    "h.json": [[1, 2], [3], []],
}


def poses():
    return [dict(zip(VALUES, values, strict=True)) for values in zip(*VALUES.values(), strict=True)]


@pytest.mark.slow
@both_ways
@pytest.mark.parametrize("images", ["pil", "numpy"])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_an_operation_keeps_every_value(operation, images, streaming):
    wanted = write("shards", *poses())
    if (operation, images, streaming, BEFORE_5) == ("batch", "pil", False, True):
        pytest.skip("datasets 3 and 4 leave any cached batch of PIL images encoded")
    changed = OPERATIONS[operation](load(streaming=streaming, images=images))
    assert_same([list(changed), list(changed)], [wanted, wanted])


@pytest.mark.slow
@both_ways
@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("combine", [datasets.concatenate_datasets, INTERLEAVE], ids=["concatenate", "interleave"])
def test_after_combining_sets_that_differ_an_operation_is_exact_or_refused(combine, operation, streaming):
    def outcome(name, first, second):
        wanted = [write(f"{name}{n}", {name: value})[0] for n, value in enumerate((first, second))]
        try:
            both = combine([load(f"{name}{n}", streaming=streaming) for n in range(2)])
            found = list(OPERATIONS[operation](both))
        except ps.UsageError as error:
            return "input_columns" in str(error) and "refused"
        assert_same(found, wanted)
        return "exact"

    assert outcome("a.json", {"x": [0.5]}, {"x": [1], "y": ["more"]}) == "exact"
    assert outcome("a.npz", {"x": np.ones(2, "f4")}, {"x": np.ones(3, "f4"), "y": {"z": [1]}}) == "exact"
    os.chdir(os.mkdir("more") or "more")
    assert outcome("a.json", {"x": 1.0}, {"x": 1})
    assert outcome("a.npz", {"x": np.array(1, "f4")}, {"x": np.array(1, "f8")})


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("a.json", [[1, 2.0]]),
        ("a.json", [{"x": None}, {}]),
        ("a.npy", [np.array(["a"], "U9")]),
        ("a.npy", [{"x": (1, 2)}]),
        ("a.npy", [{"x": np.ones(1)}, {"x": [1.0]}]),
    ],
)
def test_what_arrow_would_change_is_refused_and_the_remedy_works(name, values):
    wanted = write("shards", *({name: value} for value in values))
    with pytest.raises(ps.UsageError, match="input_columns"):
        load().map(look)
    assert_same(list(load().map(lambda value: {"view": "v"}, input_columns="a")), wanted)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"writer_batch_size": 1}, {"num_proc": 2}])
def test_a_map_may_change_values_and_the_next_one_keeps_the_new_ones(options):
    write("shards", *({"a.npz": {"K": np.eye(2)}, "b.json": [n]} for n in range(4)))
    dataset = load()
    at_level = dataset.map(
        lambda row: {"a": {"K": row["a"]["K"].astype("f4"), "n": np.ones(1)}, "b": [*row["b"], 7]}, **options
    )
    assert (dataset[0]["a"]["K"].dtype, at_level[0]["a"]["K"].dtype) == (np.float64, np.float32)
    found = [(row["a"], row["b"]) for row in at_level.map(look, **options)]
    assert_same(found, [({"K": np.eye(2, dtype="f4"), "n": np.ones(1)}, [n, 7]) for n in range(4)])


def test_reading_does_not_change_what_a_dataset_pickles_as():
    write("shards", *poses())
    dataset = load()
    before = pickle.dumps(dataset.features)
    dataset.map(look)
    assert pickle.dumps(dataset.features) == before


FILES = {
    "turned.png": saved(PIL.Image.fromarray(noise((2, 3))).convert("P"), "PNG", exif=oriented(6)),
    "turned2.tiff": saved(noise((2, 3), "f4"), "TIFF", exif=oriented(8)),
    "turned3.webp": saved(noise((2, 3, 3)), "WEBP", exif=oriented(3)),
    "twelve.pgm": b"P5 2 1 4095\n\x03\xe8\x0f\xff",
    "two.png": png_holding(noise((3, 3), top=3), 2, 0),
    "palette.gif": saved(noise((4, 4, 3)), "GIF"),
    "stack.tiff": tiff_file(noise((5, 6, 7), "u2"), photometric="minisblack"),
    "double.tiff": tiff_file(noise((2, 3), "f8")),
    "deep.png": png_holding(noise((2, 3, 4), "u2"), 16, 6),
}


@both_ways
@pytest.mark.parametrize("indexed", [True, False])
def test_images_have_their_files_values_and_are_arrays_where_pil_cannot_hold_them(indexed, streaming):
    wanted = write("shards", FILES)
    if not indexed:
        os.unlink("shards/manifest.json")
    dataset = load(streaming=streaming)
    assert_same([list(dataset), list(dataset.map(look))], [wanted, wanted])
    row = next(iter(dataset))
    assert {name for name in row if isinstance(row[name], np.ndarray)} == {"stack", "double", "deep"}
    assert (row["turned"].mode, row["palette"].mode, type(dataset.features["turned"])) == ("P", "P", datasets.Image)


@both_ways
def test_16_bit_colour_that_an_old_schema_calls_uint8_is_whole(hub, streaming):
    old = ROOT / "tests/data/release_1/loosely_paired"
    wanted = read(old)[0]["flow"]
    assert (wanted.dtype, wanted.ndim) == (np.uint16, 3)
    for source in (old, hub.address(old)):
        assert_same(next(iter(load(source, streaming=streaming)))["flow"], wanted)


def test_an_image_that_a_column_of_pil_images_cannot_hold_names_the_remedy():
    renders.tar("bare.tar", {"0.png": renders.dot(1), "1.png": FILES["deep.png"]})
    with pytest.raises(ps.UsageError, match=r"1\.png.*images='numpy'"):
        list(load("bare.tar", streaming=True))
    assert next(iter(load("bare.tar", streaming=True, images="numpy").skip(1)))["png"].dtype == np.uint16


def test_text_and_json_numbers_inside_a_file_are_plain_values():
    meta = [{"n": 2**53 + 1, "x": 0.1, "ok": True, "mixed": 1}, {"x": 1.0, "ok": False, "mixed": 0.5}]
    write(
        "shards",
        *({"a.npz": {"s": "wolf", "ok": np.array(True)}, "m.json": json.dumps(each).encode()} for each in meta),
    )
    columns = {"s": "a.s", "array": "a.ok", **{key: f"m.{key}" for key in meta[0]}}
    dataset = load(columns=columns)
    assert_same(list(dataset), read("shards", columns=columns))
    assert [dataset.features[name].dtype for name in ("s", "n", "x", "ok")] == ["string", "int64", "float64", "bool"]
    assert dataset.to_pandas()[["s", "x"]].values.tolist() == [["wolf", 0.1], ["wolf", 1.0]]


def test_an_integer_too_large_for_a_plain_value_is_refused():
    write("shards", {"m.json": {"id": 2**64}})
    with pytest.raises(ps.UsageError, match="64 bits"):
        load(columns=["m.id"])


@pytest.mark.parametrize("name", ["saved_views", "saved_poses"])
def test_a_dataset_that_the_first_release_saved_can_be_mapped(name):
    if name == "saved_poses" and datasets.__version__.startswith("3."):
        pytest.skip("datasets 3 cannot read the lists that datasets 5 saved")
    dataset = datasets.load_from_disk(str(ROOT / "tests/data/release_1" / name), keep_in_memory=True)
    assert_same(list(dataset.map(look)), list(dataset))


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="caps memory as on Linux")
def test_a_row_too_large_for_arrow_is_refused_before_it_is_read():
    with open("large.tar", "wb") as file:
        for view in range(3):
            file.write(tar.header(f"pose_0/v/{view}.bin", 800 << 20))
            file.seek(800 << 20, os.SEEK_CUR)
        file.write(tar.END)
    code = """
import resource, datasets, pose_shards as ps
pages = int(open("/proc/self/statm").read().split()[0])
resource.setrlimit(resource.RLIMIT_AS, (pages * 4096 + (6 << 30),) * 2)
try:
    next(iter(ps.load_dataset("large.tar", split="train", rows="pose", streaming=True)))
except ps.LimitError as error:
    print(error, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 800 << 10)
"""
    assert python(code).endswith("or with ShardReader. True\n")


@every_route
def test_no_route_turns_a_photo_by_its_exif_orientation(route):
    photo = saved(noise((9, 8, 3)), "JPEG", exif=oriented(6))
    renders.write("renders", {f"pose_{pose}/rgb/v.jpg": photo for pose in range(3)})
    ps.pack("renders", "shards", 1, workers=1)
    assert_same(read("shards", route)[0]["rgb"], np.asarray(PIL.Image.open(io.BytesIO(photo))))


@every_route
def test_more_files_decode_on_request_and_stay_bytes_by_default(route):
    files = {"a.pyd": pickle.dumps({"beta": np.ones(2, "f4")}), "b.pfm": b"Pf 1 1 -1\n\0\0\0?", "c.flo": b"abc"}
    assert [write("shards", files)[0][name] for name in "bc"] == list(files.values())[1:]
    row = read("shards", route, decoders={"pfm": "image", "flo": len})[0]
    assert_same([row[name] for name in "abc"], [{"beta": np.ones(2, "f4")}, np.full((1, 1), 0.5, "f4"), 3])
