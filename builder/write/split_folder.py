"""The folder of one split, and the protocol by which a change lands there. See docs/format.md."""

import contextlib
import copy
import glob
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..card import card
from ..errors import ConflictError, DamagedError, MissingError, UsageError, abbreviate
from ..format import manifest as manifests
from ..format import shards_csv
from ..format.manifest import Entry, Manifest
from ..shards import shard_set as shard_sets
from ..shards.indexed_shard import IndexedShard
from ..storage import local, owned_folder
from ..storage.local import PathLike, local_folder
from ..storage.local_store import LocalStore
from ..storage.owned_folder import OwnedFolder
from ..storage.source import Source
from .staging import staged_paths

_STAGING = ".staging"


def is_split_name(name: str) -> bool:
    return re.fullmatch(r"\w+", name, re.ASCII) is not None and name.lower() not in ("all", "index", "data")


def root_of(path: PathLike) -> str:
    """The folder of the root split: `path`, or its data/ if the shards are there."""
    folder = local_folder(path)
    for root in (folder, os.path.join(folder, "data")):
        listed = any(os.path.exists(os.path.join(root, name)) for name in (manifests.NAME, manifests.PENDING))
        if listed or LocalStore(root).tars(""):
            return root
    return folder


class SplitFolder:
    """Making one changes nothing. As a context manager it can be written to, unless it is `read_only`."""

    def __init__(self, path: PathLike, split: str = "train", read_only: bool = False) -> None:
        if not is_split_name(split):
            raise UsageError(f"{split!r} cannot name a split. Use letters, digits and _, and not all, index or data.")
        self.given, self.root, self._read_only = local_folder(path), root_of(path), read_only
        self.store = LocalStore(self.root)
        self._staging = OwnedFolder(os.path.join(self.root, _STAGING))
        self.staging, self._made = self._staging.path, False
        self._choose(split)

    def _choose(self, split: str) -> None:
        self.split, self.prefix = split, shard_sets.folder_of(split)
        self.path = os.path.normpath(os.path.join(self.root, self.prefix))

    def of_split(self, split: str) -> "SplitFolder":
        """Another split of the set, under this one's lock and with its staging folder."""
        other = copy.copy(self)
        other._choose(split)
        return other

    def manifest(self) -> Manifest | None:
        return shard_sets.read_manifest(self.store, self.prefix)

    def root_manifest(self) -> Manifest | None:
        return shard_sets.read_manifest(self.store, "")

    def manifests(self) -> dict[str, Manifest]:
        """Those of all splits by their prefixes, this split's first."""
        root = self.root_manifest()
        prefixes = dict.fromkeys((self.prefix, "", *(name + "/" for name in (root.splits if root else ()))))
        found = {prefix: shard_sets.read_manifest(self.store, prefix) if prefix else root for prefix in prefixes}
        return {prefix: manifest for prefix, manifest in found.items() if manifest}

    def shard(self, entry: Entry) -> IndexedShard:
        return IndexedShard(self.store, self.prefix, entry)

    def __enter__(self) -> "SplitFolder":
        if self._read_only:
            return self
        self._made = not os.path.lexists(self.root)
        with local.writing(self.root):
            os.makedirs(self.root, exist_ok=True)
        try:
            with self.lock():
                self._staging.make()
                for pending in self._pending_records():
                    self._complete(os.path.dirname(pending))
        except BaseException:
            self.__exit__(None)
            raise
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if self._read_only:
            return
        self._staging.give_up()
        with contextlib.suppress(OSError):
            with local.locked(os.path.join(self.root, ".lock")):
                if not self._pending_records():  # Else its tars are still staged, and the next writer completes it.
                    owned_folder.sweep(os.path.join(self.root, _STAGING))
            if error and self._made:
                os.rmdir(self.root)

    def _pending_records(self) -> list[str]:
        root = glob.escape(self.root)
        found = glob.glob(f"{root}/{manifests.PENDING}") + glob.glob(f"{root}/*/{manifests.PENDING}")
        return [path for path in found if self._pending(os.path.dirname(path))]

    def _pending(self, folder: str) -> Manifest | None:
        data = LocalStore(folder).read(manifests.PENDING)
        return None if data is None else manifests.loads(data, os.path.join(folder, manifests.PENDING))

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        held = contextlib.nullcontext() if self._read_only else local.locked(os.path.join(self.root, ".lock"))
        with local.writing(self.root), held:
            yield

    def finish(self, declared: Mapping[str, Any]) -> None:
        """After a commit: store what is `declared`, do what an earlier crash left undone, and write the card."""
        with self.lock():
            if not (manifest := self.settled()):
                if "geometry" not in declared or not (manifest := self.root_manifest()):
                    return
            elif (changed := self.declaring(manifest, declared)) != manifest:
                self.commit(changed)
            else:
                self._write_csv(self.path, manifest)
                self._tidy(self.path, manifest)
            root = self.root_manifest()
            if root and root.geometry != declared.get("geometry", root.geometry):
                self._land(self.root, replace(root, geometry=declared["geometry"]), [])
            if root and any(entry.split for entry in root.shards):
                return  # Our card could not say where these splits are. `datasets` finds them as it did before.
            with contextlib.suppress(MissingError):  # Every pose may have been removed.
                splits = shard_sets.open_set(Source(self.store)).filled
                card.write(
                    self.root, {name: each.manifest for name, each in splits.items() if each.manifest}, self.staging
                )

    def declaring(self, manifest: Manifest, declared: Mapping[str, Any]) -> Manifest:
        """This split's manifest with the declared values that belong in it."""
        return replace(
            manifest, **{key: value for key, value in declared.items() if key != "geometry" or not self.prefix}
        )

    # The methods below need the lock.

    def settled(self) -> Manifest | None:
        """This split's manifest, after the change of a writer that died has been completed."""
        if not self._read_only:
            self._complete(self.path)
        return self.manifest()

    def _complete(self, folder: str) -> None:
        if (pending := self._pending(folder)) is None:
            return
        store = LocalStore(folder)
        fitting = shard_sets.read_manifest(store, "")
        landed = {entry.sha256 for entry in fitting.shards} if fitting else set()
        any_staging = os.path.join(glob.escape(self.root), _STAGING, "*")
        for entry in pending.shards:
            if entry.sha256 not in landed and (staged := glob.glob(staged_paths(any_staging, entry)[0])):
                os.replace(staged[0], os.path.join(folder, entry.name))
        self._land(folder, shard_sets.read_manifest(store, "") or pending, [])

    def check_ours(self, manifest: Manifest, written: Collection[str] | None = None) -> None:
        """Refuse to overwrite another program's manifest, or an unlisted tar among `written`, by default any shard."""
        for folder in dict.fromkeys((self.root, self.path)):
            for name in (manifests.NAME, manifests.PENDING):
                data = LocalStore(folder).read(name)
                if data is not None and b'"format": "pose-shards"' not in data[:40] and _is_foreign(data):
                    raise ConflictError(f"{folder}/{name} belongs to another program. Move it, or use another folder.")
        if written is None:
            written = [name for name in self.store.tars(self.prefix) if re.fullmatch(r"shard_\d{5,}\.tar", name)]
        new = sorted(set(written) - {entry.name for entry in manifest.shards})
        if (manifest.shards or not self._read_only) and (
            unlisted := [name for name in new if os.path.lexists(os.path.join(self.path, name))]
        ):
            raise ConflictError(
                f"{self.path} has {abbreviate(unlisted)}, which its manifest does not list and which would be "
                "overwritten. Add it with `pose-shards index`, or move it away."
            )

    def commit(self, manifest: Manifest, indexes: Sequence[Entry] = (), tars: Sequence[Entry] = ()) -> None:
        """Move these staged indexes and tars in, and make `manifest` the split's."""
        self.check_ours(manifest, ())
        os.makedirs(os.path.join(self.path, "index"), exist_ok=True)
        for entry in indexes:
            os.replace(staged_paths(self.staging, entry)[1], os.path.join(self.path, entry.index_name))
        local.sync_folder(os.path.join(self.path, "index"))
        self._land(self.path, manifest, tars)

    def _land(self, folder: str, manifest: Manifest, tars: Sequence[Entry]) -> None:
        pending = os.path.join(folder, manifests.PENDING)
        local.replace(pending, manifests.dumps(manifest), self.staging)
        local.sync_folder(folder)
        for entry in tars:
            os.replace(staged_paths(self.staging, entry)[0], os.path.join(folder, entry.name))
        self._delete_emptied(folder, manifest)
        self._write_csv(folder, manifest)
        local.sync_folder(folder)
        os.replace(pending, os.path.join(folder, manifests.NAME))
        local.sync_folder(folder)
        self._tidy(folder, manifest)

    def _write_csv(self, folder: str, manifest: Manifest) -> None:
        rows = map(shards_csv.row_of, manifest.shards)
        local.replace(os.path.join(folder, shards_csv.NAME), shards_csv.dumps(rows), self.staging)

    def _delete_emptied(self, folder: str, manifest: Manifest) -> None:
        """The tars that the last manifest lists and this one does not."""
        with contextlib.suppress(DamagedError):
            last = manifests.loads(LocalStore(folder).read(manifests.NAME) or b"{}", "")
            for name in (
                {entry.name for entry in last.shards} - {entry.name for entry in manifest.shards} if last else ()
            ):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(os.path.join(folder, name))

    def _tidy(self, folder: str, manifest: Manifest) -> None:
        """Remove indexes that are out of use, and list the split in the root's manifest."""
        used = {os.path.basename(entry.index_name) for entry in manifest.shards}
        with contextlib.suppress(FileNotFoundError):
            for name in os.listdir(os.path.join(folder, "index")):
                if name not in used and re.search(r"\.[0-9a-f]{16}\.idx$", name):
                    os.unlink(os.path.join(folder, "index", name))
        if folder != self.root:
            self._complete(self.root)
            root = self.root_manifest() or Manifest(manifest.layout, manifest.poses_per_shard)
            if (split := os.path.basename(folder)) not in root.splits:
                self._land(self.root, replace(root, splits=tuple(sorted((*root.splits, split)))), [])


def _is_foreign(data: bytes) -> bool:
    """Whole JSON that is not our manifest. A file that is no JSON at all is taken for ours, damaged."""
    try:
        return manifests.loads(data, "") is None
    except DamagedError:
        return False
