"""DeepLabCut's CollectedData CSV files and projects.

sleap-io's reader sorts the joints by name, and passes over missing images without a word. So this one reads the table.
"""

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
from ...text_files import CsvHeader, find_csv_header
from .. import importing, values
from ..file_list import FileList
from ..values import BadValue
from . import model
from .model import VISIBLE, Animal, Frame, LabelledSet

CONFIG, LABELLED_DATA = "config.yaml", "labeled-data"
_HEADER_ROWS = ("scorer", "individuals", "bodyparts", "coords")


class Column(NamedTuple):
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
    joints = _joints_of(config)
    in_tables: list[str] = []
    frames = []
    for table in _tables(path, project, config):
        columns, rows = parse_table(table)
        in_tables += [column.joint for column in columns]
        frames += _frames(table, columns, rows, listing, joints)
    others = [joint for joint in dict.fromkeys(in_tables) if joints and joint not in joints]
    if others:
        warn(f"Left out {abbreviate(others)}, as DeepLabCut does, since {config_path} has no such body parts.")
    joints = joints or in_tables
    skeleton = model.skeleton(joints, _bones(config_path, config, joints))
    return LabelledSet(skeleton, frames, ignores_joints_off_image=True)


def _joints_of(config: dict[str, Any]) -> list[str]:
    """Return the body parts that DeepLabCut trains on, in its order."""
    is_multi = config.get("multianimalproject") or config.get("bodyparts") == "MULTI!"
    lists = [config.get(key) for key in (("multianimalbodyparts", "uniquebodyparts") if is_multi else ("bodyparts",))]
    return [str(name).strip() for names in lists if isinstance(names, list) for name in names]


def _folders(project: str, config: dict[str, Any]) -> list[str]:
    """DeepLabCut takes the folders of the videos in its config, or all if it finds none of those."""
    pattern = os.path.join(glob.escape(project), LABELLED_DATA, "*", "")
    folders = sorted(map(os.path.dirname, glob.glob(pattern)), key=matching.natural)
    videos = config.get("video_sets") if isinstance(config.get("video_sets"), dict) else {}
    names = {posixpath.splitext(posixpath.basename(str(video).replace("\\", "/")))[0] for video in videos or ()}
    labelled = [folder for folder in folders if glob.glob(os.path.join(glob.escape(folder), "CollectedData*"))]
    listed = [folder for folder in labelled if os.path.basename(folder) in names]
    if listed and listed != labelled:
        others = [os.path.basename(folder) for folder in labelled if folder not in listed]
        warn(f"Left out {abbreviate(others)}, as DeepLabCut does, since video_sets in its config has no such videos.")
    return listed or labelled or [project]  # Lightning Pose has its table beside labeled-data.


def _tables(path: str, project: str | None, config: dict[str, Any]) -> list[str]:
    if path.lower().endswith(".csv"):
        return [path]
    folders, scorer = [path], config.get("scorer")
    if project and (not os.path.isdir(path) or path in (project, os.path.join(project, LABELLED_DATA))):
        folders = _folders(project, config)
    tables = []
    for folder in folders:
        files = sorted(glob.glob(os.path.join(glob.escape(folder), "CollectedData*")))
        of_folder = [file for file in files if file.lower().endswith(".csv")]
        of_scorer = [
            file for file in of_folder if os.path.basename(file) in (f"CollectedData_{scorer}.csv", "CollectedData.csv")
        ]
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


def find_header(text: str) -> CsvHeader | None:
    return find_csv_header(text, lambda cell: cell.strip().lower() in ("bodyparts", "coords"))


