// The gradient of one operand of the score function: a bias, a temperature, a table.
//
// An item sums a tile of it in registers, over the axes along which the operand is broadcast, in a
// fixed order and with no buffer for the terms. Only a table's entries are then added atomically.
#pragma once

#include "sm90/row_gradients.cuh"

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
    return {batch.locate(slab / heads, call.examples), int(slab % heads), int(row_tile), int(column_tile)};
  }
  int tiles() const { return row_tiles * column_tiles; }
  int slabs() const { return examples * heads; }
};

struct Params {
  Inputs in;
  ItemOrder order;  // a unit is one run of the summed steps, for one kept example and head
  Box kept, summed;
  int run_length;
  void* gradient;  // (unit, row, column), or laid out as the table
  int columns;     // of `gradient`
};

inline constexpr bool kQueriesPerStep = kGradientShape != GradientShape::kRows;

inline void schedule(const Params& p, Scheduler& scheduler) {
  const Call& call = p.in.call;
  for (ItemOrder::Item item; p.order.draw(item);) {
    const int run = u32(item.unit) / p.kept.slabs(), first = run * p.run_length;
    const u32 index = (item.unit - run * p.kept.slabs()) * p.kept.tiles() + item.tile;
    const Box::Corner kept = p.kept.locate(call, index);
    scheduler.add_item(min(p.run_length, p.summed.slabs() * p.summed.tiles() - first), [&](int i) {
      const Box::Corner summed = p.summed.locate(call, first + i);
      const int example = kept.example + summed.example;
      return step_at(call, Band::of(call, example), example, kept.head + summed.head,
                     kept.row_tile + summed.row_tile, kept.column_tile + summed.column_tile, item.unit);
    });
  }
}

template <int N>
inline void store(const Params& p, const Step& step, int warp, Transposer& transposer, float (&sum)[N]) {
  const Call& call = p.in.call;
  const int first = step.row + 16 * warp;
  float* const floats = static_cast<float*>(p.gradient);

  if constexpr (kGradientShape == GradientShape::kPairs) {
    const Window window = Sequences{call.rows, 1, p.columns}.window(step.part, first, 0, step.column);
    store_scaled<Output>(p.gradient, window, transposer, sum, call.scale);
  } else if constexpr (kGradientShape == GradientShape::kRows) {
    float totals[2] = {};
    UNROLL for (int i = 0; i < N; ++i) totals[half_of(i)] += sum[i];
    UNROLL for (int half = 0; half < 2; ++half) {
      const int row = first + lane_row() + 8 * half;
      const float total = quad_sum(totals[half]) * call.scale;
      if (row < call.rows && lane_column() == 0) floats[i64{step.part} * call.rows + row] = total;
    }
  } else if constexpr (kGradientShape == GradientShape::kColumns) {
    // Each warp writes a row of its own.
    UNROLL for (int i = 0; i < N; ++i) {
      if (half_of(i)) continue;
      float total = (sum[i] + sum[i + 2]) * call.scale;
      UNROLL for (int apart = 4; apart < 32; apart *= 2) total += __shfl_xor_sync(kAllLanes, total, apart);
      const int column = step.column + lane_column() + offset_of(i);
      if (column < p.columns && lane_row() == 0) {
        floats[(i64{step.part} * kConsumerWarps + warp) * p.columns + column] = total;
      }
    }
  } else {
    float* const table = floats + call.offset_in(call.operands[kGradientOperand], step.example, step.head);
    UNROLL for (int i = 0; i < N; ++i) {
      const Point at{call, step.example, step.head, int(first + lane_row()) + 8 * half_of(i),
                     int(step.column + lane_column()) + offset_of(i)};
      if (sum[i] != 0) atomicAdd(table + gradient_index(at), sum[i] * call.scale);
    }
  }
}

inline void consume(const Params& p, QueryMajorShared& shared, int warp) {
  NO_UNROLL for (u32 n = 0, held = 0; shared.steps.has(n);) {
    float sum[kTileColumns / 2] = {};
    NO_UNROLL for (int flags = 0; !(flags & kLast); ++n) {
      float cotangents[kTileColumns / 2];
      flags = differentiate_step<kPartialVaries>(p.in.call, shared, warp, n, held, cotangents,
                                                 [](const auto& at) { return score_partial(at); });
      shared.key_pipeline.release(n);
      if (kQueriesPerStep || flags & kLast) shared.query_pipeline.release(held++);
      if (flags & kVisited) {
        UNROLL for (int i = 0; i < kTileColumns / 2; ++i) sum[i] += cotangents[i];
      }
    }
    store(p, shared.steps[n - 1], warp, shared.transposers[warp], sum);
  }
}

inline void run(const Params& p) {
  specialize_warps<QueryMajorShared>(
      [&](QueryMajorShared& shared, int warp) {
        produce_query_major<kQueriesPerStep>(p.in, shared, warp, [&](Scheduler& scheduler) { schedule(p, scheduler); });
      },
      [&](QueryMajorShared& shared, int warp) { consume(p, shared, warp); });
}

}  // namespace jax_flash
