// The run-time description of a call, and the points at which its expressions are evaluated.
#pragma once

namespace jax_flash {

// Steps along the batch axes of an array, 0 where it is broadcast.
struct BatchStrides {
  int strides[kBatchRank];
};

struct BatchShape {
  int sizes[kBatchRank];

  // The position that a flat index over this shape has in an array with these strides.
  int locate(u32 index, const BatchStrides& array) const {
    int position = 0;
    UNROLL
    for (int axis = kBatchRank - 1; axis > 0; --axis) {
      position += index % sizes[axis] * array.strides[axis];
      index /= sizes[axis];
    }
    return position + index * array.strides[0];
  }
};

// An array that expressions read. Its columns, or a table's entries, are contiguous.
struct Operand {
  const void* data;
  i64 example_stride, head_stride, row_stride;
  BatchStrides batch;
  int last_column;
};

// A bit for each of 32 column tiles: whether any of its pairs is visible, and whether any is
// hidden.
struct alignas(8) TileBits {
  u32 visible, hidden;
};

// What tile_map.cuh finds: (example, head, row tile, column tile / 32).
struct TileMap {
  TileBits* bits;
  BatchStrides batch;
  int heads;  // 1 if all heads share it
};

struct Call {
  BatchShape batch;
  BatchStrides examples;  // of the queries
  int heads, group;       // query heads in all, and for each key head
  int rows, columns;      // queries and keys
  float scale;
  TileMap map;
  Array<Operand, kOperands> operands;

  int row_tiles() const { return ceil_div(rows, kTileRows); }
  int column_tiles() const { return ceil_div(columns, kTileColumns); }
  i64 flat_head(int example, int head) const { return i64{example} * heads + head; }

  i64 offset_in(const Operand& operand, int example, int head) const {
    return batch.locate(example, operand.batch) * operand.example_stride +
           head * operand.head_stride;
  }
};

// A point whose operands are read from global memory. Past an edge it reads the edge.
// An epilogue numbers its operands from `kFirstOperand`.
template <int kFirstOperand>
struct BasicPoint {
  const Call& call;
  int example, head, row = 0, column = 0;
  float input = 0;
  float row_f32 = row, column_f32 = column, distance_f32 = column - row;

  template <int I>
  using Traits = OperandTraits<kFirstOperand + I>;

  template <int I>
  auto row_start() const {
    const Operand& operand = call.operands[kFirstOperand + I];
    i64 offset = call.offset_in(operand, example, head);
    if constexpr (Traits<I>::kKind.by_row) offset += min(row, call.rows - 1) * operand.row_stride;
    return static_cast<const typename Traits<I>::Format::Bits*>(operand.data) + offset;
  }

  template <int I>
  auto read() const {
    using Format = typename Traits<I>::Format;
    const int last = call.operands[kFirstOperand + I].last_column;
    if constexpr (Traits<I>::kKind.even_width) {
      const int pair = min(column >> 1, last >> 1);
      return widen_from_pair<Format>(row_start<I>() + 2 * pair, column & 1,
                                     [](auto* at) { return __ldg(at); });
    } else {
      return lookup<I>(Traits<I>::kKind.by_column ? min(column, last) : 0);
    }
  }

  template <int I>
  auto lookup(int index) const {
    return Traits<I>::Format::widen(__ldg(row_start<I>() + index));
  }
};

using Point = BasicPoint<0>;
using OutputPoint = BasicPoint<kScoreOperands>;

// What the variant asks of a pair besides the band.
template <class At>
inline bool passes_masks(const At& at) {
  return mask_allows(at) & (query_segment(at) == key_segment(at)) & !is_padding_query(at) &
         !is_padding_key(at);
}

}  // namespace jax_flash
