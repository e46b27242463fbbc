"""The viewer's 2D scene: the images of one pose side by side. Labels lie over them, and stay thin as one zooms in."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ...read.sheets import overlays
from ...read.sheets.overlays import Overlay
from .stage import Outlook, ShownView, Stage

_CELL = 3.0  # The side of the square that each image stands in.
_FILLED = 0.94  # How much of its cell an image fills.
_SELECTED_PIXELS = 4096  # The longest side of the selected image. All the others together have as many pixels as one.
_LOSSLESS_PIXELS = 1 << 20
_MOST_NAMES = 400
_BACKWARD, _UP = np.array([0, 0, -1.0]), np.array([0, -1.0, 0])
_DOT_PIXELS = 7


class _Placement(NamedTuple):
    corner: np.ndarray  # Where the image's top left corner is in the scene.
    scale: float  # The side of one of its pixels there.

    def in_scene(self, pixels: np.ndarray, layer: int) -> np.ndarray:
        """A higher layer lies in front of a lower one, by so little that no label seems to move."""
        flat = self.corner + pixels * self.scale
        return np.concatenate([flat, np.full_like(flat[..., :1], -0.02 * layer * self.scale)], -1)

    def outlook(self, region: np.ndarray, margin: float) -> Outlook:
        low, high = region[:2], region[2:]
        half_width, half_height = np.maximum(high - low, 16) * self.scale * margin / 2
        return Outlook(self.in_scene((low + high) / 2, 0), _BACKWARD, _UP, half_width, half_height)


def show(stage: Stage, views: Sequence[ShownView], selected: str, on_click: Callable[[str], None]) -> list[Outlook]:
    """Add the scene. The first outlook has all images in sight, and each further one an instance of the selected."""
    views = [shown for shown in views if shown.image is not None]
    if not views:
        return []
    across = math.ceil(math.sqrt(len(views)))
    down = math.ceil(len(views) / across)
    close_ups, corners = [], []
    for number, shown in enumerate(views):
        assert shown.image is not None
        size = np.array(shown.image.shape[1::-1], float)
        scale = _CELL * _FILLED / size.max()
        centre = (np.array([number % across - across / 2, number // across - down / 2]) + 0.5) * _CELL
        placement = _Placement(centre - size * scale / 2, scale)
        corners += [placement.corner, placement.corner + size * scale]
        is_selected = shown.verdict.name == selected
        pixels = _SELECTED_PIXELS if is_selected else _SELECTED_PIXELS // (2 * across)
        _add_image(stage, number, shown, placement, pixels, on_click)
        overlay = shown.overlay()
        _add_overlay(stage, number, overlay, placement, with_names=is_selected)
        if len(views) > 1:
            frame = placement.in_scene(_edges(np.array([[0, 0, *size]])), 1)
            stage.add_lines(f"/frame_{number}", frame, shown.colour(selected), 4 if is_selected else 1.5)
            corner = placement.in_scene(np.zeros(2), 1)
            stage.add(stage.scene.add_label(f"/view_name_{number}", shown.verdict.name, position=corner), "Names")
        if is_selected:
            close_ups = [placement.outlook(region, 1.5) for region in overlay.regions()]
            close_ups = close_ups or [placement.outlook(np.array([0, 0, *size]), 1.05)]
    everything = np.r_[np.min(corners, 0), np.max(corners, 0)]
    half_width, half_height = (everything[2:] - everything[:2]) * 1.05 / 2
    target = np.r_[(everything[:2] + everything[2:]) / 2, 0]
    return [Outlook(target, _BACKWARD, _UP, half_width, half_height), *close_ups]


def _add_image(
    stage: Stage, number: int, shown: ShownView, placement: _Placement, pixels: int, on_click: Callable[[str], None]
) -> None:
    image = shown.thumbnail(pixels)
    assert shown.image is not None and image is not None
    size = np.array(shown.image.shape[1::-1], float)
    width, height = size * placement.scale
    node = stage.scene.add_image(
        f"/image_{number}",
        image,
        width,
        height,
        format="png" if image.shape[0] * image.shape[1] <= _LOSSLESS_PIXELS else "jpeg",
        jpeg_quality=92,
        cast_shadow=False,
        receive_shadow=False,
        position=placement.in_scene(size / 2, 0),
    )
    node.on_click(lambda _: on_click(shown.verdict.name))
    stage.add(node)


def _add_overlay(stage: Stage, number: int, overlay: Overlay, placement: _Placement, with_names: bool) -> None:
    geometry, joints = overlay.geometry, overlay.joints
    stage.add_lines(f"/boxes_{number}", placement.in_scene(_edges(overlay.boxes), 1), overlays.BOX, 1, "Joints")
    colours = overlays.side_colours(geometry, joints.shape[1])
    segments, ends = overlays.bone_segments(joints, geometry)
    stage.add_lines(f"/bones_{number}", placement.in_scene(segments, 2), colours[ends], 1.5, "Joints")
    has_place = np.isfinite(joints).all(-1)
    dots = placement.in_scene(_dots(joints[has_place]), 3)
    dot_colours = colours[np.nonzero(has_place)[1]][:, None].repeat(2, 1)
    stage.add_lines(f"/joints_{number}", dots, dot_colours, _DOT_PIXELS, "Joints")
    reprojected = placement.in_scene(_dots(overlay.reprojected), 4)
    stage.add_lines(f"/reprojected_{number}", reprojected, overlays.REPROJECTED, _DOT_PIXELS / 2, "Joints")
    further = placement.in_scene(_dots(overlay.further), 4)
    stage.add_lines(f"/further_{number}", further, overlays.FURTHER, _DOT_PIXELS - 2, "Joints")
    if not with_names:
        return
    for instance, joint in np.argwhere(has_place)[:_MOST_NAMES].tolist():
        # A name is sized by its instance, so it hides nothing from afar and can be read once one has zoomed in.
        points = joints[instance][has_place[instance]]
        extent = max(float(np.ptp(points, axis=0).max()), 16)
        height = overlays.name_height(joints[instance, joint], points, extent / 36)
        is_right = tuple(colours[joint]) == overlays.RIGHT
        offset = np.array([-0.6 * height if is_right else 0.6 * height, 0])
        label = stage.scene.add_label(
            f"/joint_name_{instance}_{joint}",
            overlays.joint_name(geometry, joint),
            position=placement.in_scene(joints[instance, joint] + offset, 5),
            font_size_mode="scene",
            font_scene_height=height * placement.scale,
            anchor="center-right" if is_right else "center-left",
        )
        stage.add(label, "Joints", "Names")


def _edges(boxes: np.ndarray) -> np.ndarray:
    """The four sides of each box, as (sides, 2, 2)."""
    corners = boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
    return np.stack([corners, np.roll(corners, 1, axis=1)], 2).reshape(-1, 2, 2)


def _dots(points: np.ndarray) -> np.ndarray:
    """Points have a size in the scene, and lines one on the screen. So a dot is a very short line with round ends."""
    return points[:, None] + np.array([(-0.005, 0), (0.005, 0)])
