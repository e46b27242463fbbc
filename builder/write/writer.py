"""`ShardWriter`: poses straight from a renderer, with no loose files."""

import contextlib
import itertools
import os
import threading
import time
import uuid
import weakref
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from ..errors import ConflictError, DamagedError, MissingError, NamingError, ShardError, UsageError, warn
from ..format import layouts
from ..geometry.declaration import Geometry, checked
from ..storage import local
from ..storage.local import PathLike
from . import conflicts, declaring, encoding, pose_files
from .comparing import Comparer
from .jobs import Comparison
from .pack import Layout
from .poses import NO_ID, ListedFiles, Pose, checked_id, stored_poses
from .targets.folder import FolderTarget
from .transaction import Transaction

_NAMED = ""  # Where poses wait that get their ids when they are written.


class _Spooled(NamedTuple):
    """The files of a pose that waits, one after the other in a file that the poses of its shard share."""

    spool: str
    edges: tuple[int, ...]  # Where each file starts, and where the last ends.

    def read(self, number: int) -> bytes:
        with open(self.spool, "rb") as file:
            file.seek(self.edges[number])
            return file.read(self.edges[number + 1] - self.edges[number])


@dataclass
class _Spool:
    """The poses that wait for one shard, by id or name."""

    path: str
    poses: dict[int | str, Pose] = field(default_factory=dict)

    def add(self, key: int | str, pose: Pose) -> None:
        contents = [pose.files.read(number) for number in range(len(pose.names))]
        with open(self.path, "ab") as file:
            edges = tuple(itertools.accumulate(map(len, contents), initial=file.tell()))
            file.writelines(contents)
        # Where they can, the poses share one copy of their names.
        first = next(iter(self.poses.values()), pose)
        names = first.names if first.names == pose.names else pose.names
        self.poses[key] = pose._replace(names=names, files=_Spooled(self.path, edges))


