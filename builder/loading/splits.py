"""From a shard set and the options of a load to the stream of each split."""

import contextlib
import math
from collections.abc import Iterable, Sequence

from ..errors import SetupError, UsageError, abbreviate
from ..format import takes
from ..read.opening import check_choices
from ..read.rows.options import Skipper
from ..read.rows.row_table import RowKind
from ..read.rows.stored_rows import StoredRows, readable
from ..shards import sequential
from ..shards.scanned_shard import ScannedShard
from ..shards.sequential import IterArchive
from ..shards.shard import DATA_FAULTS, Shard
from ..shards.snapshot import Snapshot
from .config import PoseShardsConfig
from .streams import TableStream, TarStream

_BATCH_BYTES = 32 << 20
_MOST_ROWS_A_BATCH = 1000
_UNKNOWN_ROW_BYTES = 1 << 20


def _chosen_splits(snapshot: Snapshot, config: PoseShardsConfig) -> dict[str, list[Shard]]:
    if config.name == "per_shard":
        splits = {name: [shard] for name, shard in snapshot.per_shard().items()}
    else:
        splits = {name: split.shards for name, split in snapshot.filled.items()}
    for name in config.splits or ():
        if name not in splits:
            raise UsageError(
                f"{snapshot.source.label} has no split {name!r} in the config {config.name}. "
                f"It has {abbreviate(list(splits))}."
            )
    return {name: splits[name] for name in config.splits or splits}


def _all_shards(splits: dict[str, list[Shard]]) -> list[Shard]:
    return [shard for shards in splits.values() for shard in shards]


def _has_manifests(snapshot: Snapshot) -> bool:
    return snapshot.splits["train"].manifest is not None


def _table(snapshot: Snapshot, config: PoseShardsConfig, shards: Sequence[Shard]) -> StoredRows:
    return StoredRows.of_shards(snapshot, "train", config.checked(), shards)


def listed_table(snapshot: Snapshot, config: PoseShardsConfig) -> StoredRows | None:
    """A table with no rows and the columns that the manifests give, if there are manifests."""
    _chosen_splits(snapshot, config)
    return _table(snapshot, config, []) if _has_manifests(snapshot) else None


def streams(
    snapshot: Snapshot, config: PoseShardsConfig, iter_archive: IterArchive, caching: bool
) -> dict[str, TableStream]:
    """With `caching`, every row is about to be written to the Arrow cache."""
    splits, store = _chosen_splits(snapshot, config), snapshot.source.store
    has_manifests = _has_manifests(snapshot)
    needs_all_types = not has_manifests and (caching or config.arrays == "arrow")
    if caching and not store.local:
        for shard in _all_shards(splits):
            shard.copies = shard.copies or store.scratch  # It is read twice: for the features, and for the rows.

    # Which shards tell what the rows look like. Where it can be helped, the first row must not wait for every tar.
    head: list[bytes] = []
    first_tar: Shard | None = None
    knows_only_first = not (config.is_ordered or has_manifests or store.local or needs_all_types)
    if knows_only_first:
        examples, first_tar, head = _first_readable(snapshot, config, _all_shards(splits), iter_archive)
        knows_only_first = not any(takes.COLUMN in shard.index.columns for shard in examples)
    if has_manifests and not config.indexed and not config.is_ordered:
        examples = _all_shards(splits)[:1] if config.views else []
    elif not knows_only_first:
        skipper = Skipper(config.on_bad_files)
        for name, shards in splits.items():
            splits[name] = readable(shards, skipper, config.rows == "pose", deep=needs_all_types)
        skipper.report()
        examples = _all_shards(splits)
    template = _table(snapshot, config, examples)
    check_choices(template)
    encoder = config.encoder(template)

    by_split: dict[str, TableStream] = {}
    for name, shards in splits.items():
        table = template.with_shards(shards, name)
        if config.is_ordered or table.has_takes or all(shard.entry and not shard.entry.compressed for shard in shards):
            by_split[name] = TableStream(table.with_views(), encoder, config.on_bad_files)
        else:
            heads = {number: head for number, shard in enumerate(shards) if shard is first_tar}
            fixed_columns = knows_only_first and config.columns is None
            by_split[name] = TarStream(table, encoder, config.on_bad_files, shards, iter_archive, fixed_columns, heads)
    return by_split


def _first_readable(
    snapshot: Snapshot, config: PoseShardsConfig, shards: Iterable[Shard], iter_archive: IterArchive
) -> tuple[list[Shard], Shard | None, list[bytes]]:
    """The start of the first tar that can be read, or all of it if that is not enough; that tar; and its bytes so far.

    A tar that is passed over here is counted when its turn comes in the stream.
    """
    for shard in shards:
        assert isinstance(shard, ScannedShard)
        try:
            if not shard.copies:
                with contextlib.suppress(sequential.Scattered, UsageError):
                    piece, head = sequential.first_piece(shard, iter_archive, config.rows == "pose")
                    table = _table(snapshot, config, [piece])
                    config.encoder(table)  # This and the next raise if an option names what the piece lacks.
                    check_choices(table)
                    return [piece], shard, head
            shard.scan()
            return [shard], shard, []
        except DATA_FAULTS as error:
            if config.on_bad_files == "error" or isinstance(error, SetupError):
                raise
    return [], None, []


def lengths(snapshot: Snapshot, config: PoseShardsConfig) -> dict[str, int] | None:
    """The rows of each chosen split, if all its tars have an index and can be read by offset."""
    splits = _chosen_splits(snapshot, config)
    if not all(shard.entry and not shard.entry.compressed for shard in _all_shards(splits)):
        return None
    template = _table(snapshot, config, [])
    return {name: len(template.with_shards(shards, name).with_views()) for name, shards in splits.items()}


def expected_rows(snapshot: Snapshot, config: PoseShardsConfig) -> int | None:
    """How many rows the chosen splits have, if the manifests tell."""
    shards = _all_shards(_chosen_splits(snapshot, config))
    if config.views is not None or not all(shard.entry for shard in shards):
        return None
    return sum(snapshot.as_read(shard).count(config.rows == "pose") for shard in shards)


def rows_a_batch(streams: Iterable[TableStream]) -> int:
    """How many rows Arrow writes at once. Its default of 1,000 would be gigabytes of clips."""
    largest_row = 1
    for stream in streams:
        table = stream.table
        frames = len(table.identify(0).frame_keys) if table.kind is RowKind.CLIP and len(table) else 1
        for shard in stream.shards:
            if shard.holds_frames:  # A frame is far larger as a PNG than in its video.
                size = sum(math.prod(field["max_shape"]) for each in shard.schema.values() for field in each["fields"])
                views = math.ceil(shard.count(False) / shard.count(table.has_views))
                largest_row = max(largest_row, frames * views * size)
            elif shard.entry or shard.has_index:
                size = shard.entry.bytes if shard.entry else sum(shard.index.sizes)
                largest_row = max(largest_row, frames * size // shard.count(table.has_views))
            else:
                largest_row = max(largest_row, _UNKNOWN_ROW_BYTES)
    return max(1, min(_MOST_ROWS_A_BATCH, _BATCH_BYTES // largest_row))
