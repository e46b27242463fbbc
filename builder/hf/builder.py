"""The `datasets` builder, less the little that the loading script adds.

`datasets` replaces `open` and parts of `os.path` in a builder's module, so this one uses neither.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, ClassVar

import datasets
from datasets.fingerprint import Hasher

from .. import __version__
from ..errors import ShardError, UsageError, abbreviate, one_of, warn
from ..read.reader import ShardReader
from ..rows.options import ReadOptions
from ..rows.row_table import Row, RowTable
from ..shards import shard_set as shard_sets
from ..storage.cache import Cache, as_cache
from ..storage.local import PathLike
from ..storage.source import Source, locate
from . import splits
from .encoded_rows import RowEncoder
from .examples import Examples, OrderedExamples
from .streams import TableStream


@dataclasses.dataclass(eq=False)
class PoseShardsConfig(datasets.BuilderConfig, ReadOptions):
    """The options of `load_dataset`, which describes them."""

    images: str = "pil"
    arrays: str = "numpy"
    indexed: bool = True
    shuffle: int | None = None
    even: str | None = None
    splits: tuple[str, ...] | None = None  # Only these are prepared.
    identity: str = ""  # Of the data and the package. It is here for the sake of the cache key.

    @property
    def read_options(self) -> ReadOptions:
        return self.checked()

    @property
    def is_ordered(self) -> bool:
        return self.shuffle is not None or self.even is not None

    def encoder(self, table: RowTable) -> RowEncoder:
        return RowEncoder(table, self.images, self.arrays, self.on_bad_files != "error")


_CACHE_VERSION = 2  # Raise it when rows are encoded differently, so that older Arrow caches are not served.
_OPTIONS = [each.name for each in dataclasses.fields(PoseShardsConfig)]
_OF_DATASETS = ("cache_dir", "dataset_name", "hash", "features", "writer_batch_size", "config_id")


class ShardBuilder(datasets.GeneratorBasedBuilder):
    BUILDER_CONFIG_CLASS = PoseShardsConfig
    BUILDER_CONFIGS: ClassVar = [
        PoseShardsConfig("merged", description="One split, or the named splits that were packed."),
        PoseShardsConfig("per_shard", description="One split for each tar."),
    ]
    DEFAULT_CONFIG_NAME = "merged"
    _writer_batch_size: int | None
    REVISION: ClassVar[str | None] = None  # For a script on the Hub: the branch that holds the shards.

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
        **options: Any,
    ) -> None:
        config_name = config_name or options.pop("name", None) or "merged"
        one_of("The config", config_name, ("merged", "per_shard"))
        unknown = [name for name in options if name not in (*_OPTIONS, *_OF_DATASETS)]
        if unknown := unknown + ["data_files"] * bool(data_files):
            raise UsageError(f"There is no option {abbreviate(unknown)}. `help(pose_shards.load_dataset)` lists them.")
        self._data: RowTable | shard_sets.ShardSet
        self._epoch = 0
        if isinstance(data_dir, ShardReader):
            self._data, self._epoch = data_dir.row_table, data_dir.epoch
            identity: Any = Hasher.hash(self._data.content()), self._epoch
            options["on_bad_files"] = self._data.sets[0].options.on_bad_files
        else:
            source = f"hf://datasets/{repo_id}" if data_dir is None and repo_id else data_dir or base_path or "."
            revision = self.REVISION if data_dir is None and repo_id else None
            located = locate(source, revision, token, storage_options, as_cache(cache))
            self._data = shard_sets.open_set(located, options.get("indexed") is not False)
            # Rows that were left out may be there once the files are fixed, which no manifest would show.
            stamps = self._data.stamps() if options.get("on_bad_files") not in (None, "error") else None
            identity = self._data.identity, options.get("columns"), stamps
        options["identity"] = repr((identity, __version__, _CACHE_VERSION))
        self._own_features, self._caching = options.get("features") is None, False
        super().__init__(config_name=config_name, **options)

    def get_exported_dataset_info(self) -> datasets.DatasetInfo:
        return datasets.DatasetInfo()  # datasets 3 would take the features from a README beside the script.

    def _info(self) -> datasets.DatasetInfo:
        config = self.config
        one_of("images", config.images, ("pil", "numpy"))
        one_of("arrays", config.arrays, ("numpy", "arrow"))
        one_of("even", config.even, ("pad", "drop", None))
        if config.shuffle is not None and type(config.shuffle) is not int:
            raise UsageError(f"shuffle is {config.shuffle!r}, but must be a seed, as in shuffle=0.")
        table = self._data if isinstance(self._data, RowTable) else splits.listed_table(self._data, config)
        return datasets.DatasetInfo(features=None if table is None else config.encoder(table).features)

    def _split_generators(self, dl_manager: Any) -> list[datasets.SplitGenerator]:
        if isinstance(self._data, RowTable):
            streams = {
                self._data.sets[0].split: TableStream(
                    self._data, self.config.encoder(self._data), self.config.on_bad_files
                )
            }
        else:
            streams = splits.streams(self._data, self.config, dl_manager.iter_archive, self._caching)
        if self._own_features:
            self.info.features = next(iter(streams.values())).encoder.features
        self._writer_batch_size = self._writer_batch_size or splits.rows_a_batch(streams.values())
        return [
            datasets.SplitGenerator(name, {"stream": each, "units": each.units()}) for name, each in streams.items()
        ]

    def _generate_examples(self, stream: TableStream, units: list[Any]) -> Iterator[tuple[str, Row]]:
        return ((f"{unit}_{position}", row) for (unit, position), row in stream.rows(units, epoch=self._epoch))

    def _get_examples_iterable_for_split(self, split_generator: datasets.SplitGenerator) -> Examples:
        if self.config.is_ordered:
            return OrderedExamples(split_generator.gen_kwargs["stream"], self.config.shuffle, self.config.even)
        return Examples(**split_generator.gen_kwargs)

    def _download_and_prepare(self, *arguments: Any, **options: Any) -> None:
        if self.config.is_ordered:
            raise UsageError("shuffle= and even= need streaming=True. A cached Dataset has its own exact shuffle().")
        if isinstance(self._data, RowTable) and not len(self._data):
            raise UsageError("The reader has no rows, and `datasets` cannot cache an empty split. Check its query.")
        self._caching = True
        try:
            super()._download_and_prepare(*arguments, **options)
        finally:
            self._caching = False
            if not isinstance(self._data, RowTable) and (scratch := self._data.source.store.scratch):
                scratch.clear()

    def _prepare_split_single(self, *arguments: Any, **options: Any) -> Iterator[Any]:
        try:
            yield from super()._prepare_split_single(*arguments, **options)
        except datasets.exceptions.DatasetGenerationError as error:
            if isinstance(error.__cause__, ShardError):
                raise error.__cause__ from None
            raise

    def as_dataset(self, *arguments: Any, **options: Any) -> Any:
        expected = (
            len(self._data) if isinstance(self._data, RowTable) else splits.expected_rows(self._data, self.config)
        )
        cached = sum(split.num_examples for split in (self.info.splits or {}).values())
        if expected is not None and 0 < cached < expected:
            warn(
                f"Left out {expected - cached} rows of {expected} when the cache was made. "
                "`pose-shards verify` lists the causes."
            )
        return super().as_dataset(*arguments, **options)
