"""Packing and verifying, against the standard library."""

import functools
import hashlib
import os
import shutil
import subprocess
import sys
import tarfile

import pose_shards as ps

from . import reference
from .reference import POSES, POSES_PER_SHARD, ROWS
from .timing import in_turns, rates, verdict, warm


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

    def clear(source):
        shutil.rmtree(out, ignore_errors=True)
        os.sync()
        warm(source)

    def quarter(folder):
        for pose in sorted(renders.iterdir())[: POSES // 4]:
            shutil.copytree(pose, folder / pose.name, copy_function=os.link)

    for source, rows in ((renders, ROWS), (reference.once(args.work / "quarter", quarter), ROWS // 4)):
        pack = functools.partial(ps.pack, source, out, POSES_PER_SHARD, progress=False)
        sides = {
            "pose-shards, two cores": lambda pack=pack: pack(workers=2).shards,
            "pose-shards, one core": lambda pack=pack: pack(workers=1).shards,
            "tarfile.add, a hashing pass, fsync": functools.partial(with_tarfile, source, out),
        }
        seconds = in_turns(sides, 2 * args.rounds, functools.partial(clear, source))
        rates(f"pack of {rows:,} views, with sha256 and fsync", seconds, rows, "views")
        two, one, theirs = seconds.values()
        verdict("two cores against tarfile's one", theirs / two, at_least=2.5)
        verdict("one core against one", theirs / one, at_least=2.5)
    clear(shards)

    if not ps.verify(shards).ok:
        raise SystemExit(f"{shards} is damaged.")
    sides = {
        "pose-shards": lambda: ps.verify(shards, workers=2, progress=False).problems,
        "one sha256 pass": lambda: map(sha256, shards.glob("*.tar")),
    }
    seconds = in_turns(sides, args.rounds)
    rates("verify", seconds, ROWS, "views")
    verdict("on two cores, against one sha256 pass", seconds["one sha256 pass"] / seconds["pose-shards"], at_least=1)

    info = [sys.executable, "-c", "from pose_shards_builder.tools.cli.main import main; main()", "info", shards]
    seconds = in_turns({"info": lambda: subprocess.run(info, check=True, capture_output=True).stdout[:0]}, args.rounds)
    print("\nThe command")
    verdict("`pose-shards info`, from start to exit", seconds["info"], " s", at_most=0.5)
