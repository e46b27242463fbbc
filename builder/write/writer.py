"""`ShardWriter`: poses straight from a renderer, with no loose files."""

import contextlib
import functools
import itertools
import multiprocessing.util
import os
import sys
import tempfile
import threading
import time
import uuid
import weakref
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from ..errors import (
    ConflictError,
    DamagedError,
    MissingError,
    NamingError,
    ReplacedError,
    ShardError,
    UsageError,
    logger,
    warn,
)
from ..format import layouts, takes
from ..geometry.declaration import Geometry, checked
from ..storage import local
from ..storage.local import PathLike
from . import comparing, edits, merging, photos, pose_files, removed_poses
from .comparing import Comparer
from .jobs import Comparison, Job
from .options import Layout
from .photos import Exif
from .poses import NO_ID, ListedFiles, Pose, checked_id, stored_poses
from .take_sources import MOST_SEGMENT_FRAMES, ScannedTake, Take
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
    after an exception. A writer that is never closed commits as its process ends, or else makes that fail.
    A writer belongs to the process that opened it; several processes may each open their own.

    Args:
        dest: A local path, hf://datasets/user/repo[@branch] or s3://bucket/prefix.
        poses_per_shard: By default, what `dest` has, or else 500.
        layout: By default, what `dest` has, or else "webdataset" on the Hub and "tree" elsewhere.
        split: The split to write.
        replace: Replace poses that are there with other content, and bring removed ones back.
        update: Add or replace single files of poses that are there, such as predictions, and keep the rest.
        metadata: Any JSON value, which `ShardReader.metadata` gives back.
        geometry: It is declared as soon as the written poses have all its fields.
        table: Whether to make the table of small fields. By default, a new remote set gets one.
        private: As for `pack`, like `allow_gps` and `exif`.
        token: The token for the Hub.
        storage_options: The options of s3fs.

    Attributes:
        report: The counts of what has been written so far, as a `PackReport`.

    Raises:
        UsageError: An option contradicts the set.
        ConflictError: The set declares another geometry, or its folder has tars that it does not list.
        TransferError: The server refuses the write.
    """

    _open: contextlib.ExitStack | None = None  # It holds the transaction until the writer is closed.

    def __init__(
        self,
        dest: PathLike,
        poses_per_shard: int | None = None,
        layout: Layout | None = None,
        split: str = "train",
        replace: bool = False,
        *,
        update: bool = False,
        metadata: Any = None,
        geometry: Geometry | None = None,
        table: bool | None = None,
        private: bool | None = None,
        allow_gps: bool = False,
        exif: Exif = None,
        token: str | bool | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        self._change = change = Transaction(
            dest,
            split,
            exif,
            poses_per_shard=poses_per_shard,
            layout=layout,
            replace=replace,
            update=update,
            private=private,
            allow_gps=allow_gps,
            table=table,
            workers=1,
            progress=False,
            token=token,
            storage_options=storage_options,
        )
        if metadata is not None:
            merging.set_metadata(change, metadata, split)
        self.report = change.report
        self._target = change.target
        self._geometry = geometry
        if geometry is not None:
            merging.merged_geometry(change.head.root.geometry, checked(geometry), self._target.label)
            if not update:
                merging.check_older_poses(change.head, geometry, self._target.label)
        self._exif = exif
        self._was_closed = False
        self._is_flushed = False  # Whether nothing was added since the last `flush`.
        self._spools: dict[str, _Spool] = {}  # By shard.
        self._full: set[str] = set()
        self._holds_takes: bool | None = None
        self._waiting_takes: dict[str, int] = {}  # The frames of each.
        self._next_flush = 0.0
        self._has_refused = False
        self._has_accepted = False
        self._lock = threading.RLock()
        self._owner = os.getpid()
        with contextlib.ExitStack() as stack:
            stack.enter_context(change)
            self._settings = change.settings()
            self._comparer = Comparer(self._settings.layout, change.mode, reads_bytes=self._target.local)
            with self._target.exclusive():
                self._target.check_paths(change.read_head(), self._target.shard_paths(split))
            self._photo_rules = change.photo_rules
            self._open = stack.pop_all()
        _watch_for_exit(self)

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
                self._check_open(holds_takes=False)
                self._add(self._identified(pose))
        except ShardError:
            self._has_refused = True
            raise

    def add_take(
        self,
        name: str,
        videos: Mapping[str, PathLike] | None = None,
        per_frame: Mapping[str, Any] | None = None,
        constant: Mapping[str, Any] | None = None,
        *,
        offsets: Mapping[str, int] | None = None,
        frames: int | None = None,
        reencode: int | None = None,
    ) -> None:
        """Add one recording, whole or not at all. Readers get a pose for each frame, named like walk/7.

        The packets of the videos are copied. It needs the extra `video`. With `update`, these files are added to those
        of the stored take, or replace them.

        Args:
            name: The take's name, such as "walk".
            videos: Maps a column and a view, such as "rgb/cam0", to the path of a video.
            per_frame: Maps file names to values with an item for each frame: a dict of arrays for .npz, an array for
                .npy, or a list for .json.
            constant: Files that hold for all frames, such as a calibration, as `add` takes them.
            offsets: For the names of videos and per-frame files, their frame at which the take starts. With it, they
                may differ in length, and the take ends with the shortest. `{}` says that all start together.
            frames: Keep only so many frames.
            reencode: Encode the videos again, with loss, with a keyframe after each so many frames.

        Raises:
            DecodeError: A video is damaged, changes its size, or has frames that cannot be proved.
            UsageError: The lengths differ, a name cannot be stored, or the set holds single poses.
            ConflictError: The take is there with other content.
        """
        self._check_process()
        try:
            take = Take(name, videos or {}, per_frame or {}, constant or {}, offsets, frames, reencode)
            _check_file_names(name, take.file_names, needs_view=self._change.mode != "update")
            with self._lock:
                self._check_open(holds_takes=True)
                with local.writing(self._target.staging):
                    folder = tempfile.TemporaryDirectory(dir=self._target.staging)
                with folder:
                    self._add_take(name, ScannedTake(take, folder.name))
        except ShardError:
            self._has_refused = True
            raise

    def _check_open(self, holds_takes: bool) -> None:
        if self._open is None:
            raise UsageError("This ShardWriter is closed.")
        if self._holds_takes is None or not self._has_accepted:
            head = self._change.head
            self._holds_takes = head.has_takes if head.has_poses else holds_takes
        if self._holds_takes and not holds_takes:
            raise UsageError(
                f"{self._target.label} holds takes, which are written whole. Give add_take the values of all frames as "
                "per_frame. Single poses need a set of their own, which ps.concat can mix in."
            )
        if holds_takes and not self._holds_takes:
            raise UsageError(f"{self._target.label} holds single poses. {takes.KEEP_APART}.")

    def _add_take(self, name: str, take: ScannedTake) -> None:
        change = self._change
        stored = change.segments_of(name)
        if name in self._waiting_takes and not (change.mode == "update" and stored):
            self._flush(list(self._spools))
            stored = change.segments_of(name)
        if change.mode == "update" and stored:
            spans = sorted((segment.span for segment in stored.values()), key=min)
            take.length(stored=spans[-1].stop)
        else:
            spans = take.spans(take.length(None), min(2 * self._settings.poses_per_shard, MOST_SEGMENT_FRAMES))
        # An interrupted write has left some of the same segments. Any other means another recording.
        outdated = [pose_id for pose_id, segment in stored.items() if segment.span not in spans]
        if outdated and change.mode != "replace":
            raise comparing.other_take(self._target.split_label(change.split), name)

        if change.poses_not_committed and stored:
            self._flush([])  # Each segment has to be compared with what is in its shard.
        before = {shard: dict(spool.poses) for shard, spool in self._spools.items()}
        try:
            for pose in take.segments(spans):
                self._spool(self._identified(self._checked(pose)))
        except BaseException:
            for shard in list(self._spools):
                self._spools[shard].poses = before.get(shard, {})
                if shard not in before:
                    os.unlink(self._spools.pop(shard).path)
            raise
        self._waiting_takes[name] = spans[-1].stop
        if outdated:
            change.delete(outdated)
        if outdated or sum(self._waiting_takes.values()) >= self._settings.poses_per_shard:
            self._flush(list(self._spools), defer=not outdated)

    def _add(self, pose: Pose) -> None:
        shard = self._spool(pose)
        if shard is not None and self._fills_shard(shard, len(self._spools[shard].poses)):
            self._full.add(shard)
            if self._is_due():
                self._flush(list(self._full), defer=True)

    def _spool(self, pose: Pose) -> str | None:
        """Put a pose among those that wait, and return their shard. Returns None if it waits already."""
        self._was_closed = self._is_flushed = False
        shard = _NAMED if pose.id == NO_ID else self._settings.shard_of(pose.id)
        key = str(pose.name) if shard == _NAMED else pose.id
        spool = self._spools.get(shard) or _Spool(os.path.join(self._target.staging, f"{uuid.uuid4().hex}.spool"))
        waiting = spool.poses.get(key)
        if waiting and self._change.mode == "update":
            pose = pose_files.joined(waiting, pose)  # Predictions often come view by view.
        elif waiting and self._is_same(pose, waiting, waiting.name is not None):
            self.report.unchanged += 1
            return None
        if self._change.is_pending(shard):
            self._flush([])  # The pose has to be compared with those in that shard.
        self._check_stored(pose, shard)
        with local.writing(self._target.staging):
            spool.add(key, pose)
        self._spools[shard] = spool
        self._has_accepted = True
        return shard

    def _fills_shard(self, shard: str, waiting: int) -> bool:
        size = self._settings.poses_per_shard
        # Named poses take the next free ids, which need not begin a shard.
        taken = self._change.lowest_free_id % size if shard == _NAMED else 0
        return (taken + waiting) % size == 0

    def _is_due(self) -> bool:
        """A commit rewrites the manifest, so in a large folder, shards that fill quickly are committed together.

        For a server, a full shard leaves the disk at once, and waits for its commit there.
        """
        if not self._target.local or time.monotonic() > self._next_flush:
            return True
        poses = sum(len(self._spools[shard].poses) for shard in self._full)
        return (
            poses // self._settings.poses_per_shard >= len(self._change.head.manifest(self._change.split).shards) // 32
        )

    def _encoded(self, pose_id: int | str, files: Mapping[str, Any], label: Any) -> Pose:
        if isinstance(pose_id, str):
            if not pose_id.strip() or not pose_id.isprintable() or pose_id.isdecimal():
                raise UsageError(f"{pose_id!r} cannot name a pose. Use a text such as 'walk/7', or a number as its id.")
            number, name = NO_ID, str(pose_id)
        else:
            number, name = checked_id(pose_id), None
        _check_file_names(pose_id, files, needs_view=self._change.mode != "update")
        folder = name or layouts.pose_key(number)
        encoded = [(file, pose_files.encode(f"{folder}/{file}", value)) for file, value in files.items()]
        if label is not None:
            encoded.append(pose_files.label_file(label))
        file_names, contents = zip(*encoded, strict=True)
        return self._checked(Pose(number, file_names, ListedFiles(contents), name))

    def _checked(self, pose: Pose) -> Pose:
        if self._change.mode == "update":
            folder = pose.name or layouts.pose_key(pose.id)
            for number, file in enumerate(pose.names):  # The files are matched to the stored views later.
                data = pose.files.read(number)
                self._photo_rules.check(f"{folder}/{file}", data, layouts.extension(file), has_labels=False)
            return pose
        try:
            layouts.in_layout(pose.match, self._settings.layout)
        except NamingError as error:
            raise NamingError(f"In pose {pose.name or pose.id}, {error}.") from None
        pose_files.check_name_is_free(pose)
        pose = photos.upright(pose) if self._exif == "upright" else pose
        self._photo_rules.check_pose(pose)
        return pose

    def _identified(self, pose: Pose) -> Pose:
        """A named pose with its id, if the set knows that name."""
        if pose.id != NO_ID or (_NAMED in self._spools and pose.name in self._spools[_NAMED].poses):
            return pose
        return self._change.identified(pose)

    def _is_same(self, pose: Pose, other: Pose, is_named: bool) -> bool:
        """A conflict is raised now, while the caller still has the pose."""
        comparison = Comparison()
        self._comparer.note(comparison, pose, pose_files.with_name_file(other), is_named)
        if comparison.other_poses:
            conflict = comparing.other_pose(pose.name or pose.id, comparison.other_poses[pose.id])
        elif comparison.different and self._change.mode == "add":
            conflict = comparing.other_content(self._target.split_label(self._change.split), [pose])
        else:
            return bool(comparison.same)
        if pose.frames:
            raise conflict
        raise ConflictError(f"{conflict} One call of add takes all the views of a pose.")

    def _check_stored(self, pose: Pose, shard_name: str) -> None:
        try:
            self._compare_with_head(pose, shard_name)
        except (ConflictError, DamagedError, MissingError, UsageError):
            self._change.read_head()  # Another writer may have changed the shard.
            with contextlib.suppress(ReplacedError):  # It has happened again. The commit compares the pose too.
                self._compare_with_head(pose, shard_name)

    def _compare_with_head(self, pose: Pose, shard_name: str) -> None:
        head, split, mode = self._change.head, self._change.split, self._change.mode
        shard = head.shards(split).get(shard_name)
        try:
            stored = stored_poses(shard, [pose.id]).get(pose.id) if shard else None
        except DamagedError:
            if mode != "replace":
                raise
            return  # The commit mends the index.
        if shard and stored and self._is_same(pose, stored, pose.id not in shard.index.unnamed):
            return
        job = Job(split, shard_name, None, self._settings.layout, mode, [pose])
        if mode == "update" and not stored:
            comparing.refuse_half_poses([job], head.manifest(split).schema, self._target.split_label(split))
        elif mode != "update" and pose.id != NO_ID:
            size = self._settings.poses_per_shard
            for error in removed_poses.in_other_splits(head, [job], size, self._target.label).values():
                raise error
            if head.manifest(split).lacks_record_of(pose.id) and mode == "add":
                comparing.removed_among(head, {0: (split, pose)}, mode, self._target.label)

    def flush(self) -> None:
        """Write all poses that wait. After this, they survive even a kill. On the Hub, each flush is a commit.

        Raises:
            ConflictError: Another writer has stored other content for some poses. Those still wait.
            WriteError: The disk failed. The poses still wait.
            TransferError: The server failed. The poses still wait.
        """
        self._check_process()
        with self._lock:
            if self._open and (self._spools or not self._is_refused):
                self._flush(list(self._spools))
                self._is_flushed = True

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
        if not self._spools:
            self._waiting_takes.clear()
        if refused:
            self._has_refused = True
            self._has_accepted = bool(self.report.added or self.report.replaced or self.report.unchanged)
        if not self._change.poses_not_committed:
            with contextlib.suppress(ShardError):  # A later pose may bring the missing field, and else `close` raises.
                self._declare_geometry()
        self._next_flush = time.monotonic() + max(1, 20 * (time.monotonic() - start))
        if refused:
            raise ConflictError(
                f"{next(iter(refused.values()))} The other poses were written, and {len(refused)} still wait."
            )

    def _declare_geometry(self) -> None:
        head = self._change.head
        if self._geometry is None or not head.manifest(self._change.split).shards or self._is_refused:
            return
        merged = merging.merged_geometry(head.root.geometry, self._geometry, self._target.label)
        if not head.root.geometry or merged != Geometry.from_dict(head.root.geometry):
            edits.check_fields_in(self._target, merged)
            amendment = merging.add_geometry(self._change, self._geometry)
            try:
                self._change.commit(partial=True)
            finally:
                self._change.withdraw(amendment)
        self._geometry = None

    def close(self) -> None:
        """Write all poses that wait. After a failure, such as a full disk, fix its cause and call `close` again.

        Raises:
            ShardError: As for `flush`. Or the geometry does not fit the poses, which are written all the same.
        """
        self._check_process()
        with self._lock:
            if self._open is None:
                return
            self._was_closed = True
            try:
                if not self._is_flushed:
                    self.flush()
                self._declare_geometry_or_explain()
            finally:
                if not self._waiting_poses:
                    self._release()

    @property
    def _waiting_poses(self) -> int:
        return sum(len(spool.poses) for spool in self._spools.values()) + self._change.poses_not_committed

    def _release(self) -> None:
        stack, self._open = self._open, None
        if stack:
            stack.close()

    def __del__(self) -> None:
        self._end_unclosed()

    def _end_unclosed(self) -> None:
        """Commit as a file's buffer is flushed. Nobody can catch an error here, so it makes the process fail."""
        if self._open is None or os.getpid() != self._owner:
            return
        if self._was_closed:  # The caller has had the error.
            self._release()
            warn(f"A ShardWriter ended without a successful close(), so {self._waiting_poses} poses were not written.")
            return
        try:
            self.close()
        except Exception as error:
            _exit_failures.append(error)
            logger.error("A ShardWriter was not closed, and %d poses are lost: %s", self._waiting_poses, error)
        finally:
            self._release()

    def _flush_unclosed(self) -> None:
        if self._open and os.getpid() == self._owner and not self._was_closed:
            with contextlib.suppress(Exception):  # `_end_unclosed` tries again, and reports it.
                self.flush()

    def _declare_geometry_or_explain(self) -> None:
        try:
            self._declare_geometry()
        except ShardError as error:
            raise type(error)(f"{error} The poses are written. Declare their geometry with ps.declare.") from None


