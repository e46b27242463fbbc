"""`check`: whether the cameras, keypoints, boxes, bodies and images of a set agree with each other."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..errors import UsageError, abbreviate, at_least
from ..geometry import depth
from ..geometry.arguments import DEFAULT_TOLERANCE, ORIGIN
from ..geometry.arrays import Arrays
from ..geometry.check import blame, body_evidence, conventions, evidence, faults, proposals, triangulation
from ..geometry.check.conventions import Poses
from ..geometry.check.role_checks import Faults
from ..geometry.declaration import Geometry
from ..geometry.depth import Surface
from ..read.reader import ShardReader, epoch_of, tables_of
from ..read.rows import bindings, shuffling
from ..read.rows.row_table import RowTable
from ..read.views import View, check_fields, measured_views, read_views
from ..storage.local import PathLike
from ..storage.source import Source
from ..storage.workers import progress_bar
from .check_report import CALIBRATION, UNTESTED, WHOLE_SET, WORST_LISTED, CheckReport

_SAMPLED_ROWS, _SAMPLED_VIEWS_A_POSE = 32, 4
_VIEWS_COMPARED, _FEWEST_COMPARED = 12, 4  # The views of a pose are compared in groups of these sizes.
_NOT_IN_THE_DATA = ("joints", "bones", "flip_pairs", "pixel_center", "crowd", "per_instance", "tolerance", "tracks")


class Finding(NamedTuple):
    view: View
    arrays: Arrays  # Empty if their shapes are wrong.
    offsets: np.ndarray  # From each visible keypoint to its reprojection.
    error: float | None
    faults: Faults


class _Error(NamedTuple):
    key: str
    largest: float
    mean_offset: list[float]


def check(
    source: PathLike | Source | ShardReader,
    geometry: Geometry | None = None,
    tolerance: float | None = None,
    *,
    sample: int | None = None,
    propose: bool = False,
    split: str | None = None,
    progress: bool | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
) -> CheckReport:
    """Check that the fields with a role agree with each other, and look for the convention that fits.

    Args:
        source: A folder, a Hub id, a URL, or a reader, whose rows are checked as they are in its epoch.
        geometry: Takes the place of the declared one. If there is neither, roles are proposed from names and shapes.
        tolerance: How many pixels a keypoint may be off. By default the geometry's, or else 1.
        sample: Check only so many rows, which are the same each time.
        propose: Propose roles also if some are declared.
        split: Check only this split.
        progress: Whether to show a progress bar. By default, only on a terminal.
        revision: The version to check.
        token: The token for the Hub.
        storage_options: The options for an fsspec URL.

    Returns:
        A report. Data that does not fit is no error: `ok` is then false, and `problems` says why.

    Raises:
        UsageError: An argument is wrong, or `geometry` names a field that no row has.
        ShardError: The set cannot be read.
    """
    if tolerance is not None and not (isinstance(tolerance, (int, float, np.number)) and tolerance >= 0):
        raise UsageError(f"tolerance is {tolerance!r}, but must be a number of pixels, 0 or more.")
    if sample is not None:
        at_least("sample", sample, 1)
    tables = tables_of(source, split, revision=revision, token=token, storage_options=storage_options)
    tables = {name: table for name, table in tables.items() if len(table)}
    report, epoch = CheckReport(), epoch_of(source)
    if not tables:
        return report

    first = next(iter(tables.values()))
    if geometry is not None:
        check_fields(list(tables.values()), geometry, epoch, with_shapes=False)
    elif propose or not bindings.bindings(first).all_roles():
        geometry, report.undecided = proposal(first, tolerance, epoch)
        report.proposed = True

    by_camera = blame.CameraEvidence()
    errors = _check_views(report, by_camera, tables, geometry, tolerance, sample, epoch, progress)
    if errors:
        _note_errors(report, errors)
    samples = _sample_by_geometry(first, geometry, epoch)
    _note_cameras(report, by_camera, next(iter(samples)), tolerance, first.has_takes)
    for own, poses in samples.items():
        _check_together(report, own, poses, first.is_cropped)
        _try_conventions(report, own, poses, _allowed(own, tolerance), first.is_cropped)

    report.geometry = next(iter(samples)) if len(samples) == 1 else geometry
    if report.proposed:
        _note_proposal(report, geometry)
    elif len(samples) > 1:
        report.suggestion = None  # It would fit only one of the sets.
    if not (report.proposed or report.ok or report.problems):
        report.advice.append("The geometry has too few roles. propose=True (--propose) looks for more.")
    return report


def _allowed(geometry: Geometry, tolerance: float | None) -> float:
    """Return how many pixels a keypoint may be off. The caller's tolerance takes the place of the declared one."""
    return geometry.pixel_tolerance if tolerance is None else tolerance


