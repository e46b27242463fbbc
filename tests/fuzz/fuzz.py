"""Fuzz one of our parsers with atheris: python tests/fuzz/fuzz.py npz|pickle|index|tar [libFuzzer flags]

A parser may give a value or raise a ShardError. Where `np.load` reads the same npz, both must agree.
"""

import contextlib
import io
import pickle
import sys
import tarfile
import tempfile
import warnings
import zipfile
from pathlib import Path

import atheris
import numpy as np

with atheris.instrument_imports(include=["pose_shards_builder"]):
    from pose_shards_builder.codecs import npy, npz, pickles, registry
    from pose_shards_builder.errors import ShardError
    from pose_shards_builder.format import index
    from pose_shards_builder.shards import indexing

ARRAYS = {
    "K": np.eye(3),
    "f": np.asfortranarray(np.arange(6, dtype=">i2").reshape(2, 3)),
    "s": np.array("text"),
    "r": np.zeros(2, [("a", "f2"), ("b", "u1", 2)]),
    "t": np.array(["2020"], "M8[s]"),
}


def saved(save, **arrays):
    file = io.BytesIO()
    save(file, **arrays)
    return file.getvalue()


def tar_of(kind, *names):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=kind) as archive:
        for name in names:
            info = tarfile.TarInfo(name)
            if "link" in name:
                info.type, info.linkname = tarfile.LNKTYPE, names[0]
            info.size = info.isreg()
            archive.addfile(info, io.BytesIO(b"1"))
    return file.getvalue().rstrip(b"\0") + bytes(1535)


TARS = [
    tar_of(tarfile.GNU_FORMAT, "pose_1/rgb/a_1.png", "pose_1/seg/link_1.png", "pose_1/" + "l" * 120 + ".cls"),
    tar_of(tarfile.PAX_FORMAT, "pose_2/v\xe9.rgb.png", "pose_2/v\xe9.shared.label.cls"),
    tar_of(tarfile.USTAR_FORMAT, "d" * 110 + "/0.txt", "1.json"),
]


def scan(data):
    return indexing.scan(io.BufferedReader(io.BytesIO(data)), "tar", True)


def fuzz_npz(data):
    # With the CRCs mended, changes reach the npy headers too.
    if data[:1] == b"\x93":
        file = io.BytesIO()
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("a.npy", data)
        data = file.getvalue()
    registry.codec_for("npz").describe(data)
    ours = [npz.loads(data) for _ in range(3)][-1]  # The third read takes the learned layout.
    try:
        theirs = dict(np.load(io.BytesIO(data)))
    except Exception:
        return
    assert list(ours) == list(theirs)
    for key, array in theirs.items():
        if isinstance(ours[key], np.ndarray):
            assert (ours[key].dtype, ours[key].shape) == (array.dtype, array.shape)
            assert array.dtype.names or ours[key].tobytes() == array.tobytes()


def fuzz_index(data):
    # The first byte picks a section, which is replaced before it is compressed.
    found = scan(TARS[0]).index
    if data[:1] in (b"0", b"1", b"2", b"3"):
        sections = index_sections(found)
        sections[int(data[:1])] = data[1:]
        packed = [index.zlib.compress(section) for section in sections]
        data = index._START.pack(index.MAGIC, 1, *map(len, packed)) + b"".join(packed)
    loaded = index.loads(data)
    return loaded.names(), loaded.labels(), loaded.pose_ids, loaded.dumps()


def index_sections(found):
    data = found.dumps()
    ends = np.cumsum([index._START.size, *index._START.unpack_from(data)[2:]])
    return [index.zlib.decompress(data[ends[n] : ends[n + 1]]) for n in range(4)]


def fuzz_tar(data):
    blocks = bytearray(data)
    for at in range(0, len(blocks) - 511, 512):
        if blocks[at + 257 : at + 262] == b"ustar":
            blocks[at + 148 : at + 156] = b"%06o\0 " % (
                sum(blocks[at : at + 148]) + 256 + sum(blocks[at + 156 : at + 512])
            )
    index.loads(scan(bytes(blocks)).index.dumps())


def seeds(name):
    value = {**ARRAYS, (1, 2): [1.5, None, {3}, b"x", 2j, np.float32(1), np.array([{"a": 1}], object)]}
    if name == "npz":
        whole = [
            saved(np.savez, **ARRAYS),
            saved(np.savez_compressed, **ARRAYS),
            saved(np.savez, a=np.eye(2), b=np.array("x")),
        ]
        return whole + [npy.dumps(npy.as_array(each)) for each in (*ARRAYS.values(), value)]
    if name == "index":
        found = scan(TARS[0]).index
        return [found.dumps(), *(b"%d" % n + section for n, section in enumerate(index_sections(found)))]
    return TARS if name == "tar" else [pickle.dumps(value, protocol) for protocol in range(6)]


def main():
    name = sys.argv[1]
    target = {"npz": fuzz_npz, "pickle": pickles.loads, "index": fuzz_index, "tar": fuzz_tar}[name]
    warnings.simplefilter("ignore")

    def one(data):
        with contextlib.suppress(ShardError):
            target(data)

    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds(name)):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([sys.argv[0], corpus, "-max_total_time=600", "-timeout=10", "-max_len=8192", *sys.argv[2:]], one)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
