"""The fast paths against the obvious ones, and the parsers against bad bytes."""

import contextlib
import io
import os
import pickle
import tarfile
import zipfile
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import pose_shards as ps
from pose_shards_builder.codecs import npy, npz, pickles, registry
from pose_shards_builder.format import index, tar

import renders
from checks import assert_same, every_route, exact, python, read
from image_files import png_file

pytestmark = pytest.mark.builder
DTYPES = arrays.scalar_dtypes() | arrays.unicode_string_dtypes() | arrays.byte_string_dtypes() | arrays.array_dtypes()
ARRAYS = arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=3)).flatmap(
    lambda array: st.sampled_from([array, array.copy("F")])
)
KEYS = st.text("abK_./é ", min_size=1, max_size=5).filter(lambda key: ".." not in key)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary() | ARRAYS,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner)
        | st.dictionaries(st.text() | st.tuples(st.integers(), st.text()), inner, max_size=3)
    ),
    max_leaves=6,
)


def as_numpy_loads(data):
    with np.load(io.BytesIO(data), allow_pickle=True) as file:
        return {
            key: array.item() if array.ndim == 0 and array.dtype.kind in "UO" else array for key, array in file.items()
        }


@pytest.mark.slow
@given(st.dictionaries(KEYS, ARRAYS, max_size=4), st.booleans())
def test_npz_equals_np_load(values, compressed):
    data = renders.npz(compressed, **values)
    for _ in range(4):  # Later reads take the learned layout.
        found = npz.loads(data)
        assert_same(found, as_numpy_loads(data))
    for key, array in found.items():
        if isinstance(array, np.ndarray):
            assert (array.flags.writeable, array.flags.f_contiguous) == (True, values[key].flags.f_contiguous)


def test_a_learned_layout_is_not_used_for_another_file_of_its_size():
    for _ in range(4):
        npz.loads(renders.npz(a=np.zeros(2, "f8")))
    for other in ({"a": np.ones(2, "i8")}, {"b": np.ones(2, "f8")}, {"a": np.ones(4, "f4")}, {"a": np.ones(2, ">f8")}):
        assert_same(npz.loads(renders.npz(**other)), other)


@pytest.mark.parametrize("compressed", [False, True])
def test_no_changed_bit_of_an_npz_gives_other_values(compressed):
    values = {"K": np.eye(2), "n": np.arange(3, dtype="i2")}
    data, refused = renders.npz(compressed, **values), 0
    for at in range(len(data)):
        for _ in range(3):
            npz.loads(data)
        try:
            assert_same(npz.loads(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]), values)
        except ps.ShardError:
            refused += 1
    assert refused > len(data) / 2


def test_a_refused_pickle_does_not_hide_the_other_arrays_of_an_npz():
    data, codec = renders.npz(v=np.eye(2), odd=np.array(Fraction(1, 2), object), d={"a": 1}), registry.codec_for("npz")
    with pytest.warns(ps.ShardWarning, match="'odd' of an npz.*names fractions.Fraction"):
        found = codec.decode(data)
    assert np.load(io.BytesIO(found.pop("odd")), allow_pickle=True).item() == Fraction(1, 2)
    assert_same(found, {"v": np.eye(2), "d": {"a": 1}})
    assert_same([codec.open(data)(path) for path in ("v", "d.a", "none")], [np.eye(2), 1, None])
    assert {(("v",), "float64", (2, 2)), (("odd",), "bytes", ())} <= set(codec.describe(data))
    for refused in (lambda: codec.open(data)("odd"), lambda: codec.decode(renders.npz(odd=[Fraction(1, 2)]))):
        with pytest.raises(ps.DecodeError, match="names fractions"):
            refused()


def test_pickles_and_pfm_stay_bytes_unless_a_decoder_is_named():
    value, depth = [{"pose": np.ones(3, "f4")}], np.array([[1.5], [2.5]], "f4")
    files = {"pkl": pickle.dumps(value), "pfm": b"Pf\n1 2\n-1.0\n" + depth[::-1].astype("<f4").tobytes()}
    assert {name: codec.decode(files[name]) for name, codec in registry.codecs_for(files).items()} == files
    codecs = registry.codecs_for(files, {"pkl": "pickle", "pfm": "image"})
    assert_same([codecs[name].decode(data) for name, data in files.items()], [value, depth])


@given(VALUES, st.integers(2, 5))
def test_pickles_equal_those_of_python(value, protocol):
    data = pickle.dumps(value, protocol)
    assert_same(pickles.loads(data), pickle.loads(data))


def test_pickles_of_numpy_1_and_2_are_read():
    value = {"a": {("x", 1): [np.float32(2), np.eye(2, dtype="f2")]}}
    data = pickle.dumps(value, 2)
    for core in (b"numpy.core.", b"numpy._core."):
        assert_same(pickles.loads(data.replace(b"numpy._core.", core).replace(b"numpy.core.", core)), value)


