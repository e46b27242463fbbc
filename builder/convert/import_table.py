"""`import-table`: files that a table lists, each with its row."""

import collections
import contextlib
import functools
import json
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np

from ..codecs.registry import codec_for
from ..errors import MissingError, UsageError, abbreviate, counted, warn
from ..format.layouts import RESERVED, Place
from ..geometry.declaration import Geometry
from ..storage.local import PathLike
from ..write.encoding import encode
from ..write.pack import Layout
from ..write.poses import Content
from ..write.reports import PackReport
from . import importing, tables
from .file_list import FileList
from .importing import VIEW
from .tables import Table, folded

Names = str | Sequence[str] | None
_Poses = dict[int | str, dict[Place, Content]]

_PHOTOS = ("file_name", "filename", "imgname", "image_path", "file_names")  # The first that a table has is `rgb`.
_OTHER_FILES = re.compile(r"(.+)_file_names?")
_OWN_COLUMNS = (*RESERVED, "meta", "name", "constants")


def import_table(
    table: PathLike,
    dest: PathLike,
    root: PathLike | None = None,
    files: Mapping[str, str] | None = None,
    pose: Names = None,
    view: Names = None,
    sequence: Names = None,
    frame: str | None = None,
    *,
    decimal: str | None = None,
    skip_missing: bool = False,
    poses_per_shard: int | None = None,
    layout: Layout | None = None,
    split: str = "train",
    replace: bool = False,
    update: bool = False,
    renumber: bool = False,
    workers: int | None = None,
    executor: Executor | None = None,
    dry_run: bool = False,
    progress: bool | None = None,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
) -> PackReport:
    """Turn the files that a table lists into shards. Each row becomes a view, with its cells as `meta`.

    Args:
        table: A CSV, TSV, JSON Lines, Parquet or npz file.
        dest: A folder, hf://datasets/user/repo or s3://bucket/prefix.
        root: The folder that the paths start from. By default the table's.
        files: Maps columns of the shards to columns of the table. By default `file_name` is `rgb`, and `X_file_name`
            is `X`. A list of files, as in `X_file_names`, gives `X_0`, `X_1` and so on.
        pose: Rows with one value in these columns are one pose. By default, each row is a pose.
        view: The columns that name the views of a pose.
        sequence: With `frame`, in the place of `pose`: the columns that name poses like walk/7.
        frame: The column with the number of the frame.
        decimal: The decimal mark of a CSV, "." or ",".
        skip_missing: Leave out the files that are not there, and the rows that then have none, with a warning.
        poses_per_shard: As for `pack`, like `layout`, `split`, `replace`, `update`, `renumber`, `workers`,
            `executor`, `dry_run`, `progress`, `token` and `storage_options`.

    Returns:
        The report of the pack.

    Raises:
        MissingError: Listed files are missing. The message lists these and all other problems.
        NamingError: Rows name one view twice, or paths lead out of `root`.
        DecodeError: The table is malformed.
        UsageError: A column is not there, or numbers depend on `decimal`.
    """
    options = importing.pack_options(locals())
    if bool(sequence) != bool(frame) or (pose and sequence):
        raise UsageError("Group the rows either by pose, or by both sequence and frame.")
    if os.path.isdir(table):
        raise UsageError(f"{table} is a folder. Give the table in it, such as metadata.csv.")
    rows = tables.read(table, functools.partial(_names_files, files), decimal)
    if not rows.rows:
        raise MissingError(f"{table} has no rows.")
    if root is None:
        root = os.path.dirname(os.path.abspath(os.path.expanduser(table)))
    listing = FileList(table, root, skip_missing)
    columns = _file_columns(table, rows, files)
    keys = _frame_names(listing, rows, sequence, frame) if frame else _keys(listing, rows, pose)
    views = list(map(str, _keys(listing, rows, view))) if view else None
    poses = _poses(listing, rows, columns, importing.identities(keys, options), views)
    listing.finish("if that is wrong, give another root (--root).")

    _warn_of_nested_files(table, rows)
    if rows.constants:
        warn(
            f"{abbreviate(list(rows.constants))} of {table} has no item for each row, and goes whole into `constants`."
        )
        constants = encode("constants.npz", rows.constants)
        for places in poses.values():
            places[Place("constants", None, "npz")] = constants
    geometry = Geometry() if importing.stored_geometry(dest, options) else _geometry(poses)
    return importing.write(dest, {split: [importing.pose(*item) for item in poses.items()]}, geometry, options)


