"""Packing and verifying, against the standard library."""

import hashlib
import os
import shutil
import subprocess
import sys
import tarfile

import pose_shards as ps

from . import reference
from .reference import POSES_PER_SHARD, ROWS
from .timing import in_turns, rates, verdict


def sha256(path):
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def with_tarfile(renders, out):
    out.mkdir()
    poses = sorted(renders.iterdir())
    for at in range(0, len(poses), POSES_PER_SHARD):
        with open(out / f"{at}.tar", "wb") as file:
            with tarfile.open(fileobj=file, mode="w") as archive:
                for pose in poses[at : at + POSES_PER_SHARD]:
                    for path in sorted(pose.glob("*/*")):
                        archive.add(path, path.relative_to(renders))
            file.flush()
            os.fsync(file.fileno())
        sha256(file.name)


def run(args):
    renders, shards, out = reference.renders(args.work), reference.shards(args.work), args.work / "packed"

    def clear():
        shutil.rmtree(out, ignore_errors=True)
        os.sync()

    sides = {
        "pose-shards": lambda: ps.pack(renders, out, POSES_PER_SHARD, workers=2, progress=False).shards,
        "pose-shards, one core": lambda: ps.pack(renders, out, POSES_PER_SHARD, workers=1, progress=False).shards,
        "tarfile.add, a hashing pass, fsync": lambda: with_tarfile(renders, out),
    }
    seconds = in_turns(sides, args.rounds, clear)
    clear()
    rates("pack, with sha256 and fsync", seconds, ROWS, "views")
    ours, _, theirs = seconds.values()
    verdict("on two cores, against tarfile", theirs / ours, at_least=2.5)

    if not ps.verify(shards).ok:
        raise SystemExit(f"{shards} is damaged.")
    sides = {
        "pose-shards": lambda: ps.verify(shards, workers=2, progress=False).problems,
        "one sha256 pass": lambda: map(sha256, shards.glob("*.tar")),
    }
    seconds = in_turns(sides, args.rounds)
    rates("verify", seconds, ROWS, "views")
    verdict("on two cores, against one sha256 pass", seconds["one sha256 pass"] / seconds["pose-shards"], at_least=1)

    info = [sys.executable, "-c", "from pose_shards_builder.cli.main import main; main()", "info", shards]
    seconds = in_turns({"info": lambda: subprocess.run(info, check=True, capture_output=True).stdout[:0]}, args.rounds)
    print("\nThe command")
    verdict("`pose-shards info`, from start to exit", seconds["info"], " s", at_most=0.5)
