// The matmuls of a decoding step, which have one token for each sequence.
#include "export.h"
#include "matmul.h"

namespace {

constexpr Size DEPTH = 768;       // so much of a strip stays in the nearest cache,
constexpr Size CACHED_X = 98304;  // and so many numbers of x in the next one
constexpr Size FEW = 16;          // so few tokens wait for memory, best read in several places

// y[m, n] += x[m, k] weight[n, k]^T, by all the threads. k counts lanes, which PAIRS fill twice.
template <bool PAIRS>
void add_matmul(const float* x, const float* weight, float* y, Size m, Size n, Size k) {
  Size strips = n / STRIP, gap = m <= FEW ? strips : 1, next = m <= FEW ? 1 : STRIP;
  Size span = DEPTH * std::max<Size>(1, CACHED_X / DEPTH / std::max<Size>(m, 1));
  for (Size start = 0; start < k; start += span)
#pragma omp for schedule(static) nowait  // so each thread keeps its own columns of y
    for (Size strip = 0; strip < strips; strip++)
      for (Size from = start; from < std::min(k, start + span); from += DEPTH)
        dots<STRIP, PAIRS>(m, k, std::min(DEPTH, k - from), x + from,
                           {weight + strip * next * k + from, gap, next}, y + strip * next, n);
#pragma omp for nowait
  for (Size i = strips * STRIP; i < n; i++)
    dots<1, PAIRS>(m, k, k, x, {weight + i * k, 1, 0}, y + i, n);
}

// y[m, n] += x[m, k] down[rank, k]^T up[rank, n], on one thread.
void add_adapter(const float* x, const float* down, const float* up, float* y, Size m, Size n,
                 Size k, Size rank) {
  Buffer low(m * rank);
  low.clear();
  Size r = 0, whole = n / PANEL * PANEL;
  for (; r + 4 <= rank; r += 4) dots<4>(m, k, k, x, {down + r * k, 1, 4}, &low[r], rank);
  for (; r < rank; r++) dots<1>(m, k, k, x, {down + r * k, 1, 0}, &low[r], rank);
  multiply(m, whole, rank, low.data(), rank, 1, up, n, y, n);
  for (Size row = 0; row < m; row++)
    for (Size i = whole; i < n; i++)
      for (r = 0; r < rank; r++) y[row * n + i] += low[row * rank + r] * up[r * n + i];
}

}  // namespace

// y[m, n] becomes x[m, k] weight[n, k]^T + bias + an adapter's output, or with `add` gains that.
// The weight may be bfloat16, and the bias and the adapter null. The weight is read where it lies;
// on so few tokens, libraries need a copy of it to be as fast.
void matmul(const float* x, const float* weight, const float* bias, const float* down,
            const float* up, float* y, Size add, Size is_bfloat16, Size m, Size n,
            Size k, Size rank) {
  Buffer rounded(is_bfloat16 ? m * k / 2 : 0);
#pragma omp parallel if (n * k > WORTH_THREADS)
  {
#pragma omp for
    for (Size first = 0; first < m; first += 8) {
      Size last = std::min(first + 8, m);
      for (Size row = first; row < last; row++)
        for (Size i = 0; i < n; i++)
          y[row * n + i] = (bias ? bias[i] : 0) + (add ? y[row * n + i] : 0);
      if (rank) add_adapter(x + first * k, down, up, y + first * n, last - first, n, k, rank);
      if (is_bfloat16)
        for (Size i = first * k; i < last * k; i++) ((BFloat16*)rounded.data())[i] = x[i];
    }
    if (is_bfloat16)
      add_matmul<true>(rounded.data(), weight, y, m, n, k / 2);
    else
      add_matmul<false>(x, weight, y, m, n, k);
  }
}

EXPORT(matmul, matmul)
