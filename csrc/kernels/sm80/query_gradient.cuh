// The gradient of the queries. A block holds a tile of them and streams the keys past it.
#pragma once

#include "sm80/gradients.cuh"

namespace jax_flash {

struct Params {
  Inputs in;
  ItemOrder order;
  void* query_gradient;
  Sequences shape;
};

struct Shared {
  QueryTiles queries;
  Stream<Keys> stream;
};

inline void run(const Params& p) {
  const Call& call = p.in.call;
  Shared& shared = shared_memory<Shared>();
  const int feature = slice() * kKeySlice;
  for_row_item(call, p.order[item_number()], {}, [&](int count, auto candidate) {
    float sum[kFragments][kKeySlice / 2];
    clear(sum);
    shared.queries.load(p.in, candidate(0));
    shared.stream.run(
        count, candidate,
        [&](const Step& step, Keys& keys) { keys.load(p.in, step, keys_in_reach(step)); },
        [&](const Step& step, Keys& keys) {
          float weights[kFragments][kTileColumns / 2], cotangents[kFragments][kTileColumns / 2];
          differentiate_step<false, kSlopeVaries>(call, step, shared.queries, 0, keys, weights,
                                                  cotangents,
                                                  [](const auto& at) { return score_slope(at); });
          accumulate(sum, Rounded<kTileColumns>(cotangents), keys.key, feature);
        },
        [&] { shared.queries.convert(); });

    const Step item = candidate(0);
    UNROLL
    for (int f = 0; f < kFragments; ++f) {
      const Window window =
          p.shape.window(item.example, item.row + first_row(f), item.head, feature);
      store_scaled<Element>(p.query_gradient, window, nullptr, sum[f], call.scale);
    }
  });
}

}  // namespace jax_flash
