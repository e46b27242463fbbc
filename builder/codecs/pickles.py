"""Pickles of plain values and numpy arrays, read without running anything that they name.

The opcodes are replayed onto inert records, which `_Builder` checks and turns into values. Even numpy's own
`_reconstruct` is never called: it crashes the process on some damaged input.
"""

import math
import pickletools
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .. import limits
from ..errors import DecodeError, LimitError

_NAMES = {
    "numpy ndarray": "ndarray",
    "numpy dtype": "dtype",
    "_codecs encode": "encode",
    "collections OrderedDict": "dict",
    **{f"numpy.{core}.multiarray {name}": name for core in ("core", "_core") for name in ("_reconstruct", "scalar")},
    **{f"numpy.{core}.numeric _frombuffer": "_frombuffer" for core in ("core", "_core")},
    **{f"{home} {name}": name for home in ("builtins", "__builtin__") for name in ("bytes", "complex", "set")},
}
_LITERALS = re.compile(r"(SHORT_)?(BIN)?(INT|LONG|FLOAT|UNICODE|STRING|BYTES|BYTEARRAY)\d?")
_LITERAL_OPCODES = {opcode.name for opcode in pickletools.opcodes if _LITERALS.fullmatch(opcode.name)}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_HEAVIEST_KEY = 1000  # Hashing a tuple visits every part, and shared parts can make those exponentially many.


@dataclass(eq=False)
class _Name:
    name: str


@dataclass(eq=False)
class _Call:
    name: str
    arguments: Any = ()
    state: Any = None
    items: list[Any] = field(default_factory=list)


def loads(data: bytes) -> Any:
    try:
        return _Builder().build(_replay(data), 0).value
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        raise DecodeError(f"its pickle is malformed ({error})") from None


def _name(text: str) -> _Name:
    if text not in _NAMES:
        raise DecodeError(f"its pickle names {text.replace(' ', '.')[:200]}; only plain values and arrays are read")
    return _Name(_NAMES[text])


