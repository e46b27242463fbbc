"""Reading from the Hub, from a web server and from S3."""

import base64
import os
import pickle

import huggingface_hub
import numpy as np
import pytest

import pose_shards as ps
from pose_shards_builder.storage import http

import hub_stand_in
import renders
from checks import assert_same, command, every_route, keys, quietly, read

REPO = "user/repo"
pytestmark = pytest.mark.builder


@pytest.fixture
def s3(s3_endpoint):
    return {"key": "test", "secret": "test", "endpoint_url": s3_endpoint}


@every_route
@pytest.mark.parametrize("place", ["hub", "http"])
@pytest.mark.parametrize("indexed", [True, False])
def test_every_route_reads_a_remote_set(hub, shards, expected, indexed, place, route):
    if not indexed:
        os.unlink(shards / "manifest.json")
    hub.put(REPO, shards)
    source = REPO if place == "hub" else hub.address(shards)
    assert_same(read(source, route), expected)
    assert ps.verify(source).problems == []


@pytest.mark.slow
@pytest.mark.parametrize("indexed", [True, False])
def test_every_route_reads_s3(s3, shards, expected, indexed):
    import s3fs

    if not indexed:
        os.unlink(shards / "manifest.json")
    bucket, filesystem = f"bucket{int(indexed)}", s3fs.S3FileSystem(**s3)
    filesystem.mkdir(bucket)
    filesystem.put(str(shards), f"{bucket}/set", recursive=True)
    for route in ("reader", "streamed", "cached", "unindexed"):
        assert_same(read(f"s3://{bucket}/set", route, storage_options=s3), expected)
    assert ps.verify(f"s3://{bucket}/set", storage_options=s3).problems == []
    filesystem.pipe(f"{bucket}/set/shard_00001.tar", (shards / "shard_00001.tar").read_bytes()[:5120])
    with pytest.raises(ps.DamagedError, match=r"shard_00001\.tar"):
        read(f"s3://{bucket}/set", storage_options=s3)


@pytest.mark.parametrize("streaming", [True, False])
@pytest.mark.parametrize("indexed", [True, False])
def test_per_shard_fetches_only_the_split_that_was_asked_for(hub, shards, expected, streaming, indexed):
    if not indexed:
        os.unlink(shards / "manifest.json")
    hub.put(REPO, shards)
    assert_same(list(ps.load_dataset(REPO, "per_shard", split="shard_00001", streaming=streaming)), expected[6:12])
    assert hub.requests("shard_0000[02]") == []


def test_a_column_that_a_remote_stream_cannot_know_of_is_an_error_and_not_dropped(hub):
    renders.tar("bare/data/00000.tar", {"a.txt": b"a"})
    renders.tar("bare/data/00001.tar", {"b.txt": b"b", "b.cls": b"1"}, "w:gz")
    hub.put(REPO, "bare")
    with pytest.raises(ps.NamingError, match=r"00001\.tar has the column cls"):
        read(REPO, "streamed")
    assert [row["cls"] for row in read(REPO, "cached")] == [None, 1]
    assert [row["txt"] for row in read(REPO, "streamed", columns=["txt"])] == ["a", "b"]


def test_the_commit_is_pinned_also_in_a_pickle(hub, shards, expected):
    ps.publish(shards, REPO)
    reader, stream = ps.ShardReader(REPO), ps.load_dataset(REPO, split="train", streaming=True)
    assert len(read(REPO, "cached")) == 18
    renders.make("other", [0, 6], seed=1)
    ps.pack("other", shards, replace=True)
    ps.publish(shards, REPO)
    assert_same(list(pickle.loads(pickle.dumps(reader))) + list(stream), expected * 2)
    assert len(read(REPO, "cached")) == 21


