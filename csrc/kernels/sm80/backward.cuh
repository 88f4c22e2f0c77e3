// The backward pass. A block holds a tile of keys and streams past it the queries of every head
// that shares them, with the scores transposed.
//
// Where registers and shared memory allow, one launch makes all three gradients. Otherwise it makes
// those of the keys, the values or both, and query_gradient.cuh the third.
#pragma once

#include "sm80/gradients.cuh"
#include "sm80/query_sums.cuh"

namespace jax_flash {

struct Params {
  Inputs in;
  ItemOrder order;
  Parts parts;
  KeyGradient key_gradient, value_gradient;
  QueryGradient query_gradient;
};

struct Shared {
  Keys keys;
  Stream<QueryTiles> stream;
  Array<Exchange, kMakesQueries> exchange;
  Item item;
};

inline Item choose_item(const ItemOrder& order, Shared& shared) {
  if constexpr (!kMakesQueries) return order[item_number()];
  // Blocks that take turns must not rely on starting in order.
  if (threadIdx.x < 32) order.draw(shared.item);
  __syncthreads();
  return {uniform(shared.item.unit), uniform(shared.item.tile)};
}

inline void run(const Params& p) {
  const Call& call = p.in.call;
  Shared& shared = shared_memory<Shared>();
  const int key_feature = slice() * kKeySlice, value_feature = slice() * kValueSlice;
  for_column_item(call, choose_item(p.order, shared), p.parts, [&](int count, auto candidate) {
    QuerySums<kMakesQueries> query_sums{call, p.query_gradient, shared.exchange, shared.keys.key};
    float key_sum[kFragments][kKeySlice / 2], value_sum[kFragments][kValueSlice / 2];
    clear(key_sum);
    clear(value_sum);
    shared.keys.load(p.in, candidate(0), {0, candidate(0).band.columns});
    finish_held([&] { shared.keys.convert(); });
    shared.stream.run(
        count, candidate, [&](const Step& step, QueryTiles& queries) { queries.load(p.in, step); },
        [&](const Step& step, QueryTiles& queries) {
          query_sums.catch_up();
          NO_UNROLL
          for (int first = 0; first < kTileRows; first += kRowsAtOnce) {
            float weights[kFragments][kRowsAtOnce / 2], cotangents[kFragments][kRowsAtOnce / 2];
            differentiate_step<true, kSlopeVaries>(call, step, queries, first, shared.keys, weights,
                                                   cotangents,
                                                   [](const auto& at) { return score_slope(at); });
            const Rounded rounded_weights(weights), rounded_cotangents(cotangents);
            query_sums.contribute(step, first, rounded_cotangents.pairs);
            if constexpr (kMakesValues)
              accumulate(value_sum, rounded_weights.pairs,
                         queries.out_cotangent.rows_from<kRowsAtOnce>(first), value_feature);
            if constexpr (kMakesKeys)
              accumulate(key_sum, rounded_cotangents.pairs,
                         queries.query.rows_from<kRowsAtOnce>(first), key_feature);
          }
        });
    query_sums.finish();

    const Step item = candidate(0);
    UNROLL
    for (int f = 0; f < kFragments; ++f) {
      if constexpr (kMakesValues)
        p.value_gradient.store(p.parts, item, first_row(f), value_feature, nullptr, value_sum[f],
                               1);
      if constexpr (kMakesKeys)
        p.key_gradient.store(p.parts, item, first_row(f), key_feature, nullptr, key_sum[f],
                             call.scale);
    }
  });
}

}  // namespace jax_flash
