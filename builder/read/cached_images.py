"""Decoded images through the cache, whole or only where a crop samples them."""

import functools
import itertools
import math
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import xxhash
from xxhash import xxh3_64_intdigest as checksum

from ..geometry.crop import images
from ..geometry.crop.images import LazyImage, TiledImage
from ..geometry.crop.regions import Footprint, Region, opencv, shape_at_level
from ..storage.cache import SetCache
from ..storage.entry_log import CHECKSUM_BYTES, Key

Read = Callable[[int, int], bytes]  # From an offset and a size to bytes of the cache's data.

MOST_AXES = 4
_LAYOUT = struct.Struct(f"<8sB{MOST_AXES}IBI4I2I?")
_PLAIN_SIDE, _COMPRESSED_SIDE = 64, 512
# The tiles of a narrow region are stripes as wide as itself. One read of a few more bytes is quicker than many reads.
_WIDEST_STRIPE, _STRIPE_HEIGHT = 480, 32
_WORTH_COMPRESSING = 0.6
_SAMPLED_ROWS = 8

_dtype = functools.lru_cache(maxsize=64)(lambda padded: np.dtype(padded.rstrip(b"\0").decode()))

_LARGEST_BYTES = 1 << 30
_NEARLY_ALL = 0.8  # Of an image, from which on the whole is kept, since that serves every crop and every reader.
_MOST_PARTS = 8  # Each crop looks through the entries of its image, so a crowd shares one.
_PYRAMID_VERSION = 1  # Goes up whenever `images.at_level` gives other values than before.


@functools.cache
def _lz4() -> Any:
    import pyarrow

    return pyarrow.Codec("lz4_raw")


