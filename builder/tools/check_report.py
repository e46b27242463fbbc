"""What `check` found, as values, as JSON and as text."""

import math
from dataclasses import dataclass, field
from typing import Any

import yaml

from ..errors import abbreviate, counted
from ..geometry.declaration import Geometry

WORST_LISTED = 10
WHOLE_SET = "the set"  # In the place of a key, for a fault that no single view has.
CALIBRATION = "calibration"  # The check whose problems are cameras, each with a whole sentence.
UNTESTED = "the calibration, since no 2D keypoints are known to show what another camera or a 3D track shows"
_MOST_CAMERAS_LISTED = 12

# To pass only these says nothing about a geometry.
_NO_EVIDENCE = {"NaNs", "shapes", "units", "visibility", "box sizes", "cameras"}
# These show that fields are well formed, which is not enough to confirm roles that were guessed.
_NO_EVIDENCE_FOR_PROPOSAL = {*_NO_EVIDENCE, "sizes", "intrinsics", "rotations", "normal lengths"}


@dataclass
class CheckReport:
    """The result of `check`. A view's error is how many pixels its worst visible joint is from its reprojection.

    For a geometry with `tracks`, it is that of its median joint.

    Attributes:
        geometry: What was checked, if all rows have the same.
        proposed: Whether that geometry was proposed, and not declared or given.
        rows: How many views were checked.
        median_error: The median of the views' errors, if there are 2D and 3D keypoints to compare.
        worst: The keys and errors of the ten worst views.
        checked: For each check, the number of views that it could be made on.
        problems: For each check that failed, keys and what is wrong there.
        suggestion: The geometry that fits instead, or the proposed one.
        advice: Sentences about likely causes.
        undecided: What the data cannot show.
        cameras: For each name of a view, the median error of all its joints in pixels. Cameras that are wrong are in
            `problems["calibration"]`.
    """

    geometry: Geometry | None = None
    proposed: bool = False
    rows: int = 0
    median_error: float | None = None
    worst: list[tuple[str, float]] = field(default_factory=list)
    checked: dict[str, int] = field(default_factory=dict)
    problems: dict[str, list[tuple[str, str]]] = field(default_factory=dict)
    suggestion: Geometry | None = None
    advice: list[str] = field(default_factory=list)
    undecided: list[str] = field(default_factory=list)
    cameras: dict[str, float] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        """Whether nothing failed, and something passed that could have failed."""
        evidence = self.checked.keys() - (_NO_EVIDENCE_FOR_PROPOSAL if self.proposed else _NO_EVIDENCE)
        return not self.problems and bool(evidence)

    def as_dict(self) -> dict[str, Any]:
        """The attributes and `ok`, as JSON values. The error of a joint behind its camera is None."""
        values = {"ok": self.ok, **vars(self)}
        values |= {name: value.as_dict() for name, value in values.items() if isinstance(value, Geometry)}
        values["median_error"] = _finite(self.median_error)
        values["worst"] = [(key, _finite(error)) for key, error in self.worst]
        values["cameras"] = {name: _finite(error) for name, error in self.cameras.items()}
        return values

    def __str__(self) -> str:
        paragraphs = [self.camera_summary(), "\n".join([*self._result_lines(), *self._error_lines()]), *self.advice]
        if self.suggestion:
            paragraphs.append(f"The geometry, as --geometry takes it:\n\n{as_yaml(self.suggestion)}")
        if self.undecided:
            paragraphs.append("\n  ".join(["Undecided:", *self.undecided]))
        return "\n\n".join(filter(None, [*paragraphs, self._verdict()]))

    def camera_summary(self) -> str:
        """The lines that the report starts with: the cameras that are wrong, and the error of each."""
        lines = [sentence for _, sentence in self.problems.get(CALIBRATION, [])[:_MOST_CAMERAS_LISTED]]
        if len(self.cameras) > 1:
            worst_first = sorted(self.cameras, key=self.cameras.__getitem__, reverse=True)
            listed = abbreviate([f"{name} {self.cameras[name]:.2f}" for name in worst_first], _MOST_CAMERAS_LISTED)
            lines.append(f"Median error by camera, in pixels: {listed}.")
        return "\n".join(lines)

    def _result_lines(self) -> list[str]:
        lines = []
        for name in dict.fromkeys([*self.checked, *self.problems]):
            if name == CALIBRATION:
                continue
            problems = self.problems.get(name)
            if not problems:
                if name != "shapes":
                    lines.append(f"{name}: ok in {counted(self.checked[name], 'view')}")
            elif problems[0][0] == WHOLE_SET:
                lines.append(f"{name}: FAILED")
            else:
                lines.append(f"{name}: FAILED in {len(problems):,} of {counted(self.checked[name], 'view')}")
            if problems and name != "reprojection":
                lines += [f"  {key}: {text}" for key, text in problems[:5]]
        return lines

    def _error_lines(self) -> list[str]:
        if not self.worst:
            return []
        if self.median_error == math.inf:
            summary = "In most views, a joint is behind the camera."
        else:
            summary = f"The median error is {self.median_error:.2f} pixels."
        if "reprojection" not in self.problems:
            key, error = self.worst[0]
            return [f"{summary} The worst view is {key}, with {error:.2f}."]
        worst = self.problems["reprojection"][:WORST_LISTED]
        return [f"{summary} The worst views:", *(f"  {key}: {text}" for key, text in worst)]

    def _verdict(self) -> str:
        if self.ok:
            return "Passed."
        if self.problems:
            return "Failed."
        if self.proposed:
            return "Nothing could be checked that would confirm a proposal, so this is no pass."
        return "Nothing could be checked, so this is no pass."


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def as_yaml(geometry: Geometry) -> str:
    """A line for each argument that is set or that bears on a role."""
    shown = {*dict(geometry.described()), *geometry.as_stored()}
    lines = []
    for name, value in geometry.as_dict().items():
        if name in shown:
            # Inside a list, any value is written on one line and with no marker for the end of the document.
            in_list = yaml.safe_dump([value], default_flow_style=True, width=math.inf, allow_unicode=True)
            lines.append(f"{name}: {in_list.strip()[1:-1]}")
    return "\n".join(lines)
