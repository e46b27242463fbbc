"""Top-down training on JPEG photos: shuffled people to rotated 256 x 192 crops, with two cores for every side.

A photo is a collage of scikit-image's sample photographs, each at its own resolution: "astronaut" (NASA, public
domain), "rocket" (SpaceX, public domain), "coffee" (Rachel Michetti, CC0) and "chelsea" (Stefan van der Walt, CC0).
The boxes and keypoints are random.
"""

import functools
import random

import cv2
import granular
import kornia_rs
import numpy as np
from PIL import Image

import pose_shards as ps

from . import reference
from .batches import BATCH, Side, bytes_read, compare, in_dataloader, in_loader, set_up
from .timing import megabytes

# For each width and height, the number of people.
SIZES = {"640x480": 1024, "1000x1000": 256, "1920x1080": 192, "2048x2048": 128}
PEOPLE_IN_A_PHOTO = (1, 1, 2, 4)
HEIGHT, WIDTH, PADDING, ROTATE, SCALE = 256, 192, 1.25, 30, (0.75, 1.25)
BASELINE, PEER, CONTROL = "loose files, OpenCV", "granular, OpenCV", "granular, kornia-rs (our decoder)"
UNCACHED, CACHED = "pose-shards, no cache", "pose-shards, from the cache"
GEOMETRY = ps.Geometry(image="rgb", keypoints2d="npz.keypoints", bbox="npz.bbox", per_instance=["npz.ids"])


@functools.cache
def _photographs():
    from skimage import data

    return [data.astronaut(), data.rocket(), data.coffee(), data.chelsea()]


def _collage(width, height, generator):
    collage = Image.new("RGB", (width, height))
    top = -int(generator.integers(150))
    while top < height:
        left, heights = -int(generator.integers(200)), []
        while left < width:
            photo = _photographs()[generator.integers(4)]
            collage.paste(Image.fromarray(photo[:, :: generator.choice([1, -1])]), (left, top))
            left += photo.shape[1]
            heights.append(photo.shape[0])
        top += min(heights)
    return collage


def random_people(width, height, first_id, count, generator):
    """Boxes of a quarter to a half of the photo's height, with 17 keypoints in each."""
    heights = height * generator.uniform(0.25, 0.5, count)
    sizes = np.c_[heights * generator.uniform(0.35, 0.7, count), heights]
    corners = generator.random((count, 2)) * ((width, height) - sizes)
    points = corners[:, None] + generator.random((count, 17, 2)) * sizes[:, None]
    return {
        "keypoints": np.dstack([points, np.full((count, 17), 2)]).astype("f4"),
        "bbox": np.c_[corners, sizes].astype("f4"),
        "ids": np.arange(first_id, first_id + count),
    }


def _write_photos(folder, size):
    width, height = map(int, size.split("x"))
    generator, people, number = np.random.default_rng(0), 0, 0
    while people < SIZES[size]:
        count = PEOPLE_IN_A_PHOTO[number % len(PEOPLE_IN_A_PHOTO)]
        pose = folder / f"pose_{number:06d}"
        (pose / "rgb").mkdir(parents=True)
        (pose / "npz").mkdir()
        _collage(width, height, generator).save(pose / "rgb/view.jpg", quality=90)
        np.savez(pose / "npz/view.npz", **random_people(width, height, people, count, generator))
        people, number = people + count, number + 1


