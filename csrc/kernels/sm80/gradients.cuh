// The step that all of this family's backward kernels share.
#pragma once

#include "sm80/inputs.cuh"
#include "sm80/products.cuh"
#include "sm80/stream.cuh"

namespace jax_flash {

using Keys = KeyTiles<kValueDim>;

// Gives the weights, and the cotangents of what `derivative` differentiates the score by, for
// kRowsAtOnce of a step's queries from `first` on.
template <bool kTransposed, bool kDerivativeVaries, int N, class Derivative>
inline void differentiate_step(const Call& call, Step step, const QueryTiles& queries, int first,
                               const Keys& keys, float (&weights)[kFragments][N],
                               float (&cotangents)[kFragments][N], Derivative derivative) {
  const auto& query = queries.query.rows_from<kRowsAtOnce>(first);
  const auto& out_cotangent = queries.out_cotangent.rows_from<kRowsAtOnce>(first);
  if constexpr (kTransposed) {
    multiply_rows(weights, keys.key, query);
    if constexpr (kMakesKeys) multiply_rows(cotangents, keys.value, out_cotangent);
  } else {
    multiply_rows(weights, query, keys.key);
    multiply_rows(cotangents, out_cotangent, keys.value);
  }
  step.row += first;
  const auto tile = [&](int f) {
    return ScoreGradients<kTransposed>{{call, step, nullptr, first_row(f)},
                                       queries.terms + first / 2};
  };
  const bool far = tile(0).template is_any_far<kRowsAtOnce>();
  UNROLL
  for (int f = 0; f < kFragments; ++f) {
    tile(f).template differentiate<kDerivativeVaries>(
        weights[f], cotangents[f], step.flags & kPartial, derivative, [] {}, far);
  }
}

}  // namespace jax_flash
