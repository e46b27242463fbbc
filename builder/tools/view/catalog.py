"""The poses of one split for the viewer: finding, reading and ranking them. A fault costs only what it touches."""

import bisect
import contextlib
import itertools
import math
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...errors import SetupError, ShardError, UsageError, counted
from ...geometry.declaration import Geometry
from ...lazy import lazy
from ...read import scanning
from ...read.rows import bindings
from ...read.rows.bindings import ImageReader
from ...read.rows.options import ReadOptions, Skipper
from ...read.rows.row_table import RowTable, Subset, name_checksum
from ...read.rows.stored_rows import StoredRows, readable
from ...read.views import View, read_views
from ...shards.indexing import checksum
from ...shards.prefetch_pool import load_indexes
from ...shards.shard import DATA_FAULTS
from ...shards.snapshot import Snapshot
from .. import check

EPOCH = 0  # Stored view rows are the same in every epoch.

_ID = re.compile(r"(?:pose_)?([0-9]{1,18})", re.IGNORECASE)
_KEY = re.compile(r"pose_([0-9]{1,18})/(.+)", re.IGNORECASE)
_FILE_NAME_FIELDS = ("coco.image.file_name", "meta.file_name")
_ROWS_FOR_A_PROPOSAL = 32
_BREAKING_FAULTS = ("shapes", "NaNs", "cameras")


class Damage(Skipper):
    """Leaves out what cannot be read, and keeps the reasons for the page in the place of warnings."""

    def __init__(self) -> None:
        super().__init__("skip")
        self.reasons: dict[str, None] = {}

    def skip(self, error: ShardError, rows: int | None = 1) -> None:
        super().skip(error, rows)
        self.reasons[str(error)] = None

    def report(self) -> None:
        pass


class Verdict(NamedTuple):
    """What is wrong with one view."""

    number: int
    name: str
    error: float | None  # The reprojection error, in pixels.
    faults: list[str]
    is_broken: bool  # It has a damaged file, or labels that cannot be measured.
    was_checked: bool

    @property
    def badness(self) -> tuple[bool, bool, float, int]:
        return self.is_broken, bool(self.faults), self.error or 0, len(self.faults)


class Match(NamedTuple):
    position: int
    view: str | None = None
    note: str = ""  # What the user should know if this is not simply the pose that was asked for.


class Order(NamedTuple):
    """What the worst poses are."""

    field: str | None = None  # Those with the highest value in this field. None for those that fail the check.
    lowest: bool = False  # Those with the lowest value instead.


class Ranking(NamedTuple):
    positions: list[int]
    text: str  # How it was made, for the page.
    worst: dict[int, tuple[int, float]]  # For a field: each position's worst row, and the value there.


class FrameRun(NamedTuple):
    """Poses that follow each other as the frames of one sequence."""

    positions: range
    first_frame: int


def open_split(snapshot: Snapshot, split: str, damage: Damage) -> RowTable:
    shards = readable(snapshot.split(split).shards, damage, by_pose=False)
    return StoredRows.of_shards(snapshot, split, ReadOptions(), shards)


