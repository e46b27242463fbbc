"""The files in data/recordio were written by mxnet 1.9.1, and expected.json holds what it read back."""

import hashlib
import io
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import pose_shards as ps
from pose_shards_builder.format import recordio
from pose_shards_builder.format.recordio import Record

import renders
from checks import ROOT, command, read

DATA = ROOT / "tests/data/recordio"


def sample(name):
    return {path: data for path, data in renders.contents(DATA / name).items() if path != "expected.json"}


def images_of(name):
    return [record for _, record in recordio.records(DATA / name / "train.rec") if record.payload]


def write_set(folder, records):
    chunks = [recordio.dumps(record) for record in records]
    lines = (f"{record.id}\t{sum(map(len, chunks[:at]))}\n" for at, record in enumerate(records))
    renders.write(folder, {"train.rec": b"".join(chunks), "train.idx": "".join(lines).encode()})


def imported(folder):
    ran = command("import-rec", folder, "shards", "--poses-per-shard", 4)
    assert ran.status == 0, ran.err
    return [(row["pose_id"], row["rgb"]) for row in read("shards", decode=False)]


@pytest.mark.parametrize("name", ["seq", "grouped", "multipart"])
def test_records_read_as_mxnet_read_them_and_write_back_the_same(name):
    wanted = json.loads((DATA / name / "expected.json").read_text())["records"]
    found = list(recordio.records(DATA / name / "train.rec"))
    assert [
        (offset, np.array(each.label).tolist(), each.id, each.id2, hashlib.sha256(each.payload).hexdigest())
        for offset, each in found
    ] == [tuple(record[key] for key in ("offset", "label", "id", "id2", "payload_sha256")) for record in wanted]
    assert b"".join(recordio.dumps(record) for _, record in found) == sample(name)["train.rec"]


def test_the_builders_give_the_samples_byte_for_byte():
    with ps.SeqRecBuilder("seq") as builder:
        for record in images_of("seq"):
            builder.add(int(record.label), record.payload, is_image=False)
    builder = ps.RecBuilder("grouped")
    for label in (0, 1, 4):
        builder.add(label, [record.payload for record in images_of("grouped") if record.label == label])
    builder.close()
    assert [renders.contents(name) for name in ("seq", "grouped")] == [sample("seq"), sample("grouped")]


def test_arrays_are_bgr_and_become_ordinary_jpeg():
    with ps.SeqRecBuilder("out", (8, 16)) as builder:
        builder.add(2, np.full((8, 16, 3), (255, 0, 0), np.uint8))
    image = Image.open(io.BytesIO(next(recordio.records("out/train.rec"))[1].payload))
    assert (image.format, np.argmax(image.getpixel((0, 0))), Path("out/property").read_text()) == (
        "JPEG",
        2,
        "3,8,16\n",
    )


@pytest.mark.parametrize(
    ("label", "images"),
    [
        (5, [b"x"]),
        (4, [b"x"]),
        (-1, [b"x"]),
        (6.5, [b"x"]),
        ("7", [b"x"]),
        (2**24 + 1, [b"x"]),
        (7, []),
        (7, [b"x", np.zeros((2, 2, 3))]),
    ],
)
def test_a_wrong_label_or_image_is_refused_and_nothing_of_it_is_written(label, images):
    with ps.RecBuilder("out") as builder:
        builder.add(5, [b"first"])
        with pytest.raises(ps.UsageError):
            builder.add(label, images)
    assert imported("out") == [(5, b"first")]


def test_an_interrupted_write_leaves_the_earlier_set():
    shutil.copytree(DATA / "grouped", "out")
    with pytest.raises(KeyboardInterrupt), ps.SeqRecBuilder("out") as builder:
        builder.add(0, b"x", is_image=False)
        assert sample("grouped").items() <= renders.contents("out").items()
        with pytest.raises(ps.ConflictError):
            ps.RecBuilder("out")
        raise KeyboardInterrupt
    assert renders.contents("out") == renders.contents(DATA / "grouped")


@pytest.mark.slow
@pytest.mark.parametrize("missing", [None, "train.idx", "property"])
@pytest.mark.parametrize("name", ["grouped", "seq"])
def test_import_then_export_gives_the_same_bytes(name, missing):
    renders.write("in", {path: data for path, data in sample(name).items() if path != missing})
    records = images_of(name)
    assert imported("in") == [
        (int(each.label) if name == "grouped" else at, each.payload) for at, each in enumerate(records)
    ]
    assert [(row["label"], row["rgb"].shape) for row in read("shards")] == [
        (each.label, (112, 112, 3)) for each in records
    ]
    assert command("export-rec", "shards", "out", *["--sequential"] * (name == "seq")).status == 0
    assert renders.contents("out") == sample(name)


