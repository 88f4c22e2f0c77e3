// How the gradients leave backward.cuh when it makes all three. A multiprocessor writes to L2
// slowly, so the consumers put each result into shared memory and move on, and two writer warps
// send alternate ones. Shares of the queries' gradient take turns; see common/turns.cuh.
#pragma once

#include "common/turns.cuh"
#include "sm90/inputs.cuh"

namespace jax_flash {

// The two warpgroups split a tile of the queries' gradient by rows if it has 128, and otherwise
// by columns.
inline constexpr bool kSplitsRows = kTileRows == 128;

constexpr int share_columns(int warpgroup) {
  const int columns = kKeyDim - (kSplitsRows ? 0 : 64 * warpgroup);
  return columns < 32 ? 32 : columns < 64 ? columns : 64;
}

inline constexpr u32 kShareBytes = 64 * (share_columns(0) + share_columns(1)) * sizeof(float);

// Holds a tile of the keys' or the values' gradient, or a piece of a share for each warp. That is
// in the order of its registers, or a rounded tile after the final turn.
union Parcel {
  KeyTile keys;
  ValueTile values;
  char share[kShareBytes];

  char* piece(u32 warp) {
    return share + 64 * (warp < 4 ? warp * share_columns(0)
                                  : 4 * share_columns(0) + (warp - 4) * share_columns(1));
  }
  Tile<16, 64>& rounded(u32 warp) { return *reinterpret_cast<Tile<16, 64>*>(piece(warp)); }
};

// The 16-bit gradients, as (example, position, head, feature).
struct GradientMaps {
  TensorMap query, key, value;
};

// Parcels are numbered in the order in which every consumer fills them.
struct Outbox {
  Events<2> filled, drained, loaded;

  void init() {
    filled.init(kConsumerWarps);
    drained.init(1);
    loaded.init(1);
  }

  void await_room(u32 number) { drained.wait_for_previous(number + 2 - kParcelStages); }

  // Follows a fence.
  void announce(u32 number) { filled[number].arrive_as_warp(); }

  // A consumer warp calls this. The final turn finds the sum of the earlier ones in the parcel.
  template <int N>
  void put_share(u32 number, Parcel& parcel, int warp, int flags, float (&x)[N], float factor) {
    float4* const mine = reinterpret_cast<float4*>(parcel.piece(warp)) + lane();
    await_room(number);
    if (!(flags & kFinalKeys)) {
      UNROLL
      for (int i = 0; i < N; i += 4) mine[8 * i] = {x[i], x[i + 1], x[i + 2], x[i + 3]};
      return;
    }
    if (starts_from_sum(flags)) {
      loaded.wait(number);
      UNROLL
      for (int i = 0; i < N; i += 4) {
        const float4 sum = mine[8 * i];
        x[i] += sum.x, x[i + 1] += sum.y, x[i + 2] += sum.z, x[i + 3] += sum.w;
      }
      __syncwarp();
    }
    parcel.rounded(warp).store_scaled(0, x, factor);
  }

  // A writer warp calls this, or `send_tile`, for each parcel.
  void send_share(u32 number, Parcel& parcel, const Call& call, const Step& step,
                  const QueryGradient& to, const TensorMap& map) {
    const int flags = uniform(step.flags);
    const Turn turn = to.turn(call, step);
    float* const sum = to.sums + to.tile(call, step) * (kShareBytes / sizeof(float));
    loaded[number].bring_other_lanes();
    if (is_elected()) {
      if (turn.rank > 0) {
        turn.await();
        ptx::fence_proxy_async(ptx::space_global);
      }
      if (starts_from_sum(flags)) {
        await_room(number);
        loaded[number].arrive_expecting(kShareBytes, true);
        load_bytes(parcel.share, sum, kShareBytes, loaded[number]);
      } else {
        load_nothing(number);
      }
      filled.wait(number);
      if (flags & kFinalKeys) {
        send_rounded(parcel, step, map);
      } else if (flags & kVisited) {
        add_or_copy(turn.rank > 0, sum, reinterpret_cast<const float*>(parcel.share));
      }
      drain(number);
      if ((flags & (kVisited | kFinalKeys)) == kVisited) {
        await_copies();
        ptx::fence_proxy_async(ptx::space_global);
        turn.pass();
      }
    }
    __syncwarp();
    if (starts_from_sum(flags)) discard(sum);
  }

  template <class Tile>
  void send_tile(u32 number, const Tile& tile, const Step& step, const TensorMap& map) {
    loaded[number].bring_other_lanes();
    if (is_elected()) {
      load_nothing(number);
      filled.wait(number);
      tile.send(map, 0, step.part, step.column, step.example);
      drain(number);
    }
    __syncwarp();
  }

  static void await_copies() { ptx::cp_async_bulk_wait_group(ptx::n32_t<0>{}); }

 private:
  static bool starts_from_sum(int flags) { return flags & kFinalKeys && flags >> kRankShift; }

  static void send_rounded(Parcel& parcel, const Step& step, const TensorMap& map) {
    NO_UNROLL
    for (int warp = 0; warp < kConsumerWarps; ++warp) {
      const int row = step.row + 16 * (kSplitsRows ? warp : warp % 4);
      parcel.rounded(warp).send(map, kSplitsRows ? 0 : warp / 4 * 64, step.head, row, step.example);
    }
  }

  static void add_or_copy(bool adds, float* sum, const float* share) {
    if (adds) {
      ptx::cp_reduce_async_bulk(ptx::space_global, ptx::space_shared, ptx::op_add, sum, share,
                                kShareBytes);
    } else {
      ptx::cp_async_bulk(ptx::space_global, ptx::space_shared, sum, share, kShareBytes);
    }
  }

  // Saves L2 from writing back a sum that nothing will read again.
  static void discard(const float* sum) {
    UNROLL
    for (u32 line = 0; line < kShareBytes / 128; line += 32) {
      asm volatile("discard.global.L2 [%0], 128;" ::"l"(sum + 32 * (line + lane())) : "memory");
    }
  }

  // PTX asks that someone wait for each phase of a barrier.
  void load_nothing(u32 number) {
    loaded[number].arrive(true);
    loaded.wait(number);
  }

  void drain(u32 number) {
    ptx::cp_async_bulk_commit_group();
    ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
    drained[number].arrive();
  }
};

}  // namespace jax_flash
