"""A row before it is read: it has a `Member` in the place of each value."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ...shards.shard import Shard
from .columns import Column

Row = dict[str, Any]
Fetch = Callable[[Shard, int], bytes]  # From a member's number in its shard to its checked bytes.


class Member(NamedTuple):
    """A file that stands in a row until it is decoded."""

    shard: Shard
    number: int
    column: Column


class Location(NamedTuple):
    """A row with a `Member` in the place of each value, and the steps, such as a crop, that follow decoding."""

    row: Row
    steps: tuple[Callable[[Row], Row], ...] = ()

    def members(self) -> Iterator[Member]:
        for cell in self.row.values():
            if type(cell) is Member:
                yield cell
            elif type(cell) is list:
                yield from (item for item in cell if type(item) is Member)


class SharedList(list[Any]):
    """In a pose row, a list that is the value of one file that all views share, and not an item for each view."""


def as_shared(value: Any) -> Any:
    """The value of a file that the views of a pose share, marked so that `collate` does not take it for their list."""
    return SharedList(value) if type(value) is list else value
