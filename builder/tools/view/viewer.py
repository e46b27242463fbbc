"""`pose-shards view`: a set in the browser, one pose at a time.

Everything that the user does becomes a command in a queue. One thread runs the commands in order, and then draws the
page from the resulting state, so the scene and the words about it always belong to the same pose.
"""

import contextlib
import io
import queue
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...errors import DamagedError, MissingError, ShardError, UsageError, abbreviate
from ...geometry.declaration import Geometry
from ...read.rows.row_table import RowTable
from ...read.sheets import colors, overlays
from ...shards.snapshot import Snapshot, open_snapshot
from ...storage.source import Source
from . import catalog, flat_scene, panel, scene
from .catalog import Catalog, Damage, FrameRun, Order, Ranking, Verdict
from .panel import Line
from .stage import Outlook, ShownView, Stage

_MOST_VIEWS = 100
_PANEL_PIXELS = 480
_IN_3D, _AS_IMAGES = "3D scene", "Images"
_SWITCHES = ("Joints", "Names", "Depth")
_BY_CHECK = "the check"
_FRAME_SECONDS = 1 / 15
_LEGEND = (
    "Left joints are orange, right ones blue, reprojected ones red, and further points such as predictions pink. The "
    "chosen view has a thick frame, and a faulty one a red frame."
)

Command = Callable[[], None]


class _Pose(NamedTuple):
    """A pose that has been read."""

    position: int
    title: str
    name: str
    verdicts: list[Verdict]  # Of all its views.
    shown: list[ShownView]