class ShardWriter:
    """Adds poses to a set, with the guarantees of `pack`. Use it as a context manager.

    Poses wait on disk, not in memory. Full shards are written as they fill, and the rest on `flush` and `close`, also
    after an exception. A writer belongs to the process that opened it; several processes may each open their own.

    Args:
        dest: A local path, hf://datasets/user/repo[@branch] or s3://bucket/prefix.
        poses_per_shard: By default, what `dest` has, or else 500.
        layout: By default, what `dest` has, or else "tree".
        split: The split to write.
        replace: Replace poses that are there with other content.
        metadata: Any JSON value, which `ShardReader.metadata` gives back.
        geometry: It is declared as soon as the written poses have all its fields.
        table: Whether to make the table of small fields. By default, a new remote set gets one.
        token: The token for the Hub.
        storage_options: The options of s3fs.

    Attributes:
        report: The counts of what has been written so far, as a `PackReport`.

    Raises:
        UsageError: An option contradicts the set.
        ConflictError: The set declares another geometry, or its folder has tars that it does not list.
        TransferError: The server refuses the write.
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
        table: bool | None = None,
        token: str | bool | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        self._change = change = Transaction(
            dest,
            split,
            poses_per_shard,
            layout,
            replace,
            table=table,
            workers=1,
            progress=False,
            token=token,
            storage_options=storage_options,
        )
        change.declare(metadata=metadata)
        self.report = change.report
        self._target = change.target
        self._geometry = geometry
        if geometry is not None:
            declaring.merged(self._target.head().root.geometry, checked(geometry), self._target.label)
        self._spools: dict[str, _Spool] = {}  # By shard.
        self._full: set[str] = set()
        self._next_flush = 0.0
        self._knows_names = False
        self._has_refused = False
        self._has_accepted = False
        self._lock = threading.RLock()
        self._owner = os.getpid()
        with contextlib.ExitStack() as stack:
            stack.enter_context(change)
            self._settings = change.settings()
            self._comparer = Comparer(self._settings.layout, change.mode, reads_bytes=self._target.local)
            with self._target.exclusive():
                self._read_head()
                paths = self._target.shard_paths(split) if isinstance(self._target, FolderTarget) else []
                self._target.check_paths(self._head, paths)
            self._closer = weakref.finalize(self, _leave, stack.pop_all(), change, self._spools, self._owner)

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
        """Add one pose, whole or not at all.

        Args:
            pose_id: A number, or a name such as "walk/7".
            files: Maps names such as "rgb/view_00.png" to their content: bytes, a path, a PIL image, an array, a dict
                of arrays or a JSON value. It is encoded by the name's extension.
            label: An integer or an array.

        Raises:
            ConflictError: The pose is there with other content. The writer can go on with other poses.
            UsageError: A value would not read back as it is, or a name cannot be stored.
        """
        self._check_process()
        try:
            pose = self._encoded(pose_id, files, label)
            with self._lock:
                if not self._closer.alive:
                    raise UsageError("This ShardWriter is closed.")
                self._add(self._identified(pose))
        except ShardError:
            self._has_refused = True
            raise

    def _add(self, pose: Pose) -> None:
        shard = _NAMED if pose.id == NO_ID else self._settings.shard_of(pose.id)
        key = str(pose.name) if shard == _NAMED else pose.id
        spool = self._spools.get(shard) or _Spool(os.path.join(self._target.staging, f"{uuid.uuid4().hex}.spool"))
        waiting = spool.poses.get(key)
        if waiting and self._is_same(pose, waiting, waiting.name is not None):
            self.report.unchanged += 1
            return
        if (self._change.split, shard) in self._change.landing.waiting:
            self._flush([])  # The pose has to be compared with those in that shard.
        self._check_stored(pose, shard)
        with local.writing(self._target.staging):
            spool.add(key, pose)
        self._spools[shard] = spool
        self._has_accepted = True
        if self._fills_shard(shard, len(spool.poses)):
            self._full.add(shard)
            if self._is_due():
                self._flush(list(self._full), defer=True)

    def _fills_shard(self, shard: str, waiting: int) -> bool:
        size = self._settings.poses_per_shard
        # Named poses take the next free ids, which need not begin a shard.
        taken = self._change.ids.lowest_free % size if shard == _NAMED else 0
        return (taken + waiting) % size == 0

    def _is_due(self) -> bool:
        """A commit rewrites the manifest, so in a large folder, shards that fill quickly land together.

        For a server, a full shard leaves the disk at once, and waits for its commit there.
        """
        if not self._target.local or time.monotonic() > self._next_flush:
            return True
        poses = sum(len(self._spools[shard].poses) for shard in self._full)
        return poses // self._settings.poses_per_shard >= len(self._shards) // 32

    def _encoded(self, pose_id: int | str, files: Mapping[str, Any], label: Any) -> Pose:
        if isinstance(pose_id, str):
            if not pose_id.strip() or not pose_id.isprintable() or pose_id.isdecimal():
                raise UsageError(f"{pose_id!r} cannot name a pose. Use a text such as 'walk/7', or a number as its id.")
            number, name = NO_ID, str(pose_id)
        else:
            number, name = checked_id(pose_id), None
        _check_file_names(pose_id, files)
        folder = name or layouts.pose_key(number)
        encoded = [(file, encoding.encode(f"{folder}/{file}", value)) for file, value in files.items()]
        if label is not None:
            encoded.append(encoding.label_file(label))
        file_names, contents = zip(*encoded, strict=True)
        pose = Pose(number, file_names, ListedFiles(contents), name)
        try:
            layouts.in_layout(pose.match, self._settings.layout)
        except NamingError as error:
            raise NamingError(f"In pose {pose_id}, {error}.") from None
        pose_files.check_name_is_free(pose)
        return pose

    def _identified(self, pose: Pose) -> Pose:
        """A named pose with its id, if the set knows that name."""
        if pose.id != NO_ID or (_NAMED in self._spools and pose.name in self._spools[_NAMED].poses):
            return pose
        if not self._knows_names:
            with self._target.exclusive():
                self._change.landing.refresh_ids(self._target.head())
            self._knows_names = True
        return self._change.ids.by_title(pose)

    def _read_head(self) -> None:
        self._head = self._target.head()
        self._shards = self._head.shards(self._change.split)
        self._knows_names = False

    def _is_same(self, pose: Pose, other: Pose, is_named: bool) -> bool:
        """A conflict is raised now, while the caller still has the pose."""
        comparison = Comparison()
        self._comparer.note(comparison, pose, pose_files.with_name_file(other), is_named)
        if comparison.other_poses:
            conflict = conflicts.other_pose(pose.name or pose.id, comparison.other_poses[pose.id])
        elif comparison.different and self._change.mode == "add":
            conflict = conflicts.other_content(self._target.split_label(self._change.split), [pose.name or pose.id])
        else:
            return bool(comparison.same)
        raise ConflictError(f"{conflict} One call of add takes all the views of a pose.")

    def _check_stored(self, pose: Pose, shard_name: str) -> None:
        def compare() -> None:
            shard = self._shards.get(shard_name)
            stored = stored_poses(shard, [pose.id]).get(pose.id) if shard else None
            if shard and stored:
                self._is_same(pose, stored, pose.id not in shard.index.unnamed)

        try:
            compare()
        except (ConflictError, DamagedError, MissingError):
            self._read_head()  # Another writer may have changed the shard.
            compare()

    def flush(self) -> None:
        """Write all poses that wait. After this, they survive even a kill. On the Hub, each flush is a commit.

        Raises:
            ConflictError: Another writer has stored other content for some poses. Those still wait.
            WriteError: The disk failed. The poses still wait.
            TransferError: The server failed. The poses still wait.
        """
        self._check_process()
        with self._lock:
            if self._closer.alive and (self._spools or not self._is_refused):
                self._flush(list(self._spools))

    @property
    def _is_refused(self) -> bool:
        """A writer whose poses were all refused stores no metadata and no geometry either."""
        return self._has_refused and not self._has_accepted

    def _flush(self, shards: list[str], defer: bool = False) -> None:
        start = time.monotonic()
        waiting = [(shard, key) for shard in shards for key in self._spools[shard].poses]
        numbers = self._change.put(self._spools[shard].poses[key] for shard, key in waiting)
        refused = self._change.commit(partial=True, defer=defer)
        for number, (shard, key) in zip(numbers, waiting, strict=True):
            if number not in refused:
                del self._spools[shard].poses[key]
        for shard in shards:
            if not self._spools[shard].poses:
                os.unlink(self._spools.pop(shard).path)
        self._full.difference_update(shards)
        self._read_head()
        if refused:
            self._has_refused = True
            self._has_accepted = bool(self.report.added or self.report.replaced or self.report.unchanged)
        if not self._change.landing.waiting:
            with contextlib.suppress(ShardError):  # A later pose may bring the missing field, and else `close` raises.
                self._declare_geometry()
        self._next_flush = time.monotonic() + max(1, 20 * (time.monotonic() - start))
        if refused:
            raise ConflictError(
                f"{next(iter(refused.values()))} The other poses were written, and {len(refused)} still wait."
            )

    def _declare_geometry(self) -> None:
        if self._geometry is None or not self._shards or self._is_refused:
            return
        merged = declaring.merged(self._head.root.geometry, self._geometry, self._target.label)
        declaring.check_fields_in(self._target, merged)
        amendments = list(self._change.landing.amendments)
        declaring.add_geometry(self._change, self._geometry)
        try:
            self._change.commit(partial=True)
        except ShardError:
            self._change.landing.amendments = amendments
            raise
        self._geometry = None

    def close(self) -> None:
        """Write all poses that wait. After a failure, such as a full disk, fix its cause and call `close` again.

        Raises:
            ShardError: As for `flush`. Or the geometry does not fit the poses, which are written all the same.
        """
        self._check_process()
        with self._lock:
            if not self._closer.alive:
                return
            try:
                self.flush()
                self._declare_geometry_or_explain()
            finally:
                if not self._spools and not self._change.poses_not_landed:
                    self._closer()

    def _declare_geometry_or_explain(self) -> None:
        try:
            self._declare_geometry()
        except ShardError as error:
            raise type(error)(f"{error} The poses are written. Declare their geometry with ps.declare.") from None


def _check_file_names(pose_id: int | str, names: Collection[str]) -> None:
    for name in names:
        is_plain = isinstance(name, str) and name.isprintable() and not {"", ".", ".."} & set(name.split("/"))
        if not is_plain or layouts.is_junk(name):
            raise UsageError(f"{name!r} cannot name a file of pose {pose_id}. Use names such as rgb/view_00.png.")
    if not any("/" in name for name in names):
        raise UsageError(f"Pose {pose_id} needs a file in a modality's folder, such as rgb/view_00.png.")


def _leave(transaction: contextlib.ExitStack, change: Transaction, spools: dict[str, _Spool], owner: int) -> None:
    if os.getpid() == owner:
        transaction.close()
        count = sum(len(spool.poses) for spool in spools.values()) + change.poses_not_landed
        if count:
            warn(f"A ShardWriter ended without a successful close(), so {count} poses were not written.")