def _check_views(
    report: CheckReport,
    by_camera: blame.CameraEvidence,
    tables: Mapping[str, RowTable],
    geometry: Geometry | None,
    tolerance: float | None,
    sample: int | None,
    epoch: int,
    progress: bool | None,
) -> list[_Error]:
    """Add the faults of single views to the report. Each split has its share of a sample."""
    errors, total = [], sum(map(len, tables.values()))
    with progress_bar("Checking", " views", None, None if progress else progress, delay=0.5) as bar:
        for name, table in tables.items():
            numbers = range(len(table)) if sample is None else _sampled(table, math.ceil(sample * len(table) / total))
            prefix = f"{name}/" if len(tables) > 1 and name != "train" else ""
            views = measured_views(table, numbers, geometry, epoch)
            for finding in findings(views, tolerance, table.is_cropped):
                view, offsets, error = finding.view, finding.offsets, finding.error
                key = prefix + view.row["key"]
                report.rows += 1
                _note_faults(report, key, finding.faults, views=1)
                if error is not None:
                    errors.append(_Error(key, error, offsets.mean(0).tolist() if error < math.inf else [error, error]))
                if view.camera:
                    by_camera.add(view.camera, view.moment, blame.placement(view.geometry, finding.arrays), offsets)
                bar.update()
    return errors


def _note_faults(report: CheckReport, key: str, new_faults: Faults, views: int) -> None:
    for title, text in new_faults.items():
        report.checked[title] = report.checked.get(title, 0) + views
        if text:
            report.problems.setdefault(title, []).append((key, text))


def findings(views: Iterable[View], tolerance: float | None = None, are_crops: bool = False) -> Iterator[Finding]:
    """Check each view, by default with its geometry's tolerance, and compare the views of each moment."""
    for _, of_moment in itertools.groupby(views, lambda view: view.moment):
        waiting: list[Finding] = []
        for view in of_moment:
            waiting.append(_finding(view, tolerance, are_crops))
            if len(waiting) == _VIEWS_COMPARED + _FEWEST_COMPARED:
                yield from _compared(waiting[:_VIEWS_COMPARED], tolerance, are_crops)
                del waiting[:_VIEWS_COMPARED]
        yield from _compared(waiting, tolerance, are_crops)


def _finding(view: View, tolerance: float | None, is_crop: bool) -> Finding:
    geometry = view.geometry
    try:
        arrays = view.arrays()
        offsets = faults.offsets(geometry, arrays)
        error = faults.error_of(geometry, offsets)
        found = faults.of_view(geometry, arrays, error, _allowed(geometry, tolerance), is_crop)
    except UsageError as refusal:
        reason = str(refusal).removeprefix(f"In {view.row['key']}, ")
        return Finding(view, {}, np.empty((0, 2)), None, {"shapes": reason})
    return Finding(view, arrays, offsets, error, {"shapes": None} | found)


def _compared(group: list[Finding], tolerance: float | None, are_crops: bool) -> list[Finding]:
    # Crops of one moment may be mirrored or not, and so have no world in common.
    if group[0].view.geometry.tracks and not are_crops:
        group = _with_triangulation(group, tolerance)
    return _with_depth_faults(group, are_crops)


def _with_triangulation(group: list[Finding], tolerance: float | None) -> list[Finding]:
    geometry = group[0].view.geometry
    allowed = _allowed(geometry, tolerance)
    by_instance: dict[int | None, list[int]] = {}
    for position, finding in enumerate(group):
        if not any(finding.faults.values()) and triangulation.can_take_part(geometry, finding.arrays):
            by_instance.setdefault(finding.view.id.instance, []).append(position)
    result = list(group)
    for positions in by_instance.values():
        all_offsets = triangulation.offsets(geometry, [group[position].arrays for position in positions])
        for position, offsets in zip(positions, all_offsets, strict=True):
            if (error := faults.error_of(geometry, offsets)) is not None:
                found = group[position].faults | {"reprojection": faults.reprojection_fault(geometry, error, allowed)}
                result[position] = group[position]._replace(offsets=offsets, error=error, faults=found)
    return result


def _with_depth_faults(group: list[Finding], are_crops: bool) -> list[Finding]:
    geometry = group[0].view.geometry
    surfaces, suspects = {}, set()
    for view, arrays, _, _, found in group:
        if depth.can_place(geometry, arrays) and not any(map(found.get, ("NaNs", "rotations", "sizes"))):
            surfaces[view.row["key"]] = Surface.of(geometry, arrays)
        if found.get("reprojection"):
            suspects.add(view.row["key"])
    by_key = blame.depth_faults(geometry, surfaces, suspects, are_crops)
    return [finding._replace(faults=finding.faults | by_key.get(finding.view.row["key"], {})) for finding in group]


