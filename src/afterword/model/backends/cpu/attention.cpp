// Attention over a packed batch or a paged KV cache, which computes no masked block and copies no key.
#include "export.h"
#include "matmul.h"

namespace {

constexpr Size LANES = PANEL;  // queries in a tile; a head's width is a multiple of it
constexpr Size BLOCK = 64;     // so many keys' weights and vectors stay in the nearest cache

struct Span {
  Size start, length;
};

// Up to LANES neighbouring tokens of one segment, which are the last of the keys that they see.
struct TileEntry {
  Span queries;
  Size first_span, seen;
};

struct Tile {
  Span queries;
  Size seen;
  std::vector<Span> keys;
  Tile(const TileEntry& entry, const Span* spans) : queries(entry.queries), seen(entry.seen) {
    spans += entry.first_span;
    for (Size left = seen; left > 0; left -= spans++->length)
      keys.push_back({spans->start, std::min(left, spans->length)});
  }
};

// One head's vectors, `stride` numbers apart.
struct Head {
  float* first;
  Size stride, width;
  float* operator[](Size token) const { return first + token * stride; }
};

// In a tensor of [tokens, heads, width].
Head head_of(float* all, Size head, Size heads, Size width) {
  return {all + head * width, heads * width, width};
}

// [keys, LANES]: each key that the tile sees, times each of its queries.
Buffer scores_of(const Tile& tile, Head keys, Head queries) {
  Buffer columns(queries.width * LANES), result(tile.seen * LANES);
  columns.clear();
  for (Size lane = 0; lane < tile.queries.length; lane++)
    for (Size i = 0; i < queries.width; i++)
      columns[i * LANES + lane] = queries[tile.queries.start + lane][i];
  float* next = result.data();
  for (auto [start, length] : tile.keys) {
    multiply<false>(length, LANES, keys.width, keys[start], keys.stride, 1, columns.data(), LANES,
                    next, LANES);
    next += length * LANES;
  }
  return result;
}

Buffer probabilities(const Tile& tile, Head keys, Head queries, float scale) {
  Buffer scores = scores_of(tile, keys, queries);
  float *first = scores.data(), *end = first + scores.length, top[LANES], total[LANES] = {};
  for (Size own = 1; own < tile.queries.length; own++)  // hidden from the queries before it
    std::fill_n(end - (tile.queries.length - own) * LANES, own, -INFINITY);
  std::copy_n(first, LANES, top);
  for (float* row = first; row < end; row += LANES)
#pragma omp simd
    for (Size i = 0; i < LANES; i++) top[i] = row[i] > top[i] ? row[i] : top[i];
  for (float* row = first; row < end; row += LANES)
#pragma omp simd
    for (Size i = 0; i < LANES; i++) total[i] += row[i] = exponential((row[i] - top[i]) * scale);
  for (float& sum : total) sum = 1 / sum;
  for (float* row = first; row < end; row += LANES)
#pragma omp simd
    for (Size i = 0; i < LANES; i++) row[i] *= total[i];
  return scores;
}

// Each query's result is its weighted sum of the keys' vectors.
void gather(const Tile& tile, const Buffer& weights, Head of_keys, Head result) {
  Buffer columns(result.width * LANES);
  columns.clear();
  const float* next = weights.data();
  for (auto [start, length] : tile.keys)
    for (Size done = 0; done < length; done += BLOCK) {
      Size count = std::min(BLOCK, length - done);
      multiply(result.width, LANES, count, of_keys[start + done], 1, of_keys.stride, next, LANES,
               columns.data(), LANES);
      next += count * LANES;
    }
  for (Size lane = 0; lane < tile.queries.length; lane++)
    for (Size i = 0; i < result.width; i++)
      result[tile.queries.start + lane][i] = columns[i * LANES + lane];
}

// Each key's result gains its weighted sum of the queries' vectors.
void scatter(const Tile& tile, const Buffer& weights, Head of_queries, Head result) {
  const float* next = weights.data();
  for (auto [start, length] : tile.keys) {
    multiply(length, result.width, tile.queries.length, next, LANES, 1,
             of_queries[tile.queries.start], of_queries.stride, result[start], result.stride);
    next += length * LANES;
  }
}

}  // namespace

// A key or a value is at `head * head_stride + token * token_stride`.
void attend(float* query, float* key, float* value, float* output, Size head_stride,
            Size token_stride, const TileEntry* tiles, const Span* spans, Size count,
            Size heads, Size key_heads, Size width, float scale) {
#pragma omp parallel for collapse(2) schedule(dynamic)
  for (Size head = 0; head < heads; head++)
    for (Size index = 0; index < count; index++) {
      auto own = [&](float* all) { return head_of(all, head, heads, width); };
      auto shared = [&](float* all) {
        return Head{all + head * key_heads / heads * head_stride, token_stride, width};
      };
      Tile tile(tiles[index], spans);
      gather(tile, probabilities(tile, shared(key), own(query), scale), shared(value), own(output));
    }
}

// `grad_key` and `grad_value` have a head for each query head, so that no two threads add to one.
void attend_backward(float* query, float* key, float* value, float* grad,
                     float* grad_query, float* grad_key, float* grad_value,
                     const TileEntry* tiles, const Span* spans, Size count, Size heads,
                     Size key_heads, Size width, float scale) {
#pragma omp parallel for schedule(dynamic)
  for (Size head = 0; head < heads; head++)
    for (Size index = 0; index < count; index++) {
      auto own = [&](float* all) { return head_of(all, head, heads, width); };
      auto shared = [&](float* all) {
        return head_of(all, head * key_heads / heads, key_heads, width);
      };
      Tile tile(tiles[index], spans);
      Buffer weights = probabilities(tile, shared(key), own(query), scale);
      Buffer grad_scores = scores_of(tile, shared(value), own(grad));
      float mean[LANES] = {}, *to = grad_scores.data();
      for (Size row = 0; row < tile.seen * LANES; row += LANES)
#pragma omp simd
        for (Size i = 0; i < LANES; i++) mean[i] += weights[row + i] * to[row + i];
      for (Size row = 0; row < tile.seen * LANES; row += LANES)
#pragma omp simd
        for (Size i = 0; i < LANES; i++)
          to[row + i] = scale * weights[row + i] * (to[row + i] - mean[i]);
      scatter(tile, weights, own(grad), own(grad_value));
      scatter(tile, grad_scores, own(query), own(grad_key));
      gather(tile, grad_scores, shared(key), own(grad_query));
    }
}

EXPORT(attend, attend)
EXPORT(attend_backward, attend_backward)
