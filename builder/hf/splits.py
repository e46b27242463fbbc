"""From a shard set and the options of a load to the stream of each split."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from ..errors import UsageError, abbreviate
from ..read.opening import check_choices
from ..rows.skipping import Skipper
from ..rows.stored_rows import StoredRows, describe, readable
from ..shards.scanned_shard import ScannedShard
from ..shards.shard import DATA_FAULTS, Shard
from ..shards.shard_set import ShardSet
from . import remote_archive
from .archive import IterArchive
from .streams import TableStream, TarStream

if TYPE_CHECKING:
    from .builder import PoseShardsConfig


def _chosen(shard_set: ShardSet, config: "PoseShardsConfig") -> dict[str, list[Shard]]:
    if config.name == "per_shard":
        splits = {name: [shard] for name, shard in shard_set.per_shard().items()}
    else:
        splits = {name: split.shards for name, split in shard_set.filled.items()}
    if unknown := [name for name in config.splits or () if name not in splits]:
        raise UsageError(
            f"{shard_set.source.label} has no split {unknown[0]!r} in the config {config.name}. "
            f"It has {abbreviate(list(splits))}."
        )
    return {name: splits[name] for name in config.splits or splits}


def _table(shard_set: ShardSet, config: "PoseShardsConfig", shards: Sequence[Shard]) -> StoredRows:
    return StoredRows(shard_set.source, "train", config.read_options, describe(shard_set, None, shards))


def listed_table(shard_set: ShardSet, config: "PoseShardsConfig") -> StoredRows | None:
    """A table with no rows and the columns that the manifests give, if there are manifests."""
    _chosen(shard_set, config)
    return _table(shard_set, config, []) if shard_set.splits["train"].manifest else None


def streams(
    shard_set: ShardSet, config: "PoseShardsConfig", iter_archive: IterArchive, caching: bool
) -> dict[str, TableStream]:
    """With `caching`, every row is about to be written to the Arrow cache."""
    splits, store = _chosen(shard_set, config), shard_set.source.store
    by_pose, skipper = config.rows == "pose", Skipper(config.on_bad_files)
    listed, deep = shard_set.splits["train"].manifest is not None, caching or config.arrays == "arrow"
    every = [shard for shards in splits.values() for shard in shards]
    for shard in every if caching and not store.local else ():
        shard.copies = shard.copies or store.scratch  # It is read twice: for the features, and for the rows.
    heads: dict[Shard, list[bytes]] = {}
    lazily = not config.is_ordered and (not config.indexed if listed else not (store.local or deep))
    if lazily:
        # The first row must not wait for every tar. A tar that is skipped here is counted when its turn comes.
        seen = [] if listed else _first(shard_set, config, every, iter_archive, heads)
    else:
        splits = {name: readable(shards, skipper, by_pose, deep and not listed) for name, shards in splits.items()}
        seen = [shard for shards in splits.values() for shard in shards]
    skipper.report()
    like = _table(shard_set, config, every[:1] if lazily and listed and config.views else seen)
    check_choices(like)
    encoder, found = config.encoder(like), dict[str, TableStream]()
    for name, shards in splits.items():
        table = StoredRows(like.source, name, like.options, like.opened._replace(shards=shards))
        if config.is_ordered or all(shard.entry and not shard.entry.compressed for shard in shards):
            found[name] = TableStream(table.with_views(), encoder, config.on_bad_files)
        else:
            fixed = lazily and not listed and config.columns is None
            head = {at: heads[shard] for at, shard in enumerate(shards) if shard in heads}
            found[name] = TarStream(table, encoder, config.on_bad_files, shards, iter_archive, fixed, head)
    return found


def _first(
    shard_set: ShardSet,
    config: "PoseShardsConfig",
    shards: Iterable[Shard],
    iter_archive: IterArchive,
    heads: dict[Shard, list[bytes]],
) -> list[Shard]:
    """The start of the first tar that can be read, or all of that tar if its start is not enough."""
    for shard in shards:
        assert isinstance(shard, ScannedShard)
        try:
            if not shard.copies:
                try:
                    piece, head = remote_archive.first_piece(shard, iter_archive, config.rows == "pose")
                    config.encoder(table := _table(shard_set, config, [piece]))
                    check_choices(table)
                    heads[shard] = head
                    return [piece]
                except (remote_archive.Scattered, UsageError):
                    pass
            shard.scan()
            return [shard]
        except DATA_FAULTS:
            if config.on_bad_files == "error":
                raise
    return []


def expected_rows(shard_set: ShardSet, config: "PoseShardsConfig") -> int | None:
    shards = [shard for each in _chosen(shard_set, config).values() for shard in each]
    known = config.views is None and all(shard.entry for shard in shards)
    return sum(shard.count(config.rows == "pose") for shard in shards) if known else None


def rows_a_batch(streams: Iterable[TableStream]) -> int:
    """How many rows Arrow writes at once. Its default of 1,000 would be gigabytes of clips."""
    largest = 1
    for stream in streams:
        table = stream.table
        frames = len(table.locate(0, 0, ()).row["frames"]) if "frames" in table.fixed and len(table) else 1
        for shard in stream.shards:
            size = shard.entry.bytes if shard.entry else sum(shard.index.sizes) if shard.has_index else None
            largest = max(largest, 1 << 20 if size is None else frames * size // shard.count("views" in table.fixed))
    return max(1, min(1000, (32 << 20) // largest))
