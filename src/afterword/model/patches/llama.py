"""Recognise the parts of a model whose code is the same as Llama's.

Private interfaces: `LlamaRMSNorm`, `LlamaMLP`, `apply_rotary_pos_emb` and `rotate_half` in
transformers' `modeling_llama`; its `activations`; and `func`, in which the `kernels` package keeps
a function that it has wrapped. A part that is not recognised runs its own code.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from types import CodeType
from typing import Any

from torch import nn
from transformers.activations import NewGELUActivation, SiLUActivation

from afterword.model.border import Layer
from afterword.model.patches.rebinding import Globals, Rebindings

_ROTARY = "apply_rotary_pos_emb"


def is_rms_norm(module: Layer) -> bool:
    return _is_llamas(type(module).forward, "LlamaRMSNorm")


def is_swiglu(module: Layer) -> bool:
    is_gated = _is_llamas(type(module).forward, "LlamaMLP")
    return is_gated and type(module.act_fn) in (nn.SiLU, SiLUActivation)


def is_new_gelu(module: nn.Module) -> bool:
    return isinstance(module, NewGELUActivation)


def rotary_rebinding(wrapper: Callable[..., object]) -> Rebindings:
    """Replace the rotary embedding, where it is Llama's, by `wrapper(original, ...)`."""

    def replacement(names: Globals) -> object:
        is_llamas = all(_is_llamas(names.get(name), name) for name in (_ROTARY, "rotate_half"))
        return partial(wrapper, names[_ROTARY]) if is_llamas else names[_ROTARY]

    return {_ROTARY: replacement}


def _is_llamas(function: object, name: str) -> bool:
    """Whether it has the code of Llama's, which transformers copies from family to family."""
    code = getattr(_unwrapped(function), "__code__", None)
    return code is not None and _formula(code) == _llama_formulas()[name]


@cache
def _llama_formulas() -> dict[str, tuple[object, ...]]:
    """Read Llama's code, once."""
    from transformers.models.llama import modeling_llama as llama

    functions = {name: getattr(llama, name) for name in (_ROTARY, "rotate_half")}
    functions |= {name: getattr(llama, name).forward for name in ("LlamaRMSNorm", "LlamaMLP")}
    return {name: _formula(_unwrapped(each).__code__) for name, each in functions.items()}


def _formula(code: CodeType) -> tuple[object, ...]:
    return code.co_code, code.co_names, [x for x in code.co_consts if not isinstance(x, str)]


def _unwrapped(function: Any) -> Any:
    """Undo the `kernels` package, which turns a function that it could replace into a module."""
    if isinstance(function, nn.Module):
        return inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    return function
