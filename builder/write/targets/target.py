"""`Target`: a place that holds a set, and takes it from one whole version to the next."""

import contextlib
import getpass
import itertools
import os
import random
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...errors import ConflictError, DamagedError, MissingError, UsageError, abbreviate
from ...format import manifest as manifests
from ...format import versions
from ...format.manifest import Entry, Manifest, folder_of
from ...format.versions import ListedFile, Manifests
from ...shards.indexed_shard import IndexedShard
from ...shards.shard import Shard, sha256_of
from ...storage import local, owned_folder, retry
from ...storage.local_store import LocalStore
from ...storage.owned_folder import OwnedFolder
from ...storage.source import Source
from ...storage.store import Store
from ..card.documents import Contribution
from ..card.subject import Address

_LONGEST_BACKOFF = 5.0


@dataclass(frozen=True)
class NewFile:
    """A file of the next version, before or after its upload."""

    listed: ListedFile
    size: int
    source: str | bytes | None  # A local path, or the content. It is None once a server has the file.
    receipt: Any = None  # What the target needs to use the upload in a version.


Uploader = Callable[[Sequence[NewFile]], list[NewFile]]


@dataclass(frozen=True)
class Head:
    """A version that a target has."""

    store: Store
    manifests: Manifests
    token: str | None = None  # What a swap compares: a commit on the Hub, or an ETag in a bucket.

    @property
    def root(self) -> Manifest:
        return self.manifest("train")

    def manifest(self, split: str) -> Manifest:
        return self.manifests.get(split) or Manifest()

    def shard(self, split: str, entry: Entry) -> IndexedShard:
        return IndexedShard(self.store, folder_of(split), entry)

    def shards(self, split: str) -> dict[str, IndexedShard]:
        return {entry.name: self.shard(split, entry) for entry in self.manifest(split).shards}


@dataclass(frozen=True)
class Change:
    """The next version. A file that it lists is in the head, in `files`, or in `origin`."""

    manifests: Manifests
    message: str
    files: Sequence[NewFile] = ()
    origin: Head | None = None  # An earlier version, for a restore.
    brought: Contribution = field(default_factory=Contribution)


class Target(ABC):
    """Making one, and reading its head, changes nothing. As a context manager, it can be written to."""

    local = False

    def __init__(self, label: str, staging_parent: str | None = None) -> None:
        self.label = label
        self._staging = OwnedFolder(staging_parent or _temporary_staging())
        self.staging = self._staging.path  # A local folder for files on their way.

    def __enter__(self) -> "Target":
        self.check_access()
        with local.writing(self.staging):
            owned_folder.sweep(os.path.dirname(self.staging))
            self._staging.make()
        return self

    def __exit__(self, *error: object) -> None:
        self._staging.give_up()
        owned_folder.sweep(os.path.dirname(self.staging))

    def split_label(self, split: str) -> str:
        return self.label if split == "train" else f"{self.label}/{split}"

    def check_access(self) -> None:  # noqa: B027
        """Refuse a place that cannot be written to safely, before any work is done for it."""

    @abstractmethod
    def head(self) -> Head:
        """The latest version. It has no manifests if there is no set yet."""

    def existing_head(self) -> Head:
        head = self.head()
        if not head.manifests:
            self.check_paths(head, ())
            raise MissingError(f"{self.label} holds no set with a {manifests.NAME}.")
        return head

    @abstractmethod
    def source(self, revision: str | None = None) -> Source:
        """For reading the set, or one of its tags or revisions."""

    @abstractmethod
    def version(self, revision: str) -> Head:
        """The version that a tag or a revision names."""

    def revision_of(self, head: Head) -> str:
        return versions.revision_of(head.manifests)

    @staticmethod
    def tar_location(entry: Entry) -> str | None:
        """The `stored_at` of a new tar."""
        return None

    def restored_location(self, entry: Entry) -> str | None:
        """The `stored_at` of a tar that a restore brings back."""
        return None

    def wants_sheet(self, head: Head) -> bool:
        """Whether a write should draw a contact sheet for the card."""
        return False

    @abstractmethod
    def check_paths(self, head: Head, paths: Collection[str]) -> None:
        """Refuse a write whose new tars would overwrite or hide files that the manifests do not list."""

    @abstractmethod
    def uploader(self) -> Uploader:
        """A function that makes files durable where no reader follows them yet. It can run in any process."""

    @abstractmethod
    def swap(self, head: Head, change: Change) -> bool:
        """Make `change` the latest version, if that is still `head`. Readers get one or the other, whole."""

    @abstractmethod
    def tidy(self, brought: Contribution) -> None:
        """Bring the card and the CSVs up to date, and delete the files that no version needs any more."""

    @abstractmethod
    def create_tag(self, name: str, revision: str | None) -> str:
        """Tag a version, by default the latest. Returns its revision."""

    @abstractmethod
    def delete_tag(self, name: str) -> None: ...

    def exclusive(self) -> contextlib.AbstractContextManager[None]:
        """Keeps other writers out, where there are locks. Without them, a swap can fail and is tried again."""
        return contextlib.nullcontext()

    def naming(self) -> contextlib.AbstractContextManager[None]:
        """Keeps other writers from handing out ids, where there are locks."""
        return contextlib.nullcontext()

    def land(self, plan: Callable[[Head], Change | None]) -> None:
        """Swap in what `plan` makes of the head. If another writer comes first, plan again from the new head."""
        tries = retry.Tries(f"Committing to {self.label}")
        failed_on: Head | None = None
        for attempt in itertools.count():
            with self.exclusive():
                head = self.head()
                if failed_on and failed_on.token == head.token:
                    tries.failed("it is refused as out of date, although nobody else has written")
                change = plan(head)
                if change is None or self.swap(head, change):
                    return
            failed_on = head
            back_off(attempt)


