"""Importing 200,000 small records, against a bare loop that copies them into one tar."""

import io
import os
import shutil
import struct
import tarfile

import numpy as np
from PIL import Image

import pose_shards as ps
from pose_shards_builder.convert.import_rec import import_rec

from . import reference
from .timing import in_new_process, in_turns, rates, verdict

RECORDS, IMAGES_AN_IDENTITY = 200_000, 20


def write(folder, records, grouped):
    random, faces = np.random.default_rng(0), []
    for _ in range(IMAGES_AN_IDENTITY):
        Image.fromarray(random.integers(0, 256, (4, 4, 3), "u1")).resize((112, 112)).save(file := io.BytesIO(), "JPEG")
        faces.append(file.getvalue())
    with (ps.RecBuilder if grouped else ps.SeqRecBuilder)(folder) as builder:
        for label in range(records // IMAGES_AN_IDENTITY):
            for images in [faces] if grouped else faces:
                builder.add(label, images)


def bare_loop(folder, out):
    out.mkdir()
    with open(folder / "train.rec", "rb") as file, tarfile.open(out / "all.tar", "w") as archive:
        while start := file.read(8):
            length = struct.unpack("<II", start)[1] & (1 << 29) - 1
            record = file.read(length + -length % 4)
            info = tarfile.TarInfo(f"{struct.unpack_from('<Q', record, 8)[0]}.jpg")
            info.size = length - 24
            archive.addfile(info, io.BytesIO(record[24:length]))


def run(args):
    out = args.work / "imported"

    def clear():
        shutil.rmtree(out, ignore_errors=True)
        os.sync()

    for layout in ("grouped", "sequential"):
        small, large = (
            reference.once(
                args.work / f"rec-{layout}-{count}",
                lambda folder, count=count, layout=layout: write(folder, count, layout == "grouped"),
            )
            for count in (RECORDS // 4, RECORDS)
        )
        sides = {
            "pose-shards": lambda large=large: import_rec(large, out, progress=False).shards,
            "pose-shards, one core": lambda large=large: import_rec(large, out, workers=1, progress=False).shards,
            "bare tarfile loop": lambda large=large: bare_loop(large, out),
        }
        seconds = in_turns(sides, args.rounds, clear)
        rates(f"import-rec, {layout}", seconds, RECORDS, "records")
        verdict(
            "on two cores, against the bare loop", seconds["bare tarfile loop"] / seconds["pose-shards"], at_least=1
        )
        peaks = []
        for folder in (small, large):
            clear()
            setup = "from pose_shards_builder.convert.import_rec import import_rec"
            peaks.append(in_new_process(f"import_rec('{folder}', '{out}', workers=1, progress=False)", setup)[1])
        verdict(
            f"memory, from {peaks[0]:.0f} to {peaks[1]:.0f} MB, grows for each record by",
            (peaks[1] - peaks[0]) * 1e6 / (RECORDS * 3 / 4),
            " bytes",
        )
    clear()
