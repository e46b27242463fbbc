"""The viewer's 3D scene: the cameras of one pose with their images, its skeleton, and its depth as points."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..geometry import cameras, shapes
from ..geometry.arrays import Arrays
from ..geometry.cameras import Camera
from ..geometry.depth import Surface
from ..read.views import View
from . import contact_sheet, overlays

_MOST_POINTS, _THUMBNAIL = 150_000, 256
_DISTANCE = 3.0  # Whatever the set's unit, the scene is scaled so that the cameras are this far from the subject.


class _Posed(NamedTuple):
    view: View
    arrays: Arrays
    camera: Camera

    def skeletons(self) -> np.ndarray:
        return self.camera.to_world(cameras.in_camera(self.view.geometry, self.arrays, self.camera))


class Scene:
    def __init__(self, server: Any) -> None:
        self._server, self._nodes, self._has_looked = server, list[Any](), False
        self.depth = server.scene.add_frame("/depth", show_axes=False)

    def clear(self) -> None:
        while self._nodes:
            self._nodes.pop().remove()

    def show(self, found: Sequence[View]) -> None:
        posed = [_Posed(view, arrays := view.arrays(), Camera.of(view.geometry, arrays)) for view in found]
        posed = [each for each in posed if cameras.has_pose(each.view.geometry, each.arrays)]
        placed = [each for each in posed if {"R", "t", "extrinsics"} & each.arrays.keys()]
        posed = placed or [each for each in posed if {"K", "focal", "keypoints3d"} & each.arrays.keys()][:1]
        if not posed:
            self._show_flat(found)
            return
        eyes = np.array([each.camera.to_world(np.zeros(3)) for each in posed])
        skeletons = next((joints for each in posed if (joints := each.skeletons()).size), np.empty((0, 0, 3)))
        clouds = [_cloud(each, _MOST_POINTS // len(posed)) for each in posed if "depth" in each.arrays and _lens(each)]
        cloud = np.concatenate([np.empty((0, 6)), *clouds])
        subject = next(each for each in (skeletons.reshape(-1, 3), cloud[:, :3], eyes) if np.isfinite(each).any())
        centre = np.nanmedian(subject, 0)
        factor = _DISTANCE / (float(np.median(np.linalg.norm(eyes - centre, axis=1))) or _DISTANCE)
        scene = self._server.scene
        if not self._has_looked:
            self._look(posed, (eyes - centre) * factor)
        for at, (each, eye) in enumerate(zip(posed, (eyes - centre) * factor, strict=True)):
            self._add_camera(f"/camera_{at}", each, eye, 0.3 if len(posed) <= 12 else 0.12)
        if len(cloud):
            points, colours = (cloud[:, :3] - centre) * factor, cloud[:, 3:].astype(np.uint8)
            self._nodes.append(scene.add_point_cloud("/depth/points", points, colours, point_size=0.004))
        if skeletons.size:
            self._add_skeletons((skeletons - centre) * factor, posed[0].view.geometry.bones)

    def _look(self, posed: Sequence[_Posed], eyes: np.ndarray) -> None:
        """Up is where the images have it, or the world's axis that is near that."""
        up = -np.mean([each.camera.R[1] for each in posed], 0)
        axis = int(np.argmax(np.abs(up)))
        up = np.eye(3)[axis] * (np.sign(up[axis]) or 1)
        back = eyes[0] - up * (eyes[0] @ up)
        back = back / np.linalg.norm(back) if np.linalg.norm(back) > 1e-6 else np.roll(up, 1)
        self._aim(_DISTANCE * (1.15 * back + 1.15 * np.cross(up, back) + 0.85 * up), 0.3 * up, up)

    def _aim(self, position: np.ndarray, target: np.ndarray, up: np.ndarray) -> None:
        self._server.scene.set_up_direction(up)
        camera, self._has_looked = self._server.initial_camera, True
        camera.position, camera.look_at, camera.up, camera.fov = position, target, up, math.radians(48)

    def _show_flat(self, found: Sequence[View]) -> None:
        """With no cameras, the images stand side by side."""
        pictures = list(filter(None, (contact_sheet.photo(view, 1024 // math.isqrt(len(found))) for view in found)))
        across = math.ceil(math.sqrt(len(pictures)))
        for at, picture in enumerate(pictures):
            width, height = np.array(picture.size) / max(picture.size) * 2.9 / across
            x, y = (np.array(divmod(at, across))[::-1] + 0.5) * 3 / across - 1.5
            image = np.asarray(picture)
            self._nodes.append(self._server.scene.add_image(f"/image_{at}", image, width, height, position=(x, y, 0)))
        if not self._has_looked:
            self._aim(np.array([0, 0, -3.5]), np.zeros(3), np.array([0, -1.0, 0]))

    def _add_camera(self, name: str, posed: _Posed, eye: np.ndarray, size: float) -> None:
        from viser.transforms import SO3

        K, picture = posed.camera.K if _lens(posed) else None, contact_sheet.photo(posed.view, _THUMBNAIL)
        height, width = shapes.size_of(posed.arrays) or (1, 1)
        frustum = self._server.scene.add_camera_frustum(
            name,
            fov=2 * math.atan(height / 2 / K[1, 1]) if K is not None and height > 1 else 1.0,
            aspect=width / height,
            scale=size,
            thickness=0.01,
            color=(60, 60, 70),
            image=picture and np.asarray(picture),
            wxyz=SO3.from_matrix(posed.camera.R.T).normalize().wxyz,
            position=eye,
        )
        self._nodes.append(frustum)

    def _add_skeletons(self, skeletons: np.ndarray, bones: Any) -> None:
        scene, known = self._server.scene, np.isfinite(skeletons).all(-1)
        colours = np.array([overlays.distinct(joint + 1) for joint in np.nonzero(known)[1].tolist()], np.uint8)
        if known.any():
            joints = scene.add_point_cloud("/joints", skeletons[known], colours, point_size=0.04, point_shape="circle")
            self._nodes.append(joints)
        segments = skeletons[:, np.array(bones, int).reshape(-1, 2)].reshape(-1, 2, 3)
        if len(segments := segments[np.isfinite(segments).all((1, 2))]):
            self._nodes.append(scene.add_line_segments("/bones", segments, (20, 60, 160), thickness=0.03))


def _lens(posed: _Posed) -> bool:
    return posed.camera.K is not None and cameras.is_intrinsic(posed.camera.K)


def _cloud(posed: _Posed, most: int) -> np.ndarray:
    """Points in the world and their colours, as (n, 6)."""
    depth, image = posed.arrays["depth"], posed.arrays.get("image", np.empty(0))
    surface = Surface.of(posed.view.geometry, posed.arrays, most)
    fits = image.shape[:2] == depth.shape[:2]
    colours = contact_sheet.colours(*(("image", image) if fits else ("depth", depth.reshape(depth.shape[:2]))))
    cloud = np.c_[surface.in_world(posed.view.geometry), colours[surface.y, surface.x]]
    return np.asarray(cloud[np.isfinite(cloud).all(1)])
