// Tiles in shared memory, which all threads of a block fill together with cp.async.
#pragma once

#include "common/fragment.cuh"

namespace jax_flash {

inline u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Starts a copy of 16 bytes, or of 16 zeros.
inline void copy_piece(void* to, const void* from, bool exists) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
               "l"(from), "r"(exists ? 16 : 0));
}

inline void end_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until only the thread's latest kPending groups of copies are under way.
template <int kPending>
inline void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Where a tile's row comes from. Padding does not exist, and so reads as zeros.
struct RowSource {
  i64 offset;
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

  // Copies `features` elements from each `source(row)` in `array`, and zeros after them.
  template <class Format, class Source>
  void load(const void* array, int features, Source source) {
    for_each_piece<Format>([&](int row, int column) {
      const RowSource from = source(row);
      copy_piece(&rows[row][column],
                 static_cast<const typename Format::Bits*>(array) + from.offset + column,
                 from.exists & (column < features));
    });
  }

  // Each thread turns the pieces that it loaded into `Element`s, in place.
  template <class Format>
  void convert() {
    for_each_piece<Format>([&](int row, int column) {
      if constexpr (kIsConverted<Format>) convert_piece<Format>(&rows[row][column]);
    });
  }

 private:
  template <class Format, class F>
  static void for_each_piece(F f) {
    constexpr u32 kWidth = 16 / sizeof(typename Format::Bits), kPieces = kColumns / kWidth;
    UNROLL for (u32 done = 0; done < kRows * kPieces; done += kThreads) {
      const u32 piece = done + threadIdx.x;
      if (done + kThreads > kRows * kPieces && piece >= kRows * kPieces) break;
      if constexpr (kThreads % kPieces == 0) {
        f(threadIdx.x / kPieces + done / kPieces, threadIdx.x % kPieces * kWidth);
      } else {
        f(piece / kPieces, piece % kPieces * kWidth);
      }
    }
  }

  template <class Format>
  static void convert_piece(void* piece) {
    constexpr int kPairs = 8 / sizeof(typename Format::Bits);
    struct alignas(16) Stored {
      Pair<Format> pairs[kPairs];
    };
    struct alignas(16) Converted {
      Pair<Element> pairs[kPairs];
    };
    const auto stored = reinterpret<Stored>(*static_cast<const uint4*>(piece));
    Converted converted;
    UNROLL for (int i = 0; i < kPairs; ++i) {
      if constexpr (kIsSame<Format, TensorFloat32>) {
        converted.pairs[i] = {Format::round(stored.pairs[i].x), Format::round(stored.pairs[i].y)};
      } else {
        const float2 wide = unpack<Float16>(Format::to_halves(stored.pairs[i]));
        converted.pairs[i] = Element::pack(wide.x, wide.y);
      }
    }
    *static_cast<Converted*>(piece) = converted;
  }
};

}  // namespace jax_flash
