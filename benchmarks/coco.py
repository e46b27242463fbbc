"""Importing a COCO file of 120,000 small images and 260,000 annotations, against `json.load` on it."""

import io
import json
import shutil
import statistics

import numpy as np
from PIL import Image

from . import reference
from .timing import in_new_process, verdict

IMAGES, ANNOTATIONS, JOINTS = 120_000, 260_000, 17


def write(folder, images, annotations):
    """As in person_keypoints_train2017.json, ids have gaps, and each annotation has a polygon."""
    random = np.random.default_rng(0)
    Image.fromarray(random.integers(0, 256, (4, 4, 3), "u1")).resize((32, 32)).save(file := io.BytesIO(), "JPEG")
    (folder / "images").mkdir(parents=True)
    photos = [{"id": 5 * n, "file_name": f"{5 * n:012d}.jpg", "width": 32, "height": 32} for n in range(images)]
    for photo in photos:
        (folder / "images" / photo["file_name"]).write_bytes(file.getvalue())
    records = [
        {
            "id": number + 1,
            "image_id": 5 * int(random.integers(images)),
            "category_id": 1,
            "iscrowd": 0,
            "area": 400.5,
            "num_keypoints": JOINTS,
            "bbox": random.uniform(0, 16, 4).round(2).tolist(),
            "keypoints": np.c_[random.integers(0, 32, (JOINTS, 2)), [2] * JOINTS].ravel().tolist(),
            "segmentation": [random.uniform(0, 32, 40).round(2).tolist()],
        }
        for number in range(annotations)
    ]
    category = {"id": 1, "name": "person", "keypoints": [f"joint_{n}" for n in range(JOINTS)]}
    (folder / "coco.json").write_text(json.dumps({"images": photos, "annotations": records, "categories": [category]}))


def measured(code):
    """Seconds of CPU time, which other work on the machine changes less than the clock's, and MB of memory."""
    return in_new_process(code, setup="time.perf_counter = time.process_time")


def run(args):
    out, found = args.work / "imported", {}
    for part in (4, 1):
        folder = reference.once(
            args.work / f"coco-{IMAGES // part}",
            lambda folder, part=part: write(folder, IMAGES // part, ANNOTATIONS // part),
        )
        sides = {
            "json.load": f"json.load(open('{folder}/coco.json'))",
            "import": f"ps.import_coco('{folder}/coco.json', '{folder}/images', '{out}', workers=1, progress=False)",
        }
        runs = {name: [] for name in sides}
        for _ in range(args.rounds):
            for name, code in sides.items():
                runs[name].append(measured(code))
                shutil.rmtree(out, ignore_errors=True)
        print(f"\n{IMAGES // part:,} images, CPU time in one process")
        for name, each in runs.items():
            found[name, part] = seconds, megabytes = [*map(statistics.median, zip(*each, strict=True))]
            print(f"  {name:<44}{seconds:>9.1f} s{megabytes:>9,.0f} MB")
    verdict(
        "time for an image, at four times the size", found["import", 1][0] / found["import", 4][0] / 4, at_most=1.25
    )
    verdict("time, against json.load", found["import", 1][0] / found["json.load", 1][0])
    verdict("peak memory, against json.load", found["import", 1][1] / found["json.load", 1][1], at_most=1.5)
