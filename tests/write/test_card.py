"""The card, as a stranger reads it."""

import importlib.metadata
import json
import re
import types
from pathlib import Path

import datasets
import huggingface_hub
import numpy as np
import pytest

import pose_shards as ps
from pose_shards_builder.write.card import examples

from checks import command, keys

REPO = "user/red-foxes"
pytestmark = pytest.mark.builder


def card_on(hub, branch="main"):
    return huggingface_hub.DatasetCard(hub.repos[REPO].files(branch)["README.md"][0].decode())


@pytest.mark.parametrize("where", ["main", "a branch and another split", "a folder"])
@pytest.mark.parametrize("library", ["pose_shards", "datasets", "webdataset", "pandas"])
def test_each_example_gives_all_rows(hub, expected, where, library):
    branch, split = ("v2", "test") if "branch" in where else ("main", "train")
    if where == "a folder":
        ps.pack("renders", "path/to/this/folder", 2, "webdataset", table=True)
        text = Path("path/to/this/folder/README.md").read_text()
    else:
        ps.pack("renders", f"hf://datasets/{REPO}@{branch}", 2, "webdataset", split=split)
        text = card_on(hub, branch).text
    huggingface_hub.HfFileSystem.clear_instance_cache()
    [code] = [code for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL) if f"import {library}" in code]
    made = {}
    exec(code, made)
    if library == "pandas":
        assert (made["table"]["key"].tolist(), made["table"]["npz.scale"].dtype) == (keys(expected), np.float32)
    else:
        rows = made["samples" if library == "webdataset" else "ds"]
        assert [row.get("key") or row["__key__"] for row in rows] == keys(expected)


def test_it_has_a_name_a_task_one_config_the_conventions_and_the_plain_names(hub):
    assert command("demo", "data", "--poses", 9).status == 0
    ps.pack("data", "plain", layout="webdataset")
    ps.publish("plain", REPO)
    card = card_on(hub)
    assert (card.data.pretty_name, card.data.task_categories) == ("Red foxes", ["keypoint-detection"])
    assert sum(split["num_examples"] for info in card.data["dataset_info"] for split in info["splits"]) == 36
    for words in ("pip install ", "| axes | opencv | x right, y down, z forward |", "| bones | 0-1, ", "hips, chest"):
        assert words in card.text
    plain = next(iter(datasets.load_dataset(REPO, split="train", streaming=True)))
    assert all(f"| {name}" in card.text for name in plain if not name.startswith("__"))
    assert list(ps.load_dataset(REPO, "per_shard", streaming=True)) == ["shard_00000", "shard_00001"]


def test_the_authors_name_and_tasks_stay(hub, shards):
    ps.publish(shards, REPO)
    local = shards / "README.md"
    text = local.read_text().replace("pretty_name: Multi-view pose data", "pretty_name: Vulpes")
    local.write_text(text.replace("- other", "- depth-estimation"))
    ps.publish(shards, REPO)
    ps.remove(f"hf://datasets/{REPO}", [0])
    assert (card_on(hub).data.pretty_name, card_on(hub).data.task_categories) == ("Vulpes", ["depth-estimation"])


def test_it_says_where_plain_readers_get_other_values():
    import cv2

    colour = cv2.imencode(".png", np.full((2, 2, 3), 300, np.uint16))[1].tobytes()
    with ps.ShardWriter("shards", layout="webdataset") as writer:
        files = {"normal/v.png": colour, "depth/v.png": np.ones((2, 2), np.uint16), "scene/v.json": {"a": 1, "b": {}}}
        writer.add(0, files)
    differences = (
        Path("shards/README.md").read_text().partition("do not have the values")[2].partition("`webdataset`")[0]
    )
    assert re.findall(r"^\| ([a-z.]+) \| (?:has 16-bit|is empty)", differences, re.MULTILINE) == ["normal", "scene.b"]
    assert "depth" not in differences
    plain = datasets.load_dataset("shards", split="train")
    assert plain.to_parquet("converted.parquet") > 0 and plain[0]["scene.json"]["a"] == 1


@pytest.mark.parametrize(
    ("origin", "line"),
    [
        (
            {"url": "https://me:secret@github.com/lab/pose-shards.git", "vcs_info": {"vcs": "git"}},
            "pip install 'pose-shards @ git+https://github.com/lab/pose-shards.git'",
        ),
        ({"url": "https://git.lab.example/pose-shards.git", "vcs_info": {"vcs": "git"}}, "pip install ./pose-shards"),
        ({"url": "file:///home/me/pose-shards", "dir_info": {}}, "pip install ./pose-shards "),
    ],
)
def test_the_install_line_names_a_git_url_and_no_login_or_private_path(monkeypatch, origin, line):
    installed = types.SimpleNamespace(read_text=lambda name: json.dumps(origin))
    monkeypatch.setattr(importlib.metadata, "distribution", lambda name: installed)
    assert examples.install_line().startswith(line)