class Viewer:
    """A server on 127.0.0.1. If `port` is taken, it takes the next free one.

    `source` is a set, whose splits can be chosen on the page, or the stored view rows of one split. `geometry` and
    `tolerance` take the place of the declared ones. Without `wait`, the first pose is read after the page is up.
    """

    def __init__(
        self,
        source: Source | RowTable,
        geometry: Geometry | None = None,
        port: int = 8080,
        split: str | None = None,
        tolerance: float | None = None,
        wait: bool = True,
    ) -> None:
        try:
            import viser
        except ImportError:
            raise MissingError("view needs viser: install pose-shards with the extra `view`.") from None
        if not 0 <= port < 1 << 16:
            raise UsageError(f"port is {port}, but must be from 0 to 65535.")
        if tolerance is not None and not tolerance >= 0:
            raise UsageError(f"tolerance is {tolerance!r}, but must be a number of pixels, 0 or more.")
        self._unreadable: list[str] = []  # Why splits are left out.
        self._source = source if isinstance(source, RowTable) else open_snapshot(source, unreadable=self._unreadable)
        splits = list(self._source.filled) if isinstance(self._source, Snapshot) else [self._source.sets[0].split]
        if split and split not in splits and self._unreadable:
            raise DamagedError(self._unreadable[0])
        if isinstance(self._source, Snapshot) and split:
            self._source.split(split)  # This refuses a split that is not there.
        self._geometry = geometry
        self._tolerance = tolerance

        self._split = split or splits[0]
        self._catalogs: dict[str, Catalog] = {}
        self._rankings: dict[tuple[str, Order], Ranking] = {}  # By split and order.
        self._ranking: Ranking | None = None  # None for the stored order.
        self._ranked_by = Order()
        self._run: FrameRun | None = None  # The frames that the slider covers.
        self._is_playing = False
        self._place = 0  # The pose's place in the order that is chosen.
        self._view: str | None = None  # The user's choice for this pose.
        self._last_view = ""
        self._prefers_images = False
        self._note = ""  # The answer to the last command, if the pose alone is none.
        self._pose: _Pose | None = None
        self._zoom = 0

        with contextlib.redirect_stdout(io.StringIO()):  # This hides its banner.
            self.server = viser.ViserServer("127.0.0.1", port, label="pose-shards", verbose=False)
        self.url = f"http://{self.server.get_host()}:{self.server.get_port()}"
        # Sharing would open a tunnel to the internet, so no page may ask for it.
        self.server.request_share_url = lambda *_, **__: None
        self._stage = Stage(self.server)
        self.server.on_client_connect(self._stage.welcome)
        self._commands: queue.Queue[tuple[Command, bool]] = queue.Queue()
        self._add_controls(splits)
        threading.Thread(target=self._work, name="pose-shards viewer", daemon=True).start()
        self._submit(lambda: None)
        if wait:
            self.wait()

    def wait(self) -> None:
        """Wait until the page shows the result of all commands so far."""
        self._commands.join()

    def _add_controls(self, splits: list[str]) -> None:
        """What changes its height comes last, so that no control moves under the pointer."""
        gui = self.server.gui
        gui.configure_theme(control_layout="fixed", control_width="large", show_share_button=False, show_logo=False)
        steps = gui.add_button_group("Pose", ("Previous", "Next"))
        with gui.add_form(None) as going:
            self._position = gui.add_text("Position", "1", hint="Press Enter to go there.")
        with gui.add_form(None) as searching:
            wanted = gui.add_text("Name or id", "")
            search = gui.add_button("Search")
        self._split_choice = gui.add_dropdown("Split", splits, initial_value=self._split)
        self._worst_switch = gui.add_checkbox("Worst first", False)
        self._field_choice = gui.add_dropdown("Rank by", (_BY_CHECK,))
        self._lowest_switch = gui.add_checkbox("Low is worse", False)
        self._slider = gui.add_slider("Frame", 0, 1, 1, 0, disabled=True)
        self._play_switch = gui.add_checkbox("Play", False, disabled=True)
        self._view_choice = gui.add_dropdown("View", ("",))
        self._mode_choice = gui.add_dropdown("Show", (_IN_3D, _AS_IMAGES))
        switches = {name: gui.add_checkbox(name, True) for name in _SWITCHES}
        self._joints_switch = switches["Joints"]
        zoom = gui.add_button_group("Zoom", ("To instance", "Out"))
        self._status = gui.add_html(panel.table([("Loading", "...")]))
        self._image = gui.add_image(np.zeros((1, 1, 3), np.uint8), format="png", visible=False)
        self._fields = gui.add_html("")

        self._on(steps.on_click, lambda: steps.value, self._step)
        self._on(going.on_submit, lambda: self._position.value, self._go_to)
        self._on(searching.on_submit, lambda: wanted.value, self._search)
        self._on(search.on_click, lambda: wanted.value, self._search)
        self._on(self._split_choice.on_update, lambda: self._split_choice.value, self._choose_split)
        self._on(self._worst_switch.on_update, lambda: self._worst_switch.value, self._sort)
        for control in (self._field_choice, self._lowest_switch):
            self._on(control.on_update, lambda: (self._field_choice.value, self._lowest_switch.value), self._rank_by)
        self._on(self._slider.on_update, lambda: self._slider.value, self._go_to_frame)
        self._on(self._play_switch.on_update, lambda: self._play_switch.value, self._play)
        self._on(self._view_choice.on_update, lambda: self._view_choice.value, self._choose_view)
        self._on(self._mode_choice.on_update, lambda: self._mode_choice.value, self._choose_mode)
        self._on(zoom.on_click, lambda: zoom.value, self._choose_zoom)
        for name, switch in switches.items():
            self._on(
                switch.on_update, lambda name=name, switch=switch: (name, switch.value), self._switch, redraws=False
            )

    def _on(
        self, register: Any, value: Callable[..., Any], action: Callable[[Any], None], redraws: bool = True
    ) -> None:
        async def handle(event: Any) -> None:  # viser runs coroutines in the order of their events.
            if event.client is not None:  # A value that this class sets itself is no command.
                chosen = value()
                self._submit(lambda: action(chosen), redraws)

        register(handle)

    def _submit(self, command: Command, redraws: bool = True) -> None:
        self._commands.put((command, redraws))

    def _work(self) -> None:
        is_outdated = False
        next_frame_at = 0.0
        while True:
            if self._is_playing and self._commands.empty():
                time.sleep(max(0, next_frame_at - time.monotonic()))
                next_frame_at = time.monotonic() + _FRAME_SECONDS
                self._submit(self._next_frame)
            command, redraws = self._commands.get()
            try:
                if redraws:
                    self._note, is_outdated = "", True
                try:
                    command()
                except ShardError as error:
                    self._note = str(error)
                if is_outdated and self._commands.empty():  # A pose that the user has already left is not read.
                    is_outdated = False
                    self._draw()
            except Exception as error:  # The page must say so, and the other poses must stay in reach.
                if not isinstance(error, ShardError):
                    traceback.print_exc()
                self._is_playing = False
                self._show_only(("Error", str(error) or type(error).__name__))
            finally:
                self._commands.task_done()

    # The state.

    def _catalog(self) -> Catalog:
        if self._split not in self._catalogs:
            self._show_only(("Loading", f"the split {self._split} ..."))
            damage, source = Damage(), self._source
            table = catalog.open_split(source, self._split, damage) if isinstance(source, Snapshot) else source
            self._catalogs[self._split] = Catalog(table, self._geometry, self._tolerance, damage)
        return self._catalogs[self._split]

    def _order(self) -> Sequence[int]:
        return self._ranking.positions if self._ranking else range(len(self._catalog()))

    def _move(self, place: int, view: str | None = None) -> None:
        if place != self._place or view:
            self._place, self._view, self._zoom = place, view, 0

    def _step(self, direction: str) -> None:
        place = self._place + 1 if direction == "Next" else self._place - 1
        if 0 <= place < len(self._order()):
            self._move(place)
        else:
            self._note = "This is the last pose." if direction == "Next" else "This is the first pose."

    def _go_to(self, text: str) -> None:
        digits, count = text.strip().replace(",", ""), len(self._order())
        if digits.isdecimal() and len(digits) < 19 and 1 <= int(digits) <= count:
            self._move(int(digits) - 1)
        else:
            self._note = f"There is no position {text}. They run from 1 to {count:,}."

    def _search(self, text: str) -> None:
        text = text.strip()
        if not text:
            self._note = "Type the name or the id of a pose."
            return
        self._status.content = panel.table([("Searching", f"for {text} ...")])
        match = self._catalog().search(text, after=self._order()[self._place])
        if match is None:
            self._note = f"Not found in the split {self._split}: {text}"
        else:
            self._move(self._order().index(match.position), match.view)
            self._note = match.note

    def _choose_split(self, split: str) -> None:
        was_ranked = self._ranking is not None
        self._split, self._place = split, 0
        self._pose = self._stage.outlook = self._ranking = self._run = self._view = None
        self._sort(was_ranked)

    def _sort(self, worst_first: bool) -> None:
        """A ranking starts at its worst pose. Leaving it keeps the pose and its view."""
        self._place, self._ranking = self._order()[self._place], None
        if not worst_first:
            self._view = self._last_view if self._pose else None
            return
        self._is_playing = False
        key = self._split, self._ranked_by
        if key not in self._rankings:
            poses, said_at = self._catalog(), 0.0
            self._show_only(("Checking", f"all {len(poses.table):,} views ..."))

            def say_progress(done: int) -> None:
                nonlocal said_at
                if time.monotonic() > said_at + 0.5:
                    said_at = time.monotonic()
                    self._status.content = panel.table([("Checking", f"view {done:,} of {len(poses.table):,} ...")])

            self._rankings[key] = poses.ranking(self._ranked_by, say_progress)
        self._ranking = self._rankings[key]
        self._place, self._view, self._zoom = 0, None, 0

    def _rank_by(self, choice: tuple[str, bool]) -> None:
        field, lowest = choice
        self._ranked_by = Order() if field == _BY_CHECK else Order(field, lowest)
        self._sort(worst_first=True)

    def _go_to_frame(self, frame: int) -> None:
        """Frames are in the stored order, so this leaves a ranking. The view and the zoom stay."""
        if self._run and 0 <= frame - self._run.first_frame < len(self._run.positions):
            self._ranking, self._view = None, self._last_view
            self._place = self._run.positions[int(frame) - self._run.first_frame]

    def _play(self, is_on: bool) -> None:
        self._is_playing = is_on and self._run is not None

    def _next_frame(self) -> None:
        position = self._order()[self._place]
        if self._is_playing and self._run and position in self._run.positions:
            following = (position + 1 - self._run.positions.start) % len(self._run.positions)
            self._go_to_frame(self._run.first_frame + following)

    def _choose_view(self, view: str) -> None:
        if view != self._last_view:
            self._view, self._zoom = view, 0

    def _choose_mode(self, mode: str) -> None:
        self._prefers_images = mode == _AS_IMAGES
        self._zoom = 0

    def _choose_zoom(self, button: str) -> None:
        """Each press goes on to the next instance of the chosen view."""
        self._stage.outlook = None
        if button == "Out":
            self._zoom = 0
        else:
            self._prefers_images = True
            self._zoom += 1

    def _switch(self, change: tuple[str, bool]) -> None:
        self._stage.switch(*change)
        if change[0] == "Joints" and self._pose:
            self._draw_panel_image(self._pose)

    # The page.

    def _show_only(self, *lines: Line) -> None:
        """Take the last pose off the page, so that it does not stand under words about another."""
        self._pose = None
        self._status.content = panel.table(lines)
        self._stage.clear()
        self._image.visible = False
        self._fields.content = ""
        self._view_choice.options = ("",)

    def _draw(self) -> None:
        self._worst_switch.value = self._ranking is not None
        self._position.value = str(self._place + 1)
        poses, order = self._catalog(), self._order()
        place, position = f"{self._place + 1:,} of {len(order):,}", order[self._place]
        notes = [("Note", self._note)] if self._note else []
        pose = self._pose
        is_at_hand = pose and pose.position == position
        if pose is None or not is_at_hand or self._view not in (None, *(shown.verdict.name for shown in pose.shown)):
            if not self._is_playing:  # A film must not flicker.
                self._show_only(("Loading", f"pose {place} ..."))
            try:
                pose = self._pose = self._read(poses, position)
            except ShardError as error:
                self._is_playing = self._play_switch.value = False
                self._show_only((place, "cannot be read"), *notes, ("Error", str(error)), *self._general_lines(poses))
                return
        self._last_view = self._selected(position, pose.verdicts)
        self._view_choice.options = [verdict.name for verdict in pose.verdicts]
        self._view_choice.value = self._last_view
        self._draw_slider(poses, pose)
        lines = [(place, f"{pose.title}  {pose.name}"), *notes]
        if self._ranking and position in self._ranking.worst:
            lines.append((str(self._ranked_by.field), f"{self._ranking.worst[position][1]:g}"))
        lines += panel.findings(pose.verdicts, poses.tolerance)
        with self.server.atomic():
            lines += self._draw_scene(pose)
        lines += panel.missing_roles(poses.geometry, any(shown.image is not None for shown in pose.shown))
        self._draw_panel_image(pose)
        self._status.content = panel.table(panel.with_advice_once([*lines, *self._general_lines(poses)]))

    def _draw_slider(self, poses: Catalog, pose: _Pose) -> None:
        self._run = run = poses.frame_run(pose.position, pose.name)
        self._is_playing = self._play_switch.value = self._is_playing and run is not None
        self._slider.disabled = self._play_switch.disabled = run is None
        if run:
            self._slider.min, self._slider.max = run.first_frame, run.first_frame + len(run.positions) - 1
            self._slider.value = run.first_frame + pose.position - run.positions.start

    def _selected(self, position: int, verdicts: list[Verdict]) -> str:
        """The user's choice, or else the worst view, or in a sound pose the view that was chosen in the last."""
        if self._view is not None:
            return self._view
        if self._ranking and position in self._ranking.worst:
            return self._catalog().view_name(self._ranking.worst[position][0])
        worst = max(verdicts, key=lambda verdict: verdict.badness)
        if worst.faults or self._ranking:
            return worst.name
        names = [verdict.name for verdict in verdicts]
        return self._last_view if self._last_view in names else names[0]

    def _read(self, poses: Catalog, position: int) -> _Pose:
        """All views are checked. Of too many, the worst and the chosen one are shown, and some of the rest."""
        numbers: Sequence[int] = poses.rows(position)
        if len(numbers) <= _MOST_VIEWS:
            views = poses.views(numbers)
            verdicts = list(poses.verdicts(numbers, views))
        else:
            verdicts = list(poses.verdicts(numbers))
            faulty = sorted(
                (verdict for verdict in verdicts if verdict.faults), key=lambda verdict: verdict.badness, reverse=True
            )
            selected = self._selected(position, verdicts)
            wanted = [verdict.number for verdict in verdicts if verdict.name == selected]
            wanted += [verdict.number for verdict in faulty[: _MOST_VIEWS // 4]]
            rest = [number for number in numbers if number not in wanted]
            spread = np.linspace(0, len(rest) - 1, _MOST_VIEWS - len(set(wanted))).round().astype(int)
            numbers = sorted({*wanted, *(rest[place] for place in spread)})
            views = poses.views(numbers)
        by_number = {verdict.number: verdict for verdict in verdicts}
        shown = []
        for view, reasons in views:
            if view:
                verdict = by_number[view.number]
                by_number[view.number] = verdict._replace(faults=list(dict.fromkeys([*reasons, *verdict.faults])))
                shown.append(ShownView.of(view, by_number[view.number]))
        names = [shown_view.view.row.get("name") for shown_view in shown]
        name = next((name for name in names if isinstance(name, str)), "")
        return _Pose(position, poses.title(position), name, list(by_number.values()), shown)

    def _draw_scene(self, pose: _Pose) -> list[Line]:
        """It returns the lines that explain what is drawn, and what is not."""
        lines = []
        if len(pose.shown) < len(pose.verdicts):
            lines.append(("Views", f"All {len(pose.verdicts):,} are checked, and {len(pose.shown)} are shown."))

        def choose(view: str) -> None:
            self._submit(lambda: self._choose_view(view))

        placed = scene.placed_views(pose.shown)
        in_3d = bool(placed) and not self._prefers_images
        self._mode_choice.value = _IN_3D if in_3d else _AS_IMAGES
        self._mode_choice.disabled = not placed
        self._stage.clear()
        if in_3d:
            outlooks = [scene.show(self._stage, placed, self._last_view, choose)]
            with_place = {view.shown.verdict.name for view in placed}
            without = [shown.verdict.name for shown in pose.shown if shown.verdict.name not in with_place]
            if without:
                lines.append(("Not in 3D", f"{abbreviate(without)}, for lack of a usable camera position."))
        else:
            outlooks = flat_scene.show(self._stage, pose.shown, self._last_view, choose)
        if outlooks:
            zoom = (self._zoom - 1) % (len(outlooks) - 1) + 1 if self._zoom and len(outlooks) > 1 else 0
            self._look(outlooks[zoom])
            lines.append(("Colours", _LEGEND))
        return lines

    def _look(self, wanted: Outlook) -> None:
        """The user's own point of view stays from pose to pose, unless the new scene would not fit in it."""
        last = self._stage.outlook
        if last is None or last.is_round != wanted.is_round:
            self._stage.look(wanted)
            return
        sizes = np.array([[last.half_width, last.half_height], [wanted.half_width, wanted.half_height]])
        change = np.abs(sizes[1] - sizes[0]).max() + np.linalg.norm(wanted.target - last.target)
        if change > 0.1 * sizes.min():
            self._stage.look(wanted)

    def _draw_panel_image(self, pose: _Pose) -> None:
        shown = next((shown for shown in pose.shown if shown.verdict.name == self._last_view), None)
        self._fields.content = panel.table(panel.fields(shown.view.row)) if shown else ""
        if shown:
            fields = [_BY_CHECK, self._field_choice.value, *panel.numeric_fields(shown.view.row)]
            if set(fields) != set(self._field_choice.options):
                self._field_choice.options = list(dict.fromkeys(fields))
        if shown is not None and shown.image is not None:
            scale = _PANEL_PIXELS / max(shown.image.shape[:2])
            tile = colors.resized(shown.image_name, shown.image, scale)
            if self._joints_switch.value:
                overlays.paint(tile, scale, shown.overlay(), by_side=True)
            self._image.image = np.asarray(tile)
        self._image.visible = shown is not None and shown.image is not None

    def _general_lines(self, poses: Catalog) -> list[Line]:
        lines = panel.damage([*self._unreadable, *poses.damage.reasons])
        if self._ranking:
            lines.append(("Order", self._ranking.text))
        if poses.is_proposed and poses.geometry.fields():
            lines.append(("Geometry", "It is proposed, since the set declares none."))
        return lines
