// Attention of one new token for each sequence, over the paged KV cache.
#include "export.h"
#include "matmul.h"

namespace {

// Sequences that stand together in `order`, and share their first slots, which are read once.
struct Group {
  Size first, count, shared;
};

// Positions from:to of one sequence, in one head's keys and values.
struct Cached {
  const float *keys, *values;
  const int32_t* slots;
  Size from, to, width;

  // Call `visit(offset in the part, offset in the cache, length)` for each run of neighbours.
  template <class Visit>
  void each_run(Visit visit) const {
    for (Size start = from, end; start < to; start = end) {
      for (end = start + 1; end < to && slots[end] == slots[end - 1] + 1;) end++;
      if (end < to)
        for (Size i = 0; i < STRIP * width; i += 16)
          __builtin_prefetch(keys + slots[end] * width + i, 0, 2);
      visit(start - from, slots[start] * width, end - start);
    }
  }

  void score(Size count, const float* queries, float* scores, Size seen) const {
    each_run([&](Size offset, Size at, Size length) {
      Size j = 0;
      for (; j + STRIP <= length; j += STRIP) {
        for (Size i = 0; i < STRIP * width; i += 16)
          __builtin_prefetch(values + at + j * width + i, 0, 2);
        dots<STRIP>(count, width, width, queries, {keys + at + j * width, 1, STRIP},
                    scores + offset + j, seen);
      }
      for (; j < length; j++)
        dots<1>(count, width, width, queries, {keys + at + j * width, 1, 0}, scores + offset + j,
                seen);
    });
  }

  void add_values(Size count, const float* weights, Size seen, float* results) const {
    each_run([&](Size offset, Size at, Size length) {
      multiply(count, width, length, weights + offset, seen, 1, values + at, width, results, width);
    });
  }
};

// Turn products into weights. The first `hidden` lie outside the window. A cap of 0 is none.
void softmax(float* row, Size hidden, Size seen, float scale, float cap, float sink) {
  float top = sink, total = 0;
  if (cap)
#pragma omp simd
    for (Size j = hidden; j < seen; j++)
      row[j] = cap / scale * (1 - 2 / (exponential(row[j] * (2 * scale / cap)) + 1));
#pragma omp simd reduction(max : top)
  for (Size j = hidden; j < seen; j++) top = row[j] * scale > top ? row[j] * scale : top;
#pragma omp simd reduction(+ : total)
  for (Size j = hidden; j < seen; j++) total += row[j] = exponential(row[j] * scale - top);
  float inverse = 1 / (total + exponential(sink - top));
  for (Size j = hidden; j < seen; j++) row[j] *= inverse;
  std::fill_n(row, hidden, 0);
}

}  // namespace

// Cache each sequence's new key and value, and attend. The cache is [key heads, slots, width].
// A window of 0 is none, and the sinks may be null.
void decode(const float* query, const float* key, const float* value, float* output,
            float* keys, float* values, const float* sinks, const int32_t* table,
            const Size* rows, const Size* positions, const Size* order,
            const Group* groups, const Size* group_count, Size table_width, Size slots,
            Size heads, Size key_heads, Size width, Size window, float scale, float cap) {
  Size repeats = heads / key_heads, span = repeats * width;
#pragma omp parallel for collapse(2) schedule(dynamic)
  for (Size index = 0; index < *group_count; index++)
    for (Size head = 0; head < key_heads; head++) {
      auto [first, count, shared] = groups[index];
      float *own_keys = keys + head * slots * width, *own_values = values + head * slots * width;
      auto oldest = [&](Size i) {
        return window ? std::max<Size>(0, positions[order[first + i]] + 1 - window) : 0;
      };
      Buffer queries(count * span), results(count * span);
      std::vector<Cached> own;
      Size from = shared, longest = 0;
      for (Size i = 0; i < count; i++) {
        Size place = order[first + i], now = positions[place], vector = place * key_heads + head;
        const int32_t* row = table + rows[place] * table_width;
        std::copy_n(key + vector * width, width, own_keys + row[now] * width);
        std::copy_n(value + vector * width, width, own_values + row[now] * width);
        std::copy_n(query + vector * span, span, &queries[i * span]);
        own.push_back({own_keys, own_values, row, std::max(shared, oldest(i)), now + 1, width});
        from = std::min(from, oldest(i));
        longest = std::max(longest, own[i].to - own[i].from);
      }
      Cached common{own_keys, own_values, own[0].slots, from, shared, width};
      Size before = shared - from, seen = before + longest;
      Buffer scores(count * repeats * seen);
      scores.clear();
      results.clear();
      common.score(count * repeats, queries.data(), scores.data(), seen);
      for (Size i = 0; i < count; i++) {
        float* mine = &scores[i * repeats * seen];
        own[i].score(repeats, &queries[i * span], mine + before, seen);
        for (Size repeat = 0; repeat < repeats; repeat++)
          softmax(mine + repeat * seen, std::min(oldest(i), shared) - from,
                  before + own[i].to - own[i].from, scale, cap,
                  sinks ? sinks[head * repeats + repeat] : -1e30f);
        own[i].add_values(repeats, mine + before, seen, &results[i * span]);
      }
      common.add_values(count * repeats, scores.data(), seen, results.data());
      for (Size i = 0; i < count; i++)
        std::copy_n(&results[i * span], span, output + (order[first + i] * key_heads + head) * span);
    }
}

EXPORT(decode, decode)
