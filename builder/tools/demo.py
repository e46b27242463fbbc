"""The demo data: a small four-legged animal, ray-traced from several cameras with numpy."""

import numpy as np

from ..geometry.declaration import Geometry
from ..storage.local import PathLike
from ..write.reports import PackReport
from ..write.writer import ShardWriter

_JOINTS = ["hips", "chest", "head", "nose", "tail", "tail_tip", "left_ear", "right_ear"]
_JOINTS += [
    f"{side}_{end}_{part}" for end in ("front", "back") for side in ("left", "right") for part in ("knee", "paw")
]
# A bone has its two joints, the radius at each, and the body part that the mask shows.
_BONES = [
    (0, 1, 0.2, 0.23, 1), (1, 2, 0.13, 0.11, 1), (2, 3, 0.15, 0.06, 2), (2, 6, 0.07, 0.025, 2), (2, 7, 0.07, 0.025, 2),
    (0, 4, 0.06, 0.045, 3), (4, 5, 0.045, 0.025, 3),
    *((1 - leg // 2, 8 + 2 * leg, 0.11, 0.06, 4 + leg) for leg in range(4)),
    *((8 + 2 * leg, 9 + 2 * leg, 0.06, 0.05, 4 + leg) for leg in range(4)),
]  # fmt: skip
COATS = np.array([(205, 130, 60), (120, 120, 130), (225, 205, 165)])
_BALLS_A_BONE = 12
GEOMETRY = Geometry(
    image="rgb",
    masks=["seg"],
    depth="depth",
    K="npz.K",
    R="npz.R",
    t="npz.t",
    keypoints2d="npz.keypoints2d",
    keypoints3d="npz.keypoints3d",
    depth_scale=0.001,
    joints=_JOINTS,
    bones=[bone[:2] for bone in _BONES],
    flip_pairs=[(name, name.replace("left", "right")) for name in _JOINTS if name.startswith("left")],
    pairs={"seg": [(4, 5), (6, 7)]},  # The legs.
)


def write_demo(dest: PathLike, poses: int = 24, views: int = 4, size: int = 128) -> PackReport:
    """Draw the animal and pack it. The label is its coat."""
    with ShardWriter(dest, poses_per_shard=8, replace=True, geometry=GEOMETRY) as writer:
        for pose_id in range(poses):
            joints, coat = skeleton(pose_id), pose_id % len(COATS)
            files: dict[str, object] = {}
            for view in range(views):
                camera = look_at(2 * np.pi * (view + 0.3) / views + 0.05 * pose_id, size)
                rgb, seg, depth = render(joints, camera, COATS[coat], size)
                pixels = (joints @ camera["R"].T + camera["t"]) @ camera["K"].T
                arrays = {**camera, "keypoints3d": joints, "keypoints2d": pixels[:, :2] / pixels[:, 2:]}
                name = f"view_{view:02d}"
                files |= {
                    f"rgb/{name}.png": rgb,
                    f"seg/{name}.png": seg,
                    f"depth/{name}.png": depth,
                    f"npz/{name}.npz": arrays,
                }
            writer.add(pose_id, files, label=coat)
    return writer.report


def skeleton(time: float) -> np.ndarray:
    """The joints in metres: x forward, y left, z up."""
    phase = 0.9 * time

    def limb(pitch: float, length: float, side: float = 0.0) -> np.ndarray:
        return np.array([length * np.cos(pitch), side, length * np.sin(pitch)])

    hips, chest = np.array([-0.35, 0, 0.62]), np.array([0.3, 0, 0.66])
    head = chest + limb(0.7 + 0.35 * np.sin(0.7 * phase), 0.38, 0.12 * np.sin(0.4 * phase))
    tail = hips + limb(2.6 + 0.3 * np.cos(phase), 0.32, 0.12 * np.sin(1.7 * phase))
    joints = [hips, chest, head, head + limb(-0.25, 0.27), tail, tail + limb(2.0, 0.22, 0.15 * np.sin(1.7 * phase))]
    joints += [head + limb(1.8, 0.22, side) for side in (0.11, -0.11)]
    for leg, offset in enumerate((0, np.pi, np.pi, 0)):
        swing = 0.5 * np.sin(phase + offset)
        knee = (chest if leg < 2 else hips) + limb(swing - np.pi / 2, 0.33, -0.15 if leg % 2 else 0.15)
        joints += [knee, knee + limb(swing - np.pi / 2 - 0.35 * (1 + np.cos(phase + offset)), 0.29)]
    return np.array(joints)


def look_at(azimuth: float, size: int) -> dict[str, np.ndarray]:
    """A pinhole camera, as OpenCV has it: x right, y down, z forward, and pixel centres at whole numbers."""
    eye = np.array([3.2 * np.cos(azimuth), 3.2 * np.sin(azimuth), 1.5])
    forward = np.array([0, 0, 0.6]) - eye
    forward /= np.linalg.norm(forward)
    right = np.cross(forward, (0, 0, 1))
    right /= np.linalg.norm(right)
    rotation, centre = np.array([right, np.cross(forward, right), forward]), (size - 1) / 2
    return {
        "K": np.array([[1.6 * size, 0, centre], [0, 1.6 * size, centre], [0, 0, 1]]),
        "R": rotation,
        "t": -rotation @ eye,
    }


def render(joints: np.ndarray, camera: dict[str, np.ndarray], coat: np.ndarray, size: int) -> tuple[np.ndarray, ...]:
    """Colour, body parts, and depth in millimetres. Each bone is a row of balls."""
    steps, points = np.linspace(0, 1, _BALLS_A_BONE)[:, None], joints @ camera["R"].T + camera["t"]
    centres = np.concatenate([points[start] * (1 - steps) + points[end] * steps for start, end, *_ in _BONES])
    radii = np.concatenate([np.linspace(first, last, _BALLS_A_BONE) for _, _, first, last, _ in _BONES])
    y, x = np.mgrid[:size, :size]
    rays = np.stack([x, y, np.ones_like(x)], -1) @ np.linalg.inv(camera["K"]).T
    depth, ball = np.full((size, size), np.inf), np.zeros((size, size), int)
    for number, (centre, radius) in enumerate(zip(centres, radii, strict=True)):
        (u, v), reach = (
            (camera["K"] @ centre)[:2] / centre[2],
            1.2 * camera["K"][0, 0] * radius / (centre[2] - radius) + 1,
        )
        box = np.s_[
            max(int(v - reach), 0) : max(int(v + reach) + 1, 0), max(int(u - reach), 0) : max(int(u + reach) + 1, 0)
        ]
        along, length = rays[box] @ centre, (rays[box] ** 2).sum(-1)
        gap = along**2 - length * (centre @ centre - radius**2)
        z = np.where(gap > 0, (along - np.sqrt(gap.clip(0))) / length, np.inf)
        ball[box], depth[box] = np.where(z < depth[box], number, ball[box]), np.minimum(z, depth[box])
    hit = np.isfinite(depth)
    depth[~hit] = 0
    normals = (rays * depth[..., None] - centres[ball]) / radii[ball][..., None]
    light = 0.35 + 0.75 * (normals @ (-0.3, -0.6, -0.74)).clip(0, 1)
    sky = (196, 218, 236) + (y / size)[..., None] * (30, 10, -30)
    rgb = np.where(hit[..., None], coat * light[..., None], sky).clip(0, 255).astype(np.uint8)
    parts = np.array([bone[4] for bone in _BONES])[ball // _BALLS_A_BONE]
    return rgb, (parts * hit).astype(np.uint8), (1000 * depth).round().astype(np.uint16)
