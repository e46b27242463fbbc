"""The commands that import from and export to other formats."""

import argparse
import os
from collections.abc import Callable
from typing import Any

from ...errors import UsageError, counted
from . import flags
from .flags import AddCommand, Parser

_CHECKED_VIEWS = 2000


def add_commands(add_command: AddCommand) -> None:
    _add_capture(add_command(import_capture, "Turn a recording's videos, calibration and tracks into shards."))

    parser = add_command(import_coco, "Turn images and a COCO annotation file into shards.")
    parser.add_argument("annotations", help="the JSON file")
    parser.add_argument("images", help="the folder that each file_name starts from")
    flags.add_exif(parser)
    text = "whether to scale the labels of images that have another size than the file gives"
    parser.flag("--rescale", text, action=argparse.BooleanOptionalAction)
    _add_importing(parser)

    parser = add_command(import_labels, "Turn the labels of DeepLabCut, SLEAP, Label Studio or YOLO into shards.")
    parser.add_argument("src", help="a DeepLabCut CSV or project, a .slp file, a Label Studio JSON, or a YOLO folder")
    parser.flag("--root", "the folder in which the images and videos are; default: the project's, or that of src")
    parser.switch("--predictions", "also import the instances that a model predicted")
    flags.add_exif(parser)
    _add_importing(parser, split=None)

    parser = add_command(import_table, "Turn files that a CSV, JSON Lines, Parquet or npz file lists into shards.")
    parser.add_argument("table", help="with a row for each image, and its path in file_name")
    parser.flag("--root", "the folder that the paths start from; default: the table's")
    text = "as in rgb=path; default: rgb=file_name, and X for each X_file_name"
    parser.pairs("--files", text, "NAME=COLUMN", "rgb=path")
    for name, meaning in (("pose", "its pose"), ("view", "its view"), ("sequence", "its sequence, with --frame")):
        text = f"a row's cell here names {meaning}; repeat it for several"
        parser.flag(f"--{name}", text, action="append", metavar="COLUMN")
    parser.flag("--frame", "a row's cell here is its frame number", metavar="COLUMN")
    parser.flag("--decimal", "the decimal mark of a CSV", choices=(".", ","), metavar="MARK")
    flags.add_exif(parser)
    _add_importing(parser)

    parser = add_command(import_nerf, "Turn scenes with transforms.json into shards.")
    parser.add_argument("src", help="a scene, a folder of scenes, or one transforms file")
    _add_importing(parser, split=None)

    parser = add_command(import_rec, "Turn an MXNet RecordIO set into shards.")
    parser.add_argument("src", help="a .rec file, or its folder")
    flags.add_destination(parser)
    flags.add_writing(parser)
    flags.add_visibility(parser)

    parser = add_command(export_coco, "Write images and 2D keypoints in COCO's format.")
    _add_exporting(parser, "annotations.json and images/")

    parser = add_command(export_yolo, "Write images and 2D keypoints in YOLO's format.")
    _add_exporting(parser, "data.yaml, images/ and labels/")
    parser.flag("--validation", "the share of poses to validate on, for a set with no such split", type=float)

    parser = add_command(export_rec, "Write shards as an MXNet RecordIO set.")
    flags.add_source(parser)
    parser.add_argument("dest", help="the folder for train.rec, train.idx and property")
    parser.switch("--sequential", "one record an image, not grouped by identity")
    parser.flag("--column", "the images; default: rgb, or the only image column")
    parser.flag("--split", "default: train", default="train")
    parser.switch("--replace", "overwrite an earlier set")


def _add_capture(parser: Parser) -> None:
    parser.add_argument("src", help="the folder of one recording, in which all that no flag names is looked for")
    parser.flag("--name", "the take's name; default: the folder's")
    for flag, text in (("--videos", "videos, or folders of frames"), ("--tracks2d", "the 2D tracks of the cameras")):
        parser.flag(flag, text, nargs="+", action="extend", metavar="[CAMERA=]PATH")
    parser.flag("--calibration", "a TOML file, EasyMocap's extri.yml, or Panoptic's JSON", metavar="PATH")
    parser.flag("--tracks3d", "points3d.h5, or a folder of EasyMocap's or Panoptic's JSON files", metavar="PATH")
    parts = ("calibration", "tracks2d", "tracks3d")
    parser.flag("--without", "leave these out", nargs="+", action="extend", choices=parts, default=[])
    parser.flag("--joints", "for tracks with no names: the names, or a skeleton such as coco", nargs="+")
    text = "2D joints with a lower score are marked as not visible; default: 0.2"
    parser.flag("--min-score", text, type=float, default=0.2, metavar="X")
    parser.pairs("--offsets", "a camera's frame at which the take starts", "CAMERA=FRAME", "side=12")
    parser.switch("--shortest", "all start together, and the take ends with the shortest")
    parser.flag("--frames", "keep only so many frames", type=int, metavar="N")
    parser.flag("--reencode", "encode again, with loss, with a keyframe after each N frames", type=int, metavar="N")
    text = "whether to scale the calibration of footage that has another size"
    parser.flag("--rescale", text, action=argparse.BooleanOptionalAction)
    flags.add_destination(parser)
    flags.add_writing(parser)
    flags.add_visibility(parser)
    parser.switch("--update", "add or replace files of a take that is there, and keep the rest")
    parser.switch("--dry-run", "say what is found, and write nothing")


