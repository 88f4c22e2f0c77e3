// The backward pass. A block holds 128 keys, 64 for each warpgroup, and streams past them the
// queries of every head that shares them. Scores are transposed, so that weights and their
// cotangents are already the left operands of the sums for the values and the keys.
//
// Up to head dim 128 one launch makes all three gradients from five products. Wider heads do not
// fit in registers, and take a launch for each of kMakesValues, kMakesKeys and the queries.
#pragma once

#include "common/diagonals.cuh"
#include "sm90/inputs.cuh"
#include "sm90/products.cuh"
#include "sm90/query_sums.cuh"
#include "sm90/step_queue.cuh"

namespace jax_flash {

struct Params {
  Inputs in;
  ItemOrder order;
  Parts parts;
  KeyGradient key_gradient, value_gradient;
  QueryGradient query_gradient;
  float* table_gradient;  // of kGradientOperand, if there is one
};

static_assert(!kBorrowsTransposers || !kMakesQueries, "both warpgroups read all of the keys");

struct Shared {
  Stages<KeyTile, kHeldStages> keys;
  Stages<QueryTiles, kStreamStages> queries;
  Stages<ValueTile, kMakesKeys ? kHeldStages : 0> values;
  Stages<Tile<kTileColumns, kTileRows>, kMakesQueries> score_cotangents;
  Stages<OperandStage, kOperandStages> operands;
  Stages<Share, kShareStages> shares;
  Stages<Transposer, kBorrowsTransposers ? 0 : kConsumerWarps> transposers;
  Stages<TileTerms, kStreamStages> terms;
  StepQueue steps;
  Pipeline<kHeldStages> key_pipeline;
  Pipeline<kStreamStages> query_pipeline;
  OperandPipeline operand_pipeline;
  QuerySums query_sums;
  Barrier cotangents_read, landed;

  void init() {
    steps.init();
    key_pipeline.init(kMakesKeys ? 2 : 1);
    query_pipeline.init();
    operand_pipeline.init();
    cotangents_read.init(kConsumerWarps);
    query_sums.init();
    landed.init(1);
  }
};

inline void load(const Inputs& in, Shared& shared) {
  StepQueue& steps = shared.steps;
  Loader loader{shared.landed};
  NO_UNROLL
  for (u32 n = 0, item = 0; steps.has(n); ++n) {
    const bool first = steps.flags(n) & kFirst;
    const auto load_keys = [&] {
      Barrier& filled = shared.key_pipeline.acquire(item);
      in.load_keys<true>(loader, filled, steps[n], in.key, shared.keys[item]);
      if constexpr (kMakesKeys)
        in.load_keys<true>(loader, filled, steps[n], in.value, shared.values[item]);
      ++item;
    };
    if (first) kHeldStages > 1 ? load_keys() : in.prefetch_keys(steps[n]);
    Barrier& filled = shared.query_pipeline.acquire(n);
    steps.taken.arrive_as_warp();
    in.load_queries(loader, filled, steps[n], shared.queries[n], shared.terms[n]);
    shared.operand_pipeline.load(in.call, in.operand_maps, steps[n], n, shared.operands[n]);
    if (first && kHeldStages == 1) load_keys();
  }
}

inline void write_query_sums(const Params& p, Shared& shared, int writer) {
  NO_UNROLL
  for (u32 n = writer; shared.steps.has(n); n += 2) {
    if (is_elected()) {
      shared.query_sums.write(p.in.call, p.query_gradient, shared.steps[n], n, shared.shares[n]);
    }
    __syncwarp();
  }
}

struct Backward {
  const Params& p;
  Shared& shared;
  const int warp;

  u32 n = 0, item = 0;
  float key_sum[kKeyDim / 2], value_sum[kValueDim / 2];

  Backward(const Params& p, Shared& shared, int warp) : p(p), shared(shared), warp(warp) {}

  void run() {
    NO_UNROLL
    for (; shared.steps.has(n); ++item) {
      clear(key_sum);
      clear(value_sum);
      shared.key_pipeline.wait(item);
      int flags;
      NO_UNROLL
      do {
        flags = advance();
      } while (!(flags & kLast));
      if (!(flags & kVisited)) {
        clear(key_sum);
        clear(value_sum);
      }
      if constexpr (!kBorrowsTransposers) shared.key_pipeline.release(item);
      if constexpr (kMakesValues) store(p.value_gradient, value_sum, 1);
      if constexpr (kMakesKeys)
        store(p.key_gradient, key_sum, final_factor(p.in.call, shared.steps[n - 1]));
      if constexpr (kBorrowsTransposers) {
        fence_shared();
        shared.key_pipeline.release(item);
      }
    }
  }

