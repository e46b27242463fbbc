"""CSV, JSON Lines, Parquet and npz files as rows of cells, with no value changed."""

import csv
import io
import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from ..codecs import npy, npz
from ..errors import DecodeError, MissingError, ShardError, UsageError, abbreviate, counted, one_of, warn
from ..storage.local import PathLike
from .importing import read_text

_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,17}")
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]{1,3})?")
_MOST_CONSTANT_BYTES = 1 << 16


class Table(NamedTuple):
    names: list[str]
    rows: Sequence[Mapping[str, Any]]
    where: Callable[[int], str]  # A row, as its user would find it.
    extension: str = "json"  # Of the file that holds a row.
    constants: Mapping[str, np.ndarray] = {}  # Of an npz, the arrays that have no item for each row.


def folded(name: str) -> str:
    """The same for File Name and file_name."""
    return re.sub(r"[\W_]+", "_", name.strip().casefold()).strip("_")


def read(path: PathLike, is_files: Callable[[str], bool], decimal: str | None) -> Table:
    """`is_files` tells a column of file names, by which the header and the number of rows are found."""
    one_of("decimal", decimal, (None, ".", ","))
    extension = os.path.splitext(path)[1].lower()
    if extension in (".csv", ".tsv", ".txt"):
        return _csv(path, is_files, decimal)
    if extension in (".jsonl", ".ndjson"):
        return _json_lines(path)
    if extension not in (".parquet", ".npz"):
        raise UsageError(f"{path} is no .csv, .tsv, .jsonl, .parquet or .npz file. Save a spreadsheet as CSV UTF-8.")
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read()
    except OSError as error:
        raise MissingError(f"{path} cannot be read: {error.strerror}.") from None
    return _npz(path, data, is_files) if extension == ".npz" else _parquet(path, data)


