// The producers of the kernels that hold a tile of queries and stream the keys past it: the forward
// pass, and the gradients that are summed along a row.
#pragma once

#include "common/score_gradients.cuh"
#include "sm90/inputs.cuh"
#include "sm90/products.cuh"
#include "sm90/staged_operands.cuh"
#include "sm90/step_queue.cuh"

namespace jax_flash {

struct QueryMajorShared {
  Stages<QueryTiles, kHeldStages> queries;
  Stages<KeyTile, kStreamStages> keys;
  Stages<ValueTile, kStreamStages> values;
  Stages<OperandStage, kOperandStages> operands;
  Stages<Transposer, kBorrowsTransposers ? 0 : kConsumerWarps> transposers;
  Stages<TileTerms, kIsBackward ? kHeldStages : 0> terms;
  StepQueue steps;
  Pipeline<kHeldStages> query_pipeline;
  Pipeline<kStreamStages> key_pipeline, value_pipeline;
  OperandPipeline operand_pipeline;
  Events<2> landed;

  void init() {
    steps.init();
    query_pipeline.init();
    key_pipeline.init();
    value_pipeline.init();
    operand_pipeline.init();
    landed.init(1);
  }
};

// Brings the rows of an array such as a gate as far as L2, shortly before the epilogue reads them.
inline void prefetch_for_epilogue(const Call& call, const Step& step) {
  static_for<kOperands - kScoreOperands>([&](auto index) {
    constexpr int I = decltype(index)::value;
    using Traits = OutputPoint::Traits<I>;
    if constexpr (Traits::kKind.by_row && Traits::kKind.by_column) {
      const int last = call.operands[kScoreOperands + I].last_column;
      NO_UNROLL
      for (int row = lane(); row < kTileRows; row += 32) {
        const auto* const start =
            OutputPoint{call, step.example, step.head, step.row + row}.row_start<I>();
        UNROLL
        for (int column = 0; column < kValueDim; column += 128 / sizeof(*start)) {
          asm volatile("prefetch.global.L2 [%0];" ::"l"(start + min(column, last)));
        }
      }
    }
  });
}

// With kQueriesPerStep, the steps of an item need not share their queries.
template <bool kQueriesPerStep, class Describe>
inline void produce_query_major(const Inputs& in, const ItemOrder& order, QueryMajorShared& shared,
                                int warp, Describe describe) {
  StepQueue& steps = shared.steps;
  if (warp == 0) {
    Scheduler{steps}.run(order, describe);
  } else if (warp == 1) {
    Loader loader{shared.landed[0]};
    NO_UNROLL
    for (u32 n = 0, held = 0; steps.has(n); ++n) {
      const auto load_queries = [&] {
        if (!kQueriesPerStep && !(steps.flags(n) & kFirst)) return;
        if constexpr (kHeldStages == 1) in.prefetch_queries(steps[n]);
        in.load_queries(loader, shared.query_pipeline.acquire(held), steps[n], shared.queries[held],
                        shared.terms[held]);
        ++held;
      };
      // Whichever has room sooner goes first.
      if constexpr (kHeldStages > 1) load_queries();
      Barrier& filled = shared.key_pipeline.acquire(n);
      steps.taken.arrive_as_warp();
      // In the forward pass the mask replaces whatever padded keys make of a score.
      in.load_keys<kIsBackward>(loader, filled, steps[n], in.key, shared.keys[n]);
      if constexpr (kHeldStages == 1) load_queries();
    }
  } else if (warp == 2) {
    Loader loader{shared.landed[1]};
    NO_UNROLL
    for (u32 n = 0; steps.has(n); ++n) {
      in.load_keys<true>(loader, shared.value_pipeline.acquire(n), steps[n], in.value,
                         shared.values[n]);
      if (kOperands > kScoreOperands && steps.flags(n) & kLast)
        prefetch_for_epilogue(in.call, steps[n]);
    }
  } else if constexpr (kStagesOperands) {
    NO_UNROLL
    for (u32 n = 0, first = 0; steps.has(n); ++n) {
      // An item of a pairwise operand's gradient stays on one tile of that operand.
      if (kGradientOperand >= 0 && steps.flags(n) & kFirst) first = n;
      shared.operand_pipeline.load(in.call, in.operand_maps, steps[n], n, shared.operands[n],
                                   int(n - first) >= kOperandStages ? kGradientOperand : -1);
    }
  }
}

inline void produce_rows(const Inputs& in, const ItemOrder& order, QueryMajorShared& shared,
                         int warp) {
  produce_query_major<false>(in, order, shared, warp,
                             [&](Item item, auto take) { for_row_item(in.call, item, {}, take); });
}

}  // namespace jax_flash
