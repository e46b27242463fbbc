"""The features of a load, and rows in the encoded form that `datasets` takes from a builder."""

import json
from collections.abc import Sequence
from typing import Any

import datasets
import numpy as np

from ..codecs import images, registry
from ..errors import ShardError, UsageError, abbreviate
from ..format import arrow_types
from ..format import schema as schemas
from ..format.schema import Schema
from ..read.columns import Output, fields_inside
from ..read.rows import Getter, RowMaker
from ..shards.shard import Shard
from .features import PoseMember, stored

_PYTHON_DTYPES = ("int", "float", "bool", "list", "bytes")
_LIST = getattr(datasets, "List", datasets.Sequence)


class EncodedRowMaker(RowMaker):
    """Each output has a form: "bytes", "value" (a plain Arrow value), "image" (datasets.Image) or "member"."""

    def __init__(self, outputs: Sequence[Output], schema: Schema, flat: bool, options: Any) -> None:
        super().__init__(outputs, options.rows == "pose", options.decode)
        self._forms: dict[str, str] = {}
        self._suspect = {out.name for out in outputs if schemas.has_unreadable(schema[out.column])}
        self._images = {out.name for out in outputs if set(schema[out.column]["endings"]) <= images.FORMATS.keys()}
        self._skipping = options.on_bad_files != "error"
        self._names: tuple[Shard | None, Sequence[str]] = (None, ())
        text = datasets.Value("string")
        features: dict[str, Any] = {"key": text}
        if not flat:
            features |= {
                "pose_id": datasets.Value("int64"),
                **({"views": _LIST(text)} if self.by_pose else {"view": text}),
            }
        for output in outputs:
            self._forms[output.name], feature = _form(output, schema[output.column], options)
            if self.by_pose and not output.shared:
                feature = (
                    PoseMember(True, True, feature.python_paths)
                    if isinstance(feature, PoseMember)
                    else _list_of(feature)
                )
            features[output.name] = feature
        self.features = datasets.Features(features)

    def for_one_pass(self) -> "EncodedRowMaker":
        """Passes that `datasets` interleaves each keep the member names of their own shard."""
        twin = object.__new__(EncodedRowMaker)
        vars(twin).update(vars(self))
        return twin

    def _cell(self, shard: Shard, member: int, get: Getter, output: Output, decoded: dict[int, Any]) -> Any:
        form = self._forms[output.name]
        if member < 0 or form == "bytes":
            return None if member < 0 else get(member)
        if form == "value" or output.inside:
            value = super()._cell(shard, member, get, output, decoded)
            return _native(value, self.by_pose) if form == "value" else stored(value)
        data = get(member)
        # `datasets` decodes later, where a row can no longer be left out, and where Pillow does not name the member.
        if output.name in self._suspect or (self._skipping and shard.entry is None):
            self.value(shard, member, data)
        elif form == "image" or (self._skipping and output.name in self._images):
            try:
                images.check(data)
            except ShardError as error:
                raise shard.undecodable(member, error) from None
        if form == "image":
            return {"bytes": data, "path": None}
        if self._names[0] is not shard:
            self._names = shard, shard.index.names()
        return {"bytes": data, "path": f"{shard.folder}{shard.name}: {self._names[1][member]}"}


def _form(output: Output, column: schemas.Column, options: Any) -> tuple[str, Any]:
    extensions = set(column["endings"])
    if not options.decode or (
        not output.inside and all(registry.codec_for(extension).decode is bytes for extension in extensions)
    ):
        return "bytes", datasets.Value("binary")
    if not output.inside and extensions in ({"txt"}, {"cls"}):
        return "value", datasets.Value("string" if extensions == {"txt"} else "int64")
    if not output.inside and extensions <= images.FORMATS.keys() and options.images == "pil":
        return "image", datasets.Image()
    fields, troubles = fields_inside(column, output.inside), list[arrow_types.Trouble]()
    kind = arrow_types.type_of(output.name, fields, troubles)
    troubles = [each for each in troubles if each.cause != arrow_types.PICKLED]
    if options.arrays == "arrow":
        if lossy := [each for each in troubles if each.cause != arrow_types.BIG_ENDIAN]:
            raise UsageError(
                f"arrays='arrow' cannot hold {abbreviate(lossy)} exactly. "
                "Leave those out with columns=, or use arrays='numpy'."
            )
        return "value", _feature(kind)
    changes = any(
        0 in field["min_shape"][:-1] or field["dtype"].startswith("|S") or (field["dtype"] == "null" and field["path"])
        for field in fields
    )
    # An array of booleans is called "bool" too, and has a shape or lies in an npz.
    python = [
        field["path"]
        for field in fields
        if field["dtype"] in _PYTHON_DTYPES
        and not field["min_shape"]
        and not (field["dtype"] == "bool" and extensions == {"npz"})
    ]
    unknown_json = not fields and extensions == {"json"}
    return "member", PoseMember(python_paths=None if changes or troubles else json.dumps(unknown_json or python))


def _feature(kind: arrow_types.Type) -> Any:
    if isinstance(kind, dict):
        return {key: _feature(inner) for key, inner in kind.items()}
    return datasets.Value(kind) if isinstance(kind, str) else _list_of(_feature(kind[0]))


def _list_of(feature: Any) -> Any:
    """In datasets 3, a Sequence of dicts would be turned into a dict of lists."""
    return [feature] if isinstance(feature, dict) else _LIST(feature)


def _native(value: Any, in_list: bool) -> Any:
    """A value as Arrow takes it. In a list of dicts, datasets 3 fails on arrays."""
    if isinstance(value, dict):
        return {key: _native(item, in_list) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        return (
            value.tolist()
            if in_list or value.dtype.kind in "US" or not value.size
            else value.astype(value.dtype.newbyteorder("="))
        )
    return value
