"""The YAML file that `--geometry` names."""

import contextlib
import dataclasses
from typing import Any

import yaml

from ... import text_files
from ...convert.importing import read_text
from ...convert.tables import folded
from ...errors import DecodeError, UsageError
from ...geometry.declaration import CHOICES, Geometry
from ...storage.local import PathLike


def read(path: PathLike) -> Geometry:
    """Keys and conventions may be in any letter case. Every scalar is read as text, so a joint may be called `no`."""
    try:
        node = text_files.compose_yaml(read_text(path), yaml.BaseLoader)
        if not isinstance(node, yaml.MappingNode):
            raise UsageError("it needs a line for each role, such as `K: npz.K`.")
        names = {folded(field.name): field.name for field in dataclasses.fields(Geometry)}
        values = {}
        for key, value in node.value:
            name = names.get(folded(str(key.value)), str(key.value))
            if name in values:
                raise UsageError(f"{name} is there twice. Remove line {key.start_mark.line + 1}, or the other.")
            values[name] = _typed(name, yaml.BaseLoader("").construct_document(value))
        return Geometry.from_dict(values)
    except (yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"{path} is not YAML: {' '.join(str(error).split())}") from None
    except (UsageError, DecodeError) as error:
        raise UsageError(str(error) if str(path) in str(error) else f"In {path}, {error}") from None


def _typed(name: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_typed(name, item) for item in value]
    if isinstance(value, dict):
        return {key: _typed(name, item) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    if value in ("", "~", "null", "Null", "NULL", "None") and name != "joints":
        return None
    with contextlib.suppress(ValueError):
        if name in ("pixel_center", "depth_scale", "tolerance"):
            return float(value)
        if name in ("bones", "flip_pairs", "pairs", "body_root"):
            return int(value)
    if name in ("row_vectors", "tracks"):
        return {"true": True, "yes": True, "false": False, "no": False}.get(value.lower(), value)
    return folded(value) if name in CHOICES and name != "pixel_center" else value
