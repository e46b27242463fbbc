"""`Transaction` by itself: what several calls in one commit add up to."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pose_shards as ps
from pose_shards_builder.format import id_ranges
from pose_shards_builder.write import merging
from pose_shards_builder.write.poses import ListedFiles, Pose
from pose_shards_builder.write.transaction import Transaction

import places
import renders
from checks import quietly


def pose(pose_id, text):
    return Pose(pose_id, ("a/view.txt", "b/view.txt"), ListedFiles([text.encode()] * 2))


def stored(folder, split="train"):
    return {row["pose_id"]: (row["a"], row.get("b")) for row in ps.ShardReader(folder, split)}


def start():
    folder = places.Folder().url
    with Transaction(folder, poses_per_shard=3, workers=1) as change:
        change.put(pose(pose_id, "old") for pose_id in (0, 1, 2, 3, 99))
        change.commit()
    return folder


ids = st.sets(st.integers(0, 7), min_size=1, max_size=3)
steps = st.lists(st.tuples(st.sampled_from(["put", "put_shard", "delete", "delete b"]), ids), min_size=2, max_size=5)


@pytest.mark.slow
@settings(max_examples=40)
@given(steps)
def test_all_puts_and_deletes_of_a_commit_count_in_their_order(steps):
    folder = start()
    model, put = stored(folder), set()
    with Transaction(folder, replace=True, workers=1) as change:
        for number, (step, chosen) in enumerate(steps):
            if step == "delete":
                change.delete(chosen)
                model = {pose_id: cells for pose_id, cells in model.items() if pose_id not in chosen}
                put -= chosen
            elif step == "delete b":
                change.delete(chosen, ["b"])
                model |= {pose_id: (model[pose_id][0], None) for pose_id in chosen & model.keys()}
            for pose_id in sorted(chosen - put) if step.startswith("put") else ():
                new = [pose(pose_id, str(number))]
                if step == "put":
                    change.put(new)
                else:
                    change.put_shard(pose_id // 3, new)
                model[pose_id] = str(number), str(number)
                put.add(pose_id)
        with quietly():
            change.commit()
    assert stored(folder) == model


def test_a_put_after_a_delete_is_no_conflict():
    folder = start()
    with Transaction(folder) as change:
        change.delete([1])
        change.put([pose(1, "new")])
        change.commit()
    assert (stored(folder)[1], change.report.removed, change.report.added) == (("new", "new"), 1, 1)


@pytest.mark.parametrize("second", ["put", "put_shard"])
def test_one_pose_twice_is_refused(second):
    folder = start()
    before = renders.contents(folder)
    with pytest.raises(ps.NamingError), Transaction(folder) as change:
        change.put([pose(7, "one")])
        if second == "put":
            change.put([pose(7, "two")])
        else:
            change.put_shard(2, [pose(7, "two")])
        change.commit()
    assert renders.contents(folder) == before


def test_a_conflict_in_one_split_stops_the_puts_deletes_and_settings_of_all():
    folder = start()
    before = renders.contents(folder)
    with pytest.raises(ps.ConflictError), Transaction(folder) as change:
        change.put([pose(0, "new")], "test")
        change.delete([3])
        merging.set_metadata(change, 1, "train")
        change.put([pose(0, "other")])
        change.commit()
    assert renders.contents(folder) == before


def test_a_partial_commit_names_the_refused_poses_by_their_numbers():
    folder = start()
    with Transaction(folder) as change:
        numbers = change.put([pose(4, "new"), pose(3, "other"), pose(2, "old")])
        assert list(change.commit(partial=True)) == [numbers[1]]
    assert (stored(folder)[3][0], stored(folder)[4][0], change.report.unchanged) == ("old", "new", 1)


def test_settings_that_another_writer_declared_meanwhile_stay():
    folder = start()
    with Transaction(folder) as change:
        change.put([pose(4, "new")])
        change.settings()
        ps.ShardWriter(folder, metadata="theirs").close()
        change.commit()
    assert ps.ShardReader(folder).metadata == "theirs"


@given(st.sets(st.integers(0, 20)), st.sets(st.integers(0, 20)))
def test_runs_of_ids_behave_as_sets(some, others):
    runs = id_ranges.without(id_ranges.of_ids(some), others)
    assert runs == id_ranges.of_ids(some - others)
    assert [id_ranges.first_outside(runs, n) for n in range(21)] == [
        min(set(range(n, 22)) - (some - others)) for n in range(21)
    ]
