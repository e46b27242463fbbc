"""Every way to write, in any order, against a plain dict of what should be there."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import pose_shards as ps

import renders
from checks import quietly

NAMES = ("Ant", "Bee", "Cod", "Doe")
VIEWS = ("view_0", "view_1")
splits = st.sampled_from(["train", "train", "test"])
layouts, sizes, versions = st.sampled_from(["tree", "webdataset"]), st.integers(1, 4), st.integers(0, 1)
# Named poses take the lowest free ids, which numbered ones here leave alone.
poses = st.lists(st.sampled_from([*range(20, 26), *NAMES]), min_size=1, max_size=3, unique=True)


def content(pose, version, columns=("a", "b")):
    return {(column, view): f"{pose} {column} {view} {version}" for column in columns for view in VIEWS}


def as_files(cells):
    return {f"{column}/{view}.txt": text.encode() for (column, view), text in cells.items()}


def held(rows):
    """Rows in the form of the model: each pose by its name or id, with the text in each column and view."""
    found = {}
    for row in rows:
        cells = found.setdefault(row.get("name") or row["pose_id"], {})
        for column in row.keys() - {"key", "pose_id", "view", "views", "name"}:
            pairs = zip(row["views"], row[column], strict=True) if "views" in row else [(row["view"], row[column])]
            cells |= {(column, view): text for view, text in pairs if text is not None}
    return found


class Shards(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.home, self.model, self.metadata = Path(tempfile.mkdtemp(dir=".")).resolve(), {}, None
        self.folder, self.quiet = self.new_folder() / "shards", quietly()
        self.quiet.__enter__()

    def teardown(self):
        self.quiet.__exit__(None, None, None)
        shutil.rmtree(self.home)

    def new_folder(self):
        return Path(tempfile.mkdtemp(dir=self.home))

    def renders(self, given):
        folder = self.new_folder()
        for pose, cells in given.items():
            renders.write(folder / (pose if isinstance(pose, str) else f"pose_{pose}"), as_files(cells))
        return folder

    def stored(self):
        return [(split, pose) for split, poses in self.model.items() for pose in poses]

    def conflicts(self, given, split):
        return any(self.model.get(split, {}).get(pose, cells) != cells for pose, cells in given.items())

    @initialize(layout=layouts, size=sizes, chosen=poses)
    def first_pack(self, layout, size, chosen):
        self.model["train"] = {pose: content(pose, 0) for pose in chosen}
        ps.pack(self.renders(self.model["train"]), self.folder, size, layout, workers=1)

    @rule(chosen=poses, version=versions, split=splits, replace=st.booleans())
    def pack(self, chosen, version, split, replace):
        given = {pose: content(pose, version) for pose in chosen}
        source = self.renders(given)
        if self.conflicts(given, split) and not replace:
            with pytest.raises(ps.ConflictError):
                ps.pack(source, self.folder, split=split, workers=1)
        else:
            ps.pack(source, self.folder, split=split, replace=replace, workers=1)
            self.model.setdefault(split, {}).update(given)

    @rule(chosen=poses, version=versions, split=splits, replace=st.booleans())
    def writer(self, chosen, version, split, replace):
        with ps.ShardWriter(self.folder, split=split, replace=replace) as writer:
            for pose in chosen:
                if self.conflicts({pose: (cells := content(pose, version))}, split) and not replace:
                    with pytest.raises(ps.ConflictError):
                        writer.add(pose, as_files(cells))
                else:
                    writer.add(pose, as_files(cells))
                    self.model.setdefault(split, {})[pose] = cells

    @precondition(lambda self: self.model.get("train"))
    @rule(version=versions)
    def set_metadata(self, version):
        self.metadata = {"run": version}
        ps.ShardWriter(self.folder, metadata=self.metadata).close()

    @precondition(lambda self: self.stored())
    @rule(data=st.data(), column=st.sampled_from("ac"), version=versions)
    def update(self, data, column, version):
        split, pose = data.draw(st.sampled_from(self.stored()))
        cells = content(pose, version + 2, column)
        ps.pack(self.renders({pose: cells}), self.folder, split=split, update=True, workers=1)
        self.model[split][pose] |= cells

    @precondition(lambda self: len(self.stored()) > 1)
    @rule(data=st.data(), column=st.sampled_from([None, "a", "c"]))
    def remove(self, data, column):
        split, pose = data.draw(st.sampled_from(self.stored()))
        cells = self.model[split][pose]
        if column and (column, VIEWS[0]) not in cells:
            with pytest.raises(ps.UsageError):
                ps.remove(self.folder, [pose], [column], split=split)
            return
        ps.remove(self.folder, [pose], column and [column], split=split, workers=1)
        self.model[split][pose] = {key: text for key, text in cells.items() if key[0] != column}
        if not column:
            del self.model[split][pose]

    @rule(pose=st.integers(20, 25), version=st.integers(4, 5))
    def merge(self, pose, version):
        other, train = self.new_folder(), self.model["train"]
        ps.pack(self.renders({pose: (cells := content(pose, version))}), other, workers=1)
        report = ps.pack(other, self.folder, renumber=True, workers=1)
        assert report.added == (cells not in train.values())
        train[report.renumbered.get(pose, pose)] = cells
        assert ps.pack(other, self.folder, renumber=True, workers=1).added == 0

    @rule(layout=layouts, size=sizes)
    def repack(self, layout, size):
        ps.pack(self.folder, new := self.new_folder(), size, layout, workers=1)
        assert not ps.diff(self.folder, new)
        self.folder, self.metadata = new, self.metadata if self.model["train"] else ps.info(new).get("metadata")

    @rule()
    def reindex(self):
        for index in self.folder.glob("**/*.idx"):
            os.unlink(index)
        ps.index(self.folder, workers=1)

    @invariant()
    def every_read_path_agrees(self):
        assert ps.verify(self.folder, workers=1).problems == []
        for split, wanted in self.model.items():
            if not wanted:
                with pytest.raises(ps.UsageError, match="no split"):
                    ps.ShardReader(self.folder, split)
                continue
            reader = ps.ShardReader(self.folder, split)
            assert split != "train" or reader.metadata == self.metadata
            paths = [
                reader,
                (reader[key] for key in reader.table()["key"].to_pylist()),
                (reader[number] for number in ps.Sampler(reader)),
                reader.table(reader.columns).to_pylist(),
                ps.ShardReader(self.folder, split, rows="pose"),
                ps.load_dataset(self.folder, split=split, streaming=True),
                ps.load_dataset(self.folder, split=split, streaming=True, indexed=False),
                ps.load_dataset(self.folder, split=split, cache_dir=self.home / "arrow"),
            ]
            assert [held(rows) for rows in paths] == [wanted] * len(paths)


TestShards = Shards.TestCase
TestShards.settings = settings(
    max_examples=int(os.environ.get("MACHINE_RUNS", 10)), stateful_step_count=10, phases=[Phase.generate]
)
