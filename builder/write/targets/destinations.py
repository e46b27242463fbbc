"""From what a user names as a destination to its target."""

import os
from typing import Any

from ...errors import MissingError, UsageError, warn
from ...storage.local import PathLike
from ...storage.source import hub_address, is_hub_id
from .folder import FolderTarget
from .target import Target

Destination = PathLike | Target


def target_at(
    dest: Destination,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
    progress: bool | None = None,
    private: bool = False,
) -> Target:
    """A local path, hf://datasets/user/repo[@branch] or s3://bucket/prefix. `private` is for a new repo."""
    if isinstance(dest, Target):
        return dest
    text = os.fspath(dest).removeprefix("file://")
    if "://" not in text:
        return FolderTarget(text)
    address = hub_address(text)
    if address and not address.path:
        from .hub import HubTarget

        return HubTarget(address.repo_id, address.revision, token, private, progress)
    if text.startswith(("s3://", "s3a://")):
        from .bucket import BucketTarget

        return BucketTarget(text, storage_options, progress)
    raise UsageError(
        f"{text.partition('?')[0]} cannot be written to. A write needs a place with conditional writes: a local "
        "folder, hf://datasets/user/repo[@branch], or s3://bucket/prefix. Pack into a folder, and copy that."
    )


def refuse_bare_hub_id(dest: Destination) -> None:
    """For the calls that change an existing set. Readers take user/repo for the Hub, so people try it here too."""
    if isinstance(dest, str) and is_hub_id(dest):
        raise MissingError(f"There is no folder {dest}. To change a set on the Hub, give hf://datasets/{dest}.")


def warn_if_hub_was_meant(dest: Destination) -> None:
    """A new folder user/repo would from then on be read in the place of the Hub's set of that name."""
    if isinstance(dest, str) and is_hub_id(dest) and not os.path.lexists(os.path.dirname(dest)):
        import huggingface_hub

        if huggingface_hub.get_token():
            warn(
                f"{dest} will be a local folder, which from here hides any set of that name on the Hub. To write to "
                f"the Hub, give hf://datasets/{dest}. To write locally without this warning, give ./{dest}."
            )
