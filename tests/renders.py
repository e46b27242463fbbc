"""Small renders for tests, and the rows that Pillow and numpy make of them."""

import io
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image


def png(array, palette=False):
    file, image = io.BytesIO(), Image.fromarray(array)
    if palette:
        image.putpalette(list(range(256)) * 3)
    image.save(file, "PNG")
    return file.getvalue()


def npz(compressed=False, **arrays):
    file = io.BytesIO()
    (np.savez_compressed if compressed else np.savez)(file, **arrays)
    return file.getvalue()


def npy(value):
    file = io.BytesIO()
    np.save(file, value)
    return file.getvalue()


def dot(value):
    """A PNG of one value, by which a test can tell files apart."""
    return png(np.full((2, 2), value, np.uint8))


def view(pose, number, seed=0):
    random = np.random.default_rng([pose, number, seed])
    return {
        "depth": random.integers(0, 1 << 16, (8, 6), np.uint16),
        "npz": {
            "K": random.random((3, 3)),
            "ids": random.integers(-99, 99, 4, np.int16),
            "scale": np.array(random.random(), np.float32),
        },
        "rgb": random.integers(0, 256, (8, 6, 3), np.uint8),
        "seg": random.integers(0, 5, (8, 6), np.uint8),
    }


def files(poses, views=3, seed=0):
    found = {}
    for pose in poses:
        for number in range(views):
            for modality, value in view(pose, number, seed).items():
                name = f"pose_{pose:06d}/{modality}/view_{number:02d}"
                found |= (
                    {name + ".npz": npz(**value)}
                    if modality == "npz"
                    else {name + ".png": png(value, modality == "seg")}
                )
    return found


def rows(poses, views=3, seed=0):
    return [
        {
            "key": f"pose_{pose:06d}/view_{number:02d}",
            "pose_id": pose,
            "view": f"view_{number:02d}",
            **view(pose, number, seed),
        }
        for pose in sorted(poses)
        for number in range(views)
    ]


def write(folder, contents):
    for name, data in contents.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(data)


def make(folder, poses, views=3, seed=0):
    write(folder, files(poses, views, seed))
    return rows(poses, views, seed)


def tar(path, members, mode="w", format=tarfile.GNU_FORMAT):
    """A tar as another program would make it. A member is bytes, or the kind and the target of a link."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode, format=format) as archive:
        for name, content in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                info.type, info.linkname = content
            else:
                info.size = len(content)
            archive.addfile(info, io.BytesIO(content) if info.isreg() else None)


def contents(folder):
    """Every file and every empty folder under a folder."""
    paths = [path for path in sorted(Path(folder).rglob("*")) if path.is_file() or not any(path.iterdir())]
    return {str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None for path in paths}


def member(path, name):
    with tarfile.open(path) as archive:
        return archive.getmember(name)


def flip(path, offset):
    data = bytearray(Path(path).read_bytes())
    data[offset] ^= 1
    Path(path).write_bytes(data)
