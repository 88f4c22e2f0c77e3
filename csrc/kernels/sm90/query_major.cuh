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

// An item is one row tile of one head. Later rows come first since a causal mask gives them the
// most keys, and each starts at its last keys, where the maximum tends to be.
inline void schedule_rows(const Call& call, const ItemOrder& order, Scheduler& scheduler) {
  for (ItemOrder::Item item; order.draw(item);) {
    const int example = u32(item.unit) / call.heads, head = item.unit - example * call.heads;
    const int row_tile = order.tiles - 1 - item.tile;
    const Band band = Band::of(call, example);
    const Range reach = band.column_tiles(row_tile * kTileRows);
    scheduler.add_item(reach.end - reach.begin, [&](int i) {
      return step_at(call, band, example, head, row_tile, max(reach.end - 1 - i, 0));
    });
  }
}

// With kQueriesPerStep, the steps of an item need not share their queries.
template <bool kQueriesPerStep = false, class Schedule>
inline void produce_query_major(const Inputs& in, QueryMajorShared& shared, int warp, Schedule schedule) {
  StepQueue& steps = shared.steps;
  if (warp == 0) {
    Scheduler scheduler{steps};
    schedule(scheduler);
    scheduler.finish();
  } else if (warp == 1) {
    Loader loader{shared.landed[0]};
    NO_UNROLL for (u32 n = 0, held = 0; steps.has(n); ++n) {
      const auto load_queries = [&] {
        if (!kQueriesPerStep && !(steps.flags(n) & kFirst)) return;
        if constexpr (kHeldStages == 1) in.prefetch_queries(steps[n]);
        in.load_queries(loader, shared.query_pipeline.acquire(held), steps[n], shared.queries[held], shared.terms[held]);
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
    NO_UNROLL for (u32 n = 0; steps.has(n); ++n) {
      in.load_keys<true>(loader, shared.value_pipeline.acquire(n), steps[n], in.value, shared.values[n]);
    }
  } else if constexpr (kStagesOperands) {
    NO_UNROLL for (u32 n = 0; steps.has(n); ++n) {
      shared.operand_pipeline.load(in.call, in.operand_maps, steps[n], n, shared.operands[n]);
    }
  }
}

}  // namespace jax_flash