def _check_file_names(pose_id: int | str, names: Collection[str], needs_view: bool) -> None:
    for name in names:
        is_plain = isinstance(name, str) and name.isprintable() and not {"", ".", ".."} & set(name.split("/"))
        if not is_plain or layouts.is_junk(name):
            raise UsageError(f"{name!r} cannot name a file of pose {pose_id}. Use names such as rgb/view_00.png.")
    if not names or (needs_view and not any("/" in name for name in names)):
        raise UsageError(f"Pose {pose_id} needs a file in a modality's folder, such as rgb/view_00.png.")


_writers: "weakref.WeakSet[ShardWriter]" = weakref.WeakSet()
_exit_failures: list[Exception] = []


def _watch_for_exit(writer: ShardWriter) -> None:
    _writers.add(writer)
    _register_exit_hooks(os.getpid())


@functools.cache
def _register_exit_hooks(process: int) -> None:
    _exit_failures.clear()  # A forked child has inherited those of its parent.
    # Uploads need thread pools, which end before `atexit` runs. No public hook runs earlier than that.
    import concurrent.futures.thread  # noqa: F401  Hooks run in reverse order, so its own must be there first.

    threading._register_atexit(_flush_all)  # type: ignore[attr-defined]
    # Unlike `atexit`, this also runs in a child of `multiprocessing`.
    multiprocessing.util.Finalize(None, _end_all, exitpriority=100)


def _flush_all() -> None:
    for writer in list(_writers):
        writer._flush_unclosed()


def _end_all() -> None:
    for writer in list(_writers):
        writer._end_unclosed()
    if _exit_failures:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
