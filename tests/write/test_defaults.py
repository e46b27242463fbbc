"""With no option given, a write loses nothing and leaks nothing."""

import io
import json
import os
import shutil
import stat
from pathlib import Path

import datasets
import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest

import pose_shards as ps

import places
import renders
from checks import ROOT, assert_same, command, notes, read
from image_files import noise, oriented, saved
from places import every_place, remote_places

REPO = "user/repo"
URL = f"hf://datasets/{REPO}"


def write(dest, poses, **options):
    with ps.ShardWriter(dest, **options) as writer:
        for pose, text in poses.items():
            writer.add(pose, {"note/view.txt": text})
    return writer.report


def import_table(**options):
    Path("table.csv").write_text("file_name\nrenders/pose_000000/rgb/view_00.png\n")
    return ps.import_table("table.csv", URL, **options)


WAYS_TO_THE_HUB = {
    "pack": lambda **options: ps.pack("renders", URL, **options),
    "a copy": lambda **options: ps.pack("shards", URL, **options),
    "publish": lambda **options: ps.publish("shards", REPO, **options),
    "writer": lambda **options: write(URL, {0: "a"}, **options),
    "import": import_table,
}


@pytest.mark.builder
@pytest.mark.parametrize("way", WAYS_TO_THE_HUB)
def test_a_new_repo_is_private_and_plain_datasets_reads_it(hub, shards, way):
    report = WAYS_TO_THE_HUB[way]()
    assert hub.repos[REPO].private
    assert "The repo is private." in str(report)
    assert next(iter(datasets.load_dataset(REPO, split="train", streaming=True)))["__key__"].startswith("pose_000000/")


@pytest.mark.parametrize("way", WAYS_TO_THE_HUB)
def test_a_new_repo_is_public_if_the_caller_says_so(hub, shards, way):
    assert "The repo is public." in str(WAYS_TO_THE_HUB[way](private=False))
    assert not hub.repos[REPO].private


def test_no_write_opens_a_private_repo(hub, expected):
    ps.pack("renders", URL)
    assert "The repo is private." in command("pack", "renders", URL, "--public").out
    assert hub.repos[REPO].private


def test_a_folder_in_the_tree_layout_sends_only_its_new_shards_and_keeps_names(hub):
    write("named", {"cat": "a", "dog": "b"}, poses_per_shard=1)
    ps.publish("named", REPO)
    assert ps.publish("named", REPO).commits == 0
    write("named", {"eel": "c"})
    assert places.tars_among(ps.publish("named", REPO).files) == ["shard_00002.tar"]
    assert write(URL, {"dog": "b"}).unchanged == 1
    assert notes(REPO) == notes("named")


@pytest.mark.slow
@every_place
@pytest.mark.parametrize("pose", [1, "dog"])
def test_a_removed_pose_is_passed_over_until_replace(place, pose):
    poses = {"cat": "a", pose: "b"}
    write(place.url, poses)
    ps.remove(place.url, [pose])
    report = write(place.url, poses)
    assert (report.passed_over, notes(place.url)) == (1, {"cat": "a"})
    assert "1 passed over" in str(report)
    write(place.url, poses, replace=True)
    assert write(place.url, poses).unchanged == 2


def test_new_content_is_welcome_under_the_id_of_a_removed_pose():
    write("shards", {0: "a", 1: "b"})
    ps.remove("shards", [1])
    write("shards", {1: "new"})
    assert notes("shards") == {0: "a", 1: "new"}


@pytest.mark.slow
def test_a_removed_pose_is_known_in_a_copy_after_an_update_and_without_its_manifest(shards, expected):
    renders.write("more", {"pose_1/normal/view_00.png": renders.dot(1)})
    ps.pack("more", shards, update=True)
    ps.remove(shards, [1])
    ps.pack(shards, "copy", 5, "webdataset")
    os.unlink("copy/manifest.json")
    ps.index("copy")
    assert ps.pack("renders", "copy", 5).passed_over == 1


