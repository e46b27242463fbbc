"""`verify`: check every byte of a set, or a sample of its rows, and list every problem."""

import bisect
import contextlib
import functools
import itertools
import random
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

from ..errors import DamagedError, SetupError, ShardWarning, UsageError, at_least
from ..format import manifest as manifests
from ..format import schema as schemas
from ..format.index import Index
from ..read import decoding, fetching
from ..shards import shard_set as shard_sets
from ..shards.manifests import ROOT_FOLDERS
from ..shards.scanned_shard import ScannedShard
from ..shards.shard import DATA_FAULTS, Shard, sha256_of
from ..shards.shard_set import Split
from ..storage.local import PathLike
from ..storage.source import Source, locate
from ..storage.workers import Runner
from . import verify_csv
from .problems import Problem, VerifyReport
from .verify_csv import Counts

_SAMPLING_THREADS = 16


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
            from .verify_table import check_table  # pyarrow takes long to import.

            report.problems += check_table(located.store, splits, runner)
    if located.revision is None:  # The CSV, and the tars that are in the folder, belong to the latest version.
        for folder in dict.fromkeys(shard.folder for shard in shards):
            counts = {shard: results[shard][1] for shard in shards if shard.folder == folder}
            report.problems += verify_csv.check_folder(located.store, folder, counts, located.only is None)
    return report


def _splits(source: Source, report: VerifyReport) -> list[Split]:
    """If the manifest is damaged, the tars are still checked against the CSV."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ShardWarning)  # The CSV gets a check of its own.
            return list(shard_sets.open_set(source).splits.values())
    except DamagedError as error:
        report.problems.append(Problem(manifests.NAME, None, str(error)))
        store = source.store
        return [shard_sets.bare_split(store, folder, store.tars(folder), True) for folder in ROOT_FOLDERS]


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
            shard.check_sha256(index.tar if index and not shard.entry else sha256_of(file))  # A scan has hashed it.
        is_whole = True
    if index is None:
        return findings.problems, counts
    counts |= {"num_poses": len(index.pose_starts) - 1, "num_files": len(index.offsets)}
    decode = decode or any(map(schemas.has_unreadable, shard.schema.values()))
    if "bytes" in counts and (decode or (shard.entry and not is_whole)):
        record, shard.record = shard.record, None  # The tar has been checked against it. Now find the members.
        findings.check_members(index, range(len(index.offsets)), decode)
        shard.record = record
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
