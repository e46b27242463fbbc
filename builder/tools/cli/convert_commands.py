"""The commands that import from and export to other formats."""

from collections.abc import Callable
from typing import Any

from ...errors import UsageError, counted
from . import flags
from .flags import AddCommand, Parser


def add_commands(add_command: AddCommand) -> None:
    parser = add_command(import_coco, "Turn images and a COCO annotation file into shards.")
    parser.add_argument("annotations", help="the JSON file")
    parser.add_argument("images", help="the folder that each file_name starts from")
    _add_exif(parser)
    parser.switch("--rescale", "scale the labels of images that have another size than the file gives")
    _add_importing(parser)

    parser = add_command(import_labels, "Turn the labels of DeepLabCut, SLEAP, Label Studio or YOLO into shards.")
    parser.add_argument("src", help="a DeepLabCut CSV or project, a .slp file, a Label Studio JSON, or a YOLO folder")
    parser.flag("--root", "the folder in which the images and videos are; default: the project's, or that of src")
    parser.switch("--predictions", "also import the instances that a model predicted")
    _add_exif(parser)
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
    _add_importing(parser)

    parser = add_command(import_nerf, "Turn scenes with transforms.json into shards.")
    parser.add_argument("src", help="a scene, a folder of scenes, or one transforms file")
    _add_importing(parser, split=None)

    parser = add_command(import_rec, "Turn an MXNet RecordIO set into shards.")
    parser.add_argument("src", help="a .rec file, or its folder")
    flags.add_destination(parser)
    flags.add_writing(parser)

    parser = add_command(export_coco, "Write images and 2D keypoints in COCO's format.")
    _add_exporting(parser, "annotations.json and images/")

    parser = add_command(export_yolo, "Write images and 2D keypoints in YOLO's format.")
    _add_exporting(parser, "data.yaml, images/ and labels/")

    parser = add_command(export_rec, "Write shards as an MXNet RecordIO set.")
    flags.add_source(parser)
    parser.add_argument("dest", help="the folder for train.rec, train.idx and property")
    parser.switch("--sequential", "one record an image, not grouped by identity")
    parser.flag("--column", "the images; default: rgb, or the only image column")
    parser.flag("--split", "default: train", default="train")
    parser.switch("--replace", "overwrite an earlier set")


def _add_exif(parser: Parser) -> None:
    text = "which picture the labels of a photo with an EXIF orientation were made on; default: what the file tells"
    parser.flag("--exif", text, choices=("upright", "stored"))


def _add_importing(parser: Parser, split: str | None = "train") -> None:
    flags.add_destination(parser)
    flags.add_writing(parser, split=split)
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
