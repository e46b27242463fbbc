"""The commands that write or change a set."""

import argparse
import dataclasses
from typing import Any

from ...errors import UsageError, at_least, counted
from . import flags
from .flags import AddCommand, Parser


def add_commands(add_command: AddCommand) -> None:
    parser = add_command(demo, "Draw a small animal from several cameras, and pack it.")
    parser.add_argument("dest", nargs="?", default="data", help="default: data")
    parser.flag("--poses", "default: 24", type=int, default=24, metavar="N")
    parser.switch("--recording", "write videos, a calibration and tracks for import-capture, and no shards")

    parser = add_command(pack, "Pack renders, or other shards, into shards.")
    parser.add_argument("src", help="a folder of pose_N/{modality}/{file}, or a shard set")
    flags.add_destination(parser)
    add_packing(parser)
    flags.add_visibility(parser)
    text = "make the table of small fields; default: only for a new remote set"
    parser.add_argument("--table", help=text, action=argparse.BooleanOptionalAction)
    parser.switch("--dry-run", "show the matches, orphans, gaps and shards, and write nothing")
    parser.flag("--revision", "the tag or the revision of a shard set to pack")

    parser = add_command(remove, "Remove poses, columns, or those columns of those poses.")
    flags.add_destination(parser)
    flags.add_poses(parser, "ids, names, or ranges such as 3-5")
    parser.add_argument("--column", "--columns", dest="columns", nargs="+", action="extend", metavar="NAME")
    parser.flag("--split", "default: wherever they are")
    parser.switch("--dry-run", "show the shards that would be rewritten, and write nothing")
    flags.add_workers(parser)

    parser = add_command(index, "Adopt or repair a folder of tars in place.")
    flags.add_destination(parser)
    parser.switch("--force", "accept tars that contradict a recorded checksum, and forget missing ones")
    parser.switch("--table", "also make the table of small fields; of a remote set, make only that")
    flags.add_workers(parser)

    parser = add_command(tag, "Name the latest version of a set, which keeps it. Without a name, list the tags.")
    flags.add_destination(parser)
    parser.add_argument("name", nargs="?", help="such as v1")
    parser.switch("--delete", "delete the tag")
    parser.flag("--revision", "tag this version, and not the latest")

    parser = add_command(restore, "Make a set equal to an earlier version.")
    flags.add_destination(parser)
    parser.add_argument("revision", help="a tag or a revision")

    _add_publishing_commands(add_command)


def add_packing(parser: Parser, layout: str = "webdataset on the Hub and tree elsewhere") -> None:
    flags.add_writing(parser, layout)
    parser.flag("--modalities", "pack only these", nargs="+", action="extend", metavar="NAME")
    example = "rgb='{pose}/{view}.png'"
    parser.pairs("--pattern", f"as in {example}, once for each modality", "MODALITY=TEMPLATE", example)
    flags.add_taken_ids(parser)
    text = "of shards, pack only these rows; a value may be a range, as in pose_id=0-9; repeat a field for several"
    parser.pairs("--where", text, "FIELD=VALUE", "npz.species=dog")
    parser.switch("--skip-unmatched", "leave out files that look like poses, and that no pose has")
    flags.add_exif(parser)
    flags.add_scheduler(parser)


def pack_options(
    modalities: list[str] | None,
    pattern: list[tuple[str, str]] | None,
    where: list[tuple[str, str]] | None,
    **options: Any,
) -> dict[str, Any]:
    """The flags of `add_packing` as `pack` takes them."""
    from ...read.queries import Typed

    templates = {modality: template.strip() for modality, template in pattern or ()}
    if len(templates) < len(pattern or ()):
        raise UsageError("A modality has two patterns. Use * where its paths differ, as in '{pose}/{view}.*'.")
    conditions: dict[str, list[Any]] = {}
    for field, value in where or ():
        conditions.setdefault(field, []).append(Typed(value))
    return options | {"modalities": flags.name_list(modalities), "pattern": templates or None, "where": conditions}


