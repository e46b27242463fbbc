"""One branch of a dataset repo, through the Hub's client: its files, uploads, conditional commits and tags."""

import contextlib
import copy
import hashlib
import posixpath
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub import utils as hub_utils
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from ..errors import ConflictError, TransferError, UsageError
from ..format.versions import ListedFile
from . import retry
from .address import HUB_ID
from .hub_store import Token, hub_call
from .store import LocalStore, NewFile, check_local_file

T = TypeVar("T")


class HubFile(NamedTuple):
    """A file on the Hub. A large one is known by its sha256, and a small one by its git hash."""

    size: int
    sha256: str | None
    blob: str

    def has_content(self, data: bytes) -> bool:
        if self.sha256:
            return self.sha256 == hashlib.sha256(data).hexdigest()
        git_hash = hashlib.sha256 if len(self.blob) == 64 else hashlib.sha1
        return self.blob == git_hash(b"blob %d\0" % len(data) + data).hexdigest()


class Copy(NamedTuple):
    """A file that the repo has, or had, under some path. The Hub copies a large one without a download."""

    path: str
    commit: str


# For each path: its new content, or None to delete it. A path that ends in "/" deletes a folder.
Commit = Mapping[str, NewFile | Copy | None]


def small_file(path: str, data: bytes) -> NewFile:
    return NewFile(ListedFile("", path, hashlib.sha256(data).hexdigest(), len(data)), len(data), data)


