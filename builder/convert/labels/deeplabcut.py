"""DeepLabCut's CollectedData CSV files and projects.

sleap-io's reader sorts the joints by name, and passes over missing images without a word. So this one reads the table.
"""

import collections
import csv
import glob
import io
import math
import os
import posixpath
import re
from typing import Any, NamedTuple

from ...errors import DecodeError, MissingError, UsageError, abbreviate, warn
from ...format import matching
from .. import importing, values
from ..file_list import FileList
from ..values import BadValue
from . import model
from .model import VISIBLE, Animal, Frame, LabelledSet

CONFIG, LABELLED_DATA = "config.yaml", "labeled-data"
_HEADER_ROWS = ("scorer", "individuals", "bodyparts", "coords")


class _Column(NamedTuple):
    individual: str
    joint: str
    coordinate: str


def project_of(path: str) -> str | None:
    """The project's folder, for that folder or anything up to a table in it."""
    folder = path if os.path.isdir(path) else os.path.dirname(path)
    for _ in range(3):
        if os.path.isdir(os.path.join(folder, LABELLED_DATA)):
            return folder
        folder = os.path.dirname(folder)
    return None


def read(path: str, listing: FileList) -> LabelledSet:
    """`path` is a table, a folder with one, a project, or its config.yaml."""
    project = project_of(path)
    config_path = os.path.join(project or (path if os.path.isdir(path) else os.path.dirname(path)), CONFIG)
    config = importing.read_yaml(config_path) if os.path.isfile(config_path) else {}
    joints: list[str] = []
    frames = []
    for table in _tables(path, project, str(config.get("scorer"))):
        columns, rows = _parse(table)
        joints += [column.joint for column in columns]
        frames += _frames(table, columns, rows, listing)
    _name_frames(frames)
    return LabelledSet(model.skeleton(joints, _bones(config_path, config, joints)), frames)


def _tables(path: str, project: str | None, scorer: str) -> list[str]:
    if path.lower().endswith(".csv"):
        return [path]
    folders = [path]
    if project and (not os.path.isdir(path) or path in (project, os.path.join(project, LABELLED_DATA))):
        folders = sorted(glob.glob(os.path.join(glob.escape(project), LABELLED_DATA, "*", "")), key=matching.natural)
    tables = []
    for folder in folders:
        files = sorted(glob.glob(os.path.join(glob.escape(folder), "CollectedData*")))
        of_folder = [file for file in files if file.lower().endswith(".csv")]
        of_scorer = [file for file in of_folder if os.path.basename(file) == f"CollectedData_{scorer}.csv"]
        if len(of_scorer or of_folder) > 1:
            raise UsageError(f"{folder} has the labels of several scorers: {abbreviate(of_folder)}. Give one file.")
        if files and not of_folder:
            raise MissingError(f"{folder} has its labels only as {files[0]}. Save them in DeepLabCut again for a CSV.")
        if len(of_folder) > 1:
            warn(f"Of the tables in {folder}, only that of the project's scorer, {scorer}, is imported.")
        tables += of_scorer or of_folder
    if not tables:
        raise MissingError(f"{path} has no CollectedData CSV file.")
    return tables


def _parse(table: str) -> tuple[list[_Column], list[tuple[int, str, list[str]]]]:
    """The columns, and each row's line, image and cells. The image's path is in one cell or in three."""
    text = importing.read_text(table)
    separator = re.search(r'(?:^|\r)\W*(?:bodyparts|coords)"? *([,;\t|])', text, re.IGNORECASE | re.MULTILINE)
    if separator is None:
        raise DecodeError(
            f"{table} is no DeepLabCut table: it has no rows that start with bodyparts and coords. For a table with a "
            "header of one row, use import-table."
        )
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator[1])
    header: dict[str, list[str]] = {}
    lines = []
    try:
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            if "coords" in header and any(cells):
                lines.append((reader.line_num, cells))
            elif cells and cells[0].lower() in _HEADER_ROWS:
                header[cells[0].lower()] = cells
    except csv.Error as error:
        raise DecodeError(f"{table}, line {reader.line_num}: {error}.") from None
    coordinates = [cell.lower() for cell in header.get("coords", ())]
    used = [position for position, cell in enumerate(coordinates) if position and cell]
    individuals = header.get("individuals", [""] * len(coordinates))
    if not used or min(len(header.get("bodyparts", ())), len(individuals)) <= used[-1]:
        raise DecodeError(f"{table} needs a body part above each x and y, in the rows bodyparts and coords.")
    columns = [_Column(individuals[place], header["bodyparts"][place], coordinates[place]) for place in used]
    for column in columns:
        is_sound = column.joint and column.coordinate in ("x", "y", "likelihood") and columns.count(column) == 1
        if not is_sound or any(column._replace(coordinate=axis) not in columns for axis in "xy"):
            raise DecodeError(f"{table} needs one x and one y for each body part, and {column.joint!r} has others.")
    rows = []
    for line, cells in lines:
        cells += [""] * (used[-1] + 1 - len(cells))
        rows.append((line, "/".join(filter(None, cells[: used[0]])), [cells[place] for place in used]))
    return columns, rows