def _names_files(files: Mapping[str, str] | None, column: str) -> bool:
    if files:
        return folded(column) in map(folded, files.values())
    return folded(column) in _PHOTOS or _OTHER_FILES.fullmatch(folded(column)) is not None


def _plain(cell: Any) -> Any:
    if isinstance(cell, np.ndarray):
        cell = cell.item() if cell.size == 1 else cell.tolist()
    return os.fsdecode(cell) if isinstance(cell, bytes) else cell


def _column(source: PathLike, table: Table, wanted: str) -> str:
    fitting = [wanted] if wanted in table.names else [name for name in table.names if folded(name) == folded(wanted)]
    if len(fitting) != 1:
        raise UsageError(f"{source} has no single column {wanted!r}. It has {abbreviate(table.names, 30)}.")
    return fitting[0]


def _file_columns(source: PathLike, table: Table, files: Mapping[str, str] | None) -> dict[str, str]:
    """From each column of the shards to the column of the table that names its files."""
    if not files:
        names = list(map(folded, table.names))
        usual = [("rgb", name) for name in _PHOTOS if name in names][:1]
        if "file_names" in names and usual != [("rgb", "file_names")]:
            usual.append(("file", "file_names"))
        usual += [(match[1], match[0]) for match in map(_OTHER_FILES.fullmatch, names) if match]
        files = dict(usual)
        if len(files) < len(usual):
            raise UsageError(f"Two columns of {source} would get one name. Name them with files= (--files).")
    if not files:
        raise tables.no_files(source, f"It has {abbreviate(table.names, 30)}")
    for name in files:
        if name in _OWN_COLUMNS or not re.fullmatch(r"\w[\w -]*", name):
            raise UsageError(f"Files cannot go into a column {name!r}. Give it another name with files= (--files).")
    return {column: _column(source, table, name) for column, name in files.items()}


def _keys(listing: FileList, table: Table, wanted: Names) -> list[Any]:
    """Each row's cell in a column, or its cells in several with slashes between. With no column, its number."""
    if not wanted:
        return list(range(len(table.rows)))
    names = [_column(listing.source, table, name) for name in ([wanted] if isinstance(wanted, str) else wanted)]
    keys = []
    for number, row in enumerate(table.rows):
        cells = [_key_cell(row.get(name)) for name in names]
        for name, cell in zip(names, cells, strict=True):
            if not isinstance(cell, (str, int, float)) or cell != cell or cell == "" or not str(cell).isprintable():
                shown = "empty" if cell is None else repr(cell)
                listing.problem(table.where(number), f"its {name} is {shown}, which cannot group rows")
        keys.append(cells[0] if len(cells) == 1 else "/".join(map(str, cells)))
    _warn_of_two_spellings(listing.source, names, keys)
    return keys


def _warn_of_two_spellings(source: PathLike, names: Sequence[str], keys: Sequence[Any]) -> None:
    """Rex and rex may be a slip or two animals, so they stay apart."""
    first_spellings: dict[str, str] = {}
    for key in keys:
        if not isinstance(key, str):
            continue
        plain = unicodedata.normalize("NFKC", key).casefold().rstrip(".")
        first = first_spellings.setdefault(plain, key)
        if first != key:
            warn(
                f"{source} has both {first!a} and {key!a} as {'/'.join(names)}, and their rows are kept apart. If "
                "they mean the same, spell them alike and import the table into a new set."
            )
            return


