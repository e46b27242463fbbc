"""info, show, unpack, the demo, and the command's manners."""

import json
import os
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import pose_shards as ps
from pose_shards_builder.tools.cli.main import main

import renders
import rigs
from checks import COMMAND, ROOT, assert_same, command, read


def test_the_demo_has_cameras_that_project_its_keypoints_onto_the_animal():
    assert command("demo", "--poses", 3).status == 0
    rows = read("data")
    for row in rows:
        npz = row["npz"]
        points = npz["keypoints3d"] @ npz["R"].T + npz["t"]
        pixels = points @ npz["K"].T
        assert np.allclose(pixels[:, :2] / pixels[:, 2:], npz["keypoints2d"])
        x, y = npz["keypoints2d"].round().astype(int).T
        assert row["seg"][y, x].all()
        assert (row["depth"][y, x] < 1000 * points[:, 2]).all()
    assert (len(rows), rows[0]["depth"].dtype) == (12, np.uint16)


def test_info_needs_the_manifest_alone(shards):
    size = sum(path.stat().st_size for path in shards.glob("*.tar"))
    for path in [*shards.glob("*.tar"), *shards.glob("index/*")]:
        path.unlink()
    info = json.loads(command("info", shards, "--json").out)
    assert info["splits"] == {"train": {"shards": 3, "poses": 6, "rows": 18, "bytes": size}}
    assert "depth uint16 (8, 6)" in " ".join(command("info", shards).out.split())


def colours(image):
    return {colour for _, colour in image.getcolors(1 << 20)}


def test_a_sheet_shows_masks_in_distinct_colours_and_depth_in_a_ramp():
    def sheet(name, array):
        with ps.ShardWriter(name) as writer:
            writer.add(0, {f"{name}/v.png": array})
        return {colour for colour in colours(ps.ShardReader(name).show()) if len(set(colour)) > 1}

    assert len(sheet("seg", np.arange(6, dtype="u1").reshape(2, 3))) == 5
    assert len(sheet("depth", np.arange(1000, 1064, dtype="u2").reshape(8, 8))) == 64


@pytest.mark.slow
def test_show_draws_the_chosen_poses_and_keypoints():
    command("demo", "--poses", 3)
    assert command("show", "data", "--out", "two.png", "--pose", "1-2", "--keypoints", "npz.keypoints2d").status == 0
    one, two = ps.ShardReader("data").show(1), Image.open("two.png")
    assert (two.height, one._repr_png_()[:4]) == (2 * one.height, b"\x89PNG")
    changed = np.argwhere((np.asarray(two)[: one.height] != np.asarray(one)).any(-1))
    assert len(changed) > 500
    assert np.ptp(changed[:, 0]) < one.height / 3
    for flags in (["--pose", "9"], ["--keypoints", "npz.nothing"], ["--keypoints", "npz.t"], ["--out", "sheet.doc"]):
        assert command("show", "data", *flags).status == 2, flags


def test_tiles_have_the_size_that_is_asked_for():
    command("demo", "--poses", 1)
    assert command("show", "data", "--tile-size", 400).status == 0
    usual, large = ps.ShardReader("data").show(), Image.open("sheet.png")
    views, modalities = 4, 3
    assert (large.width - usual.width, large.height - usual.height) == (views * 240, modalities * 240)
    assert ps.ShardReader("data").show(tile_size=400).tobytes() == large.tobytes()
    assert "32 to 4,096 pixels" in command("show", "data", "--tile-size", 0).err


def test_a_sheet_draws_bones_boxes_and_reprojected_points_that_miss():
    def with_box(pose, at, files):
        files["npz.npz"] |= {"box": np.array([5, 5, 60, 40]), "kp2d": files["npz.npz"]["kp2d"] + 8 * pose}

    shards = ps.ShardReader(rigs.write("shards", rigs.geometry(bbox="npz.box", bones=[(0, 1)]), change=with_box))
    fitting, missing = (dict(map(reversed, shards.show(pose).getcolors(1 << 20))) for pose in (0, 1))
    assert fitting[0, 200, 90] > 900 and fitting[255, 255, 255] > 10
    assert missing[230, 0, 0] > 2 * fitting[230, 0, 0]


def test_many_poses_fill_a_grid_over_pages():
    with ps.ShardWriter("shards") as writer:
        for pose in range(150):
            writer.add(pose, {"rgb/v.png": np.full((4, 4, 3), (pose, 7, 99), "u1")})
    assert command("show", "shards", "--pose", "0-149").out == "Wrote 2 pages: sheet.png to sheet_2.png.\n"
    first, second = Image.open("sheet.png"), Image.open("sheet_2.png")
    assert 2000 < min(first.size) <= max(first.size) < 2500
    assert {(pose, 7, 99) for pose in range(150)} <= colours(first) | colours(second)
    assert ps.ShardReader("shards").show(range(150), page=2).tobytes() == second.tobytes()


