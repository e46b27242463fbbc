"""Multi-view pose data in tar shards: pack it, publish it, and read it back exactly.

This file is the public module, and also the loading script for datasets 3.x.
"""

from pose_shards_builder import __version__
from pose_shards_builder.compat.packing_calls import modalities_from_flags, pack_to_shards, sha256_file
from pose_shards_builder.compat.tar_reader import TarFileReader, find_index_file
from pose_shards_builder.convert.export_coco import export_coco
from pose_shards_builder.convert.export_rec import export_rec
from pose_shards_builder.convert.export_yolo import export_yolo
from pose_shards_builder.convert.import_capture import import_capture
from pose_shards_builder.convert.import_coco import import_coco
from pose_shards_builder.convert.import_labels import import_labels
from pose_shards_builder.convert.import_nerf import import_nerf
from pose_shards_builder.convert.import_rec import import_rec
from pose_shards_builder.convert.import_table import import_table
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
from pose_shards_builder.geometry.crop.warps import uncrop
from pose_shards_builder.geometry.declaration import Geometry
from pose_shards_builder.loading import builder
from pose_shards_builder.loading.collate import collate
from pose_shards_builder.loading.load import load_dataset
from pose_shards_builder.loading.loader import Loader
from pose_shards_builder.loading.sampler import Sampler
from pose_shards_builder.read.reader import ShardReader, concat
from pose_shards_builder.storage.cache import Cache
from pose_shards_builder.tools.check import check
from pose_shards_builder.tools.check_report import CheckReport
from pose_shards_builder.tools.diff import Diff, diff
from pose_shards_builder.tools.info import info
from pose_shards_builder.tools.unpack import unpack
from pose_shards_builder.tools.verify import Problem, VerifyReport, verify
from pose_shards_builder.write.edits import declare, index, remove
from pose_shards_builder.write.pack import pack
from pose_shards_builder.write.publish import PublishReport, publish
from pose_shards_builder.write.reports import PackReport
from pose_shards_builder.write.versioning import restore, tag, tags
from pose_shards_builder.write.writer import ShardWriter

__all__ = [
    "Cache",
    "CheckReport",
    "ConflictError",
    "DamagedError",
    "DecodeError",
    "Diff",
    "Geometry",
    "LimitError",
    "Loader",
    "MissingError",
    "NamingError",
    "PackReport",
    "PoseShards",
    "Problem",
    "PublishReport",
    "RecBuilder",
    "Sampler",
    "SeqRecBuilder",
    "ShardError",
    "ShardReader",
    "ShardWarning",
    "ShardWriter",
    "TarFileReader",
    "TransferError",
    "UsageError",
    "VerifyReport",
    "VersionError",
    "WriteError",
    "__version__",
    "check",
    "collate",
    "concat",
    "declare",
    "diff",
    "export_coco",
    "export_rec",
    "export_yolo",
    "find_index_file",
    "import_capture",
    "import_coco",
    "import_labels",
    "import_nerf",
    "import_rec",
    "import_table",
    "index",
    "info",
    "load_dataset",
    "modalities_from_flags",
    "pack",
    "pack_to_shards",
    "publish",
    "remove",
    "restore",
    "sha256_file",
    "tag",
    "tags",
    "uncrop",
    "unpack",
    "verify",
]  # fmt: skip


class PoseShards(builder.ShardBuilder):
    """The `datasets` builder, with the configs `merged` and `per_shard`. It takes the options of `load_dataset`."""
