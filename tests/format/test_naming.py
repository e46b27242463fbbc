"""Renders as people really name them."""

import os
import re
import shlex

import numpy as np
import pytest

import pose_shards as ps
from pose_shards_builder.format import grouping, layouts
from pose_shards_builder.write.sources import discovery, gaps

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
        ({"rgb": "a/{view}.png"}, "needs both"),
        ({"rgb": "{pose}/{view}_{view+1}.png"}, "one offset"),
        ({"._x": "{pose}/{view}.png"}, "cannot be called"),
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
        ({"train/pose_1/rgb/0.png": b""}, "pose_1 is in train/"),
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
    out = command("pack", "renders", "shards", "--dry-run", "--poses-per-shard", 4).out
    assert "view_01 depth/view_01.png npz/view_01.npz rgb/view_01.png seg/view_01.png" in " ".join(out.split())
    for words in (
        "notes.txt",
        "pose_000001/seg/view_07.png",
        "1 of 19 views have no seg",
        "shard_00001.tar  2 poses, 4 to 5  (new)",
    ):
        assert words in out
    assert not os.path.exists("shards")


@pytest.mark.slow
def test_exr_depth_decodes_and_without_openexr_the_error_names_the_extra():
    depth = np.random.default_rng(0).random((4, 5), np.float32)
    with ps.ShardWriter("shards") as writer:
        writer.add(0, {"depth/0.exr": depth})
    assert_same(read("shards")[0]["depth"], depth)
    code = (
        "import sys; sys.modules['OpenEXR'] = None; from pose_shards_builder.tools.cli.main import main; sys.stderr = "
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


def named(folder, *names):
    """Each file holds its own name."""
    renders.write(folder, {name: name.encode() for name in names})


def pairs(first="rgb", second="depth"):
    return [(row[first], row[second]) for row in read("shards", decode=False)]


@pytest.mark.parametrize(
    ("rgb", "depth"),
    [
        ("cam0_f7 cam1_f7", "cam1_f0 cam1_f1"),
        ("cam0_f0 cam0_f1", "cam1_f0 cam1_f1"),
        ("cam0_f0 cam0_f1", "cam1_d1"),
        ("cam0_f1", "f0_cam1"),
        ("0_7 1_7", "1_0 1_1"),
        ("rgb_0_1 rgb_1_1", "depth_1_0 depth_1_1"),
        ("color_4_0 color_4_1", "depth_5_0 depth_5_1"),
        ("t_0.1 t_0.5", "d_0.01 d_0.05"),
        ("az_-30 az_-60", "d_30 d_60"),
        ("1 2 3", "0 1 2"),
    ],
)
def test_files_whose_numbers_contradict_each_other_are_refused(rgb, depth):
    named("renders/pose_0", *(f"rgb/{n}.txt" for n in rgb.split()), *(f"depth/{n}.txt" for n in depth.split()))
    with pytest.raises(ps.NamingError, match=r"cannot tell which views|counts from 1"):
        ps.pack("renders", "shards")


@pytest.mark.parametrize("pattern", [None, {"rgb": "{pose}/rgb/t_{view}.txt", "depth": "{pose}/depth/t_{view}.txt"}])
def test_decimals_keep_their_zeros(pattern):
    named("renders/pose_0", "rgb/t_0.1.txt", "rgb/t_0.5.txt", "depth/t_0.1.txt", "depth/t_0.05.txt")
    with pytest.warns(ps.ShardWarning, match="1 of 3 views have no depth"):
        ps.pack("renders", "shards", pattern=pattern)
    assert set(pairs()) == {
        (b"rgb/t_0.1.txt", b"depth/t_0.1.txt"),
        (b"rgb/t_0.5.txt", None),
        (None, b"depth/t_0.05.txt"),
    }


@pytest.mark.parametrize("views", [["0", "1"], ["view_00", "view_01"], ["3"]])
@pytest.mark.parametrize("shared", ["sparse/0/cameras.txt", "sparse/run1/cameras.txt"])
def test_a_numbered_subfolder_does_not_make_a_shared_file_one_views(views, shared):
    named("renders/pose_0", shared, *(f"rgb/{view}.txt" for view in views))
    ps.pack("renders", "shards")
    assert [row["sparse"] for row in read("shards")] == [shared] * len(views)


@pytest.mark.parametrize("rgb", ["rgb/cam{}/color.txt", "rgb/cam{}.txt"])
def test_a_subfolder_that_names_a_view_is_that_views(rgb):
    named("renders/pose_0", rgb.format(0), rgb.format(1), "depth/cam1/d.txt")
    with quietly():
        ps.pack("renders", "shards")
    assert [row["depth"] for row in read("shards")] == [None, "depth/cam1/d.txt"]


@pytest.mark.parametrize("group", ["view", "frame"])
def test_a_template_states_an_offset_and_without_one_the_shift_is_refused(group):
    named("renders/scan1", *(f"rect_{n + 1:03d}.txt" for n in range(3)), *(f"depth_{n}.txt" for n in range(3)))

    def pack(offset):
        pattern = {"rgb": f"{{pose}}/rect_{{{group}{offset}}}.txt", "depth": f"{{pose}}/depth_{{{group}}}.txt"}
        ps.pack("renders", "shards", pattern=pattern)

    with pytest.raises(ps.NamingError, match=rf"rgb counts from 1 and depth from 0. Write \{{{group}\+1\}}"):
        pack("")
    pack("+1")
    assert pairs() == [(b"rect_%03d.txt" % (n + 1), b"depth_%d.txt" % n) for n in range(3)]


@pytest.mark.parametrize("layout", ["tree", "webdataset"])
def test_a_list_file_beside_a_folder_of_its_name_is_a_column_of_its_own(layout):
    named("renders/fr1", "rgb/1305.17.txt", "rgb/1305.21.txt", "rgb.txt")
    ps.pack("renders", "shards", layout=layout)
    assert pairs("rgb", "rgb_txt") == [(b"rgb/1305.17.txt", b"rgb.txt"), (b"rgb/1305.21.txt", b"rgb.txt")]
    ps.pack("renders", "only", layout=layout, modalities=["rgb"])
    assert list(read("only")[0]) == ["key", "pose_id", "view", "rgb"]


@pytest.mark.filterwarnings("ignore:.*cannot be decoded")
def test_a_flat_folder_gives_poses_of_one_view():
    named("renders", "cat.jpg", "cat.txt", "dog.2.jpg", "dog.2.txt", "classes.json")
    ps.pack("renders", "shards", pattern={"rgb": "{pose}.jpg", "text": "{pose}.txt", "classes": "classes.json"})
    assert [list(row.values()) for row in read("shards", decode=False, columns=["rgb", "text", "classes"])] == [
        [f"pose_00000{n}/view_00", n, "view_00", name + b".jpg", name + b".txt", b"classes.json"]
        for n, name in enumerate([b"cat", b"dog.2"])
    ]


KUBRIC = ["rgba", "depth", "normal", "forward_flow", "backward_flow", "object_coordinates", "segmentation"]
# For each data set: the columns that a suggestion should give, and the file of view `n` in each.
REFUSED_AT_FIRST = {
    "BOP": {
        "rgb": "rgb/{n:06d}.png",
        "mask_visib": "mask_visib/{n:06d}_000000.png",
        "mask_visib_1": "mask_visib/{n:06d}_000001.png",
        "scene_gt": "scene_gt.json",
    },
    "ScanNet": {
        "color": "color/{n}.jpg",
        "pose": "pose/{n}.txt",
        **{name: f"intrinsic/{name}.txt" for name in ("intrinsic_color", "intrinsic_depth", "extrinsic_color")},
    },
    "Kubric": {**{name: name + "_{n:05d}.png" for name in KUBRIC}, "data_ranges": "data_ranges.json"},
    "Zero123": {"rgb": "{n:03d}.png", "npy": "{n:03d}.npy"},
    "DTU": {"rgb": "rgb/rect_{next:03d}_3_r5000.png", "depth": "depth/depth_visual_{n:04d}.png"},
    "bit depths": {"rgb": "rgb/rgb8_{n}.png", "depth": "depth/d16_{n}.png"},
    "stereo": {"rgb": "{side}.png", "depth": "{side}_depth.exr", "calib": "calib.txt"},
    "names of poses": {"rgb": "{pose}_{n}.png", "keypoints2d": "{pose}_keypoints2d_{n}.npy"},
}


@pytest.mark.parametrize("name", REFUSED_AT_FIRST)
def test_the_suggested_pattern_packs_every_file_under_a_fitting_name(name):
    wanted = [
        {
            column: text.format(n=n, next=n + 1, side=side, pose=pose).encode()
            for column, text in REFUSED_AT_FIRST[name].items()
        }
        for pose in ("scan1", "scan2")
        for n, side in enumerate(["front", "left", "right"])
    ]
    for number, row in enumerate(wanted):
        named(f"renders/scan{number // 3 + 1}", *map(bytes.decode, row.values()))
    options = re.findall(r"--pattern '[^']*'", command("pack", "renders", "shards").err)
    ran = command("pack", "renders", "shards", *shlex.split(" ".join(options)))
    assert (ran.status, "Left out" in ran.err) == (0, False)
    assert [
        {key: row[key] for key in row if key not in layouts.RESERVED} for row in read("shards", decode=False)
    ] == wanted


def test_a_flat_folder_gets_a_suggestion_too():
    named("renders", "1.jpg", "2.jpg", "1_mask.png", "2_mask.png")
    assert command("pack", "renders", "shards").err.endswith(
        "--pattern 'rgb={pose}.jpg' --pattern 'mask={pose}_mask.png'\n"
    )


@pytest.mark.parametrize(
    ("rgb", "depth"), [("left right", "0 1"), ("cam0_f0 cam0_f1", "cam1_f0 cam1_f1"), ("a_1 a_2", "d_7 d_8")]
)
def test_no_pattern_is_suggested_that_would_pair_nothing_or_wrongly(rgb, depth):
    named("renders/pose_0", *(f"rgb/{n}.png" for n in rgb.split()), *(f"depth/{n}.png" for n in depth.split()))
    with pytest.raises(ps.NamingError, match="Rename the files, or say with a --pattern"):
        ps.pack("renders", "shards")


@pytest.mark.parametrize("lone_first", [False, True])
def test_an_append_is_refused_where_one_pack_of_all_poses_would_be(lone_first):
    views = ("rgb/view_0.png", "rgb/view_1.png")
    old, new = [(*views, "depth/d0.png", "depth/d1.png"), (*views, "depth/d7.png")][:: -1 if lone_first else 1]
    schema = {"depth": {"shared": 2 * lone_first, "per_view": 2 * (not lone_first)}}
    with pytest.raises(ps.NamingError, match=r"d7\.png fits none"):
        gaps.survey([discovery.Candidate(new, "pose_1", new, "pose_1")], "tree", schema, [layouts.match_pose(old)])


@pytest.mark.parametrize(
    ("names", "doubted"),
    [
        ([f"S1_{action}.54138969_{n:06d}.jpg" for action in ("Eating", "Walking") for n in range(4)], True),
        (["17.25.png", "17.50.png", "18.75.png"], True),
        ([f"{sample}.{n:06d}.jpg" for sample in "ab" for n in range(9)], False),
        ([f"{n}.{column}" for n in range(9) for column in ("rgb.png", "depth.png", "mp4")], False),
    ],
)
def test_dots_that_merge_samples_into_one_row_are_noticed(names, doubted):
    assert ("ends at the first dot" in (grouping.group_members(names).doubt or "")) == doubted
