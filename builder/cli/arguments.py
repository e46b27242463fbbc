"""The commands and their flags. Flags are spelled as the library's keywords are."""

import argparse
import re
from collections.abc import Callable
from typing import Any

from .. import __version__


class _Parser(argparse.ArgumentParser):
    """Takes --poses_per_shard for --poses-per-shard, and guesses no flag from its start."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def flag(self, name: str, text: str, **options: Any) -> None:
        self.add_argument(name, help=text, **options)
        if "-" in name[2:]:
            self.add_argument("--" + name[2:].replace("-", "_"), help=argparse.SUPPRESS, **options)

    def switch(self, name: str, text: str) -> None:
        self.flag(name, text, action="store_true")


def _template(text: str) -> tuple[str, str]:
    modality, equals, template = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} should be MODALITY=TEMPLATE, as in rgb={{pose}}/{{view}}.png")
    return modality.strip(), template.strip()


def _condition(text: str) -> tuple[str, str]:
    field, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} should be FIELD=VALUE, as in npz.species=dog")
    return field.strip(), value


def _file_column(text: str) -> tuple[str, str]:
    column, equals, listed = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} should be COLUMN=TABLE_COLUMN, as in rgb=path")
    return column.strip(), listed.strip()


def _pose_ids(text: str) -> list[int | str]:
    ids: list[int | str] = []
    for part in filter(None, text.split(",")):
        found = re.fullmatch(r"(?:pose_)?([0-9]{1,18})(?:-([0-9]{1,18}))?", part.strip())
        if found and 0 <= int(found[2] or found[1]) - int(found[1]) < 10**7:
            ids += range(int(found[1]), int(found[2] or found[1]) + 1)
        else:
            ids.append(part.strip())
    return ids


def _writing(parser: _Parser, layout: str = "tree", split: str | None = "train") -> None:
    parser.flag("--poses-per-shard", "default: as stored, or else 500", type=int, metavar="N")
    parser.flag("--layout", f"default: as stored, or else {layout}", choices=("tree", "webdataset"))
    parser.flag("--split", f"default: {split or 'as the files are named'}", default=split)
    parser.switch("--replace", "replace poses that are there with other content")
    _workers(parser)


def _workers(parser: _Parser) -> None:
    parser.flag("--workers", "processes; default: one for each core", type=int, metavar="N")


def _scheduler(parser: _Parser) -> None:
    parser.flag("--scheduler", "run on this Dask cluster, which shares the file system", metavar="ADDRESS")


def _taken_ids(parser: _Parser) -> None:
    parser.switch("--update", "add or replace single files of poses that are there, and keep the rest")
    parser.switch("--renumber", "give free ids to poses whose ids are taken")


def _packing(parser: _Parser, layout: str = "tree") -> None:
    _writing(parser, layout)
    parser.flag("--modalities", "pack only these", nargs="+", action="extend", metavar="NAME")
    parser.flag(
        "--pattern",
        "as in rgb='{pose}/{view}.png', once for each modality",
        type=_template,
        nargs="+",
        action="extend",
        metavar="MODALITY=TEMPLATE",
    )
    _taken_ids(parser)
    parser.flag(
        "--where",
        "of shards, pack only these rows; repeat a field for several values",
        type=_condition,
        nargs="+",
        action="extend",
        metavar="FIELD=VALUE",
    )
    _scheduler(parser)


def _publishing(parser: _Parser) -> None:
    parser.add_argument("repo_id", help="user/name")
    parser.switch("--private", "make a new repo private")
    parser.flag("--revision", "the branch; default: main")
    parser.flag("--license", "the Hub's id of the licence, such as cc-by-4.0")
    parser.switch("--script-branch", "also publish the loading script for datasets 3.x, on the branch `script`")
    parser.switch("--delete-missing", "drop poses that are on the Hub and not here")
    parser.switch("--dry-run", "show what would be sent, and send nothing")
    parser.flag("--token", "default: HF_TOKEN, or the one from `hf auth login`")


def _source(parser: _Parser) -> None:
    parser.add_argument("source", help="a folder of shards, one tar, a Hub id or a URL")
    _access(parser)


def _access(parser: _Parser) -> None:
    parser.flag("--revision", "for a Hub id")
    parser.flag("--token", "for a Hub id; default: HF_TOKEN, or the one from `hf auth login`")


def _poses(parser: _Parser, text: str) -> None:
    parser.add_argument("--pose", "--poses", help=text, type=_pose_ids, nargs="+", action="extend", metavar="ID")


def command_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="pose-shards",
        description="Multi-view pose data in tar shards.",
        epilog="Exit status: 0 done, 1 a fault in the data or the transfer, 2 a wrong call.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str) -> _Parser:
        return commands.add_parser(name, help=text, description=text)

    demo = command("demo", "Draw a small animal from several cameras, and pack it.")
    demo.add_argument("dest", nargs="?", default="data", help="default: data")
    demo.flag("--poses", "default: 24", type=int, default=24, metavar="N")

    pack = command("pack", "Pack renders, or other shards, into shards.")
    pack.add_argument("src", help="a folder of pose_N/{modality}/{file}, or a shard set")
    pack.add_argument("dest", help="the folder of the shards")
    _packing(pack)
    pack.switch("--dry-run", "show the matches, orphans, gaps and shards, and write nothing")

    _access(pack)

    remove = command("remove", "Remove poses, columns, or those columns of those poses.")
    remove.add_argument("dir")
    _poses(remove, "ids, names, or ranges such as 3-5")
    remove.add_argument("--column", "--columns", dest="columns", nargs="+", action="extend", metavar="NAME")
    remove.flag("--split", "default: wherever they are")
    remove.switch("--dry-run", "show the shards that would be rewritten, and write nothing")
    _workers(remove)

    diff = command("diff", "List the poses that differ between two sets, from their indexes alone.")
    for name in ("old", "new"):
        diff.add_argument(name, help="a folder of shards, a URL, or a Hub id such as user/repo@revision")
    diff.flag("--split", "default: all")
    diff.flag("--token", "for a Hub id")
    diff.switch("--json", "print JSON")

    cache = command("cache", "List, fill or clear the local cache.")
    cache.add_argument("action", nargs="?", default="list", help="list (default), fill or clear")
    cache.add_argument("source", nargs="?", help="the set to fill it with, or to clear; default for clear: all")
    cache.add_argument("--folder", "--dir", help="default: $POSE_SHARDS_CACHE, or pose-shards in $HF_HOME or ~/.cache")
    cache.flag("--limit", "default: 20GB", default="20GB")
    cache.flag("--no-pixels", "keep fetched files only, not decoded images", action="store_false", dest="pixels")
    cache.flag("--split", "default: all")
    _access(cache)

    index = command("index", "Adopt or repair a folder of tars in place.")
    index.add_argument("dir")
    index.switch("--force", "accept tars that contradict a recorded checksum, and forget missing ones")
    _workers(index)

    info = command("info", "Print splits, counts, sizes and fields.")
    _source(info)
    info.switch("--json", "print JSON")

    verify = command("verify", "Check every byte, and list every problem.")
    _source(verify)
    verify.switch("--decode", "also decode every file")
    verify.switch("--json", "print JSON")
    _workers(verify)
    _scheduler(verify)

    show = command("show", "Draw a contact sheet of views by modalities.")
    _source(show)
    show.flag("--out", "default: sheet.png; further pages go to sheet_2.png and so on", default="sheet.png")
    _poses(show, "ids, names, or ranges such as 3-5; default: the first pose")
    show.flag("--keypoints", "draw just these, such as npz.keypoints2d; default: the declared geometry")
    show.flag("--split", "default: the first")

    _geometry_commands(command)

    unpack = command("unpack", "Write the files back, byte for byte.")
    _source(unpack)
    unpack.add_argument("dest")
    _poses(unpack, "ids, names, or ranges such as 3-5; default: all")
    unpack.flag("--split", "default: all, each but train in a folder of its name")
    unpack.switch("--replace", "overwrite files that differ")

    publish = command("publish", "Send shards to the Hugging Face Hub.")
    publish.add_argument("dir")
    _publishing(publish)

    import_rec = command("import-rec", "Turn an MXNet RecordIO set into shards.")
    import_rec.add_argument("src", help="a .rec file, or its folder")
    import_rec.add_argument("dest")
    _writing(import_rec)

    export_rec = command("export-rec", "Write shards as an MXNet RecordIO set.")
    _source(export_rec)
    export_rec.add_argument("dest", help="the folder for train.rec, train.idx and property")
    export_rec.switch("--sequential", "one record an image, not grouped by identity")
    export_rec.flag("--column", "the images; default: rgb, or the only image column")
    export_rec.flag("--split", "default: train", default="train")
    export_rec.switch("--replace", "overwrite an earlier set")
    _format_commands(command)
    return parser


def _geometry(parser: _Parser) -> None:
    _source(parser)
    parser.flag("--geometry", "a YAML file with the arguments of Geometry; default: the declared one", metavar="FILE")


def _geometry_commands(command: Callable[[str, str], _Parser]) -> None:
    check = command("check", "Check that cameras, keypoints, masks and depth agree.")
    _geometry(check)
    check.switch("--propose", "propose roles from names and shapes, also if some are declared")
    check.switch("--save", "declare the geometry if it passes")
    check.flag("--tolerance", "default: 1", type=float, default=1.0, metavar="PIXELS")
    check.flag("--sample", "check only so many rows", type=int, metavar="N")
    check.flag("--split", "default: all")
    check.switch("--json", "print JSON")

    view = command("view", "Look at cameras, skeletons and depth in 3D, in the browser.")
    _geometry(view)
    view.flag("--port", "on 127.0.0.1; default: 8080, or the next free one", type=int, default=8080)
    view.flag("--split", "default: the first")
    view.switch("--no-browser", "only print the address")


def _format_commands(command: Callable[[str, str], _Parser]) -> None:
    coco = command("import-coco", "Turn images and a COCO annotation file into shards.")
    coco.add_argument("annotations", help="the JSON file")
    coco.add_argument("images", help="the folder that each file_name starts from")
    table = command("import-table", "Turn files that a CSV, JSON Lines, Parquet or npz file lists into shards.")
    table.add_argument("table", help="with a row for each image, and its path in file_name")
    table.flag("--root", "the folder that the paths start from; default: the table's")
    files = "as in rgb=path; default: rgb=file_name, and X for each X_file_name"
    table.flag("--files", files, type=_file_column, nargs="+", action="extend", metavar="NAME=COLUMN")
    for name, text in (("pose", "its pose"), ("view", "its view"), ("sequence", "its sequence, with --frame")):
        table.flag(
            f"--{name}", f"a row's cell here names {text}; repeat it for several", action="append", metavar="COLUMN"
        )
    table.flag("--frame", "a row's cell here is its frame number", metavar="COLUMN")
    table.flag("--decimal", "the decimal mark of a CSV", choices=(".", ","), metavar="MARK")
    nerf = command("import-nerf", "Turn scenes with transforms.json into shards.")
    nerf.add_argument("src", help="a scene, a folder of scenes, or one transforms file")
    for parser in (coco, table, nerf):
        parser.add_argument("dest", help="the folder of the shards")
        _writing(parser, split=None if parser is nerf else "train")
        _taken_ids(parser)
        _scheduler(parser)
        parser.switch("--dry-run", "check the list and show the shards, and write nothing")
    for name, what in (("coco", "annotations.json and images/"), ("yolo", "data.yaml, images/ and labels/")):
        export = command(f"export-{name}", f"Write images and 2D keypoints in {name.upper()}'s format.")
        _geometry(export)
        export.add_argument("dest", help=f"the folder for {what}")
        export.flag("--category", "what the instances are called; default: object", default="object")
        export.flag("--split", "default: all")
        export.switch("--replace", "overwrite files that differ")


def upload_parser() -> argparse.ArgumentParser:
    parser = _Parser(description="Pack renders and publish them to the Hugging Face Hub.")
    parser.add_argument("src", help="a folder of pose_N/{modality}/{file}")
    _publishing(parser)
    _packing(parser, "webdataset")
    parser.flag("--shard-dir", "keep the shards here, which a rerun then need not pack; default: a temporary folder")
    parser.set_defaults(command="pack-and-upload")
    return parser
