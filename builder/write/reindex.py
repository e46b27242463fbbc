"""`pose-shards index`: give a folder of tars its indexes and manifest where it lies. No tar changes."""

import os
from concurrent.futures import Executor
from dataclasses import replace

from ..errors import DamagedError, DecodeError, MissingError, NamingError, abbreviate, warn
from ..format import manifest as manifests
from ..format import tar
from ..format.manifest import Entry, Manifest
from ..naming.matching import natural
from ..shards import shard_set as shard_sets
from ..shards.shard import DATA_FAULTS, Record, Shard
from ..storage import local
from ..storage.local import LocalStore, PathLike
from ..storage.workers import Runner
from .destination import Destination, is_split_name, root_of
from .staging import staged_paths

_FORCE = "If the tars are right as they are, accept them with `pose-shards index --force`."


def index(
    folder: PathLike,
    force: bool = False,
    *,
    workers: int | None = None,
    executor: Executor | None = None,
    progress: bool | None = None,
) -> int:
    """Adopt or repair a folder of tars, with its splits. Returns the number of shards.

    A tar that is missing, or that contradicts the manifest or the CSV, is an error unless `force` is set.
    """
    root = root_of(folder)
    if not os.path.isdir(root):
        raise MissingError(f"{folder} does not exist.")
    # A split that has lost its manifest still has its indexes.
    inner = [
        each.name
        for each in os.scandir(root)
        if any(os.path.exists(os.path.join(each, name)) for name in (manifests.NAME, "index"))
    ]
    count = 0
    for split in ("train", *sorted(name for name in inner if is_split_name(name) and name != "train")):
        with Destination(root, split) as destination, Runner(workers, executor, progress) as runner, destination.lock():
            count += adopt(destination, runner, force)
    if not count:
        raise MissingError(f"{folder} holds no tar files, there or in data/. To make shards, run `pose-shards pack`.")
    return count


def adopt(destination: Destination, runner: Runner, force: bool) -> int:
    """Index every tar of a split, under the destination's lock."""
    store, prefix = destination.store, destination.prefix
    try:
        old, damaged = destination.settled(), False
    except DamagedError:
        old, damaged = None, True
    tars = store.tars(prefix)
    records = {entry.name: Record.of_entry(entry) for entry in old.shards} if old else {}
    try:
        rows = shard_sets.read_csv(store, prefix) or ({} if prefix else _csv_above(destination))
        records = {name: Record.of_row(row) for name, row in rows.items() if not old or name in tars} | records
    except DecodeError as error:
        if not (force or old):
            raise DecodeError(f"{destination.folder}: {error} {_FORCE}") from None
    faults = [
        f"{store.label(prefix + name)} is missing, and {records[name].by} lists it."
        for name in records
        if name not in tars
    ]
    splits = old.splits if old else ()
    kept = [name for name in splits if store.tars(name + "/")]
    faults += [f"The split {name} is missing, and the manifest lists it." for name in splits if name not in kept]
    faults = [] if force else faults
    shards = [
        Shard(store, prefix, name, None, None if force else records.get(name)) for name in sorted(tars, key=natural)
    ]
    found: dict[str, tuple[Entry, str | None, list[int]]] = {}
    jobs = [(shard, destination.staging, force) for shard in shards]
    for (shard, *_), result in runner.run(_index_one, jobs, len(jobs), "Indexing"):
        try:
            entry, layout, ids, remarks = result()
        except DATA_FAULTS as error:
            faults.append(str(error))
            continue
        found[shard.name] = entry, layout, ids
        for remark in remarks:
            warn(remark)
    if faults:
        raise DamagedError("\n".join([*sorted(faults), f"Nothing was changed. {'' if force else _FORCE}".strip()]))
    if not (found or old or damaged):
        return 0
    entries = [found[shard.name][0] for shard in shards]
    _check_together(destination, found)
    layouts = {layout for _, layout, _ in found.values()}
    manifest = replace(old or Manifest(), shards=(), splits=tuple(kept))
    if found:
        manifest = replace(manifest, layout=layouts.pop() if len(layouts) == 1 else None)
    destination.commit(manifest.with_shards(entries), entries)
    return len(entries)


def _csv_above(destination: Destination) -> dict[str, dict[str, str]]:
    above, name = os.path.split(destination.root)
    return shard_sets.read_csv(LocalStore(above), "data/") if name == "data" else {}


def _index_one(job: tuple[Shard, str, bool]) -> tuple[Entry, str | None, list[int], list[str]]:
    shard, staging, force = job
    remarks: list[str] = []
    if shard.record:
        shard.record = replace(shard.record, rows=None)  # The checksum decides. A count can be stale.
    found = shard.scan(True, remarks.append, trusted=force)
    shard.check_sha256(found.index.tar)
    file, data = shard.raw(), found.index.dumps()
    entry = found.entry(shard.name, file.size, data, tar.is_compressed(file.read(0, tar.BLOCK)))
    with local.writing(staging):
        local.write_synced(staged_paths(staging, entry)[1], data)
    if found.unreadable:
        remarks.append(f"{shard.label}: {abbreviate(found.unreadable)} cannot be decoded.")
    return entry, found.layout, [] if found.index.flat else found.index.pose_ids.tolist(), remarks


def _check_together(destination: Destination, found: dict[str, tuple[Entry, str | None, list[int]]]) -> None:
    flat = sorted(name for name, (_, _, ids) in found.items() if not ids)
    if flat and len(flat) < len(found):
        raise NamingError(
            f"In {destination.folder}, {abbreviate(flat)} hold no poses and other tars do. Keep them apart."
        )
    holders: dict[int, str] = {}
    for name, (_, _, ids) in sorted(found.items()):
        for pose in ids:
            if holders.setdefault(pose, name) != name:
                raise NamingError(
                    f"In {destination.folder}, pose {pose} is in both {holders[pose]} and {name}. Remove one."
                )
