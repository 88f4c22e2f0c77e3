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

  template <class Format>
  auto locate(const Call& call, int example, int position, int head) const {
    const Window window = shape.window(call.batch.locate(example, batch), position, head);
    return static_cast<const typename Format::Bits*>(data) + window.offset;
  }
};

// Where the keys of a step's tile lie. Those outside `wanted` read as zeros.
class KeyRows {
 public:
  KeyRows(const Call& call, const Step& step, Range wanted)
      : skipped(max(wanted.begin - step.column, 0)),
        count(max(wanted.end - step.column - int(skipped), 0)) {
    if constexpr (kIsLookedUp) {
      UNROLL
      for (int i = 0; i < kRowsPerLane; ++i) {
        const int row = 32 * i + lane();
        const Point at{call, step.example, 0, 0, step.column + row};
        const int index = kIsPaged ? key_slot(at) : row;
        indices[i] = (row - skipped < count) & !is_padding_key(at) ? index : -1;
      }
    }
  }

  RowSource operator()(u32 row) const {
    if constexpr (!kIsLookedUp) return {row, row - skipped < count};
    int index = -1;
    UNROLL
    for (int i = 0; i < kRowsPerLane; ++i) {
      const int shared = __shfl_sync(kAllLanes, indices[i], row);
      if (kRowsPerLane == 1 || row / 32 == i) index = shared;
    }
    return {u32(index), index >= 0};
  }

 private:
  // Then each row is looked up by one lane, rather than by all that copy a piece of it.
  static constexpr bool kIsLookedUp = kIsPaged || (kHasKeyPadding && kHasTileMap);
  static constexpr int kRowsPerLane = ceil_div(kTileColumns, 32);
  u32 skipped, count;
  int indices[kRowsPerLane];
};

struct Inputs {
  Source query, key, value, out_cotangent;
  Call call;
  const RowTerms* terms;
  int padded_rows;  // of `terms`

  template <class Tile>
  void load_queries(const Step& step, const Source& source, Tile& tile) const {
    const int first = step.row, example = step.example,
              rows = min(step.band.rows - first, kTileRows);
    const int features = source.shape.features;
    tile.load(source.locate<Element>(call, example, first, step.head), features, features,
              [&](u32 tile_row) {
                const int row = tile_row / kPack;
                return RowSource{
                    row * source.shape.heads + tile_row % kPack,
                    row < rows && !is_padding_query(Point{call, example, 0, first + row})};
              });
  }

  template <class Tile>
  void load_keys(const Step& step, const KeyRows& rows, const Source& source, Tile& tile,
                 int feature = 0) const {
    const Sequences& shape = source.shape;
    const auto* const first = source.locate<Cached>(call, step.example, kIsPaged ? 0 : step.column,
                                                    u32(step.head) / call.group);
    tile.load(first + feature, shape.heads * shape.features, shape.features - feature, rows);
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
    NO_UNROLL
    for (u32 piece = threadIdx.x; piece < sizeof(terms) / 16; piece += kThreads) {
      copy_piece(reinterpret_cast<uint4*>(terms) + piece,
                 reinterpret_cast<const uint4*>(in.terms + (row >> 1)) + piece, true);
    }
  }

  void convert() {
    query.convert();
    out_cotangent.convert();
  }
};

// A step's keys, and kValueColumns of their values.
template <int kValueColumns, class Format = Cached>
struct KeyTiles {
  Tile<kTileColumns, kKeyDim, Format> key;
  Tile<kTileColumns, kValueColumns, Format> value;

  void load(const Inputs& in, const Step& step, Range wanted, int feature = 0) {
    const KeyRows rows(in.call, step, wanted);
    in.load_keys(step, rows, in.key, key);
    in.load_keys(step, rows, in.value, value, feature);
  }

  void convert() {
    key.convert();
    value.convert();
  }
};

}  // namespace jax_flash
