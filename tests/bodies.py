"""A small body model in the manner of SMPL, and rigs that see it, made with OpenCV and no code of the package."""

from dataclasses import dataclass

import cv2
import numpy as np

import pose_shards as ps

from rigs import FLIPS

HEIGHT, WIDTH, RADIUS = 96, 120, 0.8
JOINTS = ["pelvis", "left_hip", "right_hip", "neck", "left_knee", "right_knee", "head"]
PARENTS = [None, 0, 0, 0, 1, 2, 3]
PAIRS, ORDER = [(1, 2), (4, 5)], [0, 2, 1, 3, 5, 4, 6]
POSE_PAIRS = [(0, 1), (3, 4)]  # The same joints, counted without the root.
_REST = np.array([[0, 0, 0], [1, -1, 0], [-1, -1, 0], [0, 2, 0.4], [1.3, -3, 0.5], [-1.3, -3, 0.5], [0, 3, 1]]) / 9
LENSES = {
    0: [],
    5: [-0.3, 0.12, 0.01, -0.008, -0.02],
    8: [0.9, 0.2, 0.004, -0.003, 0.01, 1.3, 0.5, 0.05],
    12: [-0.2, 0.05, 0.004, -0.003, 0, 0, 0, 0, 0.01, -0.004, -0.008, 0.003],
    14: [-0.2, 0.05, 0.004, -0.003, 0, 0, 0, 0, 0.01, -0.004, -0.008, 0.003, 0.05, -0.08],
}


def matrix(vector):
    return cv2.Rodrigues(np.asarray(vector, float).reshape(3))[0]


def rest_joints(mirror_axis):
    """The root is not at the origin, but on the plane of the model's mirror."""
    return np.roll(_REST + np.array([0, -0.22, 0.05]), "xyz".index(mirror_axis), 1)


def posed(orient, pose, translation, mirror_axis="x"):
    """The joints of a body. Its rotations are vectors or matrices."""
    rest = rest_joints(mirror_axis)
    local = [np.reshape(orient, -1), *np.reshape(pose, (len(JOINTS) - 1, -1))]
    local = [matrix(each) if each.size == 3 else each.reshape(3, 3) for each in local]
    turns, joints = [local[0]], [rest[0] + np.ravel(translation)]
    for joint, parent in list(enumerate(PARENTS))[1:]:
        joints.append(joints[parent] + turns[parent] @ (rest[joint] - rest[parent]))
        turns.append(turns[parent] @ local[joint])
    return np.array(joints)


