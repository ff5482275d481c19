// Arithmetic that the compiler can vectorise, for any processor.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>
#include <vector>

using Size = int64_t;
constexpr Size WORTH_THREADS = 1 << 15;  // fewer numbers take less time than waking a thread

#if defined(__AVX512F__)
constexpr Size VECTOR = 16;
#elif defined(__AVX2__)
constexpr Size VECTOR = 8;
#else
constexpr Size VECTOR = 4;
#endif
typedef float Vector __attribute__((vector_size(4 * VECTOR), aligned(4), may_alias));
typedef float Four __attribute__((vector_size(16)));

// Not cleared, and aligned, as a vector that straddles two cache lines is read twice.
struct Buffer {
  std::unique_ptr<float[]> memory;
  Size length;
  explicit Buffer(Size length) : memory(new float[length + 16]), length(length) {}
  float* data() const { return (float*)((uintptr_t(memory.get()) + 63) / 64 * 64); }
  float& operator[](Size index) const { return data()[index]; }
  void clear() { std::fill_n(data(), length, 0); }
};

template <class To, class From>
inline To reinterpret(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

struct [[gnu::may_alias]] BFloat16 {
  uint16_t bits;
  operator float() const { return reinterpret<float>(uint32_t(bits) << 16); }
  void operator=(float value) {  // to the nearest, ties to even
    uint32_t all = reinterpret<uint32_t>(value);
    bits = value != value ? 0x7fc0 : (all + 0x7fff + (all >> 16 & 1)) >> 16;
  }
};

// exp(x) = 2^n exp(r), with Taylor's series for r, to 3e-7. libm's would be a call for each number.
// It is 0 below -60, so that a masked score counts for nothing and no denormal slows a matmul.
inline float exponential(float x) {
  constexpr float ROUND = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  float bounded = x > 88 ? 88 : x, rounded = bounded * 1.44269504f + ROUND, n = rounded - ROUND;
  float r = bounded - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2, in two parts
  float tail = 1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f)));
  float power = reinterpret<float>((reinterpret<uint32_t>(rounded) + 127) << 23);
  return x < -60 ? 0 : power * (1 + r * (1 + r * (0.5f + r * tail)));
}

inline float dot(const float* a, const float* b, Size length) {
  union {
    Vector whole;
    Four parts[VECTOR / 4];
  } sums = {};
  Size i = 0;
  for (; i + VECTOR <= length; i += VECTOR)
    sums.whole += *(const Vector*)(a + i) * *(const Vector*)(b + i);
  Four four = sums.parts[0];
  for (Size part = 1; part < VECTOR / 4; part++) four += sums.parts[part];
  float sum = (four[0] + four[1]) + (four[2] + four[3]);
  for (; i < length; i++) sum += a[i] * b[i];
  return sum;
}
