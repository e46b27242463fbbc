"""Tars that other programs made, and the CSV after a spreadsheet saved it."""

import os
import random
import tarfile
from pathlib import Path

import numpy as np
import pytest

import pose_shards as ps

import renders
from checks import assert_same, command, every_route, keys, python, quietly, read

FILES, ROWS = renders.files([2, 10]), renders.rows([2, 10])


def prefixed(prefix):
    return {prefix + name: data for name, data in FILES.items()}


ODD_TARS = {
    "dot": {"members": prefixed("./")},
    "folder": {"members": {"out": (tarfile.DIRTYPE, "")} | prefixed("out/run 1/")},
    "gnu names": {"members": prefixed("x" * 120 + "/")},
    "pax names": {"members": prefixed("é" * 120 + "/"), "format": tarfile.PAX_FORMAT},
    "ustar names": {"members": prefixed("x" * 120 + "/"), "format": tarfile.USTAR_FORMAT},
    "gzip": {"members": FILES, "mode": "w:gz"},
    "xz": {"members": FILES, "mode": "w:xz"},
    "far apart": {"members": random.Random(0).sample(list(FILES.items()), len(FILES))},
    "junk": {"members": FILES | {"pose_000002/rgb/._view_00.png": b"", ".DS_Store": b""}},
    "short ids": {"members": {name.replace("_0000", "_"): data for name, data in FILES.items()}},
}


@pytest.mark.slow
@every_route
@pytest.mark.parametrize("kind", ODD_TARS)
def test_other_peoples_tars_give_the_same_rows(kind, route):
    renders.tar("old/a.tar", **ODD_TARS[kind])
    assert_same(read("old", route), ROWS)
    assert os.listdir("old") == ["a.tar"]


@pytest.mark.slow
@every_route
@pytest.mark.parametrize("kind", ["gzip", "far apart", "folder"])
def test_they_are_adopted_where_they_lie(kind, route):
    renders.tar("old/data/a.tar", **ODD_TARS[kind])
    assert command("index", "old").status == 0
    assert_same(read("old", route), ROWS)
    assert ps.verify("old").problems == []


@every_route
def test_links_and_names_that_iter_archive_skips_are_read(route):
    members = {
        "a.txt": b"one",
        "__b.txt": b"two",
        "c.txt": (tarfile.LNKTYPE, "a.txt"),
        "d/e.txt": (tarfile.SYMTYPE, "../z.txt"),
        "z.txt": b"end",
    }
    renders.tar("flat.tar", members)
    assert [(row["key"], row["txt"]) for row in read("flat.tar", route)] == [
        ("a", "one"),
        ("__b", "two"),
        ("c", "one"),
        ("d/e", "end"),
        ("z", "end"),
    ]


@every_route
@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([*FILES.items(), ("pose_000002/rgb/view_00.png", b"")], "is there twice"),
        ([("a.txt", b"1"), ("b.txt", b"2"), ("a.txt", b"3")], "is there twice"),
        ([("a.txt", (tarfile.SYMTYPE, "../outside.txt"))], "no file of this tar"),
        ([("README", b"")], "holds no samples"),
    ],
)
def test_tars_that_make_no_clear_rows_are_refused(members, message, route):
    renders.tar("odd.tar", members)
    with pytest.raises(ps.NamingError, match=rf"odd\.tar.*{message}"):
        read("odd.tar", route)


@every_route
def test_a_pose_that_is_split_over_two_tars_is_refused(route):
    for name, part in (("a", "rgb"), ("b", "seg")):
        renders.tar(f"old/{name}.tar", {name: data for name, data in FILES.items() if part in name})
    with pytest.raises(ps.NamingError, match="Pose 2 is in both"):
        read("old", route)


@every_route
def test_a_stray_readme_is_reported_and_a_tar_with_no_end_mark_is_refused(route):
    renders.tar("old.tar", {"README.md": b"hello"} | FILES)
    with pytest.warns(ps.ShardWarning, match="README.md"):
        assert_same(read("old.tar", route), ROWS)
    last = renders.member("old.tar", list(FILES)[-1])
    os.truncate("old.tar", last.offset_data + last.size + -last.size % 512)
    with pytest.raises(ps.DamagedError, match="no end-of-archive mark"):
        read("old.tar", route)
    with pytest.raises(ps.DamagedError, match="no end-of-archive mark"):
        ps.TarFileReader("old.tar")


@every_route
@pytest.mark.parametrize("fault", ["cut in a member", "cut in a pose", "header", "png", "npz", "gzip cut"])
def test_damage_shows_even_without_checksums(fault, route):
    renders.tar("old.tar", FILES, "w:gz" if fault == "gzip cut" else "w")
    at = renders.member("old.tar", f"pose_000010/{'npz/view_01.npz' if fault == 'npz' else 'rgb/view_01.png'}")
    if "cut" in fault:
        os.truncate(
            "old.tar",
            {"cut in a member": at.offset_data + 5, "cut in a pose": at.offset}.get(
                fault, os.path.getsize("old.tar") - 300
            ),
        )
    else:
        renders.flip("old.tar", at.offset + 9 if fault == "header" else at.offset_data + 190)
    with pytest.raises(ps.ShardError, match=r"old\.tar"):
        read("old.tar", route)


@every_route
def test_flat_tars_have_a_column_for_each_ending_also_one_that_comes_last(route):
    renders.tar(
        "old/0.tar", {"b.rgb.png": renders.dot(1), "a.cls": b"3\n", "b.JSON": b'{"x": [1, null]}', "b.cls": b"4"}
    )
    renders.tar("old/1.tar", {"c.bin": b"\0raw"})
    nothing = dict.fromkeys(["bin", "cls", "json", "rgb.png"])
    wanted = [
        {"key": "b", "cls": 4, "json": {"x": [1, None]}, "rgb.png": np.ones((2, 2), np.uint8)},
        {"key": "a", "cls": 3},
        {"key": "c", "bin": b"\0raw"},
    ]
    assert_same(read("old", route), [nothing | row for row in wanted])


