"""`ShardReader`: rows by number or by key, straight from the tars."""

import contextlib
import copy
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from ..codecs.registry import Decoders
from ..errors import ShardError, UsageError
from ..format import schema as schemas
from ..geometry.crop.crops import Cropper
from ..geometry.crop.warps import Canvas
from ..geometry.declaration import Geometry
from ..lazy import eager_state, lazy
from ..storage.cache import Cache, as_cache
from ..storage.local import PathLike
from ..storage.source import Source, locate
from . import cropping, decoding, epochs, fetching, opening, queries, scanning
from .cache_watch import CacheWatch, watch_of
from .epochs import Epoch, Replays
from .fetching import ahead_of_workers
from .instances import Instances
from .mapping import Functions
from .rows import bindings, conversions, repeats
from .rows.columns import Columns, Row, as_shared
from .rows.combined_rows import Join
from .rows.keys import Keys, select
from .rows.options import OnBadFiles, ReadOptions, Rows, Skipper
from .rows.row_table import RowKind, RowTable
from .rows.skeleton_rows import Skeleton

if TYPE_CHECKING:
    import PIL.Image
    import pyarrow

_CROPPED_TOGETHER = 32


class ShardReader:
    """A map-style dataset over shards, local or remote. It is safe across threads, fork and spawn.

    `reader[3]` and `reader["pose_000012/view_03"]` give a row, and a slice gives a list of rows. Queries read only the
    fields that they name, see the reader's epoch, and each give a new reader. A field is a column, a dotted path inside
    one, `key`, `pose_id` or `view`. Poses named like walk/7 also have `sequence` and `frame`.

    Args:
        source: A folder, one tar, a Hub id or a URL.
        split: The split to read.
        rows: "view" for a row for each view, or "pose" for one with all views of a pose.
        columns: A list of the columns to read, or a dict that renames them and reaches inside.
        decode: False gives the bytes of each file.
        transform: A function that is called on each row, as by `map`.
        views: The views to keep of each pose: a list of names, or a number of them to draw.
        seed: The seed for drawing `views`.
        decoders: Maps more extensions to "pickle", "image" or a function of the bytes.
        on_bad_files: "error" raises for a row that cannot be read. "warn" and "skip" leave it out, and count it.
        cache: True or a `Cache`, to keep fetched bytes and decoded pixels on disk.
        revision: The version to read.
        token: The token for the Hub.
        storage_options: The options for an fsspec URL.

    Raises:
        MissingError: The source holds no shards.
        UsageError: An option is wrong, or names a split, a column or a view that the set lacks.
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
        options = ReadOptions(
            rows=rows,
            columns=columns,
            decode=decode,
            decoders=decoders,
            views=views,
            seed=seed,
            on_bad_files=on_bad_files,
        )
        located = locate(source, revision, token, storage_options, as_cache(cache))
        stored = opening.open_split(located, str(split), options)
        self.row_table = stored.with_views()
        self.transform = transform
        self._epoch = Epoch()
        self._on_bad_files = on_bad_files
        self._joints_checked = False
        self._skipper.add(stored.skipped)

    def __getstate__(self) -> dict[str, Any]:
        return eager_state(self)

    def __enter__(self) -> "ShardReader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the open tars, and let a full cache drop this set. Reading again takes both back."""
        for stored in self.row_table.sets:
            for shard in stored.shards:
                shard.release()
            stored.snapshot.frame_memory.clear()
            if stored.source.store.cache:
                stored.source.store.cache.close()

    @property
    def revision(self) -> str | None:
        """The text that names this exact version of the set, and is a valid `revision=`. None for a mix of several."""
        revisions = {stored.snapshot.revision for stored in self.row_table.sets}
        return revisions.pop() if len(revisions) == 1 else None

    def __repr__(self) -> str:
        table = self.row_table
        return f"ShardReader({table.label!r}, split={table.sets[0].split!r}, {len(self)} {table.kind.value}s)"

    @lazy
    def _skipper(self) -> Skipper:
        return Skipper(self._on_bad_files)

    @lazy
    def _keys(self) -> Keys:
        return Keys(self.row_table)

    @lazy
    def _cache_watch(self) -> CacheWatch:
        return watch_of(self.row_table)

    @lazy
    def _replays(self) -> Replays:
        return Replays(len(self))

    @property
    def transform(self) -> Callable[[Row], Any] | None:
        """All that `transform=` and `map` call on a row, as one function. Setting it replaces them."""
        steps = self._functions.steps
        if len(steps) == 1 and not self._functions.depends_on_source:
            return steps[0][1]
        return self._functions or None

    @transform.setter
    def transform(self, function: Callable[[Row], Any] | None) -> None:
        self._functions = Functions() if function is None else Functions().then(function)

    def _check_joints(self) -> None:
        """Refuse mixed skeletons when rows are first read. `concat` cannot, since `skeleton` may still follow it."""
        if not self._joints_checked:
            conversions.refuse_mixed_joints(self.row_table)
            self._joints_checked = True

    @lazy
    def _is_remote(self) -> bool:
        return fetching.is_remote(self.row_table)

    def __len__(self) -> int:
        return len(self.row_table)

    @property
    def columns(self) -> list[str]:
        """The columns of a row, besides `key`, `pose_id` and `view` or `views`."""
        return list(self.row_table.columns)

    @property
    def schema(self) -> schemas.Schema:
        """What each stored column holds, as docs/format.md describes it."""
        of_sets = [stored.schema for stored in self.row_table.sets]
        return of_sets[0] if len(of_sets) == 1 else schemas.merge(of_sets)

    @property
    def metadata(self) -> Any:
        """The JSON value that was given to `ShardWriter`, or None. After `concat` or `join`, that of the first set."""
        return copy.deepcopy(self.row_table.sets[0].manifest.metadata)

    @property
    def geometry(self) -> Geometry | None:
        """The declared one, with the fields as these rows have them. None also if the sets of a `concat` differ."""
        return bindings.geometry_of(self.row_table)

    @property
    def skipped(self) -> int:
        """How many rows `on_bad_files` has left out of this reader, in this process."""
        return self._skipper.rows

    @property
    def epoch(self) -> int:
        """The epoch that crops and drawn views follow. It starts at 0, or at that of the reader that was queried."""
        return self._epoch.number

    def set_epoch(self, epoch: int) -> None:
        """Draw other crops and views, also in running workers. This reader's samplers and streams follow it."""
        self._epoch.give(operator.index(epoch))

    def _epoch_for(self, items: Iterable[Any]) -> int:
        """Return the epoch in which to read these rows. Where nobody has set one, a DataLoader's pass stands for it."""
        if self.row_table.is_random and not self._epoch.is_set:
            this_pass = epochs.torch_pass()
            if this_pass:
                return this_pass.name
            for item in items:
                self._replays.note_row(self._keys.number(item))
        return self._epoch.number

    def fingerprint(self) -> str:
        """Name the rows and their order.

        Returns:
            A text that is the same wherever the files are stored, and whichever columns are read.
        """
        return self.row_table.fingerprint

    def shard_starts(self) -> np.ndarray:
        """Tell where the rows change shards.

        Returns:
            The first row of each shard, and then the number of rows.
        """
        return self.row_table.shard_starts()

    def read_ahead(self, windows: Iterable[np.ndarray]) -> Iterable[np.ndarray]:
        """Fetch the rows of a remote set in long runs, for a sampler of your own.

        Args:
            windows: Arrays of row numbers.

        Returns:
            The same windows, each once its rows have arrived.
        """
        return ahead_of_workers(self.row_table, windows, self.epoch) if self._is_remote else windows

    def __getitem__(self, item: int | str | slice) -> Any:
        if isinstance(item, slice):
            return [self[number] for number in range(len(self))[item]]
        number = self._keys.number(item)
        self._check_joints()
        watch = self._cache_watch
        epoch = self._epoch_for((number,))
        if self._is_remote:
            row = self._decoded([item], epoch)[0]
        else:
            location = self.row_table.locate(number, epoch)
            row = decoding.row(repeats.redrawn(location, item), fetching.directly)
        watch.note_rows(1)
        return self._functions.apply(row, self.row_table, number)

    def _mapped(self, row: Row, item: int | str) -> Any:
        return self._functions.apply(row, self.row_table, self._keys.number(item))

    def _fetched(self, items: Sequence[int | str], epoch: int) -> Iterator[fetching.Fetched]:
        """These rows on their way, each after its position in `items`."""
        self._check_joints()
        numbers = list(map(self._keys.number, items))
        for position, (_, location, fetch) in enumerate(fetching.together(self.row_table, numbers, epoch)):
            yield position, repeats.redrawn(location, items[position]), fetch

    def _decoded(self, items: Sequence[int | str], epoch: int) -> list[Row]:
        """These rows, whatever `on_bad_files` is."""
        return [row for _, row in Skipper("error").good(self._fetched(items, epoch), decoding.row)]

    def __getitems__(self, items: Sequence[int]) -> list[Any]:
        """A batch, as a DataLoader asks for it."""
        return self.batch(items, self._epoch_for(items))

    def batch(self, items: Sequence[int], epoch: int) -> list[Any]:
        """Read several rows at once, as they are in an epoch.

        Returns:
            The rows. Those that `on_bad_files` leaves out make the list shorter.

        Raises:
            ShardError: A row cannot be read. With `on_bad_files`, only if that holds for all of them.
        """
        items = list(items)
        rows = self._unmapped(items, epoch)
        if not self._functions:
            return [row for _, row in rows]
        return [self._mapped(row, items[position]) for position, row in rows]

    def _unmapped(
        self, items: Sequence[int], epoch: int, canvas: Canvas | None = None, may_be_empty: bool = False
    ) -> list[tuple[int, Row]]:
        """The rows that can be read, each after its position in `items`."""
        items, watch = list(items), self._cache_watch
        fetched = list(self._fetched(items, epoch))
        rows: list[tuple[int, Row]] = []
        for start in range(0, len(fetched), _CROPPED_TOGETHER):
            rows += self._decoded_together(fetched[start : start + _CROPPED_TOGETHER], canvas)
        self._skipper.report()
        watch.note_rows(len(items))
        if items and not rows and not may_be_empty:
            return [(0, self._decoded(items[:1], epoch)[0])]  # No batch can be empty, so this raises the fault.
        return rows

    def _decoded_together(self, fetched: list[fetching.Fetched], canvas: Canvas | None) -> Iterable[tuple[int, Row]]:
        """After any fault, the rows are made again one by one, so that it is raised or skipped with its own row."""
        located: list[Any] = [(location, fetch) for _, location, fetch in fetched if decoding.can_wait(location)]
        if len(located) == len(fetched) and self.row_table.is_cropped:
            with contextlib.suppress(ShardError):
                return zip((position for position, _, _ in fetched), decoding.rows(located, canvas), strict=True)
        return self._skipper.good(fetched, decoding.row)

    def __iter__(self) -> Iterator[Any]:
        self._check_joints()
        return self._rows(self._epoch_for(()))

    def _rows(self, epoch: int) -> Iterator[Any]:
        watch, table = self._cache_watch, self.row_table
        may_replay = table.is_random and not self._epoch.is_set and epochs.torch_pass() is None
        for number, row in self._skipper.good(fetching.in_order(table, range(len(self)), epoch), decoding.row):
            if may_replay:
                self._replays.note_row(number)
            watch.note_rows(1)
            yield self._functions.apply(row, table, number)
        self._skipper.report()

    def pose(self, pose_id: int | str) -> Any:
        """Read all views of one pose, whatever `rows` is.

        Args:
            pose_id: The pose's id or name.

        Returns:
            A pose row. `transform` is applied only with rows="pose".

        Raises:
            KeyError: No row belongs to that pose.
            NamingError: Several sets of a `concat` have such a pose.
            UsageError: The rows are clips.
        """
        table = self.row_table
        numbers = self._keys.of_pose(pose_id)
        if table.kind is RowKind.POSE:
            if len({table.identify(number).instance for number in numbers}) > 1:
                raise UsageError(f"Pose {pose_id} has several instances. Ask by row number, or use where().")
            return self[numbers[0]]
        if table.kind is RowKind.CLIP:
            raise UsageError("A reader of clips has no pose rows. Ask the reader that it was made from.")
        rows = self._decoded(numbers, self.epoch)
        first, schema = rows[0], self.schema
        views = [row["view"] for row in rows]
        pose = {"key": first["key"].partition("/")[0], "pose_id": first["pose_id"], "views": views}
        if table.is_mixed:
            pose["source"] = first["source"]
        for name, column in table.columns.items():
            if column.stored in schema and schemas.is_shared(schema[column.stored]) and not column.computed:
                pose[name] = as_shared(first[name])
            else:
                pose[name] = [row[name] for row in rows]
        return pose

    def _over(self, table: RowTable) -> "ShardReader":
        """Return a reader of another table, with this one's transform, epoch and `on_bad_files`."""
        reader = copy.copy(self)
        reader.row_table = table
        reader._joints_checked = False
        reader._epoch = self._epoch.copy()
        return reader

    def map(self, function: Callable[[Row], Any]) -> "ShardReader":
        """Call a function on each row, such as a colour jitter. This reader stays as it is.

        The function gets a row last, also after queries and crops that are added later. `Loader` seeds its draws.

        Returns:
            A reader of what the function returns.

        Raises:
            UsageError: `function` cannot be called.
        """
        if not callable(function):
            raise UsageError(f"map takes a function of a row, and this is a {type(function).__name__}.")
        reader = self._over(self.row_table)
        reader._functions = self._functions.then(function)
        return reader

    def table(self, fields: Iterable[str] = ()) -> "pyarrow.Table":
        """Read some fields of every row.

        Returns:
            `key`, `pose_id`, `view` and these fields, in row order and with their stored dtypes.

        Raises:
            UsageError: A field is unknown, or one Arrow column cannot hold its values exactly.
        """
        import pyarrow

        from .arrow_columns import arrow_column

        fields = [fields] if isinstance(fields, str) else fields
        wanted = list(dict.fromkeys([*self.row_table.fixed, *fields]))
        _, columns = scanning.values(self.row_table, wanted, self.epoch, self._skipper)
        return pyarrow.table({field: arrow_column(field, values) for field, values in columns.items()})

    def where(self, condition: Mapping[str, Any] | Callable[[Row], Any], columns: Columns = None) -> "ShardReader":
        """Keep the rows that meet a condition in this reader's epoch.

        Args:
            condition: A dict from each field to its value or to a list of choices, or else a function of a row.
            columns: What the function gets. By default, every column is decoded for it.

        Returns:
            A reader of those rows. A later `set_epoch` does not choose them anew.

        Raises:
            UsageError: A field is unknown, or cannot have such a value.
        """
        return self._over(queries.where(self.row_table, condition, columns, self.epoch, self._skipper))

    def select(self, chosen: Iterable[Any]) -> "ShardReader":
        """Keep the rows with these keys or numbers, or those where a boolean mask is true.

        Returns:
            A reader of those rows, in the order given.

        Raises:
            UsageError: There is no such row, or the mask has another length.
            NamingError: Several rows have a key.
        """
        return self._over(select(self.row_table, chosen, self._keys))

    def partition(self, fractions: Sequence[float], by: str | None = None, seed: int = 0) -> list["ShardReader"]:
        """Split the rows, for example into training and validation. Appending poses later moves none of these.

        Args:
            fractions: The size of each part. Each value is placed by its own hash, so these hold on average.
            by: "pose", or the field whose values must each stay in one part. By default, each sequence stays in one
                part, and so does each pose that is in no sequence.
            seed: Another seed gives another split.

        Returns:
            A reader for each fraction.

        Raises:
            UsageError: The fractions do not add up to 1, a row has no single value of `by`, or a part is empty.
        """
        parts = queries.partition(self.row_table, fractions, by, seed, self.epoch, self._skipper)
        return list(map(self._over, parts))

    def labels(self) -> list[Any]:
        """Read the labels, from the indexes alone.

        Returns:
            The label of each row, or None where it has none.

        Raises:
            UsageError: The set has no labels.
        """
        field = queries.label_field(self.row_table)
        _, labels = queries.row_values(self.row_table, field, self.epoch, Skipper("error"))
        return labels

    def with_label(self, label: Any) -> "ShardReader":
        """Keep the rows with one label, found from the indexes alone.

        Returns:
            A reader of those rows.

        Raises:
            UsageError: The set has no labels, or none of this form.
        """
        return self._over(queries.with_label(self.row_table, label, self.epoch, self._skipper))

    def clips(self, length: int, step: int = 1, stride: int = 1) -> "ShardReader":
        """Group frames into clips, which cross no gap. Poses must be named like walk/7.

        With rows="pose", a clip has all views, and each frame's item is a list with one for each.

        Args:
            length: The frames in a clip.
            step: How far apart they are.
            stride: How far apart the clips start.

        Returns:
            A reader whose rows have `frames`, and a list in each column.

        Raises:
            UsageError: The rows are not stored views or poses with such names.
        """
        return self._over(queries.clips(self.row_table, length, step, stride, self.epoch, self._skipper))

    def join(self, other: "ShardReader") -> "ShardReader":
        """Add the columns of another reader, matched by key.

        Returns:
            A reader of these rows. The new columns are None where `other` has no such row.

        Raises:
            UsageError: Both have a column, or rows with one key are not the same view, pose or clip.
        """
        if not isinstance(other, ShardReader) or other.transform:
            raise UsageError("join takes a ShardReader with no transform. Set that on the result.")
        return _combined([self, other], Join(self.row_table, other.row_table))

    def instances(self, geometry: Geometry | None = None) -> "ShardReader":
        """Make a row for each person or animal, but none for a crowd.

        In a pose or a clip, an instance is the same position in the arrays of every view or frame.

        Args:
            geometry: Takes the place of the declared one.

        Returns:
            A reader whose rows also have `instance`, which counts from 0 in each view.

        Raises:
            UsageError: The geometry has no keypoints or boxes, or the views or frames of a row differ in their count.
        """
        return self._over(Instances(self.row_table, geometry, self.epoch, self._skipper))

    def skeleton(self, joints: Sequence[str], rename: Mapping[str, str] | None = None) -> "ShardReader":
        """Map the keypoints onto other joints by name, with their bones and flip pairs.

        Args:
            joints: The names of the new joints in order, or that of a skeleton such as "coco". Those that a set lacks
                are unlabelled.
            rename: From a set's name of a joint to the new one.

        Returns:
            A reader whose `geometry` has these joints.

        Raises:
            UsageError: A set names no joints or has none of these, or `rename` names one that no set has.
        """
        return self._over(Skeleton(self.row_table, joints, rename))

    def crop(
        self,
        size: int | tuple[int, int],
        box: Literal["image", "keypoints", "bbox"] | Callable[[Row], Any] = "image",
        rotate: float = 0,
        scale: float | tuple[float, float] = 1,
        flip: float = 0,
        seed: int = 0,
        *,
        padding: float | None = None,
        shift: float = 0,
        antialias: bool = True,
        perspective: bool = False,
        geometry: Geometry | None = None,
    ) -> "ShardReader":
        """Crop each row to one size. All fields with a role move together.

        Args:
            size: Pixels, or (height, width).
            box: What to crop around: the whole image, the visible keypoints, or the boxes. A function gets a view's
                row, with a seeded numpy generator as `rng`, and gives x0, y0, x1, y1, or None for the whole image.
            rotate: The largest angle, in degrees.
            scale: Enlarges the box by this factor, or by one that is drawn from a range such as (0.8, 1.2).
            flip: The probability of a mirror.
            seed: With the epoch and the row's key, it alone decides the draws.
            padding: Enlarges the box. The default is 1.25, or 1 for "image".
            shift: Moves the box by up to this part of its width and height.
            antialias: Halve images with a box filter first, for as long as the crop shrinks them by 2 or more.
            perspective: Turn the camera to the centre of the box, and undo its lens.
            geometry: Takes the place of the declared one.

        Returns:
            A reader whose rows also have `crop`, the 3x3 matrix from source pixels to theirs. `uncrop` inverts it.

        Raises:
            UsageError: An argument is out of range, or the geometry lacks what it takes to move a field exactly.
            MissingError: OpenCV is not installed.
        """
        cropper = Cropper.of(
            size, box, padding, rotate, scale, flip, seed, shift=shift, antialias=antialias, perspective=perspective
        )
        return self._over(cropping.crop(self.row_table, cropper, geometry))

    def show(
        self,
        poses: int | str | Sequence[int | str] | None = None,
        keypoints: str | None = None,
        out: PathLike | None = None,
        page: int = 1,
        tile_size: int = 160,
    ) -> "PIL.Image.Image":
        """Draw a contact sheet of views by modalities, with the geometry on top.

        Args:
            poses: Ids or names. By default, the first pose.
            keypoints: A field such as "npz.keypoints2d", to draw in the place of the geometry.
            out: A file to save all pages to.
            page: The page to return, from 1.
            tile_size: The longer side of each image on the sheet, in pixels.

        Returns:
            That page, which a notebook shows inline.

        Raises:
            UsageError: There is no such pose or page.
        """
        from .sheets import contact_sheet

        return contact_sheet.show(self.row_table, poses, keypoints, self.epoch, out, page, tile_size)[0]


