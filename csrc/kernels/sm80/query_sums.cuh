// A block's share of the queries' gradient, taken through its turns; see common/turns.cuh.
#pragma once

#include "common/turns.cuh"
#include "sm80/exchange.cuh"

namespace jax_flash {

// A warp's part of a share. A square one takes the fewest loads.
inline constexpr int kShareSize = kTileRows * kKeyDim / (kThreads / 32);
inline constexpr int kShareRows = kShareSize % (32 * 32) == 0 ? 32 : 16;
inline constexpr int kShareColumns = kShareSize / kShareRows;

// The turns put these in order, so that no block has to wait for a load.
inline void add_to(float* sum, float x) {
  asm volatile("red.relaxed.gpu.global.add.f32 [%0], %1;" ::"l"(sum), "f"(x) : "memory");
}

// A barrier must lie between `await_turn` and `add_share`, and between that and `pass_turn`.
struct QuerySums {
  const Call& call;
  const QueryGradient& to;
  Turn& held;  // in shared memory, for the first thread alone

  QuerySums(const Call& call, const QueryGradient& to, Turn& held)
      : call(call), to(to), held(held) {
    if (threadIdx.x == 0) held = {};
  }

  void await_turn(const Step& step) const {
    if (threadIdx.x == kThreads - 1 && step.flags >> kRankShift) to.turn(call, step).await();
    __syncwarp();
  }

  // This waits for all of the warp's loads, so it is best called with none under way.
  void pass_turn() const {
    if (threadIdx.x == 0 && held.counter) held.pass();
    __syncwarp();
  }

  // Several fragments of N elements each.
  template <int F = kShareRows / 16, int N = kShareColumns / 2>
  void add_share(const Step& step, const CotangentTile<>& cotangents,
                 const Tile<kTileColumns, kKeyDim>& keys) const {
    const u32 warp = threadIdx.x / 32, warps_down = kTileRows / kShareRows;
    const u32 row = warp % warps_down * kShareRows, column = warp / warps_down * kShareColumns;
    float share[F][N] = {};
    UNROLL
    for (int key = 0; key < kTileColumns; key += kProductDepth) {
      u32 left[F][4];
      UNROLL
      for (int f = 0; f < F; ++f) cotangents.load_transposed(left[f], key, row + 16 * f);
      accumulate_once(share, left, keys, key, column);
    }

    float* const sums = to.sums + to.tile(call, step) * (kTileRows * kKeyDim) + threadIdx.x;
    const auto for_each = [&](auto visit) {
      UNROLL
      for (int i = 0; i < F * N; ++i) visit(sums + i * kThreads, share[i / N][i % N]);
    };
    const bool is_first = step.flags >> kRankShift == 0, is_final = step.flags & kFinalKeys;
    if (is_final) {
      if (!is_first) for_each([](float* sum, float& x) { x += __ldcg(sum); });
      UNROLL
      for (int f = 0; f < F; ++f) {
        const Window window =
            to.shape.window(step.example, step.row + row + 16 * f, step.head, column);
        store_scaled<Element>(to.rounded, window, nullptr, share[f], call.scale);
      }
    } else if (is_first) {
      for_each([](float* sum, float x) { __stcg(sum, x); });
    } else {
      for_each(add_to);
    }
    if (threadIdx.x == 0) held = is_final ? Turn{} : to.turn(call, step);
  }
};

}  // namespace jax_flash
