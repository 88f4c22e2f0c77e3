// The queries' gradient on its own, for heads too wide for backward.cuh to make it.
#pragma once

#include "sm90/row_gradients.cuh"

namespace jax_flash {

struct Params {
  Inputs in;
  ItemOrder order;
  void* query_gradient;
  Sequences shape;
};

inline void consume(const Params& p, QueryMajorShared& shared, int warp) {
  NO_UNROLL
  for (u32 n = 0, item = 0; shared.steps.has(n); ++item) {
    float sum[kKeyDim / 2] = {};
    NO_UNROLL
    for (int flags = 0; !(flags & kLast); ++n) {
      float cotangents[kTileColumns / 2];
      u32 rounded[kTileColumns / 4];
      flags = differentiate_step<kSlopeVaries>(
          p.in.call, shared, warp, n, item, cotangents,
          [](const auto& at) { return score_slope(at); }, [](int) {});
      shared.operand_pipeline.release(n);
      if (!kBorrowsTransposers && flags & kLast) shared.query_pipeline.release(item);
      round_to_operand(cotangents, rounded);
      accumulate(sum, rounded, shared.keys[n], false);
      await_products<0>(sum);
      shared.key_pipeline.release(n);
    }
    if (!(shared.steps.flags(n - 1) & kVisited)) clear(sum);
    const Step& step = shared.steps[n - 1];
    const Window window = p.shape.window(step.example, step.row + 16 * warp, step.head);
    Transposer& transposer =
        kBorrowsTransposers ? shared.queries[item].query().borrow(warp) : shared.transposers[warp];
    store_scaled<Element>(p.query_gradient, window, &transposer, sum, p.in.call.scale);
    if constexpr (kBorrowsTransposers) {
      fence_shared();
      shared.query_pipeline.release(item);
    }
  }
}

inline void run(const Params& p) {
  specialize_warps<QueryMajorShared>(
      [&](QueryMajorShared& shared, int warp) { produce_rows(p.in, p.order, shared, warp); },
      [&](QueryMajorShared& shared, int warp) { consume(p, shared, warp); });
}

}  // namespace jax_flash
