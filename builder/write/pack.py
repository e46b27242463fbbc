"""`pack`: from a folder of renders, or from other shards, to a shard set."""

import contextlib
import os
from collections.abc import Collection, Mapping
from concurrent.futures import Executor
from dataclasses import replace as changed

from ..errors import MissingError, UsageError, abbreviate, counted, warn
from ..format import manifest as manifests
from ..naming import discover_poses, gaps, layouts, templates
from ..read.rows import Skipper, readable
from ..shards import shard_set as shard_sets
from ..shards.shard import Shard
from ..storage import local
from ..storage.local import LocalStore, PathLike
from ..storage.source import is_hub_id, locate
from ..storage.workers import Runner
from . import appending, numbering
from .appending import PackReport, Settings
from .destination import Destination
from .poses import PosesOfShards


def pack(
    src: PathLike,
    dest: PathLike,
    poses_per_shard: int | None = None,
    layout: str | None = None,
    modalities: Collection[str] | None = None,
    pattern: Mapping[str, str] | None = None,
    split: str = "train",
    replace: bool = False,
    workers: int | None = None,
    executor: Executor | None = None,
    *,
    progress: bool | None = None,
) -> PackReport:
    """Add the poses of `src` to the shards in `dest`. A pose that is there already must be the same, unless `replace`.

    `src` holds folders pose_N/{modality}/{file}, or files that `pattern` describes, or is a shard set.
    `poses_per_shard` and `layout` default to what `dest` has, and else to 500 and "tree". Shards are written by
    `workers` processes, or on `executor`.
    """
    appending.check_options(layout, poses_per_shard)
    destination, report = Destination(dest, split), PackReport()
    with Runner(workers, executor, progress) as runner:
        if pattern is None and _is_shard_set(src):
            _repack(src, destination, poses_per_shard, layout, modalities, replace, runner, report)
            return report
        findings = _find(src, destination, modalities, pattern)
        # Bad names are refused before the destination is even made.
        poses, _ = numbering.number(findings.poses, destination)
        seen = gaps.survey(findings.poses, layout or (destination.manifest() or manifests.Manifest()).layout or "tree")
        if findings.left_out:
            files = counted(len(findings.left_out), "file")
            warn(f"Left out {files} of {src} that no pose has: {abbreviate(findings.left_out)}.")
        if seen.doubt:
            warn(seen.doubt)
        if seen.gaps:
            warn(f"{'; '.join(seen.gaps_text())}. Those rows have None there. `pose-shards pack --dry-run` shows more.")
        report.junk, report.excluded, report.left_out = findings.junk, findings.excluded, findings.left_out
        with destination, contextlib.ExitStack() as stack:
            appending.adopt_older_tars(destination, runner)
            settings = appending.settings_of(destination, layout, poses_per_shard)
            if numbering.needs_names(findings.poses):
                # Two packers must not hand out the same free id.
                stack.enter_context(local.locked(os.path.join(destination.root, ".names.lock")))
                poses, prefix = numbering.number(findings.poses, destination)
                settings = changed(settings, pose_prefix=prefix)
            appending.append(destination, settings, appending.by_shard(poses, settings), replace, runner, report)
    return report


def _is_shard_set(src: PathLike) -> bool:
    path = os.path.expanduser(src)
    if not os.path.isdir(path):
        return os.path.isfile(path) or "://" in path or (is_hub_id(src) and not os.path.isdir(os.path.dirname(path)))
    _, manifest, tars = shard_sets.find_root(LocalStore(path))
    return bool(manifest or tars) and not any(map(layouts.POSE_FOLDER.fullmatch, os.listdir(path)))


def _find(
    src: PathLike,
    destination: Destination,
    modalities: Collection[str] | None,
    pattern: Mapping[str, str] | None,
) -> discover_poses.Findings:
    source = os.path.abspath(os.path.expanduser(src))
    if not os.path.isdir(source):
        raise MissingError(f"{src} is no folder. {discover_poses.EXPECTED}")
    if os.path.isdir(destination.root) and os.path.samefile(source, destination.root):
        raise UsageError(f"The shards need a folder of their own, and {src} holds the renders.")
    modalities = [modalities] if isinstance(modalities, str) else modalities
    findings = discover_poses.Findings(skipped_folder=destination.root)
    if pattern is None:
        discover_poses.find_in_folders(source, modalities, findings)
    else:
        templates.find_by_pattern(source, pattern, modalities, findings)
    if modalities is not None:
        present = set(
            pattern
            or (discover_poses.modality(name) for each in {pose.names for pose in findings.poses} for name in each)
        )
        if absent := [name for name in modalities if name not in present]:
            raise UsageError(f"No pose in {src} has the modality {abbreviate(absent)}.")
    return findings


