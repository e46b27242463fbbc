"""Other people's tars keep the splits that `datasets` finds for them."""

from pathlib import Path

import datasets
import pytest

import pose_shards as ps

import renders
from checks import read

pytestmark = pytest.mark.builder
CARD = """---
license: mit
configs:
- config_name: default
  data_files:
  - split: train
    path: tars/a*.tar
  - split: holdout
    path: [tars/b.tar, tars/c.tar]
---
# Theirs
"""
SETS = {
    "card": ["tars/a0.tar", "tars/a1.tar", "tars/b.tar", "tars/c.tar"],
    "file names": ["train-000.tar", "train-001.tar", "val-000.tar", "my_test.tar"],
    "folders": ["train/0.tar", "train/1.tar", "validation/0.tar"],
    "folders in data": ["data/training/0.tar", "data/eval/0.tar"],
    "sharded": ["data/train-00000-of-00001.tar", "data/extra-00000-of-00001.tar"],
}


def make(kind):
    for number, path in enumerate(SETS[kind]):
        renders.tar(f"theirs/{path}", {f"{number}_{n}.txt": path.encode() for n in range(2)})
    if kind == "card":
        Path("theirs/README.md").write_text(CARD)


def texts(splits):
    return {name: sorted(row["txt"] for row in rows) for name, rows in splits.items()}


@pytest.mark.parametrize("kind", SETS)
def test_splits_are_those_of_datasets_here_on_the_hub_and_after_indexing(kind, hub):
    make(kind)
    wanted = texts(datasets.load_dataset("theirs", streaming=True))
    assert len(wanted) > 1
    hub.put("user/repo", "theirs")
    assert [texts(ps.load_dataset(source, streaming=True)) for source in ("theirs", "user/repo")] == [wanted] * 2
    ps.index("theirs", workers=1)
    assert texts({name: read("theirs", split=name) for name in wanted}) == texts(ps.load_dataset("theirs")) == wanted
    assert texts(datasets.load_dataset("theirs", streaming=True)) == wanted
    if kind == "card":
        assert Path("theirs/README.md").read_text() == CARD
    ps.publish("theirs", "user/copy")
    assert texts(ps.load_dataset("user/copy")) == texts(datasets.load_dataset("user/copy", streaming=True)) == wanted


def test_dotted_names_that_collapse_into_one_row_are_refused_until_they_are_accepted():
    renders.tar("dots/0.tar", {f"img.{n:04d}.txt": b"x" for n in range(40)})
    with pytest.raises(ps.NamingError, match="first dot"):
        read("dots")
    ps.index("dots", force=True)
    assert len(read("dots")) == 1