def test_split_records_array_labels_and_raw_payloads_survive():
    records = [record for _, record in recordio.records(DATA / "multipart/train.rec")]
    assert imported(DATA / "multipart/train.rec") == list(enumerate(record.payload for record in records))
    assert [np.array(row["label"]).tolist() for row in read("shards", "cached")] == [
        np.array(each.label).tolist() for each in records
    ]
    assert command("export-rec", "shards", "out", "--sequential").status == 0
    assert sample("multipart").items() <= renders.contents("out").items()


def test_a_detection_set_is_not_taken_for_grouped():
    write_set("in", [Record((2.0, 4.0), n, 0, b"%d" % n) for n in range(4)])
    assert imported("in") == [(n, b"%d" % n) for n in range(4)]


def test_each_image_keeps_its_own_label_whatever_the_ranges_say():
    images = [Record(label, key, 0, b"%d" % key) for key, label in enumerate([0.0, 1.0, 0.0, (1.0, 9.0), 1.0], 1)]
    ranges = [Record(label, key, 0, b"") for key, label in enumerate([(1.0, 4.0), (4.0, 5.0), (5.0, 6.0)], 6)]
    write_set("in", [Record((6.0, 9.0), 0, 0, b""), *images, *ranges])
    assert imported("in") == [(0, b"1"), (0, b"3"), (1, b"2"), (1, b"4"), (1, b"5")]
    assert read("shards")[3]["labels"].tolist() == [1, 9]


def test_ids_that_start_at_one_are_kept():
    write_set("in", [Record(0.0, n, 0, b"%d" % n) for n in (1, 2)])
    assert imported("in") == [(0, b"1"), (1, b"2")]
    assert [row["record"]["id"] for row in read("shards")] == [1, 2]


@pytest.mark.parametrize(
    ("length", "idx", "message"),
    [
        (5000, bytes, "record 2 (counted from 0, at byte 4,152) is cut"),
        (4152, bytes, "record 3 should start at byte 4,152, past the end"),
        (19800, None, "no record 0, so it is cut"),
        (
            None,
            lambda text: text.replace(b"4152", b"4156"),
            "record 3 should start at byte 4,156, where no record starts",
        ),
        (None, lambda text: text.replace(b"4152", b"2264"), "record 2 and record 3 have the same offset"),
        (None, lambda text: text.replace(b"4152", b"4.15E+03"), "line 3"),
    ],
)
def test_a_cut_file_or_a_wrong_offset_names_the_record(length, idx, message):
    files = sample("grouped")
    renders.write(
        "in", {"train.rec": files["train.rec"][:length]} | ({"train.idx": idx(files["train.idx"])} if idx else {})
    )
    ran = command("import-rec", "in", "shards")
    assert (ran.status, message in ran.err, os.path.exists("shards")) == (1, True, False), ran.err


def test_an_idx_from_windows_reads_the_same():
    renders.write(
        "in",
        sample("grouped")
        | {
            "train.idx": b"\xef\xbb\xbf"
            + sample("grouped")["train.idx"].replace(b"\t", b" ").replace(b"\n", b"\r\n\r\n")
        },
    )
    assert [payload for _, payload in imported("in")] == [record.payload for record in images_of("grouped")]


def test_export_merges_poses_of_one_label_and_says_what_stays_behind():
    with ps.ShardWriter("poses") as writer:
        for pose_id, label in enumerate([4, 1, 4]):
            writer.add(pose_id, {"rgb/v.png": renders.dot(pose_id), "seg/v.png": renders.dot(0)}, label)
    assert "seg stay behind" in command("export-rec", "poses", "out").err
    assert imported("out") == [(1, renders.dot(1)), (4, renders.dot(0)), (4, renders.dot(2))]
    assert Path("out/property").read_text() == "5,2,2\n"


def test_export_overwrites_an_earlier_set_only_when_told():
    assert command("import-rec", DATA / "grouped", "shards").status == 0
    renders.write("out", sample("seq"))
    assert (command("export-rec", "shards", "out").status, renders.contents("out")) == (1, sample("seq"))
    assert (command("export-rec", "shards", "out", "--replace").status, renders.contents("out")) == (
        0,
        sample("grouped"),
    )
