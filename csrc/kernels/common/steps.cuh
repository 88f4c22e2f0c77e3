// Which tiles of the score matrix are visited. A step is one visit; an item is a run of steps
// that one block sums over.
#pragma once

#include "common/call.cuh"

namespace jax_flash {

enum StepFlags : int {
  kVisited = 1,    // unset only in the one step of an item that sees nothing
  kPartial = 2,    // some pairs are hidden
  kFinalKeys = 4,  // no later item is visited by these rows
  kFirst = 8,      // of its item
  kLast = 16,
  kDone = 32,  // not a step: the block has no more work
};

// Above the flags, a visit holds how many earlier items these rows visit.
// Only the kernel that sums the queries' gradient across blocks needs that, or kFinalKeys.
inline constexpr int kRankShift = 6;
inline constexpr bool kRanksVisits = kMakesQueries && kMakesKeys;

struct Range {
  int begin, end;
  bool contains(int i) const { return begin <= i && i < end; }
};

// The causal mask, the window and the lengths of one example, clamped so that sums cannot overflow.
struct alignas(16) Band {
  int lower, upper, rows, columns;

  static Band of(const Call& call, int example) {
    const Point at{call, example, 0};
    const auto clamp = [](int x, int low, int high) { return min(max(x, low), high); };
    return {clamp(band_lower(at), -call.rows, call.columns),
            clamp(band_upper(at), -call.rows, call.columns), clamp(query_length(at), 0, call.rows),
            clamp(key_length(at), 0, call.columns)};
  }

  Range columns_of(int row) const {
    return {row + lower, row < rows ? min(row + upper + 1, columns) : 0};
  }

  Range rows_of(int column) const {
    return {column - upper, column < columns ? min(column - lower + 1, rows) : 0};
  }

  // The column tiles that the row tile starting at `row` reaches.
  Range column_tiles(int row) const {
    const int last = min(row + kTileRows, rows) - 1;
    return last < row ? Range{} : tiles<kTileColumns>(columns_of(row).begin, columns_of(last).end);
  }

  Range row_tiles(int column) const {
    const int last = min(column + kTileColumns, columns) - 1;
    return last < column ? Range{} : tiles<kTileRows>(rows_of(column).begin, rows_of(last).end);
  }

  // Rows past the array's end need no mask, as nothing of them is stored.
  bool covers(const Call& call, int row, int column) const {
    const int last = min(row + kTileRows, call.rows) - 1;
    return last < rows && last + lower <= column && column + kTileColumns <= columns_of(row).end;
  }

 private:
  template <int kSize>
  Range tiles(int begin, int end) const {
    begin = max(begin, 0);
    if (begin >= end || lower > upper) return {};
    return {begin / kSize, ceil_div(end, kSize)};
  }
};

struct Step {
  Band band;
  int flags;
  int example, head, row, column;
  int part;  // which partial result the item writes, where there are several
  // Loaded here so that the consumers never wait for them.
  float boost;
  union {
    float sink;   // of the forward pass
    float slope;  // of the backward pass, if kSlopeIsSteady
  };
};

// A row of a step's tile. Where queries are few, a tile holds kPack heads of each of them.
struct Query {
  int row, head;
  bool exists;

  static Query of(const Call& call, const Step& step, u32 tile_row) {
    const int row = step.row + tile_row / kPack;
    return {row, int(step.head + tile_row % kPack),
            row < call.rows && (kPack == 1 || tile_row / kPack < kTileRows)};
  }
};

inline TileBits* map_row(const Call& call, int example, int head, int row_tile) {
  const TileMap& map = call.map;
  const i64 slab =
      i64{call.batch.locate(example, map.batch)} * map.heads + min(head, map.heads - 1);
  return map.bits + (slab * call.row_tiles() + row_tile) * ceil_div(call.column_tiles(), 32);
}

// The rows also visit this many column tiles to the `left` and to the `right`.
inline int visit(bool partial, int left, int right, bool is_reversed) {
  const int earlier = is_reversed ? right : left, later = is_reversed ? left : right;
  return kVisited | (partial ? kPartial : 0) | (later ? 0 : kFinalKeys) | earlier << kRankShift;
}

inline int visit_by_map(const TileBits* row, Range reach, int tile, bool is_reversed) {
  const TileBits own = row[tile / 32];
  const u32 bit = 1u << tile % 32;
  if (!(own.visible & bit)) return 0;
  int left = __popc(own.visible & (bit - 1)), right = __popc(own.visible / 2 >> tile % 32);
  if constexpr (kRanksVisits) {
    NO_UNROLL
    for (int word = reach.begin / 32; word < ceil_div(reach.end, 32); ++word) {
      const int visible = __popc(__ldg(&row[word].visible));
      left += word < tile / 32 ? visible : 0;
      right += word > tile / 32 ? visible : 0;
    }
  }
  return visit(own.hidden & bit, left, right, is_reversed);
}

// The step at these tiles. Its flags are 0 if no pair in it is visible.
inline Step step_at(const Call& call, const Band& band, int example, int head, int row_tile,
                    int column_tile, int part = 0, bool is_reversed = false) {
  const int row = row_tile * kTileRows, column = column_tile * kTileColumns;
  const Range reach = band.column_tiles(row);
  int flags = 0;
  if (reach.contains(column_tile)) {
    flags = kHasTileMap ? visit_by_map(map_row(call, example, head, row_tile), reach, column_tile,
                                       is_reversed)
                        : visit(!band.covers(call, row, column), column_tile - reach.begin,
                                reach.end - 1 - column_tile, is_reversed);
  }
  // Rows past the array's end have no weight, but a score function may make NaN of them.
  if (kIsBackward && kHasScore && flags && row + kTileRows > call.rows) flags |= kPartial;
  const Point at{call, example, head};
  return {band,
          flags,
          example,
          head,
          row,
          column,
          part,
          dropout_boost(at),
          {kIsBackward && kSlopeIsSteady ? score_slope(at) : sink_logit(at)}};
}

// What multiplies a sum of the scores' cotangents, in a kernel that leaves a steady slope for last.
inline float final_factor(const Call& call, const Step& step) {
  return kHasScore && kSlopeIsSteady ? call.scale * step.slope : call.scale;
}

// Whether a position holds padding, whose contents must not reach a matrix product.
inline bool holds_query_padding(const Call& call, const Step& step, int row) {
  return row < call.rows &&
         (row >= step.band.rows || is_padding_query(Point{call, step.example, 0, row}));
}

inline bool holds_key_padding(const Call& call, const Step& step, int column) {
  return column < call.columns &&
         (column >= step.band.columns || is_padding_key(Point{call, step.example, 0, 0, column}));
}

}  // namespace jax_flash
