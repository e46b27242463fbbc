"""Contact sheets: a line for each modality, a tile for each view."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ..errors import UsageError, WriteError, warn
from ..geometry import roles
from ..geometry.arrays import Arrays
from ..geometry.declaration import Geometry
from ..naming import matching
from ..read.views import View, read_views
from ..rows import bindings
from ..rows.keys import Keys, listed
from ..rows.row_table import RowTable
from . import overlays

Overlay = tuple[Geometry, Arrays]
Poses = int | str | Sequence[int | str] | None
_TILE, _GAP, _LINE, _MARGIN, _PAGE = 160, 6, 18, 96, 2400
_MOST_VIEWS, _MOST_FRAMES, _FLAT_SAMPLES = 12, 6, 8
_PAPER, _INK, _EMPTY = (250, 250, 250), (30, 30, 30), (225, 225, 225)
_RAMP = np.array([(255, 236, 130), (245, 140, 60), (190, 55, 115), (90, 40, 140), (25, 30, 90)])  # Near to far.
_MASKS = re.compile(r"seg|mask|label|class|instance|part", re.IGNORECASE)
_FONT = ImageFont.load_default(12)


def show(
    table: RowTable, poses: Poses, keypoints: str | None, epoch: int, out: str | os.PathLike[str] | None, page: int
) -> tuple[Image.Image, list[str]]:
    """One page, and the files of all: sheet.png, sheet_2.png, and so on."""
    found, wanted, files, count = bindings.bindings(table), None, [], 0
    groups = (list(read_views(table, numbers, found, epoch)) for numbers in _chosen(table, poses))
    for count, picture in enumerate(_pages(_block(table, views, keypoints) for views in groups), 1):
        wanted = picture if count == page else wanted
        if out is not None:
            stem, extension = os.path.splitext(out)
            files.append(f"{stem}_{count}{extension}" if count > 1 else os.fspath(out))
            _save(picture, files[-1])
        elif wanted:
            break
    if wanted is None:
        raise UsageError(f"There is no page {page!r}: the last is {count}." if count else "There are no poses to show.")
    return wanted, files


def _chosen(table: RowTable, poses: Poses) -> list[Sequence[int]]:
    if not len(table):
        raise UsageError("There are no rows to show.")
    first, keys = table.locate(0, 0, ()).row, Keys(table)
    if poses is None and first.get("pose_id") is None:
        return [range(min(len(table), _FLAT_SAMPLES))]
    if poses is None:
        numbers = table.rows_of_pose(first["pose_id"])
        return [[number for number in numbers if table.locate(number, 0, ()).row.get("source") == first.get("source")]]
    try:
        return list(map(keys.of_pose, listed(poses)))
    except KeyError as error:
        raise UsageError(error.args[0]) from None


def _pages(blocks: Iterable[Image.Image]) -> Iterator[Image.Image]:
    """Blocks fill a column, and columns fill a page."""
    placed: list[tuple[Image.Image, int, int]] = []
    left = top = right = number = 0

    def page(note: str) -> Image.Image:
        bottom = max(y + block.height for block, _, y in placed)
        sheet = Image.new("RGB", (right, bottom + _LINE * bool(note)), _PAPER)
        for block, x, y in placed:
            sheet.paste(block, (x, y))
        ImageDraw.Draw(sheet).text((_GAP, bottom), note, _INK, _FONT)
        return sheet

    for block in blocks:
        if top and top + block.height > _PAGE:
            left, top = right, 0
        if left and left + block.width > _PAGE:
            yield page(f"Page {(number := number + 1)}. More poses are on page {number + 1}.")
            placed, left, top, right = [], 0, 0, 0
        placed.append((block, left, top))
        top, right = top + block.height, max(right, left + block.width)
    if placed:
        yield page(f"Page {number + 1}, the last." * bool(number))


def _save(picture: Image.Image, out: str) -> None:
    try:
        picture.save(out)
    except (ValueError, KeyError):
        raise UsageError(f"{out} needs the extension of an image format, such as .png.") from None
    except OSError as error:
        raise WriteError(f"Cannot write {out}: {error.strerror or error}.") from None


def _overlays(table: RowTable, views: Sequence[View], keypoints: str | None) -> list[Overlay | None]:
    if keypoints:
        given = bindings.bindings(table, Geometry(keypoints2d=keypoints))
        numbers = dict.fromkeys(view.number for view in views)
        found = read_views(table, numbers, given, views[0].epoch, given.columns_to_read())
        pairs = zip(views, found, strict=False)
        return [(Geometry(pixel_center=own.geometry.pixel_center), view.arrays()) for own, view in pairs]
    try:
        return [(view.geometry, view.arrays()) for view in views]
    except UsageError as error:
        warn(f"{error} So the geometry is not drawn.")
        return [None] * len(views)


def _pictures_of(view: View, names: Iterable[str]) -> dict[str, np.ndarray]:
    """With the photograph first. Arrays with another role, such as the keypoints of ten people, are no pictures."""
    places = view.roles.field_paths
    fields = {".".join(filter(None, place)): role for role, each in places.items() for place in each}
    found = dict(_pictures({name: view.row[name] for name in names}))
    found = {name: array for name, array in found.items() if roles.of(fields.get(name, "image")).is_picture}

    def rank(name: str) -> tuple[bool, bool, bool, str]:
        coloured = found[name].ndim > 2 and found[name].dtype == np.uint8
        return fields.get(name) != "image", matching.rank(name)[0], not coloured, name

    return {name: found[name] for name in sorted(found, key=rank)}


def photo(view: View, side: int) -> Image.Image | None:
    """A view's first picture with its geometry on top, `side` pixels long."""
    for name, array in _pictures_of(view, view.row).items():
        try:
            overlay = view.geometry, view.arrays()
        except UsageError:
            overlay = None
        return _tile(name, array, _span([array]), overlay, side)
    return None


