"""`unpack`: the files of a set back on disk, byte for byte, and never outside the destination."""

import os
import posixpath
from collections.abc import Collection, Iterator

from ..errors import ConflictError, NamingError, UsageError, abbreviate
from ..naming import layouts
from ..read import fetching, subsets
from ..read.rows import Skipper, readable
from ..shards import shard_set as shard_sets
from ..shards.shard import Shard
from ..storage import local
from ..storage.local import PathLike, local_folder
from ..storage.source import Source, locate


def unpack(
    source: PathLike | Source,
    dest: PathLike,
    poses: Collection[int | str] | None = None,
    split: str | None = None,
    replace: bool = False,
) -> int:
    """Write the files of all or some poses as pose_N/{modality}/{file}, and return how many there are.

    Without `split`, each split but `train` goes to a folder of its name. A file that is there already must be the
    same, unless `replace`.
    """
    shard_set, root = shard_sets.open_set(locate(source)), local_folder(dest)
    splits = (
        {"": shard_set.split(split)}
        if split
        else {shard_sets.folder_of(name): each for name, each in shard_set.filled.items()}
    )
    shards = [
        (folder, shard)
        for folder, each in splits.items()
        for shard in readable(each.shards, Skipper("error"), poses is not None)
    ]
    ids = None if poses is None else _ids([shard for _, shard in shards], poses)
    if ids is not None:
        shards = [
            (folder, shard)
            for folder, shard in shards
            if (span := shard.pose_range) and any(span[0] <= n <= span[1] for n in ids)
        ]
        if absent := ids.difference(*(shard.index.pose_ids.tolist() for _, shard in shards)):
            raise UsageError(f"{shard_set.source.label} has no pose {abbreviate(sorted(absent))}.")
    count = 0
    for folder, shard in shards:
        paths = {member: _inside(root, folder, name, shard) for member, name in sorted(_files(shard, ids))}
        for _, member, get in fetching.ahead(((shard, member) for member in paths), lambda _, member: [member]):
            _write(paths[member], get(member), root, replace)
        count += len(paths)
        shard.release()
    return count


def _ids(shards: list[Shard], poses: Collection[int | str]) -> set[int]:
    try:
        return {subsets.pose_named(shards, pose) if isinstance(pose, str) else pose for pose in poses}
    except KeyError as error:
        raise UsageError(error.args[0]) from None


def _files(shard: Shard, poses: Collection[int] | None) -> Iterator[tuple[int, str]]:
    stored = shard.index.names()
    grouping = layouts.group(stored)
    for group in grouping.groups:
        if grouping.flat:
            yield from ((member, stored[member]) for member in group.members)
        elif poses is None or group.id in poses:
            try:
                tree, numbers = layouts.in_layout(group.match, "tree")
            except NamingError:
                tree, numbers = group.match, tuple(range(len(group.members)))
            files = zip(tree.names, numbers, strict=True)
            yield from ((group.members[at], f"{layouts.pose_key(group.id)}/{name}") for name, at in files)
    yield from ((member, stored[member]) for member in grouping.strays if poses is None)


def _inside(root: str, folder: str, name: str, shard: Shard) -> str:
    if ".." in name.split("/") or name.startswith("/") or "\0" in name:
        raise NamingError(
            f"{shard.label} has the member {name!r}, which would lie outside {root}. It was not unpacked."
        )
    return os.path.join(root, folder, posixpath.normpath(name))


def _write(path: str, data: bytes, root: str, replace: bool) -> None:
    real = os.path.realpath(root)
    if os.path.commonpath([real, os.path.realpath(path)]) != real:
        raise ConflictError(f"{path} leads through a link to a place outside {root}. Remove the link.")
    with local.writing(path):
        if os.path.lexists(path) and not replace:
            with open(path, "rb") as file:
                if file.read() == data:
                    return
            raise ConflictError(f"{path} exists with other content. Unpack into an empty folder, or pass --replace.")
        os.makedirs(os.path.dirname(path), exist_ok=True)
        # A file that a kill cut short must not pass for a render.
        part = os.path.join(os.path.dirname(path), f"._{os.getpid()}.part")
        with open(os.open(part, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o666), "wb") as out:
            out.write(data)
        os.replace(part, path)
