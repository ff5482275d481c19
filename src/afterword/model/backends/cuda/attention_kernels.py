"""Flash attention over a packed batch, forward and backward, in Triton.

Queries, keys and values are contiguous, [tokens, heads, d]. Token j is visible to the tokens from
j up to `ends[j]`. Each program owns one tile of tokens and one head, and visits only the tiles
that `tiles[starts[own] : starts[own + 1]]` lists. No sum is atomic, so results repeat exactly.
"""

# mypy: ignore-errors
import triton
import triton.language as tl

MASKED = tl.constexpr(-1e30)  # finite, so that a tile with no visible key gives no NaN


@triton.jit
def load_vectors(base, offsets, valid, WIDTH: tl.constexpr):
    """Load a vector at each offset, padded with zeros to a width that `tl.dot` takes."""
    lanes = tl.arange(0, padded_width(WIDTH))[None, :]
    return tl.load(base + offsets[:, None] + lanes, valid[:, None] & (lanes < WIDTH), 0.0)


@triton.jit
def store_vectors(base, offsets, valid, vectors, WIDTH: tl.constexpr):
    lanes = tl.arange(0, padded_width(WIDTH))[None, :]
    tl.store(base + offsets[:, None] + lanes, vectors, valid[:, None] & (lanes < WIDTH))


@triton.constexpr_function
def padded_width(width):
    return max(16, 1 << (width - 1).bit_length())


@triton.jit
def dot(left, right):
    """Multiply in the right factor's type, and add up in float32. float32 is not cut to TF32."""
    return tl.dot(left.to(right.dtype), right, input_precision="ieee")


@triton.jit
def scaled(products, scale, CAP: tl.constexpr):
    """Turn products of queries and keys into scores."""
    scores = products * scale
    if CAP is not None:
        scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)  # tanh
    return scores


@triton.jit
def softmax_step(scores, visible, values, top, total, weighted):
    """Add a tile of keys to a running softmax: its top score, its sum and its weighted values."""
    scores = tl.where(visible, scores, MASKED)
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights = tl.where(visible, tl.exp(scores - new_top[:, None]), 0.0)
    decay = tl.exp(top - new_top)
    weighted = weighted * decay[:, None] + dot(weights, values)
    return new_top, total * decay + tl.sum(weights, 1), weighted


@triton.jit
def _visible(i, j, ends, positions, tokens, WINDOW: tl.constexpr):
    """Whether query i sees key j. One is a row of indices and the other a column."""
    visible = (j <= i) & (i < tl.load(ends + j, j < tokens, 0))
    if WINDOW is not None:
        distance = tl.load(positions + i, i < tokens, 0) - tl.load(positions + j, j < tokens, 0)
        visible = visible & (distance < WINDOW)
    return visible


@triton.jit
def _load_tile(base, index, head, tokens, HEADS: tl.constexpr, WIDTH: tl.constexpr):
    return load_vectors(base, (index.to(tl.int64) * HEADS + head) * WIDTH, index < tokens, WIDTH)


@triton.jit
def _store_tile(base, vectors, index, head, tokens, HEADS: tl.constexpr, WIDTH: tl.constexpr):
    store_vectors(base, (index.to(tl.int64) * HEADS + head) * WIDTH, index < tokens, vectors, WIDTH)


@triton.jit
def _grad_products(scores, weights, grad_weights, delta, scale, CAP: tl.constexpr):
    """Carry the gradient of the softmax's weights back to the products of queries and keys."""
    grad = weights * (grad_weights - delta) * scale
    if CAP is not None:
        grad *= 1 - (scores / CAP) * (scores / CAP)
    return grad


@triton.jit(do_not_specialize=["tokens"])
def forward(
    query, key, value, output, logsumexp, sinks, starts, tiles, ends, positions, tokens, scale,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr, CAP: tl.constexpr, WINDOW: tl.constexpr, TILE: tl.constexpr,
    HAS_SINKS: tl.constexpr,
):  # fmt: skip
    own, head = tl.program_id(0), tl.program_id(1)
    i, key_head = own * TILE + tl.arange(0, TILE), head // (HEADS // KEY_HEADS)
    q = _load_tile(query, i, head, tokens, HEADS, KEY_WIDTH)
    top, total = tl.full([TILE], MASKED, tl.float32), tl.zeros([TILE], tl.float32)
    if HAS_SINKS:
        top, total = total + tl.load(sinks + head).to(tl.float32), total + 1
    weighted = tl.zeros([TILE, padded_width(VALUE_WIDTH)], tl.float32)
    for place in range(tl.load(starts + own), tl.load(starts + own + 1)):
        j = tl.load(tiles + place) * TILE + tl.arange(0, TILE)
        k = _load_tile(key, j, key_head, tokens, KEY_HEADS, KEY_WIDTH)
        v = _load_tile(value, j, key_head, tokens, KEY_HEADS, VALUE_WIDTH)
        visible = _visible(i[:, None], j[None, :], ends, positions, tokens, WINDOW)
        scores = scaled(dot(q, tl.trans(k)), scale, CAP)
        top, total, weighted = softmax_step(scores, visible, v, top, total, weighted)
    total = tl.where(i < tokens, total, 1.0)
    _store_tile(output, weighted / total[:, None], i, head, tokens, HEADS, VALUE_WIDTH)
    tl.store(logsumexp + head * tokens + i, top + tl.log(total), i < tokens)


