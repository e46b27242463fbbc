"""What the viewer's two scenes share: the nodes on the page, the switches that hide them, and where one looks from."""

import contextlib
import math
from typing import Any, NamedTuple

import numpy as np

from ...errors import UsageError
from ...geometry.arrays import Arrays
from ...read.sheets import colors
from ...read.sheets.overlays import Overlay
from ...read.views import View
from .catalog import Verdict

SELECTED, FAULTY, PLAIN = (160, 40, 220), (225, 30, 30), (60, 60, 70)
FIELD_OF_VIEW = math.radians(48)
_NARROWEST = 0.75  # The width of the canvas over its height, in a small window, for a page that has not yet opened.


class ShownView(NamedTuple):
    """A view with all that the scenes draw of it."""

    view: View
    verdict: Verdict
    arrays: Arrays  # Empty if their shapes do not fit the geometry.
    image_name: str
    image: np.ndarray | None  # The photograph, or else the view's first image.

    @classmethod
    def of(cls, view: View, verdict: Verdict) -> "ShownView":
        arrays: Arrays = {}
        with contextlib.suppress(UsageError):  # The verdict has this fault.
            arrays = view.arrays()
        name, image = next(iter(colors.images_of(view, view.row).items()), ("", None))
        if image is not None and colors.is_clip(image):
            image = image[0]
        return cls(view, verdict, arrays, name, image)

    def overlay(self) -> Overlay:
        with np.errstate(all="ignore"):
            return Overlay.of(self.view.geometry, self.arrays)

    def thumbnail(self, longest_side: int) -> np.ndarray | None:
        if self.image is None:
            return None
        scale = min(longest_side / max(self.image.shape[:2]), 1)
        return np.asarray(colors.resized(self.image_name, self.image, scale))

    def colour(self, selected: str) -> tuple[int, int, int]:
        """A faulty view is red even if it is the chosen one, which also has a thicker frame."""
        if self.verdict.faults:
            return FAULTY
        return SELECTED if self.verdict.name == selected else PLAIN


class Outlook(NamedTuple):
    """Where to look, and how much must be in sight."""

    target: np.ndarray
    backward: np.ndarray  # The unit vector from the target to the eye.
    up: np.ndarray
    half_width: float
    half_height: float
    is_round: bool = False  # What must be in sight is a ball, and not a flat rectangle.

    def eye(self, aspect: float) -> np.ndarray:
        vertical = FIELD_OF_VIEW / 2
        horizontal = math.atan(math.tan(vertical) * aspect)
        ratio = math.sin if self.is_round else math.tan
        distance = max(self.half_height / ratio(vertical), self.half_width / ratio(horizontal))
        return np.asarray(self.target + distance * self.backward)


class Stage:
    """Each node belongs to the switches that must be on for it to show."""

    def __init__(self, server: Any) -> None:
        self.scene = server.scene
        self._server = server
        self._nodes: list[tuple[Any, tuple[str, ...]]] = []
        self._off: set[str] = set()
        self.outlook: Outlook | None = None
        self.scene.add_frame("/depth", show_axes=False)

    def add(self, node: Any, *switches: str) -> Any:
        node.visible = self._off.isdisjoint(switches)
        self._nodes.append((node, switches))
        return node

    def clear(self) -> None:
        while self._nodes:
            self._nodes.pop()[0].remove()

    def switch(self, name: str, is_on: bool) -> None:
        self._off = self._off - {name} if is_on else self._off | {name}
        for node, switches in self._nodes:
            node.visible = self._off.isdisjoint(switches)

    def look(self, outlook: Outlook) -> None:
        """Move the eye of every page, also of those that open later."""
        self.outlook = outlook
        self.scene.set_up_direction(outlook.up)
        camera = self._server.initial_camera
        camera.position, camera.look_at = outlook.eye(_NARROWEST), outlook.target
        camera.up, camera.fov = outlook.up, FIELD_OF_VIEW
        for client in self._server.get_clients().values():
            self.aim(client)

    def welcome(self, client: Any) -> None:
        """Aim a new page, and again whenever its canvas changes its shape, as it does when the panel appears."""
        aspect = client.camera.aspect

        @client.camera.on_update
        def follow(camera: Any) -> None:
            nonlocal aspect
            if camera.aspect != aspect:
                aspect = camera.aspect
                self.aim(client)

        self.aim(client)

    def aim(self, client: Any) -> None:
        """Fit the outlook to the shape of one page's canvas."""
        if self.outlook is not None:
            with client.atomic():
                client.camera.fov = FIELD_OF_VIEW
                client.camera.position = self.outlook.eye(client.camera.aspect or _NARROWEST)
                client.camera.look_at = self.outlook.target
                client.camera.up_direction = self.outlook.up

    def add_lines(self, name: str, segments: np.ndarray, colours: Any, pixels: float, *switches: str) -> None:
        """Lines that keep their width on the screen, however far one zooms in."""
        if np.ndim(colours) > 1:  # viser takes colours for single points as linear light, and one for all as sRGB.
            colours = (255 * (np.asarray(colours) / 255) ** 2.2).round().astype(np.uint8)
        if len(segments):
            lines = self.scene.add_line_segments(name, segments, colours, thickness=pixels, thickness_units="screen")
            self.add(lines, *switches)
