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
from ...read.sheets import colors as pictures
from ...read.sheets import overlays
from .stage import Outlook, ShownView, Stage

_MOST_POINTS = 150_000
_MOST_NAMES = 300
_FEW_CAMERAS = 12
_THUMBNAIL = 256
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
    """Add the scene. The result has all cameras in sight. `on_click` gets the name of a camera that is clicked."""
    eyes = np.array([placed.eye for placed in views])
    skeletons = np.empty((0, 0, 3))
    for placed in sorted(views, key=lambda placed: placed.shown.verdict.badness):
        skeletons = placed.skeletons()
        if np.isfinite(skeletons).any():
            break
    with_depth = [
        placed for placed in views if "depth" in placed.shown.arrays and cameras.is_intrinsic(placed.camera.K)
    ]
    cloud = np.concatenate([np.empty((0, 6)), *(_cloud(placed, _MOST_POINTS // len(views)) for placed in with_depth)])

    subject = next(points for points in (skeletons.reshape(-1, 3), cloud[:, :3], eyes) if np.isfinite(points).any())
    centre = np.nanmedian(subject, 0)
    scale = _DISTANCE / (float(np.median(np.linalg.norm(eyes - centre, axis=1))) or _DISTANCE)
    eyes = (eyes - centre) * scale
    size = 0.3 if len(views) <= _FEW_CAMERAS else 0.12
    for number, (placed, eye) in enumerate(zip(views, eyes, strict=True)):
        _add_camera(stage, number, placed, eye, size, selected, on_click)
    if len(cloud):
        points, colours = (cloud[:, :3] - centre) * scale, cloud[:, 3:].astype(np.uint8)
        stage.add(stage.scene.add_point_cloud("/depth/points", points, colours, point_size=0.004), "Depth")
    if np.isfinite(skeletons).any():
        _add_skeletons(stage, (skeletons - centre) * scale, views[0].geometry)
    return _outlook(views, eyes, margin=2 * size)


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
    has_lens = K is not None and cameras.is_intrinsic(K) and height > 1
    frustum = stage.scene.add_camera_frustum(
        f"/camera_{number}",
        fov=2 * math.atan(height / 2 / K[1, 1]) if K is not None and has_lens else 1.0,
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
        label = stage.scene.add_label(
            f"/joint_name_{position}", name, position=point, font_size_mode="scene", font_scene_height=extent / 40
        )
        stage.add(label, "Joints", "Names")


def _cloud(placed: PlacedView, most: int) -> np.ndarray:
    """Points in the world and their colours, as (n, 6)."""
    arrays = placed.shown.arrays
    depth, image = arrays["depth"], arrays.get("image")
    if image is not None and image.shape[:2] == depth.shape[:2]:
        colours = pictures.colours("image", image)
    else:
        colours = pictures.colours("depth", depth.reshape(depth.shape[:2]))
    surface = Surface.of(placed.geometry, arrays, most)
    cloud = np.c_[surface.in_world(placed.geometry), colours[surface.y, surface.x]]
    return np.asarray(cloud[np.isfinite(cloud).all(1)])
