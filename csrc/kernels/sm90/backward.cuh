// The backward pass up to head dim 128: all three gradients from five products. A block holds 128
// keys, 64 for each warpgroup, and streams past them the queries of every head that shares them.
// Scores are transposed, so that weights and their cotangents are already the left operands of the
// sums for the values and the keys.
//
// A step's share of the queries' gradient sums over both warpgroups' keys, so their cotangents meet
// in shared memory. The first warpgroup makes its half a step late. That lets it lead by about half
// a step, and one's products run while the other exponentiates.
#pragma once

#include "common/diagonals.cuh"
#include "sm90/key_major.cuh"
#include "sm90/products.cuh"

namespace jax_flash {

struct Backward {
  static constexpr int kLeader = 0, kFollower = 1;
  // A warp can be only four instructions ahead of the tensor cores, so it does slow things after
  // issuing long ones. Those are the sums' with 64 rows, and the scores' with 128.
  static constexpr bool kSumsAreLong = kTileRows == 64;
  using CotangentsWritten = Handshake<1>;
  using CotangentsRead = Handshake<3>;
  using Rounded = u32[kTileRows / 4];
  template <int kWarpgroup>
  using Share = float[share_columns(kWarpgroup) / 2];

  const Params& p;
  Shared& shared;
  const int warp, warpgroup = warp / 4;

  u32 n = 0, item = 0, parcel = 0;
  int flags;  // of the step whose queries were awaited last
  bool far;   // whether any of those has a far maximum
  float key_sum[kKeyDim / 2] = {}, value_sum[kValueDim / 2] = {};

  Backward(const Params& p, Shared& shared, int warp) : p(p), shared(shared), warp(warp) {}

  void run() {
    CotangentsRead::announce(warpgroup);
    NO_UNROLL
    for (; shared.steps.has(n); ++item) {
      await_queries(n);
      shared.value_pipeline.wait(item);
      shared.key_pipeline.wait(item);
      int taken = 0;
      NO_UNROLL
      do {
        taken = advance(taken);
      } while (!(taken & kLast));
      close(taken);
    }
  }

  // Shared memory answers slowly while products read it, so this is called ahead of need.
  void await_queries(u32 step) {
    shared.query_pipeline.wait(step);
    flags = shared.steps.flags(step);
    if constexpr (kSumsAreLong) far = shared.tile(p.in.call, step, warp).is_any_far();
  }

  // Takes one step, and returns its flags.
  int advance(int earlier_flags) {
    const int taken = flags;
    QueryTiles& queries = shared.queries[n];
    Rounded weights, cotangents;
    differentiate(weights, cotangents);
    const auto add_values = [&] {
      accumulate(value_sum, weights, queries.out_cotangent(), taken & kFirst);
    };
    const auto add_keys = [&] { accumulate(key_sum, cotangents, queries.query(), taken & kFirst); };
    const auto look_ahead = [&] {
      if (!(taken & kLast)) await_queries(n + 1);
    };
    const auto await_sums = [&] { await_products<0>(value_sum, key_sum, weights, cotangents); };

    if (warpgroup == kFollower) {
      Share<kFollower> share;
      write_cotangents<kFollower>(cotangents);
      add_values();
      announce_cotangents<kFollower>();
      multiply_share<kFollower>(share);
      add_keys();
      if constexpr (kSumsAreLong) look_ahead();
      await_share<kFollower, 1>(share, taken);
      put_share<kFollower>(share, n, taken);
      send_parcel();
      if constexpr (!kSumsAreLong) look_ahead();
      await_sums();
    } else if (taken & kFirst) {
      write_cotangents<kLeader>(cotangents);
      add_values();
      announce_cotangents<kLeader>();
      add_keys();
      look_ahead();
      await_sums();
    } else {
      Share<kLeader> share;
      multiply_share<kLeader>(share);
      add_values();
      await_share<kLeader, 1>(share, earlier_flags);
      if constexpr (!kSumsAreLong) put_share<kLeader>(share, n - 1, earlier_flags);
      write_cotangents<kLeader>(cotangents);
      add_keys();
      if constexpr (kSumsAreLong) put_share<kLeader>(share, n - 1, earlier_flags);
      announce_cotangents<kLeader>();
      shared.outbox.announce(parcel++);  // the same fence serves
      look_ahead();
      await_sums();
    }
    shared.query_pipeline.release(n++);
    return taken;
  }

