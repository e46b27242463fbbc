"""`verify`: check every byte of a set, and list every problem."""

import warnings
from concurrent.futures import Executor
from dataclasses import asdict, dataclass, field
from typing import Any

from ..errors import DamagedError, DecodeError, ShardWarning, counted
from ..format import manifest as manifests
from ..format import schema as schemas
from ..format import shards_csv
from ..read import decoding, fetching
from ..shards import shard_set as shard_sets
from ..shards.scanned_shard import ScannedShard
from ..shards.shard import DATA_FAULTS, Shard, sha256_of
from ..storage.local import PathLike
from ..storage.source import Source, locate
from ..storage.store import Store
from ..storage.workers import Runner


@dataclass(frozen=True)
class Problem:
    """One finding. `damage` is False where the data is whole, as for a number that a spreadsheet rounded."""

    shard: str
    member: str | None
    message: str
    damage: bool = True

    def __str__(self) -> str:
        return self.message


@dataclass
class VerifyReport:
    """What `verify` found. `ok` means that no problem is damage."""

    shards: int = 0
    problems: list[Problem] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not any(problem.damage for problem in self.problems)

    def __str__(self) -> str:
        damage = sum(problem.damage for problem in self.problems)
        verdict = counted(damage, "problem") if damage else "no damage"
        lines = [problem.message if problem.damage else f"Note: {problem.message}" for problem in self.problems]
        return "\n".join([*lines, f"Checked {counted(self.shards, 'shard')}: {verdict}."])

    def as_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **asdict(self)}


def verify(
    source: PathLike | Source,
    *,
    decode: bool = False,
    workers: int | None = None,
    executor: Executor | None = None,
    progress: bool | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
) -> VerifyReport:
    """Check every shard and index against the manifest, or a folder of older tars against its CSV.

    `decode=True` also decodes every member, which finds files that were broken before they were packed.
    """
    located, report = locate(source, revision, token, storage_options), VerifyReport()
    store = located.store
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ShardWarning)  # The CSV is looked at below.
            splits = list(shard_sets.open_set(located).splits.values())
    except DamagedError as error:
        report.problems.append(Problem(manifests.NAME, None, str(error)))
        splits = [shard_sets.bare_split(store, folder, store.tars(folder), True) for folder in ("", "data/")]
    shards = [shard for split in splits for shard in split.shards]
    found: dict[Shard, tuple[list[Problem], dict[str, int]]] = {}
    with Runner(workers, executor, progress) as runner:
        for (shard, _), result in runner.run(_check, [(shard, decode) for shard in shards], "Verifying"):
            found[shard] = result()
    report.shards = len(shards)
    report.problems += [problem for shard in shards for problem in found[shard][0]]
    for folder in dict.fromkeys(shard.folder for shard in shards):
        there = [shard for shard in shards if shard.folder == folder]
        report.problems += _check_folder(
            store, folder, {shard: found[shard][1] for shard in there}, located.only is None
        )
    return report


def _check(job: tuple[Shard, bool]) -> tuple[list[Problem], dict[str, int]]:
    """The problems of one shard, and the numbers that the CSV should have for it."""
    shard, decode = job
    problems: dict[str, Problem] = {}

    def note(message: object, member: str | None = None, damage: bool = True) -> None:
        text = str(message).replace(shard.verify_hint, "")
        problems.setdefault(text, Problem(shard.folder + shard.name, member, text, damage))

    counts: dict[str, int] = {}
    try:
        index = (
            shard.scan(True, lambda said: note(said, damage=False)).index
            if isinstance(shard, ScannedShard)
            else shard.index
        )
    except DATA_FAULTS as error:
        note(error)
        index = None
    whole = True
    try:
        file = shard.raw()
        counts["bytes"] = file.size
        digest = index.tar if index and not shard.entry else None
        if shard.record and shard.record.sha256:
            shard.check_sha256(digest or sha256_of(file))
    except DATA_FAULTS as error:
        note(error)
        whole = False
    if index is None:
        return list(problems.values()), counts
    names = index.names()
    counts |= {"num_poses": len(index.pose_starts) - 1, "num_files": len(names)}
    broken = any(map(schemas.has_unreadable, shard.schema.values()))
    if "bytes" in counts and (decode or broken or (shard.entry and not whole)):
        in_rows = set(index.cells)
        shard.record = None  # It has been checked against its record. Now find the members.
        for member, fetch in fetching.members(shard, range(len(names))):
            try:
                data = fetch(shard, member)
                if (decode or broken) and member in in_rows:
                    decoding.whole(shard, member, data)
            except DATA_FAULTS as error:
                note(error, names[member])
    shard.release()
    return list(problems.values()), counts


def _check_folder(store: Store, folder: str, counts: dict[Shard, dict[str, int]], whole: bool) -> list[Problem]:
    """The CSV against the tars, and tars that the manifest or the CSV does not list."""
    label, problems = store.label(folder + shards_csv.NAME), []
    # Beside a manifest, the CSV is only a copy.
    binding, names = not any(shard.entry for shard in counts), {shard.name for shard in counts}
    rewrite = "Run `pose-shards index` to write it again."
    try:
        rows = shard_sets.read_csv(store, folder, names)
    except DecodeError as error:
        return [Problem(shards_csv.NAME, None, f"{store.label(folder)}: {error}", binding)]
    for shard in counts:
        name, row = folder + shard.name, rows.get(shard.name)
        if row is None:
            if rows:
                problems.append(Problem(name, None, f"{label} does not list {shard.name}. {rewrite}", binding))
            continue
        digest = row.get("sha256", "")
        if not shards_csv.is_sha256(digest):
            message = f"{label} has no whole sha256 for {shard.name} ({digest!r}); a spreadsheet may have changed it."
            problems.append(Problem(name, None, message, False))
        elif shard.entry and digest.lower() != shard.entry.sha256:
            problems.append(
                Problem(name, None, f"{label} has another sha256 for {shard.name} than the manifest. {rewrite}", False)
            )
        for column, value in counts[shard].items():
            number = shards_csv.number(text := row.get(column, ""))
            if number and not number.exact and number.admits(value):
                message = (
                    f"{label} has {text} as the {column} of {shard.name}: a spreadsheet rounded {value}. {rewrite}"
                )
                problems.append(Problem(name, None, message, False))
            elif text and not (number and number.admits(value)):
                message = f"{label} has {text} as the {column} of {shard.name}, and the tar has {value}."
                problems.append(Problem(name, None, message, binding and not shards_csv.is_sha256(digest)))
    if whole and not binding and store.local:
        for name in sorted(store.tars(folder).keys() - names):
            message = (
                f"{store.label(folder + name)} is not in the manifest, so it is not read. "
                "Add it with `pose-shards index`."
            )
            problems.append(Problem(folder + name, None, message))
    if whole and binding and not rows:
        message = (
            f"{store.label(folder)} has no manifest and no rows in a {shards_csv.NAME}, so there is no "
            "checksum to check the tars against."
        )
        problems.append(Problem(shards_csv.NAME, None, message, False))
    return problems
