"""Cameras in every convention around a ball, made and projected with OpenCV and no code of the package."""

import itertools

import cv2
import numpy as np

import pose_shards as ps

HEIGHT, WIDTH, JOINTS, RADIUS = 60, 80, 6, 0.75
PAIRS, ORDER = [(0, 1), (3, 5)], [1, 0, 2, 5, 4, 3]
FLIPS = {"opencv": np.eye(3), "opengl": np.diag([1.0, -1, -1]), "pytorch3d": np.diag([-1.0, -1, 1])}
CONVENTIONS = [
    {"axes": axes, "direction": direction, "points": points}
    for axes, direction, points in itertools.product(FLIPS, ("world_to_camera", "camera_to_world"), ("world", "camera"))
]
CENTRE = np.array([0.4, -0.3, 0.6])


def name(convention):
    return "-".join(map(str, convention.values()))


def geometry(matrix=False, **options):
    roles = {"extrinsics": "npz.E"} if matrix else {"R": "npz.R", "t": "npz.t"}
    roles |= {"K": "npz.K", "distortion": "npz.dist", "keypoints2d": "npz.kp2d", "keypoints3d": "npz.kp3d"}
    return ps.Geometry(**{"image": "rgb", "masks": ["seg"], "depth": "depth", "flip_pairs": PAIRS} | roles | options)


def pixels(points, K, dist):
    """Of points in OpenCV's camera space. OpenCV ignores a skew, so K comes after it."""
    flat = cv2.projectPoints(np.ascontiguousarray(points), np.zeros(3), np.zeros(3), np.eye(3), dist)[0][:, 0]
    return flat @ K[:2, :2].T + K[:2, 2]


def in_opencv(npz, geometry):
    """The 3D keypoints in OpenCV's camera space, from the stored camera."""
    R, t = (npz["R"], npz["t"]) if geometry.R else (npz["E"][:3, :3], npz["E"][:3, 3] + npz["E"][3, :3])
    R = R.T if geometry.axes == "pytorch3d" else R
    assert np.allclose(R @ R.T, np.eye(3)) and np.linalg.det(R) > 0
    points = npz["kp3d"]
    if geometry.points == "world":
        points = points @ R.T + t if geometry.direction == "world_to_camera" else (points - t) @ R
    return points @ FLIPS[geometry.axes]


def view(world, azimuth, geometry, random, fy):
    eye = CENTRE + 4 * np.array([np.cos(azimuth), np.sin(azimuth), 0.3])
    forward = (forward := CENTRE + random.normal(0, 0.2, 3) - eye) / np.linalg.norm(forward)
    right = (right := np.cross(forward, (0.1, 0, 1))) / np.linalg.norm(right)
    R = np.array([right, np.cross(forward, right), forward])
    K, dist = np.array([[90, 0, 41.2], [0, fy, 28.7], [0, 0, 1]]), np.array([-0.2, 0.1, 0.02, -0.03, 0.01])
    flat = cv2.projectPoints(world, cv2.Rodrigues(R)[0], -R @ eye, K, dist)[0][:, 0]
    y, x = np.mgrid[:HEIGHT, :WIDTH] + geometry.pixel_center
    rays = cv2.undistortPoints(np.stack([x, y], -1).reshape(-1, 1, 2), K, dist).reshape(HEIGHT, WIDTH, 2)
    rays, ball = np.dstack([rays, np.ones_like(x)]), R @ (CENTRE - eye)
    along, length = rays @ ball, (rays**2).sum(-1)
    gap = along**2 - length * (ball @ ball - RADIUS**2)
    z = np.where(gap > 0, (along - np.sqrt(gap.clip(0))) / length, 0)
    depth = z * (np.sqrt(length) if geometry.depth_kind == "distance" else 1) / geometry.depth_scale
    spots = [np.exp(-((x - u) ** 2 + (y - v) ** 2) / 4.5) for u, v in flat[:3]]
    own = FLIPS[geometry.axes] @ R
    points = world if geometry.points == "world" else (world - eye) @ own.T
    R, t = (own, -own @ eye) if geometry.direction == "world_to_camera" else (own.T, eye)
    matrix = np.block([[R, t[:, None]], [np.zeros(3), 1]])
    R, matrix = (R.T, matrix.T) if geometry.axes == "pytorch3d" else (R, matrix)
    camera = {"R": R, "t": t} if geometry.R else {"E": matrix}
    return {
        "rgb.png": (255 * np.dstack(spots)).round().astype("u1"),
        "seg.png": (z > 0).astype("u1") * 7,
        "depth.npy": depth.astype("f4"),
        "npz.npz": {"K": K, "dist": dist, **camera, "kp2d": flat, "kp3d": points, "mass": np.float32(azimuth)},
    }


def poses(geometry, count=2, views=3, fy=90):
    """For each pose, the files of each view by column and extension."""
    random = np.random.default_rng(0)
    for pose in range(count):
        world = CENTRE + random.uniform(-0.38, 0.38, (JOINTS, 3))
        yield [view(world, pose + 0.6 * at, geometry, random, fy) for at in range(views)]


def write(folder, geometry, declared=None, change=lambda pose, at, files: None, names=None, **options):
    """`declared` is what the set claims, by default the truth. False declares nothing."""
    with ps.ShardWriter(folder, geometry=geometry if declared is None else declared or None) as writer:
        for pose, views in enumerate(poses(geometry, **options)):
            for at, files in enumerate(views):
                change(pose, at, files)
            files = {
                file.replace(".", f"/v{at}."): value for at, own in enumerate(views) for file, value in own.items()
            }
            writer.add(names[pose] if names else pose, files)
    return folder
