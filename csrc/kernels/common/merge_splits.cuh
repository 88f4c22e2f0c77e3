// Joins the results over each split of the keys, in a fixed order. A block takes up to 128
// features of one query and head: its warps share out the splits, and their lanes the features.
#pragma once

#include "common/output.cuh"

namespace jax_flash {

struct Params {
  Call call;
  // Each (split, ...) over the shape of the result.
  const float4* split_out;
  const float *split_max, *split_sum;
  int splits;
  Outputs outputs;
};

inline constexpr int kWarps = kThreads / 32;

// Four features of the output over some splits, as a running softmax has them.
struct Merged {
  float maximum, sum;
  float4 weighted;

  static Merged nothing() { return {-kInfinity, 0, {}}; }

  void add(const Merged& other, float gain) {
    const float top = fmaxf(maximum, other.maximum);
    const auto factor = [&](float own) { return fast_exp2(own == top ? 0 : (own - top) * gain); };
    const float mine = factor(maximum), theirs = factor(other.maximum);
    const auto mix = [&](float a, float b) { return a * mine + b * theirs; };
    const float4 a = weighted, b = other.weighted;
    *this = {
        top, mix(sum, other.sum), {mix(a.x, b.x), mix(a.y, b.y), mix(a.z, b.z), mix(a.w, b.w)}};
  }
};

inline void run(const Params& p) {
  const Call& call = p.call;
  const int pieces = p.outputs.shape.features / 4, blocks_per_token = ceil_div(pieces, 32);
  const u32 token = blockIdx.x / blocks_per_token, tokens = gridDim.x / blocks_per_token;
  const int piece = min(blockIdx.x % blocks_per_token * 32 + lane(), pieces - 1);
  const int head = token % call.heads, row = token / call.heads % call.rows,
            example = token / call.heads / call.rows;
  const i64 statistic = call.flat_head(example, head) * call.rows + row;
  const float gain = call.scale * kLog2E;

  // Loads go out several at a time, as this kernel is all latency.
  constexpr int kAtOnce = 8;
  Merged merged = Merged::nothing();
  for (int first = threadIdx.x / 32 * kAtOnce; first < p.splits; first += kWarps * kAtOnce) {
    Merged loaded[kAtOnce];
    UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      const i64 start = i64{min(first + i, p.splits - 1)} * tokens;
      const float sum = __ldg(p.split_sum + start + statistic);
      const float4 x = __ldg(p.split_out + (start + token) * pieces + piece);
      loaded[i] = {__ldg(p.split_max + start + statistic),
                   sum,
                   {x.x * sum, x.y * sum, x.z * sum, x.w * sum}};
    }
    UNROLL
    for (int i = 0; i < kAtOnce; ++i)
      merged.add(first + i < p.splits ? loaded[i] : Merged::nothing(), gain);
  }
  if constexpr (kWarps > 1) {
    __shared__ Merged of_warps[kWarps][32];
    of_warps[threadIdx.x / 32][lane()] = merged;
    __syncthreads();
    if (threadIdx.x >= 32) return;
    UNROLL
    for (int warp = 1; warp < kWarps; ++warp) merged.add(of_warps[warp][lane()], gain);
  }

  // Lanes that share a place store the same bits there.
  p.outputs.row_max[statistic] = merged.maximum;
  p.outputs.row_sum[statistic] = merged.sum;
  const float factor =
      normalizer(call, merged.maximum, merged.sum, sink_logit(Point{call, example, head}));
  const float4 x = merged.weighted;
  float output[] = {x.x * factor, x.y * factor, x.z * factor, x.w * factor};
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
