"""The viewer's 3D scene: the cameras of one pose with their images, its skeleton, and its depth as points."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ...errors import UsageError
from ...geometry import cameras, shapes
from ...geometry.cameras import Camera
from ...geometry.declaration import Geometry
from ...geometry.depth import Surface
from ...read.sheets import colors, overlays
from .stage import Outlook, ShownView, Stage

_MOST_POINTS = 150_000
_MOST_NAMES = 300
_FEW_CAMERAS = 12
_THUMBNAIL = 256
_FARTHEST = 5  # A camera that is more than so many times as far away as the typical one is drawn at that distance.
_DISTANCE = 3.0  # Whatever the set's unit, the scene is scaled so that the cameras are this far from the subject.


class PlacedView(NamedTuple):
    shown: ShownView
    camera: Camera

    @property
    def geometry(self) -> Geometry:
        return self.shown.view.geometry

    @property
    def eye(self) -> np.ndarray:
        return self.camera.to_world(np.zeros(3))

    def further_points(self) -> np.ndarray:
        points = overlays.further_points(self.geometry, self.shown.arrays, 3)
        return self.camera.to_world(cameras.to_camera_space(self.geometry, points, self.camera))

    def skeletons(self) -> np.ndarray:
        return self.camera.to_world(cameras.in_camera(self.geometry, self.shown.arrays, self.camera))


def placed_views(views: Sequence[ShownView]) -> list[PlacedView]:
    """The views whose cameras have a place. If none has extrinsics, the first with 3D content is at the origin."""
    candidates = []
    for shown in views:
        if shown.arrays and cameras.has_pose(shown.view.geometry, shown.arrays):
            with contextlib.suppress(UsageError), np.errstate(all="ignore"):  # The verdict has any such fault.
                camera = Camera.of(shown.view.geometry, shown.arrays)
                if np.isfinite(camera.R).all() and np.isfinite(camera.t).all() and abs(np.linalg.det(camera.R)) > 1e-9:
                    candidates.append(PlacedView(shown, camera))
    with_extrinsics = [placed for placed in candidates if placed.shown.arrays.keys() & cameras.POSE_ROLES]
    at_origin = [placed for placed in candidates if placed.shown.arrays.keys() & {"K", "focal", "keypoints3d"}]
    return with_extrinsics or at_origin[:1]


def show(stage: Stage, views: Sequence[PlacedView], selected: str, on_click: Callable[[str], None]) -> Outlook:
    """Add the scene. The result has the near cameras in sight. `on_click` gets a clicked camera's name."""
    eyes = np.array([placed.eye for placed in views])
    best_first = sorted(views, key=lambda placed: placed.shown.verdict.badness)
    best = next((placed for placed in best_first if np.isfinite(placed.skeletons()).any()), best_first[0])
    skeletons = best.skeletons()
    with_depth = [
        placed for placed in views if "depth" in placed.shown.arrays and cameras.is_intrinsic(placed.camera.K)
    ]
    cloud = np.concatenate([np.empty((0, 6)), *(_cloud(placed, _MOST_POINTS // len(views)) for placed in with_depth)])

    subject = next(points for points in (skeletons.reshape(-1, 3), cloud[:, :3], eyes) if np.isfinite(points).any())
    centre = np.nanmedian(subject, 0)
    distances = np.linalg.norm(eyes - centre, axis=1, keepdims=True)
    typical = float(np.quantile(distances, 0.5, method="lower")) or _DISTANCE
    scale = _DISTANCE / typical
    is_far = distances > _FARTHEST * typical
    eyes = (eyes - centre) * scale / np.where(is_far, distances / (_FARTHEST * typical), 1)
    size = 0.3 if len(views) <= _FEW_CAMERAS else 0.12
    for number, (placed, eye) in enumerate(zip(views, eyes, strict=True)):
        _add_camera(stage, number, placed, eye, size, selected, on_click)
    if len(cloud):
        points, colours = (cloud[:, :3] - centre) * scale, cloud[:, 3:].astype(np.uint8)
        stage.add(stage.scene.add_point_cloud("/depth/points", points, colours, point_size=0.004), "Depth")
    if np.isfinite(skeletons).any():
        _add_skeletons(stage, (skeletons - centre) * scale, views[0].geometry)
    further = (best.further_points() - centre) * scale
    if len(further):
        points = stage.scene.add_point_cloud(
            "/further", further, overlays.FURTHER, point_size=0.015, point_shape="square", precision="float32"
        )
        stage.add(points, "Joints")
    return _outlook(views, eyes[~is_far[:, 0]], margin=2 * size)


def _outlook(views: Sequence[PlacedView], eyes: np.ndarray, margin: float) -> Outlook:
    """From above and beside the first camera. Up is the world's axis that is nearest to where the images have it."""
    up_in_images = -np.mean([placed.camera.R[1] for placed in views], 0)
    axis = int(np.argmax(np.abs(up_in_images)))
    up = np.eye(3)[axis] * (np.sign(up_in_images[axis]) or 1)
    outward = eyes[0] - up * (eyes[0] @ up)
    length = np.linalg.norm(outward)
    outward = outward / length if length > 1e-6 else np.roll(up, 1)
    backward = outward + np.cross(up, outward) + 0.9 * up
    with_subject = np.vstack([eyes, np.zeros(3)])
    target = (with_subject.min(0) + with_subject.max(0)) / 2
    radius = max(float(np.linalg.norm(with_subject - target, axis=1).max()) + margin, 1.0)
    return Outlook(target, backward / np.linalg.norm(backward), up, radius, radius, is_round=True)


def _add_camera(
    stage: Stage,
    number: int,
    placed: PlacedView,
    eye: np.ndarray,
    size: float,
    selected: str,
    on_click: Callable[[str], None],
) -> None:
    from viser.transforms import SO3

    shown, K = placed.shown, placed.camera.K
    name = shown.verdict.name
    height, width = shapes.size_of(shown.arrays) or (1, 1)
    field_of_view = 1.0
    if K is not None and cameras.is_intrinsic(K) and height > 1:
        half_height = height / 2 / K[1, 1]  # For a fisheye this is an angle, and for a pinhole its tangent.
        field_of_view = 2 * (min(half_height, 1.2) if placed.geometry.lens == "fisheye" else math.atan(half_height))
    frustum = stage.scene.add_camera_frustum(
        f"/camera_{number}",
        fov=field_of_view,
        aspect=width / height,
        scale=size,
        thickness=4 if name == selected else 1.5,
        thickness_units="screen",
        color=shown.colour(selected),
        image=shown.thumbnail(_THUMBNAIL),
        wxyz=SO3.from_matrix(placed.camera.R.T).normalize().wxyz,
        position=eye,
    )
    frustum.on_click(lambda _: on_click(name))
    stage.add(frustum)
    font_scale = 1.1 if name == selected else min(size * 3 + 0.25, 0.9)
    label = stage.scene.add_label(
        f"/camera_name_{number}", name, position=eye, anchor="bottom-center", font_screen_scale=font_scale
    )
    stage.add(label, *(() if name == selected else ("Names",)))


def _add_skeletons(stage: Stage, skeletons: np.ndarray, geometry: Geometry) -> None:
    has_place = np.isfinite(skeletons).all(-1)
    points, numbers = skeletons[has_place], np.nonzero(has_place)[1]
    extent = max(float(np.ptp(points, axis=0).max()), 0.05)
    colours = overlays.side_colours(geometry, skeletons.shape[1])
    joints = stage.scene.add_point_cloud(
        "/joints", points, colours[numbers], point_size=extent / 40, point_shape="circle", precision="float32"
    )
    stage.add(joints, "Joints")
    segments, ends = overlays.bone_segments(skeletons, geometry)
    stage.add_lines("/bones", segments, colours[ends], 3, "Joints")
    for position, (point, number) in enumerate(zip(points[:_MOST_NAMES], numbers.tolist(), strict=False)):
        name = overlays.joint_name(geometry, number)
        height = overlays.name_height(point, points, extent / 40)
        label = stage.scene.add_label(
            f"/joint_name_{position}", name, position=point, font_size_mode="scene", font_scene_height=height
        )
        stage.add(label, "Joints", "Names")


def _cloud(placed: PlacedView, most: int) -> np.ndarray:
    """Points in the world and their colours, as (n, 6)."""
    arrays = placed.shown.arrays
    depth, image = arrays["depth"], arrays.get("image")
    if image is not None and image.shape[:2] == depth.shape[:2]:
        colours = colors.colours("image", image)
    else:
        colours = colors.colours("depth", depth.reshape(depth.shape[:2]))
    surface = Surface.of(placed.geometry, arrays, most)
    cloud = np.c_[surface.in_world(placed.geometry), colours[surface.y, surface.x]]
    return np.asarray(cloud[np.isfinite(cloud).all(1)])
