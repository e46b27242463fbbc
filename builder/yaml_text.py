"""Reading YAML that others wrote. A few hundred bytes of nested aliases can stand for billions of values."""

from typing import Any

import yaml

from .limits import YAML_ALIAS_VALUES


def compose(text: str, loader: Any = yaml.SafeLoader) -> yaml.Node | None:
    """The nodes of a document, after a check of what its aliases expand to.

    Raises:
        yaml.YAMLError: It is no YAML, or it is past the limit.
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


def load(text: str) -> Any:
    """`yaml.safe_load`, with the check of `compose`."""
    root = compose(text)
    return None if root is None else yaml.SafeLoader("").construct_document(root)