def parse_table(table: str) -> tuple[list[Column], list[tuple[int, str, list[str]]]]:
    """The columns, and each row's line, image and cells. The image's path is in one cell or in three."""
    text = importing.read_text(table)
    found = find_header(text)
    if found is None:
        raise DecodeError(
            f"{table} is no DeepLabCut table: it has no rows that start with bodyparts and coords. For a table with a "
            "header of one row, use import-table."
        )
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=found.separator)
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
    columns = [Column(individuals[place], header["bodyparts"][place], coordinates[place]) for place in used]
    for column in columns:
        is_sound = (
            column.joint and column.coordinate in ("x", "y", "likelihood", "visible") and columns.count(column) == 1
        )
        if not is_sound or any(column._replace(coordinate=axis) not in columns for axis in "xy"):
            raise DecodeError(f"{table} needs one x and one y for each body part, and {column.joint!r} has others.")
    rows = []
    for line, cells in lines:
        cells += [""] * (used[-1] + 1 - len(cells))
        rows.append((line, "/".join(filter(None, cells[: used[0]])), [cells[place] for place in used]))
    return columns, rows


def _frames(
    table: str, columns: list[Column], rows: list[tuple[int, str, list[str]]], listing: FileList, joints: list[str]
) -> list[Frame]:
    if rows and all(name.isdecimal() for _, name, _ in rows):
        raise UsageError(
            f"{table} has DeepLabCut's predictions for a video, and names no images. Give labelled frames."
        )
    # What is in CollectedData has been accepted by a person, even if it still has a model's likelihood.
    is_collected = os.path.basename(table).startswith("CollectedData")
    is_predicted = not is_collected and any(column.coordinate == "likelihood" for column in columns)
    frames = []
    for line, name, cells in rows:
        where = f"{os.path.relpath(table, listing.root)}, line {line}"
        name = name.replace("\\", "/")
        # A path starts from the project. A table that was copied out of it has its images beside it.
        is_in_project = os.path.isdir(os.path.join(listing.root, posixpath.dirname(name))) and "/" in name
        is_beside = not is_in_project and table.startswith(os.path.join(listing.root, ""))
        try:
            animals = _animals(columns, cells, is_predicted, joints)
        except BadValue as error:
            listing.problem(where, str(error))
            continue
        if animals:  # An empty row is a frame that nobody has got to.
            file = listing.path(where, name, os.path.dirname(table) if is_beside else "")
            frames.append(Frame(where, frame_name(name, file), file, animals))
    return frames


def _animals(columns: list[Column], cells: list[str], is_predicted: bool, joints: list[str]) -> list[Animal]:
    """An empty or negative cell is a joint with no position.

    A spreadsheet may have given the numbers decimal commas.
    """
    numbers = {
        column: float(values.number(column.joint, cell.replace(",", "."))) if cell else math.nan
        for column, cell in zip(columns, cells, strict=True)
    }
    points: dict[str, dict[str, model.Point]] = {}
    for column, x in numbers.items():
        y = numbers[column._replace(coordinate="y")]
        if column.coordinate == "x" and math.isfinite(x) != math.isfinite(y):
            raise BadValue(f"its {column.joint} has only one of x and y")
        flag = numbers.get(column._replace(coordinate="visible"), VISIBLE)  # Lightning Pose has COCO's flags there.
        has_position = column.coordinate == "x" and x >= 0 and y >= 0 and flag != 0
        if has_position and (column.joint in joints or not joints):
            points.setdefault(column.individual, {})[column.joint] = x, y, 1.0 if flag == 1 else VISIBLE
    return [Animal(of_animal, individual, is_predicted=is_predicted) for individual, of_animal in points.items()]


def frame_name(listed: str, file: str) -> str:
    """labeled-data/walk/img0012.png is frame 12 of the video walk. Images that are not numbered so keep their names."""
    sequence = os.path.basename(posixpath.dirname(listed) or os.path.dirname(file))
    stem = posixpath.splitext(posixpath.basename(listed))[0]
    numbered = re.fullmatch(r"(?:img|image|frame)?[_-]?([0-9]{1,18})", stem, re.IGNORECASE)
    return f"{sequence}/{int(numbered[1]) if numbered else stem}"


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
