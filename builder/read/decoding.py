"""From a located row to its values."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from ..codecs import images, jpeg, png, registry
from ..codecs.fields import Picker
from ..codecs.registry import Codec
from ..errors import DamagedError, DecodeError, LimitError, MissingError, SetupError
from ..geometry.crop.images import LazyPicture
from ..shards.shard import Shard
from ..storage.cache import SetCache
from . import cached_pictures
from .rows.columns import Column
from .rows.crop_steps import CropStep, crop_rows
from .rows.cropped_rows import LazyColumn
from .rows.locations import Fetch, Location, Member, Row, SharedList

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


def rows(located: Sequence[tuple[Location, Fetch]]) -> list[Row]:
    """`row` for each, but with their crops made together, which is faster. An error may not name its row."""
    decoded = [row(Location(location.row), fetch, _waiting_value) for location, fetch in located]
    all_steps = [location.steps for location, _ in located]
    for depth in range(max(map(len, all_steps), default=0)):
        crops = []
        for position, steps in enumerate(all_steps):
            if depth >= len(steps):
                continue
            step = steps[depth]
            if type(step) is CropStep:
                crops.append((step, decoded[position]))
            else:
                decoded[position] = step(decoded[position])
        crop_rows(crops)
    return decoded


def _waiting_value(member: Member, fetch: Fetch, files: OpenFiles) -> Any:
    """Like `value`, but a picture waits undecoded for its crop also where there is no cache."""
    cache = member.shard.store.cache
    if type(member.column) is LazyColumn and not member.column.inside and not (cache and cache.cache.pixels):
        return _picture(member, codec_of(member), fetch)
    return value(member, fetch, files)


def can_wait(location: object) -> bool:
    """Whether a row holds no decoded picture before its crop, so that `rows` can take many such at once."""
    if type(location) is not Location:
        return False
    return all(step.plan.is_light for step in location.steps if type(step) is CropStep)


class _EncodedPicture(LazyPicture):
    """A JPEG or PNG file that has been read. It keeps no pixels, so a whole batch of these is small."""

    def __init__(self, member: Member, data: bytes) -> None:
        self._member, self._data = member, data
        dtype, self.shape = parsed(member, images.describe, data)
        self.dtype = np.dtype(dtype)

    def whole(self) -> np.ndarray:
        pixels: np.ndarray = parsed(self._member, images.decode, self._data)
        return pixels


def _picture(member: Member, codec: Codec, fetch: Fetch) -> Any:
    """The file's value, or for a crop a `LazyPicture` if the file tells its size at no cost."""
    data = fetch(member.shard, member.number)
    if type(member.column) is LazyColumn and codec.name == "image" and data.startswith((jpeg.START, png.START)):
        return _EncodedPicture(member, data)
    return parsed(member, codec.decode, data)


def _through_cache(member: Member, codec: Codec, fetch: Fetch, cache: SetCache) -> Any:
    shard, number, column = member
    name = f"{shard.content_key(number)} {codec.name} {registry.decoder_version()}"
    picture = cached_pictures.open_picture(cache, name, functools.partial(_picture, member, codec, fetch))
    if isinstance(picture, LazyPicture) and type(column) is not LazyColumn:
        return picture.whole()
    return picture
