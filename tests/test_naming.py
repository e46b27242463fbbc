"""Renders as people really name them."""

import os

import numpy as np
import pytest

import pose_shards as ps

import renders
from checks import assert_same, command, keys, python, quietly, read

NUMBERS = (2, 3, 10)
NAMINGS = {
    "equal stems": ("{:03d}.png", "{:03d}.png"),
    "prefixes": ("color_{}.png", "aligned_depth_to_color_{:03d}.png"),
    "a suffix with a number": ("r_{}.png", "r_{}_depth_0002.png"),
    "dots and capitals": ("Cam.{:03d}.PNG", "Cam.{:03d}.geometric.png"),
    "two endings": ("frame{:06d}.png", "frame{:06d}.jpg.geometric.png"),
    "two numbers": ("cam{}_t5.png", "t5_d{:02d}.png"),
}


def values(rows, *columns):
    return [tuple(None if row[name] is None else int(row[name].max()) for name in columns) for row in rows]


@pytest.mark.parametrize("route", ["tree", "webdataset", "older tar"])
@pytest.mark.parametrize("naming", NAMINGS)
def test_files_meet_by_name_and_never_by_position(naming, route):
    rgb, depth = NAMINGS[naming]
    files = {f"pose_0/rgb/{rgb.format(n)}": renders.dot(n) for n in NUMBERS} | {
        f"pose_0/depth/{depth.format(n)}": renders.dot(n) for n in NUMBERS[1:]
    }
    files["pose_0/npz/cameras.npz"] = renders.npz(K=np.eye(3))
    if route == "older tar":
        renders.tar("shards/old.tar", files)
    else:
        renders.write("renders", files)
        with pytest.warns(ps.ShardWarning, match="1 of 3 views have no depth"):
            ps.pack("renders", "shards", layout=route)
    rows = read("shards")
    assert values(rows, "rgb", "depth") == [(2, None), (3, 3), (10, 10)]
    assert [row["view"] for row in rows] == [os.path.splitext(rgb.format(n))[0] for n in NUMBERS]
    assert all(row["npz"]["K"].shape == (3, 3) for row in rows)


@pytest.mark.parametrize("naming", list(NAMINGS)[:5])
@pytest.mark.parametrize("views", [(3,), NUMBERS])
def test_a_lone_file_finds_its_view(naming, views):
    rgb, depth = NAMINGS[naming]
    renders.tar(
        "old.tar",
        {f"pose_0/rgb/{rgb.format(n)}": renders.dot(n) for n in views}
        | {f"pose_0/depth/{depth.format(3)}": renders.dot(3)},
    )
    assert values(read("old.tar"), "rgb", "depth") == [(n, 3 if n == 3 else None) for n in views]


@pytest.mark.parametrize(
    ("rgb", "depth"),
    [
        (["left", "right"], ["0", "1"]),
        (["a_1", "a_2"], ["d_7", "d_8"]),
        (["v1", "v2"], ["d_1", "d_01"]),
        (["color_3"], ["depth_4"]),
    ],
)
def test_names_that_could_be_paired_in_several_ways_or_none_are_refused_with_a_pattern(rgb, depth):
    renders.write(
        "renders",
        {
            f"pose_0/{modality}/{stem}.png": renders.dot(0)
            for modality, stems in (("rgb", rgb), ("depth", depth))
            for stem in stems
        },
    )
    with pytest.raises(ps.NamingError, match=rf"{depth[0]}.*{rgb[0]}.*--pattern"):
        ps.pack("renders", "shards")


def test_a_lone_file_of_no_view_is_not_spread_over_all_where_other_poses_have_one_each():
    names = [f"pose_{p}/rgb/view_{n}.png" for p in (0, 1) for n in (0, 1)] + [
        "pose_0/depth/d0.png",
        "pose_0/depth/d1.png",
        "pose_1/depth/d7.png",
    ]
    renders.write("renders", dict.fromkeys(names, renders.dot(0)))
    with pytest.raises(ps.NamingError, match=r"d7\.png fits none"):
        ps.pack("renders", "shards")


PATTERNS = {
    "InstantMesh": {"rgb": "{pose}/{view}.png", "depth": "{pose}/{view}_depth.png", "cameras": "{pose}/cameras.npz"},
    "DexYCB": {
        "rgb": "{pose}/color_{view}.png",
        "depth": "{pose}/aligned_depth_to_color_{view}.png",
        "cameras": "{pose}/meta/c.npz",
    },
    "TAVA": {"rgb": "image/{view}/{pose}.png", "depth": "depth/{view}/{pose}.png", "cameras": "camera.npz"},
}


