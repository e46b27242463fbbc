import atexit
import contextlib
import gc
import os
import shutil
import subprocess
import sys
import tempfile
import threading

import pytest
from hypothesis import settings

import bucket_stand_in
import hub_stand_in
import loopback_only

GUARD = os.path.dirname(loopback_only.__file__)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [GUARD, os.environ.get("PYTHONPATH")]))

HUB, HOME = hub_stand_in.Hub(), tempfile.mkdtemp(prefix="pose-shards-tests-")
atexit.register(shutil.rmtree, HOME, ignore_errors=True)
for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING", "AWS_"))]:
    del os.environ[name]
os.environ |= hub_stand_in.environment(HUB.url, HOME)

import datasets  # noqa: E402

import pose_shards as ps  # noqa: E402
from pose_shards_builder.shards import prefetch_pool  # noqa: E402
from pose_shards_builder.storage import retry  # noqa: E402
from pose_shards_builder.write.targets import target  # noqa: E402

import places  # noqa: E402
import renders  # noqa: E402

datasets.config.USE_PARQUET_EXPORT = False
retry.FIRST_WAIT = 0.001
target._SLOWEST_COMMIT = 0.1  # Tests hold a commit back while another writer runs, and the wait would follow that.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


# With CORE_ONLY=1, only the extra `test-core` is installed, and a test that imports one of these is skipped.
BEYOND_CORE = {
    "accelerate", "av", "dask", "distributed", "h5py", "lightning", "moto", "playwright", "pycocotools", "s3fs",
    "sleap_io", "torch", "torchdata", "transformers", "viser", "webdataset",
}  # fmt: skip


@contextlib.contextmanager
def skipping_beyond_core():
    try:
        yield
    except (ModuleNotFoundError, pytest.Collector.CollectError) as error:
        missing = error if isinstance(error, ModuleNotFoundError) else error.__cause__
        if os.environ.get("CORE_ONLY") and (getattr(missing, "name", None) or "").partition(".")[0] in BEYOND_CORE:
            pytest.skip(f"needs {missing.name}", allow_module_level=True)
        raise


class Module(pytest.Module):
    def collect(self):
        with skipping_beyond_core():
            return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return Module.from_parent(parent, path=module_path)


def pytest_itemcollected(item):
    place = item.callspec.params.get("place") if hasattr(item, "callspec") else None
    needs_server = place in ("hub", "bucket") or {"hub", "s3_endpoint"} & set(item.fixturenames)
    if item.path.parent.name == "system" or needs_server:
        item.add_marker("slow")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with skipping_beyond_core():
        return (yield)


pytest_runtest_setup = pytest_runtest_call


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    """Each test has its own working directory and its own `datasets` cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def wait_for_prefetches():
    """One that a test left behind must not reach the server during the next, which may count requests."""
    prefetch_pool.pool().shutdown()
    prefetch_pool._pool_of.cache_clear()
    while running := [it for it in threading.enumerate() if it.name == "pose-shards transfer" and it.is_alive()]:
        running[0].join(1)
        running[0].name = "idle"  # If it has not ended, it waits for a reader that is gone.


@pytest.fixture
def hub(monkeypatch):
    HUB.reset()
    monkeypatch.setenv("HF_TOKEN", hub_stand_in.TOKEN)
    # Plain `datasets` leaves open Hub files in reference cycles. If one is collected in the middle of a later request,
    # its finalizer waits for ever for a lock that httpcore holds. So garbage is collected only between tests.
    gc.disable()
    yield HUB
    wait_for_prefetches()
    gc.enable()


@pytest.fixture(scope="session")
def s3_endpoint():
    import moto  # noqa: F401  Without it, the test is skipped.

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, bucket_stand_in.__file__], **pipes) as server:
        url = f"http://127.0.0.1:{int(server.stdout.readline())}"
        os.environ |= bucket_stand_in.environment(url)
        yield url
        server.kill()


@pytest.fixture
def place(request, monkeypatch):
    """An empty destination, of the kind that `places.every_place` asks for."""
    monkeypatch.setenv("TMPDIR", str(request.getfixturevalue("tmp_path")))
    if request.param == "folder":
        return places.Folder()
    if request.param == "hub":
        return places.Repo(request.getfixturevalue("hub"))
    return places.Bucket(request.getfixturevalue("s3_endpoint"))


@pytest.fixture
def expected(tmp_path):
    """The rows of six poses of three views, which are in renders/."""
    return renders.make(tmp_path / "renders", range(6))


@pytest.fixture
def shards(tmp_path, expected):
    """Those poses in three shards."""
    ps.pack("renders", "shards", poses_per_shard=2, workers=1)
    return tmp_path / "shards"