def _note_cameras(
    report: CheckReport, by_camera: blame.CameraEvidence, geometry: Geometry, tolerance: float | None, has_takes: bool
) -> None:
    allowed = _allowed(geometry, tolerance)
    report.cameras = by_camera.errors()
    # The tolerance of tracks is for one frame. The median over all frames is much steadier.
    wrong = by_camera.wrong(allowed / 4 if geometry.tracks else allowed)
    problems = list(wrong.items())
    equal = [pair for pair in by_camera.equal_pairs() if not set(pair) & wrong.keys()]
    if geometry.tracks or has_takes:
        problems += [(other, f"The camera {other} equals {one}, so one of them is wrong.") for one, other in equal]
    elif equal:  # A renderer may well use one camera for two views.
        report.advice.append(f"Some views have equal cameras: {abbreviate([' and '.join(pair) for pair in equal])}.")
    if problems:
        report.problems[CALIBRATION] = problems
    if (geometry.tracks or has_takes) and (geometry.R or geometry.extrinsics) and not report.cameras:
        report.undecided.append(UNTESTED)


def _note_errors(report: CheckReport, errors: list[_Error]) -> None:
    errors.sort(key=lambda error: -error.largest)
    report.median_error = float(np.median([error.largest for error in errors]))
    report.worst = [(error.key, error.largest) for error in errors[:WORST_LISTED]]
    ranks = {error.key: rank for rank, error in enumerate(errors)}
    report.problems.get("reprojection", []).sort(key=lambda problem: ranks[problem[0]])

    offsets = np.array([error.mean_offset for error in errors])
    if len(offsets) < 2 or not np.isfinite(offsets).all():
        return
    x, y = offsets.mean(0)
    shift = math.hypot(x, y)
    if shift > max(0.2, 5 * offsets.std(0).max()) and report.median_error < 1.5 * shift:
        advice = f"In every view, the reprojection is off by about ({x:.2f}, {y:.2f}) pixels."
        if shift < 1.5:
            advice += " K and the keypoints may differ in where a pixel's centre is, as after a resize."
        report.advice.append(advice)


def _sampled(table: RowTable, count: int, views_a_pose: int | None = None) -> list[int]:
    """Rows from all over the table. The views of a pose come together, since depth is compared between them."""
    starts = shuffling.permuted(np.arange(min(count, len(table))), len(table), shuffling.key("check"))
    chosen: dict[int, None] = {}
    for number in starts.tolist():
        if len(chosen) >= count:
            break
        identity = table.identify(number)
        with_same_id = [number] if identity.pose_id is None else table.rows_of_pose(identity.pose_id)
        of_pose = [other for other in with_same_id if table.identify(other).pose == identity.pose]
        chosen |= dict.fromkeys(of_pose[:views_a_pose])
    return sorted(list(chosen)[:count])


def _sample_by_geometry(table: RowTable, geometry: Geometry | None, epoch: int) -> Mapping[Geometry, Poses]:
    views = measured_views(table, _sampled(table, _SAMPLED_ROWS, _SAMPLED_VIEWS_A_POSE), geometry, epoch)
    samples: dict[Geometry, list[list[Arrays]]] = {}
    for (own, _), of_pose in itertools.groupby(views, lambda view: (view.geometry, view.moment)):
        by_key = {}
        for view in itertools.islice(of_pose, _SAMPLED_VIEWS_A_POSE):
            with contextlib.suppress(UsageError):  # The report has this fault already.
                by_key[view.row["key"]] = view.arrays()
        samples.setdefault(own, []).append(list(by_key.values()))
    return samples


def _check_together(report: CheckReport, geometry: Geometry, poses: Poses, is_crop: bool) -> None:
    views: Sequence[Arrays] = list(itertools.chain.from_iterable(poses))
    _note_faults(report, WHOLE_SET, evidence.of_views(geometry, views, is_crop), len(views))
    about_origin = body_evidence.turns_about_origin(geometry, views) if geometry.body_translation else None
    if about_origin and geometry.body_root != ORIGIN:
        report.suggestion = replace(geometry, body_root=ORIGIN)
    is_own_model = (geometry.body_orient or geometry.body_pose) and not geometry.body_model
    if is_own_model and body_evidence.mirror_axis(geometry, views) is None:
        _note_undecided(report, geometry, ["body_mirror"])


