"""`pose-shards cache`: list, fill and clear a cache."""

import time

from ..errors import UsageError
from ..format.schema import aligned, size_text
from ..loading.loader import Loader
from ..loading.sampler import Sampler
from ..read.reader import ShardReader
from ..shards import snapshot as snapshots
from ..storage.cache import Cache
from ..storage.source import locate
from ..storage.workers import progress_bar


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
    """Do the action, and return the listing to print."""
    cache = Cache(folder, limit, pixels)
    if action not in ("list", "fill", "clear"):
        raise UsageError(f"{action!r} is no action. Use list, fill SOURCE, or clear with or without a SOURCE.")
    if action == "fill":
        if source is None:
            raise UsageError("Say which source to cache, as in `pose-shards cache fill user/repo`.")
        located = locate(source, revision, token, cache=cache)
        for name in [split] if split else snapshots.open_snapshot(located).filled:
            _fill(ShardReader(located, name, decode=pixels, transform=_nothing), name)
    elif action == "clear":
        cache.clear(_cached_name(cache, source, revision, token) if source else None)
    return _listing(cache)


def _cached_name(cache: Cache, source: str, revision: str | None, token: str | None) -> str:
    """A source is given as the cache lists it, or as a reader takes it."""
    known = [cached.source for cached in cache.sets()]
    name = source if source in known else locate(source, revision, token).store.label()
    if name not in known:
        raise UsageError(f"{cache.folder} has nothing of {source}. `pose-shards cache` lists what it has.")
    return name


def _listing(cache: Cache) -> str:
    sets = cache.sets()
    total = f"{cache.folder}: {size_text(sum(cached.bytes for cached in sets))}."
    if not sets:
        return total
    lines = [("source", "size", "last used")]
    for cached in sets:
        last_used = time.strftime("%Y-%m-%d %H:%M", time.localtime(cached.last_used))
        lines.append((cached.source, size_text(cached.bytes), last_used))
    return f"{aligned(lines)}\n{total}"


def _nothing(row: object) -> dict[str, object]:
    """Reading a row fills the cache, so its values need not leave the worker."""
    return {}


def _fill(reader: ShardReader, split: str) -> None:
    loader = Loader(reader, 64, Sampler(reader, world_size=1) if reader.row_table.has_takes else range(len(reader)))
    with loader, progress_bar(f"Caching {split}", "batch", len(loader)) as bar:
        for _ in loader:
            bar.update()