def demo(dest: str, poses: int, recording: bool) -> None:
    from ..demo import write_demo
    from ..demo_recording import write_recording

    if not recording:
        print(f"{dest}: {write_demo(dest, poses)}")
        return
    at_least("--poses", poses, 1)
    write_recording(dest, poses)
    print(f"{dest}: four cameras with {counted(poses, 'frame')} each. Next: pose-shards import-capture {dest} SHARDS")


def pack(src: str, dest: str, scheduler: str | None, dry_run: bool, **options: Any) -> None:
    from ...write.pack import pack

    options = pack_options(**options)
    with flags.executor_at(scheduler) as executor:
        report = pack(src, dest, **options, executor=executor, dry_run=dry_run, progress=not dry_run)
    flags.print_report(dest, report, dry_run)


def remove(dest: str, poses: list[str] | None, columns: list[str] | None, dry_run: bool, **options: Any) -> None:
    from ...write.edits import remove

    report = remove(
        dest, flags.pose_list(poses), flags.name_list(columns), **options, dry_run=dry_run, progress=not dry_run
    )
    flags.print_report(dest, report, dry_run)


def index(dest: str, **options: Any) -> None:
    from ...write.edits import index

    print(f"{dest}: indexed {counted(index(dest, **options, progress=True), 'shard')}.")


def tag(dest: str, name: str | None, delete: bool, revision: str | None, token: str | None) -> None:
    from ...write.versioning import tag, tags

    if name is not None:
        tagged = tag(dest, name, delete, revision=revision, token=token)
        print(f"{dest}: deleted the tag {name}." if delete else f"{dest}: {name} is the revision {tagged}.")
    elif delete or revision:
        raise UsageError("Give the name of the tag.")
    else:
        lines = [f"{each}  {tagged}" for each, tagged in tags(dest, token=token).items()]
        print("\n".join(lines) or f"{dest} has no tags.")


def restore(dest: str, revision: str, token: str | None) -> None:
    from ...write.versioning import restore

    print(f"{dest}: restored {revision}. Its revision is now {restore(dest, revision, token=token)}.")


def _add_publishing_commands(add_command: AddCommand) -> None:
    parser = add_command(publish, "Make a set on the Hugging Face Hub, or in a bucket, equal to a folder of shards.")
    parser.add_argument("folder")
    _add_publishing(parser)
    parser.switch("--replace", "also undo what was changed or removed on the remote set, where the folder differs")
    parser.flag("--layout", "default: as stored there, or else webdataset on the Hub", choices=("tree", "webdataset"))

    parser = add_command(pack_and_upload, "Pack renders and add them to a set on the Hugging Face Hub or in a bucket.")
    parser.add_argument("src", help="a folder of pose_N/{modality}/{file}")
    _add_publishing(parser)
    add_packing(parser, "webdataset")
    parser.flag("--shard-dir", "pack into this folder, and publish that; default: keep no local copy")


def _add_publishing(parser: Parser) -> None:
    parser.add_argument("repo_id", help="user/name, or s3://bucket/prefix")
    flags.add_visibility(parser)
    parser.flag("--revision", "the branch; default: main")
    parser.flag("--license", "the Hub's id of the licence, such as cc-by-4.0")
    parser.switch("--script-branch", "also publish the loading script for datasets 3.x, on the branch `script`")
    parser.switch("--delete-missing", "drop poses that are on the Hub and not here")
    parser.flag("--no-table", "make no table of small fields", action="store_false", dest="table")
    parser.switch("--dry-run", "show what would be packed and sent, and write nothing")
    flags.add_token(parser)


def publish(folder: str, **options: Any) -> None:
    from ...write.publish import publish

    print(publish(folder, **options, progress=True))


def pack_and_upload(src: str, shard_dir: str | None, scheduler: str | None, **options: Any) -> None:
    from ..pack_and_upload import Publishing, pack_and_upload

    how = Publishing(**{field.name: options.pop(field.name) for field in dataclasses.fields(Publishing)})
    options = pack_options(**options)
    with flags.executor_at(scheduler) as executor:
        packed, published = pack_and_upload(src, shard_dir, how, options | {"executor": executor})
    flags.print_report(shard_dir or how.repo_id, packed, how.dry_run)
    if published:
        print(published)
