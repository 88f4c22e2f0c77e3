// The variant's score function, masks and dropout, applied to a thread's share of a step's tile.
#pragma once

#include "common/fragment.cuh"
#include "common/steps.cuh"

namespace jax_flash {

// The byte at which a tile in shared memory keeps this byte of this row. Tiles are cut into
// chunks of 128 bytes a row, whose 16-byte pieces are permuted to spread them over the banks.
template <int kRows>
inline u32 swizzled(u32 row, u32 byte) {
  return byte / 128 * (kRows * 128) + row * 128 + (byte % 128 ^ row % 8 * 16);
}

// A fragment's rows are queries, or keys if it is transposed.
template <bool kTransposed>
struct Scores {
  const Call& call;
  const Step& step;
  const char* staged;  // the step's operands in shared memory
  u32 first;           // the tile's row (or column) at which this warp's fragment starts

  // A position in the tile: the thread's own part, and a constant that folds into addresses.
  struct Position {
    u32 own, more;
  };

  struct At : Point {
    const char* staged;
    Position tile_row, tile_column;

    template <int I>
    auto read() const {
      using Format = typename OperandTraits<I>::Format;
      constexpr OperandKind kKind = OperandTraits<I>::kKind;
      if constexpr (kKind.staged_at < 0) {
        return Point::read<I>();
      } else {
        // A thread's elements come in neighbouring pairs, which one load can serve.
        constexpr bool kIsPaired = kTransposed ? kKind.by_row && !kKind.by_column : kKind.by_column;
        constexpr u32 kSize = sizeof(typename Format::Bits);
        const Position along = kKind.by_column ? tile_column : kKind.by_row ? tile_row : Position{};
        const u32 second = kIsPaired ? along.more % 2 : 0;
        const u32 own = along.own * kSize, more = (along.more - second) * kSize;
        const char* from = staged + kKind.staged_at;
        if constexpr (kKind.by_row && kKind.by_column) {
          // The two parts of a column have no bit in common, so their sum is their exclusive or.
          const u32 odd = tile_row.more % 8;
          from += swizzled<kTileRows>(tile_row.own + odd, own) ^ more % 128;
          from += swizzled<kTileRows>(tile_row.more - odd, more - more % 128);
        } else {
          from = from + own + more;
        }
        if constexpr (kIsPaired) {
          return widen_from_pair<Format>(from, second, [](auto* at) { return *at; });
        } else {
          return Format::widen(*reinterpret_cast<const typename Format::Bits*>(from));
        }
      }
    }

    // A table by distance is staged with an entry for each diagonal, the lowest first.
    template <int I>
    auto lookup(int index) const {
      using Format = typename OperandTraits<I>::Format;
      constexpr OperandKind kKind = OperandTraits<I>::kKind;
      if constexpr (kKind.staged_at < 0) {
        return Point::lookup<I>(index);
      } else {
        const int own = tile_column.own - tile_row.own, more = tile_column.more - tile_row.more;
        const auto* const entries =
            reinterpret_cast<const typename Format::Bits*>(staged + kKind.staged_at);
        return Format::widen((entries + own)[kTileRows - 1 + more]);
      }
    }
  };

  // Staged tiles of 16-bit numbers are loaded eight elements at a time, already in their places.
  template <int I>
  static constexpr bool kLoadsMatrices = [] {
    constexpr OperandKind kKind = OperandTraits<I>::kKind;
    return kKind.staged_at >= 0 && kKind.by_row && kKind.by_column && !kKind.mask_only &&
           sizeof(typename OperandTraits<I>::Format::Bits) == 2;
  }();

  struct AtMatrices : At {
    const u32 (*matrices)[4];  // of each operand
    int element;

    template <int I>
    auto read() const {
      if constexpr (kLoadsMatrices<I>) {
        return OperandTraits<I>::Format::widen(matrices[I][element / 2] >> element % 2 * 16);
      } else {
        return At::template read<I>();
      }
    }
  };

  // Elements i to i + 7 of a staged tile.
  void load_elements(u32 (&pairs)[4], const char* tile, int i) const {
    const u32 down = first + lane() / 8u % 2 * 8, across = lane() / 16u * 8, row = lane() % 8u;
    if constexpr (kTransposed) {
      tile += swizzled<kTileRows>(across + row, 2 * down) + swizzled<kTileRows>(2 * i, 0);
    } else {
      tile += swizzled<kTileRows>(down + row, 2 * across) ^ 4 * i % 128;
      tile += swizzled<kTileRows>(0, 4 * i - 4 * i % 128);
    }
    load_matrices<kTransposed>(pairs, tile);
  }

  At at(int i, float input = 0) const {
    const Position down{first + lane_row(), 8u * half_of(i)},
        across{lane_column(), u32(offset_of(i))};
    const Position tile_row = kTransposed ? across : down,
                   tile_column = kTransposed ? down : across;
    const Query query = Query::of(call, step, tile_row.own + (kPack > 1 ? tile_row.more : 0));
    const int row = query.row, column = step.column + tile_column.own;
    const int more_rows = kPack > 1 ? 0 : tile_row.more, more_columns = tile_column.more;
    return {{call, step.example, query.head, row + more_rows, column + more_columns, input,
             float(row) + more_rows, float(column) + more_columns,
             float(column - row) + (more_columns - more_rows)},
            staged,
            tile_row,
            tile_column};
  }

  template <int N>
  void modify(float (&scores)[N]) const {
    u32 matrices[ceil_div(N, 8)][kScoreOperands ? kScoreOperands : 1][4];
    static_for<kScoreOperands>([&](auto index) {
      constexpr int I = decltype(index)::value;
      if constexpr (kLoadsMatrices<I>) {
        UNROLL
        for (int i = 0; i < N; i += 8)
          load_elements(matrices[i / 8][I], staged + OperandTraits<I>::kKind.staged_at, i);
      }
    });
    UNROLL
    for (int i = 0; i < N; ++i)
      scores[i] = score_value(AtMatrices{at(i, scores[i]), matrices[i / 8], i % 8});
  }

  // Calls `hide(i)` for each element that is not visible.
  template <int N, class Hide>
  void for_each_hidden(Hide hide) const {
    constexpr bool kHasBegin = kTransposed ? kHasUpper : kHasLower;
    const int origin = (kTransposed ? step.row : step.column) + lane_column();
    Range visible[2];
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const At start = at(2 * half);
      const Range range =
          kTransposed ? step.band.rows_of(start.column) : step.band.columns_of(start.row);
      visible[half] = {range.begin - origin, range.end - origin};
    }
    UNROLL
    for (int i = 0; i < N; ++i) {
      const Range range = visible[half_of(i)];
      const bool in_band = (!kHasBegin || offset_of(i) >= range.begin) & (offset_of(i) < range.end);
      if (!(in_band & passes_masks(at(i)))) hide(i);
    }
  }

  template <int N>
  void mask(float (&scores)[N]) const {
    for_each_hidden<N>([&](int i) { scores[i] = -kInfinity; });
  }
};

}  // namespace jax_flash
