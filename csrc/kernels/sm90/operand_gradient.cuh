// The gradient of one operand of the score function; see common/operand_sums.cuh.
#pragma once

#include "common/operand_sums.cuh"
#include "sm90/row_gradients.cuh"

namespace jax_flash {

struct Params {
  Inputs in;
  ItemOrder order;
  OperandSums sums;
};

inline constexpr bool kQueriesPerStep = kGradientShape != GradientShape::kRows;

inline void consume(const Params& p, QueryMajorShared& shared, int warp) {
  NO_UNROLL
  for (u32 n = 0, held = 0; shared.steps.has(n);) {
    float sum[kTileColumns / 2] = {};
    int flags = 0;
    NO_UNROLL
    for (; !(flags & kLast); ++n) {
      float cotangents[kTileColumns / 2];
      const auto release = [&](int flags) {
        shared.key_pipeline.release(n);
        if (kQueriesPerStep || flags & kLast) shared.query_pipeline.release(held++);
      };
      flags = differentiate_step<kPartialVaries>(
          p.in.call, shared, warp, n, held, cotangents,
          [](const auto& at) { return score_partial(at); }, release);
      UNROLL
      for (int i = 0; i < kTileColumns / 2; ++i) sum[i] += cotangents[i];
      shared.operand_pipeline.release(n);
    }
    if (!(flags & kVisited)) clear(sum);
    p.sums.store(p.in.call, shared.steps[n - 1], warp, &shared.transposers[warp], sum);
  }
}

inline void run(const Params& p) {
  specialize_warps<QueryMajorShared>(
      [&](QueryMajorShared& shared, int warp) {
        produce_query_major<kQueriesPerStep>(
            p.in, p.order, shared, warp,
            [&](Item item, auto take) { p.sums.for_item(p.in.call, item, take); });
      },
      [&](QueryMajorShared& shared, int warp) { consume(p, shared, warp); });
}

}  // namespace jax_flash
