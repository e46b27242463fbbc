"""Checking a folder's shards_index.csv against its tars, and finding tars that nothing lists."""

from collections.abc import Iterator, Mapping

from ..errors import DecodeError
from ..format import shards_csv
from ..shards import shard_set as shard_sets
from ..shards.shard import Shard
from ..storage.store import Store
from .problems import Problem

Counts = dict[str, int]  # What the CSV should say of a tar, by its column.
_REWRITE = "Run `pose-shards index` to write it again."


def check_folder(store: Store, folder: str, counts: Mapping[Shard, Counts], is_whole: bool) -> Iterator[Problem]:
    """`is_whole` says that the source is the whole folder, and not one tar of it."""
    label = store.label(folder + shards_csv.NAME)
    is_binding = not any(shard.entry for shard in counts)  # Beside a manifest, the CSV is only a copy.
    names = {shard.name for shard in counts}
    try:
        rows = shard_sets.read_csv(store, folder, names)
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
