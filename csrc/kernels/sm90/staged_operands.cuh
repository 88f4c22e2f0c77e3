// Brings each step's share of the variant's operands into shared memory, so that the consumers do
// not wait for global memory. Python chooses which operands, and where each goes.
#pragma once

#include "sm90/tiles.cuh"

namespace jax_flash {

inline constexpr bool kStagesOperands = kOperandStages > 0;

struct alignas(kOperandTiles ? 1024 : 16) OperandStage {
  char bytes[kOperandStageBytes ? kOperandStageBytes : 1];
};

// For the operands that vary by both row and column: (example, head, row, column).
using OperandMaps = Array<TensorMap, kOperandTiles>;

struct OperandPipeline {
  Pipeline<kStagesOperands ? kOperandStages : 1> pipeline;

  // Each lane arrives for its own words, and one more arrival announces the tiles.
  void init() { pipeline.init(33); }

  void wait(u32 n) {
    if constexpr (kStagesOperands) pipeline.wait(n);
  }

  void release(u32 n) {
    if constexpr (kStagesOperands) pipeline.release(n);
  }

  // A whole warp calls this. The stage may already hold the step's tile of one operand.
  void load(const Call& call, const OperandMaps& maps, const Step& step, u32 n, OperandStage& stage,
            int already_held = -1) {
    if constexpr (kStagesOperands) {
      Barrier& filled = pipeline.acquire(n);
      u32 tile_bytes = 0;
      static_for<kScoreOperands>([&](auto index) {
        constexpr int I = decltype(index)::value;
        constexpr OperandKind kKind = OperandTraits<I>::kKind;
        if constexpr (kKind.staged_at >= 0) {
          if (kKind.mask_only && !(step.flags & kPartial)) return;
          if constexpr (kKind.by_row && kKind.by_column) {
            if (I == already_held) return;
            tile_bytes +=
                load_tile<I>(call, maps[kKind.map], step, stage.bytes + kKind.staged_at, filled);
          } else if constexpr (kKind.by_distance) {
            load_diagonals<I>(call, step, stage.bytes + kKind.staged_at);
          } else {
            load_words<I>(call, step, stage.bytes + kKind.staged_at);
          }
        }
      });
      if (lane() == 0) filled.arrive_expecting(tile_bytes);
      filled.arrive_after_copies();
    }
  }

 private:
  template <int I>
  static u32 load_tile(const Call& call, const TensorMap& map, const Step& step, char* to,
                       Barrier& filled) {
    using OperandTile = Tile<kTileRows, kTileColumns, typename OperandTraits<I>::Format::Bits>;
    const Operand& operand = call.operands[I];
    if (lane() == 0) {
      reinterpret_cast<OperandTile*>(to)->load(map, filled, step.column, step.row,
                                               operand.head_stride ? step.head : 0,
                                               call.batch.locate(step.example, operand.batch));
    }
    return sizeof(OperandTile);
  }

  template <int I>
  static void load_words(const Call& call, const Step& step, char* to) {
    constexpr OperandKind kKind = OperandTraits<I>::kKind;
    constexpr int kCount = kKind.by_row ? kTileRows : kKind.by_column ? kTileColumns : 1;
    // A vector is contiguous along whichever side it has.
    const auto* const vector = Point{call, step.example, step.head}.row_start<I>();
    const int first = kKind.by_row ? step.row : kKind.by_column ? step.column : 0;
    const int last = kKind.by_row ? call.rows - 1 : kKind.by_column ? call.columns - 1 : 0;
    gather_words<kCount>(to, [&](int i) { return vector + min(first + i, last); });
  }

  // The tile's last row, drawn out to the right, crosses all of its diagonals.
  template <int I>
  static void load_diagonals(const Call& call, const Step& step, char* to) {
    const int example = step.example, head = step.head;
    const int row = step.row + kTileRows - 1, column = step.column;
    const auto* const table = Point{call, example, head}.row_start<I>();
    gather_words<kTileRows + kTileColumns>(to, [&](int i) {
      return table + OperandTraits<I>::index(Point{call, example, head, row, column + i});
    });
  }

  template <int kCount, class Locate>
  static void gather_words(char* to, Locate word) {
    UNROLL
    for (int done = 0; done < kCount; done += 32) {
      const int i = done + lane();
      if (done + 32 > kCount && i >= kCount) break;
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4;"
                   :
                   : "r"(shared_address(to + 4 * i)), "l"(word(i))
                   : "memory");
    }
  }
};

}  // namespace jax_flash
