"""The commands that publish."""

import contextlib
import os
import tempfile
from typing import Any

from ..errors import MissingError
from . import flags, write_commands
from .flags import AddCommand, Parser


def add_commands(add_command: AddCommand) -> None:
    parser = add_command(publish, "Send shards to the Hugging Face Hub.")
    parser.add_argument("folder")
    _add_publishing(parser)

    parser = add_command(pack_and_upload, "Pack renders and publish them to the Hugging Face Hub.")
    parser.add_argument("src", help="a folder of pose_N/{modality}/{file}")
    _add_publishing(parser)
    write_commands.add_packing(parser, "webdataset")
    parser.flag("--shard-dir", "keep the shards here, which a rerun then need not pack; default: a temporary folder")


def _add_publishing(parser: Parser) -> None:
    parser.add_argument("repo_id", help="user/name")
    parser.switch("--private", "make a new repo private")
    parser.flag("--revision", "the branch; default: main")
    parser.flag("--license", "the Hub's id of the licence, such as cc-by-4.0")
    parser.switch("--script-branch", "also publish the loading script for datasets 3.x, on the branch `script`")
    parser.switch("--delete-missing", "drop poses that are on the Hub and not here")
    parser.switch("--dry-run", "show what would be sent, and send nothing")
    flags.add_token(parser)


def publish(folder: str, **options: Any) -> None:
    from ..hub.publishing import publish

    print(publish(folder, **options, progress=True))


def pack_and_upload(src: str, shard_dir: str | None, **options: Any) -> None:
    from ..format.manifest import Manifest
    from ..hub.branch import Branch
    from ..write import settings
    from ..write.split_folder import SplitFolder

    names = "repo_id", "private", "revision", "license", "script_branch", "delete_missing", "dry_run", "token"
    publishing = {name: options.pop(name) for name in names}
    write_commands.pack_options(**options)
    settings.check_options(options["layout"], options["poses_per_shard"])
    branch = Branch(publishing["repo_id"], publishing["revision"], publishing["token"])
    if not os.path.isdir(src):
        raise MissingError(f"{src} is no folder.")
    if not publishing["dry_run"]:
        branch.prepare(publishing["private"])  # Hours of packing must not end at a missing token.
    with contextlib.nullcontext(shard_dir) if shard_dir else tempfile.TemporaryDirectory() as folder:
        stored = SplitFolder(folder).root_manifest() or Manifest()
        options["layout"] = options["layout"] or stored.layout or "webdataset"
        write_commands.pack(src, folder, dry_run=False, **options)
        publish(folder, **publishing)
