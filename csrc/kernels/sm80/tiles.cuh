// Tiles in shared memory, which all threads of a block fill together with cp.async.
#pragma once

#include "common/fragment.cuh"

namespace jax_flash {

// Starts a copy of 16 bytes, or of 16 zeros. What is read only once should not push the rest,
// the kernels' code included, out of L2.
template <bool kIsReadOnce = false>
inline void copy_piece(void* to, const void* from, bool exists) {
  if constexpr (kIsReadOnce) {
    const u64 policy = evict_first();
    // Before 13.4, ptxas makes an illegal instruction of a hinted copy if it can split a uniform
    // part off the address. It does not know that `threadIdx.y` is zero, and cannot split this.
    const u32 address = shared_address(to) ^ threadIdx.y;
    asm volatile(
        "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(address),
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

template <class Format>
concept Fp8 = sizeof(typename Format::Bits) == 1;

// Reads one of two pairs. They have so few bits that there is nothing to round.
template <Fp8 Format, class To = Element>
inline Pair<To> widen_pair(u32 pairs, int which) {
  unsigned short low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(pairs));
  const u32 halves = Format::to_halves(which ? high : low);
  const float2 wide = unpack<Float16>(halves);
  if constexpr (kIsSame<To, Float16>) {
    return halves;
  } else if constexpr (kIsSame<To, BFloat16>) {
    return __byte_perm(reinterpret<u32>(wide.x), reinterpret<u32>(wide.y), 0x7632);
  } else {
    return wide;
  }
}

// A row or a column of a tile: the thread's own part, and a constant that folds into addresses.
struct Place {
  u32 own, more = 0;
};

// The 16-byte pieces of each row are permuted so that eight rows lie in different banks. Padding
// would do that too, but cp.async then asks L2 for half as many sectors again.
template <int kRows, int kColumns, class Format = Element>
struct alignas(128) Tile {
  using Bits = typename Format::Bits;
  static constexpr u32 kPieceWidth = 16 / sizeof(Bits), kPieces = kColumns / kPieceWidth;
  Bits elements[kRows * kColumns];

  const Bits* at(Place row, Place column) const {
    // Pieces trade places within runs of up to 8 that divide the row.
    constexpr u32 kRun = (kPieces | 8) & -(kPieces | 8), kSize = sizeof(Bits);
    const u32 key = (row.own + row.more % 8) % 8 * kRun / 8 * 16;
    const u32 near = column.more % (kRun * kPieceWidth);
    const u32 own = row.own * kColumns * kSize + ((column.own + near) * kSize ^ key);
    const char* const mine = reinterpret_cast<const char*>(elements) + own;
    return reinterpret_cast<const Bits*>(mine) + int(row.more * kColumns + column.more - near);
  }

  Bits* at(Place row, Place column) {
    return const_cast<Bits*>(static_cast<const Tile&>(*this).at(row, column));
  }

  // `first` is a multiple of 8.
  template <int kCount>
  const auto& rows_from(int first) const {
    return reinterpret_cast<const Tile<kCount, kColumns, Format>&>(elements[first * kColumns]);
  }

  // Copies `features` elements from `first + source(row).index * stride`, and zeros after them.
  // Whole warps call `source` together.
  template <class Source>
  void load(const Bits* first, u32 stride, int features, Source source) {
    for_each_piece([&](Place row, u32 column, bool is_in_tile) {
      const RowSource from = source(row.own + row.more);
      const char* const piece = reinterpret_cast<const char*>(first + column) +
                                u64{from.index} * (stride * u32{sizeof(Bits)});
      if (is_in_tile)
        copy_piece<kReadsKeysOnce>(at(row, {column}), piece, from.exists & (column < features));
    });
  }

  // The tensor cores would truncate float32, so each thread rounds the pieces that it loaded.
  void convert() {
    if constexpr (kIsSame<Format, TensorFloat32>) {
      for_each_piece([&](Place row, u32 column, bool is_in_tile) {
        if (!is_in_tile) return;
        float4& x = reinterpret_cast<float4&>(*at(row, {column}));
        x = {Format::round(x.x), Format::round(x.y), Format::round(x.z), Format::round(x.w)};
      });
    }
  }

  template <Fp8 Narrow>
  void widen(const Tile<kRows, kColumns, Narrow>& from) {
    struct alignas(kPieceWidth) Bytes {
      u32 words[kPieceWidth / 4];
    };
    struct alignas(16) Piece {
      Pair<Element> pairs[kPieceWidth / 2];
    };
    for_each_piece([&](Place row, u32 column, bool is_in_tile) {
      if (!is_in_tile) return;
      const Bytes bytes = reinterpret_cast<const Bytes&>(*from.at(row, {column}));
      Piece piece;
      UNROLL
      for (int i = 0; i < kPieceWidth / 2; ++i)
        piece.pairs[i] = widen_pair<Narrow>(bytes.words[i / 2], i % 2);
      reinterpret_cast<Piece&>(*at(row, {column})) = piece;
    });
  }

 private:
  // Calls `f(row, column, is_in_tile)` for each of the thread's pieces of 16 bytes.
  template <class F>
  static void for_each_piece(F f) {
    // Read afresh, so that the pieces' addresses do not take registers throughout a kernel's loop.
    u32 thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    __builtin_assume(thread < kThreads);
    UNROLL
    for (u32 done = 0; done < kRows * kPieces; done += kThreads) {
      const u32 piece = done + thread;
      const bool is_in_tile = done + kThreads <= kRows * kPieces || piece < kRows * kPieces;
      if constexpr (kThreads % kPieces == 0) {
        f(Place{thread / kPieces, done / kPieces}, thread % kPieces * kPieceWidth, is_in_tile);
      } else {
        f(Place{piece / kPieces}, piece % kPieces * kPieceWidth, is_in_tile);
      }
    }
  }
};

}  // namespace jax_flash
