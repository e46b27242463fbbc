"""One recording of two people, saved as each tool saves it. It uses no code of the package."""

import json
from pathlib import Path

import cv2
import h5py
import numpy as np
import videos

FRAMES, HEIGHT, WIDTH = 8, 96, 128
CAMERAS = ("back", "mid", "side", "top")
JOINTS = ["nose", "left_paw", "right_paw", "tail", "trunk"]
K = np.array([[110.0, 0, 63.5], [0, 112, 47.5], [0, 0, 1]])
DISTORTION = np.array([-0.1, 0.02, 0.001, -0.002, 0])


def extrinsics(number):
    """Return the rotation vector and the translation. The cameras stand at different heights."""
    R = cv2.Rodrigues(np.array([0.3 + 0.25 * number, 0, 0]))[0] @ cv2.Rodrigues(np.array([0, 0.7 * number, 0]))[0]
    return cv2.Rodrigues(R)[0].ravel(), np.array([0.1 * number, 0, 4])


def world(joints=5):
    """Return the joints as (frames, people, joints, 3)."""
    random = np.random.default_rng(0)
    bodies = random.uniform(-0.25, 0.25, (2, joints, 3)) + np.array([[(-0.6, -0.4, 0)], [(0.6, 0.4, 0)]])
    return bodies + 0.02 * np.arange(FRAMES)[:, None, None, None]


def seen(number, joints=5, fisheye=False):
    points, (R, t) = world(joints), extrinsics(number)
    if fisheye:
        pixels = cv2.fisheye.projectPoints(points.reshape(-1, 1, 3), R, t, K, DISTORTION[:4])[0]
    else:
        pixels = cv2.projectPoints(points.reshape(-1, 3), R, t, K, DISTORTION)[0]
    return pixels.reshape(*points.shape[:-1], 2)


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text if isinstance(text, str) else json.dumps(text))


def video(path, number, frames=FRAMES, size=(HEIGHT, WIDTH)):
    return videos.write(path, frames, size=size, seed=number)


def toml(path, names=CAMERAS, numbers=range(4), fisheye=None, size=(WIDTH, HEIGHT)):
    """With `fisheye`, it is Pose2Sim's form. The tables are in reverse order, so that only their names can match."""
    tables = []
    for position, (name, number) in enumerate(reversed(list(zip(names, numbers, strict=False)))):
        R, t = extrinsics(number)
        values = {"name": name, "size": list(size), "matrix": K.tolist(), "distortions": DISTORTION.tolist()}
        values |= {"rotation": R.tolist(), "translation": t.tolist()}
        if fisheye is not None:
            values |= {"distortions": DISTORTION[:4].tolist(), "fisheye": fisheye}
        lines = [f"{key} = {json.dumps(value)}" for key, value in values.items()]
        tables.append("\n".join([f"[cam_{position}]" if fisheye is None else f"[{name}]", *lines]))
    write(path, "\n\n".join([*tables, "[metadata]\nerror = 0.2\n"]))


def analysis(path, pixels, joints=JOINTS, names=("track_0", "track_1"), scores=0.9):
    with h5py.File(path, "w") as file:
        file["tracks"] = pixels.transpose(1, 3, 2, 0)
        file["point_scores"] = np.broadcast_to(scores, pixels.shape[:3]).transpose(1, 2, 0)
        file["node_names"], file["track_names"] = np.array(joints, "S"), np.array(names, "S")
        file["edge_inds"] = [[joints.index("nose"), joints.index("trunk")]]


def sleap(root, noise=0.0, numbers=range(4)):
    """`numbers` says whose calibration each camera has. The camera top has the two tracks the other way round."""
    random = np.random.default_rng(1)
    toml(f"{root}/calibration.toml", numbers=numbers)
    write(f"{root}/board.toml", "board_x = 8\nsquare_length = 24.0\n")
    for number, name in enumerate(CAMERAS):
        video(f"{root}/{name}/session-{name}-0000.mp4", number)
        write(f"{root}/{name}/calibration_images/session-{name}-calibration.mp4", "")
        pixels = seen(number) + random.normal(0, noise, seen(number).shape)
        analysis(f"{root}/{name}/{name}_proofread.analysis.h5", pixels[:, ::-1] if name == "top" else pixels)
    with h5py.File(f"{root}/points3d.h5", "w") as file:
        file["tracks"] = world()
    return root


def _with_scores(points):
    return np.concatenate([points, np.full_like(points[..., :1], 0.8)], -1)


