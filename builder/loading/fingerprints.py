"""A hash of options that hold users' functions, for the key of the Arrow cache.

`datasets` hashes a function that can be imported by its name alone, so it would serve the rows of a decoder that has
since been edited. This goes by the function's code, and by that of everything in the user's own modules that it uses.
"""

import contextlib
import dis
import functools
import importlib.util
import os
import site
import sys
import sysconfig
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from datasets.fingerprint import Hasher

_PLAIN = (str, bytes, int, float, complex, type(None))


def fingerprint(value: Any) -> str:
    return str(Hasher.hash(repr(_Describer().describe(value))))


class _Describer:
    """Turns a value into nested lists of plain values, which print the same in every process."""

    def __init__(self) -> None:
        self._entered: dict[int, Any] = {}  # It holds the values too, so that no id is used twice.

    def describe(self, value: Any) -> Any:
        if isinstance(value, _PLAIN):
            return value
        if isinstance(value, (set, frozenset)):
            return sorted(repr(self.describe(item)) for item in value)
        if id(value) in self._entered:
            return "recursion"
        self._entered[id(value)] = value
        try:
            return self._describe_parts(value)
        finally:
            del self._entered[id(value)]

    def _describe_parts(self, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return list(map(self.describe, value))
        if isinstance(value, Mapping):
            return [self.describe(pair) for pair in value.items()]
        if isinstance(value, functools.partial):
            return self.describe((value.func, value.args, value.keywords))
        if isinstance(value, types.MethodType):
            return self.describe((value.__func__, value.__self__))
        if isinstance(value, property):
            return self.describe(value.fget)
        if isinstance(value, types.CodeType):
            return self.describe((value.co_code, value.co_consts, value.co_names))
        if isinstance(value, types.ModuleType):
            return value.__name__, _version_of(value.__name__)
        if isinstance(value, types.FunctionType):
            return self._describe_function(value)
        if isinstance(value, type):
            return self._describe_class(value)
        if callable(value) and hasattr(value, "__wrapped__"):  # Such as `functools.cache` and `staticmethod` give.
            return self.describe(value.__wrapped__)
        if isinstance(value, classmethod):
            return self.describe(value.__func__)
        if not _is_installed(type(value).__module__) and hasattr(value, "__dict__"):
            return self.describe((type(value), vars(value)))
        try:
            return self.describe(type(value)), Hasher.hash(value)
        except Exception:  # Pickling runs the object's own code. What fails is a handle, such as an open connection.
            return self.describe(type(value))

    def _describe_function(self, function: types.FunctionType) -> Any:
        closure = [_content(cell) for cell in function.__closure__ or ()]
        module = function.__globals__.get("__name__", "")
        if _is_installed(module):
            return module, function.__qualname__, _version_of(module), self.describe(closure)
        names = sorted(set(_names_in(function.__code__)))
        used = list(_used_values(function.__globals__, names, set()))
        for module in filter(_is_own_module, [*closure, *_own_imports(function)]):
            used += _used_values(vars(module), names, set())
        return self.describe((function.__code__, function.__defaults__, function.__kwdefaults__, closure, used))

    def _describe_class(self, kind: type) -> Any:
        if _is_installed(kind.__module__):
            return kind.__module__, kind.__qualname__, _version_of(kind.__module__)
        attributes = {name: value for name, value in vars(kind).items() if callable(value) or not name.startswith("__")}
        return self.describe((kind.__qualname__, kind.__bases__, attributes))


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return None


def _names_in(code: types.CodeType) -> Iterator[str]:
    """The globals and the attributes that a function names, also in the functions inside it."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _own_imports(function: types.FunctionType) -> Iterator[types.ModuleType]:
    """The user's own modules that a function imports in its body. They are imported now, as a call would."""
    level: Any = 0
    for instruction in dis.get_instructions(function):
        if type(instruction.argval) is int:
            level = instruction.argval  # The last number before an import is how many dots it starts with.
        if instruction.opname != "IMPORT_NAME":
            continue
        with contextlib.suppress(ImportError):
            name = importlib.util.resolve_name(
                "." * level + instruction.argval, function.__globals__.get("__package__")
            )
            package = importlib.util.find_spec(name.partition(".")[0])
            if package and package.name not in sys.stdlib_module_names and not _in_site_packages(package.origin or ""):
                yield importlib.import_module(name)


def _used_values(namespace: Mapping[str, Any], names: Collection[str], entered: set[str]) -> Iterator[tuple[str, Any]]:
    """What these names stand for in a module, and in those of the user's own modules that they lead to."""
    for name in names:
        if name in namespace:
            value = namespace[name]
            yield name, value
            if _is_own_module(value) and value.__name__ not in entered:
                entered.add(value.__name__)
                yield from _used_values(vars(value), names, entered)


def _is_own_module(value: Any) -> bool:
    return isinstance(value, types.ModuleType) and not _is_installed(value.__name__)


def _is_installed(module: str) -> bool:
    """Whether a module belongs to Python or to a library with a version, and so is known by that version."""
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names or package == __name__.partition(".")[0]:
        return True
    file = getattr(sys.modules.get(module), "__file__", None)
    return bool(file and _in_site_packages(file) and _version_of(module))


def _in_site_packages(file: str) -> bool:
    folders = [sysconfig.get_path("purelib"), sysconfig.get_path("platlib"), site.getusersitepackages()]
    return "site-packages" in file.split(os.sep) or file.startswith(tuple(folders))


def _version_of(module: str) -> str:
    return str(getattr(sys.modules.get(module.partition(".")[0]), "__version__", ""))