def _add_importing(parser: Parser, split: str | None = "train") -> None:
    flags.add_destination(parser)
    flags.add_writing(parser, split=split)
    flags.add_visibility(parser)
    flags.add_taken_ids(parser)
    flags.add_scheduler(parser)
    parser.switch("--skip-missing", "leave out what belongs to files that are missing")
    parser.switch("--dry-run", "check the list and show the shards, and write nothing")


def _add_exporting(parser: Parser, files: str) -> None:
    flags.add_source(parser)
    flags.add_geometry(parser)
    parser.add_argument("dest", help=f"the folder for {files}")
    parser.flag("--category", "what the instances are called; default: object", default="object")
    parser.flag("--split", "default: all")
    parser.switch("--replace", "overwrite files that differ")


def _import(
    function: Callable[..., Any], dest: str, split: str | None, scheduler: str | None, dry_run: bool, **options: Any
) -> None:
    if split:
        options["split"] = split
    with flags.executor_at(scheduler) as executor:
        report = function(dest=dest, **options, executor=executor, dry_run=dry_run, progress=not dry_run)
    flags.print_report(dest, report, dry_run)


def import_capture(
    src: str, dest: str, without: list[str], shortest: bool, offsets: list[tuple[str, str]] | None, **options: Any
) -> None:
    from ...convert.import_capture import import_capture, take_name
    from ...read.reader import ShardReader
    from ..check import check
    from ..check_report import UNTESTED

    if not all(frame.strip().isdecimal() for _, frame in offsets or ()):
        raise UsageError("--offsets takes frame numbers from 0, as in side=12.")
    if offsets or shortest:
        options["offsets"] = {camera: int(frame) for camera, frame in offsets or ()}
    joints = flags.name_list(options["joints"])
    options["joints"] = joints[0] if joints and len(joints) == 1 else joints
    options |= {name: _per_camera(options[name]) for name in ("videos", "tracks2d")}
    options |= dict.fromkeys(without, False)
    report = import_capture(src, dest, **options)
    print("\n".join(report.found))
    if options["dry_run"]:
        print("A dry run, so nothing was written.")
        return
    print(f"{dest}: {report}")
    reader = ShardReader(dest, split=options["split"], token=options["token"])
    take = reader.where({"sequence": take_name(src, options["name"])})
    checked = check(take, sample=_CHECKED_VIEWS)
    if summary := checked.camera_summary():
        print(summary)
    if UNTESTED in checked.undecided:
        print(f"Not tested: {UNTESTED}.")
    elif "reprojection" in checked.problems:
        views = f"{len(checked.problems['reprojection']):,} of {checked.rows:,} views"
        print(f"The tracks do not fit the cameras in {views}. `pose-shards check {dest}` lists them.")


def _per_camera(words: list[str] | None) -> list[str] | dict[str, str] | None:
    """Return paths, or a dict if they are written as CAMERA=PATH."""
    pairs = [word.split("=", 1) for word in words or () if "=" in word and not os.path.exists(word)]
    if words and pairs and len(dict(pairs)) < len(words):
        raise UsageError("Give each path a camera of its own, as in side=a.mp4 top=b.mp4, or give no path one.")
    return dict(pairs) or words


def import_coco(**options: Any) -> None:
    from ...convert.import_coco import import_coco

    _import(import_coco, **options)


def import_labels(**options: Any) -> None:
    from ...convert.import_labels import import_labels

    _import(import_labels, **options)


def import_table(files: list[tuple[str, str]] | None, **options: Any) -> None:
    from ...convert.import_table import import_table

    columns = {name: column.strip() for name, column in files or ()}
    if len(columns) < len(files or ()):
        raise UsageError("--files has one name twice. Give each column of files its own.")
    _import(import_table, files=columns or None, **options)


def import_nerf(**options: Any) -> None:
    from ...convert.import_nerf import import_nerf

    _import(import_nerf, **options)


def import_rec(src: str, dest: str, **options: Any) -> None:
    from ...convert.import_rec import import_rec

    print(f"{dest}: {import_rec(src, dest, **options, progress=True)}")


def _export(function: Callable[..., int], source: str, dest: str, **options: Any) -> None:
    located = flags.located(source, options)
    print(f"{dest}: {counted(function(located, dest, **options), 'image')}.")


def export_coco(geometry: str | None, **options: Any) -> None:
    from ...convert.export_coco import export_coco

    _export(export_coco, geometry=flags.geometry_in(geometry), **options)


def export_yolo(geometry: str | None, **options: Any) -> None:
    from ...convert.export_yolo import export_yolo

    _export(export_yolo, geometry=flags.geometry_in(geometry), **options)


def export_rec(**options: Any) -> None:
    from ...convert.export_rec import export_rec

    _export(export_rec, **options)
