"""Contact sheets: a line for each modality, a tile for each view."""

import os
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ...errors import UsageError, WriteError, warn
from ...geometry.arrays import Arrays
from ...geometry.declaration import Geometry
from ..rows import bindings
from ..rows.keys import Keys, listed
from ..rows.row_table import RowTable
from ..views import View, read_views
from . import colors, overlays
from .colors import Span
from .overlays import Overlay

PoseChoice = int | str | Sequence[int | str] | None
_Labels = tuple[Geometry, Arrays]

_TILE_SIZES = range(32, 4097)
_GAP = 6
_LINE = 18
_MARGIN = 96
_PAGE = 2400
_MOST_VIEWS = 12
_MOST_FRAMES = 6
_FLAT_SAMPLES = 8
_PAPER, _INK, _EMPTY = (250, 250, 250), (30, 30, 30), (225, 225, 225)
_FONT = ImageFont.load_default(12)


def show(
    table: RowTable,
    poses: PoseChoice,
    keypoints: str | None,
    epoch: int,
    out: str | os.PathLike[str] | None,
    page: int,
    tile_size: int,
) -> tuple[Image.Image, list[str]]:
    """One page, and the files of all: sheet.png, sheet_2.png, and so on."""
    if not isinstance(tile_size, (int, np.integer)) or tile_size not in _TILE_SIZES:
        raise UsageError(f"A tile has {_TILE_SIZES[0]} to {_TILE_SIZES[-1]:,} pixels a side, not {tile_size!r}.")
    bound = bindings.bindings(table)
    rows_by_pose = _rows_by_pose(table, poses)
    views_by_pose = (list(read_views(table, rows, bound, epoch, None, bindings.as_photo)) for rows in rows_by_pose)
    blocks = (_block(table, views, keypoints, tile_size) for views in views_by_pose)
    wanted, files, count = None, [], 0
    for count, sheet in enumerate(_pages(blocks), 1):
        if count == page:
            wanted = sheet
        if out is not None:
            stem, extension = os.path.splitext(out)
            files.append(f"{stem}_{count}{extension}" if count > 1 else os.fspath(out))
            _save(sheet, files[-1])
        elif wanted:
            break
    if wanted is None:
        raise UsageError(f"There is no page {page!r}: the last is {count}." if count else "There are no poses to show.")
    return wanted, files


def _rows_by_pose(table: RowTable, poses: PoseChoice) -> list[Sequence[int]]:
    if not len(table):
        raise UsageError("There are no rows to show.")
    if poses is not None:
        try:
            return list(map(Keys(table).of_pose, listed(poses)))
        except KeyError as error:
            raise UsageError(error.args[0]) from None
    first = table.identify(0)
    if first.pose_id is None:
        return [range(min(len(table), _FLAT_SAMPLES))]
    return [[number for number in table.rows_of_pose(first.pose_id) if table.identify(number).pose == first.pose]]


def _pages(blocks: Iterable[Image.Image]) -> Iterator[Image.Image]:
    """Blocks fill a column, and columns fill a page."""
    placed: list[tuple[Image.Image, int, int]] = []
    left = top = right = 0
    number = 1
    for block in blocks:
        if top and top + block.height > _PAGE:
            left, top = right, 0
        if left and left + block.width > _PAGE:
            yield _page(placed, f"Page {number}. More poses are on page {number + 1}.")
            number += 1
            placed = []
            left = top = right = 0
        placed.append((block, left, top))
        top += block.height
        right = max(right, left + block.width)
    if placed:
        yield _page(placed, f"Page {number}, the last." if number > 1 else "")


def _page(placed: list[tuple[Image.Image, int, int]], note: str) -> Image.Image:
    right = max(x + block.width for block, x, _ in placed)
    bottom = max(y + block.height for block, _, y in placed)
    sheet = Image.new("RGB", (right, bottom + _LINE if note else bottom), _PAPER)
    for block, x, y in placed:
        sheet.paste(block, (x, y))
    ImageDraw.Draw(sheet).text((_GAP, bottom), note, _INK, _FONT)
    return sheet


def _save(sheet: Image.Image, out: str) -> None:
    try:
        sheet.save(out)
    except (ValueError, KeyError):
        raise UsageError(f"{out} needs the extension of an image format, such as .png.") from None
    except OSError as error:
        raise WriteError(f"Cannot write {out}: {error.strerror or error}.") from None


def _labels(table: RowTable, views: Sequence[View], keypoints: str | None) -> list[_Labels | None]:
    """What to draw on each view: its geometry, or just the field `keypoints`."""
    if keypoints:
        bound = bindings.bindings(table, Geometry(keypoints2d=keypoints))
        numbers = dict.fromkeys(view.number for view in views)
        with_points = read_views(table, numbers, bound, views[0].epoch, bound.columns_to_read())
        pairs = zip(views, with_points, strict=False)
        return [(Geometry(pixel_center=view.geometry.pixel_center), points.arrays()) for view, points in pairs]
    try:
        return [(view.geometry, view.arrays()) for view in views]
    except UsageError as error:
        warn(f"{error} So the geometry is not drawn.")
        return [None] * len(views)


