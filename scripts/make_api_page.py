"""Write docs/api.md from the docstrings, with griffe2md: python scripts/make_api_page.py"""

import re
import textwrap
from pathlib import Path
from typing import Any

import griffe
import griffe2md

import pose_shards

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
INTRO = """# API reference

These are all public names of `import pose_shards as ps`. `help(ps.pack)` shows the same text. Every error that is
listed is a `ShardError`, and each call that reads or writes a set can also raise those of
[Reliability](reliability.md#errors). `make api` writes this page from the docstrings.
"""
STYLE: Any = {
    "heading_level": 3,
    "line_length": 10_000,  # Then no formatter is called, whose output would depend on what is installed.
    "members_order": "source",
    "inherited_members": False,
    "show_bases": False,
    "show_if_no_docstring": False,
    "show_object_full_path": False,
    "show_root_full_path": False,
    "show_root_members_full_path": False,
    "summary": False,
}
# The title of each section, by the package that a name comes from.
SECTIONS = {
    "Writing and publishing": ("write",),
    "Reading": ("read", "storage", "pose_shards"),
    "Loading for training": ("loading",),
    "Geometry": ("geometry",),
    "Inspecting": ("tools",),
    "Importing and exporting": ("convert",),
    "Calls of older scripts": ("compat",),
    "Errors": ("errors",),
}


def page() -> str:
    loader = griffe.GriffeLoader(docstring_parser="google", docstring_options={"warnings": False})
    loader.load("pose_shards_builder")
    module = loader.load("pose_shards")
    names = sorted((name for name in pose_shards.__all__ if not name.startswith("_")), key=str.lower)
    index = []
    sections = []
    for title, packages in SECTIONS.items():
        own = [name for name in names if _package_of(name) in packages]
        index.append(f"| {title} | {', '.join(f'[`{name}`](#{name.lower()})' for name in own)} |")
        sections.append(f"## {title}")
        sections += [griffe2md.render_object_docs(module[name], STYLE, format_md=True) for name in own]
    body = re.sub(r"\[([\w.*]+)\]\(#[^)]*\)", r"\1", "\n\n".join(sections))  # These links would lead nowhere.
    body = re.sub(r"```python\n(.*)\n```", _wrapped_signature, body)
    text = "\n\n".join([INTRO, "\n".join(["| topic | names |", "|---|---|", *index]), body])
    return re.sub(r"\n{3,}", "\n\n", text)


def _wrapped_signature(block: re.Match[str]) -> str:
    signature = textwrap.fill(block[1], 100, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)
    return f"```text\n{signature}\n```"


def _package_of(name: str) -> str:
    module: str = getattr(pose_shards, name).__module__
    return module.removeprefix("pose_shards_builder.").partition(".")[0]


if __name__ == "__main__":
    PAGE.write_text(page())