@pytest.mark.parametrize("layout", ["tree", "webdataset"])
@pytest.mark.parametrize("name", PATTERNS)
def test_a_pattern_covers_the_rest(name, layout):
    pattern, files = PATTERNS[name], {"readme.txt": b""}
    for pose in (4, 12):
        files[pattern["cameras"].format(pose=f"scan{pose}")] = renders.npz(K=np.eye(3))
        for view in NUMBERS:
            files[pattern["rgb"].format(pose=f"scan{pose}", view=view)] = renders.dot(pose + view)
            files[pattern["depth"].format(pose=f"scan{pose}", view=f"{view:03d}")] = renders.dot(100 + pose + view)
    renders.write("renders", files)
    ran = command(
        "pack",
        "renders",
        "shards",
        "--layout",
        layout,
        *(f"--pattern={modality}={text}" for modality, text in pattern.items()),
    )
    assert (ran.status, "Left out 1 file of" in ran.err, "readme.txt" in ran.err) == (0, True, True)
    rows = read("shards")
    assert keys(rows) == [f"pose_{pose:06d}/{view}" for pose in (4, 12) for view in NUMBERS]
    assert values(rows, "rgb", "depth") == [(pose + view, 100 + pose + view) for pose in (4, 12) for view in NUMBERS]
    assert ps.ShardReader("shards").pose(4)["cameras"]["K"].shape == (3, 3)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ({"rgb": "{pose}/{view}.jpg"}, "No file in .* fits rgb"),
        ({"rgb": "{pose}/{camera}.png"}, "It may have"),
        ({"rgb": "{pose}/0.png"}, "needs both"),
        ({"a": "{pose}/{view}.png", "b": "{pose}/{view}.PNG"}, "equally"),
        ({"key": "{pose}/{view}.png"}, "cannot be called"),
    ],
)
def test_a_wrong_pattern_is_explained(pattern, message):
    renders.write("renders", {"a/0.png": renders.dot(0)})
    with pytest.raises(ps.ShardError, match=message):
        ps.pack("renders", "shards", pattern=pattern)


@pytest.mark.parametrize("pattern", [None, {"rgb": "{pose}/rgb/{view}.png"}])
def test_named_poses_keep_their_ids_on_append(pattern):
    def pack(*titles, **options):
        renders.write(
            titles[0], {f"{title}/rgb/{view}.png": renders.dot(len(title)) for title in titles for view in "ab"}
        )
        ps.pack(titles[0], "shards", pattern=pattern, **options)
        return {row["name"]: row["pose_id"] for row in read("shards", rows="pose")}

    assert pack("a3f9c1", "Wolf_cub", "b7") == {"Wolf_cub": 0, "a3f9c1": 1, "b7": 2}
    assert pack("Aardvark", "b7") == {"Wolf_cub": 0, "a3f9c1": 1, "b7": 2, "Aardvark": 3}
    assert pack("fox_1")["fox_1"] == 4
    with pytest.raises(ps.ConflictError, match="given to the pose named 'Wolf_cub'"):
        pack("pose_0", replace=True)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "It holds nothing"),
        ({"a.png": b"", "b.png": b""}, r"It holds a\.png, b\.png\. Expected pose_N"),
        ({"train/pose_1/rgb/0.png": b""}, "pose_1 lies in train/"),
        (
            {"x/000.png": b"", "x/000_depth.png": b"", "x/cameras.npz": b""},
            r"'rgb=\{pose\}/\{view\}\.png'.*'depth=\{pose\}/\{view\}_depth\.png'",
        ),
    ],
)
def test_a_folder_without_poses_shows_what_was_found_and_expected(files, message):
    os.mkdir("renders")
    renders.write("renders", files)
    with pytest.raises(ps.ShardError, match=message):
        ps.pack("renders", "shards")


def test_a_dry_run_shows_matches_orphans_gaps_and_shards_and_writes_nothing(expected):
    os.rename("renders/pose_000001/seg/view_02.png", "renders/pose_000001/seg/view_07.png")
    renders.write("renders", {"notes.txt": b""})
    out = command("pack", "renders", "shards", "--dry-run", "--poses_per_shard", 4).out
    assert "view_01 depth/view_01.png npz/view_01.npz rgb/view_01.png seg/view_01.png" in " ".join(out.split())
    for words in (
        "notes.txt",
        "pose_000001/seg/view_07.png",
        "1 of 19 views have no seg",
        "shard_00001.tar  2 poses, 4 to 5  (new)",
    ):
        assert words in out
    assert not os.path.exists("shards")


def test_exr_depth_decodes_and_without_openexr_the_error_names_the_extra():
    depth = np.random.default_rng(0).random((4, 5), np.float32)
    with ps.ShardWriter("shards") as writer:
        writer.add(0, {"depth/0.exr": depth})
    assert_same(read("shards")[0]["depth"], depth)
    code = (
        "import sys; sys.modules['OpenEXR'] = None; from pose_shards_builder.cli.main import main; sys.stderr = "
        "sys.stdout; main(['show', 'shards'])"
    )
    assert "the extra `exr`" in python(code)


