"""Takes: recordings that are stored as segments of video, and read as frames. See docs/format.md.

To a tar and to a writer, a segment is a pose like any other. It takes as many pose ids as it has frames.
"""

import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..errors import DamagedError
from .schema import Schema

COLUMN = "take"
FILE = "take.json"
TABLE_EXTENSION = "bin"
VIDEO_EXTENSIONS = ("mp4", "mkv", "avi", "mov")
MOST_FRAMES = 1 << 24
KEEP_APART = "A set holds either takes or single poses. Write two sets, and mix them with ps.concat"
OVERLAP = "would give two frames one pose id. Pack each into a set of its own, and merge those"
_START = b'{"pose_shards_take":'
_SEGMENT_NAME = re.compile(r".+/([0-9]{1,18})-([0-9]{1,18})", re.DOTALL)


class Segment(NamedTuple):
    """What take.json says."""

    take: str
    first_frame: int
    frames: int
    per_frame: tuple[str, ...]  # The columns with a video, or with an item for each frame. The others are constant.

    @property
    def span(self) -> range:
        return range(self.first_frame, self.first_frame + self.frames)

    @property
    def name(self) -> str:
        return f"{self.take}/{self.span[0]}-{self.span[-1]}"

    def dumps(self) -> bytes:
        return json.dumps({"pose_shards_take": 1, **self._asdict()}, separators=(",", ":")).encode()

    def with_columns(self, per_frame: Iterable[str]) -> "Segment":
        return self._replace(per_frame=tuple(sorted(set(per_frame))))

    @classmethod
    def of(cls, take: Any, first_frame: Any, frames: Any, per_frame: Any) -> "Segment":
        are_numbers = type(first_frame) is type(frames) is int and first_frame >= 0 and 0 < frames <= MOST_FRAMES
        if not are_numbers or any(type(text) is not str for text in (take, *per_frame)):
            raise ValueError("a segment has a value of the wrong kind")
        return cls(take, first_frame, frames, tuple(per_frame))


def segment_in(data: bytes) -> Segment | None:
    """Return None for any file but one that `Segment.dumps` wrote. A take.json of the user's own is only data."""
    if not data.startswith(_START):
        return None
    try:
        record = json.loads(data)
        return Segment.of(*(record[key] for key in Segment._fields))
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamagedError(f"a {FILE} is malformed ({error})") from None


def span_in(name: str) -> range:
    """Return the frames of a segment that is called like walk/0-999. Any other name gives none."""
    match = _SEGMENT_NAME.fullmatch(name)
    return range(int(match[1]), int(match[2]) + 1) if match else range(0)


def take_in(name: str) -> str:
    """Return the take of a segment that is called like walk/0-999."""
    return name.rpartition("/")[0]


def table_column(video_column: str) -> str:
    return f"{video_column}_packets"


def companions(columns: Iterable[str]) -> list[str]:
    """Return the columns without which these cannot be read as frames."""
    return [COLUMN, *map(table_column, columns)]


def visible_columns(columns: Iterable[str], segment: Segment) -> list[str]:
    hidden = companions(segment.per_frame)
    return [column for column in columns if column not in hidden]


def has_takes(schema: Schema) -> bool:
    return any("of_frames" in column for column in schema.values())


def frame_schema(schema: Schema) -> Schema:
    """Return the schema of the rows that readers give. Without takes, that is the stored one."""
    if not has_takes(schema):
        return schema
    return {name: column["of_frames"] for name, column in schema.items() if "of_frames" in column}
