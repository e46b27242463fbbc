"""The viewer's words: the tables in its side panel."""

import html
import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import abbreviate, counted
from ...geometry.check import proposals
from ...geometry.declaration import Geometry
from ...read.rows.columns import Row
from .catalog import Verdict, is_numeric

Line = tuple[str, str]

_MOST_FAULTY_VIEWS = 6
_MOST_FIELDS = 200
_MOST_REASONS = 3
_CELL = '<td style="vertical-align:top;padding:1px 6px;white-space:pre-wrap;overflow-wrap:anywhere;min-width:9.5em">'
_HOW_TO_DECLARE = "Declare them with `pose-shards check --save` or ps.declare, or pass --geometry."


def table(lines: Sequence[Line]) -> str:
    """Names and values are the users', so they are escaped."""
    rows = "".join(f"<tr>{_CELL}{html.escape(name)}</td>{_CELL}{html.escape(text)}</td></tr>" for name, text in lines)
    return f'<table style="font:11px monospace;margin:4px">{rows}</table>'.encode(errors="replace").decode()


def with_advice_once(lines: Sequence[Line]) -> list[Line]:
    """Each message of damage ends with the same remedy, which the panel needs only once."""
    said: set[str] = set()
    shortened = []
    for name, text in lines:
        kept = []
        for message in text.split("\n"):
            cause, *advice = re.split(r"(?<=\.) (?=[A-Z])", message)
            kept.append(" ".join([cause, *(sentence for sentence in advice if sentence not in said)]))
            said.update(advice)
        shortened.append((name, "\n".join(kept)))
    return shortened


def fields(row: Row) -> list[Line]:
    return [(name, _described(value)) for name, value in itertools.islice(proposals.flattened(row), _MOST_FIELDS)]


def _described(value: Any) -> str:
    if isinstance(value, np.ndarray):
        if value.size > 16:
            return f"{value.dtype} {value.shape}"
        return np.array2string(value, precision=3, suppress_small=True)
    text = str(value)
    return text if len(text) <= 200 else text[:200] + " ..."


def numeric_fields(row: Row) -> list[str]:
    """Return the fields by which poses can be ranked, with single numbers first. Images and the like are none."""
    values = {name: value for name, value in proposals.flattened(row) if is_numeric(value) and np.size(value) <= 1000}
    return sorted(values, key=lambda name: np.ndim(values[name]))[:_MOST_FIELDS]


def missing_roles(geometry: Geometry, has_image: bool) -> list[Line]:
    """Photos with 2D labels need no cameras."""
    lacking = []
    has_cameras = geometry.R or geometry.t or geometry.extrinsics or geometry.has_intrinsics
    if not (has_cameras or geometry.keypoints2d or geometry.has_boxes):
        lacking.append("no cameras (K, R and t)")
    if not (geometry.keypoints2d or geometry.keypoints3d):
        lacking.append("no joints (keypoints2d or keypoints3d)")
    lines = [("Missing", f"The set declares {' and '.join(lacking)}. {_HOW_TO_DECLARE}")] if lacking else []
    if not has_image:
        lines.append(("Missing", "This pose has no image, depth map or mask that can be shown."))
    return lines


def findings(verdicts: Sequence[Verdict], tolerance: float) -> list[Line]:
    """The reprojection error of a whole pose, and its faulty views from the worst on."""
    lines = []
    errors = [verdict.error for verdict in verdicts if verdict.error is not None]
    if errors:
        text = f"at most {max(errors):.2f} pixels off; the tolerance is {tolerance:g}"
        if len(errors) < len(verdicts):
            text = f"{counted(len(verdicts) - len(errors), 'view')} could not be measured. The rest are {text}"
        lines.append(("Reprojection", text))
    faulty = sorted(
        (verdict for verdict in verdicts if verdict.faults), key=lambda verdict: verdict.badness, reverse=True
    )
    lines += [(verdict.name, "\n".join(verdict.faults)) for verdict in faulty[:_MOST_FAULTY_VIEWS]]
    if len(faulty) > _MOST_FAULTY_VIEWS:
        rest = [verdict.name for verdict in faulty[_MOST_FAULTY_VIEWS:]]
        lines.append(("Lesser faults", abbreviate(rest, 10)))
    return lines


def damage(reasons: Sequence[str]) -> list[Line]:
    """For what stepping, searching or ranking cannot reach."""
    lines = [("Left out", reason) for reason in reasons[:_MOST_REASONS]]
    if len(reasons) > _MOST_REASONS:
        lines.append(("Left out", f"{len(reasons) - _MOST_REASONS:,} more. `pose-shards verify` lists all damage."))
    return lines
