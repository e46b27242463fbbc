"""Every write, on a folder, on the Hub's stand-in and on moto."""

import json
import os
import re
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pytest

import pose_shards as ps
from pose_shards_builder.tools.cli.main import pack_and_upload
from pose_shards_builder.write.targets.hub import HubTarget
from pose_shards_builder.write.transaction import Transaction

import hub_stand_in
import places
import renders
from checks import COMMAND, ROOT, assert_same, command, notes, python, read
from places import every_place, remote_places, tars_among

GEOMETRY = ps.Geometry(image="rgb", masks=["seg"], K="npz.K")
on_the_hub = pytest.mark.parametrize("place", ["hub"], indirect=True)
in_a_bucket = pytest.mark.parametrize("place", ["bucket"], indirect=True)


def write(dest, texts, **options):
    with ps.ShardWriter(dest, **options) as writer:
        for pose, text in texts.items():
            writer.add(pose, {"note/view.txt": text})
    return writer.report


@pytest.mark.slow
@every_place
def test_pack_appends_updates_replaces_and_renumbers(place, expected):
    ps.pack("renders", place.url, 4, workers=2)
    more, changed = renders.make("more", [6]), renders.make("changed", [1], seed=1)
    renders.write("fixed", {"pose_4/seg/view_01.png": renders.dot(7)})
    ps.pack("more", place.url)
    ps.pack("fixed", place.url, update=True)
    ps.pack("changed", place.url, replace=True)
    held = renders.make("held", [6], seed=1)
    ps.pack("held", place.url, split="test")
    renders.make("other", [0], seed=2)
    report = ps.pack("other", place.url, renumber=True)
    expected[13]["seg"] = np.full((2, 2), 7, np.uint8)
    rows = read(place.url)
    assert_same(rows[:21], expected[:3] + changed + expected[6:] + more)
    assert_same([row["npz"] for row in rows[21:]], [row["npz"] for row in renders.rows([0], seed=2)])
    assert_same(read(place.url, "streamed", "test"), held)
    assert (report.renumbered, report.revision) == ({0: 7}, ps.ShardReader(place.url).revision)
    assert ps.verify(place.url, workers=1).problems == []


@pytest.mark.slow
@every_place
def test_remove_and_declare(place, expected):
    ps.pack("renders", place.url, 2, workers=1)
    ps.declare(place.url, GEOMETRY)
    assert command("remove", place.url, "--poses", "2-4").status == 0
    with pytest.warns(ps.ShardWarning, match="no longer names seg"):
        ps.remove(place.url, columns=["seg"], workers=1)
    kept = [{key: row[key] for key in row if key != "seg"} for row in expected if row["pose_id"] in (0, 1, 5)]
    assert_same(read(place.url), kept)
    assert ps.ShardReader(place.url).geometry == ps.Geometry(image="rgb", K="npz.K")


@remote_places
def test_imports_take_a_destination(place):
    listing = b"file_name,x\na.png,1\nb.png,2"
    renders.write("photos", {"a.png": renders.dot(1), "b.png": renders.dot(2), "list.csv": listing})
    ps.import_table("photos/list.csv", place.url)
    assert [row["rgb"][0, 0] for row in read(place.url)] == [1, 2]
    records = place.another()
    assert command("import-rec", ROOT / "tests/data/recordio/grouped", records.url).status == 0
    ps.import_rec(ROOT / "tests/data/recordio/grouped", "local")
    assert not ps.diff("local", records.url)


@every_place
def test_a_refused_write_changes_nothing(place):
    write(place.url, {0: "a"}, poses_per_shard=1)
    write(place.url, {0: "b"}, split="test")
    write("source", {5: "new"}, metadata={"run": 2})
    write("source", {0: "other"}, split="test")
    before = place.contents()
    with pytest.raises(ps.ConflictError, match="pose 0"):
        ps.pack("source", place.url)  # Its first split alone would land.
    with pytest.raises(ps.ConflictError):
        write(place.url, {0: "other"}, metadata={"run": 2}, geometry=ps.Geometry(unchanged=["note"]))
    with pytest.raises(ps.UsageError):
        ps.remove(place.url, columns=["note"])
    assert place.contents() == before


@every_place
def test_the_id_of_a_removed_pose_never_means_another(place):
    write(place.url, {"Ant": "a", "Bee": "b", "Cod": "c"})
    ps.remove(place.url, ["Bee", "Cod"])
    ps.pack(place.url, "copy")
    for dest in (place.url, "copy"):
        write(dest, {"Doe": "d"})
        assert [(row["pose_id"], row["name"]) for row in read(dest)] == [(0, "Ant"), (3, "Doe")]
    write(place.url, {1: "asked for by its number"})
    assert json.loads(place.contents()["manifest.json"])["removed_ids"] == [[2, 2]]


