"""From a located row to its values."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from ..codecs import fields, jpeg, png, registry
from ..codecs.fields import Picker
from ..codecs.registry import Codec
from ..errors import DamagedError, DecodeError, LimitError, MissingError, SetupError
from ..geometry.crop.images import LazyImage
from ..geometry.crop.warps import Canvas
from ..shards.frame_shard import FrameShard
from ..shards.shard import Shard
from ..storage.cache import SetCache
from . import cached_images
from .rows.bindings import BLANK
from .rows.columns import Column, Fetch, Location, Member, Row, SharedList, as_shared
from .rows.crop_steps import CropStep, crop_rows
from .rows.cropped_rows import LazyColumn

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
    if shard.holds_frames and (direct := _without_file(member, codec)) is not None:
        if not isinstance(direct, LazyImage):
            return fields.pick(direct, column.inside)
        if codec.name == BLANK:
            return np.broadcast_to(np.uint8(0), direct.shape)
        if not (cache and cache.cache.pixels):
            return direct if type(column) is LazyColumn else direct.whole()
    if column.inside:
        key = shard, number, codec.name
        if key not in files:
            files[key] = parsed(member, codec.open, fetch(shard, number))
        return parsed(member, files[key], column.inside)
    if cache and cache.cache.pixels and codec.gives_pixels:
        return _through_cache(member, codec, fetch, cache)
    return parsed(member, codec.decode, fetch(shard, number))


def _without_file(member: Member, codec: Codec) -> Any:
    """Return what `codec` would make of a frame's file, if the shard has that without making the file."""
    assert isinstance(member.shard, FrameShard)
    if codec is registry.codec_for("npz"):
        return member.shard.value(member.number)
    if (codec.is_image or codec.name == BLANK) and not member.column.inside:
        frame = member.shard.value(member.number)
        # A crop may want a grey frame as RGB.
        if isinstance(frame, LazyImage) and (len(frame.shape) == 3 or codec is not registry.photo_codec(True)):
            return frame
    return None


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
            if "views" in decoded and type(decoded.get("frames")) is list and name not in ("views", "frames"):
                decoded[name] = [_of_pose(item, fetch, files, value) for item in cell]
            else:
                decoded[name] = [value(item, fetch, files) if type(item) is Member else item for item in cell]
    for step in steps:
        decoded = step(decoded)
    return decoded


def _of_pose(cell: Any, fetch: Fetch, files: OpenFiles, value: Callable[[Member, Fetch, OpenFiles], Any]) -> Any:
    """Return what a clip of poses has for one frame: a list with a value for each view, or one that they share."""
    if type(cell) is list:
        return [value(item, fetch, files) if type(item) is Member else item for item in cell]
    return as_shared(value(cell, fetch, files)) if type(cell) is Member else cell


def rows(located: Sequence[tuple[Location, Fetch]], canvas: Canvas | None = None) -> list[Row]:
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
        crop_rows(crops, canvas)
    return decoded


def _waiting_value(member: Member, fetch: Fetch, files: OpenFiles) -> Any:
    """Like `value`, but an image waits undecoded for its crop also where there is no cache."""
    cache = member.shard.store.cache
    if type(member.column) is LazyColumn and not member.column.inside and not (cache and cache.cache.pixels):
        return _image(member, codec_of(member), fetch)
    return value(member, fetch, files)


def can_wait(location: object) -> bool:
    """Whether a row holds no decoded image before its crop, so that `rows` can take many such at once."""
    if type(location) is not Location:
        return False
    return all(step.plan.is_light for step in location.steps if type(step) is CropStep)


class _EncodedImage(LazyImage):
    """A JPEG or PNG file that has been read. It keeps no pixels, so a whole batch of these is small."""

    def __init__(self, member: Member, codec: Codec, data: bytes) -> None:
        assert codec.describer is not None
        self._member, self._codec, self._data = member, codec, data
        [(_, dtype, self.shape)] = parsed(member, codec.describer, data)
        self.dtype = np.dtype(dtype)

    def whole(self) -> np.ndarray:
        pixels: np.ndarray = parsed(self._member, self._codec.decode, self._data)
        return pixels


def _image(member: Member, codec: Codec, fetch: Fetch) -> Any:
    """The file's value, or for a crop a `LazyImage` if the file tells its size at no cost."""
    if member.shard.holds_frames and (frame := _without_file(member, codec)) is not None:
        return frame
    data = fetch(member.shard, member.number)
    if type(member.column) is LazyColumn and codec.is_image and data.startswith((jpeg.START, png.START)):
        return _EncodedImage(member, codec, data)
    return parsed(member, codec.decode, data)


def _through_cache(member: Member, codec: Codec, fetch: Fetch, cache: SetCache) -> Any:
    shard, number, column = member
    name = f"{shard.content_key(number)} {codec.name} {registry.decoder_version()}"
    image = cached_images.open_image(cache, name, functools.partial(_image, member, codec, fetch))
    if isinstance(image, LazyImage) and type(column) is not LazyColumn:
        return image.whole()
    return image
