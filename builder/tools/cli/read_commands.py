"""The commands that read a set and leave it as it is."""

import contextlib
import dataclasses
import json
import sys
import time
import webbrowser
from typing import Any

from ...errors import UsageError, counted
from . import flags
from .flags import AddCommand


def add_commands(add_command: AddCommand) -> None:
    parser = add_command(info, "Print splits, counts, sizes and fields.")
    flags.add_source(parser)
    flags.add_json(parser)

    parser = add_command(verify, "Check every byte, and list every problem.")
    flags.add_source(parser)
    parser.switch("--decode", "also decode every file")
    parser.flag("--sample", "check only so many rows, and fetch nothing else", type=int, metavar="N")
    flags.add_json(parser)
    flags.add_workers(parser)
    flags.add_scheduler(parser)

    parser = add_command(diff, "List the poses that differ between two sets, from their indexes alone.")
    for name in ("old", "new"):
        parser.add_argument(name, help="a folder of shards, a URL or a Hub id, with @revision if need be")
    parser.flag("--split", "default: all")
    flags.add_token(parser)
    flags.add_json(parser)

    parser = add_command(unpack, "Write the files back, byte for byte.")
    flags.add_source(parser)
    parser.add_argument("dest")
    flags.add_poses(parser, "ids, names, or ranges such as 3-5; default: all")
    parser.flag("--split", "default: all, each but train in a folder of its name")
    parser.switch("--replace", "overwrite files that differ")

    parser = add_command(cache, "List, fill or clear the local cache.")
    parser.add_argument("action", nargs="?", default="list", help="list (default), fill or clear")
    parser.add_argument("source", nargs="?", help="the set to fill it with, or to clear; default for clear: all")
    parser.add_argument("--folder", help="default: $POSE_SHARDS_CACHE, or pose-shards in $HF_HOME or ~/.cache")
    parser.flag("--limit", "default: 20GB", default="20GB")
    parser.flag("--no-pixels", "keep fetched files only, not decoded images", action="store_false", dest="pixels")
    parser.flag("--split", "default: all")
    flags.add_access(parser)

    _add_check(add_command)
    _add_drawing(add_command)


def info(source: str, as_json: bool, **options: Any) -> None:
    from ..info import info, summary_text

    summary = info(flags.located(source, options))
    print(json.dumps(summary, indent=1) if as_json else summary_text(summary))


def verify(source: str, scheduler: str | None, as_json: bool, **options: Any) -> bool:
    from ..verify import verify

    located = flags.located(source, options)
    with flags.executor_at(scheduler) as executor:
        report = verify(located, **options, executor=executor, progress=not as_json)
    print(json.dumps(report.as_dict(), indent=1) if as_json else report)
    return report.ok


def diff(as_json: bool, **options: Any) -> None:
    from ..diff import diff

    changes = diff(**options)
    print(json.dumps(changes, default=vars, indent=1) if as_json else changes)


def unpack(source: str, dest: str, poses: list[str] | None, **options: Any) -> None:
    from ..unpack import unpack

    located = flags.located(source, options)
    print(f"{dest}: {counted(unpack(located, dest, flags.pose_list(poses), **options), 'file')}.")


def cache(action: str, source: str | None, **options: Any) -> None:
    from ..cache import run

    print(run(action, source, **options))


def _add_check(add_command: AddCommand) -> None:
    parser = add_command(check, "Check that cameras, keypoints, masks and depth agree.")
    flags.add_source(parser)
    flags.add_geometry(parser)
    parser.switch("--propose", "propose roles from names and shapes, also if some are declared")
    parser.switch("--save", "declare the geometry if it passes")
    parser.flag("--tolerance", "default: the geometry's, or 1. --save stores it", type=float, metavar="PIXELS")
    parser.flag("--sample", "check only so many rows", type=int, metavar="N")
    parser.flag("--split", "default: all")
    flags.add_json(parser)


def check(source: str, geometry: str | None, save: bool, as_json: bool, **options: Any) -> bool:
    from ...storage.address import Address
    from ...write.edits import declare
    from ...write.targets.destinations import target_at
    from ..check import check

    dest = target_at(Address.parse(source, options["revision"]), {"token": options["token"]}) if save else source
    located, given = flags.located(source, options), flags.geometry_in(geometry)
    if options["propose"] and given:
        raise UsageError("Choose one of --propose and --geometry.")
    report = check(located, given, **options, progress=not as_json)
    print(json.dumps(report.as_dict(), indent=1) if as_json else report)
    notes = sys.stderr if as_json else sys.stdout
    if save and report.ok and report.geometry:
        tolerance = report.geometry.tolerance if options["tolerance"] is None else options["tolerance"]
        declare(dest, dataclasses.replace(report.geometry, tolerance=tolerance))
    if save:
        print("The geometry is saved." if report.ok else "Nothing is saved.", file=notes)
    elif report.ok and (given or report.suggestion):
        print("--save stores this geometry.", file=notes)
    return report.ok


def _add_drawing(add_command: AddCommand) -> None:
    parser = add_command(show, "Draw a contact sheet of views by modalities.")
    flags.add_source(parser)
    parser.flag("--out", "default: sheet.png; further pages go to sheet_2.png and so on", default="sheet.png")
    flags.add_poses(parser, "ids, names, or ranges such as 3-5; default: the first pose")
    parser.flag("--keypoints", "draw just these, such as npz.keypoints2d; default: the declared geometry")
    parser.flag("--split", "default: the first")
    parser.flag("--tile-size", "the longer side of each image, in pixels; default: 160", type=int, default=160)

    parser = add_command(view, "Look at cameras, skeletons and depth in 3D, in the browser.")
    flags.add_source(parser)
    flags.add_geometry(parser)
    parser.flag("--port", "on 127.0.0.1; default: 8080, or the next free one", type=int, default=8080)
    parser.flag("--split", "the one to begin with; default: the first")
    parser.flag("--tolerance", "how many pixels a keypoint may be off; default: the set's, or 1", type=float)
    parser.switch("--no-browser", "only print the address")


def show(
    source: str,
    out: str,
    poses: list[str] | None,
    keypoints: str | None,
    split: str | None,
    tile_size: int,
    **options: Any,
) -> None:
    from ...read.reader import ShardReader
    from ...read.sheets import contact_sheet
    from ...shards.snapshot import open_snapshot

    located = flags.located(source, options)
    reader = ShardReader(located, split or next(iter(open_snapshot(located).filled)))
    files = contact_sheet.show(reader.row_table, flags.pose_list(poses), keypoints, reader.epoch, out, 1, tile_size)[1]
    print(f"Wrote {files[0]}." if len(files) == 1 else f"Wrote {len(files)} pages: {files[0]} to {files[-1]}.")


def view(
    source: str,
    geometry: str | None,
    port: int,
    split: str | None,
    tolerance: float | None,
    no_browser: bool,
    **options: Any,
) -> None:
    from ..view.viewer import Viewer

    viewer = Viewer(flags.located(source, options), flags.geometry_in(geometry), port, split, tolerance, wait=False)
    print(f"{source} is at {viewer.url}. Ctrl-C ends it.", flush=True)
    with contextlib.suppress(KeyboardInterrupt):
        if not no_browser and sys.stdin and sys.stdin.isatty():
            webbrowser.open(viewer.url)
        while True:
            time.sleep(3600)
    viewer.server.stop()