  void differentiate(Rounded& rounded_weights, Rounded& rounded_cotangents) {
    float scores[kTileRows / 2], cotangents[kTileRows / 2];
    QueryTiles& queries = shared.queries[n];
    const TileAddends& addends = shared.addends[n];
    multiply_rows(scores, shared.keys[item], 64 * warpgroup, queries.query(), addends.to_scores);
    multiply_rows(cotangents, shared.values, 64 * warpgroup, queries.out_cotangent(),
                  addends.to_cotangents);
    const auto tile = shared.tile(p.in.call, n, warp);
    if constexpr (!kSumsAreLong) far = tile.is_any_far();
    shared.operand_pipeline.wait(n);
    await_products<1>(scores);
    tile.differentiate<kSlopeVaries>(
        scores, cotangents, flags & kPartial,
        [](const auto& at) { return kSlopeIsSteady ? 1 : score_slope(at); },
        [&] { await_products<0>(cotangents); }, far);
    round_to_operand(scores, rounded_weights);
    round_to_operand(cotangents, rounded_cotangents);
    pin(rounded_weights), pin(rounded_cotangents);
    if (kGradientOperand >= 0 && flags & kVisited)
      Diagonals(cotangents).add_step(p.table_gradient, p.in.call, shared.steps[n], 16 * warp);
    shared.operand_pipeline.release(n);
    if (flags & kLast) shared.value_pipeline.release(item);
  }

  template <int kWarpgroup>
  void write_cotangents(const Rounded& cotangents) {
    CotangentsRead::await(kWarpgroup);
    shared.score_cotangents[0].store(16 * warp, cotangents);
  }

  template <int kWarpgroup>
  void announce_cotangents() {
    fence_shared();
    CotangentsWritten::announce(kWarpgroup);
  }

  template <int kWarpgroup>
  void multiply_share(Share<kWarpgroup>& share) {
    CotangentsWritten::await(kWarpgroup);
    multiply_columns(share, shared.score_cotangents[0], kSplitsRows ? kWarpgroup : 0,
                     shared.keys[item], kSplitsRows ? 0 : kWarpgroup);
  }

  template <int kWarpgroup, int kPending>
  void await_share(Share<kWarpgroup>& share, int step_flags) {
    await_products<kPending>(share);
    CotangentsRead::announce(kWarpgroup);
    if (step_flags & kLast) shared.key_pipeline.release(item);
  }

  template <int kWarpgroup>
  void put_share(Share<kWarpgroup>& share, u32 step, int step_flags) {
    shared.outbox.put_share(parcel, shared.parcels[parcel], 4 * kWarpgroup + warp % 4u, step_flags,
                            share, final_factor(p.in.call, shared.steps[step]));
  }

  void send_parcel() {
    fence_shared();
    shared.outbox.announce(parcel++);
  }

  void close(int last_flags) {
    if (warpgroup == kLeader) {
      Share<kLeader> share;
      multiply_share<kLeader>(share);
      await_share<kLeader, 0>(share, last_flags);
      put_share<kLeader>(share, n - 1, last_flags);
      send_parcel();
    }
    if (!(last_flags & kVisited)) {
      clear(key_sum), clear(value_sum);
      pin(key_sum), pin(value_sum);  // so that this stays a branch
    }
    const float factor = final_factor(p.in.call, shared.steps[n - 1]);
    store(p.value_gradient, shared.parcels[parcel].values, value_sum, 1);
    store(p.key_gradient, shared.parcels[parcel].keys, key_sum, factor);
  }

  template <class Tile, int N>
  void store(const KeyGradient& to, Tile& staged, const float (&sum)[N], float factor) {
    if (p.sends_sums()) {
      shared.outbox.await_room(parcel);
      staged.store_scaled(16 * warp, sum, factor);
      send_parcel();
    } else {
      store_scaled<Float32>(to.data, to.window(shared.steps[n - 1], 16 * warp), nullptr, sum,
                            factor);
    }
  }
};

inline void run(const Params& p) {
  specialize_warps<Shared>([&](Shared& shared, int warp) { produce_key_major(p, shared, warp); },
                           [&](Shared& shared, int warp) { Backward{p, shared, warp}.run(); });
}

}  // namespace jax_flash
