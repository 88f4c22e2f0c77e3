// A block's share of the queries' gradient, taken through its turns; see common/turns.cuh.
//
// It sums over all warps' keys, so their cotangents meet in shared memory. A step's share is made
// in the next step and its turn passed on in the one after, so the loop's one barrier serves all.
#pragma once

#include "common/turns.cuh"
#include "sm80/products.cuh"

namespace jax_flash {

// A warp's part of a share. A square one takes the fewest loads.
inline constexpr int kShareSize = kTileRows * kKeyDim / (kThreads / 32);
inline constexpr int kShareRows = kShareSize % (32 * 32) == 0 ? 32 : 16;
inline constexpr int kShareColumns = kShareSize / kShareRows;

struct Exchange {
  Tile<kTileColumns, kTileRows> cotangents[2];
  Step steps[3];
};

// Does nothing unless kIsActive.
template <bool kIsActive>
struct QuerySums {
  const Call& call;
  const QueryGradient& to;
  Array<Exchange, kIsActive>& exchanges;
  const Tile<kTileColumns, kKeyDim>& keys;
  u32 n = 0;  // steps begun

  // Call after the barrier that ends a step.
  void catch_up() {
    if constexpr (kIsActive) {
      if (n >= 2) pass_turn(n - 2);
      if (n >= 1) add_share(step(n - 1), cotangents(n - 1));
    }
  }

  // Takes the cotangents of the step's queries from `first` on.
  void contribute(const Step& current, int first,
                  const Pair<Element> (&x)[kFragments][kRowsAtOnce / 4]) {
    if constexpr (kIsActive) {
      UNROLL
      for (int f = 0; f < kFragments; ++f) cotangents(n).store(first_row(f), first, x[f]);
      if (first + kRowsAtOnce < kTileRows) return;
      if (threadIdx.x == kThreads - 1) {
        step(n) = current;
        if (current.flags >> kRankShift) to.turn(call, current).await();
      }
      __syncwarp();
      ++n;
    }
  }

  void finish() {
    if constexpr (kIsActive) {
      __syncthreads();
      catch_up();
      __syncthreads();
      if (n >= 1) pass_turn(n - 1);
    }
  }

 private:
  Step& step(u32 i) { return exchanges.items[0].steps[i % 3]; }
  auto& cotangents(u32 i) { return exchanges.items[0].cotangents[i % 2]; }

  void pass_turn(u32 i) {
    if (threadIdx.x == 0 && !(step(i).flags & kFinalKeys)) to.turn(call, step(i)).pass();
    __syncwarp();
  }

  // Several fragments of N elements each.
  template <int F = kShareRows / 16, int N = kShareColumns / 2>
  void add_share(const Step& step, const Tile<kTileColumns, kTileRows>& transposed) {
    const u32 warp = threadIdx.x / 32, warps_down = kTileRows / kShareRows;
    const u32 row = warp % warps_down * kShareRows, column = warp / warps_down * kShareColumns;
    const int flags = step.flags;
    float* const tile = to.sums + to.tile(call, step) * (kTileRows * kKeyDim);
    const auto sum = [&](int f, int i) {
      return reinterpret_cast<float4*>(tile) + threadIdx.x + (f * N + i) / 4 * kThreads;
    };

    // These loads are in flight during the product.
    float4 earlier[F][N / 4] = {};
    if (flags >> kRankShift) {
      UNROLL
      for (int f = 0; f < F; ++f) {
        UNROLL
        for (int i = 0; i < N; i += 4) earlier[f][i / 4] = __ldcg(sum(f, i));
      }
    }
    float share[F][N];
    multiply_columns(share, transposed, row, keys, column);

    UNROLL
    for (int f = 0; f < F; ++f) {
      float (&x)[N] = share[f];
      UNROLL
      for (int i = 0; i < N; i += 4) {
        const float4 more = earlier[f][i / 4];
        x[i] += more.x, x[i + 1] += more.y, x[i + 2] += more.z, x[i + 3] += more.w;
      }
      if (flags & kFinalKeys) {
        const Window window =
            to.shape.window(step.example, step.row + row + 16 * f, step.head, column);
        store_scaled<Element>(to.rounded, window, nullptr, x, call.scale);
      } else {
        UNROLL
        for (int i = 0; i < N; i += 4) __stcg(sum(f, i), {x[i], x[i + 1], x[i + 2], x[i + 3]});
      }
    }
  }
};

}  // namespace jax_flash
