"""`Target`: a place that holds a set, and takes it from one whole version to the next."""

import collections
import contextlib
import getpass
import os
import random
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from ...errors import ConflictError, MissingError, TransferError, UsageError, WriteError, abbreviate
from ...format import manifest as manifests
from ...format.manifest import Entry, folder_of
from ...format.versions import ListedFile, Manifests
from ...shards.indexed_shard import IndexedShard
from ...shards.shard import Shard
from ...shards.snapshot import Snapshot, holds_own_set
from ...storage import local, locks, retry
from ...storage.address import Address
from ...storage.locks import OwnedFolder
from ...storage.source import Source
from ...storage.store import NewFile
from ..card import documents
from ..card.documents import Contribution

_LONGEST_BACKOFF = 5.0
_MOST_ATTEMPTS = 200
_SLOWEST_COMMIT = 10.0


Uploader = Callable[[Sequence[NewFile]], list[NewFile]]


@dataclass(frozen=True)
class Change:
    """The next version. A file that it lists is in the head, in `files`, or in `origin`."""

    manifests: Manifests
    message: str
    files: Sequence[NewFile] = ()
    origin: Snapshot | None = None  # An earlier version, for a restore.
    restored: Sequence[ListedFile] = ()  # The files that must come back from it.
    brought: Contribution = field(default_factory=Contribution)
    appended_to: Collection[str | None] = ()  # The sha256 of each tar that is replaced only to add poses.

    def is_empty_for(self, head: Snapshot) -> bool:
        return self.manifests == head.manifests and not self.files and not self.restored


class Target(ABC):
    """Making one, and reading its head, changes nothing. As a context manager, it can be written to."""

    local = False
    new_layout: str | None = None  # The layout that a new set gets here, wherever its poses come from.
    shows_sheet = False
    shards_a_commit: int | None = None  # Where commits are rationed: how many shards are worth one.
    commits_to_back_off = 2.0  # After a collision, a writer waits for up to the time of so many commits.
    commit_seconds = 0.0  # How long the last one took.

    def __init__(self, label: str, staging: OwnedFolder) -> None:
        self.label = label
        self._staging = staging
        self.staging = self._staging.path  # A local folder for files on their way.

    @abstractmethod
    def __enter__(self) -> "Target": ...

    @abstractmethod
    def __exit__(self, *error: object) -> None: ...

    def split_label(self, split: str) -> str:
        return self.label if split == "train" else f"{self.label}/{split}"

    def finish_interrupted_write(self) -> None:  # noqa: B027
        """Complete the change of a writer that died, also if the next one is then refused."""

    def shard_paths(self, split: str) -> list[str]:
        """Return the tars of a split that a write could overwrite, where a look at them is cheap."""
        return []

    def is_private(self) -> bool | None:
        """Return whether strangers are kept out, or None where we cannot tell."""
        return None

    def vouches_for(self, head: Snapshot, shard: IndexedShard) -> bool:
        """Return True if the target knows that a tar is undamaged, so that it need not be read."""
        return False

    def check_split_folder(self, head: Snapshot, split: str) -> None:
        """Refuse a new split in a folder that holds another set."""
        is_new = split != "train" and split not in head.manifests
        if is_new and head.token != "" and holds_own_set(head.store, folder_of(split)):
            raise ConflictError(f"{self.split_label(split)} is a set of its own. Give the split another name.")

    def check_documents(self, head: Snapshot) -> None:
        """Refuse a card that cannot be read. It would go on telling plain readers of the old shards."""
        if head.manifests:
            documents.stored_card(head.store)

    @abstractmethod
    def head(self) -> Snapshot:
        """The latest version. It has no manifests if there is no set yet."""

    def existing_head(self) -> Snapshot:
        head = self.head()
        if not head.manifests:
            self.check_paths(head, ())
            raise MissingError(f"{self.label} holds no set with a {manifests.NAME}.")
        return head

    @abstractmethod
    def source(self, revision: str | None = None) -> Source:
        """For reading the set, or one of its tags or revisions."""

    @abstractmethod
    def version(self, revision: str) -> Snapshot:
        """The version that a tag or a revision names."""

    @staticmethod
    def tar_location(entry: Entry) -> str | None:
        """The `stored_at` of a new tar."""
        return None

    @abstractmethod
    def check_paths(self, head: Snapshot, paths: Collection[str]) -> None:
        """Refuse a write whose new tars would overwrite or hide files that the manifests do not list."""

    @abstractmethod
    def uploader(self) -> Uploader:
        """A function that makes files durable where no reader follows them yet. It can run in any process."""

    @abstractmethod
    def swap(self, head: Snapshot, change: Change) -> bool:
        """Make `change` the latest version, if that is still `head`. Readers get one or the other, whole."""

    @abstractmethod
    def tidy(self, brought: Contribution) -> Snapshot | None:
        """Bring the card and the CSVs up to date, and delete the files that no version needs any more.

        Returns the latest version, or None if another writer came in between.
        """

    @abstractmethod
    def restoration(self, origin: Snapshot, head: Snapshot) -> Change:
        """Return the change back to an earlier version. Raises MissingError unless all its files are there."""

    @abstractmethod
    def what_keeps_old_versions(self) -> list[str]:
        """Say what holds a replaced version here, besides tags."""

    @abstractmethod
    def create_tag(self, name: str, version: Snapshot, may_be_damaged: bool = False) -> None: ...

    @abstractmethod
    def tags(self) -> dict[str, str]: ...

    @abstractmethod
    def delete_tag(self, name: str) -> None: ...

    def exclusive(self) -> contextlib.AbstractContextManager[None]:
        """Keeps other writers out, where there are locks. Without them, a swap can fail and is tried again."""
        return contextlib.nullcontext()

    def naming(self) -> contextlib.AbstractContextManager[None]:
        """Keeps other writers from handing out ids, where there are locks."""
        return contextlib.nullcontext()


