"""The commands that read a set and leave it as it is."""

import json
from typing import Any

from ...errors import counted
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
    parser.add_argument("--folder", "--dir", help="default: $POSE_SHARDS_CACHE, or pose-shards in $HF_HOME or ~/.cache")
    parser.flag("--limit", "default: 20GB", default="20GB")
    parser.flag("--no-pixels", "keep fetched files only, not decoded images", action="store_false", dest="pixels")
    parser.flag("--split", "default: all")
    flags.add_access(parser)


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
