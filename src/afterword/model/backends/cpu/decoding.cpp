// One new token for each row: its matmuls and its attention.
#include "matmul.h"

namespace {

constexpr Size DEPTH = 768;       // so much of a strip stays in the nearest cache,
constexpr Size CACHED_X = 98304;  // and so many numbers of x in the next one
constexpr Size FEW = 16;          // so few rows wait for memory, best read in several places
constexpr Size SHARERS = 8;       // rows that read their prompt's keys together

struct Cached {
  const float *keys, *values;
  Size length;
};

void score(Size count, const float* queries, Cached part, Size width, float* scores, Size seen) {
  Size j = 0;
  for (; j + STRIP <= part.length; j += STRIP) {
    for (Size i = 0; i < STRIP * width; i += 16)
      __builtin_prefetch(part.values + j * width + i, 0, 2);
    dots<STRIP>(count, width, width, queries, {part.keys + j * width, 1, STRIP}, scores + j, seen);
  }
  for (; j < part.length; j++)
    dots<1>(count, width, width, queries, {part.keys + j * width, 1, 0}, scores + j, seen);
}

void softmax(float* row, Size seen, float scale) {
  float top = row[0], total = 0;
#pragma omp simd reduction(max : top)
  for (Size j = 0; j < seen; j++) top = row[j] > top ? row[j] : top;
#pragma omp simd reduction(+ : total)
  for (Size j = 0; j < seen; j++) total += row[j] = exponential((row[j] - top) * scale);
  float inverse = 1 / total;
  for (Size j = 0; j < seen; j++) row[j] *= inverse;
}

// Each row has `repeats` queries, which see the prompt and then the row's own part.
void attend_together(const float* queries, Cached prompt, const Cached* own, float* results,
                     Size rows, Size repeats, Size width, float scale) {
  Size count = rows * repeats, seen = prompt.length + own[0].length;
  Buffer scores(count * seen);
  scores.clear();
  auto own_scores = [&](Size row) { return scores.data() + row * repeats * seen + prompt.length; };
  score(count, queries, prompt, width, scores.data(), seen);
  for (Size row = 0; row < rows; row++)
    score(repeats, queries + row * repeats * width, own[row], width, own_scores(row), seen);
  for (Size query = 0; query < count; query++) softmax(scores.data() + query * seen, seen, scale);
  multiply<false>(count, width, prompt.length, scores.data(), seen, 1, prompt.values, width,
                  results, width);
  for (Size row = 0; row < rows; row++)
    multiply(repeats, width, own[row].length, own_scores(row), seen, 1, own[row].values, width,
             results + row * repeats * width, width);
}

// Up to SHARERS rows of one prompt in each.
std::vector<std::vector<Size>> sharers(const Size* prompt_of_row, Size rows) {
  std::vector<std::vector<Size>> groups;
  for (Size row = 0; row < rows; row++) {
    auto group = std::find_if(groups.begin(), groups.end(), [&](auto& members) {
      return prompt_of_row[members[0]] == prompt_of_row[row] && Size(members.size()) < SHARERS;
    });
    (group == groups.end() ? groups.emplace_back() : *group).push_back(row);
  }
  return groups;
}

}  // namespace

// y[m, n] becomes x[m, k] weight[n, k]^T + bias, or with `add` gains it. The bias may be null.
// The weight is read where it lies; on so few rows, libraries need a copy of it to be as fast.
extern "C" void matmul(const float* x, const float* weight, const float* bias, float* y, Size add,
                       Size m, Size n, Size k) {
#pragma omp parallel for if (m * n > WORTH_THREADS)
  for (Size row = 0; row < m; row++)
    for (Size i = 0; i < n; i++) y[row * n + i] = (bias ? bias[i] : 0) + (add ? y[row * n + i] : 0);
  Size strips = n / STRIP, gap = m <= FEW ? strips : 1, next = m <= FEW ? 1 : STRIP;
  Size span = DEPTH * std::max<Size>(1, CACHED_X / DEPTH / std::max<Size>(m, 1));
#pragma omp parallel if (n * k > WORTH_THREADS)
  for (Size start = 0; start < k; start += span)
#pragma omp for schedule(static) nowait  // so each thread keeps its own columns of y
    for (Size strip = 0; strip < strips; strip++)
      for (Size from = start; from < std::min(k, start + span); from += DEPTH)
        dots<STRIP>(m, k, std::min(DEPTH, k - from), x + from,
                    {weight + strip * next * k + from, gap, next}, y + strip * next, n);
  for (Size i = strips * STRIP; i < n; i++) dots<1>(m, k, k, x, {weight + i * k, 1, 0}, y + i, n);
}

// Each row's new key and value go into its cache at `now`; its query reads its prompt's and that.
extern "C" void decode(const float* query, const float* key, const float* value, float* output,
                       const float* prompt_keys, const float* prompt_values, float* keys,
                       float* values, const Size* prompt_of_row, const Size* lengths,
                       const Size* now, Size longest, Size limit, Size rows, Size heads,
                       Size key_heads, Size width, float scale) {
  auto groups = sharers(prompt_of_row, rows);
  Size repeats = heads / key_heads, span = repeats * width;
#pragma omp parallel for collapse(2) schedule(dynamic)
  for (Size group = 0; group < Size(groups.size()); group++)
    for (Size head = 0; head < key_heads; head++) {
      const std::vector<Size>& members = groups[group];
      Size count = members.size(), prompt = prompt_of_row[members[0]];
      Buffer queries(count * span), results(count * span);
      Cached own[SHARERS];
      for (Size i = 0; i < count; i++) {
        Size index = members[i] * key_heads + head, start = index * limit * width;
        std::copy_n(key + index * width, width, keys + start + *now * width);
        std::copy_n(value + index * width, width, values + start + *now * width);
        std::copy_n(query + index * span, span, &queries[i * span]);
        own[i] = {keys + start, values + start, *now + 1};
      }
      Size start = (prompt * key_heads + head) * longest * width;
      Cached shared{prompt_keys + start, prompt_values + start, lengths[prompt]};
      attend_together(queries.data(), shared, own, results.data(), count, repeats, width, scale);
      for (Size i = 0; i < count; i++)
        std::copy_n(&results[i * span], span, output + (members[i] * key_heads + head) * span);
    }
}
