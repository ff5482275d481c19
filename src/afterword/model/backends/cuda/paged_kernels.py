"""Attention over the paged KV cache, in Triton. The cache is [slots, key heads, d].

In decoding, `table[sequence, position]` is a token's slot. A sequence's keys are split among
several programs, so that a few long sequences still fill the GPU. The kernel reads the addresses of
the table and the cache from memory, so that a CUDA graph goes on serving when they move.
"""

# mypy: ignore-errors
import triton
import triton.language as tl

from afterword.model.backends.cuda.attention_kernels import (
    MASKED,
    dot,
    load_vectors,
    padded_width,
    scaled,
    softmax_step,
    store_vectors,
)

MOST_SPLITS = tl.constexpr(16)


@triton.jit
def _pointer(address, kind: tl.constexpr):
    """Load the address of a whole tensor, which torch aligns to at least 16 bytes."""
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(kind)), 16)


@triton.jit(do_not_specialize=["sequences", "positions"])
def attend_split(
    query, key, value, cache, parts, logsumexps, table, sequences, positions,
    query_stride, key_stride, value_stride, scale,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr, CAP: tl.constexpr, WINDOW: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Attend to one split of the cached keys. The first split also takes and caches the new one.

    A place in the batch whose position is 0 is idle: it reads nothing and caches nothing.
    `cache` holds the addresses of the keys and the values, and `table` its address and its width.
    """
    place, key_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    keys, values = _pointer(cache, key.dtype.element_ty), _pointer(cache + 1, key.dtype.element_ty)
    slots = _pointer(table, tl.int32) + tl.load(sequences + place) * tl.load(table + 1)
    now = tl.load(positions + place).to(tl.int32)
    # Heads that share a key head are the rows of one matmul.
    member = tl.arange(0, padded_width(HEADS // KEY_HEADS))
    head, is_head = key_head * (HEADS // KEY_HEADS) + member, member < HEADS // KEY_HEADS
    q = load_vectors(query + place * query_stride, head * KEY_WIDTH, is_head, KEY_WIDTH)

    zero = tl.zeros([1], tl.int64)  # makes a scalar the index of one vector
    one, is_first, is_new = zero + key_head, zero + split == 0, zero + now > 0
    new_k = load_vectors(key + place * key_stride, one * KEY_WIDTH, is_first, KEY_WIDTH)
    new_v = load_vectors(value + place * value_stride, one * VALUE_WIDTH, is_first, VALUE_WIDTH)
    new_slot = tl.load(slots + now).to(tl.int64) * KEY_HEADS + one
    store_vectors(keys, new_slot * KEY_WIDTH, is_first & is_new, new_k, KEY_WIDTH)
    store_vectors(values, new_slot * VALUE_WIDTH, is_first & is_new, new_v, VALUE_WIDTH)
    score = scaled(tl.sum(q.to(tl.float32) * new_k.to(tl.float32), 1), scale, CAP)
    top = tl.where(split == 0, score, MASKED)
    total = tl.where(split == 0, 1.0, tl.zeros_like(score))
    weighted = total[:, None] * new_v.to(tl.float32)

    oldest = 0
    if WINDOW is not None:
        oldest = tl.maximum(0, now + 1 - WINDOW)
    share = tl.cdiv(now - oldest, tl.num_programs(2) * TILE) * TILE
    end = tl.minimum(now, oldest + (split + 1) * share)
    for start in range(oldest + split * share, end, TILE):
        j = start + tl.arange(0, TILE)
        slot = tl.load(slots + j, j < end, 0).to(tl.int64) * KEY_HEADS + key_head
        k = load_vectors(keys, slot * KEY_WIDTH, j < end, KEY_WIDTH)
        v = load_vectors(values, slot * VALUE_WIDTH, j < end, VALUE_WIDTH)
        scores = scaled(dot(q, tl.trans(k)), scale, CAP)
        top, total, weighted = softmax_step(scores, (j < end)[None, :], v, top, total, weighted)

    total = tl.maximum(total, 1.0)  # below 1 only in an empty split, whose top stays masked
    part = (place * HEADS + head) * tl.num_programs(2) + split
    store_vectors(parts, part * VALUE_WIDTH, is_head, weighted / total[:, None], VALUE_WIDTH)
    tl.store(logsumexps + part, top + tl.log(total), is_head)


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    parts, logsumexps, sinks, output, splits, WIDTH: tl.constexpr, HAS_SINKS: tl.constexpr
):
    """Average one head's splits, each by its share of the softmax."""
    split, vector = (
        tl.arange(0, MOST_SPLITS),
        tl.program_id(0) * tl.num_programs(1) + tl.program_id(1),
    )
    part, lanes = vector * splits + split, tl.arange(0, padded_width(WIDTH))
    norms = tl.load(logsumexps + part, split < splits, MASKED)
    shares = tl.exp(norms - tl.max(norms, 0))
    total = tl.sum(shares, 0)
    if HAS_SINKS:
        total += tl.exp(tl.load(sinks + tl.program_id(1)).to(tl.float32) - tl.max(norms, 0))
    vectors = load_vectors(parts, part * WIDTH, split < splits, WIDTH)
    merged = tl.sum(vectors * shares[:, None], 0) / total
    tl.store(output + vector * WIDTH + lanes, merged, lanes < WIDTH)


@triton.jit
def prefill(
    query, keys, values, sinks, output, slots, tiles, scale,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr, CAP: tl.constexpr, WINDOW: tl.constexpr, TILE: tl.constexpr,
    HAS_SINKS: tl.constexpr,
):  # fmt: skip
    """Attend with one tile of a chunk's queries, whose own keys are in the cache already."""
    tile, head = tiles + 4 * tl.program_id(0), tl.program_id(1)
    count, first, slots = tl.load(tile + 1), tl.load(tile + 2), slots + tl.load(tile + 3)
    lane, key_head = tl.arange(0, TILE), head // (HEADS // KEY_HEADS)
    vector, position = (tl.load(tile) + lane).to(tl.int64) * HEADS + head, first + lane
    q = load_vectors(query, vector * KEY_WIDTH, lane < count, KEY_WIDTH)
    top, total = tl.full([TILE], MASKED, tl.float32), tl.zeros([TILE], tl.float32)
    if HAS_SINKS:
        top, total = total + tl.load(sinks + head).to(tl.float32), total + 1
    weighted = tl.zeros([TILE, padded_width(VALUE_WIDTH)], tl.float32)
    oldest = 0
    if WINDOW is not None:
        oldest = tl.maximum(0, first + 1 - WINDOW)
    for start in range(oldest, first + count, TILE):
        j, is_key = start + lane, start + lane < first + count
        slot = tl.load(slots + j, is_key, 0).to(tl.int64) * KEY_HEADS + key_head
        k = load_vectors(keys, slot * KEY_WIDTH, is_key, KEY_WIDTH)
        v = load_vectors(values, slot * VALUE_WIDTH, is_key, VALUE_WIDTH)
        visible = j[None, :] <= position[:, None]
        if WINDOW is not None:
            visible = visible & (position[:, None] - j[None, :] < WINDOW)
        scores = scaled(dot(q, tl.trans(k)), scale, CAP)
        top, total, weighted = softmax_step(scores, visible, v, top, total, weighted)
    result = weighted / tl.where(lane < count, total, 1.0)[:, None]
    store_vectors(output, vector * VALUE_WIDTH, lane < count, result, VALUE_WIDTH)
