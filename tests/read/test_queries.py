"""Tables, filters, clips, joins and mixes of readers."""

import os
import pickle

import numpy as np
import pyarrow as pa
import pytest

import pose_shards as ps

import renders
from checks import assert_same, command, every_route, keys, quietly, read

SPECIES = ("dog", "cat", "fox")
FRAMES = {"walk": [0, 1, 2, 3, 4, 6, 7, 8, 9, 10, 11], "run": [0, 1, 2, 3]}
POSES = [(sequence, frame) for sequence, frames in FRAMES.items() for frame in frames]


@pytest.fixture
def animals():
    """Poses of two views, whose images are damaged once `spoil_images` has run."""
    with ps.ShardWriter("animals", 4) as writer:
        for pose, (sequence, frame) in enumerate(POSES):
            fields = {"species": SPECIES[pose % 3], "seen": np.arange(3) < pose % 4, "size": np.float32(pose / 10)}
            files = {"rgb/{}.png": renders.dot(pose), "npz/{}.npz": fields}
            files = {name.format(view): value for name, value in files.items() for view in ("left", "right")}
            writer.add(f"{sequence}/{frame}", files, label=pose % 5)
    return ps.ShardReader("animals")


def spoil_images():
    for pose in range(len(POSES)):
        tar = f"animals/shard_{pose // 4:05d}.tar"
        renders.flip(tar, renders.member(tar, f"pose_{pose:06d}/rgb/left.png").offset_data + 20)


def ids(reader):
    return sorted(set(reader.table()["pose_id"].to_pylist()))


def test_a_table_keeps_dtypes_and_reads_no_image(animals):
    spoil_images()
    table = animals.table(["npz.species", "npz.seen", "npz.size", "sequence", "frame"])
    assert table.column_names[:3] == ["key", "pose_id", "view"]
    assert table.schema.types[3:] == [pa.string(), pa.list_(pa.bool_()), pa.float32(), pa.string(), pa.int64()]
    assert list(table.to_pylist()[11].values()) == [
        "pose_000005/right", 5, "right", "fox", [True, False, False], 0.5, "walk", 6
    ]  # fmt: skip


def test_where_takes_values_choices_and_functions_and_reads_no_image(animals):
    spoil_images()
    assert ids(animals.where({"npz.species": ["dog", "cat"], "sequence": "run"})) == [12, 13]
    assert ids(animals.where({"npz.size": 0.1})) == [1]
    assert ids(animals.where(lambda row: row["npz"]["seen"].sum() == 3, columns=["npz"])) == [3, 7, 11]
    assert ids(ps.ShardReader("animals", rows="pose", columns=["rgb"]).where({"npz.species": "fox"})) == [
        2,
        5,
        8,
        11,
        14,
    ]


def test_where_and_select_take_the_arrays_of_other_libraries(animals):
    import torch

    column = pa.chunked_array([[1], [3]])
    for wanted in (column, column.combine_chunks(), list(column), column.to_pandas(), torch.tensor([1, 3])):
        assert ids(animals.where({"pose_id": wanted})) == [1, 3]
        assert keys(animals.select(wanted)) == ["pose_000000/right", "pose_000001/right"]
    assert ids(animals.where({"pose_id": column[1]})) == ids(animals.where({"pose_id": torch.tensor(3)})) == [3]
    assert ids(animals.where({"key": animals.table()["key"][2:5]})) == [1, 2]


def test_the_cells_of_a_table_name_rows_and_poses_everywhere(animals):
    table = animals.where({"label": 4}).table(["name", "label"])
    assert keys([animals[table["key"][1]], animals.pose(table["name"][0])]) == ["pose_000004/right", "pose_000004"]
    assert ids(animals.with_label(table["label"][0])) == [4, 9, 14]
    assert animals.show(table["pose_id"]).size == animals.show([4, 9, 14]).size
    assert ps.unpack("animals", "one", table["name"][0]) == 6
    assert ps.remove("animals", table["pose_id"]).removed == 3


