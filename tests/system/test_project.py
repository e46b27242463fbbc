"""The package as a whole: it installs outside the checkout, and its imports point one way."""

import ast
import configparser
import graphlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

import renders
from checks import ROOT

# Each may import only from those before it.
LAYERS = [
    "__version__", "errors", "limits", "lazy", "text_files",
    "codecs", "geometry", "format", "storage", "shards", "read", "loading", "write", "convert", "tools", "compat",
]  # fmt: skip


def run(*arguments, **options):
    done = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def built(form):
    """What to give pip, from a copy of the checkout that is gone or out of reach afterwards."""
    shutil.copytree(
        ROOT, "copy", symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "data", "dist", "*.egg-info")
    )
    if form == "git":
        for arguments in (["init"], ["add", "."], ["commit", "--message", "All"]):
            run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments, cwd="copy")
        return "git+" + Path("copy").resolve().as_uri()
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", "copy")
    shutil.rmtree("copy")
    return next(Path("dist").glob("*.whl"))


@pytest.mark.parametrize("form", ["wheel of the sdist", "git"])
def test_an_install_outside_the_checkout_runs_the_demo(form, tmp_path):
    options = "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"
    run(sys.executable, "-m", "pip", "install", *options, "--target", "site", built(form))
    Path("builder.py").write_text("raise SystemExit('This is a module of the user.')")
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), str(ROOT / "tests/loopback")])}
    where = "import pose_shards, pose_shards_builder as library; print(pose_shards.__file__, library.__file__)"
    assert all(Path(file).is_relative_to(tmp_path) for file in run(sys.executable, "-c", where, env=env).split())
    run("site/bin/pose-shards", "demo", "--poses", 2, env=env)
    assert "## Citation" in Path("data/README.md").read_text()
    printed = run(sys.executable, ROOT / "examples/quickstart.py", env=env)
    assert "pose_000000/view_00" in printed and "npz.K: float64 (3, 3)" in printed


def imports(folder):
    """Each module of a package with those of the package that it imports, also in functions and for type checking."""
    files = {".".join(file.relative_to(folder).with_suffix("").parts): file for file in folder.rglob("*.py")}
    graph = {module: set() for module in files}
    for module, file in files.items():
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = module.split(".")[: -node.level] + (node.module.split(".") if node.module else [])
                for alias in node.names:
                    inner = ".".join([*base, alias.name])
                    graph[module].add(inner if inner in files or not base else ".".join(base))
    return graph


def test_imports_point_one_way():
    layer = {name: number for number, name in enumerate(LAYERS)}
    wrong = []
    for module, targets in imports(ROOT / "builder").items():
        for target in targets:
            ours, theirs = module.partition(".")[0], target.partition(".")[0]
            if ours != theirs and layer[theirs] >= layer[ours]:
                wrong.append((module, target))
    assert wrong == []


def test_the_library_does_not_import_the_public_module():
    importers = []
    for file in (ROOT / "builder").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom) and re.search(r"\bpose_shards\b", ast.unparse(node)):
                importers.append(file.name)
    assert importers == []


def test_no_modules_import_each_other_in_a_cycle():
    renders.write("cyclic", {"a.py": b"from .inner import b", "inner/b.py": b"def f():\n from ..a import g"})
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(imports(Path("cyclic"))).prepare()
    graphlib.TopologicalSorter(imports(ROOT / "builder")).prepare()


def test_the_benchmarks_and_the_fuzzer_import_only_what_exists():
    """No test runs them, so a move inside the package would break them unseen."""
    files = [*ROOT.glob("benchmarks/*.py"), ROOT / "tests/fuzz/fuzz.py"]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    ours = [node for node in nodes if isinstance(node, ast.ImportFrom) and str(node.module).startswith("pose_shards")]
    assert ours
    run(sys.executable, "-c", "\n".join(map(ast.unparse, ours)))


def requirements():
    (config := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    lines = [
        *config["options"]["install_requires"].splitlines(),
        *map(config["options.extras_require"].get, ("crop", "exr")),
    ]
    return {each.name: each for each in map(Requirement, filter(None, lines))}


def test_the_declared_floors_are_those_that_are_tested():
    tested = re.findall(r"^(\S+)==(\S+)", (ROOT / ".ci/floors.txt").read_text(), re.MULTILINE)
    declared = {name: Version(bound.version) for name, each in requirements().items() for bound in each.specifier}
    assert declared == {name: Version(version) for name, version in tested}


def test_kornia_is_required_only_where_it_has_a_wheel():
    def needed(system, machine):
        return requirements()["kornia-rs"].marker.evaluate({"sys_platform": system, "platform_machine": machine})

    assert [needed("linux", "aarch64"), needed("darwin", "arm64"), needed("win32", "AMD64")] == [True] * 3
    assert [needed("linux", "ppc64le"), needed("win32", "x86"), needed("freebsd14", "amd64")] == [False] * 3


def test_no_http_library_of_one_hub_version_is_imported():
    sources = "\n".join(path.read_text() for path in (ROOT / "builder").rglob("*.py"))
    assert re.findall(r"^\s*(?:import|from) (?:httpx2?|requests)\b", sources, re.MULTILINE) == []


def test_a_zip_download_is_whole_since_nothing_is_a_link():
    folders = ("benchmarks", "builder", "docs", "examples", "scripts", "tests")
    assert [path for folder in folders for path in (ROOT / folder).rglob("*") if path.is_symlink()] == []
    assert (ROOT / "builder/dataset_card.md").read_bytes() == (ROOT / "dataset_card.md").read_bytes()
