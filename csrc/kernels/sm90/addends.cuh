// Where scores are transposed, a thread needs the terms of a quarter of a tile's queries, and
// reading them from shared memory stalls the products. The tensor cores add them for less, as one
// more step of a product: a constant on the left, and the terms in bfloat16 parts on the right.
#pragma once

#include "common/score_gradients.cuh"
#include "sm90/barriers.cuh"

namespace jax_flash {

// A number for each query.
struct alignas(128) Addends {
  uint4 rows[kTileRows];

  // The three parts are cut off, not rounded, so they sum to `x` exactly.
  void set(int row, float x) {
    const auto bits = [](float y) { return reinterpret<u32>(y); };
    const auto rest = [&](float y) { return y - BFloat16::widen(bits(y) >> 16); };
    const float second = fabsf(x) < kInfinity ? rest(x) : 0;
    rows[row] = {__byte_perm(bits(x), bits(second), 0x7632), bits(rest(second)) >> 16, 0, 0};
  }

  // A step is 16 deep, so it reads each row twice and multiplies by a half.
  void add_to(float (&result)[kTileRows / 2]) const {
    if constexpr (!kAddsTerms) return;
    constexpr u32 kHalves = 0x3f003f00;
    const u32 left[] = {kHalves, kHalves, kHalves, kHalves};
    wgmma_addends(result, left, shared_address(rows) / 16);
  }
};

struct TileAddends {
  Addends to_scores, to_cotangents;

  // A whole warp calls this, with the tile's terms in global memory.
  void fill(const RowTerms* terms, float gain) {
    float shifts[kTileRows / 32], deltas[kTileRows / 32];
    UNROLL
    for (int i = 0; i < kTileRows / 32; ++i) {
      const RowTerms& pair = terms[16 * i + lane() / 2];
      const bool far = __ldg(&pair.base[lane() % 2]) != 0;
      shifts[i] = __ldg(&pair.shift[lane() % 2]) * (far ? 0 : scalar::fast_reciprocal(gain));
      deltas[i] = __ldg(&pair.delta[lane() % 2]);
    }
    UNROLL
    for (int i = 0; i < kTileRows / 32; ++i) {
      to_scores.set(32 * i + lane(), shifts[i]);
      to_cotangents.set(32 * i + lane(), -deltas[i]);
    }
    fence_shared();
    __syncwarp();
  }
};

}  // namespace jax_flash