def concat(readers: Iterable[ShardReader]) -> ShardReader:
    """Put the rows of several readers one after the other, in the first one's depth unit, box format and joint order.

    Returns:
        A reader whose rows also have `source`: 0, 1, and so on. A column that a set lacks is None.

    Raises:
        UsageError: The readers differ in their kind of row, in `on_bad_files`, or in a convention such as the axes.
    """
    readers = [] if isinstance(readers, (ShardReader, str)) else list(readers)
    if not readers or not all(isinstance(reader, ShardReader) for reader in readers):
        raise UsageError("concat takes a list of ShardReaders, as in ps.concat([synthetic, real]).")
    if len({reader._on_bad_files for reader in readers}) > 1:
        raise UsageError("The readers differ in on_bad_files. Give all the same.")
    combined = _combined(readers, conversions.concat([reader.row_table for reader in readers]))
    combined._functions = Functions.of_concat([reader._functions for reader in readers])
    return combined


def _combined(readers: Sequence[ShardReader], table: RowTable) -> ShardReader:
    """A reader of a table that was made from several. Its epoch is that of the readers whose rows depend on theirs."""
    combined = readers[0]._over(table)
    varying = [reader._epoch.copy() for reader in readers if reader.row_table.depends_on_epoch]
    if len({epoch.number for epoch in varying}) > 1:
        raise UsageError(
            f"The readers are in the epochs {[epoch.number for epoch in varying]}, and the result has only one. "
            "Combine them first, and call set_epoch on the result."
        )
    if varying:
        combined._epoch = varying[0]
    return combined


def tables_of(
    source: "PathLike | Source | ShardReader", split: str | None = None, **access: Any
) -> dict[str, RowTable]:
    """The view rows of each split of a source, or of one split, or a reader's own rows under its split's name."""
    if isinstance(source, ShardReader):
        return {split or source.row_table.sets[0].split: source.row_table}
    return opening.open_splits(locate(source, **access), split)


def epoch_of(source: "PathLike | Source | ShardReader") -> int:
    """The epoch that goes with `tables_of`. The rows of a source that is no reader are the same in every epoch."""
    return source.epoch if isinstance(source, ShardReader) else 0
