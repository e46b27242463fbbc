"""The commands that publish."""

import dataclasses
from typing import Any

from . import flags, write_commands
from .flags import AddCommand, Parser


def add_commands(add_command: AddCommand) -> None:
    parser = add_command(publish, "Make a set on the Hugging Face Hub, or in a bucket, equal to a folder of shards.")
    parser.add_argument("folder")
    _add_publishing(parser)
    parser.switch("--replace", "also replace poses and settings whose remote content the folder never had")

    parser = add_command(pack_and_upload, "Pack renders and add them to a set on the Hugging Face Hub or in a bucket.")
    parser.add_argument("src", help="a folder of pose_N/{modality}/{file}")
    _add_publishing(parser)
    write_commands.add_packing(parser, "webdataset")
    parser.flag("--shard-dir", "pack into this folder, and publish that; default: keep no local copy")


def _add_publishing(parser: Parser) -> None:
    parser.add_argument("repo_id", help="user/name, or s3://bucket/prefix")
    parser.switch("--private", "make a new repo private")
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
    options = write_commands.pack_options(**options)
    with flags.executor_at(scheduler) as executor:
        packed, published = pack_and_upload(src, shard_dir, how, options | {"executor": executor})
    flags.print_report(shard_dir or how.repo_id, packed, how.dry_run)
    if published:
        print(published)
