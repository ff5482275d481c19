"""The arithmetic that a step needs, and the rate at which this machine can do it."""

import timeit
from functools import partial

import torch
import transformers


def trained(rows):
    """Leave out the groups whose rewards tie, as they have no gradient."""
    varied = {x.group for x in rows for y in rows if x.group == y.group and x.reward != y.reward}
    return [row for row in rows if row.group in varied]


def prefixes(sequences):
    """The length of each distinct prefix. This counts them with none of afterword's code."""
    tree, lengths = {}, []
    for ids in sequences:
        node = tree
        for length, token in enumerate(ids, 1):
            if token not in node:
                node[token] = {}
                lengths.append(length)
            node = node[token]
    return lengths


def useful_flop(model, rows):
    """One pass to sample, and three to train, or two under LoRA. Recomputing does not count."""
    is_frozen = not model.get_output_embeddings().weight.requires_grad
    return _pass_flop(model, rows) + (2 if is_frozen else 3) * _pass_flop(model, trained(rows))


def _pass_flop(model, rows):
    """A forward pass in which each distinct prefix is computed once."""
    read = prefixes(row.prompt_ids + row.response_ids[:-1] for row in rows)
    prompts = {row.prompt_ids for row in rows}
    predicting = len(read) - len(prefixes(prompts)) + len(prompts)
    head, config = model.get_output_embeddings(), model.config.get_text_config()
    layers = (x for x in model.modules() if isinstance(x, torch.nn.Linear | transformers.Conv1D))
    body = sum(layer.weight.numel() for layer in layers if layer is not head)
    attention = 2 * config.num_hidden_layers * config.hidden_size * sum(read)
    return 2 * (body * len(read) + head.weight.numel() * predicting + attention)


def best_rate(precision):
    """FLOP/s of the fastest of several shapes and back ends, each at its best of five."""
    # Not at the top, as the rest of this file also runs beside other versions of afterword.
    from afterword.model.backends.cpu.matmul import matmul, packed

    dtype, rates = {"fp32": torch.float32, "bf16": torch.bfloat16}[precision], []
    for rows, inner, columns in ((1024, 576, 1536), (2048, 2048, 2048), (4096, 1024, 4096)):
        left, right = (
            torch.randn(rows, inner, dtype=dtype),
            torch.randn(columns, inner, dtype=dtype),
        )
        for multiply in (partial(torch.mm, left, right.t()), partial(matmul, left, packed(right))):
            rates.append(2 * rows * inner * columns / min(timeit.repeat(multiply, number=1)))
    return max(rates)
