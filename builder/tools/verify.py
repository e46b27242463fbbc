"""`verify`: check every byte of a set, or a sample of its rows, and list every problem."""

import bisect
import contextlib
import functools
import itertools
import random
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..errors import DamagedError, DecodeError, SetupError, ShardWarning, UsageError, abbreviate, at_least, counted
from ..format import manifest as manifests
from ..format import schema as schemas
from ..format import shards_csv, takes
from ..format.index import Index
from ..format.manifest import CoveredShard, TablePart
from ..read import decoding, fetching
from ..shards import snapshot as snapshots
from ..shards.frame_shard import FrameShard, as_read
from ..shards.scanned_shard import ScannedShard
from ..shards.shard import DATA_FAULTS, Shard
from ..shards.snapshot import ROOT_FOLDERS, Split
from ..shards.table import fields, parts, values
from ..shards.table.parts import PartReader
from ..storage.local import PathLike
from ..storage.source import Source, locate
from ..storage.store import Store
from ..storage.workers import Runner
from ..write import table_upkeep

_SAMPLING_THREADS = 16

Counts = dict[str, int]  # What the CSV should say of a tar, by its column.
_REWRITE = "Run `pose-shards index` to write it again."

_REBUILD = "Queries read the tars in its place. Rebuild the table with `pose-shards index --table`."


@dataclass(frozen=True)
class Problem:
    """One finding of `verify`.

    Attributes:
        shard: The file that it is about, from the root of the set.
        member: The member of that tar, if it is about one.
        message: The cause and the remedy.
        damage: False where the data is whole, as for a number that a spreadsheet rounded.
    """

    shard: str
    member: str | None
    message: str
    damage: bool = True

    def __str__(self) -> str:
        return self.message


@dataclass
class VerifyReport:
    """What `verify` found. Printing it gives the text that the command shows.

    Attributes:
        shards: The number of shards that were looked into.
        problems: Each finding, as a `Problem`.
        sampled_rows: The number of rows that were checked, if only a sample was.
    """

    shards: int = 0
    problems: list[Problem] = field(default_factory=list)
    sampled_rows: int | None = None

    @property
    def ok(self) -> bool:
        """Whether no problem is damage."""
        return not any(problem.damage for problem in self.problems)

    def __str__(self) -> str:
        damage = sum(problem.damage for problem in self.problems)
        verdict = counted(damage, "problem") if damage else "no damage"
        lines = [problem.message if problem.damage else f"Note: {problem.message}" for problem in self.problems]
        checked = counted(self.shards, "shard")
        if self.sampled_rows is not None:
            checked = f"a sample of {counted(self.sampled_rows, 'row')} in {checked}"
        return "\n".join([*lines, f"Checked {checked}: {verdict}."])

    def as_dict(self) -> dict[str, Any]:
        """Returns what `pose-shards verify --json` prints."""
        return {"ok": self.ok, **asdict(self)}


def verify(
    source: PathLike | Source,
    *,
    decode: bool = False,
    sample: int | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    progress: bool | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
) -> VerifyReport:
    """Check every shard and index against the manifest, and the table against the shards.

    A folder of older tars is checked against its CSV.

    Args:
        source: A folder of shards, one tar, a Hub id or a URL.
        decode: Also decode every file, which finds those that were broken before they were packed.
        sample: Check only so many rows, drawn at random, and fetch nothing else. Each run draws the same ones.
        workers: The number of processes. By default, one for each core.
        executor: Runs the work in the place of those processes.
        progress: Whether to show a progress bar. By default, only on a terminal.
        revision: The tag or the revision to check.
        token: The token for the Hub.
        storage_options: The options for an fsspec URL.

    Returns:
        Every problem, and whether any is damage.

    Raises:
        MissingError: The source holds no shards.
        TransferError: The server failed, so nothing is known about the data.
    """
    if sample is not None:
        at_least("sample", sample, 1)
    located = locate(source, revision, token, storage_options)
    report = VerifyReport()
    splits = _splits(located, report)
    shards = [shard for split in splits for shard in split.shards]
    if sample is not None:
        _check_sample(shards, sample, decode, report)
        return report
    report.shards = len(shards)
    with Runner(workers, executor, progress) as runner:
        check = functools.partial(_check_whole, decode)
        results = {shard: result() for shard, result in runner.run(check, shards, "Verifying")}
        report.problems += [problem for shard in shards for problem in results[shard][0]]
        if any(split.manifest and split.manifest.table is not None for split in splits):
            report.problems += check_table(located.store, splits, runner)
    if located.revision is None:  # The CSV, and the tars that are in the folder, belong to the latest version.
        for folder in dict.fromkeys(shard.folder for shard in shards):
            counts = {shard: results[shard][1] for shard in shards if shard.folder == folder}
            report.problems += check_folder(located.store, folder, counts, located.only is None)
    return report


