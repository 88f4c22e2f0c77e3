// The gradient of one operand of the score function: a bias, a temperature, a table.
//
// An item sums a tile of it in registers, over the axes along which the operand is broadcast, in a
// fixed order and with no buffer for the terms. Only a table's entries are then added atomically.
#pragma once

#include "common/diagonals.cuh"
#include "common/items.cuh"

namespace jax_flash {

// A box of steps. Each axis has its size in either the kept or the summed box, and 1 in the other.
struct Box {
  BatchShape batch;
  int examples, heads, row_tiles, column_tiles;

  struct Corner {
    int example, head, row_tile, column_tile;
  };

  Corner locate(const Call& call, u32 index) const {
    const u32 column_tile = index % column_tiles, rest = index / column_tiles;
    const u32 row_tile = rest % row_tiles, slab = rest / row_tiles;
    return {batch.locate(slab / heads, call.examples), int(slab % heads), int(row_tile),
            int(column_tile)};
  }
  int tiles() const { return row_tiles * column_tiles; }
  int slabs() const { return examples * heads; }
};

// A unit is one run of the summed steps, for one kept example and head.
struct OperandSums {
  Box kept, summed;
  int run_length;
  int columns;     // of `gradient`
  void* gradient;  // (unit, row, column), or laid out as the table

  template <class Take>
  void for_item(const Call& call, Item item, Take take) const {
    const int run = u32(item.unit) / kept.slabs(), first = run * run_length;
    const Box::Corner own =
        kept.locate(call, (item.unit - run * kept.slabs()) * kept.tiles() + item.tile);
    take(min(run_length, summed.slabs() * summed.tiles() - first), [&](int i) {
      const Box::Corner term = summed.locate(call, first + i);
      const int example = own.example + term.example;
      return step_at(call, Band::of(call, example), example, own.head + term.head,
                     own.row_tile + term.row_tile, own.column_tile + term.column_tile, item.unit);
    });
  }

  // Stores the sums of the tile's rows from 16 * fragment on.
  template <int N>
  void store(const Call& call, const Step& step, int fragment, Transposer* transposer,
             const float (&sum)[N]) const {
    const int first = step.row + 16 * fragment;
    float* const floats = static_cast<float*>(gradient);

    if constexpr (kGradientShape == GradientShape::kPairs) {
      const Window window =
          Sequences{call.rows, 1, columns}.window(step.part, first, 0, step.column);
      store_scaled<Output>(gradient, window, transposer, sum, call.scale);
    } else if constexpr (kGradientShape == GradientShape::kRows) {
      float totals[2] = {};
      UNROLL
      for (int i = 0; i < N; ++i) totals[half_of(i)] += sum[i];
      UNROLL
      for (int half = 0; half < 2; ++half) {
        const int row = first + lane_row() + 8 * half;
        const float total = quad_sum(totals[half]) * call.scale;
        if (row < call.rows && lane_column() == 0) floats[i64{step.part} * call.rows + row] = total;
      }
    } else if constexpr (kGradientShape == GradientShape::kColumns) {
      // Each fragment writes a row of its own.
      UNROLL
      for (int i = 0; i < N; ++i) {
        if (half_of(i)) continue;
        float total = (sum[i] + sum[i + 2]) * call.scale;
        UNROLL
        for (int apart = 4; apart < 32; apart *= 2)
          total += __shfl_xor_sync(kAllLanes, total, apart);
        const int column = step.column + lane_column() + offset_of(i);
        if (column < columns && lane_row() == 0) {
          floats[(i64{step.part} * (kTileRows / 16) + fragment) * columns + column] = total;
        }
      }
    } else if constexpr (OperandTraits<kGradientOperand>::kKind.by_distance) {
      Diagonals<N>(sum).template add_to<false>(floats, call, step, 16 * fragment, call.scale);
    } else {
      UNROLL
      for (int i = 0; i < N; ++i) {
        const Point at{call, step.example, step.head, int(first + lane_row()) + 8 * half_of(i),
                       int(step.column + lane_column()) + offset_of(i)};
        if (sum[i] != 0) add_to_table(floats, at, sum[i] * call.scale);
      }
    }
  }
};

}  // namespace jax_flash
