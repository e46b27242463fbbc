"""What the real Hub and real object stores are known to do, as the stand-ins do it."""

import fnmatch
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import pytest

import pose_shards as ps
from pose_shards_builder.storage import retry
from pose_shards_builder.write.targets import hub_steps

import hub_stand_in
import places
import renders
from checks import assert_same, read

REPO = "user/repo"
URL = f"hf://datasets/{REPO}"


def write(dest, poses, **options):
    with ps.ShardWriter(dest, 1, **options) as writer:
        for pose in poses:
            writer.add(pose, {"note/view.txt": str(pose)})


def card_on(hub):
    return huggingface_hub.DatasetCard(hub.repos[REPO].files()["README.md"][0].decode())


def test_a_repo_with_sha256_objects_is_up_to_date_after_one_commit(hub, shards):
    hub.git_hash = "sha256"
    first = ps.publish(shards, REPO)
    again = ps.publish(shards, REPO)
    assert (first.commits, again.commits, again.revision, len(first.revision)) == (1, 0, first.revision, 64)


@pytest.mark.parametrize("shards_at_once", [1, 6])
def test_the_hubs_viewer_gets_one_pattern_for_a_whole_split(hub, shards_at_once, monkeypatch):
    monkeypatch.setattr(hub_steps, "MOST_FILES", 9)
    write(URL, [0])
    write("more", range(1 + shards_at_once), layout="webdataset")
    ps.publish("more", REPO)
    [pattern] = card_on(hub).data["configs"][0]["data_files"][0]["path"]
    assert len(fnmatch.filter(hub.repos[REPO].files(), pattern)) == 1 + shards_at_once


def test_terms_in_license_txt_get_a_link_that_the_hub_accepts(hub, shards):
    (shards / "LICENSE.txt").write_text("For research only.")
    ps.publish(shards, REPO, license="other")
    assert hub.repos[REPO].files()[card_on(hub).data["license_link"]][0] == b"For research only."


def test_the_cards_webdataset_code_reads_a_private_set(hub):
    write(URL, range(2))
    [code] = [code for code in re.findall(r"```python\n(.*?)```", card_on(hub).text, re.DOTALL) if "webdataset" in code]
    names = {}
    exec(code, names)
    assert [sample["note.txt"] for sample in names["samples"]] == [b"0", b"1"]


def test_a_writer_makes_few_calls_for_each_shard(hub):
    write(URL, [0])
    hub.seen.clear()
    write(URL, range(1, 31), table=False)
    assert len(hub.requests("/api/")) < 3 * 30


@pytest.mark.slow
def test_jobs_that_end_together_stay_within_the_quota(hub):
    write(URL, [99], table=False)
    hub.commits_left, hub.seconds_a_commit = 26, 0.1
    rendered = threading.Barrier(8)

    def job(number):
        with ps.ShardWriter(URL) as writer:
            writer.add(number, {"note/view.txt": "text"})
            rendered.wait()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(job, range(8)))
    assert len(ps.ShardReader(REPO)) == 9


def test_a_commit_that_is_always_refused_ends_in_an_error(hub, monkeypatch):
    write(URL, [0])
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    hub.fail("/commit/", 412, times=999)
    with pytest.raises(ps.TransferError, match="nobody else has written"):
        ps.remove(URL, [0])
    assert len(hub.requests("/commit/")) == 1 + retry.TRIES


def test_a_slow_writer_does_not_use_an_id_that_was_retired_meanwhile(hub):
    write(URL, ["cat"])
    with ps.ShardWriter(URL) as slow:
        slow.add("eel", {"note/view.txt": "eel"})
        write(URL, ["gnu"])
        ps.remove(URL, ["gnu"])
    assert ps.ShardReader(REPO).pose("eel")["pose_id"] == 2


@pytest.mark.slow
def test_an_upload_through_xet_is_quiet_and_waits_out_a_rate_limit(hub):
    write("shards", [0], layout="webdataset")
    hub.oid(Path("shards/shard_00000.tar").read_bytes())
    hub.fail("xet-write-token", {"RateLimit": '"api";r=0;t=1'}, times=8)
    code = f"""
import pose_shards as ps
from pose_shards_builder.storage import retry
retry._GUESSED_RATE_LIMIT = 1
ps.publish("shards", "{REPO}", table=False, progress=False)
"""
    env = {name: value for name, value in os.environ.items() if "PROGRESS" not in name} | hub_stand_in.XET_ENVIRONMENT
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert {line.partition(". ")[0] for line in done.stderr.splitlines()} == {f"Uploading to {REPO} hit a rate limit"}
    assert hub.requests("POST /v1/xorbs")
    assert ps.verify(REPO).ok


def test_a_store_that_wants_bare_etags_takes_writes_and_tags(s3_endpoint):
    place = places.Bucket(s3_endpoint, "bare-etags")
    for pose in range(2):
        write(place.url, [pose])
        ps.tag(place.url, f"v{pose}")
    assert [len(ps.ShardReader(place.url, revision=tag)) for tag in ps.tags(place.url)] == [1, 2]


@pytest.mark.parametrize("place", ["bucket"], indirect=True)
def test_the_right_to_get_objects_is_enough_to_read(place, expected):
    ps.pack("renders", place.url, workers=1)
    access = {"storage_options": {"key": "reader", "secret": "test"}}
    assert ps.info(place.url, **access)["tags"] == {}
    assert ps.verify(place.url, workers=1, **access).ok
    ps.pack(place.url, "copy", **access)
    assert_same(read("copy"), expected)


@pytest.mark.parametrize("place", ["bucket"], indirect=True)
def test_tags_survive_a_copy_between_a_bucket_and_a_folder(place, expected):
    ps.pack("renders", "shards", 2, table=True)
    place.filesystem.put("shards/", place.prefix, recursive=True)
    ps.tag(place.url, "v1")
    ps.remove(place.url, [0])
    renders.write("copy", place.contents())
    ps.remove("copy", [2])
    for source in (place.url, "copy"):
        assert ps.verify(source, revision="v1", workers=1).problems == []
    ps.restore("copy", "v1")
    assert_same(read("copy"), expected)
