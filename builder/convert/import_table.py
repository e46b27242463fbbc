"""`import-table`: files that a table lists, each with its row."""

import collections
import functools
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from typing_extensions import Unpack

from ..codecs.registry import codec_for
from ..errors import MissingError, UsageError, abbreviate, warn
from ..geometry.declaration import Geometry
from ..naming.layouts import RESERVED, Place
from ..storage.local import PathLike
from ..write.encoding import encode
from ..write.poses import Content
from ..write.reports import PackReport
from . import importing, tables
from .importing import VIEW, FileList, PackOptions
from .tables import Table, folded

Names = str | Sequence[str] | None
_PHOTOS = ("file_name", "filename", "imgname", "image_path")  # The first of these that a table has is `rgb`.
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
    **options: Unpack[PackOptions],
) -> PackReport:
    """Each row of a CSV, JSON Lines, Parquet or npz file becomes a view, with its files and with its cells as `meta`.

    Paths start from `root`, by default the table's folder. `files` maps columns of the shards to columns of the table;
    by default `file_name` is `rgb`, and `X_file_name` is `X`. Rows with one value in the column `pose`, or in
    `sequence` and `frame`, are one pose, whose views `view` names. Else each row is a pose. `decimal` is a CSV's
    decimal mark. The options are those of `pack`.
    """
    if bool(sequence) != bool(frame) or (pose and sequence):
        raise UsageError("Group the rows either by pose, or by both sequence and frame.")
    if os.path.isdir(table):
        raise UsageError(f"{table} is a folder. Give the table in it, such as metadata.csv.")
    named = set(map(folded, files.values())) if files else set(_PHOTOS)
    found = tables.read(
        table, lambda name: folded(name) in named or (not files and folded(name).endswith("_file_name")), decimal
    )
    if not found.rows:
        raise MissingError(f"{table} has no rows.")
    listing = FileList(table, os.path.dirname(os.path.abspath(os.path.expanduser(table))) if root is None else root)
    columns = _file_columns(table, found, files)
    keys = _keys(listing, found, sequence or pose)
    if frame:
        frames = _keys(listing, found, frame)
        for at in (at for at, each in enumerate(frames) if not re.fullmatch(r"[0-9]{1,18}", str(each))):
            listing.problem(found.where(at), f"the frame {frames[at]!r} is no whole number from 0")
        keys = [f"{key}/{str(each).lstrip('0') or 0}" for key, each in zip(keys, frames, strict=True)]
    views = list(map(str, _keys(listing, found, view))) if view else [VIEW] * len(keys)
    poses: dict[int | str, dict[Place, Content]] = {}
    seen: dict[tuple[int | str, str], int] = {}
    for at, (key, own) in enumerate(zip(importing.identities(keys, options), views, strict=True)):
        row, where = found.rows[at], found.where(at)
        if (first := seen.setdefault((key, own), at)) != at:
            what = f"the view {own} of {key}" if view else f"the pose {key}, and no column is given as its view,"
            listing.problem(where, f"{what} is there twice: also in {found.where(first)}")
        if not importing.is_name(own):
            listing.problem(where, f"{own!r} cannot name a view")
        listed = {column: cell for column, name in columns.items() if (cell := _plain(row.get(name))) not in (None, "")}
        if not listed:
            listing.problem(where, "it names no file")
        paths = {column: listing.path(where, cell) for column, cell in listed.items()}
        places = poses.setdefault(key, {})
        places |= {importing.place_of(column, own, path): path for column, path in paths.items()}
        places[Place("meta", own, found.extension)] = functools.partial(encode, f"meta.{found.extension}", row)
    listing.refuse("if that is wrong, give another root (--root).")
    if found.constants:
        warn(
            f"{abbreviate(list(found.constants))} of {table} has no item for each row, and goes whole into `constants`."
        )
        shared = functools.partial(bytes, encode("constants.npz", found.constants))
        for places in poses.values():
            places[Place("constants", None, "npz")] = shared
    made = [importing.pose(key, places) for key, places in poses.items()]
    geometry = Geometry() if importing.stored_geometry(dest, options) else _geometry(poses)
    return importing.write(dest, {options.get("split", "train"): made}, geometry, options)


def _plain(cell: Any) -> Any:
    cell = cell.item() if isinstance(cell, np.ndarray) and cell.size == 1 else cell
    return os.fsdecode(cell) if isinstance(cell, bytes) else cell


def _column(source: PathLike, table: Table, wanted: str) -> str:
    fitting = [wanted] if wanted in table.names else [name for name in table.names if folded(name) == folded(wanted)]
    if len(fitting) != 1:
        raise UsageError(f"{source} has no single column {wanted!r}. It has {abbreviate(table.names, 30)}.")
    return fitting[0]


def _file_columns(source: PathLike, table: Table, files: Mapping[str, str] | None) -> dict[str, str]:
    if not files:
        usual = [("rgb", name) for name in _PHOTOS if name in map(folded, table.names)][:1]
        usual += [(folded(name)[:-10], name) for name in table.names if folded(name).endswith("_file_name")]
        if len(files := dict(usual)) < len(usual):
            raise UsageError(f"Two columns of {source} would get one name. Name them with files= (--files).")
    if not files:
        raise tables.no_files(source, f"It has {abbreviate(table.names, 30)}")
    if wrong := [name for name in files if name in _OWN_COLUMNS or not re.fullmatch(r"\w[\w -]*", name)]:
        raise UsageError(f"Files cannot go into a column {wrong[0]!r}. Give it another name with files= (--files).")
    return {column: _column(source, table, name) for column, name in files.items()}


def _keys(listing: FileList, table: Table, wanted: Names) -> list[Any]:
    """Each row's cell in a column, or its cells in several with slashes between. With no column, its number."""
    if not wanted:
        return list(range(len(table.rows)))
    names = [_column(listing.source, table, name) for name in ([wanted] if isinstance(wanted, str) else wanted)]
    keys = []
    for at, row in enumerate(table.rows):
        cells = [_plain(row.get(name)) for name in names]
        cells = [int(cell) if type(cell) is float and cell.is_integer() else cell for cell in cells]
        cells = [cell.strip() if isinstance(cell, str) else cell for cell in cells]
        for name, cell in zip(names, cells, strict=True):
            if not isinstance(cell, (str, int, float)) or cell != cell or cell == "" or not str(cell).isprintable():
                listing.problem(
                    table.where(at), f"its {name} is {'empty' if cell is None else repr(cell)}, which cannot group rows"
                )
        keys.append(cells[0] if len(cells) == 1 else "/".join(map(str, cells)))
    return keys


def _geometry(poses: Mapping[Any, Mapping[Place, Content]]) -> Geometry:
    """A table tells no more than which files are pictures, so a set's own geometry comes first."""
    holds = collections.defaultdict(list)
    for column, extension in {(place.column, place.extension) for places in poses.values() for place in places}:
        holds[column].append(codec_for(extension).name == "image")
    pictures = sorted(column for column, each in holds.items() if all(each))
    masks = [name for name in pictures if re.fullmatch(r"masks?|seg(mentation)?", name)]
    image = next((name for name in ("rgb", "image") if name in pictures), None)
    return Geometry(image=image, masks=masks, depth="depth" if "depth" in pictures else None)