class Catalog:
    """The poses of a table of stored view rows, by position. In a tar without poses, each sample counts as one.

    `geometry` and `tolerance` take the place of the declared ones. With no geometry at all, one is proposed.
    """

    def __init__(self, table: RowTable, geometry: Geometry | None, tolerance: float | None, damage: Damage) -> None:
        if not len(table):
            raise UsageError(" ".join(["There are no rows to show.", *damage.reasons]))
        self.table = table
        self.damage = damage
        self._tolerance = tolerance
        self._shards = table.sets[0].shards
        self._first_rows = table.shard_starts().tolist()
        self._first_poses = [0, *itertools.accumulate(shard.count(table.has_poses) for shard in self._shards)]
        self.is_proposed = geometry is None and not table.geometry
        self._given = self._proposal() if self.is_proposed else geometry
        self._bindings = bindings.bindings(table, self._given)
        self._run: FrameRun | None = None

    def _proposal(self) -> Geometry:
        """From a sample of all rows, or if one of those is damaged, from the first sound ones."""
        with contextlib.suppress(*DATA_FAULTS):
            return check.proposal(self.table, self._tolerance, EPOCH)[0]
        read = self._read(range(len(self.table)), bindings.bindings(self.table))
        sound = (view.number for view, reasons in read if view and not reasons)
        numbers = list(itertools.islice(sound, _ROWS_FOR_A_PROPOSAL))
        return check.proposal(Subset(self.table, numbers), self._tolerance, EPOCH)[0] if numbers else Geometry()

    @lazy
    def geometry(self) -> Geometry:
        return self._given or Geometry.from_dict(self.table.geometry)

    @property
    def tolerance(self) -> float:
        return self.geometry.pixel_tolerance if self._tolerance is None else self._tolerance

    def __len__(self) -> int:
        return self._first_poses[-1]

    def rows(self, position: int) -> range:
        """This loads the index of one shard, and raises if that is damaged."""
        if not self.table.has_poses:
            return range(position, position + 1)
        number = bisect.bisect_right(self._first_poses, position) - 1
        first_row, starts = self._first_rows[number], self._shards[number].index.pose_starts
        pose = position - self._first_poses[number]
        return range(first_row + starts[pose], first_row + starts[pose + 1])

    def view_name(self, number: int) -> str:
        key = self.table.identify(number).key
        return key.partition("/")[2] if self.table.has_poses else key

    def title(self, position: int) -> str:
        key = self.table.identify(self.rows(position)[0]).key
        return key.partition("/")[0] if self.table.has_poses else key

    def views(self, numbers: Sequence[int]) -> list[tuple[View | None, list[str]]]:
        """For each row, its view with None for each file that cannot be read, and the reasons for those."""
        return list(self._read(numbers, self._bindings, read_image=bindings.as_photo))

    def _read(
        self,
        numbers: Sequence[int],
        bound: bindings.Bindings,
        names: Sequence[str] | None = None,
        read_image: ImageReader | None = None,
    ) -> Iterator[tuple[View | None, list[str]]]:
        names = list(self.table.columns) if names is None else names
        done = 0
        while done < len(numbers):
            try:
                for view in read_views(self.table, numbers[done:], bound, EPOCH, names, read_image):
                    done += 1
                    yield view, []
            except SetupError:
                raise
            except DATA_FAULTS:
                yield self._read_file_by_file(numbers[done], bound, names, read_image)
                done += 1

    def _read_file_by_file(
        self, number: int, bound: bindings.Bindings, names: Sequence[str], read_image: ImageReader | None
    ) -> tuple[View | None, list[str]]:
        try:
            [view] = read_views(self.table, [number], bound, EPOCH, ())
        except DATA_FAULTS as error:
            return None, [str(error)]
        reasons: dict[str, None] = {}
        for name in names:
            try:
                [part] = read_views(self.table, [number], bound, EPOCH, [name], read_image)
                view.row[name] = part.row[name]
            except DATA_FAULTS as error:
                view.row[name] = None
                reasons[str(error)] = None
        return view, list(reasons)

    def verdicts(
        self, numbers: Sequence[int], read: Iterable[tuple[View | None, list[str]]] | None = None
    ) -> Iterator[Verdict]:
        """Check these rows. Unless they have been `read` already, this reads just what has a role."""
        if read is None:
            read = self._read(numbers, self._bindings, self._bindings.columns_to_read(), bindings.blank_image)
        for_findings, for_verdicts = itertools.tee(read)
        findings = check.findings((view for view, _ in for_findings if view), self.tolerance)
        for number, (view, reasons) in zip(numbers, for_verdicts, strict=True):
            if view is None:
                yield Verdict(number, "", None, reasons, is_broken=True, was_checked=False)
                continue
            finding = next(findings)
            by_title = finding.faults
            yield Verdict(
                number,
                self.view_name(number),
                error=finding.error,
                faults=[*reasons, *filter(None, by_title.values())],
                is_broken=bool(reasons) or any(map(by_title.get, _BREAKING_FAULTS)),
                was_checked=len(by_title) > 1,
            )

    def _readable_positions(self) -> Iterator[range]:
        """The positions in each shard whose index can be read."""
        load_indexes(self._shards)
        for shard, span in zip(self._shards, itertools.pairwise(self._first_poses), strict=True):
            try:
                _ = shard.index
            except DATA_FAULTS as error:
                self.damage.skip(error, 0)
            else:
                yield range(*span)

    def ranking(self, order: Order, on_progress: Callable[[int], None]) -> Ranking:
        """Poses by their worst view. `on_progress` gets the rows that have been checked so far."""
        return self._by_field(order.field, order.lowest) if order.field else self._by_check(on_progress)

    def _by_field(self, field: str, lowest: bool) -> Ranking:
        """An array, such as an error for each joint, counts with its worst number. Poses with none come last."""
        sign = -1 if lowest else 1
        numbers, columns = scanning.values(self.table, [field], EPOCH, self.damage)
        of_row = {}
        for number, value in zip(numbers.tolist(), columns[field], strict=True):
            if is_numeric(value) and not np.isnan(value).all():
                of_row[number] = sign * float(np.nanmax(sign * np.asarray(value, float)))
        positions, first_rows = self._first_row_of_each_pose()
        worst: dict[int, tuple[int, float]] = {}
        for number in sorted(of_row, key=lambda number: -sign * of_row[number]):
            worst.setdefault(positions[bisect.bisect_right(first_rows, number) - 1], (number, of_row[number]))
        rest = [position for position in range(len(self)) if position not in worst]
        text = f"{'Lowest' if lowest else 'Highest'} {field} first, in {counted(len(of_row), 'view')}."
        return Ranking([*worst, *rest], text, worst)

    def _by_check(self, on_progress: Callable[[int], None]) -> Ranking:
        """Poses that cannot be read come first."""
        worst = [(True, True, math.inf, 0)] * len(self)
        checked_views = done = 0
        for positions in self._readable_positions():
            numbers = range(self.rows(positions[0]).start, self.rows(positions[-1]).stop)
            verdicts = self.verdicts(numbers)
            for position in positions:
                of_pose = list(itertools.islice(verdicts, len(self.rows(position))))
                worst[position] = max(verdict.badness for verdict in of_pose)
                checked_views += sum(1 for verdict in of_pose if verdict.was_checked)
                done += len(of_pose)
                on_progress(done)
        text = f"Worst first, by a check of {counted(checked_views, 'view')}."
        if not checked_views:
            text = "The geometry has nothing to check, so only damaged poses come first."
        return Ranking(sorted(range(len(self)), key=worst.__getitem__, reverse=True), text, {})

    def frame_run(self, position: int, name: str) -> FrameRun | None:
        """Return the frames around the pose with this name, if it is one like walk/7. It reads few names."""
        sequence, frame = scanning.part_of_name(name, "sequence"), scanning.part_of_name(name, "frame")
        if not isinstance(frame, int):
            return None

        def is_in_run(other: int) -> bool:
            with contextlib.suppress(*DATA_FAULTS):
                member = self.table.name_of(self.rows(other)[0])
                own = member.shard.read(member.number).decode(errors="replace") if member else ""
                parts = scanning.part_of_name(own, "sequence"), scanning.part_of_name(own, "frame")
                return parts == (sequence, frame + other - position)
            return False

        if self._run is None or position not in self._run.positions:
            start = bisect.bisect_left(range(position), True, max(0, position - frame), key=is_in_run)
            stop = bisect.bisect_left(range(len(self)), True, position, key=lambda other: not is_in_run(other))
            self._run = FrameRun(range(start, stop), frame + start - position)
        return self._run if len(self._run.positions) > 1 else None

    def _first_row_of_each_pose(self) -> tuple[Sequence[int], list[int]]:
        """Positions and their rows. A table of small fields spares loading the index of every shard."""
        if self.table.has_poses and self.table.sets[0].manifest.table:
            with contextlib.suppress(*DATA_FAULTS):
                _, columns = scanning.values(self.table, ["pose_id"], EPOCH, Skipper("raise"))
                return range(len(self)), np.flatnonzero(np.diff(columns["pose_id"], prepend=-1)).tolist()
        positions = [position for span in self._readable_positions() for position in span]
        return positions, [self.rows(position)[0] for position in positions]

    @lazy
    def _names(self) -> dict[int, list[str]]:
        """For each position, the pose's own name and the name of the file that it was imported from."""
        positions, row_numbers = self._first_row_of_each_pose()
        first_rows = Subset(self.table, row_numbers)
        names: dict[int, list[str]] = {}
        for field in ("name" if self.table.has_poses else "key", *_FILE_NAME_FIELDS):
            with contextlib.suppress(UsageError):  # The set has no such field.
                numbers, columns = scanning.values(first_rows, [field], EPOCH, self.damage)
                for number, name in zip(numbers.tolist(), columns[field], strict=True):
                    if isinstance(name, str):
                        names.setdefault(positions[number], []).append(name)
        return dict(sorted(names.items()))

    def _of_id(self, pose_id: int) -> int | None:
        for shard, first in zip(self._shards, self._first_poses, strict=False):
            try:
                pose = shard.pose_number(pose_id)
            except DATA_FAULTS as error:
                self.damage.skip(error, 0)
                continue
            if pose is not None:
                return first + pose
        return None

    def search(self, text: str, after: int) -> Match | None:
        """The pose with this name, key or id. Failing that, the next after `after` whose name has it as whole words."""
        key, as_id = _KEY.fullmatch(text), _ID.fullmatch(text)
        by_id = self._of_id(int(as_id[1])) if as_id else None
        named = self._exactly_named(text, after)
        if named is not None:
            is_other_pose = by_id not in (None, named)
            note = f"This pose is named {text}. For the one with that id, search pose_{text}." if is_other_pose else ""
            return Match(named, note=note)
        if by_id is not None:
            return Match(by_id)
        by_key = self._of_id(int(key[1])) if key else None
        if key and by_key is not None and key[2] in map(self.view_name, self.rows(by_key)):
            return Match(by_key, view=key[2])

        folded = text.casefold()
        named = self._next_named(lambda name: folded in (name.casefold(), _stem(name).casefold()), after)
        if named is not None or as_id:
            return None if named is None else Match(named)
        as_words = re.compile(rf"(?<![^\W_]){re.escape(text)}(?![^\W_])", re.IGNORECASE)
        named = self._next_named(as_words.search, after)
        if named is None:
            return None
        return Match(named, note=f"Not found as a whole name: {text}. This is the next pose whose name contains it.")

    def _exactly_named(self, text: str, after: int) -> int | None:
        """Without a table, each name would cost a request. The indexes have their checksums."""
        if not self.table.has_poses or self.table.sets[0].manifest.table:
            return self._next_named(lambda name: name == text, after)
        wanted = checksum(text.encode(errors="replace"))
        of_rows = zip(*self._first_row_of_each_pose(), strict=True)
        return _next_after([position for position, row in of_rows if name_checksum(self.table, row) == wanted], after)

    def _next_named(self, fits: Callable[[str], object], after: int) -> int | None:
        positions = [position for position, names in self._names.items() if any(map(fits, names))]
        return _next_after(positions, after)


def _next_after(positions: list[int], after: int) -> int | None:
    """The search goes on from the start if nothing follows."""
    return min(positions, key=lambda position: (position <= after, position), default=None)


def is_numeric(value: object) -> bool:
    """Return True for a number, or an array or a list of them, by which poses can be ranked."""
    try:
        array = np.asarray(value)
    except ValueError:
        return False
    return array.dtype.kind in "biuf" and array.ndim <= 2 and array.size > 0


def _stem(name: str) -> str:
    """A file's name without its folder and its extension. A name with no extension stays whole."""
    stem, extension = posixpath.splitext(name.replace("\\", "/"))
    return posixpath.basename(stem) if extension[1:].isalpha() else name
