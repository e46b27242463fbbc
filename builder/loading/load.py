"""`load_dataset`: find the source, and drive the builder as `datasets` would if it still ran scripts."""

import os
import re
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, TypedDict, overload

import datasets
from typing_extensions import Unpack

from ..codecs.registry import Decoders
from ..errors import UsageError, abbreviate
from ..read.reader import ShardReader
from ..read.rows.columns import Columns
from ..read.rows.options import READ_OPTIONS, OnBadFiles, Rows
from ..storage.address import Address
from ..storage.cache import Cache, as_cache
from ..storage.local import PathLike
from ..storage.source import locate
from . import config
from .builder import ShardBuilder
from .dataset import PoseDataset

_SCRIPT = "pose_shards.py"

Config = Literal["merged", "per_shard"]
Split: TypeAlias = str | datasets.NamedSplit | datasets.ReadInstruction


class LoadOptions(TypedDict, total=False):
    """The keywords of `load_dataset`, for its overloads."""

    rows: Rows
    columns: Columns
    images: Literal["pil", "numpy"]
    arrays: Literal["numpy", "arrow"]
    decode: bool
    decoders: Decoders | None
    views: int | Sequence[str] | None
    seed: int
    on_bad_files: OnBadFiles
    indexed: bool
    shuffle: int | None
    even: Literal["pad", "drop"] | None
    cache: Cache | bool | None
    revision: str | None
    token: str | bool | None
    storage_options: dict[str, Any] | None
    cache_dir: PathLike | None
    cache_key: str | None
    keep_in_memory: bool | None
    num_proc: int | None
    download_mode: Any
    verification_mode: Any
    download_config: Any
    features: Any
    writer_batch_size: int | None
    trust_remote_code: bool | None


# fmt: off
@overload
def load_dataset(path: ShardReader, *, streaming: Literal[True], **options: Unpack[LoadOptions]) -> datasets.IterableDataset: ...  # noqa: E501
@overload
def load_dataset(path: ShardReader, *, streaming: Literal[False] = ..., **options: Unpack[LoadOptions]) -> datasets.Dataset: ...  # noqa: E501
@overload
def load_dataset(path: PathLike, name: Config | None = ..., data_dir: PathLike | None = ..., *, split: Split,
                 streaming: Literal[True], **options: Unpack[LoadOptions]) -> datasets.IterableDataset: ...
@overload
def load_dataset(path: PathLike, name: Config | None = ..., data_dir: PathLike | None = ..., *, split: Split,
                 streaming: Literal[False] = ..., **options: Unpack[LoadOptions]) -> datasets.Dataset: ...
@overload
def load_dataset(path: PathLike, name: Config | None = ..., data_dir: PathLike | None = ..., *, split: None = ...,
                 streaming: Literal[True], **options: Unpack[LoadOptions]) -> datasets.IterableDatasetDict: ...
@overload
def load_dataset(path: PathLike, name: Config | None = ..., data_dir: PathLike | None = ..., *, split: None = ...,
                 streaming: Literal[False] = ..., **options: Unpack[LoadOptions]) -> datasets.DatasetDict: ...
@overload
def load_dataset(path: PathLike | ShardReader, name: str | None = ..., data_dir: PathLike | None = ..., *,
                 split: Any = ..., streaming: bool = ..., **options: Any) -> Any: ...
