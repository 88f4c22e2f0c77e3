// The gradients of the keys, the values or both. A block holds a tile of keys and streams past it
// the queries of every head that shares them, with the scores transposed.
#pragma once

#include "sm80/gradients.cuh"

namespace jax_flash {

struct Params {
  Inputs in;
  ItemOrder order;
  Parts parts;
  KeyGradient key_gradient, value_gradient;
};

struct Shared {
  Keys keys;
  Stream<QueryTiles> stream;
};

inline void run(const Params& p) {
  const Call& call = p.in.call;
  Shared& shared = shared_memory<Shared>();
  const int key_feature = slice() * kKeySlice, value_feature = slice() * kValueSlice;
  for_column_item(call, p.order[item_number()], p.parts, [&](int count, auto candidate) {
    float key_sum[kFragments][kKeySlice / 2], value_sum[kFragments][kValueSlice / 2];
    clear(key_sum);
    clear(value_sum);
    shared.keys.load(p.in, candidate(0), {0, candidate(0).band.columns});
    finish_held([&] { shared.keys.convert(); });
    shared.stream.run(
        count, candidate, [&](const Step& step, QueryTiles& queries) { queries.load(p.in, step); },
        [&](const Step& step, QueryTiles& queries) {
          float weights[kFragments][kTileRows / 2], cotangents[kFragments][kTileRows / 2];
          differentiate_step<true, kSlopeVaries>(call, step, queries, shared.keys, weights,
                                                 cotangents,
                                                 [](const auto& at) { return score_slope(at); });
          if constexpr (kMakesValues)
            round_and_accumulate(value_sum, weights, queries.out_cotangent, value_feature);
          if constexpr (kMakesKeys)
            round_and_accumulate(key_sum, cotangents, queries.query, key_feature);
        });

    const Step item = candidate(0);
    UNROLL for (int f = 0; f < kFragments; ++f) {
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
