// How the work is cut into items. `for_*_item` describe one by calling `take(count, candidate)`:
// its steps are the visited ones among `candidate(0)` to `candidate(count - 1)`, and even with a
// count of 0, `candidate(0)` tells where its results go.
#pragma once

#include "common/fragment.cuh"
#include "common/steps.cuh"

namespace jax_flash {

struct Item {
  int unit, tile;
  bool is_reversed;  // whether its unit starts its tiles from the last
};

// Numbers the items. A unit is what shares its inputs, such as a head, and has `tiles` items.
// The units of a section fit in L2 together, and all start their first tiles before any its second.
struct ItemOrder {
  u32* ticket;
  int units, tiles;
  int early_units, early_section, late_section;  // sections come in two sizes
  int reverses_early;

  Item operator[](u32 number) const {
    const bool is_early = number < u32(early_units) * tiles;
    const u32 skipped = is_early ? 0 : early_units, size = is_early ? early_section : late_section;
    const u32 first_unit = skipped + (number - skipped * tiles) / (size * tiles) * size;
    const u32 count = is_early ? min(size, early_units - first_unit) : size;
    const u32 within = number - first_unit * tiles, place = within / count;
    const bool is_reversed = kRanksVisits && is_early && reverses_early;
    return {int(first_unit + within % count), int(is_reversed ? tiles - 1 - place : place),
            is_reversed};
  }

  // The whole warp calls this. Items start in ticket order, whatever order blocks start in.
  bool draw(Item& item) const {
    const u32 number = uniform(lane() == 0 ? atomicAdd(ticket, 1) : 0);
    if (number >= u32(units) * tiles) return false;
    item = (*this)[number];
    return true;
  }
};

// With too few queries to fill the GPU, each example's keys are shared evenly among several items.
struct Splits {
  int number = 1, least_tiles = 0;
};

// An item is one row tile of one head. Later rows come first since a causal mask gives them the
// most keys, and each starts at its last keys, where the maximum tends to be.
template <class Take>
inline void for_row_item(const Call& call, Item item, Splits splits, Take take) {
  const u32 packs = call.heads / kPack, slab = u32(item.unit) / packs;
  const int example = slab / splits.number, split = slab % splits.number;
  const int head = (item.unit - slab * packs) * kPack, row_tile = call.row_tiles() - 1 - item.tile;
  const Band band = Band::of(call, example);
  const Range reach = band.column_tiles(row_tile * kTileRows);
  const int share = max(ceil_div(reach.end - reach.begin, splits.number), splits.least_tiles);
  const int end = reach.end - split * share;
  take(min(share, end - reach.begin), [&](int i) {
    return step_at(call, band, example, head, row_tile, max(end - 1 - i, 0), split);
  });
}

// With too few keys to fill the GPU, heads and rows are cut into parts, which XLA sums in float32.
struct Parts {
  int of_heads, of_rows;
  int row_tiles;  // in each part
  int count() const { return of_heads * of_rows; }
};

// The order in which an item takes its row tiles. Neighbouring items should reach a tile at about
// the same time, while it is in L2, so all walk down from the last. Under a window, where each has
// a different last tile, they walk down from a multiple of the window's width and wrap around.
// Reversed items walk up from the diagonal, so each is born ahead of the one that waits for it.
struct RowWalk {
  int start, count, skipped, direction = -1;

  static RowWalk of(const Band& band, Item item, Range part) {
    const int column = item.tile * kTileColumns;
    const Range reach = band.row_tiles(column);
    const int first = max(reach.begin, part.begin), end = min(reach.end, part.end);
    if (first >= end) return {part.begin, 0, 0};
    if (item.is_reversed) return {first, end - first, 0, 1};
    if constexpr (!kHasLower) return {end - 1, end - first, 0};
    // Both ends are moved up alike, so that they are not negative.
    const u32 origin = ceil_div(max(band.upper, 0), kTileRows) * kTileRows;
    const int width = (origin + column + kTileColumns - 1 - band.lower) / kTileRows -
                      (origin + column - band.upper) / kTileRows + 1;
    const int above = end % width;
    return {end - 1, end - first, above < end - first ? above : 0};
  }

  int operator[](int i) const {
    return start + direction * (i + skipped - (i + skipped >= max(count, 1) ? count : 0));
  }
};

// An item is one column tile of one part, heads innermost. Tiles start in the order in which they
// take their turns at the queries' gradient.
template <class Take>
inline void for_column_item(const Call& call, Item item, const Parts& parts, Take take) {
  const u32 heads = u32(call.group) / parts.of_heads, head_run = u32(item.unit) / parts.of_rows;
  const u32 example = head_run * heads / call.heads, first_head = head_run * heads % call.heads;
  const int part = first_head / heads * parts.of_rows + u32(item.unit) % parts.of_rows;
  const int first_tile = u32(item.unit) % parts.of_rows * parts.row_tiles;
  const Band band = Band::of(call, example);
  const auto rows = RowWalk::of(band, item, {first_tile, first_tile + parts.row_tiles});
  take(rows.count * heads, [&](u32 i) {
    return step_at(call, band, example, first_head + i % heads, rows[i / heads], item.tile, part,
                   item.is_reversed);
  });
}

// Where such an item's sums go.
struct KeyGradient {
  void* data;
  Sequences shape;  // with a head for each part of each key head

  Window window(const Step& step, int first, int feature = 0) const {
    return shape.window(step.example, step.column + first, step.part, feature);
  }

  template <int N>
  void store(const Parts& parts, const Step& step, int first, int feature, Transposer* transposer,
             const float (&sum)[N], float factor) const {
    const Window to = window(step, first, feature);
    if (parts.count() == 1) {
      store_scaled<Element>(data, to, transposer, sum, factor);
    } else {
      store_scaled<Float32>(data, to, transposer, sum, factor);
    }
  }
};

}  // namespace jax_flash
