"""The `datasets` builder, less the little that the loading script adds.

`datasets` replaces `open` and parts of `os.path` in a builder's module, so this one uses neither.
"""

import atexit
import dataclasses
import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import datasets
import numpy as np

from .. import __version__
from ..codecs import registry
from ..errors import ShardError, UsageError, abbreviate, one_of, warn
from ..read.epochs import Epoch
from ..read.reader import ShardReader
from ..read.rows.columns import Row
from ..read.rows.row_table import RowTable, Subset
from ..shards import snapshot as snapshots
from ..storage.cache import Cache, as_cache
from ..storage.local import PathLike
from ..storage.source import Source, locate
from . import splits
from .config import PoseShardsConfig
from .dataset import as_ours
from .datasets_internals import optional_source_lock
from .examples import Examples, Load
from .ordered_examples import OrderedExamples
from .streams import TableStream

_CACHE_VERSION = 2  # Raise it when rows are encoded differently, so that older Arrow caches are not served.
_OUR_OPTIONS = [option.name for option in dataclasses.fields(PoseShardsConfig)]
_OPTIONS_OF_DATASETS = ("cache_dir", "dataset_name", "hash", "features", "writer_batch_size", "config_id")


class ShardBuilder(datasets.GeneratorBasedBuilder):
    """`data_dir` is a source or a reader. The further options are those of `PoseShardsConfig` and of `datasets`."""

    BUILDER_CONFIG_CLASS = PoseShardsConfig
    BUILDER_CONFIGS: ClassVar = [
        PoseShardsConfig("merged", description="One split, or the named splits that were packed."),
        PoseShardsConfig("per_shard", description="One split for each tar."),
    ]
    DEFAULT_CONFIG_NAME = "merged"
    REVISION: ClassVar[str | None] = None  # For a script on the Hub: the branch that holds the shards.
    _writer_batch_size: int | None

    def __init__(
        self,
        config_name: str | None = None,
        data_dir: PathLike | Source | ShardReader | None = None,
        base_path: str | None = None,
        repo_id: str | None = None,
        token: str | bool | None = None,
        storage_options: dict[str, Any] | None = None,
        data_files: object = None,
        info: object = None,  # What a card declares is meant for the built-in loader.
        cache: Cache | bool | None = None,
        cache_key: str | None = None,
        **options: Any,
    ) -> None:
        config_name = config_name or options.pop("name", None) or "merged"
        one_of("The config", config_name, ("merged", "per_shard"))
        unknown = [name for name in options if name not in (*_OUR_OPTIONS, *_OPTIONS_OF_DATASETS)]
        if data_files:
            unknown.append("data_files")
        if unknown:
            raise UsageError(f"There is no option {abbreviate(unknown)}. `help(pose_shards.load_dataset)` lists them.")

        self._data: RowTable | snapshots.Snapshot
        if isinstance(data_dir, ShardReader):
            self._data = data_dir.row_table
            self._reader_epoch = data_dir._epoch
            options["on_bad_files"] = data_dir._on_bad_files
            content: Any = self._data.content()
        else:
            if data_dir is None and repo_id:
                source = locate(f"hf://datasets/{repo_id}", self.REVISION, token, storage_options, as_cache(cache))
            else:
                source = locate(data_dir or base_path or ".", None, token, storage_options, as_cache(cache))
            self._data = snapshots.open_snapshot(source, options.get("indexed") is not False)
            self._reader_epoch = Epoch()
            content = self._data.identity, options.get("columns"), options.get("decoders")
        # Rows that were left out may be there once the files are fixed, which no manifest would show.
        etags = self._etags() if options.get("on_bad_files") not in (None, "error") else None
        versions = __version__, _CACHE_VERSION, registry.decoder_version()
        self._epoch_at_load = self._reader_epoch.number
        # Nothing tells when a user's function has changed, so its rows are reused only under the user's own key.
        self._is_disposable = cache_key is None and _has_function(content)
        if self._is_disposable:
            cache_key = uuid.uuid4().hex
        described = _without_functions(content), self._epoch_at_load, etags, versions, cache_key
        options["identity"] = hashlib.sha256(repr(described).encode()).hexdigest()[:16]
        self._makes_features = options.get("features") is None
        self._caching = False
        with optional_source_lock(self):
            super().__init__(config_name=config_name, **options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        with optional_source_lock(self):
            super().__setstate__(state)

    def _etags(self) -> list[Any]:
        if isinstance(self._data, RowTable):
            sources = [stored.source for stored in self._data.sets]
            return [snapshots.open_snapshot(source).etags() for source in sources if source.store.local]
        return self._data.etags()

    def get_exported_dataset_info(self) -> datasets.DatasetInfo:
        return datasets.DatasetInfo()  # datasets 3 would take the features from a README beside the script.

    def _info(self) -> datasets.DatasetInfo:
        self.config.check()
        table = self._data if isinstance(self._data, RowTable) else splits.listed_table(self._data, self.config)
        return datasets.DatasetInfo(features=None if table is None else self.config.encoder(table).features)

    def _split_generators(self, dl_manager: Any) -> list[datasets.SplitGenerator]:
        if isinstance(self._data, RowTable):
            stream = TableStream(self._data, self.config.encoder(self._data), self.config.on_bad_files)
            streams = {self._data.sets[0].split: stream}
        else:
            streams = splits.streams(self._data, self.config, dl_manager.iter_archive, self._caching)
        if self.config.row_ranges:
            streams = {name: self._sliced(name, stream) for name, stream in streams.items()}
        if self._makes_features:
            self.info.features = next(iter(streams.values())).encoder.features
        self._writer_batch_size = self._writer_batch_size or splits.rows_a_batch(streams.values())
        return [
            datasets.SplitGenerator(name, {"stream": stream, "units": stream.units()})
            for name, stream in streams.items()
        ]

    def _sliced(self, split: str, stream: TableStream) -> TableStream:
        runs = [np.arange(start, end) for name, start, end in self.config.row_ranges if name == split]
        return dataclasses.replace(stream, table=Subset(stream.table, np.concatenate(runs)))

    def split_lengths(self) -> dict[str, int] | None:
        """The rows of each chosen split, if they are known before any is read, and can be read one by one."""
        if self.config.on_bad_files != "error":
            return None
        if isinstance(self._data, RowTable):
            return {self._data.sets[0].split: len(self._data)}
        return splits.lengths(self._data, self.config)

    def _generate_examples(self, stream: TableStream, units: list[Any]) -> Iterator[tuple[str, Row]]:
        """The rows for the Arrow cache. A stream goes through `_get_examples_iterable_for_split` instead."""
        for (unit, position), row in stream.rows(units, (0, 0), self._epoch_at_load):
            yield f"{unit}_{position}", row

    def _get_examples_iterable_for_split(self, split_generator: datasets.SplitGenerator) -> Examples:
        stream = split_generator.gen_kwargs["stream"]
        if self.config.is_ordered:
            return OrderedExamples(stream, self.config.shuffle, self.config.even, Load(self._reader_epoch))
        return Examples(stream, split_generator.gen_kwargs["units"], Load(self._reader_epoch))

    def _download_and_prepare(self, *arguments: Any, **options: Any) -> None:
        if self.config.is_ordered:
            raise UsageError("shuffle= and even= need streaming=True. A cached Dataset has its own exact shuffle().")
        if isinstance(self._data, RowTable) and not len(self._data):
            raise UsageError("The reader has no rows, and `datasets` cannot cache an empty split. Check its query.")
        if self._is_disposable:
            atexit.register(_delete_cache, self.cache_dir, os.getpid())
        self._caching = True
        try:
            super()._download_and_prepare(*arguments, **options)
        finally:
            self._caching = False
            scratch = None if isinstance(self._data, RowTable) else self._data.source.store.scratch
            if scratch:
                scratch.clear()

    def _prepare_split_single(self, *arguments: Any, **options: Any) -> Iterator[Any]:
        """`datasets` wraps every error, and ours name the cause better on their own."""
        try:
            yield from super()._prepare_split_single(*arguments, **options)
        except datasets.exceptions.DatasetGenerationError as error:
            if isinstance(error.__cause__, ShardError):
                raise error.__cause__ from None
            raise

    def as_dataset(self, *arguments: Any, **options: Any) -> Any:
        """As in `datasets`, with a warning if the cache lacks rows that `on_bad_files` left out."""
        expected: int | None
        if self.config.row_ranges:
            expected = sum(end - start for _, start, end in self.config.row_ranges)
        elif isinstance(self._data, RowTable):
            expected = len(self._data)
        else:
            expected = splits.expected_rows(self._data, self.config)
        cached = sum(split.num_examples for split in (self.info.splits or {}).values())
        if expected is not None and 0 < cached < expected:
            warn(
                f"Left out {expected - cached} rows of {expected} when the cache was made. "
                "`pose-shards verify` lists the causes."
            )
        return as_ours(super().as_dataset(*arguments, **options))


def _parts_of(content: Any) -> list[Any] | None:
    if isinstance(content, Mapping):
        return list(content.items())
    return list(content) if isinstance(content, (list, tuple)) else None


def _has_function(content: Any) -> bool:
    return callable(content) or any(map(_has_function, _parts_of(content) or ()))


def _without_functions(content: Any) -> Any:
    """Return nested lists that print the same in every process."""
    parts = _parts_of(content)
    if parts is not None:
        return list(map(_without_functions, parts))
    return "function" if callable(content) else content


def _delete_cache(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