def test_no_changed_bit_of_a_pickle_escapes_as_another_error():
    data, outcomes = renders.npy({"frames": np.ones((2, 2), "u1"), "prompt": "go"}), set()
    for bit in range(8 * len(data)):
        try:
            outcomes.add(
                type(npy.loads(data[: bit // 8] + bytes([data[bit // 8] ^ 1 << bit % 8]) + data[bit // 8 + 1 :]))
            )
        except ps.ShardError as error:
            outcomes.add(type(error))
    assert {dict, ps.DecodeError} <= outcomes


@given(
    st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1, max_size=130).filter(
        lambda name: name[-1] != "/"
    ),
    st.integers(0, 2000),
)
def test_tar_headers_equal_those_of_tarfile(name, size):
    assert tar.header(name, size) == tar.plain_header(name, size)
    data = tar.header(name, size) + bytes(size + -size % 512) + tar.END
    with tarfile.open(fileobj=io.BytesIO(data), encoding="utf-8") as archive:
        wanted = [(info.name, info.offset_data, info.size) for info in archive]
    assert [found[:3] for found in tar.Walk(io.BytesIO(data), False)] == wanted


def test_a_cut_or_changed_index_is_refused_or_equal(shards):
    def content(data):
        found = index.loads(data)
        return found.names(), found.labels(), {name: value for name, value in vars(found).items() if name[0] != "_"}

    data = next((shards / "index").iterdir()).read_bytes()
    for at in range(len(data)):
        with pytest.raises(ps.DamagedError):
            index.loads(data[:at])
        with contextlib.suppress(ps.ShardError):
            assert content(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]) == content(data)


ODD = [
    {"a": np.array([np.nan, -0.0, 1 + 2**-50]), "empty": np.zeros((0, 3), "f4"), "scalar": np.array(7, "u2")},
    {"a": np.asfortranarray(np.arange(6, dtype=">i4").reshape(2, 3)), "half": np.ones(2, "f2"), "text": "wolf"},
    {"a": np.zeros(2, [("x", "f4"), ("y", "S2")]), "words": np.array(["a", "bc"]), "big": np.array([2**64 - 1], "u8")},
    {"a": {"cam": {(0, "K"): np.eye(2), "names": ["x", None]}}, "z": np.array([1j])},
]


@pytest.mark.slow
@every_route
@pytest.mark.parametrize("rows", ["view", "pose"])
def test_arrays_that_differ_between_samples_keep_their_bits(rows, route):
    renders.write("renders", {f"pose_{n}/npz/v.npz": renders.npz(n % 2, **values) for n, values in enumerate(ODD)})
    renders.write("renders", {"pose_3/late/v.npy": renders.npy(np.ones(1, "f2"))})
    with pytest.warns(ps.ShardWarning, match="3 of 4 views have no late"):
        ps.pack("renders", "shards", 1)
    found = [
        [row[name][0] if rows == "pose" else row[name] for row in read("shards", route, rows=rows)]
        for name in ("npz", "late")
    ]
    assert exact(found) == exact([ODD, [None, None, None, np.ones(1, "f2")]])


@pytest.mark.slow
def test_bombs_are_refused_under_a_cap_on_memory():
    with (
        zipfile.ZipFile("zeros.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("a.npy", "w") as file,
    ):
        for _ in range(1100):
            file.write(bytes(1 << 20))
    header = renders.npy(np.zeros(0)).replace(b"(0,), }" + b" " * 12, b"(1000000000000,), }")
    nested = renders.npy(np.array(None))[:128] + b"\x80\x04" + b"]" * 100_000 + b"a" * 99_999 + b"."
    bombs = {
        "0.npz": Path("zeros.npz").read_bytes(),
        "1.npy": header,
        "2.npy": nested,
        "3.png": png_file(60_000, 60_000, 8, 2, b"\0"),
    }
    renders.tar("bombs.tar", bombs)
    with open("huge.tar", "wb") as file:
        file.write(tar.header("a.bin", 3 << 30))
    os.truncate("huge.tar", (3 << 30) + 2048)
    code = """
from pose_shards_builder.errors import ShardError
from pose_shards_builder.read.reader import ShardReader
for source, row in [*(("bombs.tar", n) for n in range(4)), ("huge.tar", 0)]:
    try:
        ShardReader(source)[row]
    except ShardError as error:
        print(type(error).__name__)
"""
    cap = (
        "import resource, numpy; pages = int(open('/proc/self/statm').read().split()[0]); "
        "resource.setrlimit(resource.RLIMIT_AS, (pages * 4096 + (400 << 20),) * 2)"
    )
    assert python(cap + code).split() == ["LimitError", "DecodeError", "LimitError", "LimitError", "LimitError"]