def _block(table: RowTable, all_views: Sequence[View], keypoints: str | None, tile_size: int) -> Image.Image:
    """The tiles of one pose."""
    views = all_views[:_MOST_VIEWS]
    by_view = [colors.images_of(view, table.columns) for view in views]
    names = list(dict.fromkeys(name for arrays in sorted(by_view, key=len, reverse=True) for name in arrays))
    if not names:
        raise UsageError(f"{views[0].row['key']} has no image, depth map, mask or clip to show.")
    labels = _labels(table, views, keypoints)
    lines = []
    for name in names:
        arrays = [of_view.get(name) for of_view in by_view]
        span = colors.span_of(array for array in arrays if array is not None)
        on_top = labels if name == names[0] else [None] * len(views)
        lines.append([_tile(name, array, span, drawn, tile_size) for array, drawn in zip(arrays, on_top, strict=True)])
    title = _title(views, len(all_views))
    view_names = [str(view.row.get("view", view.row["key"])) for view in views]
    has_strips = any(tile.width > tile_size for line in lines for tile in line)
    if has_strips:  # They are too wide to stand side by side, so each view gets a line.
        return _grid(title, view_names, names, [list(line) for line in zip(*lines, strict=True)])
    return _grid(title, names, view_names, lines)


def _title(views: Sequence[View], all_views: int) -> str:
    row = views[0].row
    title = "" if views[0].id.pose_id is None else row["key"].partition("/")[0]
    for name in ("name", "label"):
        if isinstance(row.get(name), (str, int)):
            title += f"   {name}: {row[name]}"
    if len(views) < all_views:
        title += f"   (the first {len(views)} of {all_views} views)"
    return title


def _grid(title: str, left: Sequence[str], top: Sequence[str], lines: list[list[Image.Image]]) -> Image.Image:
    widths = [max(tile.width for tile in column) + _GAP for column in zip(*lines, strict=True)]
    heights = [max(tile.height for tile in line) + _GAP for line in lines]
    longest_name = max(int(_FONT.getlength(name)) for name in left)
    margin = max(_MARGIN // 2, min(2 * _MARGIN, longest_name + 2 * _GAP))
    lefts = [margin + sum(widths[:column]) for column in range(len(widths))]
    block = Image.new("RGB", (margin + sum(widths), 2 * _LINE + _GAP + sum(heights)), _PAPER)
    pen = ImageDraw.Draw(block)
    pen.text((_GAP, _GAP), _fitted(title, block.width), _INK, _FONT)
    for name, x, width in zip(top, lefts, widths, strict=True):
        pen.text((x, _GAP + _LINE), _fitted(name, width - _GAP), _INK, _FONT)
    y = 2 * _LINE + _GAP
    for name, line, height in zip(left, lines, heights, strict=True):
        pen.text((_GAP, y + height // 2 - _LINE // 2), _fitted(name, margin - _GAP), _INK, _FONT)
        for tile, x in zip(line, lefts, strict=True):
            block.paste(tile, (x, y))
        y += height
    return block


def _fitted(text: str, width: int) -> str:
    text = " ".join(text[:300].splitlines())
    while len(text) > 3 and _FONT.getlength(text) > width:
        text = ".." + text[3:]
    return text


def _tile(name: str, array: np.ndarray | None, span: Span, labels: _Labels | None, size: int) -> Image.Image:
    if array is None:
        tile = Image.new("RGB", (size, size // 2), _EMPTY)
        ImageDraw.Draw(tile).text((_GAP, _GAP), "no file", _INK, _FONT)
        return tile
    if colors.is_clip(array):
        return _strip(name, array, span, labels, size)
    scale = size / max(array.shape[:2])
    tile = colors.resized(name, array, scale, span)
    if labels:
        overlays.paint(tile, scale, Overlay.of(*labels))
    return tile


def _strip(name: str, clip: np.ndarray, span: Span, labels: _Labels | None, size: int) -> Image.Image:
    """A few frames side by side. Keypoints are drawn if they have an item for each frame."""
    geometry, arrays = labels or (Geometry(), {})
    points = arrays.get("keypoints2d", np.empty(0))
    has_points = points.shape[:-2] == (len(clip),)
    tiles = []
    for frame in np.unique(np.linspace(0, len(clip) - 1, _MOST_FRAMES).round().astype(int)):
        of_frame: _Labels | None = (geometry, {"keypoints2d": points[frame]}) if has_points else None
        tiles.append(_tile(name, clip[frame], span, of_frame, size))
    strip = Image.new("RGB", (sum(tile.width + 1 for tile in tiles), tiles[0].height), _PAPER)
    for position, tile in enumerate(tiles):
        strip.paste(tile, (position * (tile.width + 1), 0))
    return strip
