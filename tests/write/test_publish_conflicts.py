"""A publish replaces only what the folder has seen, and what was changed on the remote set stays."""

import os
import shutil
import subprocess
from pathlib import Path

import huggingface_hub
import pytest

import pose_shards as ps

import renders
from checks import COMMAND, ROOT, assert_same, command, read
from places import remote_places

REPO = "user/repo"
URL = f"hf://datasets/{REPO}"
GEOMETRY = ps.Geometry(image="rgb", K="npz.K")
pytestmark = pytest.mark.builder


def files_on(hub):
    return {path: data for path, (data, _) in hub.repos[REPO].files().items()}


@remote_places
def test_a_second_job_with_the_same_ids_is_refused_unless_replace(place, shards):
    ps.publish(shards, place.url)
    theirs = renders.make("other", range(6), seed=1)
    ps.pack("other", "second", 3, "webdataset")
    before = place.contents()
    with pytest.raises(ps.ConflictError, match=r"pose 0, 1, 2, 3, 4 and 1 more .*has not seen.*--replace"):
        ps.publish("second", place.url, delete_missing=True)
    assert place.contents() == before
    assert command("publish", "second", place.url, "--replace").status == 0
    assert_same(read(place.url), theirs)
    assert ps.publish("second", place.url).commits == 0


@pytest.mark.parametrize("start", ["this release", "the last release", "a fetched copy"])
def test_a_folder_publishes_its_own_edits_with_no_flag(hub, start):
    shutil.copytree(ROOT / "tests/data/format_2/tree", "shards")
    if start == "the last release":
        hub.put(REPO, "shards")  # It sent the folder's files, and recorded nothing.
    else:
        ps.publish("shards", REPO)
    if start == "a fetched copy":
        shutil.rmtree("shards")
        ps.pack(REPO, "shards", 5, "webdataset")
    for shade in (7, 8):
        renders.write("fixed", {"pose_0/seg/view_00.png": renders.dot(shade)})
        ps.pack("fixed", "shards", update=True)
    ps.declare("shards", GEOMETRY)
    ps.ShardWriter("shards", metadata={"run": 5}).close()
    ps.publish("shards", REPO)
    reader = ps.ShardReader(REPO)
    assert (reader[0]["seg"][0, 0], reader.geometry, reader.metadata) == (8, GEOMETRY, {"run": 5})


def test_an_edit_that_somebody_made_on_the_hub_is_not_undone(hub, shards):
    ps.publish(shards, REPO)
    renders.write("fixed", {"pose_4/seg/view_01.png": renders.dot(7)})
    ps.pack("fixed", URL, update=True)
    with pytest.raises(ps.ConflictError, match="pose 4 in train"):
        ps.publish(shards, REPO)


def test_a_write_that_lands_during_a_publish_is_checked_too(hub, shards):
    renders.make("more", [9])
    hub.fail("/commit/", lambda: subprocess.run([*COMMAND, "pack", "more", URL], capture_output=True))
    with pytest.raises(ps.ConflictError, match="lacks: 9"):
        ps.publish(shards, REPO)
    assert_same(read(REPO), renders.rows([9]))


def test_a_packer_may_rewrite_the_folder_during_a_publish(hub, shards, expected):
    renders.make("other", [5], seed=1)
    hub.fail("/tree/", lambda: subprocess.run([*COMMAND, "pack", "other", "shards", "--replace"], capture_output=True))
    ps.publish(shards, REPO)
    assert_same(read(REPO), expected)
    assert ps.diff(REPO, shards).changed.keys() == {5}


@remote_places
def test_a_pose_that_somebody_removed_comes_back_only_with_replace(place, shards, expected):
    ps.publish(shards, place.url)
    ps.remove(place.url, [4])
    with pytest.raises(ps.ConflictError, match="Pose 4 in train was removed"):
        ps.publish(shards, place.url)
    ps.publish(shards, place.url, replace=True)
    assert_same(read(place.url), expected)


def test_a_folder_that_never_saw_the_remote_set_brings_no_removed_pose_back(hub, shards):
    ps.pack("renders", URL)
    ps.remove(URL, [4])
    with pytest.raises(ps.ConflictError, match="Pose 4 in train was removed"):
        ps.publish(shards, REPO)


def test_a_folder_may_bring_back_what_it_has_removed_itself(hub, shards, expected):
    ps.publish(shards, REPO)
    ps.remove(shards, [1])
    ps.publish(shards, REPO, delete_missing=True)
    ps.pack("renders", shards, replace=True)
    ps.publish(shards, REPO)
    assert_same(read(REPO), expected)


@remote_places
@pytest.mark.parametrize("edit", ["remove a column", "restore an edit", "restore an append"])
def test_an_unchanged_folder_does_not_undo_a_remote_edit(place, shards, edit):
    ps.publish(shards, place.url)
    ps.tag(place.url, "v1")
    if edit == "restore an append":
        renders.make("later", [6])
    else:
        renders.write("later", {"pose_0/face/view_00.png": renders.dot(1)})
    ps.pack("later", shards, update=True)
    ps.publish(shards, place.url)
    if edit == "remove a column":
        ps.remove(place.url, columns=["face"])
    else:
        ps.restore(place.url, "v1")
    before = place.contents()
    with pytest.raises(ps.ConflictError, match="--replace"):
        ps.publish(shards, place.url)
    assert place.contents() == before


