"""The same recordings as a set of videos and as a set of their frames."""

from pathlib import Path

import cv2
import numpy as np
import videos

import pose_shards as ps

K = np.array([[60.0, 0, 31.5], [0, 60, 23.5], [0, 0, 1]])
GEOMETRY = ps.Geometry(
    image="rgb",
    K="camera.K",
    R="camera.R",
    t="camera.t",
    keypoints2d="npz.keypoints2d",
    keypoints3d="world.keypoints3d",
    joints=["nose", "left", "right"],
    flip_pairs=[(1, 2)],
)
LENGTHS = {"walk": 30, "day/run": 17, "sit": 9}
# The cameras have their keyframes in different places.
OPTIONS = {"cam0": videos.X264, "cam1": {"g": "7", "bf": "2", "sc_threshold": "0", "x264-params": "open-gop=1"}}


def arguments(name, folder="."):
    """Return those of `add_take`. Each frame shows two animals."""
    frames, seed = LENGTHS[name], len(name)
    points = np.random.default_rng(seed).uniform(-0.6, 0.6, (frames, 2, 3, 3))
    take = {"videos": {}, "constant": {"label.cls": seed}}
    take["per_frame"] = {
        "world.npz": {"keypoints3d": points, "mood": np.array(["calm", "wild"] * frames)[:frames]},
        "meta.json": [{"speed": number % 3, "notes": ["x"] * (1 + number % 2)} for number in range(frames)],
    }
    for number, (view, options) in enumerate(OPTIONS.items()):
        R, t = cv2.Rodrigues(np.array([0.0, number, 0]))[0], np.array([0.0, 0, 3])
        seen = (points @ R.T + t) @ K.T
        path = Path(folder, f"{name}_{view}.mp4")
        take["videos"][f"rgb/{view}"] = videos.write(path, frames, options=options, seed=seed + number)
        take["per_frame"][f"npz/{view}.npz"] = {
            "keypoints2d": seen[..., :2] / seen[..., 2:],
            "score": np.arange(frames, dtype="f4"),
        }
        take["per_frame"][f"heat/{view}.npy"] = np.arange(2 * frames, dtype="u2").reshape(frames, 2)
        take["constant"][f"camera/{view}.npz"] = {"K": K, "R": R, "t": t}
    return take


def write_videos(dest, names=LENGTHS, folder=".", **options):
    with ps.ShardWriter(dest, **{"poses_per_shard": 6, "geometry": GEOMETRY} | options) as writer:
        for name in names:
            writer.add_take(name, **arguments(name, folder))
    return writer.report


def write_frames(dest, names=LENGTHS, folder=".", **options):
    with ps.ShardWriter(dest, **{"poses_per_shard": 6, "geometry": GEOMETRY} | options) as writer:
        for name in names:
            take = arguments(name, folder)
            images = {f"{file}.png": videos.images_of(path) for file, path in take["videos"].items()}
            for number in range(LENGTHS[name]):
                files = {file: _item(number, value) for file, value in (images | take["per_frame"]).items()}
                writer.add(f"{name}/{number}", files | take["constant"])


def _item(number, value):
    return {key: array[number] for key, array in value.items()} if isinstance(value, dict) else value[number]
