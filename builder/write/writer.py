"""`ShardWriter`: poses straight from a renderer, with no loose files."""

import contextlib
import itertools
import os
import threading
import weakref
from collections.abc import Mapping
from typing import Any

from ..errors import ConflictError, DamagedError, MissingError, NamingError, UsageError, warn
from ..format.manifest import Manifest
from ..naming import layouts
from ..storage import local
from ..storage.local import PathLike
from ..storage.workers import Runner
from . import appending, staging
from .destination import Destination
from .poses import HeldPose, Pose, SpooledPose, StoredPose, checked_id, encode, label_file, stored_poses


class ShardWriter:
    """Adds poses to the shards in `dest`, with the guarantees of `pack`. Use it as a context manager.

    Poses wait in a spool on disk, not in memory. A shard is written when it is full, and the rest on `flush` and
    `close`, also after an exception. The other arguments are those of `pack`.
    """

    def __init__(
        self,
        dest: PathLike,
        poses_per_shard: int | None = None,
        layout: str | None = None,
        split: str = "train",
        replace: bool = False,
    ) -> None:
        appending.check_options(layout, poses_per_shard)
        self.report = appending.PackReport()
        self._replace, self._runner = replace, Runner(1, None, False)
        self._waiting: dict[int, dict[int, SpooledPose]] = {}  # By shard number and pose id.
        self._stored: tuple[str, dict[int, StoredPose]] = ("", {})  # The poses of the shard that was last looked at.
        self._lock = threading.RLock()
        with contextlib.ExitStack() as stack:
            self._destination = stack.enter_context(Destination(dest, split))
            appending.adopt_older_tars(self._destination, self._runner)
            self._settings = appending.settings_of(self._destination, layout, poses_per_shard)
            self._look()
            self._closer = weakref.finalize(self, _leave, stack.pop_all(), self._waiting, os.getpid())

    def __enter__(self) -> "ShardWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def add(self, pose_id: int, files: Mapping[str, Any], label: Any = None) -> None:
        """Add one pose, whole or not at all. `files` maps names such as "rgb/view_00.png" to their content.

        Content is bytes, a path, a PIL image, an array, a dict of arrays or a JSON value, and is encoded by the name's
        extension. `label` is an integer or an array.
        """
        pose = self._encoded(checked_id(pose_id), files, label)
        number = pose.id // self._settings.poses_per_shard
        with self._lock:
            if not self._closer.alive:
                raise UsageError("This ShardWriter is closed.")
            if self._is_there(pose, number):
                self.report.unchanged += 1
                return
            spool = os.path.join(self._destination.staging, f"{number}.spool")
            with local.writing(self._destination.root), open(spool, "ab") as file:
                edges = tuple(itertools.accumulate(map(len, pose.files), initial=file.tell()))
                file.writelines(pose.files)
            waiting = self._waiting.setdefault(number, {})
            same_names = next(
                (each.names for each in itertools.islice(waiting.values(), 1) if each.names == pose.names), pose.names
            )
            waiting[pose.id] = SpooledPose(pose.id, same_names, spool, edges)
            if len(waiting) == self._settings.poses_per_shard:
                self._flush([number])

    def _encoded(self, pose_id: int, files: Mapping[str, Any], label: Any) -> HeldPose:
        for name in files:
            plain = isinstance(name, str) and name.isprintable() and not {"", ".", ".."} & set(name.split("/"))
            if not plain or layouts.is_junk(name):
                raise UsageError(f"{name!r} cannot name a file of pose {pose_id}. Use names such as rgb/view_00.png.")
        if not any("/" in name for name in files):
            raise UsageError(f"Pose {pose_id} needs a file in a modality's folder, such as rgb/view_00.png.")
        encoded = [(name, encode(f"{layouts.pose_key(pose_id)}/{name}", value)) for name, value in files.items()]
        encoded += [] if label is None else [label_file(label)]
        pose = HeldPose(pose_id, tuple(name for name, _ in encoded), [data for _, data in encoded])
        try:
            layouts.in_layout(layouts.match_pose(pose.names), self._settings.layout)
        except NamingError as error:
            raise NamingError(f"In pose {pose_id}, {error}.") from None
        return pose

    def _look(self) -> None:
        self._entries = {entry.name: entry for entry in (self._destination.manifest() or Manifest()).shards}

    def _is_there(self, pose: Pose, number: int) -> bool:
        """A conflict is raised now, while the caller still has the pose."""
        try:
            return self._matches(pose, number)
        except (DamagedError, MissingError):
            self._look()  # Another writer may have replaced the shard.
            return self._matches(pose, number)

    def _matches(self, pose: Pose, number: int) -> bool:
        there: Pose | None = self._waiting.get(number, {}).get(pose.id)
        if there is None and (entry := self._entries.get(appending.shard_name(number))):
            if self._stored[0] != entry.sha256:
                self._stored = entry.sha256, stored_poses(self._destination.shard(entry))[0]
            there = self._stored[1].get(pose.id)
        if there is None or staging.is_same(pose, there, self._settings.layout, self._replace):
            return there is not None
        if not self._replace:
            conflict = staging.conflict(self._destination.folder, [pose.id])
            raise ConflictError(f"{conflict} One call of add takes all the views of a pose.")
        return False

    def flush(self) -> None:
        """Write all poses that wait. After this, they survive even a kill."""
        with self._lock:
            self._flush(list(self._waiting))

    def _flush(self, numbers: list[int]) -> None:
        conflicts = self._write([pose for number in numbers for pose in self._waiting[number].values()])
        for number in numbers:
            del self._waiting[number]
            os.unlink(os.path.join(self._destination.staging, f"{number}.spool"))
        self._look()
        if conflicts:
            raise ConflictError(f"{conflicts[0]} All but {len(conflicts)} of the poses were written.")

    def _write(self, poses: list[SpooledPose]) -> list[ConflictError]:
        """If another writer has taken an id meanwhile, halve the poses until all others have landed."""
        if not poses:
            return []
        try:
            batches = appending.by_shard(poses, self._settings)
            appending.append(self._destination, self._settings, batches, self._replace, self._runner, self.report)
        except ConflictError as error:
            return (
                [error]
                if len(poses) == 1
                else self._write(poses[: len(poses) // 2]) + self._write(poses[len(poses) // 2 :])
            )
        return []

    def close(self) -> None:
        """Write all poses that wait. After a failure, such as a full disk, `close` can be called again."""
        with self._lock:
            try:
                self.flush()
            finally:
                if not self._waiting:
                    self._closer()


def _leave(destination: contextlib.ExitStack, waiting: dict[int, dict[int, SpooledPose]], owner: int) -> None:
    if os.getpid() == owner:
        destination.close()
        if waiting:
            warn(
                f"A ShardWriter ended without a successful close(), so {sum(map(len, waiting.values()))} poses were "
                "not written."
            )
