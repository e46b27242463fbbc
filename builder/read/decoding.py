"""From a located row to its values."""

from collections.abc import Callable
from typing import Any, TypeVar

from ..codecs import registry
from ..codecs.fields import Picker
from ..codecs.registry import Codec
from ..errors import DamagedError, DecodeError, LimitError, MissingError, SetupError
from ..geometry.pictures import LazyPicture
from ..rows.columns import Column
from ..rows.cropped_rows import LazyColumn
from ..rows.locations import Fetch, Location, Member, Row, SharedList
from ..shards.shard import Shard
from ..storage.cache import SetCache
from . import cached_pictures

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
        return _through_cache(member, codec, fetch, cache)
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


def _through_cache(member: Member, codec: Codec, fetch: Fetch, cache: SetCache) -> Any:
    shard, number, column = member
    name = f"{shard.content_key(number)} {codec.name} {registry.decoder_version()}"
    picture = cached_pictures.open_picture(cache, name, lambda: parsed(member, codec.decode, fetch(shard, number)))
    if isinstance(picture, LazyPicture) and type(column) is not LazyColumn:
        return picture.whole()
    return picture
