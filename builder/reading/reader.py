"""`ShardReader`: rows by number or by key, straight from the tars."""

import bisect
import functools
import hashlib
import itertools
import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import ConflictError, NamingError, UsageError, one_of, some
from ..formats import schema as schemas
from ..shardset import catalog
from ..shardset.shard import DATA_FAULTS, Shard
from . import fetching, subsets
from .columns import Columns, outputs_of
from .rows import Getter, Numbering, Row, RowMaker, Skipper, readable, schema_of
from .spool import Spool

if TYPE_CHECKING:
    import PIL.Image


@dataclass(frozen=True)
class _Options:
    split: str
    rows: str
    columns: Columns
    decode: bool
    on_bad_files: str
    views: subsets.Views | None
    filters: tuple[subsets.Filter, ...] = ()


class ShardReader:
    """A map-style dataset over shards, local or remote, with no cache. It is safe across threads, fork and spawn.

    `rows` is "view" or "pose". `columns` is a list of columns to read, or a dict that renames them and reaches
    inside. `decode=False` gives bytes. `views` keeps some views of each pose: a list of names, or a number of them
    drawn by `seed`. `transform` is called on each row. `on_bad_files` is "error", "warn" or "skip".
    `revision` and `token` are for a Hub id, and `storage_options` for an fsspec URL.
    """

    def __init__(
        self,
        source: catalog.PathLike | catalog.Source,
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
        self._options = _Options(str(split), rows, columns, decode, on_bad_files, chosen)
        self._source = catalog.locate(source, revision, token, storage_options)
        self._spool = None if self._source.store.local else Spool()
        self._pinned: str | None = None
        self._pinned = self._opened.identity
        _ = self._kept

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_opened", "_kept")}

    def __enter__(self) -> "ShardReader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the open tars. Reading opens them again."""
        for shard in self._opened.numbering.shards:
            shard.release()

    def __repr__(self) -> str:
        return f"ShardReader({self._source.label!r}, split={self._options.split!r}, {len(self)} {self._options.rows}s)"

    @functools.cached_property
    def _opened(self) -> "_Opened":
        opened = _Opened(self._source, self._options)
        if self._pinned not in (None, opened.identity):
            raise ConflictError(f"{self._source.label} has changed since this reader was made. Make a new reader.")
        return opened

    @functools.cached_property
    def _kept(self) -> np.ndarray | None:
        """The numbers of the rows that the filters keep, or None if there are no filters."""
        numbering, by_pose, views = self._opened.numbering, self._options.rows == "pose", self._options.views
        filters = (*self._options.filters, *([views] if views and (views.names or not by_pose) else []))
        if not filters:
            return None
        fetching.load_indexes(numbering.shards)
        if views and (unknown := set(views.names).difference(*(shard.index.views for shard in numbering.shards))):
            known = some(numbering.shards[0].index.views) if numbering.shards else "none"
            raise UsageError(f"No pose has the view {some(sorted(unknown))}. The first shard has {known}.")
        kept = [np.empty(0, np.int64)]
        for shard, start in zip(numbering.shards, numbering.starts, strict=False):
            mask = np.logical_and.reduce([each.mask(shard) for each in filters])
            if by_pose:
                mask = np.logical_or.reduceat(mask, np.asarray(shard.index.pose_starts)[:-1])
            kept.append(start + np.flatnonzero(mask))
        return np.concatenate(kept)

    def __len__(self) -> int:
        return len(self._opened.numbering) if self._kept is None else len(self._kept)

    @property
    def columns(self) -> list[str]:
        """The columns of a row, besides `key`, `pose_id` and `view` or `views`."""
        return [output.name for output in self._opened.maker.outputs]

    @property
    def schema(self) -> schemas.Schema:
        """What each stored column holds, as docs/format.md describes it."""
        return self._opened.schema

    @property
    def skipped(self) -> int:
        """How many rows `on_bad_files` has left out in this process."""
        return self._opened.skipper.rows

    def set_epoch(self, epoch: int) -> None:
        """With rows="pose" and a number of `views`, draw other views. `Sampler.set_epoch` calls this."""
        self._epoch = operator.index(epoch)

    def __getitem__(self, item: int | str | slice) -> Any:
        if isinstance(item, slice):
            return [self[number] for number in range(len(self))[item]]
        request = self._find(item) if isinstance(item, str) else self._locate(item)
        return self._row(*request, request[0].read if self._spool is None else self._getters([request])[0])

    def __getitems__(self, items: Sequence[int]) -> list[Any]:
        """A batch, as a DataLoader asks for it. Rows that `on_bad_files` leaves out make it shorter."""
        requests = [self._find(item) if isinstance(item, str) else self._locate(item) for item in items]
        getters = self._getters(requests)
        batch = list(self._rows((*request, get) for request, get in zip(requests, getters, strict=True)))
        # An empty batch cannot be collated, so this raises the fault itself.
        return batch if batch or not requests else [self._row(*requests[0], getters[0])]

    def __iter__(self) -> Iterator[Any]:
        return self._rows(fetching.ahead(map(self._locate, range(len(self))), self._members))

    def _rows(self, fetched: Iterable[tuple[Shard, int, Getter]]) -> Iterator[Any]:
        maker, skipper = self._opened.maker, self._opened.skipper
        for shard, number, get in fetched:
            try:
                row = maker.make(shard, self._lines(shard, number), get)
            except DATA_FAULTS as error:
                skipper.skip(error)
            else:
                yield self.transform(row) if self.transform else row
        skipper.report()

    def _row(self, shard: Shard, number: int, get: Getter) -> Any:
        row = self._opened.maker.make(shard, self._lines(shard, number), get)
        return self.transform(row) if self.transform else row

    def _lines(self, shard: Shard, number: int) -> Sequence[int]:
        options = self._options
        if options.rows == "view":
            return (number,)
        lines = self._opened.maker.lines(shard.index, number)
        return options.views.among(shard.index, lines, self._epoch) if options.views else lines

    def _members(self, shard: Shard, number: int) -> list[int]:
        return self._opened.maker.members(shard.index, self._lines(shard, number))

    def _getters(self, requests: list[fetching.Request]) -> list[Getter]:
        if self._spool is None:
            return [shard.read for shard, _ in requests]
        fetching.load_indexes(shard for shard, _ in requests)
        spooled = [self._spool.take(request[0], fetching.wanted(self._members, *request)) for request in requests]
        rest = fetching.together([each for each, get in zip(requests, spooled, strict=True) if not get], self._members)
        return [get or rest[shard] for (shard, _), get in zip(requests, spooled, strict=True)]

    def _locate(self, position: int) -> fetching.Request:
        numbering, kept = self._opened.numbering, self._kept
        length, at = numbering.starts[-1] if kept is None else len(kept), operator.index(position)
        if not -length <= at < length:
            raise IndexError(f"Row {at} is out of range: there are {length}.")
        return numbering.locate(at % length if kept is None else int(kept[at]))

    def _keeps(self, shard_number: int, number: int) -> bool:
        kept, overall = self._kept, self._opened.numbering.starts[shard_number] + number
        return kept is None or overall in kept[(at := np.searchsorted(kept, overall)) : at + 1]

    def _holding(self, pose_id: int) -> tuple[int, Shard, int]:
        """The number of the shard with this pose, the shard, and the pose's number in it."""
        for shard_number, shard in enumerate(self._opened.numbering.shards):
            if (span := shard.pose_range) and span[0] <= pose_id <= span[1]:
                index = shard.index
                line = bisect.bisect_left(index.pose_of, pose_id)
                if index.pose_of[line] == pose_id:
                    return shard_number, shard, bisect.bisect_left(index.pose_starts, line)
        raise KeyError(f"There is no pose {pose_id}.")

    def _find(self, key: str) -> fetching.Request:
        shards, found = self._opened.numbering.shards, []
        if shards and shards[0].pose_range is None:
            found = self._opened.flat_keys.get(key, [])
        elif parts := re.fullmatch(r"pose_([0-9]{1,18})(?:/(.+))?", key, re.DOTALL):
            shard_number, shard, pose = self._holding(int(parts[1]))
            index = shard.index
            if self._options.rows == "pose":
                found = [] if parts[2] else [(shard_number, pose)]
            else:
                lines = range(index.pose_starts[pose], index.pose_starts[pose + 1])
                found = [(shard_number, line) for line in lines if index.views[index.view_of[line]] == parts[2]]
        found = [place for place in found if self._keeps(*place)]
        if len(found) > 1:
            raise NamingError(f"The key {key} is in {some([shards[at].label for at, _ in found])}. Ask by row number.")
        if not found:
            raise KeyError(f"There is no row {key!r} with rows={self._options.rows!r}.")
        return shards[found[0][0]], found[0][1]

    def pose(self, pose_id: int) -> Any:
        """The pose row of one pose, whatever `rows` is. `transform` applies only if rows="pose"."""
        if self._options.rows == "pose":
            return self[f"pose_{pose_id}"]
        shard_number, shard, pose = self._holding(operator.index(pose_id))
        maker = RowMaker(self._opened.maker.outputs, True, self._options.decode)
        lines = [line for line in maker.lines(shard.index, pose) if self._keeps(shard_number, line)]
        if not lines:
            raise KeyError(f"Pose {pose_id} is not in this part of the set.")
        getters = fetching.together([(shard, pose)], lambda *_: maker.members(shard.index, lines))
        return maker.make(shard, lines, getters[shard])

    def _filtered(self, added: subsets.Filter) -> "ShardReader":
        subset = object.__new__(type(self))
        vars(subset).update(self.__getstate__(), _opened=self._opened, _spool=self._spool and Spool())
        subset._options = replace(self._options, filters=(*self._options.filters, added))
        _ = subset._kept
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
        shards, labels = self._opened.numbering.shards, []
        fetching.load_indexes(shards)
        for shard in shards:
            each = subsets.labels_of(shard)
            labels += [each[line] for line in shard.index.pose_starts[:-1]] if self._options.rows == "pose" else each
        return labels if self._kept is None else [labels[number] for number in self._kept.tolist()]

    def with_label(self, label: Any) -> "ShardReader":
        """A reader of the rows with this label, found from the indexes alone."""
        self._need_labels()
        return self._filtered(subsets.Label(subsets.label_text(label)))

    def _need_labels(self) -> None:
        if schemas.label_column(self._opened.schema) is None:
            raise UsageError(f"{self._source.label} has no labels. Its columns are {some(list(self._opened.schema))}.")

    def show(
        self,
        poses: int | Sequence[int] | None = None,
        keypoints: str | None = None,
        out: catalog.PathLike | None = None,
    ) -> "PIL.Image.Image":
        """A contact sheet of views by modalities, which a notebook shows inline. `out` also saves it.

        `poses` are pose ids (default: the first pose). `keypoints`, such as "npz.keypoints2d", is drawn over the image.
        """
        from . import sheet

        opened = self._opened
        outputs = (
            *opened.maker.outputs,
            *outputs_of(opened.schema, {sheet.KEYPOINTS: keypoints} if keypoints else {}, opened.numbering.shards),
        )
        maker, rows = RowMaker(outputs, False), []
        for shard, lines in self._shown(poses):
            get = fetching.together([(shard, line) for line in lines], lambda at, line: maker.members(at.index, [line]))
            rows.append([maker.make(shard, [line], get[shard]) for line in lines])
        picture = sheet.draw(rows)
        if out is not None:
            sheet.save(picture, out)
        return picture

    def _shown(self, poses: int | Sequence[int] | None) -> Iterator[tuple[Shard, Sequence[int]]]:
        by_pose = self._options.rows == "pose"
        if poses is None:
            if not len(self):
                raise UsageError("There are no rows to show.")
            shard, number = self._locate(0)
            if shard.index.flat:
                requests = map(self._locate, range(min(len(self), 8)))
                yield shard, [line for holder, line in requests if holder is shard]
                return
            poses = shard.index.pose_of[self._lines(shard, number)[0]]
        for pose_id in [poses] if isinstance(poses, (int, np.integer)) else poses:
            try:
                shard_number, shard, pose = self._holding(int(pose_id))
            except KeyError as error:
                raise UsageError(error.args[0]) from None
            lines = self._lines(shard, pose) if by_pose else range(*shard.index.pose_starts[pose : pose + 2])
            if not (kept := [line for line in lines if self._keeps(shard_number, pose if by_pose else line)]):
                raise UsageError(f"Pose {pose_id} is not in this part of the set.")
            yield shard, kept

    # What the sampler needs to know of its data.

    def fingerprint(self) -> str:
        """Names the rows and their order, wherever the files lie."""
        shards, options = self._opened.numbering.shards, self._options
        marks = [shard.entry.sha256 if shard.entry else (shard.name, shard.index.names()) for shard in shards]
        return hashlib.sha256(repr((marks, options.rows, options.views, options.filters)).encode()).hexdigest()[:16]

    def shard_starts(self) -> np.ndarray:
        """The first row of each shard, and then the number of rows."""
        starts = np.array(self._opened.numbering.starts)
        return starts if self._kept is None else np.searchsorted(self._kept, starts)

    def read_ahead(self, windows: Iterable[np.ndarray]) -> Iterable[np.ndarray]:
        """Pass on windows of row numbers. Those of a remote set are first fetched in long runs."""
        if self._spool is None or not all(shard.by_range for shard in self._opened.numbering.shards):
            return windows
        return self._spool.fill(windows, self._locate, self._members)


class _Opened:
    """What a reader opens again in each process."""

    def __init__(self, source: catalog.Source, options: _Options) -> None:
        by_pose = options.rows == "pose"
        self.skipper = Skipper(options.on_bad_files)
        shard_set = catalog.open_set(source)
        self.identity = shard_set.identity
        shards = readable(shard_set.split(options.split).shards, self.skipper, by_pose)
        self.skipper.report()
        if options.views and shards and shards[0].pose_range is None:
            raise UsageError(f"views= needs poses, and {source.label} holds flat samples.")
        self.schema = schema_of(shard_set, shards)
        self.numbering = Numbering(shards, by_pose)
        self.maker = RowMaker(outputs_of(self.schema, options.columns, shards), by_pose, options.decode)

    @functools.cached_property
    def flat_keys(self) -> dict[str, list[tuple[int, int]]]:
        keys: dict[str, list[tuple[int, int]]] = {}
        for shard_number, shard in enumerate(self.numbering.shards):
            for line, view in enumerate(shard.index.view_of):
                keys.setdefault(shard.index.views[view], []).append((shard_number, line))
        return keys