def test_a_name_never_gets_the_id_that_a_restore_took_from_another(hub):
    def add(dest, name):
        with ps.ShardWriter(dest) as writer:
            writer.add(name, {"note/view.txt": name})

    add(URL, "cat")
    ps.tag(URL, "v1")
    add(URL, "eel")
    ps.restore(URL, "v1")
    ps.pack(URL, "old", revision="v1")
    add("old", "gnu")
    with pytest.raises(ps.ConflictError, match="the id 1 has meant another pose"):
        ps.publish("old", REPO)
    ps.pack("old", URL)
    assert ps.ShardReader(REPO).pose("gnu")["pose_id"] == 2


def test_what_was_changed_or_deleted_in_the_remote_card_stays(hub, shards):
    card = shards / "README.md"
    card.write_text(card.read_text().replace("---\n", "---\nlicense: mit\n", 1) + "\nA wrong claim.\n")
    (shards / "LICENSE").write_text("Old terms.")
    ps.publish(shards, REPO)
    edited = files_on(hub)["README.md"].replace(b"A wrong claim.", b"").replace(b"license: mit", b"license: cc0-1.0")
    hub.repos[REPO].commit({"README.md": edited, "LICENSE": b"New terms."})
    ps.publish(shards, REPO)
    assert files_on(hub)["LICENSE"] == b"New terms."
    assert b"wrong claim" not in files_on(hub)["README.md"]
    assert b"license: cc0-1.0" in files_on(hub)["README.md"]


def test_a_licence_that_the_folder_corrects_reaches_the_hub_unless_both_changed_it(hub, shards):
    card = shards / "README.md"
    card.write_text(card.read_text().replace("---\n", "---\nlicense: mit\n", 1))
    ps.publish(shards, REPO)
    card.write_text(card.read_text().replace("license: mit", "license: cc-by-4.0"))
    ps.publish(shards, REPO)
    assert b"license: cc-by-4.0" in files_on(hub)["README.md"]
    hub.repos[REPO].commit({"README.md": files_on(hub)["README.md"].replace(b"cc-by-4.0", b"cc0-1.0")})
    card.write_text(card.read_text().replace("license: cc-by-4.0", "license: cc-by-nc-4.0"))
    with pytest.raises(ps.ConflictError, match="other license"):
        ps.publish(shards, REPO)


def test_a_column_that_the_folder_has_removed_goes(hub, shards):
    ps.publish(shards, REPO)
    ps.remove(shards, [1, 2], ["depth"])
    ps.publish(shards, REPO)
    assert not ps.diff(shards, REPO)


@pytest.mark.parametrize("setting", ["geometry", "metadata"])
def test_the_hubs_settings_stay_and_other_ones_are_a_conflict(hub, shards, setting):
    def declare(dest, number):
        if setting == "geometry":
            ps.declare(dest, ps.Geometry(image="rgb", depth="depth", depth_scale=number))
        else:
            ps.ShardWriter(dest, metadata=number).close()
        return getattr(ps.ShardReader(dest), setting)

    ps.publish(shards, REPO)
    theirs = declare(URL, 2)
    renders.make("more", [6])
    ps.pack("more", shards)
    ps.publish(shards, REPO)
    assert (len(ps.ShardReader(REPO)), getattr(ps.ShardReader(REPO), setting)) == (21, theirs)
    ours = declare(shards, 3)
    with pytest.raises(ps.ConflictError, match=f"other {setting}"):
        ps.publish(shards, REPO)
    ps.publish(shards, REPO, replace=True)
    assert getattr(ps.ShardReader(REPO), setting) == ours


def with_config(card, name):
    return card.replace("configs:\n", f"configs:\n- config_name: {name}\n  data_files: shard_00000.tar\n", 1)


def test_the_authors_configs_survive_every_write(hub, expected):
    ps.pack("renders", "shards", 2, "webdataset")
    local = Path("shards/README.md")
    local.write_text(with_config(local.read_text(), "local"))
    ps.remove("shards", [5])
    ps.publish("shards", REPO)
    hub.repos[REPO].commit({"README.md": with_config(files_on(hub)["README.md"].decode(), "remote").encode()})
    ps.publish("shards", REPO)
    ps.remove(URL, [4])
    configs = huggingface_hub.DatasetCard(files_on(hub)["README.md"].decode()).data["configs"]
    assert sorted(config["config_name"] for config in configs) == ["local", "merged", "remote"]
    local.write_text(with_config(local.read_text(), "default"))
    ps.remove("shards", [4])
    assert "config_name: default_original" in local.read_text()


def test_the_licence_the_prose_and_the_sheet_travel_in_both_directions(hub, shards):
    own = {"LICENSE": b"For research only.", "sheet.png": renders.dot(3)}
    renders.write(shards, own | {"README.md": (shards / "README.md").read_bytes() + b"\nThree lamps.\n"})
    ps.publish(shards, REPO, license="other")
    ps.pack(REPO, "fetched")
    assert own.items() <= files_on(hub).items() and own.items() <= renders.contents("fetched").items()
    card = huggingface_hub.DatasetCard(Path("fetched/README.md").read_text())
    assert (card.data.license, card.data["license_link"], card.text.count("Three lamps.")) == ("other", "LICENSE", 1)
    os.unlink("fetched/sheet.png")
    Path("fetched/LICENSE").write_text("Anything goes.")
    ps.publish("fetched", REPO)
    assert files_on(hub)["LICENSE"] == b"Anything goes."
    assert files_on(hub)["sheet.png"] == own["sheet.png"]


def test_the_licence_other_needs_terms(hub, shards):
    with pytest.warns(ps.ShardWarning, match="nothing gives its terms"):
        ps.publish(shards, REPO, license="other")


def test_our_sheet_follows_the_data(hub, shards):
    ps.publish(shards, REPO)
    first = files_on(hub)["sheet.png"]
    ps.remove(shards, [0])
    ps.publish(shards, REPO, delete_missing=True)
    assert files_on(hub)["sheet.png"] != first
