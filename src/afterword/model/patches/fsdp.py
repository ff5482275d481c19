"""Recognise the layers that FSDP2 has divided, and let them run without its hooks.

Private interfaces: torch's `_is_fsdp_managed_module`, `FSDPModule._get_fsdp_state`, and
`Module._forward_hooks` and `_forward_pre_hooks`.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from afterword.model.border import Layer
from afterword.model.patches.scope import idle_hook


def is_sharded(module: nn.Module) -> bool:
    """Whether its weights are divided among processes, except while they are gathered."""
    return "_is_fsdp_managed_module" in vars(module)


@contextmanager
def without_hooks(units: Iterable[Layer]) -> Iterator[None]:
    """Take FSDP's hooks off units whose weights have been replaced by whole copies."""
    with ExitStack() as stack:
        for unit in units:
            state = unit._get_fsdp_state()
            for hooks in (unit._forward_pre_hooks, unit._forward_hooks):
                for key, hook in list(hooks.items()):
                    if getattr(hook, "__self__", None) is state:
                        stack.callback(hooks.__setitem__, key, hook)
                        hooks[key] = idle_hook
        yield
