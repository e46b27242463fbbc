"""The code on a card, which a stranger can paste as it is."""

import importlib.metadata
import json
import shlex
from urllib.parse import urlsplit

from ...format.manifest import folder_of
from .metadata import Subject

# Any other host may be one inside the author's organisation, which a card must not name.
_PUBLIC_HOSTS = ("github.com", "gitlab.com", "codeberg.org", "bitbucket.org", "huggingface.co")


def install_line() -> str:
    """The package is not on PyPI, so the line names the git URL that this copy came from, or else a clone."""
    try:
        origin = json.loads(importlib.metadata.distribution("pose-shards").read_text("direct_url.json") or "{}")
    except importlib.metadata.PackageNotFoundError:
        origin = {}
    url = urlsplit(origin.get("url", ""))
    if origin.get("vcs_info", {}).get("vcs") == "git" and url.scheme == "https" and url.hostname in _PUBLIC_HOSTS:
        return f"pip install {shlex.quote(f'pose-shards @ git+https://{url.hostname}{url.path}')}"
    return "pip install ./pose-shards  # A clone of its git repository. It is not on PyPI."


def _quoted(text: str) -> str:
    """A Python string that cannot end the block of code around it."""
    return json.dumps(text, ensure_ascii=False).replace("`", "\\x60").replace("<", "\\x3c")


def _load_arguments(subject: Subject) -> str:
    arguments = f"{_quoted(subject.address.name)}, split={_quoted(subject.first_split)}, streaming=True"
    if subject.address.revision:
        arguments += f", revision={_quoted(subject.address.revision)}"
    return arguments


def with_pose_shards(subject: Subject) -> str:
    return f"import pose_shards as ps\n\nds = ps.load_dataset({_load_arguments(subject)})"


def with_datasets(subject: Subject) -> str:
    return f"import datasets\n\nds = datasets.load_dataset({_load_arguments(subject)})"


def with_webdataset(subject: Subject) -> str | None:
    """It takes the tars from the manifest, which lists exactly those of one version."""
    address = subject.address
    folder = folder_of(subject.first_split)
    name = 'shard.get("stored_at", shard["name"])'
    if folder:
        name = f"{_quoted(folder)} + {name}"
    if address.on_hub:
        return f"""import json

import fsspec
import webdataset

# fsspec sends your login, which a private or gated set needs.
webdataset.gopen_schemes["hf"] = lambda url, *_, **__: fsspec.open(url).open()
root = {_quoted(address.url + "/")}
with fsspec.open(root + {_quoted(folder + "manifest.json")}) as file:
    shards = json.load(file)["shards"]
samples = webdataset.WebDataset([root + {name} for shard in shards], shardshuffle=False)"""
    if "://" in address.name:
        return None  # For a bucket, webdataset needs a command of the reader's choice.
    return f"""import json

import webdataset

root = {_quoted(address.name + "/")}
with open(root + {_quoted(folder + "manifest.json")}) as file:
    shards = json.load(file)["shards"]
samples = webdataset.WebDataset([root + {name} for shard in shards], shardshuffle=False)"""


def with_pandas(subject: Subject) -> str:
    """Part by part, since a field can be in some parts only."""
    root = subject.address.url
    return f"""import fsspec
import pandas

with fsspec.open_files({_quoted(f"{root}/{folder_of(subject.first_split)}table/*.parquet")}) as parts:
    table = pandas.concat(map(pandas.read_parquet, parts), ignore_index=True)"""
