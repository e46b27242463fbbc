"""Decoded pictures through the cache, whole or only where a crop samples them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import xxhash

from ..geometry.crop import images as pictures
from ..geometry.crop.images import LazyPicture, TiledPicture
from ..geometry.crop.regions import Footprint, Region, halved_length
from ..geometry.opencv import opencv
from ..storage.cache import SetCache
from ..storage.entry_log import Key
from . import cached_images as tiles
from .cached_images import Tiles

_LARGEST_BYTES = 1 << 30
_NEARLY_ALL = 0.8  # Of a picture, from which on the whole is kept, since that serves every crop and every reader.
_HALVING_VERSION = 1  # Goes up whenever `pictures.halved` gives other values than before.


@functools.cache
def _halver() -> int:
    return xxhash.xxh32_intdigest(f"{_HALVING_VERSION} {opencv().__version__}".encode())


def open_picture(cache: SetCache, name: str, load: Callable[[], Any]) -> Any:
    """A `CachedPicture`, or what `load` gives if that is no picture that the cache can hold.

    `load` gives the file's value or a `LazyPicture`. `name` must change with the file's bytes and with its decoder.
    """
    picture = CachedPicture(cache, Key.of(name), load)
    if picture.next_entry():
        picture.shape, picture.dtype = picture.entries[0].shape, picture.entries[0].dtype
        return picture
    value = picture.loaded()
    if not isinstance(value, (np.ndarray, LazyPicture)) or not 2 <= len(value.shape) <= tiles.MOST_AXES:
        return value
    if not 0 < math.prod(value.shape) * value.dtype.itemsize < _LARGEST_BYTES or value.dtype.kind not in "biuf":
        return value
    picture.shape, picture.dtype = value.shape, value.dtype
    return picture


class CachedPicture(TiledPicture):
    """A picture may have several entries: one for each person in it, say, or for each time that it is halved."""

    def __init__(self, cache: SetCache, key: Key, load: Callable[[], Any]) -> None:
        self._cache, self._key, self._load = cache, key, load
        self._unread = cache.find(key)[::-1]
        self._loaded: Any = None
        self._sizes: list[int] = []
        self.entries: list[Tiles] = []  # Those whose heads have been read, the newest first.

    def next_entry(self) -> bool:
        """Read the head of one more entry, if there is one."""
        while self._unread:
            entry = self._unread.pop()
            head = self._cache.log.head(self._key, entry)
            if head is not None:
                self.entries.append(Tiles.parse(head, entry.body_offset))
                self._sizes.append(entry.size)
                return True
        return False

    def loaded(self) -> Any:
        if self._loaded is None:
            self._loaded = self._load()
        return self._loaded

    def whole(self) -> np.ndarray:
        everything = Region(0, 0, self.shape[1], self.shape[0])
        footprint = Footprint(0, everything, [], everything)
        pixels = self._read(footprint, np.empty)
        return self._decode_and_keep(footprint) if pixels is None else pixels

    def part(self, footprint: Footprint) -> np.ndarray:
        pixels = self._read(footprint, pictures.scratch)
        return self._decode_and_keep(footprint) if pixels is None else pixels

    def _read(self, footprint: Footprint, allocate: Callable[..., np.ndarray]) -> np.ndarray | None:
        """An entry must cover the whole reach, or a later epoch would have to decode the picture again."""
        halver = _halver() if footprint.halvings else 0
        position = 0
        while position < len(self.entries) or self.next_entry():
            entry = self.entries[position]
            if entry.halvings == footprint.halvings and entry.halver == halver and entry.region.covers(footprint.reach):
                self._cache.traffic += self._sizes[position]
                return entry.read(self._cache.log.read, footprint, allocate)
            position += 1
        return None

    def _decode_and_keep(self, footprint: Footprint) -> np.ndarray:
        loaded, halvings = self.loaded(), footprint.halvings
        decoded = loaded.whole() if isinstance(loaded, LazyPicture) else loaded
        if self._cache.is_full:
            return pictures.halved_part(decoded, halvings, footprint.region)
        region = self._region_to_keep(footprint)
        picture = pictures.halved_part(decoded, halvings, region)
        pixels = picture[region.top : region.bottom, region.left : region.right]
        self._cache.append(self._key, *tiles.encode(pixels, self.shape, halvings, _halver() if halvings else 0, region))
        return picture

    def _region_to_keep(self, footprint: Footprint) -> Region:
        """The reach, unless that is nearly all, or the parts that are kept already add up to the whole."""
        height, width = (halved_length(length, footprint.halvings) for length in self.shape[:2])
        kept = sum(entry.region.area for entry in self.entries if entry.halvings == footprint.halvings)
        if footprint.reach.area >= _NEARLY_ALL * height * width or kept >= height * width:
            return Region(0, 0, width, height)
        return footprint.reach