def test_where_on_what_the_index_has_reads_no_tar(animals):
    for number in range(4):
        os.unlink(f"animals/shard_{number:05d}.tar")
    found = animals.where({"view": "left", "label": [1, 2], "pose_id": range(7)})
    assert found.table()["key"].to_pylist() == [f"pose_{pose:06d}/left" for pose in (1, 2, 6)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("query", "message"),
    [
        (lambda reader: reader.table(["npz.specie"]), r"no field 'npz\.specie'.*npz\.species"),
        (lambda reader: reader.where({"species": "dog"}), r"no field 'species'.*npz\.species"),
        (lambda reader: reader.where({"label": "1"}), "holds numbers"),
        (lambda reader: reader.where({"npz.seen": True}), "several values"),
        (lambda reader: reader.where({"label": lambda label: label > 0}), "give a function of the row"),
        (lambda reader: reader.where({"label": {"above": 0}}), "give a function of the row"),
        (lambda reader: reader.partition(0.8), "a fraction for each part"),
        (lambda reader: ps.remove("animals", np.argwhere([0, 1])), r"\[1\] is neither"),
        (lambda reader: reader.with_label([1, 5]), "one label"),
        (lambda reader: reader.select([True]), "mask has 1 values"),
        (lambda reader: reader.select(["pose_000099/left"]), "no row"),
        (lambda reader: reader.select([0.5]), "fits none"),
        (lambda reader: reader.clips(0), "at least 1"),
        (lambda reader: reader.clips(2).partition([0.5, 0.5], "pose"), "by='sequence'"),
        (lambda reader: ps.load_dataset(reader.where({"label": 7})), "no rows"),
        (lambda reader: reader.join(reader), "Both sets have the column"),
        (lambda reader: ps.concat([reader, reader.clips(2)]), "rows of one kind"),
    ],
)
def test_a_wrong_query_is_explained(animals, query, message):
    with pytest.raises(ps.UsageError, match=message):
        query(animals)


def test_select_takes_keys_numbers_and_masks(animals):
    assert keys(animals.select(["pose_000003/right", 0, -1])) == [
        "pose_000003/right", "pose_000000/left", "pose_000014/right"
    ]  # fmt: skip
    assert keys(animals.select(np.arange(30) % 15 == 1)) == ["pose_000000/right", "pose_000008/left"]


def test_a_subset_pickles_small_and_does_not_scan_again(animals, monkeypatch):
    data = pickle.dumps(animals.where(lambda row: row["npz"]["species"] == "dog", columns=["npz"]))
    monkeypatch.setattr("pose_shards_builder.read.scanning.rows", None)
    assert len(data) < 1500
    assert [row["pose_id"] for row in pickle.loads(data)][::2] == [0, 3, 6, 9, 12]


def test_a_partition_by_a_field_keeps_its_values_together_also_after_an_append():
    def parts(frames):
        with ps.ShardWriter("shards") as writer:
            for sequence, frame in ((sequence, frame) for sequence in range(40) for frame in frames):
                writer.add(f"video{sequence}/{frame}", {"txt/a.txt": ""})
        found = ps.ShardReader("shards").partition([0.7, 0.3], by="sequence")
        return [set(part.table(["sequence"])["sequence"].to_pylist()) for part in found]

    train, validation = parts([0, 1])
    assert (train & validation, len(train | validation), bool(train), bool(validation)) == (set(), 40, True, True)
    assert parts([2]) == [train, validation]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "wanted"),
    [
        ((4,), [[0, 1, 2, 3], [1, 2, 3, 4], [6, 7, 8, 9], [7, 8, 9, 10], [8, 9, 10, 11], [0, 1, 2, 3]]),
        ((3, 2), [[0, 2, 4], [6, 8, 10], [7, 9, 11]]),
        ((3, 1, 3), [[0, 1, 2], [6, 7, 8], [9, 10, 11], [0, 1, 2]]),
    ],
)
def test_clips_cross_shards_but_no_gap_and_no_sequence(animals, arguments, wanted):
    clips = list(animals.where({"view": "left"}).clips(*arguments))
    assert [clip["frames"] for clip in clips] == wanted
    for clip in clips:
        assert [POSES[image[0, 0]] for image in clip["rgb"]] == [(clip["name"][0][:-2], n) for n in clip["frames"]]
    assert ps.collate(clips)["rgb"].shape == (len(wanted), arguments[0], 2, 2)
    assert len(animals.clips(*arguments)) == 2 * len(wanted)


def test_join_adds_columns_by_key_and_can_be_queried(animals, hub):
    with ps.ShardWriter("predictions") as writer:
        for pose in (1, 9):
            writer.add(pose, {"guess/right.json": {"error": pose}})
    hub.put("somebody/animals", "animals")
    both = ps.ShardReader("somebody/animals").join(ps.ShardReader("predictions"))
    assert [row["guess"] for row in both[:4]] == [None, None, None, {"error": 1}]
    assert_same(both.where({"guess.error": 9})[0], animals["pose_000009/right"] | {"guess": {"error": 9}})
    poses = ps.ShardReader("animals", rows="pose").join(ps.ShardReader("predictions", rows="pose"))
    assert (poses[0]["guess"], poses[1]["guess"]) == ([None, None], [None, {"error": 1}])


