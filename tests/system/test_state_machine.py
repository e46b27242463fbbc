"""Every way to write, in any order and to every kind of destination, against a plain dict of what should be there."""

import contextlib
import copy
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import pose_shards as ps
from pose_shards_builder.storage import local
from pose_shards_builder.storage.fsspec_store import BucketStore
from pose_shards_builder.storage.hub_branch import Branch

import places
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


def is_same(cells, others):
    """Whether two poses are equal in all the columns that both have."""
    common = cells.keys() & others.keys()
    return bool(common) and all(cells[key] == others[key] for key in common)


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


def filled(model):
    return {split: poses for split, poses in model.items() if poses}


class Stopped(BaseException):
    pass


def stop_after(calls, write):
    """Stop a write just after so many of the calls by which it changes its target. test_crashes.py has real kills."""
    left = [calls]

    def stopping(call):
        def counted(*arguments, **options):
            result = call(*arguments, **options)
            left[0] -= 1
            if left[0] == 0:
                raise Stopped
            return result

        return counted

    with contextlib.ExitStack() as stack:
        for owner, name in ((local, "replace"), (local, "link"), (Branch, "commit"), (BucketStore, "write_if")):
            stack.enter_context(mock.patch.object(owner, name, stopping(getattr(owner, name))))
        stack.enter_context(contextlib.suppress(Stopped))
        write()


