// A Llama-like block's norm, rotary embedding and gate, each in one pass over its numbers.
#include "numbers.h"

namespace {

float inverse_rms(const float* x, Size width, float epsilon) {
  return 1 / std::sqrt(dot(x, x, width) / width + epsilon);
}

// Each token has `heads` vectors. Backwards, it is the transposed rotation.
template <bool backwards, class In, class Out>
void rotate(const In* x, const float* cos, const float* sin, Out* y, Size tokens, Size heads,
            Size width) {
  Size half = width / 2;
#pragma omp parallel for if (tokens * heads * width > WORTH_THREADS)
  for (Size vector = 0; vector < tokens * heads; vector++) {
    const float *c = cos + vector / heads * width, *s = sin + vector / heads * width;
#pragma omp simd
    for (Size i = 0; i < half; i++) {
      Size at = vector * width + i;
      float low = x[at], high = x[at + half];
      y[at] = low * c[i] + high * (backwards ? s[i + half] : -s[i]);
      y[at + half] = high * c[i + half] + low * (backwards ? -s[i] : s[i + half]);
    }
  }
}

template <class Number>
void swiglu(const Number* gate, const Number* up, Number* y, Size count) {
#pragma omp parallel for simd if (parallel : count > WORTH_THREADS)
  for (Size i = 0; i < count; i++) y[i] = gate[i] * up[i] / (1 + exponential(-gate[i]));
}

template <class Number>
void swiglu_backward(const Number* gate, const Number* up, const Number* grad, Number* grad_gate,
                     Number* grad_up, Size count) {
#pragma omp parallel for simd if (parallel : count > WORTH_THREADS)
  for (Size i = 0; i < count; i++) {
    float sigmoid = 1 / (1 + exponential(-gate[i])), passed = grad[i] * sigmoid;
    grad_up[i] = passed * gate[i];
    grad_gate[i] = passed * up[i] * (1 + gate[i] * (1 - sigmoid));
  }
}

}  // namespace

extern "C" void norm(const float* x, const float* weight, float* y, Size rows, Size width,
                     float epsilon) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
  for (Size start = 0; start < rows * width; start += width) {
    float scale = inverse_rms(x + start, width, epsilon);
    for (Size i = 0; i < width; i++) y[start + i] = x[start + i] * scale * weight[i];
  }
}

// The weight's gradient is added up in `parts` rows, so it does not depend on the threads.
extern "C" void norm_backward(const float* x, const float* weight, const float* grad, float* grad_x,
                              float* grad_weight, Size parts, Size rows, Size width,
                              float epsilon) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
  for (Size part = 0; part < parts; part++)
    for (Size row = part * rows / parts; row < (part + 1) * rows / parts; row++) {
      const float *own = x + row * width, *upstream = grad + row * width;
      float *result = grad_x + row * width, scale = inverse_rms(own, width, epsilon);
      for (Size i = 0; i < width; i++) {
        result[i] = upstream[i] * scale * weight[i];
        grad_weight[part * width + i] += upstream[i] * scale * own[i];
      }
      float along = dot(result, own, width) * scale * scale / width;
      for (Size i = 0; i < width; i++) result[i] -= along * own[i];
    }
}

#define EXPORT(dtype, Number)                                                                     \
  extern "C" void rotate_##dtype(const Number* x, const float* cos, const float* sin, float* y,   \
                                 Size tokens, Size heads, Size width) {                           \
    rotate<false>(x, cos, sin, y, tokens, heads, width);                                          \
  }                                                                                               \
  extern "C" void rotate_backward_##dtype(const float* x, const float* cos, const float* sin,     \
                                          Number* y, Size tokens, Size heads, Size width) {       \
    rotate<true>(x, cos, sin, y, tokens, heads, width);                                           \
  }                                                                                               \
  extern "C" void swiglu_##dtype(const Number* gate, const Number* up, Number* y, Size count) {   \
    swiglu(gate, up, y, count);                                                                   \
  }                                                                                               \
  extern "C" void swiglu_backward_##dtype(const Number* gate, const Number* up,                   \
                                          const Number* grad, Number* grad_gate, Number* grad_up, \
                                          Size count) {                                           \
    swiglu_backward(gate, up, grad, grad_gate, grad_up, count);                                   \
  }
EXPORT(float32, float)
EXPORT(bfloat16, BFloat16)
