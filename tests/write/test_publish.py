"""The real huggingface_hub and datasets against the stand-in."""

import os
import shutil
import subprocess
import sys
import types
from pathlib import Path

import datasets
import huggingface_hub
import pytest

import pose_shards as ps
from pose_shards_builder.storage import retry
from pose_shards_builder.tools.cli.main import pack_and_upload
from pose_shards_builder.write.targets import hub_steps as commits

import hub_stand_in
import renders
from checks import COMMAND, ROOT, assert_same, command, exact, keys, python, read

REPO = "user/repo"
pytestmark = pytest.mark.builder


def card_on(hub, revision="main"):
    return hub.repos[REPO].files(revision)["README.md"][0].decode()


def assert_has_just_the_files_of(hub, folder):
    paths = hub.repos[REPO].files().keys() - {".gitattributes", "sheet.png"}
    parts = {path for path in paths if path.startswith("table/")}
    assert len(parts) == 1
    assert paths - parts == {path for path in renders.contents(folder) if not path.startswith(".versions/")}


def plain_keys(revision=None, **options):
    return [
        row["__key__"]
        for row in datasets.load_dataset(REPO, split="train", revision=revision, **{"streaming": True} | options)
    ]


def test_the_script_takes_renders_to_a_dataset_that_plain_datasets_streams(hub, expected):
    script = [
        sys.executable,
        ROOT / "scripts/pack_and_upload.py",
        "renders",
        REPO,
        "--license",
        "MIT",
        "--poses-per-shard",
        "2",
    ]
    done = subprocess.run(script, capture_output=True, text=True)
    assert (done.returncode, "Uploading" in done.stderr, "kB/s" in done.stderr) == (0, True, True), done.stderr
    assert f"The revision to cite is {hub.repos[REPO].branches['main']}" in done.stdout
    assert {"sheet.png", "README.md"} <= hub.repos[REPO].files().keys() and "license: mit" in card_on(hub)
    assert plain_keys() == plain_keys(streaming=False) == keys(expected)
    printed = {}
    exec(done.stdout.partition("Load it with:")[2], printed)
    assert len(list(printed["ds"])) == 18
    assert_same(read(REPO), expected)
    assert os.listdir() in (["renders", "cache"], ["cache", "renders"])


def test_the_card_is_valid_and_complete(hub, shards):
    ps.publish(shards, REPO, license="cc-by-4.0")
    card = huggingface_hub.DatasetCard(card_on(hub))
    assert (card.data.license, card.data["dataset_info"][0]["splits"][0]["num_examples"]) == ("cc-by-4.0", 18)
    for words in (
        "| npz.K | float64 | (3, 3) |",
        f'ps.load_dataset("{REPO}"',
        "licence cc-by-4.0",
        "@misc{repo",
        "](sheet.png)",
    ):
        assert words in card.text
    assert hub.repos[REPO].files()["sheet.png"][0].startswith(b"\x89PNG")


def test_plain_datasets_refuses_a_published_tree_layout(hub, shards):
    ps.publish(shards, REPO, layout="tree")
    with pytest.raises(FileNotFoundError, match=r"use pose_shards\.load_dataset"):
        plain_keys()


@pytest.mark.parametrize(
    ("token", "repo", "message"),
    [(None, REPO, "needs a token"), ("hf_read", "user/there", "may write"), ("hf_write", "other/repo", "may write")],
)
def test_a_missing_token_or_a_refused_repo_is_reported_before_packing(hub, expected, monkeypatch, token, repo, message):
    hub.put("user/there", "renders/pose_000000")
    monkeypatch.setenv("HF_TOKEN", token or "")
    ran = command("renders", repo, "--shard-dir", "shards", entry=pack_and_upload)
    assert (ran.status, message in ran.err, os.path.exists("shards")) == (1, True, False), ran.err


def test_a_dry_run_tells_what_would_be_sent_and_changes_nothing(hub, shards):
    assert "shard_00002.tar" in command("publish", shards, REPO, "--dry-run").out
    assert hub.repos == {}
    ps.publish(shards, REPO)
    renders.make("more", [6])
    ps.pack("more", shards)
    hub.seen.clear()
    sizes = ps.publish(shards, REPO, dry_run=True).files
    assert {path: size for path, size in sizes.items() if path.endswith(".tar")} == {
        "shard_00003.tar": os.path.getsize(shards / "shard_00003.tar")
    }
    assert hub.requests("POST|PUT") == hub.requests("validate-yaml") != []


