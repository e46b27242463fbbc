"""`import-table`: files that a table lists, each with its row."""

import collections
import contextlib
import functools
import itertools
import json
import math
import os
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from typing_extensions import Unpack

from ..codecs import npz
from ..codecs.registry import codec_for
from ..errors import MissingError, UsageError, abbreviate, counted, warn
from ..format.layouts import RESERVED, Place
from ..geometry.declaration import Geometry
from ..geometry.roles import ROLES
from ..read.instances import STACKED
from ..read.rows.row_table import RowTable
from ..storage.local import PathLike
from ..write import merging
from ..write.options import PackOptions, takes_pack_options
from ..write.photos import Exif
from ..write.pose_files import encode
from ..write.poses import Content
from ..write.reports import PackReport
from . import importing, tables
from .earlier_imports import EarlierImports
from .file_list import FileList
from .importing import VIEW
from .tables import InputTable, folded

Names = str | Sequence[str] | None
_Poses = dict[int | str, dict[Place, Content]]

_PHOTOS = ("file_name", "filename", "imgname", "image_path", "file_names")  # The first that a table has is `rgb`.
_OTHER_FILES = re.compile(r"(.+)_file_names?")
_MOST_BYTES_IN_EACH_POSE = 2048
_OWN_COLUMNS = (*RESERVED, "meta", "name", "constants")


@takes_pack_options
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
    exif: Exif = None,
    skip_missing: bool = False,
    split: str = "train",
    **options: Unpack[PackOptions],
) -> PackReport:
    """Turn the files that a table lists into shards. Each row becomes a view, with its cells as `meta`.

    Rows that name one photo are its people: it is stored once, and their cells are stacked.

    Args:
        table: A CSV, TSV, JSON Lines, Parquet or npz file.
        dest: A folder, hf://datasets/user/repo or s3://bucket/prefix.
        root: The folder that the paths start from. By default the table's.
        files: Maps columns of the shards to columns of the table. By default `file_name` is `rgb`, and `X_file_name`
            is `X`. A list of files, as in `X_file_names`, gives `X_0`, `X_1` and so on.
        pose: Rows with one value in these columns are one pose. By default, each photo is a pose.
        view: The columns that name the views of a pose.
        sequence: With `frame`, in the place of `pose`: the columns that name poses like walk/7.
        frame: The column with the number of the frame.
        decimal: The decimal mark of a CSV, "." or ",".
        exif: For photos with an EXIF orientation, as for `pack`.
        skip_missing: Leave out the files that are not there, and the rows that then have none, with a warning.
        **options: Those of `pack`: `poses_per_shard`, `layout`, `replace`, `update`, `renumber`, `private`,
            `allow_gps`, `workers`, `executor`, `dry_run`, `progress`, `token` and `storage_options`.

    Returns:
        The report of the pack.

    Raises:
        MissingError: Listed files are missing. The message lists these and all other problems.
        NamingError: Rows name one view twice, or paths lead out of `root`.
        DecodeError: The table is malformed.
        UsageError: A column is not there, or numbers depend on `decimal`.
    """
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
    earlier = EarlierImports(dest, options)
    identities: Sequence[int | str]
    if frame:
        identities = _frame_names(listing, rows, sequence, frame)
    elif pose or options.get("renumber"):
        identities = importing.identities(_keys(listing, rows, pose), options)
    else:
        identities = _names_by_files(rows, columns, earlier, split)
    views = list(map(str, _keys(listing, rows, view))) if view else None
    poses = _poses(listing, rows, columns, identities, views, _stored_order(earlier, split))
    listing.finish("if that is wrong, give another root (--root).")
    _warn_of_nested_files(table, rows)
    in_rows, in_metadata = _constants(rows.constants, earlier.tables.get(split))
    if in_rows:
        constants = encode("constants.npz", in_rows)
        for places in poses.values():
            places[Place("constants", None, "npz")] = constants

    def metadata(stored: Any) -> Any:
        return merging.merged_metadata(stored, {"constants": in_metadata}, str(dest)) if in_metadata else None

    geometry = Geometry() if earlier.geometry else _geometry(poses)
    named = [importing.pose(*item) for item in poses.items()]
    return importing.write(dest, {split: named}, geometry, options, metadata, exif)


