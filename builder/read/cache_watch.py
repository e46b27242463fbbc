"""Saying once that a set will not fit in its cache, and how large the cache would have to be."""

import weakref

from ..errors import warn
from ..format.schema import size_text
from ..storage.cache import SetCache
from .rows.row_table import RowTable


class CacheWatch:
    """Estimates what a table needs from what the rows that this process has read so far have taken."""

    def __init__(self, table: RowTable) -> None:
        caches = dict.fromkeys(stored.source.store.cache for stored in table.sets)
        self._traffic_before: dict[SetCache, int] = {cache: cache.traffic for cache in caches if cache}
        self._refusals_before = {cache: cache.refusals for cache in self._traffic_before}
        self._rows, self._rows_read = len(table), 0

    def note_rows(self, count: int) -> None:
        """Call this after so many more rows have been decoded."""
        self._rows_read += count
        for cache, refusals in self._refusals_before.items():
            if cache.refusals > refusals and cache.lacks_room and self._rows_read:
                self._refusals_before = {}
                if cache.is_first_to_tell():
                    warn(self._message(cache))
                return

    def _message(self, full: SetCache) -> str:
        in_folder = [cache for cache in self._traffic_before if cache.cache.folder == full.cache.folder]
        traffic = sum(cache.traffic - self._traffic_before[cache] for cache in in_folder)
        needed = round(traffic / self._rows_read * self._rows)
        own = {cache.source for cache in in_folder}
        others = sum(cached.bytes for cached in full.cache.sets() if cached.source not in own)
        beside = f", beside the {size_text(others)} of other sets that are in use" if others else ""
        return (
            f"{full.source} will not fit in the cache {full.cache.folder}: its rows need about {size_text(needed)}"
            f"{beside}, and the limit is {size_text(full.cache.limit)}. The rest is read as without a cache. Raise "
            "the limit, or clear entries that are no longer needed."
        )


_watches: "weakref.WeakKeyDictionary[RowTable, CacheWatch]" = weakref.WeakKeyDictionary()


def watch_of(table: RowTable) -> CacheWatch:
    """The one for this table in this process. Ask for it before reading rows."""
    if table not in _watches:
        _watches[table] = CacheWatch(table)
    return _watches[table]
