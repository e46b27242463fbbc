"""Images give the values in their files. The files are built by hand, or by a library that does not decode them."""

import io
import itertools
import sys
from pathlib import Path

import cv2
import numpy as np
import OpenEXR
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import pose_shards as ps
from pose_shards_builder.codecs import fields, images, jpeg, kornia, pillow, registry

from checks import assert_same, python
from image_files import noise, oriented, png_holding, saved, tiff_file

pytestmark = pytest.mark.builder


def assert_decodes(data, wanted):
    found = images.decode(data)
    assert_same(found, wanted)
    assert all(each.flags.writeable for each in (found if isinstance(found, list) else [found]))
    assert registry.BY_NAME["image"].describe(data) == fields.of_value(wanted)


def as_opencv_reads(data):
    pixels = cv2.imdecode(np.frombuffer(data, "u1"), cv2.IMREAD_UNCHANGED)
    return pixels if pixels.ndim == 2 else pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]


def as_opencv_writes(extension, pixels):
    swapped = pixels if pixels.ndim == 2 else pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]
    return cv2.imencode(extension, np.ascontiguousarray(swapped))[1].tobytes()


@pytest.fixture(params=["with kornia-rs", "without"])
def either_way(request, monkeypatch):
    if request.param == "without":
        monkeypatch.setitem(sys.modules, "kornia_rs", None)
    kornia._functions.cache_clear()
    yield
    kornia._functions.cache_clear()


@pytest.mark.parametrize("interlace", [0, 1])
def test_every_kind_of_png_gives_its_samples(either_way, interlace):
    kinds = {0: ((), 1, 2, 4, 8, 16), 2: ((3,), 8, 16), 3: ((), 1, 2, 4, 8), 4: ((2,), 8, 16), 6: ((4,), 8, 16)}
    for colour, (channels, *depths) in kinds.items():
        for depth in depths:
            dtype = "u2" if depth == 16 else "?" if (depth, colour) == (1, 0) else "u1"
            pixels = noise((9, 11, *channels), dtype, 2**depth - 1)
            assert_decodes(png_holding(pixels, depth, colour, interlace), pixels)


@pytest.mark.parametrize("extension", [".png", ".tiff", ".pnm"])
@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("channels", [(), (3,)])
def test_files_go_to_and_from_opencv_unchanged(either_way, extension, dtype, channels):
    pixels = np.cumsum(noise((20, 30, *channels), dtype) // 50, axis=1, dtype=dtype)
    ours = registry.codec_for(extension[1:].replace("pnm", "ppm")).encode("a", pixels)
    assert_same(as_opencv_reads(ours), pixels)
    if (extension, dtype, channels) == (".tiff", "u2", (3,)):
        pytest.importorskip("imagecodecs")
    assert_decodes(as_opencv_writes(extension, pixels), pixels)


@given(
    st.sampled_from(["1", "L", "LA", "P", "RGB", "RGBA"]),
    st.integers(1, 20),
    st.integers(1, 20),
    st.randoms(use_true_random=False),
    st.booleans(),
)
def test_8_bit_png_equals_pillow(mode, width, height, random, transparent):
    image = Image.frombytes(mode, (width, height), random.randbytes(4 * width * height))
    options = {"transparency": (0, 0, 0) if mode == "RGB" else 0} if transparent and mode in ("L", "P", "RGB") else {}
    if mode == "P":
        image.putpalette(random.randbytes(3 * random.choice([2, 16, 256])))
    data = saved(image, "PNG", compress_level=random.randrange(10), **options)
    assert_decodes(data, np.asarray(Image.open(io.BytesIO(data))))


@given(
    st.sampled_from(["L", "RGB", "CMYK"]),
    st.tuples(st.integers(1, 70), st.integers(1, 70)),
    st.fixed_dictionaries(
        {"quality": st.integers(5, 100), "subsampling": st.integers(0, 2), "progressive": st.booleans()}
    ),
)
def test_jpeg_equals_pillow(mode, size, options):
    data = saved(Image.fromarray(noise((*size, 3))).convert(mode), "JPEG", **options)
    assert_decodes(data, np.asarray(Image.open(io.BytesIO(data))))


@pytest.mark.parametrize("sampling", ["411", "420", "422", "440", "444"])
def test_jpeg_takes_the_fast_path_for_every_subsampling(sampling, monkeypatch):
    options = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{sampling}")]
    data = cv2.imencode(".jpg", noise((33, 45, 3)), options)[1].tobytes()
    monkeypatch.delattr(pillow, "decode")
    assert_decodes(data, np.asarray(Image.open(io.BytesIO(data))))


@pytest.mark.parametrize("kind", ["WEBP", "BMP", "GIF", "TGA"])
def test_other_formats_equal_pillow(kind):
    data = saved(noise((8, 6, 3)), kind)
    assert_decodes(data, np.asarray(Image.open(io.BytesIO(data))))


@pytest.mark.parametrize("kind", ["PNG", "GIF", "WEBP", "TIFF"])
def test_every_frame_is_there(kind):
    frames = noise((3, 5, 6, 3))
    first, *rest = map(Image.fromarray, frames)
    assert_decodes(saved(first, kind, save_all=True, append_images=rest, lossless=True), frames)


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "f2", "f4", "f8"])
def test_tiff_of_any_sample_type_byte_order_and_layout(dtype):
    for order, channels, compression in itertools.product("<>", (2, 3, 4, 7), (None, "zlib")):
        pixels = noise((5, 6, channels), dtype)
        options = {"byteorder": order, "compression": compression, "photometric": "minisblack", "metadata": None}
        assert_decodes(tiff_file(pixels[..., 0], bigtiff=True, **options), pixels[..., 0])
        assert_decodes(tiff_file(pixels, planarconfig="contig", tile=(16, 16), **options), pixels)
        assert_decodes(tiff_file(np.moveaxis(pixels, 2, 0), planarconfig="separate", **options), pixels)