def test_only_what_the_hub_lacks_is_sent(hub, shards):
    ps.publish(shards, REPO, script_branch=True)
    hub.seen.clear()
    assert ps.publish(shards, REPO, script_branch=True).commits == 0
    assert hub.requests("PUT|/commit/") == []
    changed = renders.make("other", [5], seed=1)
    ps.pack("other", shards, replace=True)
    ps.publish(shards, REPO)
    assert (len(hub.requests("PUT")), len(hub.requests("/commit/"))) == (2, 1)  # The tar, and the table.
    assert_same(read(REPO), renders.rows(range(5)) + changed)
    assert sum(path.endswith(".idx") for path in hub.repos[REPO].files()) == 3


@pytest.mark.parametrize(
    ("route", "action"),
    [
        ("/commit/", 429),
        ("/commit/", 500),
        ("/commit/", "lose answer"),
        ("repos/create", 503),
        ("/revision/", 502),
        ("/tree/", 429),
        ("PUT", 500),
        ("/preupload/", 429),
    ],
)
def test_publishing_survives_a_bad_moment_with_one_commit(hub, shards, expected, route, action):
    hub.fail(route, action, times=1 if route in ("PUT", "/preupload/") else 2)
    ps.publish(shards, REPO)
    assert len(hub.repos[REPO].history) == 2
    assert_same(read(REPO), expected)


def test_a_hub_that_stays_down_is_an_error_without_a_traceback(hub, shards):
    hub.fail("/commit/", 503, times=99)
    ran = command("publish", shards, REPO)
    assert (ran.status, "Try again later" in ran.err) == (1, True)


def test_a_killed_upload_resumes(hub, shards, expected):
    with subprocess.Popen([*COMMAND, "publish", "shards", REPO, "--no-table"], stderr=subprocess.DEVNULL) as publisher:
        hub.fail("validate-yaml", publisher.kill, after=2)  # The client asks a third time, just before the commit.
    assert (publisher.returncode, len(hub.requests("PUT")), len(hub.repos[REPO].history)) == (-9, 4, 1)
    ps.publish(shards, REPO, table=False)
    assert len(hub.requests("PUT")) == 4
    assert_same(read(REPO), expected)


@pytest.mark.parametrize("start", ["nothing", "append", "replace", "bare tars", "resharded"])
def test_readers_see_a_whole_version_after_every_commit(hub, monkeypatch, start):
    monkeypatch.setattr(commits, "MOST_FILES", 7)
    old = (
        []
        if start == "nothing"
        else renders.make("old", range(2 if start == "append" else 7), views=1, seed=start != "append")
    )
    new = renders.make("new", range(8), views=1, seed=0)
    if start == "bare tars":
        renders.tar("bare/shard_00000.tar", renders.files(range(7), views=1, seed=1))
        hub.put(REPO, "bare")
    elif old:
        ps.pack("old", "old_shards", 1, "webdataset")
        ps.publish("old_shards", REPO)
    first = len(hub.repos[REPO].history) if old else 1
    ps.pack("new", "shards", 4 if start == "resharded" else 1, "webdataset")
    ps.publish("shards", REPO, replace=True)
    history, versions = hub.repos[REPO].history[first:], []
    for _, sha, operations in history:
        try:
            rows = read(REPO, revision=sha)
        except ps.MissingError:
            rows = []
        versions.append([exact(old), exact(new)].index(exact(rows)))
        assert operations <= 7
        if rows and start != "bare tars":
            assert plain_keys(sha) == keys(rows)
        elif not rows:
            with pytest.raises(FileNotFoundError, match="not finished"):
                plain_keys(sha)
    assert (len(history) > 1, versions[-1], sorted(versions)) == (True, 1, versions)
    assert_has_just_the_files_of(hub, "shards")


