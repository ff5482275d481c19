// Small matmuls on one thread, whose sums stay in registers.
#include <utility>

#include "numbers.h"

constexpr Size PANEL = 32;  // `multiply` takes a multiple of so many columns

// C[m, n] gains A[m, k] B[k, n], or without ADD becomes it.
// A[i, j] is a[i * a_row + j * a_column].
template <bool ADD = true, Size ROWS = VECTOR == 16 ? 8 : 3>  // as many as the registers hold
void multiply(Size m, Size n, Size k, const float* a, Size a_row, Size a_column, const float* b,
              Size b_row, float* c, Size c_row) {
  constexpr Size PARTS = PANEL / VECTOR;
  Size top = 0;
  for (; top + ROWS <= m; top += ROWS)
    for (Size left = 0; left < n; left += PANEL) {
      Vector sums[ROWS][PARTS] = {};
      for (Size j = 0; j < k; j++)
        for (Size i = 0; i < ROWS; i++)
          for (Size part = 0; part < PARTS; part++)
            sums[i][part] += a[(top + i) * a_row + j * a_column] *
                             ((const Vector*)(b + j * b_row + left))[part];
      for (Size i = 0; i < ROWS; i++)
        for (Size part = 0; part < PARTS; part++) {
          Vector& result = ((Vector*)(c + (top + i) * c_row + left))[part];
          result = ADD ? result + sums[i][part] : sums[i][part];
        }
    }
  if constexpr (ROWS > 1)
    if (top < m)
      multiply<ADD, ROWS - 1>(m - top, n, k, a + top * a_row, a_row, a_column, b, b_row,
                         c + top * c_row, c_row);
}

// The sums of neighbouring lanes: first a's, then b's.
template <int... lane>
Vector pairs(Vector a, Vector b, std::integer_sequence<int, lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, 2 * lane...) +
         __builtin_shufflevector(a, b, 2 * lane + 1 ...);
#else
  typedef int Lanes __attribute__((vector_size(4 * VECTOR)));
  return __builtin_shuffle(a, b, Lanes{2 * lane...}) +
         __builtin_shuffle(a, b, Lanes{2 * lane + 1 ...});
#endif
}

// Afterwards, number i of the array is the sum of what was vector i.
template <Size COUNT, Size LANES = VECTOR>
[[gnu::always_inline]] inline void add_lanes(Vector* sums) {
#pragma GCC unroll 16
  for (Size i = 0; i < COUNT; i += 2)
    sums[i / 2] = pairs(sums[i], sums[std::min(i + 1, COUNT - 1)],
                        std::make_integer_sequence<int, VECTOR>());
  if constexpr (LANES > 2) add_lanes<(COUNT + 1) / 2, LANES / 2>(sums);
}

constexpr Size STRIP = VECTOR == 16 ? 6 : 4;  // rows of B that are read together

// Some rows of B, `gap` rows apart. Those that are read next lie `next` rows on.
struct Strip {
  const float* first;
  Size gap, next;
};

// With PAIRS, each lane of `a` and `b` holds two bfloat16 numbers, and gains both their products.
template <bool PAIRS>
[[gnu::always_inline]] inline void add_product(Vector& sum, Vector a, Vector b) {
  if constexpr (!PAIRS) {
    sum += a * b;
  } else {
#ifdef HAS_BFLOAT16  // not the intrinsic, whose types differ from compiler to compiler
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
    typedef uint32_t Bits __attribute__((vector_size(4 * VECTOR)));
    sum += Vector(Bits(a) << 16) * Vector(Bits(b) << 16);
    sum += Vector(Bits(a) & 0xffff0000) * Vector(Bits(b) & 0xffff0000);
#endif
  }
}

// C[m, COLUMNS] += A[m, k] B[COLUMNS, k]^T, over the `depth` lanes that `a` and `b` point to.
template <Size COLUMNS, bool PAIRS = false, Size ROWS = VECTOR == 16 ? 4 : 3>
void dots(Size m, Size k, Size depth, const float* a, Strip b, float* c, Size c_row) {
  Size top = 0;
  for (; top + ROWS <= m; top += ROWS) {
    Vector sums[ROWS * COLUMNS] = {};
    // Each pass fetches one row of the next strip, so that memory works while the sums are made.
    const float* ahead = b.first + (b.next + top / ROWS % COLUMNS * b.gap) * k;
#pragma GCC unroll 2
    for (Size j = 0; j < depth; j += VECTOR) {
      __builtin_prefetch(ahead + j, 0, 2);
#pragma GCC unroll 8
      for (Size column = 0; column < COLUMNS; column++)
#pragma GCC unroll 8
        for (Size row = 0; row < ROWS; row++)
          add_product<PAIRS>(sums[row * COLUMNS + column], *(const Vector*)(a + (top + row) * k + j),
                             *(const Vector*)(b.first + column * b.gap * k + j));
    }
    add_lanes<ROWS * COLUMNS>(sums);
#pragma GCC unroll 32
    for (Size i = 0; i < ROWS * COLUMNS; i++)
      c[(top + i / COLUMNS) * c_row + i % COLUMNS * b.gap] += sums[i / VECTOR][i % VECTOR];
  }
  if constexpr (ROWS > 1)
    if (top < m)
      dots<COLUMNS, PAIRS, ROWS - 1>(m - top, k, depth, a + top * k, b, c + top * c_row, c_row);
}
