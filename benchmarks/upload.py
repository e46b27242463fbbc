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
    renders, shards = reference.renders(args.work), reference.shards(args.work, "webdataset")
    size = sum(path.stat().st_size for path in shards.glob("*.tar"))

    def pack(repo, poses_per_shard=reference.POSES_PER_SHARD):
        ps.pack(renders, f"hf://datasets/{repo}", poses_per_shard, "webdataset", workers=WORKERS, token=TOKEN)

    def upload_folder(repo):
        api = huggingface_hub.HfApi(token=TOKEN)
        api.create_repo(repo, repo_type="dataset")
        api.upload_folder(repo_id=repo, folder_path=shards, repo_type="dataset", allow_patterns="*.tar")

    sides = {
        "pack, straight from the renders": pack,
        "publish, of packed shards": lambda repo: ps.publish(shards, repo, token=TOKEN),
        "huggingface_hub.upload_folder, of the tars": upload_folder,
    }
    print(f"\n{size / 1e6:,.0f} MB of tars. Only their bytes count as use of the link.")
    for name, side in sides.items():
        seconds = statistics.median(timed(args, side) for _ in range(args.rounds))
        verdict(name, 100 * size / seconds / BYTES_A_SECOND, "%", at_least=None if side is upload_folder else 85)

    count = 40 * (WORKERS + 2)
    poses_per_shard = reference.POSES // count
    peak = peak_of_staged_bytes(lambda: timed(args, lambda repo: pack(repo, poses_per_shard)))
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
