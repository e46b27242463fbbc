"""Multi-view pose data in tar shards: pack it, publish it, and read it back exactly.

This file is the public module, and also the loading script for datasets 3.x.
"""

import os
from typing import Any

from pose_shards_builder import __version__
from pose_shards_builder.compat.packing_calls import modalities_from_flags, pack_to_shards, sha256_file
from pose_shards_builder.compat.tar_reader import TarFileReader, find_index_file
from pose_shards_builder.convert.rec_builders import RecBuilder, SeqRecBuilder
from pose_shards_builder.errors import (
    ConflictError,
    DamagedError,
    DecodeError,
    LimitError,
    MissingError,
    NamingError,
    ShardError,
    ShardWarning,
    TransferError,
    UsageError,
    VersionError,
    WriteError,
)
from pose_shards_builder.hf import builder, load
from pose_shards_builder.hub.publishing import publish
from pose_shards_builder.read.collate import collate
from pose_shards_builder.read.reader import ShardReader
from pose_shards_builder.read.sampler import Sampler
from pose_shards_builder.tools.verify import verify
from pose_shards_builder.write.pack import pack
from pose_shards_builder.write.writer import ShardWriter

__all__ = [
    "ConflictError", "DamagedError", "DecodeError", "LimitError", "MissingError", "NamingError", "PoseShards",
    "RecBuilder", "Sampler", "SeqRecBuilder", "ShardError", "ShardReader", "ShardWarning", "ShardWriter",
    "TarFileReader", "TransferError", "UsageError", "VersionError", "WriteError", "__version__", "collate",
    "find_index_file", "load_dataset", "modalities_from_flags", "pack", "pack_to_shards", "publish", "sha256_file",
    "verify",
]  # fmt: skip


class PoseShards(builder.ShardBuilder):
    """The `datasets` builder, with the configs `merged` and `per_shard`. It takes the options of `load_dataset`."""


def load_dataset(
    path: str | os.PathLike[str],
    name: str | None = None,
    data_dir: str | os.PathLike[str] | None = None,
    *,
    split: Any = None,
    streaming: bool = False,
    **options: Any,
) -> Any:
    """Like `datasets.load_dataset`, for a folder, a tar, a Hub id, a URL, or "pose_shards.py" with `data_dir`.

    `name` is "merged" or "per_shard". The options:

    - `rows`: "view" or "pose".
    - `columns`: a list of columns, or a dict that renames them and reaches inside, as {"video": "npy.frames"}.
    - `images`: "pil" or "numpy". `arrays`: "numpy", or "arrow" for standard features. `decode=False` gives bytes.
    - `on_bad_files`: "error", "warn" or "skip". `indexed=False` reads through `iter_archive`.
    - Those of `datasets`: `cache_dir`, `num_proc`, `revision`, `token`, `storage_options`, `download_mode`,
      `keep_in_memory`.
    """
    return load.load(PoseShards, path, name, data_dir, split, streaming, options)
