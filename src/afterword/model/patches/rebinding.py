"""Give one model's layers other values for global names that their code reads.

transformers keeps the rotary embedding in the file that defines a family, where a change would
reach all of its models. So a layer that reads such a name gets a copy of its `forward`: the same
code, with globals of its own. One that is wrapped by more than a closure keeps the file's.

Private interfaces: none but the names that callers give.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import CellType, FunctionType, MethodType

from torch import nn

from afterword.model.patches.scope import Patch

Globals = Mapping[str, object]
Rebindings = Mapping[str, Callable[[Globals], object]]  # each name's value, from a file's globals


def rebound_forwards(model: nn.Module, rebindings: Rebindings) -> Iterator[Patch]:
    """Yield a patch for each of the model's layers whose `forward` reads one of the names."""
    copies: dict[FunctionType, FunctionType] = {}

    def rebound(value: object) -> object:
        if isinstance(value, MethodType):
            function = rebound(value.__func__)
            if isinstance(function, FunctionType) and function is not value.__func__:
                return MethodType(function, value.__self__)
        if not isinstance(value, FunctionType):
            return value
        if value not in copies:
            copies[value] = value  # its closure may lead back to it
            copies[value] = _copy(value, rebindings, rebound_cell)
        return copies[value]

    def rebound_cell(cell: CellType) -> CellType:
        with suppress(ValueError):  # the cell is empty
            contents = rebound(cell.cell_contents)
            if contents is not cell.cell_contents:
                return CellType(contents)
        return cell

    for module in model.modules():
        own = module.forward
        forward = rebound(own)
        if forward is not own:
            yield Patch(module, "forward", forward)


def _copy(
    function: FunctionType, rebindings: Rebindings, rebound_cell: Callable[[CellType], CellType]
) -> FunctionType:
    """Copy a function if it reads one of the names, or wraps one that does."""
    code, names, cells = function.__code__, function.__globals__, function.__closure__ or ()
    read = [name for name in rebindings if name in code.co_names and name in names]
    closure = tuple(map(rebound_cell, cells))
    if read:
        names = names | {name: rebindings[name](names) for name in read}
    elif all(new is old for new, old in zip(closure, cells, strict=True)):
        return function
    result = FunctionType(code, names, function.__name__, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    vars(result).update(vars(function))
    return result
