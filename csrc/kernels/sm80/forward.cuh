// The forward pass. A block holds a tile of queries and streams the keys past it.
//
// For decoding, the tile packs the heads that share their keys, so that those are read once, and
// the keys are split among blocks for common/merge_splits.cuh to join.
#pragma once

#include "common/output.cuh"
#include "sm80/fp8_products.cuh"
#include "sm80/inputs.cuh"
#include "sm80/stream.cuh"

namespace jax_flash {

struct Params {
  Inputs in;
  ItemOrder order;
  Outputs outputs;
  Splits splits;
};

using Keys = KeyTiles<kValueSlice>;

struct Shared {
  Tile<kQueryRows, kKeyDim> query;
  Stream<Keys> stream;
  // Many warps convert an fp8 cache together, rather than each all of it in its registers.
  Array<KeyTiles<kValueSlice, Element>, kWidensTiles> widened;
};

// The whole block calls this.
inline const auto& ready_for_products(const Keys& keys, auto& widened) {
  if constexpr (kWidensTiles) {
    widened.items[0].key.widen(keys.key);
    widened.items[0].value.widen(keys.value);
    __syncthreads();
    return widened[0];
  } else {
    return keys;
  }
}

inline void advance(const Call& call, const Step& step, const Shared& shared, const auto& keys,
                    Softmax (&softmax)[kFragments], float (&output)[kFragments][kValueSlice / 2]) {
  float scores[kFragments][kTileColumns / 2];
  Rounded<kTileColumns> weights;
  multiply_rows(scores, shared.query, keys.key);
  UNROLL
  for (int f = 0; f < kFragments; ++f) {
    const Scores<false> tile{call, step, nullptr, first_row(f)};
    tile.modify(scores[f]);
    if (step.flags & kPartial) tile.mask(scores[f]);
    float factors[2];
    Pair<Element> pairs[kTileColumns / 4];
    const bool moved = softmax[f].update(
        scores[f], pairs, call.scale * kLog2E,
        [&](int i, float weight) { return dropout_keeps(tile.at(i)) ? weight : 0; },
        [&](int half, float factor) { factors[half] = factor; });
    weights.set(f, pairs);
    if (moved) scale_rows(output[f], factors);
  }
  accumulate(output, weights, keys.value, 0);
}

inline void run(const Params& p) {
  const Call& call = p.in.call;
  Shared& shared = shared_memory<Shared>();
  const int feature = slice() * kValueSlice;
  for_row_item(call, p.order[item_number()], p.splits, [&](int count, auto candidate) {
    Softmax softmax[kFragments];
    float output[kFragments][kValueSlice / 2];
    UNROLL
    for (int f = 0; f < kFragments; ++f) softmax[f].reset();
    clear(output);
    p.in.load_queries(candidate(0), p.in.query, shared.query);
    shared.stream.run(
        count, candidate,
        [&](const Step& step, Keys& keys) { keys.load(p.in, step, keys_in_reach(step), feature); },
        [&](const Step& step, Keys& keys) {
          advance(call, step, shared, ready_for_products(keys, shared.widened), softmax, output);
        },
        [&] { shared.query.convert(); });

    const Step item = candidate(0);
    UNROLL
    for (int f = 0; f < kFragments; ++f) {
      if constexpr (Fp8<Cached> && !kWidensTiles) order_columns(output[f]);
      float factors[2];
      p.outputs.close_rows(call, item, first_row(f), softmax[f], factors);
      scale_rows(output[f], factors);
      p.outputs.store(call, item, first_row(f), feature, factors, output[f], nullptr);
    }
  });
}

}  // namespace jax_flash