def test_tiff_pages_that_differ_give_a_list_and_a_thumbnail_is_no_page():
    pages = [noise((5, 6), "u2"), noise((7, 6), "f4")]
    for second, wanted in (({}, pages), ({"subfiletype": 1}, pages[0])):
        with tifffile.TiffWriter(file := io.BytesIO()) as writer:
            writer.write(pages[0])
            writer.write(pages[1], **second)
        assert_decodes(file.getvalue(), wanted)


def test_without_imagecodecs_lzw_is_exact_or_names_the_extra():
    exact = [noise((5, 6), dtype) for dtype in ("?", "u1", "u2", "i4", "f4")] + [noise((5, 6, n)) for n in (3, 4)]
    for number, pixels in enumerate(exact):
        Path(f"{number}.tif").write_bytes(saved(pixels, "TIFF", compression="tiff_lzw"))
    Path("deep.tif").write_bytes(as_opencv_writes(".tiff", noise((5, 6, 3), "u2")))
    code = """
import sys; sys.modules["imagecodecs"] = None
import numpy as np
from pose_shards_builder.codecs import images
np.savez("found", *(images.decode(open(f"{number}.tif", "rb").read()) for number in range(7)))
try:
    images.decode(open("deep.tif", "rb").read())
except Exception as error:
    print(repr(error), images.describe(open("deep.tif", "rb").read()))
"""
    printed = python(code)
    assert printed.startswith("MissingError") and printed.endswith("extra `tiff`') ('uint16', (5, 6, 3))\n")
    assert_same(list(np.load("found.npz").values()), exact)


@pytest.mark.parametrize(
    ("data", "wanted"),
    [
        (b"P5 2 1 4095\n\x03\xe8\x0f\xff", np.array([[1000, 4095]], "u2")),
        (b"P5\n# a comment\n2 1\n100\n\n\x20", np.array([[10, 32]], "u1")),
        (b"P6 1 1 1023\n\0\1\1\0\3\xff", np.array([[[1, 256, 1023]]], "u2")),
        (b"P2 2 1 1000\n7 # seven\n999\n", np.array([[7, 999]], "u2")),
        (b"P3 1 1 15 1 2 3", np.array([[[1, 2, 3]]], "u1")),
        (b"P1 3 1\n01 1", np.array([[True, False, False]])),
        (b"P4 3 2\n\x60\x80", np.array([[True, False, False], [False, True, True]])),
        (b"P5 1 1 9\n\1P5 1 1 9\n\2\n", np.array([[[1]], [[2]]], "u1")),
        (b"PF\n1 2\n1.0\n" + np.arange(6, dtype=">f4").tobytes(), np.array([[[3, 4, 5]], [[0, 1, 2]]], "f4")),
    ],
)
def test_netpbm_is_never_rescaled(data, wanted):
    assert_decodes(data, wanted)