def _splits(source: Source, report: VerifyReport) -> list[Split]:
    """If the manifest is damaged, the tars are still checked against the CSV."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ShardWarning)  # The CSV gets a check of its own.
            return list(snapshots.open_snapshot(source).splits.values())
    except DamagedError as error:
        report.problems.append(Problem(manifests.NAME, None, str(error)))
        store = source.store
        return [snapshots.bare_split(store, folder, store.tars(folder), True) for folder in ROOT_FOLDERS]


class _Findings:
    """The problems of one shard, each once."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._problems: dict[str, Problem] = {}

    @property
    def problems(self) -> list[Problem]:
        return list(self._problems.values())

    def note(self, message: object, member: str | None = None, damage: bool = True) -> None:
        text = str(message).replace(self._shard.verify_hint, "")
        self._problems.setdefault(text, Problem(self._shard.folder + self._shard.name, member, text, damage))

    @contextlib.contextmanager
    def noting_faults(self, member: str | None = None) -> Iterator[None]:
        try:
            yield
        except SetupError:
            raise
        except DATA_FAULTS as error:
            self.note(error, member)

    def check_members(self, index: Index, members: Iterable[int], decode: bool) -> None:
        names, in_rows = index.names(), set(index.cells)
        for member, fetch in fetching.members(self._shard, members):
            with self.noting_faults(names[member]):
                data = fetch(self._shard, member)
                if decode and member in in_rows:
                    decoding.whole(self._shard, member, data)

    def check_frames(self) -> None:
        """Decode each frame of each video, and compare its planes with their checksum."""
        shard = as_read(self._shard)
        if not isinstance(shard, FrameShard):
            return
        for origin in shard.frame_index.origins:
            with self.noting_faults(self._shard.index.names()[origin.member]):
                for frame in range(origin.segment.frames if origin.video else 0):
                    shard.decoded(origin, frame)


def _check_whole(decode: bool, shard: Shard) -> tuple[list[Problem], Counts]:
    findings = _Findings(shard)
    counts: Counts = {}
    index = None
    is_whole = False
    with findings.noting_faults():
        if isinstance(shard, ScannedShard):
            index = shard.scan(True, functools.partial(findings.note, damage=False)).index
        else:
            index = shard.index
    with findings.noting_faults():
        file = shard.raw()
        counts["bytes"] = file.size
        if shard.record and shard.record.sha256:
            shard.check_sha256(index.tar if index and not shard.entry else file.sha256())  # A scan has hashed it.
        is_whole = True
    if index is None:
        return findings.problems, counts
    counts |= {"num_poses": len(index.pose_starts) - 1, "num_files": len(index.offsets)}
    decode = decode or any(map(schemas.has_unreadable, shard.schema.values()))
    if "bytes" in counts and (decode or (shard.entry and not is_whole)):
        record, shard.record = shard.record, None  # The tar has been checked against it. Now find the members.
        findings.check_members(index, range(len(index.offsets)), decode)
        shard.record = record
        if decode and not findings.problems:
            findings.check_frames()
    shard.release()
    return findings.problems, counts


def _check_sample(shards: Sequence[Shard], sample: int, decode: bool, report: VerifyReport) -> None:
    if not all(shard.entry for shard in shards):
        raise UsageError("A sample needs the checksums of an index, and this set has none. Verify all of it.")
    ends = list(itertools.accumulate(shard.count(False) for shard in shards))
    total = ends[-1] if ends else 0
    rows: dict[Shard, list[int]] = {}
    for number in sorted(random.Random(0).sample(range(total), min(sample, total))):
        position = bisect.bisect_right(ends, number)
        shard = shards[position]
        rows.setdefault(shard, []).append(number - ends[position] + shard.count(False))

    def check(shard: Shard) -> list[Problem]:
        findings = _Findings(shard)
        with findings.noting_faults():
            index = shard.index
            width = len(index.columns)
            members = {member for row in rows[shard] for member in index.cells[row * width : (row + 1) * width]}
            shard.raw()  # This checks the tar's size.
            findings.check_members(index, sorted(members - {-1}), decode)
        shard.release()
        return findings.problems

    with ThreadPoolExecutor(_SAMPLING_THREADS) as threads:
        report.problems += itertools.chain.from_iterable(threads.map(check, rows))
    report.shards, report.sampled_rows = len(rows), min(sample, total)


