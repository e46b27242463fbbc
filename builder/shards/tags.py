"""The tags of a set, wherever it is, and the space that each holds."""

from dataclasses import replace
from typing import Any

from ..format import versions
from ..storage.source import Source
from .manifests import Version, find_root, read_tags, read_version


def tags_of(source: Source, root: str | None = None) -> dict[str, str]:
    """The revision of each tag. `root` is the folder of the root split, if that is known."""
    if source.hub:
        from ..storage import hub_store

        return hub_store.read_tags(source.hub.repo_id, source.hub.token)
    return read_tags(source.store, find_root(source.store)[0] if root is None else root)


def described_tags(source: Source, opened: Version) -> dict[str, dict[str, Any]]:
    """For each tag: its revision, its poses, and the bytes of its tars and table that the `opened` version lacks."""
    tags = tags_of(source, opened.root)
    present = _sizes(opened.manifests)
    described = {}
    for name, revision in tags.items():
        if source.hub:
            version = read_version(replace(source.hub, commit=revision), None).manifests
        else:
            version = read_version(source.store, revision).manifests
        described[name] = {
            "revision": revision,
            "poses": sum(manifest.poses for manifest in version.values()),
            "bytes": sum(size for key, size in _sizes(version).items() if key not in present),
        }
    return described


def _sizes(version: versions.Manifests) -> dict[str, int]:
    return {file.kept_path: file.size or 0 for file in versions.files_of(version).values()}
