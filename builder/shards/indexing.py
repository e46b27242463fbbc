"""From a tar's members to its index and schema. The packer and the scan of a finished tar both come through here."""

import base64
import hashlib
import io
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import IO, Any

import xxhash

from ..codecs import npy
from ..codecs.fields import Fields
from ..codecs.registry import codec_for
from ..errors import DamagedError, LimitError, NamingError
from ..format import layouts, takes, tar
from ..format import schema as schemas
from ..format.grouping import Group, Grouping, group_members, in_pose
from ..format.index import Index
from ..format.layouts import Place
from ..format.manifest import Entry
from ..format.schema import Schema
from . import segments

checksum = xxhash.xxh3_64_intdigest
_LARGEST_LABEL = 1 << 20


@dataclass
class Indexed:
    index: Index
    schema: Schema
    layout: str | None
    strays: list[str]
    unreadable: list[str]
    doubt: str | None  # That the names make rows which nobody meant.
    ended: bool = True  # The tar has an end-of-archive mark.

    def entry(self, name: str, size: int, index_bytes: bytes, compressed: bool = False) -> Entry:
        index = self.index
        ends = (None, None) if index.flat else (index.pose_of[0], index.pose_of[-1])
        counts = len(index.pose_of), len(index.pose_starts) - 1, len(index.offsets)
        digest = hashlib.sha256(index_bytes).hexdigest()
        frames = segments.frame_counts(index)
        return Entry(name, size, index.tar, digest, *counts, ends[0], ends[1], self.schema, compressed, frames=frames)


class Listing:
    """Collects members. With their data, it also takes checksums, labels and the fields of the schema."""

    def __init__(self, checked: bool) -> None:
        self.checked = checked
        self.names: list[str] = []
        self._records: list[tuple[int, int, int, int]] = []  # Offset, checksum, size, and the number of its kind.
        self._kinds: dict[Fields, int] = {(): 0}
        self._labels: dict[int, bytes] = {}  # By offset: the members that may turn out to be labels.
        self._segments = segments.SegmentListing()

    def add(self, name: str, offset: int, size: int, data: bytes | None, extension: str) -> None:
        self.names.append(name)
        if data is None:
            self._records.append((offset, 0, size, 0))
            return
        kinds = self._kinds
        kind = kinds.setdefault(codec_for(extension).describe(data), len(kinds))
        self._records.append((offset, checksum(data), size, kind))
        if size <= _LARGEST_LABEL and (extension == "cls" or (extension == "npy" and "label" in name)):
            self._labels[offset] = data
        elif extension in ("json", takes.TABLE_EXTENSION):
            self._segments.add(name, offset, data)

    def link(self, targets: list[int]) -> None:
        self._records = [self._records[target] for target in targets]

    def bare_index(self, identity: str) -> Index:
        """An index of members alone, with no rows."""
        return self._index(identity, {"flat": True, "columns": [], "views": []}, [], [], [], [])

    def finish(self, identity: str, grouping: Grouping | None = None, unnamed: Collection[int] = ()) -> Indexed:
        """Without a `grouping`, the names decide the rows. `unnamed` are the poses whose name.txt is only data."""
        grouping = grouping or group_members(self.names)
        groups = grouping.groups
        columns = sorted({column for group in groups for column in group.match.cells})
        views: dict[str, int] = {}
        pose_of: list[int] = []
        view_of: list[int] = []
        cells: list[int] = []
        tables: dict[layouts.Match, tuple[list[int], list[int]]] = {}
        for group in groups:
            match, numbers = group.match, [*group.members, -1]
            if match not in tables:
                absent = (-1,) * len(match.views)
                by_column = [match.cells.get(column, absent) for column in columns]
                table = [number for row in zip(*by_column, strict=True) for number in row]
                tables[match] = [views.setdefault(view, len(views)) for view in match.views], table
            pose_of += [group.id] * len(match.views)
            view_of += tables[match][0]
            cells += [numbers[at] for at in tables[match][1]]
        matches = Counter(group.match for group in groups)
        by_name = {column: cells[at :: len(columns)] for at, column in enumerate(columns)}
        schema = {column: self._column(column, numbers, matches) for column, numbers in by_name.items()}
        labels: list[int | str | None] = [None] * len(pose_of)
        if label := schemas.label_column(columns):
            labels = [self._label(number) for number in by_name[label]]
            if whole := [value for value in labels if isinstance(value, int)]:
                schema[label]["range"] = [min(whole), max(whole)]
        head = {"flat": grouping.flat, "columns": columns, "views": list(views)}
        head |= {"unnamed": sorted(unnamed)} if unnamed and not self._segments else {}
        if self._segments and not grouping.flat:
            kinds = list(self._kinds)
            members = [segments.Listed(offset, digest, kinds[kind]) for offset, digest, _, kind in self._records]
            head |= self._segments.finish(groups, members, schema)
        layout = None if grouping.flat else "tree" if groups[0].match.is_tree else "webdataset"
        bad = self._kinds.get((((), schemas.UNREADABLE, ()),))
        return Indexed(
            self._index(identity, head, pose_of, view_of, cells, labels),
            schema,
            layout,
            [self.names[number] for number in grouping.strays],
            [self.names[n] for n in sorted(set(cells)) if n >= 0 and self._records[n][3] == bad] if bad else [],
            grouping.doubt,
        )

    def _column(self, column: str, numbers: list[int], matches: Counter[layouts.Match]) -> schemas.Column:
        kinds = list(self._kinds)
        seen = Counter(self._records[number][3] for number in numbers if number >= 0)
        having = [(match, times) for match, times in matches.items() if column in match.cells]
        return schemas.column(
            ((field, count) for kind, count in seen.items() for field in kinds[kind]),
            rows=seen.total(),
            shared=sum(times for match, times in having if column in match.shared),
            per_view=sum(times for match, times in having if column not in match.shared and len(match.views) > 1),
            endings=sorted({match.extensions[at] for match, _ in having for at in match.cells[column] if at >= 0}),
        )

    def _label(self, number: int) -> int | str | None:
        """Labels that are not here, such as large or unreadable ones, are read from the tar when asked for."""
        data = self._labels.get(self._records[number][0]) if number >= 0 else None
        if data is None or data.startswith(npy.MAGIC):
            return None if data is None else base64.b64encode(data).decode()
        return int(data) if data.strip().removeprefix(b"-").isdigit() and len(data) < 19 else None

    def _index(self, identity: str, head: dict[str, Any], *rows: list[Any]) -> Index:
        extensions: dict[str, int] = {}
        # Names repeat from pose to pose, so each file name is looked at once.
        bases = [name[name.rfind("/") + 1 :] for name in self.names]
        known = {base: extensions.setdefault(layouts.extension(base), len(extensions)) for base in dict.fromkeys(bases)}
        offsets, checksums, sizes, _ = zip(*self._records, strict=True) if self._records else ((), (), (), ())
        arrays = {"offsets": offsets, "checksums": checksums, "sizes": sizes, "extension_of": [known[b] for b in bases]}
        arrays |= dict(zip(("pose_of", "view_of", "cells"), rows, strict=False))
        head = {"tar": identity, "checked": self.checked, "endings": list(extensions), **head}
        return Index.of(head, arrays, self.names, rows[3])


