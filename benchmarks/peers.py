"""A workload in each peer's own format, and each peer as a dataset of rows with our column names."""

import contextlib
import functools
import io
from concurrent.futures import ProcessPoolExecutor

import datasets
import granular
import litdata
import numpy as np
import webdataset
import wids
from PIL import Image

from pose_shards_builder.codecs import registry

from . import reference

_FIELDS = {"rgb": "rgb.png", "seg": "seg.png", "depth": "depth.png", "npz": "npz"}
_ROWS_A_SHARD = reference.POSES_PER_SHARD * reference.VIEWS


def decoded(row, image=lambda data: np.asarray(Image.open(io.BytesIO(data)))):
    """np.load, and Pillow. The peers' own image decoders would turn masks and 16-bit depth into 8-bit RGB."""
    return {
        name: data if not isinstance(data, bytes) else dict(np.load(io.BytesIO(data))) if name == "npz" else image(data)
        for name, data in row.items()
    }


def with_our_decoders(row):
    decoders = {name: registry.codec_for("npz" if name == "npz" else "png").decode for name in row}
    return {name: decoders[name](data) if isinstance(data, bytes) else data for name, data in row.items()}


def unchanged(row):
    return row


def _rows(work):
    return range(len(reference.paths(work)))


def tars(work):
    def make(folder):
        folder.mkdir()
        with webdataset.ShardWriter(str(folder / "%05d.tar"), maxcount=_ROWS_A_SHARD, verbose=0) as writer:
            for row in _rows(work):
                writer.write(
                    {"__key__": f"{row:06d}"}
                    | {_FIELDS[name]: data for name, data in reference.files(work, row).items()}
                )

    return sorted(map(str, reference.once(work / "peer-webdataset", make).glob("*.tar")))


def of_webdataset(work, decode, names=None, shuffle=True):
    names = names or list(reference.paths(work)[0])
    samples = webdataset.WebDataset(tars(work), shardshuffle=100 if shuffle else False)
    return (samples.shuffle(1000) if shuffle else samples).map(
        lambda sample: decode({name: sample[_FIELDS[name]] for name in names})
    )


def of_wids(work, decode):
    def row(sample):
        return decode({name: sample["." + field].read() for name, field in _FIELDS.items()})

    shards = [{"url": path, "nsamples": _ROWS_A_SHARD} for path in tars(work)]
    with contextlib.redirect_stderr(io.StringIO()):
        return wids.ShardListDataset(shards, localname=unchanged, transformations=[row], keep=True)


class Mapped:
    def __init__(self, reader, decode):
        self._reader, self._decode = reader, decode

    def __len__(self):
        return len(self._reader)

    def __getitem__(self, row):
        return self._decode(self._reader[row])


def of_loose_files(work, decode):
    return Mapped(_rows(work), lambda row: decode(reference.files(work, row)))


def of_granular(work, decode, native=()):
    """The `native` columns are stored decoded, as granular's own arrays."""

    def make(folder):
        spec = {name: "tree" if name in native else "bytes" for name in reference.paths(work)[0]}
        with granular.DatasetWriter(folder, spec, granular.encoders) as writer:
            for row in _rows(work):
                files = reference.files(work, row)
                writer.append(files | decoded({name: files[name] for name in native if name in files}))

    folder = reference.once(work / "-".join(["peer-granular", *native]), make)
    return Mapped(granular.DatasetReader(folder, granular.decoders), decode)


def _litdata_item(work, native, row):
    files = reference.files(work, row)
    return files | decoded({"npz": files["npz"]}) if native else files


def of_litdata(work, decode, native=False):
    """With `native`, the npz's arrays are stored as litdata's own, and only the PNGs are left to decode."""

    def make(folder):
        item = functools.partial(_litdata_item, work, native)
        litdata.optimize(
            item, list(_rows(work)), str(folder), chunk_bytes="64MB", num_workers=1, start_method="fork", verbose=False
        )

    folder = reference.once(work / f"peer-litdata{'-native' * native}", make)
    return litdata.StreamingDataset(str(folder), shuffle=True, transform=decode)


class _Lance:
    """Each worker opens the dataset itself, and takes a batch at once."""

    def __init__(self, folder, rows, decode):
        self._folder, self._rows, self._decode, self._opened = folder, rows, decode, None

    def __len__(self):
        return self._rows

    def __getitems__(self, rows):
        import lance

        self._opened = self._opened or lance.dataset(self._folder)
        return list(map(self._decode, self._opened.take(rows).to_pylist()))


def _write_lance(work, folder):
    import lance
    import pyarrow

    lance.write_dataset(pyarrow.Table.from_pylist([reference.files(work, row) for row in _rows(work)]), folder)


def of_lance(work, decode):
    def make(folder):  # A process that has used Lance must not fork.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(_write_lance, work, folder).result()

    return _Lance(reference.once(work / "peer-lance", make), len(_rows(work)), decode)


def of_datasets(work, numpy):
    stream = datasets.load_dataset("webdataset", data_files=tars(work), split="train", streaming=True)
    convert = np.asarray if numpy else unchanged
    return (
        {name: row[field] if name == "npz" else convert(row[field]) for name, field in _FIELDS.items()}
        for row in stream
    )
