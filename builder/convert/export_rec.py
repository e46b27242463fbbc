"""`export-rec`: one column of a shard set as a RecordIO set, without recompressing."""

import itertools
import json
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..codecs import images
from ..codecs.registry import codec_for
from ..errors import ConflictError, UsageError, abbreviate, warn
from ..format import schema as schemas
from ..format.recordio import Record
from ..naming import matching
from ..read.reader import ShardReader
from ..storage.local import PathLike, local_folder
from ..storage.source import Source, locate
from .rec_builders import RecBuilder, RecFiles, stored_label


def export_rec(
    source: PathLike | Source,
    dest: PathLike,
    sequential: bool = False,
    column: str | None = None,
    split: str = "train",
    replace: bool = False,
) -> int:
    """Write train.rec, train.idx and property into `dest`, and return the number of images.

    An image's label is its pose's label, or else its pose id. Poses with one label make one identity.
    """
    located = locate(source)
    if not replace and os.path.lexists(earlier := os.path.join(local_folder(dest), "train.rec")):
        raise ConflictError(f"{earlier} exists. Export into another folder, or pass --replace.")
    schema = ShardReader(located, split).schema
    pictures = sorted(
        (
            name
            for name in schema
            if any(each == "bin" or codec_for(each).feature == "image" for each in schema[name]["endings"])
        ),
        key=matching.rank,
    )
    if column is None and (not pictures or (len(pictures) > 1 and matching.rank(pictures[0])[0])):
        raise UsageError(f"Say with --column which of {abbreviate(list(schema), 20)} holds the images.")
    column = column or pictures[0]
    label, headers = schemas.label_column(schema), ["record"] * (sequential and "record" in schema)
    reader = ShardReader(located, split, columns=[column, *headers], decode=False)
    if rest := [name for name in schema if name not in (column, label, "record")]:
        warn(f"A record holds one file, so {abbreviate(rest, 20)} stay behind. {column} is exported.")
    labels = reader.labels() if label else [None] * len(reader)
    height, width = schemas.image_size({column: schema[column]}) or _first_size(reader, column)
    if sequential:
        with RecFiles(dest, (height, width)) as files:
            for position, (row, each) in enumerate(zip(_filled(iter(reader), column), labels, strict=True)):
                ids = json.loads(row.get("record") or "{}")
                value = stored_label(_label(row, each, label))
                files.write(
                    [(ids.get("key", position), Record(value, ids.get("id", position), ids.get("id2", 0), row[column]))]
                )
        return len(reader)
    keys = ShardReader(located, split, columns=[])
    identities = [_label(row, each, label) for row, each in zip(keys, labels, strict=True)]
    if not all(isinstance(each, int) for each in identities):
        raise UsageError("The grouped layout needs whole numbers as labels. Export with --sequential.")
    with RecBuilder(dest, (height, width)) as builder:
        for identity, numbers in itertools.groupby(
            np.argsort(identities, kind="stable").tolist(), identities.__getitem__
        ):
            builder.add(identity, [row[column] for row in _filled(iter(reader.__getitems__(list(numbers))), column)])
    return len(reader)


def _label(row: dict[str, Any], label: Any, column: str | None) -> Any:
    if label is None and (column or "pose_id" not in row):
        raise UsageError(f"{row['key']} has no label, and a record needs one.")
    return row["pose_id"] if label is None else label


def _filled(rows: Iterator[dict[str, Any]], column: str) -> Iterator[dict[str, Any]]:
    for row in rows:
        if row[column] is None:
            raise UsageError(f"{row['key']} has no {column}, so nothing was exported.")
        yield row


def _first_size(reader: ShardReader, column: str) -> tuple[int, ...]:
    """`property` has room for one size only."""
    data = reader[0][column]
    return images.describe(data)[1][:2] if data and images.extension_of(data) else (112, 112)
