"""`ShardReader`: rows by number or by key, straight from the tars."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import PIL.Image

from ..errors import ConflictError, UsageError, abbreviate, one_of
from ..format import schema as schemas
from ..shards.shard import DATA_FAULTS, Shard
from ..storage.local import PathLike
from ..storage.source import Source, locate
from . import contact_sheet, fetching, showing, subsets
from .columns import Columns
from .rows import Getter, Row, RowMaker
from .selection import Options, Selection
from .spool import Spool


class ShardReader:
    """A map-style dataset over shards, local or remote, with no cache. It is safe across threads, fork and spawn.

    `rows` is "view" or "pose". `columns` is a list of columns to read, or a dict that renames them and reaches
    inside. `decode=False` gives bytes. `views` keeps some views of each pose: a list of names, or a number of them
    drawn by `seed`. `transform` is called on each row. `on_bad_files` is "error", "warn" or "skip".
    `revision` and `token` are for a Hub id, and `storage_options` for an fsspec URL.
    """

    def __init__(
        self,
        source: PathLike | Source,
        split: str = "train",
        rows: str = "view",
        columns: Columns = None,
        decode: bool = True,
        *,
        transform: Callable[[Row], Any] | None = None,
        views: int | Sequence[str] | None = None,
        seed: int = 0,
        on_bad_files: str = "error",
        revision: str | None = None,
        token: str | bool | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        one_of("rows", rows, ("view", "pose"))
        self.transform = transform
        self._epoch = 0
        chosen = None if views is None else subsets.Views.of(views, seed)
        self._options = Options(str(split), rows, columns, decode, on_bad_files, chosen)
        self._source = locate(source, revision, token, storage_options)
        self._spool = None if self._source.store.local else Spool()
        self._pinned: str | None = None
        self._pinned = self._selection.identity

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_selection"}

    def __enter__(self) -> "ShardReader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the open tars. Reading opens them again."""
        for shard in self._selection.shards:
            shard.release()

    def __repr__(self) -> str:
        return f"ShardReader({self._source.label!r}, split={self._options.split!r}, {len(self)} {self._options.rows}s)"

    @functools.cached_property
    def _selection(self) -> Selection:
        selection = Selection(self._source, self._options)
        if self._pinned not in (None, selection.identity):
            raise ConflictError(f"{self._source.label} has changed since this reader was made. Make a new reader.")
        return selection

    def __len__(self) -> int:
        return len(self._selection)

    @property
    def columns(self) -> list[str]:
        """The columns of a row, besides `key`, `pose_id` and `view` or `views`."""
        return [output.name for output in self._selection.maker.outputs]

    @property
    def schema(self) -> schemas.Schema:
        """What each stored column holds, as docs/format.md describes it."""
        return self._selection.schema

    @property
    def skipped(self) -> int:
        """How many rows `on_bad_files` has left out in this process."""
        return self._selection.skipper.rows

    def set_epoch(self, epoch: int) -> None:
        """With rows="pose" and a number of `views`, draw other views. `Sampler.set_epoch` calls this."""
        self._epoch = operator.index(epoch)

    def __getitem__(self, item: int | str | slice) -> Any:
        if isinstance(item, slice):
            return [self[number] for number in range(len(self))[item]]
        shard, number = self._selection.locate(item)
        return self._row(shard, number, shard.read if self._spool is None else self._getters([(shard, number)])[0])

    def __getitems__(self, items: Sequence[int]) -> list[Any]:
        """A batch, as a DataLoader asks for it. Rows that `on_bad_files` leaves out make it shorter."""
        requests = list(map(self._selection.locate, items))
        getters = self._getters(requests)
        batch = list(self._rows((*request, get) for request, get in zip(requests, getters, strict=True)))
        # An empty batch cannot be collated, so this raises the fault itself.
        return batch if batch or not requests else [self._row(*requests[0], getters[0])]

    def __iter__(self) -> Iterator[Any]:
        return self._rows(fetching.ahead(map(self._selection.locate, range(len(self))), self._members))

    def _rows(self, fetched: Iterable[tuple[Shard, int, Getter]]) -> Iterator[Any]:
        selection, skipper = self._selection, self._selection.skipper
        for shard, number, get in fetched:
            try:
                row = selection.maker.make(shard, selection.lines(shard, number, self._epoch), get)
            except DATA_FAULTS as error:
                skipper.skip(error)
            else:
                yield self.transform(row) if self.transform else row
        skipper.report()

    def _row(self, shard: Shard, number: int, get: Getter) -> Any:
        selection = self._selection
        row = selection.maker.make(shard, selection.lines(shard, number, self._epoch), get)
        return self.transform(row) if self.transform else row

    def _members(self, shard: Shard, number: int) -> list[int]:
        return self._selection.maker.members(shard.index, self._selection.lines(shard, number, self._epoch))

    def _getters(self, requests: list[fetching.Request]) -> list[Getter]:
        if self._spool is None:
            return [shard.read for shard, _ in requests]
        fetching.load_indexes(shard for shard, _ in requests)
        spooled = [self._spool.take(request[0], fetching.wanted(self._members, *request)) for request in requests]
        rest = fetching.together([each for each, get in zip(requests, spooled, strict=True) if not get], self._members)
        return [get or rest[shard] for (shard, _), get in zip(requests, spooled, strict=True)]

    def pose(self, pose_id: int | str) -> Any:
        """The pose row of the pose with this id or name, whatever `rows` is. `transform` needs rows="pose"."""
        selection = self._selection
        pose_id = selection.pose_id(pose_id)
        if selection.by_pose:
            return self[f"pose_{pose_id}"]
        shard, lines = selection.pose_lines(pose_id, self._epoch)
        maker = RowMaker(selection.maker.outputs, True, self._options.decode)
        return maker.make(shard, lines, fetching.getter(shard, maker.members(shard.index, lines)))

    def _filtered(self, added: subsets.Filter) -> "ShardReader":
        subset = object.__new__(type(self))
        options = replace(self._options, filters=(*self._options.filters, added))
        vars(subset).update(vars(self), _options=options, _selection=self._selection.refiltered(options))
        subset._spool = self._spool and Spool()
        return subset

    def partition(self, fractions: Sequence[float], by: str = "pose", seed: int = 0) -> list["ShardReader"]:
        """Readers that share no pose, or with by="label" no label. Appending poses later moves none of these.

        Each pose or label is placed by its own hash, so the sizes are the fractions only on average.
        """
        one_of("by", by, ("pose", "label"))
        if not len(fractions) or min(fractions) < 0 or not math.isclose(sum(fractions), 1, abs_tol=1e-6):
            raise UsageError(f"The fractions {list(fractions)} must not be negative, and must add up to 1.")
        edges = [0.0, *itertools.accumulate(map(float, fractions[:-1])), 1.0]
        depth = sum(isinstance(each, subsets.Part) for each in self._options.filters)
        return [self._filtered(subsets.Part(by, seed, low, high, depth)) for low, high in itertools.pairwise(edges)]

    def labels(self) -> list[Any]:
        """The label of each row, or None where it has none, from the indexes alone."""
        self._need_labels()
        return self._selection.labels()

    def with_label(self, label: Any) -> "ShardReader":
        """A reader of the rows with this label, found from the indexes alone."""
        self._need_labels()
        return self._filtered(subsets.Label(subsets.label_text(label)))

    def _need_labels(self) -> None:
        if schemas.label_column(self._selection.schema) is None:
            raise UsageError(
                f"{self._source.label} has no labels. Its columns are {abbreviate(list(self._selection.schema))}."
            )

    def show(
        self, poses: showing.Poses = None, keypoints: str | None = None, out: PathLike | None = None
    ) -> PIL.Image.Image:
        """A contact sheet of views by modalities, which a notebook shows inline. `out` also saves it.

        `poses` are ids or names (default: the first pose). `keypoints`, such as "npz.keypoints2d", is drawn on top.
        """
        picture = showing.picture(self._selection, poses, keypoints, self._epoch)
        if out is not None:
            contact_sheet.save(picture, out)
        return picture

    # What the sampler needs to know of its data.

    def fingerprint(self) -> str:
        """Names the rows and their order, wherever the files lie."""
        return self._selection.fingerprint()

    def shard_starts(self) -> np.ndarray:
        """The first row of each shard, and then the number of rows."""
        return self._selection.shard_starts()

    def read_ahead(self, windows: Iterable[np.ndarray]) -> Iterable[np.ndarray]:
        """Pass on windows of row numbers. Those of a remote set are first fetched in long runs."""
        if self._spool is None or not all(shard.by_range for shard in self._selection.shards):
            return windows
        return self._spool.fill(windows, self._selection.locate, self._members)
