"""From a located row to its values."""

import functools
import json
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from ..codecs import registry
from ..codecs.fields import Picker
from ..codecs.registry import Codec
from ..errors import DamagedError, DecodeError, LimitError, MissingError, SetupError
from ..rows.columns import Column
from ..rows.locations import Fetch, Location, Member, Row, SharedList
from ..shards.shard import Shard
from ..storage.cache import SetCache

OpenFiles = dict[tuple[Shard, int, str], Picker]  # Those of one row. Several columns may reach into the same file.
T = TypeVar("T")


def codec_of(member: Member) -> Codec:
    index = member.shard.index
    extension = index.extensions[index.extension_of[member.number]]
    return member.column.codecs.get(extension) or registry.codec_for(extension)


def value(member: Member, fetch: Fetch, files: OpenFiles) -> Any:
    """What a row holds for one member: its bytes, its decoded value, or the value at a path inside it."""
    shard, number, column = member
    if not column.decode:
        return fetch(shard, number)
    codec, cache = codec_of(member), shard.store.cache
    if column.inside:
        key = shard, number, codec.name
        if key not in files:
            files[key] = parsed(member, codec.open, fetch(shard, number))
        return parsed(member, files[key], column.inside)
    if cache and cache.cache.pixels and codec.name in ("image", "exr"):
        return _cached_pixels(member, codec, fetch, cache)
    return parsed(member, codec.decode, fetch(shard, number))


def parsed(member: Member, parse: Callable[[T], Any], data: T) -> Any:
    """An error of `parse` names the member."""
    try:
        return parse(data)
    except MissingError as error:  # The file is here, so what a decoder misses is a package or memory.
        raise member.shard.undecodable(member.number, SetupError(str(error))) from error.__cause__
    except (DecodeError, LimitError, DamagedError) as error:
        raise member.shard.undecodable(member.number, error) from error.__cause__


def whole(shard: Shard, number: int, data: bytes) -> Any:
    """A member that is in no table, decoded by its extension."""
    member = Member(shard, number, Column(stored="", inside="", many=False, decode=True, codecs={}, fields=()))
    return parsed(member, codec_of(member).decode, data)


def row(location: Location, fetch: Fetch, value: Callable[[Member, Fetch, OpenFiles], Any] = value) -> Row:
    """Put the `value` of each member in its place, and run the row's steps."""
    cells, steps = location
    decoded = cells.copy()
    files: OpenFiles = {}
    for name, cell in cells.items():
        if type(cell) is Member:
            decoded[name] = item = value(cell, fetch, files)
            # `collate` sees rows without their table, and must not take a file's own list for one of views.
            if type(item) is list and ("views" in decoded or name == "frames"):
                decoded[name] = SharedList(item)
        elif type(cell) is list:
            decoded[name] = [value(item, fetch, files) if type(item) is Member else item for item in cell]
    for step in steps:
        decoded = step(decoded)
    return decoded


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
