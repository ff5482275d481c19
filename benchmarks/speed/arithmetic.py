"""The arithmetic that a step needs, and the rate at which this machine can do it."""

import timeit
from functools import partial

import torch

from afterword.model.backends.cpu.matmul import matmul, packed
from afterword.model.layers.linear import is_linear
from afterword.model.packing import PackedBatch


def useful_flop(model, rows):
    """One pass to sample and three to train. Shared text counts once; recomputing, not at all."""
    stream = PackedBatch([(row.prompt_ids, row.response_ids[:-1]) for row in rows])
    head, config = model.get_output_embeddings(), model.config
    body = sum(x.weight.numel() for x in model.modules() if is_linear(x) and x is not head)
    pairs = sum(position + 1 for position in stream.positions)
    multiplications = (
        body * len(stream.ids)
        + head.weight.numel() * sum(len(row.response_ids) for row in rows)
        + 2 * config.num_hidden_layers * config.hidden_size * pairs
    )
    return 4 * 2 * multiplications


def best_rate(precision):
    """FLOP/s of the fastest of several shapes and back ends, each at its best of five."""
    dtype, rates = {"fp32": torch.float32, "bf16": torch.bfloat16}[precision], []
    for rows, inner, columns in ((1024, 576, 1536), (2048, 2048, 2048), (4096, 1024, 4096)):
        left, right = (
            torch.randn(rows, inner, dtype=dtype),
            torch.randn(columns, inner, dtype=dtype),
        )
        for multiply in (partial(torch.mm, left, right.t()), partial(matmul, left, packed(right))):
            rates.append(2 * rows * inner * columns / min(timeit.repeat(multiply, number=1)))
    return max(rates)
