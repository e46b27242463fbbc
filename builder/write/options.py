"""The options that `pack`, the imports and `Transaction` share."""

import functools
import inspect
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, Literal, TypedDict, TypeVar, cast

Layout = Literal["tree", "webdataset"]
F = TypeVar("F", bound=Callable[..., Any])


class PackOptions(TypedDict, total=False):
    """`pack` describes each of these."""

    poses_per_shard: int | None
    layout: Layout | None
    replace: bool
    update: bool
    renumber: bool
    private: bool | None
    allow_gps: bool
    workers: int | None
    executor: Executor | None
    dry_run: bool
    progress: bool | None
    token: str | bool | None
    storage_options: dict[str, Any] | None


def takes_pack_options(function: F) -> F:
    """Make `help()` and `inspect.signature` show each pack option in the place of the function's `**options`."""
    signature = inspect.signature(function)
    parameters = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    for name, annotation in PackOptions.__annotations__.items():
        if name not in signature.parameters:
            default = False if annotation is bool else None
            parameters.append(
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
            )
    signature = signature.replace(parameters=parameters)

    @functools.wraps(function)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        signature.bind(*arguments, **keywords)  # An unknown keyword raises TypeError before any work is done.
        return function(*arguments, **keywords)

    checked.__signature__ = signature  # type: ignore[attr-defined]
    return cast(F, checked)
