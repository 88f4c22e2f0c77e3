// Tiles in shared memory, which all threads of a block fill together with cp.async.
#pragma once

#include "common/fragment.cuh"

namespace jax_flash {

// Starts a copy of 16 bytes, or of 16 zeros. What is read only once should not push the rest,
// the kernels' code included, out of L2.
template <bool kIsReadOnce = false>
inline void copy_piece(void* to, const void* from, bool exists) {
  if constexpr (kIsReadOnce) {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(
                     shared_address(to)),
                 "l"(from), "r"(exists ? 16 : 0), "l"(policy));
  } else {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(exists ? 16 : 0));
  }
}

inline void end_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until only the thread's latest kPending groups of copies are under way.
template <int kPending>
inline void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Where a tile's row comes from. Padding does not exist, and so reads as zeros.
struct RowSource {
  u32 index;
  bool exists;
};

// Whether elements of this format need `Tile::convert` after they land.
template <class Format>
inline constexpr bool kIsConverted = !kIsSame<Format, Element> || kIsSame<Format, TensorFloat32>;

template <int kRows, int kColumns>
struct alignas(16) Tile {
  // An odd number of 16-byte pieces puts eight rows in different banks.
  static constexpr int kStride = kColumns + 16 / sizeof(Element::Bits);
  Element::Bits rows[kRows][kStride];

  template <int kCount>
  const auto& rows_from(int first) const {
    return reinterpret_cast<const Tile<kCount, kColumns>&>(rows[first]);
  }

  // Copies `features` elements from `first + source(row).index * stride`, and zeros after them.
  // Whole warps call `source` together.
  template <class Bits, class Source>
  void load(const Bits* first, u32 stride, int features, Source source) {
    for_each_piece<Bits>([&](u32 row, u32 column, bool is_in_tile, int) {
      const RowSource from = source(row);
      const char* const at = reinterpret_cast<const char*>(first + column) +
                             u64{from.index} * (stride * u32{sizeof(Bits)});
      if (is_in_tile)
        copy_piece<kReadsKeysOnce>(reinterpret_cast<Bits*>(rows[row]) + column, at,
                                   from.exists & (column < features));
    });
  }

  // Turns what has landed into `Element`s, in place. The whole block calls this.
  template <class Format>
  void convert() {
    if constexpr (kIsSame<Format, TensorFloat32>) {
      // Each thread rounds the pieces that it loaded itself.
      for_each_piece<float>([&](u32 row, u32 column, bool is_in_tile, int) {
        if (!is_in_tile) return;
        float4& x = reinterpret_cast<float4&>(rows[row][column]);
        x = {Format::round(x.x), Format::round(x.y), Format::round(x.z), Format::round(x.w)};
      });
    } else if constexpr (kIsConverted<Format>) {
      widen<Format>();
    }
  }

  // Stores a warp's rounded fragment at this row and column.
  template <int N>
  void store(u32 row, u32 column, const Pair<Element> (&x)[N]) {
    UNROLL
    for (int i = 0; i < 2 * N; i += 2) {
      auto* const to =
          &rows[row + lane_row()][column + lane_column()] + 8 * half_of(i) * kStride + offset_of(i);
      *reinterpret_cast<Pair<Element>*>(to) = x[i / 2];
    }
  }

 private:
  // Calls `f(row, column, is_in_tile, i)` for the thread's i-th piece of 16 bytes.
  template <class Bits, class F>
  static void for_each_piece(F f) {
    constexpr u32 kWidth = 16 / sizeof(Bits), kPieces = kColumns / kWidth;
    UNROLL
    for (u32 done = 0; done < kRows * kPieces; done += kThreads) {
      const u32 piece = done + threadIdx.x;
      const bool is_in_tile = done + kThreads <= kRows * kPieces || piece < kRows * kPieces;
      if constexpr (kThreads % kPieces == 0) {
        f(threadIdx.x / kPieces + done / kPieces, threadIdx.x % kPieces * kWidth, is_in_tile,
          done / kThreads);
      } else {
        f(piece / kPieces, piece % kPieces * kWidth, is_in_tile, done / kThreads);
      }
    }
  }

  // Rows of fp8 grow over each other's bytes, so all are read before any is written.
  template <class Format>
  void widen() {
    constexpr int kPairs = 8 / sizeof(Element::Bits);
    struct alignas(2 * kPairs) Narrow {
      unsigned short pairs[kPairs];
    };
    struct alignas(16) Wide {
      Pair<Element> pairs[kPairs];
    };
    Narrow narrow[ceil_div(kRows * kColumns / (2 * kPairs), kThreads)];
    __syncthreads();
    for_each_piece<Element::Bits>([&](u32 row, u32 column, bool is_in_tile, int i) {
      if (is_in_tile)
        narrow[i] = *reinterpret_cast<const Narrow*>(reinterpret_cast<char*>(rows[row]) + column);
    });
    __syncthreads();
    for_each_piece<Element::Bits>([&](u32 row, u32 column, bool is_in_tile, int i) {
      Wide wide;
      UNROLL
      for (int j = 0; j < kPairs; ++j)
        wide.pairs[j] = from_halves<Element>(Format::to_halves(narrow[i].pairs[j]));
      if (is_in_tile) reinterpret_cast<Wide&>(rows[row][column]) = wide;
    });
  }

  // They have so few bits that there is nothing to round.
  template <class Format>
  static Pair<Format> from_halves(u32 halves) {
    const float2 wide = unpack<Float16>(halves);
    if constexpr (kIsSame<Format, Float16>) {
      return halves;
    } else if constexpr (kIsSame<Format, BFloat16>) {
      return __byte_perm(reinterpret<u32>(wide.x), reinterpret<u32>(wide.y), 0x7632);
    } else {
      return wide;
    }
  }
};

}  // namespace jax_flash