@remote_places
@pytest.mark.parametrize("named", [False, True])
def test_an_append_reads_only_the_tar_that_it_rewrites(place, named):
    def make(folder, poses):
        names = [f"{'abcdefghij'[pose]}x" if named else f"pose_{pose}" for pose in poses]
        renders.write(folder, {f"{name}/note/view.txt": name.encode() for name in names})

    make("first", range(7))
    ps.pack("first", place.url, 2, workers=1)
    place.requests()
    assert ps.pack("first", place.url, workers=1).unchanged == 7
    assert tars_among(place.files_read()) == []
    make("more", [7, 8])
    assert ps.pack("more", place.url, workers=1).added == 2
    files = place.files_read()
    assert [re.search(r"shard_\d+", path)[0] for path in tars_among(files)] == ["shard_00003"]
    assert len({path for path in files if path.endswith(".idx")}) == (4 if named else 1)


@on_the_hub
@pytest.mark.parametrize("way", ["pack", "publish", "writer", "writer of names"])
def test_a_first_upload_of_500_shards_takes_at_most_12_commits(place, way, monkeypatch):
    """A writer gets a ninth of the shards, with a ninth of them in each commit, to keep this quick."""
    texts = {pose: str(pose) for pose in range(56 if "writer" in way else 500)}
    renders.write("renders", {f"pose_{pose}/note/view.txt": text.encode() for pose, text in texts.items()})
    if way == "pack":
        ps.pack("renders", place.url, 1)
    elif way == "publish":
        ps.pack("renders", "shards", 1)
        ps.publish("shards", place.id)
    else:
        monkeypatch.setattr(HubTarget, "shards_a_commit", HubTarget.shards_a_commit // 9)
        write(place.url, {f"n{pose}": "" for pose in texts} if "names" in way else texts, poses_per_shard=1)
    assert (place.commits <= 12, len(ps.ShardReader(place.url))) == (True, len(texts))
    assert max(operations for _, _, operations in place.hub.repos[place.id].history) <= 100


@remote_places
def test_the_disk_holds_a_shard_for_each_worker_and_two_more(place):
    noise, workers, count = np.random.default_rng(0), 2, 160
    renders.write("renders", {f"pose_{pose}/blob/view.bin": noise.bytes(20_000) for pose in range(count)})
    code = """
import glob, os, sys
from pose_shards_builder.write import staging
from pose_shards_builder.write.pack import pack

def counting(*arguments, write=staging._write_tar):
    done = write(*arguments)
    os.write(1, b"%d\\n" % len(glob.glob(os.environ["TMPDIR"] + "/pose-shards-*/*/*.tar")))
    return done

staging._write_tar = counting
pack("renders", sys.argv[1], 1, workers=int(sys.argv[2]))
"""
    on_disk = list(map(int, python(code, place.url, workers).split()))
    assert (len(on_disk), min(on_disk) >= 1, max(on_disk) <= workers + 2) == (count, True, True)
    assert (list(Path().glob("pose-shards-*")), len(ps.ShardReader(place.url))) == ([], count)


WRITERS = """
import multiprocessing, sys
from pose_shards_builder.storage import retry
from pose_shards_builder.write.targets import bucket, hub
from pose_shards_builder.write import table_upkeep
from pose_shards_builder.write.writer import ShardWriter
dest, named = sys.argv[1], sys.argv[2] == "True"
retry.FIRST_WAIT = 0.05
barrier = multiprocessing.Barrier(8)
def run(job):
    barrier.wait()
    with ShardWriter(dest, poses_per_shard=2 if named else 100) as writer:
        for pose in (job, job + 8):
            writer.add(f"name {pose}" if named else pose, {"note/view.txt": str(pose)})
writers = [multiprocessing.get_context("fork").Process(target=run, args=(job,)) for job in range(8)]
[each.start() for each in writers], [each.join() for each in writers]
assert not any(each.exitcode for each in writers)
"""


@pytest.mark.slow
@every_place
@pytest.mark.parametrize("named", [False, True])
def test_eight_processes_all_land_and_a_reader_sees_whole_versions(place, named):
    seen = []
    with subprocess.Popen([sys.executable, "-c", WRITERS, place.url, str(named)]) as writers:
        while writers.poll() is None:
            try:
                seen.append(sorted(map(int, notes(place.url).values())))
            except ps.MissingError:
                assert not seen
            time.sleep(0.3)
    assert writers.returncode == 0
    assert all([pose + 8 for pose in poses if pose < 8] == [pose for pose in poses if pose >= 8] for poses in seen)
    assert notes(place.url) == {f"name {pose}" if named else pose: str(pose) for pose in range(16)}
    assert ps.verify(place.url, workers=1).problems == []


@remote_places
@pytest.mark.parametrize("theirs", [{0: "same"}, {0: "other"}, {"Emu": "theirs"}])
def test_a_full_shard_that_waits_on_the_server_is_merged_with_another_writers(place, theirs, monkeypatch):
    monkeypatch.setattr(Transaction, "_is_due", lambda self: False)
    ours = {"Ant": "a", "Bee": "b"} if "Emu" in theirs else {0: "same", 1: "ours"}
    writer = ps.ShardWriter(place.url, 2)
    for pose, text in ours.items():
        writer.add(pose, {"note/view.txt": text})
    assert os.listdir(writer._target.staging) == ["alive"]
    write(place.url, theirs, poses_per_shard=2)
    if theirs == {0: "other"}:
        with pytest.raises(ps.ConflictError, match="1 still wait"):
            writer.close()
        assert notes(place.url) == {0: "other", 1: "ours"}
        ps.remove(place.url, [0])
    writer.close()
    assert notes(place.url) == theirs | ours
    assert not [path for path in place.contents() if "__incoming__" in path]


@on_the_hub
def test_a_removal_that_meets_another_writer_loses_neither_change(place):
    write(place.url, dict.fromkeys(range(5), "old"), poses_per_shard=2)
    renders.write("more", {"pose_5/note/view.txt": b"new"})
    place.hub.fail("/commit/", lambda: subprocess.run([*COMMAND, "pack", "more", place.url], capture_output=True))
    assert ps.remove(place.url, [0, 4], workers=1).removed == 2
    assert notes(place.url) == {1: "old", 2: "old", 3: "old", 5: "new"}


@on_the_hub
@pytest.mark.parametrize("route", ["/commit/", "PUT"])
def test_an_answer_that_gets_lost_is_counted_once(place, expected, route):
    place.hub.fail(route, "lose answer")
    assert (ps.pack("renders", place.url, 2, workers=1).added, place.commits) == (6, 1)
    assert_same(read(place.url), expected)


@pytest.mark.slow
def test_interleaved_jobs_are_warned_once_and_jobs_with_blocks_never():
    def job(dest, poses):
        with warnings.catch_warnings(record=True) as said, ps.ShardWriter(dest, 10) as writer:
            warnings.simplefilter("always", ps.ShardWarning)
            for pose in poses:
                writer.add(pose, {"note/view.txt": "text"})
                writer.flush()
        return [str(each.message) for each in said]

    assert [job("blocks", range(first, first + 15)) for first in (15, 0)] == [[], []]
    first, second = (job("interleaved", range(first, 30, 2)) for first in (0, 1))
    assert (first, len(second), "its own block of ids" in second[0]) == ([], 1, True)


@in_a_bucket
@pytest.mark.parametrize(
    ("name", "message"),
    [("ignores-conditions", "ignores conditional"), ("refuses-conditions", "no conditional"), ("read-only", "refused")],
)
def test_a_bucket_that_cannot_be_written_safely_is_refused_first(place, expected, name, message):
    bucket = places.Bucket(place.endpoint, name)
    ran = command("pack", "renders", bucket.url)
    assert (ran.status, message in ran.err, bucket.contents()) == (1, True, {}), ran.err


@in_a_bucket
def test_a_missing_bucket_and_bare_tars_are_named(place, expected):
    assert "does not exist" in command("pack", "renders", "s3://nowhere/set").err
    place.put("shard_00000.tar", b"somebody's")
    assert "shard_00000.tar, which its manifest does not list" in command("pack", "renders", place.url).err


@in_a_bucket
def test_storage_options_reach_the_bucket(place, expected):
    code = """
import os, sys, pose_shards as ps
options = {"key": "test", "secret": "test", "endpoint_url": os.environ["AWS_ENDPOINT_URL"]}
os.environ["AWS_ENDPOINT_URL"] = "http://127.0.0.1:1"
ps.pack("renders", sys.argv[1], 2, storage_options=options)
ps.tag(sys.argv[1], "v1", storage_options=options), ps.remove(sys.argv[1], [0], storage_options=options)
ps.restore(sys.argv[1], "v1", storage_options=options)
"""
    python(code, place.url)
    assert_same(read(place.url), expected)


@pytest.mark.parametrize("dest", ["gs://bucket/set", "https://localhost/set", "hf://datasets/user/repo/inner"])
def test_other_addresses_are_refused_with_the_three_that_work(expected, dest):
    ran = command("pack", "renders", dest)
    assert (ran.status, "s3://bucket/prefix" in ran.err) == (2, True)


@on_the_hub
def test_a_token_that_may_only_read_is_refused_before_anything_is_packed(place):
    write(place.url, {0: "a"})
    before = place.contents()
    with pytest.raises(ps.TransferError, match="may write"):
        ps.ShardWriter(place.url, token=hub_stand_in.READ_TOKEN)
    with pytest.raises(ps.TransferError, match="may write"):
        ps.remove(place.url, [0], token=hub_stand_in.READ_TOKEN)
    assert place.contents() == before


@remote_places
def test_a_full_disk_is_named_and_leaves_the_remote_set_as_it_was(place):
    write(place.url, {0: "a"})
    before = place.contents()
    renders.make("more", [600], views=40)
    limited = ["bash", "-c", 'ulimit -f 64; exec "$@"', "-", *COMMAND, "pack", "more", place.url]
    done = subprocess.run(limited, capture_output=True, text=True, env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"})
    assert (done.returncode, "File too large" in done.stderr, "Traceback" in done.stderr) == (1, True, False)
    assert place.contents() == before


@on_the_hub
def test_a_branch_is_made_and_a_tag_cannot_be_written_to(place):
    write(place.url, {0: "main"})
    write(place.url + "@trial", {1: "trial"})
    ps.tag(place.url, "v1")
    assert (notes(place.url), notes(place.id, revision="trial")) == ({0: "main"}, {0: "main", 1: "trial"})
    with pytest.raises(ps.UsageError, match="only a branch"):
        write(place.url + "@v1", {2: "tag"})


@on_the_hub
def test_a_tar_that_somebody_uploaded_is_not_overwritten(place):
    write(place.url, {0: "a"}, poses_per_shard=1)
    place.put("shard_00001.tar", b"theirs")
    renders.write("more", {"pose_1/note/view.txt": b"b"})
    with pytest.raises(ps.ConflictError, match=r"shard_00001\.tar"):
        ps.pack("more", place.url)
    write(place.url, {2: "c"})
    assert place.contents()["shard_00001.tar"] == b"theirs"


def test_a_new_folder_that_would_hide_a_hub_set_is_refused(hub, expected):
    with pytest.raises(ps.UsageError, match=r"hf://datasets/user/repo.*\./user/repo"):
        ps.pack("renders", "user/repo")
    assert not os.path.exists("user")
    ps.pack("renders", "./user/repo")
    ps.pack("renders", "user/other")
    assert hub.repos == {}


@pytest.mark.parametrize(
    "edit",
    [
        lambda dest: ps.tag(dest, "v1"),
        lambda dest: ps.restore(dest, "v1"),
        lambda dest: ps.remove(dest, [0]),
        lambda dest: ps.declare(dest, ps.Geometry(image="rgb")),
        lambda dest: ps.index(dest, table=True),
    ],
    ids=["tag", "restore", "remove", "declare", "index"],
)
def test_an_edit_of_a_bare_hub_id_names_the_address_to_give(edit):
    with pytest.raises(ps.MissingError, match="give hf://datasets/user/repo"):
        edit("user/repo")
    assert not os.path.exists("user")


@on_the_hub
def test_the_script_appends_from_an_empty_machine_and_keeps_its_flags(place, expected):
    def run(*arguments):
        ran = command(*arguments, entry=pack_and_upload)
        assert ran.status == 0, ran.err
        return ran.out

    assert "3 shards to write" in run("renders", place.id, "--poses-per-shard", 2, "--dry-run", "--shard-dir", "kept")
    assert (place.hub.repos, os.path.exists("kept")) == ({}, False)
    run("renders", place.id, "--poses-per-shard", 2, "--private", "--script-branch")
    more = renders.make("more", [5, 6, 7])
    assert "2 poses added, 1 already there" in run("more", place.id)
    assert_same(read(place.id, "streamed"), expected + more[3:])
    assert (place.hub.repos[place.id].private, "script" in place.hub.repos[place.id].branches) == (True, True)
    assert "5 poses removed" in run("more", place.id, "--delete-missing", "--dry-run")
    run("more", place.id, "--delete-missing")
    run("more", place.id, "--poses-per-shard", 8)  # Another size replaces the set whole.
    assert_same(read(place.id), more)
    assert tars_among(place.contents()) == ["shard_00000.tar"]


@remote_places
def test_a_cluster_uploads_from_its_workers(place, expected):
    import distributed

    options = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=2, **options) as cluster:
        ran = command("pack", "renders", place.url, "--poses-per-shard", 2, "--scheduler", cluster.scheduler_address)
    assert ran.status == 0, ran.err
    assert_same(read(place.url), expected)