def _stored_order(earlier: EarlierImports, split: str) -> list[str]:
    """Moving a column changes no row, so the cells get the order that the set has for them."""
    first = next(earlier.views(split, ["meta"]), None)
    return list(first.row["meta"]) if first and isinstance(first.row["meta"], dict) else []


def _names_by_files(
    table: InputTable, columns: Mapping[str, str], earlier: EarlierImports, split: str
) -> list[int | str]:
    """Name each row after its first file, which depends on no other row. Rows with one name are one photo's people."""
    listed = [tuple(str(name).strip() for _, name in _listed_files(row, columns)) for row in table.rows]
    stored = earlier.tables.get(split)
    if stored is not None and "name" not in stored.columns:
        return _numbers_in_set(listed, columns, earlier, split)
    others = collections.defaultdict(set)
    for files in filter(None, listed):
        others[files[0]].add(files)
    names: list[int | str] = []
    for number, files in enumerate(listed):
        name = " ".join(files if files and len(others[files[0]]) > 1 else files[:1]).replace("\\", "/")
        # A name that ends in a number would pass for a frame of a sequence.
        names.append(f"{name}." if name[-1:].isdecimal() else name or f"row {number}")
    return names


def _numbers_in_set(
    listed: list[tuple[str, ...]], columns: Mapping[str, str], earlier: EarlierImports, split: str
) -> list[int | str]:
    """A set whose poses have no names has one for each row. A row keeps its pose's number, and new rows count on."""
    known = collections.defaultdict(list)
    for view in earlier.views(split, ["meta"]):
        stored = _listed_files(view.row["meta"], columns) if isinstance(view.row["meta"], dict) else ()
        known[tuple(str(name).strip() for _, name in stored)].append(view.row["pose_id"])
    taken = set(earlier.tables[split].from_index("pose_id").tolist())  # type: ignore[union-attr]
    later = itertools.count(max(len(listed), max(taken, default=-1) + 1))
    numbers: list[int | str] = []
    for position, files in enumerate(listed):
        if known[files]:
            numbers.append(known[files].pop(0))
        else:
            numbers.append(next(later) if position in taken else position)
    return numbers


