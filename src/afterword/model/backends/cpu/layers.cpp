// The RMS norm, the rotary embedding, SwiGLU and a softmax's sums, without temporary tensors.
#include "export.h"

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

void norm(const float* x, const float* weight, float* y, Size rows, Size width,
          float epsilon) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
  for (Size start = 0; start < rows * width; start += width) {
    float scale = inverse_rms(x + start, width, epsilon);
    for (Size i = 0; i < width; i++) y[start + i] = x[start + i] * scale * weight[i];
  }
}

// The weight's gradient is added up in `parts` rows, so it does not depend on the threads.
void norm_backward(const float* x, const float* weight, const float* grad, float* grad_x,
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

// For each row: its largest logit, each block's sum of exp(logit - that), and the whole row's sum
// of exp(logit - that) x (logit - that).
void softmax_sums(const float* logits, float* tops, float* sums, float* moments, Size rows,
                  Size width, Size block) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
  for (Size row = 0; row < rows; row++) {
    const float* own = logits + row * width;
    float top = own[0], moment = 0, *sum = sums + row * ((width + block - 1) / block);
#pragma omp simd reduction(max : top)
    for (Size i = 0; i < width; i++) top = own[i] > top ? own[i] : top;
    for (Size start = 0; start < width; start += block) {
      float total = 0, part = 0;
      Size stop = std::min(width, start + block);
#pragma omp simd reduction(+ : total, part)
      for (Size i = start; i < stop; i++) {
        float shifted = own[i] - top < -1e4f ? -1e4f : own[i] - top, weight = exponential(shifted);
        total += weight;
        part += weight * shifted;
      }
      *sum++ = total;
      moment += part;
    }
    tops[row] = top;
    moments[row] = moment;
  }
}

// `calls` holds a kernel and the address of its arguments, `count` times.
void in_turn(const Word* calls, Size count) {
  for (Size i = 0; i < count; i++) ((void (*)(const Word*))calls[2 * i].integer)(calls[2 * i + 1]);
}

EXPORT(norm, norm)
EXPORT(norm_backward, norm_backward)
EXPORT(rotate_float32, rotate<false, float, float>)
EXPORT(rotate_bfloat16, rotate<false, BFloat16, float>)
EXPORT(rotate_backward_float32, rotate<true, float, float>)
EXPORT(rotate_backward_bfloat16, rotate<true, float, BFloat16>)
EXPORT(swiglu_float32, swiglu<float>)
EXPORT(swiglu_bfloat16, swiglu<BFloat16>)
EXPORT(swiglu_backward_float32, swiglu_backward<float>)
EXPORT(swiglu_backward_bfloat16, swiglu_backward<BFloat16>)
EXPORT(softmax_sums, softmax_sums)
EXPORT(in_turn, in_turn)