def _key_cell(cell: Any) -> Any:
    cell = _plain(cell)
    if type(cell) is float and cell.is_integer():
        return int(cell)
    return cell.strip() if isinstance(cell, str) else cell


def _frame_names(listing: FileList, table: Table, sequence: Names, frame: str) -> list[str]:
    names = []
    pairs = zip(_keys(listing, table, sequence), _keys(listing, table, frame), strict=True)
    for row, (sequence_name, number) in enumerate(pairs):
        if not re.fullmatch(r"[0-9]{1,18}", str(number)):
            listing.problem(table.where(row), f"the frame {number!r} is no whole number from 0")
        names.append(f"{sequence_name}/{str(number).lstrip('0') or 0}")
    return names


def _poses(
    listing: FileList, table: Table, columns: Mapping[str, str], keys: Sequence[int | str], views: Sequence[str] | None
) -> _Poses:
    poses: _Poses = {}
    first_rows: dict[tuple[int | str, str], int] = {}
    for number, (key, row) in enumerate(zip(keys, table.rows, strict=True)):
        view, where = views[number] if views else VIEW, table.where(number)
        first = first_rows.setdefault((key, view), number)
        if first != number:
            what = f"the view {view} of {key}" if views else f"the pose {key}, and no column is given as its view,"
            listing.problem(where, f"{what} is there twice: also in {table.where(first)}")
        if not importing.is_name(view):
            listing.problem(where, f"{view!r} cannot name a view")
        listed = _listed_files(row, columns)
        if not listed:
            listing.problem(where, "it names no file")
        if len(dict(listed)) < len(listed):
            listing.problem(where, "two of its files would go into one column. Name them with files= (--files)")
        paths = {column: listing.path(where, name) for column, name in listed}
        places: dict[Place, Content] = {
            importing.place_of(column, view, path): path for column, path in paths.items() if path
        }
        if places:
            places[Place("meta", view, table.extension)] = functools.partial(encode, f"meta.{table.extension}", row)
            poses.setdefault(key, {}).update(places)
    return poses


def _listed_files(row: Mapping[str, Any], columns: Mapping[str, str]) -> list[tuple[str, Any]]:
    """Each file's column in the shards, and its name. In a CSV, a list of files is written as JSON."""
    listed = []
    for column, name in columns.items():
        cell = _plain(row.get(name))
        if isinstance(cell, str) and cell.startswith(('["', "[]")):
            with contextlib.suppress(ValueError):
                cell = json.loads(cell)
        if isinstance(cell, list):
            listed += [(f"{column}_{position}", _plain(item)) for position, item in enumerate(cell)]
        else:
            listed.append((column, cell))
    return [(column, cell) for column, cell in listed if cell not in (None, "")]


def _warn_of_nested_files(source: PathLike, table: Table) -> None:
    """The `datasets` folder formats also read a `file_name` inside a cell."""
    nested = set()
    for row in table.rows:
        for name, cell in row.items():
            inner = cell[0] if isinstance(cell, list) and cell else cell
            if isinstance(inner, dict) and any(_names_files(None, str(key)) for key in inner):
                nested.add(name)
    if nested:
        warn(
            f"The files that are named inside {counted(len(nested), 'column')} of {source} are not imported: "
            f"{abbreviate(sorted(nested))}. Give each a column of its own, such as mask_file_name."
        )


def _geometry(poses: _Poses) -> Geometry:
    """A table tells no more than which files are pictures, so a set's own geometry comes first."""
    extensions = collections.defaultdict(set)
    for places in poses.values():
        for place in places:
            extensions[place.column].add(place.extension)
    pictures = sorted(
        column for column in extensions if all(codec_for(end).name == "image" for end in extensions[column])
    )
    masks = [name for name in pictures if re.fullmatch(r"masks?|seg(mentation)?", name)]
    image = next((name for name in ("rgb", "image") if name in pictures), None)
    return Geometry(image=image, masks=masks, depth="depth" if "depth" in pictures else None)
