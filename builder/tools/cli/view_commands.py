"""The commands that draw a set."""

import contextlib
import sys
import time
import webbrowser
from typing import Any

from . import flags
from .flags import AddCommand


def add_commands(add_command: AddCommand) -> None:
    parser = add_command(show, "Draw a contact sheet of views by modalities.")
    flags.add_source(parser)
    parser.flag("--out", "default: sheet.png; further pages go to sheet_2.png and so on", default="sheet.png")
    flags.add_poses(parser, "ids, names, or ranges such as 3-5; default: the first pose")
    parser.flag("--keypoints", "draw just these, such as npz.keypoints2d; default: the declared geometry")
    parser.flag("--split", "default: the first")
    parser.flag("--tile-size", "the longer side of each picture, in pixels; default: 160", type=int, default=160)

    parser = add_command(view, "Look at cameras, skeletons and depth in 3D, in the browser.")
    flags.add_source(parser)
    flags.add_geometry(parser)
    parser.flag("--port", "on 127.0.0.1; default: 8080, or the next free one", type=int, default=8080)
    parser.flag("--split", "the one to begin with; default: the first")
    parser.flag("--tolerance", "how many pixels a keypoint may be off; default: the set's, or 1", type=float)
    parser.switch("--no-browser", "only print the address")


def show(
    source: str,
    out: str,
    poses: list[str] | None,
    keypoints: str | None,
    split: str | None,
    tile_size: int,
    **options: Any,
) -> None:
    from ...read.reader import ShardReader
    from ...read.sheets import contact_sheet
    from ...shards.shard_set import open_set

    located = flags.located(source, options)
    reader = ShardReader(located, split or next(iter(open_set(located).filled)))
    files = contact_sheet.show(reader.row_table, flags.pose_list(poses), keypoints, reader.epoch, out, 1, tile_size)[1]
    print(f"Wrote {files[0]}." if len(files) == 1 else f"Wrote {len(files)} pages: {files[0]} to {files[-1]}.")


def view(
    source: str,
    geometry: str | None,
    port: int,
    split: str | None,
    tolerance: float | None,
    no_browser: bool,
    **options: Any,
) -> None:
    from ...shards.shard_set import open_set
    from ..view.viewer import Viewer

    shard_set = open_set(flags.located(source, options))
    viewer = Viewer(shard_set, flags.geometry_in(geometry), port, split, tolerance, wait=False)
    print(f"{source} is at {viewer.url}. Ctrl-C ends it.", flush=True)
    with contextlib.suppress(KeyboardInterrupt):
        if not no_browser and sys.stdin and sys.stdin.isatty():
            webbrowser.open(viewer.url)
        while True:
            time.sleep(3600)
    viewer.server.stop()
