"""The code on a card, which a stranger can paste as it is."""

import importlib.metadata
import json
import shlex
from urllib.parse import urlsplit

from ...format.manifest import folder_of
from .subject import Subject


def install_line() -> str:
    """The package is not on PyPI, so the line names the git URL that this copy came from, or else a clone."""
    try:
        origin = json.loads(importlib.metadata.distribution("pose-shards").read_text("direct_url.json") or "{}")
    except importlib.metadata.PackageNotFoundError:
        origin = {}
    url = urlsplit(origin.get("url", ""))
    if origin.get("vcs_info", {}).get("vcs") == "git" and url.scheme == "https":
        host = url.netloc.rpartition("@")[2]  # A login must not reach the card.
        return f"pip install {shlex.quote(f'pose-shards @ git+https://{host}{url.path}')}"
    return "pip install ./pose-shards  # A clone of its git repository. It is not on PyPI."


def _quoted(text: str) -> str:
    """A Python string that cannot end the block of code around it."""
    return json.dumps(text, ensure_ascii=False).replace("`", "\\x60").replace("<", "\\x3c")


def _load_arguments(subject: Subject) -> str:
    arguments = f"{_quoted(subject.address.source)}, split={_quoted(subject.first_split)}, streaming=True"
    if subject.address.branch:
        arguments += f", revision={_quoted(subject.address.branch)}"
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
        branch = f', "revision": {_quoted(address.branch)}' if address.branch else ""
        return f"""import json

import webdataset
from huggingface_hub import hf_hub_download, hf_hub_url

repo = {{"repo_id": {_quoted(address.source)}, "repo_type": "dataset"{branch}}}
with open(hf_hub_download(filename={_quoted(folder + "manifest.json")}, **repo)) as file:
    shards = json.load(file)["shards"]
urls = [hf_hub_url(filename={name}, **repo) for shard in shards]
samples = webdataset.WebDataset(urls, shardshuffle=False)"""
    if "://" in address.source:
        return None  # For a bucket, webdataset needs a command of the reader's choice.
    return f"""import json

import webdataset

root = {_quoted(address.source + "/")}
with open(root + {_quoted(folder + "manifest.json")}) as file:
    shards = json.load(file)["shards"]
samples = webdataset.WebDataset([root + {name} for shard in shards], shardshuffle=False)"""


def with_pandas(subject: Subject) -> str:
    """Part by part, since a field can be in some parts only."""
    address = subject.address
    root = address.source
    if address.on_hub:
        root = f"hf://datasets/{root}"
    if address.branch:
        root += "@" + address.branch.replace("/", "%2F")
    return f"""import fsspec
import pandas

with fsspec.open_files({_quoted(f"{root}/{folder_of(subject.first_split)}table/*.parquet")}) as parts:
    table = pandas.concat(map(pandas.read_parquet, parts), ignore_index=True)"""