def _constants(constants: Mapping[str, np.ndarray], stored: RowTable | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split what all rows share into what is small enough for each pose, and JSON values for the set's metadata."""
    stored_column = stored.columns.get("constants") if stored else None
    in_poses = {field["path"][0] for field in stored_column.fields if field["path"]} if stored_column else set()
    groups: dict[str, dict[str, np.ndarray]] = collections.defaultdict(dict)
    for name, array in constants.items():
        if name != "__data_len__" or name in in_poses:
            groups[name.partition(".")[0]][name] = array
    small: dict[str, Any] = {}
    large: dict[str, Any] = {}
    for group in groups.values():
        if len(npz.dumps(group)) <= _MOST_BYTES_IN_EACH_POSE or not in_poses.isdisjoint(group):
            small |= group
        else:
            large |= {name: _as_json(array.tolist()) for name, array in group.items()}
    return {name: small[name] for name in constants if name in small}, large


def _as_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return os.fsdecode(value) if isinstance(value, bytes) else value


def _names_files(files: Mapping[str, str] | None, column: str) -> bool:
    if files:
        return folded(column) in map(folded, files.values())
    return folded(column) in _PHOTOS or _OTHER_FILES.fullmatch(folded(column)) is not None


def _plain(cell: Any) -> Any:
    if isinstance(cell, np.ndarray):
        cell = cell.item() if cell.size == 1 else cell.tolist()
    return os.fsdecode(cell) if isinstance(cell, bytes) else cell


def _column(source: PathLike, table: InputTable, wanted: str) -> str:
    fitting = [wanted] if wanted in table.names else [name for name in table.names if folded(name) == folded(wanted)]
    if len(fitting) != 1:
        raise UsageError(f"{source} has no single column {wanted!r}. It has {abbreviate(table.names, 30)}.")
    return fitting[0]


def _file_columns(source: PathLike, table: InputTable, files: Mapping[str, str] | None) -> dict[str, str]:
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


def _keys(listing: FileList, table: InputTable, wanted: Names) -> list[Any]:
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


def _frame_names(listing: FileList, table: InputTable, sequence: Names, frame: str) -> list[str]:
    names = []
    pairs = zip(_keys(listing, table, sequence), _keys(listing, table, frame), strict=True)
    for row, (sequence_name, number) in enumerate(pairs):
        if not re.fullmatch(r"[0-9]{1,18}", str(number)):
            listing.problem(table.where(row), f"the frame {number!r} is no whole number from 0")
        names.append(f"{sequence_name}/{str(number).lstrip('0') or 0}")
    return names


def _poses(
    listing: FileList,
    table: InputTable,
    columns: Mapping[str, str],
    keys: Sequence[int | str],
    views: Sequence[str] | None,
    order: list[str],
) -> _Poses:
    rows_of_view: dict[tuple[int | str, str], list[int]] = {}
    for number, key in enumerate(keys):
        rows_of_view.setdefault((key, views[number] if views else VIEW), []).append(number)
    has_people = len(rows_of_view) < len(table.rows)
    poses: _Poses = {}
    for (key, view), numbers in rows_of_view.items():
        where, listed = table.where(numbers[0]), _listed_files(table.rows[numbers[0]], columns)
        for other in numbers[1:]:
            if _listed_files(table.rows[other], columns) != listed:
                what = f"the view {view} of {key}" if views else f"the pose {key}, and no column is given as its view,"
                listing.problem(table.where(other), f"{what} is there twice: also in {where}")
        if not importing.is_name(view):
            listing.problem(where, f"{view!r} cannot name a view")
        if not listed:
            listing.problem(where, "it names no file")
        if len(dict(listed)) < len(listed):
            listing.problem(where, "two of its files would go into one column. Name them with files= (--files)")
        paths = {column: listing.path(where, name) for column, name in listed}
        places: dict[Place, Content] = {
            importing.place_of(column, view, path): path for column, path in paths.items() if path
        }
        if places:
            rows = [table.rows[number] for number in numbers]
            meta = _stacked(rows, columns.values()) if has_people else rows[0]
            if order:
                meta = {name: meta[name] for name in order if name in meta} | dict(meta)
            places[Place("meta", view, table.extension)] = functools.partial(encode, f"meta.{table.extension}", meta)
            poses.setdefault(key, {}).update(places)
    return poses


def _stacked(people: Sequence[Mapping[str, Any]], file_columns: Collection[str]) -> dict[str, Any]:
    """Return the cells of one photo's rows, with an item for each. Its file names and its camera are there once."""
    meta: dict[str, Any] = {}
    stacked = []
    for name in dict.fromkeys(name for row in people for name in row):
        cells: list[Any] = [row.get(name) for row in people]
        is_camera = any(ROLES[role].is_suggested_by(name.lower()) for role in ("K", "focal", "distortion"))
        if name in file_columns or (is_camera and all(np.array_equal(cell, cells[0]) for cell in cells)):
            meta[name] = cells[0]
        else:
            meta[name] = np.stack(cells) if isinstance(cells[0], np.ndarray) else cells
            stacked.append(name)
    is_npz = any(isinstance(cell, np.ndarray) for cell in meta.values())
    return meta | {STACKED: np.array(stacked, str) if is_npz else stacked}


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


def _warn_of_nested_files(source: PathLike, table: InputTable) -> None:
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
    """A table tells no more than which files are images, so a set's own geometry comes first."""
    extensions = collections.defaultdict(set)
    for places in poses.values():
        for place in places:
            extensions[place.column].add(place.extension)
    images = sorted(column for column in extensions if all(codec_for(end).is_image for end in extensions[column]))
    masks = [name for name in images if re.fullmatch(r"masks?|seg(mentation)?", name)]
    image = next((name for name in ("rgb", "image") if name in images), None)
    return Geometry(image=image, masks=masks, depth="depth" if "depth" in images else None)
