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
from ..rows.columns import Columns
from ..rows.options import OnBadFiles, Rows
from ..storage.cache import Cache, as_cache
from ..storage.local import PathLike
from ..storage.source import is_hub_id, locate
from .builder import ShardBuilder

_SCRIPT = "pose_shards.py"
_OF_PREPARING = ("num_proc", "download_mode", "verification_mode", "download_config")
_OF_READERS = ("rows", "columns", "decode", "decoders", "views", "seed", "on_bad_files", "indexed")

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
    keep_in_memory: bool | None
    num_proc: int | None
    download_mode: Any
    trust_remote_code: bool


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
    keep_in_memory: bool | None = None,
    **options: Any,
) -> Any:
    """Like `datasets.load_dataset`, for a folder, tar, Hub id, URL or reader, or "pose_shards.py" with `data_dir`.

    `name` is "merged", or "per_shard" for a split for each tar. A reader is one split, and gives one dataset.

    - `rows`, `columns`, `decode`, `decoders`, `views`, `seed`, `on_bad_files` and `cache` are those of `ShardReader`.
    - `images` is "pil" or "numpy". `arrays` is "numpy", or "arrow" for standard features.
    - `indexed=False` reads through `iter_archive`.
    - `shuffle` is a seed, and `even` is "pad" or "drop". They give a stream the order, ranks and resume of `Sampler`.
    - The rest are those of `datasets`, with `num_proc` and `download_mode`.
    """
    given = locals()
    defaults = load_dataset.__kwdefaults__ or {}
    changed = {
        key: given[key] for key in _OF_READERS if given[key] is not defaults[key] and given[key] != defaults[key]
    }
    options.pop("trust_remote_code", None)  # No script is run.
    preparing = {key: options.pop(key) for key in _OF_PREPARING if key in options}
    options |= changed | {"images": images, "arrays": arrays, "shuffle": shuffle, "even": even}
    options["cache_dir"] = cache_dir and os.fspath(cache_dir)
    if isinstance(path, ShardReader):
        unused = [
            *changed,
            *(key for key in ("data_dir", "cache", "revision", "token", "storage_options") if given[key]),
        ]
        if unused := unused + ["name"] * (name == "per_shard"):
            raise UsageError(
                f"A reader has its own {abbreviate(unused)}. Give that to ShardReader, not to load_dataset."
            )
        if path.transform:
            raise UsageError("A dataset cannot know what a reader's transform returns. Leave it out, and use map().")
        builder, split = _builder(data_dir=path, **options), split or path.row_table.sets[0].split
    else:
        # The Arrow cache is found by the set's manifests, so those are kept beside it for a run that is offline.
        beside = os.path.join(cache_dir or datasets.config.HF_DATASETS_CACHE, "pose_shards_sources")
        memory = None if streaming or "://" in beside else Cache(beside)
        source = locate(_source(path, data_dir), revision, token, storage_options, as_cache(cache), memory)
        builder = _builder(config_name=name, data_dir=source, splits=_split_names(split), **options)
    if streaming:
        if isinstance(split, (list, tuple)):
            return [builder.as_streaming_dataset(str(each)) for each in split]
        if "[" in str(split):
            raise UsageError(
                f"A stream cannot be sliced as {split}. Use its take() and skip(), or load without streaming."
            )
        return builder.as_streaming_dataset(split and str(split))
    builder.download_and_prepare(**preparing)
    return builder.as_dataset(split, in_memory=bool(keep_in_memory))


def _builder(**options: Any) -> ShardBuilder:
    import pose_shards  # `datasets` finds a builder's cache folder by its class, which the loading script defines.

    return pose_shards.PoseShards(**options)


def _source(path: PathLike, data_dir: PathLike | None) -> PathLike:
    text = os.fspath(path)
    if os.path.basename(text) == _SCRIPT:
        return data_dir or os.path.abspath(os.path.dirname(text))
    if text.endswith(".py") and not os.path.isdir(text):
        raise UsageError(
            f"{text} is a script, and only {_SCRIPT} is known here. Give a folder, a tar, a Hub id or a URL."
        )
    if data_dir is None:
        return path
    return os.path.join(f"hf://datasets/{text}" if is_hub_id(path) else text, data_dir)


def _split_names(split: Any) -> tuple[str, ...] | None:
    """The splits that an expression such as "train[:10%]+validation" needs, or None for all."""
    parts = split.values() if isinstance(split, dict) else split if isinstance(split, (list, tuple)) else [split]
    names = {name.strip("() ") for part in parts for name in re.sub(r"\[.*?\](\(\w+\))?", "", str(part)).split("+")}
    return None if split is None or "all" in names else tuple(sorted(names))