@pytest.mark.parametrize("stop", range(6))
def test_a_large_change_resumes_after_any_commit(hub, monkeypatch, stop):
    monkeypatch.setattr(commits, "MOST_FILES", 6)
    for seed in (1, 0):
        new = renders.make(f"renders{seed}", range(7), views=1, seed=seed)
        ps.pack(f"renders{seed}", f"shards{seed}", 1, "webdataset")
    ps.publish("shards1", REPO)
    hub.fail("/commit/", 403, after=stop)
    with pytest.raises(ps.TransferError):
        ps.publish("shards0", REPO, replace=True)
    ps.publish("shards0", REPO, replace=True)
    assert_same(read(REPO), new)
    assert_has_just_the_files_of(hub, "shards0")


def test_many_shards_stay_within_the_advice_and_the_card_names_exactly_them(hub):
    ids = [n for n in range(135) if n != 117]
    renders.write("renders", {f"pose_{n}/txt/v.txt": b"%d" % n for n in ids})
    ps.pack("renders", "shards", 1, "webdataset")
    ps.publish("shards", REPO)
    assert [operations for _, _, operations in hub.repos[REPO].history[1:]] == [100, 100, 76]
    assert card_on(hub).count(".tar") == 1
    assert Path("shards/README.md").read_text().count(".tar") == 5
    renders.tar("shards/shard_00117.tar", {"pose_117/v.txt": b"not committed"})
    assert [int(row["txt"]) for row in datasets.load_dataset("shards", split="train", streaming=True)] == ids


def test_somebody_elses_commit_is_noticed_and_kept(hub, shards):
    hub.fail("/commit/", lambda: hub.repos[REPO].commit({"LICENSE": b"theirs"}))
    ps.publish(shards, REPO)
    assert {"LICENSE", "manifest.json"} <= hub.repos[REPO].files().keys()


@pytest.mark.parametrize("there", ["same shard", "other shard", "other split", "bare tars", "other name"])
def test_poses_that_only_the_hub_has_are_not_dropped_without_the_flag(hub, there):
    new = renders.make("mine", [0])
    renders.make("theirs", [{"same shard": 1, "other shard": 9}.get(there, 0 if there != "bare tars" else 1)])
    if there == "other name":
        os.rename("theirs/pose_000000", "theirs/Wolf")
    ps.pack("theirs", "their_shards", 2, split="test" if there == "other split" else "train")
    if there == "bare tars":
        os.unlink("their_shards/manifest.json")
        hub.put(REPO, "their_shards")
    else:
        ps.publish("their_shards", REPO)
    ps.pack("mine", "shards", 2)
    before = hub.repos[REPO].files()
    with pytest.raises(ps.ConflictError, match=r"has 1 poses.*--delete-missing"):
        ps.publish("shards", REPO)
    assert hub.repos[REPO].files() is before
    ps.publish("shards", REPO, delete_missing=True, replace=there == "other name")
    assert_same(read(REPO), new)
    assert [path for path in hub.repos[REPO].files() if path.endswith(".tar")] == ["shard_00000.tar"]


def test_the_hubs_poses_can_be_fetched_and_added_to(hub, shards):
    ps.publish(shards, REPO)
    renders.make("more", [6])
    ps.pack(REPO, "fetched")
    ps.pack("more", "fetched")
    ps.publish("fetched", REPO)
    assert_same(read(REPO), renders.rows(range(7)))


def test_a_damaged_shard_is_not_published(hub, shards):
    renders.flip(shards / "shard_00002.tar", 600)
    with pytest.raises(ps.DamagedError, match=r"shard_00002\.tar"):
        ps.publish(shards, REPO)
    assert len(hub.repos[REPO].history) == 1


def test_prose_from_both_sides_survives(hub, shards):
    local = shards / "README.md"
    local.write_text(
        local.read_text().replace("# Multi-view pose data", "# Wolves\n\nRendered at home.")
        + "\n```\ncode\n\nblock\n```\n"
    )
    ps.publish(shards, REPO, license="mit")
    edited = (
        card_on(hub)
        .replace("## Loading", "Added on the Hub.\n\n## Loading")
        .replace("license: mit", "license: mit\npretty_name: Wolves")
    )
    hub.repos[REPO].commit(
        {
            "README.md": edited.replace(
                "<!-- /pose-shards citation", "Cite our paper too.\n<!-- /pose-shards citation"
            ).encode()
        }
    )
    local.write_text(local.read_text().replace("## Licence", "Added here.\n\n## Licence"))
    renders.make("more", [6])
    ps.pack("more", shards)
    ps.publish(shards, REPO)
    for words in (
        "# Wolves",
        "Rendered at home.",
        "code\n\nblock",
        "Added on the Hub.",
        "Added here.",
        "Cite our paper too.",
        "pretty_name: Wolves",
        "license: mit",
        "| train | 7 |",
        "@misc",
    ):
        assert card_on(hub).count(words) == 1, words
    assert ("Multi-view pose data" in card_on(hub), ps.publish(shards, REPO).commits) == (False, 0)


