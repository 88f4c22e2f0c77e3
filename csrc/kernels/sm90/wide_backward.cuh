// The keys' and the values' gradients for heads too wide for backward.cuh: a warpgroup has
// registers for only one of the sums. Both work on the same 64 keys. The first makes the weights
// and sums for the values, and the second makes their cotangents and sums for the keys.
#pragma once

#include "common/diagonals.cuh"
#include "sm90/key_major.cuh"
#include "sm90/products.cuh"

namespace jax_flash {

struct WideBackward {
  static constexpr int kCount = kTileRows / 2;

  const Params& p;
  Shared& shared;
  const int warp;  // in its warpgroup
  Transposer& transposer;
  u32 n = 0, item = 0;

  void sum_for_values() {
    run<kValueDim>(
        shared.key_pipeline, p.value_gradient, [](const Step&) { return 1.0f; },
        [&](float (&sum)[kValueDim / 2], int flags) {
          float scores[kCount], factors[kCount];
          u32 weights[kCount / 2];
          multiply_rows(scores, shared.keys[item], 0, shared.queries[n].query());
          const bool far = tile().is_any_far();
          shared.operand_pipeline.wait(n);
          await_products<0>(scores);
          if (flags & kLast) shared.key_pipeline.release(item);
          tile().factorize(scores, factors, flags & kPartial, far);
          shared.operand_pipeline.release(n);
          round_to_operand(scores, weights);
          Barrier& written = shared.factor_pipeline.acquire(n);
          UNROLL
          for (int i = 0; i < kCount; i += 4)
            exchanged(i) = {factors[i], factors[i + 1], factors[i + 2], factors[i + 3]};
          written.arrive_as_warp();
          accumulate(sum, weights, shared.queries[n].out_cotangent(), flags & kFirst);
          await_products<0>(sum, weights);
        });
  }

  void sum_for_keys() {
    run<kKeyDim>(
        shared.value_pipeline, p.key_gradient,
        [&](const Step& step) { return final_factor(p.in.call, step); },
        [&](float (&sum)[kKeyDim / 2], int flags) {
          float cotangents[kCount];
          u32 rounded[kCount / 2];
          multiply_rows(cotangents, shared.values, 0, shared.queries[n].out_cotangent());
          shared.operand_pipeline.wait(n);
          await_products<0>(cotangents);
          if (flags & kLast) shared.value_pipeline.release(item);
          tile().center(cotangents);
          shared.operand_pipeline.release(n);
          shared.factor_pipeline.wait(n);
          UNROLL
          for (int i = 0; i < kCount; i += 4) {
            const float4 factors = exchanged(i);
            cotangents[i] *= factors.x, cotangents[i + 1] *= factors.y;
            cotangents[i + 2] *= factors.z, cotangents[i + 3] *= factors.w;
          }
          shared.factor_pipeline.release(n);
          round_to_operand(cotangents, rounded);
          accumulate(sum, rounded, shared.queries[n].query(), flags & kFirst);
          if (kGradientOperand >= 0 && flags & kVisited)
            Diagonals(cotangents).add_step(p.table_gradient, p.in.call, shared.steps[n], 16 * warp);
          await_products<0>(sum, rounded);
        });
  }

  // `add_step(sum, flags)` takes step n, and releases `held` in an item's last.
  template <int kDim, class Factor, class AddStep>
  void run(Pipeline<1>& held, const KeyGradient& to, Factor factor, AddStep add_step) {
    float sum[kDim / 2] = {};
    NO_UNROLL
    for (; shared.steps.has(n); ++item) {
      held.wait(item);
      int flags = 0;
      NO_UNROLL
      for (; !(flags & kLast); ++n) {
        shared.query_pipeline.wait(n);
        flags = shared.steps.flags(n);
        add_step(sum, flags);
        shared.query_pipeline.release(n);
      }
      if (!(flags & kVisited)) clear(sum), pin(sum);
      const Step& step = shared.steps[n - 1];
      to.store(p.parts, step, 16 * warp, 0, &transposer, sum, factor(step));
    }
  }

  ScoreGradients<true> tile() { return shared.tile(p.in.call, n, warp); }
  float4& exchanged(int i) { return shared.factors[0].warps[warp][i / 4][lane()]; }
};

inline void run(const Params& p) {
  specialize_warps<Shared>([&](Shared& shared, int warp) { produce_key_major(p, shared, warp); },
                           [&](Shared& shared, int warp) {
                             WideBackward wide{p, shared, warp % 4, shared.transposers[warp]};
                             warp < 4 ? wide.sum_for_values() : wide.sum_for_keys();
                           });
}

}  // namespace jax_flash
