"""`check`: whether the cameras, keypoints, masks and depth maps of a set agree with each other."""

import contextlib
import itertools
import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import yaml

from ..errors import UsageError, abbreviate, at_least, counted
from ..geometry import conventions, faults, proposals
from ..geometry.arrays import Arrays
from ..geometry.cameras import Surface
from ..geometry.declaration import Geometry
from ..read.reader import ShardReader, tables_of
from ..read.views import View, read_views
from ..rows import bindings, shuffling
from ..rows.row_table import RowTable
from ..storage.local import PathLike
from ..storage.source import Source
from ..write import declaring

_WORST, _TRIED_POSES, _TRIED_VIEWS = 10, 8, 4
_NOT_ENOUGH = {"NaNs", "shapes"}  # To pass only these says nothing about a geometry.
_NO_EVIDENCE = {*_NOT_ENOUGH, "sizes", "intrinsics", "rotations"}  # Nor do these, about roles that were proposed.


@dataclass
class CheckReport:
    """A view's error is the distance in pixels of its worst visible joint from that joint's reprojection."""

    geometry: Geometry | None = None  # What was checked, if all rows have the same.
    proposed: bool = False
    rows: int = 0
    median_error: float | None = None
    worst: list[tuple[str, float]] = field(default_factory=list)
    checked: dict[str, int] = field(default_factory=dict)  # For each check, the views that it could be made on.
    problems: dict[str, list[tuple[str, str]]] = field(default_factory=dict)  # For each check, keys and findings.
    suggestion: Geometry | None = None  # The convention that fits instead, or the roles for a set that has none.
    advice: list[str] = field(default_factory=list)
    undecided: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.problems and bool(self.checked.keys() - (_NO_EVIDENCE if self.proposed else _NOT_ENOUGH))

    def as_dict(self) -> dict[str, Any]:
        """As JSON values. The error of a joint behind its camera is None."""

        def finite(value: float | None) -> float | None:
            return value if value is not None and math.isfinite(value) else None

        geometries = {name: each.as_dict() for name, each in vars(self).items() if isinstance(each, Geometry)}
        errors = {"median_error": finite(self.median_error), "worst": [(key, finite(n)) for key, n in self.worst]}
        return {"ok": self.ok} | vars(self) | geometries | errors

    def __str__(self) -> str:
        lines = []
        for name in dict.fromkeys([*self.checked, *self.problems]):
            found, count = self.problems.get(name, []), self.checked.get(name)
            result = f"FAILED in {len(found):,} of" if found else "ok in"
            if found or name != "shapes":
                lines += [f"{name}: {result} {counted(count, 'view')}" if count else f"{name}: FAILED"]
            lines += [f"  {key}: {text}" for key, text in found[: 0 if name == "reprojection" else 5]]
        if self.median_error == math.inf:
            lines += ["In most views, a joint is behind the camera."]
        elif self.worst:
            lines += [f"The median error is {self.median_error:.2f} pixels."]
        if "reprojection" in self.problems:
            lines[-1] += " The worst views:"
            lines += [f"  {key}: {text}" for key, text in self.problems["reprojection"][:_WORST]]
        elif self.worst:
            lines[-1] += " The worst view is {}, with {:.2f}.".format(*self.worst[0])
        nothing = f"Nothing could be checked{' that would confirm a proposal' * self.proposed}, so this is no pass."
        verdict = "Passed." if self.ok else "Failed." if self.problems else nothing
        parts = [
            "\n".join(lines),
            *self.advice,
            f"The geometry, as --geometry takes it:\n\n{as_yaml(self.suggestion)}" if self.suggestion else "",
            "\n  ".join(["Undecided:", *self.undecided]) if self.undecided else "",
            verdict,
        ]
        return "\n\n".join(filter(None, parts))


def as_yaml(geometry: Geometry) -> str:
    values = geometry.as_dict()
    shown = {name: values[name] for name in values if name in dict(geometry.described()) or values[name] == []}
    shown = {name: value for name, value in shown.items() if value != [] or name == "flip_pairs"}
    lines = (
        f"{name}: {yaml.safe_dump([value], default_flow_style=True, width=math.inf, allow_unicode=True).strip()[1:-1]}"
        for name, value in shown.items()
    )
    return "\n".join(lines)


