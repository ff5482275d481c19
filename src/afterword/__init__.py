"""Reinforcement learning for language models.

The public interface is the names below, and the modules `objectives`, `diagnostics`,
`conformance` and `klpo`. Every other module is internal.
"""

import importlib
import random
from typing import TYPE_CHECKING, Any

from afterword.errors import RunError, UsageError

if TYPE_CHECKING:
    from afterword.chat.thinking import thinking_weights
    from afterword.engine.engine import Engine
    from afterword.engine.losses import policy_loss
    from afterword.inference.evaluate import evaluate
    from afterword.inference.export import export
    from afterword.inference.generate import generate
    from afterword.inference.load import load
    from afterword.methods.klpo.collect import collect
    from afterword.methods.memory.conversation import MemoryModel
    from afterword.methods.offline.samples import make_experience
    from afterword.methods.train import train
    from afterword.objectives import loss_function
    from afterword.rewards.code.tool import run_python
    from afterword.rollouts.episodes.environment import Step
    from afterword.runs.callback import Callback, Run
    from afterword.trajectory import Trajectory

__version__ = "0.1.0"
__all__ = [
    "Callback",
    "Engine",
    "MemoryModel",
    "Run",
    "RunError",
    "Step",
    "Trajectory",
    "UsageError",
    "collect",
    "evaluate",
    "export",
    "generate",
    "load",
    "loss_function",
    "make_experience",
    "policy_loss",
    "run_python",
    "thinking_weights",
    "train",
]

# Imported on first use, so that `afterword --help` does not wait for torch.
_HOMES = {
    "Callback": "runs.callback",
    "Engine": "engine.engine",
    "policy_loss": "engine.losses",
    "MemoryModel": "methods.memory.conversation",
    "run_python": "rewards.code.tool",
    "Run": "runs.callback",
    "Trajectory": "trajectory",
    "evaluate": "inference.evaluate",
    "export": "inference.export",
    "generate": "inference.generate",
    "load": "inference.load",
    "loss_function": "objectives",
    "thinking_weights": "chat.thinking",
    "train": "methods.train",
    "Step": "rollouts.episodes.environment",
    "collect": "methods.klpo.collect",
    "make_experience": "methods.offline.samples",
}


def __getattr__(name: str) -> Any:
    if name in ("conformance", "diagnostics", "klpo", "objectives"):
        return importlib.import_module(f"afterword.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'afterword' has no attribute {name!r}")
    state = random.getstate()  # importing rich draws from it, after the caller may have seeded it
    module = importlib.import_module(f"afterword.{_HOMES[name]}")
    random.setstate(state)
    return globals().setdefault(name, getattr(module, name))
