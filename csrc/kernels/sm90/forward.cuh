// The forward pass. Each warpgroup owns 64 queries.
//
// A step's scores are multiplied out together with the previous step's values, and its softmax runs
// while the tensor cores serve the other warpgroups. With two query buffers that rhythm carries on
// from one item into the next.
#pragma once

#include "common/output.cuh"
#include "sm90/query_major.cuh"

namespace jax_flash {

struct Params {
  Inputs in;
  ItemOrder order;
  Outputs outputs;
};

inline constexpr bool kChainsItems = kHeldStages > 1;
static_assert(!kChainsItems || !kBorrowsTransposers);

struct Forward {
  const Params& p;
  QueryMajorShared& shared;
  const int warp;

  u32 n = 0, item = 0;
  int flags;  // of the latest step whose scores were taken
  Softmax softmax;
  float scores[kTileColumns / 2];
  u32 weights[kTileColumns / 4];
  float output[kValueDim / 2] = {};
  float factors[2];  // what `output` is to be multiplied by next

  Forward(const Params& p, QueryMajorShared& shared, int warp) : p(p), shared(shared), warp(warp) {}

  void run() {
    NO_UNROLL
    while (shared.steps.has(n)) {
      open();
      NO_UNROLL
      while (!(flags & kLast) || (kChainsItems && shared.steps.has(n))) advance();
      close();
    }
  }

  void open() {
    softmax.reset();
    shared.query_pipeline.wait(item);
    shared.key_pipeline.wait(n);
    multiply_scores();
    flags = shared.steps.flags(n);
    take_scores<0>();
    weigh(true);
    ++n;
  }

  void advance() {
    const bool new_item = kChainsItems && flags & kLast;
    if (new_item) shared.query_pipeline.wait(++item);
    shared.key_pipeline.wait(n);
    Rotation::take(warp / 4);
    multiply_scores();
    accumulate_values();
    Rotation::pass(warp / 4);
    flags = shared.steps.flags(n);
    if (new_item) {
      close_rows();
      softmax.reset();
    }

    take_scores<1>();
    await_products<0>(output, weights);
    shared.value_pipeline.release(n - 1);
    if (weigh(new_item)) scale_rows(output, factors);
    if (new_item) {
      store();
    }
    ++n;
  }

  void close() {
    accumulate_values();
    close_rows();
    await_products<0>(output, weights);
    shared.value_pipeline.release(n - 1);
    scale_rows(output, factors);
    store();
    ++item;
  }

  void multiply_scores() {
    multiply_rows(scores, shared.queries[item].query(), warp / 4 * 64, shared.keys[n]);
  }

  void accumulate_values() {
    shared.value_pipeline.wait(n - 1);
    accumulate(output, weights, shared.values[n - 1], flags & kFirst);
  }

  Scores<false> tile() {
    return {p.in.call, shared.steps[n], shared.operands[n].bytes, 16u * warp};
  }

  template <int kPending>
  void take_scores() {
    shared.operand_pipeline.wait(n);
    await_products<kPending>(scores);
    if (!kBorrowsTransposers || !(flags & kLast)) shared.key_pipeline.release(n);
    if (flags & kLast) shared.query_pipeline.release(item);
    tile().modify(scores);
    if (flags & kPartial) tile().mask(scores);
  }

  // Turns step n's scores into weights, and tells whether `factors` must be applied.
  bool weigh(bool new_item) {
    const bool moved = softmax.update(
        scores, weights, p.in.call.scale * kLog2E,
        [&](int i, float weight) { return dropout_keeps(tile().at(i)) ? weight : 0; },
        [&](int half, float factor) { factors[half] = new_item ? factors[half] : factor; });
    shared.operand_pipeline.release(n);
    return moved;
  }

  void close_rows() {
    p.outputs.close_rows(p.in.call, shared.steps[n - 1], 16 * warp, softmax, factors);
  }

  void store() {
    const auto store_through = [&](Transposer& transposer) {
      p.outputs.store(p.in.call, shared.steps[n - 1], 16 * warp, 0, factors, output, &transposer);
    };
    if constexpr (kBorrowsTransposers) {
      // The item's last keys were kept back for this. All are done with them once they have
      // released the queries.
      shared.query_pipeline.released.wait(item);
      store_through(reinterpret_cast<Transposer*>(&shared.keys[n - 1])[warp]);
      fence_shared();
      shared.key_pipeline.release(n - 1);
    } else {
      store_through(shared.transposers[warp]);
    }
  }
};

inline void run(const Params& p) {
  specialize_warps<QueryMajorShared>(
      [&](QueryMajorShared& shared, int warp) { produce_rows(p.in, p.order, shared, warp); },
      [&](QueryMajorShared& shared, int warp) { Forward{p, shared, warp}.run(); });
}

}  // namespace jax_flash
