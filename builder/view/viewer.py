"""`pose-shards view`: a set in the browser, one pose at a time."""

import contextlib
import html
import io
import itertools
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..errors import MissingError, ShardError, UsageError
from ..geometry import faults, proposals
from ..geometry.declaration import Geometry
from ..lazy import lazy
from ..read import scanning
from ..read.views import View, measured_views, read_views
from ..rows import bindings
from ..rows.row_table import RowTable, Subset
from ..rows.skipping import Skipper
from ..tools import check
from . import contact_sheet
from .scene import Scene

_MOST_VIEWS, _MOST_FIELDS, _PANEL = 100, 200, 480


class Poses:
    """The poses of a table of view rows, each a range of rows, and the ways to find one."""

    def __init__(self, table: RowTable, geometry: Geometry | None) -> None:
        if not len(table):
            raise UsageError("There are no rows to show.")
        self.table, self.proposed = table, geometry is None and not table.geometry
        self.geometry = check.proposal(table, None, 0)[0] if self.proposed else geometry
        self._bindings, ids = bindings.bindings(table, self.geometry), table.from_index("pose_id")
        self._starts = np.arange(len(table)) if ids is None else np.flatnonzero(np.diff(ids, prepend=-1))
        self._ids = None if ids is None else ids[self._starts]

    def __len__(self) -> int:
        return len(self._starts)

    def rows(self, at: int) -> range:
        return range(self._starts[at], self._starts[at + 1] if at + 1 < len(self) else len(self.table))

    def views(self, at: int) -> list[View]:
        rows = self.rows(at)
        return list(read_views(self.table, rows[:: -(-len(rows) // _MOST_VIEWS)], self._bindings, 0))

    @lazy
    def _texts(self) -> list[str]:
        named = [each for each in ("name", "coco.image.file_name") if each.partition(".")[0] in self.table.queryable]
        found = scanning.values(Subset(self.table, self._starts), ["key", *named], 0, Skipper("error"))[1]
        return [
            "\n".join(["", *map(str, filter(None, texts)), ""]).casefold()
            for texts in zip(*found.values(), strict=True)
        ]

    def search(self, text: str, after: int) -> int | None:
        """The pose with this id or name, or else the next one whose key or name holds the text."""
        text = text.strip().casefold()
        if self._ids is not None and (found := re.fullmatch(r"(?:pose_)?([0-9]{1,18})(/.*)?", text)):
            for at in np.flatnonzero(self._ids == int(found[1])).tolist():
                return int(at)
        order = [*range(after + 1, len(self)), *range(after + 1)]
        return next((at for wanted in (f"\n{text}\n", text) for at in order if wanted in self._texts[at]), None)

    @lazy
    def worst_first(self) -> list[int]:
        """Poses with a fault, and then the rest, by their largest reprojection error."""
        badness = np.zeros((2, len(self)))
        for view, offsets, found in check.findings(
            measured_views(self.table, range(len(self.table)), self.geometry, 0)
        ):
            at = np.searchsorted(self._starts, view.number, "right") - 1
            badness[:, at] = np.maximum(badness[:, at], (faults.largest(offsets) or 0, any(found.values())))
        return list(np.lexsort(-badness).tolist())


def _described(value: Any) -> str:
    if isinstance(value, np.ndarray) and value.size > 16:
        return f"{value.dtype} {value.shape}"
    if isinstance(value, np.ndarray):
        return np.array2string(value, precision=3, suppress_small=True)
    return text if len(text := str(value)) <= 200 else text[:200] + " ..."


def _table(lines: Sequence[tuple[str, str]]) -> str:
    """Names and values are the users', so they are escaped."""
    cell = '<td style="vertical-align:top;padding:1px 6px;white-space:pre-wrap;overflow-wrap:anywhere;min-width:12em">'
    rows = ("<tr>" + "".join(f"{cell}{html.escape(text)}</td>" for text in line) + "</tr>" for line in lines)
    return f'<table style="font:11px monospace;margin:4px">{"".join(rows)}</table>'.encode(errors="replace").decode()


class Viewer:
    """A server on 127.0.0.1. If `port` is taken, it takes the next free one."""

    def __init__(self, table: RowTable, geometry: Geometry | None = None, port: int = 8080) -> None:
        try:
            import viser
        except ImportError:
            raise MissingError("view needs viser: install pose-shards with the extra `view`.") from None
        if not 0 <= port < 1 << 16:
            raise UsageError(f"port is {port}, but must be from 0 to 65535.")
        self._poses, self._lock = Poses(table, geometry), threading.RLock()
        self._order: Sequence[int] = range(len(self._poses))
        self._place, self._views = 0, list[View]()
        with contextlib.redirect_stdout(io.StringIO()):  # Its banner.
            self.server = viser.ViserServer("127.0.0.1", port, label="pose-shards", verbose=False)
        self.url, gui = f"http://{self.server.get_host()}:{self.server.get_port()}", self.server.gui
        # Sharing would open a tunnel to the internet, so no page may ask for it.
        self.server.request_share_url = lambda *_, **__: None
        gui.configure_theme(control_layout="fixed", control_width="large", show_share_button=False, show_logo=False)
        self._scene, self._status = Scene(self.server), gui.add_html("")
        steps = gui.add_button_group("Pose", ("Previous", "Next"))
        self._slider = gui.add_slider("Position", 1, max(len(self._poses), 2), 1, 1)
        wanted, find = gui.add_text("Name or id", ""), gui.add_button("Search")
        worst, depth = gui.add_checkbox("Worst first", False), gui.add_checkbox("Depth", True)
        self._choice = gui.add_dropdown("View", ("",))
        self._image, self._fields = gui.add_image(np.zeros((1, 1, 3), np.uint8), format="png"), gui.add_html("")
        steps.on_click(self._handler(lambda: self._go(self._place + (1 if steps.value == "Next" else -1))))
        self._slider.on_update(self._handler(lambda: self._go(self._slider.value - 1)))
        find.on_click(self._handler(lambda: self._search(wanted.value)))
        worst.on_update(self._handler(lambda: self._sort(worst.value)))
        depth.on_update(lambda _: setattr(self._scene.depth, "visible", depth.value))
        self._choice.on_update(self._handler(self._show_view))
        self._handler(lambda: self._go(0))(None)

    def _handler(self, action: Callable[[], None]) -> Callable[[Any], None]:
        """A fault in one pose is shown, and the others stay in reach."""

        def handle(event: Any) -> None:
            if event is None or event.client is not None:  # Not for the values that this class sets itself.
                with self._lock:
                    try:
                        action()
                    except ShardError as error:
                        self._say(("Error", str(error)))

        return handle

    def _say(self, *lines: tuple[str, str]) -> None:
        self._status.content = _table(lines)

    def _search(self, text: str) -> None:
        if (found := self._poses.search(text, self._order[self._place])) is None:
            self._say(("Not found", text))
        else:
            self._go(self._order.index(found))

    def _sort(self, worst: bool) -> None:
        self._say(("Checking", f"all {len(self._poses.table):,} rows ..."))
        self._order = self._poses.worst_first if worst else range(len(self._poses))
        self._go(0)

    def _go(self, place: int) -> None:
        self._place = place % len(self._order)
        self._slider.value, self._views, self._fields.content, self._image.visible = self._place + 1, [], "", False
        self._scene.clear()
        views = self._poses.views(self._order[self._place])
        row, rows = views[0].row, self._poses.rows(self._order[self._place])
        title = row["key"].partition("/")[0] if "pose_id" in views[0].fixed else row["key"]
        lines = [
            (
                f"{self._place + 1:,} of {len(self._order):,}",
                f"{title}  {name if isinstance(name := row.get('name'), str) else ''}",
            )
        ]
        lines += [("Views", f"{len(views)} of {len(rows):,} are shown")] * (len(views) < len(rows))
        lines += [("Geometry", "proposed, since the set declares none")] * self._poses.proposed
        found = list(check.findings(views))
        errors = [faults.largest(offsets) for _, offsets, _ in found]
        if known := [error for error in errors if error is not None]:
            lines.append(("Reprojection", f"at most {max(known):.2f} pixels off"))
        problems = [(view.fixed.get("view", ""), text) for view, _, each in found for text in each.values() if text]
        self._say(*lines, *problems[:6])
        self._views, names = views, [view.fixed.get("view", view.row["key"]) for view in views]
        kept = self._choice.value
        self._choice.options = names
        self._choice.value = problems[0][0] if problems and problems[0][0] else kept if kept in names else names[0]
        self._show_view()
        self._scene.show([view for view, _, each in found if not any(map(each.get, ("shapes", "NaNs")))])

    def _show_view(self) -> None:
        for view in self._views:
            if view.fixed.get("view", view.row["key"]) == self._choice.value:
                fields = itertools.islice(proposals.flattened(view.row), _MOST_FIELDS)
                self._fields.content = _table([(name, _described(value)) for name, value in fields])
                if picture := contact_sheet.photo(view, _PANEL):
                    self._image.image = np.asarray(picture)
                self._image.visible = picture is not None
