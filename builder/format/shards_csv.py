"""shards_index.csv: written plainly, and read in whatever state a spreadsheet left it."""

import csv
import io
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from ..errors import DecodeError
from ..text_files import find_csv_header
from . import tar
from .manifest import Entry

NAME = "shards_index.csv"
COLUMNS = ("shard", "pose_start", "pose_end", "num_poses", "num_files", "bytes", "sha256")

_WHOLE = re.compile(r"(\d{1,3}(?:([,.' \xa0\u202f])\d{3})(?:\2\d{3})*|\d+)(?:[.,]0{1,2})?", re.ASCII)
_ROUNDED = re.compile(r"\d(?:[.,]\d+)?e\+?\d{1,2}", re.IGNORECASE | re.ASCII)


def row_of(entry: Entry) -> dict[str, Any]:
    values = (entry.name, entry.pose_start, entry.pose_end, entry.poses, entry.files, entry.bytes, entry.sha256)
    return dict(zip(COLUMNS, values, strict=True))


def dumps(rows: Iterable[Mapping[str, Any]]) -> bytes:
    # "./" keeps a spreadsheet from taking a tar's name for a formula, and names the same file.
    safe = [{**row, "shard": re.sub(r"^(?=[=+\-@\s])", "./", row["shard"])} for row in rows]
    text = io.StringIO()
    columns = dict.fromkeys([*COLUMNS, *(name for row in safe for name in row)])
    writer = csv.DictWriter(text, list(columns), lineterminator="\n")
    writer.writeheader()
    writer.writerows(safe)
    return text.getvalue().encode()


def loads(data: bytes) -> dict[str, dict[str, str]]:
    """The rows by shard name, as text."""
    text = data.decode("utf-8-sig", "replace")
    found = find_csv_header(text, lambda cell: cell.strip(" '").lower() == "shard")
    if found is None:
        raise DecodeError(f"{NAME} has no header with the column `shard`. Save it again as UTF-8 CSV.")
    try:
        header, *body = csv.reader(text[found.offset :].splitlines(), delimiter=found.separator, skipinitialspace=True)
    except csv.Error as error:
        raise DecodeError(f"{NAME} is not a CSV file ({error}).") from None
    names = [re.sub(r"[\s-]+", "_", name.strip(" '").lower()) for name in header]
    names = [name if name in COLUMNS else given.strip() for name, given in zip(names, header, strict=True)]
    rows: dict[str, dict[str, str]] = {}
    for number, cells in enumerate(body, found.line + 2):
        row = {name: cell.strip().strip("'") for name, cell in zip(names, cells, strict=False) if name}
        shard = row["shard"] = row.get("shard", "").removeprefix("./")
        if not shard.lower().endswith(tar.SUFFIXES):
            if not is_sha256(row.get("sha256", "")) or not shard:
                continue  # An empty row, a total or a note.
            shard = row["shard"] = shard + ".tar"
        if rows.setdefault(shard, row) != row:
            raise DecodeError(f"{NAME} lists {shard} twice with different values, the second time in line {number}.")
    return rows


def is_sha256(text: str) -> bool:
    return re.fullmatch(r"[0-9a-fA-F]{64}", text) is not None


@dataclass(frozen=True)
class Number:
    """What a cell still tells: the exact number, or only the span that a spreadsheet rounded it from."""

    low: int
    high: int

    @property
    def exact(self) -> bool:
        return self.low == self.high

    def admits(self, value: int) -> bool:
        return self.low <= value <= self.high


def number(text: str) -> Number | None:
    if whole := _WHOLE.fullmatch(text):
        value = int(re.sub(r"\D", "", whole[1])[:30])
        return Number(value, value)
    if _ROUNDED.fullmatch(text):
        rounded = Decimal(text.replace(",", "."))
        half = int(Decimal(1).scaleb(int(rounded.as_tuple().exponent)) / 2)
        return Number(int(rounded) - half, int(rounded) + half)
    return None