def test_pfm_equals_opencv():
    pixels = noise((4, 5, 3), "f4")
    assert_decodes(as_opencv_writes(".pfm", pixels), pixels)


def test_exr_channels_that_differ_in_dtype_each_keep_theirs():
    channels = {name: noise((2, 3), dtype) for name, dtype in zip("ABGR", ("f4", "f2", "f2", "f2"), strict=True)}
    OpenEXR.File({}, dict(channels)).write("a.exr")
    assert_same(registry.codec_for("exr").decode(Path("a.exr").read_bytes()), channels)


def several_exr_parts():
    parts = [OpenEXR.Part({}, {"Z": noise((40, 5), "f4")}, name) for name in "ab"]
    OpenEXR.File(parts).write("a.exr")
    return Path("a.exr").read_bytes()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("codec", "make"),
    [
        ("image", lambda: saved(noise((16, 16, 3)), "JPEG")),
        ("image", lambda: png_holding(noise((4, 4, 3), "u2"), 16, 2)),
        ("image", lambda: tiff_file(noise((5, 4, 6), "u2"), photometric="minisblack")),
        ("image", lambda: tiff_file(noise((5, 4, 6), "u2"), compression="zlib", metadata=None)),
        ("image", lambda: b"P6 2 2 999\n" + bytes(24)),
        ("exr", several_exr_parts),
    ],
)
def test_a_cut_image_raises_or_is_whole(either_way, codec, make):
    data, decode, refused = make(), registry.BY_NAME[codec].decode, 0
    for end in (ends := range(0, len(data), 3)):
        try:
            assert_same(decode(data[:end]), decode(data))
        except ps.DecodeError:
            refused += 1
    assert refused > 0.8 * len(ends)


@pytest.mark.parametrize(
    ("extension", "shape", "dtype"),
    [
        *(("png", (5, 6, channels), "u2") for channels in (2, 3, 4)),
        *(("tiff", shape, "f4") for shape in ((5, 6, 1), (5, 6, 2), (5, 6, 3), (3, 6, 9), (2, 5, 6, 3))),
        *(("tiff", (5, 6), dtype) for dtype in ("f8", "f2", "i1", "i2", "u4", "i8")),
        ("pgm", (5, 6), "u2"),
        ("pbm", (5, 6), "?"),
        ("exr", (5, 6, 3), "f2"),
    ],
)
def test_the_writer_takes_what_the_format_can_hold(extension, shape, dtype):
    with ps.ShardWriter("shards") as writer:
        writer.add(0, {f"a/v.{extension}": noise(shape, dtype)})
    assert_same(ps.ShardReader("shards")[0]["a"], noise(shape, dtype))


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_the_exif_orientation_is_reported_and_never_applied(kind):
    plain, upright, turned = (
        saved(noise((4, 6, 3)), kind, **each) for each in ({}, *({"exif": oriented(n)} for n in (1, 6)))
    )
    assert list(map(images.is_rotated, (plain, upright, turned, turned[:20], b""))) == [
        False,
        False,
        True,
        False,
        False,
    ]
    assert_decodes(turned, images.decode(plain))


def test_marking_a_jpeg_upright_keeps_its_pixels_and_other_tags():
    data = saved(noise((4, 6, 3)), "JPEG", exif=oriented(6))
    assert dict(Image.open(io.BytesIO(jpeg.marked_upright(data))).getexif()) == {274: 1, 271: "a maker"}
    assert_decodes(jpeg.marked_upright(data), images.decode(data))


def test_the_decoder_version_follows_the_libraries():
    code = "from pose_shards_builder.codecs import registry; print(registry.decoder_version())"
    Path("tifffile-1.2.dist-info").mkdir()
    Path("tifffile-1.2.dist-info/METADATA").write_text("Name: tifffile\nVersion: 1.2\n")
    assert python(code).strip() == registry.decoder_version().replace(tifffile.__version__, "1.2")
    assert f"tifffile-{tifffile.__version__}" in registry.decoder_version()