def check_folder(store: Store, folder: str, counts: Mapping[Shard, Counts], is_whole: bool) -> Iterator[Problem]:
    """`is_whole` says that the source is the whole folder, and not one tar of it."""
    label = store.label(folder + shards_csv.NAME)
    is_binding = not any(shard.entry for shard in counts)  # Beside a manifest, the CSV is only a copy.
    names = {shard.name for shard in counts}
    try:
        rows = snapshots.read_csv(store, folder, names)
    except DecodeError as error:
        yield Problem(shards_csv.NAME, None, f"{store.label(folder)}: {error}", is_binding)
        return
    for shard, numbers in counts.items():
        if shard.name in rows:
            for message, damage in _row_problems(label, shard, rows[shard.name], numbers):
                yield Problem(folder + shard.name, None, message, damage and is_binding)
        elif rows:
            yield Problem(folder + shard.name, None, f"{label} does not list {shard.name}. {_REWRITE}", is_binding)
    if is_whole and not is_binding and store.local:
        for name in sorted(store.tars(folder).keys() - names):
            message = f"{store.label(folder + name)} is not in the manifest, so it is not read."
            yield Problem(folder + name, None, f"{message} Add it with `pose-shards index`.")
    if is_whole and is_binding and not rows:
        message = (
            f"{store.label(folder)} has no manifest and no rows in a {shards_csv.NAME}, so there is no "
            "checksum to check the tars against."
        )
        yield Problem(shards_csv.NAME, None, message, False)


def _row_problems(label: str, shard: Shard, row: Mapping[str, str], counts: Counts) -> Iterator[tuple[str, bool]]:
    """Each message, and whether it means damage where the CSV is all that vouches for the tar."""
    digest = row.get("sha256", "")
    has_digest = shards_csv.is_sha256(digest)
    if not has_digest:
        yield f"{label} has no whole sha256 for {shard.name} ({digest!r}); a spreadsheet may have changed it.", False
    elif shard.entry and digest.lower() != shard.entry.sha256:
        yield f"{label} has another sha256 for {shard.name} than the manifest. {_REWRITE}", False
    for column, value in counts.items():
        text = row.get(column, "")
        number = shards_csv.number(text)
        said = f"{label} has {text} as the {column} of {shard.name}"
        if number and number.admits(value):
            if not number.exact:
                yield f"{said}: a spreadsheet rounded {value}. {_REWRITE}", False
        elif text:
            yield f"{said}, and the tar has {value}.", not has_digest


class _PartCheck(NamedTuple):
    store: Store
    folder: str
    part: TablePart
    shards: dict[CoveredShard, Shard]  # Those of its shards that the set still has.


def check_table(store: Store, splits: Sequence[Split], runner: Runner) -> Iterator[Problem]:
    checks = []
    for split in splits:
        if split.manifest is None or split.manifest.table is None:
            continue
        lacking = [entry.name for entry in table_upkeep.uncovered(split.manifest)]
        if lacking:
            message = f"The table of {store.label(split.folder)} is out of date for {abbreviate(lacking)}. {_REBUILD}"
            yield Problem(split.folder + parts.FOLDER, None, message, False)
        shards = {CoveredShard.of(shard.entry): shard for shard in split.shards if shard.entry}
        for part in split.manifest.table:
            own = {covered: shards[covered] for covered in part.shards if covered in shards}
            if own:
                checks.append(_PartCheck(store, split.folder, part, own))
    for check, result in runner.run(_fault_of, checks, "Verifying the table"):
        fault = result()
        if fault:
            yield Problem(check.folder + check.part.name, None, f"{fault} {_REBUILD}")


def _fault_of(check: _PartCheck) -> str | None:
    try:
        reader = PartReader(check.store, check.folder, check.part)
        if reader.open().sha256() != check.part.sha256:
            return f"{reader.label} is damaged."
        table = reader.read(check.part.columns)
    except SetupError:
        raise
    except DATA_FAULTS as error:
        return str(error)
    ranges = parts.row_ranges(check.part)
    for covered, shard in check.shards.items():
        try:
            decoded = table_upkeep.rows_of(shard)
        except DATA_FAULTS:
            continue  # The check of that shard has said so.
        finally:
            shard.release()
        stored = table.slice(ranges[covered].start, covered.rows)
        wrong = [name for name in stored.column_names if not _agrees(stored, decoded, name, shard)]
        if wrong:
            return f"{reader.label} has other values of {abbreviate(wrong)} than {shard.name}."
    return None


def _agrees(stored: pa.Table, decoded: pa.Table, name: str, shard: Shard) -> bool:
    if name not in decoded.column_names:
        return fields.KnownFields(takes.frame_schema(shard.schema)).lacks(name) and stored[name].null_count == len(
            stored
        )
    return _comparable(stored, name) == _comparable(decoded, name)


def _comparable(table: pa.Table, name: str) -> list[Any]:
    """Values in a form in which NaN equals itself, and 1 differs from 1.0."""
    found = values.to_values(table.schema.field(name), table[name].combine_chunks())
    return [(each.dtype, each.shape, each.tobytes()) if isinstance(each, np.ndarray) else repr(each) for each in found]
