"""From what a user names as a destination to its target."""

import os
from dataclasses import replace

from ...errors import MissingError, UsageError
from ...storage.address import Address, looks_like_hub_id
from ...storage.local import PathLike
from ..options import PackOptions
from .folder import FolderTarget
from .target import Target

Destination = PathLike | Address | Target


def target_at(dest: Destination, options: PackOptions) -> Target:
    """Return the target of a local path, of hf://datasets/user/repo[@branch] or of s3://bucket/prefix."""
    if isinstance(dest, Target):
        return dest
    if not isinstance(dest, Address):
        _refuse_if_hub_was_meant(dest)
        dest = Address.parse(dest, bare_id="folder")
    if dest.on_hub and not dest.folder and not dest.tar:
        from .hub import HubTarget

        address = replace(dest, revision=None) if dest.revision == "main" else dest
        return HubTarget(address, options.get("token"), options.get("private"), options.get("progress"))
    if dest.revision:
        raise UsageError(
            "Only the latest version can be changed, and only the Hub has branches. Leave out the revision."
        )
    if dest.kind == "folder":
        return FolderTarget(dest.location)
    if dest.is_bucket and not dest.tar:
        from .bucket import BucketTarget

        return BucketTarget(dest, options.get("storage_options"), options.get("progress"))
    raise UsageError(
        f"{dest.name} cannot be written to. A write needs a place with conditional writes: a local "
        "folder, hf://datasets/user/repo[@branch], or s3://bucket/prefix. Pack into a folder, and copy that."
    )


def refuse_bare_hub_id(dest: Destination) -> None:
    """For the calls that change an existing set. Readers take user/repo for the Hub, so people try it here too."""
    if looks_like_hub_id(dest):
        raise MissingError(f"There is no folder {dest}. To change a set on the Hub, give hf://datasets/{dest}.")


def _refuse_if_hub_was_meant(dest: PathLike) -> None:
    """A new folder user/repo would from then on be read in the place of the Hub's set of that name."""
    if looks_like_hub_id(dest) and not os.path.lexists(os.path.dirname(dest)):
        import huggingface_hub

        if huggingface_hub.get_token():
            raise UsageError(
                f"{dest} could be a repo or a new folder. To write to the Hub, give hf://datasets/{dest}. To write "
                f"to a folder, give ./{dest}."
            )
