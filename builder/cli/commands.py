"""What each command does. One that returns False has found a fault in the data."""

import contextlib
import json
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from ..errors import TransferError, UsageError, counted


def taken(args: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names}


def located(args: Namespace) -> Any:
    from ..storage.source import locate

    return locate(args.source, args.revision, args.token)


def _poses(args: Namespace) -> list[int | str] | None:
    return [pose for part in args.pose for pose in part] if args.pose else None


def _listed(parts: list[str] | None) -> list[str] | None:
    return parts and [name.strip() for part in parts for name in part.split(",") if name.strip()]


def pack_options(args: Namespace) -> dict[str, Any]:
    if args.pattern and len(dict(args.pattern)) < len(args.pattern):
        raise UsageError("A modality has two patterns. Use * where its paths differ, as in '{pose}/{view}.*'.")
    return {
        **taken(args, "poses_per_shard", "layout", "split"),
        "modalities": _listed(args.modalities),
        "pattern": args.pattern and dict(args.pattern),
    }


@contextlib.contextmanager
def executor_at(address: str | None) -> Iterator[Any]:
    if address is None:
        yield None
        return
    try:
        import distributed
    except ImportError:
        raise UsageError("--scheduler needs Dask: install pose-shards with the extra `dask`.") from None
    try:
        client = distributed.Client(address, timeout=10)
    except (OSError, ValueError) as error:
        raise TransferError(f"No Dask scheduler answers at {address}: {error}.") from None
    with client:
        yield client.get_executor(pure=False)


def demo(args: Namespace) -> None:
    from ..tools.demo import write_demo

    print(f"{args.dest}: {write_demo(args.dest, args.poses)}")


def pack(args: Namespace) -> None:
    from ..read.queries import Typed
    from ..write.pack import pack

    where: dict[str, list[str]] = {}
    for field, value in args.where or ():
        where.setdefault(field, []).append(Typed(value))
    options = pack_options(args) | taken(args, "replace", "update", "renumber", "workers", "dry_run")
    options |= taken(args, "revision", "token") if args.command == "pack" else {}
    with executor_at(args.scheduler) as executor:
        report = pack(args.src, args.dest, **options, where=where, executor=executor, progress=not args.dry_run)
    print(report if args.dry_run else f"{args.dest}: {report}")


def remove(args: Namespace) -> None:
    from ..write import edits

    options = taken(args, "split", "dry_run", "workers")
    report = edits.remove(args.dir, _poses(args), _listed(args.columns), **options, progress=not args.dry_run)
    print(report if args.dry_run else f"{args.dir}: {report}")


def diff(args: Namespace) -> None:
    from ..tools.diff import diff

    found = diff(args.old, args.new, split=args.split, token=args.token)
    print(json.dumps(found, default=vars, indent=1) if args.json else found)


def index(args: Namespace) -> None:
    from ..write import edits

    count = edits.index(args.dir, args.force, workers=args.workers, progress=True)
    print(f"{args.dir}: indexed {counted(count, 'shard')}.")


def cache(args: Namespace) -> None:
    from ..tools import cache

    print(cache.run(args.action, args.source, **taken(args, "folder", "limit", "pixels", "split", "revision", "token")))


def info(args: Namespace) -> None:
    from ..tools import info

    found = info.info(located(args))
    print(json.dumps(found, indent=1) if args.json else info.summary_text(found))


def verify(args: Namespace) -> bool:
    from ..tools.verify import verify

    with executor_at(args.scheduler) as executor:
        report = verify(located(args), **taken(args, "decode", "workers"), executor=executor, progress=not args.json)
    print(json.dumps(report.as_dict(), indent=1) if args.json else report)
    return report.ok


def show(args: Namespace) -> None:
    from ..read import contact_sheet
    from ..read.reader import ShardReader
    from ..shards import shard_set as shard_sets

    source = located(args)
    reader = ShardReader(source, args.split or next(iter(shard_sets.open_set(source).filled)))
    files = contact_sheet.show(reader.row_table, _poses(args), args.keypoints, 0, args.out, 1)[1]
    print(f"Wrote {files[0]}." if len(files) == 1 else f"Wrote {len(files)} pages: {files[0]} to {files[-1]}.")


def unpack(args: Namespace) -> None:
    from ..tools import unpack

    count = unpack.unpack(located(args), args.dest, _poses(args), args.split, args.replace)
    print(f"{args.dest}: {counted(count, 'file')}.")


def import_rec(args: Namespace) -> None:
    from ..convert import import_rec

    report = import_rec.import_rec(
        args.src, args.dest, **taken(args, "poses_per_shard", "layout", "split", "replace", "workers"), progress=True
    )
    print(f"{args.dest}: {report}")


def export_rec(args: Namespace) -> None:
    from ..convert import export_rec

    count = export_rec.export_rec(located(args), args.dest, args.sequential, args.column, args.split, args.replace)
    print(f"{args.dest}: {counted(count, 'image')}.")
