// The gradient of one operand of the score function; see common/operand_sums.cuh.
#pragma once

#include "common/operand_sums.cuh"
#include "sm80/gradients.cuh"

namespace jax_flash {

struct Params {
  Inputs in;
  ItemOrder order;
  OperandSums sums;
};

// The steps of an item need share neither their queries nor their keys.
struct Stage {
  QueryTiles queries;
  Keys keys;

  void convert() {
    queries.convert();
    keys.convert();
  }
};

inline void run(const Params& p) {
  const Call& call = p.in.call;
  p.sums.for_item(call, p.order[item_number()], [&](int count, auto candidate) {
    float sum[kFragments][kTileColumns / 2];
    clear(sum);
    shared_memory<Stream<Stage>>().run(
        count, candidate,
        [&](const Step& step, Stage& stage) {
          stage.queries.load(p.in, step);
          stage.keys.load(p.in, step, keys_in_reach(step));
        },
        [&](const Step& step, Stage& stage) {
          float weights[kFragments][kTileColumns / 2], cotangents[kFragments][kTileColumns / 2];
          differentiate_step<false, kPartialVaries>(
              call, step, stage.queries, 0, stage.keys, weights, cotangents,
              [](const auto& at) { return score_partial(at); });
          UNROLL
          for (int f = 0; f < kFragments; ++f) {
            UNROLL
            for (int i = 0; i < kTileColumns / 2; ++i) sum[f][i] += cotangents[f][i];
          }
        });
    UNROLL
    for (int f = 0; f < kFragments; ++f)
      p.sums.store(call, candidate(0), first_row(f) / 16, nullptr, sum[f]);
  });
}

}  // namespace jax_flash