@pytest.mark.parametrize("route", ["reader", "streamed"])
def test_requests_are_few_and_the_token_goes_to_the_hub_alone(hub, shards, route):
    hub.put(REPO, shards).private = True
    next(iter(ps.ShardReader(REPO) if route == "reader" else ps.load_dataset(REPO, split="train", streaming=True)))
    assert hub.requests("shard_0000[12]") == []
    hub.seen.clear()
    read(REPO, route)
    assert [len(hub.requests(f"/resolve/.*shard_0000{n}")) for n in range(3)] == [2, 2, 2]
    assert len(hub.requests("GET /blobs/")) == 3 + (route == "streamed")  # One image decides whether PIL can hold it.
    assert {(each.on_cdn, each.token) for each in hub.seen} == {(False, hub_stand_in.TOKEN), (True, None)}


def test_a_web_server_gets_no_token_and_info_only_the_manifest(hub, shards):
    assert "npz.K" in command("info", hub.address(shards)).out
    assert [(each.line.rpartition("/")[2], each.token) for each in hub.seen] == [
        ("manifest.json", None),
        ("tags.json", None),
    ]


@every_route
@pytest.mark.parametrize("fault", [("cut", 512), ("cut", 5000), "ignore range", "lose answer", 500, 429, "expire"])
def test_a_bad_transfer_still_gives_the_right_rows(hub, shards, expected, fault, route):
    def expire():
        hub.signature += 1

    hub.put(REPO, shards)
    hub.fail("GET /blobs/", expire if fault == "expire" else fault, times=3, after=1)
    assert_same(read(REPO, route), expected)
    assert hub.faults[0].times < 2


def test_a_cut_transfer_resumes_at_its_offset(hub, shards, expected):
    hub.put(REPO, shards)
    hub.fail("GET /blobs/", ("cut", 3000), times=99)
    assert_same(read(REPO), expected)
    assert sum(each.sent for each in hub.requests("GET /blobs/")) <= sum(
        path.stat().st_size for path in shards.glob("*.tar")
    )


@every_route
@pytest.mark.parametrize("fault", [("cut", 0), 503, 403])
def test_a_transfer_that_keeps_failing_is_an_error_and_never_fewer_rows(hub, shards, fault, route):
    hub.put(REPO, shards)
    hub.fail("GET /blobs/", fault, times=999, after=1)
    with pytest.raises(ps.TransferError, match=r"shard_0000\d\.tar"):
        read(REPO, route, on_bad_files="skip")


@every_route
@pytest.mark.parametrize("fault", ["cut", "bit", "missing"])
def test_remote_damage_is_named_or_counted(hub, shards, fault, route):
    tar = shards / "shard_00001.tar"
    {"cut": lambda: os.truncate(tar, 10240), "bit": lambda: renders.flip(tar, 600), "missing": tar.unlink}[fault]()
    hub.put(REPO, shards)
    with pytest.raises(ps.ShardError, match=r"shard_00001\.tar"):
        read(REPO, route)
    with quietly():
        assert len(read(REPO, route, on_bad_files="skip")) == (17 if fault == "bit" and route != "unindexed" else 12)
    assert not ps.verify(REPO).ok


def test_one_column_of_the_tree_layout_fetches_little_else(hub):
    noise = np.random.default_rng(0).bytes(20_000)
    with ps.ShardWriter("shards") as writer:
        for pose in range(4):
            writer.add(
                pose,
                {
                    f"{name}/{view}.{name}": value
                    for view in range(3)
                    for name, value in (("bin", noise), ("txt", "small"))
                },
            )
    hub.put(REPO, "shards")
    assert len(read(REPO, columns=["txt"])) == 12
    assert sum(each.sent for each in hub.requests("GET /blobs/")) < 0.05 * os.path.getsize("shards/shard_00000.tar")