class Shards(RuleBasedStateMachine):
    def __init__(self, place):
        super().__init__()
        self.home, self.place = Path(tempfile.mkdtemp(dir=".")).resolve(), place.another()
        self.model, self.metadata, self.geometry, self.tags = {}, None, None, {}
        self.removed = []  # Each pose that was removed, with what it held.
        self.names_of_ids = {}  # Every id that a named pose has had in this set.
        self.stale_folder = self.fetched_model = self.inner_set = None
        self.folder, self.quiet = self.place.url, quietly()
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

    def is_passed_over(self, pose, cells, split):
        is_stored = is_same(cells, self.model.get(split, {}).get(pose, {}))
        return not is_stored and any(pose == other and is_same(cells, held) for other, held in self.removed)

    def is_refused(self, pose, cells, split, replace):
        stored = self.model.get(split, {}).get(pose)
        in_others = any(is_same(cells, poses.get(pose, {})) for name, poses in self.model.items() if name != split)
        return stored != cells and (in_others or (stored is not None and not replace))

    @initialize(layout=layouts, size=sizes, chosen=poses)
    def first_pack(self, layout, size, chosen):
        self.model["train"] = {pose: content(pose, 0) for pose in chosen}
        ps.pack(self.renders(self.model["train"]), self.folder, size, layout, workers=1)

    @rule(chosen=poses, version=versions, split=splits, replace=st.booleans())
    def pack(self, chosen, version, split, replace):
        given = {pose: content(pose, version) for pose in chosen}
        source = self.renders(given)
        wanted = {
            pose: cells for pose, cells in given.items() if replace or not self.is_passed_over(pose, cells, split)
        }
        if any(self.is_refused(pose, cells, split, replace) for pose, cells in wanted.items()):
            with pytest.raises(ps.ConflictError):
                ps.pack(source, self.folder, split=split, replace=replace, workers=1)
        else:
            report = ps.pack(source, self.folder, split=split, replace=replace, workers=1)
            assert report.passed_over == len(given) - len(wanted)
            self.model.setdefault(split, {}).update(wanted)

    @rule(chosen=poses, version=versions, split=splits, replace=st.booleans())
    def writer(self, chosen, version, split, replace):
        with ps.ShardWriter(self.folder, split=split, replace=replace) as writer:
            for pose in chosen:
                cells = content(pose, version)
                if self.is_refused(pose, cells, split, replace):
                    with pytest.raises(ps.ConflictError):
                        writer.add(pose, as_files(cells))
                else:
                    writer.add(pose, as_files(cells))
                    if replace or not self.is_passed_over(pose, cells, split):
                        self.model.setdefault(split, {})[pose] = cells

    @precondition(lambda self: self.model.get("train"))
    @rule(version=versions)
    def set_metadata(self, version):
        self.metadata = {"run": version}
        ps.ShardWriter(self.folder, metadata=self.metadata).close()

    @precondition(lambda self: self.stored())
    @rule(data=st.data(), column=st.sampled_from("ac"), version=versions, by_writer=st.booleans())
    def update(self, data, column, version, by_writer):
        split, pose = data.draw(st.sampled_from(self.stored()))
        cells = content(pose, version + 2, column)
        if by_writer:
            with ps.ShardWriter(self.folder, split=split, update=True) as writer:
                for name, text in as_files(cells).items():
                    writer.add(pose, {name: text})
        else:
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
            self.removed.append((pose, cells))

    @rule(pose=st.integers(20, 25), version=st.integers(4, 5))
    def merge(self, pose, version):
        other, train, cells = self.new_folder(), self.model["train"], content(pose, version)
        ps.pack(self.renders({pose: cells}), other, workers=1)
        report = ps.pack(other, self.folder, renumber=True, workers=1)
        is_new = cells not in train.values() and not any(is_same(cells, held) for _, held in self.removed)
        assert report.added == is_new
        if is_new:
            train[report.renumbered.get(pose, pose)] = cells
        assert ps.pack(other, self.folder, renumber=True, workers=1).added == 0

    @precondition(lambda self: self.place.kind != "hub" and self.inner_set is None)
    @rule()
    def nest_another_set(self):
        self.inner_set = f"{self.folder}/inner"
        ps.pack(self.renders({0: content(0, 9)}), self.inner_set, workers=1)

    @precondition(lambda self: self.place.kind == "bucket")
    @rule()
    def let_a_week_pass(self):
        self.place.let_a_week_pass()

    @precondition(lambda self: self.place.kind != "hub")
    @rule()
    def copy_file_by_file(self):
        self.place, contents = places.Folder(), self.place.contents()
        renders.write(self.place.url, {path: data for path, data in contents.items() if isinstance(data, bytes)})
        self.folder, self.stale_folder, self.inner_set = self.place.url, None, None

    @precondition(lambda self: self.place.kind != "folder")
    @rule()
    def fetch(self):
        self.stale_folder = self.new_folder()
        ps.pack(self.folder, self.stale_folder, workers=1)
        self.fetched_model = copy.deepcopy(self.model)

    @precondition(lambda self: self.stale_folder)
    @rule(version=versions, calls=st.integers(1, 12))
    def publish_from_the_fetched_folder(self, version, calls):
        """It goes through if nobody has changed the poses since the fetch, and never undoes what they did."""
        new = {30: content(30, version)}
        is_current = filled(self.model) == filled(self.fetched_model)
        ps.pack(self.renders(new), self.stale_folder, replace=True, workers=1)
        self.fetched_model["train"] |= new
        try:
            stop_after(calls, lambda: ps.publish(self.stale_folder, self.folder))
            ps.publish(self.stale_folder, self.folder)
        except ps.ConflictError:
            assert not is_current or self.names_of_ids or any(pose == 30 for pose, _ in self.removed)
            self.stale_folder = None
        else:
            self.model["train"] |= new

    @rule(layout=layouts, size=sizes)
    def repack(self, layout, size):
        self.place, self.tags, self.stale_folder, self.inner_set = self.place.another(), {}, None, None
        ps.pack(self.folder, new := self.place.url, size, layout, workers=1)
        assert not ps.diff(self.folder, new)
        self.folder, self.metadata = new, self.metadata if self.model["train"] else ps.info(new).get("metadata")

    @rule()
    def reindex(self):
        for index in Path(self.folder).glob("**/*.idx") if self.place.kind == "folder" else ():
            os.unlink(index)
        ps.index(self.folder, table=True, workers=1)

    @rule(joints=st.sampled_from(["ab", "abc"]))
    def declare(self, joints):
        self.geometry = ps.Geometry(unchanged=["b"], joints=list(joints))
        ps.declare(self.folder, self.geometry)

    @rule(name=st.sampled_from(["v1", "v2"]))
    def tag(self, name):
        if self.tags.pop(name, None):
            ps.tag(self.folder, name, delete=True)
        ps.tag(self.folder, name)
        self.tags[name] = copy.deepcopy(self.model), self.metadata, self.geometry

    @precondition(lambda self: self.tags)
    @rule(data=st.data(), calls=st.integers(1, 12))
    def restore(self, data, calls):
        name = data.draw(st.sampled_from(sorted(self.tags)))
        replaced, revision = (self.model, self.metadata, self.geometry), ps.info(self.folder)["revision"]
        stop_after(calls, lambda: ps.restore(self.folder, name))
        ps.restore(self.folder, name)
        self.model, self.metadata, self.geometry = copy.deepcopy(self.tags[name])
        stored_tags = ps.tags(self.folder)
        self.tags |= dict.fromkeys(stored_tags.keys() - self.tags.keys(), replaced)
        assert filled(replaced[0]) == filled(self.model) or revision in stored_tags.values()

    @invariant()
    def no_id_is_used_twice(self):
        for split in filled(self.model):
            for row in ps.ShardReader(self.folder, split, rows="pose"):
                if row.get("name"):
                    assert self.names_of_ids.setdefault(row["pose_id"], row["name"]) == row["name"]

    @invariant()
    def a_set_inside_is_left_alone(self):
        assert not self.inner_set or held(ps.ShardReader(self.inner_set)) == {0: content(0, 9)}

    @invariant()
    def tags_keep_their_versions(self):
        assert ps.tags(self.folder).keys() == self.tags.keys()
        for name, (model, _, _) in self.tags.items():
            for split in (split for split in model if model[split]):
                assert held(ps.ShardReader(self.folder, split, revision=name)) == model[split]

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
            assert reader.geometry == self.geometry
            paths = [
                reader,
                (reader[key] for key in reader.table()["key"].to_pylist()),
                (reader[number] for number in ps.Sampler(reader)),
                reader.table(reader.columns).to_pylist(),
                ps.ShardReader(self.folder, split, rows="pose"),
            ]
            if self.place.kind == "folder":  # These fetch a server's files in the same way as the others do.
                paths += [
                    ps.load_dataset(self.folder, split=split, streaming=True),
                    ps.load_dataset(self.folder, split=split, streaming=True, indexed=False),
                    ps.load_dataset(self.folder, split=split, cache_dir=self.home / "arrow"),
                ]
            assert [held(rows) for rows in paths] == [wanted] * len(paths)


@pytest.mark.parametrize("place", ["folder", "hub", "bucket"], indirect=True)
def test_any_order_of_writes_gives_what_the_model_has(place, monkeypatch):
    monkeypatch.setenv("POSE_SHARDS_KEEP_HOURS", "0")  # So a file that is deleted too early is missed at once.
    runs = int(os.environ.get("MACHINE_RUNS", {"folder": 8, "hub": 4, "bucket": 2}[place.kind]))
    chosen = settings(max_examples=runs, stateful_step_count=16, phases=[Phase.generate])
    run_state_machine_as_test(lambda: Shards(place), settings=chosen)