@dataclass
class Sent:
    """What has gone to a server, or in a preview would go."""

    files: dict[str, int] = field(default_factory=dict)  # The size of each, by path.
    deleted: list[str] = field(default_factory=list)
    commits: int = 0


class RemoteTarget(Target):
    """A target that no lock guards, and where an upload can wait for its commit."""

    def __init__(self, address: Address) -> None:
        user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
        self._uploads = os.path.join(tempfile.gettempdir(), f"pose-shards-uploads-{user}")
        super().__init__(address.name, OwnedFolder(self._uploads, 0o700))
        self.address = address
        self.sent = Sent()

    def __enter__(self) -> "RemoteTarget":
        self.check_access()
        with local.writing(self.staging):
            locks.sweep(self._uploads)
            self._staging.make()
            if hasattr(os, "getuid") and os.lstat(self._uploads).st_uid != os.getuid():
                raise WriteError(f"{self._uploads} belongs to another user. Set TMPDIR to a folder of your own.")
        return self

    def __exit__(self, *error: object) -> None:
        self._staging.give_up()
        locks.sweep(self._uploads)

    @abstractmethod
    def check_access(self) -> None:
        """Refuse a place that cannot be written to safely, before any work is done for it."""

    def check_card(self, brought: Contribution) -> None:
        """Refuse a card that the server would refuse, before a tar is sent."""

    def replaced_by(self, head: Snapshot, tars: Sequence[ListedFile]) -> tuple[Manifests, dict[str, list[Shard]]]:
        """The manifests, and the shards of each split, that go when a version with just these tars is committed."""
        self.check_paths(head, ())
        return head.manifests, {split: list(head.shards(split).values()) for split in head.manifests}

    @abstractmethod
    def preview(self, head: Snapshot, change: Change) -> None:
        """Note in `sent` what `swap` would send."""

    @abstractmethod
    def uploaded_shard(self, split: str, entry: Entry, tar: NewFile) -> IndexedShard | None:
        """Make a tar readable that was uploaded and that no version lists. None means that a swap was refused."""


class Backoff:
    """The waits between the attempts at one change. It raises in the end, so that no write goes on for ever."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._attempts = 0
        self._refusals = 0
        self._refused_tokens: collections.Counter[str | None] = collections.Counter()

    def wait(self) -> None:
        """Wait before a new plan. Writers wait for different times, so that one of them gets through."""
        self._sleep(0 if self._target.local else self._short_wait())

    def wait_after_refusal(self, token: str | None) -> None:
        """Wait after a swap of the version `token` was refused. Each one that is refused may count towards a quota."""
        self._refused_tokens[token] += 1
        if self._refused_tokens[token] >= retry.TRIES:
            raise TransferError(
                f"{self._target.label} refused a commit as out of date {retry.TRIES} times in a row, although nobody "
                "else has written. Try again later."
            )
        commits = self._target.commits_to_back_off * min(1.25**self._refusals, 6)
        self._refusals += 1
        self._sleep(max(self._short_wait(), commits * min(self._target.commit_seconds, _SLOWEST_COMMIT)))

    def _short_wait(self) -> float:
        return float(min(retry.FIRST_WAIT * 2 ** min(self._attempts, 16), _LONGEST_BACKOFF))

    def _sleep(self, longest: float) -> None:
        self._attempts += 1
        if self._attempts > _MOST_ATTEMPTS:
            raise ConflictError(
                f"Other writers changed {self._target.label} during each of {_MOST_ATTEMPTS} attempts. Give each job "
                "its own block of ids, and run this one again."
            )
        time.sleep(random.SystemRandom().uniform(0, longest))


def unlisted_tars_error(label: str, paths: Sequence[str], remedy: str) -> ConflictError:
    return ConflictError(
        f"{label} has {abbreviate(sorted(paths))}, which its manifest does not list and which would be overwritten or "
        f"hidden. {remedy}"
    )


def foreign_manifest_error(label: str) -> ConflictError:
    return ConflictError(f"{label} belongs to another program. Move it, or write to another place.")


def check_tag_is_free(label: str, name: str, tagged: str | None, revision: str) -> None:
    if tagged not in (None, revision):
        raise ConflictError(
            f"{label} has the tag {name} already, for another version. Choose another name, or delete that tag first."
        )


def check_tag_exists(label: str, name: str, tags: Collection[str]) -> None:
    if name not in tags:
        raise UsageError(f"{label} has no tag {name!r}. Its tags are: {abbreviate(list(tags), 20) or 'none'}.")


def split_folder_error(parent: str, name: str) -> UsageError:
    return UsageError(
        f"{parent}/{name} is the folder of a split, and no set of its own. Write to {parent} with split={name!r} "
        f"(--split {name})."
    )