def _source_splits(src: PathLike, destination: Destination) -> dict[str, tuple[list[Shard], manifests.Manifest]]:
    """The shards of a source set, by the split that they go to."""
    source = locate(src)
    shard_set = shard_sets.open_set(source)
    splits = shard_set.filled
    if source.store.local and source.store.label(shard_set.splits["train"].folder).rstrip("/") == destination.root:
        raise UsageError(f"{src} cannot be packed into itself. Give a new folder.")
    if destination.split != "train":
        splits = {destination.split: splits.get(destination.split) or shard_set.split("train")}
    return {
        name: (readable(split.shards, Skipper("error"), True), split.manifest or manifests.Manifest())
        for name, split in splits.items()
    }


def _repack(
    src: PathLike,
    first: Destination,
    poses_per_shard: int | None,
    layout: str | None,
    modalities: Collection[str] | None,
    replace: bool,
    runner: Runner,
    report: PackReport,
) -> None:
    for split, (shards, stored) in _source_splits(src, first).items():
        columns = {column for shard in shards for column in shard.schema}
        if absent := [name for name in modalities or () if name not in columns]:
            raise UsageError(f"No pose in {src} has the modality {abbreviate(absent)}.")
        with Destination(first.root, split) as destination:
            appending.adopt_older_tars(destination, runner)
            settings = appending.settings_of(destination, layout, poses_per_shard, _settings_like(stored))
            holders: dict[int, dict[Shard, list[int]]] = {}
            for shard in shards:
                for pose_id in shard.index.pose_ids.tolist():
                    holders.setdefault(pose_id // settings.poses_per_shard, {}).setdefault(shard, []).append(pose_id)
                if shard.entry and stored.layout and (strays := layouts.group(shard.index.names()).strays):
                    warn(f"Left out {len(strays)} files of {shard.label} that belong to no pose.")
                shard.release()
            kept = None if modalities is None else tuple(modalities)
            batches = {number: PosesOfShards(each, kept) for number, each in holders.items()}
            appending.append(destination, settings, batches, replace, runner, report)


def _settings_like(stored: manifests.Manifest) -> Settings:
    return Settings(
        stored.layout or "tree", stored.poses_per_shard or appending.DEFAULT_POSES_PER_SHARD, stored.pose_prefix
    )


def preview(
    src: PathLike,
    dest: PathLike,
    poses_per_shard: int | None = None,
    layout: str | None = None,
    modalities: Collection[str] | None = None,
    pattern: Mapping[str, str] | None = None,
    split: str = "train",
) -> str:
    """What `pack` would do, for people to read. Nothing is written."""
    appending.check_options(layout, poses_per_shard)
    destination = Destination(dest, split)
    if pattern is None and _is_shard_set(src):
        parts = []
        for name, (shards, stored) in _source_splits(src, destination).items():
            inner = Destination(dest, name)
            settings = appending.settings_of(inner, layout, poses_per_shard, _settings_like(stored))
            parts.append(_shards_text(inner, settings, [n for shard in shards for n in shard.index.pose_ids.tolist()]))
        return "\n\n".join(parts)
    findings = _find(src, destination, modalities, pattern)
    settings = appending.settings_of(destination, layout, poses_per_shard)
    poses, _ = numbering.number(findings.poses, destination)
    seen = gaps.survey(findings.poses, settings.layout)
    notes = [
        f"Orphans, which fit no pose or template and are left out: {abbreviate(findings.left_out, 20) or 'none'}",
        "Orphans, which are the only file of their view: "
        f"{abbreviate([os.path.relpath(path, src) for path in seen.orphans], 20) or 'none'}",
        f"Gaps: {'; '.join(seen.gaps_text()) or 'none'}",
        f"Skipped: {findings.junk} junk files, {findings.excluded} files of other modalities",
        *([f"Warning: {seen.doubt}"] if seen.doubt else []),
    ]
    return "\n\n".join(
        [
            gaps.matches_text(next(each for each in findings.poses if each.title == poses[0].title), poses[0].id),
            "\n".join(notes),
            _shards_text(destination, settings, [pose.id for pose in poses]),
        ]
    )


def _shards_text(destination: Destination, settings: Settings, ids: list[int]) -> str:
    batches: dict[str, list[int]] = {}
    for pose_id in sorted(ids):
        batches.setdefault(appending.shard_name(pose_id // settings.poses_per_shard), []).append(pose_id)
    lines = [
        f"{destination.prefix}{name}  {counted(len(each), 'pose')}, {each[0]} to {each[-1]}  "
        f"({'exists' if destination.has(name) else 'new'})"
        for name, each in batches.items()
    ]
    shown = lines if len(lines) <= 20 else [*lines[:18], f"and {len(lines) - 19:,} more, up to", lines[-1]]
    return "\n".join(
        [f"{counted(len(ids), 'pose')} for {counted(len(lines), 'shard')}, in the layout {settings.layout}:", *shown]
    )
