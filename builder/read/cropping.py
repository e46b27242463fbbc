"""Making a table of crops, after a look at the data for what would otherwise stop an epoch halfway."""

import contextlib
import itertools
from typing import Any

import numpy as np

from ..codecs import fields
from ..errors import UsageError
from ..geometry import bodies, cameras, shapes
from ..geometry.arguments import BODY_PARTS
from ..geometry.cameras import Camera
from ..geometry.crop import moves
from ..geometry.crop.crops import Cropper
from ..geometry.crop.warps import NO_RAY
from ..geometry.declaration import Geometry
from ..shards.shard import DATA_FAULTS
from . import views
from .rows import bindings
from .rows.cropped_rows import Crops
from .rows.row_table import RowTable

_SAMPLED_ROWS = 8


def crop(table: RowTable, cropper: Cropper, geometry: Geometry | None) -> Crops:
    crops = Crops(table, cropper, geometry)
    with contextlib.suppress(*DATA_FAULTS):  # A bad file is raised or skipped in its own row's turn.
        crops.refuse_unassigned_fields(_sampled_fields(table))
        if cropper.flip:
            _check_masks(table, geometry)
        if cropper.flip or cropper.rotate or cropper.perspective:
            _check_bodies(table, cropper, geometry)
        if cropper.perspective and not callable(cropper.box):
            _check_rays(table, cropper, geometry)
    return crops


def _sample(table: RowTable) -> list[int]:
    return list(range(0, len(table), max(len(table) // _SAMPLED_ROWS, 1)))


def _check_masks(table: RowTable, geometry: Geometry | None) -> None:
    bound = bindings.bindings(table, geometry)
    names = []
    for resolved in bound.all_roles():
        for key, paths in resolved.only(("masks",)).within(table.columns).field_paths.items():
            if resolved.geometry.pairs_of(key) is None:
                names.append(paths[0].column)
    for view in views.read_views(table, _sample(table) if names else (), bound, 0, names):
        for key, ids in view.roles.only(("masks",)).arrays(view.row).items():
            if view.geometry.pairs_of(key) is None:
                try:
                    moves.refuse_parts(view.geometry.field_of(key), ids)
                except UsageError as error:
                    raise UsageError(f"In {view.row['key']}, {error}") from None


def _check_bodies(table: RowTable, cropper: Cropper, geometry: Geometry | None) -> None:
    all_roles = bindings.bindings(table, geometry).all_roles()
    if not any(resolved.only(("body_pose", *BODY_PARTS)).within(table.columns).field_paths for resolved in all_roles):
        return
    for view in views.measured_views(table, _sample(table), geometry, 0, with_images=False):
        arrays = view.arrays()
        try:
            if arrays.get("body_pose", np.empty(0)).size:
                bodies.pose_layout(view.geometry, arrays)
            if cropper.flip:
                bodies.check_mirror(view.geometry, arrays)
        except UsageError as error:
            raise UsageError(f"In {view.row['key']}, {error}") from None


def _sampled_fields(table: RowTable) -> dict[str, list[dict[str, Any]]]:
    """Describe the columns of which no schema tells, as in tars with no manifest, by the first row."""
    names = [name for name, column in table.columns.items() if not column.fields and not column.computed]
    described: dict[str, list[dict[str, Any]]] = {}
    for view in views.read_views(table, _sample(table)[:1] if names else (), bindings.bindings(table), 0, names):
        for name in names:
            described[name] = [
                {"path": list(path), "dtype": dtype, "min_shape": list(shape), "max_shape": list(shape)}
                for path, dtype, shape in fields.of_value(view.row[name])
            ]
    return described


def _check_rays(table: RowTable, cropper: Cropper, geometry: Geometry | None) -> None:
    """A strong lens with few coefficients covers only the middle of its image. Only then are all boxes looked at."""
    if not any(resolved.geometry.has_lens for resolved in bindings.bindings(table, geometry).all_roles()):
        return
    if all(_covers_image(view) for view in views.measured_views(table, _sample(table), geometry, 0)):
        return
    for view in views.measured_views(table, range(len(table)), geometry, 0, with_images=False):
        arrays = view.arrays()
        box = cropper.box_of(view.geometry, arrays)
        if box is None or not cameras.is_intrinsic(cameras.intrinsics(arrays)):
            continue
        low, high = np.reshape(box, (2, 2))
        shifts = np.array(list(itertools.product((-1, 1), repeat=2))) * cropper.shift * (high - low)
        if not np.isfinite(Camera.at_origin(view.geometry, arrays).rays((low + high) / 2 + shifts)).all():
            raise UsageError(f"In {view.row['key']}, {NO_RAY}.")


def _covers_image(view: views.View) -> bool:
    arrays = view.arrays()
    size = shapes.size_of(arrays)
    if size is None or not cameras.is_intrinsic(cameras.intrinsics(arrays)):
        return True
    corners = np.array(list(itertools.product((0, size[1]), (0, size[0]))), float)
    return bool(np.isfinite(Camera.at_origin(view.geometry, arrays).rays(corners)).all())
