// Attention over a stream, which computes no masked block and copies no key; and for decoding.
#include "numbers.h"

namespace {

constexpr Size LANES = 32;  // queries in a tile; a head's width is a multiple of it
using Buffer = std::vector<float>;

// C[m, n] += A[m, k] B[k, n], where A[i, j] is a[i * a_row + j * a_column].
template <Size ROWS = VECTOR == 16 ? 8 : 3>  // as many as the registers hold sums for
void multiply(Size m, Size n, Size k, const float* a, Size a_row, Size a_column, const float* b,
              Size b_row, float* c, Size c_row) {
  constexpr Size PARTS = LANES / VECTOR;
  Size top = 0;
  for (; top + ROWS <= m; top += ROWS)
    for (Size left = 0; left < n; left += LANES) {
      Vector sums[ROWS][PARTS] = {};
      for (Size j = 0; j < k; j++)
        for (Size i = 0; i < ROWS; i++)
          for (Size part = 0; part < PARTS; part++)
            sums[i][part] += a[(top + i) * a_row + j * a_column] *
                             ((const Vector*)(b + j * b_row + left))[part];
      for (Size i = 0; i < ROWS; i++)
        for (Size part = 0; part < PARTS; part++)
          ((Vector*)(c + (top + i) * c_row + left))[part] += sums[i][part];
    }
  if constexpr (ROWS > 1)
    if (top < m)
      multiply<ROWS - 1>(m - top, n, k, a + top * a_row, a_row, a_column, b, b_row,
                         c + top * c_row, c_row);
}

struct Span {
  Size start, length;
};

// Up to LANES neighbouring tokens of one segment. The last span of keys ends with those tokens.
struct Tile {
  Span queries, keys[3];
  Size seen() const { return keys[0].length + keys[1].length + keys[2].length; }
};

// One head's vectors, in a tensor of [tokens, heads, width].
struct Head {
  float* first;
  Size stride, width;
  Head(float* all, Size head, Size heads, Size width)
      : first(all + head * width), stride(heads * width), width(width) {}
  float* operator[](Size token) const { return first + token * stride; }
};

// [keys, LANES]: each key that the tile sees, times each of its queries.
Buffer products(const Tile& tile, Head keys, Head queries) {
  Buffer columns(queries.width * LANES), result(tile.seen() * LANES);
  for (Size lane = 0; lane < tile.queries.length; lane++)
    for (Size i = 0; i < queries.width; i++)
      columns[i * LANES + lane] = queries[tile.queries.start + lane][i];
  float* next = result.data();
  for (auto [start, length] : tile.keys) {
    multiply(length, LANES, keys.width, keys[start], keys.stride, 1, columns.data(), LANES, next,
             LANES);
    next += length * LANES;
  }
  return result;
}

Buffer probabilities(const Tile& tile, Head keys, Head queries, float scale) {
  Buffer scores = products(tile, keys, queries);
  float *first = scores.data(), *end = first + scores.size(), top[LANES], total[LANES] = {};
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
  const float* next = weights.data();
  for (auto [start, length] : tile.keys) {
    multiply(result.width, LANES, length, of_keys[start], 1, of_keys.stride, next, LANES,
             columns.data(), LANES);
    next += length * LANES;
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

struct Cached {
  const float *keys, *values;
  Size length;
};

// The queries are those of one token that share a key head.
void attend_once(const float* queries, const Cached (&parts)[2], float* output, Size repeats,
                 Size width, float scale) {
  Size seen = parts[0].length + parts[1].length;
  Buffer scores(repeats * seen);
  float* next = scores.data();
  for (auto part : parts)
    for (Size j = 0; j < part.length; j++, next++) {
      for (Size i = 0; i < width; i += 16) __builtin_prefetch(part.values + j * width + i, 0, 2);
      for (Size i = 0; i < repeats; i++)
        next[i * seen] = dot(queries + i * width, part.keys + j * width, width);
    }
  for (float* row = scores.data(); row < scores.data() + scores.size(); row += seen) {
    float top = row[0], total = 0;
#pragma omp simd reduction(max : top)
    for (Size j = 0; j < seen; j++) top = row[j] > top ? row[j] : top;
#pragma omp simd reduction(+ : total)
    for (Size j = 0; j < seen; j++) total += row[j] = exponential((row[j] - top) * scale);
    for (Size j = 0; j < seen; j++) row[j] /= total;
  }
  std::fill_n(output, repeats * width, 0);
  next = scores.data();
  for (auto part : parts) {
    multiply(repeats, width, part.length, next, seen, 1, part.values, width, output, width);
    next += part.length;
  }
}

}  // namespace

extern "C" void attend(float* query, float* key, float* value, float* output, const Tile* tiles,
                       Size count, Size heads, Size key_heads, Size width, float scale) {
#pragma omp parallel for collapse(2) schedule(dynamic)
  for (Size head = 0; head < heads; head++)
    for (Size index = 0; index < count; index++) {
      auto own = [&](float* all) { return Head(all, head, heads, width); };
      auto shared = [&](float* all) { return Head(all, head * key_heads / heads, key_heads, width); };
      const Tile& tile = tiles[index];
      gather(tile, probabilities(tile, shared(key), own(query), scale), shared(value), own(output));
    }
}

// `to_key` and `to_value` have a head for each query head, so that no two threads add to one.
extern "C" void attend_back(float* query, float* key, float* value, float* grad, float* to_query,
                            float* to_key, float* to_value, const Tile* tiles, Size count,
                            Size heads, Size key_heads, Size width, float scale) {
#pragma omp parallel for schedule(dynamic)
  for (Size head = 0; head < heads; head++)
    for (Size index = 0; index < count; index++) {
      auto own = [&](float* all) { return Head(all, head, heads, width); };
      auto shared = [&](float* all) { return Head(all, head * key_heads / heads, key_heads, width); };
      const Tile& tile = tiles[index];
      Buffer weights = probabilities(tile, shared(key), own(query), scale);
      Buffer to_scores = products(tile, shared(value), own(grad));
      float mean[LANES] = {}, *to = to_scores.data();
      for (Size row = 0; row < tile.seen() * LANES; row += LANES)
#pragma omp simd
        for (Size i = 0; i < LANES; i++) mean[i] += weights[row + i] * to[row + i];
      for (Size row = 0; row < tile.seen() * LANES; row += LANES)
#pragma omp simd
        for (Size i = 0; i < LANES; i++)
          to[row + i] = scale * weights[row + i] * (to[row + i] - mean[i]);
      scatter(tile, weights, own(grad), own(to_value));
      scatter(tile, to_scores, own(query), own(to_key));
      gather(tile, to_scores, shared(key), own(to_query));
    }
}

// Each row's new key and value go into its cache at `now`; its query reads its prompt's and that.
extern "C" void decode(const float* query, const float* key, const float* value, float* output,
                       const float* prompt_keys, const float* prompt_values, float* keys,
                       float* values, const Size* prompt_of_row, const Size* lengths, Size longest,
                       Size limit, Size now, Size rows, Size heads, Size key_heads, Size width,
                       float scale) {
#pragma omp parallel for collapse(2)
  for (Size head = 0; head < key_heads; head++)
    for (Size row = 0; row < rows; row++) {
      Size index = row * key_heads + head, prompt = prompt_of_row[row], repeats = heads / key_heads;
      Size shared = (prompt * key_heads + head) * longest * width, own = index * limit * width;
      std::copy_n(key + index * width, width, keys + own + now * width);
      std::copy_n(value + index * width, width, values + own + now * width);
      Cached parts[] = {{prompt_keys + shared, prompt_values + shared, lengths[prompt]},
                        {keys + own, values + own, now + 1}};
      Size at = index * repeats * width;
      attend_once(query + at, parts, output + at, repeats, width, scale);
    }
}