def _replay(data: bytes) -> Any:
    stack: list[Any] = []
    outer: list[list[Any]] = []
    memo: dict[Any, Any] = {}
    for step, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        if step > limits.PICKLE_STEPS:
            raise LimitError(f"its pickle has more than {limits.PICKLE_STEPS:,} steps, which is the limit")
        name = opcode.name
        taken: list[Any] = []
        if pickletools.markobject in opcode.stack_before:
            taken, stack = stack, outer.pop()
        elif name in ("TUPLE2", "SETITEM", "STACK_GLOBAL", "REDUCE"):
            taken = [stack.pop(-2), stack.pop()]
        elif name in ("TUPLE1", "APPEND", "BUILD", "POP"):
            taken = [stack.pop()]
        elif name == "TUPLE3":
            taken = [stack.pop(-3), stack.pop(-2), stack.pop()]

        if name in _LITERAL_OPCODES:
            stack.append(argument)
        elif name in ("MEMOIZE", "PUT", "BINPUT", "LONG_BINPUT"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name in ("GET", "BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        elif name in _CONSTANTS:
            stack.append(_CONSTANTS[name])
        elif name == "MARK":
            outer.append(stack)
            stack = []
        elif name.startswith("TUPLE"):
            stack.append(tuple(taken))
        elif name in ("EMPTY_LIST", "LIST", "EMPTY_DICT", "DICT", "EMPTY_SET", "FROZENSET"):
            stack.append(_Call(name.removeprefix("EMPTY_").lower(), items=taken))
        elif name in ("APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS"):
            stack[-1].items.extend(taken)
        elif name == "GLOBAL":
            stack.append(_name(str(argument)))
        elif name == "STACK_GLOBAL":
            stack.append(_name(" ".join(taken)))
        elif name == "REDUCE" and isinstance(taken[0], _Name):
            stack.append(_Call(taken[0].name, taken[1]))
        elif name == "BUILD":
            stack[-1].state = taken[0]
        elif name not in ("PROTO", "FRAME", "POP", "POP_MARK", "STOP"):
            raise DecodeError(f"its pickle uses {name}; only plain values and arrays are read")
    return stack.pop()


class _Built(NamedTuple):
    value: Any
    height: int = 0  # How deeply it nests.
    weight: int = 1  # How many parts it has, counting a shared one each time.


class _Builder:
    """Turns records into values, each once."""

    def __init__(self) -> None:
        self._built: dict[int, _Built] = {}
        self._copied = 0

    def build(self, node: Any, depth: int) -> _Built:
        if isinstance(node, _Name):
            if node.name != "ndarray" or depth == 0:
                raise ValueError(f"{node.name} is named but not called")
            return _Built(node.name)
        if not isinstance(node, (tuple, _Call)):
            return _Built(node)
        built = self._built.get(id(node))
        if depth + (built.height if built else 1) > limits.PICKLE_DEPTH:
            raise LimitError(f"its pickle nests deeper than {limits.PICKLE_DEPTH} levels, which is the limit")
        if built is None:
            children = node if isinstance(node, tuple) else node.items
            if isinstance(node, _Call) and (node.arguments != () or node.state is not None):
                children = [*children, node.arguments, node.state]
            parts = [self.build(child, depth + 1) for child in children]
            value = tuple(part.value for part in parts) if isinstance(node, tuple) else self._call(node, parts)
            height = 1 + max((part.height for part in parts), default=0)
            built = self._built[id(node)] = _Built(value, height, 1 + sum(part.weight for part in parts))
        return built

    def _call(self, node: _Call, parts: list[_Built]) -> Any:
        """`parts` are the call's items, and then its arguments and its state if it has any."""
        count = len(node.items)
        items = [part.value for part in parts[:count]]
        rest: list[Any] = [part.value for part in parts[count:]] or [(), None]
        arguments, state = rest
        if not isinstance(arguments, tuple):
            raise ValueError("a call without a tuple of arguments")
        if node.name in ("dict", "set", "frozenset"):
            keys = parts[:count:2] if node.name == "dict" else parts
            if any(key.weight > _HEAVIEST_KEY for key in keys):
                raise LimitError(f"its pickle has a key of more than {_HEAVIEST_KEY} parts, which is the limit")
        match node.name, arguments:
            case "list", ():
                return items
            case "dict", ():
                return dict(zip(items[::2], items[1::2], strict=True))
            case "set", () | (list(),):
                return set(items).union(*arguments)
            case "frozenset", ():
                return frozenset(items)
            case "bytes", ():
                return b""
            case "complex", (float(real), float(imaginary)):
                return complex(real, imaginary)
            case "encode", (str(text), "latin1"):
                return self._bytes(text)
            case "dtype", (str(code), _, _):
                return _dtype(code, state)
            case "scalar", (np.dtype() as dtype, raw):
                return self._array((), dtype, False, raw)[()]
            case "_frombuffer", (raw, np.dtype() as dtype, shape, "C" | "F" as order):
                return self._array(shape, dtype, order == "F", raw)
            case "_reconstruct", ("ndarray", _, _):
                _, shape, dtype, fortran, raw = state
                array = self._array(shape, dtype, fortran is True, raw)
                # numpy gives a pickled array the machine's byte order.
                return array.astype(dtype.newbyteorder("=")) if dtype.byteorder == ">" else array
        raise ValueError(f"{node.name} is called with the wrong arguments")

    def _bytes(self, raw: Any) -> bytes | bytearray:
        if not isinstance(raw, (str, bytes, bytearray)):
            raise ValueError("an array without bytes")
        self._spend(len(raw))
        return raw.encode("latin1") if isinstance(raw, str) else raw

    def _spend(self, size: int) -> None:
        """Many arrays can name the same bytes, and each would get a copy."""
        self._copied += size
        limits.check_inflated(self._copied)

    def _array(self, shape: Any, dtype: Any, fortran: bool, raw: Any) -> np.ndarray:
        if not isinstance(dtype, np.dtype) or not _whole_numbers(shape):
            raise ValueError("an array without a dtype or a shape")
        if dtype.kind != "O":
            return array_from_bytes(self._bytes(raw), dtype, shape, fortran)
        if not isinstance(raw, list) or len(raw) != math.prod(shape):
            raise ValueError("an object array of the wrong length")
        self._spend(8 * len(raw))
        return np.fromiter(raw, object, len(raw)).reshape(shape)


def array_from_bytes(raw: Any, dtype: np.dtype, shape: tuple[int, ...], fortran: bool) -> np.ndarray:
    """A writable, aligned array with a copy of exactly these bytes."""
    if dtype.hasobject or dtype.subdtype:
        raise ValueError(f"an array of {dtype} cannot be made from bytes")
    expected = math.prod(shape) * dtype.itemsize
    if len(raw) != expected:
        raise ValueError(f"{len(raw):,} bytes for an array of {expected:,}")
    return np.ndarray(shape, dtype, bytearray(raw), 0, None, "F" if fortran else "C")


def _whole_numbers(shape: Any) -> bool:
    return isinstance(shape, tuple) and len(shape) <= 64 and all(type(n) is int and 0 <= n < 1 << 63 for n in shape)


def _dtype(code: str, state: Any) -> np.dtype:
    _, order, subarray, names, fields, size, *rest = state
    if not re.fullmatch(r"[biufcSUVOMm][0-9]{1,9}", code) or order not in ("<", ">", "|", "="):
        raise ValueError("an unknown dtype")
    if names is not None:
        return _structured_dtype(names, fields, size)
    if subarray is not None:
        base, shape = subarray
        if not isinstance(base, np.dtype) or not _whole_numbers(shape):
            raise ValueError("a field without a dtype or a shape")
        return np.dtype((base, shape))
    if code[0] in "Mm":
        unit, count = rest[2][1][:2]
        if type(count) is not int or count < 1:
            raise ValueError("a time without a unit")
        if unit != b"generic":
            code += f"[{count}{unit.decode()}]"
    return np.dtype("O" if code[0] == "O" else order + code)


def _structured_dtype(names: Any, fields: Any, size: Any) -> np.dtype:
    if not all(isinstance(name, str) for name in names):
        raise ValueError("a field without a name")
    formats, offsets = [fields[name][0] for name in names], [fields[name][1] for name in names]
    if not all(isinstance(part, np.dtype) for part in formats) or not all(type(n) is int for n in (*offsets, size)):
        raise ValueError("a field without a dtype or an offset")
    titles = [fields[name][2] if len(fields[name]) > 2 else None for name in names]
    if not all(title is None or isinstance(title, str) for title in titles):
        raise ValueError("a field whose title is no text")
    spec: Any = {"names": list(names), "formats": formats, "offsets": offsets, "titles": titles, "itemsize": size}
    return np.dtype(spec)
