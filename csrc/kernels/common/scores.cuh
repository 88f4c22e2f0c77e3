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

  struct At : Point {
    const char* staged;
    u32 tile_row, tile_column;

    template <int I>
    auto read() const {
      using Format = typename OperandTraits<I>::Format;
      using Bits = typename Format::Bits;
      constexpr OperandKind kKind = OperandTraits<I>::kKind;
      if constexpr (kKind.staged_at < 0) {
        return Point::read<I>();
      } else {
        const char* const operand = staged + kKind.staged_at;
        constexpr bool kHasNeighbour = kTransposed ? !kKind.by_column && kKind.by_row : kKind.by_column;
        u32 index = kKind.by_column ? tile_column : kKind.by_row ? tile_row : 0;
        const u32 second = kHasNeighbour ? index % 2 : 0;
        u32 byte = (index - second) * sizeof(Bits);
        if constexpr (kKind.by_row && kKind.by_column) byte = swizzled<kTileRows>(tile_row, byte);
        if constexpr (kHasNeighbour) {
          return widen_from_pair<Format>(operand + byte, second, [](auto* at) { return *at; });
        } else {
          return Format::widen(*reinterpret_cast<const Bits*>(operand + byte));
        }
      }
    }
  };

  // Indices are a part that the thread shares plus a constant, so that they cost one addition.
  At at(int i, float input = 0) const {
    const u32 down = first + lane_row(), across = lane_column();
    const u32 own_row = kTransposed ? across : down, own_column = kTransposed ? down : across;
    const int more_rows = kTransposed ? offset_of(i) : 8 * half_of(i);
    const int more_columns = kTransposed ? 8 * half_of(i) : offset_of(i);
    const int row = step.row + own_row, column = step.column + own_column;
    return {{call, step.example, step.head, row + more_rows, column + more_columns, input,
             float(row) + more_rows, float(column) + more_columns,
             float(column - row) + (more_columns - more_rows)},
            staged,
            own_row + more_rows,
            own_column + more_columns};
  }

  template <int N>
  void modify(float (&scores)[N]) const {
    UNROLL for (int i = 0; i < N; ++i) scores[i] = score_value(at(i, scores[i]));
  }

  // Calls `hide(i)` for each element that is not visible.
  template <int N, class Hide>
  void for_each_hidden(Hide hide) const {
    constexpr bool kHasBegin = kTransposed ? kHasUpper : kHasLower;
    const int origin = (kTransposed ? step.row : step.column) + lane_column();
    Range visible[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      const At start = at(2 * half);
      const Range range = kTransposed ? step.band.rows_of(start.column) : step.band.columns_of(start.row);
      visible[half] = {range.begin - origin, range.end - origin};
    }
    UNROLL for (int i = 0; i < N; ++i) {
      const Range range = visible[half_of(i)];
      const bool in_band = (!kHasBegin || offset_of(i) >= range.begin) & (offset_of(i) < range.end);
      if (!(in_band & passes_masks(at(i)))) hide(i);
    }
  }

  template <int N>
  void mask(float (&scores)[N]) const {
    for_each_hidden<N>([&](int i) { scores[i] = -kInfinity; });
  }

  // Zeroes what dropout drops. The boost of what it keeps is applied to the sums.
  template <int N>
  void drop(float (&weights)[N]) const {
    UNROLL for (int i = 0; i < N; ++i) weights[i] = dropout_keeps(at(i)) ? weights[i] : 0;
  }
};

}  // namespace jax_flash