def test_a_clip_is_a_strip_of_frames():
    frames = np.zeros((4, 8, 8, 3), np.uint8)
    frames[..., 0] = np.arange(1, 5)[:, None, None] * 60
    renders.tar("clips.tar", {"0.npy": renders.npy({"frames": frames, "prompt": np.arange(3)})})
    assert {(red, 0, 0) for red in (60, 120, 180, 240)} <= colours(ps.ShardReader("clips.tar").show())


@pytest.mark.parametrize("layout", ["tree", "webdataset"])
def test_unpack_writes_the_files_back(expected, layout):
    renders.write("renders", {f"pose_{n:06d}/label.cls": b"7\n" for n in range(6)})
    ps.pack("renders", "shards", 2, layout)
    assert command("unpack", "shards", "some", "--pose", "1,4").status == command("unpack", "shards", "all").status == 0
    assert renders.contents("all") == renders.contents("renders")
    assert sorted(os.listdir("some")) == ["pose_000001", "pose_000004"]
    assert command("unpack", "shards", "none", "--pose", 9).status == 2


def test_unpack_overwrites_other_content_only_when_told(shards):
    renders.write("out", {"pose_000000/rgb/view_00.png": b"mine"})
    assert (command("unpack", shards, "out").status, Path("out/pose_000000/rgb/view_00.png").read_bytes()) == (
        1,
        b"mine",
    )
    assert command("unpack", shards, "out", "--replace").status == 0
    assert renders.contents("out") == renders.contents("renders")


@pytest.mark.parametrize("name", ["../escaped.txt", "a/../../escaped.txt", "{here}/escaped.txt", "link/escaped.txt"])
def test_unpack_never_writes_outside_its_destination(name):
    os.mkdir("out")
    os.symlink("..", "out/link")
    renders.tar(
        "odd.tar", {name.format(here=os.getcwd()): b"x", "copy.txt": (tarfile.LNKTYPE, name.format(here=os.getcwd()))}
    )
    assert (command("unpack", "odd.tar", "out").status, os.path.exists("escaped.txt")) == (1, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ([], 2),
        (["pack", "renders"], 2),
        (["pack", "renders", "out", "--workers", 0], 2),
        (["pack", "renders", "out", "--pattern", "rgb"], 2),
        (["pack", "renders", "shards/manifest.json"], 2),
        (["pack", "renders", "shards/manifest.json/below"], 1),
        (["pack", "shards", "shards"], 2),
        (["pack", "nothing", "out"], 1),
        (["publish", "shards", "no-slash"], 2),
        (["info", "renders"], 1),
        (["info", "shards/README.md"], 1),
        (["index", "renders"], 1),
        (["verify", "nothing"], 1),
        (["import-rec", "renders", "out"], 1),
        (["export-rec", "shards", "out", "--column", "nothing"], 2),
    ],
)
def test_the_exit_status_tells_a_wrong_call_from_a_fault_in_the_data(shards, arguments, status):
    ran = command(*arguments)
    assert (ran.status, bool(ran.err), ran.out) == (status, True, "")


@pytest.mark.slow
@pytest.mark.parametrize(
    "folder",
    sorted((ROOT / "tests/data").glob("format_*/*")),
    ids=lambda path: f"{path.parent.name}-{path.name}",
)
def test_shards_of_every_format_version_still_open(folder):
    assert_same(read(folder), [row | {"label": row["pose_id"]} for row in renders.rows([0, 3], views=2)])
    assert ps.verify(folder).problems == []


def test_the_manifest_stands_for_its_folder(shards):
    assert command("info", shards / "manifest.json") == command("info", shards)


@pytest.mark.slow
def test_a_name_that_the_terminal_cannot_show_is_escaped():
    with ps.ShardWriter("shards") as writer:
        writer.add(0, {"höhe/a.txt": "1"})
    ran = subprocess.run(
        [*COMMAND, "info", "shards"], env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True
    )
    assert (ran.returncode, rb"h\xf6he" in ran.stdout) == (0, True)


def test_the_command_prints_no_control_character_and_no_traceback(monkeypatch, capsys):
    renders.write("renders", {"\x1b[31mred/rgb/v.txt": b""})
    ran = command("pack", "renders", "shards", "--dry-run")
    assert ("\x1b" in ran.out + ran.err, r"\x1b[31mred" in ran.out + ran.err) == (False, True)
    monkeypatch.setattr("pose_shards_builder.tools.info.info", None)
    assert (main(["info", "renders"]), "This is a bug" in capsys.readouterr().err) == (1, True)
