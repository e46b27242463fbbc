"""The demo's animal as a lab would have it: a video and tracks for each camera, a calibration, and 3D tracks."""

import json
import os
from typing import Any

import numpy as np

from ..codecs.video import cutting, pixels
from ..convert.capture import tracks
from ..errors import ConflictError
from . import demo

_CAMERAS = ("front", "left", "back", "right")
_SIZE = 192
_NOISE = 0.4  # In pixels, as a tracker would have it.


def write_recording(folder: str, frames: int) -> None:
    """Write the files as SLEAP and Anipose do."""
    av, cv2 = pixels.libraries()
    h5py = tracks.h5py_module()
    if os.path.exists(folder) and os.listdir(folder):
        raise ConflictError(f"{folder} is not empty. Give the demo's recording a new folder.")
    joints = np.array([demo.skeleton(0.3 * frame) for frame in range(frames)])
    random = np.random.default_rng(0)
    tables = []
    for number, name in enumerate(_CAMERAS):
        camera = demo.look_at(np.pi / 2 * (number + 0.3), _SIZE)
        os.makedirs(os.path.join(folder, name))
        images = [demo.render(of_frame, camera, demo.COATS[0], _SIZE)[0] for of_frame in joints]
        _write_video(av, os.path.join(folder, name, f"{name}.mp4"), images)

        seen = (joints @ camera["R"].T + camera["t"]) @ camera["K"].T
        points = seen[..., :2] / seen[..., 2:] + random.normal(0, _NOISE, (*joints.shape[:2], 2))
        with h5py.File(os.path.join(folder, name, f"{name}.analysis.h5"), "w") as file:
            file["tracks"] = points.T[None]
            file["node_names"] = np.array(demo.GEOMETRY.joints, "S")
            file["edge_inds"] = np.array(demo.GEOMETRY.bones)

        values = {
            "name": name,
            "size": [_SIZE, _SIZE],
            "matrix": camera["K"].tolist(),
            "distortions": [0.0] * 5,
            "rotation": cv2.Rodrigues(camera["R"])[0].ravel().tolist(),
            "translation": camera["t"].tolist(),
        }
        tables.append(f"[cam_{number}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in values.items()))
    with open(os.path.join(folder, "calibration.toml"), "w") as calibration:
        calibration.write("\n".join(tables))
    with h5py.File(os.path.join(folder, "points3d.h5"), "w") as file:
        file["tracks"] = joints[:, None]


def _write_video(av: Any, path: str, images: list[np.ndarray]) -> None:
    with av.open(path, "w") as file:
        options = {"g": "12", "x264-params": cutting.REPEATABLE}
        stream = file.add_stream("libx264", 30, options, width=_SIZE, height=_SIZE, thread_count=1)
        for image in images:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        file.mux(stream.encode())
