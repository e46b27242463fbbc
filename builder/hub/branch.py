"""One branch of a dataset repo, as a publisher sees it: its files, and commits that land once or not at all."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from ..errors import ConflictError, DamagedError, TransferError, UsageError
from ..lazy import lazy
from ..storage import retry
from ..storage.hub_store import HubStore, Token
from ..storage.local_store import LocalStore
from ..storage.source import HUB_ID

T = TypeVar("T")


class Listed(NamedTuple):
    """A file on the Hub. A large one is known by its sha256, and a small one by its git hash."""

    size: int
    sha256: str | None
    blob: str


@dataclass(frozen=True)
class Upload:
    source: str | bytes  # A local path, or the content.
    size: int
    sha256: str

    @classmethod
    def of(cls, data: bytes) -> "Upload":
        return cls(data, len(data), hashlib.sha256(data).hexdigest())

    def equals(self, listed: Listed | None) -> bool:
        if listed is None or listed.size != self.size:
            return False
        return listed.sha256 == self.sha256 if listed.sha256 else listed.blob == self._blob

    @lazy
    def _blob(self) -> str:
        digest = hashlib.sha1(b"blob %d\0" % self.size)
        for chunk in (
            [self.source] if isinstance(self.source, bytes) else LocalStore("").open(self.source).chunks(0, self.size)
        ):
            digest.update(chunk)
        return digest.hexdigest()


# For each path its new content, or None to delete it. A path that ends in "/" deletes a folder.
Commit = Mapping[str, Upload | None]


class Branch:
    def __init__(self, repo_id: str, revision: str | None, token: Token) -> None:
        if not HUB_ID.fullmatch(repo_id):
            raise UsageError(f"{repo_id!r} is no repo id. It has the form user/name.")
        self.repo_id, self.name, self.token = repo_id, revision or "main", token
        self._api = huggingface_hub.HfApi(token=token)
        self.head: str | None = None  # None until the branch is known to exist.

    def _call(self, what: str, call: Callable[[], T]) -> T:
        with self._refusals(what):
            return retry.hub_call(f"{what} {self.repo_id}", call)

    @contextlib.contextmanager
    def _refusals(self, what: str) -> Iterator[None]:
        try:
            yield
        except hub_errors.HFValidationError as error:
            raise UsageError(retry.first_line(error)) from None
        except (hub_errors.OfflineModeIsEnabled, RuntimeError, ValueError, OSError) as error:
            status = getattr(getattr(error, "response", None), "status_code", None)
            hint = " Check the name, and that your token may write there." if status in (401, 403, 404) else ""
            said = retry.first_line(error) if status else " ".join(str(error).split())
            raise TransferError(f"{what} {self.repo_id} failed: {said.rstrip('.')}.{hint}") from None

    def _look_up(self, revision: str) -> huggingface_hub.DatasetInfo | None:
        def look() -> huggingface_hub.DatasetInfo | None:
            with contextlib.suppress(hub_errors.RepositoryNotFoundError, hub_errors.RevisionNotFoundError):
                return self._api.dataset_info(self.repo_id, revision=revision)
            return None

        return self._call("Looking up", look)

    def look(self) -> None:
        """Find the head, and change nothing. A branch that is still to be made would start from main."""
        info = self._look_up(self.name) or self._look_up("main")
        self.head = info.sha if info else None

    def prepare(self, private: bool) -> None:
        """Make the repo and the branch where they are missing, and see that the token may write there."""
        if self.token is False or not (isinstance(self.token, str) or huggingface_hub.get_token()):
            raise TransferError("Publishing needs a token that may write. Run `hf auth login`, or set HF_TOKEN.")
        api, repo_id = self._api, self.repo_id
        if (info := self._look_up("main")) is None:
            self._call(
                "Creating", lambda: api.create_repo(repo_id, private=private, repo_type="dataset", exist_ok=True)
            )
        elif private and info.private is False:
            raise ConflictError(
                f"{repo_id} exists and is public. Make it private in its settings, or publish without private."
            )
        if info is None or self.name != "main":
            info = self._look_up(self.name)
        if info is None:
            self._call(
                "Branching", lambda: api.create_branch(repo_id, branch=self.name, repo_type="dataset", exist_ok=True)
            )
            info = self._look_up(self.name)
        if info is None:
            raise TransferError(f"{repo_id} cannot be read with this token.")
        self.head = info.sha
        self._upload({"README.md": Upload.of(b"")})  # An empty file is only announced, never sent.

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

        if found := self._call("Checking the card for", problems):
            raise UsageError(
                f"The Hub refuses the card's metadata, so nothing was sent. Fix the licence or README.md: "
                f"{'; '.join(found)}"
            )

    def store(self) -> HubStore:
        return HubStore(self.repo_id, str(self.head), "", self.token)

    def files(self, commit: str | None = None) -> dict[str, Listed]:
        if not (commit := commit or self.head):
            return {}
        found = self._call(
            "Listing",
            lambda: list(self._api.list_repo_tree(self.repo_id, recursive=True, revision=commit, repo_type="dataset")),
        )
        return {
            each.path: Listed(each.size, each.lfs.sha256 if each.lfs else None, each.blob_id)
            for each in found
            if isinstance(each, RepoFile)
        }

    def _upload(self, uploads: Mapping[str, Upload]) -> list[huggingface_hub.CommitOperationAdd]:
        paths = [upload.source for upload in uploads.values() if isinstance(upload.source, str)]
        stamps = {path: LocalStore("").stamp(path) for path in paths}
        operations = [huggingface_hub.CommitOperationAdd(path, upload.source) for path, upload in uploads.items()]
        for operation, upload in zip(operations, uploads.values(), strict=True):
            if operation.upload_info.sha256.hex() != upload.sha256:
                raise DamagedError(
                    f"{upload.source!s} is not what its manifest says, so it was not published. "
                    "Run `pose-shards verify`."
                )
        # With the repo's own .gitignore, the client would leave files out without a word.
        self._call(
            "Uploading to",
            lambda: self._api.preupload_lfs_files(
                self.repo_id,
                operations,
                repo_type="dataset",
                revision=self.name,
                free_memory=False,
                gitignore_content="",
            ),
        )
        # Xet files whatever it reads under the hash that it was given.
        for path, stamp in stamps.items():
            if LocalStore("").stamp(path) != stamp:
                raise ConflictError(f"{path} changed while it was being sent, so it was not published. Run again.")
        return operations

    def commit(self, changes: Commit, message: str) -> None:
        operations: list[huggingface_hub.CommitOperation] = [
            *self._upload({path: upload for path, upload in changes.items() if upload}),
            *(huggingface_hub.CommitOperationDelete(path) for path, upload in changes.items() if not upload),
        ]
        tried = False

        def send() -> str:
            nonlocal tried
            # A commit whose answer got lost may have landed.
            if tried and (head := self._landed(changes)):
                return head
            tried = True
            try:
                done = self._api.create_commit(
                    self.repo_id,
                    operations,
                    commit_message=message,
                    repo_type="dataset",
                    revision=self.name,
                    parent_commit=self.head,
                )
            except hub_errors.HfHubHTTPError as error:
                if error.response.status_code in (409, 412) and (head := self._landed(changes)):
                    return head
                raise
            return done.oid

        self.head = self._call("Committing to", send)

    def _landed(self, changes: Commit) -> str | None:
        """The head if it is this commit, or None if the branch has not moved."""
        info = self._look_up(self.name)
        if info is None or info.sha == self.head:
            return None
        before, now = self.files(), self.files(info.sha)
        folders = tuple(path for path in changes if path.endswith("/"))
        others = {path for path in before.keys() | now.keys() if path not in changes and not path.startswith(folders)}
        ours = all(upload.equals(now.get(path)) if upload else path not in now for path, upload in changes.items())
        # The Hub itself adds lines to .gitattributes.
        if ours and all(before.get(path) == now.get(path) for path in others - {".gitattributes"}):
            return info.sha
        raise ConflictError(
            f"Somebody else committed to {self.repo_id} ({str(info.sha)[:8]}) during this upload. Readers still have a "
            "whole version. Run again: their changes are then checked, and nothing is sent twice."
        )


def batches(changes: Commit, most: int) -> Sequence[Commit]:
    items = list(changes.items())
    return [dict(items[at : at + most]) for at in range(0, len(items), most)]
