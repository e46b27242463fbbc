"""From a located row to its values, and what to do when a file is bad."""

import functools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from ..codecs import registry
from ..codecs.fields import Picker
from ..codecs.registry import Codec
from ..errors import DamagedError, DecodeError, LimitError, MissingError, ShardError, warn
from ..rows.columns import Column
from ..rows.row_table import Location, Member, Row
from ..shards.scanned_shard import ScannedShard
from ..shards.shard import DATA_FAULTS, Shard
from ..storage.cache import SetCache

Fetch = Callable[[Shard, int], bytes]  # From a member's number to its checked bytes.
OpenFiles = dict[tuple[Shard, int, str], Picker]  # Those of one row. Several columns may reach into the same file.
T = TypeVar("T")


class SharedList(list[Any]):
    """In a pose row, a list that is the value of one file that all views share, and not an item for each view."""


def codec_of(member: Member) -> Codec:
    index = member.shard.index
    extension = index.extensions[index.extension_of[member.number]]
    return member.column.codecs.get(extension) or registry.codec_for(extension)


def value(member: Member, fetch: Fetch, files: OpenFiles) -> Any:
    shard, number, column = member
    if not column.decode:
        return fetch(shard, number)
    codec, cache = codec_of(member), shard.store.cache
    if column.inside:
        if (key := (shard, number, codec.name)) not in files:
            files[key] = parsed(member, codec.open, fetch(shard, number))
        return parsed(member, files[key], column.inside)
    if cache and cache.cache.pixels and codec.name in ("image", "exr"):
        return _cached_pixels(member, codec, fetch, cache)
    return parsed(member, codec.decode, fetch(shard, number))


def parsed(member: Member, parse: Callable[[T], Any], data: T) -> Any:
    """An error of `parse` names the member."""
    try:
        return parse(data)
    except (DecodeError, LimitError, MissingError, DamagedError) as error:
        raise member.shard.undecodable(member.number, error) from error.__cause__


def whole(shard: Shard, number: int, data: bytes) -> Any:
    """A member that is in no table, decoded by its extension."""
    member = Member(shard, number, Column("", "", False, True, {}, ()))
    return parsed(member, codec_of(member).decode, data)


def row(location: Location, fetch: Fetch, value: Callable[[Member, Fetch, OpenFiles], Any] = value) -> Row:
    cells, steps = location
    found = cells.copy()
    files: OpenFiles = {}
    for name, cell in cells.items():
        if type(cell) is Member:
            found[name] = item = value(cell, fetch, files)
            if type(item) is list and ("views" in found or name == "frames"):
                found[name] = SharedList(item)
        elif type(cell) is list:
            found[name] = [value(item, fetch, files) if type(item) is Member else item for item in cell]
    for step in steps:
        found = step(found)
    return found


@functools.cache
def _lz4() -> tuple[Any, str]:
    import pyarrow

    return pyarrow.Codec("lz4_raw"), registry.decoder_version()


def _cached_pixels(member: Member, codec: Codec, fetch: Fetch, cache: SetCache) -> Any:
    """An entry is the length of its header, the dtype and shape as JSON, and the pixels in LZ4."""
    lz4, version = _lz4()
    key = f"{member.shard.content_key(member.number)} {codec.name} {version}"
    if (entry := cache.get(key)) is not None:
        dtype, shape, size = _pixels_header(bytes(entry[1 : 1 + entry[0]]))
        return np.ndarray(shape, dtype, lz4.decompress(entry[1 + entry[0] :], size))
    pixels = parsed(member, codec.decode, fetch(member.shard, member.number))
    if isinstance(pixels, np.ndarray) and 0 < pixels.nbytes < 1 << 30 and not cache.is_full:
        header = json.dumps([pixels.dtype.str, pixels.shape, pixels.nbytes]).encode()
        cache.put(key, bytes([len(header)]) + header, lz4.compress(np.ascontiguousarray(pixels).data))
    return pixels


_pixels_header = functools.lru_cache(maxsize=64)(json.loads)


class Skipper:
    """`on_bad_files`: raises, or else counts what is left out and says so."""

    def __init__(self, mode: str, rows: int = 0) -> None:
        self.mode = mode
        self.rows = self._reported = rows
        self._uncounted, self._last = 0, ""

    def add(self, rows: int) -> None:
        """Rows that a worker has left out, and has said so."""
        self.rows += rows
        self._reported += rows

    def skip(self, error: ShardError, rows: int | None = 1) -> None:
        if self.mode == "error":
            raise error
        self.rows += rows or 0
        self._uncounted += rows is None
        if self.mode == "warn" and str(error) != self._last:
            warn(str(error))
        self._last = str(error)

    def skip_shard(self, error: ShardError, shard: Shard, by_pose: bool, given: int = 0) -> None:
        """`given` of its rows have already come."""
        known = not isinstance(shard, ScannedShard) or shard.scanned
        rows = shard.count(by_pose) if known else shard.record.rows if shard.record and not by_pose else None
        self.skip(error, None if rows is None else rows - given)

    def good(
        self, fetched: Iterable[tuple[T, Location | ShardError, Fetch]], make: Callable[[Location, Fetch], Row]
    ) -> Iterator[tuple[T, Row]]:
        """The rows that can be made, each after its tag."""
        for tag, location, fetch in fetched:
            try:
                if isinstance(location, ShardError):
                    raise location
                made = make(location, fetch)
            except DATA_FAULTS as error:
                self.skip(error)
            else:
                yield tag, made

    def report(self) -> None:
        if self.rows > self._reported or self._uncounted:
            more = f", and all rows of {self._uncounted} tars that could not be read" if self._uncounted else ""
            warn(f"Left out {self.rows - self._reported} rows{more}. `pose-shards verify` lists the causes.")
        self._reported, self._uncounted = self.rows, 0
