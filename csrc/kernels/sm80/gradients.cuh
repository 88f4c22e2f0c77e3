// The step that all of this family's backward kernels share.
#pragma once

#include "sm80/inputs.cuh"
#include "sm80/products.cuh"
#include "sm80/stream.cuh"

namespace jax_flash {

using Keys = KeyTiles<kValueDim>;

// Gives a step's weights, and the cotangents of what `derivative` differentiates the score by.
template <bool kTransposed, bool kDerivativeVaries, int N, class Derivative>
inline void differentiate_step(const Call& call, const Step& step, const QueryTiles& queries,
                               const Keys& keys, float (&weights)[kFragments][N],
                               float (&cotangents)[kFragments][N], Derivative derivative) {
  if constexpr (kTransposed) {
    multiply_rows(weights, keys.key, queries.query);
    if constexpr (kMakesKeys) multiply_rows(cotangents, keys.value, queries.out_cotangent);
  } else {
    multiply_rows(weights, queries.query, keys.key);
    multiply_rows(cotangents, queries.out_cotangent, keys.value);
  }
  const auto tile = [&](int f) {
    return ScoreGradients<kTransposed>{{call, step, nullptr, first_row(f)}, queries.terms};
  };
  const bool far = tile(0).is_any_far();
  UNROLL for (int f = 0; f < kFragments; ++f) {
    tile(f).template differentiate<kDerivativeVaries>(
        weights[f], cotangents[f], step.flags & kPartial, derivative, [] {}, far);
  }
}

// sum += x @ right[:, first:]
template <int N, int M, class Tile>
inline void round_and_accumulate(float (&sum)[kFragments][N], const float (&x)[kFragments][M],
                                 const Tile& right, int first) {
  Pair<Element> rounded[kFragments][M / 2];
  UNROLL for (int f = 0; f < kFragments; ++f) round_to_operand(x[f], rounded[f]);
  accumulate(sum, rounded, right, first);
}

}  // namespace jax_flash
