"""The rows of a table as single views with their geometry, for checks, sheets, the viewer and exports."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..errors import MissingError, UsageError, abbreviate
from ..geometry import roles
from ..geometry.arrays import Arrays
from ..geometry.declaration import Geometry, checked
from . import decoding, fetching, scanning
from .decoding import OpenFiles
from .rows import bindings
from .rows.bindings import Bindings, FieldPath, ImageReader, ResolvedRoles
from .rows.columns import Fetch, Location, Member, Row, names_of_items, split_items
from .rows.crop_steps import CropStep
from .rows.options import Skipper
from .rows.row_table import RowId, RowKind, RowTable, Subset

_NO_ROLES = ResolvedRoles(Geometry(), {}, ())
_LABEL_ROLES = tuple(role.name for role in roles.ROLES.values() if role.shapes and not role.is_image)


class View(NamedTuple):
    """One view, with the hidden columns that have a role in its row, and its geometry."""

    number: int
    id: RowId  # That of the row that the view belongs to.
    epoch: int
    row: Row
    fixed: Row  # The part of the row that is no column. A column may be called `source` or `instance` too.
    roles: ResolvedRoles
    camera: str | None  # The name of the view as it is stored. In a clip, the row's `view` also tells the frame.

    @property
    def geometry(self) -> Geometry:
        return self.roles.geometry

    @property
    def moment(self) -> Any:
        """Equal for the views that show one scene at one time."""
        return (self.id, self.row["key"]) if self.id.frame_keys else self.id.pose

    def arrays(self) -> Arrays:
        return self.roles.arrays(self.row)


def read_views(
    table: RowTable,
    numbers: Iterable[int],
    bound: Bindings,
    epoch: int,
    names: Iterable[str] | None = None,
    read_image: ImageReader | None = None,
) -> Iterator[View]:
    """The views of these rows with the columns `names`, by default those that are visible or have a role."""
    wanted = tuple(dict.fromkeys([*table.columns, *bound.columns_to_read()] if names is None else names))
    per_item = [name for name in wanted if table.queryable[name].many]
    for number, row in _decoded_rows(table, numbers, bound, epoch, wanted, read_image):
        yield from _views_of_row(table, number, epoch, row, per_item, bound.roles_of(number))


def _decoded_rows(
    table: RowTable,
    numbers: Iterable[int],
    bound: Bindings,
    epoch: int,
    names: tuple[str, ...],
    read_image: ImageReader | None,
) -> Iterator[tuple[int, Row]]:
    """Decoded also where the table has `decode=False`."""
    images = {name for resolved in bound.all_roles() for name in resolved.only(("image",)).columns()}
    images = {name for name in images if name in names and not table.queryable[name].computed}

    def value(member: Member, fetch: Fetch, files: OpenFiles) -> Any:
        decoded = member if member.column.decode else member._replace(column=member.column.at(""))
        return decoding.value(decoded, fetch, files)

    def make(location: Location, fetch: Fetch) -> Row:
        cells = {name: bindings.read_by(location.row[name], read_image) for name in images} if read_image else {}
        steps = [replace(step, keeps_records=True) if isinstance(step, CropStep) else step for step in location.steps]
        return decoding.row(Location(location.row | cells, tuple(steps)), fetch, value)

    return Skipper("error").good(fetching.in_order(table, numbers, epoch, names), make)


def _views_of_row(
    table: RowTable, number: int, epoch: int, row: Row, per_item: list[str], all_roles: list[ResolvedRoles]
) -> Iterator[View]:
    items, identity = table.kind.items, table.identify(number)
    for (frame, name), view in zip(names_of_items(row, items), split_items(row, items, per_item), strict=True):
        camera = view.get("view") if name is None and table.has_poses else name
        if name is not None:
            view |= {"view": name, "key": f"{view['key']}/{name}"}
        if frame is not None:
            view |= {"view": frame if name is None else f"{name} {frame}", "key": f"{view['key']} frame {frame}"}
        fixed = {name: view[name] for name in table.fixed}
        yield View(number, identity, epoch, view, fixed, all_roles[0] if all_roles else _NO_ROLES, camera)


def measured_views(
    table: RowTable, numbers: Sequence[int], geometry: Geometry | None, epoch: int, with_images: bool = True
) -> Iterator[View]:
    """Views with only what `View.arrays` needs. The image is zeros of its size.

    Labels are scanned field by field, as queries do, so they come from wherever a query would find them.
    """
    bound = bindings.bindings(table, geometry)
    is_nested = table.kind is RowKind.CLIP and table.has_views
    if is_nested or any(table.queryable[name].computed for name in bound.columns_to_read()):
        # Labels and images then come from the same steps, which should run only once.
        yield from read_views(table, numbers, bound, epoch, bound.columns_to_read(), bindings.blank_image)
        return

    labels = {paths[0] for each in bound.all_roles() for paths in each.only(_LABEL_ROLES).field_paths.values()}
    images = tuple(bound.columns_to_read(roles.IMAGE_ROLES)) if with_images else ()
    per_item = [name for name in images if table.queryable[name].many]
    per_item += [_scanned_name(path) for path in labels if table.queryable[path.column].many]
    roles_by_part = [[_as_scanned(resolved) for resolved in part.roles] for part in bound.parts]

    fields = {_scanned_name(path): path.dotted for path in sorted(labels)}
    label_rows = scanning.rows(Subset(table, numbers), fields, epoch, Skipper("error"), progress=False)
    image_rows = _decoded_rows(table, numbers, bound, epoch, images, bindings.blank_image)
    for (number, row), (_, label_row) in zip(image_rows, label_rows, strict=True):
        yield from _views_of_row(
            table, number, epoch, row | label_row, per_item, roles_by_part[bound.part_number(number)]
        )


def _scanned_name(path: FieldPath) -> str:
    """No column has a slash in its name, so this cannot take the place of one."""
    return f"/{path.dotted}"


def _as_scanned(resolved: ResolvedRoles) -> ResolvedRoles:
    """The roles in a row that has each label under its `_scanned_name`."""
    field_paths = dict(resolved.only(roles.IMAGE_ROLES).field_paths)
    for key, paths in resolved.only(_LABEL_ROLES).field_paths.items():
        field_paths[key] = [FieldPath(_scanned_name(paths[0]), "")]
    return ResolvedRoles(resolved.geometry, field_paths, resolved.visible_columns)


def check_fields(tables: Sequence[RowTable], geometry: Geometry, epoch: int, with_shapes: bool = True) -> None:
    """Refuse a geometry with a field that no row has. This reads up to the first row that has each field."""
    if not tables:
        raise MissingError("The set has no poses, so it has no fields to declare.")
    unseen = checked(geometry).fields()
    for table in tables:
        bound = bindings.bindings(table, geometry)
        for view in read_views(table, range(len(table)), bound, epoch, bound.columns_to_read()):
            if with_shapes:
                view.arrays()
            for key, value in view.roles.values(view.row).items():
                if value is not None:
                    unseen.pop(key, None)
            if not unseen:
                return
    raise UsageError(f"No row has the field {abbreviate(list(unseen.values()))}. `pose-shards info` lists the fields.")
