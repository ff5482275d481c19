"""Copy plain values between a program and its tests, as JSON. Reading one runs no code."""

import importlib
import json
import sys
from collections import deque
from collections.abc import Callable
from io import BufferedReader, FileIO

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from typing import Any

MOST_BYTES = 16 * 2**20  # of one message

_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}
_NUMBERS = {"Decimal": "decimal", "Fraction": "fractions"}


def encoded(value: "Any", refer: Callable[[object], int]) -> object:
    """Write a value as JSON. A subclass counts as its base, and `refer` numbers anything else."""
    if value is None or isinstance(value, bool | float | str):
        return value
    if isinstance(value, int):  # Python limits the digits of a decimal one
        return value if value.bit_length() < 64 else ["int", hex(value)]
    if isinstance(value, complex):
        return ["complex", [value.real, value.imag]]
    if isinstance(value, bytes | bytearray):
        return ["bytes", value.hex()]
    if isinstance(value, dict):
        return ["dict", [[encoded(x, refer) for x in item] for item in value.items()]]
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return [name, [encoded(item, refer) for item in value]]
    for name, module in _NUMBERS.items():
        if isinstance(value, getattr(sys.modules.get(module), name, ())):
            return [name, str(value)]
    return ["object", refer(value)]


def decoded(data: "Any", resolve: Callable[[int], object]) -> "Any":
    """Read what `encoded` wrote. `resolve` turns a number into the object that it stands for."""
    if not isinstance(data, list):
        return data
    kind, body = data
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](decoded(item, resolve) for item in body)
    if kind in _NUMBERS:
        return getattr(importlib.import_module(_NUMBERS[kind]), kind)(body)
    if kind == "dict":
        return {decoded(key, resolve): decoded(item, resolve) for key, item in body}
    if kind == "int":
        return int(body, 16)
    if kind == "complex":
        return complex(*body)
    if kind == "bytes":
        return bytes.fromhex(body)
    return resolve(int(body))


def send(writer: FileIO, message: object) -> None:
    unsent = memoryview(json.dumps(message).encode() + b"\n")
    while unsent:
        unsent = unsent[writer.write(unsent) :]


def receive(reader: BufferedReader) -> "Any":
    line = reader.readline(MOST_BYTES)
    if not line:
        raise EOFError
    if not line.endswith(b"\n"):
        raise ValueError(f"it is incomplete, or over {MOST_BYTES // 2**20} MB")
    return json.loads(line)