def test_prose_in_the_local_card_survives_a_pack(shards):
    text = (
        (shards / "README.md")
        .read_text()
        .replace("## Fields", "My words.\n\n## Fields")
        .replace("tags:", "license: mit\ntags:")
    )
    (shards / "README.md").write_bytes(
        ("\ufeff" + text.replace("<!-- /pose-shards summary", "Typed inside.\n<!-- /pose-shards summary"))
        .replace("\n", "\r\n")
        .encode()
    )
    for pose in (6, 7):
        renders.make("renders", [pose])
        ps.pack("renders", shards)
    text = (shards / "README.md").read_text()
    assert [
        text.count(words)
        for words in ("My words.", "Typed inside.", "under the licence mit", "| train |", "| train | 8 |")
    ] == [1] * 5


def test_a_card_with_broken_metadata_stops_a_write_before_it_begins(shards):
    (shards / "README.md").write_text("---\nlicense: [\n---\nMine.")
    renders.make("more", [9])
    before = renders.contents(shards)
    with pytest.raises(ps.DecodeError, match="cannot be read"):
        ps.pack("more", shards)
    assert renders.contents(shards) == before


def test_users_text_in_the_card_stays_text():
    key = "<script>|[x](y)\n---\n<!-- /pose-shards fields -->`"
    with ps.ShardWriter("shards", layout="webdataset") as writer:
        writer.add(0, {"npz/v.npz": {key: 1}})
    card = huggingface_hub.DatasetCard(Path("shards/README.md").read_text())
    assert card.data["dataset_info"][0]["features"][0]["struct"][0]["name"] == key
    assert ("<script>" in card.text, "[x]" in card.text, card.text.count("/pose-shards fields -->")) == (
        False,
        False,
        1,
    )


def test_private_repos_and_branches(hub, shards, expected, monkeypatch):
    assert command("publish", shards, REPO, "--private", "--revision", "v2").status == 0
    assert (hub.repos[REPO].private, list(hub.repos[REPO].files())) == (True, [".gitattributes"])
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(ps.MissingError, match="private"):
        read(REPO, revision="v2")
    assert_same(read(REPO, revision="v2", token=hub_stand_in.READ_TOKEN), expected)
    hub.repos[REPO].private = False
    with pytest.raises(ps.ConflictError, match="is public"):
        ps.publish(shards, REPO, private=True, token=hub_stand_in.TOKEN)


def test_the_script_branch_serves_datasets_3_and_leaves_main_alone(hub, expected):
    ps.pack("renders", "shards", 2, "webdataset")
    ps.publish("shards", REPO, script_branch=True)
    assert [("repo.py" in hub.repos[REPO].files(branch)) for branch in ("main", "script")] == [False, True]
    renders.make("more", [6])
    ps.pack("more", "shards")
    ps.publish("shards", REPO)
    assert len(plain_keys()) == 21
    for streaming in (True, False) if datasets.__version__.startswith("3.") else ():
        rows = datasets.load_dataset(
            REPO, revision="script", trust_remote_code=True, split="train", streaming=streaming
        )
        assert_same(list(rows), renders.rows(range(7)))


def test_plain_datasets_needs_nothing_of_ours(hub, expected):
    ps.pack("renders", "shards", 2, "webdataset")
    ps.publish("shards", REPO)
    shutil.rmtree("shards")
    code = f"""
import sys
sys.modules["pose_shards"] = sys.modules["pose_shards_builder"] = None
import datasets
datasets.config.USE_PARQUET_EXPORT = False
print(len(list(datasets.load_dataset("{REPO}", streaming=True)["train"])))
"""
    assert python(code) == "18\n"


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_a_wrong_licence_is_refused_before_anything_is_packed_or_sent(hub, shards, flags):
    for ran in (command("publish", shards, REPO, "--license", "cc-by", *flags),):
        assert (ran.status, '"license" must be one of' in ran.err) == (2, True)
    assert (hub.repos, os.path.exists("new")) == ({}, False)


