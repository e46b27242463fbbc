"""The command that checks a set's geometry."""

import dataclasses
import json
import sys
from typing import Any

from ...errors import UsageError
from . import flags
from .flags import AddCommand


def add_commands(add_command: AddCommand) -> None:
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
    from ...write.declaring import declare
    from ..check import check

    token = options["token"]
    dest = flags.destination_of(source, options["revision"]) if save else source
    located, given = flags.located(source, options), flags.geometry_in(geometry)
    if options["propose"] and given:
        raise UsageError("Choose one of --propose and --geometry.")
    report = check(located, given, **options, progress=not as_json)
    print(json.dumps(report.as_dict(), indent=1) if as_json else report)
    notes = sys.stderr if as_json else sys.stdout
    if save and report.ok and report.geometry:
        tolerance = report.geometry.tolerance if options["tolerance"] is None else options["tolerance"]
        declare(dest, dataclasses.replace(report.geometry, tolerance=tolerance), token=token)
    if save:
        print("The geometry is saved." if report.ok else "Nothing is saved.", file=notes)
    elif report.ok and (given or report.suggestion):
        print("--save stores this geometry.", file=notes)
    return report.ok
