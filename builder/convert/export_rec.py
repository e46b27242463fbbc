"""`export-rec`: one column of a shard set as a RecordIO set, without recompressing."""

import itertools
import json
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..codecs import images
from ..codecs.registry import codec_for
from ..errors import ConflictError, UsageError, abbreviate, warn
from ..format import matching
from ..format import schema as schemas
from ..format.recordio import Record
from ..format.schema import Schema
from ..read import decoding, fetching
from ..read.reader import ShardReader
from ..read.rows.columns import Fetch
from ..read.rows.options import Skipper
from ..read.rows.row_table import Location, RowId, RowTable
from ..storage.local import PathLike, local_folder
from ..storage.source import Source
from .rec_builders import RecBuilder, RecFiles, stored_label


def export_rec(
    source: PathLike | Source | ShardReader,
    dest: PathLike,
    sequential: bool = False,
    column: str | None = None,
    split: str = "train",
    replace: bool = False,
    *,
    revision: str | None = None,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
) -> int:
    """Write one column as train.rec, train.idx and property. An image's label is its pose's, or else its pose id.

    Args:
        source: A set, or a reader of stored view rows.
        dest: The folder.
        sequential: Write one record an image. By default, poses with one label make one identity.
        column: The images. By default `rgb`, or the only column of images.
        split: The split to export.
        replace: Overwrite an earlier set.
        revision: The version to export.
        token: The token for the Hub.
        storage_options: The options for an fsspec URL.

    Returns:
        The number of images.

    Raises:
        UsageError: The column is unclear, or a row lacks its image or a label that RecordIO can hold.
        ConflictError: `dest` has a set already.
    """
    if isinstance(source, ShardReader):
        reader = source
    else:
        reader = ShardReader(source, split, revision=revision, token=token, storage_options=storage_options)
    table = reader.row_table
    if table.kind.items or any(stored.computed or stored.inside for stored in table.columns.values()):
        raise UsageError("export_rec copies stored images, so it needs a reader of plain view rows.")
    earlier = os.path.join(local_folder(dest), "train.rec")
    if os.path.lexists(earlier) and not replace:
        raise ConflictError(f"{earlier} exists. Export into another folder, or pass --replace.")
    schema = {name: reader.schema[stored.stored] for name, stored in table.columns.items()}
    column = _image_column(schema, column)
    label_column = schemas.label_column(table.queryable)
    left_behind = [name for name in schema if name not in (column, label_column, "record")]
    if left_behind:
        warn(f"A record holds one file, so {abbreviate(left_behind, 20)} stay behind. {column} is exported.")

    files = _Files(table, (column, "record") if sequential else (column,), reader.epoch)
    stored_labels = reader.labels() if label_column else [None] * len(table)
    labels = [_label(table.identify(number), label, label_column) for number, label in enumerate(stored_labels)]
    if not label_column:
        _check_one_pose_an_id(table)
    height, width = schemas.image_size({column: schema[column]}) or _first_size(files, column)
    if sequential:
        _write_sequential(dest, (height, width), files, labels)
    else:
        _write_grouped(dest, (height, width), files, labels)
    return len(table)


def _image_column(schema: Schema, column: str | None) -> str:
    if column is None:
        images = sorted((name for name in schema if _holds_images(schema[name]["endings"])), key=matching.rank)
        is_clear = len(images) == 1 or (len(images) > 1 and not matching.rank(images[0])[0])
        if not is_clear:
            raise UsageError(f"Say with --column which of {abbreviate(list(schema), 20)} holds the images.")
        return images[0]
    if column not in schema:
        raise UsageError(f"There is no column {column!r}. The columns are {abbreviate(list(schema), 20)}.")
    return column


def _check_one_pose_an_id(table: RowTable) -> None:
    poses: dict[int | None, object] = {}
    for row in map(table.identify, range(len(table))) if table.is_mixed else ():
        if poses.setdefault(row.pose_id, row.pose) != row.pose:
            raise UsageError(
                f"Several sets have a pose {row.pose_id} and no labels, so those would become one identity. "
                "Pack them into one set with renumber=True first."
            )


def _holds_images(extensions: Iterable[str]) -> bool:
    return any(extension == "bin" or codec_for(extension).is_image for extension in extensions)


def _write_sequential(dest: PathLike, size: tuple[int, int], files: "_Files", labels: list[Any]) -> None:
    with RecFiles(dest, size) as written:
        for position, (row, label) in enumerate(zip(files.rows(range(len(labels))), labels, strict=True)):
            ids = json.loads(row.get("record") or "{}")  # `import-rec` keeps those that are not the position.
            record = Record(stored_label(label), ids.get("id", position), ids.get("id2", 0), row[files.columns[0]])
            written.write([(ids.get("key", position), record)])


def _write_grouped(dest: PathLike, size: tuple[int, int], files: "_Files", labels: list[Any]) -> None:
    if not all(isinstance(label, int) for label in labels):
        raise UsageError("The grouped layout needs whole numbers as labels. Export with --sequential.")
    by_label = np.argsort(labels, kind="stable").tolist()
    with RecBuilder(dest, size) as builder:
        for label, numbers in itertools.groupby(by_label, labels.__getitem__):
            builder.add(label, [row[files.columns[0]] for row in files.rows(numbers)])


def _label(row: RowId, label: Any, column: str | None) -> Any:
    if label is not None:
        return label
    if column or row.pose_id is None:
        raise UsageError(f"{row.key} has no label, and a record needs one.")
    return row.pose_id


class _Files(NamedTuple):
    """The bytes of some columns, of which every row must have the first."""

    table: RowTable
    columns: tuple[str, ...]
    epoch: int

    def rows(self, numbers: Iterable[int]) -> Iterator[dict[str, Any]]:
        def as_bytes(location: Location, fetch: Fetch) -> dict[str, Any]:
            return decoding.row(location, fetch, lambda member, *_: fetch(member.shard, member.number))

        for _, row in Skipper("error").good(fetching.in_order(self.table, numbers, self.epoch, self.columns), as_bytes):
            if row[self.columns[0]] is None:
                raise UsageError(f"{row['key']} has no {self.columns[0]}, so nothing was exported.")
            yield row


def _first_size(files: _Files, column: str) -> tuple[int, ...]:
    """`property` has room for one size only."""
    data = next(files.rows([0]))[column]
    return images.describe(data)[1][:2] if data and images.extension_of(data) else (112, 112)
