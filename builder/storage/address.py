"""`Address`: the one parser of what users type to name a set, as a source or as a destination."""

import os
import re
from dataclasses import dataclass, field, replace
from typing import Literal
from urllib.parse import quote, unquote, urlsplit

from ..errors import UsageError
from ..format import tar
from .local import PathLike

Kind = Literal["folder", "hub", "http", "fsspec"]
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_HUB_URL = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@(refs/pr/\d+|refs/convert/\w+|[^/]+))?/?(.*)")
_LOGIN = re.compile(r"(?<=://)[^/\s]*:[^/\s]*@")


@dataclass(frozen=True)
class Address:
    """Where a set is. Parsing one makes no request."""

    kind: Kind
    location: str = field(repr=False)  # A local path as it was typed, the id of a repo, or the URL of a folder.
    folder: str = ""  # A folder inside a repo on the Hub.
    tar: str | None = None  # The one remote tar that was named.
    revision: str | None = None
    query: str = field(default="", repr=False)  # That of an HTTP URL, which may hold a signature.

    @classmethod
    def parse(cls, place: PathLike, revision: str | None = None, bare_id: Kind | None = None) -> "Address":
        """Parse a path, a Hub id or a URL. `revision` wins over one that the text names.

        `bare_id` says what user/repo means. By default it is on the Hub, unless a local path has that name.
        """
        if not isinstance(place, (str, os.PathLike)):
            raise UsageError(
                f"A set is named by one folder, tar, Hub id or URL, and this is a {type(place).__name__}. Name the "
                "folder that holds the tars, or read several with ps.concat([ps.ShardReader(tar) for tar in tars])."
            )
        text = os.fspath(place).removeprefix("file://")
        if "://" not in text:
            if bare_id == "hub" or (bare_id is None and looks_like_hub_id(place)):
                return cls("hub", text, revision=revision)
            return cls("folder", text, revision=revision)
        on_hub = _HUB_URL.fullmatch(text)
        if on_hub:
            folder, name = _split_tar(on_hub[3])
            return cls("hub", on_hub[1], folder, name, revision or unquote(on_hub[2] or "") or None)
        if text.startswith(("http://", "https://")):
            _check_url(text)
            folder, name = _split_tar(text.partition("?")[0])
            return cls("http", folder, "", name and unquote(name), revision, urlsplit(text).query)
        folder, name = _split_tar(text)
        return cls("fsspec", folder, "", name, revision)

    @classmethod
    def parse_with_revision(cls, place: PathLike, revision: str | None = None) -> "Address":
        """Like `parse`, but a folder, a Hub id or a bucket may be followed by @revision."""
        text = os.fspath(place)
        before, at, after = text.rpartition("@")
        if at and not os.path.lexists(text):
            is_local_or_bucket = os.path.isdir(before) or before.startswith("s3://")
            if looks_like_hub_id(before) or (is_local_or_bucket and "/" not in after):
                return cls.parse(before, after)
        return cls.parse(place, revision)

    @property
    def on_hub(self) -> bool:
        return self.kind == "hub"

    @property
    def is_bucket(self) -> bool:
        return self.kind == "fsspec" and self.location.startswith(("s3://", "s3a://"))

    @property
    def name(self) -> str:
        """What messages and cards call the place. It holds no password."""
        return without_passwords(self.location)

    @property
    def url(self) -> str:
        """The text that names this set as a destination. On the Hub, the revision is its branch."""
        if self.kind != "hub":
            return self.name
        branch = f"@{quote(self.revision, safe='')}" if self.revision else ""
        return f"hf://datasets/{self.location}{branch}"

    def joined(self, folder: PathLike) -> "Address":
        """Return the address of a folder or a tar inside this place."""
        if self.kind == "hub":
            inner, name = _split_tar(f"{self.folder}/{os.fspath(folder)}".strip("/"))
            return replace(self, folder=inner, tar=name)
        joined = Address.parse(os.path.join(self.location, folder), self.revision, "folder")
        return replace(joined, query=self.query)


def looks_like_hub_id(place: object) -> bool:
    """Return True for a text such as user/repo that names no local file."""
    if not isinstance(place, str) or not HUB_ID.fullmatch(place):
        return False
    return not place.lower().endswith(tar.SUFFIXES) and not os.path.lexists(place)


def without_passwords(text: str) -> str:
    """Take `user:password@` out of every URL in a text."""
    return _LOGIN.sub("", text)


def _check_url(text: str) -> None:
    from urllib3.util import parse_url

    try:
        urlsplit(text)
        if not parse_url(text).host:
            raise ValueError
    except ValueError:
        shown = without_passwords(text.partition("?")[0])
        raise UsageError(f"{shown} is no valid URL. Check its host and port.") from None


def _split_tar(path: str) -> tuple[str, str | None]:
    folder, _, name = path.rstrip("/").rpartition("/")
    if name.lower().endswith(tar.SUFFIXES):
        return folder, name
    return path.rstrip("/"), None
