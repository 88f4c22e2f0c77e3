// The step that the backward kernels on query_major.cuh share.
#pragma once

#include "sm90/query_major.cuh"

namespace jax_flash {

// Fills `cotangents` for step n, whose queries are the held ones numbered `held`, and returns the
// step's flags. The queries and the keys are the caller's to release, from `multiplied(flags)` on.
template <bool kDerivativeVaries, class Derivative, class Multiplied>
inline int differentiate_step(const Call& call, QueryMajorShared& shared, int warp, u32 n, u32 held,
                              float (&cotangents)[kTileColumns / 2], Derivative derivative,
                              Multiplied multiplied) {
  float scores[kTileColumns / 2];
  QueryTiles& queries = shared.queries[held];
  Rotation::take(warp / 4);
  shared.query_pipeline.wait(held);
  shared.key_pipeline.wait(n);
  shared.value_pipeline.wait(n);
  multiply_rows(scores, queries.query(), warp / 4 * 64, shared.keys[n]);
  multiply_rows(cotangents, queries.out_cotangent(), warp / 4 * 64, shared.values[n]);

  const int flags = shared.steps.flags(n);
  const ScoreGradients<false> tile{{call, shared.steps[n], shared.operands[n].bytes, 16u * warp},
                                   shared.terms[held].pairs};
  const bool far = tile.is_any_far();
  shared.operand_pipeline.wait(n);
  await_products<1>(scores);
  Rotation::pass(warp / 4);
  tile.differentiate<kDerivativeVaries>(
      scores, cotangents, flags & kPartial, derivative,
      [&] {
        await_products<0>(cotangents);
        shared.value_pipeline.release(n);
        multiplied(flags);
      },
      far);
  return flags;
}

}  // namespace jax_flash