def grouping_of(index: Index) -> Grouping:
    """The poses or samples of a tar as its index has them, and the members that are in none."""
    if index.flat:
        return group_members(index.names())
    return Grouping(False, list(poses_of(index, range(len(index.pose_starts) - 1))), strays_of(index))


def strays_of(index: Index) -> list[int]:
    names, used = index.names(), set(index.cells)
    return [number for number, name in enumerate(names) if number not in used and not layouts.is_junk(name)]


def poses_of(index: Index, numbers: Iterable[int]) -> Iterable[Group]:
    """The poses with these numbers in an index."""
    names, width = index.names(), len(index.columns)
    for number in numbers:
        first, end = index.pose_starts[number : number + 2]
        cells = index.cells[first * width : end * width].tolist()
        members = sorted(set(cells) - {-1})
        files = tuple(in_pose(names[member]) for member in members)
        if not any("/" in name for name in files):
            yield Group(index.pose_of[first], layouts.match_pose(files), members)  # Each name spells out its place.
            continue
        places, times = [], Counter(cells)
        positions = {member: at for at, member in enumerate(cells)}
        for member, name in zip(members, files, strict=True):
            line, column = divmod(positions[member], width)
            view = None if times[member] > 1 or "/" not in name else index.views[index.view_of[first + line]]
            places.append(Place(index.columns[column], view, index.extensions[index.extension_of[member]]))
        yield Group(index.pose_of[first], layouts.match_placed(files, tuple(places)), members)


def list_members(file: IO[bytes], deep: bool) -> tuple[Listing, bool]:
    """Walk a plain tar. Also tells whether it had an end-of-archive mark."""
    listing, found, walk = Listing(deep), [], tar.Walk(file, deep)
    for member in walk:
        listing.add(member.name, member.offset, member.size, member.data, layouts.extension(member.name))
        found.append(member._replace(data=None))
    listing.link(tar.link_targets(found))
    return listing, walk.ended


class _Hashing(io.RawIOBase):
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.digest = hashlib.sha256()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count: int = self._file.readinto(buffer)  # type: ignore[attr-defined]
        self.digest.update(memoryview(buffer)[:count])
        return count


def scan(file: io.BufferedReader, label: str, deep: bool, known: Index | None = None) -> Indexed:
    """Index a tar, plain or compressed: from its headers, or if `deep`, from all of it, with its sha256.

    If a `known` index lists the same members, its rows stand, whatever the matching rules now say.
    """
    start = file.peek(tar.BLOCK)
    hashing = _Hashing(file)
    source = io.BufferedReader(hashing, 1 << 20) if deep else file
    try:
        listing, ended = list_members(tar.decompressed(source, start), deep)
        while deep and source.read(1 << 20):
            pass
        rows = (grouping_of(known), known.unnamed) if known and list(known.names()) == listing.names else ()
        indexed = listing.finish(hashing.digest.hexdigest() if deep else "", *rows)
    except DamagedError as error:
        raise DamagedError(f"{label}: {error}. Download or copy the shard again.") from None
    except (NamingError, LimitError) as error:
        raise type(error)(f"{label}: {str(error).rstrip('.')}.") from None
    if not len(indexed.index.pose_of):
        raise NamingError(f"{label} holds no samples. Expected names such as pose_000012/rgb/view_03.png or 0001.png.")
    indexed.ended = ended
    return indexed
