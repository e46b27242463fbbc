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
from ..errors import DecodeError, ShardError, UsageError, abbreviate, counted, one_of, unreadable, warn
from ..storage.local import PathLike
from ..text_files import find_csv_header
from .importing import read_text

_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,17}")
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]{1,3})?")
_THOUSANDS_MARK = "[,'\u00a0\u202f]"
_GROUPED = re.compile(rf"-?[1-9][0-9]{{0,2}}({_THOUSANDS_MARK}[0-9]{{3}})+(\.[0-9]+)?")
_DECIMAL_COMMA = re.compile(r"-?[0-9]+,[0-9]+")
_SAY_DECIMAL = "Say which it is with decimal=',' or decimal='.' (--decimal)."
_MOST_CONSTANT_BYTES = 1 << 16


class InputTable(NamedTuple):
    names: list[str]
    rows: Sequence[Mapping[str, Any]]
    where: Callable[[int], str]  # A row, as its user would find it.
    extension: str = "json"  # Of the file that holds a row.
    constants: Mapping[str, np.ndarray] = {}  # Of an npz, the arrays that have no item for each row.


def folded(name: str) -> str:
    """The same for File Name and file_name."""
    return re.sub(r"[\W_]+", "_", name.strip().casefold()).strip("_")


def read(path: PathLike, is_files: Callable[[str], bool], decimal: str | None) -> InputTable:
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
        raise unreadable(f"{path} cannot be read: {error.strerror}.", error) from None
    return _npz(path, data, is_files) if extension == ".npz" else _parquet(path, data)


