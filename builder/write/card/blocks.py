"""The parts of a card that we write for people: sizes, fields, conventions, loading, licence and citation."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ...errors import UsageError
from ...format import takes
from ...format.schema import field_table, size_text
from ...geometry.declaration import Geometry
from ...storage.address import Address
from . import examples, plain_features
from .metadata import Subject

SHEET = "sheet.png"
_MOST_TABLE_LINES = 200
_MEANINGS = {
    ("axes", "opencv"): "x right, y down, z forward",
    ("axes", "opengl"): "x right, y up, z backward",
    ("axes", "pytorch3d"): "x left, y up, z forward",
    ("direction", "world_to_camera"): "the extrinsics take world points into the camera's frame",
    ("direction", "camera_to_world"): "the extrinsics are the camera's pose in the world",
    ("pixel_center", "0.0"): "the centre of the first pixel is at (0, 0)",
    ("pixel_center", "0.5"): "the centre of the first pixel is at (0.5, 0.5)",
    ("depth_kind", "z"): "along the camera's axis",
    ("depth_kind", "distance"): "along the ray of each pixel",
}


def blocks(subject: Subject, metadata: Mapping[str, Any]) -> dict[str, str]:
    """By the names that the template gives them."""
    return {
        "summary": _summary(subject),
        "fields": _paragraphs(_fields(subject), _geometry(subject)),
        "loading": _paragraphs(_our_loading(subject), _plain_loading(subject), _table_loading(subject)),
        "licence": _licence(metadata),
        "citation": _citation(subject.address),
    }


def _paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


def _python(code: str | None) -> str | None:
    return code and f"```python\n{code}\n```"


def _text(value: object) -> str:
    """Users' text as a table cell or in a sentence, where neither Markdown nor HTML gives it a meaning."""
    return re.sub(
        r"[^\w .,()':+-]|(?<![^\W_])_|_(?![^\W_])|:(?=/)|(?<=www)\.", lambda found: f"&#{ord(found[0])};", str(value)
    )


def _table(head: Sequence[str], lines: Sequence[Sequence[object]]) -> str:
    cells = [head, ["---"] * len(head), *([_text(cell) for cell in line] for line in lines[:_MOST_TABLE_LINES])]
    more = f"\n\n{len(lines) - _MOST_TABLE_LINES} more are in manifest.json." if len(lines) > _MOST_TABLE_LINES else ""
    return "\n".join("| " + " | ".join(line) + " |" for line in cells) + more


def _summary(subject: Subject) -> str:
    sizes = [
        (name, f"{each.poses:,}", f"{each.rows:,}", f"{len(each.shards):,}", size_text(each.bytes))
        for name, each in subject.as_read().splits.items()
    ]
    sheet = f"![A sample of the data]({SHEET})" if subject.has_sheet else None
    return _paragraphs(_table(("split", "poses", "rows", "shards", "size"), sizes), sheet)


def _fields(subject: Subject) -> str:
    if subject.is_flat:
        intro = "A row is one sample, with its `key` and these fields."
    else:
        intro = "A row is one view of one pose, with `key`, `pose_id`, `view` and these fields."
    stored, subject = subject.schema, subject.as_read()
    if takes.has_takes(stored):
        intro += (
            " Each pose is a frame of a video, and is named like walk/7. The videos are stored as they were encoded."
        )
    head = ["field", "dtype", "shape", "notes"]
    if subject.is_plain:
        intro += " Plain `datasets` and `webdataset` call the key `__key__`, and name a column after its files."
        head.append("in plain datasets")
    lines = []
    for name, column in subject.schema.items():
        plain_names = plain_features.column_names(name, stored[name])
        for field in field_table({name: column}, subject.rows):
            line = [field["name"], field["dtype"], field["shape"], ", ".join(field["notes"])]
            if subject.is_plain:
                inside = field["name"][len(name) :].removeprefix(".")
                line.append(" or ".join(plain_names) + (f", key {inside}" if inside else ""))
            lines.append(line)
    return _paragraphs(intro, _table(head, lines))


def _geometry(subject: Subject) -> str | None:
    """It is part of the block of fields, so that a card from before it was declared shows it too."""
    try:
        described = Geometry.from_dict(subject.splits[subject.first_split].geometry or {}).described()
    except UsageError:
        return None  # A later release declared it.
    if not described:
        return None
    lines = [(name, value, _MEANINGS.get((name, value), "")) for name, value in described]
    intro = "These are the roles of the fields, the cameras' conventions and the skeleton. Joints count from 0."
    return _paragraphs(intro, _table(("geometry", "value", "meaning"), lines))


def _our_loading(subject: Subject) -> str:
    return _paragraphs(
        "With pose-shards, every file is checked, and arrays keep their dtypes, shapes and bits.",
        f"```sh\n{examples.install_line()}\n```",
        _python(examples.with_pose_shards(subject)),
    )


def _plain_loading(subject: Subject) -> str | None:
    if not subject.is_plain:
        return None
    paragraphs = [
        "Plain `datasets` needs nothing else. It gives images as Pillow decodes them, and arrays as nested lists.",
        _python(examples.with_datasets(subject)),
    ]
    if takes.has_takes(subject.schema):
        paragraphs.append(
            "For plain readers, a row is a clip of one camera: a playable video, and labels with a leading axis "
            "of frames. "
            "`shared.take.json` has its `take`, its `first_frame` and its number of `frames`. Frame n of the "
            "labels is the "
            "n-th that a player shows. A video may go on for a few frames after its labels end, and one that is no mp4 "
            "may begin before them. The video comes as its bytes, which PyAV, torchcodec or a player can open."
        )
    differences = plain_features.differences(subject.schema)
    if differences:
        paragraphs.append("There, these fields do not have the values that pose-shards gives.")
        paragraphs.append(_table(("field", "in plain datasets, it"), differences))
    webdataset = _python(examples.with_webdataset(subject))
    if webdataset:
        paragraphs += ["`webdataset` gives the bytes of each file, from all shards.", webdataset]
    return _paragraphs(*paragraphs)


def _table_loading(subject: Subject) -> str | None:
    if not subject.splits[subject.first_split].table:
        return None
    intro = (
        "The small fields of every row, such as labels, cameras and keypoints, are also in Parquet files. "
        "pandas or DuckDB can query those without a tar."
    )
    return _paragraphs(intro, _python(examples.with_pandas(subject)))


def _licence(metadata: Mapping[str, Any]) -> str:
    licence = metadata.get("license")
    if not licence:
        return "The authors have not stated a licence."
    if licence == "other" and metadata.get("license_link"):
        return f"The terms of the data's licence are in {_text(metadata['license_link'])}."
    return f"The data is under the licence {_text(licence)}."


def _citation(address: Address) -> str:
    if not address.on_hub:
        return "Cite this set by its name and the place where you got it."
    author, _, name = address.name.partition("/")
    return (
        f"```bibtex\n@misc{{{name},\n  title = {{{name}}},\n  author = {{{author}}},\n"
        f"  howpublished = {{Hugging Face dataset {address.name}}}\n}}\n```"
    )
