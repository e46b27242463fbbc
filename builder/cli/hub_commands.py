"""The commands that publish."""

import contextlib
import os
import tempfile
from argparse import Namespace

from ..errors import MissingError
from .commands import pack, pack_options, taken


def publish(args: Namespace) -> None:
    from ..hub import publishing

    options = taken(args, "private", "script_branch", "revision", "license", "dry_run", "delete_missing", "token")
    print(publishing.publish(args.dir, args.repo_id, **options, progress=True))


def pack_and_upload(args: Namespace) -> None:
    from ..format.manifest import Manifest
    from ..hub.branch import Branch
    from ..write import settings
    from ..write.split_folder import SplitFolder

    pack_options(args)
    settings.check_options(args.layout, args.poses_per_shard)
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
        layout = args.layout or (SplitFolder(folder).root_manifest() or Manifest()).layout or "webdataset"
        pack(Namespace(**vars(args) | {"dest": folder, "layout": layout, "dry_run": False}))
        publish(Namespace(**vars(args), dir=folder))