def _lines(path: PathLike, text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Those that are not empty, each after its number."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        yield from ((reader.line_num, cells) for cells in reader if "".join(cells).strip())
    except csv.Error as error:
        raise DecodeError(f"{path}, line {reader.line_num}: {error}. Look for a stray quote up to there.") from None


def _from_header_on(path: PathLike, text: str, is_files: Callable[[str], bool]) -> tuple[str, str]:
    """Return the text with the titles above its header emptied, and its separator."""
    header = find_csv_header(text, is_files)
    if header is None:
        first = text.strip().partition("\n")[0].strip()[:200]
        raise no_files(path, f"Its first line is {first!r}")
    return "\n" * header.line + text[header.offset :], header.separator


def no_files(path: PathLike, has: str) -> UsageError:
    return UsageError(
        f"{path} has no column of file names, such as file_name. {has}. Name it with files={{'rgb': 'COLUMN'}} "
        "(--files rgb=COLUMN)."
    )


def _csv(path: PathLike, is_files: Callable[[str], bool], decimal: str | None) -> InputTable:
    text, separator = _from_header_on(path, read_text(path), is_files)
    (_, header), *lines = _lines(path, text, separator)
    names = [name.strip() or f"column_{position + 1}" for position, name in enumerate(header)]
    twice = [name for name in dict.fromkeys(names) if names.count(name) > 1]
    if twice:
        raise DecodeError(f"{path} has the column {abbreviate(twice)} twice. Rename one.")
    named_columns = max(position for position, name in enumerate(header) if name.strip()) + 1
    for number, cells in lines:
        if len(cells) < named_columns or "".join(cells[len(names) :]).strip():
            raise DecodeError(
                f"{path}, line {number} has {counted(len(cells), 'cell')}, and the header has {len(names)}. Give it "
                f"one for each column, and put a cell with {separator!r} in quotes."
            )
    columns: dict[str, list[Any]] = {}
    for position, name in enumerate(names):
        texts = [cells[position] if position < len(cells) else "" for _, cells in lines]
        if is_files(name):
            columns[name] = [cell.strip() or None for cell in texts]
        elif header[position].strip() or "".join(texts).strip():
            columns[name] = _typed(f"{path}: the column {name}", texts, decimal, separator)
    numbers = [number for number, _ in lines]
    return InputTable(list(columns), _rows(columns), lambda row: f"line {numbers[row]}")


def _rows(columns: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def _typed(where: str, texts: list[str], decimal: str | None, separator: str) -> list[Any]:
    """A column has one type, and becomes numbers only if those would be written as they were."""
    cells = [text.strip() for text in texts]
    unclear = _unclear(set(cells), separator) if decimal is None and separator != "," else None
    if unclear:
        raise UsageError(f"{where} has cells such as {unclear}, which depend on the decimal mark. {_SAY_DECIMAL}")
    if decimal == ",":
        cells = [cell.translate(str.maketrans(",.", ".,")) for cell in cells]
    cells = _without_thousands_marks(where, cells, decimal)
    convert = _converter(where, cells, texts)
    values: list[Any] = []
    for cell, text in zip(cells, texts, strict=True):
        if not cell:
            values.append(None)
        else:
            values.append(convert(cell) if convert else text)
    return values


def _without_thousands_marks(where: str, cells: list[str], decimal: str | None) -> list[str]:
    """1,234.5 is one number. 1,234 alone is too, but which one depends on the decimal mark."""
    marked = [cell for cell in cells if cell and not _DECIMAL.fullmatch(cell) and not _is_special(cell)]
    if not marked or not all(_GROUPED.fullmatch(cell) or _DECIMAL_COMMA.fullmatch(cell) for cell in marked):
        return cells
    are_grouped = all(map(_GROUPED.fullmatch, marked))
    has_point = any("." in cell for cell in cells)
    if are_grouped and (decimal or has_point or not all(map(_DECIMAL_COMMA.fullmatch, marked))):
        return [re.sub(_THOUSANDS_MARK, "", cell) for cell in cells]
    if decimal is None:
        warn(f"{where} stays text, since cells such as {marked[0]} depend on the decimal mark. {_SAY_DECIMAL}")
    return cells


def _is_special(cell: str) -> bool:
    return cell.lower() in ("nan", "inf", "-inf")


def _converter(where: str, cells: list[str], texts: list[str]) -> Callable[[str], Any] | None:
    """What turns each cell of a column into its value, or None if the column stays text."""
    filled = set(cells) - {""}
    numbers = {cell for cell in filled if _DECIMAL.fullmatch(cell)}
    others = {cell for cell in filled - numbers if not _is_special(cell)}
    if all(map(_WHOLE.fullmatch, filled)):
        return int
    if {cell.lower() for cell in filled} <= {"true", "false"}:
        return _is_true
    if numbers and not others and _are_exact(numbers):
        return float
    if not others and any("." in cell for cell in numbers):
        warn(f"{where} stays text, since as numbers its cells would not all be written back the same.")
    elif len(numbers) > len(others):
        odd = [text for cell, text in zip(cells, texts, strict=True) if cell in others and not cell.isdecimal()]
        if odd:
            warn(f"{where} stays text, since {odd[0]!r} is no plain number. Fix or empty it to get numbers.")
    return None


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
    decimals = len(min(plain, default="").partition(".")[2])
    return all(map(_is_shortest, plain)) or all(f"{float(cell):.{decimals}f}" == cell for cell in plain)


def _is_shortest(cell: str) -> bool:
    shortest = f"{Decimal(repr(float(cell))):f}"
    return cell in (shortest, shortest.removesuffix(".0"))


def _json_lines(path: PathLike) -> InputTable:
    rows, numbers = [], []
    for number, line in enumerate(io.StringIO(read_text(path), newline=None), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise DecodeError(f"{path}, line {number} is not JSON ({cause}). Each line must be one object.") from None
        if not isinstance(row, dict):
            raise DecodeError(f'{path}, line {number} is no object such as {{"file_name": "a.jpg"}}.')
        rows.append(row)
        numbers.append(number)
    names = list(dict.fromkeys(name for row in rows for name in row))
    return InputTable(names, rows, lambda row: f"line {numbers[row]}")


def _parquet(path: PathLike, data: bytes) -> InputTable:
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
    return InputTable(list(columns), _rows(columns), lambda row: f"row {row}")


def _flat(arrays: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """A pickled dict of arrays, as mmhuman3d's `smpl`, gives a key with a dot for each."""
    for name, value in arrays.items():
        inner = value.item() if isinstance(value, np.ndarray) and value.dtype.hasobject and not value.ndim else value
        if isinstance(inner, dict) and inner:
            yield from _flat(inner, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", npy.as_array(value) if not isinstance(value, np.ndarray) else value


def _npz(path: PathLike, data: bytes, is_files: Callable[[str], bool]) -> InputTable:
    try:
        values, refused = npz.decoded(npz.bodies(data))
        for error in refused.values():
            raise error
    except ShardError as error:
        raise DecodeError(f"{path} cannot be read: {error}.") from None
    arrays = dict(_flat(values))
    count = next((len(array) for name, array in arrays.items() if is_files(name) and array.ndim == 1), None)
    if count is None:
        raise no_files(path, f"It has {abbreviate(list(arrays), 20)}")
    constants = {name: array for name, array in arrays.items() if array.shape[:1] != (count,)}
    large = [f"{name} {array.shape}" for name, array in constants.items() if array.nbytes > _MOST_CONSTANT_BYTES]
    if large:
        raise UsageError(
            f"{path} lists {count:,} files, and {abbreviate(large)} has no item for each. Fix or remove it."
        )
    columns = {name: array for name, array in arrays.items() if name not in constants}
    square = [name for name, array in columns.items() if array.shape == (count, count)]
    if square and count <= 4:
        warn(f"Each row of {path} gets one line of {abbreviate(square)}. If it is one matrix for all, repeat it.")
    rows = [{name: array[row, ...] for name, array in columns.items()} for row in range(count)]
    return InputTable(list(columns), rows, lambda row: f"row {row}", "npz", constants)
