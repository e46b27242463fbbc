"""What each command does. One that returns False has found a fault in the data."""

import contextlib
import json
import os
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from ..errors import MissingError, TransferError, UsageError, counted


def _taken(args: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names}


def _located(args: Namespace) -> Any:
    from ..storage.source import locate

    return locate(args.source, args.revision, args.token)


def _poses(args: Namespace) -> list[int | str] | None:
    return [pose for part in args.pose for pose in part] if args.pose else None


def _pack_options(args: Namespace) -> dict[str, Any]:
    if args.pattern and len(dict(args.pattern)) < len(args.pattern):
        raise UsageError("A modality has two patterns. Use * where its paths differ, as in '{pose}/{view}.*'.")
    modalities = args.modalities and [
        name.strip() for part in args.modalities for name in part.split(",") if name.strip()
    ]
    return {
        **_taken(args, "poses_per_shard", "layout", "split"),
        "modalities": modalities,
        "pattern": args.pattern and dict(args.pattern),
    }


@contextlib.contextmanager
def _executor(address: str | None) -> Iterator[Any]:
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
    from ..write import pack

    if args.dry_run:
        print(pack.preview(args.src, args.dest, **_pack_options(args)))
        return
    with _executor(args.scheduler) as executor:
        report = pack.pack(
            args.src,
            args.dest,
            **_pack_options(args),
            **_taken(args, "replace", "workers"),
            executor=executor,
            progress=True,
        )
    print(f"{args.dest}: {report}")


def index(args: Namespace) -> None:
    from ..write import reindex

    count = reindex.index(args.dir, args.force, workers=args.workers, progress=True)
    print(f"{args.dir}: indexed {counted(count, 'shard')}.")


def info(args: Namespace) -> None:
    from ..tools import info

    found = info.summary(_located(args))
    print(json.dumps(found, indent=1) if args.json else info.summary_text(found))


def verify(args: Namespace) -> bool:
    from ..tools.verify import verify

    with _executor(args.scheduler) as executor:
        report = verify(_located(args), **_taken(args, "decode", "workers"), executor=executor, progress=not args.json)
    print(json.dumps(report.as_dict(), indent=1) if args.json else report)
    return report.ok


def show(args: Namespace) -> None:
    from ..read.reader import ShardReader
    from ..shards import shard_set as shard_sets

    source = _located(args)
    ShardReader(source, args.split or next(iter(shard_sets.open_set(source).filled))).show(
        _poses(args), args.keypoints, args.out
    )
    print(f"Wrote {args.out}.")


def unpack(args: Namespace) -> None:
    from ..tools import unpack

    count = unpack.unpack(_located(args), args.dest, _poses(args), args.split, args.replace)
    print(f"{args.dest}: {counted(count, 'file')}.")


def publish(args: Namespace) -> None:
    from ..hub import publishing

    options = _taken(args, "private", "script_branch", "revision", "license", "dry_run", "delete_missing", "token")
    print(publishing.publish(args.dir, args.repo_id, **options, progress=True))


def pack_and_upload(args: Namespace) -> None:
    from ..format.manifest import Manifest
    from ..hub.branch import Branch
    from ..write import appending, destination

    _pack_options(args)
    appending.check_options(args.layout, args.poses_per_shard)
    branch = Branch(args.repo_id, args.revision, args.token)
    if not os.path.isdir(args.src):
        raise MissingError(f"{args.src} is no folder.")
    if not args.dry_run:
        branch.prepare(args.private)  # Hours of packing must not end at a missing token.
    with (
        contextlib.nullcontext(args.shard_dir)
        if args.shard_dir
        else tempfile.TemporaryDirectory(prefix="pose-shards-") as folder
    ):
        layout = args.layout or (destination.Destination(folder).root_manifest() or Manifest()).layout or "webdataset"
        pack(Namespace(**vars(args) | {"dest": folder, "layout": layout, "dry_run": False}))
        publish(Namespace(**vars(args), dir=folder))


def import_rec(args: Namespace) -> None:
    from ..convert import import_rec

    report = import_rec.import_rec(
        args.src, args.dest, **_taken(args, "poses_per_shard", "layout", "split", "replace", "workers"), progress=True
    )
    print(f"{args.dest}: {report}")


def export_rec(args: Namespace) -> None:
    from ..convert import export_rec

    count = export_rec.export_rec(_located(args), args.dest, args.sequential, args.column, args.split, args.replace)
    print(f"{args.dest}: {counted(count, 'image')}.")