@dataclass(frozen=True)
class Rig:
    """How a set stores its cameras and its body."""

    axes: str = "opencv"
    direction: str = "world_to_camera"
    points: str = "world"
    pixel_center: float = 0.0
    depth_kind: str = "z"
    camera_form: str = "matrices"  # Or "extrinsics", or "vectors" for focal, center and a rotation vector.
    lens: int = 5
    body_form: str = "vectors"  # Or "flat", or "matrices".
    body_mirror: str = "x"
    root_form: str = "joint"  # Or "field".
    normal_dtype: str = "f4"
    has_2d: bool = True

    def geometry(self, **changes):
        camera = {
            "matrices": {"K": "npz.K", "R": "npz.R", "t": "npz.t"},
            "extrinsics": {"K": "npz.K", "extrinsics": "npz.E"},
            "vectors": {"focal": "npz.focal", "center": "npz.princpt", "R": "npz.rvec", "t": "npz.t"},
        }[self.camera_form]
        arguments = {
            "image": "rgb",
            "masks": ["seg"],
            "depth": "depth",
            "images": ["albedo"],
            "normals": ["normal"],
            "distortion": "npz.dist" if self.lens else None,
            "keypoints2d": "npz.kp2d" if self.has_2d else None,
            "keypoints3d": "npz.kp3d",
            "points2d": ["npz.face"],
            "points3d": ["npz.vertices"],
            "body_orient": "npz.global_orient",
            "body_pose": "npz.body_pose",
            "body_translation": "npz.transl",
            "body_root": 0 if self.root_form == "joint" else "npz.rest",
            "joints": JOINTS,
            "flip_pairs": PAIRS,
            "pairs": {"seg": [(3, 4)], "npz.body_pose": POSE_PAIRS, "npz.face": [(0, 1)], "npz.vertices": [(0, 1)]},
        }
        names = ("axes", "direction", "points", "pixel_center", "depth_kind", "body_mirror")
        return ps.Geometry(**arguments | camera | {name: getattr(self, name) for name in names} | changes)

    def camera_of(self, npz):
        """K, the distortion, and R and t from the world to OpenCV's camera space."""
        if self.camera_form == "vectors":
            (fx, fy), (cx, cy) = npz["focal"], npz["princpt"]
            K, R, t = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]]), matrix(npz["rvec"]), npz["t"]
        elif self.camera_form == "extrinsics":
            K, R, t = npz["K"], npz["E"][:3, :3], npz["E"][:3, 3]
        else:
            K, R, t = npz["K"], npz["R"], npz["t"]
        if self.axes == "pytorch3d":
            R = R.T
        if self.direction == "camera_to_world":
            R, t = R.T, -R.T @ t
        return K, npz.get("dist", np.zeros(4)), FLIPS[self.axes] @ R, FLIPS[self.axes] @ t

    def in_camera(self, npz, points):
        _, _, R, t = self.camera_of(npz)
        return points @ R.T + t if self.points == "world" else points @ FLIPS[self.axes]

    def write(self, folder, poses=3, views=2, declared=None, change=lambda files: None, seed=0):
        """`declared` is what the set claims, by default the truth. False declares nothing."""
        random = np.random.default_rng(seed)
        with ps.ShardWriter(folder, geometry=self.geometry() if declared is None else declared or None) as writer:
            for pose in range(poses):
                centre = np.array([3.0, -2, 1]) + random.uniform(-0.5, 0.5, 3)
                body = (
                    random.normal(0, 1.2, 3),
                    random.normal(0, 0.4, (6, 3)),
                    centre - rest_joints(self.body_mirror)[0],
                )
                files = {}
                for view in range(views):
                    own = self._view(body, centre, 1.7 * pose + 0.5 * view, random)
                    change(own)
                    files |= {name.replace(".", f"/v{view}."): value for name, value in own.items()}
                writer.add(pose, files)
        return folder

    def _view(self, body, centre, azimuth, random):
        """The body is inside a ball, whose left and right halves in the image are the parts 3 and 4."""
        eye = centre + 3.5 * np.array([np.cos(azimuth), np.sin(azimuth), 0.3])
        forward = centre + random.normal(0, 0.3, 3) - eye
        forward /= np.linalg.norm(forward)
        right = np.cross(forward, (0.1, 0, 1))
        right /= np.linalg.norm(right)
        R = np.array([right, np.cross(forward, right), forward])
        K, dist = np.array([[110, 0, 61.2], [0, 114, 46.7], [0, 0, 1]]), np.array(LENSES[self.lens] or [0.0] * 4)

        y, x = np.mgrid[:HEIGHT, :WIDTH] + self.pixel_center
        rays, ball = unproject(np.stack([x, y], -1), K, dist), R @ (centre - eye)
        along, length = rays @ ball, (rays**2).sum(-1)
        gap = along**2 - length * (ball @ ball - RADIUS**2)
        z = np.where(gap > 0, (along - np.sqrt(gap.clip(0))) / length, 0)
        normals = (rays * z[..., None] - ball) / RADIUS
        seg = np.where(normals[..., 0] < 0, 3, 4) * (z > 0)
        normals = normals @ FLIPS[self.axes]
        if self.normal_dtype != "f4":
            normals = ((normals.clip(-1, 1) + 1) / 2 * np.iinfo(self.normal_dtype).max).round()

        orient, pose, translation = body
        joints = posed(orient, pose, translation, self.body_mirror)
        flat = project((joints - eye) @ R.T, K, dist)
        spots = np.dstack([np.exp(-((x - u) ** 2 + (y - v) ** 2) / 4.5) for u, v in flat[:3]])
        orient, root, own = matrix(orient), rest_joints(self.body_mirror)[0], FLIPS[self.axes] @ R
        if self.points == "camera":
            joints = (joints - eye) @ own.T
            orient, translation = own @ orient, joints[0] - root
        npz = {"kp3d": joints, "face": flat[4:], "vertices": joints[4:], "transl": translation}
        npz |= self._stored_camera(K, own, eye) | self._stored_body(orient, pose)
        optional = {"kp2d": (flat, self.has_2d), "dist": (dist, self.lens), "rest": (root, self.root_form == "field")}
        return {
            "rgb.png": (255 * spots).round().astype("u1"),
            "albedo.npy": spots.astype("f4"),
            "seg.png": seg.astype("u1"),
            "depth.npy": (z * np.sqrt(length) if self.depth_kind == "distance" else z).astype("f4"),
            "normal.npy": (normals * (z > 0)[..., None]).astype(self.normal_dtype),
            "npz.npz": npz | {name: value for name, (value, is_stored) in optional.items() if is_stored},
        }

    def _stored_camera(self, K, R, eye):
        R, t = (R, -R @ eye) if self.direction == "world_to_camera" else (R.T, eye)
        if self.axes == "pytorch3d":
            R = R.T
        if self.camera_form == "vectors":
            return {"focal": K.diagonal()[:2].copy(), "princpt": K[:2, 2], "rvec": cv2.Rodrigues(R)[0], "t": t}
        return {"K": K, "E": np.c_[R, t]} if self.camera_form == "extrinsics" else {"K": K, "R": R, "t": t}

    def _stored_body(self, orient, pose):
        if self.body_form == "matrices":
            return {"global_orient": orient, "body_pose": np.array(list(map(matrix, pose)))}
        vector = cv2.Rodrigues(orient)[0].ravel()
        if self.body_form == "flat":
            return {"global_orient": vector[None], "body_pose": pose.reshape(1, -1)}
        return {"global_orient": vector, "body_pose": pose}


def project(points, K, dist):
    """The pixels of points in OpenCV's camera space. OpenCV ignores a skew, so K comes after it."""
    flat = cv2.projectPoints(np.ascontiguousarray(points), np.zeros(3), np.zeros(3), np.eye(3), dist)[0][:, 0]
    return flat @ K[:2, :2].T + K[:2, 2]


def unproject(pixels, K, dist):
    """The points at z = 1 that these pixels show."""
    wanted = (pixels.reshape(-1, 2) - K[:2, 2]) @ np.linalg.inv(K[:2, :2]).T
    rays = np.c_[wanted, np.ones(len(wanted))]
    for _ in range(12 if dist.any() else 0):
        rays[:, :2] += wanted - project(rays, np.eye(3), dist)
    return rays.reshape(*pixels.shape[:-1], 3)
