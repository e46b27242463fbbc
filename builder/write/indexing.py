"""`index`: rebuilding what is derived from the tars."""

import os
from concurrent.futures import Executor
from typing import Any

from ..errors import MissingError, UsageError
from ..storage.local import PathLike
from . import adopting
from .targets.destinations import refuse_bare_hub_id
from .targets.folder import FolderTarget
from .transaction import Transaction


def index(
    folder: PathLike,
    force: bool = False,
    *,
    table: bool = False,
    workers: int | None = None,
    executor: Executor | None = None,
    progress: bool | None = None,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
) -> int:
    """Adopt or repair a folder of tars, with its splits. No tar changes.

    Args:
        folder: A local folder. With `table`, it can also be hf://datasets/user/repo[@branch] or s3://bucket/prefix,
            where only the table is made.
        force: Accept tars that contradict the manifest or the CSV, and forget missing ones.
        table: Also make the table of small fields. One that exists is rebuilt in a local folder in any case.
        workers: The number of processes. By default, one for each core.
        executor: Runs the work in the place of those processes.
        progress: Whether to show a progress bar. By default, only on a terminal.
        token: The token for the Hub.
        storage_options: The options of s3fs.

    Returns:
        The number of shards.

    Raises:
        DamagedError: A tar is missing, or contradicts the manifest or the CSV.
        MissingError: There are no tars.
    """
    refuse_bare_hub_id(folder)
    change = Transaction(
        folder, workers=workers, executor=executor, progress=progress, token=token, storage_options=storage_options
    )
    target = change.target
    if isinstance(target, FolderTarget):
        if not os.path.isdir(target.given):
            raise MissingError(f"{folder} does not exist.")
    elif not table or force:
        raise UsageError(f"{folder} is remote, so only its table can be rebuilt there. Pass --table, and no --force.")
    else:
        target.existing_head()
    with change:
        if isinstance(target, FolderTarget) and not adopting.adopt(target, change.runner, force):
            change.commit()
            raise MissingError(
                f"{folder} holds no tar files, there or in data/. To make shards, run `pose-shards pack`."
            )
        head = target.head()
        if table or change.landing.has_table(head):
            change.rebuild_table()
        change.commit()
    return sum(len(manifest.shards) for manifest in head.manifests.values())
