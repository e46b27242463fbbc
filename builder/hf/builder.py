"""The `datasets` builder, less the little that the loading script adds.

`datasets` replaces `open` and parts of `os.path` in a builder's module, so this one uses neither.
"""

import dataclasses
import tempfile
from collections.abc import Iterator
from typing import Any, ClassVar

import datasets

from .. import __version__
from ..errors import ShardError, UsageError, abbreviate, one_of, warn
from ..read.rows import Row
from ..shards import shard_set as shard_sets
from ..storage.local import PathLike
from ..storage.source import Source, locate
from .plan import Plan, PoseShardsConfig, rows_a_batch
from .streams import Examples, Stream, Unit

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
        data_dir: PathLike | Source | None = None,
        base_path: str | None = None,
        repo_id: str | None = None,
        token: str | bool | None = None,
        storage_options: dict[str, Any] | None = None,
        data_files: object = None,
        info: object = None,  # What a card declares is meant for the built-in loader.
        **options: Any,
    ) -> None:
        config_name = config_name or options.pop("name", None) or "merged"
        one_of("The config", config_name, ("merged", "per_shard"))
        unknown = [name for name in options if name not in (*_OPTIONS, *_OF_DATASETS)]
        unknown += ["data_files"] if data_files else []
        if unknown:
            raise UsageError(f"There is no option {abbreviate(unknown)}. `help(pose_shards.load_dataset)` lists them.")
        if data_dir is None and repo_id:
            source = locate(f"hf://datasets/{repo_id}", self.REVISION, token)
        else:
            source = locate(data_dir or base_path or ".", None, token, storage_options)
        self._set = shard_sets.open_set(source, options.get("indexed") is not False)
        # Rows that were left out may be there once the files are fixed, which no manifest would show.
        stamps = self._set.stamps() if options.get("on_bad_files") not in (None, "error") else None
        options["identity"] = repr((self._set.identity, __version__, options.get("columns"), stamps))
        self._own_features = options.get("features") is None
        self._mirror: str | None = None
        super().__init__(config_name=config_name, **options)

    def get_exported_dataset_info(self) -> datasets.DatasetInfo:
        return datasets.DatasetInfo()  # datasets 3 would take the features from a README beside the script.

    def _info(self) -> datasets.DatasetInfo:
        self._plan = Plan(self._set, self.config)
        return datasets.DatasetInfo(features=self._plan.maker([]).features if self._plan.listed else None)

    def _split_generators(self, dl_manager: Any) -> list[datasets.SplitGenerator]:
        streams = self._plan.streams(dl_manager.iter_archive, self._mirror)
        if self._own_features:
            self.info.features = next(iter(streams.values())).maker.features
        self._writer_batch_size = self._writer_batch_size or rows_a_batch(streams)
        return [
            datasets.SplitGenerator(name, {"stream": each, "units": each.units()}) for name, each in streams.items()
        ]

    def _generate_examples(self, stream: Stream, units: list[Unit]) -> Iterator[tuple[str, Row]]:
        return ((f"{unit}_{position}", row) for unit, position, row in stream.rows(units))

    def _get_examples_iterable_for_split(self, split_generator: datasets.SplitGenerator) -> Examples:
        return Examples(**split_generator.gen_kwargs)

    def _download_and_prepare(self, *arguments: Any, **options: Any) -> None:
        with tempfile.TemporaryDirectory(
            dir=self._cache_dir_root if "://" not in self._cache_dir_root else None
        ) as self._mirror:
            try:
                super()._download_and_prepare(*arguments, **options)
            finally:
                self._mirror = None

    def _prepare_split_single(self, *arguments: Any, **options: Any) -> Iterator[Any]:
        try:
            yield from super()._prepare_split_single(*arguments, **options)
        except datasets.exceptions.DatasetGenerationError as error:
            if isinstance(error.__cause__, ShardError):
                raise error.__cause__ from None
            raise

    def as_dataset(self, *arguments: Any, **options: Any) -> Any:
        expected, cached = (
            self._plan.expected_rows(),
            sum(split.num_examples for split in (self.info.splits or {}).values()),
        )
        if expected is not None and 0 < cached < expected:
            warn(
                f"Left out {expected - cached} rows of {expected} when the cache was made. "
                "`pose-shards verify` lists the causes."
            )
        return super().as_dataset(*arguments, **options)
