// What the warps of a backward kernel hand each other during a step, through shared memory.
#pragma once

#include "sm80/products.cuh"

namespace jax_flash {

// Of a warp's keys, for the queries that it takes at once.
using RoundedScores = Rounded<kRowsAtOnce>;

// The cotangents of a step's scores, which every warp needs for the queries' gradient. Its rows
// are padded by 16 bytes, so that eight of them lie in different banks.
template <int kSize = sizeof(Element::Bits)>
struct CotangentTile;

// A row for each key, as the warps make them: ldmatrix can transpose 16 bits.
template <>
struct CotangentTile<2> {
  static constexpr int kStride = kTileRows + 8;
  alignas(16) unsigned short rows[kTileColumns][kStride];

  // The place of a thread's word i of the operand that starts at this key and query.
  u32& word(u32 key, u32 query, int i) {
    auto* const first = &rows[key + lane_row()][query + lane_column()];
    return reinterpret_cast<u32&>(first[i % 2 * 8 * kStride + i / 2 * 8]);
  }

  void load_transposed(u32 (&words)[4], u32 key, u32 query) const {
    const auto* const mine = &rows[lane() % 8 + lane() / 16 * 8][lane() / 8 % 2 * 8];
    load_matrices<true>(words, mine + key * kStride + query);
  }
};

// A row for each query, with the keys in the order in which `accumulate` takes its terms.
template <>
struct CotangentTile<4> {
  static constexpr int kStride = kTileColumns + 4;
  alignas(16) u32 rows[kTileRows][kStride];

  u32& word(u32 key, u32 query, int i) {
    auto* const first = &rows[query + lane_column()][key + lane_row() / 2 + lane_row() % 2 * 4];
    return first[i / 2 * kStride + i % 2 * 8];
  }

  void load_transposed(u32 (&words)[4], u32 key, u32 query) const {
    const auto* const mine = &rows[lane() % 16][lane() / 16 * 4];
    load_matrices<false>(words, mine + query * kStride + key);
  }
};

struct Exchange {
  CotangentTile<> cotangents;
  // Only a warp's partner needs its weights, and in the same registers.
  uint4 weights[kTeamWarps > 1 ? RoundedScores::kProducts * kFragments * kThreads : 1];

  // Takes the warp's results for the queries from `first` on.
  void give(u32 first, const RoundedScores& my_weights, const RoundedScores& my_cotangents) {
    for_each_product([&](int product, int f) {
      UNROLL
      for (int i = 0; i < 4; ++i)
        cotangent(first, product, f, i) = my_cotangents.words[product][f][i];
      const u32(&x)[4] = my_weights.words[product][f];
      if constexpr (kTeamWarps > 1) weight(product, f, threadIdx.x) = {x[0], x[1], x[2], x[3]};
    });
  }

  // Gives what the warp's partner made for the queries from `first` on.
  void take(u32 first, RoundedScores& their_weights, RoundedScores& their_cotangents) {
    for_each_product([&](int product, int f) {
      const uint4 x = weight(product, f, threadIdx.x ^ 32);
      const u32 words[] = {x.x, x.y, x.z, x.w};
      UNROLL
      for (int i = 0; i < 4; ++i) {
        their_weights.words[product][f][i] = words[i];
        their_cotangents.words[product][f][i] = cotangent(first, product, f, i);
      }
    });
  }

 private:
  uint4& weight(int product, int f, u32 thread) {
    return weights[(product * kFragments + f) * kThreads + thread];
  }

  u32& cotangent(u32 first, int product, int f, int i) {
    return cotangents.word(first_row(f), first + product * kProductDepth, i);
  }

  template <class F>
  static void for_each_product(F visit) {
    UNROLL
    for (int i = 0; i < RoundedScores::kProducts * kFragments; ++i)
      visit(i / kFragments, i % kFragments);
  }
};

}  // namespace jax_flash