class Branch:
    def __init__(self, repo_id: str, revision: str | None, token: Token) -> None:
        if not HUB_ID.fullmatch(repo_id):
            raise UsageError(f"{repo_id!r} is no repo id. It has the form user/name.")
        self.repo_id, self.name, self.token = repo_id, revision or "main", token
        self._api = huggingface_hub.HfApi(token=token)
        self.is_private: bool | None = None  # As of the last look. None if there was no repo.
        self.commit_seconds = 0.0

    def _call(self, what: str, call: Callable[[], T]) -> T:
        with self._refusals(what):
            return hub_call(f"{what} {self.repo_id}", call)

    @contextlib.contextmanager
    def _refusals(self, what: str) -> Iterator[None]:
        try:
            yield
        except hub_errors.HFValidationError as error:
            raise UsageError(retry.first_line(error)) from None
        except (RuntimeError, ValueError, OSError) as error:
            status = getattr(getattr(error, "response", None), "status_code", None)
            hint = " Check the name, and that your token may write there." if status in (401, 403, 404) else ""
            said = retry.first_line(error) if status else " ".join(str(error).split())
            raise TransferError(f"{what} {self.repo_id} failed: {said.rstrip('.')}.{hint}") from None

    def _look_up(self, revision: str) -> huggingface_hub.DatasetInfo | None:
        def look() -> huggingface_hub.DatasetInfo | None:
            with contextlib.suppress(hub_errors.RepositoryNotFoundError, hub_errors.RevisionNotFoundError):
                return self._api.dataset_info(self.repo_id, revision=revision, expand=["sha", "private"])
            return None

        info = self._call("Looking up", look)
        if info is not None:
            self.is_private = bool(info.private)
        return info

    def latest_commit(self) -> str | None:
        """None if there is no such repo. A branch that is still to be made would start from main."""
        info = self._look_up(self.name)
        if info is None and self.name != "main":
            info = self._look_up("main")
        return info.sha if info else None

    def prepare(self, private: bool | None) -> None:
        """Make the repo and the branch where they are missing, and see that the token may write there."""
        if self.token is False or not (isinstance(self.token, str) or huggingface_hub.get_token()):
            raise TransferError(
                "Writing to the Hub needs a token that may write. Run `hf auth login`, or set HF_TOKEN."
            )
        api, repo_id = self._api, self.repo_id
        info = self._look_up("main")
        if info is None:
            is_private = private is not False
            self._call(
                "Creating", lambda: api.create_repo(repo_id, private=is_private, repo_type="dataset", exist_ok=True)
            )
            self._look_up("main")  # Another writer may have made it first.
        if private and not self.is_private:
            raise ConflictError(
                f"{repo_id} exists and is public. Make it private in its settings, or publish without private."
            )
        if self.name != "main" and self.name not in self.branch_names():
            if self._look_up(self.name) is None:
                self._call(
                    "Branching",
                    lambda: api.create_branch(repo_id, branch=self.name, repo_type="dataset", exist_ok=True),
                )
            elif not self.name.startswith("refs/pr/"):
                raise UsageError(
                    f"{self.name} is a tag or a commit of {repo_id}, and only a branch can be written to. "
                    "To go back to that version, use `pose-shards restore`."
                )
        self.upload([small_file("README.md", b"")])  # An empty file is only announced, never sent.

    def validate(self, card: bytes) -> None:
        """The Hub checks a card's metadata when it is committed, which is after all the tars are sent."""

        def problems() -> list[str]:
            # `DatasetCard.validate` ignores HF_ENDPOINT in most releases of the client.
            response = huggingface_hub.get_session().post(
                f"{self._api.endpoint}/api/validate-yaml",
                json={"content": card.decode(errors="replace"), "repoType": "dataset"},
                headers=build_hf_headers(token=self.token),
            )
            if response.status_code == 400:
                return [str(each.get("message")) for each in response.json().get("errors", [])] or [response.text]
            hf_raise_for_status(response)
            return []

        found = self._call("Checking the card for", problems)
        if found:
            raise UsageError(
                f"The Hub refuses the card's metadata, so nothing was sent. Fix the licence or README.md: "
                f"{'; '.join(found)}"
            )

    def files(self, commit: str) -> dict[str, HubFile]:
        found = self._call(
            "Listing",
            lambda: list(self._api.list_repo_tree(self.repo_id, recursive=True, revision=commit, repo_type="dataset")),
        )
        return {
            each.path: HubFile(each.size, each.lfs.sha256 if each.lfs else None, each.blob_id)
            for each in found
            if isinstance(each, RepoFile)
        }

    def upload(self, files: Sequence[NewFile]) -> list[NewFile]:
        """Send large files ahead of their commit. The receipt of a small one holds its content."""
        etags = list(map(_etag, files))
        operations = []
        for file in files:
            # The client leaves a file out of a commit if its path had the same content at the time of the upload,
            # although another writer may have changed that since. No file is ever at this path.
            name = f"__upload__/{file.listed.sha256}/{posixpath.basename(file.listed.name)}"
            operation = huggingface_hub.CommitOperationAdd(name, file.source or b"")
            check_local_file(file, operation.upload_info.sha256.hex())
            operations.append(operation)
        # With the repo's own .gitignore, the client would leave files out without a word.
        with _client_bars.hidden():
            self._call(
                "Uploading to",
                lambda: self._api.preupload_lfs_files(
                    self.repo_id, operations, repo_type="dataset", revision=self.name, gitignore_content=""
                ),
            )
        for operation in operations:
            if isinstance(operation.path_or_fileobj, str):  # It was not sent, and its file may soon be deleted.
                with operation.as_file() as content:
                    operation.path_or_fileobj = content.read()
        # Xet files whatever it reads under the hash that it was given.
        for file, etag in zip(files, etags, strict=True):
            if _etag(file) != etag:
                raise ConflictError(
                    f"{file.listed.path} changed while it was being sent, so it was not published. Run again."
                )
        return [replace(file, source=None, receipt=each) for file, each in zip(files, operations, strict=True)]

    def commit(self, parent: str, changes: Commit, message: str) -> str | None:
        """The new commit, or None if the branch is no longer at `parent`. All files must have been uploaded.

        A commit whose answer got lost may have succeeded. Its retry is then refused, since the parent has changed.
        """

        def send() -> str | None:
            start = time.monotonic()
            try:
                done = self._api.create_commit(
                    self.repo_id,
                    [_operation(path, content) for path, content in changes.items()],
                    commit_message=message,
                    repo_type="dataset",
                    revision=self.name,
                    parent_commit=parent,
                )
            except hub_errors.HfHubHTTPError as error:
                self.commit_seconds = time.monotonic() - start
                status = error.response.status_code
                # The Hub may first notice that a file to delete is gone.
                if status in (409, 412) or (status in (400, 404) and self.latest_commit() != parent):
                    return None
                raise
            return done.oid

        return self._call("Committing to", send)

    def branch_names(self) -> list[str]:
        refs = self._call(
            "Listing the branches of", lambda: self._api.list_repo_refs(self.repo_id, repo_type="dataset")
        )
        return [branch.name for branch in refs.branches]

    def create_tag(self, name: str, commit: str) -> None:
        """A tag of that name that exists already stays as it is."""
        self._call(
            "Tagging",
            lambda: self._api.create_tag(self.repo_id, tag=name, revision=commit, repo_type="dataset", exist_ok=True),
        )

    def delete_tag(self, name: str) -> None:
        def delete() -> None:
            with contextlib.suppress(hub_errors.RevisionNotFoundError):  # The answer to an earlier try got lost.
                self._api.delete_tag(self.repo_id, tag=name, repo_type="dataset")

        self._call("Deleting a tag of", delete)


class _ClientBars:
    """The client has one switch for all its progress bars, and Xet draws several for each upload. We draw our own."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._uploads = 0
        self._were_shown = False

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        with self._lock:
            if not self._uploads:
                is_forced = huggingface_hub.constants.HF_HUB_DISABLE_PROGRESS_BARS is not None
                self._were_shown = not is_forced and not hub_utils.are_progress_bars_disabled()
                if self._were_shown:
                    hub_utils.disable_progress_bars()
            self._uploads += 1
        try:
            yield
        finally:
            with self._lock:
                self._uploads -= 1
                if not self._uploads and self._were_shown:
                    hub_utils.enable_progress_bars()


_client_bars = _ClientBars()


def _etag(file: NewFile) -> str | None:
    return LocalStore("").etag(file.source) if isinstance(file.source, str) else None


def _operation(path: str, content: NewFile | Copy | None) -> huggingface_hub.CommitOperation:
    if content is None:
        return huggingface_hub.CommitOperationDelete(path)
    if isinstance(content, Copy):
        return huggingface_hub.CommitOperationCopy(content.path, path, content.commit)
    operation: huggingface_hub.CommitOperationAdd = copy.copy(content.receipt)  # The client uses each only once.
    operation.path_in_repo = path
    return operation
