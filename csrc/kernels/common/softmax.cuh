// The online softmax of a thread's two rows.
#pragma once

#include "common/fragment.cuh"

namespace jax_flash {

// The maximum may lag by this much in the exponent, so that most steps rescale nothing.
inline constexpr float kMaximumLag = 8;

// A weight is exp2(score * gain - maximum * gain), one fused multiply-add. Far from zero, the
// second product rounds too coarsely or overflows, so the maximum is subtracted first.
inline bool is_far(float maximum, float gain) {
  return (maximum != -kInfinity) & (fabsf(maximum * gain) > 256);
}

struct Softmax {
  float maximum[2];
  float sum[2];  // this thread's share of its quad's
  int far;      // the same in the whole warp

  void reset() { *this = {{-kInfinity, -kInfinity}, {0, 0}, false}; }

  // Turns scores into weights. If the maximum moves, which it does for the whole warp or not at
  // all, calls `rescale(half, factor)` for what has been summed so far.
  template <int N, class Rescale>
  bool update(float (&scores)[N], float gain, Rescale rescale) {
    float peak[2] = {maximum[0], maximum[1]};
    UNROLL for (int i = 0; i < N; ++i) peak[half_of(i)] = fmaxf(peak[half_of(i)], scores[i]);
    const float rise = fmaxf(peak[0] - maximum[0], peak[1] - maximum[1]);
    const bool moved = __any_sync(kAllLanes, rise * gain > kMaximumLag);
    if (moved) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const float top = quad_max(peak[half]);
        const float factor = fast_exp2(top == maximum[half] ? 0 : (maximum[half] - top) * gain);
        sum[half] *= factor;
        maximum[half] = top;
        rescale(half, factor);
      }
      far = __any_sync(kAllLanes, is_far(maximum[0], gain) | is_far(maximum[1], gain));
    }

    float base[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      base[half] = maximum[half] == -kInfinity ? 0 : maximum[half];
    }
    if (far) {
      UNROLL for (int i = 0; i < N; ++i) scores[i] -= base[half_of(i)];
      clear(base);
    }
    UNROLL for (int i = 0; i < N; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], gain, base[half_of(i)] * -gain));
      sum[half_of(i)] += scores[i];
    }
    return moved;
  }
};

}  // namespace jax_flash
