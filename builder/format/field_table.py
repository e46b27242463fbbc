"""A schema and sizes as people read them, for the command and the card."""

from collections.abc import Iterable
from typing import Any

from . import schema as schemas
from .schema import Schema


def field_table(schema: Schema, rows: int) -> list[dict[str, Any]]:
    """One line for each field, with what differs between samples."""
    table = []
    for name, column in schema.items():
        variants: dict[str, list[dict[str, Any]]] = {}
        for field in column["fields"]:
            variants.setdefault(schemas.field_name(name, field["path"]), []).append(field)
        for field_name, fields in variants.items():
            values = [field for field in fields if field["dtype"] != "pickle"] or fields
            count = sum(field["count"] for field in values)
            notes = [*(["shared by a pose's views"] if field_name == name and schemas.is_shared(column) else [])]
            notes += ["pickled"] * (len(values) < len(fields))
            notes += [f"missing in {rows - count:,} of {rows:,} rows"] * (count < rows)
            notes += ["dtypes differ"] * (len({field["dtype"] for field in values}) > 1)
            shapes = list(dict.fromkeys(map(schemas.shape_text, values)))
            notes += ["shapes differ"] * (len(shapes) > 1 or ".." in shapes[0])
            dtypes = " or ".join(dict.fromkeys(field["dtype"] for field in values))
            table.append(
                {"name": field_name, "dtype": dtypes, "shape": " or ".join(shapes), "rows": count, "notes": notes}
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
