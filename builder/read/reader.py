"""`ShardReader`: rows by number or by key, straight from the tars."""

import copy
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from ..codecs.registry import Decoders
from ..errors import UsageError
from ..format import schema as schemas
from ..geometry.crops import Cropper
from ..geometry.declaration import Geometry
from ..lazy import eager_state, lazy
from ..rows import bindings, queries, scanning
from ..rows.columns import Columns
from ..rows.combined_rows import Concat, Join
from ..rows.cropped_rows import Crops, Instances
from ..rows.keys import Keys, select
from ..rows.options import ReadOptions, Views
from ..rows.row_table import Row, RowTable
from ..rows.stored_rows import StoredRows, describe, readable
from ..shards import shard_set as shard_sets
from ..storage.cache import Cache, as_cache
from ..storage.local import PathLike
from ..storage.source import Source, locate
from ..storage.workers import SharedInteger
from . import decoding, fetching
from .decoding import Skipper

if TYPE_CHECKING:
    import PIL.Image
    import pyarrow

Rows = Literal["view", "pose"]
OnBadFiles = Literal["error", "warn", "skip"]


class ShardReader:
    """A map-style dataset over shards, local or remote. It is safe across threads, fork and spawn.

    `columns` is a list of columns to read, or a dict that renames them and reaches inside. `decode=False` gives bytes,
    and `decoders` maps more extensions to "pickle", "image" or a function of the bytes. `views` keeps some views of
    each pose: a list of names, or a number of them drawn by `seed`. `transform` is called on each row. `cache` is True
    or a `Cache`. `revision` and `token` are for a Hub id, and `storage_options` for an fsspec URL.

    A field is a column, a dotted path inside one, `key`, `pose_id` or `view`. Poses named like walk/7 also have
    `sequence` and `frame`. Queries read only the fields that they name, and each gives a new reader.
    """

    def __init__(
        self,
        source: PathLike | Source,
        split: str = "train",
        rows: Rows = "view",
        columns: Columns = None,
        decode: bool = True,
        *,
        transform: Callable[[Row], Any] | None = None,
        views: int | Sequence[str] | None = None,
        seed: int = 0,
        decoders: Decoders | None = None,
        on_bad_files: OnBadFiles = "error",
        cache: Cache | bool | None = None,
        revision: str | None = None,
        token: str | bool | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        options = ReadOptions(rows, columns, decode, decoders, Views.of(views, seed), on_bad_files)
        stored = StoredRows(locate(source, revision, token, storage_options, as_cache(cache)), str(split), options)
        self.transform, self.row_table = transform, stored.with_views()
        self._epoch, self._mode = SharedInteger(0), on_bad_files
        vars(self)["_skipper"] = Skipper(on_bad_files, stored.opened.skipped)

    def __getstate__(self) -> dict[str, Any]:
        return eager_state(self)

    def __enter__(self) -> "ShardReader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the open tars. Reading opens them again."""
        for shard in (shard for each in self.row_table.sets for shard in each.opened.shards):
            shard.release()

    def __repr__(self) -> str:
        table, first = self.row_table, self.row_table.sets[0]
        kind = "clip" if "frames" in table.fixed else "instance" if "instance" in table.fixed else first.options.rows
        return f"ShardReader({table.label!r}, split={first.split!r}, {len(self)} {kind}s)"

    @lazy
    def _skipper(self) -> Skipper:
        return Skipper(self._mode)

    @lazy
    def _keys(self) -> Keys:
        return Keys(self.row_table)

    def __len__(self) -> int:
        return len(self.row_table)

    @property
    def columns(self) -> list[str]:
        """The columns of a row, besides `key`, `pose_id` and `view` or `views`."""
        return list(self.row_table.columns)

    @property
    def schema(self) -> schemas.Schema:
        """What each stored column holds, as docs/format.md describes it."""
        found = [each.opened.schema for each in self.row_table.sets]
        return found[0] if len(found) == 1 else schemas.merge(found)

    @property
    def metadata(self) -> Any:
        """The JSON value that was given to `ShardWriter`, or None. After `concat` or `join`, that of the first set."""
        return copy.deepcopy(self.row_table.sets[0].manifest.metadata)

    @property
    def geometry(self) -> Geometry | None:
        """The declared one, with the fields as these rows have them. None also if the sets of a `concat` differ."""
        return bindings.of_rows(self.row_table)

    @property
    def skipped(self) -> int:
        """How many rows `on_bad_files` has left out of this reader, in this process."""
        return self._skipper.rows

    @property
    def epoch(self) -> int:
        return self._epoch.get()

    def set_epoch(self, epoch: int) -> None:
        """Draw other crops and views, also in workers that are running. `Sampler.set_epoch` calls this."""
        self._epoch.set(operator.index(epoch))

    def fingerprint(self) -> str:
        """Names the rows and their order, wherever the files are stored."""
        return self.row_table.fingerprint

    def shard_starts(self) -> np.ndarray:
        """The first row of each shard, and then the number of rows."""
        return self.row_table.shard_starts()

    def read_ahead(self, windows: Iterable[np.ndarray]) -> Iterable[np.ndarray]:
        """Pass on windows of row numbers. Those of a remote set are first fetched in long runs."""
        remote = fetching.is_remote(self.row_table)
        return fetching.ahead_of_workers(self.row_table, windows, self.epoch) if remote else windows

    def __getitem__(self, item: int | str | slice) -> Any:
        if isinstance(item, slice):
            return [self[number] for number in range(len(self))[item]]
        if self._is_remote:
            row = self._decoded([self._keys.number(item)])[0]
        else:
            row = decoding.row(self.row_table.locate(self._keys.number(item), self._epoch.get()), fetching.directly)
        return self.transform(row) if self.transform else row

    @lazy
    def _is_remote(self) -> bool:
        return fetching.is_remote(self.row_table)

    def _decoded(self, numbers: Sequence[int]) -> list[Row]:
        return [
            row
            for _, row in Skipper("error").good(fetching.together(self.row_table, numbers, self.epoch), decoding.row)
        ]

    def __getitems__(self, items: Sequence[int]) -> list[Any]:
        """A batch, as a DataLoader asks for it. Rows that `on_bad_files` leaves out make it shorter."""
        return self.batch(items, self.epoch)

    def batch(self, items: Sequence[int], epoch: int) -> list[Any]:
        """These rows as they are in an epoch."""
        rows = list(self._rows(fetching.together(self.row_table, list(map(self._keys.number, items)), epoch)))
        return rows if rows or not len(items) else [self[items[0]]]  # No batch can be empty, so raise the fault.

    def __iter__(self) -> Iterator[Any]:
        return self._rows(fetching.in_order(self.row_table, range(len(self)), self.epoch))

    def _rows(self, fetched: Iterable[fetching.Fetched]) -> Iterator[Any]:
        for _, row in self._skipper.good(fetched, decoding.row):
            yield self.transform(row) if self.transform else row
        self._skipper.report()

    def pose(self, pose_id: int | str) -> Any:
        """The pose row of the pose with this id or name, whatever `rows` is. `transform` needs rows="pose"."""
        table, numbers = self.row_table, self._keys.of_pose(pose_id)
        if "views" in table.fixed:
            return self[numbers[0]]
        if "frames" in table.fixed:
            raise UsageError("A reader of clips has no pose rows. Ask the reader that it was made from.")
        rows, schema = self._decoded(numbers), self.schema
        pose = {
            "key": rows[0]["key"].partition("/")[0],
            "pose_id": rows[0]["pose_id"],
            "views": [row["view"] for row in rows],
        }
        pose |= {"source": rows[0]["source"]} if "source" in table.fixed else {}
        for name, column in table.columns.items():
            if column.stored in schema and schemas.is_shared(schema[column.stored]) and not column.computed:
                pose[name] = decoding.SharedList(value) if type(value := rows[0][name]) is list else value
            else:
                pose[name] = [row[name] for row in rows]
        return pose

    def over(self, table: RowTable) -> "ShardReader":
        """A reader like this one, of another table's rows."""
        reader = copy.copy(self)
        reader.row_table, reader._epoch = table, SharedInteger(self.epoch)
        return reader

    def table(self, fields: Iterable[str] = ()) -> "pyarrow.Table":
        """`key`, `pose_id`, `view` and these fields of every row, in row order and with their dtypes."""
        import pyarrow

        from ..rows.arrow_columns import arrow_column

        wanted = list(dict.fromkeys([*self.row_table.fixed, *([fields] if isinstance(fields, str) else fields)]))
        _, found = scanning.values(self.row_table, wanted, self._skipper)
        return pyarrow.table({field: arrow_column(field, values) for field, values in found.items()})

    def where(self, condition: Mapping[str, Any] | Callable[[Row], Any], columns: Columns = None) -> "ShardReader":
        """The rows whose fields have these values, each given alone or as a list of choices.

        `condition` may also be a function of a row. That gets only `columns`, if they are given.
        """
        return self.over(queries.where(self.row_table, condition, columns, self._skipper))

    def select(self, chosen: Iterable[Any]) -> "ShardReader":
        """The rows with these keys or numbers, in that order, or those where a boolean mask is true."""
        return self.over(select(self.row_table, chosen, self._keys))

    def partition(self, fractions: Sequence[float], by: str = "pose", seed: int = 0) -> list["ShardReader"]:
        """Readers that share no pose, or no value of the field `by`. Appending poses later moves none of these.

        Each value is placed by its own hash, so the sizes are the fractions only on average.
        """
        return list(map(self.over, queries.partition(self.row_table, fractions, by, seed, self._skipper)))

    def labels(self) -> list[Any]:
        """The label of each row, or None where it has none, from the indexes alone."""
        return queries.row_values(self.row_table, queries.label_field(self.row_table), Skipper("error"))[1]

    def with_label(self, label: Any) -> "ShardReader":
        """The rows with this one label, found from the indexes alone."""
        return self.over(queries.with_label(self.row_table, label, self._skipper))

    def clips(self, length: int, step: int = 1, stride: int = 1) -> "ShardReader":
        """Rows of `length` frames of one view, `step` apart, that start every `stride` frames and cross no gap.

        A row has `frames`, and a list in each column. Poses must be named like walk/7.
        """
        return self.over(queries.clips(self.row_table, length, step, stride, self._skipper))

    def join(self, other: "ShardReader") -> "ShardReader":
        """These rows with the columns of `other` too, matched by key. They are None where it has no such row."""
        if not isinstance(other, ShardReader) or other.transform:
            raise UsageError("join takes a ShardReader with no transform. Set that on the result.")
        return self.over(Join(self.row_table, other.row_table))

    def instances(self, geometry: Geometry | None = None) -> "ShardReader":
        """A row for each person or animal of a view, but none for a crowd. Rows gain `instance`, from 0."""
        return self.over(Instances(self.row_table, geometry, self._skipper))

    def crop(
        self,
        size: int | tuple[int, int],
        box: Literal["image", "keypoints", "bbox"] = "image",
        rotate: float = 0,
        scale: float | tuple[float, float] = 1,
        flip: float = 0,
        seed: int = 0,
        *,
        padding: float | None = None,
        geometry: Geometry | None = None,
    ) -> "ShardReader":
        """Rows of one `size`, or (height, width), in which all fields with a role have moved together. Others stay.

        The `box` is enlarged by `padding` (1.25, or 1 for "image") and by a factor from `scale`, turned by up to
        `rotate` degrees, and mirrored with the probability `flip`. The draws depend only on `seed`, the epoch and the
        key. Rows gain `crop`, the 3x3 matrix from source pixels to theirs. `geometry` replaces the declared one.
        """
        return self.over(Crops(self.row_table, Cropper.of(size, box, padding, rotate, scale, flip, seed), geometry))

    def show(
        self,
        poses: int | str | Sequence[int | str] | None = None,
        keypoints: str | None = None,
        out: PathLike | None = None,
        page: int = 1,
    ) -> "PIL.Image.Image":
        """A page of a contact sheet of views by modalities, which a notebook shows inline. `out` saves all pages.

        `poses` are ids or names (default: the first pose). The geometry is drawn on top, or else just `keypoints`,
        a field such as "npz.keypoints2d".
        """
        from ..view import contact_sheet

        return contact_sheet.show(self.row_table, poses, keypoints, self.epoch, out, page)[0]


def concat(readers: Iterable[ShardReader]) -> ShardReader:
    """The rows of each reader in turn. They gain `source`: 0, 1, and so on. A column that a set lacks is None."""
    readers = list(readers) if not isinstance(readers, (ShardReader, str)) else []
    if not readers or not all(isinstance(reader, ShardReader) for reader in readers):
        raise UsageError("concat takes a list of ShardReaders, as in ps.concat([synthetic, real]).")
    if len({(reader.transform, reader._mode) for reader in readers}) > 1:
        raise UsageError(
            "The readers differ in transform or on_bad_files. Give all the same, or set transform on the result."
        )
    return readers[0].over(Concat([reader.row_table for reader in readers]).check())


def tables_of(
    source: "PathLike | Source | ShardReader", split: str | None = None, **access: Any
) -> dict[str, RowTable]:
    """The view rows of each split of a source, or of one split, or a reader's own rows under its split's name."""
    if isinstance(source, ShardReader):
        return {split or source.row_table.sets[0].split: source.row_table}
    located = locate(source, **access)
    shard_set = shard_sets.open_set(located)
    tables: dict[str, RowTable] = {}
    for name in [split] if split else shard_set.filled:
        shards = readable(shard_set.split(name).shards, Skipper("error"), False)
        tables[name] = StoredRows(located, name, ReadOptions(), describe(shard_set, name, shards))
    return tables