# fmt: on
def load_dataset(
    path: PathLike | ShardReader,
    name: str | None = None,
    data_dir: PathLike | None = None,
    *,
    split: Any = None,
    streaming: bool = False,
    rows: Rows = "view",
    columns: Columns = None,
    images: Literal["pil", "numpy"] = "pil",
    arrays: Literal["numpy", "arrow"] = "numpy",
    decode: bool = True,
    decoders: Decoders | None = None,
    views: int | Sequence[str] | None = None,
    seed: int = 0,
    on_bad_files: OnBadFiles = "error",
    indexed: bool = True,
    shuffle: int | None = None,
    even: Literal["pad", "drop"] | None = None,
    cache: Cache | bool | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
    cache_dir: PathLike | None = None,
    cache_key: str | None = None,
    keep_in_memory: bool | None = None,
    num_proc: int | None = None,
    download_mode: Any = None,
    verification_mode: Any = None,
    download_config: Any = None,
    features: Any = None,
    writer_batch_size: int | None = None,
    trust_remote_code: bool | None = None,
    **options: Any,
) -> Any:
    """Like `datasets.load_dataset`, for shards.

    Args:
        path: A folder, a tar, a Hub id, a URL or a reader, or "pose_shards.py" with `data_dir`. A reader is one split.
        name: The config: "merged", or "per_shard" for a split for each tar.
        data_dir: A folder inside `path`, or the shards for "pose_shards.py".
        split: As in `datasets`. Only the splits that it names, and of a slice only its rows, are fetched.
        streaming: Read rows as they are asked for, and make no Arrow cache.
        rows: As for `ShardReader`, like `columns`, `decode`, `decoders`, `views`, `seed`, `on_bad_files`, `cache`,
            `revision`, `token` and `storage_options`.
        images: "pil" for a `datasets.Image`, or "numpy".
        arrays: "numpy", or "arrow" for standard features.
        indexed: False reads through `iter_archive`, and checks the result against the manifest.
        shuffle: A seed. With this or `even`, a stream has the order, the ranks and the resume of `Sampler`.
        even: "pad" or "drop", as for `Sampler`.
        cache_dir: As in `datasets`, like `keep_in_memory`, `num_proc`, `download_mode`, `verification_mode`,
            `download_config`, `features` and `writer_batch_size`.
        cache_key: Names the version of your own decoders and box function. Only with it are their rows kept in the
            Arrow cache for later runs.
        trust_remote_code: Has no effect, since no script is run.
        **options: Further arguments of a `datasets` builder, such as `dataset_name`.

    Returns:
        A `Dataset`, or with `streaming` an `IterableDataset`. With no `split` and no reader, a dict of them by split.

    Raises:
        MissingError: The source holds no shards.
        UsageError: An option is wrong, or does not go with a reader or with a stream.
    """
    given = dict(locals())
    defaults = load_dataset.__kwdefaults__ or {}

    def changed(*names: str) -> dict[str, Any]:
        return {key: given[key] for key in names if not _is_default(given[key], defaults.get(key))}

    options |= changed(*READ_OPTIONS, "indexed", "features", "writer_batch_size", "cache_key")
    options |= {"images": images, "arrays": arrays, "shuffle": shuffle, "even": even}
    options["cache_dir"] = cache_dir and os.fspath(cache_dir)
    if isinstance(path, ShardReader):
        unused = list(changed(*READ_OPTIONS, "indexed"))
        unused += [key for key in ("data_dir", "cache", "revision", "token", "storage_options") if given[key]]
        if name == "per_shard":
            unused.append("name")
        _check_reader(path, unused)
        path._check_joints()
        options["data_dir"] = path
        split = split or path.row_table.sets[0].split
    else:
        # The Arrow cache is found by the set's manifests, so those are kept beside it for a run that is offline.
        beside = os.path.join(cache_dir or datasets.config.HF_DATASETS_CACHE, "pose_shards_sources")
        memory = None if streaming or "://" in beside else Cache(beside)
        source = locate(_source(path, data_dir, revision), revision, token, storage_options, as_cache(cache), memory)
        options |= {"config_name": name, "data_dir": source, "splits": _split_names(split)}
    options.setdefault("dataset_name", "pose_shards")  # It names the folder of the Arrow cache.
    builder = ShardBuilder(**options)
    if streaming:
        return _stream(builder, split)
    preparing = changed("num_proc", "download_mode", "verification_mode", "download_config")
    needed = _needed_slices(builder, split)
    if needed is None:
        builder.download_and_prepare(**preparing)
        return builder.as_dataset(split, in_memory=bool(keep_in_memory))
    builder = ShardBuilder(**options, row_ranges=needed.row_ranges)
    builder.download_and_prepare(**preparing)

    def sliced(expression: Any) -> datasets.Dataset:
        rows = builder.as_dataset(needed.in_cache(expression), in_memory=bool(keep_in_memory))
        return PoseDataset(rows.data, rows.info, expression)

    return config.map_expressions(sliced, split)


def _needed_slices(builder: ShardBuilder, split: Any) -> config.Slices | None:
    """The rows to prepare, if those are fewer than all. A cache of the whole splits serves any slice."""
    if not config.has_slice(split) or os.path.isdir(builder.cache_dir):
        return None
    lengths = builder.split_lengths()
    if lengths is None or not lengths.keys() >= set(_split_names(split) or ["all"]):
        return None
    needed = config.Slices(split, lengths)
    return needed if needed.saves_rows and not needed.has_empty_piece else None


def _is_default(value: Any, default: Any) -> bool:
    return value is default or (default is not None and value == default)


def _check_reader(reader: ShardReader, unused_options: list[str]) -> None:
    if unused_options:
        raise UsageError(
            f"A reader has its own {abbreviate(unused_options)}. Give that to ShardReader, not to load_dataset."
        )
    if reader.transform:
        raise UsageError("A dataset cannot know what a reader's map or transform returns. Call map() on the dataset.")


def _stream(builder: ShardBuilder, split: Any) -> Any:
    if isinstance(split, (list, tuple)):
        return [builder.as_streaming_dataset(str(name)) for name in split]
    if "[" in str(split):
        raise UsageError(f"A stream cannot be sliced as {split}. Use its take() and skip(), or load without streaming.")
    return builder.as_streaming_dataset(split and str(split))


def _source(path: PathLike, data_dir: PathLike | None, revision: str | None) -> PathLike | Address:
    text = os.fspath(path) if isinstance(path, os.PathLike) else str(path)
    if os.path.basename(text) == _SCRIPT:
        return data_dir or os.path.abspath(os.path.dirname(text))
    if text.endswith(".py") and not os.path.isdir(text):
        raise UsageError(
            f"{text} is a script, and only {_SCRIPT} is known here. Give a folder, a tar, a Hub id or a URL."
        )
    if data_dir is None:
        return path
    return Address.parse(path, revision).joined(data_dir)


def _split_names(split: Any) -> tuple[str, ...] | None:
    """The splits that an expression such as "train[:10%]+validation" needs, or None for all."""
    if split is None:
        return None
    if isinstance(split, dict):
        split = list(split.values())
    names = set()
    for expression in split if isinstance(split, (list, tuple)) else [split]:
        without_slices = re.sub(r"\[.*?\](\(\w+\))?", "", str(expression))
        names |= {name.strip("() ") for name in without_slices.split("+")}
    return None if "all" in names else tuple(sorted(names))
