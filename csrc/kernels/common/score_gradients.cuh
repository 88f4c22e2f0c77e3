// What every backward kernel does between its matrix products: rebuild the weights from the scores,
// and turn the weights' cotangent into the scores'.
#pragma once

#include "common/scores.cuh"
#include "common/softmax.cuh"

namespace jax_flash {

// What row_terms.cuh prepares, for two neighbouring queries. A weight is
// exp2((score - base) * gain + shift), and `base` is zero unless the row's maximum is far.
// Dropout's boost is folded in: it multiplies the weight and divides `delta`.
struct alignas(8) RowTerms {
  float shift[2], delta[2], base[2];
};

// `terms` are the tile's, in shared memory. With kAddsTerms, the products have already
// subtracted `delta` from the cotangents, and added `shift / gain` to the scores unless they are
// far.
template <bool kTransposed>
struct ScoreGradients : Scores<kTransposed> {
  using At = typename Scores<kTransposed>::At;
  const RowTerms* terms;

  template <int kRows = kTileRows>
  bool is_any_far() const {
    bool far = false;
    UNROLL
    for (int row = 0; row < kRows; row += 32) {
      const int mine = min(row + lane(), kRows - 1);
      far |= terms[mine / 2].base[mine % 2] != 0;
    }
    return __any_sync(kAllLanes, far);
  }

  // Turns modified and masked scores into weights.
  template <int N, class Term>
  void weigh(float (&scores)[N], bool far, Term term) const {
    const float gain = this->call.scale * kLog2E;
    if (far) {
      // The cap keeps weights finite should a huge score not round as it did in the forward pass.
      const float cap = __fdividef(kMaximumLag, gain);
      UNROLL
      for (int i = 0; i < N; ++i) {
        const float base = term(&RowTerms::base, i);
        const float addend = kAddsTerms ? __fdividef(term(&RowTerms::shift, i), gain) : -0.0f;
        if (base != 0) scores[i] = fminf(scores[i] - base, cap) + addend;
      }
    }
    UNROLL
    for (int i = 0; i < N; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], gain, kAddsTerms ? -0.0f : term(&RowTerms::shift, i)));
    }
  }

  // Turns `scores` into the weights after dropout, and `cotangents` of those into the cotangents,
  // less the call's scale, of whatever `derivative` differentiates the score function by.
  // `await_cotangents` is called as late as registers allow: a derivative that varies within the
  // tile is used at once, not kept.
  template <bool kDerivativeVaries, int N, class Derivative, class Await>
  void differentiate(float (&scores)[N], float (&cotangents)[N], bool partial,
                     Derivative derivative, Await await_cotangents, bool far) const {
    const auto term = term_reader();
    if constexpr (kDerivativeVaries) {
      await_cotangents();
      UNROLL
      for (int i = 0; i < N; ++i) {
        const At at = this->at(i, scores[i]);
        const float kept = dropout_keeps(at) ? cotangents[i] : 0;
        cotangents[i] = (kept - term(&RowTerms::delta, i)) * derivative(at);
      }
    }
    this->modify(scores);
    if (partial) {
      this->template for_each_hidden<N>([&](int i) {
        scores[i] = -kInfinity;
        if constexpr (kDerivativeVaries) cotangents[i] = 0;
      });
    }
    weigh(scores, far, term);
    if constexpr (!kDerivativeVaries) await_cotangents();
    UNROLL
    for (int i = 0; i < N; ++i) {
      const At at = this->at(i);
      const float weight = scores[i], delta = term(&RowTerms::delta, i);
      scores[i] = dropout_keeps(at) ? weight : 0;
      if constexpr (kDerivativeVaries) {
        cotangents[i] *= weight;
      } else if constexpr (kHasDropout) {
        cotangents[i] = fmaf(scores[i], cotangents[i], -weight * delta) * derivative(at);
      } else {
        cotangents[i] = weight * (cotangents[i] - delta) * derivative(at);
      }
    }
  }

  // `differentiate` in two parts, for different warps: the scores' cotangents are the `factors`
  // times the weights' cotangents after `center`.
  template <int N>
  void factorize(float (&scores)[N], float (&factors)[N], bool partial, bool far) const {
    UNROLL
    for (int i = 0; i < N; ++i)
      factors[i] = kSlopeIsSteady ? 1 : score_slope(this->at(i, scores[i]));
    this->modify(scores);
    if (partial) {
      this->template for_each_hidden<N>([&](int i) {
        scores[i] = -kInfinity;
        if constexpr (kSlopeVaries) factors[i] = 0;
      });
    }
    weigh(scores, far, term_reader());
    UNROLL
    for (int i = 0; i < N; ++i) {
      factors[i] *= scores[i];
      if (!dropout_keeps(this->at(i))) scores[i] = 0;
    }
  }

  template <int N>
  void center(float (&cotangents)[N]) const {
    const auto term = term_reader();
    UNROLL
    for (int i = 0; i < N; ++i)
      cotangents[i] = (dropout_keeps(this->at(i)) ? cotangents[i] : 0) - term(&RowTerms::delta, i);
  }

 private:
  // Gives element i's term. A thread that has only two queries reads theirs at once, so that
  // `await_cotangents` may release them.
  auto term_reader() const {
    using Field = float (RowTerms::*)[2];
    if constexpr (kTransposed) {
      return [this](Field field, int i) {
        if (kAddsTerms && field == &RowTerms::delta) return 0.0f;
        const auto [own, more] = this->at(i).tile_row;
        return widen_from_pair<Float32>((terms + own / 2)[more / 2].*field, more % 2,
                                        [](auto* at) { return *at; });
      };
    } else {
      const u32 row = this->at(0).tile_row.own;
      const RowTerms &upper = terms[row / 2], &lower = terms[row / 2 + 4];
      const RowTerms mine{{upper.shift[row % 2], lower.shift[row % 2]},
                          {upper.delta[row % 2], lower.delta[row % 2]},
                          {upper.base[row % 2], lower.base[row % 2]}};
      return [mine](Field field, int i) { return (mine.*field)[half_of(i)]; };
    }
  }
};

}  // namespace jax_flash