  // Takes one step, and returns its flags.
  int advance() {
    float scores[kTileRows / 2], cotangents[kTileRows / 2];
    QueryTiles& queries = shared.queries[n];
    shared.query_pipeline.wait(n);
    multiply_rows(scores, shared.keys[item], warp / 4 * 64, queries.query());
    if constexpr (kMakesKeys)
      multiply_rows(cotangents, shared.values[item], warp / 4 * 64, queries.out_cotangent());

    const int flags = shared.steps.flags(n);
    const ScoreGradients<true> tile{
        {p.in.call, shared.steps[n], shared.operands[n].bytes, 16u * warp}, shared.terms[n].pairs};
    const bool far = tile.is_any_far();
    shared.operand_pipeline.wait(n);
    await_products<kMakesKeys>(scores);
    tile.differentiate<kSlopeVaries>(
        scores, cotangents, flags & kPartial,
        [](const auto& at) { return kSlopeIsSteady ? 1 : score_slope(at); },
        [&] {
          if constexpr (kMakesKeys) await_products<0>(cotangents);
        },
        far);
    shared.operand_pipeline.release(n);

    u32 weights[kTileRows / 4], rounded_cotangents[kTileRows / 4];
    round_to_operand(scores, weights);
    round_to_operand(cotangents, rounded_cotangents);
    if constexpr (kMakesKeys) pin(rounded_cotangents);
    Diagonals diagonals(cotangents);
    if constexpr (kGradientOperand >= 0) pin(diagonals.sums);
    float share[kShareColumns / 2];
    if constexpr (kMakesValues) accumulate(value_sum, weights, queries.out_cotangent());
    if constexpr (kMakesQueries) multiply_share(rounded_cotangents, share);
    if constexpr (kMakesKeys) accumulate(key_sum, rounded_cotangents, queries.query());
    if (kGradientOperand >= 0 && flags & kVisited)
      diagonals.add_step(p.table_gradient, p.in.call, shared.steps[n], 16 * warp);
    if constexpr (kMakesQueries) {
      await_products<1>(share);
      shared.cotangents_read.arrive_as_warp();
      shared.query_sums.contribute(p.in.call, p.query_gradient, shared.steps[n], flags, n, warp,
                                   shared.shares[n], share);
    }
    await_products<0>();
    shared.query_pipeline.release(n);
    if constexpr (kMakesValues) pin(value_sum);
    if constexpr (kMakesKeys) pin(key_sum);
    ++n;
    return flags;
  }

  // The queries' product sums over both warpgroups' keys, so their cotangents meet in shared
  // memory.
  void multiply_share(u32 (&cotangents)[kTileRows / 4], float (&share)[kShareColumns / 2]) {
    auto& exchanged = shared.score_cotangents[n];
    shared.cotangents_read.wait(n - 1);
    exchanged.store(16 * warp, cotangents);
    fence_shared();
    sync_named(1, 256);
    multiply_columns(share, exchanged, kSplitsRows ? warp / 4 : 0, shared.keys[item],
                     kSplitsRows ? 0 : warp / 4);
  }

  template <int N>
  void store(const KeyGradient& to, const float (&sum)[N], float factor) {
    Transposer& transposer =
        kBorrowsTransposers ? shared.keys[item].borrow(warp) : shared.transposers[warp];
    to.store(p.parts, shared.steps[n - 1], 16 * warp, 0, &transposer, sum, factor);
  }
};

inline void run(const Params& p) {
  specialize_warps<Shared>(
      [&](Shared& shared, int warp) {
        if (warp == 0) {
          Scheduler{shared.steps}.run(p.order, [&](Item item, auto take) {
            for_column_item(p.in.call, item, p.parts, take);
          });
        } else if (warp == 1) {
          load(p.in, shared);
        } else if constexpr (kMakesQueries) {
          write_query_sums(p, shared, warp - 2);
        }
      },
      [&](Shared& shared, int warp) { Backward{p, shared, warp}.run(); });
}

}  // namespace jax_flash