@every_route
def test_video_clips_load_with_their_keys_as_columns(route):
    clips = [
        {"frames": np.full((4, 8, 8, 3), n, np.uint8), "prompt": np.arange(n + 1, dtype=np.int16)} for n in range(4)
    ]
    for n in (0, 2):
        renders.tar(f"clips/data/0000{n}.tar", {f"{at}.npy": renders.npy(clips[at]) for at in (n, n + 1)})
    assert_same([row["npy"] for row in read("clips", route)], clips)
    rows = read("clips", route, columns={"video": "npy.frames", "tokenized_prompt": "npy.prompt"})
    assert_same(
        rows,
        [{"key": str(n), "video": clip["frames"], "tokenized_prompt": clip["prompt"]} for n, clip in enumerate(clips)],
    )


@every_route
def test_no_code_in_a_pickle_runs(route):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    renders.tar("clips.tar", {"0.npy": renders.npy({"frames": Trap()})})
    with pytest.raises(ps.DecodeError, match=r"0\.npy.*names posix\.mkdir"):
        read("clips.tar", route)
    assert not os.path.exists("sprung")


@every_route
def test_a_gzipped_tar_of_the_webdataset_library_loads(route):
    import webdataset

    with webdataset.TarWriter("samples.tgz", compress=True) as writer:
        for number in range(9):
            writer.write({"__key__": f"{number:04d}", "png": renders.dot(number), "cls": number, "txt.gz": "text"})
    rows = read("samples.tgz", route)
    assert [(row["cls"], np.asarray(row["png"]).max()) for row in rows] == [(number, number) for number in range(9)]
    assert rows[0]["txt.gz"].startswith(b"\x1f\x8b")


@pytest.mark.slow
@pytest.mark.builder
def test_reading_writes_nothing_beside_the_shards(shards):
    """Permissions do not stop root, so the test watches every attempt instead."""
    renders.tar("old/a.tar", FILES)
    code = """
import os, sys, pose_shards as ps
def refuse(event, arguments):
    changes = event in ("os.mkdir", "os.rename") or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
    if changes and os.path.abspath(str(arguments[0])).startswith((os.path.abspath("shards"), os.path.abspath("old"))):
        raise PermissionError(13, "Read-only file system")
sys.addaudithook(refuse)
for source in ("shards", "old"):
    print(len(ps.ShardReader(source)), len(ps.load_dataset(source, split="train", cache_dir="cache")))
    print(ps.verify(source).ok)
print(len(ps.TarFileReader("old/a.tar")))
"""
    assert python(code).split() == ["18", "18", "True", "6", "6", "True", "24"]


def as_a_spreadsheet_saves(text):
    return {
        "bom and crlf": "\ufeff" + text.replace("\n", "\r\n"),
        "semicolons": "sep=;\n" + text.replace(",", ";"),
        "tabs and capitals": text.replace(",", "\t").replace("shard\t", "Shard\t").replace("sha256", "SHA256"),
        "title and empty rows": "My shards,,,\n\n" + text.replace("\n", "\n,,,,,,\n"),
        "quotes": "\n".join('"' + line.replace(",", '","') + '"' for line in text.splitlines()),
    }


@pytest.mark.slow
@pytest.mark.parametrize("form", as_a_spreadsheet_saves(""))
def test_an_older_folder_is_held_to_its_csv_however_that_was_saved(shards, expected, form):
    (shards / "manifest.json").unlink()
    (shards / "shards_index.csv").write_bytes(
        as_a_spreadsheet_saves((shards / "shards_index.csv").read_text())[form].encode()
    )
    assert ps.verify(shards).problems == []
    assert_same(read(shards), expected)
    renders.flip(shards / "shard_00001.tar", 600)
    assert {problem.shard for problem in ps.verify(shards).problems} == {"shard_00001.tar"}
    with pytest.raises(ps.DamagedError, match=r"shards_index\.csv says"):
        read(shards)


@pytest.mark.slow
@every_route
@pytest.mark.parametrize("manifest", [True, False])
def test_a_rounded_number_is_named_as_the_cause_and_is_no_damage(shards, expected, manifest, route):
    size, path = os.path.getsize(shards / "shard_00000.tar"), shards / "shards_index.csv"
    path.write_text(path.read_text().replace(f",{size},", f",{size:.2E},"))
    if not manifest:
        (shards / "manifest.json").unlink()
    assert_same(read(shards, route), expected)
    report = ps.verify(shards)
    assert report.ok
    assert "a spreadsheet rounded" in str(report.problems[0])


@every_route
def test_a_csv_that_cannot_be_read_is_refused_where_it_is_the_only_check(shards, expected, route):
    (shards / "shards_index.csv").write_text((shards / "shards_index.csv").read_text(), "utf-16")
    assert keys(read(shards, route)) == keys(expected)
    (shards / "manifest.json").unlink()
    with pytest.raises(ps.DecodeError, match="Save it again as UTF-8"):
        read(shards, route)


def test_a_tar_named_like_a_formula_stays_text_in_the_csv():
    renders.tar("old/=cmd().tar", FILES)
    with quietly():
        assert command("index", "old").status == 0
    assert Path("old/shards_index.csv").read_text().splitlines()[1].startswith("./=cmd().tar,")
    assert ps.verify("old").problems == []
