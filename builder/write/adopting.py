"""Giving tars their indexes and manifests where they are stored. No tar changes."""

import functools
import os
from dataclasses import replace

from ..errors import DamagedError, DecodeError, UsageError, abbreviate, warn
from ..format import manifest as manifests
from ..format import tar
from ..format.manifest import Entry, Manifest
from ..naming.matching import natural
from ..rows.stored_rows import check_together
from ..shards import shard_set as shard_sets
from ..shards.scanned_shard import ScannedShard
from ..shards.shard import DATA_FAULTS, Record
from ..storage import local
from ..storage.local_store import LocalStore
from ..storage.workers import Runner
from .split_folder import SplitFolder, is_split_name
from .staging import staged_paths

_FORCE = "If the tars are right as they are, accept them with `pose-shards index --force`."


def is_needed(folder: SplitFolder) -> bool:
    return any(each.settled() is None and each.store.tars(each.prefix) for each in (folder.of_split("train"), folder))


def adopt(folder: SplitFolder, runner: Runner, force: bool) -> int:
    """Index every tar of every split of a set, under its lock. Returns the number of shards."""
    # A split that has lost its manifest still has its indexes.
    inner = {
        each.name
        for each in os.scandir(folder.root)
        if is_split_name(each.name)
        and any(os.path.exists(os.path.join(each, name)) for name in (manifests.NAME, "index"))
    }
    found = _foreign_splits(folder, inner)
    if all(os.path.dirname(path) + "/" == (shard_sets.folder_of(split) or "/") for path, split in found.items()):
        inner, found = inner | set(found.values()), {}
    return sum(
        _adopt_split(folder.of_split(split), found if split == "train" else {}, runner, force)
        for split in ("train", *sorted((inner | {folder.split}) - {"train"}))
    )


def _foreign_splits(folder: SplitFolder, own: set[str]) -> dict[str, str]:
    """The split of each tar that a reader would find without a manifest, by its path from the root."""
    try:
        if (root := folder.root_manifest()) and root.poses_per_shard:
            return {}
    except DamagedError:
        return {}
    store, inside = (LocalStore(folder.given), "data/") if folder.root != folder.given else (folder.store, "")
    found = shard_sets.find_splits(store, inside, store.tars(inside))[0]
    paths = {
        path: split
        for split, each in found.items()
        for path in each
        if not path.startswith(tuple(f"{inside}{name}/" for name in own))
    }
    if len(paths) < sum(map(len, found.values())) and not own:
        raise UsageError(f"A tar of {store.label()} is in two splits. Fix the card, so that each is in one.")
    if outside := [path for path in paths if not path.startswith(inside)]:
        raise UsageError(f"{abbreviate(outside)} are outside {folder.root}, with the other tars. Move them into it.")
    return {path[len(inside) :]: split for path, split in paths.items()}


def _adopt_split(folder: SplitFolder, splits_of: dict[str, str], runner: Runner, force: bool) -> int:
    store, prefix = folder.store, folder.prefix
    try:
        old, damaged = folder.settled(), False
    except DamagedError:
        old, damaged = None, True
    listed = {entry.name: entry for entry in old.shards} if old else {}
    there = {name for name in listed if os.path.exists(store.label(prefix + name))}
    tars = sorted({*there, *(splits_of or store.tars(prefix))}, key=natural)
    records = {name: Record.of_entry(entry) for name, entry in listed.items()}
    try:
        rows = shard_sets.read_csv(store, prefix, tars) or ({} if prefix else _csv_above(folder))
        records = {name: Record.of_row(row) for name, row in rows.items() if not old or name in tars} | records
    except DecodeError as error:
        if not (force or old):
            raise DecodeError(f"{folder.path}: {error} {_FORCE}") from None
    faults = [
        f"{store.label(prefix + name)} is missing, and {record.by} lists it."
        for name, record in records.items()
        if not os.path.exists(store.label(prefix + name))
    ]
    splits = old.splits if old else ()
    kept = [name for name in splits if store.tars(name + "/") or store.read(f"{name}/{manifests.NAME}")]
    faults += [f"The split {name} is missing, and the manifest lists it." for name in splits if name not in kept]
    faults = [] if force else faults
    known_shards = {name: folder.shard(entry) for name, entry in listed.items()}
    shards = [ScannedShard(store, prefix, n, None if force else records.get(n), "", known_shards.get(n)) for n in tars]
    index_one = functools.partial(_index_one, folder.staging, force)
    found: dict[str, tuple[Entry, str | None, list[int]]] = {}
    for shard, result in runner.run(index_one, shards, "Indexing"):
        try:
            entry, layout, ids, remarks = result()
        except DATA_FAULTS as error:
            faults.append(str(error))
            continue
        known = listed.get(shard.name)
        split = splits_of.get(shard.name) or (known.split if known else None)
        entry = replace(entry, split=None if split == "train" else split, unknown=known.unknown if known else {})
        found[shard.name] = entry, layout, ids
        for remark in remarks:
            warn(remark)
    if faults:
        raise DamagedError("\n".join([*sorted(faults), f"Nothing was changed. {'' if force else _FORCE}".strip()]))
    if not (found or old or damaged):
        return 0
    entries = [found[name][0] for name in tars]
    for split in {entry.split for entry in entries}:
        check_together(
            {store.label(prefix + each.name): found[each.name][2] for each in entries if each.split == split}
        )
    layouts = {layout for _, layout, _ in found.values()}
    manifest = replace(old or Manifest(), splits=tuple(kept))
    if found:
        manifest = replace(manifest, layout=layouts.pop() if len(layouts) == 1 else None)
    if damaged:
        warn(f"The manifest of {folder.path} was damaged. If it had geometry or metadata, declare those again.")
    folder.commit(manifest.only(entries), entries)
    return len(entries)


def _csv_above(folder: SplitFolder) -> dict[str, dict[str, str]]:
    above, name = os.path.split(folder.root)
    return shard_sets.read_csv(LocalStore(above), "data/") if name == "data" else {}


def _index_one(staging: str, force: bool, shard: ScannedShard) -> tuple[Entry, str | None, list[int], list[str]]:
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
