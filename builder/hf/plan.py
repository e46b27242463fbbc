"""From a shard set and the options of a load to its features and the streams of its splits."""

import os
import shutil
from dataclasses import dataclass
from typing import Any

import datasets

from ..errors import UsageError, abbreviate, one_of
from ..read.columns import Columns, outputs_of
from ..read.rows import Skipper, readable, schema_of
from ..shards import shard_set as shard_sets
from ..shards.shard import DATA_FAULTS, Shard
from ..storage import local
from ..storage.local import LocalStore
from ..storage.store import CHUNK
from .archive import IterArchive
from .encoded_rows import EncodedRowMaker
from .streams import Stream


@dataclass(eq=False)
class PoseShardsConfig(datasets.BuilderConfig):
    """The options of `load_dataset`, which describes them."""

    rows: str = "view"
    columns: Columns = None
    images: str = "pil"
    arrays: str = "numpy"
    decode: bool = True
    indexed: bool = True
    on_bad_files: str = "error"
    splits: tuple[str, ...] | None = None  # Only these are prepared.
    identity: str = ""  # Of the data and the package. It is here for the sake of the cache key.

    def check(self) -> None:
        one_of("rows", self.rows, ("view", "pose"))
        one_of("images", self.images, ("pil", "numpy"))
        one_of("arrays", self.arrays, ("numpy", "arrow"))
        Skipper(self.on_bad_files)


class Plan:
    def __init__(self, shard_set: shard_sets.ShardSet, config: PoseShardsConfig) -> None:
        config.check()
        self._set, self._config = shard_set, config
        self.listed = shard_set.splits["train"].manifest is not None
        if config.name == "per_shard":
            self.splits = {name: [shard] for name, shard in shard_set.per_shard().items()}
        else:
            self.splits = {name: split.shards for name, split in shard_set.filled.items()}
        if unknown := [name for name in config.splits or () if name not in self.splits]:
            raise UsageError(
                f"{shard_set.source.label} has no split {unknown[0]!r} in the config {config.name}. "
                f"It has {abbreviate(list(self.splits))}."
            )
        self.splits = {name: self.splits[name] for name in config.splits or self.splits}

    def maker(self, scanned: list[Shard]) -> EncodedRowMaker:
        """Without a manifest, the features come from the `scanned` tars."""
        schema = schema_of(self._set, scanned)
        manifest = next(iter(self._set.filled.values())).manifest
        flat = manifest.shards[0].pose_start is None if manifest else not scanned or scanned[0].pose_range is None
        if flat and self._config.rows == "pose":
            raise UsageError(
                f"rows='pose' needs folders such as pose_000012/ in the tars, and {self._set.source.label} has none."
            )
        return EncodedRowMaker(outputs_of(schema, self._config.columns, scanned), schema, flat, self._config)

    def streams(self, iter_archive: IterArchive, mirror: str | None) -> dict[str, Stream]:
        """`mirror` is a folder for copies of remote tars if the rows go to the cache, and None for a stream."""
        config, splits = self._config, self.splits
        by_pose, skipper = config.rows == "pose", Skipper(config.on_bad_files)
        deep = mirror is not None or config.arrays == "arrow"
        scanned: list[Shard] = []
        known = None
        if self.listed:
            splits = {
                name: readable(shards, skipper, by_pose) if config.indexed else shards
                for name, shards in splits.items()
            }
        elif self._set.source.store.local or deep:
            if mirror and not self._set.source.store.local:
                splits = {name: _mirrored(shards, mirror, skipper, by_pose) for name, shards in splits.items()}
            splits = {name: readable(shards, skipper, by_pose, deep) for name, shards in splits.items()}
            scanned = [shard for shards in splits.values() for shard in shards]
        else:
            # The first row must not wait for every tar. A tar that is skipped here is counted when its turn comes.
            for shard in (shard for shards in splits.values() for shard in shards):
                if scanned := _first(shard, skipper):
                    break
            known = frozenset(scanned[0].schema) if scanned and config.columns is None else None
        skipper.report()
        maker = self.maker(scanned)
        return {
            name: Stream(shards, maker, config.on_bad_files, iter_archive, known) for name, shards in splits.items()
        }

    def expected_rows(self) -> int | None:
        shards = [shard for shards in self.splits.values() for shard in shards]
        return (
            sum(shard.count(self._config.rows == "pose") for shard in shards)
            if all(shard.entry for shard in shards)
            else None
        )


def _first(shard: Shard, skipper: Skipper) -> list[Shard]:
    try:
        shard.scan()
    except DATA_FAULTS:
        if skipper.mode == "error":
            raise
        return []
    return [shard]


def _mirrored(shards: list[Shard], folder: str, skipper: Skipper, by_pose: bool) -> list[Shard]:
    copies = []
    for shard in shards:
        try:
            with local.writing(folder), open(os.path.join(folder, shard.name), "wb") as copy:
                shutil.copyfileobj(shard.raw().stream(), copy, CHUNK)
            copies.append(Shard(LocalStore(folder), "", shard.name, None, shard.record))
        except DATA_FAULTS as error:
            skipper.skip_shard(error, shard, by_pose)
    return copies


def rows_a_batch(streams: dict[str, Stream]) -> int:
    """How many rows Arrow writes at once. Its default of 1,000 would be gigabytes of clips."""
    sizes: list[Any] = [1]
    for stream in streams.values():
        for shard in stream.shards:
            if shard.entry or shard.scanned:
                total = shard.entry.bytes if shard.entry else sum(shard.index.sizes)
                sizes.append(total // shard.count(stream.maker.by_pose))
            else:
                sizes.append(1 << 20)
    return max(1, min(1000, (32 << 20) // max(sizes)))
