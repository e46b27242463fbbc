"""Tar headers: written without a trace of the machine, and read strictly.

`tarfile` takes a cut or a damaged header for the end of the archive. `Walk` raises instead.
"""

import bz2
import contextlib
import gzip
import lzma
import posixpath
import struct
import tarfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, NamedTuple

from .. import limits
from ..errors import DamagedError, NamingError

BLOCK = 512
END = bytes(2 * BLOCK)
SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")

_OPENERS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b\x08": gzip.open, b"\xfd7zXZ\0": lzma.open, b"BZh": bz2.open}
_FIELDS = struct.Struct("100s24x12s12x8sc100s6s82x155s12x")
_ZEROS = bytes(BLOCK)
_LONGEST_EXTENSION = 1 << 20


def plain_header(name: str, size: int) -> bytes:
    """A member's header as `tarfile` writes it: mode 644, with no time and no owner."""
    info = tarfile.TarInfo(name)
    info.size = size
    return info.tobuf(tarfile.PAX_FORMAT, "utf-8")


_BLANK = plain_header("", 0)
_BLANK_SUM = int(_BLANK[148:154], 8) - sum(_BLANK[124:135])
_TEMPLATE = b"%s" + _BLANK[100:124] + b"%s" + _BLANK[135:148] + b"%06o" + _BLANK[154:]


def header(name: str, size: int) -> bytes:
    """The same bytes as `plain_header`, without its cost for the usual short ASCII name."""
    if len(name) > 100 or not name.isascii():
        return plain_header(name, size)
    raw, octal = name.encode(), b"%011o" % size
    return _TEMPLATE % (raw.ljust(100, b"\0"), octal, _BLANK_SUM + sum(raw + octal))


def _opener(start: bytes) -> Callable[..., Any] | None:
    if start[257:262] == b"ustar":
        return None
    return next((opener for magic, opener in _OPENERS.items() if start.startswith(magic)), None)


def is_compressed(start: bytes) -> bool:
    """Whether a file that starts with this block is compressed. Its name is no guide."""
    return _opener(start) is not None


def decompressed(file: IO[bytes], start: bytes) -> IO[bytes]:
    opener = _opener(start)
    return opener(file) if opener else file


class TarMember(NamedTuple):
    name: str
    offset: int
    size: int
    link: str | None  # The name that a link points to, from the root of the archive.
    data: bytes | None


class Walk:
    """The files and links of a tar, in order. Afterwards `ended` tells whether it had an end-of-archive mark."""

    def __init__(self, file: IO[bytes], read_data: bool) -> None:
        self._file = file
        self._read_data = read_data
        self._offset = 0
        self.ended = False

    def __iter__(self) -> Iterator[TarMember]:
        try:
            yield from self._members()
        except (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError, OSError) as error:
            raise DamagedError(f"it cannot be read past byte {self._offset:,} ({error})") from error

    def _members(self) -> Iterator[TarMember]:
        extended: dict[str, str] = {}
        place = "at its start"
        while block := self._file.read(BLOCK):
            if len(block) < BLOCK and (block.strip(b"\0") or not self._offset):
                raise DamagedError(f"it is cut in the header {place}, or is no tar")
            if _ZEROS.startswith(block):
                self._expect_zeros(place)
                self.ended = True
                break
            try:
                name, size, kind, link = _parse(block)
                self._offset += BLOCK
                if kind in b"xXgLK":
                    if size > _LONGEST_EXTENSION:
                        raise ValueError(f"an extended header of {size:,} bytes")
                    extended |= _extension(kind, self._take(f"the header {place}", size, True) or b"")
                    continue
                name, link = extended.get("path", name), extended.get("linkpath", link)
                size = int(extended.get("size", size))
                if size < 0 or "\0" in name:
                    raise ValueError("an impossible size or name")
            except ValueError as error:
                cause = error if self._offset else "it may be no tar at all"
                raise DamagedError(f"the header {place} (byte {self._offset:,}) is damaged: {cause}") from None
            if kind in b"SM" or any(key.startswith("GNU.sparse") for key in extended):
                raise NamingError(f"{name} is a sparse or multi-volume member, which cannot be read by offset")
            extended, place = {}, f"after {name}"
            if kind in b"12":
                target = link if kind == b"1" else posixpath.join(posixpath.dirname(name), link)
                yield TarMember(name, self._offset, 0, posixpath.normpath(target), None)
            elif kind not in b"3456":
                limits.check_member(name, size)
                offset, is_file = self._offset, kind not in b"DV" and not name.endswith("/")
                data = self._take(name, size, self._read_data)
                if is_file:
                    yield TarMember(name, offset, size, None, data)
        if extended or not (self._offset or self.ended):
            raise DamagedError(f"it is cut {place}")

    def _take(self, name: str, size: int, keep: bool) -> bytes | None:
        padded = size + -size % BLOCK
        data, left = None, padded
        if keep:
            data = self._file.read(size)
            left -= len(data)
        elif padded:
            self._file.seek(padded - 1, 1)
            left = 1
        if len(self._file.read(left)) < left:
            raise DamagedError(f"it is cut in {name}, which should end at byte {self._offset + padded:,}")
        self._offset += padded
        return data

    def _expect_zeros(self, place: str) -> None:
        while rest := self._file.read(1 << 20):
            if rest.count(0) < len(rest):
                raise DamagedError(f"data follows the empty block {place}: a header was wiped, or two tars were joined")


