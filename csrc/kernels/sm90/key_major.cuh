// The producers of the kernels that hold a tile of keys and stream the queries past it:
// backward.cuh, which also has kMakesQueries, and wide_backward.cuh.
#pragma once

#include "sm90/addends.cuh"
#include "sm90/outbox.cuh"
#include "sm90/step_queue.cuh"

namespace jax_flash {

struct Params {
  Inputs in;
  ItemOrder order;
  Parts parts;
  KeyGradient key_gradient, value_gradient;
  QueryGradient query_gradient;
  float* table_gradient;  // of kGradientOperand, if there is one
  GradientMaps maps;

  // Whether an item's sums for the keys and the values follow its last share through the outbox.
  bool sends_sums() const { return parts.count() == 1; }
};

// What wide_backward.cuh hands from one warpgroup to the other, in the order of their registers.
struct Factors {
  float4 warps[4][kTileRows / 8][32];
};

struct Shared {
  Stages<KeyTile, kHeldStages> keys;
  Stages<QueryTiles, kStreamStages> queries;
  ValueTile values;
  Stages<Tile<kTileColumns, kTileRows>, kMakesQueries> score_cotangents;
  Stages<Parcel, kParcelStages> parcels;
  Stages<OperandStage, kOperandStages> operands;
  Stages<Factors, !kMakesQueries> factors;
  Stages<Transposer, kMakesQueries ? 0 : kConsumerWarps> transposers;
  // With a stage to spare, so that they are filled before the loader waits for room.
  Stages<TileAddends, kAddsTerms ? kStreamStages + 1 : 0> addends;
  Stages<TileTerms, kStreamStages> terms;
  StepQueue steps;
  Pipeline<kHeldStages> key_pipeline;
  Pipeline<1> value_pipeline, factor_pipeline;
  Pipeline<kStreamStages> query_pipeline;
  OperandPipeline operand_pipeline;
  Outbox outbox;
  Barrier landed;

  void init() {
    steps.init();
    key_pipeline.init(1, kTileColumns / 16);
    value_pipeline.init(1, kTileColumns / 16);
    if constexpr (!kMakesQueries) factor_pipeline.init(4, 4);
    query_pipeline.init();
    operand_pipeline.init();
    outbox.init();
    landed.init(1);
  }

  // Step n's scores, for the warp that has this place among the keys.
  ScoreGradients<true> tile(const Call& call, u32 n, u32 warp) {
    return {{call, steps[n], operands[n].bytes, 16 * warp}, terms[n].pairs};
  }
};

inline void load(const Inputs& in, Shared& shared) {
  StepQueue& steps = shared.steps;
  Loader loader{shared.landed};
  NO_UNROLL
  for (u32 n = 0, item = 0; steps.has(n); ++n) {
    const int flags = steps.flags(n);
    if (!kMakesQueries && flags & kFirst) in.prefetch_keys(steps[n]);
    if constexpr (kAddsTerms) shared.addends[n].fill(in.terms_of(steps[n]), in.call.scale * kLog2E);
    Barrier& filled = shared.query_pipeline.acquire(n);
    steps.taken.arrive_as_warp();
    in.load_queries(loader, filled, steps[n], shared.queries[n], shared.terms[n]);
    shared.operand_pipeline.load(in.call, in.operand_maps, steps[n], n, shared.operands[n]);
    if (!(flags & kFirst)) continue;

    // Whichever has room sooner goes first.
    const auto load_keys = [&] {
      in.load_keys<true>(loader, shared.key_pipeline.acquire(item), steps[n], in.key,
                         shared.keys[item]);
    };
    if constexpr (kHeldStages > 1) load_keys();
    in.load_keys<true>(loader, shared.value_pipeline.acquire(item), steps[n], in.value,
                       shared.values);
    if constexpr (kHeldStages == 1) load_keys();
    ++item;
  }
}

// The parcels of a step are its share, and after an item's last the values' and the keys' sums.
inline void write(const Params& p, Shared& shared, int writer) {
  Outbox& outbox = shared.outbox;
  Parcel& parcel = shared.parcels[writer];
  NO_UNROLL
  for (u32 n = 0, number = 0; shared.steps.has(n); ++n) {
    const Step& step = shared.steps[n];
    const bool with_sums = shared.steps.flags(n) & kLast && p.sends_sums();
    if (number % 2 == writer) {
      outbox.send_share(number, parcel, p.in.call, step, p.query_gradient, p.maps.query);
      if (with_sums) outbox.send_tile(number + 2, parcel.keys, step, p.maps.key);
    } else if (with_sums) {
      outbox.send_tile(number + 1, parcel.values, step, p.maps.value);
    }
    number += with_sums ? 3 : 1;
  }
  Outbox::await_copies();
}

inline void produce_key_major(const Params& p, Shared& shared, int warp) {
  if (warp == 0) {
    Scheduler{shared.steps}.run(
        p.order, [&](Item item, auto take) { for_column_item(p.in.call, item, p.parts, take); });
  } else if (warp == 1) {
    load(p.in, shared);
  } else if constexpr (kMakesQueries) {
    write(p, shared, warp - 2);
  }
}

}  // namespace jax_flash
