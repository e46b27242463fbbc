"""The schema in a manifest: for each column, what all of its members hold. Plain JSON values, which add up.

A column is `{"rows", "shared", "per_view", "endings", "fields"}`, and a field is
`{"path", "dtype", "min_shape", "max_shape", "count"}`. docs/format.md gives their meaning.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from ..codecs.fields import MOST_FIELDS, UNREADABLE, Field

Column = dict[str, Any]
Schema = dict[str, Column]


def column(fields: Iterable[tuple[Field, int]], **counts: Any) -> Column:
    """A column, from how often each field was seen."""
    records = (
        {"path": list(path), "dtype": dtype, "min_shape": list(shape), "max_shape": list(shape), "count": count}
        for (path, dtype, shape), count in fields
    )
    return {**counts, "fields": _join_fields((record, 1) for record in records)}


def merge(schemas: Iterable[Schema]) -> Schema:
    listed = list(schemas)
    times = Counter(map(id, listed))
    distinct = {id(schema): schema for schema in listed}.values()
    merged = {}
    for name in sorted({name for schema in distinct for name in schema}):
        parts = [(schema[name], times[id(schema)]) for schema in distinct if name in schema]
        joined: Column = {key: sum(part[key] * n for part, n in parts) for key in ("rows", "shared", "per_view")}
        joined["endings"] = sorted({extension for part, _ in parts for extension in part["endings"]})
        if ends := [end for part, _ in parts for end in part.get("range", ())]:
            joined["range"] = [min(ends), max(ends)]
        joined["fields"] = _join_fields((field, n) for part, n in parts for field in part["fields"])
        of_frames = [{name: part["of_frames"]} for part, n in parts if "of_frames" in part for _ in range(n)]
        merged[name] = joined | {"of_frames": merge(of_frames)[name]} if of_frames else joined
    return merged


def _join_fields(fields: Iterable[tuple[dict[str, Any], int]]) -> list[dict[str, Any]]:
    joined: dict[tuple[Any, ...], dict[str, Any]] = {}
    for field, times in fields:
        key = (tuple(field["path"]), field["dtype"], len(field["min_shape"]))
        if key not in joined and len(joined) >= MOST_FIELDS and field["dtype"] != UNREADABLE:
            continue
        known = joined.setdefault(key, {**field, "count": 0})
        known["count"] += field["count"] * times
        known["min_shape"] = list(map(min, known["min_shape"], field["min_shape"]))
        known["max_shape"] = list(map(max, known["max_shape"], field["max_shape"]))
    return list(joined.values())


def is_shared(column: Column) -> bool:
    """Whether a pose row has this column once. A pose of one view is no evidence against that."""
    return column["shared"] > 0 and column["per_view"] == 0


def has_unreadable(column: Column) -> bool:
    return any(field["dtype"] == UNREADABLE for field in column["fields"])


def may_be_incomplete(column: Column) -> bool:
    """Return True if a file of this column may have fields that the schema does not list.

    The listing of a file stops after `MOST_FIELDS`, and each shape among the items of a list counts as one.
    """
    listed = 0
    for field in column["fields"]:
        has_several_shapes = None in field["path"] and field["min_shape"] != field["max_shape"]
        listed += field["count"] if has_several_shapes else 1
    return listed >= MOST_FIELDS


def label_column(columns: Iterable[str]) -> str | None:
    return next((name for name in ("label", "cls") if name in columns), None)


def label_range(schema: Schema) -> dict[str, int] | None:
    ends = schema.get(label_column(schema) or "", {}).get("range")
    return {"min": ends[0], "max": ends[1]} if ends else None


def image_size(schema: Schema) -> list[int] | None:
    """Height and width, if all images have the same."""
    sizes = {
        tuple(field[end][:2])
        for column in schema.values()
        if not {"npy", "npz"} & set(column["endings"])
        for field in column["fields"]
        for end in ("min_shape", "max_shape")
        if len(field[end]) > 1
    }
    return list(sizes.pop()) if len(sizes) == 1 else None


def field_name(column: str, path: Iterable[str | None]) -> str:
    return column + "".join("[]" if key is None else f".{key}" for key in path)


def shape_text(field: dict[str, Any]) -> str:
    spans = zip(field["min_shape"], field["max_shape"], strict=True)
    return (
        "("
        + ", ".join(str(low) if low == high else f"{low}..{high}" for low, high in spans)
        + "," * (len(field["min_shape"]) == 1)
        + ")"
    )


def field_table(schema: Schema, rows: int) -> list[dict[str, Any]]:
    """One line for each field, with what differs between samples."""
    table = []
    for name, column in schema.items():
        variants: dict[str, list[dict[str, Any]]] = {}
        for field in column["fields"]:
            variants.setdefault(field_name(name, field["path"]), []).append(field)
        for dotted_name, fields in variants.items():
            values = [field for field in fields if field["dtype"] != "pickle"] or fields
            count = sum(field["count"] for field in values)
            notes = [*(["shared by a pose's views"] if dotted_name == name and is_shared(column) else [])]
            notes += ["pickled"] * (len(values) < len(fields))
            notes += [f"missing in {rows - count:,} of {rows:,} rows"] * (count < rows)
            notes += ["dtypes differ"] * (len({field["dtype"] for field in values}) > 1)
            shapes = list(dict.fromkeys(map(shape_text, values)))
            notes += ["shapes differ"] * (len(shapes) > 1 or ".." in shapes[0])
            dtypes = " or ".join(dict.fromkeys(field["dtype"] for field in values))
            table.append(
                {"name": dotted_name, "dtype": dtypes, "shape": " or ".join(shapes), "rows": count, "notes": notes}
            )
    return table


def size_text(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} {unit}" if unit == "bytes" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def aligned(lines: Iterable[Any]) -> str:
    cells = [[text if text.isprintable() else ascii(text) for text in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)
