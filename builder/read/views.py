"""The rows of a table as single views with their geometry, for checks, sheets, the viewer and exports."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ..geometry.arrays import Arrays
from ..geometry.declaration import Geometry
from ..rows.bindings import Bindings, Bound, ImageReader, read_by, split
from ..rows.locations import Fetch, Location, Member, Row
from ..rows.row_table import RowTable
from ..rows.skipping import Skipper
from . import decoding, fetching
from .decoding import OpenFiles


class View(NamedTuple):
    """One view for those who look at it: its row, with the hidden columns that have a role, and its geometry."""

    number: int
    epoch: int
    row: Row
    fixed: Row  # The part of the row that is no column. A column may be called `source` or `instance` too.
    bound: Bound

    @property
    def geometry(self) -> Geometry:
        return self.bound.declared

    def arrays(self) -> Arrays:
        return self.bound.arrays(self.row)


def read_views(
    table: RowTable,
    numbers: Iterable[int],
    found: Bindings,
    epoch: int,
    names: Iterable[str] | None = None,
    read_image: ImageReader | None = None,
) -> Iterator[View]:
    """The views of these rows with the columns `names`, by default those that are shown or have a role."""
    with_roles = (name for bound in found.bounds() for name in bound.columns(most=1))
    wanted = tuple(dict.fromkeys([*table.columns, *with_roles] if names is None else names))
    many, unbound = [name for name in wanted if table.queryable[name].many], Bound(Geometry(), {}, ())
    photos = {name for bound in found.bounds() for name in bound.columns(("image",))}
    photos = {name for name in photos if name in wanted and not table.queryable[name].computed}

    def value(member: Member, fetch: Fetch, files: OpenFiles) -> Any:
        decoded = member if member.column.decode else member._replace(column=member.column.at(""))
        return decoding.value(decoded, fetch, files)

    def make(location: Location, fetch: Fetch) -> Row:
        cells = {name: read_by(location.row[name], read_image) for name in photos} if read_image else {}
        return decoding.row(Location(location.row | cells, location.steps), fetch, value)

    by = table.kind.items
    for number, row in Skipper("error").good(fetching.in_order(table, numbers, epoch, wanted), make):
        for at, each in enumerate(split(row, by, many)):
            if by:
                each |= {"view": row[by][at], "key": f"{row['key']}{'/' if by == 'views' else ' frame '}{row[by][at]}"}
            fixed = {name: each[name] for name in table.fixed}
            yield View(number, epoch, each, fixed, next(iter(found.parts[found.at(number)]), unbound))