def _block(table: RowTable, all_views: Sequence[View], keypoints: str | None) -> Image.Image:
    shown = all_views[:_MOST_VIEWS]
    rows, pictures = [view.row for view in shown], [_pictures_of(view, table.columns) for view in shown]
    names = list(dict.fromkeys(name for each in sorted(pictures, key=len, reverse=True) for name in each))
    if not names:
        raise UsageError(f"{rows[0]['key']} has no image, depth map, mask or clip to show.")
    lines, drawn = [], _overlays(table, shown, keypoints)
    for name in names:
        arrays = [each.get(name) for each in pictures]
        span = _span([array for array in arrays if array is not None])
        on_top = [overlay if name == names[0] else None for overlay in drawn]
        lines.append([_tile(name, array, span, overlay) for array, overlay in zip(arrays, on_top, strict=True)])
    title = rows[0]["key"].partition("/")[0] if "pose_id" in rows[0] else ""
    title += "".join(
        f"   {name}: {rows[0][name]}" for name in ("name", "label") if isinstance(rows[0].get(name), (str, int))
    )
    title += f"   (the first {len(rows)} of {len(all_views)} views)" if len(rows) < len(all_views) else ""
    views = [str(row.get("view", row["key"])) for row in rows]
    if any(tile.width > _TILE for line in lines for tile in line):
        return _grid(title, views, names, [list(line) for line in zip(*lines, strict=True)])  # Strips are too wide.
    return _grid(title, names, views, lines)


