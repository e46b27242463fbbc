"""`ShardWriter`: poses straight from a renderer, with no loose files."""

import contextlib
import itertools
import os
import threading
import time
import uuid
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

from ..errors import ConflictError, DamagedError, MissingError, NamingError, ShardError, UsageError, warn
from ..format.manifest import Manifest
from ..geometry.declaration import Geometry, checked
from ..naming import layouts
from ..storage import local
from ..storage.local import PathLike
from . import conflicts, declaring, encoding, pose_files, staging
from .pack import Layout
from .poses import NO_ID, ListedFiles, Pose, checked_id, stored_poses
from .staging import Comparison
from .transaction import Transaction

_NAMED = ""  # Where poses wait that get their ids when they are written.


class _Spooled(NamedTuple):
    spool: str
    edges: tuple[int, ...]  # Where each file starts, and where the last ends.

    def read(self, number: int) -> bytes:
        with open(self.spool, "rb") as file:
            file.seek(self.edges[number])
            return file.read(self.edges[number + 1] - self.edges[number])


class ShardWriter:
    """Adds poses to the shards in `dest`, with the guarantees of `pack`. Use it as a context manager.

    Poses wait on disk, not in memory. Full shards are written as they fill, and the rest on `flush` and `close`, also
    after an exception. `metadata` is any JSON value, which `ShardReader.metadata` gives back. `geometry` is declared
    as soon as the written poses have all its fields. The other arguments are those of `pack`. A writer belongs to the
    process that opened it; several processes may each open their own.
    """

    def __init__(
        self,
        dest: PathLike,
        poses_per_shard: int | None = None,
        layout: Layout | None = None,
        split: str = "train",
        replace: bool = False,
        *,
        metadata: Any = None,
        geometry: Geometry | None = None,
    ) -> None:
        self._change = Transaction(dest, split, poses_per_shard, layout, replace, workers=1, progress=False)
        self._change.declare(metadata=metadata)
        self.report, self._geometry = self._change.report, geometry
        if geometry is not None:
            declaring.merged(self._change.folder, checked(geometry))
        self._waiting: dict[str, dict[int | str, Pose]] = {}  # By shard, and then by id or name.
        self._full: set[str] = set()
        self._due, self._knows_names = 0.0, False
        self._lock, self._owner = threading.RLock(), os.getpid()
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(self._change).folder
            self._settings = self._change.settings
            with folder.lock():
                folder.check_ours(folder.settled() or Manifest())
            self._look()
            self._closer = weakref.finalize(self, _leave, stack.pop_all(), self._waiting, self._owner)

    def __enter__(self) -> "ShardWriter":
        return self

    def __exit__(self, *_: object) -> None:
        if os.getpid() == self._owner:
            self.close()

    def __reduce__(self) -> NoReturn:
        raise UsageError("A ShardWriter cannot go to another process. Open one in each; they can share the folder.")

    def _check_process(self) -> None:
        if os.getpid() != self._owner:
            raise UsageError(
                "This ShardWriter belongs to the parent process. Open one in each; they can share the folder."
            )

    def add(self, pose_id: int | str, files: Mapping[str, Any], label: Any = None) -> None:
        """Add one pose, whole or not at all. `files` maps names such as "rgb/view_00.png" to their content.

        `pose_id` is a number, or a name such as "walk/7". Content is bytes, a path, a PIL image, an array, a dict of
        arrays or a JSON value, and is encoded by the name's extension. `label` is an integer or an array.
        """
        self._check_process()
        pose = self._encoded(pose_id, files, label)
        with self._lock:
            if not self._closer.alive:
                raise UsageError("This ShardWriter is closed.")
            pose = self._identified(pose)
            shard = _NAMED if pose.id == NO_ID else self._settings.shard_of(pose.id)
            key = pose.name or pose.id if shard == _NAMED else pose.id
            if self._is_waiting(pose, self._waiting.get(shard, {}).get(key)):
                self.report.unchanged += 1
                return
            self._check_stored(pose, shard)
            waiting = self._waiting.setdefault(shard, {})
            waiting[key] = self._spooled(pose, next(iter(waiting.values()), None))
            if len(waiting) % self._settings.poses_per_shard == 0:
                self._full.add(shard)
                # A commit rewrites the manifest, so in a large set, shards that fill quickly land together.
                ready = sum(len(self._waiting[each]) for each in self._full) // self._settings.poses_per_shard
                if ready >= len(self._entries) // 32 or time.monotonic() > self._due:
                    self._flush(list(self._full))

    def _encoded(self, pose_id: int | str, files: Mapping[str, Any], label: Any) -> Pose:
        named = isinstance(pose_id, str)
        if named and not (str(pose_id).strip() and str(pose_id).isprintable() and not str(pose_id).isdecimal()):
            raise UsageError(f"{pose_id!r} cannot name a pose. Use a text such as 'walk/7', or a number as its id.")
        number, title = (NO_ID, str(pose_id)) if named else (checked_id(pose_id), layouts.pose_key(int(pose_id)))
        for name in files:
            plain = isinstance(name, str) and name.isprintable() and not {"", ".", ".."} & set(name.split("/"))
            if not plain or layouts.is_junk(name):
                raise UsageError(f"{name!r} cannot name a file of pose {pose_id}. Use names such as rgb/view_00.png.")
        if not any("/" in name for name in files):
            raise UsageError(f"Pose {pose_id} needs a file in a modality's folder, such as rgb/view_00.png.")
        encoded = [(name, encoding.encode(f"{title}/{name}", value)) for name, value in files.items()]
        names, contents = zip(*encoded, *([] if label is None else [encoding.label_file(label)]), strict=True)
        pose = Pose(number, names, ListedFiles(contents), title if named else None)
        try:
            layouts.in_layout(pose.match, self._settings.layout)
        except NamingError as error:
            raise NamingError(f"In pose {pose_id}, {error}.") from None
        pose_files.check_name_is_free(pose)
        return pose

    def _identified(self, pose: Pose) -> Pose:
        if pose.id != NO_ID or pose.name in self._waiting.get(_NAMED, ()):
            return pose
        if not self._knows_names:
            with self._change.folder.lock():
                self._change.ids.refresh()
            self._knows_names = True
        return self._change.ids.by_title(pose)

    def _spooled(self, pose: Pose, earlier: Pose | None) -> Pose:
        """The poses of one shard share a spool, and where they can, one copy of their names."""
        folder = self._change.folder
        spool = earlier.files.spool if earlier else os.path.join(folder.staging, f"{uuid.uuid4().hex}.spool")  # type: ignore[attr-defined]
        contents = [pose.files.read(number) for number in range(len(pose.names))]
        with local.writing(folder.root), open(spool, "ab") as file:
            edges = tuple(itertools.accumulate(map(len, contents), initial=file.tell()))
            file.writelines(contents)
        names = earlier.names if earlier and earlier.names == pose.names else pose.names
        return pose._replace(names=names, files=_Spooled(spool, edges))

    def _look(self) -> None:
        folder = self._change.folder
        self._entries = {entry.name: folder.shard(entry) for entry in (folder.manifest() or Manifest()).shards}
        self._knows_names = False

    def _compare(self, pose: Pose, there: Pose, named: bool) -> bool:
        """Whether they are the same. A conflict is raised now, while the caller still has the pose."""
        found, there = Comparison(), pose_files.with_name_file(there)
        staging.compare_pose(pose, there, named, self._settings.layout, self._change.mode, found)
        if found.other_poses:
            conflict = conflicts.other_pose(pose.name or pose.id, found.other_poses[pose.id])
        elif found.different and self._change.mode == "add":
            conflict = conflicts.other_content(self._change.folder.path, [pose.name or pose.id])
        else:
            return bool(found.same)
        raise ConflictError(f"{conflict} One call of add takes all the views of a pose.")

    def _is_waiting(self, pose: Pose, there: Pose | None) -> bool:
        return there is not None and self._compare(pose, there, there.name is not None)

    def _check_stored(self, pose: Pose, name: str, again: bool = True) -> None:
        try:
            if (shard := self._entries.get(name)) and (there := stored_poses(shard, [pose.id]).get(pose.id)):
                self._compare(pose, there, pose.id not in shard.index.unnamed)
        except (ConflictError, DamagedError, MissingError):
            if not again:
                raise
            self._look()  # Another writer may have changed the shard.
            self._check_stored(pose, name, again=False)

    def flush(self) -> None:
        """Write all poses that wait. After this, they survive even a kill. After an error, they still wait."""
        self._check_process()
        with self._lock:
            if self._closer.alive:
                self._flush(list(self._waiting))

    def _flush(self, shards: list[str]) -> None:
        start = time.monotonic()
        waiting = [(shard, key, pose) for shard in shards for key, pose in self._waiting[shard].items()]
        self._change.put(pose for _, _, pose in waiting)
        refused = self._change.commit(partial=True)
        for at, (shard, key, pose) in enumerate(waiting):
            if at not in refused:
                del self._waiting[shard][key]
            if not self._waiting[shard]:
                del self._waiting[shard]
                os.unlink(pose.files.spool)  # type: ignore[attr-defined]
        self._full.clear()
        self._look()
        with contextlib.suppress(ShardError):  # A later pose may bring the missing field, and else `close` raises.
            self._declare()
        self._due = time.monotonic() + max(1, 20 * (time.monotonic() - start))
        if refused:
            raise ConflictError(
                f"{next(iter(refused.values()))} The other poses were written, and {len(refused)} still wait."
            )

    def _declare(self) -> None:
        folder = self._change.folder
        if self._geometry is not None and self._entries:
            declaring.declare(folder.given, declaring.merged(folder, self._geometry))
            self._geometry = None

    def close(self) -> None:
        """Write all poses that wait. After a failure, such as a full disk, fix its cause and call `close` again."""
        self._check_process()
        with self._lock:
            try:
                self.flush()
            finally:
                if not self._waiting:
                    self._closer()
            try:
                self._declare()
            except ShardError as error:
                self._geometry = None
                raise type(error)(f"{error} The poses are written. Declare their geometry with ps.declare.") from None


def _leave(transaction: contextlib.ExitStack, waiting: dict[str, dict[int | str, Pose]], owner: int) -> None:
    if os.getpid() == owner:
        transaction.close()
        if count := sum(map(len, waiting.values())):
            warn(f"A ShardWriter ended without a successful close(), so {count} poses were not written.")
