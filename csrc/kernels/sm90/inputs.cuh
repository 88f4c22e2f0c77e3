// The arrays that every attention kernel reads, and how a step's tiles of them are loaded.
#pragma once

#include "common/score_gradients.cuh"
#include "sm90/staged_operands.cuh"

namespace jax_flash {

using QueryTile = Tile<kTileRows, kKeyDim>;
using CotangentTile = Tile<kTileRows, kValueDim>;
using KeyTile = Tile<kTileColumns, kKeyDim>;
using ValueTile = Tile<kTileColumns, kValueDim>;

// The queries, and in the backward pass the output's cotangent right behind them.
struct alignas(1024) QueryTiles {
  char bytes[sizeof(QueryTile) + (kIsBackward ? sizeof(CotangentTile) : 0)];

  QueryTile& query() { return reinterpret_cast<QueryTile&>(bytes); }
  CotangentTile& out_cotangent() { return *reinterpret_cast<CotangentTile*>(&query() + 1); }
};

struct alignas(16) TileTerms {
  RowTerms pairs[kTileRows / 2];
};

struct Inputs {
  Source query, key, value, out_cotangent;
  OperandMaps operand_maps;
  Call call;
  const RowTerms* terms;
  int padded_rows;  // of `terms`

  // In the forward pass the mask replaces whatever padded queries make of a score.
  void load_queries(Loader& loader, Barrier& filled, const Step& step, QueryTiles& tiles,
                    TileTerms& tile_terms) const {
    loader.load<kTileRows, kIsBackward && kHasQueryPadding>(
        filled, sizeof(tiles) + (kIsBackward ? sizeof(tile_terms) : 0),
        [&](Barrier& barrier) {
          const bool is_last_use = kRanksVisits && step.flags & kFinalKeys;
          query.load(call, tiles.query(), barrier, step.example, step.row, step.head, is_last_use);
          if constexpr (kIsBackward) {
            out_cotangent.load(call, tiles.out_cotangent(), barrier, step.example, step.row,
                               step.head, is_last_use);
            load_bytes(&tile_terms, terms_of(step), sizeof(tile_terms), barrier);
          }
        },
        [&](int row) { return holds_query_padding(call, step, step.row + row); },
        [&](int row) {
          tiles.query().clear_row(row);
          tiles.out_cotangent().clear_row(row);
        });
  }

  template <bool kClearsPadding, class Tile>
  void load_keys(Loader& loader, Barrier& filled, const Step& step, const Source& source,
                 Tile& tile) const {
    loader.load<kTileColumns, kClearsPadding && kHasKeyPadding>(
        filled, sizeof(tile),
        [&](Barrier& barrier) {
          source.load(call, tile, barrier, step.example, step.column, key_head(step), kMakesKeys);
        },
        [&](int row) { return holds_key_padding(call, step, step.column + row); },
        [&](int row) { tile.clear_row(row); });
  }

  // For tiles that have to wait for a buffer.
  void prefetch_queries(const Step& step) const {
    if (is_elected()) query.prefetch<QueryTile>(call, step.example, step.row, step.head);
  }

  void prefetch_keys(const Step& step) const {
    if (is_elected()) {
      key.prefetch<KeyTile>(call, step.example, step.column, key_head(step));
      value.prefetch<ValueTile>(call, step.example, step.column, key_head(step));
    }
  }

  const RowTerms* terms_of(const Step& step) const {
    return terms + ((call.flat_head(step.example, step.head) * padded_rows + step.row) >> 1);
  }

  int key_head(const Step& step) const { return u32(step.head) / call.group; }
};

}  // namespace jax_flash
