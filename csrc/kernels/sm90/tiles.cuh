// Tiles in shared memory, and how the copy engine fills them.
#pragma once

#include "common/scores.cuh"
#include "sm90/barriers.cuh"

namespace jax_flash {

struct alignas(64) TensorMap {
  char opaque[128];
};

// Laid out as `swizzled` says. What lies outside the source array arrives as zeros.
template <int kRows, int kColumns, class Bits = Element::Bits>
struct alignas(1024) Tile {
  static constexpr int kChunkColumns = 128 / sizeof(Bits);
  static constexpr int kChunks = ceil_div(kColumns, kChunkColumns);
  char chunks[kChunks][kRows][128];

  // The coordinates are the source's, innermost first.
  void load(const TensorMap& source, Barrier& barrier, int column, int y, int z, int w,
            bool is_last_use = false) {
    UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int x = column + chunk * kChunkColumns, coordinates[] = {x, y, z, w};
      if (is_last_use) {
        asm volatile(
            "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
            ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7;"
            :
            : "r"(shared_address(chunks[chunk])), "l"(&source), "r"(x), "r"(y), "r"(z), "r"(w),
              "r"(shared_address(&barrier)), "l"(evict_first())
            : "memory");
      } else {
        ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, chunks[chunk], &source,
                                  coordinates, &barrier.state);
      }
    }
  }

  void send(const TensorMap& target, int column, int y, int z, int w) const {
    UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      asm volatile(
          "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group.L2::cache_hint"
          " [%1, {%2, %3, %4, %5}], [%0], %6;"
          :
          : "r"(shared_address(chunks[chunk])), "l"(&target), "r"(column + chunk * kChunkColumns),
            "r"(y), "r"(z), "r"(w), "l"(evict_first())
          : "memory");
    }
  }

  void clear_row(int row) {
    UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      UNROLL
      for (int piece = 0; piece < 8; ++piece) {
        reinterpret_cast<uint4*>(chunks[chunk][row])[piece ^ row % 8] = {};
      }
    }
  }

  // A warp's own 16 rows, for a kernel that has no other room and is done with them.
  Transposer& borrow(int warp) { return reinterpret_cast<Transposer&>(chunks[0][16 * warp]); }

  // Stores a warp's rounded fragment at row `first`.
  template <int N>
  void store(u32 first, const u32 (&x)[N]) {
    UNROLL
    for (int i = 0; i < N; i += 4) {
      const u32 at = swizzled<kRows>(first + lane() % 16u, 8 * i + lane() / 16u * 16);
      store_matrices(chunks[0][0] + at, x[i], x[i + 1], x[i + 2], x[i + 3]);
    }
  }

  template <int N>
  void store_scaled(u32 first, const float (&x)[N], float factor) {
    u32 rounded[N / 2];
    UNROLL
    for (int i = 0; i < N; i += 2) rounded[i / 2] = Element::pack(x[i] * factor, x[i + 1] * factor);
    store(first, rounded);
  }
};

// An array of (example, position, head, feature), for the copy engine.
struct Source {
  TensorMap map;
  BatchStrides batch;

  template <class Tile>
  void load(const Call& call, Tile& tile, Barrier& barrier, int example, int position, int head,
            bool is_last_use) const {
    tile.load(map, barrier, 0, head, position, call.batch.locate(example, batch), is_last_use);
  }

  // Brings a tile as far as L2.
  template <class Tile>
  void prefetch(const Call& call, int example, int position, int head) const {
    UNROLL
    for (int chunk = 0; chunk < Tile::kChunks; ++chunk) {
      asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];"
                   :
                   : "l"(&map), "r"(chunk * Tile::kChunkColumns), "r"(head), "r"(position),
                     "r"(call.batch.locate(example, batch)));
    }
  }
};

inline void load_bytes(void* to, const void* from, u32 bytes, Barrier& barrier) {
  ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, to, from, bytes, &barrier.state);
}

// A loader warp's way of filling tiles that may hold padding. Padding may be NaN, which a zero
// weight would not hide, so such tiles land on a private barrier and are cleaned first.
struct Loader {
  Barrier& landed;
  u32 detours = 0;

  // `issue(barrier)` starts copies of `bytes` in all; `clear(row)` zeroes a row of their tiles.
  template <int kRows, bool kMayHoldPadding, class Issue, class IsPadding, class Clear>
  void load(Barrier& filled, u32 bytes, Issue issue, IsPadding is_padding, Clear clear) {
    u32 padded = 0;
    if constexpr (kMayHoldPadding) {
      NO_UNROLL
      for (int row = lane(); row < kRows; row += 32) padded |= u32{is_padding(row)} << row / 32;
    }
    const bool dirty = kMayHoldPadding && __any_sync(kAllLanes, padded);
    Barrier& barrier = dirty ? landed : filled;
    barrier.bring_other_lanes();
    if (is_elected()) {
      barrier.arrive_expecting(bytes, true);
      issue(barrier);
    }
    if (dirty) {
      landed.wait(detours++);
      for (; padded; padded &= padded - 1) clear((__ffs(padded) - 1) * 32 + lane());
      fence_shared();
      filled.arrive_as_warp();
    }
  }
};

}  // namespace jax_flash
