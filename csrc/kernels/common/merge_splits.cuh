// Joins the results over each split of the keys, in a fixed order. A block takes one query of one
// head: its warps share out the splits, and their lanes the features.
#pragma once

#include "common/output.cuh"

namespace jax_flash {

struct Params {
  Call call;
  // Each (split, ...) over the shape of the result. A split that saw nothing wrote no output.
  const float4* split_out;
  const float *split_max, *split_sum;
  int splits;
  Outputs outputs;
};

inline constexpr int kWarps = kThreads / 32;
inline constexpr int kPiecesPerLane = ceil_div(kValueDim / 4, 32);

inline void add_scaled(float4& sum, float4 x, float factor) {
  sum = {fmaf(x.x, factor, sum.x), fmaf(x.y, factor, sum.y), fmaf(x.z, factor, sum.z),
         fmaf(x.w, factor, sum.w)};
}

inline void run(const Params& p) {
  const Call& call = p.call;
  const u32 token = blockIdx.x, tokens = gridDim.x, warp = threadIdx.x / 32;
  const int head = token % call.heads, row = token / call.heads % call.rows,
            example = token / call.heads / call.rows;
  const i64 statistic = call.flat_head(example, head) * call.rows + row;
  const int pieces = p.outputs.shape.features / 4;

  // Every warp finds the row's maximum and sum for itself.
  float maximum = -kInfinity, sum = 0;
  const auto weight_of = [&](int split) {
    const i64 at = i64{split} * tokens + statistic;
    const float own = __ldg(p.split_max + at);
    return __ldg(p.split_sum + at) *
           fast_exp2(own == maximum ? 0 : (own - maximum) * call.scale * kLog2E);
  };
  for (int split = lane(); split < p.splits; split += 32) {
    maximum = fmaxf(maximum, __ldg(p.split_max + i64{split} * tokens + statistic));
  }
  UNROLL for (int apart = 1; apart < 32; apart *= 2) maximum =
      fmaxf(maximum, __shfl_xor_sync(kAllLanes, maximum, apart));
  for (int split = lane(); split < p.splits; split += 32) sum += weight_of(split);
  UNROLL for (int apart = 1; apart < 32; apart *= 2) sum += __shfl_xor_sync(kAllLanes, sum, apart);

  __shared__ float4 shares[kWarps][kPiecesPerLane * 32];
  UNROLL for (int i = 0; i < kPiecesPerLane; ++i) {
    const int piece = 32 * i + lane();
    float4 share = {};
    _Pragma("unroll 4") for (int split = warp; split < p.splits; split += kWarps) {
      const float weight = weight_of(split);
      if (weight != 0 && piece < pieces)
        add_scaled(share, __ldg(p.split_out + (i64{split} * tokens + token) * pieces + piece),
                   weight);
    }
    shares[warp][piece] = share;
  }
  __syncthreads();

  if (threadIdx.x == 0) {
    p.outputs.row_max[statistic] = maximum;
    p.outputs.row_sum[statistic] = sum;
  }
  const int piece = threadIdx.x;
  if (piece >= pieces) return;
  const float factor = normalizer(call, maximum, sum, sink_logit(Point{call, example, head}));
  float4 total = {};
  UNROLL for (int other = 0; other < kWarps; ++other)
      add_scaled(total, shares[other][piece], factor);
  float output[] = {total.x, total.y, total.z, total.w};
  p.outputs.write(
      output,
      [&](int i) { return OutputPoint{call, example, head, row, 4 * piece + i, output[i]}; },
      [&](auto format, void* array, auto pair) {
        auto* const to =
            static_cast<Pair<decltype(format)>*>(array) + (i64{token} * pieces + piece) * 2;
        to[0] = pair(0);
        to[1] = pair(2);
      });
}

}  // namespace jax_flash