def _grid(title: str, left: Sequence[str], top: Sequence[str], lines: list[list[Image.Image]]) -> Image.Image:
    widths = [max(line[at].width for line in lines) + _GAP for at in range(len(top))]
    heights = [max(tile.height for tile in line) + _GAP for line in lines]
    margin = max(_MARGIN // 2, min(2 * _MARGIN, max(int(_FONT.getlength(name)) for name in left) + 2 * _GAP))
    block = Image.new("RGB", (margin + sum(widths), 2 * _LINE + _GAP + sum(heights)), _PAPER)
    pen = ImageDraw.Draw(block)
    pen.text((_GAP, _GAP), _fitted(title, block.width), _INK, _FONT)
    for at, name in enumerate(top):
        pen.text((margin + sum(widths[:at]), _GAP + _LINE), _fitted(name, widths[at] - _GAP), _INK, _FONT)
    for number, (name, line) in enumerate(zip(left, lines, strict=True)):
        y = 2 * _LINE + _GAP + sum(heights[:number])
        pen.text((_GAP, y + heights[number] // 2 - _LINE // 2), _fitted(name, margin - _GAP), _INK, _FONT)
        for at, tile in enumerate(line):
            block.paste(tile, (margin + sum(widths[:at]), y))
    return block


def _fitted(text: str, width: int) -> str:
    text = " ".join(text[:300].splitlines())
    while len(text) > 3 and _FONT.getlength(text) > width:
        text = ".." + text[3:]
    return text


def _pictures(value: Any, name: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """The arrays of a row that can be seen. Inside an npz, small arrays are cameras and keypoints, not pictures."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _pictures(item, f"{name}.{key}" if name else str(key))
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.size:
        array = value[..., 0] if value.ndim > 2 and value.shape[-1] == 1 else value
        coloured = array.ndim in (3, 4) and array.shape[-1] <= 4
        sides = array.shape[-3:-1] if coloured else array.shape[-2:]
        smallest = 1 if array.dtype.kind in "bu" and "." not in name else 8
        if 2 <= array.ndim <= 3 + coloured and min(sides) >= smallest:
            yield name, array


def _valid(array: np.ndarray) -> np.ndarray:
    """Renderers mark "nothing here" with 0, infinity, or a huge number."""
    return np.isfinite(array) & (array != 0) & (array.astype(np.float64) < (65504 if array.itemsize == 2 else 1e9))


def _span(arrays: list[np.ndarray]) -> tuple[float, float]:
    """One scale for all views of a modality, so that equal colours mean equal depths."""
    values = [each for array in arrays if (each := array[_valid(array)]).size]
    return (min(float(each.min()) for each in values), max(float(each.max()) for each in values)) if values else (0, 1)


def _tile(
    name: str, array: np.ndarray | None, span: tuple[float, float], overlay: Overlay | None, side: int = _TILE
) -> Image.Image:
    if array is None:
        tile = Image.new("RGB", (_TILE, _TILE // 2), _EMPTY)
        ImageDraw.Draw(tile).text((_GAP, _GAP), "no file", _INK, _FONT)
        return tile
    if array.ndim == 4 or (array.ndim == 3 and array.shape[-1] > 4):
        picked = np.unique(np.linspace(0, len(array) - 1, _MOST_FRAMES).round().astype(int))
        geometry, arrays = overlay or (Geometry(), {})
        points = arrays.get("keypoints2d", np.empty(0))
        each: list[Overlay | None] = [
            (geometry, {"keypoints2d": points[at]}) if points.shape[:-2] == (len(array),) else None for at in picked
        ]
        frames = [_tile(name, array[at], span, own) for at, own in zip(picked, each, strict=True)]
        strip = Image.new("RGB", (sum(frame.width + 1 for frame in frames), frames[0].height), _PAPER)
        for at, frame in enumerate(frames):
            strip.paste(frame, (at * (frame.width + 1), 0))
        return strip
    scale = side / max(array.shape[:2])
    size = max(1, round(array.shape[1] * scale)), max(1, round(array.shape[0] * scale))
    smooth = array.ndim == 3 and scale < 1
    tile = Image.fromarray(colours(name, array, span)).resize(
        size, Image.Resampling.BOX if smooth else Image.Resampling.NEAREST
    )
    if overlay:
        overlays.draw(tile, scale, *overlay)
    return tile


def colours(name: str, array: np.ndarray, span: tuple[float, float] | None = None) -> np.ndarray:
    span = span or _span([array])
    if array.ndim == 3:
        values = np.nan_to_num(array.astype(np.float64))
        low, high = (0, 255) if array.dtype == np.uint8 else (min(span[0], 0), max(span[1], 1))
        values = np.clip((values - low) / (high - low), 0, 1)
        colour = values[..., :3] if array.shape[-1] > 2 else values[..., :1].repeat(3, -1)
        alpha = values[..., -1:] if array.shape[-1] in (2, 4) else 1
        return (255 * (colour * alpha + 0.85 * (1 - alpha))).round().astype(np.uint8)
    is_depth = "depth" in name.lower()
    if array.dtype.kind != "f" and not is_depth:
        classes, where = np.unique(array, return_inverse=True)
        if _MASKS.search(name) or (len(classes) <= 32 and array.dtype.itemsize == 1):
            return np.array([overlays.distinct(int(value)) for value in classes], np.uint8)[where.reshape(array.shape)]
        if array.dtype == np.uint8:
            return array[..., None].repeat(3, -1)
    valid = _valid(array)
    places = (
        (np.where(valid, array, span[0]).astype(np.float64) - span[0]) / ((span[1] - span[0]) or 1) * (len(_RAMP) - 1)
    )
    ramp = np.stack([np.interp(places, range(len(_RAMP)), band) for band in _RAMP.T], -1)
    return (ramp * valid[..., None]).astype(np.uint8)
