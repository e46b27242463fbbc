"""Numbers as other tools write them in JSON and YAML: often as text, and sometimes as something else altogether."""

import contextlib
import math
import re
from typing import Any

_WHOLE = re.compile(r"\s*[-+]?[0-9]{1,18}\s*")
_LARGEST = 1e300


class BadValue(Exception):
    """What is wrong with one record, in words that follow its place: "annotation 7: its bbox is ..."."""


def shown(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 40 else text[:40] + "..."


def number(key: str, value: Any) -> Any:
    """A number stays as it is, and text gives the number that it spells."""
    if type(value) is float or (type(value) is int and abs(value) < _LARGEST):
        return value
    if isinstance(value, bool):
        return int(value)
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return int(value) if _WHOLE.fullmatch(value) else float(value)
    raise BadValue(f"its {key} has {shown(value)}, which is no usable number")


def finite(key: str, value: Any) -> float:
    result = float(number(key, value))
    if not math.isfinite(result):
        raise BadValue(f"its {key} is {result}")
    return result


def positive(key: str, value: Any) -> float:
    result = finite(key, value)
    if result <= 0:
        raise BadValue(f"its {key} is {result:g}, but must be above 0")
    return result


def numbers(key: str, values: Any) -> list[Any]:
    if not isinstance(values, list):
        raise BadValue(f"its {key} is {shown(values)}, which is no list of numbers")
    if {int, float}.issuperset(map(type, values)) and max(map(abs, values), default=0) < _LARGEST:
        return values
    return [number(key, value) for value in values]


def size(width: Any, height: Any) -> tuple[float, float] | None:
    """None if a side is not given. Sets write 0 or -1 for one that they do not know."""
    try:
        return positive("width", width), positive("height", height)
    except BadValue:
        return None