def test_a_modality_may_mix_endings():
    renders.write("renders", {"pose_0/depth/0.png": renders.dot(1), "pose_0/depth/1.npy": renders.npy(np.array([2.0]))})
    with quietly():
        ps.pack("renders", "shards")
    assert values(read("shards"), "depth") == values(read("shards", "cached"), "depth") == [(1,), (2,)]


@pytest.mark.parametrize(
    ("first", "later", "ids"),
    [
        (["a3f9c1d2"], "b7e0", [0, 1]),
        (["110_13051_23361"], "189_20393_38136", [0, 1]),
        (["20200709_141754", "20200709_141841"], "20200813_145341", [141754, 141841, 0]),
    ],
)
def test_a_hash_or_a_date_keeps_its_name_however_few_folders_come_first(first, later, ids):
    for titles in (first, [later]):
        renders.write("renders", {f"{title}/rgb/a.png": renders.dot(len(title)) for title in titles})
        ps.pack("renders", "shards")
    assert {row["name"]: row["pose_id"] for row in read("shards")} == dict(zip([*first, later], ids, strict=True))


def test_a_pose_can_be_chosen_by_its_name():
    renders.write("renders", {"Wolf_cub/rgb/a.png": renders.dot(1), "a3f9c1/rgb/a.png": renders.dot(2)})
    ps.pack("renders", "shards")
    assert [ps.ShardReader("shards", rows=rows).pose("a3f9c1")["pose_id"] for rows in ("view", "pose")] == [1, 1]
    assert command("show", "shards", "--pose", "a3f9c1").status == 0
    assert command("unpack", "shards", "out", "--pose", "a3f9c1").status == 0
    assert renders.contents("out") == {"pose_000001/name.txt": b"a3f9c1", "pose_000001/rgb/a.png": renders.dot(2)}
    for ran in (command("show", "shards", "--pose", "fox"), command("unpack", "shards", "out", "--pose", "fox")):
        assert (ran.status, "No pose is named 'fox'" in ran.err) == (2, True)


def test_each_frame_of_a_sequence_can_be_a_pose():
    pattern = {
        "rgb": "{pose}/{view}/color_{frame}.png",
        "depth": "{pose}/{view}/depth_{frame}.png",
        "lens": "{pose}/{view}/lens.txt",
        "meta": "{pose}/meta.txt",
    }
    wanted = []
    for number, sequence in enumerate(["walk", "run"]):
        for frame in (2, 10):
            for camera in (7, 8):
                value = 100 * number + 10 * frame + camera
                files = {
                    f"{camera}/color_{frame:06d}.png": renders.dot(value),
                    f"{camera}/depth_{frame}.png": renders.dot(value + 2),
                    f"{camera}/lens.txt": b"%d" % camera,
                    "meta.txt": sequence.encode(),
                }
                renders.write(f"renders/{sequence}", files)
                wanted.append((f"{sequence}/{frame}", str(camera), str(camera), sequence, (value, value + 2)))
        ps.pack("renders", "shards", pattern=pattern)
    rows = read("shards")
    found = zip(rows, values(rows, "rgb", "depth"), strict=True)
    assert [(row["name"], row["view"], row["lens"], row["meta"], pixels) for row, pixels in found] == wanted
    with pytest.raises(ps.NamingError, match=r"or \{frame\} for moments"):
        ps.pack("renders", "other", pattern={"rgb": "{pose}/{view}/color_*.png"})


@pytest.mark.parametrize(
    ("names", "pattern"),
    [
        (["train/r_0.png", "train/r_0_depth_0001.png"], []),
        (["train/r_0.png", "train/r_0_depth_0001.png"], ["--pattern", "rgb={pose}/train/r_{view}.png"]),
        (["8362/color_0.png", "8362/aligned_depth_to_color_0.png"], []),
    ],
)
@pytest.mark.parametrize("dry_run", [[], ["--dry-run"]])
def test_modalities_are_not_taken_for_views_in_silence(names, pattern, dry_run):
    renders.write("renders/lego", dict.fromkeys(names, renders.dot(1)))
    ran = command("pack", "renders", "shards", *pattern, *dry_run)
    assert "look like different modalities" in ran.out + ran.err


def test_shards_among_named_poses_are_no_pose():
    renders.write("renders", {"Wolf_cub/rgb/a.png": renders.dot(1)})
    ps.pack("renders", "renders/shards")
    with pytest.warns(ps.ShardWarning, match="Left out 5 files"):
        ps.pack("renders", "other")
    assert [row["name"] for row in read("other")] == ["Wolf_cub"]
