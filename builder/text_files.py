"""YAML and CSV files as other people wrote them."""

import csv
import io
from collections.abc import Callable
from typing import Any, NamedTuple

import yaml

from .limits import YAML_ALIAS_VALUES

_SEPARATORS = ",;\t|"
_HEADER_CHARACTERS = 130_000  # The csv module refuses a longer cell.


def compose_yaml(text: str, loader: Any = yaml.SafeLoader) -> yaml.Node | None:
    """Return the nodes of a document. A few hundred bytes of nested aliases can stand for billions of values.

    Raises:
        yaml.YAMLError: It is no YAML, or its aliases expand past the limit.
    """
    sizes: dict[yaml.Node, int] = {}

    def size(node: yaml.Node) -> int:
        if node not in sizes:
            children = []
            if isinstance(node, yaml.MappingNode):
                children = [child for pair in node.value for child in pair]
            elif isinstance(node, yaml.SequenceNode):
                children = node.value
            sizes[node] = 1 + sum(map(size, children))
        return sizes[node]

    try:
        root: yaml.Node | None = yaml.compose(text, loader)
        expanded = 0 if root is None else size(root)
    except RecursionError:
        raise yaml.YAMLError("it is nested too deeply, or an alias holds itself") from None
    if expanded - len(sizes) > YAML_ALIAS_VALUES:
        raise yaml.YAMLError(f"its aliases expand to more than the limit of {YAML_ALIAS_VALUES:,} values")
    return root


def load_yaml(text: str) -> Any:
    """`yaml.safe_load`, with the check of `compose_yaml`."""
    root = compose_yaml(text)
    return None if root is None else yaml.SafeLoader("").construct_document(root)


class CsvHeader(NamedTuple):
    line: int  # It counts from 0.
    offset: int  # Where that line starts in the text.
    separator: str


def find_csv_header(text: str, is_known_cell: Callable[[str], bool]) -> CsvHeader | None:
    """Find the first line with a cell that the caller knows, and the separator that splits it into most cells.

    `csv.Sniffer` cannot do this, since titles above the header and decimal commas below it mislead it.
    """
    offset = 0
    for number, line in enumerate(io.StringIO(text[:_HEADER_CHARACTERS].replace("\0", " "), newline="")):
        counts = {}
        for separator in _SEPARATORS:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if any(map(is_known_cell, cells)):
                counts[separator] = len(cells)
        if counts:
            return CsvHeader(number, offset, max(counts, key=counts.__getitem__))
        offset += len(line)
    return None