def test_a_pose_that_an_earlier_release_removed_is_refused():
    shutil.copytree(ROOT / "tests/data/format_3/tree", "shards")
    renders.make("later", [7], views=2)
    ps.pack("later", "shards")
    renders.make("again", [1], views=2)
    with pytest.raises(ps.ConflictError, match=r"Pose 1 was removed.*--replace"):
        ps.pack("again", "shards")
    assert ps.pack("again", "shards", replace=True).added == 1
    assert ps.pack("again", "shards").unchanged == 1


@every_place
def test_a_removal_says_what_still_holds_the_pose(place):
    write(place.url, {0: "a"})
    ps.tag(place.url, "early")
    write(place.url, {1: "b"})
    ps.tag(place.url, "late")
    holders = ps.remove(place.url, [1]).still_held_by
    assert holders[0] == "the tag late"
    assert {"folder": "late", "hub": "history", "bucket": "24 hours"}[place.kind] in " ".join(holders)


@pytest.mark.parametrize("edit", ["pose", "column", "whole shard", "replace", "restore"])
def test_the_card_never_shows_what_was_taken_out(hub, edit):
    def add(pose, colour, **options):
        with ps.ShardWriter(URL, 2, **options) as writer:
            writer.add(pose, {"rgb/v.png": np.full((8, 8, 3), colour, np.uint8), "seg/v.png": np.ones((8, 8), "u1")})

    def is_shown():
        sheet, _ = hub.repos[REPO].files().get("sheet.png", (renders.dot(0), False))
        return (np.asarray(PIL.Image.open(io.BytesIO(sheet)).convert("RGB")) == face).all(-1).any()

    face = (201, 17, 99)
    add(0, 40 if edit == "restore" else face)
    add(2 if edit == "whole shard" else 1, 40)
    if edit == "restore":
        ps.tag(URL, "v1")
        add(0, face, replace=True)
    assert is_shown()
    edits = {
        "column": lambda: ps.remove(URL, columns=["rgb"]),
        "replace": lambda: add(0, 40, replace=True),
        "restore": lambda: ps.restore(URL, "v1"),
    }
    edits.get(edit, lambda: ps.remove(URL, [0]))()
    assert not is_shown()


@pytest.mark.parametrize("place", ["folder", "bucket"], indirect=True)
def test_a_set_inside_another_is_left_alone(place):
    inner = f"{place.url}/small"
    write(place.url, {0: "outer"})
    write(place.url, {1: "outer"})
    write(inner, {0: "inner"})
    ps.tag(inner, "v1")
    if place.kind == "bucket":
        place.let_a_week_pass()
    write(place.url, {2: "outer"})
    ps.index(place.url, table=True, workers=1)
    with pytest.raises(ps.ConflictError, match="a set of its own"):
        write(place.url, {5: "outer"}, split="small")
    assert list(ps.info(place.url)["splits"]) == ["train"]
    assert notes(inner) == notes(inner, revision="v1") == {0: "inner"}


def test_a_set_in_a_folder_of_a_repo_is_left_alone(hub):
    write(URL, {0: "outer"})
    write("inner", {0: "inner"})
    hub.repos[REPO].commit({f"small/{path}": data for path, data in renders.contents("inner").items()})
    write(URL, {1: "outer"})
    assert notes(f"{URL}/small") == {0: "inner"}


@pytest.mark.parametrize("place", ["folder", "bucket"], indirect=True)
@pytest.mark.parametrize("is_dropped", [False, True])
def test_the_folder_of_a_split_is_no_destination(place, is_dropped):
    write(place.url, {0: "a"})
    ps.tag(place.url, "v1")
    write(place.url, {1: "b"}, split="test")
    if is_dropped:
        ps.restore(place.url, "v1")
    before = place.contents()
    with pytest.raises(ps.UsageError, match="split='test'"):
        write(f"{place.url}/test", {2: "c"})
    assert place.contents() == before


@pytest.mark.parametrize("pose", [1, "dog"])
def test_one_pose_goes_into_one_split(pose):
    write("shards", {pose: "a"})
    with pytest.raises(ps.ConflictError, match="in the split train"):
        write("shards", {pose: "a"}, split="test")
    write("shards", {pose: "another"}, split="test")