def _try_conventions(report: CheckReport, geometry: Geometry, poses: Poses, tolerance: float, is_crop: bool) -> None:
    trial = conventions.trial(geometry, poses, tolerance, whole_views=not is_crop)
    undecided = trial.undecided()
    if trial.fitting and trial.fitting[0] != geometry and not report.proposed:
        report.problems.pop(CALIBRATION, None)  # Under a wrong convention, some camera is the worst by chance.
        _note_other_convention(report, geometry, trial.fitting[0], undecided)
    elif CALIBRATION in report.problems:
        report.advice.append("Calibrate that camera again, or see whether its numbers belong to another one.")
        if min(report.cameras.values(), default=0) > tolerance:
            report.advice.append(
                f"The other cameras are also above the tolerance of {tolerance:g}. For clicked or predicted labels, "
                "declare tracks=True and a larger tolerance."
            )
    elif not trial.fitting and trial.closest:
        error, nearest = trial.closest
        which = "this one" if nearest == geometry else f"that {conventions.in_words(geometry, nearest)}"
        report.advice.append(
            f"No convention fits within {tolerance:g} pixels. The nearest, with a median error of {error:.2f}, is "
            f"{which}. Look for a missing distortion, a K of another image size, t in another unit than the points, "
            "or joints in another order. For noisy labels, raise the tolerance."
        )
    elif "reprojection" in report.problems:
        report.advice.append("Most views fit this convention, so the fault is in the views that are listed.")
    if geometry.has_intrinsics or geometry.keypoints2d:
        undecided.append("pixel_center")
    _note_undecided(report, geometry, undecided)


def _note_other_convention(report: CheckReport, geometry: Geometry, best: Geometry, undecided: list[str]) -> None:
    if not report.problems:
        report.problems["conventions"] = [(WHOLE_SET, "the views agree only under another convention")]
    words = conventions.in_words(geometry, best)
    if still_open := [name for name in conventions.changes(geometry, best) if name in undecided]:
        report.advice.append(f"Several conventions fit, so {abbreviate(still_open)} cannot be told. In one, {words}.")
    else:
        report.suggestion = best
        report.advice.append(f"The data fits if {words}.")


def _note_undecided(report: CheckReport, geometry: Geometry, names: list[str]) -> None:
    values = vars(geometry) | {"row_vectors": geometry.on_row_vectors}
    taken = "the default is" if report.proposed else "declared as"
    line = "the data cannot show " + ", ".join(f"{name} ({taken} {values[name]})" for name in names)
    if names and line not in report.undecided:
        report.undecided.append(line)


def _note_proposal(report: CheckReport, geometry: Geometry | None) -> None:
    if geometry is None or not geometry.fields():
        report.advice = ["No field suggests a role. Give the roles with geometry= (--geometry)."]
        return
    report.suggestion = geometry
    advice = ["The roles are proposed from names and shapes."]
    if not geometry.joints and geometry.has_keypoints2d:
        advice.append("Those cannot tell the skeleton. Name it with a line such as `joints: coco`.")
    if any(not line.startswith("the data cannot show") for line in report.undecided):
        advice.append(
            "A crop refuses the fields that are undecided below. To give one a role, save the geometry as a "
            "file, add it there, and pass that with --geometry."
        )
    report.advice[:0] = advice


def proposal(table: RowTable, tolerance: float | None, epoch: int) -> tuple[Geometry, list[str]]:
    """Roles for a table, and a line for each field that might have one. What no data shows stays as it is declared."""
    declared = bindings.geometry_of(table)
    if tolerance is None:
        tolerance = declared.pixel_tolerance if declared else DEFAULT_TOLERANCE
    views = read_views(table, _sampled(table, _SAMPLED_ROWS, _SAMPLED_VIEWS_A_POSE), bindings.bindings(table), epoch)
    sample = []
    for _, of_pose in itertools.groupby(views, lambda view: view.moment):
        rows = [{name: view.row[name] for name in table.columns} for view in of_pose]
        sample.append([dict(proposals.flattened(row)) for row in rows[:_SAMPLED_VIEWS_A_POSE]])
    geometry, undecided = proposals.propose(sample, tolerance)
    if declared and declared.keypoints2d == geometry.keypoints2d:
        geometry = _with_declared(geometry, declared)
    return geometry, undecided


def _with_declared(proposed: Geometry, declared: Geometry) -> Geometry:
    """A field that is declared to stay keeps that role, in the place of a proposed one."""
    kept = {*declared.per_instance, *declared.unchanged}
    proposed = proposed.with_fields({key: field for key, field in proposed.fields().items() if field not in kept})
    with_roles = proposed.fields().values()
    return replace(
        proposed,
        **{name: getattr(declared, name) for name in _NOT_IN_THE_DATA},
        unchanged=declared.unchanged,
        body_mirror=proposed.body_mirror if proposed.body_model else declared.body_mirror,
        pairs={field: pairs for field, pairs in declared.pairs.items() if field in with_roles},
    )
