"""Packing straight to the Hub stand-in, behind 30 ms of delay and 200 Mbit/s."""

import glob
import itertools
import os
import statistics
import tempfile
import threading
import time

import huggingface_hub

import pose_shards as ps

from . import reference
from .link import BYTES_A_SECOND, TOKEN
from .timing import verdict

WORKERS = 2
_repos = (f"user/upload-{number}" for number in itertools.count())


def run(args):
    use_of_link(args, times=1)
    use_of_link(args, times=4)
    use_of_disk(args)


def pack(renders, repo, poses_per_shard=reference.POSES_PER_SHARD):
    ps.pack(renders, f"hf://datasets/{repo}", poses_per_shard, "webdataset", workers=WORKERS, token=TOKEN)


def bytes_of_tars(folder):
    return sum(path.stat().st_size for path in folder.glob("*.tar"))


def use_of_link(args, times):
    """The start and the end of an upload take a fixed time, so the share depends on the size."""
    renders = reference.repeated_renders(args.work, times)
    shards = reference.once(
        args.work / f"webdataset-{times}x",
        lambda folder: ps.pack(renders, folder, reference.POSES_PER_SHARD, "webdataset"),
    )

    def upload_folder(repo):
        api = huggingface_hub.HfApi(token=TOKEN)
        api.create_repo(repo, repo_type="dataset")
        api.upload_folder(repo_id=repo, folder_path=shards, repo_type="dataset", allow_patterns="*.tar")

    sides = {
        "pack, straight from the renders": lambda repo: pack(renders, repo),
        "publish, of packed shards": lambda repo: ps.publish(shards, repo, token=TOKEN),
        "huggingface_hub.upload_folder, of the tars": upload_folder,
    }
    size = bytes_of_tars(shards)
    print(f"\n{size / 1e6:,.0f} MB of tars. Only their bytes count as use of the link.")
    for name, side in sides.items():
        seconds = statistics.median(timed(args, side) for _ in range(args.rounds))
        verdict(name, 100 * size / seconds / BYTES_A_SECOND, "%", at_least=None if side is upload_folder else 85)


def use_of_disk(args):
    renders = reference.renders(args.work)
    count = 40 * (WORKERS + 2)
    poses_per_shard = reference.POSES // count
    peak = peak_of_staged_bytes(lambda: timed(args, lambda repo: pack(renders, repo, poses_per_shard)))
    size = bytes_of_tars(reference.shards(args.work, "webdataset"))
    shard = size * poses_per_shard / reference.POSES
    verdict(f"most on the disk, for {size / shard:.0f} shards and {WORKERS} workers", peak / shard, " mean shards")


def timed(args, upload):
    args.link.forget()  # The Hub would not ask again for bytes that it has.
    start = time.perf_counter()
    upload(next(_repos))
    return time.perf_counter() - start


def peak_of_staged_bytes(work):
    thread, peak = threading.Thread(target=work), 0
    thread.start()
    while thread.is_alive():
        try:
            peak = max(peak, sum(map(os.path.getsize, glob.glob(f"{tempfile.gettempdir()}/pose-shards-*/*/*"))))
        except FileNotFoundError:
            continue
        time.sleep(0.002)
    return peak