def _lines(path: PathLike, text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Those that are not empty, each after its number."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        yield from ((reader.line_num, cells) for cells in reader if "".join(cells).strip())
    except csv.Error as error:
        raise DecodeError(f"{path}, line {reader.line_num}: {error}. Look for a stray quote up to there.") from None


def _header(path: PathLike, text: str, is_files: Callable[[str], bool]) -> tuple[int, str]:
    """The first line that names a column of files, and the separator with which it does. Titles may be above it."""
    lines = text[:100_000].splitlines(keepends=True)[:100]
    for at, line in enumerate(lines):
        found = {each: next(csv.reader([line], delimiter=each, skipinitialspace=True), []) for each in ",;\t|"}
        if fitting := [each for each, cells in found.items() if any(map(is_files, cells))]:
            return sum(map(len, lines[:at])), max(fitting, key=lambda each: len(found[each]))
    first = next((line.strip()[:200] for line in lines if line.strip()), "")
    raise no_files(path, f"Its first line is {first!r}")


def no_files(path: PathLike, has: str) -> UsageError:
    return UsageError(
        f"{path} has no column of file names, such as file_name. {has}. Name it with files={{'rgb': 'COLUMN'}} "
        "(--files rgb=COLUMN)."
    )


def _csv(path: PathLike, is_files: Callable[[str], bool], decimal: str | None) -> Table:
    start, separator = _header(path, text := read_text(path), is_files)
    (_, header), *lines = _lines(path, "\n" * len(text[:start].splitlines()) + text[start:], separator)
    names = [name.strip() or f"column_{at + 1}" for at, name in enumerate(header)]
    if twice := [name for name in dict.fromkeys(names) if names.count(name) > 1]:
        raise DecodeError(f"{path} has the column {abbreviate(twice)} twice. Rename one.")
    named = max(at for at, name in enumerate(header) if name.strip()) + 1
    for number, cells in lines:
        if len(cells) < named or "".join(cells[len(names) :]).strip():
            raise DecodeError(
                f"{path}, line {number} has {counted(len(cells), 'cell')}, and the header has {len(names)}. Give it "
                f"one for each column, and put a cell with {separator!r} in quotes."
            )
    columns = {}
    for at, name in enumerate(names):
        texts = ["".join(cells[at : at + 1]) for _, cells in lines]
        if is_files(name):
            columns[name] = [text.strip() or None for text in texts]
        elif header[at].strip() or "".join(texts).strip():
            columns[name] = _typed(f"{path}: the column {name}", texts, decimal, separator)
    rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    numbers = [number for number, _ in lines]
    return Table(list(columns), rows, lambda at: f"line {numbers[at]}")


def _typed(where: str, texts: list[str], decimal: str | None, separator: str) -> list[Any]:
    """A column has one type, and becomes numbers only if those would be written as they were."""
    cells = [text.strip() for text in texts]
    filled = set(cells) - {""}
    if decimal is None and separator != "," and (unclear := _unclear(filled, separator)):
        raise UsageError(
            f"{where} has cells such as {unclear}, which depend on the decimal mark. Say which it is with "
            "decimal=',' or decimal='.' (--decimal)."
        )
    if decimal == ",":
        cells = [cell.translate(str.maketrans(",.", ".,")) for cell in cells]
        filled = set(cells) - {""}
    numbers = {cell for cell in filled if _DECIMAL.fullmatch(cell)}
    others = {cell for cell in filled - numbers if cell.lower() not in ("nan", "inf", "-inf")}
    convert: Callable[[str], Any] | None = None
    if all(map(_WHOLE.fullmatch, filled)):
        convert = int
    elif {cell.lower() for cell in filled} <= {"true", "false"}:
        convert = _is_true
    elif numbers and not others and _are_exact(numbers):
        convert = float
    elif not others and any("." in cell for cell in numbers):
        warn(f"{where} stays text, since as numbers its cells would not all be written back the same.")
    elif len(numbers) > len(others) and (
        odd := [at for at, n in enumerate(cells) if n in others and not n.isdecimal()]
    ):
        warn(f"{where} stays text, since {texts[odd[0]]!r} is no plain number. Fix or empty it to get numbers.")
    return [None if not cell else convert(cell) if convert else text for cell, text in zip(cells, texts, strict=True)]


def _is_true(cell: str) -> bool:
    return cell.lower() == "true"


def _unclear(cells: Collection[str], separator: str) -> str | None:
    """Spreadsheets that separate with semicolons write 1,5 for one and a half, and may write 1.500 for 1500."""
    marked = [cell for cell in cells if re.fullmatch(r"-?[0-9][0-9. \xa0]*[.,][0-9]+", cell)]
    if separator == ";" and marked and all(re.fullmatch(r"-?[1-9][0-9]{0,2}\.[0-9]{3}", cell) for cell in marked):
        return min(marked)
    return min((cell for cell in marked if "," in cell), default=None)


def _are_exact(cells: Collection[str]) -> bool:
    """In their shortest forms, or all with the same number of decimals. 1e5, with no sign, may be a code."""
    plain = [cell for cell in cells if "e" not in cell.lower()]
    for cell in set(cells) - set(plain):
        digits = len(re.sub(r"\D", "", cell.lower().partition("e")[0])) - 1
        if not re.search("[eE][-+]", cell) or Decimal(f"{float(cell):.{digits}e}") != Decimal(cell):
            return False
    places = len(min(plain, default="").partition(".")[2])
    shortest = all(cell in (text := f"{Decimal(repr(float(cell))):f}", text.removesuffix(".0")) for cell in plain)
    return shortest or all(f"{float(cell):.{places}f}" == cell for cell in plain)


def _json_lines(path: PathLike) -> Table:
    rows, numbers = [], []
    for number, line in enumerate(io.StringIO(read_text(path), newline=None), 1):
        try:
            if line.strip():
                rows.append(json.loads(line))
                numbers.append(number)
        except (ValueError, RecursionError) as error:
            raise DecodeError(
                f"{path}, line {number} is not JSON ({getattr(error, 'msg', error)}). Each line must be one object."
            ) from None
        if line.strip() and not isinstance(rows[-1], dict):
            raise DecodeError(f'{path}, line {number} is no object such as {{"file_name": "a.jpg"}}.')
    return Table(list(dict.fromkeys(name for row in rows for name in row)), rows, lambda at: f"line {numbers[at]}")


def _parquet(path: PathLike, data: bytes) -> Table:
    import pyarrow as pa
    import pyarrow.parquet

    columns = {}
    try:
        table = pyarrow.parquet.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
    except (pa.ArrowException, OSError) as error:
        raise DecodeError(f"{path} is not Parquet: {error}") from None
    for name, column in zip(table.column_names, table.columns, strict=True):
        as_text = pa.types.is_temporal(column.type) or pa.types.is_decimal(column.type)
        try:
            columns[name] = (column.cast(pa.string()) if as_text else column).to_pylist()
            json.dumps(columns[name])
        except (TypeError, pa.ArrowException):
            raise UsageError(
                f"{path}: the column {name} is {column.type}, which JSON cannot hold. Convert it, or leave it out."
            ) from None
    if len(columns) < table.num_columns:
        raise DecodeError(f"{path} has two columns of one name. Rename one.")
    rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    return Table(list(columns), rows, lambda at: f"row {at}")


def _flat(arrays: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """A pickled dict of arrays, as mmhuman3d's `smpl`, gives a key with a dot for each."""
    for name, value in arrays.items():
        inner = value.item() if isinstance(value, np.ndarray) and value.dtype.hasobject and not value.ndim else value
        if isinstance(inner, dict) and inner:
            yield from _flat(inner, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", npy.as_array(value) if not isinstance(value, np.ndarray) else value


def _npz(path: PathLike, data: bytes, is_files: Callable[[str], bool]) -> Table:
    try:
        values, refused = npz.decoded(npz.bodies(data))
        for error in refused.values():
            raise error
    except ShardError as error:
        raise DecodeError(f"{path} cannot be read: {error}.") from None
    arrays = dict(_flat(values))
    if (count := next((len(each) for name, each in arrays.items() if is_files(name) and each.ndim == 1), None)) is None:
        raise no_files(path, f"It has {abbreviate(list(arrays), 20)}")
    constants = {name: each for name, each in arrays.items() if each.shape[:1] != (count,)}
    if large := [f"{name} {each.shape}" for name, each in constants.items() if each.nbytes > _MOST_CONSTANT_BYTES]:
        raise UsageError(
            f"{path} lists {count:,} files, and {abbreviate(large)} has no item for each. Fix or remove it."
        )
    columns = {name: each for name, each in arrays.items() if name not in constants}
    if count <= 4 and (square := [name for name, each in columns.items() if each.shape == (count, count)]):
        warn(f"Each row of {path} gets one line of {abbreviate(square)}. If it is one matrix for all, repeat it.")
    rows = [{name: each[at, ...] for name, each in columns.items()} for at in range(count)]
    return Table(list(columns), rows, lambda at: f"row {at}", "npz", constants)
