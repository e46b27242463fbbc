"""`pose-shards cache`: list, fill and clear a cache."""

import time

from ..errors import UsageError
from ..format.field_table import aligned, size_text
from ..read.reader import ShardReader
from ..shards import shard_set as shard_sets
from ..storage.cache import Cache
from ..storage.source import locate
from ..train.loader import Loader


def run(
    action: str,
    source: str | None,
    folder: str | None,
    limit: str,
    pixels: bool,
    split: str | None,
    revision: str | None,
    token: str | None,
) -> str:
    cache = Cache(folder, limit, pixels)
    if action not in ("list", "fill", "clear"):
        raise UsageError(f"{action!r} is no action. Use list, fill SOURCE, or clear with or without a SOURCE.")
    if action == "fill":
        if source is None:
            raise UsageError("Say which source to cache, as in `pose-shards cache fill user/repo`.")
        located = locate(source, revision, token, cache=cache)
        for name in [split] if split else shard_sets.open_set(located).filled:
            _fill(ShardReader(located, name, decode=pixels, transform=_nothing), name)
    elif action == "clear":
        known = [each.source for each in cache.sets()]
        label = source and (source if source in known else locate(source, revision, token).store.label())
        if label and label not in known:
            raise UsageError(f"{cache.folder} has nothing of {source}. `pose-shards cache` lists what it has.")
        cache.clear(label)
    sets = cache.sets()
    lines = [
        (each.source, size_text(each.bytes), time.strftime("%Y-%m-%d %H:%M", time.localtime(each.last_used)))
        for each in sets
    ]
    total = sum(each.bytes for each in sets)
    full = " It is full, so the rest is read as usual." * (action == "fill" and total > 0.98 * cache.limit)
    return "\n".join(
        [aligned([("source", "size", "last used"), *lines])] * bool(lines)
        + [f"{cache.folder}: {size_text(total)}.{full}"]
    )


def _nothing(row: object) -> dict[str, object]:
    return {}


def _fill(reader: ShardReader, split: str) -> None:
    from tqdm import tqdm

    with Loader(reader, 64, range(len(reader))) as loader:
        for _ in tqdm(loader, desc=f"Caching {split}", unit="batch", disable=None):
            pass
