// The online softmax of a thread's two rows.
#pragma once

#include "common/fragment.cuh"

namespace jax_flash {

// The maximum may lag by this much in the exponent, so that most steps rescale nothing.
inline constexpr int kMaximumLag = 8;

// A weight is exp2(score * gain - maximum * gain), one fused multiply-add. Far from zero, the
// second product rounds too coarsely or overflows, so the maximum is subtracted first.
inline bool is_far(float maximum, float gain) {
  return (maximum != -kInfinity) & (fabsf(maximum * gain) > 256);
}

struct Softmax {
  float maximum[2];
  float sum[2];  // this thread's share of its quad's
  // The same in the whole warp: whether the next step may count on the maxima as they are.
  int settled;

  void reset() { *this = {{-kInfinity, -kInfinity}, {0, 0}, false}; }

  // Turns scores into rounded weights, of which `drop(i, weight)` may zero some. If the maxima
  // move, calls `rescale(half, factor)` for what has been summed so far, and returns true.
  template <int N, class Drop, class Rescale>
  bool update(float (&scores)[N], Pair<Element> (&weights)[N / 2], float gain, Drop drop,
              Rescale rescale) {
    float added[2];
    const auto exponentiate = [&](float first_base, float second_base) {
      const float shift[2] = {first_base * -gain, second_base * -gain};
      UNROLL
      for (int i = 0; i < N; i += 2) {
        const float low = fast_exp2(fmaf(scores[i], gain, shift[half_of(i)]));
        const float high = fast_exp2(fmaf(scores[i + 1], gain, shift[half_of(i)]));
        added[half_of(i)] = i < 4 ? low + high : added[half_of(i)] + low + high;
        weights[i / 2] = Element::pack(drop(i, low), drop(i + 1, high));
      }
    };

    // Most steps never look for their maximum: their sums show whether the old one was too low.
    bool moves = !settled;
    if (settled) {
      exponentiate(maximum[0], maximum[1]);
      moves = __any_sync(kAllLanes, fmaxf(added[0], added[1]) > 1 << kMaximumLag);
    }
    if (moves) {
      const bool far = move_maxima(scores, gain, rescale);
      float base[2];
      UNROLL
      for (int half = 0; half < 2; ++half)
        base[half] = maximum[half] == -kInfinity ? 0 : maximum[half];
      if (far) {
        UNROLL
        for (int i = 0; i < N; ++i) scores[i] -= base[half_of(i)];
        clear(base);
      }
      exponentiate(base[0], base[1]);
    }
    UNROLL
    for (int half = 0; half < 2; ++half) sum[half] += added[half];
    return moves;
  }

 private:
  // Tells whether any of the warp's maxima is now far.
  template <int N, class Rescale>
  bool move_maxima(const float (&scores)[N], float gain, Rescale rescale) {
    float peak[2] = {maximum[0], maximum[1]};
    UNROLL
    for (int i = 0; i < N; ++i) peak[half_of(i)] = fmaxf(peak[half_of(i)], scores[i]);
    bool far = false, unsettled = false;
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const float old = maximum[half], top = quad_max(peak[half]);
      const float fall = top == old ? 0 : (old - top) * gain, factor = fast_exp2(fall);
      sum[half] *= factor;
      maximum[half] = top;
      rescale(half, factor);
      far |= is_far(top, gain);
      // Scores that have just climbed, as they do towards the diagonal, tend to go on climbing.
      unsettled |= (top == -kInfinity) | ((old != -kInfinity) & (fall < -kMaximumLag));
    }
    settled = !__any_sync(kAllLanes, far | unsettled);
    return __any_sync(kAllLanes, far);
  }
};

}  // namespace jax_flash
