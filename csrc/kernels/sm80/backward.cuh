// The backward pass. A block holds a tile of keys and streams past it the queries of every head
// that shares them, with the scores transposed.
//
// Where registers and shared memory allow, one launch makes all three gradients. Otherwise it makes
// those of the keys, the values or both, and query_gradient.cuh the third.
//
// Loads from shared memory limit these kernels, and each serves all of a warp's keys. Where a warp
// has no room for the sums of 32 keys, a team of two holds them. Each scores half of a step's
// queries, and sums all of them into half of the features.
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
  Turn held_turn;
  Item item;
  Step first;  // tells where the sums go
};

// The block's item. Its steps are worked out afresh each time, which spares the loop a dozen
// registers.
struct ColumnItem {
  const Params& p;
  Item& item;  // in shared memory

  ColumnItem(const Params& p, Item& item) : p(p), item(item) {
    if constexpr (kMakesQueries) {
      // Blocks that take turns must not rely on starting in order.
      if (threadIdx.x < 32) p.order.draw(item);
    } else if (threadIdx.x == 0) {
      item = p.order[item_number()];
    }
    __syncthreads();
  }

  int count() const {
    int count;
    for_column_item(p.in.call, item, p.parts, [&](int steps, auto) { count = steps; });
    return uniform(count);
  }

  Step operator()(int i) const {
    Step step;
    for_column_item(p.in.call, item, p.parts, [&](int, auto candidate) { step = candidate(i); });
    return step;
  }
};

inline int member() { return threadIdx.x / 32 % kTeamWarps; }

// The gradients of a warp's keys and values, in its share of their features.
struct KeySums {
  static constexpr int kKeyShare = kKeySlice / kTeamWarps, kValueShare = kValueSlice / kTeamWarps;
  const int share = slice() * kTeamWarps + member();
  float key[kFragments][kKeyShare / 2] = {}, value[kFragments][kValueShare / 2] = {};

  // Adds the terms of the queries from `first` on.
  void add(const QueryTiles& queries, int first, const RoundedScores& weights,
           const RoundedScores& cotangents) {
    if constexpr (kMakesValues) {
      accumulate(value, weights, queries.out_cotangent.rows_from<kRowsAtOnce>(first),
                 share * kValueShare);
    }
    if constexpr (kMakesKeys)
      accumulate(key, cotangents, queries.query.rows_from<kRowsAtOnce>(first), share * kKeyShare);
  }

  void store(const Params& p, const Step& item) {
    const auto store = [&](const KeyGradient& to, auto& sums, int width, float factor) {
      UNROLL
      for (int f = 0; f < kFragments; ++f) {
        to.store(p.parts, item, first_row(f), share * width, nullptr, sums[f], factor);
      }
    };
    if constexpr (kMakesValues) store(p.value_gradient, value, kValueShare, 1);
    if constexpr (kMakesKeys) store(p.key_gradient, key, kKeyShare, p.in.call.scale);
  }
};

inline void advance(const Call& call, const Step& step, auto& shared, const QueryTiles& queries,
                    KeySums& key_sums, QuerySums& query_sums) {
  NO_UNROLL
  for (int done = 0; done < kTileRows; done += kTeamWarps * kRowsAtOnce) {
    const int first = done + member() * kRowsAtOnce;
    float weights[kFragments][kRowsAtOnce / 2], cotangents[kFragments][kRowsAtOnce / 2];
    differentiate_step<true, kSlopeVaries>(call, step, queries, first, shared.keys, weights,
                                           cotangents,
                                           [](const auto& at) { return score_slope(at); });
    const RoundedScores rounded_weights(weights), rounded_cotangents(cotangents);
    if constexpr (kMakesQueries)
      shared.exchange.items[0].give(first, rounded_weights, rounded_cotangents);
    key_sums.add(queries, first, rounded_weights, rounded_cotangents);
  }
  if constexpr (kMakesQueries) {
    Exchange& exchange = shared.exchange.items[0];
    __syncthreads();
    if constexpr (kTeamWarps > 1) {
      const int first = (1 - member()) * kRowsAtOnce;
      RoundedScores weights, cotangents;
      exchange.take(first, weights, cotangents);
      key_sums.add(queries, first, weights, cotangents);
    }
    query_sums.add_share(step, exchange.cotangents, shared.keys.key);
  }
}

inline void run(const Params& p) {
  const Call& call = p.in.call;
  Shared& shared = shared_memory<Shared>();
  const ColumnItem item(p, shared.item);
  const int count = item.count();
  KeySums key_sums;
  QuerySums query_sums{call, p.query_gradient, shared.held_turn};
  const Step first = item(0);
  if (threadIdx.x == 0) shared.first = first;
  shared.keys.load(p.in, first, {0, first.band.columns});
  shared.stream.run(
      count, item, [&](const Step& step, QueryTiles& queries) { queries.load(p.in, step); },
      [&](const Step& step, QueryTiles& queries) {
        advance(call, step, shared, queries, key_sums, query_sums);
      },
      [&] { shared.keys.convert(); },
      [&](const Step& step) {
        if constexpr (kMakesQueries) {
          query_sums.pass_turn();
          query_sums.await_turn(step);
        }
      });
  __syncthreads();
  if constexpr (kMakesQueries) query_sums.pass_turn();
  key_sums.store(p, shared.first);
}

}  // namespace jax_flash