def _frames(
    table: str, columns: list[_Column], rows: list[tuple[int, str, list[str]]], listing: FileList
) -> list[Frame]:
    if rows and all(name.isdecimal() for _, name, _ in rows):
        raise UsageError(
            f"{table} has DeepLabCut's predictions for a video, and names no images. Give labelled frames."
        )
    is_predicted = any(column.coordinate == "likelihood" for column in columns)
    frames = []
    for line, name, cells in rows:
        where = f"{os.path.relpath(table, listing.root)}, line {line}"
        name = name.replace("\\", "/")
        # A path starts from the project. A table that was copied out of it has its images beside it.
        is_in_project = os.path.isdir(os.path.join(listing.root, posixpath.dirname(name))) and "/" in name
        is_beside = not is_in_project and table.startswith(os.path.join(listing.root, ""))
        file = listing.path(where, name, os.path.dirname(table) if is_beside else "")
        try:
            frames.append(Frame(where, name, file, _animals(columns, cells, is_predicted)))
        except BadValue as error:
            listing.problem(where, str(error))
    return frames


def _animals(columns: list[_Column], cells: list[str], is_predicted: bool) -> list[Animal]:
    """An empty cell is a joint that was not labelled. A spreadsheet may have given the numbers decimal commas."""
    numbers = {
        column: float(values.number(column.joint, cell.replace(",", "."))) if cell else math.nan
        for column, cell in zip(columns, cells, strict=True)
    }
    points: dict[str, dict[str, model.Point]] = {}
    for column, x in numbers.items():
        y = numbers[column._replace(coordinate="y")]
        if column.coordinate == "x" and math.isfinite(x) != math.isfinite(y):
            raise BadValue(f"its {column.joint} has only one of x and y")
        if column.coordinate == "x" and math.isfinite(x):
            points.setdefault(column.individual, {})[column.joint] = x, y, VISIBLE
    return [Animal(of_animal, individual, is_predicted=is_predicted) for individual, of_animal in points.items()]


def _name_frames(frames: list[Frame]) -> None:
    """labeled-data/walk/img0012.png is frame 12 of the video walk. Images that are not numbered so keep their names."""
    by_sequence = collections.defaultdict(list)
    for frame in frames:
        folder = posixpath.dirname(frame.name) or os.path.dirname(frame.file)
        by_sequence[os.path.basename(folder)].append(frame)
    for sequence, of_sequence in by_sequence.items():
        stems = [posixpath.splitext(posixpath.basename(frame.name))[0] for frame in of_sequence]
        matches = [re.fullmatch(r"(.*?)([0-9]{1,18})", stem) for stem in stems]
        numbers = [str(int(match[2])) for match in matches if match]
        is_one_video = len({match and match[1] for match in matches}) == 1 and len(set(numbers)) == len(set(stems))
        for frame, name in zip(of_sequence, numbers if is_one_video else stems, strict=True):
            frame.name = f"{sequence}/{name}"


def _bones(config_path: str, config: dict[str, Any], joints: list[str]) -> list[list[str]]:
    listed = config.get("skeleton") or []
    bones, unknown = [], []
    for bone in listed if isinstance(listed, list) else [listed]:
        names = list(map(str, bone)) if isinstance(bone, list) else []
        if len(names) == 2 and set(names) <= set(joints):
            bones.append(names)
        elif not any(re.fullmatch(r"bodypart\d|objectA", name) for name in names):  # A new project has those examples.
            unknown.append(values.shown(bone))
    if unknown:
        warn(f"Left out bones of {config_path} that are no pairs of labelled body parts: {abbreviate(unknown)}.")
    return bones
