// Finds which tiles a mask, segments or padding leave empty, partial or full. A warp takes one
// tile.
#pragma once

#include "common/steps.cuh"

namespace jax_flash {

struct Params {
  Call call;
  BatchShape batch;  // of the map
};

// The segment ids along one side of a tile, padding aside.
struct Ids {
  int lowest, highest;
  bool has_padding;

  template <int kCount, class Describe>
  static Ids of(int first, int end, Describe describe) {
    int lowest = 0x7fffffff, highest = ~0x7fffffff;
    bool has_padding = false;
    UNROLL
    for (int done = 0; done < kCount; done += 32) {
      int id;
      const bool padding = describe(min(first + done + lane(), min(first + kCount, end) - 1), id);
      lowest = padding ? lowest : min(lowest, id);
      highest = padding ? highest : max(highest, id);
      has_padding |= padding;
    }
    return {__reduce_min_sync(kAllLanes, lowest), __reduce_max_sync(kAllLanes, highest),
            __any_sync(kAllLanes, has_padding) != 0};
  }

  bool meets(const Ids& other) const {
    return max(lowest, other.lowest) <= min(highest, other.highest);
  }

  bool shares_an_end_with(const Ids& other) const {
    return lowest == other.lowest || lowest == other.highest || highest == other.lowest ||
           highest == other.highest;
  }
};

// Evaluates pairs until it has seen both a visible and a hidden one. Most tiles lie wholly within
// the arrays and the band, and then the masks are all that is left to pay for.
template <bool kIsWithin>
inline int inspect_pairs(const Call& call, const Band& band, int example, int head, int row,
                         int column) {
  constexpr int kRowsAtOnce = 8, kPairsAtOnce = kRowsAtOnce * ceil_div(kTileColumns, 32);
  bool visible = false, hidden = false;
  const int end = min(row + kTileRows, call.rows);
  NO_UNROLL
  for (int first = row; first < end && !(visible && hidden); first += kRowsAtOnce) {
    int seen = 0;
    UNROLL
    for (int i = 0; i < kRowsAtOnce; ++i) {
      const int my_row = kIsWithin ? first + i : min(first + i, end - 1);
      const Range in_band = band.columns_of(my_row);
      UNROLL
      for (int done = 0; done < kTileColumns; done += 32) {
        const int my_column = column + min(done + lane(), kTileColumns - 1);
        seen += (kIsWithin || in_band.contains(my_column)) &
                passes_masks(Point{call, example, head, my_row, my_column});
      }
    }
    visible |= __any_sync(kAllLanes, seen > 0);
    hidden |= __any_sync(kAllLanes, seen < kPairsAtOnce);
  }
  return visible ? kVisited | (hidden ? kPartial : 0) : 0;
}

inline int classify(const Call& call, const Band& band, int example, int head, int row,
                    int column) {
  const Ids queries = Ids::of<kTileRows>(row, call.rows, [&](int position, int& id) {
    const Point at{call, example, head, position};
    id = query_segment(at);
    return is_padding_query(at);
  });
  const Ids keys = Ids::of<kTileColumns>(column, call.columns, [&](int position, int& id) {
    const Point at{call, example, head, 0, position};
    id = key_segment(at);
    return is_padding_key(at);
  });
  if (!queries.meets(keys)) return 0;
  if (!kHasMask) {
    // Packed documents are settled here. Ids in any other order may need a closer look.
    const bool is_uniform = queries.lowest == queries.highest && keys.lowest == keys.highest;
    const bool full =
        is_uniform && band.covers(call, row, column) && !queries.has_padding && !keys.has_padding;
    if (queries.shares_an_end_with(keys)) return kVisited | (full ? 0 : kPartial);
  }
  const bool is_within =
      kTileRows % 8 == 0 && row + kTileRows <= call.rows && band.covers(call, row, column);
  return is_within ? inspect_pairs<true>(call, band, example, head, row, column)
                   : inspect_pairs<false>(call, band, example, head, row, column);
}

inline void run(const Params& p) {
  const Call& call = p.call;
  const u32 blocks_per_row = ceil_div(call.column_tiles(), kThreads / 32);
  const int column_tile = blockIdx.x % blocks_per_row * (kThreads / 32) + threadIdx.x / 32;
  const int row_tile = blockIdx.x / blocks_per_row % call.row_tiles();
  const u32 slab = blockIdx.x / blocks_per_row / call.row_tiles();
  const int example = p.batch.locate(slab / call.map.heads, call.examples),
            head = slab % call.map.heads;
  const Band band = Band::of(call, example);
  if (!band.column_tiles(row_tile * kTileRows).contains(column_tile)) return;

  const int flags =
      classify(call, band, example, head, row_tile * kTileRows, column_tile * kTileColumns);
  TileBits& bits = map_row(call, example, head, row_tile)[column_tile / 32];
  if (lane() == 0 && flags & kVisited) atomicOr(&bits.visible, 1u << column_tile % 32);
  if (lane() == 0 && flags & kPartial) atomicOr(&bits.hidden, 1u << column_tile % 32);
}

}  // namespace jax_flash
