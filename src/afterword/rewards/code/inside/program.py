"""Load a model's program, and make the calls that the tests ask for. Nothing here is trusted."""

import operator
import sys
from collections.abc import Callable
from io import BufferedReader, FileIO

from .values import decoded, encoded, receive, send


def serve(sources: list[str], reader: BufferedReader, writer: FileIO) -> None:
    module = sys.modules["program"] = type(sys)("program")  # so a `__main__` block is not run
    objects: dict[int, object] = {}

    def load() -> object:
        for source in sources:
            exec(compile(source, "program", "exec"), vars(module))
        return module

    def refer(value: object) -> int:
        objects[id(value)] = value
        return id(value)

    operations: dict[str, Callable[..., object]] = {
        "load": load,
        "call": lambda function, arguments, keywords: function(*arguments, **keywords),
        "getitem": operator.getitem,
        "setitem": operator.setitem,
    }
    operations |= {x.__name__: x for x in (getattr, setattr, bool, len, iter, next, str)}
    while True:
        try:
            name, data = receive(reader)
        except EOFError:
            return
        operands = decoded(data, objects.__getitem__)
        try:
            result = operations[name](*operands)
            answer = {"value": encoded(result, refer)}
            if name == "call" and result is None:  # it may have worked in place
                answer["arguments"] = encoded(operands[1], refer)
        except Exception as error:
            answer = {"error": [kind.__name__ for kind in type(error).__mro__]}
            answer["text"] = str(error)[:200]
        send(writer, answer)
