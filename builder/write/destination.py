"""The folder that a writer changes, and the protocol by which a change lands. See docs/format.md."""

import contextlib
import glob
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..card import card
from ..errors import ConflictError, DamagedError, UsageError
from ..format import manifest as manifests
from ..format import shards_csv
from ..format.manifest import Entry, Manifest
from ..shards import shard_set as shard_sets
from ..shards.shard import Shard
from ..storage import local
from ..storage.local import LocalStore, PathLike, local_folder
from .staging import staged_paths

_STAGING = ".staging"


def is_split_name(name: str) -> bool:
    return re.fullmatch(r"\w+", name, re.ASCII) is not None and name.lower() not in ("all", "index", "data")


def root_of(path: PathLike) -> str:
    """The folder of the root split: `path`, or its data/ if the shards lie there."""
    folder = local_folder(path)
    for root in (folder, os.path.join(folder, "data")):
        listed = any(os.path.exists(os.path.join(root, name)) for name in (manifests.NAME, manifests.PENDING))
        if listed or LocalStore(root).tars(""):
            return root
    return folder


class Destination:
    """One split of a local set. Making one changes nothing; as a context manager, it can be written to."""

    def __init__(self, path: PathLike, split: str = "train") -> None:
        if not is_split_name(split):
            raise UsageError(f"{split!r} cannot name a split. Use letters, digits and _, and not all, index or data.")
        self.root, self.split = root_of(path), split
        self.store = LocalStore(self.root)
        self.prefix = shard_sets.folder_of(split)
        self.folder = os.path.normpath(os.path.join(self.root, self.prefix))
        self.staging = os.path.join(self.root, _STAGING, uuid.uuid4().hex)
        self._alive = contextlib.ExitStack()

    def manifest(self) -> Manifest | None:
        return shard_sets.read_manifest(self.store, self.prefix)

    def root_manifest(self) -> Manifest | None:
        return shard_sets.read_manifest(self.store, "")

    def shard(self, entry: Entry) -> Shard:
        return Shard(self.store, self.prefix, entry.name, entry)

    def has(self, name: str) -> bool:
        return os.path.lexists(os.path.join(self.folder, name))

    def root_split(self) -> "Destination":
        """The split `train`, under this destination's lock and with its staging folder."""
        root = Destination(self.root)
        root.staging = self.staging
        return root

    def __enter__(self) -> "Destination":
        with local.writing(self.root):
            os.makedirs(self.root, exist_ok=True)
        try:
            with self.lock():
                os.makedirs(self.staging)
                self._alive.enter_context(local.locked(os.path.join(self.staging, "alive")))
                for pending in self._pending_records():
                    self._complete(os.path.dirname(pending))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._alive.close()
        with contextlib.suppress(OSError), local.locked(os.path.join(self.root, ".lock")):
            if self._pending_records():
                return  # Its tars are still staged, and the next writer completes it.
            for staging in glob.glob(os.path.join(glob.escape(self.root), _STAGING, "*")):
                with contextlib.suppress(BlockingIOError), local.locked(os.path.join(staging, "alive"), wait=False):
                    shutil.rmtree(staging, ignore_errors=True)
            os.rmdir(os.path.join(self.root, _STAGING))

    def _pending_records(self) -> list[str]:
        root = glob.escape(self.root)
        found = glob.glob(f"{root}/{manifests.PENDING}") + glob.glob(f"{root}/*/{manifests.PENDING}")
        return [path for path in found if self._pending(os.path.dirname(path))]

    def _pending(self, folder: str) -> Manifest | None:
        data = LocalStore(folder).read(manifests.PENDING)
        return None if data is None else manifests.loads(data, os.path.join(folder, manifests.PENDING))

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        with local.writing(self.root), local.locked(os.path.join(self.root, ".lock")):
            yield

    # The methods below need the lock.

    def settled(self) -> Manifest | None:
        """This split's manifest, after the change of a writer that died has been completed."""
        self._complete(self.folder)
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

    def commit(self, manifest: Manifest, indexes: Sequence[Entry] = (), tars: Sequence[Entry] = ()) -> None:
        """Move these staged indexes and tars in, and make `manifest` the split's."""
        for folder in dict.fromkeys((self.root, self.folder)):
            for name in (manifests.NAME, manifests.PENDING):
                data = LocalStore(folder).read(name)
                if data is not None and _is_foreign(data):
                    raise ConflictError(f"{folder}/{name} belongs to another program. Move it, or use another folder.")
        os.makedirs(os.path.join(self.folder, "index"), exist_ok=True)
        for entry in indexes:
            os.replace(staged_paths(self.staging, entry)[1], os.path.join(self.folder, entry.index_name))
        local.sync_folder(os.path.join(self.folder, "index"))
        self._land(self.folder, manifest, tars)

    def _land(self, folder: str, manifest: Manifest, tars: Sequence[Entry]) -> None:
        pending = os.path.join(folder, manifests.PENDING)
        local.replace(pending, manifests.dumps(manifest), self.staging)
        local.sync_folder(folder)
        for entry in tars:
            os.replace(staged_paths(self.staging, entry)[0], os.path.join(folder, entry.name))
        self._write_csv(folder, manifest)
        local.sync_folder(folder)
        os.replace(pending, os.path.join(folder, manifests.NAME))
        local.sync_folder(folder)
        self._tidy(folder, manifest)

    def _write_csv(self, folder: str, manifest: Manifest) -> None:
        rows = map(shards_csv.row_of, manifest.shards)
        local.replace(os.path.join(folder, shards_csv.NAME), shards_csv.dumps(rows), self.staging)

    def refresh(self) -> None:
        """Bring everything that follows from the manifest up to date, whatever an earlier crash left undone."""
        if manifest := self.settled():
            self._write_csv(self.folder, manifest)
            self._tidy(self.folder, manifest)

    def _tidy(self, folder: str, manifest: Manifest) -> None:
        """Remove indexes that are out of use, list the split in the root's manifest, and write the card."""
        used = {os.path.basename(entry.index_name) for entry in manifest.shards}
        with contextlib.suppress(FileNotFoundError):
            for name in os.listdir(os.path.join(folder, "index")):
                if name not in used and re.search(r"\.[0-9a-f]{16}\.idx$", name):
                    os.unlink(os.path.join(folder, "index", name))
        if folder == self.root:
            root = manifest
        else:
            self._complete(self.root)
            root = self.root_manifest() or Manifest(manifest.layout, manifest.poses_per_shard)
            if (split := os.path.basename(folder)) not in root.splits:
                self._land(self.root, replace(root, splits=tuple(sorted((*root.splits, split)))), [])
                return
        # `index` repairs one split after the other, and the last one writes the card.
        with contextlib.suppress(DamagedError):
            splits = {"train": root} | {name: shard_sets.read_manifest(self.store, name + "/") for name in root.splits}
            card.write(self.root, {name: each for name, each in splits.items() if each and each.shards}, self.staging)


def _is_foreign(data: bytes) -> bool:
    """Whole JSON that is not our manifest. A file that is no JSON at all is taken for ours, damaged."""
    try:
        return manifests.loads(data, "") is None
    except DamagedError:
        return False