def test_the_card_is_also_checked_as_merged_with_the_hubs(hub, shards):
    renders.write("theirs", {"README.md": b"---\npretty_name: [1]\n---\n"})
    hub.put(REPO, "theirs")
    with pytest.raises(ps.UsageError, match="pretty_name"):
        ps.publish(shards, REPO)
    assert hub.requests("PUT") == []


@pytest.mark.parametrize("after", [0, 2])
def test_a_gateway_error_from_the_validator_is_retried(hub, shards, after):
    hub.fail("validate-yaml", "gateway page", times=2, after=after)
    assert (ps.publish(shards, REPO).commits, hub.faults[0].times) == (1, 0)


@pytest.mark.parametrize("route", ["/revision/", "/tree/", "/commit/"])
def test_a_call_that_hangs_is_tried_again(hub, shards, route, monkeypatch):
    monkeypatch.setattr(retry, "TIMEOUT", 0.5)
    hub.fail(route, "hang")
    assert (ps.publish(shards, REPO).commits, hub.faults[0].times) == (1, 0)


@pytest.fixture
def waits(monkeypatch):
    asked = []
    monkeypatch.setattr(retry, "time", types.SimpleNamespace(sleep=asked.append))
    return asked


def test_a_wait_for_the_rate_limit_is_announced(hub, shards, waits):
    hub.fail("/commit/", {"RateLimit": '"api";r=0;t=55'})
    ran = command("publish", shards, REPO)
    assert (ran.status, waits, "hit a rate limit. Waiting 55 s." in ran.err) == (0, [55], True)


def test_the_hourly_quota_of_commits_is_waited_out(hub, shards, expected, waits):
    hub.fail("/commit/", {"Retry-After": 3000}, times=9)
    ps.publish(shards, REPO)
    assert waits == [3000] * 9
    assert_same(read(REPO), expected)


@pytest.mark.parametrize(("headers", "said"), [({}, "exceeded your quota"), ({"Retry-After": 3000}, "in 50 minutes")])
def test_a_rate_limit_that_never_ends_gives_an_error(hub, shards, waits, headers, said):
    hub.fail("/commit/", headers, times=99)
    with pytest.raises(ps.TransferError, match=said):
        ps.publish(shards, REPO)


def test_the_viewer_gets_only_what_it_can_show(hub, caplog):
    caplog.set_level("INFO")

    def published(*options):
        ps.pack("renders", folder := "_".join(map(str, options)), *options, workers=1)
        ps.publish(folder, REPO, layout=options[1])
        data = huggingface_hub.DatasetCard(card_on(hub)).data
        told = f"pose-shards pack {folder} NEW_FOLDER --layout webdataset" in caplog.text
        caplog.clear()
        return data.get("viewer"), [len(config["data_files"]) for config in data["configs"]], told

    renders.write("renders", {f"pose_{n}/txt/v.txt": b"" for n in range(31)})
    assert published(2, "tree") == (False, [1], True)
    assert published(2, "webdataset") == (None, [1], False)


def test_old_and_new_indexes_count_together_towards_a_folders_limit(hub, monkeypatch):
    monkeypatch.setattr(commits, "MOST_FILES", 6)
    monkeypatch.setattr(commits, "MOST_IN_A_FOLDER", 16)
    hub.most_in_a_folder = 16
    for seed in (0, 1):
        renders.make(f"renders{seed}", range(10), views=1, seed=seed)
        ps.pack(f"renders{seed}", f"shards{seed}", 1, "webdataset")
    ps.publish("shards0", REPO)
    hub.seen.clear()
    with pytest.raises(ps.UsageError, match="index/ would hold more than 16"):
        ps.publish("shards1", REPO, replace=True)
    assert hub.requests("/commit/") == []


def test_a_shard_that_changes_after_it_was_hashed_is_not_committed(hub, shards):
    hub.checks_hashes = False
    hub.fail("/batch", lambda: renders.flip(shards / "shard_00002.tar", 600))
    with pytest.raises(ps.ConflictError, match=r"shard_00002\.tar changed while"):
        ps.publish(shards, REPO, table=False, layout="tree")
    assert len(hub.repos[REPO].history) == 1
