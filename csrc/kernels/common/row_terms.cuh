// Prepares the backward pass: each query's `RowTerms`, and the zeros that later kernels start from.
#pragma once

#include "common/remainder.cuh"
#include "common/score_gradients.cuh"

namespace jax_flash {

struct Params {
  Call call;
  const uint4* rounded;
  const uint2* remainder;
  const uint4* out_cotangent;
  const float *row_max, *denominator, *residual_cotangent;
  const float* known_term;  // the dot product below, if kTermIsKnown
  RowTerms* terms;
  float* row_term;
  uint4* query_gradient;
  u32* counters;
  i64 counter_count;
  int padded_rows;
  int key_pieces, value_pieces;  // 16-byte pieces in a head
  int has_other_keys;
};

inline constexpr int kValuePieces = kValueDim * sizeof(Element::Bits) / 16;
inline constexpr int kLanesPerRow = kValuePieces > 4 ? 8 : 4;
inline constexpr int kRowsPerPass = kThreads / kLanesPerRow;

// The unrounded output, dotted with its cotangent as the matrix products will see that.
template <class Format>
inline float dot_piece(const Params& p, i64 at) {
  struct Piece {
    Pair<Format> pairs[16 / sizeof(Pair<Format>)];
  };
  struct Remainders {
    Remainder::Bits pairs[4][2];
  };
  constexpr bool kHasRemainder = sizeof(typename Format::Bits) == 2;
  const auto rounded = reinterpret<Piece>(__ldcs(p.rounded + at));
  const auto remainder =
      kHasRemainder ? reinterpret<Remainders>(__ldcs(p.remainder + at)) : Remainders{};
  const auto cotangent = reinterpret<Piece>(__ldg(p.out_cotangent + at));
  float sum = 0;
  UNROLL
  for (int i = 0; i < 16 / sizeof(Pair<Format>); ++i) {
    const float2 nearest = unpack<Format>(rounded.pairs[i]);
    float2 other = unpack<Format>(cotangent.pairs[i]);
    if constexpr (kIsSame<Format, TensorFloat32>)
      other = {Format::round(other.x), Format::round(other.y)};
    sum = fmaf(Remainder::restore(nearest.x, remainder.pairs[i][0]), other.x, sum);
    sum = fmaf(Remainder::restore(nearest.y, remainder.pairs[i][1]), other.y, sum);
  }
  return sum;
}

// A block takes kTileRows queries of one head. Neighbouring blocks take neighbouring heads.
inline void run(const Params& p) {
  const Call& call = p.call;
  for (i64 i = i64{blockIdx.x} * kThreads + threadIdx.x; i < p.counter_count;
       i += i64{gridDim.x} * kThreads) {
    p.counters[i] = 0;
  }
  // The end of the arrays was written last, and may still be in L2.
  const u32 block = gridDim.x - 1 - blockIdx.x;
  const u32 tiles = ceil_div(p.padded_rows, kTileRows), head = block % call.heads;
  const i64 example = block / call.heads / tiles, flat_head = example * call.heads + head;
  const int first_row = block / call.heads % tiles * kTileRows + threadIdx.x / kLanesPerRow;
  const int first_piece = threadIdx.x % kLanesPerRow;
  const auto token = [&](int row) { return (example * call.rows + row) * call.heads + head; };

  // The boost is 0 only where nothing is kept.
  const float boost = fmaxf(dropout_boost(Point{call, int(example), 0}), 1);

  // All loads come first, so that they are in flight together.
  constexpr int kPasses = kTileRows / kRowsPerPass;
  float deltas[kPasses] = {}, maxima[kPasses], denominators[kPasses];
  UNROLL
  for (int pass = 0; pass < kPasses; ++pass) {
    const int row = min(first_row + pass * kRowsPerPass, call.rows - 1);
    maxima[pass] = __ldg(p.row_max + flat_head * call.rows + row);
    denominators[pass] = __ldg(p.denominator + flat_head * call.rows + row);
    if (kTermIsKnown && first_piece == 0) deltas[pass] = p.known_term[flat_head * call.rows + row];
    UNROLL
    for (int done = 0; !kTermIsKnown && done < kValuePieces; done += kLanesPerRow) {
      const int piece = done + first_piece;
      const i64 at = token(row) * p.value_pieces + min(piece, p.value_pieces - 1);
      const float dot = dot_piece<Element>(p, at);
      deltas[pass] += piece < p.value_pieces ? dot : 0;
    }
  }

  UNROLL
  for (int pass = 0; pass < kPasses; ++pass) {
    const int row = first_row + pass * kRowsPerPass;
    const float maximum = maxima[pass], denominator = denominators[pass],
                gain = call.scale * kLog2E;
    const bool exists = row < call.rows;
    // A row of NaN has no maximum either, but its NaN must show.
    const bool empty = !exists || (maximum == -kInfinity && denominator == denominator);
    float delta = deltas[pass];
    UNROLL
    for (int step = 1; step < kLanesPerRow; step *= 2)
      delta += __shfl_xor_sync(kAllLanes, delta, step);

    if (exists && (maximum == -kInfinity || p.has_other_keys)) {
      // No step may visit this row's tile, and then nothing else writes its gradient.
      for (int piece = first_piece; piece < p.key_pieces; piece += kLanesPerRow) {
        p.query_gradient[token(row) * p.key_pieces + piece] = {};
      }
    }
    if (first_piece != 0 || row >= p.padded_rows) continue;
    if (exists) p.row_term[flat_head * call.rows + row] = empty ? 0 : delta;
    if (!empty && p.residual_cotangent) delta -= p.residual_cotangent[flat_head * call.rows + row];
    const bool far = !empty && is_far(maximum, gain);
    RowTerms& terms = p.terms[(flat_head * p.padded_rows + row) / 2];
    terms.shift[row % 2] =
        empty ? -kInfinity : log2f(boost) - log2f(denominator) - (far ? 0 : maximum * gain);
    terms.delta[row % 2] = empty ? 0 : delta / boost;
    terms.base[row % 2] = far ? maximum : 0;
  }
}

}  // namespace jax_flash