def test_concat_joins_sets_whose_columns_differ(animals, shards, expected):
    both = ps.concat(
        [
            ps.ShardReader("animals", columns={"image": "rgb", "label": "label"}),
            ps.ShardReader(shards, columns={"image": "seg"}),
        ]
    )
    assert_same(
        both[30],
        {name: expected[0][name] for name in ("key", "pose_id", "view")}
        | {"source": 1, "image": expected[0]["seg"], "label": None},
    )
    assert (len(both), len(both.where({"source": 0})), both[0]["label"]) == (48, 30, 0)
    with pytest.raises(ps.NamingError, match="Several poses"):
        both.pose(0)


QUERIES = {
    "subset": lambda reader: reader.where({"npz.species": "cat"}).select([3, 0]),
    "clips": lambda reader: reader.clips(3).where({"sequence": "run"}),
    "concat": lambda reader: ps.concat([reader.where({"label": 1}), ps.ShardReader("animals", columns=["rgb"])]),
}


@pytest.mark.builder
@pytest.mark.parametrize("streaming", [True, False])
@pytest.mark.parametrize("remote", [True, False])
@pytest.mark.parametrize("query", QUERIES)
def test_a_query_is_a_source_for_load_dataset(animals, hub, query, remote, streaming):
    found = QUERIES[query](ps.ShardReader(hub.address(os.path.abspath("animals"))) if remote else animals)
    assert_same(list(ps.load_dataset(found, streaming=streaming)), list(QUERIES[query](animals)))


@pytest.mark.slow
@pytest.mark.parametrize("query", QUERIES)
def test_a_query_works_in_dataloader_workers(animals, query):
    from torch.utils.data import DataLoader

    found = QUERIES[query](animals)
    assert_same([row for rows in DataLoader(found, 4, num_workers=2, collate_fn=list) for row in rows], list(found))


def test_a_subset_is_a_source_for_pack(animals):
    dogs = animals.where({"npz.species": "dog", "view": "left"})
    ps.pack(dogs, "dogs")
    assert command("pack", "animals", "typed", "--where", "npz.species=dog", "view=left").status == 0
    assert_same([read("dogs"), read("typed")], [list(dogs)] * 2)
    with pytest.raises(ps.UsageError, match="ShardWriter"):
        ps.pack(animals.clips(2), "clips")


@every_route
def test_views_can_be_chosen_on_every_route(shards, expected, route):
    assert_same(read(shards, route, views=["view_01"]), expected[1::3])


def test_each_subset_counts_its_own_skipped_rows(animals):
    spoil_images()
    reader = ps.ShardReader("animals", on_bad_files="skip")
    left, right = (reader.where({"view": view}) for view in ("left", "right"))
    with quietly():
        assert [(len(list(each)), each.skipped) for each in (left, right)] == [(0, 15), (15, 0)]


def test_collate_tells_a_shared_list_from_one_item_a_view():
    with ps.ShardWriter("shards") as writer:
        writer.add(0, {"x/a.json": 1, "x/b.json": 2, "size.json": [640, 480]})
    batch = ps.collate([ps.ShardReader("shards", rows="pose")[0]])
    assert (batch["size"], batch["present"]["size"].shape, batch["x"].tolist()) == ([[640, 480]], (1,), [[1, 2]])


def test_collate_does_not_take_a_column_called_frames_for_a_clip():
    with ps.ShardWriter("shards") as writer:
        writer.add(0, {"frames/a.json": [4, 5], "size/a.json": [640, 480]})
    batch = ps.collate([ps.ShardReader("shards")[0]])
    assert (batch["frames"], batch["size"], batch["present"]["size"].shape) == ([[4, 5]], [[640, 480]], (1,))


def test_a_partition_of_parts_has_its_fractions_or_says_why_not():
    with ps.ShardWriter("shards") as writer:
        for pose in range(400):
            writer.add(pose, {"txt/a.txt": ""})
    train = ps.ShardReader("shards").partition([0.8, 0.2])[0]
    assert 0.05 < len(ps.concat([train, train]).partition([0.9, 0.1])[1]) / (2 * len(train)) < 0.15
    ps.pack(train, "train")
    with pytest.raises(ps.UsageError, match=r"is empty.*With seed=1"):
        ps.ShardReader("train").partition([0.9, 0.1])
    with pytest.warns(ps.ShardWarning, match="another seed"):
        ps.ShardReader("train").partition([0.7, 0.3])
    assert len(ps.ShardReader("train").partition([0.9, 0.1], seed=1)[1]) > 15
