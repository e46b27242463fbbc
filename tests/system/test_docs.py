"""The manual's `sh` and `python` blocks run as they stand. `bash` marks set-up, which test_project.py and CI cover."""

import inspect
import os
import pydoc
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import pose_shards as ps

from checks import ROOT, command

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", filter(examples, PAGES), ids=lambda page: page.name)
def test_the_examples_run_and_print_what_they_say(page, hub, capsys):
    os.symlink(ROOT / "scripts", "scripts")
    if page.name != "README.md":
        assert command("demo").status == command("unpack", "data", "renders").status == 0
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    names = {}
    for language, code in examples(page):
        if language == "sh":
            done = subprocess.run(
                ["bash", "-ec", code], env=os.environ | {"PATH": path}, capture_output=True, text=True
            )
            assert done.returncode == 0, done.stderr
        else:
            exec(code, names)
            printed = capsys.readouterr().out.splitlines()
            assert set(re.findall(r"print\(.*\)  # (pose_.*)", code)) <= set(printed)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.is_file()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_reference_is_current_and_has_every_public_name():
    page = runpy.run_path(str(ROOT / "scripts/make_api_page.py"))["page"]()
    assert page == (ROOT / "docs/api.md").read_text(), "Run `make api`."
    assert set(re.findall(r"^### `(\w+)`", page, re.MULTILINE)) == set(ps.__all__) - {"__version__"}


@pytest.mark.parametrize("name", sorted(set(ps.__all__) - {"__version__", "PoseShards"}))
def test_help_shows_the_arguments_and_says_what_comes_back(name):
    public = getattr(ps, name)
    assert public.__doc__
    if not (inspect.isclass(public) and issubclass(public, BaseException)):
        signature, shown = inspect.signature(public), pydoc.render_doc(public, renderer=pydoc.plaintext)
        assert all(f"{argument}:" in shown for argument in signature.parameters)
        assert any(each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in signature.parameters.values())
        if inspect.isclass(public) and "__init__" in vars(public):
            assert list(signature.parameters) == list(inspect.signature(public.__init__).parameters)[1:]
        assert inspect.isclass(public) or signature.return_annotation is None or "Returns:" in public.__doc__