def deeplabcut_table(path, pixels, individuals=("ann", "bo")):
    columns = [(who, joint, axis) for who in individuals for joint in JOINTS for axis in ("x", "y", "likelihood")]
    titles = ("individuals", "bodyparts", "coords")
    rows = [["scorer", *["DLC_resnet50"] * len(columns)], *zip(titles, *columns, strict=True)]
    rows += [[frame, *values.ravel().tolist()] for frame, values in enumerate(_with_scores(pixels))]
    write(path, "".join(",".join(map(str, row)) + "\n" for row in rows))


def anipose(root):
    """It has DeepLabCut's predictions and no 3D tracks. The camera B lists the individuals the other way round."""
    toml(f"{root}/calibration/calibration.toml", names="ABCD")
    for number, name in enumerate("ABCD"):
        video(f"{root}/videos-raw/vid01-cam{name}.avi", number)
        order = slice(None, None, -1 if name == "B" else 1)
        table = f"{root}/pose-2d/vid01-cam{name}DLC_resnet50_50000.csv"
        deeplabcut_table(table, seen(number)[:, order], ("ann", "bo")[order])
    return root


def _openpose_files(pattern, pixels):
    """The people come in another order in every other frame."""
    for frame, people in enumerate(_with_scores(pixels)):
        listed = [{"person_id": [-1], "pose_keypoints_2d": person.ravel().tolist()} for person in people]
        write(pattern.format(frame), {"version": 1.3, "people": listed[::-1] if frame % 2 else listed})


def pose2sim(root, fisheye=False):
    names = [f"int_cam{number + 1:02}_img" for number in range(4)]
    toml(f"{root}/calibration/Calib_scene.toml", names=names, fisheye=fisheye)
    write(f"{root}/Config.toml", "[project]\nframe_rate = 60\n")
    for number in range(4):
        name = f"cam{number + 1:02}"
        video(f"{root}/videos/{name}.mp4", number)
        write(f"{root}/pose/{name}_pose.mp4", "")
        _openpose_files(f"{root}/pose/{name}_json/{name}_{{:06}}.json", seen(number, 26, fisheye))
    return root


def easymocap(root, as_frames=False):
    """The names sort as text, so that 10 comes before 2."""
    names = ["1", "2", "10", "11"]
    Path(root).mkdir(exist_ok=True)
    inner, outer = (cv2.FileStorage(f"{root}/{name}.yml", cv2.FILE_STORAGE_WRITE) for name in ("intri", "extri"))
    inner.write("K_99", K)
    for number, name in enumerate(names):
        R, t = extrinsics(number)
        inner.write(f"K_{name}", K)
        inner.write(f"dist_{name}", DISTORTION[None])
        outer.write(f"R_{name}", R[:, None])
        outer.write(f"T_{name}", t[:, None])
        for frame in range(FRAMES) if as_frames else ():
            Path(root, "images", name).mkdir(parents=True, exist_ok=True)
            cv2.imwrite(f"{root}/images/{name}/{frame:06}.png", videos.frame_image(frame, (HEIGHT, WIDTH), number))
        if not as_frames:
            video(f"{root}/videos/{name}.mp4", number)
        _openpose_files(f"{root}/openpose/{name}/{{:06}}_keypoints.json", seen(number, 25))
    inner.release()
    outer.release()
    for frame, people in enumerate(_with_scores(world(25))):
        listed = [{"id": identity, "keypoints3d": person.tolist()} for identity, person in enumerate(people)]
        write(f"{root}/output/keypoints3d/{frame:06}.json", listed)
    return root


def panoptic(root):
    """Bodies are there from frame 2 to 5 only, and the second one only from frame 4."""
    cameras = []
    for number in range(6):
        R, t = extrinsics(number)
        camera = {"name": f"00_{number:02}", "type": "hd", "resolution": [WIDTH, HEIGHT], "K": K.tolist()}
        cameras.append(camera | {"distCoef": DISTORTION.tolist(), "R": cv2.Rodrigues(R)[0].tolist(), "t": [*zip(t)]})
        if number < 4:
            video(f"{root}/hdVideos/hd_00_{number:02}.mp4", number)
    write(f"{root}/calibration_{root}.json", {"calibDataSource": root, "cameras": cameras})
    for frame in range(2, 6):
        people = _with_scores(world(19))[frame, : 1 + frame // 4]
        people[0, 3] = 0, 0, 0, -1
        bodies = [{"id": 7 + number, "joints19": person.ravel().tolist()} for number, person in enumerate(people)]
        write(f"{root}/hdPose3d_stage1_coco19/body3DScene_{frame:08}.json", {"univTime": 1.0, "bodies": bodies})
    return root