@pytest.mark.parametrize(
    ("stray", "flags"), [("second_run/pose_7/rgb/view_00.png", []), ("c.jpeg", ["--pattern", "rgb={pose}.jpg"])]
)
def test_files_that_look_like_poses_are_not_left_out(stray, flags):
    photo = saved(noise((8, 8, 3)), "JPEG")
    renders.write("renders", {"a.jpg" if flags else "pose_0/rgb/view_00.png": photo, stray: photo})
    ran = command("pack", "renders", "shards", *flags)
    assert (ran.status, os.path.exists("shards")) == (1, False)
    assert stray in ran.err
    assert "1 files of no pose left out" in command("pack", "renders", "shards", *flags, "--skip-unmatched").out


def test_dot_files_are_skipped_and_counted(expected):
    renders.write("renders", {"pose_000000/rgb/.view_00.png.Xk2f9a": b"half a copy", ".cache/x/y.png": b""})
    assert ps.pack("renders", "shards").junk == 2
    assert_same(read("shards"), expected)


@pytest.mark.parametrize("what", ["license", "LICENSE", "metadata.coco.categories"])
def test_sets_with_other_terms_or_categories_do_not_merge(what):
    for pose, (folder, licence) in enumerate({"open": "mit", "closed": "cc-by-nc-4.0"}.items()):
        write(folder, {pose: "a"}, metadata={"coco": {"categories": licence}} if "categories" in what else None)
        card = Path(folder, "README.md")
        if what == "license":
            card.write_text(card.read_text().replace("---\n", f"---\nlicense: {licence}\n", 1))
        elif what == "LICENSE":
            Path(folder, what).write_text(licence)
    with pytest.raises(ps.ConflictError, match=what):
        ps.pack("closed", "open")
    assert notes("open") == {0: "a"}


def test_metadata_that_does_not_clash_is_merged():
    write("first", {0: "a"}, metadata={"renderer": "x"})
    write("second", {1: "b"}, metadata={"renderer": "x", "run": 2})
    ps.pack("second", "first")
    assert ps.ShardReader("first").metadata == {"renderer": "x", "run": 2}


def write_with_camera(dest, pose, sign, declares):
    K, t = np.array([[50.0, 0, 32], [0, 50, 32], [0, 0, 1]]), np.array([0.3, 0, 0])
    joints = np.random.default_rng(pose).uniform(-0.5, 0.5, (6, 3)) + np.array([0, 0, 3])
    pixels = (joints + t) @ K.T
    arrays = {"K": K, "R": np.eye(3), "t": sign * t, "joints": joints, "pixels": pixels[:, :2] / pixels[:, 2:]}
    geometry = ps.Geometry(K="npz.K", R="npz.R", t="npz.t", keypoints3d="npz.joints", keypoints2d="npz.pixels")
    with ps.ShardWriter(dest, geometry=geometry if declares else None) as writer:
        writer.add(pose, {"npz/v.npz": arrays})


@pytest.mark.slow
@pytest.mark.parametrize("way", ["into the old set", "into the new set", "by a writer"])
def test_a_geometry_is_not_forced_on_poses_that_contradict_it(way):
    def join(old):
        if way == "by a writer":
            write_with_camera(old, 1, 1, declares=True)
        else:
            ps.pack(*(("new", old) if way == "into the old set" else (old, "new")))

    write_with_camera("new", 1, 1, declares=True)
    write_with_camera("other convention", 0, -1, declares=False)
    write_with_camera("same convention", 0, 1, declares=False)
    with pytest.raises(ps.ConflictError, match=r"do not fit the geometry.*pixels off"):
        join("other convention")
    join("same convention")


def photo_with_position(kind):
    exif = PIL.Image.Exif()
    exif[0x8825] = {1: "N", 2: (52.0, 31.0, 12.0)}
    return saved(noise((8, 8, 3)), kind, exif=exif)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("way", ["pack", "a copy", "publish"])