class Tiles(NamedTuple):
    """The head of an entry."""

    dtype: np.dtype
    shape: tuple[int, ...]  # That of the image as it is decoded.
    level: int
    pyramid_version: int  # It names the code that made this level.
    region: Region
    tile_height: int
    tile_width: int
    is_compressed: bool
    table: memoryview  # The checksums, row by row, and for LZ4 then the offset of each tile and of the end.
    body_offset: int

    @classmethod
    def parse(cls, head: memoryview, body_offset: int) -> "Tiles":
        dtype, ndim, *numbers, is_compressed = _LAYOUT.unpack_from(head)
        level, pyramid_version, left, top, right, bottom, tile_height, tile_width = numbers[MOST_AXES:]
        shape, region = tuple(numbers[:ndim]), Region(left, top, right, bottom)
        table = head[_LAYOUT.size :].cast("Q")
        return cls(
            _dtype(dtype),
            shape,
            level,
            pyramid_version,
            region,
            tile_height,
            tile_width,
            is_compressed,
            table,
            body_offset,
        )

    def read(self, read: Read, footprint: Footprint, allocate: Callable[..., np.ndarray]) -> np.ndarray | None:
        """Return the image at this level, with only the footprint filled in, or None if a tile is damaged."""
        shape = shape_at_level(self.shape, self.level)
        if self.is_compressed and shape[:2] == (self.tile_height, self.tile_width):
            only_tile = self._decompressed(read, 0, math.prod(shape) * self.dtype.itemsize)
            return None if only_tile is None else np.ndarray(shape, self.dtype, only_tile)

        image = allocate(shape, self.dtype)
        rows = image.reshape(shape[0], -1).view(np.uint8)
        pixel_bytes = rows.shape[1] // shape[1]
        are_stripes = not self.is_compressed and self.tile_width == self.region.right - self.region.left
        fill = self._fill_from_stripes if are_stripes else self._fill_from_tiles
        return image if fill(read, footprint, rows, pixel_bytes) else None

    def _fill_from_stripes(self, read: Read, footprint: Footprint, rows: np.ndarray, pixel_bytes: int) -> bool:
        """`rows` has the bytes of each row of the image."""
        left, top, right, bottom = footprint.region
        first, skipped_rows = divmod(top - self.region.top, self.tile_height)
        count = (bottom - 1 - self.region.top) // self.tile_height + 1 - first
        row_bytes = self.tile_width * pixel_bytes
        stored = self._checked(read, first, count, self.tile_height * row_bytes)
        if stored is None:
            return False
        out = rows[top:bottom, left * pixel_bytes : right * pixel_bytes]
        start = skipped_rows * row_bytes + (left - self.region.left) * pixel_bytes
        out[:] = np.ndarray(out.shape, np.uint8, stored, start, (row_bytes, 1))
        return True

    def _runs(self, footprint: Footprint) -> Iterator[tuple[int, int, int, int]]:
        """Yield the tiles under the footprint in each band: its top row, and their first column, number and count."""
        left, top, right, _ = self.region
        height, width = self.tile_height, self.tile_width
        across = math.ceil((right - left) / width)
        for band in range((footprint.region.top - top) // height, (footprint.region.bottom - 1 - top) // height + 1):
            y = top + band * height
            start, stop = footprint.columns(y, y + height)
            if start < stop:
                first, end = (start - left) // width, (stop - 1 - left) // width + 1
                yield y, left + first * width, band * across + first, end - first

    def spans(self, footprint: Footprint) -> Iterator[tuple[int, int]]:
        """Yield the offset and the size of each range that `read` needs."""
        tile_bytes = self.tile_height * self.tile_width * math.prod(self.shape[2:]) * self.dtype.itemsize
        offsets = self.table[len(self.table) // 2 :]
        for _, _, number, count in self._runs(footprint):
            if self.is_compressed:
                yield self.body_offset + offsets[number], offsets[number + count] - offsets[number]
            else:
                yield self.body_offset + number * tile_bytes, count * tile_bytes

    def _fill_from_tiles(self, read: Read, footprint: Footprint, rows: np.ndarray, pixel_bytes: int) -> bool:
        read_run = self._read_compressed if self.is_compressed else self._read_plain
        row_bytes = self.tile_width * pixel_bytes
        for y, x, number, count in self._runs(footprint):
            out = rows[y : y + self.tile_height, x * pixel_bytes : x * pixel_bytes + count * row_bytes]
            if not read_run(read, number, count, row_bytes, out):
                return False
        return True

    def _checked(self, read: Read, number: int, count: int, size: int) -> memoryview | None:
        """The bytes of some plain tiles that follow each other, or None if one is damaged."""
        stored = memoryview(read(self.body_offset + number * size, count * size))
        checksums = [checksum(stored[start : start + size]) for start in range(0, count * size, size)]
        return stored if checksums == self.table[number : number + count].tolist() else None

    def _read_plain(self, read: Read, number: int, count: int, row_bytes: int, out: np.ndarray) -> bool:
        """Copy neighbouring tiles into `out`, which is smaller than they are where the image ends."""
        size = self.tile_height * row_bytes
        stored = self._checked(read, number, count, size)
        if stored is None:
            return False
        height, out_bytes = out.shape
        side_by_side = np.ndarray((height, count, row_bytes), np.uint8, stored, 0, (row_bytes, size, 1))
        if out_bytes == count * row_bytes:
            out.reshape(height, count, row_bytes)[:] = side_by_side
        else:
            whole_bytes = (count - 1) * row_bytes
            out[:, :whole_bytes].reshape(height, count - 1, row_bytes)[:] = side_by_side[:, :-1]
            out[:, whole_bytes:] = side_by_side[:, -1, : out_bytes - whole_bytes]
        return True

    def _read_compressed(self, read: Read, number: int, count: int, row_bytes: int, out: np.ndarray) -> bool:
        for position in range(count):
            tile = self._decompressed(read, number + position, self.tile_height * row_bytes)
            if tile is None:
                return False
            part = out[:, position * row_bytes : (position + 1) * row_bytes]
            part[:] = np.ndarray(part.shape, np.uint8, tile, 0, (row_bytes, 1))
        return True

    def _decompressed(self, read: Read, number: int, size: int) -> Any:
        offsets = self.table[len(self.table) // 2 :]
        stored = read(self.body_offset + offsets[number], offsets[number + 1] - offsets[number])
        return _lz4().decompress(stored, size) if checksum(stored) == self.table[number] else None


def _tile_side(length: int, longest: int) -> int:
    """Tiles are as equal as they can be, so that the last one needs hardly any padding."""
    return math.ceil(length / math.ceil(length / longest))


def compresses_well(pixels: np.ndarray) -> bool:
    """Judged by a few rows."""
    sample = np.ascontiguousarray(pixels[len(pixels) // (2 * _SAMPLED_ROWS) :: max(len(pixels) // _SAMPLED_ROWS, 1)])
    return bool(len(_lz4().compress(sample.reshape(-1).view(np.uint8))) < _WORTH_COMPRESSING * sample.nbytes)


def encode(
    pixels: np.ndarray, shape: tuple[int, ...], level: int, pyramid_version: int, region: Region
) -> tuple[np.ndarray, int]:
    """An entry for `EntryLog.append`, and the size of its head. `pixels` are those of the region."""
    is_compressed = compresses_well(pixels)
    height, width = pixels.shape[:2]
    if is_compressed:
        tile_height, tile_width = _tile_side(height, _COMPRESSED_SIDE), _tile_side(width, _COMPRESSED_SIDE)
    elif width <= _WIDEST_STRIPE:
        tile_height, tile_width = _tile_side(height, _STRIPE_HEIGHT), width
    else:
        tile_height, tile_width = _tile_side(height, _PLAIN_SIDE), _tile_side(width, _PLAIN_SIDE)
    axes = (*shape, *[0] * (MOST_AXES - len(shape)))
    layout = _LAYOUT.pack(
        pixels.dtype.str.encode(),
        len(shape),
        *axes,
        level,
        pyramid_version,
        *region,
        tile_height,
        tile_width,
        is_compressed,
    )

    if not pixels[0].flags.c_contiguous:
        pixels = np.ascontiguousarray(pixels)
    rows = pixels.reshape(height, -1).view(np.uint8)
    row_bytes = rows.shape[1] // width * tile_width
    down, across = math.ceil(height / tile_height), math.ceil(width / tile_width)
    if is_compressed:
        return _encode_compressed(layout, rows, (down, across, tile_height, row_bytes))

    head_size = len(layout) + 8 * down * across
    stored = np.empty(CHECKSUM_BYTES + head_size + down * across * tile_height * row_bytes, np.uint8)
    tiles = stored[CHECKSUM_BYTES + head_size :].reshape(down, across, tile_height, row_bytes)
    checksums: list[int] = []
    bands = tiles.reshape(1, 1, down * tile_height, row_bytes) if across == 1 else tiles  # Stripes are cut at once.
    band_height = bands.shape[2]
    for number, band in enumerate(bands):
        _cut(rows[number * band_height : (number + 1) * band_height], band)
        checksums += [checksum(tile.data) for tile in band.reshape(-1, tile_height * row_bytes)]
    stored.data[CHECKSUM_BYTES : CHECKSUM_BYTES + head_size] = layout + np.array(checksums, np.uint64).tobytes()
    return stored, head_size


def _cut(rows: np.ndarray, tiles: np.ndarray) -> None:
    """Fill one band of tiles, with zeros where the image ends."""
    height, row_bytes = len(rows), tiles.shape[2]
    count, rest = divmod(rows.shape[1], row_bytes)
    tiles[:count, :height] = rows[:, : count * row_bytes].reshape(height, count, row_bytes).transpose(1, 0, 2)
    tiles[:, height:] = 0
    if rest:
        tiles[count, :height, :rest] = rows[:, count * row_bytes :]
        tiles[count, :height, rest:] = 0


def _encode_compressed(layout: bytes, rows: np.ndarray, grid: tuple[int, int, int, int]) -> tuple[np.ndarray, int]:
    down, across, tile_height, row_bytes = grid
    compressed = []
    for band in range(down):
        band_rows = rows[band * tile_height : (band + 1) * tile_height]
        if band_rows.shape == (tile_height, row_bytes):
            tiles = np.ascontiguousarray(band_rows)[None]
        else:
            tiles = np.empty((across, tile_height, row_bytes), np.uint8)
            _cut(band_rows, tiles)
        compressed += [_lz4().compress(tile.reshape(-1)) for tile in tiles]
    table = [*map(checksum, compressed), *itertools.accumulate(map(len, compressed), initial=0)]
    head = layout + np.array(table, np.uint64).tobytes()
    return np.frombuffer(bytearray().join([bytes(CHECKSUM_BYTES), head, *compressed]), np.uint8), len(head)


@functools.cache
def _pyramid_version() -> int:
    return xxhash.xxh32_intdigest(f"{_PYRAMID_VERSION} {opencv().__version__}".encode())


def open_image(cache: SetCache, name: str, load: Callable[[], Any]) -> Any:
    """A `CachedImage`, or what `load` gives if that is no image that the cache can hold.

    `load` gives the file's value or a `LazyImage`. `name` must change with the file's bytes and with its decoder.
    """
    image = CachedImage(cache, Key.of(name), load)
    if image.next_entry():
        image.shape, image.dtype = image.entries[0].shape, image.entries[0].dtype
        image.is_on_disk = cache.log.waits_for_disk
        return image
    value = image.loaded()
    if not isinstance(value, (np.ndarray, LazyImage)) or not 2 <= len(value.shape) <= MOST_AXES:
        return value
    if not 0 < math.prod(value.shape) * value.dtype.itemsize < _LARGEST_BYTES or value.dtype.kind not in "biuf":
        return value
    image.shape, image.dtype = value.shape, value.dtype
    return image


class CachedImage(TiledImage):
    """An image may have several entries: one for each person in it, say, or for each pyramid level."""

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
        pixels = self._read(footprint, images.scratch)
        return self._decode_and_keep(footprint) if pixels is None else pixels

    def prefetch(self, footprint: Footprint) -> None:
        position = self._covering(footprint)
        if position is not None and footprint.region.area:
            self._cache.log.prefetch(self.entries[position].spans(footprint))

    def _covering(self, footprint: Footprint) -> int | None:
        """An entry must cover the whole reach, or a later epoch would have to decode the image again."""
        pyramid_version = _pyramid_version() if footprint.level else 0
        position = 0
        while position < len(self.entries) or self.next_entry():
            entry = self.entries[position]
            if (
                entry.level == footprint.level
                and entry.pyramid_version == pyramid_version
                and entry.region.covers(footprint.reach)
            ):
                return position
            position += 1
        return None

    def _read(self, footprint: Footprint, allocate: Callable[..., np.ndarray]) -> np.ndarray | None:
        position = self._covering(footprint)
        if position is None:
            return None
        self._cache.traffic += self._sizes[position]
        return self.entries[position].read(self._cache.log.read, footprint, allocate)

    def _decode_and_keep(self, footprint: Footprint) -> np.ndarray:
        loaded, level = self.loaded(), footprint.level
        decoded = loaded.whole() if isinstance(loaded, LazyImage) else loaded
        if self._cache.is_full:
            return images.part_at_level(decoded, level, footprint.region)
        region = self._region_to_keep(footprint)
        image = images.part_at_level(decoded, level, region)
        pixels = image[region.top : region.bottom, region.left : region.right]
        self._cache.append(self._key, *encode(pixels, self.shape, level, _pyramid_version() if level else 0, region))
        return image

    def _region_to_keep(self, footprint: Footprint) -> Region:
        """The reach, unless that is nearly all, or the parts that are kept already are many or add up to the whole."""
        height, width = shape_at_level(self.shape, footprint.level)[:2]
        parts = [entry.region.area for entry in self.entries if entry.level == footprint.level]
        is_crowd = len(parts) >= _MOST_PARTS or sum(parts) >= height * width
        if is_crowd or footprint.reach.area >= _NEARLY_ALL * height * width:
            return Region(0, 0, width, height)
        return footprint.reach
