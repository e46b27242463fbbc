"""The reference work in each peer's own format, and each peer as a dataset of rows with our column names."""

import contextlib
import functools
import io

import datasets
import granular
import litdata
import numpy as np
import webdataset
import wids
from PIL import Image

from . import reference
from .reference import FILES, ROWS

_FIELDS = {"rgb": "rgb.png", "seg": "seg.png", "depth": "depth.png", "npz": "npz"}
_ROWS_A_SHARD = reference.POSES_PER_SHARD * reference.VIEWS


def decoded(row):
    """Pillow and np.load. The peers' own image decoders would turn masks and 16-bit depth into 8-bit RGB."""
    return {
        name: dict(np.load(io.BytesIO(data))) if name == "npz" else np.asarray(Image.open(io.BytesIO(data)))
        for name, data in row.items()
    }


def unchanged(row):
    return row


def _tars(work):
    def make(folder):
        folder.mkdir()
        with webdataset.ShardWriter(str(folder / "%05d.tar"), maxcount=_ROWS_A_SHARD, verbose=0) as writer:
            for row in range(ROWS):
                writer.write(
                    {"__key__": f"{row:06d}"}
                    | {_FIELDS[name]: data for name, data in reference.files(work, row).items()}
                )

    return sorted(map(str, reference.once(work / "peer-webdataset", make).glob("*.tar")))


def of_webdataset(work, decode, names=FILES, shuffle=True):
    samples = webdataset.WebDataset(_tars(work), shardshuffle=100 if shuffle else False)
    return (samples.shuffle(1000) if shuffle else samples).map(
        lambda sample: decode({name: sample[_FIELDS[name]] for name in names})
    )


def of_wids(work, decode):
    def row(sample):
        return decode({name: sample["." + field].read() for name, field in _FIELDS.items()})

    shards = [{"url": path, "nsamples": _ROWS_A_SHARD} for path in _tars(work)]
    with contextlib.redirect_stderr(io.StringIO()):
        return wids.ShardListDataset(shards, localname=unchanged, transformations=[row], keep=True)


class _Granular:
    def __init__(self, reader, decode):
        self._reader, self._decode = reader, decode

    def __len__(self):
        return len(self._reader)

    def __getitem__(self, row):
        return self._decode(self._reader[row])


def of_granular(work, decode):
    def make(folder):
        with granular.DatasetWriter(folder, dict.fromkeys(FILES, "bytes"), granular.encoders) as writer:
            for row in range(ROWS):
                writer.append(reference.files(work, row))

    return _Granular(granular.DatasetReader(reference.once(work / "peer-granular", make), granular.decoders), decode)


def _litdata_item(work, native, row):
    files = reference.files(work, row)
    return files | decoded({"npz": files["npz"]}) if native else files


def of_litdata(work, decode, native=False):
    """With `native`, the npz's arrays are stored as litdata's own, and only the PNGs are left to decode."""

    def make(folder):
        item = functools.partial(_litdata_item, work, native)
        litdata.optimize(
            item, list(range(ROWS)), str(folder), chunk_bytes="64MB", num_workers=1, start_method="fork", verbose=False
        )

    def transform(row):
        return {"npz": row.pop("npz")} | decode(row) if native else decode(row)

    folder = reference.once(work / f"peer-litdata{'-native' * native}", make)
    return litdata.StreamingDataset(str(folder), shuffle=True, transform=transform)


def of_datasets(work, numpy):
    stream = datasets.load_dataset("webdataset", data_files=_tars(work), split="train", streaming=True)
    convert = np.asarray if numpy else unchanged
    return (
        {name: row[field] if name == "npz" else convert(row[field]) for name, field in _FIELDS.items()}
        for row in stream
    )
