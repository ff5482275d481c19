"""The RMS norm, the rotary embedding, SwiGLU, adapters and the draw in Triton, each in one pass.

An input is [tokens, heads, WIDTH], with any stride between tokens. An output is contiguous.
"""

# mypy: ignore-errors
import triton
import triton.language as tl

from afterword.model.backends.cuda.attention_kernels import (
    dot,
    load_vectors,
    padded_width,
    store_vectors,
)

DOT_SIDE = tl.constexpr(16)  # the least that `tl.dot` takes


@triton.jit
def _load(base, index, count, heads, stride, WIDTH: tl.constexpr):
    offsets = index // heads * stride + index % heads * WIDTH
    return load_vectors(base, offsets, index < count, WIDTH).to(tl.float32)


@triton.jit
def _load_weight(weight, WIDTH: tl.constexpr):
    lanes = tl.arange(0, padded_width(WIDTH))[None, :]
    return tl.load(weight + lanes, lanes < WIDTH, 0.0)


@triton.jit(do_not_specialize=["count", "heads"])
def norm(
    inputs, weight, outputs, count, heads, stride, epsilon,
    WIDTH: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    x = _load(inputs, index, count, heads, stride, WIDTH)
    scale = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + epsilon)[:, None]
    result = x * scale * _load_weight(weight, WIDTH)
    store_vectors(outputs, index * WIDTH, index < count, result, WIDTH)


@triton.jit(do_not_specialize=["count", "heads"])
def norm_backward(
    inputs, weight, grad, grad_inputs, grad_weights, count, heads, stride, epsilon,
    WIDTH: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Each program leaves its part of the weight's gradient in its own row of `grad_weights`."""
    own, w = tl.program_id(0), _load_weight(weight, WIDTH)
    grad_w = tl.zeros([TILE, padded_width(WIDTH)], tl.float32)
    for first in range(own * TILE, count, tl.num_programs(0) * TILE):
        index = (first + tl.arange(0, TILE)).to(tl.int64)
        x = _load(inputs, index, count, heads, stride, WIDTH)
        upstream = load_vectors(grad, index * WIDTH, index < count, WIDTH).to(tl.float32)
        scale = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + epsilon)[:, None]
        normed, passed = tl.where((index < count)[:, None], x * scale, 0.0), upstream * w
        along = tl.sum(passed * normed, 1)[:, None] / WIDTH
        result = (passed - along * normed) * scale
        store_vectors(grad_inputs, index * WIDTH, index < count, result, WIDTH)
        grad_w += upstream * normed
    lanes = tl.arange(0, padded_width(WIDTH))
    tl.store(grad_weights + own * WIDTH + lanes, tl.sum(grad_w, 0), lanes < WIDTH)


@triton.jit(do_not_specialize=["count", "heads"])
def rotate(
    inputs, cos, sin, outputs, count, heads, stride,
    WIDTH: tl.constexpr, TILE: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """Rotate each vector by its token's angles. Backward, it is the transposed rotation."""
    HALF: tl.constexpr = WIDTH // 2
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    token, valid = index // heads, index < count
    offsets = token * stride + index % heads * WIDTH
    low = load_vectors(inputs, offsets, valid, HALF).to(tl.float32)
    high = load_vectors(inputs + HALF, offsets, valid, HALF).to(tl.float32)
    new_low = low * load_vectors(cos, token * WIDTH, valid, HALF)
    new_high = high * load_vectors(cos + HALF, token * WIDTH, valid, HALF)
    low_sin = load_vectors(sin, token * WIDTH, valid, HALF)
    high_sin = load_vectors(sin + HALF, token * WIDTH, valid, HALF)
    if BACKWARD:
        new_low, new_high = new_low + high * high_sin, new_high - low * low_sin
    else:
        new_low, new_high = new_low - high * low_sin, new_high + low * high_sin
    store_vectors(outputs, index * WIDTH, valid, new_low, HALF)
    store_vectors(outputs + HALF, index * WIDTH, valid, new_high, HALF)


@triton.jit
def swiglu(gate, up, outputs, gate_stride, up_stride, WIDTH: tl.constexpr, TILE: tl.constexpr):
    token, lanes = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    g = tl.load(gate + token * gate_stride + lanes, lanes < WIDTH, 0.0).to(tl.float32)
    u = tl.load(up + token * up_stride + lanes, lanes < WIDTH, 0.0).to(tl.float32)
    tl.store(outputs + token * WIDTH + lanes, g * tl.sigmoid(g) * u, lanes < WIDTH)


@triton.jit
def swiglu_backward(
    gate, up, grad, grad_gate, grad_up, gate_stride, up_stride,
    WIDTH: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    token, lanes = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    g = tl.load(gate + token * gate_stride + lanes, lanes < WIDTH, 0.0).to(tl.float32)
    u = tl.load(up + token * up_stride + lanes, lanes < WIDTH, 0.0).to(tl.float32)
    sigmoid, offsets = tl.sigmoid(g), token * WIDTH + lanes
    passed = tl.load(grad + offsets, lanes < WIDTH, 0.0).to(tl.float32) * sigmoid
    tl.store(grad_up + offsets, passed * g, lanes < WIDTH)
    tl.store(grad_gate + offsets, passed * u * (1 + g * (1 - sigmoid)), lanes < WIDTH)


@triton.jit(do_not_specialize=["tokens"])
def add_adapters(
    products, up, scales, outputs, tokens, stride,
    WIDTH: tl.constexpr, RANK: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """A token's products are WIDTH outputs, and then RANK numbers that `up` turns into more."""
    token = (tl.program_id(0).to(tl.int64) * DOT_SIDE + tl.arange(0, DOT_SIDE))[:, None]
    lanes = (tl.program_id(1) * TILE + tl.arange(0, TILE))[None, :]
    own, is_token, is_lane = products + token * stride, token < tokens, lanes < WIDTH
    update = tl.zeros([DOT_SIDE, TILE], tl.float32)
    for first in range(0, RANK, DOT_SIDE):
        ranks = first + tl.arange(0, DOT_SIDE)
        low = tl.load(own + WIDTH + ranks[None, :], is_token, 0.0)
        update += dot(low, tl.load(up + ranks[:, None] * WIDTH + lanes, is_lane, 0.0))
    # It is rounded before and after its scale, as in the trainer.
    update = update.to(outputs.dtype.element_ty).to(tl.float32)
    update *= tl.load(scales + lanes, is_lane, 0.0)
    update = update.to(outputs.dtype.element_ty).to(tl.float32)
    base = tl.load(own + lanes, is_token & is_lane, 0.0).to(tl.float32)
    tl.store(outputs + token * WIDTH + lanes, base + update, is_token & is_lane)


@triton.jit
def softmax_sums(logits, tops, sums, stride, width, BLOCK: tl.constexpr, TILE: tl.constexpr):
    """Fill `sums` of [rows, 2, blocks] with each block's sums of e^z and of z e^z."""
    row, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(width, BLOCK)
    block = tl.program_id(1) * TILE + tl.arange(0, TILE)
    lanes = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    z = tl.load(logits + row * stride + lanes, lanes < width, float("-inf")) - tl.load(tops + row)
    z = tl.maximum(z, -1e4)  # -inf x 0 would be NaN
    weights, own = tl.exp(z), sums + 2 * row * blocks + block
    tl.store(own, tl.sum(weights, 1), block < blocks)
    tl.store(own + blocks, tl.sum(weights * z, 1), block < blocks)
