"""Image files that are built by hand, or by a library that does not decode them here."""

import io
import struct
import zlib

import numpy as np
import tifffile
from PIL import Image

ADAM7 = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)]


def noise(shape, dtype="u1", top=None):
    random, dtype = np.random.default_rng(0), np.dtype(dtype)
    if dtype.kind == "f":
        return random.normal(0, 1000, shape).astype(dtype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, top or np.iinfo(dtype).max)
    return random.integers(low, high, shape, dtype, endpoint=True)


def saved(image, kind, **options):
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def tiff_file(pixels, **options):
    tifffile.imwrite(file := io.BytesIO(), pixels, **options)
    return file.getvalue()


def png_file(width, height, depth, colour, rows, interlace=0):
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, interlace),
        *[b"PLTE" + bytes(3 << depth)] * (colour == 3),
        b"IDAT" + zlib.compress(rows),
        b"IEND",
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def png_holding(pixels, depth, colour, interlace=0):
    def packed(row):
        bits = np.unpackbits(row.astype(">u2").reshape(-1, 1).view("u1"), axis=1)[:, -depth:]
        return b"\0" + np.packbits(bits).tobytes()

    passes = [pixels[y::down, x::right] for y, x, down, right in ADAM7] if interlace else [pixels]
    rows = b"".join(packed(row) for part in passes if part.size for row in part)
    return png_file(*pixels.shape[1::-1], depth, colour, rows, interlace)


def oriented(orientation):
    exif = Image.Exif()
    exif[274], exif[271] = orientation, "a maker"
    return exif
