"""Go on from a backward pass that failed halfway, with no copy of the gradient.

Autograd adds to each weight's `.grad` once in a pass, when that weight's whole gradient is known.
After a failure, a weight therefore has all of the pass's gradient or none of it.
"""

from torch import Tensor


def add_gradient(loss: Tensor, finished: set[Tensor]) -> None:
    """Add a loss's gradient to all weights but the `finished`.

    If that fails, the weights that it had reached join them.
    """
    marks = {weight: _mark(weight) for weight in _leaves(loss) if weight not in finished}
    try:
        if not finished:
            loss.backward()
        elif marks:
            loss.backward(inputs=list(marks))
    except Exception:
        finished.update(weight for weight, mark in marks.items() if _mark(weight) != mark)
        raise


def _mark(weight: Tensor) -> tuple[int, int] | None:
    return None if weight.grad is None else (id(weight.grad), weight.grad._version)


def _leaves(loss: Tensor) -> list[Tensor]:
    """Find the weights that a loss depends on, whichever module holds them."""
    seen, waiting, leaves = {None, loss.grad_fn}, [loss.grad_fn], []
    while waiting:
        if (node := waiting.pop()) is None:
            continue
        if hasattr(node, "variable"):
            leaves.append(node.variable)
        for source, _ in node.next_functions:
            if source not in seen:
                seen.add(source)
                waiting.append(source)
    return leaves
