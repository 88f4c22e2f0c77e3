// Takes the consumers' shares of the queries' gradient through their turns; see common/turns.cuh.
#pragma once

#include "common/turns.cuh"
#include "sm90/tiles.cuh"

namespace jax_flash {

// The two warpgroups split a tile of the gradient by rows if it has 128, and otherwise by columns.
inline constexpr bool kSplitsRows = kTileRows == 128;
inline constexpr int kShareColumns = kKeyDim < 64 ? kKeyDim : 64;

// In the order of the consumers' registers.
struct alignas(128) Share {
  float4 warps[kConsumerWarps][kShareColumns / 8][32];
};

// Two writer warps take alternate steps, because a turn takes several trips to L2.
struct QuerySums {
  Events<2> ready, filled, drained;

  void init() {
    ready.init(1);
    filled.init(kConsumerWarps);
    drained.init(1);
  }

  // Hands on a consumer warp's share of step n.
  void contribute(const Call& call, const QueryGradient& to, const Step& step, int flags, u32 n,
                  int warp, Share& share, float (&x)[kShareColumns / 2]) {
    auto& mine = share.warps[warp];
    ready.wait(n);
    if (flags & kFinalKeys) {
      if (flags >> kRankShift) {
        UNROLL
        for (int i = 0; i < kShareColumns / 2; i += 4) {
          const float4 sum = mine[i / 4][lane()];
          x[i] += sum.x, x[i + 1] += sum.y, x[i + 2] += sum.z, x[i + 3] += sum.w;
        }
      }
      const int row = step.row + 16 * (kSplitsRows ? warp : warp % 4);
      const Window window =
          to.shape.window(step.example, row, step.head, kSplitsRows ? 0 : warp / 4 * 64);
      store_scaled<Element>(to.rounded, window, reinterpret_cast<Transposer*>(mine), x,
                            final_factor(call, step));
    } else {
      UNROLL
      for (int i = 0; i < kShareColumns / 2; i += 4)
        mine[i / 4][lane()] = {x[i], x[i + 1], x[i + 2], x[i + 3]};
    }
    fence_shared();
    filled[n].arrive_as_warp();
  }

  // One thread calls this for step n.
  void write(const Call& call, const QueryGradient& to, const Step& step, u32 n, Share& share) {
    const int flags = step.flags;
    const Turn turn = to.turn(call, step);
    const u32 rank = turn.rank;
    float* const sum = to.sums + to.tile(call, step) * (sizeof(Share) / 4);
    const float* const staged = reinterpret_cast<const float*>(&share);

    drained.wait_for_previous(n + 2 - kShareStages);
    if (flags & kFinalKeys && rank > 0) {
      await_turn(turn);
      ready[n].arrive_expecting(sizeof(share));
      load_bytes(&share, sum, sizeof(share), ready[n]);
    } else {
      ready[n].arrive();
    }

    const bool passes_on = (flags & (kVisited | kFinalKeys)) == kVisited;
    if (passes_on && rank > 0) await_turn(turn);
    filled.wait(n);
    if (passes_on) {
      if (rank == 0) {
        ptx::cp_async_bulk(ptx::space_global, ptx::space_shared, sum, staged, sizeof(share));
      } else {
        ptx::cp_reduce_async_bulk(ptx::space_global, ptx::space_shared, ptx::op_add, sum, staged,
                                  sizeof(share));
      }
      ptx::cp_async_bulk_commit_group();
      ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
    }
    drained[n].arrive();
    if (passes_on) {
      ptx::cp_async_bulk_wait_group(ptx::n32_t<0>{});
      ptx::fence_proxy_async(ptx::space_global);
      turn.pass();
    }
  }

 private:
  static void await_turn(const Turn& turn) {
    turn.await();
    ptx::fence_proxy_async(ptx::space_global);
  }
};

}  // namespace jax_flash
