"""The commands that check, show, import and export poses with their geometry."""

import contextlib
import json
import sys
import time
import webbrowser
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from ..errors import UsageError, counted
from .commands import executor_at, located, taken


def _geometry(args: Namespace) -> Any:
    from ..convert.geometry_file import read

    return read(args.geometry) if args.geometry else None


def check(args: Namespace) -> bool:
    from ..tools.check import check
    from ..write.declaring import declare

    source, geometry = located(args), _geometry(args)
    if args.save and not source.store.local:
        raise UsageError(f"--save needs a local folder, and {args.source} is remote. Declare it there, and publish.")
    if args.propose and geometry:
        raise UsageError("Choose one of --propose and --geometry.")
    report = check(source, geometry, **taken(args, "tolerance", "sample", "split", "propose"), progress=not args.json)
    print(json.dumps(report.as_dict(), indent=1) if args.json else report)
    if args.save and report.ok and report.geometry:
        declare(args.source, report.geometry)
    if args.save or (report.ok and (geometry or report.suggestion)):
        saved = "The geometry is saved." if report.ok else "Nothing is saved."
        print(saved if args.save else "--save stores this geometry.", file=sys.stderr if args.json else None)
    return report.ok


def view(args: Namespace) -> None:
    from ..read.reader import tables_of
    from ..tools.viewer import Viewer

    viewer = Viewer(next(iter(tables_of(located(args), args.split).values())), _geometry(args), args.port)
    print(f"{args.source} is at {viewer.url}. Ctrl-C ends it.", flush=True)
    with contextlib.suppress(KeyboardInterrupt):
        if not args.no_browser and sys.stdin and sys.stdin.isatty():
            webbrowser.open(viewer.url)
        while True:
            time.sleep(3600)
    viewer.server.stop()


def _import(args: Namespace, function: Callable[..., Any], **own: Any) -> None:
    options = taken(args, "dest", "poses_per_shard", "layout", "replace", "update", "renumber", "workers", "dry_run")
    options |= {"split": args.split} if args.split else {}
    with executor_at(args.scheduler) as executor:
        report = function(**own, **options, executor=executor, progress=not args.dry_run)
    print(report if args.dry_run else f"{args.dest}: {report}")


def import_coco(args: Namespace) -> None:
    from ..convert.import_coco import import_coco

    _import(args, import_coco, **taken(args, "annotations", "images"))


def import_table(args: Namespace) -> None:
    from ..convert.import_table import import_table

    if args.files and len(dict(args.files)) < len(args.files):
        raise UsageError("--files has one name twice. Give each column of files its own.")
    own = taken(args, "table", "root", "pose", "view", "sequence", "frame", "decimal")
    _import(args, import_table, **own, files=args.files and dict(args.files))


def import_nerf(args: Namespace) -> None:
    from ..convert.import_nerf import import_nerf

    _import(args, import_nerf, src=args.src)


def _export(args: Namespace, function: Callable[..., int]) -> None:
    count = function(located(args), args.dest, geometry=_geometry(args), **taken(args, "split", "category", "replace"))
    print(f"{args.dest}: {counted(count, 'image')}.")


def export_coco(args: Namespace) -> None:
    from ..convert.export_coco import export_coco

    _export(args, export_coco)


def export_yolo(args: Namespace) -> None:
    from ..convert.export_yolo import export_yolo

    _export(args, export_yolo)