def test_a_gps_position_needs_consent_for_a_public_repo(hub, way, kind):
    renders.write("renders", {f"pose_0/rgb/v.{kind.lower()}": photo_with_position(kind)})
    ps.pack("renders", "shards")
    ps.pack("renders", "hf://datasets/user/private")
    with pytest.raises(ps.ConflictError, match="GPS position"):
        WAYS_TO_THE_HUB[way](private=False)
    assert places.tars_among(hub.repos[REPO].files()) == []
    WAYS_TO_THE_HUB[way](allow_gps=True)
    assert len(read(REPO)) == 1


def test_a_writer_refuses_a_gps_position_while_the_caller_has_the_pose(hub):
    with ps.ShardWriter(URL, private=False) as writer:
        with pytest.raises(ps.ConflictError, match="GPS position"):
            writer.add(0, {"rgb/v.jpg": photo_with_position("JPEG")})
        writer.add(1, {"rgb/v.png": renders.dot(1)})
    assert writer.report.added == 1


@pytest.mark.slow
@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_turned_photo_beside_a_mask_is_refused_until_the_caller_says_which_was_labelled(orientation):
    photo = saved(noise((6, 9, 3)), "JPEG", exif=oriented(orientation))
    renders.write("renders", {"pose_0/rgb/v.jpg": photo, "pose_0/seg/v.png": renders.dot(1)})
    with pytest.raises(ps.UsageError, match="--exif upright"):
        ps.pack("renders", "refused")
    ps.pack("renders", "upright", exif="upright")
    ps.pack("renders", "stored", exif="stored")
    assert_same(read("upright")[0]["rgb"], PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(photo))))
    assert read("stored", decode=False)[0]["rgb"] == photo


def test_no_password_is_printed(hub, shards):
    address = hub.address(shards).replace("://", "://me:secret@")
    os.unlink(shards / "shard_00000.tar")
    with pytest.raises(ps.MissingError) as raised:
        read(address)
    printed = [str(raised.value), *command("info", address)[1:], *command("pack", shards, address)[1:]]
    assert "secret" not in "".join(printed)


def test_the_temporary_folder_is_the_owners_alone(hub):
    with ps.ShardWriter(URL) as writer:
        assert stat.S_IMODE(os.stat(writer._target.staging).st_mode) == 0o700


@remote_places
@pytest.mark.parametrize("damage", ["flipped", "missing", "index"])
def test_replace_mends_a_remote_shard(place, expected, damage):
    ps.pack("renders", place.url, 2, workers=1)
    contents = place.contents()
    path = next(
        path for path in contents if "shard_00001" in path and path.endswith("idx" if damage == "index" else "tar")
    )
    place.put(path, None if damage == "missing" else contents[path][:600] + b"?" + contents[path][601:])
    assert not ps.verify(place.url, workers=1).ok
    ps.pack("renders", place.url, replace=True, workers=1)
    assert ps.verify(place.url, workers=1).problems == []


@every_place
def test_a_writer_adds_columns_to_stored_poses_view_by_view(place, expected):
    ps.pack("renders", place.url, 2, workers=1)
    with ps.ShardWriter(place.url, update=True) as writer:
        for row in expected:
            writer.add(row["pose_id"], {f"guess/{row['view']}.json": [row["key"]]})
        with pytest.raises(ps.UsageError, match="no pose 99 to update"):
            writer.add(99, {"guess/view_00.json": []})
    assert_same(read(place.url), [row | {"guess": [row["key"]]} for row in expected])


def test_pack_and_upload_declares_a_geometry_that_the_data_proves(hub):
    command("demo", "--poses", 3)
    ps.unpack("data", "renders")
    assert "Declared the geometry" in command("pack-and-upload", "renders", REPO).err
    assert ps.ShardReader(REPO).crop(32, box="keypoints")[0]["rgb"].shape == (32, 32, 3)


def test_pack_and_upload_prints_the_command_where_the_data_proves_none(hub, expected):
    ran = command("pack-and-upload", "renders", REPO)
    assert f"pose-shards check {URL} --save" in ran.err
    assert "geometry" not in json.loads(hub.repos[REPO].files()["manifest.json"][0])