@dataclass
class Sent:
    """What has gone to a server, or in a preview would go."""

    files: dict[str, int] = field(default_factory=dict)  # The size of each, by path.
    deleted: list[str] = field(default_factory=list)
    commits: int = 0


class RemoteTarget(Target):
    """A target that no lock guards, and where an upload can wait for its commit."""

    shards_a_commit: int | None = None  # Where commits are rationed: how many shards are worth one.

    def __init__(self, address: Address, url: str) -> None:
        super().__init__(address.source)
        self.address = address
        self.url = url  # As a destination.
        self.sent = Sent()

    def replaced_by(self, head: Head, tars: Sequence[ListedFile]) -> tuple[Manifests, dict[str, list[Shard]]]:
        """The manifests, and the shards of each split, that go when a version with just these tars lands."""
        self.check_paths(head, ())
        return head.manifests, {split: list(head.shards(split).values()) for split in head.manifests}

    @abstractmethod
    def preview(self, head: Head, change: Change) -> None:
        """Note in `sent` what `swap` would send."""

    @abstractmethod
    def uploaded_shard(self, split: str, entry: Entry, tar: NewFile) -> IndexedShard:
        """A tar that was uploaded and that no version lists, for reading its poses back."""


def check_local_file(file: NewFile, sha256: str | None = None) -> None:
    """Refuse to send a file that is not the one that its manifest lists. `sha256` is its hash, if that is known."""
    if isinstance(file.source, str):
        if sha256 is None:
            sha256 = sha256_of(LocalStore("").open(file.source))
        if sha256 != file.listed.sha256:
            raise DamagedError(
                f"{file.listed.path} is not what its manifest says, so it was not published. Run `pose-shards verify`."
            )


def back_off(attempt: int) -> None:
    """Writers that have collided wait for different times, so that one of them gets through."""
    longest = min(retry.FIRST_WAIT * 2 ** min(attempt, 16), _LONGEST_BACKOFF)
    time.sleep(random.SystemRandom().uniform(0, longest))


def _temporary_staging() -> str:
    user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
    return os.path.join(tempfile.gettempdir(), f"pose-shards-uploads-{user}")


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
