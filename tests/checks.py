"""Reading by every route, comparing bit for bit, and running the command."""

import contextlib
import io
import os
import socket
import subprocess
import sys
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import PIL.Image
import pytest

import pose_shards as ps
from pose_shards_builder.tools.cli.main import main

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-c", "import sys; from pose_shards_builder.tools.cli.main import main; sys.exit(main())"]
THROUGH_DATASETS = {
    "streamed": {"streaming": True},
    "cached": {},
    "unindexed": {"streaming": True, "indexed": False, "images": "numpy"},
}
every_route = pytest.mark.parametrize(
    "route", ["reader", *(pytest.param(name, marks=pytest.mark.builder) for name in THROUGH_DATASETS)]
)


def read(source, route="reader", split="train", **options):
    if route == "reader":
        return list(ps.ShardReader(source, split, **options))
    return list(ps.load_dataset(source, split=split, **THROUGH_DATASETS[route] | options))


def notes(source, split="train", **options):
    return {row.get("name") or row["pose_id"]: row["note"] for row in ps.ShardReader(source, split, **options)}


def exact(value):
    """A form of a value that compares equal only if types, dtypes, shapes and bits all do."""
    if isinstance(value, PIL.Image.Image):
        value = np.asarray(value)
    if isinstance(value, (np.ndarray, np.generic)):
        value = np.asarray(value)
        bits = (
            exact(value.tolist())
            if value.dtype.hasobject
            else value.tolist()
            if value.dtype == bool
            else value.tobytes()
        )
        return "array", str(value.dtype), value.shape, bits
    if isinstance(value, dict):
        return {key: exact(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(map(exact, value))
    return type(value).__name__, value


def assert_same(found, wanted):
    assert exact(found) == exact(wanted)


def keys(rows):
    return [row["key"] for row in rows]


@contextlib.contextmanager
def quietly():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ps.ShardWarning)
        yield


class Ran(NamedTuple):
    status: int
    out: str
    err: str


def command(*arguments, entry=main):
    """The command, in this process. An error that would be a traceback fails the test."""
    out, err = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        mock.patch.dict(os.environ, POSE_SHARDS_DEBUG="1"),
    ):
        try:
            status = entry(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
    return Ran(status, out.getvalue(), err.getvalue())


def python(code, *arguments, **options):
    """Run code in a new process, and give what it printed."""
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, timeout=200, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def torchrun(*arguments):
    """Run a script on two ranks, which meet on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    code = "from torch.distributed.run import main; main()"
    python(code, *meeting, *arguments, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