class HandWritten:
    """The usual top-down dataset, with its annotations in memory. `load` decodes the photo with a given number."""

    def __init__(self, folder, load, is_bgr=True):
        self._load, self._is_bgr, self._people = load, is_bgr, []
        for number, path in enumerate(sorted(folder.glob("*/npz/view.npz"))):
            npz = dict(np.load(path))
            self._people += [
                (number, *person) for person in zip(*map(npz.get, ("keypoints", "bbox", "ids")), strict=True)
            ]

    def __len__(self):
        return len(self._people)

    def __getitem__(self, row):
        number, keypoints, box, identity = self._people[row]
        left, top, width, height = box.tolist()
        centre = np.array([left + width / 2, top + height / 2])
        zoom = 1 / (max(width / WIDTH, height / HEIGHT) * PADDING * random.uniform(*SCALE))
        matrix = cv2.getRotationMatrix2D(centre.tolist(), random.uniform(-ROTATE, ROTATE), zoom)
        matrix[:, 2] += ((WIDTH - 1) / 2, (HEIGHT - 1) / 2) - centre
        crop = cv2.warpAffine(self._load(number), matrix, (WIDTH, HEIGHT))
        if self._is_bgr:
            crop = cv2.cvtColor(crop, cv2.COLOR_BGR2RGB)
        keypoints = keypoints.copy()
        keypoints[:, :2] = keypoints[:, :2] @ matrix[:, :2].T + matrix[:, 2]
        return {"rgb": crop, "npz": {"keypoints": keypoints, "ids": identity}}


def _peers(work, folder):
    paths = sorted(folder.glob("*/rgb/view.jpg"))

    def write(dest):
        with granular.DatasetWriter(dest, {"rgb": "bytes"}, granular.encoders) as writer:
            for path in paths:
                writer.append({"rgb": path.read_bytes()})

    reader = granular.DatasetReader(reference.once(work / "peer-granular", write), granular.decoders)

    def from_granular(number):
        return cv2.imdecode(np.frombuffer(reader[number]["rgb"], np.uint8), cv2.IMREAD_COLOR)

    def with_our_decoder(number):
        return kornia_rs.io.decode_image_jpegturbo(reader[number]["rgb"], "rgb")

    return {
        BASELINE: Side(in_dataloader(HandWritten(folder, lambda number: cv2.imread(str(paths[number]))))),
        PEER: Side(in_dataloader(HandWritten(folder, from_granular))),
        CONTROL: Side(in_dataloader(HandWritten(folder, with_our_decoder, is_bgr=False))),
    }


def crops(shards, cache=None):
    people = ps.ShardReader(shards, cache=cache).instances(GEOMETRY)
    return people.crop((HEIGHT, WIDTH), "bbox", ROTATE, SCALE, padding=PADDING)


def data(work, size):
    """The folder of loose files, and the shards."""
    folder = reference.once(work / "renders", lambda dest: _write_photos(dest, size))
    return folder, reference.shards(work)


def run(args):
    set_up()
    for size in args.sizes or SIZES:
        _run_size(args.work / f"photos-{size}", size, args.rounds)


def _run_size(work, size, rounds):
    folder, shards = data(work, size)
    people = SIZES[size]
    kept, filling = ps.Cache(work / "cache"), ps.Cache(work / "filling")
    small = ps.Cache(work / "small", limit=people * 20_000)
    kept.clear()
    small.clear()
    sides = _peers(work, folder) | {
        UNCACHED: Side(in_loader(crops(shards)), pixels=True),
        "pose-shards, filling the cache": Side(
            in_loader(crops(shards, filling)), pixels=True, before=filling.clear, after=filling.clear
        ),
        CACHED: Side(in_loader(crops(shards, kept)), pixels=True, epochs=6, reads=[work / "cache"]),
        "pose-shards, a cache that is far too small": Side(in_loader(crops(shards, small)), pixels=True),
    }
    title = f"JPEG photos of {size}, in batches of {BATCH}"
    compare(title, sides, BASELINE, people, rounds, [folder, shards])
    cold_sides = {name: sides[name] for name in (BASELINE, UNCACHED, CACHED)}
    compare(f"{title}, with the page cache dropped", cold_sides, BASELINE, people, rounds, [folder, shards], cold=True)
    held, read = megabytes(work / "cache") * 1000 / people, bytes_read(crops(shards, kept)) / 1000
    print(f"  For a person, the shards hold {megabytes(shards) * 1000 / people:,.0f} kB.")
    print(f"  The cache holds {held:,.0f} kB, and a row reads {read:,.0f} kB.")
    kept.clear()
