// Finds which tiles a mask, segments or padding leave empty, partial or full. A block takes one
// row tile, and each of its warps one column tile at a time.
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
    UNROLL for (int done = 0; done < kCount; done += 32) {
      int id;
      const bool padding = describe(min(first + done + lane(), min(first + kCount, end) - 1), id);
      lowest = padding ? lowest : min(lowest, id);
      highest = padding ? highest : max(highest, id);
      has_padding |= padding;
    }
    return {__reduce_min_sync(kAllLanes, lowest), __reduce_max_sync(kAllLanes, highest),
            __any_sync(kAllLanes, has_padding) != 0};
  }

  bool meets(const Ids& other) const { return max(lowest, other.lowest) <= min(highest, other.highest); }
};

// Evaluates pairs until it has seen both a visible and a hidden one.
inline int inspect_pairs(const Call& call, const Band& band, int example, int head, int row, int column) {
  constexpr int kRowsAtOnce = 8;
  bool visible = false, hidden = false;
  NO_UNROLL for (int first = row; first < min(row + kTileRows, call.rows); first += kRowsAtOnce) {
    UNROLL for (int i = 0; i < kRowsAtOnce; ++i) {
      const int my_row = min(first + i, call.rows - 1);
      const Range in_band = band.columns_of(my_row);
      UNROLL for (int done = 0; done < kTileColumns; done += 32) {
        const int my_column = column + min(done + lane(), kTileColumns - 1);
        const bool sees = in_band.contains(my_column) & passes_masks(Point{call, example, head, my_row, my_column});
        visible |= sees;
        hidden |= !sees;
      }
    }
    visible = __any_sync(kAllLanes, visible);
    hidden = __any_sync(kAllLanes, hidden);
    if (visible && hidden) break;
  }
  return visible ? kVisited | (hidden ? kPartial : 0) : 0;
}

// Adds each visit's rank among its row tile's, and marks the last.
inline void rank_visits(int* visits, Range reach, int final_tile) {
  int earlier = 0;
  for (int first = reach.begin; first < reach.end; first += 32) {
    const int tile = first + lane(), flags = tile < reach.end ? visits[tile] : 0;
    const u32 visited = __ballot_sync(kAllLanes, flags);
    const int rank = earlier + __popc(visited & ((1u << lane()) - 1));
    if (flags) visits[tile] = flags | (tile == final_tile ? kFinalKeys : 0) | rank << kRankShift;
    earlier += __popc(visited);
  }
}

inline void run(const Params& p) {
  const Call& call = p.call;
  const u32 slab = blockIdx.x / call.row_tiles();
  const int row = blockIdx.x % call.row_tiles() * kTileRows, head = slab % call.map.heads;
  const int example = p.batch.locate(slab / call.map.heads, call.examples);
  const Band band = Band::of(call, example);
  const Range reach = band.column_tiles(row);
  int* const visits = map_row(call, example, head, row);

  const Ids queries = Ids::of<kTileRows>(row, call.rows, [&](int position, int& id) {
    const Point at{call, example, head, position};
    id = query_segment(at);
    return is_padding_query(at);
  });

  __shared__ int final_tile;
  if (threadIdx.x == 0) final_tile = -1;
  __syncthreads();
  for (int tile = reach.begin + threadIdx.x / 32; tile < reach.end; tile += kThreads / 32) {
    const int column = tile * kTileColumns;
    const Ids keys = Ids::of<kTileColumns>(column, call.columns, [&](int position, int& id) {
      const Point at{call, example, head, 0, position};
      id = key_segment(at);
      return is_padding_key(at);
    });
    int flags = 0;
    if (queries.meets(keys)) {
      if (kHasMask || queries.lowest != queries.highest || keys.lowest != keys.highest) {
        flags = inspect_pairs(call, band, example, head, row, column);
      } else {
        const bool full = band.covers(call, row, column) && !queries.has_padding && !keys.has_padding;
        flags = kVisited | (full ? 0 : kPartial);
      }
    }
    if (lane() == 0) {
      visits[tile] = flags;
      if (flags) atomicMax(&final_tile, tile);
    }
  }
  __syncthreads();
  if (threadIdx.x < 32) rank_visits(visits, reach, final_tile);
}

}  // namespace jax_flash
