"""The reference work: 512 poses of 8 views, each view three 256-pixel PNGs and an npz of 12 small arrays.

The suites `renders` and `photos` have more workloads. Each is a folder like `work`, with its own renders and shards.
"""

import functools
import shutil
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from PIL import Image

import pose_shards as ps
from pose_shards_builder.tools import demo

POSES, VIEWS, SIZE, POSES_PER_SHARD = 512, 8, 256, 64
ROWS = POSES * VIEWS
FILES = {"rgb": "png", "seg": "png", "depth": "png", "npz": "npz"}


def once(path, make):
    """Make something that later runs use again."""
    done = path.with_name(path.name + ".done")
    if not done.exists():
        shutil.rmtree(path, ignore_errors=True)
        print(f"(making {path.name})", flush=True)
        make(path)
        done.touch()
    return path


def renders(work, poses=POSES, size=SIZE):
    def make(folder):
        with ProcessPoolExecutor() as pool:
            list(pool.map(functools.partial(_render, folder, size), range(poses)))

    return once(work / "renders", make)


def repeated_renders(work, times):
    """The reference poses again and again, under new ids."""
    small = renders(work)

    def make(folder):
        for pose in range(times * POSES):
            shutil.copytree(small / f"pose_{pose % POSES:06d}", folder / f"pose_{pose:06d}")

    return once(work / f"renders-{times}x", make)


def shards(work, layout="tree"):
    return once(work / layout, lambda folder: ps.pack(renders(work), folder, POSES_PER_SHARD, layout))


@functools.cache
def paths(work):
    """For each row, the file of each modality."""
    rows = {}
    for path in sorted(work.glob("renders/*/*/*")):
        rows.setdefault((path.parts[-3], path.stem), {})[path.parts[-2]] = path
    return list(rows.values())


def files(work, row):
    return {name: path.read_bytes() for name, path in paths(work)[row].items()}


def _render(folder, size, pose):
    joints = demo.skeleton(pose)
    for view in range(VIEWS):
        random, camera = np.random.default_rng([pose, view]), demo.look_at(2 * np.pi * view / VIEWS + pose, size)
        camera["K"][(0, 1), (0, 1)] *= 1.55  # The animal fills the frame.
        pixels = (joints @ camera["R"].T + camera["t"]) @ camera["K"].T
        arrays = camera | {
            "keypoints3d": joints,
            "keypoints2d": (pixels[:, :2] / pixels[:, 2:]).astype("f4"),
            "visible": random.integers(0, 2, 16, "u1"),
            "betas": random.random(20, "f4"),
            "thetas": random.random((35, 3), "f4"),
            "translation": random.random(3),
            "bbox": random.integers(0, size, 4, "i4"),
            "distortion": random.random(5),
            "ids": np.array([pose, view]),
        }
        rgb, seg, depth = demo.render(joints, camera, random.integers(90, 230, 3), size)
        fur = random.normal(0, 3.5, rgb.shape) * (seg > 0)[..., None]
        depth += random.integers(0, 4, depth.shape, np.uint16) * (seg > 0)
        images = {"rgb/{}.png": (rgb + fur).clip(0, 255).astype("u1"), "seg/{}.png": seg, "depth/{}.png": depth}
        for name, value in (images | {"npz/{}.npz": arrays}).items():
            path = folder / f"pose_{pose:06d}" / name.format(f"view_{view:02d}")
            path.parent.mkdir(parents=True, exist_ok=True)
            if value is arrays:
                np.savez(path, **value)
            else:
                Image.fromarray(value).save(path)
