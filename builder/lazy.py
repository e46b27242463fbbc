"""Attributes that are computed on first use."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class lazy(Generic[T]):
    """`functools.cached_property` without its lock, which a fork can inherit in the held state (Python 3.11)."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value


def eager_state(instance: Any) -> dict[str, Any]:
    """For pickling: the attributes that cannot be computed again."""
    kind = type(instance)
    return {name: value for name, value in vars(instance).items() if not isinstance(getattr(kind, name, None), lazy)}
