"""Give Triton's interpreter bfloat16. Left alone, it truncates, and multiplies the bit patterns."""

from unittest import mock

import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_OWN = dict(vars(InterpreterBuilder))


def with_bfloat16():
    """Round to nearest, and add a matmul's products in float32, as a GPU does."""
    return mock.patch.multiple(InterpreterBuilder, cast_impl=_cast, create_dot=_dot, binary_op=_op)


def _widened(numbers):
    if numbers.dtype.scalar != tl.bfloat16:
        return numbers
    return TensorHandle((numbers.data.astype("uint32") << 16).view("float32"), tl.float32)


def _cast(builder, numbers, target):
    if target.scalar != tl.bfloat16:
        return _OWN["cast_impl"](builder, _widened(numbers), target)
    rounded = torch.tensor(_widened(numbers).data).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _dot(builder, left, right, *rest):
    return _OWN["create_dot"](builder, _widened(left), _widened(right), *rest)


def _op(builder, left, right, operation):
    assert left.dtype.scalar != tl.bfloat16, "a kernel must widen its numbers before arithmetic"
    return _OWN["binary_op"](builder, left, right, operation)