def _text(raw: bytes) -> str:
    return raw.partition(b"\0")[0].decode("utf-8", "backslashreplace")


def _number(raw: bytes) -> int:
    if raw[0] == 0x80:
        return int.from_bytes(raw[1:], "big")
    return int(raw.partition(b"\0")[0].strip() or b"0", 8)


def _parse(block: bytes) -> tuple[str, int, bytes, str]:
    name, size, checksum, kind, link, magic, prefix = _FIELDS.unpack(block)
    # The sum counts the checksum's own field as spaces.
    if _number(checksum) != sum(block.replace(b"\0", b"")) - sum(checksum) + 8 * 32:
        raise ValueError("its checksum is wrong")
    if (length := _number(size)) < 0:
        raise ValueError("a negative size")
    folder = _text(prefix) + "/" if magic == b"ustar\0" and prefix[0] else ""
    return folder + _text(name), length, kind, _text(link)


def names_in(data: bytes) -> list[str]:
    """The short names of the files whose headers are in a part of a tar that starts at a block."""
    names = []
    for at in range(0, len(data) - BLOCK, BLOCK):
        if data[at + 257 : at + 262] == b"ustar":
            with contextlib.suppress(ValueError):
                name, _, kind, _ = _parse(data[at : at + BLOCK])
                names += [name] * (kind in b"0\0" and len(name) < 100)
    return names


def _extension(kind: bytes, data: bytes) -> dict[str, str]:
    """What a GNU long name or a pax header says about the next member."""
    if kind in b"LK":
        return {"path" if kind == b"L" else "linkpath": _text(data)}
    records, at = {}, 0
    while at < len(data):
        space = data.index(b" ", at)
        end = at + int(data[at:space])
        if not space < end <= len(data):
            raise ValueError("a pax record of the wrong length")
        key, _, value = data[space + 1 : end - 1].decode("utf-8", "backslashreplace").partition("=")
        records[key], at = value, end
    return {} if kind == b"g" else records


def link_targets(members: Sequence[TarMember]) -> list[int]:
    """For each member, the position of the one that holds its bytes: its own, unless it is a link."""
    targets = list(range(len(members)))
    links = [position for position in targets if members[position].link is not None]
    by_name = {posixpath.normpath(member.name): at for at, member in enumerate(members)} if links else {}
    for position in links:
        for _ in range(40):
            link = members[targets[position]].link
            if link not in by_name:
                break
            targets[position] = by_name[link]
        if link is not None:
            raise NamingError(
                f"{members[position].name} is a link to {link}, which is no file of this tar. "
                "Make the tar again with `tar --dereference`"
            )
    return targets
