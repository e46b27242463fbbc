"""What a branch holds now, and which of its poses a new version would drop."""

import posixpath
from collections.abc import Iterable, Mapping

from ..errors import ConflictError, abbreviate
from ..format import manifest as manifests
from ..format import shards_csv
from ..format.manifest import Manifest
from ..read import fetching
from ..shards import shard_set as shard_sets
from ..shards.indexed_shard import IndexedShard
from ..shards.scanned_shard import ScannedShard
from ..shards.shard import Shard
from ..storage.store import Store, tar_names
from .branch import Listed, Upload


class RemoteSet:
    def __init__(self, store: Store, files: Mapping[str, Listed]) -> None:
        self.store, self.files = store, files
        self.shards: dict[str, tuple[str, Shard]] = {}  # By path: the tars that readers get now, each with its split.
        self.own: set[str] = set()  # The other files that belong to this version.
        self.listed = False
        for folder in ("", "data/"):
            if folder + manifests.NAME in files:
                self.listed = not folder
                self._add_listed(folder)
                return
            if tars := tar_names(path for path in files if posixpath.dirname(path) == folder.rstrip("/")):
                self.shards = {path: ("train", ScannedShard(store, "", path)) for path in tars}
                return

    def _add_listed(self, root: str) -> None:
        for split in ("train", *self._manifest(root).splits):
            folder = root + shard_sets.folder_of(split)
            self.own |= {folder + manifests.NAME, folder + shards_csv.NAME}
            for entry in self._manifest(folder).shards:
                shard = IndexedShard(self.store, folder, entry)
                self.shards[shard.path] = split, shard
                self.own.add(folder + entry.index_name)

    def _manifest(self, folder: str) -> Manifest:
        if (manifest := shard_sets.read_manifest(self.store, folder)) is None:
            raise ConflictError(
                f"{self.store.label(folder + manifests.NAME)} is missing or belongs to another program."
            )
        return manifest

    def check_nothing_dropped(self, local: shard_sets.ShardSet, tars: Mapping[str, Upload]) -> None:
        """Only tars that differ are looked into, through their indexes where they have one."""
        at_risk = dict(self.shards)
        for path in tars.keys() & self.files.keys() - at_risk.keys():
            at_risk[path] = posixpath.dirname(path) or "train", ScannedShard(self.store, "", path)
        for split in sorted({split for split, _ in at_risk.values()}):
            ours = (
                {shard.entry.sha256: shard for shard in local.splits[split].shards if shard.entry}
                if split in local.splits
                else {}
            )
            theirs = {
                shard: shard.entry.sha256 if shard.entry else self.files[path].sha256
                for path, (each, shard) in at_risk.items()
                if each == split and not (path in tars and shard.entry is None and tars[path].equals(self.files[path]))
            }
            gone = [shard for shard, digest in theirs.items() if digest not in ours]
            fetching.load_indexes(gone)
            if gone and (dropped := _missing(gone, ours.values())):
                raise ConflictError(
                    f"{self.store.label()} has {len(dropped):,} poses in {split} that {local.source.label} lacks: "
                    f"{abbreviate(dropped)}. Nothing was changed. Fetch them first with `pose-shards pack "
                    f"{self.store.label()} FOLDER`, or drop them with delete_missing=True (--delete-missing)."
                )


def _missing(theirs: Iterable[Shard], ours: Iterable[Shard]) -> list[int | str]:
    wanted = {sample: name for shard in theirs for sample, name in _samples(shard).items()}
    for shard in ours:
        for sample, name in _samples(shard).items():
            if sample in wanted and wanted[sample] in (None, name):
                del wanted[sample]
    return list(wanted)


def _samples(shard: Shard) -> dict[int | str, int | None]:
    """Pose ids or keys. A named pose comes with its name's checksum: two folders can give one id to two names."""
    index = shard.index
    shard.release()
    if index.flat:
        return dict.fromkeys(index.views)
    named = index.checked and "name" in index.columns
    names = index.column("name") if named else None
    return {
        index.pose_of[line]: index.checksums[names[line]] if names and names[line] >= 0 else None
        for line in index.pose_starts[:-1]
    }
