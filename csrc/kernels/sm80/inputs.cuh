// The arrays that every attention kernel reads, and how a step's tiles of them are loaded.
#pragma once

#include "common/score_gradients.cuh"
#include "sm80/tiles.cuh"

namespace jax_flash {

// A tile of queries has a row for each packed head, rounded up to whole fragments.
inline constexpr int kQueryRows = kPack == 1 ? kTileRows : kThreads / 32 * kFragments * 16;

// Sums that are too wide for registers are cut into slices, each with a block of its own.
inline constexpr int kKeySlice = kKeyDim / kSlices, kValueSlice = kValueDim / kSlices;
inline int slice() { return blockIdx.x % kSlices; }
inline u32 item_number() { return blockIdx.x / kSlices; }

// An array of (example, position, head, feature).
struct Source {
  const void* data;
  Sequences shape;
  BatchStrides batch;

  i64 start(const Call& call, int example, int position, int head) const {
    return shape.window(call.batch.locate(example, batch), position, head).offset;
  }
  int stride() const { return shape.heads * shape.features; }
};

struct Inputs {
  Source query, key, value, out_cotangent;
  Call call;
  const RowTerms* terms;
  int padded_rows;  // of `terms`

  template <class Tile>
  void load_queries(const Step& step, const Source& source, Tile& tile) const {
    const i64 start = source.start(call, step.example, step.row, step.head);
    const int rows = min(step.band.rows - step.row, kTileRows);
    tile.template load<Element>(source.data, source.shape.features, [&](u32 tile_row) {
      const int row = tile_row / kPack;
      return RowSource{
          start + i64{row} * source.stride() + tile_row % kPack * source.shape.features,
          row < rows && !is_padding_query(Point{call, step.example, 0, step.row + row})};
    });
  }

  // Keys outside `wanted` read as zeros.
  template <class Tile>
  void load_keys(const Step& step, Range wanted, const Source& source, Tile& tile,
                 int feature = 0) const {
    const int first = step.column, example = step.example;
    const i64 start =
        source.start(call, example, kIsPaged ? 0 : first, u32(step.head) / call.group) + feature;
    const u32 skipped = max(wanted.begin - first, 0),
              count = max(wanted.end - first - int(skipped), 0);
    tile.template load<Cached>(source.data, source.shape.features - feature, [&](int row) {
      const Point at{call, example, 0, 0, first + row};
      return RowSource{start + i64{kIsPaged ? key_slot(at) : row} * source.stride(),
                       row - skipped < count && !is_padding_key(at)};
    });
  }
};

// The keys that some row of the step's tile has in its band. A cache may hold anything in the rest.
inline Range keys_in_reach(const Step& step) {
  const int last = min(step.row + kTileRows, step.band.rows) - 1;
  return {step.band.columns_of(step.row).begin, step.band.columns_of(last).end};
}

// A step's queries, with what the backward pass needs of them.
struct QueryTiles {
  Tile<kTileRows, kKeyDim> query;
  Tile<kTileRows, kValueDim> out_cotangent;
  alignas(16) RowTerms terms[ceil_div(kTileRows, 2)];

  void load(const Inputs& in, const Step& step) {
    in.load_queries(step, in.query, query);
    in.load_queries(step, in.out_cotangent, out_cotangent);
    const i64 row = in.call.flat_head(step.example, step.head) * in.padded_rows + step.row;
    for (u32 piece = threadIdx.x; piece < sizeof(terms) / 16; piece += kThreads) {
      copy_piece(reinterpret_cast<uint4*>(terms) + piece,
                 reinterpret_cast<const uint4*>(in.terms + (row >> 1)) + piece, true);
    }
  }

  void convert() {
    query.convert<Element>();
    out_cotangent.convert<Element>();
  }
};

// A step's keys, and kValueColumns of their values.
template <int kValueColumns>
struct KeyTiles {
  Tile<kTileColumns, kKeyDim> key;
  Tile<kTileColumns, kValueColumns> value;

  void load(const Inputs& in, const Step& step, Range wanted, int feature = 0) {
    in.load_keys(step, wanted, in.key, key);
    in.load_keys(step, wanted, in.value, value, feature);
  }

  void convert() {
    key.template convert<Cached>();
    value.template convert<Cached>();
  }
};

}  // namespace jax_flash
