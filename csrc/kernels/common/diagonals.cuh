// The gradient of a table that is indexed by the distance from query to key. A warp sums its
// fragment along the diagonals, and so needs one atomic addition for each, not for each score.
#pragma once

#include "common/fragment.cuh"
#include "common/steps.cuh"

namespace jax_flash {

// Adds to the entry of the table's gradient that the score function reads at this point.
inline void add_to_table(float* gradient, const Point& at, float x) {
  const i64 table = at.call.offset_in(at.call.operands[kGradientOperand], at.example, at.head);
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(gradient + table + gradient_index(at)), "f"(x));
}

// A diagonal's number is its elements' column in the fragment less their row.
template <int N>
struct Diagonals {
  // sums[2 * group + second] lies on diagonal 8 * (group - 1) + lane_column() + second -
  // lane_row().
  static constexpr int kGroups = N / 4 + 1;
  float sums[2 * kGroups];

  explicit Diagonals(const float (&x)[N]) {
    UNROLL
    for (int i = 0; i < 2 * kGroups; ++i) {
      const int lower = i / 2 * 4 + 2 + i % 2, upper = lower - 6;
      sums[i] = (lower < N ? x[lower] : kNothing) + (upper >= 0 ? x[upper] : kNothing);
    }
  }

  // `first` is the tile's row at which the fragment starts, or its column if that is transposed.
  template <bool kTransposed>
  void add_to(float* gradient, const Call& call, const Step& step, int first, float factor) const {
    // Four lanes hold the same diagonals, one for each place in a quad. They halve them twice.
    const u32 place = lane() % 4;
    const int far_partner = lane() ^ 18, near_partner = lane() + (place % 2 ? -9 : 9);
    const int own = 8 * place + (lane_column() - lane_row()) % 8 - 16;
    constexpr int kTotals = kGroups / 4 + 1;
    float totals[kTotals];
    UNROLL
    for (int i = 0; i < kTotals; ++i) {
      const float even = share(place / 2, joined(4 * i), joined(4 * i + 2), far_partner);
      const float odd = share(place / 2, joined(4 * i + 1), joined(4 * i + 3), far_partner);
      totals[i] = share(place % 2, even, odd, near_partner);
    }
    const int example = step.example, head = step.head;
    const int row = step.row + (kTransposed ? own : first),
              column = step.column + (kTransposed ? first : own);
    UNROLL
    for (int i = 0; i < kTotals; ++i) {
      const Point at{call, example, head, row + 32 * i * kTransposed,
                     column + 32 * i * !kTransposed};
      add_to_table(gradient, at, totals[i] * factor);
    }
  }

  // For the transposed cotangents of one step, which lack the score function's derivative.
  void add_step(float* gradient, const Call& call, const Step& step, int first) const {
    const float partial = score_partial(Point{call, step.example, step.head});
    add_to<true>(gradient, call, step, first, partial * call.scale);
  }

 private:
  // Unlike +0, the compiler knows that adding this changes nothing.
  static constexpr float kNothing = -0.0f;

  // This thread's sum on diagonal 8 * (group - 2) + (lane_column() + second - lane_row()) % 8.
  float aligned(int group, int second) const {
    const auto sum = [&](int i) { return 0 <= i && i < kGroups ? sums[2 * i + second] : kNothing; };
    return lane_column() + second < lane_row() ? sum(group) : sum(group - 1);
  }

  // The second elements of a row continue the diagonals of the first ones in the row above.
  float joined(int group) const {
    if (group > kGroups) return kNothing;
    return aligned(group, 0) + __shfl_sync(kAllLanes, aligned(group, 1), lane() + 4);
  }

  // Of two sums that a pair of lanes both have terms of, each completes one.
  static float share(bool takes_second, float first, float second, int partner) {
    return (takes_second ? second : first) +
           __shfl_sync(kAllLanes, takes_second ? first : second, partner);
  }
};

}  // namespace jax_flash
