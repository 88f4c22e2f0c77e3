// The end of the forward pass for a warp's 16 queries: normalise, apply the epilogue, store.
#pragma once

#include "common/softmax.cuh"
#include "common/steps.cuh"

namespace jax_flash {

struct Outputs {
  void* out;
  void *rounded, *remainder;  // null unless the backward pass needs them
  float *row_max, *row_sum;
  Sequences shape;

  // Stores the rows' statistics, and gives the factors that normalise their outputs.
  void close_rows(const Call& call, const Step& step, int first, const Softmax& softmax,
                  float (&factors)[2]) const {
    const float sums[2] = {quad_sum(softmax.sum[0]), quad_sum(softmax.sum[1])};
    UNROLL for (int half = 0; half < 2; ++half) {
      const float sink = kHasSink ? scalar::fast_exp(step.sink - softmax.maximum[half] * call.scale) : 0;
      const float factor = (kHasDropout ? step.boost : 1) * scalar::fast_reciprocal(sums[half] + sink);
      factors[half] = sums[half] == 0 ? 0 : factor;
    }
    // Each thread of a quad stores one of its four numbers.
    const bool lower = lane() & 1, is_sum = lane() & 2;
    const int row = step.row + first + lane_row() + 8 * lower;
    const float maximum = lower ? softmax.maximum[1] : softmax.maximum[0];
    float* const to = (is_sum ? row_sum : row_max) + call.flat_head(step.example, step.head) * call.rows;
    store_if(row < call.rows, to + row, is_sum ? (lower ? sums[1] : sums[0]) : maximum);
  }

  // Takes the normalised output, and leaves garbage in it.
  template <int N>
  void store(const Call& call, const Step& step, int first, const float (&factors)[2],
             float (&output)[N], Transposer& transposer) const {
    // A row that sees nothing is zero even if the values beside it are not finite.
    if (__any_sync(kAllLanes, factors[0] == 0 || factors[1] == 0)) {
      UNROLL for (int i = 0; i < N; ++i) output[i] = factors[half_of(i)] == 0 ? 0 : output[i];
    }
    const int example = step.example, head = step.head, row = step.row + first;
    const Window to = shape.window(example, row, head);

    if constexpr (!kOutIsRounded) {
      const auto finish = [&](int i) {
        return epilogue_value(OutputPoint{call, example, head, int(row + lane_row()) + 8 * half_of(i),
                                          int(lane_column()) + offset_of(i), output[i]});
      };
      decltype(Output::pack(0, 0)) finished[N / 2];
      UNROLL for (int i = 0; i < N; i += 2) finished[i / 2] = Output::pack(finish(i), finish(i + 1));
      store_pairs<Output, N>(out, to, transposer, [&](int i) { return finished[i / 2]; });
    }
    if (kOutIsRounded || rounded) {
      store_pairs<Element, N>(kOutIsRounded ? out : rounded, to, transposer, [&](int i) {
        const u32 pair = Element::pack(output[i], output[i + 1]);
        output[i] -= Element::widen(pair);
        output[i + 1] -= Element::widen(pair >> 16);
        return pair;
      });
    }
    if (remainder) store_scaled<Element>(remainder, to, transposer, output, 1);
  }
};

}  // namespace jax_flash
