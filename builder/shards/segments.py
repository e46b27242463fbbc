"""What an index and a schema say of the segments in a tar. Like all else in them, it follows from the tar alone."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..codecs.fields import Field, Fields
from ..codecs.video.packets import PacketTable
from ..errors import DecodeError, NamingError
from ..format import layouts, takes
from ..format import schema as schemas
from ..format.grouping import Group
from ..format.index import Index, StoredVideo
from ..format.schema import Schema
from ..format.takes import Segment


class Listed(NamedTuple):
    offset: int
    checksum: int
    fields: Fields


class SegmentListing:
    """Collects the take.json and the packet tables of a tar, by their offsets."""

    def __init__(self) -> None:
        self._segments: dict[int, Segment] = {}
        self._videos: dict[int, tuple[int, int, StoredVideo]] = {}  # With the checksum of the video, and its length.

    def __bool__(self) -> bool:
        return bool(self._segments)

    def add(self, name: str, offset: int, data: bytes) -> None:
        if name.endswith(takes.FILE) and (segment := takes.segment_in(data)):
            self._segments[offset] = segment
        elif takes.table_column("") in name and layouts.extension(name) == takes.TABLE_EXTENSION:
            try:
                table = PacketTable.loads(data)
            except DecodeError:
                return  # It may be a file of the user's. If a video needs it, `finish` says so.
            video = StoredVideo(table.dtype, list(table.shape), [group.first_frame for group in table.groups])
            self._videos[offset] = table.video_checksum, len(table.frame_checksums), video

    def finish(self, groups: Sequence[Group], members: Sequence[Listed], schema: Schema) -> dict[str, Any]:
        """Give each column of `schema` that of its frames, and return what the head of the index gains."""
        head: dict[str, list[Any]] = {"segments": [], "videos": []}
        parts = defaultdict(list)
        next_id = 0
        for group in groups:
            match = group.match
            cell = match.cells.get(takes.COLUMN, (-1,))[0]
            segment = self._segments.get(members[group.members[cell]].offset) if cell >= 0 else None
            if segment is None:
                raise NamingError(f"pose {group.id} is no part of a take, and others are. {takes.KEEP_APART}")
            if group.id < next_id:
                raise NamingError(f"{segment.name} and the segment before it {takes.OVERLAP}")
            next_id = group.id + segment.frames
            head["segments"].append([group.id, *segment])
            for column in takes.visible_columns(match.cells, segment):
                seen: Counter[Field] = Counter()
                endings = set()
                for view, at in enumerate(match.cells[column]):
                    if at < 0:
                        continue
                    member, ending = members[group.members[at]], match.extensions[at]
                    fields = member.fields
                    if column in segment.per_frame and ending in takes.VIDEO_EXTENSIONS:
                        video = self._video(group, column, view, members, segment)
                        head["videos"].append([group.members[at], *video])
                        fields, ending = (((), video.dtype, tuple(video.shape)),), "png"
                    elif column in segment.per_frame:
                        fields = tuple(_of_one_frame(fields, segment, match.names[at]))
                    seen.update(dict.fromkeys(fields, segment.frames))
                    endings.add(ending)
                is_shared, views = column in match.shared, sum(at >= 0 for at in match.cells[column])
                described = schemas.column(
                    seen.items(),
                    rows=views * segment.frames,
                    shared=segment.frames if is_shared else 0,
                    per_view=0 if is_shared or len(match.views) == 1 else segment.frames,
                    endings=sorted(endings),
                )
                parts[column].append({column: described})
        for column, described_parts in parts.items():
            of_frames = schemas.merge(described_parts)[column]
            if "range" in schema[column]:
                of_frames["range"] = schema[column]["range"]
            schema[column]["of_frames"] = of_frames
        return head

    def _video(self, group: Group, column: str, view: int, members: Sequence[Listed], segment: Segment) -> StoredVideo:
        cells = group.match.cells
        at = cells[takes.table_column(column)][view] if takes.table_column(column) in cells else -1
        checksum, frames, video = self._videos.get(members[group.members[at]].offset, (0, 0, None))
        is_its_table = at >= 0 and checksum == members[group.members[cells[column][view]]].checksum
        if video is None or not is_its_table or frames != segment.frames:
            name = group.match.names[cells[column][view]]
            raise NamingError(f"{name} of {segment.name} is not the video of its packet table. Add it with add_take")
        return video


def _of_one_frame(fields: Fields, segment: Segment, name: str) -> Iterator[Field]:
    is_list = layouts.extension(name) == "json"
    for path, dtype, shape in fields:
        if is_list:
            if path[:1] == (None,):
                yield path[1:], dtype, shape
        elif (path, dtype) == ((), "dict"):
            yield path, dtype, shape
        elif shape[:1] == (segment.frames,):
            yield path, dtype, shape[1:]
        else:
            raise NamingError(
                f"{name} of {segment.name} needs an item for each of its {segment.frames} frames. Add it with add_take"
            )


def frame_counts(index: Index) -> dict[str, int] | None:
    """Return the `frames` of a shard's entry."""
    if not index.segments:
        return None
    lengths = [segment.frames for segment in index.segments.values()]
    rows = int(np.diff(index.pose_starts) @ lengths)
    return {"rows": rows, "poses": sum(lengths), "pose_end": index.id_runs()[-1][1]}