def check(
    source: PathLike | Source | ShardReader,
    geometry: Geometry | None = None,
    tolerance: float = 1.0,
    *,
    sample: int | None = None,
    propose: bool = False,
    split: str | None = None,
    progress: bool | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
) -> CheckReport:
    """Check every view, or a fixed `sample` of so many rows, against `geometry` or else the declared one.

    `tolerance` is in pixels. With no geometry at all, or with `propose`, roles are proposed from names and shapes.
    """
    if not isinstance(tolerance, (int, float, np.number)) or not tolerance >= 0:
        raise UsageError(f"tolerance is {tolerance!r}, but must be a number of pixels, 0 or more.")
    if sample is not None:
        at_least("sample", sample, 1)
    tables = tables_of(source, split, revision=revision, token=token, storage_options=storage_options)
    tables = {name: table for name, table in tables.items() if len(table)}
    report, epoch = CheckReport(), source.epoch if isinstance(source, ShardReader) else 0
    if not tables:
        return report
    first = next(iter(tables.values()))
    if geometry is None and (propose or not bindings.bindings(first).bounds()):
        report.proposed, (geometry, report.undecided) = True, proposal(first, tolerance, epoch)
        report.advice = ["The roles are proposed from names and shapes, which cannot tell the skeleton."]
        if report.undecided:
            report.advice.append(
                "A crop does not move the fields that are undecided below. To give one a role, save the geometry as a "
                "file, add it there, and pass that with --geometry."
            )
    elif geometry is not None:
        declaring.check_fields(list(tables.values()), geometry, shapes=False)
    errors, total = [], sum(map(len, tables.values()))
    for name, table in tables.items():
        numbers = range(len(table)) if sample is None else _sampled(table, -(-sample * len(table) // total))
        prefix = f"{name}/" if len(tables) > 1 and name != "train" else ""
        for view, offsets, result in findings(
            _progress(views_of(table, numbers, geometry, epoch), progress), tolerance
        ):
            key, report.rows = prefix + view.row["key"], report.rows + 1
            if (error := faults.largest(offsets)) is not None:
                errors.append((key, error, offsets.mean(0).tolist() if error < math.inf else [error] * 2))
            for title, text in result.items():
                report.checked[title] = report.checked.get(title, 0) + 1
                if text:
                    report.problems.setdefault(title, []).append((key, text))
    if errors:
        errors.sort(key=lambda each: -each[1])
        report.median_error = float(np.median([error for _, error, _ in errors]))
        report.worst = [(key, error) for key, error, _ in errors[:_WORST]]
        rank = {key: at for at, (key, _, _) in enumerate(errors)}
        report.problems.get("reprojection", []).sort(key=lambda found: rank[found[0]])
        _note_shift(report, np.array([shift for _, _, shift in errors]))
    tried = _few_poses(first, geometry, epoch)
    for each, poses in tried.items():
        _try_conventions(report, each, poses, tolerance)
    report.geometry = next(iter(tried)) if len(tried) == 1 else geometry
    if len(tried) > 1 or report.proposed:
        report.suggestion = geometry if report.proposed and geometry and geometry.fields() else None
    if report.proposed and not report.suggestion:
        report.advice = ["No field suggests a role. Give the roles with geometry= (--geometry)."]
    elif not report.proposed and not report.ok and not report.problems:
        report.advice.append("The geometry has too few roles. propose=True (--propose) looks for more.")
    return report


def _progress(found: Iterable[View], progress: bool | None) -> Iterable[View]:
    from tqdm import tqdm

    hidden = progress is False or sys.stderr is None or not sys.stderr.isatty()
    return iter(tqdm(found, "Checking", unit=" views", delay=0.5, disable=hidden))


def _sampled(table: RowTable, count: int, views_a_pose: int | None = None) -> list[int]:
    """Rows from all over the table. The views of a pose come together, since depth is compared between them."""
    chosen: dict[int, None] = {}
    for number in shuffling.permuted(np.arange(min(count, len(table))), len(table), shuffling.key("check")).tolist():
        if len(chosen) < count:
            pose = table.identify(number).pose_id
            chosen |= dict.fromkeys(([number] if pose is None else table.rows_of_pose(pose))[:views_a_pose])
    return sorted(list(chosen)[:count])


def views_of(table: RowTable, numbers: Iterable[int], geometry: Geometry | None, epoch: int) -> Iterator[View]:
    found = bindings.bindings(table, geometry)
    names = [name for bound in found.bounds() for name in bound.columns(most=1)]
    return read_views(table, numbers, found, epoch, names, bindings.blank)


def _moment(view: View) -> Any:
    """Equal for views that show one scene at one time."""
    row = view.fixed
    return row["key"] if row.get("pose_id") is None or "frames" in row else (row.get("source"), row["pose_id"])


def findings(found: Iterable[View], tolerance: float) -> Iterator[tuple[View, np.ndarray, faults.Faults]]:
    """Each view with its reprojection offsets and its checks. Depth is compared with the view before."""
    last: tuple[View, Surface] | None = None
    for view in found:
        key, geometry = view.row["key"], view.geometry
        try:
            arrays = view.arrays()
            offsets = faults.offsets(geometry, arrays)
            result = {"shapes": None} | faults.of_view(geometry, arrays, faults.largest(offsets), tolerance)
        except UsageError as wrong:
            arrays, offsets, result = {}, np.empty((0, 2)), {"shapes": str(wrong).removeprefix(f"In {key}, ")}
        if faults.has_depth(geometry, arrays) and not any(map(result.get, ("NaNs", "rotations", "sizes"))):
            surface = Surface.of(geometry, arrays)
            if last and _moment(last[0]) == _moment(view) and last[0].row["key"] != key:
                seen = faults.overlap(geometry, last[1], surface)
                if (fault := seen.fault()) or seen.agreeing >= 0.02 * seen.points > 0:
                    result["depth between views"] = fault and f"with {last[0].row['key']}, {fault}"
            last = view, surface
        yield view, offsets, result


def _note_shift(report: CheckReport, shifts: np.ndarray) -> None:
    if np.isfinite(shifts).all() and (size := np.hypot(*shifts.mean(0))) > max(0.2, 5 * shifts.std(0).max()):
        x, y = shifts.mean(0)
        cause = " K and the keypoints may differ in where a pixel's centre is, as after a resize." * bool(size < 1.5)
        if len(shifts) > 1 and report.median_error and report.median_error < 1.5 * size:
            report.advice.append(f"In every view, the reprojection is off by about ({x:.2f}, {y:.2f}) pixels.{cause}")


def _few_poses(table: RowTable, geometry: Geometry | None, epoch: int) -> Mapping[Geometry, list[list[Arrays]]]:
    poses: dict[Geometry, list[list[Arrays]]] = {}
    found = views_of(table, _sampled(table, _TRIED_POSES * _TRIED_VIEWS, _TRIED_VIEWS), geometry, epoch)
    for (own, _), group in itertools.groupby(found, lambda view: (view.geometry, _moment(view))):
        pose = {}
        for view in itertools.islice(group, _TRIED_VIEWS):
            with contextlib.suppress(UsageError):  # The report has it already.
                pose[view.row["key"]] = view.arrays()
        poses.setdefault(own, []).append(list(pose.values()))
    return poses


def _try_conventions(report: CheckReport, geometry: Geometry, poses: list[list[Arrays]], tolerance: float) -> None:
    tried = conventions.trial(geometry, poses, tolerance)
    undecided, best = tried.undecided(), next(iter(tried.fitting), None)
    if best is None and tried.closest:
        error, nearest = tried.closest
        words = conventions.in_words(geometry, nearest) or "this one"
        report.advice.append(
            f"No convention fits within {tolerance:g} pixels. The nearest, with a median error of {error:.2f}, is "
            f"{'that ' * (nearest != geometry)}{words}. Look for a missing distortion, a K of another image size, t "
            "in another unit than the points, or joints in another order. For noisy labels, raise the tolerance."
        )
    elif best and best != geometry and not report.proposed:
        words = conventions.in_words(geometry, best)
        if not report.problems:
            report.problems["conventions"] = [("the set", "the views agree only under another convention")]
        if open_ := [name for name in conventions.changes(geometry, best) if name in undecided]:
            report.advice.append(f"Several conventions fit, so {abbreviate(open_)} cannot be told. In one, {words}.")
        else:
            report.suggestion = best
            report.advice.append(f"The data fits if {words}.")
    elif "reprojection" in report.problems:
        report.advice.append("Most views fit this convention, so the fault is in the views that are listed.")
    if geometry.K or geometry.keypoints2d:
        undecided.append("pixel_center")
    values = vars(geometry) | {"row_vectors": geometry.on_row_vectors}
    taken = "the default is" if report.proposed else "declared as"
    if undecided:
        listed = ", ".join(f"{name} ({taken} {values[name]})" for name in undecided)
        report.undecided = list(dict.fromkeys([*report.undecided, f"the data cannot show {listed}"]))


def proposal(table: RowTable, tolerance: float, epoch: int) -> tuple[Geometry, list[str]]:
    """Roles for a table that has none, and the fields that might have one."""
    numbers = _sampled(table, _TRIED_POSES * _TRIED_VIEWS, _TRIED_VIEWS)
    found = read_views(table, numbers, bindings.bindings(table), epoch)
    poses = [
        [dict(proposals.flattened({name: view.row[name] for name in table.columns})) for view in group][:_TRIED_VIEWS]
        for _, group in itertools.groupby(found, _moment)
    ]
    geometry, undecided = proposals.propose(poses, tolerance)
    if (old := bindings.of_rows(table)) and old.keypoints2d == geometry.keypoints2d:  # No data shows these.
        kept = ("joints", "bones", "flip_pairs", "pixel_center", "crowd", "per_instance")
        geometry = replace(geometry, **{name: getattr(old, name) for name in kept})
    return geometry, undecided