@triton.jit(do_not_specialize=["tokens"])
def backward_queries(
    query, key, value, output, logsumexp, grad, deltas, grad_query,
    starts, tiles, ends, positions, tokens, scale,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr, CAP: tl.constexpr, WINDOW: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Compute the queries' gradient, and `deltas`: each output's product with its gradient."""
    own, head = tl.program_id(0), tl.program_id(1)
    i, key_head = own * TILE + tl.arange(0, TILE), head // (HEADS // KEY_HEADS)
    q = _load_tile(query, i, head, tokens, HEADS, KEY_WIDTH)
    upstream = _load_tile(grad, i, head, tokens, HEADS, VALUE_WIDTH)
    result = _load_tile(output, i, head, tokens, HEADS, VALUE_WIDTH)
    delta = tl.sum(upstream.to(tl.float32) * result.to(tl.float32), 1)
    tl.store(deltas + head * tokens + i, delta, i < tokens)
    norm = tl.load(logsumexp + head * tokens + i, i < tokens, 0.0)
    grad_q = tl.zeros([TILE, padded_width(KEY_WIDTH)], tl.float32)
    for place in range(tl.load(starts + own), tl.load(starts + own + 1)):
        j = tl.load(tiles + place) * TILE + tl.arange(0, TILE)
        k = _load_tile(key, j, key_head, tokens, KEY_HEADS, KEY_WIDTH)
        v = _load_tile(value, j, key_head, tokens, KEY_HEADS, VALUE_WIDTH)
        visible = _visible(i[:, None], j[None, :], ends, positions, tokens, WINDOW)
        scores = scaled(dot(q, tl.trans(k)), scale, CAP)
        weights = tl.exp(tl.where(visible, scores - norm[:, None], MASKED))
        grad_weights = dot(upstream, tl.trans(v))
        grad_q += dot(_grad_products(scores, weights, grad_weights, delta[:, None], scale, CAP), k)
    _store_tile(grad_query, grad_q, i, head, tokens, HEADS, KEY_WIDTH)


@triton.jit(do_not_specialize=["tokens"])
def backward_keys(
    query, key, value, logsumexp, grad, deltas, grad_key, grad_value,
    starts, tiles, ends, positions, tokens, scale,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr, CAP: tl.constexpr, WINDOW: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Compute the keys' and values' gradients, apart for each query head."""
    own, head = tl.program_id(0), tl.program_id(1)
    j, key_head = own * TILE + tl.arange(0, TILE), head // (HEADS // KEY_HEADS)
    k = _load_tile(key, j, key_head, tokens, KEY_HEADS, KEY_WIDTH)
    v = _load_tile(value, j, key_head, tokens, KEY_HEADS, VALUE_WIDTH)
    grad_k = tl.zeros([TILE, padded_width(KEY_WIDTH)], tl.float32)
    grad_v = tl.zeros([TILE, padded_width(VALUE_WIDTH)], tl.float32)
    for place in range(tl.load(starts + own), tl.load(starts + own + 1)):
        i = tl.load(tiles + place) * TILE + tl.arange(0, TILE)
        q = _load_tile(query, i, head, tokens, HEADS, KEY_WIDTH)
        upstream = _load_tile(grad, i, head, tokens, HEADS, VALUE_WIDTH)
        norm = tl.load(logsumexp + head * tokens + i, i < tokens, 0.0)
        delta = tl.load(deltas + head * tokens + i, i < tokens, 0.0)
        visible = _visible(i[None, :], j[:, None], ends, positions, tokens, WINDOW)
        scores = scaled(dot(k, tl.trans(q)), scale, CAP)
        weights = tl.exp(tl.where(visible, scores - norm[None, :], MASKED))
        grad_v += dot(weights, upstream)
        grad_weights = dot(v, tl.trans(upstream))
        grad_k += dot(_grad_products(scores, weights, grad_weights, delta[None, :], scale, CAP), q)
    _store_tile(grad_key, grad_k, j, head, tokens, HEADS, KEY_WIDTH)
    _store_tile(grad_value, grad_v, j, head, tokens, HEADS, VALUE_WIDTH)
