"""Contact sheets: a line for each modality, a tile for each view."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from ..errors import UsageError, WriteError
from ..naming import matching
from . import decoding, fetching, queries, scanning
from .decoding import Skipper
from .row_table import Row, RowTable, Subset

KEYPOINTS = "\0keypoints"  # No column can have this name.

_TILE, _GAP, _LINE, _MARGIN = 160, 6, 18, 96
_MOST_VIEWS, _MOST_FRAMES, _FLAT_SAMPLES = 12, 6, 8
_PAPER, _INK, _EMPTY = (250, 250, 250), (30, 30, 30), (225, 225, 225)
_RAMP = np.array([(255, 236, 130), (245, 140, 60), (190, 55, 115), (90, 40, 140), (25, 30, 90)])  # Near to far.
_MASKS = re.compile(r"seg|mask|label|class|instance|part", re.IGNORECASE)
_FONT = ImageFont.load_default(12)


def of_poses(
    table: RowTable, poses: int | str | Sequence[int | str] | None, keypoints: str | None, epoch: int
) -> Image.Image:
    if not len(table):
        raise UsageError("There are no rows to show.")
    if poses is None and "pose_id" not in table.fixed:
        return draw([_view_rows(table, range(min(len(table), _FLAT_SAMPLES)), keypoints, epoch)])
    poses = table.locate(0, epoch, ()).row["pose_id"] if poses is None else poses
    try:
        chosen = [
            queries.Keys(table).of_pose(pose)
            for pose in ([poses] if isinstance(poses, (int, str, np.integer)) else poses)
        ]
    except KeyError as error:
        raise UsageError(error.args[0]) from None
    return draw([_view_rows(table, numbers, keypoints, epoch) for numbers in chosen])


def _view_rows(table: RowTable, numbers: Sequence[int], keypoints: str | None, epoch: int) -> list[Row]:
    """A pose row is shown as its views, and a clip as its frames."""
    rows = [row for _, row in Skipper("error").good(fetching.together(table, numbers, epoch), decoding.row)]
    many = {name for name, column in table.columns.items() if column.many} | {KEYPOINTS}
    if keypoints:
        found = scanning.values(Subset(table, numbers), [keypoints], Skipper("error"))[1][keypoints]
        rows = [row | {KEYPOINTS: points} for row, points in zip(rows, found, strict=True)]
    if not {"views", "frames"} & set(table.fixed):
        return rows
    return [
        {name: value[at] if name in many and isinstance(value, list) else value for name, value in row.items()}
        | {"view": view}
        for row in rows
        for at, view in enumerate(row.get("views") or row["frames"])
    ]


def draw(groups: Sequence[Sequence[Row]]) -> Image.Image:
    """One block for each group of view rows."""
    blocks = [_block(rows) for rows in groups]
    if not blocks:
        raise UsageError("There are no poses to show.")
    sheet = Image.new("RGB", (max(block.width for block in blocks), sum(block.height for block in blocks)), _PAPER)
    top = 0
    for block in blocks:
        sheet.paste(block, (0, top))
        top += block.height
    return sheet


def save(picture: Image.Image, out: str | os.PathLike[str]) -> None:
    try:
        picture.save(out)
    except (ValueError, KeyError):
        raise UsageError(f"{out} needs the extension of an image format, such as .png.") from None
    except OSError as error:
        raise WriteError(f"Cannot write {out}: {error.strerror or error}.") from None


def _block(all_rows: Sequence[Row]) -> Image.Image:
    rows = all_rows[:_MOST_VIEWS]
    pictures = [dict(_pictures(row)) for row in rows]
    names = sorted({name for each in pictures for name in each}, key=lambda name: (_rank(name, pictures), name))
    if not names:
        raise UsageError(f"{rows[0]['key']} has no image, depth map, mask or clip to show.")
    lines = []
    for name in names:
        arrays = [each.get(name) for each in pictures]
        span = _span([array for array in arrays if array is not None])
        points = [row.get(KEYPOINTS) if name == names[0] else None for row in rows]
        lines.append([_tile(name, array, span, at) for array, at in zip(arrays, points, strict=True)])
    title = rows[0]["key"].partition("/")[0] if "pose_id" in rows[0] else ""
    title += "".join(
        f"   {name}: {rows[0][name]}" for name in ("name", "label") if isinstance(rows[0].get(name), (str, int))
    )
    title += f"   (the first {len(rows)} of {len(all_rows)} views)" if len(rows) < len(all_rows) else ""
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
            if key != KEYPOINTS:
                yield from _pictures(item, f"{name}.{key}" if name else str(key))
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.size:
        array = value[..., 0] if value.ndim > 2 and value.shape[-1] == 1 else value
        coloured = array.ndim in (3, 4) and array.shape[-1] <= 4
        sides = array.shape[-3:-1] if coloured else array.shape[-2:]
        smallest = 1 if array.dtype.kind in "bu" and "." not in name else 8
        if 2 <= array.ndim <= 3 + coloured and min(sides) >= smallest:
            yield name, array


def _rank(name: str, pictures: list[dict[str, np.ndarray]]) -> tuple[bool, bool]:
    """The photograph comes first, and gets the keypoints."""
    array = next(each[name] for each in pictures if name in each)
    return matching.rank(name)[0], not (array.ndim > 2 and array.dtype == np.uint8)


def _valid(array: np.ndarray) -> np.ndarray:
    """Renderers mark "nothing here" with 0, infinity, or a huge number."""
    return np.isfinite(array) & (array != 0) & (array.astype(np.float64) < (65504 if array.itemsize == 2 else 1e9))


def _span(arrays: list[np.ndarray]) -> tuple[float, float]:
    """One scale for all views of a modality, so that equal colours mean equal depths."""
    values = [each for array in arrays if (each := array[_valid(array)]).size]
    return (min(float(each.min()) for each in values), max(float(each.max()) for each in values)) if values else (0, 1)


def _tile(name: str, array: np.ndarray | None, span: tuple[float, float], points: Any) -> Image.Image:
    if array is None:
        tile = Image.new("RGB", (_TILE, _TILE // 2), _EMPTY)
        ImageDraw.Draw(tile).text((_GAP, _GAP), "no file", _INK, _FONT)
        return tile
    if array.ndim == 4 or (array.ndim == 3 and array.shape[-1] > 4):
        picked = np.unique(np.linspace(0, len(array) - 1, _MOST_FRAMES).round().astype(int))
        each = points if isinstance(points, np.ndarray) and points.shape[:-2] == (len(array),) else [None] * len(array)
        frames = [_tile(name, array[at], span, each[at]) for at in picked]
        strip = Image.new("RGB", (sum(frame.width + 1 for frame in frames), frames[0].height), _PAPER)
        for at, frame in enumerate(frames):
            strip.paste(frame, (at * (frame.width + 1), 0))
        return strip
    scale = _TILE / max(array.shape[:2])
    size = max(1, round(array.shape[1] * scale)), max(1, round(array.shape[0] * scale))
    smooth = array.ndim == 3 and scale < 1
    tile = Image.fromarray(_colours(name, array, span)).resize(
        size, Image.Resampling.BOX if smooth else Image.Resampling.NEAREST
    )
    if points is not None:
        _mark(tile, np.asarray(points), scale)
    return tile


def _colours(name: str, array: np.ndarray, span: tuple[float, float]) -> np.ndarray:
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
            return np.array([_distinct(int(value)) for value in classes], np.uint8)[where.reshape(array.shape)]
        if array.dtype == np.uint8:
            return array[..., None].repeat(3, -1)
    valid = _valid(array)
    places = (
        (np.where(valid, array, span[0]).astype(np.float64) - span[0]) / ((span[1] - span[0]) or 1) * (len(_RAMP) - 1)
    )
    ramp = np.stack([np.interp(places, range(len(_RAMP)), band) for band in _RAMP.T], -1)
    return (ramp * valid[..., None]).astype(np.uint8)


def _distinct(value: int) -> tuple[int, ...]:
    """Steps of the golden angle keep neighbouring values far apart in hue."""
    return ImageColor.getrgb(f"hsv({value * 137.508 % 360:.1f},{85 - value % 3 * 20}%,100%)") if value else (0, 0, 0)


def _mark(tile: Image.Image, points: np.ndarray, scale: float) -> None:
    if points.ndim not in (2, 3) or points.shape[-1] not in (2, 3) or points.dtype.kind not in "iuf":
        raise UsageError(
            f"Keypoints need the shape (n, 2), or (n, 3) with a visibility, and these have {points.shape}."
        )
    pen = ImageDraw.Draw(tile)
    for number, (x, y, *seen) in enumerate(points.reshape(-1, points.shape[-1]).tolist()):
        if abs(x) < 1e6 and abs(y) < 1e6 and seen != [0]:
            x, y = (x + 0.5) * scale, (y + 0.5) * scale
            pen.ellipse((x - 2.5, y - 2.5, x + 2.5, y + 2.5), _distinct(number + 1), (0, 0, 0))
