// The end of the forward pass for a fragment of 16 queries: normalise, apply the epilogue, store.
#pragma once

#include "common/remainder.cuh"
#include "common/softmax.cuh"
#include "common/steps.cuh"

namespace jax_flash {

// What multiplies a row's weighted values. A row that sees nothing has a sum of 0.
inline float normalizer(const Call& call, float maximum, float sum, float sink) {
  const float sink_term = kHasSink ? scalar::fast_exp(sink - maximum * call.scale) : 0;
  const float factor = scalar::fast_reciprocal(sum + sink_term);
  return sum == 0 ? 0 : factor;
}

struct Outputs {
  void* out;
  void *rounded, *remainder;  // null unless the backward pass needs them
  float *row_max, *row_sum;
  Sequences shape;
  int examples;  // each split of the keys has that many of its own

  int slab(const Step& step) const {
    return kIsHopper ? step.example : step.part * examples + step.example;
  }

  // Stores the rows' statistics, and gives the factors that normalise their outputs.
  void close_rows(const Call& call, const Step& step, int first, const Softmax& softmax,
                  float (&factors)[2]) const {
    const float sums[2] = {quad_sum(softmax.sum[0]), quad_sum(softmax.sum[1])};
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const int head = Query::of(call, step, first + lane_row() + 8 * half).head;
      const float sink = kPack == 1 ? step.sink : sink_logit(Point{call, step.example, head});
      factors[half] = (kHasDropout ? step.boost : 1) *
                      normalizer(call, softmax.maximum[half], sums[half], sink);
    }
    // Each thread of a quad stores one of its four numbers.
    const bool lower = lane() & 1, is_sum = lane() & 2;
    const Query query = Query::of(call, step, first + lane_row() + 8 * lower);
    const float maximum = lower ? softmax.maximum[1] : softmax.maximum[0];
    float* const to =
        (is_sum ? row_sum : row_max) + call.flat_head(slab(step), query.head) * call.rows;
    store_if(query.exists, to + query.row, is_sum ? (lower ? sums[1] : sums[0]) : maximum);
  }

  // Takes the output from `feature` on, already multiplied by `factors`, and leaves garbage in it.
  template <int N>
  void store(const Call& call, const Step& step, int first, int feature, const float (&factors)[2],
             float (&output)[N], Transposer* transposer) const {
    // A row that sees nothing is zero even if the values beside it are not finite.
    if (__any_sync(kAllLanes, factors[0] == 0 || factors[1] == 0)) {
      UNROLL
      for (int i = 0; i < N; ++i) output[i] = factors[half_of(i)] == 0 ? 0 : output[i];
    }
    const Window to = shape.packed_window(slab(step), step.row, step.head, feature, first);
    const Query queries[2] = {Query::of(call, step, first + lane_row()),
                              Query::of(call, step, first + lane_row() + 8)};
    const int example = step.example;
    write(
        output,
        [&](int i) {
          const Query query = queries[half_of(i)];
          return OutputPoint{
              call,     example, query.head, query.row, int(feature + lane_column()) + offset_of(i),
              output[i]};
        },
        [&](auto format, void* array, auto pair) {
          store_pairs<decltype(format), N>(array, to, transposer, pair);
        });
  }

  // `point(i)` locates element i, and `store(format, array, pair)` stores `pair(i)` for each even
  // i.
  template <int N, class Locate, class Store>
  void write(float (&output)[N], Locate point, Store store) const {
    if constexpr (!kOutIsRounded) {
      Pair<Output> finished[N / 2];
      UNROLL
      for (int i = 0; i < N; i += 2) {
        finished[i / 2] = Output::pack(epilogue_value(point(i)), epilogue_value(point(i + 1)));
      }
      store(Output{}, out, [&](int i) { return finished[i / 2]; });
    }
    const auto store_as = [&](auto format, void* array) {
      store(format, array, [&](int i) { return format.pack(output[i], output[i + 1]); });
    };
    if (kOutIsRounded || rounded) store_as(Element{}, kOutIsRounded ? out : rounded);
    if (sizeof(Element::Bits) == 2 && remainder) store_as(Remainder{}, remainder);
  }
};

}  // namespace jax_flash