@pytest.mark.parametrize("window", [None, 6])
def test_a_dataloader_reads_a_remote_set_shuffled(hub, shards, expected, window):
    hub.put(REPO, shards)
    reader = ps.ShardReader(REPO)
    from torch.utils.data import DataLoader

    batches = DataLoader(reader, 4, sampler=ps.Sampler(reader, window=window), num_workers=2, collate_fn=list)
    rows = [row for batch in batches for row in batch]
    assert keys(rows) != keys(expected)
    assert_same(sorted(rows, key=lambda row: row["key"]), expected)
    if window:
        assert len(hub.requests("GET /blobs/")) == 3


def test_a_wrong_source_is_explained(hub):
    for source, message in (
        ("user/nothing", "no local path, and no dataset"),
        (hub.address("/nothing"), "holds no shards"),
        ("nothing", "does not exist"),
    ):
        with pytest.raises(ps.MissingError, match=message):
            ps.ShardReader(source)


@pytest.mark.parametrize(
    "url", ["http://[x", "http://", "https://127.0.0.1:99999/a", "http://127.0.0.1:port/a", "http:///a"]
)
def test_a_malformed_url_is_a_usage_error(url):
    with pytest.raises(ps.UsageError, match="no valid URL"):
        ps.ShardReader(url)


def test_with_xet_enabled_a_shard_is_still_resolved_once(hub, shards, expected, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", False)
    hub.put(REPO, shards)
    reader = ps.ShardReader(REPO)
    assert_same([reader[number] for number in range(18)], expected)
    assert len(hub.requests(r"/resolve/.*\.tar")) == 3


@pytest.mark.parametrize(
    ("variable", "prefix"), [("HTTP_PROXY", "http://"), ("HTTP_PROXY", ""), ("ALL_PROXY", "http://")]
)
def test_range_reads_take_a_proxy_as_the_hubs_client_does(hub, shards, expected, monkeypatch, variable, prefix):
    monkeypatch.setenv(variable, f"{prefix}me:p%40ss@{hub.cdn.removeprefix('http://')}")
    monkeypatch.setattr(http, "_pool", http._pool.__wrapped__)
    # The CDN plays the proxy. The Hub's own port has no such files, so only a proxied request finds them.
    assert_same(read(f"{hub.url.replace('127.0.0.1', 'localhost')}/files{shards}"), expected)
    assert {each.proxy_login for each in hub.requests("/files")} == {"Basic " + base64.b64encode(b"me:p@ss").decode()}


def test_403_for_a_missing_file_hides_no_set_and_is_never_damage(hub, shards, expected):
    hub.missing_status = 403
    os.renames(shards, "bucket/data")
    assert_same(read(hub.address(os.path.abspath("bucket"))), expected)
    with pytest.raises(ps.TransferError, match=r"403.*your access"):
        read(hub.address("/nothing"))
    hub.fail(r"\.idx", 403)
    with pytest.raises(ps.TransferError, match="403"):
        read(hub.address(os.path.abspath("bucket")), on_bad_files="skip")


def test_a_gated_repo_explains_itself(hub, shards):
    hub.put(REPO, shards).gated = True
    with pytest.raises(ps.TransferError, match=hub_stand_in.GATE):
        read(REPO)


@pytest.mark.parametrize("revision", ["refs/pr/1", "refs%2Fpr%2F1"])
def test_a_pull_request_can_be_read(hub, shards, expected, revision):
    branches = hub.put(REPO, shards).branches
    branches["refs/pr/1"] = branches.pop("main")
    assert_same(read(f"hf://datasets/{REPO}@{revision}"), expected)
    assert_same(read(f"hf://datasets/{REPO}@{revision}/shard_00001.tar"), expected[6:12])


@pytest.mark.parametrize("cut", [0, 50, None])
@pytest.mark.parametrize("name", ["manifest.json", "index/shard_00001"])
def test_a_transfer_with_no_length_is_never_taken_for_damage(hub, shards, expected, name, cut):
    hub.fail(name, ("no length", cut))
    assert_same(read(hub.address(shards), on_bad_files="skip"), expected)
    assert hub.faults[0].times == 0
